"""Features as delimited text, with a row for each image."""

import re
from collections import Counter
from itertools import groupby, takewhile
from pathlib import Path

import numpy as np

from megabench.arrays import Array
from megabench.errors import MegabenchError
from megabench.io.containers import FEATURES_NAME, ArrayContainer, StoredArray, create_matrix_array, create_text_array
from megabench.io.feature_columns import (
    find_numbered_series,
    format_column_range,
    resolve_column_range,
    select_feature_series,
)
from megabench.io.roles import is_integer, is_number, is_role_name, normalise_header, parse_number
from megabench.io.stores import ConcatenatedStore, InMemoryStore
from megabench.io.text_reader import RowBatch, TextTable, open_table
from megabench.io.text_syntax import (
    SUMMARY_ROW_NAME_PATTERN,
    NumberError,
    is_numeric_column,
    is_row_index_sequence,
    parse_numbers,
)

MAX_FILE_BYTES = 4 << 30
MAX_METADATA_COLUMNS = 6  # at each end of unnamed features: an index, a label and a bounding box
MIN_CHECKED_ROWS = 20  # fewer may be sorted or non-negative by chance
MAX_SCALE_RATIO = 4  # between the RMS of an outer feature column and the largest RMS of the inner ones
VECTOR_SAMPLE_SIZE = 9  # cells that show whether a column holds vectors
MIN_FEATURE_VECTOR_LENGTH = 16  # beside a longer vector, a shorter one is a bounding box or landmarks

NOISE_FLAG_VALUES = (0, 100)  # the value that InsightFace's script appends to each feature vector


def open_text_features(path: Path, column_range: str | None = None) -> ArrayContainer:
    """Read the features, and every other column as a list. `column_range` is the value of --feature-columns."""
    table = open_table(path, max_bytes=MAX_FILE_BYTES)
    header = table.header or [""] * table.column_count
    normalised_names = normalise_header(header)
    feature_indices = (
        resolve_column_range(path, header, column_range) if column_range else _find_feature_columns(table, header)
    )
    vector_length = _count_vector_values(table.sample_columns[feature_indices[0]]) if len(feature_indices) == 1 else 0
    has_known_feature_columns = (
        column_range or vector_length or len(_find_numeric_name_series(table, normalised_names)) > 0
    )
    outer_integer_indices = [] if has_known_feature_columns else _find_outer_integer_columns(table, feature_indices)

    cells_by_column_index: dict[int, list[str]] = {
        index: [] for index in sorted({*range(len(normalised_names))} - {*feature_indices} | {*outer_integer_indices})
    }
    blocks = []
    for batch in table.iterate_batches():
        blocks.append(
            _parse_vectors(batch, feature_indices[0], vector_length)
            if vector_length
            else _parse_feature_columns(batch, feature_indices)
        )
        for index, cells in cells_by_column_index.items():
            cells += batch.get_column_strings(index)
    if not blocks:
        raise _create_no_features_error(path)
    for cells in cells_by_column_index.values():
        if SUMMARY_ROW_NAME_PATTERN.fullmatch(cells[-1]) and cells.count(cells[-1]) == 1:
            raise MegabenchError(
                f"{path} ends in a line '{cells[-1]}', which is a summary row and not an image. Remove it."
            )
    if not has_known_feature_columns:
        feature_slice = _find_feature_slice(blocks, [cells_by_column_index.get(index) for index in feature_indices])
        feature_indices, blocks = feature_indices[feature_slice], [block[:, feature_slice] for block in blocks]
        _validate_unnamed_features(path, header, feature_indices, blocks)

    array_names = [name or f"column {index + 1}" for index, name in enumerate(normalised_names)]
    feature_array_name = array_names[feature_indices[0]] + (
        "" if vector_length else f"..{array_names[feature_indices[-1]]}"
    )
    features = create_matrix_array(ConcatenatedStore([InMemoryStore(block) for block in blocks]), blocks[0].dtype)
    arrays = {
        FEATURES_NAME
        if len(feature_indices) == len(normalised_names) and not vector_length
        else feature_array_name: features
    }
    for index in sorted(cells_by_column_index.keys() - feature_indices):
        if array_names[index] in arrays:
            raise MegabenchError(f"{path} has two columns named '{array_names[index]}'. Rename one.")
        is_unnamed_integer_column = (
            index == 0 and table.header and not header[0] and all(map(str.isdigit, cells_by_column_index[0]))
        )
        if any(cells_by_column_index[index]) and not (
            is_unnamed_integer_column and len(set(cells_by_column_index[0])) == len(cells_by_column_index[0])
        ):
            arrays[array_names[index]] = _create_column_array(cells_by_column_index[index])
    return ArrayContainer(arrays, is_table=True)


def read_single_numeric_column(path: Path) -> Array | None:
    """Return the numbers of a file that has one on each line, or None for any other file."""
    table = open_table(path, max_bytes=MAX_FILE_BYTES)
    if table.column_count > 1 or not is_numeric_column(table.sample_columns[0]):
        return None
    return np.concatenate([batch.parse_numbers([0])[:, 0] for batch in table.iterate_batches()])


def _find_numeric_name_series(table: TextTable, names: list[str]) -> list[list[int]]:
    """Return the column indices of each series of numbered names, such as e0, e1..., that has a numeric column."""
    columns = table.sample_columns
    return [
        series for series in find_numbered_series(names) if any(is_numeric_column(columns[index]) for index in series)
    ]


def _find_feature_columns(table: TextTable, header: list[str]) -> list[int]:
    """Return a column of vectors; else a series of numbered names; else the only run of numeric columns."""
    columns = table.sample_columns
    names = normalise_header(header)
    numeric_mask = [is_numeric_column(cells) for cells in columns]
    series_list = _find_numeric_name_series(table, names) or find_numbered_series(
        [name if is_numeric else "" for name, is_numeric in zip(header, numeric_mask, strict=True)]
    )
    candidate_indices = [
        index for index, cells in enumerate(columns) if (header[index] or any(cells)) and not is_role_name(names[index])
    ]
    # A column with a blank header cell is a row index.
    candidate_indices = [index for index in candidate_indices if header[index] or not table.header]
    numeric_runs = [list(run) for is_numeric, run in groupby(candidate_indices, numeric_mask.__getitem__) if is_numeric]
    vector_lengths = {index: length for index in candidate_indices if (length := _count_vector_values(columns[index]))}
    if max(vector_lengths.values(), default=0) >= max(map(len, series_list + numeric_runs), default=1):
        max_vector_length = max(vector_lengths.values())
        candidate_groups = [
            [index]
            for index, length in vector_lengths.items()
            if length >= min(max_vector_length, MIN_FEATURE_VECTOR_LENGTH)
        ]
    elif series_list and (
        len(series_list[0]) > MAX_METADATA_COLUMNS or 2 * sum(map(len, series_list)) > sum(numeric_mask)
    ):
        return select_feature_series(table.path, header, series_list)
    else:  # a single integer column beside the run is an index or a label
        candidate_groups = [run for run in numeric_runs if len(run) > 1 or not all(map(is_integer, columns[run[0]]))]
        candidate_groups = (
            sorted(candidate_groups, key=len, reverse=True) if any(len(run) > 1 for run in numeric_runs) else []
        )
    if not candidate_groups:
        raise _create_no_features_error(table.path)
    if len(candidate_groups) > 1:
        first_range, second_range = (format_column_range(header, group) for group in candidate_groups[:2])
        raise MegabenchError(
            f"{table.path} has two groups of numeric columns that could be the features. Pass {first_range} or "
            f"{second_range}; or if both are features, name them e0, e1... in a header."
        )
    return candidate_groups[0]


def _create_no_features_error(path: Path) -> MegabenchError:
    return MegabenchError(f"{path} is text with no rows of numbers. Features need a line of values for each image.")


def _count_vector_values(cells: list[str]) -> int:
    """Return the number of values in cells such as `[0.1, 0.2]`, or 0 if these are not vectors."""
    vectors = [re.findall(r"[^\s,;\[\]]+", cell) for cell in cells[:VECTOR_SAMPLE_SIZE] if not is_number(cell)]
    lengths = Counter(len(vector) for vector in vectors if len(vector) > 1 and is_numeric_column(vector))
    return lengths.most_common(1)[0][0] if 2 * lengths.total() > len(cells[:VECTOR_SAMPLE_SIZE]) else 0


def _find_outer_integer_columns(table: TextTable, indices: list[int]) -> list[int]:
    def is_integer_column(index: int) -> bool:
        return all(map(is_integer, table.sample_columns[index]))

    outer_index_groups = (indices[:MAX_METADATA_COLUMNS], indices[::-1][:MAX_METADATA_COLUMNS])
    return [index for outer_indices in outer_index_groups for index in takewhile(is_integer_column, outer_indices)]


def _parse_feature_columns(batch: RowBatch, indices: list[int]) -> Array:
    values = np.ascontiguousarray(batch.parse_numbers(indices))
    for row, column in np.argwhere(np.isnan(values))[:1]:
        if "nan" not in (cell := batch.get_column_strings(indices[column])[row]).lower():
            raise batch.create_error(int(row), f"has the missing value '{cell}' in column {indices[column] + 1}")
    return values


def _parse_vectors(batch: RowBatch, index: int, length: int) -> Array:
    import pyarrow.compute as pc

    cells = pc.replace_substring(pc.replace_substring(batch.cells.column(index), ",", " "), ";", " ")
    vectors = pc.ascii_split_whitespace(pc.ascii_trim(cells, "[] \n"))
    for row in np.flatnonzero(np.asarray(pc.list_value_length(vectors)) != length)[:1]:
        raise batch.create_error(int(row), f"has {len(vectors[row])} values, and the first lines have {length}")
    try:
        return parse_numbers(pc.list_flatten(vectors)).reshape(-1, length)
    except NumberError as error:
        raise batch.create_error(error.index // length, f"has '{error.cell[:40]}', which is not a number") from None


def _find_feature_slice(blocks: list[Array], column_cells: list[list[str] | None]) -> slice:
    """Return the slice of the columns of `blocks` that holds features.

    It excludes the integer columns at either end of real-valued features, and a row index before integer features.
    `column_cells` has the text of each outer integer column, and None for the other columns.
    """
    is_integral = np.all([(block == np.round(block)).all(axis=0) for block in blocks], axis=0)

    def is_metadata_column(column: int) -> bool:
        if not (cells := column_cells[column]):
            return False
        if is_integral.all():
            return column == 0 and len(cells) > MAX_METADATA_COLUMNS and is_row_index_sequence(cells)
        return is_integral[column] and not all(np.isin(block[:, column], NOISE_FLAG_VALUES).all() for block in blocks)

    columns = range(len(column_cells))
    return slice(
        len([*takewhile(is_metadata_column, columns)]),
        len(column_cells) - len([*takewhile(is_metadata_column, columns[::-1])]),
    )


def _validate_unnamed_features(path: Path, header: list[str], indices: list[int], blocks: list[Array]) -> None:
    """Raise if an outer column seems to be a quality score, a coordinate or a label, and not a feature."""
    values = np.concatenate([block[:: len(blocks)] for block in blocks])
    if np.isin(values[:, -1], NOISE_FLAG_VALUES).all():
        values = values[:, :-1]
    width = values.shape[1]
    outer_column_count = min(MAX_METADATA_COLUMNS, width // 3)
    is_outlier = np.zeros(width, bool)
    if (
        outer_column_count
        and np.isfinite(values).all()
        and (len(values) >= MIN_CHECKED_ROWS or width > 4 * outer_column_count)
    ):
        inner_columns = slice(outer_column_count, -outer_column_count)
        column_norms = np.linalg.norm(values, axis=0)
        is_outlier = column_norms > MAX_SCALE_RATIO * column_norms[inner_columns].max()
        if len(values) >= MIN_CHECKED_ROWS and width % 16:  # a multiple of 16 is a typical dimension
            is_signed = values.min(axis=0) < 0
            is_outlier |= is_signed[inner_columns].all() & ~is_signed & (column_norms > 0)
            is_outlier |= (np.diff(values, axis=0) >= 0).all(axis=0) & (np.ptp(values, axis=0) > 1)
    outliers = np.flatnonzero(is_outlier)
    start = 1 + max(outliers[outliers < width / 2], default=-1)
    stop = min(outliers[outliers >= width / 2], default=width)
    if len(outliers):
        problem = f"column {indices[outliers[0]] + 1} differs in scale, sign or order from the other numeric columns"
    elif width > 64 and 0 < width % 64 <= MAX_METADATA_COLUMNS:
        problem = f"its {width} numeric columns may be {width - width % 64} features and {width % 64} other values"
        start = width % 64
    else:
        return
    raise MegabenchError(
        f"{path}: {problem}. Select the features, as in {format_column_range(header, indices[start:stop] or indices)}; "
        f"or if all are features, pass {format_column_range(header, indices)}"
    )


def _create_column_array(cells: list[str]) -> StoredArray:
    """Return `cells` as text, so 001 stays 001. An integer that `savetxt` wrote as 1.0e+00 becomes 1."""
    if not all(map(is_number, cells)):
        return create_text_array(len(cells), cells.copy)
    if all(map(is_integer, cells)):
        cells = [cell if cell.lstrip("-").isdigit() else str(int(parse_number(cell))) for cell in cells]
    return create_text_array(len(cells), cells.copy, np.dtype(float))
