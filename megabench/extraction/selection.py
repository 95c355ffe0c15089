"""Selection of images before extraction: by a list of identities or keys, and by the random draw of --draw-probes."""

import json
from collections.abc import Sequence
from itertools import compress

import numpy as np

from megabench.arrays import Array, compute_digest
from megabench.datasets.drawn_probes import draw_probes, get_subset_rows
from megabench.datasets.galleries import format_gallery_signature, select_galleries
from megabench.datasets.labels import get_labels_at_level, infer_labels_from_keys, normalise_label
from megabench.errors import MegabenchError, format_list, logger
from megabench.extraction.image_sets import ImageSet
from megabench.io.formats import FileContents
from megabench.io.keys import Keys, compute_set_digest
from megabench.io.roles import Role
from megabench.io.sources import FeatureSource
from megabench.io.stores import InMemoryStore
from megabench.io.tables import load_table, read_table
from megabench.options import format_flag
from megabench.options.groups import FailurePolicy, GalleryOptions, ImageOptions, LabelOptions, ReadingOptions


def select_images(image_sets: dict[str, ImageSet], options: ImageOptions) -> dict[str, ImageSet]:
    """Apply --select-identities or --select-keys to `image_sets`, which are keyed by option name.

    If there are record sets, the selection applies only to them. It never applies to the `training` set; but if that is
    also a selected set, `training` becomes the complement of the selection.
    """
    if options.select_identities and options.select_keys:
        raise MegabenchError("--select-identities and --select-keys are two ways to select images. Pass one.")
    if not (list_path := options.select_identities or options.select_keys):
        return image_sets
    option_text = f"{format_flag('select_keys' if options.select_keys else 'select_identities')} {list_path}"
    table = read_table(list_path, Role.KEY if options.select_keys else Role.LABEL)
    cells = table.get_keys() if options.select_keys else table.get_values(Role.LABEL, None, len(table))
    entries = list(dict.fromkeys(cells))
    if not entries:
        raise MegabenchError(f"{option_text} is empty. List one on each line.")
    non_training_sets = {id(images): images for name, images in image_sets.items() if name != "training"}
    target_sets = {
        set_id: images for set_id, images in non_training_sets.items() if images.addresses is not None
    } or non_training_sets

    has_label_table = options.get_option_group(LabelOptions).labels is not None
    labelled_option_name = "gallery" if options.to_dict().get("draw_probes") else "probes"
    labelled_sets = [image_sets.get(name) for name in (labelled_option_name, "features", "images") if has_label_table]
    masks = {}
    is_matched = np.zeros(len(entries), bool)
    for set_id, images in target_sets.items():
        if images.pair_flags is not None:
            raise MegabenchError(f"{option_text} cannot select from {images.path}, which is a set of pairs. Omit it.")
        if options.select_identities and any(images is labelled_set for labelled_set in labelled_sets):
            raise MegabenchError(
                f"--select-identities cannot use --labels to select from {images.path}. Pass --select-keys instead."
            )
        if options.select_keys:
            masks[set_id], is_matched_in_set = _match_keys(images, Keys(entries, list_path))
        else:
            masks[set_id], is_matched_in_set = _match_identities(images, entries, options)
        if not is_matched_in_set.any():
            raise MegabenchError(
                f"No line of {option_text}, such as {entries[0]!r}, matches {images.path}, whose first image has the "
                f"key {images.keys[0]!r} and the label {(_get_labels(images, options) or [''])[0]!r}. Check the list."
            )
        is_matched |= is_matched_in_set
    if unmatched_entries := list(compress(entries, ~is_matched)):
        raise MegabenchError(
            f"{option_text} has lines that match no image: {format_list(unmatched_entries, len(unmatched_entries))}. "
            "Remove them."
        )

    digest = compute_digest(bool(options.select_keys), sorted(entries))
    subsets = {set_id: target_sets[set_id].select_rows(np.flatnonzero(mask), digest) for set_id, mask in masks.items()}
    selected_sets = {name: subsets.get(id(images), images) for name, images in image_sets.items()}
    if (training_mask := masks.get(id(image_sets.get("training")))) is not None:
        if training_mask.all():
            raise MegabenchError(
                f"{option_text} selects all of --training {image_sets['training'].path}. Pass another set."
            )
        selected_sets["training"] = image_sets["training"].select_rows(np.flatnonzero(~training_mask), f"not {digest}")
    return selected_sets


def _match_keys(images: ImageSet, entries: Keys) -> tuple[Array, Array]:
    """Return masks of the listed images, and of the `entries` that match one."""
    rows = Keys(images.keys, images.path).locate(entries).rows
    mask = np.zeros(len(images), bool)
    mask[rows[rows >= 0]] = True
    return mask, rows >= 0


def _match_identities(images: ImageSet, entries: list[str], options: ImageOptions) -> tuple[Array, Array]:
    """Return masks of the images of the listed identities, and of the `entries` that match an image.

    A corrupt record of unknown identity is selected, so that --failed applies to it.
    """
    if (labels := _get_labels(images, options)) is None:
        raise MegabenchError(f"--select-identities needs labels, and {images.path} has none. Use --select-keys.")
    normalised_entries = list(map(normalise_label, entries))
    listed_labels = set(normalised_entries)
    selected_labels = {label for label in set(labels) if normalise_label(label) in listed_labels}
    mask = np.fromiter(map(selected_labels.__contains__, labels), bool, len(images))
    matched_labels = set(map(normalise_label, selected_labels))
    is_matched = np.array([entry in matched_labels for entry in normalised_entries])
    return mask if images.is_unlabelled is None else mask | images.is_unlabelled, is_matched


def _get_labels(images: ImageSet, options: ImageOptions) -> Sequence[str] | None:
    if (label_level := options.get_option_group(ReadingOptions).label_level) is not None:
        return get_labels_at_level(images.keys, label_level, images.path)
    return images.labels or infer_labels_from_keys(list(images.keys))


class DrawnImages:
    """The images that a run with --draw-probes uses.

    Identities, their images and distractors are each drawn by lowest priority, which depends only on a label or key
    and the seed. So the run draws the same images from this subset as from the full set.
    """

    images: ImageSet
    signature_map_json: str  # the value of FULL_GALLERY_ATTRIBUTE: {subset's signature: full gallery's signature}

    def __init__(self, all_images: ImageSet, options: GalleryOptions, identity_count: int) -> None:
        self._all_images = all_images
        self._options = options
        self._identity_count = identity_count
        self._is_excluded = np.zeros(len(all_images), bool)
        self._draw_images()

    def exclude_keys(self, keys: set[str]) -> bool:
        """Exclude `keys` from `images`, and draw again. Return False if all of them were already excluded."""
        rows = self._rows[np.fromiter(map(keys.__contains__, self.images.keys), bool)]
        if self._is_excluded[rows].all():
            return False
        self._is_excluded[rows] = True
        self._draw_images()
        return True

    def _draw_images(self) -> None:
        options = self._options
        all_images = self._all_images
        probes, distractors = draw_probes(self._create_source(), options.labels, self._identity_count, options.seed)
        distractor_rows = get_subset_rows(distractors)
        is_distractor_drawn = np.zeros(len(distractor_rows), bool)
        galleries = select_galleries(distractors, None, options.distractors, options.sets, options.seed)
        for gallery in galleries:
            is_distractor_drawn[slice(None) if gallery.images.rows is None else gallery.images.rows] = True
        if options.sets > 1 and is_distractor_drawn.sum() == galleries[-1].requested_size:
            # A gallery of all the distractors would be evaluated as one set.
            is_distractor_drawn[is_distractor_drawn.argmin()] = True

        is_included_image_used = np.zeros(len(all_images) - int(self._is_excluded.sum()), bool)
        is_included_image_used[get_subset_rows(probes)] = is_included_image_used[
            distractor_rows[is_distractor_drawn]
        ] = True
        is_used = self._is_excluded.copy()  # excluded images are retained, so the packed file counts them as skipped
        # An unlabelled record may be a probe's, so it must be reported. With --failed miss it is only a distractor.
        if all_images.is_unlabelled is not None and options.failed is not FailurePolicy.MISS:
            is_included_image_used |= all_images.is_unlabelled[~self._is_excluded]
        is_used[~self._is_excluded] = is_included_image_used
        self._rows = np.flatnonzero(is_used)
        selection_digest = compute_digest(self._identity_count, options.seed, options.distractors, options.sets)
        self.images = all_images if is_used.all() else all_images.select_rows(self._rows, selection_digest)
        logger.info(f"The draw uses {len(self._rows):,} of the {len(all_images):,} images of {all_images.path}.")

        assert distractors.keys is not None
        hashes = distractors.keys.hashes
        subset_signature, full_signature = (
            format_gallery_signature(compute_set_digest(key_hashes), options.seed)
            for key_hashes in (hashes[is_included_image_used[distractor_rows]], hashes)
        )
        self.signature_map_json = json.dumps({subset_signature: full_signature})

    def _create_source(self) -> FeatureSource:
        """Return the keys and labels of the images that are not excluded, with a placeholder for their features."""
        images = self._all_images
        is_included = ~self._is_excluded
        contents = FileContents(InMemoryStore(np.broadcast_to(np.float32(0), (int(is_included.sum()), 1))))
        contents.text_readers[Role.KEY] = lambda: compress(images.keys, is_included)
        if labels := images.labels:
            contents.text_readers[Role.LABEL] = lambda: compress(labels, is_included)
        return FeatureSource(images.path, contents, label_level=self._options.label_level)


def create_drawn_images(images: ImageSet, options: ImageOptions) -> DrawnImages | None:
    """Return the images that --draw-probes uses.

    Return None if there is no draw, or if it depends on a list that is matched to all the rows by position.
    """
    identity_count = options.to_dict().get("draw_probes")
    if not identity_count or images.pair_flags is not None:
        return None
    gallery_options = options.get_option_group(GalleryOptions)
    labels_option = gallery_options.labels
    is_positional = (
        labels_option is not None and load_table(labels_option, "The list of labels", Role.LABEL).key_index is None
    )
    if is_positional or gallery_options.gallery_keys is not None:
        return None
    return DrawnImages(images, gallery_options, identity_count)
