"""The PCA filter loses no candidate pair, and is used only when it saves time."""

import numpy as np
import pytest
from engine_helpers import assert_finds_candidates, compute_exact_scores
from helpers import assert_run_matches_reference, create_faces

import megabench
from megabench.protocols.galleries import MAX_NORM_RATIO
from megabench.scoring.backends.geometry import InnerProductTransform, PcaProjection, compute_principal_components
from megabench.scoring.backends.selection import create_pair_finder, select_engine
from megabench.scoring.scorer import create_feature_block
from megabench.tuning import override_tuning

PCA_EDGE_CASES = ["low rank", "decaying", "other components", "parallel residuals", "common mean", "scales", "repeats"]
LARGE_JOB_MULTIPLY_ADDS = 1e13


def draw_rows(rng, row_count, standard_deviations, basis):
    return (rng.standard_normal((row_count, len(standard_deviations))) * standard_deviations) @ basis


def create_features(edge_case, seed):
    """Return the probes, a first block of distractors (used to fit the components), and a later block."""
    rng = np.random.default_rng([seed, PCA_EDGE_CASES.index(edge_case)])
    dim = rng.choice([21, 50, 130])
    basis = np.linalg.qr(rng.standard_normal((dim, dim)))[0]
    standard_deviations = (
        np.exp(-np.arange(dim) / 8) if edge_case == "decaying" else np.arange(dim) < rng.integers(2, 13)
    )
    feature_sets = [draw_rows(rng, row_count, standard_deviations, basis) for row_count in (70, 200, 200)]
    if edge_case == "other components":
        feature_sets[1] = draw_rows(rng, 200, np.roll(standard_deviations, 6), basis)
        feature_sets[2] = draw_rows(rng, 200, standard_deviations[::-1] + 0.1, basis)
    elif edge_case == "parallel residuals":  # for which the bound is tight
        feature_sets[0][:3] += 0.05 * basis[-1]
        feature_sets[2] += rng.uniform(0, 3, (200, 1)) * basis[-1]
    elif edge_case == "common mean":
        feature_sets = [rows + 300 for rows in feature_sets]
    elif edge_case == "scales":
        feature_sets = [rows * 10 ** rng.uniform(-22, -18, (len(rows), 1)) for rows in feature_sets]
    elif edge_case == "repeats":
        feature_sets[2][:70] = feature_sets[0]
        feature_sets[0][40:] = feature_sets[0][0]
    return [rows.astype(np.float32 if seed % 2 else np.float64) for rows in feature_sets]


@pytest.mark.parametrize("metric", ["cosine", "l2"])
@pytest.mark.parametrize("edge_case", PCA_EDGE_CASES)
def test_pca_bounds_every_proximity(edge_case, metric):
    for seed in range(6):
        probes, first_block, later_block = map(create_feature_block, create_features(edge_case, seed))
        transform = InnerProductTransform.fit(probes, metric)
        components = compute_principal_components(transform.transform(probes), transform.transform(first_block))
        proximities = transform.to_proximity(compute_exact_scores(metric, probes, later_block))
        for component_count in (1, 12, len(components) - 5):
            projection = PcaProjection.from_components(components[:, :component_count])
            probe_points, gallery_points = (
                projection(transform.transform(probes)),
                projection(transform.transform(later_block)),
            )
            assert (
                probe_points.coordinates @ gallery_points.coordinates.T
                + probe_points.offsets[:, None]
                + gallery_points.offsets
                >= proximities
            ).all()


def test_pca_bounds_tiny_residual():
    """A tiny residual's squared norm, computed as a difference, is all rounding error and may be negative."""
    rng = np.random.default_rng(0)
    basis = np.linalg.qr(rng.standard_normal((512, 512)))[0]
    block = create_feature_block(draw_rows(rng, 300, np.r_[np.ones(28), np.full(484, 1e-5)], basis.T))
    points = InnerProductTransform.fit(block, "l2").transform(block)
    residual_bounds = np.linalg.norm(PcaProjection.from_components(basis[:, :28])(points).coordinates[:, 28:], axis=1)
    assert (residual_bounds >= np.linalg.norm(points.coordinates @ basis[:, 28:], axis=1)).all()


@pytest.mark.parametrize("metric", ["cosine", "l2"])
@pytest.mark.parametrize("edge_case", PCA_EDGE_CASES)
def test_pca_keeps_pairs_at_cutoff(cpu_engine, edge_case, metric):
    """With zero projection and rescoring costs, the tuner keeps the fewest components, however badly they fit."""
    for seed in range(4):
        probes, *blocks = create_features(edge_case, seed)
        with override_tuning(first_pca_tuning_pairs=0, projection_cost=0, rescoring_cost=0):
            pair_finder = create_pair_finder(
                select_engine(cpu_engine, LARGE_JOB_MULTIPLY_ADDS), create_feature_block(probes), metric
            )
            for block in blocks:
                assert_finds_candidates(pair_finder, probes, block, metric)
        assert pair_finder.tuner.component_count == 12


def test_pca_does_not_overflow(cpu_engine):
    """Nearly identical probes maximise the scale of the inner-product transform."""
    rng = np.random.default_rng(0)
    probes = 1 + 1e-8 * rng.standard_normal((70, 50))
    gallery = 1 + 1e-8 * rng.standard_normal((200, 50))
    gallery[::2] *= MAX_NORM_RATIO * rng.choice([-1, 1], (100, 50))
    with override_tuning(first_pca_tuning_pairs=0, projection_cost=0, rescoring_cost=0):
        pair_finder = create_pair_finder(
            select_engine(cpu_engine, LARGE_JOB_MULTIPLY_ADDS), create_feature_block(probes), "l2"
        )
        for block in (gallery, gallery[::2]):
            assert_finds_candidates(pair_finder, probes, block, "l2")


@pytest.mark.filterwarnings("ignore:The l2 metric")
@pytest.mark.parametrize("metric", ["cosine", "l2"])
def test_pca_run_equals_reference(large_gallery_tuning, cpu_engine, monkeypatch, metric):
    probes, labels, gallery = create_faces(1, 12, 6, 4000, dim=20)
    rng = np.random.default_rng(0)
    mixing_matrix = rng.standard_normal((20, 100))
    probes, gallery = (rows @ mixing_matrix + 0.2 * rng.standard_normal((len(rows), 100)) for rows in (probes, gallery))
    fitted_components, original_from_components = [], PcaProjection.from_components
    monkeypatch.setattr(
        PcaProjection,
        "from_components",
        lambda components: fitted_components.append(components) or original_from_components(components),
    )
    result = megabench.run(probes, labels, gallery, metric=metric, engine=cpu_engine, far=1e-3, distractors="all")
    assert fitted_components
    assert_run_matches_reference(result, probes, labels, gallery, metric, [1e-3])


def tune_component_count(
    standard_deviations, multiply_add_count=LARGE_JOB_MULTIPLY_ADDS, second_block_standard_deviations=None
):
    """Search two blocks and return the tuner's component count. The second block uses
    `second_block_standard_deviations`, if given.
    """
    rng = np.random.default_rng(0)
    basis = np.linalg.qr(rng.standard_normal((len(standard_deviations), len(standard_deviations))))[0]
    probes = create_feature_block(draw_rows(rng, 1000, standard_deviations, basis))
    with override_tuning(first_pca_tuning_pairs=0):
        pair_finder = create_pair_finder(select_engine("dense", multiply_add_count), probes, "cosine")
        for block_standard_deviations in (
            standard_deviations,
            standard_deviations if second_block_standard_deviations is None else second_block_standard_deviations,
        ):
            block = create_feature_block(draw_rows(rng, 500, block_standard_deviations, basis))
            cutoff = np.quantile(compute_exact_scores("cosine", probes.take(slice(100)), block), 0.999)
            pair_finder.find_candidate_pairs(block, np.full(1000, cutoff))
    return pair_finder.tuner.component_count


def test_pca_low_rank_component_count():
    assert tune_component_count(np.arange(128) < 40) == 44


def test_pca_skips_flat_spectrum():
    assert tune_component_count(np.ones(128)) is None


def test_pca_skips_small_job():
    assert tune_component_count(np.arange(128) < 40, multiply_add_count=1e8) is None


def test_pca_adapts_component_count():
    standard_deviations = np.exp(-np.arange(128) / 30)
    assert tune_component_count(standard_deviations) < (
        tune_component_count(standard_deviations, second_block_standard_deviations=standard_deviations[::-1]) or 128
    )
