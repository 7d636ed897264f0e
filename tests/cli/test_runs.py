import json
import subprocess

import numpy as np
import pytest

from jaxagents.cli import main
from tests.checkpoints import END, load, our_logits, reference_logits, reference_model
from tests.quick import command, flags, lines, weights, write_tasks

ONE_DEVICE = "--config.mesh.fsdp=1"


@pytest.fixture
def run(capsys):
    def run(*words):
        assert main(list(map(str, words))) == 0, capsys.readouterr().err
        out, run.stderr = capsys.readouterr()
        return [json.loads(line) for line in out.splitlines()]

    return run


@pytest.mark.parametrize("step", [0, 4])
def test_eval_repeats_the_runs_own_evaluation(finished_run, run, step):
    (printed,) = run("eval", finished_run, "--step", step, ONE_DEVICE)
    (logged,) = (line for line in lines(finished_run / "evals.jsonl") if line["step"] == step)
    assert printed == {
        key: value for key, value in logged.items() if not key.startswith(("gain", "picks"))
    }


def test_an_untrained_recipe_scores_as_step_0_does(finished_run, run):
    (printed,) = run("eval", "mhgpo:demo", *flags())
    assert printed | {"picks_best": True} == lines(finished_run / "evals.jsonl")[0]


def test_eval_of_many_files_names_each_corpus_and_prints_the_macro_mean(
    finished_run, run, tmp_path
):
    own, bare = write_tasks(tmp_path / "own.jsonl", "tune", 9), tmp_path / "bare.csv"
    bare.write_text("question,answer\nwho?,[red]me[/red]\n")
    options = ("--limit", 5, "--samples", 4, "--items", tmp_path / "items.jsonl", ONE_DEVICE)
    first, second = run("eval", finished_run, "--data", own, bare, *options)
    assert (first["n"], second["n"], first["samples"]) == (5, 1, 4)
    assert {"score_se", "em", "em_se", "f1", "f1_se", "pass", "calls", "tokens"} <= first.keys()
    assert first["corpus"] == f"paragraphs of {tmp_path.name}/own.jsonl"
    assert "no paragraphs of its own" in second["corpus"]
    assert "avg@4" in run.stderr
    assert f"{first['score'] / 2:.3f}" in run.stderr.partition("Macro mean")[2]
    assert [len(item["predictions"]) for item in lines(tmp_path / "items.jsonl")] == [4] * 6


def test_ask_runs_every_role(finished_run, run):
    (printed,) = run("ask", finished_run, "where lives the teacher of Bila Araber ?", ONE_DEVICE)
    assert [call["role"] for call in printed["calls"]] == ["rewriter", "reranker", "answerer"]
    assert printed["answer"] == printed["calls"][-1]["reply"]


def test_transformers_loads_an_export(checkpoint, run, tmp_path):
    from transformers import AutoTokenizer, GenerationConfig

    import jaxagents
    from tests.training.test_training import doors_config

    workdir, out, ids = tmp_path / "run", tmp_path / "out", list(range(30, 54))
    jaxagents.train(doors_config(steps=3, **{"model.name": checkpoint, "data.eval": ""}), workdir)
    run("export", workdir, out)
    exported = reference_logits(reference_model(out), ids)
    assert np.abs(exported - our_logits(load(checkpoint)[0], weights(workdir), ids)).max() < 1e-4
    assert np.abs(exported - reference_logits(reference_model(checkpoint), ids)).max() > 1e-2
    theirs, ours = (AutoTokenizer.from_pretrained(folder) for folder in (checkpoint, out))
    turn = [{"role": "user", "content": "hello"}]
    assert ours.apply_chat_template(turn) == theirs.apply_chat_template(turn)
    assert GenerationConfig.from_pretrained(out).eos_token_id == [END]
    assert main(["export", str(workdir), str(out)]) == 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["mhgp:demo"], "Did you mean 'mhgpo'"),
        (["mhgpo:smal"], "Did you mean 'small'"),
        (["mhgpo:demo", "--config.learning_rate=1"], "or 'optimizer.learning_rate' or"),
        (["mhgpo:demo", "--config.stpes=3"], "Did you mean 'steps'"),
        (["mhgpo:demo", "--config.steps=many"], "steps must be a whole number"),
        (["mhgpo:demo", "--config.rollout.tasks", "0"], "rollout.tasks must be above zero"),
        (["selfplay:demo", "--config.warm_start.steps=4"], "warm_start.source must name"),
        (
            ["mhgpo:demo", "--config.roles.answerer.top_p=9"],
            "top_p must be above zero, and at most 1",
        ),
        (["mhgpo:demo", "--config.role.temperature=0"], "temperature must be above zero"),
        (["mhgpo:demo", "--config.team_options.hit=1"], "Did you mean 'team_options.hits'"),
        (["mhgpo:demo", "--config.branching.rule=rrr"], "Did you mean 'rr'"),
        (["mhgpo:demo", "--config.loss.average=tokens"], "Did you mean 'token'"),
        (["mhgpo:demo", "--config.team=absent.py:team"], "absent.py does not exist"),
        (["mhgpo:demo", "--config.model.name=./absent"], "does not exist"),
        (["mhgpo:demo", "--config.mesh.tensor=64"], "needs 64 devices"),
        (["mhgpo:demo", "--config.fields.question=Frage"], "Unknown config key"),
        (["collab_writing:small"], "Set data.train"),
        (["mhgpo:small", "--config.data.train=absent.json"], "absent.json"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_folder(words, message, tmp_path, capsys):
    assert main(["train", *words, "--workdir", str(tmp_path / "run")]) == 1
    out, err = capsys.readouterr()
    assert (out, message in err, (tmp_path / "run").exists()) == ("", True, False), err


def test_a_missing_run_or_step_is_named(finished_run, tmp_path, capsys):
    assert (
        main(["ask", str(tmp_path), "why?"]) == main(["eval", str(finished_run), "--step=3"]) == 1
    )
    err = capsys.readouterr().err
    assert "not a run folder" in err
    assert "steps [0, 2, 4]" in err


def test_help_imports_no_heavy_package():
    words = command("--help")
    imported = subprocess.run(
        [words[0], "-X", "importtime", *words[1:]], capture_output=True
    ).stderr
    assert b"jaxagents.cli" in imported
    assert not {b"jax", b"numpy", b"transformers"} & set(imported.split())
