"""Scores on a PyTorch device: exact ones for listed pairs, and float64 estimates for whole tiles.

Exact scores follow the CPU scorer's summation order, so they are equal to the last bit. Nothing here is a float32 or
half-precision matrix product, so PyTorch's precision flags change no value.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from megabench.arrays import is_tensor
from megabench.scoring.backends.cuda_device import Device, download_tensors
from megabench.scoring.scorer import LANE_COUNT, FeatureBlock, create_feature_block, get_fingerprint_direction

MAX_TILE_VALUES = 1 << 25  # feature values that are converted or rescored at once: 256 MB in float64

FLOAT32_EXACT_TYPES = (torch.bool, torch.uint8, torch.int8, torch.int16)


class DeviceBlock(NamedTuple):
    features: Tensor  # (n, d) float32 or float64
    squared_norms: Tensor  # (n,) float64


def upload_block(block: FeatureBlock, device: Device) -> DeviceBlock:
    return DeviceBlock(device.upload_array(block.features), device.upload_array(block.squared_norms))


class DeviceScorer:
    """Holds the probes on the device. Construct and call it within `Device.run_function`, except `load_block`."""

    def __init__(self, probes: FeatureBlock, metric: str, device: Device) -> None:
        self.metric = metric
        self.device = device
        self.probe_count, self.dim = probes.features.shape
        self.probes = upload_block(probes, device)

    def compute_tile_row_count(self, max_pairs: int) -> int:
        return self.device.scale_size_limit(min(max_pairs // self.probe_count, MAX_TILE_VALUES // self.dim))

    def load_block(self, stored_features: Any) -> FeatureBlock:
        """Return a `FeatureBlock` of `stored_features`, which stay on their device. Its norms and fingerprints are host
        arrays.
        """
        return (
            self.device.run_function(self._load_tensor, stored_features)
            if is_tensor(stored_features)
            else create_feature_block(stored_features)
        )

    def iterate_tiles(self, block: FeatureBlock, tile_sizes: Iterator[int]) -> Iterator[tuple[slice, DeviceBlock]]:
        """Yield consecutive rows of `block` on the device. Each tile uploads while the previous one is scored."""
        row_slice = slice(0, next(tile_sizes))
        wait_for_features = self.device.prefetch_array(block.features[row_slice])
        while row_slice.start < len(block.squared_norms):
            features = _convert_to_float(wait_for_features())
            next_row_slice = slice(row_slice.stop, row_slice.stop + next(tile_sizes))
            if next_row_slice.start < len(block.squared_norms):
                wait_for_features = self.device.prefetch_array(block.features[next_row_slice])
            yield row_slice, DeviceBlock(features, self.device.upload_array(block.squared_norms[row_slice]))
            row_slice = next_row_slice

    def score_pairs(self, tile: DeviceBlock, probe_indices: Tensor, row_indices: Tensor) -> Tensor:
        """Return the exact score of probe `probe_indices[n]` with row `row_indices[n]` of `tile`, for each n."""
        compute_sums = _compute_dot_products if self.metric == "cosine" else _compute_squared_distances
        chunk_size = self.device.scale_size_limit(MAX_TILE_VALUES // self.dim)
        chunks = zip(probe_indices.split(chunk_size), row_indices.split(chunk_size), strict=True)
        sums = torch.cat([
            compute_sums(self.probes.features.index_select(0, probe_chunk), tile.features.index_select(0, row_chunk))
            for probe_chunk, row_chunk in chunks
        ])  # fmt: skip
        if self.metric == "cosine":
            return sums / _compute_square_roots(
                self.probes.squared_norms[probe_indices] * tile.squared_norms[row_indices]
            )
        return 0.0 - sums

    def estimate_scores(self, tile: DeviceBlock) -> tuple[Tensor, Tensor]:
        """Return estimates (rows, probes), and tolerances (probes,) that bound their distance from the exact scores.

        Let u = 2^-53, and let S be 2 for cosine, or |a|^2 + |b|^2 for L2, whose score is 2 a.b - |a|^2 - |b|^2. The
        magnitudes of a score's terms sum to at most 2 S, and a sum of n terms in any order errs by at most n u of that.
        So this product errs by at most 2 (d + 4) u S, the squared norms by d u S, and the exact scorer by
        2 (d + 4) u S. The tolerance is 8 (d + 8) u S, which also covers the rounding of estimate +/- tolerance.
        """
        relative_error = (self.dim + 8) * 2.0**-50
        if self.metric == "cosine":
            tolerances = torch.full_like(self.probes.squared_norms, 2 * relative_error)
            return _normalise_rows(tile) @ self._probe_points.T, tolerances
        squared_norms = tile.squared_norms[:, None]
        points = torch.cat([tile.features.double(), -squared_norms, torch.ones_like(squared_norms)], dim=1)
        return points @ self._probe_points.T, relative_error * (self.probes.squared_norms + squared_norms.amax())

    @cached_property
    def _probe_points(self) -> Tensor:
        """The probes' operand for `estimate_scores`. For L2, two extra coordinates subtract the squared norms."""
        if self.metric == "cosine":
            return _normalise_rows(self.probes)
        squared_norms = self.probes.squared_norms[:, None]
        return torch.cat([2 * self.probes.features.double(), torch.ones_like(squared_norms), -squared_norms], dim=1)

    def _load_tensor(self, stored_features: Tensor) -> FeatureBlock:
        direction = self.device.upload_array(get_fingerprint_direction(self.dim))
        squared_norms, fingerprints = [], []
        for chunk in stored_features.split(self.device.scale_size_limit(MAX_TILE_VALUES // self.dim)):
            features = _convert_to_float(self.device.upload_array(chunk))
            squared_norms.append(_compute_dot_products(features, features))
            fingerprints.append(_compute_dot_products(features, direction))
        return FeatureBlock(stored_features, *download_tensors(torch.cat(squared_norms), torch.cat(fingerprints)))


def _convert_to_float(features: Tensor) -> Tensor:
    """Convert `features` to the narrower of float32 and float64 that holds their values exactly."""
    fits_float32 = features.dtype in FLOAT32_EXACT_TYPES or (
        features.is_floating_point() and features.element_size() <= 4
    )
    return features.float() if fits_float32 else features.double()


def _normalise_rows(block: DeviceBlock) -> Tensor:
    return block.features / block.squared_norms.sqrt()[:, None]


def _compute_square_roots(values: Tensor) -> Tensor:
    """Return correctly rounded square roots. CUDA's and NumPy's are; those of PyTorch's CPU math library are not."""
    return values.sqrt() if values.is_cuda else torch.from_dlpack(np.sqrt(np.from_dlpack(values)))


def _compute_dot_products(left: Tensor, right: Tensor) -> Tensor:
    if left.dtype != torch.float32 or right.dtype != torch.float32:
        return _sum_in_fixed_order(left.double() * right)
    # A product of float32 values is exact in float64, so a fused multiply-add rounds as the CPU scorer does.
    vectorised_dim = left.shape[1] // LANE_COUNT * LANE_COUNT
    lane_sums = left.new_zeros((len(left), LANE_COUNT), dtype=torch.float64)
    for start in range(0, vectorised_dim, LANE_COUNT):
        lane_sums.addcmul_(left[:, start : start + LANE_COUNT], right[:, start : start + LANE_COUNT])
    return _reduce_lane_sums(lane_sums, left[:, vectorised_dim:].double() * right[:, vectorised_dim:])


def _compute_squared_distances(left: Tensor, right: Tensor) -> Tensor:
    differences = left.double() - right
    return _sum_in_fixed_order(differences.mul_(differences))


def _sum_in_fixed_order(terms: Tensor) -> Tensor:
    """Return the row sums in the exact scorer's order."""
    vectorised_dim = terms.shape[1] // LANE_COUNT * LANE_COUNT
    lane_sums = terms.new_zeros((len(terms), LANE_COUNT))
    for start in range(0, vectorised_dim, LANE_COUNT):
        lane_sums += terms[:, start : start + LANE_COUNT]
    return _reduce_lane_sums(lane_sums, terms[:, vectorised_dim:])


def _reduce_lane_sums(lane_sums: Tensor, remainder_terms: Tensor) -> Tensor:
    while half_width := lane_sums.shape[1] // 2:
        lane_sums = lane_sums[:, :half_width] + lane_sums[:, half_width:]
    sums = lane_sums.squeeze(1)
    for terms in remainder_terms.unbind(1):
        sums += terms
    return sums
