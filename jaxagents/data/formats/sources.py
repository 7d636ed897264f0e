"""Turns a source, which is a path, `hf:...` or `tfds:...`, into a stream of records."""

import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from jaxagents.data.formats.files import open_data, text_chunks
from jaxagents.data.formats.hub import hub_files
from jaxagents.data.formats.json_records import json_records
from jaxagents.data.formats.record import MAX_RECORD_CHARS, Record
from jaxagents.data.formats.table_records import table_records
from jaxagents.data.formats.tfds import tfds_records
from jaxagents.types.errors import UserError

# A table may start with a bracket too, in a title such as "[Draft] Questions".
_JSON_START = re.compile(r"\s*(\{|\[\s*([\[\]{\"]|[\d.-]+\s*[,\]]|$)|$)")


def read_records(
    source: str, expected: Sequence[str], optional: Sequence[str] = ()
) -> Iterator[Record]:
    """Yields the records of a source, in order.

    Args:
        expected: A record has one of these fields, which tells it from an object that wraps it.
        optional: A record may have these fields too. They help to find a table's header.
    """
    if source.startswith("tfds:"):
        yield from tfds_records(source)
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
            from jaxagents.data.formats.typed_records import parquet_records

            yield from parquet_records(stream, name)
            return
        chunks = text_chunks(stream, name)
        head = next(chunks, "")
        while head.isspace() and len(head) <= MAX_RECORD_CHARS and (chunk := next(chunks, "")):
            head += chunk
        chunks = itertools.chain([head], chunks)
        if _JSON_START.match(head):
            yield from json_records(chunks, name, expected)
        else:
            yield from table_records(chunks, name, [*expected, *optional])
