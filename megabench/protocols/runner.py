"""The runner that all protocols share, and the interface that their inputs implement.

It extracts features from any images, loads and validates the inputs, evaluates them, and saves the result.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, fields
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING

import h5py

from megabench.arrays import Array
from megabench.datasets.bits import BitSource
from megabench.datasets.checks import InputChecks
from megabench.datasets.labelled import LabelledDataset
from megabench.datasets.noise import NoiseLists
from megabench.errors import MegabenchError, emit_warnings
from megabench.files import (
    DEFAULT_RESULTS_DIRECTORY,
    FileAccessTracker,
    record_input_directory,
    record_input_file,
    track_file_access,
)
from megabench.io.formats import is_image_archive_or_record_set, split_selector
from megabench.io.provenance import read_provenances, validate_same_provenance
from megabench.io.sources import FeatureSource, open_source
from megabench.metrics.groups import GroupCounts, Grouping
from megabench.options import Options, format_flag
from megabench.options.groups import (
    FEATURE_OPTION_NAMES,
    AttributeOptions,
    ClusterOptions,
    CurveOptions,
    EngineOptions,
    FailurePolicy,
    ImageOptions,
    ProtocolOptions,
    RankOptions,
    ReadingOptions,
    ScoreMetric,
    ScoreOptions,
    VerificationOptions,
)
from megabench.results.evaluation import EnrolmentCounts, Evaluation, RunMetadata, Signature
from megabench.results.result import Result
from megabench.results.writer import ResultWriter
from megabench.scoring.requests import CurveLimits
from megabench.workers import start_workers

if TYPE_CHECKING:  # scoring loads Numba, which `pack` does not need
    from megabench.metrics.quality import DiscardCurve
    from megabench.protocols.thresholds import DevelopmentResult
    from megabench.scoring.counter import ImpostorCounter
    from megabench.scoring.distractors import Distractors
    from megabench.scoring.executor import ShardExecutor
    from megabench.scoring.pairwise import PairScorer

IMAGE_ONLY_OPTION_NAMES = ("landmarks", "detector", "resize", "flip", "channels", "mean", "std", "preview")

OUTPUT_OPTION_NAMES = ("out", "preview")

MIN_GALLERY_SIZE_FOR_NOISE_WARNING = 100_000  # a MegaFace gallery this large has dozens of published noise entries

DEFAULT_CURVE_LIMITS = CurveLimits(max_rank=100, max_far=Decimal("1e-3"))  # the range that papers report

type EvaluateFunction[InputsT] = Callable[[InputsT, ShardExecutor], Iterable[Evaluation]]


def validate_threshold(threshold: float | None, metric: ScoreMetric) -> None:
    if metric is ScoreMetric.L2 and (threshold or 0) > 0:
        raise MegabenchError(
            f"With l2 a score is minus the squared distance, so --threshold must be negative, not {threshold}."
        )
    if metric is ScoreMetric.HAMMING and (threshold or 0) < 0:
        raise MegabenchError(
            f"--threshold is {threshold}, but with --metric hamming it is the maximum number of differing "
            "bits. Pass a value of 0 or more."
        )


def is_distance_metric_requested(options: ScoreOptions) -> bool:
    """Return whether --metric is a distance.

    A config file's or preset's l2 may describe other inputs, so is ignored.
    """
    return options.metric is ScoreMetric.HAMMING or (
        options.metric is ScoreMetric.L2 and "metric" in options.explicit_names
    )


def open_features(raw_value: object, default_name: str, keys: object, options: ScoreOptions) -> FeatureSource:
    """Open a source as `open_source` does, in the representation that `options.metric` scores."""
    source = open_source(raw_value, default_name, keys, options)
    if options.metric is not ScoreMetric.HAMMING:
        return source
    return BitSource(**{field.name: getattr(source, field.name) for field in fields(source) if field.init})


@dataclass(kw_only=True)
class Inputs(ABC):
    """A protocol's loaded and validated inputs."""

    options: ProtocolOptions
    distractors: Distractors | None = None

    @abstractmethod
    def create_metadata(self) -> RunMetadata:
        """Return the result's metadata, and emit any warnings about the inputs."""

    @abstractmethod
    def get_digest_inputs(self) -> list[object]:
        """Return the arrays and values that identify the data and are known before counting."""

    def create_grouping(self) -> Grouping | None:
        """Return the groups of --attributes, if it is given."""
        return None

    def count_pairs_by_group(self, grouping: Grouping, executor: ShardExecutor) -> GroupCounts:
        raise NotImplementedError

    def compute_discard_curves(self) -> list[DiscardCurve]:
        """Return the EDC of each --quality measure. Called only if --quality is given."""
        raise MegabenchError(
            f"--quality needs genuine pairs of images, which `{self.options.command_name}` does not have. Omit it."
        )

    def validate_evaluation(self, evaluation: Evaluation) -> None:  # noqa: B027
        """Run the input checks that need the counts of `evaluation`, before it is saved."""

    def validate_unchanged(self) -> None:  # noqa: B027
        """Raise an error if an input file has changed since it was opened."""


@dataclass(kw_only=True)
class DatasetInputs(Inputs):
    """The inputs of a protocol that counts impostor scores for a set of labelled images."""

    images: LabelledDataset
    checks: InputChecks

    def __post_init__(self) -> None:
        validate_threshold(self.options.get_option_group(VerificationOptions).threshold, self.metric)

    @property
    @abstractmethod
    def pair_scorer(self) -> PairScorer:
        """The scorer of pairs of `images`."""

    @property
    def metric(self) -> ScoreMetric:
        return self.options.get_option_group(ScoreOptions).metric

    @property
    def probe_and_enrolled_masks(self) -> tuple[Array, Array]:
        """Masks of the images that have scores as probes, and of those that have scores when enrolled."""
        return self.images.all_images_mask, self.images.all_images_mask

    @property
    def genuine_pair_masks(self) -> tuple[Array, Array]:
        """Masks of the images on the probe side of a genuine pair, and of those on its enrolled side."""
        return self.probe_and_enrolled_masks

    @property
    def threshold(self) -> float | None:
        """--threshold as a score, which is higher for a better match."""
        threshold = self.options.get_option_group(VerificationOptions).threshold
        return 0.0 - threshold if threshold is not None and self.uses_distance_thresholds else threshold

    @property
    def uses_distance_thresholds(self) -> bool:
        """Whether thresholds are given and displayed as distances."""
        return self.metric is ScoreMetric.HAMMING

    def create_counter(self, executor: ShardExecutor) -> ImpostorCounter:
        from megabench.scoring.counter import ImpostorCounter

        return ImpostorCounter(
            self.images, self.pair_scorer, executor, self.options.get_option_group(EngineOptions).engine
        )

    def get_digest_inputs(self) -> list[object]:
        images = self.images
        galleries = (
            [(gallery.requested_size, gallery.digest) for gallery in self.distractors.galleries]
            if self.distractors
            else []
        )
        return [
            images.features,
            images.enrolled_features,
            images.identity,
            images.hashes,
            images.is_failed,
            galleries,
            self.uses_distance_thresholds,
        ]

    def create_grouping(self) -> Grouping | None:
        if (attributes := self.options.get_option_group(AttributeOptions).attributes) is None:
            return None
        from megabench.protocols.groups import group_labelled_images

        return group_labelled_images(attributes, self.images)

    def count_pairs_by_group(self, grouping: Grouping, executor: ShardExecutor) -> GroupCounts:
        from megabench.protocols.groups import choose_group_far, count_dataset_pairs_by_group

        far = choose_group_far(self.options.get_option_group(VerificationOptions))
        return count_dataset_pairs_by_group(
            self.create_counter(executor), self.probe_and_enrolled_masks, grouping, far, self.threshold
        )

    def compute_discard_curves(self) -> list[DiscardCurve]:
        from megabench.protocols.quality import collect_dataset_pairs, compute_discard_curves

        pairs = collect_dataset_pairs(self.images, self.pair_scorer, *self.genuine_pair_masks)
        return compute_discard_curves(pairs, self.options, self.threshold)

    def validate_unchanged(self) -> None:
        for store in self.images.stores:
            store.validate_unchanged()


def create_signature(
    fields: Mapping[str, str | None], test_set_field_names: Iterable[str], is_synthetic: bool
) -> Signature:
    """Return a signature of the `fields` that are not None. `test_set_field_names` are those that identify the data."""
    fields = {**fields, "data": "synthetic" if is_synthetic else None}
    applicable_fields = {name: value for name, value in fields.items() if value}
    return Signature(applicable_fields, tuple(name for name in test_set_field_names if name in applicable_fields))


def get_applied_failure_policy(policy: FailurePolicy, sources: Iterable[FeatureSource] = ()) -> FailurePolicy | None:
    """Return the policy that was applied to failed images, in this run or when `sources` were packed.

    Return None if `policy` is STOP and packing skipped no image.
    """
    if policy is not FailurePolicy.STOP:
        return policy
    return FailurePolicy.SKIP if any(source.skipped_count for source in sources) else None


def count_enrolment_failures(
    images: LabelledDataset, sources: Iterable[tuple[FeatureSource, Path | None]]
) -> EnrolmentCounts:
    """Return the failed and total image counts, for the failure-to-enrol rate.

    `sources` pairs each source of `images` with the path of its image list, or None. The images that were skipped at
    packing are added only for a source without a list, because `images.skipped_count` includes those that a list names.
    """
    skipped_count = images.skipped_count + sum(
        source.skipped_count for source, list_path in sources if list_path is None
    )
    return EnrolmentCounts(skipped_count + int(images.is_failed.sum()), skipped_count + len(images.labels))


def find_noise_warnings(inputs: DatasetInputs, noise: NoiseLists) -> Iterator[str]:
    """Yield a warning for each noise list that matches no key.

    A published list is exempt for a small gallery, which may contain none of its entries by chance.
    """
    has_large_gallery = (
        inputs.distractors is not None
        and len(inputs.distractors.galleries[-1].images) >= MIN_GALLERY_SIZE_FOR_NOISE_WARNING
    )
    for noise_list in noise.lists:
        match_report = noise_list.to_json()
        if (
            match_report["listed"]
            and not match_report["matched"]
            and (has_large_gallery or not noise_list.published_target)
        ):
            yield f"The noise list {match_report['list']} matches no key. Check that it names these images."


def choose_curve_limits(options: Options, min_limits: CurveLimits = DEFAULT_CURVE_LIMITS) -> CurveLimits | None:
    """Return limits that cover the requested metrics, or None for complete curves."""
    if options.get_option_group(CurveOptions).full:
        return None
    ranks = options.get_option_group(RankOptions).ranks or ()
    fars = options.get_option_group(VerificationOptions).far or ()
    return CurveLimits(max([min_limits.max_rank, *ranks]), max([min_limits.max_far, *fars]))


def run_protocol[OptionsT: ProtocolOptions, InputsT: Inputs](
    options: OptionsT, load_inputs: Callable[[OptionsT], InputsT], evaluate: EvaluateFunction[InputsT]
) -> Result:
    development_result = None
    if options.get_option_group(VerificationOptions).threshold_from is not None:
        from megabench.protocols.thresholds import DevelopmentResult

        development_result = DevelopmentResult(options)
        if (metric := options.get_option_group(ScoreOptions).metric) is not ScoreMetric.COSINE:
            development_result.validate_score_scale(metric)  # gives a clearer error than `validate_threshold` would
        options = options.replace(threshold=development_result.threshold_source.threshold)
    with prepare_inputs(options) as feature_options:
        return evaluate_inputs(load_inputs(feature_options), evaluate, development_result)


def evaluate_inputs[InputsT: Inputs](
    inputs: InputsT, evaluate: EvaluateFunction[InputsT], development_result: DevelopmentResult | None = None
) -> Result:
    from megabench.scoring.executor import ShardExecutor

    options = inputs.options
    cluster_options = options.get_option_group(ClusterOptions)
    gallery_count = len(inputs.distractors.galleries) if inputs.distractors else 0
    grouping = inputs.create_grouping()
    if not options.quality and (options.starting_error or options.discard_limit):
        raise MegabenchError("--starting-error and --discard-limit apply only to --quality. Omit them, or add it.")
    discard_curves = inputs.compute_discard_curves() if options.quality else []
    digest_inputs = [*inputs.get_digest_inputs(), *(curve.digest for curve in discard_curves)]
    metadata = inputs.create_metadata()
    if development_result:
        metadata = development_result.with_threshold_source(metadata)
        digest_inputs.append(development_result.threshold_source._replace(path=None).to_json())
    writer = ResultWriter(metadata, options, digest_inputs, grouping)

    evaluations: list[Evaluation] = []
    with start_workers(cluster_options.threads, cluster_options.scheduler) as workers:
        executor = ShardExecutor(
            workers, options.progress, writer.checkpoint_directory if cluster_options.resume else None
        )
        for evaluation in evaluate(inputs, executor):
            inputs.validate_evaluation(evaluation)
            if len(evaluations) + 1 < gallery_count:  # a later gallery can take long, so save progress
                writer.save_partial_result(len(evaluations), evaluation)
            evaluations.append(evaluation)
        group_counts = inputs.count_pairs_by_group(grouping, executor) if grouping else None
    inputs.validate_unchanged()
    max(evaluations, key=lambda evaluation: evaluation.requested_gallery_size).discard_curves = discard_curves

    gallery_read_reports = inputs.distractors.reports if inputs.distractors else []
    return writer.finalise_result(
        evaluations,
        group_counts,
        checksums=[report.checksum for report in gallery_read_reports],
        exclusion_counts=gallery_read_reports[-1].get_exclusion_counts() if gallery_read_reports else {},
        conventions={"cleaned": "insightface"}
        if any(report.marked_noise_count for report in gallery_read_reports)
        else {},
        engine_names=sorted(executor.engines_used),
    )


@contextmanager
def prepare_inputs[OptionsT: ImageOptions](options: OptionsT) -> Iterator[OptionsT]:
    """Yield `options` with packed features in place of any images.

    Raise an error if an output conflicts with an input, or if the inputs record different models or preprocessing.
    """
    values = options.to_dict()
    in_memory_inputs = {
        name: values[name] for name in FEATURE_OPTION_NAMES if not isinstance(values.get(name), Path | None)
    }
    crops_by_option = {}
    if in_memory_inputs:
        from megabench.extraction.crop_batches import CropBatches, wrap_crops

        values |= {name: wrap_crops(value) for name, value in in_memory_inputs.items()}
        crops_by_option = {name: value for name, value in values.items() if isinstance(value, CropBatches)}
    # Iterators become lists, because they are read twice.
    values |= {name: list(value) for name, value in values.items() if isinstance(value, Iterator)}
    input_path_by_option = {name: values[name] for name in FEATURE_OPTION_NAMES if isinstance(values.get(name), Path)}

    with track_file_access() as file_access, ExitStack() as exit_stack:
        if "out" in values and options.declarations["out"].is_argument:  # it names packed features, not a result
            file_access.add_output("The output", values["out"])
        register_option_paths(file_access, values)
        image_path_by_option = _find_image_inputs(input_path_by_option, list(crops_by_option), options)
        for name in ("select_identities", "select_keys"):
            if values[name] and not image_path_by_option.keys() - {"training"}:
                raise MegabenchError(
                    f"{format_flag(name)} {values[name]} selects images to extract, but no input is a set of image "
                    "files. Omit it, or pass the images and --model."
                )
        feature_paths = [path for name, path in input_path_by_option.items() if name not in image_path_by_option]
        provenances = {
            file: provenance for path in feature_paths for file, provenance in read_provenances(path).items()
        }
        validate_same_provenance(provenances)
        if image_path_by_option or crops_by_option:
            with require_extract_extra():
                from megabench.extraction.feature_cache import extract_inputs

            packed_files, model_name = exit_stack.enter_context(
                extract_inputs(image_path_by_option, crops_by_option, provenances, options)
            )
            values |= packed_files | {"name": values.get("name") or model_name}
        yield options.replace(**values)


@contextmanager
def require_extract_extra() -> Iterator[None]:
    """Convert an ImportError into an error that names the package extra to install."""
    try:
        yield
    except ImportError as error:
        raise MegabenchError(f"Images need the [extract] or [extract-gpu] extra of megabench ({error}).") from None


def _find_image_inputs(
    path_by_option: dict[str, Path], crop_option_names: list[str], options: ImageOptions
) -> dict[str, Path]:
    """Return those of `path_by_option` that hold images."""
    if options.model is None:
        if crop_option_names:
            raise MegabenchError(f"{crop_option_names[0]} has the shape of crops, and not of features. Add model=.")
        if options.get_option_group(ReadingOptions).dim is None and (
            archives := list(filter(is_image_archive_or_record_set, path_by_option.values()))
        ):
            raise MegabenchError(f"{archives[0]} is read as images, and not features. Add --model FILE.onnx.")
        options.reject_explicit(IMAGE_ONLY_OPTION_NAMES, "features, but only to images with --model")
        return {}
    from megabench.extraction.image_sources import is_image_source

    image_paths = {name: path for name, path in path_by_option.items() if is_image_source(path)}
    if not image_paths and not crop_option_names:
        emit_warnings(["--model is not used, because no input holds images."])
    return image_paths


def register_option_paths(tracker: FileAccessTracker, options: Mapping[str, object]) -> None:
    """Add the `out` and `preview` of the parsed `options` to `tracker` as outputs, and record every other path."""
    if isinstance(output_path := options.get("out"), Path):
        tracker.add_output("--out", output_path, DEFAULT_RESULTS_DIRECTORY)
    if isinstance(preview_path := options.get("preview"), Path):
        if preview_path == output_path:
            raise MegabenchError(f"--preview {preview_path} is also the output. Choose another name.")
        tracker.add_output("--preview", preview_path)
    for name, path in iterate_input_paths(options):
        record_input_file(path)
        if name in FEATURE_OPTION_NAMES and path.is_dir():
            record_input_directory(path)


def iterate_input_paths(options: Mapping[str, object]) -> Iterator[tuple[str, Path]]:
    """Yield the name and the path of each input among the parsed `options`. FILE:NAME gives FILE."""
    for name, value in options.items():
        if name in OUTPUT_OPTION_NAMES:
            continue
        if isinstance(value, h5py.Dataset):
            yield name, Path(value.file.filename)
        for element in value if isinstance(value, tuple) else [value]:
            if isinstance(element, Path):
                yield name, split_selector(element)[0]
