import json
import pickle
from functools import partial
from pathlib import Path

import numpy as np
import pandas
import photos
import pytest
import reference
from helpers import (
    FIXTURES_DIRECTORY,
    assert_verification_matches_reference,
    create_faces,
    invoke_cli,
    invoke_cli_json,
    raises_error,
    write_feature_directory,
)

import megabench
from megabench import Features, MegabenchError, MegabenchWarning

SCORE_LIST_DIRECTORY = FIXTURES_DIRECTORY / "cases/score-lists"
FEATURES, LABELS, _ = create_faces(identity_count=30, images_per_identity=4, noise_std=1.2)
KEYS = [f"p{label}/p{label}_{row:04}.jpg" for row, label in enumerate(LABELS)]
IS_GENUINE = np.arange(203) // 10 % 2 == 0
_rng = np.random.default_rng(0)
FIRST_ROWS = _rng.integers(120, size=203)
SECOND_ROWS = np.where(
    IS_GENUINE, FIRST_ROWS ^ _rng.integers(1, 4, 203), (FIRST_ROWS + _rng.integers(4, 116, 203)) % 120
)
FOLD_INDICES = np.repeat(np.arange(10), [21] * 3 + [20] * 7)
PAIR_LIST = [
    (KEYS[first], KEYS[second], int(is_genuine))
    for first, second, is_genuine in zip(FIRST_ROWS, SECOND_ROWS, IS_GENUINE, strict=True)
]
PAIR_ROWS = np.c_[FIRST_ROWS, SECOND_ROWS].ravel()
SCORES = reference.compute_scores(FEATURES, FEATURES, "cosine")[FIRST_ROWS, SECOND_ROWS]


def write_rows(path, rows, separator=" "):
    Path(path).write_text("".join(separator.join(map(str, row)) + "\n" for row in rows))
    return path


def assert_equals_reference(actual, scores=SCORES, retained_pair_mask=slice(None), use_grid=True, sign=1):
    """Assert that the fold accuracies and verification points of `actual` equal those of the reference for `scores`.

    `use_grid` selects grid thresholds. `sign` is -1 if `actual` reports distances, which `scores` holds negated.
    """
    actual = actual if isinstance(actual, dict) else actual.to_dict()
    scores, is_genuine = scores[retained_pair_mask], IS_GENUINE[retained_pair_mask]
    correct_counts, thresholds, accuracies = reference.compute_fold_accuracy(
        scores, is_genuine, FOLD_INDICES[retained_pair_mask], use_grid
    )
    [accuracy] = actual["accuracy"]
    assert (accuracy["folds"], accuracy["pairs"], accuracy["correct"]) == (10, len(scores), sum(correct_counts))
    assert [fold["correct"] for fold in accuracy["by_fold"]] == correct_counts
    assert [sign * fold["threshold"] for fold in accuracy["by_fold"]] == pytest.approx(thresholds)
    assert (accuracy["mean"], accuracy["std"]) == pytest.approx((np.mean(accuracies), np.std(accuracies)))
    assert accuracy["interval"][0] < accuracy["mean"] < accuracy["interval"][1]
    if sign == 1:
        assert_verification_matches_reference(
            actual["verification"][0], scores[is_genuine], scores[~is_genuine], (0.01, 0.1)
        )


def test_pairs_features_by_key():
    np.savez("features.npz", features=FEATURES[::-1], keys=KEYS[::-1])
    actual = invoke_cli_json("pairs", "features.npz", "--list", write_rows("pairs.txt", PAIR_LIST), "--threshold", 0.2)
    assert_equals_reference(actual)
    assert (actual["identities"], actual.get("resampled")) == (30, None)
    assert megabench.pairs("features.npz", list="pairs.txt", threshold=0.2).to_dict() == actual
    assert_equals_reference(
        megabench.pairs(write_feature_directory("directory", KEYS, FEATURES), list=PAIR_LIST, thresholds="all"),
        use_grid=False,
    )


def test_pairs_l2_uses_every_score_as_candidate_threshold():
    with pytest.warns(MegabenchWarning, match="norms vary"):
        actual = megabench.pairs(Features(FEATURES, KEYS), list=PAIR_LIST, metric="l2")
    assert_equals_reference(
        actual, reference.compute_scores(FEATURES, FEATURES, "l2")[FIRST_ROWS, SECOND_ROWS], use_grid=False
    )


def test_pairs_rows_in_pair_order():
    pair_features = FEATURES[PAIR_ROWS]
    np.save("same.npy", IS_GENUINE)
    np.savez("named.npz", embeddings=pair_features, issame=IS_GENUINE)
    keyed_features = Features(pair_features, [KEYS[row] for row in PAIR_ROWS])
    for features, options in [
        (pair_features, {"labels": IS_GENUINE}),
        (pair_features, {"labels": "same.npy"}),
        (pair_features, {"labels": np.repeat(IS_GENUINE, 2)}),
        (pair_features, {"list": write_rows("same.txt", 2 * IS_GENUINE[:, None] - 1)}),
        (pair_features, {"list": PAIR_LIST}),
        ("named.npz", {}),
        (Features(pair_features, labels=np.repeat(IS_GENUINE, 2).astype(int)), {}),
        (keyed_features, {"labels": IS_GENUINE}),
        (keyed_features, {"list": PAIR_LIST}),
    ]:
        assert_equals_reference(megabench.pairs(features, **options))


def test_pairs_rows_with_identities():
    actual = megabench.pairs(FEATURES[PAIR_ROWS[:400]], np.array(LABELS)[PAIR_ROWS[:400]]).to_dict()
    assert actual["identities"] == 30
    assert (
        actual["accuracy"][0]["by_fold"]
        == megabench.pairs(FEATURES[PAIR_ROWS[:400]], IS_GENUINE[:200]).to_dict()["accuracy"][0]["by_fold"]
    )


def test_pairs_extracts_insightface_bin_file():
    keys, crops = photos.save_crops(identity_count=10, images_per_identity=4)
    rows = [row for start in range(0, 40, 4) for row in (start, start + 1, start + 2, (start + 7) % 40)]
    is_genuine = [True, False] * 10
    Path("set.bin").write_bytes(pickle.dumps(([Path("faces", keys[row]).read_bytes() for row in rows], is_genuine), 2))
    expected = megabench.pairs(photos.compute_expected_features(crops[rows]), is_genuine).to_dict()["accuracy"]
    assert invoke_cli_json("pairs", "set.bin", "--model", photos.save_model())["accuracy"] == expected
    megabench.extract("set.bin", "set.h5", model="tiny.onnx")
    assert megabench.pairs("set.h5").to_dict()["accuracy"] == expected
    assert megabench.pairs("set.h5", list="set.bin").to_dict()["accuracy"] == expected

    Path("other.bin").write_bytes(pickle.dumps(([b"image"] * 40, is_genuine), 2))
    with raises_error("Omit --list"):
        megabench.pairs("set.h5", list="other.bin")
    assert (
        megabench.pairs("set.h5").signature
        != megabench.pairs(photos.compute_expected_features(crops[rows]), is_genuine).signature
    )


def test_compare_rejects_keyless_lists_with_different_test_sets():
    lfw, agedb = (megabench.pairs(scores=SCORES, labels=IS_GENUINE, test_set=name) for name in ("LFW", "AgeDB"))
    with raises_error("'pairs'"):
        megabench.compare(lfw, agedb)


def test_pairs_unknown_identities_note():
    result = megabench.pairs(FEATURES[PAIR_ROWS], IS_GENUINE)
    assert (result.to_dict()["resampled"], "identities" in result.to_dict()) == ("pairs", False)
    assert "resampling whole pairs" in result.render()


@pytest.mark.parametrize(
    ("features", "options", "message"),
    [
        (Features(FEATURES, KEYS, LABELS), {}, "not those of rows in pair order"),
        (FEATURES, {}, "does not specify which pairs"),
        (FEATURES, {"list": PAIR_LIST}, "120 rows, and .* 203 pairs"),
        (FEATURES[PAIR_ROWS], {"labels": IS_GENUINE | True}, "no impostor pair"),
        (FEATURES[PAIR_ROWS], {"labels": ~IS_GENUINE}, "1 stands for a genuine pair"),
        (FEATURES[PAIR_ROWS], {"labels": IS_GENUINE, "distances": True}, "--metric l2"),
        (FEATURES[PAIR_ROWS], {"scores": SCORES}, "Pass exactly one of"),
        (None, {"genuine": SCORES}, "Pass exactly one of"),
        (None, {"scores": SCORES}, "which pairs are genuine"),
        (None, {"scores": SCORES[1:], "labels": IS_GENUINE}, "202 scores"),
        (None, {"scores": -SCORES, "labels": IS_GENUINE}, "--distances"),
        (None, {"scores": 100 * SCORES, "labels": IS_GENUINE, "thresholds": "grid"}, "grid is for cosines"),
        (None, {"genuine": [1, 2], "impostor": [0], "folds": 4}, "too few for --folds 4"),
        (None, {"genuine": [1, np.inf], "impostor": [0]}, "pair 1 is infinite"),
    ],
)
def test_pairs_invalid_inputs_name_cause(features, options, message):
    with raises_error(message):
        megabench.pairs(features, **options)


def test_pairs_missing_features():
    features = Features(np.delete(FEATURES, FIRST_ROWS[0], 0), np.delete(KEYS, FIRST_ROWS[0]))
    with raises_error(f"1 missing: {KEYS[FIRST_ROWS[0]]}"):
        megabench.pairs(features, list=PAIR_LIST)
    is_failed = (FIRST_ROWS[0] == FIRST_ROWS) | (FIRST_ROWS[0] == SECOND_ROWS)
    assert_equals_reference(megabench.pairs(features, list=PAIR_LIST, failed="skip"), retained_pair_mask=~is_failed)
    assert_equals_reference(
        megabench.pairs(features, list=PAIR_LIST, failed="miss"),
        np.where(is_failed, -np.inf, SCORES),
        IS_GENUINE | ~is_failed,
    )


@pytest.mark.parametrize(
    "options",
    [
        {"genuine": SCORE_LIST_DIRECTORY / "genuine.txt", "impostor": SCORE_LIST_DIRECTORY / "impostor.txt"},
        {"scores": SCORE_LIST_DIRECTORY / "two_column.txt"},
        {"scores": SCORE_LIST_DIRECTORY / "triples.txt"},
    ],
)
def test_pairs_published_score_lists(options):
    actual = invoke_cli_json("pairs", *(argument for name, path in options.items() for argument in (f"--{name}", path)))
    assert megabench.pairs(**options).to_dict() == actual
    [entry] = actual["verification"]
    assert (entry["genuine_pairs"], entry["impostor_pairs"]) == (48, 448)
    assert {point["far"]: point["true_accepts"] for point in entry["points"]} == {0.01: 43, 0.1: 47}


def test_pairs_score_layouts():
    scored_pairs = [(*pair[:2], score) for pair, score in zip(PAIR_LIST, SCORES, strict=True)]
    decimal_comma_scores = [str(score).replace(".", ",") for score in SCORES]
    pandas.Series(SCORES).to_csv("series.csv", index=False)
    pandas.DataFrame({"same": IS_GENUINE, "a": SCORES, "b": -SCORES}).to_csv("models.csv")
    pandas.DataFrame({"label": IS_GENUINE, "score": SCORES}).to_parquet("scores.parquet")
    np.save("scores.npy", SCORES)
    for options in [
        {"scores": SCORES, "labels": IS_GENUINE},
        {"scores": np.c_[SCORES, IS_GENUINE]},
        {"scores": "scores.npy", "list": PAIR_LIST},
        {"scores": "series.csv", "list": PAIR_LIST},
        {"scores": "models.csv:a"},
        {"scores": "scores.parquet"},
        {
            "scores": write_rows(
                "shuffled.txt", [(second_key, first_key, score) for first_key, second_key, score in scored_pairs[::-1]]
            ),
            "list": PAIR_LIST,
        },
        {"scores": write_rows("self.txt", [(KEYS[0], KEYS[0], 1.0), *scored_pairs])},
        {"scores": scored_pairs, "labels": dict(zip(KEYS, LABELS, strict=True))},
        {"scores": write_rows("excel.csv", zip(IS_GENUINE.astype(int), decimal_comma_scores, strict=True), ";")},
        {"scores": write_rows("spaces.txt", zip(IS_GENUINE.astype(int), decimal_comma_scores, strict=True))},
        {"scores": write_rows("column.csv", zip(decimal_comma_scores)), "labels": IS_GENUINE},
    ]:
        assert_equals_reference(megabench.pairs(**options), use_grid=False)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('score\n0.9\n""\n0.8\n', "1 of its pairs have no score"),
        ("score\n#DIV/0!\n0.9\n0.8\n", "'#DIV/0!' among its scores"),
        ("score\n0.7x\n0.9\n0.8\n", r"'0\.7x' among its scores"),
        ("1,78\n1,5\n", "may be one score, or a flag and a score"),
    ],
)
def test_pairs_reject_line_without_valid_score(text, message):
    Path("genuine.txt").write_text(text)
    with raises_error(message):
        megabench.pairs(genuine="genuine.txt", impostor=[0.1])


def test_pairs_require_score_column():
    pandas.DataFrame({"same": IS_GENUINE, "a": SCORES, "b": -SCORES}).to_csv("models.csv", index=False)
    with raises_error(r"column 'a'.*models\.csv:a"):
        megabench.pairs(scores="models.csv")


def test_pairs_distance_thresholds():
    distances = 2 - 2 * SCORES
    actual = megabench.pairs(scores=distances, labels=IS_GENUINE, distances=True, threshold=1.5)
    assert_equals_reference(actual, -distances, use_grid=False, sign=-1)
    assert actual.to_dict()["verification"][0]["at_threshold"]["true_accepts"] == (distances[IS_GENUINE] <= 1.5).sum()
    grid_result = megabench.pairs(scores=distances, labels=IS_GENUINE, distances=True, thresholds="grid")
    assert grid_result.figures()["accuracy"] == megabench.pairs(FEATURES[PAIR_ROWS], IS_GENUINE).figures()["accuracy"]


def test_pairs_too_few_for_folds():
    assert megabench.pairs(genuine=[3, 1], impostor=[2, 0]).figures() == {"eer": 0.5, "auc": 0.75, "d_prime": 1}


@pytest.mark.parametrize("options", [{"list": PAIR_LIST}, {"labels": IS_GENUINE}])
def test_pairs_result_supports_compare_plot_and_report(options):
    noisy_scores = SCORES + np.random.default_rng(0).normal(0, 0.5, 203)
    for name, scores in (("good", SCORES), ("bad", noisy_scores)):
        result = megabench.pairs(scores=scores, name=name, out=f"{name}.h5", **options)
    assert megabench.load_result("bad.h5").render() == result.render()
    [accuracy] = [
        comparison
        for comparison in invoke_cli_json("compare", "good.h5", "bad.h5")["comparisons"]
        if comparison["metric"] == "accuracy"
    ]
    assert (accuracy["rate_b"], accuracy["p"] < 0.05) == (result.figures()["accuracy"], True)
    assert any("roc" in path.name for path in megabench.plot("good.h5", "bad.h5"))
    invoke_cli("report", "good.h5", "bad.h5")
    assert "accuracy" in Path("report.html").read_text().lower()


def test_pairs_breakdown_uses_first_image():
    result = megabench.pairs(Features(FEATURES, KEYS), list=PAIR_LIST)
    sites = {key: "ab"[row % 2] for row, key in enumerate(KEYS)}
    groups = megabench.breakdown(result, sites, far=0.1).to_dict()["attributes"]["group"]
    assert [group["pairs"] for group in groups] == np.bincount(FIRST_ROWS % 2).tolist()
    assert sum(group["correct"] for group in groups) == result.to_dict()["accuracy"][0]["correct"]


def test_pairs_corrupt_score_list_loads_or_raises_megabench_error():
    rng = np.random.default_rng(0)
    content = "".join(
        f"{first_key} {second_key} {is_genuine} {score:.2f}\n"
        for (first_key, second_key, is_genuine), score in zip(PAIR_LIST[7:13], SCORES[7:], strict=False)
    ).encode()
    rejected_count = 0
    for _ in range(150):
        index = rng.integers(len(content))
        inserted_bytes = rng.choice([b"", b"\n", b",", b'"', b"\0", b"\xb2", b"nan", b" "])
        Path("scores.txt").write_bytes(content[:index] + inserted_bytes + content[index + rng.choice([0, 1, 5, 999]) :])
        try:
            assert megabench.pairs(scores="scores.txt", intervals=False).figures()
        except MegabenchError:
            rejected_count += 1
    assert 0 < rejected_count < 150


def assert_equals_recorded_results(run_pairs, expected):
    for threshold_mode, recorded_key in (("grid", "grid"), ("all", "strictest")):
        actual = run_pairs(thresholds=threshold_mode, intervals=False).to_dict()
        [accuracy], expected_accuracy = actual["accuracy"], expected[recorded_key]
        assert [fold["correct"] for fold in accuracy["by_fold"]] == expected_accuracy["correct_per_fold"]
        assert [fold["threshold"] for fold in accuracy["by_fold"]] == pytest.approx(
            expected_accuracy["thresholds"], abs=1e-12
        )
        assert (accuracy["mean"], accuracy["std"]) == pytest.approx(
            (expected_accuracy["mean"], expected_accuracy["std"]), abs=1e-12
        )
    expected_true_accepts = {float(far): point["true_accepts"] for far, point in expected["tar_over_all_pairs"].items()}
    assert {
        point["far"]: point["true_accepts"] for point in actual["verification"][0]["points"]
    } == expected_true_accepts


@pytest.mark.parametrize("model", ["arcface", "facenet"])
@pytest.mark.parametrize(("case", "list_path"), [("reduced", "pairs_reduced.txt"), ("available", "lfw/pairs.txt")])
def test_pairs_lfw(real_data, model, case, list_path):
    archives = [np.load(real_data / f"faces/lfw_{set_name}_{model}.npz") for set_name in ("probes", "gallery")]
    features = Features(
        *(np.concatenate([archive[array_name] for archive in archives]) for array_name in ("features", "keys"))
    )
    expected = json.loads((real_data / "pairs/expected.json").read_text())[case][model]["exact"]
    assert_equals_recorded_results(
        lambda **options: megabench.pairs(features, list=real_data / "pairs" / list_path, failed="skip", **options),
        expected,
    )


@pytest.mark.parametrize("group", ["African", "Asian", "Caucasian", "Indian"])
def test_pairs_rfw(real_data, group):
    directory = real_data / "pairs/rfw_scores"
    for model, expected in json.loads((directory / "expected.json").read_text())[group].items():
        assert_equals_recorded_results(
            partial(megabench.pairs, scores=f"{directory}/{group}.csv:{model}"), expected["exact"]
        )


def test_pairs_nan_scores_are_failed_attempts(real_data):
    score_path = real_data / "outside_files/bob.measure/dev-1.txt"
    with raises_error("54 of its pairs have no score"):
        megabench.pairs(scores=score_path)
    for policy, genuine_count in (("skip", 479 - 28), ("miss", 479)):
        [entry] = megabench.pairs(scores=score_path, failed=policy).to_dict()["verification"]
        assert (entry["genuine_pairs"], entry["impostor_pairs"]) == (genuine_count, 521 - 26)


def test_precomputed_scores_reject_distance_metric():
    with raises_error("--metric l2 applies to features.*--distances"):
        megabench.pairs(genuine=[0.9, 0.8], impostor=[0.1, 0.2], metric="l2")
    with raises_error("--metric l2 applies to features"):
        megabench.all_vs_all(np.eye(4), [0, 0, 1, 1], matrix="scores", metric="l2")


def test_flag_and_integer_score_are_not_read_as_decimal_comma():
    is_genuine = np.arange(40) % 2 == 0
    scores = np.random.default_rng(0).integers(100, 600, 40) + 300 * is_genuine
    Path("scores.csv").write_text("".join(map("{},{}\n".format, is_genuine.astype(int), scores)))
    expected = megabench.pairs(scores=scores, labels=is_genuine).figures()
    assert megabench.pairs(scores="scores.csv:2", list="scores.csv:1").figures() == expected
    with raises_error("may be one score, or a flag and a score"):
        megabench.pairs(scores="scores.csv", labels=is_genuine)


def test_score_table_gives_folds_to_list_with_keys():
    is_genuine = np.arange(60) % 2 == 0
    scores = np.random.default_rng(0).normal(is_genuine)
    rows = [f"a{index}.jpg,b{index}.jpg,{int(flag)}" for index, flag in enumerate(is_genuine)]
    score_rows = [f"{row},{score},{index % 3}" for index, (row, score) in enumerate(zip(rows, scores, strict=True))]
    Path("list.csv").write_text("\n".join(["key1,key2,same", *rows[::-1]]))
    Path("scores.csv").write_text("\n".join(["key1,key2,same,score,fold", *score_rows]))
    actual = megabench.pairs(scores="scores.csv", list="list.csv").figures()["accuracy"]
    assert actual == megabench.pairs(scores="scores.csv").figures()["accuracy"]


def test_given_scores_reject_keys():
    with raises_error("--keys must be omitted, because it does not apply to given scores"):
        megabench.pairs(genuine=[0.9, 0.8], impostor=[0.1, 0.2], keys=["a", "b"])
