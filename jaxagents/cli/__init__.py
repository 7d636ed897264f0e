"""The command line. Command modules import heavy packages only when they run."""

import argparse
import os
import sys
import traceback
from collections.abc import Sequence

from jaxagents.cli import (
    bench,
    check,
    data,
    diagnose,
    indexes,
    plan,
    reports,
    serve,
    signal,
    train,
    using,
)
from jaxagents.types.errors import UserError

_COMMANDS = (train, using, diagnose, signal, serve, reports, plan, data, indexes, check, bench)
_OVERRIDE = "--config."


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command, and returns its exit status. A mistake is printed with no traceback."""
    parser = argparse.ArgumentParser(
        prog="jaxagents", description="Train teams of LLM agents with reinforcement learning."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in _COMMANDS:
        module.register(commands)

    words, overrides = _split_overrides(sys.argv[1:] if argv is None else argv)
    args = parser.parse_args(words)
    if overrides and "overrides" not in args:
        parser.error("this command takes no --config options")
    args.overrides = overrides
    from jaxagents.support.progress import mask_logging, printable

    mask_logging()
    try:
        args.run(args)
    except BrokenPipeError:
        # The reader, such as `head`, has all that it wants.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except Exception as error:
        # A traceback from a team's code may quote a question or an address too.
        is_plain = isinstance(error, UserError | OSError)
        text = f"jaxagents: {error}" if is_plain else traceback.format_exc().rstrip()
        print(printable(text), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("jaxagents: interrupted", file=sys.stderr)
        return 130
    return 0


def _split_overrides(argv: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Takes out each `--config.KEY=VALUE` and `--config.KEY VALUE`."""
    words, overrides = [], {}
    rest = iter(argv)
    for word in rest:
        if word.startswith(_OVERRIDE):
            key, equals, value = word.removeprefix(_OVERRIDE).partition("=")
            overrides[key] = value if equals else next(rest, "")
        else:
            words.append(word)
    return words, overrides
