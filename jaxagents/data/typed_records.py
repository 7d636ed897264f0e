"""Makes records, as JSON would hold them, of the typed rows of Parquet and TFDS."""

import datetime
import decimal
from collections.abc import Iterator
from typing import IO, Annotated, Any

import pyarrow
import pyarrow.parquet
import pydantic

from jaxagents.data.files import seekable
from jaxagents.data.record import MAX_RECORD_CHARS, TOO_LARGE, Record
from jaxagents.types.errors import UserError

# TFDS and older Parquet writers store text as bytes, just as they store an image.
_TEXT_OR_BYTES = pydantic.TypeAdapter[str | bytes](
    Annotated[str | bytes, pydantic.Field(union_mode="left_to_right")]
)


def parquet_records(stream: IO[bytes], name: str) -> Iterator[Record]:
    number = 0
    try:
        with seekable(stream) as file, pyarrow.parquet.ParquetFile(file) as table:
            for index in range(table.num_row_groups):
                group = table.metadata.row_group(index)
                # A character takes up to 4 bytes. This refuses before anything is unpacked.
                if group.total_byte_size > 4 * MAX_RECORD_CHARS * max(group.num_rows, 1):
                    raise UserError(f"{name}, row group {index + 1}: a record {TOO_LARGE}.")
            for batch in table.iter_batches(batch_size=256):
                for row in batch.to_pylist():
                    number += 1
                    yield plain_record(f"{name}, row {number}", row)
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        raise UserError(f"{name} is a damaged Parquet file: {error}") from error


def plain_record(where: str, values: Any) -> Record:
    if not isinstance(values, dict):
        raise UserError(f"{where}: a record must have named fields.")
    return Record(where, _plain(values))


def _plain(value: Any) -> Any:
    """The value as JSON would hold it. Bytes that are not text, such as an image, stay bytes."""
    if isinstance(value, str):
        return value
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
