"""Finding results in the files and directories that a user names."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from pathlib import Path

from megabench.errors import MegabenchError, logger
from megabench.options.groups import FEATURE_OPTION_NAMES
from megabench.results import storage
from megabench.results.devkit_files import load_devkit_results
from megabench.results.file_format import read_input_digest
from megabench.results.result import Result
from megabench.results.storage import GallerySizeFilter
from megabench.results.suite_index import IndexEntry, read_suite_index

type ResultSource = Result | str | Path
type ResultSources = ResultSource | Sequence[ResultSource] | Mapping[str, ResultSource | Sequence[ResultSource]]

# The default test set name of a pair list without a list file.
DEFAULT_PAIR_LIST_NAME_PATTERN = re.compile(r"\d+ pairs")
FEATURE_AND_SCORE_OPTION_NAMES = (*FEATURE_OPTION_NAMES, "scores", "genuine", "impostor")
# Runs that differ only in these options are runs of one job. Any other difference may be deliberate, as in an ablation.
OPTIONS_IGNORED_FOR_RERUNS = frozenset({
    "threads", "progress", "scheduler", "engine", "engines_used", "resume", "batch", "overwrite", "config",
    "ranks", "far", "fpir", "full", "intervals", "skip_check", "renamed",
})  # fmt: skip
SUITE_BENCHMARK_OPTION = "suite_benchmark"  # an option that loading adds to a suite's results


def is_same_test_set(first: Result, second: Result) -> bool:
    """Return whether two results are known to be on one test set, and so may share a column or a plot."""
    return may_be_same_test_set(first, second) and not (
        is_unidentifiable_pair_list(first) or is_unidentifiable_pair_list(second)
    )


def may_be_same_test_set(first: Result, second: Result) -> bool:
    """Return True unless the results differ in their data, their suite benchmark, or the name of their keyless pair
    list.
    """
    benchmarks = {result.options.get(SUITE_BENCHMARK_OPTION) for result in (first, second)} - {None}
    if len(benchmarks) > 1:  # a suite may run one data set in two ways
        return False
    return first.metadata.shares_test_set(second.metadata) and not have_different_pair_lists(first, second)


def have_different_pair_lists(first: Result, second: Result) -> bool:
    names = {get_pair_list_name(result).casefold() for result in (first, second) if _is_keyless_pair_list(result)}
    return len(names - {""}) > 1


def get_pair_list_name(result: Result) -> str:
    """Return the test set's name, or else that of the --labels file; empty if there is neither."""
    if DEFAULT_PAIR_LIST_NAME_PATTERN.fullmatch(result.metadata.test_set) and not result.options.get("test_set"):
        labels_path = _get_option_path(result, "labels")
        return labels_path.name if labels_path else ""
    return result.metadata.test_set


def is_unidentifiable_pair_list(result: Result) -> bool:
    """Return whether `result` is on a pair list that cannot be identified: it has no image keys, is not a .bin file,
    and has a default name.
    """
    if not _is_keyless_pair_list(result) or result.options.get("test_set"):
        return False
    name = result.metadata.test_set
    if list_path := _get_option_path(result, "list"):
        return list_path.suffix != ".bin" and Path(name).name == list_path.stem
    return bool(DEFAULT_PAIR_LIST_NAME_PATTERN.fullmatch(name))


def _is_keyless_pair_list(result: Result) -> bool:
    return result.metadata.is_pair_list and not (result.images and result.images.has_keys)


def _get_option_path(result: Result, option_name: str) -> Path | None:
    """Return the path that `option_name` records, or None for in-memory data, which is recorded as a list or as
    `<type>`.
    """
    value = result.options.get(option_name)
    return Path(value) if isinstance(value, str) and not value.startswith("<") else None


def get_input_paths(result: Result) -> list[str]:
    """Return the paths of the run's features or scores, as they were given."""
    return [str(path) for option in FEATURE_AND_SCORE_OPTION_NAMES if (path := _get_option_path(result, option))]


def load_results(path: Path, *, allow_unfinished: bool = False, size_filter: GallerySizeFilter = None) -> list[Result]:
    """Load a result file, the devkit's output, or the results in a directory."""
    path = path.expanduser()
    if not path.is_dir():
        return (
            load_devkit_results(path)
            if path.suffix == ".json"
            else [storage.read_result(path, allow_unfinished=allow_unfinished, size_filter=size_filter)]
        )
    results = load_devkit_results(path)
    loaded_commands = {result.metadata.command for result in results}  # `devkit` saves its result in both formats
    if results := results + [
        result for result in _load_directory(path, size_filter) if result.metadata.command not in loaded_commands
    ]:
        return results
    raise MegabenchError(f"{path} contains no megabench results and no devkit cmc_*.json files.")


def gather_results(sources: Sequence[ResultSources], size_filter: GallerySizeFilter = None) -> list[Result]:
    """Load `sources`, which are results, paths, or dicts of them by model name.

    If there are none, load those in results/ and the working directory. Results on one test set that share a name
    and a metric are renamed after their files, and then numbered if necessary.
    """
    results = list(_load_sources(sources, size_filter)) if sources else _load_local_results(size_filter)
    if not results:
        raise MegabenchError("The given list of results is empty. Pass at least one result, or omit the argument.")
    results = [
        result.renamed(result.path.stem) if result.path and len(_find_name_collisions(result, results)) > 1 else result
        for result in results
    ]
    numbered_results = []
    for index, result in enumerate(results):
        collisions = _find_name_collisions(result, results)
        duplicate_number = len(_find_name_collisions(result, results[:index])) + 1
        numbered_results.append(
            result.renamed(f"{result.name} ({duplicate_number})") if len(collisions) > 1 else result
        )
    return numbered_results


def _load_sources(sources: Iterable[ResultSources], size_filter: GallerySizeFilter) -> Iterator[Result]:
    for source in sources:
        if isinstance(source, Result):
            yield source
        elif isinstance(source, str | os.PathLike):
            yield from load_results(Path(source), size_filter=size_filter)
        elif isinstance(source, Mapping):
            for key, named_source in source.items():
                names = key[:2] if isinstance(key, tuple) else [key]  # `Suite.results` is by model and benchmark
                for result in _load_sources([named_source], size_filter):
                    renamed_result = result.renamed(*map(str, names))
                    yield replace(renamed_result, options=renamed_result.options | {"renamed": True})
        elif isinstance(source, Iterable):
            yield from _load_sources(source, size_filter)
        else:
            raise MegabenchError(f"Expected a result, a path, or a list or dict of them; got {type(source).__name__}.")


def _load_directory(directory: Path, size_filter: GallerySizeFilter) -> list[Result]:
    """Return the results that no rerun supersedes: a suite's in its order, and then the others by file name."""
    results = [storage.read_result(path, size_filter=size_filter) for path in _find_result_files(directory)]
    index_entries = read_suite_index(directory)
    suite_results = [
        replace(result, options=result.options | {SUITE_BENCHMARK_OPTION: entry.benchmark})
        for entry in index_entries
        for result in results
        if result.input_digest == entry.input_digest and result.options.get("test_set") == entry.benchmark
    ]
    suite_paths = {result.path for result in suite_results}
    current_results = list({result.path: result for result in suite_results}.values())
    non_suite_results = [result for result in results if result.path not in suite_paths]
    for result in non_suite_results:
        superseding_results = [
            other_result for other_result in suite_results if _is_same_suite_job(result, other_result)
        ]
        superseding_results += [other_result for other_result in non_suite_results if _is_rerun(result, other_result)]
        if IndexEntry(result.options.get("name", ""), result.options.get("test_set", ""), None) in index_entries:
            logger.info(f"Omitting {result.path}, whose rerun in the suite failed. To include it, pass its path.")
        elif superseding_results:
            latest_path = max(superseding_results, key=_get_modification_time).path
            logger.info(f"Omitting {result.path}, which {latest_path} supersedes. To include it, pass its path.")
        else:
            current_results.append(result)
    return current_results


def _is_same_suite_job(result: Result, suite_result: Result) -> bool:
    has_same_names = all(result.options.get(name) == suite_result.options.get(name) for name in ("name", "test_set"))
    return has_same_names and not result.options.get("renamed")


def _is_rerun(earlier: Result, later: Result) -> bool:
    """Return whether `later` repeats the job of `earlier` on the same paths, and was saved after it."""
    if earlier.metadata.command != later.metadata.command or not get_input_paths(earlier):
        return False
    if earlier.options.get("renamed") and earlier.name != later.name:  # the user renamed it to keep it
        return False
    if earlier.name != later.name and not later.options.get("renamed"):
        return False
    option_names = (earlier.options.keys() & later.options.keys()) - OPTIONS_IGNORED_FOR_RERUNS
    has_same_options = all(earlier.options[name] == later.options[name] for name in option_names)
    has_same_data = may_be_same_test_set(earlier, later) or earlier.metadata.test_set == later.metadata.test_set != ""
    return has_same_options and has_same_data and _get_modification_time(earlier) < _get_modification_time(later)


def _get_modification_time(result: Result) -> int:
    return result.path.stat().st_mtime_ns if result.path else 0


def gather_results_at_size(sources: Sequence[ResultSources], size: int | None) -> list[Result]:
    """Call `gather_results`, but load the counts of one gallery size only: `size`, or else the largest.

    If `size` is None and results on one test set have different largest sizes, load every size.
    """
    sources = [list(source) if isinstance(source, Iterator) else source for source in sources]  # may be read twice
    results = gather_results(sources, size or "largest")
    have_same_largest_size = all(
        first.evaluations[-1].requested_gallery_size == second.evaluations[-1].requested_gallery_size
        or not first.metadata.shares_test_set(second.metadata)
        for first, second in combinations(results, 2)
    )
    return results if size or have_same_largest_size else gather_results(sources)


def _find_name_collisions(result: Result, results: list[Result]) -> list[Result]:
    """Return the results that a legend could not distinguish from `result`, including itself."""
    same_name_results = [other for other in results if other.name == result.name]
    return [other for other in same_name_results if other is result or _have_common_metric(other, result)]


def _have_common_metric(first: Result, second: Result) -> bool:
    """Return whether `first` and `second` may be on the same test set and have a metric in common.

    The `identify` and `verify` results of one model have none: together they form one row of a table.
    """
    metric_sets = [
        {mean.first_value.metric for mean in result.compute_means(include_ranges=True)} for result in (first, second)
    ]
    return may_be_same_test_set(first, second) and bool(metric_sets[0] & metric_sets[1])


def find_latest_result() -> Path:
    """Return the most recently modified result file in the working directory or in results/."""
    return max(_find_local_result_files(), key=lambda path: path.stat().st_mtime_ns)


def _find_result_files(directory: Path) -> list[Path]:
    return [path for path in sorted(directory.glob("*.h5")) if read_input_digest(path)]


def _find_local_result_files() -> list[Path]:
    paths = _find_result_files(Path("results")) + _find_result_files(Path())
    if not paths:
        raise MegabenchError("There are no results here or in results/. Pass the path of a result file.")
    return paths


def _load_local_results(size_filter: GallerySizeFilter) -> list[Result]:
    """Load the results in results/ and the working directory.

    Omit a result if another of the same name has all its metric values, as a `run` result has those of `identify`.
    """
    directories = dict.fromkeys(path.parent for path in _find_local_result_files())
    results = [result for directory in directories for result in _load_directory(directory, size_filter)]
    selected_results: list[Result] = []
    for result in sorted(results, key=lambda result: -len(_collect_rates(result))):
        if not any(
            _collect_rates(result) <= _collect_rates(other) for other in _find_name_collisions(result, selected_results)
        ):
            selected_results.append(result)
    selected_paths = {result.path for result in selected_results}
    return [result for result in results if result.path in selected_paths]


def _collect_rates(result: Result) -> set[tuple[int, str, float]]:
    return {
        (evaluation.requested_gallery_size, value.name, value.point_estimate)
        for evaluation in result.evaluations
        for value in result.get_values(evaluation)
    }
