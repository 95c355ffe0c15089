"""Open-set identification: DIR and FNIR at an FPIR, and the errors at a threshold."""

from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Self

import numpy as np

from megabench.metrics.intervals import Estimate, Resampler, estimate_accept_rate
from megabench.metrics.ranks import Ranking
from megabench.results.curve_points import (
    CurvePoint,
    build_unmeasurable_notes,
    complement_estimate,
    compute_fixed_threshold_point,
    count_required_attempts,
    create_eer_value,
    find_unmeasurable_rates,
    iterate_curve_points,
)
from megabench.results.evaluation import Evaluation, Json, RunMetadata
from megabench.results.metric_values import (
    Metric,
    MetricRequest,
    MetricValue,
    Summary,
    format_count_of_total,
    omit_none,
)
from megabench.tabular import Table, format_rate


def _estimate_dir(resampler: Resampler, evaluation: Evaluation, fpir: float) -> Estimate | None:
    return estimate_accept_rate(resampler, evaluation.open_set, Decimal(str(fpir))) if evaluation.open_set else None


def _estimate_fnir(resampler: Resampler, evaluation: Evaluation, fpir: float) -> Estimate | None:
    return complement_estimate(_estimate_dir(resampler, evaluation, fpir))


DIR = Metric(
    "dir", "DIR at FPIR {}", compute_estimate=_estimate_dir, headline_value_count=2, min_headline_operating_point=1e-2
)
FNIR = Metric(
    "fnir",
    "FNIR at FPIR {}",
    lower_is_better=True,
    compute_estimate=_estimate_fnir,
    headline_value_count=0,
    complement_of=DIR,
)
OPEN_SET_EER = Metric(
    "open_set_eer", "Open-set EER", lower_is_better=True, is_false_accept_rate=True, headline_value_count=0
)
FPIR_AT_THRESHOLD = Metric(
    "fpir_at_threshold",
    "FPIR at the given threshold",
    lower_is_better=True,
    is_false_accept_rate=True,
    is_in_figures=False,
)
FNIR_AT_THRESHOLD = Metric(
    "fnir_at_threshold", "FNIR at the given threshold", lower_is_better=True, is_in_figures=False
)


@dataclass
class OpenSetSummary(Summary):
    json_key = "open_set"
    evaluation_field_name = "open_set"
    mated_count: int
    non_mated_count: int
    eer: float
    points: list[CurvePoint]
    hits_by_rank: list[dict[int, int]]  # for each point and rank, the accepted mated searches within that rank
    unmeasurable_fpirs: list[float]
    fixed_threshold_point: CurvePoint | None = None  # at --threshold

    @classmethod
    def compute(cls, evaluation: Evaluation, request: MetricRequest) -> list[Self]:
        curve, ranking = evaluation.open_set, evaluation.ranking
        assert curve and ranking
        roc = curve.roc
        assert roc.eer is not None
        points = list(iterate_curve_points(curve, request.fpirs, request))
        thresholds = [request.metadata.to_user_scale(point.threshold) for point in points]  # back to the stored scale
        summary = cls(
            evaluation,
            roc.genuine_count,
            roc.impostor_count,
            roc.eer,
            points,
            hits_by_rank=[_count_hits_by_rank(ranking, threshold, request.ranks) for threshold in thresholds],
            unmeasurable_fpirs=find_unmeasurable_rates(curve, request.fpirs),
            fixed_threshold_point=compute_fixed_threshold_point(curve, request),
        )
        return [summary]

    @classmethod
    def from_json(cls, evaluation: Evaluation, json_data: Json) -> Self:
        search_counts = json_data["mated"], json_data["non_mated"]

        def parse_point(point_json: Json) -> CurvePoint:
            return CurvePoint(point_json["threshold"], point_json["hits"], point_json["false_alarms"], *search_counts)

        points = [
            parse_point(point_json)._replace(
                target_rate=point_json["fpir"], true_accept_interval=point_json.get("interval")
            )
            for point_json in json_data["points"]
        ]
        hits_by_rank = [
            {entry["rank"]: entry["hits"] for entry in point_json["ranks"]} for point_json in json_data["points"]
        ]
        summary = cls(evaluation, *search_counts, json_data["eer"], points, hits_by_rank, json_data["not_measurable"])
        if threshold_point_json := json_data.get("at_threshold"):
            summary.fixed_threshold_point = parse_point(threshold_point_json)._replace(
                false_accept_interval=threshold_point_json.get("fpir_interval"),
                false_reject_interval=threshold_point_json.get("fnir_interval"),
            )
        return summary

    def to_json(self) -> Json:
        def serialise_counts(point: CurvePoint) -> Json:
            return {"threshold": point.threshold, "hits": point.true_accepts, "false_alarms": point.false_accepts}

        point_entries = [
            {"fpir": point.target_rate}
            | serialise_counts(point)
            | {"dir": point.true_accept_rate, "fnir": point.false_reject_rate}
            | {
                "ranks": [
                    {"rank": rank, "hits": hit_count, "dir": hit_count / self.mated_count}
                    for rank, hit_count in rank_hit_counts.items()
                ]
            }
            | omit_none(interval=point.true_accept_interval)
            for point, rank_hit_counts in zip(self.points, self.hits_by_rank, strict=True)
        ]
        json_data: Json = {"mated": self.mated_count, "non_mated": self.non_mated_count, "eer": self.eer}
        json_data |= {"points": point_entries, "not_measurable": self.unmeasurable_fpirs}
        if threshold_point := self.fixed_threshold_point:
            json_data["at_threshold"] = (
                serialise_counts(threshold_point)
                | {"fpir": threshold_point.false_accept_rate, "fnir": threshold_point.false_reject_rate}
                | omit_none(
                    fpir_interval=threshold_point.false_accept_interval,
                    fnir_interval=threshold_point.false_reject_interval,
                )
            )
        return json_data

    @property
    def values(self) -> list[MetricValue]:
        values = [point.to_true_accept_value(DIR) for point in self.points]
        values.append(create_eer_value(OPEN_SET_EER, self.eer, self.mated_count, self.non_mated_count))
        return values + (
            self.fixed_threshold_point.to_error_values(FPIR_AT_THRESHOLD, FNIR_AT_THRESHOLD)
            if self.fixed_threshold_point
            else []
        )

    @property
    def derived_values(self) -> list[MetricValue]:
        return [point.to_true_accept_value(DIR).to_complement(FNIR) for point in self.points]

    @classmethod
    def build_tables(cls, summaries: Sequence[Self]) -> list[Table]:
        header = ["FPIR", "DIR %", "FNIR %", "threshold", "hits", "false alarms", "EER %"]
        fpir_table = cls.build_table("Open-set identification at rank 1", header, summaries, cls._format_point_rows)
        header = ["threshold", "FPIR %", "FNIR %", "false alarms", "hits"]
        threshold_table = cls.build_table(
            "Open-set identification at the given threshold", header, summaries, cls._format_fixed_threshold_rows
        )
        return [fpir_table, threshold_table]

    def build_notes(self, metadata: RunMetadata) -> list[str]:
        return build_unmeasurable_notes("FPIR", self.unmeasurable_fpirs, "non-mated searches", self.non_mated_count)

    def _format_counts(self, point: CurvePoint) -> list[str]:
        hits_cell = format_count_of_total(point.true_accepts, self.mated_count)
        return [hits_cell, format_count_of_total(point.false_accepts, self.non_mated_count)]

    def _format_point_rows(self) -> list[list[str]]:
        eer_text = create_eer_value(OPEN_SET_EER, self.eer, self.mated_count, self.non_mated_count).text
        rows = [
            [format_rate(fpir), f"needs {count_required_attempts(fpir):,} searches", "-", "-", "-", "-", eer_text]
            for fpir in self.unmeasurable_fpirs
        ]
        for point in self.points:
            rate_cells = [point.to_true_accept_value(DIR).text, FNIR.format_value(point.false_reject_rate)]
            fpir_text = format_rate(point.target_rate or 0)
            rows.append([fpir_text, *rate_cells, repr(point.threshold), *self._format_counts(point), eer_text])
        return rows

    def _format_fixed_threshold_rows(self) -> list[list[str]]:
        if not (threshold_point := self.fixed_threshold_point):
            return []
        rate_cells = [value.text for value in threshold_point.to_error_values(FPIR_AT_THRESHOLD, FNIR_AT_THRESHOLD)]
        return [[repr(threshold_point.threshold), *rate_cells, *reversed(self._format_counts(threshold_point))]]


def _count_hits_by_rank(ranking: Ranking, threshold: float, ranks: tuple[int, ...]) -> dict[int, int]:
    is_accepted = ranking.trials.score >= threshold
    return {
        rank: int(np.count_nonzero(is_accepted & ranking.get_hit_mask(rank)))
        for rank in ranks
        if ranking.is_measured(rank)
    }
