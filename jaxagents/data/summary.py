"""How a file was read, in the words that the commands print."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from jaxagents.data.row import Row
from jaxagents.types.tree import Task

_SKIPS_NAMED = 5
_ORDER = (
    *("question", "answers", "choices", "messages", "tests"),
    *("passages", "evidence", "info", "kind", "id"),
)


@dataclass(frozen=True)
class Reading:
    source: str
    tasks: list[Task]
    places: list[str]
    """The file and the line of each task."""
    skipped: list[str]
    """Why each unusable row was left out."""
    whole: bool
    """False if reading stopped at a limit."""
    notes: list[str]

    def summary(self, scorers: Iterable[str]) -> str:
        """`scorers` names the scorer of each task."""
        counts = Counter(scorers).most_common()
        named = [name if len(counts) == 1 else f"{name} ({count:,})" for name, count in counts]
        rows = f"{len(self.tasks):,} row{'s' * (len(self.tasks) != 1)}"
        more = len(self.skipped) - _SKIPS_NAMED
        lines = [
            f"{self.source}: read {'' if self.whole else 'the first '}{rows}, "
            f"skipped {len(self.skipped):,}.",
            *(f"Skipped {cause}" for cause in self.skipped[:_SKIPS_NAMED]),
            *([f"Skipped {more:,} more."] if more > 0 else []),
            *self.notes,
            f"Scorer: {', '.join(named)}.",
        ]
        return "\n  ".join(lines)


def field_notes(rows: Sequence[Row]) -> list[str]:
    used = {
        role: dict.fromkeys(name for row in rows for name in row.used.get(role, ()))
        for role in _ORDER
    }
    unused = dict.fromkeys(name for row in rows for name in row.unused)
    notes = [
        "Fields: "
        + "; ".join(f"{role} from {_listed(used[role])}" for role in used if used[role])
        + ".",
        f"Unused: {_listed(unused) or 'none'}.",
    ]
    if any(message["role"] == "system" for row in rows for message in _messages(row)):
        notes.append("System messages are in task.info['messages']. Shipped teams pass them on.")
    return notes


def _messages(row: Row) -> list[dict]:
    """A mapping may have put any value under this name."""
    mapped = "messages" in map(str.lower, row.used["info"])
    return [] if mapped else row.task.info.get("messages", [])


def _listed(names: Iterable[str]) -> str:
    shown = [repr(name[:40]) for name in names]
    return ", ".join(shown[:20]) + (f" and {len(shown) - 20} more" if len(shown) > 20 else "")
