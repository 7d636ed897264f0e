"""Defines `Row`, which is what one record says of its task before the rest of the file is seen."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from jaxagents.data.tasks.looks import Look
from jaxagents.data.tasks.right_option import Pick
from jaxagents.types.tree import Passage

Names = Mapping[str, tuple[str, ...]]
"""Holds, for each key such as `question`, the fields that may hold it, in order of preference."""


@dataclass
class Row:
    """A Row is a task in the making. A layout's reader fills it in, and `whole_file` finishes it.

    The fields from `question` to `gold` become those of `Task`.
    """

    where: str
    problem: str = ""
    """This is the error's message, if the row cannot be used."""
    question: str = ""
    answers: tuple[str, ...] = ()
    id: str = ""
    passages: tuple[Passage, ...] = ()
    info: dict[str, Any] = field(default_factory=dict)
    evidence: tuple[Passage, ...] = ()
    gold: dict[str, Any] = field(default_factory=dict)

    used: dict[str, tuple[str | None, ...]] = field(default_factory=dict)
    """These are the fields that each key was read from. None stands for one that is not there."""
    unused: tuple[str, ...] = ()
    has_system_message: bool = False
    pick: Pick | None = None
    """This is the gold of a multiple-choice question."""
    look: Look | None = None
    """This is how the gold looks. Only an open question with answers in text has one."""
    as_written: tuple[str, ...] = ()
    """These are the answers if they are maths or code, where [0, 1] is one. A proof has none."""
    has_latex: bool = False
    quantity: str = ""
    """This is the gold as the file spells it, if it is one text, which may be a number."""
    kind: tuple[str, ...] = ()
    """This is what the record declares its task to be, such as its `ability`."""
    delimiter: str = ""
