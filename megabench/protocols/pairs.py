"""Verification on a list of genuine and impostor pairs, as in LFW.

All the pairs together give the ROC and the EER. For the accuracy, each fold is evaluated at the threshold that is most
accurate on the other folds. A failed genuine pair is a false reject, and a failed impostor pair is not an attempt.
"""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from megabench.arrays import Array, compute_digest
from megabench.datasets.check_statistics import SAMPLE_SIZE, measure_separation
from megabench.datasets.checks import InputChecks, find_norm_warnings, has_byte_values
from megabench.datasets.labelled import has_stored_keys, is_extracted_by_megabench
from megabench.datasets.labels import get_labels_at_level
from megabench.datasets.pairs import MAX_PAIRS, PairList
from megabench.datasets.pairs.columns import create_pair_limit_error
from megabench.datasets.pairs.identities import PairedImages, attach_identities, list_paired_images
from megabench.datasets.pairs.lists import load_pair_features
from megabench.datasets.pairs.scores import read_genuine_and_impostor_scores, read_scores
from megabench.errors import MegabenchError, format_list
from megabench.features import DataInput
from megabench.io.sources import FeatureSource
from megabench.metrics.accuracy import Accuracy, AccuracyThresholdGrid, assign_consecutive_folds, compute_fold_accuracy
from megabench.metrics.curves import compute_listed_curve
from megabench.metrics.groups import Attribute, GroupCounts, Grouping
from megabench.metrics.ranks import ScoredImagePairs
from megabench.options import Option, Panel
from megabench.options.groups import (
    AttributeOptions,
    DataOption,
    FailurePolicy,
    KeyOptions,
    ProtocolOptions,
    ScoreMetric,
    ScoreOptions,
    VerificationOptions,
)
from megabench.options.parsers import BOOLEAN, DATA, Choice, create_enum_parser, create_integer_parser
from megabench.protocols.groups import choose_group_far, count_listed_pairs_by_group, group_paired_images
from megabench.protocols.runner import (
    Inputs,
    create_signature,
    get_applied_failure_policy,
    is_distance_metric_requested,
    open_features,
    run_protocol,
    validate_threshold,
)
from megabench.protocols.validation import HAMMING_HINT, record_checks, validate_encoding, validate_scores
from megabench.registry import Category, register_command
from megabench.results.evaluation import (
    GIVEN_METRIC,
    CandidateType,
    EnrolmentCounts,
    Evaluation,
    ImageTable,
    ResamplingUnit,
    RunMetadata,
    Signature,
)
from megabench.results.result import Result
from megabench.results.writer import choose_model_name
from megabench.scoring.executor import ShardExecutor
from megabench.scoring.scorer import create_feature_block, score_pairs

if TYPE_CHECKING:
    from megabench.metrics.quality import DiscardCurve

DEFAULT_FOLD_COUNT = 10
COSINE_TOLERANCE = 1e-3  # by which a float16 cosine may exceed 1
UNKNOWN_IDENTITIES_NOTE = (
    "Nothing says who is in these pairs, so intervals come from resampling whole pairs. "
    "They are too narrow if the same people come up often."
)
# For a list with one of these stems, the test set's name includes the parent directory.
GENERIC_LIST_STEMS = ("pairs", "pairs_label", "list", "protocol", "split", "fp", "ff")

MAX_FOLD_COUNT = 100


class ThresholdMode(Choice):
    GRID = "grid"
    ALL = "all"


# fmt: off
class PairsOptions(ProtocolOptions, ScoreOptions, KeyOptions, VerificationOptions, AttributeOptions):
    features: DataOption = Option(DATA, Panel.INPUTS,
        "Features (n, d), unless scores are given.", default=None, kw_only=False, is_argument=True)
    labels: DataOption = Option(DATA, Panel.INPUTS,
        "For rows in pair order, 1 or 0 for each pair. Else a table of key and identity.",
        default=None, kw_only=False, config_parent_option="probes")
    list: DataOption = Option(DATA, Panel.INPUTS,
        "The pairs: a published list, CFP's Protocol directory, a .bin file, or a table of two keys and 1 or 0.",
        default=None)
    scores: DataOption = Option(DATA, Panel.INPUTS,
        "In place of features: each pair's score, with 1 or 0, or with its two keys, or in the order of --list.",
        default=None)
    genuine: DataOption = Option(DATA, Panel.INPUTS, "In place of features: the genuine pairs' scores.", default=None)
    impostor: DataOption = Option(DATA, Panel.INPUTS, "With --genuine: the impostor pairs' scores.", default=None)
    distances: Option[bool] = Option(BOOLEAN, Panel.INPUTS, "The scores are distances: lower is better.", default=False)
    thresholds: Option[ThresholdMode | None, str | None] = Option(create_enum_parser(ThresholdMode), Panel.CONVENTIONS,
        "Those tried for accuracy: InsightFace's 400, or every score. Default: grid for cosines of features, else all.",
        default=None)
    folds: Option[int | None] = Option(create_integer_parser(2, MAX_FOLD_COUNT), Panel.CONVENTIONS,
        "Split the list into this many consecutive folds. Default: its own folds, or 10.", default=None)
# fmt: on


@register_command(
    PairsOptions,
    category=Category.BENCHMARKS,
    primary_metrics=("accuracy",),
    example="lfw.npz --list pairs.txt",
    common_options="--list --scores --labels --model --detector --name --out --json",
)
def pairs(options: PairsOptions) -> Result:
    """Fold accuracy, TAR at FAR and the EER on listed pairs, such as LFW's: from features, or any matcher's scores.

    Returns: A `Result` with one evaluation.

    >>> megabench.pairs(genuine=[0.9, 0.8], impostor=[0.3, 0.1]).figures()["eer"]
    0.0
    """
    return run_protocol(options, load_pairs_inputs, evaluate_pairs)


def evaluate_pairs(inputs: PairsInputs, executor: ShardExecutor) -> list[Evaluation]:
    trials = inputs.trials
    is_genuine = inputs.is_genuine
    is_impostor = ~is_genuine & np.isfinite(trials.score)
    evaluation = Evaluation(
        verification=compute_listed_curve(
            trials.take(is_genuine), trials.take(is_impostor), inputs.keys, inputs.threshold
        )
    )
    if inputs.fold_indices is not None:
        is_attempt = is_genuine | is_impostor
        evaluation.accuracy = compute_fold_accuracy(
            trials.take(is_attempt), is_genuine[is_attempt], inputs.fold_indices[is_attempt], inputs.accuracy_grid
        )
    return [evaluation]


@dataclass(kw_only=True)
class PairsInputs(Inputs):
    options: PairsOptions
    metadata: RunMetadata
    trials: ScoredImagePairs  # every pair, with -inf if it failed; its images are rows of `keys`
    is_genuine: Array
    keys: Array
    fold_indices: Array | None  # None if there are too few pairs for folds
    accuracy_grid: AccuracyThresholdGrid | None
    threshold: float | None  # as a score
    grouping: Grouping | None  # its images 2n and 2n + 1 are the two sides of pair n
    scored_list: ScoredPairList  # including the pairs that --failed skip excludes
    paired_images: PairedImages

    def create_metadata(self) -> RunMetadata:
        return self.metadata

    def get_digest_inputs(self) -> list[object]:
        return [self.trials.score, self.is_genuine, self.fold_indices]

    def create_grouping(self) -> Grouping | None:
        return self.grouping

    def compute_discard_curves(self) -> list[DiscardCurve]:
        from megabench.protocols.quality import collect_listed_pairs, compute_discard_curves

        scored_list = self.scored_list
        genuine_pairs = collect_listed_pairs(
            scored_list.pairs, self.paired_images, scored_list.scores, scored_list.norms, self.options.failed
        )
        return compute_discard_curves(genuine_pairs, self.options, self.threshold)

    def count_pairs_by_group(self, grouping: Grouping, executor: ShardExecutor) -> GroupCounts:
        counts = count_listed_pairs_by_group(
            self.trials, self.is_genuine, grouping, choose_group_far(self.options), self.threshold
        )
        is_attempt = self.is_genuine | np.isfinite(self.trials.score)
        return replace(
            counts,
            accuracies=[_compute_group_accuracies(self, attribute, is_attempt) for attribute in grouping.attributes],
        )


@dataclass
class ScoredPairList:
    pairs: PairList
    scores: Array  # higher is better; -inf where a comparison failed
    source: FeatureSource | None  # None for given scores
    is_positional: bool  # whether only the row order links the scores to the pairs
    norms: Array | None = None  # (pairs, 2): the feature norms
    enrolment: EnrolmentCounts | None = None

    @property
    def is_synthetic(self) -> bool:
        return bool(self.source and self.source.synthetic)


def load_pairs_inputs(options: PairsOptions) -> PairsInputs:
    features = options.features
    _validate_options(features, options)
    checks = InputChecks(options.skip_check)
    scored_list = _read_given_scores(options) if features is None else _score_features(features, options, checks)
    pairs = scored_list.pairs
    if options.label_level is not None:
        if options.labels is not None:
            raise MegabenchError("Both --label-level and --labels are given. Omit one of them.")
        pairs = attach_identities(
            pairs, get_labels_at_level(pairs.keys, options.label_level, pairs.name), "--label-level"
        )
    is_failed = np.isneginf(scored_list.scores)
    _validate_pairs(pairs, is_failed, options)
    is_retained = ~is_failed if options.failed is FailurePolicy.SKIP else np.ones(len(pairs), bool)
    is_miss = is_failed & is_retained & pairs.is_genuine
    fold_indices = _assign_folds(pairs, ~is_failed, options.folds)
    accuracy_grid = _choose_accuracy_grid(scored_list, options)
    _validate_listed_scores(scored_list, options, checks)

    paired_images = list_paired_images(pairs)
    keys = np.array(paired_images.names, object)
    trials = ScoredImagePairs(paired_images.first_indices, paired_images.second_indices, scored_list.scores).take(
        is_retained
    )
    list_digest = compute_digest(
        paired_images.hashes[trials.probe],
        paired_images.hashes[trials.enrolled],
        pairs.is_genuine[is_retained],
        _get_keyless_list_id(pairs, options),
    )
    metadata = RunMetadata(
        command=options.command_name,
        name=choose_model_name(scored_list.source, options) if scored_list.source else _get_matcher_name(options),
        test_set=_choose_test_set_name(scored_list, options.list),
        signature=_create_signature(
            f"{len(trials.score)}-{list_digest[:8]}", scored_list, fold_indices, accuracy_grid, options
        ),
        images=ImageTable(
            keys,
            np.array(paired_images.labels, object),
            paired_images.identity_indices,
            paired_images.hashes,
            pairs.keys is not None,
        ),
        synthetic=scored_list.is_synthetic,
        has_distances=options.distances or options.metric is ScoreMetric.HAMMING,
        candidate_type=CandidateType.IMAGE,
        resampling_unit=ResamplingUnit.IDENTITIES if paired_images.has_identities else ResamplingUnit.PAIRS,
        exclusion_counts={
            "failed_genuine_pairs_counted_as_misses": int(is_miss.sum()),
            "failed_pairs_left_out": int((is_failed & ~is_miss).sum()),
        },
        enrolment=scored_list.enrolment,
        notes=[] if paired_images.has_identities else [UNKNOWN_IDENTITIES_NOTE],
    )
    return PairsInputs(
        options=options,
        metadata=record_checks(metadata, checks),
        trials=trials,
        is_genuine=pairs.is_genuine[is_retained],
        keys=keys,
        fold_indices=None if fold_indices is None else fold_indices[is_retained],
        accuracy_grid=accuracy_grid,
        threshold=None if options.threshold is None else metadata.to_user_scale(options.threshold),
        grouping=group_paired_images(options.attributes, pairs, paired_images, is_retained),
        scored_list=scored_list,
        paired_images=paired_images,
    )


def _get_keyless_list_id(pair_list: PairList, options: PairsOptions) -> str:
    """Return an identifier for a list without keys, because many such lists have the same sequence of labels.

    Return "" if `pair_list` has keys.
    """
    return "" if pair_list.keys else pair_list.digest or (options.test_set or "").casefold()


def _create_signature(
    pairs_field: str,
    scored_list: ScoredPairList,
    fold_indices: Array | None,
    accuracy_grid: AccuracyThresholdGrid | None,
    options: PairsOptions,
) -> Signature:
    fields = {
        "pairs": pairs_field,
        "protocol": "pairs",
        "metric": options.metric if scored_list.source else GIVEN_METRIC,
    }
    if fold_indices is not None:
        fields["folds"] = f"{len(np.unique(fold_indices))}-{compute_digest(fold_indices)[:8]}"
        fields["thresholds"] = ThresholdMode.GRID if accuracy_grid else ThresholdMode.ALL
    return create_signature(
        {**fields, "failed": get_applied_failure_policy(options.failed)}, ["pairs"], scored_list.is_synthetic
    )


def _validate_options(features: DataInput | None, options: PairsOptions) -> None:
    score_files_given = [options.genuine is not None, options.impostor is not None]
    inputs_given = [features is not None, options.scores is not None, any(score_files_given)]
    if inputs_given.count(True) != 1 or any(score_files_given) != all(score_files_given):
        raise MegabenchError("Pass exactly one of: features, --scores FILE, or --genuine FILE with --impostor FILE.")
    if any(score_files_given) and (options.list is not None or options.labels is not None):
        raise MegabenchError("--genuine and --impostor already label the pairs. Omit --list and --labels.")
    if is_distance_metric_requested(options) and features is None:
        raise MegabenchError(f"--metric {options.metric} applies to features. For given distances, use --distances.")
    if options.metric is ScoreMetric.HAMMING and options.thresholds is ThresholdMode.GRID:
        raise MegabenchError("--thresholds grid is undefined for --metric hamming. Use --thresholds all.")
    if features is None:
        options.reject_explicit(("keys", "dim", "ending", "feature_columns"), "given scores")
    if features is not None and options.distances:
        raise MegabenchError("--distances applies to given scores. To compare features by distance, use --metric l2.")


def _score_features(features: DataInput, options: PairsOptions, checks: InputChecks) -> ScoredPairList:
    validate_threshold(options.threshold, options.metric)
    source = open_features(features, "The feature array", options.keys, options)
    pair_features = load_pair_features(source, options.list, options.labels, options.failed)
    feature_block = create_feature_block(pair_features.features)
    has_features = ~pair_features.is_failed
    scores = np.full(len(pair_features.pairs), -np.inf)
    scores[has_features] = score_pairs(
        options.metric,
        feature_block,
        feature_block,
        pair_features.first_rows[has_features],
        pair_features.second_rows[has_features],
    )
    if has_features.any() and has_byte_values(pair_features.features[:SAMPLE_SIZE]):
        pair_rows = pair_features.first_rows[has_features], pair_features.second_rows[has_features]
        validate_encoding(
            checks,
            source.name,
            pair_features.features,
            pair_rows,
            pair_features.pairs.is_genuine[has_features],
            HAMMING_HINT,
        )
    if options.metric is ScoreMetric.L2 and has_features.any():
        checks.warnings += find_norm_warnings([pair_features.features[feature_block.squared_norms > 0]])
    is_keyed = pair_features.pairs.keys is not None and has_stored_keys(source)
    norms = (
        np.sqrt(feature_block.squared_norms)[np.c_[pair_features.first_rows, pair_features.second_rows]]
        if options.quality
        else None
    )
    enrolment = EnrolmentCounts(int(np.count_nonzero(feature_block.squared_norms == 0)), len(pair_features.features))
    return ScoredPairList(
        pair_features.pairs, scores, source, not (is_keyed or is_extracted_by_megabench(source)), norms, enrolment
    )


def _read_given_scores(options: PairsOptions) -> ScoredPairList:
    if options.scores is None:
        pairs, values = read_genuine_and_impostor_scores(options.genuine, options.impostor)
    else:
        pairs, values = read_scores(options.scores, options.list, options.labels, options.label_level)
    scores = -values if options.distances else values
    if len(infinite_indices := np.flatnonzero(np.isposinf(scores))):
        raise MegabenchError(
            f"The score of {pairs.describe_pair(infinite_indices[0])} is infinite. Scores must be finite."
        )
    return ScoredPairList(pairs, np.where(np.isnan(scores), -np.inf, scores), None, pairs.is_positional)


def _validate_pairs(pairs: PairList, is_failed: Array, options: PairsOptions) -> None:
    if len(pairs) > MAX_PAIRS:
        raise create_pair_limit_error(pairs.name)
    if is_failed.any() and options.failed is FailurePolicy.STOP:
        pair_names = format_list(
            map(pairs.describe_pair, np.flatnonzero(is_failed)[:3].tolist()), int(is_failed.sum()), 3
        )
        raise MegabenchError(
            f"{pairs.name}: {is_failed.sum():,} of its pairs have no score, or NaN: {pair_names}. Score them again; or "
            "--failed skip omits them, and --failed miss counts the genuine ones as failures."
        )
    for pair_type, is_of_type in (("genuine", pairs.is_genuine), ("impostor", ~pairs.is_genuine)):
        if not (is_of_type & ~is_failed).any():
            raise MegabenchError(f"{pairs.name} has no {pair_type} pair with a score. A list needs both pair types.")


def _assign_folds(pairs: PairList, has_score: Array, requested_count: int | None) -> Array | None:
    """Return each pair's fold index, or None if fewer than two folds have scores. Failed pairs keep their folds."""
    listed_fold_count = 0 if pairs.fold_indices is None else len(np.unique(pairs.fold_indices))
    fold_count = requested_count or listed_fold_count or DEFAULT_FOLD_COUNT
    if fold_count > MAX_FOLD_COUNT:
        raise MegabenchError(
            f"{pairs.name} has {fold_count:,} folds; the limit is {MAX_FOLD_COUNT}. Check its fold column."
        )
    if fold_count > len(pairs):
        if requested_count:
            raise MegabenchError(f"{pairs.name} has {len(pairs):,} pairs, too few for --folds {requested_count}.")
        return None
    fold_indices = (
        pairs.fold_indices
        if pairs.fold_indices is not None and fold_count == listed_fold_count
        else assign_consecutive_folds(pairs.is_genuine, fold_count)
    )
    return fold_indices if len(np.unique(fold_indices[has_score])) > 1 else None


def _choose_accuracy_grid(scored_list: ScoredPairList, options: PairsOptions) -> AccuracyThresholdGrid | None:
    """Return InsightFace's threshold grid, or None to try every score.

    The grid applies to the cosines or the squared distances of unit vectors.
    """
    has_cosine_features = scored_list.source is not None and options.metric is ScoreMetric.COSINE
    if options.thresholds is ThresholdMode.ALL or (options.thresholds is None and not has_cosine_features):
        return None
    are_distances = options.distances or (scored_list.source is not None and options.metric is ScoreMetric.L2)
    scores = scored_list.scores[np.isfinite(scored_list.scores)]
    cosines = 1 + scores / 2 if are_distances else scores
    if np.abs(cosines).max() > 1 + COSINE_TOLERANCE:
        raise MegabenchError(
            "--thresholds grid is for cosines, or squared distances from 0 to 4, and these scores are out of range. "
            "Use --thresholds all."
        )
    return (
        AccuracyThresholdGrid.create_for_negated_distances()
        if are_distances
        else AccuracyThresholdGrid.create_for_cosines()
    )


def _validate_listed_scores(scored_list: ScoredPairList, options: PairsOptions, checks: InputChecks) -> None:
    has_score = np.isfinite(scored_list.scores)
    is_genuine = scored_list.pairs.is_genuine
    separation = measure_separation(
        scored_list.scores[has_score & is_genuine], scored_list.scores[has_score & ~is_genuine]
    )
    row_order_hint = "the rows are in the list's order"
    distance_hint = "these are distances, as --distances says" if options.distances else "these are not --distances"
    hint = row_order_hint if scored_list.source else distance_hint
    name = scored_list.source.name if scored_list.source else scored_list.pairs.name
    sign_hint = f"1 stands for a genuine pair, and that {hint}"
    validate_scores(
        checks,
        name,
        separation,
        sign_hint,
        row_order_hint if scored_list.is_positional else hint,
        scored_list.is_positional,
    )


def _get_matcher_name(options: PairsOptions) -> str:
    """Return --name, or else the column of --scores FILE:COLUMN, or else the file's stem, or else "matcher"."""
    if options.name or not isinstance(raw_value := options.scores, Path):
        return options.name or "matcher"
    return raw_value.name.partition(":")[2] or raw_value.stem


def _choose_test_set_name(scored_list: ScoredPairList, raw_list: DataInput | None) -> str:
    """Return the test set's name, such as lfw/pairs, cfp_fp or cfp/Protocol."""
    if not isinstance(raw_list, Path):
        stored_list_name = scored_list.source.metadata.attributes.get("pairs_name") if scored_list.source else None
        return stored_list_name or f"{len(scored_list.pairs)} pairs"
    *directories, _ = Path(os.path.abspath(raw_list)).parts
    name_parts = [raw_list.stem]
    while name_parts[0].lower() in GENERIC_LIST_STEMS and len(directories) > 1:
        name_parts.insert(0, directories.pop())
    return "/".join(name_parts)


def _compute_group_accuracies(inputs: PairsInputs, attribute: Attribute, is_attempt: Array) -> dict[str, Accuracy]:
    """Return each group's fold accuracy. As for RFW, a group's pairs are a separate list with its own thresholds.

    They keep their folds if the group has pairs in every fold. Otherwise, as in concatenated lists, the folds are
    reassigned.
    """
    if inputs.fold_indices is None:
        return {}
    fold_count = len(np.unique(inputs.fold_indices))
    first_group_indices, second_group_indices = attribute.group_indices.reshape(-1, 2).T
    accuracies = {}
    for group_index, group_name in enumerate(attribute.group_names):
        pair_indices = np.flatnonzero((first_group_indices == group_index) & (second_group_indices == group_index))
        fold_indices = inputs.fold_indices[pair_indices]
        if len(np.unique(fold_indices)) < fold_count:
            fold_indices = assign_consecutive_folds(inputs.is_genuine[pair_indices], fold_count)
        fold_indices, pair_indices = fold_indices[is_attempt[pair_indices]], pair_indices[is_attempt[pair_indices]]
        is_genuine = inputs.is_genuine[pair_indices]
        if len(np.unique(fold_indices)) == fold_count and is_genuine.any() and not is_genuine.all():
            accuracies[group_name] = compute_fold_accuracy(
                inputs.trials.take(pair_indices), is_genuine, fold_indices, inputs.accuracy_grid
            )
    return accuracies
