import functools
import pickle
import warnings
from unittest import mock

import numpy as np
import pytest
import torch

import uhm
from helpers import (
    ALGOS,
    SMALL,
    TINY,
    UNAIDED,
    Stub,
    changed,
    episodes,
    failing_save,
    make_agent,
    pendulum_sized,
    same_weights,
    slow,
    standard_batch,
    targets,
)
from stand_ins import SyncDetector, run_for, stand_in_for_cuda
from uhm import Agent, Args, Dataset, InputError
from uhm_extras import chunks, export
from uhm_extras.chunks.joints import JOINTS
from uhm_extras.settings import all_settings


def line(lengths, terminated):
    """Row t has the state t, the action t / 100 and the reward t + 1."""
    rows, ends = np.arange(sum(lengths)), np.cumsum(lengths) - 1
    arrays = {"observations": rows, "actions": rows / 100, "rewards": rows + 1}
    arrays["next_observations"] = rows + np.where(np.isin(rows, ends), 0.5, 1)
    arrays["terminals"] = np.isin(rows, ends[terminated])
    return Dataset(arrays | {"timeouts": np.isin(rows, ends)})


def chancy(limits, smoothness=0.0):
    """Each step ends the episode with a chance of 5%, whatever the action."""
    rng, listed = np.random.default_rng(0), []
    for life, limit in zip(rng.geometric(0.05, len(limits)), limits, strict=True):
        steps = min(life, limit)
        actions = smoothness * rng.uniform(-1, 1) + (1 - smoothness) * rng.uniform(-1, 1, steps)
        one = {"observations": rng.normal(size=steps + 1).cumsum(), "actions": actions}
        listed.append(one | {"rewards": -np.ones(steps), "terminals": life <= limit})
    return Dataset(listed)


@pytest.mark.parametrize("limits", [[8], [6, 7, 9, 14]], ids=str)
def test_chunks_end_as_often_as_the_world_does_wherever_timeouts_fall(limits):
    dataset = chunks.chunked(chancy(limits * (4000 // len(limits))), 5, 0.99)
    assert dataset.batch(dataset.rows).terminal.numpy().mean() == pytest.approx(
        1 - 0.95**5, rel=0.06
    )


@pytest.mark.parametrize("smoothness", [0, 0.7])
def test_the_actions_that_fill_a_chunk_carry_no_news_of_the_ending(smoothness):
    dataset = chunks.chunked(chancy([200] * 1500, smoothness), 5, 0.99)
    batch = dataset.batch(dataset.rows)
    roughness = batch.action.diff(dim=1).abs().mean(1).numpy()
    assert roughness[batch.terminal.numpy()].mean() == pytest.approx(
        roughness[~batch.terminal.numpy()].mean(), rel=0.06
    )


def test_a_chunk_longer_than_every_episode_is_refused_before_it_takes_memory():
    with pytest.raises(InputError, match="no episode has 1000000000000 steps"):
        chunks.chunked(line([4, 6], terminated=[True, False]), 10**12, 0.5)


def chunk_rows(dataset):
    """s: (100 times the actions, the reward, s', is s' terminal, is there an a')."""
    batch = dataset.batch(dataset.rows)
    columns = (100 * batch.action).round(), batch.reward, batch.next_observation[:, 0]
    columns = (
        column.tolist()
        for column in [*columns, batch.terminal, batch.next_action.isfinite().all(1)]
    )
    return dict(zip(batch.observation[:, 0].tolist(), zip(*columns, strict=True), strict=True))


def test_rows_at_terminals_timeouts_and_in_episodes_shorter_than_a_chunk():
    dataset = line([4, 6, 2], terminated=[True, False, True])
    rows = chunk_rows(chunks.chunked(dataset, 3, 0.5))
    for s, real in [(2, 2), (3, 1), (10, 2), (11, 1)]:  # The other actions only fill the chunk.
        rows[s] = rows[s][0][:real], *rows[s][1:]
    assert rows == {
        0: ([0, 1, 2], 1 + 2 / 2 + 3 / 4, 3, False, True),
        1: ([1, 2, 3], 2 + 3 / 2 + 4 / 4, 3.5, True, False),
        2: ([2, 3], 3 + 4 / 2, 3.5, True, False),
        3: ([3], 4, 3.5, True, False),
        4: ([4, 5, 6], 5 + 6 / 2 + 7 / 4, 7, False, True),
        5: ([5, 6, 7], 6 + 7 / 2 + 8 / 4, 8, False, False),
        6: ([6, 7, 8], 7 + 8 / 2 + 9 / 4, 9, False, False),
        7: ([7, 8, 9], 8 + 9 / 2 + 10 / 4, 9.5, False, False),
        10: ([10, 11], 11 + 12 / 2, 11.5, True, False),
        11: ([11], 12, 11.5, True, False),
    }
    assert len(chunk_rows(dataset)) == 12  # The original is untouched.
    with pytest.raises(InputError, match="no episode has 3 steps"):
        chunks.chunked(line([2, 2], terminated=[False, False]), 3, 0.5)


def test_a_goal_inside_a_chunk_absorbs_although_the_data_walks_on():
    rows, masks = np.arange(7), np.array([1, 1, 0, 1, 1, 1, 1])
    arrays = {"observations": rows, "actions": rows / 100, "rewards": -masks, "masks": masks}
    dataset = chunks.chunked(Dataset(arrays | {"terminals": rows == 6}), 3, 0.5)
    assert {s: row[:4] for s, row in chunk_rows(dataset).items()} == {
        0: ([0, 1, 2], -1.5, 2, True),
        1: ([1, 2, 3], -1, 2, True),
        2: ([2, 3, 4], 0, 2, True),
        3: ([3, 4, 5], -1.75, 6, False),
    }
    units = dataset.units
    assert (units.reward_scale, units.terminal_rate) == pytest.approx((1.75, 2 / 3))


@pytest.mark.parametrize("algo", ALGOS)
def test_the_target_at_lambda_zero_is_the_h_step_backup(algo):
    dataset = chunks.chunked(line([4, 6, 2], terminated=[True, False, True]), 3, 0.9)
    agent = make_agent(dataset, algo=algo, chunk=3, gamma=0.9, lambda_final=0, **UNAIDED)
    scale = agent.units.reward_scale
    agent.ema.critic = Stub(lambda state, _: torch.full((2, len(state)), 7 / scale))
    target = targets(agent, standard_batch(agent, dataset), agent.draw_noise(10), 1.0)[0]
    expected = []
    for t in dataset.rows.tolist():
        steps_left = next(end for end in (4, 10, 12) if end > t) - t
        rewards = sum(0.9**i * (t + i + 1) for i in range(min(3, steps_left)))
        expected.append(rewards + 0.9**3 * 7 * (steps_left > 3 or 4 <= t < 10))
    np.testing.assert_allclose(target * scale, expected, rtol=1e-5)


@slow
def test_chunks_leave_the_values_of_a_cycle_as_they_are():
    states = np.arange(3000) % 3
    arrays = {"observations": np.eye(3)[states], "rewards": -1.0 - states, "terminals": 0 * states}
    arrays["actions"] = np.random.default_rng(0).uniform(-1, 1, len(states))
    settings = {"chunk": 2, "gamma": 0.8, "total_steps": 600, "alpha": 1, "round_binary": True}
    agent = uhm.train(Args(**SMALL | settings | {"flow_steps": 6, "schedule_fraction": 0}), arrays)
    truth = np.linalg.solve(np.eye(3) - 0.8 * np.roll(np.eye(3), 1, axis=1), [-1, -2, -3])
    np.testing.assert_allclose(agent.value(np.eye(3), np.zeros((3, 2, 1))), truth, rtol=0.03)
    starts = np.arange(900) % 3  # Two chunks are four steps, which is one state on.
    futures, _ = agent.predict(np.eye(3)[starts], np.zeros((900, 2, 1)), 2)
    assert np.mean(futures.argmax(1) == (starts + 1) % 3) > 0.85


@slow
@pytest.mark.parametrize(("heads", "earned"), [(1, 0), (4, 1.2)])
def test_only_several_heads_solve_a_choice_whose_mean_is_the_worst_action(heads, earned):
    """The data goes left or right of a pit. Both pay, and the side in the state pays more."""

    def reward(side, action):
        return (np.abs(action) > 0.5) * (1 + 0.2 * side * np.sign(action))

    rng = np.random.default_rng(0)
    side = rng.choice([-1, 1], 4000)
    actions = rng.choice([-0.8, 0, 0.8], 4000, p=[0.48, 0.04, 0.48]) + rng.normal(0, 0.05, 4000)
    rewards = reward(side, actions)
    arrays = {"observations": side, "actions": actions, "rewards": rewards, "terminals": side != 0}
    agent = uhm.train(Args(**SMALL | {"alpha": 5}, heads=heads, total_steps=600), arrays)
    sides = np.array([[-1], [1]])
    np.testing.assert_allclose(reward(sides, agent.act(sides)), earned)


def test_heads_follow_their_formulas():
    dataset = Dataset(episodes())
    actor = make_agent(dataset, heads=3, alpha=2, policy_noise=0).actor
    proposals, odds = torch.tensor([[0.1, 0.1], [0.5, 0.5], [0.9, 0.9]]), torch.tensor([20, 3, 1.0])
    output = torch.cat([proposals.atanh(), odds.log()[:, None]], 1).view(1, -1)
    actor.forward = lambda _: output
    twins = [lambda _, action: action[..., :1], lambda _, action: -3 * action[..., :1]]
    critic, observation = mock.Mock(twins=twins), torch.zeros(1, 3)
    # One twin prefers the last head, which is too unlikely. Together they prefer the first.
    torch.testing.assert_close(actor.act(observation, critic, torch.ones(1, 2)), proposals[1:2])
    torch.testing.assert_close(actor.act(observation, critic), proposals[:1])
    batch = uhm.Batch(observation, [[0.6, 0.6]], [0], observation, [0])
    cloning = 0.02 + 0.1 * np.log(24 / 3) + 0.01 * (0.5 + 0.02 + 0.18) / 3
    assert actor.loss(batch, lambda action: 7 * action[:, 0]) == pytest.approx(2 * cloning - 3.5)


def test_one_step_and_one_head_are_the_papers_method_in_the_same_folder():
    plain = uhm.train(Args(**TINY, preset="paper", total_steps=5), episodes())
    spelt_out = Args(**TINY, preset="paper", total_steps=5, chunk=1, heads=1)
    assert uhm.train(spelt_out, episodes()).args.run_dir == plain.args.run_dir
    again = uhm.train(changed(spelt_out, run_dir="again"), episodes())
    assert type(again) is Agent and same_weights(again, plain)
    assert uhm.train(changed(spelt_out, chunk=2), episodes()).args.run_dir != plain.args.run_dir


@pytest.mark.parametrize("algo", ALGOS)
@slow
def test_chunks_and_heads_resume_capture_and_never_wait(algo, capsys):
    settings = {"algo": algo, "chunk": 2, "heads": 3}
    args = Args(**TINY, **settings, total_steps=8, checkpoint_every=3)
    whole = uhm.train(changed(args, run_dir="whole"), episodes())
    with failing_save(6, OSError()), pytest.raises(OSError):
        uhm.train(changed(args, run_dir="parts"), episodes())
    assert same_weights(uhm.train(changed(args, run_dir="parts"), episodes()), whole)
    assert same_weights(pickle.loads(pickle.dumps(uhm.load("parts"))), whole)

    dataset = chunks.chunked(Dataset(episodes()), 2, 0.99)
    with stand_in_for_cuda():
        replayed, _ = run_for(dataset, 8, capture=True, **settings)
    assert same_weights(replayed, whole) and capsys.readouterr().err == ""
    agent = make_agent(dataset, **settings)
    agent.update(dataset.sample(agent))
    with SyncDetector():
        agent.capturable_update(dataset.sample(agent))


@slow
@pytest.mark.parametrize("algo", ["uhm", "dtd"])
def test_chunks_and_heads_compile_as_one_graph(algo, capsys, monkeypatch):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    dataset = chunks.chunked(Dataset(episodes()), 2, 0.99)
    settings = {"algo": algo, "chunk": 2, "heads": 3, "optimizer": "adam", "learning_rate": 1e-3}
    runs = [run_for(dataset, 3, compile, **settings) for compile in (True, False)]
    assert "warning: training without" not in capsys.readouterr().err
    torch.testing.assert_close(runs[0][0].state_dict(), runs[1][0].state_dict(), atol=1e-4, rtol=0)


def test_evaluation_executes_whole_chunks_and_act_warns_once():
    agent = uhm.train(Args(**TINY, total_steps=1, chunk=3), pendulum_sized())
    env = uhm.make_env("Pendulum-v1", max_episode_steps=7)
    with (
        mock.patch.object(env, "step", wraps=env.step) as step,
        mock.patch.object(agent, "plan", wraps=agent.plan) as plan,
    ):
        uhm.evaluate(agent, env, 1)
    _, *plans = [agent.plan(*call.args) for call in plan.call_args_list]  # The first is for Q.
    assert len(plans) == 3 and plans[0].shape == (3, 1)
    assert np.array_equal([call.args[0] for call in step.call_args_list], np.concatenate(plans)[:7])
    with warnings.catch_warnings(record=True, action="default") as caught:
        actions = [agent.act(np.ones((4, 3))) for _ in range(2)]
    assert len(caught) == 1 and "agent.plan" in str(caught[0].message)
    assert np.array_equal(actions[0], agent.plan(np.ones((4, 3)))[:, 0])


def test_an_agent_refuses_data_in_other_chunks():
    with pytest.raises(InputError, match="plans 2 actions, and the data's rows hold 1"):
        make_agent(Dataset(episodes()), chunk=2)
    with pytest.raises(InputError, match="gamma 0.9, not 0.5"):
        make_agent(chunks.chunked(Dataset(episodes()), 2, 0.9), chunk=2, gamma=0.5)


def test_chunks_that_would_lose_most_rows_are_refused_or_reported():
    order = np.random.default_rng(0).permutation(104)
    with pytest.raises(InputError, match="in time order"):
        chunks.chunked(Dataset({key: x[order] for key, x in episodes().items()}), 3, 0.9)
    with pytest.warns(UserWarning, match="only 2 of 10 transitions"):
        chunks.chunked(line([5, 5], terminated=[False, False]), 5, 0.9)


def test_the_preset_is_never_the_default_and_gives_way_to_flags():
    default = Args("scene-play")
    preset = Args("scene-play", preset="chunked", heads=1)
    assert (default.preset, preset.chunk, preset.heads) == ("paper", 5, 1)


def test_the_noisy_scenes_own_recipe_does_not_reach_the_preset():
    play, noisy = (vars(Args(f"scene-{kind}", preset="chunked")) for kind in ("play", "noisy"))
    assert noisy == play | {"env_id": "scene-noisy"}


@pytest.mark.parametrize("env_id", [None, "scene-play", "puzzle-3x3-play", "puzzle-4x4-play"])
def test_a_stored_agents_settings_do_not_follow_a_later_recipe(env_id, monkeypatch):
    stored = Args(env_id, preset="chunked")
    other = {"hide_joints": not stored.hide_joints, "chunk": 9, "heads": 9, "lambda_final": 0.1}
    monkeypatch.setattr("uhm_extras.settings.CHUNKED_PRESET", [("", other)])
    assert Args(env_id, preset="chunked").chunk == 9 and all_settings(vars(stored)) == stored


def arm_arrays(joints):
    rng = np.random.default_rng(0)
    observations = np.concatenate([joints, rng.normal(size=(60, 2)).cumsum(0)], axis=1)
    arrays = {"observations": observations, "actions": rng.uniform(-1, 1, (60, 2))}
    return arrays | {"rewards": -np.ones(60), "terminals": np.zeros(60)}


@pytest.mark.parametrize("algo", ["uhm", "dtd"])
def test_hidden_joints_change_nothing_that_is_learned_saved_or_exported(algo):
    agents = []
    for joints in np.random.default_rng(1).normal(size=(2, 60, 12)).cumsum(1):
        dataset = chunks.chunked(Dataset(arm_arrays(joints)), 2, 0.99)
        settings = {"env_id": "scene-play", "gamma": 0.99, "chunk": 2, "heads": 2, "algo": algo}
        agents.append(run_for(dataset, 5, hide_joints=True, **settings)[0])
    assert same_weights(*agents)

    agents[0].save("agent.pt")
    loaded, observations = uhm.load("agent.pt"), np.ones((3, 14), np.float32)
    observations[1, :12], observations[2, 12] = -7, -7
    plans = loaded.plan(observations)
    assert np.array_equal(plans[0], plans[1]) and not np.allclose(plans[0], plans[2])
    np.testing.assert_allclose(export.Policy(loaded)(torch.tensor(observations)), plans, atol=1e-6)
    if algo == "uhm":
        futures, _ = loaded.predict(observations, plans, 1)
        assert np.isnan(futures[:, :12]).all() and np.isfinite(futures[:, 12:]).all()


@pytest.mark.parametrize("env_id", ["cube-double-play", "scene-play", "puzzle-4x4-play"])
def test_the_hidden_entries_are_the_simulators_joints(env_id):
    env = uhm.make_env(env_id, 1)
    env.reset(seed=0)
    observation, *_, info = env.step(np.ones(5))
    joints = np.concatenate([info["proprio/joint_pos"], info["proprio/joint_vel"]])
    np.testing.assert_array_equal(observation[JOINTS], joints)


def test_only_an_arm_has_joints_to_hide():
    with pytest.raises(InputError, match="--hide-joints needs a cube, scene or puzzle"):
        uhm.train(Args(**TINY, hide_joints=True), episodes())
    assert not Args("antmaze-large-navigate", preset="chunked").hide_joints
