"""Feature writers for every supported format. Each takes a filename stem, features and keys, and returns the path."""

import io
import json
import shutil
import struct
from pathlib import Path

import h5py
import numpy as np
import pandas
import pyarrow.parquet
import safetensors.numpy
from helpers import encode_devkit_file, write_feature_directory
from scipy.io import savemat


def encode_npy(values):
    np.save(stream := io.BytesIO(), values)
    return stream.getvalue()


def write_hdf5(stem, features, keys, key_dtype=None, group="", **options):
    with h5py.File(stem + ".h5", "w") as file:
        file.create_dataset(group + "features", data=features, **options)
        file.create_dataset(
            group + "keys", data=np.array(keys, key_dtype or object), dtype=key_dtype or h5py.string_dtype()
        )
    return stem + ".h5"


def write_and_return_path(path, write):
    """Call `write(path)`, and return `path`."""
    write(path)
    return path


def write_npy_shards(directory, features, keys, pattern="part-{}.npy"):
    Path(directory).mkdir()
    for shard_index, shard in enumerate(np.array_split(features, 12)):  # over 10, so numeric and lexical order differ
        np.save(Path(directory, pattern.format(shard_index)), shard)
    return directory


def write_bfloat16(stem, features, keys):
    payload = (features.view(np.uint32) >> 16).astype("<u2").tobytes()
    header = f'{{"x":{{"dtype":"BF16","shape":{list(features.shape)},"data_offsets":[0,{len(payload)}]}}}}'.encode()
    Path(stem + ".safetensors").write_bytes(struct.pack("<Q", len(header)) + header + payload)
    return stem + ".safetensors"


def encode_devkit_variant(feature):
    """Encode `feature` as a devkit file in one of three layouts, which its first value selects."""
    variants = [
        encode_devkit_file(feature),
        struct.pack("<4i", 1, len(feature), 4 * len(feature), 5) + feature.tobytes(),
    ]
    variants.append(struct.pack("<4i", len(feature), 1, 4, 6) + feature.astype("<f8").tobytes())
    return variants[int(abs(feature[0]) * 16) % 3]


def write_directory_with_extra_files(directory, features, keys):
    """Write a devkit directory with unrelated files, a symlinked subdirectory and a symlink loop."""
    root = write_feature_directory(directory, keys, features, "_LBP_10x10.bin")
    first_image_path = root / keys[0]
    for extra_path in (
        root / ".DS_Store",
        root / "Thumbs.db",
        first_image_path,
        f"{first_image_path}.json",
        first_image_path.with_name(f"._{first_image_path.name}_LBP_10x10.bin"),
    ):
        Path(extra_path).write_bytes(b"stray")
    shutil.move(first_image_path.parent, f"{directory}-elsewhere")
    first_image_path.parent.symlink_to(Path(f"{directory}-elsewhere").resolve())
    (root / "loop").symlink_to(root.resolve())
    return directory


def strip_extensions(keys):
    return [key.rpartition(".")[0] for key in keys]


def write_lines(filename, lines, encoding="utf-8"):
    Path(filename).write_text("".join(line + "\n" for line in lines), encoding)
    return filename


def join_values(row, separator):
    return separator.join(map(str, row.tolist()))


def write_matlab_73(filename, compression=None, **variables):
    """Write `variables` in the MATLAB 7.3 format: a MATLAB header followed by HDF5.

    Arrays are transposed, and lists of strings become cell arrays.
    """
    with h5py.File(filename, "w", userblock_size=512) as file:

        def write_variable(dataset_name, values, matlab_class, **options):
            dataset = file.create_dataset(dataset_name, data=values, **options)
            dataset.attrs["MATLAB_class"] = np.bytes_(matlab_class)
            return dataset.ref

        def encode_char_array(rows):
            return np.array([np.frombuffer(row.encode("utf-16-le"), "<u2") for row in rows]).T

        for variable, values in variables.items():
            if isinstance(values, list):
                cell_references = [
                    write_variable(f"#refs#/{variable}{index}", encode_char_array([cell]), "char")
                    for index, cell in enumerate(values)
                ]
                write_variable(variable, [cell_references], "cell", dtype=h5py.ref_dtype)
            elif values.dtype.kind == "U":
                write_variable(variable, encode_char_array(np.char.ljust(values, max(map(len, values)))), "char")
            else:
                write_variable(variable, values.T, "double", compression=compression)
    with open(filename, "r+b") as stream:
        stream.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")
    return filename


def write_parquet(filename, columns, **options):
    pyarrow.parquet.write_table(pyarrow.table(columns), filename, **options)
    return filename


KEYED_WRITERS = {
    "devkit": lambda name, features, keys: write_feature_directory(name, keys, features),
    "devkit variants": lambda name, features, keys: write_feature_directory(
        name, keys, features, ".bin", encode_devkit_variant
    ),
    "extra files": write_directory_with_extra_files,
    "npy suffix appended": lambda name, features, keys: write_feature_directory(
        name, keys, features, ".npy", encode_npy
    ),
    "npy suffix replaced": lambda name, features, keys: write_feature_directory(
        name, strip_extensions(keys), features[:, None].astype(">f8"), ".npy", encode_npy
    ),
    "npz": lambda name, features, keys: write_and_return_path(
        name + ".npz", lambda path: np.savez(path, features=features, keys=keys)
    ),
    "npz compressed": lambda name, features, keys: write_and_return_path(
        name + ".npz", lambda path: np.savez_compressed(path, features=features.astype("f2"), keys=np.array(keys, "S"))
    ),
    "hdf5": write_hdf5,
    "hdf5 gzip": lambda name, features, keys: write_hdf5(
        name, features.astype(">f8"), keys, "S60", chunks=(7, 5), compression="gzip"
    ),
    "hdf5 group": lambda name, features, keys: write_hdf5(name, features[:, None], keys, group="set/", chunks=True),
    "npz other names": lambda name, features, keys: write_and_return_path(
        name + ".npz", lambda path: np.savez(path, emb=features[..., None, None], paths=keys)
    ),
    "matlab 5": lambda name, features, keys: write_and_return_path(
        name + ".mat", lambda path: savemat(path, {"fea": features, "files": np.array(keys, object)})
    ),
    "matlab 5 compressed": lambda name, features, keys: write_and_return_path(
        name + ".mat", lambda path: savemat(path, {"set": {"X": features.T, "files": keys}}, do_compression=True)
    ),
    "matlab 7.3": lambda name, features, keys: write_matlab_73(name + ".mat", fea=features, files=keys),
    "matlab 7.3 compressed": lambda name, features, keys: write_matlab_73(
        name + ".mat", "gzip", fea=features, files=np.array(keys)
    ),
    "parquet": lambda name, features, keys: write_parquet(
        name + ".parquet", {"path": keys, "embedding": list(features)}, row_group_size=33
    ),
    "parquet of fixed lists": lambda name, features, keys: write_parquet(
        name + ".parquet",
        {"v": pyarrow.FixedSizeListArray.from_arrays(features.ravel(), features.shape[1]), "image": keys},
    ),
    "parquet of columns": lambda name, features, keys: write_parquet(
        name + ".parquet", {"key": keys} | {f"e{index}": column for index, column in enumerate(features.T)}
    ),
    "csv": lambda name, features, keys: write_and_return_path(
        name + ".csv", pandas.DataFrame(features, index=keys).to_csv
    ),
    "path and values": lambda name, features, keys: write_lines(
        name + ".list", map("{} {}".format, keys, (join_values(row, " ") for row in features))
    ),
    "json": lambda name, features, keys: write_lines(
        name + ".json", [json.dumps(dict(zip(keys, features.tolist(), strict=True)))]
    ),
    "json lines": lambda name, features, keys: write_lines(
        name + ".jsonl",
        (json.dumps({"file": key, "vector": row}) for key, row in zip(keys, features.tolist(), strict=True)),
    ),
}
KEYLESS_WRITERS = {
    "npy with extra axis": lambda name, features, keys: write_and_return_path(
        name + ".npy", lambda path: np.save(path, features[:, None])
    ),
    "savetxt": lambda name, features, keys: write_and_return_path(
        name + ".txt", lambda path: np.savetxt(path, features)
    ),
    "matlab 4": lambda name, features, keys: write_and_return_path(
        name + ".mat", lambda path: savemat(path, {"fea": features}, format="4")
    ),
    "npy": lambda name, features, keys: write_and_return_path(name + ".npy", lambda path: np.save(path, features)),
    "npy column-major": lambda name, features, keys: write_and_return_path(
        name + ".npy", lambda path: np.save(path, np.asfortranarray(features.astype(">f2")))
    ),
    "npy long double": lambda name, features, keys: write_and_return_path(
        name + ".npy", lambda path: np.save(path, features.astype(np.longdouble))
    ),
    "npz unnamed": lambda name, features, keys: write_and_return_path(
        name + ".npz", lambda path: np.savez(path, np.asfortranarray(features))
    ),
    "safetensors": lambda name, features, keys: write_and_return_path(
        name + ".safetensors", lambda path: safetensors.numpy.save_file({"features": features}, path)
    ),
    "bfloat16": write_bfloat16,
    "fvecs": lambda name, features, keys: write_and_return_path(
        name + ".fvecs", np.c_[np.full(len(features), features.shape[1], "i4"), features.view("i4")].tofile
    ),
    "raw": lambda name, features, keys: write_and_return_path(name + ".f32", features.tofile),
    "shards": write_npy_shards,
    "shards of": lambda name, features, keys: write_npy_shards(name, features, keys, "emb-{:05}-of-00012.npy"),
}
FORMAT_WRITERS = KEYED_WRITERS | KEYLESS_WRITERS
