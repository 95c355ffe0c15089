"""The syntax of delimited text: its cells, separator and comments."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from megabench.arrays import Array
from megabench.io.keys import IMAGE_EXTENSION
from megabench.io.roles import IMAGE_PATH_PATTERN, NUMBER_PATTERN, is_number, is_role_name

if TYPE_CHECKING:
    import pyarrow as pa

# Missing values as R, pandas, Excel and databases write them.
MISSING_VALUES = frozenset({"", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "None"})

MALFORMED_NUMBER_PATTERN = re.compile(rf"[(\u2212]{NUMBER_PATTERN}\)?|{NUMBER_PATTERN}-|-?\d+\uff0e\d+|#[A-Z/0]+[!?]")
SUMMARY_ROW_NAME_PATTERN = re.compile(r"(grand )?total|sum|mean|average", re.IGNORECASE)
_NON_FINITE = re.compile(r"[-+]?(inf(inity)?|nan)", re.IGNORECASE)

Row = list[str]

SEPARATORS = "\t;|,"  # in order of precedence: beside another separator, a comma may be a decimal comma
SPACE = " "
MAX_TITLE_ROWS = 10
NO_SEPARATOR = "\x1f"  # for a single column
_QUOTED_CELL = r'"(?:[^"]|"")*"'
_VECTOR_CELL = r"\[[-+\d.,eE\s]*\]"
_WORD_CELL = re.compile(rf"{_QUOTED_CELL}|{_VECTOR_CELL}|\S+")
# A path may contain spaces. A number before it, or a label that its first component repeats, is a separate cell.
_PATH_CELL = re.compile(
    rf"{_QUOTED_CELL}|{_VECTOR_CELL}|{NUMBER_PATTERN}(?!\S)|(\S+)(?= +(?:\S*/)?\1)|"
    rf'[^\s"][^"\t]{{0,300}}?{IMAGE_EXTENSION}(?!\S)|\S+'
)
_PATH_END = re.compile(rf"{IMAGE_EXTENSION}(?!\S)")
# Space-separated lines that contain commas: `a.jpg 1,2`, `Ann [0.1, 0.2, 0.3]` and `0,1 0,2`.
_SPACE_SEPARATED_LINE_WITH_COMMAS = re.compile(
    rf'(?:(?:[^,]*{IMAGE_EXTENSION}|\d+) +["\[]*-?\d|[^,]* ["\[]*-?\d*\.[-\de]+,[^,]+,|'
    rf'(?:[^,]* )?-?\d+,[-\deE]+ +-?\d+,)[-+\d.,eE\]" ]*'
)
_COMMENT = re.compile(r'[\s"]*#(?!N/A|[A-Z/0]+[!?])')  # but not a spreadsheet's #N/A or #DIV/0!
_UNAMBIGUOUS_COMMENT = re.compile(r'[\s"]*#(?:[\s#]|$)')


class NumberError(ValueError):
    """The cell at `index` is not a number of the requested type."""

    def __init__(self, index: int, cell: str) -> None:
        super().__init__(f"'{cell[:40]}' is not a number")
        self.index = index
        self.cell = cell


def is_numeric_cell(cell: str) -> bool:
    """Return whether `cell` is valid in a numeric column: a number, an infinity or a missing value."""
    return is_number(cell) or cell in MISSING_VALUES or bool(_NON_FINITE.fullmatch(cell))


def is_numeric_column(cells: Sequence[str]) -> bool:
    """Return whether most non-blank `cells` are numeric. The others are then parse errors, and not text."""
    non_blank_cells = [cell for cell in cells if cell]
    return 2 * sum(
        is_numeric_cell(cell) or bool(MALFORMED_NUMBER_PATTERN.fullmatch(cell)) for cell in non_blank_cells
    ) > len(non_blank_cells)


def is_row_index_sequence(cells: Sequence[str]) -> bool:
    """Return whether `cells` are 0, 1, 2... as in a pandas index, or 1, 2, 3... as in R."""
    return any(all(cell == str(index) for index, cell in enumerate(cells, start)) for start in (0, 1))


def replace_missing_with_blanks(values: list[str]) -> list[str]:
    """Replace `NA` and the like with blanks, unless another value has the same form: beside `EU`, `NA` is a region."""
    distinct_values = set(values)
    if not distinct_values & MISSING_VALUES:
        return values
    case_patterns = set(map(_get_case_pattern, distinct_values - MISSING_VALUES))
    missing_markers = {
        word for word in distinct_values & MISSING_VALUES if _get_case_pattern(word) not in case_patterns
    }
    return ["" if value in missing_markers else value for value in values]


def _get_case_pattern(word: str) -> str:
    return "".join("A" if letter.isupper() else "a" if letter.islower() else letter for letter in word)


def parse_numbers(cells: Sequence[str] | pa.Array | pa.ChunkedArray, dtype: type = np.float64) -> Array:
    """Convert strings to a 1-D array of `dtype`, or raise `NumberError`.

    A missing value is NaN, or an error if `dtype` is an integer type. A comma is a decimal separator.
    """
    import pyarrow as pa

    strings = pa.array(cells, pa.string()) if isinstance(cells, Sequence) else cells
    try:
        return np.asarray(strings.cast(pa.from_numpy_dtype(dtype)))
    except pa.ArrowInvalid:
        values = _parse_localised_numbers(strings)
    with np.errstate(invalid="ignore"):
        converted: Array = values.astype(dtype)
    if converted.dtype.kind != "f" and len(inexact_indices := np.flatnonzero(converted != values)):
        raise NumberError(int(inexact_indices[0]), strings[inexact_indices[0]].as_py())
    return converted


def _parse_localised_numbers(strings: pa.Array | pa.ChunkedArray) -> Array:
    import pyarrow as pa
    import pyarrow.compute as pc

    trimmed_cells = pc.utf8_trim_whitespace(strings)
    cells_with_nan = pc.if_else(pc.is_in(trimmed_cells, pa.array(list(MISSING_VALUES))), "nan", trimmed_cells)
    is_valid = np.asarray(pc.match_substring_regex(cells_with_nan, f"^({NUMBER_PATTERN}|(?i:{_NON_FINITE.pattern}))$"))
    if pc.any(pc.match_substring(cells_with_nan, ",")).as_py():  # among decimal commas, a point may separate thousands
        is_valid = is_valid & ~np.asarray(pc.match_substring(cells_with_nan, "."))
    if not is_valid.all():
        index = int(is_valid.argmin())
        raise NumberError(index, trimmed_cells[index].as_py())
    return np.asarray(pc.replace_substring(cells_with_nan, ",", ".").cast(pa.float64()))


@dataclass(frozen=True)
class Dialect:
    separator: str
    column_count: int = 0
    spaces_in_cells: bool = True

    def split_lines(self, lines: Iterable[str], first_line_number: int = 1) -> Iterator[tuple[int, Row]]:
        """Yield the line number and the stripped cells of each row that is neither blank nor a comment."""
        lines = ("" if line.isspace() or self._is_comment(line) else _quote_vectors(line) for line in lines)
        if self.separator == SPACE:
            rows: Iterable[tuple[int, Row]] = enumerate(map(self._split_at_spaces, lines), first_line_number)
        else:
            rows = self._split_at_separator(lines, first_line_number)
        return ((line_number, cells) for line_number, cells in rows if any(cells) or self._is_missing_cell(cells))

    def split_line(self, line: str) -> Row:
        """Return the stripped cells of `line`, even if it is a comment."""
        line = _quote_vectors(line)
        if self.separator == SPACE:
            return self._split_at_spaces(line)
        return next(self._split_at_separator([line], 1))[1]

    def _split_at_separator(self, lines: Iterable[str], first_line_number: int) -> Iterator[tuple[int, Row]]:
        csv.field_size_limit(1 << 23)  # a cell may hold a whole feature vector
        reader = csv.reader(lines, delimiter=self.separator, skipinitialspace=True)
        line_number = first_line_number
        for cells in reader:
            yield line_number, [cell.strip() for cell in cells]
            line_number = first_line_number + reader.line_num

    def _split_at_spaces(self, line: str) -> Row:
        last_path_end = (
            max((match.end() for match in _PATH_END.finditer(line)), default=0) if self.spaces_in_cells else 0
        )
        head, tail = line[:last_path_end], line[last_path_end:].strip()
        cells = [match[0] for match in _PATH_CELL.finditer(head)]
        if head and tail and tail in head and not tail[0].isdigit():  # `Ann Lee/1.jpg Ann Lee`
            return [*cells, tail]
        if '"' not in line:
            return cells + tail.split()
        cells += _WORD_CELL.findall(tail)
        return [cell[1:-1].replace('""', '"').strip() if cell[0] == '"' == cell[-1] else cell for cell in cells]

    def _is_missing_cell(self, cells: Row) -> bool:
        """Return whether `cells` is the line `""`, which pandas writes for a missing value in a single column."""
        return self.column_count == 1 and len(cells) == 1

    def _is_comment(self, line: str) -> bool:
        """Return whether `line` is a comment. A key or label may start with `#`, so a row such as `#Ann,3` is data."""
        if "#" not in line or not _COMMENT.match(line):
            return False
        if _UNAMBIGUOUS_COMMENT.match(line):
            return True
        cells = self.split_line(line)
        if IMAGE_PATH_PATTERN.search(cells[0]) or cells[0][1:].isdigit():
            return False
        return len(cells) != self.column_count or not any(cells[1:])


def detect_dialect(lines: list[str], spaces_in_cells: bool) -> Dialect:
    """Return the dialect of the first `lines` of a file.

    Mainly their second half is used, to skip any title or header.
    """
    text = re.sub(r"(?<![^\s,;|])" + _QUOTED_CELL, lambda cell: cell[0].replace("\n", " "), "".join(lines))
    content_lines = [line for line in text.split("\n") if line.strip(SEPARATORS + ' "')]
    content_lines = [line for line in content_lines if not _COMMENT.match(line)] or [
        line for line in content_lines if not _UNAMBIGUOUS_COMMENT.match(line)
    ]
    data_lines = content_lines[len(content_lines) // 2 :]
    placeholder_lines = [re.sub(f"{_QUOTED_CELL}|{_VECTOR_CELL}", '"', line) for line in data_lines]
    separators = [
        delimiter
        for delimiter in SEPARATORS
        if 2 * sum(delimiter in line for line in placeholder_lines) > len(data_lines)
    ]
    if len(separators) > 1:  # keys may contain one of them, but the header does not
        header_candidates = content_lines[: min(MAX_TITLE_ROWS + 1, len(content_lines) // 2)]
        separators.sort(
            key=lambda delimiter: (
                not any(
                    any(map(is_role_name, line.split(delimiter))) for line in header_candidates if delimiter in line
                )
            )
        )
    separator = separators[0] if separators else SPACE
    if not separators or (separator == "," and all(map(_SPACE_SEPARATED_LINE_WITH_COMMAS.fullmatch, data_lines))):
        rows = [Dialect(SPACE, 0, spaces_in_cells).split_line(line) for line in content_lines]
        has_columns = not spaces_in_cells or any('" ' in line or ' "' in line for line in placeholder_lines)
        separator = SPACE if has_columns or _has_space_separated_columns(rows) else NO_SEPARATOR
    line_count_by_width = Counter(len(Dialect(separator, 0, spaces_in_cells).split_line(line)) for line in data_lines)
    return Dialect(
        separator,
        max(line_count_by_width, key=lambda width: (line_count_by_width[width], width), default=1),
        spaces_in_cells,
    )


def _has_space_separated_columns(rows: list[Row]) -> bool:
    """Distinguish `a.jpg Ann`, `img7 3`, `0 Ann` and a `key label` header from a column of `Ann Lee` or `Person 3`."""
    data_rows = rows[len(rows) // 2 :]
    if 2 * sum(len(row) > 1 for row in data_rows) <= len(data_rows):
        return False
    if any(sum(map(is_role_name, row)) == len(row) > 1 for row in rows):
        return True
    if len(rows) > 2 and is_row_index_sequence(
        [row[0] for row in rows if len(row) == len(rows[-1]) and row[0].isdigit()] or [""]
    ):
        return rows[-1][0].isdigit()
    return 2 * sum(map(_is_space_separated_row, data_rows)) > len(data_rows)


def _is_space_separated_row(row: Row) -> bool:
    if any(re.search(rf"{IMAGE_EXTENSION}$|^{_VECTOR_CELL}$|\d,-?\d+[.,]", cell) for cell in row):
        return True
    return len(row) > 1 and is_numeric_cell(row[-1]) and (is_number(row[-2]) or bool(re.search(r"[\d/\\]", row[0])))


def _quote_vectors(line: str) -> str:
    """Quote `[0.1, 0.2]`, so that it stays one cell."""
    return re.sub(rf"(?<![^\s,;|])({_VECTOR_CELL})(?![^\s,;|])", r'"\1"', line) if "[" in line else line
