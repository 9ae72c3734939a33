import random
import threading
from copy import deepcopy
from dataclasses import replace

import pytest
import torch

from llmenv import InputError
from llmenv.games import Ending, Grid, Notation, Template
from llmenv.games.adapter import adapt
from llmenv.games.chess import Chess
from llmenv.games.conformance import check_game
from llmenv.games.connect4 import Connect4
from llmenv.games.game import PLAYING
from tests.support.games import Nim, TicTacToe


@pytest.mark.parametrize("game", [Chess(), Connect4, Nim(), TicTacToe, adapt(TicTacToe)])
def test_sound_games_pass(game):
    assert check_game(game) is None


def play_on_a_copy(self, move):
    after = deepcopy(self)
    TicTacToe.play(after, move)
    return after


def count_calls(self):
    self.calls = getattr(self, "calls", 0) + 1
    return f"{TicTacToe.render(self)} {self.calls}"


def hold_a_lock(self):
    TicTacToe.__init__(self)
    self.lock = threading.Lock()


DICE = random.Random(0)
PLAIN_FAULTS = {
    "needs the method render": {"render": None},
    r"Faulty\(\) must make a new game": {"__init__": lambda self, size: None},
    "gave 1, but a move must be a string": {"legal_moves": lambda self: [1, 2]},
    "gave 'a 1', but a move must be a string with no white space": {"legal_moves": lambda self: ["a 1"]},
    "gave one string": {"legal_moves": lambda self: "123"},
    "lists '1' twice": {"legal_moves": lambda self: ["2", "1", "1"]},
    r"outcome\(\) gave False": {"outcome": lambda self: False},
    r"after the moves '.*': outcome\(\) gave 'x'": {"outcome": lambda self: TicTacToe.outcome(self) and "x"},
    r"no legal move, but outcome\(\) is None": {"outcome": lambda self: TicTacToe.outcome(self) or None},
    "over in its initial position": {"outcome": lambda self: 0},
    r"render\(\) gave None": {"render": lambda self: None},
    "failed with KeyError": {"render": lambda self: self.cells["0"]},
    "must show all that the model needs": {"render": lambda self: "a board"},
    "asking twice gives two answers": {"render": count_calls},
    r"play\('.'\) raised TypeError": {"play": lambda self, move: move + 1},
    "must change this one in place": {"play": play_on_a_copy},
    "must not use chance": {"play": lambda self, move: TicTacToe.play(self, DICE.choice(self.legal_moves()))},
    "keep the position in __init__": {"__init__": lambda self: None, "cells": dict.fromkeys("123456789", ".")},
    "copy.deepcopy raised": {"__init__": hold_a_lock},
    "none of 4 random games ended": {"play": lambda self, move: None},
}


@pytest.mark.parametrize(("cause", "members"), PLAIN_FAULTS.items(), ids=list(PLAIN_FAULTS))
def test_a_fault_in_a_plain_class_is_named(cause, members):
    with pytest.raises(InputError, match=cause):
        check_game(type("Faulty", (TicTacToe,), members), games=4 if "none of" in cause else 32)


def settled(**changes):
    """Members for a Nim whose states have other fields, each a function of the true state."""

    def settle(self, left, ply):
        state = Nim.settle(self, left, ply)
        return replace(state, **{name: change(state) for name, change in changes.items()})

    return {"settle": settle}


def play_in_place(self, state, move):
    return self.settle(state.left.sub_(move), state.ply + 1)


def play_by_chance(self, state, move):
    return Nim.play(self, state, move * torch.tensor([DICE.randrange(2) for _ in move]))


def play_legal_moves_only(self, state, move):
    assert move.all()
    return Nim.play(self, state, move)


TENSOR_FAULTS = {
    "starts with PLAYING": {"endings": (Ending("empty pile", -1),)},
    "a value of 1, 0 or -1": {"endings": (PLAYING, Ending("empty pile", 100))},
    "`plain` is 'uci'": {"plain": "uci"},
    "`formats` is empty": {"formats": {}},
    "names an unknown notation": {"formats": {"ask": Template("{position}", notation="san")}},
    "a word for each code": {"notations": {**Nim.notations, "short": Notation(("", "1"))}},
    "the word for NO_MOVE": {"notations": {"words": Notation(("one", "two", "three"))}},
    "over 4 marks": {"notations": {"words": Notation(("", "1", "2", "3"), marks=("", *"abcd"))}},
    "holds white space": {"notations": {"words": Notation(("", "take 1", "2", "3"))}},
    "share a word": {"notations": {"words": Notation(("", "some", "some", "all"))}},
    "a code with no word": {"notations": {"words": Notation(("", "one", "two"))}},
    "over `max_legal`": {"max_legal": 2},
    "must return a State": {"play": lambda self, state, move: None},
    "`mark` is not a tensor": settled(mark=lambda state: state.mark[:1]),
    "`ending` is not int64": settled(ending=lambda state: state.ending.bool()),
    "unknown `ending`": settled(ending=lambda state: 2 * state.ending),
    "in '0/.*': `count` is 0": settled(ending=lambda state: 0 * state.ending),
    "add 1 to `ply`": {"play": lambda self, state, move: self.settle(state.left - move, state.ply)},
    r"legal\(\) must give int64": {"legal": lambda self, state, width: Nim.legal(self, state, width).int()},
    "must list `count` moves": {"legal": lambda self, state, width: torch.arange(1, width + 1).repeat(len(state), 1)},
    "changes the state": {"play": play_in_place},
    "uses chance": {"play": play_by_chance},
    "alone than among other rows": {"play": lambda self, state, move: Nim.play(self, state, move * (len(move) > 1))},
    "NO_MOVE, which pads": {"play": play_legal_moves_only},
    "a line a row": {"describe": lambda self, state: [f"{text}\n" for text in Nim.describe(self, state)]},
    "one string a row": {"render": lambda self, state: ["a pile"]},
    "does not give back the position": {"parse": lambda self, texts: Nim.parse(self, [None] * len(texts))},
    r"nth\(\) differs": {"nth": lambda self, state, index: index},
    r"material\(\) must give float32": {"material": lambda self, state: state.left},
    r"gains\(\) must give floats": {"gains": lambda self, state, moves: moves},
    "a cell has no symbol": {"formats": {"pile": Grid("words", (".",))}},
    "set `on_host = True`": {"material": lambda self, state: torch.tensor(state.left.tolist()).float()},
}


@pytest.mark.parametrize(("cause", "members"), TENSOR_FAULTS.items(), ids=list(TENSOR_FAULTS))
def test_a_fault_in_a_tensor_game_is_named(cause, members):
    with pytest.raises(InputError, match=cause):
        check_game(type("Faulty", (Nim,), members))


def test_an_instance_is_told_apart_from_its_class():
    with pytest.raises(InputError, match="class, not an instance of TicTacToe"):
        check_game(TicTacToe())
