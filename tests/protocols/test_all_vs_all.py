import tracemalloc

import numpy as np
import pytest
import reference
from helpers import (
    assert_open_set_matches_reference,
    assert_roc_matches_reference,
    assert_verification_matches_reference,
    create_faces,
    create_probe_keys,
    get_metric_sections,
    invoke_cli_json,
    raises_error,
    read_result_file_contents,
)

import megabench
from megabench import Features
from megabench.scoring import pairwise
from megabench.tuning import override_tuning

pytestmark = pytest.mark.filterwarnings("ignore::megabench.MegabenchWarning")
FARS, FPIRS = (1e-4, 1e-3, 0.05, 0.5), (0.02, 0.3)


def create_labelled_set(seed, feature_type="plain", identity_count=90):
    """Return shuffled features and labels, in which many identities have only one image."""
    rng = np.random.default_rng(seed)
    features, labels, _ = create_faces(seed, identity_count, rng.choice([1, 1, 2, 3, 9], identity_count), 1, dim=13)
    if feature_type == "integers":
        features = np.where(features[:, :6] > 0, 1, -1) * rng.integers(1, 3, (len(features), 6))
    elif feature_type == "binary":
        features = np.sign(features)
    elif feature_type == "few levels":
        features = features.round().clip(-2, 1) / 2 + 0.25
    order = rng.permutation(len(labels))
    return features[order], np.array(labels)[order]


def assert_evaluation_matches_reference(
    result, evaluation_index, score_matrix, labels, is_enrolled, is_probe, is_single_template=False, is_ordered=False
):
    genuine_scores, impostor_scores, mated_scores, ranks, top_non_mated_scores = reference.evaluate_all_vs_all(
        score_matrix, labels, is_enrolled, is_probe, is_single_template, is_ordered
    )
    summary = result.to_dict()
    assert_verification_matches_reference(
        summary["verification"][evaluation_index], genuine_scores, impostor_scores, FARS
    )
    assert_roc_matches_reference(result.evaluations[evaluation_index].verification.roc, genuine_scores, impostor_scores)
    assert_open_set_matches_reference(
        summary["open_set"][evaluation_index], mated_scores, ranks, top_non_mated_scores, FPIRS
    )
    ranking = result.evaluations[evaluation_index].ranking
    np.testing.assert_array_equal(ranking.rank[np.argsort(ranking.trials.probe)], ranks)


@pytest.mark.parametrize("metric", ["cosine", "l2"])
@pytest.mark.parametrize("templates", ["multi", "single"])
@pytest.mark.parametrize("feature_type", ["plain", "integers", "binary", "few levels"])
@pytest.mark.parametrize("tile_side", [7, 50, 1000])
def test_all_vs_all_equals_reference(metric, templates, feature_type, tile_side):
    """With a `tile_side` of 7, some identities are larger than a tile."""
    features, labels = create_labelled_set(
        tile_side + len(feature_type), feature_type, identity_count=30 if tile_side == 7 else 90
    )
    score_matrix, all_images_mask = reference.compute_scores(features, features, metric), np.ones(len(labels), bool)
    options = {"metric": metric, "templates": templates, "far": FARS, "fpir": FPIRS, "threads": 3}
    options["threshold"] = 0.5 if metric == "cosine" else -4
    is_single_template = templates == "single"
    sessions = np.resize(["a", "b", "c"], len(labels))  # so that many probes' identities are not enrolled
    with override_tuning(tile_side=tile_side, min_thread_task_pairs=1, min_pairs_per_accumulator_byte=0):
        assert_evaluation_matches_reference(
            megabench.all_vs_all(features, labels, **options),
            0,
            score_matrix,
            labels,
            all_images_mask,
            all_images_mask,
            is_single_template,
        )
        result = megabench.all_vs_all(features, labels, sessions=sessions, **options)
    enrolment_masks = [sessions == session for session in "abc"] + [sessions != session for session in "abc"]
    assert len(result.evaluations) == len(enrolment_masks)
    for evaluation_index, is_enrolled in enumerate(enrolment_masks):
        assert_evaluation_matches_reference(
            result, evaluation_index, score_matrix, labels, is_enrolled, ~is_enrolled, is_single_template
        )


@pytest.mark.parametrize("templates", ["multi", "single"])
def test_all_vs_all_is_independent_of_tiles(templates):
    for tile_side, threads in ((30, 3), (500, 1)):
        with override_tuning(tile_side=tile_side, min_thread_task_pairs=1, min_pairs_per_accumulator_byte=0):
            megabench.all_vs_all(
                *create_labelled_set(4, "binary"), templates=templates, threads=threads, out=f"{tile_side}.h5"
            )
    assert read_result_file_contents("30.h5") == read_result_file_contents("500.h5")


def test_all_vs_all_memory_is_bounded_for_large_identities():
    features, labels, _ = create_faces(0, 3, 2500, 1, dim=4)
    megabench.all_vs_all(features[::50], labels[::50])  # excludes compilation from the measurement
    tracemalloc.start()
    result = megabench.all_vs_all(features, labels, threads=4)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert result.to_dict()["verification"][0]["genuine_pairs"] == 7500
    assert peak_bytes < 3 * 2500**2 * 8  # the size of the three genuine score matrices


@pytest.mark.parametrize("enroll", [None, 1, 2])
def test_all_vs_all_splits_are_disjoint_and_order_independent(enroll):
    features, labels = create_labelled_set(5)
    keys, options = np.array(create_probe_keys(labels)), {"splits": 2, "enroll": enroll, "far": FARS, "fpir": FPIRS}
    result = megabench.all_vs_all(Features(features, keys, labels), **options)
    probe_masks = [evaluation.nearest.searched_mask for evaluation in result.evaluations]
    assert len(probe_masks) == 4
    assert not np.array_equal(probe_masks[0], probe_masks[2])
    assert not (~probe_masks[0] & ~probe_masks[1]).any()
    for evaluation_index, is_probe in enumerate(probe_masks):
        assert np.unique(labels[~is_probe], return_counts=True)[1].max() == (enroll or 5 - evaluation_index % 2)
        assert_evaluation_matches_reference(
            result, evaluation_index, reference.compute_scores(features, features), labels, ~is_probe, is_probe
        )
    rates = [entry["ranks"][0]["rate"] for entry in result.to_dict()["identification"]]
    spread = next(entry for entry in result.to_dict()["spread"] if entry["metric"] == "rank@1")
    assert (spread["mean"], spread["std"]) == pytest.approx((np.mean(rates), np.std(rates, ddof=1)))
    assert (
        megabench.all_vs_all(Features(features[::-1], keys[::-1], labels[::-1]), **options).figures()
        == result.figures()
    )


def test_all_vs_all_partitions_score_each_tile_once(large_gallery_tuning, monkeypatch):
    calls, original_score_tile = [], pairwise.score_tile
    monkeypatch.setattr(pairwise, "score_tile", lambda *arguments: calls.append(1) or original_score_tile(*arguments))
    megabench.all_vs_all(*create_labelled_set(6))
    baseline_call_count = len(calls)
    megabench.all_vs_all(*create_labelled_set(6), splits=10)
    assert 1 < len(calls) - baseline_call_count <= baseline_call_count


def test_all_vs_all_session_subset():
    features, labels = create_labelled_set(7)
    sessions = np.resize(["a", "b", "c", "d"], len(labels))
    options = {"enroll_sessions": "a,c", "probe_sessions": "d", "swap": False, "far": FARS, "fpir": FPIRS}
    result = megabench.all_vs_all(features, labels, sessions=sessions, **options)
    assert [entry["partition"] for entry in result.to_dict()["verification"]] == ["enrolled a+c, probes d"]
    assert_evaluation_matches_reference(
        result, 0, reference.compute_scores(features, features), labels, np.isin(sessions, ["a", "c"]), sessions == "d"
    )
    with raises_error("must differ"):
        megabench.all_vs_all(features, labels, sessions=sessions, enroll_sessions="a", probe_sessions="a,b")


@pytest.mark.parametrize("templates", ["multi", "single"])
def test_all_vs_all_from_matrix(templates):
    features, labels = create_labelled_set(8, "integers")
    score_matrix, all_images_mask = reference.compute_scores(features, features, "l2"), np.ones(len(labels), bool)
    options, is_single_template = {"templates": templates, "far": FARS, "fpir": FPIRS}, templates == "single"
    np.fill_diagonal(score_matrix, np.nan)
    assert_evaluation_matches_reference(
        megabench.all_vs_all(score_matrix, labels, matrix="scores", **options),
        0,
        score_matrix,
        labels,
        all_images_mask,
        all_images_mask,
        is_single_template,
    )
    asymmetric_matrix = score_matrix + np.random.default_rng(0).integers(2, size=score_matrix.shape)
    result = megabench.all_vs_all(asymmetric_matrix, labels, matrix="scores", **options)
    assert_evaluation_matches_reference(
        result, 0, asymmetric_matrix, labels, all_images_mask, all_images_mask, is_single_template, is_ordered=True
    )
    is_probe = np.arange(len(labels)) < 100
    result = megabench.all_vs_all(
        score_matrix[:100, 100:], labels[:100], matrix="scores", column_labels=labels[100:], **options
    )
    assert_evaluation_matches_reference(result, 0, score_matrix, labels, ~is_probe, is_probe, is_single_template)


def test_all_vs_all_distance_thresholds(tmp_path):
    features, labels = create_labelled_set(9, identity_count=20)
    distances = np.sqrt(-reference.compute_scores(features, features, "l2"))
    np.savetxt("distances.csv", distances, delimiter=";", header="Distances of the matcher", comments="")
    np.savetxt("labels.txt", labels, "%s")
    command = "all-vs-all", "distances.csv", "--labels", "labels.txt", "--matrix", "distances", "--templates", "single"
    [entry] = invoke_cli_json(*command, "--threshold", 5)["verification"]
    is_genuine, is_upper_triangle = labels[:, None] == labels, np.triu(np.ones_like(distances, bool), 1)
    for point in (*entry["points"], entry["at_threshold"]):
        assert (distances[is_genuine & is_upper_triangle] <= point["threshold"]).sum() == point["true_accepts"]
        assert (distances[~is_genuine & is_upper_triangle] <= point["threshold"]).sum() == point["false_accepts"]


@pytest.mark.parametrize("templates", ["multi", "single"])
def test_all_vs_all_failed_images(templates):
    features, labels = create_labelled_set(10)
    failed_rows = np.flatnonzero(np.unique(labels, return_counts=True)[1][labels.astype(int)] == 9)[:2]
    features[failed_rows] = 0
    with raises_error("2 all zeros"):
        megabench.all_vs_all(features, labels)
    clean_result = megabench.all_vs_all(
        np.delete(features, failed_rows, 0), np.delete(labels, failed_rows), templates=templates
    )
    assert get_metric_sections(
        megabench.all_vs_all(features, labels, failed="skip", templates=templates)
    ) == get_metric_sections(clean_result)
    miss_summary = megabench.all_vs_all(features, labels, failed="miss", templates=templates).to_dict()
    [actual], [expected] = miss_summary["identification"], clean_result.to_dict()["identification"]
    assert (actual["trials"], actual["ranks"][0]["hits"]) == (expected["trials"] + 2, expected["ranks"][0]["hits"])
    [actual], [expected] = miss_summary["verification"], clean_result.to_dict()["verification"]
    assert actual["impostor_pairs"] == expected["impostor_pairs"]
    assert [point["true_accepts"] for point in actual["points"]] == [
        point["true_accepts"] for point in expected["points"]
    ]


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        (list("abcd"), {}, "two images"),
        (list("aaaa"), {}, "no other identity"),
        (list("aabb"), {"sessions": list("xxyy")}, "no probe's identity is enrolled"),
        (list("aabb"), {"sessions": list("xyxy"), "splits": 2}, "Omit one of them"),
        (list("aabb"), {"sessions": list("xyxy"), "enroll_sessions": "z"}, "no session 'z'"),
        (list("aabb"), {"matrix": "scores"}, "not square"),
    ],
)
def test_all_vs_all_invalid_set_reports_cause(labels, options, message):
    with raises_error(message):
        megabench.all_vs_all(np.random.default_rng(0).random((4, 3)), labels, **options)
