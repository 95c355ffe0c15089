import os
import shlex
import shutil
from pathlib import Path

import cv2
import h5py
import numpy as np
import pytest
from helpers import FIXTURES_DIRECTORY, create_faces, invoke_cli, raises_error

import megabench
from megabench.io.provenance import Provenance
from megabench.results.discovery import load_results

pytestmark = pytest.mark.filterwarnings("ignore::megabench.MegabenchWarning")

IDENTITY_COUNTS = {"zeta": 12, "alpha": 14, "mid": 16}
SUITE_TOML = "".join(
    f'benchmarks.{name} = {{command = "all-vs-all", features = "{{model}}/{name}.h5"}}\n' for name in IDENTITY_COUNTS
)


def write_features(path, test_set, noise_std):
    features, labels, _ = create_faces(0, IDENTITY_COUNTS[test_set], noise_std=noise_std)
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).unlink(missing_ok=True)
    megabench.pack(features, path, labels=labels)


def run_and_save_result(path, test_set, noise_std, **options):
    write_features(path, test_set, noise_std)
    return megabench.all_vs_all(path, test_set=test_set, out="results", **options)


def run_suite(weak_model_noise_std=2.0):
    Path("suite.toml").write_text(SUITE_TOML)
    for test_set in IDENTITY_COUNTS:
        write_features(f"weak/{test_set}.h5", test_set, weak_model_noise_std)
        write_features(f"strong/{test_set}.h5", test_set, 0.8)
    return megabench.suite("suite.toml", ["weak", "strong"], out="results")


@pytest.mark.parametrize("path_pattern", ["{test_set}_{model}.h5", "{model}/{test_set}.h5"])
def test_table_suggests_renames_that_join_rows(path_pattern):
    for test_set in IDENTITY_COUNTS:
        for model, noise_std in (("arc", 1.0), ("net", 2.0)):
            run_and_save_result(path_pattern.format(test_set=test_set, model=model), test_set, noise_std)
    table = megabench.table("results")
    assert len(table.to_dict()["models"]) == 6
    assert "rename" not in table.render("latex").partition(r"\begin")[2]
    assert "name='arc')" in repr(table)
    assert "--name" not in table._repr_html_()
    for command in table.to_dict()["renames"]:
        invoke_cli(*shlex.split(command)[1:])
    joined_table = megabench.table("results", figures="rank@1").to_dict()
    assert (joined_table["models"], len(joined_table["cells"]), "renames" in joined_table) == (["arc", "net"], 6, False)


def test_table_joins_rows_by_recorded_model():
    for test_set in IDENTITY_COUNTS:
        for model, noise_std in (("arc", 1.0), ("net", 2.0)):
            path = f"{test_set}_{noise_std}.h5"
            write_features(path, test_set, noise_std)
            with h5py.File(path, "r+") as file:
                file.attrs.update(Provenance(model, model, "{}").to_attributes())
            megabench.all_vs_all(path, out="results")
    table = megabench.table("results", figures="rank@1").to_dict()
    assert (table["models"], len(table["cells"])) == (["arc", "net"], 6)


def test_table_omits_superseded_result():
    earlier_result = run_and_save_result("arc.h5", "mid", 2.0)
    os.utime(earlier_result.path, (0, 0))
    later_result = run_and_save_result("arc.h5", "mid", 1.0)
    for sources in (["results"], []):
        [cell] = megabench.table(*sources, figures="rank@1").to_dict()["cells"]
        assert (cell["model"], cell["value"]) == ("arc", later_result.figures()["rank@1"])
    assert len(megabench.table(earlier_result.path, later_result.path).to_dict()["models"]) == 2
    megabench.rename(earlier_result.path, name="before")
    assert megabench.table("results").to_dict()["models"] == ["arc", "before"]


def test_table_keeps_run_with_different_score_metric():
    run_and_save_result("arc.h5", "mid", 1.0)
    run_and_save_result("arc.h5", "mid", 1.0, metric="l2")
    assert len(megabench.table("results", figures="rank@1").to_dict()["cells"]) == 2


def test_table_of_suite_directory_equals_latest_suite():
    run_suite()
    latest_suite = run_suite(weak_model_noise_std=1.5)
    assert len(list(Path("results").glob("*.h5"))) == 9
    assert megabench.table("results").to_dict()["cells"] == latest_suite.to_dict()["cells"]
    assert list(megabench.table("results").to_dict()["signatures"]) == list(IDENTITY_COUNTS)
    assert megabench.table(latest_suite.results).to_dict()["cells"] == latest_suite.to_dict()["cells"]


def test_compare_suite_directory_within_each_test_set():
    results = run_suite().results
    expected = [
        entry | {"test_set": name}
        for name in IDENTITY_COUNTS
        for entry in megabench.compare(results["weak", name], results["strong", name]).to_dict()["comparisons"]
    ]
    assert megabench.compare("results").to_dict()["comparisons"] == expected
    entries = megabench.compare("results", baseline="weak", figures="rank@1").to_dict()["comparisons"]
    assert [(entry["test_set"], entry["b"]) for entry in entries] == [(name, "weak") for name in IDENTITY_COUNTS]
    assert "alpha: Paired differences" in invoke_cli("compare", "results")


def test_result_functions_take_dict_of_results():
    results = {"first": run_and_save_result("a.h5", "mid", 1.0), "second": run_and_save_result("b.h5", "mid", 2.0).path}
    assert megabench.table(results).to_dict()["models"] == ["first", "second"]
    assert megabench.compare(results, baseline="second").to_dict()["reference"] == "second"
    [figure] = megabench.plot(results, plots="cmc", out=None).values()
    assert [text.get_text() for text in figure.legends[0].get_texts()][:2] == ["first", "second"]
    with raises_error("got float"):
        megabench.table({"first": 0.5})


def test_suite_name_option_names_callable_model():
    images = np.random.default_rng(0).integers(0, 255, (4, 112, 112, 3), np.uint8)

    for index in range(12):
        Path(f"faces/{index % 4}").mkdir(parents=True, exist_ok=True)
        cv2.imwrite(f"faces/{index % 4}/{index}.png", images[index % 4] ^ index)
    Path("suite.toml").write_text('benchmarks.own = {command = "all-vs-all", features = "faces"}')

    def embed(batch):
        return np.asarray(batch).reshape(len(batch), -1)[:, :64]

    suite_result = megabench.suite("suite.toml", embed, name="epoch3")
    assert suite_result.to_dict()["models"] == ["epoch3"]
    assert suite_result.figures()["own/tar@1e-1"] == suite_result.figures()["own/tar@0.1"]
    with raises_error("--name epoch3 needs exactly one --model"):
        megabench.suite("suite.toml", [embed, embed], name="epoch3")


def test_table_reads_generator_of_results_with_different_sizes():
    probes, labels, gallery = create_faces()
    megabench.identify(probes, labels, gallery, name="unrelated", out="results")
    for name, sizes in (("a", [10, 100]), ("b", [10])):
        megabench.identify(probes, labels, gallery, name=name, distractors=sizes, out=f"saved/{name}.h5")
    assert {cell["model"] for cell in megabench.table(Path("saved").glob("*.h5")).to_dict()["cells"]} == {"a", "b"}
    with raises_error("list of results is empty"):
        megabench.table([])


def test_load_results_includes_results_beside_devkit_files():
    Path("saved").mkdir()
    shutil.copy(next(FIXTURES_DIRECTORY.glob("stale-matches/cmc_*.json")), "saved")
    devkit_names = [result.name for result in load_results(Path("saved"))]
    megabench.identify(*create_faces(), name="other", out="saved")
    assert [result.name for result in load_results(Path("saved"))] == [*devkit_names, "other"]


def test_model_name_of_features_in_parent_directory(monkeypatch):
    probes, labels, gallery = create_faces()
    Path("r50/work").mkdir(parents=True)
    np.save("r50/features.npy", probes)
    monkeypatch.chdir("r50/work")
    assert megabench.identify("../features.npy", labels, gallery).name == "r50"


def test_compare_baseline_is_one_result(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    result_a, result_b = (
        megabench.identify(*create_faces(noise_std=noise_std), name=name, out=f"~/saved/{name}.h5")
        for name, noise_std in (("a", 0.8), ("b", 1.2))
    )
    comparisons = megabench.compare("~/saved", baseline=result_a, figures="rank@1").to_dict()["comparisons"]
    assert [(entry["a"], entry["b"]) for entry in comparisons] == [("b", "a")]
    with raises_error("holds several results"):
        megabench.compare(result_b, baseline="~/saved")
