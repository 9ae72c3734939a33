"""Puzzles: the whole line must be found, each move at the first try."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch

from llmenv.common.statistics import Rate
from llmenv.evaluation.progress import progress_bar
from llmenv.evaluation.settings import Settings
from llmenv.games import noise
from llmenv.games.game import Game
from llmenv.games.games import Games
from llmenv.games.player import BasePlayer
from llmenv.games.puzzle import Puzzle
from llmenv.games.record import Record
from llmenv.games.starts import Starts

_BAND = 400


class Tried(NamedTuple):
    puzzle: Puzzle
    outcome: Literal["solved", "wrong", "illegal"]


@dataclass(frozen=True)
class Puzzles:
    tried: list[Tried] = field(repr=False)
    failed_requests: int = 0
    """Puzzles that a failed request stopped. They are in no measure."""

    @property
    def solved(self) -> int:
        return self.share("solved").successes

    @property
    def total(self) -> int:
        return len(self.tried)

    def share(self, outcome: str) -> Rate:
        return Rate(sum(each.outcome == outcome for each in self.tried), self.total)

    @property
    def by_rating(self) -> dict[str, Rate]:
        bands = self._split(lambda puzzle: [] if puzzle.rating is None else [puzzle.rating // _BAND * _BAND])
        return {f"{low}–{low + _BAND - 1}": bands[low] for low in sorted(bands)}

    @property
    def by_theme(self) -> dict[str, Rate]:
        """The commonest theme first."""
        themes = self._split(lambda puzzle: set(puzzle.themes))
        return dict(sorted(themes.items(), key=lambda item: (-item[1].total, item[0])))

    def to_dict(self) -> dict[str, Any]:
        return {
            "solved": self.solved,
            "total": self.total,
            "rate": self.share("solved").to_dict(),
            "illegal": self.share("illegal").to_dict(),
            "failed_requests": self.failed_requests,
            "by_rating": {band: rate.to_dict() for band, rate in self.by_rating.items()},
            "by_theme": {theme: rate.to_dict() for theme, rate in self.by_theme.items()},
        }

    def _split(self, keys: Callable[[Puzzle], Iterable[Any]]) -> dict[Any, Rate]:
        total = Counter(key for each in self.tried for key in keys(each.puzzle))
        solved = Counter(key for each in self.tried if each.outcome == "solved" for key in keys(each.puzzle))
        return {key: Rate(solved[key], count) for key, count in total.items()}


def solve_puzzles(player: BasePlayer, game: Game, puzzles: Sequence[Puzzle], batch: int, settings: Settings) -> Puzzles:
    words = game.notation(game.plain).words
    seeds = noise.stream_keys(settings.seed, 2, len(puzzles))
    tried: dict[int, Tried] = {}
    waiting = [(number, puzzle.position) for number, puzzle in enumerate(puzzles)]
    with player.configured(attempts=1), progress_bar("Puzzles", len(puzzles), settings.progress) as bar:
        while left := len(waiting):
            part, waiting = waiting[:batch], waiting[batch:]
            starts = Starts.of(game, [position for _, position in part])
            keys = noise.mix(seeds[[number for number, _ in part]], starts.length)
            games = Games.at(starts, keys)
            replies = {row: reply for row, (reply,) in player.replies(games, games.live, keys)}
            moves = torch.tensor([replies[row].move for row in range(len(part))])
            wins = (game.results(game.play(starts.state, moves)) < 0).tolist()
            for row, (number, position) in enumerate(part):
                reply = replies[row]
                step = bool(reply.move) and puzzles[number].follow(position, words[reply.move], wins[row])
                if isinstance(step, Record):
                    waiting.append((number, step))
                elif not reply.error:
                    tried[number] = Tried(puzzles[number], "solved" if step else "wrong" if reply.move else "illegal")
            bar.advance(left - len(waiting))
    return Puzzles([tried[number] for number in sorted(tried)], len(puzzles) - len(tried))
