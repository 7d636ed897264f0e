"""Streams the records of a JSON or JSON Lines file, each with the line on which it starts."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jaxagents.data.chats import CHATS, is_message
from jaxagents.data.record import (
    MAX_DEPTH,
    MAX_RECORD_CHARS,
    TOO_DEEP,
    TOO_LARGE,
    Record,
    names_any,
    too_deep,
)
from jaxagents.types.errors import UserError

# Joining files with `cat` leaves byte-order marks between records.
_SPACE = re.compile(r"[\s\ufeff]*")
# A number, literal or escape that a chunk's end cuts in two stops the parser this close to it.
_MARGIN = 16


def json_records(chunks: Iterator[str], name: str, expected: Sequence[str]) -> Iterator[Record]:
    """Takes objects one after another, arrays of them, or an object that wraps them.

    An object with one of the `expected` fields is a record, not a wrapper.
    """
    scanner = _Scanner(chunks, name)
    first = True
    while char := scanner.peek():
        if char == "[":
            yield from _array(scanner, chats=names_any(CHATS[:1], expected))
        elif first and char == "{" and not scanner.at_record(expected):
            start = scanner.where
            yield from _unwrap(scanner, expected)
            if scanner.peek():  # So it was no wrapper, but one record among others.
                raise UserError(f"{start}: field {expected[0]!r} is missing.")
        else:
            yield scanner.record()
        first = False


def _array(scanner: "_Scanner", *, chats: bool) -> Iterator[Record]:
    """An array's records. With `chats`, an array of messages is itself one record."""
    start = scanner.where
    messages: list[Mapping[str, Any]] = []
    for index, _ in enumerate(scanner.members("]")):
        if chats and scanner.peek() == "[":
            yield Record(scanner.where, {CHATS[0]: scanner.value()})
            continue
        record = scanner.record()
        if messages or (chats and not index and is_message(record)):
            messages.append(record.values)
        else:
            yield record
    if messages:
        yield Record(start, {CHATS[0]: messages})


def _unwrap(scanner: "_Scanner", expected: Sequence[str]) -> Iterator[Record]:
    """The records of `{"data": [...], "version": 1}`, or of `{"id 1": {...}, "id 2": {...}}`."""
    start = scanner.where
    listed = None
    others: dict[str, tuple[str, Any]] = {}
    for _ in scanner.members("}"):
        key = scanner.key()
        if key in others or key == listed:
            raise scanner.error(f"field {key!r} occurs twice")
        where = scanner.where
        if scanner.peek() != "[":
            others[key] = where, scanner.value()
            continue
        items: list[Any] = []
        for _ in scanner.members("]"):
            if listed != key and scanner.peek() == "{" and scanner.at_record(expected):
                if listed is not None:
                    raise scanner.error(
                        f"both {listed!r} and {key!r} hold records. Save each in a file of its own"
                    )
                if items:
                    raise UserError(f"{where}: item 1 of {key!r} has no field {expected[0]!r}.")
                listed = key
            if listed == key:
                yield scanner.record()
            else:
                items.append(scanner.value())
        others[key] = where, items
    if listed is not None:
        return
    if others and all(isinstance(value, dict) for _, value in others.values()):
        for key, (where, value) in others.items():
            yield Record(where, value if names_any(value, ["id"]) else {"id": key, **value})
    else:
        yield Record(start, {key: value for key, (_, value) in others.items()})


class _RepeatedFieldError(Exception):
    pass


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        for key, value in pairs:
            if values[key] != value:
                raise _RepeatedFieldError(key)
    return values


_DECODER = json.JSONDecoder(object_pairs_hook=_object)


class _Scanner:
    """A window on the text that holds about one record, however large the file."""

    def __init__(self, chunks: Iterator[str], name: str) -> None:
        self._chunks, self._name = chunks, name
        self._text, self._at, self._line = "", 0, 1

    @property
    def where(self) -> str:
        return f"{self._name}, line {self._line}"

    def error(self, problem: str) -> UserError:
        return UserError(f"{self.where}: {problem}.")

    def peek(self) -> str:
        """Skips space and gives the next character; empty at the end."""
        while True:
            space = _SPACE.match(self._text, self._at)
            assert space is not None
            self._advance(space.end())
            if self._at < len(self._text) or not self._extend():
                return self._text[self._at : self._at + 1]

    def members(self, close: str) -> Iterator[None]:
        """Enters an array or an object, and stops at each member for the caller to take it."""
        self._advance(self._at + 1)
        while self.peek() != close:
            yield
            if self.peek() != close:
                self._expect(",", f"',' or {close!r}")
        self._advance(self._at + 1)

    def key(self) -> str:
        if self.peek() != '"':
            raise self.error("not valid JSON: expected a field name in double quotes")
        key: str = self.value()
        self._expect(":", "':'")
        return key

    def value(self) -> Any:
        value, end = self._decode()
        self._advance(end)
        return value

    def record(self) -> Record:
        self.peek()
        where, value = self.where, self.value()
        if not isinstance(value, dict):
            raise UserError(f"{where}: a record must be an object, not {json.dumps(value)[:60]}.")
        return Record(where, value)

    def at_record(self, expected: Sequence[str]) -> bool:
        try:
            return names_any(self._decode()[0], expected)
        except UserError:
            # A wrapper may be of any size, and a mistake in it belongs to one of its records.
            head = self._text[self._at : self._at + 4096]
            before_nesting = re.split(r":\s*[\[{]", head, maxsplit=1)[0] + ":"
            if names_any(re.findall(r'"([^"\n]*)"\s*:', before_nesting), expected):
                raise
            return False

    def _expect(self, char: str, wanted: str) -> None:
        if (found := self.peek()) != char:
            seen = repr(found) if found else "the end of the file, which may be cut short"
            raise self.error(f"not valid JSON: expected {wanted} but found {seen}")
        self._advance(self._at + 1)

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _extend(self) -> bool:
        """Doubles what is unread, so that parsing a long record again stays linear."""
        parts = [self._text[self._at :]]
        wanted = len(parts[0])
        for chunk in self._chunks:
            parts.append(chunk)
            wanted -= len(chunk)
            if wanted <= 0:
                break
        if len(parts) > 1:
            self._text, self._at = "".join(parts), 0
        return len(parts) > 1

    def _decode(self) -> tuple[Any, int]:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                cut = error.pos >= len(self._text) - _MARGIN or "Unterminated" in error.msg
                if cut and len(self._text) - self._at > MAX_RECORD_CHARS:
                    raise self.error(f"the record {TOO_LARGE}") from None
                if not (cut and self._extend()):
                    raise self._syntax_error(error) from None
            except RecursionError:
                raise self.error(f"the record {TOO_DEEP}") from None
            except _RepeatedFieldError as error:
                raise self.error(f"field {error.args[0]!r} occurs twice") from None
            except ValueError:
                raise self.error("a number has too many digits") from None
            else:
                if end < len(self._text) - _MARGIN or not self._extend():
                    self._check_limits(value, end)
                    return value, end

    def _check_limits(self, value: Any, end: int) -> None:
        if end - self._at > MAX_RECORD_CHARS:
            raise self.error(f"the record {TOO_LARGE}")
        if isinstance(value, dict | list):
            brackets = self._text.count("[", self._at, end) + self._text.count("{", self._at, end)
            if brackets > MAX_DEPTH and too_deep(value):
                raise self.error(f"the record {TOO_DEEP}")

    def _syntax_error(self, error: json.JSONDecodeError) -> UserError:
        line = self._line + self._text.count("\n", self._at, error.pos)
        near = self._text[error.pos : error.pos + 30].partition("\n")[0]
        place = repr(near) if near else "the end of the line"
        place += f" (line {line})" if line != self._line else ""
        cause = error.msg.removesuffix(" at")
        return self.error(f"not valid JSON: {cause[0].lower()}{cause[1:]} at {place}")
