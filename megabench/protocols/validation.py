"""The input checks for each type of input: one labelled set, two sets, a gallery, or scores.

A failed check raises an error, unless --skip-check names it. A function that returns a bool then returns False.
"""

from dataclasses import dataclass, replace

import numpy as np

from megabench.arrays import Array
from megabench.datasets import checks as check
from megabench.datasets.check_statistics import (
    SAMPLE_SIZE,
    FeatureSample,
    Separation,
    average_by_identity,
    compute_centroid_scores,
    measure_matrix_separation,
    sample_by_identity,
)
from megabench.datasets.checks import InputChecks
from megabench.datasets.labelled import LabelledDataset, LabelledList
from megabench.datasets.labels import get_parent_directory
from megabench.datasets.matrices import ScoreMatrix
from megabench.errors import emit_warnings
from megabench.io.sources import FeatureSource
from megabench.options.groups import CheckName, ScoreMetric
from megabench.results.evaluation import Evaluation, RunMetadata
from megabench.scoring.distractors import Distractors, create_gallery_shard
from megabench.scoring.executor import ReadReport

MAX_CENTROID_ROWS = 16_384  # the rows whose centroids are compared with the probes' centroids
MAX_SAMPLED_PAIRS = 1024  # of each pair type, for the `packed-bits` check
MIN_COMPATIBLE_AUC = 0.8  # two sets whose mates match this well are compatible, even if they come from different models
LABEL_ORDER_HINT = "the rows and the labels are in the same order"
HAMMING_HINT = "Pass --metric hamming, with the bytes as uint8."
SINGLE_LABEL_WARNING = "All the images have one label, so they count as one person. Check the labels."
MIN_COLLAPSED_COSINE = 0.999  # a collapsed model's cosines have their 10th percentile above this
COSINE_SAMPLE_STRIDE = 7  # rows; the quantile needs only a sample

COLLAPSED_FEATURES_WARNING = (
    "All the features are nearly the same, so genuine and impostor scores are indistinguishable. "
    "Check that the model's weights were loaded, and its preprocessing."
)


def record_checks(metadata: RunMetadata, checks: InputChecks) -> RunMetadata:
    """Return `metadata` with the skipped checks added to its signature, and the warnings of `checks` added to its
    warnings. Emit all the warnings.
    """
    signature = metadata.signature
    if checks.skipped_names:
        signature = signature.with_fields(**{"skip-check": checks.signature_value})
    return replace(metadata, signature=signature, warnings=emit_warnings([*checks.get_warnings(), *metadata.warnings]))


def validate_crop_alignment(checks: InputChecks, sources: list[FeatureSource]) -> None:
    attributes = {str(source.name): source.metadata.attributes for source in sources}
    checks.enforce(CheckName.CROP_ALIGNMENT, check.check_crop_alignment(attributes))


def validate_separation(
    checks: InputChecks, input_name: object, separation: Separation, hint: str, is_positional: bool
) -> None:
    """Warn if `separation` is at chance level.

    If `is_positional` (labels are matched to rows by order, not by key), first enforce the `row-order` check.
    """
    if is_positional:
        checks.enforce(CheckName.ROW_ORDER, check.check_row_order(input_name, separation, hint))
    checks.warnings += check.find_chance_warnings(separation, hint)


def validate_scores(
    checks: InputChecks,
    input_name: object,
    separation: Separation,
    sign_hint: str,
    order_hint: str,
    is_positional: bool,
) -> bool:
    """Validate scores that the user supplied, and their pair labels.

    Return whether the scores have the correct sign.
    """
    has_correct_sign = checks.enforce(
        CheckName.REVERSED_SCORES, check.check_reversed_scores(input_name, separation, sign_hint)
    )
    validate_separation(checks, input_name, separation, order_hint, is_positional and has_correct_sign)
    return has_correct_sign


def validate_encoding(
    checks: InputChecks,
    input_name: object,
    features: Array,
    pair_rows: tuple[Array, Array],
    is_genuine: Array,
    hint: str,
) -> bool:
    """Run `packed-bits` on a sample of `pair_rows`, which index `features`. Return whether it passed."""
    rng = np.random.default_rng(0)
    indices_by_pair_type = (np.flatnonzero(mask) for mask in (is_genuine, ~is_genuine))
    sampled_indices = np.concatenate(
        [
            rng.choice(pair_indices, min(len(pair_indices), MAX_SAMPLED_PAIRS), replace=False)
            for pair_indices in indices_by_pair_type
        ]
    )
    first_features, second_features = (features[rows[sampled_indices]] for rows in pair_rows)
    return checks.enforce(
        CheckName.PACKED_BITS,
        check.check_packed_bits(input_name, first_features, second_features, is_genuine[sampled_indices], hint),
    )


def validate_sample_encoding(checks: InputChecks, sample: FeatureSample, hint: str = HAMMING_HINT) -> bool:
    if not check.has_byte_values(sample.features):
        return True
    first_rows, second_rows = np.nonzero(sample.upper_triangle_mask)
    is_genuine = sample.identity[first_rows] == sample.identity[second_rows]
    return validate_encoding(checks, sample.name, sample.features, (first_rows, second_rows), is_genuine, hint)


def validate_sample_separation(
    checks: InputChecks, sample: FeatureSample, separation: Separation, hint: str, is_positional: bool
) -> None:
    """Warn if all the features of `sample` are nearly identical. Otherwise, validate `separation`."""
    if sample.identity_count > 1 and np.quantile(sample.cosines[::COSINE_SAMPLE_STRIDE], 0.1) > MIN_COLLAPSED_COSINE:
        checks.warnings.append(COLLAPSED_FEATURES_WARNING)
    else:
        validate_separation(checks, sample.name, separation, hint, is_positional)


def validate_labelled_set(
    checks: InputChecks,
    labelled_list: LabelledList,
    images: LabelledDataset,
    metric: ScoreMetric,
    mask: Array | None = None,
) -> FeatureSample:
    """Validate the rows of `images` that were read from `labelled_list`, which `mask` selects. Return their sample."""
    is_usable = ~images.is_failed if mask is None else mask & ~images.is_failed
    sample = FeatureSample.draw(labelled_list.images.name, images.features, images.identity, is_usable)
    if not images.identity.any():
        checks.warnings.append(SINGLE_LABEL_WARNING)
    all_checks_passed = validate_sample_encoding(checks, sample)
    if labelled_list.has_inferred_labels and images.has_keys:
        keys = [images.names[row] for row in sample.rows]
        all_checks_passed &= _validate_label_level(checks, sample.name, sample.cosines, sample.identity, keys)
    validate_sample_separation(
        checks,
        sample,
        sample.measure_separation(metric),
        LABEL_ORDER_HINT,
        labelled_list.is_positional and all_checks_passed,
    )
    if metric is ScoreMetric.L2:
        checks.warnings += check.find_norm_warnings(
            [images.features if isinstance(images.features, np.ndarray) else sample.features]
        )
    return sample


def _validate_label_level(
    checks: InputChecks, input_name: object, scores: Array, identity: Array, keys: list[str]
) -> bool:
    is_valid = checks.enforce(CheckName.LABEL_LEVEL, check.check_label_level(input_name, scores, identity, keys))
    # Two parent directories of the identity directories are normal: FaceScrub has `actors` and `actresses`.
    if is_valid and len({get_parent_directory(get_parent_directory(key)) for key in keys}) > 2:
        checks.warnings.append(
            f"Each innermost directory of {input_name} counts as one identity. Pass --label-level to confirm that, "
            "or to choose an outer directory."
        )
    return is_valid


def validate_enrolled_features(
    checks: InputChecks, images: LabelledDataset, input_name: object, metric: ScoreMetric, is_positional: bool
) -> FeatureSample:
    """Validate `images.enrolled_features`, the enrolment-side features of the same images. Return their sample."""
    assert images.enrolled_features is not None
    probe_sample = FeatureSample.draw("The probes", images.features, images.identity, ~images.is_failed)
    enrolled_sample = FeatureSample.draw(input_name, images.enrolled_features, images.identity, ~images.is_failed)
    separation = probe_sample.measure_separation(metric, enrolled_sample)
    is_compatible = True
    if separation.auc < MIN_COMPATIBLE_AUC:
        failure = check.check_model_mismatch(probe_sample, enrolled_sample)
        if not failure and not is_positional:
            within_set_separations = [enrolled_sample.measure_separation(metric)]
            failure = check.check_mated_scores(
                compute_centroid_scores(probe_sample, enrolled_sample),
                within_set_separations,
                f"{input_name} and the probes",
            )
        is_compatible = checks.enforce(CheckName.MODEL_MISMATCH, failure)
    hint = "the enrolled features are of the same images, from a compatible model"
    validate_separation(checks, input_name, separation, hint, is_positional and is_compatible)
    if metric is ScoreMetric.L2:
        checks.warnings += check.find_norm_warnings([images.features, images.enrolled_features])
    return enrolled_sample


def validate_search_sets(
    checks: InputChecks,
    probe_list: LabelledList,
    enrolled_list: LabelledList,
    images: LabelledDataset,
    is_probe: Array,
    metric: ScoreMetric,
) -> FeatureSample:
    """Validate the probes and the enrolled set, which `images` concatenates. Return the probes' sample."""
    all_checks_passed = checks.enforce(
        CheckName.LABEL_SPELLING, check.check_label_spelling(probe_list.labels, enrolled_list.labels)
    )
    probe_sample = validate_labelled_set(checks, probe_list, images, metric, is_probe)
    enrolled_sample = validate_labelled_set(checks, enrolled_list, images, metric, ~is_probe)
    is_enrolled = ~is_probe & ~images.is_failed
    enrolled_features = images.features[np.count_nonzero(is_probe) :]  # a view
    if images.is_failed.any():
        enrolled_features = images.features[is_enrolled]
    input_name = enrolled_list.images.name
    failure = check.check_self_match(probe_sample, enrolled_features, input_name, check.ENROLLED_PROBES_HINT)
    checks.enforce(CheckName.SELF_MATCH, failure)

    is_mate = is_enrolled & np.isin(images.identity, probe_sample.identity)
    mate_sample = enrolled_sample
    if is_mate.any():
        mate_sample = FeatureSample.draw(input_name, images.features, images.identity, is_mate)
    combined_sample = FeatureSample.draw(
        input_name,
        np.r_[probe_sample.features, mate_sample.features],
        np.r_[probe_sample.identity, mate_sample.identity],
    )
    all_checks_passed &= validate_sample_encoding(checks, combined_sample)

    centroid_rows = np.flatnonzero(is_enrolled)
    centroid_rows = centroid_rows[np.argsort(~is_mate[centroid_rows], kind="stable")][:MAX_CENTROID_ROWS]
    centroid_scores = compute_centroid_scores(
        probe_sample,
        FeatureSample(input_name, images.features[centroid_rows], images.identity[centroid_rows], centroid_rows),
    )
    label_by_identity = dict(zip(images.identity.tolist(), images.labels, strict=True))
    all_checks_passed = all_checks_passed and checks.enforce(
        CheckName.LABEL_NUMBERING, check.check_label_numbering(centroid_scores, label_by_identity.__getitem__)
    )

    separation = probe_sample.measure_separation(metric, mate_sample)
    if all_checks_passed and separation.auc < MIN_COMPATIBLE_AUC:
        within_set_separations = [sample.measure_separation(metric) for sample in (probe_sample, enrolled_sample)]
        failure = check.check_model_mismatch(probe_sample, enrolled_sample)
        if not failure and all(
            auc > check.MIN_AUC or np.isinf(standard_error) for auc, standard_error in within_set_separations
        ):
            failure = check.check_mated_scores(
                centroid_scores, within_set_separations, f"{probe_list.images.name} and {input_name}"
            )
        all_checks_passed = checks.enforce(CheckName.MODEL_MISMATCH, failure)
    is_positional = all_checks_passed and (probe_list.is_positional or enrolled_list.is_positional)
    validate_separation(checks, input_name, separation, LABEL_ORDER_HINT, is_positional)
    return probe_sample


def validate_matrix(checks: InputChecks, matrix: ScoreMatrix) -> None:
    images = matrix.images
    identity = images.identity
    column_image_offset = matrix.column_image_offset
    if not identity.any():
        checks.warnings.append(SINGLE_LABEL_WARNING)
    rows = np.flatnonzero(~images.is_failed[: len(images.features)])
    rows = rows[sample_by_identity(identity[rows])]
    columns = np.flatnonzero(~images.is_failed[column_image_offset:])
    is_mate = np.isin(identity[columns + column_image_offset], identity[rows])
    if len(columns) > SAMPLE_SIZE and is_mate.any():
        columns = columns[is_mate]
    columns = columns[sample_by_identity(identity[columns + column_image_offset])]
    scores = matrix.sign * images.features[np.ix_(rows, columns)].astype(np.float64)
    row_identity, column_identity = identity[rows], identity[columns + column_image_offset]

    all_checks_passed = True
    if column_image_offset:
        failure = check.check_label_spelling(images.labels[:column_image_offset], images.labels[column_image_offset:])
        label_by_identity = dict(zip(identity.tolist(), images.labels, strict=True))
        identity_mean_scores = average_by_identity(scores, row_identity, column_identity)
        all_checks_passed = checks.enforce(CheckName.LABEL_SPELLING, failure) and checks.enforce(
            CheckName.LABEL_NUMBERING, check.check_label_numbering(identity_mean_scores, label_by_identity.__getitem__)
        )
    elif matrix.row_list.has_inferred_labels and images.has_keys:
        square_scores = matrix.sign * images.features[np.ix_(rows, rows)].astype(np.float64)
        keys = [images.names[row] for row in rows]
        all_checks_passed = _validate_label_level(checks, matrix.source.name, square_scores, row_identity, keys)
    separation = measure_matrix_separation(
        scores, row_identity, column_identity, rows[:, None] < columns + column_image_offset
    )
    value_type, other_value_type = ("scores", "distances") if matrix.sign > 0 else ("distances", "scores")
    sign_hint = f"the values are {value_type}; if they are {other_value_type}, pass --matrix {other_value_type}"
    is_positional = all_checks_passed and matrix.row_list.is_positional
    validate_scores(checks, matrix.source.name, separation, sign_hint, LABEL_ORDER_HINT, is_positional)


@dataclass
class GalleryValidator:
    """Validates the largest gallery: a random sample before the run, and the probes' nearest distractors after it.

    A sample would miss a few thousand mates among a million distractors, whereas the run finds them at no extra cost.
    """

    checks: InputChecks
    distractors: Distractors
    probe_sample: FeatureSample
    gallery_sample_features: Array  # of a random sample of the gallery
    allows_mates: bool
    are_noise_lists_disabled: bool

    def validate_distractor_features(self, distractor_features: Array) -> None:
        gallery = self.distractors.galleries[-1].images
        failure = check.check_self_match(
            self.probe_sample, distractor_features, gallery.name, "Remove them from the gallery."
        )
        if not self.checks.enforce(CheckName.SELF_MATCH, failure) or self.allows_mates:
            return
        failure = check.check_gallery_mates(
            self.probe_sample, self.gallery_sample_features, distractor_features, gallery, self.are_noise_lists_disabled
        )
        self.checks.enforce(CheckName.GALLERY_MATES, failure)

    def validate_evaluation(self, evaluation: Evaluation, first_distractor_position: int = 0) -> None:
        """Validate each sampled probe's nearest distractor, if `evaluation` is of the largest gallery.

        `first_distractor_position` is the value of `evaluation.nearest.position` that denotes the first distractor.
        """
        gallery = self.distractors.galleries[-1]
        if len(gallery.images) <= len(self.gallery_sample_features) or not (evaluation.gallery and evaluation.nearest):
            return
        if (evaluation.gallery.requested_size, evaluation.gallery.set_number) != (
            gallery.requested_size,
            gallery.set_number,
        ):
            return
        positions = np.unique(evaluation.nearest.position[self.probe_sample.rows, 0]) - first_distractor_position
        positions = positions[positions >= 0]
        if not len(positions):
            return
        shard = create_gallery_shard(gallery, positions[np.argsort(gallery.images.get_store_rows(positions))])
        for block, _ in self.distractors.create_reader(gallery).read_blocks(shard, ReadReport(), [len(positions)]):
            self.validate_distractor_features(block.features)
