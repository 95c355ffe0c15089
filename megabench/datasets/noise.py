"""Noise lists: finding them, and matching them to probes and distractors."""

import hashlib
import os
import re
import time
import tomllib
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any

import numpy as np

from megabench.arrays import Array, find_unique
from megabench.errors import MegabenchError, logger
from megabench.files import get_cache_directory, get_resource_path, read_text, write_atomically
from megabench.io.formats import is_text_file, list_array_names
from megabench.io.keys import (
    FGNET_NAME_PATTERN,
    IMAGE_EXTENSION_REGEX,
    KEY_BLOCK_SIZE,
    Keys,
    canonicalise_keys,
    compute_set_digest,
)
from megabench.io.roles import Role, find_role_name_indices, normalise_name
from megabench.io.tables import read_table
from megabench.io.text_reader import open_table

RETRY_DELAYS = (0, 1, 2)  # seconds before each retry, after a transient HTTP status or a truncated body
CONNECT_TIMEOUT = 3.05  # seconds for each of the host's addresses: just over TCP's retransmission interval
READ_TIMEOUT = 20  # seconds
_TRANSIENT_STATUSES = (429, 500, 502, 503, 504)
_FLICKR_USER_ID_PATTERN = re.compile(r"\d@n\d\d[/\\_]", re.IGNORECASE)  # as in MegaFace's keys
_LIST_SUFFIXES = (".txt", ".csv", ".tsv", ".lst", ".json", ".parquet", ".npy")

MERGE_COLUMNS = ("label", "same_as")  # the header of a list of labels to merge


class NoiseTarget(StrEnum):
    """The set in which a list's entries are looked up."""

    PROBES = "probes"
    DISTRACTORS = "distractors"


class NoiseList:
    def __init__(self, name: str, entries: Keys, published_target: NoiseTarget | None) -> None:
        self.name = name
        self.entries = entries
        self.published_target = published_target  # None unless it is one of InsightFace's lists
        self.matched_masks = {target: np.zeros(len(entries), bool) for target in NoiseTarget}
        self._matches_probe_exactly = np.zeros(len(entries), bool)

    def match_and_record_rows(self, keys: Keys, target: NoiseTarget) -> Array:
        """Return the rows of `keys` that the list names, and record the matched entries under `target` for
        `to_json`.
        """
        matches = keys.locate(self.entries)
        # An entry that matches a probe exactly does not also match a distractor with the same file name.
        is_matched = (matches.rows >= 0) & (matches.is_exact | ~self._matches_probe_exactly)
        if target == NoiseTarget.PROBES:
            self._matches_probe_exactly |= matches.is_exact
            if self.published_target and not (is_matched | self.matched_masks[target]).any():
                _validate_facescrub_matches(self, keys)
        self.matched_masks[target] |= is_matched
        return matches.rows[is_matched]

    def to_json(self) -> dict[str, Any]:
        def count_distinct(mask: Array | slice) -> int:
            return len(find_unique(self.entries.hashes[mask]))

        return {
            "list": self.name,
            "listed": len(self.entries),
            "distinct": count_distinct(slice(None)),
            "matched": count_distinct(
                self.matched_masks[NoiseTarget.PROBES] | self.matched_masks[NoiseTarget.DISTRACTORS]
            ),
            **{target.value: count_distinct(mask) for target, mask in self.matched_masks.items()},
        }


@dataclass
class NoiseLists:
    lists: list[NoiseList]

    @property
    def digest(self) -> str:
        """A digest of the entries, independent of their spelling, order and division into files."""
        return compute_set_digest(find_unique(np.concatenate([noise_list.entries.hashes for noise_list in self.lists])))

    def match_and_record_rows(self, keys: Keys | None, target: NoiseTarget, source_name: object) -> Array:
        """Return the listed rows of `keys`, ascending. Call it for the probes before the distractors."""
        rows = [np.empty(0, np.int64)]
        for noise_list in self.lists:
            if keys is not None and noise_list.published_target in (None, target):
                rows.append(noise_list.match_and_record_rows(keys, target))
            elif noise_list.published_target == target:
                option = "--probe-keys" if target == NoiseTarget.PROBES else "--gallery-keys"
                raise MegabenchError(
                    f"{noise_list.name} cannot be applied, because {source_name} has no keys. Give them with {option}, "
                    "or choose other lists with --noise."
                )
        return find_unique(np.concatenate(rows))


def load_noise(
    requested_lists: tuple[str | Path, ...],
    probe_keys: Keys | None,
    gallery_keys: Keys | None,
    search_paths: list[Path],
) -> NoiseLists:
    """Load `requested_lists`. Published lists are looked for beside `search_paths` before they are downloaded."""
    manifest = tomllib.loads(read_text(get_resource_path("noise_lists") / "manifest.toml"))
    is_megaface = has_megaface_keys(gallery_keys)
    paths: list[Path] = []
    for requested_list in expand_list_directories(requested_lists):
        if requested_list == "published" or (requested_list == "auto" and is_megaface):
            for name, entry in manifest["lists"].items():
                # FG-NET has no list.
                if entry["target"] == NoiseTarget.DISTRACTORS or not _matches_most_keys(FGNET_NAME_PATTERN, probe_keys):
                    paths.append(
                        _find_or_download_published_list(name, entry["sha256"], manifest["source"], search_paths)
                    )
        elif requested_list == "later-reports":
            paths.append(get_resource_path("noise_lists") / "later_reports.txt")
        elif isinstance(requested_list, Path):
            if is_merge_list(requested_list):
                raise MegabenchError(
                    f"--noise names {requested_list}, a list of labels to merge, which applies only to one labelled "
                    "set. Pass the other lists by name, or use `megabench all-vs-all`."
                )
            paths.append(requested_list)
    target_by_sha256 = {entry["sha256"]: NoiseTarget(entry["target"]) for entry in manifest["lists"].values()}
    lists = [
        NoiseList(
            path.name,
            _read_noise_keys(path),
            target_by_sha256.get(_compute_text_sha256(path)) if _is_plain_list_file(path) else None,
        )
        for path in dict.fromkeys(path.resolve() for path in paths)
    ]
    if any(noise_list.published_target for noise_list in lists):
        logger.info(f"Using InsightFace's noise lists. {manifest['terms']}")
    elif is_megaface and lists:
        logger.info(
            "The published noise lists are not used, because --noise names others. To add them: --noise published"
        )
    return NoiseLists(lists)


def _read_noise_keys(path: Path) -> Keys:
    table = read_table(path)
    path_indices = [
        index for index, cells in enumerate(table.columns) if cells and all(map(IMAGE_EXTENSION_REGEX.search, cells))
    ]
    if len(path_indices) > 1 and not (table.selected_indices or find_role_name_indices(table.names, Role.KEY)):
        raise MegabenchError(
            f"{path} has images in {table.describe_columns()}. List one image on each line, or name one column 'key'."
        )
    return table.get_keys()


def expand_list_directories(requested_lists: tuple[str | Path, ...]) -> list[str | Path]:
    """Replace each directory in `requested_lists` with the lists in it."""
    return [
        expanded_list
        for requested_list in requested_lists
        for expanded_list in (
            _find_list_files(requested_list)
            if isinstance(requested_list, Path) and requested_list.is_dir()
            else [requested_list]
        )
    ]


def is_merge_list(path: Path) -> bool:
    header = open_table(path).header if is_text_file(path) else None
    return normalise_name(MERGE_COLUMNS[1]) in map(normalise_name, header or ())


def has_megaface_keys(keys: Keys | None) -> bool:
    """Return whether most of `keys` contain a Flickr user ID, as MegaFace's distractors do."""
    return _matches_most_keys(_FLICKR_USER_ID_PATTERN, keys)


def _matches_most_keys(pattern: re.Pattern[str], keys: Keys | None) -> bool:
    """Return whether `pattern` matches most of about 100 keys of the first block, which takes one read."""
    if not keys:
        return False
    key_count = min(len(keys), KEY_BLOCK_SIZE)
    sample = keys.take(np.arange(0, key_count, 1 + key_count // 100))
    return 2 * sum(bool(pattern.search(key)) for key in sample) > len(sample)


def _find_list_files(directory: Path) -> list[Path]:
    paths = [path for path in sorted(directory.glob("[!.]*")) if path.suffix.lower() in _LIST_SUFFIXES]
    if not paths:
        raise MegabenchError(f"{directory} holds no noise lists ({', '.join(_LIST_SUFFIXES)}).")
    return paths


def _validate_facescrub_matches(noise_list: NoiseList, probe_keys: Keys) -> None:
    """Raise if the probes are FaceScrub's, by their identity names, but the list matches none."""
    listed_identities = {
        name.rpartition("_")[0] for name in canonicalise_keys("\n".join(noise_list.entries) + "\n").split()
    }
    components_by_key = [path.split("/") for path in canonicalise_keys("\n".join(probe_keys) + "\n").split()]
    probe_identities = {
        components[-2] if len(components) > 1 else components[0].rpartition("_")[0] for components in components_by_key
    }
    # The list has an image of most of FaceScrub's identities.
    has_facescrub_identities = len(probe_identities & listed_identities) > len(probe_identities) / 4
    if has_facescrub_identities or "facescrub" in Path(str(probe_keys.name)).name.lower():
        raise MegabenchError(
            f"{noise_list.name} matches none of the FaceScrub probes in {probe_keys.name}: it has names like "
            f"{noise_list.entries.take([0])[0]}, and they have names like {probe_keys.take([0])[0]}. Keep FaceScrub's "
            "file names as the keys, or choose other lists with --noise."
        )


def _is_plain_list_file(path: Path) -> bool:
    return path.is_file() and not list_array_names(path)


def _compute_text_sha256(path: Path) -> str:
    """Return the SHA-256 of the text with Unix line ends, so that a Windows checkout is recognised too."""
    return hashlib.sha256(read_text(path).encode()).hexdigest()


def _find_or_download_published_list(name: str, sha256: str, source_url: str, search_paths: list[Path]) -> Path:
    """Return a copy beside `search_paths`; or else the cached one, which is downloaded if necessary."""
    directories = [directory for path in search_paths for directory in (path, path.parent, path.parent / "noise_lists")]
    for copy_path in (directory / name for directory in directories):
        if copy_path.is_file():
            if _compute_text_sha256(copy_path) != sha256:
                raise MegabenchError(
                    f"{copy_path} is not the published list: its SHA-256 differs. Remove it, or use it as a list "
                    f"of your own with --noise {copy_path}."
                )
            return copy_path
    cached_path = get_cache_directory() / name
    if not cached_path.is_file() or _compute_text_sha256(cached_path) != sha256:
        _download_list(os.environ.get("MEGABENCH_NOISE_URL", source_url).rstrip("/") + f"/{name}", sha256, cached_path)
    return cached_path


def _download_list(url: str, sha256: str, path: Path) -> None:
    import requests

    logger.info(f"Downloading {url}")
    hint = f"Put a copy beside your features or in {path.parent}; or use --noise none to evaluate the uncleaned sets."
    failure_message = f"The noise list {path.name} is needed, and could not be downloaded from {url}"
    try:
        content = _fetch_with_retries(url)
    except requests.RequestException as error:
        raise MegabenchError(f"{failure_message} ({type(error).__name__}: {error}). {hint}") from error
    if hashlib.sha256(content).hexdigest() != sha256:
        raise MegabenchError(f"{failure_message} (its SHA-256 is not the published one). {hint}")
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def _fetch_with_retries(url: str) -> bytes:
    """Return the body at `url`. A failed connection is not retried: it has timed out on every address."""
    import requests

    def fetch_content() -> bytes:
        response = requests.get(url, timeout=(CONNECT_TIMEOUT, READ_TIMEOUT))
        response.raise_for_status()
        return response.content

    for delay in RETRY_DELAYS:
        try:
            return fetch_content()
        except requests.HTTPError as error:
            if error.response is None or error.response.status_code not in _TRANSIENT_STATUSES:
                raise
        except requests.exceptions.ChunkedEncodingError:  # Requests' exception for any truncated body
            pass
        time.sleep(delay)
    return fetch_content()
