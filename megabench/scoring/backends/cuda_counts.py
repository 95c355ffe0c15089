"""The counts of `ScoreAccumulator` as tensors that stay on a PyTorch device.

An update returns new tensors and modifies none, so it can be retried after an out-of-memory error. Excluded pairs get a
weight of zero, because selecting the included pairs would synchronise the host to read their count.
"""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from megabench.arrays import Array
from megabench.scoring.accumulator import (
    MAX_TOP_PAIRS,
    AccumulatorConfig,
    Counts,
    ImpostorHistogram,
    PruningBounds,
    TopPairs,
    create_empty_top_pairs,
    merge_top_pairs,
    update_min_priorities_from_pairs,
)
from megabench.scoring.backends.cuda_device import Device, download_tensors

SIGN_BIT = np.uint64(1 << 63)
NO_PRIORITY_INT64 = np.iinfo(np.int64).max


class DeviceCounts(NamedTuple):
    """Count tensors, all int64 or float64. Per-mate tensors have an unused last element for a search past the end."""

    exclusive_above_counts: Tensor  # for each mate, the impostors that score above it but no higher mate of its probe
    tie_counts: Tensor
    min_priorities: Tensor  # for each mate, among the impostors that outrank it and no higher mate of its probe
    nearest_scores: Tensor
    nearest_positions: Tensor
    bin_counts: Tensor  # flattened
    bin_maxima: Tensor
    probe_bin_counts: Tensor  # flattened
    top_scores: Tensor  # the best MAX_TOP_PAIRS + 1 pooled pairs, unordered; the lowest is `TopPairs.min_score`
    top_probes: Tensor
    top_positions: Tensor
    score_sums: Tensor


class TileEstimates(NamedTuple):
    """The estimated scores of a tile. Each exact score is within its column's tolerance of its estimate."""

    scores: Tensor  # (rows, columns); -inf marks a pair to ignore
    tolerances: Tensor  # (columns,)
    score_pairs: Callable[[Tensor, Tensor], Tensor]  # the exact scores of (columns, rows)


class TileCandidates(NamedTuple):
    """The gallery position and draw priority of each row of a tile, as int64."""

    positions: Tensor
    priorities: Tensor | None  # from `convert_priorities_to_int64`; None unless they are tracked


def convert_priorities_to_int64(priorities: Array) -> Array:
    """Map uint64 `priorities` to int64 in the same order, because PyTorch has no reductions of unsigned integers."""
    return (priorities ^ SIGN_BIT).view(np.int64)


def _find_kth_largest(values: Tensor, k: int) -> Tensor:
    """Return the `k`-th largest of `values` along the first dimension, or -inf if there are fewer than `k`."""
    if len(values) < k:
        return values.new_full(values.shape[1:], -torch.inf)
    return values.topk(k, dim=0, sorted=False).values.amin(dim=0)


class DeviceCounter:
    """Updates `DeviceCounts` for the first `probe_count` probes of `config`. Use within `Device.run_function`."""

    def __init__(self, config: AccumulatorConfig, bounds: PruningBounds, probe_count: int, device: Device) -> None:
        self._config = config
        self._min_top_score = float(bounds.min_top_score)
        self._min_pooled_score = float(config.cutoff - config.edges.gap)
        self._initial_cutoffs = device.upload_array(bounds.cutoffs[:probe_count])
        self._is_pooled = device.upload_array(config.is_pooled[:probe_count])
        self._has_pooled_probes = bool(config.is_pooled.any())
        self._bin_bounds = device.upload_array(config.edges.bin_bounds)
        self._probe_bin_by_bin = device.upload_array(config.edges.probe_bin_by_bin).long()
        self._probe_bin_count = len(config.edges.tabulated_thresholds) + 1
        self._probe_indices = torch.arange(probe_count, device=device.name)

        self._mate_count = len(config.mates.scores)
        self._mate_starts = device.upload_array(config.mates.starts).long()
        self._mate_scores = device.upload_array(np.append(config.mates.scores, np.inf))
        self._sorted_mate_scores = self._mate_scores.sort().values
        mate_indices = torch.arange(self._mate_count, device=device.name)
        self._mate_probe_indices = torch.searchsorted(self._mate_starts, mate_indices, right=True) - 1
        self._mate_keys = self._compute_sort_keys(self._mate_probe_indices, self._mate_scores[:-1])

    def create_counts(self) -> DeviceCounts:
        def create_tensor(shape: tuple[int, ...], value: float) -> Tensor:
            dtype = torch.float64 if isinstance(value, float) else torch.int64
            return torch.full(shape, value, dtype=dtype, device=self._probe_indices.device)

        mate_shape = (self._mate_count + 1,)
        nearest_shape = (len(self._probe_indices), self._config.nearest_count)
        bin_count = len(self._bin_bounds) - 1
        return DeviceCounts(
            exclusive_above_counts=create_tensor(mate_shape, 0),
            tie_counts=create_tensor(mate_shape, 0),
            min_priorities=create_tensor(mate_shape, NO_PRIORITY_INT64),
            nearest_scores=create_tensor(nearest_shape, -np.inf),
            nearest_positions=create_tensor(nearest_shape, -1),
            bin_counts=create_tensor((2 * bin_count,), 0),
            bin_maxima=create_tensor((bin_count,), -np.inf),
            probe_bin_counts=create_tensor((len(self._config.is_pooled) * self._probe_bin_count,), 0),
            top_scores=create_tensor((MAX_TOP_PAIRS + 1,), self._min_top_score),
            top_probes=create_tensor((MAX_TOP_PAIRS + 1,), -1),
            top_positions=create_tensor((MAX_TOP_PAIRS + 1,), -1),
            score_sums=create_tensor((3,), 0.0),
        )

    def compute_cutoffs(self, counts: DeviceCounts) -> Tensor:
        """Return each probe's cutoff, as `ScoreAccumulator.compute_cutoffs` does."""
        is_within_max_rank = self._compute_above_counts(counts) < self._config.max_rank
        lowest_mate_scores = self._find_lowest_mate_scores(self._mate_scores[:-1].where(is_within_max_rank, torch.inf))
        cutoffs = lowest_mate_scores.minimum(counts.nearest_scores[:, -1])
        cutoffs = torch.where(self._is_pooled, cutoffs.clamp_max(self._min_pooled_score), cutoffs)
        return cutoffs.maximum(self._initial_cutoffs)

    def add_pairs(
        self,
        counts: DeviceCounts,
        candidates: TileCandidates,
        probe_indices: Tensor,
        row_indices: Tensor,
        scores: Tensor,
    ) -> DeviceCounts:
        """Count pairs with exact `scores`. The host does not wait for the device."""
        if not len(scores):
            return counts
        counts = self._update_ranks(counts, candidates, probe_indices, row_indices, scores)
        counts = self._update_nearest(counts, probe_indices, candidates.positions[row_indices], scores)
        if not self._has_pooled_probes:
            return counts
        is_pooled = self._is_pooled[probe_indices] & (scores >= self._min_pooled_score)
        counts = self._update_histogram(counts, probe_indices, scores, is_pooled)
        return self._update_top_pairs(
            counts, probe_indices, candidates.positions[row_indices], scores.where(is_pooled, -torch.inf)
        )

    def add_tile(
        self,
        counts: DeviceCounts,
        candidates: TileCandidates,
        estimates: TileEstimates,
        probe_indices: Tensor | None = None,
    ) -> DeviceCounts:
        """Count every pair of `estimates`, whose columns are `probe_indices` (default: all). The host synchronises
        twice.

        A pair is rescored only if its tolerance range may reach a mate score, a histogram edge or its gap, or the
        cutoff of the nearest candidates or top pairs. Any other pair is counted by its estimate. `estimates.scores` is
        overwritten with the exact scores of the rescored pairs.
        """
        nearest_cutoffs, top_cutoff = counts.nearest_scores[:, -1], counts.top_scores.amin()
        if probe_indices is None:
            probe_indices = self._probe_indices
        else:  # These probes may be new to the shard. With no cutoffs, all their pairs would be rescored.
            nearest_bounds, top_bound = self._compute_top_k_cutoff_bounds(estimates, probe_indices)
            nearest_cutoffs, top_cutoff = (
                nearest_cutoffs[probe_indices].maximum(nearest_bounds),
                top_cutoff.maximum(top_bound),
            )
        is_pooled = self._is_pooled[probe_indices]
        edges, gap_starts, bin_index_by_edge = self._edge_lookup_tables
        # The index of the lowest edge that the exact score may reach.
        next_edge_indices = torch.bucketize(estimates.scores - estimates.tolerances, edges)
        top_k_cutoffs = nearest_cutoffs.minimum(top_cutoff.expand(len(probe_indices)).where(is_pooled, torch.inf))
        # The comparison is strict, which excludes -inf. The tolerance has enough margin for a strict test.
        needs_rescoring = estimates.scores > gap_starts[next_edge_indices].clamp_max_(top_k_cutoffs).sub_(
            estimates.tolerances
        )
        is_estimate_sufficient = ~needs_rescoring

        row_indices, column_indices = (
            ((estimates.scores > self._lowest_mate_scores[probe_indices]) & is_estimate_sufficient).nonzero().unbind(1)
        )
        counts = self._update_ranks(
            counts,
            candidates,
            probe_indices[column_indices],
            row_indices,
            estimates.scores[row_indices, column_indices],
        )

        row_indices, column_indices = needs_rescoring.nonzero().unbind(1)
        exact_scores = estimates.score_pairs(column_indices, row_indices)
        counts = self.add_pairs(counts, candidates, probe_indices[column_indices], row_indices, exact_scores)
        if not self._has_pooled_probes:
            return counts

        is_counted = (estimates.scores > -torch.inf) & is_pooled
        counts = self._add_to_bins(
            counts, probe_indices, bin_index_by_edge[next_edge_indices], 0, (is_counted & is_estimate_sufficient).long()
        )
        estimates.scores[row_indices, column_indices] = exact_scores  # Equal scores must have a variance of zero.
        deviations = (estimates.scores - self._config.edges.centre).where(is_counted, 0.0).reshape(-1)
        sums = torch.stack([is_counted.sum(dtype=torch.float64), deviations.sum(), deviations.dot(deviations)])
        return counts._replace(score_sums=counts.score_sums + sums)

    def export_counts(self, counts: DeviceCounts) -> Counts:
        """Return the counts in host memory, in one transfer."""
        config = self._config
        above_counts, *arrays = download_tensors(self._compute_above_counts(counts), *counts)
        host_arrays = dict(zip(DeviceCounts._fields, arrays, strict=True))
        padding = ((0, len(config.is_pooled) - len(self._probe_indices)), (0, 0))
        min_top_score = float(host_arrays["top_scores"].min())
        top_pairs = TopPairs(
            host_arrays["top_probes"].astype(np.int32),
            host_arrays["top_positions"].astype(np.int32),
            host_arrays["top_scores"],
            -np.inf,
        )
        return Counts(
            above_counts=above_counts.astype(np.int32),
            tie_counts=host_arrays["tie_counts"][:-1].astype(np.int32),
            min_priorities=self._propagate_priorities(host_arrays["min_priorities"][:-1].view(np.uint64) ^ SIGN_BIT),
            nearest_scores=np.pad(host_arrays["nearest_scores"], padding, constant_values=-np.inf),
            nearest_positions=np.pad(host_arrays["nearest_positions"], padding, constant_values=-1).astype(np.int32),
            histogram=ImpostorHistogram(
                host_arrays["bin_counts"].reshape(-1, 2),
                host_arrays["bin_maxima"],
                host_arrays["probe_bin_counts"].reshape(-1, self._probe_bin_count).astype(np.int32),
            ),
            top_pairs=merge_top_pairs(create_empty_top_pairs(min_top_score), top_pairs),
            score_sums=host_arrays["score_sums"],
        )

    @cached_property
    def _lowest_mate_scores(self) -> Tensor:
        return self._find_lowest_mate_scores(self._mate_scores[:-1])

    @cached_property
    def _edge_lookup_tables(self) -> tuple[Tensor, Tensor, Tensor]:
        """Three tables: all mate scores and histogram edges, ascending and ending in infinity; the lowest score within
        the gap of each; and the histogram bin of the scores just below each.
        """
        edges = torch.cat([self._bin_bounds[1:-1], self._mate_scores]).sort().values
        return edges, edges - self._config.edges.gap, torch.searchsorted(self._bin_bounds, edges) - 1

    def _compute_top_k_cutoff_bounds(self, estimates: TileEstimates, probe_indices: Tensor) -> tuple[Tensor, Tensor]:
        """Return lower bounds, from `estimates` alone, on each probe's nearest-candidate cutoff and on the top-pair
        cutoff.
        """
        lower_bounds = estimates.scores - estimates.tolerances
        pooled_lower_bounds = lower_bounds.where(self._is_pooled[probe_indices], -torch.inf).reshape(-1)
        return _find_kth_largest(lower_bounds, self._config.nearest_count), _find_kth_largest(
            pooled_lower_bounds, MAX_TOP_PAIRS + 1
        )

    def _compute_sort_keys(self, probe_indices: Tensor, scores: Tensor) -> Tensor:
        """Return integer keys that order (probe, score) among the mates, so that one binary search covers all
        probes.
        """
        return probe_indices * (self._mate_count + 1) + torch.searchsorted(self._sorted_mate_scores, scores)

    def _compute_above_counts(self, counts: DeviceCounts) -> Tensor:
        """Sum `exclusive_above_counts` from each mate to its probe's last mate."""
        preceding_counts = counts.exclusive_above_counts.cumsum(0) - counts.exclusive_above_counts
        return preceding_counts[self._mate_starts[self._mate_probe_indices + 1]] - preceding_counts[:-1]

    def _find_lowest_mate_scores(self, mate_scores: Tensor) -> Tensor:
        lowest_scores = mate_scores.new_full((len(self._config.is_pooled),), torch.inf)
        return lowest_scores.scatter_reduce_(0, self._mate_probe_indices, mate_scores, "amin")[
            : len(self._probe_indices)
        ]

    def _update_ranks(
        self,
        counts: DeviceCounts,
        candidates: TileCandidates,
        probe_indices: Tensor,
        row_indices: Tensor,
        scores: Tensor,
    ) -> DeviceCounts:
        if not self._mate_count or not len(scores):
            return counts
        # The lowest mate that the score does not exceed.
        next_mate_indices = torch.searchsorted(self._mate_keys, self._compute_sort_keys(probe_indices, scores))
        is_tie = (next_mate_indices < self._mate_starts[probe_indices + 1]) & (
            self._mate_scores[next_mate_indices] == scores
        )
        exceeds_mate = next_mate_indices > self._mate_starts[probe_indices]
        exceeded_mate_indices = (next_mate_indices - 1).clamp_min_(0)
        counts = counts._replace(
            exclusive_above_counts=counts.exclusive_above_counts.index_add(
                0, exceeded_mate_indices, exceeds_mate.long()
            ),
            tie_counts=counts.tie_counts.index_add(0, next_mate_indices, is_tie.long()),
        )
        if candidates.priorities is None:
            return counts
        outranked_mate_indices, outranks_mate = exceeded_mate_indices, exceeds_mate
        if not self._config.mate_wins_ties:
            outranked_mate_indices, outranks_mate = (
                next_mate_indices.where(is_tie, exceeded_mate_indices),
                exceeds_mate | is_tie,
            )
        priorities = candidates.priorities[row_indices].where(outranks_mate, NO_PRIORITY_INT64)
        return counts._replace(
            min_priorities=counts.min_priorities.scatter_reduce(0, outranked_mate_indices, priorities, "amin")
        )

    def _propagate_priorities(self, priorities: Array) -> Array:
        """Propagate each mate's minimum priority to its probe's lower mates, which the same impostor outranks."""
        if not self._config.tracks_priorities:
            return np.empty(0, np.uint64)
        mates = self._config.mates
        mate_probe_indices = np.repeat(np.arange(len(mates.starts) - 1, dtype=np.int32), np.diff(mates.starts))
        min_priorities = priorities.copy()
        has_priority = priorities != np.uint64(NO_PRIORITY_INT64) ^ SIGN_BIT
        update_min_priorities_from_pairs(
            mates,
            False,
            mate_probe_indices[has_priority],
            priorities[has_priority],
            mates.scores[has_priority],
            min_priorities,
        )
        return min_priorities

    def _update_nearest(
        self, counts: DeviceCounts, probe_indices: Tensor, positions: Tensor, scores: Tensor
    ) -> DeviceCounts:
        """Sort old and new entries by probe, descending score and descending position; keep `nearest_count` per
        probe.
        """
        column_indices = torch.arange(self._config.nearest_count, device=probe_indices.device)
        probe_indices = torch.cat(
            [self._probe_indices[:, None].expand(-1, len(column_indices)).reshape(-1), probe_indices]
        )
        positions = torch.cat([counts.nearest_positions.reshape(-1), positions])
        scores = torch.cat([counts.nearest_scores.reshape(-1), scores])
        order = positions.int().argsort(descending=True)
        order = order[scores[order].argsort(descending=True, stable=True)]
        sorted_probes, probe_sort_order = probe_indices[order].int().sort(stable=True)
        starts = torch.searchsorted(sorted_probes, self._probe_indices.int())
        best_indices = order[probe_sort_order[starts[:, None] + column_indices]]
        return counts._replace(nearest_scores=scores[best_indices], nearest_positions=positions[best_indices])

    def _update_histogram(
        self, counts: DeviceCounts, probe_indices: Tensor, scores: Tensor, is_pooled: Tensor
    ) -> DeviceCounts:
        bin_indices = torch.searchsorted(self._bin_bounds, scores, right=True) - 1
        is_in_gap = is_pooled & (scores >= self._bin_bounds[bin_indices + 1] - self._config.edges.gap)
        # A floating-point maximum is a compare-and-swap loop, so excluded pairs are spread over all bins.
        spread_bin_indices = torch.arange(len(bin_indices), device=bin_indices.device) % len(counts.bin_maxima)
        bin_maxima = counts.bin_maxima.scatter_reduce(
            0, bin_indices.where(is_in_gap, spread_bin_indices), scores.where(is_in_gap, -torch.inf), "amax"
        )
        counts = counts._replace(bin_maxima=bin_maxima)
        return self._add_to_bins(
            counts, probe_indices, bin_indices, scores == self._bin_bounds[bin_indices], is_pooled.long()
        )

    def _add_to_bins(
        self,
        counts: DeviceCounts,
        probe_indices: Tensor,
        bin_indices: Tensor,
        is_on_edge: Tensor | int,
        weights: Tensor,
    ) -> DeviceCounts:
        probe_bin_indices = self._probe_bin_by_bin[bin_indices].add_(probe_indices * self._probe_bin_count)
        return counts._replace(
            bin_counts=counts.bin_counts.index_add(
                0, (2 * bin_indices).add_(is_on_edge).reshape(-1), weights.reshape(-1)
            ),
            probe_bin_counts=counts.probe_bin_counts.index_add(0, probe_bin_indices.reshape(-1), weights.reshape(-1)),
        )

    def _update_top_pairs(
        self, counts: DeviceCounts, probe_indices: Tensor, positions: Tensor, scores: Tensor
    ) -> DeviceCounts:
        top_scores, indices = torch.cat([counts.top_scores, scores]).topk(len(counts.top_scores), sorted=False)
        return counts._replace(
            top_scores=top_scores,
            top_probes=torch.cat([counts.top_probes, probe_indices])[indices],
            top_positions=torch.cat([counts.top_positions, positions])[indices],
        )
