"""The layout of a paper's table, with its two-level header, bold best values and significance marks."""

import math
import re
from dataclasses import dataclass, field, replace
from itertools import groupby

from megabench.metrics.intervals import ALPHA
from megabench.reports.model_values import TIE_TOLERANCE, ModelValue, build_few_false_accepts_notes, format_values
from megabench.results.metric_values import FEW_FALSE_ACCEPTS_MARK, SCIENTIFIC_NOTATION_NOTE
from megabench.tabular import Table, escape_control_characters, escape_latex, shorten_text

BEST_MARK = "*"  # in plain text, which has no bold
NOT_WORSE_MARK = "†"
LATEX_MARKS = {NOT_WORSE_MARK: r"\dagger", FEW_FALSE_ACCEPTS_MARK: r"\ddagger"}
MAX_HEADING_LENGTH = 32
RATE_LABEL_PATTERN = re.compile(r"(?P<measure>\w+) at (?P<rate_name>\w+) (?P<rate>\d[-.e\d]*)")
ABBREVIATIONS = {"Accuracy": "Acc."}
MAX_SINGLE_COLUMN_CHARACTERS = 54  # the width of one column of a two-column page, in LaTeX's small font


@dataclass
class TableCell:
    value: ModelValue
    is_best: bool
    p_value: float | None = None  # against the best model; None if there is no test

    @property
    def marks(self) -> str:
        is_not_worse = not self.is_best and self.p_value is not None and self.p_value >= ALPHA
        return NOT_WORSE_MARK * is_not_worse + FEW_FALSE_ACCEPTS_MARK * self.value.has_few_false_accepts

    def to_json(self) -> dict[str, object]:
        low, high = self.value.interval or (None, None)
        fields = {"value": self.value.mean, "low": low, "high": high, "best": self.is_best, "p": self.p_value}
        return fields | {"few_false_accepts": self.value.has_few_false_accepts}


@dataclass
class TableColumn:
    test_set: str
    distractor_count: int | None
    cells: dict[str, TableCell]  # by model

    @staticmethod
    def from_values(test_set: str, values: dict[str, ModelValue], distractor_count: int | None) -> TableColumn:
        """Return a column without p-values. `values` is keyed by model name."""
        means = [value.mean for value in values.values()]
        best_mean = min(means) if next(iter(values.values())).lower_is_better else max(means)
        cells = {
            model: TableCell(value, math.isclose(value.mean, best_mean, rel_tol=TIE_TOLERANCE))
            for model, value in values.items()
        }
        return TableColumn(test_set, distractor_count, cells)

    @property
    def values(self) -> list[ModelValue]:
        return [cell.value for cell in self.cells.values()]

    @property
    def metric_name(self) -> str:
        return self.values[0].name

    @property
    def label(self) -> str:
        return self.values[0].label

    @property
    def heading(self) -> str:
        """The heading that spans this column and its neighbours."""
        return ": ".join(filter(None, [shorten_text(self.test_set, MAX_HEADING_LENGTH), self.values[0].section]))

    @property
    def lacks_paired_test(self) -> bool:
        return any(cell.p_value is None and not cell.is_best for cell in self.cells.values())

    @property
    def label_lines(self) -> tuple[str, str]:
        """The label on two lines, such as 'TAR' and '1e-6', to keep the column narrow."""
        if heading := self.values[0].heading:
            return "", shorten_text(heading, MAX_HEADING_LENGTH)
        match = RATE_LABEL_PATTERN.fullmatch(self.label)
        return (match["measure"], match["rate"]) if match else ("", ABBREVIATIONS.get(self.label, self.label))

    @property
    def label_note(self) -> str | None:
        """A note with the information that `label_lines` omits."""
        if self.values[0].is_standard_deviation:
            return "Std is the sample standard deviation."
        match = RATE_LABEL_PATTERN.fullmatch(self.label)
        return f"{match['measure']} is at the {match['rate_name']} under it." if match else None

    def format_cells(self, shows_intervals: bool) -> dict[str, str]:
        """Return each model's formatted value, followed by its marks."""
        texts = format_values(self.values, shows_intervals)
        return {model: text + cell.marks for (model, cell), text in zip(self.cells.items(), texts, strict=True)}


@dataclass
class PaperLayout(Table):
    """A table with a two-level header in text and LaTeX. Markdown and HTML use the single header row of `Table`."""

    columns: list[TableColumn] = field(default_factory=list)
    signatures: dict[str, str] = field(default_factory=dict)
    hints: list[str] = field(default_factory=list)  # for the author; in LaTeX they are comments, not caption text
    python_hints: list[str] = field(default_factory=list)  # `hints` in Python syntax

    @staticmethod
    def from_columns(
        model_names: list[str], columns: list[TableColumn], signatures: dict[str, str], shows_intervals: bool
    ) -> PaperLayout:
        column_texts = [column.format_cells(shows_intervals) for column in columns]
        rows = [[model, *(texts.get(model, "-") for texts in column_texts)] for model in model_names]
        bold_cells = {
            (model_names.index(model), column_index)
            for column_index, column in enumerate(columns, 1)
            for model, cell in column.cells.items()
            if cell.is_best and len(column.cells) > 1
        }
        header = ["Model", *(f"{column.test_set}: {column.label}" for column in columns)]
        notes = _build_notes(columns)
        if any("e-" in text for texts in column_texts for text in texts.values()):
            notes.append(SCIENTIFIC_NOTATION_NOTE)
        title = _format_title(columns) + (", with 95% intervals" if shows_intervals else "")
        return PaperLayout(title, header, rows, notes, bold_cells=bold_cells, columns=columns, signatures=signatures)

    def with_python_keywords(self) -> Table:
        return Table.with_python_keywords(replace(self, hints=self.python_hints))

    def render_text(self) -> str:
        notes = [note.replace("in bold", f"marked {BEST_MARK}") for note in self._get_all_notes()] + self.hints
        return "\n  ".join([self.title, *self._format_text_lines(), *map(escape_control_characters, notes)])

    def render_markdown(self) -> str:
        return Table.render_markdown(self.with_notes(self.notes + self.hints))

    def render_html(self) -> str:
        return Table.render_html(self.with_notes(self.notes + self.hints))

    def _format_text_lines(self) -> list[str]:
        text_columns = [["", "Model", *(shorten_text(row[0]) for row in self.rows)]]
        for column_index, column in enumerate(self.columns, 1):
            cells = [(label, "") for label in column.label_lines]
            for row_index, row in enumerate(self.rows):
                text, marks = _split_marks(row[column_index])
                cells.append((text, BEST_MARK * ((row_index, column_index) in self.bold_cells) + marks))
            mark_width = max(1, *(len(marks) for _, marks in cells))
            text_columns.append([text + marks.ljust(mark_width) for text, marks in cells])
        widths = [max(map(len, cells)) for cells in text_columns]
        headings = [" " * widths[0]]
        for heading, first_column, last_column in self._get_heading_spans():
            span_width = sum(widths[first_column : last_column + 1]) + last_column - first_column
            widths[first_column] += max(len(heading) + 2 - span_width, 0)
            headings.append(f"{heading} ".rjust(max(span_width, len(heading) + 2)))
        lines = zip(*text_columns, strict=True)
        body = [" ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])]) for line in lines]
        return [line.rstrip() for line in (" ".join(headings), *body) if line.strip()]

    def _get_all_notes(self) -> list[str]:
        return [*dict.fromkeys(column.label_note for column in self.columns if column.label_note), *self.notes]

    def render_latex(self) -> str:
        """Return a LaTeX float: `table` if it fits one column of the page, or else `table*`. It is scaled down only if
        it exceeds the line width.
        """
        heading_spans = self._get_heading_spans()
        headings = [
            rf"\multicolumn{{{last_column - first_column + 1}}}{{c}}{{{escape_latex(name)}}}"
            for name, first_column, last_column in heading_spans
        ]
        rules = " ".join(
            rf"\cmidrule(lr){{{first_column + 1}-{last_column + 1}}}" for _, first_column, last_column in heading_spans
        )
        labels = [r"\\".join(map(escape_latex, filter(None, column.label_lines))) for column in self.columns]
        body = [
            [self._format_latex_cell(row_index, column_index) for column_index in range(len(self.header))]
            for row_index in range(len(self.rows))
        ]
        width_in_characters = max(map(len, self._format_text_lines()))
        environment = "table" if width_in_characters <= MAX_SINGLE_COLUMN_CHARACTERS else "table*"
        caption = escape_latex(" ".join([f"{self.title}.", *self._get_all_notes()])).replace(
            NOT_WORSE_MARK, r"$\dagger$"
        )
        caption = caption.replace("--", "-{}-")  # a flag in a warning would become a dash
        has_two_marks = any(len(cell.marks) > 1 for column in self.columns for cell in column.cells.values())
        lines = [
            r"% Needs \usepackage{booktabs,graphicx}",
            *(
                f"% {escape_control_characters(name)}: {escape_control_characters(signature)}"
                for name, signature in self.signatures.items()
            ),
            *(f"% {escape_control_characters(hint)}" for hint in self.hints),
            rf"\begin{{{environment}}}[t]",
            rf"\centering\small\setlength{{\tabcolsep}}{{{7 if has_two_marks else 4}pt}}",
            rf"\caption{{{caption}}}\smallskip",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{l{'c' * len(self.columns)}}}",
            r"\toprule",
            _format_latex_row(["", *headings]),
            rules,
            _format_latex_row(["Model", *(rf"\shortstack{{{label}}}" for label in labels)]),
            r"\midrule",
            *map(_format_latex_row, body),
            r"\bottomrule",
            r"\end{tabular}}",
            rf"\end{{{environment}}}",
        ]
        return "\n".join(lines)

    def _format_latex_cell(self, row_index: int, column_index: int) -> str:
        cell = self.rows[row_index][column_index]
        if column_index == 0:
            return escape_latex(cell)
        text, marks = _split_marks(cell)
        if (row_index, column_index) in self.bold_cells:
            text = rf"\textbf{{{text}}}"
        if marks:
            text += rf"\rlap{{$^{{{''.join(LATEX_MARKS[mark] for mark in marks)}}}$}}"
        return "--" if text == "-" else text

    def _get_heading_spans(self) -> list[tuple[str, int, int]]:
        """Return each heading, with its first and last column index."""
        spans = []
        for (_, heading), group in groupby(
            enumerate(self.columns, 1), lambda indexed_column: (indexed_column[1].test_set, indexed_column[1].heading)
        ):
            indices = [column_index for column_index, _ in group]
            spans.append((heading, indices[0], indices[-1]))
        return spans


def _split_marks(cell: str) -> tuple[str, str]:
    text = cell.rstrip("".join(LATEX_MARKS))
    return text, cell.removeprefix(text)


def _format_latex_row(cells: list[str]) -> str:
    return " & ".join(cells) + r" \\"


def _format_title(columns: list[TableColumn]) -> str:
    metrics = [column.values[0].metric for column in columns]
    unitless_labels = dict.fromkeys(metric.label for metric in metrics if not metric.is_rate)
    if not any(metric.is_rate for metric in metrics):
        return "Results"
    return "Results in percent" + (f" (except {', '.join(unitless_labels)})" if unitless_labels else "")


def _build_notes(columns: list[TableColumn]) -> list[str]:
    notes = []
    if any(len(column.cells) > 1 for column in columns):
        notes.append(
            f"The best is in bold; {NOT_WORSE_MARK} marks those not significantly worse (paired test, corrected)."
        )
    notes += build_few_false_accepts_notes((column.test_set, column.values) for column in columns)
    if untested_labels := [f"{column.test_set} {column.label}" for column in columns if column.lacks_paired_test]:
        notes.append(f"No test was possible for {', '.join(untested_labels)}.")
    distractor_counts = {column.test_set: column.distractor_count for column in columns if column.distractor_count}
    return notes + [
        f"{test_set} has {distractor_count:,} distractors." for test_set, distractor_count in distractor_counts.items()
    ]
