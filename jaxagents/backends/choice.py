"""The backend of this process's devices."""

import os
import shutil
import subprocess
from functools import cache

import jax
from jax.experimental.compilation_cache import compilation_cache

from jaxagents.backends.backend import Backend
from jaxagents.backends.cpu.backend import Cpu, Rehearsal
from jaxagents.support.caches import cache_folder
from jaxagents.support.progress import say


def local_backend(name: str = "auto") -> Backend:
    """`name` is the config's `backend`. An accelerator has only one path."""
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        _warn_of_an_idle_gpu()
        return Rehearsal() if name == "accelerator" else Cpu()
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]
    before_ampere = device.platform == "gpu" and major.isdigit() and int(major) < 8
    memory = (device.memory_stats() or {}).get("bytes_limit", 0)
    return Backend(device.platform, memory, not before_ampere, is_hopper=major == "9")


@cache
def _warn_of_an_idle_gpu() -> None:
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if jax.config.values["jax_platforms"] == "cpu" or hidden or not shutil.which("nvidia-smi"):
        return
    if subprocess.run(["nvidia-smi", "-L"], capture_output=True).stdout.startswith(b"GPU"):
        say(
            "Warning: this machine has an NVIDIA GPU, but JAX runs on the CPU. Install the extra "
            "`cuda12` or `cuda13` and restart Python, or set JAX_PLATFORMS=cpu to choose the CPU."
        )


@cache
def keep_compiled_programs() -> None:
    """On disk, unless the user has already chosen where."""
    if jax.distributed.is_initialized() and jax.default_backend() == "cpu":
        return  # With jax 0.12, CPU hosts hang in the collectives of a program from the cache.
    if not jax.config.values["jax_compilation_cache_dir"]:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder("compiled")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        # Anything compiled before now has already settled that there is no cache.
        compilation_cache.reset_cache()
