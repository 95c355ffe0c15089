"""WebDataset shards as one set. A sample is the tar members that share a path up to the file name's first dot."""

import os
import shutil
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import batched, chain, islice
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from megabench.errors import MegabenchError
from megabench.extraction.image_sets import (
    HIDDEN_NAME_PATTERN,
    MAX_FILE_BYTES,
    MAX_NAME_LENGTH,
    MAX_TAR_HEADER_BYTES,
    TOO_LARGE_CAUSE,
    FormattedStrings,
    ImageContent,
    ImageSet,
    UnusableImageError,
    find_decompressor,
    get_file_version,
    normalise_member_name,
    open_decompressed,
)
from megabench.extraction.listing_cache import Listing, delete_stale_entries, get_cache_path, load_or_create_listing
from megabench.files import record_input_file, wrap_read_errors, write_atomically
from megabench.io.keys import IMAGE_EXTENSION_REGEX, KEY_BLOCK_SIZE, Keys, canonicalise_keys
from megabench.workers import create_thread_pool

LABEL_SUFFIX = ".cls"
MAX_LABEL_BYTES = 256
INSPECTED_MEMBER_COUNT = 16  # members whose names show what a tar archive holds
BUFFER_BYTES = 1 << 20
# Sentinel values of an address's length, for a sample without an image or without a label.
NO_IMAGE_LENGTH, NO_LABEL_LENGTH = -1, -2

_ADDRESS_DTYPE = np.dtype([("file", np.uint32), ("offset", np.int64), ("length", np.int32)])
_END_BLOCK = bytes(tarfile.BLOCKSIZE)
_FILE_TYPES = (tarfile.REGTYPE, tarfile.AREGTYPE, tarfile.CONTTYPE)
_EXTENDED_HEADER_TYPES = (tarfile.XHDTYPE, tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK)
_ADLER_MODULUS = 65_521


class TarMember(NamedTuple):
    name: str
    offset: int
    length: int
    link_target: str | None


def iterate_members(stream: IO[bytes]) -> Iterator[TarMember]:
    """Yield the files and links of a tar archive.

    `tarfile` is not used, because it takes longer to parse a header than a crop takes to decode.
    """
    offset = 0
    overrides: dict[bytes, bytes] = {}
    while True:
        stream.seek(offset)
        header = stream.read(tarfile.BLOCKSIZE)
        if header == _END_BLOCK and stream.read(tarfile.BLOCKSIZE) == _END_BLOCK:
            return
        member_type = header[156:157]
        # A wrong length in a PAX extended header is detected by the checksum of the next header.
        length = _parse_length(header, offset, validate_checksum=member_type != tarfile.XHDTYPE)
        offset += tarfile.BLOCKSIZE
        if member_type in _EXTENDED_HEADER_TYPES:
            if length > MAX_TAR_HEADER_BYTES:
                raise ValueError(f"the header at offset {offset} exceeds {MAX_TAR_HEADER_BYTES >> 20} MB")
            overrides |= _parse_extended_header(member_type, stream.read(length))
        else:
            encoded_name = header[:100].partition(b"\0")[0]
            if header[345] and header[257:263] == b"ustar\0":
                encoded_name = header[345:500].partition(b"\0")[0] + b"/" + encoded_name
            member_name = normalise_member_name(overrides.get(b"path", encoded_name).decode(errors="backslashreplace"))
            if len(member_name) > MAX_NAME_LENGTH:
                raise ValueError(f"the name at offset {offset} exceeds {MAX_NAME_LENGTH:,} characters")
            if member_type in _FILE_TYPES:
                yield TarMember(member_name, offset, length, None)
            elif member_type in (tarfile.LNKTYPE, tarfile.SYMTYPE):
                link_name = overrides.get(b"linkpath", header[157:257].partition(b"\0")[0]).decode(
                    errors="backslashreplace"
                )
                target = (
                    os.path.normpath(f"{member_name}/../{link_name}") if member_type == tarfile.SYMTYPE else link_name
                )
                yield TarMember(member_name, offset, 0, normalise_member_name(target))
            overrides = {}
        offset += -(-length // tarfile.BLOCKSIZE) * tarfile.BLOCKSIZE


def _parse_length(header: bytes, offset: int, *, validate_checksum: bool) -> int:
    """Return the member length in `header`, or raise `ValueError` if the header is invalid.

    The checksum is the sum of the header's bytes, with the checksum field read as spaces.
    """
    if len(header) < tarfile.BLOCKSIZE:
        raise ValueError(f"it ends before offset {offset + tarfile.BLOCKSIZE}, without the end-of-archive marker")
    try:
        length = int(header[124:136].rstrip(b"\0 ") or b"0", 8)
        if validate_checksum:
            byte_sum = zlib.adler32(header[:148] + b"        " + header[156:], 0) & 0xFFFF  # modulo a prime
            if byte_sum != int(header[148:156].rstrip(b"\0 "), 8) % _ADLER_MODULUS:
                length = -1
    except ValueError:
        length = -1
    if length < 0:
        raise ValueError(f"the header at offset {offset} is invalid")
    return length


def _parse_extended_header(member_type: bytes, data: bytes) -> dict[bytes, bytes]:
    """Return the values that a GNU or PAX extended header sets for the next member."""
    if member_type != tarfile.XHDTYPE:
        return {b"path" if member_type == tarfile.GNUTYPE_LONGNAME else b"linkpath": data.partition(b"\0")[0]}
    if b"path=" not in data:  # Python writes a header without a path for each member with a fractional mtime
        return {}
    fields = (line.partition(b" ")[2].partition(b"=") for line in data.split(b"\n"))
    return {name: value for name, _, value in fields}


def list_first_members(path: Path) -> list[str]:
    """Return the names of the first members of the tar archive `path`.

    Read errors are ignored here, and reported when the archive is opened.
    """
    names: list[str] = []
    with suppress(MegabenchError), wrap_read_errors(str(path), "a tar archive"), open_decompressed(path) as stream:
        for member in islice(iterate_members(stream), INSPECTED_MEMBER_COUNT):
            names.append(member.name)
    return names


def _get_sample_name(name: str) -> str:
    dot_index = name.find(".", name.rfind("/") + 1)
    return name if dot_index < 0 else name[:dot_index]


def _read_samples(path: Path) -> tuple[dict[str, TarMember], dict[str, tuple[str, int]]]:
    """Return the image members by name, and each label's (text, offset) by its name without the suffix."""
    members: dict[str, TarMember] = {}
    labels_by_offset: dict[int, str] = {}
    with path.open("rb", buffering=BUFFER_BYTES) as stream:
        for member in iterate_members(stream):
            if members.setdefault(member.name, member) is not member:
                raise ValueError(f"it holds {member.name} twice")
            if member.name.endswith(LABEL_SUFFIX) and member.length <= MAX_LABEL_BYTES:
                labels_by_offset[member.offset] = _parse_label(stream.read(member.length))
    images, labels = {}, {}
    for name, member in members.items():
        target = member if member.link_target is None else members.get(member.link_target)
        if target is None or target.link_target is not None:
            raise ValueError(f"{name} links to no file in the archive")
        if (name.startswith(".") or "/" in name) and HIDDEN_NAME_PATTERN.search(name):
            continue
        if name.endswith(LABEL_SUFFIX):
            labels[name.removesuffix(LABEL_SUFFIX)] = (labels_by_offset.get(target.offset, ""), member.offset)
        elif IMAGE_EXTENSION_REGEX.search(name):
            images[name] = target
    return images, labels


def _parse_label(content: bytes) -> str:
    """Return an integer without leading zeros, other text as it is, and an empty string for binary data."""
    if content.strip().isdigit():
        return str(int(content))
    text = content.decode(errors="replace").strip()
    return text if text.isprintable() and "\N{REPLACEMENT CHARACTER}" not in text else ""


def _list_shard(path: Path) -> Listing:
    images, labels = _read_samples(path)
    stems = {name: name.rpartition(".")[0] for name in images}
    distinct_stems = set(stems.values())
    unused_labels = dict(labels)
    rows = []
    for name, member in images.items():
        # Names such as J.Smith_1.jpg and J.Smith_1.cls are one sample, although their stem contains a dot.
        sample_name = stems[name] if stems[name] in labels else _get_sample_name(name)
        if sample_name != stems[name] and sample_name in distinct_stems:  # such as 1.mask.png beside 1.jpg
            continue
        unused_labels.pop(sample_name, None)
        label, _ = labels.get(sample_name, ("", 0))
        rows.append((name.encode(), label.encode(), member.offset, min(member.length, MAX_FILE_BYTES + 1)))
    rows += [
        (name.encode(), label.encode(), offset, NO_IMAGE_LENGTH) for name, (label, offset) in unused_labels.items()
    ]
    dtypes = {"keys": np.bytes_, "labels": np.bytes_, "offset": np.int64, "length": np.int32}
    return {name: np.array([row[index] for row in rows], dtype) for index, (name, dtype) in enumerate(dtypes.items())}


def _decompress_shard(path: Path, file_version: str) -> Path:
    """Return `path` if it is uncompressed, else a decompressed copy in the cache, which allows random access."""
    if not find_decompressor(path):
        return path
    decompressed_path = get_cache_path(path, file_version, ".tar")
    if not decompressed_path.exists():
        with (
            write_atomically(decompressed_path) as temporary_path,
            temporary_path.open("wb") as output,
            open_decompressed(path) as stream,
        ):
            shutil.copyfileobj(_ReadErrorWrapper(path, stream), output, BUFFER_BYTES)
        delete_stale_entries(decompressed_path)
    return decompressed_path


@dataclass
class _ReadErrorWrapper:
    """Distinguishes a corrupt shard from a full cache: both raise `OSError`."""

    path: Path
    stream: IO[bytes]

    def read(self, size: int = -1) -> bytes:
        with wrap_read_errors(self.path, "a tar archive"):
            return self.stream.read(size)


def _open_shard(path: Path) -> tuple[Path, Listing]:
    """Return the uncompressed file, and its listing."""
    file_version = get_file_version(path)
    with wrap_read_errors(path, "a tar archive"):
        uncompressed_path = _decompress_shard(path, file_version)
        return uncompressed_path, load_or_create_listing(path, file_version, partial(_list_shard, uncompressed_path))


def _read_range(path: Path, offset: int, length: int) -> bytes:
    with open(path, "rb", buffering=0) as stream:
        stream.seek(offset)
        return stream.read(length)


@dataclass
class ShardContainer:
    paths: list[Path]
    uncompressed_paths: list[Path]

    def get_read_order(self, address: tuple[int, int, int]) -> int:
        return address[1]

    def get_version(self, address: tuple[int, int, int]) -> str:
        return get_file_version(self.paths[address[0]])

    def fetch(self, address: tuple[int, int, int]) -> ImageContent:
        file_index, offset, length = address
        if length < 0:
            return UnusableImageError(
                "with a label and no image" if length == NO_IMAGE_LENGTH else "with no valid .cls label"
            )
        if length > MAX_FILE_BYTES:
            return UnusableImageError(TOO_LARGE_CAUSE)
        return partial(_read_range, self.uncompressed_paths[file_index], offset, length)


def open_shards(path: Path, shards: list[Path]) -> ImageSet:
    """Open `shards` as one image set named `path`. The rows are in the order of `shards`, and then of their members."""
    resolved_paths = [shard.resolve() for shard in shards]
    for shard in resolved_paths:
        record_input_file(shard)
    with create_thread_pool(None) as pool:
        uncompressed_paths, listings = zip(*pool.map(_open_shard, resolved_paths), strict=True)
    sample_counts = [len(listing["keys"]) for listing in listings]
    addresses = np.empty(sum(sample_counts), _ADDRESS_DTYPE)
    addresses["file"] = np.repeat(np.arange(len(resolved_paths), dtype=np.uint32), sample_counts)
    for field in ("offset", "length"):
        np.concatenate([listing.pop(field) for listing in listings], out=addresses[field])
    names, labels = (np.concatenate([listing.pop(field) for listing in listings]) for field in ("keys", "labels"))

    keys = FormattedStrings(bytes.decode, names)
    if _has_duplicates(keys):  # each shard numbers its own samples
        root = os.path.commonpath([shard.absolute().parent for shard in shards])
        prefixes = [shard.absolute().relative_to(root).as_posix().replace("/", "-") for shard in shards]
        keys = FormattedStrings(partial(_format_qualified_key, prefixes), names, addresses["file"])
        Keys(keys, path).validate_distinct()

    is_unlabelled = labels == b""
    has_labels = not is_unlabelled.all()
    if has_labels:
        addresses["length"][is_unlabelled] = NO_LABEL_LENGTH
    return ImageSet(
        path,
        ShardContainer(resolved_paths, list(uncompressed_paths)),
        keys,
        has_user_order=True,
        labels=FormattedStrings(_format_label, labels, addresses["file"], addresses["offset"]) if has_labels else None,
        addresses=addresses,
        files=shards,
        is_unlabelled=is_unlabelled if has_labels else None,
    )


def _has_duplicates(keys: FormattedStrings) -> bool:
    """Return whether `keys` has duplicates when compared as `Keys` compares them, without loading Numba."""
    blocks = (
        canonicalise_keys("\n".join(block) + "\n").split("\n")[:-1]
        for block in batched(keys, KEY_BLOCK_SIZE, strict=False)
    )
    hashes = np.fromiter(map(hash, chain.from_iterable(blocks)), np.int64)
    hashes.sort()
    return len(hashes) != len(keys) or bool(np.any(hashes[1:] == hashes[:-1]))


def _format_qualified_key(prefixes: list[str], name: bytes, file_index: int) -> str:
    """Return `name` with its shard's prefix added to the file name. A directory prefix would be read as an identity."""
    directory, slash, file_name = name.decode().rpartition("/")
    return f"{directory}{slash}{prefixes[file_index]}:{file_name}"


def _format_label(label: bytes, file_index: int, offset: int) -> str:
    return label.decode() or f"unlabelled-{file_index}-{offset}"
