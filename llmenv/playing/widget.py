"""The notebook board."""

import re
from pathlib import Path
from typing import Any

import traitlets
from anywidget import AnyWidget

from llmenv.common.errors import InputError
from llmenv.games.chess.drawing import piece_images
from llmenv.playing.seats import Seat
from llmenv.playing.session import Session
from llmenv.playing.table import Table
from llmenv.playing.view import describe

_HERE = Path(__file__).parent
_COMMANDS = ("move", "undo", "resign", "new_game", "flip", "show", "pause", "configure")


def _script() -> str:
    """The JavaScript modules joined in the order of their imports, since anywidget loads only one."""
    names = ("dom", "board", "thought", "controls", "widget")
    modules = [(_HERE / f"{name}.js").read_text(encoding="utf-8") for name in names]
    return re.sub(r"(?m)^import .*\n", "", "\n".join(modules))


def _style() -> str:
    sheets = [(_HERE / f"{name}.css").read_text(encoding="utf-8") for name in ("widget", "board", "thought")]
    pieces = [
        f'.llmenv [data-piece="{symbol}"] {{ background-image: url("{url}"); }}'
        for symbol, url in piece_images().items()
    ]
    return "\n".join(sheets + pieces)


class Board(AnyWidget):
    """A game of chess as a cell's output. `llmenv.play` makes one."""

    _esm = _script()
    _css = _style()
    view = traitlets.Dict().tag(sync=True)

    def __init__(self, table: Table, seats: list[Seat], bottom: int, pace: float) -> None:
        super().__init__()
        self._revision = 0
        self._session = Session(table, seats, bottom, pace, self._publish)
        self.on_msg(self._receive)
        with self._session.lock:
            self._session.proceed()

    @property
    def fen(self) -> str:
        """The game's current position."""
        with self._session.lock:
            table = self._session.table
            return table.game.describe(table.position.state)[0]

    @property
    def pgn(self) -> str:
        """The game so far."""
        with self._session.lock:
            return self._session.table.export([seat.name for seat in self._session.seats])

    def move(self, move: str) -> None:
        """Make your move, in SAN or UCI, and wait for the reply. If it is illegal, `InputError` says why."""
        self.wait()
        self._run("move", text=move)
        self.wait()

    def wait(self) -> None:
        """Block until it is your turn, or the game is over or paused."""
        self._session.wait()

    def close(self) -> None:
        """Stop the players, and remove the board from the notebook."""
        with self._session.lock:
            self._session.stop()
        super().close()

    def _receive(self, _widget: "Board", message: dict[str, Any], _buffers: list[bytes]) -> None:
        arguments = dict(message)
        command = arguments.pop("command", None)
        if command == "export":
            self.send({"pgn": self.pgn})
        elif command in _COMMANDS:
            try:
                self._run(command, **arguments)
            except InputError as error:
                with self._session.lock:
                    self._session.notice = str(error)
                    self._publish()
            else:
                self.send({"done": command})

    def _run(self, command: str, **arguments: Any) -> None:
        with self._session.lock:
            getattr(self._session, command)(**arguments)
            self._session.notice = ""
            self._session.proceed()

    def _publish(self) -> None:
        self._revision += 1  # A refused move must reach the browser even if nothing else differs.
        self.view = describe(self._session) | {"revision": self._revision}
