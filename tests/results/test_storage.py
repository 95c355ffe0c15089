import json
import os
import re
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import reference
from helpers import FIXTURES_DIRECTORY, create_faces, create_gallery_keys, get_metric_sections, invoke_cli, raises_error

import megabench
from megabench import Features
from megabench.results import storage, writer

RESULTS_PAGE_PATH = FIXTURES_DIRECTORY.parents[1] / "docs/results.md"


def test_storage_datasets_equal_reference():
    probes, labels, gallery = create_faces(noise_std=1.5)
    result = megabench.run(
        probes, labels, Features(gallery, create_gallery_keys(300)), distractors="10,all", out="r.h5"
    )
    trials, impostor_scores = reference.list_trials(probes, labels, gallery)
    with h5py.File("r.h5") as file:
        assert (file.attrs["format_version"], file.attrs["complete"], file.attrs["signature"]) == (
            1,
            True,
            result.signature,
        )
        assert json.loads(file.attrs["summary"]) == result.to_dict()
        assert json.loads(file.attrs["settings"])["metric"] == "cosine"
        assert list(file["probes/label"].asstr()) == labels
        group = file["evaluations/1"]
        np.testing.assert_allclose(group["ranking/trials/score"], trials.score, atol=1e-14)
        np.testing.assert_array_equal(group["ranking/rank"], 1 + trials.higher_count)
        np.testing.assert_allclose(group["nearest/score"], -np.sort(-impostor_scores)[:, :5], atol=1e-14)
        assert group["nearest/key"].asstr()[3, 0] == create_gallery_keys(300)[impostor_scores[3].argmax()]
        assert list(group["cmc/hits"]) == [(trials.higher_count < rank).sum() for rank in group["cmc/rank"]]
        roc = group["verification/roc"]
        assert list(roc["false_accepts"]) == [(impostor_scores >= score).sum() for score in roc["score"]]


@pytest.mark.parametrize("command", ["identify", "verify", "run", "all_vs_all"])
def test_storage_round_trip(command):
    inputs, options = (create_faces()[:2], {"splits": 1}) if command == "all_vs_all" else (create_faces(), {"sets": 2})
    options |= {} if command == "identify" else {"threshold": 0.3}
    result = getattr(megabench, command)(*inputs, out="results", **options)
    loaded_result = megabench.load_result(result.path)
    assert (loaded_result.to_dict(), loaded_result.render(), loaded_result.options) == (
        result.to_dict(),
        result.render(),
        result.options,
    )
    assert megabench.breakdown(loaded_result).to_dict() == megabench.breakdown(result).to_dict()
    assert all(
        comparison["difference"] == 0 and comparison["p"] == 1
        for comparison in megabench.compare(loaded_result, result).to_dict()["comparisons"]
    )


def test_storage_preserves_other_result():
    probes, labels, gallery = create_faces()
    original_counts = get_metric_sections(megabench.run(probes, labels, gallery, out="r.h5"))
    megabench.run(probes, labels, gallery, out="r.h5", threads=1)
    for changed_options in ({"probes": -probes}, {"seed": 1}, {"distractors": 10}):
        with raises_error(r"r\.h5 exists"):
            megabench.run(**{"probes": probes, "labels": labels, "gallery": gallery, "out": "r.h5"} | changed_options)
    with raises_error(r"it is kept, and this result is in r-2\.h5"):
        megabench.run(probes, labels, -gallery, out="r.h5")
    assert get_metric_sections(megabench.load_result("r.h5")) == original_counts
    megabench.run(probes, labels, -gallery, out="r.h5", overwrite=True)
    assert get_metric_sections(megabench.load_result("r.h5")) != original_counts


def test_storage_default_names_are_unique():
    probes, labels, gallery = create_faces()
    for sign in (1, 1, -1):
        megabench.run(probes, labels, sign * gallery, out="results", name="../a b")
    assert len(os.listdir("results")) == 2
    megabench.pack(gallery, "g.h5")
    with raises_error("one of the inputs"):
        megabench.run(probes, labels, "g.h5", out="g.h5", overwrite=True)


def test_storage_rejects_invalid_files():
    megabench.pack(create_faces()[0], "features.h5")
    megabench.run(*create_faces(), out="new.h5")
    Path("cut.h5").write_bytes(Path("new.h5").read_bytes()[:5000])
    with h5py.File("new.h5", "r+") as file:
        file.attrs["format_version"] = 2
    for path, message in {
        "features.h5": "not a megabench result",
        "new.h5": "newer",
        "cut.h5": "cannot be read",
        "no.h5": "not exist",
    }.items():
        with raises_error(message):
            megabench.load_result(path)


def read_layout(path):
    """Return the dtype kind of each group, dataset and attribute in `path`, by name, omitting `evaluations/1`."""
    layout = {}

    def add_node(name, node):
        if not name.startswith("evaluations/1"):
            layout[name] = getattr(node, "dtype", np.dtype(object)).kind
            layout.update({f"{name}@{key}": np.asarray(value).dtype.kind for key, value in node.attrs.items()})

    with h5py.File(path) as file:
        add_node("", file)
        file.visititems(add_node)
    return layout


def rerun_version_1_fixture(**options):
    features = megabench.load_features(FIXTURES_DIRECTORY / "packed_v1.h5")
    return megabench.run(features, None, np.cos(np.arange(240.0) ** 2).reshape(30, 8), threshold=0.5, **options)


def test_storage_layout_extends_version_1_and_is_documented():
    rerun_version_1_fixture(out="new.h5")
    new_layout = read_layout("new.h5")
    assert read_layout(FIXTURES_DIRECTORY / "result_v1.h5").items() <= new_layout.items()
    documented_names = set(
        re.findall(r"\w+", " ".join(re.findall("`[^`\n]+`", RESULTS_PAGE_PATH.read_text(encoding="utf-8"))))
    )
    assert set(re.findall(r"[a-z_]+", " ".join(new_layout))) - documented_names == set()


def compute_expected_version_1_metrics():
    """Return the metrics expected of result_v1.h5. They lack d-prime, because 0.1.0 stored no impostor scores."""
    metrics = rerun_version_1_fixture().figures()
    return {name: value for name, value in metrics.items() if not name.startswith("d_prime")}


def test_storage_opens_version_1():
    """The version 1 fixtures must never be regenerated."""
    old_result, new_result = megabench.load_result(FIXTURES_DIRECTORY / "result_v1.h5"), rerun_version_1_fixture()
    with h5py.File(FIXTURES_DIRECTORY / "result_v1.h5") as file:
        saved_summary = json.loads(file.attrs["summary"])
    for section in ("verification", "open_set"):
        for entry, new_entry in zip(saved_summary[section], new_result.to_dict()[section], strict=True):
            entry["eer"] = new_entry["eer"]
    loaded_summary = old_result.to_dict()
    assert loaded_summary.pop("failure_to_enrol") == {"failed": 0, "images": 12, "rate": 0.0}
    for entry, new_entry in zip(loaded_summary["verification"], new_result.to_dict()["verification"], strict=True):
        assert entry.pop("auc") == new_entry["auc"]
    assert loaded_summary == saved_summary
    assert old_result.figures() == compute_expected_version_1_metrics()
    assert old_result.metadata.shares_test_set(new_result.metadata)
    assert (
        megabench.breakdown(old_result).to_dict()["attributes"]
        == megabench.breakdown(new_result).to_dict()["attributes"]
    )
    assert {
        comparison["difference"] for comparison in megabench.compare(old_result, new_result).to_dict()["comparisons"]
    } == {0}
    assert {path.stem for path in megabench.plot(old_result)} == {
        "rank1",
        "cmc",
        "roc",
        "det",
        "open_set",
        "fnir",
        "errors",
        "scores",
    }


def test_storage_migrates_version_1_metadata():
    distances = np.abs(np.cos(np.arange(144.0) ** 2)).reshape(12, 12)
    distances += 0.5 * (np.arange(12)[:, None] // 4 != np.arange(12) // 4)
    distances = (distances + distances.T) * (1 - np.eye(12))
    options = {"matrix": "distances", "splits": 1, "templates": "single", "threshold": 1.5}
    new_result = megabench.all_vs_all(distances, list("aaaabbbbcccc"), **options)
    old_result = megabench.load_result(FIXTURES_DIRECTORY / "splits_v1.h5")
    assert (old_result.metadata.has_distances, old_result.metadata.candidate_type, old_result.images.has_keys) == (
        True,
        "identity",
        False,
    )
    assert [evaluation.partition for evaluation in old_result.evaluations] == [
        evaluation.partition for evaluation in new_result.evaluations
    ]
    assert megabench.breakdown(old_result).to_dict() == megabench.breakdown(new_result).to_dict()
    assert old_result.to_dict()["spread"] == new_result.to_dict()["spread"]


def test_storage_migrates_version_1_eer():
    path = Path(shutil.copy(FIXTURES_DIRECTORY / "splits_v1.h5", "old.h5"))
    with h5py.File(path) as file:
        assert json.loads(file.attrs["summary"])["verification"][0]["eer"] == pytest.approx(1 / 24)
    assert megabench.load_result(path).figures()["eer"] == pytest.approx(1 / 12)
    for output in (invoke_cli("show", path), invoke_cli("table", path, "--figures", "eer")):
        assert "8.33" in output
        assert "4.17" not in output
    assert path.read_bytes() == (FIXTURES_DIRECTORY / "splits_v1.h5").read_bytes()


def test_storage_renames_version_1():
    path = Path(shutil.copy(FIXTURES_DIRECTORY / "result_v1.h5", "old.h5"))
    renamed_result = megabench.load_result(writer.rename_result(path, "new name", None).path)
    assert renamed_result.figures() == compute_expected_version_1_metrics()
    assert [evaluation.has_unordered_pairs for evaluation in renamed_result.evaluations] == [True, True]


def test_storage_reads_version_1_for_one_size():
    path = FIXTURES_DIRECTORY / "result_v1.h5"
    assert storage.read_result(path, size_filter="largest").figures() == compute_expected_version_1_metrics()


@pytest.mark.parametrize("full", [False, True])
def test_storage_warns_of_version_1_rounding(full):
    megabench.verify(*create_faces(distractor_count=10_001), distractors="all", full=full, engine="dense", out="r.h5")
    assert "float32" not in megabench.load_result("r.h5").render()
    with h5py.File("r.h5", "r+") as file:
        del file.attrs["facts"]
    assert ("float32" in megabench.load_result("r.h5").render()) == full


def test_storage_reads_open_file():
    result = megabench.run(*create_faces(), out="r.h5")
    with h5py.File("r.h5"):
        assert megabench.load_result("r.h5").to_dict() == result.to_dict()
        assert megabench.run(*create_faces(), out="r.h5").path == Path("r.h5")


@pytest.mark.parametrize("name", ["x" * 5000, "\U00020000" * 300], ids=["ascii", "wide"])
def test_storage_truncates_only_file_name(name):
    assert megabench.load_result(megabench.identify(*create_faces(), name=name, out="results").path).name == name
