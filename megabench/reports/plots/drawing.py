"""Laying out a plot: its axes, limits, title, legend, and a footnote with its results' warnings and skipped checks."""

import textwrap
import warnings
from dataclasses import dataclass, field
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text
from matplotlib.ticker import NullFormatter, StrMethodFormatter

from megabench.errors import emit_warnings, format_list
from megabench.reports.plots.legends import (
    add_colour_bar,
    add_legend,
    build_series_name_entries,
    build_style_entries,
    get_visible_y_values,
)
from megabench.reports.plots.result_plots import parse_single_run_checkpoints
from megabench.reports.plots.series import FloatPair, LineStyle, Mark, PlotSettings, PlotType, Scale, Series
from megabench.reports.plots.styles import COLOURS, MAX_CONFIDENCE_BANDS, STYLE, THIN_LINE_STYLE, find_fonts
from megabench.results.evaluation import Evaluation
from megabench.results.result import Result
from megabench.tabular import escape_control_characters, shorten_text

FOOTNOTE_FONT_SIZE = 6
MARGIN_INCHES = 0.05
MAX_WIDTH_FRACTION = 0.87  # of the figure: hinting makes small text about a tenth wider at some resolutions
MAX_WARNING_COUNT = 4
MAX_WARNING_LENGTH = 170  # characters
MAX_FOOTNOTE_NAME_COUNT = 3

SAVE_PARAMETERS: dict[Any, Any] = {"pdf.fonttype": 42, "savefig.dpi": 200}  # publishers reject Type 3 fonts
MISSING_GLYPH_PATTERN = "Glyph .* missing from"  # Matplotlib warns for each character on every draw
AXIS_MARGIN_FRACTION = 0.04  # of an axis, beyond its data
BAND_MARGIN_FRACTION = 0.5  # of the curves' y range; a wider band is clipped
MIN_BAND_MARGIN = 5  # percentage points
LABEL_CHARACTERS_PER_INCH = 12  # of the figure's height
NAME_CHARACTERS_PER_INCH = 11  # in a legend of one column


def format_footnote_paragraphs(results: list[Result]) -> list[str]:
    """Return a paragraph for each distinct warning. It names the results that have the warning, unless all of `results`
    do.
    """
    names_by_warning: dict[str, list[str]] = {}
    for result in results:
        for warning in result.metadata.warnings:
            names_by_warning.setdefault(warning, []).append(result.name)
    skip_check_values = [result.metadata.signature.fields.get("skip-check") for result in results]
    check_names = {name for value in skip_check_values if value for name in value.split("+")}
    # A skipped check can invalidate a plot, so its warning is always shown.
    skipped_check_warnings = [warning for warning in names_by_warning if any(name in warning for name in check_names)]
    ordered_warnings = list(dict.fromkeys([*skipped_check_warnings, *names_by_warning]))
    shown_count = max(MAX_WARNING_COUNT, len(skipped_check_warnings))

    paragraphs = []
    for warning in ordered_warnings[:shown_count]:
        names = names_by_warning[warning]
        prefix = "Warning" if len(names) == len(results) else f"Warning for {_format_names(names)}"
        paragraphs.append(f"{prefix}: {textwrap.shorten(warning, MAX_WARNING_LENGTH, placeholder=' ...')}")
    if omitted_warnings := ordered_warnings[shown_count:]:
        names = [name for warning in omitted_warnings for name in names_by_warning[warning]]
        paragraphs.append(f"Further warnings for {_format_names(names)}: {len(omitted_warnings)}.")
    return [escape_control_characters(paragraph) for paragraph in paragraphs]


def add_footnote(plot: Figure, paragraphs: list[str]) -> None:
    """Write `paragraphs` below the axes and the legend. The figure grows by their height."""
    width, height = plot.get_size_inches()
    footnote = plot.text(
        0, 0, "", fontsize=FOOTNOTE_FONT_SIZE, color="0.25", va="bottom", parse_math=False, gid="footnote"
    )
    max_pixels = MAX_WIDTH_FRACTION * plot.bbox.width
    line_length_characters = max(map(len, paragraphs))
    while True:
        footnote.set_text(
            "\n".join(textwrap.fill(text, line_length_characters, break_on_hyphens=False) for text in paragraphs)
        )
        extent = footnote.get_window_extent()
        if extent.width <= max_pixels:
            break
        line_length_characters = min(
            line_length_characters - 1, int(line_length_characters * max_pixels / extent.width)
        )

    footnote_height = extent.height / plot.dpi + MARGIN_INCHES
    height += footnote_height
    plot.set_figheight(height)
    footnote.set_position((MARGIN_INCHES / width, MARGIN_INCHES / height))
    bottom = footnote_height / height
    for legend in plot.legends:
        legend.set_bbox_to_anchor((0, bottom, 1, 1 - bottom), plot.transFigure)
        # Constrained layout reserves no space for a legend that has its own anchor.
        bottom += (legend.get_window_extent().height / plot.dpi + 2 * MARGIN_INCHES) / height
    plot.set_layout_engine("constrained", rect=(0, bottom, 1, 1 - bottom))


def _format_names(names: list[str]) -> str:
    distinct_names = [shorten_text(name) for name in dict.fromkeys(names)]
    return format_list(distinct_names, len(distinct_names), MAX_FOOTNOTE_NAME_COUNT)


@dataclass
class PlotPlan:
    type_name: str  # its key in PLOT_TYPES
    plot_type: PlotType
    variant: str
    test_set: str
    caption: str
    result_evaluations: list[tuple[Result, Evaluation]] = field(default_factory=list)
    line_styles: list[LineStyle] = field(default_factory=list)
    file_stem: str = ""
    is_requested: bool = False  # by --plots or --figures, so it is drawn even if its values are all equal

    @property
    def title(self) -> str:
        title = ", ".join(filter(None, [self.test_set, shorten_text(self.caption)]))
        if self.plot_type.is_per_result:
            title = f"{shorten_text(self.result_evaluations[0][0].name)} on {title}, by {shorten_text(self.variant)}"
        return (
            f"{title} [SYNTHETIC DATA]" if any(result.is_synthetic for result, _ in self.result_evaluations) else title
        )


class Plot(Figure):
    """A Matplotlib figure whose `savefig` always applies the print settings in `SAVE_PARAMETERS`."""

    plot_type: PlotType
    marks: list[Mark]

    def savefig(self, *arguments: Any, **options: Any) -> None:
        with matplotlib.rc_context(SAVE_PARAMETERS), warnings.catch_warnings():
            warnings.filterwarnings("ignore", MISSING_GLYPH_PATTERN)
            super().savefig(*arguments, **options)


def draw_plot(plan: PlotPlan, settings: PlotSettings) -> Plot | None:
    """Draw `plan`. Return None if its results have nothing to show."""
    plot_type = plan.plot_type
    line_count = 1 if plot_type.draws_results_as_points else len(plan.result_evaluations)
    has_many_results = line_count > len(COLOURS)
    with matplotlib.rc_context(THIN_LINE_STYLE if has_many_results else STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", MISSING_GLYPH_PATTERN)
        plot = Plot(figsize=settings.size, layout="constrained")
        axes = plot.add_subplot(xlabel=plot_type.x.label, ylabel=plot_type.y.label)
        plot.plot_type, plot.marks = plot_type, []
        shows_intervals = plot_type.shows_intervals_by_default if settings.intervals is None else settings.intervals
        has_bands = shows_intervals and line_count <= MAX_CONFIDENCE_BANDS
        series_list = [
            Series(axes, result, evaluation, plan.variant, result.name, line_style, has_bands, plot_type, plot.marks)
            for (result, evaluation), line_style in zip(plan.result_evaluations, plan.line_styles, strict=True)
        ]
        plot_type.draw(axes, series_list)
        if not _has_content(axes, plan):
            return None
        _configure_axes(axes, plot_type, settings)
        title = plan.title if settings.title is None else escape_control_characters(settings.title)
        # Matplotlib parses a wrapped title as mathtext even with parse_math=False, so escape the dollar signs.
        axes.set_title(title.replace("$", r"\$"), wrap=True)
        legend_entries = build_style_entries(axes, plot_type)
        if has_many_results and (checkpoints := parse_single_run_checkpoints([series.name for series in series_list])):
            add_colour_bar(axes, checkpoints, plan.line_styles)
        else:
            legend_entries = (
                build_series_name_entries(axes, int(NAME_CHARACTERS_PER_INCH * settings.size[0])) + legend_entries
            )
        footnote_paragraphs = format_footnote_paragraphs([result for result, _ in plan.result_evaluations])
        _apply_fonts(plot, "".join([*(name for _, name in legend_entries), *footnote_paragraphs]))
        if legend_entries:
            add_legend(plot, legend_entries)
        if footnote_paragraphs:
            add_footnote(plot, footnote_paragraphs)
    return plot


def _has_content(axes: Axes, plan: PlotPlan) -> bool:
    """Return whether anything is visible. A plot that was not requested must also show two different values."""
    if axes.images:
        return plan.is_requested or bool(np.ma.count(np.ma.asarray(axes.images[0].get_array())))
    y_values = np.concatenate([[], *(get_visible_y_values(line) for line in axes.lines)])
    has_cost_axis = plan.plot_type.x.scale is Scale.CUSTOM  # equal rates at different costs are informative
    return len(np.unique(y_values)) > (0 if plan.is_requested or has_cost_axis else 1)


def _configure_axes(axes: Axes, plot_type: PlotType, settings: PlotSettings) -> None:
    for axis, set_scale, scale, axis_options in (
        (axes.xaxis, axes.set_xscale, plot_type.x.scale, settings.x),
        (axes.yaxis, axes.set_yscale, plot_type.y.scale, settings.y),
    ):
        if scale in (Scale.LOG, Scale.COUNT):
            set_scale("log")
        if scale is Scale.COUNT:
            axis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
            axis.set_minor_formatter(NullFormatter())
        if axis_options.label is not None:
            axis.set_label_text(escape_control_characters(axis_options.label), parse_math=False)
    axes.set_ylabel(textwrap.fill(axes.get_ylabel(), int(LABEL_CHARACTERS_PER_INCH * settings.size[1])))
    if settings.x.limits:
        axes.set_xlim(settings.x.limits)
    if limits := settings.y.limits or _compute_y_limits(axes, plot_type.y.scale):
        axes.set_ylim(limits)


def _compute_y_limits(axes: Axes, scale: Scale) -> FloatPair | None:
    """Return y limits that fit the curves, so that one wide interval does not flatten them; or None to keep the
    default.
    """
    y_values = np.concatenate([[], *(get_visible_y_values(line, axes.get_xlim()) for line in axes.lines)])
    if not len(y_values):
        return None
    low, high = y_values.min(), y_values.max()
    if scale is Scale.LOG:
        margin = max(high / low, 100) ** AXIS_MARGIN_FRACTION
        return min(low, high / 10) / margin, high * margin
    if scale is not Scale.PERCENT:
        return None
    left, right = axes.get_xlim()
    band_vertices = np.concatenate(
        [np.empty((0, 2)), *(path.vertices for band in axes.collections for path in band.get_paths())]
    )
    band_y_values = band_vertices[
        (left <= band_vertices[:, 0]) & (band_vertices[:, 0] <= right) & np.isfinite(band_vertices[:, 1]), 1
    ]
    band_margin = max(BAND_MARGIN_FRACTION * (high - low), MIN_BAND_MARGIN)
    low = max(band_y_values.min(initial=low), low - band_margin)
    high = min(band_y_values.max(initial=high), high + band_margin)
    if low == high:
        low, high = max(low - 1, 0), min(high + 1, 100)
    return low - AXIS_MARGIN_FRACTION * (high - low), high + AXIS_MARGIN_FRACTION * (high - low)


def _apply_fonts(plot: Plot, pending_text: str) -> None:
    """Set font families that cover the existing texts of `plot`, and `pending_text`, which is added later."""
    texts = plot.findobj(Text)
    families, missing_characters = find_fonts(
        pending_text + "".join(text.get_text().replace("\n", "") for text in texts)
    )
    matplotlib.rcParams["font.family"] = families
    for text in texts:
        text.set_fontfamily(families)
    if missing_characters:
        character_list = format_list(sorted(missing_characters), len(missing_characters))
        emit_warnings(
            [f"No installed font has {character_list}, so plots show boxes for them. Install one, such as a Noto font."]
        )
