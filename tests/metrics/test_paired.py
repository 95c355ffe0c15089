import numpy as np
import pytest
from helpers import create_faces

import megabench
from megabench.metrics.intervals import Resampler, choose_resample_count, estimate_rank_rate, run_paired_test
from megabench.metrics.ranks import Ranking, ScoredImagePairs


def create_estimate(miss_counts, comparison_count=1):
    """Return the rank-1 estimate for identities with 10 trials each, where identity i has `miss_counts[i]` misses."""
    identities = np.arange(len(miss_counts))
    probe_rows = np.repeat(identities, 10)
    ranks = 1 + (np.tile(np.arange(10), len(miss_counts)) < np.repeat(miss_counts, 10))
    ranking = Ranking(ScoredImagePairs(probe_rows, probe_rows, np.zeros(len(probe_rows))), ranks, 0 * ranks, 5, 100)
    return estimate_rank_rate(Resampler(identities, 0, choose_resample_count(comparison_count)), ranking, 1)


def compare_with_perfect_model(miss_counts, comparison_count=1):
    return run_paired_test(
        create_estimate([0] * len(miss_counts), comparison_count),
        create_estimate(miss_counts, comparison_count),
        comparison_count,
    )


@pytest.mark.parametrize(("identity_count", "differing_identity_count"), [(80, 4), (80, 5), (3, 3)])
def test_paired_test_few_identities_use_sign_test(identity_count, differing_identity_count):
    actual = compare_with_perfect_model(
        [10] * differing_identity_count + [0] * (identity_count - differing_identity_count)
    )
    assert actual.p_value == 2 ** (1 - differing_identity_count)
    assert actual.interval[0] <= 0


def test_paired_test_six_differing_identities_are_significant():
    actual = compare_with_perfect_model([10] * 6 + [0] * 74)
    assert actual.is_significant
    assert actual.interval[0] > 0


def test_paired_test_zero_difference_has_non_empty_interval():
    actual = compare_with_perfect_model([0] * 80)
    assert (actual.value, actual.p_value) == (0, 1)
    assert actual.interval == pytest.approx([-0.047, 0.047], abs=1e-3)


def test_paired_test_contains_percentile_interval():
    estimate_a, estimate_b = create_estimate([10] + [0] * 79), create_estimate([0] + [1] * 79)
    actual = run_paired_test(estimate_a, estimate_b)
    low, high = np.quantile(estimate_a.resampled_rates - estimate_b.resampled_rates, [0.025, 0.975])
    assert actual.interval[0] <= low < high <= actual.interval[1]
    assert actual.value - actual.interval[0] > 2 * (actual.interval[1] - actual.value)


@pytest.mark.parametrize("comparison_count", [1, 29, 100])
def test_paired_test_large_difference_is_significant_after_correction(comparison_count):
    actual = compare_with_perfect_model([5] * 40, comparison_count)
    assert actual.p_value == pytest.approx(comparison_count * 2 / (choose_resample_count(comparison_count) + 1))
    assert actual.is_significant


@pytest.mark.filterwarnings("ignore::megabench.MegabenchWarning")
def test_paired_test_threshold_shift_from_few_identities_is_not_significant():
    probes, labels, gallery = create_faces(0, 80, dim=64)
    degraded_probes = probes.copy()
    degraded_probes[:20] = gallery[:20]
    result_a, result_b = (
        megabench.verify(features, labels, gallery, far=1e-4, distractors="all", skip_check="self-match")
        for features in (probes, degraded_probes)
    )
    [actual] = megabench.compare(result_a, result_b).to_dict()["comparisons"]
    assert actual["difference"] > 0.9
    assert actual["p"] >= 0.125
