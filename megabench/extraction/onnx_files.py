"""Reading an .onnx file, and querying and rewriting its graph.

The queries use tensor connections and operator types, never node names.
"""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from graphlib import TopologicalSorter
from itertools import permutations
from pathlib import Path

import onnx
from onnx import GraphProto, ModelProto, NodeProto, StringStringEntryProto, TensorProto, ValueInfoProto, helper
from onnx.inliner import inline_local_functions

from megabench.errors import MegabenchError
from megabench.files import wrap_read_errors

# Substrings of the operator types that apply learned weights, such as ConvInteger and QLinearMatMul.
LAYER_OPERATORS = ("Conv", "MatMul", "Gemm", "Einsum", "Attention", "DynamicQuantizeLinear")
ARITHMETIC_OPERATORS = frozenset(
    {"Add", "Sub", "Mul", "Div", "Pow", "Sum", "Mean", "Clip", "Min", "Max", "BatchNormalization"}
    | {"QLinearAdd", "QLinearMul", "Affine", "Scale", "Scaler", "ImageScaler"}
)
SHAPE_OPERATORS = frozenset({"Shape", "Size"})  # Their outputs do not depend on pixel values.
VALUE_PRESERVING_OPERATORS = frozenset({"Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze"})
NORM_REDUCTIONS = frozenset({"ReduceL2", "ReduceSum", "ReduceSumSquare"})
NORM_OPERATORS = VALUE_PRESERVING_OPERATORS | NORM_REDUCTIONS | {"Abs", "Mul", "Pow", "Sqrt", "Add", "Clip", "Max"}
SCALING_OPERATORS = frozenset({"Div", "Mul", "LpNormalization"})
NHWC_TO_NCHW = [0, 3, 1, 2]

DETECTOR_OUTPUT_COUNT = 9  # scores, boxes and landmarks, at three strides
# InsightFace's directories also hold attribute and dense landmark models, which it identifies by these input sizes.
AUXILIARY_MODEL_INPUT_SIZES = (96, 192)


@dataclass(frozen=True)
class InputStage:
    """The nodes between a model's input and its first layers."""

    transposes_from_nhwc: bool
    has_arithmetic: bool
    has_batch_norm: bool
    # A serialised model whose outputs are the first layers' inputs. None without arithmetic, or with control flow.
    serialized_model: bytes | None


def get_inputs(graph: GraphProto) -> list[ValueInfoProto]:
    """Return the inputs that a caller must feed. Old exporters list the initializers as inputs too."""
    initializer_names = {tensor.name for tensor in graph.initializer}
    return [value for value in graph.input if value.name not in initializer_names]


def list_external_locations(graph: GraphProto) -> list[StringStringEntryProto]:
    """Return, for each external tensor, the mutable entry whose value is the relative path of its file."""
    return [entry for tensor in _iterate_tensors(graph) for entry in tensor.external_data if entry.key == "location"]


def extract_input_stage(model: ModelProto) -> InputStage:
    nodes, output_names = _trace_input_stage(model.graph)
    pixel_tensors = {get_inputs(model.graph)[0].name, *(name for node in nodes for name in node.output)}
    # Arithmetic between two pixel tensors, such as x / max(x), implies no input range.
    has_arithmetic = any(
        node.op_type in ARITHMETIC_OPERATORS and (len(node.input) == 1 or not pixel_tensors.issuperset(node.input))
        for node in nodes
    )
    has_control_flow = any(_list_subgraphs(node) for node in nodes)
    transposes = [node for node in nodes if node.op_type == "Transpose"]
    is_evaluable = has_arithmetic and not has_control_flow
    return InputStage(
        transposes_from_nhwc=any(
            attribute.ints == NHWC_TO_NCHW for node in transposes[:1] for attribute in node.attribute
        ),
        has_arithmetic=has_arithmetic or has_control_flow,
        has_batch_norm=any(node.op_type == "BatchNormalization" for node in nodes),
        serialized_model=_extract_model(model, output_names).SerializeToString() if is_evaluable else None,
    )


def find_norm_outputs(graph: GraphProto) -> dict[str, str]:
    """Map each output that the graph computes as x / ||x|| to the output that it computes as ||x||."""
    producers = {name: node for node in graph.node for name in node.output}

    def find_source(name: str) -> str:
        while name in producers and producers[name].op_type in VALUE_PRESERVING_OPERATORS:
            name = producers[name].input[0]
        return name

    def is_norm_of(name: str, operands: set[str]) -> bool:
        has_reduction = False
        while name in producers and producers[name].op_type in NORM_OPERATORS:
            has_reduction |= producers[name].op_type in NORM_REDUCTIONS
            name = producers[name].input[0]
            if has_reduction and name in operands:
                return True
        return False

    norm_outputs = {}
    for feature_name, norm_name in permutations([output.name for output in graph.output], 2):
        node = producers.get(find_source(feature_name))
        if node and node.op_type in SCALING_OPERATORS and is_norm_of(norm_name, set(map(find_source, node.input))):
            norm_outputs[feature_name] = norm_name
    return norm_outputs


def decompose_prelu(graph: GraphProto) -> None:
    """Replace each PRelu node, in place, with four elementwise nodes that give bit-identical output.

    On a CPU, ONNX Runtime's PRelu kernel takes half of MobileFaceNet's time.
    """
    for index in reversed(range(len(graph.node))):
        node = graph.node[index]
        if node.op_type != "PRelu":
            continue
        (operand, slope), (output,) = node.input, node.output
        positive_name, negative_name, scaled_name = (
            f"{output} ({suffix})" for suffix in ("positive", "negative", "scaled")
        )
        node.CopyFrom(helper.make_node("Add", [positive_name, scaled_name], [output]))
        graph.node.insert(index, helper.make_node("Mul", [negative_name, slope], [scaled_name]))
        graph.node.insert(index, helper.make_node("Sub", [operand, positive_name], [negative_name]))
        graph.node.insert(index, helper.make_node("Relu", [operand], [positive_name]))


def _trace_input_stage(graph: GraphProto) -> tuple[list[NodeProto], list[str]]:
    """Return the nodes that depend on pixel values and on no layer, and the tensors that they pass to later nodes."""
    pixel_tensors = {get_inputs(graph)[0].name}
    activations: set[str] = set()
    nodes, output_names = [], []
    for node in _sort_nodes(graph, [output.name for output in graph.output]):
        if node.op_type in SHAPE_OPERATORS:
            continue
        input_names = _list_input_names(node)
        pixel_inputs = [name for name in input_names if name in pixel_tensors]
        is_layer = any(operator in node.op_type for operator in LAYER_OPERATORS)
        if activations.intersection(input_names) or (pixel_inputs and is_layer):
            activations.update(filter(None, node.output))
            output_names += pixel_inputs
        elif pixel_inputs:
            pixel_tensors.update(filter(None, node.output))
            nodes.append(node)
    output_names = output_names or [output.name for output in graph.output if output.name in pixel_tensors]
    # An integer layer reads quantised codes; their real values are the quantiser's input.
    unquantised_names = {node.output[0]: node.input[0] for node in nodes if node.op_type == "QuantizeLinear"}
    return nodes, list(dict.fromkeys(unquantised_names.get(name, name) for name in output_names))


def _extract_model(model: ModelProto, output_names: list[str]) -> ModelProto:
    """Return the part of `model` that computes `output_names`, without the learned affine part of any batch norm."""
    nodes = []
    for node in _sort_nodes(model.graph, output_names):
        nodes += _remove_learned_affine(node) if node.op_type == "BatchNormalization" else [node]
    used_names = {name for node in nodes for name in _list_input_names(node)}
    initializers = [tensor for tensor in model.graph.initializer if tensor.name in used_names]
    outputs = [ValueInfoProto(name=name) for name in output_names]
    graph = helper.make_graph(nodes, "input stage", get_inputs(model.graph), outputs, initializers)
    minimum_ir_version = 4  # Earlier versions require each initializer to be an input.
    return helper.make_model(
        graph, opset_imports=model.opset_import, ir_version=max(model.ir_version, minimum_ir_version)
    )


def _remove_learned_affine(batch_norm: NodeProto) -> list[NodeProto]:
    """Return nodes that apply only the running statistics, which describe the training input."""
    zeros_name, ones_name = (f"{batch_norm.output[0]} ({name})" for name in ("zeros", "ones"))
    replacement = NodeProto()
    replacement.CopyFrom(batch_norm)
    replacement.input[1], replacement.input[2] = ones_name, zeros_name
    bias_name = batch_norm.input[2]
    return [
        helper.make_node("Sub", [bias_name, bias_name], [zeros_name]),
        helper.make_node("Exp", [zeros_name], [ones_name]),
        replacement,
    ]


def _sort_nodes(graph: GraphProto, output_names: list[str]) -> list[NodeProto]:
    """Return the nodes that `output_names` depend on, in topological order. ONNX Runtime accepts unsorted files."""
    nodes = list(graph.node)
    producer_indices = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    dependencies: dict[int, list[int]] = {}
    pending_indices = [producer_indices[name] for name in output_names if name in producer_indices]
    while pending_indices:
        if (index := pending_indices.pop()) not in dependencies:
            dependencies[index] = [
                producer_indices[name] for name in _list_input_names(nodes[index]) if name in producer_indices
            ]
            pending_indices += dependencies[index]
    return [nodes[index] for index in TopologicalSorter(dependencies).static_order()]


def _list_subgraphs(node: NodeProto) -> list[GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def _list_input_names(node: NodeProto) -> list[str]:
    """Return the input names of `node`, including those that its subgraphs read from the enclosing graph."""
    inner_nodes = (inner_node for subgraph in _list_subgraphs(node) for inner_node in subgraph.node)
    return [*node.input, *(name for inner_node in inner_nodes for name in _list_input_names(inner_node))]


def _iterate_tensors(graph: GraphProto) -> Iterator[TensorProto]:
    yield from graph.initializer
    for node in graph.node:
        yield from (attribute.t for attribute in node.attribute if attribute.HasField("t"))
        for subgraph in _list_subgraphs(node):
            yield from _iterate_tensors(subgraph)


class ModelType(Enum):
    RECOGNISER = auto()
    DETECTOR = auto()
    OTHER = auto()


@dataclass(frozen=True)
class OnnxFile:
    path: Path
    model_type: ModelType
    weight_files: tuple[str, ...]  # External data, relative to the directory of `path`.
    data_directory: Path  # The base of the external data paths in the serialised models.
    opset_version: int
    output_names: tuple[str, ...]
    norm_outputs: dict[str, str]  # From the name of a normalised output to the name of its norm.
    input_stage: InputStage

    def compute_sha256(self) -> str:
        """Return the digest of the file followed by its weight files."""
        hasher = hashlib.sha256()
        for path in (self.path, *(self.path.parent / name for name in self.weight_files)):
            with wrap_read_errors(path, "a model"), path.open("rb") as stream:
                hashlib.file_digest(stream, lambda: hasher)
        return hasher.hexdigest()

    def serialize_for_cpu(self) -> bytes:
        """Return the model with each PRelu decomposed. External data stays in `weight_files`."""
        with wrap_read_errors(self.path, "an ONNX model"):
            model = _load_model(self.path)
            _resolve_external_data(model.graph, self.path)
            decompose_prelu(model.graph)
            return model.SerializeToString()


def read_onnx(path: Path) -> OnnxFile:
    if path.suffix.lower() in (".pt", ".pt2", ".pth", ".ckpt", ".safetensors"):
        raise MegabenchError(
            f"{path} is a PyTorch file, not an ONNX model. Export it with torch.onnx.export, or in Python pass the "
            "module as model=."
        )
    with wrap_read_errors(path, "an ONNX model"):
        model = _load_model(path)
        graph = model.graph
        if not get_inputs(graph):
            raise ValueError("it has no graph with an input")
        weight_files = sorted({location.value for location in list_external_locations(graph)})
        data_directory = _resolve_external_data(graph, path)
        opset_versions = [opset.version for opset in model.opset_import if opset.domain in ("", "ai.onnx")]
        return OnnxFile(
            path=path,
            model_type=_classify_graph(graph),
            weight_files=tuple(weight_files),
            data_directory=data_directory,
            opset_version=max(opset_versions, default=0),
            output_names=tuple(output.name for output in graph.output),
            norm_outputs=find_norm_outputs(graph),
            input_stage=extract_input_stage(model),
        )


def find_model_in_directory(directory: Path, model_type: ModelType) -> OnnxFile | None:
    files = [read_onnx(path) for path in sorted(directory.glob("[!.]*.onnx"))]
    matches = [file for file in files if file.model_type is model_type]
    if len(matches) > 1:
        flag = "--detector" if model_type is ModelType.DETECTOR else "--model"
        names = ", ".join(file.path.name for file in matches)
        raise MegabenchError(f"{directory} holds several models of one type: {names}. Pass one file with {flag}.")
    return matches[0] if matches else None


def _load_model(path: Path) -> onnx.ModelProto:
    model = onnx.load(path, format="protobuf", load_external_data=False)
    return inline_local_functions(model) if model.functions else model


def _resolve_external_data(graph: onnx.GraphProto, path: Path) -> Path:
    """Return the directory that holds the external data, and make the graph's locations relative to it.

    ONNX Runtime rejects a link that leaves that directory, and in a Hugging Face cache every file is such a link.
    """
    locations = list_external_locations(graph)
    resolved_paths = {name: (path.parent / name).resolve() for name in {location.value for location in locations}}
    directory = path.resolve().parent
    if not all(target.is_relative_to(directory) for target in resolved_paths.values()):
        return path.parent
    for location in locations:
        location.value = resolved_paths[location.value].relative_to(directory).as_posix()
    return directory


def _classify_graph(graph: onnx.GraphProto) -> ModelType:
    if len(graph.output) >= DETECTOR_OUTPUT_COUNT:
        return ModelType.DETECTOR
    spatial_shape = [dimension.dim_value for dimension in get_inputs(graph)[0].type.tensor_type.shape.dim][2:]
    return (
        ModelType.OTHER
        if any(spatial_shape == [input_size, input_size] for input_size in AUXILIARY_MODEL_INPUT_SIZES)
        else ModelType.RECOGNISER
    )
