"""The role of a column or an array, as its name indicates."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from itertools import islice

from megabench.errors import MegabenchError, logger
from megabench.io.keys import IMAGE_EXTENSION, IMAGE_EXTENSION_REGEX

NUMBER_PATTERN = r"[-+]?(?:[0-9]+(?:[.,][0-9]*)?|[.,][0-9]+)(?:[eE][-+]?[0-9]+)?"
_NUMBER_REGEX = re.compile(NUMBER_PATTERN)
IMAGE_PATH_PATTERN = re.compile(rf"{IMAGE_EXTENSION}$|^(?!\d+/\d+/\d+(?: |$))\S*[/\\](?!A$)")  # but not a date or N/A
SAMPLE_SIZE = 50_000  # values of a column: enough to contain a repeat among a million shuffled labels


class Role(StrEnum):
    KEY = "key"
    LABEL = "label"
    SESSION = "session"
    GROUP = "group"  # any attribute
    SCORE = "score"  # of a pair


# In order of precedence. Names are compared in lower case, without spaces, punctuation or a final s.
_NAME_PATTERNS: dict[Role, tuple[str, ...]] = {
    Role.KEY: (
        "key",
        "path",
        "(file|image|img|rel|relative|full)path",
        "file|filename|fname",
        "(image|img)(name|file)?",
    ),
    Role.LABEL: (
        "label",
        "identity|identitie",
        "subject(id)?",
        "person(id)?",
        "class(e|id)?",
        "(true|face)?(label|identity|subject|person|class|celebrity|speaker|user)(id|name|no|number|index|idx)?",
        "target|gnd|pid|lbl|lab|ytrue",
    ),
    Role.SESSION: ("session(id|name|no|number)?",),
}
# These may name a column of labels, or one of image names or numbers.
_AMBIGUOUS_LABEL_NAMES = ("id", "name")


_IDENTIFIER_NAME_PATTERN = re.compile(
    r"^$|id|index|key|name|n[or]|num|row|im(a?g)|face|photo|file|sample", re.IGNORECASE
)

# Words that say which set an array belongs to, as in X_train and gallery_ids.
SET_NAME_PATTERN = re.compile(
    r"train(?:ing)?|test(?:ing)?|(?:retrie|e)?val(?:id(?:ation)?|uation)?(?!u)|probe|query|gallery|enrol+ed|distractor"
)
_IGNORED_AFFIXES = re.compile(r"^(all|known|face)+|(list|array)$")


@dataclass
class Column:
    """A column of a table, or an array with a value for each row."""

    name: str  # blank if it has none
    selector: str  # the NAME that selects it in FILE:NAME
    read_cells: Callable[[], Iterable[str]]

    @cached_property
    def sample(self) -> list[str]:
        return list(islice(self.read_cells(), SAMPLE_SIZE))

    @cached_property
    def has_paths(self) -> bool:
        return 2 * sum(bool(IMAGE_PATH_PATTERN.search(cell)) for cell in self.sample[:100]) > len(self.sample[:100])

    @property
    def has_file_names(self) -> bool:
        return bool(self.sample) and all(map(IMAGE_EXTENSION_REGEX.search, self.sample[:100]))

    @property
    def has_non_integer_numbers(self) -> bool:
        return all(map(is_number, self.sample[:100])) and not all(map(is_integer, self.sample[:100]))

    @cached_property
    def is_unique(self) -> bool:
        return len(set(self.sample)) == len(self.sample)

    @property
    def may_identify_rows(self) -> bool:
        """Whether it is text, or numbers without the name of a quantity such as `age`."""
        return not all(map(is_number, self.sample[:100])) or bool(_IDENTIFIER_NAME_PATTERN.search(self.name))

    def has_role_name(self, role: Role, *, allow_ambiguous: bool = False) -> bool:
        return bool(find_role_name_indices([strip_name_affixes(self.name)], role, allow_ambiguous=allow_ambiguous))


def find_key_column(columns: list[Column], identifier_columns: list[Column]) -> Column | None:
    """Return the key column, or None.

    In order of precedence: one with a key's name, one of image paths, and the first unique one of `identifier_columns`.
    """
    named_columns = [
        columns[index]
        for index in find_role_name_indices([strip_name_affixes(column.name) for column in columns], Role.KEY)
    ]
    if named_columns:
        return named_columns[0]
    unassigned_columns = [
        column for column in columns if not column.has_role_name(Role.LABEL) and not column.has_role_name(Role.SESSION)
    ]
    # DeepFace names its paths `identity`.
    candidates = (
        [column for column in unassigned_columns + columns if column.has_file_names]
        or [column for column in unassigned_columns if column.has_paths]
        or [
            column
            for column in identifier_columns
            if column in unassigned_columns and column.is_unique and not column.has_non_integer_numbers
        ]
    )
    return next(iter(candidates), None)


def find_role_column(source: object, columns: list[Column], role: Role) -> Column | None:
    """Return the column of labels or sessions: by its name; else `id` or `name`; else the only unnamed column.

    Raises:
        MegabenchError: Two columns have names for `role`, and group the rows differently.
    """
    candidates = [
        columns[index]
        for index in find_role_name_indices([strip_name_affixes(column.name) for column in columns], role)
    ]
    if not candidates:
        candidates = [column for column in columns if column.has_role_name(role, allow_ambiguous=True)]
    if not candidates:
        unnamed_columns = [column for column in columns if not column.name and not column.has_non_integer_numbers]
        # Two text columns may be one name that was split at a space.
        text_column_count = sum(not all(map(is_number, column.sample[:1])) for column in unnamed_columns)
        return (
            unnamed_columns[0]
            if unnamed_columns and text_column_count <= 1 and not _find_conflicting_column(unnamed_columns)
            else None
        )
    if conflicting_column := _find_conflicting_column(candidates):
        raise MegabenchError(
            f"{source} has two candidates for the {role}s, '{candidates[0].selector}' and "
            f"'{conflicting_column.selector}', which group the images differently. Pass --{role}s "
            f"{source}:{candidates[0].selector} or --{role}s {source}:{conflicting_column.selector}, or rename one."
        )
    return candidates[0]


def _find_conflicting_column(columns: list[Column]) -> Column | None:
    return next((other for other in columns[1:] if not have_same_grouping(columns[0].sample, other.sample)), None)


def have_same_grouping(first: Iterable[str], second: Iterable[str]) -> bool:
    """Return whether two lists of equal length partition the rows identically, however they spell the groups."""
    pairs = set(zip(first, second, strict=True))
    return len(pairs) == len({pair[0] for pair in pairs}) == len({pair[1] for pair in pairs})


def strip_name_affixes(name: str) -> str:
    """Return the part of `name` that indicates a role: 'labels' for set/all_train_Labels."""
    normalised_name = normalise_name(name.rpartition("/")[2])
    return _IGNORED_AFFIXES.sub("", SET_NAME_PATTERN.sub("", normalised_name)) or normalised_name


def normalise_name(name: str) -> str:
    """Return `name` in lower case, without spaces or punctuation."""
    return re.sub(r"[\W_]", "", name).lower()


def find_role_name_indices(names: Sequence[str], role: Role, *, allow_ambiguous: bool = False) -> list[int]:
    """Return the indices of the `names` that indicate `role`, in order of precedence.

    With `allow_ambiguous`, `id` and `name` indicate labels.
    """
    normalised_names = list(map(normalise_name, names))
    patterns = _NAME_PATTERNS.get(role, ()) + (_AMBIGUOUS_LABEL_NAMES if allow_ambiguous and role == Role.LABEL else ())
    indices = (
        index
        for pattern in patterns
        for index, name in enumerate(normalised_names)
        if re.fullmatch(f"({pattern})s?", name)
    )
    return list(dict.fromkeys(indices))


def is_role_name(name: str) -> bool:
    """Return whether `name` is a conventional name for keys, labels or sessions."""
    return name != "target" and any(
        find_role_name_indices([name], role, allow_ambiguous=True) for role in _NAME_PATTERNS
    )


def is_placeholder_name(name: str) -> bool:
    """Return whether `name` is what pandas, R or NumPy call an unnamed column."""
    return bool(re.fullmatch(r"|[xyX]|[VX]\d+|Unnamed: \d+|arr_\d+", name))


def normalise_header(names: Sequence[str]) -> list[str]:
    """Return `names` with a blank for each placeholder or column number."""
    return ["" if is_placeholder_name(name) or name.isdigit() else name for name in names]


def log_roles(source: object, column_by_role: Mapping[Role, str]) -> None:
    """Log which column or array of `source` has each role."""
    logger.info(f"{source}: " + ", ".join(f"{role}s from {column}" for role, column in column_by_role.items()) + ".")


def is_number(cell: str) -> bool:
    """Return whether `cell` is a finite number, with a decimal point or a decimal comma."""
    return bool(_NUMBER_REGEX.fullmatch(cell))


def is_integer(cell: str) -> bool:
    """Return whether `cell` is an integer in any notation, such as `7`, `7.0` or `7.000e+00`."""
    return is_number(cell) and parse_number(cell).is_integer()


def parse_number(cell: str) -> float:
    """Convert one cell for which `is_number` holds."""
    return float(cell.replace(",", "."))
