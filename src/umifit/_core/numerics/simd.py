"""SIMD vectors of 16 float64 lanes, which kernels hold in registers and combine with the arithmetic operators.

numba vectorizes neither short loops nor `log`, and those are most of our arithmetic. Each function here has a NumPy
body, which defines its result and serves uncompiled callers, and a lowering to LLVM vector instructions.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.datamodel import DataModelManager
from numba.core.typing import Signature
from numba.extending import lower_builtin, models, register_model, type_callable

from umifit._core.utils.arrays import Floats, Index

SIMD_WIDTH = 16
_CACHE_LINE_BYTES = 64
_FLOAT64_BYTES = 8
_MANTISSA_BITS = 52
_EXPONENT_BIAS = 1023
_MAX_EXP_ARGUMENT = 700.0  # keeps the result, and the power of 2 that scales it, finite and normal

# In a kernel, a SIMD vector or a scalar that is broadcast to one. Outside a kernel, any array.
type SimdVector = Any


def allocate_zero_rows(n_rows: int) -> Floats:
    """Return a float64 table of zeros, of shape (`n_rows`, SIMD_WIDTH), whose rows are aligned to cache lines."""
    buffer = np.zeros(n_rows * SIMD_WIDTH + _CACHE_LINE_BYTES // _FLOAT64_BYTES)
    start = -buffer.ctypes.data % _CACHE_LINE_BYTES // _FLOAT64_BYTES
    return buffer[start : start + n_rows * SIMD_WIDTH].reshape(n_rows, SIMD_WIDTH)


def load_row(table: Floats, row: Index) -> SimdVector:
    """Return `table[row]` as a SIMD vector. `table` must be C-contiguous float64 (rows, SIMD_WIDTH)."""
    return table[row].copy()


def store_row(table: Floats, row: Index, values: SimdVector) -> None:
    """Write the SIMD vector `values` to `table[row]`. `table` must be C-contiguous float64 (rows, SIMD_WIDTH)."""
    table[row] = values


def fill_lanes(value: float) -> SimdVector:
    """Return a SIMD vector with `value` in every lane."""
    return np.full(SIMD_WIDTH, value, dtype=np.float64)


def simd_sum(values: SimdVector) -> float:
    """Return the sum of the lanes of `values`."""
    return values.sum()


def select_if_less(left: SimdVector, right: SimdVector, if_less: SimdVector, otherwise: SimdVector) -> SimdVector:
    """Return `if_less` in the lanes where `left < right`, and `otherwise` in the rest.

    In a kernel, the result has the type of `left`: if that is a vector, scalar arguments are broadcast.
    """
    return np.where(left < right, if_less, otherwise)


def simd_sqrt(values: SimdVector) -> SimdVector:
    """Return the square root of each lane, or of a scalar."""
    return np.sqrt(values)


def simd_log(values: SimdVector) -> SimdVector:
    """Return the natural logarithm of each lane. In a kernel, all but positive, finite, normal numbers give NaN."""
    return np.log(values)


def simd_exp(values: SimdVector) -> SimdVector:
    """Return the exponential of each lane. In a kernel, arguments are clipped to ±`_MAX_EXP_ARGUMENT`."""
    return np.exp(values)


class _SimdVectorType(types.Type):
    """The numba type of a SIMD vector."""

    def __init__(self) -> None:
        super().__init__(name="SimdVector")


_SIMD_VECTOR_TYPE = _SimdVectorType()
_LLVM_DOUBLE_VECTOR = ir.VectorType(ir.DoubleType(), SIMD_WIDTH)
_LLVM_INT64_VECTOR = ir.VectorType(ir.IntType(64), SIMD_WIDTH)
_LLVM_INT32 = ir.IntType(32)
_FMA_FLAGS = ("contract",)  # allows fused multiply-adds and nothing else of fast-math


@register_model(_SimdVectorType)
class _SimdVectorModel(models.PrimitiveModel):
    """The data model that represents a SIMD vector as an LLVM vector of doubles."""

    def __init__(self, manager: DataModelManager, numba_type: _SimdVectorType) -> None:
        super().__init__(manager, numba_type, _LLVM_DOUBLE_VECTOR)


def _make_constant(value: float, vector_type: ir.VectorType = _LLVM_DOUBLE_VECTOR) -> ir.Constant:
    """Return an LLVM constant of `vector_type` with `value` in every lane."""
    return ir.Constant(vector_type, [value] * SIMD_WIDTH)


def _emit_shuffle(builder: ir.IRBuilder, vector: ir.Value, order: list[int]) -> ir.Value:
    """Emit the vector whose lane i is lane `order[i]` of `vector`."""
    return builder.shuffle_vector(vector, vector, ir.Constant(ir.VectorType(_LLVM_INT32, SIMD_WIDTH), order))


def _broadcast_to_vector(
    context: BaseContext, builder: ir.IRBuilder, numba_type: types.Type, value: ir.Value
) -> ir.Value:
    """Emit a vector with the scalar `value` of `numba_type` in every lane. A vector is returned unchanged."""
    if numba_type == _SIMD_VECTOR_TYPE:
        return value
    scalar = context.cast(builder, value, numba_type, types.float64)
    vector = builder.insert_element(_make_constant(0.0), scalar, _LLVM_INT32(0))
    return _emit_shuffle(builder, vector, [0] * SIMD_WIDTH)


def _broadcast_arguments(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
) -> list[ir.Value]:
    """Emit each of the `arguments` of a call as a vector, broadcasting the scalars."""
    return [
        _broadcast_to_vector(context, builder, numba_type, value)
        for numba_type, value in zip(signature.args, arguments, strict=True)
    ]


def _emit_row_pointer(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
) -> ir.Value:
    """Emit a vector pointer to `table[row]`, for a call whose first two `arguments` are `table` and `row`."""
    table = context.make_array(signature.args[0])(context, builder, arguments[0])
    row = context.cast(builder, arguments[1], signature.args[1], types.intp)
    first_element = builder.gep(table.data, [builder.mul(row, row.type(SIMD_WIDTH))])
    return builder.bitcast(first_element, _LLVM_DOUBLE_VECTOR.as_pointer())


def _emit_polynomial(builder: ir.IRBuilder, x: ir.Value, coefficients: list[float]) -> ir.Value:
    """Emit Σ_j `coefficients[j]` x^j for each lane of `x`, by Horner's rule."""
    value = _make_constant(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        value = builder.fadd(builder.fmul(value, x, flags=_FMA_FLAGS), _make_constant(coefficient), flags=_FMA_FLAGS)
    return value


def _is_float64_matrix(numba_type: types.Type) -> bool:
    """Return whether `numba_type` is that of a two-dimensional, C-contiguous float64 array."""
    return (
        isinstance(numba_type, types.Array)
        and numba_type.dtype == types.float64
        and numba_type.ndim == 2
        and numba_type.layout == "C"
    )


# Each rule takes numba's typing context and returns a function from the argument types to the result type, or to None
# for unsupported arguments.
type_callable(load_row)(lambda _: lambda table, row: _SIMD_VECTOR_TYPE if _is_float64_matrix(table) else None)
type_callable(store_row)(lambda _: lambda table, row, values: types.none if _is_float64_matrix(table) else None)
type_callable(fill_lanes)(lambda _: lambda value: _SIMD_VECTOR_TYPE)
type_callable(simd_sum)(lambda _: lambda values: types.float64)
type_callable(simd_sqrt)(lambda _: lambda values: values)
type_callable(simd_log)(lambda _: lambda values: _SIMD_VECTOR_TYPE if values == _SIMD_VECTOR_TYPE else None)
type_callable(simd_exp)(lambda _: lambda values: _SIMD_VECTOR_TYPE if values == _SIMD_VECTOR_TYPE else None)
type_callable(select_if_less)(lambda _: lambda left, right, if_less, otherwise: left)


@lower_builtin(load_row, types.Array, types.Integer)
def _lower_load_row(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
) -> ir.Value:
    """Emit the LLVM code of :func:`load_row`: one vector load, aligned only as a float64 is."""
    pointer = _emit_row_pointer(context, builder, signature, arguments)
    return builder.load(pointer, typ=_LLVM_DOUBLE_VECTOR, align=_FLOAT64_BYTES)


@lower_builtin(store_row, types.Array, types.Integer, _SimdVectorType)
def _lower_store_row(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
) -> ir.Value:
    """Emit the LLVM code of :func:`store_row`: one vector store, aligned only as a float64 is."""
    _, _, values = arguments
    pointer = _emit_row_pointer(context, builder, signature, arguments)
    builder.store(values, pointer, align=_FLOAT64_BYTES)
    return context.get_dummy_value()


@lower_builtin(fill_lanes, types.Number)
def _lower_fill_lanes(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
) -> ir.Value:
    """Emit the LLVM code of :func:`fill_lanes`, which broadcasts a scalar to a vector."""
    return _broadcast_to_vector(context, builder, signature.args[0], arguments[0])


@lower_builtin(simd_sum, _SimdVectorType)
def _lower_sum(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
) -> ir.Value:
    """Emit the LLVM code of :func:`simd_sum`, which adds the lanes pairwise in a butterfly pattern."""
    (sums,) = arguments
    for distance in (8, 4, 2, 1):
        sums = builder.fadd(sums, _emit_shuffle(builder, sums, [lane ^ distance for lane in range(SIMD_WIDTH)]))
    return builder.extract_element(sums, _LLVM_INT32(0))


@lower_builtin(simd_sqrt, types.Any)
def _lower_sqrt(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
) -> ir.Value:
    """Emit the LLVM code of :func:`simd_sqrt`: a call of the square root intrinsic for a vector or a scalar."""
    llvm_type = arguments[0].type
    name = f"llvm.sqrt.v{SIMD_WIDTH}f64" if llvm_type == _LLVM_DOUBLE_VECTOR else "llvm.sqrt.f64"
    intrinsic = cgutils.get_or_insert_function(builder.module, ir.FunctionType(llvm_type, [llvm_type]), name)
    return builder.call(intrinsic, arguments)


@lower_builtin(select_if_less, types.Any, types.Any, types.Any, types.Any)
def _lower_select_if_less(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
) -> ir.Value:
    """Emit the LLVM code of :func:`select_if_less`: a comparison and a branch-free select."""
    if signature.return_type == _SIMD_VECTOR_TYPE:
        arguments = _broadcast_arguments(context, builder, signature, arguments)
    left, right, if_less, otherwise = arguments
    return builder.select(builder.fcmp_ordered("<", left, right), if_less, otherwise)


@lower_builtin(simd_log, _SimdVectorType)
def _lower_log(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
) -> ir.Value:
    """Emit the LLVM code of :func:`simd_log`.

    With x = 2^e · m and m in [√½, √2), log x = e log 2 + 2 atanh(z) for z = (m − 1) / (m + 1), by its Taylor series.
    """
    (x,) = arguments
    bits = builder.bitcast(x, _LLVM_INT64_VECTOR)
    shift = _make_constant(_MANTISSA_BITS, _LLVM_INT64_VECTOR)
    sqrt_half_bits = _make_constant(int(np.float64(math.sqrt(0.5)).view(np.int64)), _LLVM_INT64_VECTOR)
    exponent = builder.ashr(builder.sub(bits, sqrt_half_bits), shift)
    m = builder.bitcast(builder.sub(bits, builder.shl(exponent, shift)), _LLVM_DOUBLE_VECTOR)
    z = builder.fdiv(builder.fsub(m, _make_constant(1.0)), builder.fadd(m, _make_constant(1.0)))
    series = _emit_polynomial(builder, builder.fmul(z, z), [2 / power for power in range(1, 22, 2)])
    exponent = builder.sitofp(builder.trunc(exponent, ir.VectorType(_LLVM_INT32, SIMD_WIDTH)), _LLVM_DOUBLE_VECTOR)
    result = builder.fadd(builder.fmul(exponent, _make_constant(math.log(2))), builder.fmul(series, z))
    is_valid = builder.and_(
        builder.fcmp_ordered(">=", x, _make_constant(float(np.finfo(np.float64).tiny))),
        builder.fcmp_ordered("<", x, _make_constant(math.inf)),
    )
    return builder.select(is_valid, result, _make_constant(math.nan))


@lower_builtin(simd_exp, _SimdVectorType)
def _lower_exp(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
) -> ir.Value:
    """Emit the LLVM code of :func:`simd_exp`.

    e^x = 2^n e^r, with n the integer nearest to x / log 2, and e^r by its Taylor series.
    """
    (x,) = arguments
    for comparison, limit in (("<", _make_constant(-_MAX_EXP_ARGUMENT)), (">", _make_constant(_MAX_EXP_ARGUMENT))):
        x = builder.select(builder.fcmp_ordered(comparison, x, limit), limit, x)
    # Adding this constant rounds to the nearest integer, and leaves that integer in the lowest bits of the mantissa.
    rounding_offset = _make_constant(1.5 * 2**_MANTISSA_BITS)
    offset_n = builder.fadd(builder.fmul(x, _make_constant(1 / math.log(2))), rounding_offset)
    n = builder.fsub(offset_n, rounding_offset)
    r = builder.fsub(x, builder.fmul(n, _make_constant(math.log(2)), flags=_FMA_FLAGS), flags=_FMA_FLAGS)
    n_bits = builder.bitcast(offset_n, _LLVM_INT64_VECTOR)
    biased_exponent = builder.add(n_bits, _make_constant(_EXPONENT_BIAS, _LLVM_INT64_VECTOR))
    power_of_two_bits = builder.shl(biased_exponent, _make_constant(_MANTISSA_BITS, _LLVM_INT64_VECTOR))
    series = _emit_polynomial(builder, r, [1 / math.factorial(order) for order in range(14)])
    return builder.fmul(series, builder.bitcast(power_of_two_bits, _LLVM_DOUBLE_VECTOR))


def _define_operator(function: Callable[[Any, Any], Any], instruction: str) -> None:
    """Make kernels compile the binary operator `function` to the LLVM `instruction` if an operand is a vector."""

    def lower_operator(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        """Emit `instruction` on the two operands, after broadcasting a scalar one."""
        operands = _broadcast_arguments(context, builder, signature, arguments)
        return getattr(builder, instruction)(*operands, flags=_FMA_FLAGS)

    type_callable(function)(
        lambda _: lambda left, right: _SIMD_VECTOR_TYPE if _SIMD_VECTOR_TYPE in (left, right) else None
    )
    for operand_types in (
        (_SimdVectorType, _SimdVectorType),
        (_SimdVectorType, types.Number),
        (types.Number, _SimdVectorType),
    ):
        lower_builtin(function, *operand_types)(lower_operator)


# There are no in-place operators: in uncompiled code they would modify an array that other variables refer to.
_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")
