"""The weights and the training mode of a torch module. Imported only after the caller has imported torch."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import numpy as np
import torch

from megabench.arrays import to_numpy
from megabench.errors import MegabenchError

_MISSING = object()


def list_weights(module: Any) -> list[Any]:
    """Return the tensors of the state dict, or the graph's constants for a frozen TorchScript module."""
    values = list(module.state_dict().values())
    for submodule in module.modules():
        if not hasattr(submodule, "training"):  # Freezing removes this attribute.
            values += [node.output().toIValue() for node in submodule.graph.findAllNodes("prim::Constant")]
    return [value for value in values if torch.is_tensor(value)]


def hash_weights(weights: list[Any]) -> str:
    hasher = hashlib.sha256()
    for tensor in weights:
        dense_tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
        hasher.update(np.ascontiguousarray(to_numpy(dense_tensor)).tobytes())
    return hasher.hexdigest()


def get_exported_input_shape(module: Any) -> list[int | None] | None:
    """Return the input shape that torch.export recorded, with None for a dynamic size; or None for another module."""
    graph = getattr(module, "graph", None)
    if not isinstance(graph, torch.fx.Graph):
        return None
    example_inputs = [node.meta.get("val") for node in graph.find_nodes(op="placeholder")]
    if not example_inputs or not torch.is_tensor(example_inputs[0]) or example_inputs[0].ndim != 4:
        return None
    return [size if isinstance(size, int) else None for size in example_inputs[0].shape]


@contextmanager
def switch_to_evaluation_mode(module: Any, model_name: str) -> Iterator[None]:
    """Put `module` in evaluation mode, and afterwards restore its modes, attributes and tensors exactly.

    Calling train() again is not enough: a LoRA layer merges its adapter in eval(), and unmerges it with rounding error.
    """
    submodules = list(module.modules())
    training_modes = [(submodule, submodule.training) for submodule in submodules if hasattr(submodule, "training")]
    attribute_snapshots = [dict(vars(submodule)) for submodule in submodules]
    tensors = dict(chain(module.named_parameters(), module.named_buffers()))
    tensor_snapshots = {
        name: (tensor.detach().to("cpu", copy=True), tensor.requires_grad) for name, tensor in tensors.items()
    }
    changed_attributes = []
    try:
        _set_training_mode(module, False)
        changed_attributes = [
            (submodule, name, value)
            for submodule, saved_attributes in zip(submodules, attribute_snapshots, strict=True)
            for name, value in saved_attributes.items()
            if vars(submodule).get(name, _MISSING) is not value
        ]
        running_means = {name: tensor.clone() for name, tensor in tensors.items() if name.endswith("running_mean")}
        yield
        if updated_names := [
            name for name, saved_tensor in running_means.items() if (tensors[name] - saved_tensor).abs().gt(0).any()
        ]:
            raise MegabenchError(
                f"The model {model_name} updates {updated_names[0]} in evaluation mode, so its batch norm uses batch "
                "statistics. Call model.eval() before exporting or tracing it."
            )
    finally:
        for submodule, is_training in training_modes:  # Parents precede their children.
            if submodule.training != is_training:
                _set_training_mode(submodule, is_training)
        for submodule, name, value in changed_attributes:
            vars(submodule)[name] = value
        for name, (saved_tensor, requires_grad) in tensor_snapshots.items():
            _restore_tensor(tensors[name], saved_tensor, requires_grad)


def _set_training_mode(module: Any, is_training: bool) -> None:
    try:
        module.train() if is_training else module.eval()
    except NotImplementedError:  # From a torch.export module, whose graph has a fixed mode. It may be a submodule.
        module.training = is_training
        for child in module.children():
            _set_training_mode(child, is_training)


def _restore_tensor(tensor: Any, saved_tensor: Any, requires_grad: bool) -> None:
    """Restore `tensor` to `saved_tensor` through `data`, so that a pending backward pass detects no in-place change."""
    if tensor.shape != saved_tensor.shape:  # A quantisation observer resizes its buffers.
        tensor.data = saved_tensor.to(tensor.device)
    elif not torch.equal(tensor.cpu().to_dense(), saved_tensor.to_dense()):
        tensor.data.copy_(saved_tensor)
    if tensor.requires_grad != requires_grad:
        tensor.requires_grad_(requires_grad)
