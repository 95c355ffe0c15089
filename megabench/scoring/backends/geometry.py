"""One geometry for all metrics, in which backends can filter pairs at low precision.

Each feature becomes a point: normalised for cosine, then centred on the probes and scaled. Every score increases with
the *proximity* of two points, -|a - b|^2 / 2 = a.b - |a|^2/2 - |b|^2/2. Centring changes no distance, and stops a large
common mean from consuming the precision.

Real features have most of their variance in a few principal components, so pairs can be filtered in fewer
dimensions. Project a point a onto k components to get y, and let r be the norm of the residual. Then
    a.b <= y.y' + r r',
so with r as one more coordinate the inner product is still an upper bound, and any filter can use it. That holds for
any components: a poor choice only lets more pairs pass.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from megabench.arrays import Array
from megabench.jit import kernel
from megabench.scoring.scorer import FeatureBlock
from megabench.tuning import get_tuning

FLOAT32_ROUNDOFF = 2.0**-24  # the maximum relative error of one float32 operation
CENTRE_SAMPLE_SIZE = 128  # the centre need only be approximate
MIN_SPREAD = 1e-6  # relative to the largest norm, for nearly identical probes
EXTRA_ROUNDING_TERMS = 18  # in addition to the product's terms: for rounding the points, their offsets and the cutoff
UNDERFLOW_MARGIN = 1e-30  # far above the total float32 underflow error

RESIDUAL_COORDINATE_COUNT = 4  # each is r / 2, because one large coordinate would coarsen a point's int8 codes
PROJECTED_DIM_STEP = 16  # the step between the projected dimensions that tuning tries
PCA_SAMPLE_SIZE = 2048  # probes, and as many distractors: several per dimension of a typical feature
TUNING_SAMPLE_SIZE = 512  # probes, and as many distractors: enough to measure a pass rate of 1e-4
MAX_COST_RATIO = 0.95  # projected cost / unprojected cost; a smaller gain is within the estimate's error


class Points(NamedTuple):
    """Transformed features. The proximity of two points is at most their inner product plus their two `offsets`.

    The bound allows for the rounding of float32 sums, in any order.
    """

    coordinates: Array  # (n, d) float32
    offsets: Array  # (n,) float32
    squared_norms: Array  # in float64
    min_proximities: Array | None = None  # (n,) float32, for distractors that are probes too

    def take(self, row_slice: slice) -> Points:
        return Points(*(None if values is None else values[row_slice] for values in self))  # type: ignore[arg-type]

    def get_min_proximities(self) -> Array:
        return np.full_like(self.offsets, np.inf) if self.min_proximities is None else self.min_proximities


@dataclass(frozen=True)
class InnerProductTransform:
    metric: str
    centre: Array
    scale: float  # a power of two, so that multiplying by it is exact

    @staticmethod
    def fit(probes: FeatureBlock, metric: str) -> InnerProductTransform:
        sample = probes.take(slice(None, None, 1 + len(probes.squared_norms) // CENTRE_SAMPLE_SIZE))
        sample_features = sample.features * _compute_normalising_scales(metric, sample)[:, None]
        centre = _compute_median(sample_features)  # robust to outliers
        max_norm = 1.0 if metric == "cosine" else np.sqrt(probes.squared_norms.max())
        spread = max(float(_compute_median(np.linalg.norm(sample_features - centre, axis=1))), max_norm * MIN_SPREAD)
        scale = 2.0 ** -round(np.log2(spread))
        return InnerProductTransform(metric, centre * scale, scale)

    def transform(self, block: FeatureBlock) -> Points:
        coordinates = np.empty(block.features.shape, np.float32)
        squared_norms = np.empty(len(coordinates))
        _transform_rows(block.features, self.compute_row_scales(block), self.centre, coordinates, squared_norms)
        return Points(coordinates, self.compute_offsets(squared_norms).astype(np.float32), squared_norms)

    def compute_row_scales(self, block: FeatureBlock) -> Array:
        """Return the factor that multiplies each feature before the centre is subtracted."""
        return _compute_normalising_scales(self.metric, block) * self.scale

    def compute_offsets(self, squared_norms: Array) -> Array:
        """Return -|a|^2/2, plus the point's part of a bound on the rounding error of a pair's proximity.

        The terms of a proximity sum to at most |a|^2 + |b|^2, and a sum of n terms errs by at most n roundoffs of that.
        Twice as much is allowed. A cosine's own rounding does not shrink with the points, so it adds a constant.
        """
        term_count = len(self.centre) + EXTRA_ROUNDING_TERMS
        absolute_error_bound = term_count * 2.0**-50 * self.scale**2 if self.metric == "cosine" else UNDERFLOW_MARGIN
        return squared_norms * (2 * term_count * FLOAT32_ROUNDOFF - 0.5) + absolute_error_bound

    def to_proximity(self, scores: Array) -> Array:
        """Convert scores to float32 proximities. A value out of range becomes infinite."""
        with np.errstate(over="ignore"):
            unscaled_proximities = scores - 1 if self.metric == "cosine" else scores / 2
            return (unscaled_proximities * self.scale**2).astype(np.float32)


def _compute_median(values: Array) -> Array:
    """Return the median along the first axis; the upper one for an even count. np.median would import np.ma."""
    return np.sort(values, axis=0)[len(values) // 2]


def _compute_normalising_scales(metric: str, block: FeatureBlock) -> Array:
    return 1 / np.sqrt(block.squared_norms) if metric == "cosine" else np.ones(len(block.squared_norms))


@kernel(fastmath={"reassoc", "contract"})
def _transform_rows(
    features: Array, row_scales: Array, centre: Array, coordinates: Array, squared_norms: Array
) -> None:
    for row_index in range(len(features)):
        row_scale = row_scales[row_index]
        squared_norm = 0.0
        for k in range(len(centre)):
            value = features[row_index, k] * row_scale - centre[k]
            coordinates[row_index, k] = value
            squared_norm += value * value
        squared_norms[row_index] = squared_norm


@dataclass(frozen=True)
class PcaProjection:
    basis: Array  # (d, k + RESIDUAL_COORDINATE_COUNT) float32: k columns, orthonormal up to rounding, then zeros

    @staticmethod
    def from_components(components: Array) -> PcaProjection:
        """Return the projection onto a random rotation of `components`.

        The rotation changes no inner product, and makes all coordinates use the int8 range equally.
        """
        component_count = components.shape[1]
        rotation, _ = np.linalg.qr(np.random.default_rng(0).standard_normal((component_count, component_count)))
        return PcaProjection(np.pad(components @ rotation, ((0, 0), (0, RESIDUAL_COORDINATE_COUNT))).astype(np.float32))

    def __call__(self, points: Points) -> Points:
        """Project `points`, and widen their offsets by the rounding error.

        Each computed coordinate errs by at most dim + 4 roundoffs of |a|, so y errs by at most e |a|, where e is
        `relative_error`. The true |y| is at least the computed |y| minus that error, which bounds r. The product y.y'
        errs by at most (2 e + e^2) |a| |b|, which is less than 1.5 e (|a|^2 + |b|^2).
        """
        dim, projected_dim = self.basis.shape
        relative_error = (dim + 4) * FLOAT32_ROUNDOFF * np.sqrt(projected_dim)
        projected_coordinates = points.coordinates @ self.basis
        projected_norms = np.sqrt(np.vecdot(projected_coordinates, projected_coordinates), dtype=np.float64)
        # `projected_norms` is a float32 sum too.
        norm_errors = (relative_error + projected_dim * FLOAT32_ROUNDOFF) * np.sqrt(points.squared_norms)
        min_projected_norms = np.maximum(projected_norms - norm_errors, 0)
        squared_residuals = np.maximum(points.squared_norms - min_projected_norms**2, 0)
        projected_coordinates[:, -RESIDUAL_COORDINATE_COUNT:] = np.sqrt(squared_residuals / RESIDUAL_COORDINATE_COUNT)[
            :, None
        ]
        offsets = points.offsets + 1.5 * relative_error * points.squared_norms
        return points._replace(coordinates=projected_coordinates, offsets=offsets.astype(np.float32))


def compute_principal_components(probes: Points, distractors: Points) -> Array:
    """Return orthonormal columns in order of decreasing variance. Points are normalised first, for equal weight."""
    dim = probes.coordinates.shape[1]
    second_moments = np.zeros((dim, dim))
    for points in (probes, distractors):
        sample = points.take(_get_sample_slice(points, PCA_SAMPLE_SIZE))
        norms = np.sqrt(sample.squared_norms, dtype=np.float32)
        unit_rows = sample.coordinates / np.where(norms > 0, norms, 1)[:, None]
        second_moments += unit_rows.T @ unit_rows / len(unit_rows)
    return np.linalg.eigh(second_moments).eigenvectors[:, ::-1]


def choose_component_count(
    components: Array, probes: Points, distractors: Points, min_proximities: Array, relative_speed: float
) -> int | None:
    """Return the number of `components` that filters the points fastest, or None if projection is not faster.

    `relative_speed` is the filter's speed relative to float32. Costs are in float32 multiply-adds per pair.
    """
    dim = len(components)
    component_counts = np.arange(PROJECTED_DIM_STEP, dim, PROJECTED_DIM_STEP) - RESIDUAL_COORDINATE_COUNT
    probe_slice = _get_sample_slice(probes, TUNING_SAMPLE_SIZE)
    distractor_sample = distractors.take(_get_sample_slice(distractors, TUNING_SAMPLE_SIZE))
    pass_rates = _estimate_pass_rates(
        components, [*component_counts, dim], probes.take(probe_slice), distractor_sample, min_proximities[probe_slice]
    )
    rescoring_costs = get_tuning().rescoring_cost * dim * pass_rates
    projection_costs = get_tuning().projection_cost * dim * component_counts / len(min_proximities)
    costs = (component_counts + RESIDUAL_COORDINATE_COUNT) / relative_speed + projection_costs + rescoring_costs[:-1]
    unprojected_cost = dim / relative_speed + rescoring_costs[-1]
    return (
        int(component_counts[costs.argmin()]) if costs.min(initial=np.inf) < MAX_COST_RATIO * unprojected_cost else None
    )


def _estimate_pass_rates(
    components: Array, component_counts: list[int], probes: Points, distractors: Points, min_proximities: Array
) -> Array:
    """Estimate the fraction of pairs that would pass, for each of the increasing `component_counts`."""
    components = components.astype(np.float32)
    projected_probes = probes.coordinates @ components
    projected_distractors = distractors.coordinates @ components
    cutoffs = np.minimum(min_proximities[:, None], distractors.get_min_proximities())
    margins = probes.offsets[:, None] + distractors.offsets - cutoffs
    fractions = []
    for start, stop in zip([0, *component_counts], component_counts, strict=False):
        margins += projected_probes[:, start:stop] @ projected_distractors[:, start:stop].T
        residual_products = np.outer(
            _compute_row_norms(projected_probes[:, stop:]), _compute_row_norms(projected_distractors[:, stop:])
        )
        fractions.append(np.count_nonzero(margins >= -residual_products) / margins.size)
    return np.array(fractions)


def _compute_row_norms(rows: Array) -> Array:
    return np.sqrt(np.vecdot(rows, rows))


def _get_sample_slice(points: Points, max_count: int) -> slice:
    return slice(None, None, -(-len(points.offsets) // max_count))
