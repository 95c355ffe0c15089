"""Plots of reported values: a metric against the checkpoint or the gallery size, and rank 1 against an index's cost."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, StrMethodFormatter

from megabench.metrics.ranks import IndexSearch
from megabench.reports.plots.series import Axis, DrawFunction, Mark, PlotSettings, Scale, Series, get_interval_bounds
from megabench.reports.plots.styles import MAX_CONFIDENCE_BANDS, create_line_styles
from megabench.results.evaluation import Evaluation
from megabench.results.identification import IndexSummary, TrendPoint
from megabench.results.metric_values import MeanValue
from megabench.results.result import Result
from megabench.tabular import get_natural_sort_key, shorten_text

DEFAULT_METRIC_COUNT = 2
MAX_TICK_LABEL_LENGTH = 32
TICK_FONT_SIZE = 8
NAMED_STEP_PATTERN = re.compile(
    r"(?<![a-z])(e|ep|epoch|step|it|iter|ckpt|checkpoint)[-_= ]?(\d{1,15})(?![\d.]?\d)", re.I
)
TRAILING_STEP_PATTERN = re.compile(r"(^|[-_])(\d{1,15})(?=(\.[a-z]+)?$)")  # matches model_12.pt, but not r50
STEP_UNITS = {"e": "Epoch", "ep": "Epoch", "epoch": "Epoch", "step": "Step", "it": "Iteration", "iter": "Iteration"}

MAX_RATIO_FOR_INTERMEDIATE_TICKS = 500  # of a logarithmic axis's limits; above it, only powers of ten are labelled


@dataclass(frozen=True, order=True)
class ModelCheckpoint:
    run_name: str  # the model's name without the step
    unit: str
    step: int


def parse_checkpoints(names: list[str]) -> list[ModelCheckpoint] | None:
    """Parse `names` such as r50_epoch2.

    Return None unless all have the same unit, no run has a step twice, and some run has several checkpoints.
    """
    checkpoints = []
    prefixes = set()
    for name in names:
        if not (match := NAMED_STEP_PATTERN.search(name) or TRAILING_STEP_PATTERN.search(name)):
            return None
        run_name = (name[: match.start()].rstrip("-_ ") + name[match.end() :]).strip("-_ ")
        prefixes.add(re.sub(r"\d+\.\d+", "", name[: match.start()]))
        checkpoints.append(ModelCheckpoint(run_name, STEP_UNITS.get(match[1].lower(), "Checkpoint"), int(match[2])))
    if (
        len(prefixes) == 1
        and len({re.sub(r"\d", "", checkpoint.run_name) for checkpoint in checkpoints}) == 1
        and len({checkpoint.run_name for checkpoint in checkpoints}) > len(checkpoints) / 2
    ):
        # The names contain a second number that varies with the step, such as the loss, so treat them as one run.
        checkpoints = [replace(checkpoint, run_name="") for checkpoint in checkpoints]
    is_consistent = len({checkpoint.unit for checkpoint in checkpoints}) == 1 and len(set(checkpoints)) == len(
        checkpoints
    )
    return (
        checkpoints
        if is_consistent and len({checkpoint.run_name for checkpoint in checkpoints}) < len(checkpoints)
        else None
    )


def parse_single_run_checkpoints(names: list[str]) -> list[ModelCheckpoint] | None:
    checkpoints = parse_checkpoints(names)
    return checkpoints if checkpoints and len({checkpoint.run_name for checkpoint in checkpoints}) == 1 else None


def list_metric_names(result: Result, evaluation: Evaluation, settings: PlotSettings) -> list[str]:
    """Return those of `settings.metric_names` that `result` has.

    If none are requested, return one headline name, the first, for each of the first `DEFAULT_METRIC_COUNT` metrics.
    """
    if settings.metric_names:
        return [name for name in settings.metric_names if _get_mean(result, evaluation, name)]
    first_name_by_metric = {
        mean.first_value.metric: mean.first_value.name for mean in reversed(result.compute_headline_means())
    }
    return [
        mean.first_value.name
        for mean in result.compute_headline_means()
        if mean.first_value.name in first_name_by_metric.values()
    ][:DEFAULT_METRIC_COUNT]


def list_gallery_size_metric_names(result: Result, evaluation: Evaluation, settings: PlotSettings) -> list[str]:
    """Return the names from `list_metric_names` that have values at two or more gallery sizes."""
    names = list_metric_names(result, evaluation, settings)
    return [name for name in names if len(collect_gallery_size_points(result, name)) > 1]


def get_metric_axis(result: Result, metric_name: str) -> Axis:
    value = _list_means(result, metric_name)[0].first_value
    if value.metric.is_rate:
        return Axis(f"{value.label} (%)", Scale.PERCENT, metric_name)
    return Axis(value.label, Scale.LINEAR, metric_name)


def collect_gallery_size_points(result: Result, metric_name: str) -> list[TrendPoint]:
    """Return the mean of `metric_name` at each gallery size. For rank@1, return `result.trend`, which also covers sizes
    that were not requested.
    """
    if metric_name == "rank@1" and (trend := result.trend):
        return trend
    distractor_counts = {
        evaluation.requested_gallery_size: evaluation.gallery.distractor_count
        for evaluation in reversed(result.evaluations)
        if evaluation.gallery
    }
    means = [mean for mean in _list_means(result, metric_name) if distractor_counts.get(mean.gallery_size)]
    return [TrendPoint(distractor_counts[mean.gallery_size], mean.mean, mean.interval) for mean in means]


def draw_metric_by_gallery_size(axes: Axes, series: Series) -> None:
    """Draw a metric (by default rank 1) at every known gallery size, with markers at the sizes that tables print."""
    points = collect_gallery_size_points(series.result, series.variant or "rank@1")
    marked_points = points
    if points and points == series.result.trend:
        evaluated_sizes = {evaluation.requested_gallery_size for evaluation in series.result.evaluations} | {
            points[-1].size
        }
        marked_points = [point for point in points if point.is_power_of_ten or point.size in evaluated_sizes]
    factor = series.plot_type.y.unit_factor
    sizes = [point.size for point in points]
    series.draw_points([point.size for point in marked_points], [factor * point.rate for point in marked_points])
    series.draw_line(sizes, [factor * point.rate for point in points])
    series.draw_band(sizes, *factor * get_interval_bounds(points))


def draw_checkpoints(axes: Axes, series_list: list[Series]) -> None:
    series_list = sorted(series_list, key=lambda series: get_natural_sort_key(series.name))
    means = [mean for series in series_list if (mean := _get_mean(series.result, series.evaluation, series.variant))]
    names = [series.name for series in series_list]
    checkpoints = parse_checkpoints(names)
    x_positions = np.array([checkpoint.step for checkpoint in checkpoints] if checkpoints else range(len(names)))
    indices_by_run: dict[str, list[int]] = defaultdict(list)
    for index in np.argsort(x_positions):
        indices_by_run[checkpoints[index].run_name if checkpoints else ""].append(index)

    factor = series_list[0].plot_type.y.unit_factor
    y_values = np.array([factor * mean.mean for mean in means])
    intervals = factor * get_interval_bounds(means)
    for (run_name, indices), line_style in zip(
        indices_by_run.items(), create_line_styles(len(indices_by_run)), strict=True
    ):
        series = replace(
            series_list[0],
            name=run_name,
            style=line_style,
            shows_intervals=series_list[0].shows_intervals and len(indices_by_run) <= MAX_CONFIDENCE_BANDS,
        )
        series.draw_points(x_positions[indices], y_values[indices])
        if checkpoints:
            series.draw_line(x_positions[indices], y_values[indices])
            series.draw_band(x_positions[indices], *intervals[:, indices])
        else:  # the models are unordered, so no line joins them
            series.marks[-1:] = [Mark(names[index], "", "point", [index], [y_values[index]]) for index in indices]
            for index in indices:
                replace(series, name=names[index]).draw_band(x_positions[[index]], *intervals[:, [index]])

    value = means[0].first_value
    best_index = int(y_values.argmin() if value.metric.lower_is_better else y_values.argmax())
    best_label = f"best: {shorten_text(names[best_index])}, {value.metric.format_value(means[best_index].mean)}"
    axes.plot(
        x_positions[best_index],
        y_values[best_index],
        "ko",
        markersize=9,
        fillstyle="none",
        markeredgewidth=0.8,
        gid=best_label,
    )
    if checkpoints:
        axes.set_xlabel(checkpoints[0].unit)
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    else:
        _set_model_name_ticks(axes, [shorten_text(name, MAX_TICK_LABEL_LENGTH) for name in names])


def _set_model_name_ticks(axes: Axes, names: list[str]) -> None:
    """Label the x ticks with `names`. If the labels would overlap, rotate them and increase the figure's height."""
    figure = axes.figure
    assert isinstance(figure, Figure)
    available_width = axes.bbox.width / len(names)
    axes.set_xticks(
        range(len(names)), names, fontsize=min(TICK_FONT_SIZE, 72 * available_width / figure.dpi), parse_math=False
    )
    axes.set_xlim(-0.6, len(names) - 0.4)
    max_label_width = max(tick.get_window_extent().width for tick in axes.get_xticklabels())
    if max_label_width > 0.9 * available_width:
        axes.tick_params("x", labelrotation=90)
        figure.set_figheight(figure.get_figheight() + max_label_width / figure.dpi)


def _get_mean(result: Result, evaluation: Evaluation, metric_name: str) -> MeanValue | None:
    return next(
        (mean for mean in _list_means(result, metric_name) if mean.gallery_size == evaluation.requested_gallery_size),
        None,
    )


def _list_means(result: Result, metric_name: str) -> list[MeanValue]:
    return [mean for mean in result.compute_means(include_derived=True) if mean.first_value.name == metric_name]


def create_index_draw_function(get_cost: Callable[[IndexSearch], float]) -> DrawFunction:
    def draw(axes: Axes, series_list: list[Series]) -> None:
        """Draw each index with its own marker shape. With several models, the colour identifies the model."""
        index_names = list(dict.fromkeys(index.name for series in series_list for index in series.evaluation.indexes))
        line_styles = dict(zip(index_names, create_line_styles(len(index_names)), strict=True))
        for series in series_list:
            summaries = series.result.get_summaries(IndexSummary)
            costs = [get_cost(summary.search) for summary in summaries]
            series.draw_line([min(costs) / 2, 2 * max(costs)], [100 * summaries[0].exact_rank_1_rate] * 2, "--")
            for summary, cost in zip(summaries, costs, strict=True):
                style = line_styles[summary.search.name]
                index_series = replace(
                    series, style=replace(style, colour=series.style.colour) if len(series_list) > 1 else style
                )
                rank_1 = summary.rank_values[0]
                index_series.draw_points([cost], [100 * rank_1.point_estimate], label=summary.search.name)
                if rank_1.interval:
                    index_series.draw_band([cost], *([100 * bound] for bound in rank_1.interval))
        _set_cost_ticks(axes)

    return draw


def _set_cost_ticks(axes: Axes) -> None:
    """Set a logarithmic x axis with extra ticks: costs often span less than a decade, where the default has at most one
    label.
    """
    axes.set_xscale("log")
    minimum, maximum = axes.get_xlim()
    axes.xaxis.set_major_locator(
        LogLocator(subs=[1] if maximum > MAX_RATIO_FOR_INTERMEDIATE_TICKS * minimum else [1, 2, 5])
    )
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.10g}"))
    axes.xaxis.set_minor_formatter(NullFormatter())
