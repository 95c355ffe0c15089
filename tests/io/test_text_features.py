"""Tests for reading features from the text layouts that programs and spreadsheets write."""

import re
from pathlib import Path

import numpy as np
import pandas
import pytest
from format_writers import join_values, write_lines
from helpers import create_faces, raises_error

from megabench.io.sources import open_source
from megabench.options.groups import ReadingOptions

FEATURES = create_faces(identity_count=20, dim=6)[0].astype(float).round(3)
INTEGER_LABELS = np.repeat(np.arange(20), 5)
UNPADDED_LABELS = [str(identity) for identity in INTEGER_LABELS]
NAME_LABELS = [f"Zoë Lee {identity}" for identity in INTEGER_LABELS]
IMAGE_KEYS = [f"{name}/{name}_{row}.jpg" for row, name in enumerate(NAME_LABELS)]
ZERO_PADDED_LABELS = [f"{identity:03}" for identity in INTEGER_LABELS]
FEATURE_FRAME = pandas.DataFrame(FEATURES)
LABELLED_FRAME = pandas.DataFrame({"path": IMAGE_KEYS, "label": NAME_LABELS}).join(FEATURE_FRAME.add_prefix("e"))


def read_features(feature_columns=None):
    """Return the features, keys and labels of f.txt."""
    source = open_source(Path("f.txt"), "", options=ReadingOptions(feature_columns=feature_columns))
    return source.store.read(np.arange(source.store.shape[0]))[0], source.keys and list(source.keys), source.labels


def create_line_writer(line_format, separator=",", features=FEATURES, header_lines=()):
    """Return a function that writes `header_lines` and then each row of `features` in `line_format`."""
    rows = zip(IMAGE_KEYS, ZERO_PADDED_LABELS, features, strict=True)
    data_lines = [
        line_format.format(row=row, path=path, label=label, values=join_values(values, separator))
        for row, (path, label, values) in enumerate(rows)
    ]
    return lambda output_path: write_lines(output_path, [*header_lines, *data_lines])


def create_csv_writer(frame, **options):
    return lambda output_path: frame.to_csv(output_path, **options)


LAYOUT_CASES = {  # layout: (writer, expected keys, expected labels)
    "savetxt": (lambda path: np.savetxt(path, FEATURES, header="made by a model"), None, None),
    "savetxt aligned": (lambda path: np.savetxt(path, FEATURES, fmt="%9.3f"), None, None),
    "savetxt label first": (lambda path: np.savetxt(path, np.c_[INTEGER_LABELS, FEATURES]), None, UNPADDED_LABELS),
    "savetxt label last": (
        lambda path: np.savetxt(path, np.c_[FEATURES, INTEGER_LABELS], delimiter=","),
        None,
        UNPADDED_LABELS,
    ),
    "savetxt header": (
        lambda path: np.savetxt(path, np.c_[INTEGER_LABELS, FEATURES], header="age a b c d e f"),
        None,
        None,
    ),
    "pandas": (create_csv_writer(FEATURE_FRAME), None, None),
    "pandas without index": (create_csv_writer(FEATURE_FRAME, index=False), None, None),
    "pandas without header": (create_csv_writer(FEATURE_FRAME, header=False), None, None),
    "pandas shuffled index": (create_csv_writer(FEATURE_FRAME.set_axis(np.arange(100) * 7 % 100)), None, None),
    "pandas label in column 0": (
        create_csv_writer(pandas.DataFrame(np.c_[INTEGER_LABELS, FEATURES])),
        None,
        UNPADDED_LABELS,
    ),
    "pandas label last": (create_csv_writer(FEATURE_FRAME.assign(label=ZERO_PADDED_LABELS)), None, ZERO_PADDED_LABELS),
    "pandas lists": (
        create_csv_writer(pandas.DataFrame({"file": IMAGE_KEYS, "embedding": FEATURES.tolist(), "id": NAME_LABELS})),
        IMAGE_KEYS,
        NAME_LABELS,
    ),
    "table": (create_csv_writer(LABELLED_FRAME, index=False), IMAGE_KEYS, NAME_LABELS),
    "table with other numbers": (
        create_csv_writer(LABELLED_FRAME.assign(quality=0.5, x1=1.5, x2=2.5, note="")),
        IMAGE_KEYS,
        NAME_LABELS,
    ),
    "tabs in UTF-16": (
        create_csv_writer(LABELLED_FRAME, sep="\t", encoding="utf-16", lineterminator="\r\n"),
        IMAGE_KEYS,
        NAME_LABELS,
    ),
    "decimal commas": (
        create_csv_writer(LABELLED_FRAME, sep=";", decimal=",", encoding="cp1252"),
        IMAGE_KEYS,
        NAME_LABELS,
    ),
    "quoted decimal commas": (
        create_csv_writer(LABELLED_FRAME, decimal=",", encoding="utf-8-sig"),
        IMAGE_KEYS,
        NAME_LABELS,
    ),
    "all quoted": (create_csv_writer(LABELLED_FRAME, quoting=1), IMAGE_KEYS, NAME_LABELS),
    "R": (create_line_writer('"{row}" {values}', " ", header_lines=['"V1" "V2" "V3" "V4" "V5" "V6"']), None, None),
    "title and blank rows": (
        create_line_writer("{label},{values}\n,,,,,,", header_lines=["Run 3, 2024,,,,,", ""]),
        None,
        ZERO_PADDED_LABELS,
    ),
    "trailing separator": (create_line_writer("{path},{values},"), IMAGE_KEYS, None),
    "spaces after commas": (create_line_writer("{row}, {label}, {values}", ", "), None, ZERO_PADDED_LABELS),
    "paths with spaces": (create_line_writer("{path} {label} {values}", " "), IMAGE_KEYS, ZERO_PADDED_LABELS),
    "label then path": (
        create_line_writer("{label} {label}/{row}.png {values}", " "),
        [f"{label}/{row}.png" for row, label in enumerate(ZERO_PADDED_LABELS)],
        ZERO_PADDED_LABELS,
    ),
    "spaces and decimal commas": (
        create_csv_writer(FEATURE_FRAME, sep=" ", decimal=",", header=False, index=False),
        None,
        None,
    ),
    "label then commas": (create_line_writer("{label} {values}"), None, ZERO_PADDED_LABELS),
    "comma then spaces": (create_line_writer("{path},{values}", " "), IMAGE_KEYS, None),
    "space then brackets": (create_line_writer("{path} [{values}]", ", "), IMAGE_KEYS, None),
    "tab then spaces": (create_line_writer("{path}\t{values}", " "), IMAGE_KEYS, None),
    "space then commas": (create_line_writer("{path} {values}"), IMAGE_KEYS, None),
    "brackets": (create_line_writer("{path},[{values}]", ", "), IMAGE_KEYS, None),
    "printed arrays": (create_line_writer('{path},"[ {values}]"', "\n "), IMAGE_KEYS, None),
}


@pytest.mark.parametrize("layout", LAYOUT_CASES)
def test_open_text_reads_each_layout(layout):
    write_file, *expected = LAYOUT_CASES[layout]
    write_file("f.txt")
    features, *actual = read_features()
    np.testing.assert_array_equal(features, FEATURES)
    assert actual == expected


@pytest.mark.parametrize(
    "features",
    [
        np.sign(FEATURES),
        1.0 * (FEATURES > 0),
        (FEATURES * 20).round(),
        np.c_[0 * INTEGER_LABELS, FEATURES],
        np.c_[FEATURES, 100 * (INTEGER_LABELS == 19)],
    ],
    ids=["signs", "bits", "integers", "constant zero column", "noise markers"],
)
def test_open_text_integer_features(features):
    np.savetxt("f.txt", features, "%g", ",")
    np.testing.assert_array_equal(read_features()[0], features)


def test_open_text_column_with_leading_integers():
    features = np.r_[FEATURES.round()[:80], FEATURES[80:]]
    np.savetxt("f.txt", features, "%g")
    np.testing.assert_array_equal(read_features()[0], features)


@pytest.mark.parametrize(
    "labels", [INTEGER_LABELS, INTEGER_LABELS[np.arange(100) * 7 % 100]], ids=["sorted", "shuffled"]
)
@pytest.mark.parametrize("features", [(FEATURES * 20).round(), 1 * (FEATURES > 0)], ids=["integers", "bits"])
def test_open_text_labels_among_integer_features(labels, features):
    np.savetxt("f.txt", np.c_[labels, features], "%d", ",")
    with raises_error(r"column 1 differs.*--feature-columns 2:7.*--feature-columns 1:7"):
        read_features()
    np.testing.assert_array_equal(read_features("2:7")[0], features)
    assert read_features("2:7")[2] == list(map(str, labels))
    assert read_features("1:7")[0].shape == (100, 7)


def test_open_text_excludes_index_of_integer_features():
    pandas.DataFrame(1 * (FEATURES > 0)).to_csv("f.txt")
    np.testing.assert_array_equal(read_features()[0], FEATURES > 0)


@pytest.mark.parametrize("invalid_row", [0, 1, 50, 99])
@pytest.mark.parametrize(
    "invalid_values", ["1.5,2.5", "1.5,2.5,,4.5,5.5,6.5", "NA,2.5,3.5,4.5,5.5,6.5", "1,2,3,4,5,6,7", ",,,,,"]
)
def test_open_text_reports_invalid_line_number(invalid_row, invalid_values):
    write_lines(
        "f.txt",
        [
            f"{path},{invalid_values if row == invalid_row else join_values(FEATURES[row], ',')}"
            for row, path in enumerate(IMAGE_KEYS)
        ],
    )
    with raises_error(f"line {invalid_row + 1} "):
        read_features()


@pytest.mark.parametrize("cell", ["#DIV/0!", "#N/A", "\N{MINUS SIGN}1.5", "(1.5)"])
def test_open_text_rejects_spreadsheet_errors(cell):
    write_lines(
        "f.txt", [f"{cell if index % 3 else 1.5},{join_values(row, ',')}" for index, row in enumerate(FEATURES)]
    )
    with raises_error(re.escape(cell)):
        read_features()


def test_open_text_rejects_total_row():
    create_line_writer("{path},{values}")("f.txt")
    Path("f.txt").write_text(
        Path("f.txt").read_text("utf-8") + "Total," + join_values(FEATURES.sum(axis=0), ","), "utf-8"
    )
    with raises_error("'Total', which is a summary row"):
        read_features()


def test_open_text_rejects_mixed_decimal_marks():
    write_lines("f.txt", [join_values(row, ";").replace(".", ",") for row in FEATURES] + ["1.234;1,5;1,5;1,5;1,5;1,5"])
    with raises_error("line 101 "):
        read_features()


def test_open_text_rejects_two_feature_column_ranges():
    FEATURE_FRAME.add_prefix("e").join(FEATURE_FRAME.add_prefix("flip")).to_csv("f.txt")
    with raises_error(r"e0:e5 and flip0:flip5"):
        read_features()


@pytest.mark.parametrize("content", ["Ann/1.jpg 17\nAnn/2.jpg 17\n", "# nothing\n", "e0,e1,e2\n", " \n"])
def test_open_text_reports_no_features(content):
    Path("f.txt").write_text(content)
    with raises_error("no rows of numbers"):
        read_features()


def test_open_text_preserves_row_order_and_exact_values():
    features = np.random.default_rng(0).standard_normal((700, 1000))
    write_lines("f.txt", [f"{row}.jpg,{join_values(values, ',')}" for row, values in enumerate(features)])
    assert read_features()[0].tobytes() == features.tobytes()


@pytest.mark.parametrize(
    "leading_columns", [np.random.default_rng(0).integers(300, size=(len(FEATURES), 4)), INTEGER_LABELS - 10]
)
def test_open_text_excludes_integer_annotations(leading_columns):
    np.savetxt("f.txt", np.c_[leading_columns, FEATURES], "%g")
    np.testing.assert_array_equal(read_features()[0], FEATURES)
