"""FNMR, FNIR, AUC, d-prime, the failure-to-enrol rate, small rates, and the mark for few false accepts."""

import csv
import io
from pathlib import Path

import numpy as np
import pytest
from helpers import invoke_cli, invoke_cli_json

import megabench
from megabench.metrics.intervals import Resampler, run_paired_test
from megabench.results.open_set import DIR, FNIR
from megabench.results.verification import FAR_AT_THRESHOLD, FNMR, TAR
from megabench.tabular import format_percent

pytestmark = pytest.mark.filterwarnings("ignore::megabench.MegabenchWarning")

RELEASE_DIRECTORY = Path(__file__).parents[1] / "fixtures/releases/0.2.0"


def create_features(seed=0, noise_std=1.0):
    """Return 120 probes of 30 identities, their labels, and 300 distractors."""
    rng = np.random.default_rng(seed)
    labels = np.repeat(np.arange(30), 4)
    return (
        rng.normal(size=(30, 16))[labels] + noise_std * rng.normal(size=(120, 16)),
        labels,
        rng.normal(size=(300, 16)),
    )


def assert_auc_and_d_prime(metrics, genuine_scores, impostor_scores):
    differences = genuine_scores[:, None] - impostor_scores
    assert metrics["auc"] == pytest.approx((differences > 0).mean() + (differences == 0).mean() / 2, abs=1e-12)
    genuine_scores = genuine_scores[np.isfinite(genuine_scores)]
    expected_d_prime = (genuine_scores.mean() - impostor_scores.mean()) / np.sqrt(
        (genuine_scores.var() + impostor_scores.var()) / 2
    )
    assert metrics["d_prime"] == pytest.approx(expected_d_prime, abs=1e-7)


@pytest.mark.parametrize("offset", [0, 1e6])
def test_pairs_auc_and_d_prime_with_ties_and_failures(offset):
    rng = np.random.default_rng(0)
    genuine_scores, impostor_scores = rng.integers(3, 12, 100) + float(offset), rng.integers(0, 7, 9000) + float(offset)
    genuine_scores[:5] = -np.inf
    result = megabench.pairs(
        genuine=np.where(genuine_scores < 0, np.nan, genuine_scores), impostor=impostor_scores, failed="miss", out="."
    )
    assert_auc_and_d_prime(megabench.load_result(result.path).figures(), genuine_scores, impostor_scores)
    assert "failure_to_enrol" not in result.figures()


def test_pairs_constant_scores_have_no_d_prime():
    metrics = megabench.pairs(genuine=[0.7] * 30, impostor=[0.1] * 30).figures()
    assert metrics["auc"] == 1
    assert "d_prime" not in metrics


@pytest.mark.parametrize("metric", ["cosine", "l2"])
def test_auc_and_d_prime_match_brute_force(metric):
    probes, labels, gallery = create_features()

    def compute_scores(rows, columns):
        if metric == "l2":
            return -np.square(rows[:, None] - columns).sum(axis=2)
        return rows @ columns.T / np.outer(np.linalg.norm(rows, axis=1), np.linalg.norm(columns, axis=1))

    first_rows, second_rows = np.triu_indices(len(probes), 1)
    scores, is_genuine = (
        compute_scores(probes, probes)[first_rows, second_rows],
        labels[first_rows] == labels[second_rows],
    )
    result = megabench.all_vs_all(probes, labels, templates="single", metric=metric, intervals=False)
    assert_auc_and_d_prime(result.figures(), scores[is_genuine], scores[~is_genuine])
    result = megabench.verify(probes, labels, gallery, distractors=[100, "all"], metric=metric, intervals=False)
    assert_auc_and_d_prime(result.figures(), scores[is_genuine], compute_scores(probes, gallery).ravel())


def test_all_vs_all_auc_and_d_prime_on_fgnet(real_data):
    arguments = ["all-vs-all", real_data / "faces/fgnet_arcface.npz", "--templates", "single", "--no-intervals"]
    [entry] = invoke_cli_json(*arguments)["verification"]
    assert (round(entry["auc"], 6), round(entry["d_prime"], 6)) == (0.951992, 2.400845)


@pytest.mark.parametrize(("error_metric", "accept_metric"), [(FNMR, TAR), (FNIR, DIR)])
def test_error_rate_complements_accept_rate(error_metric, accept_metric):
    results = [megabench.run(*create_features(noise_std=noise_std), distractors="all") for noise_std in (0.6, 1.0)]
    resampler = Resampler(results[0].images.identity, 0)
    estimates = {error_metric: [], accept_metric: []}
    for result in results:
        [evaluation] = result.evaluations
        error_values, accept_values = (
            result.get_values(evaluation, error_metric),
            result.get_values(evaluation, accept_metric),
        )
        for error_value, accept_value in zip(error_values, accept_values, strict=True):
            assert (
                result.figures()[error_value.name]
                == (accept_value.attempt_count - accept_value.hit_count) / accept_value.attempt_count
            )
            assert error_value.interval == [1 - accept_value.interval[1], 1 - accept_value.interval[0]]
        for value in (error_values[-1], accept_values[-1]):
            estimates[value.metric].append(value.compute_estimate(resampler, evaluation))
    error_test, accept_test = (run_paired_test(*pair) for pair in estimates.values())
    assert error_test.p_value == pytest.approx(accept_test.p_value)
    assert error_test.interval == pytest.approx([-bound for bound in reversed(accept_test.interval)])


@pytest.mark.parametrize("failure_policy", ["skip", "miss"])
def test_failure_to_enrol_counts_labelled_images(failure_policy):
    probes, labels, gallery = create_features()
    probes[[3, 50, 51]] = 0
    gallery[:2] = 0
    results = [
        megabench.identify(probes, labels, gallery, distractors="all", failed=failure_policy, out="."),
        megabench.all_vs_all(probes, labels, failed=failure_policy, out="."),
        megabench.search(probes[::2], labels[::2], probes[1::2], labels[1::2], failed=failure_policy, out="."),
        megabench.pairs(
            np.r_[probes[:60], probes[60:90].repeat(2, axis=0)[::-1]],
            [1] * 30 + [0] * 30,
            failed=failure_policy,
            skip_check=["row-order", "reversed-scores"],
            out=".",
        ),
    ]
    for result in results:
        assert megabench.load_result(result.path).figures()["failure_to_enrol"] == 3 / 120
        assert "2.50: 3 of 120 images" in invoke_cli("show", result.path)


def test_failure_to_enrol_of_packed_features():
    probes, labels, gallery = create_features()
    keys = [f"person{label}/{row}" for row, label in enumerate(labels)]
    for row, key in enumerate(keys):
        Path("faces", key).parent.mkdir(parents=True, exist_ok=True)
        np.save(Path("faces", key), probes[row])
    for row in (3, 50, 51):
        Path("faces", f"{keys[row]}.npy").write_bytes(b"")
    megabench.pack("faces", "packed.h5", failed="skip")
    assert megabench.identify("packed.h5", None, gallery).figures()["failure_to_enrol"] == 3 / 120
    Path("list.txt").write_text("\n".join(keys[:40]))
    result = megabench.identify("packed.h5", None, gallery, probe_list="list.txt", failed="skip")
    assert result.figures()["failure_to_enrol"] == 1 / 40
    assert "failure_to_enrol" not in megabench.identify(gallery="packed.h5", draw_probes=5).figures()


def test_load_result_derives_metrics_of_earlier_release():
    result = megabench.load_result(RELEASE_DIRECTORY / "run.h5")
    metrics = result.figures()
    roc = result.evaluations[-1].verification.roc
    assert metrics["fnmr@1e-3"] == pytest.approx(1 - metrics["tar@1e-3"])
    assert metrics["fnir@0.1"] == pytest.approx(1 - metrics["dir@0.1"])
    assert metrics["auc"] == pytest.approx(np.average(1 - roc.far, weights=np.diff(roc.tar, prepend=0)))
    assert metrics["failure_to_enrol"] == 0


def test_csv_has_derived_metrics_and_few_false_accepts_column():
    np.savez("probes.npz", features=create_features()[0], labels=create_features()[1])
    output = invoke_cli("all-vs-all", "probes.npz", "--templates", "single", "--format", "csv")
    rows = {row["figure"]: row for row in csv.DictReader(io.StringIO(output))}
    assert {"fnir@0.1", "auc", "d_prime", "failure_to_enrol"} <= rows.keys()
    assert float(rows["fnmr@0.01"]["value"]) == pytest.approx(1 - float(rows["tar@0.01"]["value"]))
    assert [rows[name]["few_false_accepts"] for name in ("fnmr@0.001", "fnmr@0.01", "rank@1")] == ["1", "0", "0"]


def test_format_percent_small_rates():
    assert [format_percent(rate) for rate in (0, 8e-7, 4.9e-5, 1e-4)] == ["0.00", "8.0e-7", "4.9e-5", "0.01"]
    assert format_percent(8e-7, [0, 2.5e-6]) == "8.0e-7 (0 to 2.5e-6)"
    assert FAR_AT_THRESHOLD.format_value(1.4e-4, [1e-4, 2e-3]) == "1.4e-4 (1.0e-4 to 2.0e-3)"
    assert FAR_AT_THRESHOLD.format_value(0, [0, 3e-6]) == "0 (0 to 3.0e-6)"


def test_headline_marks_few_false_accepts():
    scores = {"genuine": np.linspace(0.9, 2, 200), "impostor": np.linspace(0, 1, 30_000, endpoint=False)}
    result = megabench.pairs(**scores, far=["9.9e-4", "1e-3"], threshold=0.99995)
    lines = str(result).splitlines()
    assert [line[2:].split("  ")[0] for line in lines if "‡" in line[3:]] == [
        "TAR at FAR 9.9e-4",
        "FAR at the given threshold",
    ]
    assert "3.3e-5‡" in str(result)
    assert "  ‡ Rests on fewer than 30 false accepts. A value such as 8.0e-7 is a fraction, not a percentage." in lines
    assert r"\ddag{}" in result.render("latex")


def test_has_few_false_accepts_uses_the_budget():
    result = megabench.pairs(genuine=np.linspace(2, 3, 50), impostor=np.linspace(0, 1, 1000), far=[0.01, 0.1])
    values = result.get_values(result.evaluations[0], TAR)
    assert [(value.false_accept_count, value.has_few_false_accepts) for value in values] == [(0, True), (0, False)]


def test_threshold_rates_have_intervals():
    result = megabench.verify(*create_features(), distractors="all", threshold=0.5, out=".")
    [entry] = megabench.load_result(result.path).to_dict()["verification"]
    threshold_rates = entry["at_threshold"]
    for name in ("far", "frr"):
        assert threshold_rates[f"{name}_interval"][0] < threshold_rates[name] < threshold_rates[f"{name}_interval"][1]
