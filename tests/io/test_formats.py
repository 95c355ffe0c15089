"""Tests that every feature format gives the same counts as in-memory arrays, and that corrupt files are rejected."""

import gzip
import json
import lzma
import os
import pickle
import struct
import textwrap
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pandas
import pytest
import safetensors.numpy
import scipy.sparse
from format_writers import (
    FORMAT_WRITERS,
    KEYLESS_WRITERS,
    encode_npy,
    strip_extensions,
    write_hdf5,
    write_matlab_73,
    write_npy_shards,
    write_parquet,
)
from helpers import (
    create_faces,
    create_gallery_keys,
    create_probe_keys,
    get_metric_sections,
    invoke_cli,
    invoke_cli_json,
    raises_error,
    write_feature_directory,
)
from scipy.io import savemat

import megabench
from megabench import Features, MegabenchError
from megabench.io.formats import read_numeric_vector
from megabench.io.keys import Keys
from megabench.io.sources import open_source


@pytest.fixture(scope="module")
def probes_and_gallery():
    """Return probes and a gallery whose values are exact in every supported floating-point type."""
    probes, labels, gallery = create_faces(noise_std=1.5)
    probes, gallery = ((features * 16).round() / 16 for features in (probes, gallery))
    return Features(probes, create_probe_keys(labels), labels), Features(gallery, create_gallery_keys(300))


@pytest.mark.parametrize("file_format", FORMAT_WRITERS)
def test_open_source_all_formats_give_same_counts(file_format, probes_and_gallery):
    expected, options = get_metric_sections(megabench.run(probes_and_gallery[0], None, probes_and_gallery[1])), {}
    probes, gallery = (
        FORMAT_WRITERS[file_format](name, dataset.features, dataset.keys)
        for name, dataset in zip(("p", "g"), probes_and_gallery, strict=True)
    )
    if file_format in KEYLESS_WRITERS:
        for name, dataset in zip(("probe_keys", "gallery_keys"), probes_and_gallery, strict=True):
            Path(f"{name}.txt").write_text("\n".join(dataset.keys))
        options = {"probe_keys": "probe_keys.txt", "gallery_keys": "gallery_keys.txt"} | (
            {"dim": 24} if file_format == "raw" else {}
        )
    assert get_metric_sections(megabench.run(probes, None, gallery, **options)) == expected
    flags = [argument for name, value in options.items() for argument in ("--" + name.replace("_", "-"), value)]
    assert get_metric_sections(invoke_cli_json("run", "--probes", probes, "--gallery", gallery, *flags)) == expected
    invoke_cli("pack", probes, "p.packed.h5", *(["--keys", "probe_keys.txt", *flags[4:]] if flags else []))
    megabench.pack(gallery, "g.packed.h5", keys=options.get("gallery_keys"), dim=options.get("dim"))
    assert get_metric_sections(megabench.run("p.packed.h5", None, "g.packed.h5")) == expected


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("file_format", FORMAT_WRITERS)
def test_open_source_corrupt_files(file_format, probes_and_gallery):
    rng = np.random.default_rng(list(file_format.encode()))
    source_path = Path(FORMAT_WRITERS[file_format]("g", probes_and_gallery[0].features, probes_and_gallery[0].keys))
    corrupted_path = (
        source_path
        if source_path.is_file()
        else min(file_path for file_path in source_path.rglob("[!.]*") if file_path.suffix in (".bin", ".npy"))
    )
    original_bytes, rejected_count = corrupted_path.read_bytes(), 0
    for max_offset in [140, len(original_bytes)] * 25:
        corrupt_bytes = bytearray(
            original_bytes[: rng.integers(len(original_bytes))] if rng.random() < 0.3 else original_bytes
        )
        # HDF5 files are truncated but not otherwise altered, because the HDF5 library validates their structure.
        is_hdf5 = b"\x89HDF" in original_bytes
        for index in rng.integers(-100, max_offset, rng.integers(1, 4)) if corrupt_bytes and not is_hdf5 else []:
            corrupt_bytes[index % len(corrupt_bytes)] = rng.choice([0, 57, 127, 255, rng.integers(256)])
        corrupted_path.write_bytes(corrupt_bytes)
        try:
            assert megabench.load_features(source_path, dim=24).features.ndim == 2
        except MegabenchError as error:
            rejected_count += 1
            assert source_path.name in str(error)
    assert rejected_count


def test_open_source_real_devkit_files(real_data):
    dataset = megabench.load_features(real_data / "lbp_features")
    assert dataset.keys[0] == "Chris_Evans_10912.png"
    for key, row in zip(dataset.keys, dataset.features, strict=True):
        np.testing.assert_array_equal(
            row, np.fromfile(real_data / f"lbp_features/{key}_LBP_10x10.bin", "<f4", offset=16)
        )


@pytest.mark.parametrize("transform_keys", [list, strip_extensions])
@pytest.mark.parametrize("has_probe_list", [False, True])
def test_open_source_rejects_two_model_suffixes(probes_and_gallery, transform_keys, has_probe_list):
    probes, gallery = probes_and_gallery
    write_feature_directory("p", transform_keys(probes.keys), probes.features, "_arcface.bin")
    write_feature_directory("p", transform_keys(probes.keys), -probes.features, "_facenet.bin")
    Path("list.txt").write_text("\n".join(probes.keys))
    options = {"probe_list": "list.txt"} if has_probe_list else {}
    with raises_error(r"_arcface.bin, _facenet.bin.*--ending"):
        megabench.run("p", None, gallery, **options)
    assert get_metric_sections(
        megabench.run("p", None, gallery, ending="_arcface.bin", **options)
    ) == get_metric_sections(megabench.run(probes, None, gallery))


@pytest.mark.parametrize(("pattern", "missing_shard_index"), [("part-{}.npy", 4), ("x-{}-of-12.npy", 11)])
def test_open_source_detects_missing_shard(probes_and_gallery, pattern, missing_shard_index):
    Path(
        write_npy_shards("g", probes_and_gallery[1].features, None, pattern), pattern.format(missing_shard_index)
    ).unlink()
    with raises_error(f"missing or repeated, near number {missing_shard_index}"):
        megabench.load_features("g")


class MkdirOnUnpickle:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@pytest.mark.parametrize("filename", ["f.pt", "f.pkl", "f.npy", "f.npz"])
def test_open_source_never_unpickles(filename):
    payload = np.array([MkdirOnUnpickle(), MkdirOnUnpickle()])
    with open(filename, "wb") as file:
        np.savez(file, features=np.ones((2, 2)), keys=payload) if filename == "f.npz" else np.save(file, payload)
    with raises_error(r"(?s)never loaded.*(numpy\.save|np\.array)\("):
        megabench.load_features(filename)
    assert not Path("unpickled").exists()


def test_open_source_rejects_header_with_oversized_shape():
    oversized_npy = encode_npy(np.ones((10, 512), "f4")).replace(b"(10, 512), }       ", b"(900000000, 512), }")
    Path("a.npy").write_bytes(oversized_npy)
    with zipfile.ZipFile("b.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("features.npy", oversized_npy + bytes(80 << 20))
    with h5py.File("c.h5", "w") as file:
        file.create_dataset("features", (900_000_000, 512), "f4", chunks=(1, 512))[0] = 1
    Path("d.safetensors").write_bytes(struct.pack("<Q", 1 << 40) + b"{}")
    Path("e.fvecs").write_bytes(struct.pack("<i", 2**31 - 1) * 9)
    write_feature_directory("f", ["a.jpg"], [None], encode=lambda _: struct.pack("<4i", 2**30, 1, 4, 5) + bytes(8))
    for path in ("a.npy", "b.npz", "c.h5", "d.safetensors", "e.fvecs", "f"):
        with raises_error(r"claims|declares|limit|at most"):
            megabench.load_features(path)


@pytest.mark.parametrize("reference_type", ["link", "storage", "virtual"])
def test_open_source_rejects_external_hdf5_data(reference_type, probes_and_gallery):
    external_path = write_hdf5("other", probes_and_gallery[0].features, probes_and_gallery[0].keys)
    with h5py.File("f.h5", "w") as file:
        if reference_type == "link":
            file["features"] = h5py.ExternalLink(external_path, "features")
        elif reference_type == "storage":
            file.create_dataset("features", (40, 24), "f4", external=[(external_path, 0, 40 * 24 * 4)])
        else:
            layout = h5py.VirtualLayout((40, 24), "f4")
            layout[:] = h5py.VirtualSource(external_path, "features", (40, 24))
            file.create_virtual_dataset("features", layout)
    for load in (megabench.load_features, megabench.load_result):
        with raises_error("references other files"):
            load("f.h5")


def test_pack_writes_atomically(probes_and_gallery):
    root = write_feature_directory("g", probes_and_gallery[1].keys, probes_and_gallery[1].features)
    (root / f"{probes_and_gallery[1].keys[5]}_net.bin").write_bytes(b"")
    with raises_error("1 empty"):
        megabench.pack("g", "out/g.h5")
    assert not list(Path("out").iterdir())
    assert megabench.pack("g", "out/g.h5", failed="skip")["images"] == 299
    dataset = megabench.load_features("out/g.h5")
    np.testing.assert_array_equal(
        dataset.features,
        probes_and_gallery[1].features[[probes_and_gallery[1].keys.index(key) for key in dataset.keys]],
    )
    assert "|failed:skip|" in megabench.identify(probes_and_gallery[0], None, "out/g.h5").signature
    with raises_error("exists"):
        megabench.pack("g", "out/g.h5", failed="skip")


def test_pack_is_lossless():
    features, keys = np.random.default_rng(0).random((40, 3)), [f"é/{'x' * length}.jpg" for length in range(1, 41)]
    megabench.pack(Features(features, keys, ["001", "1"] * 20), "a.h5")
    dataset = megabench.load_features("a.h5")
    assert (dataset.keys, dataset.labels[:2], dataset.features.tobytes()) == (keys, ["001", "1"], features.tobytes())
    write_feature_directory(
        "f", keys, features, ".npy", lambda row: encode_npy(row if row[0] == features[9, 0] else row.astype("f4"))
    )
    megabench.pack("f", "b.h5")
    assert features[9, 1] in megabench.load_features("b.h5").features
    with h5py.File("a.h5", "r+") as file:
        file.attrs["format_version"] = 2
    with raises_error("newer megabench"):
        megabench.load_features("a.h5")


def test_open_source_suggests_packing(probes_and_gallery, monkeypatch, caplog):
    monkeypatch.setattr("megabench.io.sources.LARGE_DIRECTORY_FILE_COUNT", 300)
    with caplog.at_level("INFO", "megabench"):
        megabench.identify(
            probes_and_gallery[0],
            None,
            write_feature_directory("g", probes_and_gallery[1].keys, probes_and_gallery[1].features),
        )
    assert "megabench pack" in caplog.text


@pytest.mark.parametrize("model_suffixes", [("_r50.npy", "_r100.npy"), (".npy", "_flip.npy"), (".a.npy", ".b.npy")])
def test_open_source_selects_model_by_suffix(probes_and_gallery, model_suffixes):
    for suffix in model_suffixes:
        write_feature_directory(
            "p", strip_extensions(probes_and_gallery[0].keys), probes_and_gallery[0].features, suffix, encode_npy
        )
    with raises_error("different endings"):
        megabench.load_features("p")
    assert len(megabench.load_features("p", ending=model_suffixes[0]).keys) == 40


def test_open_source_detects_unnumbered_shard(probes_and_gallery):
    np.save(Path(write_npy_shards("g", probes_and_gallery[1].features, None), "labels.npy"), np.arange(300))
    assert len(megabench.load_features("g").features) == 300
    np.save("g/part-last.npy", probes_and_gallery[0].features)
    with raises_error(r"part-last\.npy looks like a shard"):
        megabench.load_features("g")


def test_open_source_takes_keys_from_table(probes_and_gallery):
    Path("t.csv").write_text(
        "key,label\n" + "".join(map("{},{}\n".format, probes_and_gallery[0].keys, probes_and_gallery[0].labels))
    )
    megabench.pack(probes_and_gallery[0].features, "p.h5", labels="t.csv")
    assert megabench.load_features("p.h5").keys == probes_and_gallery[0].keys
    labels_by_row = dict(reversed(list(enumerate(probes_and_gallery[0].labels))))
    assert (
        megabench.load_features(probes_and_gallery[0].features, labels=labels_by_row).labels
        == probes_and_gallery[0].labels
    )


@pytest.mark.parametrize(
    "file_format", sorted(set(FORMAT_WRITERS) - {"raw", "fvecs", "matlab 4", "shards", "shards of"})
)
def test_open_source_detects_format_by_content(file_format, probes_and_gallery):
    path = Path(FORMAT_WRITERS[file_format]("g", probes_and_gallery[0].features, probes_and_gallery[0].keys))
    expected = megabench.load_features(path).features
    np.testing.assert_array_equal(megabench.load_features(path.rename("g.bin"), dim=24).features, expected)
    if Path("g.bin").is_file():
        with raises_error(r"--dim is 1, but g\.bin has 24"):
            megabench.load_features("g.bin", dim=1)


@pytest.mark.parametrize(
    ("content", "format_name"),
    [
        (gzip.compress(b"1,2"), "gzip"),
        (lzma.compress(b"1,2"), "xz"),
        (b"ARROW1\0\0", "Arrow"),
        (pickle.dumps({"features": np.ones((2, 2))}), "pickle"),
        (pickle.dumps(np.ones((2, 2)), 2), "pickle"),
        (bytes(16) + b"\xde\xc0\xef\xbe", "LMDB"),
    ],
    ids=range(6),
)
def test_open_source_reports_unsupported_format(content, format_name):
    Path("f.bin").write_bytes(content.ljust(4096, b"\0"))
    with raises_error(format_name) as error:
        megabench.load_features("f.bin", dim=4)
    assert "corrupt" not in str(error.value)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("level_count", [1, 2, 16, 1e6])
def test_open_source_does_not_read_raw_floats_as_text(level_count):
    rng = np.random.default_rng(0)
    for row_count in (2, 5, 400):
        features = (np.ceil(rng.random((row_count, 8)) * level_count) / level_count).astype("<f4")
        features.tofile("f.txt")
        np.testing.assert_array_equal(megabench.load_features("f.txt", dim=8).features, features)


@pytest.mark.parametrize("content_type", ["dict", "tensor with gradients"])
def test_open_source_torch_conversion_hint_works(content_type):
    torch = pytest.importorskip("torch")
    features = torch.ones(3, 2, requires_grad=True)
    torch.save({"features": features} if content_type == "dict" else features, "f.bin")
    with raises_error("is a pickle") as error:
        megabench.load_features("f.bin", dim=2)
    exec(textwrap.dedent(str(error.value).partition("\n")[2]), {"torch": torch, "numpy": np})
    assert megabench.load_features("features.npy").features.shape == (3, 2)


@pytest.mark.parametrize("dtype", ["u2", "u4", "u8"])
def test_open_source_safetensors_unsigned_labels(dtype):
    tensors = {"features": np.ones((2, 3), "f4"), "labels": np.array([2049, 2050], dtype)}
    safetensors.numpy.save_file(tensors, "f.safetensors")
    assert megabench.load_features("f.safetensors").labels == ["2049", "2050"]


def test_open_source_reports_missing_hdf5_plugin():
    with h5py.File("f.h5", "w") as file:
        dataset = file.create_dataset(
            "features", (4, 4), "f4", chunks=(4, 4), compression=32015, allow_unknown_filter=True
        )
        dataset.id.write_direct_chunk((0, 0), bytes(20))
    with raises_error(r"plug-in.*hdf5plugin"):
        megabench.load_features("f.h5")


@pytest.mark.parametrize("mode", ["r", "r+", "w"])
@pytest.mark.parametrize("chunks", [None, True])
def test_open_source_reads_hdf5_file_that_is_already_open(probes_and_gallery, mode, chunks):
    write_hdf5("f", probes_and_gallery[0].features, probes_and_gallery[0].keys, chunks=chunks)
    with h5py.File("f.h5", mode) as file:
        if mode == "w":
            file.create_dataset("features", data=probes_and_gallery[0].features, chunks=chunks)
        np.testing.assert_array_equal(megabench.load_features("f.h5").features, probes_and_gallery[0].features)


@pytest.mark.parametrize("file_format", ["npz compressed", "parquet", "hdf5 gzip", "matlab 7.3 compressed", "devkit"])
def test_open_source_store_is_picklable(file_format, probes_and_gallery):
    store = open_source(
        Path(FORMAT_WRITERS[file_format]("g", probes_and_gallery[0].features, probes_and_gallery[0].keys)), ""
    ).store
    rows = np.array([0, 3, 3, 39])
    expected = store.read(rows)[0]
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(store)).read(rows)[0], expected)


def test_open_source_memory_store_is_not_picklable(probes_and_gallery):
    store = open_source(
        Path(FORMAT_WRITERS["csv"]("g", probes_and_gallery[0].features, probes_and_gallery[0].keys)), ""
    ).store
    with raises_error("megabench pack"):
        pickle.dumps(store)


@pytest.mark.parametrize("rows", [[[1.0, 2], [3.0]], [[1.0, 2], None], [[1.0, 2], [3.0, None]]])
@pytest.mark.parametrize("suffix", [".parquet", ".json"])
def test_open_source_rejects_short_vector(rows, suffix):
    write_parquet("f.parquet", {"v": rows})
    Path("f.json").write_text(json.dumps({"v": rows, "labels": [1, 2]}))
    with raises_error(r"row 1|null"):
        megabench.load_features("f" + suffix)


def test_open_source_rejects_duplicate_json_key():
    Path("f.json").write_text('{"a.jpg": [1, 2], "a.jpg": [3, 4]}')
    with raises_error(r"duplicate keys: a\.jpg"):
        megabench.load_features("f.json")


@pytest.mark.parametrize("write_matlab", [lambda name, **variables: savemat(name, variables), write_matlab_73])
@pytest.mark.parametrize("images_are_columns", [False, True])
def test_open_source_orients_matlab_by_labels(write_matlab, images_are_columns, probes_and_gallery):
    features = probes_and_gallery[0].features
    write_matlab("f.mat", fea=features.T if images_are_columns else features, gnd=np.arange(40.0)[:, None] // 5)
    dataset = megabench.load_features("f.mat")
    np.testing.assert_array_equal(dataset.features, features)
    assert dataset.labels == [str(row // 5) for row in range(40)]


def test_open_source_rejects_corrupt_matlab():
    savemat("f.mat", {"fea": np.ones((2, 2)), "files": np.array(["a.jpg", "b.jpg"], object)})
    original_bytes = Path("f.mat").read_bytes()
    complex_flag_offset, data_type_offset = 145, 176
    for offset, value in ((complex_flag_offset, 8), (data_type_offset, 14), (data_type_offset, 200)):
        Path("f.mat").write_bytes(original_bytes[:offset] + bytes([value]) + original_bytes[offset + 1 :])
        with raises_error("cannot be read as a MATLAB file"):
            megabench.load_features("f.mat")


def test_open_source_ignores_other_matlab_variables(probes_and_gallery):
    extra_variables = {
        "z": 1j * np.ones(3),
        "s": scipy.sparse.eye(3),
        "e": [],
        "t": "",
        "c": np.array([[1], "a"], object),
    }
    savemat("f.mat", {"fea": probes_and_gallery[0].features, "about": extra_variables} | extra_variables)
    np.testing.assert_array_equal(megabench.load_features("f.mat").features, probes_and_gallery[0].features)


def test_open_source_real_matlab_file(real_data):
    result = megabench.all_vs_all(real_data / "outside_files/orl-mat/ORL_32x32.mat").to_dict()
    assert (result["identification"][0]["ranks"][0]["hits"], result["identification"][0]["trials"]) == (372, 400)


def test_open_json_accepts_identity_named_like_set():
    names = ["Ann", "Bob", "Cy", "Di", "Ed", "Val_Kilmer"]
    Path("f.json").write_text(json.dumps({name: [[1, 2, 3], [4, 5, 6]] for name in names}))
    assert megabench.load_features("f.json").labels[::2] == names


@pytest.mark.parametrize("prefix", ["eval", "evaluation", "retrieval", "val"])
def test_open_npz_finds_labels_with_set_prefix(prefix):
    np.savez("f.npz", **{f"{prefix}_features": np.ones((3, 4)), f"{prefix}_labels": [7, 7, 8]})
    assert megabench.load_features("f.npz").labels == ["7", "7", "8"]


def test_read_numeric_vector_from_parquet():
    pandas.DataFrame({"score": [0.25, 0.5, -1.0]}).to_parquet("scores.parquet")
    assert read_numeric_vector(Path("scores.parquet")).tolist() == [0.25, 0.5, -1.0]


def test_select_finds_listed_name_without_extension():
    Path("features/J.Ann").mkdir(parents=True)
    for number in range(1, 5):
        np.save(f"features/J.Ann/{number}.npy", np.full(4, number, np.float32))
    keys = Keys(["J.Ann/1.jpg", "J.Ann/2.jpg", "J.Ann/3.jpg", "J.Ann/4"], "list")
    features, failures = open_source(Path("features"), "features").select(keys).read(np.arange(4))
    assert (features[:, 0].tolist(), failures) == ([1, 2, 3, 4], {})


def test_open_hdf5_ignores_attributes_of_unpacked_file():
    with h5py.File("f.h5", "w") as file:
        file["features"] = np.ones((3, 4))
        file.attrs.update(skipped=["a.jpg"], synthetic="false")
    assert not megabench.load_features("f.h5").synthetic


def test_open_matlab_ignores_mixed_cell_array():
    savemat("f.mat", {"features": np.ones((3, 4)), "options": np.array([{"a": 1}, np.arange(3)], object)})
    assert megabench.load_features("f.mat").features.shape == (3, 4)


def test_open_text_accepts_column_of_summary_words():
    Path("f.csv").write_text("key,pooling,e0,e1\na.jpg,mean,0.1,0.2\nb.jpg,mean,0.3,0.4\n")
    assert megabench.load_features("f.csv").keys == ["a.jpg", "b.jpg"]
