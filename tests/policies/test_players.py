from collections import Counter

import chess
import pytest
import torch

from llmenv.games import Games, Starts
from llmenv.games.chess import Chess
from llmenv.policies import GreedyPlayer, RandomPlayer
from tests.support.games import Nim

VALUES = {chess.PAWN: 1, chess.KNIGHT: 3, chess.BISHOP: 3, chess.ROOK: 5, chess.QUEEN: 9, chess.KING: 0}
SPECIAL = [
    "4k3/8/8/3pP3/8/8/8/4K3 w - d6 0 1",
    "4k3/8/8/8/8/8/6p1/2K4R b - - 0 1",
    "4k3/P7/8/8/8/1r6/2P5/4K3 w - - 0 1",
]


def choices(player, game, starts, rows, compact=True):
    games = Games(game, rows, starts, in_order=True, compact=compact)
    games.reset(games.live)
    return [game.notation(game.plain).words[move] for move in player(games, games.live)]


def gain(board, move):
    def lead():
        return sum(
            VALUES[piece.piece_type] * (1 if piece.color == mover else -1) for piece in board.piece_map().values()
        )

    mover = board.turn
    before = lead()
    board.push(move)
    after = lead()
    board.pop()
    return after - before


@pytest.mark.parametrize("compact", [True, False])
def test_greedy_wins_the_most_material_that_one_move_can(compact):
    starts = Starts.random(Chess(), (10, 200), count=60) + Starts.of(Chess(), SPECIAL)
    for fen, uci in zip(starts.state.fens(), choices(GreedyPlayer(), Chess(), starts, 63, compact), strict=True):
        board = chess.Board(fen)
        assert gain(board, board.parse_uci(uci)) == max(gain(board, move) for move in board.legal_moves), fen


def test_greedy_picks_evenly_among_equal_gains():
    starts = Starts.of(Chess(), ["4k3/8/8/2n1b3/3P4/8/8/4K3 w - - 0 1"])
    counts = Counter(choices(GreedyPlayer(), Chess(), starts, 400))
    assert counts.keys() == {"d4c5", "d4e5"} and min(counts.values()) > 170


def test_greedy_takes_a_win_in_a_game_without_material():
    starts = Starts.of(Nim(), ["1/0", "2/1", "3/0"])
    assert choices(GreedyPlayer(), Nim(), starts, 3) == ["one", "two", "three"]


def test_random_is_uniform_over_the_legal_moves():
    counts = Counter(choices(RandomPlayer(), Chess(), Starts.of(Chess()), 4000))
    assert counts.keys() == {move.uci() for move in chess.Board().legal_moves}
    assert sum((count - 200) ** 2 / 200 for count in counts.values()) < 43.8  # χ² with 19 degrees, p = 0.001.


@pytest.mark.parametrize("player", [RandomPlayer(), GreedyPlayer()], ids=["random", "greedy"])
def test_a_rows_move_does_not_depend_on_the_mask(player):
    games = Games(Chess(), 32, Starts.random(Chess(), (0, 40), count=32))
    games.reset(games.live)
    some = torch.arange(32) % 3 == 0
    assert torch.equal(player(games, some)[some], player(games, games.live)[some])
    assert player(games, ~games.live).shape == (32,)
