"""Every scoring mode and engine gives the same counts as float64 brute force."""

from functools import partial

import numpy as np
import pytest
import reference
from edge_cases import EDGE_CASES, SKIPPED_CHECKS, create_edge_case_features
from helpers import (
    assert_run_matches_reference,
    create_faces,
    create_gallery_keys,
    get_metric_sections,
    read_result_file_contents,
)

import megabench
from megabench import Features
from megabench.scoring import requests
from megabench.tuning import override_tuning

pytestmark = pytest.mark.filterwarnings("ignore::megabench.MegabenchWarning")
run_with_skipped_checks = partial(megabench.run, skip_check=SKIPPED_CHECKS)


@pytest.mark.parametrize("metric", ["cosine", "l2"])
@pytest.mark.parametrize("edge_case", EDGE_CASES)
def test_count_galleries_filtered_equals_reference(large_gallery_tuning, engine, edge_case, metric):
    for seed, thread_count in enumerate((1, 3)):
        inputs, fars = create_edge_case_features(edge_case, seed), (1e-6, 1e-4, 1e-3, 0.01)[: 3 + seed]
        result = run_with_skipped_checks(
            *inputs, metric=metric, engine=engine, threads=thread_count, far=fars, distractors="all"
        )
        assert result.options["engines_used"] == [engine]
        assert result.to_dict()["identification"][0]["depth"] == 100
        assert_run_matches_reference(result, *inputs, metric, fars)


@pytest.mark.parametrize("metric", ["cosine", "l2"])
@pytest.mark.parametrize("edge_case", EDGE_CASES)
def test_count_galleries_small_gallery_is_complete(edge_case, metric):
    inputs, fars = create_edge_case_features(edge_case, 2), (1e-5, 1e-3, 0.29, 1)
    assert_run_matches_reference(
        run_with_skipped_checks(*inputs, metric=metric, far=fars, distractors="all"), *inputs, metric, fars
    )


@pytest.mark.parametrize("metric", ["cosine", "l2"])
@pytest.mark.parametrize("edge_case", EDGE_CASES)
def test_count_galleries_full_curves_are_exact(large_gallery_tuning, edge_case, metric):
    inputs, fars = create_edge_case_features(edge_case, 3), (1e-4, 0.01, 0.29, 1)
    threshold = 0 if metric == "cosine" else -4
    result = run_with_skipped_checks(
        *inputs, full=True, metric=metric, far=fars, threshold=threshold, distractors="all", threads=3
    )
    assert result.to_dict()["identification"][0]["depth"] is result.to_dict()["verification"][0]["depth"] is None
    assert_run_matches_reference(result, *inputs, metric, fars)


@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize("edge_case", ["plain", "binary", "few levels", "integers"])
def test_count_galleries_saves_reproducible_files(large_gallery_tuning, edge_case, full):
    for thread_count in (1, 3):
        run_with_skipped_checks(
            *create_edge_case_features(edge_case, 4),
            full=full,
            threshold=0.9,
            threads=thread_count,
            out=f"{thread_count}.h5",
        )
    assert read_result_file_contents("1.h5") == read_result_file_contents("3.h5")


@pytest.mark.parametrize("options", [{}, {"full": True}, {"far": 0.05}])
@pytest.mark.parametrize("edge_case", ["plain", "binary", "weak"])
def test_count_galleries_nested_equals_separate(large_gallery_tuning, edge_case, options):
    probes, labels, gallery = create_edge_case_features(edge_case, 5)
    gallery[5::250] = 0
    inputs = probes, labels, Features(gallery, create_gallery_keys(len(gallery)))
    with override_tuning(max_full_curve_gallery_size=100):
        nested_result = run_with_skipped_checks(*inputs, distractors="30,300,900,all", **options)
        for evaluation in nested_result.evaluations:
            [expected] = run_with_skipped_checks(
                *inputs, distractors=[evaluation.requested_gallery_size, len(gallery)], **options
            ).evaluations[:1]
            assert evaluation.gallery == expected.gallery
            np.testing.assert_array_equal(evaluation.ranking.rank, expected.ranking.rank)
            np.testing.assert_array_equal(evaluation.nearest.position, expected.nearest.position)
            np.testing.assert_array_equal(evaluation.nearest.key, expected.nearest.key)
            np.testing.assert_array_equal(
                evaluation.verification.roc.false_accepts, expected.verification.roc.false_accepts
            )


@pytest.mark.parametrize("edge_case", ["plain", "binary"])
@pytest.mark.parametrize("full", [False, True])
def test_count_galleries_top_pairs_are_complete(large_gallery_tuning, edge_case, full):
    probes, labels, gallery = create_edge_case_features(edge_case, 6)
    [evaluation] = megabench.verify(probes, labels, gallery, distractors="all", full=full).evaluations
    top_pairs, scores = evaluation.verification.top_pairs, reference.compute_scores(probes, gallery)
    assert len(top_pairs.score) > 10
    assert sorted(zip(top_pairs.probe, top_pairs.position, strict=True)) == list(
        zip(*np.nonzero(scores > top_pairs.min_score + 1e-14), strict=True)
    )


@pytest.mark.parametrize("cutoff_offset", [0.3, 10])
def test_count_galleries_retries_high_cutoff(large_gallery_tuning, engine, monkeypatch, cutoff_offset):
    original_estimate_cutoffs, attempted_cutoffs = requests.estimate_cutoffs, []

    def overestimate_cutoffs(sample, fraction):
        for cutoff in original_estimate_cutoffs(sample, fraction):
            attempted_cutoffs.append(cutoff)
            yield cutoff + cutoff_offset

    monkeypatch.setattr(requests, "estimate_cutoffs", overestimate_cutoffs)
    inputs = create_faces(5, 12, 6, 2000, noise_std=1.5)
    assert_run_matches_reference(
        megabench.run(*inputs, engine=engine, far=1e-3, distractors="all"), *inputs, fars=[1e-3]
    )
    assert len(attempted_cutoffs) > 1


def test_count_galleries_retries_unrepresentative_sample(large_gallery_tuning, engine):
    probes, labels, gallery = create_faces(6, 8, 5, 30_000, noise_std=1.5)
    sampled_rows = np.random.default_rng(0).choice(len(gallery), 8192, replace=False)
    gallery[np.isin(np.arange(len(gallery)), sampled_rows, invert=True)] -= 3 * probes.mean(axis=0) + 9
    result = megabench.run(probes + 3, labels, gallery + 3, engine=engine, far=1e-3, distractors="all")
    assert_run_matches_reference(result, probes + 3, labels, gallery + 3, fars=[1e-3])


def test_count_galleries_large_limits_are_exact():
    inputs, fars = create_faces(7, 6, 5, 10_500, noise_std=2), (1e-3, 0.3)
    result = megabench.run(*inputs, ranks=(1, 5000), far=fars, threshold=0.0, distractors="all")
    assert [point["rank"] for point in result.to_dict()["identification"][0]["ranks"]] == [1, 5000]
    assert result.to_dict()["verification"][0]["eer"] is None
    assert_run_matches_reference(result, *inputs, fars=fars)


def test_count_galleries_ignores_engine_threads_and_dtype(large_gallery_tuning, engine):
    probes, labels, gallery = (
        np.float16(values) if index != 1 else values for index, values in enumerate(create_faces(8, 20, 6, 3000))
    )
    expected = get_metric_sections(
        megabench.run(probes.astype(float), labels, gallery.astype(float), engine="dense", threads=1)
    )
    assert get_metric_sections(megabench.run(probes, labels, gallery, engine=engine, threads=4)) == expected
