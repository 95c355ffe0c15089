"""Tests that rows are never matched by position when their order or completeness is unknown."""

from pathlib import Path

import numpy as np
import pandas
from helpers import create_faces, raises_error

import megabench


def test_probe_list_rejects_partitioned_dataset_without_keys():
    probes, labels, gallery = create_faces()
    frame = pandas.DataFrame({"features": list(probes), "site": np.arange(len(probes)) % 2})
    frame.to_parquet("probes", partition_cols=["site"])
    Path("list.txt").write_text("".join(f"{label}/{row}.jpg\n" for row, label in enumerate(labels)))
    with raises_error("no row order"):
        megabench.identify("probes", None, gallery, probe_list="list.txt")


def test_shards_numbered_by_row_reject_gap():
    Path("shards").mkdir()
    for first_row in (0, 200):
        np.save(f"shards/f_{first_row}.npy", np.ones((100, 8), np.float32))
    with raises_error("missing or repeated, near number 100"):
        megabench.load_features("shards")
    np.save("shards/f_100.npy", np.ones((100, 8), np.float32))
    assert len(megabench.load_features("shards").features) == 300
