import json
import logging
import re

import numpy as np
import onnx
import pytest
from helpers import invoke_cli, raises_error
from onnx.helper import make_function, make_graph, make_node, make_opsetid
from photos import CROP_SIZE, assert_close, compute_expected_features, run_extraction, save_model

import megabench

IMAGENET_MEAN = np.array([0.485, 0.456, 0.406])
IMAGENET_STD = np.array([0.229, 0.224, 0.225])


def save_scaling_model(operations, **options):
    """Save a linear model preceded by `operations`.

    Each operation is a tuple of an ONNX operator name and its constant operands, which are scalars or one value per
    channel.
    """
    nodes, constants, tensor_name = [], {}, "x"
    for index, (operator, *operands) in enumerate(operations):
        operand_names = [f"constant{index}_{position}" for position in range(len(operands))]
        for name, operand in zip(operand_names, operands, strict=True):
            is_broadcast = np.ndim(operand) == 1 and operator != "BatchNormalization"
            constants[name] = np.float32(operand)[:, None, None] if is_broadcast else np.float32(operand)
        nodes.append(make_node(operator, [tensor_name, *operand_names], [f"step{index}"], f"/{operator}_{index}"))
        tensor_name = f"step{index}"
    nodes.append(make_node("Identity", [tensor_name], ["ready"]))
    return save_model("scaling.onnx", preprocessing_nodes=nodes, constants=constants, **options)


def create_batch_norm_operation(mean, std):
    return "BatchNormalization", [1] * 3, [0] * 3, [mean] * 3, [std**2] * 3


def get_mean_and_std(extracted):
    preprocessing = json.loads(extracted["preprocessing"])
    return preprocessing["mean"][0], preprocessing["std"][0]


@pytest.mark.parametrize(
    ("operations", "expected_inferred_mean_and_std", "effective_mean", "effective_std"),
    [
        ([("Sub", 127.5), ("Div", 127.5)], (0, 1), 127.5, 127.5),
        ([("Div", 127.5), ("Sub", 1)], (0, 1), 127.5, 127.5),
        ([("Mul", 1 / 128), ("Add", -1)], (0, 1), 128, 128),
        ([("Div", 255)], (0, 1), 0, 255),
        ([("Clip", 0, 255), ("Div", 256)], (0, 1), 0, 256),
        ([("Sub", [131, 104, 91])], (0, 1), np.array([131, 104, 91]), 1),
        (
            [("Div", 255), ("Sub", IMAGENET_MEAN), ("Div", IMAGENET_STD)],
            (0, 1),
            255 * IMAGENET_MEAN,
            255 * IMAGENET_STD,
        ),
        ([*[("Identity",)] * 9, ("Sub", 127.5), ("Div", 127.5)], (0, 1), 127.5, 127.5),
        ([create_batch_norm_operation(110, 60)], (0, 1), 110, 60),
        ([("Sub", 0.5), ("Mul", 2)], (0, 255), 127.5, 127.5),
        ([("Sub", IMAGENET_MEAN), ("Div", IMAGENET_STD)], (0, 255), 255 * IMAGENET_MEAN, 255 * IMAGENET_STD),
        ([("Mul", 2), ("Div", 2)], (127.5, 127.5), 127.5, 127.5),
        ([("Clip", -1, 1)], (127.5, 127.5), 127.5, 127.5),
        ([create_batch_norm_operation(0, 2)], (127.5, 127.5), 127.5, 255),
    ],
)
def test_extract_infers_input_range(crops, operations, expected_inferred_mean_and_std, effective_mean, effective_std):
    extracted = run_extraction("faces", model=save_scaling_model(operations))
    assert get_mean_and_std(extracted) == expected_inferred_mean_and_std
    expected_features = compute_expected_features(crops, mean=effective_mean, std=effective_std)
    np.testing.assert_allclose(extracted["features"], expected_features, atol=1e-5 * np.abs(expected_features).max())


def test_extract_ignores_learned_affine_of_input_batch_norm(crops):
    model = save_scaling_model([("BatchNormalization", [0.5] * 3, [-0.5] * 3, [0] * 3, [0.25] * 3)])
    assert get_mean_and_std(run_extraction("faces", model=model)) == (127.5, 127.5)


def test_extract_ignores_node_names(crops):
    nodes = [make_node("Identity", ["x"], ["copy"], "Sub_0"), make_node("Identity", ["copy"], ["ready"], "Mul_1")]
    assert_close(
        run_extraction("faces", model=save_model("named.onnx", preprocessing_nodes=nodes))["features"],
        compute_expected_features(crops),
    )


def test_extract_infers_input_range_in_local_function(crops):
    body = [make_node("Constant", [], ["scale"], value_float=255.0), make_node("Div", ["a", "scale"], ["b"])]
    path = save_model("function.onnx", preprocessing_nodes=[make_node("Scale255", ["x"], ["ready"], domain="local")])
    model = onnx.load(path)
    model.functions.append(make_function("local", "Scale255", ["a"], ["b"], body, model.opset_import))
    model.opset_import.append(make_opsetid("local", 1))
    onnx.save(model, path)
    assert_close(run_extraction("faces", model=path)["features"], compute_expected_features(crops, mean=0, std=255))


def test_extract_infers_input_range_from_external_constants(crops):
    model = save_scaling_model([("Div", 255)], save_as_external_data=True, size_threshold=0, location="weights.bin")
    assert_close(run_extraction("faces", model=model)["features"], compute_expected_features(crops, mean=0, std=255))


@pytest.mark.parametrize(
    "operations", [[("Mul", 255)], [("Add", 1), ("Div", 2)], [("Pow", 2)], [("Sub", [127, 0.5, 127])]]
)
@pytest.mark.parametrize("options", [{}, {"mean": 0}, {"std": 255}])
def test_extract_rejects_ambiguous_input_range(crops, operations, options):
    with raises_error("both --mean and --std"):
        run_extraction("faces", model=save_scaling_model(operations), **options)


def test_extract_accepts_mean_and_std_for_ambiguous_input_range(crops):
    model = save_scaling_model([("Add", 1), ("Div", 2)])
    assert_close(
        run_extraction("faces", model=model, mean=127.5, std=127.5)["features"],
        compute_expected_features(crops, mean=0, std=255),
    )


def test_extract_rejects_control_flow_in_input_stage(crops):
    outputs = [onnx.ValueInfoProto(name="scaled")]
    branch = make_graph([make_node("Div", ["x", "scale"], ["scaled"])], "branch", [], outputs)
    nodes = [make_node("If", ["condition"], ["ready"], then_branch=branch, else_branch=branch)]
    model = save_model(
        "branch.onnx", preprocessing_nodes=nodes, constants={"condition": True, "scale": np.float32(255)}
    )
    with raises_error("both --mean and --std"):
        run_extraction("faces", model=model)


def test_extract_rejects_scaling_twice(crops):
    model = save_scaling_model([("Sub", 127.5), ("Div", 127.5)])
    with raises_error(r"--mean 127\.5 --std 127\.5 .* pass --mean 0 --std 1\."):
        run_extraction("faces", model=model, mean=127.5, std=127.5)
    assert_close(run_extraction("faces", model=model, mean=0, std=1)["features"], compute_expected_features(crops))


@pytest.mark.parametrize(
    ("options", "mean", "std"),
    [
        ("--mean 0.5 --std 0.5", 127.5, 127.5),
        ("--mean 0.485,0.456,0.406 --std 0.229,0.224,0.225", 255 * IMAGENET_MEAN, 255 * IMAGENET_STD),
        ("--mean 0.5 --std 1", 127.5, 255),
        ("--mean 0.5", 127.5, 127.5),
        ("--mean 100 --std 0.5", 100, 127.5),
    ],
)
def test_extract_command_corrects_torchvision_scale(crops, options, mean, std):
    command = ("extract", "faces", "out.h5", "--model", "tiny.onnx")
    with raises_error("torchvision") as error:
        invoke_cli(*command, *options.split())
    invoke_cli(*command, *re.search(r"Pass (.*)\.$", str(error.value))[1].split())
    assert_close(megabench.load_features("out.h5").features, compute_expected_features(crops, mean=mean, std=std))


def test_extract_reports_channels_mean_and_std(crops, caplog):
    with caplog.at_level(logging.INFO, "megabench"):
        run_extraction("faces", channels="bgr", mean="100,110,120")
    assert "Model tiny: channels bgr, mean 100,110,120, std 127.5." in caplog.messages


@pytest.mark.parametrize("shape", [("n", "h", "w", "c"), ("n", CROP_SIZE, CROP_SIZE, "c"), None])
def test_extract_infers_channels_last_without_declared_channels(crops, shape):
    nodes = [
        make_node("Div", ["x", "scale"], ["scaled"]),
        make_node("Transpose", ["scaled"], ["ready"], perm=[0, 3, 1, 2]),
    ]
    model = save_model("nhwc.onnx", input_shape=shape, preprocessing_nodes=nodes, constants={"scale": np.float32(255)})
    assert_close(
        run_extraction("faces", model=model, image_size=CROP_SIZE)["features"],
        compute_expected_features(crops, mean=0, std=255),
    )
