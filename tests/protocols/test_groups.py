import csv
from pathlib import Path

import numpy as np
import pytest
import reference
from helpers import create_faces, create_probe_keys, invoke_cli, invoke_cli_json, raises_error

import megabench
from megabench import Features
from megabench.scoring.executor import ShardJob
from megabench.scoring.threshold_search import ImagePairs
from megabench.tuning import override_tuning

pytestmark = pytest.mark.filterwarnings("ignore::megabench.MegabenchWarning")


def create_grouped_set(seed, feature_type="plain", identity_count=60):
    """Return shuffled features, labels and groups. Most images have their identity's group, and some have no group."""
    rng = np.random.default_rng(seed)
    features, labels, _ = create_faces(seed, identity_count, rng.choice([1, 1, 2, 3, 6], identity_count), 1, dim=13)
    if feature_type == "binary":
        features = np.sign(features[:, :8])
    group_names = np.array(["a", "b", "c", ""])
    identity_groups = group_names[np.array(labels, int) % 3]
    groups = np.where(rng.random(len(labels)) < 0.8, identity_groups, rng.choice(group_names, len(labels)))
    order = rng.permutation(len(labels))
    return features[order], np.array(labels)[order], groups[order]


def get_group_counts(result, attribute=None):
    """Return the group counts of `result` in the format of `reference.count_group_errors`."""
    entries = [entry for entry in result.to_dict()["groups"] if attribute in (None, entry["attribute"])]
    genuine_counts = {entry["group"]: (entry["genuine"], entry["false_rejects"]) for entry in entries}
    impostor_counts = {
        (entry["group"], cell["group"]): (cell["impostors"], cell["false_accepts"])
        for entry in entries
        for cell in entry["against"]
    }
    return genuine_counts, impostor_counts


def assert_listed_pairs_match_reference(
    result, first_rows, second_rows, scores, is_genuine, groups, far=None, threshold_sign=1
):
    """Assert every count at the reported threshold and, if `far` is given, that no lower threshold satisfies `far`.

    `threshold_sign` is -1 if `result` reports distances.
    """
    overall = result.to_dict()["groups_overall"]
    threshold = threshold_sign * overall["threshold"]
    groups = np.where(groups == "", "(blank)", groups)
    assert get_group_counts(result) == reference.count_group_errors(
        groups[first_rows], groups[second_rows], scores, is_genuine, threshold
    )
    impostor_scores = scores[~is_genuine & np.isfinite(scores)]
    assert (overall["impostors"], overall["false_accepts"]) == (
        len(impostor_scores),
        (impostor_scores >= threshold).sum(),
    )
    assert (overall["genuine"], overall["false_rejects"]) == (is_genuine.sum(), (scores[is_genuine] < threshold).sum())
    if far:
        max_rejected_score = np.sort(impostor_scores)[::-1][
            min(int(far * len(impostor_scores) + 1e-9), len(impostor_scores) - 1)
        ]
        np.testing.assert_array_equal(scores >= threshold, scores > max_rejected_score)


def assert_groups_match_reference(result, score_matrix, labels, groups, far=None, pair_mask=None, threshold_sign=1):
    """Assert the group counts of the pairs in `pair_mask`, which by default selects every unordered pair."""
    first_rows, second_rows = np.nonzero(np.tri(len(score_matrix), k=-1) if pair_mask is None else pair_mask)
    assert_listed_pairs_match_reference(
        result,
        first_rows,
        second_rows,
        score_matrix[first_rows, second_rows],
        labels[first_rows] == labels[second_rows],
        groups,
        far,
        threshold_sign,
    )


@pytest.mark.parametrize("metric", ["cosine", "l2"])
@pytest.mark.parametrize("feature_type", ["plain", "binary"])
@pytest.mark.parametrize("max_filter_pass_fraction", [0, 1])
@pytest.mark.parametrize("max_interval_pairs", [3, 1 << 22])
def test_groups_equal_reference(metric, feature_type, max_filter_pass_fraction, max_interval_pairs):
    """`max_filter_pass_fraction` selects full tiles (0) or the candidate filter (1).

    With `max_interval_pairs` of 3, the threshold search takes several passes.
    """
    features, labels, groups = create_grouped_set(max_interval_pairs + max_filter_pass_fraction, feature_type)
    score_matrix = reference.compute_scores(features, features, metric)
    tuning_overrides = {
        "tile_side": 50,
        "filtered_tile_side": 45,
        "min_thread_task_pairs": 1,
        "min_pairs_per_accumulator_byte": 0,
    }
    options = {"attributes": groups, "metric": metric, "threads": 3, "intervals": False}
    with override_tuning(
        max_filter_pass_fraction=max_filter_pass_fraction, max_interval_pairs=max_interval_pairs, **tuning_overrides
    ):
        for far in (1e-6, 1e-3, 0.2, 1):
            assert_groups_match_reference(
                megabench.all_vs_all(features, labels, far=far, **options), score_matrix, labels, groups, far
            )
        tied_score = 0.5 if metric == "cosine" else -8
        assert_groups_match_reference(
            megabench.all_vs_all(features, labels, threshold=tied_score, **options), score_matrix, labels, groups
        )


@pytest.mark.parametrize("shift", [-0.3, 0.3])
def test_groups_retry_after_biased_score_sample(shift, monkeypatch):
    features, labels, groups = create_grouped_set(1)
    expected = megabench.all_vs_all(features, labels, attributes=groups, far=0.01).to_dict()
    sample_impostor_scores = ImagePairs.sample_impostor_scores
    monkeypatch.setattr(
        "megabench.scoring.threshold_search.ImagePairs.sample_impostor_scores",
        lambda *arguments: sample_impostor_scores(*arguments) + shift,
    )
    assert megabench.all_vs_all(features, labels, attributes=groups, far=0.01).to_dict() == expected


def test_groups_with_more_identities_than_bootstrap_clusters():
    features, labels, groups = create_grouped_set(2, identity_count=450)
    result = megabench.all_vs_all(features, labels, attributes=groups)
    assert_groups_match_reference(result, reference.compute_scores(features, features), labels, groups, 1e-3)
    reversed_result = megabench.all_vs_all(features[::-1], labels[::-1], attributes=groups[::-1], splits=1)
    assert reversed_result.to_dict()["groups"] == result.to_dict()["groups"]


def test_groups_in_run_equal_reference_with_each_engine(engine):
    features, labels, groups = create_grouped_set(3)
    with override_tuning(filtered_tile_side=70):
        result = megabench.run(
            features, labels, create_faces(dim=13)[2], attributes=groups, far=[1e-6, 0.01], engine=engine
        )
    assert result.to_dict()["groups_overall"]["asked_far"] == 0.01
    assert_groups_match_reference(result, reference.compute_scores(features, features), labels, groups, 0.01)


def test_groups_ordered_pairs_with_enrolled():
    features, labels, groups = create_grouped_set(4)
    enrolled = features + np.random.default_rng(0).standard_normal(features.shape).astype(np.float32)
    result = megabench.run(features, labels, create_faces(dim=13)[2], enrolled=enrolled, attributes=groups)
    assert not result.to_dict()["groups_overall"]["unordered"]
    assert_groups_match_reference(
        result, reference.compute_scores(features, enrolled), labels, groups, 1e-3, ~np.eye(len(labels), dtype=bool)
    )


@pytest.mark.parametrize("failed", ["skip", "miss"])
@pytest.mark.parametrize("command", ["all-vs-all", "search"])
def test_groups_failed_images(command, failed):
    features, labels, groups = create_grouped_set(5)
    score_matrix = reference.compute_scores(features, features)
    is_failed = np.isin(np.arange(len(labels)), [0, 7, 49, 60, len(labels) - 1])
    features[is_failed] = 0
    score_matrix[is_failed] = score_matrix[:, is_failed] = -np.inf
    if command == "search":
        result = megabench.search(
            features[:50], labels[:50], features[50:], labels[50:], attributes=groups, failed=failed
        )
    else:
        result = megabench.all_vs_all(features, labels, attributes=groups, failed=failed)
    retained_rows = np.flatnonzero(~is_failed if failed == "skip" else np.ones_like(is_failed))
    assert_groups_match_reference(
        result, score_matrix[np.ix_(retained_rows, retained_rows)], labels[retained_rows], groups[retained_rows], 1e-3
    )


@pytest.mark.parametrize("threshold", [None, 0.6])
def test_groups_distance_matrix(threshold):
    features, labels, groups = create_grouped_set(6)
    distances = 1 - reference.compute_scores(features, features)
    options = {"matrix": "distances", "attributes": groups, "threshold": threshold}
    far = None if threshold else 1e-3
    assert_groups_match_reference(
        megabench.all_vs_all(distances, labels, **options), -distances, labels, groups, far, threshold_sign=-1
    )

    is_probe = np.arange(len(labels)) < 50
    result = megabench.all_vs_all(distances[:50, 50:], labels[:50], column_labels=labels[50:], **options)
    assert_groups_match_reference(
        result, -distances, labels, groups, far, np.outer(is_probe, ~is_probe), threshold_sign=-1
    )


def test_groups_resume(monkeypatch):
    features, labels, groups = create_grouped_set(7)
    options = {"attributes": groups, "threads": 1, "out": "r.h5"}
    original_run_task, task_spans = ShardJob.__call__, []

    def run_until_interrupted(job, task):
        if job.scorer.title == "Groups":
            task_spans.append(task.span)
            if len(task_spans) == 2:
                raise KeyboardInterrupt
        return original_run_task(job, task)

    monkeypatch.setattr(ShardJob, "__call__", run_until_interrupted)
    with override_tuning(
        filtered_tile_side=30, min_checkpoint_size=1, min_thread_task_pairs=1, min_pairs_per_accumulator_byte=0
    ):
        with pytest.raises(KeyboardInterrupt):
            megabench.all_vs_all(features, labels, **options)
        result = megabench.all_vs_all(features, labels, **options)
    assert task_spans.count(task_spans[0]) == 1
    assert_groups_match_reference(result, reference.compute_scores(features, features), labels, groups, 1e-3)


def test_groups_different_attributes_do_not_overwrite_result():
    features, labels, groups = create_grouped_set(8)
    megabench.all_vs_all(features, labels, attributes=groups, out="r.h5")
    with raises_error("was not made from these inputs"):
        megabench.all_vs_all(features, labels, attributes=groups[::-1], out="r.h5")


def test_groups_table_by_key_or_identity():
    features, labels, groups = create_grouped_set(9)
    keys, score_matrix = create_probe_keys(labels), reference.compute_scores(features, features)
    Path("images.csv").write_text("\n".join(["key,site", *map(",".join, zip(keys[::-1], groups[::-1], strict=True))]))
    assert_groups_match_reference(
        megabench.all_vs_all(Features(features, keys), attributes="images.csv"), score_matrix, labels, groups, 1e-3
    )
    Path("people.csv").write_text(
        "\n".join(["identity,sex", *(f"{identity:03},{'FM'[identity % 2]}" for identity in range(70))])
    )
    sexes = np.array(list("FM"))[labels.astype(int) % 2]
    assert_groups_match_reference(
        megabench.all_vs_all(Features(features, keys), attributes="people.csv"), score_matrix, labels, sexes, 1e-3
    )
    Path("people.csv").write_text("identity,sex\n000,F\n001,F")
    with raises_error("no entry for the identity 002, 003"):
        megabench.all_vs_all(features, labels, attributes="people.csv")


def test_groups_row_numbers_are_not_identities():
    features, labels, groups = create_grouped_set(9)
    Path("rows.csv").write_text("\n".join(["id,site", *(f"{row},{site}" for row, site in enumerate(groups))]))
    result = megabench.all_vs_all(features, labels.astype(int), attributes="rows.csv")
    assert_groups_match_reference(result, reference.compute_scores(features, features), labels, groups, 1e-3)


def test_groups_reject_too_many_groups_or_single_identity():
    features, labels, groups = create_grouped_set(10)
    with raises_error("has 51 groups; the limit is 50"):
        megabench.all_vs_all(features, labels, attributes=[f"site {row % 51}" for row in range(len(labels))])
    rows = [",".join([f"site {row % 41}"] * 5) for row in range(len(labels))]
    Path("wide.csv").write_text("\n".join(["a,b,c,d,e", *rows]))
    with raises_error("205 groups in all; the limit is 200"):
        megabench.all_vs_all(features, labels, attributes="wide.csv")
    with raises_error("two identities"):
        megabench.run(features, ["ann"] * len(labels), create_faces(dim=13)[2], attributes=groups)


def test_groups_without_pairs_or_with_blank_name():
    features, labels, _ = create_faces(0, 21, [4] * 20 + [1], dim=13)
    features[:8] = features[0]  # two identities with identical features
    groups = [""] * 8 + ["a"] * 36 + ["b"] * 36 + ["lone"]
    result = megabench.all_vs_all(features, labels, attributes=groups, threshold=0.4)
    group_a, group_b, single_image_group, blank_group = result.to_dict()["groups"]
    assert (single_image_group["frr"], single_image_group["against"][0]["far"], blank_group["against"][0]["far"]) == (
        None,
        None,
        1,
    )
    assert single_image_group["against"][1]["interval"] == [0, 1]
    fars = group_a["against"][0]["far"], group_b["against"][0]["far"]
    [actual] = result.to_dict()["groups_overall"]["attributes"]
    assert actual["far"]["ratio"] == pytest.approx(max(fars) / np.sqrt(np.prod(fars)))
    assert "lone" in result.details().render()


@pytest.mark.parametrize(("attribute_count", "group_count"), [(1, 2), (1, 20), (12, 6)])
def test_groups_headline_fits_24_lines(attribute_count, group_count):
    features, labels, gallery = create_faces(0, 40, 4)
    rows = [",".join([f"a long name for group {row % group_count}"] * attribute_count) for row in range(len(labels))]
    Path("a.csv").write_text("\n".join([",".join(f"attribute {index}" for index in range(attribute_count)), *rows]))
    text = megabench.run(features, labels, gallery, attributes="a.csv", threshold=0.3).render()
    assert len(text.splitlines()) <= 24
    assert "at the threshold 0.3 (as given" in text
    assert "times the geometric mean" in " ".join(text.split())


@pytest.mark.parametrize("has_image_attributes", [False, True])
@pytest.mark.parametrize("failed", ["skip", "miss"])
def test_groups_pair_list_equals_reference(has_image_attributes, failed):
    features, labels, groups = create_grouped_set(11)
    keys = np.array(create_probe_keys(labels))
    first_rows, second_rows = np.nonzero(np.tri(len(labels), k=-1))
    is_listed = (labels[first_rows] == labels[second_rows]) | (np.arange(len(first_rows)) % 9 == 0)
    first_rows, second_rows = first_rows[is_listed], second_rows[is_listed]
    is_genuine, scores = (
        labels[first_rows] == labels[second_rows],
        reference.compute_scores(features, features)[first_rows, second_rows],
    )
    scores[::20] = np.nan
    with Path("scores.csv").open("w", newline="") as file:
        rows = zip(keys[first_rows], keys[second_rows], is_genuine.astype(int), scores, strict=True)
        csv.writer(file).writerows([("image1", "image2", "same", "score"), *rows])
    attributes = dict(zip(keys, groups, strict=True)) if has_image_attributes else groups[first_rows]
    result = megabench.pairs(scores="scores.csv", attributes=attributes, far=0.01, failed=failed)
    retained_pair_indices = np.flatnonzero(np.isfinite(scores) | (failed == "miss"))
    second_group_rows = second_rows if has_image_attributes else first_rows
    assert_listed_pairs_match_reference(
        result,
        first_rows[retained_pair_indices],
        second_group_rows[retained_pair_indices],
        np.nan_to_num(scores, nan=-np.inf)[retained_pair_indices],
        is_genuine[retained_pair_indices],
        groups,
        0.01,
    )


def test_groups_rows_in_pair_order():
    features, labels, groups = create_grouped_set(12)
    first_rows, second_rows = np.nonzero(np.tri(len(labels), k=-1))
    is_listed = (labels[first_rows] == labels[second_rows]) | (np.arange(len(first_rows)) % 50 == 0)
    first_rows, second_rows = first_rows[is_listed], second_rows[is_listed]
    rows, is_genuine = np.c_[first_rows, second_rows].ravel(), labels[first_rows] == labels[second_rows]
    result = megabench.pairs(features[rows], is_genuine.astype(int), attributes=groups[rows], far=0.1)
    assert_listed_pairs_match_reference(
        result,
        first_rows,
        second_rows,
        reference.compute_scores(features, features)[first_rows, second_rows],
        is_genuine,
        groups,
        0.1,
    )


def test_groups_reject_keys_shared_by_search_sets():
    features, labels, _ = create_faces(0, 8, 2)
    keys = [f"{label}/1.jpg" for label in labels[::2]]
    probes, enrolled = Features(features[::2], keys), Features(features[1::2], keys)
    with raises_error("Give a row for each identity"):
        megabench.search(probes, None, enrolled, attributes=dict.fromkeys(keys, "north"))


def test_groups_fgnet_children(real_data):
    arguments = "all-vs-all", real_data / "faces/fgnet_arcface.npz", "--threshold", 0.246
    arguments += "--attributes", real_data / "faces/fgnet_sessions.csv"
    age_entries = [entry for entry in invoke_cli_json(*arguments)["groups"] if entry["attribute"] == "age"]
    far_percentages = {entry["group"]: round(100 * entry["against"][0]["far"], 1) for entry in age_entries}
    assert (far_percentages["0 to 5"], far_percentages["26 to 69"]) == (34.7, 2.5)
    assert "34.7" in invoke_cli(*arguments)


def test_groups_rfw_accuracy(real_data):
    correct_counts = {"African": 5629, "Asian": 5655, "Caucasian": 5847, "Indian": 5733}
    lines = ["same,Balanced34,Global34,Balanced50,Global50,race"]
    for race in correct_counts:
        lines += [f"{line},{race}" for line in (real_data / f"pairs/rfw_scores/{race}.csv").read_text().split()[1:]]
    Path("rfw.csv").write_text("\n".join(lines))
    result = megabench.pairs(scores="rfw.csv:Global50", attributes="rfw.csv:race")
    assert {entry["group"]: entry["accuracy"]["correct"] for entry in result.to_dict()["groups"]} == correct_counts
    [race_entry] = result.to_dict()["groups_overall"]["attributes"]
    assert race_entry["accuracy"]["std"] == pytest.approx(np.std(list(correct_counts.values()), ddof=1) / 6000)
    pair_labels, scores, races = np.loadtxt("rfw.csv", str, delimiter=",", skiprows=1, usecols=(0, 4, 5)).T
    pair_indices = np.arange(len(races))
    assert_listed_pairs_match_reference(
        result, pair_indices, pair_indices, scores.astype(float), pair_labels == "1", races, 1e-3
    )
