"""One expression for each size: equal ones prove sizes equal, and their values are the true sizes."""

import pytest

from tests.fuzz.graphs import generate
from tests.fuzz.sizes import compared_sizes, wrong_sizes
from tests.support import model, normal, reference
from trtsub.compiler.prepare import typed_graph
from trtsub.ir.weights import Weights
from trtsub.shapes.inference.operators import Operators
from trtsub.shapes.symbolic.expressions import evaluated, unknown
from trtsub.shapes.symbolic.shapes import SymbolicShapes

N = unknown("n", 4, 100)


@pytest.fixture
def lengths(tmp_path):
    """The last dimension of each output, after nodes that read x of [1, 1, n]."""

    def followed(nodes, *outputs):
        results = ", ".join(f"float[?,?,?] {name}" for name in outputs)
        text = f"(float[1,1,n] x) => ({results}) <float[1,1,3] w = {{1,2,3}}> {{ {nodes} }}"
        graph, *_ = typed_graph(model(text), Weights(tmp_path), Operators(()), ())
        shapes = SymbolicShapes({"x": (1, 1, N)})
        shapes.follow(graph.nodes, graph)
        return [shapes.dims(name, graph)[-1] for name in outputs]

    return followed


def test_a_size_passes_through_a_conv(lengths):
    assert lengths("p = Conv<pads=[2,0]>(x, w)  v = Conv(x, w)", "p", "v") == [N, N - 2]


def test_two_spellings_of_a_halved_size_are_equal(lengths):
    nodes = 'c = Conv<pads=[1,1], strides=[2]>(x, w)  p = MaxPool<kernel_shape=[2], strides=[2], auto_pad="SAME_UPPER">(x)  q = MaxPool<kernel_shape=[2], strides=[2]>(x)'
    conv, same, floored = lengths(nodes, "c", "p", "q")
    assert conv == same != floored
    assert [evaluated(each, {"n": 7}) for each in (conv, floored)] == [4, 3]


def test_a_slice_past_the_end_is_no_fixed_size(lengths):
    nodes = "s = Constant<value_ints=[0]>()  e = Constant<value_ints=[10]>()  a = Constant<value_ints=[2]>()  y = Slice(x, s, e, a)"
    (size,) = lengths(nodes, "y")
    assert [evaluated(size, {"n": n}) for n in (4, 10, 50)] == [4, 10, 10]


@pytest.mark.parametrize(
    ("nodes", "x", "z"),
    [
        ('y = Einsum<equation="ij,ij->ij">(x, z)', (1, 4), (5, 4)),
        ('y = Einsum<equation="...j,...j">(x, z)', (1, 4), (5, 4)),
        ('y = Einsum<equation="ab,cd->da">(x, z)', (1, 4), (5, 3)),
        ("s = Shape(z)  y = Reshape(x, s)", (0, 3), (0, 5)),
    ],
)
def test_sizes_of_one_and_zero_prove_nothing_false(tmp_path, nodes, x, z):
    proto = model(f"(float[?,?] x, float[?,?] z) => (float[] y) {{ {nodes} }}")
    graph, *_ = typed_graph(proto, Weights(tmp_path), Operators(()), ())
    a, b, c, d = map(unknown, "abcd")
    shapes = SymbolicShapes({"x": (a, b), "z": (c if x[0] else a, d)})
    shapes.follow(graph.nodes, graph)
    (y,) = reference(proto, {"x": normal(*x), "z": normal(*z)})
    given = dict(zip("abcd", (*x, *z), strict=True))
    assert tuple(evaluated(size, given) for size in shapes.dims("y", graph)) == y.shape


def test_a_pool_whose_window_overhangs_has_one(lengths):
    (size,) = lengths("y = MaxPool<kernel_shape=[5], strides=[2]>(x)", "y")
    assert [evaluated(size, {"n": n}) for n in (4, 5, 7)] == [1, 1, 2]


def test_repeated_squaring_stays_small():
    size = N + 1
    for _ in range(200):
        size = size * size + 1
    assert len(repr(size)) < 10_000


@pytest.mark.parametrize("seed", range(12))
def test_random_graphs(seed):
    compared = list(compared_sizes(generate(seed)))
    assert compared and not wrong_sizes(compared)
