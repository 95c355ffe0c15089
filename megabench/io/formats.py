"""Files that hold a complete set of features. The format is detected from the content, or else from the name."""

import codecs
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NoReturn

import numpy as np

from megabench.arrays import Array
from megabench.errors import MegabenchError
from megabench.files import wrap_read_errors
from megabench.io import containers
from megabench.io.array_files import open_fvecs, open_npy, open_npz, open_raw
from megabench.io.array_roles import (
    assign_roles,
    describe_arrays,
    find_array,
    find_key_array_name,
    may_hold_keys_or_labels,
    select_arrays_of_same_set,
    select_feature_array_name,
)
from megabench.io.containers import UNORDERED_ATTRIBUTE, ArrayContainer, FileMetadata, StoredArray, TextReader
from megabench.io.json_files import open_json
from megabench.io.roles import Role
from megabench.io.safetensors_files import open_safetensors
from megabench.io.stores import ChangeDetectingStore, FileChangeDetector, Store, validate_shape

TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst", ".tzst")
VERIFICATION_BIN_PREFIXES = (b"\x80\x02]", b"\x80\x03]", b"\x80\x04]", b"\x80\x05]", b"\x80\x04\x95", b"\x80\x05\x95")
FORMAT_SAMPLE_BYTES = 1 << 14
HDF5_SUFFIXES = (".h5", ".hdf5", ".hdf")
RECORDIO_MAGIC = b"\x0a\x23\xd7\xce"
RECORDIO_FILE_NAME = "train.rec"  # in the directory of each of InsightFace's sets
DIRECTORY_SAMPLE_SIZE = 64  # the entries that are read to classify a directory
HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"


class FileFormat(StrEnum):
    """Each value completes the message 'cannot be read as ...'."""

    NPY = "a .npy file"
    NPZ = "a .npz file"
    HDF5 = "HDF5"
    MATLAB = "a MATLAB file"
    PARQUET = "Parquet"
    SAFETENSORS = "safetensors"
    FVECS = "an .fvecs file"
    JSON = "JSON"
    TEXT = "text"
    UNKNOWN = "raw float32"


FORMAT_BY_SUFFIX = {
    ".npy": FileFormat.NPY,
    ".npz": FileFormat.NPZ,
    **dict.fromkeys(HDF5_SUFFIXES, FileFormat.HDF5),
    ".mat": FileFormat.MATLAB,
    ".parquet": FileFormat.PARQUET,
    ".safetensors": FileFormat.SAFETENSORS,
    ".fvecs": FileFormat.FVECS,
}
_FORMAT_BY_MAGIC = {
    re.escape(containers.NPY_MAGIC): FileFormat.NPY,
    rb"PK\x03\x04": FileFormat.NPZ,
    rb"MATLAB \d\.\d MAT-file": FileFormat.MATLAB,
    rb"(.{512}|.{1024}|.{2048}|.{4096})?" + re.escape(HDF5_MAGIC): FileFormat.HDF5,  # it may follow a user block
    rb"PAR1": FileFormat.PARQUET,
    rb'.{3}\0{5}\{"': FileFormat.SAFETENSORS,
}
_UNPACK_HINT = "Unpack it first."
_EXPORT_HINT = "Save its features as .npy, HDF5, Parquet or CSV."
# Valid files of these formats must be neither reported as corrupt nor read as raw floats.
_UNSUPPORTED_FORMATS = {
    rb"\x1f\x8b\x08": f"compressed by gzip. {_UNPACK_HINT}",
    rb"BZh\d1AY": f"compressed by bzip2. {_UNPACK_HINT}",
    rb"\xfd7zXZ": f"compressed by xz. {_UNPACK_HINT}",
    rb"\x28\xb5\x2f\xfd": f"compressed by Zstandard. {_UNPACK_HINT}",
    rb"7z\xbc\xaf|Rar!|.{257}ustar": f"an archive. {_UNPACK_HINT}",
    rb"\xd0\xcf\x11\xe0": "an Excel workbook. Save it as CSV.",
    rb"ARROW1|FEA1|\xff{4}.{2}\0\0\x10\0\0\0": f"an Arrow or Feather file. {_EXPORT_HINT}",
    rb"SQLite format": f"an SQLite database. {_EXPORT_HINT}",
    rb".{16}\xde\xc0\xef\xbe": f"an LMDB database. {_EXPORT_HINT}",
    rb"IxF[2I]|IxM[p2]|IwFl|IwPQ|IHNf": f"a FAISS index. {_EXPORT_HINT}",
    re.escape(RECORDIO_MAGIC): "an MXNet RecordIO file, which is read as images. Add --model FILE.onnx.",
    rb"version https://git-lfs": "a Git LFS pointer. Fetch the file itself with `git lfs pull`.",
}
_TORCH_SUFFIXES = (".pt", ".pth", ".ckpt")
_TORCH_MAGIC = rb"PK\x03\x04.{26}[^/]{0,200}/data\.pkl|\x80\x02\x8a\x0al\xfc\x9cF"
_PICKLE_SUFFIXES = (".pkl", ".pickle")
# Raw floats may start with any two bytes, so the pattern includes the next frame or opcode.
_PICKLE_MAGIC = rb"\x80[\x04\x05]\x95.{4}\0{4}|\x80[\x02\x03](c[a-z_.]{5}|[\]}]q\0|\([\]}c])"
_UTF16_BYTE_ORDER_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_CONTROL_CHARACTER = re.compile(rb"[\x00-\x08\x0e-\x1f]")
_MAX_CONTROL_FRACTION = 0.01  # corrupt text has a few; random bytes have 1 in 9


def detect_format(path: Path) -> FileFormat:
    if path.is_dir():  # a Parquet dataset is the only format whose container is a directory
        return FileFormat.PARQUET
    with path.open("rb") as stream:
        header_bytes = stream.read(FORMAT_SAMPLE_BYTES)
    if not header_bytes:
        raise MegabenchError(f"{path} is empty. Write it again.")
    _reject_pickles(path, header_bytes)
    for pattern, file_format in _FORMAT_BY_MAGIC.items():
        if re.match(pattern, header_bytes, re.DOTALL):
            return file_format
    for pattern, description_and_hint in _UNSUPPORTED_FORMATS.items():
        if re.match(pattern, header_bytes, re.DOTALL):
            raise MegabenchError(f"{path} is {description_and_hint}")
    text = (
        header_bytes[2:].replace(b"\0", b"")
        if header_bytes.startswith(_UTF16_BYTE_ORDER_MARKS)
        else header_bytes.removeprefix(codecs.BOM_UTF8)
    )
    if len(_CONTROL_CHARACTER.findall(text)) <= _MAX_CONTROL_FRACTION * len(text) and re.search(rb"[ -~\n]", text):
        return FileFormat.JSON if re.match(rb'\s*(\{|\[\s*[\[{"\]]|\[[^,\]]*,)', text) else FileFormat.TEXT
    return FORMAT_BY_SUFFIX.get(path.suffix.lower(), FileFormat.UNKNOWN)


def _reject_pickles(path: Path, header_bytes: bytes) -> None:
    suffix = path.suffix.lower()
    if suffix in _TORCH_SUFFIXES or re.match(_TORCH_MAGIC, header_bytes, re.DOTALL):
        load_expression = f"torch.load({str(path)!r}, map_location='cpu')"
        convert_expression = "x.detach().float()"
    elif suffix in _PICKLE_SUFFIXES or re.match(_PICKLE_MAGIC, header_bytes, re.DOTALL):
        load_expression = f"pickle.load(open({str(path)!r}, 'rb'))"
        convert_expression = "x"
    else:
        return
    raise MegabenchError(
        f"{path} is a pickle, which can run code and is never loaded. If you trust it, convert it in Python:\n"
        f"  x = {load_expression}\n"
        "  x = x['features'] if isinstance(x, dict) else x  # or the name that your features have\n"
        f"  numpy.save('features.npy', {convert_expression})"
    )


ARRAY_SUFFIXES = tuple(FORMAT_BY_SUFFIX)
_FORMATS_WITHOUT_NAMED_ARRAYS = (FileFormat.TEXT, FileFormat.JSON, FileFormat.UNKNOWN)


@dataclass
class FileContents:
    """The features of a file, with lazy readers for its keys and labels."""

    store: Store
    text_readers: dict[Role, TextReader] = field(default_factory=dict)
    metadata: FileMetadata = field(default_factory=FileMetadata)
    role_message: str | None = None  # names each role's array, unless all have the default names
    inferred_labels_name: str | None = None  # the label array, if its name does not indicate labels
    is_table: bool = False  # whether --feature-columns applies


def split_selector(path_with_selector: Path) -> tuple[Path, str | None]:
    """Split FILE:NAME into the path and the name. An existing path is never split, even if it has colons."""
    text = path_with_selector.as_posix()
    if not path_with_selector.exists():
        for index in reversed(range(len(path_with_selector.drive), len(text))):
            if text[index] == ":" and index and Path(text[:index]).exists():
                return Path(text[:index]), text[index + 1 :].strip("/") or None
    return path_with_selector, None


def open_feature_file(
    path: Path, name: str | None = None, dim: int | None = None, column_range: str | None = None
) -> FileContents:
    """Open the features in `path`, or in its array `name`, with their keys and labels."""
    file_format = _detect_format_and_flush_hdf5(path)
    detector = FileChangeDetector(path)
    with detector.wrap_read_errors(file_format):
        container = _open_container(path, file_format, dim, column_range)
        arrays = container.arrays
        name = name or select_feature_array_name(path, arrays)
        features = find_array(path, arrays, name)
        description = f"{path}: '{name}'" if len(arrays) > 1 else str(path)
        features.validate_readable(description)
        shape = validate_shape(description, features.shape, features.dtype)
        store = ChangeDetectingStore(features.create_store(shape), detector)
        store.has_row_order = UNORDERED_ATTRIBUTE not in container.metadata.attributes
        assignment = assign_roles(path, arrays, name, shape[0])
    text_readers: dict[Role, TextReader] = {
        role: partial(_iterate_text, detector, file_format, array_name, arrays[array_name])
        for role, array_name in assignment.name_by_role.items()
    }
    if assignment.label_error:
        text_readers[Role.LABEL] = partial(_raise_error, assignment.label_error)
    role_message = None if container.metadata.is_packed else assignment.describe_roles(path)
    return FileContents(
        store, text_readers, container.metadata, role_message, assignment.inferred_labels_name, container.is_table
    )


def _raise_error(error: MegabenchError) -> NoReturn:
    raise error


def is_text_file(path: Path) -> bool:
    """Return whether `path` is a file of delimited text, whatever its suffix."""
    return path.is_file() and _detect_format_and_flush_hdf5(path) is FileFormat.TEXT


def list_array_names(path: Path) -> list[str]:
    """Return the valid values of NAME in FILE:NAME."""
    return list(read_array_shapes(path))


def read_array_shapes(path: Path) -> dict[str, tuple[int, ...]]:
    """Return the shape of each named array. A text file is not read, and has none."""
    file_format = _detect_format_and_flush_hdf5(path)
    if file_format in _FORMATS_WITHOUT_NAMED_ARRAYS:
        return {}
    with wrap_read_errors(path, file_format):
        return {name: array.shape for name, array in _open_container(path, file_format, None).arrays.items()}


def read_columns(
    path_with_selector: Path, *, with_keys: bool = False, with_siblings: bool = False
) -> dict[str, list[str]] | None:
    """Return the vector FILE:NAME, or the parallel vectors in FILE, as strings. Return None for a text file.

    The siblings of the vector FILE:NAME are those of its length and set. `with_siblings` adds them all, and `with_keys`
    only the one that holds keys, so that it is matched by key.
    """
    path, name = split_selector(path_with_selector)
    file_format = _detect_format_and_flush_hdf5(path)
    if file_format in _FORMATS_WITHOUT_NAMED_ARRAYS:
        return None
    detector = FileChangeDetector(path)
    with detector.wrap_read_errors(file_format):
        arrays = _open_container(path, file_format, None).arrays
    vectors = {name: find_array(path, arrays, name)} if name else _find_parallel_vectors(path, arrays)
    if name and (length := arrays[name].vector_length):
        siblings = {
            sibling_name: array
            for sibling_name, array in select_arrays_of_same_set(arrays, name).items()
            if sibling_name != name and array.vector_length == length and not array.error_message
        }
        if with_siblings:
            vectors |= siblings
        elif with_keys and (key_name := find_key_array_name(siblings)):
            vectors[key_name] = arrays[key_name]
    return {name: list(_iterate_text(detector, file_format, name, array)) for name, array in vectors.items()}


def read_numeric_vector(path_with_selector: Path) -> Array | None:
    """Return the only numeric vector in FILE or FILE:NAME, or None if it has several or a matrix."""
    path, name = split_selector(path_with_selector)
    file_format = _detect_format_and_flush_hdf5(path) if path.is_file() else FileFormat.UNKNOWN
    if file_format in (FileFormat.JSON, FileFormat.UNKNOWN):
        return None
    with FileChangeDetector(path).wrap_read_errors(file_format):
        if file_format is FileFormat.TEXT:
            from megabench.io.text_features import read_single_numeric_column

            return read_single_numeric_column(path)
        arrays = _open_container(path, file_format, None).arrays
        numeric_arrays = [
            array for array_name, array in arrays.items() if array.is_numeric and name in (None, array_name)
        ]
        if len(numeric_arrays) != 1 or not (length := numeric_arrays[0].vector_length):
            return None
        return np.ravel(numeric_arrays[0].create_store((length, 1)).read(np.arange(length))[0])


def _find_parallel_vectors(path: Path, arrays: dict[str, StoredArray]) -> dict[str, StoredArray]:
    if len(arrays) == 1:
        return arrays
    vectors = {name: array for name, array in arrays.items() if array.vector_length}
    key_or_label_vectors = {name: array for name, array in vectors.items() if may_hold_keys_or_labels(name, array)}
    lengths = {array.vector_length for array in (key_or_label_vectors or vectors).values()}
    if len(lengths) != 1:
        raise MegabenchError(f"{path} has: {describe_arrays(arrays)}. Select one array, as in {path}:NAME")
    return key_or_label_vectors | {
        name: array for name, array in vectors.items() if array.vector_length in lengths and not array.error_message
    }


def _iterate_text(
    detector: FileChangeDetector, file_format: FileFormat, name: str, array: StoredArray
) -> Iterator[str]:
    description = str(detector.path) if file_format is FileFormat.NPY else f"{detector.path}: '{name}'"
    array.validate_readable(description)
    if array.vector_length is None:
        raise MegabenchError(
            f"{description} has the shape {array.shape}. It must be one list, with a value for each image."
        )
    with detector.wrap_read_errors(file_format):
        yield from array.read_strings()


def _detect_format_and_flush_hdf5(path: Path) -> FileFormat:
    with wrap_read_errors(path, "features"):
        file_format = detect_format(path)
        if file_format is FileFormat.HDF5:
            from megabench import hdf5

            hdf5.flush_file(path)
    return file_format


def _open_container(
    path: Path, file_format: FileFormat, raw_dim: int | None, column_range: str | None = None
) -> ArrayContainer:
    """Open `path` with the reader of `file_format`. Readers with large dependencies are imported on first use."""
    match file_format:
        case FileFormat.NPY:
            return open_npy(path)
        case FileFormat.NPZ:
            return open_npz(path)
        case FileFormat.HDF5:
            from megabench.io.hdf5_files import open_hdf5

            return open_hdf5(path)
        case FileFormat.MATLAB:
            from megabench.io.matlab_files import open_matlab

            return open_matlab(path)
        case FileFormat.PARQUET:
            from megabench.io.parquet_files import open_parquet

            return open_parquet(path, column_range)
        case FileFormat.TEXT:
            from megabench.io.text_features import open_text_features

            return open_text_features(path, column_range)
        case FileFormat.JSON:
            return open_json(path)
        case FileFormat.SAFETENSORS:
            return open_safetensors(path)
        case FileFormat.FVECS:
            return open_fvecs(path)
    if raw_dim is None:
        raise MegabenchError(
            f"{path} is not a known type of feature file ({', '.join(ARRAY_SUFFIXES)}, CSV or JSON). "
            "If it is raw float32, give the number of values in a row with --dim."
        )
    return open_raw(path, raw_dim)


def is_verification_bin(path: Path) -> bool:
    if path.suffix.lower() != ".bin" or not path.is_file():
        return False
    with wrap_read_errors(path, "a .bin file"), path.open("rb") as stream:
        return stream.read(len(VERIFICATION_BIN_PREFIXES[0])) in VERIFICATION_BIN_PREFIXES


def is_recordio(path: Path) -> bool:
    """Return whether `path` has RecordIO's magic number or suffix; its first record may be corrupt."""
    if not path.is_file():
        return False
    with wrap_read_errors(path, "a file"), path.open("rb") as stream:
        return path.suffix.lower() == ".rec" or stream.read(len(RECORDIO_MAGIC)) == RECORDIO_MAGIC


def is_image_archive_or_record_set(path: Path) -> bool:
    """Return whether `path` is an archive of images, or a directory that holds train.rec or mostly tar shards."""
    if path.is_dir():
        with wrap_read_errors(path, "a directory"), os.scandir(path) as entries:
            tar_name_flags = [entry.name.endswith(TAR_SUFFIXES) for entry in islice(entries, DIRECTORY_SAMPLE_SIZE)]
        return 2 * sum(tar_name_flags) > len(tar_name_flags) or (path / RECORDIO_FILE_NAME).is_file()
    return path.name.lower().endswith((".zip", ".rec", *TAR_SUFFIXES)) or is_verification_bin(path)
