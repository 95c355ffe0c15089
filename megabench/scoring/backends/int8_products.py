"""Quantisation to 8-bit codes, and x86 kernels that multiply them and test the bound of `filters` in registers.

AVX-512 VNNI adds four byte products to a 32-bit sum in one instruction. AVX2 adds two in 16 bits, and widening each
such sum would halve its speed. So it sums a *run* of dimensions in 16 bits: the first two of every four in one half of
a word, and the last two in the other. A partial sum may wrap around, but the total is in range if the two norms over
its dimensions have a product under 2^15.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from megabench.arrays import Array, allocate_aligned
from megabench.jit import IrArray, IrBuilder, Value, intrinsic, kernel
from megabench.scoring.backends.filters import (
    ERROR,
    MIN_PROXIMITY,
    NORM,
    OFFSET,
    SCALE,
    TERM_COUNT,
    append_set_bits,
    emit_bound_test,
)
from megabench.scoring.backends.geometry import Points

ZERO_POINT = 128  # codes are stored unsigned, as the int8 instructions require of one operand
DIMS_PER_RUN = 64  # the number of dimensions that AVX2 sums in 16 bits
ERROR_SAFETY_FACTOR = 1.01  # for the rounding in `error` and `norm` themselves, which are float32 sums
MIN_MAGNITUDE = 1e-15  # keeps the product of two scales from underflowing

WORD_BYTES = 4  # one byte per dimension; one instruction multiplies a word in each lane
# The sums of KERNEL_ROWS distractors by a *panel* of probes fill three quarters of the vector registers.
KERNEL_ROWS = 6
VNNI_LANES = 16
VNNI_PANEL_WIDTH = 64
AVX2_LANES = 8
AVX2_PANEL_WIDTH = 16


class QuantisationLimits(NamedTuple):
    """The limits on one operand's codes that keep the integer sums from overflowing."""

    max_code: int = 127  # on either side of zero
    max_partial_sum_norm: float = np.inf  # over the dimensions of any 16-bit sum, before rounding


class QuantisedPoints(NamedTuple):
    codes: Array  # (n, d) uint8, each plus ZERO_POINT
    terms: Array  # (TERM_COUNT, n) float32


def quantise_points(points: Points, limits: QuantisationLimits) -> QuantisedPoints:
    codes = np.empty(points.coordinates.shape, np.uint8)
    terms = np.empty((TERM_COUNT, len(codes)), np.float32)
    _quantise_rows(points.coordinates, points.coordinates.view(np.int32), *limits, codes, terms)
    terms[OFFSET] = points.offsets
    terms[MIN_PROXIMITY] = points.get_min_proximities()
    return QuantisedPoints(codes, terms)


@kernel(fastmath={"reassoc", "contract"})
def _compute_max_partial_sum_norm(point: Array) -> float:
    """Return the largest norm over the dimensions of any 16-bit sum: the first two, or the last two, of every four."""
    max_squared_norm = np.float32(0)
    for start in range(0, len(point), DIMS_PER_RUN):
        run_values = point[start : start + DIMS_PER_RUN]
        run_sum = upper_half_sum = np.float32(0)
        for k in range(len(run_values)):
            run_sum += run_values[k] * run_values[k]
            # A branch here would not be vectorised.
            upper_half_sum += run_values[k] * run_values[k] * np.float32(np.int32(k) >> 1 & 1)
        max_squared_norm = max(max_squared_norm, upper_half_sum, run_sum - upper_half_sum)
    return np.sqrt(max_squared_norm)


@kernel(fastmath={"reassoc", "contract"})
def _quantise_rows(
    points: Array, point_bits: Array, max_code: int, max_partial_sum_norm: float, codes: Array, terms: Array
) -> None:
    dim = points.shape[1]
    for row_index in range(len(points)):
        max_magnitude_bits = np.int32(0)
        for k in range(dim):  # without their signs, floats order as their bits do, and an integer maximum is vectorised
            max_magnitude_bits = max(max_magnitude_bits, np.int32(point_bits[row_index, k] & 0x7FFFFFFF))
        scale = max(np.int32(max_magnitude_bits).view(np.float32), np.float32(MIN_MAGNITUDE)) / np.float32(max_code)
        if max_partial_sum_norm < np.inf:
            scale = max(scale, np.float32(_compute_max_partial_sum_norm(points[row_index]) / max_partial_sum_norm))
        inverse_scale = np.float32(1) / scale
        squared_error = squared_norm = np.float32(0)
        for k in range(dim):
            value = points[row_index, k]
            code = np.rint(value * inverse_scale)
            codes[row_index, k] = np.int32(code) + ZERO_POINT
            squared_error += (value - code * scale) ** 2
            squared_norm += value * value
        terms[SCALE, row_index] = scale
        terms[ERROR, row_index] = np.sqrt(squared_error) * ERROR_SAFETY_FACTOR
        terms[NORM, row_index] = np.sqrt(squared_norm) + terms[ERROR, row_index]


# Two products of 8-bit operands could saturate 16 bits, so probes use 7 bits. Rounding adds at most sqrt(DIMS_PER_RUN /
# 2) / 2 to a half's norm, and (147 + 2.9) * (214 + 2.9) < 2^15.
AVX2_PROBE_LIMITS = QuantisationLimits(max_code=63, max_partial_sum_norm=147.0)
AVX2_DISTRACTOR_LIMITS = QuantisationLimits(max_code=127, max_partial_sum_norm=214.0)

SumVariables = list[list[Value]]  # a variable for each row and each vector of the panel


class _FusedProducts:
    initial_sums: Array  # (runs, probes): cancels what the distractors' ZERO_POINT adds to each sum
    filter_kernel: Callable[..., int]

    def __init__(self, probe_codes: Array, panel_width: int) -> None:
        probe_count, dim = probe_codes.shape
        word_count = -(-dim // WORD_BYTES)
        self.padded_codes = np.pad(probe_codes, ((0, -probe_count % panel_width), (0, -dim % DIMS_PER_RUN)))
        self.panels = allocate_aligned((len(self.padded_codes) // panel_width, word_count, panel_width), np.int32)
        self.panels[:] = (
            self.padded_codes.view(np.int32)[:, :word_count].reshape(-1, panel_width, word_count).transpose(0, 2, 1)
        )

    def filter_pairs(self, distractors: QuantisedPoints, probe_terms: Array, max_pair_count: int) -> Array | None:
        codes = distractors.codes
        if len(codes) % KERNEL_ROWS or codes.shape[1] % WORD_BYTES:
            codes = np.pad(codes, ((0, -len(codes) % KERNEL_ROWS), (0, -codes.shape[1] % WORD_BYTES)))
        row_terms = _pad_terms(distractors.terms, len(codes))
        column_terms = _pad_terms(probe_terms, len(self.padded_codes))
        operands = codes.view(np.int32), self.panels, self.initial_sums, row_terms, column_terms
        pair_indices = np.empty(max_pair_count + KERNEL_ROWS * self.panels.shape[2], np.int32)
        pair_count = self.filter_kernel(operands, probe_terms.shape[1], max_pair_count, pair_indices)
        return pair_indices[:pair_count] if pair_count <= max_pair_count else None


class VnniProducts(_FusedProducts):
    def __init__(self, probe_codes: Array) -> None:
        super().__init__(probe_codes, VNNI_PANEL_WIDTH)
        self.initial_sums = -ZERO_POINT * self.padded_codes.sum(axis=1, dtype=np.int32)[None]
        self.filter_kernel = _filter_with_vnni


class Avx2Products(_FusedProducts):
    def __init__(self, probe_codes: Array) -> None:
        super().__init__(probe_codes, AVX2_PANEL_WIDTH)
        # A product with a mask of each half's dimensions is many times faster than NumPy's integer sums.
        is_in_half = np.float32(np.arange(DIMS_PER_RUN)[:, None] // 2 % 2 == [0, 1])
        half_sums = self.padded_codes.reshape(-1, DIMS_PER_RUN).astype(np.float32) @ is_in_half
        initial_half_sums = -ZERO_POINT * half_sums.astype(np.int16).reshape(len(self.padded_codes), -1, 2)
        self.initial_sums = initial_half_sums.view(np.int32)[:, :, 0].T.copy()
        self.filter_kernel = _filter_with_avx2


def _pad_terms(terms: Array, point_count: int) -> Array:
    """Pad `terms` to `point_count` columns with NaN, which fails every comparison."""
    padded_terms = allocate_aligned((len(terms), point_count), np.float32)
    padded_terms[:, : terms.shape[1]] = terms
    padded_terms[:, terms.shape[1] :] = np.nan
    return padded_terms


@dataclass
class _TileEmitter:
    """Emits the LLVM IR for KERNEL_ROWS distractors, starting at `first_row`, against one panel of probes."""

    builder: IrBuilder
    lane_count: int
    panel_width: int
    codes: IrArray
    panels: IrArray
    initial_sums: IrArray
    row_terms: IrArray
    column_terms: IrArray
    first_row: Value
    panel_index: Value

    def __post_init__(self) -> None:
        self.vector_offsets = range(0, self.panel_width, self.lane_count)
        first_column = self.builder.mul(self.panel_index, self.panel_index.type(self.panel_width))
        self.rows = [self.builder.add_constant(self.first_row, row_offset) for row_offset in range(KERNEL_ROWS)]
        self.columns = [self.builder.add_constant(first_column, offset) for offset in self.vector_offsets]

    def emit_sums(
        self, run_index: Value | int, start_word: Value | int, stop_word: Value, add_products: Callable[..., Value]
    ) -> SumVariables:
        """Emit the sums over the words from `start_word` up to, but not including, `stop_word`."""
        builder = self.builder
        sums = [
            [
                builder.allocate_variable(self.initial_sums.load(self.lane_count, run_index, column_index))
                for column_index in self.columns
            ]
            for _ in self.rows
        ]
        with builder.loop(start_word, stop_word) as word_index:
            probe_vectors = [
                self.panels.load(self.lane_count, self.panel_index, word_index, offset)
                for offset in self.vector_offsets
            ]
            for row_index, row_sums in zip(self.rows, sums, strict=True):
                distractor_vector = self.codes.splat(self.lane_count, row_index, word_index)
                for total, probe_vector in zip(row_sums, probe_vectors, strict=True):
                    builder.store(add_products(builder, builder.load(total), distractor_vector, probe_vector), total)
        return sums

    def emit_masks(self, sums: SumVariables) -> list[Value]:
        """Emit, for each row, the bit mask of the panel's probes that pass."""
        builder = self.builder
        masks = [self.first_row.type(0)] * KERNEL_ROWS
        for vector_index, (offset, column_index) in enumerate(zip(self.vector_offsets, self.columns, strict=True)):
            for row_offset, row_index in enumerate(self.rows):
                bits = emit_bound_test(
                    builder,
                    builder.load(sums[row_offset][vector_index]),
                    self.row_terms,
                    row_index,
                    self.column_terms,
                    column_index,
                )
                masks[row_offset] = builder.or_(masks[row_offset], builder.shl(bits, bits.type(offset)))
        return masks


def _emit_vnni_multiply_add(builder: IrBuilder, total: Value, unsigned_codes: Value, signed_codes: Value) -> Value:
    return builder.call("llvm.x86.avx512.vpdpbusd.512", total.type, total, unsigned_codes, signed_codes)


def _emit_avx2_multiply_add(builder: IrBuilder, total: Value, unsigned_codes: Value, signed_codes: Value) -> Value:
    half_sums = _bitcast_lanes(builder, total, 16)
    products = builder.call(
        "llvm.x86.avx2.pmadd.ub.sw",
        half_sums.type,
        _bitcast_lanes(builder, unsigned_codes, 8),
        _bitcast_lanes(builder, signed_codes, 8),
    )
    return _bitcast_lanes(builder, builder.add(half_sums, products), 32)


def _emit_sum_of_halves(builder: IrBuilder, words: Value) -> Value:
    half_sums = _bitcast_lanes(builder, words, 16)
    return builder.call("llvm.x86.avx2.pmadd.wd", words.type, half_sums, half_sums.type([1] * half_sums.type.count))


def _bitcast_lanes(builder: IrBuilder, vector: Value, lane_bits: int) -> Value:
    """Reinterpret an AVX2 vector as lanes of `lane_bits` bits."""
    return builder.bitcast(vector, ir.VectorType(ir.IntType(lane_bits), AVX2_LANES * 32 // lane_bits))


@intrinsic((int,) * KERNEL_ROWS)
def _filter_vnni_tile(builder: IrBuilder, *arguments: Value) -> list[Value]:
    emitter = _TileEmitter(builder, VNNI_LANES, VNNI_PANEL_WIDTH, *arguments)
    return emitter.emit_masks(emitter.emit_sums(0, 0, emitter.codes.shape[1], _emit_vnni_multiply_add))


@intrinsic((int,) * KERNEL_ROWS)
def _filter_avx2_tile(builder: IrBuilder, *arguments: Value) -> list[Value]:
    emitter = _TileEmitter(builder, AVX2_LANES, AVX2_PANEL_WIDTH, *arguments)
    zero = ir.VectorType(emitter.initial_sums.element_type, AVX2_LANES)(None)
    totals = [[builder.allocate_variable(zero) for _ in emitter.columns] for _ in emitter.rows]
    with builder.loop(0, emitter.initial_sums.shape[0]) as run_index:
        start_word = builder.mul(run_index, run_index.type(DIMS_PER_RUN // WORD_BYTES))
        stop_word = builder.call(
            "llvm.smin.i64",
            run_index.type,
            builder.add_constant(start_word, DIMS_PER_RUN // WORD_BYTES),
            emitter.codes.shape[1],
        )
        # So that LLVM emits no extra code path for an empty run.
        builder.assume(builder.icmp_signed("<", start_word, stop_word))
        for row_totals, run_sums in zip(
            totals, emitter.emit_sums(run_index, start_word, stop_word, _emit_avx2_multiply_add), strict=True
        ):
            for total, half_sums in zip(row_totals, run_sums, strict=True):
                builder.store(
                    builder.add(builder.load(total), _emit_sum_of_halves(builder, builder.load(half_sums))), total
                )
    return emitter.emit_masks(totals)


@kernel(inline="always")
def _filter_panels(
    filter_tile: Callable[..., list[int]],
    operands: tuple[Array, ...],
    probe_count: int,
    max_pair_count: int,
    pair_indices: Array,
) -> int:
    codes, panels, initial_sums, row_terms, column_terms = operands
    pair_count = 0
    for panel_index in range(len(panels)):  # a panel stays in the L1 cache for all the distractors
        for first_row in range(0, len(codes), KERNEL_ROWS):
            masks = filter_tile(codes, panels, initial_sums, row_terms, column_terms, first_row, panel_index)
            if masks[0] | masks[1] | masks[2] | masks[3] | masks[4] | masks[5]:  # all KERNEL_ROWS of them
                for row_offset in range(KERNEL_ROWS):
                    pair_count = append_set_bits(
                        masks[row_offset],
                        (first_row + row_offset) * probe_count + panel_index * panels.shape[2],
                        pair_indices,
                        pair_count,
                    )
                if pair_count > max_pair_count:
                    return pair_count
    return pair_count


@kernel()
def _filter_with_vnni(operands: tuple[Array, ...], probe_count: int, max_pair_count: int, pair_indices: Array) -> int:
    return _filter_panels(_filter_vnni_tile, operands, probe_count, max_pair_count, pair_indices)


@kernel()
def _filter_with_avx2(operands: tuple[Array, ...], probe_count: int, max_pair_count: int, pair_indices: Array) -> int:
    return _filter_panels(_filter_avx2_tile, operands, probe_count, max_pair_count, pair_indices)
