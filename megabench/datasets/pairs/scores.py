"""Scores of pairs, from any matcher, in place of features. NaN is a comparison that failed."""

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from megabench.arrays import Array, to_numpy
from megabench.datasets.labels import get_labels_at_level, validate_spelling
from megabench.datasets.pairs import PairList, compute_same_label_mask
from megabench.datasets.pairs.columns import PairColumns, parse_genuine_flags
from megabench.datasets.pairs.identities import attach_labels, infer_labels_from_keys_or_file_names, look_up_labels
from megabench.datasets.pairs.lists import load_pair_table, read_pairs, validate_pair_count
from megabench.errors import MegabenchError, format_list, logger
from megabench.files import wrap_read_errors
from megabench.io.formats import split_selector
from megabench.io.keys import Keys
from megabench.io.roles import Role
from megabench.io.tables import StringTable
from megabench.io.text_syntax import is_row_index_sequence

_DECIMAL_COMMA = re.compile(r"(.*\s)?[-+]?\d+,\d+([eE][-+]?\d+)?")


def read_scores(
    scores_input: object, list_input: object, labels_input: object, label_level: int | None = None
) -> tuple[PairList, Array]:
    """Return the pairs and their scores.

    `list_input` and `labels_input` take precedence over the flags in `scores_input`.

    `labels_input` is a table of key and identity, or a genuine flag for each pair.
    """
    table = _load_score_table(scores_input, "The scores", needs_flag_column=list_input is None and labels_input is None)
    columns = PairColumns(table, Role.SCORE)
    scores = columns.find_scores()
    if list_input is None and labels_input is not None and _has_row_per_pair(labels_input, columns.keys):
        list_input, labels_input = labels_input, None
    if list_input is not None:
        pairs = read_pairs(list_input)
        _reject_ambiguous_decimal_commas(table, pairs.is_genuine)
        keys = columns.find_keys(strict=pairs.keys is not None)
        rows = _match_score_rows(pairs, table.name, keys, scores)
        is_same_file = isinstance(list_input, Path) and split_selector(list_input)[0] == table.name
        flags = None if is_same_file else columns.find_genuine_flags(ignore_decisions=True)
        if flags is not None and (flags[rows] != pairs.is_genuine)[rows >= 0].any():
            raise MegabenchError(f"{table.name} and {pairs.name} differ on which pairs are genuine. Check their order.")
        pairs.is_positional = keys is None or pairs.keys is None
        pairs.keys = pairs.keys or keys
        if pairs.fold_indices is None and (fold_indices := columns.find_folds()) is not None:
            if (rows < 0).any():
                raise MegabenchError(
                    f"{table.name} has a fold column, but not every pair of {pairs.name}. Add the missing pairs, with "
                    "NaN as the score."
                )
            pairs.fold_indices = fold_indices[rows]
        return attach_labels(pairs, labels_input), np.where(rows >= 0, scores[rows], np.nan)
    keys = columns.find_keys()
    if labels_input is None and (flags := columns.find_genuine_flags()) is not None:
        return PairList(table.name, flags, keys, fold_indices=columns.find_folds()), scores
    if keys is None:
        raise columns.create_missing_flags_error(
            "Name a column 'same', or pass --list, or pass --genuine and --impostor"
        )
    if label_level is not None and labels_input is None:
        labels_input = dict(zip(keys, get_labels_at_level(keys, label_level, table.name), strict=True))
    pairs = _create_pairs_from_labels(table.name, keys, labels_input, columns.find_folds())
    key_hashes = Keys(keys, table.name).hashes
    has_two_different_images = key_hashes[::2] != key_hashes[1::2]
    if not has_two_different_images.all():
        logger.info(
            f"{table.name}: {np.count_nonzero(~has_two_different_images):,} scores of an image with itself are "
            "excluded."
        )
    return pairs.take(has_two_different_images), scores[has_two_different_images]


def _has_row_per_pair(labels_input: object, keys: list[str] | None) -> bool:
    """Return whether `labels_input` has a row for each pair, and not for each image."""
    if keys is None:
        return True
    table = load_pair_table(labels_input, "The list of labels", Role.LABEL)
    return len(table.data_indices) == 1 or PairColumns(table, Role.LABEL).keys == keys


def read_genuine_and_impostor_scores(genuine: object, impostor: object) -> tuple[PairList, Array]:
    validate_pair_count(genuine, impostor, name="The scores")
    scores, keys, folds = [], [], []
    for raw_value, pair_type in ((genuine, "genuine"), (impostor, "impostor")):
        table = _load_score_table(raw_value, f"The {pair_type} scores", needs_flag_column=False)
        columns = PairColumns(table, Role.SCORE)
        scores.append(columns.find_scores())
        keys.append(columns.find_keys())
        folds.append(columns.find_folds())
        flags = None
        with suppress(MegabenchError):  # a column named `label` may hold identities
            flags = columns.find_genuine_flags(ignore_decisions=True) if table.header else None
        if flags is not None and (flags != (pair_type == "genuine")).any():
            raise MegabenchError(
                f"{table.name} marks some of its pairs as not {pair_type}. Pass it as --scores, or remove them."
            )
    pairs = PairList(
        f"{genuine} and {impostor}" if isinstance(genuine, Path) and isinstance(impostor, Path) else "The scores",
        np.repeat([True, False], list(map(len, scores))),
        keys[0] and keys[1] and keys[0] + keys[1],
    )
    if len({None if indices is None else indices.max() for indices in folds}) > 1:
        raise MegabenchError(f"{pairs.name} have different numbers of folds. Give both the same folds, or neither.")
    if folds[0] is not None:
        pairs.fold_indices = np.r_[folds[0], folds[1]]
    return pairs, np.concatenate(scores)


def _load_score_table(raw_value: object, name: str, needs_flag_column: bool) -> StringTable:
    if not isinstance(raw_value, Path | list | tuple) and not hasattr(raw_value, "columns"):
        with wrap_read_errors(name, "an array"):
            values = to_numpy(raw_value)
        if values.ndim == 2:
            validate_pair_count(values, name=name)
            raw_value = values.tolist()
    table = load_pair_table(raw_value, name, Role.SCORE)
    if not len(table):
        raise MegabenchError(f"{table.name} has no scores. Write it again.")
    return _parse_decimal_commas(table, needs_flag_column) if isinstance(raw_value, Path) else table


def _parse_decimal_commas(table: StringTable, needs_flag_column: bool) -> StringTable:
    """Rejoin two columns that were split at a decimal comma, as in `0,78` or `1 0,78`."""
    if len(table.columns) != 2 or table.header or table.selected_indices or is_row_index_sequence(table.columns[0]):
        return table
    lines = list(map(",".join, zip(*table.columns, strict=True)))
    if not all(map(_DECIMAL_COMMA.fullmatch, lines)) or (needs_flag_column and " " not in lines[0]):
        return table
    if set(table.columns[0]) == {"1"}:
        raise _create_decimal_comma_error(table.name, lines[0])
    with wrap_read_errors(table.name, "a table of scores"):
        return replace(table, columns=list(map(list, zip(*map(str.split, lines), strict=True))))


def _reject_ambiguous_decimal_commas(table: StringTable, is_genuine: Array) -> None:
    """Raise if the integer parts of a single column of decimal-comma scores are the genuine flags, as in `1,532`."""
    cells = table.columns[0]
    if len(table.columns) == 1 and not table.header and all("," in cell for cell in cells):
        flags = parse_genuine_flags(cell.partition(",")[0] for cell in cells)
        if flags is not None and np.array_equal(flags, is_genuine):
            raise _create_decimal_comma_error(table.name, cells[0])


def _create_decimal_comma_error(name: object, line: str) -> MegabenchError:
    return MegabenchError(f"{name}: '{line}' may be one score, or a flag and a score. Use decimal points, or a header.")


def _match_score_rows(pairs: PairList, table_name: object, keys: list[str] | None, scores: Array) -> Array:
    """Return the row in `scores` of each of `pairs`, or -1. With keys on both sides, (a, b) also matches (b, a)."""
    score_count = len(scores)
    if keys is None or pairs.keys in (None, keys):
        if score_count != len(pairs):
            raise MegabenchError(
                f"{table_name} has {score_count:,} scores, and {pairs.name} has {len(pairs):,} pairs. Give a score "
                "for each."
            )
        return np.arange(score_count)
    scored_keys = list(dict.fromkeys(keys))
    index_by_key = {key: index for index, key in enumerate(scored_keys)}
    row_by_pair = {
        (index_by_key[second], index_by_key[first]): row for row, (first, second) in enumerate(_iterate_key_pairs(keys))
    }
    row_by_pair |= {
        (index_by_key[first], index_by_key[second]): row for row, (first, second) in enumerate(_iterate_key_pairs(keys))
    }
    last_rows = [row_by_pair[index_by_key[first], index_by_key[second]] for first, second in _iterate_key_pairs(keys)]
    if len(conflicting_rows := np.flatnonzero(~np.isclose(scores, scores[last_rows], atol=1e-5, equal_nan=True))):
        pair = " with ".join(keys[2 * conflicting_rows[0] : 2 * conflicting_rows[0] + 2])
        raise MegabenchError(f"{table_name} has two different scores for {pair}. Keep one.")
    scored_key_indices = (
        Keys(scored_keys, table_name).validate_distinct().locate(Keys(pairs.keys or [], pairs.name)).rows
    )
    rows = np.array(
        [row_by_pair.get((first, second), -1) for first, second in scored_key_indices.reshape(-1, 2).tolist()]
    )
    if (rows < 0).all():
        examples = format_list(map(pairs.describe_pair, range(len(pairs))), len(pairs), 1)
        raise MegabenchError(
            f"{table_name} has none of the pairs of {pairs.name}: {examples}. Check that they belong together."
        )
    return rows


def _iterate_key_pairs(keys: list[str]) -> zip[tuple[str, str]]:
    return zip(keys[::2], keys[1::2], strict=True)


def _create_pairs_from_labels(
    table_name: object, keys: list[str], labels_input: object, fold_indices: Array | None
) -> PairList:
    labels = (
        infer_labels_from_keys_or_file_names(keys)
        if labels_input is None
        else look_up_labels(labels_input, keys, table_name)
    )
    if labels is None:
        raise MegabenchError(
            f"{table_name} does not say which pairs are genuine, and its keys (such as {keys[0]}) do not name "
            "identities. Add a column named 'same', or give --labels a table of key and label."
        )
    if labels_input is None:
        validate_spelling(labels)
        logger.info(f"{table_name}: a pair is genuine if its keys name one identity, as {keys[0]} names {labels[0]}.")
    return PairList(table_name, compute_same_label_mask(labels), keys, labels, fold_indices)
