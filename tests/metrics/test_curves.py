import numpy as np
import pytest
import reference

from megabench.metrics.curves import MAX_TOP_IMPOSTORS, compute_listed_curve, compute_open_set_curve
from megabench.metrics.ranks import FAILED_RANK, NonMatedSearches, ScoredImagePairs, compute_complete_ranking

KEYS = np.array([f"image {row}" for row in range(30)], object)


def create_pairs(pair_count, score_mean, decimals):
    rng = np.random.default_rng(pair_count)
    scores = (rng.standard_normal(pair_count) + score_mean).round(decimals).astype(np.float32)
    return ScoredImagePairs(rng.integers(20, size=pair_count), rng.integers(30, size=pair_count), scores)


@pytest.mark.parametrize(("pair_count", "decimals"), [(1, 6), (500, 1), (20_000, 1), (20_000, 6)])
def test_curves_count_listed_pairs_per_probe(pair_count, decimals):
    genuine, impostors = create_pairs(90, 2, decimals), create_pairs(pair_count, 0, decimals)
    curve, impostor_scores = (
        compute_listed_curve(genuine, impostors, KEYS, threshold=0.7),
        impostors.score.astype(float),
    )

    def count_false_accepts_by_probe(threshold):
        return np.bincount(impostors.probe[impostor_scores >= threshold], minlength=30).tolist()

    assert curve.roc.eer == pytest.approx(reference.compute_eer(genuine.score, impostors.score))
    assert curve.impostor_counts.tolist() == count_false_accepts_by_probe(-np.inf)
    assert curve.false_accept_table.T.tolist() == [
        count_false_accepts_by_probe(threshold) for threshold in curve.tabulated_thresholds
    ]
    assert curve.grid_false_accepts.tolist() == reference.count_at_or_above(impostor_scores, curve.grid).tolist()
    assert curve.fixed_threshold.false_accepts.tolist() == count_false_accepts_by_probe(0.7)
    assert curve.get_fixed_threshold_point() == (
        0.7,
        (genuine.score.astype(float) >= 0.7).sum(),
        sum(count_false_accepts_by_probe(0.7)),
    )


@pytest.mark.parametrize(("pair_count", "decimals"), [(500, 6), (20_000, 1), (20_000, 6)])
def test_curves_top_pairs_are_complete(pair_count, decimals):
    impostors = create_pairs(pair_count, 0, decimals)
    top_pairs = compute_listed_curve(create_pairs(90, 2, decimals), impostors, KEYS).top_pairs
    expected_pairs = impostors.take(impostors.score > top_pairs.min_score)
    assert min(pair_count, 7000) <= len(top_pairs.score) <= MAX_TOP_IMPOSTORS
    assert sorted(zip(top_pairs.probe, top_pairs.key, top_pairs.score, strict=True)) == sorted(
        zip(expected_pairs.probe, KEYS[expected_pairs.enrolled], expected_pairs.score, strict=True)
    )
    assert (np.diff(top_pairs.score) <= 0).all()


def create_trials_and_impostor_scores():
    """Return the trials and impostor scores of three mated probes.

    Probe 1 has one impostor above its mate and one tied with it. Probe 2 is a failed image.
    """
    trials = ScoredImagePairs(np.array([0, 1, 2]), np.array([5, 6, 7]), np.array([0.9, 0.6, -np.inf]))
    return trials, np.array([[0.1, 0.2, -np.inf], [0.7, 0.6, -np.inf], [0.0, 0.0, -np.inf]])


def test_curves_accept_largest_floats():
    max_float = np.finfo(float).max
    genuine = ScoredImagePairs(np.arange(3), np.arange(3), np.array([max_float, 2, 0]))
    impostors = ScoredImagePairs(np.arange(3), np.arange(3), np.array([1, 0, -max_float]))
    curve = compute_listed_curve(genuine, impostors, KEYS)
    assert curve.roc.false_accepts.tolist() == [0, 0, 2]
    assert curve.grid_false_accepts.tolist() == reference.count_at_or_above(impostors.score, curve.grid).tolist()


def test_curves_rank_ties_lose_by_default():
    ranking = compute_complete_ranking(*create_trials_and_impostor_scores())
    assert (ranking.rank.tolist(), ranking.tie_counts.tolist(), ranking.candidate_count) == (
        [1, 3, FAILED_RANK],
        [0, 1, 0],
        2,
    )
    assert compute_complete_ranking(*create_trials_and_impostor_scores(), mate_wins_ties=True).rank.tolist() == [
        1,
        2,
        FAILED_RANK,
    ]


def test_open_set_curve_with_non_mated_probes():
    non_mated = NonMatedSearches(np.array([3, 4]), np.array([0.95, 0.3]))
    curve = compute_open_set_curve(
        compute_complete_ranking(*create_trials_and_impostor_scores()), non_mated, image_count=8, threshold=0.5
    )
    assert curve.roc.at(0.5)[1:] == curve.get_fixed_threshold_point()[1:] == (1, 1)
    assert curve.impostor_counts.tolist() == [0, 0, 0, 1, 1, 0, 0, 0]
    assert curve.roc.eer == pytest.approx(2 / 3)


def test_curves_open_set_needs_mated_and_non_mated_searches():
    trials, impostor_scores = create_trials_and_impostor_scores()
    one_search, no_searches = (
        NonMatedSearches(np.array([3]), np.array([0.5])),
        NonMatedSearches(np.empty(0, int), np.empty(0)),
    )
    assert compute_open_set_curve(compute_complete_ranking(trials, impostor_scores), no_searches, 8) is None
    assert (
        compute_open_set_curve(compute_complete_ranking(trials.take(slice(0)), impostor_scores), one_search, 8) is None
    )
