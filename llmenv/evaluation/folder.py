"""The folder of an evaluation or a rating that can be resumed."""

import json
import os
import signal
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any, NoReturn

from filelock import FileLock, Timeout

from llmenv.common.errors import InputError, Terminated
from llmenv.common.files.protected import holding
from llmenv.common.files.text import FilePath
from llmenv.common.files.writing import write_whole
from llmenv.common.quoting import printable
from llmenv.evaluation.journal import Journal
from llmenv.games.player import BasePlayer
from llmenv.policies.remote import EndpointPlayer
from llmenv.runs import fingerprints
from llmenv.runs.resuming import check_consent, check_links, needing_consent, redacted, resume_command, same_setting

FORMAT_VERSION = 2
OPTIONS, JOURNAL, _LOCK = "options.json", "journal.jsonl", ".lock"
_INPUTS = ("positions", "openings", "puzzles")
_OUTPUTS = ("report", "plot", "save_answers", "save_games")
_ADJUSTABLE = {"max_cost", "batch", "device", "progress", *_OUTPUTS}
_BUILT_IN = ("random", "greedy", "search")
_IN_PYTHON = "(given in Python)"

Seats = Mapping[str, tuple[object, BasePlayer]]
"""By each player's name in the journal: what the user gave, and the player that it stands for."""


class Folder:
    """Where a `command` keeps its `options`, its journal and its results. With no `path`, nothing is kept."""

    def __init__(self, command: str, path: Path | None, options: dict[str, Any], saved: dict[str, Any]) -> None:
        self.command = command
        self.path = path
        self.saved = saved
        """What `options.json` held, if the run is resumed."""
        self.hint = ""
        """How to resume, once there is something to resume."""
        self.cleanup = ExitStack()
        self._directory = Path(saved.get("directory") or Path.cwd())
        self._as_named = options
        self.options = {
            name: self._located(value) if name in (*_INPUTS, "player", "players", "opponent") else value
            for name, value in options.items()
        }

    def file(self, name: str) -> Path | None:
        return None if self.path is None else self.path / name

    def write(self, name: str, text: str) -> None:
        if self.path is not None:
            write_whole(self.path / name, [text])

    def journal(self, seats: Seats, max_cost: float | None) -> Journal:
        """Take the folder, once all input has been found good. An endpoint gets one under `runs/` if none was named."""
        paid = any(isinstance(player, EndpointPlayer) for _, player in seats.values())
        if self.path is None and not paid:
            return Journal(None, max_cost)
        found = self._fingerprints(seats)
        path = self._take()
        stored = {"format_version": FORMAT_VERSION, "command": self.command, "directory": str(self._directory)}
        options = redacted(_plain(self._as_named))
        self.write(OPTIONS, json.dumps(stored | {"options": options, "fingerprints": found}, indent=2) + "\n")
        journal = self.cleanup.enter_context(closing(Journal(path / JOURNAL, max_cost)))
        again = needing_consent(options) | {name: options[name] for name in _OUTPUTS if options.get(name)}
        self.hint = f"go on with: {resume_command(self.command, path, again)}"
        if _IN_PYTHON in str(options):
            self.hint = f"go on with the same call, and resume={str(path)!r}"
        if paid:
            say(f"every reply is kept in {path}; after a stop, {self.hint}")
        return journal

    def _take(self) -> Path:
        try:
            self.path = self.path or _new_folder(self.command)
            self.path.mkdir(parents=True, exist_ok=True)
            self.cleanup.enter_context(FileLock(self.path / _LOCK, blocking=False))
        except Timeout:
            raise InputError(f"{self.path} is in use by another run") from None
        except OSError as error:
            raise InputError(f"cannot write the folder {self.path or 'runs'}: {error.strerror}") from None
        if not self.saved:
            _check_unused(self.path)  # Again: another run may have finished here while the model loaded.
        self.cleanup.enter_context(holding(self.path))
        return self.path

    def _fingerprints(self, seats: Seats) -> dict[str, str | None]:
        """Those of the players and the input files. Refuses any that differ from the stored ones."""
        found = {seat: fingerprints.of_player(*each) for seat, each in seats.items()}
        for name in _INPUTS:
            if isinstance(file := self.options.get(name), str | os.PathLike) and os.path.isfile(file):  # noqa: PTH113
                found[name] = fingerprints.of_files([Path(file)])
        before = self.saved.get("fingerprints", found)
        if self.path and self.saved.get("format_version") == 1:
            before = found | _version_1_fingerprints(self.path, seats)
        for name in sorted(found.keys() | before.keys()):
            if found.get(name) != before.get(name):
                what = f"the {name} file" if name in _INPUTS else f"the model of the {name}"
                raise InputError(f"{what} has changed since {self.path} was started: put it back, or start a new run")
        return found

    def _located(self, value: Any) -> Any:
        """A stored path, which is relative to where the run was started, as seen from here."""
        if isinstance(value, list | tuple):
            return [self._located(each) for each in value]
        if self._directory == Path.cwd() or not isinstance(value, str | os.PathLike) or value in _BUILT_IN:
            return value
        return self._directory / value if os.path.exists(self._directory / value) else value  # noqa: PTH110


@contextmanager
def open_folder(
    command: str, out: FilePath | None, resume: FilePath | None, options: Mapping[str, Any]
) -> Iterator[Folder]:
    """A new folder, or the one to `resume`. Meanwhile SIGTERM acts as Ctrl-C, and errors note how to resume."""
    if resume is None:
        folder = Folder(command, None if out is None else Path(out).expanduser(), dict(options), {})
        if folder.path is not None:
            _check_unused(folder.path)
    elif out is not None and Path(out).expanduser().resolve() != Path(resume).expanduser().resolve():
        raise InputError("a resumed run stays in its folder: leave out the output folder")
    else:
        folder = _resumed(command, Path(resume).expanduser(), options)
    with folder.cleanup:
        if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
            folder.cleanup.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, _terminate))
        try:
            yield folder
        except BaseException as error:
            if folder.hint:
                error.add_note(folder.hint)
            raise


def say(message: str) -> None:
    print(f"llmenv: {printable(message)}", file=sys.stderr, flush=True)


def _terminate(*_: object) -> NoReturn:
    raise Terminated


def _new_folder(name: str) -> Path:
    """Make `runs/NAME`, or `runs/NAME-2` and so on if that exists."""
    Path("runs").mkdir(exist_ok=True)
    for number in count(1):
        with suppress(FileExistsError):
            (path := Path("runs", name if number == 1 else f"{name}-{number}")).mkdir()
            break
    return path


def _check_unused(path: Path) -> None:
    if (path / OPTIONS).exists():
        raise InputError(f"{path} already holds a run: choose another folder, or continue it with --resume")
    litter = (_LOCK, f"{OPTIONS}.partial")
    if path.exists() and not (path.is_dir() and all(each.name in litter for each in path.iterdir())):
        raise InputError(f"{path} exists and is not an empty folder: choose another")


def _resumed(command: str, path: Path, options: Mapping[str, Any]) -> Folder:
    saved = _read(command, path)
    stored = redacted(saved["options"])
    for name, value in _plain(options).items():
        if name not in _ADJUSTABLE and not same_setting(name, value, stored.get(name)):
            was = repr(stored[name]) if name in stored else "at its default"
            raise InputError(f"{name} is {was} in {path}, and cannot change on resuming")
    if missing := [name for name, value in stored.items() if _IN_PYTHON in str(value) and name not in options]:
        raise InputError(f"{path} was started with {missing[0]} given in Python: give the same")
    check_consent(command, path, stored | redacted(options), options)
    check_links(path)
    for name in _OUTPUTS:
        if stored.pop(name, None) and name not in options:
            say(f"--{name.replace('_', '-')} was not named again, so that output is only written in {path}")
    return Folder(command, path, stored | redacted(options), saved)


def _read(command: str, path: Path) -> dict[str, Any]:
    try:
        saved = json.loads((path / OPTIONS).read_text(encoding="utf-8-sig"))
        if saved["format_version"] > FORMAT_VERSION:
            raise InputError(f"{path} has format version {saved['format_version']}, which needs a newer llmenv")
        if saved["command"] != command:
            raise InputError(f"{path} holds another kind of run: use llmenv {saved['command']} --resume")
        found = dict(saved["fingerprints"]) if saved["format_version"] > 1 else {}
        return saved | {"options": dict(saved["options"]), "directory": Path(saved["directory"]), "fingerprints": found}
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(f"{path} has nothing to resume: it has no {OPTIONS}") from None
    except InputError:
        raise
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path / OPTIONS} is damaged: {error!r}") from None


def _version_1_fingerprints(path: Path, seats: Seats) -> dict[str, str | None]:
    """Version 1 stored none. Its result names the served models, and file times show weights that were replaced."""
    for given, _ in seats.values():
        for file in fingerprints.model_files(given):
            if file.stat().st_mtime > (path / OPTIONS).stat().st_mtime:
                raise InputError(f"{file} is newer than the run: start a new one, or touch {path / OPTIONS} if a copy")
    with suppress(OSError, ValueError, KeyError, AttributeError):
        setup = json.loads((path / "result.json").read_text(encoding="utf-8"))["setup"]
        setups = setup["players"].values() if "players" in setup else [setup]
        return {seat: each["model"] for seat, each in zip(seats, setups, strict=False) if "model" in each}
    return {}


def _plain(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options as JSON holds them."""
    return json.loads(json.dumps(options, default=lambda v: os.fspath(v) if isinstance(v, os.PathLike) else _IN_PYTHON))
