import csv
import io

import numpy as np
import pytest
from helpers import FIXTURES_DIRECTORY, create_faces, create_probe_keys, invoke_cli, invoke_cli_json, raises_error

import megabench
from megabench import Features

pytestmark = pytest.mark.filterwarnings("ignore::megabench.MegabenchWarning")


def test_compare_arcface_with_facenet(real_data):
    for model in ("arcface", "facenet"):
        probes, gallery = (real_data / f"faces/lfw_{set_name}_{model}.npz" for set_name in ("probes", "gallery"))
        megabench.run(probes, None, gallery, distractors="all", out=f"{model}.h5", name=model)
    actual = {entry["metric"]: entry for entry in invoke_cli_json("compare", "arcface.h5", "facenet.h5")["comparisons"]}
    assert actual["rank@1"]["difference"] == pytest.approx((90259 - 80591) / 91012)
    for comparison in (actual["rank@1"], actual["tar@1e-6"], actual["dir@0.01"]):
        assert (comparison["a"], comparison["distractors"]) == ("arcface", 8909)
        assert 0 < comparison["interval"][0] < comparison["difference"] < comparison["interval"][1]
    assert actual["rank@1"]["p"] < 0.001
    skewed_comparison = actual["tar@1e-6"]  # a few identities' false accepts set ArcFace's threshold
    assert skewed_comparison["interval"] == pytest.approx([0.01, 0.64], abs=0.03)
    assert 0.02 < skewed_comparison["p"] < 0.05


def test_compare_devkit_results(real_data):
    path_a, path_b, incomparable_path = (
        real_data / "devkit_results" / name for name in ("foamliu_a", "foamliu_b", "buffalo_l")
    )
    comparisons = megabench.compare(path_a, path_b).to_dict()["comparisons"]
    assert [entry["metric"] for entry in comparisons] == ["rank@1", "rank@5", "rank@10", "rank@100"]
    assert comparisons[0]["difference"] == pytest.approx(0.9708987 - 0.9647332, abs=1e-6)
    with raises_error("'probes' differ"):
        megabench.compare(path_a, incomparable_path)


def test_compare_devkit_result_with_megabench_result():
    directory = FIXTURES_DIRECTORY / "plain"
    actual = megabench.identify(
        directory / "probes.npy", directory / "ids.json", directory / "distractors.npy", protocol="devkit"
    )
    assert {
        (entry["difference"], entry["p"]) for entry in megabench.compare(actual, directory).to_dict()["comparisons"]
    } == {(0, 1)}


def test_compare_matches_by_key():
    probes, labels, gallery = create_faces(0, 20, noise_std=0.3)
    keys, degraded_probes = create_probe_keys(labels), probes.copy()
    degraded_probes[10:15] = gallery[:5]
    result_a = megabench.run(Features(probes, keys), None, gallery)
    ordered_result, reversed_result = (
        megabench.run(Features(degraded_probes[::step], keys[::step]), None, gallery) for step in (1, -1)
    )
    actual, expected = (
        megabench.compare(result_a, result_b).to_dict() for result_b in (reversed_result, ordered_result)
    )
    assert actual == expected
    [changes] = actual["changes"]
    assert changes["people"] == [{"label": "002", "trials": 20, "hits_a": 20, "hits_b": 0}]
    assert {trial["probe"] for trial in changes["trials"]} == set(keys[10:15])


@pytest.fixture
def epoch_result_paths():
    """Save results whose names are out of order when sorted as strings.

    epoch10 is the best model, and epoch9 has the same features except for two probes.
    """
    for epoch, noise_std in {1: 2.0, 2: 1.5, 9: 0.7, 10: 0.7}.items():
        probes, labels, gallery = create_faces(0, 20, noise_std=noise_std)
        if epoch == 9:
            probes[:2] = gallery[:2]
        megabench.run(probes, labels, gallery, distractors="all", name=f"epoch{epoch}", out=f"{epoch}.h5")
    return ["1.h5", "10.h5", "2.h5", "9.h5"]


def test_compare_uses_best_model_as_default_baseline(epoch_result_paths):
    actual = invoke_cli_json("compare", *epoch_result_paths)
    model_name_pairs = [(entry["a"], entry["b"]) for entry in actual["comparisons"] if entry["metric"] == "rank@1"]
    assert model_name_pairs == [("epoch1", "epoch10"), ("epoch2", "epoch10"), ("epoch9", "epoch10")]
    assert actual["reference"] == "epoch10"


def test_compare_ranks_models(epoch_result_paths):
    rows = megabench.compare(epoch_result_paths).build_tables()[0].rows
    assert [(row[0], row[1], row[-1]) for row in rows] == [
        ("epoch1", "4", "worse"),
        ("epoch2", "3", "worse"),
        ("epoch9", "2", "not clearly different"),
        ("epoch10", "1", "the best by Rank 1"),
    ]


def test_compare_corrects_p_values(epoch_result_paths):
    uncorrected_comparison = megabench.compare("1.h5", "10.h5").to_dict()["comparisons"][0]
    assert megabench.compare(epoch_result_paths).to_dict()["comparisons"][0]["p"] == pytest.approx(
        3 * uncorrected_comparison["p"]
    )


@pytest.mark.parametrize(("epochs", "baseline"), [("1 2 9", "epoch2"), ("1 2 9", "2.h5"), ("1 9", "2.h5")])
def test_compare_selects_baseline(epoch_result_paths, epochs, baseline):
    actual = invoke_cli_json(
        "compare", *(f"{epoch}.h5" for epoch in epochs.split()), "--baseline", baseline, "--figures", "rank@1"
    )
    assert [(entry["a"], entry["b"]) for entry in actual["comparisons"]] == [("epoch1", "epoch2"), ("epoch9", "epoch2")]


def test_compare_rejects_unknown_baseline_or_metric(epoch_result_paths):
    with raises_error("one of the models: epoch1, "):
        megabench.compare(epoch_result_paths, baseline="epoch3")
    with raises_error(r"cannot be compared on pauc\. Available metrics: rank@1, "):
        megabench.compare(epoch_result_paths, figures="pauc")


def test_compare_omits_verification_if_only_one_run_has_enrolled():
    probes, labels, gallery = create_faces(0, 20)
    noisy_probes = probes + np.random.default_rng(1).standard_normal(probes.shape).astype(np.float32)
    result_without_enrolled = megabench.run(probes, labels, gallery, distractors="all")
    enrolled_result = megabench.run(noisy_probes, labels, gallery, distractors="all", enrolled=probes)
    actual = megabench.compare(enrolled_result, result_without_enrolled).to_dict()
    assert {entry["metric"].partition("@")[0] for entry in actual["comparisons"]} == {"rank", "dir"}
    expected = enrolled_result.figures()["rank@1"] - result_without_enrolled.figures()["rank@1"]
    assert actual["comparisons"][0]["difference"] == pytest.approx(expected)
    assert "Verification is left out" in " ".join(actual["notes"])


@pytest.mark.parametrize(
    ("options", "signature_field"),
    [
        ({"metric": "l2"}, "metric"),
        ({"ties": "win"}, "ties"),
        ({"negatives": 5}, "negatives"),
        ({"failed": "miss"}, "failed"),
        ({"seed": 1}, "gallery"),
        ({"distractors": 50}, "gallery"),
        ({"labels": list("ab") * 20}, "probes"),
    ],
)
def test_compare_rejects_different_conventions(options, signature_field):
    common_options = dict(zip(("probes", "labels", "gallery"), create_faces(), strict=True), distractors=100)
    with raises_error(f"'{signature_field}'"):
        megabench.compare(megabench.run(**common_options), megabench.run(**common_options | options))


def test_compare_escapes_names():
    names = ["=cmd|' /C calc'!A0", "\\input{x}_50% <b>&\x1b[2J"]
    for index, name in enumerate(names):
        megabench.run(*create_faces(noise_std=1 + index), name=name, out=f"{index}.h5")
    text, markdown, csv_text = (
        invoke_cli("compare", "0.h5", "1.h5", "--format", output_format)
        for output_format in ("text", "markdown", "csv")
    )
    latex = invoke_cli("compare", "0.h5", "1.h5", "--baseline", "0.h5", "--format", "latex")
    assert "\x1b" not in text + markdown + latex + csv_text
    assert r"=cmd\|' /C calc'\!A0, b: \\input{x}\_50% \<b\>\&" in markdown
    assert r"\textbackslash{}input\{x\}\_50\% \textless{}b\textgreater{}\&" in latex
    rows = list(csv.reader(io.StringIO(csv_text)))
    assert rows[1][0] == "'" + names[0]
    assert np.isfinite(np.array([row[3:-2] for row in rows[1:]], float)).all()
    assert "<b>" not in megabench.compare("0.h5", "1.h5")._repr_html_() + megabench.load_result("1.h5")._repr_html_()


def test_compare_uses_largest_shared_gallery_size():
    for name, noise_std, sizes in (("a", 0.7, "10,100"), ("b", 1.5, "10,100,300")):
        megabench.run(*create_faces(0, 20, noise_std=noise_std), distractors=sizes, out=f"{name}.h5")
    for size, expected in ((None, 100), (10, 10)):
        actual = megabench.compare("a.h5", "b.h5", distractors=size).to_dict()
        assert actual["comparisons"][0]["distractors"] == expected
        assert actual == megabench.compare(*map(megabench.load_result, ("a.h5", "b.h5")), distractors=size).to_dict()
