"""Lists the accelerators that `plan` and `bench` know, by their makers' figures.

The command line imports it at start-up, so it imports no JAX.
"""

from typing import NamedTuple


class Chip(NamedTuple):
    """Describes an NVIDIA GPU's processor. A core is a streaming multiprocessor."""

    capability: tuple[int, int]
    cores: int
    fpus_per_core: int
    clock_ghz: float
    l2_megabytes: int
    threads_per_core: int
    shared_kilobytes: int
    """The shared memory of a core."""


class Device(NamedTuple):
    """Describes one accelerator."""

    kind: str
    """The name that JAX gives it."""
    gigabytes: float
    bandwidth: float
    """The speed of its memory, in bytes a second."""
    flops: float
    """Its operations a second in dense products of a 16-bit type."""
    chip: Chip | None = None
    """For a GPU, what the CUDA compiler needs to know of it."""

    @property
    def has_bfloat16(self) -> bool:
        """Says whether it is a TPU, or a GPU from Ampere on."""
        return self.chip is None or self.chip.capability >= (8, 0)

    @property
    def is_hopper(self) -> bool:
        """Says whether it is an H100 or H200."""
        return self.chip is not None and self.chip.capability[0] == 9

    @property
    def platform(self) -> str:
        """Returns `gpu` or `tpu`."""
        return "tpu" if self.kind.startswith("TPU") else "gpu"

    @property
    def per_host(self) -> int:
        """Returns how many of it one host usually has."""
        return 4 if self.platform == "tpu" else 8


_TURING = Chip((7, 5), 40, 64, 1.59, 4, 1024, 64)
_AMPERE = Chip((8, 0), 108, 64, 1.41, 40, 2048, 164)
_ADA = Chip((8, 9), 58, 128, 2.04, 48, 1536, 100)
_HOPPER = Chip((9, 0), 132, 128, 1.98, 50, 2048, 228)
_SMALLER_A100 = Device("NVIDIA A100-SXM4-40GB", 40, 1.555e12, 312e12, _AMPERE)

DEVICES = {
    "t4": Device("Tesla T4", 15, 0.32e12, 65e12, _TURING),
    "l4": Device("NVIDIA L4", 22.5, 0.3e12, 121e12, _ADA),
    "a100": _SMALLER_A100,
    "a100-40": _SMALLER_A100,
    "a100-80": Device("NVIDIA A100-SXM4-80GB", 80, 2.039e12, 312e12, _AMPERE),
    "h100": Device("NVIDIA H100 80GB HBM3", 79, 3.35e12, 989e12, _HOPPER),
    "h200": Device("NVIDIA H200", 140, 4.8e12, 989e12, _HOPPER),
    "tpu-v4": Device("TPU v4", 30, 1.2e12, 275e12),
    "tpu-v5e": Device("TPU v5 lite", 15.75, 0.819e12, 197e12),
    "tpu-v5p": Device("TPU v5", 95, 2.765e12, 459e12),
    "tpu-v6e": Device("TPU v6 lite", 31, 1.64e12, 918e12),
}
