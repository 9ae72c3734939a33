"""Lines of text from a file, whatever its compression, encoding and line ends."""

import codecs
import io
import itertools
import os
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import chardet
from xopen import xopen

from llmenv.common.errors import InputError
from llmenv.common.quoting import printable

FilePath = str | os.PathLike[str]

MAX_RECORD = 1_000_000
"""The most characters in one game, row or line."""
TOO_LONG = f"the record is over the limit of {MAX_RECORD:,} characters"
HEAD_LINES = 100
"""How far into a file its first record or header is looked for."""

_BLOCK = 1 << 19  # Large, since each call of chardet has a fixed cost.
# Among all code pages, chardet confuses those that differ in a few signs, such as the ½ of a result.
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_OTHER_SCRIPTS = ("cp1251", "cp932", "gb18030", "cp949")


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
    """Open a text file for one pass in constant memory."""
    name = printable(os.fspath(path))
    with closing(_blocks(Path(path).expanduser(), name)) as blocks:
        lines = _split(_decode(blocks, name))
        head, size = [], 0
        for line in itertools.islice(lines, HEAD_LINES):
            head.append(line)
            size += len(line)
            if size > 2 * MAX_RECORD:
                break
        if len(head) < HEAD_LINES and not any(map(str.strip, head)):
            raise InputError(f"{name}: the file is empty")
        yield Text(name, head, lines)


def _blocks(path: Path, name: str) -> Generator[bytes, None, None]:
    """The decompressed bytes, in blocks that end with a line where they can."""
    try:
        with xopen(path, "rb", threads=0) as file:
            while block := file.read(_BLOCK) + file.readline(_BLOCK):
                yield block
    except EOFError:
        raise InputError(f"{name}: the compressed data is cut short") from None
    except Exception as error:  # Each of xopen's decompressors has its own class of error.
        cause = getattr(error, "strerror", None) or f"the file is damaged or unreadable ({error})"
        raise InputError(f"{name}: {cause[0].lower()}{cause[1:]}") from None


def _decode(blocks: Iterator[bytes], name: str) -> Iterator[str]:
    """Text with `\\n` for line ends. A file may be ASCII for megabytes, so chardet is asked until it says more."""
    encoding: str | None = "ascii"
    for block in blocks:
        if encoding == "ascii":
            sample = block.replace(b"\x1b", b" ")  # chardet takes the colour codes of a log for binary data.
            found = chardet.detect(sample, max_bytes=len(block), include_encodings=_ENCODINGS + _OTHER_SCRIPTS)
            if (encoding := found["encoding"]) is None:
                raise InputError(f"{name}: this is a binary file ({found['mime_type']}); save it as text, such as CSV")
            decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)("replace"), translate=True)
        yield decoder.decode(block)


def _split(chunks: Iterator[str]) -> Iterator[str]:
    partial = ""
    for chunk in itertools.chain(chunks, ["\n"]):
        *lines, partial = (partial + chunk).split("\n")
        partial = partial[: 2 * MAX_RECORD]
        for line in lines:
            # Joined files carry byte-order marks and DOS end-of-file marks in the middle.
            yield line.strip("\ufeff\x1a") + "\n"
