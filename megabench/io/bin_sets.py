"""A verification set's .bin file: a pickle of two lists, 2N encoded images and N booleans.

It is never unpickled. Its opcodes are interpreted with inert placeholders for their calls, and only the offset of each
image is kept.
"""

import pickletools
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from megabench.arrays import Array, compute_digest
from megabench.errors import MegabenchError
from megabench.files import wrap_read_errors

MAX_FUNCTION_NAME_LENGTH = 100  # any longer text is an encoded image

_BYTES_OPCODES = {"SHORT_BINSTRING", "BINSTRING", "SHORT_BINBYTES", "BINBYTES", "BINBYTES8", "BYTEARRAY8"}
_TEXT_OPCODES = {"SHORT_BINUNICODE", "BINUNICODE", "BINUNICODE8"}
_NUMBER_OPCODES = {"INT", "BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT"}
_CONSTANT_BY_OPCODE = {"NEWTRUE": True, "NEWFALSE": False, "NONE": None}
_TUPLE_LENGTH_BY_OPCODE = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
# Which argument holds the bytes, for each function that Python and NumPy pickle bytes with.
_BYTES_ARGUMENT_INDEX = {"encode": 0, "bytearray": 0, "_frombuffer": 0, "scalar": 1}


@dataclass(frozen=True, slots=True)
class ByteSpan:
    """A range of bytes in a file."""

    offset: int
    length: int
    is_utf8_encoded: bool = False  # Python 3 writes bytes in protocol 2 as Latin-1 characters, in UTF-8

    def read(self, stream: IO[bytes]) -> bytes:
        stream.seek(self.offset)
        content = stream.read(self.length)
        return content.decode().encode("latin-1") if self.is_utf8_encoded else content


@dataclass(frozen=True)
class PairSet:
    """Pair i is images 2i and 2i + 1, and `pair_flags[i]` is whether they show one identity."""

    images: list[ByteSpan]
    pair_flags: Array

    @property
    def digest(self) -> str:
        """A digest of the sizes of the encoded images, which distinguishes sets with equal `pair_flags`."""
        return compute_digest([image.length for image in self.images])


@dataclass(slots=True)
class _PickledText:
    span: ByteSpan
    text_prefix: str


@dataclass(slots=True)
class _PickledCall:
    function: str
    arguments: list[Any]
    state: Any = None


def read_verification_bin(path: Path) -> PairSet:
    with (
        wrap_read_errors(path, "a verification set (a list of images, then a list of booleans)"),
        path.open("rb") as stream,
    ):
        images, pickled_flags = _parse_pickle_structure(stream)
        spans = [_find_byte_span(image) for image in images]
        pair_flags = _parse_flags(pickled_flags, stream)
    if not spans or len(spans) != 2 * len(pair_flags):
        raise MegabenchError(f"{path} has {len(spans):,} images for {len(pair_flags):,} pairs. A pair needs two.")
    return PairSet(spans, pair_flags)


def _find_byte_span(value: object) -> ByteSpan:
    """Return the location of the bytes of a pickled byte string, array or NumPy scalar."""
    match value:
        case ByteSpan():
            return value
        case _PickledText(span):
            return span
        case _PickledCall("_reconstruct", _, state):
            return _find_byte_span(state[-1])
        case _PickledCall(function, arguments) if function in _BYTES_ARGUMENT_INDEX:
            return _find_byte_span(arguments[_BYTES_ARGUMENT_INDEX[function]])
    raise ValueError("it contains a value that is neither bytes nor an array")


def _parse_flags(pickled_flags: object, stream: IO[bytes]) -> Array:
    if isinstance(pickled_flags, list):
        numbers = [
            flag if isinstance(flag, int | float) else _parse_numbers(flag, stream).item() for flag in pickled_flags
        ]
    else:
        numbers = _parse_numbers(pickled_flags, stream).ravel().tolist()
    return np.array(numbers) > 0  # an impostor pair is False, 0 or -1


def _parse_numbers(value: Any, stream: IO[bytes]) -> Array:
    """Return a pickled NumPy array or scalar, whose type is a call to `dtype` with a code such as b1."""
    fields = value.state or value.arguments
    [dtype] = [field for field in fields if isinstance(field, _PickledCall) and field.function == "dtype"]
    return np.frombuffer(_find_byte_span(value).read(stream), _find_byte_span(dtype.arguments[0]).read(stream).decode())


def _parse_pickle_structure(stream: IO[bytes]) -> Any:
    """Return the pickled value, with lists for tuples and placeholders for bytes, text and calls."""
    stack: list[Any] = []
    mark_stack_depths: list[int] = []
    memo: dict[int, Any] = {}

    def pop_slice(start: int) -> list[Any]:
        items = stack[start:]
        del stack[start:]
        return items

    argument: Any
    for opcode, argument, _ in pickletools.genops(stream):
        match opcode.name:
            case "PROTO" | "FRAME" | "STOP":
                pass
            case name if name in _BYTES_OPCODES:
                stack.append(ByteSpan(stream.tell() - len(argument), len(argument)))
            case name if name in _TEXT_OPCODES:
                length = len(argument.encode())
                stack.append(
                    _PickledText(
                        ByteSpan(stream.tell() - length, length, is_utf8_encoded=True),
                        argument[:MAX_FUNCTION_NAME_LENGTH],
                    )
                )
            case name if name in _NUMBER_OPCODES:
                stack.append(argument)
            case name if name in _CONSTANT_BY_OPCODE:
                stack.append(_CONSTANT_BY_OPCODE[name])
            case name if name in _TUPLE_LENGTH_BY_OPCODE:
                stack.append(pop_slice(len(stack) - _TUPLE_LENGTH_BY_OPCODE[name]))
            case "MARK":
                mark_stack_depths.append(len(stack))
            case "TUPLE":
                stack.append(pop_slice(mark_stack_depths.pop()))
            case "EMPTY_LIST":
                stack.append([])
            case "APPEND" | "APPENDS":
                items = pop_slice(mark_stack_depths.pop() if opcode.name == "APPENDS" else -1)
                stack[-1].extend(items)
            case "BINPUT" | "LONG_BINPUT":
                memo[argument] = stack[-1]
            case "MEMOIZE":
                memo[len(memo)] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case "GLOBAL":
                stack.append(argument.partition(" ")[2])
            case "STACK_GLOBAL":
                _module, function = pop_slice(-2)
                stack.append(function.text_prefix)
            case "REDUCE":
                stack.append(_PickledCall(*pop_slice(-2)))
            case "BUILD":
                state = stack.pop()
                stack[-1].state = state
            case name:
                raise ValueError(f"it has the opcode {name}, which a verification set does not use")
    return stack.pop()
