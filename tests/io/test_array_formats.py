"""Tests of Parquet datasets, Arrow types, JSON keyed by identity, and square MATLAB matrices."""

import json
import pickle
import re
import warnings
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse
from format_writers import write_matlab_73
from helpers import create_faces, get_metric_sections, invoke_cli_json, raises_error
from scipy.io import savemat

import megabench
from megabench.io.sources import open_source

FEATURES, LABELS, _ = create_faces(identity_count=8, images_per_identity=5, dim=40)
KEYS = [f"{row}.jpg" for row in range(40)]
TABLE = pa.table({"path": KEYS, "label": LABELS, "embedding": list(FEATURES)})
UUID = "3f2a9c1e-77b0-4c1d-9e55-0a1b2c3d4e5f"


def write_parquet_dataset(filenames):
    Path("dataset").mkdir()
    Path("dataset/_SUCCESS").touch()
    for filename, rows in zip(filenames, np.array_split(np.arange(40), len(filenames)), strict=True):
        pq.write_table(TABLE.take(rows), Path("dataset", filename))


def assert_loads_features(path):
    dataset = megabench.load_features(path)
    np.testing.assert_array_equal(dataset.features, FEATURES)
    assert dataset.labels == LABELS


@pytest.mark.parametrize(
    "filenames",
    [
        [f"part-{index:05}-{UUID}-c000.snappy.parquet" for index in (0, 1, 3)],
        [f"train-{index:05}-of-00003-{0xFEDCBA9876543210 // (index + 1):016x}.parquet" for index in range(3)],
        [f"{index:08x}.parquet" for index in range(18)],
        [f"{index:08}.parquet" for index in range(18)],
        [f"part.{index}.parquet" for index in range(12)],
        [f"{UUID.replace('-', '')}-{index}.parquet" for index in range(12)],
    ],
)
def test_open_shards_parquet_naming(filenames):
    write_parquet_dataset(filenames)
    assert_loads_features("dataset")


def test_open_shards_empty_parquet_file():
    write_parquet_dataset(["part-1.parquet", "part-2.parquet"])
    pq.write_table(TABLE[:0], "dataset/part-0.parquet")
    assert_loads_features("dataset")


@pytest.mark.parametrize(
    ("filenames", "message"),
    [
        (["train-00000-of-00001.parquet", "test-00000-of-00001.parquet"], "several series"),
        ([f"train-{index:05}-of-00003-{'a' * 16}.parquet" for index in range(2)], "near number 2"),
    ],
)
def test_open_shards_invalid_parquet_series(filenames, message):
    write_parquet_dataset(filenames)
    with raises_error(message):
        megabench.load_features("dataset")


def test_open_shards_hive_partitions():
    pq.write_to_dataset(TABLE, "dataset", partition_cols=["label"])
    assert_loads_features("dataset")
    assert get_metric_sections(invoke_cli_json("all-vs-all", "dataset")) == get_metric_sections(
        megabench.all_vs_all(FEATURES, LABELS)
    )
    store = pickle.loads(pickle.dumps(open_source(Path("dataset"), "").store))  # as when sent to a cluster worker
    np.testing.assert_array_equal(store.read(np.arange(40))[0], FEATURES)
    with raises_error("order"):
        megabench.all_vs_all("dataset", LABELS)
    with raises_error("no row order for a list of keys"):
        megabench.all_vs_all("dataset", keys=KEYS)


@pytest.mark.parametrize("shape", [(40,), (1, 40)])
def test_open_parquet_tensor_and_binary_columns(shape):
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(FEATURES.reshape(40, *shape))
    columns = {"image": [b"\xff\xd8\xff\xe0"] * 40, "label": np.array(LABELS, "S"), "embedding": tensors}
    pq.write_table(pa.table(columns), "features.parquet")
    assert_loads_features("features.parquet")


def test_open_parquet_feature_columns():
    columns = {f"e{index}": column for index, column in enumerate(FEATURES.T)}
    pq.write_table(pa.table({"label": LABELS} | dict(sorted(columns.items()))), "features.parquet")
    assert_loads_features("features.parquet")
    del columns["e7"]
    pq.write_table(pa.table({"label": LABELS} | columns), "features.parquet")
    with raises_error("--feature-columns e0:e39"):
        megabench.load_features("features.parquet")
    dataset = megabench.load_features("features.parquet", feature_columns="e0:e39")
    np.testing.assert_array_equal(dataset.features, np.delete(FEATURES, 7, axis=1))


@pytest.mark.parametrize("type_name", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_to_numpy_ml_dtypes(type_name):
    features = FEATURES.astype(getattr(pytest.importorskip("ml_dtypes"), type_name))
    expected = megabench.all_vs_all(features.astype(np.float32), LABELS)
    assert get_metric_sections(megabench.all_vs_all(features, LABELS)) == get_metric_sections(expected)


def write_json_by_identity(identity_count):
    matrices = {label: FEATURES[np.equal(LABELS, label)].tolist() for label in LABELS[: 5 * identity_count]}
    Path("features.json").write_text(json.dumps(matrices))


def test_open_json_by_identity():
    write_json_by_identity(8)
    assert_loads_features("features.json")
    assert get_metric_sections(invoke_cli_json("all-vs-all", "features.json")) == get_metric_sections(
        megabench.all_vs_all(FEATURES, LABELS)
    )


def test_open_json_few_matrices_are_ambiguous():
    write_json_by_identity(3)
    with raises_error(r'features\.json:000.*"features".*"labels"'):
        megabench.load_features("features.json")
    np.testing.assert_array_equal(megabench.load_features("features.json:000").features, FEATURES[:5])
    Path("features.json").write_text(json.dumps({"features": FEATURES.tolist(), "labels": LABELS}))
    assert_loads_features("features.json")


def test_open_json_rejects_several_vectors_per_image():
    Path("features.json").write_text(json.dumps({key: FEATURES[:2].tolist() for key in KEYS}))
    with raises_error(r"2 vectors for the image 0\.jpg"):
        megabench.load_features("features.json")


@pytest.mark.parametrize("write_matlab", [lambda path, **variables: savemat(path, variables), write_matlab_73])
@pytest.mark.parametrize(("orientation", "matrix"), [("rows", FEATURES), ("columns", FEATURES.T)])
@pytest.mark.parametrize("variable_name", ["fea", "features", "M"])
def test_open_matlab_square_matrix(write_matlab, orientation, matrix, variable_name):
    write_matlab("features.mat", **{variable_name: matrix, "labels": np.array(LABELS)})
    with raises_error(re.escape(f"{variable_name}.{orientation}")):
        invoke_cli_json("all-vs-all", "features.mat")
    assert_loads_features(f"features.mat:{variable_name}.{orientation}")


def test_open_matlab_symmetric_matrix_and_sparse_variable():
    scores = FEATURES @ FEATURES.T
    savemat("scores.mat", {"scores": scores, "mask": scipy.sparse.eye(3)})
    with warnings.catch_warnings(action="error", category=DeprecationWarning):
        np.testing.assert_array_equal(megabench.load_features("scores.mat:scores").features, scores)
