"""The galleries of a run: reading distractors in blocks, and handling those that cannot be scored."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import repeat
from typing import Any

import numpy as np

from megabench.arrays import Array, apply_splitmix64, to_numpy
from megabench.datasets.checks import NOISE_MARKER
from megabench.datasets.galleries import Gallery
from megabench.errors import MegabenchError, format_list
from megabench.io.per_image_files import MISSING_CAUSE
from megabench.io.sources import ALL_ZEROS_CAUSE, INVALID_VALUES_CAUSE, find_failures, validate_failures
from megabench.io.stores import Failures, Store
from megabench.scoring.executor import ReadReport, Span, split_spans
from megabench.scoring.scorer import FeatureBlock, create_feature_block
from megabench.workers import Workers, start_workers

SCAN_BLOCK_VALUE_COUNT = 1 << 19  # per block that is read but not scored; small enough for the CPU cache

MAX_ZERO_ROW_FRACTION = 0.01  # of all-zero distractors; cleaned sets have far fewer, a faulty extraction far more
READ_TASK_SIZE_RANGE = (1 << 10, 1 << 17)  # minimum and maximum distractor count of a read-only task


@dataclass
class GalleryShard:
    """The positions of some distractors in the gallery, and their ascending rows in its store."""

    positions: Array
    rows: Array  # -1 for a listed image that the store lacks
    priorities: Array | None = None  # sort keys of the gallery's random sampling; None if the shard is not scored

    def get_priorities(self, positions: Array) -> Array:
        """Return the priorities at `positions`, which must be a subset of this shard's positions."""
        assert self.priorities is not None
        order, sorted_positions = self._position_index
        return self.priorities[order[np.searchsorted(sorted_positions, positions)]]

    @cached_property
    def _position_index(self) -> tuple[Array, Array]:
        order = np.argsort(self.positions, kind="stable")  # Linear for a draw, whose positions are already ascending.
        return order, self.positions[order]


@dataclass
class DistractorReader:
    store: Store
    max_norm: float  # the largest feature norm that can be scored
    has_noise_markers: bool

    def read_blocks(
        self,
        shard: GalleryShard,
        report: ReadReport,
        block_sizes: Iterable[int] | None = None,
        load_block: Callable[[Any], FeatureBlock] = create_feature_block,
    ) -> Iterator[tuple[FeatureBlock, Array]]:
        """Yield the distractors that can be scored, with their positions. The others are added to `report`."""
        start = int(np.count_nonzero(shard.rows < 0))
        report.failures |= dict.fromkeys(shard.positions[:start].tolist(), MISSING_CAUSE)
        for block_size in block_sizes or repeat(max(1, SCAN_BLOCK_VALUE_COUNT // self.store.shape[1])):
            if start >= len(shard.rows):
                return
            positions = shard.positions[start : start + block_size]
            stored_features, read_failures = self.store.read(shard.rows[start : start + block_size])
            start += block_size
            block = load_block(stored_features)
            is_usable = self._find_usable_rows(block, positions, read_failures, report)
            if is_usable.all():
                yield block, positions
            elif is_usable.any():
                yield block.take(np.flatnonzero(is_usable)), positions[is_usable]

    def scan_shard(self, shard: GalleryShard) -> ReadReport:
        """Read `shard` without scoring it, and return its checksum and failures."""
        report = ReadReport()
        for _ in self.read_blocks(shard, report):
            pass
        return report

    def _find_usable_rows(
        self, block: FeatureBlock, positions: Array, read_failures: Failures, report: ReadReport
    ) -> Array:
        failures = find_failures(block.squared_norms, read_failures, self.max_norm)
        is_failed = np.zeros(len(positions), bool)
        is_failed[list(failures)] = True
        is_marked_as_noise = np.zeros(len(positions), bool)
        if self.has_noise_markers:
            is_marked_as_noise = to_numpy(block.features[:, -1] == NOISE_MARKER) & ~is_failed
        checksum = int(apply_splitmix64(block.compute_hashes() + positions.astype(np.uint64)).sum())
        failures_by_position = {int(positions[row]): cause for row, cause in failures.items()}
        report.merge(ReadReport(checksum, failures_by_position, int(is_marked_as_noise.sum())))
        return ~(is_failed | is_marked_as_noise)


@dataclass
class Distractors:
    galleries: list[Gallery]  # smallest first
    full_gallery: Gallery  # the distractors that `galleries` are drawn from
    max_norm: float  # the largest feature norm that can be scored
    has_noise_markers: bool
    stops_on_failure: bool
    includes_noise_in_count: bool  # whether listed noise counts towards the gallery size; it never matches
    thread_count: int | None
    reports: list[ReadReport] = field(default_factory=list)  # of the galleries that have been counted

    def create_reader(self, gallery: Gallery) -> DistractorReader:
        return DistractorReader(gallery.images.store, self.max_norm, self.has_noise_markers)

    def count_remaining_distractors(self, gallery: Gallery, report: ReadReport) -> int:
        """Return the size of `gallery` without the failures in `report`.

        Listed noise is also subtracted, unless `includes_noise_in_count` is set.
        """
        excluded_noise_count = 0 if self.includes_noise_in_count else len(gallery.excluded_positions)
        return len(gallery.images) - len(report.failures) - excluded_noise_count

    def read_sample(self, sample_size: int) -> FeatureBlock | None:
        """Return up to `sample_size` distractors, drawn at random from the largest gallery."""
        gallery = self.galleries[-1]
        distractor_count = len(gallery.images)
        positions = gallery.remove_excluded_positions(
            np.random.default_rng(0).choice(distractor_count, min(sample_size, distractor_count), replace=False)
        )
        shard = create_gallery_shard(gallery, positions[np.argsort(gallery.images.get_store_rows(positions))])
        return next(
            (block for block, _ in self.create_reader(gallery).read_blocks(shard, ReadReport(), [sample_size])), None
        )

    def scan_gallery(self, gallery: Gallery, spans: list[Span] | None = None) -> ReadReport:
        """Read a gallery, or `spans` of it in file order, without scoring it."""
        merged_report = ReadReport()
        with start_workers(self.thread_count) as workers:
            for report in workers.run_tasks(
                self.create_reader(gallery).scan_shard, iterate_read_shards(gallery, workers, spans)
            ):
                merged_report.merge(report)
        return merged_report

    def scan_galleries(self) -> list[ReadReport]:
        """Read every gallery, and raise one error that lists all failures."""
        reports = [self.scan_gallery(gallery) for gallery in self.galleries]
        self._raise_on_failures(list(zip(self.galleries, reports, strict=True)))
        return reports

    def validate_report(self, gallery: Gallery, report: ReadReport) -> None:
        """If `report` has failures that stop the run, raise an error that lists the failures of all galleries."""
        causes = set(report.failures.values()) - {ALL_ZEROS_CAUSE}
        if INVALID_VALUES_CAUSE in causes or (causes and self.stops_on_failure):
            self.scan_galleries()
            self._raise_on_failures([(gallery, report)])  # a read may fail on a worker and succeed here

    def validate_zero_row_fraction(self, gallery: Gallery, report: ReadReport) -> None:
        """Raise an error if too many rows are all zeros.

        A small draw may exceed the limit by chance, so the limit applies to the full gallery.
        """
        if report.zero_count <= MAX_ZERO_ROW_FRACTION * len(gallery.images):
            return
        images = self.full_gallery.images
        zero_positions = self._zero_positions
        if len(zero_positions) > MAX_ZERO_ROW_FRACTION * len(images):
            names = format_list(images.get_names(zero_positions[:5]), len(zero_positions))
            raise MegabenchError(
                f"{images.name}: {len(zero_positions):,} of {len(images):,} distractors are all zeros ({names}). "
                f"Above {MAX_ZERO_ROW_FRACTION:.0%} this indicates a faulty extraction: extract them again."
            )

    @cached_property
    def _zero_positions(self) -> Array:
        failures = self.scan_gallery(self.full_gallery).failures
        return np.array(sorted(position for position, cause in failures.items() if cause == ALL_ZEROS_CAUSE), int)

    def _raise_on_failures(self, gallery_report_pairs: list[tuple[Gallery, ReadReport]]) -> None:
        failures: dict[str, str] = {}
        for gallery, report in gallery_report_pairs:
            failures |= gallery.images.index_failures_by_name(
                {position: cause for position, cause in report.failures.items() if cause != ALL_ZEROS_CAUSE}
            )
        validate_failures(self.galleries[0].images.name, failures, "stop" if self.stops_on_failure else "skip")


def iterate_read_shards(gallery: Gallery, workers: Workers, spans: list[Span] | None = None) -> Iterator[GalleryShard]:
    """Split a gallery, or `spans` of it in file order, into shards for reading only."""
    for span in split_spans(
        [(0, len(gallery.images))] if spans is None else spans, workers.get_max_pending_tasks, *READ_TASK_SIZE_RANGE
    ):
        yield create_gallery_shard(gallery, gallery.get_included_positions(*span))


def create_gallery_shard(gallery: Gallery, positions: Array, *, with_priorities: bool = False) -> GalleryShard:
    priorities = gallery.compute_priorities(positions) if with_priorities else None
    return GalleryShard(positions, gallery.images.get_store_rows(positions), priorities)
