"""List the legal moves, pick one at random, play it and detect the end."""

import random
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec

import chess
import torch

from benchmarks.harness import Result, Setup, race
from llmenv.catalog import find_game
from llmenv.games import Games, noise
from llmenv.games.match import play_out
from llmenv.policies.players import RandomPlayer
from llmenv.policies.search import SearchPlayer

PLIES = 150
SAMPLED_GAMES = 64
"""The baselines play one game at a time, so their speed does not depend on the number."""


def tensors(count: int, device: torch.device, listing: bool = True) -> float:
    game = find_game("chess", device)
    state = game.parse([None]).take(torch.zeros(count, dtype=torch.int64, device=device))
    keys, live = noise.row_seeds(0, count, device), torch.ones(count, dtype=torch.bool, device=device)
    plies = torch.zeros_like(keys)
    for ply in range(PLIES):
        pick = noise.below(noise.mix(keys, ply), state.count)
        move = game.all_legal(state).gather(1, pick[:, None])[:, 0] if listing else game.nth(state, pick)
        state = game.play(state, move)
        plies += live  # Finished games are still computed, but earn no credit.
        live &= state.ending == 0
    return int(plies.sum())


def python_chess() -> float:
    rng, plies = random.Random(0), 0
    for _ in range(SAMPLED_GAMES):
        board = chess.Board()
        while board.ply() < PLIES and (moves := list(board.legal_moves)):
            if board.halfmove_clock >= 100 or board.is_insufficient_material() or board.is_repetition(3):
                break
            board.push(rng.choice(moves))
        plies += board.ply()
    return plies


def open_spiel() -> float:
    import pyspiel

    game, rng, plies = pyspiel.load_game("chess"), random.Random(0), 0
    for _ in range(4 * SAMPLED_GAMES):
        state = game.new_initial_state()
        for _ in range(PLIES):
            if not (actions := state.legal_actions()):  # None once the game is over.
                break
            state.apply_action(rng.choice(actions))
            plies += 1
    return plies


def search_games(device: torch.device) -> float:
    """Whole games of `search` against `random`."""
    games = Games(find_game("chess", device), 1024, capacity=2 * PLIES)
    games.reset(games.live)
    for _ in play_out(games, SearchPlayer(), RandomPlayer(), PLIES // 2):
        pass
    return len(games)


def run(setup: Setup) -> Iterator[Result]:
    works = {f"Rules with listing, batch of {size:,}": partial(tensors, size, setup.device) for size in (1, 16, 1024)}
    works["Rules drawing a move without listing, batch of 1,024"] = partial(tensors, 1024, setup.device, listing=False)
    others = [python_chess, open_spiel][: 2 if find_spec("pyspiel") else 1]
    speeds = race(setup, *works.values(), *others)
    for name, speed, target in zip(works, speeds, (None, None, 15, None), strict=False):
        yield Result(name, "plies/s", speed, "python-chess", speeds[len(works)], target)
    if len(others) > 1:
        yield Result("Rules with listing, batch of 1,024", "plies/s", speeds[2], "OpenSpiel", speeds[-1])
    ours, theirs = race(setup, partial(search_games, setup.device), lambda: python_chess() and SAMPLED_GAMES, repeats=1)
    yield Result("search against random, 1,024 games", "games/s", ours, "python-chess, random moves", theirs, 1)
