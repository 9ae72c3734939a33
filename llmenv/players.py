"""Players by name."""

from llmenv.games.errors import InputError
from llmenv.games.game import Game
from llmenv.games.games import Player
from llmenv.policies.players import GreedyPlayer, RandomPlayer

_SIMPLE = {"random": RandomPlayer, "greedy": GreedyPlayer}


def find_player(player: str | Player, game: Game) -> Player:
    if not isinstance(player, str):
        return player
    if player in _SIMPLE:
        return _SIMPLE[player]()
    raise InputError(f"unknown player {player!r}")
