import struct
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from megabench.errors import MegabenchError
from megabench.io import per_image_files
from megabench.io.keys import validate_distinct_keys
from megabench.io.per_image_files import MISSING_CAUSE, count_suffixes, read_feature_file, read_feature_files

FEATURES = np.arange(1, 601, dtype=np.float32).reshape(150, 4)


@pytest.fixture(params=[-1.0, 1e9], ids=["concurrent", "serial"])
def feature_file_paths(request, monkeypatch, tmp_path):
    monkeypatch.setattr(per_image_files, "MAX_CACHED_READ_SECONDS", request.param)
    feature_file_paths = [str(tmp_path / f"{row}.bin") for row in range(len(FEATURES))]
    for path, feature in zip(feature_file_paths, FEATURES, strict=True):
        Path(path).write_bytes(struct.pack("<4i", 4, 1, 4, 5) + feature.tobytes())
    return feature_file_paths


def test_read_feature_files_reports_missing_file(feature_file_paths):
    Path(feature_file_paths[100]).unlink()
    values, failures = read_feature_files(
        feature_file_paths, read_feature_file(feature_file_paths[0])[0], time.time_ns()
    )
    assert failures == {100: MISSING_CAUSE}
    np.testing.assert_array_equal(np.delete(values, 100, axis=0), np.delete(FEATURES, 100, axis=0))


@pytest.mark.parametrize("byte_count", [32, 20], ids=["complete", "truncated"])
def test_read_feature_files_detects_rewritten_file(feature_file_paths, byte_count):
    start_time_ns = time.time_ns()
    time.sleep(0.02)  # file timestamps advance only once per clock tick
    Path(feature_file_paths[100]).write_bytes(Path(feature_file_paths[0]).read_bytes()[:byte_count])
    with pytest.raises(MegabenchError, match=r"100\.bin changed during the run"):
        read_feature_files(feature_file_paths, read_feature_file(feature_file_paths[0])[0], start_time_ns)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["a/1.jpg_net.bin", "b/2.jpg_net.bin"], {"_net.bin": 2}),
        (["a/1.npy", "b/2.npy"], {".npy": 2}),
        (["a/1.npy", "b/2.jpg_flip.npy"], {".npy": 1, "_flip.npy": 1}),
        (["a/1.jpg", "b/2.jpg"], {}),
        ([], {}),
    ],
)
def test_count_suffixes(names, expected):
    assert count_suffixes(names) == expected


@pytest.mark.parametrize("equivalent_key", ["A/b.png", "a//b", "./a/b", "a/./b", "a\\/b"])
def test_validate_distinct_keys_rejects_equivalent_key(equivalent_key):
    with pytest.raises(MegabenchError, match="duplicate keys"):
        validate_distinct_keys(["a/b.jpg", "c/d.jpg", equivalent_key], "The list")


def test_feature_directory_is_read_without_numba(tmp_path):
    for row in range(3):
        np.save(tmp_path / f"{row}.jpg.npy", FEATURES[row])
    code = (
        "import sys, pathlib; from megabench.io.sources import open_source; "
        "images = open_source(pathlib.Path(sys.argv[1]), 'features').select_all(); "
        "print(len(images.keys), 'numba' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path], text=True).split() == ["3", "False"]
