"""1:N search: labelled probes against labelled enrolled images and any distractors.

An enrolled identity's score is that of its best image, and each distractor is a separate identity. A probe is mated if
its identity is enrolled, and its rank is 1 + the number of other identities that score at or above its own. With
--templates single, it is 1 + the number of other identities' images that score at or above the best mate. The probes
that are not mated are the open set's non-mated searches. If there are none, each probe is also searched without its own
identity.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cached_property
from typing import Any

import numpy as np

from megabench.arrays import Array, apply_splitmix64
from megabench.datasets.check_statistics import FeatureSample
from megabench.datasets.checks import InputChecks
from megabench.datasets.key_checks import check_enrolled_keys
from megabench.datasets.labelled import (
    LabelledDataset,
    LabelledList,
    compute_identity_partition_digest,
    create_labelled_list,
    load_labelled_dataset,
)
from megabench.datasets.noise import NoiseLists, NoiseTarget
from megabench.errors import MegabenchError
from megabench.io.sources import FeatureSource
from megabench.metrics.curves import compute_open_set_curve
from megabench.metrics.ranks import NonMatedSearches
from megabench.options import Names, Option, Panel
from megabench.options.groups import (
    AttributeOptions,
    CheckName,
    ClusterOptions,
    CurveOptions,
    DataOption,
    EngineOptions,
    GalleryOptions,
    OpenSetOptions,
    PathOption,
    ProbeOptions,
    ProtocolOptions,
    RankOptions,
    RatesOption,
    TemplateMode,
    TemplateOptions,
    TieRule,
    VerificationOptions,
)
from megabench.options.parsers import DATA, PATH, RATES, Parser
from megabench.protocols.galleries import (
    GalleryInputs,
    load_noise_lists,
    open_galleries,
    open_gallery_source,
    validate_compatible_features,
)
from megabench.protocols.megaface import validate_probe_count
from megabench.protocols.partitions import Partition
from megabench.protocols.runner import (
    DEFAULT_CURVE_LIMITS,
    DatasetInputs,
    choose_curve_limits,
    count_enrolment_failures,
    create_signature,
    find_noise_warnings,
    get_applied_failure_policy,
    open_features,
    run_protocol,
)
from megabench.protocols.validation import (
    GalleryValidator,
    record_checks,
    validate_crop_alignment,
    validate_search_sets,
)
from megabench.registry import Category, register_command
from megabench.results.evaluation import CandidateType, Evaluation, GallerySize, ImageTable, RunMetadata, Signature
from megabench.results.result import Result
from megabench.results.writer import choose_model_name
from megabench.scoring.executor import ShardExecutor
from megabench.scoring.pairwise import FeatureScorer, score_all_mates, score_best_mates, validate_genuine_pair_count
from megabench.scoring.requests import CandidateMode, CountRequest, CountResult, CurveLimits, Enrolment
from megabench.tuning import get_tuning

# At a higher FAR, most searches of a large gallery return a false positive.
SEARCH_CURVE_LIMITS = replace(DEFAULT_CURVE_LIMITS, max_far=Decimal("1e-5"))

ALL_MATED_NOTE = (
    "Every probe's identity is enrolled, so the non-mated searches are the probes again, each without its own identity."
)

_INDEX_PARAMETER_PATTERN = re.compile(r"[\s,;:]+(\w+)\s*=\s*(\d[\d.]*(?:[eE][-+]?\d+)?)")


def split_index_name(index_name: str) -> tuple[str, list[str]]:
    """Split a name such as IVF1024,PQ64,nprobe=8 into its factory string and its parameters."""
    return "".join(_INDEX_PARAMETER_PATTERN.sub("", index_name).split()), list(
        map("=".join, _INDEX_PARAMETER_PATTERN.findall(index_name))
    )


def _parse_indexes(value: Any) -> tuple[str, ...]:
    """Return the normalised index names. A name contains commas, so several names must be passed as a list."""
    index_specs = [split_index_name(name) for name in ([value] if isinstance(value, str) else value)]
    if any(not factory_string or "=" in factory_string for factory_string, _ in index_specs):
        raise ValueError
    return tuple(dict.fromkeys(",".join([factory_string, *parameters]) for factory_string, parameters in index_specs))


INDEX_NAMES = Parser(
    _parse_indexes, "a FAISS factory string and then any parameters, as in IVF1024,PQ64,nprobe=8", "FACTORY"
)


# fmt: off
class _EnrolledOptions(ProbeOptions):
    enrolled: DataOption = Option(DATA, Panel.INPUTS,
        "Features (k, d) of the labelled images that the probes search.", default=None, kw_only=False)
    enrolled_labels: DataOption = Option(DATA, Panel.INPUTS,
        "Their identities. Default: the file's labels, the list's ids, or each key's directory.",
        default=None, kw_only=False)
    enrolled_keys: DataOption = Option(DATA, Panel.INPUTS, "Keys for an enrolled array that has none.", default=None)
    enrolled_list: PathOption = Option(PATH, Panel.INPUTS, "Enroll only the images in this list.", default=None)


class SearchOptions(
    ProtocolOptions, TemplateOptions, RankOptions, VerificationOptions, OpenSetOptions, AttributeOptions, CurveOptions,
    EngineOptions, ClusterOptions, GalleryOptions, _EnrolledOptions,
):
    far: RatesOption = Option(RATES, Panel.METRICS,
        "False accept rates to report. Default: 1e-8 to 1e-5 by tens, and to 0.1 on complete curves.", default=None)
    index: Option[tuple[str, ...], Names] = Option(INDEX_NAMES, Panel.METRICS,
        "Also search through this FAISS index, such as SQ8 or IVF1024,PQ64,nprobe=8; repeatable. Default: none.",
        default=(), is_repeatable=True)
# fmt: on


@register_command(
    SearchOptions,
    category=Category.BENCHMARKS,
    primary_metrics=("rank@1", "rank@5"),
    example="--probes probes.npz --enrolled enrolled.npz --gallery others.npz",
    common_options="--probes --enrolled --gallery --index --model --detector --name --out --json",
)
def search(options: SearchOptions) -> Result:
    """1:N search of labelled probes among labelled enrolled images and any distractors, closed and open set.

    Returns: A `Result` with an evaluation for each gallery size, or one without a gallery.

    >>> "rank@1" in megabench.search(probes[::2], labels[::2], probes[1::2], labels[1::2], gallery).figures()
    True
    """
    return run_protocol(options, load_search_inputs, _evaluate_with_indexes if options.index else evaluate_search)


def _evaluate_with_indexes(inputs: SearchInputs, executor: ShardExecutor) -> Iterator[Evaluation]:
    from megabench.protocols.index_search import IndexedVectors, add_index_searches  # imports FAISS

    vectors = IndexedVectors(inputs.images, inputs.pair_scorer, inputs.partition, inputs.distractors, inputs.options)
    index_specs = list(map(split_index_name, inputs.options.index))
    return add_index_searches(evaluate_search(inputs, executor), vectors, index_specs)


def evaluate_search(inputs: SearchInputs, executor: ShardExecutor) -> Iterator[Evaluation]:
    """Yield an evaluation for each gallery of distractors, or one for the enrolled images alone."""
    counter = inputs.create_counter(executor)
    images = inputs.images
    options = inputs.options
    partition = inputs.partition
    is_usable = ~images.is_failed

    [best_mate_trials] = score_best_mates(images, inputs.pair_scorer, [(partition.probe_mask, partition.enrolled_mask)])
    if options.templates is TemplateMode.MULTI:
        roc_trials = best_mate_trials
        candidate_mode = CandidateMode.IDENTITIES
    else:
        roc_trials = score_all_mates(images, inputs.pair_scorer, partition.probe_mask, partition.enrolled_mask)
        candidate_mode = CandidateMode.IMAGES
    request = CountRequest(
        partition.probe_mask & is_usable,
        rank_trials=best_mate_trials,
        roc_trials=roc_trials,
        threshold=inputs.threshold,
    )

    limits = choose_curve_limits(options, SEARCH_CURVE_LIMITS)
    enrolment = Enrolment(partition.enrolled_mask & is_usable, candidate_mode)
    [enrolled_count_result] = counter.count_enrolled(
        [(request, enrolment)], _choose_enrolled_limits(inputs, enrolment, limits)
    )
    if inputs.distractors is None:
        yield create_search_evaluation(images, partition, enrolled_count_result)
        return
    for gallery, distractor_count, result in counter.count_galleries(
        request, inputs.distractors, limits, enrolled_count_result
    ):
        gallery_size = GallerySize(gallery.requested_size, distractor_count, gallery.set_number)
        yield replace(create_search_evaluation(images, partition, result), gallery=gallery_size, digest=gallery.digest)


def _choose_enrolled_limits(
    inputs: SearchInputs, enrolment: Enrolment, limits: CurveLimits | None
) -> CurveLimits | None:
    """Return the curve limits for counting the enrolled images, or None for complete curves.

    `limits.max_far` is scaled up, because all the false accepts that it allows with the largest gallery may be enrolled
    images.
    """
    if limits is None or np.count_nonzero(enrolment.image_mask) <= get_tuning().max_full_curve_set_size:
        return None
    if inputs.distractors is None:
        return limits
    candidate_counts = np.bincount(inputs.images.identity[enrolment.image_mask])
    if enrolment.mode is CandidateMode.IDENTITIES:
        candidate_counts = np.minimum(candidate_counts, 1)
    min_impostor_count = max(1, int(candidate_counts.sum() - candidate_counts.max()))  # of any probe
    far_multiplier = 1 + Decimal(len(inputs.distractors.galleries[-1].images)) / min_impostor_count
    return replace(limits, max_far=min(limits.max_far * far_multiplier, Decimal(1)))


def create_search_evaluation(images: LabelledDataset, partition: Partition, count_result: CountResult) -> Evaluation:
    """Return the ranks and the open set of a search, and its ROC if that was requested."""
    request = count_result.request
    is_mated = partition.find_mated_probes(images)
    evaluation = Evaluation(partition=partition.compute_size(images), digest=partition.compute_digest(images.hashes))
    evaluation.ranking = count_result.compute_ranking(int(count_result.impostor_counts[is_mated].max()))
    evaluation.trend = count_result.trend
    evaluation.nearest = count_result.get_nearest()
    evaluation.verification = None if request.roc_trials is None else count_result.compute_curve()
    searches = _select_non_mated_searches(evaluation.nearest.get_non_mated_searches(), is_mated)
    evaluation.open_set = compute_open_set_curve(evaluation.ranking, searches, len(is_mated), request.threshold)
    return evaluation


def _select_non_mated_searches(searches: NonMatedSearches, is_mated: Array) -> NonMatedSearches:
    """Return the searches of non-mated probes, or all of `searches` if every probe is mated."""
    non_mated_indices = np.flatnonzero(~is_mated[searches.probe])
    return (
        NonMatedSearches(searches.probe[non_mated_indices], searches.score[non_mated_indices])
        if len(non_mated_indices)
        else searches
    )


@dataclass(kw_only=True)
class SearchInputs(DatasetInputs):
    """The inputs of a search. `images` holds the probes, followed by the enrolled images."""

    options: SearchOptions
    partition: Partition
    sources: list[FeatureSource]  # of the probes, the enrolled images, and any distractors
    gallery_inputs: GalleryInputs | None
    noise: NoiseLists
    gallery_validator: GalleryValidator | None

    @cached_property
    def pair_scorer(self) -> FeatureScorer:
        return FeatureScorer.from_arrays(self.options.metric, self.images.features)

    @property
    def genuine_pair_masks(self) -> tuple[Array, Array]:
        return self.partition.probe_mask, self.partition.enrolled_mask

    def create_metadata(self) -> RunMetadata:
        images = self.images
        partition = self.partition
        image_table = ImageTable.from_dataset(images)
        image_table.enrolled_only_count = int(partition.enrolled_mask.sum())
        has_non_mated_probes = (partition.probe_mask & ~images.is_failed & ~partition.find_mated_probes(images)).any()
        metadata = RunMetadata(
            command=self.options.command_name,
            name=choose_model_name(self.sources[0], self.options),
            signature=self._create_signature(),
            images=image_table,
            synthetic=self._is_synthetic,
            has_distances=self.uses_distance_thresholds,
            candidate_type=CandidateType.IMAGE
            if self.options.templates is TemplateMode.SINGLE
            else CandidateType.IDENTITY,
            noise=[noise_list.to_json() for noise_list in self.noise.lists] or None,
            exclusion_counts={
                "failed_images_skipped": images.skipped_count + sum(source.skipped_count for source in self.sources),
                "failed_images_counted_as_misses": int(images.is_failed.sum()),
            },
            enrolment=count_enrolment_failures(
                images, zip(self.sources, (self.options.probe_list, self.options.enrolled_list), strict=False)
            ),
            notes=[] if has_non_mated_probes else [ALL_MATED_NOTE],
            warnings=list(find_noise_warnings(self, self.noise)),
        )
        return record_checks(metadata, self.checks)

    def validate_evaluation(self, evaluation: Evaluation) -> None:
        if self.gallery_validator:
            self.gallery_validator.validate_evaluation(evaluation, first_distractor_position=len(self.images.labels))

    @property
    def _is_synthetic(self) -> bool:
        return any(source.synthetic for source in self.sources)

    def _create_signature(self) -> Signature:
        options = self.options
        images = self.images
        is_probe = self.partition.probe_mask
        _, identity = np.unique(images.identity[is_probe], return_inverse=True)
        fields = {
            "probes": f"{is_probe.sum()}-{compute_identity_partition_digest(images.hashes[is_probe], identity)[:8]}",
            "enrolled": f"{(~is_probe).sum()}-{images.digest[:8]}",  # also covers which are mates
            **(self.gallery_inputs.get_signature_fields() if self.gallery_inputs else {}),
            "noise": self.noise.digest[:8] if self.noise.lists else "none",
            "protocol": "search",
            "templates": options.templates,
            "metric": options.metric,
            "ties": TieRule.LOSE,
            "failed": get_applied_failure_policy(options.failed, self.sources),
        }
        return create_signature(fields, ("probes", "enrolled", "gallery", "noise"), self._is_synthetic)


def load_search_inputs(options: SearchOptions) -> SearchInputs:
    if options.probes is None or options.enrolled is None:
        raise MegabenchError("Pass --probes PATH and --enrolled PATH, or set them in a megabench.toml.")
    if options.gallery is None and (options.distractors or options.gallery_lists):
        raise MegabenchError("--distractors and --gallery-lists select distractors, so they require --gallery.")
    sources = [
        open_features(options.probes, "The probe array", options.probe_keys, options),
        open_features(options.enrolled, "The enrolled array", options.enrolled_keys, options),
    ]
    # If exactly one set does not infer its labels from its keys, --label-level applies only to the other.
    has_explicit_labels = (
        [
            labels is not None or source.keys is None
            for source, labels in zip(sources, (options.labels, options.enrolled_labels), strict=True)
        ]
        if options.label_level
        else []
    )
    if has_explicit_labels.count(True) == 1:
        sources[has_explicit_labels.index(True)].label_level = None
    probe_list = create_labelled_list(sources[0], options.labels, options.probe_list)
    enrolled_list = create_labelled_list(
        sources[1], options.enrolled_labels, options.enrolled_list, "--enrolled-labels"
    )
    validate_probe_count(probe_list.images)
    validate_compatible_features(probe_list.images, enrolled_list.images, options)
    checks = InputChecks(options.skip_check)

    gallery_inputs = None
    if options.gallery is None:
        options.reject_explicit(["gallery_keys"], "a search without --gallery")
    if options.gallery is not None:
        gallery_inputs = open_galleries(
            options, checks, open_gallery_source(options), probe_list.images, enrolled_list.images
        )
    noise = gallery_inputs.noise if gallery_inputs else load_noise_lists(options, probe_list.images, None)
    if gallery_inputs:
        sources.append(gallery_inputs.source)
    validate_crop_alignment(checks, sources)
    images, partition = _concatenate_datasets(
        _load_dataset(probe_list, noise, options), _load_dataset(enrolled_list, noise, options), checks
    )
    probe_sample = validate_search_sets(checks, probe_list, enrolled_list, images, partition.probe_mask, options.metric)
    partition.validate(images, has_distractors=gallery_inputs is not None)
    if options.templates is TemplateMode.SINGLE:
        mate_counts = np.bincount(images.identity[partition.enrolled_mask], minlength=images.identity.max() + 1)
        validate_genuine_pair_count(int(mate_counts[images.identity[partition.probe_mask]].sum()), sources[0].name)
    distractors = gallery_validator = None
    if gallery_inputs:
        distractors = gallery_inputs.create_distractors(images)
        is_enrolled = partition.enrolled_mask & ~images.is_failed
        enrolled_sample = FeatureSample.draw(sources[1].name, images.features, images.identity, is_enrolled)
        larger_sample = max(probe_sample, enrolled_sample, key=lambda sample: len(sample.rows))
        gallery_validator = gallery_inputs.validate_galleries(distractors, images, probe_sample, larger_sample)
    return SearchInputs(
        checks=checks,
        gallery_validator=gallery_validator,
        options=options,
        images=images,
        partition=partition,
        sources=sources,
        gallery_inputs=gallery_inputs,
        noise=noise,
        distractors=distractors,
    )


def _load_dataset(image_list: LabelledList, noise: NoiseLists, options: SearchOptions) -> LabelledDataset:
    return load_labelled_dataset(
        image_list,
        options.failed,
        noise.match_and_record_rows(image_list.images.keys, NoiseTarget.PROBES, image_list.images.name),
    )


def _concatenate_datasets(
    probes: LabelledDataset, enrolled: LabelledDataset, checks: InputChecks
) -> tuple[LabelledDataset, Partition]:
    checks.enforce(CheckName.SELF_MATCH, check_enrolled_keys(probes, enrolled))
    images = LabelledDataset(
        features=np.concatenate([probes.features, enrolled.features]),
        enrolled_features=None,
        names=probes.names + (enrolled.names if enrolled.has_keys else [f"enrolled {name}" for name in enrolled.names]),
        # The two sets may use the same key for different images.
        hashes=np.r_[probes.hashes, apply_splitmix64(enrolled.hashes)],
        labels=probes.labels + enrolled.labels,
        is_failed=np.r_[probes.is_failed, enrolled.is_failed],
        positions=np.r_[probes.positions, len(probes.retained_mask) + enrolled.positions],
        listed_count=len(probes.retained_mask) + len(enrolled.retained_mask),
        skipped_count=probes.skipped_count + enrolled.skipped_count,
        has_keys=probes.has_keys and enrolled.has_keys,
        stores=probes.stores + enrolled.stores,
    )
    is_probe = images.positions < len(probes.retained_mask)
    return images, Partition("enrolled", ~is_probe, is_probe)
