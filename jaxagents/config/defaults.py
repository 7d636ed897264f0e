"""Every config key and its default. docs/configuration.md explains them."""

from typing import Any

AUTO = "auto"
REQUEST_FIELDS = ("max_tokens", "temperature", "seed")


def defaults() -> dict[str, Any]:
    return {
        "seed": 0,
        "steps": 100,
        "token_budget": 0,
        "model": {
            "name": "HuggingFaceTB/SmolLM2-135M-Instruct",
            "dtype": AUTO,
            "remat": AUTO,
            "fused_attention": True,
            "replay_routing": True,
        },
        "lora": {"rank": 0, "alpha": 16.0, "targets": ["q", "k", "v", "o", "gate", "up", "down"]},
        "team": "",
        "team_options": {},
        "tools": [],
        "tool_options": {},
        "reward": "jaxagents.teams.answers:answer_reward",
        "reward_options": {},
        # `role` holds what all roles have in common, and `roles` what one of them has of its own.
        "role": {
            "system": "",
            "temperature": 1.0,
            "top_p": 1.0,
            "top_k": 0,
            "max_tokens": 128,
            "max_prompt_tokens": 1024,
            "weights": "policy",
            "chat": True,
            "template_args": {},
            "ignore_eos": False,
            "url": "",
            "model": "",
            "key_variable": "",
            "request_fields": list(REQUEST_FIELDS),
        },
        "roles": {},
        "data": {
            "train": "",
            "weights": [],
            "eval": "",
            "eval_limit": 0,
            "corpus": "",
            "encoder": "",
            "fields": {},
        },
        "rollout": {
            "tasks": 8,
            "tool_timeout": 120.0,
            "max_calls": 256,
            "failure_reward": 0.0,
            "max_excluded": 0.5,
            "overlap": False,
            "lag": 0,
            "refill": False,
            "refill_rounds": 4,
            "overlong_buffer": 0,
            "overlong_penalty": 1.0,
            "earlier_every": 25,
        },
        "branching": {
            "rule": "fof",
            "group": 4,
            "roles": [],
            "probabilities": [],
            "factors": [],
            "options": {},
        },
        "credit": {"rule": "outcome", "options": {}, "advantage": "zscore", "shuffle": False},
        "teacher": {"source": "", "recipe": "", "steps": 100},
        "critic": {"learning_rate": 1e-5, "clip": 0.2},
        "loss": {
            "rule": "ppo",
            "options": {},
            "average": "role",
            "clip_low": 0.2,
            "clip_high": 0.2,
            "dual_clip": 0.0,
            "kl": 0.001,
            "kl_estimator": "k3",
            "anchor": "start",
            "entropy": 0.0,
            "importance_cap": AUTO,
            "drop_flat": False,
        },
        "optimizer": {
            "learning_rate": 1e-5,
            "warmup_steps": 0,
            "decay_steps": 0,
            "beta1": 0.9,
            "beta2": 0.999,
            "eps": 1e-8,
            "weight_decay": 0.0,
            "max_grad_norm": 1.0,
        },
        "learner": {"minibatches": 1, "epochs": 1, "pack_tokens": AUTO},
        "sampler": {
            "pool_tokens": AUTO,
            "decode_rows": AUTO,
            "prefill_tokens": AUTO,
            "steps_per_dispatch": 16,
        },
        "warm_start": {
            "source": "",
            "eval": "",
            "steps": 0,
            "batch": 16,
            "learning_rate": 1e-5,
            "seed": 0,
        },
        "eval": {
            "every": 0,
            "patience": 0,
            "samples": 1,
            "sample": False,
            "team_options": {},
            "reward_options": {},
        },
        "checkpoint": {"every": 25, "keep": 2},
        "log": {"episodes_every": 10, "trees": 4, "profile_steps": [], "trackers": ["tensorboard"]},
        "mesh": {"data": 1, "fsdp": -1, "tensor": 1, "sampler_devices": 0},
        "backend": AUTO,
        "redact": [],
    }


AUTOMATIC = {
    "loss.importance_cap": 1.0,
    "learner.pack_tokens": [1],
    "sampler.pool_tokens": 1,
    "sampler.decode_rows": [1],
    "sampler.prefill_tokens": [1],
}
"""Keys that the device decides unless they are given, each with a value of the right type."""

ROLE_ONLY = {"kl": 0.0, "credit": "", "learning_rate": 0.0}
"""Keys of `roles.NAME` that otherwise come from `loss`, `credit` and `optimizer`."""

OPEN_SECTIONS = (
    r"(eval\.)?(team|reward)_options|(credit|branching|loss)\.options|data\.fields|tool_options\.[^.]+"
    r"|role\.template_args"
    r"|roles\.[^.]+\.(template_args|credit_options)"
)
"""A pattern for the sections that take any key, with any value."""

FUNCTIONS = r"team|reward|(credit|branching|loss)\.rule|roles\.[^.]+\.credit"
"""A pattern for the keys whose value is a function, or its `module:name` or `file.py:name`."""
FUNCTIONS_OR_DATA = ("warm_start.source", "data.weights")

SOURCES = ("data.train", "data.eval", "data.corpus")
"""Keys whose value names data, or holds it."""
