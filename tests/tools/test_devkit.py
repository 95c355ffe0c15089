"""`megabench devkit` writes the same files as the original MegaFace devkit, and megabench reads those files."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import reference
from helpers import (
    FIXTURES_DIRECTORY,
    create_faces,
    create_gallery_keys,
    create_probe_keys,
    invoke_cli,
    raises_error,
    write_feature_directory,
)

import megabench
from megabench import Features, MegabenchError
from megabench.results.devkit_files import find_y_bounds

pytestmark = pytest.mark.filterwarnings("ignore::megabench.MegabenchWarning")


def write_devkit_inputs(probes, labels, gallery, gallery_lists=None):
    """Write the features and template lists in the devkit's layout, and create its working directory, `experiments`."""
    probe_keys, gallery_keys = create_probe_keys(labels), create_gallery_keys(len(gallery))
    write_feature_directory("probes", probe_keys, probes), write_feature_directory("megaface", gallery_keys, gallery)
    Path("templatelists").mkdir(), Path("experiments").mkdir()
    Path("templatelists/facescrub_features_list.json").write_text(json.dumps({"path": probe_keys, "id": list(labels)}))
    for name, rows in (gallery_lists or {f"{len(gallery)}_1": range(len(gallery))}).items():
        Path(f"templatelists/megaface_features_list.json_{name}").write_text(
            json.dumps({"path": [gallery_keys[row] for row in rows]})
        )


def invoke_devkit(monkeypatch, *flags):
    with monkeypatch.context() as patch:
        patch.chdir("experiments")
        return invoke_cli("devkit", "../megaface", "../probes", "_net.bin", "../out", *flags)


def read_devkit_outputs(size, set_number=1):
    """Return the parsed CMC file and matches file for gallery `size` and `set_number`."""
    return [
        json.loads(Path(f"out/{file_type}_facescrub_megaface_net_{size}_{set_number}.json").read_text())
        for file_type in ("cmc", "matches")
    ]


@pytest.mark.parametrize("run_name", ["plain", "ties"])
def test_devkit_files_equal_real_devkit(run_name, monkeypatch):
    directory = FIXTURES_DIRECTORY / run_name
    gallery, expected = np.load(directory / "distractors.npy"), json.loads((directory / "cmc.json").read_text())
    write_devkit_inputs(
        np.load(directory / "probes.npy"), json.loads((directory / "ids.json").read_text())["id"], gallery
    )
    output = invoke_devkit(monkeypatch, "-s", len(gallery), "-d")
    curves, matches = read_devkit_outputs(len(gallery))
    for name in ("cmc", "roc"):
        np.testing.assert_array_equal(np.float32(curves[name]), np.float32(expected[name]))
    assert matches == json.loads((directory / "matches.json").read_text())
    assert curves["traditional_cmc"][0][-1] == expected["traditional_cmc"][0][-1]
    assert f"Rank 1: {expected['cmc'][1][0]:f}\n" in output
    assert megabench.load_result(next(Path("out").glob("*.h5"))).figures()["rank@1"] == pytest.approx(
        expected["cmc"][1][0]
    )


@pytest.mark.parametrize(("run_name", "probe_set"), [("fgnet_arcface", "fgnet"), ("lfw_arcface", "lfw_probes")])
def test_devkit_files_equal_real_devkit_on_real_faces(real_data, run_name, probe_set, monkeypatch):
    probes, gallery = (np.load(real_data / f"faces/{name}_arcface.npz") for name in (probe_set, "lfw_gallery"))
    normalised_features = [
        feature_file["features"] / np.linalg.norm(feature_file["features"].astype(float), axis=1, keepdims=True)
        for feature_file in (probes, gallery)
    ]
    write_devkit_inputs(normalised_features[0], probes["labels"].tolist(), normalised_features[1])
    invoke_devkit(monkeypatch, "-s", 8909)
    (curves, matches), directory = read_devkit_outputs(8909), real_data / "devkit_runs" / run_name
    expected = json.loads((directory / "cmc.json").read_text())
    np.testing.assert_array_equal(np.float32(curves["cmc"]), np.float32(expected["cmc"]))
    np.testing.assert_array_equal(np.float32(curves["roc"][1]), np.float32(expected["roc"][1]))
    false_accepts = [np.round(np.array(content["roc"][0]) * 100 * 8909) for content in (curves, expected)]
    assert np.abs(false_accepts[0] - false_accepts[1]).max() <= 1
    if (directory / "matches.json").exists():
        actual, expected = (
            np.concatenate([match["probes"]["rank"] for match in content])
            for content in (matches, json.loads((directory / "matches.json").read_text()))
        )
        assert np.abs(actual - expected).sum() <= 1


def test_devkit_writes_each_size_and_set_with_few_probes(monkeypatch):
    probes, labels, gallery = create_faces(0, 10, 2, noise_std=1.2)
    gallery_lists = {"10_1": range(10), "10_2": range(30, 20, -1), "100_1": range(100, 200), "100_2": range(5, 105)}
    write_devkit_inputs(probes, labels, gallery, gallery_lists)
    Path("jb_identity.bin").write_bytes(bytes(48))
    output = invoke_devkit(monkeypatch, "-s", 10, 100, "-ns", 2, "-m", "../jb_identity.bin", "-dlp", "../templatelists")
    assert output.count("Rank 1: ") == output.count("TAR at FAR 1e-6: not measurable") == 4
    for name, rows in gallery_lists.items():
        curves, matches = read_devkit_outputs(*name.split("_"))
        trials, impostor_scores = reference.list_trials(probes, labels, gallery[rows], "l2")
        assert curves["cmc"][1][0] == pytest.approx((trials.higher_count == 0).mean())
        assert [match["distractors"]["idx"][0] for match in matches] == impostor_scores.argmax(axis=1).tolist()
    assert megabench.load_result("out").to_dict()["spread"]


def test_devkit_output_directory_with_dot(monkeypatch):
    write_devkit_inputs(*create_faces())
    monkeypatch.chdir("experiments")
    assert "Rank 1:" in invoke_cli("devkit", "../megaface", "../probes", "_net.bin", "r100.ep20", "-s", 300)
    assert sorted(path.suffix for path in Path("r100.ep20").iterdir()) == [".h5", ".json", ".json"]


def test_devkit_hint_names_run_command(monkeypatch):
    write_devkit_inputs(*create_faces())
    next(Path("megaface").rglob("*.bin")).unlink()
    with raises_error(r"(?s)--failed skip.*run --protocol devkit"):
        invoke_devkit(monkeypatch, "-s", 300)


def test_devkit_signature_ignores_smaller_lists(monkeypatch):
    write_devkit_inputs(*create_faces(), gallery_lists={"10_1": range(10), "100_1": range(100, 200)})
    large_list_signature, both_lists_signature, small_list_signature = (
        invoke_devkit(monkeypatch, "-s", *sizes).split()[-1] for sizes in ([100], [10, 100], [10])
    )
    assert large_list_signature == both_lists_signature != small_list_signature


def test_devkit_traditional_cmc(monkeypatch):
    """An identity's images are equidistant from every other identity's, so the random draw does not matter."""
    probes = np.array([[0, 1, 0, 0], [0, -1, 0, 0], [1, 0, 0.1, 0], [1, 0, -0.1, 0], [9, 0, 0, 1], [9, 0, 0, -1]])
    write_devkit_inputs(probes, list("aabbcc"), np.full((10, 4), 50))
    invoke_devkit(monkeypatch, "-s", 10)
    np.testing.assert_allclose(read_devkit_outputs(10)[0]["traditional_cmc"], [[0, 1, 12], [2 / 3, 1, 1]])


def test_devkit_rejects_joint_bayes_model(monkeypatch):
    probes, labels, gallery = create_faces()
    write_devkit_inputs(probes, labels, gallery)
    Path("model.bin").write_bytes(b"\1" * 100)
    with raises_error("Joint Bayes"):
        invoke_devkit(monkeypatch, "-s", 300, "-m", "../model.bin")


def test_devkit_rerun_backs_up_replaced_outputs(monkeypatch):
    probes, labels, gallery = create_faces()
    write_devkit_inputs(probes, labels, gallery)
    for _ in range(2):  # an identical rerun needs no backup
        invoke_devkit(monkeypatch, "-s", 300)
    first_outputs = read_devkit_outputs(300)
    write_feature_directory("probes", create_probe_keys(labels), create_faces(1)[0])
    invoke_devkit(monkeypatch, "-s", 300)
    assert read_devkit_outputs(300) != first_outputs
    [backup_path] = Path("out").glob("replaced-*/cmc_*.json")
    assert json.loads(backup_path.read_text()) == first_outputs[0]


def test_devkit_insightface_preset_equals_cleaned_features(real_data):
    shutil.copytree(real_data / "noise_lists", "cache")
    probe_list = json.loads((real_data / "templatelists/facescrub_features_list.json").read_text())
    gallery_keys = json.loads((real_data / "templatelists/megaface_features_list.json_10000_1").read_text())["path"]
    noisy_keys = {line for path in Path("cache").iterdir() for line in path.read_text().split("\n")}
    rng, identity_indices = np.random.default_rng(0), np.unique(probe_list["id"], return_inverse=True)[1]
    centres = rng.standard_normal((80, 32))
    probes, gallery = centres[identity_indices] + rng.standard_normal((3530, 32)), rng.standard_normal((10_000, 32))
    is_noisy_probe, is_noisy_distractor = (
        np.array([key.split("/")[1] in noisy_keys for key in probe_list["path"]]),
        np.array([key in noisy_keys for key in gallery_keys]),
    )
    gallery[is_noisy_distractor] = centres[: is_noisy_distractor.sum()]
    probes, gallery = (features / np.linalg.norm(features, axis=1, keepdims=True) for features in (probes, gallery))
    preset_result = megabench.identify(
        Features(probes, probe_list["path"]),
        None,
        Features(gallery, gallery_keys),
        protocol="insightface",
        distractors="all",
    )
    for row in np.flatnonzero(is_noisy_probe):
        centre = probes[(identity_indices == identity_indices[row]) & ~is_noisy_probe].sum(axis=0)
        probes[row] = centre / np.linalg.norm(centre)
    trials, _ = reference.list_trials(probes, identity_indices, gallery[~is_noisy_distractor], "l2")
    cleaned_result = megabench.identify(
        np.c_[probes, np.zeros(3530)],
        probe_list["id"],
        np.c_[gallery, 100 * is_noisy_distractor],
        protocol="devkit",
        distractors="all",
    )
    for result in (preset_result, cleaned_result):
        result.summaries[0].trend.clear()  # One run orders its distractors by key, and the other by row.
    assert preset_result.to_dict()["identification"] == cleaned_result.to_dict()["identification"]
    assert preset_result.to_dict()["identification"][0]["ranks"][0]["hits"] == (trials.higher_count == 0).sum()


@pytest.mark.parametrize("name", ["buffalo_l", "foamliu_a", "foamliu_b"])
def test_devkit_loads_real_results(real_data, name):
    result = megabench.load_result(real_data / "devkit_results" / name)
    evaluation, entry = result.evaluations[-1], result.to_dict()["identification"][-1]
    ranks, rates = evaluation.downsampled_cmc.x, evaluation.downsampled_cmc.y
    np.testing.assert_array_equal(
        np.float32([evaluation.ranking.get_hit_mask(rank).mean() for rank in ranks]), np.float32(rates)
    )
    if name == "buffalo_l":
        assert (entry["ranks"][0]["hits"], entry["trials"]) == (150_979, 153_634)
        [far_1e_6_point] = [point for point in result.to_dict()["verification"][-1]["points"] if point["far"] == 1e-6]
        assert far_1e_6_point["range"] == pytest.approx([0.988245, 0.998245], abs=1e-6)
        assert "between 98.82 and 99.82" in str(result)
        assert "between 99.08 and 100.00" in str(result.details())


def test_devkit_downsampled_value_is_range():
    Path("old").mkdir()
    shutil.copy(FIXTURES_DIRECTORY / "plain/cmc.json", "old")
    exact_evaluation, downsampled_evaluation = (
        megabench.load_result(path).evaluations[0] for path in (FIXTURES_DIRECTORY / "plain", "old")
    )
    for rank in range(1, 1002):
        low, high = find_y_bounds(downsampled_evaluation.downsampled_cmc, rank)
        assert low - 1e-6 <= exact_evaluation.ranking.get_hit_mask(rank).mean() <= high + 1e-6 <= low + 0.0101


def test_devkit_rejects_stale_matches_file():
    with raises_error(r"different runs: rank 1 is 100\.0000% in the first and 50\.0000% in"):
        megabench.load_result(FIXTURES_DIRECTORY / "stale-matches")
    with raises_error("different runs"):
        invoke_cli("report", FIXTURES_DIRECTORY / "stale-matches")


def test_devkit_rejects_published_cmc_with_stale_matches(real_data):
    Path("run").mkdir()
    shutil.copy(real_data / "outside_files/foamliu-head/cmc_facescrub_megaface_0_1000000_1.json", "run")
    cmc_rank_1 = megabench.load_result("run").figures()["rank@1"]
    for path in (real_data / "devkit_results/foamliu_a").glob("matches_*"):
        shutil.copy(path, "run/matches_facescrub_megaface_0_1000000_1.json")
    with raises_error(f"rank 1 is {100 * cmc_rank_1:.4f}% in the first"):
        megabench.load_result("run")


@pytest.mark.parametrize("name", ["cmc.json", "matches.json"])
def test_devkit_corrupt_output_loads_or_raises_megabench_error(name):
    shutil.copytree(FIXTURES_DIRECTORY / "ties", "old")
    rng, valid_json, rejected_count = np.random.default_rng(0), json.dumps(json.loads(Path("old", name).read_text())), 0
    for _ in range(80):
        index = rng.integers(len(valid_json))
        Path("old", name).write_text(
            valid_json[:index] + rng.choice(["", "-", "99", "null", "[]", "e9"]) + valid_json[index + rng.integers(4) :]
        )
        try:
            assert megabench.load_result("old").render()
        except MegabenchError as error:
            rejected_count += name in str(error)
    assert rejected_count
