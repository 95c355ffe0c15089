"""A matrix of scores or distances, for matchers that give no vectors."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from megabench.arrays import Array, apply_splitmix64
from megabench.datasets.labelled import LabelledDataset, LabelledList, compute_image_hashes, create_labelled_list
from megabench.datasets.labels import infer_labels_from_keys, validate_spelling
from megabench.errors import MegabenchError, format_list, logger
from megabench.features import Features
from megabench.io.formats import is_text_file
from megabench.io.keys import to_strings
from megabench.io.roles import IMAGE_PATH_PATTERN
from megabench.io.sources import FeatureSource, open_source, validate_failures
from megabench.io.text_matrices import NamedMatrix, drop_placeholder_names, read_text_matrix
from megabench.options import Option, Panel
from megabench.options.groups import DataOption, FailurePolicy, KeyOptions, LabelOptions, MatrixType
from megabench.options.parsers import DATA, create_enum_parser

_MAX_TRIVIAL_ROW_COUNT = 3  # a matrix this small may be triangular, symmetric or partly zero by chance
_SAMPLED_ROW_COUNT = 200


@dataclass
class ScoreMatrix:
    """Image n is row n as a probe, and column n - column_image_offset when it is enrolled."""

    source: FeatureSource
    row_list: LabelledList
    images: LabelledDataset  # the rows; then the columns, if those are other images. Its `features` are the matrix.
    column_image_offset: int  # the image index of column 0; it is 0 if the rows and the columns are the same images
    sign: int  # 1 for scores and -1 for distances
    is_symmetric: bool


# fmt: off
class MatrixOptions(KeyOptions, LabelOptions):
    matrix: Option[MatrixType | None, str | None] = Option(create_enum_parser(MatrixType), Panel.INPUTS,
        "The input is a matrix of these, with probes in rows, and not features.", default=None)
    column_labels: DataOption = Option(DATA, Panel.INPUTS,
        "Identities of a matrix's columns, if those are other images than its rows.", default=None)
# fmt: on


def load_matrix(raw_value: object, options: MatrixOptions) -> ScoreMatrix:
    source, (values, row_names, column_names) = _open_matrix(raw_value, options)
    sign = -1 if options.matrix == MatrixType.DISTANCES else 1
    is_one_set = options.column_labels is None and _has_same_images_on_both_axes(values, row_names, column_names)
    column_list = None if is_one_set else _create_column_list(source.name, values, column_names, options)
    row_list = create_labelled_list(source, options.labels)
    if column_list is None:
        values = _symmetrise_triangular_matrix(_order_columns(values, row_names, column_names))
        _validate_diagonal(source.name, values, sign, row_list.labels)
    else:
        _validate_two_sets(values, row_list, column_list)
    images = _create_dataset(values, row_list, column_list, options.failed)
    is_symmetric = is_one_set and _is_symmetric(images.features)
    return ScoreMatrix(source, row_list, images, 0 if is_one_set else len(images.features), sign, is_symmetric)


def _open_matrix(raw_value: object, options: MatrixOptions) -> tuple[FeatureSource, NamedMatrix]:
    if options.feature_columns:
        raise MegabenchError(f"--feature-columns {options.feature_columns} does not apply to --matrix. Omit it.")
    if isinstance(raw_value, Path) and is_text_file(raw_value):
        matrix = read_text_matrix(raw_value)
    elif hasattr(raw_value, "index") and hasattr(raw_value, "columns"):  # a DataFrame
        matrix = NamedMatrix(
            np.asarray(raw_value),
            drop_placeholder_names(to_strings(raw_value.index)),
            drop_placeholder_names(to_strings(raw_value.columns)),
        )
    else:
        source = open_source(raw_value, "The matrix", options.keys, options)
        values, _ = source.select_all().read(np.arange(source.store.shape[0]))
        return source, NamedMatrix(values, None, None)
    name = raw_value if isinstance(raw_value, Path) else "The matrix"
    if matrix.row_names is not None or not matrix.column_names or options.column_labels is not None:
        return _create_source(name, matrix.values, matrix.row_names, options.keys, options.label_level), matrix
    # Only the columns are named. In a symmetric matrix, their paths are those of the rows too.
    has_row_keys = all(map(IMAGE_PATH_PATTERN.search, matrix.column_names)) and _is_symmetric(matrix.values)
    source = _create_source(
        name, matrix.values, matrix.column_names if has_row_keys else None, options.keys, options.label_level
    )
    row_names = list(source.keys or map(str, range(len(matrix.values))))
    return source, matrix._replace(row_names=row_names) if set(row_names) == set(matrix.column_names) else matrix


def _create_source(
    name: object, values: Array, names: list[str] | None, keys: object, label_level: int | None
) -> FeatureSource:
    """Return `values` as a source. `names` are keys if they are distinct, and labels unless they are paths."""
    if names is None or all(map(IMAGE_PATH_PATTERN.search, names)):
        features = Features(values, keys=names)
    else:
        features = Features(values, keys=names if len(set(names)) == len(names) else None, labels=names)
    return replace(open_source(features, str(name), keys), name=name, label_level=label_level)


def _has_same_images_on_both_axes(values: Array, row_names: list[str] | None, column_names: list[str] | None) -> bool:
    """Return whether the rows and the columns are the same images."""
    if values.shape[0] != values.shape[1]:
        return False
    if row_names is None or column_names is None or _is_symmetric(values):
        return True
    is_permutation = len(set(row_names)) == len(row_names) and set(row_names) == set(column_names)
    return is_permutation or list(map(_normalise_r_name, row_names)) == list(map(_normalise_r_name, column_names))


def _normalise_r_name(name: str) -> str:
    """Return `name` in a form that R's changes to column names do not affect: R replaces punctuation, and puts X before
    a leading digit.
    """
    return "".join(filter(str.isalnum, name.removeprefix("X"))).casefold()


def _order_columns(values: Array, row_names: list[str] | None, column_names: list[str] | None) -> Array:
    if not row_names or not column_names or row_names == column_names or set(row_names) != set(column_names):
        return values
    column_by_name = {name: index for index, name in enumerate(column_names)}
    return values[:, [column_by_name[name] for name in row_names]]


def _is_symmetric(values: Array) -> bool:
    return np.array_equal(values, values.T, equal_nan=True)


def _symmetrise_triangular_matrix(values: Array) -> Array:
    """Return the symmetric matrix that `values` represents if one triangle is zeros or NaN, else `values`."""
    for upper in (values, values.T):
        if len(upper) > _MAX_TRIVIAL_ROW_COUNT and not any(
            np.nan_to_num(upper[row, :row]).any() for row in range(len(upper))
        ):
            return np.where(np.tri(len(upper), k=-1, dtype=bool), upper.T, upper)
    return values


def _validate_diagonal(name: object, values: Array, sign: int, labels: list[str]) -> None:
    """Raise if the diagonal holds genuine scores, which means that the columns are other images than the rows.

    A self-comparison is the best score of its row, or a filler value. A diagonal score that is high, but not the best
    of its row, is a genuine score.
    """
    scores = sign * values[:_SAMPLED_ROW_COUNT].astype(np.float64)
    diagonal = scores.diagonal()[:, None]
    is_above_median = (scores < diagonal).mean(axis=1) > 0.5
    is_below_row_maximum = (scores > diagonal).any(axis=1)
    has_genuine_diagonal = is_above_median.mean() > 0.9 and is_below_row_maximum.mean() > 1 / 3 and np.ptp(diagonal) > 0
    if len(set(labels)) == len(labels) or (has_genuine_diagonal and not np.allclose(values, values.T, equal_nan=True)):
        raise MegabenchError(
            f"{name} is taken to be over one set of images, so its diagonal is ignored; but that seems to hold genuine "
            "scores. If its columns are other images than its rows, give their labels with --column-labels. "
            "If not, check that some identity has two images, and put NaN on the diagonal."
        )


def _create_column_list(name: object, values: Array, names: list[str] | None, options: MatrixOptions) -> LabelledList:
    label_level = options.label_level if options.column_labels is None else None
    source = _create_source(f"{name} (its columns)", values.T, names, None, label_level)
    if options.column_labels is None:
        if source.labels is None and not (label_level and names) and infer_labels_from_keys(source.keys) is None:
            cause = "names other images in its columns" if names else f"has the shape {values.shape}"
            raise MegabenchError(
                f"{name} {cause}. If it is not square over one set, give --column-labels too. "
                "For a list of scores, use `megabench pairs`."
            )
        logger.info(f"{name}: the columns are other images than the rows, and are labelled by their names.")
    return create_labelled_list(source, options.column_labels)


def _validate_two_sets(values: Array, row_list: LabelledList, column_list: LabelledList) -> None:
    name = row_list.images.name
    validate_spelling(row_list.labels + column_list.labels)
    if not set(row_list.labels) & set(column_list.labels):
        raise MegabenchError(
            f"No row of {name} (such as '{row_list.labels[0]}') has the label of a column (such as "
            f"'{column_list.labels[0]}'). Check --labels and --column-labels."
        )
    has_mates = len(set(row_list.labels)) < len(row_list.labels)
    if (
        has_mates
        and row_list.labels == column_list.labels
        and len(values) > _MAX_TRIVIAL_ROW_COUNT
        and np.allclose(values, values.T)
    ):
        raise MegabenchError(
            f"{name} is symmetric, so its rows and columns are the same images, and each would match itself. "
            "Omit --column-labels."
        )
    if row_list.images.keys and column_list.images.keys:
        matches = column_list.images.keys.locate(row_list.images.keys, strict=False)
        # A bare name such as 0001.jpg may be that of an identity's probe and of their enrolled image.
        # But a self-comparison gives the same extreme score for every image.
        shared_rows = np.flatnonzero(matches.is_exact)
        shared_scores = values[shared_rows, matches.rows[shared_rows]]
        extremes = (np.nanmin(values), np.nanmax(values))
        if len(shared_rows) < 2 or not any(np.allclose(shared_scores, extreme, atol=1e-4) for extreme in extremes):
            shared_rows = shared_rows[row_list.images.keys.component_counts[shared_rows] > 1]
        if len(shared_rows):
            raise MegabenchError(
                f"{name} has images among both its rows and its columns, which would match themselves: "
                f"{format_list(row_list.images.get_names(shared_rows[:5]), len(shared_rows))}. Remove them from one "
                "of the two."
            )


def _create_dataset(
    values: Array, row_list: LabelledList, column_list: LabelledList | None, policy: FailurePolicy
) -> LabelledDataset:
    """Return the matrix as a dataset, with `policy` applied to the images that have no scores."""
    row_count, column_count = values.shape
    names = row_list.images.get_names(np.arange(row_count))
    labels = row_list.labels
    hashes = compute_image_hashes(row_list.images)
    has_keys = row_list.images.keys is not None and (column_list is None or column_list.images.keys is not None)
    if column_list:
        names += list(column_list.images.keys or (f"column {column}" for column in range(column_count)))
        labels = labels + column_list.labels
        hashes = np.r_[hashes, apply_splitmix64(np.arange(row_count, row_count + column_count))]

    is_failed = _find_unscored_images(values, is_one_set=column_list is None)
    validate_failures(
        row_list.images.name, {names[image]: "without scores" for image in np.flatnonzero(is_failed)}, policy
    )
    is_failed_row = is_failed[:row_count]
    is_failed_column = is_failed[-column_count:]
    is_invalid = ~np.isfinite(values) & ~is_failed_row[:, None] & ~is_failed_column
    if column_list is None:
        np.fill_diagonal(is_invalid, False)  # an image is never compared with itself
    if is_invalid.any():
        row, column = np.argwhere(is_invalid)[0]
        raise MegabenchError(
            f"{row_list.images.name} has NaN or an infinite value at {names[row]}, column {column}. "
            "Every pair needs a finite score."
        )
    if is_failed_row.all() or is_failed_column.all():
        raise MegabenchError(f"{row_list.images.name} has no scores. Write it again.")

    positions = np.arange(len(labels))
    stores = (row_list.images.store,)
    images = LabelledDataset(
        values,
        None,
        names,
        hashes,
        labels,
        is_failed,
        positions,
        listed_count=len(labels),
        has_keys=has_keys,
        stores=stores,
    )
    if not is_failed.any():
        return images
    if policy == FailurePolicy.MISS:
        return replace(images, features=np.nan_to_num(values))
    retained_images = replace(images, features=images.positions).take(~is_failed)
    return replace(
        retained_images, features=values[np.ix_(~is_failed_row, ~is_failed_column)], skipped_count=int(is_failed.sum())
    )


def _find_unscored_images(values: Array, is_one_set: bool) -> Array:
    """Return a mask of the images whose scores are all NaN, or all 0 if the matcher rarely gives 0."""
    is_missing = np.isnan(values)
    if min(values.shape) > _MAX_TRIVIAL_ROW_COUNT and np.count_nonzero(values) > 0.75 * values.size:
        is_missing |= values == 0
    if not is_one_set:
        return np.r_[is_missing.all(axis=1), is_missing.all(axis=0)]
    np.fill_diagonal(is_missing, True)
    return np.asarray(is_missing.all(axis=1) & is_missing.all(axis=0))
