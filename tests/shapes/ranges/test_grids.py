"""Samples give the ranges of patches whose grid is an input."""

import numpy as np
import pytest

import trtsub
from tests.support import layout, model, normal

PATCHES = """(float[n,2] x, int64[1,3] grid) => (float[n,2] y) {
    first = Gather(grid, zero)  height = Gather(first, one)  width = Gather(first, two)
    count = Range(zero, height, one)  rows = Unsqueeze(count, last)  wide = Unsqueeze(width, front)
    asked = Concat<axis = 0>(any, wide)  is_kept = Equal(asked, any)
    target = Where(is_kept, one, asked)  cells = Expand(rows, target)  flat = Reshape(cells, column)
    real = Cast<to = 1>(flat)  h = MatMul(x, w)  y = Mul(h, real) }"""


def request(height, width):
    return {"x": normal(height * width, 2), "grid": np.array([[1, height, width]])}


@pytest.mark.parametrize("pictures", ["1", "pictures"])
@pytest.mark.parametrize("grids", [((4, 6), (2, 14), (8, 8), (14, 4)), ((2, 14), (14, 2))])
def test_the_tallest_grid_and_the_widest_are_in_different_samples(pictures, grids, offload):
    numbers = {"zero": 0, "one": 1, "two": 2, "last": [1], "front": [0], "any": [-1]}
    proto = model(
        PATCHES.replace("[1,3]", f"[{pictures},3]"), w=normal(2, 2), column=[-1, 1], **numbers
    )
    samples = [request(*each) for each in grids]
    report = offload(proto, [*samples, request(2, 4), request(14, 14)], samples=samples)
    assert len(layout(report)) == 1


def test_more_samples_are_advised_only_for_a_size_that_the_model_leaves_open():
    proto = model("(float[batch,channels,4,4] x) => (y) { y = Conv(x, w) }", w=normal(2, 3, 1, 1))
    (warning,) = trtsub.explain(proto, samples=[{"x": normal(1, 3, 4, 4)}]).to_dict()["warnings"]
    assert "'batch'" in warning
