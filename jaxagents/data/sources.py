"""Turns a source, which is a path, `hf:...` or `tfds:...`, into a stream of records."""

import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from jaxagents.data.files import open_data, text_chunks
from jaxagents.data.hub import hub_files
from jaxagents.data.json_records import json_records
from jaxagents.data.record import MAX_RECORD_CHARS, Record
from jaxagents.data.table_records import table_records
from jaxagents.data.tfds import tfds_examples
from jaxagents.types.errors import UserError

# A table may start with a bracket too, in a title such as "[Draft] Questions".
_JSON_START = re.compile(r"\s*(\{|\[\s*([\[\]{\"]|[\d.-]+\s*[,\]]|$))")


def read_records(
    source: str, expected: Sequence[str], optional: Sequence[str] = ()
) -> Iterator[Record]:
    """A record has one of the `expected` fields; the `optional` ones help to find a header."""
    if source.startswith("tfds:"):
        from jaxagents.data.typed_records import plain_record

        for number, example in enumerate(tfds_examples(source), 1):
            yield plain_record(f"{source}, example {number}", example)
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
            from jaxagents.data.typed_records import parquet_records

            yield from parquet_records(stream, name)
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
