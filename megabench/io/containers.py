"""The container that every file format is opened as: named, lazily loaded arrays and their stores.

Rows are read with system calls and not memory-mapped, so that resident memory stays small.
"""

import io
import math
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import IO, NamedTuple, NoReturn

import numpy as np

from megabench.arrays import Array
from megabench.errors import MegabenchError
from megabench.io.keys import to_strings
from megabench.io.stores import (
    MAX_READ_SPAN_BYTES,
    NUMERIC_DTYPE_KINDS,
    Failures,
    InMemoryStore,
    Store,
    concatenate_rows,
    select_run_rows,
    split_rows_for_reading,
)

MAX_GAP_BYTES = 32 << 10  # reading through a gap this long costs less than another call
MAX_COLUMN_SPAN_BYTES = 4 * MAX_READ_SPAN_BYTES  # each column needs its own call, so longer spans are faster

NPY_MAGIC = b"\x93NUMPY"

PACK_FORMAT = "megabench-features"
PACK_VERSION = 1
# Marks rows in no user-defined order: a cached image directory, or Parquet partitions.
UNORDERED_ATTRIBUTE = "unordered"
FEATURES_NAME = "features"  # also the name of the array in a format without names
TEXT_DTYPE = np.dtype("U")

TextReader = Callable[[], Iterable[str]]


class MatrixLayout(Enum):
    ROWS = auto()
    COLUMNS = auto()
    BFLOAT16 = auto()  # rows of the upper halves of float32
    FVECS = auto()  # each row is preceded by its length


@dataclass(frozen=True)
class MatrixRegion:
    """The position and layout of a matrix in a file."""

    offset: int
    shape: tuple[int, int]
    dtype: np.dtype
    layout: MatrixLayout = MatrixLayout.ROWS

    @property
    def end_offset(self) -> int:
        return self.offset + self.shape[0] * self._row_bytes

    @property
    def _stored_width(self) -> int:
        return self.shape[1] + 1 if self.layout is MatrixLayout.FVECS else self.shape[1]

    @property
    def _row_bytes(self) -> int:
        return self._stored_width * self.dtype.itemsize

    def read(self, file: io.RawIOBase, rows: Array) -> Array:
        if self.layout is MatrixLayout.COLUMNS:
            runs = split_rows_for_reading(
                rows, MAX_GAP_BYTES // self.dtype.itemsize, MAX_COLUMN_SPAN_BYTES // self._row_bytes
            )
        else:
            runs = split_rows_for_reading(
                rows, MAX_GAP_BYTES // self._row_bytes, MAX_READ_SPAN_BYTES // self._row_bytes
            )
        stored_values = concatenate_rows(
            [select_run_rows(self._read_span(file, int(run[0]), int(run[-1]) + 1), run) for run in runs]
        )
        values = stored_values.astype(self.dtype.newbyteorder("="), copy=False)
        if self.layout is MatrixLayout.BFLOAT16:
            return (values.astype(np.uint32) << 16).view(np.float32)
        if self.layout is MatrixLayout.FVECS:
            if len(invalid_indices := np.flatnonzero(values[:, 0].view(np.int32) != self.shape[1])):
                raise ValueError(f"row {rows[invalid_indices[0]]} differs in length from the first")
            return values[:, 1:]
        return values

    def _read_span(self, file: io.RawIOBase, start: int, stop: int) -> Array:
        if self.layout is not MatrixLayout.COLUMNS:
            return self._read_values(
                file, start * self._stored_width, np.empty((stop - start, self._stored_width), self.dtype)
            )
        columns = np.empty((self._stored_width, stop - start), self.dtype)
        for column_index, column in enumerate(columns):
            self._read_values(file, column_index * self.shape[0] + start, column)
        return columns.T

    def _read_values(self, file: io.RawIOBase, start_index: int, values: Array) -> Array:
        file.seek(self.offset + start_index * self.dtype.itemsize)
        unfilled_bytes = values.view(np.uint8).reshape(-1)
        while len(unfilled_bytes):
            if not (byte_count := file.readinto(unfilled_bytes.data)):
                raise EOFError("it has fewer rows than its header declares")
            unfilled_bytes = unfilled_bytes[byte_count:]
        return values


class BinaryStore(Store):
    def __init__(self, path: Path, region: MatrixRegion) -> None:
        file_size = path.stat().st_size
        if region.end_offset > file_size:
            raise MegabenchError(
                f"{path} is truncated: its header declares {region.end_offset:,} bytes, and it has {file_size:,}. "
                "Write it again."
            )
        self._path = path.absolute()
        self._region = region
        self.shape = region.shape

    def read(self, rows: Array) -> tuple[Array, Failures]:
        with self._path.open("rb", buffering=0) as file:
            return self._region.read(file, rows), {}


class DecompressedStore(Store):
    """Compressed rows cannot be read out of order, so each process decompresses them once, to a temporary file.

    The file has no name, so it is removed even if the process is killed.
    """

    def __init__(self, decompress: Callable[[], Iterable[bytes | memoryview]], region: MatrixRegion) -> None:
        self._decompress = decompress
        self._region = region
        self._lock = threading.Lock()
        self._file: io.RawIOBase | None = None
        self.shape = region.shape

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return DecompressedStore, (self._decompress, self._region)

    def read(self, rows: Array) -> tuple[Array, Failures]:
        with self._lock:
            self._file = self._file or self._decompress_to_file()
            return self._region.read(self._file, rows), {}

    def _decompress_to_file(self) -> io.RawIOBase:
        file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, file.close)
        for block in self._decompress():
            unwritten_bytes = memoryview(block).cast("B")
            try:
                while unwritten_bytes:
                    unwritten_bytes = unwritten_bytes[file.write(unwritten_bytes) :]
            except OSError as error:
                raise MegabenchError(
                    f"Cannot decompress {self._region.end_offset:,} bytes of features into {tempfile.gettempdir()}: "
                    f"{error.strerror}. Set TMPDIR to a directory with enough free space."
                ) from error
        return file


class NpyHeader(NamedTuple):
    shape: tuple[int, ...]
    is_column_major: bool
    dtype: np.dtype


def read_npy_header(stream: IO[bytes]) -> NpyHeader:
    """Read an .npy header without unpickling, and leave `stream` at the first value."""
    if np.lib.format.read_magic(stream) == (1, 0):
        return NpyHeader(*np.lib.format.read_array_header_1_0(stream))
    return NpyHeader(*np.lib.format.read_array_header_2_0(stream))


@dataclass(frozen=True)
class StoredArray:
    shape: tuple[int, ...]
    dtype: np.dtype
    create_store: Callable[[tuple[int, int]], Store]  # takes `shape` without its axes of length 1
    read_strings: TextReader
    error_message: str | None = None  # why it is unreadable; it follows the array's name in the error

    @property
    def vector_length(self) -> int | None:
        """The element count if the array is a vector (a row or a column), else None."""
        size = math.prod(self.shape)
        return size if self.shape and size == max(self.shape) else None

    @property
    def is_text(self) -> bool:
        return self.dtype.kind in "US"

    @property
    def is_numeric(self) -> bool:
        return self.dtype.kind in NUMERIC_DTYPE_KINDS

    def validate_readable(self, description: str) -> None:
        if self.error_message:
            raise MegabenchError(f"{description} {self.error_message}")


@dataclass(frozen=True)
class FileMetadata:
    """What a packed file records about itself."""

    is_packed: bool = False
    synthetic: bool = False
    skipped_count: int = 0  # the number of failed images that were omitted
    pair_flags: Array | None = None  # for a set of pairs, whether rows 2i and 2i + 1 show one identity
    attributes: Mapping[str, str] = field(default_factory=dict)  # such as the model that made the features


@dataclass(frozen=True)
class ArrayContainer:
    arrays: dict[str, StoredArray]
    metadata: FileMetadata = FileMetadata()
    is_table: bool = False  # whether --feature-columns applies


def wrap_array(values: Array) -> StoredArray:
    return StoredArray(
        values.shape, values.dtype, lambda shape: InMemoryStore(values.reshape(shape)), lambda: to_strings(values)
    )


def create_text_array(length: int, read_strings: TextReader, dtype: np.dtype = TEXT_DTYPE) -> StoredArray:
    """Return a vector that can be read only as strings (keys or labels), even if `dtype` is numeric."""
    return StoredArray((length,), dtype, _raise_unsupported_use, read_strings)


def create_matrix_array(store: Store, dtype: np.dtype) -> StoredArray:
    """Return a matrix whose rows are read from `store`."""
    return StoredArray(
        store.shape, dtype, lambda _: store, lambda: to_strings(store.read(np.arange(store.shape[0]))[0])
    )


def create_unreadable_array(shape: tuple[int, ...], error_message: str) -> StoredArray:
    """Return an array that stops a run only if the run needs it."""
    return StoredArray(shape, np.dtype(object), _raise_unsupported_use, _raise_unsupported_use, error_message)


def _raise_unsupported_use(*_: object) -> NoReturn:
    raise TypeError("an array was used in a way that its shape or type rules out")
