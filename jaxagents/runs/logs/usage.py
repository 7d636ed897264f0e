"""Measures how much memory the process has used."""

import resource
import sys

import jax


def peak_gb() -> float:
    """Returns the device's peak in gigabytes, or on a CPU the process's."""
    if stats := jax.local_devices()[0].memory_stats():
        return stats["peak_bytes_in_use"] / 2**30
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**30
