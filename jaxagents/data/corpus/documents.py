"""Finds a folder's documents, and cuts them into passages."""

import logging
import re
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path

from jaxagents.data.corpus import office
from jaxagents.data.formats.files import open_data, text_chunks
from jaxagents.data.formats.record import MAX_RECORD_CHARS, TOO_LARGE
from jaxagents.types.errors import UserError
from jaxagents.types.tree import Passage

_log = logging.getLogger(__name__)

PASSAGE_WORDS = 100
MARKDOWN = (".md", ".markdown", ".mdx")
PLAIN_TEXT = (*MARKDOWN, ".txt", ".text", ".rst")
SUFFIXES = (*PLAIN_TEXT, ".pdf", ".docx", ".doc")

# Chinese and Japanese have no spaces, so each of their characters counts as a word.
_UNSPACED = "\u3000-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"(?:[{_UNSPACED}]|[^\s{_UNSPACED}]{{1,100}})\s*")
_SENTENCE_END = re.compile(r"""[.!?]["')]?\s|\u3002""")
_HEADING = re.compile(r" {0,3}#{1,6}[ \t]+(\S.*)")
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(\w[\w-]*:.*\n(?:.+\n)*?)---[ \t]*(?:\n|$)")


def folder_files(folder: Path) -> list[Path]:
    """Returns the files under `folder` that are not hidden, in order.

    A folder that links give several names is read once.
    """
    files = []
    seen = set()
    waiting = deque([folder])
    while waiting:
        current = waiting.popleft()
        if (real := current.resolve()) in seen:
            continue
        seen.add(real)
        for path in sorted(current.iterdir()):
            if path.name.startswith((".", "~$")):  # Word marks an open file with the latter.
                continue
            if not path.is_dir():
                files.append(path)
            elif (path / "config.json").exists() and (path / "metrics.jsonl").exists():
                continue  # A run's files are no documents, and change as it trains.
            elif path.is_symlink():
                waiting.append(path)  # It comes last, so that a folder goes by its own name.
            else:
                waiting.appendleft(path)
    return sorted(files)


def is_document(path: Path) -> bool:
    """Returns whether a path is a file of text, Markdown, PDF or Word, by its suffix."""
    return path.suffix.lower() in SUFFIXES and path.is_file()


def folder_passages(folder: Path) -> Iterator[Passage]:
    """Yields the passages of every document under `folder`, in the order of their paths."""
    files = folder_files(folder)
    if broken := next((path for path in files if not path.exists()), None):
        raise UserError(f"{broken} is a link to {broken.readlink()}, which does not exist.")
    others = [path for path in files if not is_document(path)]
    if len(others) == len(files):
        raise UserError(f"{folder} holds no {', '.join(SUFFIXES)} file. Name the corpus file.")
    if others:
        _log.warning("Skipped %d files that are not documents, such as %s.", len(others), others[0])
    for path in filter(is_document, files):
        yield from file_passages(path, path.relative_to(folder).as_posix())


def file_passages(path: Path, label: str) -> Iterator[Passage]:
    """Yields a document as passages of whole sentences, none of them across a heading.

    Their ids are `label#1`, `label#2` and so on.
    """
    sections = _text_sections(path) if path.suffix.lower() in PLAIN_TEXT else office.sections(path)
    pieces = ((title, piece) for title, section in sections for piece in _cut(section))
    for number, (title, piece) in enumerate(pieces, 1):
        yield Passage(title, piece, id=f"{label}#{number}")


def _text_sections(path: Path) -> Iterable[tuple[str, str]]:
    text = ""
    with open_data(path, str(path)) as stream:
        for chunk in text_chunks(stream, str(path)):
            text += chunk
            if len(text) > MAX_RECORD_CHARS:
                raise UserError(f"{path} {TOO_LARGE}. Split it into several files.")
    return _sections(text, path.stem) if path.suffix.lower() in MARKDOWN else [(path.stem, text)]


def _sections(text: str, document: str) -> Iterator[tuple[str, str]]:
    """Yields the title and the text of each section of Markdown.

    A title is `document: heading`. Front matter or a top heading renames the document.
    """
    if front := _FRONT_MATTER.match(text):
        text = text[front.end() :]
        if named := re.search(r"^title:(.+)", front[1], re.MULTILINE):
            document = named[1].strip(" \t\"'")
    title = document
    fenced = False
    lines: list[str] = []
    for line in text.split("\n"):
        fenced ^= line.lstrip().startswith(("```", "~~~"))
        heading = None if fenced else _HEADING.match(line)
        if not heading:
            lines.append(line)
            continue
        yield title, "\n".join(lines)
        lines = []
        name = " ".join(word for word in heading[1].split() if word.strip("#"))
        if line.split()[0] == "#":
            title = document = name
        else:
            title = f"{document}: {name}"
    yield title, "\n".join(lines)


def _cut(text: str) -> Iterator[str]:
    """Yields a text in pieces of at most `PASSAGE_WORDS` words."""
    words: list[str] = []
    for unit in _units(text):
        if words and len(words) + len(unit) > PASSAGE_WORDS:
            yield "".join(words).strip()
            words = []
        words += unit
    if words:
        yield "".join(words).strip()


def _units(text: str) -> Iterator[list[str]]:
    """Yields the largest runs of words that fit a passage: paragraphs, sentences or slices."""
    for block in re.split(r"\n[^\S\n]*\n", text):
        words = _WORD.findall(" ".join(block.split()) + " ")
        if len(words) <= PASSAGE_WORDS:
            yield words
            continue
        start = 0
        for end, word in enumerate(words, 1):
            if end in (len(words), start + PASSAGE_WORDS) or _SENTENCE_END.search(word):
                yield words[start:end]
                start = end
