"""Closed-set identification: the fraction of trials within each rank, by exact search and through FAISS indexes."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from megabench.arrays import Array
from megabench.errors import format_list
from megabench.metrics.intervals import Estimate, Resampler, compute_interval, estimate_rank_rate
from megabench.metrics.ranks import IndexSearch, Ranking, ScoredImagePairs
from megabench.results.evaluation import Evaluation, Json, RunMetadata
from megabench.results.metric_values import (
    Metric,
    MetricRequest,
    MetricValue,
    Summary,
    format_count,
    format_count_of_total,
    omit_none,
)
from megabench.tabular import Table, format_percent, shorten_text

INDEX_TABLE_TITLE = "Through a FAISS index (approximate), %"
MAX_HEADLINE_INDEXES = 4
MAX_HEADLINE_RANKS = 3
MAX_INDEX_NAME_LENGTH = 36


def _estimate_rank_rate(resampler: Resampler, evaluation: Evaluation, rank: float) -> Estimate | None:
    return estimate_rank_rate(resampler, evaluation.ranking, int(rank)) if evaluation.ranking else None


RANK = Metric("rank", "Rank {}", compute_estimate=_estimate_rank_rate, headline_value_count=MAX_HEADLINE_RANKS)


class TrendPoint(NamedTuple):
    """The rank-1 rate against the first `size` distractors in draw order."""

    size: int
    rate: float
    interval: list[float] | None
    hits: int | None = None  # None for a mean over sets

    @property
    def is_power_of_ten(self) -> bool:
        return str(self.size).rstrip("0") == "1"

    def to_json(self) -> Json:
        return omit_none(distractors=self.size, hits=self.hits, rate=self.rate, interval=self.interval)


@dataclass
class IdentificationSummary(Summary):
    json_key = "identification"
    evaluation_field_name = "ranking"
    rank_values: list[MetricValue]
    # For a devkit result, `tie_count` is None, and so is `trial_count` if there is no matches file.
    trial_count: int | None = None
    tie_count: int | None = None
    max_rank: int | None = None  # None if the CMC is complete
    trend: list[TrendPoint] = field(default_factory=list)

    @classmethod
    def compute(cls, evaluation: Evaluation, request: MetricRequest) -> list[Self]:
        ranking = evaluation.ranking
        assert ranking is not None
        if not len(ranking.rank):
            return []
        max_rank = None if ranking.is_complete else ranking.max_rank
        tie_count = int(np.count_nonzero(ranking.tie_counts))
        summary = cls(evaluation, _compute_rank_values(ranking, request), len(ranking.rank), tie_count, max_rank)
        if evaluation.trend:
            sizes = evaluation.trend.list_reported_sizes()
            hit_rates = _compute_hit_rates(
                ranking.trials, list(map(evaluation.trend.get_hit_mask, sizes)), request.resampler
            )
            summary.trend = [TrendPoint(size, *hit_rate) for size, hit_rate in zip(sizes, hit_rates, strict=True)]
        return [summary]

    @classmethod
    def from_json(cls, evaluation: Evaluation, json_data: Json) -> Self:
        trend = [
            TrendPoint(point["distractors"], point["rate"], point.get("interval"), point["hits"])
            for point in json_data.get("trend", [])
        ]
        return cls(
            evaluation, _parse_rank_values(json_data), json_data["trials"], json_data["ties"], json_data["depth"], trend
        )

    def to_json(self) -> Json:
        json_data = omit_none(trials=self.trial_count, ties=self.tie_count)
        if self.trial_count is not None:
            json_data["depth"] = self.max_rank
        json_data["ranks"] = list(map(_serialise_rank_value, self.rank_values))
        return json_data | omit_none(trend=[point.to_json() for point in self.trend] or None)

    @property
    def values(self) -> list[MetricValue]:
        return self.rank_values

    @classmethod
    def build_tables(cls, summaries: Sequence[Self]) -> list[Table]:
        ranks = sorted({value.operating_point or 0 for summary in summaries for value in summary.rank_values})

        def format_rows(summary: Self) -> list[list[str]]:
            cells_by_rank = {
                value.operating_point: value.text + (" *" if value.tie_dependent_hit_count else "")
                for value in summary.rank_values
            }
            count_cells = [format_count(summary.trial_count), format_count(summary.tie_count)]
            return [count_cells + [cells_by_rank.get(rank, "-") for rank in ranks]]

        header = ["trials", "ties", *(f"rank {rank}" for rank in ranks)]
        table = cls.build_table("Identification, % of trials", header, summaries, format_rows)
        table.notes += [f"* {note}" for summary in summaries for note in summary._build_tie_notes()]
        if max_rank := summaries[-1].max_rank:
            table.notes.append(
                f"The largest curves are counted to rank {max_rank:,}. --ranks goes deeper, and --full counts the "
                "complete CMC."
            )
        return [table]

    def build_notes(self, metadata: RunMetadata) -> list[str]:
        return self._build_tie_notes()[:1]

    def _build_tie_notes(self) -> list[str]:
        return [
            f"Ties decide rank {value.operating_point} with {self.evaluation.caption}: the mate wins "
            f"{value.tie_dependent_hit_count:,}. If it lost them: "
            f"{format_percent((value.hit_count - value.tie_dependent_hit_count) / value.attempt_count)}%."
            for value in self.rank_values
            if value.tie_dependent_hit_count and value.hit_count and value.attempt_count
        ]


@dataclass
class IndexSummary(Summary):
    """The rank rates and costs of one FAISS index. `values` is empty, so that no report treats its rates as exact."""

    json_key = "index"
    evaluation_field_name = "indexes"
    search: IndexSearch
    rank_values: list[MetricValue]  # rank 1 first
    exact_rank_1_rate: float

    @classmethod
    def compute(cls, evaluation: Evaluation, request: MetricRequest) -> list[Self]:
        ranking = evaluation.ranking
        assert ranking
        request = replace(request, ranks=tuple(sorted({1, *request.ranks})))
        summaries = []
        for search in evaluation.indexes:
            rank_values = _compute_rank_values(replace(ranking, rank=search.rank, max_rank=search.max_rank), request)
            summaries.append(cls(evaluation, search, rank_values, float(ranking.get_hit_mask(1).mean())))
        return summaries

    @classmethod
    def from_json(cls, evaluation: Evaluation, json_data: Json) -> Self:
        search = IndexSearch.from_json(json_data, rank=np.empty(0, np.int32))  # the ranks are in `evaluation`
        return cls(evaluation, search, _parse_rank_values(json_data), json_data["exact_rank_1"])

    def to_json(self) -> Json:
        return {
            "name": self.search.name,
            **self.search.to_json(),
            "exact_rank_1": self.exact_rank_1_rate,
            "same_top_1": self.top_1_agreement_rate,
            "trials": self.rank_values[0].attempt_count,
            "ranks": list(map(_serialise_rank_value, self.rank_values)),
        }

    @property
    def values(self) -> list[MetricValue]:
        return []

    @property
    def top_1_agreement_rate(self) -> float:
        return self.search.same_top_1_count / self.search.search_count

    @classmethod
    def build_tables(cls, summaries: Sequence[Self]) -> list[Table]:
        first_summary = summaries[0]
        rank_table = Table(
            INDEX_TABLE_TITLE,
            ["index", "rank 1 hits", *(value.label.lower() for value in first_summary.rank_values)],
            [],
        )
        header = ["index", "same best, %", "bytes/face", "queries/s", "fixed bytes", "trained on"]
        cost_table = Table("Agreement and cost of each index", header, [])
        for summary in summaries:
            search = summary.search
            hits_cell = format_count_of_total(summary.rank_values[0].hit_count, summary.rank_values[0].attempt_count)
            rank_table.rows.append([search.name, hits_cell, *(value.text for value in summary.rank_values)])
            size_cells = [format_count(search.fixed_bytes), format_count(search.training_count)]
            cost_table.rows.append([search.name, *summary._format_costs(), *size_cells])
        rank_table.notes = [
            f"The exact rank 1 is {format_percent(first_summary.exact_rank_1_rate)}. Each index holds "
            f"{first_summary.search.vector_count:,} faces, and returns up to "
            f"{first_summary.search.neighbour_count:,}. A mate that is not returned is a miss."
        ]
        training_notes = (
            f"{search.factory} was trained on {search.training_count:,} faces, and FAISS asks for "
            f"{search.recommended_training_count:,} or more."
            for search in (summary.search for summary in summaries)
            if search.recommended_training_count
        )
        cost_table.notes = [
            f"Same best: of {first_summary.search.search_count:,} searches, those that put the exact search's best "
            "match first.",
            f"Queries were timed in batches, with --threads {first_summary.search.thread_count}.",
            *dict.fromkeys(training_notes),
        ]
        return [rank_table, cost_table]

    @classmethod
    def build_headline_tables(cls, summaries: Sequence[Self]) -> list[Table]:
        """Return a table of the first MAX_HEADLINE_INDEXES `summaries`, or no table if there are none."""
        shown_summaries = summaries[:MAX_HEADLINE_INDEXES]
        if not shown_summaries:
            return []
        rows = []
        for summary in shown_summaries:
            rank_1_value, *higher_rank_values = summary.rank_values[:MAX_HEADLINE_RANKS]
            rate_cells = [rank_1_value.text, *(format_percent(value.point_estimate) for value in higher_rank_values)]
            rows.append(
                [shorten_text(summary.search.name, MAX_INDEX_NAME_LENGTH), *rate_cells, *summary._format_costs()]
            )
        title = (
            INDEX_TABLE_TITLE
            if shown_summaries == summaries
            else f"{INDEX_TABLE_TITLE}: the first {len(shown_summaries)} of {len(summaries)}"
        )
        rank_headers = [value.label.lower() for value in shown_summaries[0].rank_values[:MAX_HEADLINE_RANKS]]
        return [Table(title, ["index", *rank_headers, "same best", "bytes/face", "queries/s"], rows)]

    @classmethod
    def build_headline_notes(cls, summaries: Sequence[Self]) -> list[str]:
        """Return a note that replaces the index table if the headline would exceed its line limit."""
        rate_texts = (
            f"{format_percent(summary.rank_values[0].point_estimate)} by "
            f"{shorten_text(summary.search.name, MAX_INDEX_NAME_LENGTH)}"
            for summary in summaries
        )
        rate_list_text = format_list(rate_texts, len(summaries), MAX_HEADLINE_INDEXES)
        return [f"Rank 1 through FAISS (approximate): {rate_list_text}."] if summaries else []

    def _format_costs(self) -> list[str]:
        search = self.search
        return [
            format_percent(self.top_1_agreement_rate),
            f"{search.bytes_per_vector:,.0f}",
            f"{search.queries_per_second:,.0f}",
        ]


def collect_trend_points(summaries: Sequence[IdentificationSummary]) -> list[TrendPoint]:
    """Return the rank-1 trend of all `summaries` in ascending gallery size, averaged over any sets.

    Each point is taken from the smallest gallery that covers its size. Official lists are not nested, and gallery sizes
    may have different numbers of sets, so a larger gallery's trend would not reproduce the rank-1 rate of a smaller
    one.
    """
    trends_by_gallery_size: dict[int, list[list[TrendPoint]]] = {}
    for summary in summaries:
        if summary.trend:
            trends_by_gallery_size.setdefault(summary.evaluation.requested_gallery_size, []).append(summary.trend)

    points: list[TrendPoint] = []
    for _, trends in sorted(trends_by_gallery_size.items()):
        # The official lists of one size may differ in length, so their last points are averaged regardless of size.
        point_groups = [*zip(*(trend[:-1] for trend in trends), strict=False), tuple(trend[-1] for trend in trends)]
        covered_size = points[-1].size if points else 0
        points += [point for point in map(_average_trend_points, point_groups) if point.size > covered_size]
    return points


def _average_trend_points(points: tuple[TrendPoint, ...]) -> TrendPoint:
    intervals = [point.interval for point in points if point.interval]
    return TrendPoint(
        size=min(point.size for point in points),
        rate=statistics.fmean(point.rate for point in points),
        interval=[statistics.fmean(bounds) for bounds in zip(*intervals, strict=True)] or None,
    )


def _compute_hit_rates(
    trials: ScoredImagePairs, hit_masks: list[Array], resampler: Resampler | None
) -> list[tuple[float, list[float] | None, int]]:
    """Return the rate, interval and hit count of each of `hit_masks`, which have one element per trial."""
    trial_count = len(trials.probe)
    hit_counts = [int(np.count_nonzero(mask)) for mask in hit_masks]
    if resampler is None:
        return [(hit_count / trial_count, None, hit_count) for hit_count in hit_counts]
    identity_count = resampler.count_identities(trials.probe)
    return [
        (
            hit_count / trial_count,
            compute_interval(hit_count / trial_count, resampled_rates, identity_count, trial_count),
            hit_count,
        )
        for hit_count, resampled_rates in zip(
            hit_counts, resampler.resample_hit_rates(trials.probe, hit_masks), strict=True
        )
    ]


def _compute_rank_values(ranking: Ranking, request: MetricRequest) -> list[MetricValue]:
    ranks = [rank for rank in request.ranks if ranking.is_measured(rank)]
    hit_masks = list(map(ranking.get_hit_mask, ranks))
    hit_rates = _compute_hit_rates(ranking.trials, hit_masks, request.resampler)
    values = []
    for rank, hit_mask, (rate, interval, hit_count) in zip(ranks, hit_masks, hit_rates, strict=True):
        value = MetricValue(RANK, rank, rate, interval, hit_count=hit_count, attempt_count=len(hit_mask))
        if request.metadata.mate_wins_ties:
            value = replace(
                value,
                tie_dependent_hit_count=int(np.count_nonzero(hit_mask & (ranking.rank + ranking.tie_counts > rank))),
            )
        values.append(value)
    return values


def _serialise_rank_value(value: MetricValue) -> Json:
    if value.range_maximum is not None:
        return {"rank": value.operating_point, "range": [value.point_estimate, value.range_maximum]}
    json_data = omit_none(rank=value.operating_point, hits=value.hit_count, rate=value.point_estimate)
    return json_data | omit_none(hits_by_ties=value.tie_dependent_hit_count, interval=value.interval)


def _parse_rank_values(json_data: Json) -> list[MetricValue]:
    return [
        MetricValue(
            RANK,
            point["rank"],
            point["rate"],
            point.get("interval"),
            hit_count=point["hits"],
            attempt_count=json_data["trials"],
            tie_dependent_hit_count=point.get("hits_by_ties"),
        )
        for point in json_data["ranks"]
    ]
