"""Tests of the table reader, and of inferring column roles from names and structure."""

import re
from pathlib import Path

import numpy as np
import pandas
import pytest
import scipy.io
from helpers import create_faces, get_metric_sections, invoke_cli_json, raises_error

import megabench
from megabench import Features, MegabenchError
from megabench.io import text_reader
from megabench.io.text_reader import open_table
from megabench.io.text_syntax import NumberError, parse_numbers

UNROUNDED_FEATURES, LABELS, _ = create_faces(identity_count=8, dim=16, noise_std=1.0)
FEATURES = UNROUNDED_FEATURES.astype(float).round(4)
KEYS = [f"{label}/{row}.jpg" for row, label in enumerate(LABELS)]
FEATURE_FRAME = pandas.DataFrame(FEATURES).add_prefix("e")
KEYED_FEATURE_FRAME = pandas.DataFrame({"path": KEYS}).join(FEATURE_FRAME)
QUALITY = np.random.default_rng(0).uniform(20, 30, len(KEYS)).round(2)


@pytest.fixture(scope="module")
def expected_counts():
    return get_metric_sections(megabench.all_vs_all(FEATURES, LABELS))


def collect_suggested_values(flag_pattern, *arguments, **options):
    """Run `all_vs_all`, expect an error, and return each value that follows `flag_pattern` in its message."""
    with raises_error(flag_pattern) as error:
        megabench.all_vs_all(*arguments, **options)
    return [value.rstrip(";,") for value in re.findall(rf"{flag_pattern} (\S+)", error.value.command_line_message)]


def test_parse_numbers_rounds_as_python_does():
    values = np.random.default_rng(0).standard_normal(1000) * 10.0 ** np.arange(-20, 20).repeat(25)
    cells = list(map(repr, values.tolist()))
    assert parse_numbers(cells).tobytes() == values.tobytes()
    assert parse_numbers([f" {cell.replace('.', ',')}" for cell in cells]).tobytes() == values.tobytes()


@pytest.mark.parametrize("cell", ["1.5", "", "x", "3000000000"])
def test_parse_numbers_invalid_integer(cell):
    with pytest.raises(NumberError) as error:
        parse_numbers(["1", "2.0", cell], np.int32)
    assert error.value.index == 2


@pytest.mark.parametrize("block_characters", [7, 50, 1 << 20])
def test_read_columns_independent_of_block_size(block_characters, monkeypatch):
    rows = [[f"#{row}/é.jpg" if row % 9 == 0 else f"{row}/a b.jpg", f'x,\n"{row}'] for row in range(150)]
    text = pandas.DataFrame(rows, columns=["key", "note"]).to_csv(index=False, lineterminator="\n")
    Path("table.csv").write_text("Title\n" + text.replace("\n70/", "\n,\n# comment\n\n70/"), "utf-16")
    table = open_table(Path("table.csv"))
    monkeypatch.setattr(text_reader, "BLOCK_CHARACTERS", block_characters)
    assert table.header == ["key", "note"]
    assert table.read_columns() == [list(column) for column in zip(*rows, strict=True)]


def test_open_table_quoted_blank_row_below_title():
    Path("labels.csv").write_text('Run of May\n""\nlabel\n1\n2\n')
    assert open_table(Path("labels.csv")).read_columns() == [["1", "2"]]


def test_read_columns_preserves_quoted_missing_value():
    Path("scores.csv").write_text('score\n0.5\n""\n\n \n0.25\n')
    assert open_table(Path("scores.csv")).read_columns() == [["0.5", "", "0.25"]]


@pytest.mark.parametrize("seed", range(60))
def test_load_features_random_layout(seed):
    """With a header, every column order and CSV dialect gives the same features, keys and labels."""
    rng = np.random.default_rng(seed)
    label_format = rng.choice(["p{}", "#Ann {}", "Lee, Zoë {}", "O'Neil;{}", "00{}", 'a "{}"'])
    labels = [label_format.format(label) for label in LABELS]
    keys = [f"{label}/{row}.jpg" for row, label in enumerate(labels)]
    extra_columns = {"quality": QUALITY, "x1": 1.5, "x2": QUALITY, "camera": np.arange(len(keys)) % 3, "note": ""}
    table = FEATURE_FRAME.assign(
        path=keys, subject=labels, **{key: extra_columns[key] for key in extra_columns if rng.random() < 0.5}
    )
    table[rng.permutation(table.columns)].to_csv(
        "features.csv",
        sep=rng.choice(list(",;\t|")).item(),
        decimal=rng.choice(list(".,")).item(),
        index=bool(rng.integers(2)),
        quoting=int(rng.integers(2)),
        encoding=rng.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"]).item(),
    )
    actual = megabench.load_features("features.csv")
    np.testing.assert_array_equal(actual.features, FEATURES)
    assert (actual.keys, actual.labels) == (keys, labels)


@pytest.mark.parametrize("seed", range(60))
def test_load_features_random_headerless_layout(seed):
    """Without a header, a layout gives the same features or an error."""
    rng = np.random.default_rng(seed)
    table = FEATURE_FRAME.copy()
    for name, column in {"path": KEYS, "quality": QUALITY, "label": np.unique(LABELS, return_inverse=True)[1]}.items():
        if name == "path" or rng.random() < 0.5:
            inner_positions = [int(rng.integers(1, 16))] if name == "path" else []
            table.insert(int(rng.choice([0, len(table.columns), *inner_positions])), name, column)
    table.to_csv("features.csv", sep=rng.choice(list(",; \t")).item(), header=False, index=bool(rng.integers(2)))
    try:
        actual = megabench.load_features("features.csv").features
    except MegabenchError as error:
        assert "feature_columns=" in str(error)
        assert "quality" in table or "path" not in table.columns[[0, -1]]
    else:
        np.testing.assert_array_equal(actual, FEATURES)


@pytest.mark.parametrize("position", [1, 17])
def test_all_vs_all_unnamed_quality_column(position, expected_counts):
    table = KEYED_FEATURE_FRAME.copy()
    table.insert(position, "quality", QUALITY)
    table.to_csv("features.csv", header=False, index=False)
    feature_range, full_range = collect_suggested_values("--feature-columns", "features.csv", dim=16)
    assert get_metric_sections(megabench.all_vs_all("features.csv", feature_columns=feature_range)) == expected_counts
    assert (
        get_metric_sections(invoke_cli_json("all-vs-all", "features.csv", "--feature-columns", feature_range))
        == expected_counts
    )
    assert megabench.load_features("features.csv", feature_columns=full_range).features.shape[1] == 17


def test_all_vs_all_129_columns_suggest_feature_ranges():
    np.savetxt("features.txt", np.random.default_rng(0).standard_normal((len(LABELS), 129)))
    assert collect_suggested_values("--feature-columns", "features.txt", LABELS) == ["2:129", "1:129"]


def test_all_vs_all_two_numbered_column_series_suggest_feature_range(expected_counts):
    KEYED_FEATURE_FRAME.join(FEATURE_FRAME[::-1].reset_index(drop=True).add_prefix("other_")).to_csv("features.csv")
    [feature_range] = collect_suggested_values("--feature-columns", "features.csv")
    assert get_metric_sections(megabench.all_vs_all("features.csv", feature_columns=feature_range)) == expected_counts


def test_all_vs_all_gap_in_numbered_columns_suggests_feature_range():
    KEYED_FEATURE_FRAME.drop(columns="e7").to_csv("features.csv")
    [feature_range] = collect_suggested_values("--feature-columns", "features.csv")
    actual = megabench.load_features("features.csv", feature_columns=feature_range).features
    np.testing.assert_array_equal(actual, np.delete(FEATURES, 7, axis=1))


@pytest.mark.parametrize("column_range", [None, "e0:e15", "1:16"])
def test_load_features_sorts_numbered_columns_numerically(column_range):
    FEATURE_FRAME.sort_index(axis=1).to_csv("features.csv", index=False)
    for source in ("features.csv", FEATURE_FRAME.sort_index(axis=1)):
        np.testing.assert_array_equal(megabench.load_features(source, feature_columns=column_range).features, FEATURES)


def test_load_features_range_of_numeric_names():
    pandas.DataFrame(FEATURES).to_csv("features.csv", index=False)
    name_range, position_range = collect_suggested_values(
        "--feature-columns(?= column)", "features.csv", LABELS, feature_columns="2:9"
    )
    for column_range, expected in ((name_range, FEATURES[:, 2:10]), (position_range, FEATURES[:, 1:9])):
        actual = megabench.load_features("features.csv", feature_columns=column_range).features
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    ("source", "column_range"), [(FEATURES, "1:8"), (FEATURE_FRAME, "e3:e99"), (FEATURE_FRAME, "e9:e3")]
)
def test_load_features_inapplicable_range(source, column_range):
    with raises_error(f"--feature-columns {column_range}"):
        megabench.load_features(source, feature_columns=column_range)


@pytest.mark.parametrize("filename", ["table.csv", "table.npz"])
def test_all_vs_all_two_label_columns(filename, expected_counts):
    columns = {"path": KEYS, "person_id": LABELS, "label": np.arange(len(KEYS)) % 2}
    pandas.DataFrame(columns).to_csv("table.csv", index=False)
    np.savez("table.npz", features=FEATURES, **columns)
    arguments = ("table.npz",) if filename == "table.npz" else ("table.npz", filename)
    _, label_source = collect_suggested_values("--labels", *arguments)
    assert get_metric_sections(megabench.all_vs_all("table.npz", label_source)) == expected_counts
    assert get_metric_sections(invoke_cli_json("all-vs-all", "table.npz", "--labels", label_source)) == expected_counts


@pytest.mark.parametrize("option", ["attributes", "sessions"])
def test_all_vs_all_keyed_table_and_keyless_features(option):
    sessions = ["a", "b"] * (len(KEYS) // 2)
    pandas.DataFrame({"key": KEYS, "session": sessions}).to_csv("table.csv", index=False)
    [key_source] = collect_suggested_values("pass --keys", FEATURES, LABELS, **{option: "table.csv"})
    expected = megabench.all_vs_all(Features(FEATURES, KEYS), LABELS, **{option: "table.csv"})
    assert get_metric_sections(
        megabench.all_vs_all(FEATURES, LABELS, keys=key_source, **{option: "table.csv"})
    ) == get_metric_sections(expected)


def test_load_features_finds_keys_in_any_column():
    keys = [f"sample{row}" for row in range(len(LABELS))]
    pandas.DataFrame({"site": "north", "label": LABELS, "sample": keys})[::-1].to_csv("table.csv", index=False)
    assert megabench.load_features(Features(FEATURES, keys), labels="table.csv").labels == LABELS


def test_all_vs_all_groups_of_dates():
    dates = 20240101 + np.arange(len(LABELS)) % 25
    result = megabench.all_vs_all(FEATURES, LABELS, attributes=pandas.DataFrame({"date": dates}), threshold=0.3)
    groups = [entry["group"] for entry in result.to_dict()["groups"]]
    assert (len(groups), groups[0]) == (5, "20240101 to 20240104")


@pytest.mark.parametrize(("file_prefix", "variable_prefix"), [("probe", "probe"), ("gallery_match", "gallery")])
@pytest.mark.parametrize("has_array_selector", [False, True])
def test_load_features_tinyface_list_as_labels(real_data, file_prefix, variable_prefix, has_array_selector):
    path = real_data / "tinyface" / f"{file_prefix}_img_ID_pairs.mat"
    variables = scipy.io.loadmat(path, simplify_cells=True, spmatrix=False)
    keys, identities = variables[f"{variable_prefix}_set"][::-1].tolist(), variables[f"{variable_prefix}_ids"][::-1]
    labels = f"{path}:{variable_prefix}_ids" if has_array_selector else path
    actual = megabench.load_features(Features(np.ones((len(keys), 2)), keys), labels=labels).labels
    assert actual == list(map(str, identities))
