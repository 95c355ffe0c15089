import numpy as np
import pytest
import reference
from helpers import raises_error

import megabench
from megabench.metrics.roc import OperatingPoint


def test_roc_worked_example():
    curve = megabench.roc([0.9, 0.8, 0.6, 0.2], [0.7, 0.3, 0.1, 0.0])
    assert (curve.far.tolist(), curve.tar.tolist()) == ([0, 0, 0.25, 0.5], [0.25, 0.5, 0.75, 1])
    assert curve.at(0.25) == OperatingPoint(0.59997, 3, 1)
    assert (curve.tar_at(0.49), curve.tar_at(0.5), curve.eer) == (0.75, 1, 0.25)


def test_roc_unmeasurable_rate():
    curve = megabench.roc([1.0], np.zeros(100))
    assert (curve.at(0.009), curve.tar_at(0.009), curve.tar_at(0.01)) == (None, None, 1)


def test_roc_false_accept_budget_is_exact():
    assert megabench.roc([70.5], np.arange(100)).tar_at(0.29) == 1


@pytest.mark.parametrize(
    ("genuine_scores", "impostor_scores", "expected_eer"),
    [
        ([2, 3], [0, 1], 0),
        ([0, 1], [2, 3], 1),
        ([1, 1, 1], [1, 1], 0.5),
        ([-np.inf, -np.inf], [0], 1),
        ([5, -np.inf], [0, 1], 0.5),
        # No genuine score lies near the crossing, which is at the threshold 0.55.
        ([0.95, 0.9, 0.85, 0.05], [0.1, 0.2, 0.3, 0.4, 0.5, 0.15, 0.25, 0.35, 0.45, 0.55, 0.6, 0.65], 0.25),
    ],
)
def test_roc_eer_at_crossing(genuine_scores, impostor_scores, expected_eer):
    assert megabench.roc(genuine_scores, impostor_scores).eer == expected_eer


def test_roc_accepts_ties_together():
    assert megabench.roc([1, 1], [1, 1, 0, 0]).at(0.25)[1:] == (0, 0)


@pytest.mark.parametrize("distinct_score_count", [2, 7, 10**6])
def test_roc_equals_reference(distinct_score_count):
    rng = np.random.default_rng(distinct_score_count)
    for _ in range(100):
        genuine_scores = (
            rng.integers(distinct_score_count, size=rng.integers(1, 30)) + distinct_score_count // 3
        ).astype(np.float32) / distinct_score_count
        impostor_scores = (
            rng.integers(distinct_score_count, size=rng.integers(10, 60)).astype(np.float32) / distinct_score_count
        )
        genuine_scores[rng.random(len(genuine_scores)) < 0.1] = -np.inf
        curve = megabench.roc(genuine_scores, impostor_scores)
        genuine_scores, impostor_scores = genuine_scores.astype(float), impostor_scores.astype(float)
        assert curve.eer == pytest.approx(reference.compute_eer(genuine_scores, impostor_scores), abs=1e-12)
        for far in (0.1, 0.5, 1):
            threshold, true_accepts, false_accepts = curve.at(far)
            assert (
                true_accepts
                == reference.count_max_true_accepts(genuine_scores, impostor_scores, far)
                == (genuine_scores >= threshold).sum()
            )
            assert false_accepts == (impostor_scores >= threshold).sum()


@pytest.mark.parametrize(
    ("genuine_scores", "impostor_scores", "message"),
    [([], [1], "no genuine"), ([1], [], "no impostor"), ([np.nan], [1], "NaN"), ([1], ["a"], "must be numbers")],
)
def test_roc_rejects_invalid_scores(genuine_scores, impostor_scores, message):
    with raises_error(message):
        megabench.roc(genuine_scores, impostor_scores)
