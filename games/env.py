"""The TorchRL env in which one step is one move."""

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import Binary, Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

from llmenv.games.game import NO_MOVE
from llmenv.games.games import Games


def flag_spec(games: Games) -> Binary:
    return Binary(1, shape=(len(games), 1), dtype=torch.bool, device=games.device)


def number_spec(games: Games, dtype: torch.dtype = torch.float32, width: int = 1) -> Unbounded:
    return Unbounded((len(games), width), dtype=dtype, device=games.device)


def reset_mask(games: Games, td: TensorDictBase | None) -> Tensor:
    """[B] The rows that a reset is for."""
    mask = None if td is None else td.get("_reset", None)
    return torch.ones_like(games.cut) if mask is None else mask.reshape(-1)


def status(games: Games) -> dict[str, Tensor]:
    """TorchRL's three end flags, [B, 1] each."""
    terminated, cut = games.terminated[:, None], games.cut[:, None]
    return {"done": terminated | cut, "terminated": terminated, "truncated": cut & ~terminated}


class GameEnv(EnvBase):
    """Advances a batch of `Games`. The action `move` [B] is a move code, for whichever side is to move.

    A row stays as it is if its game is over, its move is not legal, or TorchRL's `"_step"` mask leaves it
    out; `moved` says which rows advanced. The reward is the result for the side that moved, paid once.

    A transform that has checked the moves itself passes `ready` [B], the rows to advance, which spares
    the check and the host reads of `"_step"`. A ready row whose move is `NO_MOVE` resigns.
    """

    batch_locked = True

    def __init__(self, games: Games) -> None:
        # No reset is ever done, and TorchRL's check of that would read from the device.
        super().__init__(device=games.device, batch_size=(len(games),), allow_done_after_reset=True)
        self.games = games
        shape, moves = self.batch_size, len(games.game.notation().words)
        self.full_action_spec = Composite(move=Categorical(moves, shape, device=self.device), shape=shape)
        self.observation_spec = Composite(moved=flag_spec(games), ply=number_spec(games, torch.int32), shape=shape)
        self.reward_spec = number_spec(games)
        self.full_done_spec = Composite({name: flag_spec(games) for name in status(games)}, shape=shape)

    def _reset(self, tensordict: TensorDictBase | None = None, **kwargs: object) -> TensorDictBase:
        self.games.reset(reset_mask(self.games, tensordict))
        return self._observe(torch.zeros_like(self.games.cut))

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        games, move, ready = self.games, tensordict.get("move"), tensordict.get("ready", None)
        if ready is None:
            legal = games.legal(games.rows(torch.ones_like(games.cut)))
            ready = (legal == move[:, None]).any(1) & (move != NO_MOVE)
        ready = ready & games.live
        if (stepping := tensordict.get("_step", None)) is not None:
            ready = ready & stepping.reshape(-1)
        moved = ready.logical_and(move)
        games.side = torch.where(ready, games.state.turn, games.side)
        games.resigned = games.resigned | (ready ^ moved)
        games.play(move * moved, moved)
        games.cut = games.cut | (games.played >= games.capacity)
        return self._observe(moved, reward=games.settle()[:, None])

    def _skip_tensordict(self, tensordict: TensorDictBase) -> TensorDictBase:
        """A step that leaves out every row. TorchRL's own would repeat the last `moved` and reward."""
        return self._observe(torch.zeros_like(self.games.cut), reward=self.games.settle()[:, None])

    def _observe(self, moved: Tensor, **more: Tensor) -> TensorDictBase:
        entries = {"moved": moved[:, None], "ply": self.games.state.ply.int()[:, None]}
        return TensorDict(entries | status(self.games) | more, self.batch_size, device=self.device)

    def _set_seed(self, seed: int | None) -> None:
        if seed is not None:
            self.games.seed(seed)
