"""Connect Four on int64 bitboards.

Each column takes seven bits. The seventh stays empty, so that no line runs on into the next column:

    6 13 20 27 34 41 48
    -------------------
    5 12 19 26 33 40 47
    ⋮                 ⋮
    0  7 14 21 28 35 42
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from llmenv.common.errors import InputError
from llmenv.common.files.records import Scan
from llmenv.common.files.skips import Skips
from llmenv.common.files.text import open_text
from llmenv.common.quoting import quote
from llmenv.games.game import NO_MOVE, PLAYING, Ending, Game
from llmenv.games.record import Record
from llmenv.games.state import State
from llmenv.games.styles import Grid, Notation, Style, Template, Transcript

COLUMNS, ROWS = 7, 6
CONNECTED, FULL = 1, 2

_STRIDE = ROWS + 1
_COLUMN = (1 << ROWS) - 1
_STEPS = (1, _STRIDE - 1, _STRIDE, _STRIDE + 1)  # Up, falling, across, rising.
_SYMBOLS = (".", "x", "o")
_DIAGRAM = re.compile(r"(?:[.xo]{7}/){5}[.xo]{7}")
_NOTATIONS = {"column": Notation(("", *"1234567"))}


def _opening(start: str | None, _ply: int) -> str:
    return "Moves:" if start is None else f"Board: {start}\nMoves:"


_CHAT = (
    "You are playing Connect Four as {side}.\n{board}\n"
    "Give the column for your disc, from 1 to 7, between <answer> and </answer>."
)
_FORMATS: dict[str, Style] = {
    "grid": Grid("column", _SYMBOLS),
    "transcript": Transcript("column", _opening),
    "chat": Template(_CHAT, answer="<answer>{move}</answer>", chat=True),
}


@dataclass(frozen=True, eq=False)
class Discs(State):
    mine: Tensor  # [B] The mover's discs.
    theirs: Tensor  # [B]


class Connect4(Game[Discs]):
    """Seven columns of six. A move is a column, `1` to `7`, and that number is its code.

    A position is written as its rows from the top, with `x` for the first player, as in
    `......./......./......./......./...o.../...x...`. `parse` also takes the columns played: `44`.
    """

    name = "connect4"
    sides = ("x", "o")
    endings = (PLAYING, Ending("four in a row", -1), Ending("full board", 0))
    max_legal = COLUMNS
    plain = "column"
    notations = _NOTATIONS
    formats = _FORMATS

    def parse(self, texts: Sequence[str | None]) -> Discs:
        positions = torch.tensor([_read(text or "") for text in texts], dtype=torch.int64).view(-1, 3)
        return _settle(*positions.T.contiguous()).to(self.device)

    def describe(self, state: Discs) -> list[str]:
        return ["/".join(rows) for rows in _diagrams(state)]

    def legal(self, state: Discs, width: int) -> Tensor:
        ranks = torch.arange(width, device=state.ply.device)
        open_so_far = _open(state.mine | state.theirs).cumsum(1)
        columns = 1 + (open_so_far[:, None, :] <= ranks[:, None]).sum(2)
        return columns * (ranks < state.count[:, None])

    def play(self, state: Discs, move: Tensor) -> Discs:
        bottom = (move != NO_MOVE).long() << (move - 1).clamp(min=0) * _STRIDE
        disc = ((state.mine | state.theirs) + bottom) & (bottom * _COLUMN)  # The carry finds the first free cell.
        return _settle(state.ply + 1, state.theirs, state.mine | disc)

    def gains(self, state: Discs, moves: Tensor) -> Tensor:
        return (self.expand(state, moves).ending == CONNECTED).view_as(moves).float()

    def cells(self, state: Discs) -> Tensor:
        return _cells(state.mine, state.theirs)

    def render(self, state: Discs) -> list[str]:
        return ["\n".join(map(" ".join, [*rows, "1234567"])) for rows in _diagrams(state)]

    def fingerprint(self, state: Discs) -> Tensor:
        return state.mine + (state.mine | state.theirs)  # The sum fixes each column's height and its discs.

    def read(self, path: Path, skips: Skips | None) -> Iterator[tuple[Record, bool]]:
        """One position a line. The rest of a line is ignored, as solvers' test sets put a score there."""
        with open_text(path) as text:
            words = ((number, line.split()[0]) for number, line in text.lines() if line.strip()[:1] not in ("", "#"))
            yield from Scan(words, _record, "position").parse_all(text.name, skips)


def _settle(ply: Tensor, mine: Tensor, theirs: Tensor) -> Discs:
    """Work out the moves and the outcome, given that the mover has no line of four."""
    won = _connected(theirs)
    count = _open(mine | theirs).sum(1) * ~won
    ending = ((count == 0) * FULL).masked_fill(won, CONNECTED)
    return Discs(ply=ply, count=count, mark=torch.zeros_like(ply), ending=ending, mine=mine, theirs=theirs)


def _connected(discs: Tensor) -> Tensor:
    lines = torch.zeros_like(discs)
    for step in _STEPS:
        pairs = discs & (discs >> step)
        lines = lines | (pairs & (pairs >> 2 * step))
    return lines != 0


def _open(discs: Tensor) -> Tensor:
    """[B, 7] The columns with room."""
    tops = torch.arange(ROWS - 1, COLUMNS * _STRIDE, _STRIDE, device=discs.device)
    return (discs[:, None] >> tops) & 1 == 0


def _cells(x: Tensor, o: Tensor) -> Tensor:
    """[B, 42] Indices into `_SYMBOLS`, row by row from the top."""
    heights = torch.arange(ROWS - 1, -1, -1, device=x.device)
    bits = (heights[:, None] + _STRIDE * torch.arange(COLUMNS, device=x.device)).flatten()
    return ((x[:, None] >> bits) & 1) + 2 * ((o[:, None] >> bits) & 1)


def _diagrams(state: Discs) -> list[list[str]]:
    first = torch.where(state.turn == 0, state.mine, state.theirs)
    boards = _cells(first, first ^ state.mine ^ state.theirs).view(-1, ROWS, COLUMNS).tolist()
    return [["".join(_SYMBOLS[cell] for cell in row) for row in board] for board in boards]


def _record(_line: int, word: str) -> tuple[Record, bool]:
    _read(word)
    return Record(None, tuple(word)) if word.isdigit() else Record(word), False


def _read(text: str) -> tuple[int, int, int]:
    """The ply, the mover's discs and the other side's."""
    word = text.strip().lower()
    try:
        return _read_diagram(word) if _DIAGRAM.fullmatch(word) else _replay("".join(word.split()))
    except InputError as error:
        raise InputError(f"bad Connect Four position {quote(text, 48)}: {error}") from None


def _read_diagram(diagram: str) -> tuple[int, int, int]:
    discs, rows = dict.fromkeys(_SYMBOLS, 0), diagram.split("/")[::-1]
    for column, cells in enumerate(map("".join, zip(*rows, strict=True))):
        if "." in cells.rstrip("."):
            raise InputError(f"a disc floats in column {column + 1}")
        for height, symbol in enumerate(cells):
            discs[symbol] |= 1 << column * _STRIDE + height
    x, o = diagram.count("x"), diagram.count("o")
    if x - o not in (0, 1):
        raise InputError(f"x moves first, so it cannot have {x} discs when o has {o}")
    mover, other = "xo" if x == o else "ox"
    if _has_four(discs[mover]):
        raise InputError(f"{other} has moved after {mover} won")
    return x + o, discs[mover], discs[other]


def _replay(columns: str) -> tuple[int, int, int]:
    if columns.strip("1234567"):
        raise InputError("expected columns from 1 to 7, or six rows of seven from '.xo' with '/' between them")
    mine = theirs = 0
    for ply, column in enumerate(columns):
        height = columns.count(column, 0, ply)
        if _has_four(theirs):
            raise InputError(f"the game is over before move {ply + 1}")
        if height == ROWS:
            raise InputError(f"column {column} is full at move {ply + 1}")
        mine, theirs = theirs, mine | 1 << (int(column) - 1) * _STRIDE + height
    return len(columns), mine, theirs


def _has_four(discs: int) -> bool:
    return any(discs & discs >> step & discs >> 2 * step & discs >> 3 * step for step in _STEPS)
