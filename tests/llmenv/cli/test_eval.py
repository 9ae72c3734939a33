import json
import subprocess
import sys
from pathlib import Path

import chess
import pytest

from llmenv.cli import main
from tests.support import models


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("fens.txt").write_text(chess.STARTING_FEN)
    Path("prompt.txt").write_text("Board: {position}\n")
    Path("kept.jsonl").write_text("earlier answers")


def test_json_is_one_object_with_the_fixed_keys(here, capsys):
    Path("puzzles.epd").write_text("6k1/5ppp/8/8/8/8/8/R3K3 w - - am Ra2;")
    assert main(["eval", "greedy", "--limit=3", "--games=2", "--max-moves=3", "--puzzles=puzzles.epd", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["validity"]["legal_rate"], found["validity"]["first_try"]["total"]) == (1, 24)
    assert isinstance(found["games"]["material_lead"], float)
    assert (found["puzzles"]["total"], type(found["puzzles"]["solved"])) == (1, int)


def test_a_model_folder_with_a_template_from_a_file(here, capsys):
    models.save_model(Path("model"))
    command = ["eval", "model", "--positions=fens.txt", "--template=prompt.txt", "--answer=I choose {move}!"]
    assert main([*command, "--samples=3", "--save-answers=kept.jsonl", "--report=report.html"]) == 0
    assert "Validity: 1 position × 3 samples" in capsys.readouterr().out
    assert len(Path("kept.jsonl").read_text().splitlines()) == 3
    assert "Board: {position}" in Path("report.html").read_text(encoding="utf-8")
    assert main(["eval", "model", "--save-answers=model/config.json"]) == 2
    assert "is an input" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["./missing"], "no such folder"),
        (["random", "--positions", "8/8/8/8/8/8/8/8 w - - 0 1"], "bad FEN"),
        (["random", "--positions", "missing.pgn"], "missing.pgn"),
        (["random", "--puzzles", "fens.txt"], "no usable puzzle"),
        (["random", "--device", "cuda:99"], "not available"),
        (["random", "--format", "morse"], "unknown format"),
        (["random", "--game", "go"], "unknown game"),
        (["random", "--game", "connect4", "--puzzles", "fens.txt"], "for chess"),
        (["random", "--games", "2", "--opponent", "uci:no-such-engine"], "cannot find"),
        (["random", "--engine", "no-such-engine"], "cannot find"),
        (["random", "--opponent", "greedy"], "--games"),
        (["random", "--limit", "0"], "limit must"),
        (["random", "--plies", "9-1"], "low to high"),
        (["random", "--temperature", "nan"], "temperature"),
        (["random", "--template", "missing.txt"], "--template"),
        (["random", "--report", "missing/report.html"], "cannot write"),
        (["random", "--report", "./kept.jsonl"], "two outputs"),
        (["random", "--positions", "fens.txt", "--report", "./fens.txt"], "is an input"),
        (["random", "--template", "prompt.txt", "--report", "prompt.txt"], "is an input"),
    ],
)
def test_bad_input_is_one_line_and_changes_no_file(here, capsys, arguments, cause):
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert main(["eval", *arguments, "--save-answers", "kept.jsonl"]) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert cause in err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_help_needs_no_torch():
    script = "import sys, llmenv.cli.eval; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[3]).returncode == 0
