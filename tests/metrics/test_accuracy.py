import numpy as np
import pytest
import reference

from megabench.metrics.accuracy import AccuracyThresholdGrid, assign_consecutive_folds, compute_fold_accuracy
from megabench.metrics.ranks import ScoredImagePairs


def compute_accuracy(scores, is_genuine, fold_indices, grid=None):
    rows = np.arange(len(scores))
    return compute_fold_accuracy(
        ScoredImagePairs(rows, rows, np.array(scores, float)), np.array(is_genuine, bool), np.array(fold_indices), grid
    )


@pytest.mark.parametrize("level_count", [2, 5, 200, 10**9])
@pytest.mark.parametrize("grid", [None, AccuracyThresholdGrid.create_for_cosines()])
def test_fold_accuracy_equals_reference(level_count, grid):
    rng = np.random.default_rng(level_count)
    for _ in range(8):
        pair_count = rng.integers(20, 60)
        is_genuine = rng.random(pair_count) < 0.4
        scores = np.round(np.tanh(rng.normal(is_genuine * 0.5, 0.4)) * level_count) / level_count
        scores[is_genuine & (rng.random(pair_count) < 0.1)] = -np.inf
        fold_indices = 2 * rng.integers(rng.integers(2, 7), size=pair_count)
        actual = compute_accuracy(scores, is_genuine, fold_indices, grid)
        correct_counts, thresholds, accuracies = reference.compute_fold_accuracy(
            scores, is_genuine, fold_indices, use_grid=grid is not None
        )
        assert (actual.correct_counts_by_fold.tolist(), actual.thresholds.tolist()) == (correct_counts, thresholds)
        assert (actual.mean, actual.std) == pytest.approx((np.mean(accuracies), np.std(accuracies)))


def test_fold_accuracy_worked_example():
    # Thresholds 0.9 and 0.4 each classify three pairs of fold 0 correctly, so fold 1 uses the stricter one.
    actual = compute_accuracy([0.9, 0.4, 0.5, 0.1, 0.8, 0.3], [1, 1, 0, 0, 1, 0], [0, 0, 0, 0, 1, 1])
    assert (actual.thresholds.tolist(), actual.correct_counts_by_fold.tolist()) == ([0.8, 0.9], [3, 1])
    assert (actual.mean, actual.std) == (0.625, 0.125)


def test_fold_accuracy_grid_rejects_score_equal_to_threshold():
    assert (
        compute_accuracy(
            [0.5, 0.1] * 2, [1, 0] * 2, [0, 0, 1, 1], AccuracyThresholdGrid.create_for_cosines()
        ).thresholds.tolist()
        == [0.495] * 2
    )


def test_fold_accuracy_first_folds_take_remainder():
    assert assign_consecutive_folds(np.resize([True, False], 8), 3).tolist() == [0, 0, 0, 1, 1, 1, 2, 2]


def test_fold_accuracy_stratifies_sorted_list():
    assert assign_consecutive_folds(np.arange(10) < 4, 2).tolist() == [0, 0, 1, 1, 0, 0, 0, 1, 1, 1]
