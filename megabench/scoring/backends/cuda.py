"""The CUDA backend: filtering, exact scoring and counting, all on a PyTorch device.

A GPU is tested before use, because PyTorch reports one as available even if its kernels are missing or wrong.
"""

from collections.abc import Iterator
from functools import cache, partial
from itertools import repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megabench.arrays import Array
from megabench.errors import MegabenchError
from megabench.scoring.accumulator import AccumulatorConfig, Counts, PruningBounds
from megabench.scoring.backends import Accumulator, ScoredPairs
from megabench.scoring.backends.cuda_counts import (
    DeviceCounter,
    DeviceCounts,
    TileCandidates,
    TileEstimates,
    convert_priorities_to_int64,
)
from megabench.scoring.backends.cuda_device import Device, download_tensors
from megabench.scoring.backends.cuda_filter import MAX_BATCH_PAIRS, MAX_FILTER_TILE_PAIRS, DeviceFilter, multiply_int8
from megabench.scoring.backends.cuda_scorer import MAX_TILE_VALUES, DeviceBlock, DeviceScorer, upload_block
from megabench.scoring.backends.geometry import InnerProductTransform
from megabench.scoring.requests import ScoringMode
from megabench.scoring.scorer import FeatureBlock, create_feature_block, score_pairs

MAX_BLOCK_VALUES = 2 * MAX_TILE_VALUES  # feature values per read: several tiles, so that uploads overlap with scoring
INITIAL_TILE_ROWS = 64  # small, because every pair is rescored until the cutoffs rise
TILE_GROWTH_FACTOR = 4
MAX_RESIDENT_FRACTION = 0.25  # of the free device memory, for features that are filtered many times

# (row_count, column_count, dim). Several sizes are tested, because cuBLAS selects its kernel by size.
SELF_TEST_SHAPES = [(17, 5, 3), (96, 200, 130), (1024, 1000, 512)]


class CudaPairFinder:
    name = "cuda"

    def __init__(self, probes: FeatureBlock, metric: str, device_name: str) -> None:
        self.device = Device(device_name)
        self.scorer = self.device.run_function(DeviceScorer, probes, metric, self.device)
        self.filter = self.device.run_function(DeviceFilter, self.scorer, InnerProductTransform.fit(probes, metric))
        self.max_block_size = self.scorer.compute_tile_row_count(MAX_FILTER_TILE_PAIRS)

    def load_block(self, stored_features: Any) -> FeatureBlock:
        return self.scorer.load_block(stored_features)

    def find_candidate_pairs(
        self, block: FeatureBlock, cutoffs: Array, block_cutoffs: Array | None = None
    ) -> ScoredPairs:
        return self.device.run_function(self._find_pairs_on_device, block, cutoffs, block_cutoffs)

    def _find_pairs_on_device(self, block: FeatureBlock, cutoffs: Array, block_cutoffs: Array | None) -> ScoredPairs:
        device_cutoffs = self.device.upload_array(cutoffs)
        batches = []
        for row_slice, tile in self.scorer.iterate_tiles(
            block, repeat(self.scorer.compute_tile_row_count(MAX_FILTER_TILE_PAIRS))
        ):
            tile_cutoffs = None if block_cutoffs is None else self.device.upload_array(block_cutoffs[row_slice])
            for probe_indices, row_indices, scores in self.filter.iterate_candidates(
                tile, device_cutoffs, tile_cutoffs
            ):
                batches.append(download_tensors(probe_indices, row_indices + row_slice.start, scores))
        return ScoredPairs(*map(np.concatenate, zip(*batches, strict=True)))


class CudaBackend:
    engine_name = "cuda"

    def __init__(self, probes: FeatureBlock, metric: str, device_name: str, mode: ScoringMode) -> None:
        self.device = Device(device_name)
        self.scorer = self.device.run_function(DeviceScorer, probes, metric, self.device)
        self.filter: DeviceFilter | None = None
        if mode is ScoringMode.FILTERED:
            self.filter = self.device.run_function(DeviceFilter, self.scorer, InnerProductTransform.fit(probes, metric))

    def create_accumulator(self, config: AccumulatorConfig, bounds: PruningBounds) -> Accumulator:
        return _CudaAccumulator(self, config, bounds)


class _CudaAccumulator:
    def __init__(self, backend: CudaBackend, config: AccumulatorConfig, bounds: PruningBounds) -> None:
        self._device, self._scorer, self._filter = backend.device, backend.scorer, backend.filter
        self._counter = self._device.run_function(DeviceCounter, config, bounds, self._scorer.probe_count, self._device)
        self._counts = self._device.run_function(self._counter.create_counts)
        has_cutoffs = self._filter is not None and bounds.cutoffs[: self._scorer.probe_count].min() > -np.inf
        # The number of distractors that the cutoffs reflect. Cutoffs from earlier shards count as converged.
        self._seen_distractor_count = MAX_BLOCK_VALUES if has_cutoffs else 0

    def iterate_block_sizes(self) -> Iterator[int]:
        while True:
            yield self._device.scale_size_limit(MAX_BLOCK_VALUES // self._scorer.dim)

    def load_block(self, stored_features: Any) -> FeatureBlock:
        return self._scorer.load_block(stored_features)

    def update_block(self, block: FeatureBlock, positions: Array, priorities: Array) -> None:
        self._counts = self._device.run_function(
            self._add_block, block, positions.astype(np.int64), convert_priorities_to_int64(priorities)
        )
        self._seen_distractor_count += len(positions)

    def export_counts(self) -> Counts:
        return self._device.run_function(self._counter.export_counts, self._counts)

    def _add_block(self, block: FeatureBlock, positions: Array, priorities: Array) -> DeviceCounts:
        """Return the counts with `block` added. No state changes, so the call can be retried with smaller tiles."""
        counts = self._counts
        for row_slice, tile in self._scorer.iterate_tiles(block, self._iterate_tile_sizes()):
            candidates = TileCandidates(
                self._device.upload_array(positions[row_slice]), self._device.upload_array(priorities[row_slice])
            )
            counts = self._add_tile(counts, tile, candidates)
        return counts

    def _add_tile(self, counts: DeviceCounts, tile: DeviceBlock, candidates: TileCandidates) -> DeviceCounts:
        if self._filter is None:
            estimates = TileEstimates(*self._scorer.estimate_scores(tile), partial(self._scorer.score_pairs, tile))
            return self._counter.add_tile(counts, candidates, estimates)
        for probe_indices, row_indices, scores in self._filter.iterate_candidates(
            tile, self._counter.compute_cutoffs(counts)
        ):
            counts = self._counter.add_pairs(counts, candidates, probe_indices, row_indices, scores)
        return counts

    def _iterate_tile_sizes(self) -> Iterator[int]:
        max_tile_size = self._scorer.compute_tile_row_count(
            MAX_BATCH_PAIRS if self._filter is None else MAX_FILTER_TILE_PAIRS
        )
        seen_count = self._seen_distractor_count
        while True:
            tile_size = min(max(INITIAL_TILE_ROWS, (TILE_GROWTH_FACTOR - 1) * seen_count), max_tile_size)
            yield tile_size
            seen_count += tile_size


def upload_rows(images: FeatureBlock, row_indices: Array, device_name: str) -> FeatureBlock | None:
    """Return `images.take(row_indices)` with its features on the device, or None if they need too much memory."""
    device = Device(device_name)
    dim = images.features.shape[1]

    def upload_features() -> Tensor | None:
        first_row = device.upload_array(images.features[row_indices[:1]])
        if len(row_indices) * first_row.nbytes > MAX_RESIDENT_FRACTION * device.get_free_bytes():
            return None
        features = first_row.new_empty((len(row_indices), dim))
        chunk_size = device.scale_size_limit(MAX_TILE_VALUES // dim)
        for start in range(0, len(row_indices), chunk_size):
            features[start : start + chunk_size] = device.upload_array(
                images.features[row_indices[start : start + chunk_size]]
            )
        return features

    features = device.run_function(upload_features)
    return (
        None
        if features is None
        else FeatureBlock(features, images.squared_norms[row_indices], images.fingerprints[row_indices])
    )


def validate_device(device_name: str) -> None:
    try:
        if device_name != "cpu":
            torch.cuda.synchronize(device_name)  # The caller's own stream may still be writing the gallery.
        is_exact = run_self_test(device_name)
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise MegabenchError(
            f"This build of PyTorch failed a self-test on the GPU {device_name} ({cause}). It needs a newer GPU, or a "
            "build that supports this one."
        ) from error
    if not is_exact:
        raise MegabenchError(
            f"The GPU {device_name} gave wrong products in a self-test. Update PyTorch and the driver."
        )


@cache
def run_self_test(device_name: str) -> bool:
    device = Device(device_name)
    return device.run_function(_are_products_exact, device) and all(
        _are_scores_exact(device_name, metric, dtype) for metric, dtype in (("l2", np.float64), ("cosine", np.float32))
    )


def _are_products_exact(device: Device) -> bool:
    rng = np.random.default_rng(0)
    for row_count, column_count, dim in SELF_TEST_SHAPES:
        rows = rng.integers(-127, 128, (row_count, dim), np.int8)
        columns = rng.integers(-127, 128, (column_count, dim), np.int8)
        rows[0] = columns[0] = 127  # the largest sums, of either sign
        rows[1] = -127
        [actual] = download_tensors(multiply_int8(device.upload_array(rows), device.upload_array(columns)).long())
        if not np.array_equal(actual, rows.astype(float) @ columns.astype(float).T):
            return False
    return True


def _are_scores_exact(device_name: str, metric: str, dtype: type) -> bool:
    """Return whether the device finds each test pair with the CPU's exact score, and an estimate within tolerance."""
    features: Array = np.random.default_rng(0).standard_normal((51, 70)).astype(dtype)
    probes, block = create_feature_block(features[:-1]), create_feature_block(features[1:])
    indices = np.arange(len(probes.squared_norms))
    expected = score_pairs(metric, probes, block, indices, indices)
    pair_finder = CudaPairFinder(probes, metric, device_name)
    pairs = pair_finder.find_candidate_pairs(block, expected)

    estimates, tolerances = pair_finder.device.run_function(
        lambda: download_tensors(*pair_finder.scorer.estimate_scores(upload_block(block, pair_finder.device)))
    )
    is_within_tolerance = bool((np.abs(estimates.diagonal() - expected) < tolerances).all())
    return is_within_tolerance and np.array_equal(
        np.sort(pairs.scores[pairs.probe_indices == pairs.candidate_indices]), np.sort(expected)
    )
