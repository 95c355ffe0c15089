"""What a run evaluated: its images and signature, and the counts for each gallery size, partition or pair list."""

from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from megabench.arrays import Array
from megabench.datasets.labelled import LabelledDataset
from megabench.metrics.accuracy import Accuracy
from megabench.metrics.curves import Curve, OpenSetCurve
from megabench.metrics.ranks import IndexSearch, NearestCandidates, Ranking, Trend
from megabench.tabular import Cell, format_rate, shorten_text

if TYPE_CHECKING:
    from megabench.metrics.quality import DiscardCurve

Json = dict[str, Any]

Score = TypeVar("Score", float, Array)


GIVEN_METRIC = "given"  # the signature's metric for scores from another matcher


class GallerySize(NamedTuple):
    """The size of one gallery, and its set number among the galleries of that size."""

    requested_size: int
    distractor_count: int  # excludes noisy and failed distractors
    set_number: int = 1


class PartitionSize(NamedTuple):
    """The name of one partition into probes and enrolled images, and its image and identity counts."""

    name: str
    probe_count: int
    enrolled_count: int
    enrolled_identity_count: int


class EnrolmentCounts(NamedTuple):
    """Counts of the labelled images that were presented to the model. Distractors are not counted."""

    failed_count: int
    image_count: int

    def to_json(self) -> Json:
        return {"failed": self.failed_count, "images": self.image_count, "rate": self.failed_count / self.image_count}


class ThresholdSource(NamedTuple):
    """The development result that --threshold-from took the threshold from."""

    threshold: float  # on the user's scale
    rate_name: str  # far or fpir
    rate: float
    model: str
    test_set: str
    evaluation: str  # the caption of its gallery or partition
    signature: str
    path: str | None  # None if that result was not saved

    @classmethod
    def from_json(cls, json_data: Json) -> ThresholdSource:
        rate_name = "far" if "far" in json_data else "fpir"
        source_fields = (json_data[key] for key in ("model", "test_set", "evaluation", "signature", "path"))
        return cls(json_data["threshold"], rate_name, json_data[rate_name], *source_fields)

    def to_json(self) -> Json:
        json_data = {"threshold": self.threshold, self.rate_name: self.rate, "model": self.model}
        json_data |= {"test_set": self.test_set, "evaluation": self.evaluation}
        return json_data | {"signature": self.signature, "path": self.path}

    def format_note(self) -> str:
        source_description = ", ".join(shorten_text(text) for text in (self.test_set, self.evaluation) if text)
        target = f"{self.rate_name.upper()} {format_rate(self.rate)}"
        return (
            f"The given threshold, {self.threshold!r}, is that of {shorten_text(self.model)} on {source_description} "
            f"at {target}."
        )


class CurvePoints(NamedTuple):
    x: Array
    y: Array


@dataclass(kw_only=True, eq=False)
class Evaluation:
    """The counts for one gallery size, partition or pair list. A protocol sets the fields that it computes."""

    gallery: GallerySize | None = None
    partition: PartitionSize | None = None
    digest: str = ""  # the digest of its distractors or partition; empty if unknown

    ranking: Ranking | None = None
    trend: Trend | None = None
    nearest: NearestCandidates | None = None
    open_set: OpenSetCurve | None = None
    verification: Curve | None = None
    accuracy: Accuracy | None = None
    indexes: list[IndexSearch] = field(default_factory=list)  # the same search through each approximate index
    discard_curves: list[DiscardCurve] = field(
        default_factory=list
    )  # per run; set only on `Result.get_main_evaluation()`
    has_unordered_pairs: bool = False  # a genuine attempt belongs to both its images, and not to the probe alone

    # Curves from the devkit, which stores only some of their points.
    downsampled_cmc: CurvePoints | None = None
    downsampled_roc: CurvePoints | None = None

    @property
    def requested_gallery_size(self) -> int:
        """The requested number of distractors; 0 without a gallery."""
        return self.gallery.requested_size if self.gallery else 0

    @property
    def caption(self) -> str:
        """A description such as '1,000 distractors' or 'split 1'; empty for a pair list."""
        phrases = []
        if self.partition:
            phrases.append(self.partition.name)
        if self.gallery:
            phrases.append(f"{self.gallery.distractor_count:,} distractors")
        return ", ".join(phrases)

    def to_record(self) -> dict[str, Cell]:
        return {
            "partition": self.partition.name if self.partition else None,
            "distractors": self.gallery.distractor_count if self.gallery else None,
            "set": self.gallery.set_number if self.gallery else None,
        }

    def to_json(self) -> Json:
        """Return the keys that identify this evaluation in each of its JSON entries."""
        json_data: Json = {}
        if self.gallery:
            json_data["requested"], json_data["distractors"], json_data["set"] = self.gallery
        if self.partition:
            json_data["partition"], json_data["probes"], json_data["enrolled"], json_data["enrolled_identities"] = (
                self.partition
            )
        return json_data


def build_evaluation_columns(evaluations: list[Evaluation]) -> tuple[list[str], list[list[str]]]:
    """Return the names of the table columns that distinguish `evaluations`, and a row of cells for each evaluation."""
    columns = {}
    if any(evaluation.partition for evaluation in evaluations):
        columns["partition"] = [
            evaluation.partition.name if evaluation.partition else "-" for evaluation in evaluations
        ]
    if any(evaluation.gallery for evaluation in evaluations):
        columns["distractors"] = [
            f"{evaluation.gallery.distractor_count:,}" if evaluation.gallery else "-" for evaluation in evaluations
        ]
    if any(evaluation.gallery and evaluation.gallery.set_number > 1 for evaluation in evaluations):
        columns["set"] = [
            str(evaluation.gallery.set_number) if evaluation.gallery else "-" for evaluation in evaluations
        ]
    return list(columns), [[cells[row_index] for cells in columns.values()] for row_index in range(len(evaluations))]


@dataclass(frozen=True)
class Signature:
    """The conventions that metrics depend on, and digests of the data. It prints as `name:value|name:value`."""

    fields: dict[str, str]
    test_set_fields: tuple[str, ...] = ()  # the fields that identify the data
    is_complete: bool = True  # false for the devkit's results, which do not state every convention

    def __str__(self) -> str:
        return "|".join(f"{name}:{value}" for name, value in self.fields.items())

    def with_fields(self, **fields: str) -> Signature:
        return replace(self, fields=self.fields | fields)

    @property
    def test_set_key(self) -> tuple[str, ...]:
        """A key that is equal for two results on the same test set; empty if the data is unknown."""
        return tuple(self.fields[name] for name in self.test_set_fields)

    def find_differences(self, other: Signature) -> dict[str, tuple[str, str]]:
        """Return the fields that are known to differ, each with its two values."""
        names = list(self.fields | other.fields)
        if not (self.is_complete and other.is_complete):
            names = [name for name in self.fields if name in other.fields]
        values = {name: (self.fields.get(name, "unset"), other.fields.get(name, "unset")) for name in names}
        return {
            name: (own_value, other_value)
            for name, (own_value, other_value) in values.items()
            if own_value != other_value
        }


@dataclass
class ImageTable:
    """The images that trials and curves refer to by row: the probes, and then any that are only enrolled."""

    key: Array  # dtype object; placeholders such as 'row 3' if `has_keys` is False
    label: Array
    identity: Array  # the index of each image's label, from 0; the unit that intervals resample
    key_hash: Array  # the same for all spellings of a key
    has_keys: bool = True
    enrolled_only_count: int = 0

    @staticmethod
    def from_dataset(dataset: LabelledDataset) -> ImageTable:
        keys = np.array(dataset.names, object)
        return ImageTable(keys, np.array(dataset.labels, object), dataset.identity, dataset.hashes, dataset.has_keys)

    def __len__(self) -> int:
        return len(self.key)

    @property
    def probe_count(self) -> int:
        return len(self) - self.enrolled_only_count

    @property
    def probe_identity_count(self) -> int:
        return int(np.count_nonzero(np.bincount(self.identity[: self.probe_count])))


class CandidateType(StrEnum):
    """The type of candidate that a probe can be wrongly matched with."""

    DISTRACTOR = "distractor"  # an image of the gallery
    IDENTITY = "identity"  # its key is a label
    IMAGE = "image"  # a labelled image


class ResamplingUnit(StrEnum):
    """The unit that `ImageTable.identity` indexes, and that intervals resample."""

    IDENTITIES = "identities"
    PAIRS = "pairs"  # if the identities in the pairs are unknown


@dataclass(frozen=True, kw_only=True)
class RunMetadata:
    command: str
    name: str  # of the model
    test_set: str = ""  # its name, if it has one
    signature: Signature
    images: ImageTable | None  # None disables intervals, comparisons and breakdowns

    synthetic: bool = False
    has_distances: bool = False  # thresholds are shown negated, since stored scores are always higher-is-better
    mate_wins_ties: bool = False
    candidate_type: CandidateType = CandidateType.DISTRACTOR
    resampling_unit: ResamplingUnit = ResamplingUnit.IDENTITIES

    noise: list[Json] | None = None  # a report of each noise list; None if the protocol accepts no noise lists
    exclusion_counts: dict[str, int] = field(default_factory=dict)  # the number of excluded images for each cause
    enrolment: EnrolmentCounts | None = None  # None where only scores were given
    threshold_source: ThresholdSource | None = None
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # printed below the result's headline table

    @property
    def is_pair_list(self) -> bool:
        """Whether the test set is a list of pairs, as LFW is."""
        return self.signature.test_set_fields == ("pairs",)

    @property
    def test_set_name(self) -> str:
        """The display name: `test_set`, or else a description of the probes."""
        if self.test_set or not self.images:
            return self.test_set or "unnamed test set"
        return f"{self.images.probe_count:,} images of {self.images.probe_identity_count:,} identities"

    def to_json(self) -> Json:
        """Return the metadata entries of the result's JSON, which precede the metric values."""
        json_data: Json = {"signature": str(self.signature), "command": self.command}
        if images := self.images:
            json_data["probes"] = images.probe_count
            if self.resampling_unit is ResamplingUnit.IDENTITIES:
                json_data["identities"] = images.probe_identity_count
            else:
                json_data["resampled"] = self.resampling_unit.value
        json_data["name"] = self.name
        if not self.signature.is_complete:  # the devkit's files state nothing more
            return {key: value for key, value in json_data.items() if key != "command"}
        json_data["synthetic"] = self.synthetic
        if self.noise is not None:
            json_data["noise"] = self.noise
        json_data |= {"left_out": self.exclusion_counts, "warnings": self.warnings}
        if self.enrolment:
            json_data["failure_to_enrol"] = self.enrolment.to_json()
        if self.threshold_source:
            json_data["threshold_from"] = self.threshold_source.to_json()
        if self.notes:
            json_data["notes"] = self.notes
        if self.has_distances:
            json_data["accept"] = "distance <= threshold"
        return json_data

    def shares_test_set(self, other: RunMetadata) -> bool:
        """Return whether `other` is on the same test set.

        Compare the data digests if both have them, else the image counts per identity, else the test set names.
        """
        if self.signature.test_set_key and other.signature.test_set_key:
            return self.signature.test_set_key == other.signature.test_set_key
        if self.images and other.images:
            return sorted(np.bincount(self.images.identity)) == sorted(np.bincount(other.images.identity))
        return self.test_set.casefold() == other.test_set.casefold() != ""

    def to_user_scale(self, score: Score) -> Score:
        """Convert a stored score or threshold to the user's scale: negate it if `has_distances` is True.

        The conversion is its own inverse.
        """
        return (-score if self.has_distances else score) + 0.0  # adding 0.0 converts -0.0 to 0.0
