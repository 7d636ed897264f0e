"""For a machine with one GPU and no network: checks bfloat16, and times us beside transformers.

Weights are random. Each system runs in a process of its own, so each has the whole device.
Prints a JSON line for each shape and system, and fails if bfloat16 strays from float32.
"""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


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


def config(family: str, *sizes: int, tied: bool) -> dict[str, Any]:
    names = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads")
    names += ("num_key_value_heads", "head_dim", "vocab_size")
    fixed = {"model_type": family, "tie_word_embeddings": tied, "max_position_embeddings": 8192}
    return dict(zip(names, sizes, strict=True)) | fixed


SHAPES = {
    "tiny": Shape(config("qwen3", 2, 64, 128, 4, 2, 16, 512, tied=True), 2, 4, 48, 8),
    "0.6b": Shape(config("qwen3", 28, 1024, 3072, 16, 8, 128, 151_936, tied=True)),
    # Llama 3.1 8B with 6 of its 32 layers. All 32 need 128 GB of float32 training state.
    "8b": Shape(config("llama", 6, 4096, 14_336, 32, 8, 128, 128_256, tied=False)),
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

    from jaxagents import stopwatch
    from jaxagents.buckets import round_up
    from jaxagents.credit.table import Target
    from jaxagents.generation import Request
    from jaxagents.learning.learner import Learner
    from jaxagents.learning.optimizer import Optimizer
    from jaxagents.model.architecture import Architecture
    from jaxagents.model.decoder import init_params
    from jaxagents.model.sharding import make_mesh, param_shardings
    from jaxagents.run.backend import pass_settings
    from jaxagents.sampling.replica import SamplerSettings
    from jaxagents.sampling.sampler import Sampler
    from jaxagents.tree import Call, Reply

    arch, mesh = Architecture.from_config(shape.config), make_mesh(fsdp=1)
    params = jax.jit(init_params, static_argnums=0)(arch, jax.random.key(0))
    # At a real model's width, matrices need its smaller scale. Norms stay at one.
    params = jax.tree.map_with_path(lambda p, x: x if "norm" in p[-1].key else x / 4, params)
    params = jax.device_put(params, param_shardings(params, arch, mesh))
    prompts = map(tuple, shape.prompts().tolist())
    requests = [Request(prompt, shape.new_tokens, seed) for seed, prompt in enumerate(prompts)]
    length = shape.prompt_tokens + shape.new_tokens
    sizes = {"decode_rows": (len(requests),), "prefill_tokens": (4 * shape.prompt_tokens,)}
    sampler = Sampler(SamplerSettings(arch, arch.vocab, (), length, jnp.bfloat16, **sizes), mesh)
    sampler.publish("policy", params)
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

    targets = [
        Target(Call("", Reply("", ids=tuple(done[r].ids)), prompt=r.prompt), n % 2 - 0.5, 1e-3)
        for n, r in enumerate(requests)
    ]
    tokens = shape.questions * (shape.prompt_tokens + shape.group * shape.new_tokens)

    def gradient(dtype: Any) -> tuple[Learner, Any, np.ndarray]:
        learner = Learner(
            pass_settings(arch, dtype, mesh), Optimizer(), mesh, [round_up(tokens, 512)]
        )
        (pack,) = batch = learner.prepare(targets)
        grads = learner.gradient(params, batch)[0]
        return learner, grads, np.asarray(pack.log_probs)[0, : len(pack.tries[0].rows)]

    _, exact, exact_log_probs = gradient(jnp.float32)
    learner, rounded, log_probs = gradient(jnp.bfloat16)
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
        "fused_attention": bool(pass_settings(arch, jnp.bfloat16, mesh).fused_attention),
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


def main() -> int:
    systems = {"jaxagents": run_jaxagents, "transformers": run_transformers}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="+", choices=SHAPES)
    parser.add_argument("--system", choices=systems, help="run only this one, in this process")
    args = parser.parse_args()
    failed = False
    for name in args.shapes:
        if args.system:
            result = systems[args.system](SHAPES[name])
            print(json.dumps({"shape": name, "system": args.system, **result}), flush=True)
            failed |= not result.get("passed", True)
        else:
            for system in systems:
                failed |= bool(
                    subprocess.call([sys.executable, __file__, name, "--system", system])
                )
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
