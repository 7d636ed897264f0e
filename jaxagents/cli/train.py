"""Defines the command `train`, on one host or on several."""

import argparse
import json
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from jaxagents.cli.using import OVERRIDES, add_trust
from jaxagents.config.overrides import parse_flags
from jaxagents.types.errors import UserError


def register(commands: argparse._SubParsersAction) -> None:
    """Adds `train` to the command line."""
    summary = "Train a team, or resume its run."
    train = commands.add_parser("train", help=summary, description=summary, epilog=OVERRIDES)
    train.add_argument("recipe", help="a name such as mhgpo:demo, or a path to a recipe")
    train.add_argument("--workdir", required=True, metavar="DIR", help="the run folder")
    train.add_argument(
        "--from", dest="start_from", metavar="DIR[:STEP]", help="start from another run's weights"
    )
    train.add_argument("--distributed", action="store_true", help="this is one of several hosts")
    add_trust(train)
    train.set_defaults(run=_train, overrides={})


def _train(args: argparse.Namespace) -> None:
    from jaxagents.config.recipes import build_config

    overrides = parse_flags(args.overrides)
    build_config(args.recipe, overrides)  # Before the slow import, so that a typo shows at once.
    with _as_one_host() if args.distributed else nullcontext():
        from jaxagents.api import train

        team = train(
            args.recipe, args.workdir, overrides, trust=args.trust, start_from=args.start_from
        )
        print(json.dumps({"workdir": args.workdir, "step": team.step}))


@contextmanager
def _as_one_host() -> Iterator[None]:
    """Joins the job of several hosts, and stops all of them if this one fails."""
    from jaxagents.distributed import hosts
    from jaxagents.support import progress

    hosts.connect()
    if not hosts.is_first():
        progress.silence()
    try:
        yield
    except BaseException as error:
        if not isinstance(error, UserError | OSError | KeyboardInterrupt):
            print(progress.printable(traceback.format_exc()), end="", file=sys.stderr)
        cause = progress.printable(str(error).partition("\n")[0]) or "interrupted"
        hosts.announce_failure(cause)
        print(
            f"jaxagents: {cause}\nAll hosts stop. The same command resumes the run.",
            file=sys.stderr,
            flush=True,
        )
        os._exit(1)  # An ordinary exit would wait minutes for the other hosts.
