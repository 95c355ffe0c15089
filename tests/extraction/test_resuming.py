import os
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from disk_limits import limit_file_size
from helpers import raises_error
from photos import (
    CROP_SIZE,
    apply_linear_model,
    assert_close,
    compute_expected_features,
    run_extraction,
    save_crops,
    save_image,
    save_model,
    save_photos,
)

from megabench import MegabenchError

KILL_AT_200TH_IMAGE_SCRIPT = """
import itertools, os, signal, cv2, megabench
count, decode = itertools.count(1), cv2.imdecode
cv2.imdecode = lambda *args: os.kill(os.getpid(), signal.SIGKILL) if next(count) == 200 else decode(*args)
megabench.extract("faces", "out.h5", model="tiny.onnx", threads=1)
"""


def assert_same_contents(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_array_equal(actual[name], expected[name])


@pytest.fixture
def failed_extraction():
    """Run an extraction that stops because image 3 is corrupt, and return the keys and the crops."""
    keys, crops = save_crops()
    Path("faces", keys[3]).write_bytes(b"damaged")
    with raises_error(r"1 corrupt, or not an image: faces0/3\.png"):
        run_extraction("faces")
    assert not Path("out.h5").exists()
    return keys, crops


def test_extract_resumes_after_kill(decode_calls):
    save_crops(identity_count=30, images_per_identity=9)
    assert subprocess.run([sys.executable, "-c", KILL_AT_200TH_IMAGE_SCRIPT]).returncode == -signal.SIGKILL
    assert not Path("out.h5").exists()
    resumed_output = run_extraction("faces")
    assert 70 < len(decode_calls) < 270
    assert_same_contents(resumed_output, run_extraction("faces", "whole.h5"))
    assert not Path("out.h5.partial").exists()


def test_extract_resumes_after_full_disk(decode_calls):
    save_crops(identity_count=30, images_per_identity=9)
    expected = run_extraction("faces", "whole.h5", model=apply_linear_model, image_size=CROP_SIZE)
    with ExitStack() as exit_stack, raises_error(r"Cannot write out\.h5"):

        def run_model_and_fill_disk(batch):
            if len(decode_calls) > 270:
                exit_stack.enter_context(limit_file_size(os.path.getsize("whole.h5") - 3000))
            return apply_linear_model(batch)

        run_extraction("faces", model=run_model_and_fill_disk, image_size=CROP_SIZE, threads=1)
    decode_calls.clear()
    assert_same_contents(run_extraction("faces", model=apply_linear_model, image_size=CROP_SIZE), expected)
    assert 0 < len(decode_calls) < 270


def test_extract_failed_skip_reuses_rows_of_stopped_run(failed_extraction, decode_calls):
    keys, crops = failed_extraction
    actual = run_extraction("faces", failed="skip")
    assert (actual["keys"], actual["skipped"], len(decode_calls)) == (keys[:3] + keys[4:], 1, 0)
    assert_close(actual["features"], compute_expected_features(np.delete(crops, 3, axis=0)))


def test_extract_failed_miss_writes_zero_row(failed_extraction):
    assert run_extraction("faces", failed="miss")["features"].any(axis=1).tolist() == [row != 3 for row in range(20)]


def test_extract_updates_only_changed_images(failed_extraction, decode_calls):
    keys, crops = failed_extraction
    crops[9] = crops[0]
    for row in (3, 9):
        save_image(Path("faces", keys[row]), crops[row])
    Path("faces", keys[0]).unlink()
    assert_close(run_extraction("faces")["features"], compute_expected_features(crops[1:]))
    assert len(decode_calls) == 2


def test_extract_preserves_partial_output_of_other_model(failed_extraction, decode_calls):
    with pytest.raises(MegabenchError):
        run_extraction("faces", model=save_model("other.onnx", seed=1))
    assert len(decode_calls) == 19
    assert_close(
        run_extraction("faces", failed="miss")["features"][:3], compute_expected_features(failed_extraction[1][:3])
    )
    assert len(decode_calls) == 19


def test_extract_restarts_for_new_weights():
    _, crops = save_crops()
    Path("faces/damaged.png").write_bytes(b"")
    with raises_error("1 corrupt"):
        run_extraction("faces", model=lambda batch: apply_linear_model(batch, 0), image_size=CROP_SIZE)
    actual = run_extraction(
        "faces", model=lambda batch: apply_linear_model(batch, 1), image_size=CROP_SIZE, failed="skip"
    )
    assert_close(actual["features"], compute_expected_features(crops, seed=1))


def test_extract_restarts_when_resume_is_false(failed_extraction, decode_calls):
    run_extraction("faces", failed="skip", resume=False)
    assert len(decode_calls) == 19


def test_extract_stops_if_image_changes(decode_calls):
    keys, crops = save_crops()

    def run_model_and_modify_image(batch):
        if decode_calls:
            save_image(Path("faces", keys[5]), crops[0])
        return apply_linear_model(batch)

    with raises_error(r"changed while it was being read: faces1/1\.png"):
        run_extraction("faces", model=run_model_and_modify_image, image_size=CROP_SIZE)


def test_extract_reports_image_missing_on_worker(monkeypatch):
    keys, _ = save_crops()
    real_open = open

    def open_with_missing_image(path, *arguments, **options):
        return real_open("absent" if str(path).endswith(keys[2]) else path, *arguments, **options)

    monkeypatch.setattr("builtins.open", open_with_missing_image)
    with raises_error(r"A worker cannot access faces0/2\.png"):
        run_extraction("faces", failed="skip")


def test_extract_preserves_existing_file():
    save_crops()
    Path("out.h5").write_text("existing content")
    with raises_error("--overwrite"):
        run_extraction("faces", overwrite=False)


def test_extract_on_cluster():
    distributed = pytest.importorskip("distributed")
    save_photos(identity_count=20, images_per_identity=8)
    cluster_options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "n_workers": 2, "threads_per_worker": 1}
    with (
        distributed.LocalCluster(processes=False, protocol="tcp", **cluster_options) as cluster,
        distributed.Client(cluster) as client,
    ):
        cluster_output = run_extraction("photos", landmarks="photos.txt", scheduler=client)
        assert cluster.scheduler.n_tasks >= 3
    assert_same_contents(cluster_output, run_extraction("photos", landmarks="photos.txt"))
