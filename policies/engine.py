"""Chess engines that speak UCI, as judges of positions and as players."""

import asyncio
import os
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Coroutine, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

import chess
import chess.engine
import torch
from torch import Tensor

from llmenv.games.chess.fen import parse_fen
from llmenv.games.errors import InputError, RunError
from llmenv.games.game import NO_MOVE
from llmenv.games.games import Games
from llmenv.games.quoting import printable, quote
from llmenv.games.record import Record
from llmenv.policies.options import pop_count, pop_seconds, split_options

Result = TypeVar("Result")

DEFAULT_DEPTH = 12
DEFAULT_TIMEOUT = 60.0
_DEBIAN_GAMES = "/usr/games"  # Where Debian installs engines. It is often missing from PATH.


class EngineScore(NamedTuple):
    """How good a position is for the side to move. One of the two fields is None."""

    centipawns: int | None
    mate: int | None = None
    """Moves until mate: above 0 if the side to move gives it, and 0 if that side is mated already."""

    def capped(self, limit: int = 1000) -> int:
        """Centipawns within ±`limit`. A mate is worth the limit."""
        if self.centipawns is None:
            return limit if (self.mate or 0) > 0 else -limit
        return max(-limit, min(limit, self.centipawns))


class Engine:
    """One UCI process. Each search starts from an empty hash table, so none depends on earlier ones.

    An engine that hangs, dies or breaks the protocol is killed, and the call raises `RunError`. The process
    also ends with `close`, a `with` block, garbage collection, or Python's exit. Threads may share an engine:
    their searches take turns.

    Args:
        command: The program and its arguments. No shell reads it.
        depth, nodes, seconds: Limits on each search. With none of them, the depth is 12.
        options: UCI options, such as `{"Skill Level": 3}`.
        timeout: The seconds that the engine may take to start, or for a search beyond `seconds`.
    """

    def __init__(
        self,
        command: str = "stockfish",
        *,
        depth: int | None = None,
        nodes: int | None = None,
        seconds: float | None = None,
        options: Mapping[str, str | int | bool] | None = None,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> None:
        arguments = _locate(command)
        self.command, self.timeout = command, timeout + (seconds or 0)
        depth = depth if depth or nodes or seconds else DEFAULT_DEPTH
        self.limit = chess.engine.Limit(time=seconds, depth=depth, nodes=nodes)
        self._turn, self._process = threading.Lock(), _Process()
        self._finalizer = weakref.finalize(self, self._process.stop)
        try:
            self._protocol = self._wait(self._process.start(arguments, options or {}))
        except RunError as error:
            raise InputError(str(error)) from None
        self.name = printable(self._protocol.id.get("name", command))

    @classmethod
    def parse(cls, text: str) -> Self:
        """Start the engine that a text such as `uci:stockfish,skill=3,depth=8` names. `uci:` is optional.

        The options are `depth`, `nodes`, `seconds`, `timeout`, `skill`, `elo`, and any of the engine's own.
        """
        command, given = split_options(text.removeprefix("uci:"))
        depth, nodes = pop_count(given, "depth"), pop_count(given, "nodes")
        seconds, timeout = pop_seconds(given, "seconds"), pop_seconds(given, "timeout") or DEFAULT_TIMEOUT
        options: dict[str, str | int | bool] = {}
        if (skill := pop_count(given, "skill", least=0)) is not None:
            options["Skill Level"] = skill
        if (elo := pop_count(given, "elo")) is not None:
            options |= {"UCI_LimitStrength": True, "UCI_Elo": elo}
        return cls(command, depth=depth, nodes=nodes, seconds=seconds, options=options | given, timeout=timeout)

    def score(self, record: Record) -> EngineScore:
        """The value of the position at the end of `record`, for the side to move."""
        board = _board(record)
        if not any(board.legal_moves):
            return EngineScore(None, 0) if board.is_check() else EngineScore(0)
        info = self._wait(self._protocol.analyse(board, self.limit, game=object(), info=chess.engine.Info.SCORE))
        if "score" not in info:
            raise RunError(f"the engine {quote(self.command)} gave no score for {board.fen()}")
        return EngineScore(info["score"].relative.score(), info["score"].relative.mate())

    def best_move(self, record: Record) -> str | None:
        """The engine's move in UCI, or None if it has none."""
        move = self._wait(self._protocol.play(_board(record), self.limit, game=object())).move
        return move.uci() if move else None

    def close(self) -> None:
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _wait(self, work: Coroutine[Any, Any, Result]) -> Result:
        with self._turn:
            if not self._finalizer.alive:
                work.close()
                raise RunError(f"the engine {quote(self.command)} has been closed")
            try:
                return asyncio.run_coroutine_threadsafe(self._process.watch(work), self._process.loop).result(
                    self.timeout
                )
            except TimeoutError:
                cause = f"did not answer within {self.timeout:g} s (raise the limit with timeout=SECONDS)"
            except chess.engine.EngineTerminatedError as error:
                cause = f"died: {error}"
            except (chess.engine.EngineError, OSError) as error:
                cause = f"failed: {str(error).partition(' (available options')[0]}"
            self.close()
            raise RunError(f"the engine {quote(self.command)} {cause}")


class EnginePlayer:
    """Plays an engine's moves, one row after another."""

    on_host = True

    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    def __call__(self, games: Games, mask: Tensor) -> Tensor:
        rows, chosen = mask.nonzero().flatten().tolist(), [NO_MOVE] * len(games)
        words, legal = games.game.notation("uci").words, games.game.legal(games.state, games.game.max_legal).tolist()
        for row, record in zip(rows, games.records(rows), strict=True):
            best = self.engine.best_move(record)
            chosen[row] = next((move for move in legal[row] if words[move] == best), NO_MOVE)
        return torch.tensor(chosen, device=games.device)

    def close(self) -> None:
        self.engine.close()


class _Process:
    """The engine's process, and a thread that talks to it.

    python-chess's `SimpleEngine` waits for ever on a search that has no time limit, and its thread keeps
    Python from exiting.
    """

    def __init__(self) -> None:
        self.loop, self._owner = asyncio.new_event_loop(), os.getpid()
        self.loop.set_exception_handler(lambda *_: None)  # The caller gets each failure once, as a `RunError`.
        self._running: tuple[asyncio.SubprocessTransport, chess.engine.UciProtocol] | None = None
        self._thread = threading.Thread(target=self._serve, name="llmenv engine", daemon=True)
        self._thread.start()

    async def start(self, arguments: list[str], options: Mapping[str, str | int | bool]) -> chess.engine.UciProtocol:
        self._running = await chess.engine.UciProtocol.popen(arguments, setpgrp=True, stderr=subprocess.DEVNULL)
        _, protocol = self._running
        await protocol.initialize()
        await protocol.configure(options)
        return protocol

    async def watch(self, work: Coroutine[Any, Any, Result]) -> Result:
        """Do some work, unless the process ends first: python-chess misses a death at some moments."""
        if self._running is None:
            return await work
        task, ended = asyncio.ensure_future(work), self._running[1].returncode
        either: list[asyncio.Future[Any]] = [task, ended]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise chess.engine.EngineTerminatedError(f"exit code {ended.result()}")
        return task.result()

    def stop(self) -> None:
        if os.getpid() != self._owner:  # A forked worker must leave its parent's engine alone.
            return
        self.loop.call_soon_threadsafe(self.loop.stop)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _serve(self) -> None:
        self.loop.run_forever()
        self.loop.run_until_complete(self._kill())
        self.loop.close()

    async def _kill(self) -> None:
        work = asyncio.all_tasks() - {asyncio.current_task()}
        if self._running is not None:
            transport, protocol = self._running
            with suppress(ProcessLookupError, PermissionError):
                if sys.platform == "win32":
                    transport.kill()
                else:  # The whole group, since the command may be a script that started the engine.
                    os.killpg(transport.get_pid(), signal.SIGKILL)
            await asyncio.wait([protocol.returncode], timeout=5)
            transport.close()
        for task in work:
            task.cancel()
        await asyncio.gather(*work, return_exceptions=True)


def _locate(command: str) -> list[str]:
    try:
        program, *arguments = [command] if os.path.isfile(command) else shlex.split(command)  # noqa: PTH113
    except ValueError:
        raise InputError(f"cannot read the engine command {quote(command)}: write it as in uci:stockfish") from None
    search = os.pathsep.join([*os.get_exec_path(), _DEBIAN_GAMES])
    found = shutil.which(Path(program).expanduser() if program.startswith("~") else program, path=search)
    if found is None:
        raise InputError(f"cannot find the engine {quote(program, 200)}: it is no program on PATH or in /usr/games")
    return [os.fspath(found), *arguments]


def _board(record: Record) -> chess.Board:
    board = chess.Board() if record.start is None else parse_fen(record.start)
    for move in record.moves:
        board.push(chess.Move.from_uci(move))
    return board
