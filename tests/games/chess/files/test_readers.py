import json
import subprocess
import sys

import pytest

from llmenv.common.errors import InputError
from llmenv.common.files.skips import Skips
from llmenv.games.chess.files.readers import read_puzzles, read_records
from llmenv.games.puzzle import Puzzle
from llmenv.games.record import Record

EPD = "6k1/p4ppp/8/8/8/8/8/R3R1K1 b - -"
FEN = f"{EPD} 3 30"
HEADER = "PuzzleId,FEN,Moves,Rating,RatingDeviation,Popularity,NbPlays,Themes,GameUrl\n"
ROW = f"p1,{FEN},a7a6 e1e8,1200,80,90,100,mate mateIn1,url\n"
OPENING = Record(None, ("e2e4", "c7c5"))


@pytest.fixture
def file(tmp_path):
    def write(text):
        (tmp_path / "file").write_text(text, "utf-8")
        return tmp_path / "file"

    return write


@pytest.mark.parametrize(
    ("text", "record", "whole"),
    [
        ('[Event "?"]\n1. e4 {\nfen, moves\n} c5 *', OPENING, True),
        (f"My positions\n# a note\n\n{FEN}\n", Record(FEN), False),
        (f'fen\n"{FEN}"\n', Record(FEN), False),
        (f'"{FEN}",+1.5\n', Record(FEN), False),
        (f"{FEN} ;D1 20 ;D2 400\n", Record(FEN), False),
        (f'{EPD} bm h6; c0 "a; b"; hmvc 3; fmvn 30;\n', Record(FEN), False),
        (f"id;FEN\n7;{FEN}\n", Record(FEN), False),
        (f"7\t{FEN}\n", Record(FEN), False),
        (json.dumps({"fen": FEN, "answer": "h6"}), Record(FEN), False),
        (json.dumps({"id": 1, "input": FEN, "moves": "h7h6"}), Record(FEN), False),
        (f"position,moves\n{FEN},h6\n", Record(FEN), False),
        (f"FEN,Moves\n{FEN},a7a6\n", Record(FEN), False),
        (f"FEN,Moves\n{FEN},a6 a5 h6 h5\n", Record(FEN), False),
        (f"FEN,Moves\n{FEN},a7a6 e1e8\n", Record(FEN, ("a7a6",)), False),
        (HEADER + ROW, Record(FEN, ("a7a6",)), False),
        (ROW, Record(FEN, ("a7a6",)), False),
        ("eco\tname\tpgn\nB20\tSicilian, open\t1. e4 c5\n", OPENING, False),
        ("B20\tSicilian, open\t1. e4 c5\n", OPENING, False),
        ("pgn,name\n1. e4 c5,Sicilian\n", OPENING, False),
        (f"eco,pgn,epd\nB20,1. e4 c5,{EPD}\n", OPENING, False),
    ],
)
def test_the_kind_of_file_is_told_from_its_content(file, text, record, whole):
    assert list(read_records(file(text), skips=Skips(strict=True))) == [(record, whole)]


@pytest.mark.parametrize(
    "text",
    [
        HEADER + ROW,
        ROW,
        "```csv\n" + ROW.replace("1200", "1.200E+03").replace(" - ", " – ") + "```",
        (HEADER + ROW).replace(",", ";").replace("1200", "1.200,0"),
        f"Themes,Rating,Moves,FEN,Puzzle ID\nmate mateIn1,1200.0,a7a6 e1e8,{FEN},p1",
        json.dumps({"id": "p1", "fen": FEN, "moves": ["a7a6", "e1e8"], "rating": 1200, "themes": ["mate", "mateIn1"]}),
    ],
)
def test_a_lichess_puzzle_starts_after_the_opponents_move(file, text):
    expected = Puzzle("p1", Record(FEN, ("a7a6",)), ("e1e8",), rating=1200, themes=("mate", "mateIn1"))
    assert list(read_puzzles(file(text))) == [expected]


def test_an_epd_puzzle_has_best_and_avoided_moves(file):
    [puzzle] = read_puzzles(file(f'{EPD} bm h6 g6!; am a6; id "luft; 1";'))
    assert (puzzle.id, puzzle.best, puzzle.avoid) == ("luft; 1", {"h7h6", "g7g6"}, {"a7a6"})


@pytest.mark.parametrize(
    ("good", "bad", "cause"),
    [
        (ROW, ROW.replace("e1e8", "e1d8"), "illegal move 'e1d8'"),
        (ROW, ROW.replace("a7a6 e1e8", ""), "opponent's move"),
        (ROW, ROW.replace("1200", "high"), "rating 'high'"),
        (ROW, ROW.replace("6k1", "8"), "king is missing"),
        (f"{EPD} bm h6;\n", f"{EPD} bm Qh6;\n", "illegal move 'Qh6'"),
        (f"{EPD} bm h6;\n", f"{FEN}\n", "no 'bm' or 'am'"),
    ],
)
def test_a_bad_first_record_is_counted_and_not_taken_for_a_title(file, good, bad, cause):
    skips = Skips()
    assert len(list(read_puzzles(file(bad + good), skips=skips))) == 1
    assert [(skip.line, cause in skip.cause) for skip in skips.first] == [(1, True)]


@pytest.mark.parametrize(
    ("read", "text", "cause"),
    [
        (read_records, "Dear reader", "expected a PGN game"),
        (read_records, HEADER, "no usable position"),
        (read_records, '{"a": 1}', "no 'fen' or 'pgn'"),
        (read_records, json.dumps({"before": FEN, "after": FEN}), "'before' and 'after' hold FENs"),
        (read_puzzles, "1. e4 e5 *", "expected a Lichess puzzle"),
        (read_puzzles, f"id,fen\n1,{FEN}", "needs the columns"),
    ],
)
def test_the_wrong_kind_of_file_is_refused(file, read, text, cause):
    with pytest.raises(InputError, match=f"file: .*{cause}"):
        list(read(file(text)))


@pytest.mark.parametrize(
    ("name", "count"),
    [("puzzles/lichess-no-header.csv", 1000), ("epd/wac.epd", 300), ("epd/bratko-kopec.epd", 24)],
)
def test_real_puzzle_files_are_read_whole(data, name, count):
    assert len(list(read_puzzles(data / name, skips=Skips(strict=True)))) == count


def test_reading_and_checking_do_not_import_torch():
    code = "import sys, llmenv.games.chess.checking, llmenv.games.chess.files; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
