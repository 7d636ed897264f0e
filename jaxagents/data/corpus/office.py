"""Reads the text of PDF and Word files, through the libraries of the `documents` extra."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxagents.types.errors import UserError

# This selects paragraphs and table rows in order, also those inside content controls.
_BLOCKS = "(.//w:p | .//w:tr)[not(ancestor::w:p or ancestor::w:tr)]"


def sections(path: Path) -> list[tuple[str, str]]:
    """Returns the title and the text of each section of a PDF or a Word file."""
    if path.suffix.lower() == ".doc":
        raise UserError(f"{path} is in Word's old format. Save it as .docx, or move it away.")
    try:
        titled = list(_pdf(path) if path.suffix.lower() == ".pdf" else _word(path))
    except ImportError as error:
        raise UserError(
            f"Reading {path} needs the extra `documents`: pip install 'pypdf[crypto]' python-docx"
        ) from error
    except Exception as error:  # A damaged file can make a parser raise anything.
        raise UserError(f"{path} cannot be read: {error}. Mend it, or move it away.") from error
    if not any(text.strip() for _, text in titled):
        raise UserError(f"{path} holds no text. If it is a scan, run OCR on it; or move it away.")
    return titled


def _pdf(path: Path) -> Iterator[tuple[str, str]]:
    from pypdf import PdfReader

    # It is one section, as sentences go on across pages.
    yield path.stem, "\n".join(page.extract_text() for page in PdfReader(path).pages)


def _word(path: Path) -> Iterator[tuple[str, str]]:
    from docx import Document

    document = Document(str(path))
    headings = {s.style_id for s in document.styles if (s.name or "").startswith("Heading")}
    title = path.stem
    blocks = []
    for block in document.element.body.xpath(_BLOCKS):
        if cells := block.xpath("./w:tc"):
            blocks.append(" | ".join(" ".join(map(_text, c.xpath(".//w:p"))) for c in cells))
        elif getattr(block, "style", None) in headings:
            yield title, "\n\n".join(blocks)
            title = f"{path.stem}: {_text(block)}"
            blocks = []
        else:
            blocks.append(_text(block))
    yield title, "\n\n".join(blocks)


def _text(paragraph: Any) -> str:
    """Returns a paragraph's text with tracked insertions, which its own `text` leaves out."""
    return "".join(run.text for run in paragraph.xpath(".//w:r"))
