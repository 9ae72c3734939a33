"""A game as plain strings, for code that runs on the host."""

from typing import NamedTuple


class Record(NamedTuple):
    """A position, given as a start and the moves played from it."""

    start: str | None = None
    """The start as text (a FEN in chess), or None for the game's initial position."""
    moves: tuple[str, ...] = ()
    """The moves in the game's plain notation (UCI in chess)."""
