"""Checks the installed versions, the devices, the folder for a run, and the links between hosts."""

import platform
import uuid
from importlib import metadata

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from jaxagents.backends.choice import has_idle_gpu, local_backend
from jaxagents.cli.check.summary import Report, Result, outcome
from jaxagents.distributed import hosts
from jaxagents.models.sharding import ROWS, by_row, make_mesh, per_device, replicated

_PACKAGES = (
    *("jaxagents-rl", "jax", "jaxlib", "jax-cuda12-plugin", "jax-cuda13-plugin", "libtpu"),
    *("nvidia-cudnn-cu12", "nvidia-cudnn-cu13", "flax", "orbax-checkpoint", "transformers"),
)


def check_machine(report: Report, workdir: str) -> None:
    """Reports each result. The folder's also has `run_folder`, a new name in `workdir`."""
    report(_devices())
    if jax.device_count() > 1:
        report(_collectives())
    if hosts.see_one_folder(workdir):
        name = hosts.all_gather(f"check-{uuid.uuid4().hex[:8]}")[0]
        report(outcome("folder", run_folder=f"{workdir}/{name}"))
    else:
        error = "A file that the first host writes in --workdir is not found there by every host."
        report(outcome("folder", error))


def _devices() -> Result:
    device = jax.local_devices()[0]
    versions = {name: d.version for name in _PACKAGES for d in metadata.distributions(name=name)}
    error = ""
    if device.platform == "cpu" and has_idle_gpu():
        error = "There is an NVIDIA GPU, but JAX runs on the CPU. Install `cuda12` or `cuda13`."
    elif hosts.all_gather(versions).count(versions) < jax.process_count():
        error = "The hosts have different versions."
    return outcome(
        "devices",
        error,
        devices=f"{jax.device_count()} x {device.device_kind}",
        hosts=jax.process_count(),
        memory_gb=local_backend().memory / 2**30 or None,
        runtime=device.client.platform_version,
        versions={"python": platform.python_version(), **versions},
    )


def _collectives() -> Result:
    """Gathers, sums and scatters whole numbers over all devices, as an update does with weights."""
    mesh = make_mesh()
    count = mesh.size
    numbers = np.arange(count * count * 128, dtype=np.int32).reshape(count * count, 128)

    def exchange(share: jax.Array) -> jax.Array:
        scattered = jax.lax.psum_scatter(share, ROWS, tiled=True)
        summed = jax.lax.all_gather(scattered, ROWS, tiled=True)
        return jnp.stack([summed, jax.lax.psum(share, ROWS)])

    on_each = per_device(exchange, mesh, PartitionSpec(ROWS), PartitionSpec())
    shares = jax.make_array_from_callback(numbers.shape, by_row(mesh), numbers.__getitem__)
    copies = jax.jit(on_each, out_shardings=replicated(mesh))(shares).addressable_shards
    expected = numbers.reshape(count, count, -1).sum(0)
    passed = all((np.asarray(copy.data) == expected).all() for copy in copies)
    return outcome("collectives", passed=passed)
