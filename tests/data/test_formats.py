"""Data as people really have it gives the same dataset as clean arrays, or is named as faulty."""

import json
import os
import pickle
import warnings
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch

import uhm
from helpers import (
    TINY,
    Trap,
    command,
    episodes,
    fitted,
    from_file,
    make_agent,
    renamed,
    same_weights,
    save,
    slow,
    transitions,
)
from uhm import Args, Dataset, InputError
from uhm_extras.data import formats

pytestmark = pytest.mark.filterwarnings("error::UserWarning:data")  # None comes unasked.
LENGTHS = (5, 1, 7, 4, 6, 3) * 4


def fingerprint(data):
    return (from_file(data) if isinstance(data, str) else Dataset(data)).summary["fingerprint"]


def split(arrays, lengths=LENGTHS):
    pieces = {key: np.split(value, np.cumsum(lengths)[:-1]) for key, value in arrays.items()}
    return [{key: pieces[key][index] for key in arrays} for index in range(len(lengths))]


def with_last_observation(episode):
    episode = dict(episode)
    last = episode.pop("next_observations")[-1:]
    return episode | {"observations": np.concatenate([episode["observations"], last])}


def walk(count=60):
    """One-number states that rise by 1."""
    rows = np.arange(count, dtype=np.float64)
    arrays = {"observations": rows, "actions": np.sin(rows), "rewards": -np.ones(count)}
    return arrays | {"terminals": np.zeros(count)}


def links(data):
    return [(row[0], row[2], row[3]) for row in transitions(Dataset(data))]


def as_dict(observations):
    image = np.zeros((len(observations), 20, 20, 3), np.uint8)
    return {"switch": observations[:, 2], "camera": image, "arm": {"xy": observations[:, :2]}}


# ===== Formats ====================================================================================


@pytest.mark.parametrize(
    "names",
    [
        "obs action reward next_obs terminated truncated",
        "States Actions Rewards Next_States Terminal TimeLimit.truncated",
        "OBS ACT REW OBS_NEXT done time_outs",
    ],
)
def test_the_usual_names_in_any_case(names):
    arrays = dict(zip(names.split(), episodes().values(), strict=True))
    assert fingerprint(arrays) == fingerprint(episodes())


def test_two_keys_for_one_role_must_agree():
    arrays = episodes()
    assert fingerprint(arrays | {"obs": arrays["observations"]}) == fingerprint(arrays)
    assert fingerprint(arrays | {"states": np.zeros((104, 9))}) == fingerprint(arrays)
    for key, first in [("reward", "rewards"), ("states", "observations")]:
        with pytest.raises(InputError, match=f"'{first}' and '{key}' both hold"):
            Dataset(arrays | {key: arrays[first] + 1})


def test_lists_of_episodes_with_t_or_t_plus_1_observations():
    listed, clean = split(episodes()), fingerprint(episodes())
    assert fingerprint(listed) == fingerprint(list(map(with_last_observation, listed))) == clean
    plain_lists = [{key: value.tolist() for key, value in one.items()} for one in listed]
    one_flag = [one | {"terminals": one["terminals"][-1], "timeouts": 0} for one in listed]
    assert fingerprint(plain_lists) == fingerprint(one_flag) == clean
    listed[3]["rewards"] = listed[3]["rewards"][:-1]
    with pytest.raises(InputError, match="episode 3: it has 4 actions, and 'rewards' has shape"):
        Dataset(listed)


@pytest.mark.parametrize("suffix", [".npz", ".hdf5"])
@pytest.mark.parametrize("convert", [dict, with_last_observation])
def test_arrays_of_episodes_by_steps(convert, suffix):
    flat = episodes([6] * 5)
    listed = list(map(convert, split(flat, [6] * 5)))
    save(f"data{suffix}", {key: np.stack([one[key] for one in listed]) for key in listed[0]})
    assert fingerprint(f"data{suffix}") == fingerprint(flat)


def test_robomimics_layout():
    h5py = pytest.importorskip("h5py")
    with h5py.File("demos.hdf5", "w") as file:
        file["mask/train"], file["mask/valid"] = [b"demo_0"], [b"demo_1"]
        for index, one in enumerate(split(episodes())):  # In text order, demo_10 is before demo_2.
            demo = file.create_group(f"data/demo_{index}")
            demo.update(actions=one["actions"], rewards=one["rewards"], dones=one["terminals"])
            demo["states"] = np.zeros((len(one["actions"]), 3))
            for name, key in [("obs", "observations"), ("next_obs", "next_observations")]:
                parts = as_dict(one[key])
                demo[f"{name}/arm_xy"] = parts.pop("arm")["xy"]
                demo[name].update(parts)
    assert fingerprint("demos.hdf5") == fingerprint(episodes())
    read, unread, found = formats.read_file(Path("demos.hdf5")).report
    assert "observations = obs (arm_xy, switch)" in read and "dones = dones" in read
    assert "obs/camera (an image" in unread and "states" in unread
    assert found == "found   24 episodes, 104 transitions, 12 terminals, 12 timeouts"


@slow
def test_minari_by_id_folder_and_object(monkeypatch):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", os.path.abspath("store"))
    env, rows = minari.DataCollector(uhm.make_env("Pendulum-v1", max_episode_steps=5)), []
    env.action_space.seed(0)
    for seed in range(3):
        following, _ = env.reset(seed=seed)
        for _ in range(5):
            observation, action = following, env.action_space.sample()
            following, reward, *flags, _ = env.step(action)
            rows.append((observation, action, reward, following, *flags))
    with warnings.catch_warnings(action="ignore"):  # of the missing author and description
        made = env.create_dataset("pendulum/mine-v0")
    flat = dict(zip(episodes(), map(np.array, zip(*rows, strict=True)), strict=True))

    def train(data=None, **settings):
        return uhm.train(Args(**TINY, total_steps=3, **settings), data)

    expected = train(flat, run_dir="flat")
    assert same_weights(train(made, run_dir="object"), expected)
    assert same_weights(train(dataset="pendulum/mine-v0", run_dir="id"), expected)
    assert same_weights(train(dataset="store/pendulum/mine-v0", run_dir="folder"), expected)
    with pytest.raises(InputError, match="minari download pendulum/other-v0"):
        train(dataset="pendulum/other-v0")

    path = Path("store/pendulum/mine-v0/data/metadata.json")
    metadata = json.loads(path.read_text())
    del metadata["action_space"]
    path.write_text(json.dumps(metadata))
    with pytest.raises(InputError, match="would run the code that it names"):
        train(dataset="pendulum/mine-v0")


class DictEnv(gymnasium.Env):
    action_space = gymnasium.spaces.Box(0, 4, (2,))
    observation_space = gymnasium.spaces.Dict()

    def reset(self, seed=None, options=None):
        self.observation = {"switch": 1, "arm": {"xy": np.array([5.0, 60.0])}, "unused": "text"}
        return self.observation, {}

    def step(self, action):
        return self.observation, action[0], True, False, {}


def test_dict_observations_are_joined_in_an_order_that_the_agent_keeps():
    arrays = episodes()
    keyed = arrays | {key: as_dict(arrays[key]) for key in ("observations", "next_observations")}
    args = Args(**TINY, total_steps=3, time_limit=1, eval_episodes=1)
    plain = uhm.train(args, arrays)
    uhm.train(Args(**vars(args) | {"run_dir": "keyed"}), keyed, env=DictEnv)
    agent = pickle.loads(pickle.dumps(uhm.load("keyed")))
    assert same_weights(agent, plain)
    assert np.array_equal(agent.act(keyed["observations"]), plain.act(arrays["observations"]))
    one = DictEnv().reset()[0]
    assert np.array_equal(agent.act(one), plain.act([5, 60, 1]))
    assert agent.value(one, [1, 1]) == plain.value([5, 60, 1], [1, 1])
    assert uhm.evaluate(agent, DictEnv(), 1)["return"] == plain.act([5, 60, 1])[0]
    with pytest.raises(InputError, match="no 'switch'"):
        agent.act({"arm": one["arm"]})

    del arrays["observations"]
    parts = {"obs/b": episodes()["observations"][:, 2], "obs/a": episodes()["observations"][:, :2]}
    np.savez("keys.npz", **arrays, **parts)
    assert fingerprint("keys.npz") == fingerprint(episodes())


# ===== Silent misreads ============================================================================


def test_shuffled_rows_keep_their_next_states_or_are_refused():
    arrays = walk(100) | {"observations": np.random.default_rng(0).permutation(100)}
    pairs = links(arrays | {"next_obs": arrays["observations"] + 1})
    assert sorted(pairs) == [(s, s + 1, False) for s in range(100)]
    with pytest.raises(InputError, match="look unrelated"):
        Dataset(arrays | {"successor": arrays["observations"] + 1})


def test_episodes_marked_in_other_ways_are_cut_and_bootstrap():
    rows = np.arange(60)
    last, expected = rows % 10 == 9, [(s, s + 1, False) for s in rows if s % 10 != 9]
    marks = [{"truncated": last}, {"episode": rows // 10}, {"is_first": rows % 10 == 0}]
    marks.append({"Episode_ID": np.char.add("run", (rows // 10).astype(str))})
    assert all(links(walk() | mark) == expected for mark in marks)
    done = renamed(walk() | {"terminals": last}, terminals="dones")
    assert links(done | {"truncated": last}) == expected
    assert links(formats.flat_arrays(done, time_limit=10)) == expected
    for doubtful in [done, done | {"episode": rows // 10}, walk() | {"terminals": last}]:
        with pytest.raises(InputError, match="after 10 steps, as a time limit would"):
            Dataset(doubtful)
        stated = formats.flat_arrays(doubtful, as_stated=True)
        assert sum(terminal for *_, terminal in links(stated)) == 6


@pytest.mark.parametrize("ends", ["dones", "terminals"])
def test_masks_about_the_next_state_make_no_goal_of_the_state_before_a_loss(ends):
    arrays = {"observations": [0, 1, 0, 1], "next_observations": [1, 2, 1, 3]}
    arrays |= {"actions": [0, -1, 0, 1], "rewards": [0, 0, 0, 1]}
    arrays |= {"masks": [1, 0, 1, 0], ends: [0, 1, 0, 1]}
    assert links(arrays) == [(0, 1, False), (1, 2, True), (0, 1, False), (1, 3, True)]


def test_masks_that_could_mean_either_are_refused():
    arrays = {"observations": [0, 1, 2, 3], "actions": [0, -1, 0, 1], "rewards": [0, 0, 0, 1]}
    with pytest.raises(InputError, match="'masks' is 0 in row 1, where no episode ends"):
        Dataset(arrays | {"masks": [1, 0, 1, 1], "dones": [0, 0, 0, 1]})


@pytest.mark.parametrize(
    ("key", "value"), [("actions", 9999), *((key, 1e30) for key in walk())], ids=str
)
def test_a_stray_value_is_named_by_key_and_row(key, value):
    arrays = walk(3000)
    arrays[key][1234] = value
    with pytest.raises(InputError, match=f"'{key}' has .* in row 1234"):
        Dataset(arrays)


def test_a_stray_observation_is_refused_and_a_rare_reward_is_not():
    arrays = walk(3000) | {"observations": np.sin(np.arange(3000) / 50)}
    arrays["rewards"][7] = 1e5
    Dataset(arrays)
    arrays["observations"][9] = -9999
    with pytest.raises(InputError, match="'observations' has -9999 in row 9"):
        Dataset(arrays)


def test_motion_that_float32_would_lose_is_kept():
    assert type(Dataset(walk() | {"observations": 54 + 0.01 * np.arange(60)}).units) is uhm.Units
    answers, states = [], np.arange(60)[:, None] / 64
    for offset in (0, 2**30):
        dataset = Dataset(walk() | {"observations": states + offset})
        fitted(dataset, make_agent(dataset, total_steps=5)).save("agent.pt")
        agent = uhm.load("agent.pt")
        torch.manual_seed(0)
        futures, _ = agent.predict(states + offset, 0 * states, 2)
        answers.append([agent.act(states + offset), futures - offset])
    np.testing.assert_allclose(*answers, atol=1e-4)


def padded(arrays, rows):
    """With zeros. Observations that number one more than the actions still do."""
    missing = rows - len(arrays["actions"])
    return {
        key: np.concatenate([x, np.zeros((missing, *x.shape[1:]))]) for key, x in arrays.items()
    }


@pytest.mark.parametrize("convert", [dict, with_last_observation])
@pytest.mark.parametrize("key", ["mask", "valid", "unknown"])
def test_padded_episodes_keep_their_terminals_whatever_marks_the_filled_rows(key, convert):
    listed = [convert(one) | {key: np.ones(len(one["actions"]))} for one in split(episodes())]
    listed = [padded(one, 8) for one in listed]
    with pytest.warns(UserWarning, match="left out 88 unfilled rows"):
        stacked = {key: np.stack([one[key] for one in listed]) for key in listed[0]}
        assert fingerprint(stacked) == fingerprint(episodes())
    assert fingerprint(episodes() | {key: np.ones(104)}) == fingerprint(episodes())


def test_real_first_steps_are_not_taken_for_resets():
    """A converging controller's first move is its largest, and its sparse reward starts at 0."""
    steps = np.arange(600) % 30
    arrays = walk(600) | {
        "observations": 0.85**steps,
        "rewards": steps > 25,
        "timeouts": steps == 29,
    }
    assert len(Dataset(arrays).rows) == 580


def test_interleaved_episodes_are_sorted_by_their_numbers():
    flat = episodes([6] * 4)
    order = np.arange(24).reshape(4, 6).T.ravel()
    mixed = {key: value[order] for key, value in flat.items()} | {"episode_id": 9 - order // 6}
    assert fingerprint(mixed) == fingerprint(flat)


def test_keys_that_hold_no_rows_and_the_simulators_states_do_no_harm():
    flat = episodes([6] * 4)
    listed, clean = split(flat, [6] * 4), fingerprint(flat)
    named = [one | {"episode_id": f"run{index}", "masks": None} for index, one in enumerate(listed)]
    assert fingerprint([*named, {key: [] for key in flat}]) == clean
    keyed = [
        one | {key: {"all": one[key], "level": 3} for key in flat if "obs" in key} for one in listed
    ]
    assert fingerprint(keyed) == clean
    stacked = {key: np.stack([one[key] for one in listed]) for key in flat}
    assert fingerprint(stacked | {"terminals": stacked["terminals"][:, -1]}) == clean
    physics = {"next_states": np.zeros((60, 9)), "states": np.zeros((60, 9))}
    assert fingerprint(walk() | physics) == fingerprint(walk())


def test_a_terminal_flag_about_s_is_refused():
    arrays = renamed(walk() | {"is_first": np.arange(60) == 0}, terminals="is_terminal")
    arrays["is_terminal"][-1] = 1
    with pytest.raises(InputError, match="'is_terminal' describes s"):
        Dataset(arrays)


def test_a_buffers_unfilled_rows_and_padding_are_left_out():
    for data in padded(episodes(), 1004), [padded(one, 8) for one in split(episodes())]:
        with pytest.warns(UserWarning, match="left out (900|88) unfilled rows"):
            assert fingerprint(data) == fingerprint(episodes())


@pytest.mark.parametrize("count", [1, 3])
def test_a_vector_environments_reset_steps_are_left_out(count):
    env, rows = gymnasium.make_vec("Pendulum-v1", count, "sync", max_episode_steps=20), []
    env.action_space.seed(0)
    following, _ = env.reset(seed=0)
    for _ in range(210):
        observations, actions = following, env.action_space.sample()
        following, rewards, *flags, _ = env.step(actions)
        rows.append((observations, actions, rewards, following, *flags))
    arrays = dict(zip(episodes(), map(np.concatenate, zip(*rows, strict=True)), strict=True))
    with pytest.warns(UserWarning, match=f"left out {10 * count} rows"):
        dataset = Dataset(arrays)
    assert len(dataset.rows) == 200 * count and dataset.rewards[dataset.rows].max() < 0


@pytest.mark.parametrize(("low", "high"), [(-0.01, 0.01), (0.1, 0.6), (0.3, 0.3)])
def test_the_policy_stays_inside_a_narrow_range_of_actions(low, high):
    actions = np.random.default_rng(0).uniform(low, high, 60)
    dataset = Dataset(walk() | {"actions": actions, "rewards": actions})
    agent = fitted(dataset, make_agent(dataset, total_steps=60, alpha=0, learning_rate=0.03))
    chosen = agent.act(np.arange(60)[:, None])
    assert low - 1e-6 <= chosen.min() and chosen.max() <= high + 1e-6


def test_dataset_episodes_applies_to_own_data():
    np.savez("data.npz", **episodes())
    first_two = {key: value[:6] for key, value in episodes().items()}
    expected = uhm.train(Args(**TINY, total_steps=2, run_dir="two"), first_two)
    args = Args(**TINY, total_steps=2, dataset="data.npz", dataset_episodes=2)
    assert same_weights(uhm.train(args), expected)


def test_rows_without_timeouts_are_cut_at_the_environments_time_limit(capsys):
    arrays = walk(520) | {"observations": np.tile(np.arange(520)[:, None], 3)}
    arrays["terminals"][49] = 1
    args = Args(**TINY, total_steps=1, env_id="Pendulum-v1", eval_episodes=0, as_stated=True)
    uhm.train(args, arrays)
    assert "4 episodes, 517 transitions, 1 terminals, 3 timeouts" in capsys.readouterr().out
    linked = {s for s, _, _ in links(formats.flat_arrays(arrays, time_limit=200))}
    assert set(range(520)) - linked == {249, 449, 519}


# ===== Wrong refusals and crashes =================================================================


def test_sound_files_of_other_kinds_are_unsupported_not_damaged_and_never_unpickled():
    Path("data.csv").write_text("a,b\n1,2\n")
    Path("data.pkl").write_bytes(pickle.dumps(Trap()))
    np.save("data.npy", np.array([Trap()]))
    torch.save(Trap(), "data.pt")
    for name in os.listdir():
        with pytest.raises(InputError, match="not supported. Give an .npz") as refusal:
            from_file(name)
        assert "damaged" not in str(refusal.value) and "delete" not in str(refusal.value)
    assert not Path("unpickled").exists()


@slow
def test_hdf5_with_a_user_block_an_external_link_and_a_virtual_dataset():
    h5py, arrays = pytest.importorskip("h5py"), episodes()
    os.mkdir("folder")
    save("folder/parts.h5", arrays)
    with h5py.File("folder/data", "w", userblock_size=512) as file:
        file.update({key: arrays[key] for key in arrays if key not in ("actions", "rewards")})
        file["actions"] = h5py.ExternalLink("parts.h5", "actions")
        layout = h5py.VirtualLayout((104,), np.float32)
        layout[:] = h5py.VirtualSource("parts.h5", "rewards", (104,))
        file.create_virtual_dataset("rewards", layout)
    done = command("--dataset", "folder/data", "--total-steps", 1, "--run-dir", "run")
    assert done.returncode == 0, done.stderr  # In a process of its own, which a crash would end.
    assert fingerprint("folder/data") == fingerprint(arrays)

    os.remove("folder/parts.h5")  # HDF5 then fills a virtual dataset with zeros, without a word.
    with h5py.File("folder/data", "r+") as file:
        del file["actions"]
        file["actions"] = arrays["actions"]
    with pytest.raises(InputError, match="'rewards' is made of parts.h5, which is missing"):
        from_file("folder/data")


@pytest.mark.parametrize("is_tuple", [False, True])
def test_d3rlpy_2s_dump_is_read(is_tuple):
    arrays, ends = episodes(lengths=[4] * 12), np.arange(48) % 4 == 3
    del arrays["next_observations"]
    with pytest.importorskip("h5py").File("buffer.h5", "w") as file:
        file["columns"], file["num_episodes"] = ["observations", "actions", "rewards"], 12
        for number in range(12):
            rows = slice(4 * number, 4 * number + 4)
            states = arrays["observations"][rows]
            parts = {"_0": states[:, :2], "_1": states[:, 2:]} if is_tuple else {"": states}
            file.update({f"observations_{number}{end}": x for end, x in parts.items()})
            file[f"actions_{number}"] = arrays["actions"][rows]
            file[f"rewards_{number}"] = arrays["rewards"][rows, None]
            file[f"terminated_{number}"] = bool(arrays["terminals"][rows][-1])
    expected = Dataset(arrays | {"timeouts": ends}).summary["fingerprint"]
    assert from_file("buffer.h5").summary["fingerprint"] == expected


def test_thousands_of_keys_make_a_short_message():
    with pytest.raises(InputError, match="has no 'observations'") as refusal:
        Dataset({f"column_{index}": [0] for index in range(5000)})
    assert len(str(refusal.value)) < 400


def test_an_unknown_compression_filter_is_not_called_damage():
    save("log.h5", {key: x for key, x in episodes().items() if key != "rewards"})
    with pytest.importorskip("h5py").File("log.h5", "a") as file:
        options = {"chunks": (104,), "compression": 32099, "allow_unknown_filter": True}
        file.create_dataset("rewards", (104,), "f4", **options).id.write_direct_chunk((0,), b"?")
    with pytest.raises(InputError, match="has a compression filter: pip install hdf5plugin"):
        from_file("log.h5")


def test_a_log_whose_timeout_rows_were_left_out_is_read():
    lengths, falls = [9] * 20 + [10, 10, 4, 7], [False] * 20 + [True] * 4
    rng, rows = np.random.default_rng(0), []
    for length, fell in zip(lengths, falls, strict=True):
        pushes = rng.uniform(-1, 1, length)
        path = rng.normal() + np.r_[0, 0.1 * pushes.cumsum()]
        rows += zip(
            path,
            pushes,
            -np.ones(length),
            path[1:],
            fell & (np.arange(length) == length - 1),
            strict=False,
        )
    keys = "observations", "actions", "rewards", "next_observations", "terminals"
    arrays = dict(zip(keys, map(np.array, zip(*rows, strict=True)), strict=True))
    assert formats.flat_arrays(arrays, time_limit=10)["terminals"].sum() == 4
