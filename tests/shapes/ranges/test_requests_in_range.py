"""A request inside the ranges stays in its engines, wherever the sizes at a cut peak."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import trtsub
from tests.support import engine_count, model, normal, random_feed, reference, segments
from trtsub.backends.protocol import within

# Each makes the size `{out}` from two earlier ones and a constant. None can be negative.
SIZES = [
    "{out} = Mod({a}, {c})",
    "{out}m = Mod({a}, {c})  {out}d = Sub({c}, {out}m)  {out} = Mod({out}d, {c})",
    "{out}d = Sub({a}, {b})  {out} = Abs({out}d)",
    "{out}d = Sub({c}, {a})  {out} = Max({out}d, zero)",
    "{out}p = Add({b}, one)  {out}m = Mul({a}, {c})  {out} = Div({out}m, {out}p)",
    "{out}l = Less({a}, {c})  {out} = Where({out}l, {a}, one)",
    """{out}p = Add({b}, one)  {out}x = Cast<to = 1>({a})  {out}y = Cast<to = 1>({out}p)
    {out}q = Div({out}x, {out}y)  {out}r = Ceil({out}q)  {out} = Cast<to = 7>({out}r)""",
    "{out} = Add({a}, {b})",
]
# Each makes the picture `{out}` from `{x}`, with a size.
LAYERS = [
    "{out}p = Concat<axis = 0>(zeros, {a})  {out} = Pad({x}, {out}p)",
    "{out}k = Add({a}, one)  {out} = Slice({x}, zero, {out}k, two)",
    "{out} = MaxPool<kernel_shape = [1, 3], strides = [2, 2], pads = [0, 1, 0, 1], ceil_mode = 1>({x})",
    "{out} = Transpose<perm = [0, 1, 3, 2]>({x})",
    "{out} = ConvTranspose<strides = [2, 1]>({x}, kernel)",
    """{out}k = Add({a}, one)  {out}s = Concat<axis = 0>(one, one, {out}k, two)
    {out} = Resize({x}, "", "", {out}s)""",
]
CONSTANTS = {
    "zero": np.int64([0]),
    "one": np.int64([1]),
    "two": np.int64([2]),
    "zeros": np.zeros(7, np.int64),
    "kernel": normal(1, 1, 2, 2),
} | {f"c{n}": np.int64([n]) for n in range(2, 10)}


@st.composite
def models(draw):
    lines = ["h = Shape<start = 2, end = 3>(x)  w = Shape<start = 3>(x)"]
    sizes, picture = ["h", "w"], "x"
    for n in range(draw(st.integers(1, 4))):
        a, b = (draw(st.sampled_from(sizes[::-1])) for _ in range(2))
        size = draw(st.sampled_from(SIZES))
        lines.append(size.format(out=f"s{n}", a=a, b=b, c=f"c{draw(st.integers(2, 9))}"))
        lines.append(draw(st.sampled_from(LAYERS)).format(out=f"t{n}", x=picture, a=f"s{n}"))
        lines.append(f"h{n} = Shape<start = 3>(t{n})")
        sizes, picture = [*sizes, f"h{n}", f"s{n}"], f"t{n}"
    text = " ".join([*lines, f"cut = Sin({picture})  y = Exp(cut)"])
    return model(f"(float[1,1,H,W] x) => (float[1,1,A,B] y) {{ {text} }}", **CONSTANTS)


@settings(max_examples=40)
@given(models(), st.integers(1, 4), st.integers(4, 8))
def test_the_range_at_a_cut_is_that_of_all_requests(proto, low, high):
    shapes = {"x": tuple((1, 1, n, n) for n in (low, high, high))}
    report = trtsub.explain(proto, shapes=shapes, cpu_ops="Sin", offload="all", backend="openvino")
    points = segments(report)[-1]["engine"]["shapes"]["cut"]
    every = itertools.product(range(low, high + 1), repeat=2)
    seen = np.array([reference(proto, {"x": normal(1, 1, *each)})[0].shape for each in every])
    assert [points[0], points[2]] == [seen.min(0).tolist(), seen.max(0).tolist()]


def padded(window, rest):
    return model(
        f"""(float[T,2] x) => (float[L,2] y) {{
            a = Relu(x)  t = Shape<end = 1>(a)  m = Mod(t, window)  d = Sub(window, m)
            pad = Mod(d, window)  size = Concat<axis = 0>(pad, two)  z = ConstantOfShape(size)
            s = Cos(z)  c = Concat<axis = 0>(a, s)  {rest} }}""",
        window=np.int64([window]),
        two=np.int64([2]),
        first=np.int64([1]),
        windows=np.int64([-1, window, 2]),
    )


@pytest.mark.parametrize(
    "rest", ["y = Exp(c)", "w = Reshape(c, windows)  y = ReduceMax<keepdims = 0>(w, first)"]
)
def test_padding_across_a_cut_never_falls_back(rest, offload):
    proto = padded(8, rest)
    feeds = [random_feed(proto, T=length) for length in range(8, 65)]
    report = offload(proto, feeds, shapes={"x": ((8, 2), (16, 2), (64, 2))}, cpu_ops="Cos")
    assert [s["kind"] for s in segments(report)].count("cpu") == 1 < len(segments(report))


def test_a_size_is_followed_as_a_scalar_too(offload):
    """PyTorch's exporters compute with scalars, and unsqueeze them."""
    proto = model(
        """(float[T] x) => (float[L] y) {
            size = Shape(x)  t = Gather(size, i0)  rest = Mod(t, five)  end = Unsqueeze(rest, zero)
            part = Slice(x, zero, end)  s = Sin(part)  y = Exp(s) }""",
        i0=np.int64(0),
        five=np.int64(5),
        zero=np.int64([0]),
    )
    feeds = [random_feed(proto, T=length) for length in range(6, 18)]
    report = offload(proto, feeds, shapes={"x": ((6,), (12,), (17,))}, cpu_ops="Sin")
    assert segments(report)[-1]["engine"]["shapes"]["s"] == [[0], [2], [4]]


def test_a_long_period_in_a_range_too_large_to_enumerate():
    shapes = {"x": ((2048, 2), (16384, 2), (2**20, 2))}
    report = trtsub.explain(padded(2048, "y = Exp(c)"), shapes=shapes, cpu_ops="Cos", offload="all")
    assert segments(report)[-1]["engine"]["shapes"]["s"] == [[0, 2], [0, 2], [2047, 2]]


def test_requests_that_the_model_refuses_do_not_widen_a_range():
    proto = model(
        """(float[?] x, float[?] z) => (float[?] y) {
            both = Add(x, z)  a = Shape(x)  b = Shape(z)  d = Sub(a, b)  gap = Abs(d)
            e = ConstantOfShape(gap)  c = Concat<axis = 0>(both, e)  s = Sin(c)  y = Exp(s) }"""
    )
    shapes = dict.fromkeys("xz", ((2,), (4,), (9,)))
    report = trtsub.explain(proto, shapes=shapes, cpu_ops="Sin", offload="all")
    assert segments(report)[-1]["engine"]["shapes"]["s"] == [[2], [4], [9]]


def test_a_branch_is_ranged_by_the_requests_that_take_it():
    proto = model(
        """(float[N] x) => (float[?] y) {
            n = Shape(x)  m = Mod(n, four)  whole = Equal(m, zero)
            z = If(whole) <then_branch = t () => (float[?] same) { same = Identity(x) },
                else_branch = e () => (float[?] part) { part = Slice(x, zero, m) }>
            s = Sin(z)  y = Exp(s) }""",
        four=np.int64([4]),
        zero=np.int64([0]),
    )
    report = trtsub.explain(
        proto, shapes={"x": ((4,), (8,), (16,))}, cpu_ops=["Sin", "If"], offload="all"
    )
    assert segments(report)[-1]["engine"]["shapes"]["s"] == [[1], [8], [16]]


@pytest.mark.parametrize(("offloaded", "engines"), [("all", 2), ("profitable", 1)])
def test_square_bounds_do_not_pin_a_crop_to_squares(offloaded, engines, offload):
    proto = model(
        """(float[1,64,32,32] x, float[2] size) => (float[1,64,H,W] y) {
            longest = ReduceMax<keepdims = 0>(size)  scale = Div(side, longest)
            scaled = Mul(size, scale)  crop = Cast<to = 7>(scaled)
            a = Conv<pads = [2, 2, 2, 2]>(x, w)  y = Slice(a, zeros, crop, axes) }""",
        w=normal(64, 64, 5, 5),
        side=np.float32(32),
        zeros=np.int64([0, 0]),
        axes=np.int64([2, 3]),
    )
    feeds = [{"x": normal(1, 64, 32, 32), "size": np.float32(s)} for s in ((12, 20), (32, 8))]
    report = offload(
        proto, feeds, 1e-3, offload=offloaded, shape_values={"size": ((8, 8), (16, 16), (32, 32))}
    )
    assert engine_count(report) == engines
    assert within((32, 8), segments(report)[-1]["engine"]["values"]["crop"])


def test_a_selection_of_sizes_is_bounded_for_every_request(offload):
    proto = model(
        """(float[n,m] x) => (int64[?,?] y) {
            sizes = Shape(x)  odd = Mod(sizes, two)  at = NonZero(odd)  y = Transpose(at) }""",
        two=2,
    )
    feeds = [random_feed(proto, n=n, m=m) for n, m in [(2, 2), (3, 2), (3, 5)]]
    assert engine_count(offload(proto, feeds, dims={"n": (2, 4, 6), "m": (2, 4, 6)})) == 2
