import tracemalloc
from dataclasses import replace
from decimal import Decimal

import numpy as np
import pytest
from interval_coverage import limit_curve

from megabench.metrics.curves import compute_listed_curve
from megabench.metrics.ranks import ScoredImagePairs
from megabench.metrics.weighted_curves import PrefixSums, compute_weighted_accept_rates

IMAGE_COUNT = 50


@pytest.mark.parametrize("length", [0, 1, 2, 15, 16, 20, 1000])
def test_prefix_sums_equal_cumulative_sums(length):
    rng = np.random.default_rng(length)
    cluster_indices, weights = rng.integers(7, size=length), rng.exponential(size=(200, 7))
    expected = np.pad(np.cumsum(weights[:, cluster_indices], axis=1), ((0, 0), (1, 0)))
    prefix_sums = PrefixSums(cluster_indices, weights)
    prefix_lengths, budgets = rng.integers(length + 1, size=200), rng.uniform(0, 1.5 * length + 1, 200)
    np.testing.assert_allclose(prefix_sums.sum_prefixes(prefix_lengths), expected[np.arange(200), prefix_lengths])
    np.testing.assert_array_equal(
        prefix_sums.find_longest_prefixes(budgets), (expected <= budgets[:, None]).sum(axis=1) - 1
    )


def test_prefix_sums_memory_is_bounded():
    rng = np.random.default_rng(0)
    cluster_indices, weights = rng.integers(400, size=1_000_000, dtype=np.int16), rng.exponential(size=(1000, 400))
    tracemalloc.start()
    PrefixSums(cluster_indices, weights).sum_prefixes(rng.integers(len(cluster_indices), size=1000))
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 50e6  # a dense (resample, element) array would take 8 GB


@pytest.fixture(scope="module")
def weighted_curve_case():
    """Return a curve, weights, and a function that computes each resample's TAR by brute force."""
    rng = np.random.default_rng(0)
    probe_rows = rng.integers(IMAGE_COUNT, size=200_000)
    impostor_pairs = ScoredImagePairs(
        probe_rows, probe_rows, rng.normal(0, 0.5, IMAGE_COUNT)[probe_rows] + rng.normal(size=len(probe_rows))
    )
    genuine_pairs = ScoredImagePairs(probe_rows[:2000], probe_rows[:2000], rng.normal(3, 1.5, 2000))
    weights = rng.exponential(size=(40, IMAGE_COUNT))
    sorted_impostors = impostor_pairs.take(impostor_pairs.descending_order)

    def compute_expected_tars(far):
        tars = []
        for image_weights in weights:
            false_accepts = np.cumsum(image_weights[sorted_impostors.probe])
            max_rejected_score = sorted_impostors.score[np.argmax(false_accepts > far * false_accepts[-1])]
            tars.append(
                np.average(genuine_pairs.score > max_rejected_score, weights=image_weights[genuine_pairs.probe])
            )
        return tars

    return compute_listed_curve(genuine_pairs, impostor_pairs, np.arange(IMAGE_COUNT)), weights, compute_expected_tars


def compute_resampled_tars(curve, weights, far):
    return compute_weighted_accept_rates(curve, np.arange(IMAGE_COUNT), weights, np.array([[far]]))[0]


@pytest.mark.parametrize(
    ("far", "tolerance"),
    [
        pytest.param(1e-5, 1e-12, id="two false accepts"),
        pytest.param(1e-2, 1e-12, id="within the top pairs"),
        pytest.param(0.2, 2e-3, id="between steps"),
    ],
)
def test_compute_weighted_accept_rates_matches_reference(weighted_curve_case, far, tolerance):
    curve, weights, compute_expected_tars = weighted_curve_case
    np.testing.assert_allclose(compute_resampled_tars(curve, weights, far), compute_expected_tars(far), atol=tolerance)


def test_compute_weighted_accept_rates_extrapolates_limited_curve(weighted_curve_case):
    complete_curve, weights, compute_expected_tars = weighted_curve_case
    limited_curve = limit_curve(complete_curve, Decimal("1e-3"))
    # Clamped at its last point.
    unextrapolated_curve = replace(limited_curve, roc=replace(limited_curve.roc, max_far=1))
    absolute_tar_errors = [
        np.abs(compute_resampled_tars(curve, weights, 1e-3) - compute_expected_tars(1e-3))
        for curve in (limited_curve, unextrapolated_curve)
    ]
    assert absolute_tar_errors[0].mean() < absolute_tar_errors[1].mean() / 2
