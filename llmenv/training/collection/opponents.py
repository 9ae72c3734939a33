"""The opponents in training: a weighted mix of players, and frozen copies for self-play."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from llmenv.games import noise
from llmenv.games.games import Games
from llmenv.games.player import BasePlayer
from llmenv.policies.lm.model import LanguageModel
from llmenv.policies.lm.player import ModelPlayer, StaticPlayer
from llmenv.policies.lm.weights import copy_weights, trained_weights
from llmenv.training.config.settings import EnvConfig

PROMOTION_GAMES = 200
"""The number of finished games over which the score is compared with `env.promote_at`."""
_OPPONENT, _COPY = -3, -4  # Counters for `noise.mix`.


class League(BasePlayer):
    """Self-play against frozen copies of a model. Each game meets one, and the oldest is replaced first."""

    def __init__(self, model: LanguageModel, copies: Sequence[ModelPlayer], freeze_every: int) -> None:
        self.model = model
        self.copies = copies
        self.players: Sequence[BasePlayer] = copies
        self.on_host = True
        self.freeze_every = freeze_every

    def __call__(self, games: Games, mask: Tensor) -> Tensor:
        return _dispatch(self.players, noise.below(noise.mix(games.key, _COPY), len(self.copies)), games, mask)

    def stay_on_device(self, games: Games) -> None:
        """Play these `games` with fixed shapes from now on."""
        self.players = [StaticPlayer(player, games) for player in self.copies]
        self.on_host = False

    def begin(self, iteration: int) -> None:
        for number, player in enumerate(self.copies):
            player.decoder.invalidate()  # A resumed run has no cache either.
            if iteration % (self.freeze_every * len(self.copies)) == self.freeze_every * number or not iteration:
                copy_weights(trained_weights(self.model), player.model)


class Opponents(BasePlayer):
    """A mix of opponents: each game draws an `active` one by weight. With `promote_at`, they join one by one."""

    def __init__(self, players: Sequence[BasePlayer], config: EnvConfig, league: League | None) -> None:
        self.players = players
        self.weights = config.weights or (1.0,) * len(players)
        self.promote_at = config.promote_at
        self.league = league
        self._copies = () if league is None else league.copies
        self.active = min(1, len(players)) if config.promote_at else len(players)
        self._tally = [0.0, 0.0]  # Points and games.

    @property
    def on_host(self) -> bool:  # type: ignore[override]
        return any(player.on_host for player in self.players)

    def __call__(self, games: Games, mask: Tensor) -> Tensor:
        if self.active == 1:
            return self.players[0](games, mask)
        *bounds, total = accumulate(self.weights[: self.active])
        draw = noise.uniform(noise.mix(games.key, _OPPONENT)) * total
        choice = torch.stack([draw > bound for bound in bounds]).sum(0)
        return _dispatch(self.players[: self.active], choice, games, mask)

    def begin(self, iteration: int) -> None:
        if self.league is not None:
            self.league.begin(iteration)

    def record(self, games: float, wins: float, losses: float) -> None:
        """Count an iteration's finished games, with the shares that were won and lost."""
        points, total = self._tally
        self._tally = [points + games * (1 + wins - losses) / 2, total + games]
        if self._tally[1] >= PROMOTION_GAMES:
            if self._tally[0] / self._tally[1] >= self.promote_at and self.active < len(self.players):
                self.active += 1
            self._tally = [0.0, 0.0]

    def state_dict(self) -> dict[str, Any]:
        copies = [trained_weights(player.model) for player in self._copies]
        return {"copies": copies, "active": self.active, "tally": self._tally}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.active = state["active"]
        self._tally = state["tally"]
        for player, weights in zip(self._copies, state["copies"], strict=True):
            copy_weights(weights, player.model)


def _dispatch(players: Sequence[BasePlayer], choice: Tensor, games: Games, mask: Tensor) -> Tensor:
    """[B] Each row's move, by the player that `choice` [B] names."""
    moves = torch.zeros_like(games.played)
    for number, player in enumerate(players):
        rows = mask & (choice == number)
        if not games.compact or rows.any():
            moves = torch.where(rows, player(games, rows), moves)
    return moves
