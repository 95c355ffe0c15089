"""A plot's points as CSV."""

import math

import numpy as np

from megabench.reports.plots.series import Mark, PlotType
from megabench.tabular import Cell, render_csv


def format_marks_as_csv(marks: list[Mark], plot_type: PlotType) -> str:
    """Return a row for each point of `marks`. Rates are fractions, even where the axis is in percent."""
    y_factor = plot_type.y.unit_factor
    records: list[dict[str, Cell]] = []
    for mark in marks:
        for x, y, low, high in np.transpose(np.broadcast_arrays(mark.x, mark.y, mark.low, mark.high)).tolist():
            records.append(
                {
                    "name": mark.name,
                    "curve": mark.curve_label,
                    "mark": mark.mark_type,
                    plot_type.x.csv_column: _convert_to_csv_cell(x),
                    plot_type.y.csv_column: _convert_to_csv_cell(y / y_factor),
                    "low": _convert_to_csv_cell(low / y_factor),
                    "high": _convert_to_csv_cell(high / y_factor),
                }
            )
    return render_csv(records) + "\n"


def _convert_to_csv_cell(value: float) -> float | None:
    """Return None for NaN, and an int for a rank or a count."""
    if math.isnan(value):
        return None
    return int(value) if value.is_integer() and abs(value) < 2**53 else value
