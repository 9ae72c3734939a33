"""Scores a player on puzzles. It must find the whole line, each move at the first try."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

import torch

from llmenv.common.files.writing import LineWriter
from llmenv.common.statistics import Rate
from llmenv.evaluation.progress import progress_bar
from llmenv.evaluation.run import Run
from llmenv.evaluation.tally import Tally, count_replies, tally_json
from llmenv.games import noise
from llmenv.games.game import Game
from llmenv.games.games import Games
from llmenv.games.player import BasePlayer, Reply
from llmenv.games.puzzle import Puzzle
from llmenv.games.record import Record
from llmenv.games.starts import Starts

_BAND = 400
_FAILED = "failed request"


class Tried(NamedTuple):
    puzzle: Puzzle
    outcome: str
    """`solved`, `wrong`, `illegal`, `cut off` or `refused`."""


@dataclass(frozen=True)
class Puzzles:
    tried: list[Tried] = field(repr=False)
    failed_requests: int = 0
    """Puzzles that a failed request stopped."""
    missing: int = 0
    """Puzzles that a failed request or a stop left unfinished. They give the rates their `bounds`."""
    tally: Tally = field(default_factory=Tally)

    @property
    def solved(self) -> int:
        return self.share("solved").successes

    @property
    def total(self) -> int:
        return len(self.tried)

    def share(self, outcome: str) -> Rate:
        return Rate(sum(each.outcome == outcome for each in self.tried), self.total, missing=self.missing)

    @property
    def by_rating(self) -> dict[str, Rate]:
        bands = self._split(lambda puzzle: [] if puzzle.rating is None else [puzzle.rating // _BAND * _BAND])
        return {f"{low}–{low + _BAND - 1}": bands[low] for low in sorted(bands)}

    @property
    def by_theme(self) -> dict[str, Rate]:
        """The solved rate of each theme, the commonest first."""
        themes = self._split(lambda puzzle: set(puzzle.themes))
        return dict(sorted(themes.items(), key=lambda item: (-item[1].total, item[0])))

    def to_dict(self) -> dict[str, Any]:
        return {
            "solved": self.solved,
            "total": self.total,
            "rate": self.share("solved").to_dict(),
            "illegal": self.share("illegal").to_dict(),
            "failed_requests": self.failed_requests,
            "missing": self.missing,
            "unanswered": self.tally["cut_off"] + self.tally["refused"],
            **tally_json(self.tally),
            "by_rating": {band: rate.to_dict() for band, rate in self.by_rating.items()},
            "by_theme": {theme: rate.to_dict() for theme, rate in self.by_theme.items()},
        }

    def _split(self, keys: Callable[[Puzzle], Iterable[Any]]) -> dict[Any, Rate]:
        total = Counter(key for each in self.tried for key in keys(each.puzzle))
        solved = Counter(key for each in self.tried if each.outcome == "solved" for key in keys(each.puzzle))
        return {key: Rate(solved[key], count) for key, count in total.items()}


def solve_puzzles(player: BasePlayer, game: Game, puzzles: Sequence[Puzzle], run: Run) -> Puzzles:
    outcomes = {}
    tally = Tally()
    with (
        run.guarded(),
        player.configured(attempts=1),
        closing(LineWriter(run.folder.file("puzzles.jsonl"))) as file,
        progress_bar("Puzzles", len(puzzles), run.settings.progress) as advance,
    ):
        for number, outcome, reply in _attempt(player, game, puzzles, run.batch, run.settings.seed):
            outcomes[number] = outcome
            tally += count_replies([reply])
            position = puzzles[number].position._asdict()
            file.write(json.dumps({"number": number, **position, "rating": puzzles[number].rating, "outcome": outcome}))
            advance()
    tried = [Tried(puzzles[n], outcome) for n, outcome in sorted(outcomes.items()) if outcome != _FAILED]
    return Puzzles(tried, len(outcomes) - len(tried), len(puzzles) - len(tried), tally)


def _attempt(
    player: BasePlayer, game: Game, puzzles: Sequence[Puzzle], batch: int, seed: int
) -> Iterator[tuple[int, str, Reply]]:
    """Yield each puzzle's number, outcome and last reply as it ends. Begun puzzles go before new ones."""
    words = game.notation(game.plain).words
    seeds = noise.stream_keys(seed, 2, len(puzzles))
    waiting = {number: puzzle.position for number, puzzle in enumerate(puzzles)}
    while numbers := list(islice(waiting, batch)):
        starts = Starts.of(game, [waiting[number] for number in numbers])
        keys = noise.mix(seeds[numbers], starts.length)
        games = Games.at(starts, keys)
        for row, reply in player.replies(games, games.live, keys):
            number = numbers[row]
            if not reply.played:
                del waiting[number]
                yield number, _FAILED if reply.error else reply.unanswered or "illegal", reply
                continue
            after = game.play(starts.state.take(torch.tensor([row])), torch.tensor([reply.played]))
            step = puzzles[number].follow(waiting[number], words[reply.played], bool(game.results(after) < 0))
            if isinstance(step, Record):
                waiting[number] = step
            else:
                del waiting[number]
                yield number, "solved" if step else "wrong", reply
