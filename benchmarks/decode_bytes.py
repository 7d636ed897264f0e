"""Counts the bytes that one step of decoding moves on an H100, from the compiled program.

It needs the extra `compile`, and no GPU. The case is Qwen3-0.6B's shape with 128 rows: 32 prompts
of 512 to 2,048 tokens, each with 4 replies that are 256 tokens in. The floor is the weights once,
and each distinct key and value once.

Each kernel is charged all of its operands and results, as if no cache held any. The exceptions are
arrays that it only indexes: a gather is charged what it gathers, a scatter what it writes, and
cuDNN's paged kernel each page in its table up to the length, padding included.

With --portable it counts the path that has no fused kernel. That program's size is the bucket that
these calls fall in, and its gathers are charged for the whole bucket.
"""

import argparse
import json
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxagents.backends.backend import Backend
from jaxagents.backends.compiling import sampler_arguments
from jaxagents.backends.hlo import Instruction, Program
from jaxagents.backends.offline import absent_devices, compile_offline
from jaxagents.backends.placement import Placement
from jaxagents.cli.bench.shapes import QWEN3_0_6B
from jaxagents.config.recipes import build_config
from jaxagents.models.decoder import param_shapes
from jaxagents.models.families import read_architecture
from jaxagents.models.sharding import make_mesh
from jaxagents.sampling.batches import decode_batch
from jaxagents.sampling.live_call import LiveCall
from jaxagents.sampling.prefix_cache import PrefixCache
from jaxagents.sampling.programs import SamplerSettings, decoding
from jaxagents.types.engine import Request

PROMPTS, GROUP, REPLY = np.linspace(512, 2048, 32).astype(int).tolist(), 4, 256
_VIEWS = ("parameter", "get-tuple-element", "bitcast", "tuple", "constant")


def live_calls(settings: SamplerSettings) -> list[LiveCall]:
    """Returns the case's calls, with the pages that the sampler's own cache gives them."""
    rng = np.random.default_rng(0)
    calls = []
    cache = PrefixCache(settings.pages, settings.attention.page)
    for length in PROMPTS:
        request = Request(tuple(rng.integers(settings.vocab, size=length).tolist()), 2 * REPLY)
        for _ in range(GROUP):
            calls.append(LiveCall(request, cache.acquire("", request.prompt[:-1], 2 * REPLY)))
            calls[-1].completion.ids = [0] * REPLY
    return calls


def pages_read(calls: Sequence[LiveCall], reads: Any, page: int) -> dict[int, int]:
    """Returns the pages that each call of the paged kernel reads, by its batch size."""
    unshared = np.array([call.position + 1 for call in calls]) - reads.skipped
    return {
        len(lengths): int(np.maximum(-(-lengths // page), 1).sum())
        for lengths in (unshared, reads.common.lengths)
    }


def moved(program: Program, kernel: Instruction, pages: dict[int, int]) -> tuple[str, int]:
    """Returns the kind of one kernel, and the bytes that it reads and writes."""
    operands = [_bytes([program.named[name]]) for name in kernel.operands]
    if "__cudnn$fmha" in kernel.attributes:
        queries, keys = (program.named[name].results[0] for name in kernel.operands[:2])
        operands[1] = operands[2] = keys.bytes // keys.shape[0] * pages[queries.shape[0]]
        return "attention", sum(operands) + _bytes([kernel])
    kind = "products" if "gemm" in kernel.name or "cublas" in kernel.attributes else "all else"
    if kernel.operation != "fusion":
        return kind, sum(operands) + _bytes([kernel])
    inside = program.computations[kernel.calls[0]]
    written = _bytes([kernel])
    for parameter in (op for op in inside if op.operation == "parameter"):
        size, users = _bytes([parameter]), _users(inside, parameter)
        if all(user.operation == "gather" and user.operands[0] == name for user, name in users):
            operands[operands.index(size)] = min(size, _bytes([user for user, _ in users]))
        elif all(user.operation == "scatter" and user.operands[0] == name for user, name in users):
            operands[operands.index(size)] = 0
            written += _bytes([program.named[user.operands[2]] for user, _ in users]) - size
    return kind, sum(operands) + written


def _users(inside: list[Instruction], of: Instruction) -> list[tuple[Instruction, str]]:
    """Returns what reads an array or a view of it, each instruction with the name that it reads."""
    users = []
    for user in inside:
        if of.name in user.operands:
            users += _users(inside, user) if user.operation == "bitcast" else [(user, of.name)]
    return users


def _bytes(instructions: Sequence[Instruction]) -> int:
    return sum(array.bytes for instruction in instructions for array in instruction.results)


def measure(config: dict[str, Any], fused: bool) -> dict[str, Any]:
    """Compiles a step of decoding, and returns its gigabytes by kind of kernel beside the floor."""
    arch = read_architecture(config)
    mesh = make_mesh(devices=absent_devices("h100", 1))
    rows = len(PROMPTS) * GROUP
    recipe = build_config("mhgpo", {"sampler.decode_rows": [rows], "model.fused_attention": fused})
    placement = Placement(recipe, arch, mesh, Backend("gpu", 59 << 30, present=False))
    settings = placement.sampler_settings(arch.vocab, (0,))
    calls = live_calls(settings)
    batch = decode_batch(settings, calls, rows, [])
    traced = decoding(settings.joins_weights).trace(*sampler_arguments(placement, settings, batch))
    program = Program(compile_offline(traced).as_text())
    (loop,) = (op for op, _ in program.walk() if op.operation in ("while", "conditional"))
    pages = pages_read(calls, batch[1], settings.attention.page) if fused else {}
    total = Counter[str]()
    for kernel in (op for name in loop.calls for op in program.computations[name]):
        if kernel.operation not in _VIEWS:
            kind, size = moved(program, kernel, pages)
            total[kind] += size
    weights = sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(param_shapes(arch)))
    tokens = sum(PROMPTS) + len(PROMPTS) * GROUP * REPLY
    floor = 2 * (weights + tokens * 2 * arch.layers * arch.kv_heads * arch.head_size)
    return {
        "moved_gb": {kind: round(size / 1e9, 2) for kind, size in total.items()},
        "floor_gb": round(floor / 1e9, 2),
        "times_the_floor": round(total.total() / floor, 3),
    }


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--portable", action="store_true", help="with model.fused_attention=false")
    print(json.dumps(measure(QWEN3_0_6B, fused=not parser.parse_args().portable)))
