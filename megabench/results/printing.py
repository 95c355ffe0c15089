"""A result as tables: the headline, which fits on one screen, and the details."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import TYPE_CHECKING

from megabench.results.enrolment import create_enrolment_values
from megabench.results.evaluation import Evaluation, ResamplingUnit, RunMetadata
from megabench.results.identification import IdentificationSummary, IndexSummary, collect_trend_points
from megabench.results.metric_values import (
    FEW_FALSE_ACCEPTS_MARK,
    FEW_FALSE_ACCEPTS_NOTE,
    SCIENTIFIC_NOTATION_NOTE,
    MeanValue,
    Metric,
    MetricValue,
    Summary,
    compute_means,
    format_count_of_total,
    select_headline_means,
)
from megabench.tabular import Table, format_percent, shorten_text

if TYPE_CHECKING:
    from megabench.results.groups import GroupSummary

MAX_HEADLINE_LINES = 24
HEADLINE_WIDTH = 120
MAX_NOTE_LENGTH = 3 * (HEADLINE_WIDTH - 10)  # three lines
MAX_TREND_COLUMNS = 7  # the most that fit in HEADLINE_WIDTH
HEADLINE_COLUMNS = ("figure", "%", "95% interval", "hits", "false accepts")
NOISE_COUNTS_FORMAT = "{listed:,} listed, {distinct:,} distinct, {matched:,} matched"
_SCIENTIFIC_VALUE_PATTERN = re.compile(r"\d\.\de-\d")


def build_headline_tables(
    metadata: RunMetadata, summaries: Sequence[Summary], groups: GroupSummary | None
) -> list[Table]:
    """Return the headline tables.

    To fit in MAX_HEADLINE_LINES, the trend table is omitted first, then the input notes, the other notes, and the
    warnings.
    """
    metric_table = build_metric_table(metadata, summaries)
    trend_tables = _build_trend_tables(summaries)
    legend = _build_legend([metric_table, *trend_tables])
    notes = metric_table.notes[len(_build_legend([metric_table])) :]
    input_notes = _build_input_notes(metadata)
    warnings = [shorten_text(f"Warning: {warning}", MAX_NOTE_LENGTH) for warning in metadata.warnings]
    signature_note = f"Signature: {metadata.signature}"

    # The tables of indexes and groups become notes if they and the essential lines exceed MAX_HEADLINE_LINES.
    table_with_required_notes = metric_table.with_notes(
        [*legend, *metadata.notes, signature_note, *warnings, "placeholder for the --details note"]
    )
    index_summaries = [summary for summary in summaries if isinstance(summary, IndexSummary)]
    extra_tables = [
        replace(table, width=HEADLINE_WIDTH) for table in IndexSummary.build_headline_tables(index_summaries)
    ]
    if _count_lines([table_with_required_notes, *extra_tables], metadata) > MAX_HEADLINE_LINES:
        extra_tables = []
        notes[len(metadata.notes) : len(metadata.notes)] = IndexSummary.build_headline_notes(index_summaries)
    if groups:
        extra_tables.append(replace(groups.build_within_group_table(), width=HEADLINE_WIDTH))
        if _count_lines([table_with_required_notes, *extra_tables], metadata) > MAX_HEADLINE_LINES:
            extra_tables.pop()
            notes[len(metadata.notes) : len(metadata.notes)] = groups.build_notes()

    details_description = "the other figures"
    while True:
        tables = [metric_table.with_notes(legend + notes), *trend_tables, *extra_tables]
        footer_notes = [*input_notes, signature_note, *warnings, f"--details gives {details_description}."]
        tables[-1] = tables[-1].with_notes(tables[-1].notes + footer_notes)
        list_to_shorten = trend_tables or input_notes or notes or warnings
        if _count_lines(tables, metadata) <= MAX_HEADLINE_LINES or not list_to_shorten:
            return tables
        list_to_shorten.pop()
        details_description = "the other figures, and more notes or warnings"


def build_metric_table(metadata: RunMetadata, summaries: Sequence[Summary]) -> Table:
    """Return the table of the headline metric values, with the notes of `summaries`."""
    largest_size = max(summary.evaluation.requested_gallery_size for summary in summaries)
    largest_gallery_summaries = [
        summary for summary in summaries if summary.evaluation.requested_gallery_size == largest_size
    ]
    notes = list(metadata.notes)
    for _, same_type_summaries in groupby(largest_gallery_summaries, type):
        first_summary, *other_summaries = same_type_summaries
        prefix = f"In the first of {1 + len(other_summaries)}: " if other_summaries else ""
        notes += [prefix + note for note in first_summary.build_notes(metadata)]
    rows = [_format_row(mean) for mean in select_headline_means(compute_means(summaries, include_ranges=True))]
    nonempty_column_indices = [
        column_index for column_index in range(len(HEADLINE_COLUMNS)) if any(row[column_index] for row in rows)
    ]
    rows = [[row[column_index] for column_index in nonempty_column_indices] for row in rows]
    title = _format_title(metadata, list(dict.fromkeys(summary.evaluation for summary in largest_gallery_summaries)))
    table = Table(
        title, [HEADLINE_COLUMNS[column_index] for column_index in nonempty_column_indices], rows, width=HEADLINE_WIDTH
    )
    return table.with_notes(_build_legend([table]) + notes)


def build_detail_tables(
    metadata: RunMetadata, summaries: Sequence[Summary], groups: GroupSummary | None
) -> list[Table]:
    tables = [build_metric_table(metadata, summaries), build_input_table(metadata)]
    for _, summary_iterator in groupby(summaries, type):
        same_type_summaries = list(summary_iterator)
        tables += [table for table in same_type_summaries[0].build_tables(same_type_summaries) if table.rows]
    if multi_value_means := [mean for mean in compute_means(summaries) if len(mean.values) > 1]:
        tables.append(_build_statistics_table(multi_value_means))
    if groups:
        tables += groups.build_tables()
    if _build_legend(tables[:1]) != (legend := _build_legend(tables)):
        tables[-1].notes += legend
    if any(value.interval for summary in summaries for value in summary.values):
        tables[-1].notes.append(f"In brackets: 95% intervals, from resampling whole {metadata.resampling_unit}.")
    return tables


def build_input_table(metadata: RunMetadata) -> Table:
    rows = []
    if (images := metadata.images) and metadata.resampling_unit is ResamplingUnit.IDENTITIES:
        rows.append(["probes", f"{images.probe_count:,} images of {images.probe_identity_count:,} identities"])
    rows += [[f"noise list {report['list']}", NOISE_COUNTS_FORMAT.format(**report)] for report in metadata.noise or []]
    if metadata.noise == []:
        rows.append(["noise lists", "none"])
    rows += [[cause.replace("_", " "), f"{count:,}"] for cause, count in metadata.exclusion_counts.items() if count]
    for value in create_enrolment_values(metadata):
        if value.point_estimate and metadata.enrolment:
            rows.append(["failure to enrol, %", f"{value.text}: {format_count_of_total(*metadata.enrolment)} images"])
    if metadata.has_distances:
        rows.append(["accepted at", "distance <= threshold"])
    notes = [f"Signature: {metadata.signature}", *(f"Warning: {warning}" for warning in metadata.warnings)]
    return Table(f"Inputs of {metadata.name}", ["what", "how many"], rows, notes)


def _build_legend(tables: list[Table]) -> list[str]:
    """Return a note that explains the marks and notation in `tables`, or an empty list if they use none."""
    cell_text = " ".join(cell for table in tables for row in table.rows for cell in row[1:])
    sentences = [FEW_FALSE_ACCEPTS_NOTE] if FEW_FALSE_ACCEPTS_MARK in cell_text else []
    sentences += [SCIENTIFIC_NOTATION_NOTE] if _SCIENTIFIC_VALUE_PATTERN.search(cell_text) else []
    return [" ".join(sentences)] if sentences else []


def _format_mean(mean: MeanValue) -> str:
    return mean.first_value.metric.format_value(mean.mean) + (
        FEW_FALSE_ACCEPTS_MARK if mean.has_few_false_accepts else ""
    )


def _format_title(metadata: RunMetadata, evaluations: list[Evaluation]) -> str:
    phrases = [f"{shorten_text(metadata.name)} on {shorten_text(metadata.test_set_name)}"]
    if len(evaluations) == 1:
        phrases.append(shorten_text(evaluations[0].caption))
    elif evaluations[0].requested_gallery_size:
        phrases.append(f"{evaluations[0].requested_gallery_size:,} distractors")
    return ", ".join(filter(None, phrases))


def _format_row(mean: MeanValue) -> list[str]:
    value = mean.first_value
    if mean.range_maximum is not None:
        return [
            value.label,
            f"between {format_percent(mean.mean)} and {format_percent(mean.range_maximum)}",
            "",
            "",
            "",
        ]
    # The interval is in the value's notation.
    value_text, _, interval_text = value.metric.format_value(mean.mean, mean.interval).removesuffix(")").partition(" (")
    cells = [value.label, value_text + (FEW_FALSE_ACCEPTS_MARK if mean.has_few_false_accepts else ""), interval_text]
    if len(mean.values) > 1:
        return [*cells, f"mean of {len(mean.values)}, std {value.metric.format_value(mean.std)}", ""]
    hits_cell = format_count_of_total(value.hit_count, value.attempt_count)
    if value.metric.lower_is_better and value.hit_count is not None and value.attempt_count is not None:
        hits_cell = f"{format_count_of_total(value.attempt_count - value.hit_count, value.attempt_count)} missed"
    return [*cells, hits_cell, format_count_of_total(value.false_accept_count, value.impostor_count)]


def _build_trend_tables(summaries: Sequence[Summary]) -> list[Table]:
    """Return a table with a column per gallery size, or no table if there is only one size.

    Its rows are rank 1 from the trend, and the first headline value of each metric.
    """
    means = compute_means(summaries, include_ranges=True)
    requested_sizes = {summary.evaluation.requested_gallery_size for summary in summaries}
    trend_points = collect_trend_points(
        [summary for summary in summaries if isinstance(summary, IdentificationSummary)]
    )
    trend_rates = {
        point.size: point.rate for point in trend_points if point.is_power_of_ten or point.size in requested_sizes
    }
    cells_by_name_and_size = {("rank@1", size): format_percent(rate) for size, rate in trend_rates.items()}
    cells_by_name_and_size |= {
        (mean.first_value.name, mean.gallery_size): _format_mean(mean) for mean in means if mean.range_maximum is None
    }

    first_values: dict[Metric, MetricValue] = {}
    for mean in select_headline_means(means):
        if len(requested_sizes) > 1 and mean.first_value.operating_point is not None and mean.range_maximum is None:
            first_values.setdefault(mean.first_value.metric, mean.first_value)
    labels_by_name = {"rank@1": "Rank 1"} if trend_rates else {}
    labels_by_name |= {value.name: value.label for value in first_values.values()}
    # The requested sizes take precedence over the trend's where there are too many columns.
    column_sizes = sorted(
        [*sorted(trend_rates.keys() - requested_sizes), *sorted(requested_sizes)][-MAX_TREND_COLUMNS:]
    )
    if len(column_sizes) < 2 or not labels_by_name:
        return []
    rows = [
        [label, *(cells_by_name_and_size.get((name, size), "-") for size in column_sizes)]
        for name, label in labels_by_name.items()
    ]
    return [
        Table(
            "By gallery size, %", ["distractors", *(f"{size:,}" for size in column_sizes)], rows, width=HEADLINE_WIDTH
        )
    ]


def _build_input_notes(metadata: RunMetadata) -> list[str]:
    notes = []
    if metadata.noise:
        noise_list_texts = (f"{report['list']}: {NOISE_COUNTS_FORMAT.format(**report)}" for report in metadata.noise)
        notes.append("Noise lists: " + "; ".join(noise_list_texts))
    if exclusion_texts := [
        f"{cause.replace('_', ' ')}: {count:,}" for cause, count in metadata.exclusion_counts.items() if count
    ]:
        notes.append("; ".join(exclusion_texts).capitalize())
    return [shorten_text(note, MAX_NOTE_LENGTH) for note in notes]


def _build_statistics_table(means: list[MeanValue]) -> Table:
    header = ["figure", "count", "mean", "std", "min", "max"]
    rows = []
    for mean in means:
        statistic_values = (mean.mean, mean.std, min(mean.point_estimates), max(mean.point_estimates))
        rows.append(
            [
                mean.first_value.label,
                str(len(mean.values)),
                *map(mean.first_value.metric.format_value, statistic_values),
            ]
        )
    if any(mean.gallery_size for mean in means):
        header = ["size", *header]
        rows = [[f"{mean.gallery_size:,}", *row] for mean, row in zip(means, rows, strict=True)]
    return Table("Mean and spread over sets or partitions, %", header, rows)


def _count_lines(tables: list[Table], metadata: RunMetadata) -> int:
    marked_tables = [table.with_synthetic_mark() if metadata.synthetic else table for table in tables]
    return len("\n\n".join(table.render_text() for table in marked_tables).splitlines())
