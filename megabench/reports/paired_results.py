"""Results of one benchmark, matched by image and by evaluation for paired tests of their metrics."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations

import numpy as np

from megabench.arrays import Array
from megabench.errors import MegabenchError
from megabench.metrics.intervals import Difference, Estimate, Resampler, choose_resample_count, run_paired_test
from megabench.registry import get_primary_metric_names
from megabench.reports.group_values import compute_group_values, describe_groups, list_default_group_metrics
from megabench.reports.model_values import ModelValue, index_by_name
from megabench.results.discovery import get_pair_list_name, have_different_pair_lists
from megabench.results.evaluation import Evaluation, ImageTable, Json
from megabench.results.metric_values import MetricValue
from megabench.results.result import Result
from megabench.results.verification import TAR
from megabench.tabular import WARNING_PREFIX

# The version changes no count, a skipped check is shown as a warning, and galleries are compared size by size.
IGNORED_SIGNATURE_FIELDS = ("version", "skip-check", "gallery", "source")


@dataclass(eq=False)
class ComparedModel:
    result: Result
    evaluations: list[Evaluation]  # those that all the results have
    estimate_by_metric_name: dict[str, Estimate | None] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.result.name

    @cached_property
    def value_by_metric_name(self) -> dict[str, ModelValue]:
        """The mean of each metric over the evaluations, by name. A metric is omitted if any evaluation is too small for
        it.
        """
        values_by_name: dict[str, list[tuple[Evaluation, MetricValue]]] = {}
        for evaluation in self.evaluations:
            for value in self.result.get_values(evaluation, include_derived=True):
                values_by_name.setdefault(value.name, []).append((evaluation, value))
        return index_by_name(
            mean
            for mean in map(ModelValue.from_evaluations, values_by_name.values())
            if len(mean.values)
            == sum(bool(self.result.get_values(evaluation, mean.metric)) for evaluation in self.evaluations)
        )

    @cached_property
    def default_metric_names(self) -> list[str]:
        """The keys of `value_by_metric_name` that a report may show if no metrics are requested."""
        names = {value.name for evaluation in self.evaluations for value in self.result.get_values(evaluation)}
        return [name for name in self.value_by_metric_name if name in names]


class PairedResults:
    """Comparable results, matched at one gallery size: `distractor_count`, or else the largest that all have.

    The constructor raises MegabenchError if the results cannot be compared.
    """

    def __init__(self, results: list[Result], distractor_count: int | None = None, seed: int = 0) -> None:
        for a, b in combinations({result.signature: result for result in results}.values(), 2):
            _validate_compatible_signatures(a, b)
        for a, b in combinations(results, 2):
            _validate_same_pair_list(a, b)
        self.models = [
            ComparedModel(*result_and_evaluations)
            for result_and_evaluations in zip(results, _find_shared_evaluations(results, distractor_count), strict=True)
        ]
        self.seed = seed

    @property
    def distractor_count(self) -> int | None:
        gallery = self.models[0].evaluations[0].gallery
        return gallery.distractor_count if gallery else None

    @cached_property
    def shared_image_rows_by_model(self) -> dict[ComparedModel, Array]:
        """For each model, the row of each of its images in the first model's image table."""
        return {model: _match_rows(self.models[0].result, model.result) for model in self.models}

    def supports_paired_tests(self) -> bool:
        """Return whether the results record the identity of each attempt, and agree on it."""
        try:
            return bool(self.shared_image_rows_by_model)
        except MegabenchError:
            return False

    def get_models_with_metric(self, metric_name: str) -> list[ComparedModel]:
        return [model for model in self.models if metric_name in model.value_by_metric_name]

    def get_representative_value(self, metric_name: str) -> ModelValue:
        """Return the value of `metric_name` for the first model that has it. Use it only for its label and metric."""
        return self.get_models_with_metric(metric_name)[0].value_by_metric_name[metric_name]

    def compute_and_list_metrics(self, metric_name: str) -> list[str]:
        """Return the keys of `ComparedModel.value_by_metric_name` that `metric_name` selects.

        Compute any per-group values, and add them to that dict.
        """
        if "/" not in metric_name:
            return [metric_name] if self.get_models_with_metric(metric_name) else []
        names: dict[str, None] = {}
        for model in self.models:
            values = index_by_name(compute_group_values(model.result, model.evaluations, metric_name, self.seed))
            model.value_by_metric_name.update(values)
            names |= dict.fromkeys(values)
        return sorted(names, key=lambda name: "=" not in name)  # the statistics follow every model's groups

    def list_default_group_metrics(self, attribute: str) -> list[str]:
        names = (name for model in self.models for name in list_default_group_metrics(model.result, attribute))
        return list(dict.fromkeys(names))

    def describe_groups(self) -> str:
        results = [model.result for model in self.models]
        return describe_groups(next((result for result in results if result.groups), results[0]))

    def has_same_definition(self, metric_name: str) -> bool:
        """Return whether all the models define `metric_name` identically.

        Genuine pairs are ordered with --enrolled and unordered without it, which affects only TAR and FNMR. Trials are
        always ordered.
        """
        models = self.get_models_with_metric(metric_name)
        pair_orderings = {
            evaluation.has_unordered_pairs
            for model in models
            for evaluation in model.evaluations
            if evaluation.verification
        }
        metric = self.get_representative_value(metric_name).metric
        return len(pair_orderings) < 2 or TAR not in (metric, metric.complement_of)

    def get_best_model(self, metric_name: str) -> ComparedModel:
        models = self.get_models_with_metric(metric_name)
        select_best = min if self.get_representative_value(metric_name).lower_is_better else max
        return select_best(models, key=lambda model: model.value_by_metric_name[metric_name].mean)

    def select_primary_metrics(self, names: Iterable[str]) -> list[str]:
        """Return those of `names` that are primary metrics of the results' commands.

        If a primary metric's operating point is missing from `names`, use the first headline operating point of the
        same metric.
        """
        value_by_name = {name: self.get_representative_value(name).first_value for name in names}
        selected_names = []
        for model in self.models:
            for name in get_primary_metric_names(model.result.metadata.command):
                metric_values = [
                    value for value in value_by_name.values() if value.metric.key == name.partition("@")[0]
                ]
                if metric_values:
                    headline_indices = metric_values[0].metric.select_headline_indices(
                        [value.operating_point for value in metric_values]
                    )
                    selected_names.append(name if name in value_by_name else metric_values[headline_indices.start].name)
        if not selected_names:
            headline_values = [
                mean.first_value for model in self.models for mean in model.result.compute_headline_means()
            ]
            first_name_by_metric = {
                value.metric: value.name for value in reversed(headline_values) if value.name in value_by_name
            }
            selected_names = list(first_name_by_metric.values()) or list(value_by_name)[:1]
        return [name for name in value_by_name if name in selected_names]

    def get_estimate(self, model: ComparedModel, metric_name: str) -> Estimate | None:
        """Return the resampled estimate, computing it on first use. Return None if the metric has no paired test, or if
        the result lacks the counts for one.
        """
        if metric_name not in model.estimate_by_metric_name:
            model.estimate_by_metric_name[metric_name] = model.value_by_metric_name[metric_name].compute_estimate(
                self._resamplers[model]
            )
        return model.estimate_by_metric_name[metric_name]

    def compute_paired_difference(self, a: ComparedModel, b: ComparedModel, metric_name: str) -> Difference | None:
        """Return `a` - `b` with a paired test, or None if no test is possible.

        The test is corrected for comparing one model with each other model that has `metric_name`.
        """
        estimate_a = self.get_estimate(a, metric_name)
        estimate_b = self.get_estimate(b, metric_name)
        if estimate_a and estimate_b and self.has_same_definition(metric_name):
            return run_paired_test(estimate_a, estimate_b, len(self.get_models_with_metric(metric_name)) - 1)
        return None

    @cached_property
    def _resamplers(self) -> dict[ComparedModel, Resampler]:
        identity = get_image_table(self.models[0].result).identity
        resampler = Resampler(identity, self.seed, choose_resample_count(len(self.models) - 1))
        return {model: resampler.reorder_images(rows) for model, rows in self.shared_image_rows_by_model.items()}


def get_image_table(result: Result) -> ImageTable:
    if result.images is None:
        raise MegabenchError(
            f"{result.name} does not record the identity of each attempt, which a comparison needs. "
            "For devkit results, include the matches files."
        )
    return result.images


def _validate_compatible_signatures(a: Result, b: Result) -> None:
    differences = a.metadata.signature.find_differences(b.metadata.signature)
    if "ordered" in differences.get("pairs", ()):
        del differences["pairs"]  # pair order affects only TAR and FNMR; see `has_same_definition`
    causes = [
        f"'{name}' is {first_value} and {second_value}"
        for name, (first_value, second_value) in differences.items()
        if name not in IGNORED_SIGNATURE_FIELDS
    ]
    if causes:
        raise MegabenchError(
            f"{a.name} and {b.name} cannot be compared. In their signatures, {'; '.join(causes)}. "
            "Rerun them with the same options."
        )


def _validate_same_pair_list(first: Result, second: Result) -> None:
    if have_different_pair_lists(first, second):
        raise MegabenchError(
            f"{first.name} and {second.name} cannot be compared: their pairs have no keys, and their lists are named "
            f"{get_pair_list_name(first)} and {get_pair_list_name(second)}. If these are one list, give both results "
            "one name with `megabench rename FILE --test-set NAME`."
        )


def _match_rows(first: Result, second: Result) -> Array:
    """Return the row in `first` of each image of `second`: by key, or by position if a signature is incomplete."""
    first_images = get_image_table(first)
    second_images = get_image_table(second)
    if len(first_images) == len(second_images):
        rows = np.arange(len(second_images))
        if first.metadata.signature.is_complete and second.metadata.signature.is_complete:
            rows[np.argsort(second_images.key_hash, kind="stable")] = np.argsort(first_images.key_hash, kind="stable")
        identity_pair_count = len(set(zip(first_images.identity[rows], second_images.identity, strict=True)))
        if identity_pair_count == first_images.identity.max() + 1 == second_images.identity.max() + 1:
            return rows
    raise MegabenchError(
        f"{first.name} and {second.name} cannot be compared: their 'probes' differ. Use one probe list."
    )


def _find_shared_evaluations(results: list[Result], distractor_count: int | None) -> list[list[Evaluation]]:
    """Return, for each result, its evaluations of one gallery size that all the others have too."""

    def get_key(evaluation: Evaluation) -> tuple[int, int, str]:
        partition_key = (evaluation.digest or evaluation.partition.name) if evaluation.partition else ""
        return (
            evaluation.requested_gallery_size,
            evaluation.gallery.set_number if evaluation.gallery else 1,
            partition_key,
        )

    def get_usable_evaluations(result: Result) -> list[Evaluation]:
        """Return the evaluations that have the counts that a paired test needs, or all of them if none has."""
        return [
            evaluation for evaluation in result.evaluations if evaluation.ranking or evaluation.verification
        ] or result.evaluations

    evaluation_maps = [
        {get_key(evaluation): evaluation for evaluation in get_usable_evaluations(result)} for result in results
    ]
    shared_evaluations = [
        evaluation
        for key, evaluation in evaluation_maps[0].items()
        if all(key in evaluation_map for evaluation_map in evaluation_maps)
    ]
    gallery_size = distractor_count or max(
        (evaluation.requested_gallery_size for evaluation in shared_evaluations), default=0
    )
    keys = [
        get_key(evaluation) for evaluation in shared_evaluations if evaluation.requested_gallery_size == gallery_size
    ]
    if not keys:
        available_sizes = "; ".join(
            f"{result.name} has {sorted({evaluation.requested_gallery_size for evaluation in result.evaluations})}"
            for result in results
        )
        raise MegabenchError(f"The results have no matching 'gallery' size (distractors): {available_sizes}.")
    for key in keys:
        if len({evaluation_map[key].digest for evaluation_map in evaluation_maps} - {""}) > 1:
            raise MegabenchError(
                f"The results cannot be compared: their 'gallery' of {gallery_size:,} has different distractors. "
                "Run them on the same images, with the same lists or seed."
            )
    return [[evaluation_map[key] for key in keys] for evaluation_map in evaluation_maps]


def collect_warnings(results: Iterable[Result]) -> list[Json]:
    """Return a record with the keys `model`, `test_set` and `warning` for each warning of each result."""
    return [
        {"model": result.name, "test_set": result.metadata.test_set_name, "warning": warning}
        for result in results
        for warning in result.metadata.warnings
    ]


def format_warnings(warnings: Iterable[Json]) -> list[str]:
    """Return a table note for each distinct warning. The note names the results that have the warning."""
    models_by_warning: dict[str, dict[str, list[str]]] = {}
    for entry in warnings:
        models_by_warning.setdefault(entry["warning"], {}).setdefault(entry["test_set"], []).append(entry["model"])
    notes = []
    for warning, models_by_test_set in models_by_warning.items():
        subjects = [
            f"{', '.join(dict.fromkeys(models))} on {test_set}" for test_set, models in models_by_test_set.items()
        ]
        notes.append(f"{WARNING_PREFIX} for {'; '.join(subjects)}: {warning}")
    return notes


def join_warnings(warnings: Iterable[Json], model_name: str, test_set: str | None = None) -> str:
    """Return the warnings of `model_name` as one CSV cell: those on `test_set`, or all if it is None."""
    texts = (
        entry["warning"] for entry in warnings if entry["model"] == model_name and test_set in (None, entry["test_set"])
    )
    return " ".join(dict.fromkeys(texts))
