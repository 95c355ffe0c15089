"""MegaFace's protocols: each probe against its mates and a gallery of distractors.

A trial is an ordered pair of a probe and a mate, with the mate alone among the distractors. Its rank is 1 + the
distractors that score at or above the mate. Genuine pairs are the unordered pairs of mates, and impostor pairs are
every probe with every distractor. In the open set the trials are the mated searches, and each probe against the
distractors alone is a non-mated search.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Literal

import numpy as np

from megabench.arrays import Array, compute_digest
from megabench.datasets.checks import InputChecks
from megabench.datasets.drawn_probes import draw_probes
from megabench.datasets.labelled import (
    LabelledList,
    create_labelled_list,
    has_stored_keys,
    is_extracted_by_megabench,
    load_labelled_dataset,
    match_enrolled_images,
)
from megabench.errors import MegabenchError
from megabench.io.sources import FeatureSource, ImageSelection
from megabench.metrics.curves import compute_open_set_curve
from megabench.options import Option, Options, Panel, format_flag
from megabench.options.groups import (
    AttributeOptions,
    ClusterOptions,
    CurveOptions,
    DataOption,
    EngineOptions,
    GalleryOptions,
    NoiseMode,
    NoiseModeOptions,
    OpenSetOptions,
    ProtocolOptions,
    RankOptions,
    ScoreMetric,
    TieRule,
    VerificationOptions,
)
from megabench.options.parsers import DATA, TEXT, create_all_or_value_parser, create_enum_parser, create_integer_parser
from megabench.protocols.galleries import (
    CheckScope,
    GalleryInputs,
    open_galleries,
    open_gallery_source,
    validate_compatible_features,
)
from megabench.protocols.runner import (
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
    validate_enrolled_features,
    validate_labelled_set,
)
from megabench.registry import Category, register_command
from megabench.results.evaluation import Evaluation, GallerySize, ImageTable, RunMetadata, Signature
from megabench.results.result import Result
from megabench.results.writer import choose_model_name
from megabench.scoring.distractors import Distractors
from megabench.scoring.executor import ShardExecutor
from megabench.scoring.pairwise import (
    FeatureScorer,
    count_ordered_pairs,
    score_all_mates,
    validate_genuine_pair_count,
    validate_has_mates,
)
from megabench.scoring.requests import CountRequest

NEAREST_DISTRACTOR_COUNT = 5  # stored for each probe, as in the devkit

MAX_PROBES = 200_000
PRIMARY_METRICS = ("rank@1", "tar@1e-6")
EXAMPLE_ARGUMENTS = "--probes facescrub.npz --gallery megaface.npz"


# fmt: off
class MegaFaceInputOptions(GalleryOptions, NoiseModeOptions):
    """The options of every command that reads MegaFace's inputs."""

    enrolled: DataOption = Option(DATA, Panel.INPUTS,
        "Other features of the probe images, for when they are the enrolled mate.", default=None)
    draw_probes: Option[int | None] = Option(create_integer_parser(1), Panel.GALLERIES,
        "Draw this many identities from a labelled --gallery as the probes. All others are distractors.", default=None)
    protocol: Option[str | None] = Option(TEXT, Panel.CONVENTIONS,
        "A preset of conventions: megaface, devkit or insightface.", default=None)


class TieOptions(Options):
    ties: Option[TieRule, str] = Option(create_enum_parser(TieRule), Panel.CONVENTIONS,
        "Whether the mate loses or wins a tie with a distractor.", default=TieRule.LOSE)


class ImpostorProbeOptions(Options):
    negatives: Option[int | Literal["all"], int | str] = Option(
        create_all_or_value_parser(create_integer_parser(1)), Panel.CONVENTIONS,
        "Make impostor pairs from all probes, or from the first N.", default="all")
# fmt: on


class MegaFaceProtocolOptions(ProtocolOptions, CurveOptions, EngineOptions, ClusterOptions, MegaFaceInputOptions):
    """The options that `run`, `identify` and `verify` share."""


class IdentifyOptions(MegaFaceProtocolOptions, RankOptions, TieOptions):
    config_only_groups: ClassVar[tuple[type[Options], ...]] = (ImpostorProbeOptions,)


class VerifyOptions(MegaFaceProtocolOptions, VerificationOptions, ImpostorProbeOptions):
    config_only_groups: ClassVar[tuple[type[Options], ...]] = (TieOptions,)


class RunOptions(IdentifyOptions, VerifyOptions, OpenSetOptions, AttributeOptions):
    config_only_groups = ()


@register_command(
    RunOptions,
    category=Category.BENCHMARKS,
    primary_metrics=PRIMARY_METRICS,
    example=EXAMPLE_ARGUMENTS,
    common_options="--probes --gallery --distractors --model --detector --labels --name --out --json",
)
def run(options: RunOptions) -> Result:
    """MegaFace identification, verification and open set, in one pass.

    Returns: A `Result` with an evaluation for each gallery size.

    >>> result = megabench.run(probes, labels, gallery, distractors=[10, 100])
    >>> [evaluation.requested_gallery_size for evaluation in result.evaluations]
    [10, 100]
    """
    return run_protocol(options, load_megaface_inputs, evaluate_megaface)


@register_command(
    IdentifyOptions,
    category=Category.BENCHMARKS,
    primary_metrics=PRIMARY_METRICS,
    example=f"{EXAMPLE_ARGUMENTS} --distractors 1e6",
    common_options="--probes --gallery --distractors --ranks --model --detector --labels --name --out --json",
)
def identify(options: IdentifyOptions) -> Result:
    """MegaFace identification: rank-k and the CMC at each gallery size.

    Returns: A `Result` with an evaluation for each gallery size.

    >>> list(megabench.identify(probes, labels, gallery, distractors=100, ranks=1).figures())
    ['rank@1', 'rank@1/100', 'failure_to_enrol']
    """
    return run_protocol(options, load_megaface_inputs, evaluate_megaface)


@register_command(
    VerifyOptions,
    category=Category.BENCHMARKS,
    primary_metrics=PRIMARY_METRICS,
    example=f"{EXAMPLE_ARGUMENTS} --far 1e-6,1e-4",
    common_options="--probes --gallery --distractors --far --full --model --detector --labels --name --out --json",
)
def verify(options: VerifyOptions) -> Result:
    """MegaFace verification: TAR at FAR and the ROC. Over 10,000 distractors, the EER needs --full.

    Returns: A `Result` with an evaluation for each gallery size.

    >>> "tar@0.01" in megabench.verify(probes, labels, gallery, far=0.01).figures()
    True
    """
    return run_protocol(options, load_megaface_inputs, evaluate_megaface)


def evaluate_megaface(inputs: MegaFaceInputs, executor: ShardExecutor) -> Iterator[Evaluation]:
    """Yield an evaluation for each gallery."""
    counter = inputs.create_counter(executor)
    probes = inputs.images
    pair_scorer = inputs.pair_scorer
    options = inputs.options

    trials = score_all_mates(probes, pair_scorer, probes.all_images_mask, probes.all_images_mask)
    # If an image has separate probe and enrolled features, (a, b) and (b, a) are different pairs.
    roc_trials = trials.take(trials.probe < trials.enrolled) if pair_scorer.is_symmetric else trials
    has_identification, has_verification = isinstance(options, RankOptions), isinstance(options, VerificationOptions)
    request = CountRequest(
        probe_mask=~probes.is_failed,
        rank_trials=trials if has_identification else None,
        roc_trials=roc_trials if has_verification else None,
        impostor_probe_mask=inputs.impostor_probe_mask,
        threshold=inputs.threshold,
        nearest_count=NEAREST_DISTRACTOR_COUNT,
        mate_wins_ties=options.get_option_group(TieOptions).ties is TieRule.WIN,
    )

    for gallery, distractor_count, result in counter.count_galleries(
        request, inputs.distractors, choose_curve_limits(options)
    ):
        evaluation = Evaluation(
            gallery=GallerySize(gallery.requested_size, distractor_count, gallery.set_number), digest=gallery.digest
        )
        evaluation.nearest = result.get_nearest()
        if has_identification:
            evaluation.ranking = result.compute_ranking(distractor_count, request.mate_wins_ties)
            evaluation.trend = result.trend
        if has_verification:
            evaluation.verification = result.compute_curve()
            evaluation.has_unordered_pairs = pair_scorer.is_symmetric
        if evaluation.ranking and evaluation.verification:
            non_mated_searches = evaluation.nearest.get_non_mated_searches()
            evaluation.open_set = compute_open_set_curve(
                evaluation.ranking, non_mated_searches, len(probes.labels), inputs.threshold
            )
        yield evaluation


@dataclass(kw_only=True)
class MegaFaceInputs(DatasetInputs):
    options: MegaFaceProtocolOptions
    source: FeatureSource  # of the probes
    gallery_inputs: GalleryInputs
    distractors: Distractors
    gallery_validator: GalleryValidator | None

    @cached_property
    def pair_scorer(self) -> FeatureScorer:
        return FeatureScorer.from_arrays(self.options.metric, self.images.features, self.images.enrolled_features)

    @property
    def impostor_probe_mask(self) -> Array:
        """A mask of the probes that make impostor pairs."""
        is_usable = ~self.images.is_failed
        max_probe_count = self.options.get_option_group(ImpostorProbeOptions).negatives
        return is_usable if max_probe_count == "all" else is_usable & (np.cumsum(is_usable) <= max_probe_count)

    @property
    def is_synthetic(self) -> bool:
        return self.source.synthetic or self.gallery_inputs.source.synthetic

    def create_metadata(self) -> RunMetadata:
        probes = self.images
        # A draw never selects a skipped image, so the failure-to-enrol rate of its probes is unknown.
        is_enrolment_rate_known = not (self.options.draw_probes and self.source.skipped_count)
        metadata = RunMetadata(
            command=self.options.command_name,
            name=choose_model_name(self.source, self.options),
            signature=self._create_signature(),
            images=ImageTable.from_dataset(probes),
            synthetic=self.is_synthetic,
            has_distances=self.uses_distance_thresholds,
            mate_wins_ties=self.options.get_option_group(TieOptions).ties is TieRule.WIN,
            noise=[noise_list.to_json() for noise_list in self.gallery_inputs.noise.lists],
            exclusion_counts={
                "failed_probes_skipped": probes.skipped_count + self.source.skipped_count,
                "failed_probes_counted_as_misses": int(probes.is_failed.sum()),
                "distractors_skipped_when_packed": self.gallery_inputs.source.skipped_count,
            },
            enrolment=count_enrolment_failures(probes, [(self.source, self.options.probe_list)])
            if is_enrolment_rate_known
            else None,
            warnings=list(find_noise_warnings(self, self.gallery_inputs.noise)),
        )
        return record_checks(metadata, self.checks)

    def validate_evaluation(self, evaluation: Evaluation) -> None:
        if self.gallery_validator:
            self.gallery_validator.validate_evaluation(evaluation)

    def _create_signature(self) -> Signature:
        options = self.options
        probes = self.images
        negatives_field = str(options.get_option_group(ImpostorProbeOptions).negatives)
        if negatives_field != "all":
            negatives_field = (
                f"first{negatives_field}-{compute_digest(np.sort(probes.hashes[self.impostor_probe_mask]))[:8]}"
            )
        fields = {
            "probes": f"{len(probes.labels)}-{probes.digest[:8]}",
            **self.gallery_inputs.get_signature_fields(),
            "metric": options.metric,
            "ties": options.get_option_group(TieOptions).ties,
            "negatives": negatives_field,
            "draw": f"{options.draw_probes}-seed{options.seed}" if options.draw_probes else None,
            "failed": get_applied_failure_policy(options.failed, [self.source, self.gallery_inputs.source]),
            "pairs": None if probes.enrolled_features is None else "ordered",
        }
        return create_signature(fields, ("probes", "gallery", "noise"), self.is_synthetic)


def load_megaface_inputs(options: MegaFaceProtocolOptions, scope: CheckScope = CheckScope.DEFAULT) -> MegaFaceInputs:
    if options.metric is ScoreMetric.HAMMING and options.noise_mode is NoiseMode.REPLACE:
        raise MegabenchError(
            "--noise-mode replace averages features, which is undefined for --metric hamming. Use --noise-mode drop."
        )
    probe_source, probe_list, gallery_source = (
        _draw_from_gallery(options, options.draw_probes) if options.draw_probes else _open_probes_and_gallery(options)
    )
    validate_probe_count(probe_list.images)
    checks = InputChecks(options.skip_check)
    gallery_inputs = open_galleries(options, checks, gallery_source, probe_list.images)
    sources = [probe_source, gallery_source]
    enrolled_selection = None
    if options.enrolled is not None:
        sources.append(open_features(options.enrolled, "The enrolled array", None, options))
        enrolled_selection = match_enrolled_images(probe_source, probe_list, sources[-1])
        validate_compatible_features(probe_list.images, enrolled_selection, options)
    probes = load_labelled_dataset(
        probe_list, options.failed, gallery_inputs.noisy_probe_rows, options.noise_mode, enrolled_selection
    )
    validate_has_mates(probes.identity, probe_source.name)
    validate_genuine_pair_count(count_ordered_pairs(probes.identity), probe_source.name)

    validate_crop_alignment(checks, sources)
    probe_sample = enrolled_sample = validate_labelled_set(checks, probe_list, probes, options.metric)
    if enrolled_selection is not None:
        is_positional = not all(map(has_stored_keys, (probe_source, sources[-1])))
        enrolled_sample = validate_enrolled_features(
            checks, probes, enrolled_selection.name, options.metric, is_positional
        )
    distractors = gallery_inputs.create_distractors(probes)
    return MegaFaceInputs(
        options=options,
        source=probe_source,
        images=probes,
        gallery_inputs=gallery_inputs,
        checks=checks,
        distractors=distractors,
        gallery_validator=gallery_inputs.validate_galleries(distractors, probes, probe_sample, enrolled_sample, scope),
    )


def validate_probe_count(probes: ImageSelection) -> None:
    if len(probes) > MAX_PROBES:
        raise MegabenchError(
            f"{probes.name} has {len(probes):,} probes; the limit is {MAX_PROBES:,}. "
            "Check that --probes and --gallery are not swapped."
        )


def _open_probes_and_gallery(options: MegaFaceInputOptions) -> tuple[FeatureSource, LabelledList, FeatureSource]:
    """Return the probes' source, the probes, and the distractors' source."""
    if options.probes is None or options.gallery is None:
        raise MegabenchError(
            "Pass --probes PATH and --gallery PATH, or set them in a megabench.toml in this directory. "
            "To try megabench on synthetic data, run `megabench demo`."
        )
    source = open_features(options.probes, "The probe array", options.probe_keys, options)
    return source, create_labelled_list(source, options.labels, options.probe_list), open_gallery_source(options)


def _draw_from_gallery(
    options: MegaFaceInputOptions, identity_count: int
) -> tuple[FeatureSource, LabelledList, FeatureSource]:
    """Return the same as `_open_probes_and_gallery`, with both probes and distractors drawn from --gallery."""
    if options.gallery is None:
        raise MegabenchError("--draw-probes needs a labelled set to draw from. Pass it as --gallery PATH.")
    for option_name in ("probes", "probe_keys", "probe_list", "enrolled", "gallery_lists"):
        if getattr(options, option_name) is not None:
            raise MegabenchError(f"--draw-probes chooses both probes and distractors. Omit {format_flag(option_name)}.")
    source = open_gallery_source(options)
    probe_source, distractor_source = draw_probes(source, options.labels, identity_count, options.seed)
    has_inferred_labels = options.labels is None and options.label_level is None
    probe_list = create_labelled_list(probe_source, None)
    is_positional = not is_extracted_by_megabench(source) and not has_stored_keys(source)
    return (
        probe_source,
        replace(
            probe_list,
            is_positional=is_positional,
            has_inferred_labels=has_inferred_labels and probe_list.has_inferred_labels,
        ),
        distractor_source,
    )
