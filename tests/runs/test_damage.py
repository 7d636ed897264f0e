"""Whatever happens to one file, nothing is lost and no wrong weights are used."""

import shutil
import subprocess

import jax
import numpy as np
import pytest

import jaxagents as ja
from jaxagents.assembly.models import find_model
from jaxagents.cli import main
from tests.quick import command, flags, lines, weights
from tests.training.test_training import doors_config

CONFIG = doors_config(**{"steps": 4, "checkpoint.every": 2, "eval.every": 2, "eval.samples": 4})
HARMS = {
    "truncated": lambda file: file.write_bytes(file.read_bytes()[: file.stat().st_size // 2]),
    "zeroed": lambda file: file.write_bytes(bytes(file.stat().st_size)),
    "deleted": lambda file: file.unlink(),
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("damage")
    ja.train(CONFIG, folder / "stopped")
    ja.train(CONFIG | {"steps": 6}, folder / "unbroken")
    return folder / "stopped", folder / "unbroken"


@pytest.fixture
def run(runs, tmp_path):
    return shutil.copytree(runs[0], tmp_path / "run")


def largest(folder):
    return max(
        (file for file in folder.rglob("*") if file.is_file()), key=lambda f: f.stat().st_size
    )


def assert_resumes_or_explains(runs, run, file, harm, capfd):
    HARMS[harm](run / file)
    try:
        ja.train(CONFIG | {"steps": 6}, run)
    except ja.UserError as error:
        assert "\n" not in str(error)
        assert str(file) in str(error), (file, harm)
        assert "Copy" in str(error)
    else:
        jax.tree.map(np.testing.assert_array_equal, weights(run), weights(runs[1]))
        for log in ("metrics.jsonl", "evals.jsonl"):
            assert lines(run / log) == lines(runs[1] / log), (file, harm)
    assert "Traceback" not in capfd.readouterr().err, (file, harm)


@pytest.mark.slow
@pytest.mark.parametrize("harm", HARMS)
def test_every_file(runs, harm, tmp_path, capfd):
    files = sorted(file.relative_to(runs[0]) for file in runs[0].rglob("*") if file.is_file())
    assert len(files) > 40
    for number, file in enumerate(files):
        run = shutil.copytree(runs[0], tmp_path / str(number))
        assert_resumes_or_explains(runs, run, file, harm, capfd)


@pytest.mark.parametrize(
    ("name", "harm"),
    [
        ("config.json", "zeroed"),
        ("metrics.jsonl", "truncated"),
        ("evals/000000.jsonl", "truncated"),
        ("model/tokenizer_config.json", "deleted"),
        ("checkpoints/0", "zeroed"),
        ("checkpoints/4", "truncated"),
    ],
)
def test_one_file_of_each_kind(runs, run, name, harm, capfd):
    file = largest(run / name) if (run / name).is_dir() else run / name
    assert_resumes_or_explains(runs, run, file.relative_to(run), harm, capfd)


def test_weights_are_used_without_their_optimizer_and_set_aside_with_their_log(runs, run):
    shutil.rmtree(run / "checkpoints/2")
    largest(run / "checkpoints/4/policy.optimizer").unlink()
    jax.tree.map(np.testing.assert_array_equal, weights(run), weights(runs[0], 4))
    ja.train(CONFIG | {"steps": 1}, run)
    assert lines(run / "set_aside/1/metrics.jsonl") == lines(runs[0] / "metrics.jsonl")
    assert (run / "checkpoints/4.damaged-1/policy").is_dir()


@pytest.mark.long
def test_a_resume_past_a_damaged_checkpoint_prints_no_traceback(finished_run, tmp_path):
    run = shutil.copytree(finished_run, tmp_path / "run")
    HARMS["truncated"](largest(run / "checkpoints/4"))
    words = command("train", "mhgpo:demo", "--workdir", run, *flags())
    said = subprocess.run(words, capture_output=True, text=True, check=True).stderr
    assert said.startswith("The checkpoint of step 4 is damaged")
    assert len(said.splitlines()) < 12, said


def test_unreadable_latest_weights_are_refused_with_the_steps_to_take(run, tmp_path, capsys):
    HARMS["truncated"](largest(run / "checkpoints/4/policy"))
    assert main(["export", str(run), str(tmp_path / "out")]) == 1
    assert "--step can take [0, 2]" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_step_0_is_not_rebuilt_from_other_weights(tmp_path):
    model = shutil.copytree(find_model("tiny"), tmp_path / "model")
    ja.train(CONFIG | {"model.name": model}, tmp_path / "run").export(tmp_path / "other")
    shutil.copy(tmp_path / "other/model.safetensors", model)
    largest(tmp_path / "run/checkpoints/0").unlink()
    with pytest.raises(ja.UserError, match="checkpoints/0 is damaged, and cannot be rebuilt"):
        ja.train(CONFIG | {"model.name": model}, tmp_path / "run")


def test_a_checkpoint_that_is_pruned_meanwhile_gives_way_to_the_newest(run):
    team = ja.load(run, {"mesh.fsdp": 1})
    ja.train(CONFIG | {"steps": 10}, run)
    shutil.rmtree(run / "checkpoints/4", ignore_errors=True)
    team.ask("where")
    assert team.step == 10


def test_a_damaged_entry_of_the_cache_is_rebuilt(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXAGENTS_CACHE", str(tmp_path / "cache"))
    settings = {"steps": 0, "warm_start.steps": 1, "data.eval": "", "mesh.fsdp": 1}
    ja.train("mhgpo:demo", tmp_path / "first", settings)
    damaged = list(tmp_path.glob("cache/*/*/model.safetensors"))
    assert len(damaged) == 2
    for file in damaged:
        HARMS["truncated"](file)
    ja.train("mhgpo:demo", tmp_path / "second", settings)
    jax.tree.map(
        np.testing.assert_array_equal, weights(tmp_path / "first"), weights(tmp_path / "second")
    )


# Orbax splits a checkpoint into files by timing, so the first limit is far below their usual size.
@pytest.mark.parametrize(
    ("job", "limit"), [("train", 64_000), ("train", 2000), ("export", 300_000)]
)
@pytest.mark.long
def test_a_write_that_fails_is_one_line_with_its_file(finished_run, tmp_path, job, limit):
    run = shutil.copytree(finished_run, tmp_path / "run")
    words = (
        ["mhgpo:demo", "--workdir", run, *flags(steps=5)]
        if job == "train"
        else [run, tmp_path / "out"]
    )
    done = subprocess.run(
        ["prlimit", f"--fsize={limit}", *command(job, *words)], capture_output=True, text=True
    )
    assert (done.returncode, "Traceback" in done.stderr) == (1, False), done.stderr
    last = done.stderr.splitlines()[-1]
    assert all(part in last for part in (str(tmp_path), "too large", "same command")), last
