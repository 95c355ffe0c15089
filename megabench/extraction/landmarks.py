"""Five landmarks for each image, in IJB's format, and the transform that aligns a face by them."""

import os
from dataclasses import dataclass, replace
from pathlib import Path, PureWindowsPath

import numpy as np

from megabench.arrays import Array
from megabench.errors import MegabenchError
from megabench.extraction.image_sets import ImageSet
from megabench.io.keys import Keys, find_ambiguous_entries
from megabench.io.text_reader import open_table
from megabench.options.groups import LandmarkFrame

# The eyes, nose and mouth corners in ArcFace's 112 x 112 crop, as x + yj. In each pair the image's left is first.
LANDMARK_TEMPLATE = np.array(
    [38.2946 + 51.6963j, 73.5318 + 51.5014j, 56.0252 + 71.7366j, 41.5493 + 92.3655j, 70.7299 + 92.2041j]
)
LANDMARK_TEMPLATE_SIDE = 112
WIDE_CROP_SIDE = 128  # InsightFace's crops of this side, or a multiple of it, have a wider margin around the face
# The RMS residual after alignment is about 3 pixels, 14 in full profile, and 17 for points in a wrong order.
MAX_MEDIAN_RESIDUAL = 15
POINT_ORDER_SAMPLE_SIZE = 1000
COORDINATE_COUNT = 10
IJB_LANDMARK_FILE_SUFFIX = "name_5pts_score.txt"


@dataclass
class _LandmarkTable:
    """The keys and points of one or more landmark files, with one row for each line."""

    name: str
    keys: list[str]
    points: Array


def compute_alignment_matrices(landmarks: Array, width: int, height: int) -> Array:
    """Return, for each face's (5, 2) landmarks, the 2 x 3 least-squares similarity transform into the crop."""
    scale = height / (WIDE_CROP_SIDE if height % WIDE_CROP_SIDE == 0 else LANDMARK_TEMPLATE_SIDE)
    scaled_rotation, shift = _fit_similarity_transform(
        landmarks, (LANDMARK_TEMPLATE - LANDMARK_TEMPLATE_SIDE / 2) * scale + width / 2
    )
    return np.stack(
        [
            scaled_rotation.real,
            -scaled_rotation.imag,
            shift.real,
            scaled_rotation.imag,
            scaled_rotation.real,
            shift.imag,
        ],
        axis=1,
    ).reshape(-1, 2, 3)


def attach_landmarks(images: ImageSet, files: tuple[Path, ...]) -> ImageSet:
    """Return `images` with the landmarks from `files`.

    Images without a user-defined order are sorted in the order of the landmark files, as IJB's features must be.
    """
    landmark_table = _read_landmark_files(files)
    line_indices = _match_lines(images, landmark_table)
    if np.all(line_indices < 0):
        raise MegabenchError(
            f"{landmark_table.name} has no line for any image of {images.path}, such as {images.keys[0]}. "
            "Add --landmarks for these images too."
        )
    if not images.has_user_order:
        order = np.argsort(np.where(line_indices < 0, len(landmark_table.keys), line_indices), kind="stable")
        images = replace(images, keys=[images.keys[row] for row in order], has_user_order=True)
        line_indices = line_indices[order]
    landmarks = landmark_table.points[line_indices]
    landmarks[line_indices < 0] = np.nan
    return replace(images, landmarks=landmarks)


def find_ijb_landmarks(meta_directory: Path) -> Path | None:
    """Return the landmark file in IJB's `meta_directory`, or in its subdirectory `meta`."""
    directory = meta_directory / "meta" if (meta_directory / "meta").is_dir() else meta_directory
    files = directory.glob(f"*{IJB_LANDMARK_FILE_SUFFIX}", case_sensitive=False)
    return next((path for path in files if not path.name.startswith(".")), None)


def get_default_landmark_frame(files: tuple[Path, ...]) -> LandmarkFrame | None:
    """Return the conventional coordinate frame of the landmark `files`, or None if they have none.

    InsightFace applies IJB's landmarks after `cv2.imread`, which applies the EXIF orientation.
    """
    return (
        LandmarkFrame.ORIENTED if all(file.name.lower().endswith(IJB_LANDMARK_FILE_SUFFIX) for file in files) else None
    )


def _fit_similarity_transform(landmarks: Array, template: Array) -> tuple[Array, Array]:
    """Return the least-squares (rotation, shift) that maps each face's `landmarks` to `template`.

    Points are complex numbers, so the transform is `rotation * point + shift`, and `scaled_rotation` includes the
    scale.
    """
    points = landmarks[..., 0] + 1j * landmarks[..., 1].astype(np.float64)
    centre = points.mean(axis=1)
    centred_points = points - centre[:, None]
    with np.errstate(all="ignore"):  # landmarks that coincide give NaN
        scaled_rotation = (centred_points.conj() * (template - template.mean())).sum(axis=1) / (
            abs(centred_points) ** 2
        ).sum(axis=1)
        return scaled_rotation, template.mean() - scaled_rotation * centre


def _match_lines(images: ImageSet, landmark_table: _LandmarkTable) -> Array:
    """Return the index of each image's line in `landmark_table`, or -1 if it has none."""
    if (line_indices := _match_exact_lines(list(images.keys), landmark_table.keys)) is not None:
        return line_indices
    listed_keys = Keys(landmark_table.keys, landmark_table.name).validate_distinct()

    def match_lines_with_prefix(directory: str) -> Array:
        return listed_keys.locate(Keys((f"{directory}/{key}" for key in images.keys), images.path)).rows

    directory = Path(os.path.abspath(images.path)) if images.path.is_dir() else Path()
    line_indices = match_lines_with_prefix(str(directory))  # distinguishes probes/1.jpg from gallery/1.jpg
    if line_indices.max() < 0 and PureWindowsPath(landmark_table.keys[0]).root:  # absolute paths from another machine
        line_indices = match_lines_with_prefix(directory.name)
    if len(ambiguous_rows := find_ambiguous_entries(line_indices)):
        raise MegabenchError(
            f"{landmark_table.name} is ambiguous: {landmark_table.keys[line_indices[ambiguous_rows[0]]]} matches "
            f"several images of {images.path}. List each image with its directory path."
        )
    return line_indices


def _match_exact_lines(keys: list[str], listed_keys: list[str]) -> Array | None:
    """Return the index of each of `keys` in `listed_keys`, or None unless each appears there verbatim exactly once.

    This common case needs neither the key-matching rule nor its Numba kernel.
    """
    key_hashes, listed_hashes = (np.fromiter(map(hash, names), np.int64, len(names)) for names in (keys, listed_keys))
    order = np.argsort(listed_hashes)
    match_starts, match_ends = (np.searchsorted(listed_hashes, key_hashes, side, order) for side in ("left", "right"))
    return order[match_starts] if np.all(match_ends - match_starts == 1) else None


def _read_landmark_files(files: tuple[Path, ...]) -> _LandmarkTable:
    tables = [_read_landmark_file(file) for file in dict.fromkeys(files)]
    keys = [key for table in tables for key in table.keys]
    return _LandmarkTable(
        " with ".join(table.name for table in tables), keys, np.concatenate([table.points for table in tables])
    )


def _read_landmark_file(path: Path) -> _LandmarkTable:
    """Read the landmark file `path`. An image whose coordinates are NaN or blank has no landmarks."""
    table = open_table(path)
    column_indices = [index for index, cells in enumerate(table.sample_columns) if any(cells)]
    if len(column_indices) - 1 not in (COORDINATE_COUNT, COORDINATE_COUNT + 1):
        raise MegabenchError(
            f"{path} has {len(column_indices)} columns from line {len(table.preamble) + 1} on. Every line must be an "
            "image and ten coordinates, then a score on all lines or on none."
        )
    keys: list[str] = []
    coordinate_blocks = []
    for batch in table.iterate_batches():
        keys += batch.get_column_strings(column_indices[0])
        coordinates = batch.parse_numbers(column_indices[1 : 1 + COORDINATE_COUNT], np.float32)
        # In a short row, the score could be read as the missing coordinate.
        is_short = np.array(batch.get_column_strings(column_indices[-1])) == ""
        if len(short_rows := np.flatnonzero(is_short & np.isfinite(coordinates).any(axis=1))):
            raise batch.create_error(int(short_rows[0]), f"has fewer than {len(column_indices)} values")
        coordinate_blocks.append(coordinates)
    points = np.concatenate(coordinate_blocks).reshape(-1, 5, 2)
    _validate_point_order(path, points[:: 1 + len(points) // POINT_ORDER_SAMPLE_SIZE])
    return _LandmarkTable(str(path), keys, points)


def _validate_point_order(path: Path, landmarks: Array) -> None:
    scaled_rotation, shift = _fit_similarity_transform(landmarks, LANDMARK_TEMPLATE)
    is_finite = np.isfinite(scaled_rotation)
    aligned_points = (
        scaled_rotation[is_finite, None] * (landmarks[is_finite, :, 0] + 1j * landmarks[is_finite, :, 1])
        + shift[is_finite, None]
    )
    residuals = np.sqrt((abs(aligned_points - LANDMARK_TEMPLATE) ** 2).mean(axis=1))
    if not is_finite.any() or np.median(residuals) > MAX_MEDIAN_RESIDUAL:
        raise MegabenchError(
            f"The points in {path} do not have the shape of a face. Give x then y for each of: the eye on the left of "
            "the image, the other eye, the nose, the corner of the mouth on the left, and the other corner."
        )
