"""Tests of score matrices as pandas, R and spreadsheets write them, and of the input checks that they share with
features.
"""

import shutil
from pathlib import Path

import numpy as np
import pandas
import pytest
from helpers import (
    FIXTURES_DIRECTORY,
    create_faces,
    create_probe_keys,
    get_metric_sections,
    invoke_cli_json,
    raises_error,
)

import megabench
from megabench import MegabenchError
from megabench.io.text_matrices import read_text_matrix

CASES_DIRECTORY = FIXTURES_DIRECTORY / "cases"
FEATURES, LABELS, _ = create_faces(noise_std=1.3)
KEYS = create_probe_keys(LABELS)
SCORES = np.round(FEATURES.astype(float) @ FEATURES.T.astype(float), 3)
PROBE_ROWS, ENROLLED_ROWS = slice(0, None, 2), slice(1, None, 2)


def compute_matrix_counts(matrix, labels=LABELS, **options):
    """Return the counts of `all_vs_all` for the score matrix `matrix`."""
    return get_metric_sections(megabench.all_vs_all(matrix, labels, matrix="scores", **options))


@pytest.mark.parametrize(
    ("matrix_path", "matrix_type", "labels_path"),
    [
        ("pandas-matrix/scores.csv", "scores", "pandas-matrix/labels.csv"),
        ("pandas-matrix/distances.csv", "distances", "pandas-matrix/labels.csv"),
        ("pandas-matrix/scores.csv", "scores", "pandas-matrix/labels_indexed.csv"),
        ("pandas-matrix/features.npy", None, "pandas-matrix/labels.csv"),
        ("named-matrix/named.csv", "scores", "named-matrix/labels.txt"),
        ("named-matrix/na_diagonal.csv", "scores", "named-matrix/labels.txt"),
        ("named-matrix/excel_na.csv", "scores", "named-matrix/labels.txt"),
    ],
)
def test_load_matrix_published_layouts(matrix_path, matrix_type, labels_path):
    actual = invoke_cli_json(
        "all-vs-all",
        CASES_DIRECTORY / matrix_path,
        "--labels",
        CASES_DIRECTORY / labels_path,
        *(["--matrix", matrix_type] if matrix_type else []),
    )
    assert get_metric_sections(
        megabench.all_vs_all(CASES_DIRECTORY / matrix_path, CASES_DIRECTORY / labels_path, matrix=matrix_type)
    ) == get_metric_sections(actual)
    [identification], [verification] = actual["identification"], actual["verification"]
    assert (identification["trials"], identification["ranks"][0]["hits"], verification["impostor_pairs"]) == (
        32,
        32,
        224,
    )
    assert [point["true_accepts"] for point in verification["points"] if point["far"] == 0.01] == [31]


@pytest.mark.parametrize("has_index", [True, False])
@pytest.mark.parametrize("has_header", [True, False])
@pytest.mark.parametrize("csv_options", [{}, {"sep": ";", "decimal": ","}, {"sep": "\t", "na_rep": "NA"}])
@pytest.mark.parametrize("names", [None, KEYS, range(1, 41)])
@pytest.mark.parametrize("values", [SCORES, SCORES.astype(int), SCORES + np.diag([np.nan] * 40), SCORES[:, :39]])
def test_read_text_matrix_pandas_headers(has_index, has_header, csv_options, names, values):
    frame = pandas.DataFrame(values, names, names and names[: values.shape[1]])
    frame.to_csv("scores.csv", index=has_index, header=has_header, **csv_options)
    actual = read_text_matrix(Path("scores.csv"))
    np.testing.assert_array_equal(actual.values, values)
    assert actual.row_names == (KEYS if has_index and names == KEYS else None)


@pytest.mark.parametrize(
    "text",
    [
        '"","V1","V2"\n"1",NA,0.5\n"2",0.25,NA\n',
        '"V1" "V2"\n"1" NA 0.5\n"2" 0.25 NA\n',
        "a b\na nan 0.5\nb 0.25 nan\n",
        "My scores,,\nid,a,b\na,,0.5\nb,0.25,\n",
    ],
)
def test_read_text_matrix_r_and_manual_layouts(text):
    Path("scores.txt").write_text(text)
    np.testing.assert_array_equal(read_text_matrix(Path("scores.txt")).values, [[np.nan, 0.5], [0.25, np.nan]])


def test_read_text_matrix_consecutive_scores_are_not_header():
    distances = np.abs(np.arange(5) - np.arange(5)[:, None])
    np.savetxt("distances.txt", distances, "%d")
    np.testing.assert_array_equal(read_text_matrix(Path("distances.txt")).values, distances)


@pytest.mark.parametrize("names", [KEYS, LABELS, list(map(int, LABELS))])
def test_load_matrix_labels_from_names(names):
    pandas.DataFrame(SCORES, names, names).to_csv("scores.csv")
    assert compute_matrix_counts("scores.csv", None) == compute_matrix_counts(SCORES)


def test_all_vs_all_named_matrix_with_label_level():
    keys = [f"{label}/video{row % 2}/{row}.jpg" for row, label in enumerate(LABELS)]
    assert compute_matrix_counts(pandas.DataFrame(SCORES, keys, keys), None, label_level=1) == compute_matrix_counts(
        SCORES
    )
    two_set_frame = pandas.DataFrame(SCORES[PROBE_ROWS, ENROLLED_ROWS], keys[PROBE_ROWS], keys[ENROLLED_ROWS])
    assert compute_matrix_counts(two_set_frame, None, label_level=1) == compute_matrix_counts(
        two_set_frame.to_numpy(), LABELS[PROBE_ROWS], column_labels=LABELS[ENROLLED_ROWS]
    )


def test_read_text_matrix_rejects_total_row():
    frame = pandas.DataFrame(SCORES, KEYS, KEYS)
    frame.loc["Total"] = frame.sum()
    frame.to_csv("scores.csv")
    with raises_error("'Total'"):
        read_text_matrix(Path("scores.csv"))


def test_load_matrix_matches_columns_by_name():
    frame = pandas.DataFrame(SCORES, KEYS, KEYS).iloc[:, ::-1]
    frame.to_csv("scores.csv")
    assert compute_matrix_counts("scores.csv") == compute_matrix_counts(frame) == compute_matrix_counts(SCORES)


def test_load_matrix_columns_with_different_keys_are_enrolled():
    pandas.DataFrame(SCORES[PROBE_ROWS, ENROLLED_ROWS], KEYS[PROBE_ROWS], KEYS[ENROLLED_ROWS]).to_csv("scores.csv")
    assert compute_matrix_counts("scores.csv", None) == compute_matrix_counts(
        SCORES[PROBE_ROWS, ENROLLED_ROWS], LABELS[PROBE_ROWS], column_labels=LABELS[ENROLLED_ROWS]
    )


@pytest.mark.parametrize("filename", ["genuine.txt", "two_column.txt", "triples.txt"])
def test_load_matrix_score_list_suggests_pairs(filename):
    with raises_error("megabench pairs"):
        compute_matrix_counts(CASES_DIRECTORY / "score-lists" / filename, None)


def test_load_matrix_genuine_diagonal_suggests_column_labels():
    scores, labels = CASES_DIRECTORY / "diagonal-matrix/scores.txt", CASES_DIRECTORY / "diagonal-matrix/ids.txt"
    with raises_error("--column-labels"):
        compute_matrix_counts(scores, labels)
    actual = compute_matrix_counts(scores, labels, column_labels=labels)
    assert (actual["identification"][0]["ranks"][0]["hits"], actual["verification"][0]["impostor_pairs"]) == (8, 56)
    command = ("all-vs-all", scores, "--matrix", "scores", "--labels", labels)
    with raises_error("--column-labels"):
        invoke_cli_json(*command)
    assert get_metric_sections(invoke_cli_json(*command, "--column-labels", labels)) == get_metric_sections(actual)


def test_load_matrix_detects_text_format_by_content():
    shutil.copy(CASES_DIRECTORY / "named-matrix/na_diagonal.csv", "scores.dat")
    assert (
        compute_matrix_counts("scores.dat", CASES_DIRECTORY / "named-matrix/labels.txt")["identification"][0]["ranks"][
            0
        ]["hits"]
        == 32
    )


def test_load_matrix_genuine_diagonal_with_several_mates():
    features, labels, _ = create_faces(images_per_identity=6)
    with raises_error("--column-labels"):
        compute_matrix_counts(features[PROBE_ROWS] @ features[ENROLLED_ROWS].T, labels[PROBE_ROWS])


@pytest.mark.parametrize(
    ("matrix", "labels", "column_labels", "message"),
    [
        (SCORES, LABELS, LABELS, "each would match itself"),
        (pandas.DataFrame(SCORES[:20], KEYS[:20], KEYS), None, None, "both its rows and its columns"),
        (SCORES[:2, :3], ["ann", "bob"], ["Ann", "bob", "cy"], "differ only in case"),
        (SCORES[:2, :3], ["ann", "bob"], ["ann", "", "cy"], "blank or missing"),
        (SCORES[:2, :3], ["1", "2"], ["001", "002", "003"], "No row .* has the label of a column"),
        (pandas.DataFrame(SCORES[:2, :2], ["a/1.jpg"] * 2), None, None, "duplicate keys"),
    ],
)
def test_load_matrix_runs_input_checks(matrix, labels, column_labels, message):
    with raises_error(message):
        compute_matrix_counts(matrix, labels, column_labels=column_labels)


@pytest.mark.parametrize("extract_triangle", [np.triu, np.tril])
def test_load_matrix_symmetrises_triangular_matrix(extract_triangle):
    assert compute_matrix_counts(extract_triangle(SCORES)) == compute_matrix_counts(SCORES)


def test_all_vs_all_rejects_distances_passed_as_scores():
    with raises_error(r"--matrix distances.*--skip-check reversed-scores"):
        compute_matrix_counts(-SCORES)
    with raises_error(r"--matrix distances.*--skip-check reversed-scores"):
        compute_matrix_counts(
            -SCORES[PROBE_ROWS, ENROLLED_ROWS], LABELS[PROBE_ROWS], column_labels=LABELS[ENROLLED_ROWS]
        )


@pytest.mark.parametrize("fill_value", [0, np.nan])
def test_load_matrix_unscored_image_fails(fill_value):
    scores = SCORES.copy()
    scores[3] = scores[:, 3] = fill_value
    with raises_error("1 without scores: row 3"):
        compute_matrix_counts(scores)
    is_retained = np.arange(40) != 3
    assert compute_matrix_counts(scores, failed="skip") == compute_matrix_counts(
        SCORES[np.ix_(is_retained, is_retained)], np.array(LABELS)[is_retained]
    )
    [miss_entry], [skip_entry] = (
        compute_matrix_counts(scores, failed=policy)["identification"] for policy in ("miss", "skip")
    )
    assert (miss_entry["trials"], miss_entry["ranks"][0]["hits"]) == (40, skip_entry["ranks"][0]["hits"])


def test_load_matrix_skips_failed_rows_and_columns():
    scores = SCORES[PROBE_ROWS, ENROLLED_ROWS].copy()
    scores[0] = scores[:, 0] = np.nan
    expected = compute_matrix_counts(scores[1:, 1:], LABELS[PROBE_ROWS][1:], column_labels=LABELS[ENROLLED_ROWS][1:])
    assert (
        compute_matrix_counts(scores, LABELS[PROBE_ROWS], column_labels=LABELS[ENROLLED_ROWS], failed="skip")
        == expected
    )


def test_read_text_matrix_corrupt_files():
    rng = np.random.default_rng(0)
    content = pandas.DataFrame(SCORES[:4, :4], KEYS[:4], KEYS[:4]).to_csv().encode()
    rejected_count = 0
    for _ in range(400):
        index = rng.integers(len(content))
        inserted_bytes = rng.choice([b"", b"\n", b",", b";", b'"', b"\0", b"\xff", b"NA", b" "])
        Path("scores.csv").write_bytes(content[:index] + inserted_bytes + content[index + rng.choice([0, 1, 5, 999]) :])
        try:
            assert read_text_matrix(Path("scores.csv")).values.ndim == 2
        except MegabenchError:
            rejected_count += 1
    assert 0 < rejected_count < 400


def test_all_vs_all_matrix_eer_at_impostor_score():
    scores, labels = CASES_DIRECTORY / "eer-corner/scores.csv", CASES_DIRECTORY / "eer-corner/ids.txt"
    actual = invoke_cli_json("all-vs-all", scores, "--matrix", "scores", "--labels", labels, "--column-labels", labels)
    assert (
        actual["verification"][0]["eer"]
        == compute_matrix_counts(scores, labels, column_labels=labels)["verification"][0]["eer"]
    )
    assert megabench.all_vs_all(scores, labels, matrix="scores", column_labels=labels).figures()["eer"] == 0.25
