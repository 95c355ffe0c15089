import json
import shutil
import statistics
import subprocess

import numpy as np
import pandas as pd
import pytest
from helpers import create_faces, invoke_cli, raises_error

import megabench
from megabench.metrics.groups import compute_garbe, compute_gini
from megabench.scoring import group_curves
from megabench.tabular import format_percent
from megabench.tuning import override_tuning

pytestmark = pytest.mark.filterwarnings("ignore::megabench.MegabenchWarning")

RACES = ["African", "Asian", "Caucasian", "Indian"]
IS_GENUINE = np.tile(np.repeat([True, False], 30), 10)


def create_scores_by_race(separation):
    """Return the scores of one pair list for each race."""
    rng = np.random.default_rng(0)
    return {race: rng.normal(IS_GENUINE * (separation + index / 4)) for index, race in enumerate(RACES)}


def run_concatenated_lists(name, scores_by_race, is_genuine=IS_GENUINE, **options):
    attributes = pd.DataFrame({"race": np.repeat(RACES, len(is_genuine))})
    all_scores = np.concatenate(list(scores_by_race.values()))
    labels = np.tile(is_genuine, 4)
    return megabench.pairs(
        scores=all_scores, labels=labels, attributes=attributes, name=name, test_set="RFW", **options
    )


def get_values_by_metric(table, model):
    return {cell["figure"]: cell["value"] for cell in table.to_dict()["cells"] if cell["model"] == model}


@pytest.fixture(scope="module")
def result_directory(tmp_path_factory):
    path = tmp_path_factory.mktemp("results")
    run_concatenated_lists("strong", create_scores_by_race(3), out=path)
    run_concatenated_lists("weak", create_scores_by_race(1.5), out=path)
    return path


def run_labelled_set(name, noise_std=1.0):
    """Return an all-vs-all result with the attribute `site`, and the mask of the images whose site is "north"."""
    probes, labels, _ = create_faces(0, 30, noise_std=noise_std)
    is_north = np.unique(labels, return_inverse=True)[1] % 2 == 0
    attributes = pd.DataFrame({"site": np.where(is_north, "north", "12:30")})
    return megabench.all_vs_all(probes, labels=labels, attributes=attributes, name=name, threshold=0.25), is_north


def test_compute_gini_known_values():
    assert compute_gini([0.1, 0.1, 0.1]) == compute_gini([0, 0]) == 0
    assert compute_gini([0, 0, 0.3]) == pytest.approx(1)
    assert compute_gini([1, 2, 3, 4]) == pytest.approx(20 / (2 * 4 * 3 * 2.5))
    assert compute_gini([0.1]) is None
    assert compute_garbe([0, 0, 0.3], [1, 1, 1]) == pytest.approx(0.5)


@pytest.mark.parametrize("metric_name", ["accuracy", "tar@0.01", "fnmr@0.01", "eer", "auc"])
def test_table_by_group_equals_separate_lists(result_directory, metric_name):
    separate_results = [
        megabench.pairs(scores=scores, labels=IS_GENUINE) for scores in create_scores_by_race(1.5).values()
    ]
    rates = [result.figures()[metric_name] for result in separate_results]
    expected = {f"{metric_name}/race={race}": rate for race, rate in zip(RACES, rates, strict=True)}
    expected |= {
        f"mean_{metric_name}/race": statistics.fmean(rates),
        f"std_{metric_name}/race": statistics.stdev(rates),
    }
    actual = get_values_by_metric(megabench.table(result_directory, figures=metric_name, by="race"), "weak")
    assert list(actual) == list(expected)
    assert actual == pytest.approx(expected)


def test_table_by_test_set_equals_table_by_group(result_directory):
    separate_results = [
        megabench.pairs(scores=scores, labels=IS_GENUINE, name="weak", test_set=race)
        for race, scores in create_scores_by_race(1.5).items()
    ]
    actual = [cell["value"] for cell in megabench.table(separate_results, by="test-set").to_dict()["cells"]]
    assert actual == list(get_values_by_metric(megabench.table(result_directory, by="race"), "weak").values())
    with raises_error("--by test-set needs"):
        megabench.table(separate_results[0], by="test-set")


def test_table_gini_and_garbe_follow_group_rates(result_directory):
    actual = get_values_by_metric(megabench.table(result_directory, figures="fmr/race,frr/race,garbe/race"), "strong")
    fars, frrs = ([actual[f"{key}/race={race}"] for race in RACES] for key in ("far", "frr"))
    assert (actual["gini_far/race"], actual["gini_frr/race"]) == (compute_gini(fars), compute_gini(frrs))
    assert actual["garbe/race"] == pytest.approx((compute_gini(fars) + compute_gini(frrs)) / 2)


def test_table_command_selects_one_group(result_directory):
    output = invoke_cli("table", result_directory, "--figures", "RFW:accuracy/race=Asian", "--json")
    assert [cell["figure"] for cell in json.loads(output)["cells"]] == ["accuracy/race=Asian"] * 2


@pytest.mark.parametrize("command", [megabench.table, megabench.compare])
@pytest.mark.parametrize("options", [{"figures": "accuracy/race=Nordic"}, {"figures": "rank@1/race"}, {"by": "age"}])
def test_unknown_group_lists_the_groups(result_directory, command, options):
    with raises_error(r"by race \(African, Asian, Caucasian, Indian\)"):
        command(result_directory, **options)


def test_compare_by_group_tests_each_group_and_the_mean(result_directory):
    entries = megabench.compare(result_directory, by="race").to_dict()["comparisons"]
    assert [entry["p"] < 0.05 for entry in entries[:5]] == [True] * 5
    assert (entries[5]["metric"], entries[5]["p"]) == ("std_accuracy/race", None)


def test_compare_lower_error_rate_is_better():
    results = [run_labelled_set(name, noise_std)[0] for name, noise_std in (("a", 0.6), ("b", 1.8), ("c", 1.9))]
    [row] = megabench.compare(results[:2], figures="frr/site=12:30").build_tables()[0].rows
    assert (row[3][0], row[-1]) == ("-", "better")
    rows = megabench.compare(results, figures="fnmr@0.01").build_tables()[0].rows
    assert [(row[1], row[-1]) for row in rows[1:]] == [("2", "worse"), ("3", "worse")]


def test_table_rank_by_group_counts_trials_of_its_probes():
    result, is_north = run_labelled_set("a", 1.8)
    ranking = result.evaluations[0].ranking
    expected = np.mean(ranking.rank[is_north[ranking.trials.probe]] == 1)
    assert get_values_by_metric(megabench.table(result, figures="rank@1/site=north"), "a") == {
        "rank@1/site=north": expected
    }


@pytest.mark.parametrize("max_exhaustive_pairs", [10**6, 10])
def test_group_curve_of_labelled_set_equals_brute_force(monkeypatch, tmp_path, max_exhaustive_pairs):
    monkeypatch.setattr(group_curves, "MAX_EXHAUSTIVE_PAIRS", max_exhaustive_pairs)
    result, is_north = run_labelled_set("a")
    features, labels, _ = create_faces(0, 30, noise_std=1.0)
    features = features[is_north].astype(float)
    features /= np.linalg.norm(features, axis=1, keepdims=True)
    first_rows, second_rows = np.triu_indices(len(features), 1)
    is_genuine = np.array(labels)[is_north][first_rows] == np.array(labels)[is_north][second_rows]
    curve = result.groups.attributes[0].groups[1].curve
    is_accepted = (features @ features.T)[first_rows, second_rows] >= curve.threshold[:, None] - 1e-12
    assert len(curve.threshold) > 10
    assert np.array_equal(curve.far, is_accepted[:, ~is_genuine].mean(axis=1))
    assert np.array_equal(curve.false_rejects, np.sum(~is_accepted[:, is_genuine], axis=1))


def test_group_curve_of_saved_list_equals_brute_force(result_directory):
    curve = megabench.load_result(next(result_directory.glob("weak*"))).groups.attributes[0].groups[1].curve
    is_accepted = create_scores_by_race(1.5)["Asian"] >= curve.threshold[:, None]
    assert np.array_equal(curve.far, is_accepted[:, ~IS_GENUINE].mean(axis=1))
    assert np.array_equal(curve.frr, np.mean(~is_accepted[:, IS_GENUINE], axis=1))


def test_table_marks_few_false_accepts(result_directory):
    table = megabench.table(result_directory, figures="tar@1e-3,tar@0.1")
    assert [cell["few_false_accepts"] for cell in table.to_dict()["cells"]] == [True, False] * 2
    assert "fewer than 30 false accepts: 1 for RFW TAR at FAR 1e-3." in table.render()
    assert "1 for TAR at FAR 1e-3." in megabench.compare(result_directory, figures="tar@1e-3").render()


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_table_by_group_compiles_with_pdflatex(result_directory, tmp_path):
    table = megabench.table(result_directory, figures="accuracy/race,far/race,garbe/race,tar@1e-3").render("latex")
    preamble = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
    (tmp_path / "paper.tex").write_text(f"{preamble}\n{table}\n\\end{{document}}")
    subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], cwd=tmp_path, check=True, capture_output=True)
    assert (tmp_path / "paper.pdf").is_file()


def test_table_by_group_reproduces_rfw(real_data):
    score_tables = {
        race: np.genfromtxt(real_data / f"pairs/rfw_scores/{race}.csv", delimiter=",", names=True) for race in RACES
    }
    scores_by_race = {race: rows["Global50"] for race, rows in score_tables.items()}
    result = run_concatenated_lists("Global50", scores_by_race, score_tables["Asian"]["same"] == 1, thresholds="grid")
    expected = np.array([5628, 5656, 5845, 5733]) / 6000
    actual = list(get_values_by_metric(megabench.table(result, by="race"), "Global50").values())
    assert actual == pytest.approx([*expected, expected.mean(), expected.std(ddof=1)])


def test_table_rejects_malformed_percentage(result_directory):
    with raises_error("--figures.*tar@x%"):
        megabench.table(result_directory, figures="tar@x%/race")


def test_render_rejects_unknown_format(result_directory):
    with raises_error("text, markdown, latex, html or csv, not 'json'"):
        megabench.table(result_directory).render("json")


def test_breakdown_rejects_far_above_counted_limit():
    with override_tuning(max_full_curve_gallery_size=10):
        result = megabench.run(*create_faces(), distractors="all", far=1e-3)
    with raises_error("counted only to FAR 1e-3.*--full"):
        megabench.breakdown(result, far=0.1)


def test_format_percent_gives_interval_the_digits_of_its_value():
    assert format_percent(0.99999, [0.99997, 0.999994]) == "99.999 (99.997 to 99.999)"
