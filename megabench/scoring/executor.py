"""Executing a sharded workload: shards go to the workers, and their counts are merged and checkpointed."""

import time
import zipfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, pairwise, starmap
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from megabench.arrays import Array
from megabench.errors import MegabenchError, logger
from megabench.files import write_atomically
from megabench.io.sources import ALL_ZEROS_CAUSE
from megabench.io.stores import Failures
from megabench.scoring.requests import ScoringMode
from megabench.tuning import get_tuning
from megabench.version import __version__
from megabench.workers import Workers, show_progress_bar

Span = tuple[int, int]

MAX_TASK_PAIRS = 1 << 29  # a few seconds of work, which bounds what a killed run loses
MAX_PAIRS_PER_ACCUMULATOR_BYTE = (
    64  # a task may exceed MAX_TASK_PAIRS, up to this many pairs per byte of its accumulators
)
EXHAUSTIVE_COST_FACTOR = 8  # the cost of scoring a pair exactly, relative to filtering it


@dataclass
class ReadReport:
    checksum: int = 0  # of the values and their positions; it is additive over shards
    failures: Failures = field(default_factory=dict)  # by position
    marked_noise_count: int = 0  # distractors that the input already marks as noise

    @property
    def zero_count(self) -> int:
        return sum(cause == ALL_ZEROS_CAUSE for cause in self.failures.values())

    def get_exclusion_counts(self) -> dict[str, int]:
        return {
            "all_zero_distractors_left_out": self.zero_count,
            "failed_distractors_left_out": len(self.failures) - self.zero_count,
            "distractors_already_marked_as_noise": self.marked_noise_count,
        }

    def merge(self, other: ReadReport) -> None:
        self.checksum = (self.checksum + other.checksum) % 2**64
        self.failures |= other.failures
        self.marked_noise_count += other.marked_noise_count

    def map_positions(self, positions: Array) -> ReadReport:
        """Return a copy in which a failure at position n is at `positions[n]`."""
        failures = {int(positions[old_position]): cause for old_position, cause in self.failures.items()}
        return ReadReport(self.checksum, failures, self.marked_noise_count)


class MergeableAccumulator(Protocol):
    """The accumulator of a workload's counts. Its `counts` must implement `to_arrays` and `from_arrays`."""

    config: Any
    counts: Any

    def compute_pruning_bounds(self) -> object:
        """Return the bounds that let an accumulator skip work if it will be merged into this one."""

    def merge_counts(self, other: Any) -> None: ...


@dataclass
class WorkloadProgress:
    completed_spans: list[Span] = field(default_factory=list)
    checksum: int = 0  # of the features in `completed_spans`, which are read again before resuming

    @property
    def completed_count(self) -> int:
        return sum(stop - start for start, stop in self.completed_spans)

    def get_remaining_spans(self, unit_count: int) -> list[Span]:
        boundaries = [0, *(boundary for span in sorted(self.completed_spans) for boundary in span), unit_count]
        return [(start, stop) for start, stop in zip(boundaries[::2], boundaries[1::2], strict=True) if start < stop]


class Checkpoint:
    """A checkpoint file. Each save replaces it atomically, so a killed or concurrent run leaves it consistent."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._next_save_time = 0.0

    def load(self) -> tuple[WorkloadProgress, list[list[Array]]] | None:
        try:
            with self.path.open("rb") as stream, np.load(stream) as archive:
                progress = WorkloadProgress(
                    [(start, stop) for start, stop in archive["done"].tolist()], int(archive["checksum"])
                )
                arrays = [archive[name] for name in archive.files if name.startswith("arr_")]
                arrays_per_accumulator = len(arrays) // int(archive["accumulator_count"])
        except OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile:
            return None  # it is missing, or its CRC shows that it is corrupt
        return progress, [
            arrays[start : start + arrays_per_accumulator] for start in range(0, len(arrays), arrays_per_accumulator)
        ]

    def save_if_due(self, progress: WorkloadProgress, accumulators: Sequence[MergeableAccumulator]) -> None:
        start_time = time.monotonic()
        if start_time < self._next_save_time:
            return
        arrays = [array for accumulator in accumulators for array in accumulator.counts.to_arrays()]
        checksum = np.uint64(progress.checksum)
        try:
            with write_atomically(self.path) as temporary_path, temporary_path.open("wb") as stream:
                np.savez(
                    stream,
                    *arrays,
                    done=progress.completed_spans,
                    checksum=checksum,
                    accumulator_count=len(accumulators),
                )
        except MegabenchError as error:
            # A concurrent run removes the directory when it finishes.
            if not isinstance(error.__cause__, FileNotFoundError):
                raise
        self._next_save_time = start_time + (time.monotonic() - start_time) / get_tuning().checkpoint_time_fraction


class ShardScorer(Protocol):
    """The part of a workload that is sent to the workers."""

    @property
    def engine_name(self) -> str | None:
        """The engine's name, or None if every pair is scored on the CPU."""

    def create_accumulator(self, config: Any, bounds: Any) -> Any:
        """Return an empty accumulator for one shard.

        The result of its `export_counts` is merged into the workload's counts.
        """

    def accumulate_shard(self, shard: Any, accumulators: list[Any], report: ReadReport) -> Iterator[None]:
        """Count a shard's scores into `accumulators`, and yield after each block."""


class ShardedWorkload(Protocol):
    """A job of `size` units of work, each of about `pairs_per_unit` pairs."""

    title: str
    unit: str
    unit_count: int
    pairs_per_unit: int
    mode: ScoringMode

    @property
    def scorer(self) -> ShardScorer: ...

    def create_shard(self, span: Span) -> Any:
        """Return the scorer's input for the units in `span`."""

    def scan_shards(self, spans: list[Span]) -> ReadReport:
        """Read the units in `spans` without scoring them."""

    def validate_report(self, report: ReadReport) -> None:
        """Raise an error if `report` has failures that cannot be skipped."""


class ShardTask(NamedTuple):
    span: Span
    shard: Any
    bounds: list[object]


class ShardResult(NamedTuple):
    span: Span
    counts: list[object]
    report: ReadReport
    engine_names: set[str]


@dataclass
class ShardJob:
    scorer: ShardScorer
    configs: list[object]  # of the accumulators
    is_cancelled: bool = False

    def __call__(self, task: ShardTask) -> ShardResult:
        accumulators = list(map(self.scorer.create_accumulator, self.configs, task.bounds))
        report = ReadReport()
        for _ in self.scorer.accumulate_shard(task.shard, accumulators, report):
            if self.is_cancelled:
                break
        engine_names = {self.scorer.engine_name} if self.scorer.engine_name else set()
        return ShardResult(
            task.span, [accumulator.export_counts() for accumulator in accumulators], report, engine_names
        )


@dataclass
class ShardExecutor:
    workers: Workers
    show_progress: bool
    checkpoint_directory: Path | None  # specific to these probes and options
    engines_used: set[str] = field(default_factory=set)

    def run_workload(
        self,
        workload: ShardedWorkload,
        accumulators: Sequence[MergeableAccumulator],
        checkpoint_name: str | None,
        stage_ends: Sequence[int] = (),
    ) -> ReadReport:
        """Add the workload's scores to `accumulators`. With a `checkpoint_name`, it is checkpointed and can be resumed.

        No unit after one of the ascending `stage_ends` starts until all the units before it are merged.
        """
        checkpoint = (
            Checkpoint(self.checkpoint_directory / f"pass-{__version__}-{checkpoint_name}.npz")
            if self.checkpoint_directory and checkpoint_name
            else None
        )
        progress, report = _restore_checkpoint(checkpoint, workload, accumulators)
        job = ShardJob(workload.scorer, [accumulator.config for accumulator in accumulators])
        remaining_spans = progress.get_remaining_spans(workload.unit_count)
        task_size_range = self._get_task_size_range(workload, accumulators)

        def run_stage(stage_start: int, stage_stop: int) -> Iterator[ShardResult]:
            stage_spans = [
                (max(start, stage_start), min(stop, stage_stop))
                for start, stop in remaining_spans
                if start < stage_stop and stage_start < stop
            ]
            tasks = (
                ShardTask(
                    span,
                    workload.create_shard(span),
                    [accumulator.compute_pruning_bounds() for accumulator in accumulators],
                )
                for span in split_spans(stage_spans, self.workers.get_max_pending_tasks, *task_size_range)
            )
            return self.workers.run_tasks(job, tasks) if stage_spans else iter(())

        stages = pairwise([0, *(stage_ends or [workload.unit_count])])
        with show_progress_bar(
            self.show_progress, workload.title, workload.unit_count, workload.unit
        ) as advance_progress:
            advance_progress(progress.completed_count)
            try:
                for result in chain.from_iterable(starmap(run_stage, stages)):
                    workload.validate_report(result.report)
                    for accumulator, counts in zip(accumulators, result.counts, strict=True):
                        accumulator.merge_counts(counts)
                    report.merge(result.report)
                    self.engines_used |= result.engine_names
                    progress.completed_spans.append(result.span)
                    progress.checksum = report.checksum
                    if checkpoint:
                        checkpoint.save_if_due(progress, accumulators)
                    advance_progress(result.span[1] - result.span[0])
            finally:
                job.is_cancelled = True  # otherwise Ctrl-C would wait for the running tasks
        return report

    def _get_task_size_range(
        self, workload: ShardedWorkload, accumulators: Sequence[MergeableAccumulator]
    ) -> tuple[int, int]:
        """Return the minimum and maximum number of units in a task."""
        # A worker makes a copy of each accumulator that has a config.
        copied_accumulators = [accumulator for accumulator in accumulators if accumulator.config is not None]
        accumulator_bytes = sum(
            array.nbytes for accumulator in copied_accumulators for array in accumulator.counts.to_arrays()
        )
        min_pair_count = max(
            self.workers.min_task_pairs, get_tuning().min_pairs_per_accumulator_byte * accumulator_bytes
        )
        max_pair_count = max(MAX_TASK_PAIRS, MAX_PAIRS_PER_ACCUMULATOR_BYTE * accumulator_bytes)
        cost_per_unit = workload.pairs_per_unit * (
            EXHAUSTIVE_COST_FACTOR if workload.mode is ScoringMode.EXHAUSTIVE else 1
        )
        return max(1, min_pair_count // cost_per_unit), max(1, max_pair_count // cost_per_unit)


def _restore_checkpoint(
    checkpoint: Checkpoint | None, workload: ShardedWorkload, accumulators: Sequence[MergeableAccumulator]
) -> tuple[WorkloadProgress, ReadReport]:
    """Restore `accumulators` from `checkpoint`, unless the checksum of its completed spans has changed.

    Return the progress and the read report. Reading those spans again costs far less than scoring them.
    """
    if checkpoint and (saved_state := checkpoint.load()):
        progress, arrays = saved_state
        report = workload.scan_shards(progress.completed_spans)
        if report.checksum == progress.checksum:
            logger.info(
                f"Resuming: {progress.completed_count:,} of {workload.unit_count:,} {workload.unit} were already "
                "counted."
            )
            for accumulator, saved_arrays in zip(accumulators, arrays, strict=True):
                accumulator.counts = accumulator.counts.from_arrays(saved_arrays)
            return progress, report
        logger.info("The features have changed since the unfinished run, so its checkpoint is ignored.")
    return WorkloadProgress(), ReadReport()


def split_spans(
    spans: list[Span], get_max_pending_tasks: Callable[[], int], min_size: int, max_size: int
) -> Iterator[Span]:
    """Yield spans that shrink towards the end, so that the workers finish together."""
    remaining_count = sum(stop - start for start, stop in spans)
    for start, stop in spans:
        while start < stop:
            balanced_size = remaining_count // (2 * get_max_pending_tasks())
            size = min(max(min_size, min(balanced_size, max_size)), stop - start)
            yield start, start + size
            start += size
            remaining_count -= size
