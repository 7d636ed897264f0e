"""Chooses the backend of this process's devices, and where compiled programs are kept."""

import os
import shutil
import subprocess
from functools import cache

import jax
from jax.experimental.compilation_cache import compilation_cache

from jaxagents.backends.backend import Backend
from jaxagents.backends.cpu.backend import Cpu, Rehearsal
from jaxagents.distributed import hosts
from jaxagents.support.caches import cache_folder
from jaxagents.support.progress import say


def local_backend(name: str = "auto") -> Backend:
    """Returns the backend of this process's devices.

    `name` is the config's `backend`. It matters only on a CPU, where `accelerator` asks for a
    rehearsal of the accelerator's path.
    """
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        _warn_of_an_idle_gpu()
        return Rehearsal() if name == "accelerator" else Cpu()
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]
    before_ampere = device.platform == "gpu" and major.isdigit() and int(major) < 8
    memory = (device.memory_stats() or {}).get("bytes_limit", 0)
    return Backend(device.platform, memory, not before_ampere, is_hopper=major == "9")


def has_idle_gpu() -> bool:
    """Says whether a process on the CPU has an NVIDIA GPU that the user did not choose to leave."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if jax.config.values["jax_platforms"] == "cpu" or hidden or not shutil.which("nvidia-smi"):
        return False
    return subprocess.run(["nvidia-smi", "-L"], capture_output=True).stdout.startswith(b"GPU")


@cache
def _warn_of_an_idle_gpu() -> None:
    if has_idle_gpu():
        say(
            "Warning: this machine has an NVIDIA GPU, but JAX runs on the CPU. Install the extra "
            "`cuda12` or `cuda13` and restart Python, or set JAX_PLATFORMS=cpu to choose the CPU."
        )


@cache
def keep_compiled_programs() -> None:
    """Has JAX keep compiled programs on disk, where the user chose or else in our cache.

    On several hosts, all must call it. They keep programs only in a folder that they share: only
    the first host writes there, and if it alone found a program, it would skip the autotuning that
    the others then wait for.
    """
    chosen = jax.config.values["jax_compilation_cache_dir"]
    folder = chosen or str(cache_folder("compiled"))
    if jax.process_count() > 1 and not _hosts_can_keep_programs(folder):
        jax.config.update("jax_enable_compilation_cache", False)
    elif not chosen:
        jax.config.update("jax_compilation_cache_dir", folder)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # Anything compiled before now has already settled whether there is a cache.
    compilation_cache.reset_cache()


def _hosts_can_keep_programs(folder: str) -> bool:
    if jax.default_backend() == "cpu":
        # With jax 0.12, CPU hosts hang in the collectives of a program from the cache.
        return False
    if hosts.see_one_folder(folder):
        return True
    say(
        f"The hosts do not share {folder}, so every launch compiles anew. To keep programs, set "
        "JAX_COMPILATION_CACHE_DIR to a folder or bucket that they share."
    )
    return False
