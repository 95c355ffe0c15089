"""Verification: TAR and FNMR at a FAR, the EER, AUC and d-prime, and the errors at a threshold."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Self

from megabench.metrics.curves import Curve
from megabench.metrics.intervals import Estimate, Resampler, estimate_accept_rate
from megabench.metrics.separation import ScoreMoments, compute_auc, compute_d_prime
from megabench.results.curve_points import (
    CurvePoint,
    build_unmeasurable_notes,
    complement_estimate,
    compute_fixed_threshold_point,
    create_eer_value,
    find_unmeasurable_rates,
    iterate_curve_points,
)
from megabench.results.evaluation import Evaluation, Json, RunMetadata
from megabench.results.influence import create_influence_note
from megabench.results.metric_values import Metric, MetricRequest, MetricValue, Summary, format_count, omit_none
from megabench.tabular import Table, format_rate


def _estimate_tar(resampler: Resampler, evaluation: Evaluation, far: float) -> Estimate | None:
    return (
        estimate_accept_rate(resampler, evaluation.verification, Decimal(str(far))) if evaluation.verification else None
    )


def _estimate_fnmr(resampler: Resampler, evaluation: Evaluation, far: float) -> Estimate | None:
    return complement_estimate(_estimate_tar(resampler, evaluation, far))


TAR = Metric(
    "tar", "TAR at FAR {}", compute_estimate=_estimate_tar, headline_value_count=3, min_headline_operating_point=1e-6
)
FNMR = Metric(
    "fnmr",
    "FNMR at FMR {}",
    lower_is_better=True,
    compute_estimate=_estimate_fnmr,
    headline_value_count=0,
    complement_of=TAR,
)
AUC = Metric("auc", "AUC", headline_value_count=0, is_rate=False)
D_PRIME = Metric("d_prime", "d-prime", headline_value_count=0, is_rate=False)
EER = Metric("eer", "EER", lower_is_better=True, is_false_accept_rate=True)
FAR_AT_THRESHOLD = Metric(
    "far_at_threshold",
    "FAR at the given threshold",
    lower_is_better=True,
    is_false_accept_rate=True,
    is_in_figures=False,
)
FRR_AT_THRESHOLD = Metric("frr_at_threshold", "FRR at the given threshold", lower_is_better=True, is_in_figures=False)


@dataclass
class VerificationSummary(Summary):
    json_key = "verification"
    evaluation_field_name = "verification"
    genuine_count: int
    impostor_count: int
    eer: float | None
    max_far: float | None  # None if the curve is complete
    points: list[CurvePoint]
    unmeasurable_fars: list[float]
    fixed_threshold_point: CurvePoint | None  # at --threshold
    auc: float | None = None
    d_prime: float | None = None

    @classmethod
    def compute(cls, evaluation: Evaluation, request: MetricRequest) -> list[Self]:
        curve = evaluation.verification
        assert curve
        roc = curve.roc
        summary = cls(
            evaluation,
            roc.genuine_count,
            roc.impostor_count,
            roc.eer,
            max_far=None if roc.is_complete else roc.max_far,
            points=list(iterate_curve_points(curve, request.fars, request)),
            unmeasurable_fars=find_unmeasurable_rates(curve, request.fars),
            fixed_threshold_point=compute_fixed_threshold_point(
                curve, request, are_both_sides_probes=evaluation.has_unordered_pairs and not evaluation.gallery
            ),
            auc=compute_auc(roc),
            d_prime=_compute_curve_d_prime(curve),
        )
        return [summary]

    @classmethod
    def from_json(cls, evaluation: Evaluation, json_data: Json) -> Self:
        pair_counts = json_data["genuine_pairs"], json_data["impostor_pairs"]

        def parse_point(point_json: Json) -> CurvePoint:
            return CurvePoint(
                point_json["threshold"], point_json["true_accepts"], point_json["false_accepts"], *pair_counts
            )

        points = [
            parse_point(point_json)._replace(
                target_rate=point_json["far"], true_accept_interval=point_json.get("interval")
            )
            for point_json in json_data["points"]
        ]
        summary = cls(
            evaluation, *pair_counts, json_data["eer"], json_data["depth"], points, json_data["not_measurable"], None
        )
        if threshold_point_json := json_data.get("at_threshold"):
            summary.fixed_threshold_point = parse_point(threshold_point_json)._replace(
                false_accept_interval=threshold_point_json.get("far_interval"),
                false_reject_interval=threshold_point_json.get("frr_interval"),
            )
        if "auc" in json_data:
            summary.auc, summary.d_prime = json_data["auc"], json_data.get("d_prime")
        elif curve := evaluation.verification:  # 0.2.0 and earlier stored neither the AUC nor d-prime
            summary.auc, summary.d_prime = compute_auc(curve.roc), _compute_curve_d_prime(curve)
        return summary

    def to_json(self) -> Json:
        json_data: Json = {
            "genuine_pairs": self.genuine_count,
            "impostor_pairs": self.impostor_count,
            "eer": self.eer,
            "depth": self.max_far,
            "points": [
                {"far": point.target_rate} | _serialise_outcomes(point) | omit_none(interval=point.true_accept_interval)
                for point in self.points
            ],
            "not_measurable": self.unmeasurable_fars,
            **omit_none(auc=self.auc, d_prime=self.d_prime),
        }
        if threshold_point := self.fixed_threshold_point:
            json_data["at_threshold"] = _serialise_outcomes(threshold_point) | {
                "far": threshold_point.false_accept_rate,
                "frr": threshold_point.false_reject_rate,
                **omit_none(
                    far_interval=threshold_point.false_accept_interval,
                    frr_interval=threshold_point.false_reject_interval,
                ),
            }
        return json_data

    @property
    def tar_values(self) -> list[MetricValue]:
        return [point.to_true_accept_value(TAR) for point in self.points]

    @property
    def values(self) -> list[MetricValue]:
        values = self.tar_values
        if self.eer is not None:
            values.append(create_eer_value(EER, self.eer, self.genuine_count, self.impostor_count))
        return values + (
            self.fixed_threshold_point.to_error_values(FAR_AT_THRESHOLD, FRR_AT_THRESHOLD)
            if self.fixed_threshold_point
            else []
        )

    @property
    def derived_values(self) -> list[MetricValue]:
        return [tar.to_complement(FNMR) for tar in self.tar_values] + [
            MetricValue(metric, None, value, attempt_count=self.genuine_count, impostor_count=self.impostor_count)
            for metric, value in ((AUC, self.auc), (D_PRIME, self.d_prime))
            if value is not None
        ]

    @classmethod
    def build_tables(cls, summaries: Sequence[Self]) -> list[Table]:
        header = ["genuine", "impostor", "EER %", "AUC", "d-prime", "lowest FAR"]
        pair_count_table = cls.build_table("Verification pairs", header, summaries, cls._format_pair_count_rows)
        if max_far := summaries[-1].max_far:
            pair_count_table.notes.append(
                f"The largest curves are counted to FAR {format_rate(max_far)}. --far goes deeper; --full gives "
                "the EER, AUC and d-prime too."
            )
        header = ["threshold", "true accepts", "false rejects", "false accepts", "true rejects", "FAR %", "FRR %"]
        threshold_table = cls.build_table("At the given threshold", header, summaries, cls._format_fixed_threshold_rows)
        return [pair_count_table, build_tar_table(summaries), threshold_table]

    def build_notes(self, metadata: RunMetadata) -> list[str]:
        notes = build_unmeasurable_notes("FAR", self.unmeasurable_fars, "impostor pairs", self.impostor_count)
        if (tar_values := self.tar_values) and (curve := self.evaluation.verification):
            headline_tar = tar_values[TAR.select_headline_indices([value.operating_point for value in tar_values])[0]]
            if note := create_influence_note(metadata, curve, tar_values, headline_tar):
                notes.insert(0, note)
        if self.eer is None and self.max_far:
            notes.append(
                f"The EER needs --full: without it, the curve is counted only to FAR {format_rate(self.max_far)}."
            )
        return notes

    def _format_pair_count_rows(self) -> list[list[str]]:
        texts_by_metric = {value.metric: value.text for value in self.values + self.derived_values}
        cells = [texts_by_metric.get(metric, "-") for metric in (EER, AUC, D_PRIME)]
        return [
            [f"{self.genuine_count:,}", f"{self.impostor_count:,}", *cells, format_rate(1 / self.impostor_count, 2)]
        ]

    def _format_fixed_threshold_rows(self) -> list[list[str]]:
        if not (threshold_point := self.fixed_threshold_point):
            return []
        false_rejects = self.genuine_count - threshold_point.true_accepts
        counts = [
            threshold_point.true_accepts,
            false_rejects,
            threshold_point.false_accepts,
            self.impostor_count - threshold_point.false_accepts,
        ]
        rate_cells = [value.text for value in threshold_point.to_error_values(FAR_AT_THRESHOLD, FRR_AT_THRESHOLD)]
        return [[repr(threshold_point.threshold), *map(format_count, counts), *rate_cells]]


def build_tar_table(summaries: Sequence[Summary]) -> Table:
    def format_rows(summary: Summary) -> list[list[str]]:
        return [
            [
                format_rate(value.operating_point),
                value.text,
                FNMR.format_value(value.to_complement(FNMR).point_estimate) if value.range_maximum is None else "-",
                "-" if value.threshold is None else repr(value.threshold),
                format_count(value.hit_count),
                format_count(value.false_accept_count),
            ]
            for value in summary.values
            if value.operating_point is not None
        ]

    header = ["FAR", "TAR %", "FNMR %", "threshold", "true accepts", "false accepts"]
    return Summary.build_table("Verification", header, summaries, format_rows)


def _compute_curve_d_prime(curve: Curve) -> float | None:
    """Return d-prime, or None unless `curve` is complete and has the impostor scores or their moments."""
    moments = curve.impostor_moments
    if moments is None and curve.top_pairs and curve.top_pairs.min_score == -math.inf:
        moments = ScoreMoments.from_scores(curve.top_pairs.score)
    return compute_d_prime(curve.attempts.score, moments) if moments and curve.roc.is_complete else None


def _serialise_outcomes(point: CurvePoint) -> Json:
    return {
        "threshold": point.threshold,
        "true_accepts": point.true_accepts,
        "false_accepts": point.false_accepts,
        "false_rejects": point.genuine_count - point.true_accepts,
        "true_rejects": point.impostor_count - point.false_accepts,
        "tar": point.true_accept_rate,
    }
