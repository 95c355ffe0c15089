"""Candidate filters: finding the pairs whose upper bound reaches their cutoff.

A pair of points passes if its bound reaches the minimum proximity of either point:
    a.b + offset + offset' >= min(cutoff, cutoff').
For int8 products a point a is stored as scale * q, with integer codes q and a quantisation error of norm `error`. With
norm = |a| + error, which bounds the norms of both a and scale * q, the Cauchy-Schwarz inequality gives
    a.b <= scale * scale' * (q.q') + error * norm' + norm * error',
and q.q' is exact in 32 bits. The test is written in LLVM vectors, because the compiler does not turn a loop into a
vector comparison followed by a bit mask.
"""

import threading
from collections.abc import Callable
from typing import Protocol

import numpy as np
from llvmlite import ir

from megabench.arrays import Array
from megabench.jit import IrArray, IrBuilder, Value, intrinsic, kernel
from megabench.scoring.backends.geometry import Points
from megabench.tuning import get_tuning

# Row indices of a `terms` array, which has a column per point. Float32 points have only OFFSET and MIN_PROXIMITY.
TERM_COUNT = 5
OFFSET, MIN_PROXIMITY, SCALE, ERROR, NORM = range(TERM_COUNT)
BOUND_TEST_LANE_COUNT = 32  # products per bound test: two of the widest vectors

_thread_state = threading.local()


class CandidateFilter(Protocol):
    """A thread-safe filter of probe-distractor pairs. It is constructed from the probes' points."""

    def filter_pairs(self, distractors: Points, min_proximities: Array, max_pair_count: int) -> Array | None:
        """Return the pairs that may reach either point's minimum proximity, as distractor * probe_count + probe.

        An implementation may return None once more than `max_pair_count` pairs pass.
        """


def filter_products(products: Array, row_bound_terms: Array, column_bound_terms: Array) -> Array:
    """Return the flat indices of the `products` that pass. The terms are (5, n) for int8 products, otherwise (2, n)."""
    pair_indices = np.empty(products.size, np.int32)
    return pair_indices[: _list_passing_products(products, row_bound_terms, column_bound_terms, pair_indices)].copy()


def emit_bound_test(
    builder: IrBuilder, products: Value, row_bound_terms: IrArray, i: Value, column_bound_terms: IrArray, j: Value
) -> Value:
    """Emit a bit mask of the `products` that pass, for row `i` and the columns from `j` on."""
    lane_count = products.type.count
    is_int8 = isinstance(products.type.element, ir.IntType)
    term_indices = range(TERM_COUNT if is_int8 else SCALE)
    row_values = [row_bound_terms.splat(lane_count, term_index, i) for term_index in term_indices]
    column_values = [column_bound_terms.load(lane_count, term_index, j) for term_index in term_indices]
    bound = builder.fadd(row_values[OFFSET], column_values[OFFSET])
    if is_int8:
        scaled_products = builder.fmul(builder.sitofp(products, bound.type), row_values[SCALE])
        for row_factor, column_factor in (
            (row_values[NORM], column_values[ERROR]),
            (row_values[ERROR], column_values[NORM]),
            (scaled_products, column_values[SCALE]),
        ):
            bound = builder.fadd(
                builder.fmul(row_factor, column_factor, flags=("contract",)), bound, flags=("contract",)
            )
    else:
        bound = builder.fadd(products, bound)
    cutoff = builder.select(
        builder.fcmp_ordered("<", row_values[MIN_PROXIMITY], column_values[MIN_PROXIMITY]),
        row_values[MIN_PROXIMITY],
        column_values[MIN_PROXIMITY],
    )
    is_passing = builder.fcmp_ordered(">=", bound, cutoff)
    return builder.zext(builder.bitcast(is_passing, ir.IntType(lane_count)), i.type)


def _create_bound_test(lane_count: int) -> Callable[..., int]:
    @intrinsic(int)
    def emit_test(
        builder: IrBuilder, products: IrArray, row_bound_terms: IrArray, column_bound_terms: IrArray, i: Value, j: Value
    ) -> Value:
        return emit_bound_test(builder, products.load(lane_count, i, j), row_bound_terms, i, column_bound_terms, j)

    return emit_test


_test_vector_bounds = _create_bound_test(BOUND_TEST_LANE_COUNT)
_test_scalar_bound = _create_bound_test(1)


@intrinsic(int)
def _count_trailing_zeros(builder: IrBuilder, bits: Value) -> Value:
    return builder.cttz(bits, ir.IntType(1)(0))


@kernel(inline="always")
def append_set_bits(bits: int, first_index: int, pair_indices: Array, pair_count: int) -> int:
    """Append `first_index` + n to `pair_indices` for each set bit n of `bits`, and return the new `pair_count`."""
    while bits:
        pair_indices[pair_count] = first_index + _count_trailing_zeros(bits)
        pair_count += 1
        bits &= bits - 1
    return pair_count


@kernel()
def _list_passing_products(
    products: Array, row_bound_terms: Array, column_bound_terms: Array, pair_indices: Array
) -> int:
    height, width = products.shape
    vectorised_width = width - width % BOUND_TEST_LANE_COUNT
    pair_count = 0
    for i in range(height):
        for j in range(0, vectorised_width, BOUND_TEST_LANE_COUNT):
            pair_count = append_set_bits(
                _test_vector_bounds(products, row_bound_terms, column_bound_terms, i, j),
                i * width + j,
                pair_indices,
                pair_count,
            )
        for j in range(vectorised_width, width):
            pair_count = append_set_bits(
                _test_scalar_bound(products, row_bound_terms, column_bound_terms, i, j),
                i * width + j,
                pair_indices,
                pair_count,
            )
    return pair_count


class DenseFilter:
    """Filters by float32 BLAS products of every pair."""

    def __init__(self, probes: Points) -> None:
        self.probes = probes

    def filter_pairs(self, distractors: Points, min_proximities: Array, max_pair_count: int = 0) -> Array:
        """Return the indices of all passing pairs.

        `max_pair_count` is ignored, so other filters can fall back to this.
        """
        probe_count = len(min_proximities)
        probe_terms = np.stack([self.probes.offsets, min_proximities])
        strip_size = max(1, get_tuning().dense_tile_pairs // probe_count)
        index_chunks = []
        for start in range(0, len(distractors.offsets), strip_size):
            strip = distractors.take(slice(start, start + strip_size))
            products = _get_thread_buffer(len(strip.offsets), probe_count)
            np.matmul(strip.coordinates, self.probes.coordinates.T, out=products)
            row_bound_terms = np.stack([strip.offsets, strip.get_min_proximities()])
            index_chunks.append(filter_products(products, row_bound_terms, probe_terms) + start * probe_count)
        return np.concatenate(index_chunks)


def _get_thread_buffer(height: int, width: int) -> Array:
    """Return this thread's product buffer, which is valid until the next call.

    Allocating new pages for each tile would cost a tenth of the tile's time.
    """
    if len(getattr(_thread_state, "buffer", ())) < height * width:
        _thread_state.buffer = np.empty(height * width, np.float32)
    return _thread_state.buffer[: height * width].reshape(height, width)
