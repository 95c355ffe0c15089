"""Tests that keys, indexes and labels in an input are used or cause an error, and are never ignored."""

from pathlib import Path

import numpy as np
import pandas
import pytest
from helpers import create_faces, invoke_cli_json, raises_error

import megabench

FEATURES, LABELS, GALLERY = create_faces()
KEYS = [f"{label}/{label}_{row}.jpg" for row, label in enumerate(LABELS)]
UNIT_VECTORS = FEATURES / np.linalg.norm(FEATURES, axis=1, keepdims=True)
COSINES = UNIT_VECTORS.astype(float) @ UNIT_VECTORS.astype(float).T
PERMUTATION = np.random.default_rng(0).permutation(len(KEYS))
LABEL_TABLE = pandas.DataFrame({"key": KEYS, "label": LABELS})
PAIRS = pandas.DataFrame(
    [
        (KEYS[a], KEYS[b], int(LABELS[a] == LABELS[b]), COSINES[a, b])
        for a, b in zip(*np.triu_indices(len(KEYS), 1), strict=True)
    ],
    columns=["key1", "key2", "same", "score"],
)


def compute_tar(**options):
    return megabench.pairs(far=0.01, intervals=False, **options).figures()["tar@0.01"]


def compute_rank_1(features, **options):
    return megabench.all_vs_all(features, intervals=False, **options).figures()["rank@1"]


def test_pairs_matches_shuffled_scores_by_key():
    shuffled = PAIRS.sample(frac=1, random_state=0).drop(columns="same")
    shuffled.to_parquet("scores.parquet")
    series = shuffled.set_index(["key1", "key2"]).score
    for scores in ("scores.parquet:score", series, series.to_dict()):
        assert compute_tar(scores=scores, list=PAIRS.drop(columns="score")) == compute_tar(scores=PAIRS)


def test_pairs_label_level_defines_genuine_pairs():
    video_keys = {key: key.replace("/", f"/video{row}/") for row, key in enumerate(KEYS)}
    assert compute_tar(scores=PAIRS.drop(columns="same").replace(video_keys), label_level=1) == compute_tar(
        scores=PAIRS
    )
    with raises_error("--label-level contradicts"):
        compute_tar(scores=PAIRS.replace(video_keys), label_level=2)


def test_pairs_excludes_self_pair_with_other_extension():
    self_pairs = pandas.DataFrame({"key1": KEYS, "key2": [key.replace("jpg", "png") for key in KEYS], "score": 1.0})
    scores = pandas.concat([PAIRS.drop(columns="same"), self_pairs], ignore_index=True)
    assert compute_tar(scores=scores) == compute_tar(scores=PAIRS)


def test_pairs_uses_columns_of_genuine_and_impostor_tables():
    pairs = PAIRS.assign(fold=np.arange(len(PAIRS)) % 3)
    actual = megabench.pairs(genuine=pairs[pairs.same == 1], impostor=pairs[pairs.same == 0])
    assert actual.figures()["accuracy"] == megabench.pairs(scores=pairs).figures()["accuracy"]
    with raises_error("marks some of its pairs as not genuine"):
        megabench.pairs(genuine=pairs, impostor=pairs[pairs.same == 0])


def test_pairs_rejects_one_key_with_different_features():
    with raises_error("different features for the key"):
        megabench.pairs(FEATURES, keys=[KEYS[1], *KEYS[1:]], list=PAIRS[PAIRS.key1 != KEYS[0]].drop(columns="score"))


def test_matrix_with_only_a_header_is_matched_by_name():
    named, numbered = pandas.DataFrame(COSINES, columns=KEYS), pandas.DataFrame(COSINES)
    expected = compute_rank_1(COSINES, labels=LABELS, matrix="scores")
    assert (
        compute_rank_1(named.iloc[PERMUTATION, PERMUTATION].reset_index(drop=True), labels=LABEL_TABLE, matrix="scores")
        == expected
    )
    assert compute_rank_1(named.iloc[:, PERMUTATION], keys=KEYS, matrix="scores") == expected
    assert compute_rank_1(numbered.iloc[:, PERMUTATION], labels=LABELS, matrix="scores") == expected


def test_matrix_rejects_self_comparisons_under_bare_names():
    label_by_name = {key.partition("/")[2]: label for key, label in zip(KEYS, LABELS, strict=True)}
    matrix = pandas.DataFrame(COSINES, list(label_by_name), list(label_by_name)).iloc[::2]
    with raises_error("would match themselves"):
        compute_rank_1(matrix, matrix="scores", labels=label_by_name, column_labels=label_by_name)


def test_dataframe_index_gives_keys_of_features():
    frame = pandas.DataFrame(FEATURES, KEYS).iloc[PERMUTATION]
    assert compute_rank_1(frame, labels=LABEL_TABLE) == compute_rank_1(FEATURES, labels=LABELS)


def test_list_of_keys_cannot_permute_stored_keys():
    with raises_error("has its own keys"):
        compute_rank_1(megabench.Features(FEATURES, KEYS), keys=[KEYS[row] for row in PERMUTATION])


@pytest.mark.parametrize("option", ["sessions", "quality", "attributes"])
def test_keyless_table_rejects_labels_in_other_order(option):
    table = pandas.DataFrame({"label": LABELS, option.removesuffix("s"): np.arange(len(LABELS)) % 2}).iloc[PERMUTATION]
    with raises_error("labels in another order"):
        compute_rank_1(FEATURES, labels=LABELS, **{option: table})


def test_unique_quantity_is_an_attribute_and_not_a_key():
    identities = sorted(set(LABELS))
    table = pandas.DataFrame({"label": identities, "age": np.arange(len(identities)), "site": "north"})
    result = megabench.all_vs_all(megabench.Features(FEATURES, KEYS, LABELS), attributes=table)
    assert [attribute.name for attribute in result.groups.attributes] == ["age", "site"]


def test_pack_stores_labels_of_key_table():
    LABEL_TABLE.assign(key=[f"{row}.jpg" for row in range(len(KEYS))]).to_csv("keys.csv", index=False)
    megabench.pack(FEATURES, "packed.h5", keys="keys.csv")
    assert megabench.load_features("packed.h5").labels == list(map(str, LABELS))


def test_noise_list_rejects_two_images_on_a_line():
    Path("noise.txt").write_text(f"{KEYS[0]},{KEYS[1]}\n{KEYS[7]},{KEYS[8]}\n")
    with raises_error("one image on each line"):
        compute_rank_1(megabench.Features(FEATURES, KEYS), noise="noise.txt")


def test_image_option_is_rejected_for_features():
    with raises_error("--detector must be omitted, because it does not apply to features"):
        compute_rank_1(FEATURES, labels=LABELS, detector="detector.onnx")


def test_repeated_list_flag_gives_every_value():
    np.savez("set.npz", features=FEATURES, labels=LABELS)
    [verification] = invoke_cli_json("all-vs-all", "set.npz", "--far", "0.1", "--far", "0.01")["verification"]
    assert sorted(point["far"] for point in verification["points"]) == [0.01, 0.1]


def test_genuine_table_may_have_a_column_of_identities():
    genuine = pandas.DataFrame({"label": ["ann", "bob", "cy"], "score": [0.9, 0.8, 0.3]})
    assert compute_tar(genuine=genuine, impostor=np.linspace(0, 0.5, 200)) == 2 / 3


def test_matrix_header_does_not_replace_labels_of_key_table():
    names = [f"image{row}" for row in range(len(KEYS))]
    actual = compute_rank_1(
        pandas.DataFrame(COSINES, columns=names), keys=LABEL_TABLE.assign(key=names), matrix="scores"
    )
    assert actual == compute_rank_1(COSINES, labels=LABELS, matrix="scores")


def test_positional_inputs_are_not_taken_for_keyed_ones():
    expected = compute_rank_1(FEATURES, labels=LABELS)
    numbered_keys = [f"{row}.jpg" for row in range(len(KEYS))]
    shuffled_labels = pandas.Series(LABELS).rename_axis("idx").iloc[PERMUTATION]
    assert compute_rank_1(FEATURES[PERMUTATION], keys=numbered_keys, labels=shuffled_labels) == expected
    assert (
        compute_rank_1(FEATURES, labels=LABEL_TABLE.assign(key=[f"{row % 5}.jpg" for row in range(len(KEYS))]))
        == expected
    )
    renumbered_keys = [*numbered_keys[1:], "last.jpg"]
    assert compute_rank_1(megabench.Features(FEATURES, numbered_keys, LABELS), keys=renumbered_keys) == expected
