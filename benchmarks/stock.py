"""The token env's task on TorchRL's own parts: `ChessEnv`s in a `SerialEnv`, under `ConditionalSkip`.

It is given every advantage: a token is a character, no mask is made, `ChessEnv`'s own mask is off, the policy and the
transforms use the workers' boards directly, and nothing is kept.
"""

import random
from collections.abc import Callable

import chess
import torch
from tensordict import TensorDictBase
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import ChessEnv, ConditionalSkip, EnvBase, SerialEnv, Transform, TransformedEnv

LETTERS = " abcdefgh12345678NBRQKOx=+#-"
ACTIONS = {san: number for number, san in enumerate(ChessEnv.san_moves)}
CONTEXT = 1024


def random_move(board: chess.Board, rng: random.Random) -> str:
    return board.san(rng.choice(list(board.legal_moves)))


class AgainstRandom(ChessEnv):
    def __init__(self, rng: random.Random, **options: bool) -> None:
        super().__init__(**options)
        self.rng = rng

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        after = super()._step(tensordict)
        if after["done"]:
            return after
        after = super()._step(after.empty().set("action", torch.tensor(ACTIONS[random_move(self.board, self.rng)])))
        return after.set("reward", -after["reward"]) if after["reward"] == 1 else after


class Spelling(Transform):
    """Gathers characters, and passes a move on when a space ends it."""

    def __init__(self, boards: list[chess.Board]) -> None:
        super().__init__()
        self.boards = boards
        self.words = [""] * len(boards)

    def _inv_call(self, tensordict: TensorDictBase) -> TensorDictBase:
        actions = [-1] * len(self.boards)
        for row, token in enumerate(tensordict["token"].tolist()):
            if token:
                self.words[row] += LETTERS[token]
            else:
                board = self.boards[row]
                actions[row] = ACTIONS[board.san(board.parse_san(self.words[row]))]
                self.words[row] = ""
        action = torch.tensor(actions)
        self.ready = action >= 0
        return tensordict.update({"action": action.clamp(min=0), "ready": self.ready})

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        length = tensordict["length"]
        context = tensordict["context"].scatter(1, length % CONTEXT, tensordict["token"][:, None])
        return next_tensordict.update({"context": context, "length": length + 1, "moved": self.ready[:, None]})

    def _reset(self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase) -> TensorDictBase:
        return tensordict_reset.update(self._spec().zero())

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        return observation_spec.update(self._spec())

    def transform_action_spec(self, action_spec: Composite) -> Composite:
        return Composite(token=Categorical(len(LETTERS), action_spec.shape), shape=action_spec.shape)

    def _spec(self) -> Composite:
        rows = len(self.boards)
        counts = {
            name: Unbounded((rows, size), dtype=torch.int64) for name, size in (("context", CONTEXT), ("length", 1))
        }
        return Composite(counts | {"moved": Categorical(2, (rows, 1), dtype=torch.bool)}, shape=(rows,))


def make(rows: int) -> tuple[EnvBase, Callable[[TensorDictBase], TensorDictBase]]:
    """The env, and a policy that spells random legal moves."""
    rng = random.Random(0)
    workers: list[AgainstRandom] = []

    def worker() -> AgainstRandom:
        workers.append(AgainstRandom(rng, include_san=False, mask_actions=False))
        return workers[-1]

    games = SerialEnv(rows, worker)
    games.reset()
    boards = [each.board for each in workers[-rows:]]  # An earlier one only gave the specs.
    unspelled: list[list[int]] = [[] for _ in boards]

    def policy(td: TensorDictBase) -> TensorDictBase:
        for board, tokens in zip(boards, unspelled, strict=True):
            if not tokens:
                tokens += [0, *map(LETTERS.index, reversed(random_move(board, rng)))]
        return td.set("token", torch.tensor([tokens.pop() for tokens in unspelled]))

    skipping = TransformedEnv(games, ConditionalSkip(lambda td: ~td["ready"]))
    return TransformedEnv(skipping, Spelling(boards), auto_unwrap=False), policy
