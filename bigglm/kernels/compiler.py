"""Compilation options for kernels, and SIMD intrinsics that numba does not provide."""

import contextlib
from collections.abc import Callable
from typing import Any, cast

import llvmlite.binding
import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.datamodel import models
from numba.extending import intrinsic, register_model

from bigglm.kernels.cache import KernelCache

# The number of doubles in a vector register. Wider vectors would cause register spills.
LANES = 8 if llvmlite.binding.get_host_cpu_features().get("avx512f") else 4


def compile_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile on first use, without the GIL. Sums may be reordered, the same way on each run."""
    return _compile_function(function, {"reassoc", "contract", "nsz"})


def compile_strict_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile without reassociation, which would make differences from a large centre cancel."""
    return _compile_function(function, {"contract"})


def compile_inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile strictly and inline into each calling loop, so that the loop can vectorize it."""
    return _compile_function(function, {"contract"}, forceinline=True)


def _compile_function[Function: Callable[..., Any]](
    function: Function, fastmath_flags: set[str], **options: Any
) -> Function:
    options |= {"nogil": True, "error_model": "numpy", "fastmath": fastmath_flags}
    dispatcher: Any = numba.njit(**options)(function)
    # RuntimeError: no cache directory is writable, as in a read-only container.
    with contextlib.suppress(RuntimeError):
        dispatcher._cache = KernelCache(function)
    return cast(Function, dispatcher)


class _Vector(types.Type):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__(name="bigglm.vector")


_VECTOR = _Vector()
_DOUBLES = ir.VectorType(ir.DoubleType(), LANES)
_register: Any = register_model
_register(_Vector)(lambda manager, numba_type: models.PrimitiveModel(manager, numba_type, _DOUBLES))


def _define_intrinsic(define: Callable[..., Any]) -> Any:
    return intrinsic(define)


def _get_vector_pointer(context: Any, builder: Any, numba_type: Any, array: Any, index: Any) -> Any:
    data = context.make_array(numba_type)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [index]), _DOUBLES.as_pointer())


def _call_llvm_intrinsic(builder: Any, name: str, result: Any, *args: Any) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}.v{LANES}f64")
    return builder.call(function, args, fastmath=["reassoc"])


@_define_intrinsic
def cast_to_pointer(typing: Any, address: Any) -> Any:
    """Cast an integer to a pointer, so that one signature serves any number and type of columns."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], cgutils.voidptr_t)

    return types.voidptr(types.int64), emit_code


@_define_intrinsic
def load_vector(typing: Any, array: Any, index: Any) -> Any:
    """Load LANES doubles from a flat index of a contiguous array."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(
            _get_vector_pointer(context, builder, signature.args[0], *args), align=8
        )

    return _VECTOR(array, types.int64), emit_code


@_define_intrinsic
def store_vector(typing: Any, array: Any, index: Any, vector: Any) -> Any:
    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(
            args[2], _get_vector_pointer(context, builder, signature.args[0], *args[:2]), align=8
        )

    return types.void(array, types.int64, _VECTOR), emit_code


@_define_intrinsic
def broadcast_scalar(typing: Any, value: Any) -> Any:
    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        index = ir.IntType(32)
        first = builder.insert_element(ir.Constant(_DOUBLES, None), args[0], index(0))
        return builder.shuffle_vector(first, first, ir.Constant(ir.VectorType(index, LANES), None))

    return _VECTOR(types.float64), emit_code


@_define_intrinsic
def fma(typing: Any, a: Any, b: Any, c: Any) -> Any:
    """Compute the fused multiply-add a * b + c in each lane."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _call_llvm_intrinsic(builder, "fmuladd", _DOUBLES, *args)

    return _VECTOR(_VECTOR, _VECTOR, _VECTOR), emit_code


@_define_intrinsic
def sum_lanes(typing: Any, vector: Any) -> Any:
    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        double = ir.DoubleType()
        return _call_llvm_intrinsic(builder, "vector.reduce.fadd", double, double(-0.0), args[0])

    return types.float64(_VECTOR), emit_code


@_define_intrinsic
def transpose_square(
    typing: Any, source: Any, source_index: Any, source_stride: Any, scale: Any, unscaled_lane: Any,
    target: Any, target_index: Any, target_stride: Any,
) -> Any:  # fmt: skip
    """Transpose a LANES × LANES block from `source` to `target`, at flat indices.

    Each source vector is first multiplied by `scale`, except the one at `unscaled_lane`.
    """

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def get_pointers(argument_index: int) -> list[Any]:
            array, start, stride = args[argument_index : argument_index + 3]
            offsets = (
                builder.add(start, builder.mul(stride, stride.type(i))) for i in range(LANES)
            )
            return [
                _get_vector_pointer(context, builder, signature.args[argument_index], array, offset)
                for offset in offsets
            ]

        vectors = []
        for lane_index, pointer in enumerate(get_pointers(0)):
            is_unscaled = builder.icmp_signed("==", args[4], args[4].type(lane_index))
            factor = builder.select(is_unscaled, ir.Constant(_DOUBLES, [1.0] * LANES), args[3])
            vectors.append(builder.fmul(builder.load(pointer, align=8), factor))
        half, indices = LANES // 2, ir.VectorType(ir.IntType(32), LANES)
        interleaved = [lane // 2 + lane % 2 * LANES for lane in range(2 * LANES)]
        masks = ir.Constant(indices, interleaved[:LANES]), ir.Constant(indices, interleaved[LANES:])
        for _ in range(half.bit_length()):
            pairs = zip(vectors[:half], vectors[half:], strict=True)
            vectors = [builder.shuffle_vector(a, b, mask) for a, b in pairs for mask in masks]
        for vector, pointer in zip(vectors, get_pointers(5), strict=True):
            builder.store(vector, pointer, align=8)

    index = types.int64
    return types.void(source, index, index, _VECTOR, index, target, index, index), emit_code


@_define_intrinsic
def add_four_values(
    typing: Any, target: Any, target_index: Any, source: Any, source_index: Any
) -> Any:
    """Add four doubles of `source` to four of `target`, at flat indices."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer_type = ir.VectorType(ir.DoubleType(), 4).as_pointer()
        pointers = [
            builder.bitcast(
                _get_vector_pointer(context, builder, signature.args[i], *args[i : i + 2]),
                pointer_type,
            )
            for i in (0, 2)
        ]
        builder.store(
            builder.fadd(*(builder.load(pointer, align=8) for pointer in pointers)),
            pointers[0],
            align=8,
        )

    return types.void(target, types.int64, source, types.int64), emit_code
