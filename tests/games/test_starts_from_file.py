import chess
import pytest
import torch

from llmenv.catalog import find_game
from llmenv.common.errors import InputError
from llmenv.games import starts as module
from llmenv.games.record import Record
from llmenv.games.starts import Starts

CHESS = find_game("chess")
FENS = [f"4k3/8/8/8/8/8/8/R3K3 w - - 0 {number}" for number in range(1, 5201)]
GAMES = f'1. e4 e5 2. Qh5 Nc6 3. Qxf7+ Kxf7 *\n\n[FEN "{FENS[6]}"]\n\n7. Ra8+ Kd7 8. Ra7+ *\n'


@pytest.fixture
def file(tmp_path):
    def write(text):
        (tmp_path / "file").write_text(text)
        return tmp_path / "file"

    return write


def test_every_position_is_kept(file, monkeypatch):
    monkeypatch.setattr(module, "_CHUNK", 2000, raising=False)
    assert list(Starts.from_file(CHESS, file("\n".join(FENS))).origins) == FENS


def test_a_sample_is_the_one_that_stored_runs_had_and_the_rest_is_not_parsed(file, monkeypatch):
    path, boards, init = file("\n".join(FENS)), [], chess.Board.__init__
    monkeypatch.setattr(chess.Board, "__init__", lambda *args, **kwargs: boards.append(init(*args, **kwargs)))
    assert [int(fen.split()[-1]) for fen in Starts.from_file(CHESS, path, count=4, seed=1).origins] == [
        3,
        678,
        714,
        1583,
    ]
    assert len(boards) < 100


def test_the_positions_of_games_are_those_of_their_first_moves(file):
    lines = [(None, ("e2e4", "e7e5", "d1h5", "b8c6", "h5f7")), (FENS[6], ("a1a8", "e8d7"))]
    expected = Starts.of(CHESS, [Record(fen, moves[:end]) for fen, moves in lines for end in range(len(moves) + 1)])
    torch.testing.assert_close(
        *(each.to_dict() | {"origins": None} for each in (Starts.from_file(CHESS, file(GAMES)), expected))
    )
    assert Starts.from_file(CHESS, file(GAMES)).records() == expected.records()


@pytest.mark.parametrize(("limit", "text"), [("MAX_POSITIONS", "\n".join(FENS[:9])), ("MAX_GAME_POSITIONS", GAMES)])
def test_a_file_over_the_limit_is_refused_unless_it_is_sampled(file, monkeypatch, limit, text):
    monkeypatch.setattr(module, limit, 9)
    assert len(Starts.from_file(CHESS, file(text))) == 9
    monkeypatch.setattr(module, limit, 8)
    with pytest.raises(InputError, match=r"over the limit of 8 positions: .*count=N"):
        Starts.from_file(CHESS, file(text))
    assert len(Starts.from_file(CHESS, file(text), count=3)) == 3
