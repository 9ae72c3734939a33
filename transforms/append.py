"""From tokens to moves."""

from typing import Literal, get_args

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch.nn.functional import pad
from torchrl.data import Categorical, Composite

from llmenv.common.errors import InputError
from llmenv.games.env import flag_spec, reset_mask
from llmenv.games.games import Games
from llmenv.transforms.base import GameTransform
from llmenv.transforms.readers import Reader, Reading

OnIllegal = Literal["retry", "forfeit", "random"]


def count_attempts(on_illegal: OnIllegal, attempts: int) -> int:
    if on_illegal not in get_args(OnIllegal):
        raise InputError(f"on_illegal must be retry, forfeit or random, not {on_illegal!r}")
    if attempts < 1:
        raise InputError(f"attempts must be at least 1, not {attempts}")
    return attempts if on_illegal == "retry" else 1


def rule_on(
    games: Games, move: Tensor, ended: Tensor, failures: Tensor, attempts: int, on_illegal: OnIllegal
) -> tuple[dict[str, Tensor], Tensor]:
    """For attempts that have `ended` [B] with `move` [B]: the game env's input, and [B] the runs of failures."""
    legal = move.bool()
    illegal = ended & ~legal
    failures = (failures + illegal) * ~legal
    if on_illegal == "random":
        move = torch.where(illegal, games.random_moves(illegal), move)
    return {"move": move, "ready": legal | (illegal & (failures >= attempts)), "rejected": illegal}, failures


class AppendToken(GameTransform):
    """Gathers one token a step, and hands the game a move once a whole legal one has been written.

    An attempt that is anything else sets `illegal` and costs `penalty`. Then the row tries again, up to
    `attempts` times in all before it forfeits (`retry`), forfeits at once, or has a `random` move played.

    Args:
        reader: Says where an attempt ends and what it spells. A format supplies it.
    """

    component = "append"
    state_fields = ("reader", "moves", "words", "failures", "listed")

    def __init__(
        self,
        games: Games,
        reader: Reader,
        on_illegal: OnIllegal = "retry",
        *,
        penalty: float = 1.0,
        attempts: int = 5,
    ) -> None:
        super().__init__(games)
        self.reader = reader
        self.on_illegal = on_illegal
        self.penalty = penalty
        self.on_host = reader.on_host
        self.attempts = count_attempts(on_illegal, attempts)
        self._word_of_move = reader.lexicon.word_of_move.to(games.device).int()
        self._padding = len(reader.lexicon.words)
        self.failures = self.listed = torch.zeros_like(games.played)
        width = 1 if games.compact else games.game.max_legal
        self.moves = torch.zeros(len(games), width, dtype=torch.int32, device=games.device)
        """[B, M] Each row's legal moves."""
        self.words = self.moves + self._padding
        """[B, M] Their numbers in the lexicon."""

    def _inv_call(self, tensordict: TensorDictBase) -> TensorDictBase:
        games, token, active = self.games, self._token(tensordict), self.games.live
        if (stepping := tensordict.get("stepping", tensordict.get("_step", None))) is not None:
            active = active & stepping.reshape(-1)
        reading = self.reader.read(token, active)
        entries, self.failures = rule_on(
            games, self.match(reading), reading.ended, self.failures, self.attempts, self.on_illegal
        )
        return tensordict.update(entries | {"pending": active ^ reading.ended})

    def _token(self, tensordict: TensorDictBase) -> Tensor:
        token, size = tensordict.get("action", None), self.reader.lexicon.vocabulary.size
        if token is None or token.numel() != len(self.games) or token.is_floating_point() or token.dtype == torch.bool:
            raise InputError(f'a step needs td["action"]: one integer token id for each of {len(self.games)} rows')
        token = token.reshape(-1).long()
        if self.games.compact:
            low, high = map(int, token.aminmax())
            if low < 0 or high >= size:
                raise InputError(f"token id {low if low < 0 else high} is outside the tokenizer's {size} tokens")
        return token

    def match(self, reading: Reading) -> Tensor:
        """[B] The legal move that each ended attempt spells, or `NO_MOVE`."""
        games, rows = self.games, self.games.rows(reading.ended)
        move = torch.zeros_like(games.played)
        if rows.empty:
            return move
        found = rows.take(self.words) == rows.take(reading.word).int()[:, None]
        move = rows.put(move, (rows.take(self.moves) * found).amax(1).long())
        if len(self.reader.lexicon.marks) > 1:
            # A suffix is optional, but one that is written must be true.
            rows = games.rows(reading.mark.logical_and(move))
            if not rows.empty:
                earned = games.game.play(games.states(rows), rows.take(move)).mark
                move = rows.put(move, rows.take(move) * (earned >= rows.take(reading.mark)))
        return move

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        illegal = tensordict.get("rejected")[:, None]
        self.list_moves(self.games.played != self.listed)
        if self.games.compact and not illegal.any():
            return next_tensordict.set("illegal", illegal)
        reward = next_tensordict.get("reward") - self.penalty * illegal
        return next_tensordict.update({"illegal": illegal, "reward": reward})

    def _reset(self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase) -> TensorDictBase:
        mask = reset_mask(self.games, tensordict)
        self.reader.clear(mask)
        self.failures = self.failures.masked_fill(mask, 0)
        self.list_moves(mask)
        return tensordict_reset.set("illegal", torch.zeros_like(mask[:, None]))

    def list_moves(self, mask: Tensor) -> None:
        """Bring `moves` and `words` up to date where `mask` [B] is true."""
        self.listed, rows = self.games.played, self.games.rows(mask)
        if rows.empty:
            return
        moves = self.games.legal(rows)
        spare = self.moves.shape[1] - moves.shape[1]
        if spare < 0:
            self.moves, self.words = pad(self.moves, (0, -spare)), pad(self.words, (0, -spare), value=self._padding)
        elif spare > 0:
            moves = pad(moves, (0, spare))
        self.moves = rows.put(self.moves, moves.int())
        self.words = rows.put(self.words, self._word_of_move.take(moves))

    def transform_action_spec(self, action_spec: Composite) -> Composite:
        shape, size = action_spec.shape, self.reader.lexicon.vocabulary.size
        return Composite(
            action=Categorical(size, shape, device=self.games.device), shape=shape, device=action_spec.device
        )

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        return observation_spec.set("illegal", flag_spec(self.games))
