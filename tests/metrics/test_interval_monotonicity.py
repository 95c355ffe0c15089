"""Tests that both bounds of an interval are monotone wherever the rate is, on varied random data."""

from decimal import Decimal

import numpy as np
import pytest
from helpers import create_faces
from interval_coverage import limit_curve

import megabench
from megabench.metrics.curves import compute_listed_curve, compute_open_set_curve
from megabench.metrics.intervals import Resampler, compute_interval
from megabench.metrics.ranks import NonMatedSearches, ScoredImagePairs, compute_complete_ranking

pytestmark = pytest.mark.filterwarnings("ignore::megabench.MegabenchWarning")

GALLERY_SIZE = 300


@pytest.fixture(params=range(12))
def random_search_case(request):
    """Return a resampler, trials and a (probes, gallery) score matrix.

    The data has unequal identity sizes, ties and failed attempts.
    """
    rng = np.random.default_rng(request.param)
    identity_count = [2, 5, 80, 450][request.param % 4]
    identity = np.repeat(np.arange(identity_count), rng.geometric(0.4, identity_count))
    probe_rows = np.repeat(np.arange(len(identity)), 3)
    genuine_scores = rng.normal(rng.uniform(1, 6), 1, identity_count)[identity[probe_rows]] + rng.normal(
        size=len(probe_rows)
    )
    genuine_scores[rng.random(len(probe_rows)) < 0.01 * (request.param % 2)] = -np.inf
    impostor_scores = rng.exponential(0.5, identity_count)[identity, None] + rng.normal(
        size=(len(identity), GALLERY_SIZE)
    )
    decimals = 1 if request.param % 3 == 0 else 8
    return (
        Resampler(identity, request.param),
        ScoredImagePairs(probe_rows, probe_rows, genuine_scores.round(decimals)),
        impostor_scores.round(decimals),
    )


def assert_non_decreasing(intervals):
    assert len(intervals) > 1
    assert (np.diff(intervals, axis=0) >= 0).all()
    assert all(0 <= low <= high <= 1 for low, high in intervals)


def create_far_grid(curve):
    rates = np.geomspace(1.001 / curve.roc.impostor_count, curve.roc.max_far, 40)
    return [Decimal(str(rate)) for rate in rates.tolist()]


def compute_rank_intervals(resampler, ranking, ranks):
    identity_count = resampler.count_identities(ranking.trials.probe)
    return [
        compute_interval(ranking.get_hit_mask(rank).mean(), resampled_rates, identity_count, len(ranking.rank))
        for rank, resampled_rates in zip(ranks, resampler.resample_rank_rates(ranking, ranks), strict=True)
    ]


def create_open_set_curve(trials, impostor_scores):
    non_mated = NonMatedSearches(np.arange(len(impostor_scores)), impostor_scores.max(axis=1))
    return compute_open_set_curve(compute_complete_ranking(trials, impostor_scores), non_mated, len(impostor_scores))


def test_intervals_monotone_in_rank(random_search_case):
    resampler, trials, impostor_scores = random_search_case
    ranks = list(range(1, GALLERY_SIZE + 2))
    assert_non_decreasing(compute_rank_intervals(resampler, compute_complete_ranking(trials, impostor_scores), ranks))


@pytest.mark.parametrize("variant", ["complete", "limited", "limited without top pairs"])
def test_intervals_monotone_in_far(random_search_case, variant):
    resampler, trials, impostor_scores = random_search_case
    probe_rows = np.repeat(np.arange(len(impostor_scores)), GALLERY_SIZE)
    curve = compute_listed_curve(
        trials, ScoredImagePairs(probe_rows, probe_rows, impostor_scores.ravel()), np.arange(len(impostor_scores))
    )
    if variant != "complete":
        curve = limit_curve(curve, Decimal("0.03"))
    if variant == "limited without top pairs":
        curve.top_pairs = None
    assert_non_decreasing(resampler.compute_accept_rate_intervals(curve, create_far_grid(curve)))


def test_intervals_monotone_in_fpir(random_search_case):
    resampler, trials, impostor_scores = random_search_case
    curve = create_open_set_curve(trials, impostor_scores)
    assert_non_decreasing(resampler.compute_accept_rate_intervals(curve, create_far_grid(curve)))


def test_intervals_monotone_in_gallery_size(random_search_case):
    resampler, trials, impostor_scores = random_search_case
    rank_intervals, dir_intervals = [], []
    for gallery_size in (GALLERY_SIZE, GALLERY_SIZE - 1, 200, 50, 49, 10, 1):
        rank_intervals += compute_rank_intervals(
            resampler, compute_complete_ranking(trials, impostor_scores[:, :gallery_size]), [1]
        )
        curve = create_open_set_curve(trials, impostor_scores[:, :gallery_size])
        dir_intervals += resampler.compute_accept_rate_intervals(curve, [Decimal("0.5")])
    assert_non_decreasing(rank_intervals)
    assert_non_decreasing(dir_intervals)


@pytest.mark.parametrize("noise_std", [0.5, 1.2])
def test_run_reports_monotone_intervals(noise_std):
    inputs = create_faces(0, 20, 5, 2000, noise_std=noise_std)
    summary = megabench.run(*inputs, distractors=[10, 100, 2000], ranks=[1, 2, 10], far=[1e-5, 1e-4, 1e-2]).to_dict()
    rank_intervals = np.array([[point["interval"] for point in entry["ranks"]] for entry in summary["identification"]])
    assert (np.diff(rank_intervals, axis=0) <= 0).all()
    assert (np.diff(rank_intervals, axis=1) >= 0).all()
    points = sorted(summary["verification"][-1]["points"], key=lambda point: point["far"])
    assert_non_decreasing([point["interval"] for point in points])
