"""Migrations for results that 0.1.0 saved. They are applied on loading, and never change the file."""

import h5py

from megabench.metrics.ranks import ScoredImagePairs
from megabench.results.evaluation import GIVEN_METRIC, CandidateType, Evaluation, Json, ResamplingUnit, RunMetadata
from megabench.results.open_set import OpenSetSummary
from megabench.results.result import Result
from megabench.results.verification import VerificationSummary

MAX_FLOAT64_GALLERY_SIZE = 10_000  # distractors, or images in all-against-all; above it, 0.1.0 counted in float32
FLOAT32_COUNTING_WARNING = (
    "megabench 0.1.0 counted these curves in float32 past rank 100 and FAR 1e-3, so the EER and the figures there may "
    "be wrong, most of all if scores tie. Run it again for exact ones."
)


def is_version_0_1_file(file: h5py.File) -> bool:
    return "facts" not in file.attrs


def infer_extra_metadata(file: h5py.File, conventions: dict[str, str]) -> Json:
    """Return the HDF5 attribute `facts`, which 0.1.0 did not store, inferred from the protocol in `conventions`."""
    is_all_vs_all = conventions.get("protocol") == "all-vs-all"
    return {
        "test_set": "",
        "test_set_fields": ("images", "partitions") if is_all_vs_all else ("probes", "gallery", "noise"),
        "mate_wins_ties": conventions["ties"] == "win",
        "candidates": CandidateType.IDENTITY if is_all_vs_all else CandidateType.DISTRACTOR,
        "resampled": ResamplingUnit.IDENTITIES,
        "has_keys": not file["probes/key"].asstr()[0].startswith("row "),
    }


def has_unordered_pairs(metadata: RunMetadata, attempts: ScoredImagePairs) -> bool:
    conventions = metadata.signature.fields
    if conventions.get("protocol") != "all-vs-all":
        return conventions.get("pairs") != "ordered"
    compares_all_pairs = conventions["templates"] == "single" and conventions["partitions"] == "leave-one-out"
    return compares_all_pairs and bool((attempts.probe < attempts.enrolled).all())


def migrate_result(result: Result) -> None:
    """Recompute the EERs of a 0.1.0 `result` in place, and add a warning if it was counted in float32.

    0.1.0 took the EER at a genuine score, and not where FAR equals FRR. It stored the complete curve of every EER.
    """
    for verification in result.get_summaries(VerificationSummary):
        assert verification.evaluation.verification
        verification.eer = verification.evaluation.verification.roc.eer
    for open_set in result.get_summaries(OpenSetSummary):
        assert open_set.evaluation.open_set and open_set.evaluation.open_set.roc.eer is not None
        open_set.eer = open_set.evaluation.open_set.roc.eer
    if any(_was_counted_in_float32(evaluation, result.metadata) for evaluation in result.evaluations):
        result.metadata.warnings.append(FLOAT32_COUNTING_WARNING)


def _was_counted_in_float32(evaluation: Evaluation, metadata: RunMetadata) -> bool:
    if metadata.signature.fields["metric"] == GIVEN_METRIC:  # a matrix of scores
        return False
    gallery_size = evaluation.requested_gallery_size if evaluation.gallery else len(metadata.images or ())
    has_complete_curve = (evaluation.ranking and evaluation.ranking.is_complete) or (
        evaluation.verification and evaluation.verification.roc.is_complete
    )
    return gallery_size > MAX_FLOAT64_GALLERY_SIZE and bool(has_complete_curve)
