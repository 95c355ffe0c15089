"""A Parquet file or dataset, with each feature in one list or tensor column, or spread over numbered columns."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from megabench.arrays import Array
from megabench.errors import MegabenchError
from megabench.files import validate_declared_size
from megabench.io.containers import (
    FEATURES_NAME,
    TEXT_DTYPE,
    UNORDERED_ATTRIBUTE,
    ArrayContainer,
    DecompressedStore,
    FileMetadata,
    MatrixRegion,
    StoredArray,
    create_matrix_array,
    create_text_array,
    create_unreadable_array,
)
from megabench.io.feature_columns import find_numbered_series, resolve_column_range, select_feature_series
from megabench.io.keys import KEY_BLOCK_SIZE, to_strings
from megabench.io.stores import FileChangeDetector, InMemoryStore

BATCH_VALUE_COUNT = 1 << 19  # a few megabytes, with their repetition and definition levels
BUFFER_BYTES = 64 << 10  # for each column. Without a buffer, the library reads a row group whole.
MIN_NUMBERED_COLUMN_COUNT = 3  # two numbered columns are more likely a pair's ids than a feature
_LIST_TYPES = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
_BINARY_TYPES = (pa.binary(), pa.large_binary(), pa.binary_view())


@dataclass
class _ParquetDataset:
    path: Path
    files: list[tuple[FileChangeDetector, dict[str, str]]]  # each with its Hive partition values

    def iterate_batches(self, columns: list[str], batch_size: int) -> Iterator[pa.RecordBatch]:
        for detector, _ in self.files:
            with detector.wrap_read_errors("Parquet"), _open_file(detector.path) as file:
                yield from file.iter_batches(batch_size, columns=columns, use_threads=False)

    def iterate_text(self, name: str) -> Iterator[str]:
        for batch in self.iterate_batches([name], KEY_BLOCK_SIZE):
            yield from to_strings(batch[name].to_pylist())

    def load_column(self, name: str, shape: tuple[int, int]) -> InMemoryStore:
        """Read the numeric column `name`. A null is NaN."""
        blocks = [
            batch[name].to_numpy(zero_copy_only=False) for batch in self.iterate_batches([name], BATCH_VALUE_COUNT)
        ]
        return InMemoryStore(np.concatenate(blocks).reshape(shape))

    def iterate_partition_values(self, name: str, row_counts: list[int]) -> Iterator[str]:
        for (_, partition), row_count in zip(self.files, row_counts, strict=True):
            yield from [partition.get(name) or ""] * row_count


def open_parquet(path: Path, column_range: str | None = None) -> ArrayContainer:
    """Open a file, or a directory of files with one set of columns."""
    dataset = _ParquetDataset(path, _discover_files(path) if path.is_dir() else [(FileChangeDetector(path), {})])
    schemas, row_counts = [], []
    for detector, _ in dataset.files:
        with detector.wrap_read_errors("Parquet"), _open_file(detector.path) as file:
            schemas.append(file.schema_arrow)
            row_counts.append(file.metadata.num_rows)
        if mismatched_names := set(schemas[0].names) ^ set(schemas[-1].names):
            raise MegabenchError(
                f"{dataset.files[0][0].path} and {detector.path} differ in the column '{min(mismatched_names)}'. "
                f"Move the file that is not part of the dataset out of {path}."
            )
    row_count = sum(row_counts)
    types = {field.name: field.type for field in pa.unify_schemas(schemas, promote_options="permissive")}
    partition_names = dict.fromkeys(name for _, partition in dataset.files for name in partition)
    arrays = {
        name: create_text_array(row_count, partial(dataset.iterate_partition_values, name, row_counts))
        for name in partition_names
    }
    numeric_names = [name for name, column_type in types.items() if _is_numeric(column_type)]
    for array_name, series in _find_feature_columns(path, list(types), numeric_names, column_range).items():
        dtype = np.result_type(*(types.pop(name).to_pandas_dtype() for name in series))
        arrays[array_name] = _open_matrix(dataset, series, (row_count, len(series)), dtype)
    arrays |= {name: _open_column(dataset, name, column_type, row_count) for name, column_type in types.items()}
    # Partitioning regroups the rows, so a list in the writer's order no longer matches them.
    return ArrayContainer(
        arrays, FileMetadata(attributes={UNORDERED_ATTRIBUTE: "partitioned"} if partition_names else {}), is_table=True
    )


def _find_feature_columns(
    path: Path, names: list[str], numeric_names: list[str], column_range: str | None
) -> dict[str, list[str]]:
    """Return the columns of each matrix that is spread over several, by the matrix's name."""
    if column_range:
        selected_names = [names[index] for index in resolve_column_range(path, names, column_range)]
        if non_numeric_names := [name for name in selected_names if name not in numeric_names]:
            raise MegabenchError(
                f"--feature-columns {column_range} includes '{non_numeric_names[0]}', which is not numeric in {path}."
            )
        return {FEATURES_NAME: selected_names}
    all_series = [series for series in find_numbered_series(numeric_names) if len(series) >= MIN_NUMBERED_COLUMN_COUNT]
    if all_series:
        select_feature_series(path, numeric_names, all_series[:1])  # raises if a column is missing
    column_groups = ([numeric_names[index] for index in series] for series in all_series)
    return {f"{columns[0]}..{columns[-1]}": columns for columns in column_groups}


def _discover_files(directory: Path) -> list[tuple[FileChangeDetector, dict[str, str]]]:
    import pyarrow.dataset as ds

    dataset = ds.dataset(directory.absolute(), schema=pa.schema([]))
    filenames = [name for name in dataset.files if name.lower().endswith(".parquet")]
    if not filenames:
        raise MegabenchError(f"{directory} is a directory without .parquet files. Pass a file.")
    # Ordering by length puts part-9 before part-10, in hexadecimal too.
    filenames.sort(key=lambda name: [(len(component), component) for component in Path(name).parts])
    paths = [Path(name).relative_to(directory.absolute()) for name in filenames]
    partition_names = sorted(
        {component.partition("=")[0] for path in paths for component in path.parent.parts if "=" in component}
    )
    partitioning = ds.HivePartitioning(pa.schema([(name, pa.string()) for name in partition_names]))  # so 051 is not 51
    files = [
        (FileChangeDetector(directory / path), ds.get_partition_keys(partitioning.parse(path.as_posix())))
        for path in paths
    ]
    for path, (_, partition) in zip(paths, files, strict=True):
        if len(partition) != len(partition_names) or len(path.parent.parts) != len(partition_names):
            raise MegabenchError(f"{directory / path} is outside the dataset's partitions. Move it out of {directory}.")
    return files


def _open_column(dataset: _ParquetDataset, name: str, column_type: pa.DataType, row_count: int) -> StoredArray:
    read_strings = partial(dataset.iterate_text, name)
    if _is_numeric(column_type):
        dtype = np.dtype(column_type.to_pandas_dtype())
        return StoredArray((row_count,), dtype, partial(dataset.load_column, name), read_strings)
    if isinstance(column_type, pa.FixedShapeTensorType) and math.prod(column_type.shape) == max(column_type.shape):
        column_type = column_type.storage_type
    is_vector = isinstance(column_type, _LIST_TYPES) and _is_numeric(column_type.value_type)
    is_binary = column_type in _BINARY_TYPES or pa.types.is_fixed_size_binary(column_type)
    if row_count and (is_vector or is_binary):
        first_value = next(dataset.iterate_batches([name], 1))[name][0].as_py()
        if is_vector and not first_value:
            return create_unreadable_array((row_count,), "has no values in row 0. Extract it again, or remove the row.")
        if is_vector:
            dtype = np.dtype(column_type.value_type.to_pandas_dtype())
            return _open_matrix(dataset, [name], (row_count, len(first_value)), dtype)
        is_binary = "\ufffd" in (first_value or b"\xff").decode(errors="replace")  # NumPy's byte strings are text
    if is_binary or pa.types.is_nested(getattr(column_type, "storage_type", column_type)):
        return create_unreadable_array(
            (row_count,), f"has the unsupported type {column_type}. Save each feature as one list of numbers."
        )
    return create_text_array(row_count, read_strings, TEXT_DTYPE)


def _open_matrix(dataset: _ParquetDataset, columns: list[str], shape: tuple[int, int], dtype: np.dtype) -> StoredArray:
    region = MatrixRegion(0, shape, dtype)
    validate_declared_size(
        dataset.path, region.end_offset, sum(detector.path.stat().st_size for detector, _ in dataset.files)
    )
    return create_matrix_array(DecompressedStore(partial(_decode_rows, dataset, columns, region), region), dtype)


def _decode_rows(dataset: _ParquetDataset, columns: list[str], region: MatrixRegion) -> Iterator[memoryview]:
    dim = region.shape[1]
    start = 0
    for batch in dataset.iterate_batches(columns, max(1, BATCH_VALUE_COUNT // dim)):
        if _is_numeric(batch[0].type):
            values = np.stack([_convert_numbers(dataset.path, batch[name]) for name in columns], axis=1)
        else:
            vectors = getattr(batch[0], "storage", batch[0])
            lengths = pc.list_value_length(vectors).fill_null(0).to_numpy()
            if len(invalid_rows := np.flatnonzero(lengths != dim)):
                raise MegabenchError(
                    f"{dataset.path}: row {start + invalid_rows[0]} of '{columns[0]}' has {lengths[invalid_rows[0]]} "
                    f"values, and the first has {dim}. Extract it again, or remove the row."
                )
            values = _convert_numbers(dataset.path, vectors.flatten())
        yield np.ascontiguousarray(values, region.dtype).data
        start += len(batch)


def _convert_numbers(path: Path, values: pa.Array) -> Array:
    if values.null_count:
        raise MegabenchError(f"{path} has null or NaN values among its features. Extract them again.")
    return values.to_numpy(zero_copy_only=False)


def _open_file(path: Path) -> pq.ParquetFile:
    return pq.ParquetFile(path, buffer_size=BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True)


def _is_numeric(column_type: pa.DataType) -> bool:
    return pa.types.is_floating(column_type) or pa.types.is_integer(column_type) or pa.types.is_boolean(column_type)
