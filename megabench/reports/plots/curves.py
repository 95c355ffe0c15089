"""The standard curves. Each function adds one result to a plot."""

from dataclasses import replace
from decimal import Decimal

import numpy as np
from matplotlib.axes import Axes

from megabench.arrays import Array
from megabench.metrics.curves import Curve
from megabench.metrics.intervals import Resampler, compute_interval
from megabench.metrics.ranks import Ranking
from megabench.metrics.roc import Roc
from megabench.reports.plots.series import LineStyle, Series
from megabench.reports.plots.styles import create_line_styles
from megabench.results.evaluation import CurvePoints
from megabench.results.identification import RANK
from megabench.results.metric_values import Metric
from megabench.results.open_set import DIR
from megabench.results.verification import TAR

MAX_CURVE_POINTS = 1500  # enough for print resolution
BAND_POINTS_PER_DECADE = 4  # each takes a thousand resamples


def draw_cmc(axes: Axes, series: Series) -> None:
    if ranking := series.evaluation.ranking:
        ranks, hit_counts = ranking.compute_cmc()
        # A reported rank may exceed the number of candidates.
        last_rank = max([ranking.max_rank, *_get_operating_points(series, RANK)])
        series.draw_line(
            np.r_[ranks, last_rank],
            100 * np.r_[hit_counts, hit_counts[-1]] / len(ranking.rank),
            draw_style="steps-post",
        )
        _draw_reported_points(series, RANK)
        _draw_rank_band(series, ranking)
    elif series.evaluation.downsampled_cmc:
        _draw_downsampled_curve(series, series.evaluation.downsampled_cmc)


def draw_roc(axes: Axes, series: Series) -> None:
    if series.evaluation.verification:
        _draw_accept_curve(series, series.evaluation.verification, TAR)
    elif series.evaluation.downsampled_roc:
        _draw_downsampled_curve(series, series.evaluation.downsampled_roc)


def draw_open_set(axes: Axes, series: Series) -> None:
    assert series.evaluation.open_set
    _draw_accept_curve(series, series.evaluation.open_set, DIR)


def draw_det(axes: Axes, series: Series) -> None:
    assert series.evaluation.verification
    _draw_reject_curve(series, series.evaluation.verification, TAR)


def draw_fnir(axes: Axes, series: Series) -> None:
    assert series.evaluation.open_set
    _draw_reject_curve(series, series.evaluation.open_set, DIR)


def draw_discard_curves(axes: Axes, series_list: list[Series]) -> None:
    """Draw the error-versus-discard curve of each quality measure of each result, over the range of the pAUC."""
    curves = [(series, curve) for series in series_list for curve in series.evaluation.discard_curves]
    has_style_per_measure = len(curves) > len(series_list)
    for (series, curve), style in zip(curves, create_line_styles(len(curves)), strict=True):
        measure_series = replace(
            series, name=f"{series.name}: {curve.name}", style=style if has_style_per_measure else series.style
        )
        error_rates = np.r_[curve.error_rates, curve.error_rates[-1]]
        measure_series.draw_line(np.r_[curve.discarded_fractions, 1], 100 * error_rates, draw_style="steps-post")
    discard_limit = max(curve.discard_limit for _, curve in curves)
    for starting_error_rate in {curve.starting_error for _, curve in curves}:
        end_fraction = min(starting_error_rate, discard_limit)
        theoretical_best_series = replace(series_list[0], name="", style=LineStyle("grey", ""))
        theoretical_best_series.draw_line(
            [0, end_fraction], [100 * starting_error_rate, 100 * (starting_error_rate - end_fraction)], "--"
        )
    axes.set_xlim(0, discard_limit)


def draw_error_rates(axes: Axes, series: Series) -> None:
    curve = series.evaluation.verification
    if curve is None or curve.grid is None or curve.grid_false_accepts is None:
        return
    to_user_scale = series.result.metadata.to_user_scale
    ascending_genuine_scores = curve.attempts.score[::-1]
    sampled_scores = ascending_genuine_scores[np.isfinite(ascending_genuine_scores)][
        :: 1 + len(ascending_genuine_scores) // MAX_CURVE_POINTS
    ]
    thresholds = np.unique(np.r_[curve.grid, sampled_scores])
    series.draw_line(
        to_user_scale(thresholds), np.searchsorted(ascending_genuine_scores, thresholds) / len(ascending_genuine_scores)
    )
    series.draw_line(to_user_scale(curve.grid), curve.grid_false_accepts / curve.roc.impostor_count, "--")


def draw_score_densities(axes: Axes, series: Series) -> None:
    curve = series.evaluation.verification
    if curve is None or curve.grid is None or curve.grid_false_accepts is None:
        return

    def draw_density(edges: Array, accept_counts: Array, score_count: int, dash_style: str) -> None:
        """Draw a histogram as a density. An empty bin is merged with the next, so that a sparse tail is a continuous
        line.
        """
        nonempty_bins = np.flatnonzero(np.diff(accept_counts))
        edge_indices = np.r_[nonempty_bins[:1], nonempty_bins + 1]
        centres = series.result.metadata.to_user_scale((edges[edge_indices][1:] + edges[edge_indices][:-1]) / 2)
        series.draw_line(
            centres, -np.diff(accept_counts[edge_indices]) / np.diff(edges[edge_indices]) / score_count, dash_style
        )

    genuine_scores = curve.attempts.score[np.isfinite(curve.attempts.score)]
    if len(genuine_scores) and genuine_scores[0] > genuine_scores[-1]:
        counts, edges = np.histogram(genuine_scores, _choose_bin_count(len(genuine_scores)))
        draw_density(edges, len(genuine_scores) - np.r_[0, np.cumsum(counts)], len(genuine_scores), "-")
        stride = max(1, len(curve.grid) // _choose_bin_count(curve.roc.impostor_count) // 2)
        draw_density(curve.grid[::stride], curve.grid_false_accepts[::stride], curve.roc.impostor_count, "--")


def _choose_bin_count(score_count: int) -> int:
    """Return the bin count by Rice's rule, clamped to the range that a plot can show."""
    return min(max(int(2 * score_count ** (1 / 3)), 10), 100)


def _draw_accept_curve(series: Series, curve: Curve, metric: Metric) -> None:
    fars, accept_rates = _compute_roc_steps(curve.roc)
    series.draw_line(fars, 100 * accept_rates, draw_style="steps-post")
    _draw_reported_points(series, metric)
    fars, low, high = _compute_accept_intervals(series, curve, metric)
    series.draw_band(fars, 100 * low, 100 * high)


def _draw_reject_curve(series: Series, curve: Curve, accept_metric: Metric) -> None:
    fars, accept_rates = _compute_roc_steps(curve.roc)
    series.draw_line(fars, 1 - accept_rates, draw_style="steps-post")
    values = series.result.get_values(series.evaluation, accept_metric)
    series.draw_points([value.operating_point or 0 for value in values], [1 - value.point_estimate for value in values])
    if accept_rates[0] < 1:
        fars, low, high = _compute_accept_intervals(series, curve, accept_metric)
        series.draw_band(fars, 1 - high, 1 - low)


def _draw_reported_points(series: Series, metric: Metric) -> None:
    values = series.result.get_values(series.evaluation, metric)
    series.draw_points(
        [value.operating_point or 0 for value in values], [100 * value.point_estimate for value in values]
    )


def _draw_downsampled_curve(series: Series, curve: CurvePoints) -> None:
    """Draw only the points, because the curve between them is unknown."""
    is_positive = curve.x > 0
    series.draw_points(curve.x[is_positive], 100 * curve.y[is_positive])


def _create_band_resampler(series: Series, metric: Metric) -> Resampler | None:
    """Return a resampler with the run's seed, so that the band matches the printed intervals, or None if no band is
    drawn.
    """
    result = series.result
    has_intervals = any(value.interval for value in result.get_values(series.evaluation, metric))
    if not (series.shows_intervals and has_intervals and result.images):
        return None
    return Resampler(result.images.identity, result.options.get("seed", 0))


def _draw_rank_band(series: Series, ranking: Ranking) -> None:
    if not (resampler := _create_band_resampler(series, RANK)):
        return
    ranks = np.union1d(_choose_band_points(ranking.max_rank), _get_operating_points(series, RANK)).astype(int)
    rates = np.array([ranking.get_hit_mask(rank).mean() for rank in ranks])
    ranks = ranks[: _count_band_points(rates)].tolist()
    identity_count = resampler.count_identities(ranking.trials.probe)
    resampled_by_rank = resampler.resample_rank_rates(ranking, ranks)
    intervals = [
        compute_interval(rate, resampled_rates, identity_count, len(ranking.rank))
        for rate, resampled_rates in zip(rates, resampled_by_rank, strict=False)
    ]
    series.draw_band(ranks, *100 * np.transpose(intervals))


def _compute_accept_intervals(series: Series, curve: Curve, metric: Metric) -> Array:
    """Return an array of shape (3, n): false accept rates along `curve`, and the interval's lower and upper bounds at
    each.
    """
    if not (resampler := _create_band_resampler(series, metric)):
        return np.empty((3, 0))
    roc = curve.roc
    budgets = _choose_band_points(_compute_max_false_accepts(roc)) + 1e-3  # so that rounding cannot lower a budget by 1
    fars = np.union1d(np.minimum(budgets / roc.impostor_count, roc.max_far), _get_operating_points(series, metric))
    fars = fars[: _count_band_points(np.array([roc.tar_at(far) for far in fars]))]
    return np.c_[fars, resampler.compute_accept_rate_intervals(curve, [Decimal(str(far)) for far in fars])].T


def _count_band_points(rates: Array) -> int:
    """Return the number of `rates` below 1, and at least 1.

    The band ends where no errors remain, because an interval there reflects only the number of identities.
    """
    return max(1, int(np.count_nonzero(rates < 1)))


def _get_operating_points(series: Series, metric: Metric) -> list[float]:
    return [
        value.operating_point for value in series.result.get_values(series.evaluation, metric) if value.operating_point
    ]


def _compute_roc_steps(roc: Roc) -> tuple[Array, Array]:
    """Return the FARs and the best true accept rate at each, from one false accept to the limit of `roc`."""
    budgets = _choose_log_spaced_integers(_compute_max_false_accepts(roc), MAX_CURVE_POINTS)
    return budgets / roc.impostor_count, np.r_[0, roc.true_accepts][
        roc.find_index_within_budget(budgets) + 1
    ] / roc.genuine_count


def _compute_max_false_accepts(roc: Roc) -> int:
    return max(1, int(roc.max_far * roc.impostor_count))


def _choose_band_points(maximum: int) -> Array:
    return _choose_log_spaced_integers(maximum, 2 + int(BAND_POINTS_PER_DECADE * np.log10(maximum)))


def _choose_log_spaced_integers(maximum: int, count: int) -> Array:
    """Return integers from 1 to `maximum` that are evenly spaced on a logarithmic axis."""
    return np.unique(np.geomspace(1, maximum, count).round())
