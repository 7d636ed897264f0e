"""`bench`, which times the training step on a fixed workload."""

import argparse
import json
from collections.abc import Mapping
from typing import Any

from jaxagents.cli.bench.shapes import SHAPED, Shaped
from jaxagents.config.overrides import parse_flags
from jaxagents.types.errors import UserError

WORKLOADS = ("rag", "reason", "team", *SHAPED)


def register(commands: argparse._SubParsersAction) -> None:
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
    overrides = parse_flags(args.overrides)
    if args.workload in SHAPED:
        workload = SHAPED[args.workload].cut(args.width, args.layers)
        print(json.dumps({"workload": args.workload, **_bench_shaped(workload, overrides)}))
        return
    if args.width is not None or args.layers is not None:
        raise UserError(f"{args.workload} has real weights, so it takes no --width or --layers.")
    from jaxagents.cli.bench.measure import bench_single_role, bench_team

    is_team = args.workload == "team"
    result = bench_team(overrides) if is_team else bench_single_role(args.workload, overrides)
    print(json.dumps(result))


def _bench_shaped(workload: Shaped, overrides: Mapping[str, Any]) -> dict[str, Any]:
    from jaxagents.cli.bench.update_alone import time_update
    from jaxagents.cli.bench.whole_steps import prepared, time_steps

    if made_up := [key for key in overrides if key == "model.name" or key.startswith("data.")]:
        raise UserError(f"This workload makes up its model and data, so it takes no {made_up[0]}.")
    if workload.kind == "update":
        return time_update(workload, overrides)
    return time_steps(workload, *prepared(workload, overrides))
