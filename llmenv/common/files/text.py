"""Lines of text from a file, whatever its compression, encoding and line ends."""

import bz2
import codecs
import gzip
import io
import itertools
import lzma
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import charset_normalizer
import filetype

from llmenv.common.errors import InputError
from llmenv.common.quoting import printable

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

FilePath = str | os.PathLike[str]

MAX_RECORD = 1_000_000
"""The most characters in one game, row or line."""
TOO_LONG = f"the record is over the limit of {MAX_RECORD:,} characters"
HEAD_LINES = 100
"""How far into a file its first record or header is looked for."""

_CHUNK = 1 << 16
_DECOMPRESSORS: dict[str | None, Callable[..., Any]] = {
    "gz": gzip.open,
    "bz2": bz2.open,
    "xz": lzma.open,
    "zst": partial(zstd.open, options={zstd.DecompressionParameter.window_log_max: 31}),
}
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # It starts with UTF-16's mark, so it goes first.
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or a spreadsheet; unpack it, or save it as CSV",
    b"PAR1": "a Parquet file; save it as CSV or JSON Lines",
    b"%PDF": "a PDF document",
}


@dataclass
class Text:
    """An open file. Lines keep their `\\n`; one over `MAX_RECORD` is cut, but stays over it."""

    name: str
    head: list[str]
    """The first lines, for telling what kind of file this is."""
    _rest: Iterator[str]

    def lines(self, start: int = 0) -> Iterator[tuple[int, str]]:
        """The lines from `head[start]` to the end of the file, with their numbers. Call it once."""
        return enumerate(itertools.chain(self.head[start:], self._rest), start + 1)


@contextmanager
def open_text(path: FilePath) -> Iterator[Text]:
    """Open a text file for one pass in constant memory. Compression is told by content, not by name."""
    name = printable(os.fspath(path))
    try:
        file = Path(path).expanduser().open("rb")
    except OSError as error:
        raise InputError(f"{name}: {(error.strerror or 'cannot be opened').lower()}") from None
    with file:
        lines = _split(_read(file, name))
        head, size = [], 0
        for line in itertools.islice(lines, HEAD_LINES):
            head.append(line)
            size += len(line)
            if size > 2 * MAX_RECORD:
                break
        if len(head) < HEAD_LINES and not any(map(str.strip, head)):
            raise InputError(f"{name}: the file is empty")
        yield Text(name, head, lines)


def _read(file: io.BufferedReader, name: str) -> Iterator[str]:
    """The text in chunks."""
    try:
        decompress = _DECOMPRESSORS.get(filetype.guess_extension(file.peek()), lambda plain: plain)
        stream = io.BufferedReader(decompress(file), _CHUNK)
        encoding = _encoding(stream.peek())
        _refuse_binary(stream.peek(), encoding, name)
        with io.TextIOWrapper(stream, encoding, errors="llmenv.cp1252" if encoding == "utf-8" else "replace") as text:
            yield from iter(partial(text.read, _CHUNK), "")
    except EOFError:
        raise InputError(f"{name}: the compressed data is cut short") from None
    except (OSError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        raise InputError(f"{name}: the file is damaged or unreadable ({error})") from None


def _refuse_binary(sample: bytes, encoding: str, name: str) -> None:
    for magic, kind in _NOT_TEXT.items():
        if sample.startswith(magic):
            raise InputError(f"{name}: this is {kind}")
    start = sample[:4096].decode(encoding, "replace")
    if len(re.findall(r"[\x00-\x08\x0e-\x19]", start)) > max(1, len(start) // 50):
        raise InputError(f"{name}: this is a binary file, not text")


def _encoding(sample: bytes) -> str:
    """A detector alone garbles files whose only accents are in a few names, so it is asked about other scripts only."""
    for mark, encoding in _MARKS.items():
        if sample.startswith(mark):
            return encoding
    even, odd = sample[0::2].count(0), sample[1::2].count(0)
    if abs(even - odd) > len(sample) / 4:
        return "utf-16-le" if odd > even else "utf-16-be"
    if re.search("[\udc80-\udcff]{4}", sample.decode("utf-8", "surrogateescape")):
        foreign = b"\n".join(line for line in sample.splitlines() if not line.isascii())
        guess = charset_normalizer.from_bytes(foreign, cp_isolation=["cp1251", "cp932", "gb18030", "cp949"])
        if best := guess.best():
            return best.encoding
    return "utf-8"


def _read_as_cp1252(error: UnicodeError) -> tuple[str, int]:
    """Files joined from many sources mix UTF-8 with Windows-1252, so the choice is made byte by byte."""
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error("llmenv.cp1252", _read_as_cp1252)


def _split(chunks: Iterator[str]) -> Iterator[str]:
    partial = ""
    for chunk in itertools.chain(chunks, ["\n"]):
        *lines, partial = (partial + chunk).split("\n")
        partial = partial[: 2 * MAX_RECORD]
        for line in lines:
            # Joined files carry byte-order marks and DOS end-of-file marks in the middle.
            yield line.strip("\ufeff\x1a") + "\n"
