"""Defines the command `diagnose`, which says which roles are learning."""

import argparse
from contextlib import suppress
from pathlib import Path

from jaxagents.cli.using import OVERRIDES, add_step, add_trust
from jaxagents.config.overrides import parse_flags
from jaxagents.types.errors import UserError


def register(commands: argparse._SubParsersAction) -> None:
    """Adds `diagnose` to the command line."""
    summary = "Say which roles decide the outcome, could do better, and have learned."
    parser = commands.add_parser("diagnose", help=summary, description=summary, epilog=OVERRIDES)
    parser.add_argument("source", metavar="DIR", help="a run, or an untrained recipe")
    parser.add_argument("--data", nargs="+", metavar="FILE", help="default: the training data")
    parser.add_argument("--tasks", type=int, default=128, metavar="N", help="how many to draw")
    parser.add_argument("--replies", type=int, default=4, metavar="K", help="samples of a call")
    add_step(parser)
    add_trust(parser)
    parser.set_defaults(run=_diagnose, overrides={})


def _diagnose(args: argparse.Namespace) -> None:
    from jaxagents.api import diagnose
    from jaxagents.runs.diagnosis import FILE, as_table, caption
    from jaxagents.runs.report.page import report_file, write_report
    from jaxagents.support.progress import print_json, say, show_table

    options = {name: vars(args)[name] for name in ("data", "step", "tasks", "replies", "trust")}
    diagnosis = diagnose(args.source, parse_flags(args.overrides), **options)
    print_json(diagnosis)
    say(caption(diagnosis))
    show_table(as_table(diagnosis))
    for warning in diagnosis["warnings"]:
        say(f"Warning: {warning}")
    if ((folder := Path(args.source)) / FILE).exists():
        with suppress(OSError, UserError):  # The folder may be another's.
            write_report([folder], report_file(folder))
