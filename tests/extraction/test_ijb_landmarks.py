"""Tests that `ijb` aligns photos with the landmarks in its meta directory."""

import shutil
from itertools import combinations
from pathlib import Path

import pytest
from helpers import get_metric_sections, invoke_cli_json, raises_error
from photos import save_detector, save_image, save_model, save_photos
from PIL import Image

import megabench
from megabench import MegabenchWarning

pytestmark = pytest.mark.filterwarnings("ignore::megabench.MegabenchWarning")


@pytest.fixture
def aligned_copy_counts():
    """Write photos with EXIF orientations, their meta directory and an aligned copy. Return the copy's counts."""
    keys, crops = save_photos(identity_count=6)
    for key, crop in zip(keys, crops, strict=True):
        save_image(Path("aligned", key), crop)
        exif = Image.Exif()
        exif[0x0112] = 3
        with Image.open(Path("photos", key)) as image:
            image.rotate(180).save(Path("photos", key), exif=exif)
    Path("meta").mkdir()
    shutil.copy("photos.txt", "meta/ijbc_name_5pts_score.txt")
    Path("meta/ijbc_face_tid_mid.txt").write_text("".join(f"{key} {row} {row}\n" for row, key in enumerate(keys)))
    pair_lines = [
        f"{first} {second} {int(first // 3 == second // 3)}\n" for first, second in combinations(range(18), 2)
    ]
    Path("meta/ijbc_template_pair_label.txt").write_text("".join(pair_lines))
    megabench.extract("aligned", "aligned.h5", model="tiny.onnx")
    return get_metric_sections(invoke_cli_json("ijb", "meta", "aligned.h5"))


def test_ijb_prefers_meta_landmarks_to_model_directory_detector(aligned_copy_counts):
    save_model("pack/model.onnx")
    save_detector("pack/detector.onnx", [])
    assert get_metric_sections(invoke_cli_json("ijb", "meta", "photos", "--model=pack")) == aligned_copy_counts
    assert get_metric_sections(megabench.ijb(".", "photos", model="tiny.onnx")) == aligned_copy_counts


def test_ijb_does_not_apply_meta_landmarks_to_aligned_copy(aligned_copy_counts):
    assert get_metric_sections(invoke_cli_json("ijb", "meta", "aligned", "--model=tiny.onnx")) == aligned_copy_counts


def test_ijb_landmark_frame_overrides_default_frame(aligned_copy_counts):
    assert (
        get_metric_sections(invoke_cli_json("ijb", "meta", "photos", "--model=tiny.onnx", "--landmark-frame=stored"))
        != aligned_copy_counts
    )


def test_ijb_explicit_detector_is_used_with_warning(aligned_copy_counts):
    with pytest.warns(MegabenchWarning, match="detector=? replaces"), raises_error("no face"):
        megabench.ijb("meta", "photos", model="tiny.onnx", detector=save_detector("no_faces.onnx", []))
