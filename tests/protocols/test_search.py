from pathlib import Path

import numpy as np
import pytest
import reference
from helpers import (
    assert_open_set_matches_reference,
    assert_roc_matches_reference,
    assert_verification_matches_reference,
    create_faces,
    create_gallery_keys,
    get_metric_sections,
    invoke_cli,
    invoke_cli_json,
    raises_error,
)

import megabench
from megabench import Features

pytestmark = pytest.mark.filterwarnings("ignore::megabench.MegabenchWarning")
FARS, FPIRS = (1e-3, 0.01), (0.1, 0.5)


def create_search_inputs(seed, has_ties=False, has_non_mated=True, distractor_count=0):
    """Return probes, their labels, enrolled features, their labels, and distractors.

    Some enrolled identities have no probe.
    """
    rng = np.random.default_rng(seed)
    features, labels, gallery = create_faces(seed, 40, rng.integers(2, 7, 40), distractor_count, dim=12, noise_std=1)
    if has_ties:
        features, gallery = np.sign(features), np.sign(gallery)
    labels, order = np.array(labels), rng.permutation(len(labels))
    is_first_image = np.r_[True, labels[1:] != labels[:-1]]
    is_enrolled = is_first_image | (rng.random(len(labels)) < 0.3) | (labels < "005")
    if has_non_mated:
        is_enrolled &= labels < "030"
    probe_rows, enrolled_rows = order[~is_enrolled[order]], order[is_enrolled[order]]
    return features[probe_rows], labels[probe_rows], features[enrolled_rows], labels[enrolled_rows], gallery


def assert_equals_reference(result, inputs, metric="cosine", is_single_template=False):
    genuine_scores, impostor_scores, mated_scores, ranks, top_scores = reference.evaluate_search(
        *inputs, metric, is_single_template
    )
    evaluation, summary = result.evaluations[-1], result.to_dict()
    np.testing.assert_array_equal(evaluation.ranking.rank, np.minimum(ranks, evaluation.ranking.max_rank + 1))
    assert_verification_matches_reference(summary["verification"][-1], genuine_scores, impostor_scores, FARS)
    assert_roc_matches_reference(evaluation.verification.roc, genuine_scores, impostor_scores)
    assert_open_set_matches_reference(summary["open_set"][-1], mated_scores, ranks, top_scores, FPIRS)


@pytest.mark.parametrize("metric", ["cosine", "l2"])
@pytest.mark.parametrize("templates", ["multi", "single"])
@pytest.mark.parametrize("has_ties", [False, True])
@pytest.mark.parametrize("has_non_mated", [False, True])
def test_search_equals_reference(large_gallery_tuning, metric, templates, has_ties, has_non_mated):
    inputs = create_search_inputs(has_ties + 2 * has_non_mated, has_ties, has_non_mated, distractor_count=700)
    options = {"metric": metric, "templates": templates, "far": FARS, "fpir": FPIRS, "threads": 3}
    options["threshold"] = 0.75 if metric == "cosine" else -12
    no_distractor_result = megabench.search(*inputs[:4], **options)
    assert_equals_reference(no_distractor_result, (*inputs[:4], inputs[4][:0]), metric, templates == "single")
    assert ("without its own identity" in no_distractor_result.render()) != has_non_mated
    for full in (False, True):
        result = megabench.search(*inputs, full=full, **options)
        assert [entry["distractors"] for entry in result.to_dict()["identification"]] == [10, 100, 700]
        assert_equals_reference(result, inputs, metric, templates == "single")


def test_search_every_engine(large_gallery_tuning, engine):
    inputs = create_search_inputs(4, distractor_count=1500)
    result = megabench.search(*inputs, engine=engine, far=FARS, fpir=FPIRS, distractors="all")
    assert result.options["engines_used"] == [engine]
    assert_equals_reference(result, inputs)


def test_search_names_nearest_candidate():
    probes, labels, enrolled, enrolled_labels, gallery = create_search_inputs(5, distractor_count=50)
    result = megabench.search(probes, labels, enrolled, enrolled_labels, Features(gallery, create_gallery_keys(50)))
    scores = reference.compute_scores(probes, np.r_[enrolled, gallery])
    scores[:, : len(enrolled)][labels[:, None] == enrolled_labels] = -np.inf
    expected = np.r_[enrolled_labels, create_gallery_keys(50)][scores.argmax(axis=1)]
    assert list(result.evaluations[-1].nearest.key[: len(probes), 0]) == list(expected)


def test_search_tinyface_directories():
    """A file's identity is the number before its underscore, and a probe is a hit if any mate is in its top k."""
    probes, labels, enrolled, enrolled_labels, gallery = create_search_inputs(
        6, has_non_mated=False, distractor_count=200
    )
    directories = {
        "Probe": (probes, labels),
        "Gallery_Match": (enrolled, enrolled_labels),
        "Distractor": (gallery, ["x"] * 200),
    }
    for directory, (features, set_labels) in directories.items():
        Path(directory).mkdir()
        for row, (feature, label) in enumerate(zip(features, set_labels, strict=True)):
            np.save(f"{directory}/{label}_{row}.jpg.npy", feature)
    command = "search", "--probes", "Probe", "--enrolled", "Gallery_Match", "--gallery", "Distractor"
    actual = invoke_cli_json(*command, "--templates", "single", "--ranks", "1,5,20")["identification"][-1]
    ranked_labels = np.r_[enrolled_labels, ["x"] * 200][
        np.argsort(-reference.compute_scores(probes, np.r_[enrolled, gallery]))
    ]
    expected_hits = [(ranked_labels[:, :rank] == labels[:, None]).any(axis=1).sum() for rank in (1, 5, 20)]
    assert [point["hits"] for point in actual["ranks"]] == expected_hits


def test_search_failed_images():
    probes, labels, enrolled, enrolled_labels, _ = create_search_inputs(7, has_non_mated=False)
    failed_enrolled_row = np.flatnonzero(enrolled_labels == "000")[0]
    clean_result = megabench.search(
        probes[1:],
        labels[1:],
        np.delete(enrolled, failed_enrolled_row, 0),
        np.delete(enrolled_labels, failed_enrolled_row),
    )
    probes[0] = enrolled[failed_enrolled_row] = 0
    inputs = probes, labels, enrolled, enrolled_labels
    assert get_metric_sections(megabench.search(*inputs, failed="skip")) == get_metric_sections(clean_result)
    [miss_entry], [clean_entry] = (
        megabench.search(*inputs, failed="miss").to_dict()["identification"],
        clean_result.to_dict()["identification"],
    )
    assert (miss_entry["trials"], miss_entry["ranks"][0]["hits"]) == (
        clean_entry["trials"] + 1,
        clean_entry["ranks"][0]["hits"],
    )


def test_search_noise_lists():
    probes, labels, enrolled, enrolled_labels, gallery = create_search_inputs(8, distractor_count=30)
    feature_sets = [
        Features(features, [f"{prefix}_{row}.png" for row in range(len(features))], set_labels)
        for prefix, features, set_labels in (
            ("p", probes, labels),
            ("e", enrolled, enrolled_labels),
            ("d", gallery, None),
        )
    ]
    Path("noise.txt").write_text("p_0.png\ne_0.png\nd_0.png\n")
    result = megabench.search(
        feature_sets[0], None, feature_sets[1], None, feature_sets[2], noise="noise.txt", far=FARS, fpir=FPIRS
    )
    assert_equals_reference(result, (probes[1:], labels[1:], enrolled[1:], enrolled_labels[1:], gallery[1:]))


def test_search_rejects_enrolled_probes():
    probes, labels, enrolled, enrolled_labels, _ = create_search_inputs(9)
    keys = [f"{row}.png" for row in range(200)]
    inputs = (
        Features(probes, keys[: len(probes)], labels),
        None,
        Features(enrolled, keys[: len(enrolled)], enrolled_labels),
    )
    assert megabench.search(*inputs).figures() == megabench.search(probes, labels, enrolled, enrolled_labels).figures()
    enrolled[3] = probes[3]
    with raises_error(r"would match themselves: 3\.png"):
        megabench.search(*inputs)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"enrolled_labels": None}, "Give --enrolled-labels"),
        ({"enrolled_labels": ["x", "y"]}, "no probe's identity is enrolled"),
        ({"enrolled_labels": ["A", "b"]}, "differ only in case"),
        ({"enrolled": np.ones((2, 4))}, "dimensions differ"),
        ({"enrolled": None}, "--enrolled PATH"),
        ({"distractors": 10}, "--gallery"),
    ],
)
def test_search_invalid_inputs_name_cause(overrides, message):
    valid_arguments = {
        "probes": np.eye(2, 3),
        "labels": ["a", "b"],
        "enrolled": np.ones((2, 3)),
        "enrolled_labels": ["a", "b"],
    }
    with raises_error(message):
        megabench.search(**valid_arguments | overrides)


@pytest.mark.parametrize("distractor_count", [0, 100])
def test_search_result_supports_compare_breakdown_plot_and_report(distractor_count):
    probes, labels, enrolled, enrolled_labels, gallery = create_search_inputs(10, distractor_count=distractor_count)
    for name, shift in (("a", 0), ("b", 0.5)):
        inputs = probes + shift, labels, enrolled, enrolled_labels, gallery if distractor_count else None
        result = megabench.search(*inputs, name=name, out=f"{name}.h5")
    assert megabench.load_result("b.h5").render() == result.render()
    assert invoke_cli_json("compare", "a.h5", "b.h5")["comparisons"][0]["rate_b"] == result.figures()["rank@1"]
    identities = invoke_cli_json("breakdown", "b.h5")["attributes"]["identity"]
    assert (
        sum(identity.get("hits", 0) for identity in identities)
        == result.to_dict()["identification"][-1]["ranks"][0]["hits"]
    )
    assert any(path.name == "open_set.png" for path in megabench.plot("a.h5"))
    invoke_cli("report", "a.h5", "b.h5")
    assert "open" in Path("report.html").read_text().lower()


@pytest.mark.parametrize("command", ["run", "search", "all_vs_all"])
def test_search_open_set_at_threshold(command):
    inputs = create_search_inputs(11, distractor_count=300)
    probes, labels, gallery = inputs[0], inputs[1], inputs[4]
    if command == "search":
        result = megabench.search(*inputs, threshold=0.7)
        _, _, mated_scores, ranks, top_scores = reference.evaluate_search(*inputs)
    elif command == "run":
        result = megabench.run(probes, labels, gallery, threshold=0.7)
        trials, impostor_scores = reference.list_trials(probes, labels, gallery)
        mated_scores, ranks, top_scores = (
            trials.score,
            1 + trials.higher_count + trials.tie_count,
            impostor_scores.max(axis=1),
        )
    else:
        result, all_images_mask = megabench.all_vs_all(probes, labels, threshold=0.7), np.ones(len(labels), bool)
        _, _, mated_scores, ranks, top_scores = reference.evaluate_all_vs_all(
            reference.compute_scores(probes, probes), labels, all_images_mask, all_images_mask
        )
    actual = result.to_dict()["open_set"][-1]["at_threshold"]
    hits, false_alarms = ((mated_scores >= 0.7) & (ranks == 1)).sum(), (top_scores >= 0.7).sum()
    assert (actual["hits"], actual["false_alarms"]) == (hits, false_alarms)
    assert (actual["fpir"], actual["fnir"]) == pytest.approx(
        (false_alarms / len(top_scores), 1 - hits / len(mated_scores))
    )
