"""The lists of LFW, RFW, CPLFW, CALFW, CFP and AgeDB, each in its own layout."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from megabench.datasets.pairs import PairList
from megabench.datasets.pairs.columns import GENUINE_FLAG_NAME_PATTERN, is_pair_column_name, parse_genuine_flags
from megabench.errors import MegabenchError, logger
from megabench.files import wrap_read_errors
from megabench.io.roles import IMAGE_PATH_PATTERN, is_number, is_role_name, normalise_name
from megabench.io.text_reader import TextTable, open_table
from megabench.io.text_syntax import Row, is_row_index_sequence

_CFP_KEY_COMPONENT_COUNT = 3  # identity, pose and number: every identity has a frontal/01.jpg
_LFW_ROW = re.compile(r"(?!\d+\t)[^\t]+\t0*[1-9]\d*\t((?!\d+\t)[^\t]+\t)?0*[1-9]\d*")


def open_pair_text(path: Path) -> TextTable:
    """Open a list of pairs or scores. A single column is split at spaces if its last sampled row has a number or a flag
    among its words.
    """
    table = open_table(path, is_column_name=lambda name: is_pair_column_name(name) or is_role_name(name))
    words = table.sample_rows[-1][0].split() if table.sample_rows and table.column_count == 1 else []
    if len(words) > 1 and any(is_number(word) or parse_genuine_flags([word]) is not None for word in words):
        table = open_table(path, is_column_name=is_pair_column_name, spaces_in_cells=False)
    names = list(filter(None, table.header or ()))
    if _is_lfw_row(names) or (all(map(str.isdigit, names)) and not is_row_index_sequence(names)):
        # `open_table` takes a first row such as `10 300` or `Ann 1 2` as a header. In a list of pairs it is data.
        preamble = "".join(table.preamble).rstrip().splitlines(keepends=True)[:-1]
        table = replace(table, header=None, preamble=preamble, sample_rows=[table.header or [], *table.sample_rows])
    if not table.sample_rows:
        raise MegabenchError(f"{path} has no rows. Write it again.")
    return table


def has_two_line_layout(table: TextTable) -> bool:
    """Return whether each row is an image and a number, as in CPLFW and CALFW."""
    row = list(filter(None, table.sample_rows[-1]))
    return len(row) == 2 and bool(IMAGE_PATH_PATTERN.search(row[0])) and row[1].isdigit()


def read_published_pairs(path: Path) -> PairList | None:
    """Read a list in the layout of LFW or CPLFW. Return None for any other."""
    table = open_pair_text(path)
    if has_two_line_layout(table):
        return _parse_cplfw(path, _read_rows(path))
    has_flags = any(GENUINE_FLAG_NAME_PATTERN.fullmatch(normalise_name(name)) for name in table.header or ())
    if has_flags or 2 * sum(map(_is_lfw_row, table.sample_rows)) <= len(table.sample_rows):
        return None
    rows = _read_rows(path)
    if kaggle_match := re.fullmatch(r"(?:mis)?(matchpairs.*)", path.name):  # Kaggle's LFW has a file for each class
        paths = [path.with_name(kaggle_match[1]), path.with_name(f"mis{kaggle_match[1]}")]
        if all(map(Path.is_file, paths)):
            logger.info(f"Genuine pairs from {paths[0]}, impostor pairs from {paths[1]}.")
            rows = _read_rows(paths[0]) + _read_rows(paths[1])
    pairs = _parse_lfw(path, [row for row in rows if "imagenum1" not in row])  # joined files repeat the header
    if pairs.is_genuine.all() or not pairs.is_genuine.any():
        raise MegabenchError(
            f"{path} has only {'genuine' if pairs.is_genuine[0] else 'impostor'} pairs in LFW's layout. Concatenate "
            "the lists of genuine and impostor pairs into one file."
        )
    return pairs


def _read_rows(path: Path) -> list[Row]:
    rows = (list(filter(None, row)) for row in open_pair_text(path).iterate_rows())
    return [row[0].split() if len(row) == 1 else row for row in rows]


def _is_lfw_row(row: Row) -> bool:
    return bool(_LFW_ROW.fullmatch("\t".join(filter(None, row))))


def _parse_lfw(path: Path, rows: list[Row]) -> PairList:
    """Parse LFW's rows: `name i j` is genuine, and `name i other j` is an impostor pair.

    An optional first row gives the fold count and half the fold size.
    """
    header_counts = list(map(int, rows.pop(0))) if len(rows[0]) <= 2 and all(map(str.isdigit, rows[0])) else []
    keys = []
    for row in rows:
        first_name, first_number, second_name, second_number = (
            [*row[:2], row[0], row[2]] if len(row) == 3 else (row + [""] * 4)[:4]
        )
        if len(row) > 4 or not (first_number.isdecimal() and second_number.isdecimal()):
            raise _create_row_error(path, row, "'name 1 2' or 'name 1 other 2'")
        keys += [
            f"{first_name}/{first_name}_{int(first_number):04}.jpg",
            f"{second_name}/{second_name}_{int(second_number):04}.jpg",
        ]
    pairs = PairList(path, np.array([len(row) == 3 for row in rows]), keys)
    if header_counts and len(pairs) != 2 * np.prod(header_counts, dtype=float):
        raise MegabenchError(
            f"{path} has {len(pairs):,} pairs, and its first line says {' x '.join(map(str, header_counts))} of each "
            "type. Copy the list again. To exclude the pairs of missing images, keep them in it and use --failed "
            "skip."
        )
    if len(header_counts) == 2 and header_counts[0] > 1:
        pairs.fold_indices = np.arange(len(pairs)) // (2 * header_counts[1])
    return pairs


def _parse_cplfw(path: Path, rows: list[Row]) -> PairList:
    """Parse two `image number` rows per pair. The number is 0 for an impostor pair; else 1, or CALFW's fold."""
    for index, row in enumerate(rows):
        if len(row) != 2 or not row[1].isdecimal() or (index % 2 and row[1] != rows[index - 1][1]):
            raise _create_row_error(path, row, "an image and a number, which is the same on the two lines of a pair")
    if len(rows) % 2:
        raise _create_row_error(path, rows[-1], "followed by its pair's second image")
    fold_numbers = np.array([min(int(row[1]), len(rows)) for row in rows[::2]])
    pairs = PairList(path, fold_numbers > 0, [row[0] for row in rows])
    if (fold_count := fold_numbers.max()) > 1:
        pairs.fold_indices = fold_numbers - 1
        for fold_index, impostor_indices in enumerate(np.array_split(np.flatnonzero(fold_numbers == 0), fold_count)):
            pairs.fold_indices[impostor_indices] = fold_index
    return pairs


def read_cfp(directory: Path) -> PairList:
    """Read CFP's frontal-profile pairs from its Protocol directory or the parent; or frontal pairs from Split/FF."""
    candidate_directories = (directory / "Protocol/Split/FP", directory / "Split/FP", directory / "FP", directory)
    split_directory = next(
        (
            candidate_directory.resolve()
            for candidate_directory in candidate_directories
            if any(candidate_directory.glob("*/same.txt"))
        ),
        None,
    )
    if split_directory is None:
        raise MegabenchError(
            f"{directory} is a directory, but not CFP's Protocol directory. Give a file that lists the pairs."
        )
    frontal_keys_by_number = _read_cfp_keys_by_number(split_directory.parents[1] / "Pair_list_F.txt")
    second_keys_by_number = (
        frontal_keys_by_number
        if split_directory.name == "FF"
        else _read_cfp_keys_by_number(split_directory.parents[1] / "Pair_list_P.txt")
    )
    keys: list[str] = []
    genuine = []
    fold = []
    for fold_index, genuine_path in enumerate(sorted(split_directory.glob("*/same.txt"))):
        for path in (genuine_path, genuine_path.with_name("diff.txt")):
            rows = _read_rows(path)
            for row in rows:
                if len(row) != 2 or row[0] not in frontal_keys_by_number or row[1] not in second_keys_by_number:
                    raise _create_row_error(path, row, "two numbers of images in the Pair_list files")
                keys += [frontal_keys_by_number[row[0]], second_keys_by_number[row[1]]]
            genuine += [path == genuine_path] * len(rows)
            fold += [fold_index] * len(rows)
    return PairList(directory, np.array(genuine), keys, fold_indices=np.array(fold))


def _read_cfp_keys_by_number(path: Path) -> dict[str, str]:
    rows = _read_rows(path)
    return {row[0]: "/".join(row[-1].replace("\\", "/").split("/")[-_CFP_KEY_COMPONENT_COUNT:]) for row in rows}


def read_agedb(path: Path) -> PairList:
    """Read AgeDB's `splits`: for each fold, 2 x n records that start with an image name, and n flags of 1 or -1."""
    from megabench.io.matlab_files import load_variables

    keys: list[str] = []
    genuine = []
    with wrap_read_errors(path, "AgeDB's list of pairs"):
        for split in np.ravel(np.asarray(load_variables(path, squeeze_me=True)["splits"])):
            records, raw_flags = split.item()[:2]
            names = [str(record.item()[0]).strip() for record in np.ravel(records, order="F")]
            flags = parse_genuine_flags(map(str, np.ravel(raw_flags).tolist()))
            if flags is None or len(names) != 2 * len(flags):
                raise MegabenchError(f"{path} has a split without a 1 or -1 for each pair. Copy it again.")
            keys += [f"{name}.jpg" for name in names]
            genuine.append(flags)
        fold = np.repeat(np.arange(len(genuine)), list(map(len, genuine)))
        return PairList(path, np.concatenate(genuine), keys, fold_indices=fold)


def _create_row_error(path: Path, row: Row, expected: str) -> MegabenchError:
    return MegabenchError(
        f"{path}: the row '{' '.join(row)[:80]}' is not {expected}. Correct it, or copy the list again."
    )
