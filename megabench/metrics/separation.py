"""Threshold-free summaries of a complete ROC: its area, and d-prime."""

import math
from typing import NamedTuple

import numpy as np

from megabench.arrays import Array
from megabench.metrics.roc import Roc

# The last bits of a float64 sum depend on its order, and so on the threads and engine. Rounding removes that.
D_PRIME_DIGITS = 8
CHUNK_SIZE = 1 << 16  # scores per chunk; bounds the size of temporary arrays


class ScoreMoments(NamedTuple):
    mean: float
    variance: float  # of the population

    @staticmethod
    def from_scores(scores: Array) -> ScoreMoments:
        """Return the moments of `scores`. Both are infinite or NaN if the sums overflow."""
        with np.errstate(over="ignore", invalid="ignore"):
            mean = float(scores.mean())
            chunks = np.array_split(scores, 1 + len(scores) // CHUNK_SIZE)
            return ScoreMoments(mean, sum(float(np.square(chunk - mean).sum()) for chunk in chunks) / len(scores))

    @staticmethod
    def from_sums(sums: Array, centre: float, expected_count: int) -> ScoreMoments | None:
        """Return the moments from `sums`: the score count, and the sums of (score - `centre`) and of its square.

        Return None unless the count is `expected_count`: filtered scoring omits scores.
        """
        count, deviation_sum, square_sum = sums.tolist()
        if not count or count != expected_count:
            return None
        mean_offset = deviation_sum / count
        return ScoreMoments(centre + mean_offset, max(square_sum / count - mean_offset * mean_offset, 0.0))


def compute_auc(roc: Roc) -> float | None:
    """Return the probability that a genuine score exceeds an impostor score, or None unless `roc` is complete.

    A tie counts as half, and a failed genuine attempt as 0.
    """
    if not roc.is_complete:
        return None
    outscored_counts = roc.impostor_count - roc.false_accepts + roc.tie_counts / 2
    outscored_pair_count = math.fsum(np.diff(roc.true_accepts, prepend=0) * outscored_counts)
    return outscored_pair_count / (roc.genuine_count * roc.impostor_count)


def compute_d_prime(genuine_scores: Array, impostor_moments: ScoreMoments) -> float | None:
    """Return the difference of the means over the root of the mean of the variances, or None if that is undefined.

    Failed attempts, which are -inf in `genuine_scores`, are omitted.
    """
    finite_scores = genuine_scores[np.isfinite(genuine_scores)]
    if not len(finite_scores):
        return None
    genuine_moments = ScoreMoments.from_scores(finite_scores)
    pooled_standard_deviation = math.sqrt((genuine_moments.variance + impostor_moments.variance) / 2)
    mean_difference = genuine_moments.mean - impostor_moments.mean
    # Constant scores leave a rounding error in place of a variance of 0.
    if not 1e-7 * abs(mean_difference) < pooled_standard_deviation < math.inf:
        return None
    return round(mean_difference / pooled_standard_deviation, D_PRIME_DIGITS)
