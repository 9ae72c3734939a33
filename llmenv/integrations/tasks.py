"""Tasks for training: as the rows of a data set, and as prompts and a reward for TRL's `GRPOTrainer`."""

from collections.abc import Callable, Iterator, Sequence
from itertools import count
from typing import TYPE_CHECKING, Any

import torch

from llmenv.catalog import find_game
from llmenv.common.errors import InputError
from llmenv.common.files.text import FilePath
from llmenv.factory import check_counts
from llmenv.games.game import Game
from llmenv.games.held_out import is_held_out
from llmenv.games.noise import derive
from llmenv.games.starts import Starts
from llmenv.games.task import Item, Task
from llmenv.games.task_files import TaskLike, find_task
from llmenv.integrations.rows import Written

if TYPE_CHECKING:
    from datasets import Dataset

__all__ = ["task_dataset", "task_reward"]

_PLIES = (0, 80)
_BATCH = 1024
_PATIENCE = 2048  # Random positions in a row that give no new question.


def task_dataset(
    task: TaskLike,
    size: int = 4096,
    *,
    game: str | Game = "chess",
    format: str | None = None,
    positions: FilePath | None = None,
    seed: int = 0,
) -> "Dataset":
    """Up to `size` of a task's prompts, in positions of random play or of a file, without those that runs hold out.

    They are text, or messages if `format` is "chat". The other columns are those that `task_reward` reads.
    """
    try:
        from datasets import Dataset
    except ImportError:
        raise InputError("a data set for TRL needs the datasets package: install llmenv's `trl` extra") from None
    check_counts(size=size)
    rules, chat, written = find_game(game), is_chat(format), Written()
    found = find_task(task, rules, written.skips)
    batches = training_items(found, rules, size, positions, seed, written)
    rows = [task_row(found, item, rules, chat) for items in batches for item in items]
    written.skips.warn()
    return Dataset.from_list(rows)


def task_reward(*tasks: TaskLike, game: str | Game = "chess") -> Callable[..., list[float]]:
    """A reward function that gives 1 for a right reply and 0 for any other, to the rows of `task_dataset`.

    It knows the game's own tasks, and those that it is given, so that one data set can mix them.
    """
    rules = find_game(game)
    known = {**rules.tasks, **{found.name: found for found in (find_task(each, rules) for each in tasks)}}
    names = ("task", "id", "answer", "kind", "detail", rules.position_name)

    def correct(prompts: Sequence[Any], completions: Sequence[Any], **columns: Any) -> list[float]:
        if missing := [name for name in names if name not in columns]:
            raise InputError(f"the data set needs a column {missing[0]!r}: make it with task_dataset")
        if unknown := set(columns["task"]) - known.keys():
            raise InputError(f"the data set has the task {unknown.pop()!r}: give it to task_reward too")
        rows = zip(map(_text, prompts), map(_text, completions), *(columns[name] for name in names), strict=True)
        return [
            float(known[task].grade(Item(name, prompt, answer, kind, position or None, detail=detail), reply))
            for prompt, reply, task, name, answer, kind, detail, position in rows
        ]

    return correct


def is_chat(format: str | None) -> bool:
    if format not in (None, "chat"):
        raise InputError(f"a task has its own prompts, so its format is chat or left out, not {format!r}")
    return format == "chat"


def task_row(task: Task, item: Item, game: Game, chat: bool, *, solved: bool = False) -> dict[str, Any]:
    """An item as a row, which has its `completion` if it is `solved`."""
    row: dict[str, Any] = {"prompt": [{"role": "user", "content": item.prompt}] if chat else f"{item.prompt}\n"}
    if solved:
        row["completion"] = [{"role": "assistant", "content": task.example(item)}] if chat else task.example(item)
    about = {"task": task.name, "id": item.id, "answer": item.answer, "kind": item.kind, "detail": item.detail}
    return row | {game.position_name: item.position or ""} | about


def training_items(
    task: Task, game: Game, size: int | None, positions: FilePath | None, seed: int, written: Written
) -> Iterator[list[Item]]:
    """Batches of up to `size` items in all, none repeated or held out. It counts them all in `written`."""
    if positions and not task.uses_positions:
        raise InputError(f"{task.name} has its own questions, so it takes no positions")
    barren = 0
    for starts in _starts(game, size or _BATCH, positions, seed, written) if task.uses_positions else [Starts.of(game)]:
        items = task.items(starts)
        if task.uses_positions:
            held_out = is_held_out(starts)[[item.index for item in items]].tolist()
        else:
            items = [items[row] for row in _shuffled(len(items), seed).tolist()]
            try:
                held_out = is_held_out(Starts.of(game, [item.position for item in items])).tolist()
            except InputError as error:
                raise InputError(f"the task {task.name} has a bad {game.position_name}: {error}") from None
        if new := written.admit([hash((item.prompt, item.answer)) for item in items], held_out, size):
            yield [items[place] for place in new]
        barren = 0 if new else barren + len(starts)
        if written.rows == size or (not positions and barren >= _PATIENCE):
            break
    if not written.rows:
        raise InputError(f"the task {task.name} has no question in any position that is not held out")


def _starts(game: Game, size: int, positions: FilePath | None, seed: int, written: Written) -> Iterator[Starts]:
    enough = size + size // 2 + 16  # Some are held out, and some repeat.
    if positions:
        starts = Starts.from_file(game, str(positions), count=enough, seed=seed, skips=written.skips)
        return map(starts.take, _shuffled(len(starts), seed).split(_BATCH))
    return (Starts.random(game, _PLIES, count=min(enough, _BATCH), seed=derive(seed, number)) for number in count())


def _shuffled(length: int, seed: int) -> torch.Tensor:
    return torch.randperm(length, generator=torch.Generator().manual_seed(derive(seed, -1)))


def _text(message: str | Sequence[dict[str, Any]]) -> str:
    return message if isinstance(message, str) else message[-1].get("content") or ""
