"""Reading HDF5 files, including packed features."""

from collections.abc import Iterator
from functools import cached_property, partial
from pathlib import Path

import h5py
import numpy as np

from megabench import hdf5
from megabench.arrays import Array
from megabench.io.containers import (
    PACK_FORMAT,
    PACK_VERSION,
    TEXT_DTYPE,
    ArrayContainer,
    BinaryStore,
    FileMetadata,
    MatrixLayout,
    MatrixRegion,
    StoredArray,
    create_unreadable_array,
)
from megabench.io.keys import KEY_BLOCK_SIZE, to_strings
from megabench.io.stores import (
    MAX_READ_SPAN_BYTES,
    NUMERIC_DTYPE_KINDS,
    Failures,
    Store,
    concatenate_rows,
    select_run_rows,
    split_rows_for_reading,
)

# A read is a few hundred rows. Longer chunks are decompressed repeatedly unless the cache holds one per thread.
LONG_CHUNK_ROWS = 512
CACHE_BYTES = 16 << 20
LONG_CHUNK_CACHE_BYTES = 256 << 20
CACHE_SLOTS = 100_003  # a prime far above the number of chunks cached, as HDF5 recommends


def open_hdf5(path: Path) -> ArrayContainer:
    with hdf5.open_validated_file(path) as file:
        metadata = _read_metadata(file, path)
        return ArrayContainer({name: open_dataset(path, dataset) for name, dataset in iterate_datasets(file)}, metadata)


def iterate_datasets(group: h5py.Group, ancestors: tuple[h5py.Group, ...] = ()) -> Iterator[tuple[str, h5py.Dataset]]:
    """Yield each dataset in `group` and its subgroups, with its relative path.

    MATLAB's internal groups, whose names start with '#', are skipped.
    """
    for name, member in group.items():
        if isinstance(member, h5py.Dataset):
            yield name, member
        elif isinstance(member, h5py.Group) and member not in ancestors and not name.startswith("#"):
            yield from (
                (f"{name}/{subpath}", dataset) for subpath, dataset in iterate_datasets(member, (*ancestors, group))
            )


def open_dataset(path: Path, dataset: h5py.Dataset, *, transposed: bool = False) -> StoredArray:
    """Return `dataset` as an array that keeps no reference to the open file."""
    stored_shape = dataset.shape or ()
    shape = stored_shape[::-1] if transposed else stored_shape
    if error_message := _find_unreadable_reason(dataset):
        return create_unreadable_array(shape, error_message)
    name = dataset.name
    dtype = TEXT_DTYPE if h5py.check_string_dtype(dataset.dtype) else dataset.dtype
    is_native_numeric = dtype.kind in NUMERIC_DTYPE_KINDS and dataset.id.get_type() == h5py.h5t.py_create(dtype)
    offset = dataset.id.get_offset() if is_native_numeric else None
    chunk_shape = dataset.chunks

    def create_store(matrix_shape: tuple[int, int]) -> Store:
        if offset is not None:
            return BinaryStore(
                path,
                MatrixRegion(offset, matrix_shape, dtype, MatrixLayout.COLUMNS if transposed else MatrixLayout.ROWS),
            )
        row_axis = shape.index(matrix_shape[0])
        row_axis = len(shape) - 1 - row_axis if transposed else row_axis
        return ChunkedStore(path.absolute(), name, matrix_shape, row_axis, chunk_shape[row_axis] if chunk_shape else 1)

    return StoredArray(shape, dtype, create_store, partial(_iterate_strings, path.absolute(), name))


class ChunkedStore(Store):
    """A dataset that is chunked or compressed, and so must be read through h5py."""

    def __init__(self, path: Path, name: str, shape: tuple[int, int], row_axis: int, chunk_rows: int) -> None:
        self._path = path
        self._name = name
        self._row_axis = row_axis
        self._chunk_rows = chunk_rows
        self.shape = shape

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return ChunkedStore, (self._path, self._name, self.shape, self._row_axis, self._chunk_rows)

    @cached_property
    def _dataset(self) -> h5py.Dataset:
        cache_bytes = LONG_CHUNK_CACHE_BYTES if self._chunk_rows > LONG_CHUNK_ROWS else CACHE_BYTES
        return hdf5.open_file(self._path, rdcc_nbytes=cache_bytes, rdcc_nslots=CACHE_SLOTS)[self._name]

    def read(self, rows: Array) -> tuple[Array, Failures]:
        runs = split_rows_for_reading(
            rows, self._chunk_rows, MAX_READ_SPAN_BYTES // (self._dataset.dtype.itemsize * self.shape[1])
        )
        return concatenate_rows([select_run_rows(self._read_span(run[0], run[-1] + 1), run) for run in runs]), {}

    def _read_span(self, start: int, stop: int) -> Array:
        values = _read_along_axis(self._dataset, self._row_axis, start, stop)
        return np.moveaxis(values, self._row_axis, 0).reshape(stop - start, self.shape[1])


def _read_along_axis(dataset: h5py.Dataset, axis: int, start: int, stop: int) -> Array:
    return dataset[(slice(None),) * axis + (slice(start, stop),)]


def _iterate_strings(path: Path, name: str) -> Iterator[str]:
    with hdf5.open_file(path) as file:
        dataset = file[name]
        axis = int(np.argmax(dataset.shape))
        for start in range(0, dataset.size, KEY_BLOCK_SIZE):
            yield from to_strings(_read_along_axis(dataset, axis, start, start + KEY_BLOCK_SIZE))


def _find_unreadable_reason(dataset: h5py.Dataset) -> str | None:
    if dataset.size and not dataset.id.get_storage_size():
        return "was created but never written. Write the file again."
    properties = dataset.id.get_create_plist()
    for index in range(properties.get_nfilters()):
        filter_id = properties.get_filter(index)[0]
        if not h5py.h5z.filter_avail(filter_id):
            return (
                f"is compressed by a plug-in (HDF5 filter {filter_id}). Save it with gzip or no compression; "
                "or in Python, import hdf5plugin first."
            )
    return None


def _read_metadata(file: h5py.File, path: Path) -> FileMetadata:
    if file.attrs.get("format") != PACK_FORMAT:
        return FileMetadata()
    hdf5.validate_version(file, path, PACK_VERSION)
    return FileMetadata(
        is_packed=True,
        synthetic=bool(file.attrs.get("synthetic", False)),
        skipped_count=int(file.attrs.get("skipped", 0)),
        pair_flags=file["same"][:] if "same" in file else None,
        attributes={name: value for name, value in file.attrs.items() if isinstance(value, str)},
    )
