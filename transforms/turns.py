"""Rewards that are worked out on the host, from plain strings."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from tensordict import TensorDictBase

from llmenv.games.games import Games
from llmenv.games.history import MARKS
from llmenv.games.record import Record
from llmenv.transforms.base import GameTransform


class Turn(NamedTuple):
    """A legal move by the agent."""

    position: str
    """Before the move: a FEN in chess."""
    move: str
    """As people write it: SAN in chess."""
    record: Record
    """The game up to and including the move."""


class TurnReward(GameTransform):
    """Adds `judge(turns)` to `reward` and `score`. The judge sees only the rows that made a legal move.

    It goes after `AppendToken` in the stack.
    """

    on_host = True

    def __init__(self, games: Games, judge: Callable[[list[Turn]], Sequence[float]]) -> None:
        super().__init__(games)
        self.judge = judge

    def _inv_call(self, tensordict: TensorDictBase) -> TensorDictBase:
        self._before = self.games.state, self.games.played
        return tensordict

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        index = (next_tensordict.get("moved") & ~next_tensordict.get("illegal")).flatten().nonzero().flatten()
        if not len(index):
            return next_tensordict
        games, (state, played) = self.games, self._before
        positions, spelling = games.game.describe(state.take(index)), games.game.notation()
        entries, replies = games.moves[index, played[index]].tolist(), (games.played - played - 1)[index].tolist()
        turns = [
            Turn(position, spelling.spell(*divmod(entry, MARKS)), Record(start, moves[: len(moves) - reply]))
            for position, entry, reply, (start, moves) in zip(
                positions, entries, replies, games.records(index.tolist()), strict=True
            )
        ]
        earned = torch.tensor(self.judge(turns), dtype=torch.float32, device=index.device)[:, None]
        keys = [key for key in ("reward", "score") if key in next_tensordict]
        return next_tensordict.update({key: next_tensordict.get(key).index_add(0, index, earned) for key in keys})
