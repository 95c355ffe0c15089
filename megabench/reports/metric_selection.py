"""Resolving --figures and --by to the metric names of each test set."""

import re
from collections.abc import Sequence

from megabench.errors import MegabenchError
from megabench.reports.paired_results import PairedResults


def split_test_set_prefix(name: str) -> tuple[str, str]:
    """Split TEST_SET:METRIC/ATTRIBUTE=GROUP into the optional test set and the metric name.

    GROUP may contain a colon.
    """
    name_without_group, group_suffix = (
        match.groups() if (match := re.fullmatch(r"(.*?/[^:/]*?)(=.*)", name)) else (name, "")
    )
    test_set, _, metric_name = name_without_group.rpartition(":")
    return test_set, metric_name + group_suffix


def create_test_set_names(paired_benchmarks: list[PairedResults]) -> list[str]:
    """Return a unique name for each benchmark's test set. Duplicate names are numbered; their signatures distinguish
    them.
    """
    names = [paired_results.models[0].result.metadata.test_set_name for paired_results in paired_benchmarks]
    return [
        f"{name} ({names[: index + 1].count(name)})" if names.count(name) > 1 else name
        for index, name in enumerate(names)
    ]


def select_metrics(
    paired_results_by_test_set: dict[str, PairedResults], requested_names: Sequence[str], attribute: str | None = None
) -> dict[str, list[str]]:
    """Return the metric names for each test set: those requested for it, else those requested for all, else its
    defaults.

    If `attribute` is given, each metric is computed for that attribute's groups.
    """
    unprefixed_metrics: dict[str, list[str]] = {test_set_name: [] for test_set_name in paired_results_by_test_set}
    prefixed_metrics: dict[str, list[str]] = {test_set_name: [] for test_set_name in paired_results_by_test_set}
    for requested_test_set, metric_name in map(split_test_set_prefix, requested_names):
        if attribute and "/" not in metric_name:
            metric_name = f"{metric_name}/{attribute}"
        resolved_metrics = {
            test_set_name: paired_results.compute_and_list_metrics(metric_name)
            for test_set_name, paired_results in paired_results_by_test_set.items()
            if requested_test_set in ("", test_set_name)
        }
        if not any(resolved_metrics.values()):
            subject = f"{metric_name} on {requested_test_set}" if requested_test_set else metric_name
            raise MegabenchError(
                f"No result has {subject}. {_describe_metrics(paired_results_by_test_set, metric_name)}"
            )
        for test_set_name, metric_names in resolved_metrics.items():
            (prefixed_metrics if requested_test_set else unprefixed_metrics)[test_set_name] += metric_names

    has_unprefixed_request = any(unprefixed_metrics.values())
    selected_metrics = {}
    for test_set_name, paired_results in paired_results_by_test_set.items():
        metric_names = prefixed_metrics[test_set_name] or unprefixed_metrics[test_set_name]
        if not metric_names and not has_unprefixed_request:
            metric_names = _list_default_metrics(paired_results, attribute)
        selected_metrics[test_set_name] = list(dict.fromkeys(metric_names))
    if attribute and not any(selected_metrics.values()):
        raise MegabenchError(
            f"No result has groups --by {attribute}. {_describe_metrics(paired_results_by_test_set, '/')}"
        )
    return selected_metrics


def _list_default_metrics(paired_results: PairedResults, attribute: str | None) -> list[str]:
    if attribute:
        group_metrics = paired_results.list_default_group_metrics(attribute)
        return [
            name for group_metric in group_metrics for name in paired_results.compute_and_list_metrics(group_metric)
        ]
    names = list(dict.fromkeys(name for model in paired_results.models for name in model.default_metric_names))
    return paired_results.select_primary_metrics(names)


def _describe_metrics(paired_results_by_test_set: dict[str, PairedResults], metric_name: str) -> str:
    if "/" in metric_name:
        return " ".join(
            dict.fromkeys(paired_results.describe_groups() for paired_results in paired_results_by_test_set.values())
        )
    descriptions = []
    for test_set, paired_results in paired_results_by_test_set.items():
        names = dict.fromkeys(name for model in paired_results.models for name in model.value_by_metric_name)
        descriptions.append(f"{test_set}: {', '.join(names)}")
    return f"Available metrics: {'; '.join(descriptions)}."
