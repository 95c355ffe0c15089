"""Scores among labelled images, from features or from a matrix, and the genuine scores of their mates."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Protocol

import numpy as np

from megabench.arrays import Array, concatenate_ranges
from megabench.datasets.labelled import LabelledDataset
from megabench.datasets.stored_features import StoredFeatures
from megabench.errors import MegabenchError
from megabench.io.sources import iterate_position_blocks
from megabench.metrics.ranks import ScoredImagePairs
from megabench.scoring.scorer import (
    FeatureBlock,
    create_feature_block,
    pack_columns,
    pack_rows,
    score_pairs,
    score_tile,
)

STORED_CHUNK_PAIRS = 1 << 14  # pairs whose features are read from the file together
VALIDATION_ROW_COUNT = 64  # enough for a cluster's worker to detect a different file
MAX_GENUINE_PAIRS = 100_000_000  # ordered pairs held in memory
MATE_CHUNK_PAIRS = 1 << 20  # genuine pairs scored together, which takes tens of megabytes


class PairScorer(Protocol):
    """A scorer of pairs of images. An image has the same row index as a probe and as an enrolled image."""

    @property
    def is_symmetric(self) -> bool:
        """Whether a pair has the same score in both orders."""

    def get_arbitrary_order(self) -> Array:
        """Return an arbitrary order of the images.

        With features it depends on their values, and not on the file order.
        """

    def score_pairs(self, probes: Array, enrolled: Array) -> Array:
        """Return the score of probes[n] with enrolled[n], for each n."""

    def create_tile_scorer(self, enrolled: Array) -> Callable[[Array], Array]:
        """Return a function from probe rows to their scores (probes, enrolled)."""


@dataclass
class FeatureScorer:
    """Scores pairs of labelled images. Each side has a row for every image, whatever its role."""

    metric: str
    probe_side: FeatureBlock
    enrolled_side: FeatureBlock  # the same object as `probe_side`, unless the enrolled features differ

    @staticmethod
    def from_arrays(
        metric: str, features: Array | StoredFeatures, enrolled_features: Array | None = None
    ) -> FeatureScorer:
        probes = (
            _create_stored_feature_block(features)
            if isinstance(features, StoredFeatures)
            else create_feature_block(features)
        )
        return FeatureScorer(
            metric, probes, probes if enrolled_features is None else create_feature_block(enrolled_features)
        )

    @property
    def is_symmetric(self) -> bool:
        return self.enrolled_side is self.probe_side

    def get_arbitrary_order(self) -> Array:
        return np.argsort(self.probe_side.fingerprints)

    def score_pairs(self, probes: Array, enrolled: Array) -> Array:
        if not isinstance(self.probe_side.features, StoredFeatures):
            return score_pairs(self.metric, self.probe_side, self.enrolled_side, probes, enrolled)
        scores = np.empty(len(probes))
        for start in range(0, len(probes), STORED_CHUNK_PAIRS):
            chunk = slice(start, start + STORED_CHUNK_PAIRS)
            rows, block_indices = np.unique(np.r_[probes[chunk], enrolled[chunk]], return_inverse=True)
            block = self.probe_side.take(rows)
            scores[chunk] = score_pairs(self.metric, block, block, *block_indices.reshape(2, -1))
        return scores

    def __setstate__(self, state: dict[str, Any]) -> None:
        """On a cluster's worker, verify that the file holds the same features."""
        vars(self).update(state)
        if isinstance(features := self.probe_side.features, StoredFeatures):
            sample = self.probe_side.take(slice(None, None, 1 + len(features) // VALIDATION_ROW_COUNT))
            if not np.array_equal(create_feature_block(sample.features).fingerprints, sample.fingerprints):
                raise MegabenchError(
                    f"A worker reads different features from {features.images.name} than this run does. "
                    "Put the file on storage that every worker sees at the same path."
                )

    def create_tile_scorer(self, enrolled: Array) -> Callable[[Array], Array]:
        columns = pack_columns(self.enrolled_side.take(enrolled))
        return lambda probes: score_tile(self.metric, pack_rows(self.probe_side.take(probes)), columns)


@dataclass
class MatrixScorer:
    """Image n is row n of `matrix` as a probe, and column n - `column_image_offset` as an enrolled image."""

    matrix: Array
    sign: int  # -1 for distances
    is_symmetric: bool
    column_image_offset: int = 0

    def get_arbitrary_order(self) -> Array:
        return np.arange(self.column_image_offset + self.matrix.shape[1])

    def score_pairs(self, probes: Array, enrolled: Array) -> Array:
        return self.sign * self.matrix[probes, enrolled - self.column_image_offset].astype(np.float64)

    def create_tile_scorer(self, enrolled: Array) -> Callable[[Array], Array]:
        return lambda probes: np.ascontiguousarray(self.score_pairs(probes[:, None], enrolled))


def validate_has_mates(identity: Array, source_name: object) -> None:
    if np.bincount(identity).max() < 2:
        raise MegabenchError(
            f"No identity in {source_name} has two images, so there is no genuine pair. Check the labels."
        )


def validate_genuine_pair_count(pair_count: int, source_name: object) -> None:
    if pair_count > MAX_GENUINE_PAIRS:
        raise MegabenchError(
            f"{source_name} gives {pair_count:,} ordered genuine pairs; the limit is {MAX_GENUINE_PAIRS:,}. "
            "Check the labels, or use fewer images of each identity."
        )


def count_ordered_pairs(identity: Array) -> int:
    image_counts = np.bincount(identity)
    return int((image_counts * (image_counts - 1)).sum())


def score_all_mates(
    images: LabelledDataset, pair_scorer: PairScorer, probe_mask: Array, enrolled_mask: Array
) -> ScoredImagePairs:
    """Score each probe with each other enrolled image of its identity, sorted by probe and then by mate."""
    return ScoredImagePairs.concatenate(list(_iterate_mate_chunks(images, pair_scorer, probe_mask, enrolled_mask)))


def score_best_mates(
    images: LabelledDataset, pair_scorer: PairScorer, splits: list[tuple[Array, Array]]
) -> list[ScoredImagePairs]:
    """Return, for each (probe mask, enrolled mask) in `splits`, each mated probe's trial with its best mate."""
    probe_union_mask = np.logical_or.reduce([probe_mask for probe_mask, _ in splits])
    enrolled_union_mask = np.logical_or.reduce([enrolled_mask for _, enrolled_mask in splits])
    chunks_by_split: list[list[ScoredImagePairs]] = [[] for _ in splits]
    for pairs in _iterate_mate_chunks(images, pair_scorer, probe_union_mask, enrolled_union_mask):
        for chunks, (probe_mask, enrolled_mask) in zip(chunks_by_split, splits, strict=True):
            chunks.append(_select_best_per_probe(pairs.take(probe_mask[pairs.probe] & enrolled_mask[pairs.enrolled])))
    return [ScoredImagePairs.concatenate(chunks) for chunks in chunks_by_split]


def _iterate_mate_chunks(
    images: LabelledDataset, pair_scorer: PairScorer, probe_mask: Array, enrolled_mask: Array
) -> Iterator[ScoredImagePairs]:
    """Yield the genuine trials in chunks. All the trials of one probe are in the same chunk."""
    identity = images.identity
    enrolled_rows = np.flatnonzero(enrolled_mask).astype(np.int32)
    enrolled_rows = enrolled_rows[np.argsort(identity[enrolled_rows], kind="stable")]
    enrolled_counts = np.bincount(identity[enrolled_rows], minlength=identity.max() + 1)
    identity_offsets = np.cumsum(enrolled_counts) - enrolled_counts

    probe_rows = np.flatnonzero(probe_mask).astype(np.int32)
    chunk_indices = np.cumsum(enrolled_counts[identity[probe_rows]]) // MATE_CHUNK_PAIRS
    for start, stop in pairwise([0, *np.flatnonzero(np.diff(chunk_indices)) + 1, len(probe_rows)]):
        probe_identities = identity[probe_rows[start:stop]]
        pair_probes = np.repeat(probe_rows[start:stop], enrolled_counts[probe_identities])
        pair_mates = enrolled_rows[
            concatenate_ranges(identity_offsets[probe_identities], enrolled_counts[probe_identities])
        ]
        pair_probes, pair_mates = pair_probes[pair_probes != pair_mates], pair_mates[pair_probes != pair_mates]
        is_failed = images.is_failed[pair_probes] | images.is_failed[pair_mates]
        yield ScoredImagePairs(
            pair_probes, pair_mates, np.where(is_failed, -np.inf, pair_scorer.score_pairs(pair_probes, pair_mates))
        )


def _select_best_per_probe(pairs: ScoredImagePairs) -> ScoredImagePairs:
    """Return each probe's highest-scoring pair, or the first of them if several tie."""
    starts = np.flatnonzero(np.diff(pairs.probe, prepend=-1))
    lengths = np.diff(starts, append=len(pairs.probe))
    max_scores = np.repeat(np.maximum.reduceat(pairs.score, starts), lengths)
    max_indices = np.flatnonzero(pairs.score == max_scores)
    return pairs.take(max_indices[np.searchsorted(max_indices, starts)])


def _create_stored_feature_block(features: StoredFeatures) -> FeatureBlock:
    """Return a block that leaves `features` in their file, and holds their squared norms and fingerprints."""
    squared_norms, fingerprints = np.empty((2, len(features)))
    for rows in iterate_position_blocks(*features.shape):
        _, squared_norms[rows], fingerprints[rows] = create_feature_block(features[rows])
    return FeatureBlock(features, squared_norms, fingerprints)
