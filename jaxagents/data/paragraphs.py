"""The paragraphs that come with a question, and those among them that support its answer."""

from typing import Any

from jaxagents.data.record import Record
from jaxagents.types.tree import Passage

PASSAGES = (
    "context",
    "paragraphs",
    "contexts",
    "passages",
    "ctxs",
    "documents",
    "metadata.context",
)
EVIDENCE = ("supporting_facts", "supporting_titles", "metadata.supporting_facts")
_TEXT = ("paragraph_text", "text", "sentences", "content", "contents", "passage_text")
_SUPPORTS = ("is_supporting", "is_selected")


def titled(contents: str) -> tuple[str, str]:
    """Splits FlashRAG's `contents`: the first line is the title, often still quoted as in CSV."""
    title, newline, text = contents.partition("\n")
    if not newline:
        return "", contents.strip()
    title = title.strip()
    if len(title) > 1 and title[0] == title[-1] == '"':
        title = title[1:-1].replace('""', '"')
    return title, text.strip()


def read_paragraphs(
    record: Record, field: str | None, evidence_field: str | None
) -> tuple[tuple[Passage, ...], tuple[Passage, ...]]:
    """The record's passages and its evidence."""
    marked = _marked_passages(record, field) if field else []
    passages = tuple(passage for passage, _ in marked)
    evidence = [passage for passage, supports in marked if supports]
    for title in _supporting_titles(record, evidence_field) if evidence_field else ():
        # In the full-wiki setting a supporting article may not be among the paragraphs.
        evidence += [p for p in passages if p.title == title] or [Passage(title, "")]
    return passages, tuple(dict.fromkeys(evidence))


def is_one_text(value: Any) -> bool:
    """Whether it is a text, and not a list or an object that was written into one."""
    starts = ("[[", "[{", '["', "['", "{", "[]")
    return isinstance(value, str) and not value.lstrip().startswith(starts)


def _marked_passages(record: Record, field: str) -> list[tuple[Passage, bool]]:
    value = record.get(field)
    if not is_one_text(value):
        value = record.structure(field)
    if isinstance(value, str):  # SQuAD: the one paragraph holds the answer.
        return [(Passage(record.text("title").strip(), one_line(record, field, value)), True)]
    return [_marked_passage(record, field, item) for item in _rows(record, field, value)]


def _rows(record: Record, field: str, value: Any) -> list[Any]:
    """A list of objects, which the hub and TFDS store as an object of lists."""
    if isinstance(value, list):
        return value
    if isinstance(value, dict):
        columns = value.values()
        if all(isinstance(column, list) for column in columns):
            if len({len(column) for column in columns}) > 1:
                raise record.error(field, "holds lists of different lengths")
            return [dict(zip(value, row, strict=True)) for row in zip(*columns, strict=True)]
        return [value]
    raise record.error(field, f"must be a list, not {repr(value)[:60]}")


def _marked_passage(record: Record, field: str, item: Any) -> tuple[Passage, bool]:
    if isinstance(item, str):
        return Passage("", one_line(record, field, item)), False
    if isinstance(item, list) and len(item) == 2:
        return Passage(
            record.as_text(field, item[0]).strip(), one_line(record, field, item[1])
        ), False
    if not isinstance(item, dict):
        raise record.error(field, f"holds {repr(item)[:60]}, which is not a paragraph")
    inner = Record(f"{record.where}, in {field!r}", item)
    name = inner.first(_TEXT)
    if name is None and not any(map(inner.has, _TEXT)):
        raise inner.missing("text")
    title, text = inner.text("title").strip(), inner.get(name) if name else ""
    if name == "contents" and not title:
        title, text = titled(inner.text(name))
    flag = inner.first(_SUPPORTS)
    supports = str(inner.get(flag)).strip().lower() if flag else "false"
    if supports not in ("true", "yes", "1", "1.0", "false", "no", "0", "0.0"):
        raise inner.error(str(flag), f"must be true or false, not {supports[:40]!r}")
    return Passage(title, one_line(record, field, text)), supports in ("true", "yes", "1", "1.0")


def one_line(record: Record, field: str, text: Any) -> str:
    """One line of text, so that copies which differ only in spacing are one paragraph."""
    if isinstance(text, list):
        sentences = [record.as_text(field, sentence) for sentence in text]
        # HotpotQA's sentences bring their own leading space, and 2Wiki's do not.
        spaced = any(sentence[:1].isspace() for sentence in sentences[1:])
        text = ("" if spaced else " ").join(sentences)
    return " ".join(record.as_text(field, text).split())


def _supporting_titles(record: Record, field: str) -> list[str]:
    """Sentence numbers are left out: evidence is whole paragraphs, and some are out of range."""
    value = record.structure(field)
    titles = []
    for fact in [value] if isinstance(value, str) else _rows(record, field, value):
        if isinstance(fact, dict):
            fact = Record(record.where, fact).get("title")
        elif isinstance(fact, list) and fact:
            fact = fact[0]
        titles.append(record.as_text(field, fact).strip())
    return titles
