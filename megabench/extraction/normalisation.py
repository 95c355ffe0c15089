"""The mean and standard deviation that map pixel values of 0 to 255 to the range that a model expects."""

from collections.abc import Callable
from enum import Enum, auto

import numpy as np

from megabench.arrays import Array
from megabench.errors import MegabenchError
from megabench.options.parsers import ChannelValues

# A stage centres a range if its zero crossing is this close to the midpoint, as a fraction of the range.
MAX_CENTRE_OFFSET = 0.25
OUTPUT_RANGE_TOLERANCE = (
    0.02  # Relative to the output's range. It allows for float16, 8-bit quantisation, and 256 in place of 255.
)
MIN_MATCHING_FRACTION = 0.9  # Padding and resampling distort the values at the border.
MAX_STD_RATIO = 8  # An explicit std that differs from the graph's by more than this factor is on another scale.


class InputRange(Enum):
    """The values that a model expects for pixel values of 0 to 255."""

    DEFAULT = auto()  # The model implies no range, so InsightFace's -1 to 1 applies.
    UINT8 = auto()  # The input's element type is uint8.
    PIXELS = auto()  # The graph scales 0 to 255.
    UNIT = auto()  # The graph scales 0 to 1.
    AMBIGUOUS = auto()  # The graph applies arithmetic that fits none of these.


MEAN_AND_STD_BY_RANGE = {
    InputRange.DEFAULT: (127.5, 127.5),
    InputRange.UINT8: (0.0, 1.0),
    InputRange.PIXELS: (0.0, 1.0),
    InputRange.UNIT: (0.0, 255.0),
}


def classify_input_stage(
    run_stage: Callable[[list[Array]], list[Array] | None], shape: tuple[int, ...], has_batch_norm: bool
) -> InputRange:
    """Return the range that a graph's input stage normalises, by evaluating it on synthetic batches of `shape`.

    `run_stage` maps batches to the flattened values that reach the first layers, or to None if it cannot.
    """
    pixel_values = (-1, 0, 0.5, 1, 127.5, 255)
    random_batch = np.random.default_rng(0).random(shape)
    outputs = run_stage(
        [*(np.full(shape, pixel_value) for pixel_value in pixel_values), 255 * random_batch, 2 * random_batch - 1]
    )
    if outputs is None:
        return InputRange.AMBIGUOUS
    *constant_input_outputs, random_pixels_output, random_signed_output = outputs
    outputs_by_value = dict(zip(pixel_values, constant_input_outputs, strict=True))

    def has_zero_crossing(low: float, high: float, fraction: float, tolerance: float) -> bool:
        """Return whether the stage is affine from `low` to `high`, and is zero at `fraction` of that interval."""
        low_output, middle_output, high_output = (
            outputs_by_value[low],
            outputs_by_value[(low + high) / 2],
            outputs_by_value[high],
        )
        span = high_output - low_output
        is_affine = np.abs((middle_output - low_output) / span - 0.5) <= OUTPUT_RANGE_TOLERANCE
        is_match = is_affine & (np.abs(-low_output / span - fraction) <= tolerance)
        return bool(is_match.sum() > MIN_MATCHING_FRACTION * np.count_nonzero(span))  # Padding has no span.

    def maps_to_one(pixel_value: float) -> bool:
        is_varying = outputs_by_value[pixel_value] != outputs_by_value[0]
        return bool(np.abs(np.median(outputs_by_value[pixel_value][is_varying]) - 1) <= OUTPUT_RANGE_TOLERANCE)

    with np.errstate(all="ignore"):
        if has_zero_crossing(0, 255, 0.5, MAX_CENTRE_OFFSET):
            return InputRange.PIXELS
        if has_zero_crossing(0, 255, 0, OUTPUT_RANGE_TOLERANCE / 10) and maps_to_one(255):
            return InputRange.PIXELS
        if has_zero_crossing(0, 1, 0.5, MAX_CENTRE_OFFSET):
            return InputRange.UNIT
        is_identity_function = has_zero_crossing(-1, 1, 0.5, OUTPUT_RANGE_TOLERANCE) and maps_to_one(1)
        was_trained_on_centred_input = has_batch_norm and has_zero_crossing(-1, 1, 0.5, MAX_CENTRE_OFFSET / 2)
        # Per-image standardisation gives the same output for any input range.
        difference = np.linalg.norm(random_pixels_output - random_signed_output)
        is_invariant = difference < OUTPUT_RANGE_TOLERANCE * np.linalg.norm(
            random_signed_output - random_signed_output.mean()
        )
    return (
        InputRange.DEFAULT
        if is_identity_function or was_trained_on_centred_input or is_invariant
        else InputRange.AMBIGUOUS
    )


def resolve_normalisation(
    model_name: str, input_range: InputRange, mean: ChannelValues | None, std: ChannelValues | None
) -> tuple[ChannelValues, ChannelValues]:
    """Return `mean` and `std` after validation, with the defaults of `input_range` in place of None."""
    _validate_pixel_scale(mean, std)
    if input_range is InputRange.AMBIGUOUS:
        if mean is None or std is None:
            raise MegabenchError(
                f"The model {model_name} applies arithmetic to its input, and its input range cannot be inferred. "
                "Pass both --mean and --std: --mean 0 --std 1 if it takes 0 to 255, --mean 0 --std 255 if it takes "
                "0 to 1, or --mean 127.5 --std 127.5 if it takes -1 to 1."
            )
        return mean, std
    default_mean, default_std = ((value, value, value) for value in MEAN_AND_STD_BY_RANGE[input_range])
    mean, std = mean or default_mean, std or default_std
    if input_range is InputRange.UINT8:
        is_compatible = (mean, std) == (default_mean, default_std)
    else:
        has_same_scale = all(1 / MAX_STD_RATIO <= value / default_std[0] <= MAX_STD_RATIO for value in std)
        is_compatible = input_range is InputRange.DEFAULT or (has_same_scale and max(mean) < 255 * MAX_CENTRE_OFFSET)
    if not is_compatible:
        raise MegabenchError(
            f"The model {model_name} scales its own input, so {_format_options(mean, std)} would scale it twice. "
            f"Omit both options, or pass {_format_options(default_mean, default_std)}."
        )
    return mean, std


def format_per_channel(values: ChannelValues) -> str:
    """Return `values` as --mean and --std accept them."""
    return ",".join(f"{value:g}" for value in (values[:1] if len(set(values)) == 1 else values))


def _validate_pixel_scale(mean: ChannelValues | None, std: ChannelValues | None) -> None:
    """Raise if `mean` or `std` is on the scale of 0 to 1. A mean of 0 with a std of 1 is valid: unscaled pixels."""
    is_unit_mean = mean is not None and 0 < max(map(abs, mean)) <= 1
    is_unit_std = std is not None and (min(std) < 1 or (is_unit_mean and max(std) == 1))
    if is_unit_mean or is_unit_std:
        corrected_mean = _scale_to_pixels(mean) if mean and is_unit_mean else mean
        corrected_std = _scale_to_pixels(std) if std and is_unit_std else std
        raise MegabenchError(
            f"{_format_options(mean, std)} is on torchvision's scale of 0 to 1, but these options apply to pixel "
            f"values of 0 to 255. Pass {_format_options(corrected_mean, corrected_std)}."
        )


def _scale_to_pixels(values: ChannelValues) -> ChannelValues:
    first, second, third = (255 * value if abs(value) <= 1 else value for value in values)
    return first, second, third


def _format_options(mean: ChannelValues | None, std: ChannelValues | None) -> str:
    options = {"--mean": mean, "--std": std}
    return " ".join(f"{flag} {format_per_channel(values)}" for flag, values in options.items() if values)
