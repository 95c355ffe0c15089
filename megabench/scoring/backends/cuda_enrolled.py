"""Complete curves of labelled images: an `EnrolledWorkload` whose tiles are counted on a PyTorch device.

An identity's exact score is within the tolerance of the maximum of its images' estimates. If that maximum is too close
to an edge or cutoff, all the identity's images are rescored.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megabench.arrays import Array
from megabench.scoring.accumulator import AccumulatorConfig, Counts, PruningBounds
from megabench.scoring.backends.cuda_counts import DeviceCounter, DeviceCounts, TileCandidates, TileEstimates
from megabench.scoring.backends.cuda_device import Device
from megabench.scoring.backends.cuda_filter import MAX_BATCH_PAIRS
from megabench.scoring.backends.cuda_scorer import DeviceScorer, upload_block
from megabench.scoring.backends.selection import select_engine
from megabench.scoring.enrolled_workload import BlockLayout, EnrolledWorkload
from megabench.scoring.executor import ReadReport, Span
from megabench.scoring.pairwise import FeatureScorer
from megabench.scoring.requests import CandidateMode, Enrolment
from megabench.scoring.scorer import FeatureBlock

TILE_SIDE_FACTOR = 5  # relative to a CPU tile, which is so small that kernel launches would dominate its time


@dataclass
class _RequestAccumulator:
    device: Device
    counter: DeviceCounter
    counts: DeviceCounts

    def export_counts(self) -> Counts:
        return self.device.run_function(self.counter.export_counts, self.counts)


class CudaEnrolledWorkload(EnrolledWorkload):
    engine_name = "cuda"
    pair_scorer: FeatureScorer

    def __init__(self, layout: BlockLayout, pair_scorer: FeatureScorer, device_name: str | None) -> None:
        """Create the workload. `device_name` is None for a cluster, where each worker selects its own GPU."""
        tile_side = TILE_SIDE_FACTOR * layout.tile_side
        super().__init__(
            BlockLayout(layout.identity, layout.probe_enrolments, pair_scorer.is_symmetric, tile_side), pair_scorer
        )
        if device_name is not None:
            self._device = Device(device_name)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._device = Device(str(select_engine("cuda").device))

    def create_accumulator(self, config: AccumulatorConfig, bounds: PruningBounds) -> Any:
        counter = self._device.run_function(DeviceCounter, config, bounds, len(config.is_pooled), self._device)
        return _RequestAccumulator(self._device, counter, self._device.run_function(counter.create_counts))

    def accumulate_shard(self, shard: Span, accumulators: list[Any], report: ReadReport) -> Iterator[None]:
        for tile_index in range(*shard):
            block_column_index = int(np.searchsorted(self.first_tile_indices, tile_index, "right")) - 1
            block_row_index = tile_index - int(self.first_tile_indices[block_column_index])
            row_images = self.layout.probe_blocks.get_image_rows(block_row_index, block_row_index + 1)
            column_images = self.layout.enrolled_blocks.get_image_rows(block_column_index, block_column_index + 1)
            includes_transpose = self.layout.is_triangular and block_row_index != block_column_index
            for probe_indices, enrolled_indices in (
                [(row_images, column_images), (column_images, row_images)]
                if includes_transpose
                else [(row_images, column_images)]
            ):
                blocks = (
                    self.pair_scorer.probe_side.take(probe_indices),
                    self.pair_scorer.enrolled_side.take(enrolled_indices),
                )
                counts_by_request = self._device.run_function(
                    self._add_blocks, accumulators, probe_indices, enrolled_indices, *blocks
                )
                for accumulator, counts in zip(accumulators, counts_by_request, strict=True):
                    accumulator.counts = counts
                yield

    def _add_blocks(
        self,
        accumulators: list[_RequestAccumulator],
        probe_indices: Array,
        enrolled_indices: Array,
        probe_block: FeatureBlock,
        enrolled_block: FeatureBlock,
    ) -> list[DeviceCounts]:
        """Return each request's updated counts. No state changes, so the call can be retried with smaller strips."""
        counts_by_request = [accumulator.counts for accumulator in accumulators]
        device_block = upload_block(enrolled_block, self._device)
        strip_size = self._device.scale_size_limit(MAX_BATCH_PAIRS // len(enrolled_indices))
        for start in range(0, len(probe_indices), strip_size):
            probe_slice = slice(start, start + strip_size)
            scorer = DeviceScorer(probe_block.take(probe_slice), self.pair_scorer.metric, self._device)
            estimates = TileEstimates(*scorer.estimate_scores(device_block), partial(scorer.score_pairs, device_block))
            for request_index, (probe_mask, enrolment) in enumerate(self.layout.probe_enrolments):
                if reduced_tile := self._reduce_tile(
                    probe_indices[probe_slice], enrolled_indices, estimates, probe_mask, enrolment
                ):
                    counts_by_request[request_index] = accumulators[request_index].counter.add_tile(
                        counts_by_request[request_index], *reduced_tile
                    )
        return counts_by_request

    def _reduce_tile(
        self,
        probe_indices: Array,
        enrolled_indices: Array,
        estimates: TileEstimates,
        probe_mask: Array,
        enrolment: Enrolment,
    ) -> tuple[TileCandidates, TileEstimates, Tensor] | None:
        """Reduce `estimates`, of shape (enrolled, probes), to one request's pairs, as `BlockLayout.reduce_tile`
        does.
        """
        upload, shuffled_identity = self._device.upload_array, self.layout.shuffled_identity
        is_unordered = enrolment.mode is CandidateMode.UNORDERED_PAIRS
        row_mask, column_mask = enrolment.image_mask[enrolled_indices], probe_mask[probe_indices]
        probe_indices, enrolled_indices = probe_indices[column_mask], enrolled_indices[row_mask]
        if (
            not len(probe_indices)
            or not len(enrolled_indices)
            or (is_unordered and shuffled_identity[probe_indices[0]] >= shuffled_identity[enrolled_indices[-1]])
        ):
            return None

        row_indices, column_indices = upload(np.flatnonzero(row_mask)), upload(np.flatnonzero(column_mask))
        compare = torch.ge if is_unordered else torch.eq
        is_ignored = compare(
            upload(shuffled_identity[probe_indices]), upload(shuffled_identity[enrolled_indices])[:, None]
        )
        scores = estimates.scores[row_indices[:, None], column_indices].masked_fill_(is_ignored, -torch.inf)
        reduced_estimates = TileEstimates(
            scores,
            estimates.tolerances[column_indices],
            lambda i, j: estimates.score_pairs(column_indices[i], row_indices[j]),
        )
        positions = enrolled_indices
        if enrolment.mode is CandidateMode.IDENTITIES:
            identities = self.layout.identity[enrolled_indices]
            identity_starts = np.flatnonzero(np.diff(identities, prepend=-1))
            reduced_estimates = _reduce_to_identity_maxima(
                reduced_estimates, upload(np.append(identity_starts, len(enrolled_indices)))
            )
            positions = identities[identity_starts]
        return TileCandidates(upload(positions).long(), None), reduced_estimates, upload(probe_indices).long()


def _reduce_to_identity_maxima(estimates: TileEstimates, identity_starts: Tensor) -> TileEstimates:
    """Return `estimates` with one row per identity n: the maximum of rows identity_starts[n]:identity_starts[n + 1]."""
    image_counts = identity_starts.diff()

    def score_identities(column_indices: Tensor, identity_indices: Tensor) -> Tensor:
        pair_image_counts = image_counts[identity_indices]
        pair_indices = torch.repeat_interleave(pair_image_counts)
        row_offsets = identity_starts[identity_indices] - (pair_image_counts.cumsum(0) - pair_image_counts)
        row_indices = row_offsets[pair_indices] + torch.arange(len(pair_indices), device=identity_starts.device)
        scores = estimates.score_pairs(column_indices[pair_indices], row_indices)
        return scores.new_full((len(column_indices),), -torch.inf).scatter_reduce_(0, pair_indices, scores, "amax")

    row_identities = torch.repeat_interleave(image_counts, output_size=len(estimates.scores))
    maxima = estimates.scores.new_full((len(image_counts), estimates.scores.shape[1]), -torch.inf)
    maxima.scatter_reduce_(0, row_identities[:, None].expand_as(estimates.scores), estimates.scores, "amax")
    return TileEstimates(maxima, estimates.tolerances, score_identities)
