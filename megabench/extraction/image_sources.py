"""Opening a set of images: a directory, a list, a zip or tar archive, a .bin set, RecordIO or WebDataset shards."""

import os
import re
import tarfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from megabench.datasets.labels import read_label_column
from megabench.errors import MegabenchError
from megabench.extraction.image_sets import (
    HIDDEN_NAME_PATTERN,
    MAX_FILE_BYTES,
    MAX_NAME_LENGTH,
    MAX_TAR_HEADER_BYTES,
    MISSING_CAUSE,
    TOO_LARGE_CAUSE,
    ImageContainer,
    ImageContent,
    ImageSet,
    UnusableImageError,
    get_file_version,
    normalise_member_name,
    open_decompressed,
    read_content,
)
from megabench.extraction.record_sets import is_record_set, open_record_set
from megabench.files import validate_outputs_against_input_files, wrap_read_errors
from megabench.io.bin_sets import ByteSpan, read_verification_bin
from megabench.io.feature_directories import list_files
from megabench.io.formats import is_image_archive_or_record_set, is_verification_bin
from megabench.io.keys import IMAGE_EXTENSION, IMAGE_EXTENSION_REGEX, validate_distinct_keys
from megabench.io.tables import read_table

ZIP_ENCRYPTED_FLAG = 0x1

LIST_SUFFIXES = (".txt", ".lst", ".list", ".csv", ".tsv", ".json", "")
IMAGE_MAGIC_NUMBERS = (b"\xff\xd8\xff", b"\x89PNG", b"GIF8")
LIST_SAMPLE_BYTES = 1 << 16
MAX_NUMERIC_CELLS_PER_IMAGE = 16  # in an image list, which may have landmarks; a table with more holds features

_EXTENSION_OR_SLASH = re.compile(r"\.[A-Za-z]\w*$|/$")
_DIGITS = re.compile(r"\d+")


@dataclass
class DirectoryContainer:
    root: str

    def get_read_order(self, name: str) -> int:
        return 0

    def get_version(self, name: str) -> str:
        return get_file_version(self.fetch(name))

    def fetch(self, name: str) -> str:
        return os.path.join(self.root, name)


class ZipContainer:
    def __init__(self, path: Path, exit_stack: ExitStack) -> None:
        self.path = path
        with wrap_read_errors(path, "a zip archive"):
            self._archive = exit_stack.enter_context(_open_zip(path))
        if any(member.flag_bits & ZIP_ENCRYPTED_FLAG for member in self._archive.infolist()):
            raise MegabenchError(f"{path} is encrypted. Unpack it with its password, and pass the directory.")
        self._members = _index_unique_members(path, ((member.filename, member) for member in self._archive.infolist()))

    def list_names(self) -> list[str]:
        return list(self._members)

    def get_read_order(self, name: str) -> int:
        return self._members[name].header_offset if name in self._members else 0

    def get_version(self, name: str) -> str:
        return get_file_version(self.path)

    def fetch(self, name: str) -> ImageContent:
        if name not in self._members:
            return UnusableImageError(MISSING_CAUSE)
        if self._members[name].file_size > MAX_FILE_BYTES:
            return UnusableImageError(TOO_LARGE_CAUSE)
        with wrap_read_errors(self.path, "a zip archive"):
            try:
                return self._archive.read(self._members[name])
            except zipfile.BadZipFile, zlib.error:
                return UnusableImageError("corrupt in its archive")


class ByteSpanContainer:
    """Files that are byte ranges of one file, which may be compressed: a tar archive, or a .bin file."""

    def __init__(self, path: Path, spans: dict[str, ByteSpan], exit_stack: ExitStack) -> None:
        self.path = path
        self._spans = spans
        self._stream = exit_stack.enter_context(open_decompressed(path))
        self._last_read: tuple[ByteSpan | None, bytes] = (None, b"")  # a backward seek restarts decompression

    def list_names(self) -> list[str]:
        return list(self._spans)

    def get_read_order(self, name: str) -> int:
        return self._spans[name].offset if name in self._spans else 0

    def get_version(self, name: str) -> str:
        return get_file_version(self.path)

    def fetch(self, name: str) -> ImageContent:
        if (span := self._spans.get(name)) is None:
            return UnusableImageError(MISSING_CAUSE)
        if span.length > MAX_FILE_BYTES:
            return UnusableImageError(TOO_LARGE_CAUSE)
        if span != self._last_read[0]:
            with wrap_read_errors(self.path, "an archive"):
                self._last_read = (span, span.read(self._stream))
        return self._last_read[1]


class _TarHeaderReader:
    """A stream that limits the bytes read for one member's headers. `tarfile` reads a header of any declared size."""

    def __init__(self, path: Path, stream: IO[bytes]) -> None:
        self._path = path
        self._stream = stream
        self._byte_count = 0
        self.seek, self.tell = stream.seek, stream.tell

    def read(self, size: int) -> bytes:
        self._byte_count += size
        if size < 0 or self._byte_count > MAX_TAR_HEADER_BYTES:
            raise MegabenchError(
                f"{self._path} has a member whose header exceeds {MAX_TAR_HEADER_BYTES >> 20} MB. "
                "Create the archive again."
            )
        return self._stream.read(size)

    def iterate_members(self) -> Iterator[tarfile.TarInfo]:
        with tarfile.open(None, "r:", self) as archive:  # type: ignore[call-overload]
            while member := archive.next():
                archive.members.clear()  # `tarfile` would retain 0.5 KB for each member
                self._byte_count = 0
                if (name_length := max(len(member.name), len(member.linkname))) > MAX_NAME_LENGTH:
                    raise MegabenchError(
                        f"{self._path} has a member name of {name_length:,} characters, and the limit is "
                        f"{MAX_NAME_LENGTH:,}. Create the archive again."
                    )
                yield member


def index_tar_archive(path: Path) -> dict[str, ByteSpan]:
    files: list[tuple[str, ByteSpan]] = []
    link_targets: dict[str, str] = {}
    with wrap_read_errors(path, "a tar archive"), open_decompressed(path) as stream:
        for member in _TarHeaderReader(path, stream).iterate_members():
            if member.isfile():
                files.append((member.name, ByteSpan(member.offset_data, member.size)))
            elif member.islnk():
                link_targets[normalise_member_name(member.name)] = normalise_member_name(member.linkname)
            elif member.issym():
                link_targets[normalise_member_name(member.name)] = os.path.normpath(
                    f"{member.name}/../{member.linkname}"
                )
        # `tarfile` does not detect truncation. The end marker is two zero blocks, of which it has read one.
        if stream.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise ValueError("it lacks the end-of-archive marker")
    spans = _index_unique_members(path, files)
    if dangling_links := [name for name, target in link_targets.items() if target not in spans]:
        raise MegabenchError(
            f"{path}: {dangling_links[0]} links to no file in the archive. Create it again with tar --dereference."
        )
    return spans | {name: spans[target] for name, target in link_targets.items()}


def _open_zip(path: Path) -> zipfile.ZipFile:
    """Open `path`, decoding names without the UTF-8 flag as UTF-8 (Unix's zip), or else as code page 437 (Windows)."""
    try:
        return zipfile.ZipFile(path, metadata_encoding="utf-8")
    except UnicodeDecodeError:
        return zipfile.ZipFile(path)


def _index_unique_members(path: Path, members: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    members_by_name: dict[str, Any] = {}
    for name, member in members:
        if members_by_name.setdefault(normalise_member_name(name), member) is not member:
            raise MegabenchError(f"{path} holds {name} twice. Create the archive again.")
    return members_by_name


def is_image_source(path: Path) -> bool:
    """Return whether `path` is a set of images rather than of features."""
    if is_record_set(path):
        return True
    if path.is_dir():
        return any(map(IMAGE_EXTENSION_REGEX.search, list_files(path)))
    if is_image_archive_or_record_set(path):
        return True
    if not path.is_file() or path.suffix.lower() not in LIST_SUFFIXES:
        return False
    with wrap_read_errors(path, "a list"), path.open("rb") as stream:
        head = stream.read(LIST_SAMPLE_BYTES)
        stream.seek(max(0, path.stat().st_size - LIST_SAMPLE_BYTES) // 2)
        middle = stream.read(LIST_SAMPLE_BYTES)
    # Removing NULs makes UTF-16 readable too.
    head_text, middle_text = (sample.replace(b"\0", b"").decode("latin-1") for sample in (head, middle))
    numeric_cell_count = len(re.findall(r"[\s,;|]\"?-?\d[\d.e+-]*(?![\w/\\])", head_text))
    # JSON may list all the keys before the first feature.
    has_vectors = re.search(rf"(-?\d+\.[\de-]+,\s*){{{MAX_NUMERIC_CELLS_PER_IMAGE}}}", middle_text)
    image_count = len(re.findall(rf"{IMAGE_EXTENSION}\b(?![._])", head_text))
    return numeric_cell_count < MAX_NUMERIC_CELLS_PER_IMAGE * image_count and not (
        has_vectors and path.suffix.lower() == ".json"
    )


@contextmanager
def open_images(path: Path) -> Iterator[ImageSet]:
    with ExitStack() as exit_stack:
        images = _open_image_set(path, exit_stack)
        if not len(images):
            raise MegabenchError(f"{path} holds no images. Check the path.")
        if images.addresses is None:  # a record set validates its keys as it is listed
            validate_distinct_keys(list(images.keys), path)
        if isinstance(images.container, DirectoryContainer):
            validate_outputs_against_input_files(Path(images.container.root), images.keys)
        yield images


def _open_image_set(path: Path, exit_stack: ExitStack) -> ImageSet:
    if is_record_set(path):
        return open_record_set(path)
    absolute_path = path.resolve()
    if path.is_dir():
        container = DirectoryContainer(str(absolute_path))
        return ImageSet(path, container, _select_image_names(list_files(absolute_path), container))
    if is_verification_bin(path):
        pair_set = read_verification_bin(path)
        spans = {str(row): span for row, span in enumerate(pair_set.images)}
        return ImageSet(
            path,
            ByteSpanContainer(absolute_path, spans, exit_stack),
            list(spans),
            has_user_order=True,
            pair_flags=pair_set.pair_flags,
            pairs_digest=pair_set.digest,
        )
    if is_image_archive_or_record_set(path):
        is_zip = path.suffix.lower() == ".zip"
        archive = (
            ZipContainer(absolute_path, exit_stack)
            if is_zip
            else ByteSpanContainer(absolute_path, index_tar_archive(path), exit_stack)
        )
        return ImageSet(path, archive, _select_image_names(archive.list_names(), archive))
    if path.exists() and not is_image_source(path):
        raise MegabenchError(
            f"{path} is not a directory or list of images, a zip or tar archive, a .bin set, or RecordIO."
        )
    return _open_image_list(path)


def _open_image_list(path: Path) -> ImageSet:
    """Open the images that the file `path` lists. Paths are relative to the list, or else to the working directory."""
    table = read_table(path)
    keys = [key.replace("\\", "/") for key in table.get_keys()]
    for root in (path.absolute().parent, Path.cwd()):
        if any(os.path.isfile(os.path.join(root, key)) for key in keys):
            labels = read_label_column(table, keys)
            return ImageSet(path, DirectoryContainer(str(root)), keys, has_user_order=True, labels=labels)
    raise MegabenchError(
        f"None of the images in {path} exists, such as {keys[0]}. Make the paths absolute, or relative to the list."
    )


def _select_image_names(names: list[str], container: ImageContainer) -> list[str]:
    """Return the `names` that are images and are not hidden, in natural order: 2.jpg precedes 10.jpg.

    A file without an extension is read from `container`, to check its magic number.
    """
    visible_names = [name for name in names if not HIDDEN_NAME_PATTERN.search(name)]
    image_names = list(filter(IMAGE_EXTENSION_REGEX.search, visible_names))
    for name in sorted(
        (name for name in visible_names if not _EXTENSION_OR_SLASH.search(name)), key=container.get_read_order
    ):
        with suppress(UnusableImageError):  # some of FaceScrub's images have no extension
            if read_content(container.fetch(name)).startswith(IMAGE_MAGIC_NUMBERS):
                image_names.append(name)
    return sorted(sorted(image_names), key=lambda name: _DIGITS.sub(lambda digits: digits[0].zfill(20), name))
