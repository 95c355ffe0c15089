"""Tests that compare --metric hamming with brute-force Hamming distances."""

import numpy as np
import pytest
from helpers import (
    create_faces,
    create_probe_keys,
    get_metric_sections,
    invoke_cli_json,
    raises_error,
    write_feature_directory,
)

import megabench

FEATURES, LABELS, GALLERY = create_faces(
    identity_count=10, images_per_identity=4, distractor_count=600, dim=64, noise_std=1.2
)
BITS, GALLERY_BITS = FEATURES > 0, GALLERY > 0
BITS[5] = False  # a valid code, and not a failed image
SAME_IDENTITY_MASK = np.equal.outer(LABELS, LABELS)
THRESHOLD = 24
ENCODERS = {
    "booleans": lambda bits: bits,
    "zero-one": lambda bits: bits.astype(np.uint8),
    "signs": lambda bits: np.where(bits, 1, -1).astype(np.float16),
    "packed": lambda bits: np.packbits(bits, axis=1),
}


def compute_distances(row_bits, column_bits):
    return (row_bits[:, None] != column_bits).sum(axis=2)


def get_accept_counts(summary):
    point = summary["verification"][0]["at_threshold"]
    assert point["threshold"] == THRESHOLD
    return point["true_accepts"], point["false_accepts"]


def test_run_hamming_equals_brute_force(engine, large_gallery_tuning):
    gallery = np.packbits(GALLERY_BITS, axis=1)
    result = megabench.run(
        BITS, LABELS, gallery, metric="hamming", distractors="all", threshold=THRESHOLD, engine=engine
    )
    probe_distances, impostor_distances = compute_distances(BITS, BITS), compute_distances(BITS, GALLERY_BITS)
    probe_rows, mate_rows = np.nonzero(SAME_IDENTITY_MASK & ~np.eye(40, dtype=bool))
    summary = result.to_dict()
    assert (
        summary["identification"][0]["ranks"][0]["hits"]
        == (probe_distances[probe_rows, mate_rows] < impostor_distances.min(axis=1)[probe_rows]).sum()
    )
    genuine_distances = probe_distances[np.triu(SAME_IDENTITY_MASK, 1)]
    assert get_accept_counts(summary) == (
        (genuine_distances <= THRESHOLD).sum(),
        (impostor_distances <= THRESHOLD).sum(),
    )


@pytest.mark.parametrize("encoding", ENCODERS)
def test_all_vs_all_hamming_equals_distance_matrix(encoding):
    np.savez("bits.npz", features=ENCODERS[encoding](BITS), labels=LABELS)
    actual = invoke_cli_json("all-vs-all", "bits.npz", "--metric", "hamming", "--threshold", THRESHOLD)
    expected = megabench.all_vs_all(compute_distances(BITS, BITS), LABELS, matrix="distances", threshold=THRESHOLD)
    assert get_metric_sections(actual)["identification"] == get_metric_sections(expected)["identification"]
    assert get_accept_counts(actual) == get_accept_counts(expected.to_dict())


def test_all_vs_all_hamming_reads_per_image_files():
    write_feature_directory("bits", create_probe_keys(LABELS), ENCODERS["signs"](BITS))
    actual, expected = (megabench.all_vs_all(*inputs, metric="hamming") for inputs in (["bits"], [BITS, LABELS]))
    assert actual.figures() == expected.figures()


def test_search_hamming_equals_brute_force():
    options = {"metric": "hamming", "templates": "single", "threshold": THRESHOLD, "index": "Flat"}
    summary = megabench.search(BITS[::2], LABELS[::2], BITS[1::2], LABELS[1::2], **options).to_dict()
    is_accepted, is_mate = compute_distances(BITS[::2], BITS[1::2]) <= THRESHOLD, SAME_IDENTITY_MASK[::2, 1::2]
    assert get_accept_counts(summary) == (is_accepted[is_mate].sum(), is_accepted[~is_mate].sum())


def test_pairs_hamming_equals_given_distances():
    first_rows, second_rows = np.triu_indices(40, 1)
    is_genuine = SAME_IDENTITY_MASK[first_rows, second_rows]
    packed_bits = np.packbits(BITS, axis=1)[np.c_[first_rows, second_rows].ravel()]
    actual = megabench.pairs(packed_bits, is_genuine.astype(int), metric="hamming", threshold=THRESHOLD)
    distances = compute_distances(BITS, BITS)[first_rows, second_rows]
    expected = megabench.pairs(scores=distances, labels=is_genuine.astype(int), distances=True, threshold=THRESHOLD)
    assert get_metric_sections(actual) == get_metric_sections(expected)
    assert actual.figures() == expected.figures() | {"failure_to_enrol": 0}


def test_all_vs_all_hamming_rejects_non_binary_features_and_negative_threshold():
    with raises_error(r"requires bits.*row 0.*features > 0"):
        megabench.all_vs_all(FEATURES, LABELS, metric="hamming")
    with raises_error(r"--threshold is -3"):
        megabench.all_vs_all(BITS, LABELS, metric="hamming", threshold=-3)
