"""The game as one growing text, such as `1. e4 e5 2.`, assembled on the device from tables of tokens."""

import torch
from torch import Tensor
from torch.nn.functional import embedding, pad

from llmenv.common.errors import InputError
from llmenv.games.history import MARKS
from llmenv.games.rows import Rows
from llmenv.games.styles import Transcript
from llmenv.prompting.formats.base import Format, lengths, squeeze
from llmenv.prompting.reader import Reader
from llmenv.prompting.vocabulary import padded

MAX_PLY = 50_000


class UnspellableStart(InputError):
    """The tokenizer can write games, but not the header that sets up a position."""


class TranscriptFormat(Format):
    grows = True

    def __init__(self, reader: Reader) -> None:
        super().__init__(reader)
        assert isinstance(self.renderer.style, Transcript)
        self.style, games = self.renderer.style, self.games
        words = self.reader.lexicon
        marks = torch.arange(MARKS).clamp(max=len(words.marks) - 1)
        self._host_spellings = words.spellings.flatten(0, 1)
        self._host_spelling_of = (words.word_of_move[:, None] * len(words.marks) + marks).flatten()
        self._spellings = _after_a_blank(self._host_spellings).to(games.device)
        self._spelling_of = (self._host_spelling_of + 1).to(games.device)  # By history entry.
        self._last_two = torch.arange(-2, 0, device=games.device)
        self._next_two = self._last_two + 2  # From the present ply to the rows of `_before` that follow those two.
        self._host_before = torch.zeros(0, 1)
        self._refills = False
        self._columns = 0
        self.use_starts()

    def use_starts(self) -> None:
        starts = self.games.starts
        last = int(starts.state.ply.max())
        if last > MAX_PLY:
            raise InputError(f"a start is at ply {last}, but a transcript counts only to {MAX_PLY}")
        if len(self._host_before) < last + self.games.capacity + 3:
            texts = [self.style.before(ply) for ply in range(last + self.games.capacity + 3 + 64 * self._refills)]
            self._host_before = padded(self.vocabulary.encode(texts))
            self._before = _after_a_blank(self._host_before).to(self.games.device)
        first_ply = starts.state.ply - starts.length
        heads = list(zip(starts.origins, first_ply.tolist(), strict=True))
        distinct = {head: number for number, head in enumerate(dict.fromkeys(heads))}
        try:
            openings = padded(self.vocabulary.encode_prompts([self.style.opening(*head) for head in distinct]))
        except InputError as error:
            if not any(starts.origins):
                raise
            raise UnspellableStart(f"{error}: give it games with their moves, not bare positions") from None
        # Each move of the start, then what comes before the next.
        steps = torch.arange(starts.moves.shape[1])
        moves = self._host_spellings[self._host_spelling_of[starts.moves.long()]]
        between = self._host_before[(first_ply[:, None] + steps + 1).clamp(max=last)]
        line = torch.cat([moves, between], 2).masked_fill((steps >= starts.length[:, None])[..., None], -1)
        tokens = torch.cat([openings[[distinct[head] for head in heads]], line.flatten(1)], 1)
        longest = int(lengths(tokens).max())
        # With fixed shapes, a new pool changes none if that can be helped: each change would be compiled anew.
        if not self._refills or longest > self._columns:
            self._columns = longest + 32 * self._refills
        packed, count = squeeze(tokens, self._columns)
        self._openings = self.games.pool_table(packed.masked_fill(torch.arange(self._columns) >= count[:, None], -1))
        move, number = self._host_spellings.shape[1], self._host_before.shape[1]
        two_numbers = int((lengths(self._host_before[1:]) + lengths(self._host_before[:-1])).max())
        reply = 2 * move + two_numbers
        self.room = self.reader.limit + reply  # A truncated game's last observation must fit too: its value is needed.
        self.chunk = (reply + 1) // 2
        self.longest_opening = longest + move + number
        self.width = max(self._columns + move + number, reply)
        self._refills = not self.games.compact

    def opening(self, rows: Rows) -> tuple[Tensor, Tensor]:
        start = rows.take(self.games.start)
        zeros = torch.zeros_like(start)
        # A new game has had one ply at most. Rows that are in mid-game must not overflow the width either.
        _, last_ply = self._since(rows, zeros, zeros).chunk(2, 1)
        tokens = torch.cat([self._openings.index_select(0, start), last_ply], 1)
        return squeeze(tokens, self.width)

    def edit(self, rows: Rows, length: Tensor, first: Tensor, shown: Tensor, limit: int) -> tuple[Tensor, ...]:
        return length, *squeeze(self._since(rows, first, shown), self.width)

    def _since(self, rows: Rows, first: Tensor, shown: Tensor) -> Tensor:
        """[R, N] with gaps: the plies from `first` on, two at most, each with the text that follows it."""
        games = self.games
        index = games.played[:, None] + self._last_two
        entries = rows.take(games.moves.gather(1, index.clamp(0, games.capacity))).long()  # [R, 2]
        next_ply = rows.take(games.state.ply)[:, None] + self._next_two
        unknown = rows.take(index) - first[:, None]
        # Both tables begin with a blank row.
        moves = embedding(self._spelling_of.take(entries) * (unknown >= shown[:, None]), self._spellings)
        after = embedding(next_ply * (unknown >= 0), self._before)
        return torch.cat([moves, after], 2).flatten(1)


def _after_a_blank(table: Tensor) -> Tensor:
    return pad(table, (0, 0, 1, 0), value=-1)
