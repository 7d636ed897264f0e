import json
import runpy
from pathlib import Path

import pytest

import jaxagents
from jaxagents.config.recipes import build_config
from jaxagents.data.ranges import bounds, without_range
from jaxagents.data.reading import read_tasks
from tests.checkpoints import write_checkpoint
from tests.quick import QUICK, lines

TINY = QUICK | {"model.name": "tiny", "data.train": "world:train", "data.eval": ""}
TINY |= {"steps": 1, "rollout.tasks": 2, "warm_start.steps": 0, "loss.entropy": 0.1}
TINY |= {"loss.drop_flat": False}
UNFROZEN = {
    **{f"roles.{role}": {"weights": "policy", "temperature": 1} for role in ("leader", "answerer")},
    "branching.roles": ["leader"],
    "team_options.candidates": 2,
}


@pytest.mark.long
@pytest.mark.parametrize(
    ("recipe", "changes", "roles"),
    [
        ("mhgpo:small", {}, {"rewriter", "reranker", "answerer"}),
        ("opd:small", {"teacher.steps": 1}, {"searcher"}),
        ("opd:small", {"teacher.source": "start"} | UNFROZEN, {"leader", "searcher", "answerer"}),
        ("prompted_critic:small", {}, {"searcher"}),
    ],
)
def test_the_roles_that_a_small_recipe_trains(recipe, changes, roles, tmp_path):
    jaxagents.train(recipe, tmp_path, TINY | changes)
    (line,) = lines(tmp_path / "metrics.jsonl")
    counts = {key: value for key, value in line.items() if key.endswith("/trained_tokens")}
    assert {key.split("/")[1] for key, count in counts.items() if count} == roles


@pytest.mark.long
@pytest.mark.parametrize(
    ("recipe", "changes", "roles"),
    [
        ("agentflow:small", {"warm_start.tasks": "world:sums/train"}, {"planner"}),
        (
            "collab_writing:small",
            {"team_options.writers": 2},
            {"planner", "writer1", "writer2", "reviewer"},
        ),
        ("collab_writing:small", {"team_options.schedule": "solo"}, {"agent"}),
    ],
)
def test_after_its_warm_start_a_small_recipe_trains_only_the_roles_that_decide(
    recipe, changes, roles, tmp_path, bubblewrap
):
    model = write_checkpoint(tmp_path / "model", "llama", {"max_position_embeddings": 1024})
    passages = [jaxagents.Passage("Ice", "Ice is cold.")]
    task = jaxagents.Task("Ice", "cold", passages=passages, info={"source": "Ice is cold."})
    settings = {"model.name": str(model), "data.train": [task]}
    settings |= {"warm_start": {"steps": 1, "batch": 1}, "role.max_tokens": 16}
    jaxagents.train(recipe, tmp_path / "run", TINY | settings | changes)
    (line,) = lines(tmp_path / "run/metrics.jsonl")
    counts = {key: value for key, value in line.items() if key.endswith("/trained_tokens")}
    assert {key.split("/")[1] for key, count in counts.items() if count} == roles


def test_single_hops_fill_in_earlier_answers_and_ask_once_about_a_subject(tmp_path):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/single_hops.py"))
    paragraphs = [{"title": t, "paragraph_text": f"On {t}."} for t in ("Tarn", "Ela")]
    hops = [
        {"question": "Tarn >> owned by", "answer": "Ela", "paragraph_support_idx": 0},
        {"question": "When was #1 born?", "answer": "1901", "paragraph_support_idx": 1},
    ]
    musique = {"paragraphs": paragraphs, "question_decomposition": hops}
    facts = [["Orm", "father", "Ulf"], ["Orm", "mother", "Asa"]]
    wiki = {"context": [["Orm", ["On Orm."]]], "evidences": facts}
    rows = [{"question": "Q", "answer": "A"} | row for row in (musique, musique, wiki)]
    (file := tmp_path / "tasks.json").write_text(json.dumps(rows))
    file.write_text(json.dumps(list(example["single_hops"](read_tasks(file)))))
    assert [(t.question, t.answers, len(t.passages)) for t in read_tasks(file)] == [
        ("Tarn owned by what?", ("Ela",), 2),
        ("When was Ela born?", ("1901",), 2),
        ("What is the father of Orm?", ("Ulf",), 1),
    ]


@pytest.mark.parametrize("recipe", ["mhgpo:small", "agentflow:small", "opd:small"])
def test_both_sides_of_the_popqa_split_have_both_kinds_of_question(recipe, real_data):
    config = build_config(recipe)
    data = config.data
    whole = read_tasks(real_data / "popqa/whole.json.gz")

    def questions(sources):
        sources = [sources] if isinstance(sources, str) else sources
        ranges = [bounds(without_range(source)[1]) for source in sources if "popqa" in source]
        return [task.question for start, stop in ranges for task in whole[start:stop]]

    train, held_out = questions(data.train), questions(data.eval)[: data.eval_limit]
    train += questions(config.warm_start.tasks or [])
    assert (len(train), len(held_out)) == (800, 200)
    assert [sum("born" in question for question in side) for side in (train, held_out)] == [
        443,
        100,
    ]
