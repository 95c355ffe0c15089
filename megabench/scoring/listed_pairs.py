"""Scores of millions of listed pairs, gathered from tiles, which is much faster than scoring each pair."""

from collections.abc import Callable

import numpy as np

from megabench.arrays import Array
from megabench.jit import kernel
from megabench.scoring.pairwise import FeatureScorer
from megabench.tuning import get_tuning
from megabench.workers import Workers

MIN_LISTED_FRACTION = 0.05  # a tile with fewer listed pairs is scored pair by pair, at 20 times the cost per pair


class ListedPairScorer(FeatureScorer):
    """A scorer that retains the listed pairs' scores from every tile that it computes, so none is computed twice."""

    def __init__(self, scorer: FeatureScorer, probes: Array, enrolled: Array, is_selected: Array) -> None:
        """`is_selected` is a mask of the pairs whose scores are needed."""
        super().__init__(scorer.metric, scorer.probe_side, scorer.enrolled_side)
        self._image_count = len(scorer.probe_side.squared_norms)
        self._probe_offsets, self._enrolled_rows = _sort_by_probe(probes, enrolled, is_selected, self._image_count)
        self._scores = np.zeros(len(self._enrolled_rows))  # 0 means unscored; a true 0 is merely recomputed

    def create_tile_scorer(self, enrolled: Array) -> Callable[[Array], Array]:
        tile_scorer = super().create_tile_scorer(enrolled)
        column_by_image = np.full(self._image_count, -1, np.int32)
        column_by_image[enrolled] = np.arange(len(enrolled))

        def score_and_gather(probes: Array) -> Array:
            tile = tile_scorer(probes)
            _gather_scores(tile, probes, column_by_image, self._probe_offsets, self._enrolled_rows, self._scores)
            return tile

        return score_and_gather

    def collect_scores(self, workers: Workers) -> tuple[Array, Array, Array]:
        """Return each pair's probe, enrolled image and score, sorted by probe.

        Pairs that no tile covered are scored by this call.
        """
        probes = np.repeat(np.arange(self._image_count, dtype=self._enrolled_rows.dtype), np.diff(self._probe_offsets))
        is_unscored = self._scores == 0
        if not is_unscored.any():
            return probes, self._enrolled_rows, self._scores
        unscored_probe_rows, unscored_enrolled_rows = (
            np.flatnonzero(np.bincount(image_rows[is_unscored])) for image_rows in (probes, self._enrolled_rows)
        )
        if np.count_nonzero(is_unscored) < MIN_LISTED_FRACTION * len(unscored_probe_rows) * len(unscored_enrolled_rows):
            self._scores[is_unscored] = self.score_pairs(probes[is_unscored], self._enrolled_rows[is_unscored])
        else:
            strip_height = 1 + get_tuning().tile_side ** 2 // len(unscored_enrolled_rows)
            for _ in workers.run_tasks(
                self.create_tile_scorer(unscored_enrolled_rows),
                np.split(unscored_probe_rows, range(strip_height, len(unscored_probe_rows), strip_height)),
            ):
                pass
        return probes, self._enrolled_rows, self._scores


@kernel()
def _sort_by_probe(probes: Array, enrolled: Array, is_selected: Array, image_count: int) -> tuple[Array, Array]:
    """Sort the selected pairs by probe with a counting sort. Return each probe's offset, and the enrolled images."""
    probe_offsets = np.zeros(image_count + 1, np.int64)
    for pair_index, probe in enumerate(probes):
        if is_selected[pair_index]:
            probe_offsets[probe + 1] += 1
    probe_offsets = np.cumsum(probe_offsets)
    next_index = probe_offsets.copy()
    enrolled_rows = np.empty(probe_offsets[-1], enrolled.dtype)
    for pair_index, probe in enumerate(probes):
        if is_selected[pair_index]:
            enrolled_rows[next_index[probe]] = enrolled[pair_index]
            next_index[probe] += 1
    return probe_offsets, enrolled_rows


@kernel()
def _gather_scores(
    tile: Array, probes: Array, column_by_image: Array, probe_offsets: Array, enrolled_rows: Array, scores: Array
) -> None:
    """Copy the listed pairs' scores from `tile` into `scores`.

    `column_by_image` is -1 for an image outside the tile.
    """
    tile_pair_indices = np.empty(np.max(probe_offsets[probes + 1] - probe_offsets[probes]) + 1, np.uint64)
    for row, probe in enumerate(probes):
        tile_pair_count = np.uint64(0)
        for pair_index in range(np.uint64(probe_offsets[probe]), np.uint64(probe_offsets[probe + 1])):
            tile_pair_indices[tile_pair_count] = (
                pair_index  # branchless: an unpredictable branch takes five times as long
            )
            tile_pair_count += np.uint64(column_by_image[enrolled_rows[pair_index]] >= 0)
        for pair_index in tile_pair_indices[:tile_pair_count]:
            scores[pair_index] = tile[row, column_by_image[enrolled_rows[pair_index]]]
