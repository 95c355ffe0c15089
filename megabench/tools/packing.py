"""Commands that convert inputs to one packed file, or load them into memory."""

from dataclasses import replace
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from megabench.arrays import Array
from megabench.datasets.labels import (
    attach_table_keys,
    find_labels,
    get_stored_labels,
    infer_labels_from_keys,
    validate_inferred_label_array,
)
from megabench.errors import MegabenchError
from megabench.features import DataInput, Features
from megabench.files import track_file_access
from megabench.io.provenance import get_provenance_attributes
from megabench.io.sources import (
    ALL_ZEROS_CAUSE,
    FeatureSource,
    ImageSelection,
    iterate_position_blocks,
    open_source,
    read_validated_features,
    validate_failures,
)
from megabench.io.stores import Failures
from megabench.io.writer import FeatureWriter, PackedHeader, create_packed_file, validate_output_is_new
from megabench.options import Option, Options, Panel
from megabench.options.groups import ExtractionOptions, KeyOptions, LabelOptions, OverwriteOptions
from megabench.options.parsers import DATA, PATH
from megabench.protocols.runner import prepare_inputs, register_option_paths, require_extract_extra
from megabench.registry import Category, register_command
from megabench.workers import create_thread_pool, iterate_completed, show_progress_bar

READER_THREAD_COUNT = 2  # one runs while the other waits for the disk; more would contend for the GIL


# fmt: off
class _SourceOptions(Options):
    source: Option[DataInput] = Option(DATA, Panel.INPUTS,
        "Features (n, d) in any form.", kw_only=False, is_argument=True)


class _PackedOutputOptions(_SourceOptions):
    out: Option[Path, str | Path] = Option(PATH, Panel.OUTPUT,
        "The .h5 file to write.", kw_only=False, is_argument=True)


class LoadOptions(KeyOptions, LabelOptions, _SourceOptions):
    pass


class PackOptions(LoadOptions, OverwriteOptions, _PackedOutputOptions):
    pass


class ExtractOptions(ExtractionOptions):
    images: Option[Any] = Option(DATA, Panel.INPUTS,
        "A directory, list, archive, .bin set, .rec file or shards. In Python also crops (n, h, w, 3), or batches.",
        kw_only=False, is_argument=True)
    out: Option[Path, str | Path] = Option(PATH, Panel.OUTPUT,
        "The .h5 file to write.", kw_only=False, is_argument=True)
# fmt: on


@register_command(
    ExtractOptions,
    category=Category.TOOLS,
    example="photos/ faces.h5 --model r50.onnx --detector det_10g.onnx",
    common_options="--model --detector --landmarks --preview",
)
def extract(options: ExtractOptions) -> dict[str, int]:
    """Run a model on images, and write packed features.

    In Python, `model` may also be a torch module, or any function from a float32 array (n, 3, h, w) to features (n, d).

    Returns: The counts of `images` and `failed` images, and the features' `dim`.

    >>> crops = numpy.random.default_rng(0).integers(0, 256, (4, 112, 112, 3), numpy.uint8)
    >>> megabench.extract(crops, "faces.h5", model=lambda batch: batch[:, 0, 0])
    {'images': 4, 'dim': 112, 'failed': 0}
    """
    with require_extract_extra():
        from megabench.extraction.batch_features import extract_batches
        from megabench.extraction.crop_batches import CropBatches, wrap_crops

    source = wrap_crops(options.images)
    if not isinstance(source, CropBatches):
        source = PATH.parse("images", source)
    with track_file_access() as access:
        access.add_output("The output", options.out)
        register_option_paths(access, options.to_dict() | {"images": None, "source": source})
        if isinstance(source, CropBatches):
            return extract_batches(source, options.out, options)
        return _extract_images(source, options.out, options)


@register_command(
    PackOptions,
    category=Category.TOOLS,
    example="megaface_features/ megaface.h5",
    common_options="--keys --labels --overwrite",
)
def pack(options: PackOptions) -> dict[str, int]:
    """Convert features in any form to one checked HDF5 file, which later runs read at full speed.

    Returns: The counts of `images`, `failed` images and all-zero rows (`zeros`), and the features' `dim`.

    >>> megabench.pack(probes, "probes.h5", labels=labels)["images"] == len(probes)
    True
    """
    with prepare_inputs(options) as feature_options:
        return _pack_features(feature_options)


@register_command(LoadOptions)
def load_features(options: LoadOptions) -> Features:
    """Read features in any form into memory.

    Returns: `Features`, with an array (n, d), and any keys and labels.

    >>> _ = megabench.pack(probes, "probes.h5", labels=labels)
    >>> megabench.load_features("probes.h5").features.shape == probes.shape
    True
    """
    with prepare_inputs(options) as feature_options:
        return _read_features(feature_options)


def _extract_images(source: Path, output_path: Path, options: ExtractionOptions) -> dict[str, int]:
    from megabench.extraction.extractor import Extractor
    from megabench.extraction.feature_cache import write_preview
    from megabench.extraction.image_sources import open_images
    from megabench.extraction.selection import select_images

    extractor = Extractor(options)
    with open_images(source) as all_images:
        # Validated after the input is opened, so that the error never suggests --overwrite for an input.
        validate_output_is_new(output_path, options.overwrite)
        images = select_images({"images": all_images}, options)["images"]
        plan = extractor.create_plan(images)
        if options.preview:
            write_preview(options.preview, [plan])
        labels = plan.images.labels or infer_labels_from_keys(list(plan.images.keys))
        failures = extractor.write_features(replace(plan, header=replace(plan.header, labels=labels)), output_path)
    return {"images": len(images) - len(failures), "dim": extractor.embedder.dim, "failed": len(failures)}


class _PrecisionLossError(Exception):
    """A later file of a directory has more precision than its first."""


def _pack_features(options: PackOptions) -> dict[str, int]:
    """Write the packed file, and return its counts.

    A failed image raises an error by default. The policy `skip` omits it, and `miss` stores it as zeros.
    """
    output_path = options.out
    source, images = _open_source_images(options)
    # Validated after the input is opened, so that the error never suggests --overwrite for an input.
    validate_output_is_new(output_path, options.overwrite)
    try:
        return _pack_with_dtype(_choose_float_dtype(images), source, images, output_path, options)
    except _PrecisionLossError:
        return _pack_with_dtype(np.dtype(np.float64), source, images, output_path, options)


def _read_features(options: LoadOptions) -> Features:
    source, images = _open_source_images(options)
    features, failures = read_validated_features(images, np.arange(len(images)))
    labels = find_labels(source, images, options.labels)
    is_retained = np.ones(len(images), bool)
    is_retained[_find_skipped_rows(images, failures, options.failed)] = False
    return Features(
        features=features if is_retained.all() else features[is_retained],
        keys=None if images.keys is None else list(compress(images.keys, is_retained)),
        labels=None if labels is None else list(compress(labels, is_retained)),
        synthetic=source.synthetic,
    )


def _open_source_images(options: LoadOptions) -> tuple[FeatureSource, ImageSelection]:
    source = open_source(options.source, "The features", options.keys, options)
    return source, attach_table_keys(options.labels, source.select_all())


def _choose_float_dtype(images: ImageSelection) -> np.dtype:
    """Return the source's dtype if it is a float dtype, or else a float dtype that holds its values."""
    first_row, _ = images.read(np.arange(1))
    if first_row.dtype in (np.float16, np.float32):
        return first_row.dtype
    return np.dtype(np.float32 if np.can_cast(first_row.dtype, np.float32) else np.float64)


def _pack_with_dtype(
    dtype: np.dtype, source: FeatureSource, images: ImageSelection, output_path: Path, options: LoadOptions
) -> dict[str, int]:
    # Labels that the keys imply are not stored: distractors have directories too, and no identities.
    has_label_option = options.labels is not None or options.label_level is not None
    if not has_label_option:
        validate_inferred_label_array(source)
    labels = find_labels(source, images, options.labels) if has_label_option else get_stored_labels(source)
    header = PackedHeader(images.store.shape, dtype, images.keys, labels, source.synthetic, source.skipped_count)
    header = replace(
        header, pair_flags=source.metadata.pair_flags, attributes=get_provenance_attributes(source.metadata.attributes)
    )
    with create_packed_file(output_path, header) as writer:
        failures = _copy_features(images, writer, dtype, options.progress)
        skipped_rows = _find_skipped_rows(images, failures, options.failed)
        writer.skip_rows(skipped_rows)
    zero_count = list(failures.values()).count(ALL_ZEROS_CAUSE)
    return {
        "images": len(images) - len(skipped_rows),
        "dim": header.shape[1],
        "failed": len(failures) - zero_count,
        "zeros": zero_count,
    }


def _copy_features(images: ImageSelection, writer: FeatureWriter, dtype: np.dtype, show_progress: bool) -> Failures:
    def read_rows(rows: Array) -> tuple[Array, Array, Failures]:
        features, block_failures = read_validated_features(images, rows)
        with np.errstate(over="ignore"):
            converted_features = features.astype(dtype, copy=False)
        if dtype.itemsize < features.itemsize and not np.array_equal(converted_features, features, equal_nan=True):
            raise _PrecisionLossError
        return rows, converted_features, block_failures

    failures = Failures()
    tasks = (partial(read_rows, rows) for rows in iterate_position_blocks(*images.store.shape))
    with (
        create_thread_pool(READER_THREAD_COUNT) as pool,
        show_progress_bar(show_progress, "Packing", len(images), "images") as advance_progress,
    ):
        for rows, features, block_failures in iterate_completed(pool, tasks, lambda: READER_THREAD_COUNT + 1):
            writer.write(rows, features)
            failures |= block_failures
            advance_progress(len(rows))
    return failures


def _find_skipped_rows(images: ImageSelection, failures: Failures, failure_policy: str) -> list[int]:
    """Return the rows that `failure_policy` omits. Raise an error for failures that it does not allow.

    All-zero rows are retained: whether one is a failure depends on its role, which only a run knows.
    """
    read_failures = {position: cause for position, cause in failures.items() if cause != ALL_ZEROS_CAUSE}
    validate_failures(images.name, images.index_failures_by_name(read_failures), failure_policy)
    if len(read_failures) == len(images):
        raise MegabenchError(f"No image of {images.name} has usable features. Extract them again.")
    return list(read_failures) if failure_policy == "skip" else []
