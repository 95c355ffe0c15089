"""The DET curve of the pairs within one group of labelled images."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from megabench.arrays import Array
from megabench.metrics.groups import GENUINE, IMPOSTOR, choose_curve_thresholds, count_scores_at_or_above
from megabench.metrics.ranks import ScoredImagePairs
from megabench.scoring.executor import ShardExecutor
from megabench.scoring.pairwise import FeatureScorer
from megabench.scoring.requests import ScoringMode
from megabench.scoring.threshold_search import GroupCountWorkload, ImagePairs, ScoreInterval
from megabench.tuning import get_tuning

MAX_EXHAUSTIVE_PAIRS = 5_000_000  # under a second of scoring; a larger group's curve ends near LARGE_GROUP_MAX_FAR
LARGE_GROUP_MAX_FAR = 1e-3
GENUINE_SAMPLE_SIZE = 20_000


class CurveConfig(NamedTuple):
    identity: Array  # of each image
    thresholds: Array  # descending

    @property
    def interval(self) -> ScoreInterval:
        """The scores that the workload must not prune."""
        return ScoreInterval(float(self.thresholds[-1]), np.inf)


@dataclass
class CurveCounts:
    accept_counts: Array  # (2, thresholds); the rows are GENUINE and IMPOSTOR

    def to_arrays(self) -> list[Array]:
        return [self.accept_counts]

    @staticmethod
    def from_arrays(arrays: list[Array]) -> CurveCounts:
        return CurveCounts(*arrays)


class CurveAccumulator:
    def __init__(self, config: CurveConfig) -> None:
        self.config = config
        self.counts = CurveCounts(np.zeros((2, len(config.thresholds)), np.int64))

    def export_counts(self) -> CurveCounts:
        return self.counts

    def compute_pruning_bounds(self) -> None:
        """Return None, because this accumulator has no pruning bounds."""

    def update_pairs(self, pairs: ScoredImagePairs) -> None:
        identity, thresholds = self.config
        is_genuine = identity[pairs.probe] == identity[pairs.enrolled]
        self.counts.accept_counts[GENUINE] += count_scores_at_or_above(pairs.score[is_genuine], thresholds)
        self.counts.accept_counts[IMPOSTOR] += count_scores_at_or_above(pairs.score[~is_genuine], thresholds)

    def merge_counts(self, other: CurveCounts) -> None:
        self.counts.accept_counts += other.accept_counts


class CurveWorkload(GroupCountWorkload):
    title = "Group curves"

    def create_accumulator(self, config: CurveConfig, bounds: None) -> CurveAccumulator:  # type: ignore[override]
        return CurveAccumulator(config)


def count_curve_accepts(
    pairs: ImagePairs, identity: Array, executor: ShardExecutor, requested_engine: str
) -> tuple[Array, Array]:
    """Return descending thresholds, chosen from samples, and the exact number of accepted `pairs` of each type."""
    genuine_scores = _sample_genuine_scores(pairs, identity)
    mode = ScoringMode.EXHAUSTIVE
    if len(pairs) > MAX_EXHAUSTIVE_PAIRS and len(impostor_scores := pairs.sample_impostor_scores(identity)):
        cutoff = np.quantile(impostor_scores, 1 - LARGE_GROUP_MAX_FAR)
        genuine_scores = np.maximum(genuine_scores, cutoff)
        is_filter_selective = np.mean(impostor_scores >= cutoff) <= get_tuning().max_filter_pass_fraction
        if is_filter_selective and isinstance(pairs.pair_scorer, FeatureScorer):
            mode = ScoringMode.FILTERED
    accumulator = CurveAccumulator(CurveConfig(identity, choose_curve_thresholds(genuine_scores)))
    if len(genuine_scores):
        workload = CurveWorkload(pairs, mode, requested_engine)
        if executor.workers.is_local:
            workload.resolve_engine()
        executor.run_workload(workload, [accumulator], None)
    return accumulator.config.thresholds, accumulator.counts.accept_counts


def _sample_genuine_scores(pairs: ImagePairs, identity: Array) -> Array:
    """Return the finite scores of up to GENUINE_SAMPLE_SIZE evenly spaced genuine pairs."""
    enrolled = pairs.enrolled[np.argsort(identity[pairs.enrolled], kind="stable")]
    starts, ends = (np.searchsorted(identity[enrolled], identity[pairs.probes], side) for side in ("left", "right"))
    offsets = np.r_[0, np.cumsum(ends - starts)]
    pair_indices = np.linspace(0, offsets[-1], min(offsets[-1], GENUINE_SAMPLE_SIZE), endpoint=False).astype(np.int64)
    probe_indices = np.searchsorted(offsets, pair_indices, "right") - 1
    probes = pairs.probes[probe_indices]
    mates = enrolled[starts[probe_indices] + pair_indices - offsets[probe_indices]]
    is_pair = probes != mates
    scores = pairs.pair_scorer.score_pairs(probes[is_pair], mates[is_pair])
    return scores[np.isfinite(scores)]
