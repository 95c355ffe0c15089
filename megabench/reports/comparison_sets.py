"""Comparing results within each of their test sets."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from megabench.errors import MegabenchError
from megabench.reports.comparison import Comparison, compare_results
from megabench.reports.metric_selection import create_test_set_names, select_metrics, split_test_set_prefix
from megabench.reports.paired_results import PairedResults
from megabench.results.discovery import may_be_same_test_set
from megabench.results.result import Result
from megabench.tabular import WARNING_PREFIX, Cell, Report, Table


@dataclass(repr=False)
class ComparisonSet(Report):
    """One comparison for each test set. Each entry in the JSON's lists includes its test set's name."""

    comparisons: dict[str, Comparison]
    omission_notes: list[str]

    def build_tables(self) -> list[Table]:
        tables = [
            replace(table, title=f"{test_set}: {table.title}")
            for test_set, comparison in self.comparisons.items()
            for table in comparison.build_tables()
        ]
        tables[-1].notes = tables[-1].notes + self.omission_notes
        return tables

    def build_records(self) -> list[dict[str, Cell]]:
        return [
            {"test_set": test_set, **record}
            for test_set, comparison in self.comparisons.items()
            for record in comparison.build_records()
        ]


def compare_within_test_sets(
    results: list[Result],
    distractor_count: int | None,
    seed: int,
    baseline: Result | None,
    metric_names: Sequence[str],
    attribute: str | None,
) -> Comparison | ComparisonSet:
    """Compare the results on each test set separately.

    On each test set, the baseline is the result that has the same name as `baseline`.
    """
    groups = _group_by_test_set(results)
    if len(groups) in (1, len(results)):  # if no two share a test set, `compare_results` reports the difference
        test_set_names = {"", *(result.metadata.test_set_name for result in results)}
        selected_metric_names = [
            name
            if (test_set_and_metric := split_test_set_prefix(name))[0] not in test_set_names
            else test_set_and_metric[1]
            for name in metric_names
        ]
        return compare_results(results, distractor_count, seed, baseline, selected_metric_names, attribute)

    omission_notes = []
    paired_results_list = []
    for group in groups:
        results_description = f"{', '.join(result.name for result in group)} on {group[0].metadata.test_set_name}"
        if len(group) == 1:
            omission_notes.append(
                f"{WARNING_PREFIX}: {results_description} is omitted, because no other result is on that test set."
            )
        elif baseline and not any(result.name == baseline.name for result in group):
            omission_notes.append(
                f"{WARNING_PREFIX}: {results_description} are omitted, because the baseline has no result there."
            )
        else:
            has_gallery = any(evaluation.gallery for evaluation in group[0].evaluations)
            paired_results_list.append(PairedResults(group, distractor_count if has_gallery else None, seed))
    if not paired_results_list:
        raise MegabenchError(f"No result shares a test set with the baseline, {baseline and baseline.name}.")

    paired_results_by_test_set = dict(zip(create_test_set_names(paired_results_list), paired_results_list, strict=True))
    metric_names_by_test_set = select_metrics(paired_results_by_test_set, metric_names, attribute)
    requested_test_sets = {split_test_set_prefix(name)[0] for name in metric_names}
    comparisons = {}
    for name, paired_results in paired_results_by_test_set.items():
        group = [model.result for model in paired_results.models]
        test_set_baseline = next((result for result in group if baseline and result.name == baseline.name), None)
        if metric_names_by_test_set[name]:
            selected_metric_names = (
                metric_names_by_test_set[name] if attribute or requested_test_sets & {"", name} else []
            )
            gallery_size = paired_results.models[0].evaluations[0].requested_gallery_size or None
            comparisons[name] = compare_results(group, gallery_size, seed, test_set_baseline, selected_metric_names)
    return ComparisonSet(_merge_summaries(comparisons, omission_notes), comparisons, omission_notes)


def _group_by_test_set(results: list[Result]) -> list[list[Result]]:
    def get_protocol(result: Result) -> str | None:
        return result.metadata.signature.fields.get("protocol")

    groups: list[list[Result]] = []
    for result in results:
        for group in groups:
            if may_be_same_test_set(result, group[0]) and get_protocol(result) == get_protocol(group[0]):
                group.append(result)
                break
        else:
            groups.append([result])
    return groups


def _merge_summaries(comparisons: dict[str, Comparison], omission_notes: list[str]) -> dict[str, object]:
    summaries = {test_set: comparison.summary for test_set, comparison in comparisons.items()}
    merged_summary: dict[str, object] = {
        key: [entry | {"test_set": test_set} for test_set, summary in summaries.items() for entry in summary[key]]
        for key in ("comparisons", "changes", "warnings")
    }
    merged_summary["notes"] = [
        f"{test_set}: {note}" for test_set, summary in summaries.items() for note in summary["notes"]
    ] + omission_notes
    merged_summary["synthetic"] = any(summary["synthetic"] for summary in summaries.values())
    return merged_summary
