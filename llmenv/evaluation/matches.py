"""Whole games against an opponent."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from llmenv.evaluation.accuracy import centipawn_loss
from llmenv.evaluation.asking import row_keys
from llmenv.evaluation.outputs import line_writer
from llmenv.evaluation.progress import Bar, progress_bar
from llmenv.evaluation.settings import Settings
from llmenv.games.game import NO_MOVE
from llmenv.games.games import Games, Player
from llmenv.games.match import play_out
from llmenv.games.record import Record
from llmenv.games.starts import Starts
from llmenv.policies.endpoint import EndpointPlayer
from llmenv.policies.engine import Engine
from llmenv.statistics import Estimate, Rate, elo, mean

OUTCOMES = ("wins", "draws", "losses", "forfeit_wins", "forfeit_losses", "truncated")
"""Every game that counts has exactly one."""
_POINTS = {"wins": 1.0, "forfeit_wins": 1.0, "draws": 0.5, "losses": 0.0, "forfeit_losses": 0.0}
_ABORTED = "failed request"


class PlayedGame(NamedTuple):
    """One game, from the player's side."""

    record: Record
    side: str
    own: range
    """Which of the record's moves the player chose."""
    result: float | None
    """1, 0 or −1, or None if the game was not finished."""
    ending: str
    material: float
    text: str
    """As people save it: PGN in chess."""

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
            "elo": self.elo.to_dict(),
            "centipawn_loss": self.centipawn_loss and self.centipawn_loss.to_dict(),
            "rates": {outcome: rate.to_dict() for outcome, rate in self.outcomes.items()},
            "endings": {ending: rate.successes for ending, rate in self.endings.items()},
            "by_side": {side: dict(Counter(g.outcome for g in self.played if g.side == side)) for side in sides},
        }


def play_match(
    players: tuple[Player, Player],
    names: tuple[str, str],
    openings: Starts,
    batch: int,
    engine: Engine | None,
    settings: Settings,
) -> Match:
    """One game from each opening. The first of `players` takes the sides in turn."""
    played, keys = [], row_keys(settings.seed, 1, len(openings))
    with line_writer(settings.save_games) as save, progress_bar("Games", len(openings), settings.progress) as bar:
        for numbers in torch.arange(len(openings)).split(batch):
            starts, capacity = openings.take(numbers), 2 * settings.max_moves + 2
            games = Games(
                starts.game, len(starts), starts, seed=keys[numbers].tolist(), capacity=capacity, in_order=True
            )
            games.reset(games.live)
            games.side = numbers % 2
            failed = _play(games, players, settings.max_moves, bar)
            for game in _review(games, failed, names, numbers.tolist()):
                save(game.text + "\n")
                played.append(game)
    counted = [game for game in played if game.ending != _ABORTED]
    moves = [[Record(game.record.start, game.record.moves[: ply + 1]) for ply in game.own] for game in counted]
    loss = centipawn_loss(engine, moves, settings.progress) if engine else None
    return Match(counted, names[1], settings.max_moves, len(played) - len(counted), loss)


def _play(games: Games, players: tuple[Player, Player], max_moves: int, bar: Bar) -> set[int]:
    """Play to the end. Returns the rows that a failed request stopped."""
    failed: set[int] = set()

    def forgiving(player: Player) -> Player:
        if not isinstance(player, EndpointPlayer):
            return player

        def choose(games: Games, mask: Tensor) -> Tensor:
            chosen = [NO_MOVE] * len(games)
            for row, replies in player.try_moves(games, mask.nonzero().flatten().tolist(), games.draw()):
                chosen[row] = replies[-1].move
                if replies[-1].error:
                    failed.add(row)
            return torch.tensor(chosen)

        return choose

    live = len(games)
    for _ in play_out(games, forgiving(players[0]), forgiving(players[1]), max_moves):
        before, live = live, int(games.live.sum())
        bar.advance(before - live)
    bar.advance(live)
    return failed


def _review(games: Games, failed: set[int], names: tuple[str, str], numbers: list[int]) -> Iterator[PlayedGame]:
    rules, endings, results = games.game, games.endings(), games.result(0).tolist()
    material, opening = rules.material(games.state).tolist(), games.starts
    for row, (record, side) in enumerate(zip(games.records(), games.side.tolist(), strict=True)):
        ending, sign = _ABORTED if row in failed else endings[row], 1 - 2 * side
        result = None if ending in (_ABORTED, "truncated") else results[row]
        tags = {"Event": "llmenv eval", "Round": str(numbers[row] + 1), "Termination": ending}
        tags |= {rules.sides[side].title(): names[0], rules.sides[1 - side].title(): names[1]}
        first = int(opening.length[row]) + (int(opening.state.turn[row]) != side)
        own, text = range(first, len(record.moves), 2), rules.export(record, result, tags)
        yield PlayedGame(record, rules.sides[side], own, result and sign * result, ending, sign * material[row], text)
