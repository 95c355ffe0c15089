"""Selection of the distractors in the gallery of each size."""

import json
import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Literal

import numpy as np

from megabench.arrays import Array, compute_digest, compute_priorities
from megabench.errors import MegabenchError
from megabench.io.keys import compute_set_digest
from megabench.io.roles import Role
from megabench.io.sources import FeatureSource, ImageSelection
from megabench.io.tables import read_table

# An attribute of a packed file that has only the images of one draw: a JSON map from their gallery signature to the
# whole set's.
FULL_GALLERY_ATTRIBUTE = "full_gallery"
DEFAULT_SIZES = (10, 100, 1_000, 10_000, 100_000, 1_000_000)
_OFFICIAL_LIST_NAME_PATTERN = re.compile(r"[^.].*\.json_(\d+)_(\d+)")
_DRAW_BLOCK_ROWS = 1 << 20  # rows whose priorities are in memory together

GallerySizes = tuple[int | Literal["all"], ...]


@dataclass
class Gallery:
    """A distractor's position is its index in the list, or else among the drawn rows in file order."""

    requested_size: int
    set_number: int
    images: ImageSelection
    digest: str
    # The positions to skip, ascending: the noisy distractors, and any that a pass has already counted.
    excluded_positions: Array = field(default_factory=lambda: np.empty(0, np.int64))
    labels: list[str] | None = None  # if its list has any
    seed: int = 0  # of the priorities; a listed gallery needs them too, for the trend against gallery size

    def compute_priorities(self, positions: Array) -> Array:
        """Return the uint64 priorities at `positions`.

        The draw of size n is the n distractors of lowest priority.
        """
        rows = positions if self.images.key_rows is None else self.images.key_rows[positions]
        return compute_priorities(self.images.keys.hashes[rows] if self.images.keys else rows, self.seed)

    @cached_property
    def _file_order(self) -> Array | None:
        rows = self.images.rows
        return None if rows is None or np.all(rows[1:] > rows[:-1]) else np.argsort(rows)

    def get_included_positions(self, start: int, stop: int) -> Array:
        """Return the positions from index `start` to `stop` in file order, without `excluded_positions`."""
        return self.remove_excluded_positions(
            np.arange(start, stop) if self._file_order is None else self._file_order[start:stop]
        )

    def remove_excluded_positions(self, positions: Array) -> Array:
        insertion_indices = np.searchsorted(self.excluded_positions, positions)
        return positions[np.append(self.excluded_positions, -1)[insertion_indices] != positions]

    def mark_noisy_rows(self, key_rows: Array) -> Gallery:
        """Return a copy whose noisy distractors are those at `key_rows` of its keys."""
        drawn_key_rows = self.images.key_rows
        return replace(
            self,
            excluded_positions=key_rows
            if drawn_key_rows is None
            else np.flatnonzero(np.isin(drawn_key_rows, key_rows)),
        )


def select_galleries(
    source: FeatureSource, lists_path: Path | None, sizes: GallerySizes | None, set_count: int, seed: int
) -> list[Gallery]:
    """Return a gallery for each size and set, smallest first: drawn, or from the lists at `lists_path`."""
    if lists_path is None:
        galleries = _draw_galleries(source, sizes, set_count, seed)
    elif lists_path.is_dir():
        galleries = _load_official_lists(source, lists_path, sizes, set_count)
    else:
        galleries = [_load_single_list(source, lists_path, sizes, set_count)]
    return [replace(gallery, seed=seed + gallery.set_number - 1) for gallery in galleries]


def compute_gallery_digest(images: ImageSelection) -> str:
    return compute_set_digest(images.keys.hashes) if images.keys else compute_digest(len(images))


def _resolve_sizes(sizes: GallerySizes, max_size: int) -> list[int]:
    return sorted({max_size if size == "all" else size for size in sizes})


def _draw_galleries(source: FeatureSource, sizes: GallerySizes | None, set_count: int, seed: int) -> list[Gallery]:
    all_images = source.select_all()
    total_count = len(all_images)
    if sizes is None:
        sizes = (*(size for size in DEFAULT_SIZES if size < total_count), min(total_count, DEFAULT_SIZES[-1]))
    requested_sizes = _resolve_sizes(sizes, total_count)
    if requested_sizes[-1] > total_count:
        raise MegabenchError(
            f"{source.name} holds {total_count:,} distractors, too few for --distractors {requested_sizes[-1]}. "
            "Pass a smaller size, or --distractors all."
        )
    galleries = (
        [Gallery(total_count, 1, all_images, compute_gallery_digest(all_images))]
        if total_count in requested_sizes
        else []
    )
    drawn_sizes = [size for size in requested_sizes if size < total_count]
    for set_index in range(set_count if drawn_sizes else 0):
        rows = _draw_rows(all_images, drawn_sizes[-1], seed + set_index)
        for size in drawn_sizes:
            selected_rows = np.sort(rows[:size])
            images = replace(all_images, rows=selected_rows, key_rows=selected_rows)
            drawn_digest = (
                compute_set_digest(all_images.keys.hashes[selected_rows])
                if all_images.keys
                else compute_digest(total_count, selected_rows)
            )
            galleries.append(Gallery(size, set_index + 1, images, drawn_digest))
    return sorted(galleries, key=lambda gallery: (gallery.requested_size, gallery.set_number))


def _draw_rows(images: ImageSelection, size: int, seed: int) -> Array:
    """Return the `size` rows of lowest priority, lowest first. So draws are nested, and independent of row order."""
    rows = np.empty(0, np.int64)
    priorities = np.empty(0, np.uint64)
    block_size = max(size, _DRAW_BLOCK_ROWS)
    for start in range(0, len(images), block_size):
        block = np.arange(start, min(start + block_size, len(images)))
        rows = np.r_[rows, block]
        priorities = np.r_[priorities, compute_priorities(images.keys.hashes[block] if images.keys else block, seed)]
        retained_indices = np.argpartition(priorities, size - 1)[:size]
        rows = rows[retained_indices]
        priorities = priorities[retained_indices]
    return rows[np.argsort(priorities)]


def _load_gallery_list(source: FeatureSource, path: Path, size: int | None, set_number: int) -> Gallery:
    table = read_table(path)
    images = source.select(table.get_keys().validate_distinct())
    label_column_index = None if table.key_index is None else table.find_column(Role.LABEL)
    labels = None if label_column_index is None else table.columns[label_column_index]
    return Gallery(size or len(images), set_number, images, compute_gallery_digest(images), labels=labels)


def _load_single_list(source: FeatureSource, path: Path, sizes: GallerySizes | None, set_count: int) -> Gallery:
    name_match = _OFFICIAL_LIST_NAME_PATTERN.fullmatch(path.name)
    gallery = _load_gallery_list(source, path, int(name_match[1]) if name_match else None, 1)
    if set_count > 1 or set(sizes or ()) - {"all", gallery.requested_size, len(gallery.images)}:
        raise MegabenchError(
            f"{path} is one list of {len(gallery.images):,} distractors. For other sizes or sets, "
            "give the directory that holds their lists."
        )
    return gallery


def _load_official_lists(
    source: FeatureSource, directory: Path, sizes: GallerySizes | None, set_count: int
) -> list[Gallery]:
    path_by_size_and_set: dict[tuple[int, int], Path] = {}  # by size and set
    # Of two lists of one size and set, the one with the devkit's own name comes last, and so is kept.
    for path in sorted(directory.iterdir(), key=lambda path: path.name.startswith("megaface_features_list.")):
        if name_match := _OFFICIAL_LIST_NAME_PATTERN.fullmatch(path.name):
            path_by_size_and_set[int(name_match[1]), int(name_match[2])] = path
    available_sizes = sorted({size for size, _ in path_by_size_and_set})
    if not available_sizes:
        raise MegabenchError(f"{directory} has no list with a name such as megaface_features_list.json_1000_1.")
    size_set_pairs = list(
        product(_resolve_sizes(sizes, available_sizes[-1]) if sizes else available_sizes, range(1, set_count + 1))
    )
    for size, set_number in size_set_pairs:
        if (size, set_number) not in path_by_size_and_set:
            listed_sizes = ", ".join(
                str(other_size) for other_size in available_sizes if (other_size, set_number) in path_by_size_and_set
            )
            raise MegabenchError(
                f"{directory} has no list megaface_features_list.json_{size}_{set_number}. "
                f"The sizes that it has for set {set_number} are: {listed_sizes or 'none'}."
            )
    return [
        _load_gallery_list(source, path_by_size_and_set[size, set_number], size, set_number)
        for size, set_number in size_set_pairs
    ]


def format_gallery_signature(digest: str, seed: int) -> str:
    return f"{digest[:8]}-seed{seed}"


def create_gallery_signature(distractors: FeatureSource, seed: int) -> str:
    """Return the signature's `gallery` field, which is the whole set's even if only one draw was extracted."""
    signature = format_gallery_signature(compute_gallery_digest(distractors.select_all()), seed)
    return json.loads(distractors.metadata.attributes.get(FULL_GALLERY_ATTRIBUTE, "{}")).get(signature, signature)
