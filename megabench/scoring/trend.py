"""Computing the trend: for each trial, the smallest gallery size at which it is no longer rank 1.

The main pass records, for each mate, the minimum priority among the distractors that outrank it. That is exact within
the rank limit. The filter prunes the mates beyond the limit, so their recorded value is an upper bound. At least
`max_rank` distractors outrank each such mate, so one of them is early in the draw, and a second pass over a short
prefix finds it.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from megabench.arrays import Array
from megabench.datasets.galleries import Gallery
from megabench.metrics.ranks import Trend
from megabench.scoring.accumulator import (
    AccumulatorConfig,
    MateScores,
    PruningBounds,
    ScoreAccumulator,
    create_histogram_edges,
)
from megabench.scoring.distractors import Distractors, GalleryShard, create_gallery_shard
from megabench.scoring.executor import ReadReport, ShardExecutor, Span
from megabench.scoring.gallery_workload import DistractorScorer, GalleryCounts, ScoringProbes, create_distractor_scorer
from megabench.scoring.requests import ScoringMode

PRIORITY_BLOCK_SIZE = 1 << 20  # distractors whose priorities are in memory together
# Each round of the second pass extends the prefix by this factor. No distractor in the previous prefix outranks an
# unresolved mate, so about this many pairs per probe pass the filter. A smaller factor needs more rounds.
PREFIX_GROWTH_FACTOR = 8
FIRST_PREFIX_SIZE = 32


def compute_trend(
    executor: ShardExecutor,
    scoring_probes: ScoringProbes,
    distractors: Distractors,
    gallery_counts: GalleryCounts,
    enrolled_accumulator: ScoreAccumulator | None,
) -> Trend:
    """Return the trend of `gallery_counts.gallery`.

    `enrolled_accumulator` holds the counts of any candidates that every prefix has.
    """
    config = gallery_counts.accumulator.config
    min_priorities = gallery_counts.accumulator.counts.min_priorities.copy()
    if gallery_counts.strategy.mode is ScoringMode.FILTERED:
        second_pass = _SecondPass(
            replace(executor, engines_used=set()), scoring_probes, distractors, gallery_counts.gallery, config
        )
        second_pass.compute_exact_priorities(
            np.flatnonzero(gallery_counts.accumulator.counts.above_counts >= config.max_rank), min_priorities
        )

    mate_first_miss_sizes = 1 + _compute_draw_indices(gallery_counts.gallery, min_priorities)
    if enrolled_accumulator:
        mate_first_miss_sizes[enrolled_accumulator.counts.above_counts + enrolled_accumulator.counts.tie_counts > 0] = 0
    # A failed trial's mate index is -1.
    trial_first_miss_sizes = np.append(mate_first_miss_sizes, 0)[config.mate_indices]
    return Trend(len(gallery_counts.gallery.images), trial_first_miss_sizes.astype(np.int32))


@dataclass
class _SecondPass:
    executor: ShardExecutor
    scoring_probes: ScoringProbes
    distractors: Distractors
    gallery: Gallery
    config: AccumulatorConfig

    def compute_exact_priorities(self, mate_indices: Array, min_priorities: Array) -> None:
        """Replace the upper bounds `min_priorities[mate_indices]` with exact values. `mate_indices` is ascending."""
        if not len(mate_indices):
            return
        positions, priorities = _find_draw_prefix(self.gallery, min_priorities[mate_indices].max())
        start, stop = 0, FIRST_PREFIX_SIZE
        while start < len(positions):
            mate_indices = mate_indices[min_priorities[mate_indices] > priorities[start]]
            if not len(mate_indices):
                break
            upper_bounds = min_priorities[mate_indices]
            stop = min(stop, int(np.searchsorted(priorities, upper_bounds.max())))
            round_minima = self._find_min_priorities(mate_indices, positions[start:stop])
            min_priorities[mate_indices] = np.minimum(upper_bounds, round_minima)
            start, stop = stop, PREFIX_GROWTH_FACTOR * stop
        self.gallery.images.store.validate_unchanged()

    def _find_min_priorities(self, mate_indices: Array, positions: Array) -> Array:
        """Return each mate's minimum priority among the distractors at `positions`.

        Only the probes of `mate_indices` are scored.
        """
        mate_probe_indices = np.searchsorted(self.config.mates.starts, mate_indices, "right") - 1
        probe_indices, mate_offsets = np.unique(mate_probe_indices, return_index=True)
        mates = MateScores(self.config.mates.scores[mate_indices], np.append(mate_offsets, len(mate_indices)))
        no_edges = np.empty(0)
        config = AccumulatorConfig(
            mates,
            mate_indices=np.arange(len(mate_indices)),
            edges=create_histogram_edges(no_edges, no_edges, no_edges),
            is_pooled=np.zeros(len(probe_indices), bool),
            nearest_count=1,
            tracks_priorities=True,
            mate_wins_ties=self.config.mate_wins_ties,
        )
        accumulator = ScoreAccumulator(config, PruningBounds(cutoffs=mates.scores[mate_offsets], min_top_score=np.inf))

        scoring_probes = replace(self.scoring_probes, block=self.scoring_probes.block.take(probe_indices))
        scorer = create_distractor_scorer(
            self.executor, scoring_probes, self.distractors, self.gallery, ScoringMode.FILTERED
        )
        positions = self.gallery.remove_excluded_positions(positions)
        positions = positions[np.argsort(self.gallery.images.get_store_rows(positions))]
        self.executor.run_workload(
            _PrefixWorkload(self.distractors, self.gallery, positions, scorer), [accumulator], None
        )
        return accumulator.counts.min_priorities


class _PrefixWorkload:
    """The distractors at `positions`, which are in file order, as the `ShardedWorkload` of a pass."""

    title = "Trend"
    unit = "distractors"
    mode = ScoringMode.FILTERED

    def __init__(self, distractors: Distractors, gallery: Gallery, positions: Array, scorer: DistractorScorer) -> None:
        self.distractors = distractors
        self.gallery = gallery
        self.positions = positions
        self.scorer = scorer
        self.unit_count = len(positions)
        self.pairs_per_unit = len(scorer.scoring_probes.block.squared_norms)

    def create_shard(self, span: Span) -> GalleryShard:
        return create_gallery_shard(self.gallery, self.positions[slice(*span)], with_priorities=True)

    def scan_shards(self, spans: list[Span]) -> ReadReport:
        report = ReadReport()
        for span in spans:
            report.merge(self.scorer.reader.scan_shard(self.create_shard(span)))
        return report

    def validate_report(self, report: ReadReport) -> None:
        self.distractors.validate_report(self.gallery, report)


def _iterate_priorities(gallery: Gallery) -> Iterator[tuple[Array, Array]]:
    """Yield blocks of the gallery's positions, each with its priorities."""
    for start in range(0, len(gallery.images), PRIORITY_BLOCK_SIZE):
        positions = np.arange(start, min(start + PRIORITY_BLOCK_SIZE, len(gallery.images)))
        yield positions, gallery.compute_priorities(positions)


def _find_draw_prefix(gallery: Gallery, priority_limit: np.uint64) -> tuple[Array, Array]:
    """Return the positions whose priority is below `priority_limit`, and their priorities, in draw order."""
    blocks = [positions[priorities < priority_limit] for positions, priorities in _iterate_priorities(gallery)]
    positions = np.concatenate(blocks)
    priorities = gallery.compute_priorities(positions)
    order = np.argsort(priorities)
    return positions[order], priorities[order]


def _compute_draw_indices(gallery: Gallery, query_priorities: Array) -> Array:
    """Return, for each of `query_priorities`, the number of distractors in `gallery` with a lower priority."""
    unique_priorities, inverse = np.unique(query_priorities, return_inverse=True)
    draw_indices = np.zeros(len(unique_priorities), np.int64)
    for _, priorities in _iterate_priorities(gallery):
        priorities.sort()
        draw_indices += np.searchsorted(priorities, unique_priorities)
    return draw_indices[inverse]
