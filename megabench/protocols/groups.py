"""Error counts for the groups of --attributes. This step follows the evaluation of every protocol.

Every two labelled images form a pair, regardless of partitions and galleries; for a pair list, only the listed pairs
count. All pairs use one threshold: the given one, or else the lowest that keeps their overall FAR within the requested
rate. A group's FRR covers the genuine pairs with both images in it, and the FAR of two groups covers the impostor pairs
with an image in each. A genuine pair with a failed image is a false reject, and an impostor pair with one is not an
attempt.
"""

from decimal import Decimal

import numpy as np

from megabench.arrays import Array
from megabench.datasets.attributes import assign_groups, get_group_sort_key, load_attribute_table
from megabench.datasets.image_tables import match_labelled_rows, match_paired_rows
from megabench.datasets.labelled import LabelledDataset
from megabench.datasets.pairs import PairList
from megabench.datasets.pairs.identities import PairedImages
from megabench.errors import MegabenchError
from megabench.io.tables import StringTable
from megabench.metrics.groups import (
    GENUINE,
    IMPOSTOR,
    TOTAL_ROW,
    Attribute,
    GroupCounts,
    GroupCurveCounts,
    Grouping,
    WithinGroupPairs,
    choose_curve_thresholds,
    choose_separating_threshold,
    compute_max_accepted_impostors,
    count_scores_at_or_above,
)
from megabench.metrics.ranks import ScoredImagePairs
from megabench.options.groups import VerificationOptions
from megabench.scoring.counter import ImpostorCounter
from megabench.scoring.group_curves import count_curve_accepts
from megabench.scoring.threshold_search import ImagePairs

# Each pair of an attribute's groups has a rate, and needs 6 kB of counts in each thread.
MAX_GROUPS_PER_ATTRIBUTE = 50
MAX_GROUPS = 200

DEFAULT_GROUP_FAR = Decimal("1e-3")  # high enough that a small set's groups have false accepts


def group_labelled_images(attributes_input: object, images: LabelledDataset) -> Grouping:
    """Return the grouping of `images`. A table without keys has a row for each listed image, including skipped ones."""
    if np.ptp(images.identity[~images.is_failed]) == 0:
        raise MegabenchError("--attributes needs usable images of two identities, and there is only one.")
    table = load_attribute_table(attributes_input, len(images.retained_mask))
    return _create_grouping(table, match_labelled_rows(table, images), images.labels, images.identity)


def group_paired_images(
    attributes_input: object, pairs: PairList, paired_images: PairedImages, pair_mask: Array
) -> Grouping | None:
    """Return the grouping of the pairs that `pair_mask` selects, or None if `attributes_input` is None.

    Its images 2n and 2n + 1 are the two sides of pair n, so that a table may have a row for each pair instead of each
    image.
    """
    if attributes_input is None:
        return None
    table = load_attribute_table(attributes_input, len(pairs))
    image_indices = np.c_[paired_images.first_indices, paired_images.second_indices][pair_mask].ravel()
    rows = match_paired_rows(table, pairs, paired_images, pair_mask)
    return _create_grouping(
        table,
        rows,
        [paired_images.labels[image_index] for image_index in image_indices.tolist()],
        paired_images.identity_indices[image_indices],
    )


def _create_grouping(table: StringTable, rows: Array, labels: list[str], identity: Array) -> Grouping:
    attributes = []
    for name, values in assign_groups(table, rows, labels).items():
        group_names = sorted(set(values), key=get_group_sort_key)
        if len(group_names) > MAX_GROUPS_PER_ATTRIBUTE:
            raise MegabenchError(
                f"'{name}' in {table.name} has {len(group_names):,} groups; the limit is {MAX_GROUPS_PER_ATTRIBUTE}. "
                "Merge some, or name another column, as in --attributes FILE:COLUMN."
            )
        index_by_group = {group: index for index, group in enumerate(group_names)}
        attributes.append(Attribute(name, group_names, np.array([index_by_group[value] for value in values], np.uint8)))
    if (total_group_count := sum(len(attribute.group_names) for attribute in attributes)) > MAX_GROUPS:
        raise MegabenchError(
            f"The attributes in {table.name} have {total_group_count:,} groups in all; the limit is {MAX_GROUPS}. "
            "Remove some columns, or name one, as in --attributes FILE:COLUMN."
        )
    return Grouping(identity, attributes)


def choose_group_far(options: VerificationOptions) -> Decimal | None:
    """Return the requested FAR nearest to `DEFAULT_GROUP_FAR`, or the lower of two equally near.

    Return None if a threshold is given.
    """
    if options.threshold is not None:
        return None
    return min(
        sorted(options.far or [DEFAULT_GROUP_FAR]),
        key=lambda far: max(far / DEFAULT_GROUP_FAR, DEFAULT_GROUP_FAR / far),
    )


def count_dataset_pairs_by_group(
    counter: ImpostorCounter,
    probe_and_enrolled_masks: tuple[Array, Array],
    grouping: Grouping,
    far: Decimal | None,
    threshold: float | None,
) -> GroupCounts:
    """Count each group's accepted pairs at the threshold for `far`, or at `threshold` if `far` is None."""
    failed_mask = counter.images.is_failed
    probe_mask, enrolled_mask = probe_and_enrolled_masks
    pairs = ImagePairs(
        counter.pair_scorer, np.flatnonzero(probe_mask & ~failed_mask), np.flatnonzero(enrolled_mask & ~failed_mask)
    )
    attempts = grouping.count_all_attempts(probe_mask, enrolled_mask, failed_mask, pairs.is_unordered)
    impostor_count = int(attempts[0].pair_counts[IMPOSTOR, TOTAL_ROW].sum())

    if far:
        threshold, accepted_tables = counter.count_groups_within_budget(
            pairs, grouping, compute_max_accepted_impostors(far, impostor_count), impostor_count
        )
    else:
        assert threshold is not None
        accepted_tables = counter.count_groups_at_threshold(pairs, grouping, threshold)
    curve_counts = [
        [
            _count_group_curve(counter, pairs, attribute.group_indices == group_index, grouping)
            for group_index in range(len(attribute.group_names))
        ]
        for attribute in grouping.attributes
    ]
    return GroupCounts(
        grouping, attempts, accepted_tables, threshold, far, pairs.is_unordered, curve_counts=curve_counts
    )


def _count_group_curve(
    counter: ImpostorCounter, pairs: ImagePairs, group_mask: Array, grouping: Grouping
) -> GroupCurveCounts:
    """Return the curve counts of the `pairs` within the group whose images `group_mask` selects."""
    group_pairs = ImagePairs(
        pairs.pair_scorer, pairs.probes[group_mask[pairs.probes]], pairs.enrolled[group_mask[pairs.enrolled]]
    )
    thresholds, accept_counts = count_curve_accepts(group_pairs, grouping.identity, counter.executor, counter.engine)
    if group_pairs.is_unordered and not pairs.is_unordered:  # the totals have both orders of each pair
        accept_counts = 2 * accept_counts
    return GroupCurveCounts(thresholds, accept_counts)


def count_listed_pairs_by_group(
    scored_pairs: ScoredImagePairs, is_genuine: Array, grouping: Grouping, far: Decimal | None, threshold: float | None
) -> GroupCounts:
    """Count as `count_dataset_pairs_by_group` does, for the listed pairs only."""
    scores = scored_pairs.score
    is_impostor = ~is_genuine & np.isfinite(scores)
    if far:
        sorted_impostor_scores = np.sort(scores[is_impostor])[::-1]
        threshold = choose_separating_threshold(
            float(sorted_impostor_scores[compute_max_accepted_impostors(far, len(sorted_impostor_scores))]), scores
        )

    def get_pair_sides(mask: Array) -> tuple[Array, Array, Array]:
        pair_indices = np.flatnonzero(mask)
        return 2 * pair_indices, 2 * pair_indices + 1, is_genuine[pair_indices]

    assert threshold is not None
    is_attempt = is_genuine | is_impostor
    accepted_tables = grouping.create_empty_tables()
    grouping.add_pairs_to_tables(accepted_tables, *get_pair_sides(scores >= threshold))
    curve_counts = []
    for attribute in grouping.attributes:
        first_groups, second_groups = attribute.group_indices.reshape(-1, 2).T
        group_masks = (
            (first_groups == group_index) & (second_groups == group_index)
            for group_index in range(len(attribute.group_names))
        )
        curve_counts.append(
            [
                _count_listed_curve(
                    WithinGroupPairs(scored_pairs.take(mask & is_genuine), scored_pairs.take(mask & is_impostor))
                )
                for mask in group_masks
            ]
        )
    attempts = grouping.count_listed_attempts(*get_pair_sides(is_attempt))
    return GroupCounts(grouping, attempts, accepted_tables, threshold, far, curve_counts=curve_counts)


def _count_listed_curve(pairs: WithinGroupPairs) -> GroupCurveCounts:
    thresholds = choose_curve_thresholds(pairs.genuine.score)
    accept_counts = np.empty((2, len(thresholds)), np.int64)
    accept_counts[GENUINE] = count_scores_at_or_above(pairs.genuine.score, thresholds)
    accept_counts[IMPOSTOR] = count_scores_at_or_above(pairs.impostors.score, thresholds)
    return GroupCurveCounts(thresholds, accept_counts, pairs)
