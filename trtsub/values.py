"""The types of the values that go into a model, pass between its steps, and come out of it."""

from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]
# One input or output: an array, a list or a map of those, or a tensor on the GPU. Any library's
# tensor may be one, so no narrower type fits.
Value = Any
# A request, or its answer, by the names of the tensors.
Feed = dict[str, Value]
