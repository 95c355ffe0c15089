import hashlib
import json
import threading
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import raises_error
from onnx.helper import make_node
from photos import CROP_SIZE, apply_linear_model, assert_close, compute_expected_features, run_extraction, save_model

from megabench.onnx_runtime import onnxruntime

# Divides by the largest value in the whole batch, as dynamic quantisation does.
BATCH_DEPENDENT_NODES = [make_node("ReduceMax", ["x"], ["top"]), make_node("Div", ["x", "top"], ["ready"])]


def test_extract_records_provenance(crops, tiny_model_path):
    actual = run_extraction("faces", flip=False)
    assert (actual["model_name"], actual["model"]) == ("tiny", hashlib.sha256(tiny_model_path.read_bytes()).hexdigest())
    assert json.loads(actual["preprocessing"]) == {
        "width": CROP_SIZE, "height": CROP_SIZE, "channels": "rgb", "mean": [127.5] * 3, "std": [127.5] * 3,
        "flip": False,
        "faces": "aligned",
    }  # fmt: skip
    assert_close(actual["features"], compute_expected_features(crops, flip=False))


def test_extract_preprocessing_options(crops):
    actual = run_extraction("faces", channels="bgr", mean="100,110,100", std=64)
    assert_close(
        actual["features"], compute_expected_features(crops[..., ::-1], mean=np.array([100, 110, 100]), std=64)
    )


def test_extract_model_with_built_in_pixel_scaling(crops):
    scaling_nodes = [
        make_node("Sub", ["x", "m"], ["s"], "_minusscalar0"),
        make_node("Mul", ["s", "k"], ["ready"], "_mul0"),
    ]
    model = save_model(
        "mxnet.onnx", preprocessing_nodes=scaling_nodes, constants={"m": np.float32(127.5), "k": np.float32(1 / 128)}
    )
    assert_close(run_extraction("faces", model=model)["features"], compute_expected_features(crops, std=128))


@pytest.mark.parametrize("batch_size", [1, 7])
def test_extract_fixed_batch_size(crops, batch_size):
    model = save_model("fixed.onnx", input_shape=(batch_size, 3, CROP_SIZE, CROP_SIZE))
    assert_close(run_extraction("faces", model=model)["features"], compute_expected_features(crops))


def test_extract_model_with_dynamic_batch_axis_but_fixed_reshape(crops):
    model = save_model(
        "one.onnx", preprocessing_nodes=[make_node("Reshape", ["x", "to"], ["ready"])], constants={"to": [1, -1]}
    )
    assert_close(run_extraction("faces", model=model)["features"], compute_expected_features(crops))


def test_extract_channels_last(crops):
    input_nodes = [make_node("Transpose", ["x"], ["ready"], perm=[0, 3, 1, 2])]
    model = save_model("keras.onnx", input_shape=("n", CROP_SIZE, CROP_SIZE, 3), preprocessing_nodes=input_nodes)
    assert_close(run_extraction("faces", model=model)["features"], compute_expected_features(crops))


@pytest.mark.parametrize("batch_size", ["n", 7])
def test_extract_is_independent_of_batch(crops, batch_size):
    model = save_model(
        "shared.onnx", input_shape=(batch_size, 3, CROP_SIZE, CROP_SIZE), preprocessing_nodes=BATCH_DEPENDENT_NODES
    )
    max_values = (crops.max(axis=(1, 2, 3)) - 127.5) / 127.5
    assert_close(
        run_extraction("faces", model=model)["features"], compute_expected_features(crops) / max_values[:, None]
    )


def test_extract_prelu_rewrite_is_exact(crops):
    constants = {"slopes": np.float32([-0.3, 0.25, 1.7])[:, None, None]}
    model = save_model(
        "prelu.onnx", preprocessing_nodes=[make_node("PRelu", ["x", "slopes"], ["ready"])], constants=constants
    )
    unmodified_session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    expected = run_extraction(
        "faces", model=lambda batch: unmodified_session.run(None, {"x": batch})[0], image_size=CROP_SIZE, batch=4
    )
    np.testing.assert_array_equal(run_extraction("faces", model=model, batch=4)["features"], expected["features"])


def test_extract_hashes_external_weights(crops):
    models = [save_model(f"{seed}/m.onnx", seed, save_as_external_data=True, location="m.onnx.data") for seed in (0, 1)]
    assert models[0].read_bytes() == models[1].read_bytes()
    assert len({run_extraction("faces", model=model)["model"] for model in models}) == 2


@pytest.mark.parametrize("content", [b"", b"version https://git-lfs", b"\x3a\xff\x01\x0a"])
def test_extract_rejects_invalid_model_file(crops, content):
    Path("bad.onnx").write_bytes(content)
    with raises_error(r"bad\.onnx cannot be read as an ONNX model"):
        run_extraction("faces", model="bad.onnx")


@pytest.mark.parametrize(("gpu_output_scale", "is_gpu_used"), [(1.001, True), (2, False), (None, False)])
def test_extract_uses_gpu_only_if_output_matches_cpu(crops, monkeypatch, gpu_output_scale, is_gpu_used):
    original_session_class = onnxruntime.InferenceSession

    class MockSession:
        def __init__(self, path, options, providers, **session_options):
            self.providers, self.session = providers, original_session_class(path, options, ["CPUExecutionProvider"])
            self.get_inputs = self.session.get_inputs

        def get_providers(self):
            return self.providers

        def run(self, *arguments):
            return [self.session.run(*arguments)[0] * (gpu_output_scale if "CUDA" in self.providers[0] else 1)]

    monkeypatch.setattr(onnxruntime, "InferenceSession", MockSession)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    assert_close(
        run_extraction("faces")["features"], compute_expected_features(crops) * (gpu_output_scale if is_gpu_used else 1)
    )


def test_extract_calls_function_in_caller_thread(crops):
    threads = set()

    def run_model(batch):
        threads.add(threading.current_thread())
        return apply_linear_model(batch), "a second output"

    assert_close(
        run_extraction("faces", model=run_model, image_size=CROP_SIZE)["features"], compute_expected_features(crops)
    )
    assert threads == {threading.current_thread()}


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda batch: np.random.default_rng().random((len(batch), 4)), "different features for the same image"),
        (lambda batch: batch.ravel(), "a row of numbers for each image"),
        (lambda batch: apply_linear_model(batch) * np.nan, "gives NaN"),
    ],
)
def test_extract_rejects_invalid_output(crops, model, message):
    with raises_error(message):
        run_extraction("faces", model=model, image_size=CROP_SIZE, failed="skip")


def test_extract_restores_torch_module_training_modes(crops):
    torch = pytest.importorskip("torch")
    module = torch.nn.Sequential(
        torch.nn.BatchNorm2d(3), torch.nn.Dropout(), torch.nn.Flatten(), torch.nn.Linear(3 * CROP_SIZE * CROP_SIZE, 5)
    ).double()
    module[3].eval()
    actual = run_extraction("faces", model=module, image_size=CROP_SIZE, flip=False)
    assert [layer.training for layer in module.modules()] == [True, True, True, True, False]
    assert not module[0].running_mean.any()
    expected = module.eval()(torch.from_numpy((crops.transpose(0, 3, 1, 2) - 127.5) / 127.5))
    assert_close(actual["features"], expected.detach().numpy())


def test_extract_reports_unsupported_opset(crops, tiny_model_path):
    model = onnx.load(tiny_model_path)
    model.opset_import[0].version = 999
    onnx.save(model, "future.onnx")
    with raises_error(r"opset 999.*opset_version") as error:
        run_extraction("faces", model="future.onnx")
    assert "corrupt" not in str(error.value)


def test_extract_follows_symlinks_to_external_weights(crops):
    """The model and its weights are symlinks into another directory, as in a Hugging Face cache."""
    save_model("blobs/m.onnx", save_as_external_data=True, location="m.onnx.data")
    Path("snapshot").mkdir()
    for name in ("m.onnx", "m.onnx.data"):
        Path("snapshot", name).symlink_to(Path("..", "blobs", name))
    assert_close(run_extraction("faces", model="snapshot/m.onnx")["features"], compute_expected_features(crops))


def test_extract_refuses_to_overwrite_external_weights(crops):
    model = save_model("m.onnx", save_as_external_data=True, location="weights.h5")
    content = Path("weights.h5").read_bytes()
    with raises_error(r"weights\.h5"):
        run_extraction("faces", "weights.h5", model=model)
    assert Path("weights.h5").read_bytes() == content


def test_extract_configures_cuda_provider(crops, monkeypatch):
    original_session_class, calls = onnxruntime.InferenceSession, []

    def create_mock_session(model, options, providers, provider_options, enable_fallback):
        calls.append((providers[0], provider_options[0]))
        session = original_session_class(model, options, ["CPUExecutionProvider"])
        session.get_providers = lambda: providers
        return session

    cpu_cache_keys = run_extraction("faces")["stamps"]
    monkeypatch.setattr(onnxruntime, "InferenceSession", create_mock_session)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: calls.append("preload_dlls"))
    assert not np.isin(run_extraction("faces")["stamps"], cpu_cache_keys).any()
    cuda_options = {"use_tf32": "0", "cudnn_conv_algo_search": "HEURISTIC"}
    assert calls[1:] == ["preload_dlls", ("CUDAExecutionProvider", cuda_options)]
