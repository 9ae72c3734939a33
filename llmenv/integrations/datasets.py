"""Data for supervised fine-tuning: a teacher's moves, or those of a file."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from hashlib import blake2b
from itertools import chain, count, islice
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from llmenv.catalog import find_game
from llmenv.common.errors import InputError, RunError
from llmenv.common.files.skips import Skips
from llmenv.common.files.writing import naming
from llmenv.evaluation.outputs import check_outputs
from llmenv.games import noise
from llmenv.games.game import NO_MOVE, Game
from llmenv.games.games import Games
from llmenv.games.match import play_out
from llmenv.games.player import BasePlayer
from llmenv.games.record import Record
from llmenv.games.starts import MAX_GAME_POSITIONS, Starts
from llmenv.integrations.rows import completion, prompt_rows
from llmenv.players import game_of, open_player
from llmenv.prompting.options import PromptOptions, refuse_force_answer
from llmenv.prompting.renderer import Renderer
from llmenv.runs.folder import say
from llmenv.runs.journal import Account, Journal
from llmenv.runs.resuming import without_connection
from llmenv.training.collection.positions import derive, is_held_out

FORMAT_VERSION = 1
JOURNAL_VERSION = 1
_FROM_A_PLAYER = 10_000
_MOVES = 100  # In a teacher's game.
_RECORDS = 256  # Of a file, at once.

Examples = Iterator[tuple[Starts, Tensor]]
"""Batches of positions, each with [N] the move to learn."""
DatasetRows = list[dict[str, Any]]


@dataclass
class Written:
    rows: int = 0
    repeated: int = 0
    held_out: int = 0
    skips: Skips = field(default_factory=Skips)


def write_dataset(
    source: str,
    out: str,
    *,
    game: str | None = None,
    limit: int | None = None,
    opponent: str = "random",
    positions: str | None = None,
    device: str = "cpu",
    seed: int = 0,
    **prompt: Any,
) -> Written:
    """Write a row for each new position of a file of games or puzzles, or of a player's games against `opponent`.

    `out` is replaced only by a whole data set. Until then an endpoint's replies are kept in a journal beside it, so
    that the same call goes on without paying for them again.
    """
    if Path(out).suffix not in (".jsonl", ".parquet"):
        raise InputError(f"a data set is a .jsonl or a .parquet file, not {out}")
    if limit is not None and limit < 1:
        raise InputError(f"limit must be at least 1, not {limit}")
    check_outputs([out], [source, opponent, positions])
    is_file = os.path.isfile(source)  # noqa: PTH113
    rules = find_game(game or (None if is_file else game_of(source)) or "chess")
    renderer = Renderer(rules, PromptOptions.of(prompt).style(rules))
    refuse_force_answer(renderer.style)
    written = Written()
    with ExitStack() as stack:
        if is_file:
            examples = _from_file(rules.without_claims(), Path(source), written.skips)
        else:
            limit = limit or _FROM_A_PLAYER
            teacher, other = (
                stack.enter_context(open_player(each, rules, device=device, legal_only="://" not in each))
                for each in (source, opponent)
            )
            size = min(max(limit, 4096), MAX_GAME_POSITIONS)
            pool = Starts.from_file(rules, positions, count=size, seed=seed, skips=written.skips) if positions else None
            for seat, name, player in (("teacher", source, teacher), ("opponent", opponent, other)):
                if "://" in name:
                    stack.enter_context(_journalled(player, name, seat, out))
            examples = _from_games(rules, teacher, other, pool, min(teacher.batch, -(-limit // 32)), seed)
        _write(Path(out), _new_rows(source, examples, renderer, limit, written, endless=not is_file))
    return written


@contextmanager
def _journalled(player: BasePlayer, name: str, seat: str, out: str) -> Iterator[None]:
    """Keep an endpoint's replies in a file that is named for its set-up, and delete it once the data set is whole."""
    identity = json.dumps([seat, without_connection(name), player.setup()], default=str, sort_keys=True)
    path = Path(f"{out}.{blake2b(identity.encode(), digest_size=4).hexdigest()}.v{JOURNAL_VERSION}.journal")
    try:
        with closing(Journal(path, None)) as journal, player.configured(journal=Account(journal, seat)):
            yield
    except BaseException:
        if path.exists() and path.stat().st_size:
            say(f"the {seat}'s replies are kept in {path}: run this again to go on")
        else:
            path.unlink(missing_ok=True)
        raise
    path.unlink()


def _new_rows(
    source: str, examples: Examples, renderer: Renderer, limit: int | None, written: Written, endless: bool
) -> Iterator[DatasetRows]:
    """Batches of rows for the positions that are neither repeated nor held out. It counts them all in `written`."""
    seen: set[int] = set()
    barren = 0
    for starts, moves in examples:
        new = []
        keys = noise.mix(renderer.game.fingerprint(starts.state), starts.state.turn).tolist()
        for row, (key, held_out) in enumerate(zip(keys, is_held_out(starts).tolist(), strict=True)):
            if len(seen) == limit:
                break
            written.held_out += held_out
            written.repeated += key in seen
            if not held_out and key not in seen:
                seen.add(key)
                new.append(row)
        if new:
            part = starts.take(torch.tensor(new))
            marks = starts.game.play(part.state, moves[new]).mark.tolist()
            words = map(renderer.notation.spell, moves[new].tolist(), marks)
            rows = zip(prompt_rows(renderer, part), [completion(renderer, word) for word in words], strict=True)
            yield [row | {"completion": answer, "format_version": FORMAT_VERSION} for row, answer in rows]
        written.rows = len(seen)
        barren = 0 if new else barren + 1
        if len(seen) == limit or (endless and barren > _MOVES):  # A small game runs out of positions.
            break
    if not seen:
        raise RunError(f"{source} gave no move in any position that is not held out")


def _from_games(
    game: Game, teacher: BasePlayer, opponent: BasePlayer, pool: Starts | None, rows: int, seed: int
) -> Examples:
    for number in count():
        starts = pool or Starts.random(game, (0, 8), count=rows, seed=derive(seed, number, 0))
        games = Games(game, rows, starts, seed=derive(seed, number, 1), capacity=2 * _MOVES + 2)
        games.reset(games.live)
        found: list[tuple[Starts, Tensor]] = []

        def teach(games: Games, mask: Tensor, found: list[tuple[Starts, Tensor]] = found) -> Tensor:
            moves = teacher(games, mask)
            given = mask & (moves != NO_MOVE)
            found.append((games.as_starts().where(given), moves[given]))
            return moves

        for _ in play_out(games, teach, opponent, _MOVES):
            if found:
                yield found.pop()


def _from_file(game: Game, path: Path, skips: Skips) -> Examples:
    whole_games = next((whole for _, whole in game.read(path, Skips())), False)
    if not whole_games:
        for puzzles in _chunks(game.read_puzzles(path, skips)):
            solutions = [(each.positions(), each.solution[::2] or sorted(each.best)[:1]) for each in puzzles]
            if steps := [step for positions, moves in solutions for step in zip(positions, moves, strict=False)]:
                starts = Starts.of(game, [position for position, _ in steps])
                yield starts, game.find_moves(starts.state, [move for _, move in steps], game.plain)
        return
    for records in _chunks(record for record, _ in game.read(path, skips) if record.moves):
        longest = max(len(record.moves) for record in records)
        starts = Starts.of(game, [Record(each.start) for each in records])
        games = Games(game, len(records), starts, capacity=longest, in_order=True)
        for ply in range(longest):
            moves = game.find_moves(games.state, ["".join(each.moves[ply : ply + 1]) for each in records], game.plain)
            yield games.as_starts().where(moves != NO_MOVE), moves[moves != NO_MOVE]
            games.play(moves, moves != NO_MOVE)


def _chunks(items: Iterable[Any]) -> Iterator[list[Any]]:
    items = iter(items)
    return iter(lambda: list(islice(items, _RECORDS)), [])


def _write(path: Path, batches: Iterator[DatasetRows]) -> None:
    """Write beside `path`, and replace it only once all rows are there. A pipe is written in place."""
    in_place = path.exists() and not path.is_file()
    partial = path if in_place else Path(f"{path.resolve()}.{os.getpid()}.partial")
    try:
        with naming(path):
            with partial.open("wb") as file:
                if path.suffix == ".parquet":
                    _write_parquet(file, batches)
                else:
                    file.writelines(f"{json.dumps(row)}\n".encode() for rows in batches for row in rows)
            if not in_place:
                partial.replace(path.resolve())
    finally:
        if not in_place:
            partial.unlink(missing_ok=True)


def _write_parquet(file: BinaryIO, batches: Iterator[DatasetRows]) -> None:
    try:
        from pyarrow import Table
        from pyarrow.parquet import ParquetWriter
    except ImportError:
        raise InputError("a Parquet file needs pyarrow: install llmenv's `parquet` extra") from None
    tables = map(Table.from_pylist, batches)
    first = next(tables)
    with ParquetWriter(file, first.schema) as writer:
        for table in chain([first], tables):
            writer.write_table(table)
