"""Extraction of packed features from crops in memory. Only a few batches of crops are held at a time."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import batched
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from megabench.arrays import Array, to_numpy
from megabench.errors import MegabenchError
from megabench.extraction.crop_batches import CropBatches, has_crop_shape
from megabench.extraction.crops import Cropping, TaskResult, create_mean_crop_attribute
from megabench.extraction.embedding import Embedder, Preprocessing
from megabench.extraction.extractor import Extractor, TaskResults
from megabench.io.containers import UNORDERED_ATTRIBUTE
from megabench.io.keys import to_strings
from megabench.io.mean_crops import MEAN_CROP_SAMPLE_SIZE
from megabench.io.sources import INVALID_VALUES_CAUSE
from megabench.io.writer import PackedHeader, create_packed_file, validate_output_is_new
from megabench.options.groups import ChannelOrder, ExtractionOptions
from megabench.workers import start_workers

IMAGE_FILE_OPTION_NAMES = (
    "select_identities",
    "select_keys",
    "landmarks",
    "landmark_frame",
    "detector",
    "preview",
    "keep_crops",
)
# Float crops are converted back to pixel values, to validate their normalisation.
MAX_PIXEL_OVERSHOOT = 40  # beyond 0 or 255, which bicubic resizing can cause
MAX_DARKEST_PIXEL_VALUE = 120  # values from 0 to 1 that should be from -1 to 1 give no pixel under 127.5
MIN_PIXEL_RANGE = 16  # normalised values that should be pixel values span less than 6


def validate_options_for_crops(options: ExtractionOptions) -> None:
    """Raise if `options` sets an option that applies only to image files. For calls whose images are all in memory."""
    for name in IMAGE_FILE_OPTION_NAMES:
        if getattr(options, name):
            raise MegabenchError(f"{name}= applies to image files, and not to crops in memory. Omit {name}=.")


def extract_batches(crop_batches: CropBatches, output_path: Path, options: ExtractionOptions) -> dict[str, int]:
    """Run `extract` on crops in memory, and return its counts."""
    validate_options_for_crops(options)
    validate_output_is_new(output_path, options.overwrite)
    extractor = Extractor(options)
    row_count = write_batch_features("images", crop_batches, extractor, output_path)
    return {"images": row_count, "dim": extractor.embedder.dim, "failed": 0}


def write_batch_features(argument_name: str, crop_batches: CropBatches, extractor: Extractor, output_path: Path) -> int:
    """Write the features of `crop_batches` to `output_path`, and return the row count. Errors name `argument_name`."""
    if crop_batches.is_shuffled and (crop_batches.keys is not None or crop_batches.labels is not None):
        raise MegabenchError(
            f"{argument_name} is a shuffled loader, so its rows do not match the given keys and labels. Pass "
            "shuffle=False, or let each batch include its labels."
        )
    reader = _CropReader(argument_name, extractor.embedder.preprocessing, extractor.options.resize)
    with closing(_embed_crops(reader.iterate_crops(crop_batches), extractor)) as task_results:
        results = list(task_results)
    for result in results:
        if len(invalid_rows := result.rows[~np.isfinite(result.values).all(axis=1)]):
            raise MegabenchError(
                f"The model {extractor.network.name} gives {INVALID_VALUES_CAUSE} for row {invalid_rows[0]} of "
                f"{argument_name}. Check the model."
            )
    cropping = Cropping.RESIZE if extractor.options.resize else Cropping.AS_GIVEN
    attributes = (
        extractor.provenance.to_attributes()
        | {"cropping": cropping.value}
        | create_mean_crop_attribute(reader.sampled_crops)
    )
    if extractor.network.provider:
        attributes["provider"] = extractor.network.provider
    if crop_batches.is_shuffled:
        attributes[UNORDERED_ATTRIBUTE] = "true"
    keys = None if crop_batches.keys is None else to_strings(crop_batches.keys)
    labels = (reader.labels or None) if crop_batches.labels is None else to_strings(crop_batches.labels)
    for role, values in (("keys", keys), ("labels", labels)):
        if values is not None and len(values) != reader.row_count:
            raise MegabenchError(f"{argument_name} has {len(values):,} {role} for {reader.row_count:,} crops.")
    shape = (reader.row_count, extractor.embedder.dim)
    with create_packed_file(
        output_path, PackedHeader(shape, extractor.embedder.dtype, keys, labels, attributes=attributes)
    ) as writer:
        for result in results:
            writer.write(result.rows, result.values)
    return reader.row_count


@dataclass
class _EmbedJob:
    embedder: Embedder

    def __call__(self, crop_result: TaskResult) -> TaskResult:
        return replace(crop_result, values=self.embedder(crop_result.values))


def _embed_crops(crops: Iterator[Array], extractor: Extractor) -> TaskResults:
    job = _EmbedJob(extractor.embedder)
    task_size = extractor.images_per_task
    tasks = (
        TaskResult(index * task_size + np.arange(len(task_crops)), np.stack(task_crops))
        for index, task_crops in enumerate(batched(crops, task_size, strict=False))
    )
    if extractor.network.is_python_model:
        with extractor.network.enter_evaluation_mode():
            yield from map(job, tasks)
        return
    with start_workers(extractor.options.threads, extractor.options.scheduler) as workers:
        yield from workers.run_tasks(job, tasks)


class _CropReader:
    """Converts batches to BGR pixel values, and collects their labels and a sample for the mean crop."""

    def __init__(self, argument_name: str, preprocessing: Preprocessing, resize: bool) -> None:
        self._argument_name = argument_name
        self._preprocessing = preprocessing
        self._resize = resize
        self._implied_pixel_range = (np.inf, -np.inf)  # of the float crops, converted to pixel values
        self._sample_stride = 1
        self.sampled_crops: list[Array] = []
        self.labels: list[str] = []
        self.row_count = 0

    def iterate_crops(self, crop_batches: CropBatches) -> Iterator[Array]:
        """Yield each crop as H x W x 3 pixel values in BGR, at the model's size."""
        for batch in crop_batches.batches:
            for crop in self._convert_batch(self._unpack_batch(batch)):
                sized_crop = self._resize_to_model_input(crop)
                self._add_to_sample(sized_crop)
                self.row_count += 1
                yield sized_crop
        if not self.row_count:
            raise MegabenchError(f"{self._argument_name} holds no crops.")
        min_pixel, max_pixel = self._implied_pixel_range
        if np.isfinite(min_pixel) and (min_pixel > MAX_DARKEST_PIXEL_VALUE or max_pixel - min_pixel < MIN_PIXEL_RANGE):
            raise self._create_normalisation_error()

    def _unpack_batch(self, batch: Any) -> Any:
        """Return the images of `batch`, and append its labels, if it has any, to `self.labels`."""
        images = batch
        if isinstance(batch, tuple | list) and len(batch) in (1, 2):
            images = batch[0]
        if not has_crop_shape(images):
            batch_description = (
                f"the shape {tuple(images.shape)}" if hasattr(images, "shape") else f"a {type(images).__name__}"
            )
            raise MegabenchError(
                f"{self._argument_name} has a batch with {batch_description} after {self.row_count:,} crops. Each "
                "batch must be crops of N x 3 x H x W or N x H x W x 3, or a pair (crops, labels)."
            )
        if images is not batch and len(batch) == 2:
            labels = to_strings(batch[1])
            crop_count = len(images) if len(images.shape) == 4 else 1
            if len(labels) != crop_count:
                raise MegabenchError(
                    f"{self._argument_name} has a batch with {len(labels):,} labels for {crop_count:,} crops."
                )
            self.labels += labels
        return images

    def _convert_batch(self, images: Any) -> Array:
        """Return `images` as BGR pixel values of N x H x W x 3. The result is a copy, because a loader may reuse its
        buffer.

        uint8 values are read as RGB pixels, and floats as the model's normalised input.
        """
        values = to_numpy(images)
        values = values.reshape(-1, *values.shape[-3:])
        if values.shape[-1] != 3:
            values = values.transpose(0, 2, 3, 1)
        if values.dtype == np.uint8:
            return values[..., ::-1].copy()
        if values.dtype.kind != "f":
            raise MegabenchError(
                f"{self._argument_name} has crops of type {values.dtype}. Convert RGB pixels to uint8."
            )
        if not np.isfinite(values).all():
            raise MegabenchError(
                f"{self._argument_name} has crops with NaN or infinite values. Check their preprocessing."
            )
        preprocessing = self._preprocessing
        mean, std = np.array([preprocessing.mean, preprocessing.std], np.float32)
        pixels = values.astype(np.float32) * std + mean
        min_pixel, max_pixel = self._implied_pixel_range
        self._implied_pixel_range = min_pixel, max_pixel = pixels.min(initial=min_pixel), pixels.max(initial=max_pixel)
        if min_pixel < -MAX_PIXEL_OVERSHOOT or max_pixel > 255 + MAX_PIXEL_OVERSHOOT:
            raise self._create_normalisation_error()
        return pixels[..., ::-1] if preprocessing.channels is ChannelOrder.RGB else pixels

    def _create_normalisation_error(self) -> MegabenchError:
        min_pixel, max_pixel = self._implied_pixel_range
        return MegabenchError(
            f"{self._argument_name} has float crops, which are the model's input: (pixel - mean) / std. With "
            f"mean={self._preprocessing.mean} and std={self._preprocessing.std} they imply pixel values from "
            f"{min_pixel:.0f} to {max_pixel:.0f}, and not from 0 to 255. Pass uint8 RGB pixels instead; or, if the "
            "crops are what the model takes, pass the mean= and std= that they were normalised with."
        )

    def _resize_to_model_input(self, crop: Array) -> Array:
        model_size = (self._preprocessing.width, self._preprocessing.height)
        height, width = crop.shape[:2]
        if (width, height) == model_size:
            return crop
        if not self._resize:
            raise MegabenchError(
                f"{self._argument_name} has crops of {width} x {height}, and the model takes {model_size[0]} x "
                f"{model_size[1]}. Pass image_size= if the model takes their size, or resize=True if they are aligned "
                "crops of another size."
            )
        return cv2.resize(crop, model_size)

    def _add_to_sample(self, crop: Array) -> None:
        """Retain evenly spaced crops of a set of unknown length, by doubling the stride whenever the sample is full."""
        if self.row_count % self._sample_stride == 0:
            self.sampled_crops.append(crop.copy())
        if len(self.sampled_crops) > 2 * MEAN_CROP_SAMPLE_SIZE:
            self.sampled_crops = self.sampled_crops[::2]
            self._sample_stride *= 2
