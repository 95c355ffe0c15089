"""Lists of pairs as they are distributed, and their scores."""

from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from megabench.arrays import Array

MAX_PAIRS = 5_000_000  # whose text takes about 2 GB while it is read


@dataclass
class PairList:
    """A list of pairs. `keys` and `labels` have two consecutive entries for each pair."""

    name: object
    is_genuine: Array
    keys: list[str] | None = None
    labels: list[str] | None = None
    fold_indices: Array | None = None  # each pair's fold index, if the list defines folds
    digest: str = ""  # of a .bin file, which has no keys to identify it
    is_positional: bool = False  # whether given scores were matched to this list by position, and not by key

    def __len__(self) -> int:
        return len(self.is_genuine)

    def take(self, mask: Array) -> PairList:
        image_mask = np.repeat(mask, 2).tolist()
        return replace(
            self,
            is_genuine=self.is_genuine[mask],
            keys=self.keys and list(compress(self.keys, image_mask)),
            labels=self.labels and list(compress(self.labels, image_mask)),
            fold_indices=None if self.fold_indices is None else self.fold_indices[mask],
        )

    def describe_pair(self, pair_index: int) -> str:
        return " with ".join(self.keys[2 * pair_index : 2 * pair_index + 2]) if self.keys else f"pair {pair_index}"


def compute_same_label_mask(labels: list[str]) -> Array:
    """Return, for each pair, whether its two images have the same label."""
    return np.array([first == second for first, second in zip(labels[::2], labels[1::2], strict=True)], bool)
