"""The audit of one labelled set: loading its inputs, running the counter's passes, and serialising the suspects."""

from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np

from megabench.arrays import Array
from megabench.datasets.checks import InputChecks
from megabench.datasets.label_noise import apply_noise_lists
from megabench.datasets.labelled import LabelledDataset, LabelledList, create_labelled_list, load_labelled_dataset
from megabench.datasets.labels import find_labels, validate_labels
from megabench.errors import MegabenchError, emit_warnings
from megabench.io.feature_directories import PerImageStore
from megabench.io.sources import ImageSelection
from megabench.io.stores import ConcatenatedStore
from megabench.metrics.ranks import NO_TRIALS, NearestCandidates
from megabench.options.groups import ScoreMetric
from megabench.protocols.all_vs_all import MAX_IMAGES_PER_IDENTITY
from megabench.protocols.runner import open_features
from megabench.protocols.validation import validate_labelled_set
from megabench.scoring.counter import ImpostorCounter
from megabench.scoring.executor import ShardExecutor
from megabench.scoring.pairwise import FeatureScorer, PairScorer, score_best_mates, validate_has_mates
from megabench.scoring.requests import CandidateMode, CountRequest, CurveLimits, Enrolment
from megabench.tools.audit_options import AuditOptions
from megabench.tools.duplicates import DUPLICATE_COSINE
from megabench.tools.label_suspects import NEAREST_IDENTITY_COUNT, LabelEvidence, SuspectPairs
from megabench.tuning import get_tuning
from megabench.workers import start_workers

NEAREST_ONLY_CURVE_LIMITS = CurveLimits(max_rank=1, max_far=Decimal(0))  # only the nearest candidates are used
IMAGES_PER_PLACEHOLDER_LABEL = 64  # small, because the counter never splits an identity between blocks

type Entries = list[dict[str, Any]]


@dataclass
class _TrainingSet:
    images: ImageSelection
    labels: list[str] | None


def audit_labelled_set(options: AuditOptions) -> dict[str, Any]:
    """Return the summary of the audit of `options.probes`."""
    source = open_features(options.probes, "The feature array", options.probe_keys, options)
    labelled_list, noise = apply_noise_lists(
        create_labelled_list(source, options.labels, options.probe_list), options.noise
    )
    images = load_labelled_dataset(
        labelled_list,
        options.failed,
        noise.noisy_rows,
        keep_features_on_disk=_should_keep_features_on_disk(labelled_list.images),
    )
    _validate_identities(images, source.name)
    checks = InputChecks(options.skip_check)
    validate_labelled_set(checks, labelled_list, images, options.metric)
    warnings = emit_warnings([*checks.get_warnings(), *noise.warnings])
    training_set = None if options.training is None else _open_training_set(options, labelled_list.images)

    is_usable = ~images.is_failed
    pair_scorer = FeatureScorer.from_arrays(ScoreMetric.COSINE, images.features)
    [best_mates] = score_best_mates(images, pair_scorer, [(is_usable, is_usable)])
    request = CountRequest(is_usable, rank_trials=NO_TRIALS, nearest_count=NEAREST_IDENTITY_COUNT)
    nearest = _find_nearest_candidates(
        images, pair_scorer, request, Enrolment(is_usable, CandidateMode.IDENTITIES), options
    )
    evidence = LabelEvidence(images, best_mates, nearest)
    is_mislabelled, duplicate_identity_pairs, has_weak_model = evidence.find_suspects()
    summary = {
        "synthetic": source.synthetic,
        "image_count": len(images.labels),
        "identity_count": int(images.identity.max()) + 1,
        "noise": noise.reports,
        "warnings": warnings,
        "too_weak": has_weak_model,
        "identities": _serialise_duplicate_identities(evidence, duplicate_identity_pairs, not has_weak_model),
        "images": _serialise_mislabelled_images(evidence, is_mislabelled, not has_weak_model),
        "duplicates": _serialise_duplicates(images, evidence.find_duplicates(pair_scorer), is_mislabelled),
    }
    if training_set:
        summary["training"] = _find_training_overlap_entries(
            labelled_list.images, evidence, training_set, options, not has_weak_model
        )
    for store in images.stores:
        store.validate_unchanged()
    return summary


def _should_keep_features_on_disk(images: ImageSelection) -> bool:
    """Return whether `images` should be read in blocks and not loaded. Per-image files are too slow to read twice."""
    is_large = 4 * len(images) * images.store.shape[1] > get_tuning().max_loaded_bytes
    return is_large and not isinstance(images.store, PerImageStore)


def _validate_identities(images: LabelledDataset, source_name: object) -> None:
    identity = images.identity[~images.is_failed]
    validate_has_mates(identity, source_name)
    image_counts = np.bincount(identity)
    if image_counts.max() > MAX_IMAGES_PER_IDENTITY:
        raise MegabenchError(
            f"An identity in {source_name} has {image_counts.max():,} images; the limit is "
            f"{MAX_IMAGES_PER_IDENTITY:,}. Check the labels."
        )
    if (identity_count := np.count_nonzero(image_counts)) <= NEAREST_IDENTITY_COUNT:
        raise MegabenchError(
            f"{source_name} has {identity_count} identities, but an audit needs {NEAREST_IDENTITY_COUNT + 1} to "
            "estimate impostor scores. Check the labels, or add images of other identities with --gallery."
        )


def _find_nearest_candidates(
    images: LabelledDataset, pair_scorer: PairScorer, request: CountRequest, enrolment: Enrolment, options: AuditOptions
) -> NearestCandidates:
    with start_workers(options.threads) as workers:
        counter = ImpostorCounter(images, pair_scorer, ShardExecutor(workers, options.progress, None), options.engine)
        [result] = counter.count_enrolled([(request, enrolment)], NEAREST_ONLY_CURVE_LIMITS)
    return result.get_nearest()


def _serialise_duplicate_identities(
    evidence: LabelEvidence, duplicate_identity_pairs: SuspectPairs, is_model_reliable: bool
) -> Entries:
    images, identity_rows = evidence.images, evidence.identity_rows
    entries = []
    for *identities, score in zip(
        duplicate_identity_pairs.first,
        duplicate_identity_pairs.second,
        duplicate_identity_pairs.score.tolist(),
        strict=True,
    ):
        rows, other_rows = (identity_rows.get_rows(np.array([identity])) for identity in identities)
        entries.append(
            {
                "label": images.labels[rows[0]],
                "image_count": len(rows),
                "same_as": images.labels[other_rows[0]],
                "its_image_count": len(other_rows),
                "cosine": score,
                "likely": is_model_reliable,
            }
        )
    return entries


def _serialise_mislabelled_images(evidence: LabelEvidence, is_mislabelled: Array, is_model_reliable: bool) -> Entries:
    """Return an entry for each mislabelled image.

    They are in descending order of the nearest impostor score minus the mean mate score.
    """
    images, nearest = evidence.images, evidence.nearest
    rows = np.flatnonzero(is_mislabelled)
    rows = rows[np.argsort(evidence.mean_mate_scores[rows] - nearest.score[rows, 0], kind="stable")]
    return [
        {
            "key": images.names[row],
            "label": images.labels[row],
            "best_mate": float(evidence.best_mate_scores[row]),
            "mean_mate": float(evidence.mean_mate_scores[row]),
            "closest_other": nearest.key[row, 0],
            "its_cosine": float(nearest.score[row, 0]),
            "likely": is_model_reliable,
        }
        for row in rows.tolist()
    ]


def _serialise_duplicates(images: LabelledDataset, duplicates: SuspectPairs, is_mislabelled: Array) -> Entries:
    """Return an entry for each redundant image ("second") with its best-scoring duplicate ("first").

    One image of each group of duplicates is retained, preferably one that is not mislabelled.
    """
    roots = duplicates.compute_component_roots(len(images.labels))
    best_duplicate_by_row: dict[int, tuple[int, float]] = {}
    for first_row, second_row, score in zip(
        duplicates.first.tolist(), duplicates.second.tolist(), duplicates.score.tolist(), strict=True
    ):
        best_duplicate_by_row.setdefault(second_row, (first_row, score))
        best_duplicate_by_row.setdefault(first_row, (second_row, score))
    retained_row_by_root: dict[int, int] = {}
    for row in sorted(best_duplicate_by_row, key=lambda row: (is_mislabelled[row], row)):
        retained_row_by_root.setdefault(roots[row], row)
    return [
        {
            "kind": "images of one label"
            if images.labels[row] == images.labels[duplicate_row]
            else "images of two labels",
            "first": images.names[duplicate_row],
            "second": images.names[row],
            "cosine": score,
        }
        for row, (duplicate_row, score) in best_duplicate_by_row.items()
        if retained_row_by_root[roots[row]] != row
    ]


def _open_training_set(options: AuditOptions, audited_images: ImageSelection) -> _TrainingSet:
    source = open_features(options.training, "The training array", None, options)
    images = source.select_all()
    if images.store.shape[1] != audited_images.store.shape[1]:
        raise MegabenchError(
            f"{source.name} has {images.store.shape[1]} dimensions, and {audited_images.name} has "
            f"{audited_images.store.shape[1]}. Extract --training with the same model."
        )
    labels = find_labels(source, images, options.training_labels)
    if labels is not None:
        validate_labels(labels, images)
    return _TrainingSet(images, labels)


class _ConcatenatedSelection(ImageSelection):
    """The usable images of the audited set, followed by the training images.

    `get_names` covers only the training images, for error messages.
    """

    def __init__(self, audited_images: ImageSelection, positions: Array, training_images: ImageSelection) -> None:
        training_rows = audited_images.store.shape[0] + training_images.get_store_rows(np.arange(len(training_images)))
        rows = np.r_[audited_images.get_store_rows(positions), training_rows]
        super().__init__(
            training_images.name, ConcatenatedStore([audited_images.store, training_images.store]), None, rows
        )
        self._training_images = training_images
        self._first_training_position = len(positions)

    def get_names(self, positions: Array) -> list[str]:
        return self._training_images.get_names(np.maximum(positions - self._first_training_position, 0))


def _find_training_overlap_entries(
    audited_images: ImageSelection,
    evidence: LabelEvidence,
    training_set: _TrainingSet,
    options: AuditOptions,
    is_model_reliable: bool,
) -> Entries:
    """Return each audited image that matches its nearest training image, best match first."""
    images = evidence.images
    rows = np.flatnonzero(evidence.is_usable)
    selection = _ConcatenatedSelection(audited_images, images.positions[rows], training_set.images)
    labels = [f"audited {index // IMAGES_PER_PLACEHOLDER_LABEL}" for index in range(len(rows))]
    labels += [f"training {index // IMAGES_PER_PLACEHOLDER_LABEL}" for index in range(len(training_set.images))]
    keep_features_on_disk = _should_keep_features_on_disk(selection) and not isinstance(
        training_set.images.store, PerImageStore
    )
    joined_images = load_labelled_dataset(
        LabelledList(selection, labels), options.failed, keep_features_on_disk=keep_features_on_disk
    )
    is_audited = joined_images.positions < len(rows)
    is_training = ~is_audited & ~joined_images.is_failed
    if not is_training.any():
        raise MegabenchError(f"No image of {training_set.images.name} has usable features. Extract them again.")
    pair_scorer = FeatureScorer.from_arrays(ScoreMetric.COSINE, joined_images.features)
    request = CountRequest(is_audited, rank_trials=NO_TRIALS)
    nearest = _find_nearest_candidates(
        joined_images, pair_scorer, request, Enrolment(is_training, CandidateMode.IMAGES), options
    )
    training_set.images.store.validate_unchanged()

    scores = np.full(len(images.labels), -np.inf)
    scores[rows] = nearest.score[is_audited, 0]
    # In an exponential tail, the background rises by one tail scale for each factor e in the number of candidates.
    background_offset = evidence.tail_scale * max(0.0, np.log(is_training.sum() / len(rows)))
    match_indices = np.flatnonzero(evidence.find_match_mask(scores, background_offset)[rows])
    match_indices = match_indices[np.argsort(-scores[rows[match_indices]], kind="stable")]
    training_positions = joined_images.positions[nearest.position[match_indices, 0]] - len(rows)
    return [
        {
            "key": images.names[row],
            "label": images.labels[row],
            "training_key": training_key,
            "training_label": training_set.labels[position] if training_set.labels else None,
            "cosine": float(scores[row]),
            "kind": "same image" if scores[row] > DUPLICATE_COSINE else "same identity",
            "likely": is_model_reliable,
        }
        for row, position, training_key in zip(
            rows[match_indices].tolist(),
            training_positions.tolist(),
            training_set.images.get_names(training_positions),
            strict=True,
        )
    ]
