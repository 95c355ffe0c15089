"""GPU selection, its self-test and its resource limits. Without a GPU, the tests run on CPU tensors."""

import pickle
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import create_faces, get_metric_sections, raises_error

import megabench
from megabench.scoring.backends import selection
from megabench.scoring.backends.selection import EngineSelection, create_pair_finder, select_engine
from megabench.scoring.scorer import create_feature_block

torch = pytest.importorskip("torch", reason="the CUDA engine needs PyTorch")
from megabench.scoring.backends import cuda, cuda_device  # noqa: E402

LARGE_JOB_MULTIPLY_ADDS = 1e13
DEVICE = "cuda:0" if torch.cuda.is_available() else "cpu"
FEATURES = np.random.default_rng(0).standard_normal((96, 64), np.float32)
CUTOFFS = np.full(96, 0.3)
original_int_mm = torch._int_mm

MOCK_DRIVER_SCRIPT = """
import ctypes, sys
from megabench.scoring.backends import selection

load = ctypes.CDLL
ctypes.CDLL = lambda name, *args, **kwargs: {driver} if "cuda" in str(name) else load(name, *args, **kwargs)
selection.get_cuda_device = lambda: print("queried")
selection.select_engine("auto", 1e13)
"""


@pytest.fixture
def patched_cuda_device(monkeypatch):
    monkeypatch.setattr(selection, "get_cuda_device", lambda: DEVICE)
    cuda.run_self_test.cache_clear()
    yield
    cuda.run_self_test.cache_clear()


def create_cuda_pair_finder():
    return create_pair_finder(EngineSelection("cuda", DEVICE), create_feature_block(FEATURES), "cosine")


def raise_cublas_error(*_):
    raise RuntimeError("CUDA error: CUBLAS_STATUS_NOT_SUPPORTED\nand much advice")


def multiply_with_saturation(rows, columns):
    return original_int_mm(rows, columns).clamp(max=2**22)


def raise_out_of_memory(*_):
    raise torch.OutOfMemoryError


def test_auto_engine_selects_cuda_only_for_large_job(patched_cuda_device):
    assert pickle.loads(pickle.dumps(select_engine("auto", LARGE_JOB_MULTIPLY_ADDS))) == EngineSelection("cuda", DEVICE)
    assert select_engine("auto", 1e6).name == "dense"


@pytest.mark.parametrize("gallery_device", [None, DEVICE])
@pytest.mark.parametrize(
    ("faulty_int_mm", "message"),
    [
        (raise_cublas_error, "NOT_SUPPORTED"),
        (multiply_with_saturation, "wrong products"),
        (raise_out_of_memory, "of memory"),
    ],
)
def test_cuda_faulty_gpu_is_skipped_by_auto_and_rejected_when_requested(
    patched_cuda_device, monkeypatch, gallery_device, faulty_int_mm, message
):
    monkeypatch.setattr(torch, "_int_mm", faulty_int_mm)
    assert select_engine("auto", LARGE_JOB_MULTIPLY_ADDS, gallery_device).name in ("int8", "dense")
    with raises_error(message):
        select_engine("cuda", LARGE_JOB_MULTIPLY_ADDS, gallery_device)


def test_cuda_rejects_inexact_float64(patched_cuda_device, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "double", lambda tensor: tensor.float().to(torch.float64))
    with raises_error("wrong products"):
        select_engine("cuda")


def test_cuda_rejects_inexact_matrix_product(patched_cuda_device, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "__matmul__", lambda left, right: left.float().mm(right.float()).double())
    with raises_error("wrong products"):
        select_engine("cuda")


def test_cuda_device_selection(monkeypatch):
    calling_thread = threading.current_thread()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3 if threading.current_thread() is calling_thread else 0)
    monkeypatch.setattr(cuda, "validate_device", lambda device: None)
    assert select_engine("auto", LARGE_JOB_MULTIPLY_ADDS).device == "cuda:3"
    assert select_engine("auto", LARGE_JOB_MULTIPLY_ADDS, torch.device("cuda:2")).device == "cuda:2"


def test_cuda_sets_device_only_in_worker_threads(monkeypatch):
    thread_state = threading.local()
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: setattr(thread_state, "device", device))
    assert cuda_device.Device("cuda:3").run_function(lambda: thread_state.device) == "cuda:3"
    assert not hasattr(thread_state, "device")


def test_cuda_limits_concurrent_tiles(monkeypatch):
    pair_finder, thread_ids = create_cuda_pair_finder(), set()

    def record_thread(rows, columns):
        thread_ids.add(threading.get_ident())
        time.sleep(0.01)
        return original_int_mm(rows, columns)

    monkeypatch.setattr(torch, "_int_mm", record_thread)
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(lambda _: pair_finder.find_candidate_pairs(pair_finder.load_block(FEATURES), CUTOFFS), range(16)))
    assert 1 <= len(thread_ids) <= 2


def test_cuda_out_of_memory(monkeypatch):
    pair_finder = create_cuda_pair_finder()
    monkeypatch.setattr(torch, "_int_mm", raise_out_of_memory)
    with raises_error("smallest block size"):
        pair_finder.find_candidate_pairs(pair_finder.load_block(FEATURES), CUTOFFS)


def test_cuda_transposed_gallery(monkeypatch):
    pair_finder = create_cuda_pair_finder()
    expected = pair_finder.find_candidate_pairs(pair_finder.load_block(FEATURES), CUTOFFS)
    monkeypatch.setattr(
        torch,
        "_int_mm",
        lambda rows, columns: original_int_mm(rows, columns) if rows.is_contiguous() else raise_cublas_error(),
    )
    transposed_gallery = torch.tensor(FEATURES.T.copy(), device=DEVICE).T
    np.testing.assert_array_equal(
        pair_finder.find_candidate_pairs(pair_finder.load_block(transposed_gallery), CUTOFFS), expected
    )


def test_cuda_device_gallery_equals_host(patched_cuda_device, large_gallery_tuning):
    probes, labels, gallery = create_faces(distractor_count=3000)
    result = megabench.run(probes, labels, torch.tensor(gallery, device=DEVICE), engine="cuda", distractors="1000,all")
    assert result.options["engines_used"] == ["cuda"]
    assert get_metric_sections(result) == get_metric_sections(
        megabench.run(probes, labels, gallery, engine="dense", distractors="1000,all")
    )


@pytest.mark.parametrize(
    ("driver_expression", "expected_output"), [("None", ["queried"]), ("load('no such library')", [])]
)
def test_cuda_imports_torch_only_with_driver(driver_expression, expected_output):
    script = MOCK_DRIVER_SCRIPT.format(driver=driver_expression)
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == expected_output
