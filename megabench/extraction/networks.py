"""Models that compute features from an N x 3 x H x W batch: an ONNX file, a torch module, or any function."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from megabench.arrays import Array
from megabench.errors import MegabenchError
from megabench.extraction.model_outputs import OutputSelection, flatten_outputs, select_output
from megabench.extraction.normalisation import InputRange, classify_input_stage
from megabench.extraction.onnx_files import ModelType, find_model_in_directory, read_onnx
from megabench.extraction.sessions import Session
from megabench.options.parsers import PythonModel

CPU_BATCH_SIZE = 4  # larger batches do not fit in the CPU cache
GPU_BATCH_SIZE = 64


class Network:
    """A model that is a Python function, and the base class for torch and ONNX models."""

    is_python_model = True  # it runs in the caller's thread, and its weights may change between calls
    sha256 = ""
    provider = ""  # The ONNX Runtime execution provider, or the torch device type.
    input_size: tuple[int | None, int | None] = (None, None)  # the input's width and height; None if dynamic or unknown
    fixed_batch_size: int | None = None
    default_batch_size = GPU_BATCH_SIZE
    requested_output_name: str | None = None
    output_selection: OutputSelection | None = None  # Set by the first call.
    _graph_norm_outputs: Mapping[str, str] | None = None

    def __init__(self, model: PythonModel) -> None:
        self.name: str = getattr(model, "__name__", type(model).__name__).strip("<>")
        self._model = model

    def __call__(self, batch: Any) -> Array:
        """Return one feature row for each image. Call it within `enter_evaluation_mode`."""
        outputs = flatten_outputs(self._run(batch), len(batch))
        if self.output_selection is None:
            self.output_selection = select_output(
                self.name, outputs, len(batch), self.requested_output_name, self._graph_norm_outputs
            )
        return self.output_selection.compute_features(self.name, outputs, len(batch))

    def enter_evaluation_mode(self) -> AbstractContextManager[None]:
        """Return a reentrant context for inference. Entering the outermost one may copy the weights."""
        return nullcontext()

    def infer_input_range(self, width: int, height: int) -> InputRange:
        return InputRange.DEFAULT

    def _run(self, batch: Array) -> Any:
        return self._model(batch)


class TorchNetwork(Network):
    """Runs on the module's device and in its dtype, without gradients or the caller's autocast."""

    def __init__(self, module: Any) -> None:
        import torch

        from megabench.extraction import torch_state

        super().__init__(module)
        weights = torch_state.list_weights(module)
        self.sha256 = torch_state.hash_weights(weights)
        # A frozen graph also holds Python scalars, as float64 tensors without dimensions.
        float_weights = (tensor for tensor in weights if tensor.is_floating_point() and tensor.ndim)
        first_weight = next(float_weights, torch.empty(0, dtype=torch.float32, device="cpu"))
        self._device, self._dtype = first_weight.device, first_weight.dtype
        self.provider = self._device.type
        self._is_evaluating = False
        self._exported_shape = torch_state.get_exported_input_shape(module)
        if self._exported_shape:
            self.fixed_batch_size, _, height, width = self._exported_shape
            self.input_size = (width, height)

    @contextmanager
    def enter_evaluation_mode(self) -> Iterator[None]:
        from megabench.extraction.torch_state import switch_to_evaluation_mode

        was_evaluating, self._is_evaluating = self._is_evaluating, True
        try:
            with nullcontext() if was_evaluating else switch_to_evaluation_mode(self._model, self.name):
                yield
        finally:
            self._is_evaluating = was_evaluating

    def upload_crops(self, crops: Array) -> Any:
        """Copy the uint8 `crops` to the module's device. They are a quarter of the size of the float32 input."""
        import torch

        tensor = torch.from_numpy(np.require(crops, requirements=("C", "W")))
        if self._device.type == "cuda":
            return tensor.pin_memory().to(self._device, non_blocking=True)
        return tensor.to(self._device)

    def _run(self, batch: Any) -> Any:
        """Run the module on `batch`, a float32 tensor on the module's device."""
        import torch

        images = batch.to(self._dtype)
        try:
            with torch.no_grad(), torch.autocast(self._device.type, enabled=False):
                return self._model(images)
        except (AssertionError, RuntimeError) as error:
            if self._exported_shape is None:
                raise
            # The guards of an exported graph may limit a dynamic size.
            raise MegabenchError(
                f"The exported model {self.name} fails on a batch of shape {tuple(batch.shape)}: {error}. Pass "
                "--batch and --image-size values that it was exported for."
            ) from error


class OnnxNetwork(Network):
    is_python_model = False

    def __init__(self, path: Path) -> None:
        onnx_file = (
            find_model_in_directory(path.absolute(), ModelType.RECOGNISER)
            if path.is_dir()
            else read_onnx(path.absolute())
        )
        if onnx_file is None or onnx_file.model_type is ModelType.DETECTOR:
            raise MegabenchError(
                f"{path} has no face recognition model. Pass one with --model; a detector goes with --detector."
            )
        self._session = Session(onnx_file)
        self._graph_norm_outputs = onnx_file.norm_outputs
        self.name = path.resolve().name if path.is_dir() else path.stem
        self.sha256 = self._session.sha256
        self.provider = self._session.provider
        self.input_size = (self._session.input.width, self._session.input.height)
        self.fixed_batch_size = self._session.input.batch_size
        self.default_batch_size = GPU_BATCH_SIZE if self._session.is_on_gpu else CPU_BATCH_SIZE

    def infer_input_range(self, width: int, height: int) -> InputRange:
        stage = self._session.file.input_stage
        if self._session.input.dtype == np.uint8:
            return InputRange.UINT8
        if not stage.has_arithmetic:
            return InputRange.DEFAULT
        shape = (self.fixed_batch_size or 1, 3, height, width)
        return classify_input_stage(self._session.run_input_stage, shape, stage.has_batch_norm)

    def _run(self, batch: Array) -> dict[str, Array]:
        return dict(zip(self._session.file.output_names, self._session.run(batch), strict=True))


def load_network(model: Path | PythonModel) -> Network:
    if isinstance(model, Path):
        return OnnxNetwork(model)
    torch = sys.modules.get("torch")
    if torch and isinstance(model, torch.export.ExportedProgram):
        return TorchNetwork(model.module())
    return TorchNetwork(model) if torch and isinstance(model, torch.nn.Module) else Network(model)
