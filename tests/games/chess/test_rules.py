"""The rules against python-chess and published move counts."""

from itertools import islice

import chess
import pytest
import torch

from benchmarks.verify_rules import compare, compare_at_least, random_games, real_games
from llmenv.games import Record, Starts
from llmenv.games.chess import Boards, Chess, perft
from llmenv.games.chess.tables import tables

KIWIPETE = "r3k2r/p1ppqpb1/bn2pnp1/3PN3/1p2P3/2N2Q1p/PPPBBPPP/R3K2R w KQkq - 0 1"
CASTLES = "r3k2r/8/8/8/8/8/8/R3K2R w KQkq - 0 1"
PINNED_EN_PASSANT = "8/8/8/r2Pp2K/8/8/4k3/8 w - e6 0 1"
MOST_MOVES = "R6R/3Q4/1Q4Q1/4Q3/2Q4Q/Q4Q2/pp1Q4/kBNN1KB1 w - - 0 1"


@pytest.fixture(autouse=True, params=["kernels", "tensors"])
def rules(request, monkeypatch):
    cpu = tables(torch.device("cpu"))
    if request.param != "kernels":
        monkeypatch.setattr(cpu, "launch", None)
    elif cpu.launch is None:
        pytest.skip("llmenv was installed without a C compiler")


def game(fen, moves=""):
    board = chess.Board(fen)
    for move in moves.split():
        board.push_san(move)
    return board


def final(board):
    """The ending and the FEN after the game's moves, which agree with python-chess at every ply."""
    compare([board])
    state = Starts.of(Chess(), [Record(board.root().fen(), tuple(map(chess.Move.uci, board.move_stack)))]).state
    return Chess.endings[state.ending].name, state.fens()[0]


def python_perft(board, depth):
    if depth == 1:
        return board.legal_moves.count()
    total = 0
    for move in board.legal_moves:
        board.push(move)
        total += python_perft(board, depth - 1)
        board.pop()
    return total


@pytest.mark.parametrize("fen", [chess.STARTING_FEN, KIWIPETE, PINNED_EN_PASSANT, CASTLES])
def test_perft_matches_python_chess(fen):
    assert perft(fen, 3) == python_perft(chess.Board(fen), 3)


def test_perft_matches_the_published_suite_to_depth_three(data):
    lines = [line.split(";") for line in (data / "perft" / "perftsuite.epd").read_text().splitlines() if ";" in line]
    cases = [(fen.strip(), *map(int, count.strip("D ").split())) for fen, *counts in lines for count in counts]
    shallow = [case for case in cases if case[1] <= 3]
    assert len(shallow) > 300
    assert [case for case in shallow if perft(case[0], case[1]) != case[2]] == []


def test_random_games_match_python_chess():
    starts = [
        chess.STARTING_FEN,
        KIWIPETE,
        "4k3/pppppppp/8/PPPPPPPP/8/8/8/4K3 b - - 0 1",
        "8/P1k3P1/8/8/8/8/p3K2p/8 w - - 60 1",
    ]
    seen = compare([board for seed, fen in enumerate(starts) for board in islice(random_games(seed, fen, 120), 8)])
    assert seen["positions"] > 3000


def test_real_games_match_python_chess(data):
    assert (
        compare_at_least(1500, real_games([data / "games" / "Morphy.pgn", data / "games" / "Ding.pgn"]))["positions"]
        >= 1500
    )


def test_the_comparison_notices_a_wrong_rule(monkeypatch):
    monkeypatch.setattr(Chess, "_claims", False)
    with pytest.raises(AssertionError, match="threefold repetition"):
        compare([game(chess.STARTING_FEN, "Nf3 Nf6 Ng1 Ng8 " * 2)])


def test_en_passant_that_would_expose_the_king_is_not_legal():
    (moves,) = Boards.from_fens([PINNED_EN_PASSANT]).legal_moves("uci")
    assert len(moves) == 6 and "d5e6" not in moves


def test_a_position_with_218_moves_spells_them_all():
    assert compare([game(MOST_MOVES)])["moves"] == 218


def test_a_rook_captured_on_its_home_square_takes_its_castling_right_along():
    assert final(game("r3k2r/8/8/8/8/8/6B1/R3K2R w KQkq - 0 1", "Bxa8"))[1].split()[2] == "KQk"
    assert final(game(CASTLES, "Rxh8+"))[1].split()[2] == "Qq"


@pytest.mark.parametrize(
    ("fen", "opening", "shuffle", "rounds"),
    [
        (chess.STARTING_FEN, "", "Nf3 Nf6 Ng1 Ng8", 2),
        (CASTLES, "", "Rb1 Rb8 Ra1 Ra8", 3),
        ("4k3/8/8/8/3p4/8/4P3/4K3 w - - 0 1", "e4", "Kd8 Kd1 Ke8 Ke1", 3),
        ("3k4/8/8/8/3p4/8/4P3/3R1K2 w - - 0 1", "e4", "Kd7 Kg1 Kd8 Kf1", 2),
    ],
    ids=["plain", "castling lost", "en passant lost", "en passant never legal"],
)
def test_a_position_repeats_only_with_the_same_rights(fen, opening, shuffle, rounds):
    assert final(game(fen, opening + f" {shuffle}" * (rounds - 1)))[0] == ""
    assert final(game(fen, opening + f" {shuffle}" * rounds))[0] == "threefold repetition"


@pytest.mark.parametrize(
    ("fen", "moves", "ending"),
    [
        ("7k/8/6K1/8/8/8/8/5Q2 w - - 0 1", "Qf7", "stalemate"),
        ("7k/8/6K1/8/8/8/8/5Q2 w - - 98 80", "Qf2", ""),
        ("7k/8/6K1/8/8/8/8/5Q2 w - - 99 80", "Qf2", "fifty moves"),
        ("7k/8/6K1/8/8/8/8/5Q2 w - - 99 80", "Qf8#", "checkmate"),
        ("7k/8/8/8/8/8/r7/KN6 w - - 0 1", "Kxa2", "insufficient material"),
        ("6bk/8/8/8/8/8/r7/KB6 w - - 0 1", "Bxa2", "insufficient material"),
        ("5b1k/8/8/8/8/8/r7/KB6 w - - 0 1", "Bxa2", ""),
        ("7k/8/8/8/8/8/r7/KNN5 w - - 0 1", "Kxa2", ""),
    ],
)
def test_games_end_as_the_laws_say(fen, moves, ending):
    assert final(game(fen, moves))[0] == ending


def test_the_nth_move_is_the_nth_of_the_list():
    rules, state = Chess(), Boards.from_fens([MOST_MOVES, KIWIPETE, chess.Board(MOST_MOVES).mirror().fen()])
    listed = rules.legal(state, 218)
    row, rank = listed.nonzero(as_tuple=True)
    assert torch.equal(rules.nth(state.take(row), rank), listed[row, rank])
