"""Small synthetic feature sets, file writers, CLI runners, and assertions that compare results with reference.py."""

import json
import re
import struct
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import reference

from megabench import MegabenchError

FIXTURES_DIRECTORY = Path(__file__).parent / "fixtures"
METRIC_SECTIONS = ("identification", "verification", "open_set")


def create_faces(seed=0, identity_count=8, images_per_identity=5, distractor_count=300, dim=24, noise_std=0.8):
    """Return synthetic probes, labels and a gallery.

    `images_per_identity` is one count, or a count for each identity. `noise_std` is the within-identity standard
    deviation.
    """
    rng = np.random.default_rng(seed)
    identity_indices = np.repeat(np.arange(identity_count), images_per_identity)
    probes = rng.standard_normal((identity_count, dim))[identity_indices] + noise_std * rng.standard_normal(
        (len(identity_indices), dim)
    )
    gallery = np.sqrt(1 + noise_std**2) * rng.standard_normal((distractor_count, dim))
    return probes.astype(np.float32), [f"{index:03}" for index in identity_indices], gallery.astype(np.float32)


def create_probe_keys(labels):
    return [f"{label}/{label}_{row}.png" for row, label in enumerate(labels)]


def create_gallery_keys(count):
    return [f"others/{row % 7}/{row}_0.jpg" for row in range(count)]


def encode_devkit_file(feature):
    return struct.pack("<4i", len(feature), 1, 4, 5) + np.asarray(feature, "<f4").tobytes()


def write_feature_directory(root, keys, features, suffix="_net.bin", encode=encode_devkit_file):
    """Write one feature file for each key under `root`, by default in the devkit format, and return `root`."""
    for key, feature in zip(keys, features, strict=True):
        path = Path(root) / (key + suffix)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encode(feature))
    return Path(root)


def get_metric_sections(result):
    """Return the `METRIC_SECTIONS` of `result`, which is a result object or its summary dict."""
    summary = result if isinstance(result, dict) else result.to_dict()
    return {section: summary.get(section) for section in METRIC_SECTIONS}


def run_cli_subprocess(*arguments, **options):
    command = [sys.executable, "-m", "megabench", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def invoke_cli(*arguments):
    """Run a CLI command in this process, and return its standard output. Exceptions propagate."""
    from typer.testing import CliRunner

    from megabench.cli import app

    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def invoke_cli_json(*arguments):
    return json.loads(invoke_cli(*arguments, "--json"))


def assert_verification_matches_reference(entry, genuine_scores, impostor_scores, fars):
    assert (entry["genuine_pairs"], entry["impostor_pairs"]) == (len(genuine_scores), len(impostor_scores))
    expected = {far: reference.count_max_true_accepts(genuine_scores, impostor_scores, far) for far in fars}
    actual = {point["far"]: point["true_accepts"] for point in entry["points"]}
    assert actual == {far: count for far, count in expected.items() if count is not None}
    for point in entry["points"] + [entry["at_threshold"]] if "at_threshold" in entry else entry["points"]:
        assert (
            (genuine_scores >= point["threshold"]).sum()
            == point["true_accepts"]
            == len(genuine_scores) - point["false_rejects"]
        )
        assert (
            (impostor_scores >= point["threshold"]).sum()
            == point["false_accepts"]
            == len(impostor_scores) - point["true_rejects"]
        )
    if entry["depth"] is None:
        assert entry["eer"] == pytest.approx(reference.compute_eer(genuine_scores, impostor_scores), abs=1e-12)


def assert_roc_matches_reference(roc, genuine_scores, impostor_scores):
    """Assert that each computed point of `roc` matches the reference, whose scores may differ in their last bits."""
    thresholds = np.unique(genuine_scores[np.isfinite(genuine_scores)])[::-1]
    assert len(roc.score) == len(thresholds) or not roc.is_complete
    thresholds = thresholds[: len(roc.score)]
    np.testing.assert_allclose(roc.score, thresholds, rtol=1e-9, atol=1e-14)
    np.testing.assert_array_equal(roc.true_accepts, reference.count_at_or_above(genuine_scores, thresholds))
    np.testing.assert_array_equal(roc.false_accepts, reference.count_at_or_above(impostor_scores, thresholds))
    np.testing.assert_array_equal(
        roc.false_accepts - roc.tie_counts,
        reference.count_at_or_above(impostor_scores, np.nextafter(thresholds, np.inf)),
    )


def read_result_file_contents(path):
    """Return every array and attribute of the result file `path`, except its recorded options."""
    contents = {}

    def record_node(name, node):
        contents[name] = {key: str(value) for key, value in node.attrs.items() if key != "settings"}
        if isinstance(node, h5py.Dataset):
            contents[name]["values"] = node[()].tolist()

    with h5py.File(path) as file:
        record_node("/", file)
        file.visititems(record_node)
    return contents


def assert_open_set_matches_reference(entry, mated_scores, ranks, top_non_mated_scores, fpirs):
    assert (entry["mated"], entry["non_mated"]) == (len(mated_scores), len(top_non_mated_scores))
    rank1_scores = np.where(ranks == 1, mated_scores, -np.inf)
    expected = {fpir: reference.count_max_true_accepts(rank1_scores, top_non_mated_scores, fpir) for fpir in fpirs}
    assert {point["fpir"]: point["hits"] for point in entry["points"]} == {
        fpir: count for fpir, count in expected.items() if count is not None
    }
    for point in entry["points"]:
        assert (
            (top_non_mated_scores >= point["threshold"]).sum()
            == point["false_alarms"]
            <= point["fpir"] * len(top_non_mated_scores) + 1e-9
        )
        for rank_entry in point["ranks"]:
            assert ((mated_scores >= point["threshold"]) & (ranks <= rank_entry["rank"])).sum() == rank_entry["hits"]
    assert entry["eer"] == pytest.approx(reference.compute_eer(rank1_scores, top_non_mated_scores), abs=1e-12)


def assert_run_matches_reference(
    result,
    probes,
    labels,
    gallery,
    metric="cosine",
    fars=(),
    enrolled=None,
    impostor_probe_count=None,
    mate_wins_ties=False,
):
    """Assert that every metric and each trial's rank match the reference. `result` is a `run` at one gallery size."""
    trials, impostor_scores = reference.list_trials(probes, labels, gallery, metric, enrolled)
    higher_counts, tie_counts = trials.higher_count, trials.tie_count
    ranks = 1 + higher_counts + (0 if mate_wins_ties else tie_counts)
    summary, [evaluation] = result.to_dict(), result.evaluations
    [entry], max_rank = summary["identification"], evaluation.ranking.max_rank
    np.testing.assert_array_equal(evaluation.ranking.rank, np.minimum(ranks, max_rank + 1))
    assert (entry["trials"], entry["ties"]) == (len(trials), ((tie_counts > 0) & (higher_counts < max_rank)).sum())
    assert [point["hits"] for point in entry["ranks"]] == [(ranks <= point["rank"]).sum() for point in entry["ranks"]]
    nearest_rows = len(gallery) - 1 - np.argsort(-impostor_scores[:, ::-1], axis=1, kind="stable")[:, :5]
    np.testing.assert_array_equal(evaluation.nearest.position[:, : len(gallery)], nearest_rows)
    genuine_scores = trials.score if enrolled is not None else trials.score[trials.probe < trials.mate]
    assert_verification_matches_reference(
        summary["verification"][0], genuine_scores, impostor_scores[:impostor_probe_count].ravel(), fars
    )
    assert_roc_matches_reference(
        result.evaluations[0].verification.roc, genuine_scores, impostor_scores[:impostor_probe_count].ravel()
    )
    assert_open_set_matches_reference(
        summary["open_set"][0], trials.score, ranks, impostor_scores.max(axis=1), (0.003, 0.01, 0.1)
    )


def raises_error(pattern):
    """Return a context manager that expects a `MegabenchError` whose `command_line_message` matches `pattern`."""
    return pytest.raises(MegabenchError, check=lambda error: bool(re.search(pattern, error.command_line_message)))
