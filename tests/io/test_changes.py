"""Tests that an input file that changes during a run stops it with an error that names the file."""

import os
import pickle
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
from format_writers import FORMAT_WRITERS
from helpers import create_faces, create_gallery_keys, encode_devkit_file, raises_error, write_feature_directory

import megabench
from megabench.io.sources import open_source
from megabench.options.groups import ReadingOptions
from megabench.scoring.accumulator import ScoreAccumulator

FEATURES = create_faces(distractor_count=30)[2]
KEYS = create_gallery_keys(30)
ROWS = np.arange(30)


def wait_for_clock_tick():
    time.sleep(0.012)  # file timestamps may have a resolution of 10 ms


def rewrite_file_in_place(path):
    """Rewrite `path` in place, preserving its size and modification time."""
    original_stat = path.stat()
    with path.open("r+b") as stream:
        stream.write(path.read_bytes())
    os.utime(path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))


def replace_file(path):
    os.replace(shutil.copy2(path, "copy"), path)


def write_and_open_gallery(file_format):
    """Write and open a gallery in `file_format`, and return the source and the path of one of its files."""
    path = Path(FORMAT_WRITERS[file_format]("g", FEATURES, KEYS))
    source = open_source(path, "The gallery", options=ReadingOptions(dim=24 if file_format == "raw" else None))
    source.store.read(ROWS[:1])
    wait_for_clock_tick()
    return source, path if path.is_file() else max(
        file_path for file_path in path.rglob("[!.]*") if file_path.suffix in (".bin", ".npy")
    )


@pytest.mark.parametrize("modify_file", [rewrite_file_in_place, replace_file])
@pytest.mark.parametrize("file_format", FORMAT_WRITERS)
def test_change_detection_raises_in_read_and_validate_unchanged(file_format, modify_file):
    source, path = write_and_open_gallery(file_format)
    source.store.validate_unchanged()
    modify_file(path)
    for operation in (lambda: source.store.read(ROWS), source.store.validate_unchanged):
        with raises_error(f"{path.name} changed during the run"):
            operation()


@pytest.mark.parametrize("file_format", ["npy", "hdf5 gzip", "shards", "devkit"])
def test_change_detection_saves_no_result(file_format, monkeypatch):
    source, path = write_and_open_gallery(file_format)
    original_merge_counts = ScoreAccumulator.merge_counts

    def merge_and_overwrite(self, counts):
        original_merge_counts(self, counts)
        rewrite_file_in_place(path)

    monkeypatch.setattr(ScoreAccumulator, "merge_counts", merge_and_overwrite)
    with raises_error(f"{path.name} changed during the run"):
        megabench.run(*create_faces()[:2], source.name, distractors="all", out="result.h5")
    assert not Path("result.h5").exists()


@pytest.mark.parametrize("changed_filename", ["probes.npy", "enrolled.npy"])
def test_change_detection_covers_labelled_features(changed_filename, monkeypatch):
    probes, labels, _ = create_faces()
    np.save("probes.npy", probes)
    np.save("enrolled.npy", probes + 0.1)
    wait_for_clock_tick()
    original_merge_counts = ScoreAccumulator.merge_counts

    def merge_and_overwrite(self, counts):
        original_merge_counts(self, counts)
        rewrite_file_in_place(Path(changed_filename))

    monkeypatch.setattr(ScoreAccumulator, "merge_counts", merge_and_overwrite)
    for run_protocol in (
        lambda: megabench.run("probes.npy", labels, FEATURES, enrolled="enrolled.npy", out="result.h5"),
        lambda: megabench.search("probes.npy", labels, "enrolled.npy", labels, out="result.h5"),
        lambda: megabench.all_vs_all(changed_filename, labels, out="result.h5"),
    ):
        with raises_error(f"{changed_filename} changed during the run"):
            run_protocol()
        assert not Path("result.h5").exists()


@pytest.mark.parametrize("file_format", ["npz", "hdf5", "matlab 7.3", "parquet"])
def test_change_detection_covers_lazily_read_keys(file_format):
    source, path = write_and_open_gallery(file_format)
    FORMAT_WRITERS[file_format]("g", FEATURES, KEYS[::-1])
    with raises_error(f"{path.name} changed"):
        source.select_all()


@pytest.mark.parametrize("file_format", ["npy", "hdf5 gzip", "npz compressed", "shards", "devkit"])
def test_change_detection_on_worker(file_format):
    source, path = write_and_open_gallery(file_format)
    pickled_store = pickle.dumps(source.store)
    rewrite_file_in_place(path)
    with raises_error(f"{path.name} changed"):
        pickle.loads(pickled_store).read(ROWS)


def test_change_detection_tolerates_different_timestamps_on_other_host(monkeypatch):
    source, path = write_and_open_gallery("npy")
    pickled_store = pickle.dumps(source.store)
    replace_file(path)  # simulates a copy on a worker's local disk
    monkeypatch.setattr("platform.node", lambda: "worker")
    store = pickle.loads(pickled_store)
    np.testing.assert_array_equal(store.read(ROWS)[0], FEATURES)
    wait_for_clock_tick()
    rewrite_file_in_place(path)
    with raises_error("changed"):
        store.read(ROWS)
    np.save(path, np.r_[FEATURES, FEATURES])
    with raises_error("changed"):
        pickle.loads(pickled_store).read(ROWS)


def test_change_detection_covers_large_directory():
    keys = [f"{row:04}.jpg" for row in range(1100)]
    store = open_source(write_feature_directory("g", keys, np.ones((1100, 2))), "").store
    wait_for_clock_tick()
    Path("g/0701.jpg_net.bin").write_bytes(encode_devkit_file([2, 2]))
    store.read(np.arange(700))
    with raises_error(r"0701\.jpg_net\.bin changed"):
        store.read(np.arange(700, 710))


def test_change_detection_covers_swapped_directory():
    write_feature_directory("other", KEYS, -FEATURES)
    wait_for_clock_tick()
    source, _ = write_and_open_gallery("devkit")
    Path("g").rename("old")
    Path("other").rename("g")
    with raises_error("changed"):
        source.store.read(ROWS)


def test_change_detection_tolerates_future_timestamps():
    for path in write_feature_directory("g", KEYS, FEATURES).rglob("*.bin"):
        os.utime(path, (time.time() + 30,) * 2)
    assert len(megabench.load_features("g").features) == 30


def test_change_detection_covers_memmap_view():
    memmap = np.lib.format.open_memmap("g.npy", "w+", FEATURES.dtype, FEATURES.shape)
    memmap[:] = FEATURES
    store = open_source(np.asarray(memmap)[10:], "The gallery").store
    np.testing.assert_array_equal(store.read(ROWS[:20])[0], FEATURES[10:])
    wait_for_clock_tick()
    rewrite_file_in_place(Path("g.npy"))
    with raises_error(r"g\.npy changed"):
        store.read(ROWS[:20])
