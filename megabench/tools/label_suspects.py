"""The evidence of split identities, wrong labels and duplicates within one labelled set.

The only pass over all pairs is the counter's, which finds each image's nearest other identities. The score of the last
of them is the image's background score: the score that an impostor reaches by chance in a set of this size. Scores are
cosines.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from megabench.arrays import Array, concatenate_ranges, normalise_rows
from megabench.datasets.label_noise import find_component_roots
from megabench.datasets.labelled import LabelledDataset
from megabench.io.sources import BLOCK_VALUE_COUNT
from megabench.metrics.ranks import NearestCandidates, ScoredImagePairs
from megabench.scoring.pairwise import PairScorer
from megabench.tools.duplicates import DUPLICATE_COSINE
from megabench.tools.suspects import find_unmatched_images, get_upper_quantiles, is_model_too_weak

NEAREST_IDENTITY_COUNT = 4  # per image; the last is an impostor unless one identity is split into more labels
IMPOSTOR_SAMPLE_SIZE = 2048  # images, whose two million pairs resolve a rate of 1e-5

# Margins over the background score, in tail scales. The impostor rate falls by a factor of e over one tail scale.
SINGLE_IMAGE_MATCH_MARGIN = (
    7  # for one image; with normally distributed scores, under one in 1,000 exceeds it by chance
)
MANY_IMAGE_MATCH_MARGIN = 2  # for the mean of many images; it is above 0 because some identities are similar
MAX_BACKGROUND_MARGIN = 6  # over the median background score; a higher one indicates a split identity

# A relative score is on a linear scale from the median impostor score (0) to the median genuine score (1).
MIN_MATCH_RELATIVE_SCORE = 0.65  # on LFW, 98% of the images reach it with their mates
MAX_OUTLIER_RELATIVE_SCORE = 0.5
OUTLIER_IMPOSTOR_RATE = 0.1  # an impostor's mean score with many mates is rarely among this top fraction of scores


class IdentityRows:
    """The rows of each identity's images, among those that a mask selects."""

    def __init__(self, images: LabelledDataset, mask: Array) -> None:
        self.images = images
        rows = np.flatnonzero(mask)
        self._rows = rows[np.argsort(images.identity[rows], kind="stable")]
        self.image_counts = np.bincount(images.identity[rows], minlength=images.identity.max() + 1)
        self._offsets = np.cumsum(self.image_counts) - self.image_counts

    def get_rows(self, identities: Array) -> Array:
        return self._rows[concatenate_ranges(self._offsets[identities], self.image_counts[identities])]

    def iterate_batches(self, row_counts: Array) -> Iterator[slice]:
        """Yield slices of `row_counts`, each with a few megabytes of features in all."""
        batch_indices = np.cumsum(row_counts) * self.images.features.shape[1] // BLOCK_VALUE_COUNT
        batch_ends = np.flatnonzero(np.diff(batch_indices, append=-1)) + 1
        return (slice(start, stop) for start, stop in pairwise([0, *batch_ends]))

    def read_unit_vectors_and_sums(self, identities: Array) -> tuple[Array, Array]:
        """Return the unit feature vectors of `identities`, which must not be empty, and their sum for each identity."""
        unit_vectors = normalise_rows(self.images.features[self.get_rows(identities)])
        image_counts = self.image_counts[identities]
        return unit_vectors, np.add.reduceat(unit_vectors, np.cumsum(image_counts) - image_counts)

    def compute_mean_mate_scores(self) -> Array:
        """Return each image's mean cosine with its mates, or NaN if it has none."""
        scores = np.full(len(self.images.labels), np.nan)
        identities = np.flatnonzero(self.image_counts > 1)
        for batch in self.iterate_batches(self.image_counts[identities]):
            image_counts = self.image_counts[identities[batch]]
            unit_vectors, sums = self.read_unit_vectors_and_sums(identities[batch])
            score_sums = np.vecdot(unit_vectors, np.repeat(sums, image_counts, axis=0)) - 1
            scores[self.get_rows(identities[batch])] = score_sums / np.repeat(image_counts - 1, image_counts)
        return scores

    def compute_mean_scores(self, first_identities: Array, second_identities: Array) -> Array:
        """Return, for each n, the mean cosine between the images of two identities.

        They are `first_identities[n]` and `second_identities[n]`.
        """
        score_sums = np.empty(len(first_identities))
        for batch in self.iterate_batches(self.image_counts[first_identities] + self.image_counts[second_identities]):
            score_sums[batch] = np.vecdot(
                self.read_unit_vectors_and_sums(first_identities[batch])[1],
                self.read_unit_vectors_and_sums(second_identities[batch])[1],
            )
        return score_sums / self.image_counts[first_identities] / self.image_counts[second_identities]


@dataclass
class SuspectPairs:
    """Pairs of identities or of rows, in descending order of their scores."""

    first: Array
    second: Array
    score: Array

    @classmethod
    def from_unordered(cls, first: Array, second: Array, score: Array) -> SuspectPairs:
        """Keep each pair once, with its smaller index first."""
        pairs, indices = np.unique(np.sort([first, second], axis=0), axis=1, return_index=True)
        order = np.argsort(-score[indices], kind="stable")
        return cls(pairs[0, order], pairs[1, order], score[indices][order])

    def compute_component_roots(self, node_count: int) -> Array:
        """Return the smallest index in the connected component of each of `node_count` nodes.

        The pairs are the graph's edges.
        """
        roots = np.arange(node_count)
        root_by_node = find_component_roots(zip(self.first.tolist(), self.second.tolist(), strict=True))
        roots[list(root_by_node)] = list(root_by_node.values())
        return roots


class LabelEvidence:
    """Each image's scores with its own identity and with the nearest other identities."""

    def __init__(self, images: LabelledDataset, best_mates: ScoredImagePairs, nearest: NearestCandidates) -> None:
        self.images = images
        self.best_mates = best_mates
        self.nearest = nearest
        self.is_usable = ~images.is_failed
        self.identity_rows = IdentityRows(images, self.is_usable)
        self.mate_counts = self.identity_rows.image_counts[images.identity] - 1
        self.has_mate = self.is_usable & (self.mate_counts > 0)
        self.best_mate_scores = np.full(len(images.labels), -1.0)
        self.best_mate_scores[best_mates.probe] = best_mates.score
        self.mean_mate_scores = self.identity_rows.compute_mean_mate_scores()

        # In an exponential tail, the gap between the scores at ranks k and k + 1 has the median scale * ln(2) / k.
        last_two_scores = nearest.score[self.is_usable, -2:]
        self.tail_scale = float(np.median(-np.diff(last_two_scores))) * (NEAREST_IDENTITY_COUNT - 1) / np.log(2)
        max_background = float(np.median(last_two_scores[:, 1])) + MAX_BACKGROUND_MARGIN * self.tail_scale
        self.background_scores = np.where(self.is_usable, np.minimum(nearest.score[:, -1], max_background), np.inf)

        order = np.argsort(images.hashes)  # independent of the file order
        self._sample_rows = np.sort(order[self.is_usable[order]][:IMPOSTOR_SAMPLE_SIZE])
        unit_vectors = normalise_rows(images.features[self._sample_rows])
        self._sample_scores = unit_vectors @ unit_vectors.T
        sample_identity = images.identity[self._sample_rows]
        self._impostor_median = float(np.median(self._sample_scores[sample_identity[:, None] < sample_identity]))
        self._genuine_median = float(np.nanmedian(self.mean_mate_scores))

    def convert_relative_score_to_cosine(self, relative_score: float) -> float:
        """Return the cosine at `relative_score`, where 0 is the median impostor score and 1 is the median genuine
        score.
        """
        return self._impostor_median + relative_score * (self._genuine_median - self._impostor_median)

    def find_match_mask(self, scores: Array, background_offset: float = 0.0) -> Array:
        """Return a mask of the `scores` (one per image) that are too high for an impostor and typical of a mate."""
        exceeds_background = (
            scores > self.background_scores + background_offset + SINGLE_IMAGE_MATCH_MARGIN * self.tail_scale
        )
        return (exceeds_background & (scores > self.convert_relative_score_to_cosine(MIN_MATCH_RELATIVE_SCORE))) | (
            scores > DUPLICATE_COSINE
        )

    def find_suspects(self) -> tuple[Array, SuspectPairs, bool]:
        """Return a mask of the mislabelled images, the identities to merge, and whether the model is too weak."""
        identity = self.images.identity
        impostor_scores = self._sample_impostor_scores()
        mate_statistics = (self.best_mate_scores, self.mate_counts, self.has_mate, impostor_scores)
        is_unmatched = find_unmatched_images(*mate_statistics)
        has_weak_model = is_model_too_weak(is_unmatched, *mate_statistics)
        # Among many mates, one may score high by chance.
        impostor_quantile = get_upper_quantiles(impostor_scores, np.array(OUTLIER_IMPOSTOR_RATE))
        is_unmatched |= (self.mean_mate_scores < impostor_quantile) & (self.best_mate_scores < self.background_scores)

        is_outlier = is_unmatched | (
            self.mean_mate_scores < self.convert_relative_score_to_cosine(MAX_OUTLIER_RELATIVE_SCORE)
        )
        matches_other_identity = is_outlier & self.find_match_mask(self.nearest.score[:, 0])
        # An unmatched image is not mislabelled if all of its mates match other identities.
        other_match_counts = np.bincount(
            identity[matches_other_identity], minlength=len(self.identity_rows.image_counts)
        )
        is_mislabelled = matches_other_identity | (is_unmatched & (other_match_counts[identity] < self.mate_counts))

        split_identities = self._find_split_identities(self.is_usable & ~is_mislabelled)
        roots = split_identities.compute_component_roots(len(self.identity_rows.image_counts))
        is_mislabelled &= ~(matches_other_identity & (roots[self.nearest.position[:, 0]] == roots[identity]))
        return is_mislabelled, split_identities, has_weak_model

    def find_duplicates(self, pair_scorer: PairScorer) -> SuspectPairs:
        """Return pairs of rows: each image with its nearest duplicate under its own label and under each other."""
        same_label_pairs = self.best_mates.take(self.best_mates.score > DUPLICATE_COSINE)
        rows, ranks = np.nonzero(self.nearest.score > DUPLICATE_COSINE)
        other_label_rows = np.empty(len(rows), np.int64)
        for index, (row, identity) in enumerate(zip(rows, self.nearest.position[rows, ranks], strict=True)):
            candidate_rows = self.identity_rows.get_rows(np.array([identity]))
            other_label_rows[index] = candidate_rows[
                pair_scorer.score_pairs(np.full(len(candidate_rows), row), candidate_rows).argmax()
            ]
        return SuspectPairs.from_unordered(
            np.r_[same_label_pairs.probe, rows],
            np.r_[same_label_pairs.enrolled, other_label_rows],
            np.r_[same_label_pairs.score, self.nearest.score[rows, ranks]],
        )

    def _find_split_identities(self, mask: Array) -> SuspectPairs:
        """Return the pairs of identities whose images in `mask` match on average, with their mean cosines."""
        identity_rows = IdentityRows(self.images, mask)
        identity_count = len(identity_rows.image_counts)
        excess_scores = self.nearest.score - self.background_scores[:, None]
        rows, ranks = np.nonzero(mask[:, None] & (excess_scores > self.tail_scale))
        pair_codes = self.images.identity[rows].astype(np.int64) * identity_count + self.nearest.position[rows, ranks]
        pair_codes, pair_indices = np.unique(pair_codes, return_inverse=True)
        first_identities, second_identities = np.divmod(pair_codes, identity_count)
        image_counts = identity_rows.image_counts[first_identities]
        mean_excess = np.bincount(pair_indices, excess_scores[rows, ranks]) / image_counts
        margin = MANY_IMAGE_MATCH_MARGIN + (SINGLE_IMAGE_MATCH_MARGIN - MANY_IMAGE_MATCH_MARGIN) / np.sqrt(image_counts)
        exceeds_margin = (mean_excess > margin * self.tail_scale) & (identity_rows.image_counts[second_identities] > 0)
        first_identities, second_identities = first_identities[exceeds_margin], second_identities[exceeds_margin]
        scores = identity_rows.compute_mean_scores(first_identities, second_identities)
        is_split = scores > self.convert_relative_score_to_cosine(MIN_MATCH_RELATIVE_SCORE)
        return SuspectPairs.from_unordered(first_identities[is_split], second_identities[is_split], scores[is_split])

    def _sample_impostor_scores(self) -> Array:
        """Return cosines of images of different identities, in descending order.

        In a small set, label noise would fill the upper quantiles. So split identities count as one, and no image is
        paired with another identity that it matches.
        """
        rows = self._sample_rows
        roots = self._find_split_identities(self.is_usable).compute_component_roots(
            len(self.identity_rows.image_counts)
        )
        identity = roots[self.images.identity[rows]]
        matched_identity = np.where(
            self.find_match_mask(self.nearest.score[:, 0]), roots[self.nearest.position[:, 0]], -1
        )
        is_impostor = (identity[:, None] != identity) & (matched_identity[rows, None] != identity)
        return np.sort(self._sample_scores[np.triu(is_impostor & is_impostor.T)])[::-1]
