"""Error breakdowns: metrics for each group of probes, at one shared threshold."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass, replace
from decimal import Decimal
from itertools import pairwise
from pathlib import Path

import numpy as np

from megabench.arrays import Array
from megabench.datasets.attributes import get_group_sort_key, read_attributes
from megabench.errors import MegabenchError
from megabench.io.keys import FGNET_NAME_PATTERN, Keys
from megabench.metrics.curves import Curve, FixedThreshold
from megabench.metrics.intervals import Resampler, compute_interval
from megabench.metrics.ranks import Ranking
from megabench.metrics.roc import compute_false_accept_budget
from megabench.options.groups import FailurePolicy, ScoreMetric
from megabench.results.evaluation import CandidateType, Evaluation, ImageTable, Json, ResamplingUnit
from megabench.results.groups import GroupSummary
from megabench.results.result import Result
from megabench.tabular import Cell, Report, Table, format_percent, format_rate

DEFAULT_FAR = Decimal("1e-3")
AGE_GAP_EDGES_YEARS = (0, 5, 10, 20, 30)
MAX_GROUPS_WITH_INTERVALS = 100  # groups of one attribute; each interval takes a thousand resamples
MAX_TABLE_ROWS = 25
CSV_COLUMNS = (
    "attribute", "group", "probes", "trials", "hits", "rank_1", "rank_1_low", "rank_1_high", "threshold", "far_against",
    "impostor_pairs", "false_accepts", "far", "far_low", "far_high", "genuine_pairs", "false_rejects", "frr", "frr_low",
    "frr_high",
)  # fmt: skip
ACCURACY_COLUMNS = ("pairs", "correct", "accuracy")
# The options that control how a MegaFace run reads its probes, each with the equivalent flag of all-vs-all.
PROBE_INPUT_FLAGS = {
    "labels": "--labels",
    "probe_keys": "--keys",
    "ending": "--ending",
    "dim": "--dim",
    "feature_columns": "--feature-columns",
    "label_level": "--label-level",
}
CONVENTION_DEFAULTS = {"metric": ScoreMetric.COSINE, "failed": FailurePolicy.STOP}  # by option name


@dataclass(repr=False)
class Breakdown(Report):
    group_summary: GroupSummary | None  # the per-group rates that the run itself counted

    def build_tables(self) -> list[Table]:
        summary = self.summary
        impostor_description = summary["far_against"]
        tables = []
        for attribute, group_records in summary["attributes"].items():
            rate_header = ["pairs", "accuracy %"] if "pairs" in group_records[0] else ["trials", "rank 1 %"]
            header = [attribute, "probes", *rate_header, f"FAR against {impostor_description}", "FRR %"]
            tables.append(
                Table(
                    f"{summary['name']} by {attribute}", header, list(map(_format_row, group_records[:MAX_TABLE_ROWS]))
                )
            )
            if len(group_records) > MAX_TABLE_ROWS:
                tables[-1].notes.append(
                    f"The first {MAX_TABLE_ROWS} of {len(group_records):,}; --json and --format csv give them all."
                )
        if "threshold" in summary:
            threshold = summary["threshold"]
            far = format_rate(summary["far"], 3)
            tables[-1].notes.append(f"FAR and FRR are at the threshold {threshold!r}; the overall FAR is {far}.")
        if command := summary.get("groups_command"):
            tables[0].notes.append(
                f"FAR within a group can be far higher than against {impostor_description}. This counts it:"
            )
            tables[0].notes.append(command)
        return (self.group_summary.build_tables() if self.group_summary else []) + tables

    def build_records(self) -> list[dict[str, Cell]]:
        summary = self.summary
        records = list(_iterate_group_records(self.group_summary)) if self.group_summary else []
        shared_fields = {"threshold": summary.get("threshold"), "far_against": summary["far_against"]}
        for attribute, groups in summary["attributes"].items():
            records += [
                {"attribute": attribute} | group | shared_fields | _get_interval_fields("rank_1", group.get("interval"))
                for group in groups
            ]
        columns = CSV_COLUMNS + ACCURACY_COLUMNS if "pairs" in records[-1] else CSV_COLUMNS
        return [{column: record.get(column) for column in columns} for record in records]


def _iterate_group_records(group_summary: GroupSummary) -> Iterator[Json]:
    """Yield a record for each ordered pair of groups. A group's record against itself includes its genuine pairs."""
    for attribute in group_summary.attributes:
        for group in attribute.groups:
            for other_name, far in group.far_by_other_group.items():
                record: Json = {"attribute": attribute.name, "group": group.name, "far_against": f"group {other_name}"}
                record |= {"threshold": group_summary.threshold, "impostor_pairs": far.pair_count}
                record |= {"false_accepts": far.error_count, "far": far.rate} | _get_interval_fields(
                    "far", far.interval
                )
                if other_name == group.name:
                    frr = group.frr
                    record |= {"genuine_pairs": frr.pair_count, "false_rejects": frr.error_count, "frr": frr.rate}
                    record |= _get_interval_fields("frr", frr.interval)
                    if accuracy := group.accuracy:
                        record |= {
                            "pairs": accuracy.pair_count,
                            "correct": accuracy.correct_count,
                            "accuracy": accuracy.mean,
                        }
                yield record


def _get_interval_fields(rate_name: str, interval: list[float] | None) -> Json:
    low, high = interval or (None, None)
    return {f"{rate_name}_low": low, f"{rate_name}_high": high}


def compute_breakdown(result: Result, attributes: object = None, far: Decimal | None = None) -> Breakdown:
    """Return the metrics of `result` for each group of `attributes`, and for each identity or pair.

    An attempt counts for its probe's group. An unordered genuine pair counts for the groups of both its images.
    """
    images = result.images
    evaluation = result.get_main_evaluation(lambda evaluation: evaluation.ranking or evaluation.verification)
    if images is None or evaluation is None:
        raise MegabenchError(
            f"{result.name} does not record the identity of each attempt, which a breakdown needs. "
            "For devkit results, include the matches files."
        )
    summary: Json = {"name": result.name, "synthetic": result.is_synthetic} | evaluation.to_json()
    summary |= result.groups.to_json() if result.groups else {}
    summary["far_against"] = _describe_impostors(result)
    shared_threshold = _choose_shared_threshold(evaluation.verification, far) if evaluation.verification else None
    if evaluation.verification and shared_threshold:
        summary["threshold"] = result.metadata.to_user_scale(shared_threshold.threshold)
        summary["far"] = int(shared_threshold.false_accepts.sum()) / evaluation.verification.roc.impostor_count
    counts_by_image = _count_by_image(images, evaluation, shared_threshold)

    ranking = evaluation.ranking
    resampler = Resampler(images.identity, 0)
    groups_by_attribute = {}
    for attribute_name, attribute_values in _read_attribute_values(images, attributes).items():
        groups_by_attribute[attribute_name] = _sum_by_group(attribute_values, counts_by_image)
        if ranking and len(groups_by_attribute[attribute_name]) <= MAX_GROUPS_WITH_INTERVALS:
            for group_record in groups_by_attribute[attribute_name]:
                group_record |= _compute_rank_1_fields(
                    ranking, attribute_values[ranking.trials.probe] == group_record["group"], resampler
                )
    if groups_by_attribute.keys() - {
        attribute.name for attribute in (result.groups.attributes if result.groups else ())
    }:
        summary["groups_command"] = _suggest_groups_command(result, attributes, summary.get("threshold"))
    if ranking and all(fgnet_matches := [FGNET_NAME_PATTERN.search(key) for key in images.key]):
        groups_by_attribute["age gap"] = _group_by_age_gap(
            np.array([int(match[2]) for match in fgnet_matches if match]), ranking, resampler
        )
    unit_name = "pair" if result.metadata.resampling_unit is ResamplingUnit.PAIRS else "identity"
    groups_by_attribute[unit_name] = sorted(_sum_by_group(images.label, counts_by_image), key=_get_worst_first_sort_key)
    return Breakdown(summary | {"attributes": groups_by_attribute}, result.groups)


def _describe_impostors(result: Result) -> str:
    if result.metadata.is_pair_list:
        return "listed images"
    return "distractors" if result.metadata.candidate_type is CandidateType.DISTRACTOR else "everyone"


def _suggest_groups_command(result: Result, attributes: object, threshold: float | None) -> str:
    """Return a command line that counts the FAR within each group.

    It is the command of `result` if that accepts --attributes and has labelled impostors. Otherwise, it is all-vs-all
    on the same probes.
    """
    options, command = result.options, result.metadata.command
    command_prefix = f"{command} ..."
    if result.metadata.candidate_type is CandidateType.DISTRACTOR or "attributes" not in options:
        # all-vs-all takes no probe list, and would need every option of a model.
        is_file_equal_to_probes = not (options.get("probe_list") or options.get("model"))
        arguments = ["all-vs-all", (is_file_equal_to_probes and options.get("probes")) or "FEATURES"]
        for name, flag in PROBE_INPUT_FLAGS.items() if is_file_equal_to_probes else ():
            arguments += [flag, options[name]] if options.get(name) else []
        for name, default in CONVENTION_DEFAULTS.items():
            arguments += [f"--{name}", options[name]] if options.get(name, default) != default else []
        command_prefix = shlex.join(map(str, arguments))
    attributes_argument = shlex.quote(str(attributes)) if isinstance(attributes, Path) else "FILE"
    return f"megabench {command_prefix} --attributes {attributes_argument}" + (
        "" if threshold is None else f" --threshold {threshold!r}"
    )


def _count_by_image(
    images: ImageTable, evaluation: Evaluation, shared_threshold: FixedThreshold | None
) -> dict[str, Array]:
    def count_occurrences(rows: Array) -> Array:
        return np.bincount(rows.ravel(), minlength=len(images))

    probe_rows = (
        np.flatnonzero(evaluation.nearest.searched_mask) if evaluation.nearest else np.arange(images.probe_count)
    )
    counts = {"probes": count_occurrences(probe_rows)}
    if ranking := evaluation.ranking:
        counts["trials"] = count_occurrences(ranking.trials.probe)
        counts["hits"] = count_occurrences(ranking.trials.probe[ranking.get_hit_mask(1)])
    if accuracy := evaluation.accuracy:
        counts["pairs"] = count_occurrences(accuracy.probe)
        counts["correct"] = count_occurrences(accuracy.probe[accuracy.is_correct])
    if (curve := evaluation.verification) and shared_threshold:
        attempts = curve.attempts
        pair_image_rows = np.stack(
            [attempts.probe, attempts.enrolled] if evaluation.has_unordered_pairs else [attempts.probe]
        )
        counts["genuine_pairs"] = count_occurrences(pair_image_rows)
        counts["false_rejects"] = count_occurrences(pair_image_rows[:, attempts.score < shared_threshold.threshold])
        counts["impostor_pairs"] = curve.impostor_counts
        counts["false_accepts"] = shared_threshold.false_accepts
    return counts


def _get_worst_first_sort_key(group_record: Json) -> tuple[float, float]:
    rate: float = group_record["accuracy"] if "accuracy" in group_record else group_record.get("rank_1", 1)
    return rate, -group_record.get("frr", 0)


def _choose_shared_threshold(curve: Curve, far: Decimal | None) -> FixedThreshold | None:
    """Return the run's --threshold if it has one and `far` is None. Otherwise, return the lowest threshold that
    satisfies `far` (or `DEFAULT_FAR`) among those that have per-probe false accept counts.
    """
    if (curve.fixed_threshold and not far) or not len(curve.tabulated_thresholds):
        return curve.fixed_threshold
    if far and not curve.roc.is_measured(far):
        max_far = format_rate(curve.roc.max_far)
        raise MegabenchError(
            f"The result was counted only to FAR {max_far}, so it has no threshold at {format_rate(float(far))}. "
            f"Pass --far {max_far}, or repeat the run with --full."
        )
    budget = compute_false_accept_budget(far or DEFAULT_FAR, curve.roc.impostor_count)
    threshold_index = max(0, int(np.searchsorted(curve.false_accept_table.sum(axis=0), budget, "right")) - 1)
    return FixedThreshold(
        float(curve.tabulated_thresholds[threshold_index]), curve.false_accept_table[:, threshold_index]
    )


def _read_attribute_values(images: ImageTable, attributes: object) -> dict[str, Array]:
    if attributes is None:
        return {}
    return read_attributes(attributes, Keys(images.key, "the probes") if images.has_keys else None, images.label)


def _sum_by_group(attribute_values: Array, counts_by_image: dict[str, Array]) -> list[Json]:
    group_names, group_indices = np.unique(attribute_values.astype(str), return_inverse=True)
    sums = {
        name: np.bincount(group_indices, image_counts).astype(np.int64).tolist()
        for name, image_counts in counts_by_image.items()
    }
    group_records = [
        {"group": name} | {count_name: totals[index] for count_name, totals in sums.items()}
        for index, name in enumerate(group_names.tolist())
    ]
    for group in group_records:
        for rate_key, numerator_key, denominator_key in (
            ("rank_1", "hits", "trials"),
            ("accuracy", "correct", "pairs"),
            ("far", "false_accepts", "impostor_pairs"),
            ("frr", "false_rejects", "genuine_pairs"),
        ):
            if group.get(denominator_key):
                group[rate_key] = group[numerator_key] / group[denominator_key]
    return sorted(group_records, key=lambda group: get_group_sort_key(group["group"]))


def _compute_rank_1_fields(ranking: Ranking, trial_mask: Array, resampler: Resampler) -> Json:
    if not trial_mask.any():
        return {}
    group_ranking = replace(ranking, trials=ranking.trials.take(trial_mask), rank=ranking.rank[trial_mask])
    trial_count, hit_count = len(group_ranking.rank), int(group_ranking.get_hit_mask(1).sum())
    interval = compute_interval(
        hit_count / trial_count,
        resampler.resample_rank_rates(group_ranking, [1])[0],
        resampler.count_identities(group_ranking.trials.probe),
        trial_count,
    )
    return {"trials": trial_count, "hits": hit_count, "rank_1": hit_count / trial_count, "interval": interval}


def _group_by_age_gap(ages: Array, ranking: Ranking, resampler: Resampler) -> list[Json]:
    gap_bin_indices = (
        np.searchsorted(
            AGE_GAP_EDGES_YEARS, np.abs(ages[ranking.trials.probe] - ages[ranking.trials.enrolled]), "right"
        )
        - 1
    )
    names = [f"{low} to {high - 1} years" for low, high in pairwise(AGE_GAP_EDGES_YEARS)] + [
        f"{AGE_GAP_EDGES_YEARS[-1]} years or more"
    ]
    return [
        {"group": name} | rank_1_fields
        for index, name in enumerate(names)
        if (rank_1_fields := _compute_rank_1_fields(ranking, gap_bin_indices == index, resampler))
    ]


def _format_row(group_record: Json) -> list[str]:
    count_key, rate_key = ("pairs", "accuracy") if "pairs" in group_record else ("trials", "rank_1")
    count_cells = [f"{group_record[key]:,}" if key in group_record else "-" for key in ("probes", count_key)]
    return [
        group_record["group"],
        *count_cells,
        format_percent(group_record[rate_key], group_record.get("interval")) if rate_key in group_record else "-",
        format_rate(group_record["far"], 3) if "far" in group_record else "-",
        format_percent(group_record["frr"]) if "frr" in group_record else "-",
    ]
