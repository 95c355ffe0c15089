from itertools import combinations, product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from benchmark_ijb import write_ijb
from helpers import create_faces, create_probe_keys, invoke_cli, invoke_cli_json, raises_error

import megabench
from megabench import Features
from megabench.tuning import override_tuning

PROBES, LABELS, GALLERY = create_faces(noise_std=1.2)
KEYS = create_probe_keys(LABELS)
QUALITIES = np.random.default_rng(1).integers(0, 6, len(KEYS))  # with many ties
NORMS = np.linalg.norm(PROBES.astype(np.float64), axis=1)
ALL_PAIRS = list(combinations(range(len(KEYS)), 2))


def compute_expected_pauc(qualities, pairs=ALL_PAIRS, threshold=None, discard_limit=0.2, failed_rows=()):
    """Return the brute-force pAUC of the error-versus-discard curve of `pairs`, as a `pytest.approx`."""
    unit_features = PROBES / NORMS[:, None]
    genuine_pairs = [
        (
            -np.inf if {first, second} & set(failed_rows) else unit_features[first] @ unit_features[second],
            min(qualities[[first, second]]),
        )
        for first, second in pairs
        if LABELS[first] == LABELS[second]
    ]
    if threshold is None:
        threshold = np.quantile([score for score, _ in genuine_pairs], 0.05)
    area = 0
    for min_quality in {quality for _, quality in genuine_pairs}:
        remaining_scores = [score for score, quality in genuine_pairs if quality >= min_quality]
        start_fraction = sum(quality < min_quality for _, quality in genuine_pairs) / len(genuine_pairs)
        end_fraction = sum(quality <= min_quality for _, quality in genuine_pairs) / len(genuine_pairs)
        area += (min(end_fraction, discard_limit) - min(start_fraction, discard_limit)) * np.mean(
            [score < threshold for score in remaining_scores]
        )
    return pytest.approx(area, abs=1e-12)


def get_paucs(result):
    summary = result if isinstance(result, dict) else result.to_dict()
    return {entry["name"]: entry["pauc"] for entry in summary["quality"]}


@pytest.fixture
def feature_file():
    np.savez("faces.npz", features=PROBES, keys=KEYS)
    return "faces.npz"


def test_quality_reproduces_published_example():
    result = megabench.pairs(
        scores=[0.2, 0.8, 0.3, 0.5, 0.9, 0.4, 0.7, 0.6, 0.1],
        labels=[1] * 8 + [0],
        quality=[1, 1, 2, 3, 3, 4, 5, 5, 0],
        threshold=0.5,
        discard_limit=0.5,
    )
    [entry] = result.to_dict()["quality"]
    expected = {"threshold": 0.5, "starting_error": 3 / 8, "limit": 0.5, "pauc": 0.160416667, "best": 0.0703125}
    assert {key: entry[key] for key in expected} == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(
    ("threshold", "is_rounded", "expected"),
    [
        (None, False, [291 / 5808, 0.008021859, 0.001255171]),
        (0.246, False, [1061 / 5808, 0.032396626, 0.016685820]),
        (0.246, True, [1061 / 5808, 0.033337859, 0.016685820]),
    ],
)
def test_quality_reproduces_reference_on_fgnet(real_data, threshold, is_rounded, expected):
    path = real_data / "faces/fgnet_arcface.npz"
    quality = np.linalg.norm(np.load(path)["features"].astype(np.float64), axis=1).round() if is_rounded else "norm"
    [entry] = megabench.all_vs_all(path, quality=quality, threshold=threshold, intervals=False).to_dict()["quality"]
    assert [entry["starting_error"], entry["pauc"], entry["best"]] == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(
    ("command", "options"),
    [
        ("run", {"gallery": GALLERY, "threshold": 0.4}),
        ("identify", {"gallery": GALLERY}),
        ("all_vs_all", {"splits": 2}),
        ("all_vs_all", {"templates": "single", "threshold": 0.3, "discard_limit": 1}),
    ],
)
def test_quality_equals_brute_force_on_ties(command, options):
    result = getattr(megabench, command)(PROBES, LABELS, quality=[QUALITIES, "norm"], **options)
    reference_options = {"threshold": options.get("threshold"), "discard_limit": options.get("discard_limit", 0.2)}
    assert get_paucs(result) == {
        "quality": compute_expected_pauc(QUALITIES, **reference_options),
        "norm": compute_expected_pauc(NORMS, **reference_options),
    }
    assert result.figures()["pauc_norm"] == get_paucs(result)["norm"]


def test_quality_of_search_uses_probe_enrolled_pairs():
    result = megabench.search(
        probes=Features(PROBES[::2], KEYS[::2]),
        enrolled=Features(PROBES[1::2], KEYS[1::2]),
        quality=dict(zip(KEYS, QUALITIES, strict=True)),
        threshold=0.4,
    )
    pairs = product(range(0, len(KEYS), 2), range(1, len(KEYS), 2))
    assert get_paucs(result) == {"quality": compute_expected_pauc(QUALITIES, pairs, 0.4)}


def test_quality_pairs_uses_listed_pairs(feature_file):
    pairs = ALL_PAIRS[::2]
    lines = [f"{KEYS[first]} {KEYS[second]} {int(LABELS[first] == LABELS[second])}\n" for first, second in pairs]
    Path("pairs.txt").write_text("".join(lines))
    pd.DataFrame({"key": KEYS, "sharpness": QUALITIES})[::-1].to_csv("table.csv", index=False)
    actual = invoke_cli_json(
        "pairs", feature_file, "--list", "pairs.txt", "--quality", "table.csv", "--quality", "norm"
    )
    assert get_paucs(actual) == {
        "sharpness": compute_expected_pauc(QUALITIES, pairs),
        "norm": compute_expected_pauc(NORMS, pairs),
    }


def test_quality_reads_ofiq_output_and_saves_curves(feature_file):
    lines = [f"./data/{key};{-value};7;{value - 1};{9 - value};\n" for key, value in zip(KEYS, QUALITIES, strict=True)]
    header = "Filename;UnifiedQualityScore;Sharpness;UnifiedQualityScore.scalar;Sharpness.scalar;\n"
    Path("ofiq.csv").write_text(header + "".join(reversed(lines)))
    options = ["--quality", "ofiq.csv", "--quality", "ofiq.csv:Sharpness.scalar", "--out", "result.h5"]
    assert "EDC pAUC by Sharpness.scalar" in invoke_cli("all-vs-all", feature_file, *options)
    loaded_result = megabench.load_result("result.h5")
    assert get_paucs(loaded_result) == {
        "UnifiedQualityScore.scalar": compute_expected_pauc(QUALITIES),
        "Sharpness.scalar": compute_expected_pauc(-QUALITIES),
    }
    assert {curve.name: curve.pauc for curve in loaded_result.evaluations[0].discard_curves} == get_paucs(loaded_result)
    assert "4 of 80 genuine pairs are errors" in str(loaded_result.details())


def test_quality_names_are_unique(feature_file):
    for stem in "ab":
        pd.DataFrame({"key": KEYS, "blur": QUALITIES}).to_csv(f"{stem}.csv", index=False)
    result = megabench.all_vs_all(feature_file, quality=["a.csv", "b.csv", QUALITIES, NORMS])
    assert list(get_paucs(result)) == ["a blur", "b blur", "quality", "quality 2"]
    assert list(get_paucs(megabench.all_vs_all(feature_file, quality={"x": QUALITIES, "y": NORMS}))) == ["x", "y"]


def test_quality_rerun_with_other_values_keeps_both_results():
    paths = {megabench.all_vs_all(PROBES, LABELS, quality=values, out="results").path for values in (QUALITIES, NORMS)}
    assert len(paths) == 2


def test_quality_failed_image_is_an_error_and_is_discarded_first():
    probes = PROBES.copy()
    probes[3] = 0
    result = megabench.all_vs_all(probes, LABELS, quality="norm", failed="miss", threshold=0.4)
    norms = np.where(np.arange(len(NORMS)) == 3, -1, NORMS)
    assert get_paucs(result) == {"norm": compute_expected_pauc(norms, threshold=0.4, failed_rows=[3])}
    [entry] = megabench.all_vs_all(probes, LABELS, quality="norm", failed="miss", starting_error=0.01).to_dict()[
        "quality"
    ]
    assert entry["false_rejects"] == 4 and np.isfinite(entry["threshold"])


def test_quality_threshold_is_a_distance_for_hamming():
    bits = PROBES > 0
    [entry] = megabench.all_vs_all(bits, LABELS, metric="hamming", quality=QUALITIES, threshold=8).to_dict()["quality"]
    distances = [(bits[first] != bits[second]).sum() for first, second in ALL_PAIRS if LABELS[first] == LABELS[second]]
    assert (entry["threshold"], entry["false_rejects"]) == (8, sum(distance > 8 for distance in distances))


def test_quality_ambiguous_column_error_suggests_valid_option(feature_file):
    pd.DataFrame({"key": KEYS, "blur": QUALITIES, "pose": NORMS}).to_csv("table.csv", index=False)
    with raises_error("cannot identify the quality column.*--quality table.csv:blur$"):
        megabench.all_vs_all(feature_file, quality="table.csv")
    assert list(get_paucs(invoke_cli_json("all-vs-all", feature_file, "--quality", "table.csv:blur"))) == ["blur"]


def test_quality_missing_value_error_suggests_valid_value(feature_file):
    qualities = pd.Series(np.where(np.arange(len(KEYS)) == 3, np.nan, QUALITIES), KEYS)
    with raises_error(f"no quality for {KEYS[3]}.*such as -1"):
        megabench.all_vs_all(feature_file, quality=qualities)
    result = megabench.all_vs_all(feature_file, quality=qualities.fillna(-1))
    assert get_paucs(result) == {"quality": compute_expected_pauc(qualities.fillna(-1).to_numpy())}


@pytest.mark.parametrize(
    ("features", "options", "message"),
    [
        (PROBES / NORMS[:, None], {"quality": "norm"}, "not normalised, and every norm is about 1"),
        (PROBES > 0, {"quality": "norm", "metric": "hamming"}, "not scores or bits"),
        (PROBES @ PROBES.T, {"quality": "norm", "matrix": "scores"}, "not scores or bits"),
        (PROBES, {"quality": QUALITIES[1:]}, "39 entries for 40 rows"),
        (PROBES, {"quality": np.array(["good"] * 40)}, "'good' is not a number"),
        (PROBES, {"quality": "norm", "threshold": 0.3, "starting_error": 0.1}, "Omit one of them"),
        (PROBES, {"discard_limit": 0.1}, "apply only to --quality"),
    ],
)
def test_quality_rejects_invalid_input(features, options, message):
    with raises_error(message):
        megabench.all_vs_all(features, LABELS, **options)


@pytest.mark.parametrize("source", ["arrays.npz:blur", "blur.npy", "blur.txt"])
def test_quality_reads_array_in_row_order(feature_file, source):
    np.savez("arrays.npz", features=PROBES, keys=KEYS, blur=NORMS)
    np.save("blur.npy", NORMS)
    np.savetxt("blur.txt", NORMS)
    assert get_paucs(invoke_cli_json("all-vs-all", feature_file, "--quality", source)) == {
        "blur": compute_expected_pauc(NORMS)
    }


def test_quality_norm_of_file_backed_features():
    np.save("faces.npy", PROBES)
    with override_tuning(max_loaded_bytes=0):
        result = megabench.all_vs_all("faces.npy", LABELS, quality="norm")
    assert get_paucs(result) == {"norm": compute_expected_pauc(NORMS)}


def test_quality_uses_threshold_of_development_set():
    megabench.all_vs_all(*create_faces(seed=2)[:2], far=0.1, out="development.h5")
    actual = megabench.all_vs_all(PROBES, LABELS, quality="norm", threshold_from="development.h5", far=0.1).to_dict()
    threshold = actual["verification"][0]["at_threshold"]["threshold"]
    assert get_paucs(actual) == {"norm": compute_expected_pauc(NORMS, threshold=threshold)}


def test_quality_is_rejected_by_ijb():
    write_ijb("ijb", subject_count=6, probe_template_count=20, image_count=100, pair_fraction=1, dim=16)
    with raises_error("needs genuine pairs of images, which `ijb` does not have"):
        megabench.ijb("ijb/meta", "ijb/features.npy", quality="norm")
