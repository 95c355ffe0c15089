"""The benchmarks' inputs can be written, and their baselines give megabench's counts."""

import importlib

import baselines
import benchmark
import benchmark_inputs
import pytest

import megabench

pytestmark = pytest.mark.filterwarnings("ignore::megabench.MegabenchWarning")


@pytest.mark.parametrize("name", ["benchmark_extraction", "benchmark_index", "benchmark_gpu"])
def test_benchmark_script_imports(name):
    assert callable(importlib.import_module(name).main)


def test_benchmark_refers_only_to_existing_baselines():
    commands = [command for cases in benchmark.CASES_BY_GROUP.values() for _, commands in cases for command in commands]
    names = {command.arguments[1] for command in commands if command.arguments[0].endswith("baselines.py")}
    assert names and all(hasattr(baselines, name) for name in names)


def test_rank_one_baseline_equals_identify():
    benchmark_inputs.write_input("small")
    result = megabench.identify("small/probes.npz", None, "small/gallery.npy", distractors="all", intervals=False)
    expected = result.to_dict()["identification"][0]["ranks"][0]["hits"]
    assert baselines.compute_rank_one("small/probes.npz", "small/gallery.npy")["hits"] == pytest.approx(expected, abs=2)


def test_all_pairs_baseline_equals_all_vs_all():
    benchmark_inputs.write_input("even-2500")
    result = megabench.all_vs_all("even-2500/set.npz", templates="single", far=1e-5, intervals=False)
    [point] = result.to_dict()["verification"][0]["points"]
    assert baselines.compute_all_pairs_tar("even-2500/set.npz", "1e-5")["true_accepts"] == point["true_accepts"]
