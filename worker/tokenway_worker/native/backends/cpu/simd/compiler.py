"""The decorators that compile kernels with numba."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar, cast

import numba
from numba.core.dispatcher import Dispatcher

from tokenway_worker.native.backends.cpu.simd.kernel_cache import KernelCache

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def kernel(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """A function that other kernels call."""
    return cast("Callable[_Parameters, _Result]", _dispatcher(function, no_cpython_wrapper=True))


def inlined(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """A function that becomes part of each kernel that calls it."""
    dispatcher = _dispatcher(function, no_cpython_wrapper=True, forceinline=True)
    return cast("Callable[_Parameters, _Result]", dispatcher)


def operation(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """A kernel that a program calls by its address. It is kept on disk between runs."""
    return cast("Callable[_Parameters, _Result]", _cached(function, no_cpython_wrapper=True))


def entry_point(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """A kernel that Python calls. It is kept on disk between runs."""
    return cast("Callable[_Parameters, _Result]", _cached(function))


def _cached(function: Callable[..., object], **options: bool) -> Dispatcher:
    dispatcher = _dispatcher(function, **options)
    dispatcher._cache = KernelCache(function.__name__)  # type: ignore[attr-defined]
    return dispatcher


def _dispatcher(function: Callable[..., object], **options: bool) -> Dispatcher:
    # No fastmath: a sum keeps the order in which it is written. No runtime: nothing allocates, and
    # counting references to shared arrays would make the threads fight over cache lines.
    dispatcher: Dispatcher = numba.njit(
        function, nogil=True, error_model="numpy", _nrt=False, no_cfunc_wrapper=True, **options
    )
    return dispatcher
