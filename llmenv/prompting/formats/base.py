"""What every format has: prompts as tensors of tokens, and a reader for the replies."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

import torch
from torch import Tensor

from llmenv.games.games import Games
from llmenv.games.rows import Rows
from llmenv.games.stateful import Stateful
from llmenv.prompting.lexicon import lexicon
from llmenv.prompting.reader import Reader
from llmenv.prompting.renderer import Renderer
from llmenv.prompting.vocabulary import Vocabulary


class Format(Stateful, ABC):
    """Writes prompts as tokens [R, width] and their count [R], and supplies the reader for the replies.

    Args:
        thought: The mark with which prompts open the model's reasoning, if they do.
    """

    width: int
    """The most tokens in one edit."""
    longest_opening: int
    """The most tokens in the first prompt of a game."""
    grows = False
    """Whether a move extends the context, instead of starting a fresh one."""
    on_host = False

    def __init__(
        self, games: Games, renderer: Renderer, vocabulary: Vocabulary, max_tokens: int | None, thought: str = ""
    ) -> None:
        self.games = games
        self.renderer = renderer
        self.vocabulary = vocabulary
        self.reader = Reader(
            games,
            lexicon(vocabulary, renderer.notation, renderer.lead, renderer.closer),
            opener=renderer.opener if renderer.reasoning else "",
            reasoning=renderer.reasoning,
            thought=thought,
            force_answer=renderer.force_answer,
            max_tokens=max_tokens,
        )

    @property
    def room(self) -> int:
        """The tokens that must be free after a prompt for the game to go on."""
        return self.reader.limit

    @property
    def chunk(self) -> int:
        """The tokens in the usual edit after a move."""
        return self.longest_opening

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
