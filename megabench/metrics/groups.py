"""Counts of image pairs by the groups of their two images, and the groups' error rates.

A count table is indexed [pair type, cluster, a, b], where a <= b are group indices. The row of a cluster of identities
counts the pairs with either image in that cluster, for intervals. The last row counts every pair once.
"""

import statistics
from collections.abc import Collection
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cached_property
from typing import NamedTuple

import numpy as np

from megabench.arrays import Array
from megabench.metrics.accuracy import Accuracy
from megabench.metrics.intervals import (
    MAX_CLUSTERS,
    UNINFORMATIVE_INTERVAL,
    Resampler,
    compute_interval,
    resample_ratio,
)
from megabench.metrics.ranks import ScoredImagePairs
from megabench.metrics.roc import choose_threshold_above, choose_threshold_between, compute_false_accept_budget

IMPOSTOR, GENUINE = 0, 1  # the pair types
BLANK_GROUP = "(blank)"  # the group of the images that lack a value
TOTAL_ROW = -1  # the row of all the clusters together

MAX_CURVE_POINTS = 200
GROUP_FAR_MULTIPLE = 10  # as `intervals.FIXED_THRESHOLD_FAR_MULTIPLE`, for a group's FAR; chosen for coverage


class Attribute(NamedTuple):
    name: str
    group_names: list[str]
    group_indices: Array  # of each image, into `group_names`


class GroupAttempts(NamedTuple):
    """The attempted pairs, for one attribute."""

    pair_counts: Array  # a count table
    mated_identity_counts: Array  # for each group, how many identities have a genuine pair within it


@dataclass
class Grouping:
    """Each image's identity, and its group for each attribute."""

    identity: Array  # of each image
    attributes: list[Attribute]

    @cached_property
    def cluster(self) -> Array:
        """Each image's cluster, as the resampler assigns it."""
        return self.identity % MAX_CLUSTERS

    @cached_property
    def cluster_count(self) -> int:
        return int(self.cluster.max()) + 1

    def create_empty_tables(self) -> list[Array]:
        table_sizes = [len(attribute.group_names) for attribute in self.attributes]
        return [np.zeros((2, self.cluster_count + 1, table_size, table_size), np.int64) for table_size in table_sizes]

    def add_pairs_to_tables(
        self, tables: list[Array], first_rows: Array, second_rows: Array, is_genuine: Array
    ) -> None:
        """Add the pairs of images `first_rows[n]` and `second_rows[n]` to each attribute's table."""
        pair_type = np.where(is_genuine, GENUINE, IMPOSTOR)
        first_cluster, second_cluster = self.cluster[first_rows], self.cluster[second_rows]
        clusters_differ = first_cluster != second_cluster
        for attribute, table in zip(self.attributes, tables, strict=True):
            pair_groups = attribute.group_indices[first_rows], attribute.group_indices[second_rows]
            base_indices = np.ravel_multi_index(
                (pair_type, 0, np.minimum(*pair_groups), np.maximum(*pair_groups)), table.shape
            )
            row_size = table[0, 0].size
            for flat_indices in (
                base_indices + first_cluster * row_size,
                (base_indices + second_cluster * row_size)[clusters_differ],
                base_indices + self.cluster_count * row_size,
            ):
                np.add.at(table.reshape(-1), flat_indices, 1)  # flat indices are several times faster

    def count_listed_attempts(self, first_rows: Array, second_rows: Array, is_genuine: Array) -> list[GroupAttempts]:
        tables = self.create_empty_tables()
        self.add_pairs_to_tables(tables, first_rows, second_rows, is_genuine)
        attempts = []
        for attribute, table in zip(self.attributes, tables, strict=True):
            is_genuine_within_group = is_genuine & (
                attribute.group_indices[first_rows] == attribute.group_indices[second_rows]
            )
            attempts.append(
                GroupAttempts(
                    table, self.compute_membership_mask(attribute, first_rows[is_genuine_within_group]).sum(axis=0)
                )
            )
        return attempts

    def count_all_attempts(
        self, probe_mask: Array, enrolled_mask: Array, failed_mask: Array, is_unordered: bool
    ) -> list[GroupAttempts]:
        """Count the pairs of each probe with each other enrolled image. A failed image is in genuine pairs only."""
        attempts = []
        for attribute, table in zip(self.attributes, self.create_empty_tables(), strict=True):
            table[IMPOSTOR] = self._count_impostor_pairs(
                attribute, probe_mask & ~failed_mask, enrolled_mask & ~failed_mask
            )
            table[GENUINE], mated_identity_counts = self._count_genuine_pairs(attribute, probe_mask, enrolled_mask)
            table = np.triu(table) + np.triu(table.swapaxes(2, 3), 1)
            attempts.append(GroupAttempts(table // 2 if is_unordered else table, mated_identity_counts))
        return attempts

    def compute_membership_mask(self, attribute: Attribute, image_rows: Array) -> Array:
        """Return an (identities, groups) mask of whether each identity has any of `image_rows` in each group."""
        membership = np.zeros((self.identity.max() + 1, len(attribute.group_names)), bool)
        membership[self.identity[image_rows], attribute.group_indices[image_rows]] = True
        return membership

    def _count_impostor_pairs(self, attribute: Attribute, probe_mask: Array, enrolled_mask: Array) -> Array:
        """Return counts by cluster, the probe's group and the enrolled image's group."""
        probe_counts, enrolled_counts = (
            self._count_images(attribute, probe_mask),
            self._count_images(attribute, enrolled_mask),
        )
        same_identity_counts = np.einsum("ica,icb->cab", probe_counts, enrolled_counts)
        probe_counts, enrolled_counts = probe_counts.sum(axis=0)[:, :, None], enrolled_counts.sum(axis=0)[:, None, :]
        counts_by_probe_cluster = probe_counts * enrolled_counts.sum(axis=0) - same_identity_counts
        # Paired with the probes of other clusters.
        counts_by_enrolled_cluster = (probe_counts.sum(axis=0) - probe_counts) * enrolled_counts
        return np.concatenate(
            [counts_by_probe_cluster + counts_by_enrolled_cluster, [counts_by_probe_cluster.sum(axis=0)]]
        )

    def _count_genuine_pairs(
        self, attribute: Attribute, probe_mask: Array, enrolled_mask: Array
    ) -> tuple[Array, Array]:
        """Return counts as `_count_impostor_pairs` does, and how many identities have a pair within each group."""
        probe_counts, enrolled_counts = (
            self._count_images(attribute, probe_mask),
            self._count_images(attribute, enrolled_mask),
        )
        # Excludes self-pairs.
        within_group_counts = probe_counts * enrolled_counts - self._count_images(attribute, probe_mask & enrolled_mask)
        pair_counts = np.einsum("ica,icb->cab", probe_counts, enrolled_counts)
        group_indices = np.arange(len(attribute.group_names))
        pair_counts[:, group_indices, group_indices] = within_group_counts.sum(axis=0)
        return np.concatenate([pair_counts, [pair_counts.sum(axis=0)]]), np.count_nonzero(
            within_group_counts, axis=(0, 1)
        )

    def _count_images(self, attribute: Attribute, mask: Array) -> Array:
        """Return the number of images in `mask`, indexed [identity index within its cluster, cluster, group]."""
        shape = (self.identity.max() // self.cluster_count + 1, self.cluster_count, len(attribute.group_names))
        flat_indices = self.identity[mask] * len(attribute.group_names) + attribute.group_indices[mask]
        return np.bincount(flat_indices, minlength=np.prod(shape)).reshape(shape)


class GroupCurve(NamedTuple):
    """Exact points of the DET curve of the pairs within a group, by descending threshold."""

    threshold: Array  # on the score scale: higher is a better match
    false_accepts: Array
    false_rejects: Array
    impostor_count: int
    genuine_count: int

    @property
    def far(self) -> Array:
        return self.false_accepts / self.impostor_count

    @property
    def frr(self) -> Array:
        return self.false_rejects / self.genuine_count


class WithinGroupPairs(NamedTuple):
    """The genuine and impostor pairs of a pair list that lie within one group."""

    genuine: ScoredImagePairs
    impostors: ScoredImagePairs


class GroupCurveCounts(NamedTuple):
    """The counts for one group's DET curve, and the pairs for its own metrics."""

    thresholds: Array  # descending; empty if the group lacks one type of pair
    accept_counts: Array  # (pair types, thresholds)
    pairs: WithinGroupPairs | None = None  # None unless the input is a pair list


def choose_curve_thresholds(genuine_scores: Array) -> Array:
    """Return descending thresholds among `genuine_scores`, densest at the lowest, to suit a logarithmic FRR axis."""
    sorted_scores = np.unique(genuine_scores[np.isfinite(genuine_scores)])
    if len(sorted_scores) > MAX_CURVE_POINTS:
        sorted_scores = sorted_scores[
            np.unique(np.geomspace(1, len(sorted_scores), MAX_CURVE_POINTS).round().astype(int)) - 1
        ]
    return sorted_scores[::-1]


def count_scores_at_or_above(scores: Array, thresholds: Array) -> Array:
    return len(scores) - np.searchsorted(np.sort(scores), thresholds)


@dataclass
class GroupCounts:
    """The pairs that one threshold accepts. Lists have an entry for each attribute."""

    grouping: Grouping
    attempts: list[GroupAttempts]
    accepted_tables: list[Array]  # count tables
    threshold: float
    far: Decimal | None  # the target FAR of `threshold`; None if the threshold was given
    is_unordered: bool = True  # if False, (a, b) and (b, a) are scored and counted separately
    accuracies: list[dict[str, Accuracy]] = field(default_factory=list)  # by group, for a list of pairs
    curve_counts: list[list[GroupCurveCounts]] = field(default_factory=list)  # for each group


def compute_max_accepted_impostors(far: Decimal, impostor_count: int) -> int:
    """Return how many impostor pairs the threshold for `far` may accept. At least one pair is always rejected, and the
    threshold lies just above the highest rejected score.
    """
    return min(compute_false_accept_budget(far, impostor_count), impostor_count - 1)


def choose_separating_threshold(rejected_score: float, scores: Array) -> float:
    """Return a short decimal that rejects `rejected_score` and accepts all higher `scores`."""
    min_accepted_score = float(scores.min(initial=np.inf, where=scores > rejected_score))
    return (
        choose_threshold_between(rejected_score, min_accepted_score)
        if min_accepted_score < np.inf
        else choose_threshold_above(rejected_score)
    )


class Disparity(NamedTuple):
    """The highest group error rate, relative to the geometric mean of the groups' rates."""

    worst_group: str | None  # None if no group has an error
    geometric_mean: float | None  # None unless two groups have errors
    ratio: float | None
    error_free_groups: list[str]  # one rate of 0 would make the mean 0, so the mean excludes these groups

    def to_json(self) -> dict[str, object]:
        return {
            "worst": self.worst_group,
            "geometric_mean": self.geometric_mean,
            "ratio": self.ratio,
            "without_errors": self.error_free_groups,
        }


def compute_disparity(rates: dict[str, float]) -> Disparity:
    nonzero_rates = {group: rate for group, rate in rates.items() if rate}
    worst_group = max(nonzero_rates, key=nonzero_rates.__getitem__, default=None)
    mean = statistics.geometric_mean(nonzero_rates.values()) if len(nonzero_rates) > 1 else None
    ratio = max(nonzero_rates.values()) / mean if mean else None
    return Disparity(worst_group, mean, ratio, [group for group in rates if group not in nonzero_rates])


def compute_gini(rates: Collection[float]) -> float | None:
    """Return the Gini coefficient, scaled to reach 1 when one group has all the errors, or None for fewer than two
    `rates`.
    """
    if len(rates) < 2:
        return None
    total_difference = sum(abs(first_rate - second_rate) for first_rate in rates for second_rate in rates)
    return total_difference / (2 * (len(rates) - 1) * sum(rates)) if total_difference else 0.0


def compute_garbe(fars: Collection[float], frrs: Collection[float]) -> float | None:
    """Return GARBE: the mean of the Gini coefficients of the groups' FARs and of their FRRs."""
    far_gini, frr_gini = compute_gini(fars), compute_gini(frrs)
    return None if far_gini is None or frr_gini is None else (far_gini + frr_gini) / 2


def compute_frr_interval(
    resampler: Resampler, reject_counts: Array, genuine_counts: Array, identity_count: int
) -> list[float]:
    """Return the interval of a group's FRR.

    `reject_counts` and `genuine_counts` have an element for each cluster, followed by the total. `identity_count`
    identities have at least one of the pairs.
    """
    resampled_rates = resample_ratio(resampler.weights, reject_counts[:TOTAL_ROW], genuine_counts[:TOTAL_ROW])
    return compute_interval(
        reject_counts[TOTAL_ROW] / genuine_counts[TOTAL_ROW],
        resampled_rates,
        identity_count,
        int(genuine_counts[TOTAL_ROW]),
    )


def compute_far_interval(
    resampler: Resampler, accept_counts: Array, impostor_counts: Array, identity_count: int, identity_pair_count: int
) -> list[float]:
    """Return the interval of the FAR between two groups. A pair counts for the clusters of both its identities.

    `identity_count` is that of the smaller group. The image pairs of two identities may be fully correlated, so the
    pseudo-identity also has one identity pair whose image pairs are all accepted.
    """
    pair_count = int(impostor_counts[TOTAL_ROW])
    if identity_count < 2 or (impostor_counts[:TOTAL_ROW] == pair_count).any():  # one identity is in every pair
        return list(UNINFORMATIVE_INTERVAL)
    resampled_rates = resample_ratio(
        resampler.impostor_pair_weights, accept_counts[:TOTAL_ROW], impostor_counts[:TOTAL_ROW]
    )
    far = accept_counts[TOTAL_ROW] / pair_count
    prior_far = min(1.0, GROUP_FAR_MULTIPLE * far + identity_count / min(identity_pair_count, pair_count))
    return compute_interval(far, resampled_rates, identity_count, pair_count, prior_far)
