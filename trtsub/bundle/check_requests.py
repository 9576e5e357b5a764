"""The made-up requests that a bundle keeps for an engine, with the answers that it must give."""

import io
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trtsub.bundle.manifest import SegmentEntry
from trtsub.output_error import Measure
from trtsub.values import Array, Feed

# Of a larger output, the bundle keeps evenly spaced rows and columns.
_MOST_VALUES = 1 << 14


@dataclass(frozen=True)
class ExpectedOutput:
    shape: tuple[int, ...]
    # ONNX Runtime's answer, as `thinned` gives it.
    values: Array
    measure: Measure
    # The greatest errors of a right engine: in the worst row or channel, and as a whole.
    limits: tuple[float, float]

    def difference(self, got: Array) -> str:
        """What follows the output's name in a sentence. It is empty if the output is right."""
        if got.shape != self.shape:
            return f"has shape {list(got.shape)}, where ONNX Runtime gives {list(self.shape)}"
        errors = self.measure.errors(thinned(got), self.values)
        if errors[0] == math.inf:
            return "has NaN or infinity, where ONNX Runtime gives numbers"
        for error, limit in zip(errors, self.limits, strict=True):
            if error > limit:
                return f"is {error:.2%} off ONNX Runtime's, where rounding explains {limit:.2%}"
        return ""


@dataclass(frozen=True)
class CheckRequest:
    inputs: Feed
    # It leaves out an output that is random, or that rounding decides.
    outputs: dict[str, ExpectedOutput]


def thinned(array: Array) -> Array:
    """The array, or a grid of its values that reaches both ends of each axis."""
    kept = list(array.shape)
    while math.prod(kept) > _MOST_VALUES:
        kept[kept.index(max(kept))] //= 2
    grid = (np.linspace(0, n - 1, k).astype(int) for n, k in zip(array.shape, kept, strict=True))
    return array[np.ix_(*grid)] if array.size > _MOST_VALUES else array


def pack(requests: Sequence[CheckRequest], segment: SegmentEntry) -> bytes:
    """An .npz file. Tensors go by their positions, since their names may be no file names."""
    arrays: dict[str, Any] = {"count": len(requests)}
    for number, request in enumerate(requests):
        for position, name in enumerate(segment.inputs):
            arrays[f"{number}.input.{position}"] = request.inputs[name]
        for name, each in request.outputs.items():
            key = f"{number}.output.{segment.outputs.index(name)}"
            arrays[key], arrays[f"{key}.shape"] = each.values, np.array(each.shape, np.int64)
            arrays[f"{key}.limits"] = *each.limits, each.measure.tolerance, each.measure.floor
    np.savez_compressed(file := io.BytesIO(), **arrays)
    return file.getvalue()


def unpack(data: bytes, segment: SegmentEntry) -> list[CheckRequest]:
    arrays = dict(np.load(io.BytesIO(data)))

    def expected(key: str) -> ExpectedOutput:
        worst, whole, tolerance, floor = arrays[f"{key}.limits"].tolist()
        shape = tuple(arrays[f"{key}.shape"].tolist())
        return ExpectedOutput(shape, arrays[key], Measure(tolerance, floor=floor), (worst, whole))

    def request(number: int) -> CheckRequest:
        inputs = {name: arrays[f"{number}.input.{n}"] for n, name in enumerate(segment.inputs)}
        keys = {name: f"{number}.output.{n}" for n, name in enumerate(segment.outputs)}
        return CheckRequest(inputs, {n: expected(key) for n, key in keys.items() if key in arrays})

    return list(map(request, range(arrays["count"])))
