"""Positions that training never starts from, and the fixed sets of them that models are measured on."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from llmenv.common.errors import InputError
from llmenv.common.options import ENDGAMES
from llmenv.games import noise
from llmenv.games.game import Game
from llmenv.games.puzzle import Puzzle
from llmenv.games.starts import Starts, winning_moves

MAX_ENDINGS = 20_000
"""The most won endings, or mates in one, that a model is measured on."""
_HELD_OUT = 8  # One position in so many.


def names_endgames(source: object) -> bool:
    """Whether `source` is the word `ENDGAMES`, with no file of that name in the working directory."""
    return isinstance(source, str) and source == ENDGAMES and not Path(source).is_file()


def is_held_out(starts: Starts) -> Tensor:
    """[N] Whether each start is kept out of training. The game's initial position never is.

    It depends on the position alone, so that no order of moves, move number or seed can bring one in.
    """
    game = starts.game
    keys = game.fingerprint(starts.state)
    return (noise.below(noise.mix(keys, 0), _HELD_OUT) == 0) & (keys != game.fingerprint(game.parse([None])))


def held_out_starts(game: Game, plies: tuple[int, int] | None, count: int) -> Starts:
    """The held-out set, which is the same for every run: from random play, or won endings if `plies` is None."""
    if plies is None:
        return held_out_endings(Starts.endgames, game, count)
    starts = Starts.random(game, plies, count=2 * _HELD_OUT * max(count, 32), seed=noise.derive(0, -1))
    unseen = is_held_out(starts).nonzero().flatten()[:count]
    if not len(unseen):
        raise InputError(f"evaluation.plies = {list(plies)} leaves no position to hold out")
    return starts.take(unseen)


def held_out_endings(draw: Callable[..., Starts], game: Game, count: int) -> Starts:
    """The first `count` distinct held-out positions that `Starts.endgames` or `Starts.mates` gives for a fixed seed."""
    if count > MAX_ENDINGS:
        raise InputError(f"a model is measured on at most {MAX_ENDINGS:,} won endings, not {count:,}")
    size = _HELD_OUT * (count + count // 5 + 8)
    while True:
        starts = draw(game, count=size, seed=noise.derive(0, -1))
        starts = starts.where(is_held_out(starts))
        first: dict[int, int] = {}
        for row, key in enumerate(starts.game.fingerprint(starts.state).tolist()):
            first.setdefault(key, row)
        if len(first) >= count:
            return starts.take(torch.tensor(list(first.values())[:count]))
        size *= 2


def held_out_mates(game: Game, count: int) -> list[Puzzle]:
    """Mates in one in held-out won endings, as puzzles."""
    mates = held_out_endings(Starts.mates, game, count)
    words = game.notation(game.plain).words
    solved = zip(mates.records(), winning_moves(mates.game, mates.state).tolist(), strict=True)
    return [Puzzle(str(number), start, (words[move],)) for number, (start, move) in enumerate(solved)]
