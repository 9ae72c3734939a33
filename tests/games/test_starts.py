from collections import Counter

import chess
import pytest
import torch

from llmenv import InputError
from llmenv.games import Games, Record, Starts
from llmenv.games.chess import Chess
from tests.support.games import Nim

CHESS = Chess()
ENDGAME = "8/8/4k3/8/8/3K4/4P3/8 b - - 3 40"
MATED = "rnb1kbnr/pppp1ppp/8/4p3/6Pq/5P2/PPPPP2P/RNBQKBNR w KQkq - 1 3"


def replayed(starts):
    """The FENs that python-chess reaches from the records."""
    boards = [chess.Board(record.start or chess.STARTING_FEN) for record in starts.records()]
    for board, record in zip(boards, starts.records(), strict=True):
        for move in record.moves:
            board.push_uci(move)
    return [board.fen() for board in boards]


@pytest.fixture
def pgn(tmp_path):
    path = tmp_path / "games.pgn"
    path.write_text('[Event "a"]\n\n1. f3 e5 2. g4 Qh4# 0-1\n\n[Event "b"]\n\n1. d4 d5 2. c4 *\n')
    return path


def test_texts_records_and_the_initial_position_mix():
    records = [Record(ENDGAME), Record(), Record(None, ("e2e4", "e7e5")), Record(ENDGAME, ("e6e5",))]
    starts = Starts.of(CHESS, [ENDGAME, None, *records[2:]])
    assert starts.records() == records
    assert starts.state.fens() == replayed(starts)
    assert Starts.of(CHESS, ENDGAME).records() == records[:1]


def test_random_openings_cover_their_range_and_follow_their_seed():
    starts = Starts.random(CHESS, (2, 6), count=200, seed=1)
    assert set(starts.length.tolist()) == {2, 3, 4, 5, 6}
    assert starts.state.fens() == replayed(starts)
    assert starts.records() == Starts.random(CHESS, (2, 6), count=200, seed=1).records()
    assert starts.records() != Starts.random(CHESS, (2, 6), count=200, seed=2).records()


def test_random_moves_never_end_the_game():
    starts = Starts.random(Nim(), (30, 30), count=50)
    assert (starts.state.left == 1).all()
    assert Nim().describe(Starts.of(Nim(), starts.records()).state) == Nim().describe(starts.state)


def test_a_file_gives_each_position_in_which_a_move_was_made(pgn):
    def lines(**options):
        return [" ".join(record.moves) for record in Starts.from_file(CHESS, pgn, **options).records()]

    assert lines() == ["", "f2f3", "f2f3 e7e5", "f2f3 e7e5 g2g4", "", "d2d4", "d2d4 d7d5"]
    assert lines(plies=(2, 2)) == ["f2f3 e7e5", "d2d4 d7d5"]
    with pytest.raises(InputError, match="no game reaches ply 9"):
        lines(plies=(9, 20))


def test_a_sample_of_a_file_is_even(pgn):
    samples = (Starts.from_file(CHESS, pgn, plies=(1, 9), count=2, seed=seed).records() for seed in range(100))
    counts = Counter(record for sample in samples for record in sample)
    assert len(counts) == 5 and all(25 < count < 55 for count in counts.values())


def test_finished_positions_in_a_file_are_left_out(tmp_path):
    path = tmp_path / "positions.fen"
    path.write_text(f"{MATED}\n{ENDGAME}\n")
    assert Starts.from_file(CHESS, path).records() == [Record(ENDGAME)]
    path.write_text(MATED)
    with pytest.raises(InputError, match="already over in every position"):
        Starts.from_file(CHESS, path)


def test_pools_can_be_joined_filtered_and_stripped_of_their_moves():
    joined = Starts.of(CHESS, [ENDGAME]) + Starts.random(CHESS, (3, 3), count=2)
    bare = joined.without_history(torch.tensor([False, True, False]))
    assert [len(record.moves) for record in bare.records()] == [0, 0, 3]
    assert replayed(bare) == replayed(joined) == joined.state.fens()
    assert joined.where(joined.length > 0).records() == joined.records()[1:]


def test_resets_draw_evenly_and_equal_seeds_draw_alike():
    games = Games(Nim(), 400, Starts.of(Nim(), ["5/0", "6/0", "7/0", "8/0"]), seed=[n // 2 for n in range(400)])
    draws = []
    for _ in range(2):
        games.reset(games.live)
        draws.append(games.state.left)
    assert torch.equal(draws[0][::2], draws[0][1::2]) and not torch.equal(*draws)
    assert (torch.cat(draws).bincount()[5:] > 150).all()


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: Starts.of(CHESS, []), "empty"),
        (lambda: Starts.of(CHESS, [chess.Board()]), "a string or a Record, not Board"),
        (lambda: Starts.of(CHESS, [Record(None, ("e2e5",))]), "'e2e5' is not a legal move in 'rnbqkbnr"),
        (lambda: Starts.random(CHESS, (5, 2)), "from low to high"),
        (lambda: Starts.random(CHESS, 5), "from low to high"),
        (lambda: Starts.random(CHESS, (0, 2), count=0), "at least 1, not 0"),
        (lambda: Games(CHESS, 1, Starts.of(CHESS, [MATED])), r"the game is over \(checkmate\)"),
        (lambda: Games(CHESS, 1, Starts.of(Nim())), "positions of nim, not of chess"),
        (lambda: Games(CHESS, 1, Starts.of(CHESS).where(torch.tensor([False]))), "empty"),
    ],
)
def test_bad_starts_are_refused(build, cause):
    with pytest.raises(InputError, match=cause):
        build()
