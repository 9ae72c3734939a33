"""The tokens that continue a legal move."""

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import Binary, Composite

from llmenv.games.env import flag_spec, reset_mask
from llmenv.transforms.append import AppendToken
from llmenv.transforms.base import GameTransform
from llmenv.transforms.readers import Span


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
        self._continuations = columns = lexicon.continuations.flatten(0, 1).to(device)
        self._goes_on = columns[:, 0] < len(self.tokens)
        self._unpadded = torch.where(columns < len(self.tokens), columns, columns[:, :1])

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        return self._write(next_tensordict, self.current())

    def current(self) -> Tensor:
        """[B, K] The mask for each row's attempt as it stands."""
        return self._find(self.append.words, self.append.reader.span())

    def _reset(self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase) -> TensorDictBase:
        rows = self.games.rows(reset_mask(self.games, tensordict))
        found = self._find(rows.take(self.append.words), Span(*map(rows.take, self.append.reader.span())))
        return self._write(tensordict_reset, rows.put(found.new_ones(len(self.games), len(self.tokens)), found))

    def _find(self, words: Tensor, span: Span) -> Tensor:
        """[R, K] The columns that carry on any of the legal `words` [R, M] that lie in the span."""
        alive = (words >= span.low.int()[:, None]) & (words < span.high.int()[:, None])
        mask, stuck = (self._gather if self.games.compact else self._scatter)(words, span.depth, alive)
        # An attempt that no move can save, or a finished game, may only end.
        mask.select(1, self._end).logical_or_(stuck)
        return mask

    def _scatter(self, words: Tensor, depth: Tensor, alive: Tensor) -> tuple[Tensor, Tensor]:
        """The mask and [R] its empty rows, with fixed shapes: padding goes to a spare column."""
        key = torch.where(alive, words * self._depths + depth[:, None], len(self._continuations) - 1)
        mask = alive.new_zeros(len(words), len(self.tokens) + 1).scatter_(1, self._continuations[key].flatten(1), True)
        return mask[:, :-1].contiguous(), ~mask[:, :-1].any(1)

    def _gather(self, words: Tensor, depth: Tensor, alive: Tensor) -> tuple[Tensor, Tensor]:
        """The same from the `alive` words alone, without a pass over the whole mask."""
        place = alive.view(-1).nonzero().squeeze(1)
        row = place // words.shape[1]
        key = depth.index_select(0, row).add_(words.view(-1).index_select(0, place), alpha=self._depths)
        if not (goes_on := self._goes_on.index_select(0, key)).all():
            row, key = row[goes_on], key[goes_on]
        mask = alive.new_zeros(len(words), len(self.tokens))
        places = self._unpadded.index_select(0, key).add_(row[:, None], alpha=mask.shape[1])
        mask.view(-1).scatter_(0, places.view(-1), True)
        return mask, alive.new_ones(len(words)).index_fill_(0, row, False)

    def _write(self, td: TensorDictBase, mask: Tensor) -> TensorDictBase:
        if (answering := self.append.reader.answering()) is not None:
            td.set("answering", answering[:, None])
        return td.set("mask", mask)

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        shape = (len(self.games), len(self.tokens))
        if self.append.reader.answering() is not None:
            observation_spec.set("answering", flag_spec(self.games))
        return observation_spec.set("mask", Binary(shape[1], shape, dtype=torch.bool, device=self.games.device))
