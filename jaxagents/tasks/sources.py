"""Turns a source, which is a path, `hf:...` or `tfds:...`, into a stream of records."""

import datetime
import decimal
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from jaxagents.errors import UserError
from jaxagents.tasks.files import open_data, seekable, text_chunks
from jaxagents.tasks.hub import hub_files
from jaxagents.tasks.json_records import json_records
from jaxagents.tasks.record import MAX_RECORD_CHARS, TOO_LARGE, Record
from jaxagents.tasks.table_records import table_records
from jaxagents.tasks.tfds import tfds_examples

# A table may start with a bracket too, in a title such as "[Draft] Questions".
_JSON_START = re.compile(r"\s*(\{|\[\s*([\[\]{\"]|[\d.-]+\s*[,\]]|$))")


def read_records(
    source: str, expected: Sequence[str], optional: Sequence[str] = ()
) -> Iterator[Record]:
    """A record has one of the `expected` fields; the `optional` ones help to find a header."""
    if source.startswith("tfds:"):
        for number, example in enumerate(tfds_examples(source), 1):
            yield _plain_record(f"{source}, example {number}", example)
    elif source.startswith("hf:"):
        for name, path in hub_files(source):
            yield from _file_records(path, name, expected, optional)
    elif re.match(r"\w+://", source):
        raise UserError(f"{source} is a URL. Download it first, or use hf:OWNER/NAME:SPLIT.")
    else:
        yield from _file_records(Path(source).expanduser(), source, expected, optional)


def _file_records(
    path: Path, name: str, expected: Sequence[str], optional: Sequence[str]
) -> Iterator[Record]:
    with open_data(path, name) as stream:
        if stream.peek(4).startswith(b"PAR1"):
            yield from _parquet_records(stream, name)
            return
        chunks = text_chunks(stream, name)
        head = ""
        for chunk in chunks:
            head += chunk
            if not chunk.isspace() or len(head) > MAX_RECORD_CHARS:
                break
        chunks = itertools.chain([head], chunks)
        if _JSON_START.match(head) or not head.strip():
            yield from json_records(chunks, name, expected)
        else:
            yield from table_records(chunks, name, [*expected, *optional])


def _parquet_records(stream: IO[bytes], name: str) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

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
                    yield _plain_record(f"{name}, row {number}", row)
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        raise UserError(f"{name} is a damaged Parquet file: {error}") from error


def _plain_record(where: str, values: Any) -> Record:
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
        try:
            return value.decode()
        except UnicodeDecodeError:
            return value
    return value
