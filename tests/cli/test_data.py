import json
import os
import statistics
import subprocess
import sys

import pytest

from jaxagents.cli import main


@pytest.fixture
def run(tmp_path, capsys):
    def run(command, content, *options):
        path = tmp_path / "input.txt"
        path.write_text(content, encoding="utf-8")
        code = main([command, str(path), *options])
        out, err = capsys.readouterr()
        return code, [json.loads(line) for line in out.splitlines()], err

    return run


def test_data_prints_each_task(run):
    code, lines, _ = run(
        "data", "Nr;Frage;Answer\n1;Wo?;Köln\n", "--field=question=Frage", "--field=id=Nr"
    )
    assert (code, lines) == (0, [{"id": "1", "question": "Wo?", "answers": ["Köln"]}])


def test_data_can_show_everything(run):
    _, (task,), _ = run("data", "question,answer,context,level\nq,a,Text,hard\n", "--full")
    assert (task["passages"], task["gold"]) == ([{"title": "", "text": "Text"}], {"level": "hard"})


def test_score_names_its_metric_and_gives_standard_errors(run):
    rows = [("yes it is", "yes"), ("1990", 1990), ("", "Paris"), ("Rome", ["Paris", "Rome"])]
    content = "".join(json.dumps({"prediction": p, "gold": g}) + "\n" for p, g in rows)
    _, (squad,), _ = run("score", content)
    _, (hotpot,), _ = run("score", content, "--metric", "hotpotqa")
    assert (squad["metric"], squad["n"], squad["em"], squad["f1"]) == ("squad", 4, 0.5, 0.625)
    assert (hotpot["metric"], hotpot["f1"]) == ("hotpotqa", 0.5)
    assert squad["f1_se"] == pytest.approx(statistics.stdev([0.5, 1, 0, 1]) / 2)


@pytest.mark.parametrize(
    ("command", "content", "message"),
    [
        ("data", "question,answer\na,b\nc,\n", "input.txt, line 3: field 'answer' is empty"),
        ("score", '{"prediction": "a"}', "input.txt, line 1: field 'gold' is missing"),
        ("score", '{"gold": "a"}', "input.txt, line 1: field 'prediction' is missing"),
        ("score", "", "holds no predictions"),
    ],
)
def test_a_mistake_prints_its_cause_and_no_results(run, command, content, message):
    code, lines, err = run(command, content)
    assert (code, lines) == (1, [])
    assert message in err


def test_a_pipe_is_read_without_loading_heavy_packages():
    script = (
        "import sys; from jaxagents.cli import main; main(['data', '/dev/stdin']);"
        "heavy = {'jax', 'pyarrow', 'sympy', 'huggingface_hub', 'tensorflow_datasets'};"
        "assert not heavy & set(sys.modules)"
    )
    command = [sys.executable, "-c", script]
    plain = os.environ | {"PYTHONIOENCODING": "ascii"}
    out = subprocess.check_output(command, input="question,answer\nq,ä\n".encode(), env=plain)
    assert json.loads(out)["answers"] == ["ä"]


def test_data_prints_text_as_it_is_and_says_how_it_read(tmp_path, capsys):
    (tmp_path / "set").write_text("Question,Answer,Note\nWo?,Zürich\x9b,x\n", encoding="utf-8")
    assert main(["data", str(tmp_path / "set")]) == 0
    out, err = capsys.readouterr()
    assert '"Zürich\\u009b"' in out
    assert err.splitlines() == [
        f"{tmp_path / 'set'}: read 1 row, skipped 0.",
        "  Fields: question from 'Question'; answers from 'Answer'.",
        "  Unused: 'Note'.",
        "  Scorer: hotpotqa_f1.",
    ]
