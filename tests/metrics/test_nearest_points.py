"""Tests for `find_nearest_far_points`, which selects the ROC point nearest to each FAR as the IJB scripts do."""

from decimal import Decimal

import numpy as np
import pytest
import reference

from megabench.metrics.curves import find_nearest_far_points
from megabench.metrics.roc import compute_roc

FARS = [Decimal(rate) for rate in ("1e-6", "0.003", "0.01", "0.05", "0.125", "0.5", "0.9", "1")]


@pytest.mark.parametrize("score_scale", [1, 4, 50, 1e9])
def test_find_nearest_points_equals_ijb_scripts(score_scale):
    rng = np.random.default_rng(int(score_scale))
    for _ in range(40):
        genuine_scores = np.round(score_scale * rng.normal(rng.uniform(-1, 3), 1, rng.integers(1, 20)))
        impostor_scores = np.round(score_scale * rng.normal(0, 1, rng.integers(1, 200)))
        for far, point in find_nearest_far_points(
            compute_roc(genuine_scores, impostor_scores), np.sort(impostor_scores), FARS
        ).items():
            assert point[1:] == reference.count_accepts_at_nearest_far(genuine_scores, impostor_scores, far)
            assert point[1:] == ((genuine_scores >= point.threshold).sum(), (impostor_scores >= point.threshold).sum())
