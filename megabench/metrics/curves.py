"""An ROC together with the attempts and per-probe counts that intervals, breakdowns and plots need."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import NamedTuple

import numpy as np

from megabench.arrays import Array, find_unique
from megabench.metrics.ranks import NonMatedSearches, Ranking, ScoredImagePairs
from megabench.metrics.roc import (
    OperatingPoint,
    Roc,
    build_roc,
    choose_threshold_above,
    choose_threshold_between,
    count_impostors,
    find_roc_scores,
)
from megabench.metrics.separation import ScoreMoments

GRID_SAMPLE_SIZE = 2000  # impostor scores, enough to estimate their range
GRID_INTERVAL_COUNT = 170  # across that range, enough for a smooth plot
EXTRA_GRID_INTERVALS = 30  # below the lowest sampled score, for the tail that the sample misses
# Some matchers use the largest float as a sentinel score, and the grid's arithmetic would overflow.
MAX_GRID_SCORE = 1e300
MAX_TABULATED_THRESHOLD_COUNT = 48  # thresholds at which false accepts are counted per probe
MIN_TABULATED_THRESHOLD_COUNT = 16
MAX_FALSE_ACCEPT_TABLE_SIZE = 4_000_000  # probes times thresholds; limits `Curve.false_accept_table` to about 16 MB
MAX_FAR_FACTOR = Decimal("1.15")  # counts extend this far beyond the maximum FAR, where resampled thresholds may fall

MAX_TOP_IMPOSTORS = 8_192  # twice the false accepts at FAR 1e-6 of MegaFace's 4 billion pairs
OPEN_SET_TABULATED_THRESHOLD_COUNT = (
    64  # spaced geometrically by false alarm count: about 16% apart for 10,000 searches
)
PAIRS_PER_CHUNK = 1 << 16  # listed pairs counted at a time, so that their scores stay in the CPU cache


def find_nearest_far_points(
    roc: Roc, impostor_scores: Array, target_fars: Iterable[Decimal]
) -> dict[float, OperatingPoint]:
    """Return, for each of `target_fars`, the operating point with the nearest FAR, even if that FAR is higher.

    This reproduces the IJB scripts. They take their points from scikit-learn, which drops a point if the counts change
    by the same amounts before and after it. So points remain only beside a genuine score, beside tied impostors, and at
    the ends. Of two equally near points, the one with the lower threshold is taken. `roc` must be complete, and
    `impostor_scores` ascending.
    """
    genuine_scores = roc.score[::-1]
    true_accepts = np.r_[roc.true_accepts[::-1], 0]

    def find_next_above(scores: Array) -> Array:
        return np.minimum(
            _find_adjacent_scores(genuine_scores, scores, "right"),
            _find_adjacent_scores(impostor_scores, scores, "right"),
        )

    def find_next_below(scores: Array) -> Array:
        return np.maximum(
            _find_adjacent_scores(genuine_scores, scores, "left"),
            _find_adjacent_scores(impostor_scores, scores, "left"),
        )

    def count_accepts(scores: Array) -> Array:
        return np.stack(
            [
                true_accepts[np.searchsorted(genuine_scores, scores)],
                len(impostor_scores) - np.searchsorted(impostor_scores, scores),
            ]
        )

    tied_scores = impostor_scores[1:][impostor_scores[1:] == impostor_scores[:-1]]
    possible_vertex_scores = np.unique(np.r_[genuine_scores, tied_scores, impostor_scores[0], impostor_scores[-1]])
    scores = np.unique(np.r_[possible_vertex_scores, find_next_above(possible_vertex_scores), np.inf])
    scores_above, scores_below = find_next_above(scores), find_next_below(scores)
    accept_counts = count_accepts(scores)
    is_vertex = (count_accepts(scores_above) - accept_counts != accept_counts - count_accepts(scores_below)).any(axis=0)
    vertex_indices = np.flatnonzero(is_vertex | np.isinf(scores_above) | np.isinf(scores_below))

    points = {}
    for target_far in map(float, target_fars):
        index = vertex_indices[np.argmin(np.abs(accept_counts[1, vertex_indices] / len(impostor_scores) - target_far))]
        score = float(scores[index])
        if np.isinf(score):
            points[target_far] = OperatingPoint(choose_threshold_above(float(scores_below[index])), 0, 0)
        else:
            points[target_far] = OperatingPoint(
                choose_threshold_between(max(float(scores_below[index]), score - 1), score),
                *accept_counts[:, index].tolist(),
            )
    return points


def _find_adjacent_scores(sorted_scores: Array, scores: Array, side: str) -> Array:
    """Return the next value of the ascending `sorted_scores` on `side` of each of `scores`; infinite if there
    is none.
    """
    if side == "left":
        indices = np.searchsorted(sorted_scores, scores) - 1
        return np.where(indices >= 0, sorted_scores[indices], -np.inf)
    indices = np.searchsorted(sorted_scores, scores, "right")
    return np.where(indices < len(sorted_scores), sorted_scores[np.minimum(indices, len(sorted_scores) - 1)], np.inf)


class ThresholdGrid(NamedTuple):
    """Evenly spaced thresholds, at which impostors are counted for plots, intervals and breakdowns."""

    thresholds: Array  # lowest first
    tabulated_thresholds: (
        Array  # the subset at which false accepts are counted per probe, followed by any requested threshold
    )


NO_GRID = ThresholdGrid(np.empty(0), np.empty(0))


def choose_tabulated_threshold_count(probe_count: int) -> int:
    """Return the number of tabulated thresholds whose counts fit in memory for `probe_count` probes."""
    return min(
        max(MAX_FALSE_ACCEPT_TABLE_SIZE // probe_count, MIN_TABULATED_THRESHOLD_COUNT), MAX_TABULATED_THRESHOLD_COUNT
    )


def create_grid(
    impostor_scores: Array,
    genuine_scores: Array,
    threshold: float | None = None,
    tabulated_count: int = MAX_TABULATED_THRESHOLD_COUNT,
) -> ThresholdGrid:
    """Create a grid from a sample of impostor scores.

    Its tabulated thresholds start at the median of `impostor_scores`, because no operating threshold is lower.
    """
    impostor_sample = np.sort(_clip_finite_scores(impostor_scores))
    if not len(impostor_sample):
        impostor_sample = np.zeros(1)
    scores = np.r_[impostor_sample, _clip_finite_scores(genuine_scores)]
    min_score, max_score = scores.min(), scores.max()
    span = max(max_score - min_score, 1e-9 * abs(max_score), 1e-200)  # positive, even if all the scores are equal
    spacing = float(f"{span / GRID_INTERVAL_COUNT:.0e}")  # rounded, because the thresholds are printed
    decimal_places = 1 - int(np.floor(np.log10(spacing)))
    multiples = range(int(min_score / spacing) - EXTRA_GRID_INTERVALS, int(max_score / spacing) + 2)
    thresholds = np.array([round(multiple * spacing, decimal_places) for multiple in multiples])
    upper_thresholds = thresholds[thresholds >= impostor_sample[len(impostor_sample) // 2]]
    requested_thresholds = [] if threshold is None else [threshold]
    return ThresholdGrid(
        thresholds, np.r_[upper_thresholds[:: 1 + len(upper_thresholds) // tabulated_count], requested_thresholds]
    )


def _clip_finite_scores(scores: Array) -> Array:
    return np.clip(scores[np.isfinite(scores)], -MAX_GRID_SCORE, MAX_GRID_SCORE)


@dataclass
class FixedThreshold:
    threshold: float
    false_accepts: Array  # for each probe


@dataclass
class TopImpostorPairs:
    """Every impostor pair that scores strictly above `min_score`, in descending order."""

    probe: Array  # the probe's row index among the images
    position: Array  # the candidate's index in the gallery or among the images
    key: Array  # the candidate's key; the dtype is object
    score: Array
    min_score: float  # -inf if these are all the pairs


@dataclass
class Curve:
    roc: Roc
    attempts: ScoredImagePairs  # the genuine attempts, in the order in which a decreasing threshold accepts them
    impostor_counts: Array  # each image's number of impostor attempts as the probe
    tabulated_thresholds: Array  # the thresholds at which false accepts are counted per probe, highest first
    false_accept_table: Array  # (images, tabulated thresholds)
    fixed_threshold: FixedThreshold | None = None
    grid: Array | None = None  # evenly spaced thresholds, lowest first, for the impostor score distribution
    grid_false_accepts: Array | None = None
    top_pairs: TopImpostorPairs | None = None
    impostor_moments: ScoreMoments | None = None  # for d-prime; None if the curve is incomplete or was loaded

    def get_fixed_threshold_point(self) -> OperatingPoint | None:
        """Return the operating point at the user's fixed threshold, or None if there is none."""
        if self.fixed_threshold is None:
            return None
        false_accepts = int(self.fixed_threshold.false_accepts.sum(dtype=np.int64))
        return OperatingPoint(
            self.fixed_threshold.threshold, self.count_true_accepts(self.fixed_threshold.threshold), false_accepts
        )

    def count_true_accepts(self, threshold: float) -> int:
        return int(np.count_nonzero(self.attempts.score >= threshold))

    def get_top_impostor_probes(self) -> Array:
        """Return the probe of each of the highest impostor attempts that are stored, in descending order of score."""
        return self.top_pairs.probe if self.top_pairs else np.empty(0, np.int32)


@dataclass(kw_only=True)
class OpenSetCurve(Curve):
    """A curve whose true accepts are the hits at rank 1, and whose false accepts are the false alarms."""

    non_mated: NonMatedSearches

    def count_true_accepts(self, threshold: float) -> int:
        accepted_score_count = int(np.count_nonzero(self.roc.score >= threshold))
        return self.roc.get_point(accepted_score_count - 1).true_accepts

    def get_top_impostor_probes(self) -> Array:
        return self.non_mated.probe[np.argsort(-self.non_mated.score, kind="stable")]


def compute_listed_curve(
    genuine: ScoredImagePairs,
    impostors: ScoredImagePairs,
    keys: Array,
    threshold: float | None = None,
    nearest_point_fars: Sequence[Decimal] = (),
) -> Curve:
    """Return the complete curve of a list of pairs, which needs at least one genuine and one impostor pair.

    Both sides of a pair index `keys`. Each FAR in `nearest_point_fars` is read at the nearest point, even if that
    exceeds its false-accept budget.
    """
    attempts = _convert_to_result_dtypes(genuine.take(genuine.descending_order))
    sorted_impostor_scores = impostors.score.astype(np.float64)
    sorted_impostor_scores.sort()
    roc = build_roc(attempts.score, count_impostors(sorted_impostor_scores, find_roc_scores(attempts.score)))
    if nearest_point_fars:
        roc.nearest_points = find_nearest_far_points(roc, sorted_impostor_scores, nearest_point_fars)

    impostor_sample = sorted_impostor_scores[
        np.linspace(0, len(sorted_impostor_scores) - 1, GRID_SAMPLE_SIZE).astype(int)
    ]
    grid = create_grid(impostor_sample, attempts.score, threshold, choose_tabulated_threshold_count(len(keys)))
    tabulated_thresholds = find_unique(grid.tabulated_thresholds)[::-1]
    counts_by_probe = _count_false_accepts_by_probe(impostors, tabulated_thresholds, len(keys))
    fixed_threshold = (
        None
        if threshold is None
        else FixedThreshold(threshold, counts_by_probe[:, np.argmax(tabulated_thresholds == threshold)])
    )
    return Curve(
        roc=roc,
        attempts=attempts,
        impostor_counts=counts_by_probe[:, -1].astype(np.int64),
        tabulated_thresholds=tabulated_thresholds,
        false_accept_table=counts_by_probe[:, :-1],
        fixed_threshold=fixed_threshold,
        grid=grid.thresholds,
        grid_false_accepts=len(sorted_impostor_scores) - np.searchsorted(sorted_impostor_scores, grid.thresholds),
        top_pairs=_find_top_impostors(impostors, sorted_impostor_scores, keys),
        impostor_moments=ScoreMoments.from_scores(sorted_impostor_scores),
    )


def compute_open_set_curve(
    ranking: Ranking, non_mated: NonMatedSearches, image_count: int, threshold: float | None = None
) -> OpenSetCurve | None:
    """Return the open-set curve, with the trials of `ranking` as mated searches; or None if either type of search is
    missing.

    Every trial's score is a point, whether or not it is a hit, so one threshold is optimal for all ranks.
    """
    order = ranking.trials.descending_order
    if not len(order) or not len(non_mated.score):
        return None
    scores = ranking.trials.score[order]
    is_hit = ranking.get_hit_mask(1)[order]
    sorted_non_mated_scores = np.sort(non_mated.score)

    def compute_false_alarm_mask(thresholds: Array) -> Array:
        is_false_alarm = np.zeros((image_count, len(thresholds)), bool)
        is_false_alarm[non_mated.probe] = non_mated.score[:, None] >= thresholds
        return is_false_alarm

    tabulated_thresholds = find_unique(
        sorted_non_mated_scores[
            -np.geomspace(1, len(sorted_non_mated_scores), OPEN_SET_TABULATED_THRESHOLD_COUNT).astype(int)
        ]
    )[::-1]
    return OpenSetCurve(
        roc=build_roc(scores, count_impostors(sorted_non_mated_scores, find_roc_scores(scores)), is_correct=is_hit),
        attempts=ranking.trials.take(np.r_[order[is_hit], order[~is_hit]]),
        impostor_counts=np.bincount(non_mated.probe, minlength=image_count),
        tabulated_thresholds=tabulated_thresholds,
        false_accept_table=compute_false_alarm_mask(tabulated_thresholds),
        fixed_threshold=None
        if threshold is None
        else FixedThreshold(threshold, compute_false_alarm_mask(np.array([threshold]))[:, 0]),
        non_mated=non_mated,
    )


def _count_false_accepts_by_probe(pairs: ScoredImagePairs, tabulated_thresholds: Array, image_count: int) -> Array:
    """Return each probe's number of `pairs` that score at least each of the descending `tabulated_thresholds`.

    The shape is (image_count, len(tabulated_thresholds) + 1). The last column counts all the probe's pairs.
    """
    column_count = len(tabulated_thresholds) + 1
    counts = np.zeros(image_count * column_count, np.int32)
    for start in range(0, len(pairs.score), PAIRS_PER_CHUNK):
        chunk = pairs.take(slice(start, start + PAIRS_PER_CHUNK))
        # Summing comparisons is faster than a binary search.
        first_accepting_columns = (
            (chunk.score < tabulated_thresholds[:, None]).view(np.uint8).sum(axis=0, dtype=np.uint8)
        )
        np.add.at(counts, chunk.probe.astype(np.int64) * column_count + first_accepting_columns, np.int32(1))
    return np.cumsum(counts.reshape(image_count, column_count), axis=1, dtype=np.int32)


def _find_top_impostors(impostors: ScoredImagePairs, sorted_scores: Array, keys: Array) -> TopImpostorPairs:
    min_score = sorted_scores[-MAX_TOP_IMPOSTORS - 1] if len(sorted_scores) > MAX_TOP_IMPOSTORS else np.float64(-np.inf)
    pairs = _convert_to_result_dtypes(impostors.take(np.flatnonzero(impostors.score > min_score)))
    pairs = pairs.take(np.lexsort((pairs.enrolled, pairs.probe, -pairs.score)))
    return TopImpostorPairs(pairs.probe, pairs.enrolled, keys[pairs.enrolled], pairs.score, float(min_score))


def _convert_to_result_dtypes(pairs: ScoredImagePairs) -> ScoredImagePairs:
    """Convert `pairs` to the dtypes that a result stores. A long list may have narrower dtypes."""
    return ScoredImagePairs(
        pairs.probe.astype(np.int32), pairs.enrolled.astype(np.int32), pairs.score.astype(np.float64)
    )
