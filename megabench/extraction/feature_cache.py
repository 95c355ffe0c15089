"""Images as inputs: each image set is extracted to a cached packed file, with an optional preview sheet of its
crops.
"""

import glob
import math
import re
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image, ImageDraw

from megabench import hdf5
from megabench.arrays import compute_digest
from megabench.datasets.galleries import FULL_GALLERY_ATTRIBUTE
from megabench.errors import MegabenchError, logger
from megabench.extraction.batch_features import validate_options_for_crops, write_batch_features
from megabench.extraction.crop_batches import CropBatches
from megabench.extraction.crops import CropTask, select_evenly_spaced_rows
from megabench.extraction.extractor import ExtractionPlan, Extractor, lock_cache_entry
from megabench.extraction.image_sources import open_images
from megabench.extraction.selection import DrawnImages, create_drawn_images, select_images
from megabench.files import wrap_write_errors, write_atomically
from megabench.io.containers import UNORDERED_ATTRIBUTE
from megabench.io.provenance import Provenance, validate_same_provenance
from megabench.options.groups import ExtractionOptions, ImageOptions

PREVIEW_COLUMN_COUNT, PREVIEW_ROW_COUNT = 10, 4  # for each set of images
CAPTION_HEIGHT = 14  # pixels: one line of Pillow's default font
PREVIEW_GAP = 4  # pixels
CHARACTER_WIDTH = 6  # pixels: an upper estimate for one character of that font

CONTENT_DIGEST_ATTRIBUTE = "contents"  # the digest of all the inputs and settings of a cached file
_GLOB_CHARACTER = re.compile(r"[*?]")


def write_preview(path: Path, plans: list[ExtractionPlan]) -> None:
    """Write a PNG of evenly spaced crops of each set, in true colour, so that a wrong alignment is visible.

    A failed image is shown as its cause.
    """
    if path.suffix.lower() != ".png":
        raise MegabenchError(f"--preview must name a .png file, not {path}.")
    sheets = [np.asarray(_render_preview_sheet(plan)) for plan in plans]
    with write_atomically(path) as temporary_path:
        Image.fromarray(np.concatenate(sheets)).save(temporary_path, "PNG")
    logger.info(f"Saved {path}")


def _render_preview_sheet(plan: ExtractionPlan) -> Image.Image:
    images = plan.images
    width = plan.cropper.width
    height = plan.cropper.height
    rows = select_evenly_spaced_rows(len(images), PREVIEW_COLUMN_COUNT * PREVIEW_ROW_COUNT)
    crop_result = plan.cropper(CropTask.create(images, images.sort_in_read_order(rows)))
    crops = dict(zip(crop_result.rows.tolist(), crop_result.values, strict=True))

    grid_row_count = math.ceil(len(rows) / PREVIEW_COLUMN_COUNT)
    sheet = Image.new(
        "RGB",
        (
            PREVIEW_COLUMN_COUNT * (width + PREVIEW_GAP),
            CAPTION_HEIGHT + grid_row_count * (height + CAPTION_HEIGHT + PREVIEW_GAP),
        ),
        "white",
    )
    image_draw = ImageDraw.Draw(sheet)
    image_draw.text((0, 0), f"{_to_ascii(str(images.path))}: {len(rows)} of {len(images):,} images", "black")
    max_characters = width // CHARACTER_WIDTH
    for index, row in enumerate(rows.tolist()):
        grid_row, grid_column = divmod(index, PREVIEW_COLUMN_COUNT)
        left = grid_column * (width + PREVIEW_GAP)
        top = CAPTION_HEIGHT + grid_row * (height + CAPTION_HEIGHT + PREVIEW_GAP)
        if row in crops:
            sheet.paste(Image.fromarray(crops[row][..., ::-1]), (left, top))
        else:
            image_draw.text((left, top), textwrap.fill(f"Failed ({crop_result.failures[row]})", max_characters), "red")
        image_draw.text((left, top + height), _to_ascii(images.keys[row])[-max_characters:], "black")
    return sheet


def _to_ascii(text: str) -> str:
    return text.encode("ascii", "replace").decode()


@contextmanager
def extract_inputs(
    image_paths: dict[str, Path],
    crops: dict[str, CropBatches],
    provenances: dict[Path, Provenance],
    options: ImageOptions,
) -> Iterator[tuple[dict[str, Path], str]]:
    """Yield the packed file of each named input, and the model's name. `provenances` are those of the other inputs."""
    extraction_options = options.get_option_group(ExtractionOptions)
    if not image_paths:
        validate_options_for_crops(extraction_options)
    extractor = Extractor(extraction_options, options.find_default_landmarks())
    validate_same_provenance(
        provenances | dict.fromkeys([*image_paths.values(), *map(Path, crops)], extractor.provenance)
    )
    with ExitStack() as exit_stack:
        packed_files = {}
        if image_paths:
            packed_files = _extract_sets(image_paths, extractor, options, exit_stack)
        for name, batches in crops.items():
            packed_files[name] = Path(exit_stack.enter_context(TemporaryDirectory(prefix="megabench-")), f"{name}.h5")
            write_batch_features(name, batches, extractor, packed_files[name])
        yield packed_files, extractor.network.name


def _extract_sets(
    paths: dict[str, Path], extractor: Extractor, options: ImageOptions, exit_stack: ExitStack
) -> dict[str, Path]:
    """Return the packed file of each named input. Those of a Python model are deleted when `exit_stack` exits."""
    sets_by_path = {path: exit_stack.enter_context(open_images(path)) for path in dict.fromkeys(paths.values())}
    image_sets = select_images({name: sets_by_path[path] for name, path in paths.items()}, options)
    draw = create_drawn_images(image_sets["gallery"], options) if "gallery" in image_sets else None
    if draw:
        image_sets["gallery"] = draw.images
    distinct_sets = {id(images): images for images in image_sets.values()}
    plans = {set_id: extractor.create_plan(images) for set_id, images in distinct_sets.items()}
    if extractor.options.preview:
        write_preview(extractor.options.preview, list(plans.values()))
    files_by_set_id = {
        set_id: _extract_drawn_images(draw, plan, extractor, exit_stack)
        if draw and set_id == id(image_sets["gallery"])
        else _extract_or_reuse_packed_file(plan, extractor, exit_stack)
        for set_id, plan in plans.items()
    }
    return {name: files_by_set_id[id(images)] for name, images in image_sets.items()}


def _extract_drawn_images(draw: DrawnImages, plan: ExtractionPlan, extractor: Extractor, exit_stack: ExitStack) -> Path:
    """Return the packed file of the images of `draw`.

    If --failed skip omits some, the draw is repeated without them, so that it equals a draw from the features of the
    whole set.
    """
    reusable_files: list[Path] = []
    while True:
        path = _extract_or_reuse_packed_file(
            _add_header_attribute(plan, FULL_GALLERY_ATTRIBUTE, draw.signature_map_json),
            extractor,
            exit_stack,
            reusable_files,
        )
        with hdf5.open_file(path) as file:
            skipped_rows = np.flatnonzero(np.isin(plan.header.cache_keys, file["stamps"][:], invert=True))  # type: ignore[arg-type]
        if not draw.exclude_keys({plan.images.keys[row] for row in skipped_rows.tolist()}):
            return path
        plan = extractor.create_plan(draw.images)
        reusable_files = [path] if extractor.network.is_python_model else []


def _extract_or_reuse_packed_file(
    plan: ExtractionPlan, extractor: Extractor, exit_stack: ExitStack, reusable_files: Sequence[Path] = ()
) -> Path:
    """Return the packed file for `plan`, extracting it if it is not cached.

    There is one file for each model and selection of a set, which is updated when the images change. Unchanged rows are
    copied from the files of the set's other selections; or for a Python model, only from `reusable_files`.
    """
    embedder = extractor.embedder
    # The cache key omits a Python model's weights, because each training epoch would otherwise add a directory.
    model_key = extractor.network.name if extractor.network.is_python_model else extractor.network.sha256
    with lock_cache_entry("features", plan, model_key, embedder.preprocessing.to_json()) as directory:
        if not plan.images.has_user_order:
            plan = _add_header_attribute(plan, UNORDERED_ATTRIBUTE, "true")
        file_stem = _GLOB_CHARACTER.sub("_", plan.images.path.resolve().name)
        path = directory / plan.images.selection_digest / f"{file_stem}.h5"
        if extractor.network.is_python_model:
            extractor.write_features(plan, path, reusable_files)
            with wrap_write_errors(path):
                return path.replace(Path(exit_stack.enter_context(TemporaryDirectory(dir=directory)), path.name))
        content_digest = compute_digest(plan.header.compute_digest(), extractor.options.failed)
        if _read_cached_digest(path) == content_digest:
            logger.info(f"Using the features of {plan.images.path} that are cached in {path}")
            return path
        cached_files = [file for file in sorted(directory.rglob(glob.escape(path.name))) if _read_cached_digest(file)]
        extractor.write_features(
            _add_header_attribute(plan, CONTENT_DIGEST_ATTRIBUTE, content_digest), path, cached_files
        )
        logger.info(f"The features of {plan.images.path} are cached in {path}")
    return path


def _add_header_attribute(plan: ExtractionPlan, name: str, value: str) -> ExtractionPlan:
    return replace(plan, header=replace(plan.header, attributes={**plan.header.attributes, name: value}))


def _read_cached_digest(path: Path) -> str | None:
    try:
        with hdf5.open_file(path) as file:
            return file.attrs.get(CONTENT_DIGEST_ATTRIBUTE)
    except OSError:
        return None  # a missing or corrupt file is extracted again
