"""Computes the benchmarks' figures, from what a model's passes need and what a device can do."""

import time
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxagents.assembly.models import Model
from jaxagents.backends.devices import DEVICES, Device
from jaxagents.credit.table import Target
from jaxagents.learning.packing import build_tries
from jaxagents.models.architecture import Architecture
from jaxagents.models.products import project
from jaxagents.runs.logs.usage import peak_gb


def known_device() -> Device | None:
    """Returns the maker's figures for this process's devices, if we have them."""
    kind = jax.local_devices()[0].device_kind
    return next((device for device in DEVICES.values() if device.kind == kind), None)


def described(model: Model) -> dict[str, Any]:
    """Returns the devices, what was chosen for the model on them, and the peak memory so far."""
    return {
        "device": f"{jax.device_count()} x {jax.local_devices()[0].device_kind}",
        "layers": model.arch.layers,
        "width": model.arch.width,
        "dtype": str(model.dtype),
        "fused_attention": model.fused_attention(),
        "sizes": model.sizes(),
        "peak_gb": peak_gb(),
    }


def update_figures(model: Model, targets: Sequence[Target], seconds: float) -> dict[str, Any]:
    """Returns an update's rates, from this host's `targets`.

    They count the products that distinct tokens need: no remat, padding or repeated ancestor, and
    no gradient of a frozen weight.
    """
    (trie,) = build_tries(targets, [2**31])
    tokens = len(trie.tokens)
    weights = forward_flops(model.arch, tokens, len(trie.rows), 0)
    attention = forward_flops(model.arch, 0, 0, tokens + sum(trie.positions))
    passes = 4 if model.config.loss.kl else 3  # A backward pass is worth two forward ones.
    flops = (passes - 1 if model.lora else passes) * weights + passes * attention
    flops_per_s = flops / seconds / len(model.mesh.local_devices)
    device = known_device()
    return {
        "distinct_trained_tokens": tokens,
        "trained_tokens_per_s": tokens / seconds,
        "update_tflops": flops_per_s / 1e12,
        "mfu": device and flops_per_s / device.flops,
    }


def forward_flops(arch: Architecture, tokens: float, rows: float, pairs: float) -> float:
    """Returns the operations that a dense model's forward pass needs, with no padding.

    The pass has so many `tokens`, `rows` that need logits, and `pairs` of tokens that attend.
    """
    projections = 2 * (arch.heads + arch.kv_heads) * arch.head_size + 3 * arch.mlp_width
    layer = tokens * arch.width * projections + pairs * 2 * arch.heads * arch.head_size
    return 2 * (arch.layers * layer + rows * arch.vocab * arch.width)


def matmul_rates(dtype: Any) -> list[float]:
    """Returns one device's operations a second on a large square product, in each of 11 tries."""
    size = 2048 if jax.default_backend() == "cpu" else 8192
    matrix = jnp.ones((size, size), dtype)
    product = jax.jit(project)
    rates = []
    for _ in range(12):
        start = time.perf_counter()
        product(matrix, matrix).block_until_ready()
        rates.append(2 * size**3 / (time.perf_counter() - start))
    return rates[1:]  # The first try compiles.
