"""Tests of when results of pair lists without image keys count as the same test set."""

from pathlib import Path

import numpy as np
import pytest
from helpers import invoke_cli, invoke_cli_json, raises_error

import megabench

pytestmark = pytest.mark.filterwarnings("ignore::megabench.MegabenchWarning")

IS_GENUINE = np.tile(np.repeat([True, False], 5), 10)


def run_pairs(seed, **options):
    scores = IS_GENUINE + np.random.default_rng(seed).normal(0, 0.4, len(IS_GENUINE))
    return megabench.pairs(scores=scores, **{"name": f"model{seed}"} | options)


def get_test_sets(summary):
    return {cell["test_set"] for cell in summary["cells"]}


def test_table_separates_unnamed_keyless_lists():
    results = [run_pairs(seed, labels=IS_GENUINE) for seed in (0, 1)]
    table = megabench.table(results)
    assert get_test_sets(table.to_dict()) == {"100 pairs (1)", "100 pairs (2)"}
    assert "--test-set" in table.render()
    assert "nothing shows that they are one list" in megabench.compare(results).render()


def test_table_joins_keyless_lists_with_same_name():
    results = [run_pairs(seed, labels=IS_GENUINE, test_set="LFW") for seed in (0, 1)]
    assert get_test_sets(megabench.table(results).to_dict()) == {"LFW"}


def test_table_separates_renamed_keyless_lists():
    results = [run_pairs(seed, labels=IS_GENUINE).renamed(test_set=name) for seed, name in enumerate(["LFW", "AgeDB"])]
    assert get_test_sets(megabench.table(results).to_dict()) == {"LFW", "AgeDB"}


@pytest.mark.parametrize("option", ["list", "labels"])
def test_compare_rejects_keyless_lists_until_renamed(option):
    for seed, name in enumerate(["lfw", "agedb"]):
        np.save(f"{name}.npy", IS_GENUINE)
        run_pairs(seed, out="results", **{option: f"{name}.npy"})
    assert len(get_test_sets(invoke_cli_json("table", "results"))) == 2
    with raises_error(r"named lfw.* and agedb.*rename FILE --test-set NAME"):
        invoke_cli("compare", "results")
    for path in sorted(Path("results").glob("*.h5")):
        invoke_cli("rename", path, "--test-set", "lfw")
    assert get_test_sets(invoke_cli_json("table", "results")) == {"lfw"}
    assert invoke_cli_json("compare", "results")["comparisons"]


def test_plot_separates_unnamed_keyless_lists():
    results = [run_pairs(seed, labels=IS_GENUINE) for seed in (0, 1)]
    assert len(megabench.plot(results, out=None, plots="roc")) == 2
