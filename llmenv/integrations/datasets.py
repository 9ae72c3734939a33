"""Data for supervised fine-tuning: moves, with or without reasoning before them, or a task's answers."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from difflib import get_close_matches
from hashlib import blake2b
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import torch

from llmenv.catalog import find_game
from llmenv.common.errors import InputError, RunError
from llmenv.common.files.writing import replacing, take_lock, write_errors
from llmenv.common.quoting import quote
from llmenv.evaluation.evaluating import check_prices
from llmenv.evaluation.outputs import check_outputs
from llmenv.evaluation.settings import Settings
from llmenv.games import noise
from llmenv.games.game import Game
from llmenv.games.held_out import is_held_out
from llmenv.games.player import BasePlayer, Reply
from llmenv.games.starts import MAX_GAME_POSITIONS, Starts
from llmenv.games.task_files import TaskLike, find_task
from llmenv.integrations.rows import RowMaker, Written
from llmenv.integrations.sources import GENERATORS, MOVES, Batch, Examples, from_file, from_games, generated
from llmenv.integrations.tasks import is_chat, task_row, training_items
from llmenv.players import game_of, open_player
from llmenv.policies.remote import TooFewTokens
from llmenv.policies.traces import Teacher, TraceStyle
from llmenv.prompting.options import PromptOptions
from llmenv.runs.folder import say
from llmenv.runs.journal import Account, BudgetSpent, Journal
from llmenv.runs.resuming import without_connection

FORMAT_VERSION = 2
JOURNAL_VERSION = 1
_ROWS = 10_000  # From a source that never ends.
_PATIENCE = (40, 200)  # Replies in a row without a legal move: before an endpoint's first one, and after it.
_PRICES = re.compile(r",\s*(?:in|out)put_price=[^,\"]*")

DatasetRows = list[dict[str, Any]]


def write_dataset(
    source: str,
    out: str,
    *,
    game: str | None = None,
    limit: int | None = None,
    opponent: str = "random",
    positions: str | None = None,
    traces: bool | TraceStyle = False,
    teacher: str | None = None,
    device: str = "cpu",
    seed: int = 0,
    max_cost: float | None = None,
    **prompt: Any,
) -> Written:
    """Write a row for each new position of a `source`.

    `out` is replaced only at the end: by all rows, or by those that `max_cost` paid for. An endpoint's replies stay in
    a journal beside it, so that no later call pays for them again, whatever its `limit`.

    Args:
        source: A file of games or puzzles, a player that meets `opponent`, or the generator `endgames` or `mates`.
        traces: Write reasoning before each answer: "long" (or True), "short", or a function from a `Lesson` to text.
        teacher: `search` or a UCI engine, which analyses for traces and moves in generated positions. The default is
            the source if it is one of these, and otherwise `search`.
    """
    _check(out, limit, [source, opponent, positions, teacher])
    is_file = os.path.isfile(source)  # noqa: PTH113
    generates = source in GENERATORS and not Path(source).exists()
    if not generates and (close := get_close_matches(source, GENERATORS, 1, 0.8)) and not Path(source).exists():
        raise InputError(f"there is no source {quote(source)} (did you mean {close[0]}?)")
    if teacher is not None and not (traces or generates):
        raise InputError(f"a teacher is for traces, or for the sources {' and '.join(GENERATORS)}")
    if generates and (positions or opponent != "random"):
        raise InputError(f"{source} makes its own positions, and plays no games: leave out positions and opponent")
    rules = find_game(game or (None if is_file or generates else game_of(source)) or "chess")
    maker = RowMaker(rules, PromptOptions.of(prompt), "long" if traces is True else traces or None)
    written = Written(options=maker.options)
    budget = Settings.of({"max_cost": max_cost})
    with _locked(out), ExitStack() as stack:
        analyst = stack.enter_context(_open_teacher(teacher or "search", rules))
        if is_file:
            check_prices([], budget)
            examples = from_file(rules.without_claims(), Path(source), written.skips)
        elif generates:
            check_prices([], budget)
            limit = limit or _ROWS
            examples = generated(rules, source, analyst, min(limit, 512), seed)
        else:
            limit = limit or _ROWS
            player, other = (
                stack.enter_context(open_player(each, rules, device=device, legal_only="://" not in each))
                for each in (source, opponent)
            )
            if teacher is None and isinstance(player, Teacher):
                analyst = player
            check_prices([player, other], budget)
            seats = {"teacher": (source, player), "opponent": (opponent, other)}
            paid = "://" in source or "://" in opponent
            # The journal serves a run with another limit only if its games have the same starts.
            size = MAX_GAME_POSITIONS if paid else min(max(limit, 4096), MAX_GAME_POSITIONS)
            pool = Starts.from_file(rules, positions, count=size, seed=seed, skips=written.skips) if positions else None
            if paid:
                stack.enter_context(_journalled(seats, seed, out, max_cost))
            rows = min(player.batch, -(-limit // 32))
            examples = from_games(rules, player, other, pool, player.batch if paid else rows, rows, seed)
        batches = _new_examples(source, _within_budget(examples, written), limit, written, not is_file)
        _write(Path(out), (maker.rows(batch, analyst) for batch in batches))
    return written


def write_task(
    task: TaskLike,
    out: str,
    *,
    game: str = "chess",
    limit: int | None = None,
    positions: str | None = None,
    format: str | None = None,
    seed: int = 0,
) -> Written:
    """Write a task's questions with their answers, as text, or as messages if `format` is "chat".

    They are asked in positions of random play or of the file `positions`, and never in held-out ones.
    """
    _check(out, limit, [task, positions])
    rules, written = find_game(game), Written()
    found = find_task(task, rules, written.skips)
    chat = is_chat(format)
    size = limit or (_ROWS if found.uses_positions else None)
    with _locked(out):
        batches = training_items(found, rules, size, positions, seed, written)
        _write(Path(out), ([task_row(found, item, rules, chat, solved=True) for item in items] for items in batches))
    return written


def _check(out: str, limit: int | None, inputs: list[object]) -> None:
    if Path(out).suffix not in (".jsonl", ".parquet"):
        raise InputError(f"a data set is a .jsonl or a .parquet file, not {out}")
    if limit is not None and limit < 1:
        raise InputError(f"limit must be at least 1, not {limit}")
    check_outputs([out], inputs)


def _open_teacher(name: str, game: Game) -> AbstractContextManager[BasePlayer]:
    if not re.match(r"search(,|$)|uci:", name):  # Before a model is loaded, or a request is made.
        raise InputError("the teacher must be search or uci:COMMAND")
    return open_player(name, game)


@contextmanager
def _locked(out: str) -> Iterator[None]:
    """Keep a second run from the partial file and the journal."""
    path = Path(f"{Path(out).resolve()}.lock")
    with write_errors(out):
        held = take_lock(path, out)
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


def _new_examples(source: str, examples: Examples, limit: int | None, written: Written, endless: bool) -> Examples:
    """The examples whose positions are neither repeated nor held out. It counts them all in `written`."""
    barren = 0
    for starts, moves, solutions in examples:
        keys = noise.mix(starts.game.fingerprint(starts.state), starts.state.turn).tolist()
        if new := written.admit(keys, is_held_out(starts).tolist(), limit):
            yield Batch(starts.take(torch.tensor(new)), moves[new], solutions and [solutions[row] for row in new])
        barren = 0 if new else barren + 1
        if written.rows == limit or (endless and barren > MOVES):  # A small game runs out of positions.
            break
    if not written.rows:
        raise RunError(f"{source} gave no move in any position that is not held out")


def _write(path: Path, batches: Iterator[DatasetRows]) -> None:
    batches = ([row | {"format_version": FORMAT_VERSION} for row in rows] for rows in batches)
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
