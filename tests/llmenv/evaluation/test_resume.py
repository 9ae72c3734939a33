"""Nothing that was paid for is lost."""

import itertools
import json
import random
import re
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import chess.pgn
import pytest
import torch

from llmenv import InputError, RunError, evaluate, make, train
from llmenv.cli import main
from llmenv.games.chess.engine import Engine
from tests.support import models
from tests.support.endpoint import serve, tagged
from tests.support.runs import ENVIRONMENT
from tests.support.stockfish import needs_stockfish

pytest.importorskip("openai")

PUZZLES = "6k1/5ppp/8/8/8/8/8/R3K3 w - - bm Ra8;\n6k1/5ppp/8/8/8/8/8/R3K3 w - - bm Kd1;\n" * 3
PRICES = ",input_price=10,output_price=100"  # The mock's replies cost 0.002 each.


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    Path("puzzles.epd").write_text(PUZZLES)


def saved_games(path):
    with Path(path).open() as file:
        return list(iter(lambda: chess.pgn.read_game(file), None))


def failing_after(count, failure=(403, {})):
    calls = itertools.count()
    return lambda prompt: tagged(prompt) if next(calls) < count else failure


def without_times(text):
    return re.sub(r'"seconds_per_move": [^,}\n]+', "", text)


def test_killed_at_random_moments_it_ends_as_an_unbroken_run_and_repeats_only_what_was_in_flight():
    rng, victim = random.Random(0), {}

    def respond(prompt):
        if len(server.requests) >= victim.get("at", 10**9):
            victim["process"].kill()
        time.sleep(rng.random() / 200)
        fen = re.search(r"\S+/\S+ [wb] \S+ \S+ \d+ \d+", prompt)
        return tagged(prompt) if fen and sum(map(ord, fen[0])) % 5 else "<answer>Kxh9</answer>"

    options = [
        "--limit=20",
        "--games=6",
        "--max-moves=12",
        "--puzzles=puzzles.epd",
        "--format=dialogue",
        "--attempts=2",
    ]
    with serve(respond) as server:
        player = f"{server.url},concurrency=3{PRICES}"
        assert main(["eval", player, *options, "--out=whole"]) == 0
        needed = Counter(json.dumps(each["messages"]) + str(each["seed"]) for each in server.requests)
        server.requests.clear()
        arguments = [player, *options, "--out=parts"]
        for moment in (rng.randrange(5, 25), rng.randrange(40, needed.total() - 5)):
            victim["at"] = moment
            command = [sys.executable, "-m", "llmenv", "eval", *arguments]
            process = victim["process"] = subprocess.Popen(command, env=ENVIRONMENT | {"no_proxy": "127.0.0.1"})
            assert process.wait(200) == -signal.SIGKILL
            arguments = ["--resume=parts"]
        victim.pop("at")
        with Path("parts/journal.jsonl").open("a") as journal:
            journal.write('{"key": 12, "te')
        assert main(["eval", *arguments]) == 0
        asked = Counter(json.dumps(each["messages"]) + str(each["seed"]) for each in server.requests)
    assert asked.keys() == needed.keys() and 0 < (asked - needed).total() <= 2 * 3
    for name in ("result.json", "games.pgn"):
        assert without_times(Path("parts", name).read_text()) == without_times(Path("whole", name).read_text())
    for name in ("answers.jsonl", "puzzles.jsonl"):
        assert sorted(Path("parts", name).read_text().splitlines()) == sorted(
            Path("whole", name).read_text().splitlines()
        )


def test_a_refusal_of_the_key_keeps_the_games_so_far(capsys):
    with serve(failing_after(30)) as server:
        assert main(["eval", server.url, "--samples=0", "--games=4", "--save-games=games.pgn", "--json"]) == 1
    out, err = capsys.readouterr()
    assert "403" in err and "403" in json.loads(out)["stopped"]
    games = saved_games("games.pgn")
    assert [(game.headers["Result"], game.headers["Termination"]) for game in games] == [("*", "unterminated")] * 4
    assert sum(len(list(game.mainline_moves())) - 4 for game in games) >= 2 * 26


def test_ctrl_c_keeps_the_puzzles_so_far():
    calls = itertools.count()

    def tiring(games, mask):
        if next(calls) == 2:
            raise KeyboardInterrupt
        return games.random_moves(mask)

    with pytest.raises(KeyboardInterrupt) as caught:
        evaluate(tiring, samples=0, puzzles="puzzles.epd", batch=2)
    assert (caught.value.result.puzzles.total, caught.value.result.stopped) == (4, "interrupted")


@pytest.mark.parametrize("failure", [(403, {}), (500, {})])
def test_older_files_stay_until_there_is_a_reply(failure):
    Path("kept.jsonl").write_text("earlier")
    with serve(failing_after(0, failure)) as server:
        assert main(["eval", f"{server.url},retries=0", "--limit=3", "--save-answers=kept.jsonl"]) == 1
    assert Path("kept.jsonl").read_text() == "earlier"


def test_first_tries_are_saved_before_their_retries():
    calls = itertools.count()
    with serve(lambda _: "?" if next(calls) < 7 else (403, {})) as server, pytest.raises(RunError) as caught:
        evaluate(f"{server.url},concurrency=1", limit=7, save_answers="saved.jsonl")
    assert len(Path("saved.jsonl").read_text().splitlines()) == caught.value.result.validity.first_try.total == 7
    assert caught.value.result.validity.after_retries.total == 0


@needs_stockfish
def test_a_judge_that_dies_takes_no_other_measure_with_it(monkeypatch, capsys):
    score = Engine.score
    monkeypatch.setattr(Engine, "score", lambda self, record: (self.close(), score(self, record))[1])
    assert main(["eval", "greedy", "--limit=2", "--games=2", "--max-moves=3", "--engine=stockfish", "--json"]) == 1
    out, err = capsys.readouterr()
    assert (json.loads(out)["games"]["total"], json.loads(out)["validity"]["centipawn_loss"]) == (2, None)
    assert "stockfish" in err


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_report_that_cannot_be_written_is_named_after_the_result(capsys):
    Path("report.html").write_text("earlier")
    Path("report.html.partial").symlink_to("/dev/full")
    assert main(["eval", "greedy", "--limit=2", "--report=report.html"]) == 1
    out, err = capsys.readouterr()
    assert "Legal at first try" in out and "cannot write report.html: No space left" in err
    assert [(path.name, path.read_text()) for path in Path().glob("report*")] == [("report.html", "earlier")]


def test_a_run_in_which_every_game_was_aborted_fails(capsys):
    with serve(failing_after(0, (500, {}))) as server:
        assert main(["eval", f"{server.url},retries=0", "--samples=0", "--games=2"]) == 1
    assert "no game was finished" in capsys.readouterr().err


def test_the_cost_limit_stops_cleanly_and_can_be_raised(capsys):
    with serve() as server:
        assert (
            main(["eval", f"{server.url},concurrency=2{PRICES}", "--limit=20", "--max-cost=0.01", "--out=a", "--json"])
            == 0
        )
        found, paid = json.loads(capsys.readouterr().out), len(server.requests)
        result = evaluate(resume="a", max_cost=1)
    assert 5 <= paid <= 6 and found["validity"]["first_try"]["total"] == paid and "limit" in found["stopped"]
    assert found["usage"]["cost"] == pytest.approx(0.002 * paid)
    assert (len(server.requests), result.stopped) == (20, None)
    assert (result.usage.prompt_tokens, result.usage.completion_tokens) == (2000, 200)


def test_a_folder_is_neither_overwritten_nor_resumed_with_another_task():
    evaluate("greedy", limit=2, out="a")
    for arguments, cause in [
        ({"player": "greedy", "out": "a"}, "already holds a run"),
        ({"resume": "a", "limit": 3}, "limit is 2"),
        ({"resume": "."}, "nothing to resume"),
        ({"player": "greedy", "out": "b", "max_cost": 1}, "prices"),
    ]:
        with pytest.raises(InputError, match=cause):
            evaluate(**arguments)
    assert not Path("b").exists()


@pytest.mark.parametrize(
    "call",
    [
        lambda: evaluate("random", games=10**9),
        lambda: evaluate("random", samples=10**9),
        lambda: evaluate("random", samples=10**6),
        lambda: evaluate("random", limit=10**9),
        lambda: make("chess", models.tokenizer(), num_envs=10**9),
        lambda: train(settings={"ppo.envs": 10**9}),
    ],
)
def test_absurd_counts_are_refused(call):
    with pytest.raises(InputError, match=r"limit of|less than or equal"):
        call()


def test_running_out_of_memory_names_the_setting():
    with pytest.raises(RunError, match=r"^out of memory: lower --batch$"):
        evaluate(lambda games, mask: torch.empty(2**60, dtype=torch.uint8), limit=1)
