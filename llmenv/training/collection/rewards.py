"""A run's reward terms beyond the game's own: checks, shaping, a search's or an engine's opinion, and puzzles."""

from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path

import torch
from torch import Tensor

from llmenv.common.files.records import sample
from llmenv.common.files.skips import Skips
from llmenv.games.game import Game
from llmenv.games.history import MARKS
from llmenv.games.rows import Rows
from llmenv.games.starts import Starts
from llmenv.games.state import State
from llmenv.policies.search import search
from llmenv.training.config.settings import RewardConfig
from llmenv.transforms.rewards import PlayedMove, Term, Transition, check

MAX_PUZZLES = 50_000
"""Puzzles kept from a file: a uniform sample, if it has more."""
MAX_REGRET = 3.0
"""In pawns. A worse move costs no more."""
POTENTIAL_LIMIT = 30.0
"""In pawns. The potential of a won game, which no position exceeds."""
_CACHED = 200_000


def tensor_terms(config: RewardConfig) -> dict[str, Term]:
    """The terms that run on the device, where they have a weight."""
    terms = {
        "check": Term(config.check, check),
        "shaping": Term(config.shaping, shaping),
        "search": Term(config.search, regret),
    }
    return {name: term for name, term in terms.items() if term.weight}


def shaping(step: Transition) -> Tensor:
    """Potential-based shaping: the change over a move and its reply. A finished game has its result × the limit.

    The sum over a game thus depends on its start and its result alone, and no position is worth more than a win.
    """
    games = step.games

    def potential(state: State, rows: Rows) -> Tensor:
        lead = games.game.advantage(state) * torch.where(state.turn == rows.take(games.side), 1, -1)
        return lead.clamp(-POTENTIAL_LIMIT, POTENTIAL_LIMIT)

    def change(rows: Rows) -> Tensor:
        final = POTENTIAL_LIMIT * rows.take(step.result)
        after = torch.where(rows.take(games.terminated), final, potential(games.states(rows), rows))
        return after - potential(rows.take(step.before), rows)

    return step.pay(step.changed, change)


def regret(step: Transition) -> Tensor:
    """The score of the move less that of the best move, in pawns, by a search of one ply."""
    games = step.games

    def shortfall(rows: Rows) -> Tensor:
        before = rows.take(step.before)
        moves = games.game.all_legal(before) if games.compact else games.game.legal(before, games.game.max_legal)
        scores = search(games.game, before, moves, 1, games.compact)
        chosen = scores.masked_fill(moves != rows.take(step.entry)[:, None] // MARKS, -torch.inf).amax(1)
        return (chosen - scores.amax(1)).clamp(min=-MAX_REGRET)

    return step.pay(step.legal, shortfall)


class EngineReward:
    """The change in the mover's chance of winning, as a pool of engines sees it."""

    def __init__(self, game: Game, command: str, count: int) -> None:
        self.engines = [game.open_engine(command) for _ in range(count)]
        self._chances = [lru_cache(_CACHED // count)(each.chance) for each in self.engines]
        self._threads = ThreadPoolExecutor(count)

    def __call__(self, turns: list[PlayedMove]) -> list[float]:
        positions = list(dict.fromkeys(each for turn in turns for each in (turn.position, turn.next_position)))
        chance = dict(zip(positions, self._threads.map(self._chance, positions), strict=True))
        return [1 - chance[turn.next_position] - chance[turn.position] for turn in turns]

    def _chance(self, position: str) -> float:
        return self._chances[hash(position) % len(self._chances)](position)

    def close(self) -> None:
        for engine in self.engines:
            engine.close()
        self._threads.shutdown()


class PuzzleReward:
    """1 for a move that solves a puzzle or leads on in it. `starts` are the positions with the solver to move."""

    def __init__(self, game: Game, path: Path, skips: Skips) -> None:
        puzzles = sample(game.read_puzzles(path, skips), MAX_PUZZLES, seed=0)
        self._puzzles = {position: puzzle for puzzle in puzzles for position in puzzle.positions()}
        starts = Starts.of(game, list(self._puzzles))
        self.starts = starts.where(starts.state.ending == 0)

    def __call__(self, turns: list[PlayedMove]) -> list[float]:
        return [float(self._is_right(turn)) for turn in turns]

    def _is_right(self, turn: PlayedMove) -> bool:
        position = turn.record._replace(moves=turn.record.moves[:-1])
        puzzle = self._puzzles.get(position)
        return puzzle is not None and puzzle.follow(position, turn.record.moves[-1], turn.wins) is not False
