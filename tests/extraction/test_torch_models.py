"""Tests of torch modules as models, and of the files that torch's two ONNX exporters write."""

import copy
import hashlib
import json
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from helpers import raises_error
from photos import CROP_SIZE, assert_close, run_extraction, save_crops
from torch import nn

# torch 2.16 no longer exports these from torch.jit. Users of earlier versions still pass their modules.
from torch.jit._freeze import freeze, optimize_for_inference
from torch.jit._script import script
from torch.jit._trace import trace

from megabench.extraction.embedding import Preprocessing
from megabench.extraction.networks import TorchNetwork
from megabench.extraction.onnx_files import read_onnx
from megabench.options.groups import ChannelOrder

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

EXAMPLE_BATCH = torch.zeros(2, 3, CROP_SIZE, CROP_SIZE)


def create_backbone(seed=0):
    torch.manual_seed(seed)
    layers = [nn.Conv2d(3, 4, 3, stride=2), nn.BatchNorm2d(4), nn.PReLU(4), nn.Flatten(), nn.Linear(196, 12)]
    return nn.Sequential(*layers).eval()


def compute_module_features(module, crops):
    batch = torch.from_numpy((crops.transpose(0, 3, 1, 2) - 127.5) / 127.5).float()
    with torch.no_grad():
        return (module(batch) + module(batch.flip(3))).numpy()


class SelfScalingModel(nn.Module):
    """A model that takes pixels in [0, 255], and returns class probabilities, the normalised feature and its norm."""

    def __init__(self):
        super().__init__()
        self.backbone = create_backbone()
        self.register_buffer("mean", torch.full((3,), 0.5))

    def forward(self, pixels):
        features = self.backbone((pixels / 255 - self.mean.view(1, 3, 1, 1)) * 2)
        return features.softmax(1), nn.functional.normalize(features), features.norm(dim=1)


class LoraLinear(nn.Linear):
    """A linear layer that merges its adapter in evaluation mode and unmerges it in training mode, as loralib does."""

    def __init__(self, input_size, output_size):
        super().__init__(input_size, output_size)
        self.adapter = nn.Parameter(torch.randn(output_size, input_size) / 10)
        self.is_merged = False
        self.merge_count = [0]  # a list, so that restoring the module's attributes does not reset it

    def train(self, mode=True):
        if self.is_merged == mode:
            self.weight.data += -self.adapter.data if mode else self.adapter.data
            self.is_merged = not mode
            self.merge_count[0] += self.is_merged
        return super().train(mode)

    def forward(self, inputs):
        return super().forward(inputs) + (0 if self.is_merged else inputs @ self.adapter.T)


@pytest.mark.parametrize("dynamo", [False, True])
def test_extract_reads_exported_onnx_model(crops, dynamo):
    module, path = SelfScalingModel().eval(), Path("exported.onnx")
    torch.onnx.export(module, (EXAMPLE_BATCH,), path, dynamo=dynamo, output_names=["classes", "embedding", "out2"])
    with raises_error("--output-name embedding"):
        run_extraction("faces", model=path)
    extracted = run_extraction("faces", model=path, output_name="embedding")
    assert_close(extracted["features"], compute_module_features(module.backbone, crops))
    assert json.loads(extracted["preprocessing"])["std"] == [1, 1, 1]
    onnx_file = read_onnx(path)
    assert onnx_file.weight_files == (("exported.onnx.data",) if dynamo else ())
    content = b"".join(Path(name).read_bytes() for name in (path, *onnx_file.weight_files))
    assert extracted["model"] == hashlib.sha256(content).hexdigest()
    assert "PRelu" in {node.op_type for node in onnx.load(path).graph.node}
    assert "PRelu" not in {node.op_type for node in onnx.load_from_string(onnx_file.serialize_for_cpu()).graph.node}


@pytest.mark.parametrize("mode", ["train", "eval", "unmerged eval"])
def test_extract_restores_lora_module_exactly(crops, mode):
    module = nn.Sequential(nn.Flatten(), LoraLinear(3 * CROP_SIZE * CROP_SIZE, 5)).train(mode != "eval")
    if mode == "unmerged eval":
        module[1].training = False
    original_module = copy.deepcopy(module)
    extracted = run_extraction("faces", model=module, image_size=CROP_SIZE)
    assert [layer.training for layer in module.modules()] == [layer.training for layer in original_module.modules()]
    assert module[1].is_merged == original_module[1].is_merged
    torch.testing.assert_close(module.state_dict(), original_module.state_dict(), rtol=0, atol=0)
    assert_close(extracted["features"], compute_module_features(original_module, crops))


def test_extract_restores_module_after_error(crops):
    module = nn.Sequential(nn.Flatten(), LoraLinear(7, 5))
    original_module = copy.deepcopy(module)
    with pytest.raises(RuntimeError, match="shapes"):
        run_extraction("faces", model=module, image_size=CROP_SIZE)
    assert module.training
    assert not module[1].is_merged
    assert torch.equal(module[1].weight, original_module[1].weight)


@pytest.mark.parametrize(
    "convert_module",
    [
        lambda module: torch.export.export(module, (EXAMPLE_BATCH,)),
        lambda module: torch.export.export(module, (EXAMPLE_BATCH,)).module(),
        lambda module: nn.Sequential(
            torch.export.export(module, (EXAMPLE_BATCH,), dynamic_shapes=[{0: torch.export.Dim("n")}]).module()
        ),
        lambda module: torch.export.export(
            module, (EXAMPLE_BATCH,), dynamic_shapes=[{0: torch.export.Dim("n", max=8)}]
        ),
        lambda module: trace(module, EXAMPLE_BATCH),
        lambda module: freeze(script(module)),
        lambda module: freeze(script(copy.deepcopy(module).double())),
        lambda module: optimize_for_inference(script(module)),
    ],
)
def test_extract_accepts_exported_and_frozen_modules(crops, convert_module):
    module = create_backbone()
    extracted = run_extraction("faces", model=convert_module(module), image_size=CROP_SIZE)
    assert_close(extracted["features"], compute_module_features(module, crops))


def test_extract_hashes_constants_of_frozen_module(crops):
    modules = [freeze(script(create_backbone(seed))) for seed in (0, 0, 1)]
    digests = [run_extraction("faces", model=module, image_size=CROP_SIZE)["model"] for module in modules]
    assert digests[0] == digests[1] != digests[2]


def test_extract_hashes_state_dict(crops):
    module = create_backbone()
    content = b"".join(tensor.numpy().tobytes() for tensor in module.state_dict().values())
    assert run_extraction("faces", model=module, image_size=CROP_SIZE)["model"] == hashlib.sha256(content).hexdigest()


def test_extract_rejects_module_exported_in_training_mode(crops):
    module = torch.export.export(create_backbone().train(), (EXAMPLE_BATCH,)).module()
    state = copy.deepcopy(module.state_dict())
    with raises_error(r"running_mean.*model\.eval\(\)"):
        run_extraction("faces", model=module)
    torch.testing.assert_close(module.state_dict(), state, rtol=0, atol=0)


def test_extract_ignores_enclosing_autocast(crops):
    module = create_backbone()
    expected_features = run_extraction("faces", model=module, image_size=CROP_SIZE)["features"]
    with torch.autocast("cpu", torch.bfloat16):
        np.testing.assert_array_equal(
            run_extraction("faces", model=module, image_size=CROP_SIZE)["features"], expected_features
        )


def test_extract_accepts_dict_of_tensors(crops):
    module = create_backbone()
    expected_features = compute_module_features(module, crops)
    module.register_forward_hook(lambda module, inputs, output: {"logits": output[:, :5], "embedding": output})
    with raises_error("--output-name embedding"):
        run_extraction("faces", model=module, image_size=CROP_SIZE)
    extracted = run_extraction("faces", model=module, image_size=CROP_SIZE, output_name="embedding")
    assert_close(extracted["features"], expected_features)


def test_extract_merges_adapter_independently_of_image_count():
    merge_counts = []
    for identity_count in (1, 40):
        save_crops("faces", identity_count=identity_count)
        module = nn.Sequential(nn.Flatten(), LoraLinear(3 * CROP_SIZE * CROP_SIZE, 5))
        run_extraction("faces", model=module, image_size=CROP_SIZE)
        merge_counts += module[1].merge_count
    assert merge_counts[0] == merge_counts[1]


@pytest.mark.parametrize("channels", ChannelOrder)
@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_create_tensor_batch_equals_array_batch(channels, dtype):
    network = TorchNetwork(create_backbone().to("cuda" if torch.cuda.is_available() else "cpu"))
    crops = np.random.default_rng(0).uniform(0, 256, (4, 9, 11, 3)).astype(dtype)
    preprocessing = Preprocessing(11, 9, channels, (123.675, 116.28, 103.53), (58.395, 57.12, 57.375), flip=False)
    device_crops = network.upload_crops(crops)
    assert device_crops.nbytes == crops.nbytes
    actual = preprocessing.create_tensor_batch(device_crops).cpu().numpy()
    np.testing.assert_array_equal(actual, preprocessing.create_batch(crops), strict=True)
