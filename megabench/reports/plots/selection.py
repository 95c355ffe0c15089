"""Which plots to draw, which results share each plot, and the plots' file names."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from megabench.errors import MegabenchError, logger
from megabench.files import write_atomically, write_text
from megabench.reports.plots.drawing import Plot, PlotPlan, draw_plot
from megabench.reports.plots.export import format_marks_as_csv
from megabench.reports.plots.plot_types import PLOT_TYPES
from megabench.reports.plots.result_plots import parse_checkpoints
from megabench.reports.plots.series import LineStyle, PlotSettings, Scale
from megabench.reports.plots.styles import COLOURS, create_line_styles
from megabench.results.discovery import is_same_test_set
from megabench.results.result import Result
from megabench.results.writer import create_file_stem
from megabench.tabular import shorten_text


@dataclass
class TestSetResults:
    """The results on one test set."""

    name: str  # unique, even after conversion to a file stem
    results: list[Result]


def group_by_test_set(results: list[Result]) -> list[TestSetResults]:
    groups: list[list[Result]] = []
    for result in results:
        matching_groups = (group for group in groups if all(is_same_test_set(member, result) for member in group))
        if matching_group := next(matching_groups, None):
            matching_group.append(result)
        else:
            groups.append([result])
    representatives = [max(group, key=lambda result: bool(result.metadata.test_set)) for group in groups]
    names = [shorten_text(result.metadata.test_set_name) for result in representatives]
    return [
        TestSetResults(name, _order_results(group))
        for name, group in zip(_disambiguate_names(names, "{} ({})"), groups, strict=True)
    ]


def plan_plots(results: list[Result], settings: PlotSettings) -> list[PlotPlan]:
    """Return the plans of the plots to draw. Only results on the same probes and gallery share a plot."""
    _validate_settings(settings)
    test_sets = group_by_test_set(results)
    plans = [
        plan
        for test_set in test_sets
        for type_name in settings.plots or PLOT_TYPES
        for plan in _plan_test_set_plots(type_name, test_set, settings)
    ]
    if not settings.plots:
        plans = _drop_redundant_checkpoint_plots(plans)
    _validate_requested_plots(plans, settings)
    for plan in plans:
        plan.line_styles = _assign_line_styles([result.name for result, _ in plan.result_evaluations], results)
    stems = [_create_file_stem(plan, plans, len(test_sets)) for plan in plans]
    for plan, stem in zip(plans, _disambiguate_names(stems, "{}-{}"), strict=True):
        plan.file_stem = stem
    return plans


def iterate_plots(results: list[Result], settings: PlotSettings) -> Iterator[tuple[str, Plot]]:
    """Yield the file stem and the plot for each plan that has something to show."""
    omitted_stems = []
    for plan in plan_plots(results, settings):
        if plot := draw_plot(plan, settings):
            yield plan.file_stem, plot
        else:
            omitted_stems.append(plan.file_stem)
    if omitted_stems:
        logger.info(f"Omitted, because they are flat or have no errors to show: {', '.join(omitted_stems)}.")


def save_plots(results: list[Result], settings: PlotSettings, directory: Path, formats: tuple[str, ...]) -> list[Path]:
    paths = []
    for stem, plot in iterate_plots(results, settings):
        for suffix in formats:
            path = directory / f"{stem}.{suffix}"
            if suffix == "csv":
                write_text(path, format_marks_as_csv(plot.marks, plot.plot_type))
            else:
                with write_atomically(path) as temporary_path:
                    plot.savefig(temporary_path, format=suffix)
            paths.append(path)
    return paths


def _plan_test_set_plots(type_name: str, test_set: TestSetResults, settings: PlotSettings) -> list[PlotPlan]:
    plot_type = PLOT_TYPES[type_name]
    is_requested = bool(settings.plots or (settings.metric_names and plot_type.get_y_axis))
    plans: dict[tuple[object, ...], PlotPlan] = {}
    for index, result in enumerate(test_set.results):
        if evaluation := result.get_main_evaluation(plot_type.is_drawable):
            gallery_size = None if plot_type.ignores_size_and_partition else evaluation.requested_gallery_size
            partition_name = (
                evaluation.partition.name if evaluation.partition and not plot_type.ignores_size_and_partition else None
            )
            caption = "" if plot_type.ignores_size_and_partition else evaluation.caption
            for variant in plot_type.list_variants(result, evaluation, settings):
                y_axis = plot_type.get_y_axis(result, variant) if plot_type.get_y_axis else plot_type.y
                plan = PlotPlan(
                    type_name, replace(plot_type, y=y_axis), variant, test_set.name, caption, is_requested=is_requested
                )
                plan_key = variant, gallery_size, partition_name, index if plot_type.is_per_result else None
                plans.setdefault(plan_key, plan).result_evaluations.append((result, evaluation))
    return [
        plan
        for plan in plans.values()
        if is_requested or len(plan.result_evaluations) >= plot_type.min_results_to_draw_by_default
    ]


def _drop_redundant_checkpoint_plots(plans: list[PlotPlan]) -> list[PlotPlan]:
    """Drop a checkpoint plot of one result if its metric is drawn against the gallery size."""
    size_plot_keys = {(plan.variant, plan.test_set) for plan in plans if plan.type_name == "sizes"}
    return [
        plan
        for plan in plans
        if plan.type_name != "checkpoints"
        or len(plan.result_evaluations) > 1
        or (plan.variant, plan.test_set) not in size_plot_keys
    ]


def _order_results(results: list[Result]) -> list[Result]:
    """Return `results` in the order that assigns their colours.

    Checkpoints are sorted by step. More models than `COLOURS` are sorted from worst to best, so that the colour ramp
    follows their curves. Otherwise, the order is unchanged.
    """
    names = list(dict.fromkeys(result.name for result in results))
    if checkpoints := parse_checkpoints(names):
        return sorted(results, key=lambda result: checkpoints[names.index(result.name)])
    return sorted(results, key=_get_performance_sort_key) if len(names) > len(COLOURS) else results


def _get_performance_sort_key(result: Result) -> list[float]:
    return [
        -mean.mean if mean.first_value.metric.lower_is_better else mean.mean for mean in result.compute_headline_means()
    ]


def _assign_line_styles(names: list[str], results: list[Result]) -> list[LineStyle]:
    """Return a line style for each of `names`.

    If there are enough `COLOURS`, a model has the same style in every plot.
    """
    if len({result.name for result in results}) > len(COLOURS):
        return create_line_styles(len(names))
    model_names = list(dict.fromkeys(result.name for result in _order_results(results)))
    return [create_line_styles(len(model_names))[model_names.index(name)] for name in names]


def _create_file_stem(plan: PlotPlan, all_plans: list[PlotPlan], test_set_count: int) -> str:
    """Return the plot type's name, followed by only the words that distinguish `plan` from the others in
    `all_plans`.
    """
    similar_plans = [
        other_plan
        for other_plan in all_plans
        if (other_plan.type_name, other_plan.variant, other_plan.test_set)
        == (plan.type_name, plan.variant, plan.test_set)
    ]
    words = [plan.variant]
    if test_set_count > 1:
        words.append(plan.test_set)
    if len(similar_plans) > 1:
        words.append(
            plan.result_evaluations[0][0].name if plan.plot_type.is_per_result else plan.caption.replace(",", "")
        )
    return create_file_stem(plan.type_name, *words)


def _disambiguate_names(names: list[str], number_format: str) -> list[str]:
    """Return `names`, applying `number_format` to those whose file stems would collide on a case-insensitive file
    system.
    """
    stems = [create_file_stem(name).casefold() for name in names]
    stem_counts = Counter(stems)
    return [
        number_format.format(name, stems[: index + 1].count(stem)) if stem_counts[stem] > 1 else name
        for index, (name, stem) in enumerate(zip(names, stems, strict=True))
    ]


def _validate_settings(settings: PlotSettings) -> None:
    if unknown_names := [name for name in settings.plots if name not in PLOT_TYPES]:
        raise MegabenchError(
            f"There is no plot called {unknown_names[0]!r}. --plots takes any of {', '.join(PLOT_TYPES)}."
        )
    plot_types = [PLOT_TYPES[name] for name in settings.plots or PLOT_TYPES]
    for axis_name, axis_options, axis_definitions in (
        ("x", settings.x, {plot_type.x for plot_type in plot_types}),
        ("y", settings.y, {plot_type.y for plot_type in plot_types}),
    ):
        if not axis_options.limits:
            continue
        scales = {axis.scale for axis in axis_definitions}
        if len(scales) > 1:
            raise MegabenchError(
                f"--{axis_name}lim cannot apply to all these plots, because their {axis_name} axes differ. "
                "Select plots, as in --plots roc."
            )
        if scales & {Scale.LOG, Scale.COUNT} and axis_options.limits[0] <= 0:
            raise MegabenchError(f"--{axis_name}lim must be above 0, since that axis is logarithmic.")


def _validate_requested_plots(plans: list[PlotPlan], settings: PlotSettings) -> None:
    if missing_names := [name for name in settings.metric_names if name not in {plan.variant for plan in plans}]:
        raise MegabenchError(
            f"No plot has {missing_names[0]}. --figures takes a metric of these results, such as rank@1 or fnmr@1e-6, "
            "and --plots must include checkpoints, or sizes for a run at several gallery sizes."
        )
    if missing_names := [name for name in settings.plots if name not in {plan.type_name for plan in plans}]:
        raise MegabenchError(f"No result has data for the {missing_names[0]} plot. Remove it from --plots.")
