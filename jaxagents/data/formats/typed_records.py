"""Turns the typed rows of Parquet and TFDS into records with the types that JSON has."""

import datetime
import decimal
from collections.abc import Iterable, Iterator
from typing import IO, Annotated, Any

import pyarrow
import pyarrow.parquet
import pydantic

from jaxagents.data.formats.files import seekable
from jaxagents.data.formats.record import MAX_RECORD_CHARS, TOO_LARGE, Record
from jaxagents.types.errors import UserError

# TFDS and older Parquet writers store text as bytes, just as they store an image.
_TEXT_OR_BYTES = pydantic.TypeAdapter[str | bytes](
    Annotated[str | bytes, pydantic.Field(union_mode="left_to_right")]
)


def parquet_records(stream: IO[bytes], name: str) -> Iterator[Record]:
    """Yields the rows of a Parquet file. `name` is what errors call it."""
    try:
        with seekable(stream) as file, pyarrow.parquet.ParquetFile(file) as table:
            for index in range(table.num_row_groups):
                group = table.metadata.row_group(index)
                # A character takes up to 4 bytes. This refuses before anything is unpacked.
                if group.total_byte_size > 4 * MAX_RECORD_CHARS * max(group.num_rows, 1):
                    raise UserError(f"{name}, row group {index + 1}: a record {TOO_LARGE}.")
            rows = (row for batch in table.iter_batches(256) for row in batch.to_pylist())
            yield from plain_records(rows, f"{name}, row")
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        raise UserError(f"{name} is a damaged Parquet file: {error}") from error


def plain_records(rows: Iterable[Any], label: str) -> Iterator[Record]:
    """Yields each row as a record, whose place is `label` and the row's number."""
    for number, row in enumerate(rows, 1):
        if not isinstance(row, dict):
            raise UserError(f"{label} {number}: a record must have named fields.")
        yield Record(f"{label} {number}", _plain(row))


def _plain(value: Any) -> Any:
    """Returns the value as JSON would hold it. Bytes that are not text stay bytes."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, datetime.date | datetime.time | decimal.Decimal):
        return str(value)
    if isinstance(value, bytes):
        return _TEXT_OR_BYTES.validate_python(value)
    return value
