import chess
import pytest

from llmenv import InputError
from llmenv.common.files.skips import Skips
from llmenv.games import Starts
from llmenv.games.chess import Chess
from llmenv.games.held_out import held_out_starts
from llmenv.policies import rewards
from llmenv.training.collection.positions import Pools
from llmenv.training.config.settings import PositionsConfig
from tests.support.runs import build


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


def renumbered(starts):
    return [f"{epd} 0 1" for epd in sorted(epds(starts))]


def test_a_move_number_does_not_bring_a_held_out_position_into_training(tmp_path):
    unseen = held_out_starts(Chess(), (2, 2), 20)
    (tmp_path / "starts.fen").write_text("\n".join([*renumbered(unseen), chess.STARTING_FEN]))
    pools = Pools(Chess(), PositionsConfig(file=str(tmp_path / "starts.fen")), Skips())
    # A pool of one is usually all held out at first.
    assert epds(pools.draw(0, 200)) == epds(pools.draw(0, 1)) == {chess.Board().epd()}
    assert f"{len(epds(unseen))} of them held out" in pools.summary()


def test_a_file_of_held_out_positions_trains_only_on_those_that_the_run_is_not_measured_on(tmp_path):
    measured, others = held_out_starts(Chess(), (1, 6), 4), held_out_starts(Chess(), (20, 20), 1)
    (path := tmp_path / "starts.fen").write_text("\n".join(renumbered(measured + others)))
    assert epds(build(**{"positions.file": path}).pools.draw(0)) == epds(others)
    path.write_text("\n".join(renumbered(measured)))
    with pytest.raises(InputError, match="every start is held out"):
        build(**{"positions.file": path})


def test_puzzles_over_the_limit_are_sampled_from_the_whole_file(tmp_path, monkeypatch):
    boards = [chess.Board(fen) for fen in Starts.random(Chess(), (8, 8), count=60).state.fens()]
    (tmp_path / "a.epd").write_text(
        "\n".join(f"{each.epd()} bm {min(map(each.san, each.legal_moves))};" for each in boards)
    )
    monkeypatch.setattr(rewards, "MAX_PUZZLES", 20)
    kept = epds(rewards.PuzzleReward(Chess(), tmp_path / "a.epd", Skips()).starts)
    assert len(kept) == 20 and kept & {each.epd() for each in boards[40:]}
