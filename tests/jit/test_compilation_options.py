"""Tests that counts do not depend on the kernels' compilation options.

Numba reads its options once, so each set of options needs a new process.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import create_faces, get_metric_sections

import megabench
from megabench.jit import has_cpu_feature
from megabench.scoring.backends import cpu, selection
from megabench.tuning import override_tuning


def compute_counts_json():
    """Return, as JSON, the counts of complete curves and of each candidate filter, with and without PCA.

    No array size is a multiple of a kernel's block size, so every kernel processes a partial block.
    """
    probes, labels, gallery = create_faces(1, 13, 7, 1501, dim=75, noise_std=1.5)
    options = {"far": 1e-3, "distractors": "all", "intervals": False}
    results = [megabench.run(probes, labels, gallery, **options)]
    with override_tuning(
        max_full_curve_gallery_size=0, max_filter_pass_fraction=1, max_block_pairs=20_000, tile_side=37
    ):
        results += [megabench.all_vs_all(probes, labels, templates=templates) for templates in ("single", "multi")]
        with override_tuning(min_pca_work_factor=0, projection_cost=0, rescoring_cost=1, first_pca_tuning_pairs=50_000):
            results += [
                megabench.run(probes, labels, gallery, engine=engine, **options) for engine in ("dense", "int8")
            ]
            with pytest.MonkeyPatch.context() as patch:
                if has_cpu_feature("avx2"):
                    patch.setattr(selection, "select_int8_method", lambda: cpu.AVX2_METHOD)
                results.append(megabench.run(probes, labels, np.float16(gallery), engine="int8", **options))
    return json.dumps(list(map(get_metric_sections, results)))


def compute_counts_in_subprocess(**environment_variables):
    script = "from test_compilation_options import compute_counts_json; print(compute_counts_json())"
    import_paths = [*map(str, Path(__file__).parents[:2]), os.environ.get("PYTHONPATH", "")]
    process = subprocess.run(
        [sys.executable, "-c", script],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(import_paths)} | environment_variables,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    return process.stdout.strip()


def test_kernels_stay_in_bounds():
    assert compute_counts_in_subprocess(NUMBA_BOUNDSCHECK="1") == compute_counts_json()


@pytest.mark.skipif(not has_cpu_feature("avx2"), reason="needs an x86 CPU with AVX2")
@pytest.mark.parametrize(("cpu_name", "cpu_features"), [("haswell", "+avx2,+fma"), ("x86-64", "")])
def test_kernels_for_older_cpu_give_same_counts(cpu_name, cpu_features):
    assert (
        compute_counts_in_subprocess(NUMBA_CPU_NAME=cpu_name, NUMBA_CPU_FEATURES=cpu_features) == compute_counts_json()
    )
