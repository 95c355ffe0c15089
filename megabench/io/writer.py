"""Writing packed features, for `pack`, `demo` and `extract`.

An HDF5 file that is open when its process is killed can be unreadable. So a draft file is first created and closed,
with space allocated for its features. Rows are then written at their offsets, in any order, and the draft is renamed.
"""

import os
import shutil
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from itertools import compress, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import h5py
import numpy as np
from filelock import FileLock, Timeout

from megabench import hdf5
from megabench.arrays import Array, compute_digest
from megabench.errors import MegabenchError
from megabench.files import wrap_write_errors
from megabench.io.containers import PACK_FORMAT, PACK_VERSION
from megabench.io.sources import iterate_position_blocks
from megabench.tuning import get_tuning

STRING_BLOCK_SIZE = 1 << 13  # strings are handled this many at a time, which takes about a megabyte
VARIABLE_STRING_OVERHEAD_BYTES = 40  # in HDF5
UNWRITTEN_CACHE_KEY = 0  # of a row that has no features yet


@dataclass(frozen=True)
class PackedHeader:
    """The contents of a packed file other than its features. `keys` and `labels` must be re-iterable."""

    shape: tuple[int, int]
    dtype: np.dtype
    keys: Iterable[str] | None = None
    labels: Iterable[str] | None = None
    synthetic: bool = False
    skipped_count: int = 0
    pair_flags: Array | None = None  # for a set of pairs, whether rows 2i and 2i + 1 show one identity
    cache_keys: Array | None = None  # for each row, a uint64 hash of its inputs; stored as the dataset "stamps"
    attributes: Mapping[str, str] = field(default_factory=dict)

    def compute_digest(self) -> str:
        text_digests = [_compute_text_digest(strings or ()) for strings in (self.keys, self.labels)]
        return compute_digest(self.shape, self.dtype, self.cache_keys, self.pair_flags, self.attributes, *text_digests)

    def select_rows(self, is_retained: Array) -> PackedHeader:
        """Return the header of the rows in the mask `is_retained`. The others count as skipped."""
        row_count = int(is_retained.sum())
        return replace(
            self,
            shape=(row_count, self.shape[1]),
            keys=None if self.keys is None else list(compress(self.keys, is_retained)),
            labels=None if self.labels is None else list(compress(self.labels, is_retained)),
            skipped_count=self.skipped_count + len(is_retained) - row_count,
            cache_keys=None if self.cache_keys is None else self.cache_keys[is_retained],
        )


class FeatureWriter:
    """Writes rows into a draft file. A row that is never written is all zeros.

    A row's cache key is saved only once the row is on disk, so the cache keys show a later attempt which rows are
    complete.
    """

    def __init__(self, draft_path: Path, header: PackedHeader) -> None:
        self._draft_path = draft_path
        self._header = header
        if not draft_path.exists():
            _create_draft(draft_path, header)
        with h5py.File(draft_path, "r", locking=False) as file:
            self._offsets = {name: file[name].id.get_offset() for name in ("features", "stamps") if name in file}
            self.is_written = (
                file["stamps"][:] != UNWRITTEN_CACHE_KEY if "stamps" in file else np.zeros(header.shape[0], bool)
            )
        self._stream = draft_path.open("r+b")
        self._unsaved_rows: list[Array] = []
        self._next_save_time = 0.0
        self._is_retained = np.ones(header.shape[0], bool)

    def write(self, rows: Array, features: Array) -> None:
        self._write_rows("features", rows, np.ascontiguousarray(features, self._header.dtype))
        self.is_written[rows] = True
        if self._header.cache_keys is not None:
            self._unsaved_rows.append(rows)
            if (start_time := time.monotonic()) >= self._next_save_time:
                self._save_cache_keys()
                self._next_save_time = (
                    start_time + (time.monotonic() - start_time) / get_tuning().checkpoint_time_fraction
                )

    def skip_rows(self, rows: Sequence[int]) -> None:
        """Omit `rows` from the finished file, which counts them as skipped."""
        self._is_retained[list(rows)] = False

    def read(self, rows: Array) -> Array:
        features = np.empty((len(rows), self._header.shape[1]), self._header.dtype)
        for row, feature in zip(rows.tolist(), features, strict=True):
            self._stream.seek(self._offsets["features"] + row * feature.nbytes)
            self._stream.readinto(feature)
        return features

    def copy_matching_rows(self, source_path: Path) -> int:
        """Copy the unwritten rows whose cache keys are in `source_path`, and return their count."""
        if self._header.cache_keys is None:
            return 0
        with h5py.File(source_path, "r", locking=False) as file:
            unwritten_rows = np.flatnonzero(~self.is_written)
            _, unwritten_indices, source_rows = np.intersect1d(
                self._header.cache_keys[unwritten_rows], file["stamps"][:], return_indices=True
            )
            order = np.argsort(source_rows)
            self._copy_rows(file["features"], source_rows[order], unwritten_rows[unwritten_indices[order]])
        self._save_cache_keys()
        return len(source_rows)

    def finish(self, path: Path) -> None:
        self.close()
        if self._is_retained.all():
            os.replace(self._draft_path, path)
            return
        rows = np.flatnonzero(self._is_retained)
        with (
            h5py.File(self._draft_path, "r", locking=False) as file,
            create_packed_file(path, self._header.select_rows(self._is_retained)) as final_writer,
        ):
            final_writer._copy_rows(file["features"], rows, np.arange(len(rows)))

    def close(self) -> None:
        if not self._stream.closed:
            with self._stream:
                self._save_cache_keys()

    def _copy_rows(self, features: h5py.Dataset, source_rows: Array, target_rows: Array) -> None:
        """Copy the ascending `source_rows` of `features` to `target_rows`."""
        for block_rows in iterate_position_blocks(*features.shape):
            start, stop = np.searchsorted(source_rows, [block_rows[0], block_rows[-1] + 1])
            if start < stop:
                indices = start + np.argsort(target_rows[start:stop])
                self.write(
                    target_rows[indices],
                    features[block_rows[0] : block_rows[-1] + 1][source_rows[indices] - block_rows[0]],
                )

    def _save_cache_keys(self) -> None:
        self._sync()
        if self._header.cache_keys is not None and self._unsaved_rows:
            rows = np.sort(np.concatenate(self._unsaved_rows))
            self._write_rows("stamps", rows, self._header.cache_keys[rows])
            self._sync()
            self._unsaved_rows.clear()

    def _sync(self) -> None:
        self._stream.flush()
        os.fsync(self._stream.fileno())

    def _write_rows(self, dataset_name: str, rows: Array, values: Array) -> None:
        run_starts = np.flatnonzero(np.diff(rows) != 1) + 1
        for run, run_values in zip(np.split(rows, run_starts), np.split(values, run_starts), strict=True):
            if len(run):
                self._stream.seek(self._offsets[dataset_name] + int(run[0]) * run_values[0].nbytes)
                self._stream.write(run_values.data)


@contextmanager
def create_packed_file(path: Path, header: PackedHeader) -> Iterator[FeatureWriter]:
    """Yield a writer whose file appears at `path` only when it is complete. A failure leaves nothing."""
    with wrap_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with (
            TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as directory,
            closing(FeatureWriter(Path(directory, "draft.h5"), header)) as writer,
        ):
            yield writer
            writer.finish(path)


@contextmanager
def resume_packed_file(path: Path, header: PackedHeader) -> Iterator[FeatureWriter]:
    """As `create_packed_file`, but a failure leaves a draft in NAME.partial, which the next attempt resumes."""
    directory = path.with_name(f"{path.name}.partial")
    with wrap_write_errors(path):
        directory.mkdir(parents=True, exist_ok=True)
        keep_directory = True
        try:
            with _lock_directory(directory), open_draft(directory, header, keep_unrelated=True) as writer:
                try:
                    yield writer
                finally:
                    keep_directory = bool(writer.is_written.any()) or len(list(directory.glob("*.h5"))) > 1
                writer.finish(path)
            keep_directory = False
        finally:
            if not keep_directory:
                shutil.rmtree(directory, ignore_errors=True)


@contextmanager
def open_draft(directory: Path, header: PackedHeader, *, keep_unrelated: bool = False) -> Iterator[FeatureWriter]:
    """Yield a writer that starts with every matching row of the drafts in `directory`.

    Rows are identified by their cache keys, so they survive when other rows are added, removed or changed. With
    `keep_unrelated`, a draft without matching rows is kept, since this attempt may have a mistyped option.
    """
    draft_path = directory / f"{header.compute_digest()}.h5"
    with closing(FeatureWriter(draft_path, header)) as writer:
        for earlier_path in sorted(set(directory.glob("*.h5")) - {draft_path}):
            if writer.copy_matching_rows(earlier_path) or not keep_unrelated:
                earlier_path.unlink()
        yield writer


def validate_output_is_new(path: Path, overwrite: bool) -> None:
    if path.exists() and not overwrite:
        raise MegabenchError(f"{path} exists. Choose another name, or replace it with --overwrite.")


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    try:
        with FileLock(directory / "lock", timeout=0):
            yield
    except Timeout:
        raise MegabenchError(
            f"Another process is writing in {directory}. Wait for it, or choose another name."
        ) from None


def _create_draft(draft_path: Path, header: PackedHeader) -> None:
    temporary_path = draft_path.with_suffix(".new")
    with hdf5.create_via_memory(temporary_path) as file:
        file.attrs.update(header.attributes, format=PACK_FORMAT, format_version=PACK_VERSION)
        file.attrs.update(synthetic=header.synthetic, skipped=header.skipped_count)
        for name, strings in (("keys", header.keys), ("labels", header.labels)):
            if strings is not None:
                _write_strings(file, name, strings, header.shape[0])
        if header.pair_flags is not None:
            file["same"] = header.pair_flags
        if header.cache_keys is not None:
            file["stamps"] = np.full_like(header.cache_keys, UNWRITTEN_CACHE_KEY)
        features = file.create_dataset("features", header.shape, header.dtype)
        features[0, 0] = 0  # the first write allocates the storage, so it comes last
    temporary_path.replace(draft_path)


def _write_strings(file: h5py.File, name: str, strings: Iterable[str], string_count: int) -> None:
    """Write `strings` as fixed-width UTF-8, which reads ten times as fast, unless padding would double its size."""
    lengths = np.concatenate([np.fromiter(map(len, block), np.int32) for block in _iterate_encoded_blocks(strings)])
    width = max(1, int(lengths.max()))
    is_fixed_width = width <= 2 * (lengths.mean() + VARIABLE_STRING_OVERHEAD_BYTES)
    dataset = file.create_dataset(name, (string_count,), h5py.string_dtype("utf-8", width if is_fixed_width else None))
    for start, block in zip(range(0, string_count, STRING_BLOCK_SIZE), _iterate_encoded_blocks(strings), strict=True):
        if b"\0" in b"".join(block):
            invalid_string = next(string for string in block if b"\0" in string).decode()
            raise MegabenchError(
                f"One of the {name} is {invalid_string!r}, with a NUL character. Remove the character."
            )
        dataset[start : start + len(block)] = np.array(block, dataset.dtype)


def _iterate_encoded_blocks(strings: Iterable[str]) -> Iterator[list[bytes]]:
    string_iterator = iter(strings)
    while block := list(islice(string_iterator, STRING_BLOCK_SIZE)):
        yield [string.encode(errors="backslashreplace") for string in block]


def _compute_text_digest(strings: Iterable[str]) -> str:
    return compute_digest(*(compute_digest(block) for block in _iterate_encoded_blocks(strings)))
