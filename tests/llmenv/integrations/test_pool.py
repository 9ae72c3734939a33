import asyncio

import chess
import pytest

from llmenv import InputError, RunError
from llmenv.integrations.pool import EnvPool


def test_a_reset_without_a_seed_owes_nothing_to_the_rows_last_client():
    async def second_start(first_seed):
        pool = EnvPool(1, random_plies=8)
        first = pool.open()
        _, before = await first.reset(first_seed)
        first.close()
        _, after = await pool.open().reset()
        assert after != before
        return after

    assert asyncio.run(second_start(1)) == asyncio.run(second_start(2))


def test_after_a_failed_reset_no_step_shows_the_rows_last_game(monkeypatch):
    async def play():
        pool = EnvPool(1)
        first, second = pool.open(), pool.open()
        await first.reset(0)
        await first.step("<answer>h4</answer>")
        first.close()
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(pool.env, "reset", lambda *_: 1 / 0)
            await second.reset(0)
        with pytest.raises(InputError, match="call reset"):
            await second.step("<answer>e4</answer>")
        assert (await second.reset())[1]["fen"] == chess.STARTING_FEN

    asyncio.run(play())


def test_a_shared_failure_quotes_no_game_and_spares_those_outside_it():
    async def play():
        pool = EnvPool(3, rewards={"bad": lambda turn: float("nan") if turn.move == "h4" else 0.0})
        games = [pool.open() for _ in range(3)]
        await asyncio.gather(*(game.reset(0) for game in games))
        steps = (games[0].step("<answer>h4</answer>"), games[1].step("<answer>e4</answer>"))
        for error in await asyncio.gather(*steps, return_exceptions=True):
            assert isinstance(error, RunError) and "h4" not in str(error) and "h4" in str(error.__cause__)
        with pytest.raises(InputError, match="call reset"):
            await games[1].step("<answer>d4</answer>")
        await games[1].reset(0)
        assert await games[1].step("<answer>d4</answer>") == await games[2].step("<answer>d4</answer>")

    asyncio.run(play())
