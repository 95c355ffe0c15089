"""Matching the rows of a per-image table, such as attributes or qualities, to a protocol's images."""

import numpy as np

from megabench.arrays import Array
from megabench.datasets.attributes import match_image_rows
from megabench.datasets.labelled import LabelledDataset
from megabench.datasets.pairs import PairList
from megabench.datasets.pairs.identities import PairedImages
from megabench.errors import MegabenchError
from megabench.io.keys import Keys
from megabench.io.tables import StringTable


def match_labelled_rows(table: StringTable, images: LabelledDataset) -> Array:
    """Return each image's row. A table without keys has a row for each listed image, even an excluded one."""
    if images.has_keys and table.key_index is not None and len(set(images.names)) < len(images.names):
        raise MegabenchError(
            f"The two sets use the same keys for different images, so the keys in {table.name} are ambiguous. "
            "Give a row for each identity; or no keys, and a row for each probe and then each enrolled image."
        )
    keys = Keys(images.names, "the labelled images") if images.has_keys else None
    return match_image_rows(table, keys, images.labels, images.retained_mask)


def match_paired_rows(table: StringTable, pairs: PairList, paired_images: PairedImages, pair_mask: Array) -> Array:
    """Return the row in `table` of the first and then the second image of each pair in `pair_mask`.

    If `table` has a row for each pair, both images get that row.
    """
    if _has_row_per_pair(table, pairs):
        return np.repeat(table.match_rows(None, len(pairs))[pair_mask], 2)
    if pairs.keys is None and len(table) == 2 * len(pairs):
        table.validate_positional_match()
        return table.match_rows(None, len(table))[np.repeat(pair_mask, 2)]
    image_indices = np.c_[paired_images.first_indices, paired_images.second_indices][pair_mask].ravel()
    return match_image_rows(table, Keys(paired_images.names, pairs.name) if pairs.keys else None, paired_images.labels)[
        image_indices
    ]


def _has_row_per_pair(table: StringTable, pairs: PairList) -> bool:
    if len(table) != len(pairs):
        return False
    if table.key_index is None or pairs.keys is None:
        return True
    return table.columns[table.key_index] in (pairs.keys[::2], pairs.keys[1::2])  # `table` is the pair list
