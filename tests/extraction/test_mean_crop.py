"""Tests of the mean crop that extraction records, and of the check `crop-alignment`."""

import shutil
from pathlib import Path

import cv2
import h5py
import numpy as np
import pytest
from helpers import raises_error
from photos import CROP_SIZE, apply_linear_model, run_extraction, save_crops, save_image

import megabench
from megabench.datasets.checks import check_crop_alignment
from megabench.extraction.crops import create_mean_crop_attribute
from megabench.extraction.landmarks import compute_alignment_matrices
from megabench.io.mean_crops import MEAN_CROP_ATTRIBUTE, MeanCrop

pytestmark = pytest.mark.filterwarnings("ignore::megabench.MegabenchWarning")


def iterate_faces(real_data, set_name, row_stride=1, scale=1, shift=(0, 0)):
    """Yield the key, the photo and the aligned crop of each face. `scale` and `shift` displace the crop."""
    for key, *landmark_values in sorted(np.loadtxt(real_data / f"images/{set_name}_landmarks.txt", str).tolist())[
        ::row_stride
    ]:
        photo = cv2.imread(str(real_data / "images" / set_name / key))
        [transform] = (
            compute_alignment_matrices(np.array(landmark_values[:10], float).reshape(1, 5, 2), 112, 112) * scale
        )
        transform[:, 2] += np.add(shift, 56 * (1 - scale))
        yield key, photo, cv2.warpAffine(photo, transform, (112, 112))


def blur_image(image, reduced_size):
    return cv2.resize(cv2.resize(image, (reduced_size, reduced_size), interpolation=cv2.INTER_AREA), (112, 112))


def check_alignment_with_probes(real_data, crops):
    """Return the `crop-alignment` failure message for `crops` against the real probes, or None."""
    probe_attribute = create_mean_crop_attribute(crop for _, _, crop in iterate_faces(real_data, "probes", 2))
    return check_crop_alignment({"probes": probe_attribute, "gallery": create_mean_crop_attribute(crops)})


@pytest.mark.parametrize(
    "degrade",
    [
        lambda crop: blur_image(crop, 8),
        lambda crop: crop[..., [0, 0, 0]],
        lambda crop: (255 * (crop / 255) ** 2.5).astype(np.uint8),
        lambda crop: (crop * np.linspace(0.3, 1, 112)[:, None]).astype(np.uint8),
        lambda crop: cv2.rectangle(crop, (20, 66), (92, 108), (20, 20, 20), cv2.FILLED),
        lambda crop: cv2.rectangle(crop, (20, 42), (92, 60), (20, 20, 20), cv2.FILLED),
    ],
    ids=["blur", "one channel", "dark", "side lighting", "mask", "sunglasses"],
)
def test_check_crop_alignment_accepts_degraded_aligned_crops(real_data, degrade):
    assert (
        check_alignment_with_probes(real_data, (degrade(crop) for *_, crop in iterate_faces(real_data, "gallery", 3)))
        is None
    )


@pytest.mark.parametrize("displacement", [{"shift": (0, 8)}, {"shift": (8, 0)}, {"scale": 0.75}, {"scale": 1.3}])
def test_check_crop_alignment_detects_displaced_crops(real_data, displacement):
    crops = (crop for *_, crop in iterate_faces(real_data, "gallery", 3, **displacement))
    assert "cropped differently" in check_alignment_with_probes(real_data, crops)


def test_check_crop_alignment_accepts_random_pixels():
    random_crops = np.random.default_rng(0).integers(256, size=(2, 40, CROP_SIZE, CROP_SIZE, 3), dtype=np.uint8)
    assert (
        check_crop_alignment(
            {"a": create_mean_crop_attribute(random_crops[0]), "b": create_mean_crop_attribute(random_crops[1])}
        )
        is None
    )


def test_identify_rejects_unaligned_distractors(real_data):
    for key, _, crop in iterate_faces(real_data, "probes", 2):
        save_image(Path("probes", key), blur_image(crop, 16)[..., ::-1])
    for key, photo, crop in iterate_faces(real_data, "gallery", 4):
        save_image(Path("aligned", key), blur_image(crop, 16)[..., ::-1])
        save_image(Path("unaligned", key), blur_image(photo, 36)[..., ::-1])
    options = {"model": real_data / "models/mobilefacenet.onnx", "flip": False}
    with raises_error(r"(?s)cropped differently.*crop-alignment"):
        megabench.identify("probes", None, "unaligned", **options)
    assert "crop-alignment" in str(
        megabench.identify("probes", None, "unaligned", skip_check="crop-alignment", **options).signature
    )
    assert "crop-alignment" not in str(megabench.identify("probes", None, "aligned", **options).signature)
    megabench.pack("unaligned", "unrecorded.h5", **options)
    with h5py.File("unrecorded.h5", "r+") as file:
        del file.attrs["mean_crop"]
    assert "crop-alignment" not in str(megabench.identify("probes", None, "unrecorded.h5", **options).signature)


def test_extract_records_mean_of_usable_crops():
    _, crops = save_crops(identity_count=8)
    Path("faces/damaged.png").write_bytes(b"")
    mean_crop = MeanCrop.from_json(run_extraction("faces", failed="miss")[MEAN_CROP_ATTRIBUTE])
    resized_crops = [cv2.resize(crop, (28, 28), interpolation=cv2.INTER_AREA) for crop in crops]
    assert mean_crop.image_count == 32
    np.testing.assert_allclose(mean_crop.pixels, np.mean(resized_crops, axis=(0, 3)), atol=0.06)


def test_extract_small_set_has_no_mean_crop():
    save_crops()
    assert MEAN_CROP_ATTRIBUTE not in run_extraction("faces")


def test_extract_decodes_each_image_once(decode_calls):
    save_crops(identity_count=40)
    run_extraction("faces")
    assert len(decode_calls) == 160


@pytest.mark.parametrize(
    "options", [{"model": "tiny.onnx"}, {"model": apply_linear_model, "image_size": CROP_SIZE, "keep_crops": True}]
)
def test_pack_updates_cached_mean_crop_when_images_change(options):
    save_crops(identity_count=8)
    megabench.pack("faces", "before.h5", **options)
    shutil.rmtree("faces/faces7")
    save_crops(identity_count=2, seed=1)
    megabench.pack("faces", "after.h5", **options)
    with h5py.File("before.h5") as old_file, h5py.File("after.h5") as new_file:
        assert old_file.attrs["mean_crop"] != new_file.attrs["mean_crop"] == run_extraction("faces")["mean_crop"]
