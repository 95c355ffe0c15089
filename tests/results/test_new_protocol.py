"""A protocol defined outside the package supports tables, result files, plots, comparisons and reports."""

import csv
import io
from pathlib import Path

import numpy as np
import pytest
import reference
from helpers import create_faces

import megabench
from megabench.arrays import apply_splitmix64, compute_digest
from megabench.metrics.curves import compute_listed_curve, compute_open_set_curve
from megabench.metrics.ranks import NonMatedSearches, ScoredImagePairs, compute_complete_ranking
from megabench.options.groups import ProtocolOptions
from megabench.results.evaluation import CandidateType, Evaluation, ImageTable, PartitionSize, RunMetadata, Signature
from megabench.results.writer import ResultWriter

IDENTITY_COUNT, IMAGES_PER_IDENTITY, ENROLLED_COUNT = 30, 4, 20
THRESHOLD = 0.4


def run_watch_list_protocol(name, noise_std):
    """Search for the probes among one enrolled image of each of the first `ENROLLED_COUNT` identities.

    Return the result, the probe-by-enrolled score matrix, and its mask of genuine pairs.
    """
    features, labels, _ = create_faces(
        identity_count=IDENTITY_COUNT, images_per_identity=IMAGES_PER_IDENTITY, noise_std=noise_std
    )
    probe_rows = np.flatnonzero(np.arange(len(labels)) % IMAGES_PER_IDENTITY)
    image_rows = np.r_[probe_rows, np.arange(ENROLLED_COUNT) * IMAGES_PER_IDENTITY]
    keys = np.array([f"{labels[row]}/{row}.jpg" for row in image_rows], object)
    images = ImageTable(
        keys,
        np.array(labels, object)[image_rows],
        image_rows // IMAGES_PER_IDENTITY,
        apply_splitmix64(image_rows),
        enrolled_only_count=ENROLLED_COUNT,
    )
    metadata = RunMetadata(
        command="watch-list",
        name=name,
        test_set="toy list",
        signature=Signature(
            {"images": compute_digest(image_rows), "protocol": "watch-list"}, test_set_fields=("images",)
        ),
        images=images,
        candidate_type=CandidateType.IMAGE,
        notes=["Ten identities are not enrolled."],
    )
    writer = ResultWriter(metadata, ProtocolOptions(out=Path("results")), [features])

    scores = reference.compute_scores(features[probe_rows], features[image_rows[len(probe_rows) :]])
    is_genuine = images.identity[: len(probe_rows), None] == np.arange(ENROLLED_COUNT)

    def create_trials(pair_mask):
        probe_indices, enrolled_indices = np.nonzero(pair_mask)
        return ScoredImagePairs(probe_indices, len(probe_rows) + enrolled_indices, scores[pair_mask])

    ranking = compute_complete_ranking(create_trials(is_genuine), np.where(is_genuine, -np.inf, scores))
    non_mated_probes = np.flatnonzero(~is_genuine.any(axis=1))
    open_set = compute_open_set_curve(
        ranking, NonMatedSearches(non_mated_probes, scores[non_mated_probes].max(axis=1)), len(images), THRESHOLD
    )
    verification_evaluation = Evaluation(
        verification=compute_listed_curve(create_trials(is_genuine), create_trials(~is_genuine), keys)
    )
    search_evaluation = Evaluation(
        partition=PartitionSize("A", len(probe_rows), ENROLLED_COUNT, ENROLLED_COUNT),
        ranking=ranking,
        open_set=open_set,
    )
    return writer.finalise_result([verification_evaluation, search_evaluation]), scores, is_genuine


def test_new_protocol_prints_metrics():
    result, scores, is_genuine = run_watch_list_protocol("toy", 1.2)
    rank_1 = (scores.argmax(axis=1) == is_genuine.argmax(axis=1))[is_genuine.any(axis=1)].mean()
    tar = reference.count_max_true_accepts(scores[is_genuine], scores[~is_genuine], 0.01) / is_genuine.sum()
    assert (result.figures()["rank@1"], result.figures()["tar@0.01"]) == pytest.approx((rank_1, tar))
    assert (result.to_dict()["probes"], result.to_dict()["open_set"][0]["non_mated"]) == (90, 30)
    for output in (result, result.details()):
        assert f"{100 * rank_1:.2f} " in str(output) and f"{100 * tar:.2f}" in str(output)
        assert str(output).count("Ten identities are not enrolled.") == 1
    assert {row["figure"] for row in csv.DictReader(io.StringIO(result.render("csv")))} > set(result.figures())


def test_open_set_errors_at_threshold_have_counts_and_identity_level_intervals():
    result, scores, is_genuine = run_watch_list_protocol("toy", 1.2)
    is_mated, reaches_threshold = is_genuine.any(axis=1), scores.max(axis=1) >= THRESHOLD
    is_hit = reaches_threshold & is_mated & (scores.argmax(axis=1) == is_genuine.argmax(axis=1))
    actual = result.to_dict()["open_set"][0]["at_threshold"]
    assert (actual["hits"], actual["false_alarms"]) == (is_hit.sum(), reaches_threshold[~is_mated].sum())
    rng = np.random.default_rng(0)
    for name, is_error in (("fpir", reaches_threshold[~is_mated]), ("fnir", ~is_hit[is_mated])):
        identity_error_rates = is_error.reshape(-1, IMAGES_PER_IDENTITY - 1).mean(axis=1)
        bootstrap_interval = np.quantile(
            rng.choice(identity_error_rates, (4000, len(identity_error_rates))).mean(axis=1), [0.025, 0.975]
        )
        low, high = actual[f"{name}_interval"]
        assert actual[name] == pytest.approx(is_error.mean())
        half_rate_increment = 0.5 / len(is_error)  # the bootstrap's bounds are discrete, and megabench's are continuous
        assert bootstrap_interval[0] - 0.15 < low <= bootstrap_interval[0] + half_rate_increment
        assert bootstrap_interval[1] - half_rate_increment <= high < bootstrap_interval[1] + 0.15
        assert f"{name.upper()} at the given threshold" in str(result)


def test_new_protocol_result_file_round_trip():
    result, *_ = run_watch_list_protocol("toy", 1.2)
    loaded_result = megabench.load_result(result.path)
    assert (loaded_result.to_dict(), str(loaded_result), str(loaded_result.details())) == (
        result.to_dict(),
        str(result),
        str(result.details()),
    )
    assert loaded_result.evaluations[1].open_set.roc.eer == result.evaluations[1].open_set.roc.eer
    assert (
        loaded_result.evaluations[0].verification.top_pairs.key.tolist()
        == result.evaluations[0].verification.top_pairs.key.tolist()
    )


def test_new_protocol_supports_compare_plot_and_report():
    strong_result, weak_result = run_watch_list_protocol("good", 0.5)[0], run_watch_list_protocol("bad", 2)[0]
    actual = {
        comparison["metric"]: comparison
        for comparison in megabench.compare(strong_result, weak_result).to_dict()["comparisons"]
    }
    for name in ("rank@1", "tar@0.01", "dir@0.1"):
        assert actual[name]["difference"] == pytest.approx(strong_result.figures()[name] - weak_result.figures()[name])
        assert actual[name]["p"] < 0.05
    assert {path.stem for path in megabench.plot(strong_result, weak_result)} == {
        "cmc",
        "roc",
        "det",
        "open_set",
        "fnir",
        "errors",
        "scores",
    }
    html = megabench.report(strong_result, weak_result).read_text(encoding="utf-8")
    assert all(text in html for text in ("toy list", "protocol:watch-list", "Paired differences"))
