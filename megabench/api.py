"""The functions that read results: showing, renaming, comparing, tabulating and plotting them.

Each function imports its dependencies when it is called, so that no command loads another's libraries.
"""

import re
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from numpy.typing import ArrayLike

from megabench.errors import MegabenchError, logger
from megabench.features import DataInput
from megabench.files import track_file_access
from megabench.metrics.roc import Roc, compute_roc
from megabench.options import Names, Option, Panel, parsers
from megabench.options.parsers import BOOLEAN, DATA, FINITE_NUMBER, PATH, RATE, SEED, TEXT, Parser, create_list_parser
from megabench.registry import Category, register_annotated_command
from megabench.results.discovery import (
    ResultSource,
    ResultSources,
    find_latest_result,
    gather_results,
    gather_results_at_size,
    load_results,
)
from megabench.results.result import Details, Result

if TYPE_CHECKING:
    from megabench.reports.breakdown import Breakdown
    from megabench.reports.comparison import Comparison
    from megabench.reports.comparison_sets import ComparisonSet
    from megabench.reports.paper_table import PaperTable

type NumberPair = str | Sequence[float]  # such as "90,100" or (90, 100)

MIN_PLOT_INCHES = 1.5  # in a smaller plot, the labels leave no space for the axes
MAX_PLOT_INCHES = 40


class PlotFormat(parsers.Choice):
    PNG = "png"
    PDF = "pdf"
    SVG = "svg"
    CSV = "csv"


def _parse_number_pair(value: NumberPair) -> tuple[float, float]:
    first, second = map(FINITE_NUMBER.convert, re.split("[,x]", value) if isinstance(value, str) else value)
    return first, second


def _parse_limits(value: NumberPair) -> tuple[float, float]:
    low, high = _parse_number_pair(value)
    if low >= high:
        raise ValueError
    return low, high


def _parse_plot_size(value: NumberPair) -> tuple[float, float]:
    size = _parse_number_pair(value)
    if min(size) < MIN_PLOT_INCHES or max(size) > MAX_PLOT_INCHES:
        raise ValueError
    return size


GALLERY_SIZE = parsers.create_integer_parser(1)
METRIC_NAMES = create_list_parser(parsers.METRIC_NAME)
PLOT_FORMATS = create_list_parser(parsers.create_enum_parser(PlotFormat))
PLOT_NAMES = create_list_parser(Parser(lambda name: name.lower().replace("-", "_"), "a name", "NAME"))
AXIS_LIMITS = Parser(_parse_limits, "two numbers, the lower first, such as 90,100", "LOW,HIGH")
PLOT_SIZE = Parser(
    _parse_plot_size, f"a width and a height from {MIN_PLOT_INCHES} to {MAX_PLOT_INCHES} inches, as in 3.3,2.4", "W,H"
)

declare_input = partial(Option[Any], panel=Panel.INPUTS)
declare_output = partial(Option[Any], panel=Panel.OUTPUT)
declare_result_argument = partial(declare_input, PATH, is_argument=True, kw_only=False)
register_result_command = partial(register_annotated_command, category=Category.RESULTS)

RESULTS_ARGUMENT = declare_result_argument(
    help="Results, their files, or directories of them. Default: those of earlier runs here.", is_repeatable=True
)
DISTRACTORS_OPTION = declare_input(GALLERY_SIZE, help="The gallery size. Default: the largest that all have.")
SEED_OPTION = declare_input(SEED, help="Seeds the resampling.")
ATTRIBUTES_OPTION = declare_input(DATA, help="A table with a key column and a column for each attribute.")
BY_HELP = "An attribute: give each figure for each of its groups, as FIGURE/ATTRIBUTE does."
TABLE_BY_HELP = f"{BY_HELP} Or test-set, for their mean and standard deviation."
INTERVALS_OPTION = declare_output(BOOLEAN, help="Show each value's 95% interval.")


@register_annotated_command()
def load_result(
    path: Annotated[str | Path, declare_result_argument(help="A result file, or a directory of devkit output.")],
    *,
    partial: Annotated[
        bool, declare_input(BOOLEAN, help="Also accept a gallery size that an unfinished run saved.")
    ] = False,
) -> Result:
    """Load a saved result.

    Returns: The `Result`, as the run returned it.

    >>> saved = megabench.identify(probes, labels, gallery, out="results")
    >>> megabench.load_result(saved.path).figures() == saved.figures()
    True
    """
    results = load_results(Path(path), allow_unfinished=partial)
    if len(results) > 1:
        names = ", ".join(result.name for result in results)
        raise MegabenchError(f"{path} holds several results ({names}). Pass one file.")
    return results[0]


@register_result_command(example="result.h5")
def show(
    result: Annotated[
        ResultSource | None,
        declare_result_argument(help="A result, its file, or devkit output. Default: the latest result here."),
    ] = None,
) -> Details:
    """Print every table of a result.

    Returns: An object that prints the tables, or shows them as the last line of a notebook's cell.

    >>> "Signature" in str(megabench.show(result_a))
    True
    """
    if result is None:
        result = find_latest_result()
        logger.info(f"Showing {result}")
    return _resolve_result(result).details()


@register_result_command(example="result.h5 --name r100 --test-set FaceScrub")
def rename(
    path: Annotated[str | Path, declare_result_argument(help="A result file.")],
    *,
    name: Annotated[str | None, declare_output(TEXT, help="What to call the model.")] = None,
    test_set: Annotated[str | None, declare_output(TEXT, help="What to call the test set.")] = None,
) -> Result:
    """Change the names that a saved result has in tables and plots.

    Returns: The renamed `Result`. A file that was named after the old names is renamed too.

    >>> saved = megabench.identify(probes, labels, gallery, out="results")
    >>> megabench.rename(saved.path, name="r100").path.name
    'r100-identify.h5'
    """
    from megabench.results.writer import rename_result

    return rename_result(Path(path).expanduser(), name, test_set)


@register_result_command(example="a.h5 b.h5")
def compare(
    *results: Annotated[ResultSources, RESULTS_ARGUMENT],
    baseline: Annotated[
        ResultSource | None, declare_input(TEXT, help="Compare each with this model or file. Default: with the best.")
    ] = None,
    figures: Annotated[
        Names | None, declare_input(METRIC_NAMES, help="Such as tar@1e-6,rank@1. The first decides which is best.")
    ] = None,
    distractors: Annotated[float | str | None, DISTRACTORS_OPTION] = None,
    seed: Annotated[int | str, SEED_OPTION] = 0,
    by: Annotated[str | None, declare_input(TEXT, help=BY_HELP)] = None,
) -> Comparison | ComparisonSet:
    """Test the differences between two models, overall and by identity; or compare several with the best.

    Returns: A `Comparison` of paired differences, with intervals and p-values, or one for each of several test sets.

    >>> megabench.compare(result_a, result_b, figures="rank@1").to_dict()["comparisons"][0]["metric"]
    'rank@1'
    """
    from megabench.reports.comparison_sets import compare_within_test_sets

    gallery_size = GALLERY_SIZE.parse_optional("--distractors", distractors)
    loaded_results = gather_results_at_size(results, gallery_size)
    baseline_result = None
    if baseline is not None:
        loaded_results, baseline_result = _include_baseline(loaded_results, baseline)
    metric_names = METRIC_NAMES.parse_optional("--figures", figures) or ()
    attribute = TEXT.parse_optional("--by", by)
    return compare_within_test_sets(
        loaded_results, gallery_size, SEED.parse("--seed", seed), baseline_result, metric_names, attribute
    )


@register_result_command(example="results/ --format latex")
def table(
    *results: Annotated[ResultSources, RESULTS_ARGUMENT],
    figures: Annotated[
        Names | None,
        declare_input(
            METRIC_NAMES,
            help="Such as rank@1, IJB-C:tar@1e-4 for one test set, or accuracy/race=Asian for one group. "
            "Default: each protocol's primary ones.",
        ),
    ] = None,
    distractors: Annotated[float | str | None, DISTRACTORS_OPTION] = None,
    intervals: Annotated[bool, INTERVALS_OPTION] = False,
    seed: Annotated[int | str, SEED_OPTION] = 0,
    by: Annotated[str | None, declare_input(TEXT, help=TABLE_BY_HELP)] = None,
) -> PaperTable:
    """Make one table for a paper: models as rows, and benchmarks as columns.

    Returns: A `PaperTable`. Its `render("latex")` typesets it.

    >>> megabench.table(result_a, result_b).to_dict()["models"]
    ['a', 'b']
    """
    from megabench.reports.paper_table import create_paper_table

    metric_names = METRIC_NAMES.parse_optional("--figures", figures) or ()
    gallery_size = GALLERY_SIZE.parse_optional("--distractors", distractors)
    loaded_results = gather_results_at_size(results, gallery_size)
    attribute = TEXT.parse_optional("--by", by)
    return create_paper_table(
        loaded_results, metric_names, gallery_size, SEED.parse("--seed", seed), intervals, attribute
    )


@register_result_command(example="result.h5 --attributes attributes.csv")
def breakdown(
    result: Annotated[ResultSource, declare_result_argument(help="A result, or its file.")],
    attributes: Annotated[DataInput | None, ATTRIBUTES_OPTION] = None,
    *,
    far: Annotated[
        float | str | None,
        declare_input(RATE, help="Sets the shared threshold. Default: the run's --threshold, or 1e-3."),
    ] = None,
) -> Breakdown:
    """Compute rank 1, FAR and FRR for each group and identity.

    Returns: A `Breakdown`, with a table for each attribute and one for the identities.

    >>> list(megabench.breakdown(result_a).to_dict()["attributes"])
    ['identity']
    """
    from megabench.reports.breakdown import compute_breakdown

    return compute_breakdown(
        _resolve_result(result), DATA.parse("--attributes", attributes), RATE.parse_optional("--far", far)
    )


@register_result_command(example="a.h5 b.h5 --out plots --format pdf,png")
def plot(
    *results: Annotated[ResultSources, RESULTS_ARGUMENT],
    out: Annotated[str | Path | None, declare_output(PATH, help="The directory for the plots.")] = "plots",
    formats: Annotated[
        Names,
        declare_output(PLOT_FORMATS, help="Any of png, pdf, svg, and csv for the plotted points.", flag="--format"),
    ] = "png",
    plots: Annotated[
        Names | None,
        declare_output(PLOT_NAMES, help="Such as rank1, cmc, roc or det. Default: all that have something to show."),
    ] = None,
    figures: Annotated[
        Names | None,
        declare_output(
            METRIC_NAMES, help="To draw against the checkpoint or the gallery size, such as rank@1,tar@1e-6."
        ),
    ] = None,
    names: Annotated[
        Iterable[str] | None,
        declare_output(TEXT, help="For the legend. Give it once for each result.", flag="--name", is_repeatable=True),
    ] = None,
    size: Annotated[
        NumberPair | None, declare_output(PLOT_SIZE, help="In inches; the legend adds to the height. Default: 5,3.4.")
    ] = None,
    xlim: Annotated[
        NumberPair | None, declare_output(AXIS_LIMITS, help="The ends of the x axis, in its own units.")
    ] = None,
    ylim: Annotated[
        NumberPair | None, declare_output(AXIS_LIMITS, help="The ends of the y axis, in its own units.")
    ] = None,
    title: Annotated[str | None, declare_output(TEXT, help="In place of the test set; '' for none.")] = None,
    xlabel: Annotated[str | None, declare_output(TEXT, help="In place of the default x label.")] = None,
    ylabel: Annotated[str | None, declare_output(TEXT, help="In place of the default y label.")] = None,
    intervals: Annotated[
        bool | None,
        declare_output(
            BOOLEAN,
            help="Draw 95% intervals as bands, for up to four results. "
            "Default: on all but the ROC, DET and open-set curves.",
        ),
    ] = None,
) -> Any:
    """Draw results on shared plots.

    Returns: The list of the files' paths. With `out=None`, a dict of the Matplotlib figures by name.

    >>> "cmc" in megabench.plot(result_a, result_b, out=None)
    True
    """
    from megabench.reports.plots.selection import iterate_plots, save_plots
    from megabench.reports.plots.series import AxisOptions, PlotSettings

    file_formats = PLOT_FORMATS.parse("--format", formats)
    settings = PlotSettings(
        plots=PLOT_NAMES.parse_optional("--plots", plots) or (),
        metric_names=METRIC_NAMES.parse_optional("--figures", figures) or (),
        size=PLOT_SIZE.parse_optional("--size", size) or PlotSettings.size,
        title=TEXT.parse_optional("--title", title),
        x=AxisOptions(TEXT.parse_optional("--xlabel", xlabel), AXIS_LIMITS.parse_optional("--xlim", xlim)),
        y=AxisOptions(TEXT.parse_optional("--ylabel", ylabel), AXIS_LIMITS.parse_optional("--ylim", ylim)),
        intervals=BOOLEAN.parse_optional("--intervals", intervals),
    )
    with track_file_access() as file_access:
        loaded_results = _apply_names(gather_results(results), names)
    if out is None:
        return dict(iterate_plots(loaded_results, settings))
    output_directory = PATH.parse("--out", out)
    file_access.add_output("--out", output_directory)
    for suffix in file_formats:
        for existing_plot in output_directory.glob(f"*.{suffix}"):
            file_access.add_output("The plot", existing_plot)
    return save_plots(loaded_results, settings, output_directory, file_formats)


@register_result_command(example="a.h5 b.h5 --out report.html")
def report(
    *results: Annotated[ResultSources, RESULTS_ARGUMENT],
    out: Annotated[str | Path, declare_output(PATH, help="The .html file to write.")] = "report.html",
    attributes: Annotated[DataInput | None, ATTRIBUTES_OPTION] = None,
    probe_images: Annotated[
        str | Path | None, declare_input(PATH, help="The probes' directory, to show the faces in the errors.")
    ] = None,
    gallery_images: Annotated[
        str | Path | None, declare_input(PATH, help="The gallery's directory, to show the distractors too.")
    ] = None,
    audit: Annotated[
        Any, declare_input(PATH, help="An audit, or the file that `audit --json` wrote, to show its suspects.")
    ] = None,
) -> Path:
    """Write one self-contained HTML report.

    Returns: The path of the file.

    >>> megabench.report(result_a, result_b).name
    'report.html'
    """
    from megabench.protocols.runner import register_option_paths
    from megabench.reports.html.audit_examples import read_audit
    from megabench.reports.html.page import write_report
    from megabench.reports.html.thumbnails import ThumbnailLoader

    thumbnail_loader = ThumbnailLoader(
        DATA.parse("--probe-images", probe_images), DATA.parse("--gallery-images", gallery_images)
    )
    attributes = DATA.parse("--attributes", attributes)
    with track_file_access() as file_access:
        file_access.add_output("--out", PATH.parse("--out", out))
        register_option_paths(file_access, {"attributes": attributes})
        audit_findings = None
        if audit is not None:
            audit_findings = (
                read_audit(PATH.parse("--audit", audit)) if isinstance(audit, str | Path) else audit.to_dict()
            )
        return write_report(
            gather_results(results), PATH.parse("--out", out), attributes, thumbnail_loader, audit_findings
        )


@register_annotated_command()
def roc(
    genuine: Annotated[ArrayLike, declare_input(DATA, help="The genuine pairs' scores, of any shape.")],
    impostor: Annotated[ArrayLike, declare_input(DATA, help="The impostor pairs' scores, of any shape.")],
) -> Roc:
    """Compute the ROC of two arrays of scores, which are higher for a better match. Negate distances.

    Returns: A `Roc`. `at(far)` gives a threshold and its counts, and `far` and `tar` are the points to plot.

    >>> curve = megabench.roc([0.9, 0.8, 0.6, 0.2], [0.7, 0.3, 0.1, 0.0])
    >>> curve.tar_at(0.25), curve.eer
    (0.75, 0.25)
    """
    return compute_roc(genuine, impostor)


def _resolve_result(result: ResultSource) -> Result:
    return load_result(result) if isinstance(result, str | Path) else result


def _include_baseline(results: list[Result], baseline: ResultSource) -> tuple[list[Result], Result]:
    """Return `results`, with `baseline` appended if it is not among them, and the `Result` of `baseline`."""
    if not isinstance(baseline, Result):
        for result in results:
            if result.name == baseline:
                return results, result
        if not Path(baseline).expanduser().exists():
            names = ", ".join(result.name for result in results)
            raise MegabenchError(f"--baseline {baseline} is neither a file nor one of the models: {names}.")
        baseline = load_result(baseline)
    for result in results:
        is_same_file = result.path and baseline.path and result.path.resolve() == baseline.path.resolve()
        if is_same_file or result.evaluations is baseline.evaluations:  # `gather_results` may have made a renamed copy
            return results, result
    results = gather_results([*results, baseline])
    return results, results[-1]


def _apply_names(results: list[Result], names: Iterable[str] | None) -> list[Result]:
    if not names:
        return results
    names = [names] if isinstance(names, str) else list(names)
    if len(names) != len(results):
        raise MegabenchError(f"There are {len(results)} results and {len(names)} names. Pass --name once for each.")
    return gather_results([result.renamed(name) for result, name in zip(results, names, strict=True)])
