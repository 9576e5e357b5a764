"""The bounds of a tensor of indices hold its true values, at every size."""

import random

import numpy as np
import pytest

from tests.support import model, normal, reference
from trtsub.compiler.prepare import typed_graph
from trtsub.ir.weights import Weights
from trtsub.shapes.inference.operators import Operators
from trtsub.shapes.symbolic.arithmetic import is_at_most, whole
from trtsub.shapes.symbolic.expressions import Evaluation, unknown
from trtsub.shapes.symbolic.shapes import SymbolicShapes
from trtsub.shapes.symbolic.value_bounds import ValueBounds

CONSTANTS = {"zero": 0, "one": 1, "three": 3, "minus": -2, "back": -1}
CONSTANTS |= {"first": [0], "second": [1], "end": [2], "last": [-1], "swap": [1, 0]}
CONSTANTS |= {"limit": np.float32(0), "scale": np.float32(-0.7)}
SIZES = "s = Shape(x)  n = Gather(s, zero)  m = Gather(s, one)"
PAIRS = "c = Greater(x, limit)  z = NonZero(c)  p = Transpose(z)"
STARTS = [
    "t0 = ArgMax<axis = 1>(x)",
    "v, t0 = TopK<axis = 0>(x, second)",
    "t0 = Range(zero, n, one)",
    "t0 = Range(m, minus, back)",
    f"{PAIRS}  t0 = Gather(z, one)",
    f"{PAIRS}  t0 = Slice(p, first, second, last)",
    f"{PAIRS}  u, t0 = Split<axis = 1, num_outputs = 2>(p)",
    f"{PAIRS}  u = Gather<axis = 1>(p, swap)  t0 = Gather<axis = 1>(u, zero)",
    f"{PAIRS}  u = Neg(p)  v = Concat<axis = 1>(u, p)  t0 = Gather<axis = 1>(v, end)",
]
STEPS = [
    *(f"{{new}} = {op}({{old}}, {{other}})" for op in ("Add", "Max", "Min", "Mul", "Sub")),
    *(f"{{new}} = {op}({{old}}, {{divisor}})" for op in ("Div", "Mod", "Mod<fmod = 1>")),
    *(f"{{new}} = {op}({{old}})" for op in ("Abs", "Neg", "Sign")),
    "{new} = Sub({other}, {old})",
    "{new} = Clip({old}, {divisor}, m)",
    "{new}a = Less({old}, {other})  {new}b = Add({old}, n)  {new} = Where({new}a, {new}b, {old})",
    "{new}a = Greater({old}, one)  {new} = Cast<to = 7>({new}a)",
    "{new}a = Cast<to = 2>({old})  {new} = Cast<to = 7>({new}a)",
    "{new}a = Cast<to = 1>({old})  {new}b = Mul({new}a, scale)  {new} = Cast<to = 7>({new}b)",
]


@pytest.mark.parametrize("seed", range(60))
def test_random_arithmetic(seed, tmp_path):
    choose, names = random.Random(seed).choice, [f"t{n}" for n in range(7)]
    nodes = [SIZES, choose(STARTS)]
    for n, new in enumerate(names[1:]):
        other = choose(["n", "m", "one", "three", "minus", *names[: n + 1]])
        given = {"old": names[n], "other": other, "divisor": choose(["n", "three", "minus"])}
        nodes.append(choose(STEPS).format(new=new, **given))
    proto = model(f"(float[N,M] x) => ({', '.join(names)}) {{ {'  '.join(nodes)} }}", **CONSTANTS)
    graph, *_ = typed_graph(proto, Weights(tmp_path), Operators(()), ())
    sizes = SymbolicShapes({"x": (unknown("N", 1, 9), unknown("M", 1, 300))} if seed % 3 else {})
    sizes.follow(graph.nodes, graph)
    found = list(map(ValueBounds(graph, sizes).of, names))
    assert found[0].high != np.iinfo(np.int64).max
    for n, m in (1, 1), (9, 2), (2, 300), (5, 7):
        at = Evaluation({"N": n, "M": m, "x:0": n, "x:1": m})
        for (low, high), values in zip(found, reference(proto, {"x": normal(n, m)}), strict=True):
            assert not ((values < at(low)) | (values > at(high))).any()


def test_a_sum_that_may_wrap_has_no_bounds(tmp_path):
    text = """(int64[N] x) => (y) {
        n = Shape(x)  positive = Max(x, zero)  sum = Add(positive, n)  y = Min(sum, n) }"""
    graph, *_ = typed_graph(model(text, zero=0), Weights(tmp_path), Operators(()), ())
    sizes = SymbolicShapes({"x": (unknown("N", 1, 9),)})
    sizes.follow(graph.nodes, graph)
    assert ValueBounds(graph, sizes).of("y") == (-(2**63), unknown("N"))


def test_a_proof_looks_into_a_minimum_and_a_maximum():
    a, b = unknown("a"), unknown("b")
    assert is_at_most(whole("Min", a, b) - 1, b - 1) and is_at_most(a, whole("Max", a, b))
    assert is_at_most(whole("Max", a, b), a + b)
    assert not is_at_most(whole("Max", a, b), b) and not is_at_most(a, whole("Min", a, b))
    assert not is_at_most(a, whole("Broadcast", a, b))
