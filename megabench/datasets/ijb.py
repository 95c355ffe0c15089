"""The inputs of IJB-B and IJB-C: InsightFace's meta directory, and features or scores in its order."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from megabench.arrays import Array, to_numpy
from megabench.datasets.pairs.published import open_pair_text
from megabench.errors import MegabenchError, format_list
from megabench.files import wrap_read_errors
from megabench.io.formats import list_array_names, open_feature_file, read_numeric_vector, split_selector
from megabench.io.keys import Keys
from megabench.io.roles import normalise_name
from megabench.io.sources import FeatureSource, ImageSelection, open_source
from megabench.io.stores import ColumnJoinedStore
from megabench.io.text_reader import TextTable
from megabench.io.text_syntax import is_numeric_column, is_row_index_sequence
from megabench.options import Option, Panel
from megabench.options.groups import KeyOptions
from megabench.options.parsers import BOOLEAN

MAX_TEMPLATE_ID = 100_000_000  # limits the size of the lookup table from id to index
# Patterns of column names. Error messages show the first alternative.
FLAG_COLUMN_PATTERN = "label|(is)?(same|genuine|match|mated)|target"
_NAME_COLUMN_PATTERN = "name|(file|image|img|face)(name|path)?|path"
_TEMPLATE_COLUMN_PATTERN = "template|templateid|tid"
_MEDIUM_COLUMN_PATTERN = "medium|media(id)?|mid|sightingid"
_SUBJECT_COLUMN_PATTERN = "subject|subjectid|sid"
_SCORE_COLUMN_PATTERN = "score|(det|detector|detection|faceness)(score)?|confidence"
_IMAGE_LIST_SUFFIX = "face_tid_mid.txt"
_DETECTION_LIST_SUFFIX = "name_5pts_score.txt"
_PAIR_LIST_SUFFIX = "template_pair_label.txt"
_PROBE_LIST_SUFFIX = "1n_probe_mixed.csv"
_GALLERY_LIST_NAME = re.compile(r".*1n_gallery_(\w+)\.csv")

_ENROLLED_COLUMN_PATTERN = "gallery|(gallery|enrol+(ed)?|ref(erence)?)(template)?(id)?|(t|tid|template(id)?|id)1"
_PROBE_COLUMN_PATTERN = "probe|(probe|query|verif(y|ication)?)(template)?(id)?|(t|tid|template(id)?|id)2"

MIRROR_SUFFIX = "_f"  # as in InsightFace's embs and embs_f
WIDTH_WITH_MIRROR = 1024
SAMPLE_ROW_COUNT = 200
# The correlation of two halves of a row. A face and its mirror have about 0.9, and two halves of one feature about 0.
MIN_MIRROR_CORRELATION = 0.5
MAX_UNRELATED_CORRELATION = 0.1


class SearchList(NamedTuple):
    """The distinct templates of a 1:N list, by id, each with its subject."""

    path: Path
    template_ids: Array
    subject_ids: Array


@dataclass
class IjbMetadata:
    """The lists of IJB's meta directory. A template's index is its position in `template_ids`, where the galleries'
    templates come last.
    """

    directory: Path
    image_list_path: Path
    pair_list_path: Path | None
    image_names: list[str]  # of the images, in the order of the feature rows
    template_indices: Array  # of each image
    media_ids: Array
    template_ids: Array
    probes: SearchList | None
    galleries: dict[str, SearchList]

    def find_template_indices(self, ids: Array, path: Path) -> Array:
        order = np.argsort(self.template_ids)
        indices = order[np.minimum(np.searchsorted(self.template_ids, ids, sorter=order), len(order) - 1)]
        if len(missing_ids := np.unique(ids[self.template_ids[indices] != ids])):
            raise MegabenchError(
                f"{path} lists templates that have no rows in {self.image_list_path}: "
                f"{format_list(missing_ids.astype(np.int64), len(missing_ids))}. Check that the files belong together."
            )
        return indices

    def read_detector_scores(self) -> Array:
        path = _find_file(self.directory, _DETECTION_LIST_SUFFIX)
        if path is None:
            raise MegabenchError(
                f"{self.directory} has no {_DETECTION_LIST_SUFFIX} with detector scores. Add it, or use --weights norm."
            )
        names, values = _read_image_list(path, [_SCORE_COLUMN_PATTERN], np.float64)
        scores = values[:, 0]
        if names != self.image_names:
            row = next(
                (
                    row
                    for row, (name, expected_name) in enumerate(zip(names, self.image_names, strict=False))
                    if name != expected_name
                ),
                None,
            )
            difference = (
                f"{len(names):,} and {len(self.image_names):,} rows"
                if row is None
                else f"{names[row]} and {self.image_names[row]}"
            )
            raise MegabenchError(
                f"{path} and {self.image_list_path} must list the same images in order, but have {difference}."
            )
        if len(invalid_rows := np.flatnonzero(~((scores >= 0) & (scores <= 1)))):
            raise MegabenchError(
                f"{path}: the line of {names[invalid_rows[0]]} must end in a detector score from 0 to 1."
            )
        return scores


def read_ijb_metadata(path: Path) -> IjbMetadata:
    """Read the lists in IJB's meta directory. `path` is that directory or its parent."""
    directory = path / "meta" if (path / "meta").is_dir() else path
    image_list_path = _find_file(directory, _IMAGE_LIST_SUFFIX)
    if image_list_path is None:
        raise MegabenchError(
            f"{directory} has no list such as ijbc_{_IMAGE_LIST_SUFFIX}. Give InsightFace's meta directory."
        )
    names, values = _read_image_list(image_list_path, [_TEMPLATE_COLUMN_PATTERN, _MEDIUM_COLUMN_PATTERN], np.int64)
    template_ids, template = np.unique(values[:, 0], return_inverse=True)
    if template_ids[0] < 0 or template_ids[-1] > MAX_TEMPLATE_ID:
        raise MegabenchError(f"{image_list_path} has template ids outside the range from 0 to {MAX_TEMPLATE_ID:,}.")

    probes, galleries = _read_search_lists(directory)
    pair_list_path = _find_file(directory, _PAIR_LIST_SUFFIX)
    if pair_list_path is None and not galleries:
        raise MegabenchError(f"{directory} has no {_PAIR_LIST_SUFFIX}, and no lists for a 1:N search. Add either.")
    is_enrolled = np.isin(
        template_ids, [template for gallery in galleries.values() for template in gallery.template_ids]
    )
    order = np.argsort(is_enrolled, kind="stable")
    template = np.argsort(order)[template]
    return IjbMetadata(
        directory,
        image_list_path,
        pair_list_path,
        names,
        template,
        values[:, 1].copy(),
        template_ids[order],
        probes,
        galleries,
    )


def read_search_list(path: Path) -> SearchList:
    """Read a 1:N list, which has a line for each image."""
    table, indices = open_ijb_list(path, _TEMPLATE_COLUMN_PATTERN, _SUBJECT_COLUMN_PATTERN)
    row_template_ids, row_subject_ids = np.concatenate(
        [batch.parse_numbers(indices, np.int64) for batch in table.iterate_batches()]
    ).T
    template_ids, first_rows, inverse = np.unique(row_template_ids, return_index=True, return_inverse=True)
    subject_ids = row_subject_ids[first_rows]
    if len(invalid_rows := np.flatnonzero(subject_ids[inverse] != row_subject_ids)):
        raise MegabenchError(
            f"{path} gives the template {row_template_ids[invalid_rows[0]]} two subjects. Correct its lines."
        )
    return SearchList(path, template_ids, subject_ids)


def _read_search_lists(directory: Path) -> tuple[SearchList | None, dict[str, SearchList]]:
    probe_list_path = _find_file(directory, _PROBE_LIST_SUFFIX)
    gallery_list_paths = {
        match[1].upper(): path
        for path in _list_files(directory)
        if (match := _GALLERY_LIST_NAME.fullmatch(path.name.lower()))
    }
    if not probe_list_path and not gallery_list_paths:
        return None, {}
    if not probe_list_path or not gallery_list_paths:
        missing_name = "1N_gallery_G1.csv" if probe_list_path else "1N_probe_mixed.csv"
        raise MegabenchError(
            f"{directory} has no list such as ijbc_{missing_name}. Add it, or remove the other 1:N lists."
        )
    probes = read_search_list(probe_list_path)
    galleries = {name: read_search_list(path) for name, path in gallery_list_paths.items()}
    for path, template_ids, subject_ids in galleries.values():
        if len(shared_templates := np.intersect1d(template_ids, probes.template_ids)):
            raise MegabenchError(
                f"{path} and {probe_list_path} both list the template {shared_templates[0]}, which would match itself."
            )
        distinct_subject_ids, template_counts = np.unique(subject_ids, return_counts=True)
        if template_counts.max() > 1:
            raise MegabenchError(
                f"{path} has several templates of the subject {distinct_subject_ids[template_counts.argmax()]}, and "
                "IJB's galleries have one. For such a gallery, use megabench.pool and then search."
            )
    return probes, galleries


def _list_files(directory: Path) -> list[Path]:
    with wrap_read_errors(directory, "a directory"):
        return sorted(path for path in directory.iterdir() if not path.name.startswith("."))


def _find_file(directory: Path, suffix: str) -> Path | None:
    matches = [path for path in _list_files(directory) if path.name.lower().endswith(suffix)]
    if len(matches) > 1:
        raise MegabenchError(
            f"{directory} has both {matches[0].name} and {matches[1].name}. Keep each set in its own directory."
        )
    return matches[0] if matches else None


def open_ijb_list(path: Path, *column_patterns: str) -> tuple[TextTable, list[int]]:
    """Open a list, and return its table and the index of the column that each of `column_patterns` matches in the
    header.

    If the header does not name them all, the columns are taken in InsightFace's order, after any row index, and the
    detector score is the last column.
    """
    table = open_pair_text(path)
    names = [normalise_name(name) for name in table.header or ()]
    non_blank_indices = [index for index, cells in enumerate(table.sample_columns) if any(cells)]
    if len(non_blank_indices) > len(column_patterns) and is_row_index_sequence(
        table.sample_columns[non_blank_indices[0]]
    ):
        has_unnamed_index = bool(names) and names[non_blank_indices[0]] in ("", "index")
        precedes_names = column_patterns[0] == _NAME_COLUMN_PATTERN and not is_numeric_column(
            table.sample_columns[non_blank_indices[1]]
        )
        non_blank_indices = non_blank_indices[1:] if has_unnamed_index or precedes_names else non_blank_indices
    indices_by_pattern = [
        [index for index, name in enumerate(names) if re.fullmatch(pattern, name)] for pattern in column_patterns
    ]
    if all(len(indices) == 1 for indices in indices_by_pattern):
        return table, [index for [index] in indices_by_pattern]
    default_indices = (
        [non_blank_indices[0], non_blank_indices[-1]]
        if _SCORE_COLUMN_PATTERN in column_patterns
        else non_blank_indices[: len(column_patterns)]
    )
    is_misplaced = any(
        indices and index not in indices for index, indices in zip(default_indices, indices_by_pattern, strict=False)
    )
    if (
        is_misplaced
        or len(non_blank_indices) < len(column_patterns)
        or (len(non_blank_indices) > 3 and column_patterns[-1] == FLAG_COLUMN_PATTERN)
    ):
        conventional_names = ", ".join(pattern.partition("|")[0] for pattern in column_patterns)
        raise MegabenchError(
            f"{path}: cannot identify the columns of '{' '.join(table.header or table.sample_rows[0])[:80]}'. "
            f"Give the file a header that names these: {conventional_names}."
        )
    return table, default_indices


def _read_image_list(path: Path, column_patterns: list[str], dtype: type) -> tuple[list[str], Array]:
    """Return the image names, and the numeric columns as an array of shape (images, len(column_patterns))."""
    table, (name_index, *indices) = open_ijb_list(path, _NAME_COLUMN_PATTERN, *column_patterns)
    names: list[str] = []
    values = []
    for batch in table.iterate_batches():
        names += batch.get_column_strings(name_index)
        values.append(batch.parse_numbers(indices, dtype))
    return names, np.concatenate(values)


class TemplatePairs(NamedTuple):
    """The pairs of the 1:1 list, in its order.

    `enrolled_indices` and `probe_indices` are indices into `IjbMetadata.template_ids`.
    """

    enrolled_indices: Array
    probe_indices: Array
    is_genuine: Array


def read_template_pairs(metadata: IjbMetadata) -> TemplatePairs | None:
    """Read the 1:1 pair list. Return None if the directory has only the lists of the 1:N search."""
    if (path := metadata.pair_list_path) is None:
        return None
    template_count = len(metadata.template_ids)
    # Two bytes are enough for IJB-C's templates, and halve the memory that its pairs take.
    index_by_id = np.full(
        metadata.template_ids.max() + 2, template_count, np.uint16 if template_count < 1 << 16 else np.int32
    )
    index_by_id[metadata.template_ids] = np.arange(template_count)
    table, column_indices = open_ijb_list(path, _ENROLLED_COLUMN_PATTERN, _PROBE_COLUMN_PATTERN, FLAG_COLUMN_PATTERN)
    batch_columns = []
    for batch in table.iterate_batches():
        values = batch.parse_numbers(column_indices, np.int64).T
        ids, flags = values[:2], values[2]
        if len(invalid_rows := np.flatnonzero((flags != 0) & (flags != 1))):
            raise batch.create_error(
                int(invalid_rows[0]), f"has the label {flags[invalid_rows[0]]}, which is not 1 or 0"
            )
        indices = index_by_id[ids.clip(-1, len(index_by_id) - 1)]  # the last entry stands for any id out of range
        if (indices == template_count).any():
            metadata.find_template_indices(ids.ravel(), path)  # raises an error that names the ids without rows
        batch_columns.append((indices[0], indices[1], flags == 1))
    pairs = TemplatePairs(*map(np.concatenate, zip(*batch_columns, strict=True)))
    if pairs.is_genuine.all() or not pairs.is_genuine.any():
        raise MegabenchError(f"{path} needs both genuine pairs, marked 1, and impostor pairs, marked 0.")
    return pairs


class IjbImageFeatures(NamedTuple):
    source: FeatureSource
    images: ImageSelection  # in the order of the meta directory's list
    has_mirrored_features: bool  # whether each row holds an image's features and then its mirror's


def read_saved_scores(raw_value: object) -> Array | None:
    """Return the values of `raw_value` if it is a vector of scores, or None if it holds features."""
    if isinstance(raw_value, Path):
        return read_numeric_vector(raw_value)
    is_list = isinstance(raw_value, list) and all(map(np.isscalar, raw_value[:1]))
    return to_numpy(raw_value) if is_list or getattr(raw_value, "ndim", None) == 1 else None


def validate_saved_score_order(raw_value: object, metadata: IjbMetadata, pairs: TemplatePairs) -> None:
    """Raise if the file of saved scores has template IDs too, and they are not in the order of `pairs`."""
    if not isinstance(raw_value, Path):
        return
    path, _ = split_selector(raw_value)
    for name in list_array_names(path):
        is_id_column = re.fullmatch(f"{_ENROLLED_COLUMN_PATTERN}|{_PROBE_COLUMN_PATTERN}", normalise_name(name))
        ids = read_numeric_vector(Path(f"{path}:{name}")) if is_id_column else None
        sides = (pairs.enrolled_indices, pairs.probe_indices)
        if (
            ids is not None
            and len(ids) == len(pairs.is_genuine)
            and not any(np.array_equal(ids, metadata.template_ids[indices]) for indices in sides)
        ):
            raise MegabenchError(
                f"{path}: the templates in '{name}' are not in the order of {metadata.pair_list_path}. Sort the "
                "scores in that order."
            )


class IjbFeatureOptions(KeyOptions):
    mirror: Option[bool | None] = Option(BOOLEAN, Panel.READING,
        "Whether the mirrors' features are there to be added. Default: if the rows' halves or an array embs_f show it.",
        default=None)  # fmt: skip


def open_ijb_image_features(raw_value: object, metadata: IjbMetadata, options: IjbFeatureOptions) -> IjbImageFeatures:
    source = _open_with_mirror_array(raw_value, options) if isinstance(raw_value, Path) else None
    has_mirrored_features = True if source else options.mirror
    source = source or open_source(raw_value, "The feature array", options.keys, options)
    if source.directory or source.keys:
        images = source.select(Keys(metadata.image_names, metadata.image_list_path))
    elif source.store.shape[0] == len(metadata.image_names):
        source.validate_row_order()
        images = source.select_all()
    else:
        raise MegabenchError(
            f"{source.name} has {source.store.shape[0]:,} rows, and {metadata.image_list_path} lists "
            f"{len(metadata.image_names):,} images. Give a row for each, in its order, or give the features keys."
        )
    width = images.store.shape[1]
    if has_mirrored_features and width % 2:
        raise MegabenchError(
            f"{source.name} has {width} values in each row, but --mirror needs an even number. Omit --mirror."
        )
    return IjbImageFeatures(
        source, images, _has_mirror_halves(images) if has_mirrored_features is None else has_mirrored_features
    )


def _open_with_mirror_array(path_with_selector: Path, options: IjbFeatureOptions) -> FeatureSource | None:
    """Return the features joined with their mirrors', if the file has those as two arrays."""
    path, selected_name = split_selector(path_with_selector)
    names = list_array_names(path) if path.is_file() and options.mirror is not False else []
    paired_names = [name for name in names if name + MIRROR_SUFFIX in names and selected_name in (None, name)]
    if len(paired_names) != 1:
        return None
    contents, mirror_contents = (open_feature_file(path, paired_names[0] + suffix) for suffix in ("", MIRROR_SUFFIX))
    if contents.store.shape != mirror_contents.store.shape:
        raise MegabenchError(
            f"{path} has '{paired_names[0]}' of shape {contents.store.shape}, and its mirror of shape "
            f"{mirror_contents.store.shape}. "
            "Extract them again, or use --no-mirror."
        )
    return FeatureSource(
        path_with_selector,
        replace(contents, store=ColumnJoinedStore(contents.store, mirror_contents.store)),
        external_keys=options.keys,
    )


def _has_mirror_halves(images: ImageSelection) -> bool:
    """Return whether the halves of each row are the features of an image and of its mirror."""
    width = images.store.shape[1]
    if width % 2:
        return False
    with np.errstate(all="ignore"):
        sample = images.read(np.arange(0, len(images), 1 + len(images) // SAMPLE_ROW_COUNT))[0].astype(np.float64)
        sample = np.nan_to_num(sample / np.linalg.norm(sample, axis=1, keepdims=True))
        left, right = np.hsplit(sample - sample.mean(axis=0), 2)
        correlation = np.vdot(left, right) / (np.linalg.norm(left) * np.linalg.norm(right))
    if width != WIDTH_WITH_MIRROR:
        return bool(correlation > MIN_MIRROR_CORRELATION)
    if abs(correlation) < MAX_UNRELATED_CORRELATION:
        raise MegabenchError(
            f"{images.name} has {width:,} values a row, as an image and its mirror have, but its two halves are "
            "unrelated. Give --no-mirror if a row is one feature, or --mirror to add the halves."
        )
    return True
