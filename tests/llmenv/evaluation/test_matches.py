from collections import Counter

import chess
import chess.pgn
import pytest
import torch

from llmenv.evaluation import evaluate
from tests.support.stockfish import needs_stockfish

VALUES = {chess.PAWN: 1, chess.KNIGHT: 3, chess.BISHOP: 3, chess.ROOK: 5, chess.QUEEN: 9, chess.KING: 0}


def resigner(games, mask):
    return torch.zeros_like(games.played)


def test_the_counts_and_the_lead_are_those_of_the_saved_games(tmp_path):
    result = evaluate("greedy", samples=0, games=30, max_moves=50, batch=16, save_games=tmp_path / "games.pgn")
    with (tmp_path / "games.pgn").open() as file:
        games = list(iter(lambda: chess.pgn.read_game(file), None))
    outcomes, leads = Counter(), []
    for game in games:
        board, own = game.end().board(), game.headers["White"] == "greedy"
        leads.append(sum(VALUES[p.piece_type] * (1 if p.color == own else -1) for p in board.piece_map().values()))
        if board.is_checkmate():
            outcomes["losses" if board.turn == own else "wins"] += 1
        elif board.is_game_over() or board.is_repetition() or board.is_fifty_moves():
            outcomes["draws"] += 1
        else:
            outcomes["truncated"] += 1
            assert (game.headers["Result"], len(board.move_stack)) == ("*", 4 + 100 + (not own))
    found = result.to_dict()["games"]
    assert [game.headers["White"] for game in games] == ["greedy", "random"] * 15
    assert outcomes == Counter({name: found[name] for name in found["rates"]})
    assert 5 < found["material_lead"] == pytest.approx(sum(leads) / 30)
    assert found["elo"]["total"] == 30 and outcomes["truncated"] > 0
    cut = [lead for lead, game in zip(leads, games, strict=True) if game.headers["Result"] == "*"]
    assert found["adjudicated"]["wins"] == sum(lead >= 5 for lead in cut) > 0
    openings = [tuple(game.mainline_moves())[:4] for game in games]
    assert openings[::2] == openings[1::2]
    assert len(set(openings)) == 15


def test_forfeits_are_counted_apart_and_elo_stays_finite():
    won, lost = evaluate("random", samples=0, games=4, opponent=resigner), evaluate(resigner, samples=0, games=4)
    assert (won.to_dict()["games"]["forfeit_wins"], won.to_dict()["games"]["wins"]) == (4, 0)
    assert (lost.to_dict()["games"]["forfeit_losses"], lost.to_dict()["games"]["losses"]) == (4, 0)
    assert won.games.elo.value == pytest.approx(-lost.games.elo.value) == pytest.approx(381.7, abs=0.1)


def test_games_start_from_a_file_of_openings(tmp_path):
    (path := tmp_path / "openings.tsv").write_text("eco\tname\tpgn\nB20\tSicilian\t1. e4 c5 2. b3\n")
    played = evaluate("random", samples=0, games=2, openings=path, max_moves=2).games.played
    assert [game.record.moves[:3] for game in played] == [("e2e4", "c7c5", "b2b3")] * 2
    assert [list(game.own) for game in played] == [[4, 6], [3, 5]]


@needs_stockfish
def test_an_engine_loses_no_centipawns_by_its_own_measure_and_random_play_many():
    options = {"limit": 10, "samples": 1, "games": 2, "max_moves": 8, "engine": "stockfish,depth=4,Hash=1"}
    strong, weak = evaluate("uci:stockfish,depth=4,Hash=1", **options), evaluate("random", **options)
    assert strong.games.centipawn_loss.value == strong.validity.centipawn_loss.value == 0
    assert min(weak.games.centipawn_loss.value, weak.validity.centipawn_loss.value) > 100
