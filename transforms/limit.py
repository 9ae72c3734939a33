"""The transform that truncates long games."""

import torch
from tensordict import TensorDictBase

from llmenv.games.env import reset_mask, status
from llmenv.games.games import Games
from llmenv.transforms.base import GameTransform


class MoveLimit(GameTransform):
    """Truncates a game after `max_moves` of the agent's moves and the replies. That is not a draw."""

    component = "move_limit"
    state_fields = ("made",)

    def __init__(self, games: Games, max_moves: int) -> None:
        super().__init__(games)
        self.max_moves, self.made = max_moves, torch.zeros_like(games.played)

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        self.made = self.made + next_tensordict.get("moved").squeeze(1)
        reached = self.made >= self.max_moves
        if self.games.compact and not reached.any():
            return next_tensordict
        self.games.cut = self.games.cut | reached
        return next_tensordict.update(status(self.games))

    def _reset(self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase) -> TensorDictBase:
        self.made = self.made.masked_fill(reset_mask(self.games, tensordict), 0)
        return tensordict_reset
