"""The run folder. Whatever is in it is whole, wherever the process was stopped."""

import json
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from llmenv.common.errors import InputError, RunError
from llmenv.training.progress import uninterrupted
from llmenv.training.storage.checkpoint import read_state, write_state
from llmenv.training.world import World

RECIPE = "recipe.json"
METRICS = "metrics.jsonl"
RESULTS = "results.json"
RESULTS_VERSION = 1
CHECKPOINTS = "checkpoints"
_LOCK = ".lock"


def unused_path(name: str) -> Path:
    """`runs/NAME`, or `runs/NAME-2` and so on if that exists."""
    paths = (Path("runs") / (name if number == 1 else f"{name}-{number}") for number in count(1))
    return next(path for path in paths if not path.exists())


def check_unused(path: Path) -> None:
    if path.is_dir() and (path / RECIPE).exists():
        raise InputError(f"{path} already holds a run: choose another folder, or continue it with --resume")
    if path.exists() and not (path.is_dir() and all(_is_litter(each) for each in path.iterdir())):
        raise InputError(f"{path} exists and is not an empty folder: choose another")


def read_recipe(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((path / RECIPE).read_text(encoding="utf-8-sig")))
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(f"{path} is not a run folder: it has no {RECIPE}") from None
    except (ValueError, TypeError) as error:
        raise InputError(f"{path / RECIPE} is damaged: {error}") from None


def _is_litter(path: Path) -> bool:
    return path.name in (_LOCK, f"{RECIPE}.partial")


class RunFolder:
    """Only the main process writes here, apart from each process's own part of a checkpoint."""

    def __init__(self, path: Path, world: World, *, fresh: bool) -> None:
        self.path = path
        self.world = world
        self.command = ""
        """The shell command that resumes the run."""
        self._lock = FileLock(path / _LOCK, blocking=False)
        if not world.main:
            return
        try:
            path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except Timeout:
            raise InputError(f"{path} is in use by another run") from None
        except OSError as error:
            raise InputError(f"cannot write the run folder {path}: {error.strerror}") from None
        if fresh:
            check_unused(path)  # Again: another run may have finished here while the model loaded.

    def close(self) -> None:
        self._lock.release()

    def append_metrics(self, metrics: dict[str, Any]) -> None:
        with self._writing(METRICS), (self.path / METRICS).open("a", encoding="utf-8") as file:
            file.write(json.dumps(metrics, allow_nan=False) + "\n")

    def rewind_metrics(self, lines: int) -> list[dict[str, Any]]:
        """Drop what was logged after the checkpoint, as it will be logged again. Returns the rest."""
        path = self.path / METRICS
        path.touch()
        with path.open("r+b") as file:
            kept = [line for _, line in zip(range(lines), file, strict=False) if line.endswith(b"\n")]
            file.truncate(sum(map(len, kept)))
        return [json.loads(line) for line in kept]

    def write(self, parts: Mapping[str, str | Callable[[Path], None]]) -> None:
        """Replace files by texts, and subfolders by what a function puts into an empty one: all of them, or none."""
        partials = {name: self.path / f"{name}.partial" for name in parts}
        olds = {name: self.path / f"{name}.old" for name, part in parts.items() if callable(part)}
        with self._writing(" and ".join(parts), *partials.values()):
            _remove(*partials.values())
            for name, part in parts.items():
                if callable(part):
                    partials[name].mkdir()
                    part(partials[name])
                    _sync(*partials[name].iterdir())
                else:
                    partials[name].write_text(part, encoding="utf-8")
                    _sync(partials[name])
            with uninterrupted():
                _remove(*olds.values())
                for name, partial in partials.items():
                    if name in olds and (self.path / name).exists():
                        (self.path / name).rename(olds[name])
                    partial.replace(self.path / name)
                _remove(*olds.values())

    def read_checkpoint(self) -> tuple[int, dict[str, Any]] | None:
        """The format version and this process's state in the last checkpoint, if there is one."""
        if (last := self.last_checkpoint()) is None:
            return None
        if (ranks := len(list(last.glob("rank-*.json")))) not in (0, self.world.size):
            raise InputError(f"{last} was written by {ranks} processes: resume it with as many")
        return read_state(last / f"rank-{self.world.rank}", self.world.device)

    def write_checkpoint(self, state: dict[str, Any]) -> None:
        """Every process calls this. A checkpoint counts once its folder is renamed; then the last one goes."""
        last, root = self.last_checkpoint(), self.path / CHECKPOINTS
        partial, number = root / "partial", 1 if last is None else int(last.name) + 1
        with self._writing("a checkpoint", partial):
            if self.world.main:
                shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir(parents=True)
            self.world.barrier()
            write_state(partial / f"rank-{self.world.rank}", state)
            self.world.barrier()
            if self.world.main:
                _sync(*partial.iterdir(), *self.path.glob(METRICS))
                newest = partial.rename(root / f"{number:06d}")
                _sync(*[root] * (os.name == "posix"))
                for each in set(root.glob("[0-9]*")) - {newest}:
                    shutil.rmtree(each, ignore_errors=True)
            self.world.barrier()

    def last_checkpoint(self) -> Path | None:
        whole = [path for path in (self.path / CHECKPOINTS).glob("*") if path.name.isdecimal()]
        return max(whole, key=lambda path: int(path.name), default=None)

    def way_back(self) -> str:
        """For messages: how to go on after a stop."""
        last = self.last_checkpoint()
        kept = "no checkpoint was written yet" if last is None else f"the checkpoint {last} is intact"
        return f"{kept}; continue with: {self.command}"

    @contextmanager
    def _writing(self, what: str, *partials: Path) -> Iterator[None]:
        try:
            yield
        except (OSError, SafetensorError) as error:
            _remove(*partials)
            raise RunError(
                f"cannot write {what} in {self.path}: {getattr(error, 'strerror', None) or error}"
            ) from error


def _remove(*paths: Path) -> None:
    for path in paths:
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)


def _sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
