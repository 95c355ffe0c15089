"""Each int8 multiplication method gives exact products, even at the largest sums that its limits allow."""

from functools import partial

import numpy as np
import pytest
from engine_helpers import INT8_METHOD_FACTORIES
from helpers import create_faces, raises_error
from onnx import parser

from megabench.scoring.backends import cpu, onnx_products, selection
from megabench.scoring.backends.geometry import Points
from megabench.scoring.backends.int8_products import ZERO_POINT, QuantisedPoints, quantise_points
from megabench.scoring.scorer import create_feature_block
from megabench.tuning import override_tuning

MODEL_TEXT = """
<ir_version: 8, opset_import: ["" : 13]>
int8_products (uint8[N, D] distractors, int8[D, P] probes) => (int32[N, P] products) <uint8 zero = {128}> {
    products = MatMulInteger(distractors, probes, zero)
}
"""


@pytest.fixture(params=INT8_METHOD_FACTORIES)
def int8_method(request):
    return INT8_METHOD_FACTORIES[request.param]()


def convert_to_signed(codes):
    return (codes ^ ZERO_POINT).view(np.int8)


def create_filter_terms(offsets):
    """Return filter terms with which a pair passes if its product plus its two `offsets` is at least zero."""
    return np.array([offsets, 0 * offsets, np.ones_like(offsets), 0 * offsets, 0 * offsets], np.float32)


@pytest.mark.parametrize("dim", [1, 4, 63, 64, 130, 512])
def test_int8_products_are_exact_at_extremes(int8_method, dim):
    """Features of ±1, in all dimensions or in every second pair of dimensions, give the largest allowed codes."""
    signs = np.random.default_rng(dim).choice([-1, 1], (35, dim))
    signs[::2] *= np.resize([1, 1, 0, 0], dim)
    points = Points(np.float32(np.r_[signs, -signs]), np.zeros(70, np.float32), np.ones(70))
    probe_codes = convert_to_signed(quantise_points(points, int8_method.probe_limits).codes)
    distractor_codes = quantise_points(points, int8_method.distractor_limits).codes
    exact_products = convert_to_signed(distractor_codes).astype(int) @ probe_codes.astype(int).T
    with override_tuning(onnx_strip_probes=32):
        filter_pairs = partial(
            int8_method.create_products(probe_codes).filter_pairs,
            QuantisedPoints(distractor_codes, create_filter_terms(np.zeros(70))),
            max_pair_count=exact_products.size,
        )
    for boundary_products in (exact_products.max(axis=0), exact_products.min(axis=0), exact_products[3]):
        for min_products in (boundary_products, boundary_products + 1):
            np.testing.assert_array_equal(
                np.sort(filter_pairs(create_filter_terms(-min_products))),
                np.flatnonzero(exact_products >= min_products),
            )


def test_filter_pairs_returns_none_above_max_pair_count(int8_method):
    products = int8_method.create_products(np.ones((70, 8), np.int8))
    distractors = QuantisedPoints(np.full((13, 8), ZERO_POINT, np.uint8), create_filter_terms(np.zeros(13)))
    assert len(products.filter_pairs(distractors, create_filter_terms(np.zeros(70)), 13 * 70)) == 13 * 70
    assert products.filter_pairs(distractors, create_filter_terms(np.zeros(70)), 13 * 70 - 1) is None
    assert products.filter_pairs(distractors, create_filter_terms(np.zeros(70)), 0) is None


def test_int8_onnx_model_matches_source():
    assert onnx_products.MODEL_PATH.read_bytes() == parser.parse_model(MODEL_TEXT).SerializeToString()


@pytest.mark.parametrize(
    ("cpu_features", "expected"),
    [
        ("avx2", cpu.AVX2_METHOD),
        ("avx2 avx512bw avx512vnni", cpu.VNNI_METHOD),
        ("avx2 avx512vnni amx-int8 avxvnni", None),
        ("", None),
    ],
)
def test_int8_method_selection(monkeypatch, cpu_features, expected):
    monkeypatch.setattr(cpu, "has_cpu_feature", cpu_features.split().__contains__)
    assert cpu.select_int8_method() == (expected or cpu.create_onnx_method(onnx_products.find_max_exact_code()))


def test_int8_rejects_inexact_products(monkeypatch):
    monkeypatch.setattr(cpu, "has_cpu_feature", lambda feature: False)
    monkeypatch.setattr(onnx_products, "find_max_exact_code", lambda: 0)
    assert selection.select_engine("auto", 5e10).name == "dense"
    with raises_error("not exact on this CPU"):
        selection.create_pair_finder(selection.select_engine("int8"), create_feature_block(create_faces()[0]), "cosine")


@pytest.mark.parametrize(
    ("cpu_features", "expected"), [("avx2 avx512vnni amx-int8", cpu.VNNI_METHOD), ("avx2 avxvnni", cpu.AVX2_METHOD)]
)
def test_int8_method_selection_without_onnx_runtime(monkeypatch, cpu_features, expected):
    monkeypatch.setattr(cpu, "has_cpu_feature", cpu_features.split().__contains__)
    monkeypatch.setattr(cpu, "find_spec", lambda name: None)
    assert cpu.select_int8_method() == expected
