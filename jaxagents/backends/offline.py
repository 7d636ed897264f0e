"""Makes JAX devices for GPUs that this machine lacks. Programs compile for them, but cannot run."""

from importlib.util import find_spec
from typing import Any

import jax
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.experimental import topologies

from jaxagents.backends.devices import DEVICES, Chip, Device
from jaxagents.types.errors import UserError

_CUDNN = (9, 19)
_name_of_cudnn_call = cudnn.get_custom_call_name
_OF_EVERY_CHIP = {
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "registers_per_block_limit": 1 << 16,
    "registers_per_core_limit": 1 << 16,
    "shared_memory_per_block": 48 << 10,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
}


def absent_devices(name: str, count: int) -> list[Any]:
    """Returns `count` JAX devices of the GPU that `DEVICES` has under `name`."""
    device = DEVICES[name]
    if not (chip := device.chip):
        known = ", ".join(gpu for gpu, other in DEVICES.items() if other.chip)
        raise UserError(f"--compile knows the devices {known}, and not {name}.")
    cuda = next((n for n in (13, 12) if find_spec(f"jax_cuda{n}_plugin")), None)
    if not cuda:
        raise UserError(
            "--compile needs the CUDA compiler, on Linux. "
            "In a clone of the project, run: pip install '.[compile]'"
        )
    _stand_in_for_cudnn(chip)
    facts = " ".join(f"{key}: {value}" for key, value in _description(device, chip, cuda).items())
    target = (
        f'platform_name: "CUDA" device_description_str: "{device.kind}" '
        f"dnn_version_info {{ major: {_CUDNN[0]} minor: {_CUDNN[1]} }} "
        f"gpu_device_info {{ {facts} }}"
    )
    return topologies.get_topology_desc(
        platform="cuda", target_config=target, topology=f"1x1x{count}"
    ).devices


def _stand_in_for_cudnn(chip: Chip) -> None:
    """Answers what JAX and XLA would ask of cuDNN, for the rest of this process.

    From JAX 0.12 on, XLA has cuDNN plan each of its calls, which takes a GPU. Under another name
    the call keeps its operands, results and layouts, and XLA leaves it alone.
    """
    cudnn.check_compute_capability = lambda capability: float(capability) <= chip.capability[0]
    cudnn.check_cudnn_version = lambda: _CUDNN[0] * 10_000 + _CUDNN[1] * 100
    cudnn.get_custom_call_name = lambda *traits: f"absent{_name_of_cudnn_call(*traits)}"


def compile_offline(traced: jax.stages.Traced) -> jax.stages.Compiled:
    """Compiles a program that was traced for `absent_devices`."""
    return traced.lower().compile({"xla_gpu_mock_custom_calls": True})


def _description(device: Device, chip: Chip, cuda: int) -> dict[str, Any]:
    """Returns the fields of XLA's `GpuDeviceInfoProto`."""
    major, minor = chip.capability
    features = "feature_extension: ACCELERATED_FEATURES" if device.is_hopper else ""
    reserved_kilobytes = 1 if major >= 8 else 0
    version = '"13.0.0"' if cuda == 13 else '"12.9.0"'
    return _OF_EVERY_CHIP | {
        "core_count": chip.cores,
        "fpus_per_core": chip.fpus_per_core,
        "clock_rate_ghz": chip.clock_ghz,
        "l2_cache_size": chip.l2_megabytes << 20,
        "threads_per_core_limit": chip.threads_per_core,
        "shared_memory_per_block_optin": (chip.shared_kilobytes - reserved_kilobytes) << 10,
        "shared_memory_per_core": chip.shared_kilobytes << 10,
        "memory_bandwidth": int(device.bandwidth),
        "device_memory_size": int(device.gigabytes * 2**30),
        "cuda_compute_capability": f"{{ major: {major} minor: {minor} {features} }}",
        "driver_version": version,
        "runtime_version": version,
    }
