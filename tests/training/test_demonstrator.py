"""A warm start's function can ask for training tasks and for the team's options."""

import pytest

import jaxagents as ja
from jaxagents.assembly.demonstrator import Demonstrator
from jaxagents.assembly.setup import Setup
from jaxagents.config.recipes import build_config
from jaxagents.data.reading import read_tasks
from jaxagents.demo.worlds import world_tasks
from tests.quick import QUICK, lines, write_tasks

TASKS = [ja.Task(f"question {n}", f"answer {n}") for n in range(6)]


def demonstrator(source, **changes):
    settings = {"warm_start": {"source": source, "batch": 3} | changes, "data.train": TASKS}
    return Demonstrator(build_config("mhgpo:demo", settings))


def answering(rng, task, *, hits, candidates, pick="its own"):
    return [ja.Demonstration("answerer", [task.question, hits, candidates, pick], task.answers[0])]


def test_each_task_comes_once_an_epoch_with_its_gold_and_the_teams_options():
    shown = [d for step in (1, 2) for d in demonstrator(answering).of_step(step)]
    assert sorted((d.prompt[0], d.reply) for d in shown) == [
        (task.question, task.answers[0]) for task in TASKS
    ]
    # The recipe sets `hits` and `pick`, and `candidates` is the team's default.
    assert {tuple(d.prompt[1:]) for d in shown} == {(3, 20, "its own")}


def test_tasks_of_its_own_replace_the_training_data_and_are_never_held_out(tmp_path):
    file = write_tasks(tmp_path / "taught.jsonl", "tune", 3)
    start = {"source": "jaxagents.teams.warm_starts:reading", "tasks": str(file), "steps": 1}
    config = build_config("mhgpo:demo", {"warm_start": start | {"batch": 3}})
    taught = read_tasks(file)
    assert sorted(d.reply for d in Demonstrator(config).of_step(1)) == sorted(
        task.answers[0] for task in taught
    )
    seen = Setup(config).questions
    assert [task in seen for task in (*taught, world_tasks("test")[0])] == [True] * 3 + [False]


@pytest.mark.parametrize(
    ("source", "changes", "cause"),
    [
        (lambda rng, *, colour: [], {}, "takes `colour`, and the team has no such option"),
        (lambda rng: [], {"tasks": "world:tune"}, "takes no `task`"),
        ("jaxagents.teams.warm_starts:reading", {}, "supporting paragraphs, and task \\d lacks"),
    ],
)
def test_what_a_function_cannot_be_given_is_refused(source, changes, cause):
    with pytest.raises(ja.UserError, match=cause):
        demonstrator(source, **changes).of_step(1)


@pytest.mark.long
def test_the_multihop_recipe_teaches_the_answerer_and_then_trains_only_the_others(tmp_path):
    tiny = {"model.name": "tiny", "data.train": "world:train", "data.eval": "", "steps": 1}
    tiny |= {"warm_start.tasks": "world:tune", "warm_start.steps": 4, "rollout.tasks": 2}
    ja.train("mhgpo:multihop", tmp_path, QUICK | tiny | {"loss.entropy": 0.1})
    shown = Demonstrator(build_config("mhgpo:multihop", tiny)).of_step(1)
    assert [example.role for example in shown] == ["answerer"] * 8
    (line,) = lines(tmp_path / "metrics.jsonl")
    trained = {key.split("/")[1] for key in line if key.endswith("/trained_tokens") and line[key]}
    assert trained == {"rewriter", "reranker"}
