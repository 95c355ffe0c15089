"""Reference implementations of the metrics, by brute force in float64. They share no code with the package.

Template pooling and the selection of the nearest ROC point follow the IJB scripts.
"""

from fractions import Fraction
from itertools import pairwise

import numpy as np


def compute_scores(row_features, column_features, metric="cosine"):
    """Return the score matrix. It uses one sum per pair, not a matrix product, so that identical vectors tie."""
    row_features, column_features = np.asarray(row_features, np.float64), np.asarray(column_features, np.float64)
    if metric == "l2":
        return np.array([-((row - column_features) ** 2).sum(axis=1) for row in row_features])
    squared_norms = (column_features * column_features).sum(axis=1)
    return np.array(
        [(row * column_features).sum(axis=1) / np.sqrt((row * row).sum() * squared_norms) for row in row_features]
    )


def list_trials(probes, labels, gallery, metric="cosine", enrolled=None):
    """Return the trials and the impostor score matrix.

    The trials are a record array. `higher_count` and `tie_count` are numbers of distractors.
    """
    genuine_scores = compute_scores(probes, probes if enrolled is None else enrolled, metric)
    impostor_scores = compute_scores(probes, gallery, metric)
    rows = [
        (
            probe,
            mate,
            genuine_scores[probe, mate],
            (impostor_scores[probe] > genuine_scores[probe, mate]).sum(),
            (impostor_scores[probe] == genuine_scores[probe, mate]).sum(),
        )
        for probe in range(len(labels))
        for mate in range(len(labels))
        if probe != mate and labels[probe] == labels[mate]
    ]
    return np.rec.fromrecords(rows, names="probe,mate,score,higher_count,tie_count"), impostor_scores


def count_at_or_above(scores, thresholds):
    return len(scores) - np.searchsorted(np.sort(scores), thresholds)


def count_max_true_accepts(genuine_scores, impostor_scores, far):
    """Return the maximum true accept count at a FAR of at most `far`, or None if `far` allows no false accept."""
    false_accept_budget = int(Fraction(str(far)) * len(impostor_scores))
    thresholds = np.r_[genuine_scores[np.isfinite(genuine_scores)], np.inf]
    return (
        count_at_or_above(genuine_scores, thresholds)[
            count_at_or_above(impostor_scores, thresholds) <= false_accept_budget
        ].max()
        if false_accept_budget
        else None
    )


def compute_eer(genuine_scores, impostor_scores):
    """Return the rate at which the linearly interpolated ROC has FAR = FRR. A score of -inf is never accepted."""
    scores = np.r_[genuine_scores, impostor_scores]
    thresholds = np.r_[np.inf, np.unique(scores[np.isfinite(scores)])[::-1]]
    far = np.r_[count_at_or_above(impostor_scores, thresholds) / len(impostor_scores), 1]
    frr = 1 - count_at_or_above(genuine_scores, np.r_[thresholds, thresholds[-1]]) / len(genuine_scores)
    crossing_index = np.argmax(far >= frr)
    gap_before, gap_after = frr[crossing_index - 1] - far[crossing_index - 1], far[crossing_index] - frr[crossing_index]
    return far[crossing_index - 1] + (far[crossing_index] - far[crossing_index - 1]) * gap_before / (
        gap_before + gap_after
    )


def evaluate_all_vs_all(score_matrix, labels, is_enrolled, is_probe, is_single_template=False, is_ordered=False):
    """Return genuine and impostor scores, each mated probe's score and rank, and each probe's top impostor score.

    Unless `is_ordered`, a pair of images that are both probes and enrolled counts once in single-template verification.
    """
    genuine_scores, impostor_scores, mated_scores, ranks, top_impostor_scores = [], [], [], [], []
    is_unordered = not is_ordered and (is_enrolled & is_probe).any()
    for probe in np.flatnonzero(is_probe):
        max_score_by_label = {}
        for candidate in np.flatnonzero(is_enrolled):
            if candidate != probe:
                max_score_by_label[labels[candidate]] = max(
                    max_score_by_label.get(labels[candidate], -np.inf), score_matrix[probe, candidate]
                )
                if is_single_template and (candidate > probe or not is_unordered):
                    (genuine_scores if labels[candidate] == labels[probe] else impostor_scores).append(
                        score_matrix[probe, candidate]
                    )
        mate_score = max_score_by_label.pop(labels[probe], None)
        top_impostor_scores.append(max(max_score_by_label.values(), default=-np.inf))
        if mate_score is not None:
            mated_scores.append(mate_score)
            ranks.append(1 + sum(score >= mate_score for score in max_score_by_label.values()))
        if not is_single_template:
            genuine_scores += [] if mate_score is None else [mate_score]
            impostor_scores += max_score_by_label.values()
    return tuple(map(np.array, (genuine_scores, impostor_scores, mated_scores, ranks, top_impostor_scores)))


def evaluate_search(probes, labels, enrolled, enrolled_labels, distractors, metric="cosine", is_single_template=False):
    """Return genuine and impostor scores, each mated probe's score and rank, and each non-mated probe's top score.

    If every probe is mated, the last array has each probe's top impostor score.
    """
    genuine_scores, impostor_scores, mated_scores, ranks, non_mated_top_scores, top_impostor_scores = (
        [],
        [],
        [],
        [],
        [],
        [],
    )
    for probe, label in zip(probes, labels, strict=True):
        scores_by_label = {}
        for score, enrolled_label in zip(compute_scores([probe], enrolled, metric)[0], enrolled_labels, strict=True):
            scores_by_label.setdefault(enrolled_label, []).append(score)
        if not is_single_template:
            scores_by_label = {
                enrolled_label: [max(label_scores)] for enrolled_label, label_scores in scores_by_label.items()
            }
        mate_scores = scores_by_label.pop(label, [])
        non_mate_scores = [score for label_scores in scores_by_label.values() for score in label_scores] + list(
            compute_scores([probe], distractors, metric)[0]
        )
        genuine_scores += mate_scores
        impostor_scores += non_mate_scores
        top_impostor_scores.append(max(non_mate_scores))
        if mate_scores:
            mated_scores.append(max(mate_scores))
            ranks.append(1 + sum(score >= max(mate_scores) for score in non_mate_scores))
        else:
            non_mated_top_scores.append(max(non_mate_scores))
    return tuple(
        map(
            np.array,
            (genuine_scores, impostor_scores, mated_scores, ranks, non_mated_top_scores or top_impostor_scores),
        )
    )


def count_group_errors(first_groups, second_groups, scores, is_genuine, threshold):
    """Return (pair count, error count) of genuine pairs by group, and of impostor pairs by pair of groups."""
    groups, is_accepted = sorted({*first_groups, *second_groups}), scores >= threshold
    genuine_counts, impostor_counts = {}, {}
    for group_a in groups:
        genuine_mask = is_genuine & (first_groups == group_a) & (second_groups == group_a)
        genuine_counts[group_a] = genuine_mask.sum(), (genuine_mask & ~is_accepted).sum()
        for group_b in groups:
            impostor_mask = (
                ~is_genuine
                & np.isfinite(scores)
                & (
                    (first_groups == group_a) & (second_groups == group_b)
                    | (first_groups == group_b) & (second_groups == group_a)
                )
            )
            impostor_counts[group_a, group_b] = impostor_mask.sum(), (impostor_mask & is_accepted).sum()
    return genuine_counts, impostor_counts


def pool_templates(features, templates, media, weights, keep_norm):
    """Return each template's unit vector: the normalised sum of its media's mean weighted features."""
    features = np.asarray(features, np.float64)
    if not keep_norm:
        features = features / np.linalg.norm(features, axis=1, keepdims=True)
    weighted_features = features * weights[:, None]
    vector_by_template = {}
    for template in dict.fromkeys(templates.tolist()):
        is_in_template = templates == template
        media_sum = sum(
            weighted_features[is_in_template & (media == medium)].mean(axis=0)
            for medium in dict.fromkeys(media[is_in_template])
        )
        vector_by_template[template] = media_sum / np.linalg.norm(media_sum)
    return vector_by_template


def count_accepts_at_nearest_far(genuine_scores, impostor_scores, far):
    """Return the true and false accepts at the point of scikit-learn's `roc_curve` that is nearest to `far`."""
    thresholds = np.unique(np.r_[genuine_scores, impostor_scores])[::-1]
    points = [(int((genuine_scores >= score).sum()), int((impostor_scores >= score).sum())) for score in thresholds]
    point_deltas = [
        (next_point[0] - previous_point[0], next_point[1] - previous_point[1])
        for previous_point, next_point in pairwise(points)
    ]
    corner_points = [
        point
        for point, (incoming_delta, outgoing_delta) in zip(points[1:-1], pairwise(point_deltas), strict=True)
        if incoming_delta != outgoing_delta
    ]
    retained_points = [(0, 0), points[0], *corner_points, points[-1]]
    return min(reversed(retained_points), key=lambda point: abs(point[1] / len(impostor_scores) - far))


def compute_fold_accuracy(scores, is_genuine, fold_indices, use_grid):
    """Return each fold's count of correctly classified pairs, its threshold and its accuracy."""

    def count_correct(threshold, mask):
        is_accepted = scores[mask] > threshold if use_grid else scores[mask] >= threshold
        return int((is_accepted == is_genuine[mask]).sum())

    correct_counts, thresholds, accuracies = [], [], []
    for is_test_fold in (fold_indices == fold_index for fold_index in sorted(set(fold_indices))):
        candidate_thresholds = (
            [(200 - grid_index) / 200 for grid_index in range(400)]
            if use_grid
            else set(scores[~is_test_fold]) - {-np.inf}
        )
        _, best_threshold = max(
            (count_correct(threshold, ~is_test_fold), threshold) for threshold in candidate_thresholds
        )
        correct_counts.append(count_correct(best_threshold, is_test_fold))
        thresholds.append(best_threshold)
        accuracies.append(count_correct(best_threshold, is_test_fold) / is_test_fold.sum())
    return correct_counts, thresholds, accuracies
