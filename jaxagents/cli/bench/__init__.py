"""`bench`."""

import argparse
import json

from jaxagents.config.overrides import parse_flags


def register(commands: argparse._SubParsersAction) -> None:
    summary = "Time the training step on a fixed workload."
    parser = commands.add_parser("bench", help=summary, description=summary)
    parser.add_argument("workload", choices=("rag", "reason", "team"))
    parser.set_defaults(run=_bench, overrides={})


def _bench(args: argparse.Namespace) -> None:
    from jaxagents.cli.bench.measure import bench_single_role, bench_team

    overrides = parse_flags(args.overrides)
    is_team = args.workload == "team"
    result = bench_team(overrides) if is_team else bench_single_role(args.workload, overrides)
    print(json.dumps(result))
