"""Each row's legal moves, as the words of a lexicon."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from llmenv.games.games import Games
from llmenv.games.stateful import Stateful
from llmenv.prompting.lexicon import Lexicon


class Span(NamedTuple):
    """The words that a reply can still become, and how many of their letters it has."""

    low: Tensor  # [B]
    high: Tensor  # [B]
    depth: Tensor  # [B]


class LegalMoves(Stateful):
    """Says which move a word is, and which tokens continue one."""

    state_fields = ("moves", "words", "listed")

    def __init__(self, games: Games, lexicon: Lexicon) -> None:
        self.games = games
        self.lexicon = lexicon
        self._word_of_move = lexicon.word_of_move.to(games.device).int()
        self.listed = torch.zeros_like(games.played)
        """[B] The ply of each game at which its moves were listed."""
        width = 1 if games.compact else games.game.max_legal
        self.moves = torch.zeros(len(games), width, dtype=torch.int32, device=games.device)
        """[B, M] Padded with `NO_MOVE`."""
        self.words = self.moves + len(lexicon.words)
        """[B, M] Their numbers in the lexicon."""
        self._columns, self._depths = len(lexicon.tokens), lexicon.continuations.shape[1]
        self._continuations = columns = lexicon.continuations.flatten(0, 1).to(games.device)
        self._goes_on = columns[:, 0] < self._columns
        self._unpadded = torch.where(columns < self._columns, columns, columns[:, :1])

    def update(self, mask: Tensor) -> None:
        """List the moves anew where `mask` [B] is true."""
        self.listed, rows = self.games.played, self.games.rows(mask)
        if rows.empty:
            return
        moves = self.games.legal(rows)
        spare = self.moves.shape[1] - moves.shape[1]
        if spare < 0:
            self.moves = pad(self.moves, (0, -spare))
            self.words = pad(self.words, (0, -spare), value=len(self.lexicon.words))
        elif spare > 0:
            moves = pad(moves, (0, spare))
        self.moves = rows.put(self.moves, moves.int())
        self.words = rows.put(self.words, self._word_of_move.take(moves))

    def match(self, mask: Tensor, word: Tensor, mark: Tensor) -> Tensor:
        """[B] Under `mask`, the legal move that `word` with the suffix `mark` spells. Otherwise `NO_MOVE`."""
        games, rows = self.games, self.games.rows(mask)
        move = torch.zeros_like(games.played)
        if rows.empty:
            return move
        found = rows.take(self.words) == rows.take(word).int()[:, None]
        move = rows.put(move, (rows.take(self.moves) * found).amax(1).long())
        if len(self.lexicon.marks) > 1:
            # A suffix is optional, but one that is written must be true.
            rows = games.rows(mark.logical_and(move))
            if not rows.empty:
                earned = games.game.play(games.states(rows), rows.take(move)).mark
                move = rows.put(move, rows.take(move) * (earned >= rows.take(mark)))
        return move

    def mask(self, words: Tensor, span: Span) -> Tensor:
        """[R, K] The lexicon's tokens that continue any of the legal `words` [R, M] that lie in the span."""
        alive = (words >= span.low.int()[:, None]) & (words < span.high.int()[:, None])
        mask, stuck = (self._gather if self.games.compact else self._scatter)(words, span.depth, alive)
        # A reply that no move can save, or a finished game, may only end.
        mask.select(1, self.lexicon.end_column).logical_or_(stuck)
        return mask

    def _scatter(self, words: Tensor, depth: Tensor, alive: Tensor) -> tuple[Tensor, Tensor]:
        """The mask and [R] its empty rows, with fixed shapes: padding goes to a spare column."""
        key = torch.where(alive, words * self._depths + depth[:, None], len(self._continuations) - 1)
        mask = alive.new_zeros(len(words), self._columns + 1).scatter_(1, self._continuations[key].flatten(1), True)
        return mask[:, :-1].contiguous(), ~mask[:, :-1].any(1)

    def _gather(self, words: Tensor, depth: Tensor, alive: Tensor) -> tuple[Tensor, Tensor]:
        """The same from the `alive` words alone, without a pass over the whole mask."""
        place = alive.view(-1).nonzero().squeeze(1)
        row = place // words.shape[1]
        key = depth.index_select(0, row).add_(words.view(-1).index_select(0, place), alpha=self._depths)
        if not (goes_on := self._goes_on.index_select(0, key)).all():
            row, key = row[goes_on], key[goes_on]
        mask = alive.new_zeros(len(words), self._columns)
        places = self._unpadded.index_select(0, key).add_(row[:, None], alpha=mask.shape[1])
        mask.view(-1).scatter_(0, places.view(-1), True)
        return mask, alive.new_ones(len(words)).index_fill_(0, row, False)
