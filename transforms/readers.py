"""Readers follow each row's attempt at a move, a token at a time, and say when and how it ends."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from llmenv.games.games import Games
from llmenv.games.stateful import Stateful
from llmenv.transforms.lexicon import DEAD, NO_WORD, ROOT, Lexicon


class Reading(NamedTuple):
    ended: Tensor  # [B] bool
    word: Tensor  # [B] What an ended attempt spells, or `NO_WORD`.
    mark: Tensor  # [B] The suffix that it claims.


class Span(NamedTuple):
    """The words that an attempt can still become, and how many of their letters it has."""

    low: Tensor  # [B]
    high: Tensor  # [B]
    depth: Tensor  # [B]


class Reader(Stateful, ABC):
    lexicon: Lexicon
    limit: int
    """The most tokens in one attempt, the one that ends it included."""
    opener = ""
    """The marker that the model must write before its move."""
    thought = ""
    """The mark with which the prompt has opened the model's reasoning, if it has."""
    on_host = False

    @abstractmethod
    def read(self, token: Tensor, active: Tensor) -> Reading:
        """Take a `token` [B] for each `active` [B] row. Rows whose attempt ends start a new one."""

    @abstractmethod
    def clear(self, mask: Tensor) -> None:
        """Drop the attempts where `mask` [B] is true."""

    @abstractmethod
    def span(self) -> Span: ...

    def answering(self) -> Tensor | None:
        """[B] The rows that are writing their move and not reasoning, or None if all always are."""
        return None


class WordReader(Reader):
    """On the device: a move is one word, ended by EOS or by a later token that starts with white space.

    In a prefix-free notation it ends once it is a whole word, or can no longer become one.
    """

    state_fields = ("node", "length")

    def __init__(self, games: Games, lexicon: Lexicon, limit: int | None = None) -> None:
        self.lexicon, self.limit = lexicon, 1 + (lexicon.longest if limit is None else limit)
        vocabulary, device = lexicon.vocabulary, games.device
        table, facts = lexicon.trie
        self._next, self._width = table.to(device), table.shape[1]
        self._word, self._mark, self._low, self._high, self._depth = facts.to(device)
        column = torch.full((vocabulary.size,), len(lexicon.tokens))
        column[lexicon.tokens] = torch.arange(len(lexicon.tokens))
        # A token ends an attempt that is at least this long.
        ends_from = torch.full((vocabulary.size,), self.limit)
        ends_from[vocabulary.enders] = 1
        ends_from[vocabulary.stops] = 0
        self._column, self._ends_from = column.to(device), ends_from.to(device)
        self.length = torch.zeros(len(games), dtype=torch.int64, device=device)
        self.node = self.length + ROOT

    def read(self, token: Tensor, active: Tensor) -> Reading:
        closed = self.length >= self._ends_from.take(token)
        ended = (closed | (self.length >= self.limit - 1)) & active
        reading = Reading(ended, torch.where(closed, self._word.take(self.node), NO_WORD), self._mark.take(self.node))
        after = self._next.take(self._column.take(token).add(self.node, alpha=self._width))
        if self.lexicon.prefix_free:
            word = self._word.take(after.long())
            reading = Reading(ended | (active & ((word != NO_WORD) | (after == DEAD))), word, reading.mark)
        self.node, self.length = torch.where(active, after, self.node), self.length + active
        self.clear(reading.ended)
        return reading

    def clear(self, mask: Tensor) -> None:
        self.node, self.length = self.node.masked_fill(mask, ROOT), self.length.masked_fill(mask, 0)

    def span(self) -> Span:
        return Span(self._low.take(self.node), self._high.take(self.node), self._depth.take(self.node))


class MarkerReader(Reader):
    """On the host: a move stands before a closing marker, and after an opening one if the model reasons."""

    state_fields = ("texts", "lengths")
    on_host = True

    def __init__(
        self,
        games: Games,
        lexicon: Lexicon,
        find_answer: Callable[[str], tuple[str, bool] | None],
        opener: str,
        reasoning: int,
        limit: int | None = None,
    ) -> None:
        self.lexicon = lexicon
        self.device = games.device
        self.find_answer = find_answer
        self.opener = opener
        self.limit = reasoning + len(self.opener) + (lexicon.longest + 2 if limit is None else limit)
        self.texts, self.lengths = [""] * len(games), [0] * len(games)

    def read(self, token: Tensor, active: Tensor) -> Reading:
        vocabulary, results = self.lexicon.vocabulary, [(0, NO_WORD, 0)] * len(self.texts)
        for row, (each, acts) in enumerate(zip(token.tolist(), active.tolist(), strict=True)):
            if not acts:
                continue
            stops = each in vocabulary.stops
            self.texts[row] += "" if stops else vocabulary.shown(each)
            self.lengths[row] += 1
            move, closed = self.find_answer(self.thought + self.texts[row]) or ("", False)
            if closed:
                results[row] = (1, *self._parse(move.strip()))
            elif stops or self.lengths[row] >= self.limit:
                results[row] = (1, NO_WORD, 0)
        ended, word, mark = torch.tensor(results, device=self.device).T
        self.clear(ended)
        return Reading(ended.bool(), word, mark)

    def clear(self, mask: Tensor) -> None:
        for row in mask.nonzero().flatten().tolist():
            self.texts[row], self.lengths[row] = "", 0

    def span(self) -> Span:
        spans = []
        for text in self.texts:
            # The token that finished the opener may have brought white space of its own.
            answer, _ = self.find_answer(self.thought + text) or ("", False)
            answer = self.lexicon.lead + answer.lstrip() if answer else ""
            low, high = self.lexicon.span(answer)
            spans.append((low, high, len(answer) if low < high else 0))
        return Span(*torch.tensor(spans, device=self.device).T)

    def answering(self) -> Tensor | None:
        if not self.opener:
            return None
        return torch.tensor(
            [self.find_answer(self.thought + text) is not None for text in self.texts], device=self.device
        )

    def _parse(self, text: str) -> tuple[int, int]:
        for mark, suffix in enumerate(self.lexicon.marks):
            if text.endswith(suffix) and text.removesuffix(suffix) in self.lexicon.numbers:
                return self.lexicon.numbers[text.removesuffix(suffix)], mark
        return NO_WORD, 0
