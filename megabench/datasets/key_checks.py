"""Checks by key and label: distractors must be neither the probes themselves, nor other images of their identities."""

import math
import unicodedata
from collections.abc import Iterable, Iterator

import numpy as np

from megabench.arrays import Array, normalise_rows
from megabench.datasets.checks import ENROLLED_PROBES_HINT, GALLERY_MATES_HINT
from megabench.datasets.galleries import Gallery
from megabench.datasets.labelled import LabelledDataset
from megabench.datasets.labels import get_parent_directory, get_stored_labels
from megabench.datasets.noise import NoiseLists, NoiseTarget
from megabench.errors import format_list
from megabench.io.sources import FeatureSource, ImageSelection

_MAX_SAMPLED_IDENTITIES = 512
_MAX_DISTRACTORS_PER_IDENTITY = 4  # distractors with the label of one probe identity
_MAX_SAMPLED_PROBES = 2048
_SIGNIFICANCE_LEVEL = 1e-4  # the probability that a coincidence of labels stops a run
_MIN_MEAN_SURPRISAL = 2.5  # -ln(p) of a score above about 90% of impostor scores; a shared sex or age gives less


def check_shared_keys(
    probes: ImageSelection, noisy_probe_rows: Array, distractors: ImageSelection, noisy_distractor_rows: Array
) -> str | None:
    """Fail `self-match` if a probe's key is in the gallery. The rows `noisy_probe_rows` and `noisy_distractor_rows` are
    ignored.
    """
    if not (probes.keys and distractors.keys):
        return None
    distractor_rows, is_exact_key_match = distractors.keys.locate(probes.keys, strict=False)
    shared_probe_rows = np.flatnonzero(
        (distractor_rows >= 0)
        & ~np.isin(distractor_rows, noisy_distractor_rows)
        & ~np.isin(np.arange(len(distractor_rows)), noisy_probe_rows)
    )
    # A bare name such as 0001.jpg may agree by chance, so there the features must agree too.
    is_bare_name = ~is_exact_key_match[shared_probe_rows] & (
        np.minimum(
            probes.keys.component_counts[shared_probe_rows],
            distractors.keys.component_counts[distractor_rows[shared_probe_rows]],
        )
        < 2
    )
    if is_bare_name.any():
        distinct_rows, inverse_indices = np.unique(distractor_rows[shared_probe_rows], return_inverse=True)
        probe_features, _ = probes.read(shared_probe_rows)
        distractor_features, _ = distractors.read(distinct_rows)
        # The tolerance allows for one of the two inputs being float16.
        is_equal = np.isclose(probe_features, distractor_features[inverse_indices], rtol=1e-2, atol=1e-3).all(axis=1)
        shared_probe_rows = shared_probe_rows[is_equal | ~is_bare_name]
    if len(shared_probe_rows):
        return (
            f"Probes are also among the distractors of {distractors.name}: "
            f"{format_list(probes.get_names(shared_probe_rows[:5]), len(shared_probe_rows))}. Remove them from one of "
            "the two."
        )
    return None


def check_enrolled_keys(probes: LabelledDataset, enrolled: LabelledDataset) -> str | None:
    """Fail `self-match` if a probe has the key and the features of an enrolled image. Keys alone often repeat."""
    if not (probes.has_keys and enrolled.has_keys):
        return None
    _, rows, enrolled_rows = np.intersect1d(probes.hashes, enrolled.hashes, assume_unique=True, return_indices=True)
    is_equal = np.isclose(probes.features[rows], enrolled.features[enrolled_rows], rtol=1e-2, atol=1e-3).all(axis=1)
    shared_rows = np.sort(rows[is_equal & ~probes.is_failed[rows]])
    if not len(shared_rows):
        return None
    names = format_list((probes.names[row] for row in shared_rows), len(shared_rows))
    return f"Probes are also enrolled, and would match themselves: {names}. {ENROLLED_PROBES_HINT}"


def check_shared_labels(
    probes: LabelledDataset, source: FeatureSource, galleries: list[Gallery], noise: NoiseLists
) -> str | None:
    """Fail `gallery-mates` if distractors match the probes' identities both by name and by score.

    Labels alone do not suffice: two sets that are both numbered from 0 have many collisions, which score as impostors.
    """
    stored_labels = get_stored_labels(source)
    for gallery in {id(gallery.images.keys): gallery for gallery in galleries}.values():  # draws share their keys
        distractors = gallery.images if gallery.images.key_rows is None else source.select_all()
        labels = gallery.labels
        if stored_labels is not None:
            rows = distractors.get_store_rows(np.arange(len(distractors))).tolist()
            labels = [stored_labels[row] if row >= 0 else "" for row in rows]
        for positions, identities in _find_label_collisions(probes, distractors, labels):
            is_clean = ~np.isin(
                positions, noise.match_and_record_rows(distractors.keys, NoiseTarget.DISTRACTORS, source.name)
            )
            if mated_identities := _confirm_label_collisions(
                probes, distractors, positions[is_clean], identities[is_clean]
            ):
                label_by_identity = dict(zip(probes.identity.tolist(), probes.labels, strict=True))
                mated_labels = sorted(label_by_identity[identity] for identity in mated_identities)
                return (
                    f"{source.name} contains probe identities, matched by label and by score: "
                    f"{format_list(mated_labels, len(mated_labels))}. "
                    f"{GALLERY_MATES_HINT}"
                )
    return None


def _find_label_collisions(
    probes: LabelledDataset, distractors: ImageSelection, labels: list[str] | None
) -> Iterator[tuple[Array, Array]]:
    """Yield the positions of the distractors whose label or directory is the name of a probe identity, and those
    identities.

    It yields up to four times: the probes' labels or directories, against the distractors' labels or directories.
    """
    identity_by_label = dict(zip(map(_normalise_name, probes.labels), probes.identity.tolist(), strict=True))
    identity_by_directory = dict(
        zip(map(_get_normalised_directory_name, probes.names), probes.identity.tolist(), strict=True)
    )
    identity_by_directory.pop("", None)
    for identity_by_name in (
        [identity_by_label]
        if identity_by_directory in ({}, identity_by_label)
        else [identity_by_label, identity_by_directory]
    ):
        positions_and_names: list[tuple[Array, Iterable[str]]] = []
        if labels is not None:
            positions_and_names.append((np.arange(len(labels)), map(_normalise_name, labels)))
        if distractors.keys is not None:
            positions = distractors.keys.find_in_directories(identity_by_name)
            positions_and_names.append(
                (positions, map(_get_normalised_directory_name, distractors.get_names(positions)))
            )
        for positions, names in positions_and_names:
            identities = np.array([identity_by_name.get(name, -1) for name in names], np.int64)
            if (identities >= 0).any():
                yield positions[identities >= 0], identities[identities >= 0]


def _normalise_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).lower().replace(" ", "_")


def _get_normalised_directory_name(key: str) -> str:
    return _normalise_name(get_parent_directory(key).rpartition("/")[2])


def _confirm_label_collisions(
    probes: LabelledDataset, distractors: ImageSelection, positions: Array, colliding_identities: Array
) -> list[int]:
    """Return the probe identities whose colliding distractors score as genuine images."""
    identities = np.random.default_rng(0).permutation(np.unique(colliding_identities))[:_MAX_SAMPLED_IDENTITIES]
    if not len(identities):
        return []
    sampled_positions = [
        positions[colliding_identities == identity][:_MAX_DISTRACTORS_PER_IDENTITY] for identity in identities.tolist()
    ]
    identity_indices = np.repeat(np.arange(len(identities)), list(map(len, sampled_positions)))
    features, _ = distractors.read(np.concatenate(sampled_positions))
    is_valid = ~probes.is_failed
    unit_vectors = normalise_rows(probes.features[is_valid])
    identity_sums = np.zeros((probes.identity.max() + 1, unit_vectors.shape[1]), np.float32)
    np.add.at(identity_sums, probes.identity[is_valid], unit_vectors)

    with np.errstate(invalid="ignore"):  # a distractor that is not finite is reported later, when it is scored
        scores = np.nan_to_num(normalise_rows(features)) @ normalise_rows(identity_sums[identities]).T
    centroid_scores = np.array(
        [np.median(scores[identity_indices == index, index]) for index in range(len(identities))]
    )
    impostor_scores = np.sort(scores[identity_indices[:, None] != np.arange(len(identities))])
    surprisal = np.log(
        (1 + len(impostor_scores)) / (1 + len(impostor_scores) - np.searchsorted(impostor_scores, centroid_scores))
    )
    if _is_significant(surprisal):
        return identities[surprisal > _MIN_MEAN_SURPRISAL].tolist()
    return identities[
        centroid_scores
        > _compute_mate_threshold(unit_vectors, probes.identity[is_valid], identity_sums, impostor_scores)
    ].tolist()


def _is_significant(surprisal: Array) -> bool:
    """Apply Fisher's method: under the null, each surprisal is exponential, and Chernoff's bound limits the sum."""
    mean = float(surprisal.mean())
    return mean > _MIN_MEAN_SURPRISAL and len(surprisal) * (mean - 1 - math.log(mean)) > -math.log(_SIGNIFICANCE_LEVEL)


def _compute_mate_threshold(
    unit_vectors: Array, identity: Array, identity_sums: Array, impostor_scores: Array
) -> float:
    """Return a centroid score that 90% of genuine images reach and almost no impostor does, or infinity."""
    rows = np.flatnonzero(np.bincount(identity)[identity] > 1)
    rows = rows[:: 1 + len(rows) // _MAX_SAMPLED_PROBES]
    sampled_identities = np.unique(identity)[:_MAX_SAMPLED_IDENTITIES]
    probe_impostor_scores = (unit_vectors[rows] @ normalise_rows(identity_sums[sampled_identities]).T)[
        identity[rows][:, None] != sampled_identities
    ]
    if not len(probe_impostor_scores):
        return math.inf
    genuine_scores = np.einsum(
        "ij,ij->i", unit_vectors[rows], normalise_rows(identity_sums[identity[rows]] - unit_vectors[rows])
    )
    genuine_quantile = np.quantile(genuine_scores, 0.1)
    all_impostor_scores = np.r_[probe_impostor_scores, impostor_scores]
    if genuine_quantile <= np.quantile(all_impostor_scores, 0.99):
        return math.inf
    return float(max(genuine_quantile, np.quantile(all_impostor_scores, 1 - _SIGNIFICANCE_LEVEL)))
