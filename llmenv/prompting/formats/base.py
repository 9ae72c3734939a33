"""What every format has: prompts as tensors of tokens, and a reader for the replies."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

import torch
from torch import Tensor

from llmenv.games.rows import Rows
from llmenv.games.stateful import Stateful
from llmenv.prompting.reader import Reader


class Format(Stateful, ABC):
    """Writes prompts as tokens [R, width] and their count [R], for the games and the style of a `reader`."""

    width: int
    """The most tokens in one edit."""
    longest_opening: int
    """The most tokens in the first prompt of a game."""
    chunk: int
    """The tokens in the usual edit after a move. Only formats on the device have it."""
    grows = False
    """Whether a move extends the context, instead of starting a fresh one."""
    on_host = False

    def __init__(self, reader: Reader) -> None:
        self.reader = reader
        self.games, self.renderer, self.vocabulary = reader.games, reader.renderer, reader.lexicon.vocabulary
        self.room = reader.limit
        """The tokens that must be free after a prompt for the game to go on."""

    @abstractmethod
    def opening(self, rows: Rows) -> tuple[Tensor, Tensor]:
        """The whole prompt for games that have just started."""

    def edit(self, rows: Rows, length: Tensor, first: Tensor, shown: Tensor, limit: int) -> tuple[Tensor, ...]:
        """What follows a reply: how many of the context's `length` [R] tokens stay, new ones, and their count.

        The agent's move is ply `first` [R], and the model wrote it where `shown` [R]. A context holds `limit` tokens.
        """
        return torch.zeros_like(length), *self.opening(rows)

    def use_starts(self) -> None:
        """Catch up with a new pool in `games.starts`."""


def pack(by_row: Mapping[int, list[int]], rows: int, width: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Some rows' tokens as [rows, width], padded with 0 or cut short, and their whole counts [rows]."""
    tokens = torch.zeros(rows, min(width, max(map(len, by_row.values()), default=0)), dtype=torch.int32)
    count = torch.zeros(rows, dtype=torch.int64)
    for row, each in by_row.items():
        tokens[row, : len(each)] = torch.tensor(each[:width])
        count[row] = len(each)
    return torch.nn.functional.pad(tokens.to(device), (0, width - tokens.shape[1])), count.to(device)


def squeeze(tokens: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Close the gaps (−1) in `tokens` [R, N]. Returns [R, width], padded with 0, and the counts [R]."""
    real = tokens >= 0
    place = real.cumsum(1)
    packed = tokens.new_zeros(tokens.shape[0], width + 1).scatter_(1, place * real, tokens)
    return packed[:, 1:], place[:, -1]


def lengths(tokens: Tensor) -> Tensor:
    return (tokens >= 0).sum(-1, dtype=torch.int64)
