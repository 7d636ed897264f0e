"""`index.json`: what an index folder holds, and what it was built from."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path

from jaxagents.retrieval.files import Damaged, write_json
from jaxagents.types.errors import UserError

FORMAT = 1
"""Raise it with any change to the files, the splitting into terms or the BM25 parameters."""

MANIFEST = "index.json"
_FORMAT_KEY = "jaxagents_index_format"


@dataclass(frozen=True)
class Manifest:
    passages: int = 0
    corpus_digest: str = ""
    """Empty until the passages have been copied."""
    encoder: str = ""
    """Empty for BM25."""
    encoder_digest: str = ""
    faiss_factory: str = ""
    faiss_file: str = ""
    """The absolute path of a FAISS index that was built elsewhere."""
    faiss_file_digest: str = ""
    complete: bool = False

    @property
    def kind(self) -> str:
        if self.faiss_factory or self.faiss_file:
            return "faiss"
        return "dense" if self.encoder else "bm25"

    def describe(self) -> str:
        faiss = self.faiss_factory or self.faiss_file
        method = f"the encoder {self.encoder!r}" if self.encoder else "BM25"
        return f"{method} and the FAISS index {faiss!r}" if faiss else method

    def save(self, folder: Path) -> None:
        write_json(folder / MANIFEST, {_FORMAT_KEY: FORMAT, **dataclasses.asdict(self)})

    @classmethod
    def load(cls, folder: Path) -> "Manifest":
        if not is_index(folder):
            raise UserError(
                f"{folder} is not an index. Build one with: jaxagents index CORPUS --out DIR"
            )
        try:
            fields = json.loads((folder / MANIFEST).read_bytes())
            version = fields.pop(_FORMAT_KEY)
            if version == FORMAT:
                return cls(**fields)
        except (ValueError, TypeError, KeyError) as error:
            raise Damaged(folder / MANIFEST, str(error)) from error
        raise UserError(
            f"The index {folder} has format {version}, and this version of jaxagents reads "
            f"format {FORMAT}. Build it again in a new folder."
        )


def is_index(folder: Path) -> bool:
    """Goes by content, since a folder of documents may have an index.json of its own."""
    try:
        with (folder / MANIFEST).open("rb") as file:
            return _FORMAT_KEY.encode() in file.read(4096)
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return False
