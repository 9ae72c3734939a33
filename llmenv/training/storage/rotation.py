"""A run's checkpoints. A new one counts once its folder is renamed, and only then is the last one removed."""

from pathlib import Path
from typing import Any

from llmenv.common.errors import InputError
from llmenv.runs.folder import RunFolder, remove, sync
from llmenv.training.storage.checkpoint import read_state, write_state
from llmenv.training.world import World

CHECKPOINTS = "checkpoints"


def last_checkpoint(folder: RunFolder) -> Path | None:
    whole = [path for path in (folder.path / CHECKPOINTS).glob("*") if path.name.isdecimal()]
    return max(whole, key=lambda path: int(path.name), default=None)


def read_checkpoint(folder: RunFolder, world: World) -> tuple[int, dict[str, Any]] | None:
    """The format version and this process's state in the last checkpoint, if there is one."""
    if (last := last_checkpoint(folder)) is None:
        return None
    if (ranks := len(list(last.glob("rank-*.json")))) not in (0, world.size):
        raise InputError(f"{last} was written by {ranks} processes: resume it with as many")
    return read_state(last / f"rank-{world.rank}", world.device)


def write_checkpoint(folder: RunFolder, world: World, state: dict[str, Any]) -> None:
    """Every process calls this, and writes its own part."""
    last, root = last_checkpoint(folder), folder.path / CHECKPOINTS
    partial, number = root / "partial", 1 if last is None else int(last.name) + 1
    with folder.writing("a checkpoint", partial):
        if world.main:
            remove(partial)
            partial.mkdir(parents=True)
        world.barrier()
        write_state(partial / f"rank-{world.rank}", state)
        world.barrier()
        if world.main:
            sync(*partial.iterdir(), *folder.path.glob("*.jsonl"))  # The checkpoint counts the lines of the logs.
            newest = partial.rename(root / f"{number:06d}")
            sync(root)
            remove(*set(root.glob("[0-9]*")) - {newest})
        world.barrier()
