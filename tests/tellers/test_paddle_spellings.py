"""The paddle rules take what paddle2onnx writes for an op on Paddle's list, and no more."""

import numpy as np
import pytest

import trtsub
from tests.support import cpu_reasons, layout, model, normal, random_feed

NUMBERS = {"zero": 0, "half": 0.5, "one": 1, "root": 2**0.5, "two": 2, "three": 3, "six": 6}
WEIGHTS = {name: np.float32(value) for name, value in NUMBERS.items()} | {
    # Too large to be folded.
    "kernel": normal(600, 4, 1, 1),
    "bias": normal(600),
    "matrix": normal(36, 20),
    "channels": [1, 600, 1, 1],
    "first": [0],
    "second": [1],
    "rest": [-1],
    "groups": [2, 2, 3, 3],
    "whole": [-1, 4, 3, 3],
}
SHAPES = {"x": ((1, 4, 3, 3), (2, 4, 3, 3), (3, 4, 3, 3))}
BATCH = "s = Shape(x)  c = Cast<to = 6>(s)  b = Slice(c, first, second)  n = Cast<to = 7>(b)"


def graph(body):
    return model(f"(float[B,4,3,3] x) => (float[] y) {{ {body} }}", opset=17, **WEIGHTS)


SPELLINGS = {
    "bias": """i = Identity(x)  k = Identity(kernel)  c = Conv(i, k)  j = Identity(bias)
        b = Reshape(j, channels)  a = Add(c, b)  d = Identity(a)  e = Identity(d)  y = Relu(e)""",
    "fc": f"""{BATCH}  t = Concat<axis = 0>(n, rest)  f = Reshape(x, t)  i = Identity(f)
        w = Identity(matrix)  m = MatMul(i, w)  y = Identity(m)""",
    "hard_swish": "a = Add(x, three)  c = Clip(a, zero, six)  m = Mul(x, c)  y = Div(m, six)",
    "gelu": "d = Div(x, root)  e = Erf(d)  a = Add(e, one)  m = Mul(x, a)  y = Mul(m, half)",
    "layer_norm": """m = ReduceMean<axes = [-1]>(x)  c = Sub(x, m)  p = Pow(c, two)
        v = ReduceMean<axes = [-1]>(p)  a = Add(v, half)  r = Sqrt(a)  y = Div(c, r)""",
    "matmul": "t = Transpose<perm = [0,1,3,2]>(x)  y = MatMul(x, t)",
    "softmax": "t = Transpose<perm = [0,3,2,1]>(x)  s = Softmax(t)  y = Transpose<perm = [0,3,2,1]>(s)",
    "slice": "s = Slice(x, first, second, second)  y = Squeeze(s, second)",
    "shuffle_channel": f"""{BATCH}  t = Concat<axis = 0>(n, groups)  g = Reshape(x, t)  i = Identity(g)
        p = Transpose<perm = [0,2,1,3,4]>(i)  y = Reshape(p, whole)""",
}


@pytest.mark.parametrize("op", SPELLINGS)
def test_a_listed_op_is_one_engine(op, wholly):
    proto = graph(SPELLINGS[op])
    wholly(proto, feeds=[random_feed(proto, B=2)], rules="paddle", shapes=SHAPES)


@pytest.mark.parametrize(
    ("body", "refused"),
    [
        ("m = Mul(x, x)  y = Div(m, six)", "y"),
        ("y = Erf(x)", "y"),
        ("m = ReduceMean<axes = [-1]>(x)  y = Sub(x, m)", "m y"),
        ("t = Transpose<perm = [0,1,3,2]>(x)  y = Add(x, t)", "t"),
        ("s = Shape(x)  r = Relu(x)  y = Reshape(r, s)", "s y"),
    ],
)
def test_the_same_ops_are_refused_elsewhere(body, refused):
    report = trtsub.explain(graph(body), offload="all", rules="paddle", shapes=SHAPES)
    assert set(cpu_reasons(report)) == set(refused.split())


def test_an_identity_makes_no_engine_between_cpu_nodes():
    proto = graph("a = Exp(x)  i = Identity(a)  b = Exp(i)  y = Relu(b)")
    report = trtsub.explain(proto, offload="all", rules="paddle", shapes=SHAPES)
    assert layout(report) == ["cpu: a i b", "engine: y"]
