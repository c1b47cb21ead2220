"""Runs that are trained together, or evaluated meanwhile, equal ordinary ones."""

import functools
import itertools
import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch

import uhm
from helpers import (
    ALGOS,
    TINY,
    episodes,
    failing_save,
    flags_for,
    pendulum_sized,
    read_log,
    same_weights,
    slow,
)
from stand_ins import SyncDetector, stand_in_for_cuda
from uhm import Args, Dataset, InputError
from uhm_extras import chunks
from uhm_extras.agents import make_agent
from uhm_extras.runs import together
from uhm_extras.runs.stack import Stack, share

RUN = TINY | {"total_steps": 40, "log_every": 10, "checkpoint_every": 15}
KINDS = [{"algo": algo} for algo in ALGOS] + [{"preset": "paper"}, {"chunk": 2, "heads": 3}]


def team(device="cpu", **settings):
    """Three members, with other seeds, α, λ_f, step sizes and tasks on the same observations."""
    rng, members, datasets = np.random.default_rng(0), [], []
    arrays = {key: episodes()[key] for key in ("observations", "actions", "timeouts")}
    arrays["observations"][:, 0] = np.arange(104)
    for seed in range(3):
        masks = rng.random(104) > 0.1
        dataset = Dataset(
            arrays | {"terminals": 0 * masks, "masks": masks, "rewards": -1.0 * masks}
        )
        datasets.append(chunks.chunked(dataset, settings.get("chunk", 1), 0.99).to(device))
        own = {"alpha": 0.1**seed, "learning_rate": 1e-3 * (1 + seed), "device": device}
        own |= {"ema_rate": 0.05 + 0.2 * seed, "lambda_final": 0.5 + 0.15 * seed}
        own |= {"optimizer": "adam"}  # SOAP's first moments lack rank, so rounding picks a basis.
        torch.manual_seed(seed)
        members.append(
            make_agent(Args(**TINY | own, total_steps=8, **settings), datasets[-1].units)
        )
    return members, datasets


def stacked_run(compile=False, capture=False, steps=8, **settings):
    members, datasets = team(**settings)
    for index, dataset in enumerate(datasets):
        share(dataset, datasets[:index])
    results = Stack(members, datasets).updates(compile, capture)
    return members, [row["critic_loss"].tolist() for row in itertools.islice(results, steps)]


@pytest.mark.parametrize("settings", KINDS, ids=str)
def test_a_member_equals_a_lone_agent_with_the_same_weights_and_noise(settings):
    members, losses = stacked_run(**settings)
    alone, datasets = team(**settings)
    if settings.get("algo") == "mbtd":  # It draws noise for each step of the longest rollout.
        for agent in alone:
            agent.final_k_max = members[-1].final_k_max
    for step in range(8):
        # In the stack's order of draws: each batch with its walkers' noise, then the updates'.
        batches = [x.prepare(dataset.sample(x)) for x, dataset in zip(alone, datasets, strict=True)]
        metrics = [uhm.UHM.update(x, batch) for x, batch in zip(alone, batches, strict=True)]
        assert losses[step] == pytest.approx(
            [row["critic_loss"].item() for row in metrics], rel=1e-4
        )
    for member, agent in zip(members, alone, strict=True):
        torch.testing.assert_close(member.state_dict(), agent.state_dict(), atol=1e-4, rtol=0)


def test_the_observations_and_actions_are_held_once():
    _, (first, other, _) = team()
    share(other, [first])
    assert other.states.states is first.states and other.actions is first.actions
    assert not torch.equal(other.rewards, first.rewards)


@pytest.mark.parametrize("settings", KINDS, ids=str)
def test_the_stacked_update_never_waits_and_replays_bit_for_bit(settings, capsys):
    members, datasets = team(**settings)
    results = Stack(members, datasets).updates(False, False)
    next(results)
    with SyncDetector():
        next(results)
    eager, eager_losses = stacked_run(**settings)
    with stand_in_for_cuda():
        replayed, losses = stacked_run(capture=True, **settings)
    assert capsys.readouterr().err == "" and losses == eager_losses
    assert all(map(same_weights, replayed, eager))


def test_the_stacked_loss_makes_everything_on_the_members_device():
    members, datasets = team()
    for member in members:
        member.optimizer.param_groups[0]["lr"] = torch.zeros((), device="meta")
    stack = Stack(*([one.to("meta") for one in group] for group in (members, datasets)))
    generator = torch.get_rng_state()
    loss, metrics = stack.losses(*stack.sample())
    loss.backward()
    assert all(value.is_meta for value in metrics.values())
    assert torch.equal(generator, torch.get_rng_state())


@slow
def test_the_stacked_loss_compiles_as_one_graph(capsys, monkeypatch):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    with torch._dynamo.config.patch(error_on_recompile=True):
        _, losses = stacked_run(compile=True, steps=3)
    assert "warning: training without" not in capsys.readouterr().err
    np.testing.assert_allclose(losses, stacked_run(steps=3)[1], rtol=1e-4)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_the_stacked_graph_equals_eager_on_cuda(capsys):
    _, losses = stacked_run(compile=True, capture=True, device="cuda")
    assert "warning: training without" not in capsys.readouterr().err
    np.testing.assert_allclose(losses, stacked_run(device="cuda")[1], rtol=1e-2)


@slow
def test_members_leave_ordinary_folders_that_continue_together_or_alone():
    def members(name):
        return [Args(**RUN, seed=seed, run_dir=f"{name}{seed}") for seed in range(3)]

    assert together.train(members("whole"), episodes()) == [None] * 3
    for name in ("parts", "mixed"):
        with failing_save(30, KeyboardInterrupt()), pytest.raises(KeyboardInterrupt):
            together.train(members(name), episodes())
    assert uhm.train(members("mixed")[0], episodes()).step == 40
    with failing_save(40, KeyboardInterrupt()), pytest.raises(KeyboardInterrupt):
        uhm.train(members("mixed")[1], episodes())
    assert [uhm.load(f"mixed{seed}").step for seed in range(3)] == [40, 30, 15]
    for name, seed in itertools.product(("parts", "mixed"), range(3)):
        assert together.train(members(name), episodes()) == [None] * 3
        assert uhm.load(f"{name}{seed}").step == 40
        assert [row["step"] for row in read_log(f"{name}{seed}")] == [10, 20, 30, 40]
        assert same_weights(uhm.load(f"parts{seed}"), uhm.load(f"whole{seed}"))
    sizes = [os.path.getsize(f"{name}/checkpoint.pt") for name in ("whole0", "mixed0")]
    assert sizes[0] < 1.1 * sizes[1]  # It holds none of the others' weights.


def test_a_member_that_diverges_stops_no_other():
    def train(name, rate):
        members = [Args(**RUN, learning_rate=rate, run_dir=f"{name}0"), Args(**RUN, run_dir=name)]
        return together.train(members, episodes())

    (error, none), _ = train("beside", 1e18), train("usual", 1e-3)
    assert isinstance(error, FloatingPointError) and none is None
    assert same_weights(uhm.load("beside"), uhm.load("usual")) and uhm.load("beside0").step == 0
    with pytest.raises(InputError, match="may differ only in"):
        together.train([Args(**RUN), Args(**RUN, beta=0)], episodes())


def test_no_members_training_time_includes_an_evaluation(monkeypatch):
    clock, ticks = [0.0], itertools.count()

    def evaluate(*_, **__):
        clock[0] += 100
        return {"return": 0.0}

    monkeypatch.setattr(uhm.time, "monotonic", lambda: clock[0] + 1e-9 * next(ticks))
    monkeypatch.setattr(uhm, "evaluate", evaluate)
    settings = RUN | {"env_id": "Pendulum-v1", "eval_every": 20}
    together.train([Args(**settings, seed=n, run_dir=f"run{n}") for n in (0, 1)], pendulum_sized())
    results = [json.loads(Path(f"run{n}/result.json").read_bytes()) for n in (0, 1)]
    assert clock == [400] and [result["training_seconds"] for result in results] == pytest.approx(
        [0, 0], abs=1e-6
    )


def test_time_saves_every_member_at_one_step_and_they_continue_bit_for_bit(monkeypatch):
    def members(name):
        return [Args(**RUN, seed=seed, run_dir=f"{name}{seed}") for seed in range(3)]

    clock, ticks = [0], itertools.count()
    monkeypatch.setattr(uhm.time, "monotonic", lambda: clock[0] + 1e-9 * next(ticks))

    def wait(row):
        clock[0] += 11 * (row["step"] == 20)
        if row["step"] == 30:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        together.train(members("cut"), episodes(), callback=wait)
    assert [uhm.load(f"cut{seed}").step for seed in range(3)] == [20] * 3
    for name in ("cut", "whole"):
        together.train(members(name), episodes())
    assert all(same_weights(uhm.load(f"cut{n}"), uhm.load(f"whole{n}")) for n in range(3))


@slow
def test_the_sweep_trains_alike_runs_together(capsys):
    from uhm_extras.commands import (
        sweep,  # It needs tyro, which the CUDA tests here can do without.
    )

    np.savez("data.npz", **episodes())
    grid = ["--dataset", "data.npz", "--seeds", "0", "1", "--together", "4", "--variants", "uhm"]
    grid += ["wild=--learning-rate 1e18", "td", "--", *flags_for(**RUN)]
    with pytest.raises(SystemExit, match="2 of 6 jobs failed"):
        sweep.main(grid)
    assert capsys.readouterr().out.count("non-finite") == 2
    logs = Path("runs/sweep").glob("[ut]*/*/output.log")
    assert sorted(log.read_text().count("folder  ") for log in logs) == [2, 4]
    assert len(list(Path("runs/sweep").glob("*/*/result.json"))) == 4
