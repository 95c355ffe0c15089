"""Opening and creating HDF5 files safely."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import h5py

from megabench.errors import MegabenchError
from megabench.files import validate_declared_size, write_atomically


def open_file(path: Path, **cache_options: int) -> h5py.File:
    """Open `path` for reading without a file lock, which many network file systems do not support.

    `cache_options` are h5py's chunk cache options.
    """
    try:
        return h5py.File(path, "r", locking=False, **cache_options)
    except OSError as error:
        # If this process has the file open already, as a notebook may, HDF5 requires the same `locking` value.
        if "locking" not in str(error):
            raise
        return h5py.File(path, "r", **cache_options)


def flush_file(path: Path) -> None:
    """Flush HDF5's buffers for `path` if this process has the file open for writing."""
    with open_file(path) as file:
        if file.mode == "r+":
            file.flush()


@contextmanager
def open_validated_file(path: Path) -> Iterator[h5py.File]:
    """Open `path` for reading. Raise if it references other files or declares data that it does not hold."""
    with open_file(path) as file:
        links: list[tuple[str, object]] = []
        file.visititems_links(lambda name, link: links.append((name, link)))
        for name, link in links:
            if isinstance(link, h5py.ExternalLink):
                raise _create_external_data_error(path, name)
            if isinstance(link, h5py.HardLink) and isinstance(dataset := file[name], h5py.Dataset):
                if dataset.external or dataset.is_virtual:
                    raise _create_external_data_error(path, name)
                if dataset.shape is not None:
                    validate_declared_size(f"{path}: '{name}'", dataset.nbytes, dataset.id.get_storage_size())
        yield file


def _create_external_data_error(path: Path, name: str) -> MegabenchError:
    return MegabenchError(
        f"{path}: '{name}' references other files (an external link, external storage or a virtual dataset). "
        "Copy the data into the file itself."
    )


def validate_version(file: h5py.File, path: Path, max_version: int) -> None:
    if file.attrs["format_version"] > max_version:
        raise MegabenchError(f"{path} was written by a newer megabench. Upgrade to read it.")


@contextmanager
def create_atomically(path: Path) -> Iterator[h5py.File]:
    """Yield a new file that is renamed to `path` once it is closed and synced."""
    with write_atomically(path) as temporary_path, create_via_memory(temporary_path) as file:
        yield file


@contextmanager
def create_via_memory(path: Path) -> Iterator[h5py.File]:
    """Yield a new in-memory file, which is written to `path` and synced when it is closed.

    It is built in memory because the HDF5 library crashes on a full disk. Space that is reserved at its end takes no
    memory.
    """
    buffer = _FileBuffer()
    with h5py.File(buffer, "w") as file:
        yield file
    with path.open("wb") as stream:
        stream.write(buffer.getbuffer())
        stream.truncate(max(buffer.file_size, stream.tell()))
        stream.flush()
        os.fsync(stream.fileno())


class _FileBuffer(io.BytesIO):
    file_size = 0

    def truncate(self, size: int | None = None) -> int:
        """Record `size` even if it is beyond the end of the buffer, where BytesIO ignores it."""
        self.file_size = size or 0
        return super().truncate(size)
