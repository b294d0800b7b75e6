"""A verdict, in place of numbers, where a theory leaves the range of floating point."""

import functools
from collections.abc import Callable

import numpy as np

from widesweep_pipeline.arrays import Values, has_infinity
from widesweep_pipeline.data.dataset import Dataset
from widesweep_pipeline.errors import NoSolution
from widesweep_pipeline.point import Point

Compute = Callable[[Point, Dataset], Values]
_PRODUCTS = ("matmul", "dot", "vecdot", "matvec", "vecmat")


class _Flags:
    """NumPy logs each floating-point flag here, with the name of the operation last.

    On Apple's M4 a sound product raises them too, so products are judged by the results.
    """

    def write(self, message: str) -> None:
        if message.split()[-1] not in _PRODUCTS:
            raise FloatingPointError(message.removeprefix("Warning:").strip())


def within_range(compute: Compute) -> Compute:
    """An overflow would go on as an infinity, and could end as a NaN or as a wrong number."""

    @functools.wraps(compute)
    def guarded(point: Point, data: Dataset) -> Values:
        try:
            with np.errstate(call=_Flags(), over="log", invalid="log", divide="log"):
                values = compute(point, data)
            for name, value in values.items():
                if has_infinity(value) or (name == "f_train" and np.isnan(value).any()):
                    raise FloatingPointError(f"{name} is not finite")
            return values
        except (ArithmeticError, ValueError) as error:
            if isinstance(error, ValueError) and "infs or NaNs" not in str(error):  # SciPy's words
                raise
            raise NoSolution(
                f"The numbers leave the range of floating point ({error.args[-1]}). Bring T, the "
                "sigmas, the inputs and the labels nearer to 1."
            ) from error

    return guarded
