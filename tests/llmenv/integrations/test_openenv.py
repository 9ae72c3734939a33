import asyncio
import random
import subprocess
import sys
from contextlib import closing
from http.client import HTTPConnection

import chess
import pytest

from tests.support.runs import ENVIRONMENT

GenericEnvClient = pytest.importorskip("openenv").GenericEnvClient


@pytest.fixture(scope="module")
def url():
    command = [sys.executable, "-m", "llmenv", "serve", "--port=0", "--max-games=32", "--opponent=search"]
    with subprocess.Popen(command, env=ENVIRONMENT, stderr=subprocess.PIPE, text=True) as server:
        try:
            line = next(line for line in server.stderr if line.startswith("Serving"))
            assert "http://127.0.0.1:" in line
            yield line.split()[-1]
        finally:
            server.kill()


def test_32_clients_play_whole_games_at_once_and_one_more_is_refused(url):
    async def play(seed, together):
        rng, board = random.Random(seed), chess.Board()
        async with GenericEnvClient(base_url=url) as client:
            result = await client.reset(seed=seed)
            await together.wait()
            await together.wait()
            while not result.done:
                assert board.fen() == result.observation["info"]["fen"]
                result = await client.step(
                    {"text": f"<answer>{board.san_and_push(rng.choice([*board.legal_moves]))}</answer>"}
                )
                if board.fen() != result.observation["info"]["fen"]:
                    board.push_san(result.observation["messages"][-1]["content"].split()[4].rstrip("."))
        outcome = board.outcome(claim_draw=True)
        assert result.reward == {True: 1, False: -1, None: 0}[outcome.winner]
        return board.fen()

    async def knock(together):
        await together.wait()
        try:
            with pytest.raises(Exception, match=r"(?i)capacity|1000"):
                async with GenericEnvClient(base_url=url) as client:
                    await client.reset()
        finally:
            await together.wait()

    async def play_all():
        together = asyncio.Barrier(33)
        return await asyncio.gather(knock(together), *(play(seed, together) for seed in range(32)))

    assert len(set(asyncio.run(play_all())[1:])) == 32


def test_an_overlong_reply_is_refused_and_the_game_goes_on(url):
    async def play():
        async with GenericEnvClient(base_url=url) as client:
            await client.reset(seed=0)
            with pytest.raises(RuntimeError, match="at most 100,000"):
                await client.step({"text": "e" * 100_001})
            return await client.step({"text": "<answer>e4</answer>"})

    assert not asyncio.run(play()).observation["info"]["illegal"]


def test_a_lone_surrogate_does_not_break_a_game(url):
    async def play():
        async with GenericEnvClient(base_url=url) as client:
            await client.reset(seed=0, episode_id="\udc00")
            replies = ["\ud83d <answer>e4</answer>", "<answer>\ud83d</answer>", "😀 <answer>Nf3</answer>"]
            steps = [(await client.step({"text": text})).observation for text in replies]
            assert [step["info"]["illegal"] for step in steps] == [False, True, False]
            assert "😀" in str(steps[-1]["messages"]) and (await client.state())["step_count"] == 3

    asyncio.run(play())


def test_a_reset_without_a_seed_starts_a_new_game(url):
    async def play(move):
        async with GenericEnvClient(base_url=url) as client:
            assert (await client.reset()).observation["info"]["fen"] == chess.STARTING_FEN
            return (await client.step({"text": f"<answer>{move}</answer>"})).observation["messages"]

    asyncio.run(play("h4"))
    assert "h4" not in str(asyncio.run(play("e4")))


@pytest.mark.parametrize(
    ("host", "origin", "allowed"),
    [
        ("127.0.0.1", None, True),
        ("localhost", "http://localhost:{port}", True),
        ("127.0.0.1", "https://page.example", False),
        ("127.0.0.1", "http://127.0.0.1:1", False),
        ("127.0.0.1", "null", False),
        ("page.example", "http://page.example:{port}", False),  # A name that was pointed at this machine.
        ("page.example", None, False),
    ],
)
def test_web_pages_are_refused(url, host, origin, allowed):
    port = int(url.rpartition(":")[2])
    headers = {"Host": f"{host}:{port}"} | ({"Origin": origin.format(port=port)} if origin else {})
    upgrade = {"Connection": "Upgrade", "Upgrade": "websocket", "Sec-WebSocket-Version": "13"}
    upgrade["Sec-WebSocket-Key"] = "A" * 22 + "=="
    for method, path, more, success in (("POST", "/reset", {}, 200), ("GET", "/ws", upgrade, 101)):
        with closing(HTTPConnection("127.0.0.1", port)) as connection:
            connection.request(method, path, headers=headers | more)
            assert connection.getresponse().status == (success if allowed else 403)
