"""The named input checks. A check that fails stops the run, unless --skip-check names it.

Each `check_*` function returns None, or a message with the evidence and a hint. The thresholds are validated
on real features by tests/input_check_error_rates.py.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations

import numpy as np

from megabench.arrays import Array
from megabench.datasets.check_statistics import (
    SAMPLE_SIZE,
    FeatureSample,
    IdentityScores,
    Separation,
    average_by_identity,
    compute_copy_mask,
    compute_robust_std,
    find_identities_with_gallery_mates,
    find_unambiguous_matches,
    measure_anisotropy,
    measure_bit_agreement_gaps,
    measure_separation,
)
from megabench.datasets.labels import normalise_label, split_directories
from megabench.errors import MegabenchError, format_list
from megabench.io.mean_crops import MEAN_CROP_ATTRIBUTE, MeanCrop, describe_crop_mismatch
from megabench.io.sources import ImageSelection
from megabench.options.groups import CheckName

NOISE_MARKER = 100  # InsightFace's script appends this to a noisy distractor, and 0 to every other image
MIN_AUC = 0.6  # even raw pixels separate genuine from impostor pairs better
MAX_WARNING_STANDARD_ERROR = 0.095  # a less precise AUC gives no warning; about 20 pairs of each type
MAX_NORM_RATIO = 1.02  # of the largest norm to the smallest; rounded unit vectors stay below it
GALLERY_MATES_HINT = (
    "Every image of --gallery counts as an impostor. Remove those images; or, to search an enrolled gallery, use "
    "`megabench search --probes PATH --enrolled PATH`."
)
ENROLLED_PROBES_HINT = (
    "Remove them from one of the two; or, to search one set against itself, use `megabench all-vs-all`."
)


@dataclass
class InputChecks:
    """Enforces the checks of one run, and collects the warnings that its result stores."""

    skipped_names: Sequence[CheckName] | None
    warnings: list[str] = field(default_factory=list)

    def enforce(self, name: CheckName, failure: str | None) -> bool:
        """Raise if `failure` is a message and the check `name` is not skipped. Return whether `failure` is None.

        After a skipped failure, callers omit the checks that would fail for the same cause, so that one --skip-check is
        enough.
        """
        if failure is not None and name not in (self.skipped_names or ()):
            raise MegabenchError(f"{failure} If the inputs are as intended, pass --skip-check {name}.")
        return failure is None

    @property
    def signature_value(self) -> str:
        return "+".join(sorted(set(self.skipped_names or ())))

    def get_warnings(self) -> list[str]:
        skipped_names = sorted(set(self.skipped_names or ()))
        messages = [f"The input check {name} was skipped, so these results may be invalid." for name in skipped_names]
        return list(dict.fromkeys(messages + self.warnings))


def check_self_match(probes: FeatureSample, candidate_features: Array, source_name: object, hint: str) -> str | None:
    """Fail if more than a few probes have a copy among the `candidate_features`, which are rows of the input
    `source_name`.
    """
    is_copied = compute_copy_mask(probes, candidate_features)
    copy_count = int(is_copied.sum())
    copy_fraction = copy_count / len(is_copied)
    if not ((copy_count > 5 and copy_fraction > 0.03) or (copy_count > 2 and copy_fraction >= 0.5)):
        return None
    return (
        f"{source_name} holds the probes themselves: {copy_count:,} of {len(is_copied):,} sampled probes of "
        f"{probes.name} have the same feature vector in it. {hint}"
    )


def check_gallery_mates(
    probes: FeatureSample,
    gallery_sample: Array,
    candidate_features: Array,
    gallery: ImageSelection,
    are_noise_lists_disabled: bool,
) -> str | None:
    """Fail if the distractors include other images of most of the probes' identities.

    `gallery_sample` is a random sample of the gallery, and `candidate_features` are the gallery rows to search. If
    `are_noise_lists_disabled`, a few mates of most identities are expected, so the check fails only if they also
    outscore most genuine pairs.
    """
    if len(gallery_sample) < 20:  # too few to estimate the impostor distribution
        return None
    mated_identities, outscored_genuine_fraction = find_identities_with_gallery_mates(
        probes, gallery_sample, candidate_features, len(gallery)
    )
    if len(mated_identities) < max(4, probes.identity_count / 2) or (
        are_noise_lists_disabled and outscored_genuine_fraction < 0.75
    ):
        return None
    uncleaned_hint = "" if are_noise_lists_disabled else " For the uncleaned MegaFace, pass --noise none."
    return (
        f"{gallery.name} contains probe identities: {len(mated_identities):,} of {probes.identity_count:,} sampled "
        f"identities of {probes.name} have a distractor that scores as a genuine image does. "
        f"{GALLERY_MATES_HINT}{uncleaned_hint}"
    )


def check_label_spelling(probe_labels: Iterable[str], enrolled_labels: Iterable[str]) -> str | None:
    """Fail if a label that only the probes have is another spelling of one that only the enrolled set has."""
    probe_set, enrolled_set = set(probe_labels), set(enrolled_labels)
    enrolled_label_by_simplified = {_simplify_label(label): label for label in sorted(enrolled_set - probe_set)}
    unmatched_labels = (
        (label, enrolled_label_by_simplified.get(_simplify_label(label))) for label in sorted(probe_set - enrolled_set)
    )
    conflicts = [
        f"{label!r} and {enrolled_label!r}" for label, enrolled_label in unmatched_labels if enrolled_label is not None
    ]
    if not conflicts:
        return None
    return (
        f"The probes and the enrolled set spell labels differently: {format_list(conflicts, len(conflicts), 3)} differ "
        "only in case, spacing or encoding, or in a number's format. Spell them identically in both sets."
    )


def _simplify_label(label: str) -> str:
    """Remove the leading zeros of numbers, and the separators between words."""
    return re.sub(r"(?<![\d.])0+(?=\d)|(?<=[^\W\d_])[-_.]+(?=\w)", "", normalise_label(label))


def check_label_numbering(identity_scores: IdentityScores, get_label: Callable[[int], str]) -> str | None:
    """Fail if more than a few probe identities clearly match an enrolled identity that has another label."""
    scores, row_identity, column_identity = identity_scores
    max_match_count = min(scores.shape)
    if max_match_count < 5:
        return None
    std = float(compute_robust_std(scores))
    rows, columns = find_unambiguous_matches(scores, 0.75 * std)
    if len(rows) < 0.4 * max_match_count:  # the model is too weak for this check
        return None
    matched_scores = scores[rows, columns]
    is_same_label = row_identity[rows, None] == column_identity
    same_label_score = np.where(is_same_label, scores[rows], -np.inf).max(axis=1)
    matches_other_label = (matched_scores - same_label_score > 2 * std) & (
        matched_scores > np.median(scores) + 2.5 * std
    )
    if (matches_same_label := matched_scores == same_label_score).any():
        # Among identities that are not enrolled, a similar impostor scores lower than the correct matches do.
        matches_other_label &= matched_scores > np.quantile(matched_scores[matches_same_label], 0.25) - 0.5 * std
    mismatch_count = int(matches_other_label.sum())
    if not (
        (mismatch_count > 5 and mismatch_count > 0.1 * len(rows))
        or (mismatch_count > 2 and mismatch_count >= 0.3 * len(rows))
    ):
        return None
    examples = (
        f"probe label {get_label(row)!r} matches enrolled label {get_label(column)!r}"
        for row, column in zip(
            row_identity[rows[matches_other_label]], column_identity[columns[matches_other_label]], strict=True
        )
    )
    return (
        "The probes and the enrolled set number or name their identities differently: "
        f"{format_list(examples, mismatch_count, 3)}"
        f", among {len(rows):,} sampled identities with a clear match. Use one label for each identity in both sets."
    )


def check_model_mismatch(first: FeatureSample, second: FeatureSample) -> str | None:
    """Fail if each set has preferred directions, but the two sets share none."""
    identity_counts = first.estimate_identity_count(), second.estimate_identity_count()
    if min(identity_counts) < 8 or min(len(first.rows), len(second.rows)) < 20:
        return None
    min_within, max_within, between_sets, standard_error = measure_anisotropy(first, second)
    # Two populations of one model, such as children and adults, can each reach 1.7 with little in common.
    # Binarising principal components equalises their variance, which removes the directions that the sets share.
    is_binary = len(np.unique(first.features)) <= 2
    is_anisotropic = min_within > 1.9 or (
        not is_binary and min_within > 1.25 and max_within > 2.8 and max(identity_counts) >= 30
    )
    if (
        not is_anisotropic
        or between_sets > 1.15
        or between_sets + 3 * standard_error > 1 + min(0.3 * (max_within - 1), 0.5)
    ):
        return None
    return (
        f"{first.name} and {second.name} appear to come from different models: the mean squared cosine is "
        f"{between_sets:.2f} times the chance value between them, and at least {min_within:.2f} times within each. "
        "Extract both with the same model and preprocessing."
    )


def check_mated_scores(
    identity_scores: IdentityScores, within_set_separations: Iterable[Separation], set_names: str
) -> str | None:
    """Fail if a set separates its own identities well, but equal labels across the two sets score at chance."""
    scores, row_identity, column_identity = identity_scores
    rows, columns = np.nonzero(row_identity[:, None] == column_identity)
    if not len(rows) or not any(auc - 2 * standard_error > 0.8 for auc, standard_error in within_set_separations):
        return None
    auc = measure_separation(scores[rows, columns], scores[row_identity[:, None] != column_identity]).auc
    if auc > MIN_AUC + 0.05 or auc + 2.5 / math.sqrt(12 * len(rows)) > 0.8:
        return None
    return (
        f"{set_names} appear to come from different models, or to use the same labels for different identities: labels "
        f"predict the scores within a set, but not between the sets (AUC {auc:.2f}; chance is 0.5). Extract both "
        "with the same model and preprocessing, and use one label for each identity."
    )


def check_reversed_scores(name: object, separation: Separation, hint: str) -> str | None:
    """Fail if the genuine scores are significantly lower than the impostor scores.

    `hint` completes 'Check that ...'.
    """
    auc, standard_error = separation
    if auc > 1 - MIN_AUC or auc + 3.2 * standard_error > 0.5:
        return None
    return f"{name}: an impostor pair beats a genuine pair {1 - auc:.0%} of the time. Check that {hint}."


def check_row_order(name: object, separation: Separation, hint: str) -> str | None:
    """Fail if rows that were matched by position score at chance. `hint` completes 'Check that ...'."""
    auc, standard_error = separation
    if auc > 0.55 or auc + 3 * standard_error > 0.63:
        return None
    return (
        f"{name} was matched by position, and scores at chance: a genuine pair beats an impostor pair {auc:.0%} of "
        f"the time. Check that {hint}, or match by key."
    )


def check_label_level(name: object, scores: Array, identity: Array, keys: Sequence[str]) -> str | None:
    """Fail if the directories that label `keys` are videos or sessions. `scores[i, j]` is the score of `keys[i]` with
    `keys[j]`.
    """
    is_same_label = identity[:, None] == identity
    genuine_scores = scores[np.triu(is_same_label, 1)]
    is_impostor_pair = np.triu(~is_same_label, 1)

    def split_scores(groups: Sequence[object]) -> tuple[Array, Array]:
        """Return the scores of pairs with different labels: those within a group, and those across groups."""
        group_indices = np.unique(list(map(str, groups)), return_inverse=True)[1]
        is_same_group = group_indices[:, None] == group_indices
        return scores[is_impostor_pair & is_same_group], scores[is_impostor_pair & ~is_same_group]

    # Stricter with few genuine scores, because the AUC is then the only evidence.
    min_z_score = 3.3 if len(genuine_scores) >= 10 else 5
    directories = [split_directories(key) for key in keys]
    for level in range(1, min(map(len, directories))):
        groups = [tuple(names[:level]) for names in directories]
        sibling_scores, unrelated_scores = split_scores(groups)
        label_counts = Counter(group for group, _ in set(zip(groups, identity.tolist(), strict=True))).values()
        sibling_pair_count = sum(math.comb(count, 2) for count in label_counts)
        auc = measure_separation(sibling_scores, unrelated_scores).auc
        # At chance, the rank of each pair of directories is uniform, with the variance 1/12.
        if auc < 0.7 or auc - min_z_score / math.sqrt(12 * sibling_pair_count) < 0.5:
            continue
        # A few outer directories may be demographic groups, whose members also resemble each other.
        min_sibling_to_genuine_ratio = 0.35 if sum(count > 1 for count in label_counts) >= 10 else 0.7
        baseline = unrelated_scores.mean()
        if len(genuine_scores) and sibling_scores.mean() - baseline < min_sibling_to_genuine_ratio * (
            genuine_scores.mean() - baseline
        ):
            continue
        return (
            f"Each innermost directory of {name} is taken as one identity, but different directories under "
            f"one such as {'/'.join(directories[0][:level])!r} score as the same identity does. If they are videos "
            f"or sessions, pass --label-level {level}, or --labels."
        )

    if _has_split_identities(scores, identity):
        return (
            f"Each directory of {name} is taken as one identity, but most directories have another that scores as "
            "the same identity does. If they are videos or sessions, pass --labels."
        )

    file_names = [key.replace("\\", "/").rpartition("/")[2] for key in keys]
    same_name_scores, unrelated_scores = split_scores(file_names)
    file_name_separation = measure_separation(same_name_scores, unrelated_scores)
    if (
        file_name_separation.auc - 3 * file_name_separation.standard_error > 0.75
        and measure_separation(genuine_scores, unrelated_scores).auc < file_name_separation.auc - 0.2
    ):
        return (
            f"Each directory of {name} is taken as one identity, but the scores follow the file names, such as "
            f"{file_names[0]!r}, and not the directories. If the directories are sessions, pass --labels."
        )
    return None


def _has_split_identities(scores: Array, identity: Array) -> bool:
    """Return whether most labels have another label whose mean score with them is above chance and near the mean
    genuine score.
    """
    is_genuine = np.triu(identity[:, None] == identity, 1)
    mean_scores = average_by_identity(scores, identity, identity).scores
    if len(mean_scores) < 8 or not is_genuine.any():
        return False
    impostor_scores = mean_scores[~np.eye(len(mean_scores), dtype=bool)].reshape(len(mean_scores), -1)
    baseline = np.median(impostor_scores, axis=1)
    max_excess = impostor_scores.max(axis=1) - baseline
    chance_bound = (math.sqrt(2 * math.log(len(mean_scores))) + 1) * compute_robust_std(
        impostor_scores - baseline[:, None]
    )
    is_split = (max_excess > chance_bound) & (max_excess > 0.6 * (scores[is_genuine].mean() - baseline))
    return bool(is_split.mean() > 0.6)


def check_packed_bits(name: object, first: Array, second: Array, is_genuine: Array, hint: str) -> str | None:
    """Fail if the features are bytes whose low bits identify a face as well as their high bits do.

    `first` and `second` are the features of sampled pairs. In quantised features the low bits are rounding noise.
    """
    genuine_count = int(is_genuine.sum())
    if (
        min(genuine_count, len(is_genuine) - genuine_count) < 5
        or not has_byte_values(first)
        or not has_byte_values(second)
    ):
        return None
    first, second = (values.astype(np.int16).astype(np.uint8) for values in (first, second))
    set_bit_fractions = np.unpackbits(first[..., None], axis=2).mean(axis=(0, 1))
    # Coarsely quantised or sparse features are not packed bits.
    if len(set(first[:256].ravel().tolist())) <= 32 or np.abs(set_bit_fractions - 0.5).max() > 0.25:
        return None
    agreement = measure_bit_agreement_gaps(first, second, is_genuine)
    low_bit_agreement, high_bit_agreement = agreement[-3:].mean(), agreement[:3].mean()
    standard_error = 0.5 / math.sqrt(3 * first.shape[1] * min(genuine_count, len(is_genuine) - genuine_count))
    if low_bit_agreement < 6 * standard_error or low_bit_agreement < 0.6 * high_bit_agreement:
        return None
    return f"{name} holds packed bits, 8 to a byte, which are scored as if each byte were one value. {hint}"


def has_byte_values(features: Array) -> bool:
    """Return whether the values are integers that span most of the range of uint8 or int8."""
    min_value, max_value = float(features.min()), float(features.max())
    fits_in_byte = (min_value >= 0 and max_value <= 255) or (min_value >= -128 and max_value <= 127)
    return fits_in_byte and max_value - min_value > 128 and bool((features == np.round(features)).all())


def check_crop_alignment(attributes_by_source_name: Mapping[str, Mapping[str, str]]) -> str | None:
    """Fail if two sets are cropped differently.

    `attributes_by_source_name` has the attributes of each packed file, by name.
    """
    mean_crops = {
        name: MeanCrop.from_json(attributes[MEAN_CROP_ATTRIBUTE])
        for name, attributes in attributes_by_source_name.items()
        if MEAN_CROP_ATTRIBUTE in attributes
    }
    for (first_name, first), (second_name, second) in combinations(mean_crops.items(), 2):
        if evidence := describe_crop_mismatch(first, second):
            return (
                f"{first_name} and {second_name} are cropped differently: {evidence}. A model rejects faces that are "
                "cropped differently too easily. Align both sets in the same way, with --detector or --landmarks; "
                "--preview FILE.png shows the crops."
            )
    return None


def find_chance_warnings(separation: Separation, hint: str) -> Iterator[str]:
    """Yield a warning if the scores are near chance. `hint` completes 'Check that ...'."""
    if separation.auc < MIN_AUC and separation.standard_error < MAX_WARNING_STANDARD_ERROR:
        yield (
            "Genuine and impostor scores are indistinguishable, or reversed: a genuine pair beats an impostor pair "
            f"{separation.auc:.0%} of the time, and chance is 50%. Check that {hint}."
        )


def find_norm_warnings(feature_arrays: list[Array]) -> Iterator[str]:
    norms = np.sqrt(
        np.concatenate([np.einsum("ij,ij->i", features, features, dtype=np.float64) for features in feature_arrays])
    )
    if norms.max() > MAX_NORM_RATIO * norms.min():
        yield (
            f"The l2 metric does not normalise, and the features' norms vary from {norms.min():.3g} to "
            f"{norms.max():.3g}. Unless the model is meant for that, normalise them or use --metric cosine."
        )


def has_noise_markers(probes: Array, distractors: ImageSelection) -> bool:
    """Return whether the last value of each feature is InsightFace's noise marker: 100 for noise, else 0.

    Sparse or quantised features may also end in 0 or 100 by chance. They are rejected because they also have other last
    values, only integer values, or magnitudes of 50 or more in other columns.
    """
    if probes[:, -1].any() or probes.shape[1] == 1:
        return False
    distractor_count = len(distractors)
    sample, _ = distractors.read(np.arange(0, distractor_count, 1 + distractor_count // (4 * SAMPLE_SIZE)))
    values = sample[:, :-1]
    return bool(
        sample.dtype.kind == "f"
        and np.isin(sample[:, -1], (0, NOISE_MARKER)).all()
        and (values != np.round(values)).any()
        and max(np.abs(values).max(), np.abs(probes).max()) < NOISE_MARKER / 2
    )
