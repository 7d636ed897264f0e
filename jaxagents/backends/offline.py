"""GPUs that can be compiled for on a machine that has none. Nothing can run on them."""

from importlib.util import find_spec
from typing import Any

from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.experimental import topologies

from jaxagents.backends.devices import DEVICES
from jaxagents.types.errors import UserError

HOPPER = ("h100", "h200")
_CHIP = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "l2_cache_size": 50 << 20,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 1 << 16,
    "registers_per_core_limit": 1 << 16,
    "shared_memory_per_block": 48 << 10,
    "shared_memory_per_block_optin": 227 << 10,
    "shared_memory_per_core": 228 << 10,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "cuda_compute_capability": "{ major: 9 feature_extension: ACCELERATED_FEATURES }",
    "driver_version": '"13.0.0"',
    "runtime_version": '"13.0.0"',
}


def absent_devices(name: str, count: int) -> list[Any]:
    if name not in HOPPER:
        raise UserError(f"--compile knows the devices {' and '.join(HOPPER)}, and not {name}.")
    if not find_spec("jax_cuda13_plugin"):
        raise UserError(
            "--compile needs the CUDA compiler, on Linux with Python 3.12 or later. "
            "In a clone of the project, run: pip install '.[compile]'"
        )
    # JAX would ask this machine's GPU whether cuDNN takes heads of 256.
    cudnn.check_compute_capability = lambda capability: float(capability) <= 9
    device = DEVICES[name]
    memory = {
        "memory_bandwidth": int(device.bandwidth),
        "device_memory_size": int(device.gigabytes * 2**30),
    }
    chip = " ".join(f"{key}: {value}" for key, value in (_CHIP | memory).items())
    target = (
        f'platform_name: "CUDA" device_description_str: "{device.kind}" '
        f"dnn_version_info {{ major: 9 minor: 19 }} gpu_device_info {{ {chip} }}"
    )
    return topologies.get_topology_desc(
        platform="cuda", target_config=target, topology=f"1x1x{count}"
    ).devices
