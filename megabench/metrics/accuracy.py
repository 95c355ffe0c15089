"""Fold accuracy: each fold of a pair list is evaluated at the most accurate threshold of the other folds."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from megabench.arrays import Array
from megabench.metrics.intervals import Estimate, Resampler
from megabench.metrics.ranks import ScoredImagePairs

GRID_THRESHOLD_COUNT = 400  # InsightFace tries the squared distances 0, 0.01, ... 3.99


class AccuracyThresholdGrid(NamedTuple):
    """Candidate thresholds, strictest first. As in InsightFace's script, an accepted score is strictly above the
    threshold.
    """

    thresholds: Array

    @staticmethod
    def create_for_cosines() -> AccuracyThresholdGrid:
        # The squared distance of unit vectors is 2 - 2 cos.
        return AccuracyThresholdGrid((200 - np.arange(GRID_THRESHOLD_COUNT)) / 200)

    @staticmethod
    def create_for_negated_distances() -> AccuracyThresholdGrid:
        return AccuracyThresholdGrid(-np.arange(GRID_THRESHOLD_COUNT) / 100)


@dataclass
class Accuracy:
    probe: Array  # the index of each pair's first image
    fold: Array  # each pair's fold index, from 0; no fold is empty
    is_correct: Array  # whether each pair was classified correctly
    thresholds: Array  # one for each fold

    @cached_property
    def fold_sizes(self) -> Array:
        return np.bincount(self.fold)

    @cached_property
    def correct_counts_by_fold(self) -> Array:
        return np.bincount(self.fold[self.is_correct], minlength=len(self.thresholds))

    @property
    def mean(self) -> float:
        return float(np.mean(self.correct_counts_by_fold / self.fold_sizes))

    @property
    def std(self) -> float:
        """The population standard deviation of the folds' accuracies, as papers report it."""
        return float(np.std(self.correct_counts_by_fold / self.fold_sizes))

    def compute_estimate(self, resampler: Resampler) -> Estimate:
        """Return the mean accuracy, with its value in each resample of `resampler`.

        The thresholds are not selected again in a resample, because all the other folds determine each one.
        """
        pair_weights = 1 / (len(self.thresholds) * self.fold_sizes[self.fold])
        pair_clusters = resampler.cluster[self.probe]
        correct_weights = resampler.weights @ np.bincount(
            pair_clusters, pair_weights * self.is_correct, resampler.cluster_count
        )
        total_weights = resampler.weights @ np.bincount(pair_clusters, pair_weights, resampler.cluster_count)
        resampled_means = correct_weights / np.where(total_weights > 0, total_weights, np.nan)
        contributions = resampler.sum_by_identity(self.probe, pair_weights * self.is_correct)
        identity_count = resampler.count_identities(self.probe)
        return Estimate(
            self.mean, resampled_means, identity_count, identity_count - 1, contributions, np.zeros_like(contributions)
        )


def assign_consecutive_folds(is_genuine: Array, fold_count: int) -> Array:
    """Return each pair's fold index, for `fold_count` consecutive folds. The first folds are longer by one if
    necessary.

    A list sorted by pair type, as CPLFW's is, would give folds of one type, so each type is then split separately.
    """
    masks = [is_genuine, ~is_genuine]
    is_sorted_by_pair_type = np.count_nonzero(is_genuine[1:] != is_genuine[:-1]) == 1
    if not is_sorted_by_pair_type or min(map(np.count_nonzero, masks)) < fold_count:
        masks = [np.ones(len(is_genuine), bool)]
    fold_indices = np.empty(len(is_genuine), np.int64)
    for mask in masks:
        for fold_index, pair_indices in enumerate(np.array_split(np.flatnonzero(mask), fold_count)):
            fold_indices[pair_indices] = fold_index
    return fold_indices


def compute_fold_accuracy(
    pairs: ScoredImagePairs, is_genuine: Array, fold_indices: Array, grid: AccuracyThresholdGrid | None = None
) -> Accuracy:
    """Evaluate each fold at the strictest of the thresholds that are most accurate on the other folds.

    Without a grid, every score of the other folds is tried. A failed pair scores -inf, and no threshold accepts it.
    """
    scores = pairs.score
    _, fold_indices = np.unique(fold_indices, return_inverse=True)
    thresholds = grid.thresholds if grid else np.unique(scores[np.isfinite(scores)])[::-1]
    first_accepting_threshold_indices = np.searchsorted(-thresholds, -scores, "right" if grid else "left")
    pair_gains = np.where(is_genuine, 1, -1)  # the change in correct decisions if the pair is accepted

    best_indices = np.empty(fold_indices.max() + 1, np.int64)
    for fold_index in range(len(best_indices)):
        is_in_other_fold = fold_indices != fold_index
        threshold_gains = np.cumsum(
            np.bincount(
                first_accepting_threshold_indices[is_in_other_fold], pair_gains[is_in_other_fold], len(thresholds) + 1
            )
        )[:-1]
        if grid is None:
            is_eligible_threshold = (
                np.bincount(first_accepting_threshold_indices[is_in_other_fold], minlength=len(thresholds) + 1)[:-1] > 0
            )
            threshold_gains[~is_eligible_threshold] = -np.inf
        best_indices[fold_index] = np.argmax(threshold_gains)
    is_accepted = first_accepting_threshold_indices <= best_indices[fold_indices]
    return Accuracy(pairs.probe, fold_indices, is_accepted == is_genuine, thresholds[best_indices])
