"""One model's value of one metric, as tables and comparisons use it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from megabench.metrics.intervals import Estimate, Resampler
from megabench.metrics.roc import compute_false_accept_budget
from megabench.results.evaluation import Evaluation
from megabench.results.metric_values import FEW_FALSE_ACCEPTS_NOTE, MeanValue, Metric, MetricValue
from megabench.tabular import format_scientific

type Estimator = Callable[[Resampler], Estimate | None]


TIE_TOLERANCE = 1e-13  # relative: above the rounding error of a mean, and below one count in a trillion


@dataclass(kw_only=True)
class ModelValue(MeanValue):
    """A metric's mean over evaluations, for all attempts or for one group's attempts."""

    name: str  # in the syntax of --figures
    label: str
    estimators: Sequence[Estimator] = ()  # their estimates are averaged; empty if there is no paired test
    section: str = ""  # such as 'Accuracy by race', for a value by group
    heading: str = ""  # within the section: the group's name, or that of a statistic
    is_standard_deviation: bool = False  # a standard deviation, for which lower is better regardless of the metric

    @staticmethod
    def from_evaluations(values: Sequence[tuple[Evaluation, MetricValue]]) -> ModelValue:
        evaluation, first_value = values[0]
        estimators = [partial(value.compute_estimate, evaluation=evaluation) for evaluation, value in values]
        return ModelValue(
            evaluation.requested_gallery_size,
            [value for _, value in values],
            name=first_value.name,
            label=first_value.label,
            estimators=estimators,
        )

    @property
    def metric(self) -> Metric:
        return self.first_value.metric

    @property
    def lower_is_better(self) -> bool:
        return self.is_standard_deviation or self.metric.lower_is_better

    def compute_estimate(self, resampler: Resampler) -> Estimate | None:
        estimates = [estimate for estimator in self.estimators if (estimate := estimator(resampler))]
        return Estimate.from_average(estimates) if estimates and len(estimates) == len(self.estimators) else None


def format_values(values: Sequence[ModelValue], shows_intervals: bool = False) -> list[str]:
    """Format the `values` of one metric in one notation, so that no column mixes percentages and fractions."""
    means_and_intervals = [(value.mean, value.interval if shows_intervals else None) for value in values]
    texts = [values[0].metric.format_value(*mean_and_interval) for mean_and_interval in means_and_intervals]
    if values[0].lower_is_better and any("e-" in text for text in texts):
        return [format_scientific(*mean_and_interval) for mean_and_interval in means_and_intervals]
    return texts


def build_few_false_accepts_notes(prefixed_values: Iterable[tuple[str, Sequence[ModelValue]]]) -> list[str]:
    """Return a list with the note that explains `FEW_FALSE_ACCEPTS_MARK`, or an empty list if no value has that mark.

    The note gives the false accept count of each metric, labelled with its prefix, such as a test set's name. The
    groups of one attribute are reported together, as a range.
    """
    values_by_label: dict[str, list[ModelValue]] = {}
    for prefix, model_values in prefixed_values:
        for value in model_values:
            values_by_label.setdefault(f"{prefix} {value.section or value.label}".lstrip(), []).append(value)
    clauses = []
    for label, values in values_by_label.items():
        counts = sorted(
            {
                _count_false_accepts(metric_value)
                for value in values
                for metric_value in value.values
                if metric_value.has_few_false_accepts
            }
        )
        if counts:
            clauses.append(f"{' to '.join(map(str, dict.fromkeys([counts[0], counts[-1]])))} for {label}")
    return [f"{FEW_FALSE_ACCEPTS_NOTE.removesuffix('.')}: {'; '.join(clauses)}."] if clauses else []


def _count_false_accepts(value: MetricValue) -> int:
    """Return the false accept count of `value`. At a target FAR or FPIR, it is at least the number that the rate
    allows.
    """
    impostor_count = value.impostor_count or 0
    if value.metric.is_false_accept_rate:
        return round(value.point_estimate * impostor_count)
    return max(compute_false_accept_budget(value.operating_point or 0, impostor_count), value.false_accept_count or 0)


def index_by_name(values: Iterable[ModelValue]) -> dict[str, ModelValue]:
    return {value.name: value for value in values}
