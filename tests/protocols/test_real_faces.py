"""Tests that compare results on real ArcFace and FaceNet features with recorded counts."""

import json

import numpy as np
import pytest
from helpers import invoke_cli_json

import megabench
from megabench.tuning import override_tuning

pytestmark = pytest.mark.filterwarnings("error::megabench.MegabenchWarning")


@pytest.fixture(scope="module")
def recorded_results(real_data):
    return json.loads((real_data / "faces/expected.json").read_text())


def get_counts_by_field(points, rank_or_rate_field, count_field):
    return {point[rank_or_rate_field]: point[count_field] for point in points}


def select_measurable_counts(counts, max_rank_or_rate=1):
    """Return the entries of `counts` that are not None and whose rank or rate is at most `max_rank_or_rate`."""
    return {float(key): count for key, count in counts.items() if count is not None and float(key) <= max_rank_or_rate}


@pytest.mark.parametrize("case_index", range(4))
def test_real_faces_megaface_by_engine(real_data, recorded_results, engine, case_index):
    assert_megaface_counts(real_data, recorded_results["megaface"][case_index], engine, is_complete=False)


@pytest.mark.parametrize("case_index", range(4))
def test_real_faces_megaface_complete_curves(real_data, recorded_results, case_index):
    assert_megaface_counts(real_data, recorded_results["megaface"][case_index], "auto", is_complete=True)


def assert_megaface_counts(real_data, expected_counts, engine, is_complete):
    options = (
        {"ranks": list(expected_counts["hits"]), "far": list(expected_counts["true_accepts_at_far"])}
        if is_complete
        else {}
    )
    probes, gallery = (real_data / "faces" / expected_counts[set_name] for set_name in ("probes", "gallery"))
    with override_tuning(max_full_curve_gallery_size=0):
        actual = megabench.run(
            probes, None, gallery, distractors="all", full=is_complete, engine=engine, **options
        ).to_dict()
    [identification], [verification], [open_set] = actual["identification"], actual["verification"], actual["open_set"]
    assert (actual["probes"], actual["identities"]) == (expected_counts["images"], expected_counts["identities"])
    assert (identification["distractors"], identification["trials"]) == (
        expected_counts["distractors"],
        expected_counts["trials"],
    )
    assert get_counts_by_field(identification["ranks"], "rank", "hits") == select_measurable_counts(
        expected_counts["hits"], 1000 if is_complete else 100
    )
    assert (verification["genuine_pairs"], verification["impostor_pairs"]) == (
        expected_counts["genuine_pairs"],
        expected_counts["impostor_pairs"],
    )
    assert get_counts_by_field(verification["points"], "far", "true_accepts") == select_measurable_counts(
        expected_counts["true_accepts_at_far"], 1 if is_complete else 1e-3
    )
    assert verification["eer"] == (pytest.approx(expected_counts["eer_crossing"], abs=5.1e-7) if is_complete else None)
    assert get_counts_by_field(open_set["points"], "fpir", "hits") == select_measurable_counts(
        expected_counts["open_set_hits_at_fpir"]
    )


def assert_verification_counts(entry, expected_counts):
    assert (entry["genuine_pairs"], entry["impostor_pairs"]) == (
        expected_counts["genuine"],
        expected_counts["impostor"],
    )
    assert get_counts_by_field(entry["points"], "far", "true_accepts") == select_measurable_counts(
        expected_counts["true_accepts_at_far"]
    )
    assert entry["eer"] == pytest.approx(expected_counts["eer_crossing"], abs=5.1e-7)


@pytest.mark.parametrize("case_index", range(2))
def test_real_faces_all_vs_all(real_data, recorded_results, case_index):
    expected_counts = recorded_results["all_vs_all"][case_index]
    command = "all-vs-all", real_data / "faces" / expected_counts["features"], "--ranks", "1,5,10", "--fpir", "0.01,0.1"
    command += "--far", "1e-3,1e-2,1e-1"
    assert_verification_counts(
        invoke_cli_json(*command, "--templates", "single")["verification"][0], expected_counts["pairs"]
    )
    leave_one_out_summary, session_summary = (
        invoke_cli_json(*command),
        invoke_cli_json(*command, "--sessions", real_data / "faces/fgnet_sessions.csv"),
    )
    assert [entry["partition"] for entry in session_summary["verification"]] == list(expected_counts["sessions"])
    for (actual, index), expected_entry in zip(
        [(leave_one_out_summary, 0), (session_summary, 0), (session_summary, 1)],
        [expected_counts["leave_one_out"], *expected_counts["sessions"].values()],
        strict=True,
    ):
        assert_verification_counts(actual["verification"][index], expected_entry["verification"])
        identification, open_set = actual["identification"][index], actual["open_set"][index]
        assert identification["trials"] == expected_entry["closed_set"]["trials"]
        assert get_counts_by_field(identification["ranks"], "rank", "hits") == select_measurable_counts(
            expected_entry["closed_set"]["hits"], 10
        )
        assert (open_set["mated"], open_set["non_mated"]) == (
            expected_entry["open_set"]["mated"],
            expected_entry["open_set"]["non_mated"],
        )
        assert get_counts_by_field(open_set["points"], "fpir", "hits") == select_measurable_counts(
            expected_entry["open_set"]["hits_at_fpir"]
        )


def test_real_faces_binary_codes(real_data):
    """128-bit sign codes give few distinct scores, so nearly every impostor score equals a genuine score."""
    files = [np.load(real_data / f"faces/lfw_{name}_arcface.npz") for name in ("probes", "gallery")]
    codes = np.where(np.concatenate([file["features"][:, :128] for file in files]) > 0, 1, -1).astype(np.float32)
    labels = np.concatenate([file["labels"] for file in files])
    [point] = megabench.all_vs_all(codes, labels, far=0.01).to_dict()["verification"][0]["points"]
    assert round(100 * point["tar"], 2) == 97.78

    identity_indices = np.unique(labels, return_inverse=True)[1]
    order = np.argsort(identity_indices)
    is_accepted = codes[order] @ codes.T >= 128 * point["threshold"]  # integers, which are exact in float32
    expected_false_accepts = sum(
        np.count_nonzero(rows.any(axis=0) & (identity_indices != identity_index))
        for identity_index, rows in split_rows_by_identity(is_accepted, identity_indices[order])
    )
    assert point["false_accepts"] == expected_false_accepts


def split_rows_by_identity(rows, sorted_identity_indices):
    return enumerate(np.split(rows, np.flatnonzero(np.diff(sorted_identity_indices)) + 1))
