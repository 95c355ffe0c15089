"""JSON: an object from key to vector, an object of parallel lists, or a list or lines of vectors or of records."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from megabench.errors import MegabenchError, format_list
from megabench.files import read_text
from megabench.io.containers import (
    FEATURES_NAME,
    ArrayContainer,
    StoredArray,
    create_text_array,
    create_unreadable_array,
    wrap_array,
)
from megabench.io.keys import IMAGE_EXTENSION_REGEX, to_strings
from megabench.io.roles import Role, find_role_name_indices, is_number
from megabench.io.text_syntax import is_row_index_sequence

MIN_IDENTITY_COUNT = 5  # fewer matrices could be the splits of a set, or the outputs of several models
_WHITESPACE = re.compile(r"\s*")
_SET_NAME_PATTERN = re.compile(
    r"(?i)(^|[\W_])(feat(ure)?|emb(edding)?|vector|train|test|val|probe|query|gallery|enrolled|distractor)s?($|[\W_])"
)


def open_json(path: Path) -> ArrayContainer:
    documents = list(_iterate_documents(path))
    content = documents[0] if len(documents) == 1 else documents
    content = _unwrap_records(content)
    if isinstance(content, dict) and _has_matrix_entries(content):
        return _open_identity_matrices(path, content)
    if isinstance(content, list):
        columns = _split_into_columns(content)
    elif isinstance(content, dict) and _is_keyed_by_image(content):
        columns = _split_into_columns(list(content.values()))
        if not is_row_index_sequence(list(content)):  # pandas' default index (0, 1, 2, ...) is not a list of keys
            columns["keys"] = list(content)
    elif isinstance(content, dict):
        columns = {name: values for name, values in content.items() if isinstance(values, list)}
    else:
        columns = {}
    return ArrayContainer({name: _create_array(values, columns.get("keys")) for name, values in columns.items()})


def _has_matrix_entries(content: dict[str, Any]) -> bool:
    """Return whether each entry is a list of vectors of one length, under a name that does not denote a set."""
    if len(content) < 2 or not all(isinstance(entry, list) for entry in content.values()):
        return False
    vectors = [vector for entry in content.values() for vector in entry]
    if not all(isinstance(vector, list) for vector in vectors) or len(set(map(len, vectors))) != 1:
        return False
    # An identity may match, as Val_Kilmer does.
    set_name_count = sum(bool(_SET_NAME_PATTERN.search(name)) for name in content)
    has_set_names = FEATURES_NAME in content or set_name_count * MIN_IDENTITY_COUNT > len(content)
    return max(map(len, content.values())) > 1 and len(vectors[0]) > 1 and not has_set_names


def _open_identity_matrices(path: Path, matrices: dict[str, Any]) -> ArrayContainer:
    """Open {identity: [vector, ...]} as features and labels."""
    if any(map(IMAGE_EXTENSION_REGEX.search, matrices)):
        key = next(key for key, vectors in matrices.items() if len(vectors) > 1)
        raise MegabenchError(f"{path} has {len(matrices[key])} vectors for the image {key}. Keep one for each image.")
    if len(matrices) < MIN_IDENTITY_COUNT:
        error_message = (
            f"is ambiguous: {', '.join(matrices)} may be identities or separate sets. For one set, pass "
            f'{path}:{next(iter(matrices))}. For identities, save {{"features": [vector, ...], "labels": [name, ...]}}.'
        )
        return ArrayContainer(
            {name: _create_array(rows, None) for name, rows in matrices.items()}
            | {FEATURES_NAME: create_unreadable_array((), error_message)}
        )
    labels = [label for label, vectors in matrices.items() for _ in vectors]
    features = [vector for vectors in matrices.values() for vector in vectors]
    return ArrayContainer(
        {
            FEATURES_NAME: _create_array(features, None),
            "labels": create_text_array(len(labels), lambda: to_strings(labels)),
        }
    )


def _iterate_documents(path: Path) -> Iterator[object]:
    def reject_duplicate_keys(pairs: list[tuple[str, object]]) -> dict[str, object]:
        if len(fields := dict(pairs)) < len(pairs):
            duplicate_names = [name for name, count in Counter(name for name, _ in pairs).items() if count > 1]
            raise MegabenchError(
                f"{path} has duplicate keys: {format_list(duplicate_names, len(duplicate_names))}. Remove them."
            )
        return fields

    text = read_text(path).strip()
    decoder = json.JSONDecoder(object_pairs_hook=reject_duplicate_keys)
    position = 0
    while position < len(text):
        document, end = decoder.raw_decode(text, position)
        yield document
        whitespace = _WHITESPACE.match(text, end)
        position = whitespace.end() if whitespace else end


def _unwrap_records(content: object) -> object:
    """Return the records in {"model": "r50", "data": [{...}, {...}]}, or in pandas' {"label": {"0": 7, ...}, ...}."""
    entries = content.values() if isinstance(content, dict) else ()
    match [entry for entry in entries if isinstance(entry, list | dict)]:
        case [[dict(), *_] as records]:
            return records
        case [dict() as entries_by_key] if len(entries_by_key) > 1 and _is_keyed_by_image(entries_by_key):
            return entries_by_key
        case [dict() as first_column, *_] if isinstance(content, dict) and not _is_keyed_by_image(content):
            columns = {name: entry for name, entry in content.items() if isinstance(entry, dict)}
            if len(columns) > 1 and all(column.keys() == first_column.keys() for column in columns.values()):
                return {key: {name: column[key] for name, column in columns.items()} for key in first_column}
    return content


def _is_keyed_by_image(content: dict[str, object]) -> bool:
    """Return whether the entries of `content` are images' vectors or records, and not parallel lists."""
    if any(find_role_name_indices(list(content), role) for role in Role) or FEATURES_NAME in content:
        return False
    return 2 * sum(isinstance(entry, dict) or _is_vector(entry) for entry in content.values()) > len(content)


def _is_vector(entry: object) -> bool:
    while isinstance(entry, list) and len(entry) == 1:
        entry = entry[0]
    return isinstance(entry, list) and bool(entry) and is_number(str(entry[0]))


def _split_into_columns(rows: list[object]) -> dict[str, list[object]]:
    records = [row for row in rows if isinstance(row, dict)]
    if len(records) < len(rows):
        return {FEATURES_NAME: rows}
    names = dict.fromkeys(name for record in records for name in record)
    return {name: [record.get(name) for record in records] for name in names}


def _create_array(values: list[object], keys: list[object] | None) -> StoredArray:
    lengths = [len(value) if isinstance(value, list) else 0 for value in values]
    if not any(lengths):
        is_numeric = all(isinstance(value, int | float) for value in values)
        return create_text_array(len(values), lambda: to_strings(values), np.dtype(float if is_numeric else str))
    typical_length = Counter(lengths).most_common(1)[0][0]
    for row, length in enumerate(lengths):
        if length != typical_length:
            image_name = keys[row] if keys and len(keys) == len(values) else f"row {row}"
            error_message = (
                f"has {length} values for {image_name}, and {typical_length} for others. "
                "Extract it again, or remove it."
            )
            return create_unreadable_array((len(values), typical_length), error_message)
    try:
        return wrap_array(np.array(values, np.float64))
    except (ValueError, TypeError) as error:
        return create_unreadable_array(
            (len(values), typical_length), f"is not a matrix of numbers ({error}). Give one vector for each image."
        )
