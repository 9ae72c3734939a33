"""A run's puzzles: those that it is measured on, and rated ones as starts."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from llmenv.common.errors import InputError
from llmenv.common.files.records import sample
from llmenv.common.files.skips import Skips
from llmenv.common.options import ENDGAMES
from llmenv.games import noise
from llmenv.games.game import Game
from llmenv.games.held_out import held_out_mates, is_held_out
from llmenv.games.puzzle import Puzzle
from llmenv.games.starts import Starts
from llmenv.training.config.settings import TrainConfig

_READ = 12  # Puzzles for each that is measured, so that enough of them are held out.


def measured_puzzles(game: Game, config: TrainConfig, skips: Skips) -> list[Puzzle]:
    """Up to `evaluation.positions` distinct puzzles, the same for every seed.

    A file's held-out positions come first. If the run also trains on that file, there are no others.
    """
    source, count = config.evaluation.puzzles, config.evaluation.positions
    if not source:
        return []
    if source == ENDGAMES:
        return held_out_mates(game, count)
    puzzles = sample(game.read_puzzles(Path(source), skips), _READ * max(count, 32), seed=0)
    starts = Starts.of(game, [puzzle.position for puzzle in puzzles])
    keys, held_out = starts.game.fingerprint(starts.state), is_held_out(starts)
    shared = source in (config.positions.file, config.warmup.file)
    rows = ((starts.state.ending == 0) & (held_out | (not shared))).nonzero().flatten()
    rows = rows[noise.mix(keys[rows], 1).argsort(stable=True)]  # A file may be sorted, as by rating.
    rows = rows[held_out[rows].int().argsort(descending=True, stable=True)]
    distinct = dict(zip(keys[rows].tolist(), rows.tolist(), strict=True))
    if not distinct:
        raise InputError(f"{source} has no puzzle that training leaves out: give evaluation.puzzles a file of its own")
    return [puzzles[row] for row in distinct.values()][:count]


def solver_positions(game: Game, puzzles: Sequence[Puzzle]) -> Starts:
    """Each position along the solutions in which the solver is to move."""
    return Starts.of(game, [position for puzzle in puzzles for position in puzzle.positions()])


def rated_starts(game: Game, puzzles: Sequence[Puzzle]) -> tuple[Starts, Tensor]:
    """The `solver_positions` that are not over, and [N] their puzzles' ratings, or −1."""
    starts = solver_positions(game, puzzles)
    ratings = torch.tensor([-1 if each.rating is None else each.rating for each in puzzles for _ in each.positions()])
    live = starts.state.ending == 0
    return starts.where(live), ratings[live]
