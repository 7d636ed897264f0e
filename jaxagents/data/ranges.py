"""Parses `SOURCE[START:STOP]`, which names some of a source's tasks."""

import os
import re

from jaxagents.types.errors import UserError


def without_range(source: str) -> tuple[str, str]:
    """Returns the whole source, and the range as it was written, which is empty if there is none.

    A `tfds:` source keeps its range, as TFDS reads ranges itself.
    """
    ranged = re.fullmatch(r"(.+?)(\[[\d\s%:-]*:[\d\s%:-]*\])", source)
    if not ranged or source.startswith("tfds:") or os.path.exists(os.path.expanduser(source)):
        return source, ""
    return ranged[1], ranged[2]


def bounds(written: str) -> tuple[int, int | None]:
    """Returns the start and the stop of a range such as `[20:80]`. An open stop is None."""
    if numbers := re.fullmatch(r"\[(\d{0,18}):(\d{0,18})\]", written):
        start = int(numbers[1] or 0)
        stop = int(numbers[2]) if numbers[2] else None
        if stop is None or start < stop:
            return start, stop
    raise UserError(
        f"The range {written} must be [START:STOP], counted from 0, with START below STOP. "
        "Either may be left out."
    )


def require_in_range(source: str, count: int) -> None:
    """Refuses a source whose range goes past the `count` tasks of the whole source."""
    name, written = without_range(source)
    start, stop = bounds(written or "[:]")
    if count < (stop or start + 1):
        raise UserError(f"{source} is out of range: {name} holds {count:,} tasks.")
