import bz2
import gzip
import lzma
import random
import sys
import tracemalloc

import pytest

from llmenv.common.errors import InputError
from llmenv.common.files.text import MAX_RECORD, open_text

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

LINES = ["Réti – Grünfeld", "", "1. Nf3 d5"]
TEXT = "\n".join(LINES)
COMPRESSORS = [gzip.compress, bz2.compress, lzma.compress, zstd.compress]


@pytest.fixture
def read(tmp_path):
    def read(content, name="file"):
        (tmp_path / name).write_bytes(content)
        with open_text(tmp_path / name) as text:
            return [line.removesuffix("\n") for _, line in text.lines()]

    return read


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_encodings_and_line_ends_read_alike(read, encoding, end):
    assert read(end.join(LINES).encode(encoding)) == LINES


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_first_accent_may_come_far_into_a_file(read, encoding):
    assert read(b"1. e4 e5\n" * 100_000 + TEXT.encode(encoding))[-3:] == LINES


def test_another_script_is_detected(read):
    line = '[White "Ботвинник, Михаил"] {Белые получают решающее преимущество в центре}'
    assert read(line.encode("cp1251")) == [line]


@pytest.mark.parametrize("compress", COMPRESSORS)
def test_compression_is_told_by_content_and_may_come_in_parts(read, compress):
    assert read(compress(TEXT.encode()[:7]) + compress(TEXT.encode()[7:])) == LINES


def test_zstd_may_open_with_a_skippable_frame(read):
    assert read(b"\x50\x2a\x4d\x18\x04\0\0\0abcd" + zstd.compress(TEXT.encode()), "file.zst") == LINES


@pytest.mark.parametrize("compress", COMPRESSORS)
def test_a_truncated_download_is_an_error(read, compress):
    with pytest.raises(InputError, match="cut short"):
        read(compress(random.Random(0).randbytes(200_000).hex().encode())[:-1000])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b" \n\n", "empty"),
        (random.Random(0).randbytes(5000), "binary"),
        (b"PK\x03\x04", "application/zip"),
        (b"\x1f\x8b\x08" + bytes(7) + b"not gzip at all", "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_text_is_refused_by_name(read, content, cause):
    with pytest.raises(InputError, match=f"file: .*{cause}"):
        read(content)


@pytest.mark.parametrize(("name", "cause"), [("absent", "no such file"), (".", "is a directory")])
def test_a_path_that_is_not_a_file_is_refused(tmp_path, name, cause):
    with pytest.raises(InputError, match=cause), open_text(tmp_path / name):
        pass


def test_memory_does_not_grow_with_an_endless_line(tmp_path):
    path = tmp_path / "file.gz"
    path.write_bytes(gzip.compress(b"x" * 40 * MAX_RECORD + b"\nnext", compresslevel=1))
    tracemalloc.start()
    with open_text(path) as text:
        first, second = (line for _, line in text.lines())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (len(first) > MAX_RECORD, second) == (True, "next\n")
    assert peak < 15 * MAX_RECORD


@pytest.mark.parametrize("name", ["Ståhlberg", "Maróczy", "Sämisch", "Réti", "Þór", "½-½"])
@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_one_accented_name_is_not_taken_for_another_script(read, name, encoding):
    line = f'[White "{name}"]'
    assert read(line.encode(encoding)) == [line]
