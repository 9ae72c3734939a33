import chess

from llmenv.games.chess import Chess
from llmenv.games.files.skips import Skips
from llmenv.training.positions import Pools, held_out_starts
from llmenv.training.settings import Positions


def epds(starts):
    return {chess.Board(fen).epd() for fen in starts.state.fens()}


def test_no_pool_holds_a_held_out_position():
    unseen, pools = epds(held_out_starts(Chess(), (1, 3), 200)), Pools(Chess(), Positions(plies=(0, 3)), Skips())
    assert len(unseen) > 50
    assert all(unseen.isdisjoint(epds(pools.draw(seed))) for seed in range(3))


def test_winning_starts_have_a_mate_in_one_and_their_moves_lead_to_them():
    pool = Pools(Chess(), Positions(plies=(0, 80), winning_share=1, count=40), Skips()).draw(0)
    mates = 0
    for record, fen in zip(pool.records(), pool.state.fens(), strict=True):
        board = chess.Board()
        for move in record.moves:
            board.push_uci(move)
        assert board.fen() == fen
        mates += any(board.san(move).endswith("#") for move in board.legal_moves)
    assert mates >= len(pool) - 1 > 20
