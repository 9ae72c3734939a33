"""The tokens that continue a legal move."""

import torch
from tensordict import TensorDictBase
from torchrl.data import Binary, Composite

from llmenv.games.env import flag_spec
from llmenv.transforms.append import AppendToken
from llmenv.transforms.base import GameTransform


class LegalMask(GameTransform):
    """Writes `mask` [B, K], over the K `tokens` that occur in any move rather than the whole vocabulary.

    Every way of splitting a legal move into tokens is offered, and one token to end it. A suffix such as
    `#` is not offered, since it would give the answer away. In a format with reasoning, `answering`
    [B, 1] says on which rows the mask applies.
    """

    def __init__(self, append: AppendToken) -> None:
        super().__init__(append.games)
        self.__dict__["append"] = append  # Not a submodule: the stack already holds it.
        lexicon, device = append.reader.lexicon, self.games.device
        self.tokens = torch.tensor(lexicon.tokens).to(device)
        self._end, self._depths = lexicon.end_column, lexicon.continuations.shape[1]
        self._continuations = lexicon.continuations.flatten(0, 1).to(device)

    def _call(self, next_tensordict: TensorDictBase) -> TensorDictBase:
        words, span, width = self.append.words, self.append.reader.span(), len(self.tokens) + 1
        alive = (words >= span.low.int()[:, None]) & (words < span.high.int()[:, None])
        mask = torch.zeros(len(self.games), width, dtype=torch.bool, device=words.device)
        if self.games.compact:
            row, column = alive.nonzero(as_tuple=True)
            word = words.take(row * words.shape[1] + column)
            columns = self._continuations.index_select(0, word * self._depths + span.depth.take(row))
            mask.view(-1).index_fill_(0, (columns + (row * width)[:, None]).view(-1), True)
        else:
            key = torch.where(alive, words * self._depths + span.depth[:, None], len(self._continuations) - 1)
            mask.scatter_(1, self._continuations[key].flatten(1), True)
        mask = mask[:, :-1].contiguous()
        # An attempt that no move can save, or a finished game, may only end.
        mask[:, self._end] |= mask.view(torch.uint8).amax(1) == 0
        if (answering := self.append.reader.answering()) is not None:
            next_tensordict.set("answering", answering[:, None])
        return next_tensordict.set("mask", mask)

    def _reset(self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase) -> TensorDictBase:
        return self._call(tensordict_reset)

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        shape = (len(self.games), len(self.tokens))
        if self.append.reader.answering() is not None:
            observation_spec.set("answering", flag_spec(self.games))
        return observation_spec.set("mask", Binary(shape[1], shape, dtype=torch.bool, device=self.games.device))
