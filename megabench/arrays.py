"""Array helpers that every layer uses."""

import hashlib
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def is_tensor(value: object) -> bool:
    """Return whether `value` is a torch tensor, without importing torch."""
    return hasattr(value, "detach") and hasattr(value, "is_cuda")


def is_on_gpu(value: Any) -> bool:
    return is_tensor(value) and value.is_cuda


def to_numpy(value: Any) -> Array:
    """Convert an array, a sequence or a torch tensor on any device to a NumPy array."""
    if not is_tensor(value):
        array = np.asarray(value)
        # NumPy treats JAX's bfloat16 and float8 types as opaque records. float32 holds their values exactly.
        return array.astype(np.float32) if array.dtype.type.__module__ == "ml_dtypes" else array
    tensor = value.detach().cpu()
    numpy_lacks_type = tensor.is_floating_point() and tensor.element_size() < 4
    return (tensor.float() if numpy_lacks_type else tensor).numpy()


def allocate_aligned(shape: tuple[int, ...], dtype: Any) -> Array:
    """Return an uninitialised array that starts on a cache line, so that no SIMD vector straddles two."""
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.empty(byte_count + 64, np.uint8)
    return buffer[-buffer.ctypes.data % 64 :][:byte_count].view(dtype).reshape(shape)


def normalise_rows(rows: Array) -> Array:
    """Scale each row to unit norm, as float32. A zero row stays zero."""
    norms = np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=np.float64))
    return (rows / np.where(norms > 0, norms, 1)[:, None]).astype(np.float32)


def apply_splitmix64(values: Array) -> Array:
    """Apply the SplitMix64 hash to each of `values`: a bijection on 64-bit integers that is the same on every
    machine.
    """
    mixed = values.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return mixed ^ (mixed >> np.uint64(31))


def compute_priorities(hashes: Array, seed: int) -> Array:
    """Return seeded pseudo-random sort keys that depend only on `hashes`."""
    return apply_splitmix64(hashes.astype(np.uint64) ^ apply_splitmix64(np.array([seed])))


def compute_digest(*values: object) -> str:
    """Return a 12-digit hexadecimal digest of `values`: the bytes of each array, and the `repr` of any other value."""
    hasher = hashlib.sha256()
    for value in values:
        hasher.update(np.ascontiguousarray(value).data if isinstance(value, np.ndarray) else repr(value).encode())
    return hasher.hexdigest()[:12]


def find_unique(values: Array) -> Array:
    """Return `np.unique(values)`. Requesting the counts avoids its slower hash path and the import of np.ma."""
    return np.unique(values, return_counts=True)[0]


def concatenate_ranges(starts: Array, lengths: Array) -> Array:
    """Return the ranges from `starts[n]` to `starts[n] + lengths[n]`, concatenated."""
    return np.repeat(starts - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())
