"""Tests of inferring which arrays of a file are the features, keys and labels, and of the messages that report it."""

import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pandas
import pytest
from helpers import FIXTURES_DIRECTORY, get_metric_sections, invoke_cli_json, raises_error

import megabench
from megabench.io.formats import read_columns, split_selector
from megabench.io.sources import open_source

CASES_DIRECTORY = FIXTURES_DIRECTORY / "cases"
FEATURES = np.random.default_rng(0).standard_normal((6, 4))
PATHS = [f"images/{row}.jpg" for row in range(6)]
IMAGE_IDS = [f"img{row}" for row in range(6)]
IDENTITY_NAMES = ["Ann", "Ann", "Bo", "Bo", "Cy", "Cy"]
INTEGER_LABELS = [7, 7, 8, 8, 9, 9]
INTEGER_LABELS_AS_STRINGS = list("778899")


def save_and_open_npz(selector="", **arrays):
    np.savez("f.npz", **arrays)
    return open_source(Path("f.npz" + selector), "")


def get_keys_and_labels(source):
    return source.keys and list(source.keys), source.labels


@pytest.mark.parametrize(
    "relative_path",
    [
        "mat-features/features.mat",
        "npz-names/positional.npz",
        "npz-names/named.npz",
        "text-features/reps.csv",
        "text-features/table.csv",
        "text-features/feat.list",
        "text-features/features.json",
    ],
)
def test_array_roles_published_layouts(relative_path):
    labels = CASES_DIRECTORY / "text-features/labels.txt" if "reps" in relative_path else None
    actual = invoke_cli_json("all-vs-all", CASES_DIRECTORY / relative_path, *(["--labels", labels] if labels else []))
    assert get_metric_sections(actual) == get_metric_sections(
        megabench.all_vs_all(CASES_DIRECTORY / relative_path, labels)
    )
    [verification] = actual["verification"]
    assert (actual["identification"][0]["ranks"][0]["hits"], verification["impostor_pairs"]) == (32, 224)
    assert {point["far"]: point["true_accepts"] for point in verification["points"]}[0.01] == 31


def test_array_roles_paths_match_noise_list():
    probes, gallery, noise_list_path = (
        CASES_DIRECTORY / "npz-paths-noise" / name for name in ("probes.npz", "gallery.npz", "noise.txt")
    )
    actual = invoke_cli_json(
        "identify", "--probes", probes, "--gallery", gallery, "--noise", noise_list_path, "--distractors", "all"
    )
    assert get_metric_sections(actual) == get_metric_sections(
        megabench.identify(probes, None, gallery, noise=noise_list_path, distractors="all")
    )
    assert (actual["identification"][0]["ranks"][0]["hits"], actual["identification"][0]["trials"]) == (94, 96)


def test_array_roles_labels_match_by_length():
    path = CASES_DIRECTORY / "npz-names/train_test.npz"
    with raises_error(r"arr_0 \(8, 16\).*train_test\.npz:arr_0"):
        megabench.load_features(path)
    with np.load(path) as arrays:
        for features_name, labels_name in (("arr_0", "arr_1"), ("arr_2", "arr_3")):
            assert megabench.load_features(f"{path}:{features_name}").labels == arrays[labels_name].tolist()


def test_array_roles_two_sets_in_one_file():
    enrolled, probes = (f"{CASES_DIRECTORY}/npz-names/train_test.npz:arr_{index}" for index in (0, 2))
    actual = invoke_cli_json("search", "--probes", probes, "--enrolled", enrolled)
    assert get_metric_sections(actual) == get_metric_sections(megabench.search(probes, None, enrolled))
    assert (actual["identification"][0]["ranks"][0]["hits"], actual["identification"][0]["trials"]) == (24, 24)


@pytest.mark.parametrize(
    ("arrays", "expected"),
    [
        ({"filenames": PATHS, "y": INTEGER_LABELS}, (PATHS, INTEGER_LABELS_AS_STRINGS)),
        ({"names": PATHS, "ids": INTEGER_LABELS}, (PATHS, INTEGER_LABELS_AS_STRINGS)),
        ({"anything": PATHS, "all_labels": np.c_[INTEGER_LABELS]}, (PATHS, INTEGER_LABELS_AS_STRINGS)),
        ({"names": IDENTITY_NAMES, "ids": INTEGER_LABELS}, (None, IDENTITY_NAMES)),
        ({"names": IMAGE_IDS, "person_id": IDENTITY_NAMES}, (IMAGE_IDS, IDENTITY_NAMES)),
        ({"names": list("ABCDEF")}, (None, list("ABCDEF"))),
        ({"paths": PATHS, "name": ["1.jpg", "2.jpg"] * 3}, (PATHS, None)),
        ({"arr_1": INTEGER_LABELS, "arr_2": [1, 2] * 3}, (None, None)),
        ({"arr_1": [0.5, 0.5, 1, 1, 2, 2]}, (None, None)),
        ({"ids": range(6)}, (None, None)),
        ({"camera": INTEGER_LABELS}, (None, None)),
        ({"x": INTEGER_LABELS, "y": INTEGER_LABELS}, (None, None)),
        ({"paths": PATHS[:5]}, (None, None)),
        ({"paths": np.array(PATHS, object)}, (None, None)),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else "",
)
def test_array_roles_inferred_from_names_and_values(arrays, expected, caplog):
    assert get_keys_and_labels(save_and_open_npz(embeddings=FEATURES, **arrays)) == expected
    assert all(f"'{name}'" in caplog.text for name in ("embeddings", *arrays))


def test_array_roles_default_names_log_nothing(caplog):
    save_and_open_npz(features=FEATURES, keys=PATHS, labels=IDENTITY_NAMES, epoch=3, mean=FEATURES[0])
    assert not caplog.text


def test_array_roles_equal_size_sets():
    assert (
        save_and_open_npz(
            ":X_test", X_train=FEATURES, y_train=IDENTITY_NAMES, X_test=FEATURES, y_test=INTEGER_LABELS
        ).labels
        == INTEGER_LABELS_AS_STRINGS
    )
    assert (
        save_and_open_npz(
            ":gallery_feats", gallery_feats=FEATURES, probe_feats=FEATURES, probe_labels=IDENTITY_NAMES
        ).labels
        is None
    )
    with h5py.File("f.h5", "w") as file:
        file.update(
            {"a/features": FEATURES, "a/labels": IDENTITY_NAMES, "b/features": FEATURES, "b/labels": INTEGER_LABELS}
        )
    assert open_source(Path("f.h5:/b/features"), "").labels == INTEGER_LABELS_AS_STRINGS


def test_array_roles_unnamed_labels_must_match_directories():
    np.savez("f.npz", FEATURES, [f"{name}/{row}.jpg" for row, name in enumerate(IDENTITY_NAMES)], [1, 2] * 3)
    with raises_error(r"'arr_2' groups the images differently.*--labels"):
        megabench.all_vs_all("f.npz")


def test_array_roles_ignore_unused_pickled_array():
    np.savez("f.npz", x=FEATURES, meta={"epoch": 3}, keys=np.array(PATHS, object))
    assert megabench.load_features("f.npz", keys=PATHS).keys == PATHS


def test_array_roles_array_per_image_message():
    with raises_error(r"and 192 more.*numpy\.stack") as error:
        save_and_open_npz(**{f"{row}.jpg": FEATURES[0] for row in range(200)})
    assert len(str(error.value)) < 400


def test_array_roles_unknown_name_lists_arrays():
    with raises_error(r"no array named 'emb'. It has: x \(6, 4\)"):
        save_and_open_npz(":emb", x=FEATURES)


def test_array_roles_colon_in_name():
    save_and_open_npz(**{"output:0": FEATURES})
    shutil.copy("f.npz", "12:30.npz")
    assert split_selector(Path("12:30.npz")) == (Path("12:30.npz"), None)
    assert split_selector(Path("12:30.npz:output:0")) == (Path("12:30.npz"), "output:0")


def test_read_columns_selects_array_by_name():
    save_and_open_npz(x=FEATURES, paths=PATHS, camera=INTEGER_LABELS, mean=FEATURES[0])
    assert read_columns(Path("f.npz:camera")) == {"camera": INTEGER_LABELS_AS_STRINGS}
    assert read_columns(Path("f.npz")) == {"paths": PATHS, "camera": INTEGER_LABELS_AS_STRINGS}
    with raises_error("must be one list"):
        read_columns(Path("f.npz:x"))


def test_array_roles_deepface_identity_is_key():
    assert get_keys_and_labels(save_and_open_npz(embedding=FEATURES, identity=PATHS)) == (PATHS, None)


@pytest.mark.parametrize("name", ["y_true", "lbls", "lab"])
def test_array_roles_short_label_names(name):
    assert get_keys_and_labels(save_and_open_npz(X=FEATURES, **{name: INTEGER_LABELS})) == (
        None,
        INTEGER_LABELS_AS_STRINGS,
    )


def test_array_roles_transposed_matrix_message():
    with raises_error(r"'y' has a value for each column.*transposed"):
        save_and_open_npz(X=FEATURES.T, y=INTEGER_LABELS)


@pytest.mark.parametrize("as_records", [False, True])
def test_array_roles_wrapped_json(as_records):
    features_by_key = dict(zip(PATHS, FEATURES.tolist(), strict=True))
    images = (
        [{"path": key, "embedding": row} for key, row in features_by_key.items()] if as_records else features_by_key
    )
    Path("f.json").write_text(json.dumps({"model": "r50", "data": images}))
    source = open_source(Path("f.json"), "")
    assert list(source.keys) == PATHS
    np.testing.assert_array_equal(source.store.read(np.arange(6))[0], FEATURES)


@pytest.mark.parametrize("orient", ["columns", "index", "records"])
def test_array_roles_pandas_json(orient):
    pandas.DataFrame({"embedding": FEATURES.tolist(), "label": IDENTITY_NAMES}).to_json("f.json", orient=orient)
    source = open_source(Path("f.json"), "")
    assert get_keys_and_labels(source) == (None, IDENTITY_NAMES)
    np.testing.assert_allclose(source.store.read(np.arange(6))[0], FEATURES, atol=1e-9)


def test_array_roles_reject_one_matrix_per_identity():
    with raises_error("If each holds one identity's images"):
        save_and_open_npz(**dict.fromkeys(["Ann", "Bo", "Cy", "Di", "Ed"], FEATURES))
