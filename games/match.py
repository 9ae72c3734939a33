"""Plays turns and whole games between two players, on a batch."""

from collections.abc import Iterator

import torch
from torch import Tensor

from llmenv.games.game import NO_MOVE
from llmenv.games.games import Games
from llmenv.games.player import Player


def take_turn(games: Games, player: Player, mask: Tensor) -> None:
    """Let a player move, or resign, on the live rows under `mask` [B]."""
    move = player(games, mask) * mask
    plays = move != NO_MOVE
    games.resigned = games.resigned | (mask ^ plays)
    games.play(move, plays)


def play_out(games: Games, player: Player, opponent: Player, max_moves: int) -> Iterator[Tensor]:
    """Play every game on until it ends, or `player` has made `max_moves` moves and each has had its reply.

    `player` takes `games.side`. After each turn this yields [B] the rows on which it was taken.
    """
    made = torch.zeros_like(games.played)
    while games.live.any():
        for mover, own in ((opponent, False), (player, True)):
            due = (games.state.turn == games.side) == own
            if own:
                games.cut = games.cut | (due & games.live & (made >= max_moves))
            mask = due & games.live
            if mask.any():
                take_turn(games, mover, mask)
                made = made + (mask & own)
                yield mask
