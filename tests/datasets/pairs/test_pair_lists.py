"""Tests of reading pair lists in their published formats."""

from pathlib import Path

import numpy as np
import pandas
import pytest
from helpers import raises_error
from scipy.io import savemat

from megabench.datasets.pairs.identities import list_paired_images
from megabench.datasets.pairs.lists import read_pairs
from megabench.metrics.accuracy import assign_consecutive_folds

KEYS = ["Ann/Ann_0001.jpg", "Ann/Ann_0002.jpg", "Ann/Ann_0001.jpg", "Bob/Bob_0012.jpg"]
ANN_1, ANN_2, _, BOB_12 = KEYS


def read_pairs_from_text(text):
    Path("pairs.txt").write_bytes(text.encode())
    return read_pairs(Path("pairs.txt"))


@pytest.mark.parametrize(
    "text",
    [
        "1\t1\nAnn\t1\t2\nAnn\t1\tBob\t12\n",
        "1\nAnn 1 2\nAnn 1 Bob 12\n",
        "Ann\t1\t2\r\nAnn\t1\tBob\t12\r\n",
        "name,imagenum1,imagenum2,\nAnn,1,2,\nAnn,1,Bob,12\n",
        f"{ANN_1} 1\n{ANN_2} 1\n{ANN_1} 0\n{BOB_12} 0\n",
        f"name same_person\r\n{ANN_1} 1\r\n{ANN_2} 1\r\n{ANN_1} 0\r\n{BOB_12} 0\r\n",
        f"1 {ANN_1} {ANN_2}\n0 {ANN_1} {BOB_12}\n",
        f"{ANN_1}\t{ANN_2}\t1\n{ANN_1}\t{BOB_12}\t-1\n",
        f"My pairs of 2027\n\nimg1;img2;Is Same\n{ANN_1};{ANN_2};TRUE\n;;\n{ANN_1};{BOB_12};False\n",
        f",0,1,2\n0,{ANN_1},{ANN_2},1.0\n1,{ANN_1},{BOB_12},0.0\n",
        f"0,1,2\n{ANN_1},{ANN_2},1\n{ANN_1},{BOB_12},0\n",
        f"same,img2,img1\n1,{ANN_2},{ANN_1}\n0,{BOB_12},{ANN_1}\n",
        f"file_x,file_y,Decision\n{ANN_1},{ANN_2},Yes\n{ANN_1},{BOB_12},No\n",
        f"person1,img1,person2,img2,same,age_gap\nAnn,{ANN_1},Ann,{ANN_2},1,30\nAnn,{ANN_1},Bob,{BOB_12},0,4\n",
        "name,imagenum1,imagenum2\nAnn,1,2\nname,imagenum1,name,imagenum2\nAnn,1,Bob,12\n",
        f"{ANN_1},{ANN_2},same\n{ANN_1},{BOB_12},diff\n",
    ],
)
def test_read_pairs_each_layout(text):
    pairs = read_pairs_from_text(text)
    assert (pairs.keys, pairs.is_genuine.tolist()) == (KEYS, [True, False])


@pytest.mark.parametrize("filename", ["matchpairsDevTest.csv", "mismatchpairsDevTest.csv"])
def test_read_pairs_kaggle_lists(filename):
    Path("matchpairsDevTest.csv").write_text("name,imagenum1,imagenum2\nAnn,1,2\n")
    Path("mismatchpairsDevTest.csv").write_text("name,imagenum1,name,imagenum2\nAnn,1,Bob,12\n")
    pairs = read_pairs(Path(filename))
    assert (pairs.keys, pairs.is_genuine.tolist()) == (KEYS, [True, False])


def test_read_pairs_from_tuples_and_dataframes():
    rows = [(ANN_1, ANN_2, True), (ANN_1, BOB_12, False)]
    for source in (rows, pandas.DataFrame(rows), pandas.DataFrame(rows, columns=["a", "b", "target"])):
        assert (read_pairs(source).keys, read_pairs(source).is_genuine.tolist()) == (KEYS, [True, False])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("2\t1\nAnn\t1\t2\nAnn\t1\tBob\t12\n", "has 2 pairs, and its first line says 2 x 1"),
        ("10\t300\n" + "Ann\t1\t2\n" * 300 + "Ann\t1\tBob\t12\n", "first line says 10 x 300"),
        ("Ann 1 2\nAnn one 2\nAnn 1 Bob 12\n", "the row 'Ann one 2'"),
        (f"{ANN_1} 1\n{ANN_2} 0\n", "same on the two lines"),
        (f"{ANN_1} 1\n{ANN_2} 1\n{ANN_1} 0\n", "second image"),
        (f"{ANN_1} {ANN_2}\n{ANN_1} {BOB_12}\n", "which pairs are genuine"),
        (f"{ANN_1} {ANN_2} 1\n{ANN_1} {BOB_12} 2\n", "which pairs are genuine"),
        (f"a,b,prediction\n{ANN_1},{ANN_2},1\n{ANN_1},{BOB_12},0\n", "which pairs are genuine"),
        (",45,1\n12,46,0\n13,47,1\n", "pair 1 has a blank key"),
        (f"{ANN_1} {ANN_2} {BOB_12} 1\n{ANN_1} {BOB_12} {ANN_2} 0\n", "two key columns"),
        ("name,imagenum1,imagenum2\nAnn,1,2\n", "only genuine pairs"),
        (f"{ANN_1} {ANN_2} 1 0\n{ANN_1} {BOB_12} 0 1\n", "which pairs are genuine"),
        (f"{ANN_1} {ANN_2} 1\n{ANN_1} {BOB_12} 0\n{ANN_1} 0\n{ANN_1} {BOB_12} 0\n", "has 2 cells"),
    ],
)
def test_read_pairs_invalid_list_reports_cause(text, message):
    with raises_error(message):
        read_pairs_from_text(text)


def test_read_pairs_lfw_header_gives_folds():
    assert read_pairs_from_text("2 1\n" + "Ann 1 2\nAnn 1 Bob 1\n" * 2).fold_indices.tolist() == [0, 0, 1, 1]


def test_read_pairs_calfw_flags_give_folds():
    flags = [2, 1, 3, 0, 0, 0]
    pairs = read_pairs_from_text("".join(f"{ANN_1} {flag}\n{ANN_2} {flag}\n" for flag in flags))
    assert (pairs.is_genuine.tolist(), pairs.fold_indices.tolist()) == ([True] * 3 + [False] * 3, [1, 0, 2, 0, 1, 2])


def test_read_pairs_fold_column():
    assert read_pairs_from_text(
        f"a,b,same,fold\n{ANN_1},{ANN_2},1,10\n{ANN_1},{BOB_12},0,9\n"
    ).fold_indices.tolist() == [1, 0]


def test_read_pairs_cfp_directory():
    for pose, pose_code in (("frontal", "F"), ("profile", "P")):
        Path("Protocol", "Split", f"F{pose_code}", "01").mkdir(parents=True)
        lines = [f"{identity} ../Data/Images/00{identity}/{pose}/01.jpg\n" for identity in (1, 2)]
        Path(f"Protocol/Pair_list_{pose_code}.txt").write_text("".join(lines))
        Path(f"Protocol/Split/F{pose_code}/01/same.txt").write_text("1,1\n")
        Path(f"Protocol/Split/F{pose_code}/01/diff.txt").write_text("1,2\n")
    for directory in (".", "Protocol", "Protocol/Split/FP"):
        assert read_pairs(Path(directory)).keys[2:] == ["001/frontal/01.jpg", "002/profile/01.jpg"]
    assert read_pairs(Path("Protocol/Split/FF")).keys[2:] == ["001/frontal/01.jpg", "002/frontal/01.jpg"]


def test_read_pairs_agedb_matlab():
    names = [["7_Ann_1_30_f", "7_Ann_2_60_f"], ["7_Ann_1_30_f", "8_Bob_1_61_m"], ["8_Bob_1_61_m", "8_Bob_2_20_m"]]
    records = np.array([[{"name": name, "age": 30} for name in pair] for pair in names], object).T
    splits = np.array([[{"pairs": records, "annot": np.array([[1.0, -1.0, 1.0]])}]] * 2, object)
    savemat("agedb.mat", {"splits": splits})
    pairs = read_pairs(Path("agedb.mat"))
    assert pairs.keys == [f"{name}.jpg" for pair in names for name in pair] * 2
    assert (pairs.is_genuine.tolist(), pairs.fold_indices.tolist()) == ([True, False, True] * 2, [0, 0, 0, 1, 1, 1])
    assert list_paired_images(pairs).labels == ["7", "7", "8", "8"]


def test_read_pairs_infers_identities_from_genuine_pairs():
    images = list_paired_images(read_pairs_from_text("a.jpg b.jpg 1\nc.jpg b.jpg 1\nc.jpg d.jpg 0\n"))
    assert (images.has_identities, images.labels) == (True, ["a.jpg", "a.jpg", "a.jpg", "d.jpg"])


def test_read_pairs_ignores_common_directory():
    images = list_paired_images(read_pairs_from_text("1 set/0.bmp set/1.bmp\n0 set/2.bmp set/3.bmp\n"))
    assert (images.has_identities, images.identity_indices.tolist()) == (False, [0, 0, 1, 1])


@pytest.mark.parametrize(
    ("relative_path", "genuine_per_fold", "image_count", "identity_count"),
    [
        ("lfw/pairs.txt", 300, 7701, 4281),
        ("lfw/pairs_label.txt", 300, 7701, 4281),
        ("cplfw/pairs_CPLFW.txt", 300, 5984, 2296),
        ("calfw/pairs_CALFW.txt", 300, 7156, 2996),
        ("cfp/Protocol", 350, 5901, 500),
    ],
)
def test_read_pairs_real_lists_have_identity_disjoint_folds(
    real_data, relative_path, genuine_per_fold, image_count, identity_count
):
    pairs = read_pairs(real_data / "pairs" / relative_path)
    fold_indices = assign_consecutive_folds(pairs.is_genuine, 10) if pairs.fold_indices is None else pairs.fold_indices
    assert (
        np.bincount(fold_indices[pairs.is_genuine]).tolist()
        == np.bincount(fold_indices[~pairs.is_genuine]).tolist()
        == [genuine_per_fold] * 10
    )
    paired_images = list_paired_images(pairs)
    assert (len(paired_images.names), len(set(paired_images.labels))) == (image_count, identity_count)
    identity_fold_combinations = {
        (identity, fold_index)
        for image_indices in (paired_images.first_indices, paired_images.second_indices)
        for identity, fold_index in zip(paired_images.identity_indices[image_indices], fold_indices, strict=True)
    }
    assert len(identity_fold_combinations) == identity_count


def test_read_pairs_real_bin_flags(real_data):
    assert len(read_pairs(real_data / "pairs/lfw/small_lfw.bin")) == 10
