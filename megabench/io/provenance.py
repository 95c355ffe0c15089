"""The provenance of a packed file: its model and preprocessing."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from megabench import hdf5
from megabench.errors import MegabenchError
from megabench.files import wrap_read_errors
from megabench.io.containers import PACK_FORMAT
from megabench.io.formats import HDF5_SUFFIXES, split_selector
from megabench.io.mean_crops import MEAN_CROP_ATTRIBUTE

MAX_SCANNED_ENTRY_COUNT = 10_000  # a directory with more entries holds a file for each image


@dataclass(frozen=True)
class Provenance:
    """Stored as three attributes of a packed file."""

    model_name: str
    model_digest: str  # the SHA-256 of its file or weights; empty for a Python function, whose weights are inaccessible
    preprocessing: str  # a JSON object

    def to_attributes(self) -> dict[str, str]:
        return {"model_name": self.model_name, "model": self.model_digest, "preprocessing": self.preprocessing}


def get_provenance_attributes(attributes: Mapping[str, str]) -> dict[str, str]:
    """Return those of a packed file's `attributes` that record its provenance, with its mean crop if it has one."""
    names = ("model_name", "model", "preprocessing")
    if not attributes.keys() >= set(names):
        return {}
    return {name: attributes[name] for name in (*names, MEAN_CROP_ATTRIBUTE) if name in attributes}


def read_provenances(input_path: Path) -> dict[Path, Provenance]:
    """Return the provenance of a packed file, or of each packed shard in a directory."""
    path, _ = split_selector(input_path)
    files = [path]
    if path.is_dir():
        with wrap_read_errors(path, "a directory"), os.scandir(path) as entries:
            files = sorted(
                Path(entry) for entry in islice(entries, MAX_SCANNED_ENTRY_COUNT) if entry.name.endswith(HDF5_SUFFIXES)
            )
    return {file: provenance for file in files if (provenance := _read_provenance(file))}


def validate_same_provenance(provenances: dict[Path, Provenance]) -> None:
    provenances_with_digests = [
        (path, provenance) for path, provenance in provenances.items() if provenance.model_digest
    ]
    for path, provenance in provenances_with_digests[1:]:
        first_path, first_provenance = provenances_with_digests[0]
        if provenance.model_digest != first_provenance.model_digest:
            raise MegabenchError(
                f"{first_path} and {path} come from different models: {first_provenance.model_name} "
                f"({first_provenance.model_digest[:8]}) and {provenance.model_name} ({provenance.model_digest[:8]}). "
                "Extract both with one model."
            )
    preprocessings = [(path, json.loads(provenance.preprocessing)) for path, provenance in provenances.items()]
    for path, preprocessing in preprocessings[1:]:
        first_path, first_preprocessing = preprocessings[0]
        if differing_names := [
            name
            for name in first_preprocessing | preprocessing
            if preprocessing.get(name) != first_preprocessing.get(name)
        ]:
            differences = [
                f"{name} {first_preprocessing.get(name)} and {preprocessing.get(name)}" for name in differing_names
            ]
            raise MegabenchError(
                f"{first_path} and {path} were preprocessed differently: {'; '.join(differences)}. "
                "Extract both with the same options."
            )


def _read_provenance(path: Path) -> Provenance | None:
    """Return the provenance, or None if `path` is not packed features. Its reader reports any corruption."""
    if not path.is_file():
        return None
    with suppress(OSError), hdf5.open_file(path) as file:
        if file.attrs.get("format") == PACK_FORMAT and (attributes := get_provenance_attributes(file.attrs)):
            return Provenance(attributes["model_name"], attributes["model"], attributes["preprocessing"])
    return None
