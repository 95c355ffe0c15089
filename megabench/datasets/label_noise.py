"""Noise lists for one labelled set: images to drop, and labels to merge."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from megabench.arrays import Array, compute_digest
from megabench.datasets.labelled import LabelledList
from megabench.datasets.noise import (
    MERGE_COLUMNS,
    NoiseLists,
    NoiseTarget,
    expand_list_directories,
    is_merge_list,
    load_noise,
)
from megabench.errors import MegabenchError
from megabench.io.keys import Keys
from megabench.io.roles import normalise_name
from megabench.io.tables import read_table


@dataclass
class LabelNoise:
    """The effect of the noise lists on one set."""

    noisy_rows: Array  # of the images to drop, ascending
    reports: list[dict[str, Any]]  # one for each list
    signature_value: str | None  # None without lists

    @property
    def warnings(self) -> list[str]:
        return [
            f"The noise list {report['list']} matches no key or label. Check that it names these images."
            for report in self.reports
            if report["listed"] and not report["matched"]
        ]


NO_NOISE = LabelNoise(np.empty(0, np.int64), [], None)


def apply_noise_lists(
    labelled_list: LabelledList, requested_lists: tuple[str | Path, ...] | None
) -> tuple[LabelledList, LabelNoise]:
    """Return `labelled_list` with its labels merged, and a `LabelNoise` with the rows to drop. An image without a key
    is named `row N`.
    """
    expanded_lists = expand_list_directories(requested_lists or ())
    merge_paths = list(
        dict.fromkeys(
            noise_list for noise_list in expanded_lists if isinstance(noise_list, Path) and is_merge_list(noise_list)
        )
    )
    images = labelled_list.images
    search_paths = [images.name.absolute()] if isinstance(images.name, Path) else []
    loaded_noise_lists = load_noise(
        tuple(noise_list for noise_list in expanded_lists if noise_list not in merge_paths),
        images.keys,
        None,
        search_paths,
    )
    noise = NoiseLists(
        [entry for entry in loaded_noise_lists.lists if entry.published_target is not NoiseTarget.DISTRACTORS]
    )
    if not noise.lists and not merge_paths:
        return labelled_list, NO_NOISE

    keys = images.keys or Keys(images.get_names(np.arange(len(images))), images.name)
    noisy_rows = noise.match_and_record_rows(keys, NoiseTarget.PROBES, images.name)
    reports = [entry.to_json() for entry in noise.lists]
    pairs_by_path = {path: _read_merge_list(path) for path in merge_paths}
    merged_label_by_label = find_component_roots(chain.from_iterable(pairs_by_path.values()))
    # Two labels of the set may be linked through a label that it lacks.
    label_counts = Counter(merged_label_by_label.get(label) for label in set(labelled_list.labels))
    for path, listed_pairs in pairs_by_path.items():
        matched_count = sum(label_counts[merged_label_by_label[label]] > 1 for label, _ in set(listed_pairs))
        reports.append(
            {
                "list": path.name,
                "listed": len(listed_pairs),
                "distinct": len(set(listed_pairs)),
                "matched": matched_count,
                "merges": matched_count,
            }
        )
    digest = compute_digest(noise.digest if noise.lists else None, sorted(merged_label_by_label.items()))
    merged_list = replace(
        labelled_list, labels=[merged_label_by_label.get(label, label) for label in labelled_list.labels]
    )
    return merged_list, LabelNoise(noisy_rows, reports, digest[:8])


def find_component_roots[Node: (str, int)](edges: Iterable[tuple[Node, Node]]) -> dict[Node, Node]:
    """Map each node of `edges` to the smallest node of its connected component."""
    parents: dict[Node, Node] = {}

    def find_root(node: Node) -> Node:
        while (parent := parents.setdefault(node, node)) != node:
            parents[node] = node = parents[parent]  # path halving; the targets are assigned from left to right
        return node

    for edge in edges:
        root, other_root = sorted(map(find_root, edge))
        parents[other_root] = root
    return {node: find_root(node) for node in list(parents)}


def _read_merge_list(path: Path) -> list[tuple[str, str]]:
    """Return the pairs of labels, each in ascending order."""
    table = read_table(path)
    names = list(map(normalise_name, table.names))
    if any(names.count(normalise_name(name)) != 1 for name in MERGE_COLUMNS):
        raise MegabenchError(
            f"{path} has {table.describe_columns()}. A merge list needs the header {','.join(MERGE_COLUMNS)}."
        )
    columns = (table.columns[names.index(normalise_name(name))] for name in MERGE_COLUMNS)
    pairs = [(min(labels), max(labels)) for labels in zip(*columns, strict=True)]
    if unpaired_labels := [second for first, second in pairs if not first]:
        raise MegabenchError(f"{path} has a row with only the label {unpaired_labels[0]!r}. Give each row two labels.")
    return pairs
