"""Defines low-rank adapters, with which a matrix W acts as `W + alpha / rank * B A`.

That is LoRA (Hu et al. 2021). An adapter is a tree like the weights' `layers`. For a matrix `q` it
has `q_a` [periods, rank, inputs] and `q_b` [periods, outputs, rank]. Those of experts have an axis
of experts after the periods.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jaxagents.models.architecture import Architecture
from jaxagents.models.decoder import Params, from_stacks, param_shapes, stacks

PROJECTIONS = ("q", "k", "v", "o", "gate", "up", "down")
_STANDS_FOR = {
    **{"delta_qkv": {"q", "k", "v"}, "delta_out": {"o"}},
    **{name: {"experts"} for name in ("expert_gate", "expert_up", "expert_down")},
}
"""The matrices that have no target of their own name, and the targets that give each an adapter."""
_SHARES_A = {"expert_up": "expert_gate"}
"""These use another matrix's A, because transformers and peft hold the two as one matrix."""


@dataclass(frozen=True)
class Lora:
    """Holds the rank of a run's adapters, and the projections that get one."""

    rank: int
    targets: tuple[str, ...] = PROJECTIONS


def adapted(lora: Lora, stack: Params) -> list[str]:
    """Returns the names of the matrices in `stack` that get an adapter."""
    others = [name for name, targets in _STANDS_FOR.items() if targets & set(lora.targets)]
    return [name for name in (*lora.targets, *others) if name in stack]


def init_adapter(arch: Architecture, lora: Lora, key: jax.Array) -> Params:
    """Returns a new adapter. A is uniform, as in peft, and B is zero, so it changes nothing."""
    shapes = stacks(param_shapes(arch)["layers"])
    wanted = [(n, name) for n, stack in enumerate(shapes) for name in adapted(lora, stack)]
    layers: list[Params] = [{} for _ in shapes]
    for (n, name), matrix_key in zip(wanted, jax.random.split(key, len(wanted)), strict=True):
        *stacked, outputs, inputs = shapes[n][name].shape
        if name not in _SHARES_A:
            uniform = jax.random.uniform(matrix_key, (*stacked, lora.rank, inputs), minval=-1)
            layers[n][f"{name}_a"] = uniform * inputs**-0.5
        layers[n][f"{name}_b"] = jnp.zeros((*stacked, outputs, lora.rank))
    return {"layers": from_stacks(layers)}


def overlay(base: Any, trained: Any) -> Any:
    """Returns one tree with the arrays of both, where `trained` wins. Nothing is copied.

    The layers may be stacked, or a list as the sampler has them.
    """
    if isinstance(base, list):
        return [overlay(*pair) for pair in zip(base, trained, strict=True)]
    if isinstance(base, dict):
        return base | {name: overlay(base.get(name), part) for name, part in trained.items()}
    return trained


def joined(adapters: Sequence[Params]) -> Params:
    """Concatenates adapters along their rank. `Context.adapters` then picks each token's."""
    return jax.tree.map_with_path(
        lambda path, *halves: jnp.concatenate(halves, -2 if path[-1].key.endswith("_a") else -1),
        *adapters,
    )


def merged(base: Params, adapter: Params, scale: float) -> Params:
    """Returns plain float32 weights that act as `base` does with `adapter`."""
    params = jax.tree.map(lambda leaf: leaf.astype(jnp.float32), base)
    for stack, halves in zip(stacks(params["layers"]), stacks(adapter["layers"]), strict=True):
        for name in (name for name in stack if f"{name}_b" in halves):
            a, b = halves[f"{_SHARES_A.get(name, name)}_a"], halves[f"{name}_b"]
            stack[name] += scale * jnp.matmul(b, a, precision="highest")
    return params
