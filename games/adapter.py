"""A plain Python class behind the `Game` interface."""

import random
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import NamedTuple
from zlib import crc32

import torch
from torch import Tensor

from llmenv.common.errors import InputError
from llmenv.common.quoting import quote
from llmenv.games import plain
from llmenv.games.game import NO_MOVE, PLAYING, Ending, Game
from llmenv.games.plain import Line, NewGame, PlainGame
from llmenv.games.state import State
from llmenv.games.styles import Notation, Style, Template, Transcript

_CACHED = 16_384  # Positions. One that has dropped out is rebuilt from its moves.
_PATIENCE = 100  # Random games in a row with no new move, before the search for moves stops.
_SEARCH = 100_000  # Plies, after which it stops anyway.
_ENDINGS = (PLAYING, Ending("win", -1), Ending("draw", 0), Ending("loss", 1))  # Named for the side that moved last.


def adapt(
    new: NewGame,
    moves: Iterable[str] | None = None,
    *,
    sides: tuple[str, str] = ("first", "second"),
    max_plies: int = 1024,
) -> Game:
    """A `Game` from a class with `legal_moves()`, `play(move)`, `outcome()` and `render()`: see `PlainGame`.

    Args:
        new: The class, or any function that returns a game in its initial position.
        moves: Every move of any position. By default they are found by seeded random play, and a move
            that this has missed raises `InputError` when it turns up.
        sides: The names of the first and the second player, for prompts and `color`.
        max_plies: The length of the longest game.
    """
    return Adapted(new, _find_moves(new, max_plies) if moves is None else moves, sides, max_plies)


@dataclass(frozen=True, eq=False)
class Played(State):
    """A position as the moves that led to it, so that it can be saved without the game's objects."""

    moves: Tensor  # [B, max_plies] Codes, then `NO_MOVE`.


class _Node(NamedTuple):
    position: PlainGame
    legal: list[int]
    ending: int
    drawing: str


def _opening(start: str | None, _ply: int) -> str:
    return f"Moves: {start}" if start else "Moves:"


_FORMATS: dict[str, Style] = {
    "board": Template("{board}\n{side}:"),
    "transcript": Transcript("plain", _opening),
}


class Adapted(Game[Played]):
    """The rules of a `PlainGame`, run on the host. A position is written as its moves, with spaces between."""

    endings = _ENDINGS
    plain = "plain"
    formats = _FORMATS
    on_host = True

    def __init__(self, new: NewGame, moves: Iterable[str], sides: tuple[str, str], max_plies: int) -> None:
        self.new, self.name, self.sides, self.max_plies = new, plain.name_of(new), sides, max_plies
        words = list(moves)
        for word in words:
            if not isinstance(word, str) or word.split() != [word]:
                raise InputError(f"{self.name}: moves= holds {word!r}, but a move must be a string with no white space")
        self._notations = {"plain": Notation(("", *sorted(set(words))))}
        self._codes = {word: code for code, word in enumerate(self.notation().words) if word}
        self.max_legal = len(self._codes)
        self._cache: OrderedDict[tuple[int, ...], _Node] = OrderedDict()
        self._root = self._study(plain.begin(new), ())

    @property
    def notations(self) -> Mapping[str, Notation]:
        return self._notations

    def parse(self, texts: Sequence[str | None]) -> Played:
        lines = [self._read(text or "") for text in texts]
        moves = torch.zeros(len(lines), self.max_plies, dtype=torch.int32)
        for row, line in enumerate(lines):
            moves[row, : len(line)] = torch.tensor(line)
        return self._state(lines, moves.to(self.device))

    def describe(self, state: Played) -> list[str]:
        return [" ".join(self._spell(line)) for line in _lines(state)]

    def legal(self, state: Played, width: int) -> Tensor:
        rows = [(self._node(line).legal + [NO_MOVE] * width)[:width] for line in _lines(state)]
        return torch.tensor(rows, dtype=torch.int64, device=state.ply.device).view(-1, width)

    def nth(self, state: Played, index: Tensor) -> Tensor:
        lists = (self._node(line).legal for line in _lines(state))
        moves = [legal[n] if n < len(legal) else NO_MOVE for legal, n in zip(lists, index.tolist(), strict=True)]
        return torch.tensor(moves, dtype=torch.int64, device=index.device)

    def play(self, state: Played, move: Tensor) -> Played:
        pairs = zip(_lines(state), move.tolist(), strict=True)
        lines = [line if code == NO_MOVE else (*line, code) for line, code in pairs]
        column = state.ply.clamp(max=self.max_plies - 1)[:, None]
        return self._state(lines, state.moves.scatter_add(1, column, move.int()[:, None]))

    def render(self, state: Played) -> list[str]:
        return [self._node(line).drawing for line in _lines(state)]

    def fingerprint(self, state: Played) -> Tensor:
        texts = zip(state.turn.tolist(), self.render(state), strict=True)
        return torch.tensor([crc32(f"{turn}{text}".encode()) for turn, text in texts], device=state.ply.device)

    def _state(self, lines: list[tuple[int, ...]], moves: Tensor) -> Played:
        facts = [(len(line), len(node.legal), 0, node.ending) for line in lines for node in [self._node(line)]]
        columns = torch.tensor(facts, dtype=torch.int64, device=moves.device).view(-1, 4).T.contiguous()
        return Played(ply=columns[0], count=columns[1], mark=columns[2], ending=columns[3], moves=moves)

    def _node(self, line: tuple[int, ...]) -> _Node:
        if line in self._cache:
            self._cache.move_to_end(line)
            return self._cache[line]
        if not line:
            return self._root
        known = len(line) - 1 if line[:-1] in self._cache else 0
        position, words = deepcopy(self._node(line[:known]).position), self._spell(line)
        for ply in range(known, len(line)):
            plain.advance(position, words[:ply], words[ply])
        node = self._cache[line] = self._study(position, words)
        if len(self._cache) > _CACHED:
            self._cache.popitem(last=False)
        return node

    def _study(self, position: PlainGame, words: Line) -> _Node:
        if len(words) > self.max_plies:
            raise plain.fault(position, words, f"the game is over {self.max_plies} plies long: raise max_plies")
        view = plain.look(position, words)
        for move in view.moves:
            if move not in self._codes:
                advice = "list every move of the game in adapt(..., moves=)"
                raise plain.fault(position, words, f"{move!r} is legal, but is not a known move: {advice}")
        ending = 0 if view.outcome is None else 2 + int(view.outcome) * (-1 if len(words) % 2 else 1)
        return _Node(position, [self._codes[move] for move in view.moves], ending, view.drawing)

    def _read(self, text: str) -> tuple[int, ...]:
        line: tuple[int, ...] = ()
        for word in text.split():
            if self._codes.get(word) not in self._node(line).legal:
                raise InputError(f"bad {self.name} position {quote(text)}: move {len(line) + 1}, {word!r}, is illegal")
            line += (self._codes[word],)
        self._node(line)  # A line that is too long fails here, with its reason.
        return line

    def _spell(self, line: tuple[int, ...]) -> Line:
        words = self.notation().words
        return tuple(words[code] for code in line)


def _lines(state: Played) -> list[tuple[int, ...]]:
    plies = state.ply.tolist()
    rows = state.moves[:, : max(plies, default=0)].tolist()
    return [tuple(row[:ply]) for row, ply in zip(rows, plies, strict=True)]


def _find_moves(new: NewGame, max_plies: int) -> set[str]:
    rng, moves, idle, plies = random.Random(0), set[str](), 0, 0
    while idle < _PATIENCE and plies < _SEARCH:
        known = len(moves)
        for _, _, view in plain.random_game(new, rng, max_plies):
            moves.update(view.moves)
            plies += 1
        idle = idle + 1 if len(moves) == known else 0
    return moves
