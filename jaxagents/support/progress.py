"""What the process prints, with its secrets masked.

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
    def on_broken_pipe(self) -> None:
        """Training goes on when nobody reads its progress."""
        self.quiet = True


_console = _Stderr(stderr=True, markup=False, highlight=False, emoji=False)


def silence() -> None:
    _console.quiet = True


def say(message: str) -> None:
    _console.print(printable(message), soft_wrap=True)


def printable(text: str) -> str:
    """Returns text with its secrets masked, and with no character that steers a terminal."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], masked(text))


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
            if (shown := printable(text := record.getMessage())) != text:
                record.msg, record.args = shown, ()
        if record.exc_info:
            record.exc_text = printable(logging.Formatter().formatException(record.exc_info))
        return record

    logging.setLogRecordFactory(masked_record)


@contextmanager
def counting(title: str, total: int | None, done: int = 0) -> Iterator[Callable[..., None]]:
    """Yields a function that counts one or `by` more, and may take a status and a new total."""
    live = _console.is_terminal or _console.is_jupyter
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=20),
        MofNCompleteColumn(),
        TextColumn("{task.fields[status]}", markup=False),
    )
    bar = Progress(*columns, console=_console, transient=True, redirect_stdout=False)
    task = bar.add_task(printable(title), total=total, completed=done, status="")
    logged = time.monotonic()
    marks = [(logged, done)]  # The start, and the first count.

    def advance(status: str = "", new_total: int | None = None, *, by: int = 1) -> None:
        nonlocal done, logged, total
        done, total, now = done + by, new_total or total, time.monotonic()
        # The first includes compilation, so it is left out of the pace once there is another.
        since, done_then = marks[-1]
        if len(marks) == 1:
            marks.append((now, done))
        if total:
            left = timedelta(seconds=round((now - since) / (done - done_then) * (total - done)))
            status = f"{status}  {left} left".strip()
        bar.update(task, completed=done, total=total, status=status)
        if not live and (now - logged > _LOG_EVERY_SECONDS or done == total):
            logged = now
            say(f"{title} {done}/{total}  {status}" if total else f"{title} {done}")

    with bar if live else nullcontext():
        yield advance


def show_scores(summaries: Sequence[Mapping[str, Any]], macro: Mapping[str, float]) -> None:
    samples = summaries[0]["samples"]
    headings = {"score": f"avg@{samples}", "em": "EM", "f1": "F1", "pass": f"pass@{samples}"}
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
    """The first line holds the headings."""
    table = Table(*lines[0], box=None)
    for column in table.columns:
        column.overflow = "fold"
    for line in lines[1:]:
        table.add_row(*(Text(printable(cell)) for cell in line))
    # A log has no width to fit.
    (_console if _console.is_terminal else Console(stderr=True, width=240)).print(table)
