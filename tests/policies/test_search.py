import math

import chess
import pytest
import torch

import llmenv
from llmenv.games import Games, Starts
from llmenv.games.chess import Chess
from llmenv.policies.search import SearchPlayer

VALUES = {chess.PAWN: 1, chess.KNIGHT: 3, chess.BISHOP: 3, chess.ROOK: 5, chess.QUEEN: 9, chess.KING: 0}


def material(board, color):
    return sum(VALUES[piece.piece_type] for piece in board.piece_map().values() if piece.color == color)


def standing(board, color):
    ranks = [chess.square_rank(square) for square in board.pieces(chess.PAWN, color)]
    return material(board, color) + 0.1 * sum(rank - 1 if color else 6 - rank for rank in ranks)


def cornering(board, color):
    if material(board, not color) > min(3, material(board, color) - 5):
        return 0
    king = board.king(not color)
    closeness = 14 - chess.square_manhattan_distance(board.king(color), king)
    return 0.3 * closeness + 0.5 * (abs(chess.square_file(king) - 3.5) + abs(chess.square_rank(king) - 3.5) - 1)


def plain_score(board, move, depth):
    mover = board.turn
    board.push(move)
    replies = list(board.legal_moves)
    if board.is_checkmate():
        score = 1000
    elif not replies or board.is_insufficient_material() or board.is_repetition(3) or board.halfmove_clock >= 100:
        score = 0
    else:
        threat = max(VALUES.get(board.piece_type_at(reply.to_square), 0) for reply in replies)
        lead = standing(board, mover) - standing(board, not mover) - 0.7 * threat
        score = lead if lead < 12 else 12 + (lead - 12) / 10
        score += cornering(board, mover) - cornering(board, not mover)
        score -= 3 * board.is_repetition(2) + 0.35 * math.log(len(replies))
        if board.is_check():
            ahead = material(board, mover) - material(board, not mover)
            score += 1.5 if ahead >= 12 or (ahead >= 5 and material(board, not mover) <= 3) else 0.25
        elif len(replies) <= 2:
            score -= 1
        if depth > 1:
            score = (score - max(plain_score(board, reply, 1) for reply in replies)) / 2
    board.pop()
    return score


@pytest.mark.parametrize(("depth", "count"), [(1, 60), (2, 3)])
def test_scores_are_those_of_a_plain_python_chess_search(depth, count):
    shuffled = llmenv.games.Record("7k/8/5K2/8/8/8/8/6Q1 w - - 0 60", ("g1g2", "h8h7", "g2g1", "h7h8") * 2)
    starts = Starts.random(Chess(), (0, 250), count=count) + Starts.endgames(Chess(), count=count).play_on((0, 9))
    starts += Starts.of(Chess(), [shuffled._replace(moves=shuffled.moves[:size]) for size in (0, 4, 7)])
    moves = Chess().all_legal(starts.state)
    words, found = Chess().notation("uci").words, SearchPlayer(depth).score_moves(starts, moves)
    for record, codes, scores in zip(starts.records(), moves.tolist(), found.tolist(), strict=True):
        board = chess.Board(record.start or chess.STARTING_FEN)
        for move in record.moves:
            board.push_uci(move)
        expected = [
            plain_score(board, chess.Move.from_uci(words[code]), depth) if code else -math.inf for code in codes
        ]
        assert scores == pytest.approx(expected, abs=1e-3), board.fen()


@pytest.mark.parametrize("player", [SearchPlayer(), SearchPlayer(temperature=0.5)])
def test_fixed_shapes_choose_the_same_moves(player):
    chosen = []
    for compact in (True, False):
        games = Games(Chess(), 16, Starts.random(Chess(), (0, 99), count=16), compact=compact)
        games.reset(games.live)
        mask = torch.arange(16) % 3 > 0
        chosen.append(player(games, mask)[mask].tolist())
    assert chosen[0] == chosen[1]


@pytest.mark.parametrize("game", ["chess", "connect4"])
def test_search_beats_random(game):
    assert llmenv.evaluate("search,depth=1", game=game, samples=0, games=100).games.score.interval[0] > 0.55


def test_a_depth_beyond_two_is_refused():
    with pytest.raises(llmenv.InputError, match="depth must be less than or equal to 2"):
        llmenv.find_player("search,depth=3", Chess())
