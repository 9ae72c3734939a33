"""Centipawn loss: how much worse an engine finds a position after a move than before it."""

from collections.abc import Sequence
from functools import cache
from statistics import fmean

from llmenv.common.statistics import Estimate, mean
from llmenv.evaluation.progress import progress_bar
from llmenv.games.player import Analyst
from llmenv.games.record import Record

CAP = 1000
"""Scores are cut to this many centipawns either way, so that one missed mate does not outweigh a game."""


def centipawn_loss(engine: Analyst, groups: Sequence[Sequence[Record]], progress: bool) -> Estimate:
    """The mean over groups, such as games, of the mean loss by the last move of each record in the group."""
    score = cache(lambda record: engine.centipawns(record, CAP))
    best_move = cache(engine.best_move)

    def loss(after: Record) -> int:
        before = Record(after.start, after.moves[:-1])
        drop = score(before) + score(after)  # The second score is the other side's.
        # After the engine's own choice, a drop only shows that the second search saw further.
        return drop if drop > 0 and best_move(before) != after.moves[-1] else 0

    means = []
    with progress_bar("Centipawn loss", sum(map(len, groups)), progress) as advance:
        for group in filter(None, groups):
            means.append(fmean(map(loss, group)))
            advance(len(group))
    return mean(means, least=0)
