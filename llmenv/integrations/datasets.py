"""Data for supervised fine-tuning: a teacher's moves, or those of a file."""

import json
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from hashlib import blake2b
from itertools import count, islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch
from torch import Tensor

from llmenv.catalog import find_game
from llmenv.common.errors import InputError, RunError
from llmenv.common.files.skips import Skips
from llmenv.common.files.writing import naming
from llmenv.common.quoting import printable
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
from llmenv.runs.journal import Account, Journal
from llmenv.training.collection.positions import derive, is_held_out

FORMAT_VERSION = 1
JOURNAL_VERSION = 1
_CONNECTION = re.compile(r",\s*(?:concurrency|retries|timeout|key_env)=[^,]*")  # Options that change no reply.
_FROM_A_PLAYER = 10_000
_MOVES = 100  # In a teacher's game.
_RECORDS = 256  # Of a file, at once.

Examples = Iterator[tuple[Starts, Tensor]]
"""Batches of positions, each with [N] the move to learn."""
DatasetRows = list[dict[str, Any]]


class Written(NamedTuple):
    rows: int
    repeated: int
    held_out: int
    skips: Skips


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
    skips = Skips()
    with ExitStack() as stack:
        if is_file:
            examples = _from_file(rules.without_claims(), Path(source), skips)
        else:
            limit = limit or _FROM_A_PLAYER
            teacher, other = (
                stack.enter_context(open_player(each, rules, device=device, legal_only="://" not in each))
                for each in (source, opponent)
            )
            size = min(max(limit, 4096), MAX_GAME_POSITIONS)
            pool = Starts.from_file(rules, positions, count=size, seed=seed, skips=skips) if positions else None
            for seat, name, player in (("teacher", source, teacher), ("opponent", opponent, other)):
                if "://" in name:
                    account = stack.enter_context(_journal(out, seat, name, player))
                    stack.enter_context(player.configured(journal=account))
            examples = _from_games(rules, teacher, other, pool, min(teacher.batch, -(-limit // 32)), seed)
        counts = _copy(examples, renderer, stack.enter_context(_writer(Path(out))), limit, endless=not is_file)
        if not counts[0]:
            raise RunError(f"{source} gave no move in any position that is not held out")
    return Written(*counts, skips)


@contextmanager
def _journal(out: str, seat: str, name: str, player: BasePlayer) -> Iterator[Account]:
    """An endpoint's replies, in a file that is named for its set-up and is deleted once the data set is whole."""
    identity = json.dumps([seat, _CONNECTION.sub("", name), player.setup()], default=str, sort_keys=True)
    path = Path(f"{out}.{blake2b(identity.encode(), digest_size=4).hexdigest()}.v{JOURNAL_VERSION}.journal")
    try:
        with closing(Journal(path, None)) as journal:
            yield Account(journal, seat)
    except BaseException:
        if path.exists() and path.stat().st_size:
            print(f"The {seat}'s replies are kept in {printable(str(path))}: run this again to go on.", file=sys.stderr)
        else:
            path.unlink(missing_ok=True)
        raise
    path.unlink()


def _copy(
    examples: Examples, renderer: Renderer, write: Callable[[DatasetRows], None], limit: int | None, endless: bool
) -> tuple[int, int, int]:
    """Returns the numbers of rows, of repeated positions and of held-out ones."""
    game = renderer.game
    seen: set[int] = set()
    repeated = held_out = barren = 0
    for starts, moves in examples:
        new = []
        keys = noise.mix(game.fingerprint(starts.state), starts.state.turn).tolist()
        for row, (key, kept_back) in enumerate(zip(keys, is_held_out(starts).tolist(), strict=True)):
            if len(seen) == limit:
                break
            held_out += kept_back
            repeated += key in seen
            if not kept_back and key not in seen:
                seen.add(key)
                new.append(row)
        if new:
            part = starts.take(torch.tensor(new))
            marks = starts.game.play(part.state, moves[new]).mark.tolist()
            words = map(renderer.notation.spell, moves[new].tolist(), marks)
            rows = zip(prompt_rows(renderer, part), words, strict=True)
            write(
                [
                    row | {"completion": completion(renderer, word), "format_version": FORMAT_VERSION}
                    for row, word in rows
                ]
            )
        barren = 0 if new else barren + 1
        if len(seen) == limit or (endless and barren > _MOVES):  # A small game runs out of positions.
            break
    return len(seen), repeated, held_out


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
        games = Games(
            game,
            len(records),
            Starts.of(game, [Record(each.start) for each in records]),
            capacity=longest,
            in_order=True,
        )
        for ply in range(longest):
            moves = game.find_moves(games.state, ["".join(each.moves[ply : ply + 1]) for each in records], game.plain)
            yield games.as_starts().where(moves != NO_MOVE), moves[moves != NO_MOVE]
            games.play(moves, moves != NO_MOVE)


def _chunks(items: Iterable[Any]) -> Iterator[list[Any]]:
    items = iter(items)
    return iter(lambda: list(islice(items, _RECORDS)), [])


@contextmanager
def _writer(path: Path) -> Iterator[Callable[[DatasetRows], None]]:
    """Writes beside `path`, and replaces it only if the block ends without an error. A pipe is written in place."""
    in_place = path.exists() and not path.is_file()
    partial = path if in_place else Path(f"{path.resolve()}.{os.getpid()}.partial")
    try:
        with naming(path):
            with partial.open("wb") as file, (_jsonl if path.suffix == ".jsonl" else _parquet)(file) as write:
                yield write
            if not in_place:
                partial.replace(path.resolve())
    finally:
        if not in_place:
            partial.unlink(missing_ok=True)


@contextmanager
def _jsonl(file: BinaryIO) -> Iterator[Callable[[DatasetRows], None]]:
    yield lambda rows: file.writelines(f"{json.dumps(row)}\n".encode() for row in rows)


@contextmanager
def _parquet(file: BinaryIO) -> Iterator[Callable[[DatasetRows], None]]:
    try:
        import pyarrow as pa
        from pyarrow.parquet import ParquetWriter
    except ImportError:
        raise InputError("a Parquet file needs pyarrow: install llmenv's `parquet` extra") from None
    with ExitStack() as stack:
        writers: list[Any] = []

        def write(rows: DatasetRows) -> None:
            table = pa.Table.from_pylist(rows)
            if not writers:
                writers.append(stack.enter_context(ParquetWriter(file, table.schema)))
            writers[0].write_table(table)

        yield write
