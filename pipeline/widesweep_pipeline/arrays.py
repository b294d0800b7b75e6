"""Array type aliases."""

from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]
Values = dict[str, Any]
"""A method's outputs by name: scalars and arrays."""
