"""Error rates by group, and their tables. They are computed once per run, not per gallery or partition."""

import re
import statistics
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

from megabench.arrays import Array
from megabench.errors import format_list
from megabench.metrics.accuracy import Accuracy
from megabench.metrics.groups import (
    BLANK_GROUP,
    GENUINE,
    IMPOSTOR,
    TOTAL_ROW,
    Disparity,
    GroupCounts,
    GroupCurve,
    WithinGroupPairs,
    compute_disparity,
    compute_far_interval,
    compute_frr_interval,
    compute_garbe,
    compute_gini,
)
from megabench.metrics.intervals import Resampler
from megabench.metrics.ranks import ScoredImagePairs
from megabench.results.accuracy import AccuracyTotals
from megabench.results.evaluation import Json
from megabench.results.metric_values import MetricRequest, format_count_of_total, omit_none
from megabench.tabular import Table, format_percent, format_rate, shorten_text

MAX_DISPLAYED_NAME_LENGTH = 16
NUMERIC_RANGE_PATTERN = re.compile(r"[-+\d.e]+ to [-+\d.e]+")


class ErrorRate(NamedTuple):
    """False accepts among impostor pairs, or false rejects among genuine pairs."""

    error_count: int
    pair_count: int
    interval: list[float] | None = None

    @property
    def rate(self) -> float | None:
        return self.error_count / self.pair_count if self.pair_count else None

    @classmethod
    def from_far_json(cls, json_data: Json) -> Self:
        return cls(json_data["false_accepts"], json_data["impostors"], json_data.get("interval"))

    @classmethod
    def from_frr_json(cls, json_data: Json) -> Self:
        return cls(json_data["false_rejects"], json_data["genuine"], json_data.get("interval"))

    def to_far_json(self) -> Json:
        json_data = {"impostors": self.pair_count, "false_accepts": self.error_count, "far": self.rate}
        return json_data | omit_none(interval=self.interval)

    def to_frr_json(self) -> Json:
        json_data = {"genuine": self.pair_count, "false_rejects": self.error_count, "frr": self.rate}
        return json_data | omit_none(interval=self.interval)

    def format_cells(self) -> list[str]:
        text = _format_optional_rate(self.rate)
        if self.rate is not None and self.interval:
            text += f" ({' to '.join(map(format_significant_percent, self.interval))})"
        return [text, format_count_of_total(self.error_count, self.pair_count)]


@dataclass
class GroupRates:
    name: str
    identity_count: int
    frr: ErrorRate
    far_by_other_group: dict[str, ErrorRate]  # by the other image's group name; this group is first
    accuracy: AccuracyTotals | None  # for a list of pairs
    # The raw counts, by HDF5 dataset name. They are not in the JSON, nor in the result files of earlier versions.
    arrays: dict[str, Array] = field(default_factory=dict, compare=False)

    @property
    def curve(self) -> GroupCurve | None:
        """The DET curve within the group; None unless it has both genuine and impostor pairs."""
        if "threshold" not in self.arrays:
            return None
        thresholds, false_accepts, false_rejects = self._get_arrays("threshold", "false_accepts", "false_rejects")
        return GroupCurve(thresholds, false_accepts, false_rejects, self.far.pair_count, self.frr.pair_count)

    @property
    def image_rows(self) -> Array | None:
        """The group's rows in the result's image table; None for a pair list."""
        return self.arrays.get("images")

    @property
    def listed_pairs(self) -> WithinGroupPairs | None:
        """The group's genuine and impostor pairs with their scores; None unless the test set is a pair list."""
        if "genuine_score" not in self.arrays:
            return None
        genuine, impostors = (
            ScoredImagePairs(*self._get_arrays(f"{pair_type}_probe", f"{pair_type}_mate", f"{pair_type}_score"))
            for pair_type in ("genuine", "impostor")
        )
        return WithinGroupPairs(genuine, impostors)

    @property
    def fold_accuracy(self) -> Accuracy | None:
        if "accuracy_fold" not in self.arrays:
            return None
        return Accuracy(*self._get_arrays("accuracy_probe", "accuracy_fold", "accuracy_correct", "accuracy_thresholds"))

    def get_cluster_counts(self, pair_type: int) -> tuple[Array, Array] | None:
        """Return the group's (error counts, pair counts) for `pair_type`, GENUINE or IMPOSTOR, or None if they were not
        stored.

        Each array has an element per resampling cluster, followed by the total.
        """
        if "cluster_pairs" not in self.arrays:
            return None
        return self.arrays["cluster_errors"][pair_type], self.arrays["cluster_pairs"][pair_type]

    def _get_arrays(self, *names: str) -> list[Array]:
        return [self.arrays[name] for name in names]

    @property
    def far(self) -> ErrorRate:
        """The FAR within the group."""
        return self.far_by_other_group[self.name]

    @classmethod
    def from_json(cls, json_data: Json) -> Self:
        fars = {far_json["group"]: ErrorRate.from_far_json(far_json) for far_json in json_data["against"]}
        accuracy = AccuracyTotals.from_json(json_data["accuracy"]) if "accuracy" in json_data else None
        return cls(json_data["group"], json_data["identities"], ErrorRate.from_frr_json(json_data), fars, accuracy)

    def to_json(self) -> Json:
        json_data = {"group": self.name, "identities": self.identity_count} | self.frr.to_frr_json()
        far_entries = [{"group": name} | far.to_far_json() for name, far in self.far_by_other_group.items()]
        return json_data | omit_none(accuracy=self.accuracy and self.accuracy.to_json(), against=far_entries)


@dataclass
class AttributeRates:
    name: str
    groups: list[GroupRates]

    @property
    def named_groups(self) -> list[GroupRates]:
        """The groups other than `BLANK_GROUP`, which holds the images without a value and is not compared."""
        return [group for group in self.groups if group.name != BLANK_GROUP]

    @property
    def far_by_group(self) -> dict[str, float]:
        return {group.name: group.far.rate for group in self.named_groups if group.far.rate is not None}

    @property
    def frr_by_group(self) -> dict[str, float]:
        return {group.name: group.frr.rate for group in self.named_groups if group.frr.rate is not None}

    @property
    def accuracy_mean_and_std(self) -> tuple[float, float] | None:
        """The mean and the standard deviation of the groups' accuracies, if at least two have one."""
        accuracies = [group.accuracy.mean for group in self.named_groups if group.accuracy]
        return (statistics.fmean(accuracies), statistics.stdev(accuracies)) if len(accuracies) > 1 else None

    @property
    def garbe(self) -> float | None:
        return compute_garbe(self.far_by_group.values(), self.frr_by_group.values())

    def collect_metric_values(self) -> dict[str, float]:
        """Return the attribute's metric values by name, such as frr/site=north and garbe/site."""
        accuracies = {group.name: group.accuracy.mean for group in self.named_groups if group.accuracy}
        values: dict[str, float | None] = {
            f"{key}/{self.name}={group}": rate
            for key, rates in (("accuracy", accuracies), ("far", self.far_by_group), ("frr", self.frr_by_group))
            for group, rate in rates.items()
        }
        mean, std = self.accuracy_mean_and_std or (None, None)
        statistic_values = {"mean_accuracy": mean, "std_accuracy": std, "garbe": self.garbe}
        statistic_values |= {
            "gini_far": compute_gini(self.far_by_group.values()),
            "gini_frr": compute_gini(self.frr_by_group.values()),
        }
        values |= {f"{key}/{self.name}": value for key, value in statistic_values.items()}
        return {name: value for name, value in values.items() if value is not None}

    def build_far_matrix(self) -> list[list[ErrorRate]]:
        """Return each group's FAR against each group, with rows and columns in the same order."""
        return [
            [row_group.far_by_other_group[column_group.name] for column_group in self.groups]
            for row_group in self.groups
        ]

    def to_json(self) -> Json:
        """Return the disparities. The groups are serialised separately."""
        json_data: Json = {"attribute": self.name}
        for key, rates in (("far", self.far_by_group), ("frr", self.frr_by_group)):
            json_data[key] = compute_disparity(rates).to_json() | {"gini": compute_gini(rates.values())}
        json_data["garbe"] = self.garbe
        if mean_and_std := self.accuracy_mean_and_std:
            json_data["accuracy"] = {"mean": mean_and_std[0], "std": mean_and_std[1]}
        return json_data


@dataclass
class GroupSummary:
    threshold: float  # on the user's scale
    target_far: float | None  # None if the threshold was given
    is_unordered: bool  # whether (a, b) and (b, a) count as one pair
    frr: ErrorRate
    far: ErrorRate
    attributes: list[AttributeRates]

    @classmethod
    def compute(cls, counts: GroupCounts, request: MetricRequest) -> Self:
        pair_counts, accept_counts = (
            table.sum(axis=(2, 3)) for table in (counts.attempts[0].pair_counts, counts.accepted_tables[0])
        )
        return cls(
            threshold=request.metadata.to_user_scale(counts.threshold),
            target_far=None if counts.far is None else float(counts.far),
            is_unordered=counts.is_unordered,
            frr=_get_total_error_rate(pair_counts[GENUINE] - accept_counts[GENUINE], pair_counts[GENUINE]),
            far=_get_total_error_rate(accept_counts[IMPOSTOR], pair_counts[IMPOSTOR]),
            attributes=[
                AttributeRates(attribute.name, _compute_group_rates(counts, index, request.resampler))
                for index, attribute in enumerate(counts.grouping.attributes)
            ],
        )

    @classmethod
    def from_json(cls, json_data: Json) -> Self:
        groups_by_attribute: dict[str, list[GroupRates]] = {}
        for entry in json_data["groups"]:
            groups_by_attribute.setdefault(entry["attribute"], []).append(GroupRates.from_json(entry))
        overall = json_data["groups_overall"]
        rates = ErrorRate.from_frr_json(overall), ErrorRate.from_far_json(overall)
        attributes = [AttributeRates(name, group_rates) for name, group_rates in groups_by_attribute.items()]
        return cls(overall["threshold"], overall["asked_far"], overall["unordered"], *rates, attributes)

    def to_json(self) -> Json:
        overall: Json = {"threshold": self.threshold, "asked_far": self.target_far, "unordered": self.is_unordered}
        overall |= self.frr.to_frr_json() | self.far.to_far_json()
        overall["attributes"] = [attribute.to_json() for attribute in self.attributes]
        groups = [
            {"attribute": attribute.name} | group.to_json()
            for attribute in self.attributes
            for group in attribute.groups
        ]
        return {"groups": groups, "groups_overall": overall}

    def export_arrays(self) -> dict[str, dict[str, Array]]:
        """Return each group's arrays, keyed by attribute index and group index, as in '0-3'."""
        return {key: group.arrays for key, group in self._map_groups_by_key().items()}

    def import_arrays(self, arrays_by_group: dict[str, dict[str, Array]]) -> None:
        for key, group in self._map_groups_by_key().items():
            group.arrays = arrays_by_group.get(key, {})

    def _map_groups_by_key(self) -> dict[str, GroupRates]:
        return {
            f"{attribute_index}-{group_index}": group
            for attribute_index, attribute in enumerate(self.attributes)
            for group_index, group in enumerate(attribute.groups)
        }

    def collect_metric_values(self) -> dict[str, float]:
        return {
            name: value for attribute in self.attributes for name, value in attribute.collect_metric_values().items()
        }

    def build_tables(self) -> list[Table]:
        attributes = [attribute for attribute in self.attributes if len(attribute.groups) > 1]
        return [self.build_within_group_table(), *map(_build_between_group_table, attributes)]

    def build_within_group_table(self) -> Table:
        table = Table(
            self._format_title(), ["attribute", "group", "FAR %", "false accepts", "FRR %", "false rejects"], []
        )
        has_accuracy = any(group.accuracy for attribute in self.attributes for group in attribute.groups)
        if has_accuracy:
            table.header.append("accuracy %")
        for attribute in self.attributes:
            for group in attribute.groups:
                row = [
                    _shorten_name(attribute.name),
                    _shorten_name(group.name),
                    *group.far.format_cells(),
                    *group.frr.format_cells(),
                ]
                if has_accuracy:
                    row.append(format_percent(group.accuracy.mean) if group.accuracy else "-")
                table.rows.append(row)
            far_disparity, frr_disparity = (
                _format_disparity(compute_disparity(rates))
                for rates in (attribute.far_by_group, attribute.frr_by_group)
            )
            disparity_note = f"By {_shorten_name(attribute.name)}, FAR: {far_disparity}. FRR: {frr_disparity}."
            table.notes.append(
                " ".join([disparity_note, *_build_gini_notes(attribute), *_build_accuracy_notes(attribute)])
            )
        return table

    def build_notes(self) -> list[str]:
        """Return notes, most important first, that replace the table if the headline would exceed its line limit."""
        notes = [f"{self._format_title()}:"]
        notes += [
            _format_groups_by_descending_rate("FAR", attribute.name, attribute.far_by_group)
            for attribute in self.attributes
        ]
        notes += [
            _format_groups_by_descending_rate("FRR", attribute.name, attribute.frr_by_group)
            for attribute in self.attributes
        ]
        return notes + [note for attribute in self.attributes for note in _build_accuracy_notes(attribute)]

    def _format_title(self) -> str:
        threshold_source = "as given"
        if self.target_far is not None:
            threshold_source = f"for FAR {format_rate(self.target_far)}"
            if self.target_far * self.far.pair_count < 1:
                threshold_source += ", which allows no false accept"
        far = _format_optional_rate(self.far.rate)
        return (
            f"Pairs within a group, at the threshold {self.threshold!r} ({threshold_source}; all pairs have FAR {far}%)"
        )


def format_significant_percent(rate: float) -> str:
    """Format `rate` as a percentage with three significant digits, because FARs in one table may differ by orders of
    magnitude.
    """
    return np.format_float_positional(100 * rate, 3, fractional=False, trim="-")


def _compute_group_rates(counts: GroupCounts, attribute_index: int, resampler: Resampler | None) -> list[GroupRates]:
    attribute = counts.grouping.attributes[attribute_index]
    accept_counts = counts.accepted_tables[attribute_index]
    pair_counts, mated_identity_counts = counts.attempts[attribute_index]
    membership = counts.grouping.compute_membership_mask(attribute, np.arange(len(attribute.group_indices))).astype(
        np.float32
    )
    shared_identity_counts = (membership.T @ membership).astype(np.int64)  # for each pair of groups

    def compute_far(group_a: int, group_b: int) -> ErrorRate:
        table_index = (IMPOSTOR, slice(None), min(group_a, group_b), max(group_a, group_b))
        far = _get_total_error_rate(accept_counts[table_index], pair_counts[table_index])
        if not (resampler and far.pair_count):
            return far
        identity_counts = int(shared_identity_counts[group_a, group_a]), int(shared_identity_counts[group_b, group_b])
        identity_pair_count = (
            identity_counts[0] * identity_counts[1] - int(shared_identity_counts[group_a, group_b])
        ) // (2 if group_a == group_b else 1)
        return far._replace(
            interval=compute_far_interval(
                resampler,
                accept_counts[table_index],
                pair_counts[table_index],
                min(identity_counts),
                identity_pair_count,
            )
        )

    groups = []
    for group_index, name in enumerate(attribute.group_names):
        genuine_counts = pair_counts[GENUINE, :, group_index, group_index]
        reject_counts = genuine_counts - accept_counts[GENUINE, :, group_index, group_index]
        frr = _get_total_error_rate(reject_counts, genuine_counts)
        if resampler and frr.pair_count:
            frr = frr._replace(
                interval=compute_frr_interval(
                    resampler, reject_counts, genuine_counts, int(mated_identity_counts[group_index])
                )
            )
        other_group_indices = dict.fromkeys([group_index, *range(len(attribute.group_names))])
        fars = {
            attribute.group_names[other_index]: compute_far(group_index, other_index)
            for other_index in other_group_indices
        }
        accuracy = counts.accuracies[attribute_index].get(name) if counts.accuracies else None
        accuracy_totals = AccuracyTotals.compute(accuracy) if accuracy else None
        arrays = _collect_arrays(counts, attribute_index, group_index, accuracy)
        groups.append(
            GroupRates(name, int(shared_identity_counts[group_index, group_index]), frr, fars, accuracy_totals, arrays)
        )
    return groups


def _collect_arrays(
    counts: GroupCounts, attribute_index: int, group_index: int, accuracy: Accuracy | None
) -> dict[str, Array]:
    pair_counts = counts.attempts[attribute_index].pair_counts[..., group_index, group_index]
    error_counts = counts.accepted_tables[attribute_index][..., group_index, group_index].copy()
    error_counts[GENUINE] = pair_counts[GENUINE] - error_counts[GENUINE]
    arrays = {"cluster_pairs": pair_counts.copy(), "cluster_errors": error_counts}
    curve_counts = counts.curve_counts[attribute_index][group_index]
    if len(curve_counts.thresholds) and pair_counts[:, TOTAL_ROW].all():
        arrays["threshold"] = curve_counts.thresholds
        arrays["false_accepts"] = curve_counts.accept_counts[IMPOSTOR]
        arrays["false_rejects"] = pair_counts[GENUINE, TOTAL_ROW] - curve_counts.accept_counts[GENUINE]
    if curve_counts.pairs is None:
        arrays["images"] = np.flatnonzero(counts.grouping.attributes[attribute_index].group_indices == group_index)
    else:
        for pair_type, trials in (("genuine", curve_counts.pairs.genuine), ("impostor", curve_counts.pairs.impostors)):
            arrays[f"{pair_type}_probe"] = trials.probe.astype(np.int32)
            arrays[f"{pair_type}_mate"] = trials.enrolled.astype(np.int32)
            arrays[f"{pair_type}_score"] = trials.score
    if accuracy:
        arrays |= {"accuracy_probe": accuracy.probe.astype(np.int32), "accuracy_fold": accuracy.fold.astype(np.uint8)}
        arrays |= {"accuracy_correct": accuracy.is_correct, "accuracy_thresholds": accuracy.thresholds}
    return arrays


def _get_total_error_rate(error_counts: Array, pair_counts: Array) -> ErrorRate:
    """Return the error rate in the TOTAL_ROW of the per-cluster `error_counts` and `pair_counts`."""
    return ErrorRate(int(error_counts[TOTAL_ROW]), int(pair_counts[TOTAL_ROW]))


def _build_between_group_table(attribute: AttributeRates) -> Table:
    names = [_shorten_name(group.name) for group in attribute.groups]
    cells = [[_format_optional_rate(far.rate) for far in row] for row in attribute.build_far_matrix()]
    rows = [[name, *row] for name, row in zip(names, cells, strict=True)]
    return Table(f"FAR between groups by {attribute.name}, %", ["", *names], rows)


def _build_gini_notes(attribute: AttributeRates) -> list[str]:
    if attribute.garbe is None:
        return []
    far_gini, frr_gini = compute_gini(attribute.far_by_group.values()), compute_gini(attribute.frr_by_group.values())
    return [f"GARBE {attribute.garbe:.3f} (Gini of FAR {far_gini:.3f}, of FRR {frr_gini:.3f})."]


def _build_accuracy_notes(attribute: AttributeRates) -> list[str]:
    if not (mean_and_std := attribute.accuracy_mean_and_std):
        return []
    mean, std = map(format_percent, mean_and_std)
    return [f"Accuracy by {_shorten_name(attribute.name)}, with each group's own thresholds: mean {mean}, std {std}."]


def _format_groups_by_descending_rate(rate_name: str, attribute_name: str, rates: dict[str, float]) -> str:
    ranked_groups = sorted(rates, key=rates.__getitem__, reverse=True)
    phrases = (f"{format_significant_percent(rates[group])}% in {_shorten_name(group)}" for group in ranked_groups)
    clauses = [format_list(phrases, len(rates)), _format_disparity(compute_disparity(rates), "the worst")]
    return f"{rate_name} by {_shorten_name(attribute_name)}: {'; '.join(filter(None, clauses))}."


def _format_disparity(disparity: Disparity, subject: str = "") -> str:
    if disparity.worst_group is None:
        return "no group has an error" if disparity.error_free_groups else "no named group has a pair"
    if disparity.ratio is None:
        return f"only {_shorten_name(disparity.worst_group)} has errors"
    text = f"{subject or _shorten_name(disparity.worst_group)} has {disparity.ratio:.1f} times the geometric mean"
    return f"{text} of the groups with errors" if disparity.error_free_groups else text


def _format_optional_rate(rate: float | None) -> str:
    return "-" if rate is None else format_significant_percent(rate)


def _shorten_name(name: str) -> str:
    return name if NUMERIC_RANGE_PATTERN.fullmatch(name) else shorten_text(name, MAX_DISPLAYED_NAME_LENGTH)
