"""Detection of the few images that determine a TAR. At a low FAR, few impostor pairs set the threshold."""

from dataclasses import dataclass

import numpy as np

from megabench.arrays import Array
from megabench.metrics.curves import Curve
from megabench.metrics.roc import compute_false_accept_budget

MAX_INFLUENTIAL_IMAGE_COUNT = 3
MIN_PAIR_FRACTION = 0.2  # of the pairs that set the threshold; a smaller fraction is normal for the hardest image
MIN_PAIR_COUNT = 2  # one pair is no evidence: some image is always in the top pair


@dataclass
class Influence:
    image_names: list[str]  # by descending pair count
    pair_mask: Array  # the curve's top impostor pairs that contain any of these images
    tar_without_images: float  # if those pairs were rejected, and the same number of false accepts allowed


def find_influential_images(curve: Curve, pair_image_names: Array, far: float) -> Influence | None:
    """Return the images that set the threshold at `far`.

    `pair_image_names` is (pairs, 2): the image names of the curve's top impostor pairs.

    Return None if no image is in enough of those pairs, or if the top pairs are too few for an exact count.
    """
    assert curve.top_pairs
    budget = compute_false_accept_budget(far, curve.roc.impostor_count)
    # The allowed false accepts, and the pair that prevents a lower threshold.
    deciding_pairs = pair_image_names[: budget + 1]
    min_pair_count = max(MIN_PAIR_COUNT, MIN_PAIR_FRACTION * len(deciding_pairs))
    influential_names: list[str] = []
    while len(influential_names) < MAX_INFLUENTIAL_IMAGE_COUNT and len(deciding_pairs):
        names, pair_counts = np.unique(deciding_pairs, return_counts=True)
        if pair_counts.max() < min_pair_count:
            break
        influential_names.append(str(names[pair_counts.argmax()]))
        deciding_pairs = deciding_pairs[(deciding_pairs != influential_names[-1]).all(axis=1)]

    pair_mask = np.isin(pair_image_names[:, 0], influential_names) | np.isin(pair_image_names[:, 1], influential_names)
    remaining_scores = curve.top_pairs.score[~pair_mask]
    if not influential_names or (len(remaining_scores) <= budget and curve.top_pairs.min_score > -np.inf):
        return None
    max_rejected_score = remaining_scores[budget] if len(remaining_scores) > budget else -np.inf
    return Influence(
        influential_names,
        pair_mask,
        np.count_nonzero(curve.attempts.score > max_rejected_score) / curve.roc.genuine_count,
    )
