"""The transform that plays the opponent's moves."""

import torch
from tensordict import TensorDictBase
from torch import Tensor

from llmenv.common.errors import InputError
from llmenv.games.env import reset_mask, status
from llmenv.games.games import Games
from llmenv.games.match import take_turn
from llmenv.games.player import Player
from llmenv.transforms.base import GameTransform


class Opponent(GameTransform):
    """Lets a player answer each of the agent's moves in the same step, and move first where it must.

    Args:
        color: The agent's side: one of `Game.sides`, `random` for each game, `alternate` by row, or
            `mover` for whichever side is to move at the start.
    """

    def __init__(self, games: Games, player: Player, color: str = "mover") -> None:
        super().__init__(games)
        choices = (*games.game.sides, "random", "alternate", "mover")
        if color not in choices:
            raise InputError(f"color must be one of {', '.join(choices)}, not {color!r}")
        self.__dict__["player"] = player  # Not a submodule: its weights are not the env's.
        self.color = color

    @property
    def on_host(self) -> bool:  # type: ignore[override]
        return getattr(self.player, "on_host", False)

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        games = self.games
        if not self._reply(next_tensordict.get("moved").squeeze(1)):
            return next_tensordict
        next_tensordict.set("ply", games.state.ply.int()[:, None])
        if games.compact and torch.equal(games.terminated, games.paid):  # No reply has ended a game.
            return next_tensordict
        reward = next_tensordict.get("reward") + games.settle()[:, None]
        return next_tensordict.update({"reward": reward, **status(games)})

    def _reset(self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase) -> TensorDictBase:
        games, mask = self.games, reset_mask(self.games, tensordict)
        games.side = torch.where(mask, self._sides(), games.side)
        # If this move ends the game, the first step reports it: TorchRL allows no reset to be done.
        self._reply(mask & (games.state.turn != games.side))
        return tensordict_reset.set("ply", games.state.ply.int()[:, None])

    def _sides(self) -> Tensor:
        games = self.games
        if self.color in games.game.sides:
            return torch.full_like(games.side, games.game.sides.index(self.color))
        if self.color == "alternate":
            return torch.arange(len(games), device=games.device) & 1
        return games.draw_side() if self.color == "random" else games.side

    def _reply(self, mask: Tensor) -> bool:
        """Move on the live rows under `mask`. False if there are known to be none."""
        games, mask = self.games, mask & self.games.live
        if games.compact and not mask.any():
            return False
        take_turn(games, self.player, mask)
        return True
