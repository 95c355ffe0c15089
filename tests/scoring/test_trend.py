"""The trend (rank 1 by gallery size) equals separate runs at each size, and float64 brute force at every size."""

import json
from pathlib import Path

import numpy as np
import pytest
import reference
from edge_cases import EDGE_CASES, SKIPPED_CHECKS, create_edge_case_features
from helpers import create_faces, create_gallery_keys, create_probe_keys, invoke_cli_json

import megabench
from megabench import Features
from megabench.arrays import compute_priorities
from megabench.scoring import trend as trend_module
from megabench.scoring.executor import ShardJob
from megabench.tuning import override_tuning

pytestmark = pytest.mark.filterwarnings("ignore::megabench.MegabenchWarning")


def assert_trend_equals_separate_runs(result, run_benchmark):
    """Assert that the trend of `result` equals a separate run at each size.

    `run_benchmark(distractors=sizes)` repeats the run at those sizes. Its ranks come from complete curves, not from a
    trend.
    """
    sizes = sorted({point["distractors"] for point in result.to_dict()["identification"][-1]["trend"]} | {3, 33, 257})
    with override_tuning(max_full_curve_gallery_size=10**6):
        separate_result = run_benchmark(distractors=sizes)
    expected = {
        (evaluation.requested_gallery_size, evaluation.gallery.set_number): (
            evaluation.ranking.get_hit_mask(1),
            entry["ranks"][0],
        )
        for evaluation, entry in zip(
            separate_result.evaluations, separate_result.to_dict()["identification"], strict=True
        )
    }
    for evaluation, entry in zip(result.evaluations, result.to_dict()["identification"], strict=True):
        for size in (size for size in sizes if size <= evaluation.requested_gallery_size):
            np.testing.assert_array_equal(
                evaluation.trend.get_hit_mask(size), expected[size, evaluation.gallery.set_number][0]
            )
        for point in entry["trend"]:
            _, expected_point = expected[point["distractors"], evaluation.gallery.set_number]
            assert all(point[key] == expected_point[key] for key in ("hits", "rate", "interval"))


def compute_first_miss_sizes(probes, labels, gallery_in_draw_order, metric="cosine", ties="lose"):
    trials, impostor_scores = reference.list_trials(probes, labels, gallery_in_draw_order, metric)
    compare = np.greater if ties == "win" else np.greater_equal
    outranks_mate = compare(impostor_scores[trials.probe], trials.score[:, None])
    return 1 + np.where(outranks_mate.any(axis=1), outranks_mate.argmax(axis=1), len(gallery_in_draw_order))


@pytest.mark.parametrize(
    ("metric", "ties", "full"),
    [("cosine", "lose", False), ("l2", "win", False), ("l2", "lose", True), ("cosine", "win", True)],
)
@pytest.mark.parametrize("edge_case", EDGE_CASES)
def test_trend_equals_brute_force_at_every_size(large_gallery_tuning, edge_case, metric, ties, full):
    seed = EDGE_CASES.index(edge_case)
    probes, labels, gallery = create_edge_case_features(edge_case, seed)
    options = {"metric": metric, "ties": ties, "full": full, "seed": seed, "threads": 2, "intervals": False}
    [evaluation] = megabench.identify(
        probes, labels, gallery, distractors="all", skip_check=SKIPPED_CHECKS, **options
    ).evaluations
    draw_order = np.argsort(compute_priorities(np.arange(len(gallery)), seed))
    expected = compute_first_miss_sizes(probes, labels, gallery[draw_order], metric, ties)
    np.testing.assert_array_equal(evaluation.trend.first_miss_size, expected)


def test_trend_of_weak_model_is_exact_with_each_engine(large_gallery_tuning, engine, monkeypatch):
    monkeypatch.setattr(trend_module, "PRIORITY_BLOCK_SIZE", 1700)
    probes, labels, gallery = create_faces(1, 12, 5, 8000, noise_std=2)
    [evaluation] = megabench.identify(probes, labels, gallery, distractors="all", engine=engine).evaluations
    assert np.mean(evaluation.ranking.rank > evaluation.ranking.max_rank) > 0.5
    draw_order = np.argsort(compute_priorities(np.arange(len(gallery)), 0))
    np.testing.assert_array_equal(
        evaluation.trend.first_miss_size, compute_first_miss_sizes(probes, labels, gallery[draw_order])
    )


@pytest.mark.parametrize("seed", range(8))
def test_trend_equals_separate_runs_with_noise_lists_failures_ties_and_sets(large_gallery_tuning, seed):
    rng = np.random.default_rng(seed)
    probes, labels, gallery = create_faces(seed, 10, 5, 3000, dim=12, noise_std=rng.uniform(0.5, 2))
    probes, gallery = np.round(probes), np.round(gallery)
    gallery[rng.choice(3000, 20)] = 0
    probes[7] = 0
    keys = create_gallery_keys(3000)
    Path("noise.txt").write_text("\n".join(keys[row] for row in rng.choice(3000, 300)))
    inputs = Features(probes, create_probe_keys(labels)), None, Features(gallery, keys)
    options = {
        "noise": "noise.txt",
        "noise_mode": ("drop", "replace")[seed % 2],
        "ties": ("lose", "win")[seed // 2 % 2],
        "failed": ("miss", "skip")[seed // 4],
        "metric": "l2",
        "seed": seed,
        "sets": 2,
    }
    result = megabench.run(*inputs, distractors="500,2500", **options)
    assert_trend_equals_separate_runs(
        result, lambda **size_options: megabench.identify(*inputs, **options, **size_options)
    )


def test_trend_of_search_includes_enrolled_candidates(large_gallery_tuning):
    features, labels, gallery = create_faces(2, 20, 4, 3000, noise_std=1.3)
    labels = np.array(labels)
    is_enrolled = np.arange(len(labels)) % 4 == 0

    def run_search(**options):
        probe_inputs = features[~is_enrolled], labels[~is_enrolled]
        return megabench.search(*probe_inputs, features[is_enrolled], labels[is_enrolled], gallery, **options)

    assert_trend_equals_separate_runs(run_search(distractors="all"), run_search)


def test_trend_of_official_list_follows_seeded_order_of_that_list(large_gallery_tuning):
    probes, labels, gallery = create_faces(3, 10, 5, 4000, noise_std=1.5)
    keys = np.array(create_gallery_keys(4000))
    rng = np.random.default_rng(3)
    rows_by_list = {
        (size, set_number): rng.choice(4000, size, replace=False) for size in (100, 2000) for set_number in (1, 2)
    }
    Path("lists").mkdir()
    for (size, set_number), list_rows in rows_by_list.items():
        Path(f"lists/megaface_features_list.json_{size}_{set_number}").write_text(
            json.dumps({"path": list(keys[list_rows])})
        )
    result = megabench.identify(probes, labels, Features(gallery, list(keys)), gallery_lists="lists", sets=2, seed=4)

    for evaluation in result.evaluations:
        list_rows = rows_by_list[evaluation.requested_gallery_size, evaluation.gallery.set_number]
        inputs = probes, labels, Features(gallery[list_rows], list(keys[list_rows]))
        [expected] = megabench.identify(
            *inputs, distractors="all", seed=3 + evaluation.gallery.set_number, full=True
        ).evaluations
        np.testing.assert_array_equal(evaluation.trend.first_miss_size, expected.trend.first_miss_size)
        np.testing.assert_array_equal(
            evaluation.trend.get_hit_mask(evaluation.requested_gallery_size), evaluation.ranking.get_hit_mask(1)
        )
    rates = {point.size: point.rate for point in result.trend}
    assert [rates[100], rates[2000]] == [result.figures()["rank@1/100"], result.figures()["rank@1/2000"]]


@pytest.mark.parametrize("interrupted_task_index", [3, -1], ids=["main pass", "second pass"])
def test_trend_is_unchanged_by_resuming(monkeypatch, caplog, interrupted_task_index):
    inputs = create_faces(4, 20, 5, 20_000, noise_std=1.5)
    options = {"distractors": "all", "threads": 1}
    original_run_task, started_tasks, interrupted_call_index = ShardJob.__call__, [], None

    def run_or_interrupt_task(job, task):
        started_tasks.append(task)
        if len(started_tasks) - 1 == interrupted_call_index:
            raise KeyboardInterrupt
        return original_run_task(job, task)

    monkeypatch.setattr(ShardJob, "__call__", run_or_interrupt_task)
    with (
        override_tuning(min_thread_task_pairs=1, min_pairs_per_accumulator_byte=0, checkpoint_time_fraction=1e9),
        caplog.at_level("INFO", "megabench"),
    ):
        [expected] = megabench.identify(*inputs, **options).evaluations
        interrupted_call_index = len(started_tasks) + interrupted_task_index % len(started_tasks)
        with pytest.raises(KeyboardInterrupt):
            megabench.identify(*inputs, out="out", **options)
        [actual] = megabench.identify(*inputs, out="out", **options).evaluations
    assert "Resuming" in caplog.text
    np.testing.assert_array_equal(actual.trend.first_miss_size, expected.trend.first_miss_size)


def test_trend_is_in_json_and_result_file():
    probes, labels, gallery = create_faces(noise_std=1.5)
    np.savez("probes.npz", features=probes, labels=labels)
    np.save("gallery.npy", gallery)
    arguments = "--probes", "probes.npz", "--gallery", "gallery.npy", "--distractors", 250, "--out", "result.h5"
    [entry] = invoke_cli_json("identify", *arguments)["identification"]
    [evaluation] = megabench.load_result("result.h5").evaluations
    expected = [(size, evaluation.trend.get_hit_mask(size).sum()) for size in (10, 20, 50, 100, 200, 250)]
    assert [(point["distractors"], point["hits"]) for point in entry["trend"]] == expected
    assert entry["trend"][-1]["hits"] == entry["ranks"][0]["hits"]


@pytest.mark.parametrize("model", ["arcface", "facenet"])
@pytest.mark.parametrize("probe_set", ["fgnet", "lfw_probes"])
def test_trend_equals_separate_runs_on_real_features(real_data, probe_set, model):
    inputs = real_data / f"faces/{probe_set}_{model}.npz", None, real_data / f"faces/lfw_gallery_{model}.npz"
    with override_tuning(max_full_curve_gallery_size=0, max_filter_pass_fraction=1):
        result = megabench.identify(*inputs, distractors="all")
    assert result.to_dict()["identification"][0]["depth"] == 100
    assert_trend_equals_separate_runs(result, lambda **size_options: megabench.identify(*inputs, **size_options))
