"""Prints results and progress, with secrets masked.

Results are JSON on stdout. Progress goes to stderr, as live bars in a terminal or a notebook, and
as plain lines in a log.
"""

import json
import logging
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from datetime import timedelta
from functools import cache
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Table
from rich.text import Text

from jaxagents.support.secrets import masked

_LOG_EVERY_SECONDS = 10
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class _Stderr(Console):
    """Prints progress until nobody reads it any more."""

    def on_broken_pipe(self) -> None:
        """Falls silent so that training goes on, where rich would exit."""
        self.quiet = True


_console = _Stderr(stderr=True, markup=False, highlight=False, emoji=False)


def silence() -> None:
    """Turns off this process's messages and progress bars."""
    _console.quiet = True


def say(message: str) -> None:
    """Prints a message for the user on stderr."""
    _console.print(printable(message), soft_wrap=True)


def printable(text: str) -> str:
    """Returns text with its secrets masked, and with no character that steers a terminal."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], masked(text))


def print_json(result: Mapping[str, Any]) -> None:
    """Prints one line of a command's result on stdout."""
    print(json.dumps(masked(result)), flush=True)


@cache
def mask_logging() -> None:
    """Masks what libraries log, through any handler, since it may quote an error of the team's."""
    make_record = logging.getLogRecordFactory()

    def masked_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        with suppress(TypeError, ValueError):  # Logging itself reports a message's bad format.
            message = record.getMessage()
            if (safe_message := printable(message)) != message:
                record.msg, record.args = safe_message, ()
        if record.exc_info:
            record.exc_text = printable(logging.Formatter().formatException(record.exc_info))
        return record

    logging.setLogRecordFactory(masked_record)


@contextmanager
def counting(title: str, total: int | None, done: int = 0) -> Iterator[Callable[..., None]]:
    """Shows the progress of some work, of which `done` out of `total` units are already done.

    It yields `advance(status="", new_total=None, *, by=1)`, which counts `by` more units.
    """
    is_live = _console.is_terminal or _console.is_jupyter
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=20),
        MofNCompleteColumn(),
        TextColumn("{task.fields[status]}", markup=False),
    )
    bar = Progress(*columns, console=_console, transient=True, redirect_stdout=False)
    task = bar.add_task(printable(title), total=total, completed=done, status="")
    logged_at = time.monotonic()
    # The time and the count at the start, and after the first advance. That one includes
    # compilation, so later advances measure their pace from its end.
    marks = [(logged_at, done)]

    def advance(status: str = "", new_total: int | None = None, *, by: int = 1) -> None:
        nonlocal done, logged_at, total
        done += by
        total = new_total or total
        now = time.monotonic()
        since, done_then = marks[-1]
        if len(marks) == 1:
            marks.append((now, done))
        if total:
            left = timedelta(seconds=round((now - since) / (done - done_then) * (total - done)))
            status = f"{status}  {left} left".strip()
        bar.update(task, completed=done, total=total, status=status)
        if not is_live and (now - logged_at > _LOG_EVERY_SECONDS or done == total):
            logged_at = now
            say(f"{title} {done}/{total}  {status}" if total else f"{title} {done}")

    with bar if is_live else nullcontext():
        yield advance


def show_scores(summaries: Sequence[Mapping[str, Any]], macro: Mapping[str, float]) -> None:
    """Prints a table on stderr, with a row for each evaluated set and one for their macro mean."""
    samples = summaries[0]["samples"]
    headings = {"score": f"avg@{samples}", "em": "EM", "f1": "F1", "pass": f"pass@{samples}"}
    headings["pass_all"] = f"pass^{samples}"
    names = [name for name in headings if name in macro]
    lines = [["Data", "n", "Episodes lost", *(headings[name] for name in names), "Corpus"]]
    lost = sum(summary["excluded"] for summary in summaries)
    mean = {"dataset": "Macro mean", "n": "", "excluded": lost, "corpus": "", **macro}
    for row in [*summaries, mean]:
        scores = (f"{row[name]:.3f}±{row[f'{name}_se']:.3f}" for name in names)
        name = f"{row['dataset']} (training questions)" if row.get("seen") else row["dataset"]
        lines.append([name, str(row["n"]), str(row["excluded"]), *scores, row["corpus"]])
    show_table(lines)


def show_table(lines: Sequence[Sequence[str]]) -> None:
    """Prints a table on stderr. The first of its `lines` holds the headings."""
    table = Table(*lines[0], box=None)
    for column in table.columns:
        column.overflow = "fold"
    for line in lines[1:]:
        table.add_row(*(Text(printable(cell)) for cell in line))
    # A log has no width to fit.
    console = _console if _console.is_terminal else Console(stderr=True, width=240)
    console.print(table)
