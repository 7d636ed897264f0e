"""Defines `Record`, which is one row of a data file, and the limits on a record's size."""

import functools
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from jaxagents.data.formats.printed import parse_printed
from jaxagents.types.errors import UserError

MAX_RECORD_CHARS = 16_000_000
MAX_DEPTH = 64
TOO_LARGE = f"is over the limit of {MAX_RECORD_CHARS:,} characters"
TOO_DEEP = f"is nested over the limit of {MAX_DEPTH} levels"
_ABSENT = object()


@dataclass(frozen=True, slots=True)
class Record:
    """A Record is one row of a data file, which knows where it came from.

    Its fields are named in any case and spacing, and a path reaches inside them. `a.b` is the field
    `b` of the object `a`. `a.0` is the first item of the list `a`, and `a.-1` the last. `a.*.b` is
    a list of the `b` of every item.
    """

    where: str
    """This is the file and the line, as an error shows them."""
    values: Mapping[str, Any]
    delimiter: str = ""
    """This is the character between the cells, if the record is a row of a table."""

    def raw(self, name: str, default: Any = None) -> Any:
        """Returns the field's value as it is stored, or `default` if there is no such field."""
        if name in self.values:
            return self.values[name]
        steps = [name] if _keys_named(self.values, name) else name.split(".")
        value = self._follow(name, self.values, steps)
        return default if value is _ABSENT else value

    def has(self, name: str) -> bool:
        """Returns whether the field is there, even if it is blank."""
        return self.raw(name, _ABSENT) is not _ABSENT

    def get(self, name: str) -> Any:
        """Returns the field's value, or None if it is absent or blank."""
        value = self.raw(name)
        return None if is_blank(value) else value

    def structure(self, name: str) -> Any:
        """Returns what `get` does, but parses a list or an object that is written as a string."""
        return self._parse(name, self.get(name))

    def text(self, name: str | None) -> str:
        """Returns the field as text, which is empty if the field is absent or blank."""
        if name is None or (value := self.get(name)) is None:
            return ""
        return self.as_text(name, value)

    def as_text(self, name: str, value: Any) -> str:
        """Returns a text or a number from the field `name` as text, and refuses any other value."""
        if isinstance(value, str):
            if len(value) > MAX_RECORD_CHARS:
                raise self.error(name, TOO_LARGE)
            if value.isascii():
                return value
            # JSON can hold half of a surrogate pair, which no tokenizer or file accepts.
            return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        if isinstance(value, float) and math.isfinite(value):
            # One empty cell makes a data frame store a column of years as 1990.0.
            return str(int(value)) if value.is_integer() and abs(value) < 1e16 else repr(value)
        if isinstance(value, int) and not isinstance(value, bool):
            return str(value)
        raise self.error(name, f"must be text or a number, not {repr(value)[:60]}")

    def present(self, names: Iterable[str]) -> tuple[str, ...]:
        """Returns those of `names` that are there, even if they are blank."""
        candidates = _names_among(tuple(self.values), tuple(names))
        return tuple([name for name in candidates if "." not in name or self.has(name)])

    def first(self, names: Iterable[str]) -> str | None:
        """Returns the first of `names` that has a value."""
        return next((name for name in self.present(names) if self.get(name) is not None), None)

    def first_present(self, names: Iterable[str]) -> str | None:
        """Returns the first of `names` that is there, even if it is blank.

        Use it where a blank field must not be passed over for one that means something else.
        """
        return next(iter(self.present(names)), None)

    def spelling(self, name: str) -> str:
        """Returns the name as the file spells it."""
        return next(iter(_keys_named(self.values, name)), name)

    def error(self, field: str, problem: str) -> UserError:
        """Returns an error that names the file, the line and the field, and then `problem`."""
        return UserError(f"{self.where}: field {field!r} {problem}.")

    def missing(self, field: str, advice: str = "") -> UserError:
        """Returns the error for a field that is empty, or absent. The latter ends in `advice`."""
        if self.has(field):
            return self.error(field, "is empty")
        present = ", ".join(repr(key[:40]) for key in list(self.values)[:30]) or "none"
        return self.error(field, f"is missing. The fields here are {present}{advice}")

    def mappings_to_try(self, key: str, field: str = "") -> str:
        """Returns advice that maps `key` to each text in `field`, or else in the whole record."""
        texts = _texts_by_path(field, self.structure(field) if field else self.values)
        mappings = [f"{key}={path} ({text[:30]!r})" for path, text in itertools.islice(texts, 12)]
        listed = ", ".join(mappings) or f"{key}=NAME"
        return f". Name the text to read, with --field or data.fields: {listed}"

    def _follow(self, name: str, value: Any, steps: list[str]) -> Any:
        """Returns what the steps of the path `name` lead to from `value`, or `_ABSENT`."""
        if not steps:
            return value
        step, *rest = steps
        value = self._parse(name, value)
        if isinstance(value, dict) and (keys := _keys_named(value, step)):
            if any(value[key] != value[keys[0]] for key in keys[1:]):
                raise self.error(step, f"is ambiguous: it could be {' or '.join(map(repr, keys))}")
            return self._follow(name, value[keys[0]], rest)
        if not isinstance(value, list):
            return _ABSENT
        if step == "*":
            items = [self._follow(name, item, rest) for item in value]
            return [item for item in items if item is not _ABSENT] or _ABSENT
        if re.fullmatch(r"-?\d{1,9}", step) and -len(value) <= int(step) < len(value):
            return self._follow(name, value[int(step)], rest)
        return _ABSENT

    def _parse(self, name: str, value: Any) -> Any:
        """Returns the list or the object that a string spells, or else the value as it is."""
        text = value.strip() if isinstance(value, str) else ""
        if text[:1] + text[-1:] not in ("[]", "{}"):
            return value
        try:
            parsed = parse_printed(text)
        except (RecursionError, MemoryError):
            raise self.error(name, TOO_DEEP) from None
        except (ValueError, SyntaxError, TypeError):
            if re.match(r"""[\[{\s]+["'“‘]""", text):  # noqa: RUF001
                problem = f"looks like a list or an object but cannot be parsed: {text[:60]}"
                raise self.error(name, problem) from None
            return value  # It is text in brackets, such as "[citation needed]".
        if too_deep(parsed):
            raise self.error(name, TOO_DEEP)
        return parsed if isinstance(parsed, list | dict) else value


@functools.lru_cache(maxsize=4096)
def fold(name: str) -> str:
    """Returns the form in which `Golden Answers`, `goldenAnswers` and `golden_answers` agree."""
    return re.sub(r"[\W_]", "", name).casefold()


def names_any(keys: Iterable[str], names: Iterable[str]) -> bool:
    """Returns whether one of `keys` spells one of `names`, or the first step of such a path."""
    return bool(_names_among(tuple(keys), tuple(names)))


def is_blank(value: Any) -> bool:
    """Returns whether a value is None, NaN, or a text of nothing but space."""
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or (isinstance(value, float) and math.isnan(value))


def too_deep(value: Any, levels: int = MAX_DEPTH) -> bool:
    """Returns whether a value has lists and objects nested more than `levels` deep."""
    if not isinstance(value, dict | list):
        return False
    members = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(too_deep(member, levels - 1) for member in members)


# A file's records share their keys, so these two caches spare most of the work of a look-up.
@functools.lru_cache(maxsize=1024)
def _names_among(keys: tuple[str, ...], names: tuple[str, ...]) -> tuple[str, ...]:
    folded = set(map(fold, keys))
    return tuple(name for name in names if {fold(name), fold(name.partition(".")[0])} & folded)


@functools.lru_cache(maxsize=4096)
def _spellings(keys: tuple[str, ...], name: str) -> list[str]:
    # Folded, the path `turns.-1` would name a column `turns_1`.
    is_list_path = re.search(r"\.[-*\d]", name)
    return [] if is_list_path else [key for key in keys if fold(key) == fold(name)]


def _keys_named(values: Mapping[str, Any], name: str) -> list[str]:
    return [name] if name in values else _spellings(tuple(values), name)


def _texts_by_path(path: str, value: Any) -> Iterator[tuple[str, str]]:
    """Yields the texts and numbers in a value. Of a list, it takes the first and last items."""
    if isinstance(value, list):
        value = {step: value[step] for step in (0, -1)[: len(value)]}
    if isinstance(value, Mapping):
        for step, item in value.items():
            yield from _texts_by_path(f"{path}.{step}".lstrip("."), item)
    elif not is_blank(value):
        yield path, str(value)
