"""The interfaces of a backend.

A backend works on one shard at a time: it counts blocks, and exports the counts once.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

from megabench.arrays import Array
from megabench.scoring.accumulator import AccumulatorConfig, Counts, PruningBounds
from megabench.scoring.scorer import FeatureBlock


class ScoredPairs(NamedTuple):
    """Pairs with their exact scores."""

    probe_indices: Array
    candidate_indices: Array  # of distractors within a block, or of enrolled images or identities
    scores: Array


class PairFinder(Protocol):
    """Finds candidate pairs between one set of probes and blocks of distractors. It is thread-safe."""

    name: str
    max_block_size: int  # the maximum number of distractors in a block

    def load_block(self, stored_features: Any) -> FeatureBlock:
        """Prepare `stored_features`, an array or a tensor, for `find_candidate_pairs`."""

    def find_candidate_pairs(
        self, block: FeatureBlock, cutoffs: Array, block_cutoffs: Array | None = None
    ) -> ScoredPairs:
        """Return, unordered, every pair whose score reaches its probe's cutoff, and some pairs just below it.

        With `block_cutoffs`, one for each row of `block`, a pair need reach only the lower of its two cutoffs.
        """


class Accumulator(Protocol):
    """Counts one shard of distractors against a backend's probes. One thread uses it."""

    def iterate_block_sizes(self) -> Iterator[int]:
        """Yield the number of distractors to read for each block. The iterator is infinite."""

    def load_block(self, stored_features: Any) -> FeatureBlock:
        """Prepare `stored_features`, an array or a tensor, for `update_block`."""

    def update_block(self, block: FeatureBlock, positions: Array, priorities: Array) -> None:
        """Count the distractors of `block`, given their gallery `positions` and draw `priorities`."""

    def export_counts(self) -> Counts:
        """Return the counts in host memory."""


class Backend(Protocol):
    """Holds the probes in the form that its engine needs. It is thread-safe."""

    @property
    def engine_name(self) -> str | None:
        """The engine's name, or None for exhaustive scoring on the CPU, which needs no engine."""

    def create_accumulator(self, config: AccumulatorConfig, bounds: PruningBounds) -> Accumulator: ...
