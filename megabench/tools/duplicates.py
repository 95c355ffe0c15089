"""Duplicate images, and training identities that are among the probes."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from megabench.arrays import Array, normalise_rows
from megabench.datasets.labels import find_labels, index_labels, validate_labels
from megabench.errors import MegabenchError
from megabench.features import DataInput
from megabench.io.sources import ImageSelection, iterate_position_blocks, read_validated_features, validate_failures
from megabench.options.groups import ScoreOptions
from megabench.protocols.runner import open_features
from megabench.tools.suspects import ProbeIdentities

DUPLICATE_COSINE = 0.99  # a recompressed copy exceeds it, and a different image of the same identity does not
OVERLAP_COSINE = 0.4  # InsightFace's rule for removing a training identity


@dataclass
class Duplicate:
    pair_type: str
    first_key: str
    second_key: str
    cosine: float

    def to_json(self) -> dict[str, object]:
        return {"kind": self.pair_type, "first": self.first_key, "second": self.second_key, "cosine": self.cosine}


@dataclass
class TrainingOverlap:
    training_identity: str
    probe_identity: str
    cosine: float

    def to_json(self) -> dict[str, object]:
        return {"identity": self.training_identity, "resembles": self.probe_identity, "cosine": self.cosine}


def find_probes_in_gallery(
    probe_identities: ProbeIdentities, distractors: ImageSelection, nearest_positions: Array
) -> Iterator[Duplicate]:
    """Yield the probes that nearly equal their nearest distractor.

    `nearest_positions` is -1 for a probe that has none.
    """
    rows = np.flatnonzero(nearest_positions >= 0)
    positions, inverse = np.unique(nearest_positions[rows], return_inverse=True)
    features, _ = distractors.read(positions)
    names = distractors.get_names(positions)
    cosines = np.einsum("ij,ij->i", probe_identities.unit_rows[rows], normalise_rows(features)[inverse])
    for match_index in np.flatnonzero(cosines > DUPLICATE_COSINE):
        yield Duplicate(
            "probe and distractor",
            probe_identities.probes.names[rows[match_index]],
            names[inverse[match_index]],
            float(cosines[match_index]),
        )


def find_duplicate_probes(probe_identities: ProbeIdentities) -> Iterator[Duplicate]:
    probes = probe_identities.probes
    for block in iterate_position_blocks(len(probe_identities.unit_rows), len(probe_identities.unit_rows)):
        cosines = probe_identities.unit_rows[block] @ probe_identities.unit_rows.T
        for index_in_block, second_row in np.argwhere(cosines > DUPLICATE_COSINE):
            first_row = block[index_in_block]
            if first_row < second_row:
                is_same_identity = probes.identity[first_row] == probes.identity[second_row]
                pair_type = "probes of one label" if is_same_identity else "probes of two labels"
                yield Duplicate(
                    pair_type,
                    probes.names[first_row],
                    probes.names[second_row],
                    float(cosines[index_in_block, second_row]),
                )


def find_duplicate_distractors(distractors: ImageSelection, positions: Array, hashes: Array) -> Iterator[Duplicate]:
    """Yield the distractors with equal features, found by their `hashes`."""
    order = np.argsort(hashes, kind="stable")
    for index in np.flatnonzero(np.diff(hashes[order]) == 0):
        first_name, second_name = distractors.get_names(positions[order[index : index + 2]])
        yield Duplicate("two distractors", first_name, second_name, 1.0)


def find_training_overlaps(
    probe_identities: ProbeIdentities,
    training_features: DataInput,
    training_labels: DataInput | None,
    options: ScoreOptions,
) -> list[TrainingOverlap]:
    """Return the training identities whose centroid has a cosine above OVERLAP_COSINE with a probe identity's."""
    source = open_features(training_features, "The training array", None, options)
    images = source.select_all()
    dim = images.store.shape[1]
    if dim != probe_identities.unit_rows.shape[1]:
        raise MegabenchError(
            f"{source.name} has {dim} dimensions, but the probes have {probe_identities.unit_rows.shape[1]}. Use one "
            "model."
        )
    image_labels = find_labels(source, images, training_labels)
    if image_labels is None:
        raise MegabenchError(f"{source.name} has no labels. Give them with --training-labels.")
    validate_labels(image_labels, images)

    training_identity_labels = sorted(set(image_labels))
    closest_identities, cosines = probe_identities.find_closest_identities(
        _compute_centroids(images, index_labels(image_labels), options)
    )
    overlap_indices = np.argsort(-cosines)[: np.count_nonzero(cosines > OVERLAP_COSINE)]
    return [
        TrainingOverlap(
            training_identity_labels[index],
            probe_identities.identity_labels[closest_identities[index]],
            float(cosines[index]),
        )
        for index in overlap_indices
    ]


def _compute_centroids(images: ImageSelection, identity: Array, options: ScoreOptions) -> Array:
    """Return each identity's unit centroid.

    `images` is read in blocks, because a training set may not fit in memory.
    """
    dim = images.store.shape[1]
    sums = np.zeros((identity.max() + 1, dim), np.float32)
    failures: dict[int, str] = {}
    for block in iterate_position_blocks(len(images), dim):
        features, block_failures = read_validated_features(images, block)
        failures |= block_failures
        features[np.isin(block, list(block_failures))] = 0
        order = np.argsort(identity[block], kind="stable")
        block_identities, starts = np.unique(identity[block][order], return_index=True)
        sums[block_identities] += np.add.reduceat(normalise_rows(features)[order], starts)
    validate_failures(images.name, images.index_failures_by_name(failures), options.failed)
    return normalise_rows(sums)
