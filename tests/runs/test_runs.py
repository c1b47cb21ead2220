import errno
import json
import os
import re
import signal
import statistics
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import gymnasium
import numpy as np
import pytest
import torch

import uhm
from helpers import (
    ALGOS,
    ROOT,
    TINY,
    Trap,
    changed,
    command,
    episodes,
    failing_save,
    flags_for,
    make_agent,
    pendulum_sized,
    posix,
    read_log,
    same_weights,
    slow,
)
from stand_ins import run_for
from uhm import Agent, Args, Dataset, InputError

RUN = TINY | {"total_steps": 40, "log_every": 10, "checkpoint_every": 15}


@pytest.mark.parametrize("algo", ALGOS)
def test_a_full_disk_loses_nothing_and_the_run_continues_bit_for_bit(algo):
    args = Args(**RUN, algo=algo, decay_fraction=0.9)
    whole = uhm.train(changed(args, run_dir="whole"), episodes())
    with (
        failing_save(30, OSError(errno.ENOSPC, "No space left")),
        pytest.raises(OSError, match="No space"),
    ):
        uhm.train(changed(args, run_dir="parts"), episodes())
    assert uhm.load("parts").step == 15 and len(read_log("parts")) == 3
    assert same_weights(uhm.train(changed(args, run_dir="parts"), episodes()), whole)
    assert read_log("parts") == read_log("whole") and same_weights(
        uhm.load("parts/checkpoint.pt"), whole
    )


def test_finished_and_changed_runs():
    args = Args(**RUN, run_dir="run")
    uhm.train(args, episodes())

    def contents():
        saved = uhm.read_checkpoint("run")
        files = {path: path.read_bytes() for path in Path("run").glob("*.json*")}
        return files, uhm.as_json(saved)

    before = contents()
    with mock.patch.object(Agent, "update", side_effect=AssertionError):
        assert uhm.train(changed(args, log_every=7), episodes()).step == 40
        with pytest.raises(InputError, match=r"beta was 0\.0, not 0\.5"):
            uhm.train(changed(args, beta=0.5), episodes())
        with pytest.raises(InputError, match="data fingerprint was"):
            uhm.train(args, episodes() | {"rewards": 2 * episodes()["rewards"]})
    assert before == contents()


@pytest.mark.parametrize("name", ["config.json", "metrics.jsonl", "result.json"])
def test_a_folder_that_is_no_runs_is_refused_and_left_alone(name):
    os.mkdir("mine")
    Path("mine", name).write_text("mine")
    with pytest.raises(InputError, match="mine/checkpoint.pt is missing"):
        uhm.train(Args(**RUN, run_dir="mine"), episodes())
    assert [path.read_text() for path in Path("mine").glob("[!.]*")] == ["mine"]


def test_code_of_ones_own_trains_afresh_and_never_gets_a_finished_runs_answer():
    args = Args(**TINY, total_steps=1, eval_episodes=1, time_limit=2)
    for options in [{"env": Drift}, {"actor": uhm.Actor}, {"measure": uhm.Measure}]:
        first, second = (uhm.train(args, episodes(), **options).args for _ in range(2))
        assert first.run_dir != second.run_dir
        with pytest.raises(InputError, match="your own code, which may have changed"):
            uhm.train(first, episodes(), **options)


def test_different_settings_or_data_never_share_a_default_folder():
    args, other = Args(**TINY, total_steps=1), episodes(lengths=[9, 9])
    runs = [
        (args, episodes()),
        (args, episodes()),
        (changed(args, alpha=1), episodes()),
        (args, other),
    ]
    folders = [uhm.train(*run).args.run_dir for run in runs]
    assert folders[0] == folders[1] and len(set(folders)) == len(os.listdir("runs")) == 3


def test_log_rows_hold_the_mean_metrics_since_the_last_row():
    uhm.train(Args(**RUN, run_dir="run"), episodes())
    metrics = run_for(Dataset(episodes()), 40)[1][10:20]
    expected = {key: np.mean([row[key] for row in metrics]) for key in metrics[0]}
    row = read_log("run")[1]
    assert row.pop("step") == 20 and row.pop("model_error") > 0  # These two are no means.
    assert row == pytest.approx(expected, rel=1e-5)


def test_a_stop_changes_neither_the_logged_speed_nor_the_training_time(monkeypatch):
    clock, update = [0.0], Agent.update

    def half_a_second(*inputs):
        clock[0] += 0.5
        return update(*inputs)

    monkeypatch.setattr(uhm.time, "monotonic", lambda: clock[0])
    monkeypatch.setattr(Agent, "update", half_a_second)
    with failing_save(30, OSError()), pytest.raises(OSError):
        uhm.train(Args(**RUN, run_dir="run"), episodes())
    uhm.train(Args(**RUN, run_dir="run"), episodes())
    rows = map(json.loads, Path("run/metrics.jsonl").read_text().splitlines())
    assert [row["updates_per_second"] for row in rows] == [2] * 4
    assert json.loads(Path("run/result.json").read_text())["training_seconds"] == 20


def test_evaluation_never_disturbs_training_and_the_score_is_the_last_three():
    args = Args(**RUN, env_id="Pendulum-v1", eval_every=9)
    evaluated = uhm.train(changed(args, eval_episodes=1, run_dir="with"), pendulum_sized())
    assert same_weights(
        evaluated, uhm.train(changed(args, eval_episodes=0, run_dir="without"), pendulum_sized())
    )
    returns = {row["step"]: row["return"] for row in read_log("with") if "return" in row}
    assert list(returns) == [9, 18, 27, 36, 40] and not any(
        "return" in row for row in read_log("without")
    )
    assert json.loads(Path("with/result.json").read_text())["return"] == statistics.fmean(
        list(returns.values())[2:]
    )
    assert uhm.evaluate(uhm.load("with"), uhm.make_env("Pendulum-v1"), 1)["return"] == returns[40]


@pytest.mark.parametrize(
    ("env_id", "message"),
    [
        ("Pendulum-v1", "actions have size 2, but those of Pendulum-v1 have size 1"),
        ("Pendulm-v1", "cannot make"),
    ]
    + [
        ("MountainCarContinuous-v0", "observations have size 3"),
        ("Taxi-v4", "must be continuous vectors"),
    ],
)
def test_an_environment_that_does_not_fit_is_refused(env_id, message):
    with pytest.raises(InputError, match=message):
        uhm.train(Args(**RUN, env_id=env_id), episodes())


def test_a_non_finite_loss_stops_the_run_and_keeps_the_last_good_checkpoint(monkeypatch):
    q = Agent.frozen_q
    monkeypatch.setattr(Agent, "frozen_q", lambda self, *pair: q(self, *pair) / (self.step < 22))
    with pytest.raises(FloatingPointError, match="non-finite"):
        uhm.train(Args(**RUN, run_dir="run"), episodes())
    agent = uhm.load("run")
    assert agent.step == 15 and all(weight.isfinite().all() for weight in agent.parameters())
    with pytest.raises(FloatingPointError):  # Nor does a row wait for the next save.
        uhm.train(Args(**RUN | {"checkpoint_every": 100}, run_dir="rarely"), episodes())
    assert [row["step"] for row in read_log("rarely")] == [10, 20]


def test_bad_checkpoints_are_refused_and_run_no_code():
    torch.save({"format_version": 1, "args": Trap()}, "trap.pt")
    torch.save({"format_version": 99}, "future.pt")
    Path("cut.pt").write_bytes(Path("future.pt").read_bytes()[:100])
    agent = make_agent(Dataset(episodes()))
    agent.save("agent.pt")
    weight = agent.actor.head.weight.detach().numpy().tobytes()
    Path("zeroed.pt").write_bytes(Path("agent.pt").read_bytes().replace(weight, bytes(len(weight))))
    for path, message in [
        ("trap.pt", "holds more than tensors"),
        ("cut.pt", "damaged"),
        ("future.pt", "from a newer uhm"),
        ("no", "no is missing"),
        ("zeroed.pt", "damaged"),
    ]:
        with pytest.raises(InputError, match=message):
            uhm.load(path)
    assert not Path("unpickled").exists()


KILLED_WHILE_SAVING = """
import os, signal, uhm
save = uhm.Agent.save
def dying(agent, *args, **kwargs):
    if agent.step == 30:
        os.fsync = lambda file: os.kill(os.getpid(), signal.SIGKILL)
    save(agent, *args, **kwargs)
uhm.Agent.save = dying
uhm.main()
"""


@slow
@posix
def test_the_command_continues_after_sigkill_in_a_save_and_after_ctrl_c():
    np.savez("data.npz", **episodes())
    settings = RUN | {"total_steps": 400, "dataset": "data.npz"}
    flags = flags_for(**settings, run_dir="parts")
    killed = command(
        KILLED_WHILE_SAVING, *flags, script="-c", env=os.environ | {"PYTHONPATH": str(ROOT)}
    )
    assert killed.returncode == -signal.SIGKILL and list(Path("parts").glob("*.partial"))
    assert uhm.load("parts").step == 15

    with subprocess.Popen(
        [sys.executable, ROOT / "uhm.py", *flags], stderr=subprocess.PIPE, text=True
    ) as process:
        while process.poll() is None and Path("parts/metrics.jsonl").read_text().count("\n") < 5:
            time.sleep(0.01)
        process.send_signal(signal.SIGINT)
        message = process.stderr.read()
    assert process.returncode == 130 and "same command" in message and "Traceback" not in message
    assert 45 <= uhm.load("parts").step < 400

    whole = uhm.train(Args(**settings, run_dir="whole"))
    assert same_weights(uhm.train(Args(**settings, run_dir="parts")), whole)
    assert read_log("parts") == read_log("whole") and not list(Path("parts").glob("*.partial"))


@slow
def test_the_command_reports_bad_input_in_one_line():
    run = command("--env-id", "puzle-3x3-play")
    assert run.returncode == 1 and re.fullmatch(
        r"error: .*nearest are puzzle-3x3-play.*\n", run.stderr
    )


@slow
def test_importing_needs_only_torch_and_numpy():
    blocked = dict.fromkeys(["ogbench", "gymnasium", "mujoco", "tyro", "h5py", "wandb", "scipy"])
    run = command(f"import sys; sys.modules.update({blocked}); import uhm", script="-c", cwd=ROOT)
    assert (run.returncode, run.stdout, run.stderr) == (0, "", "")


@slow
def test_tracking_continues_the_same_wandb_run(monkeypatch):
    wandb = pytest.importorskip("wandb")
    for name, value in {
        "MODE": "offline",
        "ERROR_REPORTING": "false",
        "CACHE_DIR": ".",
        "CONFIG_DIR": ".",
    }.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    args, log, logged = Args(**RUN, run_dir="run", track=True), wandb.Run.log, []
    monkeypatch.setattr(
        wandb.Run, "log", lambda run, row: logged.append((run.id, row["step"])) or log(run, row)
    )
    finish, exit_codes = wandb.Run.finish, []
    monkeypatch.setattr(
        wandb.Run,
        "finish",
        lambda run, exit_code: exit_codes.append(exit_code) or finish(run, exit_code),
    )
    with failing_save(30, KeyboardInterrupt()), pytest.raises(KeyboardInterrupt):
        uhm.train(args, episodes())
    uhm.train(args, episodes())
    wandb.teardown()
    # The rows after the last checkpoint come again.
    assert [step for _, step in logged] == [10, 20, 30, 20, 30, 40] and exit_codes == [0, 0]
    assert {path.name for path in Path("run/wandb").glob("offline-*/*.wandb")} == {
        f"run-{logged[0][0]}.wandb"
    }


def test_a_lone_copy_continues_after_ctrl_c_and_names_what_needs_the_extras(monkeypatch):
    monkeypatch.setitem(sys.modules, "uhm_extras", None)
    walk = np.random.default_rng(0).uniform(-1, 1, (60, 28))
    places = {"observations": walk.cumsum(0), "qpos": walk, "actions": walk[:, :5]}
    np.savez("cube-single-play-v0.npz", **places, terminals=np.arange(60) == 59)
    args = Args("cube-single-play", **RUN, dataset_dir=".", eval_episodes=0)
    whole, update = uhm.train(changed(args, run_dir="whole")), Agent.update

    def interrupted(agent, *inputs):
        if agent.step == 21:
            signal.raise_signal(signal.SIGINT)
        return update(agent, *inputs)

    with mock.patch.object(Agent, "update", interrupted), pytest.raises(KeyboardInterrupt):
        uhm.train(args)
    (folder,) = Path("runs").iterdir()
    assert uhm.read_checkpoint(folder)["weights"]["step"] == 15
    assert same_weights(uhm.train(args), whole) and read_log(folder) == read_log("whole")
    with pytest.raises(InputError, match="holds another run"):
        uhm.train(changed(args, beta=0, run_dir="whole"))
    whole.save("saved/checkpoint.pt")
    with pytest.raises(InputError, match="saved holds a saved agent, and no run"):
        uhm.train(changed(args, run_dir="saved"))
    for request in [
        lambda: Args(algo="td"),
        lambda: Args(preset="chunked"),
        lambda: Dataset(episodes()),
        lambda: uhm.train(args, callback=print),
    ]:
        with pytest.raises(InputError, match="needs uhm_extras: pip install"):
            request()


def test_unknown_options_and_parts_that_are_no_classes_are_refused():
    for options, message in [
        ({"callbacks": []}, "no option"),
        ({"actor": None}, "must be a class"),
    ]:
        with pytest.raises(InputError, match=message):
            uhm.train(Args(**RUN), episodes(), **options)


def test_a_subclass_of_agent_is_loaded_only_as_itself():
    class Mine(Agent):
        pass

    Mine(Args(**TINY, preset="paper"), Dataset(episodes()).units).save("agent.pt")
    assert type(uhm.load("agent.pt", agent=Mine)) is Mine
    with pytest.raises(InputError, match=r"trained with the classes \['Mine'\]"):
        uhm.load("agent.pt")


class Drift(gymnasium.Env):
    """It never ends by itself, and succeeds at its third step only."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (3,))
    action_space = gymnasium.spaces.Box(0, 4, (2,))

    def __init__(self, on_step=lambda: None):
        self.on_step = on_step

    def reset(self, seed=None, options=None):
        self.steps = 0
        return np.zeros(3), {}

    def step(self, action):
        self.on_step()
        self.steps += 1
        return np.zeros(3), -1, False, False, {"is_success": self.steps == 3}


@pytest.mark.parametrize(("limit", "success"), [(3, 1), (5, 0)])
def test_an_environment_factory_a_time_limit_and_both_rules_of_success(limit, success):
    rows = []
    args = Args(**RUN, run_dir="run", time_limit=limit, eval_every=20, eval_episodes=2)
    uhm.train(args, episodes(), env=Drift, callback=rows.append)
    assert rows == [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]
    result = json.loads(Path("run/result.json").read_text())
    assert (result["return"], result["success"], result["success_ever"]) == (-limit, success, 1)


@pytest.mark.parametrize(("shift", "warns"), [(0, False), (500, True)])
def test_an_environment_that_starts_far_from_all_the_data_gets_a_warning(shift, warns, capsys):
    arrays = episodes()
    arrays |= {key: arrays[key] + [0, shift, 0] for key in arrays if "observations" in key}
    uhm.train(Args(**TINY, total_steps=1, eval_episodes=0, time_limit=2), arrays, env=Drift)
    assert ("column 1 of the data's observations" in capsys.readouterr().err) == warns


@pytest.mark.parametrize(("observation", "reward"), [(np.nan, 0), (0, np.inf)])
def test_a_simulator_that_gives_no_numbers_is_blamed_for_it(observation, reward):
    env = Drift()
    env.step = lambda action: (np.full(3, observation), reward, False, False, {})
    with pytest.raises(InputError, match="^Drift gave"):
        uhm.train(Args(**TINY, total_steps=1, time_limit=2), episodes(), env=lambda: env)


def test_an_environment_without_a_time_limit_gets_one(capsys, monkeypatch):
    monkeypatch.setattr("uhm_extras.runs.envs.LONGEST_EPISODE", 50)
    uhm.train(Args(**TINY, total_steps=1, eval_episodes=1, run_dir="run"), episodes(), env=Drift)
    assert read_log("run")[0]["return"] == -50 and "no time limit" in capsys.readouterr().err


@pytest.mark.parametrize("eval_every", [20, 40])
def test_ctrl_c_ends_an_evaluation_at_once_and_the_run_continues_bit_for_bit(eval_every):
    args = Args(**RUN, time_limit=5, eval_every=eval_every, eval_episodes=1)
    whole = uhm.train(changed(args, run_dir="whole"), episodes(), env=Drift)
    stop = mock.Mock(side_effect=KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        uhm.train(changed(args, run_dir="parts"), episodes(), env=lambda: Drift(stop))
    assert stop.call_count == 1 and uhm.load("parts").step == eval_every // 15 * 15
    assert not Path("parts/result.json").exists()
    assert same_weights(uhm.train(changed(args, run_dir="parts"), episodes(), env=Drift), whole)
    assert read_log("parts") == read_log("whole")


def test_a_checkpoint_is_never_a_minute_old(monkeypatch):
    clock, update, ages = [0.0], Agent.update, []

    def seven_seconds(agent, *inputs):
        clock[0] += 7
        ages.append(7 * int(agent.step + 1 - uhm.read_checkpoint("run")["weights"]["step"]))
        return update(agent, *inputs)

    monkeypatch.setattr(uhm.time, "monotonic", lambda: clock[0])
    monkeypatch.setattr(Agent, "update", seven_seconds)
    uhm.train(Args(**TINY, total_steps=20, run_dir="run"), episodes())
    assert 7 < max(ages) < 60


@pytest.mark.parametrize(
    ("flag", "success"),
    [({"task": False, "grasp": True}, 0), ({"task": True}, 1), (np.array([0.0]), 0), (None, 0)]
    + [("False", None), (np.nan, None), (0.3, None), ([0, 0], None), ({"grasp": False}, None)],
)
def test_only_a_true_flag_is_a_success(flag, success):
    agent, env = make_agent(Dataset(episodes())), Drift()
    env.step = lambda action: (np.zeros(3), -1, True, False, {"is_success": flag})
    if success is None:
        with pytest.raises(InputError, match="environment's success must be True or False"):
            uhm.evaluate(agent, env, 1)
    else:
        assert uhm.evaluate(agent, env, 1)["success"] == success


@posix
def test_a_preempted_job_is_requeued_by_submitit_and_has_a_checkpoint():
    submitit = pytest.importorskip("submitit")
    requeued_at = []
    job = mock.Mock(global_rank=0, _usr_sig=lambda: signal.SIGUSR2)
    job._requeue = lambda _: requeued_at.append(int(uhm.load("run").step))
    delayed = mock.Mock(_timeout_min=60, _timeout_countdown=3, function=object())

    def preempt(row):  # Slurm sends SIGTERM first, and the signal to requeue later.
        signal.raise_signal(signal.SIGTERM if row["step"] == 10 else signal.SIGUSR2)

    handlers = {n: signal.getsignal(n) for n in (signal.SIGTERM, signal.SIGCONT, signal.SIGUSR2)}
    submitit.JobEnvironment._handle_signals(job, mock.Mock(), delayed)
    try:
        with pytest.raises(SystemExit):
            uhm.train(Args(**RUN, run_dir="run"), episodes(), callback=preempt)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    assert requeued_at == [15]


def test_a_second_run_in_a_folder_is_refused_while_the_first_goes_on():
    args, refusals = Args(**RUN, run_dir="run"), []

    def intrude(row):
        with pytest.raises(InputError, match=r"running in run; .* delete .*run.\.lock") as refusal:
            uhm.train(args, episodes())
        refusals.append(refusal)

    uhm.train(args, episodes(), callback=intrude)
    assert len(refusals) == 4 and [row["step"] for row in read_log("run")] == [10, 20, 30, 40]


@slow
def test_held_out_episodes_are_never_trained_on_and_their_errors_are_logged(capsys):
    """Episodes 1 and 3 of four are held out. Only they act at 1, and pay 5."""
    held = np.arange(200) // 50 % 2
    arrays = {"observations": np.arange(200) % 50, "actions": 2 * held - 1, "rewards": 5 * held}
    arrays |= {"terminals": np.zeros(200), "timeouts": np.arange(200) % 50 == 49}
    args = Args(**TINY, total_steps=200, learning_rate=0.01, alpha=10, holdout_episodes=2)
    rows = []
    uhm.train(args, arrays, callback=rows.append)
    assert rows[-1]["holdout_cloning_error"] == pytest.approx(2**2, abs=0.1)
    assert rows[-1]["holdout_reward_loss"] == pytest.approx(1, abs=0.08)  # The largest |r| is 5.
    assert rows[-1]["holdout_reward_error"] == pytest.approx(5, abs=0.2)
    assert "holdout_value_error" in capsys.readouterr().out
    assert {"holdout_critic_loss", "holdout_model_loss"} < rows[-1].keys()
    often = uhm.train(changed(args, log_every=7, run_dir="often"), arrays)
    assert same_weights(often, uhm.train(args, arrays))
    with pytest.raises(InputError, match="leaves none of the 4 episodes"):
        uhm.train(changed(args, holdout_episodes=4), arrays)


def test_a_run_states_its_method_and_code_and_prints_plain_lines(capsys):
    args = Args(**RUN, env_id="Pendulum-v1", eval_episodes=1, eval_every=40, run_dir="run")
    uhm.train(args, pendulum_sized())
    output = capsys.readouterr()
    assert "cpu preset, alpha 0.5, gamma 0.99" in output.out
    assert re.findall(r"(?m)^step (\d+)/40, \d+:\d\d left, ", output.out) == [
        "10",
        "20",
        "30",
        "40",
    ]
    assert output.err == "" and "\r" not in output.out
    code = json.loads(Path("run/config.json").read_text())["code"]
    assert code["version"] == uhm.__version__ and code["hash"].startswith(Agent.code)
    assert Path(f"run/uhm-{code['hash']}.txt").read_bytes() == (ROOT / "uhm.py").read_bytes()
    last = output.out.splitlines()[-1]
    assert re.fullmatch(r"score   return -[\d.]+, after 00:\d\d of training, in run", last)


def test_a_terminal_gets_a_bar(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    uhm.train(Args(**RUN), episodes())
    assert re.search(r"\| +\d+/40 \[\d+:\d\d<\d+:\d\d", capsys.readouterr().err)


def test_returns_in_different_rewards_say_so():
    row = {"return": -900, "discounted_return": -80}
    labelled = "return (dense) -900, discounted_return (sparse) -80"
    assert uhm.describe(row, Args("puzzle-3x3-play")) == labelled
    for args in Args("puzzle-3x3-play", reward="dense"), Args("antsoccer-arena-navigate"), Args():
        assert uhm.describe(row, args) == "return -900, discounted_return -80"


@slow
@pytest.mark.skipif(sys.platform != "linux", reason="caps memory as Linux does")
def test_running_out_of_memory_gives_one_line():
    np.savez("data.npz", **episodes())
    cap = "import resource, uhm; resource.setrlimit(resource.RLIMIT_AS, (2**34, 2**34)); uhm.main()"
    flags = flags_for(dataset="data.npz", width=100_000, device="cpu")
    run = command(cap, *flags, script="-c", env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert run.returncode == 1 and re.fullmatch("error: .*too large for memory.*\n", run.stderr)


@slow
@pytest.mark.parametrize("script", ["uhm.py", "eval.py", "experiments/sweep.py"])
def test_help_prints_on_a_windows_code_page(script):
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    run = command("--help", script=ROOT / script, env=environment, encoding="cp1252")
    assert run.returncode == 0 and "--help" in run.stdout, run.stderr
