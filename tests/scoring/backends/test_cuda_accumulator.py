"""The CUDA accumulator's counts equal the CPU accumulator's. Without a GPU, the tests run on CPU tensors."""

from dataclasses import replace

import numpy as np
import pytest
from edge_cases import EDGE_CASES, create_edge_case_features
from engine_helpers import compute_exact_scores

from megabench.arrays import apply_splitmix64
from megabench.scoring.accumulator import (
    AccumulatorConfig,
    ScoreAccumulator,
    create_histogram_edges,
    create_mate_scores,
)
from megabench.scoring.backends.selection import EngineSelection, create_backend
from megabench.scoring.requests import ScoringMode
from megabench.scoring.scorer import create_feature_block

torch = pytest.importorskip("torch", reason="the CUDA engine needs PyTorch")
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

from megabench.scoring.backends import cuda, cuda_device, cuda_scorer  # noqa: E402

DEVICE = "cuda:0" if torch.cuda.is_available() else "cpu"


class SyntheticShard:
    """A shard in which some genuine scores equal an impostor score, and others exceed one by less than
    `HistogramEdges.gap`.
    """

    def __init__(
        self, edge_case="plain", metric="cosine", mode=ScoringMode.FILTERED, dtype=np.float32, **config_overrides
    ):
        probes, _, gallery = create_edge_case_features(edge_case, 4)
        self.probes, self.gallery = create_feature_block(probes.astype(dtype)), gallery[:600].astype(dtype)
        self.metric, self.mode = metric, mode
        self.scores = compute_exact_scores(metric, self.probes, create_feature_block(self.gallery))
        rng = np.random.default_rng(0)
        self.positions = rng.permutation(len(self.gallery))
        self.priorities = apply_splitmix64(self.positions)

        trial_probe_indices = rng.integers(1, len(probes) - 1, 150)  # The first and the last probe have no mate.
        genuine_scores = np.sort(self.scores)[trial_probe_indices, -rng.geometric(0.05, 150)]
        genuine_scores[::2] += 1e-9 * np.abs(genuine_scores[::2])
        score_quantiles = np.quantile(self.scores, np.linspace(0.01, 0.999, 20))
        self.config = AccumulatorConfig(
            *create_mate_scores(trial_probe_indices, genuine_scores, len(probes) + 2),
            create_histogram_edges(genuine_scores, score_quantiles[-4:], score_quantiles),
            is_pooled=np.r_[np.arange(len(probes)) % 5 > 0, False, False],
            nearest_count=3,
            cutoff=float(score_quantiles[-2]) if mode is ScoringMode.FILTERED else -np.inf,
            tracks_priorities=True,
        )
        self.config = replace(self.config, **config_overrides)

    def count_on_cpu(self):
        accumulator = ScoreAccumulator(self.config)
        probe_indices, gallery_rows = np.indices(self.scores.shape).reshape(2, -1)
        if self.mode is ScoringMode.FILTERED:
            accumulator.update_pairs(
                probe_indices, self.positions[gallery_rows], self.scores.ravel(), self.priorities[gallery_rows]
            )
        else:
            accumulator.update_tile(np.arange(len(self.scores)), self.positions, self.scores, self.priorities)
        return accumulator.counts

    def create_backend(self):
        return create_backend(EngineSelection("cuda", DEVICE), self.mode, self.probes, self.metric)

    def count_on_device(self, backend=None, gallery=None, block_row_count=400):
        backend = backend or self.create_backend()
        accumulator = backend.create_accumulator(self.config, ScoreAccumulator(self.config).compute_pruning_bounds())
        for start in range(0, len(self.gallery), block_row_count):
            rows = slice(start, start + block_row_count)
            block = accumulator.load_block((self.gallery if gallery is None else gallery)[rows])
            accumulator.update_block(block, self.positions[rows], self.priorities[rows])
        return accumulator.export_counts()


def assert_equal_counts(actual, expected):
    np.testing.assert_allclose(actual.score_sums, expected.score_sums, rtol=1e-8)
    normalised_arrays = []
    for counts in (actual, expected):
        probes, positions, scores, min_score = counts.top_pairs
        order = np.lexsort((probes, positions))
        top_pairs = (probes[order], positions[order], scores[order], min_score)
        normalised_arrays.append(replace(counts, top_pairs=top_pairs, score_sums=np.zeros(3)).to_arrays())
    for actual_array, expected_array in zip(*normalised_arrays, strict=True):
        np.testing.assert_array_equal(actual_array, expected_array, strict=True)


class SynchronisationRecorder(TorchDispatchMode):
    """Records the operators that block the host until their result, or its shape, is available."""

    def __init__(self, operator_names):
        super().__init__()
        self.operator_names = operator_names

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.overloadpacket.__name__
        if name.startswith("index") and isinstance(args[1], list):
            is_blocking = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            is_blocking = bool({torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(operator.tags))
        if is_blocking:
            self.operator_names.append(name)
        return operator(*args, **kwargs or {})


@pytest.fixture
def blocking_operator_names(monkeypatch):
    operator_names = []
    original_run, copy_to_host = cuda_device.Device.run_function, torch.Tensor.cpu

    def call_with_recorder(function, *arguments):
        with SynchronisationRecorder(operator_names):
            return function(*arguments)

    monkeypatch.setattr(
        cuda_device.Device,
        "run_function",
        lambda device, *arguments: original_run(device, call_with_recorder, *arguments),
    )
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: operator_names.append("download") or copy_to_host(tensor))
    return operator_names


@pytest.mark.parametrize("mode", ScoringMode)
@pytest.mark.parametrize("metric", ["cosine", "l2"])
@pytest.mark.parametrize("edge_case", EDGE_CASES)
def test_update_block_equals_cpu(edge_case, metric, mode):
    case_index = EDGE_CASES.index(edge_case)
    shard = SyntheticShard(
        edge_case, metric, mode, np.float32 if case_index % 3 else np.float64, mate_wins_ties=case_index % 2 == 0
    )
    assert_equal_counts(shard.count_on_device(), shard.count_on_cpu())


@pytest.mark.parametrize("mode", ScoringMode)
@pytest.mark.parametrize("is_on_device", [False, True])
def test_update_block_synchronises_twice_per_tile(blocking_operator_names, monkeypatch, mode, is_on_device):
    """A block that is already on the device adds one download, of its norms. `export_counts` adds the last download."""
    monkeypatch.setattr(cuda, "INITIAL_TILE_ROWS", 1000)
    shard = SyntheticShard(mode=mode)
    shard.count_on_device(
        gallery=torch.tensor(shard.gallery, device=DEVICE) if is_on_device else None, block_row_count=200
    )
    assert blocking_operator_names == 3 * (["download"] * is_on_device + ["nonzero", "nonzero"]) + ["download"]


@pytest.mark.parametrize("mode", ScoringMode)
def test_update_block_rescores_few_pairs(monkeypatch, mode):
    shard = SyntheticShard(mode=mode, max_rank=5)
    shard.config.is_pooled[:] = False  # Otherwise the top pairs would be a quarter of this small shard's pairs.
    pair_counts, original_score_pairs = [], cuda_scorer.DeviceScorer.score_pairs
    monkeypatch.setattr(
        cuda_scorer.DeviceScorer,
        "score_pairs",
        lambda *args: pair_counts.append(len(args[2])) or original_score_pairs(*args),
    )
    actual, expected = shard.count_on_device(), shard.count_on_cpu()
    np.testing.assert_array_equal(actual.above_counts.clip(max=5), expected.above_counts.clip(max=5))
    assert sum(pair_counts[1:]) < 0.1 * shard.scores.size


@pytest.mark.parametrize("mode", ScoringMode)
def test_update_block_shrinks_tiles_when_out_of_memory(monkeypatch, mode):
    """The failure comes after earlier tiles of the block were counted, and none may count twice."""
    shard = SyntheticShard(mode=mode)
    original_score_pairs, failed_tile_sizes = cuda_scorer.DeviceScorer.score_pairs, []

    def score_or_raise_out_of_memory(scorer, tile, *indices):
        if len(tile.features) > 100:
            failed_tile_sizes.append(len(tile.features))
            raise torch.OutOfMemoryError
        return original_score_pairs(scorer, tile, *indices)

    monkeypatch.setattr(cuda_scorer, "MAX_TILE_VALUES", 400 * shard.gallery.shape[1])
    monkeypatch.setattr(cuda_scorer.DeviceScorer, "score_pairs", score_or_raise_out_of_memory)
    assert_equal_counts(shard.count_on_device(), shard.count_on_cpu())
    assert len(failed_tile_sizes) == 2


@pytest.mark.parametrize("mode", ScoringMode)
def test_update_block_ignores_precision_settings(mode):
    shard = SyntheticShard("common mean", mode=mode)
    original_precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(torch.device(DEVICE).type), torch.inference_mode():
            actual = shard.count_on_device(gallery=torch.tensor(shard.gallery, device=DEVICE))
    finally:
        torch.set_float32_matmul_precision(original_precision)
    assert_equal_counts(actual, shard.count_on_cpu())


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64", "int8", "int32", "bool"])
def test_load_block_equals_cpu(dtype):
    shard = SyntheticShard()
    device_gallery = torch.tensor(10 * shard.gallery, device=DEVICE).to(getattr(torch, dtype))
    actual = shard.create_backend().scorer.load_block(device_gallery)
    np.testing.assert_array_equal(actual.compute_hashes(), create_feature_block(device_gallery).compute_hashes())
