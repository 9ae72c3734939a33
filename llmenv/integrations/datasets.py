"""Data for supervised fine-tuning: a teacher's moves, or those of a file."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from hashlib import blake2b
from itertools import chain, count, islice
from pathlib import Path
from typing import Any, BinaryIO

import torch
from filelock import FileLock, Timeout
from torch import Tensor

from llmenv.catalog import find_game
from llmenv.common.errors import InputError, RunError
from llmenv.common.files.skips import Skips
from llmenv.common.files.writing import replacing, write_errors
from llmenv.common.quoting import quote
from llmenv.evaluation.evaluating import check_prices
from llmenv.evaluation.outputs import check_outputs
from llmenv.evaluation.settings import Settings
from llmenv.games import noise
from llmenv.games.game import NO_MOVE, Game
from llmenv.games.games import Games
from llmenv.games.match import play_out
from llmenv.games.player import BasePlayer, Reply
from llmenv.games.record import Record
from llmenv.games.starts import MAX_GAME_POSITIONS, Starts
from llmenv.integrations.rows import completion, prompt_rows
from llmenv.players import game_of, open_player
from llmenv.policies.remote import TooFewTokens
from llmenv.prompting.options import PromptOptions, refuse_force_answer
from llmenv.prompting.renderer import Renderer
from llmenv.runs.folder import say
from llmenv.runs.journal import Account, BudgetSpent, Journal
from llmenv.runs.resuming import without_connection
from llmenv.training.collection.positions import derive, is_held_out

FORMAT_VERSION = 1
JOURNAL_VERSION = 1
_FROM_A_PLAYER = 10_000
_MOVES = 100  # In a teacher's game.
_RECORDS = 256  # Of a file, at once.
_PATIENCE = (40, 200)  # Replies in a row without a legal move: before an endpoint's first one, and after it.
_PRICES = re.compile(r",\s*(?:in|out)put_price=[^,\"]*")

Examples = Iterator[tuple[Starts, Tensor]]
"""Batches of positions, each with [N] the move to learn."""
DatasetRows = list[dict[str, Any]]


@dataclass
class Written:
    rows: int = 0
    repeated: int = 0
    held_out: int = 0
    skips: Skips = field(default_factory=Skips)
    stopped: str | None = None
    """Why there are fewer rows than were asked for, if the cost was the cause."""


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
    max_cost: float | None = None,
    **prompt: Any,
) -> Written:
    """Write a row for each new position of a file of games or puzzles, or of a player's games against `opponent`.

    `out` is replaced only at the end: by all rows, or by those that `max_cost` paid for. An endpoint's replies stay in
    a journal beside it, so that no later call pays for them again, whatever its `limit`.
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
    budget = Settings.of({"max_cost": max_cost})
    with _locked(out), ExitStack() as stack:
        if is_file:
            check_prices([], budget)
            examples = _from_file(rules.without_claims(), Path(source), written.skips)
        else:
            limit = limit or _FROM_A_PLAYER
            teacher, other = (
                stack.enter_context(open_player(each, rules, device=device, legal_only="://" not in each))
                for each in (source, opponent)
            )
            check_prices([teacher, other], budget)
            seats = {"teacher": (source, teacher), "opponent": (opponent, other)}
            paid = "://" in source or "://" in opponent
            # The journal serves a run with another limit only if its games have the same starts.
            size = MAX_GAME_POSITIONS if paid else min(max(limit, 4096), MAX_GAME_POSITIONS)
            pool = Starts.from_file(rules, positions, count=size, seed=seed, skips=written.skips) if positions else None
            if paid:
                stack.enter_context(_journalled(seats, seed, out, max_cost))
            rows = min(teacher.batch, -(-limit // 32))
            examples = _from_games(rules, teacher, other, pool, teacher.batch if paid else rows, rows, seed)
        _write(Path(out), _new_rows(source, _within_budget(examples, written), renderer, limit, written, not is_file))
    return written


@contextmanager
def _locked(out: str) -> Iterator[None]:
    """Keep a second run from the partial file and the journal."""
    path = Path(f"{Path(out).resolve()}.lock")
    with write_errors(out):
        try:
            held = FileLock(path).acquire(blocking=False)
        except Timeout:
            raise InputError(f"{out} is in use by another run") from None
    try:
        with held:
            yield
    finally:
        path.unlink(missing_ok=True)


class _NoMoves(RunError):
    """An endpoint gives no legal moves, so that going on would not help."""


class _Watched(Account):
    """Stops the requests to an endpoint that keeps refusing, or answering with no legal move."""

    misses = 0

    def record(self, key: int, reply: Reply) -> None:
        super().record(key, reply)
        self.misses = 0 if reply.played else self.misses + 1
        self.last = reply

    def check_budget(self) -> None:
        super().check_budget()
        if self.misses >= _PATIENCE[self.usage.moves > 0]:
            last = self.last.unanswered or quote(self.last.text)
            raise _NoMoves(f"the {self.player} gave no legal move in {self.misses} replies in a row; the last: {last}")


@contextmanager
def _journalled(
    seats: dict[str, tuple[str, BasePlayer]], seed: int, out: str, max_cost: float | None
) -> Iterator[None]:
    """Keep the endpoints' replies in a file that is named for the set-up, and say what they have cost."""
    setups = [(_PRICES.sub("", without_connection(name)), player.setup()) for name, player in seats.values()]
    identity = json.dumps([seed, setups], default=str, sort_keys=True)
    path = Path(f"{out}.{blake2b(identity.encode(), digest_size=4).hexdigest()}.v{JOURNAL_VERSION}.journal")
    with closing(Journal(path, max_cost)) as journal, ExitStack() as stack:
        accounts = [_Watched(journal, seat) for seat, (name, _) in seats.items() if "://" in name]
        for account in accounts:
            stack.enter_context(seats[account.player][1].configured(journal=account))
        say(f"every reply is kept in {path}, and none is paid for twice")
        before = journal.spent
        try:
            yield
        except (RunError, KeyboardInterrupt) as error:
            if not isinstance(error, _NoMoves | BudgetSpent | TooFewTokens):
                error.add_note("run this again to go on")
            raise
        finally:
            for account in accounts:
                say(f"the {account.player}'s replies: {account.usage}")
            if before:
                say(f"this run cost {journal.spent - before:,.4f}, after {before:,.4f} in earlier ones")


def _within_budget(examples: Examples, written: Written) -> Examples:
    try:
        yield from examples
    except BudgetSpent as error:
        written.stopped = f"{error}: raise --max-cost to go on"
        if not written.rows:
            raise BudgetSpent(written.stopped) from None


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
    game: Game, teacher: BasePlayer, opponent: BasePlayer, pool: Starts | None, size: int, rows: int, seed: int
) -> Examples:
    """`rows` games at a time, from the `pool` or else from `size` random starts."""
    for number in count():
        starts = pool or Starts.random(game, (0, 8), count=size, seed=derive(seed, number, 0))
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
    with replacing(path) as partial, partial.open("wb") as file:
        if path.suffix == ".parquet":
            _write_parquet(file, batches)
        else:
            file.writelines(f"{json.dumps(row)}\n".encode() for rows in batches for row in rows)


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
