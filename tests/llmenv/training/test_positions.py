import chess

from llmenv.common.files.skips import Skips
from llmenv.games.chess import Chess
from llmenv.training.collection.positions import Pools, held_out_starts
from llmenv.training.config.settings import PositionsConfig


def epds(starts):
    return {chess.Board(fen).epd() for fen in starts.state.fens()}


def test_no_pool_holds_a_held_out_position():
    unseen, pools = epds(held_out_starts(Chess(), (1, 3), 200)), Pools(Chess(), PositionsConfig(plies=(0, 3)), Skips())
    assert len(unseen) > 50
    assert all(unseen.isdisjoint(epds(pools.draw(seed))) for seed in range(3))


def test_winning_starts_have_a_mate_in_one_and_their_moves_lead_to_them():
    pool = Pools(Chess(), PositionsConfig(plies=(0, 80), winning_share=1, count=40), Skips()).draw(0)
    mates = 0
    for record, fen in zip(pool.records(), pool.state.fens(), strict=True):
        board = chess.Board()
        for move in record.moves:
            board.push_uci(move)
        assert board.fen() == fen
        mates += any(board.san(move).endswith("#") for move in board.legal_moves)
    assert mates >= len(pool) - 1 > 20


def test_won_endings_are_valid_and_held_out_from_the_pool():
    pool = Pools(Chess(), PositionsConfig(endgame_share=1, count=300), Skips()).draw(0)
    boards = [chess.Board(fen) for fen in pool.state.fens()]
    assert all(board.is_valid() and not board.is_game_over() for board in boards)
    armies = {"".join(sorted(str(piece).lower() for piece in board.piece_map().values())) for board in boards}
    assert armies == {"kkq", "kkr", "kkqq", "kkqr", "kkrr"}
    assert all(board.occupied_co[not board.turn].bit_count() == 1 for board in boards)
    assert {board.turn for board in boards} == {chess.WHITE, chess.BLACK}
    assert epds(held_out_starts(Chess(), None, 100)).isdisjoint(epds(pool))
