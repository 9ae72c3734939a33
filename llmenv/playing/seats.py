"""Loads and names the player of each side."""

import os
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from llmenv.common.errors import InputError
from llmenv.games.game import Game
from llmenv.games.player import BasePlayer, as_player
from llmenv.players import PlayerLike, find_player, game_of


class Seat(NamedTuple):
    name: str
    player: BasePlayer | None = None
    """None for the person at the keyboard."""


def find_side(game: Game, color: str | None) -> int:
    if color is not None and color not in game.sides:
        raise InputError(f"color must be {' or '.join(game.sides)}, not {color!r}")
    return 0 if color is None else game.sides.index(color)


def take_seats(game: Game, player: PlayerLike, opponent: PlayerLike | None, side: int, **options: Any) -> list[Seat]:
    """The two seats, by side. `side` is the person's, or that of `player` if it has an `opponent`."""
    named = [player] if opponent is None else [player, opponent]
    seats = [Seat(_name(each), load_player(game, each, **options)) for each in named]
    if opponent is None:
        seats.insert(0, Seat("You"))
    return seats[::-1] if side else seats


def load_player(game: Game, player: PlayerLike, **options: Any) -> BasePlayer:
    """As `find_player`, but refusing a player of another game."""
    if (trained := game_of(player)) not in (None, game.name):
        raise InputError(f"{_name(player)} plays {trained}, not {game.name}")
    return as_player(find_player(player, game, **options))


def _name(player: PlayerLike) -> str:
    """A short name, which leaves out the folders above a model and any secret in an address."""
    name = os.fspath(player) if isinstance(player, str | os.PathLike) else as_player(player).name
    if "://" in name:
        return urlsplit(name).hostname or "endpoint"
    if name.startswith("uci:") or not Path(name).expanduser().is_dir():
        return name
    folder = Path(name).expanduser().resolve()
    return folder.parent.name if folder.name == "model" else folder.name
