"""Two toy games: Nim as tensors, and tic-tac-toe as a plain class."""

from dataclasses import dataclass

import torch

from llmenv.games import Ending, Game, Grid, Notation, State, Template, Transcript
from llmenv.games.game import PLAYING

TAKES = ("one", "two", "three")
_NOTATIONS = {"words": Notation(("", *TAKES))}
_FORMATS = {
    "story": Transcript("words", lambda start, ply: f"Pile {start or Nim.pile}:", lambda ply: "" if ply % 2 else " ;"),
    "pile": Grid("words", (".", "|")),
    "question": Template("{position} left for {side}. Take:"),
}


@dataclass(frozen=True, eq=False)
class Pile(State):
    left: torch.Tensor


class Nim(Game[Pile]):
    """Take one, two or three from a pile. Whoever takes the last wins. A position is `PILE/PLY`."""

    name = "nim"
    endings = (PLAYING, Ending("empty pile", -1))
    max_legal = 3
    plain = "words"
    notations = _NOTATIONS
    formats = _FORMATS
    pile = 13

    def parse(self, texts):
        numbers = [[int(part) for part in (text or f"{self.pile}/0").split("/")] for text in texts]
        return self.settle(*torch.tensor(numbers).T).to(self.device)

    def describe(self, state):
        return [f"{left}/{ply}" for left, ply in zip(state.left.tolist(), state.ply.tolist(), strict=True)]

    def legal(self, state, width):
        takes = torch.arange(1, width + 1, device=state.ply.device)
        return takes * (takes <= state.count[:, None])

    def play(self, state, move):
        return self.settle(state.left - move, state.ply + 1)

    def cells(self, state):
        return (torch.arange(self.pile, device=state.ply.device) < state.left[:, None]).long()

    def settle(self, left, ply):
        return Pile(ply=ply, count=left.clamp(max=3), mark=torch.zeros_like(ply), ending=(left == 0).long(), left=left)


class TicTacToe:
    LINES = ("123", "456", "789", "147", "258", "369", "159", "357")

    def __init__(self):
        self.cells = dict.fromkeys("123456789", ".")

    def legal_moves(self):
        return [cell for cell, mark in self.cells.items() if mark == "."]

    def play(self, move):
        self.cells[move] = "x" if len(self.legal_moves()) % 2 else "o"

    def outcome(self):
        lines = {"".join(self.cells[cell] for cell in line) for line in self.LINES}
        return 1 if "xxx" in lines else -1 if "ooo" in lines else None if self.legal_moves() else 0

    def render(self):
        return "\n".join("".join(self.cells[cell] for cell in line) for line in self.LINES[:3])
