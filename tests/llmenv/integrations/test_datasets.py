import errno
import json
from pathlib import Path

import chess
import pytest

from llmenv import RunError
from llmenv.cli import main
from llmenv.integrations import datasets
from tests.support import endpoint


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def rows(name):
    return list(map(json.loads, Path(name).read_text().splitlines()))


def test_a_template_over_uci_is_answered_in_uci():
    assert main(["dataset", "random", "--out=a.jsonl", "--limit=20", "--format=uci", "--template={position}"]) == 0
    assert all(chess.Board(row["fen"]).parse_uci(row["completion"].strip()) for row in rows("a.jsonl"))


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
@pytest.mark.parametrize("error", [KeyboardInterrupt(), RunError("it died"), OSError(errno.ENOSPC, "No space")])
def test_an_older_file_is_replaced_only_by_a_whole_one(name, error, monkeypatch):
    if name.endswith("parquet"):
        pytest.importorskip("pyarrow")
    Path(name).write_text("older")
    batches = [datasets.prompt_rows] * 2

    def fail_later(*arguments):
        if not batches:
            raise error
        return batches.pop()(*arguments)

    monkeypatch.setattr(datasets, "prompt_rows", fail_later)
    with pytest.raises((KeyboardInterrupt, RunError)):
        datasets.write_dataset("random", name, limit=64)
    assert {path.name: path.read_text() for path in Path().iterdir()} == {name: "older"}


def test_an_endpoints_replies_are_not_paid_for_twice(capsys):
    budget = [100]

    def respond(prompt):
        budget[0] -= 1
        return endpoint.tagged(prompt) if budget[0] >= 0 else (402, {"error": {"message": "no credit"}})

    with endpoint.serve(respond) as server:
        command = ["dataset", f"{server.url},model=mock,retries=0", "--limit=12"]
        assert main([*command, "--out=whole.jsonl"]) == 0
        needed, budget[0] = 100 - budget[0], 7
        assert main([*command, "--out=a.jsonl"]) != 0
        assert "run this again" in capsys.readouterr().err and not Path("a.jsonl").exists()
        budget[0] = needed - 7
        assert main([*command, "--out=a.jsonl"]) == 0
    assert rows("a.jsonl") == rows("whole.jsonl")
    assert sorted(path.name for path in Path().iterdir()) == ["a.jsonl", "whole.jsonl"]
