import numpy as np
import pytest

from megabench.scoring.accumulator import (
    AccumulatorConfig,
    ScoreAccumulator,
    create_histogram_edges,
    create_mate_scores,
)


@pytest.mark.parametrize("scale", [1.0, 1e-12, 1e100])
@pytest.mark.parametrize("genuine_count", [0, 1, 300, 50_000])
def test_update_tile_histogram_equals_binary_search(genuine_count, scale):
    rng = np.random.default_rng(0)
    tabulated_thresholds = scale * np.linspace(0, 0.5, 6 if genuine_count > 1 else 0)
    edges = create_histogram_edges(
        scale * rng.normal(0.5, 0.2, genuine_count), tabulated_thresholds, tabulated_thresholds - scale
    )
    scores = scale * rng.normal(0, 0.6, (7, 901))
    if genuine_count:
        edge_scores = rng.choice(edges.bin_bounds[1:-1], 200)
        scores[:4, :200] = (
            edge_scores,
            edge_scores - edges.gap,
            edge_scores - edges.gap / 2,
            np.nextafter(edge_scores, np.inf),
        )
    scores[5, ::3] = -np.inf
    probe_indices = np.arange(len(scores))[::-1]
    mate_scores, mate_indices = create_mate_scores(np.empty(0, int), np.empty(0), len(scores))
    accumulator = ScoreAccumulator(AccumulatorConfig(mate_scores, mate_indices, edges, np.ones(len(scores), bool), 1))

    accumulator.update_tile(probe_indices, np.arange(scores.shape[1]), scores)

    bin_indices = np.searchsorted(edges.bin_bounds, scores, "right") - 1
    bin_counts, gap_maxima, probe_bin_counts = accumulator.counts.histogram
    expected_counts, expected_maxima = np.zeros_like(bin_counts), np.full_like(gap_maxima, -np.inf)
    np.add.at(expected_counts, (bin_indices, (scores == edges.bin_bounds[bin_indices]).astype(int)), 1)
    is_in_gap = scores >= edges.bin_bounds[bin_indices + 1] - edges.gap
    np.maximum.at(expected_maxima, bin_indices[is_in_gap], scores[is_in_gap])
    expected_probe_bin_counts = [
        np.bincount(np.searchsorted(tabulated_thresholds, row, "right"), minlength=len(tabulated_thresholds) + 1)
        for row in scores
    ]
    np.testing.assert_array_equal(bin_counts, expected_counts)
    np.testing.assert_array_equal(gap_maxima, expected_maxima)
    np.testing.assert_array_equal(probe_bin_counts[probe_indices], expected_probe_bin_counts)
