"""An ONNX model, run on a GPU where one works and on the CPU otherwise."""

import threading
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from megabench.arrays import Array
from megabench.errors import MegabenchError, logger
from megabench.extraction.onnx_files import OnnxFile
from megabench.onnx_runtime import onnxruntime

CPU_PROVIDER = "CPUExecutionProvider"
CUDA_PROVIDER = "CUDAExecutionProvider"
# By default CUDA rounds products to TF32, and cuDNN selects its algorithms by timing, so features vary between runs.
PROVIDER_OPTIONS = {CUDA_PROVIDER: {"use_tf32": "0", "cudnn_conv_algo_search": "HEURISTIC"}}
GPU_PROVIDERS = (CUDA_PROVIDER, "MIGraphXExecutionProvider", "ROCMExecutionProvider", "DmlExecutionProvider")
GPU_RELATIVE_TOLERANCE = 0.02  # relative to the CPU's output: above float16's rounding error, below any real mismatch
TEST_INPUT_SIDE = 128  # for an input that declares no size; a multiple of any stride
LOG_SEVERITY_FATAL = 4  # errors are raised anyway, and some models' declared output shapes warn on every call
EXTERNAL_DATA_CONFIG_KEY = "session.model_external_initializers_file_folder_path"

_DTYPES_BY_ONNX_TYPE = {"tensor(float)": "f4", "tensor(float16)": "f2", "tensor(double)": "f8", "tensor(uint8)": "u1"}


@dataclass(frozen=True)
class ModelInput:
    """The declared type and shape of a model's input. A dynamic size is None."""

    name: str
    dtype: np.dtype
    channels_last: bool
    batch_size: int | None
    width: int | None
    height: int | None


class Session:
    """An ONNX Runtime session that runs batches of N x 3 x H x W from any thread.

    On a cluster, each worker loads the file itself.
    """

    def __init__(self, file: OnnxFile, expected_sha256: str | None = None) -> None:
        self.file = file
        self.sha256 = file.compute_sha256()
        if expected_sha256 not in (None, self.sha256):
            raise MegabenchError(f"A worker has a different model at {file.path}. Put it on shared storage.")
        self._session = self._load_session(CPU_PROVIDER)
        self.input = self._read_model_input()
        self.provider = CPU_PROVIDER
        self._call_lock: AbstractContextManager[object] = nullcontext()
        for provider in GPU_PROVIDERS:
            if provider in onnxruntime.get_available_providers() and not self.is_on_gpu:
                self._try_provider(provider)

    def __reduce__(self) -> tuple[type, tuple[OnnxFile, str]]:
        return Session, (self.file, self.sha256)

    @property
    def is_on_gpu(self) -> bool:
        return self.provider != CPU_PROVIDER

    def run(self, batch: Array) -> list[Array]:
        try:
            with self._call_lock:
                return self._run_session(self._session, batch)
        except Exception as error:
            raise MegabenchError(f"{self.file.path} fails on a batch of shape {batch.shape}: {error}") from error

    def run_input_stage(self, batches: list[Array]) -> list[Array] | None:
        """Return, for each batch, the flattened values that reach the first layers; or None if they are unknown."""
        if (serialized_model := self.file.input_stage.serialized_model) is None:
            return None
        try:
            session = self._create_session(serialized_model, CPU_PROVIDER)
            return [np.concatenate(self._run_session(session, batch), axis=None, dtype=np.float64) for batch in batches]
        except Exception:  # ONNX Runtime's exceptions have no other common base class.
            return None

    def _run_session(self, session: Any, batch: Array) -> list[Array]:
        model_input = batch.transpose(0, 2, 3, 1) if self.input.channels_last else batch
        return session.run(None, {self.input.name: np.ascontiguousarray(model_input, self.input.dtype)})

    def _load_session(self, provider: str) -> Any:
        if provider == CUDA_PROVIDER:
            onnxruntime.preload_dlls()  # Finds the CUDA and cuDNN libraries that pip installs.
        return self._create_session(
            self.file.serialize_for_cpu() if provider == CPU_PROVIDER else self.file.path, provider
        )

    def _create_session(self, model: bytes | Path, provider: str) -> Any:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # one batch per thread is faster than all threads on one batch
        options.log_severity_level = LOG_SEVERITY_FATAL
        if isinstance(model, bytes):
            options.add_session_config_entry(EXTERNAL_DATA_CONFIG_KEY, str(self.file.data_directory))
        provider_options = [PROVIDER_OPTIONS.get(provider, {})]
        try:
            return onnxruntime.InferenceSession(
                model, options, [provider], provider_options=provider_options, enable_fallback=False
            )
        except Exception as error:
            raise MegabenchError(
                f"ONNX Runtime {onnxruntime.__version__} cannot load {self.file.path}, which uses opset "
                f"{self.file.opset_version}: {str(error).strip()} If its opset or IR version is too new, upgrade "
                "onnxruntime or export the model with a lower opset_version."
            ) from error

    def _read_model_input(self) -> ModelInput:
        first_input, *other_inputs = self._session.get_inputs()
        shape = [size if isinstance(size, int) and size > 0 else None for size in first_input.shape or [None] * 4]
        if (
            other_inputs
            or len(shape) != 4
            or first_input.type not in _DTYPES_BY_ONNX_TYPE
            or not {shape[1], shape[3]} & {3, None}
        ):
            declared_inputs = ", ".join(
                f"{model_input.type} {model_input.shape}" for model_input in (first_input, *other_inputs)
            )
            raise MegabenchError(f"{self.file.path} takes {declared_inputs}. It must take one batch of colour images.")
        if shape[1] is None and shape[3] is None:
            channels_last = self.file.input_stage.transposes_from_nhwc
        else:
            channels_last = shape[3] == 3 or shape[1] not in (3, None)
        height, width = shape[1:3] if channels_last else shape[2:]
        return ModelInput(
            first_input.name, np.dtype(_DTYPES_BY_ONNX_TYPE[first_input.type]), channels_last, shape[0], width, height
        )

    def _try_provider(self, provider: str) -> None:
        """Switch to `provider` if it loads and its output matches the CPU's.

        An installed provider may lack its libraries or its device.
        """
        shape = (
            self.input.batch_size or 1,
            3,
            self.input.height or TEST_INPUT_SIDE,
            self.input.width or TEST_INPUT_SIDE,
        )
        test_batch = np.random.default_rng(0).random(shape, np.float32)
        test_batch *= 255 if np.dtype(self.input.dtype).kind == "u" else 1  # values below 1 would be cast to 0
        try:
            session = self._load_session(provider)
            if session.get_providers()[0] != provider:
                raise ValueError("it did not load")
            expected, actual = (
                self._run_session(compared_session, test_batch)[0].astype(np.float64)
                for compared_session in (self._session, session)
            )
            if not np.linalg.norm(actual - expected) <= GPU_RELATIVE_TOLERANCE * np.linalg.norm(expected):
                raise ValueError("its output differs from the CPU's")
        except Exception as error:
            logger.info(f"{provider} is installed, but is not used for {self.file.path.name}: {error}")
            return
        self._session = session
        self.provider = provider
        self._call_lock = threading.Lock()  # DirectML allows one call at a time, and each call takes the GPU's memory
