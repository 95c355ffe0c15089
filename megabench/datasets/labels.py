"""Reading, inferring and validating the labels of a set's images."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from megabench.arrays import Array
from megabench.errors import MegabenchError, format_list, logger
from megabench.io.keys import FGNET_NAME_PATTERN, Keys
from megabench.io.roles import Role, have_same_grouping, is_number
from megabench.io.sources import FeatureSource, ImageSelection
from megabench.io.tables import StringTable, load_table
from megabench.io.text_syntax import replace_missing_with_blanks

# An identity's number and an image's, all in one directory.
TINYFACE_NAME = re.compile(r"(?:^|[/\\])(\d+)_\d+(?:\.\w+)?$")


def index_labels(labels: list[str]) -> Array:
    """Return the index of each label among the sorted distinct labels."""
    index_by_label = {label: index for index, label in enumerate(sorted(set(labels)))}
    return np.array([index_by_label[label] for label in labels])


def find_labels(
    source: FeatureSource, images: ImageSelection, labels_input: object, image_table: StringTable | None = None
) -> list[str] | None:
    """Return the labels from --label-level or `labels_input`; else from `source`, `image_table` or the keys."""
    if source.label_level is not None:
        if labels_input is not None:
            raise MegabenchError(f"Both --label-level and labels are given for {source.name}. Omit one of them.")
        return get_labels_at_level(images.keys, source.label_level, source.name)
    if labels_input is None:
        stored_labels = get_stored_labels(source)
        validate_inferred_label_array(source)
    else:
        table = load_table(labels_input, "The list of labels", Role.LABEL)
        if table.key_index is not None or not source.has_row_order or len(table) != source.store.shape[0]:
            return match_table_values(images, table, Role.LABEL)
        stored_labels = table.get_values(Role.LABEL, source.keys, len(table))
    if stored_labels is None:
        return read_label_column(image_table, images.keys) or _infer_labels(images)
    rows = images.get_store_rows(np.arange(len(images))).tolist()
    if min(rows) >= 0:
        return [stored_labels[row] for row in rows]
    # A listed image that `source` lacks takes the stored label of the images that share its fallback label.
    fallback_labels = (
        read_label_column(image_table, images.keys)
        or infer_labels_from_keys(images.keys)
        or images.get_names(np.arange(len(images)))
    )
    stored_label_by_fallback = {
        fallback_label: stored_labels[row]
        for fallback_label, row in zip(fallback_labels, rows, strict=True)
        if row >= 0
    }
    return [
        stored_labels[row] if row >= 0 else stored_label_by_fallback.get(fallback_label, fallback_label)
        for fallback_label, row in zip(fallback_labels, rows, strict=True)
    ]


def validate_inferred_label_array(source: FeatureSource) -> None:
    """Raise if an array whose name does not indicate labels contradicts the directories."""
    if not (source.contents and source.contents.inferred_labels_name and source.labels):
        return
    if _contradicts_directories(source.labels, source.keys):
        raise MegabenchError(
            f"{source.name}: '{source.contents.inferred_labels_name}' groups the images differently than their "
            "directories do. Select the labels with --labels, as FILE:NAME or as a table of keys and labels."
        )


def _contradicts_directories(labels: list[str], keys: Keys | list[str] | None) -> bool:
    directories = infer_labels_from_keys(keys) or []
    return len(set(directories)) > 1 and not have_same_grouping(directories, labels)


def get_stored_labels(source: FeatureSource) -> list[str] | None:
    """Return the label of each row of `source`: stored in it, or in the table of its external keys."""
    return source.labels or read_label_column(source.key_table, source.keys if source.key_table else None)


def match_table_values(images: ImageSelection, table: StringTable, role: Role) -> list[str]:
    """Return each image's label or session, matched by key, or else by position."""
    is_whole_directory = not images.store.has_row_order and images.rows is None
    if table.key_index is None and is_whole_directory:
        raise MegabenchError(
            f"{table.name} has no keys, and a directory has no row order. Use a table of key and {role}."
        )
    return table.get_values(role, images.keys, len(images))


def attach_table_keys(labels_input: object, images: ImageSelection) -> ImageSelection:
    """Return `images` with the keys of the table `labels_input`, if `images` has no keys and the table has a row for
    each image.
    """
    if images.keys is not None or labels_input is None or isinstance(labels_input, list | tuple | np.ndarray):
        return images
    table = load_table(labels_input, "The list of labels", Role.LABEL)
    if table.key_index is None or len(table) != len(images) or all(map(is_number, table.columns[table.key_index])):
        return images
    if not isinstance(labels_input, Path) and len(set(table.columns[table.key_index])) < len(table):
        return images  # such as file names that restart for each identity
    return replace(images, keys=Keys(table.columns[table.key_index], table.name).validate_distinct())


def infer_labels_from_keys(keys: Keys | list[str] | None) -> list[str] | None:
    """Return the identity numbers in FG-NET's or TinyFace's names, or else each key's innermost directory."""
    if keys is None:
        return None
    if all(FGNET_NAME_PATTERN.search(key) for key in keys):
        return [match[1] for key in keys if (match := FGNET_NAME_PATTERN.search(key))]
    if _has_tinyface_names(keys):
        return [match[1] for key in keys if (match := TINYFACE_NAME.search(key))]
    directories = [get_parent_directory(key).removeprefix("./").replace(" ", "_") for key in keys]
    if not all(directories):
        return None
    name_by_directory = {directory: directory.rpartition("/")[2] for directory in set(directories)}
    # Two directories of one name, such as train/0 and test/0, may or may not be one identity.
    return (
        [name_by_directory[directory] for directory in directories]
        if len(set(name_by_directory.values())) == len(name_by_directory)
        else None
    )


def split_directories(key: str) -> list[str]:
    """Return the directory names of `key`, outermost first."""
    return [name for name in get_parent_directory(key).replace(" ", "_").split("/") if name not in ("", ".")]


def get_labels_at_level(keys: Iterable[str] | None, level: int, source_name: object) -> list[str]:
    """Return the name of each key's directory at `level`, where 1 is the outermost."""
    if keys is None:
        raise MegabenchError(
            f"--label-level {level} requires keys, but {source_name} has none. Pass its keys, or --labels."
        )
    labels = []
    for key in keys:
        directories = split_directories(key)
        if len(directories) < level:
            raise MegabenchError(
                f"--label-level is {level}, but the key {key!r} of {source_name} has {len(directories)} directory "
                "levels. Pass a lower level, or --labels instead."
            )
        labels.append(directories[level - 1])
    return labels


def get_parent_directory(key: str) -> str:
    return key.replace("\\", "/").rpartition("/")[0]


def _has_tinyface_names(keys: Keys | list[str]) -> bool:
    return all(map(TINYFACE_NAME.search, keys)) and len(set(map(get_parent_directory, keys))) == 1


def _infer_labels(images: ImageSelection) -> list[str] | None:
    labels = infer_labels_from_keys(images.keys)
    if images.keys and _has_tinyface_names(images.keys):
        logger.info(f"{images.name}: an image's identity is the number before the underscore in its name.")
    return labels


def read_label_column(image_table: StringTable | None, keys: Keys | list[str] | None) -> list[str] | None:
    """Return the label column of a list of images, if it has one.

    The user did not declare it as labels, so an unnamed column must agree with the directories.
    """
    if image_table is None or image_table.key_index is None:
        return None
    column_index = image_table.find_column(Role.LABEL)
    if column_index is None:
        logger.info(
            f"{image_table.name}: no labels are taken from "
            f"{', '.join(map(image_table.describe_column, image_table.value_indices))}."
        )
        return None
    labels = image_table.get_values(Role.LABEL, None, len(image_table))
    if not image_table.names[column_index] and _contradicts_directories(labels, keys):
        raise MegabenchError(
            f"{image_table.name}: {image_table.describe_column(column_index)} groups the images differently than their "
            "directories do. Name the column 'label' if it holds the labels, or else give it another name."
        )
    return labels


def validate_labels(labels: list[str], images: ImageSelection, role: Role = Role.LABEL) -> None:
    if blank_positions := [
        position for position, label in enumerate(replace_missing_with_blanks(labels)) if not label or "\0" in label
    ]:
        names = format_list(images.get_names(np.array(blank_positions[:5])), len(blank_positions))
        raise MegabenchError(f"The {role} is blank or missing for {names}. Give each image one.")
    validate_spelling(labels, role)


def normalise_label(label: str) -> str:
    """Remove differences in case, spacing and Unicode form, and the '.0' that a column of floats appends."""
    normalised = re.sub(r"[\s_]+", "_", unicodedata.normalize("NFKC", label).casefold())
    return re.sub(r"^(-?\d+)\.0*$", r"\1", normalised)


def validate_spelling(labels: Iterable[str], role: Role = Role.LABEL) -> None:
    spelling_by_normalised_label: dict[str, str] = {}
    for label in sorted(set(labels)):
        other_spelling = spelling_by_normalised_label.setdefault(normalise_label(label), label)
        if other_spelling != label:
            raise MegabenchError(
                f"The {role}s '{other_spelling}' and '{label}' differ only in case, spacing or encoding, or in a "
                "decimal point. Spell them identically if they are the same, or rename one."
            )
