"""Selecting the feature columns of a table by their names."""

import re
from collections import defaultdict
from collections.abc import Sequence

from megabench.errors import MegabenchError

MAX_ANNOTATION_COLUMNS = 15  # a second series that is longer than this may be another model's features
_LAST_NUMBER = re.compile(r"(.*?)(\d+)(\D*)")


def find_numbered_series(names: Sequence[str]) -> list[list[int]]:
    """Return the indices of each group of names such as e0, e1, e2, ordered by number. The longest group is first."""
    groups: dict[tuple[str, str], list[tuple[int, int]]] = defaultdict(list)
    for index, name in enumerate(names):
        if (match := _LAST_NUMBER.fullmatch(name.lower())) and match[1] != "unnamed: ":
            groups[match[1], match[3]].append((int(match[2]), index))
    series = [[index for _, index in sorted(group)] for group in groups.values() if len(group) > 1]
    return sorted(series, key=len, reverse=True)


def select_feature_series(source: object, names: Sequence[str], all_series: list[list[int]]) -> list[int]:
    """Return the longest of `all_series`, if no other could be the features and its numbers are consecutive."""
    longest_series, *other_series = all_series
    ranges = [f"{names[indices[0]]}:{names[indices[-1]]}" for indices in all_series]
    if other_series and len(other_series[0]) > min(MAX_ANNOTATION_COLUMNS, len(longest_series) - 1):
        raise MegabenchError(
            f"{source} has two series of columns that could be the features, {ranges[0]} and {ranges[1]}. "
            f"Select one, as in --feature-columns {ranges[0]}"
        )
    numbers = [_parse_last_number(names[index]) for index in longest_series]
    if numbers != list(range(numbers[0], numbers[0] + len(numbers))):
        raise MegabenchError(
            f"{source} has missing or repeated columns in the series {ranges[0]}. "
            f"Write it again, or accept the series with --feature-columns {ranges[0]}"
        )
    return longest_series


def resolve_column_range(source: object, names: Sequence[str], column_range: str) -> list[int]:
    """Return the column indices that `column_range` (FIRST:LAST) selects, by name or by 1-based number.

    Columns of a numbered series are sorted by the numbers in their names.
    """
    endpoints = column_range.split(":", 1)
    all_series = find_numbered_series(names)
    interpretations = []
    if all(endpoint in names for endpoint in endpoints):
        first, last = (names.index(endpoint) for endpoint in endpoints)
        ordered_indices = next(
            (series for series in all_series if first in series and last in series), range(len(names))
        )
        interpretations.append(list(ordered_indices[ordered_indices.index(first) : ordered_indices.index(last) + 1]))
    numbers = [endpoint.removeprefix("column") for endpoint in endpoints]
    if all(number.isdecimal() and 1 <= int(number) <= len(names) for number in numbers):
        selected_indices = range(int(numbers[0]) - 1, int(numbers[1]))
        enclosing_series = next(
            (series for series in all_series if set(selected_indices) <= set(series)), selected_indices
        )
        interpretations.append([index for index in enclosing_series if index in selected_indices])
    if not interpretations or not interpretations[0]:
        raise MegabenchError(
            f"--feature-columns {column_range} is not a range of the {len(names):,} columns of {source}. "
            "Give the first and the last column, both by name or both by number from 1."
        )
    if interpretations[0] != interpretations[-1]:
        raise MegabenchError(
            f"--feature-columns {column_range} is ambiguous, because the columns of {source} have numbers as names. "
            f"Pass {format_column_range(names, interpretations[0])} for these names, "
            f"or {format_column_range(names, interpretations[1])} to count from 1."
        )
    return interpretations[0]


def format_column_range(names: Sequence[str], indices: Sequence[int]) -> str:
    """Return the option that selects the columns from the lowest to the highest of `indices`."""
    prefix = "column" if any(map(str.isdigit, names)) else ""
    return f"--feature-columns {prefix}{min(indices) + 1}:{prefix}{max(indices) + 1}"


def count_range_columns(column_range: str) -> int | None:
    """Return the length of a range such as 2:513 or e0:e511, or None if its ends have no numbers."""
    first, last = column_range.split(":", 1)
    has_numbers = _LAST_NUMBER.fullmatch(first) and _LAST_NUMBER.fullmatch(last)
    return _parse_last_number(last) - _parse_last_number(first) + 1 if has_numbers else None


def _parse_last_number(name: str) -> int:
    return int(re.findall(r"\d+", name)[-1])
