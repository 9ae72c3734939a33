"""The contract for a game that is a plain Python class, and checked calls of its methods."""

import random
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

from llmenv.common.errors import InputError
from llmenv.common.quoting import quote

_METHODS = ("legal_moves", "play", "outcome", "render")

Line = tuple[str, ...]


class PlainGame(Protocol):
    """One game for two players who take turns, with no chance in it. It must survive `copy.deepcopy`."""

    def legal_moves(self) -> Sequence[str]:
        """The mover's moves, each one word. A player who must pass needs a move for that."""

    def play(self, move: str) -> object:
        """Make a legal move, in place."""

    def outcome(self) -> float | None:
        """None while the game goes on. Then 1 if the first player has won, −1 if the second has, or 0."""

    def render(self) -> str:
        """The position, as the model is to see it."""


NewGame = Callable[[], PlainGame]


class View(NamedTuple):
    """A position's legal moves, outcome and drawing."""

    moves: Line
    """Sorted, so that a game may list them in any order. Empty once the game is over."""
    outcome: float | None
    drawing: str


def name_of(new: NewGame) -> str:
    return getattr(getattr(new, "func", new), "__name__", type(new).__name__)


def fault(position: object, line: Line, cause: str) -> InputError:
    """The error for a broken contract, with the moves that lead to it."""
    shown = " ".join(line if len(line) <= 30 else (*line[:10], "…", *line[-10:]))
    place = f"after the moves {quote(shown, 400)}" if line else "at the start"
    return InputError(f"{type(position).__name__}, {place}: {cause}")


def begin(new: NewGame) -> PlainGame:
    if not callable(new):
        raise InputError(f"expected a game's class, not an instance of {type(new).__name__}")
    try:
        position = new()
    except Exception as error:
        raise InputError(f"{name_of(new)}() must make a new game, but raised {error!r}") from error
    if missing := [name for name in _METHODS if not callable(getattr(position, name, None))]:
        raise InputError(f"{name_of(new)} needs the method{'s' if len(missing) > 1 else ''} {', '.join(missing)}")
    return position


def advance(position: PlainGame, line: Line, move: str) -> None:
    try:
        position.play(move)
    except Exception as error:
        raise fault(position, line, f"play({move!r}) raised {error!r}, although that move is legal") from error


def look(position: PlainGame, line: Line) -> View:
    """The `View` of the position after `line`. An answer that breaks the contract raises `InputError`."""
    try:
        outcome, drawing = position.outcome(), position.render()
        moves = position.legal_moves() if outcome is None else ()
        listed = moves if isinstance(moves, str) else tuple(moves)
    except Exception as error:
        raise fault(position, line, f"outcome(), render() or legal_moves() failed with {error!r}") from error
    if cause := _objection(listed, outcome, drawing):
        raise fault(position, line, cause)
    return View(tuple(sorted(listed)), outcome, drawing)


def _objection(moves: Sequence[object], outcome: object, drawing: object) -> str | None:
    if isinstance(outcome, bool) or outcome not in (None, -1, 0, 1):
        return f"outcome() gave {outcome!r}, but must give None, or the first player's result: 1, 0 or -1"
    if not isinstance(drawing, str) or not drawing.strip():
        return f"render() gave {drawing!r}, but must return the position as a string"
    if isinstance(moves, str):
        return "legal_moves() gave one string, but must give a list of them"
    for move in moves:
        if not isinstance(move, str) or move.split() != [move]:
            return f"legal_moves() gave {move!r}, but a move must be a string with no white space"
    if len(set(moves)) < len(moves):
        return f"legal_moves() lists {max(moves, key=moves.count)!r} twice"
    if outcome is None and not moves:
        return "there is no legal move, but outcome() is None: end the game, or offer a move that passes"
    return None


def random_game(new: NewGame, rng: random.Random, max_plies: int) -> Iterator[tuple[PlainGame, Line, View]]:
    """Each position of a random game, on one object that changes as the game goes on."""
    position, line = begin(new), Line()
    while True:
        view = look(position, line)
        yield position, line, view
        if not view.moves or len(line) == max_plies:
            return
        move = rng.choice(view.moves)
        advance(position, line, move)
        line += (move,)
