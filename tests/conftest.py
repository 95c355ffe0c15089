import os
from pathlib import Path

import pytest

from megabench.tuning import override_tuning

pytest.register_assert_rewrite("helpers", "engine_helpers")
# Idle BLAS and OpenMP threads would spin on the cores of the other test workers, which inherit these variables.
os.environ.update(OPENBLAS_THREAD_TIMEOUT="4", OMP_WAIT_POLICY="PASSIVE")
os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # also for the tests that import ONNX Runtime themselves


@pytest.fixture(autouse=True)
def isolated_environment(tmp_path, monkeypatch):
    """Run each test in its own working directory, with an empty cache and an unreachable download URL."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MEGABENCH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("MEGABENCH_NOISE_URL", "http:///no-host")


@pytest.fixture(scope="session")
def real_data():
    """Return the directory of third-party test data, or skip the test if MEGABENCH_TEST_DATA is not set."""
    directory = os.environ.get("MEGABENCH_TEST_DATA")
    if directory is None:
        pytest.skip("needs third-party data: set MEGABENCH_TEST_DATA (see docs/development.md)")
    if not (Path(directory) / "faces/expected.json").is_file():
        pytest.fail(f"MEGABENCH_TEST_DATA={directory} has no faces/expected.json; it must be an absolute path")
    return Path(directory)


@pytest.fixture
def large_gallery_tuning():
    """Force the large-gallery code paths at any size: many uneven shards, blocks and tiles, and PCA in the engines."""
    with (
        override_tuning(
            max_full_curve_gallery_size=0,
            max_filter_pass_fraction=1,
            min_thread_task_pairs=1,
            min_pairs_per_accumulator_byte=0,
            tile_side=37,
        ),
        override_tuning(max_block_pairs=20_000, dense_tile_pairs=9001, onnx_strip_probes=33),
        override_tuning(min_pca_work_factor=0, projection_cost=0, first_pca_tuning_pairs=50_000),
    ):
        yield


CPU_ENGINES = ["dense", "faiss", "int8 VNNI", "int8 AVX2", "int8 ONNX-8-bit", "int8 ONNX-7-bit"]


def _select_engine(name, monkeypatch):
    """Patch the backend selection for `name` ("ENGINE" or "int8 METHOD"), and return the engine name."""
    from engine_helpers import INT8_METHOD_FACTORIES

    name, _, method_name = name.partition(" ")
    if method_name:
        method = INT8_METHOD_FACTORIES[method_name]()
        monkeypatch.setattr("megabench.scoring.backends.selection.select_int8_method", lambda: method)
    if name == "cuda":
        torch = pytest.importorskip("torch", reason="the CUDA engine needs PyTorch")
        if not torch.cuda.is_available():
            monkeypatch.setattr("megabench.scoring.backends.selection.get_cuda_device", lambda: "cpu")
            # Without VNNI, PyTorch's int8 product on a CPU is very slow. Float64 gives the same integers.
            monkeypatch.setattr(torch, "_int_mm", lambda left, right: (left.double() @ right.double()).int())
    return name


@pytest.fixture(params=CPU_ENGINES)
def cpu_engine(request, monkeypatch):
    """Return the name of each CPU engine. "int8" recurs for each multiplication method that this CPU supports."""
    return _select_engine(request.param, monkeypatch)


@pytest.fixture(params=[*CPU_ENGINES, "cuda"])
def engine(request, monkeypatch):
    """Return the name of each engine. Without a GPU, the CUDA engine runs on CPU tensors."""
    return _select_engine(request.param, monkeypatch)
