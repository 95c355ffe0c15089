"""The images of a pair list and their identities. If the identities are known, confidence intervals resample them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from megabench.arrays import Array, apply_splitmix64
from megabench.datasets.labels import index_labels, infer_labels_from_keys, validate_spelling
from megabench.datasets.pairs import PairList, compute_same_label_mask
from megabench.errors import MegabenchError
from megabench.io.keys import Keys
from megabench.io.roles import Role
from megabench.io.tables import load_table

_NAME_AND_NUMBER = re.compile(r"(?:^|/)([^/]+)_\d+(?:\.\w+)?$")  # as in CPLFW
# Patterns that extract an identity from a key. One is used only if it agrees with the genuine flags.
_IDENTITY_PATTERNS = (
    re.compile(r"([^/]+)/[^/]+$"),
    re.compile(r"([^/]+)/[^/]+/[^/]+$"),  # CFP
    _NAME_AND_NUMBER,
    re.compile(r"(?:^|/)([^/_]+)_[^/]*$"),  # AgeDB's protocol
    re.compile(r"(?:^|/)[^/_]+_([^/_]+)_[^/]*$"),  # AgeDB's images
)
_MIN_AGREEMENT = 0.99  # published lists have a few pairs that contradict their names


@dataclass
class PairedImages:
    """The distinct images of a pair list. If the list has no keys or labels, each pair is one entry."""

    names: list[str]
    hashes: Array
    labels: list[str]  # of identities if `has_identities`, else of pairs
    first_indices: Array  # each pair's images, as indices in these lists
    second_indices: Array
    has_identities: bool

    @cached_property
    def identity_indices(self) -> Array:
        return index_labels(self.labels)


def list_paired_images(pairs: PairList) -> PairedImages:
    pair_count = len(pairs)
    if pairs.keys is None and pairs.labels is None:
        names = [f"pair {pair}" for pair in range(pair_count)]
        return PairedImages(
            names, apply_splitmix64(np.arange(pair_count)), names, np.arange(pair_count), np.arange(pair_count), False
        )
    hashes = apply_splitmix64(np.arange(2 * pair_count)) if pairs.keys is None else Keys(pairs.keys, pairs.name).hashes
    first_occurrences, image_indices = find_first_occurrences(hashes)
    names = [pairs.keys[index] if pairs.keys else f"row {index}" for index in first_occurrences.tolist()]
    first, second = image_indices.reshape(-1, 2).T

    identity_labels = next(
        (
            labels
            for labels in _iterate_candidate_labels(pairs)
            if _labels_match_genuine_flags(labels, pairs.is_genuine)
        ),
        None,
    )
    if identity_labels is not None:
        labels = [identity_labels[index] for index in first_occurrences.tolist()]
    elif len(names) < 2 * pair_count:
        labels = [
            names[root]
            for root in compute_component_roots(len(names), first[pairs.is_genuine], second[pairs.is_genuine])
        ]
    else:  # no image occurs twice, so nothing links one pair with another
        return PairedImages(
            names, hashes, [f"pair {index // 2}" for index in range(2 * pair_count)], first, second, False
        )
    return PairedImages(names, hashes[first_occurrences], labels, first, second, True)


def find_first_occurrences(hashes: Array) -> tuple[Array, Array]:
    """Return the ascending index of each distinct hash's first occurrence, and each hash's index among those."""
    _, first_indices, inverse = np.unique(hashes, return_index=True, return_inverse=True)
    return np.unique(first_indices[inverse], return_inverse=True)


def infer_labels_from_keys_or_file_names(keys: list[str]) -> list[str] | None:
    """Return the labels that `infer_labels_from_keys` gives, or else the name in Ann_Lee_0001.jpg."""
    return infer_labels_from_keys(keys) or _extract_labels(_NAME_AND_NUMBER, keys)


def look_up_labels(labels_input: object, keys: list[str], source_name: object) -> list[str]:
    """Return the label of each of `keys`, from a table of key and label."""
    table = load_table(labels_input, "The list of labels", Role.LABEL)
    if table.key_index is None:
        raise MegabenchError(
            f"{table.name} has no keys, and {source_name} names its images. Use a table of key and label."
        )
    distinct_keys = list(dict.fromkeys(keys))
    labels = table.get_values(Role.LABEL, Keys(distinct_keys, source_name), len(distinct_keys))
    if not all(labels):
        raise MegabenchError(f"The label is blank for {distinct_keys[labels.index('')]}. Give each image one.")
    validate_spelling(labels)
    label_by_key = dict(zip(distinct_keys, labels, strict=True))
    return [label_by_key[key] for key in keys]


def attach_labels(pairs: PairList, labels_input: object) -> PairList:
    """Return `pairs` with the identities from `labels_input`, a table of key and label; or unchanged, if that
    is None.
    """
    if labels_input is None:
        return pairs
    if pairs.keys is None:
        raise MegabenchError(f"{pairs.name} has no keys for --labels to match. Pass either --list or --labels.")
    return attach_identities(pairs, look_up_labels(labels_input, pairs.keys, pairs.name), "--labels")


def attach_identities(pairs: PairList, identity_labels: list[str], flag: str) -> PairList:
    """Return `pairs` with `identity_labels`, which come from the option `flag`. Raise if they contradict its flags."""
    if (
        pairs.is_genuine.any()
        and not pairs.is_genuine.all()
        and not _labels_match_genuine_flags(identity_labels, pairs.is_genuine)
    ):
        mismatches = np.flatnonzero(compute_same_label_mask(identity_labels) != pairs.is_genuine)
        raise MegabenchError(
            f"{flag} contradicts {pairs.name} for {len(mismatches):,} pairs, such as "
            f"{pairs.describe_pair(mismatches[0])}. Correct the labels, or omit {flag}."
        )
    return replace(pairs, labels=identity_labels)


def _iterate_candidate_labels(pairs: PairList) -> Iterator[list[str]]:
    if pairs.labels:
        yield pairs.labels
    for pattern in _IDENTITY_PATTERNS if pairs.keys else ():
        if candidate_labels := _extract_labels(pattern, pairs.keys or []):
            yield candidate_labels


def _extract_labels(pattern: re.Pattern[str], keys: list[str]) -> list[str] | None:
    matches = {key: pattern.search(key.replace("\\", "/")) for key in set(keys)}
    label_by_key = {key: match[1] for key, match in matches.items() if match}
    return [label_by_key[key] for key in keys] if len(label_by_key) == len(matches) else None


def _labels_match_genuine_flags(labels: list[str], is_genuine: Array) -> bool:
    is_same_label = compute_same_label_mask(labels)
    return bool(
        is_same_label[is_genuine].mean() >= _MIN_AGREEMENT and (~is_same_label[~is_genuine]).mean() >= _MIN_AGREEMENT
    )


def compute_component_roots(node_count: int, first: Array, second: Array) -> list[int]:
    """Return, for each node, the lowest node that the edges from `first` to `second` connect it to."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    _, component = connected_components(
        coo_array((np.ones(len(first)), (first, second)), (node_count, node_count)), directed=False
    )
    _, roots = np.unique(component, return_index=True)
    return roots[component].tolist()
