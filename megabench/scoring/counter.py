"""The impostor counter, which counts scores against enrolled images, against galleries, and by group."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cache, partial
from itertools import starmap

import numpy as np

from megabench.arrays import Array, compute_digest
from megabench.datasets.galleries import Gallery
from megabench.datasets.labelled import LabelledDataset
from megabench.errors import MegabenchError
from megabench.metrics.curves import (
    GRID_SAMPLE_SIZE,
    MAX_TABULATED_THRESHOLD_COUNT,
    NO_GRID,
    ThresholdGrid,
    choose_tabulated_threshold_count,
    create_grid,
)
from megabench.metrics.groups import Grouping
from megabench.metrics.ranks import NO_TRIALS
from megabench.scoring.accumulator import (
    AccumulatorConfig,
    ScoreAccumulator,
    create_histogram_edges,
    create_mate_scores,
)
from megabench.scoring.distractors import Distractors
from megabench.scoring.enrolled_workload import BlockLayout
from megabench.scoring.executor import ShardExecutor
from megabench.scoring.filtered_workload import FilteredWorkload, PairAccumulatorAdapter
from megabench.scoring.gallery_workload import GalleryCounts, ScoringProbes, count_gallery
from megabench.scoring.gpu_tasks import plan_exhaustive_pass
from megabench.scoring.pairwise import FeatureScorer, PairScorer
from megabench.scoring.requests import (
    EXHAUSTIVE_STRATEGY,
    CandidateMode,
    CountRequest,
    CountResult,
    CurveLimits,
    Enrolment,
    ScoringMode,
    ScoringStrategy,
    is_cutoff_sufficient,
    iterate_strategies,
)
from megabench.scoring.scorer import pack_columns, pack_rows, score_tile
from megabench.scoring.threshold_search import (
    GroupCountWorkload,
    ImagePairs,
    IntervalAccumulator,
    IntervalConfig,
    ScoreInterval,
    estimate_interval,
    find_threshold,
)
from megabench.scoring.trend import compute_trend
from megabench.tuning import get_tuning

# The sample that estimates a cutoff: enough pairs for thousands of them to be within FAR 1e-3, from enough distractors
# to be representative, and few enough to score in 50 ms.
CUTOFF_SAMPLE_PAIRS = 2_000_000
CUTOFF_SAMPLE_SIZE_RANGE = (512, 8192)
# For labelled images the sample is a square tile. Its exact scores cost under 1% of a large job.
ENROLLED_SAMPLING_DIVISOR = 64
ENROLLED_SAMPLE_SIDE_RANGE = (1024, 4096)
MIN_SAMPLED_FALSE_ACCEPTS = 32  # a sample cannot resolve fewer, so a lower FAR uses the cutoff of this count


@dataclass
class ImpostorCounter:
    """Counts impostor scores for the labelled `images`. `pair_scorer` gives the scores between those images."""

    images: LabelledDataset
    pair_scorer: PairScorer
    executor: ShardExecutor
    engine: str

    def count_enrolled(
        self, requests_and_enrolments: Sequence[tuple[CountRequest, Enrolment]], limits: CurveLimits | None = None
    ) -> list[CountResult]:
        """Count each request's probes against the enrolled images of other identities.

        Without `limits`, the curves are complete. With `limits`, a request that has no trials requires another request,
        with the same images, that has trials.
        """
        grid_request, enrolment = next(
            (
                request_and_enrolment
                for request_and_enrolment in requests_and_enrolments
                if request_and_enrolment[0].roc_trials is not None
            ),
            requests_and_enrolments[0],
        )
        curve_count = max(1, sum(request.roc_trials is not None for request, _ in requests_and_enrolments))
        grid = self._create_grid(
            grid_request,
            enrolment.image_mask,
            choose_tabulated_threshold_count(curve_count * len(grid_request.probe_mask)),
        )
        probe_enrolments = [(request.probe_mask, enrolment) for request, enrolment in requests_and_enrolments]
        configs = [_create_config(request, grid) for request, _ in requests_and_enrolments]
        if limits:
            configs = [replace(config, max_rank=limits.max_rank) for config in configs]
        layout = BlockLayout(
            self.images.identity, probe_enrolments, self.pair_scorer.is_symmetric, get_tuning().tile_side
        )
        impostor_counts = [layout.count_candidates(*probe_enrolment) for probe_enrolment in probe_enrolments]

        count_requests = [request for request, _ in requests_and_enrolments]
        for cutoffs in self._iterate_enrolled_cutoffs(layout, count_requests, limits):
            accumulators = self._run_enrolled_pass(layout, count_requests, configs, cutoffs)
            if all(
                is_cutoff_sufficient(
                    accumulator, request, limits, int(request_impostor_counts[request.is_pooled].sum())
                )
                for accumulator, request, request_impostor_counts in zip(
                    accumulators, count_requests, impostor_counts, strict=True
                )
            ):
                break
        return [
            CountResult(request, grid, accumulator, request_impostor_counts, self._create_key_lookup(enrolment), limits)
            for (request, enrolment), accumulator, request_impostor_counts in zip(
                requests_and_enrolments, accumulators, impostor_counts, strict=True
            )
        ]

    def count_galleries(
        self,
        request: CountRequest,
        distractors: Distractors,
        limits: CurveLimits | None,
        enrolled_result: CountResult | None = None,
    ) -> Iterator[tuple[Gallery, int, CountResult]]:
        """Yield each gallery, its number of usable distractors, and its result. A small gallery's curves are complete.

        `enrolled_result` is a result for the same request, whose candidates are added to each gallery's.
        """
        assert isinstance(self.pair_scorer, FeatureScorer)
        grid = (
            enrolled_result.grid
            if enrolled_result
            else self._create_grid(request, request.probe_mask, MAX_TABULATED_THRESHOLD_COUNT)
        )
        config = enrolled_result.accumulator.config if enrolled_result else _create_config(request, grid)
        config = replace(config, max_rank=limits.max_rank) if limits else config
        probes = self.pair_scorer.probe_side.take(slice(np.flatnonzero(request.probe_mask)[-1] + 1))
        probe_set = ScoringProbes(probes, self.pair_scorer.metric, self.engine, len(distractors.galleries[-1].images))
        get_sample = cache(partial(_compute_sample_scores, self.pair_scorer, request, distractors))

        previous_counts_by_set_number: dict[int, GalleryCounts] = {}  # the counts of each set's previous gallery
        for gallery in distractors.galleries:
            is_limited = len(gallery.images) > get_tuning().max_full_curve_gallery_size or (
                enrolled_result and enrolled_result.limits
            )
            gallery_limits = limits if is_limited else None
            for strategy in iterate_strategies(request, gallery_limits, len(gallery.images), get_sample):
                previous_counts = previous_counts_by_set_number.get(gallery.set_number)
                gallery_counts = count_gallery(
                    self.executor, probe_set, distractors, gallery, config, strategy, previous_counts
                )
                usable_count = distractors.count_remaining_distractors(gallery, gallery_counts.report)
                impostor_counts = np.where(request.probe_mask, usable_count, 0)
                result = CountResult(
                    request, grid, gallery_counts.accumulator, impostor_counts, gallery.images.get_names, gallery_limits
                )
                result = _merge_results(enrolled_result, result) if enrolled_result else result
                if is_cutoff_sufficient(
                    result.accumulator, request, gallery_limits, int(result.impostor_counts[request.is_pooled].sum())
                ):
                    break
            if not usable_count:
                raise MegabenchError(
                    f"None of the {len(gallery.images):,} distractors is usable. Increase --distractors."
                )
            if request.rank_trials is not None:
                enrolled_accumulator = enrolled_result.accumulator if enrolled_result else None
                result.trend = compute_trend(
                    self.executor, probe_set, distractors, gallery_counts, enrolled_accumulator
                )
            previous_counts_by_set_number[gallery.set_number] = gallery_counts
            distractors.reports.append(gallery_counts.report)
            yield gallery, usable_count, result

    def count_groups_at_threshold(self, pairs: ImagePairs, grouping: Grouping, threshold: float) -> list[Array]:
        """Return, for each attribute, the table of the pairs that `threshold` accepts."""
        sample_scores = pairs.sample_impostor_scores(grouping.identity)
        return self._count_pairs_in_interval(
            pairs, grouping, sample_scores, ScoreInterval.from_threshold(threshold)
        ).counts.count_tables

    def count_groups_within_budget(
        self, pairs: ImagePairs, grouping: Grouping, false_accept_budget: int, impostor_count: int
    ) -> tuple[float, list[Array]]:
        """Return the lowest threshold that accepts at most `false_accept_budget` impostor pairs, and its tables."""
        sample_scores = pairs.sample_impostor_scores(grouping.identity)
        count_pairs_in_interval = partial(self._count_pairs_in_interval, pairs, grouping, sample_scores)
        return find_threshold(
            count_pairs_in_interval,
            estimate_interval(sample_scores, false_accept_budget / impostor_count),
            false_accept_budget,
        )

    def _iterate_enrolled_cutoffs(
        self, layout: BlockLayout, requests: list[CountRequest], limits: CurveLimits | None
    ) -> Iterator[list[float] | None]:
        """Yield successively lower cutoffs, one for each request, and finally None for exhaustive scoring."""
        if limits and isinstance(self.pair_scorer, FeatureScorer):
            image_count = len(layout.enrolled_blocks.image_rows)
            sample_side = int(np.clip(image_count // ENROLLED_SAMPLING_DIVISOR, *ENROLLED_SAMPLE_SIDE_RANGE))
            get_samples = cache(partial(layout.sample_scores, self.pair_scorer, sample_side))

            def iterate_request_strategies(request_index: int, request: CountRequest) -> Iterator[ScoringStrategy]:
                sample = np.empty(0) if request.roc_trials is None else get_samples()[request_index]
                max_far = max(limits.max_far, Decimal(MIN_SAMPLED_FALSE_ACCEPTS) / max(sample.size, 1))
                return iterate_strategies(request, replace(limits, max_far=max_far), image_count, lambda: sample)

            for strategies in zip(*starmap(iterate_request_strategies, enumerate(requests)), strict=False):
                if EXHAUSTIVE_STRATEGY in strategies:
                    break
                yield [strategy.cutoff for strategy in strategies]
        yield None

    def _run_enrolled_pass(
        self,
        layout: BlockLayout,
        requests: list[CountRequest],
        configs: list[AccumulatorConfig],
        cutoffs: list[float] | None,
    ) -> list[ScoreAccumulator]:
        pair_count = len(layout.probe_blocks.image_rows) * len(layout.enrolled_blocks.image_rows)
        masks = [
            mask for probe_mask, enrolment in layout.probe_enrolments for mask in (probe_mask, enrolment.image_mask)
        ]
        digest = compute_digest(layout.tile_side, get_tuning().max_strip_rows, cutoffs, *masks)
        checkpoint_name = f"enrolled-{digest}" if pair_count > get_tuning().min_checkpoint_size ** 2 else None
        if cutoffs is None:
            accumulators = list(map(ScoreAccumulator, configs))
            executor, exhaustive_workload = plan_exhaustive_pass(self.executor, layout, self.pair_scorer, self.engine)
            executor.run_workload(
                exhaustive_workload,
                accumulators,
                checkpoint_name and f"{checkpoint_name}-{exhaustive_workload.layout.tile_side}",
            )
            return accumulators

        assert isinstance(self.pair_scorer, FeatureScorer)
        accumulators = [
            ScoreAccumulator(replace(config, cutoff=cutoff)) for config, cutoff in zip(configs, cutoffs, strict=True)
        ]
        # Smaller blocks shorten the first stage, which is exhaustive.
        layout = BlockLayout(
            layout.identity, layout.probe_enrolments, self.pair_scorer.is_symmetric, max(1, layout.tile_side // 3)
        )
        workload = FilteredWorkload(layout, self.pair_scorer, requests, accumulators, self.engine)
        if self.executor.workers.is_local:
            workload.tile_filter.resolve_engine()
        self.executor.run_workload(
            workload, list(map(PairAccumulatorAdapter, accumulators)), checkpoint_name, workload.stage_ends
        )
        return accumulators

    def _count_pairs_in_interval(
        self, pairs: ImagePairs, grouping: Grouping, sample_scores: Array, interval: ScoreInterval
    ) -> IntervalAccumulator:
        would_filter_pass_too_many = np.count_nonzero(
            sample_scores >= interval.low
        ) > get_tuning().max_filter_pass_fraction * len(sample_scores)
        is_filtered = isinstance(self.pair_scorer, FeatureScorer) and not would_filter_pass_too_many
        workload = GroupCountWorkload(
            pairs, ScoringMode.FILTERED if is_filtered else ScoringMode.EXHAUSTIVE, self.engine
        )
        if self.executor.workers.is_local:
            workload.resolve_engine()
        accumulator = IntervalAccumulator(IntervalConfig(grouping, interval))
        needs_checkpoint = len(pairs) > get_tuning().min_checkpoint_size ** 2
        self.executor.run_workload(
            workload,
            [accumulator],
            f"groups-{compute_digest(workload.tile_side, interval)}" if needs_checkpoint else None,
        )
        return accumulator

    def _create_grid(self, request: CountRequest, enrolled_mask: Array, tabulated_count: int) -> ThresholdGrid:
        """Create the threshold grid from a small sample of pairs, which estimates the range of the scores."""
        if request.roc_trials is None:
            return NO_GRID
        rng = np.random.default_rng(0)
        order = self.pair_scorer.get_arbitrary_order()
        probe_indices = rng.choice(order[request.probe_mask[order]], GRID_SAMPLE_SIZE)
        enrolled_indices = rng.choice(order[enrolled_mask[order]], GRID_SAMPLE_SIZE)
        sample_scores = self.pair_scorer.score_pairs(probe_indices, enrolled_indices)[probe_indices != enrolled_indices]
        return create_grid(sample_scores, request.roc_trials.score, request.threshold, tabulated_count)

    def _create_key_lookup(self, enrolment: Enrolment) -> Callable[[Array], list[str]]:
        is_per_identity = enrolment.mode is CandidateMode.IDENTITIES
        names = sorted(set(self.images.labels)) if is_per_identity else self.images.names
        return lambda positions: [names[position] for position in positions.tolist()]


def _create_config(request: CountRequest, grid: ThresholdGrid) -> AccumulatorConfig:
    trials = request.rank_trials or NO_TRIALS
    genuine_pairs = request.roc_trials or NO_TRIALS
    mates, mate_indices = create_mate_scores(trials.probe, trials.score, len(request.probe_mask))
    grid = grid if request.roc_trials else NO_GRID
    edges = create_histogram_edges(genuine_pairs.score, grid.tabulated_thresholds, grid.thresholds)
    return AccumulatorConfig(
        mates, mate_indices, edges, request.is_pooled, request.nearest_count, mate_wins_ties=request.mate_wins_ties
    )


def _compute_sample_scores(pair_scorer: FeatureScorer, request: CountRequest, distractors: Distractors) -> Array:
    """Return the pooled probes' scores with a sample of the largest gallery, which is reused for all sizes."""
    probe_indices = np.flatnonzero(request.is_pooled)
    sample = distractors.read_sample(int(np.clip(CUTOFF_SAMPLE_PAIRS // len(probe_indices), *CUTOFF_SAMPLE_SIZE_RANGE)))
    if sample is None:
        return np.empty((0, 0))
    return score_tile(pair_scorer.metric, pack_rows(pair_scorer.probe_side.take(probe_indices)), pack_columns(sample))


def _merge_results(enrolled_result: CountResult, distractor_result: CountResult) -> CountResult:
    """Merge `enrolled_result` and `distractor_result`. The distractors' positions follow all the labelled images'."""
    first_distractor_position = len(enrolled_result.impostor_counts)
    config = distractor_result.accumulator.config
    accumulator = ScoreAccumulator(
        replace(config, cutoff=max(config.cutoff, enrolled_result.accumulator.config.cutoff))
    )
    accumulator.merge_counts(enrolled_result.accumulator.counts)
    accumulator.merge_counts(
        distractor_result.accumulator.counts.map_positions(lambda positions: positions + first_distractor_position)
    )

    def get_candidate_keys(positions: Array) -> list[str]:
        """Return the keys of the candidates at `positions`, which must be ascending."""
        return enrolled_result.get_candidate_keys(
            positions[positions < first_distractor_position]
        ) + distractor_result.get_candidate_keys(
            positions[positions >= first_distractor_position] - first_distractor_position
        )

    return replace(
        distractor_result,
        accumulator=accumulator,
        impostor_counts=enrolled_result.impostor_counts + distractor_result.impostor_counts,
        get_candidate_keys=get_candidate_keys,
    )
