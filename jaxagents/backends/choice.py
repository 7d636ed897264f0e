"""The backend of this process's devices."""

from functools import cache

import jax
from jax.experimental.compilation_cache import compilation_cache

from jaxagents.backends.backend import Backend
from jaxagents.backends.cpu.backend import Cpu, Rehearsal
from jaxagents.support.caches import cache_folder


def local_backend(name: str = "auto") -> Backend:
    """`name` is the config's `backend`. An accelerator has only one path."""
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        return Rehearsal() if name == "accelerator" else Cpu()
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]
    before_ampere = device.platform == "gpu" and major.isdigit() and int(major) < 8
    memory = (device.memory_stats() or {}).get("bytes_limit", 0)
    return Backend(device.platform, memory, has_bfloat16=not before_ampere)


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
