"""Extraction of features from sets of images, with one model and one cropping method."""

import hashlib
import json
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

from megabench.arrays import Array, apply_splitmix64, compute_digest
from megabench.errors import MegabenchError, emit_warnings, format_list, logger
from megabench.extraction.crops import (
    Cropper,
    Cropping,
    CropTask,
    TaskResult,
    create_mean_crop_attribute,
    select_evenly_spaced_rows,
)
from megabench.extraction.decoding import decode_image
from megabench.extraction.detector import Detector
from megabench.extraction.embedding import Embedder
from megabench.extraction.image_sets import (
    MISSING_CAUSE,
    MISSING_FILE_VERSION,
    ImageContent,
    ImageSet,
    UnusableImageError,
)
from megabench.extraction.landmarks import LANDMARK_TEMPLATE_SIDE, attach_landmarks, get_default_landmark_frame
from megabench.extraction.networks import load_network
from megabench.extraction.onnx_files import ModelType, find_model_in_directory, read_onnx
from megabench.files import get_cache_directory, wrap_write_errors
from megabench.io.mean_crops import MEAN_CROP_SAMPLE_SIZE, MIN_MEAN_CROP_IMAGES
from megabench.io.provenance import Provenance
from megabench.io.sources import INVALID_VALUES_CAUSE, validate_failures
from megabench.io.writer import FeatureWriter, PackedHeader, create_packed_file, open_draft, resume_packed_file
from megabench.options.groups import ExtractionOptions, FailurePolicy
from megabench.version import __version__
from megabench.workers import show_progress_bar, start_workers

IMAGES_PER_TASK = 64  # enough to amortise a task's overhead, and few enough for Ctrl-C to take effect quickly
IMAGES_PER_MEAN_CROP_TASK = 8  # so that the sample for the mean crop is spread over the workers
IMAGE_SIZE_SAMPLE_COUNT = 16  # images whose sizes show whether a set holds crops

TaskFunction = Callable[[CropTask], TaskResult]
TaskResults = Generator[TaskResult]  # closing it stops the workers


@dataclass
class _CropAndEmbedFunction:
    cropper: Cropper
    embedder: Embedder

    def __call__(self, task: CropTask) -> TaskResult:
        result = self.cropper(task)
        return replace(result, values=self.embedder(result.values))


@dataclass
class ExtractionPlan:
    """A set of images, with its cropper and the header of the packed file to be written."""

    images: ImageSet
    cropper: Cropper
    image_fingerprints: Array  # a hash of each image's file, landmarks and box
    header: PackedHeader
    precomputed_crops: dict[int, ImageContent | Array] = field(default_factory=dict)  # each sampled row's crop or error


class Extractor:
    def __init__(self, options: ExtractionOptions, default_landmarks: Path | None = None) -> None:
        """Load the model. The benchmark's `default_landmarks` file aligns photos unless `options` select a cropping
        method.
        """
        if options.model is None:
            raise MegabenchError("Pass --model with an .onnx file or an InsightFace model directory.")
        self.options = options
        cropping, detector = _choose_cropping(options)
        self._default_landmarks = None if options.resize or options.detector else default_landmarks
        if default_landmarks and options.detector:
            emit_warnings(
                [f"--detector replaces the benchmark's landmarks, {default_landmarks}. Omit it to match papers."]
            )
        self.embedder = Embedder(load_network(options.model), options)
        self.network = self.embedder.network
        preprocessing = self.embedder.preprocessing
        self._cropper = Cropper(preprocessing.width, preprocessing.height, cropping, detector)
        # Pre-aligned crops, landmarks and a detector all give the same alignment, so their features are comparable.
        preprocessing_json = self.embedder.preprocessing.to_json() | {
            "faces": "resized" if options.resize else "aligned"
        }
        self.provenance = Provenance(self.network.name, self.network.sha256, json.dumps(preprocessing_json))

    @property
    def images_per_task(self) -> int:
        """The number of images in a task, which is a multiple of the number of images in a batch."""
        return self.embedder.images_per_batch * max(1, IMAGES_PER_TASK // self.embedder.images_per_batch)

    def create_plan(self, images: ImageSet) -> ExtractionPlan:
        cropper = self._cropper
        landmark_files = self._select_landmark_files(images)
        if landmark_files:
            images = attach_landmarks(images, landmark_files)
            frame = self.options.landmark_frame or get_default_landmark_frame(landmark_files)
            cropper = replace(cropper, cropping=Cropping.LANDMARKS, detector=None, landmark_frame=frame)
        elif self.options.landmark_frame:
            raise MegabenchError(
                f"--landmark-frame {self.options.landmark_frame} has no landmarks to apply to for {images.path}. "
                "Add --landmarks FILE, or omit --landmark-frame."
            )
        elif cropper.detector and images.pair_flags is not None:  # the published .bin sets are aligned already
            cropper = replace(cropper, cropping=Cropping.DETECTOR_FOR_PHOTOS)
        elif cropper.detector:
            images = images.attach_boxes()
        image_fingerprints = _compute_image_fingerprints(images)
        header = PackedHeader(
            shape=(len(images), self.embedder.dim),
            dtype=self.embedder.dtype,
            keys=images.keys,
            labels=images.labels,
            pair_flags=images.pair_flags,
            cache_keys=_compute_row_cache_keys(image_fingerprints, cropper.cache_key, self.embedder.cache_key),
            attributes=self._create_attributes(cropper, images),
        )
        return ExtractionPlan(images, cropper, image_fingerprints, header)

    def write_features(
        self, plan: ExtractionPlan, output_path: Path, reusable_files: Iterable[Path] = ()
    ) -> dict[int, str]:
        """Write the features of `plan` to `output_path`, and return the cause of each failure by row index.

        Unchanged rows are copied from the packed files `reusable_files`.
        """
        images = plan.images
        plan = self._add_mean_crop(plan)
        with (resume_packed_file if self.options.resume else create_packed_file)(output_path, plan.header) as writer:
            for reusable_file in reusable_files if self.options.resume else ():
                writer.copy_matching_rows(reusable_file)
            if written_count := int(writer.is_written.sum()):
                logger.info(f"Resuming: {written_count:,} images of {images.path} are already extracted.")
            failures = self._write_rows(writer, plan, self._compute_features(plan, np.flatnonzero(~writer.is_written)))
            _validate_images_unchanged(plan)
            self._apply_failure_policy(writer, images, failures)
        return failures

    def _select_landmark_files(self, images: ImageSet) -> tuple[Path, ...] | None:
        """Return the landmark files for `images`. The default landmarks apply to photos, and not to aligned crops."""
        if self.options.landmarks or not self._default_landmarks:
            return self.options.landmarks
        crop_shapes = {(self._cropper.height, self._cropper.width), (LANDMARK_TEMPLATE_SIDE, LANDMARK_TEMPLATE_SIDE)}
        for row in images.sort_in_read_order(select_evenly_spaced_rows(len(images), IMAGE_SIZE_SAMPLE_COUNT)):
            with suppress(UnusableImageError):
                if decode_image(images.fetch(row)).pixels.shape[:2] not in crop_shapes:
                    logger.info(f"Aligning {images.path} by {self._default_landmarks}")
                    return (self._default_landmarks,)
        return None

    def _add_mean_crop(self, plan: ExtractionPlan) -> ExtractionPlan:
        """Return `plan` with the mean of a sample of crops in its header, and with those crops retained for the model.

        The sample depends only on the set, so a resumed or cached extraction records the same mean as a new one.
        """
        if len(plan.images) < MIN_MEAN_CROP_IMAGES:
            return plan
        rows = select_evenly_spaced_rows(len(plan.images), MEAN_CROP_SAMPLE_SIZE)
        if self.options.keep_crops and self.network.is_python_model:
            results = self._load_or_compute_crops(plan, rows)
        else:
            results = self._run_on_workers(plan.cropper, plan, rows, IMAGES_PER_MEAN_CROP_TASK)
        crops: dict[int, Array] = {}
        failures: dict[int, UnusableImageError] = {}
        with closing(results):
            for result in results:
                crops |= zip(result.rows.tolist(), result.values, strict=True)
                failures |= {row: UnusableImageError(cause) for row, cause in result.failures.items()}
        attributes = {**plan.header.attributes, **create_mean_crop_attribute(crops[row] for row in sorted(crops))}
        return replace(
            plan, header=replace(plan.header, attributes=attributes), precomputed_crops={**crops, **failures}
        )

    def _create_attributes(self, cropper: Cropper, images: ImageSet) -> dict[str, str]:
        attributes = self.provenance.to_attributes() | {"cropping": cropper.cropping.value}
        if self.network.provider:
            attributes["provider"] = self.network.provider
        if cropper.detector:
            attributes["detector"] = cropper.detector.session.sha256
        if images.pairs_digest:
            attributes |= {"pairs_name": images.path.stem, "pairs_digest": images.pairs_digest}
        return attributes

    def _compute_features(self, plan: ExtractionPlan, rows: Array) -> TaskResults:
        if not self.network.is_python_model:
            yield from self._run_on_workers(_CropAndEmbedFunction(plan.cropper, self.embedder), plan, rows)
            return
        iterate_crops = self._load_or_compute_crops if self.options.keep_crops else self._compute_crops
        with self.network.enter_evaluation_mode(), closing(iterate_crops(plan, rows)) as results:
            for result in results:
                yield replace(result, values=self.embedder(result.values))

    def _compute_crops(self, plan: ExtractionPlan, rows: Array) -> TaskResults:
        return self._run_on_workers(plan.cropper, plan, rows)

    def _load_or_compute_crops(self, plan: ExtractionPlan, rows: Array) -> TaskResults:
        """Yield the crops of `rows`, computing and caching those that are not cached.

        The cache is a draft file that is never finished, so that images can be added and removed.
        """
        cropper = plan.cropper
        crop_shape = (cropper.height, cropper.width, 3)
        shape = (len(plan.images), int(np.prod(crop_shape)))
        header = PackedHeader(
            shape, np.dtype(np.uint8), cache_keys=_compute_row_cache_keys(plan.image_fingerprints, cropper.cache_key)
        )
        with (
            lock_cache_entry("crops", plan) as directory,
            wrap_write_errors(directory),
            open_draft(directory, header) as cache,
        ):
            is_cached = cache.is_written[rows]
            for task_rows in self._split_into_tasks(rows[is_cached]):
                yield TaskResult(task_rows, cache.read(task_rows).reshape(-1, *crop_shape))
            for result in self._compute_crops(plan, rows[~is_cached]):
                cache.write(result.rows, result.values.reshape(-1, shape[1]))
                yield result

    def _run_on_workers(
        self, task_function: TaskFunction, plan: ExtractionPlan, rows: Array, images_per_task: int | None = None
    ) -> TaskResults:
        if len(rows):
            rows_by_task = self._split_into_tasks(plan.images.sort_in_read_order(rows), images_per_task)
            tasks = (CropTask.create(plan.images, task_rows, plan.precomputed_crops) for task_rows in rows_by_task)
            with start_workers(self.options.threads, self.options.scheduler) as workers:
                yield from workers.run_tasks(
                    task_function, tasks if workers.is_local else map(CropTask.preload_contents, tasks)
                )

    def _split_into_tasks(self, rows: Array, images_per_task: int | None = None) -> Iterator[Array]:
        rows_per_task = images_per_task or self.images_per_task
        return (rows[start : start + rows_per_task] for start in range(0, len(rows), rows_per_task))

    def _write_rows(self, writer: FeatureWriter, plan: ExtractionPlan, results: TaskResults) -> dict[int, str]:
        keys = plan.images.keys
        failures: dict[int, str] = {}
        pending_count = int((~writer.is_written).sum())
        with (
            closing(results),
            show_progress_bar(
                self.options.progress, plan.images.path.name, pending_count, "images"
            ) as advance_progress,
        ):
            for result in results:
                if len(invalid_rows := result.rows[~np.isfinite(result.values).all(axis=1)]):
                    invalid_keys = format_list((keys[row] for row in invalid_rows), len(invalid_rows))
                    raise MegabenchError(
                        f"The model {self.network.name} gives {INVALID_VALUES_CAUSE} for {invalid_keys}. Check the "
                        "model."
                    )
                if result.failures and not failures:
                    row, cause = next(iter(result.failures.items()))
                    logger.info(f"{plan.images.describe_row(row)} failed ({cause}). Continuing with the other images.")
                writer.write(result.rows, result.values)
                failures |= result.failures
                advance_progress(len(result.rows) + len(result.failures))
        return failures

    def _apply_failure_policy(self, writer: FeatureWriter, images: ImageSet, failures: dict[int, str]) -> None:
        """Raise for `failures`, or skip their rows, as --failed specifies. A row that is not skipped stays all zeros.

        A set of pairs never skips rows, because that would shift the later pairs.
        """
        cause_by_row_description = {images.describe_row(row): failures[row] for row in sorted(failures)}
        missing_rows = [row for row in sorted(failures) if failures[row] == MISSING_CAUSE]
        if inaccessible_keys := [
            images.keys[row] for row in missing_rows if images.get_version(row) != MISSING_FILE_VERSION
        ]:
            raise MegabenchError(
                f"A worker cannot access {format_list(inaccessible_keys, len(inaccessible_keys))} of {images.path}. "
                "Put the images on storage that every worker mounts at the same path."
            )
        if len(failures) == len(images):
            row_description, cause = next(iter(cause_by_row_description.items()))
            raise MegabenchError(f"All images of {images.path} failed. The first is {row_description} ({cause}).")
        hint = "Repair or remove them"
        if self.options.resume:
            hint = "The other images' features are saved for the next run. Repair or remove these"
        validate_failures(images.path, cause_by_row_description, self.options.failed, hint)
        if self.options.failed is FailurePolicy.SKIP and images.pair_flags is None:
            writer.skip_rows(list(failures))


@contextmanager
def lock_cache_entry(entry_type: str, plan: ExtractionPlan, *key_parts: object) -> Iterator[Path]:
    """Lock and yield the cache directory for the images and cropper of `plan`, and for `key_parts`.

    Another process that needs the same directory waits for the lock.
    """
    directory = (
        get_cache_directory()
        / entry_type
        / compute_digest(str(plan.images.path.resolve()), plan.cropper.cache_key, *key_parts)
    )
    lock = FileLock(directory / "lock")
    with wrap_write_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            logger.info(f"Waiting for another process, which is extracting {plan.images.path}.")
            lock.acquire()
    try:
        yield directory
    finally:
        lock.release()


def _choose_cropping(options: ExtractionOptions) -> tuple[Cropping, Detector | None]:
    requested_options = [name for name in ("landmarks", "detector", "resize") if getattr(options, name)]
    if len(requested_options) > 1:
        raise MegabenchError(
            f"--{requested_options[0]} and --{requested_options[1]} are two cropping methods. Pass only one."
        )
    if options.landmarks:
        return Cropping.LANDMARKS, None
    if options.resize:
        return Cropping.RESIZE, None
    if options.detector:
        return Cropping.DETECTOR, Detector(read_onnx(options.detector.absolute()))
    model = options.model
    if (
        isinstance(model, Path)
        and model.is_dir()
        and (detector_file := find_model_in_directory(model.absolute(), ModelType.DETECTOR))
    ):
        return Cropping.DETECTOR_FOR_PHOTOS, Detector(detector_file)
    return Cropping.AS_GIVEN, None


def _compute_image_fingerprints(images: ImageSet) -> Array:
    """Return a 64-bit hash of each image's key, file version, landmarks and box."""
    hashes = bytearray()
    for key, version in zip(images.keys, images.iterate_versions(), strict=True):
        key_and_version = f"{key}\n{version}".encode(errors="backslashreplace")
        hashes += hashlib.blake2b(key_and_version, digest_size=8).digest()
    fingerprints = np.frombuffer(hashes, "<u8")
    for coordinates in (images.landmarks, images.boxes):
        if coordinates is not None:
            for column in coordinates.reshape(len(images), -1).T:
                fingerprints = apply_splitmix64(fingerprints ^ column.astype(np.float64).view(np.uint64))
    return fingerprints


def _compute_row_cache_keys(image_fingerprints: Array, *key_parts: object) -> Array:
    """Return a hash of each of `image_fingerprints` with `key_parts`. Each is odd, so none equals
    `UNWRITTEN_CACHE_KEY`.
    """
    return apply_splitmix64(
        image_fingerprints ^ np.uint64(int(compute_digest(__version__, *key_parts), 16))
    ) | np.uint64(1)


def _validate_images_unchanged(plan: ExtractionPlan) -> None:
    if len(changed_rows := np.flatnonzero(_compute_image_fingerprints(plan.images) != plan.image_fingerprints)):
        keys = format_list((plan.images.keys[row] for row in changed_rows.tolist()), len(changed_rows))
        raise MegabenchError(f"{plan.images.path} changed while it was being read: {keys}. Run the command again.")
