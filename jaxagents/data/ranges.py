"""`SOURCE[START:STOP]`, which names some of a source's tasks."""

import os
import re

from jaxagents.types.errors import UserError

_RANGED = re.compile(r"(.+?)(\[[\d\s%:-]*:[\d\s%:-]*\])")


def without_range(source: str) -> tuple[str, str]:
    """The whole source, and the range as it was written. TFDS reads its own ranges."""
    found = _RANGED.fullmatch(source)
    if not found or source.startswith("tfds:") or os.path.exists(os.path.expanduser(source)):
        return source, ""
    return found[1], found[2]


def bounds(written: str) -> tuple[int, int | None]:
    found = re.fullmatch(r"\[(\d{0,18}):(\d{0,18})\]", written)
    if found:
        start, stop = int(found[1] or 0), int(found[2]) if found[2] else None
        if stop is None or start < stop:
            return start, stop
    raise UserError(
        f"The range {written} must be [START:STOP], counted from 0, with START below STOP. "
        "Either may be left out."
    )
