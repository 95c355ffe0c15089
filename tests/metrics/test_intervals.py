import subprocess
import sys
from decimal import Decimal

import numpy as np
import pytest
import reference
from helpers import create_faces
from interval_coverage import CASES, simulate_case
from scipy.stats import beta

import megabench
from megabench.metrics.intervals import (
    Resampler,
    compute_interval,
    compute_t_critical_value,
    compute_t_p_value,
    estimate_accept_rate,
    resample_ratio,
)


@pytest.mark.parametrize("case", ["medium", "skewed"])
def test_intervals_coverage_and_false_positive_rate(case):
    for actual in simulate_case(CASES[case], 200, population_size=2000).values():
        assert actual["covered"] >= 0.9
        assert actual.get("rejection rate", 0) <= 0.08


def test_compute_interval_without_errors_is_jeffreys():
    low, high = compute_interval(1, np.ones(1000), 80, 7200)
    assert (low, high) == (pytest.approx(beta.ppf(0.025, 80.5, 0.5), abs=3e-4), 1)


def test_intervals_with_many_errors_approach_student_t_interval():
    error_rates = np.random.default_rng(0).uniform(0, 0.6, 400)
    resampled_rates = resample_ratio(Resampler(np.arange(400), 0, 10_000).weights, 1 - error_rates, np.ones(400))
    low, high = compute_interval(1 - error_rates.mean(), resampled_rates, 400, 36_000)
    assert high - low == pytest.approx(2 * 1.97 * error_rates.std(ddof=1) / 400**0.5, rel=0.06)


def test_intervals_degrees_of_freedom_with_few_impostor_probes():
    probes, labels, gallery = create_faces(0, 80, 5, 2000, noise_std=1.2)
    gallery[:40] += 2 * probes[0]
    resampler = Resampler(np.array(labels, int), 0)
    degrees_of_freedom = {}
    for negatives in (15, "all"):
        [evaluation] = megabench.verify(probes, labels, gallery, distractors="all", negatives=negatives).evaluations
        degrees_of_freedom[negatives] = estimate_accept_rate(
            resampler, evaluation.verification, Decimal("1e-3")
        ).degrees_of_freedom
    assert degrees_of_freedom[15] < 4
    assert degrees_of_freedom["all"] == 79


@pytest.mark.parametrize(("degrees_of_freedom", "critical_value"), [(10, 2.228), (79, 1.990)])
def test_intervals_student_t_matches_tables(degrees_of_freedom, critical_value):
    assert compute_t_critical_value(degrees_of_freedom) == pytest.approx(critical_value, abs=2e-3)
    assert compute_t_p_value(degrees_of_freedom, critical_value) == pytest.approx(0.05, abs=2e-4)


def test_intervals_are_seeded_and_non_empty():
    inputs = create_faces(0, 30, noise_std=0.01)
    summary = megabench.run(*inputs).to_dict()
    assert summary == megabench.run(*inputs).to_dict()
    for section, points_key, rate_key in (
        ("identification", "ranks", "rate"),
        ("verification", "points", "tar"),
        ("open_set", "points", "dir"),
    ):
        for point in (point for entry in summary[section] for point in entry[points_key]):
            assert 0.8 < point["interval"][0] < point[rate_key] == point["interval"][1] == 1
    assert "interval" not in str(megabench.run(*inputs, intervals=False).to_dict())


def test_intervals_reselect_threshold_in_each_resample():
    probes, labels, gallery = create_faces(1, 30, 6, 2000, noise_std=1.2)
    gallery[:60] += 2 * probes[0]  # one identity causes most of the false accepts
    identity, (trials, impostor_scores) = np.array(labels, int), reference.list_trials(probes, labels, gallery)
    unordered_pair_trials, resampler = trials[trials.probe < trials.mate], Resampler(np.array(labels, int), 0)
    [evaluation] = megabench.run(probes, labels, gallery, distractors="all").evaluations
    [actual] = resampler.resample_accept_rates(evaluation.verification, [Decimal("1e-3")])
    expected = []
    descending_order = np.argsort(-impostor_scores.ravel())
    for weights in resampler.weights[:60, identity]:
        false_accepts = np.cumsum(np.repeat(weights, impostor_scores.shape[1])[descending_order])
        max_rejected_score = impostor_scores.ravel()[
            descending_order[np.argmax(false_accepts > 1e-3 * false_accepts[-1])]
        ]
        expected.append(
            np.average(unordered_pair_trials.score > max_rejected_score, weights=weights[unordered_pair_trials.probe])
        )
    np.testing.assert_allclose(actual[:60], expected)


def test_intervals_with_few_impostor_probes():
    result = megabench.verify(*create_faces(0, 40, 10, 2000, noise_std=3), negatives=20, far=0.01, distractors="all")
    [point] = result.to_dict()["verification"][0]["points"]
    assert point["interval"][0] < point["tar"] < point["interval"][1] < min(1, point["tar"] + 0.2)


@pytest.mark.parametrize("are_both_sides_probes", [False, True])
def test_compute_threshold_intervals_contain_rates(are_both_sides_probes):
    probes, labels, gallery = create_faces(0, 40, 5, 500, noise_std=1.2)
    resampler = Resampler(np.array(labels, int), 0)
    far_intervals, frr_intervals = [], []
    for threshold in (0.2, 0.4, 1.1):
        [evaluation] = megabench.verify(probes, labels, gallery, distractors="all", threshold=threshold).evaluations
        curve = evaluation.verification
        point = curve.get_fixed_threshold_point()
        far_interval, frr_interval = resampler.compute_fixed_threshold_intervals(curve, are_both_sides_probes)
        assert far_interval[0] <= point.false_accepts / curve.roc.impostor_count < far_interval[1]
        assert frr_interval[0] < 1 - point.true_accepts / curve.roc.genuine_count <= frr_interval[1]
        far_intervals.append(far_interval)
        frr_intervals.append(frr_interval)
    assert (np.diff(far_intervals, axis=0) <= 0).all()
    assert (np.diff(frr_intervals, axis=0) >= 0).all()
    # With no false accept, the upper bound is the Jeffreys bound for 40 * 500 (identity, distractor) pairs.
    assert far_intervals[-1] == [0, pytest.approx(2.5 / (40 * 500), rel=0.05)]


def test_intervals_do_not_import_scipy():
    script = (
        "import sys, numpy as np, megabench; rng = np.random.default_rng(0); labels = np.arange(60) // 3;"
        "probes = rng.normal(size=(20, 16))[labels] + 0.3 * rng.normal(size=(60, 16));"
        "result = megabench.run(probes, labels, rng.normal(size=(200, 16)), distractors='all', threshold=0.5);"
        "assert 'interval' in str(result.to_dict()); assert 'scipy.special' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
