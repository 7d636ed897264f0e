"""Finds a folder's documents, and cuts them into passages."""

import logging
import re
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path

from jaxagents.data import office
from jaxagents.data.files import open_data, text_chunks
from jaxagents.data.record import MAX_RECORD_CHARS, TOO_LARGE
from jaxagents.types.errors import UserError
from jaxagents.types.tree import Passage

_log = logging.getLogger(__name__)

PASSAGE_WORDS = 100
MARKDOWN = (".md", ".markdown", ".mdx")
SUFFIXES = (*MARKDOWN, ".txt", ".text", ".rst", *office.SUFFIXES)

# Chinese and Japanese have no spaces, so each of their characters counts as a word.
_UNSPACED = "\u3000-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"(?:[{_UNSPACED}]|[^\s{_UNSPACED}]{{1,100}})\s*")
_SENTENCE_END = re.compile(r"""[.!?]["')]?\s|\u3002""")
_HEADING = re.compile(r" {0,3}#{1,6}[ \t]+(\S.*)")
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(\w[\w-]*:.*\n(?:.+\n)*?)---[ \t]*(?:\n|$)")


def folder_files(folder: Path) -> list[Path]:
    """All under `folder` that is not hidden, in order. A folder with two names is read once."""
    files, seen, waiting = [], set(), deque([folder])
    while waiting:
        current = waiting.popleft()
        if (real := current.resolve()) in seen:
            continue
        seen.add(real)
        for path in sorted(current.iterdir()):
            if path.name.startswith((".", "~$")):  # Word marks a file that is open with the latter.
                continue
            if not path.is_dir():
                files.append(path)
            elif (path / "config.json").exists() and (path / "metrics.jsonl").exists():
                continue  # A run's files are no documents, and change as it trains.
            elif path.is_symlink():
                waiting.append(path)  # Last, so that a folder goes by its own name.
            else:
                waiting.appendleft(path)
    return sorted(files)


def is_document(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and path.is_file()


def folder_passages(folder: Path) -> Iterator[Passage]:
    """The passages of every document under `folder`, in the order of their paths."""
    files = folder_files(folder)
    for broken in (path for path in files if not path.exists()):
        raise UserError(f"{broken} is a link to {broken.readlink()}, which does not exist.")
    others = [path for path in files if not is_document(path)]
    if len(others) == len(files):
        raise UserError(f"{folder} holds no {', '.join(SUFFIXES)} file. Name the corpus file.")
    if others:
        _log.warning("Skipped %d files that are not documents, such as %s.", len(others), others[0])
    for path in filter(is_document, files):
        yield from file_passages(path, path.relative_to(folder).as_posix())


def file_passages(path: Path, label: str) -> Iterator[Passage]:
    """Passages of whole sentences, none across a heading. Their ids are `label#1`, `label#2`..."""
    is_office = path.suffix.lower() in office.SUFFIXES
    number = 0
    for title, section in office.sections(path) if is_office else _text_sections(path):
        for piece in _cut(section):
            number += 1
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
    """Each section's text, titled `document: heading`. A top heading names the document."""
    if front := _FRONT_MATTER.match(text):
        text = text[front.end() :]
        if named := re.search(r"^title:(.+)", front[1], re.MULTILINE):
            document = named[1].strip(" \t\"'")
    title, fenced = document, False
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
    words: list[str] = []
    for unit in _units(text):
        if words and len(words) + len(unit) > PASSAGE_WORDS:
            yield "".join(words).strip()
            words = []
        words += unit
    if words:
        yield "".join(words).strip()


def _units(text: str) -> Iterator[list[str]]:
    """The largest runs of words that fit a passage: paragraphs, else sentences, else slices."""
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
