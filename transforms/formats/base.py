"""A renderer owns a turn: it writes the prompt and reads the answer. A format is its view in tokens."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from llmenv.common.reasoning import has_marks, without_reasoning
from llmenv.games.game import Game
from llmenv.games.games import Games
from llmenv.games.rows import Rows
from llmenv.games.state import State
from llmenv.games.stateful import Stateful
from llmenv.transforms.chat import Conversation, Message
from llmenv.transforms.lexicon import lexicon
from llmenv.transforms.readers import MarkerReader, Reader, WordReader
from llmenv.transforms.vocabulary import Vocabulary


class Format(Stateful, ABC):
    """Writes prompts as tokens [R, width] and their count [R], and supplies the reader for the answers."""

    width: int
    """The most tokens in one edit."""
    longest_opening: int
    """The most tokens in the first prompt of a game."""
    grows = False
    """Whether a move extends the context, instead of starting a fresh one."""
    converses = False
    """Whether a rejected attempt gets an edit of the format's own, instead of being taken back."""
    on_host = False

    def __init__(self, games: Games, reader: Reader) -> None:
        self.games = games
        self.reader = reader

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
        """What follows an attempt: how many of the context's `length` [R] tokens stay, new ones, and their count.

        The agent's move is ply `first` [R], and the model wrote it where `shown` [R]. A context holds `limit` tokens.
        """
        return torch.zeros_like(length), *self.opening(rows)

    def observe(self, token: Tensor, active: Tensor) -> None:
        """Note a sampled `token` [B] on each `active` [B] row. Only a format that `converses` is told."""

    def encode(self, conversation: Conversation, limit: int) -> list[int]:
        """The tokens of a prompt that is a conversation. Only a format that `converses` has them."""
        raise NotImplementedError

    def use_starts(self) -> None:
        """Catch up with a new pool in `games.starts`."""


class Renderer(ABC):
    """All that knows a style, for the env, evaluation, endpoints and play alike."""

    lead = ""
    """What a move starts with."""
    opener = ""
    closer = ""
    """The markers around a move. With no closer, it ends at white space."""
    reasoning = 0
    """Tokens that may come before the opener. With none, a prompt ends with the opener."""
    chat = False
    converses = False
    """Whether a prompt depends on what the model wrote before."""

    def __init__(self, game: Game, style: Any) -> None:
        self.game = game
        self.style = style
        self.notation = game.notation(style.notation)

    @property
    def name(self) -> str | None:
        """The style's name, if it is one of the game's own."""
        return next((name for name, style in self.game.formats.items() if style == self.style), None)

    @abstractmethod
    def prompts(self, games: Games, rows: Sequence[int]) -> list[str]:
        """The text for each of `rows`, without the opener or a chat template."""

    def ask(self, games: Games, rows: Sequence[int], earlier: Sequence[Conversation]) -> list[Conversation]:
        """Each row's `earlier` conversation, which may be empty, with a new turn."""
        return [[Message("user", text)] for text in self.prompts(games, rows)]

    def ask_again(self, games: Games, row: int, conversation: Conversation, rejected: Message) -> Conversation:
        """The conversation after an answer that was no legal move."""
        return conversation

    @property
    def opens(self) -> bool:
        """Whether a prompt in text ends with the opener. A chat's answer cannot be started for the model."""
        return not (self.chat or self.reasoning)

    def judge(self, state: State, replies: Sequence[str]) -> Tensor:
        """[B] The legal move that each finished reply to a prompt in text gives, or `NO_MOVE`."""
        words = [self.read(reply, self.opens) or "" for reply in replies]
        return self.game.find_moves(state, words, self.style.notation)

    def example(self, move: str) -> str:
        """A whole reply that gives this move."""
        return self.opener + self.lead + move + self.closer

    @abstractmethod
    def tokenize(self, games: Games, vocabulary: Vocabulary, max_tokens: int | None = None) -> Format:
        """The same prompts and answers as tensors of tokens."""

    def find_answer(self, reply: str, opened: bool) -> tuple[str, bool] | None:
        """The text after the opener, and whether the closer has ended it. None if the reply has no opener.

        `opened` says that the prompt held the opener. Otherwise the last one that is closed counts, outside reasoning.
        """
        if not opened and not has_marks(self.opener + self.closer):
            reply = without_reasoning(reply)
        if self.opener and not opened:
            start = reply.rfind(self.opener, 0, max(0, reply.rfind(self.closer)))
            if (start := reply.rfind(self.opener) if start < 0 else start) < 0:
                return None
            reply = reply[start + len(self.opener) :]
        if not self.closer:
            return reply, False
        answer, closer, _ = reply.partition(self.closer)
        return answer, bool(closer)

    def read(self, reply: str, opened: bool) -> str | None:
        """What a finished reply has where the move belongs, or None if a marker is missing."""
        if (found := self.find_answer(reply, opened)) is None:
            return None
        answer, closed = found
        if not self.closer:
            return next(iter(answer.split()), "")
        return answer.strip() if closed else None

    def reader(self, games: Games, vocabulary: Vocabulary, max_tokens: int | None) -> Reader:
        """`read`, a token at a time."""
        words = lexicon(vocabulary, self.notation, self.lead, self.closer)
        if not self.closer:
            return WordReader(games, words, max_tokens)
        opener = self.opener if self.reasoning else ""
        return MarkerReader(
            games, words, lambda text: self.find_answer(text, not opener), opener, self.reasoning, max_tokens
        )


def squeeze(tokens: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Close the gaps (−1) in `tokens` [R, N]. Returns [R, width], padded with 0, and the counts [R]."""
    real = tokens >= 0
    place = real.cumsum(1)
    packed = tokens.new_zeros(tokens.shape[0], width + 1).scatter_(1, place * real, tokens)
    return packed[:, 1:], place[:, -1]


def lengths(tokens: Tensor) -> Tensor:
    return (tokens >= 0).sum(-1, dtype=torch.int64)
