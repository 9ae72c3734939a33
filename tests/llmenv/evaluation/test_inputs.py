"""`endgames` in place of a file."""

import json

import chess
import pytest

import llmenv
from llmenv.common.files.skips import Skips
from llmenv.evaluation.inputs import find_openings, find_positions, find_puzzles
from llmenv.evaluation.settings import Settings
from llmenv.games.chess import Chess
from llmenv.games.held_out import is_held_out
from tests.support.runs import build

ENDGAMES = {"positions": "endgames", "openings": "endgames", "puzzles": "endgames", "limit": 6, "games": 6}


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("seed", [0, 1])
def test_the_endings_are_those_that_a_run_is_measured_on(seed):
    measures = {"endgames": True, "puzzles": "endgames", "positions": 6, "games": 6}
    validator = build(**{f"evaluation.{name}": value for name, value in measures.items()}).validator
    settings = Settings.of(ENDGAMES | {"seed": seed})
    for starts in (find_positions(Chess(), settings, Skips()).starts, find_openings(Chess(), settings, Skips())):
        assert starts.state.fens() == validator.positions.state.fens() and is_held_out(starts).all()
    assert find_puzzles(Chess(), "endgames", settings, Skips()) == validator.puzzles


def test_the_player_has_the_winning_side_and_can_solve_every_puzzle(tmp_path):
    result = llmenv.evaluate("search", **ENDGAMES, max_moves=1, samples=1, save_answers="answers.jsonl")
    assert result.puzzles.solved == result.puzzles.total == 6
    assert all(game.material > 0 for game in result.games.played) and len(result.games.played) == 6
    boards = [chess.Board(json.loads(line)["fen"]) for line in (tmp_path / "answers.jsonl").read_text().splitlines()]
    assert [chess.popcount(board.occupied_co[not board.turn]) for board in boards] == [1] * 6


def test_a_file_of_that_name_comes_first(tmp_path):
    (tmp_path / "endgames").write_text(chess.STARTING_FEN)
    settings = Settings.of(ENDGAMES)
    assert find_positions(Chess(), settings, Skips()).starts.state.fens() == [chess.STARTING_FEN]
    assert settings.color == "alternate"


def test_a_run_that_began_beside_a_folder_of_that_name_resumes_from_anywhere(tmp_path, monkeypatch):
    (tmp_path / "endgames").mkdir()
    first = llmenv.evaluate("greedy", **ENDGAMES, max_moves=2, out="kept")
    monkeypatch.chdir("endgames")
    again = llmenv.evaluate(resume=tmp_path / "kept")
    assert [game.text for game in again.games.played] == [game.text for game in first.games.played]


def test_a_rating_refuses_them():
    with pytest.raises(llmenv.InputError, match="not won endings"):
        llmenv.rate("greedy", openings="endgames")
