"""The exact scorer, which computes every score that affects a count.

Sums are float64, in one fixed order: LANE_COUNT running sums, reduced pairwise, then the remaining values. So a pair's
score is bitwise identical on any machine and thread and in either order, and identical vectors tie.

The tile kernel, which scores all rows by all columns, sums in that order. A BLAS product sums in its own order, so its
last bits would differ from `score_pairs` and break ties.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from megabench.arrays import Array, allocate_aligned, apply_splitmix64, to_numpy
from megabench.jit import IrArray, IrBuilder, Value, has_cpu_feature, intrinsic, kernel, prefetch_row

LANE_COUNT = 32  # enough independent sums to keep the widest vector units busy

TermEmitter = Callable[[Any, Any, Any, tuple[str, ...]], Any]  # emits the LLVM IR for one term of a sum

# The sums of TILE_ROWS by TILE_COLUMNS pairs fill three quarters of the vector registers.
TILE_ROWS = 6
TILE_COLUMNS = 32 if has_cpu_feature("avx512f") else 8
REDUCTION_LEVEL_COUNT = LANE_COUNT.bit_length() - 1
UNROLLED_LANE_COUNT = 4  # lanes per unrolled iteration, whose reduction needs no branch
ROW_GROUPS_PER_PANEL = 8  # groups of rows that stay in the L2 cache while all the columns are read


class FeatureBlock(NamedTuple):
    """Features (n, d), with each row's squared norm and fingerprint in float64.

    A fingerprint is the row's dot product with a fixed pseudo-random direction.
    """

    features: Any
    squared_norms: Array
    fingerprints: Array

    def take(self, rows: Array | slice) -> FeatureBlock:
        return FeatureBlock(self.features[rows], self.squared_norms[rows], self.fingerprints[rows])

    def compute_hashes(self) -> Array:
        """Return a 64-bit hash of each row."""
        return apply_splitmix64(self.fingerprints.view(np.uint64)) + self.squared_norms.view(np.uint64)


def create_feature_block(stored_features: Any) -> FeatureBlock:
    """Return `stored_features` as float32, with their squared norms and fingerprints.

    They are float64 if float32 cannot represent their dtype exactly.
    """
    features = to_numpy(stored_features)
    if features.dtype == np.float16:  # NumPy's own conversion takes ten times as long
        float16_bits = np.require(features, requirements=("C", "A", "W")).view(np.uint16)
        features = np.empty(float16_bits.shape, np.float32)
        _convert_float16(float16_bits.reshape(-1), features.reshape(-1))
    fits_float32 = np.can_cast(features.dtype, np.float32)
    features = np.require(features, np.float32 if fits_float32 else np.float64, ("C", "A", "W"))
    squared_norms = np.empty(len(features))
    fingerprints = np.empty(len(features))
    _compute_norms_and_fingerprints(features, get_fingerprint_direction(features.shape[1]), squared_norms, fingerprints)
    return FeatureBlock(features, squared_norms, fingerprints)


def score_pairs(metric: str, left: FeatureBlock, right: FeatureBlock, left_rows: Array, right_rows: Array) -> Array:
    """Return the float64 score of `left[left_rows[n]]` with `right[right_rows[n]]`, for each n."""
    scores = np.empty(len(left_rows))
    left_rows, right_rows = np.require(left_rows, np.int32, ("C", "W")), np.require(right_rows, np.int32, ("C", "W"))
    _score_pairs(
        metric == "cosine",
        left.features,
        left.squared_norms,
        right.features,
        right.squared_norms,
        left_rows,
        right_rows,
        scores,
    )
    return scores


@cache
def get_fingerprint_direction(dim: int) -> Array:
    """Return a fixed pseudo-random direction (1, d). A change to a row changes its product with this direction."""
    return (1 + (apply_splitmix64(np.arange(dim)) >> np.uint64(41)) / 2**23).astype(np.float32)[None]


def emit_product(builder: Any, a: Any, b: Any, flags: tuple[str, ...]) -> Any:
    return builder.fmul(a, b, flags=flags)


def emit_squared_difference(builder: Any, a: Any, b: Any, flags: tuple[str, ...]) -> Any:
    difference = builder.fsub(a, b)
    return builder.fmul(difference, difference, flags=flags)


def _create_ordered_sum_intrinsic(emit_term: TermEmitter) -> Any:
    """Return an intrinsic f(a, i, b, j) that sums the term of a[i, k] and b[j, k] over k in the fixed order.

    `emit_term` emits the term. Numba vectorises a sum only if it may reorder it, and the order would then depend on the
    CPU.
    """

    @intrinsic(float)
    def emit_ordered_sum(builder: Any, a: Any, i: Any, b: Any, j: Any) -> Any:
        def add_terms(total: Any, start: Any, stop: Any) -> Any:
            running_sum = builder.allocate_variable(total)
            width = total.type.count
            with builder.loop(start, stop, width) as k:
                stored_values = a.load(width, i, k), b.load(width, j, k)
                values = [
                    value if value.type == total.type else builder.fpext(value, total.type) for value in stored_values
                ]
                builder.store(
                    builder.fadd(builder.load(running_sum), emit_term(builder, values[0], values[1], ())), running_sum
                )
            return builder.load(running_sum)

        dim = a.shape[1]
        vectorised_dim = builder.and_(dim, dim.type(-LANE_COUNT))
        total = add_terms(ir.VectorType(ir.DoubleType(), LANE_COUNT)([0.0] * LANE_COUNT), 0, vectorised_dim)
        while half_width := total.type.count // 2:
            total = builder.fadd(
                *(builder.shuffle(total, total, list(range(offset, offset + half_width))) for offset in (0, half_width))
            )
        return builder.extract_element(add_terms(total, vectorised_dim, dim), dim.type(0))

    return emit_ordered_sum


_compute_dot = _create_ordered_sum_intrinsic(emit_product)
_compute_squared_distance = _create_ordered_sum_intrinsic(emit_squared_difference)


@kernel()
def _score_pairs(
    is_cosine: bool,
    left: Array,
    left_squared_norms: Array,
    right: Array,
    right_squared_norms: Array,
    left_rows: Array,
    right_rows: Array,
    scores: Array,
) -> None:
    for n in range(len(scores)):
        prefetch_index = min(n + 3, len(scores) - 1)  # access is random, so memory latency dominates
        if left_rows[prefetch_index] != left_rows[prefetch_index - 1]:
            prefetch_row(left, left_rows[prefetch_index])
        prefetch_row(right, right_rows[prefetch_index])
        if is_cosine:  # a single square root, so that a vector scores exactly 1 with itself
            scores[n] = _compute_dot(left, left_rows[n], right, right_rows[n]) / np.sqrt(
                left_squared_norms[left_rows[n]] * right_squared_norms[right_rows[n]]
            )
        else:
            scores[n] = 0.0 - _compute_squared_distance(left, left_rows[n], right, right_rows[n])


@kernel()
def _compute_norms_and_fingerprints(
    features: Array, direction: Array, squared_norms: Array, fingerprints: Array
) -> None:
    for row in range(len(features)):
        squared_norms[row] = _compute_dot(features, row, features, row)
        fingerprints[row] = _compute_dot(features, row, direction, 0)


@kernel()
def _convert_float16(float16_bits: Array, float32_values: Array) -> None:
    """Convert float16 bit patterns to float32, with NaN for any value that is not finite."""
    for n in range(len(float16_bits)):
        magnitude = np.int32(float16_bits[n] & 0x7FFF)
        normal_value = np.int32((magnitude << 13) + (112 << 23)).view(np.float32)
        value = np.float32(magnitude) * np.float32(2.0**-24) if magnitude < 0x400 else normal_value
        value = np.float32(np.nan) if magnitude >= 0x7C00 else value
        float32_values[n] = -value if float16_bits[n] & 0x8000 else value


class PackedBlock(NamedTuple):
    """Features in groups of TILE_ROWS or TILE_COLUMNS. A group is stored dimension by dimension, in summation order."""

    values: Array
    squared_norms: Array  # padded to complete groups, as `values` is
    row_count: int
    is_float32: bool  # products of float32 values are exact in float64


def pack_rows(block: FeatureBlock) -> PackedBlock:
    return _pack_block(block, TILE_ROWS)


def pack_columns(block: FeatureBlock) -> PackedBlock:
    return _pack_block(block, TILE_COLUMNS)


def score_tile(metric: str, rows: PackedBlock, columns: PackedBlock) -> Array:
    """Return the float64 scores (rows, columns), equal to those of `score_pairs` to the last bit."""
    scores = np.empty((rows.row_count, columns.row_count))
    sums = allocate_aligned((REDUCTION_LEVEL_COUNT + 1, TILE_ROWS, TILE_COLUMNS), np.float64)
    _score_tile(metric == "cosine", rows, columns, sums, scores)
    return scores


def _pack_block(block: FeatureBlock, group_size: int) -> PackedBlock:
    row_count, dim = block.features.shape
    values = allocate_aligned((-(-row_count // group_size), dim, group_size), np.float64)
    _pack_groups(block.features, _get_summation_order(dim), values)
    squared_norms = np.concatenate([block.squared_norms, np.ones(-row_count % group_size)])
    return PackedBlock(values, squared_norms, row_count, block.features.dtype == np.float32)


@cache
def _get_summation_order(dim: int) -> Array:
    """Return the dimensions grouped by running sum, with the sums of each reduction pair adjacent."""
    lanes = [int(f"{lane:0{REDUCTION_LEVEL_COUNT}b}"[::-1], 2) for lane in range(LANE_COUNT)]
    vectorised_dim = dim // LANE_COUNT * LANE_COUNT
    return np.r_[np.arange(vectorised_dim).reshape(-1, LANE_COUNT).T[lanes].ravel(), vectorised_dim:dim]


@kernel()
def _pack_groups(features: Array, summation_order: Array, values: Array) -> None:
    group_size = values.shape[2]
    values[len(features) // group_size :] = 0
    for row in range(len(features)):
        group_index, index_in_group = np.uint64(row // group_size), np.uint64(row % group_size)
        for k in range(len(summation_order)):
            values[group_index, k, index_in_group] = features[row, np.uint64(summation_order[k])]


def _create_group_sums_intrinsic(
    emit_term: TermEmitter, flags: tuple[str, ...] = ()
) -> Callable[[Array, Array, Array], None]:
    """Return an intrinsic that sums the term of `emit_term` for each row of one group with each column of another.

    The intrinsic stores the result in sums[0].
    """

    @intrinsic()
    def emit_group_sums(builder: IrBuilder, rows: IrArray, columns: IrArray, sums: IrArray) -> None:
        zero = ir.VectorType(ir.DoubleType(), TILE_COLUMNS)(None)
        totals = [builder.allocate_variable(zero) for _ in range(TILE_ROWS)]

        def add_terms(start: Value, stop: Value) -> None:
            with builder.loop(start, stop) as k:
                column_values = columns.load(TILE_COLUMNS, k, 0)
                for row, total in enumerate(totals):
                    value = emit_term(builder, rows.splat(TILE_COLUMNS, k, row), column_values, flags)
                    builder.store(builder.fadd(builder.load(total), value, flags=flags), total)

        def store_level(level: Value | int) -> None:
            for row, total in enumerate(totals):
                sums.store(builder.load(total), level, row, 0)

        def add_level(level: Value | int) -> None:
            for row, total in enumerate(totals):
                builder.store(builder.fadd(sums.load(TILE_COLUMNS, level, row, 0), builder.load(total)), total)

        dim = rows.shape[0]
        terms_per_lane = builder.udiv(dim, dim.type(LANE_COUNT))
        # As in a binary counter, a finished sum is added to the pending sum of each level that it completes.
        with builder.loop(0, LANE_COUNT, UNROLLED_LANE_COUNT) as first_lane:
            for lane_offset in range(UNROLLED_LANE_COUNT):
                for total in totals:
                    builder.store(zero, total)
                start = builder.mul(builder.add_constant(first_lane, lane_offset), terms_per_lane)
                add_terms(start, builder.add(start, terms_per_lane))
                level_count = (lane_offset ^ (lane_offset + 1)).bit_length() - 1
                for level in range(level_count):
                    add_level(level)
                if lane_offset < UNROLLED_LANE_COUNT - 1:
                    store_level(level_count)
            completed_level_count = builder.cttz(
                builder.add_constant(first_lane, UNROLLED_LANE_COUNT), ir.IntType(1)(0)
            )
            with builder.loop(level_count, completed_level_count) as outer_level:
                add_level(outer_level)
            store_level(completed_level_count)
        add_terms(builder.mul(terms_per_lane, dim.type(LANE_COUNT)), dim)
        store_level(0)

    return emit_group_sums


_compute_dots = _create_group_sums_intrinsic(emit_product)
# A fused multiply-add does not round the product, so it is valid only for exact products.
_compute_fused_dots = _create_group_sums_intrinsic(emit_product, ("contract",))
_compute_squared_distances = _create_group_sums_intrinsic(emit_squared_difference)


@intrinsic()
def _convert_sums_to_scores(
    builder: IrBuilder,
    is_cosine: Value,
    sums: IrArray,
    row_squared_norms: IrArray,
    column_squared_norms: IrArray,
    row: Value,
    column: Value,
) -> None:
    """Convert sums[0] to scores in place, for the groups that start at `row` and `column`. The norms are padded."""
    for index in range(TILE_ROWS):
        totals = sums.load(TILE_COLUMNS, 0, index, 0)
        row_squared_norm = row_squared_norms.splat(TILE_COLUMNS, builder.add_constant(row, index))
        product = builder.fmul(row_squared_norm, column_squared_norms.load(TILE_COLUMNS, column))
        cosines = builder.fdiv(totals, builder.call(f"llvm.sqrt.v{TILE_COLUMNS}f64", totals.type, product))
        sums.store(builder.select(is_cosine, cosines, builder.fsub(totals.type(None), totals)), 0, index, 0)


@kernel()
def _score_tile(is_cosine: bool, rows: PackedBlock, columns: PackedBlock, sums: Array, scores: Array) -> None:
    row_count, column_count = scores.shape
    for panel_start in range(0, len(rows.values), ROW_GROUPS_PER_PANEL):
        for column_group in range(len(columns.values)):
            for row_group in range(panel_start, min(panel_start + ROW_GROUPS_PER_PANEL, len(rows.values))):
                if not is_cosine:
                    _compute_squared_distances(rows.values[row_group], columns.values[column_group], sums)
                elif rows.is_float32 and columns.is_float32:
                    _compute_fused_dots(rows.values[row_group], columns.values[column_group], sums)
                else:
                    _compute_dots(rows.values[row_group], columns.values[column_group], sums)
                row, column = row_group * TILE_ROWS, column_group * TILE_COLUMNS
                _convert_sums_to_scores(is_cosine, sums, rows.squared_norms, columns.squared_norms, row, column)
                if row + TILE_ROWS <= row_count and column + TILE_COLUMNS <= column_count:
                    _store_scores(sums, scores, row, column)
                else:
                    for i in range(min(TILE_ROWS, row_count - row)):
                        for j in range(min(TILE_COLUMNS, column_count - column)):
                            scores[row + i, column + j] = sums[0, i, j]


@intrinsic()
def _store_scores(builder: IrBuilder, sums: IrArray, scores: IrArray, row: Value, column: Value) -> None:
    for index in range(TILE_ROWS):
        output_row_index = builder.add_constant(row, index)
        scores.store(sums.load(TILE_COLUMNS, 0, index, 0), output_row_index, column)
        builder.prefetch(scores.get_pointer(output_row_index, builder.add_constant(column, 2 * TILE_COLUMNS - 1)))
