"""Recognising and opening the formats of training sets: a RecordIO file, or WebDataset shards."""

import glob
import os
import re
from dataclasses import replace
from functools import cached_property
from itertools import islice
from pathlib import Path

from megabench.errors import MegabenchError
from megabench.extraction.image_sets import ImageSet, UnusableImageError, read_content
from megabench.extraction.recordio import open_recordio
from megabench.extraction.webdataset import LABEL_SUFFIX, list_first_members, open_shards
from megabench.files import wrap_read_errors
from megabench.io.formats import RECORDIO_FILE_NAME, TAR_SUFFIXES, is_recordio
from megabench.io.keys import IMAGE_EXTENSION_REGEX, Keys

MAX_SHARD_COUNT = 1_000_000

_NUMBER_RANGE = re.compile(r"\{(\d+)\.\.(\d+)\}")
_WILDCARD_OR_RANGE = re.compile(rf"[*?[]|{_NUMBER_RANGE.pattern}")
_DIGITS = re.compile(r"\d+")


def is_record_set(path: Path) -> bool:
    return _is_shard_pattern(path) or bool(_find_recordio(path) or _find_shards(path))


def open_record_set(path: Path) -> ImageSet:
    if record_file := _find_recordio(path):
        return replace(open_recordio(record_file), path=path)
    shards = _expand_pattern(path) if _is_shard_pattern(path) else _find_shards(path)
    if not shards:
        raise MegabenchError(f"The pattern {path} matches no tar file. Check the path.")
    return open_shards(path, shards)


def _find_recordio(path: Path) -> Path | None:
    file = path / RECORDIO_FILE_NAME if path.is_dir() else path
    return file if is_recordio(file) else None


def _is_visible_tar_name(name: str) -> bool:
    return name.lower().endswith(TAR_SUFFIXES) and not name.startswith(".")


def _is_shard_pattern(path: Path) -> bool:
    is_tar_pattern = _is_visible_tar_name(path.name) or path.name.endswith("*")
    return is_tar_pattern and bool(_WILDCARD_OR_RANGE.search(str(path))) and not path.exists()


def _expand_pattern(pattern: Path) -> list[Path]:
    """Expand a glob, or WebDataset's range such as {000..099}, all of whose files must exist."""
    pattern_text = str(pattern)
    if not (range_match := _NUMBER_RANGE.search(pattern_text)):
        matches = map(Path, glob.glob(pattern_text, recursive=True))
        return _sort_shards_naturally([path for path in matches if _is_visible_tar_name(path.name)])
    shards = []
    for shard_number in islice(range(int(range_match[1]), int(range_match[2]) + 1), MAX_SHARD_COUNT):
        path = Path(_NUMBER_RANGE.sub(f"{shard_number:0{len(range_match[1])}}", pattern_text, count=1))
        if not (matching_shards := [path] if path.exists() else _expand_pattern(path)):
            raise MegabenchError(f"{path}, which is in the range of {pattern}, does not exist. Check the range.")
        shards += matching_shards
    return shards


def _find_shards(path: Path) -> list[Path]:
    """Return the shards that `path` denotes, or an empty list.

    A tar archive is one shard if it has labels. A directory's tar archives are shards if they hold images, and the
    directory has fewer image files than archives.
    """
    if not path.is_dir():
        is_shard = _is_visible_tar_name(path.name) and any(
            name.endswith(LABEL_SUFFIX) for name in list_first_members(path)
        )
        return [path] if is_shard else []
    with wrap_read_errors(path, "a directory"), os.scandir(path) as entries:
        shards = _sort_shards_naturally([Path(entry) for entry in entries if _is_visible_tar_name(entry.name)])
    if not shards or not any(any(map(IMAGE_EXTENSION_REGEX.search, list_first_members(shard))) for shard in shards):
        return []
    # An archive that was unpacked in its own directory leaves more images than archives.
    image_names = (
        name for _, _, names in os.walk(path, followlinks=True) for name in names if IMAGE_EXTENSION_REGEX.search(name)
    )
    return shards if len(list(islice(image_names, len(shards)))) < len(shards) else []


def _sort_shards_naturally(shards: list[Path]) -> list[Path]:
    """Return `shards` in natural order, in which numbers sort by value."""
    return sorted(sorted(shards), key=lambda path: _DIGITS.sub(lambda digits: digits[0].zfill(20), str(path)))


class RecordImageReader:
    """Reads single images of a record set by their keys."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def read(self, key: str) -> bytes | None:
        """Return the encoded image of `key`, or None if it is missing or corrupt."""
        images, keys = self._images_and_keys
        row = int(keys.locate(Keys([key], "The result")).rows[0])
        try:
            return read_content(images.fetch(row)) if row >= 0 else None
        except UnusableImageError:
            return None

    @cached_property
    def _images_and_keys(self) -> tuple[ImageSet, Keys]:
        images = open_record_set(self._path)
        return images, Keys(images.keys, self._path)
