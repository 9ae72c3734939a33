"""Whole games against an opponent."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from llmenv.common.errors import RunError
from llmenv.common.files.writing import LineWriter, write_whole
from llmenv.common.statistics import Estimate, Rate, elo, mean
from llmenv.evaluation.progress import progress_bar
from llmenv.evaluation.run import Run
from llmenv.evaluation.settings import Settings
from llmenv.games import noise
from llmenv.games.game import NO_MOVE
from llmenv.games.games import Games
from llmenv.games.match import play_out
from llmenv.games.player import BasePlayer
from llmenv.games.record import Record
from llmenv.games.starts import Starts
from llmenv.transforms.rewards import judge_moves

OUTCOMES = ("wins", "draws", "losses", "forfeit_wins", "forfeit_losses", "truncated")
"""Every game that counts has exactly one."""
_POINTS = {"wins": 1.0, "forfeit_wins": 1.0, "draws": 0.5, "losses": 0.0, "forfeit_losses": 0.0}
DECISIVE_LEAD = 5
"""In pawns. For a rating, a truncated game is won with this lead, and otherwise drawn."""
_ABORTED, _STOPPED = "failed request", "stopped"
_UNANSWERED = ("cut off", "refused")


@dataclass(frozen=True)
class PlayedGame:
    """One game, from the player's side."""

    number: int
    opening: int
    """The games of a pair share it."""
    record: Record
    side: str
    own: range
    """Which of the record's moves the player chose."""
    result: float | None
    """1, 0 or −1, or None if the game was not finished."""
    ending: str
    material: float
    rewards: dict[str, float]
    """The sum of each reward term over the player's moves."""
    export: Callable[[], str] = field(repr=False, compare=False)

    @property
    def text(self) -> str:
        """As people save it: PGN in chess."""
        return self.export()

    @property
    def counts(self) -> bool:
        return self.ending not in (_ABORTED, _STOPPED, *_UNANSWERED)

    @property
    def points(self) -> float:
        """1, a half or 0, with a truncated game adjudicated."""
        if self.result is None:
            return (1 + _adjudicate(self.material)) / 2
        return (1 + self.result) / 2

    @property
    def outcome(self) -> str:
        if self.result is None:
            return "truncated"
        return "forfeit_" * (self.ending == "forfeit") + ("losses", "draws", "wins")[round(self.result) + 1]


@dataclass(frozen=True)
class Match:
    """Games against one opponent. A forfeit counts as a result; a truncated game has none."""

    played: list[PlayedGame] = field(repr=False)
    opponent: str
    max_moves: int
    aborted: int = 0
    """Games that a failed request stopped. They are in no measure."""
    unanswered: int = 0
    """Games in which every try at a move was cut off or refused. Neither are they."""
    centipawn_loss: Estimate | None = None

    @classmethod
    def of(cls, games: Sequence[PlayedGame], opponent: str, max_moves: int) -> "Match":
        endings = Counter(game.ending for game in games)
        played = sorted((game for game in games if game.counts), key=lambda game: game.number)
        return cls(played, opponent, max_moves, endings[_ABORTED], sum(endings[each] for each in _UNANSWERED))

    @property
    def outcomes(self) -> dict[str, Rate]:
        counts = Counter(game.outcome for game in self.played)
        return {outcome: Rate(counts[outcome], len(self.played)) for outcome in OUTCOMES}

    @property
    def endings(self) -> dict[str, Rate]:
        """Why games stopped, the commonest cause first."""
        counts = Counter(game.ending for game in self.played)
        return {ending: Rate(count, len(self.played)) for ending, count in counts.most_common()}

    @property
    def elo(self) -> Estimate:
        """The player's rating above the opponent's, with truncated games adjudicated."""
        return elo(self.pairs)

    @property
    def pairs(self) -> list[list[float]]:
        """The games' points, by opening."""
        pairs = defaultdict(list)
        for game in self.played:
            pairs[game.opening].append(game.points)
        return list(pairs.values())

    @property
    def adjudicated(self) -> dict[str, int]:
        """What `elo` makes of the truncated games."""
        points = Counter(game.points for game in self.played if game.result is None)
        return {"wins": points[1], "draws": points[0.5], "losses": points[0]}

    @property
    def score(self) -> Estimate:
        """Points a game: 1 for a win, and a half for a draw or a truncated game."""
        return mean([_POINTS.get(game.outcome, 0.5) for game in self.played], least=0, most=1)

    @property
    def rewards(self) -> dict[str, Estimate]:
        names = self.played[0].rewards if self.played else {}
        return {name: mean([game.rewards[name] for game in self.played]) for name in names}

    @property
    def material(self) -> Estimate:
        return mean([game.material for game in self.played])

    @property
    def material_lead(self) -> float | None:
        """The player's mean lead, in pawns, when games end or are cut."""
        return self.material.value

    def to_dict(self) -> dict[str, Any]:
        sides = sorted({game.side for game in self.played})
        return {
            "opponent": self.opponent,
            "total": len(self.played),
            **{outcome: rate.successes for outcome, rate in self.outcomes.items()},
            "aborted": self.aborted,
            "unanswered": self.unanswered,
            "adjudicated": self.adjudicated,
            "max_moves": self.max_moves,
            "material_lead": self.material_lead,
            "material": self.material.to_dict(),
            "score": self.score.to_dict(),
            "rewards": {name: each.to_dict() for name, each in self.rewards.items()},
            "elo": self.elo.to_dict(),
            "centipawn_loss": self.centipawn_loss and self.centipawn_loss.to_dict(),
            "rates": {outcome: rate.to_dict() for outcome, rate in self.outcomes.items()},
            "endings": {ending: rate.successes for ending, rate in self.endings.items()},
            "by_side": {side: dict(Counter(g.outcome for g in self.played if g.side == side)) for side in sides},
        }


def play_match(players: tuple[BasePlayer, BasePlayer], names: tuple[str, str], openings: Starts, run: Run) -> Match:
    """Play the games of an evaluation, and save each as it ends."""
    settings = run.settings
    file = LineWriter(settings.save_games, run.folder.file("games.pgn"))
    games = []
    texts = {}
    with run.guarded(), closing(file), progress_bar("Games", settings.games, settings.progress) as bar:
        for game in play_games(players, names, openings, run.batch, settings):
            games.append(game)
            if file.paths:
                texts[game.number] = game.text + "\n"
                file.write(texts[game.number])
            bar.advance()
    for path in file.paths:
        if texts and path.is_file():
            with run.optional():
                write_whole(path, (texts[number] + "\n" for number in sorted(texts)))
    match = Match.of(games, names[1], settings.max_moves)
    return replace(match, centipawn_loss=run.centipawn_loss(lambda: list(map(_own_moves, match.played))))


def play_games(
    players: tuple[BasePlayer, BasePlayer],
    names: tuple[str, str],
    openings: Starts,
    batch: int,
    settings: Settings,
    *,
    rated: bool = False,
) -> Iterator[PlayedGame]:
    """Each game as it ends. If the run is stopped, the games in progress come too, before the error is raised.

    The text of a `rated` game that was truncated has the adjudicated result.
    """
    keys = noise.stream_keys(settings.seed, 1, settings.games)
    for numbers in torch.arange(settings.games).split(batch):
        pairs = numbers // 2 if settings.color == "alternate" else numbers
        games = Games.at(openings.take(pairs % len(openings)), keys[numbers], capacity=2 * settings.max_moves + 2)
        if settings.color == "alternate":
            games.side = numbers % 2
        yield from _Batch(games, names, numbers, pairs, settings, rated).play(players)


def _adjudicate(lead: float) -> int:
    return (lead >= DECISIVE_LEAD) - (lead <= -DECISIVE_LEAD)


def _own_moves(game: PlayedGame) -> list[Record]:
    return [Record(game.record.start, game.record.moves[: ply + 1]) for ply in game.own]


class _Batch:
    """Games that are played at once."""

    def __init__(
        self, games: Games, names: tuple[str, str], numbers: Tensor, pairs: Tensor, settings: Settings, rated: bool
    ) -> None:
        self.rated = rated
        self.games = games
        self.names = names
        self.numbers = numbers.tolist()
        self.pairs = pairs.tolist()
        self.settings = settings
        self.rewards = {name: torch.zeros(len(games)) for name in settings.terms}
        self._causes: dict[int, str] = {}  # Why a row has no move, where that is no forfeit.
        self._reported = torch.zeros_like(games.live)

    def play(self, players: tuple[BasePlayer, BasePlayer]) -> Iterator[PlayedGame]:
        games = self.games
        player, opponent = (partial(self._choose, each) for each in players)
        try:
            for _ in play_out(games, player, opponent, self.settings.max_moves):
                yield from self._report(~games.live)
        except (RunError, KeyboardInterrupt):
            yield from self._report(~games.live | (games.played > 0))
            raise
        yield from self._report(~games.live)

    def _choose(self, player: BasePlayer, games: Games, mask: Tensor) -> Tensor:
        moves, tried = player.choose(games, mask)
        for row, replies in tried.items():
            if replies[-1].error or all(each.unanswered for each in replies):
                self._causes[row] = replies[-1].unanswered or _ABORTED
        if self.rewards and (own := mask & (games.state.turn == games.side) & (moves != NO_MOVE)).any():
            for name, values in judge_moves(self.settings.terms, games.as_starts().where(own), moves[own]).items():
                self.rewards[name][own] += values
        return moves

    def _report(self, mask: Tensor) -> Iterator[PlayedGame]:
        games, rules = self.games, self.games.game
        rows = (mask & ~self._reported).nonzero().flatten().tolist()
        if not rows:
            return
        self._reported |= mask
        endings = games.endings()
        results = games.result(0).tolist()
        material = rules.material(games.state).tolist()
        for row, record in zip(rows, games.records(rows), strict=True):
            side = int(games.side[row])
            sign = 1 - 2 * side
            ending = self._causes.get(row) or endings[row] or _STOPPED
            result = None if row in self._causes or ending in (_STOPPED, "truncated") else results[row]
            adjudicated = self.rated and ending == "truncated"
            tags = {"Event": f"llmenv {'rate' if self.rated else 'eval'}", "Round": str(self.numbers[row] + 1)}
            tags["Termination"] = "adjudicated" if adjudicated else ending
            tags |= {rules.sides[side].title(): self.names[0], rules.sides[1 - side].title(): self.names[1]}
            first = int(games.starts.length[row]) + (int(games.starts.state.turn[row]) != side)
            yield PlayedGame(
                number=self.numbers[row],
                opening=self.pairs[row],
                record=record,
                side=rules.sides[side],
                own=range(first, len(record.moves), 2),
                result=result and sign * result,
                ending=ending,
                material=sign * material[row],
                rewards={name: float(sums[row]) for name, sums in self.rewards.items()},
                export=partial(rules.export, record, _adjudicate(material[row]) if adjudicated else result, tags),
            )
