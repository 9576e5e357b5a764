"""A table of positions in float64 costs no engine."""

import numpy as np
import pytest

from tests.support import layout, model, normal


@pytest.mark.parametrize("side", [4, 64])
def test_a_table_of_a_fixed_size_needs_no_cut(side, offload):
    proto = model(
        f"""(float[n,{side * side},32] x) => (y) {{
            h = MatMul(x, w)  sizes = Shape(h)  count = Gather(sizes, one)  limit = Cast<to = 11>(count)
            p = Range(zero, limit, step)  column = Unsqueeze(p, last)  angles = Mul(column, rates)
            wide = Sin(angles)  table = Cast<to = 1>(wide)  a = Add(h, table)  y = MatMul(a, w) }}""",
        w=normal(32, 32) / 6,
        one=1,
        zero=0.0,
        step=1.0,
        last=[1],
        rates=0.5 ** np.arange(32),
    )
    report = offload(proto, [{"x": normal(2, side * side, 32)}], dims={"n": (1, 1, 2)})
    assert [each for each in layout(report) if "engine" in each] == ["engine: h a y"]


def test_the_nodes_that_feed_a_table_go_to_the_cpu_with_it(offload):
    proto = model(
        """(float[n,32] x, float[n,3] ids) => (y) {
            h = MatMul(x, w)  row = Slice(ids, one, two, one)  p = Cast<to = 11>(row)
            wide = Cos(p)  c = Cast<to = 1>(wide)  m = Mul(h, c)  y = MatMul(m, w) }""",
        w=normal(32, 32),
        one=[1],
        two=[2],
    )
    report = offload(proto, [{"x": normal(3, 32), "ids": normal(3, 3)}], dims={"n": (1, 2, 4)})
    assert layout(report) == ["cpu: row p wide c", "engine: h m y"]
