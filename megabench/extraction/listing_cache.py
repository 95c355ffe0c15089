"""A cache for the listings of record files, because computing a listing reads the whole file."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from megabench.arrays import Array, compute_digest
from megabench.errors import MegabenchError
from megabench.files import get_cache_directory, write_atomically
from megabench.version import __version__

Listing = dict[str, Array]  # parallel arrays, with an element for each image


def get_cache_path(source_path: Path, file_version: str, suffix: str) -> Path:
    """Return the path of the cache entry for `file_version` of the file `source_path`."""
    directory = get_cache_directory() / "records" / compute_digest(str(source_path))
    return directory / f"{compute_digest(__version__, file_version)}{suffix}"


def delete_stale_entries(current_entry: Path) -> None:
    """Delete the cache entries for other versions of the source file of `current_entry`."""
    for entry in current_entry.parent.glob("[!.]*"):
        if entry.stem != current_entry.stem:
            entry.unlink(missing_ok=True)


def load_or_create_listing(source_path: Path, file_version: str, create_listing: Callable[[], Listing]) -> Listing:
    """Return the cached listing of `source_path`. On a cache miss, call `create_listing` and cache its result."""
    cache_path = get_cache_path(source_path, file_version, ".npz")
    with (
        suppress(OSError, ValueError, EOFError, BadZipFile),
        cache_path.open("rb") as stream,
        np.load(stream) as cached_listing,
    ):
        return dict(cached_listing)
    listing = create_listing()
    with suppress(MegabenchError):  # with a read-only cache, the next command lists the file again
        with write_atomically(cache_path) as temporary_path, temporary_path.open("wb") as output:
            np.savez(output, allow_pickle=False, **listing)
        delete_stale_entries(cache_path)
    return listing
