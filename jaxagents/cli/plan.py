"""Implements `plan`, which works out a recipe's sizes and memory on devices that need not exist."""

import argparse
import json
import os
from collections.abc import Mapping
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from jaxagents.backends.devices import DEVICES
from jaxagents.config.overrides import parse_flags
from jaxagents.types.errors import UserError

if TYPE_CHECKING:
    from jaxagents.backends.placement import Placement
    from jaxagents.backends.proposal import Place

_FRACTION = "XLA_PYTHON_CLIENT_MEM_FRACTION"
_USUAL_SHARE_OF_A_GPU, _MOST_OF_A_GPU = 0.75, 0.95


def register(commands: argparse._SubParsersAction) -> None:
    """Adds the command to the parser."""
    summary = "Work out a recipe's memory and propose a mesh, without loading its model."
    parser = commands.add_parser("plan", help=summary, description=summary)
    parser.add_argument("recipe")
    parser.add_argument("--device", choices=DEVICES, default="h100")
    parser.add_argument("--devices", type=int, default=8, metavar="N", help="over all hosts")
    parser.add_argument(
        "--passages", type=int, metavar="N", help="of a corpus that has not been indexed yet"
    )
    parser.add_argument(
        "--compile", action="store_true", help="also compile the programs, which needs no GPU"
    )
    parser.set_defaults(run=_plan, overrides={})


def _plan(args: argparse.Namespace) -> None:
    from jaxagents.backends.compiling import compiled_figures
    from jaxagents.config.roles import model_names

    place, placement = _placed(args)
    placements = dict(zip(model_names(placement.config).values(), placement.peers, strict=True))
    memory = placement.memory()
    device = DEVICES[args.device]
    most = device.gigabytes * (_MOST_OF_A_GPU if device.platform == "gpu" else 1)

    def verdict(peak_gb: float) -> dict[str, Any]:
        """Says whether a peak fits the device, and what to change if it does not, or barely."""
        advice = memory.advice() if peak_gb > most else placement.cramped()
        if most >= peak_gb > _gigabytes(placement.backend.memory):
            advice = f"Set {_FRACTION}={_MOST_OF_A_GPU}"
        return {"fits": peak_gb <= most, "advice": advice}

    result: dict[str, Any] = {"mesh": dict(placement.mesh.shape), "dtype": str(placement.dtype)}
    result["sizes"] = placement.sizes()
    if len(placements) > 1:
        result["models"] = {name: model.sizes() for name, model in placements.items()}
    for phase, parts in vars(memory).items():
        result[phase] = {name: _gigabytes(size) for name, size in parts.items()}
    result |= {"peak_gb": _gigabytes(memory.peak), "device_gb": device.gigabytes}
    result |= verdict(memory.peak / 2**30) | {"proposal": _proposal(place, args, most)}
    print(json.dumps(result), flush=True)
    if not args.compile:
        return
    for name, model in placements.items():
        for figures in compiled_figures(model):
            print(json.dumps(figures | {"model": name} | verdict(figures["peak_gb"])), flush=True)


def _gigabytes(size: float) -> float:
    return round(size / 2**30, 2)


def _proposal(place: "Place", args: argparse.Namespace, most_gb: float) -> dict[str, Any]:
    """Returns a mesh that fits, as flags, with the devices that it takes and its peak."""
    from jaxagents.backends.proposal import MOST_DEVICES, propose

    proposed = propose(place, args.devices, DEVICES[args.device].per_host, most_gb * 2**30)
    if proposed is None:
        return {"devices": None, "advice": f"No mesh of up to {MOST_DEVICES} such devices fits."}
    devices, placement = proposed
    flags = " ".join(f"--config.mesh.{axis}={size}" for axis, size in placement.mesh.shape.items())
    return {"devices": devices, "flags": flags, "peak_gb": _gigabytes(placement.memory().peak)}


def _placed(args: argparse.Namespace) -> tuple["Place", "Placement"]:
    """Returns a function that places the recipe on any mesh, and its placement on its own mesh.

    A placement is that of the main model, and its `peers` are those of all the models.
    """
    import jax

    from jaxagents.assembly.corpora import index_bytes
    from jaxagents.assembly.method import Method
    from jaxagents.assembly.models import architecture_of
    from jaxagents.assembly.teacher import teacher_architecture
    from jaxagents.backends.backend import Backend
    from jaxagents.backends.offline import absent_devices
    from jaxagents.backends.placement import Placement
    from jaxagents.config.recipes import build_config
    from jaxagents.config.roles import model_names
    from jaxagents.models.sharding import AXES, make_meshes, mesh_shapes
    from jaxagents.support.progress import say

    if args.devices < 1 or (args.passages is not None and args.passages < 1):
        raise UserError("--devices and --passages must be at least 1.")
    config = build_config(args.recipe, parse_flags(args.overrides))
    device = DEVICES[args.device]
    jax.config.update("jax_platforms", "cpu")  # Or JAX would look for a GPU, and may fail.
    share = os.environ.get(_FRACTION, _USUAL_SHARE_OF_A_GPU) if device.platform == "gpu" else 1
    limit = int(float(share) * device.gigabytes * 2**30)
    local = min(args.devices, device.per_host)

    @cache
    def index(devices: int) -> int | None:
        on_host = min(devices, device.per_host)
        return index_bytes(config, on_host, args.passages, device_bytes=limit)

    if index(args.devices) is None:
        say("The dense index is not counted, as its size is unknown. Give --passages.")
    backend = Backend(
        device.platform, limit, device.has_bfloat16, present=False, is_hopper=device.is_hopper
    )
    needs = Method(config).needs
    teacher = teacher_architecture(config, needs)
    archs = {key: architecture_of(name) for key, name in model_names(config).items()}

    def on_meshes(devices: int, mesh: Any, sampler_mesh: Any) -> Placement:
        peers: list[Placement] = []
        for key, arch in archs.items():
            beside = (sampler_mesh, key, None if key else teacher, peers)
            Placement(config, arch, mesh, backend, needs, partial(index, devices), *beside)
        return peers[0]

    def place(devices: int, changes: Mapping[str, int]) -> Placement:
        shapes = mesh_shapes(devices, **{**config.mesh, **changes})
        return on_meshes(devices, *(jax.sharding.AbstractMesh(shape, AXES) for shape in shapes))

    own = place(args.devices, {})
    if local % (own.mesh.shape["tensor"] * own.mesh.shape["context"]):
        say(
            "Warning: mesh.tensor times mesh.context must divide a host's devices, which are "
            f"usually {local}."
        )
    if args.compile:
        devices = absent_devices(args.device, args.devices)
        own = on_meshes(args.devices, *make_meshes(**config.mesh, devices=devices))
    return place, own
