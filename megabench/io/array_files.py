"""Binary array files: .npy, .npz, raw float32 and .fvecs."""

import math
import struct
import zipfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np

from megabench.errors import MegabenchError
from megabench.files import validate_declared_size
from megabench.io import containers
from megabench.io.containers import (
    FEATURES_NAME,
    ArrayContainer,
    BinaryStore,
    DecompressedStore,
    MatrixLayout,
    MatrixRegion,
    StoredArray,
    create_matrix_array,
    create_unreadable_array,
)
from megabench.io.keys import to_strings
from megabench.io.stores import Store, validate_shape

MAX_STRING_LENGTH = 4096  # in characters, which NumPy stores as four bytes each
READ_BLOCK_BYTES = 2 << 20  # a million keys at NumPy's typical widths take 300 MB
ZIP_LENGTHS_OFFSET = 26  # in a member's local header: the offset of the name length and the extra field length
PICKLED_MESSAGE = (
    "holds pickled Python objects, which can run code and are never loaded. If you trust it, "
    "load it with allow_pickle=True and save each array as np.array(values.tolist())."
)

StreamOpener = Callable[[], AbstractContextManager[IO[bytes]]]

RAW_DTYPE = np.dtype("<f4")


def open_npy(path: Path) -> ArrayContainer:
    absolute_path = path.absolute()
    with path.open("rb") as stream:
        array = _open_npy_array(stream, lambda: absolute_path.open("rb"), partial(BinaryStore, path))
    return ArrayContainer({FEATURES_NAME: array})


def open_npz(path: Path) -> ArrayContainer:
    arrays = {}
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            if member.filename.endswith(".npy"):
                reopen = partial(_open_member, path.absolute(), member)
                with archive.open(member) as stream:
                    arrays[member.filename.removesuffix(".npy")] = _open_npy_array(
                        stream, reopen, partial(_open_member_store, path, member)
                    )
        if archive.namelist() and not arrays:
            raise MegabenchError(
                f"{path} is a zip archive with no NumPy arrays in it, such as a workbook. Unpack it, or save it as CSV."
            )
    return ArrayContainer(arrays)


def _open_npy_array(
    stream: IO[bytes], reopen: StreamOpener, create_store: Callable[[MatrixRegion], Store]
) -> StoredArray:
    header = containers.read_npy_header(stream)
    if header.dtype.hasobject:
        return create_unreadable_array(header.shape, PICKLED_MESSAGE)
    if header.dtype.itemsize > 4 * MAX_STRING_LENGTH:
        return create_unreadable_array(
            header.shape, f"has entries over the limit of {MAX_STRING_LENGTH:,} characters. Shorten them."
        )
    offset = stream.tell()
    layout = MatrixLayout.COLUMNS if header.is_column_major else MatrixLayout.ROWS
    return StoredArray(
        header.shape,
        header.dtype,
        lambda shape: create_store(MatrixRegion(offset, shape, header.dtype, layout)),
        partial(_iterate_strings, reopen),
    )


def _iterate_strings(reopen: StreamOpener) -> Iterator[str]:
    with reopen() as stream:
        header = containers.read_npy_header(stream)
        string_count = math.prod(header.shape)
        block_length = READ_BLOCK_BYTES // header.dtype.itemsize
        for start in range(0, string_count, block_length):
            length = min(block_length, string_count - start)
            yield from to_strings(np.frombuffer(stream.read(length * header.dtype.itemsize), header.dtype, length))


@contextmanager
def _open_member(path: Path, member: zipfile.ZipInfo) -> Iterator[IO[bytes]]:
    with zipfile.ZipFile(path) as archive, archive.open(member) as stream:
        yield stream


def _decompress_member(path: Path, member: zipfile.ZipInfo) -> Iterator[bytes]:
    with _open_member(path, member) as stream:
        yield from iter(partial(stream.read, READ_BLOCK_BYTES), b"")


def _open_member_store(path: Path, member: zipfile.ZipInfo, region: MatrixRegion) -> Store:
    """Return a store for `region`, whose offset is relative to the archive's `member`."""
    validate_declared_size(path, member.file_size, min(member.compress_size, path.stat().st_size))
    if region.end_offset > member.file_size:
        raise MegabenchError(f"{path} is truncated: it has fewer rows than its header claims. Write it again.")
    if member.compress_type != zipfile.ZIP_STORED:
        return DecompressedStore(partial(_decompress_member, path.absolute(), member), region)
    with path.open("rb") as stream:
        stream.seek(member.header_offset + ZIP_LENGTHS_OFFSET)
        name_and_extra_lengths = struct.unpack("<HH", stream.read(4))
        data_offset = stream.tell() + sum(name_and_extra_lengths)
    return BinaryStore(path, MatrixRegion(data_offset + region.offset, region.shape, region.dtype, region.layout))


def open_raw(path: Path, dim: int) -> ArrayContainer:
    return _open_raw_rows(path, dim, dim * RAW_DTYPE.itemsize, MatrixLayout.ROWS)


def open_fvecs(path: Path) -> ArrayContainer:
    dim = int(np.fromfile(path, "<i4", 1)[0])
    validate_shape(path, (1, dim), RAW_DTYPE)
    return _open_raw_rows(path, dim, (1 + dim) * RAW_DTYPE.itemsize, MatrixLayout.FVECS)


def _open_raw_rows(path: Path, dim: int, row_bytes: int, layout: MatrixLayout) -> ArrayContainer:
    row_count, remainder = divmod(path.stat().st_size, row_bytes)
    if remainder:
        raise MegabenchError(
            f"{path} does not hold whole rows of {row_bytes:,} bytes. It is truncated, or the dimension is wrong."
        )
    return ArrayContainer(
        {
            FEATURES_NAME: create_matrix_array(
                BinaryStore(path, MatrixRegion(0, (row_count, dim), RAW_DTYPE, layout)), RAW_DTYPE
            )
        }
    )
