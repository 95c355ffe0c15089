"""Aligned crops in memory: an array or a tensor, or an iterable of batches such as a torch DataLoader."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from megabench.features import Features

MIN_CROP_SIDE = 8  # pixels; so that features of N x D x 1 x 1 are not detected as crops
CROPS_PER_BATCH = 256  # an array is converted in batches of this size


@dataclass
class CropBatches:
    """Batches that can be iterated only once. A batch is an array of crops, or a tuple or list of (crops, labels)."""

    batches: Iterator[Any]
    keys: Any = None
    labels: Any = None
    is_shuffled: bool = False


def wrap_crops(value: Any) -> Any:
    """Return `CropBatches` if `value` has the shape of crops. Otherwise return `value`, or for an iterator, a new one
    that restores the peeked element.
    """
    if isinstance(value, Features):
        crops = wrap_crops(value.features)
        if not isinstance(crops, CropBatches):
            return value
        return CropBatches(crops.batches, value.keys, value.labels, crops.is_shuffled)
    if hasattr(value, "shape"):
        if len(value.shape) != 4 or not has_crop_shape(value):
            return value
        return CropBatches(value[start : start + CROPS_PER_BATCH] for start in range(0, len(value), CROPS_PER_BATCH))
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        return value
    iterator = iter(value)
    peeked_elements = list(islice(iterator, 1))
    elements = chain(peeked_elements, iterator)
    first_element = peeked_elements[0] if peeked_elements else None
    if isinstance(first_element, Mapping):  # `_CropReader` rejects it, with a hint
        has_crops = any(map(has_crop_shape, first_element.values()))
    else:
        has_crops = has_crop_shape(
            first_element[0] if isinstance(first_element, tuple | list) and first_element else first_element
        )
    if not has_crops:
        return elements if isinstance(value, Iterator) else value
    # A DataLoader's batch sampler wraps its sampler. A DistributedSampler has a `shuffle` attribute.
    sampler = getattr(getattr(value, "batch_sampler", None), "sampler", getattr(value, "sampler", None))
    is_shuffled = type(sampler).__name__.endswith("RandomSampler") or getattr(sampler, "shuffle", False) is True
    return CropBatches(elements, is_shuffled=is_shuffled)


def has_crop_shape(value: Any) -> bool:
    """Return whether `value` is one colour image or a batch of them, with the channels first or last."""
    shape = tuple(getattr(value, "shape", ()))
    if len(shape) not in (3, 4):
        return False
    return (shape[-1] == 3 and min(shape[-3:-1]) >= MIN_CROP_SIDE) or (
        shape[-3] == 3 and min(shape[-2:]) >= MIN_CROP_SIDE
    )
