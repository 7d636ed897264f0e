"""Settings that depend on the hardware."""

import ctypes
import platform
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import Mesh

from jaxagents.caches import cache_folder
from jaxagents.learning.passes import PassSettings
from jaxagents.model.architecture import Architecture
from jaxagents.model.fused_attention import choose_kernel

ACCELERATOR_LOGIT_ROWS = 1024


@cache
def tune_backend() -> None:
    """Keeps compiled programs on disk, unless the user has already chosen where."""
    if jax.distributed.is_initialized() and jax.default_backend() == "cpu":
        return  # With jax 0.12, CPU hosts hang in the collectives of a program from the cache.
    if not jax.config.values["jax_compilation_cache_dir"]:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder("compiled")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        # Anything compiled before now has already settled that there is no cache.
        compilation_cache.reset_cache()


def compute_dtype(name: str) -> Any:
    """`auto` is bfloat16 where the hardware has it: not on a CPU, nor on a T4 or older GPU."""
    if name != "auto":
        return jnp.dtype(name)
    device = jax.devices()[0]
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]
    too_old = device.platform == "gpu" and major.isdigit() and int(major) < 8
    return jnp.dtype("float32" if device.platform == "cpu" or too_old else "bfloat16")


def frees_early() -> bool:
    """Whether the sampler's memory is freed before the scoring passes, or only for the gradient.

    An accelerator is short of room. On a CPU, pages that were freed a moment ago are the cheapest
    to get: a virtual machine's host takes back the others.
    """
    return jax.default_backend() != "cpu"


def return_freed_memory() -> None:
    """glibc keeps small freed blocks, such as a layer's weights, which large arrays cannot use."""
    if jax.default_backend() == "cpu" and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def pass_settings(arch: Architecture, dtype: Any, mesh: Mesh, fused: bool = True) -> PassSettings:
    """Small blocks suit a CPU's caches. An accelerator needs large ones to keep it busy."""
    if jax.default_backend() == "cpu":
        return PassSettings(arch, arch.vocab, dtype)
    kernel = choose_kernel(arch, dtype, mesh) if fused else None
    return PassSettings(
        arch,
        arch.vocab,
        dtype,
        attention_block=512,
        fused_attention=None if kernel is None else (kernel, mesh),
        logit_rows=ACCELERATOR_LOGIT_ROWS,
    )
