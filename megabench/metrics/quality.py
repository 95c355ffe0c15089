"""The error-versus-discard characteristic (EDC): the FNMR of the genuine pairs that a quality measure retains."""

from dataclasses import dataclass

import numpy as np

from megabench.arrays import Array, compute_digest


@dataclass(kw_only=True)
class DiscardCurve:
    """The EDC of one quality measure. It has a point for each distinct quality, before that quality's pairs are
    discarded.
    """

    name: str
    threshold: float  # a pair that scores below it is an error
    discard_limit: float  # the discarded fraction at which the pAUC ends
    remaining_pair_counts: Array  # descending, starting at the total
    remaining_error_counts: Array

    @property
    def digest(self) -> str:
        return compute_digest(
            self.name, self.threshold, self.discard_limit, self.remaining_pair_counts, self.remaining_error_counts
        )

    @property
    def discarded_fractions(self) -> Array:
        return (self.remaining_pair_counts[0] - self.remaining_pair_counts) / self.remaining_pair_counts[0]

    @property
    def error_rates(self) -> Array:
        return self.remaining_error_counts / self.remaining_pair_counts

    @property
    def starting_error(self) -> float:
        return float(self.error_rates[0])

    @property
    def pauc(self) -> float:
        """The unnormalised area from 0 to `discard_limit`. Each error rate is constant until the next point."""
        edges = np.minimum(np.r_[self.discarded_fractions, 1], self.discard_limit)
        return float(np.sum(np.diff(edges) * self.error_rates))

    @property
    def best_pauc(self) -> float:
        """The area under max(0, starting error - discarded fraction), a lower bound for any measure."""
        return (self.starting_error**2 - max(0, self.starting_error - self.discard_limit) ** 2) / 2


def compute_starting_threshold(scores: Array, starting_error: float) -> float:
    """Return the linearly interpolated quantile of the genuine `scores`, in which a failed pair is -inf.

    A quantile among the failed pairs is raised to the lowest finite score, so that exactly those are errors.
    """
    min_finite_score = scores[np.isfinite(scores)].min()
    return float(np.quantile(np.maximum(scores, min_finite_score), starting_error))


def compute_discard_curve(
    name: str, scores: Array, qualities: Array, threshold: float, discard_limit: float
) -> DiscardCurve:
    """Return the EDC that discards pairs in ascending order of `qualities`, and equal qualities together."""
    _, quality_indices, pair_counts = np.unique(qualities, return_inverse=True, return_counts=True)
    error_counts = np.bincount(quality_indices[scores < threshold], minlength=len(pair_counts))
    return DiscardCurve(
        name=name,
        threshold=threshold,
        discard_limit=discard_limit,
        remaining_pair_counts=np.cumsum(pair_counts[::-1])[::-1],
        remaining_error_counts=np.cumsum(error_counts[::-1])[::-1],
    )
