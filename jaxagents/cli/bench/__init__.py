"""Implements `bench`, which times the training step on a fixed workload.

The `workloads` that suit a CPU train SmolLM2, and `real_weights` times them. Those for accelerators
are only `shapes` with random weights, and `whole_steps` and `update_alone` time them.
"""

import argparse
import json
from collections.abc import Mapping
from typing import Any

from jaxagents.cli.bench.shapes import SHAPED
from jaxagents.config.overrides import parse_flags
from jaxagents.types.errors import UserError

WORKLOADS = ("rag", "reason", "team", *SHAPED)


def register(commands: argparse._SubParsersAction) -> None:
    """Adds the command to the parser."""
    summary = "Time the training step on a fixed workload."
    parser = commands.add_parser("bench", help=summary, description=summary)
    parser.add_argument(
        "workload",
        choices=WORKLOADS,
        help="the first three train SmolLM2-135M and suit a CPU; the others have random weights",
    )
    parser.add_argument("--width", type=int, help="of the random model, in place of its own")
    parser.add_argument("--layers", type=int, help="of the random model, in place of its own")
    parser.set_defaults(run=_bench, overrides={})


def _bench(args: argparse.Namespace) -> None:
    figures = _figures(args, parse_flags(args.overrides))
    print(json.dumps({"workload": args.workload, **figures}))


def _figures(args: argparse.Namespace, overrides: Mapping[str, Any]) -> dict[str, Any]:
    from jaxagents.cli.bench import real_weights, update_alone, whole_steps

    if args.workload not in SHAPED:
        if args.width is not None or args.layers is not None:
            raise UserError(f"{args.workload} has real weights, and takes no --width or --layers.")
        if args.workload == "team":
            return real_weights.time_team(overrides)
        return real_weights.time_single_role(args.workload, overrides)
    workload = SHAPED[args.workload].cut(args.width, args.layers)
    if made_up := [key for key in overrides if key == "model.name" or key.startswith("data.")]:
        raise UserError(f"This workload makes up its model and data, so it takes no {made_up[0]}.")
    if workload.kind == "update":
        return update_alone.time_update(workload, overrides)
    return whole_steps.time_steps(workload, *whole_steps.prepared(workload, overrides))
