"""Streams the passages of a corpus, which is a file of records, a task file or documents."""

import dataclasses
import itertools
import logging
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from jaxagents.data.corpus import documents
from jaxagents.data.formats.files import open_data, text_chunks
from jaxagents.data.formats.hub import hub_files
from jaxagents.data.formats.record import Record
from jaxagents.data.formats.sources import read_records
from jaxagents.data.tasks.layouts import QUESTION, questions_in
from jaxagents.data.tasks.paragraphs import PASSAGES, one_line, read_paragraphs, titled
from jaxagents.types.errors import UserError
from jaxagents.types.tree import Passage, Task

_log = logging.getLogger(__name__)

_TEXT = (
    "text",
    "contents",
    "content",
    "passage",
    "paragraph_text",
    "body",
    "abstract",
    "sentences",
)
_ID = ("id", "_id", "docid", "passage_id", "pid")
_TITLE = ("title", "wikipedia_title")
_MAX_FIELDS = 100
# These fields mark a file of tasks, whose paragraphs are the corpus.
_NESTED = (*QUESTION, "paragraphs", "qas")


def read_corpus(source: str) -> Iterator[Passage]:
    """Yields the passages of a corpus file, documents, a task file, or an `hf:` or `tfds:` source.

    A corpus file gives one passage for each record and in its order, even an empty or a repeated
    one, since a published index refers to passages by position.
    """
    source = os.fspath(source)
    passages = _passages(source)
    if (first := next(passages, None)) is None:
        raise UserError(
            f"{source} holds no passages: it is empty, or its tasks have no paragraphs."
        )
    yield first
    yield from passages


def corpus_files(source: str) -> list[Path]:
    """Returns every file that a corpus may be read from, fetched if need be. TFDS has none."""
    if source.startswith("hf:"):
        return [path for _, path in hub_files(source)]
    root = Path(source).expanduser().absolute()
    if not root.is_dir():
        return [root] if root.is_file() else []
    return _beir_corpus(root) or list(filter(documents.is_document, documents.folder_files(root)))


def pool_passages(tasks: Iterable[Task]) -> list[Passage]:
    """Returns the distinct paragraphs of `tasks` in order, numbered where they have no id."""
    return list(_distinct(passage for task in tasks for passage in task.passages))


def _distinct(passages: Iterable[Passage]) -> Iterator[Passage]:
    seen: set[Passage] = set()
    for passage in passages:
        if passage not in seen:
            yield passage if passage.id else dataclasses.replace(passage, id=str(len(seen)))
            seen.add(passage)


def _passages(source: str) -> Iterator[Passage]:
    path = Path(source).expanduser()
    if path.is_dir():
        beir = _beir_corpus(path)
        return _record_passages(str(beir[0])) if beir else documents.folder_passages(path)
    if path.is_file() and _is_prose(path):
        return documents.file_passages(path, path.name)
    return _record_passages(source)


def _beir_corpus(folder: Path) -> list[Path]:
    """Returns the corpus file of a BEIR folder, which holds its queries too, or else no file."""
    return sorted(folder.glob("corpus.jsonl*"))[:1]


def _is_prose(path: Path) -> bool:
    """Returns whether a file is a document to cut into passages, and not a file of records."""
    if path.suffix.lower() not in documents.PLAIN_TEXT:
        return documents.is_document(path)
    # Spreadsheets save tab-separated tables as .txt, and scripts save JSON Lines so.
    with open_data(path, str(path)) as stream:
        head = next(text_chunks(stream, str(path)), "").lstrip()[:1000]
    columns = re.split(r"[\t,;]", head.partition("\n")[0].lower())
    is_table = len(columns) > 1 and "text" in columns
    return not (is_table or re.match(r'(\[\s*)?\{\s*"', head))


def _record_passages(source: str) -> Iterator[Passage]:
    records = read_records(source, [*_TEXT, *_NESTED], [*_ID, *_TITLE, *PASSAGES])
    if not (head := list(itertools.islice(records, 2))):
        return
    first = head[0]
    records = itertools.chain(head, records)
    if len(head) == 1 and _is_keyed_by_title(first):
        for position, (title, text) in enumerate(first.values.items()):
            yield Passage(title.strip(), one_line(first, title, text), id=str(position))
        return
    if first.first(_NESTED) and (first.first(PASSAGES) or not first.first(_TEXT)):
        questions = (question for record in records for question in questions_in(record))
        paragraphs = (read_paragraphs(q, q.first(PASSAGES), None)[0] for q in questions)
        yield from _distinct(itertools.chain.from_iterable(paragraphs))
        return
    empty = []
    for position, record in enumerate(records):
        passage = _passage(position, record)
        if not passage.text:
            empty.append(record.where)
        yield passage
    if empty:
        _log.warning("%s: a passage has no text; the corpus has %d of these.", empty[0], len(empty))


def _is_keyed_by_title(record: Record) -> bool:
    """Returns whether a record has a text or sentences under each title, as KAG and HippoRAG do."""
    values = record.values.values()
    lists = (value if isinstance(value, list) else [value] for value in values)
    if not values or not all(isinstance(text, str) for texts in lists for text in texts):
        return False
    # Among thousands of titles, one may well be "Text" or "Question".
    return len(values) > _MAX_FIELDS or not record.present((*_TEXT, *_ID, *_TITLE, *_NESTED))


def _passage(position: int, record: Record) -> Passage:
    field = record.first(_TEXT) or record.first_present(_TEXT)
    if field is None:
        raise record.missing("text")
    # An empty text is a passage, but a null or a row that stops short is a mistake.
    if record.raw(field) is None:
        raise record.error(field, "has no value")
    title = record.text(record.first(_TITLE)).strip()
    value = record.get(field)
    text = one_line(record, field, value) if isinstance(value, list) else record.text(field)
    if field == "contents":
        first_line, rest = titled(text)
        if not title or first_line == title:
            title, text = first_line, rest
    return Passage(title, text.strip(), id=record.text(record.first(_ID)).strip() or str(position))
