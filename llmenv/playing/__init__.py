"""Playing against a model: in a notebook, in a terminal, or through a chess GUI."""

from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from llmenv.common.errors import InputError

if TYPE_CHECKING:
    from llmenv.players import PlayerLike
    from llmenv.playing.widget import Board

__all__ = ["play"]


def play(
    player: "PlayerLike",
    opponent: "PlayerLike | None" = None,
    *,
    color: str = "white",
    fen: str | None = None,
    temperature: float = 1.0,
    legal_only: bool = False,
    pace: float = 0.15,
    seed: int | None = None,
    device: str = "cpu",
    **prompt: Any,
) -> "Board":
    """A chess board for a notebook, on which you play `player` and see its turns token by token.

    Args:
        player: A name as in `find_player`, such as a run folder or `greedy`, or a `Player`.
        opponent: Another player, to take your place while you watch.
        color: Your side, or that of `player` if it has an `opponent`.
        fen: Where the game starts. By default, the initial position.
        temperature, legal_only: How a model samples, until you change it beside the board.
        pace: Seconds to wait after each token, so that the eye can follow a quick model.
        seed: Makes the players' choices repeatable.
        device: Where a model runs: `cpu`, `cuda` or `auto`.
        prompt: `format`, `reasoning` and the other fields of `PromptOptions`. The default is how a model was trained.
    """
    if find_spec("anywidget") is None:
        raise ModuleNotFoundError("the board needs anywidget: install llmenv's `notebook` extra", name="anywidget")
    if not 0 <= pace <= 60:
        raise InputError(f"pace must be between 0 and 60 seconds, not {pace}")
    # Only now, as the terminal and UCI use this package without anywidget.
    from llmenv.catalog import find_game
    from llmenv.playing.seats import find_side, take_seats
    from llmenv.playing.table import Table
    from llmenv.playing.widget import Board

    game = find_game("chess")
    side, table = find_side(game, color), Table(game, fen, seed)
    seats = take_seats(
        game, player, opponent, side, temperature=temperature, legal_only=legal_only, device=device, **prompt
    )
    return Board(table, seats, side, pace)
