"""The tokens that continue a legal move."""

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import Binary, Composite

from llmenv.games.env import flag_spec, reset_mask
from llmenv.prompting.legal import Span
from llmenv.transforms.append import AppendToken
from llmenv.transforms.base import GameTransform


class LegalMask(GameTransform):
    """Writes `mask` [B, K], over the K tokens that occur in any move rather than the whole vocabulary.

    Every way of splitting a legal move into tokens is offered, and one token to end it. A suffix such as
    `#` is not offered, since it would give the answer away. In a format with reasoning, `answering`
    [B, 1] says on which rows the mask applies.
    """

    def __init__(self, append: AppendToken) -> None:
        super().__init__(append.games)
        self.reader = append.reader

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        return self._write(next_tensordict, self.reader.mask())

    def _reset(self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase) -> TensorDictBase:
        rows, legal = self.games.rows(reset_mask(self.games, tensordict)), self.reader.legal
        found = legal.mask(rows.take(legal.words), Span(*map(rows.take, self.reader.span())))
        return self._write(tensordict_reset, rows.put(found.new_ones(len(self.games), found.shape[1]), found))

    def _write(self, td: TensorDictBase, mask: Tensor) -> TensorDictBase:
        if (answering := self.reader.answering) is not None:
            td.set("answering", answering[:, None])
        return td.set("mask", mask)

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        shape = (len(self.games), len(self.reader.lexicon.tokens))
        if self.reader.opener:
            observation_spec.set("answering", flag_spec(self.games))
        return observation_spec.set("mask", Binary(shape[1], shape, dtype=torch.bool, device=self.games.device))
