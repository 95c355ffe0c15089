"""The features of a labelled set, read from their file on demand instead of being loaded into memory."""

import hashlib
from dataclasses import dataclass, replace

import numpy as np

from megabench.arrays import Array
from megabench.io.sources import ImageSelection, iterate_position_blocks, read_validated_features
from megabench.io.stores import Failures


@dataclass(repr=False)
class StoredFeatures:
    """A read-only array (n, d), whose rows are read when it is indexed. A cluster's workers read the same file."""

    images: ImageSelection
    positions: Array  # of each row among `images`
    dtype: np.dtype
    digest: str  # of the values in the file

    @staticmethod
    def scan(images: ImageSelection, mask: Array) -> tuple[StoredFeatures, Failures]:
        """Read the images in `mask` once, to validate them. The result has a row for each of `images`."""
        dtype = np.dtype(np.float32)
        hasher = hashlib.sha256()
        failures = Failures()
        positions = np.flatnonzero(mask)
        for block in iterate_position_blocks(len(positions), images.store.shape[1]):
            features, block_failures = read_validated_features(images, positions[block])
            dtype = np.promote_types(dtype, features.dtype)
            hasher.update(features.data)
            failures |= block_failures
        keyless_images = ImageSelection(images.name, images.store, None, images.rows)
        return StoredFeatures(keyless_images, np.arange(len(images)), dtype, hasher.hexdigest()), failures

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.positions), self.images.store.shape[1]

    def __len__(self) -> int:
        return len(self.positions)

    def __repr__(self) -> str:
        """Return the digest of the values, which `compute_digest` hashes."""
        return f"StoredFeatures({self.digest})"

    def __getitem__(self, rows: Array | slice) -> Array:
        positions = self.positions[rows]
        distinct_positions, inverse = np.unique(positions, return_inverse=True)
        return self.images.read(distinct_positions)[0][inverse].astype(self.dtype, copy=False)

    def select(self, rows: Array) -> StoredFeatures:
        """Return these rows without reading them."""
        return replace(self, positions=self.positions[rows])
