"""Attributes of images, such as site, pose or age, and the groups that they define."""

import math
import re
import unicodedata
from collections.abc import Sequence
from itertools import count

import numpy as np

from megabench.arrays import Array
from megabench.errors import MegabenchError, format_list
from megabench.io.keys import Keys
from megabench.io.roles import Role, find_role_name_indices, have_same_grouping, is_number, log_roles, parse_number
from megabench.io.tables import StringTable, load_table
from megabench.io.text_syntax import MISSING_VALUES, replace_missing_with_blanks
from megabench.metrics.groups import BLANK_GROUP
from megabench.tabular import get_natural_sort_key

MAX_NUMERIC_GROUPS = 20  # a column of numbers with more values than this is split into quintiles
_MISSING_NUMBER_MARKERS = {word.casefold() for word in MISSING_VALUES} | {
    "-",
    "--",
    "?",
    ".",
    "n.a.",
    "unknown",
    "missing",
}


def read_attributes(attributes: object, keys: Keys | None, labels: Sequence[str] | Array) -> dict[str, Array]:
    """Return, for each attribute, the name of each image's group."""
    table = load_attribute_table(attributes, len(labels))
    return assign_groups(table, match_image_rows(table, keys, labels), labels)


def load_attribute_table(attributes: object, image_count: int) -> StringTable:
    """Load a table for `image_count` images.

    A header such as 'sex,site' looks like data, so it is recognised as one extra row whose cells never recur.
    """
    table = load_table(attributes, "The attributes", Role.GROUP)
    if table.header or table.key_index is not None or len(table) != image_count + 1:
        return table
    return table if any(column[0] in column[1:] for column in table.columns) else table.promote_first_row_to_header()


def match_image_rows(
    table: StringTable, keys: Keys | None, labels: Sequence[str] | Array, retained_mask: Array | None = None
) -> Array:
    """Return each image's row in `table`: by identity, by key, or by position.

    `retained_mask` has an entry for each listed image, and is false for those that were dropped or skipped. It is used
    to match by position.
    """
    for column_index in find_role_name_indices(table.names, Role.LABEL):
        row_by_label = {label: row for row, label in enumerate(table.columns[column_index])}
        if table.key_index is None and len(row_by_label) == len(table):
            if missing_labels := sorted(set(labels) - row_by_label.keys()):
                raise MegabenchError(
                    f"{table.name} has no entry for the identity {format_list(missing_labels, len(missing_labels))}."
                )
            return np.array([row_by_label[label] for label in labels])
    if keys is None:
        table.validate_positional_match()
    if keys is not None and table.key_index is not None:
        return table.match_rows(keys, len(labels))
    rows = (
        table.match_rows(keys, len(labels))
        if retained_mask is None
        else table.match_rows(None, len(retained_mask))[retained_mask]
    )
    table.validate_label_order(rows, labels)
    return rows


def assign_groups(table: StringTable, rows: Array, labels: Sequence[str] | Array) -> dict[str, Array]:
    """Return, for each attribute, the group of each of `rows`. A column that repeats the labels is omitted."""
    column_indices = (
        [table.selected_indices[Role.GROUP]] if Role.GROUP in table.selected_indices else table.value_indices
    )
    cells_by_column_index = {index: [table.columns[index][row] for row in rows.tolist()] for index in column_indices}
    for index in find_role_name_indices(table.names, Role.LABEL, allow_ambiguous=True):
        if index in cells_by_column_index and have_same_grouping(cells_by_column_index[index], labels):
            del cells_by_column_index[index]
    if not cells_by_column_index or column_indices == find_role_name_indices(table.names, Role.KEY):
        raise MegabenchError(f"{table.name} has no attribute. Give a table such as 'key,site,age'.")
    if table.key_index is not None:
        column_descriptions = ", ".join(map(table.describe_column, cells_by_column_index))
        log_roles(table.name, {Role.KEY: table.describe_column(table.key_index), Role.GROUP: column_descriptions})
    return {
        _get_attribute_name(table.names, index): _compute_group_names(cells)
        for index, cells in cells_by_column_index.items()
    }


def get_group_sort_key(name: str) -> tuple[bool, float, list[str | int], str]:
    """Return a key that sorts numbers and ranges by value, then other names, and the blank group last."""
    first_word = name.partition(" ")[0]
    return (
        name == BLANK_GROUP,
        parse_number(first_word) if is_number(first_word) else np.inf,
        get_natural_sort_key(name),
        name,
    )


def _get_attribute_name(names: list[str], index: int) -> str:
    if not names[index] or names.count(names[index]) > 1:
        return f"column {index + 1}"
    return "identity column" if names[index] == "identity" else names[index]  # reports have a table by identity


def _compute_group_names(cells: list[str]) -> Array:
    values = [unicodedata.normalize("NFKC", value) for value in replace_missing_with_blanks(cells)]
    is_numeric = np.array(list(map(is_number, values)), bool)
    non_numeric_values = [value for value in values if not is_number(value) and not _is_missing_number_marker(value)]
    is_numeric_attribute = is_numeric.sum() > len(non_numeric_values)
    if is_numeric_attribute:
        values = ["" if _is_missing_number_marker(value) else value for value in values]
    first_spelling_by_normalised = {_normalise_cell(value): value for value in reversed(values)}
    group_names = np.array(
        [first_spelling_by_normalised[_normalise_cell(value)] or BLANK_GROUP for value in values], object
    )
    # A word among the numbers, such as 90+, stays a group.
    if is_numeric_attribute and len(set(group_names)) > MAX_NUMERIC_GROUPS:
        group_names[is_numeric] = _split_into_quintiles(np.array(list(map(parse_number, group_names[is_numeric]))))
    return group_names


def _is_missing_number_marker(value: str) -> bool:
    """Return whether `value` is a missing-value marker, or a spreadsheet error such as #VALUE!."""
    return value.casefold() in _MISSING_NUMBER_MARKERS or value.startswith("#")


def _normalise_cell(value: str) -> str:
    return re.sub(r"(?<=\d)\.0+$|\.$", "", value.casefold())


def _split_into_quintiles(numbers: Array) -> Array:
    group_names = np.full(len(numbers), BLANK_GROUP, object)
    is_finite = np.isfinite(numbers)
    edges = np.quantile(numbers[is_finite], [0.2, 0.4, 0.6, 0.8])
    # If most values equal the maximum, every edge does too, and they must be split from the lower values.
    quintile_indices = np.searchsorted(edges, numbers, "right" if edges[0] == numbers[is_finite].max() else "left")
    masks = [is_finite & (quintile_indices == index) for index in np.unique(quintile_indices[is_finite])]
    range_names = _format_ranges([(numbers[mask].min(), numbers[mask].max()) for mask in masks])
    for mask, name in zip(masks, range_names, strict=True):
        group_names[mask] = name
    return group_names


def _format_ranges(ranges: list[tuple[float, float]]) -> list[str]:
    """Return a name such as '18 to 25' for each of the ascending, disjoint `ranges`.

    The bounds are rounded to three significant digits of the total extent, or to more if rounding would make distinct
    bounds equal.
    """
    extent = ranges[-1][1] - ranges[0][0]
    for decimals in count(max(0, 2 - math.floor(math.log10(extent or 1)))):
        rounded_ranges = [tuple(round(float(end), decimals) + 0.0 for end in ends) for ends in ranges]
        keeps_ends_distinct = all(
            len(set(rounded_ends)) == len(set(exact_ends))
            for rounded_ends, exact_ends in zip(rounded_ranges, ranges, strict=True)
        )
        if keeps_ends_distinct and len(set(rounded_ranges)) == len(ranges):
            break
    return [" to ".join(str(end).removesuffix(".0") for end in ends) for ends in rounded_ranges]
