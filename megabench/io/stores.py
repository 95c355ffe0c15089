"""Stores, which give thread-safe random access to feature rows, and detect a file that changes during a run.

A change would mix two versions of an input in one result. The evidence is the file's change time (ctime), which every
write and rename sets and no program can restore.
"""

import os
import platform
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, NoReturn

import numpy as np
from numpy.typing import DTypeLike

from megabench.arrays import Array, is_tensor
from megabench.errors import MegabenchError
from megabench.files import record_input_file, wrap_read_errors

if TYPE_CHECKING:
    import torch

OPEN_FLAGS = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0)  # a named pipe must not hang the run
MAX_CLOCK_SKEW_NS = 60 * 10**9  # how far a file server's clock may run ahead of ours
get_change_time = attrgetter("st_mtime_ns" if os.name == "nt" else "st_ctime_ns")  # Windows has creation as its ctime

MAX_DIM = 65_536
MAX_ROWS = 2_000_000_000  # a row index fits in 32 bits
MAX_READ_SPAN_BYTES = 8 << 20  # of one read, which bounds each thread's memory
NUMERIC_DTYPE_KINDS = "fiub"  # NumPy's letters for floats, integers and booleans

type RowValues = "Array | torch.Tensor"
Failures = dict[int, str]  # the cause of failure, by index in the read


class FileState(NamedTuple):
    size: int
    modification_time_ns: int
    change_time_ns: int


class FileChangeDetector:
    """The state of one file when the run first opened it. It can be pickled for a cluster's workers.

    Machines agree on a shared file's size but not always on its times, and each may have its own copy. So each compares
    with the state that it saw first, and the machine that started the run makes the final check.
    """

    def __init__(self, path: Path) -> None:
        record_input_file(path)
        self.path = path.absolute()
        self._initial_state = _read_file_state(self.path)
        self._states_by_host = {platform.node(): self._initial_state}

    def validate_unchanged(self) -> None:
        current_state = _read_file_state(self.path)
        initial_state = self._states_by_host.setdefault(platform.node(), current_state)
        if current_state is None and self._initial_state is not None:
            raise MegabenchError(
                f"{self.path} does not exist or cannot be opened, but was readable when the run began."
            )
        if current_state != initial_state or (
            current_state and self._initial_state and current_state.size != self._initial_state.size
        ):
            raise create_file_changed_error(self.path)

    @contextmanager
    def wrap_read_errors(self, format_name: str) -> Iterator[None]:
        """As `files.wrap_read_errors`, but a changed file is reported as such, whatever the parser raised."""
        self.validate_unchanged()
        try:
            with wrap_read_errors(self.path, format_name):
                yield
        except MegabenchError:
            self.validate_unchanged()
            raise
        self.validate_unchanged()


def validate_not_modified_since(paths: Iterable[str], start_time_ns: int) -> None:
    """Raise if any of `paths` was written after `start_time_ns`. It needs no `FileChangeDetector` per file."""
    for path in paths:
        try:
            change_time = get_change_time(os.stat(path))
        except OSError:
            continue  # its reader reports it
        if start_time_ns < change_time < time.time_ns() + MAX_CLOCK_SKEW_NS:  # a later time is a clock error
            raise create_file_changed_error(path)


def create_file_changed_error(path: object) -> MegabenchError:
    return MegabenchError(
        f"{path} changed during the run, so the figures could mix two versions of it. "
        "Run again when nothing is writing to it."
    )


def _read_file_state(path: Path) -> FileState | None:
    try:
        descriptor = os.open(path, OPEN_FLAGS)  # NFS caches stat, but revalidates with the server on open
    except OSError:
        return None
    try:
        status = os.fstat(descriptor)
    finally:
        os.close(descriptor)
    return FileState(status.st_size, status.st_mtime_ns, status.st_ctime_ns)


class Store(ABC):
    """Random access to the rows of a feature matrix. A store is picklable, or raises an error that says why not."""

    shape: tuple[int, int]
    device: torch.device | None = None  # where the rows are, if they are a tensor
    is_in_memory = False  # if so, a cluster cannot read it
    has_row_order = True  # whether a list without keys can be matched to the rows

    @abstractmethod
    def read(self, rows: Array) -> tuple[RowValues, Failures]:
        """Return the ascending `rows` in their stored dtype, and the failures. A failed row is all zeros."""

    def validate_unchanged(self) -> None:  # noqa: B027
        """Raise if any of the store's files has changed. `read` checks only the files that it reads."""


def validate_shape(name: object, shape: tuple[int, ...], dtype: DTypeLike) -> tuple[int, int]:
    """Return the row count and dimension of a feature array. Axes of length 1, as in (n, 1, d), are ignored."""
    axis_lengths = list(shape)
    while len(axis_lengths) > 2 and 1 in axis_lengths:
        axis_lengths.remove(1)
    if len(axis_lengths) != 2 or min(axis_lengths) <= 0:
        raise MegabenchError(f"{name} has the shape {tuple(shape)}. Features need one row for each image: (n, d).")
    row_count, dim = axis_lengths
    if row_count > MAX_ROWS or dim > MAX_DIM:
        raise MegabenchError(
            f"{name} has the shape {tuple(shape)}; the limits are {MAX_ROWS:,} rows of {MAX_DIM:,} values."
        )
    if np.dtype(dtype).kind not in NUMERIC_DTYPE_KINDS:
        raise MegabenchError(f"{name} holds values of type {dtype}. Features must be real numbers.")
    return row_count, dim


def split_rows_for_reading(rows: Array, max_gap: int, max_span: int) -> list[Array]:
    """Split the ascending `rows` into runs, one for each read. Within a run, adjacent row indices differ by at most
    `max_gap`, and the run spans at most `max_span` rows.
    """
    is_after_gap = np.diff(rows) > max(max_gap, 1)
    is_in_next_span = np.diff((rows - rows[0]) // max(max_span, 1)) > 0
    starts = np.flatnonzero(is_after_gap | is_in_next_span) + 1
    return [rows[start:stop] for start, stop in pairwise([0, *starts.tolist(), len(rows)])]


def select_run_rows(span_values: RowValues, run: Array) -> RowValues:
    """Return the rows `run` from `span_values`, which holds every row from `run[0]` to `run[-1]`."""
    if len(span_values) == len(run) and np.all(np.diff(run) == 1):
        return span_values
    return span_values[run - run[0]]


def concatenate_rows(blocks: list[Array]) -> Array:
    return blocks[0] if len(blocks) == 1 else np.concatenate(blocks)


class InMemoryStore(Store):
    """A NumPy array, or a torch tensor that stays on its device."""

    is_in_memory = True

    def __init__(self, values: RowValues) -> None:
        self._values = values
        self.shape = (values.shape[0], values.shape[1])
        self.device = values.device if is_tensor(values) else None

    def read(self, rows: Array) -> tuple[RowValues, Failures]:
        return select_run_rows(self._values[rows[0] : rows[-1] + 1], rows), {}

    def __getstate__(self) -> NoReturn:
        raise MegabenchError(
            "Workers read the gallery from shared storage. Give it as a path, not an array; "
            "and if it is text or MATLAB 5, which are read into memory, convert it with `megabench pack`."
        )


class ChangeDetectingStore(Store):
    """A store that depends on one file, and raises if that file changes."""

    def __init__(self, store: Store, detector: FileChangeDetector) -> None:
        self._store = store
        self._detector = detector
        self.shape = store.shape
        self.is_in_memory = store.is_in_memory

    def read(self, rows: Array) -> tuple[RowValues, Failures]:
        with self._detector.wrap_read_errors("features"):
            return self._store.read(rows)

    def validate_unchanged(self) -> None:
        self._detector.validate_unchanged()


class ConcatenatedStore(Store):
    """The vertical concatenation of stores."""

    def __init__(self, shards: list[Store]) -> None:
        self._shards = shards
        self._starts = np.cumsum([0] + [shard.shape[0] for shard in shards])
        self.shape = (int(self._starts[-1]), shards[0].shape[1])
        self.has_row_order = all(shard.has_row_order for shard in shards)
        self.is_in_memory = any(shard.is_in_memory for shard in shards)

    def read(self, rows: Array) -> tuple[Array, Failures]:
        boundaries = np.searchsorted(rows, self._starts)
        shard_indices = np.flatnonzero(np.diff(boundaries))
        return concatenate_rows(
            [
                self._shards[index].read(rows[boundaries[index] : boundaries[index + 1]] - self._starts[index])[0]
                for index in shard_indices
            ]
        ), {}

    def validate_unchanged(self) -> None:
        for shard in self._shards:
            shard.validate_unchanged()


class ColumnJoinedStore(Store):
    """The horizontal concatenation of two stores."""

    def __init__(self, left: Store, right: Store) -> None:
        self._stores = (left, right)
        self.shape = (left.shape[0], left.shape[1] + right.shape[1])
        self.has_row_order = left.has_row_order and right.has_row_order
        self.is_in_memory = left.is_in_memory or right.is_in_memory

    def read(self, rows: Array) -> tuple[Array, Failures]:
        return np.hstack([store.read(rows)[0] for store in self._stores]), {}

    def validate_unchanged(self) -> None:
        for store in self._stores:
            store.validate_unchanged()
