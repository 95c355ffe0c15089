"""A source of features in any format, and selections of its images."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from megabench.arrays import Array, is_on_gpu, to_numpy
from megabench.errors import MegabenchError, format_list, logger
from megabench.features import Features
from megabench.files import wrap_read_errors
from megabench.io.containers import FileMetadata
from megabench.io.feature_columns import (
    count_range_columns,
    find_numbered_series,
    resolve_column_range,
    select_feature_series,
)
from megabench.io.feature_directories import FeatureDirectory, PerImageStore
from megabench.io.formats import FileContents, open_feature_file, split_selector
from megabench.io.keys import Keys, find_ambiguous_entries, to_strings
from megabench.io.per_image_files import MISSING_CAUSE
from megabench.io.roles import Role, is_role_name
from megabench.io.shards import open_shards
from megabench.io.stores import ChangeDetectingStore, Failures, FileChangeDetector, InMemoryStore, Store, validate_shape
from megabench.io.tables import StringTable, load_table
from megabench.options.groups import ReadingOptions

ALL_ZEROS_CAUSE = "all zeros"
INVALID_VALUES_CAUSE = "NaN, infinite or out-of-range values"
LARGE_DIRECTORY_FILE_COUNT = 100_000  # these take about a second to read
BLOCK_VALUE_COUNT = 2 << 20  # 8 MB of float32
# Norms are squared, and the squares multiplied, in float64.
MAX_NORM = 1e70
MIN_NORM = 1e-70
FLOAT32_SQUARED_NORM_RANGE = (1e-30, 1e30)  # beyond these, a sum of squares in float32 may overflow or underflow


@dataclass
class ImageSelection:
    """An ordered selection of a store's images.

    The image at position n is row `rows[n]` of the store (-1 if it is absent), or row n if `rows` is None.
    """

    name: object
    store: Store
    keys: Keys | None
    rows: Array | None = None
    key_rows: Array | None = None  # each image's index in `keys`, if it differs from its position

    def __len__(self) -> int:
        return self.store.shape[0] if self.rows is None else len(self.rows)

    def get_store_rows(self, positions: Array) -> Array:
        return positions if self.rows is None else self.rows[positions]

    def get_names(self, positions: Array) -> list[str]:
        """Return the keys at `positions`, or row numbers if there are no keys."""
        if self.keys is None:
            return [f"row {row}" for row in self.get_store_rows(positions).tolist()]
        return self.keys.take(positions if self.key_rows is None else self.key_rows[positions])

    def read(self, positions: Array) -> tuple[Array, Failures]:
        """Return the features at `positions` as a NumPy array, and the failures by index in `positions`."""
        rows = self.get_store_rows(positions)
        failures = dict.fromkeys(np.flatnonzero(rows < 0).tolist(), MISSING_CAUSE)
        order = np.argsort(rows, kind="stable")[len(failures) :]
        if not len(order):
            return np.zeros((len(rows), self.store.shape[1]), np.float32), failures
        stored_values, store_failures = self.store.read(rows[order])
        values = to_numpy(stored_values)
        if failures or np.any(order[1:] < order[:-1]):
            ordered_values = np.zeros((len(rows), values.shape[1]), values.dtype)
            ordered_values[order] = values
            values = ordered_values
        return values, failures | {int(order[index]): cause for index, cause in store_failures.items()}

    def index_failures_by_name(self, failures: Failures) -> dict[str, str]:
        positions = sorted(failures)
        return dict(
            zip(self.get_names(np.array(positions, int)), (failures[position] for position in positions), strict=True)
        )


def validate_failures(
    source_name: object, cause_by_name: dict[str, str], failure_policy: str, hint: str = "Extract them again"
) -> None:
    """Raise one error that lists the images without features, unless `failure_policy` allows them."""
    if invalid_names := [name for name, cause in cause_by_name.items() if cause == INVALID_VALUES_CAUSE]:
        raise MegabenchError(
            f"{source_name} has {INVALID_VALUES_CAUSE} in {format_list(invalid_names, len(invalid_names))}. Extract "
            "them again."
        )
    if cause_by_name and failure_policy == "stop":
        lines = [f"{source_name}: {len(cause_by_name):,} of its images failed."]
        for cause, count in Counter(cause_by_name.values()).most_common(6):
            names = (name for name, image_cause in cause_by_name.items() if image_cause == cause)
            lines.append(f"  {count:,} {cause}: {format_list(names, count, 3)}")
        lines.append(f"{hint}; or --failed skip omits them, and --failed miss counts them as failures.")
        raise MegabenchError("\n".join(lines))


def find_failures(squared_norms: Array, read_failures: Failures, max_norm: float = MAX_NORM) -> Failures:
    """Return the cause for each row that cannot be scored, from the squared norms and the read failures."""
    failed_rows = np.flatnonzero(~((squared_norms >= MIN_NORM**2) & (squared_norms <= max_norm**2))).tolist()
    return {
        row: read_failures.get(row, ALL_ZEROS_CAUSE) if squared_norms[row] == 0 else INVALID_VALUES_CAUSE
        for row in failed_rows
    }


def read_validated_features(images: ImageSelection, positions: Array) -> tuple[Array, Failures]:
    """Return the features at `positions` as float32 or float64, and the failures by position."""
    features: Array = np.empty((len(positions), images.store.shape[1]), np.float32)
    failures = Failures()
    for block_indices in iterate_position_blocks(*features.shape):
        values, read_failures = images.read(positions[block_indices])
        with np.errstate(all="ignore"):
            if features.dtype == np.float32 and not np.can_cast(values.dtype, np.float32):
                float32_rows = features[: block_indices[0]]
                features = np.empty(features.shape)
                features[: block_indices[0]] = float32_rows
            block_slice = slice(block_indices[0], block_indices[-1] + 1)
            if len(block_indices) == len(positions):  # copy only if `values` is a view of the caller's data
                features = np.require(values, features.dtype, ("C", "O", "W"))
            else:
                features[block_slice] = values
            squared_norms = _compute_squared_norms(features[block_slice])
        failures |= {
            int(positions[block_indices[row]]): cause
            for row, cause in find_failures(squared_norms, read_failures).items()
        }
    return features, failures


def _compute_squared_norms(features: Array) -> Array:
    squared_norms = np.vecdot(features, features).astype(np.float64)
    is_out_of_range = ~(
        (squared_norms > FLOAT32_SQUARED_NORM_RANGE[0]) & (squared_norms < FLOAT32_SQUARED_NORM_RANGE[1])
    )
    squared_norms[is_out_of_range] = np.square(features[is_out_of_range], dtype=np.float64).sum(axis=1)
    return squared_norms


def iterate_position_blocks(row_count: int, dim: int) -> Iterator[Array]:
    """Yield the positions from 0 to `row_count`, in blocks of a few megabytes of features."""
    block_row_count = max(1, BLOCK_VALUE_COUNT // dim)
    return (np.arange(start, min(start + block_row_count, row_count)) for start in range(0, row_count, block_row_count))


@dataclass
class FeatureSource:
    """An array, a file or a directory. Keys and labels are read when they are first needed."""

    name: object
    contents: FileContents | None = None
    directory: FeatureDirectory | None = None
    external_keys: object = field(default=None, repr=False)
    label_level: int | None = None  # the directory level of a key that names its identity; 1 is the outermost

    @cached_property
    def store(self) -> Store:
        if self.contents:
            return self.contents.store
        assert self.directory
        return PerImageStore(self.directory, self.directory.file_names)

    @cached_property
    def keys(self) -> Keys | None:
        if self.directory:
            return self.directory.keys
        return self.row_keys and self.row_keys.validate_distinct()

    @cached_property
    def row_keys(self) -> Keys | None:
        """The key of each row of an array, not validated as distinct: keys may repeat if the rows are in pair order."""
        read_keys = self.contents and self.contents.text_readers.get(Role.KEY)
        if self._external_table is None:
            return Keys(read_keys(), self.name) if read_keys else None
        stored_keys = None
        with suppress(MegabenchError):  # the list may stand in for keys that are unreadable
            stored_keys = Keys(read_keys(), self.name) if read_keys else None
        self.validate_row_order()
        self._external_table.match_rows(None, self.store.shape[0])
        keys = self._external_table.get_keys()
        # The list may rename the rows, but not permute their keys.
        if stored_keys and (keys.hashes != stored_keys.hashes).any() and np.isin(keys.hashes, stored_keys.hashes).all():
            raise MegabenchError(
                f"{self.name} has its own keys, and {keys.name} lists them in another order. Omit the list."
            )
        return keys

    @cached_property
    def _external_table(self) -> StringTable | None:
        return None if self.external_keys is None else load_table(self.external_keys, "The list of keys")

    @property
    def key_table(self) -> StringTable | None:
        """The table that `external_keys` refers to, if it has other columns too."""
        table = self._external_table
        return None if table is None or table.key_index is None else table

    @cached_property
    def labels(self) -> list[str] | None:
        if self.contents and Role.LABEL in self.contents.text_readers:
            return list(self.contents.text_readers[Role.LABEL]())
        return None

    @property
    def has_row_order(self) -> bool:
        """Whether a list without keys can be matched to the rows by position."""
        return self.directory is None and self.store.has_row_order

    @property
    def metadata(self) -> FileMetadata:
        return self.contents.metadata if self.contents else FileMetadata()

    @property
    def synthetic(self) -> bool:
        return self.metadata.synthetic

    @property
    def skipped_count(self) -> int:
        """The number of failed images that were omitted when the file was packed."""
        return self.metadata.skipped_count

    def validate_row_order(self) -> None:
        """Raise unless a list can be matched to the rows by position."""
        if not self.has_row_order:
            raise MegabenchError(f"{self.name} has no row order for a list of keys. Store its keys in a column.")

    def select_all(self) -> ImageSelection:
        return ImageSelection(self.name, self.store, self.keys)

    def select(self, listed_keys: Keys) -> ImageSelection:
        """Return the images with `listed_keys`, in that order."""
        if not len(listed_keys):
            raise MegabenchError(f"{listed_keys.name} lists no images.")
        if self.directory and (names := self.directory.find_exact_file_names(listed_keys)):
            return ImageSelection(self.name, PerImageStore(self.directory, names, is_from_key_list=True), listed_keys)
        if self.keys is None:
            self.validate_row_order()
            if len(listed_keys) != self.store.shape[0]:
                raise MegabenchError(
                    f"{self.name} has {self.store.shape[0]:,} rows and no keys, so the {len(listed_keys):,} images of "
                    f"{listed_keys.name} cannot be found in it. Give its keys with --probe-keys or --gallery-keys."
                )
            return ImageSelection(self.name, self.store, listed_keys)
        rows = self.keys.locate(listed_keys).rows
        if np.all(rows < 0):
            raise MegabenchError(
                f"None of the images in {listed_keys.name} (such as {listed_keys.take([0])[0]}) is in {self.name} "
                f"(which has {self.keys.take([0])[0]}). Check that both describe the same image set."
            )
        if len(ambiguous_indices := find_ambiguous_entries(rows)):
            raise MegabenchError(
                f"{listed_keys.name} is ambiguous: "
                f"{format_list(listed_keys.take(ambiguous_indices[:5]), len(ambiguous_indices))} match the same keys "
                f"of {self.name}. Give the features keys with their directories."
            )
        return ImageSelection(self.name, self.store, listed_keys, rows)

    def suggest_packing(self, image_count: int) -> None:
        if self.directory and image_count >= LARGE_DIRECTORY_FILE_COUNT:
            logger.info(f"Tip: `megabench pack {self.name} OUT.h5` makes one file that later runs read much faster.")


def open_source(
    source_input: object, display_name: str, keys: object = None, options: ReadingOptions | None = None
) -> FeatureSource:
    """Open `source_input`: a path or PATH:NAME, an array, a tensor or `Features`.

    Messages use `display_name` if it has no path.
    """
    options = options or ReadingOptions()
    source = _create_source(source_input, display_name, keys, options)
    column_range = options.feature_columns
    # One run may combine a table with an array, which must then have as many columns as the range.
    is_table = source.contents is not None and source.contents.is_table
    if column_range and not is_table and count_range_columns(column_range) != source.store.shape[1]:
        raise MegabenchError(
            f"--feature-columns {column_range} selects columns of a table, but {source.name} is an array of "
            f"{source.store.shape[1]:,} values a row. Omit the option, or save only the feature columns."
        )
    if options.dim and source.contents and options.dim != source.store.shape[1]:
        hint = "select the features with --feature-columns FIRST:LAST" if is_table else "check the file"
        raise MegabenchError(
            f"--dim is {options.dim}, but {source.name} has {source.store.shape[1]} values a row. "
            f"Omit --dim, or {hint}."
        )
    return source


def _create_source(source_input: object, display_name: str, keys: object, options: ReadingOptions) -> FeatureSource:
    suffix, dim, column_range = options.ending, options.dim, options.feature_columns
    if not isinstance(source_input, Path):
        features = source_input if isinstance(source_input, Features) else Features(source_input)
        return FeatureSource(
            display_name,
            _wrap_features(features, display_name, column_range),
            external_keys=keys,
            label_level=options.label_level,
        )
    path, array_name = split_selector(source_input)
    contents = (
        open_shards(path, array_name, suffix, dim, column_range)
        if path.is_dir()
        else open_feature_file(path, array_name, dim, column_range)
    )
    if contents:
        if contents.role_message:
            logger.warning(contents.role_message)  # a warning, so that Python shows it too
        return FeatureSource(source_input, contents, external_keys=keys, label_level=options.label_level)
    if array_name:
        raise MegabenchError(f"{path} is a directory of per-image files, which has no array named '{array_name}'.")
    if keys is not None:
        raise MegabenchError(
            f"{source_input} is a directory, so its file names are its keys. To choose among them, give a list."
        )
    return FeatureSource(
        source_input, directory=FeatureDirectory(source_input, suffix), label_level=options.label_level
    )


def _wrap_features(features: Features, display_name: str, column_range: str | None) -> FileContents:
    is_table = hasattr(features.features, "columns")  # a DataFrame
    if is_table:
        index = getattr(features.features, "index", None)
        if features.keys is None and index is not None and index.inferred_type == "string" and index.is_unique:
            features = replace(features, keys=index)
        features = replace(features, features=_select_feature_columns(features.features, display_name, column_range))
    is_on_device = is_on_gpu(features.features)
    with wrap_read_errors(display_name, "an array"):
        values = features.features.detach() if is_on_device else to_numpy(features.features)
    shape = validate_shape(display_name, values.shape, np.float32 if is_on_device else values.dtype)
    store: Store = InMemoryStore(values.reshape(shape))
    if mapped_path := _find_mapped_file(values):
        store = ChangeDetectingStore(store, FileChangeDetector(mapped_path))
    contents = FileContents(store, metadata=FileMetadata(synthetic=features.synthetic), is_table=is_table)
    for role, raw_strings in ((Role.KEY, features.keys), (Role.LABEL, features.labels)):
        if raw_strings is not None:
            strings = to_strings(raw_strings)
            if len(strings) != shape[0]:
                raise MegabenchError(f"{display_name} has {len(strings):,} {role}s for {shape[0]:,} rows of features.")
            contents.text_readers[role] = strings.copy
    return contents


def _select_feature_columns(frame: Any, display_name: str, column_range: str | None) -> object:
    header = to_strings(list(frame.columns))
    if column_range:
        indices = resolve_column_range(display_name, header, column_range)
    else:
        series = find_numbered_series(header)
        non_role_indices = [index for index, name in enumerate(header) if not is_role_name(name)]
        indices = select_feature_series(display_name, header, series) if series else non_role_indices
        if excluded_names := [repr(header[index]) for index in sorted({*range(len(header))} - {*indices})]:
            raise MegabenchError(
                f"{display_name} has columns that do not seem to be features: "
                f"{format_list(excluded_names, len(excluded_names))}. Drop them or pass feature_columns='FIRST:LAST'; "
                "or if they are features, pass frame.to_numpy()."
            )
    return frame if indices == list(range(len(header))) else frame[[frame.columns[index] for index in indices]]


def _find_mapped_file(values: object) -> Path | None:
    """Return the file of a NumPy memmap or of a view of one, else None."""
    while isinstance(values, np.ndarray):
        if isinstance(values, np.memmap) and values.filename:
            values.flush()  # a delayed write would change the file's times during the run
            return Path(values.filename)
        values = values.base
    return None
