"""The int8 multiplication methods, and an assertion that an engine finds every candidate pair."""

import numpy as np
import pytest

from megabench.jit import has_cpu_feature
from megabench.scoring.backends import cpu
from megabench.scoring.scorer import create_feature_block, score_pairs


def _require_simd_method(method, cpu_feature):
    """Return `method`, or skip the test if the CPU lacks `cpu_feature`."""
    return method if has_cpu_feature(cpu_feature) else pytest.skip(f"needs an x86 CPU with {cpu_feature}")


def _require_onnx_method(max_code):
    """Return the ONNX method for codes up to `max_code`, or skip the test if its products would saturate."""
    from megabench.scoring.backends.onnx_products import find_max_exact_code

    return (
        cpu.create_onnx_method(max_code)
        if max_code <= find_max_exact_code()
        else pytest.skip("this CPU's products saturate")
    )


INT8_METHOD_FACTORIES = {
    "VNNI": lambda: _require_simd_method(cpu.VNNI_METHOD, "avx512vnni"),
    "AVX2": lambda: _require_simd_method(cpu.AVX2_METHOD, "avx2"),
    "ONNX-8-bit": lambda: _require_onnx_method(127),
    "ONNX-7-bit": lambda: _require_onnx_method(63),
}


def compute_exact_scores(metric, probes, block):
    probe_rows, block_rows = np.indices((len(probes.squared_norms), len(block.squared_norms))).reshape(2, -1)
    return score_pairs(metric, probes, block, probe_rows, block_rows).reshape(len(probes.squared_norms), -1)


def assert_finds_candidates(pair_finder, probes, gallery, metric):
    """Assert that `pair_finder` returns, with exact scores, every pair at or above its probe's third-highest score."""
    exact_scores = compute_exact_scores(metric, create_feature_block(probes), create_feature_block(gallery))
    cutoffs = np.sort(exact_scores, axis=1)[:, -3]
    pairs = pair_finder.find_candidate_pairs(pair_finder.load_block(gallery), cutoffs)
    np.testing.assert_array_equal(pairs.scores, exact_scores[pairs.probe_indices, pairs.candidate_indices])
    flat_pair_indices = (pairs.probe_indices * len(gallery) + pairs.candidate_indices)[
        pairs.scores >= cutoffs[pairs.probe_indices]
    ]
    np.testing.assert_array_equal(np.sort(flat_pair_indices), np.flatnonzero(exact_scores >= cutoffs[:, None]))
