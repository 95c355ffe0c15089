"""The reader of delimited text: lists, tables, matrices and features."""

import io
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TextIO

import numpy as np

from megabench.arrays import Array
from megabench.errors import MegabenchError
from megabench.files import MAX_TEXT_BYTES, open_text_stream, validate_text_size, wrap_read_errors
from megabench.io.keys import IMAGE_EXTENSION_REGEX
from megabench.io.roles import IMAGE_PATH_PATTERN, is_placeholder_name, is_role_name
from megabench.io.text_syntax import (
    MALFORMED_NUMBER_PATTERN,
    MAX_TITLE_ROWS,
    SPACE,
    Dialect,
    NumberError,
    Row,
    detect_dialect,
    is_numeric_cell,
    is_numeric_column,
    is_row_index_sequence,
    parse_numbers,
)

if TYPE_CHECKING:
    import pyarrow as pa

MIN_NUMBERED_HEADER_LENGTH = 4  # fewer than `0,1,2,3` above integers could be a row of data

SAMPLE_ROW_COUNT = 100
BLOCK_CHARACTERS = 1 << 22
MAX_LINE_CHARACTERS = 1 << 22  # 64 for each value of the longest feature vector
_MAX_CELL_LINES = 20_000  # NumPy prints a vector over many lines


def find_header(rows: list[Row], column_count: int, is_column_name: Callable[[str], bool]) -> tuple[Row | None, int]:
    """Return the header among `rows`, padded to `column_count` or None, and the index of the first data row."""
    header = None
    for index, row in enumerate(rows[: MAX_TITLE_ROWS + 1]):
        data_rows = [cells for cells in rows[index + 1 :] if len(cells) >= column_count]
        columns = list(zip(*data_rows, strict=False))[:column_count] or [()] * column_count
        if not any(row) and not (header and is_column_name(header[0])) and any(map(is_column_name, columns[0][:1])):
            continue  # `""` between a title and the header
        if not any(row) or (header is not None and any(map(is_column_name, header))):
            return header, index
        if (names := _fit_names_to_columns(row, columns)) and _is_header(names, columns, is_column_name):
            if header is not None and not any(map(is_column_name, names)):
                return header, index
            header = names
        elif header is not None or not (data_rows and _is_title(row, columns)):
            return header, index
    return header, len(rows) if header and len(rows) <= MAX_TITLE_ROWS else 0


def _fit_names_to_columns(row: Row, columns: list[tuple[str, ...]]) -> Row | None:
    """Return `row` with a cell for each column, or None if it cannot span them."""
    column_count = len(columns)
    if len(row) >= column_count:
        is_title = column_count > 1 and not any(row[1:]) and any(map(any, columns[1:]))
        return None if is_title or (any(row[column_count:]) and (column_count == 1 or not all(row))) else row
    if not any(map(any, columns[len(row) :])):  # the data rows end in a separator
        return row + [""] * (column_count - len(row))
    if len(row) != column_count - 1:
        return None
    has_index = is_row_index_sequence(columns[0]) and " " not in row[0]
    # R omits the index's cell.
    return ["", *row] if column_count > 2 or is_placeholder_name(row[0]) or has_index else None


def _is_header(names: Row, columns: list[tuple[str, ...]], is_column_name: Callable[[str], bool]) -> bool:
    named_columns = [(name, cells) for name, cells in zip(names, columns, strict=False) if name]
    names_of_numeric_columns = [name for name, cells in named_columns if is_numeric_column(cells)]
    number_like_names = [
        name for name in names if name and (is_numeric_cell(name) or MALFORMED_NUMBER_PATTERN.fullmatch(name))
    ]
    has_blank_first_name = (
        not names[0] and bool(columns[0]) and all(columns[0]) and len(named_columns) == len(columns) - 1
    )
    if any(map(IMAGE_PATH_PATTERN.search, names)):  # only a matrix has images as column names
        if any(IMAGE_EXTENSION_REGEX.search(name) and not is_numeric_column(cells) for name, cells in named_columns):
            return False
        if not any(map(IMAGE_PATH_PATTERN.search, names_of_numeric_columns)):
            return (
                not number_like_names
                and len(named_columns) > 1
                and any(map(is_column_name, names))
                and _has_named_path_column(named_columns)
            )
    if number_like_names:
        if not all(map(str.isdigit, number_like_names)):
            return False
        if any(
            is_column_name(name) and cells and all(map(IMAGE_EXTENSION_REGEX.search, cells))
            for name, cells in named_columns
        ):
            return True
        return (has_blank_first_name and bool(columns[1][0])) or _is_numbered_header(number_like_names, named_columns)
    if has_blank_first_name or any(is_column_name(name) and name not in cells for name, cells in named_columns):
        return True
    if all(map(is_placeholder_name, names)):  # R's `x` or `V1`, unless the data are spelled so too
        return not any(cell and _resembles_placeholder(name, cell) for name, cells in named_columns for cell in cells)
    if len(names) > len(columns) and any(names[len(columns) :]):
        return False
    return bool(names_of_numeric_columns) or (len(named_columns) > 1 and _has_named_path_column(named_columns))


def _resembles_placeholder(name: str, cell: str) -> bool:
    return is_placeholder_name(cell) or (len(name) == len(cell) == 1 and cell.isalpha())


def _has_named_path_column(named_columns: list[tuple[str, tuple[str, ...]]]) -> bool:
    return any(
        cells and all(map(IMAGE_EXTENSION_REGEX.search, cells)) and not re.search(r"[/\\]|\d\d|_\d", name)
        for name, cells in named_columns
    )


def _is_numbered_header(number_like_names: list[str], named_columns: list[tuple[str, tuple[str, ...]]]) -> bool:
    """Return whether `number_like_names` are the names 0, 1, 2... that pandas writes, and not a row of integers."""
    sorted_names = sorted(number_like_names, key=int)
    non_integer_column_count = sum(
        name.isdigit() and any(cells) and not any(cell.lstrip("-").isdigit() for cell in cells)
        for name, cells in named_columns
    )
    if len(number_like_names) < MIN_NUMBERED_HEADER_LENGTH:
        return is_row_index_sequence(sorted_names) and sorted_names[0] == "0" and non_integer_column_count > 0
    return is_row_index_sequence(number_like_names) or (
        len(set(number_like_names)) > 1 and non_integer_column_count >= MIN_NUMBERED_HEADER_LENGTH
    )


def _is_title(row: Row, columns: Sequence[tuple[str, ...]]) -> bool:
    """Return whether `row` is prose that does not fill the table's columns."""
    non_blank_cells = [cell for cell in row if cell]
    if any(map(IMAGE_EXTENSION_REGEX.search, non_blank_cells)) or 2 * sum(map(is_numeric_cell, non_blank_cells)) > len(
        non_blank_cells
    ):
        return False
    if len(columns) > 1:
        return len(row) != len(columns) or 2 * len(non_blank_cells) <= sum(map(any, columns))
    if len(row) > 1 or (columns[0] and is_role_name(columns[0][0])):
        return True
    return (
        " " in row[0]
        and not re.search(r"[/\\_]", row[0])
        and all(map(IMAGE_EXTENSION_REGEX.search, columns[0][len(columns[0]) // 2 :]))
    )


class RowBatch(NamedTuple):
    """Consecutive rows of a table, as an Arrow string column for each of its columns."""

    table: TextTable
    cells: pa.Table
    first_line_number: int
    text: str

    def get_column_strings(self, column_index: int) -> list[str]:
        return [cell.strip() for cell in self.cells.column(column_index).to_pylist()]

    def parse_numbers(self, column_indices: Sequence[int], dtype: type = np.float64) -> Array:
        """Return the columns as an array of shape (rows, len(column_indices))."""
        import pyarrow as pa

        chunks = [chunk for index in column_indices for chunk in self.cells.column(index).chunks]
        try:
            return parse_numbers(pa.chunked_array(chunks, pa.string()), dtype).reshape(len(column_indices), -1).T
        except NumberError as error:
            expected = "a number in the notation of the others" if np.dtype(dtype).kind == "f" else "a valid integer"
            problem = f"has '{error.cell[:40]}', which is not {expected}"
            raise self.create_error(error.index % self.cells.num_rows, problem) from None

    def create_error(self, row_index: int, problem: str) -> MegabenchError:
        """Return an error that names the line of the batch's row `row_index`."""
        rows = self.table.dialect.split_lines(io.StringIO(self.text), self.first_line_number)
        line_number, _ = next(islice(rows, row_index, None), (self.first_line_number, None))
        return MegabenchError(f"{self.table.path}: line {line_number} {problem}. Correct or remove the line.")


@dataclass(frozen=True)
class TextTable:
    """The layout of a delimited text file, from its first lines. Its methods read the data rows."""

    path: Path
    dialect: Dialect
    header: Row | None
    preamble: list[str]  # the lines above the first data row
    sample_rows: list[Row]  # the first data rows, which may be ragged

    @property
    def column_count(self) -> int:
        return max(self.dialect.column_count, len(self.header or ()))

    @cached_property
    def sample_columns(self) -> list[list[str]]:
        rows = [row + [""] * (self.column_count - len(row)) for row in self.sample_rows]
        return [[row[index] for row in rows] for index in range(self.column_count)]

    def read_columns(self) -> list[list[str]]:
        """Return every column as stripped strings."""
        columns: list[list[str]] = [[] for _ in range(self.column_count)]
        for batch in self.iterate_batches():
            for index, column in enumerate(columns):
                column += batch.get_column_strings(index)
        return columns

    def iterate_rows(self) -> Iterator[Row]:
        """Yield the data rows without a check of their widths, for formats that are not rectangular."""
        for first_line_number, text in self._iterate_blocks():
            with wrap_read_errors(self.path, "a table"):
                rows = list(self.dialect.split_lines(io.StringIO(text), first_line_number))
            yield from (cells for _, cells in rows)

    def iterate_batches(self) -> Iterator[RowBatch]:
        """Yield the data rows, a few megabytes at a time."""
        for first_line_number, text in self._iterate_blocks():
            with wrap_read_errors(self.path, "a table"):
                cells = self._parse_block(text, first_line_number)
            if cells is not None:
                yield RowBatch(self, cells, first_line_number, text)

    def _iterate_blocks(self) -> Iterator[tuple[int, str]]:
        """Yield blocks of complete rows, each with the number of its first line."""
        first_line_number = len(self.preamble) + 1
        with wrap_read_errors(self.path, "a table"), open_text_stream(self.path) as stream:
            stream.read(sum(map(len, self.preamble)))
            while text := stream.read(BLOCK_CHARACTERS):
                text = _read_to_row_end(self.path, text, stream, first_line_number)
                yield first_line_number, text.removesuffix("\x1a")  # the end-of-file marker of DOS
                first_line_number += text.count("\n")

    def _parse_block(self, text: str, first_line_number: int) -> pa.Table | None:
        """Parse `text`, or return None if it has no rows.

        PyArrow supports no comments, blank rows or padding, so a block that has them is normalised first.
        """
        import pyarrow as pa

        separator = self.dialect.separator
        if separator == SPACE:
            text = text.replace(" \n", "\n")  # many scripts write a space after each value
        if "#" not in text and ('"' not in text or separator == SPACE or ' "' not in text):
            try:
                cells = _parse_csv(text, separator, self.column_count)
                if not _has_blank_cell(cells.column(0)) and not (separator == SPACE and _has_space_padding(cells)):
                    return cells
            except pa.ArrowInvalid:
                pass
        rows = self.dialect.split_lines(io.StringIO(text), first_line_number)
        normalised_text = "".join(_format_row(self._pad_row(line_number, row)) for line_number, row in rows)
        return _parse_csv(normalised_text, "\t", self.column_count) if normalised_text else None

    def _pad_row(self, line_number: int, row: Row) -> Row:
        """Return `row` with one cell per column. Below a header it may omit its last cells, as Excel does."""
        column_count = self.column_count
        may_be_short = self.header is not None and self.dialect.separator != SPACE
        is_short = len(row) < column_count and not may_be_short and any(map(any, self.sample_columns[len(row) :]))
        if is_short or any(row[column_count:]):
            hint = " If cells contain spaces, separate them with tabs." if self.dialect.separator == SPACE else ""
            raise MegabenchError(
                f"{self.path}: line {line_number} has {len(row)} cells ('{', '.join(row)[:60]}'), and the table has "
                f"{column_count} columns. Correct or remove the line.{hint}"
            )
        return row[:column_count] + [""] * (column_count - len(row))


def open_table(
    path: Path,
    *,
    is_column_name: Callable[[str], bool] = is_role_name,
    spaces_in_cells: bool = True,
    max_bytes: int = MAX_TEXT_BYTES,
) -> TextTable:
    """Detect the separator, the title and the header of a text file from its first lines.

    Args:
        is_column_name: Recognises a header above text columns, where the cell types do not show it.
        spaces_in_cells: Whether an unquoted cell of a file without another separator may contain spaces.
        max_bytes: The maximum file size.
    """
    with wrap_read_errors(path, "a table"):
        validate_text_size(path, max_bytes)
        lines = _read_first_lines(path)
        sample_lines = ["\n" if re.fullmatch(r'"?sep=."?\s*', line) else line for line in lines]  # Excel's hint
        dialect = detect_dialect(sample_lines, spaces_in_cells)
        numbered_rows = list(dialect.split_lines(sample_lines))
    rows = [row for _, row in numbered_rows]
    header, first_data_index = find_header(rows, dialect.column_count, is_column_name)
    preamble = lines[: numbered_rows[first_data_index][0] - 1] if first_data_index < len(rows) else lines
    if header is None and (comment := "".join(preamble[-1:])).startswith("#"):  # as numpy.savetxt writes a header
        names = dialect.split_line(comment.lstrip("# "))
        is_header = any(map(is_column_name, names)) or len(names) > 4
        header = names if is_header and len(names) == dialect.column_count > 1 else None
    return TextTable(path, dialect, header, preamble, rows[first_data_index:])


def _read_first_lines(path: Path) -> list[str]:
    """Return whole lines, up to `SAMPLE_ROW_COUNT` rows or about one block of them."""
    lines: list[str] = []
    row_count = character_count = 0
    with open_text_stream(path) as stream:
        while row_count < SAMPLE_ROW_COUNT and (first_character := stream.read(1)):
            row_text = (
                first_character
                if first_character == "\n"
                else _read_to_row_end(path, first_character, stream, len(lines) + 1)
            )
            lines += io.StringIO(row_text.removesuffix("\x1a"))
            row_count += bool(row_text.strip(" \t\n,;|")) and not row_text.startswith("# ")
            character_count += len(row_text)
            if character_count > BLOCK_CHARACTERS and row_count > 5:
                break
    return lines


def _read_to_row_end(path: Path, text: str, stream: TextIO, first_line_number: int) -> str:
    """Extend `text` to the end of its last row, which may have a quoted cell of several lines."""
    text_pieces = [text]
    has_open_quote = '"' in text and text.count('"') % 2 == 1
    for _ in range(_MAX_CELL_LINES):
        text_pieces.append(line := stream.readline(MAX_LINE_CHARACTERS))
        if len(line) == MAX_LINE_CHARACTERS:
            line_number = first_line_number + "".join(text_pieces[:-1]).count("\n")
            raise MegabenchError(f"{path}: line {line_number} is over the limit of {MAX_LINE_CHARACTERS:,} characters.")
        has_open_quote ^= line.count('"') % 2 == 1
        if not has_open_quote or not line:
            break
    return "".join(text_pieces)


def _format_row(row: Row) -> str:
    """Return a tab-separated line. On long rows of numbers, this is several times faster than `csv.writer`."""
    content = "".join(row)
    if not content or any(character in content for character in '"\t\n'):
        row = ['"' + cell.replace('"', '""') + '"' for cell in row]
    return "\t".join(row) + "\n"


def _parse_csv(text: str, separator: str, column_count: int) -> pa.Table:
    import pyarrow as pa
    from pyarrow import csv

    content = text.encode()
    names = list(map(str, range(column_count)))
    return csv.read_csv(
        pa.py_buffer(content),
        csv.ReadOptions(column_names=names, use_threads=False, block_size=len(content) + 1),
        csv.ParseOptions(delimiter=separator, newlines_in_values='"' in text),
        csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
    )


def _has_blank_cell(column: pa.ChunkedArray) -> bool:
    import pyarrow.compute as pc

    return bool(pc.min(pc.binary_length(pc.ascii_ltrim_whitespace(column))).as_py() in (0, None))


def _has_space_padding(cells: pa.Table) -> bool:
    return any(map(_has_blank_cell, cells.columns[1:]))
