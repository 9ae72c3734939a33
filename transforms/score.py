"""Rewards, always from the agent's side."""

from collections.abc import Sequence
from typing import Protocol

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import Composite

from llmenv.games.env import number_spec, reset_mask
from llmenv.games.games import Games
from llmenv.transforms.base import GameTransform


class Scorer(Protocol):
    """A further reward for moves. One that reads tensors on the host sets `on_host = True`."""

    def __call__(self, games: Games, moved: Tensor) -> Tensor:
        """[B] The reward for `games.side` where `moved` [B] is true, after the opponent's reply."""


class Score(GameTransform):
    """Writes `score`: what the game paid in this step, which is the reward before any penalty.

    Also writes `material`, the agent's lead.

    Args:
        result: The reward for a win. A loss or a forfeit costs as much.
        material: The reward for each unit of lead gained over a move and its reply.
        legal: The reward for a legal move.
        scorers: Further rewards, which are added.
    """

    carried = ("lead",)

    def __init__(
        self,
        games: Games,
        *,
        result: float = 1.0,
        material: float = 0.0,
        legal: float = 0.0,
        scorers: Sequence[Scorer] = (),
    ) -> None:
        super().__init__(games)
        self.result, self.material, self.legal, self.scorers = result, material, legal, tuple(scorers)
        self.on_host = any(getattr(scorer, "on_host", False) for scorer in scorers)
        self.lead = torch.zeros(len(games), device=games.device)  # The first player's.

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        games, moved, before = self.games, next_tensordict.get("moved").squeeze(1), self.lead
        sign = 1 - 2 * games.side
        self._measure(moved)
        score = self.result * next_tensordict.get("reward").squeeze(1)
        if self.material or self.legal or self.scorers:
            gained = self.material * (self.lead - before) * sign + self.legal
            for scorer in self.scorers:
                gained = gained + scorer(games, moved)
            # A move that was played in place of an illegal one earns nothing of its own.
            earned = moved & ~tensordict.get("rejected") if "rejected" in tensordict else moved
            score = score + torch.where(earned, gained, 0.0)
        entries = {"reward": score, "score": score.clone(), "material": self.lead * sign}
        return next_tensordict.update({name: value[:, None] for name, value in entries.items()})

    def _reset(self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase) -> TensorDictBase:
        self._measure(reset_mask(self.games, tensordict))
        return tensordict_reset.set("material", (self.lead * (1 - 2 * self.games.side))[:, None])

    def _measure(self, mask: Tensor) -> None:
        rows = self.games.rows(mask)
        if not rows.empty:
            self.lead = rows.put(self.lead, self.games.game.material(self.games.states(rows)))

    def transform_reward_spec(self, reward_spec: Composite) -> Composite:
        return reward_spec.set("score", number_spec(self.games))

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        return observation_spec.set("material", number_spec(self.games))
