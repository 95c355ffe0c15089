"""Tests that compare the IJB protocols with reference implementations and recorded results."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas
import pytest
import reference
from benchmark_ijb import evaluate_ijb, write_ijb
from helpers import (
    assert_verification_matches_reference,
    get_metric_sections,
    invoke_cli,
    invoke_cli_json,
    raises_error,
    write_feature_directory,
)

import megabench
from megabench import Features
from megabench.datasets.ijb import read_ijb_metadata, read_search_list
from megabench.tuning import override_tuning

FARS = (1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1)
PAIR_LIST_PATH = Path("meta/ijbc_template_pair_label.txt")


@dataclass
class SyntheticIjb:
    """A synthetic template protocol, whose lists `write_synthetic_ijb` writes to the directory meta/."""

    image_names: list[str]
    template_ids: np.ndarray
    media_ids: np.ndarray
    detector_scores: np.ndarray
    features: np.ndarray
    subject_by_template: dict[int, int]
    search_lists: dict[str, list[int]]
    pairs: np.ndarray

    def create_scorer(self, features=None, weights="norm,detector", retained_rows=slice(None)):
        """Return a function that computes the reference score of two template IDs."""
        features = self.features if features is None else features
        row_weights = self.detector_scores if "detector" in weights else np.ones(len(features))
        arrays = (array[retained_rows] for array in (features, self.template_ids, self.media_ids, row_weights))
        vectors = reference.pool_templates(*arrays, "norm" in weights)
        return lambda first_id, second_id: float(np.sum(vectors[first_id] * vectors[second_id]))


def write_synthetic_ijb(seed=0, identity_count=24, dim=16, has_duplicates=False):
    """Write a synthetic protocol in which two identities are in neither gallery, and return it.

    With `has_duplicates`, some templates of different identities have identical features.
    """
    rng = np.random.default_rng(seed)
    template_subjects = np.r_[np.arange(identity_count - 2), rng.integers(identity_count, size=4 * identity_count)]
    template_ids = rng.choice(5000, len(template_subjects), replace=False)
    template_indices = rng.permutation(
        np.repeat(np.arange(len(template_ids)), 3 if has_duplicates else rng.integers(1, 6, len(template_ids)))
    )
    media_ids = np.zeros(len(template_indices), int) if has_duplicates else rng.integers(3, size=len(template_indices))
    detector_scores = (
        np.ones(len(template_indices)) if has_duplicates else rng.uniform(0.1, 1, len(template_indices)).round(3)
    )
    features = rng.standard_normal((identity_count, dim))[
        template_subjects[template_indices]
    ] + 1.5 * rng.standard_normal((len(template_indices), dim))
    features *= rng.uniform(0.5, 2, (len(template_indices), 1))
    for source_index in range(0, identity_count - 2, 3) if has_duplicates else ():
        features[template_indices == source_index + 1] = features[template_indices == source_index]
    first_gallery_size = identity_count // 2
    search_lists = {
        "gallery_G1": template_ids[:first_gallery_size],
        "gallery_G2": template_ids[first_gallery_size : identity_count - 2],
        "probe_mixed": template_ids[identity_count - 2 :],
    }
    subject_by_template = dict(zip(template_ids.tolist(), template_subjects.tolist(), strict=True))
    all_pairs = np.array(
        [
            (gallery_id, probe_id, subject_by_template[gallery_id] == subject_by_template[probe_id])
            for gallery_id in template_ids[: identity_count - 2]
            for probe_id in template_ids[identity_count - 2 :]
        ]
    )
    pairs = rng.permutation(all_pairs[(all_pairs[:, 2] == 1) | (rng.random(len(all_pairs)) < 0.6)])
    image_names = [f"{row + 1}.jpg" for row in range(len(template_indices))]

    Path("meta").mkdir(exist_ok=True)
    Path("meta/ijbc_face_tid_mid.txt").write_text(
        "".join(map("{} {} {}\n".format, image_names, template_ids[template_indices], media_ids))
    )
    Path("meta/ijbc_name_5pts_score.txt").write_text(
        "".join(map(("{}" + " 50.5" * 10 + " {}\n").format, image_names, detector_scores))
    )
    np.savetxt(PAIR_LIST_PATH, pairs, "%d")
    for name, listed_ids in search_lists.items():
        lines = [
            f"{template},{subject_by_template[template]},img/0.jpg\n"
            for template in template_ids[template_indices]
            if template in listed_ids
        ]
        Path(f"meta/ijbc_1N_{name}.csv").write_text("TEMPLATE_ID,SUBJECT_ID,FILENAME\n" + "".join(lines))
    return SyntheticIjb(
        image_names,
        template_ids[template_indices],
        media_ids,
        detector_scores,
        features.astype(np.float32),
        subject_by_template,
        search_lists,
        pairs,
    )


def compute_pair_scores(dataset, compute_score):
    return np.array([compute_score(first_id, second_id) for first_id, second_id, _ in dataset.pairs])


def assert_ijb_matches_reference(result, dataset, compute_score):
    summary = result.to_dict()
    scores, is_genuine = compute_pair_scores(dataset, compute_score), dataset.pairs[:, 2] == 1
    [verification] = summary["verification"]
    assert_verification_matches_reference(verification, scores[is_genuine], scores[~is_genuine], FARS)
    for gallery_name, identification, open_set in zip(
        ("G1", "G2"), summary["identification"], summary["open_set"], strict=True
    ):
        mated_scores, ranks, top_non_mated_scores = [], [], []
        for probe_id in dataset.search_lists["probe_mixed"]:
            score_by_subject = {
                dataset.subject_by_template[enrolled_id]: compute_score(probe_id, enrolled_id)
                for enrolled_id in dataset.search_lists[f"gallery_{gallery_name}"]
            }
            if (mate_score := score_by_subject.get(dataset.subject_by_template[probe_id])) is None:
                top_non_mated_scores.append(max(score_by_subject.values()))
            else:
                mated_scores.append(mate_score)
                ranks.append(sum(candidate_score >= mate_score for candidate_score in score_by_subject.values()))
        ranks = np.array(ranks)
        assert (identification["partition"], open_set["mated"], open_set["non_mated"]) == (
            gallery_name,
            len(mated_scores),
            len(top_non_mated_scores),
        )
        assert [point["hits"] for point in identification["ranks"]] == [(ranks <= rank).sum() for rank in (1, 5, 10)]
        hit_scores = np.where(ranks == 1, mated_scores, -np.inf)
        assert [point["hits"] for point in open_set["points"]] == [
            reference.count_max_true_accepts(hit_scores, np.array(top_non_mated_scores), 0.1)
        ]


@pytest.mark.parametrize("weights", ["norm,detector", "norm", "detector", "none"])
@pytest.mark.parametrize("has_duplicates", [False, True])
def test_ijb_equals_reference(weights, has_duplicates):
    dataset = write_synthetic_ijb(len(weights), has_duplicates=has_duplicates)
    with override_tuning(tile_side=7, min_thread_task_pairs=1):
        result = megabench.ijb("meta", dataset.features, weights=weights)
    assert_ijb_matches_reference(result, dataset, dataset.create_scorer(weights=weights))
    assert any(entry["ties"] for entry in result.to_dict()["identification"]) == has_duplicates


@pytest.mark.parametrize("dim", [16, 512])
@pytest.mark.parametrize("weights", ["norm,detector", "none"])
def test_ijb_adds_mirror_features(dim, weights):
    dataset = write_synthetic_ijb(dim=dim)
    flipped_image_features = dataset.features + np.random.default_rng(1).standard_normal(
        dataset.features.shape, np.float32
    )
    np.savez("f.npz", embs=dataset.features, embs_f=flipped_image_features)
    for source in (np.c_[dataset.features, flipped_image_features], "f.npz"):
        result = megabench.ijb("meta", source, weights=weights)
        assert_ijb_matches_reference(
            result, dataset, dataset.create_scorer(dataset.features.astype(float) + flipped_image_features, weights)
        )
    assert_ijb_matches_reference(
        megabench.ijb("meta", "f.npz", weights=weights, mirror=False), dataset, dataset.create_scorer(weights=weights)
    )


def test_ijb_rejects_feature_halves_that_are_not_flipped_image_features():
    dataset = write_synthetic_ijb(dim=1024)
    with raises_error("--no-mirror"):
        megabench.ijb("meta", dataset.features)
    assert_ijb_matches_reference(
        megabench.ijb("meta", dataset.features, mirror=False), dataset, dataset.create_scorer()
    )
    summed_halves = dataset.features[:, :512].astype(float) + dataset.features[:, 512:]
    assert_ijb_matches_reference(
        megabench.ijb("meta", dataset.features, mirror=True), dataset, dataset.create_scorer(summed_halves)
    )


def test_ijb_matches_by_key():
    dataset = write_synthetic_ijb()
    expected = get_metric_sections(megabench.ijb("meta", dataset.features))
    assert (
        get_metric_sections(megabench.ijb("meta", Features(dataset.features[::-1], dataset.image_names[::-1])))
        == expected
    )
    assert (
        get_metric_sections(
            invoke_cli_json("ijb", ".", write_feature_directory("loose_crop", dataset.image_names, dataset.features))
        )
        == expected
    )


@pytest.mark.parametrize("filename", ["s.npy", "s.npz", "s.txt", None])
def test_ijb_saved_scores(filename):
    dataset = write_synthetic_ijb()
    scores = compute_pair_scores(dataset, dataset.create_scorer())
    np.save("s.npy", scores[:, None])
    np.savez("s.npz", scores=scores[None], names=["model"])
    np.savetxt("s.txt", scores)
    actual = megabench.ijb("meta", filename or scores).to_dict()
    assert "identification" not in actual
    assert actual["verification"] == megabench.ijb("meta", dataset.features).to_dict()["verification"]


def test_ijb_nearest_read_off():
    dataset = write_synthetic_ijb()
    scores, is_genuine = compute_pair_scores(dataset, dataset.create_scorer()), dataset.pairs[:, 2] == 1
    result = megabench.ijb("meta", dataset.features, read_off="nearest", out="a.h5")
    points = result.to_dict()["verification"][0]["points"]
    expected = [reference.count_accepts_at_nearest_far(scores[is_genuine], scores[~is_genuine], far) for far in FARS]
    assert [(point["true_accepts"], point["false_accepts"]) for point in points] == expected
    assert "|read-off:nearest|" in result.signature
    assert [megabench.load_result("a.h5").evaluations[0].verification.roc.at(far)[1:] for far in FARS] == expected


def test_ijb_infers_subjects():
    dataset = write_synthetic_ijb()
    expected = megabench.ijb("meta", dataset.features, intervals=False).to_dict()["verification"]
    for path in Path("meta").glob("*.csv"):
        path.unlink()
    result = megabench.ijb("meta", dataset.features, intervals=False)
    assert result.to_dict()["verification"] == expected
    label_by_key = dict(zip(result.metadata.images.key, result.metadata.images.label, strict=True))
    assert all(
        (label_by_key[f"template {first_id}"] == label_by_key[f"template {second_id}"]) == is_genuine
        for first_id, second_id, is_genuine in dataset.pairs
    )


def test_ijb_sparse_pairs():
    dataset = write_synthetic_ijb(identity_count=120)
    for path in Path("meta").glob("*.csv"):
        path.unlink()
    dataset.pairs = dataset.pairs[:400]
    np.savetxt(PAIR_LIST_PATH, dataset.pairs, "%d")
    scores, is_genuine = compute_pair_scores(dataset, dataset.create_scorer()), dataset.pairs[:, 2] == 1
    [actual] = megabench.ijb("meta", dataset.features).to_dict()["verification"]
    assert_verification_matches_reference(actual, scores[is_genuine], scores[~is_genuine], FARS)


def test_ijb_equals_benchmark_baseline():
    write_ijb("set", subject_count=40, probe_template_count=400, image_count=1500, pair_fraction=0.3, dim=8)
    expected = evaluate_ijb("set")
    actual = megabench.ijb("set", "set/features.npy").to_dict()
    assert [point["true_accepts"] for point in actual["verification"][0]["points"]] == expected["true_accepts"][3:]
    assert actual["identification"][1]["ranks"][0]["hits"] == expected["hits"]
    assert actual["open_set"][1]["points"][0]["hits"] == expected["detected"]


def test_ijb_without_pairs():
    dataset = write_synthetic_ijb()
    expected = get_metric_sections(megabench.ijb("meta", dataset.features))
    PAIR_LIST_PATH.unlink()
    assert get_metric_sections(megabench.ijb("meta", dataset.features)) == expected | {"verification": None}


def test_ijb_failed_rows():
    dataset = write_synthetic_ijb()
    row = np.flatnonzero(dataset.template_ids == np.bincount(dataset.template_ids).argmax())[0]
    dataset.features[row] = 0
    with raises_error(f"1 all zeros: row {row}"):
        megabench.ijb("meta", dataset.features)
    result = megabench.ijb("meta", dataset.features, failed="skip")
    assert_ijb_matches_reference(
        result, dataset, dataset.create_scorer(retained_rows=np.arange(len(dataset.image_names)) != row)
    )
    dataset.features[dataset.template_ids == dataset.template_ids[row]] = 0
    with raises_error(f"no vector for template {dataset.template_ids[row]}"):
        megabench.ijb("meta", dataset.features, failed="skip")


@pytest.mark.parametrize(
    ("filename", "line", "message"),
    [
        ("template_pair_label.txt", "5001 {known} 0", "no rows in .*: 5001"),
        ("template_pair_label.txt", "{known} {unknown} 0", "no rows in .*: {unknown}"),
        ("template_pair_label.txt", "{known} {known}", "has 2 cells"),
        ("template_pair_label.txt", "{known} {known} 2", "label 2, which is not 1 or 0"),
        ("template_pair_label.txt", "{known} 1.5 0", r"line \d+ has '1.5'"),
        ("template_pair_label.txt", "{known} x 0", r"line \d+ has 'x'"),
        ("1N_probe_mixed.csv", "{unknown},1,a.jpg", "no rows in .*: {unknown}"),
        ("1N_gallery_G1.csv", "{known},999,a.jpg", "two subjects"),
        ("1N_gallery_G1.csv", "{unknown},0,a.jpg", "several templates of the subject 0"),
        ("face_tid_mid.txt", "0.jpg {known} 1", r"has \d+ rows, and .* lists \d+ images"),
        ("face_tid_mid.txt", "0.jpg {known}", "has 2 cells"),
        ("name_5pts_score.txt", "0.jpg" + " 0.5" * 11, "must list the same images"),
    ],
)
def test_ijb_rejects_inconsistent_lists(filename, line, message):
    dataset = write_synthetic_ijb()
    template_ids = {
        "known": dataset.search_lists["gallery_G1"][0],
        "unknown": min(set(range(5000)) - set(dataset.subject_by_template)),
    }
    with open(f"meta/ijbc_{filename}", "a") as stream:
        stream.write(line.format(**template_ids))
    with raises_error(message.format(**template_ids)) as error:
        megabench.ijb("meta", dataset.features)
    assert filename in str(error.value)


@pytest.mark.parametrize(
    ("corrupt_scores", "message"), [(lambda scores: scores[1:], "a score for each pair"), (np.log, "NaN")]
)
@pytest.mark.filterwarnings("ignore")
def test_ijb_rejects_inconsistent_scores(corrupt_scores, message):
    dataset = write_synthetic_ijb()
    with raises_error(message):
        megabench.ijb("meta", corrupt_scores(compute_pair_scores(dataset, dataset.create_scorer())))


@pytest.mark.parametrize(("separator", "encoding"), [("\t", "utf-16"), (";", "utf-8-sig"), (",", "cp1252")])
def test_ijb_spreadsheet_lists(separator, encoding):
    dataset = write_synthetic_ijb()
    expected = megabench.ijb("meta", dataset.features).to_dict()
    for path in Path("meta").iterdir():
        text = path.read_text().replace(",", " ").replace(" ", separator)
        path.write_text(f"Données IJB\n\n{text}{separator}\n", encoding, newline="\r\n")
    assert megabench.ijb("meta", dataset.features).to_dict() == expected


def test_ijb_reads_list_columns_by_name():
    dataset = write_synthetic_ijb()
    expected = megabench.ijb("meta", dataset.features).to_dict()
    for filename, column_names in (
        ("face_tid_mid", ["name", "template_id", "media_id"]),
        ("template_pair_label", ["template1", "template2", "label"]),
    ):
        table = pandas.read_csv(path := f"meta/ijbc_{filename}.txt", sep=" ", names=column_names)
        table[column_names[::-1]].assign(fold=7).to_csv(path)
    assert megabench.ijb("meta", dataset.features).to_dict() == expected


def test_ijb_pair_list_with_extra_column_needs_header():
    dataset = write_synthetic_ijb()
    expected = megabench.ijb("meta", dataset.features).to_dict()
    rows = np.c_[dataset.pairs, np.ones(len(dataset.pairs))]
    np.savetxt(PAIR_LIST_PATH, rows, "%d")
    with raises_error("names these: gallery, probe, label"):
        megabench.ijb("meta", dataset.features)
    np.savetxt(PAIR_LIST_PATH, rows, "%d", header="gallery probe label fold", comments="")
    assert megabench.ijb("meta", dataset.features).to_dict() == expected


def test_ijb_result_works_with_compare_breakdown_and_report():
    dataset = write_synthetic_ijb()
    np.save("a.npy", dataset.features)
    np.save("b.npy", dataset.features[:, :9])
    assert "G2" in invoke_cli("ijb", "meta", "a.npy", "--out", "a.h5", "--details", "--threshold", "0.3")
    invoke_cli("ijb", "meta", "b.npy", "--out", "b.h5")
    assert "TAR" in invoke_cli("compare", "a.h5", "b.h5")
    assert invoke_cli("breakdown", "a.h5")
    invoke_cli("report", "a.h5", "b.h5", "--out", "report.html")
    assert "G1" in Path("report.html").read_text("utf-8")


def test_ijb_pool_equals_reference():
    dataset = write_synthetic_ijb()
    labels = [dataset.subject_by_template[template] for template in dataset.template_ids]
    pooled_templates = megabench.pool(
        Features(dataset.features, labels=labels), dataset.template_ids, dataset.media_ids, dataset.detector_scores
    )
    expected = reference.pool_templates(
        dataset.features, dataset.template_ids, dataset.media_ids, dataset.detector_scores, keep_norm=True
    )
    assert (pooled_templates.keys, pooled_templates.labels) == (
        [str(template_id) for template_id in expected],
        [str(dataset.subject_by_template[template_id]) for template_id in expected],
    )
    np.testing.assert_allclose(pooled_templates.features, list(expected.values()), atol=1e-15)


def test_ijb_pooling_is_order_independent():
    features = np.random.default_rng(0).standard_normal((70, 40_000), np.float32)
    pooled_templates = megabench.pool(
        np.r_[features, features[:3], features], ["a"] * 70 + ["b"] * 3 + ["c"] * 70
    ).features
    assert pooled_templates[0].tobytes() == pooled_templates[2].tobytes()


def load_real_features(real_data, model):
    feature_by_key = {}
    for set_name in ("probes", "gallery"):
        with np.load(real_data / f"faces/lfw_{set_name}_{model}.npz") as file:
            feature_by_key |= zip(file["keys"].tolist(), file["features"], strict=True)
    return np.array([feature_by_key[key] for key in (real_data / "ijb_style/lfw_keys.txt").read_text().split()])


@pytest.mark.parametrize("weights", ["norm+detector", "norm", "detector", "plain"])
@pytest.mark.parametrize("model", ["arcface", "facenet"])
def test_ijb_real_faces(real_data, model, weights):
    expected = json.loads((real_data / "ijb_style/expected.json").read_text())[model][weights]
    inputs = real_data / "ijb_style/IJBC/meta", load_real_features(real_data, model)
    options = {"weights": weights.replace("plain", "none").split("+"), "intervals": False}
    actual = megabench.ijb(*inputs, **options).to_dict()

    def get_measurable_counts(points):
        return [(point["hits"], point["false"]) for point in points.values() if point.get("budget", 1)]

    def get_accept_counts(summary):
        return [(point["true_accepts"], point["false_accepts"]) for point in summary["verification"][0]["points"]]

    assert get_accept_counts(actual) == get_measurable_counts(expected["exact"]["at_far"])
    for identification, open_set in zip(actual["identification"], actual["open_set"], strict=True):
        expected_partition = expected["exact"][identification["partition"]]
        assert (identification["enrolled"], open_set["mated"], open_set["non_mated"]) == (
            expected_partition["gallery"],
            expected_partition["mated"],
            expected_partition["non_mated"],
        )
        assert [point["hits"] for point in identification["ranks"]] == list(expected_partition["hits_at_rank"].values())
        assert [(point["hits"], point["false_alarms"]) for point in open_set["points"]] == get_measurable_counts(
            expected_partition["at_fpir"]
        )
    nearest_summary = megabench.ijb(*inputs, read_off="nearest", **options).to_dict()
    assert get_accept_counts(nearest_summary) == get_measurable_counts(expected["insightface"]["at_far"])


def test_ijb_real_gallery_lists(real_data):
    list_paths = (real_data / f"ijb_style/real_galleries/ijbc_1N_gallery_{name}.csv" for name in ("G1", "G2"))
    assert [len(set(read_search_list(path).subject_ids)) for path in list_paths] == [1772, 1759]


def test_ijb_merged_gallery(real_data):
    metadata = read_ijb_metadata(real_data / "ijb_style/IJBC")
    pooled_templates = megabench.pool(
        load_real_features(real_data, "arcface"),
        metadata.template_ids[metadata.template_indices],
        metadata.media_ids,
        metadata.read_detector_scores(),
    )
    vector_by_template = dict(zip(map(int, pooled_templates.keys), pooled_templates.features, strict=True))

    def get_features_and_subjects(*search_lists):
        return [
            vector_by_template[template_id] for search_list in search_lists for template_id in search_list.template_ids
        ], np.concatenate([search_list.subject_ids for search_list in search_lists])

    [actual] = megabench.search(
        *get_features_and_subjects(metadata.probes), *get_features_and_subjects(*metadata.galleries.values())
    ).to_dict()["identification"]
    expected = json.loads((real_data / "ijb_style/expected.json").read_text())["arcface"]["norm+detector"]["exact"]
    assert [point["hits"] for point in actual["ranks"][:3]] == list(expected["merged"]["hits_at_rank"].values())


def test_ijb_threshold_from_uses_default_far():
    dataset = write_synthetic_ijb()
    rng = np.random.default_rng(0)
    development_result = megabench.pairs(genuine=rng.normal(0.6, 0.1, 100), impostor=rng.normal(0, 0.1, 2000))
    actual = megabench.ijb("meta", dataset.features, threshold_from=development_result).to_dict()
    assert actual["threshold_from"]["far"] == 1e-3


def test_ijb_rejects_saved_scores_in_other_order():
    dataset = write_synthetic_ijb()
    pairs = dataset.pairs[::-1]
    np.savez("scores.npz", t1=pairs[:, 0], t2=pairs[:, 1], score=pairs[:, 2] + 0.5)
    with raises_error("templates in 't1' are not in the order"):
        megabench.ijb("meta", "scores.npz:score")
