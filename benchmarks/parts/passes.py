"""Checks bfloat16 against float32, and times prefill, decoding and update beside transformers."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from parts.shapes import CONFIGS, random_weights


class Shape(NamedTuple):
    config: dict[str, Any]
    questions: int = 4
    group: int = 8
    prompt_tokens: int = 384
    new_tokens: int = 64

    def prompts(self) -> np.ndarray:
        """A row for each call. The calls of a group have the same prompt."""
        rng = np.random.default_rng(0)
        distinct = rng.integers(
            self.config["vocab_size"], size=(self.questions, self.prompt_tokens)
        )
        return np.repeat(distinct, self.group, axis=0)


SHAPES = {
    "tiny": Shape(CONFIGS["tiny"], 2, 4, 48, 8),
    "0.6b": Shape(CONFIGS["0.6b"]),
    # All 32 layers need 128 GB of float32 training state.
    "8b": Shape(CONFIGS["8b"] | {"num_hidden_layers": 6}),
}


def warm_seconds(work: Callable[[], Any]) -> float:
    work()
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def run_jaxagents(shape: Shape) -> dict[str, Any]:
    import jax
    import jax.numpy as jnp
    import optax

    from jaxagents.backends.choice import local_backend
    from jaxagents.backends.placement import Placement
    from jaxagents.config.recipes import build_config
    from jaxagents.credit.table import Target
    from jaxagents.learning.learner import Learner
    from jaxagents.learning.optimizer import Optimizer
    from jaxagents.models.buckets import round_up
    from jaxagents.models.families import read_architecture
    from jaxagents.models.sharding import make_mesh
    from jaxagents.sampling.sampler import Sampler
    from jaxagents.support import stopwatch
    from jaxagents.types.engine import Request
    from jaxagents.types.tree import Call, Reply

    arch, mesh = read_architecture(shape.config), make_mesh(fsdp=1)
    prompts = map(tuple, shape.prompts().tolist())
    requests = [Request(prompt, shape.new_tokens, seed) for seed, prompt in enumerate(prompts)]
    sizes = {
        "role": {"max_prompt_tokens": shape.prompt_tokens, "max_tokens": shape.new_tokens},
        "sampler.pool_tokens": 16_384,
        "sampler.decode_rows": [len(requests)],
        "sampler.prefill_tokens": [shape.questions * shape.prompt_tokens],
    }
    wide, narrow = (
        Placement(
            build_config(sizes, {"model.dtype": dtype}), arch, mesh, local_backend("accelerator")
        )
        for dtype in ("float32", "bfloat16")
    )
    params = random_weights(wide.layout(jnp.float32))
    sampler = Sampler(narrow.sampler_settings(arch.vocab, ()), mesh)
    sampler.publish({"policy": params})
    for _ in range(2):
        sampler.reset()
        done, start = {}, time.perf_counter()
        with stopwatch.recording() as phases:
            for request in requests:
                sampler.submit(request)
            while len(done) < len(requests):
                done.update(sampler.advance())
        sampling = time.perf_counter() - start
    sampler.withdraw(["policy"])

    calls = [
        Call(
            "",
            Reply("", ids=tuple(done[r].ids)),
            prompt=r.prompt,
            log_probs=tuple(done[r].log_probs),
        )
        for r in requests
    ]
    targets = [Target(call, n % 2 - 0.5, 1e-3) for n, call in enumerate(calls)]
    tokens = shape.questions * (shape.prompt_tokens + shape.group * shape.new_tokens)

    def gradient(placement: Placement) -> tuple[Learner, Any, np.ndarray]:
        learner = Learner(
            placement.pass_settings(arch.vocab), Optimizer(), mesh, [round_up(tokens, 512)]
        )
        (pack,) = batch = learner.prepare(targets)
        grads = learner.gradient(params, batch)[0]
        return learner, grads, np.asarray(pack.log_probs[0])[0, : len(pack.tries[0].rows)]

    _, exact, exact_log_probs = gradient(wide)
    learner, rounded, log_probs = gradient(narrow)
    error = jax.jit(lambda a, b: optax.tree.norm(optax.tree.sub(a, b)) / optax.tree.norm(b))
    check = {
        "log_prob_gap": float(np.abs(log_probs - exact_log_probs).mean()),
        "gradient_error": float(error(rounded, exact)),
    }
    del exact, rounded
    state = learner.init(params)

    def update() -> None:
        nonlocal state
        state = jax.block_until_ready(learner.update(state, targets, 1e-6)[0])

    return {
        "device": jax.devices()[0].device_kind,
        "fused_attention": narrow.fused_attention(),
        "bfloat16": check,
        "passed": all(value < 0.1 for value in check.values()),
        "prefill_s": phases["prefill"],
        "decode_s": sampling - phases["prefill"],
        "update_s": warm_seconds(update),
    }


def run_transformers(shape: Shape) -> dict[str, Any]:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    device = "cuda" if torch.cuda.is_available() else "cpu"
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**shape.config))
    prompts, new = torch.tensor(shape.prompts(), device=device), shape.new_tokens

    def generate(count: int) -> Any:
        mask, lengths = torch.ones_like(prompts), {"min_new_tokens": count, "max_new_tokens": count}
        return model.generate(
            prompts, attention_mask=mask, do_sample=True, top_k=0, **lengths
        ).cpu()

    model.to(torch.bfloat16).eval()
    prefill, sampling = warm_seconds(lambda: generate(1)), warm_seconds(lambda: generate(new))
    sequences = generate(new).to(device)
    optimizer = torch.optim.AdamW(model.float().train().parameters(), 1e-6, fused=True)

    def update() -> float:
        for rows in sequences.split(shape.group):
            with torch.autocast(device, torch.bfloat16):
                logits = model(rows[:, :-1], logits_to_keep=new, use_cache=False).logits
            targets = rows[:, -new:].flatten()
            torch.nn.functional.cross_entropy(logits.float().flatten(0, 1), targets).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return model.lm_head.weight[0, 0].item()  # Waits for the device.

    return {
        "device": torch.cuda.get_device_name() if device == "cuda" else "cpu",
        "prefill_s": prefill,
        "decode_s": sampling - prefill,
        "update_s": warm_seconds(update),
    }
