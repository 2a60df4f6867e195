"""Typed stand-ins for numba's decorators, and the array types that kernels take.

Compiled code allocates nothing, so it runs without numba's reference counts.
"""

from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

import numba
import numpy as np
from numba import extending, types
from numpy.typing import NDArray

from pulsenet._codec.compile_cache import KernelCache

Array = NDArray[Any]
INT = types.int64
UNSIGNED = {width: np.dtype(f"<u{width}") for width in (1, 2, 4, 8)}

# Conversions for compiled code. Arithmetic is signed, and an unsigned index needs no sign check.
i64 = cast(Callable[[Any], int], np.int64)
u64 = cast(Callable[[Any], int], np.uint64)

_F = TypeVar("_F", bound=Callable[..., Any])
_P = ParamSpec("_P")
_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}


def reads(width: int, dimensions: int = 1) -> Any:
    """An array of unsigned words that a kernel only reads. A writable one fits too."""
    return writes(width, dimensions).copy(readonly=True)


def writes(width: int, dimensions: int = 1) -> Any:
    """An array of unsigned words that a kernel may change."""
    return types.Array(numba.from_dtype(UNSIGNED[width]), dimensions, "C")


def kernel(*signatures: tuple[Any, ...]) -> Callable[[_F], _F]:
    """Compile or load a function for Python to call, at once and for these arguments only."""

    def build(function: _F) -> _F:
        dispatcher = numba.njit(nogil=True, **_OPTIONS)(function)
        dispatcher._cache = KernelCache(function.__name__)
        for signature in signatures:
            dispatcher.compile(signature)
        dispatcher.disable_compile()
        return cast(_F, dispatcher)

    return build


def helper(function: _F) -> _F:
    """Mark a function that only compiled code calls."""
    return cast(_F, extending.register_jitable(**_OPTIONS)(function))


def inline(function: _F) -> _F:
    """Mark a helper that inner loops call."""
    return cast(_F, extending.register_jitable(forceinline=True, **_OPTIONS)(function))


def intrinsic(define: Callable[Concatenate[Any, _P], Any]) -> Callable[_P, Any]:
    """Mark a function that gives a signature and emits LLVM code for it."""
    return cast(Callable[_P, Any], extending.intrinsic(define))
