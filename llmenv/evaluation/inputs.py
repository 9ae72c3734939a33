"""The positions, openings and puzzles of an evaluation."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from llmenv.common.errors import InputError
from llmenv.common.files.records import sample
from llmenv.common.files.skips import Skips
from llmenv.common.files.text import FilePath
from llmenv.common.limits import MAX_ROWS
from llmenv.common.sampling import reservoir
from llmenv.evaluation.settings import Settings
from llmenv.games.game import Game
from llmenv.games.held_out import MAX_ENDINGS, held_out_mates, held_out_starts, names_endgames
from llmenv.games.puzzle import Puzzle
from llmenv.games.starts import ANY_PLY, Starts, choose_records, holds_games, names_a_position

_POSITIONS, _RANDOM_PLIES = 200, (0, 80)
_RANDOM_OPENING, _BOOK_OPENING = (4, 4), (8, 8)
_MOST_OPENINGS = 2**15
_STREAM = 0x6576616C << 16  # Keeps these positions apart from those that training draws with the same seed.


class Positions(NamedTuple):
    """The positions for validity."""

    starts: Starts
    over: int = 0
    """How many more were left out because the game is over in them."""
    next_moves: Sequence[str | None] = ()
    """For positions from a file's games: the move that was played in each."""


def find_positions(game: Game, settings: Settings, skips: Skips) -> Positions:
    source, limit, seed = settings.positions, settings.limit, settings.seed
    if source is None:
        if (limit or 0) > MAX_ROWS:
            raise InputError(f"limit is {limit:,}, over the limit of {MAX_ROWS:,} random positions")
        plies = settings.plies or _RANDOM_PLIES
        return Positions(Starts.random(game, plies, count=limit or _POSITIONS, seed=seed + _STREAM))
    if names_a_position(source):
        source = [str(source)]
    if names_endgames(source):
        starts = held_out_starts(game, None, limit or _POSITIONS)
    elif isinstance(source, Starts):
        starts = source.take(torch.tensor(reservoir(range(len(source)), limit, seed), dtype=torch.int64))
    elif not isinstance(source, str | os.PathLike):
        starts = Starts.of(game, reservoir(source, limit, seed))
    elif (path := Path(source)).is_fifo():
        raise InputError(f"{source} is a pipe: positions must come from a file that can be read twice")
    elif holds_games(game, path, settings.strict):
        plies, count = settings.plies or ANY_PLY, limit or _POSITIONS
        starts, moves = Starts.with_next_moves(game, path, plies=plies, count=count, seed=seed, skips=skips)
        return Positions(starts, next_moves=moves)
    else:
        records = choose_records(game.read(path, skips), limit, seed, path, "take a sample with --limit")
        starts = Starts.of(game, [record for record, _ in records])
    if settings.plies is not None:
        raise InputError("plies choose among random play or a file's whole games, not among given positions")
    over = starts.state.ending != 0
    if over.all():
        raise InputError("the game is already over in every given position")
    return Positions(starts.where(~over), int(over.sum()))


def find_openings(game: Game, settings: Settings, skips: Skips) -> Starts:
    """The openings that games take in turn. Unless the player is the `mover`, each serves twice, for either side."""
    count = min(-(-settings.games // (1 if settings.color == "mover" else 2)), _MOST_OPENINGS)
    seed = settings.seed
    if settings.openings is None:
        return Starts.random(game, _RANDOM_OPENING, count=count, seed=seed + 2 * _STREAM)
    if names_endgames(settings.openings):
        return held_out_starts(game, None, min(count, MAX_ENDINGS))
    return Starts.from_file(game, Path(settings.openings), plies=_BOOK_OPENING, count=count, seed=seed, skips=skips)


def find_puzzles(game: Game, source: FilePath, settings: Settings, skips: Skips) -> list[Puzzle]:
    if names_endgames(source):
        return held_out_mates(game, settings.limit or _POSITIONS)
    return sample(game.read_puzzles(Path(source), skips), settings.limit, settings.seed)
