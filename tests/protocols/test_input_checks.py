"""Tests that each named check rejects its fault, in Python and in the CLI, and that the hint in its error works."""

import json
from pathlib import Path

import input_check_error_rates
import numpy as np
import pytest
from helpers import (
    create_faces,
    create_probe_keys,
    get_metric_sections,
    invoke_cli,
    invoke_cli_json,
    raises_error,
    write_feature_directory,
)

import megabench
from megabench import Features, MegabenchWarning
from megabench.datasets.check_statistics import FeatureSample
from megabench.datasets.checks import check_model_mismatch

IDENTITY_COUNT, IMAGES_PER_IDENTITY, DIM = 20, 8, 64
IDENTITY_INDICES = np.repeat(np.arange(IDENTITY_COUNT), IMAGES_PER_IDENTITY)
FEATURES, LABELS, GALLERY = create_faces(0, IDENTITY_COUNT, IMAGES_PER_IDENTITY, 300, DIM, noise_std=0.5)
EVEN_ROWS, ODD_ROWS = slice(0, None, 2), slice(1, None, 2)
SHUFFLED_ROWS = np.random.default_rng(0).permutation(len(IDENTITY_INDICES))
CORRELATIONS = np.corrcoef(FEATURES)
PAIR_ROWS = np.c_[np.arange(160), np.where(np.arange(160) % 2, np.roll(np.arange(160), 9), np.arange(160) ^ 2)].ravel()
IS_GENUINE = (np.arange(160) % 2 == 0).astype(int)
DIMENSION_SCALES = np.where(np.arange(DIM) < 12, 1, 0.1).astype(np.float32)  # a model's high-variance dimensions

pytestmark = pytest.mark.filterwarnings("ignore::megabench.MegabenchWarning")


def save_npz(name, features, **arrays):
    np.savez(name, features=features, **arrays)
    return f"{name}.npz"


def save_npy(name, values):
    np.save(name, values)
    return f"{name}.npy"


def save_lines(name, values):
    Path(name).write_text("".join(f"{value}\n" for value in values))
    return name


def create_search_case(
    enrolled_features, enrolled_labels, probes=FEATURES[EVEN_ROWS], probe_labels=IDENTITY_INDICES[EVEN_ROWS]
):
    probes = save_npz("probes", probes, labels=probe_labels)
    return "search", {"probes": probes, "enrolled": save_npz("enrolled", enrolled_features, labels=enrolled_labels)}


def create_identify_case(gallery, probes=FEATURES[EVEN_ROWS], labels=IDENTITY_INDICES[EVEN_ROWS]):
    return "identify", {"probes": save_npz("probes", probes, labels=labels), "gallery": save_npy("gallery", gallery)}


def create_keyed_set_case(key_format, features=FEATURES):
    keys = [
        key_format.format(identity=identity, row=row, parity=row % 2, session=row % 8)
        for row, identity in enumerate(IDENTITY_INDICES)
    ]
    return "all_vs_all", {"features": save_npz("features", features, keys=keys)}


def create_matrix_case(values, row_labels=IDENTITY_INDICES, column_labels=None):
    options = {"features": save_npy("matrix", values), "labels": save_lines("labels.txt", row_labels)}
    if column_labels is not None:
        options["column_labels"] = save_lines("columns.txt", column_labels)
    return "all_vs_all", options | {"matrix": "scores"}


def create_pairs_case(features, rows=PAIR_ROWS, repeat_count=1):
    labels = save_lines("same.txt", np.tile(IS_GENUINE, repeat_count))
    return "pairs", {"features": save_npy("features", features[rows]), "labels": labels}


def create_ijb_case(features):
    """Return an `ijb` case with two rows per template.

    Each identity's first template is paired with the remaining templates of all identities.
    """
    Path("meta").mkdir(exist_ok=True)
    identity_by_template = IDENTITY_INDICES[EVEN_ROWS]
    pairs = [(first, second) for first in range(0, 80, 4) for second in range(80) if second % 4]
    save_lines("meta/ijbc_face_tid_mid.txt", (f"{row + 1}.jpg {row // 2} {row}" for row in range(160)))
    save_lines(
        "meta/ijbc_template_pair_label.txt",
        (
            f"{first_id} {second_id} {int(identity_by_template[first_id] == identity_by_template[second_id])}"
            for first_id, second_id in pairs
        ),
    )
    return "ijb", {"meta_dir": "meta", "features": save_npy("features", features), "weights": "norm"}


def create_ijb_scores_case(genuine_mean):
    command, options = create_ijb_case(FEATURES)
    is_genuine = np.loadtxt("meta/ijbc_template_pair_label.txt")[:, 2]
    save_npy("features", genuine_mean * is_genuine + np.random.default_rng(0).normal(size=len(is_genuine)))
    del options["weights"]
    return command, options


def run_python_api(command, options):
    return getattr(megabench, command)(**options)


def run_cli(command, options):
    arguments = [options[name] for name in ("meta_dir", "features") if name in options]
    for name, value in options.items():
        if name not in ("meta_dir", "features"):
            arguments += [f"--{name.replace('_', '-')}", value]
    return invoke_cli_json(command.replace("_", "-"), *arguments)


PACKED_BITS = np.packbits(np.tile(FEATURES, 4) > np.repeat([-0.3, -0.1, 0.1, 0.3], DIM), axis=1)
NORMALISED_FLOAT16 = (FEATURES / np.linalg.norm(FEATURES, axis=1, keepdims=True)).astype(np.float16)
LARGE_GALLERY = create_faces(1, distractor_count=20_000, dim=DIM)[2]
SHIFTED_IDENTITY_INDICES = IDENTITY_INDICES + (IDENTITY_INDICES >= 10)
RANDOM_PAIR_ROWS = np.random.default_rng(0).integers(160, size=8 * len(PAIR_ROWS))

FAULT_CASE_FACTORIES = {
    "self-match/enrolled": lambda: create_search_case(FEATURES, IDENTITY_INDICES),
    "self-match/enrolled-rounded": lambda: create_search_case(NORMALISED_FLOAT16, IDENTITY_INDICES),
    "self-match/gallery": lambda: create_identify_case(np.r_[GALLERY, FEATURES[EVEN_ROWS]]),
    "self-match/large-gallery": lambda: create_identify_case(np.r_[LARGE_GALLERY, FEATURES[:24:2]]),
    "gallery-mates/keyless": lambda: create_identify_case(np.r_[GALLERY, FEATURES[ODD_ROWS]]),
    "gallery-mates/large-gallery": lambda: create_identify_case(np.r_[LARGE_GALLERY, FEATURES[1::8]]),
    "label-spelling/padding": lambda: create_search_case(
        FEATURES[ODD_ROWS], [f"{identity:02}" for identity in IDENTITY_INDICES[ODD_ROWS]]
    ),
    "label-spelling/matrix": lambda: create_matrix_case(
        CORRELATIONS[EVEN_ROWS, ODD_ROWS],
        [f"{identity:02}" for identity in IDENTITY_INDICES[EVEN_ROWS]],
        IDENTITY_INDICES[ODD_ROWS],
    ),
    "label-numbering/shifted": lambda: create_search_case(FEATURES[ODD_ROWS], SHIFTED_IDENTITY_INDICES[ODD_ROWS]),
    "label-numbering/one-based": lambda: create_search_case(
        FEATURES[::8], IDENTITY_INDICES[::8] + 1, FEATURES[1::8], IDENTITY_INDICES[1::8]
    ),
    "label-numbering/matrix": lambda: create_matrix_case(
        CORRELATIONS[EVEN_ROWS, ODD_ROWS], IDENTITY_INDICES[EVEN_ROWS], SHIFTED_IDENTITY_INDICES[ODD_ROWS]
    ),
    "label-level/videos": lambda: create_keyed_set_case("p{identity}/v{identity}_{parity}/{row}.jpg"),
    "label-level/flat-videos": lambda: create_keyed_set_case("v{identity}_{parity}/{row}.jpg"),
    "label-level/sessions": lambda: create_keyed_set_case("session{session}/person{identity}.jpg"),
    "model-mismatch/gallery": lambda: create_identify_case(
        GALLERY * DIMENSION_SCALES[::-1], FEATURES * DIMENSION_SCALES, IDENTITY_INDICES
    ),
    "model-mismatch/enrolled": lambda: create_search_case(FEATURES[ODD_ROWS, ::-1], IDENTITY_INDICES[ODD_ROWS]),
    "reversed-scores/matrix": lambda: create_matrix_case(1 - CORRELATIONS),
    "reversed-scores/ijb": lambda: create_ijb_scores_case(-2),
    "reversed-scores/pairs": lambda: create_pairs_case(FEATURES, np.roll(PAIR_ROWS, 2)),
    "row-order/all-vs-all": lambda: (
        "all_vs_all",
        {"features": save_npz("f", FEATURES[SHUFFLED_ROWS], labels=IDENTITY_INDICES)},
    ),
    "row-order/identify": lambda: create_identify_case(GALLERY, FEATURES[SHUFFLED_ROWS], IDENTITY_INDICES),
    "row-order/matrix": lambda: create_matrix_case(CORRELATIONS, IDENTITY_INDICES[SHUFFLED_ROWS]),
    "row-order/pairs": lambda: create_pairs_case(FEATURES, RANDOM_PAIR_ROWS, repeat_count=8),
    "row-order/ijb": lambda: create_ijb_case(FEATURES[SHUFFLED_ROWS]),
    "packed-bits/all-vs-all": lambda: ("all_vs_all", {"features": save_npz("f", PACKED_BITS, labels=IDENTITY_INDICES)}),
    "packed-bits/search": lambda: create_search_case(
        PACKED_BITS[::8], IDENTITY_INDICES[::8], PACKED_BITS[1::8], IDENTITY_INDICES[1::8]
    ),
    "packed-bits/pairs": lambda: create_pairs_case(PACKED_BITS),
    "packed-bits/ijb": lambda: create_ijb_case(PACKED_BITS),
}


@pytest.mark.parametrize("fault", FAULT_CASE_FACTORIES)
def test_check_rejects_fault_and_skip_check_is_recorded(fault):
    check_name = fault.partition("/")[0]
    command, options = FAULT_CASE_FACTORIES[fault]()
    for run in run_python_api, run_cli:
        with raises_error(f"--skip-check {check_name}\\."):
            run(command, options)
    assert not list(Path().glob("results/*.h5"))
    summary = run_cli(command, options | {"skip_check": check_name})
    assert f"|skip-check:{check_name}|" in summary["signature"]
    assert check_name in summary["warnings"][0]


def test_skip_check_does_not_skip_other_checks():
    command, options = FAULT_CASE_FACTORIES["self-match/enrolled"]()
    with raises_error("--skip-check self-match"):
        run_python_api(command, options | {"skip_check": ["row-order", "packed-bits"]})


def test_search_rejects_probes_duplicated_in_large_gallery():
    gallery = np.r_[LARGE_GALLERY, FEATURES[:24:2]]
    with raises_error("--skip-check self-match"):
        megabench.search(
            FEATURES[EVEN_ROWS], IDENTITY_INDICES[EVEN_ROWS], FEATURES[ODD_ROWS], IDENTITY_INDICES[ODD_ROWS], gallery
        )


def test_identify_allows_few_duplicates_and_mates():
    result = run_python_api(*create_identify_case(np.r_[GALLERY, FEATURES[:40:10], FEATURES[101:125:8]]))
    assert result.to_dict()["warnings"] == []


def test_search_allows_few_wrong_labels():
    labels = np.choose(np.minimum(IDENTITY_INDICES, 2), [1, 0, IDENTITY_INDICES])
    assert run_python_api(*create_search_case(FEATURES[ODD_ROWS], labels[ODD_ROWS])).figures()["rank@1"] == 0.9


def test_identify_allows_uncleaned_gallery():
    gallery = np.r_[GALLERY, FEATURES[1::8]]
    keys = [f"{row % 9}/1234{row}@N00/{row}_0.jpg" for row in range(len(gallery))]
    for gallery_source in gallery, Features(gallery, keys):
        assert (
            megabench.identify(
                FEATURES[EVEN_ROWS], IDENTITY_INDICES[EVEN_ROWS], gallery_source, noise="none"
            ).figures()["rank@1"]
            < 0.8
        )


def test_all_vs_all_only_warns_for_chance_scores_matched_by_key():
    with pytest.warns(MegabenchWarning, match="indistinguishable"):
        run_python_api(*create_keyed_set_case("p{identity}/{row}.jpg", FEATURES[SHUFFLED_ROWS]))


def test_identify_rejects_enrolled_features_in_different_order():
    with raises_error(r"same images.*--skip-check row-order"):
        megabench.identify(FEATURES, LABELS, GALLERY, enrolled=FEATURES[SHUFFLED_ROWS])


def test_all_vs_all_allows_quantised_bytes():
    quantised_features = np.clip(np.round(40 * FEATURES + 128), 0, 255).astype(np.uint8)
    assert megabench.all_vs_all(quantised_features, LABELS).to_dict()["warnings"] == []


@pytest.mark.parametrize(
    ("fault", "suggested_option"),
    [
        ("label-level/videos", {"label_level": 1}),
        ("reversed-scores/matrix", {"matrix": "distances"}),
        ("packed-bits/all-vs-all", {"metric": "hamming"}),
    ],
)
def test_check_hint_gives_valid_result(fault, suggested_option):
    command, options = FAULT_CASE_FACTORIES[fault]()
    [(name, value)] = suggested_option.items()
    with raises_error(f"--{name.replace('_', '-')} {value}"):
        run_python_api(command, options)
    summary = run_cli(command, options | suggested_option)
    assert (summary["identification"][0]["ranks"][0]["hits"], summary["warnings"]) == (160, [])


def test_label_level_overrides_stored_labels():
    keys = [f"data/p{identity}/v{row % 2}/{row}.jpg" for row, identity in enumerate(IDENTITY_INDICES)]
    features = Features(FEATURES, keys, [key.rpartition("/")[0] for key in keys])
    assert get_metric_sections(megabench.all_vs_all(features, label_level=2)) == get_metric_sections(
        megabench.all_vs_all(Features(FEATURES, keys, [f"p{identity}" for identity in IDENTITY_INDICES]))
    )
    assert megabench.identify(gallery=features, draw_probes=5, label_level=2).to_dict()["probes"] == 40


def test_pack_stores_labels_at_label_level():
    invoke_cli("pack", FAULT_CASE_FACTORIES["label-level/videos"]()[1]["features"], "packed.h5", "--label-level", 1)
    assert megabench.load_features("packed.h5").labels == [f"p{identity}" for identity in IDENTITY_INDICES]


def test_label_level_rejects_unusable_values():
    keyed_features = Features(FEATURES, [f"p{identity}/{row}.jpg" for row, identity in enumerate(IDENTITY_INDICES)])
    for arguments, level, message in (
        ((keyed_features,), 2, "--label-level is 2.*p0/0.jpg"),
        ((keyed_features, LABELS), 1, "Both --label-level and labels"),
        ((FEATURES,), 1, "requires keys"),
    ):
        with raises_error(message):
            megabench.all_vs_all(*arguments, label_level=level)


def test_ijb_reports_missing_norm():
    assert run_python_api(*create_ijb_case(FEATURES)).to_dict()["warnings"] == []
    with pytest.warns(MegabenchWarning, match="no norm"):
        assert "no norm" in json.dumps(run_python_api(*create_ijb_case(NORMALISED_FLOAT16)).to_dict()["warnings"])


def test_all_vs_all_signature_records_images_skipped_when_packed():
    keys = create_probe_keys(LABELS)
    (write_feature_directory("features", keys, FEATURES) / f"{keys[3]}_net.bin").write_bytes(b"")
    invoke_cli("pack", "features", "packed.h5", "--failed", "skip")
    assert "|failed:skip|" in megabench.all_vs_all("packed.h5").signature


def test_checks_pass_real_subsets(real_data):
    outcomes = list(input_check_error_rates.generate_subset_runs(real_data, 60))
    assert len(outcomes) > 100
    assert [outcome for outcome in outcomes if outcome[1]] == []


def test_checks_reject_faults_in_real_data(real_data):
    assert [
        fault
        for fault, failed_check in input_check_error_rates.generate_fault_runs(real_data, 4, 20)
        if not failed_check
    ] == []


def test_model_mismatch_accepts_binarised_components_of_one_model(monkeypatch):
    """The statistics are those of FaceNet's binarised principal components, on 13 FG-NET identities and on LFW."""
    monkeypatch.setattr("megabench.datasets.checks.measure_anisotropy", lambda *_: (1.51, 3.58, 1.01, 0.027))
    rows = np.arange(120)
    features = np.random.default_rng(0).normal(size=(len(rows), 64))
    real_sample, binary_sample = (
        FeatureSample("set", values, rows // 3, rows) for values in (features, np.sign(features))
    )
    assert check_model_mismatch(binary_sample, binary_sample) is None
    assert "different models" in check_model_mismatch(real_sample, real_sample)
