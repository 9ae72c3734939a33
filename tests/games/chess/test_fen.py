import chess
import pytest

from llmenv.common.errors import InputError
from llmenv.games.chess.fen import parse_fen


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (f"  {chess.STARTING_FEN}\n", chess.STARTING_FEN),
        (f"{chess.STARTING_BOARD_FEN} w KQkq -", chess.STARTING_FEN),
        (f"{chess.STARTING_BOARD_FEN} w HAha - 0 1", chess.STARTING_FEN),
        ("4k3/8/8/8/8/8/8/4K2R w KQkq - 0 1", "4k3/8/8/8/8/8/8/4K2R w K - 0 1"),
        ("4k3/8/8/8/8/8/8/4KR2 w K - 0 1", "4k3/8/8/8/8/8/8/4KR2 w - - 0 1"),
        ("r4rk1/8/8/8/8/8/8/R4RK1 w KQkq - 0 1", "r4rk1/8/8/8/8/8/8/R4RK1 w - - 0 1"),
        ("4k3/8/8/4P3/8/8/8/4K3 w - d6 0 1", "4k3/8/8/4P3/8/8/8/4K3 w - - 0 1"),
        ("4k3/8/8/3pP3/8/8/8/4K3 w - d6 0 1", "4k3/8/8/3pP3/8/8/8/4K3 w - d6 0 1"),
    ],
)
def test_fields_that_the_pieces_contradict_are_dropped(written, meant):
    board = parse_fen(written)
    assert board.fen(en_passant="fen") == meant
    assert board.is_valid()


@pytest.mark.parametrize("fen", ["4k3/8/8/8/8/PPPPPPPP/PPPPPPPP/4K3 w - - 0 1", "4k3/8/8/8/8/3n1n2/8/r3K3 w - - 0 1"])
def test_playable_positions_that_no_game_reaches_are_accepted(fen):
    assert not chess.Board(fen).is_valid()
    assert parse_fen(fen).fen() == fen


@pytest.mark.parametrize(
    ("fen", "cause"),
    [
        ("", "empty"),
        (chess.STARTING_BOARD_FEN, "side to move is missing"),
        ("8/8/8/8/8/8/8/4K3 w - -", "king is missing"),
        ("4k3/8/8/8/8/8/8/K3K3 w - -", "more than one king"),
        ("P3k3/8/8/8/8/8/8/4K3 w - -", "back rank"),
        ("4k3/8/8/8/8/8/8/K3R3 w - -", "not to move is in check"),
        ("4k3/8/8/8/8/8/4K3 w - -", "8 rows"),
        ("4k3/8/8/8/8/8/8/4K3 w - - 0 99999999", "limit"),
        ("4k3/8/8/8/8/8/8/4K3[Qq] w - -", "Crazyhouse"),
        ("nbbrknrq/pppppppp/8/8/8/8/PPPPPPPP/NBBRKNRQ w KQkq - 0 1", "Chess960"),
        ("4k3/8/8/8/8/8/8/1R2K3 w B - 0 1", "Chess960"),
    ],
)
def test_unplayable_positions_are_refused_with_the_cause(fen, cause):
    with pytest.raises(InputError, match=cause):
        parse_fen(fen)


def test_the_error_is_one_short_printable_line():
    with pytest.raises(InputError) as error:
        parse_fen("\x1b[2J\n" + "x" * 10_000)
    assert str(error.value).isprintable()
    assert len(str(error.value)) < 250
