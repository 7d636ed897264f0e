"""Streams the rows of a CSV or TSV file, as spreadsheets save them and people type them."""

import csv
import itertools
import logging
import re
from collections.abc import Iterator, Sequence

from jaxagents.data.formats.record import MAX_RECORD_CHARS, TOO_LARGE, Record, names_any
from jaxagents.types.errors import UserError

_log = logging.getLogger(__name__)

_DELIMITERS = "\t,;|"
_HEADER_LINES = 30
_MIN_ROWS = 4  # Fewer lines than this, with a blank one under them, are a title block.
_MAX_HEADER_CHARS = 100_000
# A table that was copied from Markdown has a rule under its header, and a fence around it.
_DECORATION = re.compile(r"[\s|+:=-]{3,}|```\w*\s*")
_UNCLOSED = (
    "a cell opens a double quote that does not close at the cell's end. "
    'Quote the whole cell, and write each quote inside it as "".'
)
_JSON_LINE = re.compile(r'\s*(\[?\s*\{\s*"|[\[{\s]*[\[{]$)')


def table_records(chunks: Iterator[str], name: str, known: Sequence[str]) -> Iterator[Record]:
    """Yields a record for each row under the header, with every cell as text.

    The header is the line, among the first few, that names the most `known` fields. `name` is what
    errors call the file.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARS))
    lines = _lines(chunks, name)
    top = list(itertools.islice(lines, _HEADER_LINES))
    above, delimiter, header = _find_header(top, name, known)
    _check_lines_above(top[:above], delimiter, header, name, known)
    named = [column for column in header if column]
    for column in named:
        if named.count(column) > 1:
            raise UserError(f"{name}, line {above + 1}: field {column!r} heads several columns.")

    rest = itertools.chain(top[above + 1 :], lines)
    # Unnamed columns on the left hold row numbers, as data frames write them.
    margin = header.index(named[0])
    # A stray delimiter pushes an empty last cell past the header, where it would go unnoticed.
    last_may_be_empty = not names_any(header[-1:], known)
    widths = set()
    for where, cells in _rows(rest, name, above + 2, delimiter, len(header)):
        if not any(cells) or cells == header:
            continue
        advice = f"Put double quotes around a value that contains {delimiter!r}."
        for index, cell in enumerate(cells[margin:], margin):
            if cell and (index >= len(header) or not header[index]):
                raise UserError(
                    f"{where}: cell {index + 1}, {cell[:40]!r}, is under no field. {advice}"
                )
        widths.add(max(len(cells), len(header)))
        if len(widths) > 1 and last_may_be_empty:
            raise UserError(
                f"{where}: the rows up to here have both {min(widths)} and {max(widths)} cells. "
                + advice
            )
        pairs = itertools.zip_longest(header, cells)
        yield Record(where, {column: cell for column, cell in pairs if column}, delimiter)


def _lines(chunks: Iterator[str], name: str) -> Iterator[str]:
    count = 0
    rest = ""
    for chunk in chunks:
        *whole, rest = (rest + chunk).split("\n")
        yield from (line + "\n" for line in whole)
        count += len(whole)
        if len(rest) > MAX_RECORD_CHARS:
            raise UserError(f"{name}, line {count + 1}: the record {TOO_LARGE}.")
    if rest:
        yield rest


def _split(line: str, delimiter: str) -> list[str]:
    return _clean(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []))


def _clean(cells: list[str]) -> list[str]:
    return [cell.lstrip("\ufeff").strip() for cell in cells]


def _find_header(top: list[str], name: str, known: Sequence[str]) -> tuple[int, str, list[str]]:
    """Returns the index of the header among the `top` lines, its delimiter and its cells."""
    most_known = 0
    best = None
    for index, line in enumerate(top):
        if _JSON_LINE.match(line[:1000].rstrip()):
            if best:
                break
            raise UserError(
                f"{name}, line {index + 1}: JSON starts here, under text that is not JSON, such "
                "as a comment or a code fence. Remove the lines above."
            )
        if len(line) > _MAX_HEADER_CHARS:
            continue
        for delimiter in _DELIMITERS:
            cells = _split(line, delimiter)
            count = sum(names_any([cell], known) for cell in cells if 0 < len(cell) < 200)
            if count > most_known:
                most_known = count
                best = index, delimiter, cells
    if best is None:
        index, line = next((i, line) for i, line in enumerate(top) if line.strip())
        raise UserError(
            f"{name}, line {index + 1}: {line.strip()[:80]!r} is neither JSON nor the header of a "
            f"table with a field {known[0]!r}. Add a header, or name the fields with a mapping."
        )
    return best


def _check_lines_above(
    lines: list[str], delimiter: str, header: list[str], name: str, known: Sequence[str]
) -> None:
    """Refuses rows above the header, which a sort may have put there. A title may stand there."""
    needed = max(sum(names_any([cell], known) for cell in header), min(len(header), 2))
    table = [_split(line, delimiter) for line in lines]
    rows = [
        number
        for number, cells in enumerate(table, 1)
        if sum(map(bool, cells)) >= needed and not cells[0].endswith(":")
    ]
    for number in rows:
        line = lines[number - 1].strip()[:60]
        has_blank_line_below = not all(map(any, table[rows[-1] :]))
        if len(rows) >= _MIN_ROWS or not has_blank_line_below:
            raise UserError(
                f"{name}, line {number}: {line!r} looks like a row, but the header is on line "
                f"{len(lines) + 1}. Move the header to the top, or put a blank line under a title."
            )
        _log.warning("%s, line %d: skipped %r, above the header.", name, number, line)


def _rows(
    lines: Iterator[str], name: str, number: int, delimiter: str, width: int
) -> Iterator[tuple[str, list[str]]]:
    """Yields each row's place and cells. `number` is the first line's, and `width` the header's."""
    taken: list[str] = []  # These are the lines of the current row.
    size = 0

    def feed() -> Iterator[str]:
        nonlocal size
        for line in lines:
            taken.append(line)
            size += len(line)
            if size > MAX_RECORD_CHARS:
                raise UserError(f"{name}, line {number}: the record {TOO_LARGE}.")
            yield line

    reader = csv.reader(feed(), delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        where = f"{name}, line {number}"
        try:
            cells = next(reader, None)
        except csv.Error:
            # Many tab-separated files do not quote, so a cell may well start with a quotation.
            cells = taken[0].split("\t")
            if delimiter != "\t" or len(taken) > 1 or len(cells) != width:
                raise UserError(f"{where}: {_UNCLOSED}") from None
        if cells is None:
            return
        if len(taken) > 1 and width > 1 and all(line.count("\t") == width - 1 for line in taken):
            raise UserError(f"{where}: {_UNCLOSED}")  # Whole rows lie between two stray quotes.
        if not (len(taken) == 1 and _DECORATION.fullmatch(taken[0])):
            yield where, _clean(cells)
        number += len(taken)
        taken.clear()
        size = 0
