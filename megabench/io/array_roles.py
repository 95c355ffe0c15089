"""Which of a file's arrays are its features, keys and labels. An array gets a role only from its name or structure."""

import re
from dataclasses import dataclass
from pathlib import Path

from megabench.errors import MegabenchError, format_list
from megabench.io.containers import FEATURES_NAME, StoredArray
from megabench.io.roles import (
    SET_NAME_PATTERN,
    Column,
    Role,
    find_key_column,
    find_role_column,
    find_role_name_indices,
    strip_name_affixes,
)

DEFAULT_NAMES = {Role.KEY: "keys", Role.LABEL: "labels"}
MAX_FEATURE_SETS_PER_FILE = 4  # a file with more matrices probably has one for each identity


_FEATURE_NAME_PATTERN = re.compile(
    r"(feat(ure)?|fea|emb(ed|edding)?|vec(tor)?|rep(resentation)?|encoding|descriptor|x|data)s?"
)
_CONVENTIONAL_LABEL_NAME_PATTERN = re.compile(r"ys?|gt|people")
_PLACEHOLDER_NAME_PATTERN = re.compile(r"(arr|column|unnamed)?\d*")


@dataclass
class RoleAssignment:
    features_name: str
    name_by_role: dict[Role, str]
    ignored_names: list[str]  # arrays that might have had a role
    label_error: MegabenchError | None = None  # raised only if the file's labels are used

    @property
    def inferred_labels_name(self) -> str | None:
        name = self.name_by_role.get(Role.LABEL)
        return None if name is None or _has_role_name(name) else name

    def describe_roles(self, path: Path) -> str | None:
        """Return a message that names each role's array, or None if all have the default names."""
        has_default_names = self.features_name == FEATURES_NAME and all(
            name == DEFAULT_NAMES[role] for role, name in self.name_by_role.items()
        )
        if has_default_names and not self.ignored_names:
            return None
        descriptions = [
            f"features in '{self.features_name}'",
            *(f"{role}s in '{name}'" for role, name in self.name_by_role.items()),
        ]
        message = f"{path} has {', '.join(descriptions)}."
        if self.ignored_names:
            ignored_list = format_list(map(repr, self.ignored_names), len(self.ignored_names))
            message += f" It also has {ignored_list}, not used unless named as in {path.name}:{self.ignored_names[0]}."
        return message


def find_array(path: Path, arrays: dict[str, StoredArray], name: str) -> StoredArray:
    if name not in arrays:
        raise MegabenchError(f"{path} has no array named '{name}'. It has: {describe_arrays(arrays)}.")
    return arrays[name]


def describe_arrays(arrays: dict[str, StoredArray]) -> str:
    return format_list((f"{name} {array.shape}" for name, array in arrays.items()), len(arrays), 8) or "nothing"


def select_feature_array_name(path: Path, arrays: dict[str, StoredArray]) -> str:
    """Return the name of the feature array: 'features'; else the only synonym of that; else the only matrix's."""
    if FEATURES_NAME in arrays:
        return FEATURES_NAME
    matrix_names = _find_matrix_names(arrays)
    unreadable_names = [name for name, array in arrays.items() if array.error_message]
    feature_array_names = [
        name for name in matrix_names + unreadable_names if _FEATURE_NAME_PATTERN.fullmatch(strip_name_affixes(name))
    ]
    candidate_names = feature_array_names or matrix_names or unreadable_names or list(arrays)
    if len(candidate_names) == 1:
        return candidate_names[0]
    if feature_array_names or 0 < len(matrix_names) <= MAX_FEATURE_SETS_PER_FILE:
        hint = f"Name the one that holds the features, as in {path}:{candidate_names[0]}"
    elif matrix_names:
        hint = f"If each holds one identity's images, save them as one matrix with labels. Or name one: {path}:NAME"
    else:
        hint = "Save them as one matrix, as in numpy.savez(FILE, features=numpy.stack(vectors), keys=paths)"
    raise MegabenchError(f"{path} has no array named 'features'. It has: {describe_arrays(arrays)}. {hint}")


def assign_roles(path: Path, arrays: dict[str, StoredArray], features_name: str, row_count: int) -> RoleAssignment:
    """Return the arrays that hold the keys and labels of the `row_count` rows of the array `features_name`."""
    other_arrays = {name: array for name, array in arrays.items() if name != features_name}
    other_matrix_names = [name for name in _find_matrix_names(arrays) if name != features_name]
    if other_matrix_names:  # a file of several sets
        other_arrays = select_arrays_of_same_set(other_arrays, features_name)
    name_by_role = {
        role: name
        for role, name in DEFAULT_NAMES.items()
        if name in other_arrays and other_arrays[name].vector_length == row_count
    }
    for name in DEFAULT_NAMES.values():
        if (
            name in other_arrays
            and name not in name_by_role.values()
            and (features_name == FEATURES_NAME or not other_matrix_names)
        ):
            raise MegabenchError(
                f"{path} has {name} of shape {other_arrays[name].shape} and features of shape "
                f"{arrays[features_name].shape}. There must be one of the {name} for each row."
            )
    unassigned_arrays = {
        name: array
        for name, array in other_arrays.items()
        if name not in name_by_role.values() and not array.error_message
    }
    parallel_arrays = {name: array for name, array in unassigned_arrays.items() if array.vector_length == row_count}
    if Role.KEY not in name_by_role and (key_name := find_key_array_name(parallel_arrays)):
        name_by_role[Role.KEY] = key_name
    label_error = None
    try:
        label_candidate_arrays = {
            name: other_arrays[name] for name in (name_by_role.get(Role.LABEL), *parallel_arrays) if name
        }
        if label_name := _find_label_array_name(path, label_candidate_arrays):
            name_by_role[Role.LABEL] = label_name
    except MegabenchError as error:
        label_error = error
    if not (parallel_arrays or name_by_role or other_matrix_names):
        _validate_not_transposed(path, features_name, arrays[features_name], unassigned_arrays)
    ignored_names = [
        name
        for name, array in other_arrays.items()
        if name not in name_by_role.values()
        and (
            array.vector_length == row_count
            or _has_role_name(name)
            or (name in other_matrix_names and features_name != FEATURES_NAME)
        )
    ]
    return RoleAssignment(features_name, dict(sorted(name_by_role.items())), ignored_names, label_error)


def _validate_not_transposed(
    path: Path, name: str, features: StoredArray, other_arrays: dict[str, StoredArray]
) -> None:
    for other_name, array in other_arrays.items():
        if _has_role_name(other_name) and array.vector_length == features.shape[-1]:
            raise MegabenchError(
                f"{path}: '{other_name}' has a value for each column of '{name}' {features.shape}, and not for each "
                "row. Save the features transposed, with a row for each image."
            )


def may_hold_keys_or_labels(name: str, array: StoredArray) -> bool:
    """Return whether `array` may hold keys or labels, by its name and type alone."""
    return array.vector_length is not None and (array.is_text or _has_role_name(name))


def find_key_array_name(parallel_arrays: dict[str, StoredArray]) -> str | None:
    """Return the name of the key array, or None.

    Numbers are keys only under the name `key` or `keys`, because two sets are often both numbered from 0.
    """
    columns = [
        _create_column(name, array)
        for name, array in parallel_arrays.items()
        if array.is_text or strip_name_affixes(name) in ("key", "keys")
    ]
    identifier_columns = [
        column for column in columns if _has_ambiguous_name(column) and re.search(r"\d", "".join(column.sample[:1]))
    ]
    column = find_key_column(columns, identifier_columns)
    return column.selector if column else None


def _find_label_array_name(path: Path, parallel_arrays: dict[str, StoredArray]) -> str | None:
    has_x = any(strip_name_affixes(name) == "x" for name in parallel_arrays)  # then y is a coordinate
    columns = []
    for name, array in parallel_arrays.items():
        column = _create_column(name, array)
        if _CONVENTIONAL_LABEL_NAME_PATTERN.fullmatch(strip_name_affixes(name)) and not has_x:
            column.name = Role.LABEL
        if _has_ambiguous_name(column):
            if not column.has_paths and (array.is_text or not column.is_unique):  # unique numbers identify rows
                columns.append(column)
        elif column.has_role_name(Role.LABEL) and (name == DEFAULT_NAMES[Role.LABEL] or not column.has_file_names):
            columns.append(column)
    label_column = find_role_column(path, columns, Role.LABEL)
    return label_column.selector if label_column else None


def _create_column(name: str, array: StoredArray) -> Column:
    return Column(
        "" if _PLACEHOLDER_NAME_PATTERN.fullmatch(strip_name_affixes(name)) else name, name, array.read_strings
    )


def _has_ambiguous_name(column: Column) -> bool:
    return not column.name or (
        column.has_role_name(Role.LABEL, allow_ambiguous=True) and not column.has_role_name(Role.LABEL)
    )


def _has_role_name(name: str) -> bool:
    stem = strip_name_affixes(name)
    return bool(_CONVENTIONAL_LABEL_NAME_PATTERN.fullmatch(stem)) or any(
        find_role_name_indices([stem], role) for role in DEFAULT_NAMES
    )


def _find_matrix_names(arrays: dict[str, StoredArray]) -> list[str]:
    """Return the names of the arrays that could be features. A single row or column is the last resort."""
    nontrivial_axis_counts = {
        name: sum(size > 1 for size in array.shape)
        for name, array in arrays.items()
        if array.is_numeric and len(array.shape) >= 2 and name not in DEFAULT_NAMES.values()
    }
    return [name for name, axis_count in nontrivial_axis_counts.items() if axis_count == 2] or [
        name for name, axis_count in nontrivial_axis_counts.items() if axis_count == 1
    ]


def select_arrays_of_same_set(arrays: dict[str, StoredArray], name: str) -> dict[str, StoredArray]:
    """Return the `arrays` that belong to the same set as the array `name`, or to no set, judging by their names."""
    return {
        other_name: array
        for other_name, array in arrays.items()
        if _get_set_name_tokens(other_name) <= _get_set_name_tokens(name)
    }


def _get_set_name_tokens(name: str) -> set[str]:
    """Return the HDF5 groups in `name`, and its words that denote a set, such as 'train'."""
    *groups, base_name = name.lower().split("/")
    return {*groups, *SET_NAME_PATTERN.findall(base_name)}
