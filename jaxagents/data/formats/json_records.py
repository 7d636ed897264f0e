"""Streams the records of a JSON or JSON Lines file, each with the line on which it starts."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from jaxagents.data.formats import record as limits
from jaxagents.data.formats.record import Record, names_any
from jaxagents.types.errors import UserError

# Joining files with `cat` leaves byte-order marks between records.
_NOT_SPACE = re.compile(r"[^\s\ufeff]|\Z")
# When a chunk's end cuts a number, a literal or an escape in two, the parser stops this near it.
_MARGIN = 16


def json_records(chunks: Iterator[str], name: str, expected: Sequence[str]) -> Iterator[Record]:
    """Yields the records of a text of objects, of arrays of them, or of an object that wraps them.

    An object with one of the `expected` fields is a record, and not a wrapper. `name` is what
    errors call the file.
    """
    scanner = _Scanner(chunks, name)
    if scanner.peek() == "{" and not scanner.at_record(expected):
        start = scanner.where
        yield from _unwrap(scanner, expected)
        if scanner.peek():  # So it was no wrapper, but one record among others.
            raise UserError(f"{start}: field {expected[0]!r} is missing.")
    while char := scanner.peek():
        yield from _array(scanner, expected) if char == "[" else [scanner.record()]


def _array(scanner: "_Scanner", expected: Sequence[str]) -> Iterator[Record]:
    """Yields an array's records. Where chats are expected, an array of messages is one record."""
    takes_chats = names_any(["messages"], expected)
    start = scanner.where
    members = scanner.members("]")
    for index, _ in enumerate(members):
        if takes_chats and scanner.peek() == "[":
            yield Record(scanner.where, {"messages": scanner.value()})
            continue
        record = scanner.record()
        starts_chat = takes_chats and index == 0 and record.present(("role", "from"))
        if starts_chat and not record.present(expected):
            messages = [record.values, *(scanner.record().values for _ in members)]
            record = Record(start, {"messages": messages})
        yield record


def _unwrap(scanner: "_Scanner", expected: Sequence[str]) -> Iterator[Record]:
    """Yields the records of `{"data": [...], "version": 1}` or `{"id1": {...}, "id2": {...}}`.

    An object that is neither is itself one record.
    """
    start = scanner.where
    records_key = None
    values: dict[str, Any] = {}
    places: dict[str, str] = {}
    for _ in scanner.members("}"):
        key = scanner.key()
        if key in values:
            raise scanner.error(f"field {key!r} occurs twice")
        where = places[key] = scanner.where
        if scanner.peek() != "[":
            values[key] = scanner.value()
            continue
        values[key] = []
        for _ in scanner.members("]"):
            if records_key == key:
                yield scanner.record()
            elif scanner.peek() != "{" or not scanner.at_record(expected):
                values[key].append(scanner.value())
            elif records_key is not None:
                both = f"both {records_key!r} and {key!r}"
                raise scanner.error(f"{both} hold records. Save each in a file of its own")
            elif values[key]:
                raise UserError(f"{where}: item 1 of {key!r} has no field {expected[0]!r}.")
            else:
                records_key = key
                yield scanner.record()
    if values and all(isinstance(value, dict) for value in values.values()):
        for key, value in values.items():
            yield Record(places[key], value if names_any(value, ["id"]) else {"id": key, **value})
    elif records_key is None:
        yield Record(start, values)


class _Scanner:
    """Reads JSON through a window that holds about one record, however large the file is."""

    def __init__(self, chunks: Iterator[str], name: str) -> None:
        self._chunks = chunks
        self._name = name
        self._decoder = json.JSONDecoder(object_pairs_hook=self._object)
        self._window = ""
        self._at = 0
        self._line = 1

    @property
    def where(self) -> str:
        """Returns the file and the current line, as an error shows them."""
        return f"{self._name}, line {self._line}"

    def error(self, problem: str) -> UserError:
        """Returns an error that names the file and the current line, and then `problem`."""
        return UserError(f"{self.where}: {problem}.")

    def peek(self) -> str:
        """Skips space, and returns the next character without taking it. At the end it is empty."""
        while True:
            char = next(_NOT_SPACE.finditer(self._window, self._at))
            self._advance(char.start())
            if char[0] or not self._extend():
                return char[0]

    def members(self, close: str) -> Iterator[None]:
        """Enters an array or an object, and stops at each member for the caller to take it."""
        self._advance(self._at + 1)
        while self.peek() != close:
            yield
            if self.peek() != close:
                self._expect(",", f"',' or {close!r}")
        self._advance(self._at + 1)

    def key(self) -> str:
        """Takes the name of an object's field, and the colon after it."""
        if self.peek() != '"':
            raise self.error("not valid JSON: expected a field name in double quotes")
        key: str = self.value()
        self._expect(":", "':'")
        return key

    def value(self) -> Any:
        """Takes the next value, whole."""
        value, end = self._decode()
        self._advance(end)
        return value

    def record(self) -> Record:
        """Takes the next value, which must be an object."""
        self.peek()
        where = self.where
        if not isinstance(value := self.value(), dict):
            raise UserError(f"{where}: a record must be an object, not {json.dumps(value)[:60]}.")
        return Record(where, value)

    def at_record(self, expected: Sequence[str]) -> bool:
        """Returns whether the next object has one of the `expected` fields, without taking it."""
        try:
            return names_any(self._decode()[0], expected)
        except UserError:
            # A wrapper may be of any size, and a mistake in it belongs to one of its records.
            head = self._window[self._at : self._at + 4096]
            before_nesting = re.split(r":\s*[\[{]", head, maxsplit=1)[0] + ":"
            if names_any(re.findall(r'"([^"\n]*)"\s*:', before_nesting), expected):
                raise
            return False

    def _expect(self, char: str, description: str) -> None:
        if (actual := self.peek()) != char:
            shown = repr(actual) if actual else "the end of the file, which may be cut short"
            raise self.error(f"not valid JSON: expected {description} but found {shown}")
        self._advance(self._at + 1)

    def _advance(self, to: int) -> None:
        self._line += self._window.count("\n", self._at, to)
        self._at = to

    def _extend(self) -> bool:
        """Reads more text, and returns whether there was any.

        It doubles what is unread, so that parsing a long record again and again stays linear.
        """
        more = next(self._chunks, "")
        while len(more) < len(self._window) - self._at and (chunk := next(self._chunks, "")):
            more += chunk
        if more:
            self._window = self._window[self._at :] + more
            self._at = 0
        return bool(more)

    def _object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        values = dict(pairs)
        if len(values) < len(pairs):
            for key, value in pairs:
                if values[key] != value:
                    raise self.error(f"field {key!r} occurs twice")
        return values

    def _decode(self) -> tuple[Any, int]:
        """Returns the next value and where it ends in the window, without taking it."""
        self.peek()
        while True:
            try:
                value, end = self._decoder.raw_decode(self._window, self._at)
            except json.JSONDecodeError as error:
                is_cut = error.pos >= len(self._window) - _MARGIN or "Unterminated" in error.msg
                if is_cut and len(self._window) - self._at > limits.MAX_RECORD_CHARS:
                    raise self.error(f"the record {limits.TOO_LARGE}") from None
                if not (is_cut and self._extend()):
                    raise self._syntax_error(error) from None
            except RecursionError:
                raise self.error(f"the record {limits.TOO_DEEP}") from None
            except UserError:
                raise
            except ValueError:
                raise self.error("a number has too many digits") from None
            else:
                if end < len(self._window) - _MARGIN or not self._extend():
                    self._check_limits(value, end)
                    return value, end

    def _check_limits(self, value: Any, end: int) -> None:
        if end - self._at > limits.MAX_RECORD_CHARS:
            raise self.error(f"the record {limits.TOO_LARGE}")
        # Counting brackets is quick, and spares most records the walk through their values.
        brackets = self._window.count("[", self._at, end) + self._window.count("{", self._at, end)
        if brackets > limits.MAX_DEPTH and limits.too_deep(value):
            raise self.error(f"the record {limits.TOO_DEEP}")

    def _syntax_error(self, error: json.JSONDecodeError) -> UserError:
        line = self._line + self._window.count("\n", self._at, error.pos)
        near = self._window[error.pos : error.pos + 30].partition("\n")[0]
        place = repr(near) if near else "the end of the line"
        if line != self._line:
            place += f" (line {line})"
        cause = error.msg.removesuffix(" at")
        return self.error(f"not valid JSON: {cause[0].lower()}{cause[1:]} at {place}")
