"""Tests that a labelled set's limited curves equal the reference and the complete curves, up to their rank and FAR
limits.
"""

from itertools import product

import numpy as np
import pytest
import reference
from edge_cases import EDGE_CASES, SKIPPED_CHECKS, create_edge_case_features
from helpers import assert_open_set_matches_reference, create_faces, get_metric_sections, invoke_cli_json, raises_error

import megabench
from megabench.scoring import counter, executor
from megabench.scoring.filtered_workload import plan_strips
from megabench.tuning import override_tuning

pytestmark = pytest.mark.filterwarnings("ignore::megabench.MegabenchWarning")
FARS, FPIRS, MAX_RANK = (1e-3, 0.01), (0.02, 0.3), 100
OPTIONS = {"far": FARS, "fpir": FPIRS, "intervals": False, "threads": 2, "skip_check": SKIPPED_CHECKS}
SMALL_SET_TUNING = {"tile_side": 60, "max_strip_rows": 70, "min_thread_task_pairs": 5000, "max_filter_pass_fraction": 1}


@pytest.fixture(autouse=True)
def _apply_small_set_tuning():
    with override_tuning(**SMALL_SET_TUNING):
        yield


def create_labelled_set(seed, noise_std=0.9):
    """Return shuffled features and labels, with single-image identities and one identity larger than a block."""
    rng = np.random.default_rng(seed)
    features, labels, _ = create_faces(seed, 130, [45, *rng.choice([1, 1, 2, 3, 6], 129)], 1, 24, noise_std)
    order = rng.permutation(len(labels))
    return features[order], np.array(labels)[order]


def assert_equals_reference(result, evaluation_index, scores, labels, is_enrolled, is_probe, is_single_template):
    genuine_scores, impostor_scores, mated_scores, ranks, top_scores = reference.evaluate_all_vs_all(
        scores, labels, is_enrolled, is_probe, is_single_template, False
    )
    summary = result.to_dict()
    points = summary["verification"][evaluation_index]["points"]
    assert points and result.options["engines_used"]
    for point in points:
        assert point["true_accepts"] == reference.count_max_true_accepts(genuine_scores, impostor_scores, point["far"])
        assert point["true_accepts"] == np.count_nonzero(genuine_scores >= point["threshold"])
        assert point["false_accepts"] == np.count_nonzero(impostor_scores >= point["threshold"])
    assert_open_set_matches_reference(summary["open_set"][evaluation_index], mated_scores, ranks, top_scores, FPIRS)
    ranking = result.evaluations[evaluation_index].ranking
    actual_ranks = ranking.rank[np.argsort(ranking.trials.probe)]
    np.testing.assert_array_equal(np.minimum(actual_ranks, MAX_RANK + 1), np.minimum(ranks, MAX_RANK + 1))


def get_comparable_values(result):
    """Return the values that must be equal for limited and complete curves."""
    summary = result.to_dict()
    identification = [entry["ranks"] for entry in summary["identification"]]
    verification = [(entry["points"], entry.get("at_threshold")) for entry in summary["verification"]]
    nearest_candidates = [
        (evaluation.nearest.score.tolist(), evaluation.nearest.key.tolist()) for evaluation in result.evaluations
    ]
    return (
        summary["signature"],
        identification,
        verification,
        summary["open_set"],
        summary.get("groups"),
        nearest_candidates,
    )


@pytest.mark.parametrize("is_triangular", [True, False])
def test_plan_strips_covers_each_pair_of_blocks_once(is_triangular):
    for row_count, max_height in product(range(1, 40), (1, 3, 50)):
        column_count = row_count if is_triangular else 1 + row_count * 7 % 23
        visit_counts = np.zeros((row_count, column_count), int)
        strips = plan_strips(row_count, column_count, is_triangular, max_height)
        for rows, columns, _ in strips:
            visit_counts[slice(*rows), slice(*columns)] += 1
        np.testing.assert_array_equal(visit_counts, np.tri(row_count) if is_triangular else 1)
        assert sorted(strips, key=lambda strip: strip.stage) == strips


@pytest.mark.parametrize("templates", ["multi", "single"])
@pytest.mark.parametrize(("metric", "noise_std"), [("cosine", 0.9), ("l2", 4), ("hamming", 0.7)])
def test_limited_curves_equal_reference_by_engine(engine, templates, metric, noise_std):
    features, labels = create_labelled_set(len(metric), noise_std)
    scores = reference.compute_scores(features, features, "l2" if metric == "l2" else "cosine")
    options = OPTIONS | {"metric": metric, "templates": templates, "engine": engine}
    if metric == "hamming":
        result = megabench.all_vs_all(features > 0, labels, full=False, **options)
        assert get_comparable_values(result) == get_comparable_values(
            megabench.all_vs_all(features > 0, labels, **options)
        )
        return
    all_images_mask = np.ones(len(labels), bool)
    result = megabench.all_vs_all(features, labels, full=False, **options)
    assert_equals_reference(result, 0, scores, labels, all_images_mask, all_images_mask, templates == "single")


@pytest.mark.parametrize("templates", ["multi", "single"])
def test_limited_curves_equal_reference_in_sessions(templates):
    features, labels = create_labelled_set(1)
    scores = reference.compute_scores(features, features)
    sessions = np.resize(["a", "b", "c"], len(labels))
    options = OPTIONS | {"templates": templates, "sessions": sessions, "full": False}
    result = megabench.all_vs_all(features, labels, **options)
    for index, is_enrolled in enumerate(
        [sessions == session for session in "abc"] + [sessions != session for session in "abc"]
    ):
        assert_equals_reference(result, index, scores, labels, is_enrolled, ~is_enrolled, templates == "single")
    result = megabench.all_vs_all(features, labels, enroll_sessions="a", swap=False, **options)  # rectangular workload
    assert_equals_reference(result, 0, scores, labels, sessions == "a", sessions != "a", templates == "single")


@pytest.mark.parametrize("edge_case", EDGE_CASES)
def test_limited_curves_equal_complete_curves_in_edge_cases(edge_case):
    seed = EDGE_CASES.index(edge_case)
    probes, labels, gallery = create_edge_case_features(edge_case, seed)
    features = np.r_[probes, gallery[:300]]
    labels = [*labels, *(f"other{row // (1 + row % 2)}" for row in range(300))]
    features[[5, 70]] = 0
    options = OPTIONS | {"metric": ["cosine", "l2"][seed % 2], "failed": "miss", "engine": "int8"}
    options |= [{}, {"templates": "single"}, {"splits": 2}][seed % 3] | ({"threshold": 0.6} if seed % 4 == 0 else {})
    limited_result, complete_result = (
        megabench.all_vs_all(features, labels, full=full, **options) for full in (False, True)
    )
    assert get_comparable_values(limited_result) == get_comparable_values(complete_result)


def test_limited_curves_are_the_default_for_a_large_set():
    features, labels = create_labelled_set(2)
    np.savez("faces.npz", features=features, labels=labels)
    with override_tuning(max_full_curve_set_size=100):
        assert invoke_cli_json("all-vs-all", "faces.npz")["verification"][0]["depth"] == 1e-3
        assert invoke_cli_json("all-vs-all", "faces.npz", "--far", "1e-4")["verification"][0]["depth"] == 1e-4
        assert invoke_cli_json("all-vs-all", "faces.npz", "--full")["verification"][0]["depth"] is None


def test_limited_curves_retry_a_cutoff_that_is_too_high(monkeypatch):
    features, labels = create_labelled_set(3, noise_std=2)
    expected = get_comparable_values(megabench.all_vs_all(features, labels, **OPTIONS))
    original_sample_scores = counter.BlockLayout.sample_scores
    monkeypatch.setattr(
        counter.BlockLayout,
        "sample_scores",
        lambda *arguments: [sample + 0.1 for sample in original_sample_scores(*arguments)],
    )
    assert get_comparable_values(megabench.all_vs_all(features, labels, full=False, **OPTIONS)) == expected


@pytest.mark.parametrize("full", [True, False])
@pytest.mark.parametrize("failed", ["skip", "miss"])
def test_file_backed_features_equal_in_memory_features(full, failed):
    features, labels = create_labelled_set(4)
    features[[0, 9]] = 0
    np.savez("faces.npz", features=features.astype(np.float16), labels=labels)
    options = OPTIONS | {"full": full, "failed": failed, "attributes": np.resize(["x", "y"], len(labels))}
    expected = megabench.all_vs_all("faces.npz", **options).to_dict()
    with override_tuning(max_loaded_bytes=0):
        assert megabench.all_vs_all("faces.npz", **options).to_dict() == expected


@pytest.mark.parametrize("max_loaded_bytes", [0, 1 << 30])
def test_all_vs_all_rejects_score_matrix_as_features(max_loaded_bytes):
    features, labels = create_labelled_set(4)
    np.save("scores.npy", reference.compute_scores(features, features))
    with override_tuning(max_loaded_bytes=max_loaded_bytes), raises_error("square and symmetric.*--matrix scores"):
        megabench.all_vs_all("scores.npy", labels)


@pytest.mark.parametrize("completed_task_count", [3, 12])
def test_limited_curves_resume(monkeypatch, caplog, completed_task_count):
    features, labels = create_labelled_set(5)
    options = OPTIONS | {"full": False, "templates": "single", "threads": 1}
    expected = get_metric_sections(megabench.all_vs_all(features, labels, **options))
    original_run_task, task_countdown = executor.ShardJob.__call__, iter(range(completed_task_count))

    def run_until_interrupted(job, task):
        if next(task_countdown, None) is None:
            raise KeyboardInterrupt
        return original_run_task(job, task)

    caplog.set_level("INFO", "megabench")
    with override_tuning(min_checkpoint_size=1, checkpoint_time_fraction=1e9):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(executor.ShardJob, "__call__", run_until_interrupted)
            megabench.all_vs_all(features, labels, out="results", **options)
        assert get_metric_sections(megabench.all_vs_all(features, labels, out="results", **options)) == expected
    assert "Resuming" in caplog.text


@pytest.mark.parametrize("templates", ["multi", "single"])
@pytest.mark.parametrize("has_gallery", [False, True])
def test_search_filters_a_large_enrolled_set(templates, has_gallery):
    features, labels, gallery = create_faces(6, 150, 4, 400, 24, 1.2)
    is_probe = np.arange(len(labels)) % 4 == 0
    labels = np.array(labels)
    inputs = (
        features[is_probe],
        labels[is_probe],
        features[~is_probe][30:],
        labels[~is_probe][30:],
        gallery if has_gallery else None,
    )
    options = OPTIONS | {"templates": templates}
    with override_tuning(max_full_curve_set_size=100):
        limited_result, complete_result = (megabench.search(*inputs, full=full, **options) for full in (False, True))
    assert limited_result.options["engines_used"] and not complete_result.options["engines_used"]
    assert get_comparable_values(limited_result) == get_comparable_values(complete_result)


@pytest.mark.parametrize("templates", ["multi", "single"])
def test_limited_curves_equal_complete_curves_on_lfw(real_data, templates):
    feature_sets = [
        megabench.load_features(real_data / f"faces/lfw_{set_name}_arcface.npz") for set_name in ("probes", "gallery")
    ]
    features = megabench.Features(
        np.concatenate([feature_set.features for feature_set in feature_sets]),
        [*feature_sets[0].keys, *feature_sets[1].keys],
    )
    options = {"templates": templates, "far": "1e-6,1e-5,1e-4,1e-3", "intervals": False}
    with override_tuning(
        tile_side=736, max_strip_rows=4000, min_thread_task_pairs=1 << 24, max_filter_pass_fraction=0.03
    ):
        limited_result, complete_result = (
            megabench.all_vs_all(features, full=full, **options) for full in (False, True)
        )
    assert limited_result.options["engines_used"]
    assert get_comparable_values(limited_result) == get_comparable_values(complete_result)
