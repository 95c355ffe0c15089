"""A set of images, and the interface by which its files are read."""

import bz2
import gzip
import json
import lzma
import os
import re
from collections.abc import Callable, Iterator, Sequence
from compression import zstd
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import IO, Any, Protocol

import numpy as np

from megabench.arrays import Array, compute_digest
from megabench.files import wrap_read_errors
from megabench.io.keys import KEY_BLOCK_SIZE

MAX_FILE_BYTES = 256 << 20  # about the size of an uncompressed image with the maximum pixel count
MISSING_CAUSE = "missing"
MISSING_FILE_VERSION = "missing"
TOO_LARGE_CAUSE = f"over the limit of {MAX_FILE_BYTES >> 20} MB"

MAX_TAR_HEADER_BYTES = 1 << 20  # for one member, with its long name and extended attributes
MAX_NAME_LENGTH = 4096  # Linux's PATH_MAX
HIDDEN_NAME_PATTERN = re.compile(r"(?:^|/)(?:\.|__MACOSX/)")

_DECOMPRESSORS: dict[bytes, Any] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"\x28\xb5\x2f\xfd": zstd.open,
}


class UnusableImageError(Exception):
    """An image cannot be read or cropped. The message is the cause, and is identical for all failures of one type."""


# A file as passed to a worker: its path, its bytes, a function that returns its bytes, or the error from reading it.
ImageContent = str | bytes | Callable[[], bytes] | UnusableImageError


class ImageContainer(Protocol):
    """A source of image files, such as a directory or an archive.

    A file's address is its name, or an element of `ImageSet.addresses`.
    """

    def get_read_order(self, address: Any, /) -> int:
        """Return a sort key. Files are read fastest in ascending order."""

    def get_version(self, address: Any, /) -> str:
        """Return a string that changes whenever the file does."""

    def fetch(self, address: Any, /) -> ImageContent: ...


def read_content(content: ImageContent) -> bytes:
    if isinstance(content, UnusableImageError):
        raise content
    if isinstance(content, bytes):
        return content
    try:
        if callable(content):
            return content()
        with open(content, "rb", buffering=0) as file:
            if os.fstat(file.fileno()).st_size > MAX_FILE_BYTES:
                raise UnusableImageError(TOO_LARGE_CAUSE)
            return file.readall()
    except FileNotFoundError:
        raise UnusableImageError(MISSING_CAUSE) from None
    except OSError as error:
        raise UnusableImageError(f"unreadable ({error.strerror})") from None


def get_file_version(path: str | Path) -> str:
    """Return a string that changes whenever the file `path` does.

    It includes the status change time, which detects even a copy that preserves the size and the modification time.
    """
    try:
        status = os.stat(path)
    except OSError:
        return MISSING_FILE_VERSION
    return f"{path} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def preload_content(content: ImageContent) -> ImageContent:
    """Return `content`, or its bytes or error if it is a reader function.

    It is for a worker that cannot access the file.
    """
    try:
        return read_content(content) if callable(content) else content
    except UnusableImageError as error:
        return error


def find_decompressor(path: Path) -> Callable[..., IO[bytes]] | None:
    with path.open("rb") as stream:
        leading_bytes = stream.read(8)
    return next((opener for magic, opener in _DECOMPRESSORS.items() if leading_bytes.startswith(magic)), None)


def open_decompressed(path: Path) -> IO[bytes]:
    return (find_decompressor(path) or open)(path, "rb")


def normalise_member_name(name: str) -> str:
    return name.replace("\\", "/").removeprefix("./")


class FormattedStrings(Sequence[str]):
    """Strings that are formatted on demand from parallel arrays. A list would take 60 more bytes for each string."""

    def __init__(self, format_row: Callable[..., str], *columns: Array) -> None:
        self._format_row = format_row
        self._columns = columns

    def __len__(self) -> int:
        return len(self._columns[0])

    def __getitem__(self, row: Any) -> Any:
        if isinstance(row, slice | np.ndarray):
            return FormattedStrings(self._format_row, *(column[row] for column in self._columns))
        return self._format_row(*(column.item(row) for column in self._columns))

    def __iter__(self) -> Iterator[str]:
        return map(self._format_row, *map(iterate_elements, self._columns))


def iterate_elements(values: Array) -> Iterator[Any]:
    """Yield the elements of `values` as Python objects, converting a block at a time."""
    starts = range(0, len(values), KEY_BLOCK_SIZE)
    return chain.from_iterable(values[start : start + KEY_BLOCK_SIZE].tolist() for start in starts)


def _select_strings(strings: Sequence[str], rows: Array) -> Sequence[str]:
    return strings[rows] if isinstance(strings, FormattedStrings) else [strings[row] for row in rows.tolist()]


@dataclass(frozen=True)
class ImageSet:
    """Images that each become one row of features. A key is a file name in `container`, unless `addresses` is set."""

    path: Path
    container: ImageContainer
    keys: Sequence[str]
    has_user_order: bool = False  # whether the user defined the order; otherwise the keys are sorted by name
    labels: Sequence[str] | None = None  # from an image list or from the records
    pair_flags: Array | None = None  # for a set of pairs
    pairs_digest: str = ""  # for a set of pairs, whose keys are only numbers
    landmarks: Array | None = None  # (n, 5, 2), or NaN for an image that has none
    boxes: Array | None = None  # (n, 4): the left, top, right and bottom of the subject's face, or NaN
    addresses: Array | None = None  # for a record set: a structured array that starts with `file` and `offset`
    files: Sequence[Path] = ()  # for a record set: the files that `addresses` index
    is_unlabelled: Array | None = None  # for a record set: a mask of the corrupt records with unknown labels
    selection_digest: str = ""  # for a subset: a digest of the options that selected it

    def __len__(self) -> int:
        return len(self.keys)

    def fetch(self, row: int) -> ImageContent:
        return self.container.fetch(self._get_address(row))

    def get_version(self, row: int) -> str:
        return self.container.get_version(self._get_address(row))

    def iterate_versions(self) -> Iterator[str]:
        """Yield each row's current version. A file that holds many records is examined once."""
        if self.addresses is None:
            yield from map(self.container.get_version, self.keys)
            return
        versions: dict[int, str] = {}
        for address in iterate_elements(self.addresses):
            if (file_index := address[0]) not in versions:
                versions[file_index] = self.container.get_version(address)
            yield versions[file_index]

    def describe_row(self, row: int) -> str:
        """Return the row's key, and the location of its record if it has one."""
        if self.addresses is None:
            return self.keys[row]
        file_index, offset, *_ = self.addresses.item(row)
        return f"{self.keys[row]} (offset {offset} of {self.files[file_index].name})"

    def select_rows(self, rows: Array, selection_key: str) -> ImageSet:
        """Return the subset of `rows`, which must ascend. `selection_key` identifies the subset in its digest.

        Landmarks and boxes are not subsetted, so attach them afterwards.
        """
        return replace(
            self,
            keys=_select_strings(self.keys, rows),
            labels=None if self.labels is None else _select_strings(self.labels, rows),
            addresses=None if self.addresses is None else self.addresses[rows],
            is_unlabelled=None if self.is_unlabelled is None else self.is_unlabelled[rows],
            selection_digest=compute_digest(self.selection_digest, selection_key),
        )

    def _get_address(self, row: int) -> object:
        return self.keys[row] if self.addresses is None else self.addresses.item(row)

    def sort_in_read_order(self, rows: Array) -> Array:
        if self.addresses is not None:
            return rows[np.lexsort((self.addresses["offset"][rows], self.addresses["file"][rows]))]
        read_order = np.fromiter((self.container.get_read_order(self.keys[row]) for row in rows), np.int64, len(rows))
        return rows[np.argsort(read_order, kind="stable")]

    def attach_boxes(self) -> ImageSet:
        """Return a copy with each subject's bounding box, which MegaFace stores in NAME.jpg.json beside the image."""
        if self.addresses is not None:
            return self
        boxes = np.full((len(self), 4), np.nan)
        for row in sorted(range(len(self)), key=lambda row: self.container.get_read_order(f"{self.keys[row]}.json")):
            boxes[row] = self._read_box(f"{self.keys[row]}.json")
        return replace(self, boxes=boxes)

    def _read_box(self, name: str) -> tuple[float, ...] | float:
        with wrap_read_errors(f"{self.path}: {name}", "a bounding box"):
            try:
                metadata = json.loads(read_content(self.container.fetch(name)))
            except UnusableImageError as error:
                if str(error) != MISSING_CAUSE:
                    raise
                return np.nan
            if not isinstance(metadata, dict) or not (box := metadata.get("bounding_box")):
                return np.nan
            x, y, width, height = (float(box[field]) for field in ("x", "y", "width", "height"))
            return x, y, x + width, y + height
