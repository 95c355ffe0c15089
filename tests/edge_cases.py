"""Seeded feature distributions that stress rounding, score bounds and tie handling."""

import numpy as np
from helpers import create_faces

EDGE_CASES = [
    "plain",
    "duplicates",
    "integers",
    "outlier",
    "common mean",
    "collapsed",
    "scales",
    "hardest last",
    "weak",
    "binary",
    "few levels",
]
SKIPPED_CHECKS = ["self-match", "row-order"]  # the cases "duplicates" and "weak" fail these by design


def create_edge_case_features(edge_case, seed):
    """Return probes, labels and a gallery for `edge_case`, which is one of `EDGE_CASES`.

    "weak" has high within-identity noise, "collapsed" makes all features identical, "scales" gives rows tiny and varied
    norms, and "hardest last" sorts the gallery by ascending top score.
    """
    rng = np.random.default_rng([seed, EDGE_CASES.index(edge_case)])
    dim, images_per_identity = rng.choice([3, 17, 32, 65, 129]), [1, 2, *rng.integers(1, 12, 10)]
    probes, labels, gallery = create_faces(
        seed, 12, images_per_identity, int(rng.integers(1100, 2500)), dim, 3 if edge_case == "weak" else 0.9
    )
    if edge_case == "duplicates":
        gallery[rng.integers(len(gallery), size=150)] = probes[rng.integers(len(probes), size=150)]
        gallery[500:800] = gallery[rng.integers(10, size=300)]
        probes[4::5] = probes[3::5][: len(probes[4::5])]
    elif edge_case == "integers":
        probes, gallery = (
            np.where(features[:, :5] > 0, 1, -1) * rng.integers(1, 3, features[:, :5].shape)
            for features in (probes, gallery)
        )
    elif edge_case == "binary":
        probes, gallery = np.sign(probes), np.sign(gallery)
    elif edge_case == "few levels":
        probes, gallery = (features.round().clip(-2, 1) / 2 + 0.25 for features in (probes, gallery))
    elif edge_case == "outlier":
        probes[:, 0] *= 300
        gallery[:, 0] *= 300
        gallery[::50, -1] = 1e4
    elif edge_case == "common mean":
        probes, gallery = probes + 200, gallery + 200
    elif edge_case == "collapsed":
        probes[:], gallery[:] = probes[0], probes[0]
    elif edge_case == "scales":
        probes, gallery = (features * 10 ** rng.uniform(-22, -18, (len(features), 1)) for features in (probes, gallery))
    elif edge_case == "hardest last":
        gallery = gallery[np.argsort((gallery @ probes.T).max(axis=1))]
    return probes, labels, gallery
