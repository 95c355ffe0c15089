"""Counting probes against one gallery of distractors, shard by shard."""

import threading
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from megabench.arrays import Array, compute_digest, find_unique
from megabench.datasets.galleries import Gallery
from megabench.errors import MegabenchError
from megabench.scoring.accumulator import AccumulatorConfig, PruningBounds, ScoreAccumulator
from megabench.scoring.backends import Accumulator, Backend
from megabench.scoring.backends.selection import EngineSelection, create_backend, select_engine
from megabench.scoring.distractors import DistractorReader, Distractors, GalleryShard, create_gallery_shard
from megabench.scoring.executor import ReadReport, ShardExecutor, Span
from megabench.scoring.gpu_tasks import limit_gpu_tasks
from megabench.scoring.pairwise import VALIDATION_ROW_COUNT
from megabench.scoring.requests import ScoringMode, ScoringStrategy
from megabench.scoring.scorer import FeatureBlock
from megabench.tuning import get_tuning

SHARED_STORAGE_HINT = "Put the gallery on storage that every worker sees at the same path."


@dataclass
class ScoringProbes:
    """The probes and their backends, each created once in the process that uses it."""

    block: FeatureBlock
    metric: str
    requested_engine: str
    max_distractor_count: int  # the engine is selected for the largest gallery, and used for all galleries

    def __post_init__(self) -> None:
        self._backends: dict[tuple[EngineSelection, ScoringMode], Backend] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type, tuple[FeatureBlock, str, str, int]]:
        return ScoringProbes, (self.block, self.metric, self.requested_engine, self.max_distractor_count)

    def get_backend(self, selection: EngineSelection, mode: ScoringMode) -> Backend:
        with self._lock:
            if (selection, mode) not in self._backends:
                self._backends[selection, mode] = create_backend(selection, mode, self.block, self.metric)
            return self._backends[selection, mode]


@dataclass
class DistractorScorer:
    """The state that all shards of one gallery share. The probes are the accumulator's first rows."""

    scoring_probes: ScoringProbes
    reader: DistractorReader
    mode: ScoringMode
    validation_shard: GalleryShard  # lets a cluster's worker verify that it reads the same gallery
    backend: Backend = field(init=False)  # set by `select_backend`

    def select_backend(self) -> DistractorScorer:
        """Select the engine on the machine that will use it.

        Call it in the user's thread, because each thread has its own current GPU.
        """
        multiply_add_count = self.scoring_probes.block.features.size * self.scoring_probes.max_distractor_count
        selection = select_engine(
            self.scoring_probes.requested_engine, multiply_add_count, self.reader.store.device, self.mode
        )
        self.backend = self.scoring_probes.get_backend(selection, self.mode)
        return self

    def __reduce__(self) -> tuple[object, ...]:
        checksum = self.reader.scan_shard(self.validation_shard).checksum
        return _restore_scorer_on_worker, (checksum, self.scoring_probes, self.reader, self.mode, self.validation_shard)

    @property
    def engine_name(self) -> str | None:
        return self.backend.engine_name

    def create_accumulator(self, config: AccumulatorConfig, bounds: PruningBounds) -> Accumulator:
        return self.backend.create_accumulator(config, bounds)

    def accumulate_shard(
        self, shard: GalleryShard, accumulators: list[Accumulator], report: ReadReport
    ) -> Iterator[None]:
        [accumulator] = accumulators
        for block, positions in self.reader.read_blocks(
            shard, report, accumulator.iterate_block_sizes(), accumulator.load_block
        ):
            accumulator.update_block(block, positions, shard.get_priorities(positions))
            yield


def _restore_scorer_on_worker(
    expected_checksum: int,
    scoring_probes: ScoringProbes,
    reader: DistractorReader,
    mode: ScoringMode,
    validation_shard: GalleryShard,
) -> DistractorScorer:
    try:
        is_checksum_equal = reader.scan_shard(validation_shard).checksum == expected_checksum
    except MegabenchError as error:
        raise MegabenchError(f"A worker cannot read the gallery: {error} {SHARED_STORAGE_HINT}") from None
    if not is_checksum_equal:
        raise MegabenchError(
            "The features that a worker reads at the gallery's path are missing, or differ from this run's. "
            f"{SHARED_STORAGE_HINT}"
        )
    return DistractorScorer(scoring_probes, reader, mode, validation_shard).select_backend()


@dataclass
class GalleryCounts:
    gallery: Gallery
    strategy: ScoringStrategy
    accumulator: ScoreAccumulator
    report: ReadReport


def count_gallery(
    executor: ShardExecutor,
    scoring_probes: ScoringProbes,
    distractors: Distractors,
    gallery: Gallery,
    config: AccumulatorConfig,
    strategy: ScoringStrategy,
    smaller_gallery_counts: GalleryCounts | None,
) -> GalleryCounts:
    """Count the impostor scores of `gallery`.

    If the gallery of `smaller_gallery_counts` is nested in it, those counts are reused and their distractors are
    skipped.
    """
    accumulator = ScoreAccumulator(replace(config, cutoff=strategy.cutoff, tracks_priorities=True))
    report = ReadReport()
    remaining_gallery = gallery
    nested_positions = (
        _find_nested_positions(smaller_gallery_counts.gallery, gallery)
        if smaller_gallery_counts and smaller_gallery_counts.strategy.covers(strategy)
        else None
    )
    if smaller_gallery_counts and nested_positions is not None:
        accumulator.merge_counts(smaller_gallery_counts.accumulator.counts.map_positions(nested_positions.take))
        report.merge(smaller_gallery_counts.report.map_positions(nested_positions))
        remaining_gallery = replace(
            gallery, excluded_positions=find_unique(np.r_[gallery.excluded_positions, nested_positions])
        )

    scorer = create_distractor_scorer(executor, scoring_probes, distractors, gallery, strategy.mode)
    if executor.workers.is_local and scorer.engine_name == "cuda":
        executor = limit_gpu_tasks(executor)
    needs_checkpoint = len(gallery.images) > get_tuning().min_checkpoint_size
    checkpoint_name = (
        compute_digest(gallery.digest, gallery.seed, strategy, report.checksum) if needs_checkpoint else None
    )
    report.merge(
        executor.run_workload(_GalleryWorkload(distractors, remaining_gallery, scorer), [accumulator], checkpoint_name)
    )
    gallery.images.store.validate_unchanged()
    distractors.validate_zero_row_fraction(gallery, report)
    return GalleryCounts(gallery, strategy, accumulator, report)


def create_distractor_scorer(
    executor: ShardExecutor,
    scoring_probes: ScoringProbes,
    distractors: Distractors,
    gallery: Gallery,
    mode: ScoringMode,
) -> DistractorScorer:
    """Return the scorer for `gallery`, with its engine prepared if the workers are in this process."""
    distractor_count = len(gallery.images)
    validation_shard = create_gallery_shard(
        gallery, gallery.get_included_positions(max(0, distractor_count - VALIDATION_ROW_COUNT), distractor_count)
    )
    scorer = DistractorScorer(scoring_probes, distractors.create_reader(gallery), mode, validation_shard)
    return scorer.select_backend() if executor.workers.is_local else scorer


def _find_nested_positions(smaller_gallery: Gallery, gallery: Gallery) -> Array | None:
    """Return the positions in `gallery` of the distractors of `smaller_gallery`, or None if any is missing."""
    smaller_key_rows, key_rows = smaller_gallery.images.key_rows, gallery.images.key_rows
    if smaller_key_rows is None or key_rows is None:
        return smaller_key_rows
    return (
        np.searchsorted(key_rows, smaller_key_rows) if np.isin(smaller_key_rows, key_rows, kind="table").all() else None
    )


class _GalleryWorkload:
    unit = "distractors"

    def __init__(self, distractors: Distractors, gallery: Gallery, scorer: DistractorScorer) -> None:
        self.distractors = distractors
        self.gallery = gallery
        self.scorer = scorer
        self.title = f"Gallery of {gallery.requested_size:,}"
        self.unit_count = len(gallery.images)
        self.pairs_per_unit = len(scorer.scoring_probes.block.squared_norms)
        self.mode = scorer.mode

    def create_shard(self, span: Span) -> GalleryShard:
        return create_gallery_shard(self.gallery, self.gallery.get_included_positions(*span), with_priorities=True)

    def scan_shards(self, spans: list[Span]) -> ReadReport:
        return self.distractors.scan_gallery(self.gallery, spans)

    def validate_report(self, report: ReadReport) -> None:
        self.distractors.validate_report(self.gallery, report)
