"""What one record says of its task, before the rest of the file has been seen."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from jaxagents.data.choices import Pick
from jaxagents.data.looks import Look
from jaxagents.types.tree import Task

Names = Mapping[str, tuple[str, ...]]
"""For each role, such as `question`, the fields that may hold it. The first one found is used."""


@dataclass
class Row:
    task: Task
    used: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """The fields that each role was read from."""
    pick: Pick | None = None
    """The gold of a multiple-choice question."""
    look: Look | None = None
    """Set if the answers may be maths."""
    as_written: tuple[str, ...] = ()
    """The answers if they are maths or code, where [0, 1] is one answer. A proof has none."""
    has_latex: bool = False
    quantity: str = ""
    """The gold as the file spells it, if it is one text. It may be a number in any convention."""
    kind: tuple[str, ...] = ()
    """What the record declares its task to be, such as its `ability`."""
    delimiter: str = ""
    where: str = ""
    unused: tuple[str, ...] = ()
