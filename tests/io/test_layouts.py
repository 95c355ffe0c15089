"""Seeded property tests: every file layout of one dataset gives either the expected counts or an error."""

import json
from functools import cache
from pathlib import Path

import h5py
import numpy as np
import pandas
import pytest
from format_writers import FORMAT_WRITERS, KEYED_WRITERS
from helpers import create_faces
from scipy.io import savemat

import megabench
from megabench import MegabenchError

pytestmark = pytest.mark.filterwarnings("ignore::megabench.MegabenchWarning")

SEED_COUNT = 12
FEATURES, _LABELS, _ = create_faces(identity_count=12, images_per_identity=4, dim=12, noise_std=0.7)
FEATURES = np.round(FEATURES * 16) / 16  # exact in bfloat16 and in short decimals
IDENTITY_INDICES = np.array(_LABELS, int)
ROW_COUNT = len(FEATURES)
IS_GENUINE = np.arange(ROW_COUNT) % 2 == 0
SECOND_ROWS = np.where(IS_GENUINE, np.arange(ROW_COUNT) ^ 1, (np.arange(ROW_COUNT) + 6) % ROW_COUNT)
_NORMALISED_FEATURES = FEATURES / np.linalg.norm(FEATURES.astype(float), axis=1, keepdims=True)
SCORES = np.vecdot(_NORMALISED_FEATURES, _NORMALISED_FEATURES[SECOND_ROWS])

LABEL_FORMATS = ["p{}", "{:03}", "{}", "Ann Lee {}", "#{}a", "O'Neil, J{}", "Zoë{}", "{}e3", 'the "{}"', "a;b|{}"]
KEY_FORMATS = [
    "{label}/{row}.jpg",
    "{label}/img {row}.png",
    "data/{label}/{label}_{row:04}.jpg",
    "{row}.jpg",
    "#{row}.jpg",
]
TEXT_DIALECTS = {
    "csv": {},
    "tsv": {"sep": "\t"},
    "spaces": {"sep": " "},
    "excel": {"sep": ";", "decimal": ",", "encoding": "utf-8-sig", "lineterminator": "\r\n"},
    "quoted": {"quoting": 1, "encoding": "utf-16"},
}
TABLE_FORMATS = [*TEXT_DIALECTS, "headerless", "parquet", "json", "npz", "hdf5", "matlab"]


def create_keys_and_labels(rng):
    """Return keys and labels in a random format, which may contain delimiters, quotes or non-ASCII characters."""
    labels = list(map(str(rng.choice(LABEL_FORMATS)).format, IDENTITY_INDICES))
    key_format = str(rng.choice(KEY_FORMATS))
    return [key_format.format(label=label, row=row) for row, label in enumerate(labels)], labels


def add_extra_columns(columns, rng):
    """Return `columns` and up to three unrelated columns, in random order."""
    extra_columns = {
        "det_score": rng.random(ROW_COUNT).round(3),
        "quality": rng.normal(20, 3, ROW_COUNT).round(2),
        "age": rng.integers(18, 30, ROW_COUNT),
        "gender": rng.choice(["f", "m"], ROW_COUNT),
        "mask": rng.integers(2, size=ROW_COUNT),
        "camera": rng.choice(["north", "south", "east"], ROW_COUNT),
    }
    columns = columns | {
        name: extra_columns[name] for name in rng.permutation(list(extra_columns))[: rng.integers(4)].tolist()
    }
    return {name: columns[name] for name in rng.permutation(list(columns)).tolist()}


def write_table(table_format, columns, rng):
    """Write `columns`, of which one may be a matrix, and return the filename."""
    arrays = {name: np.asarray(values) for name, values in columns.items()}
    if table_format == "npz":
        np.savez(filename := "table.npz", **arrays)
    elif table_format == "matlab":
        savemat(filename := "table.mat", arrays)
    elif table_format == "hdf5":
        with h5py.File(filename := "table.h5", "w") as file:
            file.update(
                {name: np.char.encode(array) if array.dtype.kind == "U" else array for name, array in arrays.items()}
            )
    elif table_format == "json":
        Path(filename := "table.json").write_text(json.dumps({name: array.tolist() for name, array in arrays.items()}))
    else:
        scalar_columns = {}
        for name, array in arrays.items():
            scalar_columns |= (
                {name: array} if array.ndim == 1 else {f"e{index}": column for index, column in enumerate(array.T)}
            )
        frame = pandas.DataFrame(scalar_columns)
        if table_format == "parquet":
            frame.to_parquet(filename := "table.parquet")
        else:
            options = TEXT_DIALECTS.get(table_format, {"header": False})
            frame.to_csv(filename := "table.csv", index=rng.random() < 0.3, **options)
    return filename


def get_comparable_counts(result):
    summary = result.to_dict()
    [verification] = summary["verification"]
    return (
        [[point["hits"] for point in entry["ranks"]] for entry in summary.get("identification", ())],
        [verification[name] for name in ("genuine_pairs", "impostor_pairs")],
        [point["true_accepts"] for point in verification["points"]],
        result.figures()["eer"],
    )


@cache
def compute_expected_counts(protocol):
    if protocol is megabench.pairs:
        return get_comparable_counts(megabench.pairs(scores=SCORES, labels=IS_GENUINE, intervals=False))
    return get_comparable_counts(megabench.all_vs_all(FEATURES, IDENTITY_INDICES, intervals=False))


def assert_counts_or_error(protocol, write_inputs, seed_salt, min_success_count=SEED_COUNT // 2):
    """Assert that, for each seed, `protocol` gives the expected counts or raises `MegabenchError`.

    `write_inputs(rng)` returns the options. At least `min_success_count` seeds must give counts.
    """
    errors = []
    for seed in range(SEED_COUNT):
        options = write_inputs(np.random.default_rng([seed, *seed_salt.encode()]))
        try:
            actual = get_comparable_counts(protocol(**options, intervals=False))
        except MegabenchError as error:
            errors.append(f"seed {seed}: {error}")
        else:
            assert actual == compute_expected_counts(protocol), f"seed {seed}"
    assert SEED_COUNT - len(errors) >= min_success_count, "\n".join(errors)


@pytest.mark.parametrize("table_format", TABLE_FORMATS)
def test_all_vs_all_feature_tables(table_format):
    def write_inputs(rng):
        keys, labels = create_keys_and_labels(rng)
        columns = add_extra_columns({"path": keys, "label": labels, "embedding": FEATURES}, rng)
        return {"features": write_table(table_format, columns, rng)}

    assert_counts_or_error(
        megabench.all_vs_all, write_inputs, table_format, 1 if table_format == "headerless" else SEED_COUNT // 2
    )


@pytest.mark.parametrize("table_format", TABLE_FORMATS)
def test_all_vs_all_label_tables(table_format):
    def write_inputs(rng):
        keys, labels = create_keys_and_labels(rng)
        order = rng.permutation(ROW_COUNT)
        columns = add_extra_columns({"path": np.array(keys)[order], "person_id": np.array(labels)[order]}, rng)
        return {"features": megabench.Features(FEATURES, keys), "labels": write_table(table_format, columns, rng)}

    assert_counts_or_error(
        megabench.all_vs_all, write_inputs, table_format, 1 if table_format == "headerless" else SEED_COUNT // 2
    )


@pytest.mark.parametrize("file_format", sorted(set(FORMAT_WRITERS) - {"raw"}))
def test_all_vs_all_feature_formats(file_format):
    def write_inputs(rng):
        keys, labels = create_keys_and_labels(rng)
        path = FORMAT_WRITERS[file_format](
            f"set{rng.integers(1 << 30)}", FEATURES, [key.replace("ë", "e") for key in keys]
        )
        labels_by_key = {key.replace("ë", "e"): label for key, label in zip(keys[::-1], labels[::-1], strict=True)}
        return {"features": path, "labels": labels_by_key if file_format in KEYED_WRITERS else labels}

    assert_counts_or_error(megabench.all_vs_all, write_inputs, file_format)


@pytest.mark.parametrize("table_format", TABLE_FORMATS)
@pytest.mark.parametrize("option", ["list", "scores"])
def test_pairs_tables(table_format, option):
    def write_inputs(rng):
        keys = np.array(create_keys_and_labels(rng)[0])
        flags = np.where(IS_GENUINE, *[(1, 0), (1, -1), ("Yes", "No"), ("same", "diff")][rng.integers(4)])
        columns = {"img1": keys, "img2": keys[SECOND_ROWS], "label": flags}
        if option == "scores":
            return {"scores": write_table(table_format, add_extra_columns(columns | {"score": SCORES}, rng), rng)}
        filename = write_table(table_format, add_extra_columns(columns, rng), rng)
        return {"features": megabench.Features(FEATURES[::-1], keys[::-1]), "list": filename}

    assert_counts_or_error(
        megabench.pairs, write_inputs, table_format, 1 if table_format == "headerless" else SEED_COUNT // 2
    )
