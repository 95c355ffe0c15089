"""Ranks and the CMC. A rank beyond `max_rank` is stored as max_rank + 1, and a failed trial's as FAILED_RANK."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from megabench.arrays import Array

FAILED_RANK = np.iinfo(np.int32).max

NO_NEIGHBOUR = -1  # fills the result of a FAISS search that returns too few neighbours

REPORTED_SIZE_MULTIPLES = (1, 2, 5)  # of each power of ten: nearly even steps on a logarithmic axis


@dataclass
class ScoredImagePairs:
    """Genuine or impostor pairs with their scores. `probe` and `enrolled` are rows of one table of images."""

    probe: Array
    enrolled: Array
    score: Array  # -inf if either image failed

    @cached_property
    def descending_order(self) -> Array:
        return np.argsort(-self.score)

    def take(self, selection: Array | slice) -> ScoredImagePairs:
        return ScoredImagePairs(self.probe[selection], self.enrolled[selection], self.score[selection])

    @staticmethod
    def concatenate(chunks: list[ScoredImagePairs]) -> ScoredImagePairs:
        return ScoredImagePairs(
            np.concatenate([chunk.probe for chunk in chunks]),
            np.concatenate([chunk.enrolled for chunk in chunks]),
            np.concatenate([chunk.score for chunk in chunks]),
        )


NO_TRIALS = ScoredImagePairs(np.empty(0, np.int32), np.empty(0, np.int32), np.empty(0))


@dataclass
class Ranking:
    trials: ScoredImagePairs
    rank: Array
    tie_counts: Array  # impostors whose score equals the mate's; 0 beyond `max_rank`
    max_rank: int  # ranks up to this are exact
    candidate_count: int  # the maximum number of impostors that a trial is compared with

    @property
    def is_complete(self) -> bool:
        return self.max_rank > self.candidate_count

    def is_measured(self, rank: int) -> bool:
        return self.is_complete or rank <= self.max_rank

    def get_hit_mask(self, rank: int) -> Array:
        return self.rank <= min(rank, self.max_rank)

    def compute_cmc(self) -> tuple[Array, Array]:
        """Return the ranks at which the CMC rises, including 1 and `max_rank`, and the cumulative hit count at each."""
        ranks, counts = np.unique(np.r_[1, self.rank[self.rank <= self.max_rank], self.max_rank], return_counts=True)
        counts[0] -= 1
        counts[-1] -= 1
        return ranks, np.cumsum(counts)


class NonMatedSearches(NamedTuple):
    """Searches whose identity is not enrolled: each one's probe, and its top score."""

    probe: Array
    score: Array


@dataclass
class NearestCandidates:
    """Each probe's best impostor candidates, best first. An empty slot has position -1."""

    score: Array
    position: Array
    key: Array  # dtype object
    searched_mask: Array  # which probes made a search

    def get_non_mated_searches(self) -> NonMatedSearches:
        """Return each probe's search with its own identity excluded."""
        probes = np.flatnonzero(self.searched_mask)
        return NonMatedSearches(probes, self.score[probes, 0])


def create_ranking(
    trials: ScoredImagePairs,
    above_counts: Array,
    tie_counts: Array,
    max_rank: int,
    candidate_count: int,
    mate_wins_ties: bool = False,
) -> Ranking:
    """Compute ranks from the numbers of impostors that exceed each mate and that tie with it."""
    max_rank = min(max_rank, candidate_count + 1)
    preceding_counts = above_counts if mate_wins_ties else above_counts + tie_counts
    rank = np.minimum(1 + preceding_counts, max_rank + 1)
    rank[np.isneginf(trials.score)] = FAILED_RANK
    stored_tie_counts = np.where(above_counts < max_rank, tie_counts, 0)
    return Ranking(trials, rank.astype(np.int32), stored_tie_counts.astype(np.int32), max_rank, candidate_count)


def compute_complete_ranking(trials: ScoredImagePairs, impostor_scores: Array, mate_wins_ties: bool = False) -> Ranking:
    """Return the complete ranking. `impostor_scores` has a row for each probe, in which -inf is ignored."""
    above_counts = np.zeros(len(trials.score), np.int64)
    tie_counts = np.zeros_like(above_counts)
    trial_order = np.argsort(trials.probe, kind="stable")
    probes, start_indices = np.unique(trials.probe[trial_order], return_index=True)
    for probe, trial_indices in zip(probes, np.split(trial_order, start_indices)[1:], strict=True):
        sorted_scores = np.sort(impostor_scores[probe])
        at_or_below_counts = np.searchsorted(sorted_scores, trials.score[trial_indices], "right")
        above_counts[trial_indices] = len(sorted_scores) - at_or_below_counts
        tie_counts[trial_indices] = at_or_below_counts - np.searchsorted(sorted_scores, trials.score[trial_indices])
    tie_counts[np.isneginf(trials.score)] = 0
    candidate_count = int(np.isfinite(impostor_scores).sum(axis=1).max(initial=0))
    return create_ranking(trials, above_counts, tie_counts, candidate_count + 1, candidate_count, mate_wins_ties)


@dataclass(kw_only=True)
class IndexSearch:
    """The ranks from one approximate FAISS index, and its memory use and speed."""

    factory: str
    parameters: str  # such as nprobe=8
    vector_count: int
    bytes_per_vector: float
    fixed_bytes: int  # of centroids and other tables
    training_count: int
    recommended_training_count: int  # 0 unless FAISS recommends more than `training_count`
    neighbour_count: int  # requested in each search
    search_count: int
    same_top_1_count: int  # the searches whose first neighbour is the exact search's best match
    queries_per_second: float
    thread_count: int
    max_rank: int
    rank: Array  # of each of the exact ranking's trials; FAILED_RANK for a miss

    @property
    def name(self) -> str:
        """The index's name, in the syntax of --index."""
        return f"{self.factory},{self.parameters}" if self.parameters else self.factory

    def to_json(self) -> dict[str, Any]:
        """Return all fields but `rank`, under the keys that result files store. These keys never change."""
        return {
            "factory": self.factory,
            "parameters": self.parameters,
            "vectors": self.vector_count,
            "bytes_per_vector": self.bytes_per_vector,
            "fixed_bytes": self.fixed_bytes,
            "trained_on": self.training_count,
            "training_wanted": self.recommended_training_count,
            "neighbours": self.neighbour_count,
            "searches": self.search_count,
            "same_top_1_count": self.same_top_1_count,
            "queries_per_second": self.queries_per_second,
            "threads": self.thread_count,
            "depth": self.max_rank,
        }

    @classmethod
    def from_json(cls, record: dict[str, Any], rank: Array) -> Self:
        return cls(
            factory=record["factory"],
            parameters=record["parameters"],
            vector_count=record["vectors"],
            bytes_per_vector=record["bytes_per_vector"],
            fixed_bytes=record["fixed_bytes"],
            training_count=record["trained_on"],
            recommended_training_count=record["training_wanted"],
            neighbour_count=record["neighbours"],
            search_count=record["searches"],
            same_top_1_count=record["same_top_1_count"],
            queries_per_second=record["queries_per_second"],
            thread_count=record["threads"],
            max_rank=record["depth"],
            rank=rank,
        )


def count_required_neighbours(identity: Array, max_rank: int, by_identity: bool) -> int:
    """Return a neighbour count that always includes `max_rank` candidates besides the probe's identity.

    `identity` has an element for each enrolled image.
    """
    largest_image_counts = np.sort(np.bincount(identity))[::-1][: max_rank if by_identity else 1]
    return int(np.maximum(largest_image_counts, 1).sum()) + max_rank - len(largest_image_counts) + 1


def compute_neighbour_ranks(is_mate: Array, candidate_ids: Array, scores: Array, hashes: Array) -> Array:
    """Return each search's rank: 1 + the other candidates that precede its first mate or tie with it.

    The rank is FAILED_RANK if no neighbour is a mate. Each argument is (searches, neighbours), best first. A copy of
    the mate, identified by its hash, ties with it, although their float32 scores may differ in the last bit.
    """
    first_mate_indices = is_mate.argmax(axis=1)[:, None]
    is_tied = (scores == np.take_along_axis(scores, first_mate_indices, 1)) | (
        hashes == np.take_along_axis(hashes, first_mate_indices, 1)
    )
    is_up_to_last_tie = np.logical_or.accumulate(is_tied[:, ::-1], axis=1)[:, ::-1]
    preceding_candidate_ids = np.sort(np.where(is_up_to_last_tie & ~is_mate, candidate_ids, NO_NEIGHBOUR), axis=1)
    distinct_counts = np.count_nonzero(np.diff(preceding_candidate_ids, axis=1, prepend=NO_NEIGHBOUR), axis=1)
    return np.where(is_mate.any(axis=1), 1 + distinct_counts, FAILED_RANK)


@dataclass
class Trend:
    """The rank-1 outcome of each trial as a function of the gallery size.

    `first_miss_size` (int32, one per trial) is the smallest prefix of the drawn distractors at which the trial is not
    rank 1. It is 0 for a trial that misses with no distractors, and `gallery_size` + 1 for one that never misses. Sizes
    count the distractors as drawn, before noisy and failed ones are removed, as `--distractors` does.
    """

    gallery_size: int
    first_miss_size: Array

    def get_hit_mask(self, size: int) -> Array:
        """Return which trials have rank 1 among the first `size` distractors."""
        return self.first_miss_size > size

    def list_reported_sizes(self) -> list[int]:
        """Return 10, 20, 50, 100 and so on below `gallery_size`, followed by `gallery_size`."""
        exponents = range(1, len(str(self.gallery_size)))
        sizes = [multiple * 10**exponent for exponent in exponents for multiple in REPORTED_SIZE_MULTIPLES]
        return [*(size for size in sizes if size < self.gallery_size), self.gallery_size]
