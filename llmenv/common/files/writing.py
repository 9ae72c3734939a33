"""Writing results so that a failure names the file, and leaves no half of one."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from llmenv.common.errors import RunError
from llmenv.common.files.text import FilePath


def write_whole(path: FilePath, parts: Iterable[str]) -> None:
    """Replace a file in one step. A pipe or a device is written in place."""
    path = Path(path)
    in_place = path.exists() and not path.is_file()
    partial = path if in_place else Path(f"{path.resolve()}.partial")
    with naming(path):
        try:
            with partial.open("w", encoding="utf-8", errors="replace") as file:
                file.writelines(parts)
            if not in_place:
                partial.replace(path.resolve())
        finally:
            if not in_place:
                partial.unlink(missing_ok=True)


class LineWriter:
    """Writes and flushes each line to some files. An older file stays as it is until there is a line to write."""

    def __init__(self, *paths: FilePath | None) -> None:
        self.paths = [Path(path) for path in paths if path is not None]
        self._files: dict[Path, TextIO] = {}

    def write(self, line: str) -> None:
        for path in self.paths:
            with naming(path):
                if path not in self._files:
                    self._files[path] = path.open("w", encoding="utf-8", errors="replace")
                print(line, file=self._files[path], flush=True)

    def close(self) -> None:
        while self._files:
            path, file = self._files.popitem()
            with naming(path):
                file.close()


@contextmanager
def naming(path: FilePath) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise RunError(f"cannot write {path}: {error.strerror}") from error
