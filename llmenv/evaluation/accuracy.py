"""Centipawn loss: how much worse an engine finds a position after a move than before it."""

from collections.abc import Sequence
from functools import cache
from statistics import fmean

from llmenv.evaluation.progress import progress_bar
from llmenv.games.record import Record
from llmenv.policies.engine import Engine
from llmenv.statistics import Estimate, mean

CAP = 1000
"""Scores are cut to this many centipawns either way, so that one missed mate does not outweigh a game."""


def centipawn_loss(engine: Engine, groups: Sequence[Sequence[Record]], progress: bool) -> Estimate:
    """The mean over groups, such as games, of the mean loss by the last move of each record in the group."""
    score = cache(lambda record: engine.score(record).capped(CAP))
    means = []
    with progress_bar("Centipawn loss", sum(map(len, groups)), progress) as bar:
        for group in filter(None, groups):
            # After the move it is the other side's score, so the loss is the sum.
            means.append(fmean(max(0, score(Record(each.start, each.moves[:-1])) + score(each)) for each in group))
            bar.advance(len(group))
    return mean(means, least=0)
