import json
import shlex
import shutil
import signal
import subprocess
import time

import jax
import numpy as np
import pytest

import jaxagents
from jaxagents import UserError
from jaxagents.cli.bench.timing import timed
from jaxagents.runs.folder import RunFolder
from tests.quick import command, flags, lines, start, train, weights, write_tasks


@pytest.fixture
def copied_run(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "run")


def logs_of(run):
    found = (path.relative_to(run) for path in run.rglob("*.jsonl"))
    return sorted(path for path in found if path.parts[0] != "set_aside")


def assert_same_run(one, other):
    jax.tree.map(np.testing.assert_array_equal, weights(one), weights(other))
    assert logs_of(one) == logs_of(other)
    for log in logs_of(one):
        assert lines(one / log) == lines(other / log), log


@pytest.mark.long
def test_killed_and_resumed_equals_unbroken(tmp_path):
    # With 20 tasks and 8 a step, an epoch ends inside every third step.
    data = write_tasks(tmp_path / "tasks.jsonl", "train", 20)
    settings = {"steps": 24, "data.train": str(data), "branching.rule": "rr", "eval.every": 6}
    train(tmp_path / "unbroken", **settings)
    assert sum(line["updates"] for line in lines(tmp_path / "unbroken/metrics.jsonl")) == 24

    broken = tmp_path / "broken"
    for stop, steps in ((signal.SIGKILL, 3), (signal.SIGTERM, 11)):
        with start("train", "mhgpo:demo", "--workdir", broken, *flags(**settings)) as process:
            log = broken / "metrics.jsonl"
            while not (log.exists() and log.read_text().count("\n") >= steps):
                assert process.poll() is None, process.stderr.read()
                time.sleep(0.01)
            process.send_signal(stop)
            assert process.wait() == -stop
    # SIGTERM, unlike SIGKILL, loses no step.
    assert jaxagents.load(broken).step == lines(log)[-1]["step"] < 24
    train(broken, **settings)
    assert_same_run(broken, tmp_path / "unbroken")


def test_a_half_written_checkpoint_and_log_line_are_passed_over(finished_run, copied_run, capsys):
    shutil.rmtree(copied_run / "checkpoints/4/policy.optimizer")
    (copied_run / "checkpoints/6.orbax-checkpoint-tmp").mkdir()
    (copied_run / "checkpoints/3.mine").mkdir()
    with (copied_run / "metrics.jsonl").open("a") as log:
        log.write('{"step": 5, "rew')
    steps = []
    train(copied_run, on_step=lambda metrics: steps.append(metrics["step"]))
    assert steps == [3, 4]
    assert_same_run(copied_run, finished_run)
    kept = sorted(path.name for path in (copied_run / "checkpoints").iterdir())
    assert kept == ["0", "2", "3.mine", "4", "4.damaged-1"]
    assert "step 4 is damaged" in capsys.readouterr().err


def test_brackets_in_a_path_are_no_pattern(copied_run):
    run = copied_run.rename(copied_run.with_name("run[lr=1]"))
    assert train(run, steps=5).step == 5
    (run / "config.json").unlink()
    with pytest.raises(UserError, match=r"config\.json is missing"):
        train(run)


def test_raising_steps_continues_and_compiles_nothing(copied_run, tmp_path):
    train(tmp_path / "longer", steps=6)
    seen = []
    with timed("The resume") as timing:
        train(copied_run, steps=6, on_step=lambda _: seen.append(timing.compilations))
    assert seen == [0, 0]
    assert_same_run(copied_run, tmp_path / "longer")


@pytest.mark.long
def test_a_checkpoint_resumes_on_another_mesh(copied_run, tmp_path):
    plain = shutil.copytree(copied_run, tmp_path / "plain")
    train(plain, steps=5)
    train(copied_run, steps=5, **{"mesh.fsdp": 2, "mesh.tensor": 2})
    expected, sharded = (lines(run / "metrics.jsonl")[-1] for run in (plain, copied_run))
    for name in ("reward", "loss", "grad_norm"):
        assert sharded[name] == pytest.approx(expected[name], rel=1e-3, abs=1e-6)
    assert train(copied_run, steps=6).step == 6


@pytest.mark.parametrize(
    ("key", "value"), [("model.name", "other/model"), ("data.train", "world:tune"), ("seed", 1)]
)
def test_a_changed_run_is_refused_by_name_and_left_as_it_was(finished_run, copied_run, key, value):
    with pytest.raises(UserError, match=f"Cannot resume.*{key}"):
        train(copied_run, **{key: value})
    assert (copied_run / "config.json").read_text() == (finished_run / "config.json").read_text()


def test_the_best_checkpoint_outlives_retention(copied_run):
    evals = lines(copied_run / "evals.jsonl")
    evals[1]["score"] = 1.0
    (copied_run / "evals.jsonl").write_text("".join(json.dumps(line) + "\n" for line in evals))
    train(copied_run, steps=8, **{"checkpoint.keep": 1})
    assert RunFolder(copied_run).checkpoints.steps() == [0, 2, 8]


def test_a_folder_with_other_files_or_another_trainer_is_refused(copied_run, tmp_path):
    with pytest.raises(UserError, match="not empty"):
        train(tmp_path)
    with RunFolder(copied_run).locked(), pytest.raises(UserError, match="Another process"):
        train(copied_run)


def test_a_newer_format_is_refused(copied_run):
    stored = json.loads((copied_run / "config.json").read_text())
    (copied_run / "config.json").write_text(json.dumps(stored | {"format": 99}))
    with pytest.raises(UserError, match="format 99"):
        jaxagents.load(copied_run)


def test_a_run_without_its_checkpoints_keeps_its_logs(copied_run):
    shutil.rmtree(copied_run / "checkpoints")
    with pytest.raises(UserError, match="checkpoints/ is missing"):
        train(copied_run)
    assert len(lines(copied_run / "metrics.jsonl")) == 4


def test_an_evaluation_that_was_cut_short_is_made_up(finished_run, copied_run):
    (copied_run / "evals/000004.jsonl").unlink()
    train(copied_run, on_step=lambda metrics: pytest.fail("a step was taken again"))
    assert_same_run(copied_run, finished_run)


@pytest.mark.long
def test_a_full_disk_stops_the_run_with_its_checkpoints_whole(finished_run, tmp_path, bubblewrap):
    """The folder is a small file system, with room for the run and not for one more checkpoint."""
    size = sum(4096 + path.stat().st_size for path in finished_run.rglob("*")) + 600_000
    words = command("train", "mhgpo:demo", "--workdir", tmp_path / "run", *flags(steps=6))
    script = (
        f"cp -r {finished_run} {tmp_path}/run; {shlex.join(words)}; ls {tmp_path}/run/checkpoints"
    )
    small = ["bwrap", "--dev-bind", "/", "/", "--size", str(size), "--tmpfs", tmp_path]
    done = subprocess.run([*small, "sh", "-c", script], capture_output=True, text=True)
    assert "the disk is full. Those of steps [0, 2, 4] are whole" in done.stderr
    assert "Traceback" not in done.stderr
    assert [name for name in done.stdout.split() if name.isdecimal()] == ["0", "2", "4"]
