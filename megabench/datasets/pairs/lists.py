"""Reading a list of pairs in any format, and the features of its images."""

from collections.abc import Sized
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np

from megabench.arrays import Array
from megabench.datasets.labels import validate_spelling
from megabench.datasets.pairs import MAX_PAIRS, PairList, compute_same_label_mask
from megabench.datasets.pairs.columns import (
    GENUINE_FLAG_NAME_PATTERN,
    PairColumns,
    create_pair_limit_error,
    parse_genuine_flags,
)
from megabench.datasets.pairs.identities import attach_labels, find_first_occurrences, look_up_labels
from megabench.datasets.pairs.published import (
    has_two_line_layout,
    open_pair_text,
    read_agedb,
    read_cfp,
    read_published_pairs,
)
from megabench.errors import MegabenchError, logger
from megabench.files import READ_BLOCK_BYTES, open_text_stream, wrap_read_errors
from megabench.io.bin_sets import read_verification_bin
from megabench.io.formats import (
    is_text_file,
    is_verification_bin,
    list_array_names,
    read_array_shapes,
    read_columns,
    split_selector,
)
from megabench.io.keys import Keys, to_strings
from megabench.io.roles import Role, normalise_name
from megabench.io.sources import (
    FeatureSource,
    ImageSelection,
    iterate_position_blocks,
    read_validated_features,
    validate_failures,
)
from megabench.io.tables import StringTable, load_table
from megabench.io.text_syntax import is_row_index_sequence, replace_missing_with_blanks
from megabench.options.groups import FailurePolicy

REPEATED_ROW_TOLERANCE = 0.05  # relative to the norm; above the variation between batches in half precision


def read_pairs(raw_value: object, name: str = "The list of pairs") -> PairList:
    """Read a published list, a table of two keys and a genuine flag, or the flags alone."""
    if isinstance(raw_value, Path):
        path, column_name = split_selector(raw_value)
        if path.is_dir():
            return read_cfp(path)
        if path.is_file() and is_verification_bin(path):
            bin_set = read_verification_bin(path)
            return PairList(path, bin_set.pair_flags, digest=bin_set.digest)
        if "splits" in list_array_names(path):
            return read_agedb(path)
        validate_pair_count(raw_value)
        if is_text_file(path) and not column_name and (published_pairs := read_published_pairs(path)):
            return published_pairs
    table = load_pair_table(raw_value, name, Role.LABEL)
    columns = PairColumns(table, Role.LABEL)
    is_genuine = columns.find_genuine_flags()
    if is_genuine is None:
        raise columns.create_missing_flags_error("Give each pair a 1 or a 0, in a column named 'same'")
    return PairList(table.name, is_genuine, columns.find_keys(strict=True), fold_indices=columns.find_folds())


def load_pair_table(raw_value: object, name: str, role: Role) -> StringTable:
    """Load a file, a list of values or of rows, or a DataFrame. FILE:NAME chooses the column for `role`."""
    validate_pair_count(raw_value, name=name)
    if isinstance(raw_value, Path):
        path, column_name = split_selector(raw_value)
        if is_text_file(path):
            table = StringTable.from_text(open_pair_text(path))
            return table.select_column(column_name, role) if column_name else table
        if column_name and len(vectors := read_columns(raw_value, with_siblings=True) or {}) > 1:
            return StringTable(path, list(vectors.values()), list(vectors)).select_column(column_name, role)
    elif isinstance(raw_value, list | tuple) and raw_value and isinstance(raw_value[0], list | tuple):
        with wrap_read_errors(name, "a list of rows"):
            return StringTable(name, [to_strings(column) for column in zip(*raw_value, strict=True)])
    return load_table(raw_value, name, role)


def validate_pair_count(*sources: object, name: str = "The list of pairs") -> None:
    """Raise if `sources` have over `MAX_PAIRS` pairs in all. Files are counted in constant memory."""
    if sum(map(_count_pairs, sources)) > MAX_PAIRS:
        raise create_pair_limit_error(
            " with ".join(str(source) for source in sources if isinstance(source, Path)) or name
        )


def _count_pairs(raw_value: object) -> int:
    if not isinstance(raw_value, Path):
        return len(raw_value) if isinstance(raw_value, Sized) and getattr(raw_value, "shape", None) != () else 0
    path, array_name = split_selector(raw_value)
    if path.suffix.lower() == ".json":
        return _count_json_rows(path)
    if not is_text_file(path):
        shapes = read_array_shapes(path)
        return max((max(shape, default=0) for name, shape in shapes.items() if array_name in (None, name)), default=0)
    table = open_pair_text(path)
    with wrap_read_errors(path, "a list of pairs"), open_text_stream(path) as stream:
        row_count = sum(line.lstrip(' \t,;|"')[:1] not in "#\n" for line in islice(stream, len(table.preamble), None))
    return row_count // 2 if has_two_line_layout(table) else row_count


def _count_json_rows(path: Path) -> int:
    """Estimate the rows of a JSON table from its punctuation, since the parser does not stream."""
    punctuation_counts = np.zeros(3, np.int64)
    with wrap_read_errors(path, "JSON"), path.open("rb") as stream:
        while block := stream.read(READ_BLOCK_BYTES):
            punctuation_counts += [block.count(character) for character in b",[{"]
    item_count, child_count = int(punctuation_counts[0]) + 1, max(1, int(punctuation_counts[1:].sum()) - 1)
    return max(child_count, item_count // child_count)  # the children are the rows, or else the columns


def match_pairs_to_rows(pairs: PairList, name: object, row_count: int) -> PairList:
    """Return `pairs` for features whose rows 2n and 2n + 1 are pair n. Its flags may be one per image."""
    if pairs.keys is None and len(pairs) == row_count and _has_flag_per_image(pairs.is_genuine):
        return replace(
            pairs,
            is_genuine=pairs.is_genuine[::2],
            fold_indices=None if pairs.fold_indices is None else pairs.fold_indices[::2],
        )
    if 2 * len(pairs) != row_count:
        raise MegabenchError(
            f"{name} has {row_count:,} rows, and {pairs.name} has {len(pairs):,} pairs. Unless both have keys, "
            "there must be two rows for each pair, in the list's order."
        )
    return pairs


def _has_flag_per_image(is_genuine: Array) -> bool:
    return len(is_genuine) % 2 == 0 and bool((is_genuine[::2] == is_genuine[1::2]).all())


def create_pairs_from_labels(name: object, labels: list[str]) -> PairList:
    """Return the pairs of features whose rows 2n and 2n + 1 are pair n. `labels` are flags per pair or per row, or
    identities per row.
    """
    if (is_genuine := parse_genuine_flags(labels)) is not None:
        return PairList(name, is_genuine)
    validate_spelling(labels)
    # Any labelled set could be split into pairs. But a list of pairs is half genuine, and is not sorted by identity.
    is_sorted = labels == sorted(labels)
    if (
        len(labels) % 4
        or 4 * compute_same_label_mask(labels).sum() != len(labels)
        or is_sorted
        or not all(replace_missing_with_blanks(labels))
    ):
        raise MegabenchError(
            f"The labels of {name} are not those of rows in pair order, half of them genuine. Give the pairs with "
            "--list, or 1 or 0 for each pair with --labels. For every pair of a labelled set, use all-vs-all."
        )
    return PairList(name, compute_same_label_mask(labels), labels=labels)


@dataclass
class PairFeatures:
    pairs: PairList
    features: Array
    first_rows: Array  # in `features`, for each pair
    second_rows: Array
    is_failed: Array  # for each pair, whether either image has no features


def load_pair_features(
    source: FeatureSource, list_input: object, labels_input: object, failure_policy: FailurePolicy
) -> PairFeatures:
    pairs = _infer_pair_list(source, labels_input) if list_input is None else read_pairs(list_input)
    has_integer_keys = pairs.keys is not None and all(map(str.isdigit, pairs.keys))
    row_keys = list(source.row_keys or ()) if has_integer_keys else _get_row_keys(source)
    if source_digest := source.metadata.attributes.get("pairs_digest"):
        if pairs.digest not in ("", source_digest):
            raise MegabenchError(f"{source.name} was extracted from a file other than {pairs.name}. Omit --list.")
        pairs.digest = source_digest
    if pairs.keys and (row_keys or not source.has_row_order):
        first_occurrences, image_positions = find_first_occurrences(Keys(pairs.keys, pairs.name).hashes)
        images = _select_listed_images(
            source, row_keys, Keys((pairs.keys[index] for index in first_occurrences.tolist()), pairs.name)
        )
    elif source.has_row_order:
        if has_integer_keys and not is_row_index_sequence(pairs.keys or []):
            raise MegabenchError(
                f"{pairs.name} identifies images by number ({pairs.describe_pair(0)}), and {source.name} has no keys. "
                "If these are row numbers, pass --keys FILE with each row's number, as from `seq 0 "
                f"{source.store.shape[0] - 1}`. If rows 2n and 2n + 1 are pair n, pass the column of 1 and 0 as "
                f"--labels {pairs.name}:COLUMN in place of --list."
            )
        pairs = match_pairs_to_rows(pairs, source.name, source.store.shape[0])
        pairs = replace(pairs, keys=pairs.keys or row_keys)
        image_positions = np.arange(2 * len(pairs))
        images = ImageSelection(source.name, source.store, Keys(pairs.keys, pairs.name) if pairs.keys else None)
    else:
        raise MegabenchError(
            f"{pairs.name} has no keys, and a directory has no row order. Give a list of the pairs' images."
        )

    if list_input is not None and labels_input is not None:
        pairs = attach_labels(pairs, labels_input)
    elif pairs.labels is None and source.labels is not None and not source.directory:
        store_rows = images.get_store_rows(image_positions).tolist()
        pairs.labels = [source.labels[row] for row in store_rows] if min(store_rows) >= 0 else None

    features, failures = read_validated_features(images, np.arange(len(images)))
    validate_failures(source.name, images.index_failures_by_name(failures), failure_policy)
    first_rows, second_rows = image_positions.reshape(-1, 2).T
    is_failed = np.isin(first_rows, list(failures)) | np.isin(second_rows, list(failures))
    return PairFeatures(pairs, features, first_rows, second_rows, is_failed)


def _infer_pair_list(source: FeatureSource, labels_input: object) -> PairList:
    """Return the pairs of features whose rows 2n and 2n + 1 are pair n: from `labels_input`, or else from the file of
    `source`.
    """
    if labels_input is not None:
        table = load_pair_table(labels_input, "The list of labels", Role.LABEL)
        if len(table.data_indices) == 1:
            return create_pairs_from_labels(table.name, table.columns[table.data_indices[0]])
        if table.find_column(Role.LABEL) is not None and len(table) == source.store.shape[0]:
            keys = _get_row_keys(source)
            if keys and table.key_index is not None:
                return create_pairs_from_labels(table.name, look_up_labels(labels_input, keys, source.name))
            return create_pairs_from_labels(table.name, table.get_values(Role.LABEL, None, len(table)))
        pairs = read_pairs(labels_input)
        is_positional = Role.LABEL in table.selected_indices and source.has_row_order and not _get_row_keys(source)
        return replace(pairs, keys=None) if is_positional else pairs
    if source.metadata.pair_flags is not None:
        return PairList(source.name, source.metadata.pair_flags.astype(bool))
    if isinstance(source.name, Path) and not source.name.is_dir():
        path, _ = split_selector(source.name)
        flag_names = [
            name
            for name in list_array_names(path)
            if "same" in name.lower() and GENUINE_FLAG_NAME_PATTERN.fullmatch(normalise_name(name))
        ]
        if len(flag_names) == 1:
            logger.info(f"{path}: genuine flags from '{flag_names[0]}'.")
            return read_pairs(Path(f"{path}:{flag_names[0]}"))
    if source.labels is not None:
        return create_pairs_from_labels(source.name, source.labels)
    raise MegabenchError(
        f"{source.name} does not specify which pairs to score. Give them with --list; or if rows 2n and 2n + 1 are "
        "pair n, give 1 or 0 for each pair with --labels."
    )


def _get_row_keys(source: FeatureSource) -> list[str] | None:
    """Return the key of each row, or None if the keys are only row numbers, as in a .bin file."""
    keys = list(source.row_keys or ())
    return None if is_row_index_sequence(keys) else keys


def _select_listed_images(source: FeatureSource, row_keys: list[str] | None, listed_keys: Keys) -> ImageSelection:
    if row_keys is None or len(set(row_keys)) == len(row_keys):
        return source.select(listed_keys)
    row_by_key = {key: row for row, key in reversed(list(enumerate(row_keys)))}
    _validate_repeated_rows(source, row_keys, np.array([row_by_key[key] for key in row_keys]))
    matched_indices = Keys(row_by_key, source.name).validate_distinct().locate(listed_keys).rows
    rows = np.where(matched_indices >= 0, np.array(list(row_by_key.values()))[matched_indices], -1)
    return ImageSelection(source.name, source.store, listed_keys, rows)


def _validate_repeated_rows(source: FeatureSource, row_keys: list[str], first_rows: Array) -> None:
    """Raise if a row's features differ by more than rounding from those of the first row with its key."""
    images = ImageSelection(source.name, source.store, None)
    for rows in iterate_position_blocks(*source.store.shape):
        features, first_features = (
            images.read(selected_rows)[0].astype(np.float64) for selected_rows in (rows, first_rows[rows])
        )
        distances = np.linalg.norm(features - first_features, axis=1)
        for row in rows[distances > REPEATED_ROW_TOLERANCE * np.linalg.norm(first_features, axis=1)][:1]:
            raise MegabenchError(
                f"{source.name} has different features for the key {row_keys[row]} in rows {first_rows[row]} and "
                f"{row}. Give each image its own key; or, if rows 2n and 2n + 1 are pair n, pass 1 or 0 for each pair "
                "with --labels, in place of --list."
            )
