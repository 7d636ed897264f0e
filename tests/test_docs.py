import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import jaxagents
from jaxagents.config.roles import Role, WeightsName
from jaxagents.demo.tiny import write_tiny_model
from tests.quick import lines
from tests.scripted import roll, tool_call
from tests.training.test_training import doors_config

DOCS = Path(__file__).parents[1] / "docs"
TINY = {
    "model.name": "tiny",
    "role": {"max_prompt_tokens": 56, "max_tokens": 8},
    "sampler": {"decode_rows": [32], "prefill_tokens": [64]},
    "learner.pack_tokens": [64],
    "rollout.tasks": 1,
    "steps": 1,
    "mesh.fsdp": 1,
}


@pytest.fixture
def examples():
    names, pages = (
        {},
        "".join(
            (DOCS / f"{page}.md").read_text()
            for page in ("teams", "tools", "adding_a_method", "long_episodes", "environments")
        ),
    )
    for code in re.findall(r"```python\n(.*?)```", pages, re.S):
        exec(code, names)
    return names


def test_every_source_file_that_the_manual_names_exists():
    roots = (DOCS.parent, DOCS.parent / "jaxagents")
    for page in (*DOCS.glob("*.md"), DOCS.parent / "README.md"):
        for name in re.findall(r"`(\w+/[\w/]+\.py)`", page.read_text()):
            assert any((root / name).exists() for root in roots), (page.name, name)


def test_the_docs_name_every_public_name():
    names = (DOCS / "api.md").read_text()
    assert [name for name in jaxagents.__all__ if not re.search(f"`{name}[`(]", names)] == []
    assert all(getattr(jaxagents, name).__name__ == name for name in jaxagents.__all__)


@pytest.mark.parametrize(
    ("functions", "calls"),
    [
        ({"team": "research", "reward": "reward", "warm_start.source": "demonstrations"}, 8),
        ({"team": "debate"}, 20),
        ({"team": "count_up", "branching.rule": "fork_at_a_turn"}, 6),
        ({"team": "use_a_tool", "reward": "polite", "credit.rule": "last_call_only"}, 8),
    ],
)
@pytest.mark.long
def test_the_examples_of_writing_a_team_train(examples, functions, calls, tmp_path):
    (model := tmp_path / "model").mkdir()
    write_tiny_model(model, ["for", "against", "no", "yes"])  # It must know the examples' choices.
    config = TINY | {
        "model.name": model,
        "data.train": "world:train",
        "tools": [examples["convert"]],
        "roles.judge.weights": "frozen" if "polite" in functions.values() else "policy",
        "warm_start.steps": int("warm_start.source" in functions),
    }
    jaxagents.train(
        config, tmp_path / "run", {key: examples[name] for key, name in functions.items()}
    )
    (metrics,) = lines(tmp_path / "run/metrics.jsonl")
    assert (metrics["calls"], metrics["updates"], metrics["failed"]) == (calls, 1, 0)


def test_the_examples_of_long_episodes_earn_their_rewards(examples, chat, bubblewrap):
    def script(prompt, rng):
        if "tool\n" in prompt:
            return "Lima"
        if "capital_of" in prompt:
            return tool_call("capital_of", country="Peru")
        if "shell" in prompt:
            return tool_call("shell", command="echo 'x = 2' >> calc.py")
        return tool_call("worker", task="Peru") * 2

    tests = {"tests": "import calc; assert calc.x == 2"}
    settings = {
        "tasks": [jaxagents.Task("q", "Lima", info={"code": "x = 1\n"}, gold=tests)],
        "script": script,
        "default_role": Role(max_prompt_tokens=2000),
    }
    for team, reward, paid in (
        ("coding_team", "passes_the_tests", 0),
        ("orchestrated", "pays_each_worker", 2),
    ):
        (tree,), _ = roll(chat, examples[team], reward=examples[reward], **settings)
        assert (tree.episodes[0].reward.outcome, len(tree.episodes[0].reward.local)) == (1, paid)


def test_the_simulated_user_speaks_first_and_once_for_all_branches(examples, chat):
    settings = {
        "tasks": [jaxagents.Task("q", info={"goal": "pay"})],
        "roles": {"user": Role(weights=WeightsName("frozen"))},
    }
    (tree,), _ = roll(chat, examples["help_desk"], jaxagents.Fork(3), **settings)
    assert [len(episode.result) for episode in tree.episodes] == [8] * 3
    assert len(tree.calls) == 1 + 3 * 7


def test_the_examples_of_adding_a_method_train(examples):
    trainer = jaxagents.Trainer.from_recipe(doors_config(seed=2))
    assert examples["train_by_hand"](trainer)["grad_norm"] > 0
    trainer = jaxagents.Trainer.from_recipe(
        doors_config(seed=2), {"credit.rule": examples["added_value"]}
    )
    metrics = trainer.take_step().metrics
    assert min(metrics["grad_norm"], metrics["critic/grad_norm"]) > 0


@pytest.mark.parametrize("rule", ["soft_gate", "whole_reply"])
@pytest.mark.long
def test_the_losses_of_adding_a_method_learn(examples, rule):
    trainer = jaxagents.Trainer.from_recipe(doors_config(seed=2), {"loss.rule": examples[rule]})
    rewards = [trainer.take_step().metrics["reward"] for _ in range(6)]
    assert rewards[0] < 0.3 < 0.8 < rewards[-1]


def test_every_link_between_the_pages_leads_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
        return {"", *(re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings)}

    for page in (*DOCS.glob("*.md"), *DOCS.parent.glob("*.md")):
        for file, anchor in re.findall(r"\]\(([\w/]+\.md|)#?([\w-]*)\)", page.read_text()):
            assert anchor in anchors(page.parent / (file or page.name)), (page.name, file, anchor)


def test_the_example_with_a_users_files_trains_and_exports(examples, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("questions.csv").write_text("Question,Answer\nwhere lives Bila ?,braton\n")
    Path("held_out.csv").write_text("Question,Answer\nwhat makes Domo ?,clework\n")
    Path("documents").mkdir()
    Path("documents/bila.md").write_text("Bila town braton")
    examples["train_research"](TINY).export("out")
    assert lines(Path("runs/research/evals.jsonl"))[-1]["corpus"].rstrip("/").endswith("documents")
    assert len({file.stat().st_mode for file in Path("out").iterdir()}) == 1


@pytest.mark.slow
def test_the_commands_from_a_dry_run_to_a_tested_result(tmp_path):
    import pandas

    shutil.copytree(DOCS.parent / "examples", tmp_path / "examples")
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    dry, sweep, test, _ = (
        subprocess.run(
            ["bash", "-ec", block],
            cwd=tmp_path,
            env=os.environ | {"PATH": path, "JAX_NUM_CPU_DEVICES": "1"},
            capture_output=True,
            text=True,
            check=True,
        )
        for block in re.findall(r"```sh\n(.*?)```", (DOCS / "experiments.md").read_text(), re.S)
    )
    assert "stones 6" in dry.stderr
    assert dry.stderr.count("Reward: ") == 2
    slow, fast = map(json.loads, sweep.stdout.splitlines())
    assert fast["score"] > slow["score"] + 0.1
    (stalled,) = tmp_path.glob("runs/sweep/*1e-6/seed-0")
    assert len(lines(stalled / "metrics.jsonl")) < 30

    tested = [json.loads(line) for line in test.stdout.splitlines()]
    table = pandas.read_json(tmp_path / "episodes.jsonl", lines=True)
    assert [(line["arm"][-4:], line["seed"]) for line in tested] == [("1e-3", 0), ("1e-3", 1)]
    assert table.groupby("seed").outcome.mean().tolist() == [line["score"] for line in tested]
    assert table.groupby(["seed", "sample"]).size().tolist() == [200] * 4
    assert table["info"][0] == {"stones": 5, "first": 0}
    assert table.calls[0][0]["prompt"].count("stones 5") == 1

    (source,) = tmp_path.glob("runs/sweep/*1e-3/seed-0")
    best = max(lines(source / "evals.jsonl"), key=lambda line: line["score"])
    assert tested[0]["step"] == best["step"]
    assert lines(tmp_path / "runs/more/evals.jsonl")[0]["score"] == best["score"]
