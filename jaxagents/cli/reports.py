"""Defines the commands `report` and `compare`."""

import argparse
import json
import math
from pathlib import Path
from typing import Any

from jaxagents.support.files import local_path
from jaxagents.types.errors import UserError


def register(commands: argparse._SubParsersAction) -> None:
    """Adds the two commands to the command line."""
    summary = "Write the HTML report of one run, or a comparison of several."
    report = commands.add_parser("report", help=summary, description=summary)
    report.add_argument("folders", nargs="+", metavar="DIR")
    report.add_argument("--out", metavar="FILE", help="default: DIR/report.html")
    report.set_defaults(run=_report)

    summary = "Train recipes over config values and seeds, and print a table with intervals."
    compare = commands.add_parser("compare", help=summary, description=summary)
    compare.add_argument("recipes", nargs="+", metavar="RECIPE", help="or a study's name")
    compare.add_argument("--workdir", required=True, metavar="DIR")
    compare.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2], metavar="N")
    add_vary(compare)
    compare.add_argument("--jobs", type=int, default=1, metavar="N", help="seeds to run at once")
    compare.add_argument(
        "--reach",
        type=float,
        metavar="SCORE",
        help="count the tokens to this score; default: halfway to the best arm's",
    )
    compare.set_defaults(run=_compare, overrides={})


def add_vary(parser: argparse.ArgumentParser) -> None:
    """Adds the flag `--vary`, which `varied_in` reads."""
    parser.add_argument(
        "--vary",
        nargs="+",
        action="append",
        default=[],
        metavar=("KEY", "VALUE"),
        help="an arm for each value",
    )


def varied_in(args: argparse.Namespace) -> dict[str, list[str]]:
    """Returns the values of each key that `--vary` names."""
    varied = {key: values for key, *values in args.vary}
    if not all(varied.values()) or len(varied) < len(args.vary):
        raise UserError("Write --vary KEY VALUE..., once for each key.")
    if conflicts := varied.keys() & args.overrides.keys():
        raise UserError(f"{min(conflicts)} is both varied and set with --config.")
    return varied


def _report(args: argparse.Namespace) -> None:
    from jaxagents.runs.report.page import may_replace, report_file, write_report

    out = args.out and local_path(args.out, "--out")
    if out and not may_replace(out):
        raise UserError(f"--out would overwrite {out}, which is no report. Name a new file.")
    # A bucket's logs are read from a local copy, which lasts as long as its `RunFolder`.
    buckets = {name: _fetched(name) for name in args.folders if "://" in name}
    paths = [buckets[name].path if name in buckets else Path(name) for name in args.folders]
    if len(paths) > 1:
        out = out or report_file(Path(), "comparison")
    else:
        out = out or report_file(Path() if buckets else paths[0])
    write_report(paths, out)
    print(json.dumps({"report": str(out)}))


def _fetched(location: str) -> Any:
    """Returns the `RunFolder` of a run in a bucket, with its logs. Only this needs JAX."""
    from jaxagents.runs.folder import RunFolder

    folder = RunFolder(location)
    folder.stored()  # It refuses a location that holds no run.
    folder.fetch_logs()
    return folder


def _compare(args: argparse.Namespace) -> None:
    from jaxagents.cli.studies.runner import Arm, grid, run_all
    from jaxagents.cli.studies.shipped import STUDIES
    from jaxagents.runs.comparison import tables
    from jaxagents.runs.comparison.arms import compare
    from jaxagents.runs.report.page import report_file, write_comparison
    from jaxagents.support.progress import print_json, say, show_table

    varied = varied_in(args)
    if args.jobs < 1 or "seed" in {**varied, **args.overrides}:
        raise UserError("Give seeds with --seeds, and --jobs of 1 or more.")
    if args.reach is not None and not math.isfinite(args.reach):
        raise UserError("--reach takes a finite score.")
    workdir = local_path(args.workdir, "A comparison")
    base_arms = [arm for name in args.recipes for arm in STUDIES.get(name, [Arm(name, name)])]
    seeds = list(dict.fromkeys(args.seeds))
    arms = run_all(grid(base_arms, varied), seeds, workdir, args.overrides, args.jobs)
    rows = compare(arms, args.reach)
    for row in rows:
        print_json(row)
    page = report_file(workdir)
    write_comparison(arms, page, args.reach)
    show_table(tables.runs_as_table(rows))
    show_table(tables.as_table(rows))
    say(tables.caption(rows))
    for sentence in (*tables.notes_on(rows), *tables.verdicts_of(rows)):
        say(sentence)
    say(f"Report: {page}")
