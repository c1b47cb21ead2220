import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

import uhm
from helpers import (
    Trap,
    episodes,
    fitted,
    from_file,
    make_agent,
    posix,
    renamed,
    same_weights,
    save,
    transitions,
)
from uhm import Dataset, InputError
from uhm_extras.data import linking


def test_ogbench_rows_at_goals_and_episode_ends():
    rows, masks = np.arange(7), np.array([1, 1, 0, 1, 1, 1, 0])
    arrays = {"observations": rows, "actions": rows / 10, "rewards": -masks, "masks": masks}
    raw, compact = {"terminals": [0, 0, 0, 0, 1, 0, 1]}, {"terminals": [0, 0, 0, 1, 1, 1, 1]}
    expected = [(0, -1, 1, False, 1), (1, -1, 2, True, 2), (2, 0, 2, True, 2), (3, -1, 4, False, 4)]
    expected += [(5, -1, 6, True, 6), (6, 0, 6, True, 6)]
    assert transitions(Dataset(arrays | raw)) == expected
    assert (
        transitions(dataset := Dataset(arrays | compact | {"valids": [1, 1, 1, 1, 0, 1, 0]}))
        == expected
    )
    ahead = make_agent(dataset, algo="dtd").standardise(dataset.batch(torch.tensor([0, 1, 3, 5])))
    assert ahead.steps_left.tolist() == [2, 1, 1, 1]
    assert dataset.goal_rows.tolist() == [0, 1, 5]

    kept = np.array([0, 1, 2, 3, 5])  # The regular layout has lost each last a' and each last mask.
    regular = {key: value[kept] for key, value in arrays.items()} | {"next_observations": kept + 1}
    regular_rows = transitions(Dataset(regular | {"terminals": [0, 0, 0, 1, 1]}))
    assert regular_rows == [*expected[:3], (3, -1, 4, False, None), (5, -1, 6, False, None)]


def test_d4rl_rows_at_terminals_and_timeouts():
    rows = np.arange(7)
    arrays = {"observations": rows, "actions": rows / 10, "rewards": rows + 1}
    arrays |= {"terminals": [0, 1, 1, 0, 0, 0, 0], "timeouts": [0, 0, 0, 0, 1, 0, 0]}
    start, middle, end = (0, 1, 1, False, 1), (3, 4, 4, False, 4), (5, 6, 6, False, 6)
    assert transitions(Dataset(arrays)) == [
        start,
        (1, 2, 1, True, None),
        (2, 3, 2, True, None),
        middle,
        end,
    ]
    full = transitions(Dataset(arrays | {"next_observations": [1, 11, 12, 4, 14, 6, 16]}))
    terminated = [(1, 2, 11, True, None), (2, 3, 12, True, None)]
    assert full == [
        start,
        *terminated,
        middle,
        (4, 5, 14, False, None),
        end,
        (6, 7, 16, False, None),
    ]
    unflagged = arrays | {"next_observations": [1, 11, 12, 4, 14, 6, 16], "timeouts": np.zeros(7)}
    assert transitions(Dataset(unflagged)) == full


def test_a_reward_on_a_masked_row_is_kept():
    arrays = {
        "observations": [0, 1, 2],
        "actions": [0, 0.1, 0.2],
        "rewards": [0, 5, 0],
        "masks": [1, 0, 1],
    }
    assert transitions(Dataset(arrays | {"terminals": [0, 0, 1]})) == [
        (0, 0, 1, False, 1),
        (1, 5, 1, True, None),
    ]


def test_mixed_layouts_never_join_episodes_or_invent_terminals():
    arrays = {"observations": np.arange(4), "actions": np.arange(4) / 10, "rewards": np.ones(4)}
    with_timeouts = {"masks": np.ones(4), "terminals": np.zeros(4), "timeouts": [0, 1, 0, 1]}
    for flags in [with_timeouts, {"valids": [1, 0, 1, 0], "terminals": np.ones(4)}]:
        assert transitions(Dataset(arrays | flags)) == [(0, 1, 1, False, 1), (2, 1, 3, False, 3)]


def test_scaling_floors_idle_and_spiky_dimensions():
    rng = np.random.default_rng(0)
    spikes, switch = (
        np.isin(np.arange(5000), [7, 8]) * np.arange(5000) / 8,
        4 + 6 * (rng.random(5000) < 0.1),
    )
    observations = np.c_[
        rng.normal(5, 2, 5000), rng.normal(0, 1e-3, 5000), spikes, np.full(5000, 0.1), switch
    ]
    arrays = {"observations": observations, "actions": np.zeros(5000), "rewards": np.zeros(5000)}
    arrays |= {"terminals": np.zeros(5000), "next_observations": np.roll(observations, -1, 0)}
    np.testing.assert_allclose(
        Dataset(arrays).units.observation_scale, [2, 1e-3, 0.05, 1, 1], rtol=0.03
    )
    floored = linking.link(arrays, scale_floor=0.1).units.observation_scale
    np.testing.assert_allclose(floored, [2, 0.1, 0.1, 1, 1], rtol=0.03)
    states = make_agent(Dataset(arrays)).observations(torch.tensor(observations).float())
    assert states.abs().max() < 20 and states[:, 4].unique().tolist() == [-3, 3]
    assert Dataset(arrays).units.binary.tolist() == [False] * 4 + [True, False]


def test_fractions_draw_the_rows_near_a_terminal_or_a_flip():
    rows = np.arange(400)
    arrays = {
        "observations": np.c_[rows, rows > 100],
        "actions": rows,
        "rewards": rows,
        "terminals": rows == 200,
    }
    dataset = Dataset(arrays)
    flip_rows = dataset.flip_rows
    assert (flip_rows.tolist(), dataset.goal_rows.tolist()) == (
        [99, 100, 101],
        list(range(191, 201)),
    )
    agent = make_agent(dataset, goal_fraction=0.2, flip_fraction=0.5, batch_size=20_000)
    drawn = dataset.sample(agent).observation[:, 0]
    near_goal = 0.2 + 0.4 * 10 / 399
    assert np.isin(drawn, dataset.goal_rows).mean() == pytest.approx(near_goal, abs=0.01)
    near_flip = 0.4 + 0.4 * 3 / 399
    assert np.isin(drawn, flip_rows).mean() == pytest.approx(near_flip, abs=0.01)


def test_the_agent_answers_in_the_users_units():
    arrays = episodes()
    stretched = {"actions": 64 * arrays["actions"] - 128, "rewards": 2.0**20 * arrays["rewards"]}
    stretched |= {key: arrays[key] / 1024 for key in ("observations", "next_observations")}
    plain, scaled = (
        fitted(data, make_agent(data, total_steps=5))
        for data in map(Dataset, [arrays, arrays | stretched])
    )
    pairs = [(data["observations"], data["actions"]) for data in (arrays, stretched)]
    np.testing.assert_allclose(
        scaled.act(pairs[1][0]), 64 * plain.act(pairs[0][0]) - 128, atol=1e-3
    )
    np.testing.assert_allclose(scaled.value(*pairs[1]), 2.0**20 * plain.value(*pairs[0]), rtol=1e-5)
    futures = [
        torch.manual_seed(0) and agent.predict(*pair, 3)
        for agent, pair in zip([plain, scaled], pairs, strict=True)
    ]
    np.testing.assert_allclose(futures[1][0], futures[0][0] / 1024, atol=1e-6)
    assert (
        futures[0][1].shape == plain.value(*pairs[0]).shape == (104,)
        and futures[0][1].dtype == bool
    )
    actions = plain.actions(torch.tensor(arrays["actions"]))
    assert (actions.min(), actions.max()) == (-1, 1)
    observation, action = pairs[0][0][7], pairs[0][1][7]  # One observation gets one answer.
    assert plain.value(observation, action) == pytest.approx(plain.value(*pairs[0])[7], rel=1e-5)
    assert [np.shape(part) for part in plain.predict(observation, action, 2)] == [(3,), ()]
    assert (plain.act(observation).shape, plain.plan(observation).shape) == ((2,), (1, 2))
    for call, message in [
        (lambda: plain.act(np.zeros((2, 4))), "must be 3 finite numbers"),
        (
            lambda: plain.value(np.zeros((2, 3)), np.zeros((1, 2))),
            "each observation needs one action",
        ),
        (lambda: plain.act(np.full((1, 3), np.nan)), "finite"),
        (lambda: plain.predict(*pairs[0], 8), "from 1 to 7"),
    ]:
        with pytest.raises(InputError, match=message):
            call()


VARIANTS = {
    kind: lambda a, kind=kind: {k: v.astype(kind) for k, v in a.items()}
    for kind in ["f8", "f2", ">f4", "u1", ">i8"]
}
VARIANTS |= {
    "bool flags": lambda a: a | {key: a[key] > 0 for key in ("terminals", "timeouts")},
    "columns": lambda a: {key: value.reshape(len(value), -1) for key, value in a.items()},
    "fortran order": lambda a: {key: np.asfortranarray(value) for key, value in a.items()},
    "gymnasium names": lambda a: renamed(a, terminals="terminations", timeouts="truncations"),
    "dones": lambda a: renamed(a, terminals="dones"),
    "dones with timeouts": lambda a: renamed(
        a | {"terminals": a["terminals"] + a["timeouts"]}, terminals="dones"
    ),
    "dones as well": lambda a: a | {"dones": a["terminals"] + a["timeouts"]},
    "extra keys": lambda a: a | {"infos": np.array([Trap()]), "frames": np.zeros((2, 4, 4, 3))},
    "no last flag": lambda a: a | {"timeouts": np.r_[a["timeouts"][:-1], 0]},
}


@pytest.mark.parametrize("suffix", [".npz", ".hdf5"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_ordinary_files_give_the_same_dataset(variant, suffix):
    save(path := f"données d'été{suffix}", VARIANTS[variant](episodes()))
    loaded, clean = from_file(path), Dataset(episodes())
    assert loaded.summary["fingerprint"] == clean.summary["fingerprint"]
    for name in ("states", "successors", "actions", "rewards", "rows"):
        np.testing.assert_array_equal(getattr(loaded, name), getattr(clean, name))
    assert not Path("unpickled").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"rewards": np.where(np.arange(104) == 17, np.nan, 0)},
            "'rewards' has NaN or infinity in row 17",
        ),
        (
            {"actions": np.where(np.arange(208).reshape(-1, 2) == 9, -1e300, 0)},
            "'actions' has NaN .* row 4",
        ),
        ({"actions": np.zeros((103, 2))}, "'observations' has 104 rows and 'actions' has 103"),
        ({"actions": None}, "no 'actions'"),
        ({"terminals": None}, "no 'terminals'"),
        ({"observations": np.zeros((104, 8, 8, 3), np.uint8)}, "images are not supported"),
        ({"observations": np.zeros((0, 3))}, "'observations' is empty"),
        ({"rewards": np.zeros((104, 2))}, "one number a row"),
        ({"next_observations": np.zeros((104, 2))}, "'next_observations' has size 2"),
        ({"rewards": np.array([Trap()] * 104)}, "'rewards' does not hold plain numbers"),
        (
            {"next_observations": None, "terminals": np.zeros(104), "timeouts": np.ones(104)},
            "no transition",
        ),
    ],
)
def test_bad_data_gets_a_message_that_names_the_cause(change, message):
    save(
        "bad.npz", {key: value for key, value in (episodes() | change).items() if value is not None}
    )
    with pytest.raises(InputError, match=f"bad.npz: .*{message}"):
        from_file("bad.npz")
    assert not Path("unpickled").exists()


@pytest.mark.parametrize("suffix", [".npz", ".hdf5"])
def test_cut_and_missing_files_are_named(suffix):
    with pytest.raises(InputError, match=f"cut{suffix}: No such file"):
        from_file(f"cut{suffix}")
    save(f"cut{suffix}", episodes())
    whole = Path(f"cut{suffix}").read_bytes()
    for content in [whole[: len(whole) // 2], b""] + [whole[:200] + bytes(50) + whole[250:]] * (
        suffix == ".npz"
    ):
        Path(f"cut{suffix}").write_bytes(content)
        with pytest.raises(InputError, match=f"cut{suffix} is damaged"):
            from_file(f"cut{suffix}")


@posix
def test_a_file_too_large_for_memory_is_refused_unread():
    with (
        zipfile.ZipFile("huge.npz", "w") as archive,
        archive.open("observations.npy", "w") as member,
    ):
        np.lib.format.write_array_header_1_0(
            member, {"descr": "<f4", "fortran_order": False, "shape": (10**12, 55)}
        )
    with pytest.raises(InputError, match="too large for this machine's memory"):
        from_file("huge.npz")


@pytest.mark.parametrize("kind", ["f4", "f8"])
@pytest.mark.slow
def test_loading_peaks_below_twice_what_training_keeps_in_the_files_number_type(kind):
    rng, count = np.random.default_rng(0), 400_000  # The checks add a fixed 15 MB.
    path = rng.random((count + 1, 55)).astype(kind)
    arrays = {
        "observations": path[:-1],
        "next_observations": path[1:],
        "actions": rng.random((count, 5)),
    }
    np.savez("large.npz", **arrays, rewards=rng.random(count), terminals=rng.random(count) < 0.001)
    tracemalloc.start()
    try:
        dataset = from_file("large.npz")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2 * np.dtype(kind).itemsize / 4 * sum(value.nbytes for value in dataset.buffers())


def test_an_agent_updates_from_a_batch_of_plain_arrays_as_from_its_dataset():
    arrays = episodes()
    dataset = Dataset(arrays)
    keys = "observations", "actions", "rewards", "next_observations", "terminals"
    agents = []
    for batch in [uhm.Batch(*(arrays[key] for key in keys)), dataset.batch(dataset.rows)]:
        agents.append(make_agent(dataset, beta=0, schedule_fraction=0))
        agents[-1].update(batch)
    assert same_weights(*agents)
