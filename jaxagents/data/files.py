"""Opens a data file: unpacks it and decodes it, by content and never by name."""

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
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, Any

from jaxagents.types.errors import UserError

_CHUNK = 1 << 18
_MAX_LAYERS = 3
_DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile)
_NOT_DATA = {
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save the sheet as CSV (UTF-8)",
    b"%PDF-": "a PDF. Extract its text first",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Fetch it with `git lfs pull`",
    b"<!doctype html": "a web page, not the data. Download the raw file",
    b"<!DOCTYPE html": "a web page, not the data. Download the raw file",
    **{b"\x80%c" % n: "a pickle, which is never loaded. Save it as JSON" for n in range(2, 6)},
}
# No valid text decodes to this. Left where the bad bytes were, it gives their line.
_UNDECODED = "\udfff"
codecs.register_error("jaxagents.mark", lambda error: (_UNDECODED, error.end))  # type: ignore[attr-defined]
_NOT_TEXT = {
    "\0": "has a zero byte, so it is not a text file",
    _UNDECODED: "the text is not valid UTF-8 or UTF-16. Save the file as UTF-8",
}


@contextmanager
def open_data(path: Path, name: str) -> Iterator[io.BufferedReader]:
    """The bytes inside any compression, and inside an archive of one data file."""
    try:
        file: io.BufferedReader = io.BufferedReader(io.FileIO(path), _CHUNK)
    except OSError as error:
        raise UserError(f"{name}: {error.strerror}.") from error
    try:
        with file, _unpack(file, name, _MAX_LAYERS) as stream:
            yield stream
    except _DAMAGE as error:
        raise UserError(f"{name} is damaged or cut short: {error}") from error


@contextmanager
def _unpack(stream: io.BufferedReader, name: str, layers: int) -> Iterator[io.BufferedReader]:
    head = stream.peek(512)[:512]
    packed: Any
    if head.startswith(b"\x1f\x8b"):
        packed = gzip.open(stream)  # noqa: SIM115
    elif re.match(rb"BZh\d(1AY|\x17rE)", head):
        packed = bz2.open(stream)  # noqa: SIM115
    elif head.startswith(b"\xfd7zXZ"):
        packed = lzma.open(stream)  # noqa: SIM115
    elif head.startswith(b"\x28\xb5\x2f\xfd"):
        import pyarrow

        packed = pyarrow.CompressedInputStream(stream, "zstd")
    elif head.startswith(b"PK\x03\x04"):
        packed = _zip_member(stream, name)
    elif head[257:265] in (b"ustar\x0000", b"ustar  \0"):
        packed = _tar_member(stream, name)
    else:
        for start, kind in _NOT_DATA.items():
            if head.startswith(start):
                raise UserError(f"{name} is {kind}.")
        yield stream
        return
    if not layers:
        raise UserError(f"{name} is packed over the limit of {_MAX_LAYERS} times.")
    with packed as inner, _unpack(io.BufferedReader(_Pipe(inner), _CHUNK), name, layers - 1) as end:
        yield end


class _Pipe(io.RawIOBase):
    """Gives every decompressor one interface, on which `peek` sees a whole chunk."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._stream.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


@contextmanager
def seekable(stream: IO[bytes]) -> Iterator[IO[bytes]]:
    """Zip and Parquet keep their index at the end, so a pipe is first copied to disk."""
    if stream.seekable():
        yield stream
        return
    with tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(stream, copy)
        copy.seek(0)
        yield copy


def _is_data(member: str) -> bool:
    return not PurePosixPath(member).name.lower().startswith((".", "readme", "license", "licence"))


def _not_one_file(name: str, members: list[str]) -> UserError:
    held = f"several files ({', '.join(members[:5])})" if members else "no data file"
    return UserError(f"{name} is an archive of {held}. Unpack it and name one file.")


@contextmanager
def _zip_member(stream: IO[bytes], name: str) -> Iterator[IO[bytes]]:
    with seekable(stream) as file, zipfile.ZipFile(file) as archive:
        members = [m for m in archive.namelist() if _is_data(m) and not m.endswith("/")]
        if "[Content_Types].xml" in members or "mimetype" in members:
            raise UserError(f"{name} is a workbook or an office file. Save it as CSV (UTF-8).")
        if len(members) != 1:
            raise _not_one_file(name, members)
        try:
            member = archive.open(members[0])
        except RuntimeError as error:  # Encrypted, or compressed by an unknown method.
            raise UserError(f"{name} cannot be unpacked: {error}") from error
        with member:
            yield member


@contextmanager
def _tar_member(stream: IO[bytes], name: str) -> Iterator[IO[bytes] | None]:
    with tarfile.open(fileobj=stream, mode="r|", bufsize=_CHUNK) as archive:
        members = (member for member in archive if member.isfile() and _is_data(member.name))
        first = next(members, None)
        if first is None:
            raise _not_one_file(name, [])
        yield archive.extractfile(first)
        # A tar has no index: a second file shows only after the first has been read.
        if second := next(members, None):
            raise _not_one_file(name, [first.name, second.name])


def text_chunks(stream: io.BufferedReader, name: str) -> Iterator[str]:
    """The text in pieces, with no byte-order mark and with every line end as a newline."""
    line = 1
    with io.TextIOWrapper(stream, json.detect_encoding(stream.peek()), "jaxagents.mark") as text:
        while chunk := text.read(_CHUNK):
            for char, problem in _NOT_TEXT.items():
                if char in chunk:
                    line += chunk.count("\n", 0, chunk.index(char))
                    raise UserError(f"{name}, line {line}: {problem}.")
            line += chunk.count("\n")
            yield chunk
