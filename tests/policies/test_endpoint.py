import itertools
import json
import os
import socket
import subprocess
import sys
import threading
import time

import chess
import pytest
import torch

from llmenv.catalog import find_game
from llmenv.common.errors import InputError, RunError
from llmenv.evaluation import evaluate
from llmenv.games import Games, Starts
from llmenv.players import find_player
from llmenv.policies.endpoint import warn_of_stranger
from tests.support import models
from tests.support.endpoint import first_legal, serve, tagged

pytest.importorskip("openai")

CHESS = find_game("chess")
KEY = "sk-test-0123456789"


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("no_proxy", "127.0.0.1")


def test_the_last_tagged_move_counts_and_other_spellings_are_only_readable():
    replies = iter(["<answer>e5</answer>? No: <answer> e4 </answer>", "e4", "<answer>e2e4</answer>", "<answer>e4", ""])
    with serve(lambda _: next(replies)) as server:
        validity = evaluate(f"{server.url},concurrency=1", positions=[chess.STARTING_FEN] * 5, attempts=1).validity
    assert [each.move for each in validity.answers] == ["e2e4", None, None, None, None]
    assert [each.readable for each in validity.answers] == [True, True, True, True, False]
    assert {(each["path"], each["model"], each["authorization"]) for each in server.requests} == {
        ("/v1/chat/completions", "mock", f"Bearer {KEY}")
    }


def test_a_transcript_goes_to_the_completions_api():
    with serve(lambda _: " Nf3 Nc6 2. e4") as server:
        result = evaluate(server.url, format="pgn", positions=chess.STARTING_FEN, temperature=0.5)
    (request,) = server.requests
    assert (request["path"], request["temperature"]) == ("/v1/completions", 0.5)
    assert request["prompt"].endswith("1.")
    assert result.validity.answers[0].move == "g1f3"


def test_an_illegal_answer_is_tried_again_with_another_seed():
    replies = iter(["<answer>Ke2</answer>", "<answer>e4</answer>"])
    with serve(lambda _: next(replies)) as server:
        validity = evaluate(server.url, positions=[chess.STARTING_FEN]).validity
    assert (validity.legal_rate, validity.after_retries.value) == (0, 1)
    assert len({request["seed"] for request in server.requests}) == 2


def test_a_busy_server_is_asked_again():
    calls = itertools.count()
    with serve(lambda prompt: (429, {}) if next(calls) < 2 else tagged(prompt)) as server:
        validity = evaluate(server.url, limit=1).validity
    assert (validity.legal_rate, validity.failed_requests, len(server.requests)) == (1, 0, 3)


@pytest.mark.parametrize("fault", [(500, {"error": f"bad key {KEY}"}), (200, {"choices": []}), (200, "text")])
def test_a_failed_request_is_no_illegal_move_and_shows_no_key(fault, tmp_path):
    saved, report = tmp_path / "answers.jsonl", tmp_path / "report.html"
    with serve(lambda prompt: fault if " b " in prompt else f"{KEY} {tagged(prompt)}") as server:
        result = evaluate(f"{server.url},retries=0", limit=12, save_answers=saved)
    result.save_report(report)
    black = sum(" b " in json.loads(line)["fen"] for line in saved.read_text().splitlines())
    assert 0 < black == result.validity.failed_requests == 12 - result.validity.first_try.total
    assert result.validity.legal_rate == 1
    assert KEY not in saved.read_text() + report.read_text() + json.dumps(result.to_dict())


def test_a_failed_request_is_no_forfeit():
    with serve(lambda prompt: (500, {}) if " b " in prompt else tagged(prompt)) as server:
        match = evaluate(f"{server.url},retries=0", samples=0, games=4, max_moves=2).games
        player, games = find_player(f"{server.url},retries=0", CHESS), Games(CHESS, 1, Starts.random(CHESS, (1, 1)))
        with pytest.raises(RunError, match="HTTP 500"):
            player(games, torch.tensor([True]))
    assert (match.aborted, [(game.side, game.outcome) for game in match.played]) == (2, [("white", "truncated")] * 2)


def test_a_server_that_goes_away_stops_the_run_and_earlier_answers_are_saved(tmp_path):
    calls = itertools.count()
    with (
        serve(lambda prompt: tagged(prompt) if next(calls) < 3 else (503, {})) as server,
        pytest.raises(RunError, match="in a row"),
    ):
        evaluate(f"{server.url},retries=0,concurrency=1", limit=100, save_answers=tmp_path / "saved")
    rows = [json.loads(line) for line in (tmp_path / "saved").read_text().splitlines()]
    assert [row["answer"] for row in rows[:4]] == [*(first_legal(row["fen"]) for row in rows[:3]), None]


def test_a_refused_key_stops_at_once_and_is_not_shown():
    with serve(lambda _: (401, {"error": f"{KEY} is wrong"})) as server, pytest.raises(RunError) as caught:
        evaluate(server.url, limit=1)
    assert "401" in str(caught.value)
    assert KEY not in str(caught.value)


def test_a_server_that_wants_max_completion_tokens_gets_it():
    refusal = (400, {"error": {"message": "Use 'max_completion_tokens' instead."}})
    with serve(lambda prompt: refusal if "max_tokens" in server.requests[-1] else tagged(prompt)) as server:
        assert evaluate(f"{server.url},concurrency=1,max_tokens=99", limit=2).validity.legal_rate == 1
    assert [request.get("max_completion_tokens") for request in server.requests] == [None, 99, 99]


def test_concurrency_is_used_and_bounded():
    together, running, most = threading.Barrier(3, timeout=20), [], []

    def respond(prompt):
        running.append(prompt)
        most.append(len(running))
        together.wait()
        running.pop()
        return tagged(prompt)

    with serve(respond) as server:
        assert evaluate(f"{server.url},concurrency=3", limit=9).validity.legal_rate == 1
    assert max(most) == 3


@pytest.mark.parametrize(
    ("tail", "cause"),
    [
        ("", "name the model.*one, two"),
        (",model=a,api=grpc", "api must"),
        (f",key={KEY}", "'key'"),
        ("?key=1", "query"),
        (",concurency=2", "did you mean concurrency"),
        (",input_price=1", "both"),
    ],
)
def test_a_bad_endpoint_is_bad_input(tail, cause):
    with serve(models=("one", "two")) as server, pytest.raises(InputError, match=cause) as caught:
        find_player(server.url + tail, CHESS)
    assert KEY not in str(caught.value)


def test_a_closed_port_is_bad_input():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        with pytest.raises(InputError, match="cannot use the endpoint"):
            find_player(f"http://127.0.0.1:{unheard.getsockname()[1]}/v1", CHESS)


def test_without_the_client_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "openai", None)
    with serve() as server, pytest.raises(InputError, match="`endpoint` extra"):
        find_player(server.url, CHESS)


def test_transformers_serve_gives_the_greedy_text_of_the_model(tmp_path):
    for package in ("fastapi", "uvicorn"):
        pytest.importorskip(package)
    folder = str(models.save_model(tmp_path / "model", "bpe", "llama"))
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = ["--host", "127.0.0.1", "--port", str(port), "--device", "cpu", "--dtype", "float32"]
    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", folder, *options]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    with (
        (tmp_path / "log").open("w") as log,
        subprocess.Popen(command, env=environment, stdout=log, stderr=log) as server,
    ):
        try:
            for _ in range(1200):
                assert server.poll() is None, (tmp_path / "log").read_text()
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.1)
            url, shared = f"http://127.0.0.1:{port}/v1,model={folder},max_tokens=6", {"temperature": 0, "attempts": 1}
            chat = evaluate(url, limit=3, **shared).validity
            (continued,) = evaluate(url, format="pgn", plies=(0, 0), limit=1, **shared).validity.answers
        finally:
            server.kill()
    tokenizer = models.tokenizer("bpe")
    prompt = tokenizer("1.", return_tensors="pt")
    expected = models.model(tokenizer, "llama").generate(**prompt, max_new_tokens=6, do_sample=False)
    assert continued.reply == tokenizer.decode(expected[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)
    assert (chat.failed_requests, chat.cut_off) == (0, 3)


def message(content, finish="stop", **more):
    return {"message": {"role": "assistant", "content": content, **more}, "finish_reason": finish}


@pytest.mark.parametrize(
    ("choice", "outcome"),
    [
        (message([{"type": "thinking", "thinking": []}, {"type": "text", "text": "<answer>e4</answer>"}]), "legal"),
        (message("<think><answer>d4</answer>?</think><answer>e4</answer>, as", "length"), "legal"),
        (message(None, "length", reasoning_content="The centre"), "cut_off"),
        (message("<think><answer>d4</answer> or", "length"), "cut_off"),
        (message("I play <answer>e", "length"), "cut_off"),
        (message(None, refusal="No."), "refused"),
        (message([{"type": "refusal", "refusal": "No."}]), "refused"),
        (message("", "content_filter"), "refused"),
        ((400, {"error": {"code": "content_filter", "message": "No."}}), "refused"),
        (message("", "error") | {"error": {"code": 502}}, "failed_requests"),
        ((200, {"error": {"code": 502}}), "failed_requests"),
    ],
)
def test_what_is_no_answer_is_counted_apart_and_never_as_illegal(choice, outcome):
    replies = iter([choice, "<answer>e4</answer>"])
    with serve(lambda _: next(replies)) as server:
        result = evaluate(f"{server.url},concurrency=1", positions=[chess.STARTING_FEN] * 2, attempts=1)
    found = result.to_dict()["validity"]
    apart = {name: found[name] for name in ("cut_off", "refused", "failed_requests") if found[name]}
    assert (found["legal_rate"], found["variety"]["commonest"].keys()) == (1, {"e4"})
    assert apart == ({} if outcome == "legal" else {outcome: 1})


def test_a_bare_move_is_read_after_reasoning():
    with serve(lambda _: "<think>d4?</think>\n\ne4") as server:
        result = evaluate(server.url, template="{position}", positions=chess.STARTING_FEN)
    assert result.validity.answers[0].move == "e2e4"


def test_a_run_of_nothing_but_cut_off_replies_has_a_result_and_forfeits_no_game(tmp_path):
    with serve(lambda _: message(None, "length")) as server:
        result = evaluate(server.url, limit=3, games=2, attempts=2, report=tmp_path / "report.html")
    found = result.to_dict()
    assert (found["validity"]["cut_off"], found["validity"]["legal_rate"]) == (3, None)
    assert (found["games"]["unanswered"], found["games"]["forfeit_losses"]) == (2, 0)
    assert "cut off by the token limit" in repr(result)


def test_request_fields_can_be_added_and_left_out():
    with serve() as server:
        options = ',top_p=0.9,reasoning_effort=none,stop=["a", "b"],omit=seed+temperature'
        evaluate(server.url + options, limit=1, chat_options={"enable_thinking": False})
    (request,) = server.requests
    assert (request["top_p"], request["reasoning_effort"], request["stop"]) == (0.9, "none", ["a", "b"])
    assert request["chat_template_kwargs"] == {"enable_thinking": False}
    assert not request.keys() & {"seed", "temperature"}


def test_the_timeout_bounds_a_reply_that_trickles_in():
    with serve() as server:
        player = find_player(f"{server.url},timeout=1,retries=1", CHESS)
        server.pause = 0.05
        with pytest.raises(RunError, match="timed out"):
            evaluate(player, limit=1)
    assert len(server.requests) == 2


def test_the_key_is_said_once_to_be_going_to_a_stranger(caplog):
    """Only the names are looked at: nothing is sent."""
    for host in ("localhost", "127.0.0.1", "::1", "api.openai.com", "models.invalid", "models.invalid"):
        warn_of_stranger(host)
    assert [("models.invalid" in record.getMessage()) for record in caplog.records] == [True]
