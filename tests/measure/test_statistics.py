import numpy as np
import pytest
from scipy import signal

from ngm_onnx.measure.statistics import Difference, over_items, over_tokens

TRIALS = 400


def coverage(intervals, truth):
    return np.mean([interval.low <= truth <= interval.high for interval in intervals])


def test_coverage_holds_where_neighbouring_tokens_go_together():
    noise = np.random.default_rng(0).standard_t(4, (TRIALS, 8000))
    differences = 0.3 + signal.lfilter([1], [1, -0.9], noise)
    assert 0.92 <= coverage(map(over_tokens, differences), 0.3) <= 0.98
    margins = 1.96 * differences.std(1) / np.sqrt(8000)
    assert np.mean(abs(differences.mean(1) - 0.3) <= margins) < 0.5  # what resampling tokens would give


def test_coverage_holds_for_a_text_of_three_blocks():
    differences = np.random.default_rng(1).normal(0.3, 1, (TRIALS, 50))
    assert 0.92 <= coverage(map(over_tokens, differences), 0.3) <= 0.98


def test_coverage_holds_for_answers_that_seldom_differ():
    outcomes = np.random.default_rng(2).choice([-1, 0, 1], (TRIALS, 60), p=[0.01, 0.95, 0.04])
    intervals = [over_items(1.0 * (row > 0), 1.0 * (row < 0)) for row in outcomes]
    assert coverage(intervals, 0.03) >= 0.93


@pytest.mark.parametrize(("wins", "verdict"), [(4, "no effect"), (10, "better")])
def test_few_wins_prove_nothing(wins, verdict):
    assert over_items(1.0 * (np.arange(100) < wins), np.zeros(100)).verdict(higher_is_better=True) == verdict


@pytest.mark.parametrize(
    ("difference", "verdict"),
    [
        (Difference(-0.02, -0.03, -0.01), "better"),
        (Difference(0.02, 0.01, 0.03), "worse"),
        (Difference(-0.02, -0.05, 0.01), "no effect"),
        (Difference(-0.0005, -0.0006, -0.0004), "no effect"),
    ],
)
def test_a_verdict_takes_both_certainty_and_size(difference, verdict):
    assert difference.verdict() == verdict


def test_an_interval_in_points_stays_among_the_possible_differences():
    assert Difference(0.28, -1.87, 2.44).as_points() == "+28.0 points [-100.0, +100.0]"
