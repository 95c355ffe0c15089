"""Tests that compare extracted features of LFW photos with those from the insightface package."""

import pickle
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import invoke_cli_json, raises_error
from photos import run_extraction, save_image
from PIL import Image


@pytest.fixture
def insightface_features(real_data):
    """Write list.txt with 16 photos, and return their InsightFace features. The first 8 contain several faces."""
    with np.load(real_data / "images/probes_insightface.npz") as arrays:
        rows = np.r_[np.flatnonzero(arrays["faces"] > 1)[:8], np.flatnonzero(arrays["faces"] == 1)[:8]]
        Path("list.txt").write_text("\n".join(f"{real_data}/images/probes/{key}" for key in arrays["keys"][rows]))
        return (arrays["features"] + arrays["flipped"])[rows]


def compute_cosines(first, second):
    return np.vecdot(first, second) / np.linalg.norm(first, axis=1) / np.linalg.norm(second, axis=1)


def test_real_images_from_landmarks(real_data, insightface_features):
    landmarks = real_data / "images/probes_landmarks.txt"
    actual = run_extraction("list.txt", model=real_data / "models/mobilefacenet.onnx", landmarks=landmarks)
    assert compute_cosines(actual["features"], insightface_features).min() >= 0.9995


def test_real_images_reject_wrong_landmark_order(real_data, insightface_features):
    rows = np.loadtxt(real_data / "images/probes_landmarks.txt", str)
    np.savetxt("x_first.txt", rows[:, [0, 1, 3, 5, 7, 9, 2, 4, 6, 8, 10]], "%s")
    with raises_error("shape of a face"):
        run_extraction("list.txt", landmarks="x_first.txt")


def test_real_images_with_detector(real_data, insightface_features):
    detector = real_data / "models/scrfd_500m_fixed.onnx"
    actual = run_extraction("list.txt", model=real_data / "models/mobilefacenet.onnx", detector=detector)
    assert compute_cosines(actual["features"], insightface_features).min() >= 0.995


def test_real_images_quantised_model_is_independent_of_batch_size(real_data):
    options = {"model": real_data / "models/mobilefacenet_int8.onnx", "flip": False}
    batched_output = run_extraction(real_data / "pairs/lfw/small_lfw.bin", **options)
    unbatched_output = run_extraction(real_data / "pairs/lfw/small_lfw.bin", batch=1, **options)
    np.testing.assert_array_equal(batched_output["features"], unbatched_output["features"])


def test_real_images_end_to_end(real_data):
    for name, photo_count in (("probes", 12), ("gallery", 12)):
        photo_paths = sorted((real_data / "images" / name).glob("*/*.jpg"))[:photo_count]
        Path(f"{name}.txt").write_text("\n".join(map(str, photo_paths)))
    model_flags = [
        f"--model={real_data}/models/mobilefacenet.onnx",
        f"--detector={real_data}/models/scrfd_500m_fixed.onnx",
    ]
    result = invoke_cli_json("run", "--probes=probes.txt", "--gallery=gallery.txt", "--far=0.01", *model_flags)
    assert result["name"] == "mobilefacenet"
    assert result["identification"][-1]["ranks"][0]["rate"] == 1
    assert result["verification"][-1]["points"][0]["tar"] == 1


@pytest.mark.parametrize("has_fixed_input_size", [False, True])
def test_detector_finds_close_ups(real_data, insightface_features, has_fixed_input_size):
    for index, path in enumerate(Path("list.txt").read_text().splitlines()[8:]):
        save_image(f"close-ups/{index}.png", np.asarray(Image.open(path))[50:200, 50:200])
    detector = onnx.load(real_data / "models/scrfd_500m_fixed.onnx")
    if has_fixed_input_size:
        for dimension in detector.graph.input[0].type.tensor_type.shape.dim[2:]:
            dimension.dim_value = 640
    onnx.save(detector, "detector.onnx")
    actual = run_extraction("close-ups", model=real_data / "models/mobilefacenet.onnx", detector="detector.onnx")
    assert compute_cosines(actual["features"], insightface_features[8:]).min() >= 0.9


def test_pairs_bin_of_photos_is_aligned_by_detector(real_data):
    paths = sorted((real_data / "images/probes").glob("*/*.jpg"))
    photos = [paths[row].read_bytes() for row in (0, 1, 0, 6, 6, 7, 7, 12)]
    Path("photos.bin").write_bytes(pickle.dumps((photos, [True, False, True, False]), 4))
    model_flags = [
        f"--model={real_data}/models/mobilefacenet.onnx",
        f"--detector={real_data}/models/scrfd_500m_fixed.onnx",
    ]
    result = invoke_cli_json("pairs", "photos.bin", "--no-flip", "--far=0.5", *model_flags)
    assert result["verification"][-1]["points"][0]["tar"] == 1
