"""The TAR or DIR of a curve whose attempts are weighted by their probes' clusters, for many sets of weights at once.

`weights` is always (resamples, clusters), and positive.
"""

import math
from decimal import Decimal

import numpy as np

from megabench.arrays import Array
from megabench.metrics.curves import MAX_FAR_FACTOR, Curve
from megabench.metrics.roc import compute_false_accept_budget


class PrefixSums:
    """The cumulative weight of a sequence of attempts in each resample.

    Sums are stored only at the starts of about sqrt(n) blocks, so memory and a query both cost resamples * sqrt(n).
    """

    def __init__(self, attempt_clusters: Array, weights: Array) -> None:
        cluster_count = weights.shape[1]
        self.length = len(attempt_clusters)
        self.block_size = math.isqrt(self.length) + 1
        # The last block is padded with an extra cluster of weight 0.
        self.blocks = np.full((self.length // self.block_size + 1, self.block_size), cluster_count, np.int16)
        self.blocks.reshape(-1)[: self.length] = attempt_clusters
        self.weights = np.pad(weights, ((0, 0), (0, 1)))
        block_cluster_counts = np.array(
            [np.bincount(block, minlength=cluster_count + 1) for block in self.blocks], np.float64
        )
        self.start_sums = self.weights @ (np.cumsum(block_cluster_counts, axis=0) - block_cluster_counts).T
        self.total_weights = self.weights @ block_cluster_counts.sum(axis=0)

    def sum_prefixes(self, lengths: Array) -> Array:
        """Return the weight of the first lengths[n] attempts in resample n."""
        block_indices, offsets = np.divmod(lengths, self.block_size)
        start_sums, weights = self._get_block_weights(block_indices)
        return start_sums + np.einsum("ij,ij->i", weights, np.arange(self.block_size) < offsets[:, None])

    def find_longest_prefixes(self, weight_budgets: Array) -> Array:
        """Return the maximum number of leading attempts whose weight in resample n is at most weight_budgets[n]."""
        block_indices = np.count_nonzero(self.start_sums <= weight_budgets[:, None], axis=1) - 1
        start_sums, weights = self._get_block_weights(block_indices)
        offsets = np.count_nonzero(np.cumsum(weights, axis=1) <= (weight_budgets - start_sums)[:, None], axis=1)
        return np.minimum(block_indices * self.block_size + offsets, self.length)

    def _get_block_weights(self, block_indices: Array) -> tuple[Array, Array]:
        """Return the weight before block `block_indices[n]` in resample n, and the weight of each attempt in that
        block.
        """
        resample_indices = np.arange(len(block_indices))
        flat_indices = self.blocks[block_indices] + resample_indices[:, None] * self.weights.shape[1]
        return self.start_sums[resample_indices, block_indices], self.weights.take(flat_indices)


def compute_weighted_accept_rates(curve: Curve, image_clusters: Array, weights: Array, target_rates: Array) -> Array:
    """Return the TAR or DIR at the threshold where each resample's FAR or FPIR reaches each of `target_rates`.

    The result has the shape (rates, resamples), and is non-decreasing in `target_rates`, which broadcasts to that
    shape. `image_clusters` has each image's cluster.
    """
    genuine_sums = PrefixSums(image_clusters.astype(np.int16)[curve.attempts.probe], weights)
    true_accepts = _count_true_accepts(
        curve, _count_allowed_false_accepts(curve, image_clusters, weights, target_rates)
    )
    return np.array([genuine_sums.sum_prefixes(lengths) / genuine_sums.total_weights for lengths in true_accepts])


def _compute_max_exact_false_accepts(curve: Curve) -> int:
    """Return the number of false accepts up to which the curve is exact."""
    return compute_false_accept_budget(MAX_FAR_FACTOR * Decimal(str(curve.roc.max_far)), curve.roc.impostor_count)


def _count_allowed_false_accepts(curve: Curve, image_clusters: Array, weights: Array, target_rates: Array) -> Array:
    """Return how many of the highest impostor attempts have a weight fraction within each of `target_rates`.

    The shape is (rates, resamples). The count is exact among the attempts that `curve` stores individually. Beyond
    those, it is interpolated between `curve.tabulated_thresholds`. Beyond the last of them, the mean weight of a false
    accept is assumed to be constant.
    """

    def sum_weights(counts_by_image: Array) -> Array:
        return weights @ np.bincount(image_clusters, counts_by_image, weights.shape[1])

    weight_budgets = target_rates * sum_weights(curve.impostor_counts)
    top_impostor_sums = PrefixSums(
        image_clusters[curve.get_top_impostor_probes()[: _compute_max_exact_false_accepts(curve)]], weights
    )
    allowed_counts = np.array(
        [top_impostor_sums.find_longest_prefixes(weight_budget) for weight_budget in weight_budgets], float
    )
    exceeds_stored_impostors = allowed_counts == top_impostor_sums.length
    if not exceeds_stored_impostors.any():
        return allowed_counts

    tabulated_false_accepts, threshold_indices = np.unique(
        curve.false_accept_table.sum(axis=0, dtype=np.int64), return_index=True
    )
    threshold_indices, tabulated_false_accepts = (
        threshold_indices[tabulated_false_accepts > top_impostor_sums.length],
        tabulated_false_accepts[tabulated_false_accepts > top_impostor_sums.length],
    )
    knot_counts = np.r_[top_impostor_sums.length, tabulated_false_accepts]
    knot_weights = np.column_stack(
        [
            top_impostor_sums.total_weights,
            *(sum_weights(curve.false_accept_table[:, threshold_index]) for threshold_index in threshold_indices),
        ]
    )
    mean_weights = (knot_weights[:, -1] + 1) / (knot_counts[-1] + 1)
    slopes = np.column_stack([np.diff(knot_counts) / np.maximum(np.diff(knot_weights), 1e-9), 1 / mean_weights])
    resample_indices = np.arange(len(weights))
    for rate_index, weight_budget in enumerate(weight_budgets):
        knot_indices = np.count_nonzero(knot_weights[:, 1:] <= weight_budget[:, None], axis=1)
        excess_weights = np.maximum(weight_budget - knot_weights[resample_indices, knot_indices], 0)
        interpolated_counts = knot_counts[knot_indices] + excess_weights * slopes[resample_indices, knot_indices]
        allowed_counts[rate_index, exceeds_stored_impostors[rate_index]] = interpolated_counts[
            exceeds_stored_impostors[rate_index]
        ]
    return allowed_counts


def _count_true_accepts(curve: Curve, false_accepts: Array) -> Array:
    """Return the true accepts at each number of `false_accepts`.

    Beyond the range of a limited curve, they continue to rise linearly in log FAR, as over its last decade.
    """
    roc = curve.roc

    def look_up_true_accepts(budgets: Array) -> Array:
        point_indices = roc.find_index_within_budget(budgets.astype(np.int64))
        return (
            np.where(point_indices >= 0, roc.true_accepts[point_indices], 0)
            if len(roc.score)
            else np.zeros_like(point_indices)
        )

    true_accepts = look_up_true_accepts(false_accepts)
    max_exact_count = _compute_max_exact_false_accepts(curve)
    if roc.is_complete or not max_exact_count:
        return true_accepts
    decade_start_true_accepts, decade_end_true_accepts = look_up_true_accepts(
        np.array([max_exact_count // 10, max_exact_count])
    )
    extrapolated_gain = (decade_end_true_accepts - decade_start_true_accepts) * np.log10(
        np.maximum(false_accepts / max_exact_count, 1)
    )
    return np.minimum(
        true_accepts + extrapolated_gain.astype(np.int64), np.count_nonzero(curve.attempts.score > -np.inf)
    )
