"""Lines of text from a file, whatever its compression, encoding and line ends."""

import bz2
import codecs
import gzip
import io
import itertools
import lzma
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import charset_normalizer
import zstandard

from llmenv.games.errors import InputError
from llmenv.games.quoting import printable

FilePath = str | os.PathLike[str]

MAX_RECORD = 1_000_000
"""The most characters in one game, row or line."""
TOO_LONG = f"the record is over the limit of {MAX_RECORD:,} characters"
HEAD_LINES = 100
"""How far into a file its first record or header is looked for."""

_CHUNK = 1 << 16
_ZSTD_MAGIC = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")  # pzstd opens with a skippable frame.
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
        lines = _split(_decode(_decompress(file, name), name))
        head, size = [], 0
        for line in itertools.islice(lines, HEAD_LINES):
            head.append(line)
            size += len(line)
            if size > 2 * MAX_RECORD:
                break
        if len(head) < HEAD_LINES and not any(map(str.strip, head)):
            raise InputError(f"{name}: the file is empty")
        yield Text(name, head, lines)


def _decompress(file: io.BufferedReader, name: str) -> Iterator[bytes]:
    try:
        magic = file.peek(6)
        if _ZSTD_MAGIC.match(magic):
            yield from _unzstd(file)
            return
        stream: io.BufferedIOBase = file
        if magic.startswith(b"\x1f\x8b"):
            stream = gzip.GzipFile(fileobj=file)
        elif re.match(rb"BZh[1-9]", magic):
            stream = bz2.BZ2File(file)
        elif magic.startswith(b"\xfd7zXZ"):
            stream = lzma.LZMAFile(file)  # noqa: SIM115
        with stream:
            while chunk := stream.read(_CHUNK):
                yield chunk
    except EOFError:
        raise InputError(f"{name}: the compressed data is cut short") from None
    except (OSError, zlib.error, lzma.LZMAError, zstandard.ZstdError) as error:
        raise InputError(f"{name}: the file is damaged or unreadable ({error})") from None


def _unzstd(file: io.BufferedReader) -> Iterator[bytes]:
    # zstandard's stream reader takes a truncated download for a whole file, so frames are followed here.
    decompressor = zstandard.ZstdDecompressor(max_window_size=1 << 31)
    frame = decompressor.decompressobj()
    while data := file.read(512):  # Small reads bound what one call can expand to.
        while data:
            if frame.eof:
                frame = decompressor.decompressobj()
            if chunk := frame.decompress(data):
                yield chunk
            data = frame.unused_data
    if not frame.eof:
        raise EOFError


def _decode(chunks: Iterator[bytes], name: str) -> Iterator[str]:
    sample = b""
    while len(sample) < _CHUNK and (chunk := next(chunks, b"")):
        sample += chunk
    for magic, kind in _NOT_TEXT.items():
        if sample.startswith(magic):
            raise InputError(f"{name}: this is {kind}")
    encoding = _encoding(sample[:_CHUNK])
    start = sample[:4096].decode(encoding, "replace")
    if len(re.findall(r"[\x00-\x08\x0e-\x19]", start)) > max(1, len(start) // 50):
        raise InputError(f"{name}: this is a binary file, not text")

    errors = "llmenv.cp1252" if encoding == "utf-8" else "replace"
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(errors), translate=True)
    for chunk in itertools.chain([sample], chunks):
        yield decoder.decode(chunk)
    yield decoder.decode(b"", final=True)


def _encoding(sample: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if sample.startswith(mark):
            return encoding
    even, odd = sample[0::2].count(0), sample[1::2].count(0)
    if abs(even - odd) > len(sample) / 4:
        return "utf-16-le" if odd > even else "utf-16-be"
    # Detection needs whole words of another script: on a few stray accents it guesses wildly.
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
