"""Thumbnails of images, found by their keys and embedded in the page, and the cards that show them."""

import base64
import glob
import io
from collections.abc import Container
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from megabench.errors import MegabenchError, emit_warnings, format_list
from megabench.extraction.record_sets import RecordImageReader, is_record_set
from megabench.io.feature_directories import list_files
from megabench.io.keys import IMAGE_EXTENSION_REGEX, Keys
from megabench.results.evaluation import ImageTable

THUMBNAIL_SIZE = (128, 128)
IMAGE_FORMATS = ("JPEG", "PNG", "GIF", "BMP", "TIFF", "WEBP", "PPM")


@dataclass
class Thumbnail:
    caption: str
    key: str
    data_uri: str | None  # None if the image is missing or unreadable
    note: str = ""


@dataclass
class Card:
    heading: str
    faces: list[Thumbnail]


@dataclass
class CardSection:
    title: str
    description: str
    cards: list[Card]


def create_data_uri(media_type: str, stream: io.BytesIO) -> str:
    return f"data:{media_type};base64,{base64.b64encode(stream.getvalue()).decode()}"


@dataclass
class ThumbnailCache:
    """A cache of thumbnails from a directory or record set. No file outside `root` is read."""

    root: Path | None
    data_uri_by_key: dict[str, str | None] = field(default_factory=dict)  # None for a missing image

    def __post_init__(self) -> None:
        self._record_reader = RecordImageReader(self.root) if self.root and is_record_set(self.root) else None
        if self.root and not self._record_reader and not self.root.is_dir():
            raise MegabenchError(f"{self.root} is not a directory of images, RecordIO or shards. Check the path.")

    def load_data_uri(self, key: str) -> str | None:
        if key not in self.data_uri_by_key:
            self.data_uri_by_key[key] = self._read_data_uri(key)
        return self.data_uri_by_key[key]

    def _read_data_uri(self, key: str) -> str | None:
        try:
            if not (source := self._find_image(key)):
                return None
            with Image.open(source, formats=IMAGE_FORMATS) as image:
                thumbnail = image.point(lambda level: level / 257).convert("L") if image.mode == "I;16" else image
                thumbnail.thumbnail(THUMBNAIL_SIZE)
                ImageOps.exif_transpose(thumbnail).convert("RGB").save(stream := io.BytesIO(), "JPEG", quality=85)
        except OSError, ValueError, Image.DecompressionBombError:
            return None
        return create_data_uri("image/jpeg", stream)

    def _find_image(self, key: str) -> Path | io.BytesIO | None:
        if self._record_reader:
            return io.BytesIO(content) if (content := self._record_reader.read(key)) else None
        relative_path = key.replace("\\", "/")
        if not self.root or not key or ".." in relative_path.split("/"):
            return None
        exact_path = self.root / relative_path.lstrip("/")
        if exact_path.is_file():
            return exact_path
        for path in exact_path.parent.glob(glob.escape(exact_path.name) + ".*"):
            if IMAGE_EXTENSION_REGEX.search(path.name):
                return path
        file_names, keys = self._file_index
        row = keys.locate(Keys([key], "The result")).rows[0]
        return self.root / file_names[row] if row >= 0 else None

    @cached_property
    def _file_index(self) -> tuple[list[str], Keys]:
        file_names = list_files(self.root) if self.root else []
        return file_names, Keys(file_names, self.root)


class ThumbnailLoader:
    """Loads thumbnails from the probe directory and the gallery directory.

    A key is looked up only in the directory for its role, because both directories may contain it.
    """

    def __init__(self, probe_directory: Path | None, gallery_directory: Path | None) -> None:
        self.probe_cache = ThumbnailCache(probe_directory)
        self.gallery_cache = ThumbnailCache(gallery_directory)

    def load_probe(self, caption: str, key: str, note: str = "") -> Thumbnail:
        return Thumbnail(caption, key, self.probe_cache.load_data_uri(key), note)

    def load_gallery_image(self, caption: str, key: str, note: str = "") -> Thumbnail:
        return Thumbnail(caption, key, self.gallery_cache.load_data_uri(key), note)

    def load_labelled_image(self, caption: str, images: ImageTable, row: int, note: str = "") -> Thumbnail:
        """Return the thumbnail of `row` of `images`. An image that is enrolled but is not a probe may be in either
        directory.
        """
        key = images.key[row]
        if not images.has_keys:
            return Thumbnail(caption, key, None, note)
        if row < images.probe_count:
            return self.load_probe(caption, key, note)
        thumbnail = self.load_gallery_image(caption, key, note)
        is_probe_key = key in images.key[: images.probe_count]
        return thumbnail if thumbnail.data_uri or is_probe_key else self.load_probe(caption, key, note)

    def load_examples(
        self, images: ImageTable, label: str, max_count: int, excluded_keys: Container[str] = ()
    ) -> list[Thumbnail]:
        """Return up to `max_count` images of the identity `label`."""
        rows = [row for row in np.flatnonzero(images.label == label).tolist() if images.key[row] not in excluded_keys]
        return [self.load_labelled_image(f"an image of {label}", images, row) for row in rows[:max_count]]

    def warn_if_images_are_missing(self) -> None:
        loaded_keys = {
            key for cache in (self.probe_cache, self.gallery_cache) for key, uri in cache.data_uri_by_key.items() if uri
        }
        for flag, cache in (("--probe-images", self.probe_cache), ("--gallery-images", self.gallery_cache)):
            missing_keys = [key for key in cache.data_uri_by_key if key not in loaded_keys]
            if cache.root and missing_keys and not any(cache.data_uri_by_key.values()):
                key_list = format_list(missing_keys, len(missing_keys), max_count=2)
                hint = f"Check {flag}, and that the keys name images."
                emit_warnings([f"{cache.root} has none of the images to show: {key_list}. {hint}"])
