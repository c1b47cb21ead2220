"""Faults that people's logs really have: each is put right, or refused with its cause."""

import itertools
from pathlib import Path
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
import torch

import uhm
from experiments import honest_logs
from helpers import TINY, from_file, slow
from uhm import Args, Dataset, InputError
from uhm_extras.data import formats
from uhm_extras.data.linking import episode_ends
from uhm_extras.runs import requests

pytestmark = pytest.mark.filterwarnings("ignore:left out")


def walks(lengths=(40,) * 12, feedback=0.0, wind=0.0):
    """A point moves by a tenth of its action. Each episode has T + 1 observations, and is cut."""
    rng, listed = np.random.default_rng(0), []
    for steps in lengths:
        states, actions = [rng.uniform(-5, 5, 2)], []
        for _ in range(steps):
            actions.append(rng.uniform(-1, 1, 2) - feedback * states[-1])
            states.append(states[-1] + 0.1 * actions[-1] + wind * rng.normal(size=2))
        one = {"observations": np.array(states), "actions": np.array(actions)}
        one |= {"rewards": -np.abs(states[1:]).sum(1), "terminals": np.zeros(steps, bool)}
        listed.append(one | {"timeouts": np.arange(steps) == steps - 1})
    return listed


def flat(listed=None, without=()):
    rows = [
        one | {"observations": one["observations"][:-1], "next_obs": one["observations"][1:]}
        for one in listed or walks()
    ]
    keys = [key for key in rows[0] if key not in without]
    return {key: np.concatenate([one[key] for one in rows]) for key in keys}


def stacked(arrays):
    return {key: x.reshape(12, 40, *x.shape[1:]) for key, x in arrays.items()}


def time_first(arrays):
    return {key: x.swapaxes(0, 1) for key, x in stacked(arrays).items()}


def real_moves(data):
    """How many rows train, after a check that each is a move that happened."""
    dataset = Dataset(data)
    batch = dataset.batch(dataset.rows)
    moves = batch.next_observation - batch.observation
    torch.testing.assert_close(moves, 0.1 * batch.action, atol=1e-5, rtol=0)
    return len(moves)


def shifted(first):
    def pad(rows):
        return np.concatenate([first * rows[:1], rows])

    padded = [one | {key: pad(one[key]) for key in ("actions", "rewards")} for one in walks()]
    return [{key: one[key] for key in ("observations", "actions", "rewards")} for one in padded]


def edited(key, rows, value):
    arrays = flat()
    arrays[key][rows] = value
    return arrays


BARE = flat(without=("next_obs", "timeouts"))
ORDER = np.random.default_rng(0).permutation(480)
UNEVEN = flat(walks([50, 20, 50, 31, 50, 50]))
DOUBTFUL = {
    "aliased": (flat() | {"observations": flat()["next_obs"]}, "equals its observation"),
    "shuffled": ({key: x[ORDER] for key, x in BARE.items()}, "look unrelated"),
    "time first": (time_first(BARE), "time seems to be first"),
    "turns": (
        {key: x.reshape(480, -1) for key, x in time_first(BARE).items()},
        "12 apart are far closer",
    ),
    "unmarked resets": (BARE, "as at a reset"),
    "unread flags": (BARE | {"ep_over": flat()["timeouts"]}, "'ep_over' seems to mark"),
    "unread lengths": (BARE | {"traj_lengths": np.full(12, 40)}, "'traj_lengths' seems to mark"),
    "unread offsets": (BARE | {"episode_ends": 40 * np.arange(1, 13)}, "'episode_ends' seems"),
    "unread clock": (BARE | {"timestep": np.arange(480) % 40}, "'timestep' seems to mark"),
    "dummy first row": (shifted(0), "first row has an action and a reward of 0"),
    "shifted": (shifted(1), "follow the next row's action"),
    "hole": (
        {key: np.insert(x, [200] * 30, 0, axis=0) for key, x in flat().items()},
        "rows 200 to 229 are all zero",
    ),
    "nearly all at the limit": (
        {key: x for key, x in UNEVEN.items() if key != "timeouts"}
        | {"terminals": UNEVEN["timeouts"]},
        "4 episodes after 50 steps, as a time limit would",
    ),
    "early ends": (
        {key: UNEVEN[key] for key in ("observations", "actions", "rewards")}
        | {"episode_starts": np.roll(UNEVEN["timeouts"], 1)},
        "2 episodes end in under 50 steps",
    ),
    "a common sentinel": (edited("observations", ORDER[:40], -9999), "has -9999 in row"),
    "discrete": (flat() | {"actions": ORDER % 3}, "3 discrete actions"),
    "one-hot": (flat() | {"actions": np.eye(4)[ORDER % 4]}, "4 discrete actions"),
}


@pytest.mark.parametrize("name", DOUBTFUL)
def test_data_in_doubt_is_refused_with_its_cause_unless_it_is_as_stated(name):
    data, cause = DOUBTFUL[name]
    with pytest.raises(InputError, match=f"{cause}.*--as-stated"):
        Dataset(data)
    assert len(Dataset(formats.flat_arrays(data, as_stated=True)).rows) >= 240


@pytest.mark.parametrize(("feedback", "wind"), list(itertools.product([0, 1, 5], [0, 0.1, 1])))
def test_honest_logs_raise_no_doubt(feedback, wind):
    """A controller's next action reveals the wind, and its first moves are its largest."""
    listed = walks([200] * 12, feedback, wind)
    assert len(Dataset(listed).rows) == 2400
    assert len(Dataset(flat(listed, without=["next_obs"])).rows) == 2388


def test_a_prize_a_resting_body_and_rewards_that_start_at_zero_raise_no_doubt():
    arrays = flat(walks(range(30, 42)), without=["next_obs"])
    count, lasts = len(arrays["rewards"]), np.flatnonzero(arrays["timeouts"])
    rests = 0.8 + 1e-9 * np.sin(np.arange(count))
    arrays["observations"] = np.c_[arrays["observations"], rests]
    arrays["rewards"] = 1e-3 * arrays["rewards"] * (np.arange(count) % 50 > 45)
    arrays["rewards"][(lasts + 1) % count], arrays["rewards"][lasts[0]] = 0, 100
    arrays["terminals"][lasts[0]] = True
    dataset = Dataset(arrays)
    assert len(dataset.rows) == count - 11 and type(dataset.units) is uhm.Units


@pytest.mark.parametrize("without", [[], ["next_obs"]])
def test_a_recording_that_goes_on_past_its_terminal_is_one_episode(without):
    arrays = flat(without=without) | {"terminals": np.arange(480) % 40 >= 26 + np.arange(480) // 40}
    assert "12 episodes" in formats.flat_arrays(arrays).report[-1]
    assert len(formats.flat_arrays(arrays, episodes=2)["rewards"]) == 80
    assert np.array_equal(episode_ends(Dataset(arrays)), arrays["timeouts"])


def test_d3rlpys_episode_terminals_end_episodes():
    assert real_moves(BARE | {"episode_terminals": flat()["timeouts"]}) == 468


def test_a_timeouts_next_observation_that_is_the_reset_is_no_move():
    ends = np.arange(39, 480, 40)
    assert real_moves(edited("next_obs", ends, flat()["observations"][(ends + 1) % 480])) == 468
    (whole,) = walks([480])  # Here the stream really goes on.
    assert real_moves(flat([whole]) | {"timeouts": flat()["timeouts"]}) == 480


@pytest.mark.parametrize("count", [1, 12])
def test_stable_baselines_buffers_have_time_first(count):
    arrays = time_first(flat()) if count == 12 else {key: x[:, None] for key, x in flat().items()}
    assert Dataset(arrays).summary == Dataset(flat()).summary


def test_real_rows_of_zeros_are_kept_and_the_padding_after_them_is_not():
    listed = []
    for start in np.arange(70) % 7 + 2:
        states = np.r_[np.arange(start, -1, -1.0), 0]
        actions = -np.sign(states[:-1])
        one = {"observations": states, "actions": actions, "rewards": actions}
        listed.append(one | {"terminals": actions == 0})
    padded = [{key: np.pad(x, (0, 3)) for key, x in one.items()} for one in listed]
    for data in listed, padded:
        summary = Dataset(data).summary
        assert (summary["rows"], summary["terminal_rows"]) == (420, 70)


def test_every_group_is_read_or_listed():
    names = ["demo_0", "demo_1_retry", "operator/b", "z"]
    groups = dict(zip(names, walks(), strict=False))
    arrays = {f"data/{name}/{key}": x for name, one in groups.items() for key, x in one.items()}
    np.savez("groups.npz", **arrays, **{"data/notes/a": [1], "seed": 3})
    _, unread, found = formats.read_file(Path("groups.npz")).report
    assert "4 episodes, 160 transitions" in found and unread == "unread  data/notes, seed"


def test_an_npz_of_groups_is_listed_once_however_many_it_holds():
    class Counted(list):
        visits = 0

        def __iter__(self):
            Counted.visits += 1
            return super().__iter__()

    file = {f"ep{n}/{key}": x for n, one in enumerate(walks()) for key, x in one.items()}
    assert real_moves(formats.Nested(file, Counted(file))) == 480 and Counted.visits == 1


def test_minaris_episodes_in_a_list_and_its_tuples():
    def episode(one):
        parts = tuple(np.hsplit(one["observations"], 2))
        flags = {"terminations": one["terminals"], "truncations": one["timeouts"]}
        return SimpleNamespace(**one | flags | {"observations": parts})

    dataset = Dataset(list(map(episode, walks())))
    assert dataset.summary == Dataset(flat()).summary
    agent = uhm.train(Args(**TINY, total_steps=1), dataset)
    assert np.array_equal(agent.act((np.ones(1), np.zeros(1))), agent.act([1, 0]))
    choices = SimpleNamespace(iterate_episodes=None, action_space=gymnasium.spaces.Discrete(3))
    with pytest.raises(InputError, match=r"Discrete\(3\), and uhm needs a continuous Box"):
        Dataset(choices)


@pytest.mark.parametrize("name", ["data.npz", "data.hdf5"])
def test_a_git_lfs_pointer_is_named(name):
    Path(name).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n")
    with pytest.raises(InputError, match="git lfs pull"):
        from_file(name)


def test_actions_stay_in_the_datas_range_in_ogbenchs_layout_too():
    arrays = flat(without=["next_obs"]) | {"masks": np.ones(480)}
    units = Dataset(arrays | {"actions": np.random.default_rng(0).random(480)}).units
    assert 0 <= units.action_centre - units.action_scale < 0.02


class Point(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-8, 8, (2,))
    action_space = gymnasium.spaces.Box(-2, 2, (2,))

    def __init__(self, start=lambda: (np.zeros(2), {})):
        self.start = start

    def reset(self, seed=None, options=None):
        return self.start()


FITTING = flat() | {"actions": 2 * flat()["actions"]}
STATES = ["observations", "next_obs"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"actions": FITTING["actions"] + 3}, "the data's actions span"),
        ({"actions": 57 * flat()["actions"]}, "the data's actions span"),
        ({key: 10 * FITTING[key] for key in STATES}, "observations lie outside the space"),
        (
            {key: {"y": FITTING[key][:, 1], "x": FITTING[key][:, 0]} for key in STATES},
            "joined in the order x, y",
        ),
    ],
)
def test_data_and_environment_must_agree(change, cause):
    settings = TINY | {"total_steps": 1, "eval_episodes": 0, "time_limit": 40}
    assert uhm.train(Args(**settings), FITTING, env=Point).step == 1
    with pytest.raises(InputError, match=f"{cause}.*--as-stated"):
        uhm.train(Args(**settings), FITTING | change, env=Point)
    assert uhm.train(Args(**settings, as_stated=True), FITTING | change, env=Point).step == 1


def test_actions_in_the_unit_box_are_refused_only_if_the_environment_could_not_take_them():
    class Weak(Point):
        action_space = gymnasium.spaces.Box(-0.4, 0.4, (2,))

    args = Args(**TINY, total_steps=1, eval_episodes=0, time_limit=40)
    with pytest.warns(UserWarning, match="if the logger scaled them"):
        uhm.train(args, flat(), env=Point)
    with pytest.raises(InputError, match="the data's actions span"):
        uhm.train(args, flat(), env=Weak)


@slow
def test_generated_honest_logs_are_read_whole_and_planted_defects_are_caught():
    wronged, caught = honest_logs.survey(range(300))
    assert wronged == []
    least = {"a sentinel": 0.95, "unfilled rows": 1, "unmarked resets": 0.6, "a shift": 0.35}
    assert all(np.mean(caught[defect]) >= share for defect, share in least.items()), caught


@pytest.mark.parametrize("burst", [1, 3, 25])
def test_episodes_that_interleave_in_bursts_lose_no_move(burst):
    rows = np.arange(480)
    order = np.lexsort([rows, rows % 40 // burst])
    arrays = flat(without=["next_obs"]) | {"episode": rows // 40}
    assert real_moves({key: column[order] for key, column in arrays.items()}) == 468


def test_joined_files_that_each_count_their_episodes_from_0_gain_no_move():
    assert real_moves(BARE | {"episode": np.arange(480) // 40 % 4}) == 468


def test_keys_that_mean_the_opposite_of_ours_are_refused():
    is_real = np.isin(np.arange(480), [79, 199])
    scope_rl = {key: BARE[key] for key in ("observations", "actions", "rewards")}
    with pytest.raises(InputError, match="'terminal' ends episodes that 'done' does not"):
        Dataset(scope_rl | {"done": is_real, "terminal": flat()["timeouts"]})
    ours = Dataset(scope_rl | {"terminal": is_real, "done": flat()["timeouts"]})
    assert ours.summary["terminal_rows"] == 2


def test_terminals_at_a_fixed_horizon_are_believed_if_the_data_tells_them_from_timeouts():
    ending = BARE | {"terminals": flat()["timeouts"]}
    with_clock = np.c_[BARE["observations"], np.arange(480) % 40]
    for more in {"timeouts": np.zeros(480)}, {"observations": with_clock}:
        assert Dataset(ending | more).summary["terminal_rows"] == 12


@pytest.mark.parametrize(
    ("factory", "cause"),
    [
        (lambda: Point(lambda: (torch.zeros(1, 2), {})), "tensors or batches"),
        (lambda: Point(lambda: (np.zeros((1, 2)), {})), "tensors or batches"),
        (lambda: gymnasium.vector.SyncVectorEnv([Point]), "a vector environment"),
        (lambda: type("Old", (Point,), {"reset": lambda _: np.zeros(2)})(), "old Gym's interface"),
        (object, "not a gymnasium.Env"),
    ],
)
def test_other_kinds_of_environment_are_named(factory, cause):
    with pytest.raises(InputError, match=cause):
        uhm.train(Args(**TINY, total_steps=1, time_limit=40), FITTING, env=factory)


def test_a_large_sets_first_shards_are_read():
    def shard(seed):
        places = np.random.default_rng(seed).random((20, 2))
        arrays = {"observations": places, "qpos": places, "actions": places}
        return arrays | {"terminals": np.arange(20) % 10 == 9}

    name = "pointmaze-medium-navigate"
    (folder := Path(f"{name}-100m-v0")).mkdir()
    for suffix, seed in [("000", 0), ("000-val", 9), ("001", 1)]:
        np.savez(folder / f"{name}-v0-{suffix}.npz", **shard(seed))
    np.savez(f"{name}-v0.npz", **{key: np.r_[x, shard(1)[key]] for key, x in shard(0).items()})

    def train(env_id, episodes):
        words = f"--env-id {env_id} --dataset-dir . --total-steps 1 --eval-episodes 0"
        agent = uhm.train(requests.parse([*words.split(), "--dataset-episodes", str(episodes)]))
        return uhm.read_checkpoint(agent.args.run_dir)["identity"]["data fingerprint"]

    with pytest.raises(InputError, match="episodes too few"):
        train(folder.name, 5)
    (folder / f"{name}-v0-002.npz").write_text("never read")
    assert train(folder.name, 3) == train(name, 3)
