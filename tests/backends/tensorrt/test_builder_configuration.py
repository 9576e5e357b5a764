"""What the real builder is given, as the stand-in saw it."""

import numpy as np
import pytest

from tests.support import layout, model, normal, random_feed

PRODUCT = model("(float[N,4] x) => (float[N,4] y) { y = MatMul(x, w) }", w=normal(4, 4))
POINTS = [[1, 4], [3, 4], [9, 4]]


def test_the_profile_has_the_min_opt_and_max_of_a_shape(offload, gpu):
    feeds = [random_feed(PRODUCT, N=count) for count in (1, 9)]
    assert layout(offload(PRODUCT, feeds, shapes={"x": POINTS})) == ["engine: y"]
    assert [plan["shapes"] for plan in gpu.plans.values()] == [{"x": POINTS}]


def test_the_profile_has_the_min_opt_and_max_of_a_shape_tensor(offload, gpu):
    proto = model("(float[1] x, int64[1] size) => (float[N] y) { y = Expand(x, size) }")
    feeds = [{"x": normal(1), "size": np.array([count])} for count in (2, 7)]
    points = [[2], [3], [7]]
    assert layout(offload(proto, feeds, shape_values={"size": points})) == ["engine: y"]
    assert [plan["values"] for plan in gpu.plans.values()] == [{"size": points}]


@pytest.mark.parametrize("precision", ["fp32", "tf32", "fp16"])
def test_tf32_is_on_only_when_it_is_asked_for(precision, offload, gpu):
    offload(PRODUCT, [random_feed(PRODUCT, N=3)], 1e-2, shapes={"x": POINTS}, precision=precision)
    assert [plan["tf32"] for plan in gpu.plans.values()] == [precision == "tf32"]
