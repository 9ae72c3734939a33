"""Bradley-Terry ratings from games that come in pairs, with intervals from resampling the pairs."""

from collections.abc import Mapping, Sequence

import numpy as np

Results = Mapping[tuple[int, int], Sequence[Sequence[float]]]
"""For each two players that met: the first one's points in each game, grouped by opening."""

_PRIOR = 0.25  # Games that each side of a pairing is given as won, so that a clean sweep has a finite rating.


def fit(results: Results, players: int, *, resamples: int = 1000, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """[players] Elo ratings with player 0 at 0, and [resamples, players] the same from resampled results.

    The resampling is the Bayesian bootstrap: each opening of a pairing gets a random weight, which its games share.
    """
    rng = np.random.default_rng(seed)
    points = np.zeros((1 + resamples, len(results), 2))
    for column, pairs in enumerate(results.values()):
        # Openings that went alike are interchangeable, and the sum of their weights has a gamma distribution.
        kinds, counts = np.unique([_points([pair]) for pair in pairs], axis=0, return_counts=True)
        points[0, column] = counts @ kinds + _PRIOR
        points[1:, column] = rng.gamma(counts, size=(resamples, len(counts))) @ kinds
        points[1:, column] += rng.gamma(2 * _PRIOR, size=(resamples, 2)) + 1e-3
    ratings = np.stack([_solve(list(results), each, players) for each in points])
    return ratings[0], ratings[1:]


def extremes(results: Results, missing: Mapping[tuple[int, int], int], players: int, own: int, base: int) -> np.ndarray:
    """[2] The rating of `own` above `base` if all `missing` games, by pairing, had gone against it, and for it."""
    pairings = list({**results, **missing})
    known = np.array([_points(results.get(pairing, ())) for pairing in pairings]) + _PRIOR
    counts = np.array([missing.get(pairing, 0) for pairing in pairings])

    def rating(shares: np.ndarray) -> float:
        """`shares` [pairings] of the missing games go to the first player."""
        found = _solve(pairings, known + np.stack([shares * counts, (1 - shares) * counts], 1), players)
        return found[own] - found[base]

    # A game between two others moves the rating too, so each pairing is tried for the result that raises it.
    even = rating(np.full(len(pairings), 0.5))
    raising = np.array(
        [bool(n) and rating(0.5 + one / 2) > even for n, one in zip(counts, np.eye(len(counts)), strict=True)]
    )
    return np.sort([rating(1.0 - raising), rating(1.0 * raising)])


def _points(pairs: Sequence[Sequence[float]]) -> tuple[float, float]:
    won = sum(map(sum, pairs))
    return won, sum(map(len, pairs)) - won


def _solve(pairings: list[tuple[int, int]], points: np.ndarray, players: int) -> np.ndarray:
    """`points` [pairings, 2] are those of each side."""
    import evalica

    winners = [player for pairing in pairings for player in pairing]
    losers = [player for pairing in pairings for player in pairing[::-1]]
    outcomes = [evalica.Winner.X] * len(winners)
    found = evalica.bradley_terry(winners, losers, outcomes, weights=points.ravel(), tolerance=1e-9, limit=100_000)
    strengths = np.log10(found.scores.reindex(range(players)).to_numpy())
    return 400 * (strengths - strengths[0])
