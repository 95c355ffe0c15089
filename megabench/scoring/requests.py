"""A request to the counter, the strategy and cutoff that it is counted with, and its result.

A sample suggests the cutoff and the counts verify it, so a bad estimate costs only time.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from enum import Enum, auto
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from megabench.arrays import Array
from megabench.metrics.curves import MAX_FAR_FACTOR, Curve, FixedThreshold, ThresholdGrid, TopImpostorPairs
from megabench.metrics.ranks import NearestCandidates, Ranking, ScoredImagePairs, Trend, create_ranking
from megabench.metrics.roc import ImpostorCounts, build_roc, compute_false_accept_budget, find_roc_scores
from megabench.metrics.separation import ScoreMoments
from megabench.tuning import get_tuning

if TYPE_CHECKING:
    from megabench.scoring.accumulator import ScoreAccumulator

CUTOFF_Z_SCORE = 3.5  # standard errors below the sample's cutoff; about one estimate in 4,000 is too high
RETRY_PAIR_COUNT_FACTOR = 4  # after an estimate that was too high, the next admits this many times more pairs


@dataclass(frozen=True)
class CurveLimits:
    """The rank and the FAR up to which the curves of a large gallery are exact."""

    max_rank: int
    max_far: Decimal


@dataclass
class CountRequest:
    """A request to count the impostor scores that reach each genuine score. Masks have one element per image."""

    probe_mask: Array
    rank_trials: ScoredImagePairs | None = None  # each is ranked among its own probe's impostor scores
    roc_trials: ScoredImagePairs | None = None  # the ROC's genuine scores, against the pooled impostor scores
    impostor_probe_mask: Array | None = None  # the probes whose impostor scores are pooled; None for all
    threshold: float | None = None  # a fixed threshold at which errors are also counted
    nearest_count: int = 1  # the number of nearest candidates stored for each probe
    mate_wins_ties: bool = False  # for the trend

    @cached_property
    def sorted_roc_trials(self) -> ScoredImagePairs:
        """`roc_trials` in descending order of score, shared by all results of this request."""
        assert self.roc_trials is not None
        return self.roc_trials.take(self.roc_trials.descending_order)

    @cached_property
    def is_pooled(self) -> Array:
        """A mask of the probes whose impostor scores are pooled into the ROC's impostor distribution."""
        if self.roc_trials is None:
            return np.zeros_like(self.probe_mask)
        return self.probe_mask if self.impostor_probe_mask is None else self.impostor_probe_mask


class CandidateMode(Enum):
    """Which enrolled images of other identities a probe is compared with."""

    IDENTITIES = auto()  # each identity once, with the score of its best image
    IMAGES = auto()  # each image
    UNORDERED_PAIRS = auto()  # each image, but a pair of two probes counts once


@dataclass
class Enrolment:
    image_mask: Array
    mode: CandidateMode


@dataclass
class CountResult:
    request: CountRequest
    grid: ThresholdGrid
    accumulator: ScoreAccumulator
    impostor_counts: Array  # the number of impostor scores of each image as a probe
    get_candidate_keys: Callable[[Array], list[str]]  # maps candidate positions to their keys
    limits: CurveLimits | None = None  # None if the curves are complete
    trend: Trend | None = None  # for trials against a gallery of distractors

    def compute_ranking(self, candidate_count: int, mate_wins_ties: bool = False) -> Ranking:
        """Return each trial's rank. A trial is compared with at most `candidate_count` impostors."""
        trials = self.request.rank_trials
        assert trials is not None
        mate_indices = self.accumulator.config.mate_indices
        counts = self.accumulator.counts
        above_counts = np.append(counts.above_counts, 0)[mate_indices]  # a failed trial's index is -1
        tie_counts = np.append(counts.tie_counts, 0)[mate_indices]
        max_rank = self.limits.max_rank if self.limits else candidate_count + 1
        return create_ranking(trials, above_counts, tie_counts, max_rank, candidate_count, mate_wins_ties)

    def get_nearest(self) -> NearestCandidates:
        counts = self.accumulator.counts
        probe_mask = self.request.probe_mask
        positions = np.where(probe_mask[:, None], counts.nearest_positions, -1)
        scores = np.where(positions >= 0, counts.nearest_scores, -np.inf)
        return NearestCandidates(scores, positions, self._get_keys(positions), probe_mask)

    def compute_curve(self) -> Curve:
        """Return the ROC, up to the limits."""
        attempts = self.request.sorted_roc_trials
        pooled_impostor_counts = np.where(self.request.is_pooled, self.impostor_counts, 0)
        edges = self.accumulator.config.edges
        histogram = self.accumulator.counts.histogram
        false_accepts = np.cumsum(histogram.bin_counts.sum(axis=1)[::-1])[::-1]  # at each bin's lower edge
        is_exact = self._compute_exact_edge_mask(false_accepts, int(pooled_impostor_counts.sum()))

        def find_bins(thresholds: Array) -> Array:
            return np.searchsorted(edges.bin_bounds, thresholds)

        scores = find_roc_scores(attempts.score)
        bin_indices = find_bins(scores[::-1])[::-1]  # the search is several times faster in ascending order
        scores, bin_indices = scores[is_exact[bin_indices]], bin_indices[is_exact[bin_indices]]
        counts = ImpostorCounts(
            false_accepts=false_accepts[bin_indices],
            tie_counts=histogram.bin_counts[bin_indices, 1],
            threshold_lower_bound=np.maximum.reduce(
                [histogram.bin_maxima[bin_indices - 1], edges.bin_bounds[bin_indices - 1], scores - edges.gap]
            ),
            impostor_count=int(pooled_impostor_counts.sum()),
            max_score=float(self.accumulator.counts.nearest_scores[self.request.is_pooled, 0].max()),
            max_far=float(self.limits.max_far) if self.limits else 1.0,
        )

        tabulated_thresholds = edges.tabulated_thresholds[::-1]
        # Each probe's false accept count at each of `tabulated_thresholds`.
        false_accepts_by_probe = np.cumsum(histogram.probe_bin_counts[:, :0:-1], axis=1, dtype=np.int32)
        threshold = self.request.threshold
        grid_thresholds = self.grid.thresholds[is_exact[find_bins(self.grid.thresholds)]]
        return Curve(
            roc=build_roc(attempts.score, counts),
            attempts=attempts,
            impostor_counts=pooled_impostor_counts,
            tabulated_thresholds=tabulated_thresholds[is_exact[find_bins(tabulated_thresholds)]],
            false_accept_table=false_accepts_by_probe[:, is_exact[find_bins(tabulated_thresholds)]],
            fixed_threshold=None
            if threshold is None
            else FixedThreshold(threshold, false_accepts_by_probe[:, np.argmax(tabulated_thresholds == threshold)]),
            grid=grid_thresholds,
            grid_false_accepts=false_accepts[find_bins(grid_thresholds)],
            top_pairs=self._get_top_pairs(),
            impostor_moments=ScoreMoments.from_sums(
                self.accumulator.counts.score_sums, edges.centre, counts.impostor_count
            ),
        )

    def _compute_exact_edge_mask(self, false_accepts: Array, impostor_count: int) -> Array:
        """Return a mask of the histogram edges within the limits.

        It depends on the cutoff only if the cutoff is the lowest genuine score.
        """
        config = self.accumulator.config
        if self.limits is None:
            return np.ones(len(false_accepts), bool)
        budget = compute_false_accept_budget(MAX_FAR_FACTOR * self.limits.max_far, impostor_count)
        return (config.edges.bin_bounds[:-1] >= config.cutoff) & (false_accepts <= budget)

    def _get_top_pairs(self) -> TopImpostorPairs:
        pairs = self.accumulator.counts.top_pairs
        order = np.lexsort((pairs.positions, pairs.probes, -pairs.scores))
        positions = pairs.positions[order]
        return TopImpostorPairs(
            pairs.probes[order], positions, self._get_keys(positions), pairs.scores[order], pairs.min_score
        )

    def _get_keys(self, positions: Array) -> Array:
        unique_positions, inverse = np.unique(positions, return_inverse=True)
        keys = np.full(len(unique_positions), "", object)
        keys[unique_positions >= 0] = self.get_candidate_keys(unique_positions[unique_positions >= 0])
        return keys[inverse]


class ScoringMode(Enum):
    FILTERED = auto()  # a filter finds the pairs that may reach a cutoff, and only those are scored
    EXHAUSTIVE = auto()  # every pair is scored


@dataclass(frozen=True)
class ScoringStrategy:
    mode: ScoringMode
    cutoff: float  # pooled impostor scores below it are not counted

    def covers(self, other: ScoringStrategy) -> bool:
        """Return whether counts made with this strategy include all that `other` needs."""
        return self.mode is ScoringMode.EXHAUSTIVE or (
            other.mode is ScoringMode.FILTERED and self.cutoff <= other.cutoff
        )


EXHAUSTIVE_STRATEGY = ScoringStrategy(ScoringMode.EXHAUSTIVE, -np.inf)


def iterate_strategies(
    request: CountRequest, limits: CurveLimits | None, distractor_count: int, get_sample_scores: Callable[[], Array]
) -> Iterator[ScoringStrategy]:
    """Yield increasingly slow strategies for `distractor_count` distractors, ending with one that cannot fail.

    `get_sample_scores` returns the scores (pooled probes, sampled distractors).
    """
    max_filter_pass_fraction = get_tuning().max_filter_pass_fraction
    if limits is None or (
        request.rank_trials is not None and limits.max_rank > max_filter_pass_fraction * distractor_count
    ):
        yield EXHAUSTIVE_STRATEGY
    elif request.roc_trials is None:
        yield ScoringStrategy(ScoringMode.FILTERED, np.inf)
    else:
        genuine_scores = request.roc_trials.score
        min_genuine_score = genuine_scores[np.isfinite(genuine_scores)].min(initial=np.inf)
        for estimated_cutoff in estimate_cutoffs(get_sample_scores(), float(MAX_FAR_FACTOR * limits.max_far)):
            cutoff = min(
                max(estimated_cutoff, min_genuine_score), np.inf if request.threshold is None else request.threshold
            )
            if np.mean(get_sample_scores() >= cutoff) > max_filter_pass_fraction:
                break
            yield ScoringStrategy(ScoringMode.FILTERED, float(cutoff))
        yield EXHAUSTIVE_STRATEGY


def estimate_cutoffs(sample_scores: Array, pass_fraction: float) -> Iterator[float]:
    """Yield decreasing cutoffs.

    With high probability, more than `pass_fraction` of all impostor pairs reach the first.
    """
    while 0 < RETRY_PAIR_COUNT_FACTOR * (target_count := int(pass_fraction * sample_scores.size)) < sample_scores.size:
        top_scores = np.sort(
            np.partition(sample_scores, -RETRY_PAIR_COUNT_FACTOR * target_count, axis=None)[
                -RETRY_PAIR_COUNT_FACTOR * target_count :
            ]
        )[::-1]
        # Some distractors resemble many probes, so the standard error is estimated over distractors, not over pairs.
        counts_per_distractor = np.count_nonzero(sample_scores >= top_scores[target_count], axis=0)
        relative_error = max(
            counts_per_distractor.std() * np.sqrt(len(counts_per_distractor)) / counts_per_distractor.sum(),
            target_count**-0.5,
        )
        yield float(top_scores[min(int(target_count * (1 + CUTOFF_Z_SCORE * relative_error)), len(top_scores) - 1)])
        pass_fraction *= RETRY_PAIR_COUNT_FACTOR


def is_cutoff_sufficient(
    accumulator: ScoreAccumulator, request: CountRequest, limits: CurveLimits | None, impostor_count: int
) -> bool:
    """Return whether every genuine score below the cutoff is known to lie beyond the limits."""
    config = accumulator.config
    if limits is None or request.roc_trials is None:
        return True
    genuine_scores = request.roc_trials.score
    if not np.any(np.isfinite(genuine_scores) & (genuine_scores < config.cutoff)):
        return True
    cutoff_bin = int(np.searchsorted(config.edges.bin_bounds, config.cutoff)) - 1  # the highest edge below the cutoff
    return int(accumulator.counts.histogram.bin_counts[cutoff_bin:].sum()) > compute_false_accept_budget(
        MAX_FAR_FACTOR * limits.max_far, impostor_count
    )
