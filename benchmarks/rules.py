"""List the legal moves, pick one at random, play it and detect the end."""

import random
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec

import chess
import torch

from benchmarks.harness import Result, Setup, race
from llmenv.catalog import find_game
from llmenv.games import noise

PLIES = 150
SAMPLED_GAMES = 64
"""The baselines play one game at a time, so their speed does not depend on the number."""


def tensors(count: int, device: torch.device) -> float:
    game = find_game("chess", device)
    state = game.parse([None]).take(torch.zeros(count, dtype=torch.int64, device=device))
    keys, live = noise.row_seeds(0, count, device), torch.ones(count, dtype=torch.bool, device=device)
    plies = torch.zeros_like(keys)
    for ply in range(PLIES):
        state = game.play(state, game.nth(state, noise.below(noise.mix(keys, ply), state.count)))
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


def run(setup: Setup) -> Iterator[Result]:
    sizes, others = (1, 16, 1024), [python_chess, open_spiel][: 2 if find_spec("pyspiel") else 1]
    speeds = race(setup, *(partial(tensors, size, setup.device) for size in sizes), *others)
    for size, speed in zip(sizes, speeds, strict=False):
        yield Result(
            f"Rules, batch of {size:,}", "plies/s", speed, "python-chess", speeds[3], 20 if size == 1024 else None
        )
    if len(others) > 1:
        yield Result("Rules, batch of 1,024", "plies/s", speeds[2], "OpenSpiel", speeds[4], 4)
