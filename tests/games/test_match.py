import io

import chess.pgn
import torch

from llmenv.games import Games, Starts
from llmenv.games.chess import Chess
from llmenv.games.match import play_out
from llmenv.policies import GreedyPlayer, RandomPlayer
from tests.support.envs import Scripted
from tests.support.games import Nim


def perfect(games, mask):
    return (games.state.left % 4).clamp(min=1)


def test_the_player_keeps_its_side_and_gets_its_result():
    games = Games(Nim(), 16, Starts.of(Nim(), ["13/0", "13/1"]), in_order=True)
    games.reset(games.live)
    turns = list(play_out(games, perfect, RandomPlayer(), max_moves=9))
    assert games.result(games.side).tolist() == [1] * 16 and games.result(0).tolist() == [1, -1] * 8
    assert torch.equal(sum(turns), games.played)


def test_a_match_is_cut_after_the_reply_to_the_last_move():
    games = Games(Nim(), 2, Starts.of(Nim(), ["99/0"]))
    games.side = torch.tensor([0, 1])
    list(play_out(games, RandomPlayer(), RandomPlayer(), max_moves=3))
    assert (games.played.tolist(), games.endings()) == ([6, 7], ["truncated"] * 2)


def test_a_player_that_resigns_loses():
    games = Games(Nim(), 1)
    list(play_out(games, Scripted("one"), RandomPlayer(), max_moves=9))
    assert (games.result(games.side).item(), games.endings()) == (-1, ["forfeit"])


def test_exported_games_read_back_in_python_chess():
    starts = Starts.random(Chess(), (0, 9), count=4) + Starts.of(Chess(), ["7k/8/5K2/8/8/8/Q7/R7 b - - 0 30"])
    games = Games(Chess(), 5, starts, in_order=True)
    games.reset(games.live)
    list(play_out(games, RandomPlayer(), GreedyPlayer(), max_moves=20))
    boards = [chess.pgn.read_game(io.StringIO(text)).end().board() for text in games.export()]
    assert [board.fen() for board in boards] == games.state.fens()
    assert games.as_starts().records() == games.records()
