"""Whole games against an opponent."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from llmenv.common.statistics import Estimate, Rate, elo, mean
from llmenv.evaluation.accuracy import centipawn_loss
from llmenv.evaluation.outputs import line_writer
from llmenv.evaluation.progress import Bar, progress_bar
from llmenv.evaluation.settings import Settings
from llmenv.games import noise
from llmenv.games.game import NO_MOVE
from llmenv.games.games import Games
from llmenv.games.match import play_out
from llmenv.games.player import Analyst, BasePlayer
from llmenv.games.record import Record
from llmenv.games.starts import Starts
from llmenv.transforms.rewards import judge_moves

OUTCOMES = ("wins", "draws", "losses", "forfeit_wins", "forfeit_losses", "truncated")
"""Every game that counts has exactly one."""
_POINTS = {"wins": 1.0, "forfeit_wins": 1.0, "draws": 0.5, "losses": 0.0, "forfeit_losses": 0.0}
_ABORTED = "failed request"


@dataclass(frozen=True)
class PlayedGame:
    """One game, from the player's side."""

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
    centipawn_loss: Estimate | None = None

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
        """The player's rating above the opponent's, from the games that have a result."""
        points = [_POINTS[game.outcome] for game in self.played if game.result is not None]
        return elo(sum(points), len(points))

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


def play_match(
    players: tuple[BasePlayer, BasePlayer],
    names: tuple[str, str],
    openings: Starts,
    batch: int,
    engine: Analyst | None,
    settings: Settings,
) -> Match:
    """One game from each opening. The first of `players` takes the sides in turn."""
    played = []
    keys = noise.stream_keys(settings.seed, 1, len(openings))
    with line_writer(settings.save_games) as save, progress_bar("Games", len(openings), settings.progress) as bar:
        for numbers in torch.arange(len(openings)).split(batch):
            games = Games.at(openings.take(numbers), keys[numbers], capacity=2 * settings.max_moves + 2)
            if settings.color == "alternate":
                games.side = numbers % 2
            failed, rewards = _play(games, players, settings, bar)
            for game in _review(games, failed, rewards, names, numbers.tolist()):
                if settings.save_games:
                    save(game.text + "\n")
                played.append(game)
    counted = [game for game in played if game.ending != _ABORTED]
    loss = centipawn_loss(engine, list(map(_own_moves, counted)), settings.progress) if engine else None
    return Match(counted, names[1], settings.max_moves, len(played) - len(counted), loss)


def _own_moves(game: PlayedGame) -> list[Record]:
    return [Record(game.record.start, game.record.moves[: ply + 1]) for ply in game.own]


def _play(
    games: Games, players: tuple[BasePlayer, BasePlayer], settings: Settings, bar: Bar
) -> tuple[set[int], dict[str, Tensor]]:
    """Play to the end. Returns the rows that a failed request stopped, and [B] each reward term's sum."""
    failed: set[int] = set()
    rewards = {name: torch.zeros(len(games)) for name in settings.terms}

    def choose(player: BasePlayer, games: Games, mask: Tensor) -> Tensor:
        moves, errors = player.choose(games, mask)
        failed.update(errors)
        if rewards and (own := mask & (games.state.turn == games.side) & (moves != NO_MOVE)).any():
            for name, values in judge_moves(settings.terms, games.as_starts().where(own), moves[own]).items():
                rewards[name][own] += values
        return moves

    live = len(games)
    for _ in play_out(games, partial(choose, players[0]), partial(choose, players[1]), settings.max_moves):
        bar.advance(live - int(games.live.sum()))
        live = int(games.live.sum())
    bar.advance(live)
    return failed, rewards


def _review(
    games: Games, failed: set[int], rewards: dict[str, Tensor], names: tuple[str, str], numbers: list[int]
) -> Iterator[PlayedGame]:
    rules = games.game
    endings = games.endings()
    results = games.result(0).tolist()
    material = rules.material(games.state).tolist()
    for row, (record, side) in enumerate(zip(games.records(), games.side.tolist(), strict=True)):
        ending = _ABORTED if row in failed else endings[row]
        sign = 1 - 2 * side
        result = None if ending in (_ABORTED, "truncated") else results[row]
        tags = {"Event": "llmenv eval", "Round": str(numbers[row] + 1), "Termination": ending}
        tags |= {rules.sides[side].title(): names[0], rules.sides[1 - side].title(): names[1]}
        first = int(games.starts.length[row]) + (int(games.starts.state.turn[row]) != side)
        yield PlayedGame(
            record=record,
            side=rules.sides[side],
            own=range(first, len(record.moves), 2),
            result=result and sign * result,
            ending=ending,
            material=sign * material[row],
            rewards={name: float(sums[row]) for name, sums in rewards.items()},
            export=partial(rules.export, record, result, tags),
        )
