"""Records in memory, which Python writes and kernels read.

A record is declared as a `NamedTuple` of `int`, `float`, `bool` and other records. A kernel gets a
pointer to it, with the same field names.
"""

import functools
import typing
from collections.abc import Callable, Sequence
from typing import TypeVar, cast

import numba
import numpy as np
from llvmlite.ir import IRBuilder, Value
from numba.core import types
from numba.core.base import BaseContext
from numba.extending import intrinsic
from numpy.typing import NDArray

from tokenway_worker.native.backends.cpu.simd import llvm
from tokenway_worker.native.backends.cpu.simd.intrinsics import Lowering

Record = tuple[object, ...]
_Record = TypeVar("_Record", bound=Record)

_NUMBERS = {int: np.int64, float: np.float64, bool: np.bool_}


@functools.cache
def dtype_of(kind: type) -> np.dtype[np.generic]:
    if kind in _NUMBERS:
        return np.dtype(_NUMBERS[kind])
    fields = [(name, dtype_of(field)) for name, field in typing.get_type_hints(kind).items()]
    return np.dtype(fields, align=True)


def as_array(records: Sequence[Record]) -> NDArray[np.generic]:
    kind: type = type(records[0])
    return np.array(list(records), dtype_of(kind))


def array_reader(kind: type[_Record]) -> Callable[[int, int], _Record]:
    """An intrinsic that takes an array's address and an index, and points to the record there."""
    dtype = dtype_of(kind)
    record = numba.from_dtype(dtype)

    def lower(context: BaseContext, builder: IRBuilder, _: object, values: list[Value]) -> Value:
        base, index = values
        address = llvm.offset(builder, base, index, dtype.itemsize)
        return builder.inttoptr(address, context.get_value_type(record))

    def record_at(_context: object, base: types.Type, index: types.Type) -> Lowering:
        return record(types.int64, types.int64), lower

    return cast("Callable[[int, int], _Record]", intrinsic(record_at))
