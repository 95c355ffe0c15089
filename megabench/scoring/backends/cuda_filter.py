"""The int8 filter of `filters` on a PyTorch device.

Integer products are exact whatever PyTorch's precision flags are. There is no PCA projection: a GPU's float32 products
are only as exact as those flags allow, and float64 ones would cost more than they save.

Evaluating the bound takes six elementwise passes, so a tile's products are first reduced, in one pass, to the maximum
of each group of rows. The bound increases with each of its terms, so with a group's maximum terms it holds for all
the group's rows. Only the groups that pass are tested pair by pair.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from megabench.scoring.backends.cuda_scorer import DeviceBlock, DeviceScorer
from megabench.scoring.backends.filters import ERROR, MIN_PROXIMITY, NORM, OFFSET, SCALE
from megabench.scoring.backends.geometry import InnerProductTransform
from megabench.scoring.backends.int8_products import ERROR_SAFETY_FACTOR, MIN_MAGNITUDE, QuantisationLimits

MAX_FILTER_TILE_PAIRS = 1 << 28  # per tile: 1 GB of int32 products
MAX_BATCH_PAIRS = 1 << 24  # per batch of individually tested or counted pairs: about 100 bytes each
PADDING_MULTIPLE = 32  # cuBLAS rejects or miscalculates some int8 products whose sizes are not multiples of this
GROUP_ROWS = 16  # divides PADDING_MULTIPLE


class DeviceFilter:
    """An int8 candidate filter on the device. Construct and call it within `Device.run_function`."""

    def __init__(self, scorer: DeviceScorer, transform: InnerProductTransform) -> None:
        self._scorer = scorer
        self._transform = transform
        self._negated_centre = scorer.device.upload_array(-transform.centre)
        self._probe_codes, self._probe_terms = self._quantise_block(scorer.probes, None)

    def iterate_candidates(
        self, tile: DeviceBlock, probe_cutoffs: Tensor, row_cutoffs: Tensor | None = None
    ) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield batches of (probe indices, row indices, exact scores).

        They include every pair that reaches its probe's element of `probe_cutoffs` or its row's element of
        `row_cutoffs`. The host waits for the device once for the groups, and once for each batch.
        """
        probe_terms = self._probe_terms.clone()
        probe_terms[MIN_PROXIMITY] = self._to_proximity(probe_cutoffs)
        row_codes, row_terms = self._quantise_block(tile, row_cutoffs)
        row_count = len(row_codes)
        # Rows of similar scale share a group, which keeps its bound tight. Copies of the last row are the padding.
        padded_row_indices = torch.arange(row_count + -row_count % PADDING_MULTIPLE, device=row_codes.device)
        row_order = row_terms[SCALE].argsort()[padded_row_indices.clamp_max(row_count - 1)]
        products = multiply_int8(row_codes.index_select(0, row_order), self._probe_codes).unflatten(0, (-1, GROUP_ROWS))
        row_terms = row_terms[:, row_order].unflatten(1, (-1, GROUP_ROWS))
        is_unpadded_row = (padded_row_indices < row_count).view(-1, GROUP_ROWS)

        group_terms = row_terms.amax(dim=2, keepdim=True)
        group_terms[MIN_PROXIMITY] = row_terms[MIN_PROXIMITY].amin(dim=1, keepdim=True)
        max_products = products.amax(dim=1).clamp_min_(0)  # A larger scale would lower a negative product's bound.
        has_row_cutoffs = row_cutoffs is not None
        passing_groups = _compute_passing_mask(max_products, group_terms, probe_terms, has_row_cutoffs).nonzero()

        for batch in passing_groups.split(self._scorer.device.scale_size_limit(MAX_BATCH_PAIRS // GROUP_ROWS)):
            group_indices, probe_indices = batch.unbind(1)
            is_passing = _compute_passing_mask(
                products[group_indices, :, probe_indices],
                row_terms[:, group_indices],
                probe_terms[:, probe_indices].unsqueeze(2),
                has_row_cutoffs,
            )
            indices_in_batch, offsets_in_group = (is_passing & is_unpadded_row[group_indices]).nonzero().unbind(1)
            probe_indices, row_indices = (
                probe_indices[indices_in_batch],
                row_order[group_indices[indices_in_batch] * GROUP_ROWS + offsets_in_group],
            )
            yield probe_indices, row_indices, self._scorer.score_pairs(tile, probe_indices, row_indices)

    def _quantise_block(self, block: DeviceBlock, cutoffs: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the int8 codes (n, d), and the float32 terms (5, n) of their bound."""
        weights = torch.full_like(block.squared_norms, self._transform.scale)
        if self._transform.metric == "cosine":
            weights /= block.squared_norms.sqrt()
        points = torch.addcmul(self._negated_centre, block.features, weights[:, None])
        norms = torch.linalg.vector_norm(points, dim=1)
        points = points.float()
        max_magnitudes = torch.linalg.vector_norm(points, torch.inf, dim=1)
        scales = max_magnitudes.clamp_min(MIN_MAGNITUDE) / QuantisationLimits().max_code
        codes = (points / scales[:, None]).round_()
        error_norms = ERROR_SAFETY_FACTOR * torch.linalg.vector_norm(
            points.addcmul_(codes, scales[:, None], value=-1), dim=1
        )
        offsets: Any = self._transform.compute_offsets(norms * norms)  # Its arithmetic applies to tensors too.
        min_proximities = torch.full_like(scales, torch.inf) if cutoffs is None else self._to_proximity(cutoffs)
        terms = [offsets.float(), min_proximities, scales, error_norms, (norms + error_norms).float()]
        return codes.to(torch.int8), torch.stack(terms)

    def _to_proximity(self, scores: Tensor) -> Tensor:
        """Convert `scores` to float32 proximities, as `InnerProductTransform.to_proximity` does."""
        unscaled_proximities = scores - 1 if self._transform.metric == "cosine" else scores / 2
        return (unscaled_proximities * self._transform.scale**2).float()


def _compute_passing_mask(products: Tensor, row_terms: Tensor, probe_terms: Tensor, has_row_cutoffs: bool) -> Tensor:
    """Return a mask of the `products` whose upper bound reaches the probe's cutoff, or the row's if
    `has_row_cutoffs`.
    """
    bounds = products * row_terms[SCALE]
    bounds.mul_(probe_terms[SCALE]).add_(row_terms[OFFSET])
    bounds.addcmul_(row_terms[ERROR], probe_terms[NORM]).addcmul_(row_terms[NORM], probe_terms[ERROR])
    cutoffs = (
        probe_terms[MIN_PROXIMITY].minimum(row_terms[MIN_PROXIMITY]) if has_row_cutoffs else probe_terms[MIN_PROXIMITY]
    )
    return bounds >= cutoffs - probe_terms[OFFSET]


def multiply_int8(left_codes: Tensor, right_codes: Tensor) -> Tensor:
    """Return `left_codes @ right_codes.T` in int32."""
    return torch._int_mm(_pad_codes(left_codes), _pad_codes(right_codes).T)[: len(left_codes), : len(right_codes)]


def _pad_codes(codes: Tensor) -> Tensor:
    """Pad `codes` with zeros to multiples of PADDING_MULTIPLE, in row-major order, the only layout that cuBLAS
    accepts.
    """
    row_count, dim = codes.shape
    return torch.nn.functional.pad(codes, (0, -dim % PADDING_MULTIPLE, 0, -row_count % PADDING_MULTIPLE)).contiguous()
