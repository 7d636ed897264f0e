"""Dequantises the tensors of FP8 and MXFP4 checkpoints, as far as they are indexed."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxagents.models.buckets import ceil_div
from jaxagents.types.errors import UserError

_METHODS = ("fp8", "mxfp4")
_GROUP = 32
"""So many of MXFP4's numbers share a scale. They take 16 bytes."""
_FP4 = np.arange(16, dtype=np.uint8).view(jnp.float4_e2m1fn).astype(np.float32)
_FP4_PAIRS = np.stack([np.tile(_FP4, 16), np.repeat(_FP4, 16)], -1)
"""[256, 2]: the two numbers in each byte, low half first."""


def check_quantisation(config: Mapping[str, Any]) -> None:
    """Refuses a `config.json` whose weights are quantised in a way that cannot be read."""
    quantisation = config.get("quantization_config")
    if quantisation and (method := quantisation.get("quant_method")) not in _METHODS:
        raise UserError(
            f"The model's quantization_config has the method {method!r}. Only "
            f"{' and '.join(_METHODS)} can be read, so use the model's unquantised checkpoint."
        )


@dataclass(frozen=True)
class _Fp8:
    """Stands for matrices of 8-bit floats, with a scale for each block of rows and columns."""

    values: np.ndarray  # [..., rows, columns]
    scales: np.ndarray  # [..., row blocks, column blocks]
    block: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def __getitem__(self, index: tuple) -> np.ndarray:
        """Returns float32 values. The index ends in a slice of the rows and one of the columns."""
        rows, columns = (
            np.arange(size)[part] // block
            for size, part, block in zip(self.shape[-2:], index[-2:], self.block, strict=True)
        )
        out = self.values[index].astype(np.float32)
        out *= _as_factors(self.scales[index[:-2]])[:, columns][rows]
        return out


@dataclass(frozen=True)
class _Mxfp4:
    """Stands for matrices of 4-bit floats, with a power of two for each group within a row."""

    blocks: np.ndarray  # [..., rows, groups, 16]
    scales: np.ndarray  # [..., rows, groups]

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.scales.shape[:-1], self.scales.shape[-1] * _GROUP)

    def __getitem__(self, index: tuple) -> np.ndarray:
        """Returns float32 values. The index ends in a slice of the rows and one of the columns."""
        start, stop, _ = index[-1].indices(self.shape[-1])
        groups = (*index[:-1], slice(start // _GROUP, ceil_div(stop, _GROUP)))
        out = _FP4_PAIRS[self.blocks[groups]]
        out *= _as_factors(self.scales[groups])[..., None, None]
        return out.reshape(len(out), -1)[:, start % _GROUP :][:, : stop - start]


def _as_factors(scales: np.ndarray) -> np.ndarray:
    """Returns scales in float32. One that is stored as a byte is an exponent, as in OCP's E8M0."""
    is_exponent = scales.dtype == np.uint8
    return (scales.view(jnp.float8_e8m0fnu) if is_exponent else scales).astype(np.float32)


def dequantised(stored: dict[str, Any], config: Mapping[str, Any]) -> dict[str, Any]:
    """Replaces each quantised tensor and its scales by one that gives real numbers when indexed."""
    check_quantisation(config)
    block = (config.get("quantization_config") or {}).get("weight_block_size")
    for name in list(stored):
        if name.endswith("_blocks") and (plain := name.removesuffix("_blocks")):
            blocks, scales = stored.pop(name), stored.pop(f"{plain}_scales", None)
            if scales is None or blocks.shape != (*scales.shape, _GROUP // 2):
                raise UserError(f"The MXFP4 tensor {name} has no scales that fit it.")
            stored[plain] = _Mxfp4(blocks, scales)
        elif name.endswith(".activation_scale"):  # Activations are not quantised here.
            del stored[name]
        elif name.endswith("_scale_inv") and (plain := name.removesuffix("_scale_inv")) in stored:
            stored[plain] = _scaled(plain, stored[plain], stored.pop(name), block)
    for name, tensor in stored.items():
        if isinstance(tensor, np.ndarray) and tensor.itemsize == 1:
            raise UserError(f"The tensor {name} is quantised, and the checkpoint lacks its scales.")
    return stored


def _scaled(name: str, values: np.ndarray, scales: np.ndarray, block: Any) -> _Fp8:
    """Joins an FP8 tensor with its scales. With no `block`, each matrix has one scale."""
    block = tuple(block or values.shape[-2:])
    grid = (*values.shape[:-2], *map(ceil_div, values.shape[-2:], block))
    if values.dtype != jnp.float8_e4m3fn or scales.size != np.prod(grid):
        raise UserError(f"{name} is not FP8 with a scale for each block of {list(block)}.")
    return _Fp8(values, scales.reshape(grid), block)
