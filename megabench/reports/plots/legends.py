"""Legends, built from the marks that are visible within a plot's limits, and placed outside the axes."""

from itertools import count

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.figure import Figure
from matplotlib.legend import Legend
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from megabench.arrays import Array
from megabench.reports.plots.result_plots import ModelCheckpoint
from megabench.reports.plots.series import BAND_OPACITY, FloatPair, LineStyle, PlotType
from megabench.tabular import shorten_text

NO_LINE_OR_MARKER = "None"  # Matplotlib's value for no line or no marker
MAX_COLOUR_BAR_TICKS = 7
MAX_RUN_NAME_LENGTH = 20  # characters in a colour bar's label

LegendEntry = tuple[Line2D | Patch, str]


def build_series_name_entries(axes: Axes, max_length: int) -> list[LegendEntry]:
    """Return a legend entry for each series name that has a visible line. Names are shortened to `max_length`
    characters.
    """
    lines_by_name: dict[str, list[Line2D]] = {}
    for line in _find_visible_lines(axes):
        if (name := line.get_gid()) and not _get_explicit_label(line):
            lines_by_name.setdefault(name, []).append(line)
    return [(_create_legend_handle(lines), shorten_text(name, max_length)) for name, lines in lines_by_name.items()]


def build_style_entries(axes: Axes, plot_type: PlotType) -> list[LegendEntry]:
    """Return the legend entries that explain the line styles, the labelled markers and the bands."""
    visible_lines = _find_visible_lines(axes)
    styles = {line.get_linestyle() for line in visible_lines}
    entries: list[LegendEntry] = []
    for style, label in plot_type.label_by_dash_style.items():
        if style in styles:
            entries.append((Line2D([], [], color="grey", linestyle=style), label))
    for label in dict.fromkeys(filter(None, map(_get_explicit_label, visible_lines))):
        first_line, *other_lines = (line for line in visible_lines if _get_explicit_label(line) == label)
        colour = "grey" if other_lines else first_line.get_color()
        entries.append(
            (Line2D([], [], color=colour, linestyle="", marker=first_line.get_marker()), shorten_text(label))
        )
    if any(band.get_paths() for band in axes.collections):
        entries.append((Patch(color="black", alpha=BAND_OPACITY, linewidth=0), "95% interval"))
    return entries


def add_legend(plot: Figure, entries: list[LegendEntry]) -> None:
    """Add a legend below the axes, in row-major order and in as many columns as fit. The figure grows by its height."""

    def create_legend(column_count: int) -> Legend:
        column_major_entries = [entry for column in range(column_count) for entry in entries[column::column_count]]
        new_legend = plot.legend(
            [handle for handle, _ in column_major_entries],
            [" "] * len(column_major_entries),  # Matplotlib would drop a name that starts with _
            loc="outside lower center",
            ncols=column_count,
            frameon=False,
            columnspacing=0.8,  # no more than the padding that `column_padding` counts for each column
            labelspacing=0.3,
            handletextpad=0.5,
        )
        for text, (_, name) in zip(new_legend.get_texts(), column_major_entries, strict=True):
            text.set(text=name, parse_math=False)
        return new_legend

    single_column_legend = create_legend(1)
    widths = [text.get_window_extent().width for text in single_column_legend.get_texts()]
    column_padding = single_column_legend.get_window_extent().width - max(widths)
    single_column_legend.remove()

    def compute_width(column_count: int) -> float:
        return sum(max(widths[column::column_count]) + column_padding for column in range(column_count))

    column_count = max(
        (
            tested_column_count
            for tested_column_count in range(1, len(entries) + 1)
            if compute_width(tested_column_count) <= plot.bbox.width
        ),
        default=1,
    )
    plot.set_figheight(plot.get_figheight() + create_legend(column_count).get_window_extent().height / plot.dpi)


def add_colour_bar(axes: Axes, checkpoints: list[ModelCheckpoint], line_styles: list[LineStyle]) -> None:
    """Add a colour bar that replaces the legend entries for the `checkpoints` of one training run."""
    colour_mapping = ScalarMappable(
        Normalize(-0.5, len(checkpoints) - 0.5), ListedColormap([line_style.colour for line_style in line_styles])
    )
    colour_bar = axes.figure.colorbar(colour_mapping, ax=axes, aspect=30, pad=0.03)
    stride = next(stride for stride in count(5, 5) if len(checkpoints) <= (MAX_COLOUR_BAR_TICKS - 1) * stride)
    tick_indices = [0, *range(stride - 1, len(checkpoints), stride)]
    colour_bar.set_ticks(tick_indices, labels=[f"{checkpoints[index].step:,}" for index in tick_indices])
    colour_bar.set_label(
        " of ".join(filter(None, [checkpoints[0].unit, shorten_text(checkpoints[0].run_name, MAX_RUN_NAME_LENGTH)])),
        parse_math=False,
    )


def get_visible_y_values(line: Line2D, x_limits: FloatPair = (-np.inf, np.inf)) -> Array:
    """Return the y values of the markers, and of the ends of the segments, that are within `x_limits`."""
    x, y = np.reshape(line.get_path().vertices, (-1, 2)).T
    left, right = x_limits
    is_visible = np.zeros(len(x), bool)
    if line.get_marker() != NO_LINE_OR_MARKER:
        is_visible = (left <= x) & (x <= right) & np.isfinite(y)
    if line.get_linestyle() != NO_LINE_OR_MARKER:
        is_visible_segment = (np.minimum(x[:-1], x[1:]) <= right) & (np.maximum(x[:-1], x[1:]) >= left)
        is_visible_segment &= np.isfinite(y[:-1] + y[1:])
        is_visible[:-1] |= is_visible_segment
        is_visible[1:] |= is_visible_segment
    return y[is_visible]


def _find_visible_lines(axes: Axes) -> list[Line2D]:
    bottom, top = axes.get_ylim()
    y_values_by_line = {line: get_visible_y_values(line, axes.get_xlim()) for line in axes.lines}
    return [
        line
        for line, y_values in y_values_by_line.items()
        if len(y_values) and y_values.min() <= top and y_values.max() >= bottom
    ]


def _get_explicit_label(line: Line2D) -> str:
    label = str(line.get_label())
    return "" if label.startswith("_") else label  # Matplotlib's automatic labels start with _


def _create_legend_handle(lines: list[Line2D]) -> Line2D:
    """Return a handle that combines the first marker and the first line style among one result's `lines`."""
    handle = Line2D([], [])
    handle.update_from(max(lines, key=lambda line: line.get_marker() != NO_LINE_OR_MARKER))
    handle.set_linestyle(max(lines, key=lambda line: line.get_linestyle() != NO_LINE_OR_MARKER).get_linestyle())
    return handle
