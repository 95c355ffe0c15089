"""Plots of the groups of --attributes: the FAR between each pair of groups, and each group's DET curve."""

from dataclasses import replace

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.font_manager import FontProperties
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from megabench.reports.plots.result_plots import MAX_RATIO_FOR_INTERMEDIATE_TICKS
from megabench.reports.plots.series import Mark, PlotSettings, Series
from megabench.reports.plots.styles import create_line_styles
from megabench.results.evaluation import Evaluation
from megabench.results.groups import MAX_DISPLAYED_NAME_LENGTH, format_significant_percent
from megabench.results.result import Result
from megabench.tabular import shorten_text

MAX_ANNOTATED_GROUPS = 8  # with more, the cells are too small for their rates
MAX_GROUPS_AT_FULL_FONT_SIZE = 16  # with more, the names need a smaller font
DARK_CELL_THRESHOLD = 0.6  # of the colour scale; above it, white text is more legible than black


def list_attribute_names(result: Result, evaluation: Evaluation, settings: PlotSettings) -> list[str]:
    return [attribute.name for attribute in result.groups.attributes] if result.groups else []


def draw_far_matrix(axes: Axes, series: Series) -> None:
    """Draw the FAR between each pair of groups. The colour scale is logarithmic, so a cell without false accepts is
    blank.
    """
    groups = series.result.groups
    assert groups
    attribute = next(attribute for attribute in groups.attributes if attribute.name == series.variant)
    rates = np.array([[far.rate for far in row] for row in attribute.build_far_matrix()], float)  # NaN without pairs
    percents = np.ma.masked_where(~(rates > 0), 100 * rates)
    max_percent = percents.max() if percents.count() else 100
    min_percent = percents.filled(max_percent / 10).min(initial=max_percent / 10)
    colour_scale = LogNorm(min_percent, max_percent)
    image = axes.imshow(percents, cmap="YlOrRd", norm=colour_scale, aspect="auto", interpolation="none")
    label = f"FAR (%) at the threshold {groups.threshold!r}"
    tick_locator = LogLocator(subs=[1] if max_percent > MAX_RATIO_FOR_INTERMEDIATE_TICKS * min_percent else [1, 2, 5])
    colour_bar = axes.figure.colorbar(image, label=label, format=StrMethodFormatter("{x:g}"), ticks=tick_locator)
    colour_bar.minorformatter = NullFormatter()

    names = [shorten_text(group.name, MAX_DISPLAYED_NAME_LENGTH) for group in attribute.groups]
    font_size = FontProperties().get_size_in_points() * min(1, MAX_GROUPS_AT_FULL_FONT_SIZE / len(names))
    axes.set_xticks(
        range(len(names)), names, parse_math=False, size=font_size, rotation=40, ha="right", rotation_mode="anchor"
    )
    axes.set_yticks(range(len(names)), names, parse_math=False, size=font_size)
    series.marks.extend(
        Mark(group.name, other_group.name, "point", [groups.threshold], [rate])
        for group, row in zip(attribute.groups, rates, strict=True)
        for other_group, rate in zip(attribute.groups, row, strict=True)
    )
    axes.grid(visible=False)
    if len(names) <= MAX_ANNOTATED_GROUPS:
        for (row, column), rate in np.ndenumerate(rates):
            text = "-" if np.isnan(rate) else format_significant_percent(rate)
            colour = "white" if rate > 0 and colour_scale(100 * rate) > DARK_CELL_THRESHOLD else "black"
            font_weight = "bold" if row == column else "normal"
            axes.text(column, row, text, ha="center", va="center", color=colour, weight=font_weight, size="x-small")


def list_curve_attribute_names(result: Result, evaluation: Evaluation, settings: PlotSettings) -> list[str]:
    attributes = result.groups.attributes if result.groups else []
    return [attribute.name for attribute in attributes if any(group.curve for group in attribute.named_groups)]


def draw_group_dets(axes: Axes, series: Series) -> None:
    """Draw the DET of the pairs within each group, with a marker at the threshold that all the groups share."""
    assert series.result.groups
    attribute = next(attribute for attribute in series.result.groups.attributes if attribute.name == series.variant)
    groups = attribute.named_groups
    for group, style in zip(groups, create_line_styles(len(groups)), strict=True):
        if group.curve:
            group_series = replace(series, name=group.name, style=style)
            group_series.draw_line(group.curve.far, group.curve.frr, draw_style="steps-post")
            group_series.draw_points([group.far.rate or 0], [group.frr.rate or 0])
