"""The folder of an evaluation or a rating that can be resumed."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import chdir, closing, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from llmenv.common.errors import InputError
from llmenv.common.files.text import FilePath
from llmenv.common.files.writing import write_whole
from llmenv.evaluation.journal import Journal

FORMAT_VERSION = 1
OPTIONS, JOURNAL, _LOCK = "options.json", "journal.jsonl", ".lock"
_ADJUSTABLE = {"max_cost", "batch", "device", "progress", "report", "plot", "save_answers", "save_games"}
_CONNECTION = re.compile(r",\s*(?:concurrency|retries|timeout|key_env)=[^,\"]*")
_IN_PYTHON = "(given in Python)"


class Folder:
    """Where a `command` keeps its `options`, its journal and its results. With no `path`, nothing is kept."""

    def __init__(self, command: str, path: Path | None, options: dict[str, Any]) -> None:
        self.command = command
        self.path = path
        self.options = options

    def file(self, name: str) -> Path | None:
        return None if self.path is None else self.path / name

    def write(self, name: str, text: str) -> None:
        if self.path is not None:
            write_whole(self.path / name, [text])

    @contextmanager
    def journal(self, max_cost: float | None) -> Iterator[Journal]:
        """Take the folder, once all input has been found good."""
        if self.path is None:
            yield Journal(None, max_cost)
            return
        lock = FileLock(self.path / _LOCK, blocking=False)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise InputError(f"{self.path} is in use by another run") from None
        except OSError as error:
            raise InputError(f"cannot write the folder {self.path}: {error.strerror}") from None
        try:
            stored = {"format_version": FORMAT_VERSION, "command": self.command, "directory": str(Path.cwd())}
            self.write(OPTIONS, json.dumps(stored | {"options": _plain(self.options)}, indent=2) + "\n")
            with closing(Journal(self.path / JOURNAL, max_cost)) as journal:
                yield journal
        finally:
            lock.release()


@contextmanager
def open_folder(
    command: str, out: FilePath | None, resume: FilePath | None, options: Mapping[str, Any]
) -> Iterator[Folder]:
    """A new folder, or the one to `resume` with its stored options and in the directory where it was started."""
    if resume is None:
        path = None if out is None else Path(out).expanduser()
        if path is not None and (path / OPTIONS).exists():
            raise InputError(f"{path} already holds a run: choose another folder, or continue it with --resume")
        litter = (_LOCK, f"{OPTIONS}.partial")
        if path and path.exists() and not (path.is_dir() and all(each.name in litter for each in path.iterdir())):
            raise InputError(f"{path} exists and is not an empty folder: choose another")
        yield Folder(command, path, dict(options))
        return
    path = Path(resume).expanduser().resolve()
    if out is not None and Path(out).expanduser().resolve() != path:
        raise InputError("a resumed run stays in its folder: leave out the output folder")
    stored, directory = _read(command, path)
    for name, value in _plain(options).items():
        if name not in _ADJUSTABLE and _essence(value) != _essence(stored.get(name)):
            was = repr(stored[name]) if name in stored else "at its default"
            raise InputError(f"{name} is {was} in {resume}, and cannot change on resuming")
    if missing := [name for name, value in stored.items() if _IN_PYTHON in str(value) and name not in options]:
        raise InputError(f"{resume} was started with {missing[0]} given in Python: give the same")
    files = ("report", "plot", "save_answers", "save_games")
    given = {name: Path(value).absolute() if name in files and value else value for name, value in options.items()}
    with chdir(directory if directory.is_dir() else "."):
        yield Folder(command, path, stored | given)


def _read(command: str, path: Path) -> tuple[dict[str, Any], Path]:
    try:
        saved = json.loads((path / OPTIONS).read_text(encoding="utf-8-sig"))
        if saved["format_version"] > FORMAT_VERSION:
            raise InputError(f"{path} has format version {saved['format_version']}, which needs a newer llmenv")
        if saved["command"] != command:
            raise InputError(f"{path} holds another kind of run: use llmenv {saved['command']} --resume")
        return dict(saved["options"]), Path(saved["directory"])
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(f"{path} has nothing to resume: it has no {OPTIONS}") from None
    except InputError:
        raise
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path / OPTIONS} is damaged: {error!r}") from None


def _plain(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options as JSON holds them."""
    return json.loads(json.dumps(options, default=lambda v: os.fspath(v) if isinstance(v, os.PathLike) else _IN_PYTHON))


def _essence(value: object) -> str:
    """An option, without the parts of an endpoint that do not change its replies."""
    return _CONNECTION.sub("", json.dumps(value))
