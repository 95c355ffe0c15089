"""A score matrix as delimited text, with optional row and column names."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from megabench.arrays import Array
from megabench.errors import MegabenchError, logger
from megabench.io.roles import is_integer, is_placeholder_name
from megabench.io.text_reader import open_table
from megabench.io.text_syntax import SUMMARY_ROW_NAME_PATTERN, is_numeric_column, is_row_index_sequence, parse_numbers

_MATRIX_HINT = "A matrix may have one row and one column of names. For a list of scores, use `megabench pairs`."


class NamedMatrix(NamedTuple):
    values: Array
    row_names: list[str] | None
    column_names: list[str] | None


def read_text_matrix(path: Path) -> NamedMatrix:
    table = open_table(path, spaces_in_cells=False)
    header = table.header or [""] * table.column_count
    column_indices = [index for index, cells in enumerate(table.sample_columns) if header[index] or any(cells)]
    if len(column_indices) < 2 or len(table.sample_rows) < 2:
        raise MegabenchError(f"{path} is not a matrix. {_MATRIX_HINT}")
    if not table.header and not any(table.sample_columns[0]) and len(column_indices) == table.column_count - 1:
        column_indices.insert(0, 0)  # the first column of an upper triangle is blank
    first_column: list[str] = []
    blocks = []
    try:
        for batch in table.iterate_batches():
            first_column += batch.get_column_strings(column_indices[0])
            blocks.append(batch.parse_numbers(column_indices[1:]))
        values = np.concatenate(blocks)
        column_names = [header[index] for index in column_indices] if table.header else None
        is_integral = np.array_equal(values, values.round())
        # The apparent header is the first row of a square matrix.
        if (
            column_names
            and is_row_index_sequence(column_names)
            and is_integral
            and len(values) + 1 == len(column_names)
        ):
            first_column.insert(0, column_names[0])
            values, column_names = np.vstack([parse_numbers(column_names[1:]), values]), None
        is_square_with_first_column = len(values) == len(column_indices)
        has_index_column = (
            is_row_index_sequence(first_column)
            and not (is_square_with_first_column and is_integral)
            and not (column_names and column_names[0].isdigit())
        )
        has_text_column = any(first_column) and not is_numeric_column(first_column)
        has_row_name_header = column_names is not None and (
            not column_names[0]
            or (not is_square_with_first_column and _has_id_column_header(column_names, first_column))
        )
        has_row_names = has_index_column or has_text_column or has_row_name_header
        if not has_row_names:
            values = np.column_stack([parse_numbers(first_column), values])
    except (MegabenchError, ValueError) as error:
        raise MegabenchError(f"{path} is not a matrix: {str(error).rstrip('.')}. {_MATRIX_HINT}") from None
    if SUMMARY_ROW_NAME_PATTERN.fullmatch(last_name := first_column[-1]) or SUMMARY_ROW_NAME_PATTERN.fullmatch(
        last_name := header[-1]
    ):
        raise MegabenchError(f"{path} ends in a row or column '{last_name}', which is not an image. Remove it.")
    if column_names:
        logger.info(f"{path}: its first row is a header.")
    if has_row_names:
        logger.info(f"{path}: its first column names the rows.")
    return NamedMatrix(
        values,
        drop_placeholder_names(first_column) if has_row_names else None,
        column_names and drop_placeholder_names(column_names[has_row_names:]),
    )


def drop_placeholder_names(names: list[str]) -> list[str] | None:
    """Return `names`, or None if they are the defaults that pandas and R give to unnamed rows and columns."""
    return None if is_row_index_sequence(names) or all(map(is_placeholder_name, names)) else names


def _has_id_column_header(names: list[str], first_column: list[str]) -> bool:
    """Return whether the header is a word followed by integer names, as in `id,51,52`, above integer row names."""
    return not names[0].isdigit() and all(map(is_integer, names[1:] + first_column))
