"""All-vs-all on labelled sets with the CUDA engine. Without a GPU, the tests run on CPU tensors."""

import pickle

import numpy as np
import pytest
from helpers import create_faces, get_metric_sections

import megabench
from megabench.scoring.backends import selection
from megabench.scoring.executor import ShardExecutor
from megabench.tuning import override_tuning

torch = pytest.importorskip("torch", reason="the CUDA engine needs PyTorch")
from megabench.scoring.backends import cuda, cuda_enrolled, cuda_filter, cuda_scorer  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::megabench.MegabenchWarning")
DEVICE = "cuda:0" if torch.cuda.is_available() else "cpu"


@pytest.fixture(autouse=True)
def cuda_device_with_small_tiles(monkeypatch):
    monkeypatch.setattr(selection, "get_cuda_device", lambda: DEVICE)
    with override_tuning(
        tile_side=12, min_thread_task_pairs=1, min_pairs_per_accumulator_byte=0, min_cuda_strip_multiply_adds=0
    ):
        yield


def assert_cuda_counts_equal_cpu(has_ties=False, **options):
    """Assert that the CUDA and dense engines give equal counts, on a set with one identity larger than a tile."""
    rng = np.random.default_rng(0)
    features, labels, _ = create_faces(0, 31, [70, *rng.choice([1, 2, 3, 6], 30)], 1, dim=35)
    order = rng.permutation(len(labels))
    features, labels = (np.sign(features) if has_ties else features)[order], np.array(labels)[order]
    if options.pop("has_sessions", False):
        options["sessions"] = np.resize(["a", "b"], len(labels))
    actual, expected = (
        megabench.all_vs_all(features, labels, engine=engine_name, **options) for engine_name in ("cuda", "dense")
    )
    assert actual.options["engines_used"] == ["cuda"]
    assert get_metric_sections(actual) == get_metric_sections(expected)


@pytest.mark.parametrize("templates", ["multi", "single"])
@pytest.mark.parametrize(
    "options", [{}, {"metric": "l2", "has_ties": True}, {"has_ties": True, "has_sessions": True}], ids=str
)
def test_all_vs_all_complete_equals_cpu(monkeypatch, templates, options):
    monkeypatch.setattr(cuda_enrolled, "MAX_BATCH_PAIRS", 3000)
    assert_cuda_counts_equal_cpu(templates=templates, **options)


def test_all_vs_all_complete_selects_gpu_on_worker(monkeypatch):
    original_run_workload = ShardExecutor.run_workload

    def run_pickled(executor, workload, *arguments):
        vars(workload).pop("_device", None)  # A cluster's client has no GPU.
        return original_run_workload(executor, pickle.loads(pickle.dumps(workload)), *arguments)

    monkeypatch.setattr(ShardExecutor, "run_workload", run_pickled)
    assert_cuda_counts_equal_cpu()


@pytest.mark.parametrize("resident_fraction", [0.25, -1])
def test_all_vs_all_limited_equals_cpu(monkeypatch, resident_fraction):
    """The column features stay on the device only if it has enough memory for them."""
    selection.select_engine("cuda")  # Run the self-test before the spy: its block is on the host.
    observed_on_device_flags, original_iterate_tiles = set(), cuda_scorer.DeviceScorer.iterate_tiles
    monkeypatch.setattr(
        cuda_scorer.DeviceScorer,
        "iterate_tiles",
        lambda *args: observed_on_device_flags.add(torch.is_tensor(args[1].features)) or original_iterate_tiles(*args),
    )
    monkeypatch.setattr(cuda, "MAX_RESIDENT_FRACTION", resident_fraction)
    monkeypatch.setattr(cuda_filter, "MAX_BATCH_PAIRS", 1024)
    with override_tuning(max_filter_pass_fraction=1, tile_side=60):
        assert_cuda_counts_equal_cpu(full=False)
    assert observed_on_device_flags == {resident_fraction > 0}


@pytest.mark.parametrize("templates", ["multi", "single"])
def test_all_vs_all_complete_rescores_few_pairs(monkeypatch, templates):
    """There is only one tile, so no cutoffs from earlier tiles apply."""
    features, labels, _ = create_faces(0, 300, 2, 1, dim=16)
    pair_counts, original_score_pairs = [], cuda_scorer.DeviceScorer.score_pairs
    monkeypatch.setattr(
        cuda_scorer.DeviceScorer,
        "score_pairs",
        lambda *args: pair_counts.append(len(args[2])) or original_score_pairs(*args),
    )
    with override_tuning(tile_side=600):
        actual, expected = (
            megabench.all_vs_all(features, labels, templates=templates, engine=engine_name)
            for engine_name in ("cuda", "dense")
        )
    assert get_metric_sections(actual) == get_metric_sections(expected)
    assert 0 < sum(pair_counts) < 0.1 * len(features) ** 2
