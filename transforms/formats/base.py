"""What every format provides."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from llmenv.games.games import Games
from llmenv.games.rows import Rows
from llmenv.transforms.readers import Reader


class Format(ABC):
    """Writes prompts as tokens [R, width] and their count [R], and supplies the reader for the answers."""

    games: Games
    reader: Reader
    width: int
    """The most tokens in one edit."""
    longest_opening: int
    """The most tokens in the first prompt of a game."""
    grows = False
    """Whether a move extends the context, instead of starting a fresh one."""
    on_host = False

    @property
    def room(self) -> int:
        """The tokens that must be free after a prompt for the game to go on."""
        return self.reader.limit

    @abstractmethod
    def opening(self, rows: Rows) -> tuple[Tensor, Tensor]:
        """The whole prompt for games that have just started."""

    def after_move(self, rows: Rows, first: Tensor, shown: Tensor) -> tuple[Tensor, Tensor]:
        """What follows the agent's move, which is ply `first` [R]. The model wrote it where `shown` [R]."""
        return self.opening(rows)

    def use_starts(self) -> None:  # noqa: B027
        """Catch up with a new pool in `games.starts`."""


def squeeze(tokens: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Close the gaps (−1) in `tokens` [R, N]. Returns [R, width], padded with 0, and the counts [R]."""
    real = tokens >= 0
    place = real.cumsum(1)
    packed = tokens.new_zeros(tokens.shape[0], width + 1).scatter_(1, place * real, tokens)
    return packed[:, 1:], place[:, -1]


def lengths(tokens: Tensor) -> Tensor:
    return (tokens >= 0).sum(-1, dtype=torch.int64)
