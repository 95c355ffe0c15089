"""Tests that `check` and `run` both reject invalid inputs before they compute a metric."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    create_faces,
    create_gallery_keys,
    create_probe_keys,
    get_metric_sections,
    invoke_cli,
    raises_error,
    write_feature_directory,
)

import megabench
from megabench import Features, MegabenchError, MegabenchWarning
from megabench.arrays import normalise_rows

parametrize_check_and_run = pytest.mark.parametrize("command", [megabench.check, megabench.run])


@pytest.fixture
def corrupt_inputs():
    """Write directories and lists in which four probes and four distractors fail, each for a different cause."""
    probes, labels, gallery = create_faces()
    image_sets = {"probes": (create_probe_keys(labels), probes), "gallery": (create_gallery_keys(300), gallery)}
    for name, (keys, features) in image_sets.items():
        write_feature_directory(name, keys, features)
        Path(f"{name}.json").write_text(json.dumps({"path": keys}))
        missing_path, truncated_path, empty_path, headerless_path = (
            Path(name, keys[row] + "_net.bin") for row in (1, 7, 12, 13)
        )
        missing_path.unlink()
        truncated_path.write_bytes(truncated_path.read_bytes()[:-4])
        empty_path.write_bytes(b"")
        headerless_path.write_bytes(headerless_path.read_bytes()[16:])
    return {"probes": "probes", "gallery": "gallery", "probe_list": "probes.json", "gallery_lists": "gallery.json"}


@parametrize_check_and_run
@pytest.mark.parametrize("set_name", ["probes", "gallery"])
def test_inputs_summarise_failed_files(command, corrupt_inputs, set_name):
    if set_name == "gallery":
        probes, labels, _ = create_faces()
        write_feature_directory("probes", create_probe_keys(labels), probes)
    with pytest.raises(MegabenchError) as error:
        command(**corrupt_inputs)
    keys = create_probe_keys(create_faces()[1]) if set_name == "probes" else create_gallery_keys(300)
    assert f"{set_name}: 4 of its images failed" in str(error.value)
    for cause, row in (("missing", 1), ("truncated", 7), ("empty", 12), ("without a header", 13)):
        assert any(cause in line and keys[row] in line for line in str(error.value).splitlines())


def test_inputs_skip_failed_images_or_count_them_as_misses(corrupt_inputs):
    probes, labels, gallery = (np.delete(array, [1, 7, 12, 13], 0) for array in create_faces())
    clean_summary = megabench.run(probes, labels, gallery, distractors="all").to_dict()
    skip_summary, miss_summary = (
        megabench.run(**corrupt_inputs, failed=policy).to_dict() for policy in ("skip", "miss")
    )
    assert "|failed:skip|" in skip_summary["signature"]
    assert "|failed:miss|" in miss_summary["signature"]
    assert (
        skip_summary["left_out"]["failed_probes_skipped"]
        == miss_summary["left_out"]["failed_probes_counted_as_misses"]
        == 4
    )
    assert skip_summary["left_out"]["failed_distractors_left_out"] == 4
    # The gallery samples differ.
    del (skip_summary["identification"][0]["trend"], clean_summary["identification"][0]["trend"])
    assert skip_summary["identification"][0] == clean_summary["identification"][0] | {"requested": 300}
    assert (miss_summary["identification"][0]["trials"], miss_summary["verification"][0]["genuine_pairs"]) == (160, 80)
    for section, points_key, count_key in (
        ("identification", "ranks", "hits"),
        ("verification", "points", "true_accepts"),
        ("open_set", "points", "hits"),
    ):
        assert [point[count_key] for point in miss_summary[section][0][points_key]] == [
            point[count_key] for point in clean_summary[section][0][points_key]
        ]


@parametrize_check_and_run
def test_inputs_ignore_failed_files_in_noise_list(command, corrupt_inputs):
    key_lists = create_probe_keys(create_faces()[1]), create_gallery_keys(300)
    Path("noise.txt").write_text("\n".join(key_list[row] for key_list in key_lists for row in (1, 7, 12, 13)))
    assert command(**corrupt_inputs, noise="noise.txt").to_dict()["probes"] == 36


def test_inputs_listed_key_without_features_counts_as_failed():
    probes, labels, gallery = create_faces()
    keys = create_gallery_keys(301)
    Path("list.txt").write_text("\n".join(keys))
    with raises_error(f"1 missing: {keys[-1]}"):
        megabench.identify(probes, labels, Features(gallery, keys[:-1]), gallery_lists="list.txt")
    result = megabench.identify(probes, labels, Features(gallery, keys[:-1]), gallery_lists="list.txt", failed="skip")
    assert result.figures()["rank@1"] == megabench.identify(probes, labels, gallery).figures()["rank@1"]


def test_inputs_exclude_zero_distractors(engine):
    probes, labels, gallery = create_faces()
    padded_gallery = np.insert(gallery, [0, 50, 300], 0, axis=0)
    result, clean_result = (
        megabench.run(probes, labels, features, distractors="all", engine=engine)
        for features in (padded_gallery, gallery)
    )
    assert result.to_dict()["left_out"]["all_zero_distractors_left_out"] == 3
    assert result.to_dict()["verification"] == [clean_result.to_dict()["verification"][0] | {"requested": 303}]
    assert megabench.identify(probes, labels, padded_gallery, distractors="50", sets=8).to_dict()["identification"]


@parametrize_check_and_run
def test_inputs_reject_zero_rows(command):
    probes, labels, gallery = create_faces()
    with raises_error(r"4 of 300 distractors are all zeros \(row 0, "):
        command(probes, labels, gallery * (np.arange(300) >= 4)[:, None])
    probes[3] = 0
    with raises_error("1 all zeros: row 3"):
        command(probes, labels, gallery)


@parametrize_check_and_run
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("argument_index", [0, 2])
def test_inputs_reject_non_finite_values(command, value, dtype, argument_index):
    inputs = list(create_faces())
    inputs[argument_index] = inputs[argument_index].astype(dtype)
    inputs[argument_index][9, 2] = value
    inputs[argument_index] = Features(
        inputs[argument_index], [f"side/{row}" for row in range(len(inputs[argument_index]))]
    )
    with raises_error(r"NaN, infinite .* in side/9\."):
        command(*inputs, failed="skip", **({"out": "result.h5"} if command is megabench.run else {}))
    assert not Path("result.h5").exists()


@parametrize_check_and_run
def test_inputs_reject_mismatched_sets(command):
    probes, labels, gallery = create_faces()
    probe_keys, gallery_keys = create_probe_keys(labels), create_gallery_keys(300)
    for inputs, message in [
        ((probes, labels, gallery[:, :20]), r"\(40, 24\).*\(300, 20\)"),
        ((probes, labels[1:], gallery), "39 entries for 40 rows"),
        ((probes, range(40), gallery), "No identity .* has two images"),
        ((probes, None, gallery), "no labels"),
        ((probes[0], labels, gallery), r"shape \(24,\)"),
        ((probes, labels, gallery[:0]), r"shape \(0, 24\)"),
        ((probes, ["", *labels[1:]], gallery), "blank .* row 0"),
        ((probes, ["Ann", "ann", *labels[2:]], gallery), "'Ann' and 'ann' differ only in case"),
        ((probes, ["Zoë", "Zoe\u0308", *labels[2:]], gallery), "differ only in case, spacing or encoding"),
        (
            (Features(probes, [probe_keys[1].replace(".png", ".JPG"), *probe_keys[1:]]), labels, gallery),
            "000/000_1.JPG = 000/000_1.png",
        ),
        (
            (probes, labels, Features(gallery, [gallery_keys[5], *gallery_keys[1:]])),
            f"{gallery_keys[5]} = {gallery_keys[5]}",
        ),
        (
            (Features(probes, probe_keys), labels, Features(gallery, ["data/" + probe_keys[4], *gallery_keys[1:]])),
            f"also among the distractors.*{probe_keys[4]}",
        ),
    ]:
        with raises_error(message):
            command(*inputs)


@parametrize_check_and_run
@pytest.mark.parametrize(
    "path", ["../secret.jpg", "others/../../secret.jpg", "/etc/secret.jpg", "..\\secret.jpg", "C:\\secret.jpg"]
)
def test_inputs_reject_path_outside_directory(command, corrupt_inputs, path):
    Path("gallery.json").write_text(json.dumps({"path": [*create_gallery_keys(5), path]}))
    with raises_error("is outside"):
        command(**corrupt_inputs, failed="skip")


@parametrize_check_and_run
def test_inputs_detect_collapsed_features(command):
    probes, labels, gallery = create_faces(0, 30, 8)
    with pytest.warns(MegabenchWarning, match="nearly the same"):
        command(probes + 1000, labels, gallery + 1000)


@parametrize_check_and_run
def test_inputs_warn_of_uneven_l2_norms(command):
    probes, labels, gallery = create_faces(0, 30, 8)
    with pytest.warns(MegabenchWarning, match=r"norms vary from [\d.]+ to [\d.]+"):
        command(probes, labels, gallery, metric="l2")
    assert command(probes, labels, gallery).to_dict()["warnings"] == []


@pytest.mark.parametrize("probe_set", ["lfw_probes", "fgnet"])
@pytest.mark.parametrize(("model", "other_model"), [("arcface", "facenet"), ("facenet", "arcface")])
def test_inputs_detect_model_mismatch(real_data, probe_set, model, other_model):
    command = "check", "--probes", real_data / f"faces/{probe_set}_{model}.npz", "--gallery"
    assert "no warnings" in invoke_cli(*command, real_data / f"faces/lfw_gallery_{model}.npz")
    with raises_error("--skip-check model-mismatch"):
        invoke_cli(*command, real_data / f"faces/lfw_gallery_{other_model}.npz")


@pytest.mark.filterwarnings("ignore::megabench.MegabenchWarning")
@pytest.mark.parametrize("metric", ["cosine", "l2"])
def test_inputs_detect_insightface_noise_marker_column(metric):
    probes, labels, gallery = create_faces(noise_std=2)
    keys = create_gallery_keys(300)
    Path("noise.txt").write_text("\n".join(keys[:40]))
    expected = megabench.run(
        probes, labels, Features(gallery, keys), noise="noise.txt", noise_mode="replace", metric=metric
    )
    marked_gallery = Features(np.c_[gallery, 100 * (np.arange(300) < 40)].astype("f4"), keys)
    result = megabench.run(np.c_[probes, np.zeros(40, "f4")], labels, marked_gallery, metric=metric)
    assert result.figures() == expected.figures()
    assert get_metric_sections(result)["identification"] == get_metric_sections(expected)["identification"]
    assert "cleaned:insightface" in result.signature


def test_inputs_shared_file_name_is_overlap_only_if_features_are_equal():
    probes, labels, gallery = create_faces()
    inputs = (
        Features(probes, [f"{row}_0.jpg" for row in range(40)]),
        labels,
        Features(gallery, create_gallery_keys(300)),
    )
    assert megabench.check(*inputs).to_dict()["probes"] == 40
    gallery[3] = probes[3]
    with raises_error(r"also among the distractors.*: 3_0\.jpg\."):
        megabench.check(*inputs)


def test_inputs_never_match_directory_by_position():
    probes, labels, gallery = create_faces()
    write_feature_directory("p", create_probe_keys(labels), probes)
    with raises_error("cannot be matched"):
        megabench.identify("p", None, gallery, enrolled=probes)
    for options in ({"labels": labels}, {"sessions": list("ab") * 20}):
        with raises_error("no row order"):
            megabench.all_vs_all("p", **options)


def test_inputs_reject_score_matrix_as_features():
    probes, labels, gallery = create_faces()
    with raises_error("square and symmetric"):
        megabench.all_vs_all(probes @ probes.T, labels)
    with raises_error("square and symmetric"):
        megabench.identify(probes @ probes.T, labels, gallery @ probes.T)


def test_inputs_check_enrolled_norms():
    probes, labels, gallery = create_faces()
    with pytest.warns(MegabenchWarning, match="norms vary"):
        megabench.check(normalise_rows(probes), labels, normalise_rows(gallery), enrolled=probes, metric="l2")


def test_inputs_unmatched_enrolled_images_suggest_search():
    probes, labels, gallery = create_faces()
    for enrolled in (probes[:8], Features(probes, create_gallery_keys(40)), Features(probes, labels=labels[::-1])):
        with raises_error(r"cannot be matched.*`megabench search`"):
            megabench.check(Features(probes, create_probe_keys(labels)), None, gallery, enrolled=enrolled)
