"""Rendering tables as text, Markdown, LaTeX and HTML, and records as CSV. Cells are escaped in every format."""

import copy
import csv
import html
import io
import re
import textwrap
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from megabench.errors import MegabenchError
from megabench.keywords import replace_flags_with_keywords

if TYPE_CHECKING:
    import pandas

Cell = str | int | float | None
TABLE_FORMATS = ("text", "markdown", "latex", "html")
WARNING_PREFIX = "Warning"  # LaTeX output typesets the notes with this prefix; other notes are comments

# A smaller rate would be formatted as 0.00%.
MIN_PERCENT_RATE = 5e-5

_NUMERIC_CELL_PATTERN = re.compile(
    r"[-+]?[\d.,]+(e[-+]?\d+)?%?[†‡]*( \([-+\d.e]+ to [-+\d.e]+\)| (of|to) [-\d.,e]+)?[†‡]*|-"
)
_DECIMAL_PATTERN = r"(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,2})?"
_METRIC_NAME_PATTERN = re.compile(
    rf"^(?P<key>\w+)(?:@(?P<point>{_DECIMAL_PATTERN})(?P<percent>%)?)?(?:/(?P<size>{_DECIMAL_PATTERN}))?(?=/|$)"
)
_LATEX_ESCAPES = {character: "\\" + character for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "<": r"\textless{}",
    ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}", "‡": r"\ddag{}",
}  # fmt: skip


@dataclass
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    notes: list[str] = field(default_factory=list)
    width: int | None = None  # in characters; `render_text` wraps the title and the notes at it
    bold_cells: set[tuple[int, int]] = field(default_factory=set)  # (row, column), for Markdown and HTML

    def with_notes(self, notes: list[str]) -> Table:
        return replace(self, notes=notes)

    def with_python_keywords(self) -> Table:
        """Return a copy that names Python keywords in place of command-line flags."""
        rows = [[replace_flags_with_keywords(cell) if "--" in cell else cell for cell in row] for row in self.rows]
        return replace(
            self,
            title=replace_flags_with_keywords(self.title),
            rows=rows,
            notes=list(map(replace_flags_with_keywords, self.notes)),
        )

    def with_synthetic_mark(self) -> Table:
        return replace(self, title=f"{self.title} [SYNTHETIC DATA]")

    def render_text(self) -> str:
        rows = [[escape_control_characters(cell) for cell in row] for row in (self.header, *self.rows)]
        for column in range(len(self.header)):
            if any(row[column].endswith("‡") for row in rows):  # keeps the digits aligned
                for row in rows:
                    row[column] += "" if row[column].endswith("‡") else " "
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        alignments = [">" if is_numeric else "<" for is_numeric in self._find_numeric_columns()]
        lines = ["  " + "  ".join(map("{:{}{}}".format, row, alignments, widths)).rstrip() for row in rows]
        return "\n".join(
            [self._wrap_text(self.title, ""), *lines, *(self._wrap_text(note, "  ") for note in self.notes)]
        )

    def render_markdown(self) -> str:
        def escape_markdown(text: str) -> str:
            return re.sub(r"([\\`*_\[\]<>|&~$#!])", r"\\\1", escape_control_characters(text))

        separator_row = ["--:" if is_numeric else "---" for is_numeric in self._find_numeric_columns()]
        rows = [list(map(escape_markdown, self.header)), separator_row, *self._format_cells(escape_markdown, "**{}**")]
        body = "\n".join(f"| {' | '.join(row)} |" for row in rows)
        return "\n\n".join([f"**{escape_markdown(self.title)}**", body, *map(escape_markdown, self.notes)])

    def render_latex(self) -> str:
        header_row, *rows = (" & ".join(map(escape_latex, row)) + r" \\" for row in (self.header, *self.rows))
        column_alignments = "".join("r" if is_numeric else "l" for is_numeric in self._find_numeric_columns())
        comments = [f"% {escape_control_characters(line)}" for line in (self.title, *self.notes)]
        warnings = [escape_latex(note) for note in self.notes if note.startswith(WARNING_PREFIX)]
        return "\n".join(
            [
                *comments,
                rf"\begin{{tabular}}{{{column_alignments}}}",
                r"\hline",
                header_row,
                r"\hline",
                *rows,
                r"\hline",
                r"\end{tabular}",
                *(rf"\par{{\footnotesize {warning}\par}}" for warning in warnings),
            ]
        )

    def render_html(self) -> str:
        alignments = ["right" if is_numeric else "left" for is_numeric in self._find_numeric_columns()]

        def format_row(row: list[str], tag: str) -> str:
            cell_template = f'<{tag} style="text-align:{{}}">{{}}</{tag}>'
            return f"<tr>{''.join(map(cell_template.format, alignments, row))}</tr>"

        header = format_row(list(map(html.escape, self.header)), "th")
        caption_and_header = f"<caption>{html.escape(self.title)}</caption><thead>{header}</thead>"
        body = "".join(format_row(row, "td") for row in self._format_cells(html.escape, "<b>{}</b>"))
        notes = "".join(f"<p><small>{html.escape(note)}</small></p>" for note in self.notes)
        return f"<table>{caption_and_header}<tbody>{body}</tbody></table>{notes}"

    def _format_cells(self, escape_cell: Callable[[str], str], bold_template: str) -> list[list[str]]:
        cells = [list(map(escape_cell, row)) for row in self.rows]
        for row, column in self.bold_cells:
            cells[row][column] = bold_template.format(cells[row][column])
        return cells

    def _wrap_text(self, text: str, indent: str) -> str:
        text = escape_control_characters(text)
        if self.width is None:
            return indent + text
        available_width = self.width - len(indent)
        # A word that is longer than a line, such as a signature, is broken after a "|".
        text = re.sub(rf"(?<!\S)(?=\S{{{available_width + 1}}})\S{{1,{available_width - 1}}}\|", r"\g<0> ", text)
        return textwrap.fill(text, self.width, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False)

    def _find_numeric_columns(self) -> list[bool]:
        return [
            any(_NUMERIC_CELL_PATTERN.fullmatch(row[column]) for row in self.rows[:20])
            for column in range(len(self.header))
        ]


class Tabular(ABC):
    """Output that prints as tables, in a terminal or a notebook."""

    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """Return the data that `--json` prints."""

    @property
    @abstractmethod
    def is_synthetic(self) -> bool: ...

    @abstractmethod
    def build_tables(self) -> list[Table]: ...

    def build_records(self) -> list[dict[str, Cell]]:
        """Return the rows of one tidy table, each with the same keys. Rates are fractions."""
        raise NotImplementedError("This output is not a single table, so it has no CSV format. Use JSON.")

    def render(self, output_format: str = "text") -> str:
        """Return the tables as text, markdown, latex or html, or the records as csv."""
        if output_format == "csv":
            return render_csv(self.build_records())
        if output_format not in TABLE_FORMATS:
            raise MegabenchError(f"output_format must be {', '.join(TABLE_FORMATS)} or csv, not {output_format!r}.")
        return self._render_tables(self.build_tables(), output_format)

    def to_frame(self) -> pandas.DataFrame:
        """Return the CSV records as a DataFrame. It needs pandas, which megabench does not install."""
        import pandas

        return pandas.DataFrame(self.build_records())

    def __repr__(self) -> str:
        return self._render_tables([table.with_python_keywords() for table in self.build_tables()], "text")

    def _repr_html_(self) -> str:
        return self._render_tables([table.with_python_keywords() for table in self.build_tables()], "html")

    def _render_tables(self, tables: list[Table], output_format: str) -> str:
        if self.is_synthetic:
            tables = [table.with_synthetic_mark() for table in tables]
        return "\n\n".join(getattr(table, f"render_{output_format}")() for table in tables)


@dataclass(repr=False)
class Report(Tabular):
    """Output that is derived from results or inputs, and whose data is the JSON-compatible `summary`."""

    summary: dict[str, Any]

    def to_dict(self) -> dict[str, Any]:
        return copy.deepcopy(self.summary)

    @property
    def is_synthetic(self) -> bool:
        return bool(self.summary.get("synthetic"))


def render_csv(records: list[dict[str, Cell]]) -> str:
    """Return CSV text with numbers at full precision and an empty cell for None."""

    def escape_formula(cell: Cell) -> Cell:
        if not isinstance(cell, str):
            return cell
        is_formula = cell.lstrip().startswith(tuple("=+-@"))  # a spreadsheet would evaluate it
        return escape_control_characters("'" + cell if is_formula else cell)

    header: list[Cell] = list(records[0]) if records else []
    rows = [header, *(record.values() for record in records)]
    stream = io.StringIO()
    csv.writer(stream, lineterminator="\n").writerows(map(escape_formula, row) for row in rows)
    return stream.getvalue().rstrip("\n")


def shorten_text(text: str, max_length: int = 48) -> str:
    """Replace the middle of a long text with an ellipsis, because names often differ only at their ends."""
    text = escape_control_characters(text)
    suffix_length = max_length // 3
    return text if len(text) <= max_length else f"{text[: max_length - suffix_length - 1]}…{text[-suffix_length:]}"


def escape_control_characters(text: str) -> str:
    """Escape line breaks and terminal control codes."""
    return (
        text
        if text.isprintable()
        else "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
    )


def escape_latex(text: str) -> str:
    return "".join(_LATEX_ESCAPES.get(character, character) for character in escape_control_characters(text))


def get_natural_sort_key(name: str) -> list[str | int]:
    """Return a sort key that puts epoch2 before epoch10."""
    return [int(token) if index % 2 else token.casefold() for index, token in enumerate(re.split(r"(\d{1,18})", name))]


def format_metric_name(metric_key: str, operating_point: float | None) -> str:
    """Return a name such as rank@1, tar@1e-6, dir@0.01 or eer."""
    if operating_point is None:
        return metric_key
    return (
        f"{metric_key}@{operating_point:.10g}"
        if operating_point >= 1e-3
        else f"{metric_key}@{format_rate(operating_point)}"
    )


def normalise_metric_name(name: str) -> str:
    """Return the stored spelling of a name: tar@0.001/1000 for TAR@1e-3/1e3. Any other suffix is kept."""

    def normalise_match(match: re.Match[str]) -> str:
        operating_point = float(match["point"]) / (100 if match["percent"] else 1) if match["point"] else None
        size_suffix = f"/{float(match['size']):.15g}" if match["size"] else ""
        return format_metric_name(match["key"].lower(), operating_point) + size_suffix

    return _METRIC_NAME_PATTERN.sub(normalise_match, name, count=1)


def format_percent(rate: float, interval: list[float] | None = None, decimal_places: int = 2) -> str:
    """Format `rate` as a percentage, or as a fraction such as 8.0e-7 if that would round to 0.

    A percentage that would round to 100 gets more digits.
    """
    if 0 < rate < MIN_PERCENT_RATE:
        return format_scientific(rate, interval)
    while 0 < rate < 1 and round(100 * rate, decimal_places) in (0, 100):
        decimal_places += 1
    text = f"{100 * rate:.{decimal_places}f}"
    return f"{text} ({format_interval(interval, decimal_places)})" if interval else text


def format_interval(interval: list[float], decimal_places: int = 2) -> str:
    """Format both ends as percentages, or both as fractions if the upper end would round to 0."""
    if 0 < interval[1] < MIN_PERCENT_RATE:
        return " to ".join(map(format_scientific, interval))
    return f"{100 * interval[0]:.{decimal_places}f} to {100 * interval[1]:.{decimal_places}f}"


def format_scientific(rate: float, interval: list[float] | None = None) -> str:
    """Format a measured `rate` as a fraction with two significant digits, such as 8.0e-7."""
    mantissa, exponent = f"{rate:.1e}".split("e")
    text = f"{mantissa}e{int(exponent)}" if rate else "0"
    return f"{text} ({' to '.join(map(format_scientific, interval))})" if interval else text


def format_rate(rate: float, significant_digits: int = 10) -> str:
    """Format a false accept rate as 1e-6, 3e-3 or 1.25e-1."""
    if rate in (0, 1):
        return f"{rate:.0f}"
    mantissa, exponent = f"{rate:.{significant_digits - 1}e}".split("e")
    return f"{float(mantissa):.{significant_digits}g}e{int(exponent)}"
