"""Lists and tables of keys, labels, sessions and attributes, and which column holds which.

Every cell stays text, so `001` stays `001`.
"""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from megabench.arrays import Array
from megabench.errors import MegabenchError, format_list
from megabench.files import read_text, wrap_read_errors
from megabench.io.formats import is_text_file, read_columns, split_selector
from megabench.io.keys import IMAGE_EXTENSION_REGEX, Keys, find_ambiguous_entries, to_strings
from megabench.io.roles import (
    Column,
    Role,
    find_key_column,
    find_role_column,
    find_role_name_indices,
    is_number,
    log_roles,
    normalise_header,
)
from megabench.io.text_reader import TextTable, open_table
from megabench.io.text_syntax import is_row_index_sequence, replace_missing_with_blanks


@dataclass
class StringTable:
    """Columns of strings, all of one length. `name` identifies the source in messages."""

    name: object
    columns: list[list[str]]
    header: list[str] | None = None
    selected_indices: dict[Role, int] = field(default_factory=dict)  # the column that FILE:NAME selects for a role

    @classmethod
    def from_text(cls, table: TextTable) -> StringTable:
        """Read all of `table`, without its blank, unnamed columns."""
        columns = table.read_columns()
        header = table.header and normalise_header(table.header)
        used_indices = [index for index, cells in enumerate(columns) if any(cells) or (header and header[index])] or [0]
        return cls(
            table.path, [columns[index] for index in used_indices], header and [header[index] for index in used_indices]
        )

    def __len__(self) -> int:
        return len(self.columns[0])

    @cached_property
    def names(self) -> list[str]:
        """The column names, with a blank for each unnamed column."""
        return self.header or [""] * len(self.columns)

    @cached_property
    def has_row_index_column(self) -> bool:
        """Whether the first column only numbers the rows, as those of pandas, R and MXNet do."""
        first_column = self.columns[0]
        if len(self.columns) == 1 or 0 in self.selected_indices.values():
            return False
        if self.header is None:
            return min(len(self.columns), len(self)) > 2 and _parse_row_numbers(first_column) is not None
        return (
            self.header[0].lower() in ("", "index")
            and all(map(str.isdigit, first_column))
            and _are_distinct(first_column)
        )

    @cached_property
    def key_index(self) -> int | None:
        """The index of the key column, or None. A single column is a list in row order, and has no key."""
        if len(self.data_indices) == 1 or Role.KEY in self.selected_indices:
            return self.selected_indices.get(Role.KEY)
        columns = self._get_columns(
            [index for index in self.data_indices if index not in self.selected_indices.values()]
        )
        fallback_key_column = next(
            (
                column
                for column in columns
                if not column.has_role_name(Role.LABEL) and not column.has_role_name(Role.SESSION)
            ),
            None,
        )
        is_identifier = fallback_key_column and fallback_key_column.may_identify_rows
        identifier_columns = [fallback_key_column] if fallback_key_column and is_identifier else []
        return self._find_column_index(find_key_column(columns, identifier_columns))

    @cached_property
    def _role_columns(self) -> list[Column]:
        return [
            Column(name, name or str(index + 1), cells.__iter__)
            for index, (name, cells) in enumerate(zip(self.names, self.columns, strict=True))
        ]

    def _get_columns(self, indices: list[int]) -> list[Column]:
        return [self._role_columns[index] for index in indices]

    def _find_column_index(self, column: Column | None) -> int | None:
        return next((index for index, other in enumerate(self._role_columns) if other is column), None)

    @property
    def value_indices(self) -> list[int]:
        """The indices of the columns other than the key and the row index."""
        return [index for index in self.data_indices if index != self.key_index]

    def find_column(self, role: Role) -> int | None:
        """Return the index of the column with `role`, or None if no name or structure indicates one."""
        if role in self.selected_indices:
            return self.selected_indices[role]
        indices = self.value_indices
        if len(self.data_indices) == 1 and not self.names[indices[0]]:
            return indices[0]
        if self.header is None and self.key_index == 1 and len(indices) > 1 and set(self.columns[0]) <= {"0", "1"}:
            indices = indices[indices[0] == 0 :]  # InsightFace's lists have a flag before the path
        return self._find_column_index(find_role_column(self.name, self._get_columns(indices), role))

    def get_keys(self) -> Keys:
        """Return the key column, or raise if there is none."""
        index = self.key_index
        if len(self.data_indices) == 1 and not self._has_label_or_session_name(self.data_indices[0]):
            index = self.data_indices[0]
        if index is None:
            raise self._create_missing_column_error(Role.KEY)
        self._log_roles({Role.KEY: index})
        return Keys(self.columns[index], self.name)

    def get_values(self, role: Role, keys: Keys | None, image_count: int) -> list[str]:
        """Return the cell with `role` for each of `image_count` images, with a blank where it is missing."""
        index = self.find_column(role)
        if index is None:
            raise self._create_missing_column_error(role)
        if keys is None and role is not Role.LABEL:  # labels in the wrong order fail the check for chance scores
            self.validate_positional_match()
        rows = self.match_rows(keys, image_count)
        self._log_roles({role: index} if self.key_index is None else {Role.KEY: self.key_index, role: index})
        values = replace_missing_with_blanks(self.columns[index])
        return [values[row] for row in rows.tolist()]

    def match_rows(self, keys: Keys | None, image_count: int) -> Array:
        """Return the table row of each of `image_count` images: by key if both have keys, else by position."""
        key_index = (
            self.key_index if keys is None or self.key_index is not None else self._find_column_containing_keys(keys)
        )
        if keys is None or key_index is None:
            return self._match_rows_by_position(image_count)
        table_keys = self.columns[key_index]
        rows = Keys(table_keys, self.name).validate_distinct().locate(keys).rows
        unmatched_indices = np.flatnonzero(rows < 0)
        ambiguous_indices = find_ambiguous_entries(rows)
        keys_are_row_indices = is_row_index_sequence(table_keys) and (
            len(unmatched_indices) == image_count or not self.names[key_index]
        )
        if keys_are_row_indices and (len(unmatched_indices) or len(ambiguous_indices)):
            return self._match_rows_by_position(image_count)
        if len(unmatched_indices):
            raise MegabenchError(
                f"{self.name} has no entry for {format_list(keys.take(unmatched_indices[:5]), len(unmatched_indices))}."
            )
        if len(ambiguous_indices):
            raise MegabenchError(
                f"{self.name} is ambiguous: {format_list(keys.take(ambiguous_indices[:5]), len(ambiguous_indices))} "
                "match the same entries. Give its keys with their directories."
            )
        return rows

    def _find_column_containing_keys(self, keys: Keys) -> int | None:
        """Return the index of a text column that lists `keys`, although no name or syntax marks it as keys."""
        sample = set(keys.take(np.arange(min(len(keys), 20))))
        if len(self.data_indices) == 1 or all(map(is_number, sample)):
            return None
        return next((index for index in self.data_indices if sample.issubset(self.columns[index])), None)

    def validate_positional_match(self) -> None:
        """Raise if the table has a key column: images without keys could be matched to it only by position."""
        if self.key_index is None or _parse_row_numbers(self.columns[self.key_index]) is not None:
            return
        column = self._role_columns[self.key_index]
        has_key_name = (
            not column.name or column.has_role_name(Role.KEY) or column.has_role_name(Role.LABEL, allow_ambiguous=True)
        )
        if has_key_name or not all(map(is_number, column.sample)):
            raise MegabenchError(
                f"{self.name} has keys in {self.describe_column(self.key_index)}, but the features have no keys to "
                "match them to. Give the features' keys in row order with --keys (or --probe-keys and "
                f"--enrolled-keys). If the table is in that order, pass --keys {self.name}"
            )

    def validate_label_order(self, rows: Array, labels: Sequence[str] | Array) -> None:
        """Raise if a column of labels shows that `rows`, which were matched by position, are in another order."""
        for index in find_role_name_indices(self.names, Role.LABEL):
            cells = [self.columns[index][row] for row in rows.tolist()]
            if cells != list(labels) and Counter(cells) == Counter(labels):
                raise MegabenchError(
                    f"{self.name} has no keys, and {self.describe_column(index)} has the labels in another order than "
                    "the features. Sort it in their order, or add a column of keys."
                )

    def describe_column(self, index: int) -> str:
        return f"column '{self.names[index]}'" if self.names[index] else f"column {index + 1}"

    def select_column(self, name: str, role: Role) -> StringTable:
        """Return a copy in which the column `name` has `role`. `name` may be a column number, from 1."""
        casefolded_names = [column_name.casefold() for column_name in self.names]
        column_numbers = [str(index + 1) for index in range(len(self.columns))]
        for requested_name, names in (
            (name, self.names),
            (name.casefold(), casefolded_names),
            (name.removeprefix("column "), column_numbers),
        ):
            if requested_name in names:
                return replace(self, selected_indices={role: names.index(requested_name)})
        if self.header is None and any(column[:1] == [name] for column in self.columns):
            return self.promote_first_row_to_header().select_column(name, role)
        raise MegabenchError(f"{self.name} has no column '{name}'. It has {self.describe_columns()}.")

    def promote_first_row_to_header(self) -> StringTable:
        """Return a copy whose header is the first row."""
        header = normalise_header([column[0] for column in self.columns])
        return replace(self, columns=[column[1:] for column in self.columns], header=header)

    @property
    def data_indices(self) -> list[int]:
        """The indices of all columns except a row index."""
        return list(range(1 if self.has_row_index_column else 0, len(self.columns)))

    def _has_label_or_session_name(self, index: int) -> bool:
        return any(index in find_role_name_indices(self.names, role) for role in (Role.LABEL, Role.SESSION))

    def _match_rows_by_position(self, image_count: int) -> Array:
        if len(self) == image_count + 1 and self.header is None and [column[0] for column in self.columns] == ["0"]:
            # The extra row is pandas' header. With unequal identity sizes it could be a label, so that case raises.
            identity_sizes = Counter(self.columns[0][1:]).values()
            if len(identity_sizes) > 2 and min(identity_sizes) == max(identity_sizes) > 1:
                return np.arange(1, image_count + 1)
        if len(self) != image_count:
            hint = "Give one for each row, or a table with a 'key' column."
            if len(self) == image_count + 1 and self.header is None:
                first_line = ", ".join(column[0] for column in self.columns)
                hint = (
                    f"If its first line, '{first_line}', is a header, remove it, or name the column 'label' or 'key'."
                )
            raise MegabenchError(f"{self.name} has {len(self):,} entries for {image_count:,} rows of features. {hint}")
        if self.key_index is None and not self.has_row_index_column:
            return np.arange(image_count)
        index = self.key_index or 0
        row_numbers = _parse_row_numbers(self.columns[index])
        if row_numbers is None or is_row_index_sequence(self.columns[index]):
            return np.arange(image_count)
        if self.key_index is None or (self.header and index not in find_role_name_indices(self.names, Role.KEY)):
            raise MegabenchError(
                f"{self.name}: {self.describe_column(index)} numbers the rows out of order. Name it 'key' if those "
                "are the features' row numbers, or remove it if the table is in their order."
            )
        return np.argsort(row_numbers)

    def _create_missing_column_error(self, role: Role) -> MegabenchError:
        return MegabenchError(
            f"{self.name}: cannot identify the {role} column among {self.describe_columns()}. "
            f"Name it '{role}' in a header, or select it by name or number, as in {self.name}:{len(self.columns)}."
        )

    def describe_columns(self) -> str:
        descriptions = (
            f"{self.describe_column(index)} ({', '.join(cells[:1])[:40]})" for index, cells in enumerate(self.columns)
        )
        return format_list(descriptions, len(self.columns), 8)

    def _log_roles(self, index_by_role: dict[Role, int]) -> None:
        if isinstance(self.name, Path) and len(self.columns) > 1:
            log_roles(self.name, {role: self.describe_column(index) for role, index in index_by_role.items()})


def _are_distinct(cells: list[str]) -> bool:
    return len(set(cells)) == len(cells)


def _parse_row_numbers(cells: list[str]) -> list[int] | None:
    """Return `cells` as integers if they are a permutation of the row numbers, else None."""
    sorted_cells = sorted(cells, key=lambda cell: (len(cell), cell)) if all(map(str.isdigit, cells)) else None
    return list(map(int, cells)) if sorted_cells and is_row_index_sequence(sorted_cells) else None


def load_table(raw_value: object, name: str, role: Role = Role.KEY) -> StringTable:
    """Load a file, a sequence in row order, a mapping from key to value, or a DataFrame."""
    if isinstance(raw_value, Path):
        return read_table(raw_value, role)
    with wrap_read_errors(name, "a list of text"):
        if isinstance(raw_value, Mapping) and isinstance(next(iter(raw_value), None), tuple):  # by pair of keys
            key_columns = [to_strings(column) for column in zip(*raw_value, strict=True)]
            header = [*[""] * len(key_columns), str(role)]
            return StringTable(name, [*key_columns, to_strings(list(raw_value.values()))], header)
        if isinstance(raw_value, Mapping):
            return StringTable(
                name, [to_strings(list(raw_value)), to_strings(list(raw_value.values()))], [Role.KEY.value, str(role)]
            )
        if hasattr(raw_value, "columns") and hasattr(raw_value, "__getitem__"):  # a DataFrame
            header = normalise_header(to_strings(list(raw_value.columns)))
            table = StringTable(name, [to_strings(raw_value[column_name]) for column_name in raw_value.columns], header)
        else:
            table = StringTable(name, [to_strings(raw_value)])
        return _prepend_index_levels(table, raw_value, role)


def _prepend_index_levels(table: StringTable, raw_value: object, role: Role) -> StringTable:
    """Prepend the levels of the pandas index of `raw_value` that hold keys as columns, unless a column is named as
    keys.
    """
    index: Any = getattr(raw_value, "index", None)
    header = table.header or [role.value]
    if not hasattr(index, "nlevels") or find_role_name_indices(header, Role.KEY):
        return table
    levels = [index.get_level_values(level) for level in range(index.nlevels)]
    levels = [level for level in levels if level.name not in header and _holds_keys(level, len(levels))]
    if not levels:
        return table
    return StringTable(
        table.name, [*map(to_strings, levels), *table.columns], [*(str(level.name or "") for level in levels), *header]
    )


def _holds_keys(level: Any, level_count: int) -> bool:
    """Return whether a pandas index `level` has text or paths, or is named as a key or as a part of one."""
    has_key_name = level.name and (level_count > 1 or find_role_name_indices([str(level.name)], Role.KEY))
    return level.inferred_type in ("string", "categorical", "mixed") or bool(has_key_name)


def read_table(raw_value: Path, role: Role = Role.KEY) -> StringTable:
    """Read a table of any format. In FILE:NAME, NAME selects the column or array that has `role`."""
    path, selector = split_selector(raw_value)
    if (arrays := read_columns(raw_value, with_keys=role != Role.KEY)) is not None:
        if len(arrays) == 1:
            return StringTable(raw_value, list(arrays.values()))
        table = StringTable(path, list(arrays.values()), list(arrays) if selector else normalise_header(list(arrays)))
    elif is_text_file(path):
        table = _read_text_table(path)
    else:
        text = read_text(path)
        with wrap_read_errors(path, "a list or table"):
            table = (
                _read_json_table(path, json.loads(text), role) if text.lstrip()[:1] in "[{" else _read_text_table(path)
            )
    return table.select_column(selector, role) if selector else table


def _read_text_table(path: Path) -> StringTable:
    table = open_table(path)
    rows = table.sample_rows
    if not rows and not "".join(table.preamble).strip():
        raise MegabenchError(f"{path} is empty. Write it again; a list that is meant to be empty needs a # line.")
    if table.header is None and len(rows) == 1 and len(rows[0]) > 2 and all(map(is_number, rows[0])):
        return StringTable(path, rows)  # as MATLAB writes a row of labels
    is_path_list = (
        table.header is None and table.column_count <= 2 and all(IMAGE_EXTENSION_REGEX.search(row[-1]) for row in rows)
    )
    if is_path_list and (table.column_count == 1 or any(len(row) == 1 for row in rows)):
        # In published noise lists, some paths have a note and a tab before them.
        return StringTable(path, [[row[-1].rpartition("\t")[2] for row in table.iterate_rows()]])
    return StringTable.from_text(table)


def _read_json_table(path: Path, content: list[object] | dict[str, object], role: Role) -> StringTable:
    if isinstance(content, list):
        records = [entry for entry in content if isinstance(entry, dict)]
        if not records:
            rows = [entry if isinstance(entry, list) else [entry] for entry in content]
            return StringTable(path, [to_strings(column) for column in zip(*rows, strict=True)] or [[]])
        names = dict.fromkeys(name for record in records for name in record)
        content = {name: [record.get(name) for record in records] for name in names}
    columns = {name: to_strings(values) for name, values in content.items() if isinstance(values, list)}
    if not columns:
        return load_table(content, str(path), Role.LABEL if role == Role.KEY else role)
    if len({len(values) for values in columns.values()}) > 1:
        lengths = (f"{len(values):,} in '{name}'" for name, values in columns.items())
        raise MegabenchError(
            f"{path} has lists of different lengths: {format_list(lengths, len(columns))}. They must be parallel."
        )
    return StringTable(path, list(columns.values()), list(columns))
