"""Finding the threshold for a FAR among billions of pairs in bounded memory, and counting pairs by group.

A sample suggests a score interval that contains the threshold. A pass counts the pairs above the interval by group, and
stores those inside it. The counts verify the estimate, so a bad one costs only another pass.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from megabench.arrays import Array
from megabench.metrics.groups import Grouping, choose_separating_threshold
from megabench.metrics.ranks import NO_TRIALS, ScoredImagePairs
from megabench.scoring.backends import PairFinder, ScoredPairs
from megabench.scoring.backends.selection import EngineSelection, create_pair_finder, select_engine
from megabench.scoring.enrolled_workload import TileWorkload
from megabench.scoring.executor import ReadReport, Span
from megabench.scoring.pairwise import FeatureScorer, PairScorer
from megabench.scoring.requests import CUTOFF_Z_SCORE, ScoringMode
from megabench.tuning import get_tuning

# A sampled pair costs as much as 200 filtered ones, so this fraction adds about a twentieth to a pass.
SAMPLED_PAIR_FRACTION = 1 / 4096
SAMPLE_SIZE_RANGE = (20_000, 4_000_000)


class ScoreInterval(NamedTuple):
    """The closed interval from `low` to `high`."""

    low: float
    high: float

    @staticmethod
    def from_threshold(threshold: float) -> ScoreInterval:
        """Return an empty interval such that the scores above it are exactly those that `threshold` accepts."""
        return ScoreInterval(threshold, math.nextafter(threshold, -math.inf))


ALL_SCORES = ScoreInterval(-math.inf, math.inf)


class IntervalConfig(NamedTuple):
    grouping: Grouping
    interval: ScoreInterval


@dataclass
class IntervalCounts:
    count_tables: list[Array]  # of the pairs above the interval, for each attribute
    stored_pairs: ScoredImagePairs  # pairs inside the interval
    stride: int = 1  # the subsampling stride of `stored_pairs`
    above_count: int = 0  # impostor pairs above the interval
    inside_count: int = 0  # impostor pairs inside the interval
    min_score_above: float = math.inf  # the lowest genuine or impostor score above the interval

    def to_arrays(self) -> list[Array]:
        """Return all the counts, for a checkpoint."""
        scalar_arrays = np.array([self.stride, self.above_count, self.inside_count]), np.array(self.min_score_above)
        return [
            *self.count_tables,
            self.stored_pairs.probe,
            self.stored_pairs.enrolled,
            self.stored_pairs.score,
            *scalar_arrays,
        ]

    @staticmethod
    def from_arrays(arrays: list[Array]) -> IntervalCounts:
        *tables, probes, enrolled, scores, scalar_counts, min_score_above = arrays
        stride, above_count, inside_count = scalar_counts.tolist()
        return IntervalCounts(
            tables,
            ScoredImagePairs(probes, enrolled, scores),
            stride,
            above_count,
            inside_count,
            float(min_score_above),
        )


class IntervalAccumulator:
    """Accumulates the exact scores of the pairs that reach the interval."""

    def __init__(self, config: IntervalConfig) -> None:
        self.config = config
        self.counts = IntervalCounts(config.grouping.create_empty_tables(), NO_TRIALS)

    def export_counts(self) -> IntervalCounts:
        return self.counts

    def compute_pruning_bounds(self) -> None:
        """Return None, because this accumulator has no pruning bounds."""

    def update_pairs(self, pairs: ScoredImagePairs) -> None:
        counts = self.counts
        is_above = pairs.score > self.config.interval.high
        pairs_above, pairs_inside = pairs.take(is_above), pairs.take(~is_above)
        self.count_accepted_pairs(pairs_above)
        counts.above_count += len(self.get_impostor_scores(pairs_above))
        counts.inside_count += len(self.get_impostor_scores(pairs_inside))
        counts.min_score_above = float(pairs_above.score.min(initial=counts.min_score_above))
        self._store_pairs(pairs_inside, 1)

    def merge_counts(self, other: IntervalCounts) -> None:
        counts = self.counts
        for table, other_table in zip(counts.count_tables, other.count_tables, strict=True):
            table += other_table
        counts.above_count += other.above_count
        counts.inside_count += other.inside_count
        counts.min_score_above = min(counts.min_score_above, other.min_score_above)
        self._store_pairs(other.stored_pairs, other.stride)

    def count_accepted_pairs(self, pairs: ScoredImagePairs) -> None:
        self.config.grouping.add_pairs_to_tables(
            self.counts.count_tables, pairs.probe, pairs.enrolled, self._is_genuine(pairs)
        )

    def get_impostor_scores(self, pairs: ScoredImagePairs) -> Array:
        return pairs.score[~self._is_genuine(pairs)]

    def _is_genuine(self, pairs: ScoredImagePairs) -> Array:
        identity = self.config.grouping.identity
        return identity[pairs.probe] == identity[pairs.enrolled]

    def _store_pairs(self, pairs: ScoredImagePairs, stride: int) -> None:
        """Store `pairs`, which are subsampled by `stride`, a power of two.

        Above `max_interval_pairs` they are subsampled further, and serve only to estimate a narrower interval.
        """
        counts = self.counts
        pair_count = len(counts.stored_pairs.score) * counts.stride + len(pairs.score) * stride
        common_stride = max(counts.stride, stride)
        while pair_count > common_stride * get_tuning().max_interval_pairs:
            common_stride *= 2
        subsamples = [
            counts.stored_pairs.take(slice(None, None, common_stride // counts.stride)),
            pairs.take(slice(None, None, common_stride // stride)),
        ]
        counts.stored_pairs = ScoredImagePairs.concatenate(subsamples)
        counts.stride = common_stride


def estimate_interval(
    sample_scores: Array, fraction: float, outer_interval: ScoreInterval = ALL_SCORES
) -> ScoreInterval:
    """Return an interval that very probably contains the score which `fraction` of all pairs exceed.

    An end that `sample_scores` cannot resolve is taken from `outer_interval`.
    """
    descending_scores = np.sort(sample_scores)[::-1]
    count_square_root = math.sqrt(fraction * len(sample_scores))  # its standard error is at most 0.5
    high_index = math.floor(max(count_square_root - CUTOFF_Z_SCORE / 2, 0) ** 2) - 1
    low_index = math.ceil((count_square_root + CUTOFF_Z_SCORE / 2) ** 2)
    low = float(descending_scores[low_index]) if low_index < len(sample_scores) else outer_interval.low
    high = float(descending_scores[high_index]) if high_index >= 0 else outer_interval.high
    return ScoreInterval(low, high)


def find_threshold(
    count_pairs_in_interval: Callable[[ScoreInterval], IntervalAccumulator],
    interval: ScoreInterval,
    false_accept_budget: int,
) -> tuple[float, list[Array]]:
    """Return the lowest threshold within `false_accept_budget`, and the tables of the pairs that it accepts.

    `count_pairs_in_interval` makes one pass over the pairs. There must be more impostor pairs than
    `false_accept_budget`.
    """
    outer_interval = ALL_SCORES  # the bounds on the highest impostor score that must be rejected
    while True:
        accumulator = count_pairs_in_interval(interval)
        counts = accumulator.counts
        remaining_budget = false_accept_budget - counts.above_count
        if remaining_budget < 0:
            interval = outer_interval = ScoreInterval(math.nextafter(interval.high, math.inf), outer_interval.high)
        elif remaining_budget >= counts.inside_count:
            interval = outer_interval = ScoreInterval(outer_interval.low, math.nextafter(interval.low, -math.inf))
        elif interval.low == interval.high:
            return _accept_pairs_above(interval.low, accumulator)
        elif counts.stride == 1:
            return _accept_pairs_above(
                float(np.sort(accumulator.get_impostor_scores(counts.stored_pairs))[-1 - remaining_budget]), accumulator
            )
        else:
            outer_interval = interval
            interval = _narrow_interval(interval, accumulator, remaining_budget / counts.inside_count)


def _narrow_interval(interval: ScoreInterval, accumulator: IntervalAccumulator, fraction: float) -> ScoreInterval:
    """Return a narrower interval than `interval`, estimated from the stored pairs.

    If millions of scores tie, the estimate is no narrower, so the result is an interval of one stored score.
    """
    estimate = estimate_interval(accumulator.get_impostor_scores(accumulator.counts.stored_pairs), fraction, interval)
    if estimate != interval:
        return estimate
    descending_scores = np.sort(accumulator.counts.stored_pairs.score)[::-1]
    score = float(descending_scores[int(fraction * len(descending_scores))])
    return ScoreInterval(score, score)


def _accept_pairs_above(max_rejected_score: float, accumulator: IntervalAccumulator) -> tuple[float, list[Array]]:
    """Count the stored pairs above `max_rejected_score` as accepted. Return the threshold and the tables."""
    counts = accumulator.counts
    accumulator.count_accepted_pairs(counts.stored_pairs.take(counts.stored_pairs.score > max_rejected_score))
    return choose_separating_threshold(
        max_rejected_score, np.append(counts.stored_pairs.score, counts.min_score_above)
    ), counts.count_tables


@dataclass
class ImagePairs:
    """The pairs of each probe with each other enrolled image. With symmetric scores, a pair counts once."""

    pair_scorer: PairScorer
    probes: Array  # rows, ascending
    enrolled: Array

    @property
    def is_unordered(self) -> bool:
        return self.pair_scorer.is_symmetric and np.array_equal(self.probes, self.enrolled)

    def __len__(self) -> int:
        """Return the approximate number of pairs."""
        return len(self.probes) * len(self.enrolled) // (2 if self.is_unordered else 1)

    def sample_impostor_scores(self, identity: Array) -> Array:
        """Return the scores of independently drawn impostor pairs."""
        rng = np.random.default_rng(0)
        sample_size = int(np.clip(SAMPLED_PAIR_FRACTION * len(self), *SAMPLE_SIZE_RANGE))
        probes = np.sort(rng.choice(self.probes, sample_size))
        enrolled = rng.choice(self.enrolled, sample_size)
        is_impostor = identity[probes] != identity[enrolled]
        return self.pair_scorer.score_pairs(probes[is_impostor], enrolled[is_impostor])


class GroupCountWorkload(TileWorkload):
    """A workload over `ImagePairs`. A unit of work is a strip of probes against a block of enrolled images."""

    title = "Groups"

    def __init__(self, pairs: ImagePairs, mode: ScoringMode, requested_engine: str) -> None:
        self.pairs = pairs
        self.mode = mode
        self.requested_engine = requested_engine
        self.selection: EngineSelection | None = None
        self.is_unordered = pairs.is_unordered
        self.tile_side = get_tuning().filtered_tile_side if mode is ScoringMode.FILTERED else get_tuning().tile_side
        self.pairs_per_unit = self.tile_side**2
        strip_count, block_count = (-(-len(images) // self.tile_side) for images in (pairs.probes, pairs.enrolled))
        self.first_tile_indices = np.cumsum(
            [0, *(strip_index + 1 if self.is_unordered else block_count for strip_index in range(strip_count))]
        )
        self.unit_count = int(self.first_tile_indices[-1])

    def resolve_engine(self) -> None:
        """Select the engine on the machine that will use it.

        Make the first call in the user's thread, because each thread has its own current GPU.
        """
        if self.mode is ScoringMode.FILTERED and self.selection is None:
            self.selection = select_engine(
                self.requested_engine, len(self.pairs) * self._feature_scorer.probe_side.features.shape[1]
            )

    def create_accumulator(self, config: IntervalConfig, bounds: None) -> IntervalAccumulator:
        return IntervalAccumulator(config)

    def accumulate_shard(
        self, shard: Span, accumulators: list[IntervalAccumulator], report: ReadReport
    ) -> Iterator[None]:
        [accumulator] = accumulators
        cutoff = accumulator.config.interval.low
        self.resolve_engine()
        get_pair_finder = lru_cache(1)(lambda strip_index: self._create_pair_finder(strip_index, shard))
        for tile_index in range(*shard):
            strip_index = int(np.searchsorted(self.first_tile_indices, tile_index, "right")) - 1
            probes = self._get_block(self.pairs.probes, strip_index)
            enrolled = self._get_block(self.pairs.enrolled, tile_index - int(self.first_tile_indices[strip_index]))
            if self.mode is ScoringMode.FILTERED:
                chunks = self._filter_tile(get_pair_finder(strip_index), probes, enrolled, cutoff)
            else:
                chunks = self._score_tile(probes, enrolled, cutoff)
            for rows, columns, scores in chunks:
                is_counted_pair = rows > columns if self.is_unordered else rows != columns
                pairs = ScoredImagePairs(rows.astype(np.int32), columns.astype(np.int32), scores)
                accumulator.update_pairs(pairs.take(is_counted_pair & (scores >= cutoff)))
                yield

    @property
    def _feature_scorer(self) -> FeatureScorer:
        assert isinstance(self.pairs.pair_scorer, FeatureScorer), "a matrix cannot be filtered"
        return self.pairs.pair_scorer

    def _get_block(self, images: Array, block_index: int) -> Array:
        return images[block_index * self.tile_side : (block_index + 1) * self.tile_side]

    def _create_pair_finder(self, strip_index: int, shard: Span) -> PairFinder:
        """Create the finder for this shard's tiles of one strip, whose work alone must amortise any PCA."""
        assert self.selection
        probes = self._feature_scorer.probe_side.take(self._get_block(self.pairs.probes, strip_index))
        tile_count = min(shard[1], self.first_tile_indices[strip_index + 1]) - max(
            shard[0], self.first_tile_indices[strip_index]
        )
        selection = replace(
            self.selection, multiply_add_count=float(tile_count * self.tile_side * probes.features.size)
        )
        self.engine_name = selection.name
        return create_pair_finder(selection, probes, self._feature_scorer.metric)

    def _filter_tile(
        self, pair_finder: PairFinder, probes: Array, enrolled: Array, cutoff: float
    ) -> Iterator[ScoredPairs]:
        cutoffs = np.full(len(probes), cutoff)
        for block in np.array_split(enrolled, -(-len(enrolled) // pair_finder.max_block_size)):
            rows, columns, scores = pair_finder.find_candidate_pairs(
                pair_finder.load_block(self._feature_scorer.enrolled_side.features[block]), cutoffs
            )
            yield ScoredPairs(probes[rows], block[columns], scores)

    def _score_tile(self, probes: Array, enrolled: Array, cutoff: float) -> Iterator[ScoredPairs]:
        scores = self.pairs.pair_scorer.create_tile_scorer(enrolled)(probes)
        rows, columns = np.nonzero(scores >= cutoff)
        yield ScoredPairs(probes[rows], enrolled[columns], scores[rows, columns])
