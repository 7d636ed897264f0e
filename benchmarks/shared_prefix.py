"""Measures what a shared prefix gains in the update of a dense model and of a hybrid one.

Each has 4 layers of width 512, on random weights. Two prompts of 256 tokens each get 8
replies of 32. Unshared, every call has a prompt of its own.
"""

import json
import time
from statistics import median

import jax
import numpy as np

from jaxagents.backends.choice import local_backend
from jaxagents.backends.placement import Placement
from jaxagents.config.recipes import build_config
from jaxagents.credit.table import Target
from jaxagents.learning.learner import Learner
from jaxagents.learning.optimizer import Optimizer
from jaxagents.models.decoder import init_params
from jaxagents.models.families import read_architecture
from jaxagents.models.sharding import make_mesh
from jaxagents.types.tree import Call, Reply

PROMPTS, GROUP, PROMPT_TOKENS, REPLY_TOKENS, VOCAB = 2, 8, 256, 32, 4096
HYBRID = {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 4,
    "max_position_embeddings": 4096,
    "hidden_size": 512,
    "intermediate_size": 1792,
    "vocab_size": VOCAB,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "linear_num_key_heads": 8,
    "linear_num_value_heads": 8,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
SHAPES = {"dense": HYBRID | {"model_type": "qwen3"}, "hybrid": HYBRID}


def targets(shared: bool) -> list[Target]:
    """Returns the calls to train on, whose groups may or may not share a prompt."""
    rng = np.random.default_rng(0)
    prompts = rng.integers(VOCAB, size=(PROMPTS * GROUP, PROMPT_TOKENS))
    prompts = np.repeat(prompts[:PROMPTS], GROUP, axis=0) if shared else prompts
    replies = rng.integers(VOCAB, size=(len(prompts), REPLY_TOKENS))
    return [
        Target(Call("", Reply("", ids=tuple(reply)), prompt=tuple(prompt)), imitation_weight=1e-3)
        for prompt, reply in zip(prompts.tolist(), replies.tolist(), strict=True)
    ]


def measure(shape: dict) -> dict[str, float]:
    """Returns the seconds of a gradient with and without shared prompts, and their ratio."""
    arch = read_architecture(shape)
    mesh = make_mesh(fsdp=1)
    backend = local_backend()
    config = build_config(
        {"role": {"max_prompt_tokens": PROMPT_TOKENS, "max_tokens": REPLY_TOKENS}}
    )
    settings = Placement(config, arch, mesh, backend).pass_settings(VOCAB)
    params = jax.jit(init_params, static_argnums=0)(arch, jax.random.key(0))
    seconds = {}
    for name, pack in (("shared_s", 512), ("unshared_s", 320)):  # Each fits its tries closely.
        learner = Learner(settings, Optimizer(), mesh, [pack], backend.stream(mesh))
        batch = learner.prepare(targets(name == "shared_s"))
        times = []
        jax.block_until_ready(learner.gradient(params, batch[:2]))
        for _ in range(3):
            start = time.perf_counter()
            jax.block_until_ready(learner.gradient(params, batch))
            times.append(time.perf_counter() - start)
        seconds[name] = median(times)
    return seconds | {"gain": seconds["unshared_s"] / seconds["shared_s"]}


if __name__ == "__main__":
    for name, shape in SHAPES.items():
        figures = {key: round(value, 2) for key, value in measure(shape).items()}
        print(json.dumps({"model": name, **figures}), flush=True)
