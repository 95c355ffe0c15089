"""Reading a quality measure from a column of a table, such as OFIQ's output. A higher value is a better image."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from megabench.arrays import Array
from megabench.errors import MegabenchError, format_list, logger
from megabench.io.formats import split_selector
from megabench.io.roles import Role, find_role_name_indices
from megabench.io.tables import StringTable, load_table
from megabench.io.text_syntax import NumberError, parse_numbers

OFIQ_COLUMN = "unifiedqualityscore.scalar"  # its overall score: 0 to 100, and -1 for a failure
# For such a header, the file's stem names the measure.
GENERIC_QUALITY_NAME = re.compile(r"quality(.?score)?|qualities|score|")


@dataclass
class QualityColumn:
    table: StringTable
    index: int
    default_measure_name: str  # empty for data in memory

    @property
    def name(self) -> str:
        header = self.table.names[self.index]
        return self.default_measure_name or "quality" if GENERIC_QUALITY_NAME.fullmatch(header.casefold()) else header

    def read_values(self, rows: Array, allows_missing_mask: Array) -> Array:
        """Return the float64 qualities in `rows`. A missing one is an error, or -inf where `allows_missing_mask`."""
        table = self.table
        cells = [table.columns[self.index][row] for row in rows.tolist()]
        location = f"{table.name}: {table.describe_column(self.index)}"
        try:
            values = parse_numbers(cells)
        except NumberError as error:
            raise MegabenchError(f"{location} must hold numbers for --quality: {error}") from None
        if len(missing_rows := np.unique(rows[np.isnan(values) & ~allows_missing_mask])):
            keys = None if table.key_index is None else table.columns[table.key_index]
            names = (keys[row] if keys else f"row {row + 1}" for row in missing_rows.tolist())
            raise MegabenchError(
                f"{location} has no quality for {format_list(names, len(missing_rows))}. To discard such an image "
                "first, give it a value below all the others, such as -1."
            )
        return np.where(np.isnan(values), -np.inf, values)


def load_quality_column(raw_value: object) -> QualityColumn:
    """Load FILE, FILE:COLUMN, or values in memory, in any form that labels can have."""
    table = load_table(raw_value, "The quality table", Role.SCORE)
    if not isinstance(raw_value, Path):
        return QualityColumn(table, _find_quality_index(table), "")
    path, selected_name = split_selector(raw_value)
    index = _find_quality_index(table)
    if table.key_index is not None:
        logger.info(
            f"{table.name}: keys from {table.describe_column(table.key_index)}, quality from "
            f"{table.describe_column(index)}."
        )
    return QualityColumn(table, index, selected_name if selected_name and len(table.columns) == 1 else path.stem)


def _find_quality_index(table: StringTable) -> int:
    """Return the selected column; else OFIQ's overall score or the column named quality; else the only candidate."""
    if Role.SCORE in table.selected_indices:
        return table.selected_indices[Role.SCORE]
    names = [name.casefold() for name in table.names]
    if OFIQ_COLUMN in names:
        return names.index(OFIQ_COLUMN)
    other_role_indices = {
        index for role in (Role.KEY, Role.LABEL, Role.SESSION) for index in find_role_name_indices(table.names, role)
    }
    candidate_indices = [index for index in table.value_indices if index not in other_role_indices]
    candidate_indices = [index for index in candidate_indices if "quality" in names[index]] or candidate_indices
    if len(candidate_indices) != 1:
        example_column = (
            (table.names[candidate_indices[0]] or candidate_indices[0] + 1) if candidate_indices else "COLUMN"
        )
        raise MegabenchError(
            f"{table.name}: cannot identify the quality column among {table.describe_columns()}. "
            f"Select each measure, as in --quality {shlex.quote(f'{table.name}:{example_column}')}"
        )
    return candidate_indices[0]
