"""Metric values: reported rates, with their intervals and counts."""

import statistics
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import ClassVar, Self

from megabench.metrics.intervals import Estimate, Resampler
from megabench.metrics.roc import compute_false_accept_budget
from megabench.results.evaluation import Evaluation, Json, RunMetadata, build_evaluation_columns
from megabench.tabular import Cell, Table, format_metric_name, format_percent, format_rate, format_scientific

DEFAULT_RANKS = (1, 5, 10, 100)
DEFAULT_FARS = tuple(Decimal(10) ** -exponent for exponent in range(8, 0, -1))

# The rule of 30: with 30 independent errors, a rate is within 30% of its true value at 90% confidence.
MIN_FALSE_ACCEPTS = 30
FEW_FALSE_ACCEPTS_MARK = "‡"
FEW_FALSE_ACCEPTS_NOTE = f"{FEW_FALSE_ACCEPTS_MARK} Rests on fewer than {MIN_FALSE_ACCEPTS} false accepts."
SCIENTIFIC_NOTATION_NOTE = "A value such as 8.0e-7 is a fraction, not a percentage."
SCIENTIFIC_NOTATION_THRESHOLD = 1e-3  # in percent, a lower error rate would have one significant digit


@dataclass(frozen=True)
class Metric:
    """A type of metric, such as TAR. Each is defined beside the summary that computes it."""

    key: str  # the prefix of a value's name: "tar" in tar@1e-6
    label: str  # a format string, in which {} is the operating point
    lower_is_better: bool = False
    compute_estimate: Callable[[Resampler, Evaluation, float], Estimate | None] | None = None  # for a paired test
    headline_value_count: int = 1  # the number of this metric's values in the headline
    min_headline_operating_point: float = 0  # the headline prefers points at or above this
    is_in_figures: bool = True  # whether it is included in `Result.figures` and the JSON's "spread"
    is_rate: bool = True  # False for a number that is not printed in percent, such as d-prime
    is_false_accept_rate: bool = False  # whether the value itself is a fraction of the impostor attempts
    complement_of: Metric | None = None  # TAR for FNMR

    def format_value(self, value: float, interval: list[float] | None = None) -> str:
        """Format `value` in percent, as a fraction such as 8.0e-7 if it is small, or as a plain number."""
        if not self.is_rate:
            return f"{value:.6f}" if 0.9999 <= value < 1 else f"{value:.4f}"
        # A rate of 0 uses the notation of its interval's upper bound.
        magnitude = value or (interval[1] if interval else 0)
        if self.lower_is_better and 0 < magnitude < SCIENTIFIC_NOTATION_THRESHOLD:
            return format_scientific(value, interval)
        return format_percent(value, interval)

    def select_headline_indices(self, operating_points: Sequence[float | None]) -> range:
        """Return the indices of the ascending `operating_points` that the headline shows.

        Points below `min_headline_operating_point` are used if there are fewer than `headline_value_count` at or above
        it.
        """
        start_index = sum(point is not None and point < self.min_headline_operating_point for point in operating_points)
        start_index = max(0, min(start_index, len(operating_points) - self.headline_value_count))
        return range(start_index, min(start_index + self.headline_value_count, len(operating_points)))


@dataclass(frozen=True)
class MetricValue:
    metric: Metric
    operating_point: float | None  # the rank or the false accept rate; None for a metric that has neither
    point_estimate: float
    interval: list[float] | None = None
    range_maximum: float | None = (
        None  # set if the value is known only to lie between `point_estimate` and `range_maximum`
    )

    threshold: float | None = None
    hit_count: int | None = None  # hits or true accepts
    attempt_count: int | None = None  # trials, genuine pairs or mated searches
    false_accept_count: int | None = None  # false accepts or false alarms
    impostor_count: int | None = None  # impostor pairs or non-mated searches
    tie_dependent_hit_count: int | None = (
        None  # the hits that depend on the mate winning a tie; None if ties were not counted
    )

    @property
    def has_few_false_accepts(self) -> bool:
        """Whether the value is based on fewer than MIN_FALSE_ACCEPTS false accepts.

        At a FAR or FPIR, the false accept budget is used if it is larger, because a strong model may reach 100% with
        fewer false accepts than the rate allows.
        """
        if self.impostor_count is None:
            return False
        if self.metric.is_false_accept_rate:
            return round(self.point_estimate * self.impostor_count) < MIN_FALSE_ACCEPTS
        if self.false_accept_count is None:
            return False
        budget = compute_false_accept_budget(self.operating_point or 0, self.impostor_count)
        return max(budget, self.false_accept_count) < MIN_FALSE_ACCEPTS

    def to_complement(self, metric: Metric) -> MetricValue:
        """Return 1 minus this value as a value of `metric`, with the same counts."""
        interval = [1 - bound for bound in reversed(self.interval)] if self.interval else None
        if self.range_maximum is not None:
            return replace(
                self, metric=metric, point_estimate=1 - self.range_maximum, range_maximum=1 - self.point_estimate
            )
        if self.hit_count is None or not self.attempt_count:
            return replace(self, metric=metric, point_estimate=1 - self.point_estimate, interval=interval)
        rate = (self.attempt_count - self.hit_count) / self.attempt_count
        return replace(self, metric=metric, point_estimate=rate, interval=interval)

    def compute_estimate(self, resampler: Resampler, evaluation: Evaluation) -> Estimate | None:
        """Return the estimate for a paired test, or None if the metric has no test or `evaluation` lacks the counts."""
        return (
            self.metric.compute_estimate(resampler, evaluation, self.operating_point or 0)
            if self.metric.compute_estimate
            else None
        )

    def to_record(self) -> dict[str, Cell]:
        """Return a CSV row. A value that is known only within a range has that range as its low and high."""
        is_exact = self.range_maximum is None
        low, high = (self.interval or (None, None)) if is_exact else (self.point_estimate, self.range_maximum)
        return {
            "figure": self.name,
            "at": self.operating_point,
            "value": self.point_estimate if is_exact else None,
            "low": low,
            "high": high,
            "threshold": self.threshold,
            "hits": self.hit_count,
            "attempts": self.attempt_count,
            "false_accepts": self.false_accept_count,
            "impostors": self.impostor_count,
        }

    @property
    def name(self) -> str:
        """The metric key and operating point, such as rank@1, tar@1e-6, dir@0.01 or eer."""
        return format_metric_name(self.metric.key, self.operating_point)

    @property
    def label(self) -> str:
        """The display name, such as 'TAR at FAR 1e-6'."""
        if self.operating_point is None:
            return self.metric.label
        return self.metric.label.format(
            f"{self.operating_point:,.0f}" if self.operating_point >= 1 else format_rate(self.operating_point)
        )

    @property
    def text(self) -> str:
        """The formatted value with its interval, and a mark if it is based on few false accepts."""
        if self.range_maximum is not None:
            return f"between {format_percent(self.point_estimate)} and {format_percent(self.range_maximum)}"
        mark = FEW_FALSE_ACCEPTS_MARK if self.has_few_false_accepts else ""
        return self.metric.format_value(self.point_estimate, self.interval) + mark


@dataclass
class MeanValue:
    """The mean of one metric over the sets of one gallery size, or over the partitions."""

    gallery_size: int  # the gallery size; 0 without a gallery
    values: list[MetricValue]

    @property
    def first_value(self) -> MetricValue:
        """The first of `values`, which all have the same name, label and metric."""
        return self.values[0]

    @property
    def range_maximum(self) -> float | None:
        """The mean of the values' upper bounds, or None if the values are exact."""
        bounds = [value.range_maximum for value in self.values if value.range_maximum is not None]
        return statistics.fmean(bounds) if bounds else None

    @property
    def interval(self) -> list[float] | None:
        """The means of the intervals' lower and upper bounds, which is a conservative interval for a mean."""
        intervals = [value.interval for value in self.values if value.interval]
        return [statistics.fmean(bounds) for bounds in zip(*intervals, strict=True)] or None

    @property
    def has_few_false_accepts(self) -> bool:
        return any(value.has_few_false_accepts for value in self.values)

    @property
    def point_estimates(self) -> list[float]:
        return [value.point_estimate for value in self.values]

    @property
    def mean(self) -> float:
        return statistics.fmean(self.point_estimates)

    @property
    def std(self) -> float:
        return statistics.stdev(self.point_estimates)

    def to_json(self) -> Json:
        json_data: Json = {"requested": self.gallery_size} if self.gallery_size else {}
        json_data |= {"metric": self.first_value.name, "count": len(self.values), "mean": self.mean}
        return json_data | {"std": self.std, "min": min(self.point_estimates), "max": max(self.point_estimates)}


def select_headline_means(means: list[MeanValue]) -> list[MeanValue]:
    """Return the `means` that the headline shows: the standard operating points, at the largest gallery size."""
    largest_size = max((mean.gallery_size for mean in means), default=0)
    means_by_metric: dict[Metric, list[MeanValue]] = {}
    for mean in means:
        if mean.gallery_size == largest_size:
            means_by_metric.setdefault(mean.first_value.metric, []).append(mean)
    selected_means = []
    for metric, metric_means in means_by_metric.items():
        metric_means.sort(key=lambda mean: mean.first_value.operating_point or 0)
        indices = metric.select_headline_indices([mean.first_value.operating_point for mean in metric_means])
        selected_means += [metric_means[index] for index in indices]
    return selected_means


@dataclass
class MetricRequest:
    """The ranks and rates to report, each in ascending order."""

    metadata: RunMetadata
    ranks: tuple[int, ...] = DEFAULT_RANKS
    fars: tuple[Decimal, ...] = DEFAULT_FARS
    fpirs: tuple[Decimal, ...] = ()
    resampler: Resampler | None = None  # None disables confidence intervals


@dataclass
class Summary(ABC):
    """The metric values of one type for one evaluation.

    It is serialised as one entry of the JSON list at `json_key`.
    """

    json_key: ClassVar[str]
    evaluation_field_name: ClassVar[str]  # the field of `Evaluation` that it is computed from
    evaluation: Evaluation

    @classmethod
    @abstractmethod
    def compute(cls, evaluation: Evaluation, request: MetricRequest) -> list[Self]:
        """Return the summaries of `evaluation`, whose `evaluation_field_name` must be set. Most types return one."""

    @classmethod
    def from_json(cls, evaluation: Evaluation, json_data: Json) -> Self:
        """Parse the output of `to_json`. Only the summary types that a result file can hold implement this."""
        raise NotImplementedError

    @abstractmethod
    def to_json(self) -> Json: ...

    @property
    @abstractmethod
    def values(self) -> list[MetricValue]: ...

    @property
    def derived_values(self) -> list[MetricValue]:
        """The values that reports show only on request, such as FNMR and AUC."""
        return []

    @classmethod
    @abstractmethod
    def build_tables(cls, summaries: Sequence[Self]) -> list[Table]:
        """Return the tables of --details."""

    def build_notes(self, metadata: RunMetadata) -> list[str]:
        """Return the notes that follow the headline table."""
        return []

    @classmethod
    def build_table(
        cls, title: str, header: list[str], summaries: Sequence[Self], format_rows: Callable[[Self], list[list[str]]]
    ) -> Table:
        """Return a table of the rows `format_rows(summary)` of each of `summaries`.

        Leading columns identify each row's evaluation.
        """
        evaluation_header, evaluation_cells = build_evaluation_columns([summary.evaluation for summary in summaries])
        summary_rows = zip(evaluation_cells, map(format_rows, summaries), strict=True)
        return Table(title, evaluation_header + header, [cells + row for cells, rows in summary_rows for row in rows])


def omit_none(**fields: object) -> Json:
    """Return the `fields` that are not None, as a JSON object."""
    return {key: value for key, value in fields.items() if value is not None}


def format_count(count: int | None) -> str:
    return "-" if count is None else f"{count:,}"


def format_count_of_total(count: int | None, total: int | None) -> str:
    return "" if count is None else f"{count:,} of {total:,}"


def compute_means(
    summaries: Sequence[Summary], *, include_ranges: bool = False, include_derived: bool = False
) -> list[MeanValue]:
    """Return the means, smallest gallery first. `include_ranges` adds the values that are known only within a range."""
    means_by_key: dict[tuple[int, str, bool], MeanValue] = {}
    for summary in summaries:
        gallery_size = summary.evaluation.requested_gallery_size
        for value in summary.values + (summary.derived_values if include_derived else []):
            is_exact = value.range_maximum is None
            if is_exact or include_ranges:
                means_by_key.setdefault(
                    (gallery_size, value.name, is_exact), MeanValue(gallery_size, [])
                ).values.append(value)
    return sorted(means_by_key.values(), key=lambda mean: mean.gallery_size)
