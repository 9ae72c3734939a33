"""The interface between a game's rules and everything above them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from html import escape
from pathlib import Path
from typing import Generic, NamedTuple, Self, TypeVar
from zlib import crc32

import torch
from torch import Tensor

from llmenv.games.errors import InputError
from llmenv.games.files.skips import Skips
from llmenv.games.record import Record
from llmenv.games.state import State
from llmenv.games.styles import Notation, Style

S = TypeVar("S", bound=State)

NO_MOVE = 0
"""The move code that pads lists of moves. Playing it must be harmless; the result is thrown away."""


class Ending(NamedTuple):
    """One way for a game to be over."""

    name: str
    value: float
    """For the side to move: −1 for a loss, 0 for a draw, 1 for a win."""


PLAYING = Ending("", 0)


class Game(ABC, Generic[S]):
    """The rules of a game for two players who take turns, as pure functions of batched states.

    A move is an integer code that fixes its spelling in every notation, so that nothing above the rules
    needs to look at a board.
    """

    name: str
    sides: tuple[str, str] = ("first", "second")
    endings: tuple[Ending, ...]
    """By `State.ending`, starting with `PLAYING`."""
    max_legal: int
    """No position has more legal moves."""
    plain: str
    """The name of the notation that `Record` uses."""
    on_host: bool = False
    """Whether the rules read tensors on the host, which rules out compiling."""
    device: torch.device = torch.device("cpu")

    @property
    @abstractmethod
    def notations(self) -> Mapping[str, Notation]:
        """By name. The first is the one that people read."""

    @property
    @abstractmethod
    def formats(self) -> Mapping[str, Style]:
        """By name. The first is the default."""

    @abstractmethod
    def parse(self, texts: Sequence[str | None]) -> S:
        """The positions that `describe` writes as these texts. None is the initial position."""

    @abstractmethod
    def describe(self, state: S) -> list[str]:
        """Each position as one line of text."""

    @abstractmethod
    def legal(self, state: S, width: int) -> Tensor:
        """[B, width] The first `width` legal moves of each row, then `NO_MOVE`."""

    @abstractmethod
    def play(self, state: S, move: Tensor) -> S:
        """The positions after one legal `move` [B] each."""

    def nth(self, state: S, index: Tensor) -> Tensor:
        """[B] The move at `index` [B] in each row's `legal` list."""
        return self.legal(state, self.max_legal).gather(1, index[:, None]).squeeze(1)

    def material(self, state: S) -> Tensor:
        """[B] The first player's lead while the game goes on."""
        return torch.zeros(len(state), device=self.device)

    def gains(self, state: S, moves: Tensor) -> Tensor:
        """[B, M] What each of `moves` [B, M] wins at once. The greedy player takes the most."""
        values = torch.tensor([-ending.value for ending in self.endings], device=self.device)
        return values.take(self.expand(state, moves).ending).view_as(moves).float()

    def cells(self, state: S) -> Tensor:
        """[B, C] The position as the mover sees it, for `Grid` formats."""
        raise NotImplementedError(f"{self.name} has no grid")

    def render(self, state: S) -> list[str]:
        """Each position as people would draw it in a terminal."""
        return self.describe(state)

    def draw(self, state: S) -> list[str]:
        """Each position as HTML, for notebooks."""
        return [f"<pre>{escape(text)}</pre>" for text in self.render(state)]

    def fingerprint(self, state: S) -> Tensor:
        """[B] A number that is the same for equal positions."""
        return torch.tensor([crc32(text.encode()) for text in self.describe(state)], device=self.device)

    def export(self, record: Record, result: float | None, tags: Mapping[str, str]) -> str:
        """A game as people save it. `result` is the first player's, or None if the game is unfinished."""
        return " ".join(([] if record.start is None else [f"[{record.start}]"]) + list(record.moves))

    def read(self, path: Path, skips: Skips | None) -> Iterator[tuple[Record, bool]]:
        """The records of a file, each with whether the positions on the way to its end count too."""
        raise InputError(f"{path}: {self.name} cannot read positions from files")

    def to(self, device: torch.device | str) -> Self:
        """The same rules for states on `device`."""
        game = copy(self)
        game.device = torch.device(device)
        return game

    def without_claims(self) -> Self:
        """The same rules, minus draws that would end a game in which moves can still be made."""
        return self

    def expand(self, state: S, moves: Tensor) -> S:
        """The B × M positions after each of `moves` [B, M], row by row."""
        rows = torch.arange(len(state), device=moves.device)[:, None].expand_as(moves)
        return self.play(state.take(rows.flatten()), moves.flatten())

    def list_moves(self, state: S, notation: str | None = None, *, marks: bool = False) -> list[list[str]]:
        """Each row's legal moves as strings."""
        spelling = self.notation(notation)
        counts = state.count.tolist()
        moves = self.legal(state, max([1, *counts]))
        earned = torch.zeros_like(moves)
        if marks and len(spelling.marks) > 1:
            earned = self.expand(state, moves).mark.view_as(moves)
        return [
            list(map(spelling.spell, row[:count], row_marks))
            for row, row_marks, count in zip(moves.tolist(), earned.tolist(), counts, strict=True)
        ]

    def notation(self, name: str | None = None) -> Notation:
        """A notation by name, or the one that people read."""
        if name is None:
            return next(iter(self.notations.values()))
        if name not in self.notations:
            raise InputError(f"unknown notation {name!r}: {self.name} has {', '.join(self.notations)}")
        return self.notations[name]
