"""MXNet's RecordIO, read in place.

A record is one or more parts. A part is the magic number, a uint32 with its type (3 bits) and length (29 bits), its
data, and padding to a multiple of 4 bytes. The writer splits a record wherever its data has the magic number at an
aligned offset, so in a valid file the aligned magic numbers are exactly the starts of the parts.

An image is a record with a payload, and its identity is its first label. InsightFace's records of identity ranges are
ignored, because they are float32, and so are wrong past key 2^24.
"""

import math
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from megabench.arrays import Array
from megabench.errors import MegabenchError, emit_warnings
from megabench.extraction.image_sets import (
    MAX_FILE_BYTES,
    TOO_LARGE_CAUSE,
    FormattedStrings,
    ImageSet,
    UnusableImageError,
    get_file_version,
)
from megabench.extraction.listing_cache import Listing, load_or_create_listing
from megabench.files import record_input_file, wrap_read_errors
from megabench.io.formats import RECORDIO_MAGIC

TRUNCATED_CAUSE = "truncated"
CORRUPT_CAUSE = "corrupt"
LENGTH_BITS = 29
LENGTH_MASK = (1 << LENGTH_BITS) - 1
PART_HEADER = struct.Struct("<4sI")
RECORD_HEADER = struct.Struct("<IfQQ")  # the number of labels that follow, the label if none does, and two ids
BLOCK_BYTES = 1 << 20  # read at a time, so that a corrupt length is detected before more is allocated
MAX_EXACT_LABEL = 1 << 24  # float32 rounds larger integers
UNKNOWN_KEY = -1

# The start of a record whose first part holds its header and first label.
_RECORD_PREFIX_DTYPE = np.dtype(
    {
        "names": ["magic", "type_and_length", "label_count", "label", "id", "id2", "first_label"],
        "formats": ["S4", "<u4", "<u4", "<f4", "<i8", "<i8", "<f4"],
    }
)
_ADDRESS_DTYPE = np.dtype([("file", np.uint8), ("offset", np.int64)])


class PartType(IntEnum):
    WHOLE = 0
    FIRST = 1
    MIDDLE = 2
    LAST = 3


class Record(NamedTuple):
    record_id: int
    label: float
    payload: bytes
    end_offset: int  # the offset of the byte after the record


class RecordHeaders(NamedTuple):
    """Parallel arrays, with one element for each record.

    A corrupt record counts as an image, so that it is reported as failed.
    """

    ids: Array  # int64, or UNKNOWN_KEY
    labels: Array  # float32, or NaN
    is_image: Array


def read_record(stream: IO[bytes], offset: int) -> Record:
    """Return the record at `offset`. Raise `UnusableImageError` if it is corrupt."""
    data, end_offset = _read_parts(stream, offset)
    if len(data) < RECORD_HEADER.size:
        raise UnusableImageError(CORRUPT_CAUSE)
    label_count, label, record_id, _ = RECORD_HEADER.unpack_from(data)
    payload_start = RECORD_HEADER.size + 4 * label_count
    if payload_start > len(data):
        raise UnusableImageError(CORRUPT_CAUSE)
    if label_count:
        [label] = struct.unpack_from("<f", data, RECORD_HEADER.size)
    return Record(record_id, label, data[payload_start:], end_offset)


def _read_parts(stream: IO[bytes], offset: int) -> tuple[bytes, int]:
    """Return the joined parts of the record at `offset`, and the offset after them."""
    blocks: list[bytes] = []
    byte_count = 0
    expected_types = (PartType.WHOLE, PartType.FIRST)
    while True:
        stream.seek(offset)
        magic, type_and_length = PART_HEADER.unpack(_read_exactly(stream, PART_HEADER.size))
        part_type, length = type_and_length >> LENGTH_BITS, type_and_length & LENGTH_MASK
        if magic != RECORDIO_MAGIC or part_type not in expected_types:
            raise UnusableImageError(CORRUPT_CAUSE)
        padded_length = length + 3 & ~3
        end_offset = offset + PART_HEADER.size + padded_length
        if part_type == PartType.WHOLE and length <= BLOCK_BYTES:
            data = stream.read(padded_length + len(RECORDIO_MAGIC))
            if data[padded_length:] == RECORDIO_MAGIC:  # the next part confirms the length, which saves a search
                return data[:length], end_offset
            stream.seek(offset + PART_HEADER.size)
        for start in range(0, length, BLOCK_BYTES):
            block = _read_exactly(stream, min(BLOCK_BYTES, length - start))
            if len(_find_magic_numbers(block)):  # the length extends into the next part
                raise UnusableImageError(CORRUPT_CAUSE)
            if (byte_count := byte_count + len(block)) > MAX_FILE_BYTES:
                raise UnusableImageError(TOO_LARGE_CAUSE)
            blocks.append(block)
        if part_type in (PartType.WHOLE, PartType.LAST):
            return b"".join(blocks), end_offset
        blocks.append(RECORDIO_MAGIC)
        offset = end_offset
        expected_types = (PartType.MIDDLE, PartType.LAST)


def _read_exactly(stream: IO[bytes], size: int) -> bytes:
    data = stream.read(size)
    if len(data) < size:
        raise UnusableImageError(
            CORRUPT_CAUSE if size > PART_HEADER.size and len(_find_magic_numbers(data)) else TRUNCATED_CAUSE
        )
    return data


def _find_magic_numbers(data: bytes) -> Array | tuple[()]:
    """Return the aligned offsets of the magic number in `data`."""
    if RECORDIO_MAGIC not in data:
        return ()
    words = np.frombuffer(data, "<u4", len(data) // 4)
    return 4 * np.flatnonzero(words == int.from_bytes(RECORDIO_MAGIC, "little"))


def read_image(path: Path, offset: int) -> bytes:
    with open(path, "rb", buffering=0) as stream:
        record = read_record(stream, offset)
    if not math.isfinite(record.label):
        raise UnusableImageError("with a label that is not finite")
    return record.payload


@dataclass
class RecordContainer:
    path: Path

    def get_read_order(self, address: tuple[int, int]) -> int:
        return address[1]

    def get_version(self, address: object = None) -> str:
        return f"{get_file_version(self.path)} {get_file_version(get_index_path(self.path))}"

    def fetch(self, address: tuple[int, int]) -> Callable[[], bytes]:
        return partial(read_image, self.path, address[1])


def get_index_path(path: Path) -> Path:
    return path.with_suffix(".idx")


def open_recordio(path: Path) -> ImageSet:
    """Open the RecordIO file `path` as an image set whose rows are sorted by key."""
    container = RecordContainer(path.absolute())
    record_input_file(get_index_path(path))
    listing = load_or_create_listing(container.path, container.get_version(), partial(_list_images, path))
    keys, labels, offsets = listing["keys"], listing["labels"], listing.pop("offsets")
    addresses = np.zeros(len(keys), _ADDRESS_DTYPE)
    addresses["offset"] = offsets
    is_unlabelled = ~np.isfinite(labels)
    if labels.max(initial=0, where=~is_unlabelled) > MAX_EXACT_LABEL:
        emit_warnings([f"{path} has labels above {MAX_EXACT_LABEL:,}. They are float32, so identities may be merged."])
    return ImageSet(
        path,
        container,
        FormattedStrings(_format_key, keys),
        has_user_order=True,
        labels=FormattedStrings(_format_label, labels, keys),
        addresses=addresses,
        files=[path],
        is_unlabelled=is_unlabelled,
    )


def _format_key(key: int) -> str:
    """Return `key` as text. A negative `key` is the bitwise complement of the offset of a corrupt, unindexed record."""
    return str(key) if key >= 0 else f"offset-{~key}"


def _format_label(label: float, key: int) -> str:
    if label.is_integer():
        return str(int(label))
    return str(label) if math.isfinite(label) else f"unlabelled-{_format_key(key)}"


def _list_images(path: Path) -> Listing:
    index_path = get_index_path(path)
    with wrap_read_errors(path, "RecordIO"), path.open("rb") as stream:
        listing = _list_indexed_records(stream, index_path) if index_path.exists() else _scan_records(stream)
    is_image = listing.pop("is_image")
    for name in listing:  # one array at a time, to limit the peak memory
        listing[name] = listing[name][is_image]
    _sort_listing(listing, "keys")
    return listing


def _sort_listing(listing: Listing, sort_column: str) -> None:
    values = listing[sort_column]
    if np.any(values[1:] < values[:-1]):
        order = np.argsort(values, kind="stable")
        del values
        for column in listing:
            listing[column] = listing[column][order]


def _find_duplicate(values: Array) -> int | None:
    sorted_values = np.sort(values)
    duplicates = sorted_values[1:][sorted_values[1:] == sorted_values[:-1]]
    return int(duplicates[0]) if len(duplicates) else None


def _read_index(path: Path) -> Listing:
    hint = "Delete it, and the record file is scanned instead."
    try:
        if not path.stat().st_size:
            raise ValueError("it is empty")
        keys, offsets = np.loadtxt(path, np.int64, ndmin=2, unpack=True)
        if min(keys.min(), offsets.min()) < 0:
            raise ValueError("a value is negative")
    except ValueError as error:
        raise MegabenchError(f"{path} must have a key and an offset on each line ({error}). {hint}") from None
    for name, values in (("key", keys), ("offset", offsets)):
        if (duplicate := _find_duplicate(values)) is not None:
            raise MegabenchError(f"{path} lists the {name} {duplicate} twice. {hint}")
    return {"keys": keys.copy(), "offsets": offsets.copy()}


def _list_indexed_records(stream: IO[bytes], index_path: Path) -> Listing:
    listing = _read_index(index_path)
    _sort_listing(listing, "offsets")
    offsets = listing["offsets"]
    labels, is_image = np.full(len(offsets), np.nan, np.float32), np.ones(len(offsets), bool)
    in_bounds_record_count = np.searchsorted(offsets, stream.seek(0, 2))
    start = 0
    while start < in_bounds_record_count:
        block_offset = int(offsets[start])
        stop = min(in_bounds_record_count, np.searchsorted(offsets, block_offset + BLOCK_BYTES))
        stream.seek(block_offset)
        block = stream.read(offsets[stop - 1] - block_offset + _RECORD_PREFIX_DTYPE.itemsize)
        _, labels[start:stop], is_image[start:stop] = _parse_headers(stream, block, block_offset, offsets[start:stop])
        start = int(stop)
    return listing | {"labels": labels, "is_image": is_image}


def _parse_headers(stream: IO[bytes], block: bytes, block_offset: int, offsets: Array) -> RecordHeaders:
    """Parse the headers of the records at `offsets`.

    Regular image records are parsed from `block`, which starts at `block_offset`. All others are read from `stream`.
    """
    prefix_size = _RECORD_PREFIX_DTYPE.itemsize
    offsets_in_block = offsets - block_offset
    is_in_block = (offsets_in_block >= 0) & (offsets_in_block + prefix_size <= len(block))
    windows = np.lib.stride_tricks.sliding_window_view(
        np.frombuffer(block.ljust(prefix_size, b"\0"), np.uint8), prefix_size
    )
    prefixes = windows[np.where(is_in_block, offsets_in_block, 0)].view(_RECORD_PREFIX_DTYPE)[:, 0]
    is_regular_image = (
        is_in_block
        & (prefixes["magic"] == RECORDIO_MAGIC)
        & (prefixes["type_and_length"] >> LENGTH_BITS <= PartType.FIRST)
    )
    is_regular_image &= prefixes["type_and_length"] & LENGTH_MASK > RECORD_HEADER.size + 4 * prefixes[
        "label_count"
    ].astype(np.int64)
    labels = np.where(prefixes["label_count"] > 0, prefixes["first_label"], prefixes["label"])
    headers = RecordHeaders(prefixes["id"].clip(UNKNOWN_KEY), labels, np.ones(len(offsets), bool))
    for index in np.flatnonzero(~is_regular_image).tolist():
        try:
            record = read_record(stream, int(offsets[index]))
        except UnusableImageError:
            record = Record(UNKNOWN_KEY, math.nan, b"", 0)
        else:
            # A corrupt length can also leave an image without a payload, but then no record starts at its end.
            stream.seek(record.end_offset)
            headers.is_image[index] = bool(record.payload) or not RECORDIO_MAGIC.startswith(stream.read(4))
        headers.ids[index] = record.record_id if record.record_id < 1 << 63 else UNKNOWN_KEY
        headers.labels[index] = record.label
    return headers


def _iterate_record_offsets(stream: IO[bytes]) -> Iterator[tuple[bytes, int, Array]]:
    """Yield each block of the file, its offset, and the offsets of the records that are found by scanning it.

    Bytes that belong to no part, and a continuation that follows no first part, start a corrupt record.
    """
    file_size = stream.seek(0, 2)
    previous_end, previous_type = 0, int(PartType.WHOLE)
    for block_offset in range(0, file_size, BLOCK_BYTES):
        stream.seek(block_offset)
        block = stream.read(BLOCK_BYTES + _RECORD_PREFIX_DTYPE.itemsize)
        offsets_in_block = np.array(_find_magic_numbers(block), np.int64)
        offsets_in_block = offsets_in_block[
            (offsets_in_block < BLOCK_BYTES) & (offsets_in_block + PART_HEADER.size <= len(block))
        ]
        types_and_lengths = np.frombuffer(block, "<u4", len(block) // 4)[offsets_in_block // 4 + 1].astype(np.int64)
        offsets = block_offset + offsets_in_block
        end_offsets = np.r_[previous_end, offsets + PART_HEADER.size + ((types_and_lengths & LENGTH_MASK) + 3 & ~3)]
        part_types = np.r_[previous_type, types_and_lengths >> LENGTH_BITS]
        previous_end, previous_type = int(end_offsets[-1]), int(part_types[-1])
        follows_gap = end_offsets[:-1] < offsets
        follows_unterminated_record = np.isin(part_types[:-1], (PartType.FIRST, PartType.MIDDLE))
        is_continuation = np.isin(part_types[1:], (PartType.MIDDLE, PartType.LAST)) & (
            follows_unterminated_record | follows_gap
        )
        yield (
            block,
            block_offset,
            np.sort(np.r_[offsets[~is_continuation], end_offsets[:-1][follows_gap & ~follows_unterminated_record]]),
        )
    if previous_end < file_size and previous_type not in (PartType.FIRST, PartType.MIDDLE):
        yield b"", 0, np.array([previous_end])


def _scan_records(stream: IO[bytes]) -> Listing:
    """List the records of a file that has no index.

    Each key is the record's id, which MXNet's writers set to the key.
    """
    dtypes = {"offsets": np.int64, "keys": np.int64, "labels": np.float32, "is_image": np.bool}
    buffers = {name: bytearray() for name in dtypes}  # they grow in place, and concatenation would copy
    for block, block_offset, offsets in _iterate_record_offsets(stream):
        for buffer, values in zip(
            buffers.values(), (offsets, *_parse_headers(stream, block, block_offset, offsets)), strict=True
        ):
            buffer += values.tobytes()
    listing: Listing = {name: np.frombuffer(buffers[name], dtype) for name, dtype in dtypes.items()}
    keys, is_image = listing["keys"], listing["is_image"]
    is_unknown = keys == UNKNOWN_KEY
    keys[is_unknown] = ~listing["offsets"][is_unknown]
    if _find_duplicate(keys[is_image]) is not None:
        # Number the records by position. InsightFace's images start at key 1: its header, key 0, is written after them.
        keys[:] = np.arange(len(keys)) + (is_image[0] and not is_image.all())
    return listing
