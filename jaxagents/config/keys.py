"""What the schema can say of a config key, and how a value is checked against that."""

import enum
import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, NamedTuple, get_args, get_origin

from jaxagents.types.errors import UserError, unknown

AUTO = "auto"
"""This value leaves the choice to the devices that the run finds."""


class Range(NamedTuple):
    """Says which numbers a key takes, in words and as a test."""

    words: str
    holds: Callable[[float], bool]


ANY_NUMBER = Range("a number", lambda number: True)
ZERO_OR_MORE = Range("zero or more", lambda number: number >= 0)
ABOVE_ZERO = Range("above zero", lambda number: number > 0)
BELOW_ONE = Range("zero or more, and below 1", lambda number: 0 <= number < 1)
UP_TO_ONE = Range("above zero, and at most 1", lambda number: 0 < number <= 1)


class Trait(enum.Flag):
    """Lists what else a key may declare. Combine them with `|`."""

    NONE = 0
    MAY_CHANGE = enum.auto()
    """A resume may give it another value, as it does not change what is trained."""
    CHANGES_SCORES = enum.auto()
    """Evaluations with two values of it are not compared."""
    FUNCTION = enum.auto()
    """It may hold a function, or name one as `module:name` or `file.py:name`."""
    DATA = enum.auto()
    """With `FUNCTION`, it may hold data instead. With `PATH`, the data may be a list."""
    PATH = enum.auto()
    """It may name a file or a folder, which a run folder must find from anywhere."""


_TYPE_WORDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
_NUMBER_TYPES = {int: Integral, float: Real}


@dataclass(frozen=True)
class Key:
    """Describes one config key.

    Attributes:
        default: Its value if nothing sets it. It also decides the type, so write `1.0` for a
            float. `{}` makes it a section of options, which takes any key with any value.
        meaning: The sentence that its row in docs/configuration.md begins with.
        allowed: The range of a number, or the choices for text. In a list it holds for each entry.
        traits: Any of `Trait`.
        type: Its type, if the default does not show that, such as `list[int]`.
        needs: What this key has no effect without: another key, such as `rollout.refill`, or a
            name in `Method.reads`, such as `critic`. If that is missing, the run warns of the key.
            To refuse it instead, add a reason to `refusals` in `config/unused.py`.
    """

    default: Any
    meaning: str
    allowed: Range | tuple[str, ...] = ZERO_OR_MORE
    traits: Trait = Trait.NONE
    type: Any = None
    needs: str = ""

    @property
    def python_type(self) -> Any:
        """Returns `bool`, `int`, `float`, `str`, `list` or `dict`."""
        return get_origin(self.type) or self.type or type(self.default)

    def is_automatic(self, value: Any) -> bool:
        """Returns whether `value` leaves this key to the devices."""
        return isinstance(value, str) and value == self.default == AUTO

    def converted(self, name: str, value: Any) -> Any:
        """Returns `value` in this key's type, and refuses one of another type."""
        wanted = self.python_type
        if self.is_automatic(value):
            return value
        if wanted is bool and value in (True, False):
            return bool(value)
        if isinstance(value, _NUMBER_TYPES.get(wanted, wanted)) and not isinstance(value, bool):
            return wanted(value) if wanted in _NUMBER_TYPES else value
        raise UserError(f"{name} must be {_TYPE_WORDS.get(wanted, 'a list')}, not {value!r}.")

    def check(self, name: str, value: Any) -> None:
        """Refuses a value of the right type that is out of range."""
        if self.is_automatic(value):
            return
        if not isinstance(value, list):
            self._check_entry(name, value)
            return
        if self.default == AUTO and not value:
            raise UserError(f"{name} must be auto, or a list that is not empty.")
        (entry_type,) = get_args(self.type) or (object,)
        for entry in value:
            if not isinstance(entry, _NUMBER_TYPES.get(entry_type, object)):
                wanted = "whole numbers" if entry_type is int else "numbers"
                raise UserError(f"{name} must be a list of {wanted}, not {value!r}.")
            self._check_entry(f"{name} entry", entry)

    def _check_entry(self, name: str, value: Any) -> None:
        if not isinstance(self.allowed, Range):
            if value not in self.allowed:
                raise unknown(name, str(value), self.allowed)
        elif isinstance(value, int | float):
            if not math.isfinite(value):
                raise UserError(f"{name} must be finite, not {value!r}.")
            if not self.allowed.holds(value):
                raise UserError(f"{name} must be {self.allowed.words}, not {value!r}.")
