"""The roles of the columns of a pair table: two keys, a genuine flag, a score and a fold.

Roles are inferred from column names and cell types. Two candidate columns that disagree are an error.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from megabench.arrays import Array
from megabench.datasets.pairs import MAX_PAIRS, compute_same_label_mask
from megabench.datasets.pairs.identities import infer_labels_from_keys_or_file_names
from megabench.errors import MegabenchError, format_list, logger
from megabench.io.roles import IMAGE_PATH_PATTERN, Role, is_integer, normalise_name
from megabench.io.tables import StringTable
from megabench.io.text_syntax import MISSING_VALUES, NumberError, is_numeric_column, parse_numbers

# How lists spell a genuine pair and an impostor pair.
_FLAG_SPELLINGS = (
    ("1", "0"), ("1", "-1"), ("true", "false"), ("t", "f"), ("yes", "no"), ("y", "n"), ("same", "diff"),
    ("same", "different"), ("genuine", "impostor"), ("genuine", "imposter"), ("target", "nontarget"),
    ("match", "nonmatch"), ("match", "nomatch"), ("match", "mismatch"), ("mated", "nonmated"), ("positive", "negative"),
)  # fmt: skip
_MAX_FLAG_VALUES = 8  # distinct cells in a flag column, allowing for variants such as True, true and 1.0
GENUINE_FLAG_NAME_PATTERN = re.compile(
    r"(actual|true)?(is)?(same|label|target|genuine|mated)(person|id|identity|list|s)?|"
    r"(actual|true)(is)?match|y(true)?|gt|(ground)?truth|actual"
)
# A column with such a name holds the ground truth in some files, and the matcher's own decision in others.
_DECISION_NAME_PATTERN = re.compile(r"(is)?(match(ed|es|s)?|verified)|decision|result|outcome|answer|class|type|kind")
_SCORE_NAME_PATTERN = re.compile(
    r"(match(ing)?|comparison|pair|cos(ine)?|euclidean|l2|sim(ilarity)?)?(score|sim(ilarity)?|cos(ine)?|dist(ance)?)s?"
)
_FOLD_NAME_PATTERN = re.compile(r"fold(id|index|no|number)?")
_KEY_NAME_PATTERN = re.compile(
    r"(left|right|first|second|probe|gallery|query|ref(erence)?)?(key|path|file|image|img|face|template|row)+"
    r"(name|id|index)?([12abxy]|left|right)?|probe|gallery|reference"
)
_METADATA_NAME_PATTERN = re.compile(
    r".*(quality|detect|confidence|threshold).*|(det|conf|norm|time).*|"
    r"(age(gap|diff)?|yaw|pitch|roll|race|ethnicity|gender|sex|group|model|dataset|split|pair(id)?)[12ab]?"
)
_SAMPLE_SIZE = 100  # cells sampled to infer a column's type


def is_pair_column_name(name: str) -> bool:
    """Return whether `name` is a conventional column name of a pair table."""
    patterns = (
        GENUINE_FLAG_NAME_PATTERN,
        _DECISION_NAME_PATTERN,
        _SCORE_NAME_PATTERN,
        _FOLD_NAME_PATTERN,
        _KEY_NAME_PATTERN,
    )
    return any(pattern.fullmatch(normalise_name(name)) for pattern in patterns) and parse_genuine_flags([name]) is None


def create_pair_limit_error(name: object) -> MegabenchError:
    return MegabenchError(
        f"{name} is over the limit of {MAX_PAIRS:,} pairs. In Python, megabench.roc takes any number."
    )


def parse_genuine_flags(cells: Iterable[str]) -> Array | None:
    """Return whether each pair is genuine, or None if `cells` are not flags such as 1 and 0."""
    cells = list(cells)
    if len(values := set(cells)) > _MAX_FLAG_VALUES:
        return None
    normalised_cells = {
        cell: _normalise_integer(cell) if is_integer(cell) else re.sub(r"[\s_-]", "", cell).lower() for cell in values
    }
    for genuine, impostor in _FLAG_SPELLINGS:
        if set(normalised_cells.values()) <= {genuine, impostor}:
            return np.array([normalised_cells[cell] == genuine for cell in cells], bool)
    return None


def _normalise_integer(cell: str) -> str:
    return cell if cell.isdigit() else str(int(float(cell.replace(",", "."))))


@dataclass(eq=False)
class _Column:
    index: int
    name: str
    cells: list[str]

    def has_name(self, *patterns: re.Pattern[str]) -> bool:
        return any(pattern.fullmatch(normalise_name(self.name)) for pattern in patterns)

    @cached_property
    def flags(self) -> Array | None:
        return None if self.has_name(_SCORE_NAME_PATTERN) else parse_genuine_flags(self.cells)

    @cached_property
    def sample(self) -> list[str]:
        return self.cells[:: 1 + len(self.cells) // _SAMPLE_SIZE]


class PairColumns:
    """The columns of a pair table, by role.

    `role` applies to a table's only column, or to the column that FILE:NAME selects: `Role.LABEL` for flags, or
    `Role.SCORE`.
    """

    def __init__(self, table: StringTable, role: Role) -> None:
        self.table = table
        columns = [_Column(index, table.names[index], cells) for index, cells in enumerate(table.columns)]
        selected_index = 0 if len(columns) == 1 else table.selected_indices.get(role)
        self._selected_columns = {} if selected_index is None else {role: [columns[selected_index]]}
        self._fold_columns = [column for column in columns if column.has_name(_FOLD_NAME_PATTERN)]
        reserved_indices = {selected_index, *(column.index for column in self._fold_columns)}
        unassigned_columns = [
            columns[index]
            for index in table.data_indices
            if index not in reserved_indices and any(table.columns[index])
        ]
        self._flag_columns = [
            column
            for column in unassigned_columns
            if column.flags is not None or column.has_name(GENUINE_FLAG_NAME_PATTERN)
        ]
        non_flag_columns = [column for column in unassigned_columns if column not in self._flag_columns]
        self._key_columns = _find_key_columns(
            non_flag_columns, columns[:1] if table.has_row_index_column and not table.header else []
        )
        self._score_columns = self._selected_columns.get(Role.SCORE) or [
            column
            for column in non_flag_columns
            if is_numeric_column(column.sample) and not (len(self._key_columns) == 2 and column in self._key_columns)
        ]

    def find_genuine_flags(self, *, ignore_decisions: bool = False) -> Array | None:
        """Return whether each pair is genuine.

        `ignore_decisions` ignores a column that may hold a matcher's decisions.
        """
        named_columns = self._selected_columns.get(Role.LABEL) or [
            column for column in self._flag_columns if column.has_name(GENUINE_FLAG_NAME_PATTERN)
        ]
        fallback_columns = [
            column
            for column in self._flag_columns
            if not column.name or (column.has_name(_DECISION_NAME_PATTERN) and not ignore_decisions)
        ]
        if not (
            candidates := [column for column in named_columns if column.flags is not None]
            or named_columns
            or fallback_columns
        ):
            return None
        column = candidates[0]
        if column.flags is None:
            values = [repr(value[:40]) for value in dict.fromkeys(column.cells)]
            raise MegabenchError(
                f"{self.table.name}: {self.table.describe_column(column.index)} does not say which pairs are genuine, "
                f"as it has {format_list(values, len(values))}. Give each pair a 1 or a 0."
            )
        if not all(other.flags is not None and np.array_equal(other.flags, column.flags) for other in candidates):
            raise self._create_ambiguity_error("says which pairs are genuine", candidates, "--list ")
        if Role.LABEL not in self._selected_columns and not ignore_decisions and 0 < column.flags.mean() < 1:
            self._validate_ground_truth(column, column.flags)
        self._log_role("genuine flags", [column])
        return column.flags

    def find_scores(self) -> Array:
        """Return the only numeric column, or else the only one with a name such as `score`."""
        candidates = [
            column for column in self._score_columns if column.has_name(_SCORE_NAME_PATTERN)
        ] or self._score_columns
        if len(candidates) != 1 or (
            candidates[0].has_name(_METADATA_NAME_PATTERN) and Role.SCORE not in self._selected_columns
        ):
            raise self._create_ambiguity_error("holds the scores", candidates, "")
        self._log_role("scores", candidates)
        try:
            return parse_numbers(candidates[0].cells)
        except NumberError as error:
            raise MegabenchError(
                f"{self.table.name} has '{error.cell[:40]}' among its scores. Write NaN for a failed comparison."
            ) from None

    def find_keys(self, *, strict: bool = False) -> list[str] | None:
        """Return `keys`, and log their columns. With `strict`, more than two candidate columns are an error."""
        if strict and len(self._key_columns) > 2:
            column_descriptions = ", ".join(self.table.describe_column(column.index) for column in self._key_columns)
            raise MegabenchError(
                f"{self.table.name}: cannot identify the two key columns among {column_descriptions}. Name them "
                "'key1' and 'key2'."
            )
        self._log_role("keys", self._key_columns if self.keys else [])
        return self.keys

    @cached_property
    def keys(self) -> list[str] | None:
        """The two keys of each pair in turn."""
        if len(self._key_columns) != 2:
            return None
        keys = [key for pair in zip(*(column.cells for column in self._key_columns), strict=True) for key in pair]
        if "" in keys:
            raise MegabenchError(f"{self.table.name}: pair {keys.index('') // 2 + 1} has a blank key. Correct its row.")
        return list(map(_normalise_integer, keys)) if all(map(is_integer, keys)) else keys

    def find_folds(self) -> Array | None:
        if not self._fold_columns:
            return None
        if MISSING_VALUES.intersection(cells := self._fold_columns[0].cells):
            raise MegabenchError(f"{self.table.name} has pairs without a fold. Give each pair one.")
        fold_by_name = {name: fold for fold, name in enumerate(sorted(set(cells), key=lambda name: (len(name), name)))}
        self._log_role("folds", self._fold_columns[:1])
        return np.array([fold_by_name[cell] for cell in cells])

    def create_missing_flags_error(self, hint: str) -> MegabenchError:
        table = self.table
        return MegabenchError(
            f"{table.name} does not say which pairs are genuine. It has {table.describe_columns()}. {hint}."
        )

    def _validate_ground_truth(self, column: _Column, flags: Array) -> None:
        """Raise if `flags` look like a matcher's decisions.

        The evidence is that they equal a threshold on the scores, or contradict the identities in the keys. A column
        with a name such as `match` needs either; one with a name such as `same` needs both.
        """
        has_decision_name = column.has_name(_DECISION_NAME_PATTERN)
        evidence = (
            ["equals a threshold on the scores"]
            if any(_equals_thresholded_scores(flags, score_column) for score_column in self._score_columns)
            else []
        )
        if not (has_decision_name or evidence):
            return
        if (labels := self.keys and infer_labels_from_keys_or_file_names(self.keys)) and 0 < (
            is_same_label := compute_same_label_mask(labels)
        ).mean() < 1:
            if not (mismatch_count := np.count_nonzero(is_same_label != flags)):
                return
            evidence.append(f"contradicts the identities in the keys for {mismatch_count:,} pairs")
        elif not (has_decision_name and evidence):
            return
        raise MegabenchError(
            f"{self.table.name}: {self.table.describe_column(column.index)} {' and '.join(evidence)}, so it may be a "
            "matcher's decision. Pass the ground truth: --list FILE, or with --scores a table of key and identity as "
            f"--labels. If that column is the ground truth, pass --list {self._format_selector(column)}"
        )

    def _create_ambiguity_error(
        self, role_description: str, candidates: list[_Column], option_prefix: str
    ) -> MegabenchError:
        choices = " or ".join(option_prefix + self._format_selector(column) for column in candidates[:8])
        return MegabenchError(
            f"{self.table.name}: cannot identify the column that {role_description}. It has "
            f"{self.table.describe_columns()}. Pass {choices or f'{self.table.name}:NAME'}"
        )

    def _format_selector(self, column: _Column) -> str:
        return f"{self.table.name}:{column.name or column.index + 1}"

    def _log_role(self, role_description: str, columns: list[_Column]) -> None:
        if columns and len(self.table.columns) > 1:
            column_descriptions = " and ".join(self.table.describe_column(column.index) for column in columns)
            logger.info(f"{self.table.name}: {role_description} from {column_descriptions}.")


def _find_key_columns(columns: list[_Column], row_index_columns: list[_Column]) -> list[_Column]:
    """Return the candidate key columns: the first group with two or more, in the order of image paths, key-like names,
    other text and integers.
    """
    columns = [
        column
        for column in columns
        if not column.has_name(_DECISION_NAME_PATTERN, _SCORE_NAME_PATTERN, _METADATA_NAME_PATTERN)
    ]
    text_columns = [column for column in columns if not is_numeric_column(column.sample)]
    path_columns = [column for column in text_columns if any(map(IMAGE_PATH_PATTERN.search, column.sample))]
    integer_columns = [column for column in columns if all(map(is_integer, filter(None, column.cells)))]
    named_columns = [
        column for column in columns if column.has_name(_KEY_NAME_PATTERN) and column in text_columns + integer_columns
    ]
    named_path_columns = [column for column in path_columns if column in named_columns]
    # A key column may look like a row index.
    candidate_lists = (
        named_path_columns,
        path_columns,
        named_columns,
        text_columns,
        integer_columns,
        row_index_columns + integer_columns,
    )
    candidates = next((group for group in candidate_lists if len(group) >= 2), [])
    has_common_prefix = len({column.name[:-1] for column in candidates}) == 1  # img1 precedes img2 in any layout
    return sorted(candidates, key=lambda column: column.name) if has_common_prefix else candidates


def _equals_thresholded_scores(flags: Array, column: _Column) -> bool:
    """Return whether a threshold on the scores in `column` gives exactly `flags`."""
    try:
        scores = parse_numbers(column.cells)
    except NumberError:
        return False
    is_separated = any(np.fmin.reduce(scores[mask]) >= np.fmax.reduce(scores[~mask]) for mask in (flags, ~flags))
    return is_separated and not column.has_name(_METADATA_NAME_PATTERN)
