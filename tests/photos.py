"""Small ONNX models, synthetic images, and the features that the models must compute from them."""

from pathlib import Path

import h5py
import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from PIL import Image

import megabench

CROP_SIZE, FEATURE_DIM = 16, 12
LANDMARK_TEMPLATE = np.array(
    [[38.2946, 51.6963], [73.5318, 51.5014], [56.0252, 71.7366], [41.5493, 92.3655], [70.7299, 92.2041]]
)


def create_weights(seed=0):
    return (
        np.random.default_rng(seed).standard_normal((3 * CROP_SIZE * CROP_SIZE, FEATURE_DIM)).astype(np.float32)
        / CROP_SIZE
    )


def save_graph(path, nodes, input_shape, output_names, constants, **save_options):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    graph = helper.make_graph(
        nodes,
        "tiny",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, input_shape)],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in output_names],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8), path, **save_options)
    return path


def save_model(
    path="tiny.onnx",
    seed=0,
    input_shape=("n", 3, CROP_SIZE, CROP_SIZE),
    preprocessing_nodes=(),
    constants=None,
    **save_options,
):
    """Save a linear model. `preprocessing_nodes` must compute the tensor "ready" from the input "x"."""
    preprocessing_nodes = list(preprocessing_nodes) or [helper.make_node("Identity", ["x"], ["ready"])]
    nodes = [
        *preprocessing_nodes,
        helper.make_node("Flatten", ["ready"], ["flat"]),
        helper.make_node("MatMul", ["flat", "w"], ["y"]),
    ]
    return save_graph(path, nodes, input_shape, ["y"], {"w": create_weights(seed), **(constants or {})}, **save_options)


def save_detector(path, faces):
    """Save a detector that finds `faces`, as (centre x, centre y, size) tuples, in any 640 x 640 image."""
    outputs = [
        np.zeros((2 * (640 // stride) ** 2, width), np.float32) for width in (1, 4, 10) for stride in (8, 16, 32)
    ]
    for x, y, face_size in faces:
        anchor = 2 * (y // 32 * 20 + x // 32)
        outputs[2][anchor] = 0.9
        outputs[5][anchor] = face_size / 2 / 32
        outputs[8][anchor] = ((LANDMARK_TEMPLATE - 56) * face_size / 112 / 32).ravel()
    nodes = [helper.make_node("Identity", [f"c{index}"], [f"y{index}"]) for index in range(9)]
    constants = {f"c{index}": output for index, output in enumerate(outputs)}
    return save_graph(path, nodes, (1, 3, "h", "w"), [f"y{index}" for index in range(9)], constants)


def apply_linear_model(batch, seed=0):
    return batch.reshape(len(batch), -1) @ create_weights(seed)


def compute_expected_features(crops, seed=0, flip=True, mean=127.5, std=127.5):
    """Return the linear model's features for `crops`, of shape (N, H, W, 3) and in the model's channel order."""
    batch = ((np.asarray(crops, np.float64) - mean) / std).transpose(0, 3, 1, 2)
    return apply_linear_model(batch, seed) + (apply_linear_model(batch[..., ::-1], seed) if flip else 0)


def save_image(path, pixels, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)


def save_crops(root="faces", identity_count=5, images_per_identity=4, seed=0):
    """Save synthetic crops under `root`, and return their keys, in order, and their RGB pixels."""
    rng = np.random.default_rng(seed)
    base_pixels = np.repeat(
        rng.integers(160, size=(identity_count, CROP_SIZE, CROP_SIZE, 3)), images_per_identity, axis=0
    )
    crops = (base_pixels + rng.integers(96, size=base_pixels.shape)).astype(np.uint8)
    keys = [
        f"{Path(root).name}{identity}/{index}.png"
        for identity in range(identity_count)
        for index in range(images_per_identity)
    ]
    for key, crop in zip(keys, crops, strict=True):
        save_image(Path(root, key), crop)
    return keys, crops


def create_landmarks(left, top, size=CROP_SIZE):
    """Return the landmarks of an upright face whose crop is the square of `size` pixels at (`left`, `top`)."""
    return LANDMARK_TEMPLATE * size / 112 + [left, top]


def save_photos(root="photos", identity_count=3, images_per_identity=3, seed=0):
    """Save 50 x 40 photos that each contain one crop, and their landmarks in `{root}.txt`.

    Return the keys and the crops.
    """
    keys, crops = save_crops(root, identity_count, images_per_identity, seed)
    rng = np.random.default_rng(seed)
    lines = []
    for key, crop in zip(keys, crops, strict=True):
        photo = rng.integers(256, size=(40, 50, 3), dtype=np.uint8)
        left, top = rng.integers(20, size=2)
        photo[top : top + CROP_SIZE, left : left + CROP_SIZE] = crop
        save_image(Path(root, key), photo)
        lines.append(" ".join([key, *(f"{value:.5f}" for value in create_landmarks(left, top).ravel()), "0.9\n"]))
    Path(f"{root}.txt").write_text("".join(lines))
    return keys, crops


def run_extraction(images, output_path="out.h5", **options):
    """Run `extract`, and return the datasets and attributes of its output, read directly with h5py."""

    megabench.extract(images, output_path, **{"model": "tiny.onnx", "overwrite": True} | options)
    with h5py.File(output_path) as file:
        arrays = {
            name: dataset.asstr()[:].tolist() if name in ("keys", "labels") else dataset[:]
            for name, dataset in file.items()
        }
        return arrays | dict(file.attrs)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-4)
