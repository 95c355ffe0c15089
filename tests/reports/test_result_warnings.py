import csv
import json
from pathlib import Path

import numpy as np
import pytest
from helpers import create_faces, invoke_cli

import megabench

pytestmark = pytest.mark.filterwarnings("ignore::megabench.MegabenchWarning")


@pytest.fixture
def uneven_norm_warning_prefix():
    """Save the results of three models on one set, and return the start of the warning that only `uneven` has."""
    features, labels, _ = create_faces(0, 20)
    features /= np.linalg.norm(features, axis=1, keepdims=True)
    scale = np.random.default_rng(0).uniform(1, 1.8, (len(features), 1))
    for name, model_features in {"unit": features, "uneven": features * scale, "other": features[:, ::-1]}.items():
        np.savez(f"{name}.npz", features=model_features, labels=labels)
    Path("suite.toml").write_text('[benchmarks.A]\ncommand = "all-vs-all"\nfeatures = "{model}.npz"\nmetric = "l2"')
    results = megabench.suite("suite.toml", ["unit", "uneven", "other"], out="results").results
    assert not results["unit", "A"].metadata.warnings
    return results["uneven", "A"].metadata.warnings[0][:25]


@pytest.mark.parametrize(
    "command",
    [
        "table results",
        "compare results",
        "compare results/unit-A-all-vs-all.h5 results/uneven-A-all-vs-all.h5",
        "suite suite.toml --model unit --model uneven",
    ],
)
def test_command_shows_warning_in_every_format(uneven_norm_warning_prefix, command):
    outputs = {
        output_format: invoke_cli(*command.split(), "--format", output_format)
        for output_format in ("text", "markdown", "latex", "csv", "json")
    }
    for output_format in ("text", "markdown", "latex"):
        visible_lines = [line for line in outputs[output_format].splitlines() if not line.startswith("%")]
        assert any(f"Warning for uneven on A: {uneven_norm_warning_prefix}" in line for line in visible_lines)
    assert {entry["model"] for entry in json.loads(outputs["json"])["warnings"]} == {"uneven"}
    for row in csv.reader(outputs["csv"].splitlines()):
        assert any(uneven_norm_warning_prefix in cell for cell in row) == ("uneven" in row)


def test_report_shows_warning(uneven_norm_warning_prefix):
    assert (
        f'<p class="alert">Warning for uneven on A: {uneven_norm_warning_prefix}'
        in megabench.report("results").read_text()
    )


def test_table_and_compare_show_skipped_check():
    features, labels, _ = create_faces(0, 20)
    checked_result = megabench.all_vs_all(features, labels, name="checked")
    unchecked_result = megabench.all_vs_all(features, labels, name="unchecked", skip_check="reversed-scores")
    table = megabench.table(checked_result, unchecked_result)
    assert len(table.to_dict()["signatures"]) == 1
    for output in (table, megabench.compare(checked_result, unchecked_result)):
        assert "reversed-scores was skipped" in output.render("latex")
