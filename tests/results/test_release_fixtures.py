"""Files saved by earlier releases load with all their values, and their commands still give the same counts and
signatures.
"""

import json
import shutil
from contextlib import chdir
from pathlib import Path

import h5py
import numpy as np
import pytest
from helpers import get_metric_sections, invoke_cli, invoke_cli_json, raises_error
from release_fixtures import (
    FEATURE_COMMANDS,
    RELEASES_DIRECTORY,
    RESULT_COMMANDS,
    run_feature_command,
    run_result_command,
    write_inputs,
)

import megabench

pytestmark = [
    pytest.mark.filterwarnings("ignore::megabench.MegabenchWarning"),
    pytest.mark.parametrize("release_directory", sorted(RELEASES_DIRECTORY.glob("[0-9]*")), ids=lambda path: path.name),
]

# A new run may differ in message text, in the method of its intervals, and in its speed.
RUN_DEPENDENT_KEYS = {"warnings", "notes", "queries_per_second", "threads"}
# Extracted features are float32 sums whose order depends on the CPU.
FLOAT32_TOLERANCE = 1e-5


def flatten_json(value, key_path=()):
    """Return {path of keys and list indices: scalar}, with the length of each list under "length"."""
    if isinstance(value, dict):
        children = value
    elif isinstance(value, list):
        children = dict(enumerate(value), length=len(value))
    else:
        return {key_path: value}
    return {
        key: leaf for name, child in children.items() for key, leaf in flatten_json(child, (*key_path, name)).items()
    }


def assert_contains_entries(actual, expected, tolerance=1e-12):
    """Assert that the flattened JSON `actual` has every entry of `expected`. It may have additional keys."""
    for key_path, value in expected.items():
        assert actual.get(key_path, "missing") == pytest.approx(value, abs=tolerance), key_path


def is_reproducible(key_path):
    return not any(key in RUN_DEPENDENT_KEYS or str(key).endswith("interval") for key in key_path)


def read_snapshot(release_directory, name):
    return json.loads((release_directory / f"{name}.json").read_text())


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("release_inputs")
    with chdir(directory):
        write_inputs()
    return directory


@pytest.fixture
def copied_inputs(input_directory):
    shutil.copytree(input_directory, Path(), dirs_exist_ok=True)


@pytest.mark.parametrize("name", RESULT_COMMANDS)
def test_load_result_matches_snapshot(release_directory, name):
    result = megabench.load_result(release_directory / f"{name}.h5")
    actual = {"summary": result.to_dict(), "metrics": result.figures()}
    snapshot = read_snapshot(release_directory, name)
    assert_contains_entries(flatten_json(actual), flatten_json(snapshot))
    assert result.signature in invoke_cli("show", release_directory / f"{name}.h5")
    assert result.name in invoke_cli("table", release_directory / f"{name}.h5")


@pytest.mark.parametrize("name", RESULT_COMMANDS)
def test_command_reproduces_snapshot(release_directory, name, copied_inputs):
    expected = flatten_json(read_snapshot(release_directory, name)["summary"])
    expected = {path: value for path, value in expected.items() if is_reproducible(path)}
    signature = expected["signature",]
    expected["signature",] = signature.replace(f"version:{release_directory.name}", f"version:{megabench.__version__}")
    tolerance = FLOAT32_TOLERANCE if "--model" in RESULT_COMMANDS[name] else 1e-9
    assert_contains_entries(flatten_json(run_result_command(name, "new.h5")), expected, tolerance)


def test_compare_accepts_stored_and_new_result(release_directory, copied_inputs):
    run_result_command("run", "new.h5")
    megabench.rename("new.h5", name="new_model")
    assert "new_model" in invoke_cli("compare", release_directory / "run.h5", "new.h5")


@pytest.mark.parametrize("name", ["run_groups", "search_indexes"])
def test_report_includes_stored_result(release_directory, name):
    invoke_cli("report", release_directory / f"{name}.h5", "--out", "report.html")
    assert read_snapshot(release_directory, name)["summary"]["signature"] in Path("report.html").read_text(
        encoding="utf-8"
    )


@pytest.mark.parametrize("name", FEATURE_COMMANDS)
def test_load_features_matches_new_file(release_directory, name, copied_inputs):
    run_feature_command(name, "new.h5")
    stored_features, new_features = (
        megabench.load_features(release_directory / f"{name}.h5"),
        megabench.load_features("new.h5"),
    )
    np.testing.assert_allclose(stored_features.features, new_features.features, atol=10 * FLOAT32_TOLERANCE)
    assert (list(stored_features.keys), list(stored_features.labels)) == (
        list(new_features.keys),
        list(new_features.labels),
    )
    with h5py.File(release_directory / f"{name}.h5") as stored_file, h5py.File("new.h5") as new_file:
        assert stored_file.attrs.keys() <= new_file.attrs.keys()


def test_run_combines_stored_and_new_extracted_features(release_directory, copied_inputs):
    run_feature_command("extracted_gallery", "new.h5")
    arguments = ["--probes", release_directory / "extracted_probes.h5", "--gallery", "new.h5", "--distractors", "all"]
    expected = flatten_json(get_metric_sections(read_snapshot(release_directory, "run_images")["summary"]))
    expected = {path: value for path, value in expected.items() if is_reproducible(path)}
    assert_contains_entries(flatten_json(invoke_cli_json("run", *arguments)), expected, FLOAT32_TOLERANCE)


def test_run_rejects_stored_features_with_other_preprocessing(release_directory, copied_inputs):
    megabench.extract("gallery_images", "new.h5", model="tiny.onnx", channels="bgr")
    with raises_error("bgr"):
        megabench.run(release_directory / "extracted_probes.h5", None, "new.h5")
