"""Reads the paragraphs that come with a question, and which of them support its answer."""

from typing import Any

from jaxagents.data.formats.record import Record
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
_TRUE = ("true", "yes", "1", "1.0")
_FALSE = ("false", "no", "0", "0.0")


def titled(contents: str) -> tuple[str, str]:
    """Splits FlashRAG's `contents` into its title, which is the first line, and its text."""
    title, newline, text = contents.partition("\n")
    if not newline:
        return "", contents.strip()
    title = title.strip()
    if len(title) > 1 and title[0] == title[-1] == '"':  # It is often still quoted as in CSV.
        title = title[1:-1].replace('""', '"')
    return title, text.strip()


def read_paragraphs(
    record: Record, field: str | None, evidence_field: str | None
) -> tuple[tuple[Passage, ...], tuple[Passage, ...]]:
    """Returns the passages in `field`, and the evidence.

    The evidence is the passages that are marked as such, or whose titles `evidence_field` lists.
    """
    marked = _marked_passages(record, field) if field else []
    passages = tuple(passage for passage, _ in marked)
    evidence = [passage for passage, supports in marked if supports]
    titles = _supporting_titles(record, evidence_field) if evidence_field else []
    for title in titles:
        # In the full-wiki setting a supporting article may not be among the paragraphs.
        evidence += [p for p in passages if p.title == title] or [Passage(title, "")]
    return passages, tuple(dict.fromkeys(evidence))


def is_one_text(value: Any) -> bool:
    """Returns whether a value is a text, and not a list or an object written into one."""
    starts = ("[[", "[{", '["', "['", "{", "[]")
    return isinstance(value, str) and not value.lstrip().startswith(starts)


def _marked_passages(record: Record, field: str) -> list[tuple[Passage, bool]]:
    """Returns each passage in a field, with whether it is marked as evidence."""
    value = record.get(field)
    if not is_one_text(value):
        value = record.structure(field)
    if isinstance(value, str):  # In SQuAD, the one paragraph holds the answer.
        return [(Passage(record.text("title").strip(), one_line(record, field, value)), True)]
    return [_marked_passage(record, field, item) for item in _rows(record, field, value)]


def _rows(record: Record, field: str, value: Any) -> list[Any]:
    """Returns the items of a list, which the hub and TFDS may store as an object of lists."""
    if isinstance(value, list):
        return value
    if not isinstance(value, dict):
        raise record.error(field, f"must be a list, not {repr(value)[:60]}")
    if not all(isinstance(column, list) for column in value.values()):
        return [value]
    if len(set(map(len, value.values()))) > 1:
        raise record.error(field, "holds lists of different lengths")
    return [dict(zip(value, row, strict=True)) for row in zip(*value.values(), strict=True)]


def _marked_passage(record: Record, field: str, item: Any) -> tuple[Passage, bool]:
    if isinstance(item, str):
        return Passage("", one_line(record, field, item)), False
    if isinstance(item, list) and len(item) == 2:
        title = record.as_text(field, item[0]).strip()
        return Passage(title, one_line(record, field, item[1])), False
    if not isinstance(item, dict):
        raise record.error(field, f"holds {repr(item)[:60]}, which is not a paragraph")
    inner = Record(f"{record.where}, in {field!r}", item)
    name = inner.first(_TEXT)
    if not inner.present(_TEXT):
        raise inner.missing("text")
    title = inner.text("title").strip()
    text = inner.get(name) if name else ""
    if name == "contents" and not title:
        title, text = titled(inner.text(name))
    flag = inner.first(_SUPPORTS)
    supports = str(inner.get(flag)).strip().lower() if flag else "false"
    if supports not in _TRUE + _FALSE:
        raise inner.error(str(flag), f"must be true or false, not {supports[:40]!r}")
    return Passage(title, one_line(record, field, text)), supports in _TRUE


def one_line(record: Record, field: str, text: Any) -> str:
    """Returns a text or a list of sentences as one line.

    Copies of a paragraph that differ only in spacing are then equal.
    """
    if isinstance(text, list):
        sentences = [record.as_text(field, sentence) for sentence in text]
        # HotpotQA's sentences bring their own leading space, and 2Wiki's do not.
        spaced = any(sentence[:1].isspace() for sentence in sentences[1:])
        text = ("" if spaced else " ").join(sentences)
    return " ".join(record.as_text(field, text).split())


def _supporting_titles(record: Record, field: str) -> list[str]:
    """Returns the title of each supporting fact.

    Sentence numbers are left out, as evidence is whole paragraphs and some are out of range.
    """
    value = record.structure(field)
    facts = [value] if isinstance(value, str) else _rows(record, field, value)
    titles = []
    for fact in facts:
        if isinstance(fact, dict):
            fact = Record(record.where, fact).get("title")
        elif isinstance(fact, list) and fact:
            fact = fact[0]
        titles.append(record.as_text(field, fact).strip())
    return titles
