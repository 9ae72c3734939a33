import argparse
import json

import pytest
from chess import STARTING_FEN as FEN

from llmenv.cli import check as command
from llmenv.common.errors import InputError
from llmenv.games.chess.checking import check


@pytest.fixture
def file(tmp_path):
    def write(*lines):
        text = "\n".join(line if isinstance(line, str) else json.dumps(line) for line in lines)
        (tmp_path / "answers").write_text(text, "utf-8")
        return tmp_path / "answers"

    return write


@pytest.fixture
def run(capsys):
    def run(*arguments):
        parser = argparse.ArgumentParser()
        command.add_arguments(parser)
        command.run(parser.parse_args(map(str, arguments)))
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize(
    ("lines", "options"),
    [
        (["fen,answer", f"{FEN},e4"], {}),
        (["Run 7", "Move;Model Response;Position", f"d4;e4;{FEN}"], {}),
        ([f"{FEN}\te4"], {}),
        ([f"7,{FEN},e4"], {"fen_column": "2", "answer_column": "3"}),
        (["where,said", f"{FEN},e4"], {"fen_column": "where", "answer_column": "said"}),
        ([{"FEN": FEN, "completion": "e4"}], {}),
    ],
)
def test_columns_are_found_by_usual_or_given_names(file, lines, options):
    assert [row.verdict.move for row in check(file(*lines), strict=True, **options).rows] == ["e2e4"]


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        ("fen,said", "among 'fen', 'said'; choose one with --answer-column"),
        ("fen,answer,Answer", "2 columns"),
    ],
)
def test_an_unclear_column_is_refused_with_the_remedy(file, header, cause):
    with pytest.raises(InputError, match=cause):
        check(file(header, f"{FEN},e4"))


def test_empty_answers_failed_requests_and_bad_records_are_counted_apart(file):
    path = file(
        {"fen": FEN, "answer": "e4", "error": None},
        {"fen": FEN, "answer": "g1f3"},
        {"fen": FEN, "answer": "e5"},
        {"fen": FEN, "answer": ""},
        {"fen": FEN, "answer": None},
        {"fen": FEN, "answer": None, "error": "timeout"},
        {"fen": "nonsense", "answer": "e4"},
        {"fen": FEN},
        '{"fen": "cut off',
    )
    result = check(path)
    assert result.counts == {"legal": 2, "illegal": 1, "ambiguous": 0, "malformed": 2}
    assert (result.legal.value, result.standard.value, result.failed_requests) == (0.4, 0.2, 1)
    assert [skip.line for skip in result.skipped.first] == [7, 8, 9]
    with pytest.raises(InputError, match="answers, line 7: bad FEN"):
        check(path, strict=True)


def test_json_output_is_one_object_with_every_row(file, run):
    report = json.loads(run(file("fen,answer", f"{FEN},Nf3", f"{FEN},", "bad,e4"), "--json"))
    assert [(row["verdict"], row["move"]) for row in report["rows"]] == [
        ("legal", "g1f3"),
        ("malformed", None),
    ]
    assert (report["legal"]["total"], report["skipped"]["count"]) == (2, 1)


def test_a_template_gives_the_markers(file, run):
    path = file({"fen": FEN, "answer": "e4 is dull; ergo Nf3; then d4"})
    assert json.loads(run(path, "--answer", "ergo {move};", "--json"))["rows"][0]["move"] == "g1f3"


def test_the_table_shows_model_text_as_text(file, run):
    output = run(file(*({"fen": FEN, "answer": answer} for answer in ["e4", "[/red]", "\x1b[2J\ud800"])))
    assert "[/red]" in output
    assert r"\x1b[2J\ud800" in output
    assert "\x1b" not in output
    assert "6.1%–79.2%" in output


def test_a_log_of_only_failed_requests_has_no_rate(file, run):
    output = run(file({"fen": FEN, "answer": None, "error": "timeout"}))
    assert "Failed requests, left out of every rate: 1" in output
    assert "%" not in output


@pytest.mark.parametrize(("name", "count"), [("chessarena.jsonl", 307), ("pgn-continuations.csv", 150)])
def test_real_logs_are_read_without_options(data, name, count):
    assert len(check(data / "answers" / name, strict=True).rows) == count


def test_replies_that_were_cut_off_or_refused_count_against_the_model(file, run):
    lost = [{"fen": FEN, "answer": None, "reply": "e4", "error": error} for error in ("cut off", "refused", "HTTP 500")]
    path = file({"fen": FEN, "answer": "e4"}, lost[0], *lost)
    report = json.loads(run(path, "--json"))
    assert (report["legal"]["value"], report["standard"]["total"]) == (0.25, 4)
    assert (report["cut_off"], report["refused"], report["failed_requests"]) == (2, 1, 1)
    assert "cut off" in run(path, "--show", 0)


def test_the_only_field_with_fens_is_the_position(file):
    assert check(file({"input": FEN, "answer": "e4"})).legal.value == 1


def test_a_log_with_colour_codes_is_text(tmp_path):
    (tmp_path / "log.csv").write_text("fen,answer\n4k3/8/8/8/8/8/8/4K2R w K - 0 1,\x1b[32mRh8+\x1b[0m\n")
    assert [row.verdict.move for row in check(tmp_path / "log.csv").rows] == ["h1h8"]
