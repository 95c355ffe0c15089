"""The all-against-all protocols on one labelled set: verification, and closed- and open-set identification.

A partition selects the probes and the enrolled images. A probe's score for an identity is that of the identity's best
enrolled image, excluding the probe itself. A probe claims each enrolled identity: the claim of its own identity is
genuine, and the others are impostor claims. Its rank is 1 + the other identities that score at or above its own. With
single templates, verification uses pairs of images instead. In the open set, every probe is also a non-mated search
against the other identities only.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from megabench.arrays import Array, compute_digest
from megabench.datasets.checks import InputChecks
from megabench.datasets.label_noise import NO_NOISE, LabelNoise, apply_noise_lists
from megabench.datasets.labelled import LabelledDataset, LabelledList, create_labelled_list, load_labelled_dataset
from megabench.datasets.matrices import MatrixOptions, ScoreMatrix, load_matrix
from megabench.errors import MegabenchError
from megabench.features import DataInput
from megabench.io.sources import FeatureSource
from megabench.metrics.curves import compute_open_set_curve
from megabench.metrics.ranks import ScoredImagePairs
from megabench.options import Option, Options, Panel
from megabench.options.groups import (
    AttributeOptions,
    ClusterOptions,
    EngineOptions,
    MatrixType,
    OpenSetOptions,
    Paths,
    ProtocolOptions,
    RankOptions,
    ScoreMetric,
    ScoreOptions,
    TemplateMode,
    TemplateOptions,
    TieRule,
    VerificationOptions,
)
from megabench.options.parsers import BOOLEAN, DATA, NOISE_LISTS
from megabench.protocols.partitions import Partition, PartitionOptions, create_partitions
from megabench.protocols.runner import (
    DEFAULT_CURVE_LIMITS,
    DatasetInputs,
    create_signature,
    get_applied_failure_policy,
    is_distance_metric_requested,
    open_features,
    run_protocol,
)
from megabench.protocols.validation import record_checks, validate_labelled_set, validate_matrix
from megabench.registry import Category, register_command
from megabench.results.evaluation import GIVEN_METRIC, CandidateType, Evaluation, ImageTable, RunMetadata, Signature
from megabench.results.result import Result
from megabench.results.writer import choose_model_name
from megabench.scoring.executor import ShardExecutor
from megabench.scoring.pairwise import (
    FeatureScorer,
    MatrixScorer,
    PairScorer,
    count_ordered_pairs,
    score_all_mates,
    score_best_mates,
    validate_genuine_pair_count,
    validate_has_mates,
)
from megabench.scoring.requests import CandidateMode, CountRequest, CountResult, CurveLimits, Enrolment
from megabench.tuning import get_tuning

MAX_IMAGES_PER_IDENTITY = 5_000  # more than any identity has in a public data set
NOISE_HELP = "Lists of images to drop or labels to merge, such as the directory that `audit` writes. Repeatable."
FULL_HELP = (
    "Count complete curves. --no-full is far faster, and is exact to rank 100 and FAR 1e-3, or to the highest --far. "
    "Default: on for up to 100,000 images."
)


class _FeatureOptions(Options):
    features: Option[DataInput] = Option(
        DATA, Panel.INPUTS, "Labelled features (n, d), or a matrix of scores.", kw_only=False, is_argument=True
    )


class AllVsAllOptions(
    ProtocolOptions,
    PartitionOptions,
    TemplateOptions,
    ScoreOptions,
    RankOptions,
    VerificationOptions,
    OpenSetOptions,
    AttributeOptions,
    EngineOptions,
    ClusterOptions,
    MatrixOptions,
    _FeatureOptions,
):
    full: Option[bool | None] = Option(BOOLEAN, Panel.METRICS, FULL_HELP, default=None)
    noise: Option[tuple[str | Path, ...] | None, Paths | None] = Option(
        NOISE_LISTS, Panel.INPUTS, NOISE_HELP, default=None, is_repeatable=True, config_parent_option="probes"
    )


@register_command(
    AllVsAllOptions,
    category=Category.BENCHMARKS,
    primary_metrics=("rank@1", "tar@0.001"),
    example="faces.npz --splits 10",
    common_options="--labels --splits --attributes --model --detector --name --out --json",
)
def all_vs_all(options: AllVsAllOptions) -> Result:
    """Verification, and closed- and open-set identification, within one labelled set.

    Returns: A `Result` with an evaluation for each partition.

    >>> len(megabench.all_vs_all(probes, labels, splits=3, swap=False).evaluations)
    3
    """
    return run_protocol(options, load_all_vs_all_inputs, evaluate_all_vs_all)


def evaluate_all_vs_all(inputs: AllVsAllInputs, executor: ShardExecutor) -> Iterator[Evaluation]:
    """Yield an evaluation for each partition."""
    counter = inputs.create_counter(executor)
    partitions = inputs.partitions
    limits = _choose_curve_limits(inputs)
    genuine_claims = score_best_mates(
        inputs.images, inputs.pair_scorer, [(partition.probe_mask, partition.enrolled_mask) for partition in partitions]
    )
    claim_requests = [
        _create_identity_claim_request(inputs, partition, trials)
        for partition, trials in zip(partitions, genuine_claims, strict=True)
    ]
    if inputs.options.templates is TemplateMode.MULTI:
        identification_results = verification_results = counter.count_enrolled(claim_requests, limits)
    else:
        results = counter.count_enrolled(
            claim_requests + [_create_image_pair_request(inputs, partition) for partition in partitions], limits
        )
        identification_results, verification_results = results[: len(claim_requests)], results[len(claim_requests) :]
    for partition, identification, verification in zip(
        partitions, identification_results, verification_results, strict=True
    ):
        yield _create_evaluation(inputs, partition, identification, verification)


def _choose_curve_limits(inputs: AllVsAllInputs) -> CurveLimits | None:
    options = inputs.options
    is_small = inputs.matrix is not None or len(inputs.images.labels) <= get_tuning().max_full_curve_set_size
    if options.full or (options.full is None and is_small):
        return None
    return CurveLimits(
        max([DEFAULT_CURVE_LIMITS.max_rank, *(options.ranks or ())]), max(options.far or [DEFAULT_CURVE_LIMITS.max_far])
    )


def _create_identity_claim_request(
    inputs: AllVsAllInputs, partition: Partition, trials: ScoredImagePairs
) -> tuple[CountRequest, Enrolment]:
    """Return the request that scores each probe against each enrolled identity."""
    is_usable = ~inputs.images.is_failed
    roc_trials = trials if inputs.options.templates is TemplateMode.MULTI else None
    request = CountRequest(
        partition.probe_mask & is_usable, rank_trials=trials, roc_trials=roc_trials, threshold=inputs.threshold
    )
    return request, Enrolment(partition.enrolled_mask & is_usable, CandidateMode.IDENTITIES)


def _create_image_pair_request(inputs: AllVsAllInputs, partition: Partition) -> tuple[CountRequest, Enrolment]:
    """Return the request that scores each probe against each enrolled image."""
    is_usable = ~inputs.images.is_failed
    roc_trials = score_all_mates(inputs.images, inputs.pair_scorer, partition.probe_mask, partition.enrolled_mask)
    mode = CandidateMode.IMAGES
    if _has_unordered_pairs(inputs, partition):
        roc_trials = roc_trials.take(roc_trials.probe < roc_trials.enrolled)
        mode = CandidateMode.UNORDERED_PAIRS
    request = CountRequest(partition.probe_mask & is_usable, roc_trials=roc_trials, threshold=inputs.threshold)
    return request, Enrolment(partition.enrolled_mask & is_usable, mode)


def _has_unordered_pairs(inputs: AllVsAllInputs, partition: Partition) -> bool:
    """Return whether two images make one attempt, and not one in each order."""
    return (
        inputs.options.templates is TemplateMode.SINGLE
        and partition.is_leave_one_out
        and inputs.pair_scorer.is_symmetric
    )


def _create_evaluation(
    inputs: AllVsAllInputs, partition: Partition, identification: CountResult, verification: CountResult
) -> Evaluation:
    images = inputs.images
    partition_size = partition.compute_size(images)
    ranking = identification.compute_ranking(partition_size.enrolled_identity_count - 1)
    nearest_candidates = identification.get_nearest()
    return Evaluation(
        partition=partition_size,
        digest=partition.compute_digest(images.hashes),
        ranking=ranking,
        nearest=nearest_candidates,
        verification=verification.compute_curve(),
        has_unordered_pairs=_has_unordered_pairs(inputs, partition),
        open_set=compute_open_set_curve(
            ranking, nearest_candidates.get_non_mated_searches(), len(images.labels), inputs.threshold
        ),
    )


@dataclass(kw_only=True)
class AllVsAllInputs(DatasetInputs):
    options: AllVsAllOptions
    source: FeatureSource
    partitions: list[Partition]
    matrix: ScoreMatrix | None  # in place of features
    noise: LabelNoise

    @cached_property
    def pair_scorer(self) -> PairScorer:
        if matrix := self.matrix:
            return MatrixScorer(self.images.features, matrix.sign, matrix.is_symmetric, matrix.column_image_offset)
        return FeatureScorer.from_arrays(self.options.metric, self.images.features)

    @property
    def metric(self) -> ScoreMetric:
        return ScoreMetric.COSINE if self.matrix else self.options.metric  # cosine allows a threshold of either sign

    @property
    def uses_distance_thresholds(self) -> bool:
        return self.options.matrix is MatrixType.DISTANCES or super().uses_distance_thresholds

    @property
    def probe_and_enrolled_masks(self) -> tuple[Array, Array]:
        if not (self.matrix and self.matrix.column_image_offset):
            return super().probe_and_enrolled_masks
        is_matrix_row = np.arange(len(self.images.labels)) < self.matrix.column_image_offset
        return is_matrix_row, ~is_matrix_row

    def create_metadata(self) -> RunMetadata:
        metadata = RunMetadata(
            command=self.options.command_name,
            name=choose_model_name(self.source, self.options),
            signature=self._create_signature(),
            images=ImageTable.from_dataset(self.images),
            synthetic=self.source.synthetic,
            has_distances=self.uses_distance_thresholds,
            candidate_type=CandidateType.IDENTITY,
            noise=self.noise.reports or None,
            warnings=self.noise.warnings,
            exclusion_counts={
                "failed_images_skipped": self.images.skipped_count + self.source.skipped_count,
                "failed_images_counted_as_misses": int(self.images.is_failed.sum()),
            },
        )
        return record_checks(metadata, self.checks)

    def _create_signature(self) -> Signature:
        options = self.options
        images = self.images
        partitions_field = "leave-one-out"
        if not self.partitions[0].is_leave_one_out:
            digests = [partition.compute_digest(images.hashes) for partition in self.partitions]
            partitions_field = f"{len(digests)}-{compute_digest(digests)[:8]}"
        fields = {
            "images": f"{len(images.labels)}-{images.digest[:8]}",
            "protocol": "all-vs-all",
            "templates": options.templates,
            "metric": GIVEN_METRIC if options.matrix else options.metric,
            "ties": TieRule.LOSE,
            "partitions": partitions_field,
            "failed": get_applied_failure_policy(options.failed, [self.source]),
            "noise": self.noise.signature_value,
        }
        return create_signature(fields, ("images", "partitions", "noise"), self.source.synthetic)


def load_all_vs_all_inputs(options: AllVsAllOptions) -> AllVsAllInputs:
    if options.matrix and is_distance_metric_requested(options):
        raise MegabenchError(f"--metric {options.metric} applies to features, but --matrix is given. Omit --metric.")
    if options.matrix and options.noise not in (None, ("none",)):
        raise MegabenchError("--noise applies to features, but --matrix is given. Pass the features, or --noise none.")
    matrix = load_matrix(options.features, options) if options.matrix else None
    source, image_list, images, noise = (
        (matrix.source, matrix.row_list, matrix.images, NO_NOISE) if matrix else _load_features(options)
    )
    validate_has_mates(images.identity, source.name)
    if options.templates is TemplateMode.SINGLE:
        validate_genuine_pair_count(count_ordered_pairs(images.identity), source.name)
    if (max_image_count := np.bincount(images.identity).max()) > MAX_IMAGES_PER_IDENTITY:
        raise MegabenchError(
            f"An identity in {source.name} has {max_image_count:,} images; the limit is "
            f"{MAX_IMAGES_PER_IDENTITY:,}. Check the labels."
        )
    partitions = _choose_partitions(image_list, images, options)
    for partition in partitions:
        partition.validate(images)
    checks = InputChecks(options.skip_check)
    if matrix:
        validate_matrix(checks, matrix)
    else:
        validate_labelled_set(checks, image_list, images, options.metric)
    return AllVsAllInputs(
        options=options, images=images, checks=checks, source=source, partitions=partitions, matrix=matrix, noise=noise
    )


def _load_features(options: AllVsAllOptions) -> tuple[FeatureSource, LabelledList, LabelledDataset, LabelNoise]:
    if options.column_labels is not None:
        raise MegabenchError("--column-labels requires --matrix scores or --matrix distances.")
    source = open_features(options.features, "The feature array", options.keys, options)
    image_list, noise = apply_noise_lists(create_labelled_list(source, options.labels), options.noise)
    row_count, dim = source.store.shape
    is_large = 4 * row_count * dim > get_tuning().max_loaded_bytes
    # Per-image files are too slow to read more than once.
    keep_features_on_disk = (is_large or options.scheduler is not None) and not (
        source.store.is_in_memory or source.directory
    )
    return (
        source,
        image_list,
        load_labelled_dataset(
            image_list, options.failed, noise.noisy_rows, keep_features_on_disk=keep_features_on_disk
        ),
        noise,
    )


def _choose_partitions(image_list: LabelledList, images: LabelledDataset, options: AllVsAllOptions) -> list[Partition]:
    is_probe = images.positions < len(image_list.images)
    if not is_probe.all():  # the remaining images are the matrix's columns
        if (
            options.splits
            or options.enroll
            or options.sessions is not None
            or options.enroll_sessions
            or options.probe_sessions
        ):
            raise MegabenchError(
                "--column-labels makes rows the probes and columns enrolled. Omit --splits, --enroll and the options "
                "for sessions."
            )
        return [Partition("enrolled columns, probes rows", ~is_probe, is_probe)]
    sessions = None
    if options.sessions is not None:
        listed_sessions = image_list.read_sessions(options.sessions)
        sessions = [listed_sessions[position] for position in images.positions]
    return create_partitions(images, sessions, options)
