"""Scoring probes against labelled images, in tiles that all requests share, so that each score is computed once."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from megabench.arrays import Array
from megabench.jit import kernel
from megabench.scoring.accumulator import AccumulatorConfig, PruningBounds, ScoreAccumulator
from megabench.scoring.executor import ReadReport, Span
from megabench.scoring.pairwise import PairScorer
from megabench.scoring.requests import CandidateMode, Enrolment, ScoringMode


class TileWorkload:
    """A workload over labelled images, whose features were validated when they were loaded."""

    unit = "tiles"
    mode = ScoringMode.EXHAUSTIVE
    engine_name: str | None = None

    @property
    def scorer(self) -> Any:
        return self

    def create_shard(self, span: Span) -> Any:
        return span

    def scan_shards(self, spans: list[Span]) -> ReadReport:
        return ReadReport()  # checkpoints are keyed on the images' digest

    def validate_report(self, report: ReadReport) -> None:
        pass


@dataclass
class ImageBlocks:
    """Images in blocks. No identity is split between two blocks."""

    image_rows: Array
    offsets: Array  # block n is image_rows[offsets[n]:offsets[n + 1]]

    @staticmethod
    def from_mask(mask: Array, shuffled_identity: Array, tile_side: int) -> ImageBlocks:
        """Split the images in `mask` into blocks of at most `tile_side`. Only a block of one identity may be longer."""
        image_rows = np.flatnonzero(mask)
        image_rows = image_rows[np.argsort(shuffled_identity[image_rows], kind="stable")]
        identity_ends = np.flatnonzero(np.diff(shuffled_identity[image_rows], append=-1)) + 1
        offsets = [0]
        while offsets[-1] < len(image_rows):
            first_identity_index, stop_identity_index = np.searchsorted(
                identity_ends, [offsets[-1], offsets[-1] + tile_side], "right"
            )
            offsets.append(identity_ends[max(first_identity_index, stop_identity_index - 1)])
        return ImageBlocks(image_rows, np.array(offsets))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def get_image_rows(self, start_block: int, stop_block: int) -> Array:
        return self.image_rows[self.offsets[start_block] : self.offsets[stop_block]]


class BlockLayout:
    """The probes and the enrolled images of several requests, as blocks of rows and of columns.

    A candidate's position is its identity's index, or its image's row.
    """

    def __init__(
        self, identity: Array, probe_enrolments: list[tuple[Array, Enrolment]], is_symmetric: bool, tile_side: int
    ) -> None:
        """`probe_enrolments` holds each request's probe mask and enrolment. A block has up to `tile_side` images."""
        self.identity = identity
        self.probe_enrolments = probe_enrolments
        self.tile_side = tile_side
        # Each image's identity index after a fixed permutation. An unordered pair counts for the image with the lower
        # value.
        self.shuffled_identity = np.random.default_rng(0).permutation(identity.max() + 1)[identity]

        probe_mask = np.logical_or.reduce([request_probe_mask for request_probe_mask, _ in probe_enrolments])
        enrolled_mask = np.logical_or.reduce([enrolment.image_mask for _, enrolment in probe_enrolments])
        self.is_triangular = is_symmetric and np.array_equal(probe_mask, enrolled_mask)  # tiles are reused transposed
        self.probe_blocks = ImageBlocks.from_mask(probe_mask, self.shuffled_identity, tile_side)
        self.enrolled_blocks = (
            self.probe_blocks
            if self.is_triangular
            else ImageBlocks.from_mask(enrolled_mask, self.shuffled_identity, tile_side)
        )

    def count_candidates(self, probe_mask: Array, enrolment: Enrolment) -> Array:
        """Return each image's number of impostor scores as a probe, or 0 if it is not in `probe_mask`."""
        counts_per_identity = np.bincount(
            self.shuffled_identity[enrolment.image_mask], minlength=self.shuffled_identity.max() + 1
        )
        if enrolment.mode is CandidateMode.IDENTITIES:
            counts_per_identity = np.minimum(counts_per_identity, 1)
        excluded_counts = (
            np.cumsum(counts_per_identity) if enrolment.mode is CandidateMode.UNORDERED_PAIRS else counts_per_identity
        )
        return np.where(probe_mask, counts_per_identity.sum() - excluded_counts[self.shuffled_identity], 0)

    def iterate_impostor_scores(
        self, probes: Array, enrolled: Array, tile_scorer: Callable[[Array], Array]
    ) -> Iterator[tuple[Array, Array]]:
        """Yield strips of `probes`, each with its scores against `enrolled`. Pairs of the same identity score -inf."""
        shuffled_identity = self.shuffled_identity
        if (
            shuffled_identity[probes[0]]
            == shuffled_identity[probes[-1]]
            == shuffled_identity[enrolled[0]]
            == shuffled_identity[enrolled[-1]]
        ):
            return
        strip_height = max(1, self.tile_side**2 // len(enrolled))
        for start in range(0, len(probes), strip_height):
            strip_probes = probes[start : start + strip_height]
            scores = tile_scorer(strip_probes)
            if (
                shuffled_identity[strip_probes[0]] <= shuffled_identity[enrolled[-1]]
                and shuffled_identity[enrolled[0]] <= shuffled_identity[strip_probes[-1]]
            ):
                scores[shuffled_identity[strip_probes, None] == shuffled_identity[enrolled]] = -np.inf
            yield strip_probes, scores

    def reduce_tile(
        self, probes: Array, enrolled: Array, scores: Array, probe_mask: Array, enrolment: Enrolment
    ) -> tuple[Array, Array, Array] | None:
        """Return the probes, the candidates and the scores of one request in a tile, or None if it has none."""
        rows = np.flatnonzero(probe_mask[probes])
        columns = np.flatnonzero(enrolment.image_mask[enrolled])
        if not len(rows) or not len(columns):
            return None
        if enrolment.mode is CandidateMode.UNORDERED_PAIRS:
            if self.shuffled_identity[probes[0]] >= self.shuffled_identity[enrolled[-1]]:
                return None
            if self.shuffled_identity[probes[-1]] > self.shuffled_identity[enrolled[0]]:
                scores = np.where(
                    self.shuffled_identity[probes, None] < self.shuffled_identity[enrolled], scores, -np.inf
                )
        is_per_identity = enrolment.mode is CandidateMode.IDENTITIES
        candidates = self.identity[enrolled[columns]] if is_per_identity else enrolled[columns]
        is_group_start = np.diff(candidates, prepend=-1) != 0
        if (len(rows), np.count_nonzero(is_group_start)) != scores.shape:
            scores = _compute_group_maxima(scores, rows, columns, is_group_start)
        return probes[rows], candidates[is_group_start], np.ascontiguousarray(scores)

    def sample_scores(self, pair_scorer: PairScorer, sample_size: int) -> list[Array]:
        """Return each request's impostor scores among `sample_size` random probes and about as many enrolled images."""
        probes = np.random.default_rng(0).choice(
            self.probe_blocks.image_rows, min(sample_size, len(self.probe_blocks.image_rows)), replace=False
        )
        enrolled = self.enrolled_blocks.get_image_rows(
            0, min(int(np.searchsorted(self.enrolled_blocks.offsets, sample_size)), len(self.enrolled_blocks))
        )
        scores = pair_scorer.create_tile_scorer(enrolled)(probes)
        scores[self.identity[probes, None] == self.identity[enrolled]] = -np.inf
        samples = []
        for probe_mask, enrolment in self.probe_enrolments:
            if enrolment.mode is CandidateMode.UNORDERED_PAIRS:
                enrolment = Enrolment(enrolment.image_mask, CandidateMode.IMAGES)
            reduced_tile = self.reduce_tile(probes, enrolled, scores, probe_mask, enrolment)
            samples.append(reduced_tile[2] if reduced_tile else np.empty((0, 0)))
        return samples


class EnrolledWorkload(TileWorkload):
    """A workload that scores every pair. A unit of work is one block of rows against one block of columns."""

    title = "Scoring"

    def __init__(self, layout: BlockLayout, pair_scorer: PairScorer) -> None:
        self.layout = layout
        self.pair_scorer = pair_scorer
        self.pairs_per_unit = layout.tile_side**2
        tile_counts = [
            column_block + 1 if layout.is_triangular else len(layout.probe_blocks)
            for column_block in range(len(layout.enrolled_blocks))
        ]
        self.first_tile_indices = np.cumsum([0, *tile_counts])  # of each block of columns
        self.unit_count = int(self.first_tile_indices[-1])

    def create_accumulator(self, config: AccumulatorConfig, bounds: PruningBounds) -> ScoreAccumulator:
        return ScoreAccumulator(config, bounds)

    def accumulate_shard(self, shard: Span, accumulators: list[ScoreAccumulator], report: ReadReport) -> Iterator[None]:
        layout = self.layout
        get_tile_scorer = lru_cache(1)(
            lambda block: self.pair_scorer.create_tile_scorer(layout.enrolled_blocks.get_image_rows(block, block + 1))
        )
        for tile_index in range(*shard):
            column_block = int(np.searchsorted(self.first_tile_indices, tile_index, "right")) - 1
            row_block = tile_index - int(self.first_tile_indices[column_block])
            for probes, enrolled, scores in self._score_tiles(row_block, column_block, get_tile_scorer(column_block)):
                for (probe_mask, enrolment), accumulator in zip(layout.probe_enrolments, accumulators, strict=True):
                    if reduced_tile := layout.reduce_tile(probes, enrolled, scores, probe_mask, enrolment):
                        accumulator.update_tile(*reduced_tile)
                yield

    def _score_tiles(
        self, row_block: int, column_block: int, tile_scorer: Callable[[Array], Array]
    ) -> Iterator[tuple[Array, Array, Array]]:
        """Yield (probes, enrolled images, scores) for all the impostor pairs of two blocks."""
        layout = self.layout
        probe_rows, enrolled_rows = (
            layout.probe_blocks.get_image_rows(row_block, row_block + 1),
            layout.enrolled_blocks.get_image_rows(column_block, column_block + 1),
        )
        includes_transpose = layout.is_triangular and row_block != column_block
        if includes_transpose and len(probe_rows) * len(enrolled_rows) <= self.pairs_per_unit:
            scores = tile_scorer(probe_rows)
            yield probe_rows, enrolled_rows, scores
            yield enrolled_rows, probe_rows, scores.T
            return
        for strip_probes, scores in layout.iterate_impostor_scores(probe_rows, enrolled_rows, tile_scorer):
            yield strip_probes, enrolled_rows, scores
        if includes_transpose:
            for strip_probes, scores in layout.iterate_impostor_scores(
                enrolled_rows, probe_rows, self.pair_scorer.create_tile_scorer(probe_rows)
            ):
                yield strip_probes, probe_rows, scores


def _compute_group_maxima(scores: Array, rows: Array, columns: Array, is_group_start: Array) -> Array:
    """Return the maximum score of each of `rows` in each group of `columns`.

    `is_group_start` marks each group's first column.
    """
    group_indices = np.cumsum(is_group_start, dtype=np.uint32) - 1
    group_count = int(group_indices[-1]) + 1
    if scores.flags.f_contiguous:  # a transposed tile, which is not copied
        maxima = np.full((group_count, len(scores)), -np.inf)
        _reduce_row_groups(scores.T, columns, group_indices, maxima)
        return maxima.T[rows]
    maxima = np.empty((len(rows), group_count))
    _reduce_column_groups(
        scores, rows, columns.astype(np.uint32), group_indices, np.where(is_group_start, -np.inf, np.inf), maxima
    )
    return maxima


@kernel()
def _reduce_row_groups(scores: Array, rows: Array, group_indices: Array, maxima: Array) -> None:
    for i in range(len(rows)):
        row_scores, group_maxima = scores[rows[i]], maxima[group_indices[i]]
        for column in range(len(row_scores)):
            group_maxima[column] = max(group_maxima[column], row_scores[column])


@kernel()
def _reduce_column_groups(
    scores: Array, rows: Array, columns: Array, group_indices: Array, upper_bounds: Array, maxima: Array
) -> None:
    """Store in `maxima` the maximum score of each of `rows` in each group of `columns`.

    `upper_bounds` is -inf at a group's first column and +inf elsewhere, which resets the running maximum without a
    branch.
    """
    for i in range(len(rows)):
        row = np.uint64(rows[i])
        maximum = -np.inf
        for j in range(len(columns)):
            maximum = max(min(maximum, upper_bounds[j]), scores[row, columns[j]])
            maxima[i, group_indices[j]] = maximum
