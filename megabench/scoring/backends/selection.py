"""Backend selection. Only the selected backend's library is imported."""

import ctypes
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec

from megabench.errors import MegabenchError, logger
from megabench.scoring.backends import Backend, PairFinder
from megabench.scoring.backends.cpu import (
    CpuPairFinder,
    ExhaustiveBackend,
    FilteredBackend,
    FilterFactory,
    Int8Filter,
    select_int8_method,
)
from megabench.scoring.backends.filters import DenseFilter
from megabench.scoring.requests import ScoringMode
from megabench.scoring.scorer import FeatureBlock
from megabench.tuning import get_tuning


@dataclass(frozen=True)
class EngineSelection:
    name: str
    device: str | None = None  # the CUDA engine's device, such as "cuda:1"
    multiply_add_count: float = 0  # the size of the job


def select_engine(
    requested_engine: str,
    multiply_add_count: float = 0,
    gallery_device: object = None,
    mode: ScoringMode = ScoringMode.FILTERED,
) -> EngineSelection:
    """Resolve `--engine` on this machine, for a job of probes * distractors * dimensions multiply-adds.

    Call it in the user's thread, because each thread has its own current GPU.
    """
    if requested_engine == "cuda":
        return _select_validated_gpu(gallery_device or get_cuda_device())
    if requested_engine != "auto":
        return EngineSelection(requested_engine, multiply_add_count=multiply_add_count)
    if device := gallery_device or (_is_gpu_worthwhile(multiply_add_count) and get_cuda_device()):
        try:
            return _select_validated_gpu(device)
        except MegabenchError as error:
            logger.info(f"{error} This run uses the CPU.")
    # Exhaustive scoring has no filter.
    return select_cpu_engine(multiply_add_count if mode is ScoringMode.FILTERED else 0)


def select_cpu_engine(multiply_add_count: float) -> EngineSelection:
    with suppress(ImportError):  # ONNX Runtime, which some CPUs need, may fail to import
        if multiply_add_count >= get_tuning().min_int8_multiply_adds and select_int8_method():
            return EngineSelection("int8", multiply_add_count=multiply_add_count)
    return EngineSelection("dense", multiply_add_count=multiply_add_count)


def create_backend(selection: EngineSelection, mode: ScoringMode, probes: FeatureBlock, metric: str) -> Backend:
    if selection.device is not None:
        from megabench.scoring.backends.cuda import CudaBackend

        return CudaBackend(probes, metric, selection.device, mode)
    if mode is ScoringMode.EXHAUSTIVE:
        return ExhaustiveBackend(probes, metric)
    return FilteredBackend(create_pair_finder(selection, probes, metric), len(probes.squared_norms))


def create_pair_finder(selection: EngineSelection, probes: FeatureBlock, metric: str) -> PairFinder:
    if selection.device is not None:
        from megabench.scoring.backends.cuda import CudaPairFinder

        return CudaPairFinder(probes, metric, selection.device)
    try:
        return CpuPairFinder(_get_filter_factory(selection.name), probes, metric, selection.multiply_add_count)
    except ImportError as error:
        raise MegabenchError(
            f"--engine {selection.name} cannot load its library ({error}). Use --engine auto."
        ) from error


def get_cuda_device() -> str | None:
    """Return the GPU that PyTorch would use in this thread, if there is one."""
    try:
        import torch

        return f"cuda:{torch.cuda.current_device()}" if torch.cuda.is_available() else None
    except ImportError, OSError, RuntimeError:  # PyTorch is missing or broken, or the process forked after CUDA init
        return None


def _get_filter_factory(engine_name: str) -> FilterFactory:
    if engine_name == "int8":
        if not (method := select_int8_method()):
            raise MegabenchError("int8 products are not exact on this CPU. Use --engine auto.")
        return FilterFactory(engine_name, partial(Int8Filter, method), method.relative_speed)
    if engine_name == "faiss":
        from megabench.scoring.backends.faiss_filter import FaissFilter

        return FilterFactory(engine_name, FaissFilter, block_size_factor=4)  # FAISS sorts a list per probe and block
    return FilterFactory(engine_name, DenseFilter)


def _is_gpu_worthwhile(multiply_add_count: float) -> bool:
    if "torch" in sys.modules:
        return multiply_add_count >= get_tuning().min_cuda_multiply_adds
    return (
        multiply_add_count >= get_tuning().min_torch_import_multiply_adds
        and find_spec("torch") is not None
        and _has_cuda_driver()
    )


def _has_cuda_driver() -> bool:
    """Return whether the CUDA driver loads. This avoids importing torch, which takes seconds, if there is no driver."""
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return True


def _select_validated_gpu(device: object) -> EngineSelection:
    """Return the CUDA selection for `device`. Raise an error if `device` is None or unusable."""
    if not device:
        raise MegabenchError(
            "--engine cuda needs an NVIDIA GPU and a CUDA build of PyTorch (the [cuda] extra), "
            "and did not find both. Use --engine auto."
        )
    from megabench.scoring.backends.cuda import validate_device

    validate_device(str(device))
    return EngineSelection("cuda", str(device))
