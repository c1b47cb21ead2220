"""--landmarks, against the simulator's own positions and offsets worked out by hand."""

import math

import numpy as np
import pytest
import torch

import uhm
from helpers import ROOT, TINY, episodes, make_agent, same_weights, slow
from stand_ins import SyncDetector, run_for
from uhm import Args, Dataset, InputError
from uhm_extras import agents, chunks, export
from uhm_extras.chunks.landmarks import Cubes, WithLandmarks
from uhm_extras.reports import tables
from uhm_extras.runs.stack import Stack
from uhm_extras.runs.upgrade import upgrade_settings

ARMS = [("cube-double-play", 37), ("scene-play", 40), ("puzzle-3x3-play", 55)]


def arm_data(size):
    rng = np.random.default_rng(0)
    arrays = {
        "observations": 1 + 2 * rng.normal(size=(60, size)).cumsum(0),
        "rewards": -np.ones(60),
    }
    arrays |= {"actions": rng.uniform(-1, 1, (60, 5)), "terminals": np.zeros(60)}
    return chunks.chunked(Dataset(arrays), 2, 0.99)


def settings_for(env_id):
    arm = {"env_id": env_id, "landmarks": True, "hide_joints": True}
    return arm | {"gamma": 0.99, "chunk": 2, "heads": 2}


def features(env_id, observation, actions=()):
    """What a network gets besides its ordinary inputs, in units far from the simulator's."""
    units = arm_data(len(observation)).units
    standard = (torch.tensor(observation) - units.observation_centre) / units.observation_scale
    inputs = torch.cat([standard, torch.tensor(actions).flatten()]).float()
    widened = WithLandmarks(env_id, units)(inputs)
    assert torch.equal(widened[: len(inputs)], inputs)
    return widened[len(inputs) :].numpy()


@pytest.mark.parametrize("name, count", [("cube-single", 1), ("cube-triple", 3), ("scene", 1)])
def test_each_cubes_offset_and_twist_are_the_simulators(name, count):
    observation, info = uhm.make_env(f"{name}-play", 1).reset(seed=0)
    for index, cube in enumerate(features(f"{name}-play", observation).reshape(count, 9)):
        metres = info[f"privileged/block_{index}_pos"] - info["proprio/effector_pos"]
        (twist,) = info[f"privileged/block_{index}_yaw"] - info["proprio/effector_yaw"]
        np.testing.assert_allclose(cube[:3], 10 * metres, atol=1e-5)
        np.testing.assert_allclose(
            cube[6:8] / 1.5, [np.cos(4 * twist), np.sin(4 * twist)], atol=1e-4
        )


def test_a_cube_looks_the_same_after_a_quarter_turn_or_a_move_with_the_gripper():
    def seen(shift, turn):
        cube = [0.1 + shift, 0.2, 0.2, 1, 0, 0, 0, math.cos(turn), math.sin(turn)]
        return Cubes(1)(torch.tensor([shift, 0.0, 1.0]), torch.tensor([0.3]), torch.tensor(cube))

    torch.testing.assert_close(seen(1.0, 0.5 + math.pi / 2), seen(0.0, 0.5))
    assert not torch.allclose(seen(0.0, 0.5 + math.pi / 4), seen(0.0, 0.5), atol=0.5)


@pytest.mark.parametrize("env_id, count", [("puzzle-3x3-play", 9), ("puzzle-4x5-play", 20)])
def test_the_critic_is_told_which_button_a_chunk_presses(env_id, count):
    env = uhm.make_env(env_id, 1)
    for button in (1, count - 1):
        observation, info = env.reset(seed=0)
        top = env.unwrapped.data.site(f"btntop_{button}").xpos.copy()

        def towards(place, info):
            return [*np.clip((place - info["proprio/effector_pos"]) / 0.05, -1, 1), 0, 1]

        for _ in range(40):
            observation, *_, info = env.step(np.array(towards(top + [0, 0, 0.15], info)))
        before, actions = info["button_states"].copy(), []
        for _ in range(10):
            actions.append(towards(top - [0, 0, 0.03], info))
            *_, info = env.step(np.array(actions[-1]))
        assert info["button_states"][button] != before[button]

        now, then = features(env_id, observation, actions).reshape(2, -1)
        assert now[:count].argmax() == button and now[button] > 2.9
        assert now[count:-4].max() < 0.2 and then[count + button] > 1.5
        assert then[count:-4].argmax() == button
        np.testing.assert_allclose(now[-4:], [0, 0, 1, 1], atol=0.2)


@pytest.mark.parametrize("env_id, size", ARMS)
def test_an_agent_with_landmarks_is_saved_exported_stacked_and_never_waits(env_id, size):
    dataset, settings = arm_data(size), settings_for(env_id)
    agent, _ = run_for(dataset, 3, **settings)
    agent.save("agent.pt")
    loaded, observations = uhm.load("agent.pt"), dataset.states[:9, :-1]
    assert same_weights(loaded, agent)
    plans = agent.plan(observations.numpy())
    np.testing.assert_allclose(export.Policy(loaded)(observations), plans, atol=1e-6)

    member = make_agent(dataset, **settings)
    stack = Stack([member], [dataset])
    torch.manual_seed(1)
    stacked = next(stack.updates(False, False))
    alone = make_agent(dataset, **settings)
    torch.manual_seed(1)
    for name, value in alone.update(dataset.sample(alone)).items():
        assert stacked[name].item() == pytest.approx(value.item(), rel=1e-4)
    with SyncDetector():
        alone.update(dataset.sample(alone))


@slow
@pytest.mark.parametrize("env_id, size", ARMS[::2])
def test_landmarks_survive_onnx(env_id, size):
    pytest.importorskip("onnxscript")
    runtime, dataset = pytest.importorskip("onnxruntime"), arm_data(size)
    agent, _ = run_for(dataset, 5, learning_rate=0.05, **settings_for(env_id))
    export.export(agent, "policy.onnx")
    observations = dataset.states[:9, :-1].numpy()
    (plans,) = runtime.InferenceSession("policy.onnx").run(None, {"observations": observations})
    assert plans.std(0).max() > 0.01
    np.testing.assert_allclose(plans, agent.plan(observations), atol=1e-4)


def test_an_older_agent_or_run_is_not_credited_with_landmarks():
    path = ROOT / "experiments" / "results" / "scene-play.pt"
    stored = torch.load(path, weights_only=True)["args"]
    assert "landmarks" not in stored and not uhm.load(path).args.landmarks
    config = upgrade_settings(stored | {"env_id": "cube-double-play"}, 1)
    assert "landmarks=False" in tables.variant_label(config)


def test_landmarks_need_an_arm_and_an_actor_with_layers():
    with pytest.raises(InputError, match="--landmarks needs a cube, scene or puzzle"):
        uhm.train(Args(**TINY, landmarks=True), episodes())
    args = Args(**TINY, env_id="scene-play", chunk=2, gamma=0.99, landmarks=True)
    with pytest.raises(InputError, match="subclasses uhm.Actor"):
        agents.make_agent(args, arm_data(40).units, actor=torch.nn.Identity)
