"""Paired differences between models over the same resamples, and the identities and trials that differ most."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from megabench.arrays import Array
from megabench.errors import MegabenchError
from megabench.metrics.intervals import ALPHA
from megabench.metrics.ranks import FAILED_RANK, Ranking
from megabench.reports.model_values import TIE_TOLERANCE, ModelValue, build_few_false_accepts_notes, format_values
from megabench.reports.paired_results import (
    ComparedModel,
    PairedResults,
    collect_warnings,
    format_warnings,
    get_image_table,
    join_warnings,
)
from megabench.results.discovery import is_unidentifiable_pair_list
from megabench.results.evaluation import ImageTable, Json
from megabench.results.metric_values import FEW_FALSE_ACCEPTS_MARK, SCIENTIFIC_NOTATION_NOTE
from megabench.results.result import Result
from megabench.tabular import Cell, Report, Table, format_scientific, get_natural_sort_key, shorten_text
from megabench.workers import limit_blas_threads

MAX_CHANGE_ROWS = 10


class SortedTrials(NamedTuple):
    """A model's trials, in the same order for every model."""

    ranking: Ranking
    probe: Array
    mate: Array
    rank: Array


def sort_trials(ranking: Ranking, shared_image_rows: Array) -> SortedTrials:
    """Return the trials of `ranking` in the shared order.

    `shared_image_rows` maps its image rows to the shared image rows.
    """
    probe = shared_image_rows[ranking.trials.probe]
    mate = shared_image_rows[ranking.trials.enrolled]
    order = np.argsort(probe * len(shared_image_rows) + mate, kind="stable")
    return SortedTrials(ranking, probe[order], mate[order], ranking.rank[order])


def find_changed_identities(images: ImageTable, a: SortedTrials, b: SortedTrials) -> list[Json]:
    """Return the identities whose rank-1 hit counts differ most between `a` and `b`."""
    identity = images.identity[a.probe]
    trial_counts = np.bincount(identity)
    hits_a = np.bincount(identity[a.rank == 1], minlength=len(trial_counts))
    hits_b = np.bincount(identity[b.rank == 1], minlength=len(trial_counts))
    label_by_identity = dict(zip(images.identity.tolist(), images.label, strict=True))
    return [
        {
            "label": label_by_identity[identity_index],
            "trials": int(trial_counts[identity_index]),
            "hits_a": int(hits_a[identity_index]),
            "hits_b": int(hits_b[identity_index]),
        }
        for identity_index in _argsort_nonzero_descending(np.abs(hits_a - hits_b))[:MAX_CHANGE_ROWS].tolist()
    ]


def find_changed_trials(images: ImageTable, a: SortedTrials, b: SortedTrials) -> list[Json]:
    """Return the trials with the largest ratio of their two ranks, at most one for each probe."""
    rank_cap = min(a.ranking.max_rank, b.ranking.max_rank) + 1
    order = _argsort_nonzero_descending(np.abs(np.log(np.minimum(a.rank, rank_cap) / np.minimum(b.rank, rank_cap))))
    _, first_index_per_probe = np.unique(a.probe[order], return_index=True)
    return [
        {
            "probe": images.key[a.probe[trial_index]],
            "mate": images.key[a.mate[trial_index]],
            "rank_a": format_rank(a.ranking, a.rank[trial_index]),
            "rank_b": format_rank(b.ranking, b.rank[trial_index]),
        }
        for trial_index in order[np.sort(first_index_per_probe)[:MAX_CHANGE_ROWS]]
    ]


def build_change_tables(changes: Json) -> list[Table]:
    model_names = f"a: {changes['a']}, b: {changes['b']}"
    identity_rows = [
        [entry["label"], *(f"{entry[key]:,}" for key in ("trials", "hits_a", "hits_b"))] for entry in changes["people"]
    ]
    trial_rows = [[entry["probe"], entry["mate"], entry["rank_a"], entry["rank_b"]] for entry in changes["trials"]]
    tables = [
        Table(
            f"People whose rank 1 changed most ({model_names})", ["person", "trials", "hits a", "hits b"], identity_rows
        ),
        Table(f"Trials whose rank changed most ({model_names})", ["probe", "mate", "rank a", "rank b"], trial_rows),
    ]
    return [table for table in tables if table.rows]


def format_rank(ranking: Ranking, rank: int) -> str:
    if rank == FAILED_RANK:
        return "failed"
    return f"{rank:,}" if rank <= ranking.max_rank else f"over {ranking.max_rank:,}"


def _argsort_nonzero_descending(magnitudes: Array) -> Array:
    """Return the indices of the non-zero `magnitudes`, largest first."""
    nonzero_indices = np.flatnonzero(magnitudes)
    return nonzero_indices[np.argsort(-magnitudes[nonzero_indices], kind="stable")]


@dataclass(repr=False)
class Comparison(Report):
    """A comparison of two results: every metric, and the identities on which they differ."""

    values: dict[str, dict[str, ModelValue]]  # by metric name, and then by model

    def build_tables(self) -> list[Table]:
        rows = []
        for entry in self.summary["comparisons"]:
            texts = self._format_values(entry["metric"])
            value = self.values[entry["metric"]][entry["a"]]
            rows.append([value.label, texts[entry["a"]], texts[entry["b"]], *_format_paired_test_cells(entry, value)])
        first_entry = self.summary["comparisons"][0]
        title = (
            f"Paired differences in points{self._format_gallery_size()} (a: {first_entry['a']}, b: {first_entry['b']})"
        )
        header = ["figure", "a %", "b %", "a - b", "95% low", "95% high", "p", "a is"]
        change_tables = [table for entry in self.summary["changes"] for table in build_change_tables(entry)]
        return [Table(title, header, rows, self._build_table_notes()), *change_tables]

    def build_records(self) -> list[dict[str, Cell]]:
        records = []
        for entry in self.summary["comparisons"]:
            low, high = entry["interval"] or (None, None)
            records.append(
                {"a": entry["a"], "b": entry["b"], "figure": entry["metric"], "distractors": entry.get("distractors")}
                | {key: entry[key] for key in ("rate_a", "rate_b", "difference")}
                | {"low": low, "high": high, "p": entry["p"], "few_false_accepts": int(entry["few_false_accepts"])}
                | {f"warnings_{side}": join_warnings(self.summary["warnings"], entry[side]) for side in "ab"}
            )
        return records

    def _format_values(self, metric_name: str) -> dict[str, str]:
        """Return each model's formatted value of `metric_name`, by model name."""
        values = self.values[metric_name]
        return {
            model: text + FEW_FALSE_ACCEPTS_MARK * value.has_few_false_accepts
            for (model, value), text in zip(values.items(), format_values(list(values.values())), strict=True)
        }

    def _build_table_notes(self) -> list[str]:
        values_by_label = {
            values[0].label: values
            for values in (list(value_by_model.values()) for value_by_model in self.values.values())
        }
        notes = build_few_false_accepts_notes(("", values) for values in values_by_label.values())
        if any("e-" in text for values in values_by_label.values() for text in format_values(values)):
            notes.append(SCIENTIFIC_NOTATION_NOTE)
        if unitless_labels := [label for label, values in values_by_label.items() if not values[0].metric.is_rate]:
            notes.append(f"Not in percent: {'; '.join(unitless_labels)}.")
        return [*self.summary["notes"], *notes, *format_warnings(self.summary["warnings"])]

    def _format_gallery_size(self) -> str:
        distractor_count = self.summary["comparisons"][0].get("distractors")
        return f", with {distractor_count:,} distractors" if distractor_count else ""


@dataclass(repr=False)
class ReferenceComparison(Comparison):
    """A comparison of many results with one reference: a table for each metric."""

    reference_description: str  # such as 'the baseline'

    def build_tables(self) -> list[Table]:
        tables = [self._build_table(metric_name) for metric_name in self.values]
        tables[-1].notes = [
            *self._build_table_notes(),
            "The --figures option selects others. Compare two results to see on whom.",
        ]
        return tables

    def _build_table(self, metric_name: str) -> Table:
        reference_name = self.summary["reference"]
        entry_by_model = {entry["a"]: entry for entry in self.summary["comparisons"] if entry["metric"] == metric_name}
        values = self.values[metric_name]
        texts = self._format_values(metric_name)
        ranked_means = sorted(
            (value.mean for value in values.values()), reverse=not values[reference_name].lower_is_better
        )
        rows = []
        for model_name in sorted(values, key=get_natural_sort_key):
            paired_test_cells = ["-", "-", "-", "-", self.reference_description]
            if model_name in entry_by_model:
                paired_test_cells = _format_paired_test_cells(entry_by_model[model_name], values[model_name])
            rows.append(
                [
                    shorten_text(model_name),
                    str(1 + np.argmax(np.isclose(ranked_means, values[model_name].mean, rtol=TIE_TOLERANCE, atol=0))),
                    texts[model_name],
                    *paired_test_cells,
                ]
            )
        subject = f"{values[reference_name].label}{self._format_gallery_size()}"
        title = f"{subject}, against {self.reference_description}: {shorten_text(reference_name)}"
        value_header = "%" if values[reference_name].metric.is_rate else "value"
        return Table(title, ["model", "place", value_header, "difference", "95% low", "95% high", "p", "is"], rows)


@limit_blas_threads()  # the matrix products are too small to benefit from threads
def compare_results(
    results: list[Result],
    distractor_count: int | None = None,
    seed: int = 0,
    baseline: Result | None = None,
    metric_names: Sequence[str] = (),
    attribute: str | None = None,
) -> Comparison:
    """Compare two results with each other, or each result with a reference.

    A reference is used if `baseline` is given or there are more than two results. It is `baseline`, or else the best
    result by the first metric.
    """
    if len(results) < 2:
        raise MegabenchError("A comparison needs at least two results.")
    uses_reference_layout = baseline is not None or len(results) > 2
    if uses_reference_layout:
        results = sorted(results, key=lambda result: get_natural_sort_key(result.name))
    paired_results = PairedResults(results, distractor_count, seed)
    metric_names = _select_metrics(paired_results, metric_names, attribute, selects_only_primary=uses_reference_layout)
    if baseline is not None:
        reference = next(model for model in paired_results.models if model.result is baseline)
    else:
        reference = (
            paired_results.get_best_model(metric_names[0]) if uses_reference_layout else paired_results.models[1]
        )
    other_models = [model for model in paired_results.models if model is not reference]

    summary = {
        "comparisons": [
            _compute_difference(paired_results, model, reference, metric_name)
            for model in other_models
            for metric_name in metric_names
        ],
        "changes": _find_rank_changes(paired_results, other_models, reference),
        "synthetic": any(result.is_synthetic for result in results),
        "notes": _build_notes(paired_results),
        "warnings": collect_warnings(results),
    }
    values = {
        name: {model.name: model.value_by_metric_name[name] for model in paired_results.models} for name in metric_names
    }
    if not uses_reference_layout:
        return Comparison(summary, values)
    first_label = reference.value_by_metric_name[metric_names[0]].label
    reference_description = f"the best by {first_label}" if baseline is None else "the baseline"
    return ReferenceComparison(summary | {"reference": reference.name}, values, reference_description)


def _select_metrics(
    paired_results: PairedResults, requested_names: Sequence[str], attribute: str | None, selects_only_primary: bool
) -> list[str]:
    """Return the names of the metrics to compare, which every model must have with the same definition.

    If none are requested, select only metrics that also have a paired test.
    """

    def is_shared(metric_name: str) -> bool:
        return paired_results.get_models_with_metric(
            metric_name
        ) == paired_results.models and paired_results.has_same_definition(metric_name)

    first_model = paired_results.models[0]
    if attribute:
        requested_names = [name if "/" in name else f"{name}/{attribute}" for name in requested_names]
        requested_names = requested_names or paired_results.list_default_group_metrics(attribute)
    metric_names_by_request = {
        name: list(filter(is_shared, paired_results.compute_and_list_metrics(name))) for name in requested_names
    }
    if missing_names := [name for name, metric_names in metric_names_by_request.items() if not metric_names]:
        available_names = (
            ", ".join(name for name in first_model.value_by_metric_name if is_shared(name) and "/" not in name)
            or "none"
        )
        hint = paired_results.describe_groups() if "/" in missing_names[0] else f"Available metrics: {available_names}."
        raise MegabenchError(f"These results cannot be compared on {', '.join(missing_names)}. {hint}")
    if metric_names_by_request:
        return list(dict.fromkeys(name for metric_names in metric_names_by_request.values() for name in metric_names))

    shared_names = list(filter(is_shared, first_model.default_metric_names))
    selected_names = [
        name
        for name in (paired_results.select_primary_metrics(shared_names) if selects_only_primary else shared_names)
        if all(paired_results.get_estimate(model, name) for model in paired_results.models)
    ]
    if not selected_names:
        raise MegabenchError("The results share no metric with the same definition. Create them with the same command.")
    return selected_names


def _compute_difference(paired_results: PairedResults, a: ComparedModel, b: ComparedModel, metric_name: str) -> Json:
    """Return the JSON entry for `a` - `b`. Its interval and p-value are None if the metric has no paired test."""
    value_a, value_b = a.value_by_metric_name[metric_name], b.value_by_metric_name[metric_name]
    entry: Json = {"a": a.name, "b": b.name, "metric": metric_name}
    if paired_results.distractor_count:
        entry["distractors"] = paired_results.distractor_count
    entry |= {"rate_a": value_a.mean, "rate_b": value_b.mean}
    if difference := paired_results.compute_paired_difference(a, b, metric_name):
        entry |= {"difference": difference.value, "interval": difference.interval, "p": difference.p_value}
    else:
        entry |= {"difference": value_a.mean - value_b.mean, "interval": None, "p": None}
    return entry | {"few_false_accepts": value_a.has_few_false_accepts or value_b.has_few_false_accepts}


def _format_paired_test_cells(entry: Json, value: ModelValue) -> list[str]:
    """Return the cells for the difference, its interval, the p-value and the verdict, in the notation of the values."""
    is_scientific = any("e-" in value.metric.format_value(entry[key]) for key in ("rate_a", "rate_b"))

    def format_difference(difference: float) -> str:
        if not value.metric.is_rate:
            return f"{difference:+.4f}"
        if is_scientific and value.lower_is_better:
            return "+" * (difference >= 0) + format_scientific(difference)
        return f"{100 * difference:+.2f}"

    if entry["p"] is None:
        return [format_difference(entry["difference"]), "-", "-", "-", "not tested"]
    verdict = "better" if (entry["difference"] < 0) == value.lower_is_better else "worse"
    differences = map(format_difference, (entry["difference"], *entry["interval"]))
    return [*differences, f"{entry['p']:.2g}", verdict if entry["p"] < ALPHA else "not clearly different"]


def _find_rank_changes(
    paired_results: PairedResults, other_models: list[ComparedModel], reference: ComparedModel
) -> list[Json]:
    images = get_image_table(paired_results.models[0].result)
    trials_by_model = {}
    for model in paired_results.models:
        ranking = next((evaluation.ranking for evaluation in model.evaluations if evaluation.ranking), None)
        if ranking is None:
            return []
        trials_by_model[model] = sort_trials(ranking, paired_results.shared_image_rows_by_model[model])
    return [
        {
            "a": model.name,
            "b": reference.name,
            "people": find_changed_identities(images, trials_by_model[model], trials_by_model[reference]),
            "trials": find_changed_trials(images, trials_by_model[model], trials_by_model[reference]),
        }
        for model in other_models
    ]


def _build_notes(paired_results: PairedResults) -> list[str]:
    first_model, *other_models = models = paired_results.models
    notes = [f"Whole {first_model.result.metadata.resampling_unit} are resampled, the same ones for each model."]
    if len(other_models) > 1:
        notes.append(f"Intervals and p-values are corrected for the {len(other_models)} comparisons (Bonferroni).")
    if (
        evaluation_count := sum(
            bool(evaluation.gallery or evaluation.partition) for evaluation in first_model.evaluations
        )
    ) > 1:
        notes.append(f"Figures are means over {evaluation_count} sets or partitions; the changes are from the first.")
    if not all(map(paired_results.has_same_definition, first_model.default_metric_names)):
        notes.append("Verification is left out: its genuine pairs are ordered with --enrolled, and not without it.")
    if not all(model.result.metadata.signature.is_complete for model in models):
        notes.append("Devkit files do not say which images or noise lists were used. Check that they were the same.")
    if any(is_unidentifiable_pair_list(model.result) for model in models):
        notes.append("Warning: the pairs have no keys and no --test-set, so nothing shows that they are one list.")
    distractor_counts = sorted(
        {gallery.distractor_count for model in models if (gallery := model.evaluations[0].gallery)}
    )
    if len(distractor_counts) > 1:
        notes.append(f"Warning: the galleries were left with different numbers of distractors: {distractor_counts}.")
    return notes
