import json
from collections import namedtuple
from dataclasses import make_dataclass

import numpy as np
import pytest
from helpers import invoke_cli, raises_error
from onnx.helper import make_node
from photos import (
    CROP_SIZE,
    apply_linear_model,
    assert_close,
    compute_expected_features,
    create_weights,
    run_extraction,
    save_graph,
)

import megabench


def save_multi_output_model(*output_names):
    """Save the linear model with the outputs `output_names`. "517" is the norm, under an exporter's numeric name."""
    nodes = [
        make_node("Flatten", ["x"], ["flat"]),
        make_node("MatMul", ["flat", "w"], ["raw"]),
        make_node("ReduceL2", ["raw"], ["517"], axes=[1]),
        make_node("Div", ["raw", "517"], ["embedding"]),
        make_node("Softmax", ["raw"], ["classes"]),
        make_node("ReduceMax", ["classes"], ["quality"], axes=[1]),
    ]
    return save_graph("outputs.onnx", nodes, ("n", 3, CROP_SIZE, CROP_SIZE), output_names, {"w": create_weights()})


def split_into_unit_features_and_norms(features):
    """Return the L2-normalised `features` and their norms."""
    norms = np.linalg.norm(features, axis=1, keepdims=True)
    return features / norms, norms


@pytest.mark.parametrize("output_names", [("classes", "raw"), ("raw", "classes")])
def test_extract_command_requires_output_name(crops, output_names):
    command = ("extract", "faces", "out.h5", "--model", save_multi_output_model(*output_names))
    with raises_error("--output-name raw"):
        invoke_cli(*command)
    invoke_cli(*command, "--output-name", "raw")
    assert_close(megabench.load_features("out.h5").features, compute_expected_features(crops))


@pytest.mark.parametrize(("model", "valid_name"), [("tiny.onnx", "y"), (apply_linear_model, "0")])
def test_extract_rejects_unknown_output_name(crops, model, valid_name):
    with raises_error(f"'logits'.*--output-name.*'{valid_name}'"):
        run_extraction("faces", model=model, image_size=CROP_SIZE, output_name="logits")
    assert_close(
        run_extraction("faces", model=model, image_size=CROP_SIZE, output_name=valid_name)["features"],
        compute_expected_features(crops),
    )


def test_extract_records_output_name_unless_first(crops):
    model = save_multi_output_model("raw", "classes")
    assert "output" not in json.loads(run_extraction("faces", model=model, output_name="raw")["preprocessing"])
    assert (
        json.loads(run_extraction("faces", model=model, output_name="classes")["preprocessing"])["output"] == "classes"
    )


@pytest.mark.parametrize(
    ("output_names", "selected_output_name"),
    [
        (("embedding", "517"), None),
        (("517", "embedding"), None),
        (("quality", "embedding", "517"), None),
        (("classes", "embedding", "517"), "embedding"),
        (("raw", "517"), None),
    ],
)
def test_extract_restores_norm_of_onnx_feature(crops, output_names, selected_output_name):
    model = save_multi_output_model(*output_names)
    assert_close(
        run_extraction("faces", model=model, output_name=selected_output_name)["features"],
        compute_expected_features(crops),
    )


def test_extract_does_not_multiply_by_quality(crops):
    expected_features, _ = split_into_unit_features_and_norms(compute_expected_features(crops, flip=False))
    onnx_model = save_multi_output_model("embedding", "quality")

    def python_model(batch):
        return dict(
            zip(["embedding", "quality"], split_into_unit_features_and_norms(apply_linear_model(batch)), strict=True)
        )

    for model in (onnx_model, python_model):
        assert_close(
            run_extraction("faces", model=model, image_size=CROP_SIZE, flip=False)["features"], expected_features
        )


@pytest.mark.parametrize(
    "wrap_outputs",
    [
        lambda normalised, norms: (normalised, norms),
        lambda normalised, norms: [normalised, norms],
        lambda normalised, norms: (norms.ravel(), normalised),
        lambda normalised, norms: (normalised * norms, norms),
        lambda normalised, norms: {"feature_norm": norms, "quality": norms / 9, "feature": normalised, "loss": None},
        lambda normalised, norms: {"head": {"feature": normalised * norms}},
        lambda normalised, norms: list(normalised * norms),
        lambda normalised, norms: (normalised * norms).tolist(),
        namedtuple("Output", ["feature", "norm"]),
        make_dataclass("Output", ["feature", "norm"]),
    ],
)
def test_extract_accepts_structured_output(crops, wrap_outputs):
    extracted = run_extraction(
        "faces",
        model=lambda batch: wrap_outputs(*split_into_unit_features_and_norms(apply_linear_model(batch))),
        image_size=CROP_SIZE,
    )
    assert_close(extracted["features"], compute_expected_features(crops))


def test_extract_selects_tuple_element_by_index(crops):
    options = {
        "model": lambda batch: (apply_linear_model(batch, seed=1), apply_linear_model(batch)),
        "image_size": CROP_SIZE,
    }
    with raises_error("--output-name 0 or --output-name 1"):
        run_extraction("faces", **options)
    assert_close(run_extraction("faces", output_name=1, **options)["features"], compute_expected_features(crops))


@pytest.mark.parametrize(
    ("wrap_outputs", "message"),
    [
        (lambda normalised, norms: (normalised, -norms), "negative"),
        (lambda normalised, norms: (normalised, norms, norms / 2), "1, 2"),
    ],
)
def test_extract_rejects_invalid_norm(crops, wrap_outputs, message):
    with raises_error(message):
        run_extraction(
            "faces",
            model=lambda batch: wrap_outputs(*split_into_unit_features_and_norms(apply_linear_model(batch))),
            image_size=CROP_SIZE,
        )


@pytest.mark.parametrize("output_names", [("raw", "classes"), ("classes", "raw")])
def test_search_rejects_features_of_different_outputs(crops, output_names):
    model = save_multi_output_model("raw", "classes")
    for name in output_names:
        megabench.extract("faces", f"{name}.h5", model=model, output_name=name)
    with raises_error(r"preprocessed differently: output.*classes"):
        megabench.search(probes=f"{output_names[0]}.h5", enrolled=f"{output_names[1]}.h5")
