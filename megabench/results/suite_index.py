"""The index of a suite's directory: its jobs in order, with the current result of each."""

import json
from pathlib import Path
from typing import NamedTuple

from megabench.files import wrap_read_errors, write_text

SUITE_STATE_DIRECTORY = ".suite"  # in the output directory; holds the index and a record of each finished job
INDEX_PATH = Path(SUITE_STATE_DIRECTORY, "index.json")


class IndexEntry(NamedTuple):
    model: str
    benchmark: str
    input_digest: str | None  # None if its last run failed, which makes any earlier result stale


def read_suite_index(directory: Path) -> list[IndexEntry]:
    """Return the index entries of `directory`, or an empty list if no suite has saved results in it."""
    path = directory / INDEX_PATH
    if not path.is_file():
        return []
    with wrap_read_errors(path, "a suite's index"):
        return [IndexEntry(*entry) for entry in json.loads(path.read_text(encoding="utf-8"))]


def update_suite_index(directory: Path, entries: list[IndexEntry], benchmarks: list[str]) -> None:
    """Add `entries` to the index of `directory`, and sort it in the order of `benchmarks`.

    An entry replaces any earlier one with the same model and benchmark.
    """
    merged_entries = {(entry.model, entry.benchmark): entry for entry in read_suite_index(directory) + entries}.values()
    benchmark_order = list(dict.fromkeys(benchmarks + [entry.benchmark for entry in merged_entries]))
    write_text(
        directory / INDEX_PATH,
        json.dumps(sorted(merged_entries, key=lambda entry: benchmark_order.index(entry.benchmark))),
    )
