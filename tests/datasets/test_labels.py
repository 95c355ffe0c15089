"""Tests of which source provides the labels when there are several possible sources."""

from pathlib import Path

import numpy as np
import pandas
import pytest
from helpers import (
    FIXTURES_DIRECTORY,
    create_faces,
    create_probe_keys,
    get_metric_sections,
    invoke_cli,
    invoke_cli_json,
    raises_error,
)

import megabench
from megabench import Features

PROBES, LABELS, GALLERY = create_faces()
KEYS = create_probe_keys(LABELS)


def write_columns(filename, *columns, header=None):
    Path(filename).write_text("\n".join(([header] if header else []) + list(map(" ".join, zip(*columns, strict=True)))))
    return filename


def test_find_labels_rejects_two_possible_label_columns():
    case_directory = FIXTURES_DIRECTORY / "cases/space-columns"
    with raises_error(r"column 2 \(0\), column 3 \(0\).*select it"):
        invoke_cli("all-vs-all", case_directory / "features.npz", "--labels", case_directory / "list.txt")
    with raises_error(r"column 2 \(0\), column 3 \(0\).*select it"):
        megabench.all_vs_all(case_directory / "features.npz", case_directory / "list.txt")


@pytest.mark.parametrize("column", ["2", "column 2"])
def test_find_labels_column_by_number(column):
    case_directory = FIXTURES_DIRECTORY / "cases/space-columns"
    actual = invoke_cli_json(
        "all-vs-all", case_directory / "features.npz", "--labels", f"{case_directory}/list.txt:{column}"
    )
    assert (actual["identities"], actual["identification"][0]["ranks"][0]["hits"]) == (8, 32)
    assert get_metric_sections(
        megabench.all_vs_all(case_directory / "features.npz", f"{case_directory}/list.txt:{column}")
    ) == get_metric_sections(actual)


def test_find_labels_column_by_name():
    expected = get_metric_sections(megabench.all_vs_all(PROBES, LABELS))
    write_columns("table.txt", KEYS[::-1], LABELS[::-1], "01" * 20, header="path who label")
    np.savez("lists.npz", paths=KEYS[::-1], who=LABELS[::-1], other=np.arange(3))
    for labels in ("table.txt:WHO", "lists.npz:who"):
        assert get_metric_sections(megabench.all_vs_all(Features(PROBES, KEYS), labels)) == expected
    assert megabench.load_features(PROBES, keys="lists.npz:paths").keys == KEYS[::-1]
    with raises_error(r"no column 'whom'\. It has column 'path'"):
        megabench.all_vs_all(PROBES, "table.txt:whom")


def test_find_labels_from_array_file():
    np.savez("lists.npz", LABELS[::-1], KEYS[::-1])
    assert megabench.load_features(Features(PROBES, KEYS), labels="lists.npz").labels == LABELS


@pytest.mark.parametrize("dtype", [int, float])
def test_find_labels_pandas_series_header(dtype):
    pandas.Series(LABELS).astype(dtype).to_csv("labels.csv", index=False)
    assert get_metric_sections(megabench.all_vs_all(PROBES, "labels.csv")) == get_metric_sections(
        megabench.all_vs_all(PROBES, LABELS)
    )


def test_find_labels_rejects_extra_row():
    with raises_error("40 entries for 39 rows"):
        megabench.all_vs_all(PROBES[:-1], list(map(int, LABELS)))


def test_find_labels_from_dataframe():
    table = pandas.DataFrame({"path": KEYS, "subject": LABELS})[::-1]
    assert megabench.load_features(Features(PROBES, KEYS), labels=table).labels == LABELS


def test_find_labels_from_keys_file():
    keys_filename = write_columns("keys.txt", [f"all/{row}.jpg" for row in range(40)], LABELS, header="path label")
    assert get_metric_sections(megabench.all_vs_all(PROBES, keys=keys_filename)) == get_metric_sections(
        megabench.all_vs_all(PROBES, LABELS)
    )


@pytest.mark.parametrize(
    ("header", "values"), [("path camera", "01" * 20), (None, [f"0.{row}5" for row in range(40)]), (None, LABELS)]
)
def test_find_labels_ignores_other_list_columns(header, values):
    list_filename = write_columns("list.txt", KEYS, values, header=header)
    assert megabench.check(Features(PROBES, KEYS), None, GALLERY, probe_list=list_filename).to_dict()["identities"] == 8


def test_find_labels_rejects_column_contradicting_directories():
    with raises_error("column 2 groups the images differently"):
        megabench.check(Features(PROBES, KEYS), None, GALLERY, probe_list=write_columns("list.txt", KEYS, "01" * 20))


@pytest.mark.parametrize("missing_marker", ["NA", "#N/A", "nan"])
def test_find_labels_rejects_missing_label(missing_marker):
    with raises_error("blank or missing for row 0, row 1"):
        megabench.all_vs_all(PROBES, write_columns("labels.txt", [missing_marker, missing_marker, *LABELS[2:]]))


def test_find_labels_na_among_initials_is_a_label():
    initials = [["KA", "KL", "KM", "KR", "MK", "NA", "NM", "TM"][int(label)] for label in LABELS]
    assert megabench.all_vs_all(PROBES, initials).figures() == megabench.all_vs_all(PROBES, LABELS).figures()


def test_find_labels_rejects_labels_as_sessions():
    for filename in (
        write_columns("a.txt", LABELS, header="label"),
        write_columns("b.txt", KEYS, LABELS, header="key label"),
    ):
        with raises_error("cannot identify the session column"):
            megabench.all_vs_all(Features(PROBES, KEYS), sessions=filename)


def test_find_labels_rejects_two_numeric_columns():
    write_columns("list.txt", "01234567" * 5, "01" * 20)
    with raises_error(r"column 1 \(0\), column 2 \(0\).*select it"):
        megabench.all_vs_all(PROBES, "list.txt")


def test_find_labels_key_without_extension():
    numeric_labels = np.unique(LABELS, return_inverse=True)[1].astype(str)
    keys = [f"img{row}" for row in range(len(LABELS))]
    expected = get_metric_sections(megabench.all_vs_all(PROBES, LABELS))
    assert (
        get_metric_sections(
            megabench.all_vs_all(Features(PROBES, keys), write_columns("a.txt", keys[::-1], numeric_labels[::-1]))
        )
        == expected
    )
    assert (
        get_metric_sections(
            megabench.all_vs_all(PROBES, write_columns("b.txt", ["Person"] * len(keys), numeric_labels))
        )
        == expected
    )


@pytest.mark.parametrize("separator", [",", " "])
def test_find_labels_row_vector(separator):
    np.savetxt("row.txt", [np.unique(LABELS, return_inverse=True)[1]], "%d", separator)
    assert get_metric_sections(megabench.all_vs_all(PROBES, "row.txt")) == get_metric_sections(
        megabench.all_vs_all(PROBES, LABELS)
    )


def test_find_labels_rejects_mixed_number_formats():
    with raises_error(r"'1' and '1\.0' differ only"):
        megabench.all_vs_all(PROBES, ["1", "1.0", "2", "2"] * 10)


def test_find_labels_pandas_key_index():
    series = pandas.Series(LABELS, KEYS).sample(frac=1, random_state=0)
    expected = get_metric_sections(megabench.all_vs_all(PROBES, LABELS))
    for labels in (series, series.to_frame("label")):
        assert get_metric_sections(megabench.all_vs_all(Features(PROBES, KEYS), labels)) == expected


def test_dataframe_features_reject_label_column():
    frame = pandas.DataFrame(PROBES)
    assert get_metric_sections(megabench.all_vs_all(frame, LABELS)) == get_metric_sections(
        megabench.all_vs_all(PROBES, LABELS)
    )
    with raises_error("do not seem to be features: 'label'"):
        megabench.all_vs_all(frame.assign(label=np.arange(40) // 5), LABELS)
