"""Array type aliases, and what any code asks of an array."""

import importlib
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Values = dict[str, Any]
"""A method's outputs by name: scalars and arrays."""


def has_infinity(value: Array | float) -> bool:
    """`isinf(value).any()` for every output would take a quarter of a cheap point's time."""
    if isinstance(value, float) or not (value := np.asarray(value)).ndim:
        return math.isinf(value)
    return b"\1" in np.isinf(value).tobytes()


def namespace(array: Array) -> Any:
    """The functions of the array API for this kind of array. The general path uses no others."""
    if hasattr(array, "__array_namespace__"):
        return array.__array_namespace__()
    return importlib.import_module("array_api_compat.torch")
