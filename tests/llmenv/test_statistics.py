import pytest

from llmenv.statistics import Rate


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
