"""Points of a curve at a false accept rate or at a threshold, for verification and open-set identification."""

import math
from collections.abc import Iterator
from dataclasses import replace
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

from megabench.metrics.curves import Curve
from megabench.metrics.intervals import Estimate
from megabench.metrics.roc import OperatingPoint
from megabench.results.metric_values import Metric, MetricRequest, MetricValue
from megabench.tabular import format_rate


class CurvePoint(NamedTuple):
    """The counts of a curve at one threshold. The threshold is as displayed: a distance if the run's scores are
    distances.
    """

    threshold: float
    true_accepts: int
    false_accepts: int
    genuine_count: int
    impostor_count: int
    target_rate: float | None = None  # the FAR or FPIR that set the threshold; None if the user gave it
    true_accept_interval: list[float] | None = None  # of the TAR or DIR
    false_accept_interval: list[float] | None = None
    false_reject_interval: list[float] | None = None

    @property
    def true_accept_rate(self) -> float:
        return self.true_accepts / self.genuine_count

    @property
    def false_reject_rate(self) -> float:
        return (self.genuine_count - self.true_accepts) / self.genuine_count

    @property
    def false_accept_rate(self) -> float:
        return self.false_accepts / self.impostor_count

    def to_true_accept_value(self, metric: Metric) -> MetricValue:
        value = self._create_value(metric, self.true_accept_rate, self.true_accept_interval)
        return replace(value, hit_count=self.true_accepts, false_accept_count=self.false_accepts)

    def to_error_values(self, false_accept_metric: Metric, reject_metric: Metric) -> list[MetricValue]:
        false_accept_value = self._create_value(false_accept_metric, self.false_accept_rate, self.false_accept_interval)
        reject_value = self._create_value(reject_metric, self.false_reject_rate, self.false_reject_interval)
        return [
            replace(false_accept_value, false_accept_count=self.false_accepts),
            replace(reject_value, hit_count=self.true_accepts),
        ]

    def _create_value(self, metric: Metric, rate: float, interval: list[float] | None) -> MetricValue:
        return MetricValue(
            metric,
            self.target_rate,
            rate,
            interval,
            threshold=self.threshold,
            attempt_count=self.genuine_count,
            impostor_count=self.impostor_count,
        )


def create_curve_point(curve: Curve, point: OperatingPoint, request: MetricRequest) -> CurvePoint:
    threshold = request.metadata.to_user_scale(point.threshold)
    roc = curve.roc
    return CurvePoint(threshold, point.true_accepts, point.false_accepts, roc.genuine_count, roc.impostor_count)


def iterate_curve_points(curve: Curve, rates: tuple[Decimal, ...], request: MetricRequest) -> Iterator[CurvePoint]:
    """Yield a point of `curve` at each of the false accept `rates` that can be measured."""
    points_by_rate = {rate: point for rate in rates if curve.roc.is_measured(rate) and (point := curve.roc.at(rate))}
    intervals = (
        request.resampler.compute_accept_rate_intervals(curve, list(points_by_rate))
        if request.resampler and points_by_rate
        else []
    )
    for index, (rate, point) in enumerate(points_by_rate.items()):
        interval = intervals[index] if intervals else None
        yield create_curve_point(curve, point, request)._replace(target_rate=float(rate), true_accept_interval=interval)


def compute_fixed_threshold_point(
    curve: Curve, request: MetricRequest, *, are_both_sides_probes: bool = False
) -> CurvePoint | None:
    """Return the point at --threshold, with the intervals of both error rates, or None if there is no threshold.

    `are_both_sides_probes` is True if both images of every impostor pair are probes.
    """
    operating_point = curve.get_fixed_threshold_point()
    if not operating_point:
        return None
    curve_point = create_curve_point(curve, operating_point, request)
    if not (resampler := request.resampler):
        return curve_point
    false_accept_interval, false_reject_interval = resampler.compute_fixed_threshold_intervals(
        curve, are_both_sides_probes
    )
    return curve_point._replace(
        false_accept_interval=false_accept_interval, false_reject_interval=false_reject_interval
    )


def create_eer_value(metric: Metric, eer: float, genuine_count: int, impostor_count: int) -> MetricValue:
    return MetricValue(metric, None, eer, attempt_count=genuine_count, impostor_count=impostor_count)


def complement_estimate(estimate: Estimate | None) -> Estimate | None:
    """Return the estimate of 1 minus the rate.

    `contributions` and `score_sums` are only negated: the constant offset cancels in a paired test.
    """
    if estimate is None:
        return None
    return replace(
        estimate,
        rate=1 - estimate.rate,
        resampled_rates=1 - estimate.resampled_rates,
        contributions=-estimate.contributions,
        score_sums=-estimate.score_sums,
    )


def find_unmeasurable_rates(curve: Curve, rates: tuple[Decimal, ...]) -> list[float]:
    """Return the `rates` that allow less than one false accept on `curve`."""
    return [float(rate) for rate in rates if curve.roc.at(rate) is None]


def count_required_attempts(rate: float) -> int:
    """Return the number of impostor attempts at which `rate` allows one false accept."""
    return math.ceil(1 / Fraction(str(rate)))


def build_unmeasurable_notes(rate_name: str, rates: list[float], attempt_name: str, attempt_count: int) -> list[str]:
    """Return a note with the number of attempts that the highest of the unmeasurable `rates` requires."""
    if not rates:
        return []
    required_count = count_required_attempts(max(rates))
    return [
        f"{rate_name} {format_rate(max(rates))} would need {required_count:,} {attempt_name}, and there are "
        f"{attempt_count:,}."
    ]
