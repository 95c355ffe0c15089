"""Numba kernels and LLVM intrinsics, with a persistent cache.

Numba recompiles a function only when its own file changes, but a kernel also inlines helpers and constants from other
files. So each kernel's name ends in a digest of all the kernels' sources, and Numba names its cache files after that.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from llvmlite import ir
from numba import config, extending, types
from numba.core import cgutils
from numba.core.caching import FunctionCache
from numba.core.codegen import get_host_cpu_features
from numba.core.compiler_lock import global_compiler_lock

from megabench.arrays import compute_digest
from megabench.errors import MegabenchError
from megabench.workers import register_fork_lock

PACKAGE_DIRECTORY = Path(__file__).parent
CACHE_FILE_PATTERN = f"*_{'?' * 12}_{'?' * 12}-*.nb[ic]"  # matches the suffix from `compute_name_suffix`

type Value = ir.Value
INT32 = ir.IntType(32)
INT64 = ir.IntType(64)

CACHE_LINE_BYTES = 64


@cache
def get_cpu_features() -> str:
    """Return the target CPU's features, such as "+avx2,-avx512f".

    NUMBA_CPU_NAME and NUMBA_CPU_FEATURES override those of the host.
    """
    return get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES


def has_cpu_feature(feature: str) -> bool:
    return f"+{feature}" in get_cpu_features().split(",")


class RecoveringCache(FunctionCache):
    """Treats a truncated or corrupt cache file as a cache miss, where Numba would raise on every run."""

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(signature, target_context)
        except Exception:  # the exception's type depends on which bytes are corrupt
            self.flush()
            return None


def compute_name_suffix() -> str:
    """Return the suffix for kernel names: a digest of the sources, and a digest of the build settings.

    The build settings are included because machines may share a cache.
    """
    build_digest = compute_digest(config.BOUNDSCHECK, config.OPT, config.CPU_NAME, get_cpu_features())
    return f"{_compute_source_digest()}_{build_digest}"


@cache
def remove_stale_cache_files(directory: str) -> None:
    """Delete the cache files in `directory` that were compiled from other sources.

    This is safe while other processes run, because Numba recompiles any function that is not cached.
    """
    for path in Path(directory).glob(CACHE_FILE_PATTERN):
        with suppress(OSError):  # another process may be doing the same
            if _compute_source_digest() not in path.name:
                path.unlink()


@cache
def _compute_source_digest() -> str:
    """Return a digest of the modules that contain the text `megabench.jit`: this one, and those that define kernels."""
    sources = {path: path.read_bytes() for path in sorted(PACKAGE_DIRECTORY.rglob("[!.]*.py"))}
    return compute_digest(*(source for path, source in sources.items() if b"megabench.jit" in source))


def _to_index(value: Value | int) -> Value:
    return INT64(value) if isinstance(value, int) else value


class IrBuilder:
    """An llvmlite IRBuilder with a few compound operations. Any index may be a Python int."""

    def __init__(self, builder: ir.IRBuilder) -> None:
        self.builder = builder

    def __getattr__(self, name: str) -> Any:
        return getattr(self.builder, name)

    @contextmanager
    def loop(self, start: Value | int, stop: Value | int, step: int = 1) -> Iterator[Value]:
        """Emit a loop over `range(start, stop, step)`, and yield its index variable."""
        with cgutils.for_range_slice(self.builder, _to_index(start), _to_index(stop), INT64(step)) as (index, _):
            yield index

    def add_constant(self, index: Value, offset: int) -> Value:
        return self.builder.add(index, INT64(offset))

    def splat(self, lane_count: int, value: Value) -> Value:
        """Return a vector with `value` in every lane."""
        single_lane_vector = self.builder.insert_element(ir.VectorType(value.type, 1)(None), value, INT32(0))
        return self.shuffle(single_lane_vector, single_lane_vector, [0] * lane_count)

    def allocate_variable(self, value: Value) -> Value:
        """Return a stack slot initialised to `value`, which LLVM promotes to a register."""
        return cgutils.alloca_once_value(self.builder, value)

    def call(self, name: str, return_type: ir.Type, *arguments: Value) -> Value:
        """Call an LLVM intrinsic or a C library function."""
        function_type = ir.FunctionType(return_type, [argument.type for argument in arguments])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, function_type, name), arguments)

    def prefetch(self, pointer: Value) -> None:
        """Prefetch the cache line at `pointer`. Any address is safe."""
        read_access, high_locality, data_cache = map(INT32, (0, 3, 1))
        address = self.builder.bitcast(pointer, ir.IntType(8).as_pointer())
        self.call("llvm.prefetch", ir.VoidType(), address, read_access, high_locality, data_cache)

    def shuffle(self, first: Value, second: Value, lane_indices: list[int]) -> Value:
        """Select `lane_indices` from the concatenation of two vectors."""
        return self.builder.shuffle_vector(first, second, ir.VectorType(INT32, len(lane_indices))(lane_indices))


class IrArray:
    """An array argument. With NUMBA_BOUNDSCHECK=1 its loads and stores are checked, as Numba's own are."""

    def __init__(self, context: Any, builder: ir.IRBuilder, array_type: types.Array, value: Value) -> None:
        array = context.make_array(array_type)(context, builder, value)
        self.context = context
        self.builder = IrBuilder(builder)
        self.data = array.data
        self.layout = array_type.layout
        self.shape = cgutils.unpack_tuple(builder, array.shape)
        self.strides = cgutils.unpack_tuple(builder, array.strides)
        self.element_type = context.get_data_type(array_type.dtype)

    def get_pointer(self, *index: Value | int) -> Value:
        indices = [_to_index(value) for value in index]
        return cgutils.get_item_pointer2(
            None, self.builder.builder, self.data, self.shape, self.strides, self.layout, indices
        )

    def load(self, lane_count: int, *index: Value | int) -> Value:
        """Load a vector of `lane_count` values, starting at `index`."""
        return self.builder.load(self._get_vector_pointer(lane_count, index), align=1)

    def splat(self, lane_count: int, *index: Value | int) -> Value:
        """Return a vector with the element at `index` in each of `lane_count` lanes."""
        return self.builder.splat(lane_count, self.builder.load(self._get_checked_pointer(1, index)))

    def store(self, vector: Value, *index: Value | int) -> None:
        self.builder.store(vector, self._get_vector_pointer(vector.type.count, index), align=1)

    def _get_vector_pointer(self, lane_count: int, index: tuple[Value | int, ...]) -> Value:
        return self.builder.bitcast(
            self._get_checked_pointer(lane_count, index), ir.VectorType(self.element_type, lane_count).as_pointer()
        )

    def _get_checked_pointer(self, lane_count: int, index: tuple[Value | int, ...]) -> Value:
        if self.context.enable_boundscheck:
            *leading_indices, first_lane_index = map(_to_index, index)
            for axis, max_index in enumerate(
                [*leading_indices, self.builder.add_constant(first_lane_index, lane_count - 1)]
            ):
                cgutils.do_boundscheck(self.context, self.builder.builder, max_index, self.shape[axis], axis)
        return self.get_pointer(*index)


register_fork_lock(global_compiler_lock)  # Numba takes it to compile or load a kernel


def kernel[Function: Callable[..., Any]](**options: object) -> Callable[[Function], Function]:
    """Return a `numba.njit` decorator with `options`.

    A kernel runs without the GIL, and divides by zero as NumPy does.
    """
    if numba.config.DISABLE_JIT:
        raise MegabenchError("megabench cannot run without Numba's compiler. Unset NUMBA_DISABLE_JIT.")
    options = {"nogil": True, "error_model": "numpy"} | options

    def decorate(function: Function) -> Function:
        function.__qualname__ += f"_{compute_name_suffix()}"
        dispatcher = numba.njit(**options)(function)
        with suppress(RuntimeError):  # no cache directory is writable, so each process compiles
            dispatcher._cache = RecoveringCache(function)  # as `cache=True` does, with our subclass
            remove_stale_cache_files(dispatcher.stats.cache_path)
        return dispatcher

    return decorate


def intrinsic(returns: type | tuple[type, ...] | None = None) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Declare an intrinsic for kernels to call. The decorated `emit_ir(builder, *arguments)` generates its LLVM IR.

    `returns` is int, float or a tuple of them. `emit_ir` receives each array as an `IrArray` and each integer as 64
    bits, and returns a tuple as a list.
    """
    if isinstance(returns, tuple):
        result_type = numba.typeof(tuple(element_type() for element_type in returns))
    else:
        result_type = types.none if returns is None else numba.typeof(returns())

    def decorate(emit_ir: Callable[..., Any]) -> Callable[..., Any]:
        def generate_code(context: Any, builder: ir.IRBuilder, signature: Any, packed_arguments: list[Value]) -> Value:
            def convert_argument(numba_type: types.Type, value: Value) -> IrArray | Value:
                if isinstance(numba_type, types.Array):
                    return IrArray(context, builder, numba_type, value)
                return (
                    context.cast(builder, value, numba_type, types.int64)
                    if isinstance(numba_type, types.Integer)
                    else value
                )

            result = emit_ir(
                IrBuilder(builder),
                *map(convert_argument, signature.args[0], cgutils.unpack_tuple(builder, *packed_arguments)),
            )
            return context.make_tuple(builder, result_type, result) if isinstance(result, list) else result

        return extending.intrinsic(
            lambda _, *numba_types: (result_type(types.StarArgTuple.from_types(numba_types)), generate_code)
        )

    return decorate


@intrinsic()
def prefetch_row(builder: IrBuilder, array: IrArray, row_index: Value) -> None:
    """Prefetch one row of a matrix into the cache."""
    row_pointer = builder.bitcast(array.get_pointer(row_index, 0), ir.IntType(8).as_pointer())
    with builder.loop(0, array.strides[0], CACHE_LINE_BYTES) as offset:
        builder.prefetch(builder.gep(row_pointer, [offset]))
