import json
from pathlib import Path

import numpy as np
import pytest
from helpers import create_faces, get_metric_sections, invoke_cli, invoke_cli_json, raises_error

import megabench
from megabench import Features
from megabench.tuning import override_tuning

LABEL_WITH_CSV_SYNTAX = '#odd, "label"'


@pytest.fixture
def noisy_set():
    """Save a set with two split identities, two wrong labels and three duplicates, and return it."""
    features, labels, distractors = create_faces(0, 60, [6] * 40 + [1] * 20, 300, dim=128, noise_std=0.6)
    labels[0:2] = ["extra"] * 2  # identity 000 has three labels
    labels[2:4] = [LABEL_WITH_CSV_SYNTAX] * 2
    labels[6] = "single"
    labels[12] = "050"  # a wrong label; row 250 is the only real image of 050
    features[18] = distractors[0]
    features[25] = features[26] = features[24]
    features[241] = features[240]
    keys = [f"some directory/{row}.jpg" for row in range(len(labels))]
    np.savez("faces.npz", features=features, keys=keys, labels=labels)
    np.savez("train.npz", features=np.r_[distractors[1:], features[[30, 245]]], labels=["new"] * 299 + ["a", "b"])
    return Features(features, keys, labels)


def get_row_indices(entries, column="key"):
    return {int(Path(entry[column].removeprefix("row ")).stem) for entry in entries}


def create_cleaned_set(noisy_set):
    merges = {"extra": "000", LABEL_WITH_CSV_SYNTAX: "000", "single": "001", "041": "040"}
    rows = np.setdiff1d(np.arange(len(noisy_set.labels)), [12, 18, 25, 26, 241])
    return noisy_set.features[rows], [merges.get(noisy_set.labels[row], noisy_set.labels[row]) for row in rows]


def test_audit_one_set_finds_split_identities_wrong_labels_and_duplicates(noisy_set):
    actual = invoke_cli_json("audit", "faces.npz")
    assert {(entry["label"], entry["same_as"]) for entry in actual["identities"]} == {
        (LABEL_WITH_CSV_SYNTAX, "000"), (LABEL_WITH_CSV_SYNTAX, "extra"), ("000", "extra"),
        ("001", "single"), ("040", "041"),
    }  # fmt: skip
    assert get_row_indices(actual["images"]) == {12, 18}
    assert actual["images"][0]["closest_other"] == "002"
    assert get_row_indices(actual["duplicates"], "second") == {25, 26, 241}
    assert actual == megabench.audit("faces.npz").to_dict() == invoke_cli_json("audit", "--probes", "faces.npz")
    assert "model-labelled" in invoke_cli("audit", "faces.npz")


@pytest.mark.parametrize("engine", ["int8", "dense"])
def test_audit_one_set_read_in_blocks_equals_in_memory(noisy_set, engine):
    expected = megabench.audit("faces.npz", training="train.npz").to_dict()
    with override_tuning(max_loaded_bytes=0, tile_side=24, max_strip_rows=40):
        assert megabench.audit("faces.npz", training="train.npz", engine=engine).to_dict() == expected


@pytest.mark.parametrize("has_keys", [True, False])
def test_all_vs_all_noise_equals_cleaned_set(noisy_set, has_keys):
    inputs = ("faces.npz",) if has_keys else (noisy_set.features, noisy_set.labels)
    paths = megabench.audit(*inputs).write_lists("audit")
    assert all("model-labelled" in path.read_text().partition("\n")[0] for path in paths)
    actual = megabench.all_vs_all(*inputs, noise="audit", intervals=False)
    assert actual.figures() == megabench.all_vs_all(*create_cleaned_set(noisy_set), intervals=False).figures()
    assert sorted(report["matched"] for report in actual.to_dict()["noise"]) == [2, 3, 5]
    second_audit = megabench.audit(*inputs, noise="audit").to_dict()
    assert second_audit["identities"] == second_audit["images"] == second_audit["duplicates"] == []


def test_all_vs_all_noise_signature(noisy_set):
    invoke_cli("audit", "faces.npz")
    uncleaned_summary = invoke_cli_json("all-vs-all", "faces.npz")
    assert "noise" not in uncleaned_summary and "noise" not in uncleaned_summary["signature"]
    assert invoke_cli_json("all-vs-all", "faces.npz", "--noise", "none")["signature"] == uncleaned_summary["signature"]
    cleaned_summary = invoke_cli_json("all-vs-all", "faces.npz", "--noise", "audit")
    assert "noise" in cleaned_summary["signature"]
    file_list_summary = megabench.all_vs_all("faces.npz", noise=sorted(Path("audit").iterdir(), reverse=True)).to_dict()
    assert (file_list_summary["signature"], get_metric_sections(file_list_summary)) == (
        cleaned_summary["signature"],
        get_metric_sections(cleaned_summary),
    )
    merge_only_summary = invoke_cli_json("all-vs-all", "faces.npz", "--noise", "audit/same_identities.txt")
    assert merge_only_summary["signature"] not in (uncleaned_summary["signature"], cleaned_summary["signature"])


def test_all_vs_all_noise_with_sessions(noisy_set):
    invoke_cli("audit", "faces.npz")
    sessions = np.arange(len(noisy_set.labels)) % 2
    actual = megabench.all_vs_all("faces.npz", noise="audit", sessions=sessions)
    expected = megabench.all_vs_all(*create_cleaned_set(noisy_set), sessions=np.delete(sessions, [12, 18, 25, 26, 241]))
    assert actual.figures() == expected.figures()


def test_all_vs_all_noise_empty_lists():
    features, labels, _ = create_faces(dim=128, noise_std=0.5)
    assert len(megabench.audit(features, labels).write_lists("audit")) == 3
    assert (
        megabench.all_vs_all(features, labels, noise="audit").figures()
        == megabench.all_vs_all(features, labels).figures()
    )


def test_all_vs_all_noise_rejects_invalid_input(noisy_set):
    Path("merges.csv").write_text("label,same_as\nnobody,000\n")
    with pytest.warns(megabench.MegabenchWarning, match="merges.csv matches no key or label"):
        megabench.all_vs_all("faces.npz", noise="merges.csv")
    with raises_error("--noise applies to features"):
        megabench.all_vs_all(
            noisy_set.features @ noisy_set.features.T, noisy_set.labels, matrix="scores", noise="merges.csv"
        )
    with raises_error("a list of labels to merge"):
        megabench.identify("faces.npz", None, "train.npz", noise="merges.csv")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("label,same_as\n003,004\n000,001,002\n005,006\n007,008\n", "line 3 has 3 cells"),
        ("label,same_as\n003,004\n000,\n", "only the label '000'"),
        ("name,same_as\n000,001\n", "needs the header label,same_as"),
    ],
)
def test_all_vs_all_noise_rejects_invalid_merge_list(noisy_set, text, message):
    Path("merges.csv").write_text(text)
    with raises_error(message):
        megabench.all_vs_all("faces.npz", noise="merges.csv")


@pytest.mark.parametrize(
    "text",
    [
        "label,same_as\n000,001\n003,002\n",
        "Label;Same As;\r\n000;001;\r\n;;\r\n003;002;\r\n",
        "Split identities\n\nsame_as\tlabel\tchecked\n001\t000\tyes\n002\t003\tyes\n",
    ],
)
def test_all_vs_all_noise_merge_list_layouts(noisy_set, text):
    Path("merges.csv").write_text(text)
    merged_labels = [{"001": "000", "003": "002"}.get(label, label) for label in noisy_set.labels]
    actual = megabench.all_vs_all("faces.npz", noise="merges.csv")
    assert actual.figures() == megabench.all_vs_all("faces.npz", merged_labels).figures()


def test_audit_one_set_training_overlaps(noisy_set):
    actual = invoke_cli_json("audit", "faces.npz", "--training", "train.npz")["training"]
    assert get_row_indices(actual) == {*range(30, 36), 245}
    copies = [entry for entry in actual if entry["kind"] == "same image"]
    assert {(entry["training_key"], entry["training_label"]) for entry in copies} == {
        ("row 299", "a"),
        ("row 300", "b"),
    }


def test_all_vs_all_noise_drops_training_overlaps(noisy_set):
    invoke_cli("audit", "faces.npz", "--training", "train.npz")
    noise_entries = invoke_cli_json("all-vs-all", "faces.npz", "--noise", "audit/training_overlaps.txt")["noise"]
    assert noise_entries[0]["matched"] == 7


@pytest.mark.parametrize("failed", ["skip", "miss"])
def test_audit_one_set_failed_images(noisy_set, failed):
    training = np.r_[np.zeros((1, 128), np.float32), noisy_set.features[[245]]]
    with raises_error("The training array: 1 of its images failed.\n.*row 0"):
        megabench.audit(noisy_set, training=training)
    noisy_set.features[[40, 251]] = 0
    actual = megabench.audit(noisy_set, training=training, failed=failed).to_dict()
    assert get_row_indices(actual["images"]) == {12, 18}
    assert [(entry["key"], entry["training_key"]) for entry in actual["training"]] == [(noisy_set.keys[245], "row 1")]


def test_audit_one_set_hamming(noisy_set):
    actual = megabench.audit(noisy_set.features > 0, noisy_set.labels, metric="hamming").to_dict()
    # With 128 bits, row 12 does not match its true identity beyond chance, so its only mate is a suspect too.
    assert get_row_indices(actual["images"]) == {12, 18, 250}
    assert get_row_indices(actual["duplicates"], "second") == {25, 26, 241}


def test_audit_one_set_weak_model_writes_no_lists():
    features, labels, _ = create_faces(0, 40, 5, noise_std=1.5)
    actual = megabench.audit(features, labels)
    assert actual.is_model_too_weak and actual.write_lists("audit") == []


def test_audit_one_set_rejects_unused_options(noisy_set):
    for flag, value in (("--gallery", "train.npz"), ("--probes", "train.npz"), ("--distractors", 10)):
        with raises_error(f"{flag} does not apply"):
            invoke_cli("audit", "faces.npz", flag, value)
    with raises_error("--metric l2 does not apply"):
        invoke_cli("audit", "faces.npz", "--metric", "l2")
    with raises_error("nothing to audit"):
        invoke_cli("audit")
    features, labels, gallery = create_faces(0, 4, dim=128)
    with raises_error("has 4 identities.*--gallery"):
        megabench.audit(features, labels)
    assert megabench.audit(features, labels, gallery).to_dict()["duplicates"] == []


def test_audit_one_set_ignores_configured_probes(noisy_set):
    expected = invoke_cli_json("audit", "faces.npz")
    Path("megabench.toml").write_text('probes = "p.npz"\nlabels = "p.txt"\ngallery = "g.npz"\ndistractors = 10')
    assert invoke_cli_json("audit", "faces.npz") == expected


def test_report_shows_set_audit(noisy_set):
    Path("audit.json").write_text(json.dumps(megabench.audit("faces.npz").to_dict()))
    megabench.all_vs_all("faces.npz", out="result.h5")
    invoke_cli("report", "result.h5", "--audit", "audit.json", "--out", "report.html")
    html = Path("report.html").read_text(encoding="utf-8")
    assert "001 and single, with mean cosine" in html and "Labelled 050" in html


def test_audit_one_set_finds_injected_noise_in_lfw(real_data):
    files = [np.load(real_data / f"faces/lfw_{role}_arcface.npz") for role in ("probes", "gallery")]
    features, keys, labels = (np.concatenate([file[name] for file in files]) for name in ("features", "keys", "labels"))
    rng = np.random.default_rng(0)
    identity_names, image_counts = np.unique(labels, return_counts=True)
    split_identity_names = rng.choice(identity_names[image_counts > 1], 50, replace=False)
    noisy_labels = labels.astype(object)
    for name in split_identity_names:
        rows = rng.permutation(np.flatnonzero(labels == name))
        noisy_labels[rows[: len(rows) // 2]] = f"{name}_2"
    relabelled_rows = rng.choice(np.flatnonzero(~np.isin(labels, split_identity_names)), 50, replace=False)
    for row in relabelled_rows:
        noisy_labels[row] = rng.choice(np.setdiff1d(identity_names, [*split_identity_names, labels[row]]))

    actual = megabench.audit(Features(features, keys, noisy_labels)).to_dict()
    merges = {(entry["label"], entry["same_as"]) for entry in actual["identities"] if entry["likely"]}
    suspects = {entry["key"] for entry in actual["images"] if entry["likely"]}
    detected_count = sum((name, f"{name}_2") in merges for name in split_identity_names) + len(
        suspects & set(keys[relabelled_rows])
    )
    assert detected_count >= 95
    assert len(merges) + len(suspects) - detected_count < 80  # unmodified LFW has 57 suspects


def test_all_vs_all_keyless_table_has_row_for_last_noisy_image():
    features, labels, _ = create_faces()
    keys = [f"{label}/{row}.jpg" for row, label in enumerate(labels)]
    Path("noise.txt").write_text(keys[-1])
    quality = np.random.default_rng(0).random(len(keys))
    actual = megabench.all_vs_all(megabench.Features(features, keys), noise="noise.txt", quality=quality)
    expected = megabench.all_vs_all(megabench.Features(features[:-1], keys[:-1]), quality=quality[:-1])
    assert actual.to_dict()["quality"] == expected.to_dict()["quality"]


def test_audit_uses_option_that_equals_config_value():
    features, labels, _ = create_faces(dim=128, noise_std=0.5)
    np.savez("set.npz", features=features, keys=[f"{label}/{row}.jpg" for row, label in enumerate(labels)])
    Path("noise.txt").write_text(f"{labels[0]}/0.jpg")
    Path("megabench.toml").write_text('probes = "other.h5"\nnoise = ["noise.txt"]')
    assert invoke_cli_json("audit", "set.npz", "--noise", "noise.txt")["image_count"] == len(labels) - 1
    assert invoke_cli_json("audit", "set.npz")["image_count"] == len(labels)


def test_all_vs_all_noise_reports_merge_through_absent_label(noisy_set):
    Path("merges.csv").write_text("label,same_as\n000,absent\n001,absent\n")
    [report] = megabench.all_vs_all("faces.npz", noise="merges.csv").to_dict()["noise"]
    assert report["matched"] == 2
