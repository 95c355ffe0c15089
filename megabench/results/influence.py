"""The note that names the few images whose impostor pairs determine a TAR."""

import numpy as np

from megabench.arrays import Array
from megabench.metrics.curves import Curve, TopImpostorPairs
from megabench.metrics.influence import find_influential_images
from megabench.results.evaluation import CandidateType, ImageTable, ResamplingUnit, RunMetadata
from megabench.results.metric_values import MetricValue
from megabench.tabular import format_percent, format_rate, shorten_text

MAX_KEY_LENGTH = 80
MIN_TAR_GAIN = 0.01  # one percentage point, which exceeds the usual difference between models in a paper


def create_influence_note(
    metadata: RunMetadata, curve: Curve, tars: list[MetricValue], headline_tar: MetricValue
) -> str | None:
    """Return a note that names the few images whose impostor pairs lower one of `tars` most, or None if the gain
    without them is below MIN_TAR_GAIN.

    The note also counts their false accepts at `headline_tar`.
    """
    if not (curve.top_pairs and metadata.images and metadata.resampling_unit is ResamplingUnit.IDENTITIES):
        return None
    image_names = _get_pair_image_names(curve.top_pairs, metadata.images, metadata.candidate_type)
    tar_influences = [
        (influence, tar)
        for tar in tars
        if tar.operating_point and (influence := find_influential_images(curve, image_names, tar.operating_point))
    ]
    if not tar_influences:
        return None
    influence, tar = max(
        tar_influences, key=lambda tar_influence: tar_influence[0].tar_without_images - tar_influence[1].point_estimate
    )
    if influence.tar_without_images - tar.point_estimate < MIN_TAR_GAIN:
        return None

    is_single = len(influence.image_names) == 1
    joined_names = " and ".join(shorten_text(name, MAX_KEY_LENGTH) for name in influence.image_names)
    note = (
        f"{tar.label} is decided by {joined_names}: without {'its' if is_single else 'their'} impostor pairs it would "
        f"be {format_percent(influence.tar_without_images)}, not {format_percent(tar.point_estimate)}."
    )
    for value in (headline_tar, tar):
        if value.operating_point and value.false_accept_count and value.false_accept_count <= len(influence.pair_mask):
            caused_false_accept_count = np.count_nonzero(influence.pair_mask[: value.false_accept_count])
            return (
                f"{note} {'It makes' if is_single else 'They make'} {caused_false_accept_count:,} of the "
                f"{value.false_accept_count:,} false accepts at FAR {format_rate(value.operating_point)}."
            )
    return note


def _get_pair_image_names(pairs: TopImpostorPairs, images: ImageTable, candidate_type: CandidateType) -> Array:
    """Return the image names of `pairs`, with shape (pairs, 2).

    Names get a role prefix if the candidates are distractors, because a probe and a distractor may have the same key,
    such as 'row 3'. Any other candidate is a labelled image or a label.
    """
    probe_keys = images.key[pairs.probe]
    if candidate_type is CandidateType.DISTRACTOR:
        return np.stack(["probe " + probe_keys, "distractor " + pairs.key], axis=1)
    return np.stack([probe_keys, pairs.key], axis=1)
