"""The game behind the notebook board: it takes the person's commands, and lets players think in a thread."""

from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from copy import deepcopy
from threading import Event, RLock

from llmenv.common.errors import InputError, RunError
from llmenv.games.games import Games
from llmenv.games.match import take_turn
from llmenv.games.player import BasePlayer
from llmenv.playing.seats import Seat, find_side
from llmenv.playing.table import ONE_ROW, Table
from llmenv.policies.lm.thought import Thought

_TOKENS_A_PAUSE = 5  # Between the moves of two players, wait for as long as this many tokens.


class Session:
    """A game in progress. Call each command under `lock`, then `proceed`. An `InputError` changes nothing.

    Args:
        bottom: The side that is drawn at the bottom.
        pace: Seconds to wait after each token, so that the eye can follow a quick model.
        changed: Called, under the lock, whenever there is something new to show.
    """

    def __init__(self, table: Table, seats: list[Seat], bottom: int, pace: float, changed: Callable[[], None]) -> None:
        self.table, self.seats, self.bottom, self.pace, self.changed = table, seats, bottom, pace, changed
        self.models = [seat.player.setup() for seat in seats if seat.player and "on_thought" in seat.player.settings]
        """How each player that shows its turns was set up."""
        self.temperature = self.models[0]["temperature"] if self.models else 1.0
        self.legal_only = any(model["legal_only"] for model in self.models)
        self.thoughts: dict[int, Thought] = {}
        """By the number of moves made before each turn."""
        self.shown: int | None = None
        """How many moves the board shows, or None to follow the game."""
        self.paused, self.notice, self.lock = False, "", RLock()
        self._worker = ThreadPoolExecutor(1, "llmenv-play")
        self._turn: Future[None] | None = None
        self._cancelled = Event()

    @property
    def person(self) -> int | None:
        """The person's side, or None if two players are being watched."""
        return next((side for side, seat in enumerate(self.seats) if seat.player is None), None)

    @property
    def thinking(self) -> bool:
        return self._turn is not None

    def move(self, text: str) -> None:
        if self.table.over:
            raise InputError(f"The game is over: {self.table.outcome}.")
        if self.table.turn != self.person:
            raise InputError("It is not your turn.")
        if self.shown is not None:
            raise InputError("The board shows an earlier position: go to the last move first.")
        self.table.play(text)

    def undo(self) -> None:
        self.table.take_back(self.person)
        self._forget(self.table.played)
        self.paused = self.person is None

    def resign(self) -> None:
        if self.person is None or self.table.over:
            raise InputError("There is no game of yours to resign.")
        self._forget(self.table.played)
        self.table.resigned = self.person

    def new_game(self, color: str, fen: str = "") -> None:
        """Start a new game, with `color` for the person, or else for the player at the bottom."""
        side = find_side(self.table.game, color)
        self.table.restart(fen.strip() or None)
        self._forget(0)
        if side != (self.bottom if self.person is None else self.person):
            self.seats.reverse()
        self.bottom, self.paused = side, False

    def flip(self) -> None:
        self.bottom = 1 - self.bottom

    def show(self, played: int) -> None:
        self.shown = max(played, 0) if played < self.table.played else None

    def pause(self, paused: bool) -> None:
        """Start no further turns, or go on. A turn that has begun is finished."""
        self.paused = paused

    def configure(self, temperature: float, legal_only: bool) -> None:
        """Set how models sample, from their next turn on."""
        if not 0 <= temperature < float("inf"):
            raise InputError(f"The temperature must be 0 or more, not {temperature}.")
        self.temperature, self.legal_only = temperature, legal_only

    def proceed(self) -> None:
        """Start a player's turn if one is due, and show how things stand."""
        player = self.seats[self.table.turn].player
        if player is not None and not (self.thinking or self.paused or self.table.over):
            self._cancelled = Event()
            self._turn = self._worker.submit(self._take_turn, player, self.table.games(), self._cancelled)
        self.changed()

    def wait(self) -> None:
        """Block until no player has a turn to take."""
        while True:
            with self.lock:
                turn = self._turn
            if turn is None:
                return
            turn.result()

    def stop(self) -> None:
        """Drop the turn in progress, and start no other."""
        self._forget(self.table.played)
        self.paused = True

    def _forget(self, played: int) -> None:
        """Drop the turn in progress, and the thoughts from the one after `played` moves on."""
        self._cancelled.set()
        self.thoughts = {before: thought for before, thought in self.thoughts.items() if before < played}
        self._turn = self.shown = None

    def _take_turn(self, player: BasePlayer, games: Games, cancelled: Event) -> None:
        def show(thought: Thought) -> None:
            with self.lock:
                if not cancelled.is_set():
                    self.thoughts[self.table.played] = deepcopy(thought)
                    self.changed()
            if cancelled.wait(self.pace):
                raise CancelledError

        if cancelled.wait(_TOKENS_A_PAUSE * self.pace if self.person is None else 0):
            return
        failure = ""
        sampling = {"temperature": self.temperature, "legal_only": self.legal_only} if self.models else {}
        try:
            with player.configured(on_thought=show, **sampling):
                take_turn(games, player, ONE_ROW)
        except (InputError, RunError) as error:
            failure = str(error)
        except Exception as error:  # Nothing else would report what goes wrong in this thread.
            failure = f"{type(error).__name__}: {error}"
        with self.lock:
            if cancelled.is_set():
                return
            self._turn = None
            if failure:
                self.notice = f"{self.seats[self.table.turn].name} cannot move: {failure}"
                self.paused = True
            else:
                self.table.follow(games)
            self.proceed()
