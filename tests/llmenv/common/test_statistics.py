import math
import random
from statistics import stdev

import pytest

from llmenv.common.statistics import Rate, difference, elo, mean


@pytest.mark.parametrize(
    ("successes", "total", "interval"),
    [(81, 263, (0.2553, 0.3662)), (15, 148, (0.0624, 0.1605)), (0, 20, (0, 0.1611)), (20, 20, (0.8389, 1))],
)
def test_the_interval_has_wilsons_known_values(successes, total, interval):
    assert Rate(successes, total).interval == pytest.approx(interval, abs=5e-5)


def test_no_trials_give_no_value():
    assert Rate(0, 0).to_dict() == {"value": None, "successes": 0, "total": 0, "interval": [0, 1]}


def test_a_rate_prints_with_its_interval_and_sample_size():
    assert str(Rate(81, 263)) == "30.8% (25.5%–36.6%, n=263)"


def test_alike_samples_are_worth_one_a_position():
    alike, unalike = Rate.pooled([(8, 8)] * 15 + [(0, 8)] * 133), Rate.pooled([(4, 8)] * 10)
    assert (alike.total, alike.interval) == (8 * 148, pytest.approx(Rate(15, 148).interval))
    assert unalike.interval == pytest.approx(Rate(40, 80).interval)


def test_the_pooled_interval_covers_the_truth_95_times_in_100():
    rng, covered = random.Random(0), 0
    for _ in range(400):
        chances = [rng.betavariate(0.3, 0.7) for _ in range(60)]
        low, high = Rate.pooled([(sum(rng.random() < p for _ in range(8)), 8) for p in chances]).interval
        covered += low < 0.3 < high
    assert 0.92 <= covered / 400 <= 0.98


@pytest.mark.parametrize(("count", "quantile"), [(2, 12.706), (6, 2.571), (11, 2.228), (101, 1.984)])
def test_a_mean_has_students_interval(count, quantile):
    values = list(range(count))
    estimate = mean(values)
    assert estimate.interval[1] - estimate.value == pytest.approx(quantile * stdev(values) / count**0.5, rel=1e-3)


def test_elo_follows_the_logistic_curve_and_is_finite_at_the_ends():
    assert elo([[1]] * 7600 + [[0]] * 2400).value == pytest.approx(200, abs=0.5)
    low, high = elo([[1, 1]] * 5).interval
    assert 0 < low < elo([[1, 1]] * 5).value < high < 2000
    assert elo([[0, 0]] * 5).interval == pytest.approx((-high, -low))


def test_a_difference_has_newcombes_known_interval():
    assert difference(Rate(56, 70), Rate(48, 80)).interval == pytest.approx((0.0524, 0.3339), abs=5e-5)


@pytest.mark.parametrize(("draws", "bias"), [(0, 0), (0.6, 0), (0.2, 0.35)])
def test_elo_intervals_cover_the_truth_with_draws_and_lopsided_openings(draws, bias):
    rng = random.Random(0)

    def points(chance):
        return 0.5 if rng.random() < draws else float(rng.random() < chance)

    share = draws / 2 + (1 - draws) * 0.6
    truth = 400 * math.log10(share / (1 - share))
    intervals = [elo([[points(0.6 + bias), points(0.6 - bias)] for _ in range(60)]).interval for _ in range(1000)]
    assert 0.92 <= sum(low <= truth <= high for low, high in intervals) / 1000 <= 0.98


def test_a_clean_sweep_has_the_interval_of_a_rate():
    assert mean([1.0] * 20, least=0, most=1).interval == pytest.approx((0.8389, 1), abs=1e-4)
    assert mean([0] * 20, least=0, most=8).interval == pytest.approx((0, 8 * 0.1611), abs=1e-3)
    assert mean([1.0] * 20).interval is None
