"""MATLAB's files: version 5, through SciPy, and version 7.3, which is HDF5 with every array transposed."""

import math
import struct
import zlib
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path

import h5py
import numpy as np

from megabench import hdf5
from megabench.arrays import Array
from megabench.errors import logger
from megabench.files import MAX_COMPRESSION_RATIO, MAX_UNCHECKED_BYTES, validate_declared_size
from megabench.io.array_roles import may_hold_keys_or_labels
from megabench.io.containers import ArrayContainer, StoredArray, create_text_array, create_unreadable_array, wrap_array
from megabench.io.hdf5_files import iterate_datasets, open_dataset

HEADER_BYTES = 128  # of version 5. It ends in the letters IM if the file is little-endian.
ARRAY_TYPE, COMPRESSED_TYPE = 14, 15  # the element types that contain other elements
VALUE_TYPES = {1, 2, 3, 4, 5, 6, 7, 9, 12, 13, 16, 17, 18}
CONTAINER_CLASSES = {1, 2, 3, 16, 17}  # of arrays that hold arrays: cells, structs, objects and functions
SPARSE_CLASS = 5
COMPLEX_FLAG = 1 << 11
MIN_SHAPE_BYTES = 8  # every array has two axes or more
SYMMETRY_BLOCK_SIZE = 256
UNSUPPORTED_CLASS_MESSAGE = (
    "is of a MATLAB class that is not read, such as string, table or sparse. Save it with cellstr() or full()."
)


def open_matlab(path: Path) -> ArrayContainer:
    """Open a MATLAB file. Each row is an image, unless the labels or keys match the column count."""
    if h5py.is_hdf5(path):
        with hdf5.open_validated_file(path) as file:
            datasets = dict(iterate_datasets(file))
            arrays = {name: _open_hdf5_variable(path, dataset) for name, dataset in datasets.items()}
            return _orient_matrices(path, arrays, lambda name: open_dataset(path, datasets[name]))
    values = dict(_flatten_variables(load_variables(path, simplify_cells=True)))
    arrays = {
        name: create_unreadable_array((), UNSUPPORTED_CLASS_MESSAGE) if array is None else wrap_array(array)
        for name, array in values.items()
    }
    return _orient_matrices(path, arrays, lambda name: wrap_array(np.asarray(values[name]).T))


def load_variables(path: Path, **options: object) -> dict[str, object]:
    """Return the variables of a version 5 file, from SciPy's `loadmat` with `options`."""
    from scipy.io import loadmat

    content = memoryview(path.read_bytes())
    if 0 not in content[:4]:  # or else it is version 4, which SciPy reads in Python
        byte_order = "<" if content[HEADER_BYTES - 2 : HEADER_BYTES] == b"IM" else ">"
        for element_type, data in _iterate_elements(content[HEADER_BYTES:], byte_order):
            if element_type == COMPRESSED_TYPE:
                decompressed_data = zlib.decompressobj().decompress(
                    data, MAX_UNCHECKED_BYTES + MAX_COMPRESSION_RATIO * len(data)
                )
                validate_declared_size(path, len(decompressed_data), len(data))
                [(element_type, data)] = _iterate_elements(memoryview(decompressed_data), byte_order)
            _validate_array(data, byte_order)
    variables = loadmat(path, appendmat=False, spmatrix=False, **options)
    return {name: value for name, value in variables.items() if name[:2] != "__"}


def _orient_matrices(
    path: Path, arrays: dict[str, StoredArray], transpose: Callable[[str], StoredArray]
) -> ArrayContainer:
    key_or_label_lengths = {
        array.vector_length for name, array in arrays.items() if may_hold_keys_or_labels(name, array)
    }
    for name, array in list(arrays.items()):
        is_matrix = array.is_numeric and len(array.shape) == 2 and array.vector_length is None
        if is_matrix and array.shape[0] == array.shape[1] and not _is_symmetric(array):
            arrays[f"{name}.rows"], arrays[f"{name}.columns"] = array, transpose(name)
            arrays[name] = create_unreadable_array(
                array.shape,
                f"is square {array.shape}, so an image may be a row or a column. "
                f"Pass {path}:{name}.rows or {path}:{name}.columns",
            )
        elif is_matrix and array.shape[0] not in key_or_label_lengths and array.shape[1] in key_or_label_lengths:
            logger.info(f"{path}: each column of '{name}' is an image, as it has one for each label or key.")
            arrays[name] = transpose(name)
    return ArrayContainer(arrays)


def _is_symmetric(matrix: StoredArray) -> bool:
    """Return whether the leading block equals its transpose, as in a score matrix, which reads the same either way."""
    size = min(matrix.shape[0], SYMMETRY_BLOCK_SIZE)
    block = np.asarray(matrix.create_store((matrix.shape[0], matrix.shape[1])).read(np.arange(size))[0])[:, :size]
    return np.allclose(block, block.T, atol=1e-5, equal_nan=True) and bool(block.any())


def _flatten_variables(variables: Mapping[str, object]) -> Iterator[tuple[str, Array | None]]:
    """Yield each variable, with struct fields as `name/field`. A cell array of vectors or text is an array."""
    for name, value in variables.items():
        if isinstance(value, dict):
            yield from ((f"{name}/{field}", array) for field, array in _flatten_variables(value))
            continue
        array = np.array(value, object if isinstance(value, list) else None)  # a list is a cell array with a struct
        if array.dtype == object and len({np.shape(cell) for cell in array.flat}) == 1:
            array = np.array(array.tolist())
        yield name, None if array.dtype.hasobject else np.atleast_1d(array)


def _iterate_elements(content: memoryview, byte_order: str) -> Iterator[tuple[int, memoryview]]:
    """Yield the type and the data of each element in `content`."""
    while len(content):
        element_type, size = struct.unpack_from(f"{byte_order}II", content)
        start = 8
        if element_type >> 16:  # a small element has its size, type and data in eight bytes
            size, element_type = divmod(element_type, 1 << 16)
            start = 4
        if start + size > (len(content) if start == 8 else 8):
            raise ValueError("an element is truncated")
        yield element_type, content[start : start + size]
        content = content[start + size if element_type == COMPRESSED_TYPE else 8 * math.ceil((start + size) / 8) :]


def _validate_array(content: memoryview, byte_order: str) -> None:
    """Raise unless `content` has the subelements of an array. SciPy assumes them, and crashes on a corrupt file."""
    if not len(content):
        return
    (_, flag_bytes), *subelements = _iterate_elements(content, byte_order)
    flags, _ = struct.unpack(f"{byte_order}II", flag_bytes)
    for element_type, data in subelements:
        if element_type == ARRAY_TYPE and flags & 0xFF in CONTAINER_CLASSES:
            _validate_array(data, byte_order)
        elif element_type not in VALUE_TYPES:
            raise ValueError("an element has an unknown type")
    if flags & 0xFF not in CONTAINER_CLASSES:
        expected_subelements = ["shape", "name", "values"]
        expected_subelements += ["rows", "columns"] if flags & 0xFF == SPARSE_CLASS else []
        expected_subelements += ["imaginary values"] if flags & COMPLEX_FLAG else []
        if len(subelements) != len(expected_subelements) or len(subelements[0][1]) < MIN_SHAPE_BYTES:
            raise ValueError(f"an array does not consist of its {', '.join(expected_subelements)}")


def _open_hdf5_variable(path: Path, dataset: h5py.Dataset) -> StoredArray:
    matlab_class = np.asarray(dataset.attrs.get("MATLAB_class", "double")).astype(str)
    if "MATLAB_object_decode" in dataset.attrs or "MATLAB_sparse" in dataset.parent.attrs:
        return create_unreadable_array((), UNSUPPORTED_CLASS_MESSAGE)
    if "MATLAB_empty" in dataset.attrs:
        return wrap_array(np.empty(0))
    if matlab_class == "char":
        return wrap_array(np.array([_decode_characters(row) for row in dataset[()].T]))
    if matlab_class == "cell":
        return create_text_array(dataset.size, partial(_iterate_cells, path.absolute(), dataset.name))
    return open_dataset(path, dataset, transposed=True)


def _iterate_cells(path: Path, name: str) -> Iterator[str]:
    with hdf5.open_file(path) as file:
        for reference in file[name][()].flat:
            cell = file[reference]
            if "MATLAB_empty" in cell.attrs:
                yield ""
            elif cell.dtype == np.uint16:
                yield _decode_characters(cell[()])
            else:
                yield " ".join(wrap_array(cell[()]).read_strings())


def _decode_characters(characters: Array) -> str:
    return characters.astype("<u2").tobytes().decode("utf-16-le").strip()
