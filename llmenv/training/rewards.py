"""Rewards beyond the game's own: checks, an engine's opinion, puzzles, and the user's function."""

import math
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from numbers import Real

from torch import Tensor

from llmenv.games.errors import InputError, RunError
from llmenv.games.files.skips import Skips
from llmenv.games.game import Game
from llmenv.games.games import Games
from llmenv.games.history import MARKS
from llmenv.games.record import Record
from llmenv.games.starts import Starts
from llmenv.transforms.turns import Turn

Judge = Callable[[list[Turn]], Sequence[float]]
RewardFunction = Callable[[str, str], float]

MAX_PUZZLES = 50_000
_CACHED = 200_000
_SLOPE = 0.00368208  # Lichess's fit of winning chances to centipawns.


class CheckReward:
    """Pays for a move that earns a mark: in chess, one that gives check. It runs on the device."""

    def __init__(self, weight: float) -> None:
        self.weight = weight

    def __call__(self, games: Games, moved: Tensor) -> Tensor:
        answered = (games.state.turn == games.side).long()
        own = games.moves.gather(1, (games.played - 1 - answered).clamp(0, games.capacity)[:, None]).squeeze(1)
        return self.weight * (own % MARKS > 0)


class EngineJudge:
    """Pays the change in the mover's chance of winning, as a pool of UCI engines sees it."""

    def __init__(self, command: str, engines: int, weight: float) -> None:
        from llmenv.policies.engine import Engine

        self.engines, self.weight = [Engine.parse(command) for _ in range(engines)], weight
        self._threads = ThreadPoolExecutor(engines)
        self._chances: OrderedDict[str, float] = OrderedDict()

    def __call__(self, turns: list[Turn]) -> list[float]:
        from llmenv.games.chess.fen import parse_fen

        pairs = []
        for turn in turns:
            board = parse_fen(turn.position)
            before = board.epd()
            board.push_uci(turn.record.moves[-1])
            pairs.append((before, board.epd()))
        self._analyse([position for pair in pairs for position in pair])
        return [self.weight * (1 - self._chances[after] - self._chances[before]) for before, after in pairs]

    def _analyse(self, positions: list[str]) -> None:
        """Fill the cache. Clocks and history are left out, so that a value depends on its key alone."""
        missing, count = [each for each in dict.fromkeys(positions) if each not in self._chances], len(self.engines)

        def work(number: int) -> dict[str, float]:
            scores = {each: self.engines[number].score(Record(each)).capped(2000) for each in missing[number::count]}
            return {position: 1 / (1 + math.exp(-_SLOPE * score)) for position, score in scores.items()}

        for part in self._threads.map(work, range(count)):
            self._chances.update(part)
        for position in positions:
            self._chances.move_to_end(position)
        while len(self._chances) > max(_CACHED, len(positions)):
            self._chances.popitem(last=False)

    def close(self) -> None:
        for engine in self.engines:
            engine.close()
        self._threads.shutdown()


class PuzzleJudge:
    """Pays for a puzzle's move, or any mate. `starts` holds each position in which the solver is to move."""

    def __init__(self, game: Game, path: str, weight: float, skips: Skips) -> None:
        from llmenv.games.chess.files import read_puzzles

        self.weight = weight
        self._answers: dict[Record, tuple[frozenset[str], frozenset[str]]] = {}
        for puzzle in islice(read_puzzles(path, skips=skips), MAX_PUZZLES):
            (start, moves), line = puzzle.position, puzzle.solution
            for ply in range(0, len(line), 2):
                self._answers[Record(start, moves + line[:ply])] = frozenset(line[ply : ply + 1]), frozenset()
            if not line:
                self._answers[puzzle.position] = puzzle.best, puzzle.avoid
        starts = Starts.of(game, list(self._answers))
        self.starts = starts.where(starts.state.ending == 0)

    def __call__(self, turns: list[Turn]) -> list[float]:
        return [self.weight * self._solves(turn) for turn in turns]

    def _solves(self, turn: Turn) -> bool:
        start, (*before, move) = turn.record
        if (answers := self._answers.get(Record(start, tuple(before)))) is None:
            return False
        best, avoid = answers
        return turn.move.endswith("#") or ((move in best or not best) and move not in avoid)


def function_judge(reward: RewardFunction) -> Judge:
    """A judge from a user's `reward(position, move)`."""
    if not callable(reward):
        raise InputError("reward must be a function of a position and a move")

    def judge(turns: list[Turn]) -> list[float]:
        values = [reward(turn.position, turn.move) for turn in turns]
        for turn, value in zip(turns, values, strict=True):
            if not isinstance(value, Real) or not math.isfinite(value):
                raise RunError(f"the reward function gave {value!r} for {turn.move} in {turn.position}")
        return [float(value) for value in values]

    return judge
