"""K-fold verification accuracy, as reported for LFW and similar pair lists."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from megabench.metrics.accuracy import Accuracy
from megabench.metrics.intervals import Estimate, Resampler, compute_interval
from megabench.results.evaluation import Evaluation, Json, RunMetadata
from megabench.results.metric_values import Metric, MetricRequest, MetricValue, Summary, format_count, omit_none
from megabench.tabular import Table, format_percent


def _estimate_accuracy(resampler: Resampler, evaluation: Evaluation, _: float) -> Estimate | None:
    return evaluation.accuracy.compute_estimate(resampler) if evaluation.accuracy else None


ACCURACY = Metric("accuracy", "Accuracy", compute_estimate=_estimate_accuracy)


class AccuracyTotals(NamedTuple):
    fold_count: int
    pair_count: int
    correct_count: int
    mean: float
    std: float

    @classmethod
    def compute(cls, accuracy: Accuracy) -> Self:
        correct_count = int(accuracy.is_correct.sum())
        return cls(len(accuracy.thresholds), len(accuracy.is_correct), correct_count, accuracy.mean, accuracy.std)

    @classmethod
    def from_json(cls, json_data: Json) -> Self:
        return cls(json_data["folds"], json_data["pairs"], json_data["correct"], json_data["mean"], json_data["std"])

    def to_json(self) -> Json:
        counts = {"folds": self.fold_count, "pairs": self.pair_count, "correct": self.correct_count}
        return counts | {"mean": self.mean, "std": self.std}


class FoldAccuracy(NamedTuple):
    pair_count: int
    correct_count: int
    threshold: float


@dataclass
class AccuracySummary(Summary):
    json_key = "accuracy"
    evaluation_field_name = "accuracy"
    totals: AccuracyTotals
    folds: list[FoldAccuracy]
    interval: list[float] | None = None

    @classmethod
    def compute(cls, evaluation: Evaluation, request: MetricRequest) -> list[Self]:
        accuracy = evaluation.accuracy
        assert accuracy
        thresholds = request.metadata.to_user_scale(accuracy.thresholds)
        folds = map(
            FoldAccuracy, accuracy.fold_sizes.tolist(), accuracy.correct_counts_by_fold.tolist(), thresholds.tolist()
        )
        summary = cls(evaluation, AccuracyTotals.compute(accuracy), list(folds))
        if request.resampler:
            estimate = accuracy.compute_estimate(request.resampler)
            pair_count = summary.totals.pair_count
            summary.interval = compute_interval(
                estimate.rate, estimate.resampled_rates, estimate.identity_count, pair_count
            )
        return [summary]

    @classmethod
    def from_json(cls, evaluation: Evaluation, json_data: Json) -> Self:
        folds = [FoldAccuracy(fold["pairs"], fold["correct"], fold["threshold"]) for fold in json_data["by_fold"]]
        return cls(evaluation, AccuracyTotals.from_json(json_data), folds, json_data.get("interval"))

    def to_json(self) -> Json:
        folds = [
            {"pairs": fold.pair_count, "correct": fold.correct_count, "threshold": fold.threshold}
            for fold in self.folds
        ]
        return self.totals.to_json() | omit_none(by_fold=folds, interval=self.interval)

    @property
    def values(self) -> list[MetricValue]:
        totals = self.totals
        return [
            MetricValue(
                ACCURACY,
                None,
                totals.mean,
                self.interval,
                hit_count=totals.correct_count,
                attempt_count=totals.pair_count,
            )
        ]

    @classmethod
    def build_tables(cls, summaries: Sequence[Self]) -> list[Table]:
        mean_header = ["folds", "pairs", "correct", "mean %", "std"]
        fold_header = ["fold", "pairs", "correct", "%", "threshold"]
        return [
            cls.build_table("Accuracy", mean_header, summaries, cls._format_mean_rows),
            cls.build_table("Accuracy by fold", fold_header, summaries, cls._format_fold_rows),
        ]

    def build_notes(self, metadata: RunMetadata) -> list[str]:
        mean_text, std_text = (
            format_percent(self.totals.mean, decimal_places=3),
            format_percent(self.totals.std, decimal_places=3),
        )
        return [
            f"Accuracy is the mean of {self.totals.fold_count} folds: {mean_text}, with a standard deviation of "
            f"{std_text}."
        ]

    def _format_mean_rows(self) -> list[list[str]]:
        totals = self.totals
        count_cells = map(format_count, (totals.fold_count, totals.pair_count, totals.correct_count))
        return [[*count_cells, format_percent(totals.mean, self.interval), format_percent(totals.std)]]

    def _format_fold_rows(self) -> list[list[str]]:
        return [
            [
                str(fold_number),
                f"{pair_count:,}",
                f"{correct_count:,}",
                format_percent(correct_count / pair_count),
                repr(threshold),
            ]
            for fold_number, (pair_count, correct_count, threshold) in enumerate(self.folds, 1)
        ]
