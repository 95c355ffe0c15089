"""Thresholds, the ROC and the EER, for both verification and open-set identification.

An attempt is accepted when its score is at or above the threshold. A genuine attempt that failed scores -inf, and no
threshold accepts it. Only the EER is interpolated.
"""

import math
from bisect import bisect_left
from dataclasses import dataclass, field
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from megabench.arrays import Array, to_numpy
from megabench.errors import MegabenchError

# A threshold lies just below the lowest score that it accepts, regardless of the distance to the next score.
RELATIVE_THRESHOLD_GAP = 1e-4
ABSOLUTE_THRESHOLD_GAP = 1e-12  # for a score of 0


def compute_false_accept_budget(far: Decimal | float, impostor_count: int) -> int:
    """Return the maximum number of false accepts that `far` allows among `impostor_count` attempts."""
    return int(Fraction(str(far)) * impostor_count)  # in floating point, 100 * 0.29 is less than 29


class OperatingPoint(NamedTuple):
    threshold: float
    true_accepts: int
    false_accepts: int


@dataclass
class Roc:
    """The counts at each distinct genuine score, in descending order, up to `max_far`."""

    score: Array
    threshold_lower_bound: Array  # no attempt scores above this and below `score`
    true_accepts: Array
    false_accepts: Array
    tie_counts: Array  # the number of false accepts whose score equals `score`
    genuine_count: int
    impostor_count: int
    max_impostor_score: float
    max_far: float  # the highest FAR at which the counts are exact; 1 for a complete curve
    # By target FAR: the point at the nearest FAR, as the IJB scripts choose it (--read-off nearest).
    nearest_points: dict[float, OperatingPoint] = field(default_factory=dict)

    @property
    def is_complete(self) -> bool:
        return self.max_far == 1

    @property
    def far(self) -> Array:
        return self.false_accepts / self.impostor_count

    @property
    def tar(self) -> Array:
        return self.true_accepts / self.genuine_count

    def is_measured(self, far: Decimal) -> bool:
        return float(far) <= self.max_far

    def find_index_within_budget(self, budget: float | Array) -> Array:
        """Return the index of the lowest score that accepts at most `budget` impostors, or -1 if there is none."""
        return np.searchsorted(self.false_accepts, budget, "right") - 1

    def at(self, far: Decimal | float) -> OperatingPoint | None:
        """Return the best operating point within `far`, or None if `far` allows less than one false accept."""
        if float(far) in self.nearest_points:
            return self.nearest_points[float(far)]
        budget = compute_false_accept_budget(far, self.impostor_count)
        return self.get_point(int(self.find_index_within_budget(budget))) if budget else None

    def tar_at(self, far: Decimal | float) -> float | None:
        """Return the TAR at `far`, or None if `far` allows less than one false accept."""
        point = self.at(far)
        return None if point is None else point.true_accepts / self.genuine_count

    def get_point(self, index: int) -> OperatingPoint:
        """Return the operating point at a score's index; at -1, the point above every score."""
        if index < 0:
            max_score = self.max_impostor_score if math.isfinite(self.max_impostor_score) else 0.0
            return OperatingPoint(choose_threshold_above(max_score), 0, 0)
        threshold = choose_threshold_between(float(self.threshold_lower_bound[index]), float(self.score[index]))
        return OperatingPoint(threshold, int(self.true_accepts[index]), int(self.false_accepts[index]))

    @property
    def eer(self) -> float | None:
        """The rate at which the linearly interpolated curve crosses FAR = FRR. None unless the curve is complete."""
        if not self.is_complete:
            return None

        def compute_far_minus_frr(vertex_index: int) -> Fraction:
            far, frr = self._get_vertex(vertex_index)
            return far - frr

        crossing_index = bisect_left(range(2 * len(self.score) + 2), Fraction(0), key=compute_far_minus_frr)
        start_far, end_far = self._get_vertex(crossing_index - 1)[0], self._get_vertex(crossing_index)[0]
        fraction = compute_far_minus_frr(crossing_index - 1) / (
            compute_far_minus_frr(crossing_index - 1) - compute_far_minus_frr(crossing_index)
        )
        return float(start_far + fraction * (end_far - start_far))

    def _get_vertex(self, vertex_index: int) -> tuple[Fraction, Fraction]:
        """Return the FAR and FRR at a vertex.

        The vertices are the curve's two ends, and two for each score: at a threshold just above it, and at the score.
        """
        accepted_score_count, is_just_above_next_score = divmod(vertex_index, 2)
        true_accepts = self.true_accepts[accepted_score_count - 1] if accepted_score_count else 0
        if not is_just_above_next_score:
            false_accepts = self.false_accepts[accepted_score_count - 1] if accepted_score_count else 0
        elif accepted_score_count < len(self.score):
            false_accepts = self.false_accepts[accepted_score_count] - self.tie_counts[accepted_score_count]
        else:
            false_accepts = self.impostor_count
        return Fraction(int(false_accepts), self.impostor_count), 1 - Fraction(int(true_accepts), self.genuine_count)


@dataclass
class ImpostorCounts:
    """The impostor counts of an ROC, at each score of `find_roc_scores` or at a prefix of those scores."""

    false_accepts: Array  # the number of impostor scores at or above each score
    tie_counts: Array  # the number of impostor scores equal to each score
    threshold_lower_bound: Array  # the next lower impostor score, or any value between that and the score
    impostor_count: int
    max_score: float  # the highest impostor score
    max_far: float = 1.0  # the FAR up to which the counts are exact


def find_roc_scores(genuine_scores: Array) -> Array:
    """Return the scores at which an ROC has its points, from genuine scores in descending order."""
    return genuine_scores[_find_run_ends(genuine_scores)]


def count_impostors(impostor_scores: Array, scores: Array) -> ImpostorCounts:
    """Count the `impostor_scores` at or above each of `scores`. `impostor_scores` must be in ascending order."""
    below_counts = np.searchsorted(impostor_scores, scores)
    next_lower_scores = np.where(below_counts > 0, impostor_scores[below_counts - 1], -np.inf)
    return ImpostorCounts(
        false_accepts=len(impostor_scores) - below_counts,
        tie_counts=np.searchsorted(impostor_scores, scores, "right") - below_counts,
        threshold_lower_bound=np.maximum(
            next_lower_scores, scores - RELATIVE_THRESHOLD_GAP * np.abs(scores) - ABSOLUTE_THRESHOLD_GAP
        ),
        impostor_count=len(impostor_scores),
        max_score=float(impostor_scores[-1]),
    )


def build_roc(genuine_scores: Array, impostor_counts: ImpostorCounts, is_correct: Array | None = None) -> Roc:
    """Build an ROC from `genuine_scores`, which are in descending order.

    If `is_correct` is given, only the attempts that it selects can be true accepts.
    """
    run_end_indices = _find_run_ends(genuine_scores)[: len(impostor_counts.false_accepts)]
    next_lower_scores = np.append(genuine_scores, -np.inf)[run_end_indices + 1]
    return Roc(
        score=genuine_scores[run_end_indices],
        threshold_lower_bound=np.maximum(impostor_counts.threshold_lower_bound, next_lower_scores),
        true_accepts=run_end_indices + 1 if is_correct is None else np.cumsum(is_correct)[run_end_indices],
        false_accepts=impostor_counts.false_accepts,
        tie_counts=impostor_counts.tie_counts,
        genuine_count=len(genuine_scores),
        impostor_count=impostor_counts.impostor_count,
        max_impostor_score=impostor_counts.max_score,
        max_far=impostor_counts.max_far,
    )


def compute_roc(genuine_scores: ArrayLike, impostor_scores: ArrayLike) -> Roc:
    """Compute the ROC of two arrays of scores, in any order."""
    sorted_genuine_scores = np.sort(_parse_scores(genuine_scores, "genuine"))[::-1]
    counts = count_impostors(
        np.sort(_parse_scores(impostor_scores, "impostor")), find_roc_scores(sorted_genuine_scores)
    )
    return build_roc(sorted_genuine_scores, counts)


def _parse_scores(raw_value: ArrayLike, score_type: str) -> Array:
    scores = to_numpy(raw_value).ravel()
    if not len(scores):
        raise MegabenchError(f"There are no {score_type} scores. An ROC needs both genuine and impostor scores.")
    if scores.dtype.kind not in "fiu":
        raise MegabenchError(f"The {score_type} scores must be numbers, not {scores.dtype}.")
    scores = scores.astype(np.float64, copy=False)
    if not (scores < np.inf).all():
        raise MegabenchError(f"The {score_type} scores contain NaN or +inf. Use -inf for a failed attempt, or omit it.")
    return scores


def _find_run_ends(scores: Array) -> Array:
    """Return the index at which each run of equal finite scores ends."""
    return np.flatnonzero(scores > np.append(scores[1:], -np.inf))


def choose_threshold_above(score: float) -> float:
    """Return a threshold that rejects `score`, the highest of all."""
    return choose_threshold_between(score, score + (abs(score) or 1) * 1e-6)


def choose_threshold_between(low: float, high: float) -> float:
    """Return a short decimal well inside (low, high], so that other float64 arithmetic gives the same counts."""
    midpoint = (low + high) / 2
    tolerance = (high - low) / 4
    for digit_count in range(17):
        rounded_midpoint = float(f"{midpoint:.{digit_count}e}")
        if low < rounded_midpoint < high and abs(rounded_midpoint - midpoint) <= tolerance:
            return rounded_midpoint
    return high
