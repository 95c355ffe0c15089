"""Directories with one feature file per image: selecting the feature files, and mapping each to its image key."""

import os
import time
from collections import Counter
from functools import cached_property
from pathlib import Path, PureWindowsPath

from megabench.arrays import Array
from megabench.errors import MegabenchError, format_list
from megabench.files import record_input_directory, validate_outputs_against_input_files, wrap_read_errors
from megabench.io.keys import IMAGE_EXTENSION_REGEX, Keys, validate_distinct_keys
from megabench.io.per_image_files import (
    MISSING_CAUSE,
    FileLayout,
    UnreadableFileError,
    count_suffixes,
    find_model_suffixes,
    find_single_suffix,
    read_feature_file,
    read_feature_files,
)
from megabench.io.stores import Failures, FileChangeDetector, Store

SAMPLED_NAME_COUNT = 32  # listed images that are tested for a file of exactly their name
LAYOUT_SAMPLE_SIZE = 5  # valid files, whose most common layout is expected of all
MAX_LAYOUT_SEARCH_FILE_COUNT = 10_000
# Evenly spaced files that are tracked, to detect a replaced or rewritten directory even if the clocks are wrong.
TRACKED_FILE_COUNT = 500


class FeatureDirectory:
    """The feature files under `root`, found only when they are needed: a million take seconds to list."""

    def __init__(self, root: Path, suffix: str | None, open_time_ns: int | None = None) -> None:
        self.root = root.resolve()
        self.suffix = suffix
        self.open_time_ns = open_time_ns or time.time_ns()

    def __reduce__(self) -> tuple[type, tuple[Path, str | None, int]]:
        return FeatureDirectory, (self.root, self.suffix, self.open_time_ns)

    @cached_property
    def file_names(self) -> list[str]:
        names = list_files(self.root)
        self.suffix = self.suffix or find_single_suffix(self.root, names)
        model_suffixes = find_model_suffixes(names, self.suffix)  # the suffix .npy must not match _flip.npy
        other_suffixes = tuple(set(model_suffixes) - {self.suffix}) if self.suffix in model_suffixes else ()
        matches = sorted(name for name in names if name.endswith(self.suffix) and not name.endswith(other_suffixes))
        if not matches:
            raise MegabenchError(f"{self.root} has no file that ends in '{self.suffix}'. Check --ending.")
        return matches

    @cached_property
    def keys(self) -> Keys:
        keys = list(map(self.get_key, self.file_names))
        validate_distinct_keys(keys, self.root)
        return Keys(keys, self.root)

    def get_key(self, name: str) -> str:
        return name.removesuffix(self.suffix or "")

    def find_exact_file_names(self, listed_keys: Keys) -> list[str] | None:
        """Return the file names of `listed_keys`, or None if a sample shows that they cannot be derived from the keys.

        A file name is the listed path, with or without its extension, plus the suffix.
        """
        paths = [path.replace("\\", "/") for path in listed_keys]
        joined_paths = "\n" + "\n".join(paths)
        if ".." in joined_paths or "\n/" in joined_paths or ":/" in joined_paths:
            self._validate_paths_inside_root(paths, listed_keys.name)
            return None
        sample = paths[:: 1 + len(paths) // SAMPLED_NAME_COUNT]
        self.suffix = self.suffix or self._find_sibling_suffix(sample)
        if self.suffix is None:
            return None
        for get_stem in (str, _remove_image_extension):
            match_count = sum(os.path.isfile(f"{self.root}/{get_stem(path)}{self.suffix}") for path in sample)
            if 2 * match_count > len(sample):
                return [get_stem(path) + self.suffix for path in paths]
        return None

    def _validate_paths_inside_root(self, paths: list[str], list_name: object) -> None:
        for path in paths:
            is_absolute = path.startswith("/") or PureWindowsPath(path).is_absolute()
            if ".." in path.split("/") or (is_absolute and not Path(path).parent.resolve().is_relative_to(self.root)):
                raise MegabenchError(
                    f"{list_name}: the path {path} is outside {self.root}. Make it relative to that directory."
                )

    def _find_sibling_suffix(self, paths: list[str]) -> str | None:
        parents = {(self.root / path).parent for path in paths}
        names = [name for parent in parents if parent.is_dir() for name in os.listdir(parent) if name[0] != "."]
        return find_single_suffix(self.root, names) if count_suffixes(names) else None


def _remove_image_extension(path: str) -> str:
    return IMAGE_EXTENSION_REGEX.sub("", path)


class PerImageStore(Store):
    """A store with one file for each row. With `is_from_key_list`, a missing file is looked up by its canonical key."""

    def __init__(self, directory: FeatureDirectory, names: list[str], *, is_from_key_list: bool = False) -> None:
        record_input_directory(directory.root)
        validate_outputs_against_input_files(directory.root, names)
        self._directory = directory
        self._names = names
        self._is_from_key_list = is_from_key_list
        self.has_row_order = is_from_key_list  # only a list gives the rows a meaningful order
        self._tracked_file_stride = 1 + len(names) // TRACKED_FILE_COUNT
        self._change_detectors = [
            FileChangeDetector(directory.root / name) for name in names[:: self._tracked_file_stride]
        ]
        self._common_layout = self._find_common_layout()
        self.shape = (len(names), self._common_layout.dim)

    def read(self, rows: Array) -> tuple[Array, Failures]:
        names = [self._names[row] for row in rows.tolist()]
        values, failures = self._read_files(names)
        missing_indices = [index for index, cause in failures.items() if cause == MISSING_CAUSE]
        if (
            self._is_from_key_list
            and missing_indices
            and (resolved_names := self._resolve_by_key(names, missing_indices)) != names
        ):
            values, failures = self._read_files(resolved_names)
        self._change_detectors[rows[0] // self._tracked_file_stride].validate_unchanged()
        return values, failures

    def validate_unchanged(self) -> None:
        for change_detector in self._change_detectors:
            change_detector.validate_unchanged()

    def _read_files(self, names: list[str]) -> tuple[Array, Failures]:
        root = f"{self._directory.root}/"
        return read_feature_files([root + name for name in names], self._common_layout, self._directory.open_time_ns)

    def _resolve_by_key(self, names: list[str], missing_indices: list[int]) -> list[str]:
        """Return `names`, with each at `missing_indices` replaced by the file that has its key, if any."""
        requested_keys = Keys((self._directory.get_key(names[index]) or "?" for index in missing_indices), "The list")
        resolved_names = names.copy()
        for index, row in zip(missing_indices, self._directory.keys.locate(requested_keys).rows, strict=True):
            if row >= 0:
                resolved_names[index] = self._directory.file_names[row]
        return resolved_names

    def _find_common_layout(self) -> FileLayout:
        layouts = Counter[FileLayout]()
        causes = []
        for name in (
            self._names[:: 1 + len(self._names) // LAYOUT_SAMPLE_SIZE] + self._names[:MAX_LAYOUT_SEARCH_FILE_COUNT]
        ):
            try:
                layouts[read_feature_file(self._directory.root / name)[0]] += 1
            except UnreadableFileError as cause:
                causes.append(f"{name} ({cause})")
            if layouts.total() == LAYOUT_SAMPLE_SIZE:
                break
        if not layouts:
            raise MegabenchError(
                f"None of the {len(self._names):,} feature files in {self._directory.root} can be read: "
                f"{format_list(causes, len(self._names), 3)}. Extract them again."
            )
        return layouts.most_common(1)[0][0]


def list_files(root: Path) -> list[str]:
    """Return the relative paths of the non-hidden files below `root`. Symbolic links are followed, except loops."""
    names = []
    pending_directories = [("", str(root))]
    with wrap_read_errors(root, "a directory"):
        while pending_directories:
            prefix, directory_path = pending_directories.pop()
            with os.scandir(directory_path) as entries:
                for entry in entries:
                    name = entry.name
                    if name[0] == "." or name == "__MACOSX":
                        continue
                    if not entry.is_dir():
                        names.append(prefix + name)
                    elif not entry.is_symlink():
                        pending_directories.append((f"{prefix}{name}/", entry.path))
                    elif not _is_symlink_loop(root, prefix, target := Path(entry.path).resolve()):
                        pending_directories.append((f"{prefix}{name}/", str(target)))
    return names


def _is_symlink_loop(root: Path, prefix: str, target: Path) -> bool:
    return any((root / ancestor).resolve().is_relative_to(target) for ancestor in Path(prefix, "link").parents)
