from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pytest
from disk_limits import limit_file_size
from helpers import raises_error

import megabench
from megabench import Features, hdf5
from megabench.io.writer import PackedHeader, create_packed_file, resume_packed_file

OUTPUT_PATH = Path("out.h5")
FEATURES = np.random.default_rng(0).random((500, 64), np.float32)


def create_header(rows):
    cache_keys = np.asarray(rows, np.uint64) + np.uint64(1)
    return PackedHeader((len(rows), 64), FEATURES.dtype, [f"{row}.jpg" for row in rows], cache_keys=cache_keys)


def write_rows_and_interrupt(rows):
    with pytest.raises(KeyboardInterrupt), resume_packed_file(OUTPUT_PATH, create_header(range(500))) as writer:
        writer.write(rows, FEATURES[rows])
        raise KeyboardInterrupt


def test_feature_writer_accepts_any_row_order():
    with create_packed_file(OUTPUT_PATH, create_header(range(500))) as writer:
        for rows in (np.arange(301, 500, 2), np.arange(300)):
            writer.write(rows, FEATURES[rows])
    expected = FEATURES.copy()
    expected[300::2] = 0
    with h5py.File(OUTPUT_PATH) as file:
        np.testing.assert_array_equal(file["features"], expected)
        assert file["keys"].asstr()[499] == "499.jpg"


def test_feature_writer_label_with_newline():
    labels = ["Ann\nLee", "Bo"] * 250
    megabench.pack(Features(FEATURES, labels=labels), OUTPUT_PATH)
    assert megabench.load_features(OUTPUT_PATH).labels == labels


def test_feature_writer_rejects_label_with_nul():
    with raises_error("NUL"):
        megabench.pack(Features(FEATURES, labels=["a\0", "a"] * 250), OUTPUT_PATH)


def test_feature_writer_long_key_does_not_pad_other_keys():
    keys = [f"{row}.jpg" for row in range(9_999)] + ["é" * 4000]
    megabench.pack(Features(np.ones((10_000, 2), np.float32), keys), OUTPUT_PATH)
    assert OUTPUT_PATH.stat().st_size < 600_000
    assert megabench.load_features(OUTPUT_PATH).keys == keys
    with h5py.File(OUTPUT_PATH) as file:
        assert file["keys"].asstr()[:].tolist() == keys


def test_feature_writer_resumes():
    write_rows_and_interrupt(np.arange(100, 200))
    assert not OUTPUT_PATH.exists()
    with resume_packed_file(OUTPUT_PATH, create_header(range(500))) as writer:
        missing_rows = np.flatnonzero(~writer.is_written)
        writer.write(missing_rows, FEATURES[missing_rows])
    assert len(missing_rows) == 400
    np.testing.assert_array_equal(megabench.load_features(OUTPUT_PATH).features, FEATURES)
    assert list(Path().glob("out*")) == [OUTPUT_PATH]


def test_feature_writer_resumes_after_reordering():
    write_rows_and_interrupt(np.arange(400))
    rows = np.random.default_rng(1).permutation(500)[:300]
    with resume_packed_file(OUTPUT_PATH, create_header(rows)) as writer:
        np.testing.assert_array_equal(writer.is_written, rows < 400)
        writer.write(np.flatnonzero(rows >= 400), FEATURES[rows[rows >= 400]])
    np.testing.assert_array_equal(megabench.load_features(OUTPUT_PATH).features, FEATURES[rows])


def test_feature_writer_does_not_resume_rows_with_changed_cache_keys():
    write_rows_and_interrupt(np.arange(500))
    with resume_packed_file(
        OUTPUT_PATH, replace(create_header(range(500)), cache_keys=np.arange(1000, 1500, dtype=np.uint64))
    ) as writer:
        assert not writer.is_written.any()


def test_feature_writer_locks_partial_file():
    with resume_packed_file(OUTPUT_PATH, create_header(range(5))), raises_error("Another process"):
        write_rows_and_interrupt(np.arange(5))


@pytest.mark.parametrize("max_file_bytes", [100, 3000, 9000, 40_000, 120_000])
@pytest.mark.parametrize("last_key", ["short", "long" * 1000], ids=["fixed width", "variable width"])
def test_feature_writer_full_disk_leaves_no_file(max_file_bytes, last_key):
    features = Features(FEATURES, [*map(str, range(499)), last_key])
    megabench.pack(features, "complete.h5")
    with limit_file_size(max_file_bytes), raises_error(r"Cannot write out\.h5"):
        megabench.pack(features, OUTPUT_PATH)
    assert not list(Path().glob("*out*"))


@pytest.mark.parametrize("max_file_bytes", range(10, 30_000, 3000))
def test_feature_writer_full_disk_with_compressed_arrays(max_file_bytes):
    with limit_file_size(max_file_bytes), raises_error("Cannot write"), hdf5.create_atomically(OUTPUT_PATH) as file:
        for index in range(20):
            file.create_dataset(f"group/{index}", data=FEATURES[:10], compression="gzip")
