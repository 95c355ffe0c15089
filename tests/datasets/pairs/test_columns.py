"""Tests of column role inference in pair lists and score lists, and of the limit on the pair count."""

from pathlib import Path

import numpy as np
import pandas
import pytest
from helpers import create_faces, invoke_cli_json, raises_error

import megabench
from megabench.datasets.pairs import lists

FEATURES, LABELS, _ = create_faces(identity_count=30, images_per_identity=4, noise_std=1.5)
FEATURES /= np.linalg.norm(FEATURES, axis=1, keepdims=True)
KEYS = np.array([f"p{label}/{row}.jpg" for row, label in enumerate(LABELS)])
IS_GENUINE = np.arange(60) % 2 == 0
FIRST_ROWS = np.arange(0, 120, 2)
SECOND_ROWS = np.where(IS_GENUINE, FIRST_ROWS + 1, (FIRST_ROWS + 9) % 120)
SCORES = np.vecdot(FEATURES[FIRST_ROWS], FEATURES[SECOND_ROWS]).astype(float)
MATCHER_DECISIONS = SCORES > 0.3
PAIR_TABLE = pandas.DataFrame({"img1": KEYS[FIRST_ROWS], "img2": KEYS[SECOND_ROWS]})


def get_correct_counts(summary):
    return [fold["correct"] for fold in summary["accuracy"][0]["by_fold"]]


def count_correct_by_fold(*features, **options):
    """Return the correct-decision count of each fold, after asserting that the CLI and the Python API agree."""
    options["thresholds"] = "all"
    actual = get_correct_counts(megabench.pairs(*features, **options).to_dict())
    arguments = [argument for option, value in options.items() for argument in (f"--{option}", value)]
    assert get_correct_counts(invoke_cli_json("pairs", *features, *arguments)) == actual
    return actual


@pytest.fixture
def expected_correct_counts():
    """Write the labels to truth.csv, and return the correct-decision count of each fold."""
    counts = get_correct_counts(megabench.pairs(scores=SCORES, labels=IS_GENUINE).to_dict())
    assert sum(counts) < 58
    pandas.DataFrame({"key": KEYS, "label": LABELS}).to_csv("truth.csv", index=False)
    return counts


@pytest.mark.parametrize("column_name", ["match", "decision", "same"])
def test_read_scores_labels_override_decision_column(expected_correct_counts, column_name):
    PAIR_TABLE.assign(score=SCORES, **{column_name: MATCHER_DECISIONS}).to_csv("scores.csv", index=False)
    assert count_correct_by_fold(scores="scores.csv", labels="truth.csv") == expected_correct_counts


@pytest.mark.parametrize("key_columns", [["img1", "img2"], []])
@pytest.mark.parametrize("column_name", ["match", "decision", "verified"])
def test_find_flags_rejects_matcher_decisions(expected_correct_counts, column_name, key_columns):
    PAIR_TABLE[key_columns].assign(score=SCORES, **{column_name: np.where(MATCHER_DECISIONS, "Yes", "No")}).to_csv(
        "scores.csv", index=False
    )
    with raises_error(f"matcher's decision.*--list scores.csv:{column_name}"):
        megabench.pairs(scores="scores.csv")
    PAIR_TABLE.assign(same=IS_GENUINE).to_csv("list.csv", index=False)
    assert count_correct_by_fold(scores="scores.csv", list="list.csv") == expected_correct_counts
    assert sum(count_correct_by_fold(scores="scores.csv", list=f"scores.csv:{column_name}")) >= 58


def test_find_flags_rejects_decisions_in_label_column(expected_correct_counts):
    PAIR_TABLE.assign(score=SCORES, label=MATCHER_DECISIONS).to_csv("scores.csv", index=False)
    with raises_error("equals a threshold on the scores and contradicts"):
        megabench.pairs(scores="scores.csv")


def test_find_flags_accepts_ground_truth_in_decision_column(expected_correct_counts):
    table = PAIR_TABLE.replace(r"p\d+/", "dataset/", regex=True)
    table.assign(score=SCORES, Decision=np.where(IS_GENUINE, "Yes", "No")).to_csv("scores.csv", index=False)
    assert count_correct_by_fold(scores="scores.csv") == expected_correct_counts


def test_find_flags_rejects_two_candidate_columns(expected_correct_counts):
    PAIR_TABLE.assign(score=SCORES, same=MATCHER_DECISIONS, truth=IS_GENUINE).to_csv("scores.csv", index=False)
    with raises_error(r"--list scores\.csv:same or --list scores\.csv:truth"):
        megabench.pairs(scores="scores.csv")
    assert count_correct_by_fold(scores="scores.csv", list="scores.csv:truth") == expected_correct_counts


@pytest.mark.parametrize("column_name", ["det_score", "quality_score", "facenet_distance", "age_gap"])
def test_find_scores_rejects_two_candidate_columns(expected_correct_counts, column_name):
    PAIR_TABLE.assign(arcface=SCORES, same=IS_GENUINE, **{column_name: np.linspace(0, 1, 60)}).to_csv(
        "scores.csv", index=False
    )
    with raises_error(r"scores\.csv:arcface"):
        megabench.pairs(scores="scores.csv")
    assert count_correct_by_fold(scores="scores.csv:arcface") == expected_correct_counts


def test_read_scores_rejects_two_scores_for_one_pair(expected_correct_counts):
    table = PAIR_TABLE.assign(score=SCORES)
    pandas.concat([table, table[:1].assign(score=0.0)]).to_csv("scores.csv", index=False)
    with raises_error(r"two different scores for p000/0\.jpg"):
        megabench.pairs(scores="scores.csv", list=PAIR_TABLE.assign(same=IS_GENUINE))


def test_attach_labels_rejects_labels_contradicting_flags():
    with raises_error("--labels contradicts"):
        megabench.pairs(scores=SCORES, list=PAIR_TABLE.assign(same=IS_GENUINE), labels=dict.fromkeys(KEYS, "Ann"))


@pytest.mark.parametrize("number_format", ["%d", "%.18e"])
def test_load_pair_features_rejects_ambiguous_row_indices(expected_correct_counts, number_format):
    np.save("features.npy", FEATURES)  # two rows for each pair, so the rows could also be in pair order
    np.savetxt("list.txt", np.c_[FIRST_ROWS, SECOND_ROWS, IS_GENUINE], number_format)
    with raises_error(r"--keys FILE.*seq 0 119.*--labels list\.txt:COLUMN"):
        megabench.pairs("features.npy", list="list.txt")
    np.savetxt("rows.txt", np.arange(120), "%d")
    assert count_correct_by_fold("features.npy", list="list.txt", keys="rows.txt") == expected_correct_counts
    np.save("ordered.npy", FEATURES[np.c_[FIRST_ROWS, SECOND_ROWS].ravel()])
    assert count_correct_by_fold("ordered.npy", labels="list.txt:3") == expected_correct_counts


@pytest.mark.parametrize(
    "options",
    [
        {"scores": "table.csv"},
        {"scores": "table.parquet"},
        {"scores": "records.json"},
        {"scores": "columns.json"},
        {"scores": "scores.npy", "labels": IS_GENUINE},
        {"scores": SCORES, "labels": IS_GENUINE},
        {"genuine": "half.txt", "impostor": "half.txt"},
        {"features": FEATURES, "list": "table.csv"},
    ],
)
def test_validate_pair_count_precedes_parsing(monkeypatch, options):
    PAIR_TABLE.assign(score=SCORES, same=IS_GENUINE).to_csv("table.csv")
    PAIR_TABLE.assign(score=SCORES, same=IS_GENUINE).to_parquet("table.parquet")
    PAIR_TABLE.assign(score=SCORES).to_json("records.json", orient="records")
    PAIR_TABLE.assign(score=SCORES).to_json("columns.json")
    np.save("scores.npy", SCORES)
    np.savetxt("half.txt", SCORES[:30])
    monkeypatch.setattr(lists, "MAX_PAIRS", 59)
    monkeypatch.setattr(lists, "StringTable", None)
    monkeypatch.setattr(lists, "load_table", None)
    with raises_error("over the limit"):
        megabench.pairs(**options)


def test_validate_pair_count_counts_two_lines_as_one_pair(monkeypatch):
    Path("list.txt").write_text("name same\n" + "a.jpg 1\nb.jpg 1\n\nc.jpg 0\nd.jpg 0\n" * 2)
    monkeypatch.setattr(lists, "MAX_PAIRS", 4)
    assert len(lists.read_pairs(Path("list.txt"))) == 4
