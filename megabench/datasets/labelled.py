"""A labelled set in memory: MegaFace's probes, or the images of an all-against-all run."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from megabench.arrays import Array, apply_splitmix64, compute_digest
from megabench.datasets.labels import (
    attach_table_keys,
    find_labels,
    index_labels,
    infer_labels_from_keys,
    match_table_values,
    validate_labels,
)
from megabench.datasets.stored_features import StoredFeatures
from megabench.errors import MegabenchError
from megabench.io.roles import Role, have_same_grouping
from megabench.io.sources import FeatureSource, ImageSelection, read_validated_features, validate_failures
from megabench.io.stores import Failures, Store
from megabench.io.tables import load_table, read_table
from megabench.options.groups import FailurePolicy, NoiseMode

MAX_IMAGES = 20_000_000
_SYMMETRY_SAMPLE_SIZE = 50  # rows and columns that are enough to detect a symmetric matrix


@dataclass
class LabelledList:
    """The images and labels of a set, before any features are read."""

    images: ImageSelection
    labels: list[str]
    is_positional: bool = False  # whether only the row order links the features to their labels
    has_inferred_labels: bool = False  # whether the labels are directory names that the user did not choose

    def read_sessions(self, sessions_input: object) -> list[str]:
        table = load_table(sessions_input, "The list of sessions", Role.SESSION)
        sessions = match_table_values(self.images, table, Role.SESSION)
        if table.key_index is None:
            table.validate_label_order(np.arange(len(table)), self.labels)
        validate_labels(sessions, self.images, Role.SESSION)
        return sessions


@dataclass
class LabelledDataset:
    """A labelled set with its features.

    With --failed miss, the row of a failed image is a copy of a valid row, and its scores are never used.
    """

    features: Any  # an array (n, d), or `StoredFeatures`
    enrolled_features: Array | None  # other features of the same images, for the enrolled side
    names: list[str]
    hashes: Array
    labels: list[str]
    is_failed: Array
    positions: Array  # in the labelled list
    listed_count: int | None = None  # of the labelled list, if images may have been dropped from it
    skipped_count: int = 0
    has_keys: bool = True  # or else `names` are made from row numbers
    stores: tuple[Store, ...] = ()  # that the features were read from

    @cached_property
    def identity(self) -> Array:
        return index_labels(self.labels)

    @property
    def all_images_mask(self) -> Array:
        """A mask of all the images."""
        return np.ones(len(self.labels), bool)

    @property
    def retained_mask(self) -> Array:
        """A mask of these images among the listed ones, which include any noisy and skipped images."""
        return np.isin(np.arange(self.listed_count or len(self.labels)), self.positions)

    @property
    def digest(self) -> str:
        return compute_identity_partition_digest(self.hashes, self.identity)

    def take(self, mask: Array) -> LabelledDataset:
        rows = np.flatnonzero(mask)
        return replace(
            self,
            features=self.features.select(rows) if isinstance(self.features, StoredFeatures) else self.features[rows],
            enrolled_features=None if self.enrolled_features is None else self.enrolled_features[rows],
            names=[self.names[row] for row in rows],
            hashes=self.hashes[rows],
            labels=[self.labels[row] for row in rows],
            is_failed=self.is_failed[rows],
            positions=self.positions[rows],
        )


def compute_identity_partition_digest(hashes: Array, identity: Array) -> str:
    """Return a digest of the images and their grouping, independent of order and label spelling."""
    identity_hashes = np.zeros(identity.max() + 1, np.uint64)
    np.add.at(identity_hashes, identity, apply_splitmix64(hashes))
    return compute_digest(int(apply_splitmix64(identity_hashes).sum(dtype=np.uint64)))


def create_labelled_list(
    source: FeatureSource, labels_input: object, list_path: Path | None = None, labels_flag: str = "--labels"
) -> LabelledList:
    """Return the images of `source`, or those listed in `list_path`, with their labels.

    `labels_flag` is the flag that an error recommends for the labels.
    """
    image_table = read_table(list_path) if list_path else None
    images = source.select_all() if image_table is None else source.select(image_table.get_keys().validate_distinct())
    if len(images) > MAX_IMAGES:
        raise MegabenchError(
            f"{source.name} has {len(images):,} images; the limit for a labelled set is {MAX_IMAGES:,}."
        )
    images = attach_table_keys(labels_input, images)
    image_labels = find_labels(source, images, labels_input, image_table)
    if image_labels is None:
        raise MegabenchError(
            f"{source.name} has no labels, and its keys do not put each identity in one directory. Give {labels_flag}; "
            "or --label-level N, if the directory at level N of each key names its identity."
        )
    validate_labels(image_labels, images)
    are_labels_matched_by_key = (
        labels_input is None or load_table(labels_input, "The list of labels", Role.LABEL).key_index is not None
    )
    is_positional = not is_extracted_by_megabench(source) and not (
        has_stored_keys(source) and are_labels_matched_by_key
    )
    has_inferred_labels = (
        labels_input is None and source.label_level is None and image_labels == infer_labels_from_keys(images.keys)
    )
    return LabelledList(images, image_labels, is_positional, has_inferred_labels)


def has_stored_keys(source: FeatureSource) -> bool:
    """Return whether the keys are stored with the features, and not in a list that is matched to them by position."""
    return source.directory is not None or (source.external_keys is None and source.row_keys is not None)


def is_extracted_by_megabench(source: FeatureSource) -> bool:
    return "preprocessing" in source.metadata.attributes


def load_labelled_dataset(
    labelled_list: LabelledList,
    failure_policy: FailurePolicy,
    noisy_positions: Array | None = None,
    noise_mode: NoiseMode = NoiseMode.DROP,
    enrolled: ImageSelection | None = None,
    *,
    keep_features_on_disk: bool = False,
) -> LabelledDataset:
    """Read the features, apply the noise list, and handle the images that failed.

    With `keep_features_on_disk` the features are only validated, and `noise_mode` must be `DROP`.
    """
    all_positions = np.arange(len(labelled_list.images))
    is_clean = np.isin(all_positions, [] if noisy_positions is None else noisy_positions, invert=True)
    if not is_clean.any():
        raise MegabenchError(f"The noise lists name every image of {labelled_list.images.name}.")
    is_failed = np.zeros(len(all_positions), bool)
    feature_arrays: list[Any] = []  # the features, and then the enrolled ones if there are any
    for images in filter(None, (labelled_list.images, enrolled)):
        features, failures = (
            StoredFeatures.scan(images, is_clean) if keep_features_on_disk else _read_clean_features(images, is_clean)
        )
        validate_failures(images.name, images.index_failures_by_name(failures), failure_policy)
        _validate_not_score_matrix(features, images.name)
        is_failed[list(failures)] = True
        feature_arrays.append(features)

    is_retained = np.ones(len(all_positions), bool) if noise_mode == NoiseMode.REPLACE else is_clean.copy()
    if failure_policy == FailurePolicy.SKIP:
        is_retained &= ~is_failed
    if noise_mode == NoiseMode.REPLACE and not is_clean.all():
        feature_arrays = [
            _replace_noisy_rows(features, labelled_list.labels, ~is_clean, is_failed) for features in feature_arrays
        ]
    if not (is_retained & ~is_failed).any():
        raise MegabenchError(f"No image of {labelled_list.images.name} has usable features. Extract them again.")
    for features in feature_arrays:
        rows_or_positions = features.positions if keep_features_on_disk else features
        rows_or_positions[is_failed] = rows_or_positions[np.argmax(is_retained & ~is_failed)]

    dataset = LabelledDataset(
        features=feature_arrays[0],
        enrolled_features=feature_arrays[1] if enrolled else None,
        names=labelled_list.images.get_names(all_positions),
        hashes=compute_image_hashes(labelled_list.images),
        labels=labelled_list.labels,
        is_failed=is_failed,
        positions=all_positions,
        listed_count=len(all_positions),
        skipped_count=int(is_failed.sum()) if failure_policy == FailurePolicy.SKIP else 0,
        has_keys=labelled_list.images.keys is not None,
        stores=tuple(images.store for images in filter(None, (labelled_list.images, enrolled))),
    )
    return dataset if is_retained.all() else dataset.take(is_retained)


def compute_image_hashes(images: ImageSelection) -> Array:
    """Return a hash of each image's key, or of its index if there are no keys."""
    return apply_splitmix64(np.arange(len(images))) if images.keys is None else images.keys.hashes


def _read_clean_features(images: ImageSelection, is_clean: Array) -> tuple[Array, Failures]:
    """Return the features, with zeros for the noisy images, which are not read; and the images that failed."""
    clean_features, failures = read_validated_features(images, np.flatnonzero(is_clean))
    if is_clean.all():
        return clean_features, failures
    features = np.zeros((len(is_clean), clean_features.shape[1]), clean_features.dtype)
    features[is_clean] = clean_features
    return features, failures


def _validate_not_score_matrix(features: Array | StoredFeatures, name: object) -> None:
    row_count, dim = features.shape
    if row_count == dim > 3:
        leading_block = features[:_SYMMETRY_SAMPLE_SIZE][:, :_SYMMETRY_SAMPLE_SIZE]
        if np.allclose(leading_block, leading_block.T, 1e-3, 1e-6):
            raise MegabenchError(
                f"{name} is square and symmetric, so it is probably a score matrix and not features. "
                "For a matrix, use all-vs-all with --matrix scores or distances."
            )


def _replace_noisy_rows(features: Array, labels: list[str], is_noisy: Array, is_failed: Array) -> Array:
    """Replace each noisy row by the normalised sum of its identity's clean unit vectors, as InsightFace does."""
    features = features.astype(np.float64)
    identity = index_labels(labels)
    for identity_index in set(identity[is_noisy].tolist()):
        is_member = identity == identity_index
        clean_features = features[is_member & ~is_noisy & ~is_failed]
        unit_vector_sum = (clean_features / np.linalg.norm(clean_features, axis=1, keepdims=True)).sum(axis=0)
        if not unit_vector_sum.any():
            raise MegabenchError(
                f"{labels[int(is_member.argmax())]} has no clean image to replace its noisy ones with. Use "
                "--noise-mode drop."
            )
        features[is_member & is_noisy] = unit_vector_sum / np.linalg.norm(unit_vector_sum)
    return features


def match_enrolled_images(
    probe_source: FeatureSource, probes: LabelledList, enrolled_source: FeatureSource
) -> ImageSelection:
    """Return the images of `probes` in `enrolled_source`, matched by key, or else by row."""
    images = probes.images
    if images.keys and (enrolled_source.directory or enrolled_source.keys):
        if (
            not enrolled_source.directory
            and enrolled_source.keys
            and (enrolled_source.keys.locate(images.keys).rows < 0).all()
        ):
            raise _create_mismatch_error(enrolled_source, f"It has none of the keys of {images.name}")
        return enrolled_source.select(images.keys)
    if (
        not (enrolled_source.has_row_order and images.store.has_row_order)
        or enrolled_source.store.shape[0] != images.store.shape[0]
    ):
        raise _create_mismatch_error(enrolled_source, "Give both keys, or two arrays in the same order")
    enrolled = ImageSelection(enrolled_source.name, enrolled_source.store, images.keys, images.rows)
    if enrolled_source.labels is not None:
        probe_labels = probe_source.labels or probes.labels
        rows = (
            np.arange(len(probe_labels))
            if probe_source.labels
            else enrolled.get_store_rows(np.arange(len(probe_labels)))
        )
        enrolled_labels = [enrolled_source.labels[row] for row in rows.tolist()]
        if probe_labels != enrolled_labels and (
            set(probe_labels) == set(enrolled_labels) or not have_same_grouping(probe_labels, enrolled_labels)
        ):
            raise _create_mismatch_error(enrolled_source, f"Its labels are not those of {images.name}, row for row")
    return enrolled


def _create_mismatch_error(source: FeatureSource, cause: str) -> MegabenchError:
    return MegabenchError(
        f"{source.name} cannot be matched to the probe images, whose other features --enrolled takes here. {cause}. "
        "To search a gallery of other images, use `megabench search`."
    )
