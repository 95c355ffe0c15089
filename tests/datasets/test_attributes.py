from pathlib import Path

import numpy as np
import pytest
from helpers import FIXTURES_DIRECTORY, invoke_cli_json, raises_error

import megabench
from megabench.datasets.attributes import read_attributes
from megabench.io.keys import Keys


def run_breakdown(case, attributes_filename):
    """Return the groups of each attribute for a fixture case, after asserting that the CLI and the Python API agree."""
    case = FIXTURES_DIRECTORY / "cases" / case
    result = megabench.all_vs_all(case / "features.npz", out="r.h5")
    actual = megabench.breakdown(result, case / attributes_filename, far=0.1).to_dict()["attributes"]
    assert (
        invoke_cli_json("breakdown", "r.h5", "--attributes", case / attributes_filename, "--far", 0.1)["attributes"]
        == actual
    )
    return actual


def read_attributes_from_text(text):
    Path("table.csv").write_text(text)
    attributes = read_attributes(Path("table.csv"), Keys(["a.jpg", "b.jpg", "c.jpg"], "keys"), ["ann", "ann", "bob"])
    return {name: list(values) for name, values in attributes.items()}


def test_read_attributes_single_attribute():
    sites = run_breakdown("one-attribute", "one.csv")["site"]
    assert [(site["group"], site["probes"], site["rank_1"]) for site in sites] == [("north", 16, 1), ("south", 16, 1)]


def test_read_attributes_na_among_numbers_is_blank():
    age_groups = run_breakdown("attribute-na", "na.csv")["age"]
    assert age_groups == run_breakdown("attribute-na", "blank.csv")["age"]
    assert [age_group["probes"] for age_group in age_groups] == [7, 6, 6, 6, 6, 1]


@pytest.mark.parametrize("missing_marker", ["N/A", "#N/A", "null", "?", "-", "Unknown"])
def test_read_attributes_missing_value_markers(missing_marker):
    ages = [missing_marker, *(f"{age},5" for age in range(30))]
    [actual] = read_attributes(ages, None, np.arange(31)).values()
    assert (actual[0], actual[1], len(set(actual))) == ("(blank)", "0.5 to 5.5", 6)


def test_read_attributes_na_region_is_a_group():
    assert read_attributes_from_text("key,region\na.jpg,NA\nb.jpg,EU\nc.jpg,eu") == {"region": ["NA", "EU", "EU"]}


def test_read_attributes_ignores_index_and_labels():
    assert read_attributes_from_text(",path,id,class\n0,c.jpg,2,y\n1,a.jpg,1,x\n2,b.jpg,1,y") == {
        "class": ["x", "y", "y"]
    }


@pytest.mark.parametrize("text", ["key\na.jpg\nb.jpg\nc.jpg", "key,label\na.jpg,1\nb.jpg,1\nc.jpg,2"])
def test_read_attributes_rejects_table_without_attributes(text):
    with raises_error("has no attribute"):
        read_attributes_from_text(text)


@pytest.mark.parametrize(
    ("text_value", "expected_group"), [("#VALUE!", "(blank)"), ("n.a.", "(blank)"), ("90+", "90+")]
)
def test_read_attributes_text_in_numeric_column_preserves_quintiles(text_value, expected_group):
    ages = [text_value, *map(str, range(20, 50))]
    [groups] = read_attributes(ages, None, ["Ann"] * len(ages)).values()
    assert list(dict.fromkeys(groups)) == [expected_group, "20 to 25", "26 to 31", "32 to 37", "38 to 43", "44 to 49"]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (np.linspace(16.5636123, 29.9045123, 50), "16.6 to 19"),
        (np.linspace(1.2345e-4, 9.8765e-4, 50), "0.000123 to 0.000282"),
        (np.r_[np.linspace(0.1234, 0.5678, 49), 1e6], "0.1 to 0.2"),
    ],
)
def test_read_attributes_rounds_numeric_ranges(values, expected):
    [groups] = read_attributes(values.tolist(), None, ["a"] * 50).values()
    assert (groups[0], len(set(groups))) == (expected, 5)


def test_read_attributes_splits_dominant_maximum():
    groups = read_attributes([100] * 130 + list(range(50, 80)), None, ["a"] * 160)["column 1"]
    assert set(groups) == {"50 to 79", "100 to 100"}


def test_read_attributes_merges_integer_and_float_spellings():
    assert read_attributes(["1", "1.0", "2"], None, ["a"] * 3)["column 1"].tolist() == ["1", "1", "2"]
