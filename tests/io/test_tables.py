"""Tests of reading lists and label tables in the layouts that users and common tools write."""

import json
from pathlib import Path

import numpy as np
import pandas
import pytest
from helpers import raises_error

import megabench
from megabench import Features, MegabenchError
from megabench.io.tables import read_table

KEYS, LABELS = ["a b/1.jpg", "a b/2.jpg", "c/3.png"], ["001", "001", "1"]


def read_labels_from_text(text, keys=KEYS):
    Path("labels.csv").write_bytes(text.encode() if isinstance(text, str) else text)
    return megabench.load_features(Features(np.ones((3, 2)), keys), labels="labels.csv").labels


@pytest.mark.parametrize(
    "text",
    [
        "001\n001\n1",
        "\ufeffLabel\r\n001\r\n\r\n001 \r\n1\r\n\r\n",
        "001\r001\r1\r",
        "My labels\n\nlabel\n001\n001\n1\n",
        "key,label\nc/3.png,1\na b/1.jpg,001\na b/2.jpg,001\n",
        'sep=;\r\n"File Name";"Subject ID";age\r\n"a b\\1.JPG";"001";3,5\r\n;;\r\na_b/2;001;4\r\nc/3.png;1;\r\n',
        "Labels, 2027,,\n,,\n,LABEL , Path\n,001, a b/1.jpg\n,001, a b/2.jpg\n,1, c/3.png\n",
        "# a comment, with commas, in it\n001\ta b/1.jpg\n001\ta b/2.jpg\n1\tc/3.png\n",
        "a b/1.jpg 001\na b/2.jpg 001\nc/3.png 1\n",
        "id|key|label\n7|a b/1.jpg|001\n8|a b/2.jpg|001\n9|c/3.png|1\n",
        '{"id": ["1", "001", "001"], "path": ["c/3.png", "a b/1.jpg", "a b/2.jpg"]}',
        '{"c/3.png": 1, "a b/1.jpg": "001", "a b/2.jpg": "001"}',
        '["001", "001", 1]',
        "image_id,label\nc/3.png,1\na b/1.jpg,001\na b/2.jpg,001",
        "id,label\nc/3,1\na b/1,001\na b/2,001",
        "photo,Speaker ID\nc/3.png,1\na b/1.jpg,001\na b/2.jpg,001",
        "name,id\nc/3.png,1\na b/1.jpg,001\na b/2.jpg,001",
        "Labels,\nc/3.png,1\na b/1.jpg,001\na b/2.jpg,001",
        '[{"path": "c/3.png", "label": 1}, {"path": "a b/1", "label": "001"}, {"path": "a b/2", "label": "001"}]',
        "key;label;quality\na b/1.jpg;001;0,5\na b/2.jpg;001;0,7\nc/3.png;1;1".encode("utf-16"),
        "Répertoire\nkey;label\na b/1.jpg;001\na b/2.jpg;001\nc/3.png;1".encode("cp1252"),
        # InsightFace's list with and without a bounding box, MXNet's list, and a list with the label first
        "1\ta b/1.jpg\t001\n1\ta b/2.jpg\t001\n1\tc/3.png\t1\n",
        "1\ta b/1.jpg\t001\t0.5\t1.5\n0\ta b/2.jpg\t001\t2.5\t3.5\n1\tc/3.png\t1\t4.5\t5\n",
        "1 a b/1.jpg 001\n1 a b/2.jpg 001\n1 c/3.png 1\n",
        "2\t1\tc/3.png\n0\t001\ta b/1.jpg\n1\t001\ta b/2.jpg\n",
        "1 c/3.png\n001 a b/1.jpg\n001 a b/2.jpg\n",
        # R's write.csv and write.table
        "Labels of 2027,\n,0\n0,001\n1,001\n2,1\n",
        '"x"\n"001"\n"001"\n"1"\n',
        '"","x"\n"1","001"\n"2","001"\n"3","1"\n',
        '"x"\n"1" "001"\n"2" "001"\n"3" "1"\n',
        '"V1","V2"\n"c/3.png","1"\n"a b/1.jpg","001"\n"a b/2.jpg","001"\n',
        '"path" "label"\n"1" "c/3.png" "1"\n"2" "a b/1.jpg" "001"\n"3" "a b/2.jpg" "001"\n',
    ],
)
def test_read_table_label_layouts(text):
    assert read_labels_from_text(text) == LABELS


@pytest.mark.parametrize("keys", [KEYS, None])
@pytest.mark.parametrize("options", [{}, {"index": False}, {"header": False}, {"sep": "\t"}, {"sep": " "}])
@pytest.mark.parametrize("column_name", [None, "label"])
def test_read_table_pandas_labels(keys, options, column_name):
    labels = ["ann", "ann", "bob"]
    assert read_labels_from_text(pandas.Series(labels, name=column_name).to_csv(**options), keys) == labels
    paths = ["a/1.jpg", "a/2.jpg", "c/3.png"]
    table = pandas.DataFrame(zip(paths, labels, strict=True), columns=column_name and ["path", column_name])
    assert read_labels_from_text(table.to_csv(**options), keys and paths) == labels


def test_read_table_accepts_label_with_spaces_that_matches_directory():
    names = ["Ann Lee", "Ann Lee", "Bob van Dyke"]
    keys = [f"{name}/{row}.jpg" for row, name in enumerate(names)]
    assert read_labels_from_text("".join(map("{} {}\n".format, keys, names)), keys) == names


@pytest.mark.parametrize("names", [["Ann Lee", "Ann Lee", "Bob Ray"], ["Ann Lee", "Ann Lee", "Ann van Dyke"]])
def test_read_table_label_with_spaces_requires_tab_delimiter(names):
    with raises_error(r"labels\.csv"):
        read_labels_from_text("".join(map("{} {}\n".format, KEYS, names)))
    assert read_labels_from_text("".join(map("{}\t{}\n".format, KEYS, names))) == names


@pytest.mark.parametrize("header", ["id,name,file", "name,id,file"])
def test_read_table_does_not_choose_labels_by_uniqueness(header):
    label_column = header.split(",")[1]
    with raises_error(rf"two candidates.*labels\.csv:{label_column}"):
        read_labels_from_text(f"{header}\n1,001,a b/1.jpg\n2,001,a b/2.jpg\n3,1,c/3.png")
    assert (
        megabench.load_features(Features(np.ones((3, 2)), KEYS), labels=f"labels.csv:{label_column}").labels == LABELS
    )


def test_read_table_row_number_keys():
    assert read_labels_from_text("key,label\n2,1\n0,001\n1,001", keys=None) == LABELS


def test_read_table_rejects_entry_matching_two_images():
    with raises_error(r"ambiguous: a/1\.jpg, b/1\.jpg"):
        read_labels_from_text("1.jpg,ann\n2.jpg,ann", keys=["a/1.jpg", "a/2.jpg", "b/1.jpg"])


def test_read_table_logs_used_columns(caplog):
    caplog.set_level("INFO")
    read_labels_from_text("age,subject,file\n3,001,a b/1.jpg\n4,001,a b/2.jpg\n5,1,c/3.png")
    assert caplog.messages == ["labels.csv: keys from column 'file', labels from column 'subject'."]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n", "is empty"),
        ("001\n001", "2 entries for 3 rows"),
        ("key,label\na b/1.jpg,001\nc/3.png,1", "no entry for a b/2.jpg"),
        ("key,label\na b/1.jpg,0\na b/1.jpg,1\na b/2.jpg,1\nc/3.png,1", "duplicate keys"),
        ("key,age,sex\na b/1.jpg,1,f\na b/2.jpg,2,f\nc/3.png,3,m", "cannot identify the label column"),
        ("key,age\na b/1.jpg,1\na b/2.jpg,1\nc/3.png,3", "cannot identify the label column.*'age'.*labels.csv:2"),
        ("path\na b/1.jpg\na b/2.jpg\nc/3.png", "cannot identify the label column"),
        ("session\na\na\nb", "cannot identify the label column"),
        ("a b/1.jpg 0.5\na b/2.jpg 0.5\nc/3.png 0.7", "cannot identify the label column"),
        ("a b/1.jpg 0 0\na b/2.jpg 0 1\nc/3.png 1 0", r"column 2 \(0\), column 3 \(0\)"),
        ("a b/1.jpg ann left\na b/2.jpg ann right\nc/3.png bob left", r"column 2 \(ann\), column 3 \(left\)"),
        ("0\n0\n0\n1", "first line, '0', is a header"),
        (",0\n2,b\n0,a\n1,a", "out of order"),
        ("key,label\na b/1.jpg,Lee, Ann\na b/2.jpg,2\nc/3.png,3", "has 3 cells"),
        ('{"path": ["a"], "id": []}', "different lengths"),
        ('{"path": ["a", ', "cannot be read"),
        (b"001\n001\n\x81", "Save it as UTF-8"),
    ],
)
def test_read_table_invalid_labels_report_cause(text, message):
    with raises_error(message):
        read_labels_from_text(text)


@pytest.mark.parametrize(
    "text",
    [
        "#note\na b/1.jpg\n0.93\ta b/2.jpg\nc/3.png",
        "x\ta b/1.jpg\ny\ta b/2.jpg\nc/3.png\n",
        'Path\na b/1.jpg\n"a b/2.jpg"\nc/3.png',
        "a b/1.jpg,\na b/2.jpg,\n,\nc/3.png,\n",
        "Noisy images\n\na b/1.jpg\na b/2.jpg\nc/3.png",
    ],
)
def test_read_table_list_layouts(text):
    Path("list.txt").write_text(text)
    assert list(read_table(Path("list.txt")).get_keys()) == KEYS


@pytest.mark.parametrize(
    "text",
    [
        "key;label\n" + "".join(map("{};{}\n".format, KEYS, LABELS)),
        '{"path": ["a b/1.jpg", "a b/2.jpg", "c/3.png"], "id": [1, 1, 2]}',
    ],
)
def test_read_table_corrupt_file_loads_or_raises_megabench_error(text):
    rng, success_count = np.random.default_rng(0), 0
    for _ in range(600):
        corrupt_bytes = bytearray(text.encode()[: rng.integers(len(text))] if rng.random() < 0.2 else text.encode())
        for _ in range(rng.integers(1, 4)):
            index = rng.integers(len(corrupt_bytes) + 1)
            corrupt_bytes[index : index + rng.integers(6)] = rng.choice(
                [b"", b"\n", b";", b",", b'"', b"[", b"{}", b"\0", b"\xff", b"\t", b"/", b"null"]
            )
        try:
            success_count += len(read_labels_from_text(bytes(corrupt_bytes))) == 3
        except MegabenchError as error:
            assert str(error).endswith(".")
    assert 0 < success_count < 600


def test_read_table_json_rows():
    assert read_labels_from_text(json.dumps(list(zip(KEYS, LABELS, strict=True))[::-1])) == LABELS


def test_read_table_json_field_absent_from_first_record():
    Path("table.json").write_text(json.dumps([{"key": "a.jpg"}, {"key": "b.jpg", "age": 3}]))
    assert read_table(Path("table.json")).columns == [["a.jpg", "b.jpg"], ["", "3"]]
