"""Image keys, and the one rule that matches them across lists, files and noise lists.

Keys are compared without their letter case or image extension, with `\\` as `/` and a space as `_`.
A key with fewer directories matches a longer one that ends the same way. Its length is its number of path components.
"""

import math
import re
import tempfile
import threading
import unicodedata
import weakref
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np

from megabench.arrays import Array, apply_splitmix64, compute_digest, to_numpy
from megabench.errors import MegabenchError, format_list

IMAGE_EXTENSION = r"\.(?i:jpe?g|png|gif|bmp|tiff?|webp|jfif|jp2|p[pg]m|heic|avif)"
IMAGE_EXTENSION_REGEX = re.compile(f"{IMAGE_EXTENSION}$")
FGNET_NAME_PATTERN = re.compile(r"(?:^|[/\\])(\d{3})a0?(\d\d)([ab]?)(?:gf)?(?:\.\w+)?$", re.IGNORECASE)
KEY_BLOCK_SIZE = 1 << 16  # keys handled at once: a few MB of text
ALL_COMPONENTS = 255  # a component count that includes every directory
_MAX_IN_MEMORY_BYTES = 64 << 20  # MegaFace's million keys fit
_PREFILTER_BITS = 21  # a table of 2 MB, which stays in the cache and rejects nearly all of a large gallery

_TRAILING_EXTENSIONS = re.compile(rf"{IMAGE_EXTENSION}(?:{IMAGE_EXTENSION}|\.npy)*\n")
# FG-NET's official list adds "Gf" to 414 names, and has one three-digit age.
_FGNET_SPELLING = re.compile(r"a(?<=\b\d{3}a)0?(\d\d[ab]?)(?:gf)?\n")
_FGNET_DIRECTORIES = re.compile(r"^.*/(?=\d{3}a\d\d[ab]?$)", re.MULTILINE)  # its file names are unique


def canonicalise_keys(lines: str) -> str:
    """Return the newline-terminated keys in `lines` in the form in which they are compared."""
    text = unicodedata.normalize("NFC", lines).lower().replace("\\", "/").replace(" ", "_")
    has_only_jpg = text.count(".") == text.count(".jpg\n")  # a fast path, at a tenth of the cost
    text = text.replace(".jpg\n", "\n") if has_only_jpg else _TRAILING_EXTENSIONS.sub("\n", text)
    text, fgnet_name_count = _FGNET_SPELLING.subn(r"a\1\n", text)
    return _FGNET_DIRECTORIES.sub("", text) if fgnet_name_count else text


def to_strings(values: object) -> list[str]:
    """Return keys or labels of any array type as stripped strings."""
    if isinstance(values, list | tuple):
        return [value.strip() if isinstance(value, str) else _to_string(value).strip() for value in values]
    array = to_numpy(values).reshape(-1)
    return list(map(str, array.tolist())) if array.dtype.kind in "iu" else to_strings(array.tolist())


def _to_string(value: object) -> str:
    if isinstance(value, bytes):
        return value.decode()
    value = value.item() if hasattr(value, "item") else value
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


class KeyMatches(NamedTuple):
    rows: Array  # for each entry, the row of its key, or -1
    is_exact: Array  # whether the two have the same directories too


class _KeyIndex(NamedTuple):
    hashes: Array
    component_counts: Array
    directory_hashes: Array  # of the innermost directory


class Keys:
    """A sequence of keys. Memory holds 13 bytes for each; long text goes to a temporary file."""

    def __init__(self, keys: Iterable[str], name: object) -> None:
        self.name = name
        self._key_file = tempfile.SpooledTemporaryFile(_MAX_IN_MEMORY_BYTES)  # noqa: SIM115
        weakref.finalize(self, self._key_file.close)
        self._lock = threading.Lock()
        self._block_offsets = [0]  # in `_key_file`
        self._count = 0
        key_iterator = iter(keys)
        while block := list(islice(key_iterator, KEY_BLOCK_SIZE)):
            self._append(block)

    def __len__(self) -> int:
        return self._count

    @property
    def hashes(self) -> Array:
        return self._index.hashes

    @property
    def component_counts(self) -> Array:
        return self._index.component_counts

    @cached_property
    def _index(self) -> _KeyIndex:
        """Computed on first use, because loading Numba takes as long as reading 50,000 per-image files."""
        index_arrays_by_block = [(np.empty(0, np.uint64), np.empty(0, np.uint8), np.empty(0, np.uint32))]
        for block_index in range(len(self._block_offsets) - 1):
            text = _encode_canonical(self._read_block(block_index))
            directory_hashes, _ = _hash_suffixes(text, max_component_count=1, skipped_component_count=1)
            index_arrays_by_block.append((*_hash_suffixes(text, ALL_COMPONENTS), directory_hashes.astype(np.uint32)))
        return _KeyIndex(*map(np.concatenate, zip(*index_arrays_by_block, strict=True)))

    def __iter__(self) -> Iterator[str]:
        for block_index in range(len(self._block_offsets) - 1):
            yield from self._read_block(block_index).decode().split("\n")[:-1]

    def take(self, rows: Sequence[int] | Array) -> list[str]:
        row_indices = np.asarray(rows, np.int64)
        texts = np.empty(len(row_indices), object)
        for block_index in np.flatnonzero(np.bincount(row_indices // KEY_BLOCK_SIZE)).tolist():
            text = self._read_block(block_index)
            positions = np.flatnonzero(row_indices // KEY_BLOCK_SIZE == block_index)
            line_ends = np.r_[-1, np.flatnonzero(np.frombuffer(text, np.uint8) == ord("\n"))]
            line_indices = row_indices[positions] % KEY_BLOCK_SIZE
            spans = zip((line_ends[line_indices] + 1).tolist(), line_ends[line_indices + 1].tolist(), strict=True)
            texts[positions] = [text[start:stop].decode() for start, stop in spans]
        return texts.tolist()

    def find_in_directories(self, names: Iterable[str]) -> Array:
        """Return the rows whose innermost directory is among `names`, and a few hash collisions."""
        name_hashes, _ = _hash_suffixes(
            _encode_canonical("".join(f"{name}\n" for name in names).encode(errors="replace")), max_component_count=1
        )
        return np.flatnonzero(np.isin(self._index.directory_hashes, name_hashes.astype(np.uint32)))

    def validate_distinct(self) -> Keys:
        sorted_hashes = np.sort(self.hashes)
        duplicate_hashes = sorted_hashes[1:][sorted_hashes[1:] == sorted_hashes[:-1]]
        spellings: dict[str, list[str]] = {}
        duplicate_rows = np.flatnonzero(np.isin(self.hashes, duplicate_hashes[:1000]))[:10_000]  # enough for a message
        for key in self.take(duplicate_rows):
            spellings.setdefault("/".join(_split_components(canonicalise_keys(key + "\n"))), []).append(key)
        if duplicate_descriptions := [" = ".join(group[:3]) for group in spellings.values() if len(group) > 1]:
            raise MegabenchError(
                f"{self.name} has duplicate keys, or keys that are ambiguous once case, extension, slashes and spaces "
                f"are ignored: {format_list(duplicate_descriptions, len(duplicate_descriptions))}. Remove or rename "
                "them."
            )
        return self

    def locate(self, entries: Keys, *, strict: bool = True) -> KeyMatches:
        """Return the row of each of `entries` among these keys.

        An entry that matches several keys, and none exactly, is an error if `strict`; otherwise it gets any one of
        them.
        """
        rows = np.full(len(entries), -1)
        is_exact = np.zeros(len(entries), bool)
        match_counts = np.zeros(len(entries), np.int64)
        for entry_component_count in np.flatnonzero(np.bincount(entries.component_counts)).tolist():
            entry_indices = np.flatnonzero(entries.component_counts == entry_component_count)
            for key_component_count in np.flatnonzero(np.bincount(self.component_counts)).tolist():
                suffix_length = min(key_component_count, entry_component_count)
                suffix_hashes = np.concatenate(
                    [hashes for _, hashes in entries._iterate_suffix_hashes(suffix_length, entry_component_count)]
                )[entry_indices]
                matched_rows, counts = self._find_suffix_matches(suffix_hashes, suffix_length, key_component_count)
                replaces_match = (counts > 0) & ~is_exact[entry_indices]
                rows[entry_indices[replaces_match]] = matched_rows[replaces_match]
                is_exact[entry_indices[replaces_match]] = key_component_count == entry_component_count
                match_counts[entry_indices] += counts
        if strict and len(ambiguous_indices := np.flatnonzero((match_counts > 1) & ~is_exact)):
            raise MegabenchError(
                f"{entries.name} is ambiguous: "
                f"{format_list(entries.take(ambiguous_indices[:5]), len(ambiguous_indices))} match more than one key "
                f"of {self.name}. Give those entries with their directories."
            )
        return KeyMatches(rows, is_exact)

    def _find_suffix_matches(
        self, suffix_hashes: Array, suffix_length: int, key_component_count: int
    ) -> tuple[Array, Array]:
        """Return, for each of `suffix_hashes`, one matching row and the match count among keys of
        `key_component_count`.
        """
        distinct_hashes, inverse = np.unique(suffix_hashes, return_inverse=True)
        rows = np.full(len(distinct_hashes), -1)
        counts = np.zeros(len(distinct_hashes), np.int64)
        shift = np.uint64(64 - _PREFILTER_BITS)
        prefilter = np.zeros(1 << _PREFILTER_BITS, bool)
        prefilter[distinct_hashes >> shift] = True
        for start, key_hashes in self._iterate_suffix_hashes(suffix_length, key_component_count):
            candidate_rows = np.flatnonzero(
                prefilter[key_hashes >> shift]
                & (self.component_counts[start : start + len(key_hashes)] == key_component_count)
            )
            candidate_rows = candidate_rows[np.argsort(key_hashes[candidate_rows])]
            hash_indices = np.minimum(
                np.searchsorted(distinct_hashes, key_hashes[candidate_rows]), len(distinct_hashes) - 1
            )
            is_match = distinct_hashes[hash_indices] == key_hashes[candidate_rows]
            rows[hash_indices[is_match]] = start + candidate_rows[is_match]
            np.add.at(counts, hash_indices[is_match], 1)
        return rows[inverse], counts[inverse]

    def _iterate_suffix_hashes(self, suffix_length: int, key_component_count: int) -> Iterator[tuple[int, Array]]:
        """Yield each block's first row, and the hashes of its keys' last `suffix_length` components.

        They are valid only for the keys of `key_component_count` components.
        """
        for block_index, start in enumerate(range(0, len(self), KEY_BLOCK_SIZE)):
            if suffix_length == key_component_count:
                yield start, self.hashes[start : start + KEY_BLOCK_SIZE]
            else:
                yield start, _hash_suffixes(_encode_canonical(self._read_block(block_index)), suffix_length)[0]

    def _append(self, block: list[str]) -> None:
        lines = "\n".join(block) + "\n"
        if lines.count("\n") != len(block) or "\0" in lines or "" in block:
            invalid_key = next(key for key in block if not key or "\n" in key or "\0" in key)
            raise MegabenchError(f"{self.name} has the key {invalid_key!r}. A key must be one line of text.")
        encoded = lines.encode(errors="backslashreplace")
        self._block_offsets.append(self._block_offsets[-1] + self._key_file.write(encoded))
        self._count += len(block)

    def _read_block(self, block_index: int) -> bytes:
        with self._lock:
            self._key_file.seek(self._block_offsets[block_index])
            return self._key_file.read(self._block_offsets[block_index + 1] - self._block_offsets[block_index])


def find_ambiguous_entries(rows: Array) -> Array:
    """Return the indices of the entries that matched the same row as another entry."""
    return np.flatnonzero((rows >= 0) & (np.bincount(rows + 1)[rows + 1] > 1))


def validate_distinct_keys(keys: list[str], name: object) -> None:
    """Raise if `keys` has duplicates, like `Keys.validate_distinct`, but load Numba only if it may have any."""
    hashes = []
    has_ignored_components = False
    for start in range(0, len(keys), KEY_BLOCK_SIZE):
        text = canonicalise_keys("\n".join(keys[start : start + KEY_BLOCK_SIZE]) + "\n")
        joined_keys = "/" + text.replace("\n", "/")
        has_ignored_components |= "//" in joined_keys or "/./" in joined_keys
        hashes.append(np.fromiter(map(hash, text.split("\n")[:-1]), np.int64))
    sorted_hashes = np.sort(np.concatenate(hashes))
    if has_ignored_components or len(sorted_hashes) != len(keys) or np.any(sorted_hashes[1:] == sorted_hashes[:-1]):
        Keys(keys, name).validate_distinct()


def compute_set_digest(hashes: Array) -> str:
    """Return a digest of the set of key `hashes`, independent of their order."""
    return compute_digest(len(hashes), int(hashes.sum(dtype=np.uint64)))


def _split_components(key: str) -> list[str]:
    return [component for component in key.rstrip("\n").split("/") if component not in ("", ".")]


def _encode_canonical(lines: bytes) -> Array:
    return np.frombuffer(canonicalise_keys(lines.decode()).encode(), np.uint8)


def _hash_suffixes(text: Array, max_component_count: int, skipped_component_count: int = 0) -> tuple[Array, Array]:
    """Return the hash and the component count of a suffix of each line of `text`.

    The last `skipped_component_count` path components are skipped, and up to `max_component_count` before them are
    hashed.
    """
    from megabench.io.key_hashes import hash_key_suffixes

    line_ends = np.flatnonzero(text == ord("\n"))
    hashes = np.empty(len(line_ends), np.uint64)
    component_counts = np.empty(len(line_ends), np.uint8)
    hash_key_suffixes(text, line_ends, skipped_component_count, max_component_count, hashes, component_counts)
    return apply_splitmix64(hashes), component_counts
