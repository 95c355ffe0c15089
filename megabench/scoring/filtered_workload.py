"""Scoring probes against labelled images up to curve limits: a filter finds the pairs that reach either image's cutoff.

Cutoffs rise as pairs are counted, so the work runs in stages, and each stage doubles the candidates that a probe has
been compared with. The first stage scores its blocks exhaustively. For one set against itself, a later stage filters
each segment of consecutive blocks against its neighbour, which covers one triangle of the score matrix. For two sets,
it filters all the probes against the next columns.

Workers only find pairs. One accumulator for each request counts them, so a worker's memory does not grow with the set.
"""

import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from megabench.arrays import Array
from megabench.scoring.accumulator import Counts, ScoreAccumulator
from megabench.scoring.backends import PairFinder, ScoredPairs
from megabench.scoring.backends.selection import EngineSelection, create_pair_finder, select_cpu_engine, select_engine
from megabench.scoring.enrolled_workload import BlockLayout, TileWorkload
from megabench.scoring.executor import ReadReport, Span
from megabench.scoring.pairwise import FeatureScorer
from megabench.scoring.requests import CandidateMode, CountRequest, Enrolment, ScoringMode
from megabench.scoring.scorer import FeatureBlock
from megabench.tuning import get_tuning

REFRESH_PAIRS_PER_CUTOFF = 4096  # recomputing a cutoff then costs about a thousandth of the filtering
NO_PAIRS = ScoredPairs(np.empty(0, np.int32), np.empty(0, np.int32), np.empty(0))


class Strip(NamedTuple):
    """Consecutive blocks of rows against consecutive blocks of columns."""

    rows: Span
    columns: Span
    stage: int


class Tile(NamedTuple):
    """Some columns of a strip.

    The cutoffs have shape (requests, images), and are infinite for an image that is not a probe.
    """

    strip: Strip
    columns: Span
    row_cutoffs: Array
    column_cutoffs: Array | None  # None unless the columns are also probes


def plan_strips(row_block_count: int, column_block_count: int, is_triangular: bool, max_height: int) -> list[Strip]:
    """Return strips, in the order of their stages, that cover each pair of blocks once. All sizes are in blocks."""
    if is_triangular:
        strips = [Strip((block, block + 1), (block, block + 1), 0) for block in range(row_block_count)]
        rectangles = []
        stage_count = (row_block_count - 1).bit_length()
        for stage in range(1, stage_count + 1):
            segment_count = 2 ** (stage_count - stage + 1)
            boundaries = [
                row_block_count * segment_index // segment_count for segment_index in range(segment_count + 1)
            ]
            rectangles += [
                Strip((boundaries[index + 1], boundaries[index + 2]), (boundaries[index], boundaries[index + 1]), stage)
                for index in range(0, segment_count, 2)
            ]
    else:
        strips = [Strip((block, block + 1), (0, 1), 0) for block in range(row_block_count)]
        rectangles = [
            Strip((0, row_block_count), (2 ** (stage - 1), min(2**stage, column_block_count)), stage)
            for stage in range(1, (column_block_count - 1).bit_length() + 1)
        ]
    for (start, stop), columns, stage in rectangles:
        strip_count = -(-(stop - start) // max_height) if columns[0] < columns[1] else 0
        boundaries = [start + (stop - start) * index // max(strip_count, 1) for index in range(strip_count + 1)]
        strips += [Strip(rows, columns, stage) for rows in pairwise(boundaries)]
    return strips


class ShardPairBuffer:
    """The pairs that one shard found for one request, as (probe, candidate position, score)."""

    def __init__(self) -> None:
        self.chunks = [NO_PAIRS]

    def export_counts(self) -> ScoredPairs:
        return _concatenate_pairs(self.chunks)


@dataclass
class PairAccumulatorAdapter:
    """Adapts `accumulator` to the executor, for shards that return pairs and not counts."""

    accumulator: ScoreAccumulator
    config = None

    @property
    def counts(self) -> Counts:
        return self.accumulator.counts

    @counts.setter
    def counts(self, counts: Counts) -> None:
        self.accumulator.counts = counts

    def compute_pruning_bounds(self) -> None:
        """Return no bounds: a shard's tiles hold the cutoffs of its images."""

    def merge_counts(self, other: ScoredPairs) -> None:
        self.accumulator.update_pairs(*other)


class _LazyValue[T]:
    """A value that is created once, by the first thread that needs it."""

    def __init__(self, create_value: Callable[[], T]) -> None:
        self._create_value = cache(create_value)
        self._lock = threading.Lock()

    def get(self) -> T:
        with self._lock:
            return self._create_value()


@dataclass
class TileFilter:
    """The part of the workload that is sent to the workers."""

    layout: BlockLayout
    pair_scorer: FeatureScorer
    nearest_counts: list[int]  # for each request; 0 if it has no trials, and so needs only its top score
    requested_engine: str
    multiply_add_count: float  # of the complete workload
    _selection: EngineSelection | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in self.__dataclass_fields__}

    def resolve_engine(self) -> EngineSelection:
        """Select the engine on the machine that will use it.

        Make the first call in the user's thread, because each thread has its own current GPU.
        """
        self._selection = self._selection or select_engine(self.requested_engine, self.multiply_add_count)
        return self._selection

    @property
    def engine_name(self) -> str:
        return self.resolve_engine().name

    def create_accumulator(self, config: None, bounds: None) -> ShardPairBuffer:
        return ShardPairBuffer()

    def accumulate_shard(
        self, shard: list[Tile], accumulators: list[ShardPairBuffer], report: ReadReport
    ) -> Iterator[None]:
        for tile in shard:
            yield from (self._filter_tile if tile.strip.stage else self._score_tile)(tile, accumulators)

    @cached_property
    def _get_lazy_pair_finder(self) -> Callable[[Strip], _LazyValue[PairFinder]]:
        """A function from a strip to its pair finder, which consecutive tasks share.

        Only the latest finder is cached, because each holds a copy of its probes.
        """
        weak_self = weakref.proxy(self)  # A reference cycle would hold GPU memory until the next garbage collection.
        return lru_cache(1)(lambda strip: _LazyValue(lambda: weak_self._create_pair_finder(strip)))

    def _create_pair_finder(self, strip: Strip) -> PairFinder:
        """Create the pair finder for `strip`, whose work alone must amortise any PCA."""
        probes = self.pair_scorer.probe_side.take(self.layout.probe_blocks.get_image_rows(*strip.rows))
        multiply_add_count = float(
            probes.features.size * len(self.layout.enrolled_blocks.get_image_rows(*strip.columns))
        )
        selection = self.resolve_engine()
        if selection.device and multiply_add_count < get_tuning().min_cuda_strip_multiply_adds:
            selection = select_cpu_engine(self.multiply_add_count)
        return create_pair_finder(
            replace(selection, multiply_add_count=multiply_add_count), probes, self.pair_scorer.metric
        )

    @cached_property
    def _device_columns(self) -> _LazyValue[FeatureBlock | None]:
        """All the columns on the GPU, in the layout's order. If they do not fit, each strip uploads them again."""
        from megabench.scoring.backends.cuda import upload_rows

        images, rows, device = (
            self.pair_scorer.enrolled_side,
            self.layout.enrolled_blocks.image_rows,
            str(self.resolve_engine().device),
        )
        return _LazyValue(lambda: upload_rows(images, rows, device))

    def _take_columns(self, pair_finder: PairFinder, start: int, stop: int) -> FeatureBlock:
        if pair_finder.name == "cuda" and (device_columns := self._device_columns.get()):
            return device_columns.take(slice(start, stop))
        return self.pair_scorer.enrolled_side.take(self.layout.enrolled_blocks.image_rows[start:stop])

    def _score_tile(self, tile: Tile, pair_buffers: list[ShardPairBuffer]) -> Iterator[None]:
        """Score every pair, and list each probe's nearest candidates and those that reach its cutoff."""
        layout = self.layout
        rows, columns = (
            layout.probe_blocks.get_image_rows(*tile.strip.rows),
            layout.enrolled_blocks.get_image_rows(*tile.columns),
        )
        row_order = np.argsort(rows)
        for strip_probes, scores in layout.iterate_impostor_scores(
            rows, columns, self.pair_scorer.create_tile_scorer(columns)
        ):
            for request_index, (probe_mask, enrolment) in enumerate(layout.probe_enrolments):
                if reduced_tile := layout.reduce_tile(strip_probes, columns, scores, probe_mask, enrolment):
                    probes, candidates, candidate_scores = reduced_tile
                    nearest_count = min(max(1, self.nearest_counts[request_index]), len(candidates))
                    min_nearest_scores = np.partition(candidate_scores, -nearest_count, axis=1)[:, -nearest_count]
                    cutoffs = tile.row_cutoffs[
                        request_index, row_order[np.searchsorted(rows, probes, sorter=row_order)]
                    ]
                    cutoffs = np.maximum(np.minimum(cutoffs, min_nearest_scores), np.finfo(float).min)  # excludes -inf
                    row_indices, column_indices = np.nonzero(candidate_scores >= cutoffs[:, None])
                    pair_buffers[request_index].chunks.append(
                        ScoredPairs(
                            probes[row_indices],
                            candidates[column_indices],
                            candidate_scores[row_indices, column_indices],
                        )
                    )
            yield

    def _filter_tile(self, tile: Tile, pair_buffers: list[ShardPairBuffer]) -> Iterator[None]:
        layout = self.layout
        pair_finder = self._get_lazy_pair_finder(tile.strip).get()
        rows, columns = (
            layout.probe_blocks.get_image_rows(*tile.strip.rows),
            layout.enrolled_blocks.get_image_rows(*tile.columns),
        )
        row_cutoffs = tile.row_cutoffs.min(axis=0)
        column_cutoffs = None if tile.column_cutoffs is None else tile.column_cutoffs.min(axis=0)

        chunks = []
        column_offset = int(layout.enrolled_blocks.offsets[tile.columns[0]])
        for start in range(0, len(columns), pair_finder.max_block_size):
            block = slice(start, start + pair_finder.max_block_size)
            block_cutoffs = None if column_cutoffs is None else column_cutoffs[block]
            features = self._take_columns(
                pair_finder, column_offset + start, column_offset + min(block.stop, len(columns))
            )
            row_indices, column_indices, scores = pair_finder.find_candidate_pairs(features, row_cutoffs, block_cutoffs)
            cutoffs = (
                row_cutoffs[row_indices]
                if block_cutoffs is None
                else np.minimum(row_cutoffs[row_indices], block_cutoffs[column_indices])
            )
            passed_indices = np.flatnonzero(scores >= cutoffs)
            chunks.append(
                ScoredPairs(row_indices[passed_indices], start + column_indices[passed_indices], scores[passed_indices])
            )
            yield

        pairs = _concatenate_pairs(chunks)
        row_indices, column_indices, scores = _take_pairs(
            pairs, layout.identity[rows[pairs.probe_indices]] != layout.identity[columns[pairs.candidate_indices]]
        )
        directions = [(ScoredPairs(rows[row_indices], columns[column_indices], scores), row_indices, tile.row_cutoffs)]
        if tile.column_cutoffs is not None:
            directions.append(
                (ScoredPairs(columns[column_indices], rows[row_indices], scores), column_indices, tile.column_cutoffs)
            )
        for image_pairs, probe_indices_in_tile, probe_cutoffs in directions:
            for request_index, (probe_mask, enrolment) in enumerate(layout.probe_enrolments):
                is_needed = probe_mask[image_pairs.probe_indices] & enrolment.image_mask[image_pairs.candidate_indices]
                # A request without trials keeps the other requests' pairs, which include its top pair.
                if self.nearest_counts[request_index]:
                    is_needed &= scores >= probe_cutoffs[request_index, probe_indices_in_tile]
                pair_buffers[request_index].chunks.append(
                    self._convert_to_candidate_pairs(_take_pairs(image_pairs, is_needed), enrolment)
                )

    def _convert_to_candidate_pairs(self, pairs: ScoredPairs, enrolment: Enrolment) -> ScoredPairs:
        """Convert pairs of images to pairs of a probe and a candidate.

        A tile has all of an identity's images, so the identity's maximum score is exact.
        """
        layout = self.layout
        if enrolment.mode is CandidateMode.IMAGES:
            return pairs
        if enrolment.mode is CandidateMode.UNORDERED_PAIRS:
            return _take_pairs(
                pairs, layout.shuffled_identity[pairs.probe_indices] < layout.shuffled_identity[pairs.candidate_indices]
            )
        identities = layout.identity[pairs.candidate_indices]
        pair_keys = pairs.probe_indices.astype(np.int64) << 32 | identities
        order = np.argsort(pair_keys)
        group_starts = np.flatnonzero(np.diff(pair_keys[order], prepend=-1))
        first_indices = order[group_starts]
        return ScoredPairs(
            pairs.probe_indices[first_indices],
            identities[first_indices],
            np.maximum.reduceat(pairs.scores[order], group_starts),
        )


class FilteredWorkload(TileWorkload):
    """A workload that filters pairs by cutoff. A unit of work is one block of rows against one block of columns."""

    title = "Filtering"
    mode = ScoringMode.FILTERED

    def __init__(
        self,
        layout: BlockLayout,
        pair_scorer: FeatureScorer,
        requests: list[CountRequest],
        accumulators: list[ScoreAccumulator],
        engine: str,
    ) -> None:
        self.pairs_per_unit = layout.tile_side**2
        self._layout = layout
        self._requests = requests
        self._accumulators = accumulators
        max_height = max(1, get_tuning().max_strip_rows // layout.tile_side)
        self._strips = plan_strips(
            len(layout.probe_blocks), len(layout.enrolled_blocks), layout.is_triangular, max_height
        )
        unit_counts = [(rows[1] - rows[0]) * (columns[1] - columns[0]) for rows, columns, _ in self._strips]
        self._first_unit_indices = np.cumsum([0, *unit_counts])
        self.unit_count = int(self._first_unit_indices[-1])
        stages = [strip.stage for strip in self._strips]
        self.stage_ends: list[int] = self._first_unit_indices[1:][np.diff(stages, append=-1) != 0].tolist()

        nearest_counts = [request.nearest_count if request.rank_trials is not None else 0 for request in requests]
        multiply_add_count = float(self.unit_count * self.pairs_per_unit * pair_scorer.probe_side.features.shape[1])
        self.tile_filter = TileFilter(layout, pair_scorer, nearest_counts, engine, multiply_add_count)
        self._cutoffs = np.empty((0, 0))
        self._cutoffs_stage = -1
        self._next_refresh_unit = 0

    @property
    def scorer(self) -> TileFilter:
        return self.tile_filter

    def create_shard(self, span: Span) -> list[Tile]:
        """Return the tiles of `span`. A column of a strip belongs to the span that contains its first unit."""
        layout = self._layout
        first_strip_index, last_strip_index = (
            np.searchsorted(self._first_unit_indices, [span[0], span[1] - 1], "right") - 1
        )
        cutoffs = self._refresh_cutoffs(self._strips[first_strip_index].stage, span[0])
        tiles = []
        for strip_index in range(first_strip_index, last_strip_index + 1):
            strip = self._strips[strip_index]
            height = strip.rows[1] - strip.rows[0]
            start, stop = np.clip(
                strip.columns[0] - (self._first_unit_indices[strip_index] - span) // height, *strip.columns
            ).tolist()
            if start < stop:
                column_cutoffs = (
                    cutoffs[:, layout.enrolled_blocks.get_image_rows(start, stop)] if layout.is_triangular else None
                )
                tiles.append(
                    Tile(
                        strip,
                        (start, stop),
                        cutoffs[:, layout.probe_blocks.get_image_rows(*strip.rows)],
                        column_cutoffs,
                    )
                )
        return tiles

    def _refresh_cutoffs(self, stage: int, unit_index: int) -> Array:
        """Return the cutoffs (requests, images), recomputed if `stage` is new or `unit_index` is due a refresh.

        Cutoffs only rise, so stale ones are valid.
        """
        if stage != self._cutoffs_stage or unit_index >= self._next_refresh_unit:
            self._cutoffs = np.stack(
                [
                    np.where(
                        request.probe_mask,
                        accumulator.compute_cutoffs(with_nearest=stage > 0 and request.rank_trials is not None),
                        np.inf,
                    )
                    for request, accumulator in zip(self._requests, self._accumulators, strict=True)
                ]
            )
            self._cutoffs_stage = stage
            self._next_refresh_unit = unit_index + REFRESH_PAIRS_PER_CUTOFF * self._cutoffs.size // self.pairs_per_unit
        return self._cutoffs


def _take_pairs(pairs: ScoredPairs, mask: Array) -> ScoredPairs:
    indices = np.flatnonzero(mask)
    return ScoredPairs(pairs.probe_indices[indices], pairs.candidate_indices[indices], pairs.scores[indices])


def _concatenate_pairs(chunks: list[ScoredPairs]) -> ScoredPairs:
    rows, columns, scores = zip(*chunks, strict=True)
    return ScoredPairs(
        np.concatenate(rows, dtype=np.int32), np.concatenate(columns, dtype=np.int32), np.concatenate(scores)
    )
