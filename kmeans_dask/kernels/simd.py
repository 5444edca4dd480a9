"""Explicit SIMD for the kernels: vectors of `LANE_COUNT` numbers, as numba intrinsics.

LLVM maps a vector onto the registers of the target CPU. Every operation is element-wise IEEE
arithmetic, so results do not depend on the register width. Offsets count elements of a
C-contiguous array and are not bounds-checked. A `prototype` is an array that is passed only for
its dtype.
"""

import operator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANE_COUNT = 32
CACHE_LINE_BYTES = 64
TRANSPOSE_SIZE = 8
"""The edge length of the square that `transpose_square` copies."""
FLOAT32_PROTOTYPE = np.empty(0, np.float32)
"""The `prototype` for kernels that have no other float32 argument."""
INT32_PROTOTYPE = np.empty(0, np.int32)

_INT32 = ir.IntType(32)


class VectorType(types.Type):  # type: ignore[misc]
    """The numba type of a vector of `LANE_COUNT` elements of `dtype`."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"SimdVector({dtype})")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector_type: VectorType) -> None:
        element_type = manager.lookup(vector_type.dtype).get_value_type()
        super().__init__(manager, vector_type, ir.VectorType(element_type, LANE_COUNT))


def _emit_pointer(
    context: Any, builder: Any, array_type: Any, array: Any, offset: Any, length: int = LANE_COUNT
) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    llvm_type = ir.VectorType(context.get_value_type(array_type.dtype), length)
    return builder.bitcast(builder.gep(data, [offset]), llvm_type.as_pointer())


def _emit_cast(context: Any, builder: Any, vector: Any, from_dtype: Any, to_dtype: Any) -> Any:
    llvm_type = ir.VectorType(context.get_value_type(to_dtype), vector.type.count)
    if from_dtype == to_dtype:
        return vector
    if isinstance(from_dtype, types.Integer) and isinstance(to_dtype, types.Integer):
        if to_dtype.bitwidth <= from_dtype.bitwidth:
            return builder.trunc(vector, llvm_type)
        return (builder.sext if from_dtype.signed else builder.zext)(vector, llvm_type)
    if isinstance(from_dtype, types.Integer):
        return (builder.sitofp if from_dtype.signed else builder.uitofp)(vector, llvm_type)
    if isinstance(to_dtype, types.Integer):
        return builder.fptoui(vector, llvm_type)
    is_widening = to_dtype.bitwidth > from_dtype.bitwidth
    return (builder.fpext if is_widening else builder.fptrunc)(vector, llvm_type)


def _emit_intrinsic_call(builder: Any, name: str, return_type: Any, arguments: Any) -> Any:
    suffix = f"v{LANE_COUNT}{arguments[0].type.element.intrinsic_name}"
    signature = ir.FunctionType(return_type, [argument.type for argument in arguments])
    function = builder.module.declare_intrinsic(f"llvm.{name}.{suffix}", fnty=signature)
    return builder.call(function, arguments)


@intrinsic
def load(_: Any, array: Any, offset: Any, prototype: Any) -> Any:
    """Load `LANE_COUNT` elements from `offset`, cast to the dtype of `prototype`."""

    def generate_code(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        vector = builder.load(_emit_pointer(context, builder, array, *arguments[:2]), align=1)
        return _emit_cast(context, builder, vector, array.dtype, prototype.dtype)

    return VectorType(prototype.dtype)(array, types.intp, prototype), generate_code


@intrinsic
def store(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    """Store `vector` at `offset`, cast to the dtype of `array`."""

    def generate_code(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        value = _emit_cast(context, builder, arguments[2], vector.dtype, array.dtype)
        builder.store(value, _emit_pointer(context, builder, array, *arguments[:2]), align=1)

    return types.void(array, types.intp, vector), generate_code


@intrinsic
def broadcast(_: Any, scalar: Any, prototype: Any) -> Any:
    """Return a vector with `scalar` in every lane, cast to the dtype of `prototype`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = context.get_value_type(signature.return_type)(ir.Undefined)
        vector = builder.insert_element(vector, arguments[0], _INT32(0))
        shuffle_mask = ir.VectorType(_INT32, LANE_COUNT)([0] * LANE_COUNT)
        return builder.shuffle_vector(vector, vector, shuffle_mask)

    return VectorType(prototype.dtype)(prototype.dtype, prototype), generate_code


@intrinsic
def multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    """Return a * b + c with a single rounding."""

    def generate_code(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return _emit_intrinsic_call(builder, "fma", arguments[0].type, arguments)

    return a(a, b, c), generate_code


@intrinsic
def absolute(_: Any, vector: Any) -> Any:
    """Return the absolute value of each lane."""

    def generate_code(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return _emit_intrinsic_call(builder, "fabs", arguments[0].type, arguments)

    return vector(vector), generate_code


@intrinsic
def where_less(_: Any, a: Any, b: Any, if_true: Any, if_false: Any) -> Any:
    """Select `if_true` in the lanes where a < b, and `if_false` in the others."""

    def generate_code(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        compare = builder.icmp_signed if a.dtype == types.int32 else builder.fcmp_ordered
        return builder.select(compare("<", *arguments[:2]), *arguments[2:])

    return if_true(a, b, if_true, if_false), generate_code


@intrinsic
def compare_less_mask(_: Any, a: Any, b: Any) -> Any:
    """Return an integer whose bit i is set if a < b in lane i."""

    def generate_code(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        mask = builder.bitcast(builder.fcmp_ordered("<", *arguments), ir.IntType(LANE_COUNT))
        return builder.zext(mask, ir.IntType(64))

    return types.int64(a, b), generate_code


@intrinsic
def count_trailing_zeros(_: Any, mask: Any) -> Any:
    """Return the index of the lowest set bit of the integer `mask`."""

    def generate_code(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        is_zero_poison = ir.IntType(1)(0)
        return builder.cttz(arguments[0], is_zero_poison)

    return types.int64(types.int64), generate_code


@intrinsic
def reduce_min(_: Any, vector: Any) -> Any:
    """Return the minimum over the lanes of `vector`, which must not contain NaN."""

    def generate_code(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        element_type = arguments[0].type.element
        minimum = _emit_intrinsic_call(builder, "vector.reduce.fmin", element_type, arguments)
        minimum.fastmath.add("nnan")
        return minimum

    return vector.dtype(vector), generate_code


@intrinsic
def sqrt(_: Any, vector: Any) -> Any:
    """Return the square root of each lane."""

    def generate_code(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return _emit_intrinsic_call(builder, "sqrt", arguments[0].type, arguments)

    return vector(vector), generate_code


@intrinsic
def gather(_: Any, array: Any, offsets: Any) -> Any:
    """Load the element of `array` at the offset in each lane of `offsets`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(array)(context, builder, arguments[0]).data
        indices = _emit_cast(context, builder, arguments[1], offsets.dtype, types.uint32)
        vector = context.get_value_type(signature.return_type)(ir.Undefined)
        for lane in map(_INT32, range(LANE_COUNT)):
            element = builder.load(builder.gep(data, [builder.extract_element(indices, lane)]))
            vector = builder.insert_element(vector, element, lane)
        return vector

    return VectorType(array.dtype)(array, offsets), generate_code


@intrinsic
def look_up(_: Any, table: Any, indices: Any, offset: Any) -> Any:
    """Load the elements of `table` at the `LANE_COUNT` unsigned `indices` from `offset`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(table)(context, builder, arguments[0]).data
        index_data = context.make_array(indices)(context, builder, arguments[1]).data
        index_data = builder.gep(index_data, [arguments[2]])
        vector = context.get_value_type(signature.return_type)(ir.Undefined)
        for lane in map(_INT32, range(LANE_COUNT)):
            index = builder.zext(builder.load(builder.gep(index_data, [lane])), ir.IntType(64))
            vector = builder.insert_element(vector, builder.load(builder.gep(data, [index])), lane)
        return vector

    return VectorType(table.dtype)(table, indices, types.intp), generate_code


@intrinsic
def reinterpret(_: Any, vector: Any, prototype: Any) -> Any:
    """Return the bits of `vector` as the dtype of `prototype`, which has the same size."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(signature.return_type))

    return VectorType(prototype.dtype)(vector, prototype), generate_code


@intrinsic
def convert(_: Any, vector: Any, prototype: Any) -> Any:
    """Return the values of `vector`, cast to the dtype of `prototype`."""

    def generate_code(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return _emit_cast(context, builder, arguments[0], vector.dtype, prototype.dtype)

    return VectorType(prototype.dtype)(vector, prototype), generate_code


@intrinsic
def multiply_pairs(_: Any, a: Any, b: Any) -> Any:
    """Return the dot product of the two int16 halves of each int32 lane of `a` and `b`."""

    def generate_code(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        # On x86, LLVM compiles this pattern to the single instruction pmaddwd.
        halves = (
            builder.bitcast(x, ir.VectorType(ir.IntType(16), 2 * LANE_COUNT)) for x in arguments
        )
        products = builder.mul(
            *(builder.sext(x, ir.VectorType(_INT32, 2 * LANE_COUNT)) for x in halves)
        )
        mask_type = ir.VectorType(_INT32, LANE_COUNT)
        masks = (mask_type(list(range(start, 2 * LANE_COUNT, 2))) for start in (0, 1))
        return builder.add(*(builder.shuffle_vector(products, products, mask) for mask in masks))

    return a(a, b), generate_code


def _emit_transpose(builder: Any, rows: list[Any]) -> list[Any]:
    """Transpose 8 vectors of 8 lanes, with shuffles that are each one AVX instruction."""
    stages = (
        (1, (0, 8, 1, 9, 4, 12, 5, 13), (2, 10, 3, 11, 6, 14, 7, 15)),
        (2, (0, 1, 8, 9, 4, 5, 12, 13), (2, 3, 10, 11, 6, 7, 14, 15)),
        (4, (0, 1, 2, 3, 8, 9, 10, 11), (4, 5, 6, 7, 12, 13, 14, 15)),
    )
    mask_type = ir.VectorType(_INT32, TRANSPOSE_SIZE)
    for distance, *masks in stages:
        rows = [
            builder.shuffle_vector(
                rows[index & ~distance],
                rows[index | distance],
                mask_type(list(masks[bool(index & distance)])),
            )
            for index in range(TRANSPOSE_SIZE)
        ]
    return [rows[index] for index in (0, 2, 1, 3, 4, 6, 5, 7)]


@intrinsic
def transpose_square(
    _: Any, values: Any, row_offsets: Any, band: Any, scale: Any, origin: Any, tile: Any, lane: Any
) -> Any:
    """Copy `TRANSPOSE_SIZE` bands of as many rows of `values` into a band-major `tile`.

    For each `b` from `band` and `i` from `lane`, `tile[b, i]` becomes
    `values.flat[row_offsets[i] + b] * scale[b] - origin[b]`, computed in the dtype of `scale`.
    `tile` has `LANE_COUNT` columns.
    """

    def generate_code(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        source, offsets, band, factors, shifts, target, lane = arguments

        def emit_load(array_type: Any, array: Any, offset: Any, length: int) -> Any:
            pointer = _emit_pointer(context, builder, array_type, array, offset, length)
            return builder.load(pointer, align=1)

        factors = emit_load(scale, factors, band, TRANSPOSE_SIZE)
        shifts = emit_load(origin, shifts, band, TRANSPOSE_SIZE)
        rows = []
        for index in range(TRANSPOSE_SIZE):
            offset = emit_load(row_offsets, offsets, builder.add(lane, lane.type(index)), 1)
            offset = builder.add(builder.extract_element(offset, _INT32(0)), band)
            row = emit_load(values, source, offset, TRANSPOSE_SIZE)
            row = _emit_cast(context, builder, row, values.dtype, scale.dtype)
            row = builder.fsub(builder.fmul(row, factors), shifts)
            rows.append(_emit_cast(context, builder, row, scale.dtype, tile.dtype))
        start = builder.add(builder.mul(band, band.type(LANE_COUNT)), lane)
        for index, column in enumerate(_emit_transpose(builder, rows)):
            offset = builder.add(start, start.type(index * LANE_COUNT))
            pointer = _emit_pointer(context, builder, tile, target, offset, TRANSPOSE_SIZE)
            builder.store(column, pointer, align=1)

    signature = types.void(values, row_offsets, types.intp, scale, origin, tile, types.intp)
    return signature, generate_code


@intrinsic
def prefetch(_: Any, array: Any, offset: Any) -> Any:
    """Start to load the cache line of the element at `offset`, which may be out of bounds."""

    def generate_code(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        pointer = _emit_pointer(context, builder, array, *arguments)
        pointer = builder.bitcast(pointer, ir.IntType(8).as_pointer())
        signature = ir.FunctionType(ir.VoidType(), [pointer.type, _INT32, _INT32, _INT32])
        function = builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=signature)
        is_write, locality, is_data = map(_INT32, (0, 2, 1))
        builder.call(function, [pointer, is_write, locality, is_data])

    return types.void(array, types.intp), generate_code


def _define_operator(
    binary_operator: Any, float_instruction: str, integer_instruction: str
) -> None:
    """Implement `binary_operator` on two vectors of the same type with an LLVM instruction."""

    @type_callable(binary_operator)
    def make_typer(_: Any) -> Any:
        return lambda a, b: a if isinstance(a, VectorType) and a == b else None

    @lower_builtin(binary_operator, VectorType, VectorType)
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        is_integer = isinstance(signature.return_type.dtype, types.Integer)
        return getattr(builder, integer_instruction if is_integer else float_instruction)(
            *arguments
        )


_define_operator(operator.add, "fadd", "add")
_define_operator(operator.sub, "fsub", "sub")
_define_operator(operator.mul, "fmul", "mul")
_define_operator(operator.truediv, "fdiv", "")
_define_operator(operator.and_, "", "and_")
_define_operator(operator.or_, "", "or_")
_define_operator(operator.lshift, "", "shl")
_define_operator(operator.rshift, "", "lshr")
