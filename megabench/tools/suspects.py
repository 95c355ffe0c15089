"""The evidence that a probe does not belong to its label, or that a distractor is a probe's identity."""

from dataclasses import dataclass

import numpy as np

from megabench.arrays import Array, normalise_rows
from megabench.datasets.labelled import LabelledDataset
from megabench.io.sources import iterate_position_blocks

UNMATCHED_IMPOSTOR_RATE = 1e-3  # a probe is likely mislabelled if this fraction of impostors outscores its best mate
MAX_CHANCE_MATCH_PROBABILITY = 0.05  # caps that rate at this / mate count, as any one mate may match by chance
# A probe is also likely mislabelled if another identity's centroid outscores its best mate by this fraction of the
# median best mate score. On FG-NET, where small children resemble each other, that adds at most one probe.
OTHER_IDENTITY_MARGIN = 0.4
PROBE_SAMPLE_SIZE = 512  # with a few thousand distractors, these give over a million impostor scores

# A model is too weak to distinguish wrong labels from hard images if:
MAX_SUSPECT_FRACTION = 0.3  # it suspects more than this fraction of the probes,
MAX_FALSE_SUSPECT_FRACTION = 0.01  # or most suspects are false, and those exceed this fraction of the probes
MIN_FALSE_SUSPECT_COUNT = 5  # and this count, which a small set could reach by chance

LIKELY_SUSPECT_SIMILARITY = 0.7  # on LFW with ArcFace, only a distractor of a probe's identity reaches it
MIN_IMAGES_FOR_MEDIAN = 3  # with fewer, the median of all identities is used
REPORTED_SUSPECT_COUNT = 40  # of each type, or all the likely ones if there are more


def split_rows_by_identity(identity: Array) -> list[Array]:
    """Return the rows of each identity, in the order of the identities' indices."""
    return np.split(np.argsort(identity, kind="stable"), np.cumsum(np.bincount(identity))[:-1])


class ProbeIdentities:
    """The probes as unit vectors, with a centroid for each identity."""

    def __init__(self, probes: LabelledDataset) -> None:
        self.probes = probes
        self.identity_labels = sorted(set(probes.labels))
        self.unit_rows = normalise_rows(probes.features)
        self.unit_rows[probes.is_failed] = 0
        self.rows_by_identity = [rows[~probes.is_failed[rows]] for rows in split_rows_by_identity(probes.identity)]
        sums = np.array([self.unit_rows[rows].sum(axis=0) for rows in self.rows_by_identity])
        self.centroids = normalise_rows(sums)

        self.mate_counts = np.array([len(rows) - 1 for rows in self.rows_by_identity])[probes.identity]
        self.has_mate = (self.mate_counts > 0) & ~probes.is_failed
        # An image is left out of its own centroid, so that its cosine is comparable with an impostor's.
        self.centroid_cosines = np.einsum(
            "ij,ij->i", self.unit_rows, normalise_rows(sums[probes.identity] - self.unit_rows)
        )

    def compute_best_mate_scores(self) -> Array:
        """Return each probe's highest cosine with a mate, or -1 if it has none."""
        best_mate_scores = np.full(len(self.unit_rows), -1.0)
        for rows in self.rows_by_identity:
            identity_unit_rows = self.unit_rows[rows]
            for block in iterate_position_blocks(len(rows), max(len(rows), 1)):
                cosines = identity_unit_rows[block] @ identity_unit_rows.T
                cosines[np.arange(len(block)), block] = -1
                best_mate_scores[rows[block]] = cosines.max(axis=1)
        return best_mate_scores

    def find_closest_identities(self, unit_rows: Array, excluded_identity: Array | None = None) -> tuple[Array, Array]:
        """Return, for each row, the identity with the closest centroid, and the cosine with it."""
        closest_identities = np.empty(len(unit_rows), int)
        max_cosines = np.empty(len(unit_rows))
        for block in iterate_position_blocks(len(unit_rows), len(self.identity_labels)):
            cosines = unit_rows[block] @ self.centroids.T
            if excluded_identity is not None:
                cosines[np.arange(len(block)), excluded_identity[block]] = -1
            closest_identities[block] = cosines.argmax(axis=1)
            max_cosines[block] = cosines.max(axis=1)
        return closest_identities, max_cosines


@dataclass
class Suspects:
    """Rows of the probes or positions in the gallery, most suspect first, each with its evidence."""

    indices: Array
    is_likely: Array
    evidence: dict[str, list[str] | list[float]]


def find_mislabelled_probes(identities: ProbeIdentities, distractor_sample: Array) -> tuple[Suspects, bool]:
    """Return the probes that are far from every mate, and whether the model is too weak to detect them in this set.

    `distractor_sample` holds unit rows. The evidence is the best mate score: a childhood image is far from the centroid
    of a lifetime's images, and may be closer to another child's centroid, but is close to some image of its own
    identity.
    """
    probes = identities.probes
    best_mate_scores = identities.compute_best_mate_scores()
    impostor_scores = _sample_impostor_scores(identities, distractor_sample)
    is_likely = find_unmatched_images(best_mate_scores, identities.mate_counts, identities.has_mate, impostor_scores)
    is_too_weak = is_model_too_weak(
        is_likely, best_mate_scores, identities.mate_counts, identities.has_mate, impostor_scores
    )

    other_identities, other_cosines = identities.find_closest_identities(
        identities.unit_rows, excluded_identity=probes.identity
    )
    if identities.has_mate.any():
        is_likely |= identities.has_mate & (
            other_cosines - best_mate_scores > OTHER_IDENTITY_MARGIN * np.median(best_mate_scores[identities.has_mate])
        )
    margin = identities.centroid_cosines - np.maximum(other_cosines, np.median(other_cosines))
    order = np.lexsort((margin, ~is_likely))
    rows = order[identities.has_mate[order]][: max(REPORTED_SUSPECT_COUNT, is_likely.sum())]
    evidence = {
        "key": [probes.names[row] for row in rows],
        "label": [probes.labels[row] for row in rows],
        "best_mate": best_mate_scores[rows].tolist(),
        "cosine": identities.centroid_cosines[rows].tolist(),
        "closest_other": [identities.identity_labels[identity] for identity in other_identities[rows]],
        "its_cosine": other_cosines[rows].tolist(),
    }
    return Suspects(rows, is_likely[rows], evidence), is_too_weak


def _sample_impostor_scores(identities: ProbeIdentities, distractor_sample: Array) -> Array:
    """Return cosines of probes with distractors, in descending order."""
    order = np.argsort(identities.probes.hashes)  # independent of the file order
    sampled_rows = order[~identities.probes.is_failed[order]][:PROBE_SAMPLE_SIZE]
    return np.sort(identities.unit_rows[sampled_rows] @ distractor_sample.T, axis=None)[::-1]


def get_upper_quantiles(descending_scores: Array, fractions: Array) -> Array:
    """Return the values that `fractions` of `descending_scores` exceed."""
    return descending_scores[(fractions * len(descending_scores)).astype(int)]


def find_unmatched_images(
    best_mate_scores: Array, mate_counts: Array, has_mate: Array, impostor_scores: Array
) -> Array:
    """Return a mask of the images whose best mate score is within the range of impostor scores.

    `impostor_scores` is descending.
    """
    rates = np.minimum(UNMATCHED_IMPOSTOR_RATE, MAX_CHANCE_MATCH_PROBABILITY / np.maximum(mate_counts, 1))
    return has_mate & (best_mate_scores < get_upper_quantiles(impostor_scores, rates))


def is_model_too_weak(
    is_suspect: Array, best_mate_scores: Array, mate_counts: Array, has_mate: Array, impostor_scores: Array
) -> bool:
    """Return whether too many images in `is_suspect` are merely difficult, and not mislabelled.

    `impostor_scores` is descending.
    """
    # Half of all mislabelled images are below an impostor's median best mate score. Hard images are just below the
    # threshold.
    impostor_best_score_medians = get_upper_quantiles(impostor_scores, 1 - 0.5 ** (1 / np.maximum(mate_counts, 1)))
    estimated_mislabelled_count = 2 * int(
        np.count_nonzero(is_suspect & (best_mate_scores < impostor_best_score_medians))
    )
    suspect_count, image_count = int(is_suspect.sum()), int(has_mate.sum())
    return suspect_count > MAX_SUSPECT_FRACTION * image_count or suspect_count - estimated_mislabelled_count > max(
        estimated_mislabelled_count, MAX_FALSE_SUSPECT_FRACTION * image_count, MIN_FALSE_SUSPECT_COUNT
    )


class IdentitySimilarity:
    """The similarity of an image to an identity, on that identity's own scale.

    Some identities resemble many impostors, and some vary more than others. So 0 is the cosine with the centroid that
    one impostor in 100 reaches, and 1 is that of the identity's median image.
    """

    def __init__(self, identities: ProbeIdentities, distractor_sample: Array) -> None:
        self.identities = identities
        self.baseline_cosines = np.quantile(distractor_sample @ identities.centroids.T, 0.99, axis=0, method="lower")
        overall_median = (
            np.median(identities.centroid_cosines[identities.has_mate]) if identities.has_mate.any() else 1.0
        )
        medians = [
            np.median(identities.centroid_cosines[rows]) if len(rows) >= MIN_IMAGES_FOR_MEDIAN else overall_median
            for rows in identities.rows_by_identity
        ]
        cosine_ranges = np.array(medians, np.float32) - self.baseline_cosines
        # An identity that the model barely separates would otherwise make every image similar.
        self.cosine_ranges = np.maximum(cosine_ranges, max(np.median(cosine_ranges) / 2, np.finfo(np.float32).eps))

    def find_most_similar_identities(self, features: Array, norms: Array) -> tuple[Array, Array]:
        """Return, for each row, the most similar identity and the similarity."""
        similarity = (
            features @ self.identities.centroids.T / norms[:, None] - self.baseline_cosines
        ) / self.cosine_ranges
        return similarity.argmax(axis=1), similarity.max(axis=1)

    def select_suspects(self, positions: Array, most_similar_identities: Array, similarity: Array) -> Suspects:
        """Return the most similar distractors: all the likely suspects, and at least REPORTED_SUSPECT_COUNT."""
        is_likely = similarity > LIKELY_SUSPECT_SIMILARITY
        suspect_indices = np.argsort(-similarity)[: max(REPORTED_SUSPECT_COUNT, is_likely.sum())]
        suspect_identities = most_similar_identities[suspect_indices]
        evidence = {
            "resembles": [self.identities.identity_labels[index] for index in suspect_identities],
            "cosine": (
                self.baseline_cosines[suspect_identities]
                + similarity[suspect_indices] * self.cosine_ranges[suspect_identities]
            ).tolist(),
            "likeness": similarity[suspect_indices].tolist(),
        }
        return Suspects(positions[suspect_indices], is_likely[suspect_indices], evidence)
