"""Plot types, the settings and styles that they are drawn with, and the series that they draw."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.typing import ColorType
from numpy.typing import ArrayLike

from megabench.arrays import Array
from megabench.results.evaluation import Evaluation
from megabench.results.identification import TrendPoint
from megabench.results.metric_values import MeanValue
from megabench.results.result import Result

FloatPair = tuple[float, float]

BAND_OPACITY = 0.13
INTERVAL_BAR_WIDTH = 9  # points


@dataclass(frozen=True)
class AxisOptions:
    label: str | None = None
    limits: FloatPair | None = None


@dataclass(frozen=True)
class PlotSettings:
    plots: tuple[str, ...] = ()  # plot type names; empty for all that have something to show
    metric_names: tuple[str, ...] = ()  # drawn against the checkpoint or gallery size; empty for the default
    size: FloatPair = (5, 3.4)  # inches, without the legend
    title: str | None = None
    x: AxisOptions = AxisOptions()
    y: AxisOptions = AxisOptions()
    intervals: bool | None = None  # None for each type's default


@dataclass(frozen=True)
class LineStyle:
    colour: ColorType
    marker: str


class Mark(NamedTuple):
    """The data of one line, set of markers or band, in the units of the axes. The CSV has a row for each point."""

    name: str
    curve_label: str  # such as FAR, where one name has several curves
    mark_type: str  # line, point or interval
    x: ArrayLike
    y: ArrayLike = np.nan
    low: ArrayLike = np.nan
    high: ArrayLike = np.nan


@dataclass
class Series:
    """One result on one plot. Its marks have its name, which the legend shows."""

    axes: Axes
    result: Result
    evaluation: Evaluation
    variant: str  # the metric or attribute name; empty if the plot type has only one plot
    name: str
    style: LineStyle
    shows_intervals: bool  # whether intervals are requested
    plot_type: PlotType
    marks: list[Mark]  # shared by all the series of a plot

    def draw_line(self, x: ArrayLike, y: ArrayLike, dash_style: str = "-", draw_style: str = "default") -> None:
        self.marks.append(Mark(self.name, self.plot_type.label_by_dash_style.get(dash_style, ""), "line", x, y))
        self._plot(x, y, linestyle=dash_style, drawstyle=draw_style)

    def draw_points(self, x: ArrayLike, y: ArrayLike, label: str | None = None) -> None:
        """Draw markers. With a `label`, the legend maps the marker shape to `label`, and the colour to the result."""
        self.marks.append(Mark(self.name, label or "", "point", x, y))
        self._plot(x, y, linestyle="", marker=self.style.marker, label=label)

    def draw_band(self, x: ArrayLike, low: ArrayLike, high: ArrayLike) -> None:
        """Draw intervals from `low` to `high`, which are NaN where there is none. A single interval is drawn as a
        vertical bar.
        """
        has_interval = np.isfinite(low)
        if not (self.shows_intervals and has_interval.any()):
            return
        x, low, high = np.array([x, low, high])[:, has_interval]
        self.marks.append(Mark(self.name, "", "interval", x, low=low, high=high))
        if has_interval.sum() == 1:
            self.axes.vlines(x, low, high, [self.style.colour], alpha=BAND_OPACITY, linewidth=INTERVAL_BAR_WIDTH)
        else:
            self.axes.fill_between(x, low, high, color=self.style.colour, alpha=BAND_OPACITY, linewidth=0)

    def _plot(self, x: ArrayLike, y: ArrayLike, **properties: Any) -> None:
        """Plot the points, leaving gaps at the values that a logarithmic axis cannot show."""
        for axis, values in ((self.plot_type.x, x), (self.plot_type.y, y)):
            if axis.scale is Scale.LOG:
                y = np.where(np.greater(values, 0), y, np.nan)
        self.axes.plot(x, y, color=self.style.colour, gid=self.name, **properties)


def get_interval_bounds(values: Sequence[MeanValue | TrendPoint]) -> Array:
    """Return an array of shape (2, n) with the lower and upper bounds of the intervals of `values`; NaN where there is
    none.
    """
    return np.reshape([mean.interval or [np.nan, np.nan] for mean in values], (-1, 2)).T


class Scale(Enum):
    LINEAR = auto()
    LOG = auto()
    COUNT = auto()  # logarithmic, with integer tick labels
    PERCENT = auto()  # linear, from 0 to 100 at most
    CUSTOM = auto()  # the plot type sets the ticks and limits


@dataclass(frozen=True)
class Axis:
    label: str  # empty if the plot type sets it
    scale: Scale
    csv_column: str = ""  # the axis's column name in the CSV

    @property
    def unit_factor(self) -> int:
        """The factor that converts a fraction to the axis's unit."""
        return 100 if self.scale is Scale.PERCENT else 1


DrawFunction = Callable[[Axes, list[Series]], None]


@dataclass(frozen=True)
class PlotType:
    draw: DrawFunction
    is_drawable: Callable[[Evaluation], object]  # truthy if the evaluation has the data for this plot
    x: Axis
    y: Axis
    label_by_dash_style: dict[str, str] = field(default_factory=dict)  # for the legend
    # Returns metric or attribute names. One plot is drawn for each.
    list_variants: Callable[[Result, Evaluation, PlotSettings], list[str]] = lambda result, evaluation, settings: [""]
    get_y_axis: Callable[[Result, str], Axis] | None = None  # if it depends on the variant
    shows_intervals_by_default: bool = True
    ignores_size_and_partition: bool = False  # results share a plot, whatever their gallery sizes or partitions
    is_per_result: bool = False  # each result has a plot of its own
    draws_results_as_points: bool = False  # each result is a point of one line, not a line of its own
    min_results_to_draw_by_default: float = 1  # with fewer results, it is drawn only on request


def create_per_series_draw_function(draw_series: Callable[[Axes, Series], None]) -> DrawFunction:
    """Return a `DrawFunction` that calls `draw_series` for each series."""

    def draw(axes: Axes, series_list: list[Series]) -> None:
        for series in series_list:
            draw_series(axes, series)

    return draw
