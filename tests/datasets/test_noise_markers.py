"""Tests of detecting InsightFace's noise marker: an extra last feature column, 100 for a noisy image and
otherwise 0.
"""

import numpy as np
import pytest
from helpers import create_faces

from megabench.datasets.checks import has_noise_markers
from megabench.io.sources import open_source

PROBES, _, GALLERY = create_faces()
MARKERS = 100 * (np.arange(300) == 7)


def detect_markers(gallery, last_column, dtype, probe_last_value=0):
    probes = np.c_[PROBES, np.full(40, probe_last_value)]
    return has_noise_markers(probes, open_source(np.c_[gallery, last_column].astype(dtype), "The gallery").select_all())


@pytest.mark.parametrize("last_column", [MARKERS, 0 * MARKERS])
def test_has_noise_markers_insightface_features(last_column):
    assert detect_markers(GALLERY, last_column, np.float32)


@pytest.mark.parametrize(
    ("gallery", "last_column", "dtype"),
    [
        (np.abs(GALLERY), MARKERS, np.uint8),
        (np.round(GALLERY), MARKERS, np.float32),
        (np.maximum(40 * GALLERY, 0), MARKERS, np.float32),
        (GALLERY, MARKERS + (np.arange(300) == 9), np.float32),
    ],
)
def test_has_noise_markers_ignores_sparse_and_quantised(gallery, last_column, dtype):
    assert not detect_markers(gallery, last_column, dtype)


def test_has_noise_markers_requires_zero_probe_column():
    assert not detect_markers(GALLERY, MARKERS, np.float32, probe_last_value=1)
