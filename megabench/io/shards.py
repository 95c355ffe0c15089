"""A directory of numbered arrays, which are one set of features when concatenated."""

import os
import re
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from megabench.errors import MegabenchError, format_list
from megabench.files import wrap_read_errors
from megabench.io.containers import FileMetadata
from megabench.io.formats import ARRAY_SUFFIXES, FileContents, open_feature_file
from megabench.io.per_image_files import (
    NOT_A_VECTOR_CAUSE,
    TOO_LARGE_CAUSE,
    UnreadableFileError,
    is_non_feature_file,
    read_feature_file,
)
from megabench.io.roles import Role
from megabench.io.stores import ConcatenatedStore

# The last number in a name, except for a total after 'of', as in part-3-of-12.npy.
_NUMBERED_NAME = re.compile(r"(?P<before>.*?)(?P<number>\d+)(?P<after>(?:\D*of\D*(?P<total>\d+))?\D*\.\w+)")
# Spark, PyArrow and Delta Lake name files by a job's UUID, and skip the numbers of empty tasks.
_UUID = re.compile(r"[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}")
_CONTENT_HASH = re.compile(r"-[0-9a-f]{16}(?=\.parquet$)")  # Hugging Face
_HEXADECIMAL_INDEX = re.compile(r"[0-9a-f]{8}\.parquet")  # Polars
SAMPLED_FILE_COUNT = 3  # files that are opened to distinguish shards from per-image files; one may be corrupt
MIN_ROW_NUMBERING_STEP = 100  # if shard 0 is followed by this number or more, each number is a first row's index


class ShardFile(NamedTuple):
    number: int
    name: str
    name_pattern: str  # the name with N for its number
    total_count: int | None


def open_shards(
    root: Path, array_name: str | None, suffix: str | None, dim: int | None, column_range: str | None
) -> FileContents | None:
    """Open the shards in `root`, or return None if it holds per-image files. `array_name` is as in FILE:NAME."""
    with wrap_read_errors(root, "a directory"), os.scandir(root) as entries:
        is_file_by_name = {entry.name: entry.is_file() for entry in entries if entry.name[0] != "."}
    names = sorted(name for name in is_file_by_name if is_file_by_name[name] and name.endswith(suffix or ""))
    if _is_parquet_dataset_with_number_gaps(
        root, names, [name for name in is_file_by_name if "=" in name and not is_file_by_name[name]]
    ):
        return open_feature_file(root, array_name, dim, column_range)
    shard_files = _list_shard_files(root, names, is_raw=dim is not None)
    paths = [root / shard_file.name for shard_file in shard_files]
    if not paths:
        return None
    if paths[0].suffix == ".parquet" and len(paths) == sum(1 for _ in root.rglob("[!._]*.parquet")):
        return open_feature_file(root, array_name, dim, column_range)
    shards = [open_feature_file(path, array_name, dim, column_range) for path in paths]
    first_shard = shards[0]
    for path, shard in zip(paths, shards, strict=True):
        if (
            shard.store.shape[1] != first_shard.store.shape[1]
            or shard.text_readers.keys() != first_shard.text_readers.keys()
        ):
            raise MegabenchError(
                f"The shards {paths[0]} {first_shard.store.shape} and {path} {shard.store.shape} differ in "
                "dimension, or in whether they have keys and labels. Write them again with the same arrays."
            )
    for shard_file, next_file, shard in zip(shard_files, shard_files[1:], shards, strict=False):
        if next_file.number - shard_file.number > shard.store.shape[0]:  # possible only if numbered by first row
            raise _create_gap_error(root, shard_file.name_pattern, shard_file.number + shard.store.shape[0])
    for unnumbered_path in sorted(set(root.rglob(f"[!.]*{paths[0].suffix}")) - set(paths)):
        if (
            unnumbered_path.name.endswith(suffix or "")
            and _read_dimension(unnumbered_path, array_name, dim) == first_shard.store.shape[1]
        ):
            raise MegabenchError(
                f"{unnumbered_path} looks like a shard of {root}, but is not numbered as one. Number or move it."
            )

    def iterate_strings(role: Role) -> chain[str]:
        return chain.from_iterable(shard.text_readers[role]() for shard in shards)

    metadata = FileMetadata(
        synthetic=any(shard.metadata.synthetic for shard in shards),
        skipped_count=sum(shard.metadata.skipped_count for shard in shards),
        attributes=first_shard.metadata.attributes,
    )
    store = ConcatenatedStore([shard.store for shard in shards])
    return FileContents(
        store,
        {role: partial(iterate_strings, role) for role in first_shard.text_readers},
        metadata,
        first_shard.role_message,
        first_shard.inferred_labels_name,
        first_shard.is_table,
    )


def _is_parquet_dataset_with_number_gaps(root: Path, filenames: list[str], hive_directory_names: list[str]) -> bool:
    """Return whether `root` is a Parquet dataset whose file numbers need not be consecutive."""
    if hive_directory_names:
        return any((root / hive_directory_names[0]).rglob("*.parquet"))
    names = [name for name in filenames if name.endswith(".parquet")]
    name_patterns = {re.sub(r"\d+", "N", _UUID.sub("", name)) for name in names}
    return len(name_patterns) == 1 and all(map(_UUID.search, names))


def _list_shard_files(root: Path, names: list[str], is_raw: bool) -> list[ShardFile]:
    is_hexadecimal = all(_HEXADECIMAL_INDEX.fullmatch(name) for name in names if name.endswith(".parquet"))
    is_hexadecimal &= "0000000a.parquet" in names
    numbered_files = filter(
        None, (_parse_shard_name(name, is_hexadecimal) for name in names if not is_non_feature_file(name))
    )
    sampled_files = list(islice(numbered_files, SAMPLED_FILE_COUNT))
    if not any(_is_shard_candidate(root / shard.name, is_raw) for shard in sampled_files):
        return []
    shard_files = sorted([*sampled_files, *numbered_files])
    name_patterns = sorted({shard.name_pattern for shard in shard_files})
    if len(name_patterns) > 1:
        raise MegabenchError(
            f"{root} holds several series of shards: {format_list(name_patterns, len(name_patterns))}. Move each to "
            "its own directory."
        )
    _validate_numbers(root, shard_files)
    return shard_files


def _parse_shard_name(name: str, is_hexadecimal: bool) -> ShardFile | None:
    if is_hexadecimal and name.endswith(".parquet"):
        return ShardFile(int(Path(name).stem, 16), name, "N.parquet", None)
    if not (match := _NUMBERED_NAME.fullmatch(_CONTENT_HASH.sub("", name))):
        return None
    total_count = int(match["total"]) if match["total"] else None
    return ShardFile(int(match["number"]), name, f"{match['before']}N{match['after']}", total_count)


def _validate_numbers(root: Path, shard_files: list[ShardFile]) -> None:
    """Raise unless the shards are numbered consecutively from 0 or 1, or by their first rows."""
    numbers = [shard.number for shard in shard_files]
    start = min(numbers[0], 1)
    is_numbered_by_row = start == 0 and len(numbers) > 1 and numbers[1] >= MIN_ROW_NUMBERING_STEP
    step = numbers[1] if is_numbered_by_row else 1
    # One extra reveals the first gap.
    expected_count = min(shard_files[0].total_count or len(numbers), len(numbers) + 1)
    expected = list(range(start, start + expected_count * step, step))
    if numbers != expected:
        first_wrong_number = min(set(expected) ^ set(numbers), default=numbers[-1])
        raise _create_gap_error(root, shard_files[0].name_pattern, first_wrong_number)


def _create_gap_error(root: Path, name_pattern: str, number: int) -> MegabenchError:
    return MegabenchError(
        f"{root}: a shard of {name_pattern} is missing or repeated, near number {number}. Number them without gaps."
    )


def _is_shard_candidate(path: Path, is_raw: bool) -> bool:
    suffix = path.suffix.lower()
    if suffix != ".npy" and suffix in ARRAY_SUFFIXES:
        return True
    try:
        read_feature_file(path)
    except UnreadableFileError as cause:
        return is_raw or (suffix == ".npy" and str(cause) in (TOO_LARGE_CAUSE, NOT_A_VECTOR_CAUSE))
    return False


def _read_dimension(path: Path, array_name: str | None, dim: int | None) -> int | None:
    with suppress(MegabenchError):  # it may hold labels, for example
        return open_feature_file(path, array_name, dim).store.shape[1]
    return None
