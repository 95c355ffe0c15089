"""int8 products by ONNX Runtime, which has a kernel for every common CPU."""

from functools import cache
from pathlib import Path

import numpy as np

from megabench.arrays import Array
from megabench.onnx_runtime import onnxruntime
from megabench.scoring.backends.filters import filter_products
from megabench.scoring.backends.int8_products import ZERO_POINT, QuantisedPoints
from megabench.tuning import get_tuning

# One node: MatMulInteger(distractors, probes, ZERO_POINT). Its source is in the tests, as importing `onnx` takes 0.5 s.
MODEL_PATH = Path(__file__).with_name("int8_products.onnx")


class OnnxProducts:
    def __init__(self, probe_codes: Array) -> None:
        strip_width = get_tuning().onnx_strip_probes
        self.strips = {
            start: probe_codes[start : start + strip_width].T.copy()
            for start in range(0, len(probe_codes), strip_width)
        }

    def filter_pairs(self, distractors: QuantisedPoints, probe_terms: Array, max_pair_count: int) -> Array | None:
        """Return the flat (distractor, probe) indices of the pairs that pass, or None if over `max_pair_count` do."""
        pair_index_chunks = []
        for start, strip in self.strips.items():
            strip_width = strip.shape[1]
            products = _multiply_codes(distractors.codes, strip)
            pair_indices = filter_products(
                products, distractors.terms, probe_terms[:, start : start + strip_width].copy()
            )
            row_indices, column_indices = np.divmod(pair_indices, strip_width)
            pair_index_chunks.append(row_indices * probe_terms.shape[1] + start + column_indices)
            max_pair_count -= len(pair_indices)
            if max_pair_count < 0:
                return None
        return np.concatenate(pair_index_chunks)


@cache
def find_max_exact_code() -> int:
    """Return the largest int8 probe value (127 or 63) whose products are exact on this CPU, or 0 if neither is.

    Without VNNI, x86 adds pairs of products in 16 bits, which saturates unless one operand has 7 bits.
    """
    sign_patterns = ([1], [-1], [1, -1], [1, 1, -1, -1])
    signs = np.array([np.resize(pattern, 160) for pattern in sign_patterns] * 12)
    distractor_codes = (127 * signs + ZERO_POINT).astype(np.uint8)
    row_counts = (1, 7, len(signs))  # ONNX Runtime has separate kernels for one row and for remainder rows
    for max_code in (127, 63):
        probe_codes = (max_code * signs.T).astype(np.int8)
        expected = 127 * max_code * signs @ signs.T
        if all(
            np.array_equal(_multiply_codes(distractor_codes[:row_count], probe_codes), expected[:row_count])
            for row_count in row_counts
        ):
            return max_code
    return 0


def _multiply_codes(distractor_codes: Array, probe_codes: Array) -> Array:
    return _get_session().run(None, {"distractors": distractor_codes, "probes": probe_codes})[0]


@cache
def _get_session() -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(MODEL_PATH.read_bytes(), options, providers=["CPUExecutionProvider"])
