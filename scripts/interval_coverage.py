"""Measure the coverage of the 95% intervals, and the rejection rate of the paired test.

python scripts/interval_coverage.py [RUNS [CASE ...]]

Each case is a population of identities, scored once by two models, a and b. A metric's true value is its value on the
population. A run draws 80 of the identities, and computes megabench's curves, intervals and paired test from their
scores.
"""

import sys
from dataclasses import dataclass, replace
from decimal import Decimal

import numpy as np

from megabench.metrics.curves import MAX_FAR_FACTOR, compute_listed_curve, compute_open_set_curve
from megabench.metrics.intervals import (
    Resampler,
    compute_interval,
    estimate_accept_rate,
    estimate_rank_rate,
    get_true_accepts,
    run_paired_test,
)
from megabench.metrics.ranks import NonMatedSearches, ScoredImagePairs, create_ranking
from megabench.metrics.roc import compute_false_accept_budget

POPULATION_IDENTITY_COUNT = 10_000
SAMPLE_IDENTITY_COUNT = 80
IMAGES_PER_IDENTITY = 10
DIM = 32
DISTRACTOR_COUNT = 500
LOOK_ALIKE_COUNT = 8  # distractors of one identity, which model a confuses with some probes

# Only each probe's highest impostor scores are stored, since the others are far below the threshold. STORED_PAIRS_FAR
# is the rate
# among the stored pairs that allows as many false accepts as 1e-3 among all pairs.
TOP_SCORE_COUNT = 20
STORED_PAIRS_FAR = Decimal("1e-3") * DISTRACTOR_COUNT / TOP_SCORE_COUNT
FPIR = Decimal("0.1")
METRIC_NAMES = ("rank 1", "TAR at 1e-3", "DIR at 0.1", "FAR at threshold", "FRR at threshold")
# Image indices within one identity.
TRIAL_PROBE_INDICES, TRIAL_MATE_INDICES = np.nonzero(~np.eye(IMAGES_PER_IDENTITY, dtype=bool))


@dataclass(frozen=True)
class PopulationConfig:
    median_noise_std: float  # the median of the identities' noise levels
    log_noise_sigma: float  # the standard deviation of their logarithms
    unrecognisable_fraction: float = 0  # identities that a model cannot recognise at all
    redrawn_noise_fraction: float = 0.5  # identities whose noise level is drawn again for model b
    # Whether identities that are not redrawn have equal features in both models.
    shares_unchanged_features: bool = False
    unrecognisable_by_b_fraction: float = 0  # identities that only model b cannot recognise
    confused_by_a_fraction: float = 0  # identities that only model a confuses with the look-alike distractors
    impostor_identity_count: int | None = None  # only this many identities' probes make impostor pairs
    has_limited_curve: bool = (
        False  # whether the verification curve is counted only up to STORED_PAIRS_FAR, as in a large run
    )

    @property
    def has_equal_models(self):
        return not (self.unrecognisable_by_b_fraction or self.confused_by_a_fraction)


CASES = {
    "very strong": PopulationConfig(0.35, 0.3),
    "strong": PopulationConfig(0.4, 0.3),
    "medium": PopulationConfig(0.6, 0.35),
    "weak": PopulationConfig(1.0, 0.3),
    "skewed": PopulationConfig(0.4, 0.15, unrecognisable_fraction=0.02),
    "few identities differ": PopulationConfig(0.6, 0.35, redrawn_noise_fraction=0.05, shares_unchanged_features=True),
    "three impostor identities": PopulationConfig(0.6, 0.35, impostor_identity_count=3),
    "b fails on a few": PopulationConfig(
        0.6, 0.35, redrawn_noise_fraction=0, shares_unchanged_features=True, unrecognisable_by_b_fraction=0.05
    ),
    "look-alikes for a": PopulationConfig(0.6, 0.35, confused_by_a_fraction=0.03),
    "limited curve": PopulationConfig(0.6, 0.35, has_limited_curve=True),
}
UNRECOGNISABLE_NOISE_STD = 3.0


@dataclass
class IdentityScores:
    """One model's genuine and top impostor scores, grouped by identity."""

    genuine: np.ndarray  # (identities, trials)
    impostor: np.ndarray  # (identities, images, TOP_SCORE_COUNT), highest first

    def take(self, identity_indices):
        return IdentityScores(self.genuine[identity_indices], self.impostor[identity_indices])

    def concatenate(self, other):
        return IdentityScores(np.r_[self.genuine, other.genuine], np.r_[self.impostor, other.impostor])


def normalise_rows(rows):
    return (rows / np.linalg.norm(rows, axis=-1, keepdims=True)).astype(np.float32)


def compute_scores(centres, offsets, gallery):
    images = normalise_rows(centres[:, None] + offsets)
    genuine_scores = (images @ images.transpose(0, 2, 1))[:, TRIAL_PROBE_INDICES, TRIAL_MATE_INDICES]
    blocks = np.array_split(images, 20)
    impostor_scores = np.concatenate(
        [np.sort(block @ gallery.T)[..., : -TOP_SCORE_COUNT - 1 : -1].copy() for block in blocks]
    )
    return IdentityScores(genuine_scores.astype(np.float64), impostor_scores.astype(np.float64))


def create_populations(config, population_size, rng):
    """Return the scores of model a and of model b."""

    def draw_mask(fraction):
        return rng.random(population_size) < fraction

    def draw_noise_levels():
        return np.where(
            draw_mask(config.unrecognisable_fraction),
            UNRECOGNISABLE_NOISE_STD,
            config.median_noise_std * rng.lognormal(0, config.log_noise_sigma, population_size),
        )

    centres = rng.standard_normal((population_size, DIM))
    gallery = rng.standard_normal((DISTRACTOR_COUNT, DIM))
    is_redrawn = draw_mask(config.redrawn_noise_fraction)
    noise_stds_a = draw_noise_levels()
    noise_stds_b = np.where(
        draw_mask(config.unrecognisable_by_b_fraction),
        UNRECOGNISABLE_NOISE_STD,
        np.where(is_redrawn, draw_noise_levels(), noise_stds_a),
    )
    offsets_a, offsets_b = rng.standard_normal((2, population_size, IMAGES_PER_IDENTITY, DIM))
    if config.shares_unchanged_features:
        offsets_b[~is_redrawn] = offsets_a[~is_redrawn]
    centres_a = centres.copy()
    if config.confused_by_a_fraction:
        gallery[:LOOK_ALIKE_COUNT] = gallery[0] + 0.2 * rng.standard_normal((LOOK_ALIKE_COUNT, DIM))
        centres_a[draw_mask(config.confused_by_a_fraction)] = gallery[0]

    scores_a = compute_scores(centres_a, noise_stds_a[:, None, None] * offsets_a, normalise_rows(gallery))
    scores_b = compute_scores(centres, noise_stds_b[:, None, None] * offsets_b, normalise_rows(gallery))
    # Repeating each identity with the models swapped makes the two models exactly equally accurate.
    return (
        (scores_a.concatenate(scores_b), scores_b.concatenate(scores_a))
        if config.has_equal_models
        else (scores_a, scores_b)
    )


def limit_curve(curve, max_far):
    """Return `curve` as a run that counts only up to `max_far` would store it."""
    roc = curve.roc
    max_false_accepts = compute_false_accept_budget(MAX_FAR_FACTOR * max_far, roc.impostor_count)
    columns = ("score", "threshold_lower_bound", "true_accepts", "false_accepts", "tie_counts")
    points = {name: getattr(roc, name)[roc.false_accepts <= max_false_accepts] for name in columns}
    is_counted = curve.false_accept_table.sum(axis=0) <= max_false_accepts
    return replace(
        curve,
        roc=replace(roc, max_far=float(max_far), **points),
        tabulated_thresholds=curve.tabulated_thresholds[is_counted],
        false_accept_table=curve.false_accept_table[:, is_counted],
    )


def compute_curves(scores, threshold=None, impostor_identity_count=None, has_limited_curve=False):
    """Return the ranking, the verification curve and the open-set curve."""
    image_count = len(scores.genuine) * IMAGES_PER_IDENTITY
    image_indices = np.arange(image_count)
    first_image_indices = image_indices[::IMAGES_PER_IDENTITY, None]
    trials = ScoredImagePairs(
        (first_image_indices + TRIAL_PROBE_INDICES).ravel(),
        (first_image_indices + TRIAL_MATE_INDICES).ravel(),
        scores.genuine.ravel(),
    )
    impostor_scores = scores.impostor.reshape(image_count, TOP_SCORE_COUNT)
    above_counts = (impostor_scores[trials.probe, 0] >= trials.score).astype(int)
    ranking = create_ranking(trials, above_counts, np.zeros_like(above_counts), 1, DISTRACTOR_COUNT)
    probe_indices = np.repeat(
        image_indices[: (impostor_identity_count or image_count) * IMAGES_PER_IDENTITY], TOP_SCORE_COUNT
    )
    impostor_pairs = ScoredImagePairs(probe_indices, probe_indices, impostor_scores.ravel()[: len(probe_indices)])
    verification = compute_listed_curve(
        trials.take(trials.probe < trials.enrolled), impostor_pairs, image_indices, threshold
    )
    open_set = compute_open_set_curve(ranking, NonMatedSearches(image_indices, impostor_scores[:, 0]), image_count)
    return ranking, limit_curve(verification, STORED_PAIRS_FAR) if has_limited_curve else verification, open_set


def compute_true_rates(scores, threshold):
    ranking, verification, open_set = compute_curves(scores, threshold)
    point, roc = verification.get_fixed_threshold_point(), verification.roc
    return [
        ranking.get_hit_mask(1).mean(),
        get_true_accepts(verification, STORED_PAIRS_FAR) / roc.genuine_count,
        get_true_accepts(open_set, FPIR) / open_set.roc.genuine_count,
        point.false_accepts / roc.impostor_count,
        1 - point.true_accepts / roc.genuine_count,
    ]


def compute_estimates(resampler, ranking, verification, open_set):
    """Return the estimate of each metric that has a paired test."""
    return [
        estimate_rank_rate(resampler, ranking, 1),
        estimate_accept_rate(resampler, verification, STORED_PAIRS_FAR),
        estimate_accept_rate(resampler, open_set, FPIR),
    ]


def compute_intervals(resampler, ranking, verification, open_set):
    rank_1_estimate = estimate_rank_rate(resampler, ranking, 1)
    return [
        compute_interval(
            rank_1_estimate.rate, rank_1_estimate.resampled_rates, rank_1_estimate.identity_count, len(ranking.rank)
        ),
        *resampler.compute_accept_rate_intervals(verification, [STORED_PAIRS_FAR]),
        *resampler.compute_accept_rate_intervals(open_set, [FPIR]),
        *resampler.compute_fixed_threshold_intervals(verification),
    ]


def simulate_case(config, run_count, population_size=POPULATION_IDENTITY_COUNT, seed=0):
    """Return {metric: {column: mean over `run_count` runs}}.

    The threshold is the population's threshold at `STORED_PAIRS_FAR`.
    """
    rng = np.random.default_rng(seed)
    model_scores = create_populations(config, population_size, rng)
    threshold = float(np.quantile(model_scores[0].impostor, 1 - float(STORED_PAIRS_FAR)))
    true_rates_a, true_rates_b = (compute_true_rates(scores, threshold) for scores in model_scores)
    outcomes = [[] for _ in METRIC_NAMES]
    for run_index in range(run_count):
        identity_indices = rng.integers(len(model_scores[0].genuine), size=SAMPLE_IDENTITY_COUNT)
        resampler = Resampler(np.repeat(np.arange(SAMPLE_IDENTITY_COUNT), IMAGES_PER_IDENTITY), run_index)
        curves_a, curves_b = (
            compute_curves(
                scores.take(identity_indices), threshold, config.impostor_identity_count, config.has_limited_curve
            )
            for scores in model_scores
        )
        estimates_a, estimates_b = compute_estimates(resampler, *curves_a), compute_estimates(resampler, *curves_b)
        for metric_index, (low, high) in enumerate(compute_intervals(resampler, *curves_a)):
            outcome = {
                "truth": true_rates_a[metric_index],
                "covered": low <= true_rates_a[metric_index] <= high,
                "mean width": high - low,
            }
            if metric_index < len(estimates_a):
                paired_test = run_paired_test(estimates_a[metric_index], estimates_b[metric_index])
                difference = true_rates_a[metric_index] - true_rates_b[metric_index]
                outcome["true a - b"] = difference
                outcome["a - b covered"] = paired_test.interval[0] <= difference <= paired_test.interval[1]
                outcome["rejection rate"] = paired_test.is_significant
            outcomes[metric_index].append(outcome)
    means = {
        metric: {column: np.mean([outcome[column] for outcome in metric_outcomes]) for column in metric_outcomes[0]}
        for metric, metric_outcomes in zip(METRIC_NAMES, outcomes, strict=True)
    }
    for column in ("truth", "mean width"):  # as a fraction of all pairs, and not of the stored ones
        means["FAR at threshold"][column] *= TOP_SCORE_COUNT / DISTRACTOR_COUNT
    return means


def format_cell(metric, column, mean):
    decimal_places = 2 if column == "mean width" else 1
    if metric == "FAR at threshold" and column != "covered":
        decimal_places = 3
    return f"{100 * mean:.{decimal_places}f}"


def main(run_count, case_names):
    print("| Case | Metric | Truth | Covered | Mean width | True a - b | a - b covered | Rejection rate |")
    print("|---" * 8 + "|")
    for name in case_names:
        for metric, means in simulate_case(CASES[name], run_count).items():
            cells = [format_cell(metric, column, mean) for column, mean in means.items()]
            print(f"| {name} | {metric} | " + " | ".join(cells + ["-"] * (6 - len(cells))) + " |", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1000, sys.argv[2:] or CASES)
