"""The result of a run, and its JSON."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megabench.errors import MegabenchError
from megabench.results.accuracy import AccuracySummary
from megabench.results.enrolment import create_enrolment_values
from megabench.results.evaluation import Evaluation, ImageTable, Json, RunMetadata
from megabench.results.file_format import read_input_digest, write_result
from megabench.results.identification import IdentificationSummary, IndexSummary, TrendPoint, collect_trend_points
from megabench.results.metric_values import (
    MeanValue,
    Metric,
    MetricRequest,
    MetricValue,
    Summary,
    compute_means,
    select_headline_means,
)
from megabench.results.open_set import OpenSetSummary
from megabench.results.printing import build_detail_tables, build_headline_tables
from megabench.results.quality import QualitySummary
from megabench.results.verification import VerificationSummary
from megabench.tabular import Cell, Table, Tabular, normalise_metric_name

if TYPE_CHECKING:
    from megabench.results.groups import GroupSummary

# In the order of the JSON and of the tables.
SUMMARY_TYPES: tuple[type[Summary], ...] = (
    AccuracySummary,
    IdentificationSummary,
    VerificationSummary,
    OpenSetSummary,
    IndexSummary,
    QualitySummary,
)


class Figures(dict[str, float]):
    """Metric values by name. A lookup accepts any spelling of a rate or size: tar@1e-3 finds tar@0.001."""

    def __missing__(self, name: str) -> float:
        if (stored_name := self._find_stored_name(name)) is None:
            raise KeyError(name)
        return self[stored_name]

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or self._find_stored_name(name) is not None

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default

    def _find_stored_name(self, name: object) -> str | None:
        """Return the key that `name` normalises to, or None. A suite's benchmark may be a prefix: lfw/tar@1e-3."""
        if not isinstance(name, str):
            return None
        segments = name.split("/")
        candidate_names = (
            "/".join([*segments[:index], normalise_metric_name("/".join(segments[index:]))])
            for index in range(len(segments))
        )
        return next(filter(super().__contains__, candidate_names), None)


@dataclass(repr=False)
class Result(Tabular):
    """The metric values and counts of one run. It prints as the command's headline."""

    metadata: RunMetadata
    evaluations: list[Evaluation]  # smallest gallery first
    summaries: list[Summary]  # in the order of SUMMARY_TYPES, and then of `evaluations`
    groups: GroupSummary | None = None
    options: Json = field(default_factory=dict)
    input_digest: str = ""  # the digest of the inputs and options that the metric values depend on
    path: Path | None = None

    @property
    def name(self) -> str:
        return self.metadata.name

    @property
    def signature(self) -> str:
        return str(self.metadata.signature)

    @property
    def images(self) -> ImageTable | None:
        return self.metadata.images

    @property
    def is_synthetic(self) -> bool:
        return self.metadata.synthetic

    @property
    def trend(self) -> list[TrendPoint]:
        """Rank 1 at each gallery size where it is known; empty if the run has no trend."""
        return collect_trend_points(self.get_summaries(IdentificationSummary))

    def figures(self) -> Figures:
        """Return the metric values as a flat dict, for a training logger. A lookup accepts any spelling of a rate.

        'rank@1' is for the largest gallery, and 'rank@1/1000' for that size. Both are means over any sets or
        partitions.
        """
        means = compute_means(self.summaries, include_derived=True)
        means = [mean for mean in means if mean.first_value.metric.is_in_figures]
        largest_size = max((mean.gallery_size for mean in means), default=0)
        figures = Figures({mean.first_value.name: mean.mean for mean in means if mean.gallery_size == largest_size})
        figures |= {f"{mean.first_value.name}/{mean.gallery_size}": mean.mean for mean in means if mean.gallery_size}
        figures |= {value.name: value.point_estimate for value in create_enrolment_values(self.metadata)}
        figures |= self.groups.collect_metric_values() if self.groups else {}
        return figures

    def renamed(self, name: str | None = None, test_set: str | None = None) -> Result:
        """Return a copy with another model `name`, `test_set` name, or both. The file is not changed."""
        metadata = replace(self.metadata, name=name or self.name, test_set=test_set or self.metadata.test_set)
        return replace(self, metadata=metadata)

    def save(self, path: str | Path, *, overwrite: bool = False) -> Path:
        """Write the result to the file `path`, set `self.path`, and return it.

        An existing file is replaced only if `overwrite` is True, or if it is a result with the same `input_digest`.
        """
        path = Path(path).expanduser()
        if not self.metadata.signature.is_complete:
            raise MegabenchError(
                f"{self.name} was read from the devkit's files, and cannot be saved. Keep those files."
            )
        if not all(getattr(summary.evaluation, summary.evaluation_field_name) for summary in self.summaries):
            raise MegabenchError(
                f"Only some counts of {self.name} were loaded. Use load_result({str(self.path)!r}), and save that."
            )
        if path.is_dir():
            raise MegabenchError(
                f"{path} is a directory. Pass the path of a file, such as {str(path / 'result.h5')!r}."
            )
        if path.exists() and not overwrite and read_input_digest(path) != self.input_digest:
            raise MegabenchError(
                f"{path} exists, and is not a result with the same input digest. Choose another path, or pass "
                "overwrite=True."
            )
        write_result(self, path)
        self.path = path
        return path

    def details(self) -> Details:
        """Return an object that prints every table of the result."""
        return Details(self)

    def to_dict(self) -> Json:
        json_data = self.metadata.to_json()
        for summary in self.summaries:
            json_data.setdefault(summary.json_key, []).append(summary.evaluation.to_json() | summary.to_json())
        if self.groups:
            json_data |= self.groups.to_json()
        if multi_value_means := [
            mean for mean in self.compute_means() if len(mean.values) > 1 and mean.first_value.metric.is_in_figures
        ]:
            json_data["spread"] = [mean.to_json() for mean in multi_value_means]
        return deepcopy(json_data)

    def build_tables(self) -> list[Table]:
        return build_headline_tables(self.metadata, self.summaries, self.groups)

    def build_records(self) -> list[dict[str, Cell]]:
        """Return a row for each metric value of each evaluation, followed by one for the failure-to-enrol rate."""
        name_columns = {"model": self.name, "test_set": self.metadata.test_set_name}
        evaluation_values = [(summary.evaluation, value) for summary in self.summaries for value in summary.values]
        evaluation_values += [
            (summary.evaluation, value) for summary in self.summaries for value in summary.derived_values
        ]
        evaluation_values += [(Evaluation(), value) for value in create_enrolment_values(self.metadata)]
        return [
            {**name_columns, **evaluation.to_record(), **value.to_record(), "signature": self.signature}
            | {"few_false_accepts": int(value.has_few_false_accepts)}
            for evaluation, value in evaluation_values
        ]

    def compute_means(self, *, include_ranges: bool = False, include_derived: bool = False) -> list[MeanValue]:
        """Return the mean of each metric over any sets or partitions, smallest gallery first.

        `include_derived` adds FNMR, FNIR, AUC, d-prime, and at each gallery size the failure-to-enrol rate.
        """
        means = compute_means(self.summaries, include_ranges=include_ranges, include_derived=include_derived)
        if include_derived and (enrolment_values := create_enrolment_values(self.metadata)):
            means += [
                MeanValue(size, enrolment_values)
                for size in {evaluation.requested_gallery_size for evaluation in self.evaluations}
            ]
        return sorted(means, key=lambda mean: mean.gallery_size)

    def compute_headline_means(self) -> list[MeanValue]:
        """Return the means that the headline shows, which are those at the largest gallery size."""
        return select_headline_means(self.compute_means())

    def get_summaries[SummaryT: Summary](self, summary_type: type[SummaryT]) -> list[SummaryT]:
        return [summary for summary in self.summaries if isinstance(summary, summary_type)]

    def get_values(
        self, evaluation: Evaluation, metric: Metric | None = None, *, include_derived: bool = False
    ) -> list[MetricValue]:
        """Return the exactly known values of `evaluation`: those of `metric`, or all if it is None.

        Without a `metric`, derived values such as FNMR are included only with `include_derived`.
        """
        values = self._values_by_evaluation[evaluation]
        if metric or include_derived:
            values = values + self._derived_values_by_evaluation[evaluation]
        return [value for value in values if value.range_maximum is None and metric in (None, value.metric)]

    def get_main_evaluation(self, predicate: Callable[[Evaluation], object] = bool) -> Evaluation | None:
        """Return the first evaluation of the largest gallery size among those that satisfy `predicate`, or None if none
        does.
        """
        return max(
            filter(predicate, self.evaluations), key=lambda evaluation: evaluation.requested_gallery_size, default=None
        )

    @cached_property
    def _values_by_evaluation(self) -> dict[Evaluation, list[MetricValue]]:
        values: dict[Evaluation, list[MetricValue]] = {evaluation: [] for evaluation in self.evaluations}
        for summary in self.summaries:
            values[summary.evaluation] += summary.values
        return values

    @cached_property
    def _derived_values_by_evaluation(self) -> dict[Evaluation, list[MetricValue]]:
        values: dict[Evaluation, list[MetricValue]] = {evaluation: [] for evaluation in self.evaluations}
        for summary in self.summaries:
            values[summary.evaluation] += summary.derived_values
        return {
            evaluation: derived_values + create_enrolment_values(self.metadata)
            for evaluation, derived_values in values.items()
        }


@dataclass(repr=False)
class Details(Tabular):
    """A view of a result that prints all its tables."""

    result: Result

    @property
    def is_synthetic(self) -> bool:
        return self.result.is_synthetic

    def to_dict(self) -> Json:
        return self.result.to_dict()

    def build_tables(self) -> list[Table]:
        return build_detail_tables(self.result.metadata, self.result.summaries, self.result.groups)

    def build_records(self) -> list[dict[str, Cell]]:
        return self.result.build_records()


def compute_summaries(evaluations: list[Evaluation], request: MetricRequest) -> list[Summary]:
    return [
        summary
        for summary_type in SUMMARY_TYPES
        for evaluation in evaluations
        if getattr(evaluation, summary_type.evaluation_field_name)
        for summary in summary_type.compute(evaluation, request)
    ]


def parse_summaries(evaluations: list[Evaluation], result_json: Json) -> list[Summary]:
    """Parse the summaries in `result_json`, which is the output of `Result.to_dict`."""

    def get_evaluation_key(entry: Json) -> tuple[object, ...]:
        return entry.get("requested"), entry.get("set"), entry.get("partition")

    evaluations_by_key = {get_evaluation_key(evaluation.to_json()): evaluation for evaluation in reversed(evaluations)}
    return [
        summary_type.from_json(evaluations_by_key[get_evaluation_key(entry)], entry)
        for summary_type in SUMMARY_TYPES
        for entry in result_json.get(summary_type.json_key, [])
    ]
