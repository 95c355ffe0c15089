"""--threshold-from applies a development result's threshold to a test set."""

from pathlib import Path

import numpy as np
import pytest
from helpers import invoke_cli, invoke_cli_json, raises_error

import megabench

pytestmark = pytest.mark.filterwarnings("ignore::megabench.MegabenchWarning")

RELEASE_DIRECTORY = Path(__file__).parents[1] / "fixtures/releases/0.2.0"


def create_run_inputs(seed):
    rng = np.random.default_rng(seed)
    labels = np.repeat(np.arange(20), 4)
    return rng.normal(size=(20, 32))[labels] + rng.normal(size=(80, 32)), labels, rng.normal(size=(200, 32))


def create_scores(seed, sign=1):
    """Return genuine and impostor scores, which are similarities if `sign` is 1 and distances if it is -1."""
    rng = np.random.default_rng(seed)
    return {"genuine": 9 + sign * rng.normal(2, 1, 300), "impostor": 9 + sign * rng.normal(0, 1, 2000)}


@pytest.mark.parametrize("sign", [1, -1])
def test_threshold_from_applies_development_threshold(sign):
    development_result = megabench.pairs(**create_scores(0, sign), distances=sign < 0, test_set="dev", out="dev.h5")
    scores = create_scores(1, sign)
    for name, values in scores.items():
        np.savetxt(f"{name}.txt", values)
    arguments = ["pairs", "--genuine", "genuine.txt", "--impostor", "impostor.txt", "--out", "test.h5"]
    actual = invoke_cli_json(*arguments, *["--distances"] * (sign < 0), "--threshold-from", "dev.h5", "--far", "0.01")
    [threshold] = [
        point["threshold"]
        for point in development_result.to_dict()["verification"][0]["points"]
        if point["far"] == 0.01
    ]
    threshold_point = actual["verification"][0]["at_threshold"]
    assert threshold_point["threshold"] == threshold
    assert threshold_point["false_accepts"] == (sign * scores["impostor"] >= sign * threshold).sum()
    assert threshold_point["false_rejects"] == (sign * scores["genuine"] < sign * threshold).sum()
    assert megabench.load_result("test.h5").to_dict()["threshold_from"] == {
        "threshold": threshold,
        "far": 0.01,
        "model": "matcher",
        "test_set": "dev",
        "evaluation": "",
        "signature": development_result.signature,
        "path": "dev.h5",
    }
    assert f"{threshold}, is that of matcher on dev at FAR 1e-2" in invoke_cli("show", "test.h5")


@pytest.mark.parametrize(
    ("options", "section", "target_rate"),
    [
        ({}, "verification", {"far": 1e-3}),
        ({"fpir": 0.1}, "open_set", {"fpir": 0.1}),
        ({"metric": "l2"}, "verification", {"far": 1e-3}),
    ],
)
def test_threshold_from_equals_explicit_threshold(options, section, target_rate):
    options = options | {"distractors": "all", "intervals": False}
    development_result = megabench.run(*create_run_inputs(0), **options)
    [threshold] = [
        point["threshold"]
        for point in development_result.to_dict()[section][0]["points"]
        if target_rate.items() <= point.items()
    ]
    actual = megabench.run(*create_run_inputs(1), threshold_from=development_result, **options).to_dict()
    expected = megabench.run(*create_run_inputs(1), threshold=threshold, **options).to_dict()
    assert (actual["verification"], actual["open_set"]) == (expected["verification"], expected["open_set"])
    assert target_rate.items() <= actual["threshold_from"].items()


def test_threshold_from_rejects_invalid_options():
    development_result = megabench.pairs(**create_scores(0), out="dev.h5")
    options_by_error_pattern = {
        "Both --threshold and --threshold-from": {"threshold": 1},
        "--far has 2 values. Pass one, such as --far 1e-2": {"far": [0.01, 0.1]},
        "FAR 1e-5 needs 100,000. Pass --far 1e-3 or higher": {"far": 1e-5},
        "dev.h5.*input|input.*dev.h5|reads": {"out": "dev.h5", "overwrite": True},
        "must be a result or its path, not a list": {"threshold_from": [0.5]},
        "has no threshold at FAR 1e-3": {"threshold_from": RELEASE_DIRECTORY / "identify.h5"},
    }
    for pattern, options in options_by_error_pattern.items():
        with raises_error(pattern):
            megabench.pairs(**create_scores(1), **{"threshold_from": "dev.h5"} | options)
    assert megabench.pairs(**create_scores(1), threshold_from=development_result, far=1e-3).metadata.threshold_source


def test_threshold_from_rejects_different_score_scale():
    features, labels, _ = create_run_inputs(1)
    with raises_error("metric cosine, and this run uses l2"):
        megabench.all_vs_all(features, labels, metric="l2", threshold_from=RELEASE_DIRECTORY / "run.h5")
    with raises_error("for similarities, and this run's scores are distances"):
        megabench.pairs(**create_scores(1, -1), distances=True, threshold_from=RELEASE_DIRECTORY / "run.h5")


def test_threshold_from_limited_curve():
    with raises_error("counted only to FAR 1e-3.*Pass --far 1e-3"):
        megabench.pairs(**create_scores(1), threshold_from=RELEASE_DIRECTORY / "run_limited.h5", far=0.1)
    assert megabench.pairs(
        **create_scores(1), threshold_from=RELEASE_DIRECTORY / "run_limited.h5", far=1e-3
    ).metadata.notes


def test_threshold_from_warns_on_same_test_set():
    features, labels, _ = create_run_inputs(0)
    options = {"keys": [f"{label}/{row}.jpg" for row, label in enumerate(labels)], "far": 0.01}
    development_result = megabench.all_vs_all(features, labels, **options)
    with pytest.warns(megabench.MegabenchWarning, match="^threshold_from names a result on this same test set"):
        megabench.all_vs_all(features, labels, threshold_from=development_result, **options)
