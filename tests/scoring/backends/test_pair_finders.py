"""Each engine's candidate pair search, tested without an accumulator."""

import numpy as np
import pytest
from edge_cases import EDGE_CASES, create_edge_case_features
from engine_helpers import assert_finds_candidates, compute_exact_scores
from helpers import create_faces

from megabench.scoring.backends.cpu import CpuPairFinder, FilterFactory
from megabench.scoring.backends.selection import create_pair_finder, select_engine
from megabench.scoring.scorer import create_feature_block
from megabench.tuning import override_tuning


@pytest.mark.parametrize("metric", ["cosine", "l2"])
@pytest.mark.parametrize("edge_case", EDGE_CASES)
def test_find_candidate_pairs_keeps_pairs_at_cutoff(engine, edge_case, metric):
    probes, _, gallery = create_edge_case_features(edge_case, 4)
    with override_tuning(dense_tile_pairs=9001, onnx_strip_probes=33):
        assert_finds_candidates(
            create_pair_finder(select_engine(engine), create_feature_block(probes), metric), probes, gallery, metric
        )


def test_find_candidate_pairs_passes_few_extra_pairs(engine):
    probes, _, gallery = create_faces(dim=128, distractor_count=2000)
    pair_finder = create_pair_finder(select_engine(engine), create_feature_block(probes), "cosine")
    cutoffs = np.sort(
        compute_exact_scores("cosine", create_feature_block(probes), create_feature_block(gallery)), axis=1
    )[:, -10]
    assert len(pair_finder.find_candidate_pairs(pair_finder.load_block(gallery), cutoffs).scores) < 3 * 10 * len(probes)


@pytest.mark.parametrize("metric", ["cosine", "l2"])
def test_find_candidate_pairs_extreme_cutoffs(engine, metric):
    probes, _, gallery = create_faces(identity_count=20)
    cutoffs = np.r_[-np.inf, -1e300, 1e300, np.full(97, np.inf)]
    with override_tuning(first_pca_tuning_pairs=0, projection_cost=0, rescoring_cost=0):
        for multiply_add_count in (0, 1e13):  # too few for PCA, and enough for it
            pair_finder = create_pair_finder(
                select_engine(engine, multiply_add_count), create_feature_block(probes), metric
            )
            pairs = pair_finder.find_candidate_pairs(pair_finder.load_block(gallery), cutoffs)
            assert np.bincount(pairs.probe_indices).tolist() == [len(gallery)] * 2


def test_find_candidate_pairs_falls_back_from_ineffective_filter():
    filter_calls = []

    class IneffectiveFilter:
        def filter_pairs(self, *_):
            filter_calls.append(1)

    probes, _, gallery = create_faces(distractor_count=1000)
    pair_finder = CpuPairFinder(
        FilterFactory("useless", lambda points: IneffectiveFilter()), create_feature_block(probes), "l2"
    )
    for _ in range(40):
        assert_finds_candidates(pair_finder, probes, gallery, "l2")
    assert len(filter_calls) == 2
