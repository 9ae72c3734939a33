"""The random and the greedy player, which run on the device."""

import torch
from torch import Tensor

from llmenv.games import noise
from llmenv.games.game import NO_MOVE
from llmenv.games.games import Games
from llmenv.games.player import BasePlayer


class RandomPlayer(BasePlayer):
    """Plays a uniformly random legal move."""

    seeded = True

    def __call__(self, games: Games, mask: Tensor) -> Tensor:
        return games.random_moves(mask)


class GreedyPlayer(BasePlayer):
    """Takes the most that one move can win (material, in chess), and picks at random among equals."""

    seeded = True

    def __call__(self, games: Games, mask: Tensor) -> Tensor:
        rows, chosen = games.rows(mask), torch.zeros_like(games.played)
        if rows.empty:
            return chosen
        moves = games.legal(rows)
        gains = games.game.gains(games.states(rows), moves).masked_fill(moves == NO_MOVE, -torch.inf)
        return rows.put(chosen, pick_best(moves, gains, rows.take(games.draw())))


def pick_best(moves: Tensor, scores: Tensor, keys: Tensor) -> Tensor:
    """[B] The move with the highest of `scores` [B, M]. The random `keys` [B] decide among equals."""
    best = (scores == scores.amax(1, keepdim=True)).cumsum(1)
    pick = noise.below(keys, best[:, -1])
    return moves.gather(1, (best <= pick[:, None]).sum(1, keepdim=True)).squeeze(1)
