"""Selection of the feature, and of its norm, among a model's outputs."""

import dataclasses
import math
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from megabench.arrays import Array, is_tensor, to_numpy
from megabench.errors import MegabenchError

DEFAULT_OUTPUT_NAME = "0"  # The name of a bare array, as if it were the only element of a tuple.
UNIT_NORM_TOLERANCE = 0.02  # Above the rounding error of bfloat16.
NORM_NAME_PATTERN = re.compile(r"norms?(?![a-z])|magnitude", re.IGNORECASE)


@dataclass(frozen=True)
class OutputSelection:
    feature_name: str
    norm_name: str | None  # The output by which a unit feature is multiplied.
    is_first_output: bool
    output_count: int

    def format_summary(self) -> str:
        """Return a suffix for the log message about the model's options; empty for a model with one output."""
        if self.output_count == 1:
            return ""
        return f", output '{self.feature_name}'" + (f" times its norm '{self.norm_name}'" if self.norm_name else "")

    def compute_features(self, model_name: str, outputs: Mapping[str, Any], image_count: int) -> Array:
        """Return float32 or float64 features of shape (image_count, dim)."""
        features = _convert_to_rows(model_name, outputs[self.feature_name], image_count)
        if self.norm_name is None:
            return features
        norms = to_numpy(outputs[self.norm_name]).astype(features.dtype).reshape(image_count, 1)
        if (norms < 0).any():
            raise MegabenchError(
                f"Output '{self.norm_name}' of the model {model_name} has the negative value {norms.min():g}, so it "
                f"is not the norm of output '{self.feature_name}'. Make the model return only the feature."
            )
        return features * norms


def flatten_outputs(output: Any, image_count: int) -> dict[str, Any]:
    """Return the arrays and tensors in a model's return value, by key, field name or index. Nested names have dots."""
    # A list holds either one row for each image or, as from ONNX Runtime, one batch for each output.
    is_row_list = isinstance(output, list) and not any(
        getattr(element, "ndim", 0) >= 2 and len(element) == image_count for element in output
    )
    if is_row_list:
        return {DEFAULT_OUTPUT_NAME: np.asarray([to_numpy(row) for row in output])}
    return _collect_arrays(output, "") or {DEFAULT_OUTPUT_NAME: to_numpy(output)}


def select_output(
    model_name: str,
    outputs: Mapping[str, Any],
    image_count: int,
    requested_name: str | None,
    norm_name_by_output: Mapping[str, str] | None,
) -> OutputSelection:
    """Select `requested_name`, or else the only output with several values for each image.

    `norm_name_by_output` maps normalised outputs to their norms in an ONNX graph, and is None for other models.
    """
    sizes = {name: math.prod(output.shape) for name, output in outputs.items()}
    candidate_names = [name for name, size in sizes.items() if size > image_count] or list(outputs)
    if requested_name is not None and requested_name not in outputs:
        raise MegabenchError(
            f"The model {model_name} has no output named '{requested_name}'. Pass --output-name with one of: "
            f"{_format_outputs(outputs, candidate_names)}."
        )
    if requested_name is None and len(candidate_names) > 1:
        raise MegabenchError(
            f"The model {model_name} has several outputs that could be the feature: "
            f"{_format_outputs(outputs, candidate_names)}. Select one: "
            f"{' or '.join(f'--output-name {shlex.quote(name)}' for name in candidate_names)}."
        )
    feature_name = candidate_names[0] if requested_name is None else requested_name
    features = _convert_to_rows(model_name, outputs[feature_name], image_count)
    scalar_output_names = [name for name, size in sizes.items() if size == image_count and name != feature_name]
    feature_norms = np.linalg.norm(features.astype(np.float64), axis=1)
    has_unit_norm = np.allclose(feature_norms, 1, rtol=0, atol=UNIT_NORM_TOLERANCE)
    norm_names = _find_norm_names(feature_name, scalar_output_names, norm_name_by_output) if has_unit_norm else []
    if len(norm_names) > 1:
        raise MegabenchError(
            f"The model {model_name} has several outputs that could be the norm of output '{feature_name}': "
            f"{', '.join(norm_names)}. Make it return only the feature and its norm."
        )
    is_first_output = feature_name == next(iter(outputs))
    return OutputSelection(feature_name, next(iter(norm_names), None), is_first_output, len(outputs))


def _find_norm_names(
    feature_name: str, scalar_output_names: list[str], norm_name_by_output: Mapping[str, str] | None
) -> list[str]:
    """Return the `scalar_output_names` that could be the norm of the output `feature_name`.

    The graph takes precedence, then the outputs' names, and then, for a tuple, AdaFace's convention of (feature, norm).
    """
    if norm_name_by_output and norm_name_by_output.get(feature_name) in scalar_output_names:
        return [norm_name_by_output[feature_name]]
    unpaired_names = [name for name in scalar_output_names if name not in (norm_name_by_output or {}).values()]
    matching_names = [name for name in unpaired_names if NORM_NAME_PATTERN.search(name)]
    if matching_names or norm_name_by_output is not None:
        return matching_names
    return [name for name in scalar_output_names if name.rpartition(".")[2].isdigit()]


def _collect_arrays(value: Any, name: str) -> dict[str, Any]:
    if isinstance(value, Mapping):
        children = dict(value)
    elif dataclasses.is_dataclass(value):
        children = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif isinstance(value, tuple | list):
        children = dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    elif is_tensor(value) or hasattr(value, "__array__"):
        return {name or DEFAULT_OUTPUT_NAME: value if is_tensor(value) else np.asarray(value)}
    else:
        return {}
    arrays: dict[str, Any] = {}
    for key, child in children.items():
        arrays |= _collect_arrays(child, f"{name}.{key}" if name else str(key))
    return arrays


def _convert_to_rows(model_name: str, output: Any, image_count: int) -> Array:
    features = to_numpy(output)
    if features.ndim < 2 or len(features) != image_count or features.dtype.kind not in "fiub":
        raise MegabenchError(
            f"The model {model_name} returns {features.dtype} of shape {features.shape} for a batch of "
            f"{image_count} images. It must return a row of numbers for each image."
        )
    return features.reshape(image_count, -1).astype(np.float64 if features.dtype == np.float64 else np.float32)


def _format_outputs(outputs: Mapping[str, Any], names: list[str]) -> str:
    return ", ".join(f"'{name}' ({' x '.join(['N', *map(str, outputs[name].shape[1:])])})" for name in names)
