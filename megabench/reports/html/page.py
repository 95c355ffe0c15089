"""Building the content of the HTML report, and rendering its template."""

import io
from dataclasses import dataclass
from pathlib import Path

import jinja2

from megabench.errors import MegabenchError
from megabench.features import DataInput
from megabench.files import write_text
from megabench.reports.breakdown import compute_breakdown
from megabench.reports.comparison import compare_results
from megabench.reports.html import audit_examples, error_examples
from megabench.reports.html.thumbnails import CardSection, ThumbnailLoader, create_data_uri
from megabench.reports.paired_results import collect_warnings, format_warnings
from megabench.reports.paper_table import create_paper_table
from megabench.reports.plots.drawing import draw_plot
from megabench.reports.plots.selection import TestSetResults, group_by_test_set, plan_plots
from megabench.reports.plots.series import PlotSettings
from megabench.results.evaluation import Json
from megabench.results.printing import build_metric_table
from megabench.results.result import Result
from megabench.tabular import WARNING_PREFIX, Table
from megabench.version import __version__

EXPANDED_PLOT_COUNT = 4  # per test set; the others are collapsed


@dataclass
class PlotImage:
    description: str
    uri: str


@dataclass
class ModelSection:
    result: Result
    headline: Table
    details: list[Table]
    breakdowns: list[Table]
    attribute_error: MegabenchError | None  # raised when the attributes were applied to this result
    card_sections: list[CardSection]


@dataclass
class TestSetSection:
    """The report's section for one test set."""

    name: str
    plots: list[PlotImage]
    comparison: list[Table]
    comparison_error: str  # the error message if its results cannot be compared
    models: list[ModelSection]


def write_report(
    results: list[Result],
    output_path: Path,
    attributes: DataInput | None,
    thumbnail_loader: ThumbnailLoader,
    audit: Json | None,
) -> Path:
    if output_path.suffix.lower() not in (".html", ".htm"):
        raise MegabenchError(f"--out must end in .html for a report; got {output_path}.")
    plots_by_test_set = _render_plots(results)
    sections = [
        _build_test_set_section(test_set, plots_by_test_set.get(test_set.name, []), attributes, thumbnail_loader)
        for test_set in group_by_test_set(results)
    ]
    attribute_errors = [model.attribute_error for section in sections for model in section.models if model.breakdowns]
    # Raise only if --attributes matches no result, because it may describe just one test set.
    if all(attribute_errors) and (error := next(iter(attribute_errors), None)):
        raise error
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("megabench.reports.html", "."), autoescape=True, trim_blocks=True
    )
    page = environment.get_template("page.html").render(
        overview=_build_overview(sections),
        has_one_result=len(results) == 1,
        warnings=format_warnings(collect_warnings(results)),
        sections=sections,
        audit=audit,
        suspects=audit_examples.build_audit_sections(audit, results, thumbnail_loader) if audit else None,
        synthetic=any(result.is_synthetic for result in results),
        expanded_plot_count=EXPANDED_PLOT_COUNT,
        version=__version__,
    )
    thumbnail_loader.warn_if_images_are_missing()
    write_text(output_path, page)
    return output_path


def _build_overview(sections: list[TestSetSection]) -> list[Table]:
    """Return a table for each test set, because a combined table can be wider than the page.

    A single result is summarised by its headline table, which its own section then omits.
    """
    if len(sections) == len(sections[0].models) == 1:
        return [sections[0].models[0].headline]
    return [
        table.with_notes([note for note in table.notes if not note.startswith(WARNING_PREFIX)])
        for section in sections
        for table in create_paper_table([model.result for model in section.models], intervals=True).build_tables()
    ]


def _render_plots(results: list[Result]) -> dict[str, list[PlotImage]]:
    """Return the plots of `results` as SVG images, by test set name."""
    images: dict[str, list[PlotImage]] = {}
    for plan in plan_plots(results, PlotSettings()):
        if plot := draw_plot(plan, PlotSettings()):
            plot.savefig(stream := io.BytesIO(), format="svg")
            alt_text = f"{plot.axes[0].get_ylabel()}: {plan.title}"
            images.setdefault(plan.test_set, []).append(PlotImage(alt_text, create_data_uri("image/svg+xml", stream)))
    return images


def _build_test_set_section(
    test_set: TestSetResults, plots: list[PlotImage], attributes: DataInput | None, thumbnail_loader: ThumbnailLoader
) -> TestSetSection:
    models = [_build_model_section(result, attributes, thumbnail_loader) for result in test_set.results]
    section = TestSetSection(test_set.name, plots, [], "", models)
    if len(models) > 1:
        try:
            section.comparison = compare_results(test_set.results).build_tables()
        except MegabenchError as error:
            section.comparison_error = str(error)
    return section


def _build_model_section(
    result: Result, attributes: DataInput | None, thumbnail_loader: ThumbnailLoader
) -> ModelSection:
    headline = build_metric_table(result.metadata, result.summaries)
    details = _omit_repeated_tables(result.details().build_tables(), [headline])
    section = ModelSection(
        result, headline, details, [], None, error_examples.build_error_sections(result, thumbnail_loader)
    )
    if result.images and result.get_main_evaluation(lambda evaluation: evaluation.ranking or evaluation.verification):
        try:
            section.breakdowns = compute_breakdown(result, attributes).build_tables()
        except MegabenchError as error:  # the attributes may be those of another test set
            section.attribute_error = error
            section.breakdowns = compute_breakdown(result).build_tables()
        section.breakdowns = _omit_repeated_tables(section.breakdowns, details)
    return section


def _omit_repeated_tables(tables: list[Table], shown_tables: list[Table]) -> list[Table]:
    shown_contents = [(table.title, table.rows) for table in shown_tables]
    return [table for table in tables if (table.title, table.rows) not in shown_contents]
