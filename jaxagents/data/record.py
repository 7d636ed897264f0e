"""One row of a data file, which knows where it came from."""

import functools
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from jaxagents.data.printed import parse_printed
from jaxagents.types.errors import UserError

MAX_RECORD_CHARS = 16_000_000
MAX_DEPTH = 64
TOO_LARGE = f"is over the limit of {MAX_RECORD_CHARS:,} characters"
TOO_DEEP = f"is nested over the limit of {MAX_DEPTH} levels"
_INDEX = re.compile(r"-?\d{1,9}")
_ABSENT = object()


@functools.lru_cache(maxsize=4096)
def fold(name: str) -> str:
    """Makes `Golden Answers`, `goldenAnswers` and `golden_answers` one name."""
    return re.sub(r"[\W_]", "", name).casefold()


@functools.lru_cache(maxsize=256)
def _spellings(keys: tuple[str, ...]) -> dict[str, list[str]]:
    spellings: dict[str, list[str]] = {}
    for key in keys:
        spellings.setdefault(fold(key), []).append(key)
    return spellings


@functools.lru_cache(maxsize=1024)
def _named(keys: tuple[str, ...], names: tuple[str, ...]) -> tuple[str, ...]:
    """A file's records share their keys, so each list of usual names is gone through once."""
    return tuple(name for name in names if names_any(keys, [name]))


def names_any(keys: Iterable[str], names: Iterable[str]) -> bool:
    """Whether one of `keys` is a spelling of one of `names`, or of its first dotted part."""
    folded = _spellings(tuple(keys))
    return any(fold(name) in folded or fold(name.partition(".")[0]) in folded for name in names)


def _keys_named(values: Mapping[str, Any], name: str) -> list[str]:
    if name in values:
        return [name]
    # Folded, the path `turns.-1` would name a column `turns_1`.
    if re.search(r"\.[-*\d]", name):
        return []
    return _spellings(tuple(values)).get(fold(name), [])


def _texts_by_path(path: str, value: Any) -> Iterator[tuple[str, str]]:
    """Yields the texts and numbers in a value. Of a list, it takes the first and last items."""
    if isinstance(value, list):
        value = {step: value[step] for step in (0, -1)[: len(value)]}
    if isinstance(value, Mapping):
        for step, item in value.items():
            yield from _texts_by_path(f"{path}.{step}".lstrip("."), item)
    elif not is_blank(value):
        yield path, str(value)


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or (isinstance(value, float) and math.isnan(value))


def too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        members = (item.values() if isinstance(item, dict) else item for item in level)
        level = [child for group in members for child in group if isinstance(child, dict | list)]
        if not level:
            return False
    return True


@dataclass(frozen=True, slots=True)
class Record:
    """Fields are named in any case and spacing; a path reaches inside them.

    `a.b` is the field `b` of the object `a`. `a.0` is the first item of the list `a`, and `a.-1`
    the last. `a.*.b` is a list of the `b` of every item.
    """

    where: str
    """The file and the line, as an error shows them."""
    values: Mapping[str, Any]
    delimiter: str = ""
    """What parts the cells, if the record is a row of a table."""

    def error(self, field: str, problem: str) -> UserError:
        return UserError(f"{self.where}: field {field!r} {problem}.")

    def missing(self, field: str, advice: str = "") -> UserError:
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

    def has(self, name: str) -> bool:
        """Whether the field is there, even if blank."""
        if _keys_named(self.values, name):
            return True
        return "." in name and self._follow(name, self.values, name.split(".")) is not _ABSENT

    def spelling(self, name: str) -> str:
        """The name as the file has it."""
        return (_keys_named(self.values, name) or [name])[0]

    def get(self, name: str) -> Any:
        """The field's value; None if it is absent or blank."""
        value = self.raw(name)
        return None if is_blank(value) else value

    def raw(self, name: str) -> Any:
        value = self._child(self.values, name)
        if value is _ABSENT and "." in name:
            value = self._follow(name, self.values, name.split("."))
        return None if value is _ABSENT else value

    def first(self, names: Iterable[str]) -> str | None:
        """The first of `names` that has a value."""
        return next((name for name in self.present(names) if self.get(name) is not None), None)

    def present(self, names: Iterable[str]) -> tuple[str, ...]:
        """Those of `names` that are there, even if blank."""
        named = _named(tuple(self.values), tuple(names))
        return named and tuple(name for name in named if "." not in name or self.has(name))

    def first_present(self, names: Iterable[str]) -> str | None:
        """Like `first`, but a blank field is not passed over for one that means something else."""
        return next(iter(self.present(names)), None)

    def structure(self, name: str) -> Any:
        """Like `get`, but a list or an object that was written into a string is parsed."""
        return self._parse(name, self.get(name))

    def text(self, name: str | None) -> str:
        """The field as text; empty if it is absent or blank."""
        value = None if name is None else self.get(name)
        return "" if name is None or value is None else self.as_text(name, value)

    def as_text(self, name: str, value: Any) -> str:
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

    def _follow(self, name: str, value: Any, steps: list[str]) -> Any:
        """Returns what the steps of the path `name` lead to from `value`, or `_ABSENT`."""
        if not steps:
            return value
        step, *rest = steps
        value = self._parse(name, value)
        if isinstance(value, Mapping):
            return self._follow(name, self._child(value, step), rest)
        if not isinstance(value, list):
            return _ABSENT
        if step == "*":
            items = [self._follow(name, item, rest) for item in value]
            return [item for item in items if item is not _ABSENT] or _ABSENT
        if _INDEX.fullmatch(step) and -len(value) <= int(step) < len(value):
            return self._follow(name, value[int(step)], rest)
        return _ABSENT

    def _child(self, values: Mapping[str, Any], name: str) -> Any:
        if not (keys := _keys_named(values, name)):
            return _ABSENT
        if any(values[key] != values[keys[0]] for key in keys[1:]):
            raise self.error(name, f"is ambiguous: it could be {' or '.join(map(repr, keys))}")
        return values[keys[0]]

    def _parse(self, name: str, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        text = value.strip()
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
            return value  # Text in brackets, such as "[citation needed]".
        if not isinstance(parsed, list | dict):
            return value
        if too_deep(parsed):
            raise self.error(name, TOO_DEEP)
        return parsed
