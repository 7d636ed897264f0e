"""Holds the data sources and the layers of settings that several recipes share."""

from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from jaxagents.config.recipes import Preset, sized

WIKIPEDIA = "hf:PeterJinGo/wiki-18-corpus/wiki-18.jsonl.gz"
NQ = "hf:RUC-NLPIR/FlashRAG_datasets/nq/train.jsonl"
HOTPOTQA = "hf:hotpotqa/hotpot_qa/distractor:train"
HOTPOTQA_DEV = "hf:hotpotqa/hotpot_qa/distractor:validation"
# HippoRAG 2's sample of PopQA has 1,000 questions, with their paragraphs. The first 457 ask for an
# occupation and the rest for a birthplace, so 100 from each side of that line are held out.
POPQA_WHOLE = "hf:osunlp/HippoRAG_2/popqa.json"
POPQA = [f"{POPQA_WHOLE}[:357]", f"{POPQA_WHOLE}[557:]"]
POPQA_DEV = f"{POPQA_WHOLE}[357:557]"

ACCELERATOR = {"eval.every": 25}
"""This is the first layer of every `paper` size."""

TINY = {
    "model.remat": "none",
    "warm_start": {"batch": 12, "learning_rate": 3e-3},
    "loss.drop_flat": True,
    "optimizer": {"learning_rate": 5e-4, "warmup_steps": 5, "decay_steps": 300},
    "critic.learning_rate": 5e-4,
    "learner.pack_tokens": [1024],
    "sampler": {"decode_rows": [128], "prefill_tokens": [1024], "steps_per_dispatch": 8},
    "eval": {"every": 50, "samples": 2},
    "checkpoint.every": 50,
}
"""This is the first layer of every `demo` size."""

# These are MultiAgent-OPD's settings, which its baselines share.
_SEARCH: dict[str, list[Mapping[str, Any]]] = {
    "paper": [
        ACCELERATOR,
        {
            "steps": 200,
            "model.name": "Qwen/Qwen3-4B-Instruct-2507",
            "data": {
                "train": [NQ, HOTPOTQA],
                "eval": HOTPOTQA_DEV,
                "eval_limit": 500,
                "corpus": WIKIPEDIA,
                "encoder": "intfloat/e5-base-v2",
            },
            "role": {"max_prompt_tokens": 3584, "max_tokens": 512},
            "rollout.tasks": 32,
            "branching.group": 5,
            "learner.minibatches": 2,
            "optimizer.learning_rate": 1e-6,
            "eval.samples": 4,
        },
    ],
    "small": [
        {
            "steps": 20,
            "model.name": "HuggingFaceTB/SmolLM2-135M-Instruct",
            "data": {"train": HOTPOTQA, "eval": HOTPOTQA_DEV, "eval_limit": 100},
            "team_options": {"prompts": "guided", "hits": 1, "passage_tokens": 56},
            # So small a model is too seldom exactly right to learn from EM.
            "reward_options.metric": Preset("hotpotqa_f1"),
            "role": {"max_prompt_tokens": 320, "max_tokens": 12, "temperature": 0.8},
            "rollout.tasks": 4,
            "branching.group": 5,
            "loss.drop_flat": True,
            "optimizer": {"learning_rate": 2e-5, "warmup_steps": 2},
            "checkpoint.every": 5,
        }
    ],
    "demo": [
        TINY,
        {
            "steps": 100,
            "model.name": "tiny",
            "data": {"train": "world:train", "eval": "world:test"},
            "team_options.prompts": "terse",
            "role": {"max_prompt_tokens": 118, "max_tokens": 10},
            "warm_start": {
                "source": "jaxagents.demo.warm_starts.loop:demonstrations",
                "steps": 1200,
            },
            "rollout.tasks": 24,
            "branching.group": 5,
            "loss.kl": 0.005,
        },
    ],
}


def search_recipe(size: str, common: Mapping[str, Any], **by_size: Mapping[str, Any]) -> ConfigDict:
    """Returns a config: the shared settings, then `common`, then the recipe's for that size."""
    sizes = {name: [*layers, common, by_size.get(name, {})] for name, layers in _SEARCH.items()}
    return sized(size, {}, **sizes)
