"""IJB-B and IJB-C, in which each template's images are pooled into one vector.

1:1 is verification on the listed pairs of templates. In 1:N, every probe template searches each gallery separately. The
search is mated in the gallery that has its subject, and non-mated in the other.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from decimal import Decimal
from pathlib import Path

import numpy as np

from megabench.arrays import Array, apply_splitmix64, compute_digest
from megabench.datasets.check_statistics import (
    FeatureSample,
    Separation,
    measure_matrix_separation,
    measure_separation,
    sample_by_identity,
)
from megabench.datasets.checks import InputChecks
from megabench.datasets.ijb import (
    IjbFeatureOptions,
    IjbMetadata,
    TemplatePairs,
    open_ijb_image_features,
    read_ijb_metadata,
    read_saved_scores,
    read_template_pairs,
    validate_saved_score_order,
)
from megabench.datasets.labelled import LabelledDataset, has_stored_keys, is_extracted_by_megabench
from megabench.datasets.pairs.identities import compute_component_roots
from megabench.datasets.templates import PoolingConfig, pool_templates
from megabench.errors import MegabenchError
from megabench.features import DataInput
from megabench.io.sources import FeatureSource, ImageSelection
from megabench.metrics.curves import compute_listed_curve
from megabench.metrics.ranks import ScoredImagePairs
from megabench.options import Names, Numbers, Option, Panel
from megabench.options.groups import (
    FailurePolicy,
    OpenSetOptions,
    ProtocolOptions,
    RankOptions,
    RatesOption,
    ScoreMetric,
    ThreadOptions,
    VerificationOptions,
)
from megabench.options.parsers import DATA, PATH, RANKS, RATES, Choice, create_enum_parser, create_list_parser
from megabench.protocols.partitions import Partition
from megabench.protocols.runner import DatasetInputs, Inputs, create_signature, run_protocol
from megabench.protocols.search import create_search_evaluation
from megabench.protocols.validation import (
    record_checks,
    validate_sample_encoding,
    validate_sample_separation,
    validate_scores,
)
from megabench.registry import Category, register_command
from megabench.results.evaluation import CandidateType, EnrolmentCounts, Evaluation, ImageTable, RunMetadata
from megabench.results.result import Result
from megabench.results.writer import choose_model_name
from megabench.scoring.counter import ImpostorCounter
from megabench.scoring.executor import ShardExecutor
from megabench.scoring.listed_pairs import ListedPairScorer
from megabench.scoring.pairwise import FeatureScorer, score_best_mates
from megabench.scoring.requests import CandidateMode, CountRequest, Enrolment

TEST_SET_BY_IMAGE_COUNT = {227_630: "IJB-B", 469_375: "IJB-C"}
SAMPLED_PAIR_COUNT = 4096  # of genuine pairs, and of impostor pairs
CONSTANT_NORM_TOLERANCE = 0.01  # relative; larger than the rounding error of float16 or int8
_CONSTANT_NORM_MESSAGE = (
    "The rows of {} are normalised, so there is no norm for --weights norm to use. To weight by norm, pass features "
    "that are not normalised."
)
_UNPACK_HINT = "Pooling requires one value for each bit: pass `numpy.unpackbits(features, axis=1) - 0.5`."
FLIPPED_FEATURES_NOTE = "Each image's features and its mirror's were added."
NEAREST_FAR_NOTE = "Each TAR is read at the nearest FAR, which may be above the stated one: see the false accepts."
INFERRED_SUBJECTS_NOTE = (
    "The lists give no subject for some templates, so intervals resample the people that the genuine pairs link."
)
ALL_MATED_NOTE = (
    "{} has every probe's subject, so its non-mated searches are the probes again, each without its subject."
)

IJB_FARS = tuple(Decimal(f"1e-{power}") for power in range(6, 0, -1))
IJB_FPIRS = IJB_FARS[-3:]


class PoolingWeight(Choice):
    NORM = "norm"
    DETECTOR = "detector"
    NONE = "none"


class ReadOffMode(Choice):
    BUDGET = "budget"
    NEAREST = "nearest"


# fmt: off
class IjbOptions(ProtocolOptions, IjbFeatureOptions, RankOptions, VerificationOptions, OpenSetOptions, ThreadOptions):
    meta_dir: Option[Path, str | Path] = Option(PATH, Panel.INPUTS,
        "InsightFace's meta directory.", kw_only=False, is_argument=True)
    features: Option[DataInput] = Option(DATA, Panel.INPUTS,
        "A row for each image; or a saved score for each pair, which gives 1:1 only.", kw_only=False, is_argument=True)
    weights: Option[tuple[PoolingWeight, ...], Names] = Option(
        create_list_parser(create_enum_parser(PoolingWeight)), Panel.CONVENTIONS,
        "What weighs a row in its template: its norm, its detector score, both, or none.",
        default=(PoolingWeight.NORM, PoolingWeight.DETECTOR))
    read_off: Option[ReadOffMode, str] = Option(create_enum_parser(ReadOffMode), Panel.CONVENTIONS,
        "Give the best TAR within each FAR; or, as the IJB scripts do, the one at the nearest FAR, which may be above.",
        default=ReadOffMode.BUDGET)
    ranks: Option[tuple[int, ...] | None, Numbers | None] = Option(RANKS, Panel.METRICS,
        "Ranks to report.", default=(1, 5, 10))
    far: RatesOption = Option(RATES, Panel.METRICS, "False accept rates to report.", default=IJB_FARS)
    fpir: Option[tuple[Decimal, ...], Numbers] = Option(RATES, Panel.METRICS,
        "Open-set false alarm rates to report.", default=IJB_FPIRS)

    def find_default_landmarks(self) -> Path | None:
        from megabench.extraction.landmarks import find_ijb_landmarks

        return find_ijb_landmarks(self.meta_dir)
# fmt: on


@register_command(
    IjbOptions,
    category=Category.BENCHMARKS,
    primary_metrics=("tar@1e-5", "tar@1e-4"),
    example="IJBC/meta features.npy",
    common_options="--weights --far --model --name --out --json",
)
def ijb(options: IjbOptions) -> Result:
    """IJB-B or IJB-C, from InsightFace's meta directory: pooling, 1:1 verification and 1:N search.

    Returns: A `Result` with an evaluation for the pairs, and one for each gallery.

    >>> "tar@0.1" in megabench.ijb("IJBC/meta", "features.npy").figures()
    True
    """
    return run_protocol(options, load_ijb_inputs, evaluate_ijb)


def evaluate_ijb(inputs: TemplateInputs | SavedScoreInputs, executor: ShardExecutor) -> Iterator[Evaluation]:
    """Yield an evaluation for the pairs, and one for each gallery."""
    if isinstance(inputs, SavedScoreInputs):
        yield _evaluate_one_to_one(inputs.genuine_pairs, inputs.impostor_pairs, inputs.keys, inputs.options)
        return
    # The searches run first, because they also score most listed pairs.
    search_evaluations = list(_evaluate_searches(inputs, inputs.create_counter(executor)))
    if inputs.genuine_pairs:
        impostor_pairs = ScoredImagePairs(*inputs.pair_scorer.collect_scores(executor.workers))
        yield _evaluate_one_to_one(
            inputs.genuine_pairs, impostor_pairs, np.array(inputs.images.names, object), inputs.options
        )
    yield from search_evaluations


def _evaluate_one_to_one(
    genuine_pairs: ScoredImagePairs, impostor_pairs: ScoredImagePairs, keys: Array, options: IjbOptions
) -> Evaluation:
    nearest_read_off_fars = (options.far or ()) if options.read_off is ReadOffMode.NEAREST else ()
    return Evaluation(
        verification=compute_listed_curve(genuine_pairs, impostor_pairs, keys, options.threshold, nearest_read_off_fars)
    )


def _evaluate_searches(inputs: TemplateInputs, counter: ImpostorCounter) -> Iterator[Evaluation]:
    templates = inputs.images
    galleries = inputs.galleries
    if not galleries:
        return
    trials_by_gallery = score_best_mates(
        templates, inputs.pair_scorer, [(gallery.probe_mask, gallery.enrolled_mask) for gallery in galleries]
    )
    requests = [
        (
            CountRequest(gallery.probe_mask, trials, threshold=inputs.options.threshold),
            Enrolment(gallery.enrolled_mask, CandidateMode.IMAGES),
        )
        for gallery, trials in zip(galleries, trials_by_gallery, strict=True)
    ]
    for gallery, result in zip(galleries, counter.count_enrolled(requests), strict=True):
        yield create_search_evaluation(templates, gallery, result)


@dataclass(kw_only=True)
class TemplateInputs(DatasetInputs):
    """The inputs from features. Each row of `images` is a pooled template."""

    options: IjbOptions
    metadata: RunMetadata
    listed_pair_scorer: ListedPairScorer  # records the scores of the listed impostor pairs
    genuine_pairs: ScoredImagePairs | None  # None without a list of pairs
    galleries: list[Partition]

    @property
    def pair_scorer(self) -> ListedPairScorer:
        return self.listed_pair_scorer

    compute_discard_curves = Inputs.compute_discard_curves  # rejects --quality: the rows are templates

    def create_metadata(self) -> RunMetadata:
        return self.metadata


@dataclass(kw_only=True)
class SavedScoreInputs(Inputs):
    options: IjbOptions
    metadata: RunMetadata
    genuine_pairs: ScoredImagePairs
    impostor_pairs: ScoredImagePairs
    keys: Array

    def create_metadata(self) -> RunMetadata:
        return self.metadata

    def get_digest_inputs(self) -> list[object]:
        return [self.genuine_pairs.score, self.impostor_pairs.score]


def load_ijb_inputs(options: IjbOptions) -> TemplateInputs | SavedScoreInputs:
    ijb_metadata = read_ijb_metadata(options.meta_dir)
    if options.label_level is not None:
        raise MegabenchError("--label-level does not apply to ijb, whose lists give the identities. Omit it.")
    scores = read_saved_scores(options.features)
    return (
        _load_templates(ijb_metadata, options) if scores is None else _load_saved_scores(ijb_metadata, scores, options)
    )


def _load_templates(ijb_metadata: IjbMetadata, options: IjbOptions) -> TemplateInputs:
    weight_types = _resolve_weight_types(options)
    source, images, has_flipped_features = open_ijb_image_features(options.features, ijb_metadata, options)
    row_weights = (
        ijb_metadata.read_detector_scores() if PoolingWeight.DETECTOR in weight_types else np.ones(len(images))
    )
    pairs = read_template_pairs(ijb_metadata)
    templates, notes = _create_template_dataset(ijb_metadata, pairs)
    pooling = PoolingConfig(
        templates.names,
        ijb_metadata.template_indices,
        ijb_metadata.media_ids,
        row_weights,
        PoolingWeight.NORM in weight_types,
        has_flipped_features,
    )
    templates.features, skipped_count = pool_templates(images, pooling, options)

    galleries = _create_gallery_partitions(ijb_metadata, templates)
    checks = InputChecks(options.skip_check)
    row_sample = _sample_rows(images, templates.identity[ijb_metadata.template_indices])
    has_valid_encoding = validate_sample_encoding(checks, row_sample, _UNPACK_HINT)
    if PoolingWeight.NORM in weight_types and _has_constant_norm(row_sample.features, has_flipped_features):
        # With the default weights, normalised features are a valid input.
        has_default_weights = tuple(weight_types) == IjbOptions.weights
        (notes if has_default_weights else checks.warnings).append(_CONSTANT_NORM_MESSAGE.format(source.name))
    is_positional = has_valid_encoding and not (has_stored_keys(source) or is_extracted_by_megabench(source))
    template_sample = FeatureSample.draw(source.name, templates.features, templates.identity)
    separation = _measure_template_separation(templates, pairs, galleries)
    validate_sample_separation(
        checks, template_sample, separation, "the rows are in the image list's order", is_positional
    )
    notes += [FLIPPED_FEATURES_NOTE] if has_flipped_features else []
    notes += [
        ALL_MATED_NOTE.format(gallery.name)
        for gallery in galleries
        if gallery.find_mated_probes(templates)[gallery.probe_mask].all()
    ]
    conventions = {"weights": "+".join(weight_types)}
    if skipped_count or source.skipped_count:
        conventions["failed"] = FailurePolicy.SKIP
    metadata = replace(
        _create_run_metadata(ijb_metadata, pairs, templates, source, options, conventions, notes),
        exclusion_counts={"failed_images_skipped": skipped_count},
        enrolment=EnrolmentCounts(skipped_count, len(images)),
    )

    feature_scorer = FeatureScorer.from_arrays(ScoreMetric.COSINE, templates.features)
    enrolled_rows, probe_rows, is_genuine = pairs or TemplatePairs(
        np.empty(0, np.int32), np.empty(0, np.int32), np.empty(0, bool)
    )
    genuine_rows = probe_rows[is_genuine], enrolled_rows[is_genuine]
    return TemplateInputs(
        options=options,
        images=templates,
        checks=checks,
        metadata=record_checks(metadata, checks),
        listed_pair_scorer=ListedPairScorer(feature_scorer, probe_rows, enrolled_rows, ~is_genuine),
        genuine_pairs=ScoredImagePairs(*genuine_rows, feature_scorer.score_pairs(*genuine_rows)) if pairs else None,
        galleries=galleries,
    )


def _load_saved_scores(ijb_metadata: IjbMetadata, scores: Array, options: IjbOptions) -> SavedScoreInputs:
    options.reject_explicit(("weights", "mirror", "keys", "feature_columns", "ranks", "fpir"), "saved scores")
    source = FeatureSource(options.features if isinstance(options.features, Path) else "The array of scores")
    pairs = read_template_pairs(ijb_metadata)
    if pairs is None or len(scores) != len(pairs.is_genuine):
        raise MegabenchError(
            f"{source.name} has {len(scores):,} scores, and {ijb_metadata.directory} lists "
            f"{len(pairs.is_genuine) if pairs else 0:,} pairs. Give a score for each pair, in the list's order; or "
            "features, with a row for each image."
        )
    validate_saved_score_order(options.features, ijb_metadata, pairs)
    if scores.dtype.kind not in "fiu" or not np.isfinite(scores).all():
        raise MegabenchError(f"{source.name} has NaN, infinite or non-numeric scores. Each pair needs a finite score.")
    scored_pairs = ScoredImagePairs(pairs.probe_indices, pairs.enrolled_indices, scores.astype(np.float64, copy=False))
    genuine_pairs = scored_pairs.take(pairs.is_genuine)
    impostor_pairs = scored_pairs.take(~pairs.is_genuine)
    checks = InputChecks(options.skip_check)
    separation = measure_separation(genuine_pairs.score, impostor_pairs.score)
    sign_hint = "higher is better; negate distances"
    validate_scores(checks, source.name, separation, sign_hint, "the scores are in the list's order", True)
    templates, notes = _create_template_dataset(ijb_metadata, pairs)
    metadata = _create_run_metadata(ijb_metadata, pairs, templates, source, options, {"weights": "given"}, notes)
    metadata = record_checks(metadata, checks)
    return SavedScoreInputs(
        options=options,
        metadata=metadata,
        genuine_pairs=genuine_pairs,
        impostor_pairs=impostor_pairs,
        keys=np.array(templates.names, object),
    )


def _sample_rows(images: ImageSelection, identity: Array) -> FeatureSample:
    """Return a sample of the rows before pooling. Failed rows are all zeros."""
    rows = sample_by_identity(identity)
    return FeatureSample(images.name, images.read(rows)[0], identity[rows], rows)


def _has_constant_norm(features: Array, has_flipped_features: bool) -> bool:
    """Return whether all non-zero norms are nearly equal.

    If `has_flipped_features`, each half of a row is a feature.
    """
    norms = np.linalg.norm(features.reshape(len(features) * (1 + has_flipped_features), -1).astype(np.float64), axis=1)
    norms = norms[norms > 0]
    return len(norms) > 1 and bool(np.ptp(norms) <= CONSTANT_NORM_TOLERANCE * norms.max())


def _measure_template_separation(
    templates: LabelledDataset, pairs: TemplatePairs | None, galleries: list[Partition]
) -> Separation:
    """Measure the separation on a sample of the pairs that the protocol scores.

    Arbitrary genuine pairs are often adjacent rows. Those stay adjacent in misordered features, so they would still
    score high and hide the error.
    """
    features, identity = templates.features, templates.identity
    if pairs is None:
        probe_sample = FeatureSample.draw("probes", features, identity, galleries[0].probe_mask)
        is_mate = np.isin(identity, probe_sample.identity) & np.any(
            [gallery.enrolled_mask for gallery in galleries], axis=0
        )
        scores = probe_sample.features @ features[is_mate].T
        return measure_matrix_separation(scores, probe_sample.identity, identity[is_mate], np.ones(scores.shape, bool))
    genuine_indices = np.flatnonzero(pairs.is_genuine)
    strided_indices = np.arange(0, len(pairs.is_genuine), 1 + len(pairs.is_genuine) // SAMPLED_PAIR_COUNT)
    sampled_indices = (
        genuine_indices[:: 1 + len(genuine_indices) // SAMPLED_PAIR_COUNT],
        strided_indices[~pairs.is_genuine[strided_indices]],
    )
    genuine_scores, impostor_scores = (
        np.vecdot(features[pairs.enrolled_indices[indices]], features[pairs.probe_indices[indices]])
        for indices in sampled_indices
    )
    return measure_separation(genuine_scores, impostor_scores)


def _resolve_weight_types(options: IjbOptions) -> list[PoolingWeight]:
    if options.failed is FailurePolicy.MISS:
        raise MegabenchError(
            "--failed miss does not apply to ijb, which pools each template's usable images. Use --failed skip."
        )
    if PoolingWeight.NONE in options.weights and len(options.weights) > 1:
        raise MegabenchError("--weights none cannot be combined with norm or detector.")
    return [weight_type for weight_type in PoolingWeight if weight_type in options.weights]


def _create_template_dataset(
    ijb_metadata: IjbMetadata, pairs: TemplatePairs | None
) -> tuple[LabelledDataset, list[str]]:
    """Return the templates without their features, and a note if their subjects had to be inferred."""
    template_count = len(ijb_metadata.template_ids)
    names = [f"template {template_id}" for template_id in ijb_metadata.template_ids.tolist()]
    subjects: list[str | None] = [None] * template_count
    for template_list in filter(None, (ijb_metadata.probes, *ijb_metadata.galleries.values())):
        template_indices = ijb_metadata.find_template_indices(template_list.template_ids, template_list.path)
        for index, subject in zip(template_indices.tolist(), template_list.subject_ids.tolist(), strict=True):
            subjects[index] = str(subject)
    labels = [subject or name for subject, name in zip(subjects, names, strict=True)]
    notes = []
    if pairs and None in subjects:
        components = compute_component_roots(
            template_count, pairs.enrolled_indices[pairs.is_genuine], pairs.probe_indices[pairs.is_genuine]
        )
        subject_by_component = {
            component: subject for component, subject in zip(components, subjects, strict=True) if subject
        }
        labels = [
            subject or subject_by_component.get(component, names[component])
            for subject, component in zip(subjects, components, strict=True)
        ]
        notes.append(INFERRED_SUBJECTS_NOTE)
    templates = LabelledDataset(
        features=np.empty((template_count, 0)),
        enrolled_features=None,
        names=names,
        hashes=apply_splitmix64(ijb_metadata.template_ids),
        labels=labels,
        is_failed=np.zeros(template_count, bool),
        positions=np.arange(template_count),
    )
    return templates, notes


def _create_gallery_partitions(ijb_metadata: IjbMetadata, templates: LabelledDataset) -> list[Partition]:
    if ijb_metadata.probes is None:
        return []
    is_probe = np.isin(ijb_metadata.template_ids, ijb_metadata.probes.template_ids)
    galleries = [
        Partition(name, np.isin(ijb_metadata.template_ids, template_list.template_ids), is_probe)
        for name, template_list in ijb_metadata.galleries.items()
    ]
    for gallery in galleries:
        gallery.validate(templates)
    return galleries


def _create_run_metadata(
    ijb_metadata: IjbMetadata,
    pairs: TemplatePairs | None,
    templates: LabelledDataset,
    source: FeatureSource,
    options: IjbOptions,
    conventions: dict[str, str],
    notes: list[str],
) -> RunMetadata:
    template_ids_by_gallery = [gallery.template_ids for gallery in ijb_metadata.galleries.values()]
    probe_template_ids = ijb_metadata.probes.template_ids if ijb_metadata.probes else None
    list_digest = compute_digest(
        ijb_metadata.template_ids,
        ijb_metadata.template_indices,
        ijb_metadata.media_ids,
        templates.identity,
        probe_template_ids,
        *template_ids_by_gallery,
    )
    test_set_fields = {
        "templates": f"{len(ijb_metadata.template_ids)}-{list_digest[:8]}",
        "pairs": f"{len(pairs.is_genuine)}-{compute_digest(*pairs)[:8]}" if pairs else "none",
    }
    fields = test_set_fields | {"protocol": "ijb"} | conventions | {"read-off": options.read_off}
    image_table = ImageTable.from_dataset(templates)
    image_table.enrolled_only_count = len(
        {template for gallery in template_ids_by_gallery for template in gallery.tolist()}
    )
    return RunMetadata(
        command=options.command_name,
        name=choose_model_name(source, options),
        test_set=TEST_SET_BY_IMAGE_COUNT.get(
            len(ijb_metadata.image_names), f"{len(ijb_metadata.template_ids):,} templates"
        ),
        signature=create_signature(fields, test_set_fields, source.synthetic),
        images=image_table,
        synthetic=source.synthetic,
        candidate_type=CandidateType.IMAGE,
        notes=[*notes, NEAREST_FAR_NOTE] if options.read_off is ReadOffMode.NEAREST else notes,
    )
