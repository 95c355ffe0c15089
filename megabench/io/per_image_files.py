"""Features stored as one file per image, in the devkit's format or as .npy: their suffixes, and reading them in bulk.

The suffix is what follows the image's name, such as _arcface.bin in Ann/1.jpg_arcface.bin.
"""

import io
import math
import os
import re
import stat
import struct
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from megabench.arrays import Array
from megabench.errors import MegabenchError, format_list
from megabench.io import containers
from megabench.io.keys import IMAGE_EXTENSION, IMAGE_EXTENSION_REGEX
from megabench.io.stores import (
    MAX_DIM,
    NUMERIC_DTYPE_KINDS,
    OPEN_FLAGS,
    Failures,
    get_change_time,
    validate_not_modified_since,
)

READER_THREAD_COUNT = 16  # reads in flight at once, which is what a cold or network disk needs
MIN_FILES_PER_READER = 32  # enough to amortise the cost of waking a thread
TIMED_BATCH_SIZE = 4  # files in a batch whose latency is measured
MAX_SLOW_BATCH_COUNT = 3  # consecutive; fewer may be due to preemption
MAX_CACHED_READ_SECONDS = 50e-6  # a file in the page cache takes a tenth of this, and one on an SSD twice as long
READ_FLAGS = OPEN_FLAGS | getattr(os, "O_BINARY", 0)  # Windows would translate line ends

_NON_FEATURE_NAME = re.compile(
    rf"(?:{IMAGE_EXTENSION}|\.(?i:json|txt|csv|tsv|lst|md|log|toml|ya?ml|xml|ini|db|py|sh|zip|gz|tar|tmp|bak|html)"
    r"|\.json_\d+_\d+|~|:Zone\.Identifier)$"
)
# All that follows an image's extension, or else the file's own extension.
_SUFFIX_PATTERN = re.compile(rf"(?=\.)(?:{IMAGE_EXTENSION}(?![^\W_])([^/\n]+)|(\.[^./\n]+))\n")
_STEM_AND_MODEL_PATTERN = re.compile(r"((?:.*/)?[^/]*?\d)([_.-][A-Za-z][\w.-]*)")
MAX_LISTED_SUFFIXES = 20  # only the most common suffixes are counted and shown
MAX_MODEL_SUFFIX_COUNT = 4  # more suffixes than this are parts of the images' names
NAME_SAMPLE_SIZE = 200  # leading names, which include all of one image's files; and as many evenly spaced ones
MAX_IGNORED_FILE_COUNT = 2  # of another suffix; more indicate a second model
MAX_IGNORED_FILE_FRACTION = 0.001

MAX_FILE_BYTES = 16 * MAX_DIM + 4096  # the longest feature in the widest floats, and a header
MISSING_CAUSE = "missing"
TOO_LARGE_CAUSE = f"over the limit of {MAX_FILE_BYTES:,} bytes for one image"
NOT_A_VECTOR_CAUSE = f"not one vector of at most {MAX_DIM:,} numbers, by the header"
DEVKIT_HEADER = struct.Struct("<4i")  # rows, columns, a stride that is often wrong, and OpenCV's number for the type
DEVKIT_DTYPES: dict[int, np.dtype] = {5: np.dtype("<f4"), 6: np.dtype("<f8")}


def read_in_bulk(paths: list[str], max_bytes: int) -> tuple[Array, Array, Array]:
    """Read the first `max_bytes` of each file. Return the uint8 rows, the byte counts and the change times.

    A byte count is -1 on an error. A change time is taken after the read.

    Cached files are read by one thread at a time: threads would pass the GIL at each system call, at several times the
    cost of the call. Once reads wait for storage, the kernel is asked to prefetch the remaining files. If reads still
    wait, as on a network file system, threads read the files concurrently.
    """
    buffer = np.empty(len(paths) * max_bytes, np.uint8)
    view = buffer.data
    lengths = [-1] * len(paths)
    change_times = [0] * len(paths)

    def read_batch(start: int, file_count: int) -> None:
        for index, path in enumerate(paths[start : start + file_count], start):
            try:
                descriptor = os.open(path, READ_FLAGS)
                try:
                    length = os.readinto(descriptor, view[index * max_bytes : (index + 1) * max_bytes])
                    change_times[index] = get_change_time(os.fstat(descriptor))
                    lengths[index] = length
                finally:
                    os.close(descriptor)
            except OSError:
                continue  # the caller reads it again on its own, to report the cause

    def prefetch_batch(start: int, file_count: int) -> None:
        for path in paths[start : start + file_count] if sys.platform == "linux" else ():
            with suppress(OSError):
                descriptor = os.open(path, READ_FLAGS)
                try:
                    os.posix_fadvise(descriptor, 0, max_bytes, os.POSIX_FADV_WILLNEED)
                finally:
                    os.close(descriptor)

    lock, pool = _get_lock_and_pool(os.getpid())
    with lock:  # also while the pool runs, whose contention for the GIL would look like slow storage to another caller
        next_index = _process_until_slow(read_batch, 0, len(paths))
        _process_until_slow(prefetch_batch, next_index, len(paths))
        next_index = _process_until_slow(read_batch, next_index, len(paths))
        files_per_reader = max(MIN_FILES_PER_READER, math.ceil((len(paths) - next_index) / READER_THREAD_COUNT))
        list(
            pool.map(partial(read_batch, file_count=files_per_reader), range(next_index, len(paths), files_per_reader))
        )
    return buffer.reshape(len(paths), max_bytes), np.array(lengths), np.array(change_times)


def _process_until_slow(process_batch: Callable[[int, int], None], start: int, stop: int) -> int:
    """Call `process_batch(start, count)` up to `stop`, until it waits for storage. Return the next index."""
    slow_batch_count = 0
    while start < stop and slow_batch_count < MAX_SLOW_BATCH_COUNT:
        deadline = time.perf_counter() + TIMED_BATCH_SIZE * MAX_CACHED_READ_SECONDS
        process_batch(start, TIMED_BATCH_SIZE)
        start += TIMED_BATCH_SIZE
        slow_batch_count = slow_batch_count + 1 if time.perf_counter() > deadline else 0
    return start


@cache
def _get_lock_and_pool(process_id: int) -> tuple[threading.Lock, ThreadPoolExecutor]:
    """Return the lock that admits one bulk read at a time, and the thread pool. Neither survives a fork."""
    return threading.Lock(), ThreadPoolExecutor(READER_THREAD_COUNT)


def is_non_feature_file(name: str) -> bool:
    """Return whether `name` is an image, a list, a backup or another file that cannot hold features."""
    return bool(_NON_FEATURE_NAME.search(name))


def count_suffixes(names: list[str]) -> Counter[str]:
    """Count the files by their longest suffix, since the image's extension is sometimes omitted."""
    lines = "\n".join(names) + "\n"
    first_match = _SUFFIX_PATTERN.search(lines)
    if (
        first_match
        and lines.count(first_match[0]) == len(names)
        and lines.count(".") == first_match[0].count(".") * len(names)
    ):
        suffix = first_match[1] or first_match[2]  # fast path: every name is the same from its first dot on
        return Counter({} if is_non_feature_file(suffix) else {suffix: len(names)})
    suffix_counts = Counter(
        suffix_after_image or extension for suffix_after_image, extension in _SUFFIX_PATTERN.findall(lines)
    )
    common_suffixes = [suffix for suffix, _ in suffix_counts.most_common() if not is_non_feature_file(suffix)][
        :MAX_LISTED_SUFFIXES
    ]
    counts = Counter[str]()
    for suffix in sorted(common_suffixes, key=len, reverse=True):
        counts[suffix] = lines.count(suffix + "\n")
        lines = lines.replace(suffix + "\n", "/\n")
    return +counts


def find_single_suffix(root: Path, names: list[str]) -> str:
    counts = count_suffixes(names)
    if not counts:
        if any(map(IMAGE_EXTENSION_REGEX.search, names)):
            raise MegabenchError(f"{root} holds images, and no feature files. To extract them, add --model FILE.onnx.")
        raise MegabenchError(f"{root} holds no feature files. Check the path, or name their ending with --ending.")
    max_count = max(counts.values())
    max_ignored_count = max(MAX_IGNORED_FILE_COUNT, MAX_IGNORED_FILE_FRACTION * max_count)
    suffixes = [suffix for suffix, count in counts.items() if count == max_count or count > max_ignored_count]
    if len(suffixes) == 1:
        suffixes = find_model_suffixes(names, suffixes[0]) or suffixes
    if len(suffixes) > 1:
        raise MegabenchError(
            f"{root} holds features with different endings: {format_list(sorted(suffixes), len(suffixes))}. "
            "Select one with --ending."
        )
    return suffixes[0]


def find_model_suffixes(names: list[str], extension: str) -> list[str]:
    """Return the suffixes that distinguish models in names such as 17_r50.npy and 17_r100.npy, if any."""
    sample = names[:NAME_SAMPLE_SIZE] + names[:: 1 + len(names) // NAME_SAMPLE_SIZE]
    stems = []
    suffixes = set()
    for name in (name.removesuffix(extension) for name in sample if name.endswith(extension)):
        match = _STEM_AND_MODEL_PATTERN.fullmatch(name)
        stem = match[1] if match else name
        stems.append(stem)
        suffixes.add(name.removeprefix(stem) + extension)
    if not 1 < len(suffixes) <= MAX_MODEL_SUFFIX_COUNT:
        return []
    name_set = set(names)
    shared_stems = [stem for stem in stems if sum(stem + suffix in name_set for suffix in suffixes) > 1]
    return sorted(suffixes) if 2 * len(shared_stems) > len(stems) else []


class UnreadableFileError(Exception):
    """A feature file cannot be read. The message is the cause, and follows a count of files, as in '3 truncated'."""


class FileLayout(NamedTuple):
    header: bytes
    dtype: np.dtype
    dim: int


def read_feature_file(path: str | Path) -> tuple[FileLayout, Array]:
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise UnreadableFileError("not a regular file")
        if status.st_size > MAX_FILE_BYTES:
            raise UnreadableFileError(TOO_LARGE_CAUSE)
        content = Path(path).read_bytes()
    except FileNotFoundError, NotADirectoryError:
        raise UnreadableFileError(MISSING_CAUSE) from None
    except OSError as error:
        raise UnreadableFileError(f"unreadable ({error.strerror})") from None
    layout = _parse_layout(content)
    expected_size = len(layout.header) + layout.dim * layout.dtype.itemsize
    if len(content) != expected_size:
        raise UnreadableFileError("truncated" if len(content) < expected_size else "longer than the header declares")
    return layout, np.frombuffer(content, layout.dtype, offset=len(layout.header))


def read_feature_files(paths: list[str], common_layout: FileLayout, start_time_ns: int) -> tuple[Array, Failures]:
    """Read the files with the common header in bulk, and any others one by one.

    Raise an error if one was written after `start_time_ns`.
    """
    header_size = len(common_layout.header)
    expected_size = header_size + common_layout.dim * common_layout.dtype.itemsize
    # With room to detect a longer file.
    contents, lengths, change_times = read_in_bulk(paths, expected_size + common_layout.dtype.itemsize)
    has_common_layout = (lengths == expected_size) & (
        contents[:, :header_size] == np.frombuffer(common_layout.header, np.uint8)
    ).all(axis=1)
    values = (
        contents[:, header_size:expected_size].view(common_layout.dtype).astype(common_layout.dtype.newbyteorder("="))
    )
    values[~has_common_layout] = 0
    failures = {}
    for index in np.flatnonzero(~has_common_layout).tolist():
        try:
            layout, row = read_feature_file(paths[index])
            if layout.dim != common_layout.dim:
                raise UnreadableFileError(f"of dimension {layout.dim}, not {common_layout.dim}")
            values = values.astype(np.result_type(values, row), copy=False)
            values[index] = row
        except UnreadableFileError as cause:
            failures[index] = str(cause)
    validate_not_modified_since(
        [paths[index] for index in np.flatnonzero(~has_common_layout | (change_times > start_time_ns))], start_time_ns
    )
    return values, failures


def _parse_layout(content: bytes) -> FileLayout:
    if not content:
        raise UnreadableFileError("empty")
    if content.startswith(containers.NPY_MAGIC):
        stream = io.BytesIO(content)
        try:
            shape, _, dtype = containers.read_npy_header(stream)
        except Exception:
            raise UnreadableFileError("with a corrupt .npy header") from None
        if dtype.hasobject:
            raise UnreadableFileError("pickled, and so never loaded")
        header = content[: stream.tell()]
    elif len(content) < DEVKIT_HEADER.size:
        raise UnreadableFileError("truncated")
    else:
        header = content[: DEVKIT_HEADER.size]
        row_count, column_count, _, type_code = DEVKIT_HEADER.unpack(header)
        if type_code not in DEVKIT_DTYPES:
            raise UnreadableFileError("without a header (the devkit's four int32, or .npy's)")
        shape = (row_count, column_count)
        dtype = DEVKIT_DTYPES[type_code]
    dim = math.prod(shape)
    if dtype.kind not in NUMERIC_DTYPE_KINDS or dim != max(shape, default=0) or not 0 < dim <= MAX_DIM:
        raise UnreadableFileError(NOT_A_VECTOR_CAUSE)
    return FileLayout(header, dtype, dim)
