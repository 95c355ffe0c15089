import math

import numpy as np
import pytest

from megabench.metrics.groups import (
    GENUINE,
    IMPOSTOR,
    Attribute,
    Grouping,
    compute_disparity,
    compute_far_interval,
    compute_frr_interval,
)
from megabench.metrics.intervals import Resampler


def test_group_rates_disparity_uses_geometric_mean():
    assert compute_disparity({"a": 0.01, "b": 0.04}) == ("b", pytest.approx(0.02), pytest.approx(2), [])


def test_group_rates_disparity_excludes_zero_rates():
    assert compute_disparity({"a": 0.01, "b": 0.04, "c": 0}) == ("b", pytest.approx(0.02), pytest.approx(2), ["c"])
    assert compute_disparity({"a": 0.01, "c": 0}) == ("a", None, None, ["c"])
    assert compute_disparity({}) == (None, None, None, [])


@pytest.mark.parametrize("identity_count", [7, 430])
@pytest.mark.parametrize("pairing", ["unordered", "ordered", "two sets"])
def test_group_rates_attempts_equal_reference(identity_count, pairing):
    """The counts must agree for each bootstrap cluster, not only in total, because the intervals use them."""
    rng = np.random.default_rng(identity_count)
    identity_indices = rng.permutation(np.repeat(np.arange(identity_count), rng.integers(1, 5, identity_count)))
    image_count = len(identity_indices)
    grouping = Grouping(identity_indices, [Attribute("site", list("abc"), rng.integers(3, size=image_count))])
    is_failed = rng.random(image_count) < 0.1
    is_probe = rng.random(image_count) < 0.5 if pairing == "two sets" else np.ones(image_count, bool)
    is_enrolled = ~is_probe if pairing == "two sets" else is_probe
    pair_mask = np.outer(is_probe, is_enrolled) & ~np.eye(image_count, dtype=bool)
    pair_mask = np.tril(pair_mask) if pairing == "unordered" else pair_mask
    first_rows, second_rows = np.nonzero(
        pair_mask & ((identity_indices[:, None] == identity_indices) | np.outer(~is_failed, ~is_failed))
    )

    [expected] = grouping.count_listed_attempts(
        first_rows, second_rows, identity_indices[first_rows] == identity_indices[second_rows]
    )
    [actual] = grouping.count_all_attempts(is_probe, is_enrolled, is_failed, pairing == "unordered")
    np.testing.assert_array_equal(actual.pair_counts, expected.pair_counts)
    np.testing.assert_array_equal(actual.mated_identity_counts, expected.mated_identity_counts)


@pytest.mark.parametrize("error_rate", [0.003, 0.1])
def test_group_rates_interval_coverage(error_rate):
    """The FAR and FRR intervals cover `error_rate` in at least 92% of the simulated runs.

    Each identity has an error factor of mean 1. A pair's error probability is `error_rate` times its identities'
    factors.
    """
    identity_count, run_count = 40, 300
    identity_indices = np.repeat(np.arange(identity_count), 3)
    grouping = Grouping(identity_indices, [Attribute("all", ["all"], np.zeros(len(identity_indices), int))])
    first_rows, second_rows = np.triu_indices(len(identity_indices), 1)
    is_genuine = identity_indices[first_rows] == identity_indices[second_rows]
    [(pair_counts, _)] = grouping.count_listed_attempts(first_rows, second_rows, is_genuine)
    rng, resampler = np.random.default_rng(0), Resampler(identity_indices, 0)
    far_intervals, frr_intervals = [], []
    for _ in range(run_count):
        error_factors = rng.choice([0.5, 3], identity_count, p=[0.8, 0.2])[identity_indices]
        is_error = rng.random(len(first_rows)) < error_rate * error_factors[first_rows] * np.where(
            is_genuine, 1, error_factors[second_rows]
        )
        [error_counts] = tables = grouping.create_empty_tables()
        grouping.add_pairs_to_tables(tables, first_rows[is_error], second_rows[is_error], is_genuine[is_error])
        far_intervals.append(
            compute_far_interval(
                resampler,
                error_counts[IMPOSTOR, :, 0, 0],
                pair_counts[IMPOSTOR, :, 0, 0],
                identity_count,
                math.comb(identity_count, 2),
            )
        )
        frr_intervals.append(
            compute_frr_interval(
                resampler, error_counts[GENUINE, :, 0, 0], pair_counts[GENUINE, :, 0, 0], identity_count
            )
        )
    for intervals in (far_intervals, frr_intervals):
        low, high = np.transpose(intervals)
        assert np.mean((low <= error_rate) & (error_rate <= high)) >= 0.92
    assert np.median(np.ptp(far_intervals, axis=1)) < 3 * error_rate
