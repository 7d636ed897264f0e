"""`plan`."""

import argparse
import json

from jaxagents.config.overrides import parse_flags
from jaxagents.errors import UserError

_GIGABYTES = {
    **{"t4": 15, "l4": 22.5, "a100-40": 40, "a100-80": 80, "h100": 79, "h200": 140},
    **{"tpu-v4": 30, "tpu-v5e": 15.75, "tpu-v5p": 95, "tpu-v6e": 31},
}
_USUAL_SHARE_OF_A_GPU, _MOST_OF_A_GPU = 0.75, 0.95


def register(commands: argparse._SubParsersAction) -> None:
    summary = "Work out a recipe's memory on each device, without loading or compiling."
    parser = commands.add_parser("plan", help=summary, description=summary)
    parser.add_argument("recipe")
    parser.add_argument("--device", choices=_GIGABYTES, default="h100")
    parser.add_argument("--devices", type=int, default=8, metavar="N", help="over all hosts")
    parser.set_defaults(run=_plan, overrides={})


def _plan(args: argparse.Namespace) -> None:
    from jax.sharding import AbstractMesh

    from jaxagents.config.recipes import build_config
    from jaxagents.hub import model_config
    from jaxagents.model.architecture import Architecture
    from jaxagents.model.sharding import AXES, mesh_shape
    from jaxagents.run.backend import compute_dtype
    from jaxagents.run.memory import GB, estimate
    from jaxagents.run.method import Method
    from jaxagents.run.models import find_model, is_tiny

    if args.devices < 1:
        raise UserError("--devices must be at least 1.")
    config = build_config(args.recipe, parse_flags(args.overrides))
    name, dtype = config.model.name, config.model.dtype
    arch = Architecture.from_config(model_config(str(find_model(name)) if is_tiny(name) else name))
    if dtype == "auto":
        dtype = "float32" if args.device == "t4" else "bfloat16"
    mesh = AbstractMesh(mesh_shape(args.devices, **config.mesh), AXES)
    memory = estimate(config, arch, mesh, compute_dtype(dtype), Method(config).needs)
    share, on_gpu = memory.peak / (_GIGABYTES[args.device] * GB), "tpu" not in args.device
    fits = share <= (_MOST_OF_A_GPU if on_gpu else 1)
    advice = "" if fits else memory.advice()
    if fits and on_gpu and share > _USUAL_SHARE_OF_A_GPU:
        advice = f"Set XLA_PYTHON_CLIENT_MEM_FRACTION={_MOST_OF_A_GPU}"
    result = {
        "mesh": dict(mesh.shape),
        "dtype": dtype,
        **{
            when: {k: round(v / GB, 2) for k, v in parts.items()}
            for when, parts in vars(memory).items()
        },
        "peak_gb": round(memory.peak / GB, 2),
        "device_gb": _GIGABYTES[args.device],
        "fits": fits,
        "advice": advice,
    }
    print(json.dumps(result))
