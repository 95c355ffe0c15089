"""Binary codes for --metric hamming.

Each bit is read as -0.5 or +0.5. A differing bit then adds exactly 1 to the squared Euclidean distance, so the l2
scorer and every engine compute the Hamming distance without rounding.
"""

from dataclasses import replace
from functools import cached_property

import numpy as np

from megabench.arrays import Array, to_numpy
from megabench.errors import MegabenchError
from megabench.io.keys import Keys
from megabench.io.sources import FeatureSource, ImageSelection
from megabench.io.stores import Failures, Store

SAMPLE_ROW_COUNT = 256  # rows sampled to detect the encoding; each row is validated against it when it is read


class BitStore(Store):
    """A store of bits (booleans, 0 and 1, or -1 and 1) or of packed bytes, read as float32 values of -0.5 and +0.5."""

    def __init__(self, store: Store, source_name: object) -> None:
        self._store = store
        self._name = source_name
        row_count, column_count = store.shape
        sample = to_numpy(store.read(np.arange(0, row_count, 1 + row_count // SAMPLE_ROW_COUNT))[0])
        self._has_packed_bytes = bool((sample > 1).any())
        self._zero_bit_value = -1 if (sample < 0).any() and not self._has_packed_bytes else 0
        self.shape = (row_count, 8 * column_count if self._has_packed_bytes else column_count)
        self.has_row_order = store.has_row_order
        self.is_in_memory = store.is_in_memory

    def read(self, rows: Array) -> tuple[Array, Failures]:
        stored_values, failures = self._store.read(rows)
        values = to_numpy(stored_values)
        if self._has_packed_bytes:
            with np.errstate(invalid="ignore"):
                packed_bytes = values.astype(np.uint8, copy=False)
            is_valid = packed_bytes == values
            bits = np.unpackbits(packed_bytes, axis=1)
        else:
            bits = values == 1
            is_valid = bits | (values == self._zero_bit_value)
        is_valid[list(failures)] = True
        if not is_valid.all():
            index, column = np.argwhere(~is_valid)[0]
            raise MegabenchError(
                f"--metric hamming requires bits (booleans, 0 and 1, or -1 and 1) or packed uint8 bytes, but row "
                f"{rows[index]} of {self._name} has the value {values[index, column]}. Binarise the features, as in "
                "`features > 0`, or use --metric cosine."
            )
        features = np.subtract(bits, 0.5, dtype=np.float32)
        features[list(failures)] = 0
        return features, failures

    def validate_unchanged(self) -> None:
        self._store.validate_unchanged()


class BitSource(FeatureSource):
    """A source whose selections all read through a `BitStore`."""

    @cached_property
    def store(self) -> Store:
        return BitStore(super().store, self.name)

    def select(self, listed_keys: Keys) -> ImageSelection:
        images = super().select(listed_keys)
        if isinstance(images.store, BitStore):
            return images
        return replace(images, store=BitStore(images.store, self.name))
