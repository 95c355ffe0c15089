""".safetensors. The header is read here because the library gives no offsets, and no bfloat16 for NumPy."""

import json
import math
import struct
from pathlib import Path
from typing import TypedDict

import numpy as np

from megabench.errors import MegabenchError
from megabench.io.containers import (
    ArrayContainer,
    BinaryStore,
    MatrixLayout,
    MatrixRegion,
    StoredArray,
    create_unreadable_array,
)
from megabench.io.keys import to_strings

MAX_HEADER_BYTES = 100_000_000  # the format's own limit
DTYPES = {
    "BF16": "<u2",
    "BOOL": "?",
    **{f"F{bits}": f"<f{bits // 8}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"<i{bits // 8}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"<u{bits // 8}" for bits in (8, 16, 32, 64)},
}


class TensorEntry(TypedDict):
    dtype: str
    shape: list[int]
    data_offsets: tuple[int, int]


def open_safetensors(path: Path) -> ArrayContainer:
    with path.open("rb") as stream:
        [header_length] = struct.unpack("<Q", stream.read(8))
        if header_length > min(MAX_HEADER_BYTES, path.stat().st_size):
            raise MegabenchError(f"{path} declares a header of {header_length:,} bytes. It is corrupt: write it again.")
        entries = json.loads(stream.read(header_length))
        data_start = stream.tell()
    entries.pop("__metadata__", None)
    return ArrayContainer({name: _open_tensor(path, entry, data_start) for name, entry in entries.items()})


def _open_tensor(path: Path, entry: TensorEntry, data_start: int) -> StoredArray:
    shape = tuple(entry["shape"])
    if entry["dtype"] not in DTYPES:
        return create_unreadable_array(
            shape, f"has the type {entry['dtype']}, which is not supported. Save it as float16 or wider."
        )
    dtype = np.dtype(DTYPES[entry["dtype"]])
    start, end = entry["data_offsets"]
    element_count = math.prod(shape)
    if start < 0 or end - start != element_count * dtype.itemsize:
        return create_unreadable_array(shape, "has a byte count that does not match its shape. Write the file again.")
    layout = MatrixLayout.BFLOAT16 if entry["dtype"] == "BF16" else MatrixLayout.ROWS

    def create_store(matrix_shape: tuple[int, int]) -> BinaryStore:
        return BinaryStore(path, MatrixRegion(data_start + start, matrix_shape, dtype, layout))

    return StoredArray(
        shape,
        dtype,
        create_store,
        lambda: to_strings(create_store((element_count, 1)).read(np.arange(element_count))[0]),
    )
