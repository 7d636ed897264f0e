import sys

import docx
import pytest
from pypdf import PdfWriter
from pypdf.generic import ContentStream, DictionaryObject, NameObject

from jaxagents.data.corpus import corpus_files, read_corpus
from jaxagents.types.errors import UserError


def read(path):
    return [(p.id, p.title, p.text) for p in read_corpus(str(path))]


def write_pdf(path, *pages):
    def named(**entries):
        return DictionaryObject({NameObject(f"/{key}"): value for key, value in entries.items()})

    writer = PdfWriter()
    font = named(Subtype=NameObject("/Type1"), BaseFont=NameObject("/Helvetica"))
    for text in pages:
        page, content = writer.add_blank_page(200, 200), ContentStream(None, writer)
        page[NameObject("/Resources")] = named(Font=named(F=font))
        content.set_data(f"BT /F 9 Tf 9 9 Td ({text}) Tj ET".encode())
        page.replace_contents(content)
    writer.write(path)


def write_word(path):
    document = docx.Document()
    document.add_paragraph("Open daily.")
    document.add_heading("Prices")
    for cell, text in zip(document.add_table(1, 2).rows[0].cells, ["tea", "3"], strict=True):
        cell.text = text
    document.save(path)


def test_links_to_folders_are_read_once_and_watched_for_changes(tmp_path):
    root, elsewhere = tmp_path / "documents", tmp_path / "elsewhere"
    for folder in (root / "own", elsewhere):
        folder.mkdir(parents=True)
        (folder / "note.txt").write_text(folder.name)
    (root / "linked").symlink_to(elsewhere)
    (root / "alias").symlink_to(root / "own")
    (elsewhere / "back").symlink_to(root)
    assert read(root) == [
        ("linked/note.txt#1", "note", "elsewhere"),
        ("own/note.txt#1", "note", "own"),
    ]
    assert corpus_files(str(root)) == [root / "linked/note.txt", root / "own/note.txt"]
    elsewhere.rename(tmp_path / "moved")
    with pytest.raises(UserError, match=r"linked is a link to .* does not exist"):
        read(root)


def test_pdf_and_word_files_are_read(tmp_path):
    write_pdf(tmp_path / "Guide.PDF", "The door code", "is 4711.")
    write_word(tmp_path / "menu.docx")
    (tmp_path / "~$menu.docx").write_bytes(b"\0")
    assert read(tmp_path) == [
        ("Guide.PDF#1", "Guide", "The door code is 4711."),
        ("menu.docx#1", "menu", "Open daily."),
        ("menu.docx#2", "menu: Prices", "tea | 3"),
    ]
    assert read(tmp_path / "Guide.PDF") == read(tmp_path)[:1]
    assert len(corpus_files(str(tmp_path))) == 2


@pytest.mark.parametrize(
    ("name", "cause"),
    [("a.pdf", "cannot be read"), ("a.docx", "cannot be read"), ("a.doc", "Save it as .docx")],
)
def test_a_document_that_cannot_be_read_is_named(tmp_path, name, cause):
    (tmp_path / name).write_bytes(b"%PDF-1.7 cut")
    with pytest.raises(UserError, match=f"{name} .*{cause}"):
        read(tmp_path)


def test_a_scan_is_refused(tmp_path):
    write_pdf(tmp_path / "scan.pdf", "")
    with pytest.raises(UserError, match=r"scan\.pdf holds no text"):
        read(tmp_path)


@pytest.mark.parametrize(("name", "library"), [("a.pdf", "pypdf"), ("a.docx", "docx")])
def test_without_the_libraries_the_extra_is_named(tmp_path, monkeypatch, name, library):
    monkeypatch.setitem(sys.modules, library, None)
    (tmp_path / "fine.txt").write_text("Some text.")
    (tmp_path / name).touch()
    with pytest.raises(UserError, match="the extra `documents`"):
        read(tmp_path)
