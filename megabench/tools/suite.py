"""Running a suite's jobs, except those with an up-to-date result, and combining their results in one table."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Annotated

from megabench.arrays import compute_digest
from megabench.errors import MegabenchError, emit_warnings, logger
from megabench.extraction.image_sources import is_image_source
from megabench.files import get_cache_directory, get_file_status, track_file_access, write_text
from megabench.io.feature_directories import list_files
from megabench.io.formats import is_image_archive_or_record_set, split_selector
from megabench.options import Option, OptionValues, Panel
from megabench.options.groups import FEATURE_OPTION_NAMES, CommonOptions, ThreadOptions
from megabench.options.parsers import BOOLEAN, PATH, TEXT
from megabench.protocols.runner import iterate_input_paths, register_option_paths
from megabench.registry import Category, get_command, register_annotated_command
from megabench.reports.paper_table import PaperTable, create_benchmark_table, group_by_benchmark
from megabench.results import storage
from megabench.results.result import Figures, Result
from megabench.results.suite_index import SUITE_STATE_DIRECTORY, IndexEntry, update_suite_index
from megabench.tools.suite_file import Models, SuiteJob, SuitePlan, read_suite
from megabench.version import __version__

EXECUTION_OPTIONS = ("threads", "progress", "scheduler", "engine", "resume", "batch")  # no effect on a result
MODEL_HELP = (
    "An .onnx file, a model directory, or a name for {model} in the file. Repeatable. Default: the file's models."
)
OUT_HELP = "The output directory. Jobs with an up-to-date result in it are skipped. Command-line default: results/."


@dataclass(repr=False)
class Suite(PaperTable):
    """A suite's results, which print as one table. `results` and `failures` are keyed by (model, benchmark)."""

    results: dict[tuple[str, str], Result]
    failures: dict[tuple[str, str], str]

    def figures(self) -> Figures:
        """Return a flat dict for a training logger, with keys such as 'LFW/accuracy', or 'r50/LFW/accuracy' for several
        models.
        """
        has_several_models = len({model for model, _ in self.results | self.failures}) > 1
        return Figures(
            {
                f"{model}/{benchmark}/{name}" if has_several_models else f"{benchmark}/{name}": value
                for (model, benchmark), result in self.results.items()
                for name, value in result.figures().items()
            }
        )


@register_annotated_command(
    category=Category.BENCHMARKS, example="paper.toml --model r50.onnx --model r100.onnx --format latex"
)
def suite(
    file: Annotated[
        str | Path, Option(PATH, Panel.INPUTS, "A TOML file of benchmarks.", kw_only=False, is_argument=True)
    ],
    model: Annotated[Models | None, Option(PATH, Panel.INPUTS, MODEL_HELP, is_repeatable=True)] = None,
    *,
    name: Annotated[str | None, Option(TEXT, Panel.OUTPUT, "What to call the one model that --model gives.")] = None,
    out: Annotated[str | Path | None, Option(PATH, Panel.OUTPUT, OUT_HELP)] = None,
    intervals: Annotated[bool, Option(BOOLEAN, Panel.OUTPUT, "Show each value's 95% interval.")] = False,
    threads: Annotated[int | str | None, ThreadOptions.declarations["threads"]] = None,
    progress: Annotated[bool, CommonOptions.declarations["progress"]] = False,
) -> Suite:
    """Run any number of benchmarks for any number of models, and make one table.

    In Python, `model` may also be a torch module or other callable, a list of models, or a dict of them by name.

    Returns: A `Suite`, whose `figures()` is a flat dict. A benchmark that fails gives a warning, and is in `failures`.

    >>> _ = megabench.pack(probes, "r50.h5", labels=labels)
    >>> _ = Path("suite.toml").write_text('benchmarks.own = {command = "all-vs-all", features = "{model}.h5"}')
    >>> "own/rank@1" in megabench.suite("suite.toml", "r50").figures()
    True
    """
    plan = read_suite(PATH.parse("file", file), model, TEXT.parse_optional("--name", name))
    return _run_plan(plan, PATH.parse_optional("--out", out), intervals, {"threads": threads, "progress": progress})


def _run_plan(
    plan: SuitePlan, output_directory: Path | None, show_intervals: bool, execution_options: OptionValues
) -> Suite:
    if output_directory:
        _validate_output_directory(plan, output_directory)
    get_path_digest = cache(partial(_compute_path_digest, output_directory=output_directory))
    results = {}
    failures = {}
    for job in plan.jobs:
        try:
            image_paths = _list_image_inputs(job)
            job_record_path = None
            if output_directory and _can_detect_changes(job, image_paths):
                options = {name: value for name, value in sorted(job.options.items()) if name not in EXECUTION_OPTIONS}
                path_digests = [get_path_digest(path) for _, path in iterate_input_paths(options)]
                cache_key = compute_digest(
                    __version__, job.model_name, job.benchmark, job.command, options, path_digests
                )
                job_record_path = output_directory / SUITE_STATE_DIRECTORY / cache_key
            result = _load_up_to_date_result(job_record_path) or _run_job(
                job, output_directory, job_record_path, execution_options
            )
            results[job.model_name, job.benchmark] = result
        except Exception as error:  # a user's model may raise anything
            cause = str(error) if isinstance(error, MegabenchError) else f"{type(error).__name__}: {error}"
            failures[job.model_name, job.benchmark] = cause
            emit_warnings([f"{job.benchmark} failed for {job.model_name}. {cause}"])
    if output_directory:
        entries = [IndexEntry(model, benchmark, result.input_digest) for (model, benchmark), result in results.items()]
        entries += [IndexEntry(model, benchmark, None) for model, benchmark in failures]
        update_suite_index(output_directory, entries, [job.benchmark for job in plan.jobs])
    if not results:
        raise MegabenchError(f"Every benchmark failed. The first: {next(iter(failures.values()))}")

    results_by_benchmark: dict[str, list[Result]] = {}
    for (_, benchmark), result in results.items():
        results_by_benchmark.setdefault(benchmark, []).append(result)
    result_groups = [
        group for benchmark_results in results_by_benchmark.values() for group in group_by_benchmark(benchmark_results)
    ]
    metric_names = [
        f"{benchmark}:{metric}" for benchmark in results_by_benchmark for metric in plan.metric_names.get(benchmark, ())
    ]
    table = create_benchmark_table(
        result_groups, metric_names, intervals=show_intervals, ordered_model_names=[job.model_name for job in plan.jobs]
    )
    failure_entries = [
        {"model": model, "test_set": benchmark, "error": cause} for (model, benchmark), cause in failures.items()
    ]
    return Suite(table.summary | {"failures": failure_entries}, table.layout, results, failures)


def _validate_output_directory(plan: SuitePlan, output_directory: Path) -> None:
    """Validate `output_directory` against every job's inputs, so that no result is saved among them."""
    with track_file_access() as access:
        for job in plan.jobs:
            register_option_paths(access, job.options | {"out": output_directory})


def _run_job(
    job: SuiteJob, output_directory: Path | None, job_record_path: Path | None, execution_options: OptionValues
) -> Result:
    """Run `job`, and write its result's name and the state of each file that it read to `job_record_path`."""
    logger.info(f"Running {job.benchmark} for {job.model_name}")
    command = get_command(job.command)
    supported_options = {
        name: value for name, value in execution_options.items() if name in command.declarations and value
    }
    output_options = {"name": job.model_name, "test_set": job.benchmark, "out": output_directory}
    with track_file_access() as access:
        options = command.resolve_options(job.options | supported_options | output_options)
        result = command.handler(options.replace(explicit_names=job.explicit_names))
    if job_record_path:
        # Cached features are not recorded, because they derive from the other inputs and may be deleted.
        feature_cache_directory = (get_cache_directory() / "features").absolute()
        file_states = {
            str(path): _get_size_and_times(status)
            for path, status in access.status_by_input_file.items()
            if not path.is_relative_to(feature_cache_directory)
        }
        write_text(
            job_record_path,
            json.dumps({"result": result.path.name, "origin": result.input_digest, "inputs": file_states}),
        )
    return result


def _load_up_to_date_result(job_record_path: Path | None) -> Result | None:
    """Return the result that `job_record_path` names, or None if it is missing or any of its input files has
    changed.
    """
    if job_record_path is None or not job_record_path.is_file():
        return None
    with suppress(MegabenchError, ValueError):
        record = json.loads(job_record_path.read_text(encoding="utf-8"))
        if any(_get_size_and_times(get_file_status(path)) != state for path, state in record["inputs"].items()):
            return None
        result = storage.read_result(job_record_path.parent.parent / record["result"])
        if result.input_digest == record["origin"]:
            logger.info(f"Already done: {result.path}")
            return result
    return None


def _list_image_inputs(job: SuiteJob) -> list[Path]:
    if "model" not in job.options:
        return []
    input_paths = [job.options[name] for name in FEATURE_OPTION_NAMES if name in job.options]
    image_paths = list(filter(is_image_source, input_paths))
    if not image_paths and all(split_selector(path)[0].exists() for path in input_paths):
        raise MegabenchError(
            "The benchmark has no images for the model. If it reads features, put {model} in their path."
        )
    return image_paths


def _can_detect_changes(job: SuiteJob, image_paths: list[Path]) -> bool:
    """Return whether a change to the inputs of `job` can be detected from the status of files.

    It cannot for a callable model's weights, or for images that a list names; their cached features are reused anyway.
    """
    return not callable(job.options.get("model")) and all(
        path.is_dir() or is_image_archive_or_record_set(path) for path in image_paths
    )


def _compute_path_digest(path: Path, output_directory: Path | None) -> str:
    """Return a digest that changes with the file at `path`, or with any file under it.

    Files in `output_directory` are ignored.
    """
    names = sorted(list_files(path)) if path.is_dir() else [""]
    if output_directory and output_directory.resolve().is_relative_to(path.resolve()):
        output_prefix = f"{output_directory.resolve().relative_to(path.resolve()).as_posix()}/"
        names = [name for name in names if not name.startswith(output_prefix)]
    return compute_digest(path.resolve(), names, [_get_size_and_times(get_file_status(path / name)) for name in names])


def _get_size_and_times(status: os.stat_result | None) -> list[int] | None:
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns] if status else None
