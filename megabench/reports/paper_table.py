"""One table for a paper: a row for each model, and a column for each metric of each benchmark."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from megabench.errors import MegabenchError
from megabench.reports.group_values import compute_statistics
from megabench.reports.metric_selection import create_test_set_names, select_metrics
from megabench.reports.model_names import suggest_renames
from megabench.reports.model_values import ModelValue
from megabench.reports.paired_results import PairedResults, collect_warnings, format_warnings, join_warnings
from megabench.reports.table_layout import PaperLayout, TableColumn
from megabench.results.discovery import is_same_test_set, is_unidentifiable_pair_list
from megabench.results.result import Result
from megabench.tabular import Cell, Report, Table, get_natural_sort_key
from megabench.workers import limit_blas_threads

UNNAMED_LISTS_NOTE = (
    "Pair lists without keys share a column only if they have one name: give --test-set NAME to pairs or to rename."
)
RENAME_HINT = "No model has one name on two test sets. To join the rows of each model:"
BY_TEST_SET_VALUES = ("test-set", "test_set")  # the values of --by that treat the test sets as the groups
ALL_TEST_SETS_HEADING = "All test sets"


@dataclass(repr=False)
class PaperTable(Report):
    layout: PaperLayout

    def build_tables(self) -> list[Table]:
        return [self.layout]

    def build_records(self) -> list[dict[str, Cell]]:
        """Return a record for each model, test set and metric."""
        warnings = self.summary["warnings"]
        return [
            cell
            | {"best": int(cell["best"]), "few_false_accepts": int(cell["few_false_accepts"])}
            | {"warnings": join_warnings(warnings, cell["model"], cell["test_set"])}
            for cell in self.summary["cells"]
        ]


def create_paper_table(
    results: list[Result],
    metric_names: Sequence[str] = (),
    distractor_count: int | None = None,
    seed: int = 0,
    intervals: bool = False,
    by: str | None = None,
) -> PaperTable:
    """Return the table of `results`, grouped by benchmark.

    In `metric_names`, rank@1 applies to every benchmark that has it, and TEST_SET:rank@1 to one benchmark.
    """
    benchmarks = group_by_benchmark(results)
    return create_benchmark_table(benchmarks, metric_names, distractor_count, seed, intervals, by=by)


@limit_blas_threads()  # the matrix products are too small to benefit from threads
def create_benchmark_table(
    benchmarks: list[list[Result]],
    metric_names: Sequence[str] = (),
    distractor_count: int | None = None,
    seed: int = 0,
    intervals: bool = False,
    ordered_model_names: Sequence[str] = (),
    by: str | None = None,
) -> PaperTable:
    """Return the table of `benchmarks`.

    `ordered_model_names` lists the model names; the default is their order of appearance.
    """
    results = [result for benchmark in benchmarks for result in benchmark]
    paired_benchmarks = [
        PairedResults(benchmark, _choose_gallery_size(benchmark, distractor_count), seed) for benchmark in benchmarks
    ]
    paired_results_by_test_set = dict(zip(create_test_set_names(paired_benchmarks), paired_benchmarks, strict=True))
    metric_names_by_test_set = select_metrics(
        paired_results_by_test_set, metric_names, None if by in BY_TEST_SET_VALUES else by
    )
    columns = [
        _build_column(test_set, paired_results_by_test_set[test_set], metric_name)
        for test_set in paired_results_by_test_set
        for metric_name in metric_names_by_test_set[test_set]
    ]
    if by in BY_TEST_SET_VALUES:
        columns += _build_test_set_statistics(paired_results_by_test_set, metric_names_by_test_set)
    renames = suggest_renames(benchmarks)
    model_names = _sort_model_names(ordered_model_names or [result.name for result in results])
    signatures = {
        test_set: paired_results.models[0].result.signature
        for test_set, paired_results in paired_results_by_test_set.items()
        if metric_names_by_test_set[test_set]
    }
    warnings = [
        warning | {"test_set": test_set}
        for test_set in signatures
        for warning in collect_warnings(model.result for model in paired_results_by_test_set[test_set].models)
    ]
    summary = {
        "models": model_names,
        "cells": [
            {
                "model": model,
                "test_set": column.test_set,
                "figure": column.metric_name,
                "distractors": column.distractor_count,
            }
            | column.cells[model].to_json()
            for model in model_names
            for column in columns
            if model in column.cells
        ],
        "signatures": signatures,
        "warnings": warnings,
        "synthetic": any(result.is_synthetic for result in results),
    }
    layout = PaperLayout.from_columns(model_names, columns, signatures, intervals)
    if renames:
        summary["renames"] = commands = [rename.format_command() for rename in renames]
        layout.hints = [RENAME_HINT, *commands]
        layout.python_hints = [RENAME_HINT, *(rename.format_python_call() for rename in renames)]
    if sum(map(is_unidentifiable_pair_list, results)) > 1:
        layout.notes.append(UNNAMED_LISTS_NOTE)
    layout.notes += format_warnings(warnings)
    return PaperTable(summary, layout)


def group_by_benchmark(results: list[Result]) -> list[list[Result]]:
    """Group `results` into benchmarks. A benchmark is a list of results with the same test set and compatible
    signatures, which can share columns.
    """
    benchmarks: list[list[Result]] = []
    for result in results:
        benchmark = next((benchmark for benchmark in benchmarks if _is_comparable(result, benchmark)), None)
        if benchmark is None:
            benchmarks.append([result])
        else:
            benchmark.append(result)
    return benchmarks


def _is_comparable(result: Result, benchmark: list[Result]) -> bool:
    if not is_same_test_set(result, benchmark[0]):
        return False
    try:
        PairedResults([*benchmark, result])
    except MegabenchError:
        return False
    return True


def _choose_gallery_size(benchmark: list[Result], distractor_count: int | None) -> int | None:
    """Return `distractor_count`, or None if the results in `benchmark` have no gallery."""
    return distractor_count if any(evaluation.gallery for evaluation in benchmark[0].evaluations) else None


def _build_column(test_set: str, paired_results: PairedResults, metric_name: str) -> TableColumn:
    values = {
        model.name: model.value_by_metric_name[metric_name]
        for model in paired_results.get_models_with_metric(metric_name)
    }
    column = TableColumn.from_values(test_set, values, paired_results.distractor_count)
    best_model = paired_results.get_best_model(metric_name)
    for model in paired_results.get_models_with_metric(metric_name) if paired_results.supports_paired_tests() else []:
        if model is not best_model and (
            difference := paired_results.compute_paired_difference(model, best_model, metric_name)
        ):
            column.cells[model.name].p_value = difference.p_value
    return column


def _build_test_set_statistics(
    paired_results_by_test_set: dict[str, PairedResults], metric_names_by_test_set: dict[str, list[str]]
) -> list[TableColumn]:
    """Return columns with the mean and standard deviation of each metric that is selected for every test set.

    Only the models that have a value on every test set are included.
    """
    shared_names = [
        name
        for name in next(iter(metric_names_by_test_set.values()))
        if all(name in names for names in metric_names_by_test_set.values())
    ]
    values_by_statistic: dict[str, dict[str, ModelValue]] = {}
    for metric_name in shared_names:
        values_by_model: dict[str, list[ModelValue]] = {}
        for paired_results in paired_results_by_test_set.values():
            for model in paired_results.get_models_with_metric(metric_name):
                value = model.value_by_metric_name[metric_name]
                values_by_model.setdefault(model.name, []).append(replace(value, section=value.label))
        for model_name, values in values_by_model.items():
            if len(values) == len(paired_results_by_test_set):
                for value in compute_statistics(values, metric_name.removeprefix(values[0].first_value.name))[:2]:
                    values_by_statistic.setdefault(value.name, {})[model_name] = value
    if not values_by_statistic:
        raise MegabenchError(
            "--by test-set needs a model with the same name and metric on two or more test sets. Select the "
            "metric with --figures, and give each model one name with `megabench rename FILE --name NAME`."
        )
    return [TableColumn.from_values(ALL_TEST_SETS_HEADING, values, None) for values in values_by_statistic.values()]


def _sort_model_names(names: Sequence[str]) -> list[str]:
    """Return the distinct `names` in the given order, except that names that differ only in their digits, such as those
    of checkpoints, are grouped and sorted numerically.
    """
    names_by_pattern: dict[str, list[str]] = {}
    for name in dict.fromkeys(names):
        names_by_pattern.setdefault(re.sub(r"\d+", "0", name), []).append(name)
    return [
        name for similar_names in names_by_pattern.values() for name in sorted(similar_names, key=get_natural_sort_key)
    ]
