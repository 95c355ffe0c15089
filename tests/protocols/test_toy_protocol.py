"""Tests that one module gives a protocol its command, Python function, suite entry, table, plot and report."""

import runpy
from pathlib import Path

import pytest
from helpers import create_faces, invoke_cli, invoke_cli_json

import megabench
from megabench import registry

EXPECTED_PAIR_COUNT = 4 * 120 - 10  # with a window of 4


@pytest.fixture(autouse=True)
def _register_toy_protocol():
    runpy.run_path(Path(__file__).with_name("toy_protocol.py"))
    for name, noise_std in (("good", 0.5), ("poor", 2)):
        features, labels, _ = create_faces(identity_count=30, images_per_identity=4, noise_std=noise_std)
        megabench.pack(features, f"{name}.h5", labels=labels)
    yield
    del registry._commands["sliding-window"]


def test_toy_protocol_has_command_and_function():
    result = megabench.sliding_window("good.h5", window=4)
    [entry] = result.to_dict()["verification"]
    assert entry["genuine_pairs"] + entry["impostor_pairs"] == EXPECTED_PAIR_COUNT
    assert invoke_cli_json("sliding-window", "--probes", "good.h5", "--window", "4") == result.to_dict()
    assert megabench.load_result("results").to_dict() == result.to_dict()
    assert "window: How many later images to compare. Default: 8." in megabench.sliding_window.__doc__
    assert "How many later images to compare." in invoke_cli("sliding-window", "--help")


def test_toy_protocol_has_suite_entry_table_plot_and_report():
    Path("suite.toml").write_text('[benchmarks.toy]\ncommand = "sliding-window"\nprobes = "{model}.h5"\nwindow = 4')
    suite = megabench.suite("suite.toml", ["good", "poor"], out="results")
    assert suite.figures()["good/toy/tar@0.1"] > suite.figures()["poor/toy/tar@0.1"]
    assert {cell["figure"] for cell in megabench.table("results").to_dict()["cells"]} == {"tar@0.1"}
    assert "roc" in megabench.plot("results", out=None)
    assert "protocol:window4" in megabench.report("results").read_text(encoding="utf-8")
