"""95% intervals and paired tests, by a Bayesian bootstrap over identities, because an identity's trials are correlated.

Each resample gives each identity an Exp(1) weight. An interval's lower bound is a percentile of the resampled rates,
with one pseudo-identity added that fails every attempt; for the upper bound, it passes every attempt. Names with
"prior" refer to this pseudo-identity. All the points of a curve share their weights, so if a rate is monotone in every
resample, so are both bounds of its interval.
"""

import copy
import math
from dataclasses import dataclass
from decimal import Decimal
from functools import cache, cached_property
from statistics import NormalDist

import numpy as np

from megabench.arrays import Array
from megabench.metrics.curves import Curve
from megabench.metrics.ranks import Ranking
from megabench.metrics.weighted_curves import compute_weighted_accept_rates

ALPHA = 0.05
RESAMPLE_COUNT = 1000
MAX_CLUSTERS = 400  # above this identity count, the identities of a cluster share a weight
VARIANCE_EPSILON = 1e-20  # a variance under this is rounding error
INTERVAL_DIGITS = 12  # significant digits of a bound, so that it does not depend on summation order
UNINFORMATIVE_INTERVAL = (0.0, 1.0)

# An identity that occurs on both sides of the pairs has twice the influence on their rate, so 4 times the variance.
PAIR_WEIGHT_VARIANCE = 4
# A pseudo-identity that matched every impostor would exceed any useful FAR, so at the pessimistic end its FAR is a
# multiple of the observed one. Both multiples were chosen for their coverage in scripts/interval_coverage.py.
RESAMPLED_THRESHOLD_FAR_MULTIPLE = 4  # where a resample chooses its threshold
FIXED_THRESHOLD_FAR_MULTIPLE = 30  # in the interval of the FAR itself

MIN_TEST_RESAMPLES = 10_000  # a p-value near 0.05 then varies by about 0.003 with the seed
RESAMPLES_PER_TEST = 200  # the smallest attainable corrected p-value is then 0.01


class Resampler:
    """Bootstrap weights by identity. The same `seed` and `identity` give the same weights, which paired tests need."""

    def __init__(self, identity: Array, seed: int, resample_count: int = RESAMPLE_COUNT) -> None:
        self.identity = identity
        self.seed = seed
        self.cluster = identity % MAX_CLUSTERS
        self.cluster_count = int(self.cluster.max()) + 1
        self.weights = np.random.default_rng(seed).standard_exponential((resample_count, self.cluster_count))

    @cached_property
    def impostor_pair_weights(self) -> Array:
        """The weights for a FAR whose pairs have a resampled identity on both sides."""
        rng = np.random.default_rng(self.seed)
        return rng.gamma(1 / PAIR_WEIGHT_VARIANCE, PAIR_WEIGHT_VARIANCE, self.weights.shape)

    def reorder_images(self, rows: Array) -> Resampler:
        """Return a resampler with the same weights, whose image n is this one's image `rows[n]`."""
        resampler = copy.copy(self)
        resampler.identity = self.identity[rows]
        resampler.cluster = self.cluster[rows]
        return resampler

    def count_identities(self, probes: Array) -> int:
        """Return the number of identities that `probes` belong to."""
        unique_probes = np.flatnonzero(np.bincount(probes))
        return int(np.count_nonzero(self.sum_by_identity(unique_probes)))

    def sum_by_identity(self, probes: Array, values: Array | None = None) -> Array:
        """Return, for each identity, the number of attempts by `probes`, or the sum of their `values`."""
        return np.bincount(self.identity[probes], values, self.identity.max() + 1)

    def resample_rank_rates(self, ranking: Ranking, ranks: list[int]) -> list[Array]:
        """Return the hit rate at each rank, in each resample."""
        return self.resample_hit_rates(ranking.trials.probe, [ranking.get_hit_mask(rank) for rank in ranks])

    def resample_hit_rates(self, probes: Array, hit_masks: list[Array]) -> list[Array]:
        """Return each mask's hit rate in each resample. `probes` and each mask have one element per trial."""
        trial_clusters = self.cluster[probes]
        total_weights = self._sum_attempt_weights(trial_clusters)
        return [1 - self._sum_attempt_weights(trial_clusters[~hit_mask]) / total_weights for hit_mask in hit_masks]

    def resample_accept_rates(self, curve: Curve, target_rates: list[Decimal]) -> list[Array]:
        """Return the TAR or DIR at each FAR or FPIR in `target_rates`. Each resample chooses its own threshold."""
        weight_batches = np.array_split(self.weights, math.ceil(len(self.weights) / RESAMPLE_COUNT))  # to bound memory
        target_array = np.array(target_rates, float)[:, None]
        return list(
            np.hstack(
                [compute_weighted_accept_rates(curve, self.cluster, batch, target_array) for batch in weight_batches]
            )
        )

    def compute_accept_rate_intervals(self, curve: Curve, target_rates: list[Decimal]) -> list[list[float]]:
        """Return the interval of the TAR or DIR at each FAR or FPIR in `target_rates`, which `curve` must measure."""
        identity_count = self.count_identities(curve.attempts.probe)
        genuine_count = curve.roc.genuine_count
        # The pseudo-identity makes impostor attempts too, which matters if only a few identities make any.
        prior_fractions = _compute_prior_fractions(
            self.count_identities(np.flatnonzero(curve.impostor_counts)), len(self.weights)
        )
        adjusted_targets = np.array(target_rates, float)[:, None]
        adjusted_targets = np.r_[
            adjusted_targets / (1 - prior_fractions + RESAMPLED_THRESHOLD_FAR_MULTIPLE * prior_fractions),
            adjusted_targets / (1 - prior_fractions),
        ]
        resampled_rates = compute_weighted_accept_rates(curve, self.cluster, self.weights, adjusted_targets)
        intervals = []
        for target_rate, pessimistic_rates, optimistic_rates in zip(
            target_rates, *np.split(resampled_rates, 2), strict=True
        ):
            accept_rate = get_true_accepts(curve, target_rate) / genuine_count
            low, _ = compute_interval(accept_rate, pessimistic_rates, identity_count, genuine_count)
            _, high = compute_interval(accept_rate, optimistic_rates, identity_count, genuine_count)
            intervals.append([low, high])
        return intervals

    def compute_fixed_threshold_intervals(
        self, curve: Curve, are_both_sides_probes: bool = False
    ) -> tuple[list[float], list[float]]:
        """Return the intervals of the FAR and the FRR, or of the FPIR and the FNIR, at the fixed threshold of `curve`.

        `are_both_sides_probes` is true if both images of every impostor pair are probes.
        """
        point = curve.get_fixed_threshold_point()
        assert point and curve.fixed_threshold, "the curve has no fixed threshold"
        roc, image_count = curve.roc, len(curve.impostor_counts)
        frr_interval = self.compute_rate_interval(
            np.bincount(curve.attempts.probe[point.true_accepts :], minlength=image_count),
            np.bincount(curve.attempts.probe, minlength=image_count),
        )
        probes = np.flatnonzero(curve.impostor_counts)
        resampled_fars = resample_ratio(
            self.impostor_pair_weights if are_both_sides_probes else self.weights,
            self.sum_by_cluster(curve.fixed_threshold.false_accepts),
            self.sum_by_cluster(curve.impostor_counts),
        )
        far = point.false_accepts / roc.impostor_count
        # The second term is one false accept for each image, so that a FAR of 0 has a positive upper bound.
        prior_far = min(1.0, FIXED_THRESHOLD_FAR_MULTIPLE * far + len(probes) / roc.impostor_count)
        far_interval = compute_interval(
            far, resampled_fars, self.count_identities(probes), roc.impostor_count, prior_far
        )
        return far_interval, frr_interval

    def compute_rate_interval(self, event_counts: Array, attempt_counts: Array) -> list[float]:
        """Return the interval of a rate at a fixed threshold, from each probe's `event_counts` and `attempt_counts`."""
        resampled_rates = resample_ratio(
            self.weights, self.sum_by_cluster(event_counts), self.sum_by_cluster(attempt_counts)
        )
        total_attempt_count = int(attempt_counts.sum())
        return compute_interval(
            int(event_counts.sum()) / total_attempt_count,
            resampled_rates,
            self.count_identities(np.flatnonzero(attempt_counts)),
            total_attempt_count,
        )

    def sum_by_cluster(self, values: Array) -> Array:
        """Return each cluster's sum of `values`, which has one element per image."""
        return np.bincount(self.cluster, values, self.cluster_count)

    def estimate_degrees_of_freedom(
        self, curve: Curve, true_accept_count: int, resampled_rates: Array, identity_count: int
    ) -> float:
        """Return the Welch-Satterthwaite degrees of freedom of a TAR's or DIR's variance.

        If only a few identities make impostor attempts, the threshold's component of the variance is estimated from
        those identities alone.
        """
        impostor_identity_count = self.count_identities(np.flatnonzero(curve.impostor_counts))
        if impostor_identity_count >= identity_count:
            return identity_count - 1
        attempt_clusters = self.cluster[curve.attempts.probe]
        fixed_threshold_variance = float(
            np.var(
                self._sum_attempt_weights(attempt_clusters[:true_accept_count])
                / self._sum_attempt_weights(attempt_clusters)
            )
        )
        total_variance = float(np.var(resampled_rates))
        if total_variance <= max(fixed_threshold_variance, VARIANCE_EPSILON):
            return identity_count - 1
        variance_fraction = fixed_threshold_variance / total_variance
        return min(
            identity_count - 1,
            1
            / (
                variance_fraction**2 / (identity_count - 1)
                + (1 - variance_fraction) ** 2 / max(impostor_identity_count - 1, 1)
            ),
        )

    def _sum_attempt_weights(self, attempt_clusters: Array) -> Array:
        """Return the total weight of the attempts in each resample.

        `attempt_clusters` has an element for each attempt.
        """
        return self.weights @ np.bincount(attempt_clusters, minlength=self.cluster_count)


def get_true_accepts(curve: Curve, target_rate: Decimal) -> int:
    point = curve.roc.at(target_rate)
    assert point is not None, "the curve cannot measure this rate"
    return point.true_accepts


def resample_ratio(weights: Array, numerators: Array, denominators: Array) -> Array:
    """Return the ratio of two weighted sums over clusters, for each row of `weights` (resamples, clusters)."""
    return weights @ numerators / (weights @ denominators)


def compute_interval(
    rate: float, resampled_rates: Array, identity_count: int, attempt_count: int, max_prior_rate: float = 1
) -> list[float]:
    """Return the percentile interval of `resampled_rates`, each mixed with one pseudo-identity.

    When a few hard identities cause most errors, a sample may contain none of them; the pseudo-identity represents
    them. Its rate is 0 for the lower bound, and `max_prior_rate` for the upper. Both bounds are monotone in `rate` and
    in each element of `resampled_rates`.
    """
    identity_count = min(identity_count, attempt_count)
    if identity_count < 2:
        return list(UNINFORMATIVE_INTERVAL)
    prior_fractions = _compute_prior_fractions(identity_count, len(resampled_rates))
    observed_terms = resampled_rates * (1 - prior_fractions)
    tail_count = int(len(resampled_rates) * ALPHA / 2)
    low = min(np.sort(observed_terms)[tail_count], rate)
    high = max(np.sort(observed_terms + prior_fractions * max_prior_rate)[-1 - tail_count], rate)
    return [max(0.0, _round_bound(low)), min(1.0, _round_bound(high))]


def _compute_prior_fractions(identity_count: int, resample_count: int) -> Array:
    """Return the pseudo-identity's fraction of each resample's weight: very nearly Beta(1/2, identity_count + 1/2)."""
    return -np.expm1(-_compute_prior_weights(resample_count) / (identity_count + 0.25))


@cache
def _compute_prior_weights(resample_count: int) -> Array:
    """Return evenly spaced quantiles of Gamma(1/2), Jeffreys' prior weight. They are less noisy than random draws."""
    probabilities = 0.5 + (np.arange(resample_count) + 0.5) / (2 * resample_count)
    return np.array([NormalDist().inv_cdf(probability) ** 2 / 2 for probability in probabilities.tolist()])


def _round_bound(value: float) -> float:
    return float(f"{value:.{INTERVAL_DIGITS}g}")  # significant digits, because a FAR may be under 1e-12


def compute_t_critical_value(degrees_of_freedom: float, alpha: float = ALPHA) -> float:
    """Return the two-sided critical value of Student's t at `alpha`."""
    from scipy.special import stdtrit

    return float(stdtrit(degrees_of_freedom, 1 - alpha / 2))


def compute_t_p_value(degrees_of_freedom: float, t: float) -> float:
    """Return the two-sided p-value of Student's `t`."""
    from scipy.special import stdtr

    return float(2 * stdtr(degrees_of_freedom, -abs(t)))


def compute_wilson_interval(rate: float, attempt_count: float, critical_value: float) -> tuple[float, float]:
    """Return the Wilson interval of `rate` among `attempt_count` independent attempts, at `critical_value` standard
    errors.
    """
    shrinkage = critical_value**2 / attempt_count
    centre = (rate + shrinkage / 2) / (1 + shrinkage)
    half_width = math.sqrt(shrinkage * rate * (1 - rate) + shrinkage**2 / 4) / (1 + shrinkage)
    return centre - half_width, centre + half_width


def choose_resample_count(test_count: int) -> int:
    """Return a resample count that can reach significance after the correction for `test_count` tests."""
    return max(MIN_TEST_RESAMPLES, RESAMPLES_PER_TEST * test_count)


@dataclass
class Estimate:
    """One model's rank-k rate, TAR, DIR or accuracy, with the statistics that a paired test needs."""

    rate: float
    resampled_rates: Array
    identity_count: int  # how many identities make attempts
    degrees_of_freedom: float  # of the rate's variance
    contributions: Array  # each identity's additive contribution to `rate`
    score_sums: Array  # each identity's genuine scores, summed; zeros for a metric without a threshold

    @staticmethod
    def from_average(estimates: list[Estimate]) -> Estimate:
        """Return the average of `estimates`, one for each distractor set or partition."""
        return Estimate(
            rate=float(np.mean([estimate.rate for estimate in estimates])),
            resampled_rates=np.mean([estimate.resampled_rates for estimate in estimates], axis=0),
            identity_count=max(estimate.identity_count for estimate in estimates),
            degrees_of_freedom=min(estimate.degrees_of_freedom for estimate in estimates),
            contributions=np.mean([estimate.contributions for estimate in estimates], axis=0),
            score_sums=np.mean([estimate.score_sums for estimate in estimates], axis=0),
        )


def estimate_rank_rate(resampler: Resampler, ranking: Ranking, rank: int) -> Estimate:
    probes = ranking.trials.probe
    identity_count = resampler.count_identities(probes)
    hit_counts = resampler.sum_by_identity(probes, ranking.get_hit_mask(rank))
    [resampled_rates] = resampler.resample_rank_rates(ranking, [rank])
    rate = float(hit_counts.sum()) / len(probes)
    return Estimate(
        rate, resampled_rates, identity_count, identity_count - 1, hit_counts / len(probes), np.zeros_like(hit_counts)
    )


def estimate_accept_rate(resampler: Resampler, curve: Curve, target_rate: Decimal) -> Estimate:
    """Return the TAR or DIR at `target_rate`, a false accept rate that `curve` can measure."""
    probes = curve.attempts.probe
    identity_count = resampler.count_identities(probes)
    true_accept_count = get_true_accepts(curve, target_rate)
    [resampled_rates] = resampler.resample_accept_rates(curve, [target_rate])
    return Estimate(
        rate=true_accept_count / len(probes),
        resampled_rates=resampled_rates,
        identity_count=identity_count,
        degrees_of_freedom=resampler.estimate_degrees_of_freedom(
            curve, true_accept_count, resampled_rates, identity_count
        ),
        contributions=resampler.sum_by_identity(probes[:true_accept_count]) / len(probes),
        score_sums=resampler.sum_by_identity(probes, curve.attempts.score),
    )


@dataclass
class Difference:
    value: float
    interval: list[float]
    p_value: float

    @property
    def is_significant(self) -> bool:
        return self.p_value < ALPHA


def run_paired_test(first: Estimate, second: Estimate, test_count: int = 1) -> Difference:
    """Return `first` - `second`, with its interval and p-value, both Bonferroni-corrected for `test_count` tests.

    Both come from percentiles of the resampled differences, which preserves their skew. A few large differences that
    share a sign by chance skew the resamples away from 0, so the bound nearer to 0 must also satisfy Student's t.
    """
    difference = first.rate - second.rate
    identity_count = min(first.identity_count, second.identity_count)
    if identity_count < 2:
        return Difference(difference, [-1.0, 1.0], 1.0)
    alpha = ALPHA / test_count
    degrees_of_freedom = min(first.degrees_of_freedom, second.degrees_of_freedom)
    resampled_differences = np.sort(first.resampled_rates - second.resampled_rates)
    # Exponential weights give a variance that is (n - 1) / (n + 1) of the unbiased estimate.
    standard_error = float(resampled_differences.std()) * math.sqrt((identity_count + 1) / (identity_count - 1))
    differing_identity_count = _count_differing_identities(first, second)

    opposite_sign_count = int(np.count_nonzero(resampled_differences * difference <= 0))
    bootstrap_p_value = 2 * (opposite_sign_count + 1) / (len(resampled_differences) + 1)
    t_test_p_value = compute_t_p_value(degrees_of_freedom, abs(difference) / standard_error) if standard_error else 0.0
    # All differences share a sign: a lower bound for any test.
    sign_test_p_value = 2.0 ** (1 - differing_identity_count)
    p_value = min(1.0, test_count * max(bootstrap_p_value, t_test_p_value, sign_test_p_value))

    tail_count = max(int(len(resampled_differences) * alpha / 2) - 1, 0)
    t_test_bound = difference - math.copysign(
        compute_t_critical_value(degrees_of_freedom, alpha) * standard_error, difference
    )
    endpoints = [
        difference,
        t_test_bound,
        float(resampled_differences[tail_count]),
        float(resampled_differences[-1 - tail_count]),
    ]
    if p_value >= ALPHA:
        endpoints.append(0.0)
    # The true fraction of differing identities may reach its Wilson bound; if none differs, in either direction.
    differing_fraction = min(differing_identity_count / identity_count, 1)
    _, max_differing_fraction = compute_wilson_interval(
        differing_fraction, identity_count, compute_t_critical_value(identity_count - 1, alpha)
    )
    endpoints += (
        [difference * max_differing_fraction / differing_fraction]
        if differing_identity_count
        else [-max_differing_fraction, max_differing_fraction]
    )
    return Difference(difference, [max(-1.0, min(endpoints)), min(1.0, max(endpoints))], p_value)


def _count_differing_identities(first: Estimate, second: Estimate) -> int:
    """Return the number of identities on which the two estimates differ.

    A few identities' false accepts can move the threshold, and so change every outcome. Only the identities whose
    scores differ are then counted.
    """
    differing_outcome_count = int(
        np.count_nonzero(~np.isclose(first.contributions, second.contributions, rtol=1e-9, atol=0))
    )
    differing_score_count = int(np.count_nonzero(~np.isclose(first.score_sums, second.score_sums, rtol=1e-9, atol=0)))
    return min(differing_outcome_count, differing_score_count) if differing_score_count else differing_outcome_count
