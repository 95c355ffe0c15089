"""The CPU backends: a candidate filter (dense, int8 or FAISS) followed by exact rescoring, or exhaustive scoring."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import repeat
from typing import Any, Protocol

import numpy as np

from megabench.arrays import Array
from megabench.jit import has_cpu_feature
from megabench.scoring.accumulator import AccumulatorConfig, PruningBounds, ScoreAccumulator
from megabench.scoring.backends import Accumulator, PairFinder, ScoredPairs, int8_products
from megabench.scoring.backends.filters import MIN_PROXIMITY, CandidateFilter, DenseFilter
from megabench.scoring.backends.geometry import (
    InnerProductTransform,
    PcaProjection,
    Points,
    choose_component_count,
    compute_principal_components,
)
from megabench.scoring.backends.int8_products import ZERO_POINT, QuantisationLimits, QuantisedPoints, quantise_points
from megabench.scoring.scorer import (
    FeatureBlock,
    create_feature_block,
    pack_columns,
    pack_rows,
    score_pairs,
    score_tile,
)
from megabench.tuning import get_tuning

DEFAULT_QUANTISATION_LIMITS = QuantisationLimits()
BLOCK_SIZE_MULTIPLE = 48  # a multiple of every kernel's row count
MAX_BLOCK_SIZE = 3072  # at this size, the overhead per block is already negligible
MAX_RESCORED_FRACTION = 0.04  # if more of a block's pairs pass, float32 products cost less than rescoring
MAX_BOUND_LOOSENESS = 4  # a filter is too loose if it passes this many times more pairs than float32 products
FALLBACK_BLOCK_COUNT = 32  # the number of blocks for which a loose filter is skipped, so that retries are cheap
TUNING_INTERVAL_GROWTH = 3  # cutoffs rise ever more slowly, so tuning becomes less frequent
WARM_START_PAIR_COUNT_FACTOR = (
    8  # a job with initial cutoffs starts its pair count at this many `first_pca_tuning_pairs`
)
MAX_TUNING_INTERVAL_FACTOR = 32  # in units of `first_pca_tuning_pairs`; the features may change along the gallery

INITIAL_BLOCK_SIZE = 24  # small, because every pair passes until the cutoffs rise


class Int8Products(Protocol):
    """Multiplies int8 codes and tests their bounds. It is constructed from the probes' signed codes."""

    def filter_pairs(self, distractors: QuantisedPoints, probe_terms: Array, max_pair_count: int) -> Array | None:
        """Return the indices of the passing pairs, as `CandidateFilter.filter_pairs` does."""


@dataclass(frozen=True)
class Int8Method:
    create_products: Callable[[Array], Int8Products]
    relative_speed: float  # multiply-adds per second, relative to float32 on the same CPU
    probe_limits: QuantisationLimits = DEFAULT_QUANTISATION_LIMITS
    distractor_limits: QuantisationLimits = DEFAULT_QUANTISATION_LIMITS


VNNI_METHOD = Int8Method(int8_products.VnniProducts, relative_speed=4)
AVX2_METHOD = Int8Method(
    int8_products.Avx2Products, 3, int8_products.AVX2_PROBE_LIMITS, int8_products.AVX2_DISTRACTOR_LIMITS
)


def create_onnx_method(max_probe_code: int) -> Int8Method:
    from megabench.scoring.backends.onnx_products import OnnxProducts

    return Int8Method(OnnxProducts, relative_speed=3, probe_limits=QuantisationLimits(max_probe_code))


def select_int8_method() -> Int8Method | None:
    """Return the fastest int8 method that is exact on this CPU, or None if there is none.

    ONNX Runtime is preferred where it has instructions that the kernels of `int8_products` lack, such as AMX.
    """
    has_onnx_runtime = find_spec("onnxruntime") is not None
    if has_cpu_feature("avx512vnni") and not (has_onnx_runtime and has_cpu_feature("amx-int8")):
        return VNNI_METHOD
    if has_cpu_feature("avx2") and not (
        has_onnx_runtime and (has_cpu_feature("avxvnni") or has_cpu_feature("avx512bw"))
    ):
        return AVX2_METHOD
    from megabench.scoring.backends.onnx_products import find_max_exact_code

    return create_onnx_method(max_code) if (max_code := find_max_exact_code()) else None


class Int8Filter:
    def __init__(self, method: Int8Method, probes: Points) -> None:
        self.distractor_limits = method.distractor_limits
        codes, self.probe_terms = quantise_points(probes, method.probe_limits)
        self.products = method.create_products((codes ^ ZERO_POINT).view(np.int8))

    def filter_pairs(self, distractors: Points, min_proximities: Array, max_pair_count: int) -> Array | None:
        probe_terms = self.probe_terms.copy()
        probe_terms[MIN_PROXIMITY] = min_proximities
        return self.products.filter_pairs(
            quantise_points(distractors, self.distractor_limits), probe_terms, max_pair_count
        )


@dataclass(frozen=True)
class FilterFactory:
    name: str
    create_filter: Callable[[Points], CandidateFilter]
    relative_speed: float = 1  # multiply-adds per second, relative to float32
    block_size_factor: int = 1  # its block size, relative to the default


@dataclass(frozen=True)
class ProjectedFilter:
    projection: PcaProjection
    inner_filter: CandidateFilter

    def filter_pairs(self, distractors: Points, min_proximities: Array, max_pair_count: int) -> Array | None:
        return self.inner_filter.filter_pairs(self.projection(distractors), min_proximities, max_pair_count)


class CpuPairFinder:
    """A `PairFinder` for the CPU.

    `multiply_add_count` is the job's operation count, which determines whether PCA is tried.
    """

    def __init__(
        self, factory: FilterFactory, probes: FeatureBlock, metric: str, multiply_add_count: float = 0
    ) -> None:
        self.name = factory.name
        self.probes = probes
        self.metric = metric
        self.max_block_size = factory.block_size_factor * _compute_block_size(*probes.features.shape)
        self.transform = InnerProductTransform.fit(probes, metric)
        points = self.transform.transform(probes)
        self.tuner = FilterTuner(factory, points, multiply_add_count)
        self._dense_filter = DenseFilter(points)
        self._remaining_fallback_blocks = 0

    def load_block(self, stored_features: Any) -> FeatureBlock:
        return create_feature_block(stored_features)

    def find_candidate_pairs(
        self, block: FeatureBlock, cutoffs: Array, block_cutoffs: Array | None = None
    ) -> ScoredPairs:
        points = self.transform.transform(block)
        if block_cutoffs is not None:
            points = points._replace(min_proximities=self.transform.to_proximity(block_cutoffs))
        pair_indices = self._filter_pairs(points, self.transform.to_proximity(cutoffs))
        distractor_indices, probe_indices = np.divmod(pair_indices, len(cutoffs))
        return ScoredPairs(
            probe_indices,
            distractor_indices,
            score_pairs(self.metric, self.probes, block, probe_indices, distractor_indices),
        )

    def _filter_pairs(self, points: Points, min_proximities: Array) -> Array:
        candidate_filter = self.tuner.select_filter(points, min_proximities)
        if self._remaining_fallback_blocks > 0:
            self._remaining_fallback_blocks -= 1
            return self._dense_filter.filter_pairs(points, min_proximities)
        max_pair_count = int(MAX_RESCORED_FRACTION * len(points.offsets) * len(min_proximities))
        pair_indices = candidate_filter.filter_pairs(points, min_proximities, max_pair_count)
        if pair_indices is None:
            pair_indices = self._dense_filter.filter_pairs(points, min_proximities)
            if MAX_BOUND_LOOSENESS * len(pair_indices) < max_pair_count:
                self._remaining_fallback_blocks = FALLBACK_BLOCK_COUNT
        return pair_indices


class FilterTuner:
    """Periodically chooses, on the current block, how many PCA components the filter keeps."""

    def __init__(self, factory: FilterFactory, probes: Points, multiply_add_count: float) -> None:
        self.component_count: int | None = None  # None without projection
        self._factory = factory
        self._probes = probes
        self._unprojected_filter = self._filter = factory.create_filter(probes)
        self._components: Array | None = None
        self._seen_pair_count = 0
        is_pca_worthwhile = (
            multiply_add_count / factory.relative_speed
            >= get_tuning().min_pca_work_factor * probes.coordinates.shape[1] ** 3
        )
        self._next_tuning_pair_count = get_tuning().first_pca_tuning_pairs if is_pca_worthwhile else np.inf
        self._tuning_lock = threading.Lock()

    def select_filter(self, distractors: Points, min_proximities: Array) -> CandidateFilter:
        """Return the filter for the block `distractors`, after tuning it if that is due.

        While one thread tunes, the others use the previous filter.
        """
        # Earlier work has raised the cutoffs.
        if not self._seen_pair_count and np.mean(min_proximities == -np.inf) < 0.5:
            self._seen_pair_count = WARM_START_PAIR_COUNT_FACTOR * get_tuning().first_pca_tuning_pairs
        self._seen_pair_count += len(distractors.offsets) * len(min_proximities)
        if self._seen_pair_count >= self._next_tuning_pair_count and self._tuning_lock.acquire(blocking=False):
            try:
                max_next_pair_count = (
                    self._seen_pair_count + MAX_TUNING_INTERVAL_FACTOR * get_tuning().first_pca_tuning_pairs
                )
                self._next_tuning_pair_count = min(TUNING_INTERVAL_GROWTH * self._seen_pair_count, max_next_pair_count)
                self._tune_filter(distractors, min_proximities)
            finally:
                self._tuning_lock.release()
        return self._filter

    def _tune_filter(self, distractors: Points, min_proximities: Array) -> None:
        if self._components is None:
            self._components = compute_principal_components(self._probes, distractors)
        component_count = choose_component_count(
            self._components, self._probes, distractors, min_proximities, self._factory.relative_speed
        )
        if component_count is None:
            self._filter = self._unprojected_filter
        elif component_count != self.component_count:
            projection = PcaProjection.from_components(self._components[:, :component_count])
            self._filter = ProjectedFilter(projection, self._factory.create_filter(projection(self._probes)))
        self.component_count = component_count


def _compute_block_size(probe_count: int, dim: int) -> int:
    max_size = min(get_tuning().max_block_values // dim, get_tuning().max_block_pairs // probe_count, MAX_BLOCK_SIZE)
    return max(1, max_size // BLOCK_SIZE_MULTIPLE) * BLOCK_SIZE_MULTIPLE


@dataclass
class FilteredBackend:
    """Counts only the pairs that `pair_finder` finds at or above their probe's cutoff."""

    pair_finder: PairFinder
    probe_count: int

    @property
    def engine_name(self) -> str:
        return self.pair_finder.name

    def create_accumulator(self, config: AccumulatorConfig, bounds: PruningBounds) -> Accumulator:
        return _FilteredAccumulator(self, config, bounds)


@dataclass
class ExhaustiveBackend:
    """Scores every pair, tile by tile."""

    probes: FeatureBlock
    metric: str
    engine_name = None

    def create_accumulator(self, config: AccumulatorConfig, bounds: PruningBounds) -> Accumulator:
        return _ExhaustiveAccumulator(self, config, bounds)


class _FilteredAccumulator(ScoreAccumulator):
    def __init__(self, backend: FilteredBackend, config: AccumulatorConfig, bounds: PruningBounds) -> None:
        super().__init__(config, bounds)
        self._pair_finder = backend.pair_finder
        self._probe_count = backend.probe_count

    def iterate_block_sizes(self) -> Iterator[int]:
        has_no_cutoff = self.compute_cutoffs()[: self._probe_count].min() == -np.inf
        block_size = INITIAL_BLOCK_SIZE if has_no_cutoff else self._pair_finder.max_block_size
        while True:
            yield block_size
            block_size = min(2 * block_size, self._pair_finder.max_block_size)

    def load_block(self, stored_features: Any) -> FeatureBlock:
        return self._pair_finder.load_block(stored_features)

    def update_block(self, block: FeatureBlock, positions: Array, priorities: Array) -> None:
        cutoffs = self.compute_cutoffs()[: self._probe_count]
        probe_indices, distractor_indices, scores = self._pair_finder.find_candidate_pairs(block, cutoffs)
        pair_indices = np.flatnonzero(scores >= cutoffs[probe_indices])
        self.update_pairs(
            probe_indices[pair_indices],
            positions[distractor_indices[pair_indices]],
            scores[pair_indices],
            priorities[distractor_indices[pair_indices]],
        )


class _ExhaustiveAccumulator(ScoreAccumulator):
    def __init__(self, backend: ExhaustiveBackend, config: AccumulatorConfig, bounds: PruningBounds) -> None:
        super().__init__(config, bounds)
        self._backend = backend

    def iterate_block_sizes(self) -> Iterator[int]:
        return repeat(get_tuning().tile_side)

    def load_block(self, stored_features: Any) -> FeatureBlock:
        return create_feature_block(stored_features)

    def update_block(self, block: FeatureBlock, positions: Array, priorities: Array) -> None:
        tile_side = get_tuning().tile_side
        probe_indices = np.arange(len(self._backend.probes.squared_norms))
        packed_columns = pack_columns(block)
        for start in range(0, len(probe_indices), tile_side):
            probe_slice = slice(start, start + tile_side)
            scores = score_tile(self._backend.metric, pack_rows(self._backend.probes.take(probe_slice)), packed_columns)
            self.update_tile(probe_indices[probe_slice], positions, scores, priorities)
