"""The `audit` command, which proposes suspected label errors with their evidence. It removes nothing."""

from dataclasses import replace
from itertools import chain, islice
from typing import Any

import numpy as np

from megabench.arrays import Array, normalise_rows
from megabench.errors import MegabenchError
from megabench.metrics.ranks import Ranking
from megabench.protocols.galleries import CheckScope
from megabench.protocols.megaface import IdentifyOptions, MegaFaceInputs, evaluate_megaface, load_megaface_inputs
from megabench.protocols.runner import evaluate_inputs, prepare_inputs
from megabench.registry import Category, register_command
from megabench.results.result import Result
from megabench.scoring.distractors import GalleryShard, iterate_read_shards
from megabench.scoring.executor import ReadReport
from megabench.tools.audit_options import AuditOptions, resolve_audit_options
from megabench.tools.audit_report import Audit, GalleryAudit, LabelledSetAudit
from megabench.tools.duplicates import (
    find_duplicate_distractors,
    find_duplicate_probes,
    find_probes_in_gallery,
    find_training_overlaps,
)
from megabench.tools.set_audit import audit_labelled_set
from megabench.tools.suspects import IdentitySimilarity, ProbeIdentities, Suspects, find_mislabelled_probes
from megabench.workers import show_progress_bar, start_workers

DISTRACTOR_SAMPLE_SIZE = 4096  # about 40 of them exceed the 99th percentile that `IdentitySimilarity` estimates
MAX_DUPLICATES = 2000  # limits the reported pairs, because with a collapsed model every pair is a duplicate


@register_command(
    AuditOptions,
    category=Category.TOOLS,
    example="faces.npz --training train.h5",
    common_options="--probes --gallery --labels --training --out",
)
def audit(options: AuditOptions) -> Audit:
    """Propose wrong labels, split identities, duplicates, and overlap with a gallery or a training set.

    Without `gallery`, `probes` is one labelled set, whose images are compared with each other.

    Returns: An `Audit` of that set or of the largest gallery. Its `write_lists` saves the suspects as noise lists.

    >>> megabench.audit(probes, labels, gallery).to_dict()["duplicates"]
    []
    """
    with prepare_inputs(resolve_audit_options(options)) as feature_options:
        if feature_options.has_gallery:
            return _audit_gallery(feature_options)
        return LabelledSetAudit(audit_labelled_set(feature_options))


def _audit_gallery(options: AuditOptions) -> Audit:
    inputs = load_megaface_inputs(
        options.get_option_group(IdentifyOptions).replace(ranks=(1,), intervals=False), CheckScope.AUDIT
    )
    gallery = inputs.distractors.galleries[-1]
    inputs.distractors.galleries = [gallery]
    probe_identities = ProbeIdentities(inputs.images)
    sample_block = inputs.distractors.read_sample(DISTRACTOR_SAMPLE_SIZE)
    if sample_block is None:
        inputs.distractors.scan_galleries()  # raises a more specific error if they could not be read
        raise MegabenchError(f"{gallery.images.name} has no distractors that can be scored.")
    distractor_sample = normalise_rows(sample_block.features)

    suspect_probes, is_too_weak = find_mislabelled_probes(probe_identities, distractor_sample)
    identity_similarity = IdentitySimilarity(probe_identities, distractor_sample)
    read_report, (positions, most_similar_identities, similarities, hashes) = _scan_gallery(inputs, identity_similarity)
    suspect_distractors = identity_similarity.select_suspects(positions, most_similar_identities, similarities)
    suspect_distractors.evidence = {
        "key": gallery.images.get_names(suspect_distractors.indices),
        **suspect_distractors.evidence,
    }
    if is_too_weak:
        suspect_probes.is_likely[:] = suspect_distractors.is_likely[:] = False

    # The suspects are searched separately from the other distractors, so one pass gives rank 1 with and without them.
    is_suspect = np.zeros(len(gallery.images), bool)
    is_suspect[suspect_distractors.indices[suspect_distractors.is_likely]] = True
    results = [_run_identification(inputs, mask) for mask in (~is_suspect, is_suspect) if mask[positions].any()]
    rankings = [evaluation.ranking for result in results for evaluation in result.evaluations if evaluation.ranking]
    rank_1 = float(np.logical_and.reduce([ranking.get_hit_mask(1) for ranking in rankings]).mean())
    cleaned_rank_1 = None
    if not is_too_weak and not is_suspect[positions].all():
        cleaned_rank_1 = _compute_cleaned_rank_1(rankings[0], suspect_probes.indices[suspect_probes.is_likely])
    duplicates = chain(
        find_probes_in_gallery(probe_identities, gallery.images, _find_nearest_positions(results)),
        find_duplicate_probes(probe_identities),
        find_duplicate_distractors(gallery.images, positions, hashes),
    )

    summary = {
        "signature": results[0].signature,
        "synthetic": inputs.is_synthetic,
        "has_keys": {"probes": inputs.images.has_keys, "distractors": gallery.images.keys is not None},
        "gallery_size": inputs.distractors.count_remaining_distractors(gallery, read_report),
        "too_weak": is_too_weak,
        "rank_1": {"as given": rank_1, "without the likely suspects": cleaned_rank_1},
        "probes": _serialise_suspects(suspect_probes),
        "distractors": _serialise_suspects(suspect_distractors),
        "duplicates": [entry.to_json() for entry in islice(duplicates, MAX_DUPLICATES)],
    }
    if next(duplicates, None):
        summary["duplicates_truncated"] = True
    if options.training is not None:
        summary["training"] = [
            entry.to_json()
            for entry in find_training_overlaps(probe_identities, options.training, options.training_labels, options)
        ]
    return GalleryAudit(summary)


def _scan_gallery(inputs: MegaFaceInputs, identity_similarity: IdentitySimilarity) -> tuple[ReadReport, list[Array]]:
    """Return the read report, and each usable distractor's position, most similar identity, similarity and hash."""
    distractors = inputs.distractors
    options = inputs.options
    [gallery] = distractors.galleries

    def read_shard(shard: GalleryShard) -> tuple[ReadReport, list[tuple[Array, ...]]]:
        report = ReadReport()
        return report, [
            (
                positions,
                *identity_similarity.find_most_similar_identities(block.features, np.sqrt(block.squared_norms)),
                block.compute_hashes(),
            )
            for block, positions in distractors.create_reader(gallery).read_blocks(shard, report)
        ]

    merged_report = ReadReport()
    chunks = []
    progress_bar = show_progress_bar(options.progress, "Auditing", len(gallery.images), "distractors")
    with start_workers(options.threads) as workers, progress_bar as advance_progress:
        for report, blocks in workers.run_tasks(read_shard, iterate_read_shards(gallery, workers)):
            distractors.validate_report(gallery, report)
            merged_report.merge(report)
            chunks += blocks
            advance_progress(sum(len(positions) for positions, *_ in blocks))
    distractors.validate_zero_row_fraction(gallery, merged_report)
    columns = [np.concatenate(column) for column in zip(*chunks, strict=True)]
    order = np.argsort(columns[0], kind="stable")
    return merged_report, [column[order] for column in columns]


def _run_identification(inputs: MegaFaceInputs, distractor_mask: Array) -> Result:
    """Run identification against the distractors in `distractor_mask`."""
    [gallery] = inputs.distractors.galleries
    is_excluded = ~distractor_mask
    is_excluded[gallery.excluded_positions] = True
    galleries = [replace(gallery, excluded_positions=np.flatnonzero(is_excluded))]
    distractors = replace(inputs.distractors, galleries=galleries, reports=[])
    return evaluate_inputs(replace(inputs, distractors=distractors), evaluate_megaface)


def _find_nearest_positions(results: list[Result]) -> Array:
    """Return the position of each probe's best distractor in any of `results`."""
    nearest_by_result = [
        evaluation.nearest for result in results for evaluation in result.evaluations if evaluation.nearest
    ]
    best_result_indices = np.argmax(
        [nearest_candidates.score[:, 0] for nearest_candidates in nearest_by_result], axis=0
    )
    return np.choose(
        best_result_indices, [nearest_candidates.position[:, 0] for nearest_candidates in nearest_by_result]
    )


def _compute_cleaned_rank_1(ranking: Ranking, excluded_rows: Array) -> float | None:
    """Return the rank-1 rate of the trials that involve none of `excluded_rows`, or None if there are none."""
    is_retained = ~np.isin(ranking.trials.probe, excluded_rows) & ~np.isin(ranking.trials.enrolled, excluded_rows)
    return float(ranking.get_hit_mask(1)[is_retained].mean()) if is_retained.any() else None


def _serialise_suspects(suspects: Suspects) -> list[dict[str, Any]]:
    columns = {**suspects.evidence, "likely": suspects.is_likely.tolist()}
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
