"""The accelerators that `plan` and the benchmark know, by their makers' figures. No JAX."""

from typing import NamedTuple


class Device(NamedTuple):
    kind: str
    """The name that JAX gives it."""
    gigabytes: float
    bandwidth: float
    """Of its memory, in bytes a second."""
    flops: float
    """Dense, in bfloat16, or in float32 where it has none."""
    has_bfloat16: bool = True

    @property
    def platform(self) -> str:
        return "tpu" if self.kind.startswith("TPU") else "gpu"

    @property
    def per_host(self) -> int:
        """In the usual machines."""
        return 4 if self.platform == "tpu" else 8


DEVICES = {
    "t4": Device("Tesla T4", 15, 0.32e12, 8.1e12, has_bfloat16=False),
    "l4": Device("NVIDIA L4", 22.5, 0.3e12, 121e12),
    "a100-40": Device("NVIDIA A100-SXM4-40GB", 40, 1.555e12, 312e12),
    "a100-80": Device("NVIDIA A100-SXM4-80GB", 80, 2.039e12, 312e12),
    "h100": Device("NVIDIA H100 80GB HBM3", 79, 3.35e12, 989e12),
    "h200": Device("NVIDIA H200", 140, 4.8e12, 989e12),
    "tpu-v4": Device("TPU v4", 30, 1.2e12, 275e12),
    "tpu-v5e": Device("TPU v5 lite", 15.75, 0.819e12, 197e12),
    "tpu-v5p": Device("TPU v5", 95, 2.765e12, 459e12),
    "tpu-v6e": Device("TPU v6 lite", 31, 1.64e12, 918e12),
}
