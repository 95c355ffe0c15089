"""The partial area under each quality measure's error-versus-discard curve."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from megabench.results.evaluation import Evaluation, Json
from megabench.results.metric_values import Metric, MetricRequest, MetricValue, Summary, format_count_of_total
from megabench.tabular import Table, format_percent, shorten_text


def create_pauc_metric(measure_name: str) -> Metric:
    """Return the pAUC metric of the quality measure `measure_name`, with a key such as pauc_norm."""
    key = re.sub(r"\W+", "_", f"pauc {measure_name.lower()}").rstrip("_")
    return Metric(key, f"EDC pAUC by {shorten_text(measure_name)}", lower_is_better=True)


@dataclass
class QualitySummary(Summary):
    """The pAUC of one quality measure over all the run's genuine pairs. Only the main evaluation holds the curves."""

    json_key = "quality"
    evaluation_field_name = "discard_curves"
    measure_name: str
    threshold: float  # on the user's scale
    pair_count: int
    error_count: int  # before any pair is discarded
    discard_limit: float
    pauc: float
    best_pauc: float

    @classmethod
    def compute(cls, evaluation: Evaluation, request: MetricRequest) -> list[Self]:
        return [
            cls(
                evaluation,
                curve.name,
                request.metadata.to_user_scale(curve.threshold),
                int(curve.remaining_pair_counts[0]),
                int(curve.remaining_error_counts[0]),
                curve.discard_limit,
                curve.pauc,
                curve.best_pauc,
            )
            for curve in evaluation.discard_curves
        ]

    @classmethod
    def from_json(cls, evaluation: Evaluation, json_data: Json) -> Self:
        keys = ("name", "threshold", "genuine_pairs", "false_rejects", "limit", "pauc", "best")
        return cls(evaluation, *(json_data[key] for key in keys))

    def to_json(self) -> Json:
        return {
            "name": self.measure_name,
            "threshold": self.threshold,
            "genuine_pairs": self.pair_count,
            "false_rejects": self.error_count,
            "starting_error": self.error_count / self.pair_count,
            "limit": self.discard_limit,
            "pauc": self.pauc,
            "best": self.best_pauc,
        }

    @property
    def values(self) -> list[MetricValue]:
        metric = create_pauc_metric(self.measure_name)
        return [MetricValue(metric, None, self.pauc, threshold=self.threshold, attempt_count=self.pair_count)]

    @classmethod
    def build_tables(cls, summaries: Sequence[Self]) -> list[Table]:
        first_summary = summaries[0]
        constant_quality_pauc = first_summary.discard_limit * first_summary.error_count / first_summary.pair_count
        rows = [
            [summary.measure_name, f"{summary.pauc:.6f}", f"{summary.pauc - summary.best_pauc:.6f}"]
            for summary in summaries
        ]
        notes = [
            f"At the threshold {first_summary.threshold:.6g}, "
            f"{format_count_of_total(first_summary.error_count, first_summary.pair_count)} genuine pairs are errors "
            f"({format_percent(first_summary.error_count / first_summary.pair_count)}%).",
            f"The best possible pAUC is {first_summary.best_pauc:.6f}, and a constant quality gives "
            f"{constant_quality_pauc:.6f}.",
        ]
        title = f"Error versus discard, to {100 * first_summary.discard_limit:g}% of the genuine pairs"
        return [Table(title, ["quality", "pAUC", "above the best"], rows, notes)]
