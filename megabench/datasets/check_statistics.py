"""The statistics that the input checks decide on. They use seeded samples, and affect no reported count."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from megabench.arrays import Array, normalise_rows
from megabench.options.groups import ScoreMetric

SAMPLE_SIZE = 1024  # rows, whose pairwise scores take a few milliseconds
MIN_SAMPLE_LIMIT_PER_IDENTITY = 8  # in a sample, so that it has both genuine pairs and many identities
MAX_IMPOSTOR_SCORE_COUNT = 50_000
SAME_IDENTITY_COSINE_THRESHOLD = 0.35  # between centred features: most genuine pairs exceed it, and few impostor pairs
MAD_TO_STD = 1.4826  # for a normal distribution
# Pairs that share an identity are correlated. This is the variance of the AUC that one identity contributes.
AUC_VARIANCE_PER_IDENTITY = 0.005


def sample_by_identity(identity: Array) -> Array:
    """Return up to `SAMPLE_SIZE` row indices: identities in a seeded order, with several rows of each."""
    rng = np.random.default_rng(0)
    identity_count = identity.max() + 1
    shuffled_rows = rng.permutation(len(identity))
    order = shuffled_rows[np.argsort(rng.permutation(identity_count)[identity[shuffled_rows]], kind="stable")]
    if len(order) <= SAMPLE_SIZE:
        return order
    max_per_identity = max(MIN_SAMPLE_LIMIT_PER_IDENTITY, SAMPLE_SIZE // identity_count)
    is_selected = np.ones(len(order), bool)
    is_selected[max_per_identity:] = identity[order][max_per_identity:] != identity[order][:-max_per_identity]
    return order[is_selected][:SAMPLE_SIZE]


def _compute_l2_scores(first: Array, second: Array) -> Array:
    """Return the matrix of negated squared distances."""
    origin = first.mean(axis=0, dtype=np.float64)
    first, second = first - origin, second - origin
    return np.asarray(2 * first @ second.T - np.vecdot(first, first)[:, None] - np.vecdot(second, second))


def compute_robust_std(values: Array, axis: int | None = None) -> Array:
    """Return the standard deviation that the median absolute deviation implies."""
    return np.asarray(MAD_TO_STD * np.median(np.abs(values - np.median(values, axis, keepdims=True)), axis))


class Separation(NamedTuple):
    """The probability that a genuine score exceeds an impostor score, with its standard error at chance."""

    auc: float
    standard_error: float


def measure_separation(genuine_scores: Array, impostor_scores: Array, identity_count: int | None = None) -> Separation:
    """Return the Mann-Whitney AUC of the scores. Without both types of score, its standard error is infinite."""
    if not (len(genuine_scores) and len(impostor_scores)):
        return Separation(0.5, math.inf)
    sorted_impostor_scores = np.sort(impostor_scores[:: 1 + len(impostor_scores) // MAX_IMPOSTOR_SCORE_COUNT])
    genuine_scores = np.sort(genuine_scores)
    doubled_ranks = np.searchsorted(sorted_impostor_scores, genuine_scores) + np.searchsorted(
        sorted_impostor_scores, genuine_scores, "right"
    )
    variance = (len(genuine_scores) + len(sorted_impostor_scores) + 1) / (
        12 * len(genuine_scores) * len(sorted_impostor_scores)
    )
    if identity_count:
        variance += AUC_VARIANCE_PER_IDENTITY / identity_count
    return Separation(float(doubled_ranks.mean() / 2 / len(sorted_impostor_scores)), math.sqrt(variance))


def measure_matrix_separation(
    scores: Array, row_identity: Array, column_identity: Array, pair_mask: Array
) -> Separation:
    """Return the separation of the entries of `scores` that the boolean matrix `pair_mask` selects."""
    is_genuine = row_identity[:, None] == column_identity
    genuine_identity_count = len(set(row_identity[(is_genuine & pair_mask).any(axis=1)].tolist()))
    return measure_separation(scores[is_genuine & pair_mask], scores[~is_genuine & pair_mask], genuine_identity_count)


@dataclass
class FeatureSample:
    """A sample of the rows of one input. `identity` has each row's identity index; in an unlabelled set, each row has a
    different one.
    """

    name: object
    features: Array
    identity: Array
    rows: Array  # the indices in the input

    @staticmethod
    def draw(name: object, features: Array, identity: Array, mask: Array | None = None) -> FeatureSample:
        """Sample the rows that `mask` selects."""
        rows = np.arange(len(identity)) if mask is None else np.flatnonzero(mask)
        rows = rows[sample_by_identity(identity[rows])]
        return FeatureSample(name, features[rows], identity[rows], rows)

    @cached_property
    def unit_vectors(self) -> Array:
        return normalise_rows(self.features)

    @cached_property
    def cosines(self) -> Array:
        return self.unit_vectors @ self.unit_vectors.T

    @cached_property
    def centred_unit_vectors(self) -> Array:
        """The unit vectors minus their mean, normalised again. The mean depends on the population as much as on the
        model.
        """
        return normalise_rows(self.unit_vectors - self.unit_vectors.mean(axis=0))

    @cached_property
    def upper_triangle_mask(self) -> Array:
        return ~np.tri(len(self.identity), dtype=bool)

    @property
    def identity_count(self) -> int:
        return len(set(self.identity.tolist()))

    def estimate_identity_count(self) -> float:
        """Return the number of labels; or, if every row has its own, the approximate number of clusters."""
        if self.identity_count < len(self.identity):
            return self.identity_count
        cosines = self.centred_unit_vectors[:: 1 + len(self.identity) // 128] @ self.centred_unit_vectors.T
        cluster_sizes = np.maximum(1, np.count_nonzero(cosines > SAME_IDENTITY_COSINE_THRESHOLD, axis=1))
        return len(self.identity) / float(cluster_sizes.mean())

    @cached_property
    def median_cosine_distance(self) -> float:
        """The median cosine distance between rows."""
        return 1 - float(np.median(self.cosines[:: 1 + len(self.cosines) // 64]))

    def measure_separation(self, metric: ScoreMetric, other: FeatureSample | None = None) -> Separation:
        """Return the separation within this sample, or between it and the rows of `other`.

        If `metric` is l2, return the higher of the cosine AUC and the l2 AUC, because uneven norms can put l2 at chance
        on valid labels.
        """
        cosines = self.cosines if other is None else self.unit_vectors @ other.unit_vectors.T
        is_same_rows = other is None or np.array_equal(self.rows, other.rows)
        pair_mask = self.upper_triangle_mask if is_same_rows else np.ones(cosines.shape, bool)
        other = other or self
        matrices = (
            [cosines, _compute_l2_scores(self.features, other.features)] if metric is ScoreMetric.L2 else [cosines]
        )
        return max(measure_matrix_separation(scores, self.identity, other.identity, pair_mask) for scores in matrices)


def sum_by_identity(vectors: Array, identity: Array) -> tuple[Array, Array, Array]:
    """Return the distinct identities, each row's index among them, and the sum of each identity's vectors."""
    distinct_identities, identity_indices, counts = np.unique(identity, return_inverse=True, return_counts=True)
    return (
        distinct_identities,
        identity_indices,
        np.add.reduceat(vectors[np.argsort(identity_indices, kind="stable")], np.cumsum(counts) - counts),
    )


def compute_copy_mask(sample: FeatureSample, candidates: Array) -> Array:
    """Return, for up to 256 rows of `sample`, whether each has a copy among `candidates`, even a rounded one.

    A copy is far nearer than both a typical row and the nearest other row of the sample. Short or coarsely quantised
    codes collide by chance, so for those the mask is all false.
    """
    min_dim, min_code_bits = 8, 48
    distinct_value_count = len(set(sample.features[:32].ravel().tolist()))
    dim = sample.features.shape[1]
    if dim < min_dim or dim * math.log2(distinct_value_count) < min_code_bits or sample.median_cosine_distance < 1e-3:
        return np.zeros(len(sample.features), bool)
    rows = slice(None, None, 1 + len(sample.features) // 256)
    blocks = np.array_split(candidates, 1 + len(candidates) // 4096)
    nearest_candidate_distances = 1 - np.max(
        [(sample.unit_vectors[rows] @ normalise_rows(block).T).max(axis=1) for block in blocks], axis=0
    )
    is_self = np.eye(len(sample.features), dtype=bool)[rows]
    nearest_sample_distances = 1 - np.where(is_self, -1, sample.cosines[rows]).max(axis=1)
    rounding_error = 1e-6  # of a float32 cosine
    return np.asarray(
        nearest_candidate_distances + rounding_error
        < np.minimum(2e-3 * sample.median_cosine_distance, 0.05 * nearest_sample_distances)
    )


class MateEvidence(NamedTuple):
    mated_identities: Array  # the identities that have a mate among the candidates
    outranked_fraction: float  # the fraction of sampled genuine pairs that such a mate outscores


def find_identities_with_gallery_mates(
    probes: FeatureSample, gallery_sample: Array, candidates: Array, gallery_size: int
) -> MateEvidence:
    """Find the identities whose best candidate scores like a genuine image, and above every plausible impostor.

    `gallery_sample` is a random sample of a gallery of `gallery_size` rows, and gives each identity's impostor
    distribution. `candidates` are the rows to search.
    """
    gallery_sample = normalise_rows(gallery_sample)
    gallery_mean = gallery_sample.mean(axis=0)
    vectors = normalise_rows(probes.unit_vectors - gallery_mean)
    identities, identity_index, sums = sum_by_identity(vectors, probes.identity)
    centroids = normalise_rows(sums)
    impostor_scores = _apply_fisher_transform(centroids @ normalise_rows(gallery_sample[:SAMPLE_SIZE] - gallery_mean).T)
    std = np.maximum(compute_robust_std(impostor_scores, axis=1), compute_robust_std(impostor_scores))
    # The maximum of n normal values is below sqrt(2 ln n). Real impostor scores have a heavier tail.
    impostor_bound = np.median(impostor_scores, axis=1) + (math.sqrt(2 * math.log(gallery_size)) + 1) * std

    candidates = normalise_rows(normalise_rows(candidates) - gallery_mean)
    scores = centroids @ candidates.T
    best_scores = scores.max(axis=1)
    has_gallery_mate = _apply_fisher_transform(best_scores) > impostor_bound
    has_probe_mate = np.bincount(identity_index)[identity_index] > 1
    if not has_probe_mate.any():
        return MateEvidence(identities[:0], 0.0)
    genuine_scores = np.vecdot(vectors, normalise_rows(sums[identity_index] - vectors))[has_probe_mate]
    has_gallery_mate &= best_scores > np.quantile(genuine_scores, 0.1)

    rows, mate_rows = np.nonzero((identity_index[:, None] == identity_index) & probes.upper_triangle_mask)
    best_per_probe = (vectors @ candidates.T).max(axis=1)
    is_outranked = has_gallery_mate[identity_index[rows]] & (
        best_per_probe[rows] >= (vectors @ vectors.T)[rows, mate_rows]
    )
    return MateEvidence(identities[has_gallery_mate], float(is_outranked.mean()))


def _apply_fisher_transform(cosines: Array) -> Array:
    return np.arctanh(np.clip(cosines, -0.999999, 0.999999))


class Anisotropy(NamedTuple):
    """The feature dimension times the mean squared cosine of impostor pairs. It is 1 for isotropic features."""

    min_within: float  # of the two sets' own values
    max_within: float
    between_sets: float
    standard_error: float  # of `between_sets`


def measure_anisotropy(first: FeatureSample, second: FeatureSample) -> Anisotropy:
    """Return the anisotropy within and between two samples.

    A model concentrates its features in certain directions, which are unrelated to those of another model.
    """
    dim = first.features.shape[1]
    within_set_estimates = []
    for sample in first, second:
        rows = slice(None, None, 1 + len(sample.identity) // 128)
        cosines = sample.centred_unit_vectors[rows] @ sample.centred_unit_vectors.T
        impostor_cosines = cosines[sample.identity[rows, None] != sample.identity]
        # The median is insensitive to the genuine pairs of an unlabelled set.
        estimate = dim * float(compute_robust_std(impostor_cosines)) ** 2
        within_set_estimates.append(estimate * (1 - 6 / len(sample.identity)))  # minus about two standard errors
    scaled_squared_cosines = dim * np.square(first.centred_unit_vectors @ second.centred_unit_vectors.T)
    variance = 0.0
    for sample, row_means in (
        (first, scaled_squared_cosines.mean(axis=1)),
        (second, scaled_squared_cosines.mean(axis=0)),
    ):
        _, identity_indices, sums = sum_by_identity(row_means, sample.identity)
        variance += float(np.var(sums / np.bincount(identity_indices))) / len(sums)
    return Anisotropy(
        min(within_set_estimates), max(within_set_estimates), float(scaled_squared_cosines.mean()), math.sqrt(variance)
    )


class IdentityScores(NamedTuple):
    """The mean score of each probe identity (rows) with each enrolled identity (columns)."""

    scores: Array
    row_identity: Array
    column_identity: Array


def compute_centroid_scores(probes: FeatureSample, enrolled: FeatureSample) -> IdentityScores:
    row_identity, _, probe_sums = sum_by_identity(probes.centred_unit_vectors, probes.identity)
    column_identity, _, enrolled_sums = sum_by_identity(enrolled.centred_unit_vectors, enrolled.identity)
    return IdentityScores(normalise_rows(probe_sums) @ normalise_rows(enrolled_sums).T, row_identity, column_identity)


def average_by_identity(scores: Array, row_identity: Array, column_identity: Array) -> IdentityScores:
    distinct_row_identities, row_index, row_sums = sum_by_identity(scores, row_identity)
    distinct_column_identities, column_index, sums = sum_by_identity(row_sums.T, column_identity)
    return IdentityScores(
        sums.T / np.outer(np.bincount(row_index), np.bincount(column_index)),
        distinct_row_identities,
        distinct_column_identities,
    )


def find_unambiguous_matches(scores: Array, min_margin: float) -> tuple[Array, Array]:
    """Return the rows and columns of the scores that exceed all others in their row and column by `min_margin`."""
    rows = np.arange(len(scores))
    columns = scores.argmax(axis=1)
    second_best_scores = np.maximum(
        np.partition(scores, -2, axis=1)[:, -2], np.partition(scores, -2, axis=0)[-2, columns]
    )
    is_unambiguous = scores[rows, columns] - second_best_scores > min_margin
    return rows[is_unambiguous], columns[is_unambiguous]


def measure_bit_agreement_gaps(first: Array, second: Array, is_genuine: Array) -> Array:
    """Return, for each of the 8 bits of a byte, most significant first, its agreement rate in genuine pairs minus that
    in impostor pairs.

    `first` and `second` are uint8 arrays of shape (pair count, dim).
    """
    difference_rates = np.unpackbits((first ^ second).astype(np.uint8)[..., None], axis=2).mean(axis=1)
    return np.asarray(difference_rates[~is_genuine].mean(axis=0) - difference_rates[is_genuine].mean(axis=0))
