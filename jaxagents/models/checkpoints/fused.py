"""Splits and joins the tensors that hold all of a layer's experts.

`gate_up_proj` holds the gate and up matrices, and `down_proj` the down matrices. In the layout that
is called `fused`, they are [experts, outputs, inputs], and the gate's rows come first. gpt-oss's is
called `interleaved`. There gate and up take turns, and the tensors are [experts, inputs, outputs]
unless they are quantised. Its biases end in `_bias`.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxagents.models.architecture import Architecture
from jaxagents.models.decoder import Params
from jaxagents.types.errors import UserError

FUSED = {"gate_up_proj": ("gate", "up"), "down_proj": ("down",)}
"""Each fused tensor, and the matrices that it joins."""


@dataclass(frozen=True)
class _Part:
    """Stands for one expert's matrix or bias in a fused tensor. It reads only what is indexed."""

    fused: Any  # [experts, outputs, inputs], or [experts, outputs]
    expert: int
    rows: range

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.rows), *self.fused.shape[2:])

    def __getitem__(self, index: tuple) -> np.ndarray:
        rows = self.rows[index[0]]
        return self.fused[self.expert, slice(rows.start, rows.stop, rows.step), *index[1:]]


def split_experts(stored: dict[str, Any], arch: Architecture) -> dict[str, Any]:
    """Replaces each fused tensor in `stored` by the experts' own tensors that it holds."""
    for name, fused in list(stored.items()):
        module, _, kind = name.removesuffix("_bias").rpartition(".")
        if not (arch.experts and module.endswith(".experts") and kind in FUSED):
            continue
        parts, is_bias = FUSED[kind], name.endswith("_bias")
        is_interleaved = arch.experts.stored == "interleaved"
        if is_interleaved and not is_bias and isinstance(fused, np.ndarray):
            fused = fused.swapaxes(-1, -2)
        widths = (arch.experts.width, arch.width)
        rows, columns = widths[::-1] if kind == "down_proj" else widths
        wanted = [arch.experts.total, len(parts) * rows, columns][: 2 if is_bias else 3]
        if list(fused.shape) != wanted:
            raise UserError(
                f"The model has fused experts of shape {list(fused.shape)} in {name}. "
                f"By its config.json, [experts, outputs, inputs] is {wanted}."
            )
        del stored[name]
        outputs = range(wanted[1])
        for expert, n in np.ndindex(arch.experts.total, len(parts)):
            key = f"{module}.{expert}.{parts[n]}_proj.{'bias' if is_bias else 'weight'}"
            if key in stored:
                raise UserError(f"The model holds {module} both fused and one by one.")
            own = outputs[n :: len(parts)] if is_interleaved else outputs[n * rows :][:rows]
            stored[key] = _Part(fused, expert, own)
    return stored


def joined_outputs(parts: list[np.ndarray], arch: Architecture) -> np.ndarray:
    """Joins arrays of [experts, outputs, ...] along their outputs, in the family's order."""
    assert arch.experts
    stacked = np.stack(parts, 2 if arch.experts.stored == "interleaved" else 1)
    return stacked.reshape(len(stacked), -1, *stacked.shape[3:])


def fused_experts(stack: Params, period: int, arch: Architecture) -> Iterator[tuple[str, Any]]:
    """Yields the fused tensors of one of a stack's layers, each with its name in their module."""
    assert arch.experts
    for kind, parts in FUSED.items():
        for suffix in ("", "_bias"):
            if f"expert_{parts[0]}{suffix}" in stack:
                arrays = [np.asarray(stack[f"expert_{part}{suffix}"][period]) for part in parts]
                fused = joined_outputs(arrays, arch)
                is_transposed = arch.experts.stored == "interleaved" and not suffix
                yield kind + suffix, fused.mT if is_transposed else fused
