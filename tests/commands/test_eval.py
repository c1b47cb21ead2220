import csv
import io
import itertools
import json
import math
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import gymnasium
import numpy as np
import pytest
import torch
from PIL import Image

import eval as cli
import uhm
from helpers import command, episodes
from uhm_extras.export import export
from uhm_extras.reports import intervals, pictures

TINY = {
    "device": "cpu",
    "width": 8,
    "reward_width": 8,
    "depth": 1,
    "batch_size": 8,
    "total_steps": 4,
}


@pytest.fixture
def run_eval(monkeypatch, capsys):
    def run(*words):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["eval.py", *words])
        cli.main()
        out, err = capsys.readouterr()
        return SimpleNamespace(out=re.sub(" +", " ", out), err=err)

    return run


def train(env_id, size, action_size, **settings):
    rng = np.random.default_rng(0)
    arrays = {
        "observations": rng.normal(0, 0.03, (50, size)).cumsum(0),
        "actions": rng.uniform(-1.5, 1.5, (50, action_size)),
    }
    arrays |= {"rewards": -np.ones(50), "terminals": np.zeros(50)}
    return uhm.train(
        uhm.Args(env_id, **TINY | {"run_dir": "run", "eval_episodes": 0} | settings), arrays
    )


def fake_run(
    success, seed=0, task=1, origin="official", finished=True, env="scene-play", **settings
):
    folder = Path("runs", str(len(list(Path().glob("runs/*")))))
    folder.mkdir(parents=True)
    settings |= {"task": task, "seed": seed, "preset": "cpu", "device": "cpu", "run_dir": folder}
    config = vars(uhm.Args(env, **settings))
    config["format_version"] = uhm.FORMAT_VERSION
    config["data"] = {"origin": origin, "rows": 1000, "fingerprint": f"task{task}"}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "metrics.jsonl").write_text(
        "".join(json.dumps({"step": s, "success": success, "return": -1}) + "\n" for s in (1, 2))
    )
    if finished:
        (folder / "result.json").write_text(
            json.dumps({"format_version": 1, "evaluations": 3, "success": success, "return": -1})
        )
    return folder


def csv_rows(run_eval, *words):
    output = run_eval("runs", "--format", "csv", *words)
    return list(csv.DictReader(io.StringIO(output.out))), output.err


def test_eval_reproduces_the_last_logged_score(run_eval):
    train("Pendulum-v1", 3, 1, eval_episodes=2, eval_every=2)
    last = json.loads(Path("run/metrics.jsonl").read_text().splitlines()[-1])
    q, earned = last["first_q"], last["discounted_return"]
    scores = f"first_q {q:.5g}, return {last['return']:.5g}, discounted_return {earned:.5g}"
    assert run_eval("run").out == f"Pendulum-v1 after 4 updates: {scores}, episodes 2\n"


def test_an_agent_without_a_simulator_needs_one_named(run_eval):
    train(None, 3, 1)
    with pytest.raises(SystemExit, match="name one with --env-id"):
        run_eval("run")
    assert (
        ", return -"
        in run_eval("run/checkpoint.pt", "--env-id", "Pendulum-v1", "--episodes", "1").out
    )


def test_a_checkpoint_cannot_name_a_module_to_import(run_eval):
    train(None, 3, 1)
    saved = torch.load("run/checkpoint.pt", weights_only=True)
    saved["args"]["env_id"] = "tabnanny:Pendulum-v1"
    torch.save(saved, "run/checkpoint.pt")
    with pytest.raises(SystemExit, match="imports a module"):
        run_eval("run")
    assert "tabnanny" not in sys.modules


def test_table_averages_tasks_within_a_seed_and_then_seeds(run_eval):
    for seed, scores in enumerate([(0.2, 0.4), (0.5, 0.5), (0.4, 1.0)]):
        for task, score in enumerate(scores, 1):
            fake_run(score, seed, task)
    (row,), notes = csv_rows(run_eval)
    assert (row["tasks"], row["seeds"], row["mean"], row["paper"], notes) == (
        "1 2",
        "0 1 2",
        "50.0",
        "43",
        "",
    )
    assert float(row["t95_half_width"]) == pytest.approx(4.303 * 20 / math.sqrt(3), abs=0.05)
    assert [row["mean"] for row in csv_rows(run_eval, "--by-task")[0]] == ["36.7", "63.3"]
    assert row["std"] == "20.0"
    assert (
        "| 1 2 | 50 | 50.0 ± 20.0 (3) | 43 |"
        in run_eval("runs", "--curves", "plots/curves.png").out
    )
    assert r"50.0 ± 20.0 (3) & 43 \\" in run_eval("runs", "--format", "latex").out
    assert np.array(Image.open("plots/curves.png")).std() > 10


def test_curves_by_time_sum_each_stretch_and_average_the_seeds(run_eval):
    for seed, paces in enumerate([(10, 50), (5, 25)]):
        rows = [
            {"step": step, "success": step / 400, "return": -1, "updates_per_second": pace}
            for step, pace in zip((100, 300), paces, strict=True)
        ]
        (fake_run(0.5, seed) / "metrics.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with mock.patch("matplotlib.axes.Axes.plot") as plot, mock.patch("matplotlib.axes.Axes.legend"):
        run_eval("runs", "--curves", "curves.png", "--by-time")
    np.testing.assert_allclose(plot.call_args.args[:2], [[15, 21], [25, 75]])


def test_an_algorithm_keeps_its_colour_in_a_panel_that_lacks_another(run_eval):
    fake_run(0.1, algo="td"), fake_run(0.2), fake_run(0.3, env="scene-noisy")
    with mock.patch("matplotlib.axes.Axes.plot") as plot, mock.patch("matplotlib.axes.Axes.legend"):
        run_eval("runs", "--curves", "curves.png")
    colours = {round(call.args[1][-1]): call.kwargs["color"] for call in plot.call_args_list}
    assert colours[20] == colours[30] != colours[10]


def test_table_keeps_unlike_runs_apart_and_reports_gaps(run_eval):
    fake_run(0.1, task=1), fake_run(0.3, task=2), fake_run(0.3, task=2), fake_run(0.4, seed=1)
    fake_run(0.9, task=2)  # The same settings gave another score, so something else differs.
    fake_run(0.5, origin="regenerated"), fake_run(0.6, tail_mass=0.1), fake_run(0.7, algo="td")
    unfinished, damaged = fake_run(1, seed=1, task=2, finished=False), fake_run(1, seed=2)
    (damaged / "result.json").write_text("{")
    rows, notes = csv_rows(run_eval)
    assert sorted(row["mean"] for row in rows) == ["20.0", "40.0", "50.0", "60.0", "70.0", "90.0"]
    assert {row["paper"] for row in rows if row["mean"] == "70.0"} == {"40"}
    for note in [
        f"unfinished: {unfinished}",
        f"unreadable: {damaged}",
        "seed 1, tasks [2]",
        "counted once",
    ]:
        assert note in notes
    assert r"tail\_mass=0.1" in run_eval("runs", "--format", "latex").out


def test_seeds_that_differ_only_in_machine_settings_share_a_row(run_eval):
    fake_run(0.2, seed=0, log_every=7), fake_run(0.4, seed=1, compile=False)
    ((row,), _) = csv_rows(run_eval)
    assert (row["seeds"], row["mean"]) == ("0 1", "30.0")


def test_a_papers_table_has_a_column_for_each_method_and_rows_for_the_suite(run_eval):
    scores = {"scene-play": [0.1, 0.3], "cube-single-play": [0.5, 0.9]}
    for env, seed in itertools.product(scores, range(2)):
        fake_run(scores[env][seed], seed, env=env)
    fake_run(0.25, algo="td")
    lines = run_eval("runs").out.splitlines()
    header, _, *rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines[:6]]
    assert header[4:] == ["td, cpu preset", "uhm, cpu preset", "paper's td", "paper's uhm"]
    assert [[row[0], *row[4:]] for row in rows] == [
        ["cube-single-play", "", "70.0 ± 28.3 (2)", "91", "92"],
        ["scene-play", "25.0 (1)", "20.0 ± 14.1 (2)", "40", "43"],
        ["standard suite, 2 of 10: mean", "", "45.0 ± 21.2 (2)", "65.5", "67.5"],
        # The middle two are scene's best draw and the cube's worst: from 10 and 50, to 30 and 90.
        ["standard suite, 2 of 10: IQM", "", "40.0 [30.0, 60.0]", "", ""],
    ]


def test_the_bootstrap_keeps_tasks_apart():
    strata = [[0, 0, 0], [100, 100, 100]]
    assert intervals.with_interval(intervals.interquartile_mean, strata) == "50.0 [50.0, 50.0]"


def test_prediction_errors_compare_with_the_state_n_steps_on(monkeypatch):
    steps = [pictures.Step(np.array([float(t)]), np.zeros(1), {}) for t in range(9)]
    monkeypatch.setattr(pictures, "rollouts", lambda *_: [steps])
    units = SimpleNamespace(observation_scale=torch.tensor([2.0]), layout={})
    agent = SimpleNamespace(final_k_max=3, units=units)
    agent.predict = lambda observations, actions, n: (observations + n + 1, None)
    assert pictures.prediction_errors(agent, None) == {1: (0.5, 0.5), 2: (0.5, 1), 3: (0.5, 1.5)}


@pytest.mark.slow
def test_pictures_of_a_maze_model(run_eval):
    train("pointmaze-medium-navigate", 2, 2)
    run_eval("run", "--futures", "f.png", "--errors", "e.png")
    assert all(np.array(Image.open(name)).std() > 10 for name in ("f.png", "e.png"))


@pytest.mark.slow
def test_video_on_a_headless_machine():
    train("cube-single-play", 28, 5)
    words = [sys.executable, cli.__file__, "run", "--video", "v.gif"]
    headless = {
        name: value for name, value in os.environ.items() if name not in ("DISPLAY", "MUJOCO_GL")
    }
    done = subprocess.run(words, capture_output=True, text=True, env=headless)
    if "cannot render" in done.stderr and not os.environ.get("CI"):
        pytest.skip("this machine has no EGL")
    assert done.returncode == 0, done.stderr
    assert Image.open("v.gif").n_frames > 1


WITHOUT_UHM = """
import sys, numpy as np, onnxruntime, torch
sys.modules["uhm"] = sys.modules["uhm_extras"] = None
for name in sys.argv[1:]:
    inputs, expected = dict(np.load(f"{name}-inputs.npz")), np.load(f"{name}-actions.npy")
    program = torch.export.load(f"{name}.pt2").module()
    session = onnxruntime.InferenceSession(f"{name}.onnx")
    for rows in (slice(1), slice(None)):
        some = {key: value[rows] for key, value in inputs.items()}
        for actions in program(*map(torch.tensor, some.values())), session.run(None, some)[0]:
            np.testing.assert_allclose(actions, expected[rows], atol=1e-5, rtol=0)
"""


@pytest.mark.slow
def test_exported_policies_equal_the_agent_without_our_code(run_eval):
    pytest.importorskip("onnxscript"), pytest.importorskip("onnxruntime")
    arrays = episodes()
    del arrays["next_observations"]
    flat = arrays["observations"]
    parts = {"hand": flat[:, :2], "switch": flat[:, 2:]}
    for name, inputs, settings in [
        ("plain", {"observations": flat}, {}),
        ("chunked", parts, {"chunk": 2, "heads": 3}),
    ]:
        observations = inputs.get("observations", inputs)
        args = uhm.Args(**TINY | settings, run_dir=name, learning_rate=0.05, as_stated=True)
        agent = uhm.train(args, arrays | {"observations": observations})
        for ending in ("pt2", "onnx"):
            assert run_eval(name, "--export", f"{name}.{ending}").out == f"wrote {name}.{ending}\n"
        actions = agent.plan(observations) if settings else agent.act(observations)
        assert actions.std(0).min() > 0.01
        np.savez(f"{name}-inputs.npz", **inputs), np.save(f"{name}-actions.npy", actions)
    done = command(WITHOUT_UHM, "plain", "chunked", script="-c")
    assert done.returncode == 0, done.stderr


def test_a_table_keeps_environments_apart_and_never_averages_a_return_into_a_success_rate(run_eval):
    class Pays(gymnasium.Env):
        observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (3,))
        action_space = gymnasium.spaces.Box(0, 4, (2,))

        def __init__(self, pay, infos):
            self.pay, self.infos = pay, infos

        def reset(self, seed=None, options=None):
            return np.zeros(3), {}

        def step(self, action):
            return np.zeros(3), self.pay, True, False, self.infos

    for seed, (pay, infos) in enumerate(
        [(-3, {"success": True}), (-3, {}), (7, {"success": True})]
    ):
        args = uhm.Args(**TINY, seed=seed, eval_episodes=1, time_limit=9)
        uhm.train(args, episodes(), env=lambda pay=pay, infos=infos: Pays(pay, infos))
    rows = [(row["seeds"], row["measure"], row["mean"]) for row in csv_rows(run_eval)[0]]
    assert sorted(rows) == [("0 1", "return", "-3.0"), ("2", "success", "100.0")]


def test_names_stay_text_in_tables_and_plots(run_eval):
    names = ["__a__", "[a](b)`c`", "new\nline", "cost$_$", "a_b &amp; ~~c~~"]
    for name in names:
        fake_run(0.5, origin=f"file {name}")
    lines = run_eval("runs", "--curves", "curves.png").out.splitlines()
    cells = {line.split(" | ")[1].split(", 1,000")[0] for line in lines[2:7]}
    escaped = [r"\_\_a\_\_", r"[a]\(b)\`c\`", "new line", r"cost\$\_\$", r"a_b \&amp; \~\~c\~\~"]
    assert cells == {f"file {name}" for name in escaped}


@pytest.mark.slow
def test_exports_take_any_key_keep_float64s_moves_and_hold_no_path():
    onnxruntime = pytest.importorskip("onnxruntime")
    arrays = episodes()
    for key in ("observations", "next_observations"):
        arrays[key] = {"actions": arrays[key][:, :1] + np.float64(1e12), "cat": arrays[key][:, 1:]}
    agent = uhm.train(uhm.Args(**TINY), arrays)
    inputs = {key: np.float64(x) for key, x in arrays["observations"].items()}
    export(agent, "policy.onnx"), export(agent, "policy.pt2")
    actions = onnxruntime.InferenceSession("policy.onnx").run(None, inputs)[0]
    np.testing.assert_allclose(actions, agent.act(inputs), atol=1e-5)
    with zipfile.ZipFile("policy.pt2") as archive:
        content = b"".join(map(archive.read, archive.namelist())) + Path("policy.onnx").read_bytes()
    assert b"uhm.py" not in content and os.fsencode(Path(torch.__file__).parent) not in content
