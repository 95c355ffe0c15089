"""Probes and distractors drawn from one large labelled set, as FaceScrub's 80 identities were drawn for MegaFace."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import compress, count
from typing import NamedTuple

import numpy as np

from megabench.arrays import Array, compute_priorities
from megabench.datasets.labelled import compute_image_hashes
from megabench.datasets.labels import attach_table_keys, find_labels, validate_spelling
from megabench.errors import MegabenchError, format_list
from megabench.io.formats import FileContents
from megabench.io.roles import Role
from megabench.io.sources import FeatureSource, ImageSelection
from megabench.io.stores import Failures, RowValues, Store
from megabench.io.text_syntax import replace_missing_with_blanks

MAX_IMAGES_PER_IDENTITY = 50  # as in MegaFace


class ProbeDraw(NamedTuple):
    probes: FeatureSource
    distractors: FeatureSource


class RowSubsetStore(Store):
    def __init__(self, store: Store, rows: Array) -> None:
        self._store = store
        self.rows = rows
        self.shape = (len(rows), store.shape[1])
        self.device = store.device

    def read(self, rows: Array) -> tuple[RowValues, Failures]:
        return self._store.read(self.rows[rows])

    def validate_unchanged(self) -> None:
        self._store.validate_unchanged()


def draw_probes(source: FeatureSource, labels_input: object, identity_count: int, seed: int) -> ProbeDraw:
    """Draw `identity_count` probe identities from those with two images or more; the rest are distractors.

    A drawn identity's images beyond `MAX_IMAGES_PER_IDENTITY` are unused. The draw depends on the labels, the keys and
    `seed`, but not on the row order. No features are read.
    """
    images = attach_table_keys(labels_input, source.select_all())
    distinct_labels, identity = _index_identities(source, images, labels_input)
    eligible_identities = np.flatnonzero(np.bincount(identity) > 1)
    if len(eligible_identities) < identity_count or len(distinct_labels) == identity_count:
        raise MegabenchError(
            f"{source.name} has {len(distinct_labels):,} identities, of which {len(eligible_identities):,} have two "
            f"images or more. That is too few for --draw-probes {identity_count} and some distractors. Draw fewer."
        )
    label_hashes = np.fromiter(
        (_hash_label(distinct_labels[identity_index]) for identity_index in eligible_identities),
        np.uint64,
        len(eligible_identities),
    )
    drawn_identities = eligible_identities[np.argsort(compute_priorities(label_hashes, seed))[:identity_count]]
    has_drawn_identity = np.isin(identity, drawn_identities)

    drawn_rows = np.flatnonzero(has_drawn_identity)
    drawn_rows = drawn_rows[
        np.lexsort((compute_priorities(compute_image_hashes(images)[drawn_rows], seed), identity[drawn_rows]))
    ]
    index_within_identity = np.arange(len(drawn_rows)) - np.searchsorted(identity[drawn_rows], identity[drawn_rows])
    is_probe = np.zeros(len(images), bool)
    is_probe[drawn_rows[index_within_identity < MAX_IMAGES_PER_IDENTITY]] = True

    probe_labels = [distinct_labels[identity_index] for identity_index in identity[is_probe]]
    return ProbeDraw(
        _create_subset_source(source, images, is_probe, probe_labels),
        _create_subset_source(source, images, ~has_drawn_identity, None),
    )


def get_subset_rows(subset: FeatureSource) -> Array:
    """Return the rows that `subset`, the probes or distractors of a `ProbeDraw`, has in the whole set."""
    assert isinstance(subset.store, RowSubsetStore)
    return subset.store.rows


def _index_identities(source: FeatureSource, images: ImageSelection, labels_input: object) -> tuple[list[str], Array]:
    """Return the distinct labels, and each image's index among them. Stored labels are streamed."""
    contents = source.contents
    labels: Iterable[str] | None
    if (
        labels_input is None
        and source.label_level is None
        and contents
        and Role.LABEL in contents.text_readers
        and not contents.inferred_labels_name
    ):
        labels = contents.text_readers[Role.LABEL]()
    else:
        labels = find_labels(source, images, labels_input)
    if labels is None:
        raise MegabenchError(f"--draw-probes needs the identities of {source.name}, which has none. Give --labels.")
    index_by_label: dict[str, int] = defaultdict(count().__next__)
    identity = np.fromiter(map(index_by_label.__getitem__, labels), np.int32, len(images))
    distinct_labels = list(index_by_label)
    if blank_identities := [
        identity_index for identity_index, name in enumerate(replace_missing_with_blanks(distinct_labels)) if not name
    ]:
        rows = np.flatnonzero(np.isin(identity, blank_identities))
        unlabelled_names = format_list(images.get_names(rows[:5]), len(rows))
        raise MegabenchError(f"The label is blank or missing for {unlabelled_names}. Give each image one.")
    validate_spelling(distinct_labels)
    return distinct_labels, identity


def _hash_label(label: str) -> int:
    return int.from_bytes(hashlib.blake2b(label.encode(errors="backslashreplace"), digest_size=8).digest())


def _create_subset_source(
    source: FeatureSource, images: ImageSelection, mask: Array, labels: list[str] | None
) -> FeatureSource:
    """Return the images in `mask` as a source. Without keys, they are named by their original rows."""

    def iterate_keys() -> Iterator[str]:
        return compress(images.keys or map("row {}".format, range(len(images))), mask)

    contents = FileContents(
        RowSubsetStore(images.store, np.flatnonzero(mask)), {Role.KEY: iterate_keys}, source.metadata
    )
    if labels is not None:
        contents.text_readers[Role.LABEL] = labels.copy
    return FeatureSource(source.name, contents)
