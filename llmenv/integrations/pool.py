"""Many clients, each with a game of its own, on one batch."""

import asyncio
import logging
import random
from typing import Any

import torch

from llmenv.common.errors import InputError, RunError
from llmenv.text import TextEnv

__all__ = ["EnvPool", "PooledEnv"]


class EnvPool:
    """Room for `size` games of `TextEnv(**options)`, for one event loop. Calls that wait together are one step."""

    def __init__(self, size: int, **options: Any) -> None:
        if options.get("color") == "alternate":
            raise InputError("in a pool, color cannot be alternate: use random")
        self.env = TextEnv(num_envs=size, **options)
        self.free = list(range(size))[::-1]
        self.seeds = random.Random(options.get("seed", 0))
        self._calls: list[tuple[str, int, Any, asyncio.Future[Any]]] = []
        self._worker: asyncio.Task[None] | None = None

    def open(self) -> "PooledEnv":
        return PooledEnv(self)

    async def call(self, method: str, row: int, argument: Any) -> Any:
        future = asyncio.get_running_loop().create_future()
        self._calls.append((method, row, argument, future))
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        return await future

    async def _work(self) -> None:
        while self._calls:
            method = self._calls[0][0]
            # A row's calls keep their order, even if a client has left one behind.
            first = {call[1]: call for call in reversed(self._calls)}
            batch = {row: call for row, call in first.items() if call[0] == method}
            self._calls = [call for call in self._calls if batch.get(call[1]) is not call]
            work = asyncio.to_thread(self._run, method, {row: call[2] for row, call in batch.items()})
            (outcome,) = await asyncio.gather(work, return_exceptions=True)
            if isinstance(outcome, BaseException):
                outcome = self._abandon(method, list(batch), outcome)
            for row, (*_, future) in batch.items():
                if future.cancelled():
                    continue
                if isinstance(outcome, BaseException):
                    future.set_exception(outcome)
                else:
                    future.set_result(outcome[row])

    def _abandon(self, method: str, rows: list[int], error: BaseException) -> BaseException:
        """End the games of a failed call, which may be left halfway through a move. Returns their clients' error."""
        games = self.env.games
        games.cut = games.cut.index_fill(0, torch.tensor(rows), True)
        if len(rows) == 1:
            return error
        # The error may quote any one of the games.
        logging.getLogger(__name__).error("A %s of %d games failed", method, len(rows), exc_info=error)
        shared = RunError(f"a {method} shared with other games failed with {type(error).__name__}: call reset")
        shared.__cause__ = error
        return shared

    def _run(self, method: str, arguments: dict[int, Any]) -> dict[int, tuple[Any, ...]]:
        if method == "reset":
            results = self.env.reset(list(arguments.values()), {"rows": list(arguments)})
            return dict(zip(arguments, zip(*results, strict=True), strict=True))
        columns = self.env.step([arguments.get(row) for row in range(len(self.env.games))])
        return {row: tuple(column[row] for column in columns) for row in arguments}


class PooledEnv:
    """One game, as `TextEnv` but awaited. It takes a place in its pool from the first reset until `close`."""

    def __init__(self, pool: EnvPool) -> None:
        self.pool = pool
        self._row: int | None = None
        self._playing = False

    async def reset(self, seed: int | None = None) -> tuple[Any, ...]:
        if not isinstance(seed, int | None):
            raise InputError(f"a seed is a whole number, not {type(seed).__name__}")
        if self._row is None:
            if not self.pool.free:
                raise RunError(f"all {len(self.pool.env.games)} games are taken")
            self._row = self.pool.free.pop()
            if seed is None:  # The row's own seed is that of its last client.
                seed = self.pool.seeds.getrandbits(63)
        row, self._playing = self._row, False
        result = await self.pool.call("reset", row, seed)
        self._playing = self._row == row
        return result

    async def step(self, text: str) -> tuple[Any, ...]:
        if not isinstance(text, str):
            raise InputError(f"a step takes the reply as a string, not {type(text).__name__}")
        if self._row is None or not self._playing:
            raise InputError("no game is in progress: call reset")
        try:
            result = await self.pool.call("step", self._row, text)
        except Exception:
            self._playing = False
            raise
        if result[2] or result[3]:
            self._playing = False
        return result

    def close(self) -> None:
        if self._row is not None:
            self.pool.free.append(self._row)
            self._row = None
