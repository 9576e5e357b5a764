"""The types of the values that go into a model, pass between its steps, and come out of it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
# One input or output: an array, a list or a map of those, or a tensor on the GPU. Any library's
# tensor may be one, so no narrower type fits.
Value = Any
# A request, or its answer, by the names of the tensors.
Feed = dict[str, Value]


def is_finite(value: Value) -> bool:
    """False only for an array of real numbers that holds NaN or an infinity."""
    is_real = isinstance(value, np.ndarray) and value.dtype.kind == "f"
    return not is_real or bool(np.isfinite(value).all())
