"""Names for the arrays that nextcell passes around, and the decorator that compiles loops over them."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Floats = NDArray[np.floating[Any]]
Flags = NDArray[np.bool_]
Codes = NDArray[np.uint8]
Texts = NDArray[np.object_]
Records = NDArray[np.void]

Function = TypeVar("Function", bound=Callable[..., Any])


def compiled(function: Function) -> Function:
    """Compile once per install. Without the GIL, so the worker's sockets are served meanwhile."""
    return cast(Function, numba.njit(cache=True, nogil=True, error_model="numpy")(function))


def inlined(function: Function) -> Function:
    """For steps of a compiled loop: a real call would count references to each array, on every row."""
    options: dict[str, Any] = {"forceinline": True, "error_model": "numpy", "_nrt": False}
    return cast(Function, numba.njit(**options)(function))
