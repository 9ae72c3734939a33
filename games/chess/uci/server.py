"""Any player as a UCI engine.

One loop owns the protocol. Lines, and the ends of loading and searching, reach it as events from other
threads, so it can answer while a model loads or thinks. Only the worker imports torch.
"""

import os
import random
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from threading import Event, Thread
from typing import Protocol, TextIO

import chess

from llmenv.common.errors import InputError
from llmenv.common.quoting import printable
from llmenv.games.chess.uci.commands import IGNORED, SPINS, Go, describe_move, read_go, read_option, read_position
from llmenv.games.record import Record

_COMMANDS = {"uci", "isready", "setoption", "ucinewgame", "position", "go", "stop", "ponderhit", "quit", "debug"}
_GRACE = 0.2  # Seconds that a model gets after `stop` to finish its move.


class MoveSource(Protocol):
    def search(self, record: Record, temperature: float, threads: int, cancelled: Event) -> str | None:
        """A move in UCI, or None if the player resigns or is `cancelled`. With 0 `threads`, torch chooses."""


@dataclass
class _Search:
    board: chess.Board
    go: Go
    move: Future[str | None]
    cancelled: Event
    held: bool = True
    deadline: float | None = None

    def release(self, seconds: float | None) -> None:
        """Allow the answer to be sent once it is found, or after `seconds`, whichever comes first."""
        self.held = False
        if seconds is not None:
            self.deadline = min(time.monotonic() + seconds, self.deadline or float("inf"))

    def time_left(self) -> float | None:
        return None if self.deadline is None else max(0.0, self.deadline - time.monotonic())

    @property
    def due(self) -> bool:
        return not self.held and (self.move.done() or self.time_left() == 0)


class UciEngine:
    """Serves a player over UCI. If the player fails or runs out of time, the answer is a random legal move."""

    def __init__(self, load: Callable[[], MoveSource], out: TextIO, *, temperature: float, seed: int | None) -> None:
        self._out = out
        self._random = random.Random(seed)
        self._defaults = {"Temperature": 100 * temperature, "Move Overhead": 30, "Threads": 1, "Hash": 16}
        self._options: dict[str, float] = self._defaults | {"Threads": 0}  # Until it is set, torch chooses.
        self._board = chess.Board()
        self._search: _Search | None = None
        self._events: SimpleQueue[str | Future | None] = SimpleQueue()
        self._worker = ThreadPoolExecutor(1)
        self._searcher = self._worker.submit(load)
        self._searcher.add_done_callback(self._events.put)

    def serve(self, lines: Iterable[str]) -> None:
        """Answer commands until `quit` or the last line. If the player cannot be loaded, this raises why."""
        Thread(target=self._listen, args=(lines,), daemon=True).start()
        try:
            while self._handle_event():
                if self._search and self._search.due:
                    self._finish()
            self._finish()
            self._searcher.result()
        finally:
            if self._search:
                self._search.cancelled.set()
            self._worker.shutdown()

    def _listen(self, lines: Iterable[str]) -> None:
        try:
            for line in lines:
                self._events.put(line)
        finally:
            self._events.put(None)

    def _handle_event(self) -> bool:
        """Wait for an event or the search's deadline. False once there will be no more commands."""
        try:
            event = self._events.get(timeout=self._search.time_left() if self._search else None)
        except Empty:
            return True
        if event is self._searcher:
            self._searcher.result()
        if not isinstance(event, str):
            return event is not None
        words = event.split()
        # The protocol says to skip unknown words, and to read on.
        start = next((n for n, word in enumerate(words) if word in _COMMANDS), len(words))
        self._obey(words[start:])
        return words[start : start + 1] != ["quit"]

    def _obey(self, words: list[str]) -> None:
        match words:
            case ["uci", *_]:
                options = [
                    f"option name {name} type spin default {round(self._defaults[name])} min {least} max {most}"
                    for name, (least, most) in SPINS.items()
                ]
                options += [f"option name {name} type {declaration}" for name, declaration in IGNORED.items()]
                self._say("id name llmenv", "id author the llmenv developers", *options, "uciok")
            case ["isready", *_]:
                self._searcher.result()
                self._say("readyok")
            case ["setoption", *rest]:
                try:
                    self._options.update(read_option(rest))
                except InputError as error:
                    self._inform(str(error))
            case ["ucinewgame", *_]:
                self._board = chess.Board()
            case ["position", *rest]:
                try:
                    self._board = read_position(rest)
                except InputError as error:
                    self._inform(f"the position stays as it was: {error}")
            case ["go", *rest]:
                self._finish()
                self._start(read_go(rest, self._board, round(self._options["Move Overhead"])))
            case ["ponderhit", *_] if self._search:
                self._search.release(self._search.go.seconds)
            case ["stop" | "quit", *_] if self._search:
                self._search.release(_GRACE)

    def _start(self, go: Go) -> None:
        searcher, cancelled, fen = self._searcher.result(), Event(), self._board.root().fen()
        record = Record(None if fen == chess.STARTING_FEN else fen, tuple(map(str, self._board.move_stack)))
        if not go.moves:
            cancelled.set()
        temperature = self._options["Temperature"] / 100
        threads = min(int(self._options["Threads"]), _cores())  # More threads than cores only slow torch down.
        move = self._worker.submit(searcher.search, record, temperature, threads, cancelled)
        move.add_done_callback(self._events.put)
        self._search = _Search(self._board, go, move, cancelled)
        if not go.held:
            self._search.release(go.seconds)

    def _finish(self) -> None:
        """Answer the search in progress, if any, waiting for as long as its limits allow."""
        if (search := self._search) is None:
            return
        if search.held:
            search.release(_GRACE)
        try:
            move = search.move.result(search.time_left())
            trouble = "the player gave no move" if move is None else f"{move} is not among the searchmoves"
        except Exception as error:  # A GUI needs its move, whatever went wrong.
            move, trouble = None, f"the player failed: {error}" if search.move.done() else "time ran out"
        search.cancelled.set()
        self._search = None
        if search.go.moves and move not in search.go.moves:
            self._inform(f"{trouble}, so this move is random")
            move = self._random.choice(search.go.moves)
        if move:
            self._say(describe_move(search.board, move))
        self._say(f"bestmove {move or '(none)'}")

    def _inform(self, text: str) -> None:
        self._say(f"info string {printable(text)}")

    def _say(self, *lines: str) -> None:
        print(*lines, sep="\n", file=self._out, flush=True)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
