"""Opens a data file, unpacks it and decodes it. Its content tells its format, never its name."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import re
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, Any

from jaxagents.types.errors import UserError

_CHUNK = 1 << 18
_MAX_LAYERS = 3
_DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile)
# These are the first bytes of files that people mistake for data.
_NOT_DATA = {
    rb"\xd0\xcf\x11\xe0": "an Excel workbook. Save the sheet as CSV (UTF-8)",
    rb"%PDF-": "a PDF. Extract its text first",
    rb"version https://git-lfs": "a Git LFS pointer, not the data. Fetch it with `git lfs pull`",
    rb"<!(doctype|DOCTYPE) html": "a web page, not the data. Download the raw file",
    rb"\x80[\x02-\x05]": "a pickle, which is never loaded. Save it as JSON",
}
# No valid text decodes to this. It is left where the bad bytes were, so that we can tell the line.
_UNDECODED = "\udfff"
codecs.register_error("jaxagents.mark", lambda error: (_UNDECODED, error.end))  # type: ignore[attr-defined]
_NOT_TEXT = {
    "\0": "has a zero byte, so it is not a text file",
    _UNDECODED: "the text is not valid UTF-8 or UTF-16. Save the file as UTF-8",
}


@contextmanager
def open_data(path: Path, name: str) -> Iterator[io.BufferedReader]:
    """Yields the bytes inside any compression, and inside an archive of one data file.

    `name` is what errors call the file.
    """
    try:
        stream: io.BufferedReader = io.BufferedReader(io.FileIO(path), _CHUNK)
    except OSError as error:
        raise UserError(f"{name}: {error.strerror}.") from error
    try:
        with stream, ExitStack() as layers:
            for _ in range(_MAX_LAYERS + 1):
                if (unpacker := _unpacker(stream, name)) is None:
                    yield stream
                    return
                stream = io.BufferedReader(_Pipe(layers.enter_context(unpacker)), _CHUNK)
            raise UserError(f"{name} is packed over the limit of {_MAX_LAYERS} times.")
    except _DAMAGE as error:
        raise UserError(f"{name} is damaged or cut short: {error}") from error


def text_chunks(stream: io.BufferedReader, name: str) -> Iterator[str]:
    """Yields a stream's text in pieces, with no byte-order mark and with newlines as line ends."""
    line = 1
    with io.TextIOWrapper(stream, json.detect_encoding(stream.peek()), "jaxagents.mark") as text:
        while chunk := text.read(_CHUNK):
            for char, problem in _NOT_TEXT.items():
                if char in chunk:
                    line += chunk.count("\n", 0, chunk.index(char))
                    raise UserError(f"{name}, line {line}: {problem}.")
            line += chunk.count("\n")
            yield chunk


@contextmanager
def seekable(stream: IO[bytes]) -> Iterator[IO[bytes]]:
    """Yields the stream, or a copy on disk if it cannot seek.

    Zip and Parquet need this, as they keep their index at the end.
    """
    if stream.seekable():
        yield stream
        return
    with tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(stream, copy)
        copy.seek(0)
        yield copy


def _unpacker(stream: io.BufferedReader, name: str) -> Any:
    """Returns a context that yields what is packed in the stream, or None if it is not packed."""
    head = stream.peek(512)[:512]
    if head.startswith(b"\x1f\x8b"):
        return gzip.open(stream)
    if re.match(rb"BZh\d(1AY|\x17rE)", head):
        return bz2.open(stream)
    if head.startswith(b"\xfd7zXZ"):
        return lzma.open(stream)
    if head.startswith(b"\x28\xb5\x2f\xfd"):
        import pyarrow

        return pyarrow.CompressedInputStream(stream, "zstd")
    if head.startswith(b"PK\x03\x04"):
        return _zip_member(stream, name)
    if head[257:265] in (b"ustar\x0000", b"ustar  \0"):
        return _tar_member(stream, name)
    for start, kind in _NOT_DATA.items():
        if re.match(start, head):
            raise UserError(f"{name} is {kind}.")
    return None


class _Pipe(io.RawIOBase):
    """Gives every decompressor one interface, on which `peek` sees a whole chunk."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream

    def readable(self) -> bool:
        """Returns True, which `BufferedReader` requires."""
        return True

    def readinto(self, buffer: Any) -> int:
        """Fills the buffer with unpacked bytes, and returns how many there were."""
        return self._stream.readinto(buffer)  # type: ignore[attr-defined]


@contextmanager
def _zip_member(stream: IO[bytes], name: str) -> Iterator[IO[bytes]]:
    with seekable(stream) as file, zipfile.ZipFile(file) as archive:
        members = [path for path in archive.namelist() if _is_data(path) and not path.endswith("/")]
        if "[Content_Types].xml" in members or "mimetype" in members:
            raise UserError(f"{name} is a workbook or an office file. Save it as CSV (UTF-8).")
        if len(members) != 1:
            raise _not_one_file(name, members)
        try:
            member = archive.open(members[0])
        except RuntimeError as error:  # It is encrypted, or compressed by an unknown method.
            raise UserError(f"{name} cannot be unpacked: {error}") from error
        with member:
            yield member


@contextmanager
def _tar_member(stream: IO[bytes], name: str) -> Iterator[IO[bytes] | None]:
    with tarfile.open(fileobj=stream, mode="r|", bufsize=_CHUNK) as archive:
        members = (member for member in archive if member.isfile() and _is_data(member.name))
        if not (first := next(members, None)):
            raise _not_one_file(name, [])
        yield archive.extractfile(first)
        # A tar has no index, so a second file shows only after the first has been read.
        if second := next(members, None):
            raise _not_one_file(name, [first.name, second.name])


def _is_data(member: str) -> bool:
    return not PurePosixPath(member).name.lower().startswith((".", "readme", "license", "licence"))


def _not_one_file(name: str, members: list[str]) -> UserError:
    contents = f"several files ({', '.join(members[:5])})" if members else "no data file"
    return UserError(f"{name} is an archive of {contents}. Unpack it and name one file.")
