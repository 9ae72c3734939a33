"""Where a data set's positions and moves come from: a player's games, a file, or a generator."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import count, islice
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from llmenv.common.files.skips import Skips
from llmenv.games import noise
from llmenv.games.game import NO_MOVE, Game
from llmenv.games.games import Games
from llmenv.games.match import play_out
from llmenv.games.noise import derive
from llmenv.games.player import BasePlayer
from llmenv.games.record import Record
from llmenv.games.starts import Starts

GENERATORS = {"endgames": Starts.endgames, "mates": Starts.mates}
MOVES = 100  # In a teacher's game.
_RECORDS = 256  # Of a file, at once.


class Batch(NamedTuple):
    starts: Starts
    moves: Tensor
    """[N] The move to learn in each."""
    solutions: Sequence[tuple[str, ...]] = ()
    """Of puzzles: the rest of each one's line, from that move on."""


Examples = Iterator[Batch]


def generated(game: Game, name: str, teacher: BasePlayer, rows: int, seed: int) -> Examples:
    """The teacher's moves in the positions of one of `GENERATORS`, `rows` at a time."""
    for number in count():
        starts = GENERATORS[name](game, count=rows, seed=derive(seed, number, 0))
        games = Games.at(starts, noise.row_seeds(derive(seed, number, 1), rows, starts.length.device))
        yield Batch(starts, teacher(games, games.live))


def from_games(
    game: Game, teacher: BasePlayer, opponent: BasePlayer, pool: Starts | None, size: int, rows: int, seed: int
) -> Examples:
    """`rows` games at a time, from the `pool` or else from `size` random starts."""
    for number in count():
        starts = pool or Starts.random(game, (0, 8), count=size, seed=derive(seed, number, 0))
        games = Games(game, rows, starts, seed=derive(seed, number, 1), capacity=2 * MOVES + 2)
        games.reset(games.live)
        found: list[Batch] = []

        def teach(games: Games, mask: Tensor, found: list[Batch] = found) -> Tensor:
            moves = teacher(games, mask)
            given = mask & (moves != NO_MOVE)
            found.append(Batch(games.as_starts().where(given), moves[given]))
            return moves

        for _ in play_out(games, teach, opponent, MOVES):
            if found:
                yield found.pop()


def from_file(game: Game, path: Path, skips: Skips) -> Examples:
    whole_games = next((whole for _, whole in game.read(path, Skips())), False)
    if not whole_games:
        for puzzles in _chunks(game.read_puzzles(path, skips)):
            steps = [
                (position, move, each.solution[2 * number :])
                for each in puzzles
                for number, (position, move) in enumerate(
                    zip(each.positions(), each.solution[::2] or sorted(each.best)[:1], strict=False)
                )
            ]
            if steps:
                positions, words, solutions = zip(*steps, strict=True)
                starts = Starts.of(game, positions)
                yield Batch(starts, game.find_moves(starts.state, words, game.plain), solutions)
        return
    for records in _chunks(record for record, _ in game.read(path, skips) if record.moves):
        longest = max(len(record.moves) for record in records)
        starts = Starts.of(game, [Record(each.start) for each in records])
        games = Games(game, len(records), starts, capacity=longest, in_order=True)
        for ply in range(longest):
            moves = game.find_moves(games.state, ["".join(each.moves[ply : ply + 1]) for each in records], game.plain)
            yield Batch(games.as_starts().where(moves != NO_MOVE), moves[moves != NO_MOVE])
            games.play(moves, moves != NO_MOVE)


def _chunks(items: Iterable[Any]) -> Iterator[list[Any]]:
    items = iter(items)
    return iter(lambda: list(islice(items, _RECORDS)), [])
