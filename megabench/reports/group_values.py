"""Metric values by group (METRIC/ATTRIBUTE=GROUP), and their mean, standard deviation, Gini coefficient and GARBE."""

import statistics
from dataclasses import replace
from decimal import Decimal
from functools import partial

import numpy as np

from megabench.metrics.curves import compute_listed_curve
from megabench.metrics.groups import GENUINE, IMPOSTOR, TOTAL_ROW, compute_gini
from megabench.metrics.intervals import MAX_CLUSTERS, Estimate, Resampler, resample_ratio
from megabench.reports.model_values import ModelValue, index_by_name
from megabench.results.accuracy import ACCURACY
from megabench.results.evaluation import Evaluation
from megabench.results.groups import AttributeRates, GroupRates
from megabench.results.metric_values import Metric, MetricRequest, MetricValue
from megabench.results.result import Result, compute_summaries
from megabench.tabular import format_scientific


class ScientificMetric(Metric):
    """A metric that is always printed in scientific notation, so that all groups' values have the same notation."""

    def format_value(self, value: float, interval: list[float] | None = None) -> str:
        return format_scientific(value, interval)


# FAR and FRR are measured at the threshold that all the groups share.
GROUP_FAR = ScientificMetric("far", "FAR", lower_is_better=True, is_false_accept_rate=True)
GROUP_FRR = Metric("frr", "FRR", lower_is_better=True)
GINI = Metric("gini", "Gini", lower_is_better=True, is_rate=False)
GARBE = Metric("garbe", "GARBE", lower_is_better=True, is_rate=False)
STATISTIC_PREFIXES = ("mean_", "std_", "gini_")
METRIC_ALIASES = {"fmr": "far", "fnmr": "frr", "far_at_threshold": "far", "frr_at_threshold": "frr"}


def compute_group_values(
    result: Result, evaluations: list[Evaluation], qualified_metric_name: str, seed: int
) -> list[ModelValue]:
    """Return the values that `qualified_metric_name` selects, or an empty list if `result` lacks them.

    METRIC/ATTRIBUTE selects each group's value, followed by the default statistics. Any other name selects one value.
    """
    metric_name, _, selector = qualified_metric_name.partition("/")
    statistic_prefix = next(
        (statistic_prefix for statistic_prefix in STATISTIC_PREFIXES if metric_name.startswith(statistic_prefix)), ""
    )
    metric_name = metric_name.removeprefix(statistic_prefix)
    metric_name = METRIC_ALIASES.get(metric_name, metric_name)
    for attribute in result.groups.attributes if result.groups else []:
        if selector == attribute.name and metric_name == GARBE.key and not statistic_prefix:
            return _compute_garbe_values(attribute)
        selected_groups = [
            group for group in attribute.groups if selector == f"{attribute.name}={group.name}" and not statistic_prefix
        ]
        if selector != attribute.name and not selected_groups:
            continue
        resampler = Resampler(result.images.identity, seed) if result.images else None
        values = [
            _label_group_value(value, attribute, group)
            for group in selected_groups or attribute.named_groups
            if (value := _compute_group_value(result, evaluations, group, metric_name, resampler))
        ]
        if selected_groups:
            return values
        statistic_by_name = index_by_name(compute_statistics(values, f"/{attribute.name}"))
        default_prefixes = ["gini_"] if metric_name in (GROUP_FAR.key, GROUP_FRR.key) else ["mean_", "std_"]
        statistic_names = [
            f"{selected_prefix}{metric_name}/{selector}"
            for selected_prefix in ([statistic_prefix] if statistic_prefix else default_prefixes)
        ]
        return ([] if statistic_prefix else values) + [
            statistic_by_name[qualified_metric_name]
            for qualified_metric_name in statistic_names
            if qualified_metric_name in statistic_by_name
        ]
    return []


def list_default_group_metrics(result: Result, attribute_name: str) -> list[str]:
    """Return the metric names that --by selects without --figures."""
    attributes = result.groups.attributes if result.groups else []
    has_accuracy = any(attribute.accuracy_mean_and_std for attribute in attributes if attribute.name == attribute_name)
    metrics = [ACCURACY] if has_accuracy else [GROUP_FAR, GROUP_FRR, GARBE]
    return [f"{metric.key}/{attribute_name}" for metric in metrics]


def describe_groups(result: Result) -> str:
    """Return a sentence for an error message that lists the per-group metrics and the groups of `result`."""
    if not result.groups:
        return "A per-group metric needs a run with --attributes."
    groups = [group for attribute in result.groups.attributes for group in attribute.groups]
    metric_names = ["far", "frr", "garbe"] + ["accuracy"] * any(group.accuracy for group in groups)
    if any(group.listed_pairs for group in groups):
        metric_names += ["tar@FAR", "fnmr@FAR", "eer", "auc", "d_prime"]
    elif any(group.image_rows is not None for group in groups) and result.get_main_evaluation(
        lambda evaluation: evaluation.ranking
    ):
        metric_names.append("rank@K")
    attribute_descriptions = "; ".join(
        f"{attribute.name} ({', '.join(group.name for group in attribute.groups)})"
        for attribute in result.groups.attributes
    )
    return f"FIGURE/ATTRIBUTE and FIGURE/ATTRIBUTE=GROUP take {', '.join(metric_names)}, by {attribute_descriptions}."


def compute_statistics(values: list[ModelValue], name_suffix: str) -> list[ModelValue]:
    """Return the unweighted mean, sample standard deviation and Gini coefficient of at least two `values`."""
    if len(values) < 2:
        return []
    first_value = values[0].first_value
    section = values[0].section
    rates = [value.mean for value in values]

    def create_value(heading: str, metric_values: list[MetricValue]) -> ModelValue:
        name = f"{heading.lower()}_{first_value.name}{name_suffix}"
        label = f"{section} ({heading})"
        return ModelValue(
            values[0].gallery_size, metric_values, name=name, label=label, section=section, heading=heading
        )

    # Reduce each value to one MetricValue, so that all have equal weight regardless of their evaluation counts.
    means = [replace(value.first_value, point_estimate=value.mean, interval=value.interval) for value in values]
    mean_value = create_value("Mean", means)
    if all(value.estimators for value in values):
        mean_value.estimators = [value.compute_estimate for value in values]
    std_value = create_value(
        "Std", [MetricValue(first_value.metric, first_value.operating_point, statistics.stdev(rates))]
    )
    gini_value = create_value("Gini", [MetricValue(GINI, None, compute_gini(rates) or 0.0)])
    return [mean_value, replace(std_value, is_standard_deviation=True), gini_value]


def _compute_garbe_values(attribute: AttributeRates) -> list[ModelValue]:
    if attribute.garbe is None:
        return []
    value = MetricValue(GARBE, None, attribute.garbe)
    return [ModelValue(0, [value], name=f"garbe/{attribute.name}", label=f"GARBE by {attribute.name}")]


def _label_group_value(value: ModelValue, attribute: AttributeRates, group: GroupRates) -> ModelValue:
    section = f"{value.label} by {attribute.name}"
    name = f"{value.name}/{attribute.name}={group.name}"
    return replace(value, name=name, label=f"{section} ({group.name})", section=section, heading=group.name)


def _compute_group_value(
    result: Result, evaluations: list[Evaluation], group: GroupRates, metric_name: str, resampler: Resampler | None
) -> ModelValue | None:
    if metric_name in (GROUP_FAR.key, GROUP_FRR.key):
        return _create_error_rate_value(result, group, IMPOSTOR if metric_name == GROUP_FAR.key else GENUINE)
    if metric_name == ACCURACY.key and group.accuracy and not group.fold_accuracy:  # loaded without per-pair outcomes
        return ModelValue.from_evaluations([(Evaluation(), MetricValue(ACCURACY, None, group.accuracy.mean))])

    metric_key, _, operating_point = metric_name.partition("@")
    request = MetricRequest(result.metadata, ranks=(), fars=(), resampler=resampler)
    if operating_point and metric_key == "rank" and operating_point.isdecimal() and int(operating_point):
        request.ranks = (int(operating_point),)
    elif operating_point and 0 < Decimal(operating_point) <= 1:
        request.fars = (Decimal(operating_point),)
    group_evaluations = _select_group_evaluations(result, evaluations, group, metric_key)
    values = [
        (summary.evaluation, value)
        for summary in compute_summaries(group_evaluations, request)
        for value in summary.values + summary.derived_values
        if value.name == metric_name and value.range_maximum is None
    ]
    return ModelValue.from_evaluations(values) if values and len(values) == len(group_evaluations) else None


def _select_group_evaluations(
    result: Result, evaluations: list[Evaluation], group: GroupRates, metric_key: str
) -> list[Evaluation]:
    """Return `evaluations` restricted to `group`.

    For a pair list, the pairs within the group are evaluated as a list of their own. Otherwise, a trial belongs to the
    group of its probe.
    """
    if metric_key == ACCURACY.key:
        return [Evaluation(accuracy=group.fold_accuracy)]
    if (pairs := group.listed_pairs) and result.images:
        has_both_pair_types = len(pairs.genuine.score) and len(pairs.impostors.score)
        return [Evaluation(verification=compute_listed_curve(*pairs, result.images.key))] if has_both_pair_types else []
    group_evaluations = []
    for evaluation in evaluations:
        if (ranking := evaluation.ranking) and group.image_rows is not None:
            is_in_group = np.isin(ranking.trials.probe, group.image_rows)
            trials = ranking.trials.take(is_in_group)
            group_ranking = replace(
                ranking, trials=trials, rank=ranking.rank[is_in_group], tie_counts=ranking.tie_counts[is_in_group]
            )
            group_evaluations += [Evaluation(gallery=evaluation.gallery, ranking=group_ranking)] * bool(
                is_in_group.any()
            )
    return group_evaluations


def _create_error_rate_value(result: Result, group: GroupRates, pair_type: int) -> ModelValue | None:
    metric, error_rate = (GROUP_FAR, group.far) if pair_type == IMPOSTOR else (GROUP_FRR, group.frr)
    if error_rate.rate is None:
        return None
    value = MetricValue(metric, None, error_rate.rate, error_rate.interval)
    if pair_type == IMPOSTOR:
        value = replace(value, false_accept_count=error_rate.error_count, impostor_count=error_rate.pair_count)
    estimator = partial(_estimate_error_rate, result, group, pair_type)
    return ModelValue(0, [value], name=value.name, label=value.label, estimators=[estimator])


def _estimate_error_rate(result: Result, group: GroupRates, pair_type: int, resampler: Resampler) -> Estimate | None:
    """Return the resampled FAR or FRR of `group` at a fixed threshold.

    The counts are stored by cluster, so return None unless the result's clusters map onto those of `resampler`.
    """
    if not (counts := group.get_cluster_counts(pair_type)) or not result.images:
        return None
    result_cluster = result.images.identity % MAX_CLUSTERS
    result_cluster_by_resampler_cluster = np.zeros(resampler.cluster_count, np.int64)
    result_cluster_by_resampler_cluster[resampler.cluster] = result_cluster
    if not np.array_equal(result_cluster_by_resampler_cluster[resampler.cluster], result_cluster):
        return None
    cluster_error_counts, cluster_pair_counts = (
        np.pad(array[:TOTAL_ROW], (0, resampler.cluster_count + 1 - len(array)))[result_cluster_by_resampler_cluster]
        for array in counts
    )
    error_count, pair_count = (int(array[TOTAL_ROW]) for array in counts)
    weights = resampler.impostor_pair_weights if pair_type == IMPOSTOR else resampler.weights
    resampled_rates = resample_ratio(weights, cluster_error_counts, cluster_pair_counts)
    nonempty_cluster_count = int(np.count_nonzero(cluster_pair_counts))
    contributions = cluster_error_counts / cluster_pair_counts.sum()
    return Estimate(
        error_count / pair_count,
        resampled_rates,
        nonempty_cluster_count,
        nonempty_cluster_count - 1,
        contributions,
        np.zeros_like(contributions),
    )
