from pathlib import Path

import numpy as np
import pytest
from helpers import create_faces, create_gallery_keys, create_probe_keys, invoke_cli, invoke_cli_json, raises_error

import megabench
from megabench import Features

pytestmark = pytest.mark.filterwarnings("ignore::megabench.MegabenchWarning")

INPUT_ARGUMENTS = ("--probes", "p.npz", "--gallery", "g.npz")


def get_likely_suspect_keys(summary, suspect_type):
    return {suspect["key"] for suspect in summary[suspect_type] if suspect["likely"]}


def audit_fgnet(real_data, model, probes=None):
    probes = probes or real_data / f"faces/fgnet_{model}.npz"
    return megabench.audit(probes, None, real_data / f"faces/lfw_gallery_{model}.npz")


@pytest.mark.parametrize("model", ["arcface", "facenet"])
@pytest.mark.parametrize("seed", range(3))
def test_audit_finds_injected_noise(real_data, model, seed):
    probes, gallery = (np.load(real_data / f"faces/lfw_{role}_{model}.npz") for role in ("probes", "gallery"))
    features, keys, labels = probes["features"], probes["keys"], probes["labels"]
    swapped_label_rows, rows_moved_to_gallery = np.random.default_rng(seed).choice(len(keys), (2, 20), replace=False)
    labels[swapped_label_rows] = labels[swapped_label_rows[::-1]]
    remaining_probes = Features(*(np.delete(array, rows_moved_to_gallery, 0) for array in (features, keys, labels)))
    distractors = Features(
        np.r_[gallery["features"], features[rows_moved_to_gallery]], np.r_[gallery["keys"], keys[rows_moved_to_gallery]]
    )
    actual = megabench.audit(remaining_probes, None, distractors).to_dict()
    for suspect_type, noisy_rows in (("probes", swapped_label_rows), ("distractors", rows_moved_to_gallery)):
        assert len({suspect["key"] for suspect in actual[suspect_type][:40]} & set(keys[noisy_rows])) >= 18
    assert len(get_likely_suspect_keys(actual, "probes") & set(keys[swapped_label_rows])) >= 18


def test_audit_flags_few_fgnet_probes(real_data):
    actual = audit_fgnet(real_data, "arcface").to_dict()
    assert not actual["too_weak"]
    assert len(get_likely_suspect_keys(actual, "probes")) <= 0.02 * 1002
    assert actual["rank_1"]["without the likely suspects"] == pytest.approx(0.7524, abs=0.01)


def test_audit_finds_lfw_faces_injected_into_fgnet(real_data):
    fgnet_file = np.load(real_data / "faces/fgnet_arcface.npz")
    features = fgnet_file["features"]
    noisy_rows = np.arange(20) * 50
    features[noisy_rows] = np.load(real_data / "faces/lfw_probes_arcface.npz")["features"][::160][:20]
    actual = audit_fgnet(real_data, "arcface", Features(features, fgnet_file["keys"], fgnet_file["labels"])).to_dict()
    assert set(fgnet_file["keys"][noisy_rows]) <= get_likely_suspect_keys(actual, "probes")


def test_audit_weak_model_writes_no_lists(real_data):
    actual = audit_fgnet(real_data, "facenet")
    assert "too weak" in actual.render()
    assert actual.to_dict()["rank_1"]["without the likely suspects"] is None
    assert (
        get_likely_suspect_keys(actual.to_dict(), "probes")
        == get_likely_suspect_keys(actual.to_dict(), "distractors")
        == set()
    )
    assert actual.write_lists("audit") == []


def test_audit_random_model_is_too_weak():
    assert megabench.audit(*create_faces(0, 20, 8, 2000, noise_std=10), skip_check="row-order").to_dict()["too_weak"]


def test_audit_many_wrong_labels():
    probes, labels, gallery = create_faces(0, 50, 10, 2100, dim=128, noise_std=0.6)
    probes[::5] = gallery[:100]
    actual = megabench.audit(probes, labels, gallery[100:]).to_dict()
    assert 95 <= len(get_likely_suspect_keys(actual, "probes")) <= 100


def test_audit_probe_closer_to_other_identity():
    probes, labels, gallery = create_faces(0, 20, 8, 2000, dim=128, noise_std=0.4)
    probes[8:16] += 0.5 * probes[:8].mean(axis=0)
    labels[0] = labels[8]
    assert get_likely_suspect_keys(megabench.audit(probes, labels, gallery).to_dict(), "probes") == {"row 0"}


@pytest.fixture
def noisy_input_keys():
    """Save probes and a gallery with injected label noise, and a training set. Return the probe keys and the gallery
    keys.
    """
    probes, labels, gallery = create_faces(0, 20, 8, 2000, dim=128, noise_std=0.6)
    probe_keys = create_probe_keys(labels)
    gallery_keys = create_gallery_keys(2000)
    gallery_keys[5:7] = "#odd, one.jpg", "=x.jpg"
    probes[3] = probes[50]  # a copy under another label
    probes[21] = gallery[0] * 3 + gallery[1]  # a face of another identity
    gallery[5] = probes[90] + probes[91]  # a distractor with a probe's identity
    gallery[6] = probes[70]  # a copy of a probe
    gallery[9] = gallery[8]
    np.savez("p.npz", features=probes, keys=probe_keys)
    np.savez("g.npz", features=gallery, keys=gallery_keys)
    np.savez("t.npz", features=np.r_[probes[8:10], gallery[100:110]], labels=["seen"] * 2 + ["new"] * 10)
    return probe_keys, gallery_keys


def test_audit_finds_both_suspect_types(noisy_input_keys):
    probe_keys, gallery_keys = noisy_input_keys
    actual = invoke_cli_json("audit", *INPUT_ARGUMENTS)
    assert get_likely_suspect_keys(actual, "probes") == {probe_keys[3], probe_keys[21]}
    assert get_likely_suspect_keys(actual, "distractors") == set(gallery_keys[5:7])


def test_audit_table_lists_only_likely_suspects(noisy_input_keys):
    table = megabench.audit("p.npz", None, "g.npz").build_tables()[0]
    assert len(table.rows) == 2
    assert "next 38" in table.notes[0]


def test_audit_finds_duplicates(noisy_input_keys):
    probe_keys, gallery_keys = noisy_input_keys
    actual = {
        (duplicate["first"], duplicate["second"])
        for duplicate in invoke_cli_json("audit", *INPUT_ARGUMENTS)["duplicates"]
    }
    assert actual == {
        (probe_keys[3], probe_keys[50]),
        (probe_keys[70], gallery_keys[6]),
        (gallery_keys[8], gallery_keys[9]),
    }


def test_audit_finds_training_overlap(noisy_input_keys):
    [overlap] = invoke_cli_json("audit", *INPUT_ARGUMENTS, "--training", "t.npz")["training"]
    assert (overlap["identity"], overlap["resembles"]) == ("seen", "001")


def test_audit_lists_reproduce_rank_1(noisy_input_keys):
    audit_rank_1 = invoke_cli_json("audit", *INPUT_ARGUMENTS)["rank_1"]
    cleaned_result = megabench.identify("p.npz", None, "g.npz", noise="audit")
    assert [noise_report["matched"] for noise_report in cleaned_result.to_dict()["noise"]] == [2, 2]
    assert audit_rank_1["as given"] < audit_rank_1["without the likely suspects"] == cleaned_result.figures()["rank@1"]


def test_audit_preserves_edited_list(noisy_input_keys):
    invoke_cli("audit", *INPUT_ARGUMENTS)
    Path("audit/suspect_probes.txt").write_text("edited")
    with raises_error("exists and differs"):
        invoke_cli("audit", *INPUT_ARGUMENTS)


def test_audit_distinguishes_keys_from_row_numbers():
    probes, labels, gallery = create_faces(dim=128)
    keyed_probes = Features(probes, [f"row {row}.jpg" for row in range(len(probes))], labels)
    assert megabench.audit(keyed_probes, None, gallery).to_dict()["has_keys"] == {"probes": True, "distractors": False}
