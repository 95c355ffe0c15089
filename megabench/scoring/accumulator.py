"""The accumulator: for each genuine score, the number of impostor scores that reach it.

Counted for each probe, that gives the rank. Pooled over the probes, in a histogram with an edge at each genuine score,
it gives the ROC. Counts of different candidates can be merged in any order, so the work can be sharded in any way.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import NamedTuple

import numpy as np

from megabench.arrays import Array, find_unique
from megabench.jit import kernel

MIN_CELL_COUNT = 1 << 16
CELLS_PER_EDGE = 4  # with fewer, many cells need a search; with more, the table exceeds the CPU cache
COARSE_CELL_COUNT = 1 << 15  # small enough that the cells of the impostor scores stay in the L1 cache
DEFERRED_BATCH_SIZE = 4096  # scores near an edge that are collected before they are counted
# A threshold is printed between a genuine score and the next lower score, which is tracked within this fraction of a
# typical genuine score. That allows a threshold of about nine significant digits.
GAP_FRACTION = 4e-9

MAX_TOP_PAIRS = 8192  # twice the false accepts at FAR 1e-6 of MegaFace's 4 billion pairs

NO_PRIORITY = np.iinfo(np.uint64).max  # in `Counts.min_priorities`: no distractor outranks the mate

UNLIMITED_RANK = np.iinfo(np.int32).max


class HistogramEdges(NamedTuple):
    """Bin b holds the scores from bin_bounds[b] up to, but not including, bin_bounds[b + 1]."""

    bin_bounds: Array  # -inf, the edges ascending, +inf
    gap: float  # the width of the interval below each edge in which the highest score is tracked
    tabulated_thresholds: (
        Array  # the thresholds, a subset of the edges, at which false accepts are also counted per probe
    )
    probe_bin_by_bin: Array  # each bin's column in `probe_bin_counts`: how many tabulated thresholds its scores reach
    # A lookup table over equal cells avoids a binary search: most cells hold one edge or none.
    cells_per_unit: float
    first_bin_by_cell: Array  # the index of each cell's first bin
    # Most impostor scores are far from any edge, and a smaller table gives their bins with no comparison.
    coarse_cells_per_unit: float
    bin_by_coarse_cell: Array  # the bin index of each coarse cell; 0 if an edge or its gap overlaps the cell

    @property
    def centre(self) -> float:
        """The median edge. Scores are summed relative to it, which avoids cancellation in their variance."""
        return float(self.bin_bounds[len(self.bin_bounds) // 2])


def create_histogram_edges(
    genuine_scores: Array, tabulated_thresholds: Array, grid_thresholds: Array
) -> HistogramEdges:
    """Return edges at each of `genuine_scores`, `tabulated_thresholds` and `grid_thresholds`."""
    genuine_scores = np.sort(genuine_scores[np.isfinite(genuine_scores)])
    tabulated_thresholds = find_unique(tabulated_thresholds)
    edges = find_unique(np.r_[genuine_scores, tabulated_thresholds, grid_thresholds])
    cell_count = max(MIN_CELL_COUNT, CELLS_PER_EDGE * len(edges))
    edge_range = edges[-1] - edges[0] if len(edges) else 0.0
    cells_per_unit = (cell_count - 1) / edge_range if edge_range > 1e-290 else 1.0  # a smaller range overflows
    edge_cell_indices = ((edges - edges[:1]) * cells_per_unit).astype(np.int64)
    gap = GAP_FRACTION * abs(float(genuine_scores[len(genuine_scores) // 2])) if len(genuine_scores) else 0.0
    coarse_cells_per_unit = float(cells_per_unit * COARSE_CELL_COUNT / cell_count)
    return HistogramEdges(
        bin_bounds=np.r_[-np.inf, edges, np.inf],
        gap=gap,
        tabulated_thresholds=tabulated_thresholds,
        probe_bin_by_bin=np.r_[0, np.searchsorted(tabulated_thresholds, edges, "right")].astype(np.uint8),
        cells_per_unit=float(cells_per_unit),
        first_bin_by_cell=np.r_[0, np.cumsum(np.bincount(edge_cell_indices, minlength=cell_count))].astype(np.uint32),
        coarse_cells_per_unit=coarse_cells_per_unit,
        bin_by_coarse_cell=_create_coarse_bins(edges, gap, coarse_cells_per_unit),
    )


def _create_coarse_bins(edges: Array, gap: float, cells_per_unit: float) -> Array:
    def count_per_cell(scores: Array) -> Array:
        cell_indices = np.clip((scores - edges[:1]) * cells_per_unit, 0, COARSE_CELL_COUNT - 1).astype(np.int64)
        return np.bincount(cell_indices, minlength=COARSE_CELL_COUNT)

    edge_counts = count_per_cell(edges)
    bin_indices = np.cumsum(edge_counts) - edge_counts
    return np.where(np.cumsum(count_per_cell(edges - gap)) == bin_indices, bin_indices, 0).astype(np.uint32)


class ImpostorHistogram(NamedTuple):
    bin_counts: Array  # (bins, 2): the scores above each bin's lower edge, and those that equal it
    bin_maxima: Array  # each bin's highest score, if that is within the gap of the next edge
    probe_bin_counts: Array  # a coarser histogram for each probe, with edges at the tabulated thresholds


@kernel()
def update_histogram(
    edges: HistogramEdges, probe_indices: Array, row_indices: Array, scores: Array, histogram: ImpostorHistogram
) -> None:
    """Add the rows `row_indices` of `scores` to `histogram`. Row n belongs to probe `probe_indices[n]`.

    Indices are unsigned, which avoids Numba's test for a negative index.
    """
    bin_bounds, gap, _, probe_bin_by_bin, cells_per_unit, first_bin_by_cell, _, _ = edges
    bin_counts, bin_maxima, probe_bin_counts = histogram
    lowest_edge = bin_bounds[1]
    last_cell_index = len(first_bin_by_cell) - 2.0
    unsigned_one = np.uint64(1)
    for row_index in row_indices:
        probe_index = np.uint64(probe_indices[row_index])
        for column_index in range(scores.shape[1]):
            score = scores[row_index, column_index]
            # The same formula as for the edges, so rounding preserves the order of scores and edges.
            fractional_cell_index = (score - lowest_edge) * cells_per_unit
            cell_index = np.uint64(np.int64(min(max(fractional_cell_index, 0.0), last_cell_index)))
            bin_index = np.uint64(first_bin_by_cell[cell_index])
            # The cell's first edge, without a branch.
            bin_index += np.uint64(bin_bounds[bin_index + unsigned_one] <= score)
            if bin_bounds[bin_index + unsigned_one] <= score:
                bin_index = _search_bin(
                    bin_bounds, bin_index, np.uint64(first_bin_by_cell[cell_index + unsigned_one]), score
                )
            bin_counts[bin_index, np.uint64(score == bin_bounds[bin_index])] += 1
            probe_bin_counts[probe_index, probe_bin_by_bin[bin_index]] += 1
            if score >= bin_bounds[bin_index + unsigned_one] - gap:
                bin_maxima[bin_index] = max(bin_maxima[bin_index], score)


@kernel()
def update_histogram_from_tile(
    edges: HistogramEdges, probe_indices: Array, row_indices: Array, scores: Array, histogram: ImpostorHistogram
) -> None:
    """Add a tile to `histogram` by coarse lookup. Only scores near an edge go through `update_histogram`."""
    bin_counts, _, probe_bin_counts = histogram
    bin_by_coarse_cell, probe_bin_by_bin = edges.bin_by_coarse_cell, edges.probe_bin_by_bin
    lowest_edge, cells_per_unit = edges.bin_bounds[1], edges.coarse_cells_per_unit
    cell_indices = np.empty(scores.shape[1], np.uint32)
    deferred_scores = np.empty((DEFERRED_BATCH_SIZE + len(cell_indices), 1))
    deferred_probe_indices = np.empty(len(deferred_scores), np.int32)
    deferred_count = 0
    for index, row_index in enumerate(row_indices):
        probe_index = np.uint32(probe_indices[row_index])
        for column_index in range(len(cell_indices)):  # vectorised
            fractional_cell_index = (scores[row_index, column_index] - lowest_edge) * cells_per_unit
            cell_indices[column_index] = np.int32(min(max(fractional_cell_index, 0.0), COARSE_CELL_COUNT - 1.0))
        for column_index in range(len(cell_indices)):
            bin_index = bin_by_coarse_cell[cell_indices[column_index]]
            if bin_index:
                bin_counts[bin_index, 0] += 1
                probe_bin_counts[probe_index, probe_bin_by_bin[bin_index]] += 1
            else:
                deferred_scores[deferred_count, 0] = scores[row_index, column_index]
                deferred_probe_indices[deferred_count] = probe_index
                deferred_count += 1
        if deferred_count >= DEFERRED_BATCH_SIZE or index == len(row_indices) - 1:
            deferred_row_indices = np.arange(deferred_count, dtype=np.uint32)
            update_histogram(edges, deferred_probe_indices, deferred_row_indices, deferred_scores, histogram)
            deferred_count = 0


@kernel()
def _search_bin(bin_bounds: Array, low: np.uint64, high: np.uint64, score: float) -> np.uint64:
    unsigned_one = np.uint64(1)
    while low < high:
        middle = (low + high + unsigned_one) >> unsigned_one
        if bin_bounds[middle] <= score:
            low = middle
        else:
            high = middle - unsigned_one
    return low


@kernel(fastmath={"reassoc"})
def update_score_sums(row_indices: Array, scores: Array, centre: float, sums: Array) -> None:
    """Add to `sums` the count, sum and sum of squares of (score - `centre`), over finite scores in `row_indices`."""
    finite_count = deviation_sum = square_sum = 0.0
    for row_index in row_indices:
        for column_index in range(scores.shape[1]):
            is_finite = scores[row_index, column_index] > -np.inf
            deviation = scores[row_index, column_index] - centre if is_finite else 0.0
            finite_count += is_finite
            deviation_sum += deviation
            square_sum += deviation * deviation
    sums[0] += finite_count
    sums[1] += deviation_sum
    sums[2] += square_sum


class MateScores(NamedTuple):
    """Probe p's distinct genuine scores are scores[starts[p]:starts[p + 1]], ascending."""

    scores: Array
    starts: Array


def create_mate_scores(trial_probe_indices: Array, trial_scores: Array, probe_count: int) -> tuple[MateScores, Array]:
    """Return each probe's distinct mate scores, and each trial's index among them, which is -1 for a failed trial."""
    scored_trials = np.flatnonzero(np.isfinite(trial_scores))
    order = scored_trials[np.argsort(trial_scores[scored_trials])]
    order = order[np.argsort(trial_probe_indices[order], kind="stable")]
    is_first_occurrence = np.ones(len(order), bool)
    is_first_occurrence[1:] = (np.diff(trial_probe_indices[order]) != 0) | (np.diff(trial_scores[order]) != 0)
    mate_indices = np.full(len(trial_scores), -1)
    mate_indices[order] = np.cumsum(is_first_occurrence) - 1
    unique_trials = order[is_first_occurrence]
    return MateScores(
        trial_scores[unique_trials], np.searchsorted(trial_probe_indices[unique_trials], np.arange(probe_count + 1))
    ), mate_indices


@kernel()
def update_ranks_from_pairs(
    mates: MateScores, probe_indices: Array, scores: Array, above_counts: Array, tie_counts: Array
) -> None:
    for pair_index in range(len(scores)):
        for mate_index in range(mates.starts[probe_indices[pair_index]], mates.starts[probe_indices[pair_index] + 1]):
            if scores[pair_index] <= mates.scores[mate_index]:
                tie_counts[mate_index] += scores[pair_index] == mates.scores[mate_index]
                break
            above_counts[mate_index] += 1


@kernel()
def update_ranks_from_tile(
    mates: MateScores, probe_indices: Array, scores: Array, above_counts: Array, tie_counts: Array
) -> None:
    """Add a tile of `scores` to `above_counts` and `tie_counts`, which have one element per mate.

    A vectorised pass over the row for each mate is faster than a search among the mates for each score.
    """
    for row_index in range(len(scores)):
        for mate_index in range(mates.starts[probe_indices[row_index]], mates.starts[probe_indices[row_index] + 1]):
            mate_score = mates.scores[mate_index]
            higher_count = equal_count = 0
            for column_index in range(scores.shape[1]):
                higher_count += scores[row_index, column_index] > mate_score
                equal_count += scores[row_index, column_index] == mate_score
            above_counts[mate_index] += higher_count
            tie_counts[mate_index] += equal_count
            if not higher_count:
                break


@kernel()
def find_lowest_counted_mate_scores(
    mates: MateScores, above_counts: Array, max_rank: int, lowest_scores: Array
) -> None:
    """Store in `lowest_scores` each probe's lowest mate score that fewer than `max_rank` impostors exceed, or inf."""
    for probe_index in range(len(lowest_scores)):
        lowest_scores[probe_index] = np.inf
        for mate_index in range(mates.starts[probe_index], mates.starts[probe_index + 1]):
            if above_counts[mate_index] < max_rank:
                lowest_scores[probe_index] = mates.scores[mate_index]
                break


@kernel()
def update_nearest_from_pairs(
    probe_indices: Array, positions: Array, scores: Array, nearest_scores: Array, nearest_positions: Array
) -> None:
    """Update each probe's nearest candidates, which are sorted by descending score and then descending position."""
    for pair_index in range(len(scores)):
        if scores[pair_index] >= nearest_scores[probe_indices[pair_index], -1]:
            _insert_nearest(
                probe_indices[pair_index], positions[pair_index], scores[pair_index], nearest_scores, nearest_positions
            )


@kernel()
def update_nearest_from_tile(
    probe_indices: Array, positions: Array, scores: Array, nearest_scores: Array, nearest_positions: Array
) -> None:
    for row_index in range(len(scores)):
        probe_index = probe_indices[row_index]
        min_score = nearest_scores[probe_index, -1]
        max_score = _find_row_maximum(scores, row_index)
        if max_score >= min_score:  # rare once the probe has candidates
            if nearest_scores.shape[1] == 1:
                min_score = max_score
            for column_index in range(len(positions)):
                if scores[row_index, column_index] >= min_score:
                    _insert_nearest(
                        probe_index,
                        positions[column_index],
                        scores[row_index, column_index],
                        nearest_scores,
                        nearest_positions,
                    )
                    min_score = nearest_scores[probe_index, -1]


@kernel(fastmath={"nnan", "nsz"})  # so that it is vectorised
def _find_row_maximum(scores: Array, row_index: int) -> float:
    maximum = -np.inf
    for column_index in range(scores.shape[1]):
        maximum = max(maximum, scores[row_index, column_index])
    return maximum


@kernel(inline="always")
def _insert_nearest(
    probe_index: int, position: int, score: float, nearest_scores: Array, nearest_positions: Array
) -> None:
    for index in range(nearest_scores.shape[1] - 1, -1, -1):
        stored_score = nearest_scores[probe_index, index]
        stored_position = nearest_positions[probe_index, index]
        if score < stored_score or (score == stored_score and (position <= stored_position or stored_position < 0)):
            break
        if index + 1 < nearest_scores.shape[1]:
            nearest_scores[probe_index, index + 1] = stored_score
            nearest_positions[probe_index, index + 1] = stored_position
        nearest_scores[probe_index, index] = score
        nearest_positions[probe_index, index] = position


class TopPairs(NamedTuple):
    """Every impostor pair that scores strictly above `min_score`, unordered.

    Tied pairs are kept or dropped together.
    """

    probes: Array
    positions: Array
    scores: Array
    min_score: float


def create_empty_top_pairs(min_score: float) -> TopPairs:
    return TopPairs(np.empty(0, np.int32), np.empty(0, np.int32), np.empty(0), min_score)


def merge_top_pairs(first: TopPairs, second: TopPairs) -> TopPairs:
    """Return the union of `first` and `second`, with `min_score` raised until at most MAX_TOP_PAIRS pairs remain."""
    scores = np.concatenate([first.scores, second.scores])
    min_score = max(first.min_score, second.min_score)
    if len(scores) > MAX_TOP_PAIRS:
        min_score = max(min_score, float(np.partition(scores, -MAX_TOP_PAIRS - 1)[-MAX_TOP_PAIRS - 1]))
    is_retained = scores > min_score
    probe_indices = np.concatenate([first.probes, second.probes])
    positions = np.concatenate([first.positions, second.positions])
    return TopPairs(probe_indices[is_retained], positions[is_retained], scores[is_retained], min_score)


@kernel()
def update_min_priorities_from_pairs(
    mates: MateScores,
    mate_wins_ties: bool,
    probe_indices: Array,
    priorities: Array,
    scores: Array,
    min_priorities: Array,
) -> None:
    """Lower `min_priorities` (uint64, per mate) in place. `probe_indices`, `priorities` and `scores` are per pair."""
    for pair_index in range(len(scores)):
        for mate_index in range(mates.starts[probe_indices[pair_index]], mates.starts[probe_indices[pair_index] + 1]):
            if not _outranks_mate(scores[pair_index], mates.scores[mate_index], mate_wins_ties):
                break
            min_priorities[mate_index] = min(min_priorities[mate_index], priorities[pair_index])


@kernel()
def update_min_priorities_from_tile(
    mates: MateScores,
    mate_wins_ties: bool,
    probe_indices: Array,
    priorities: Array,
    column_order: Array,
    scores: Array,
    min_priorities: Array,
) -> None:
    """Lower `min_priorities` in place from `scores` (probes, columns). `column_order` sorts the columns' `priorities`.

    A probe's mates are in ascending score, so each row needs only one merge of the two orders.
    """
    for row_index in range(len(scores)):
        mate_index = mates.starts[probe_indices[row_index]]
        mate_stop = mates.starts[probe_indices[row_index] + 1]
        for column_index in column_order:
            if mate_index == mate_stop:
                break
            while mate_index < mate_stop and _outranks_mate(
                scores[row_index, column_index], mates.scores[mate_index], mate_wins_ties
            ):
                min_priorities[mate_index] = min(min_priorities[mate_index], priorities[column_index])
                mate_index += 1


@kernel(inline="always")
def _outranks_mate(score: float, mate_score: float, mate_wins_ties: bool) -> bool:
    return score > mate_score if mate_wins_ties else score >= mate_score


@dataclass(frozen=True)
class AccumulatorConfig:
    """The genuine scores that an accumulator counts against, and its limits."""

    mates: MateScores
    mate_indices: Array  # each trial's index in `mates`; -1 if it failed
    edges: HistogramEdges
    is_pooled: Array  # for each probe, whether its impostor scores enter the histogram
    nearest_count: int  # the number of best candidates that are stored per probe
    max_rank: int = UNLIMITED_RANK  # a mate that this many impostors exceed is not counted further
    cutoff: float = -np.inf  # the pooled counts are exact for the edges at or above this score
    tracks_priorities: bool = False  # whether `Counts.min_priorities` is recorded
    mate_wins_ties: bool = False  # for `Counts.min_priorities`


@dataclass
class Counts:
    """The mergeable counts of an accumulator. A mate here is an element of `MateScores.scores`."""

    above_counts: Array  # for each mate, the number of impostor scores above its score
    tie_counts: Array  # for each mate, the number of impostor scores equal to its score
    min_priorities: Array  # for each mate, the lowest draw priority of an outranking distractor; empty unless tracked
    nearest_scores: Array  # (probes, nearest)
    nearest_positions: Array  # -1 for an empty slot
    histogram: ImpostorHistogram
    top_pairs: TopPairs
    score_sums: Array = field(default_factory=lambda: np.zeros(3))  # see `update_score_sums`; for d-prime

    def to_arrays(self) -> list[Array]:
        """Return all the counts, for a checkpoint."""
        *leading_arrays, histogram, top_pairs, score_sums = (
            getattr(self, count_field.name) for count_field in fields(self)
        )
        return [*leading_arrays, *histogram, *map(np.asarray, top_pairs), score_sums]

    @staticmethod
    def from_arrays(arrays: list[Array]) -> Counts:
        (
            above_counts,
            tie_counts,
            min_priorities,
            nearest_scores,
            nearest_positions,
            bin_counts,
            bin_maxima,
            probe_bin_counts,
            probe_indices,
            positions,
            scores,
            min_score,
            score_sums,
        ) = arrays
        top_pairs = TopPairs(probe_indices, positions, scores, float(min_score))
        return Counts(
            above_counts,
            tie_counts,
            min_priorities,
            nearest_scores,
            nearest_positions,
            ImpostorHistogram(bin_counts, bin_maxima, probe_bin_counts),
            top_pairs,
            score_sums,
        )

    def map_positions(self, convert_positions: Callable[[Array], Array]) -> Counts:
        """Return a copy with the candidates' positions mapped by `convert_positions`, which must be increasing."""
        nearest_positions = np.where(self.nearest_positions < 0, -1, convert_positions(self.nearest_positions)).astype(
            np.int32
        )
        top_pairs = self.top_pairs._replace(positions=convert_positions(self.top_pairs.positions).astype(np.int32))
        return replace(self, nearest_positions=nearest_positions, top_pairs=top_pairs)


class PruningBounds(NamedTuple):
    """The score bounds of a partly filled accumulator: each probe's cutoff, and the `min_score` of its top pairs.

    Another accumulator that will be merged into it may skip the scores below them.
    """

    cutoffs: Array
    min_top_score: float


class ScoreAccumulator:
    """Accumulates exact scores: complete tiles, or the pairs that reach their probes' cutoffs."""

    def __init__(self, config: AccumulatorConfig, pruning_bounds: PruningBounds | None = None) -> None:
        probe_count = len(config.is_pooled)
        bin_count = len(config.edges.bin_bounds) - 1
        self.config = config
        self._initial_bounds = pruning_bounds or PruningBounds(np.full(probe_count, -np.inf), config.cutoff)
        self.counts = Counts(
            above_counts=np.zeros(len(config.mates.scores), np.int32),
            tie_counts=np.zeros(len(config.mates.scores), np.int32),
            min_priorities=np.full(len(config.mates.scores) if config.tracks_priorities else 0, NO_PRIORITY, np.uint64),
            nearest_scores=np.full((probe_count, config.nearest_count), -np.inf),
            nearest_positions=np.full((probe_count, config.nearest_count), -1, np.int32),
            histogram=ImpostorHistogram(
                bin_counts=np.zeros((bin_count, 2), np.int64),
                bin_maxima=np.full(bin_count, -np.inf),
                probe_bin_counts=np.zeros((probe_count, len(config.edges.tabulated_thresholds) + 1), np.int32),
            ),
            top_pairs=create_empty_top_pairs(self._initial_bounds.min_top_score),
        )

    def compute_cutoffs(self, *, with_nearest: bool = True) -> Array:
        """Return each probe's cutoff: the lowest score that can still change its counts.

        If `with_nearest` is True, that includes its nearest candidates.
        """
        config, counts = self.config, self.counts
        lowest_mate_scores = np.empty(len(config.is_pooled))
        find_lowest_counted_mate_scores(config.mates, counts.above_counts, config.max_rank, lowest_mate_scores)
        cutoffs = np.minimum(lowest_mate_scores, counts.nearest_scores[:, -1]) if with_nearest else lowest_mate_scores
        cutoffs = np.where(config.is_pooled, np.minimum(cutoffs, config.cutoff - config.edges.gap), cutoffs)
        return np.maximum(cutoffs, self._initial_bounds.cutoffs)

    def export_counts(self) -> Counts:
        return self.counts

    def compute_pruning_bounds(self) -> PruningBounds:
        return PruningBounds(self.compute_cutoffs(), self.counts.top_pairs.min_score)

    def update_pairs(
        self, probe_indices: Array, positions: Array, scores: Array, priorities: Array | None = None
    ) -> None:
        config, counts = self.config, self.counts
        probe_indices, positions = probe_indices.astype(np.int32), positions.astype(np.int32)
        update_ranks_from_pairs(config.mates, probe_indices, scores, counts.above_counts, counts.tie_counts)
        if priorities is not None:
            update_min_priorities_from_pairs(
                config.mates, config.mate_wins_ties, probe_indices, priorities, scores, counts.min_priorities
            )
        update_nearest_from_pairs(probe_indices, positions, scores, counts.nearest_scores, counts.nearest_positions)
        is_pooled = config.is_pooled[probe_indices] & (scores >= config.cutoff - config.edges.gap)
        if is_pooled.any():
            update_histogram(
                config.edges, probe_indices, _find_row_indices(is_pooled), scores.reshape(-1, 1), counts.histogram
            )
            is_top_pair = is_pooled & (scores > counts.top_pairs.min_score)
            self._update_top_pairs(probe_indices[is_top_pair], positions[is_top_pair], scores[is_top_pair])

    def update_tile(
        self, probe_indices: Array, positions: Array, scores: Array, priorities: Array | None = None
    ) -> None:
        """Count `scores`, with shape (len(probe_indices), len(positions)). A score of -inf marks a pair to ignore."""
        config, counts = self.config, self.counts
        probe_indices, positions = probe_indices.astype(np.int32), positions.astype(np.int32)
        update_ranks_from_tile(config.mates, probe_indices, scores, counts.above_counts, counts.tie_counts)
        if priorities is not None:
            update_min_priorities_from_tile(
                config.mates,
                config.mate_wins_ties,
                probe_indices,
                priorities,
                np.argsort(priorities),
                scores,
                counts.min_priorities,
            )
        update_nearest_from_tile(probe_indices, positions, scores, counts.nearest_scores, counts.nearest_positions)
        if len(pooled_row_indices := _find_row_indices(config.is_pooled[probe_indices])):
            update_histogram_from_tile(config.edges, probe_indices, pooled_row_indices, scores, counts.histogram)
            update_score_sums(pooled_row_indices, scores, config.edges.centre, counts.score_sums)
            row_indices = pooled_row_indices[
                counts.nearest_scores[probe_indices[pooled_row_indices], 0] > counts.top_pairs.min_score
            ]
            top_rows, top_columns = np.divmod(
                np.flatnonzero(scores[row_indices] > counts.top_pairs.min_score), scores.shape[1]
            )
            self._update_top_pairs(
                probe_indices[row_indices[top_rows]], positions[top_columns], scores[row_indices[top_rows], top_columns]
            )

    def merge_counts(self, other: Counts) -> None:
        counts = self.counts
        counts.above_counts += other.above_counts
        counts.tie_counts += other.tie_counts
        counts.score_sums += other.score_sums
        if len(other.min_priorities):
            np.minimum(counts.min_priorities, other.min_priorities, out=counts.min_priorities)
        probe_indices = np.repeat(np.arange(len(other.nearest_scores), dtype=np.int32), self.config.nearest_count)
        positions, scores = other.nearest_positions.flatten(), other.nearest_scores.flatten()
        update_nearest_from_pairs(probe_indices, positions, scores, counts.nearest_scores, counts.nearest_positions)
        counts.histogram.bin_counts[:] += other.histogram.bin_counts
        counts.histogram.probe_bin_counts[:] += other.histogram.probe_bin_counts
        np.maximum(counts.histogram.bin_maxima, other.histogram.bin_maxima, out=counts.histogram.bin_maxima)
        counts.top_pairs = merge_top_pairs(counts.top_pairs, other.top_pairs)

    def _update_top_pairs(self, probe_indices: Array, positions: Array, scores: Array) -> None:
        if len(scores):
            self.counts.top_pairs = merge_top_pairs(
                self.counts.top_pairs, TopPairs(probe_indices, positions, scores, -np.inf)
            )


def _find_row_indices(mask: Array) -> Array:
    return np.flatnonzero(mask).astype(np.uint32)
