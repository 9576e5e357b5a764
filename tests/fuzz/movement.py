"""Moves that rearrange a tensor, and those that compute with shapes."""

import numpy as np
from onnx import TensorProto, numpy_helper

END = 2**63 - 1


def transpose(g):
    x = g.pick("fib", range(2, 6))
    g.add("Transpose", x, perm=g.random.permutation(x.rank).tolist())


def sliced(g):
    x = g.pick("fib")
    forward = [(1, END, 1), (0, -1, 1), (0, END, 2), (-2, END, 1), (0, 3, 1), (1, 100, 3)]
    start, end, step = g.choose(*forward, (-1, -END, -1), (2, 0, -1), (-1, -100, -2))
    g.add("Slice", x, [start], [end], [g.axis(x)], [step])


def pad(g):
    x, mode = g.pick("fi"), g.choose("constant", "constant", "edge", "reflect")
    axis = g.axis(x) % x.rank
    most = min(2, max(min(x.sizes[axis]) - 1, 0)) if mode == "reflect" else 2
    pads = [0] * 2 * x.rank
    pads[axis], pads[axis + x.rank] = g.between(0, most), g.between(0, most)
    fill = [g.constant(g.choose(0, 2), x.dtype)] if mode == "constant" else []
    g.add("Pad", x, pads, *fill, mode=mode)


def split(g):
    x = g.pick("fib")
    axis = g.axis(x)
    if (x.dims[axis] or 0) > 1 and g.between(0, 1):
        return g.add("Split", x, [1, x.dims[axis] - 1], outputs=2, axis=axis)
    return g.add("Split", x, outputs=2, axis=axis, num_outputs=2)


def concat(g):
    x = g.pick("fib")
    other = g.pick("fib", where=lambda value: (value.sizes, value.dtype) == (x.sizes, x.dtype))
    g.add("Concat", x, other, axis=g.axis(x))


def gather(g):
    x = g.pick("fib")
    axis = g.axis(x)
    least = min(x.sizes[axis]) or g.choose()
    indices = g.random.integers(-least, least, g.choose((), (1,), (3,), (2, 2)))
    g.add("Gather", x, g.constant(indices, g.choose(np.int32, np.int64)), axis=axis)


def lookup(g):
    indices = g.pick("i", range(4))
    g.add("Gather", g.normal(5, 4), g.add("Mod", indices, g.constant(5, indices.dtype)))


def regroup(g):
    x = g.pick("fib", range(5))
    ones = [axis for axis, dim in enumerate(x.dims) if dim == 1]
    if ones and g.between(0, 1):
        return g.add("Squeeze", x, [g.choose(*ones)])
    if x.rank > 1 and g.between(0, 1):
        return g.add("Flatten", x, axis=g.between(0, x.rank))
    return g.add("Unsqueeze", x, [g.between(-x.rank - 1, x.rank)])


def tile(g):
    x = g.pick("fi")
    g.add("Tile", x, [g.choose(1, 1, 2) for _ in x.dims])


def triangle(g):
    g.add("Trilu", g.pick("fib", range(2, 6)), g.between(-1, 2), upper=g.between(0, 1))


def size_of(g, x, axis):
    """As a vector of one."""
    if g.between(0, 2):
        return g.add("Gather", g.add("Shape", x), [axis])
    return g.add("Shape", x, start=axis % x.rank, end=axis % x.rank + 1)


def reshape(g):
    x = g.pick("fib")
    if g.between(0, 1):
        return g.add("Reshape", x, g.choose([0, -1], [-1], [0, -1, 2], [0, 1, -1], [0, 0, -1, 1]))
    parts = [size_of(g, x, g.axis(x)), [-1], *g.choose([], [[1]], [[2]])]
    shape = g.add("Concat", *(parts[i] for i in g.random.permutation(len(parts))), axis=0)
    return g.add("Reshape", x, shape)


def expand(g):
    x, other = g.pick("fib", range(4)), g.pick("fib")
    size = size_of(g, other, g.axis(other))
    g.add("Expand", x, g.add("Concat", size, [1] * x.rank, axis=0) if x.rank else size)


def positions(g):
    x = g.pick("fib")
    size = g.add("Gather", g.add("Shape", x), g.axis(x))
    counted = g.add("Range", *g.choose((0, size, 1), (0, size, 2), (size, 0, -1)))
    g.add("Cast", counted, to=g.choose(TensorProto.FLOAT, TensorProto.INT32))


def filled(g):
    fill = numpy_helper.from_array(np.full(1, 2, g.choose(np.float32, np.int32, np.int64)))
    g.add("ConstantOfShape", g.add("Shape", g.pick("fib")), value=fill)


def halved(g):
    x = g.pick("fib")
    axis = g.axis(x)
    middle = g.add("Div", g.add("Add", size_of(g, x, axis), [1]), [2])
    g.add("Slice", x, [0], middle, [axis])


def emptied(g):
    """Empty on every request, or on the short ones."""
    x = g.pick("fib")
    g.add("Slice", x, [g.choose(2, 3, 100)], [END], [g.axis(x)])


def resize(g):
    x = g.pick(ranks=[3, 4])
    scales = [1, 1, *(g.choose(1, 2, 3, 0.5, 1.5, 0.7) for _ in x.dims[2:])]
    scales, options = g.constant(scales, np.float32), {"mode": g.choose("nearest", "linear")}
    if g.opset < 11:
        return g.add("Resize" if g.opset == 10 else "Upsample", x, scales, **options)
    options["coordinate_transformation_mode"] = g.choose(
        "half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"
    )
    options["nearest_mode"] = g.choose("floor", "round_prefer_floor", "round_prefer_ceil", "ceil")
    return g.add("Resize", x, g.constant([], np.float32), scales, **options)


def scatter(g):
    x = g.pick("fi")
    least = min(x.sizes[0]) or g.choose()
    rows = g.random.permutation(least)[: g.between(1, 2)]
    updates = g.add("Neg", g.add("Gather", x, g.constant(rows[::-1])))
    options = {"reduction": g.choose("add", "mul")} if g.opset >= 16 and g.between(0, 1) else {}
    if g.between(0, 1):
        return g.add("ScatterND", x, g.constant(rows[:, None]), updates, **options)
    places = g.constant(rows.reshape(-1, *[1] * (x.rank - 1)))
    places = g.add("Expand", places, g.add("Shape", updates))
    return g.add("ScatterElements" if g.opset > 10 else "Scatter", x, places, updates, **options)


def nonzero(g):
    x = g.pick("fi", range(1, 4))
    places = g.add("NonZero", g.add("Greater", x, g.constant(g.choose(-1, 0, 1), x.dtype)))
    if g.between(0, 1):
        g.add("GatherND", x, g.add("Transpose", places, perm=[1, 0]))


MOVES = [
    *(emptied, resize, scatter, nonzero),
    *(transpose, sliced, regroup, reshape) * 2,
    *(pad, split, concat, gather, lookup, tile, triangle, expand, positions, filled, halved),
]
