"""Each paper-size recipe takes two steps, with its model's config cut down in width and depth."""

from functools import cache

import pytest

import jaxagents
from jaxagents import Demonstration, Passage, Task
from jaxagents.config.recipes import build_config
from jaxagents.teams.hierarchy.searcher import Job, Tagged
from tests.checkpoints import LLAMA3_ROPE, write_checkpoint
from tests.quick import lines

# All that these models' config.json files say, but for their sizes.
PUBLISHED = {
    "meta-llama/Llama-3.1-8B-Instruct": (
        "llama",
        {
            **{"num_attention_heads": 8, "num_key_value_heads": 2, "rms_norm_eps": 1e-5},
            "rope_parameters": LLAMA3_ROPE | {"original_max_position_embeddings": 8192},
            "max_position_embeddings": 131_072,
        },
    ),
    "Qwen/Qwen2.5-7B-Instruct": (
        "qwen2",
        {
            **{"num_attention_heads": 7, "num_key_value_heads": 1, "hidden_size": 28},
            "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
            "max_position_embeddings": 32_768,
        },
    ),
    "Qwen/Qwen3-4B-Instruct-2507": (
        "qwen3",
        {
            **{"num_attention_heads": 4, "num_key_value_heads": 1},
            "rope_parameters": {"rope_type": "default", "rope_theta": 5e6},
            "max_position_embeddings": 262_144,
        },
    ),
}
PASSAGES = (Passage("Tarn", "Tarn lies on the Ela."), Passage("Orm", "Orm is a hill."))
TASKS = [
    Task(
        question,
        "Ela",
        passages=PASSAGES,
        info={"source": PASSAGES[0].text, "tests": ["assert f(1) == 1"]},
        gold={"tests": ["assert f(2) == 2"]},
    )
    for question in ("Which river is at Tarn?", "On what does Tarn lie?")
]
SMALLER = {
    "steps": 2,
    "data": {"train": TASKS, "eval": "", "corpus": "", "encoder": ""},
    "rollout.tasks": 2,
    "branching.group": 2,
    "role": {"max_prompt_tokens": 2036, "max_tokens": 12},
    "sampler": {"decode_rows": [16], "prefill_tokens": [512], "pool_tokens": 32_768},
    "learner.pack_tokens": [2048],
    "mesh.fsdp": 1,
}
PROMPT = Tagged().conversation(Job("agent", TASKS[0].question, "answer"), [])
# A random model never writes the tag, and a run whose every answer is empty is stopped.
TAUGHT_THE_TAG = {
    "source": lambda rng: [Demonstration("agent", PROMPT, "<answer>Ela")],
    **{"steps": 40, "batch": 1, "learning_rate": 2e-2},
}
SHORT_ROUNDS = {"team_options": {"rounds": 3, "message_tokens": 8}}
RECIPES = {
    **dict.fromkeys(["mhgpo", "mappo", "agentflow", "cmas", "prompted_critic"], SMALLER),
    **dict.fromkeys(["retrieve_answer", "direct_answer"], SMALLER),
    **dict.fromkeys(["search_r1", "search_r1_ppo"], SMALLER | {"warm_start": TAUGHT_THE_TAG}),
    **dict.fromkeys(["collab_writing", "collab_coding"], SMALLER | SHORT_ROUNDS),
    "opd": SMALLER | {"teacher.steps": 1},
    "selfplay": {key: value for key, value in SMALLER.items() if key != "data"} | {"data.eval": ""},
}


@pytest.fixture(scope="module")
def cut_down(tmp_path_factory):
    return cache(lambda name: write_checkpoint(tmp_path_factory.mktemp("model"), *PUBLISHED[name]))


@pytest.mark.long
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_paper_size_recipe_takes_two_steps(recipe, cut_down, tmp_path, request):
    if recipe in ("agentflow", "collab_coding"):
        request.getfixturevalue("bubblewrap")
    model = cut_down(build_config(recipe).model.name)
    jaxagents.train(recipe, tmp_path, RECIPES[recipe] | {"model.name": str(model)})
    metrics = lines(tmp_path / "metrics.jsonl")
    assert [line["step"] for line in metrics] == [1, 2]
    for line in metrics:
        assert sum(count for name, count in line.items() if name.endswith("/trained_tokens")) > 0
        assert line["log_prob_gap/max"] < 1e-3
