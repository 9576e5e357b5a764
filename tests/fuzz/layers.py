"""Moves that add the layers of a network."""

import math

import numpy as np

from tests.fuzz.draft import Unfit


def matmul(g):
    x = g.pick()
    if x.rank > 1 and (x.dims[-1] is None or not g.between(0, 3)):
        swapped = [*range(x.rank - 2), x.rank - 1, x.rank - 2]
        return g.add("MatMul", x, g.add("Transpose", g.add("Tanh", x), perm=swapped))
    inner = x.dims[-1] or 1
    return g.add("MatMul", x, g.normal(inner, *g.choose([], [1], [4], [8]), scale=inner**-0.5))


def gemm(g):
    x, flip_a, flip_b = g.pick(ranks=[2]), g.between(0, 1), g.between(0, 1)
    inner, width = x.dims[1 - flip_a] or 1, g.between(1, 8)
    weight = g.normal(*((width, inner) if flip_b else (inner, width)), scale=inner**-0.5)
    bias = [g.normal(*g.choose([], [width], [1, width]))] if g.between(0, 2) else []
    scales = {"alpha": g.choose(1.0, 0.5), "beta": g.choose(1.0, 2.0)}
    g.add("Gemm", x, weight, *bias, transA=flip_a, transB=flip_b, **scales)


def image(g):
    return g.pick(ranks=[3, 4], where=lambda value: 0 < (value.dims[1] or 0) <= 16)


def window(g, x):
    """One that fits the smallest request."""
    kernel = [g.between(1, 3) for _ in x.dims[2:]]
    pads = [
        max(g.between(0, size - 1), size - min(sizes))
        for size, sizes in [*zip(kernel, x.sizes[2:], strict=True)] * 2
    ]
    return {"kernel_shape": kernel, "pads": pads, "strides": [g.choose(1, 1, 2) for _ in kernel]}


def conv(g):
    x, op = image(g), g.choose("Conv", "Conv", "ConvTranspose")
    channels, options = x.dims[1], window(g, x)
    group = g.choose(1, 1, channels)
    width, kernel = group * g.between(1, 4 if group == 1 else 2), options["kernel_shape"]
    shape = (width, channels // group) if op == "Conv" else (channels, width // group)
    weight = g.normal(*shape, *kernel, scale=(channels // group * math.prod(kernel)) ** -0.5)
    g.add(op, x, weight, *([g.normal(width)] if g.between(0, 1) else []), group=group, **options)


def pool(g):
    x, op = g.pick(ranks=[3, 4]), g.choose("MaxPool", "AveragePool")
    if not g.between(0, 3):
        return g.add("Global" + op, x)
    counting = {"count_include_pad": g.between(0, 1)} if op == "AveragePool" else {}
    return g.add(op, x, **window(g, x), **counting)


def softmax(g):
    x = g.pick()
    g.add(g.choose("Softmax", "Softmax", "LogSoftmax"), x, axis=g.axis(x))


def layer_norm(g):
    x = g.pick(where=lambda value: (value.dims[-1] or 0) > 2)
    # A large epsilon, since a row may be constant.
    g.add("LayerNormalization", x, g.normal(x.dims[-1]), g.normal(x.dims[-1]), epsilon=0.01)


def channel_norm(g):
    x = image(g)
    scale, bias = g.normal(x.dims[1]), g.normal(x.dims[1])
    # ONNX Runtime 1.32 crashes on an empty picture.
    if g.between(0, 1) and all(array.size for array in x.arrays):
        return g.add("InstanceNormalization", x, scale, bias, epsilon=0.01)
    variance = g.constant(g.random.uniform(0.5, 2, x.dims[1]), np.float32)
    return g.add("BatchNormalization", x, scale, bias, g.normal(x.dims[1]), variance)


def recurrent(g):
    x = g.pick(ranks=[3], where=lambda value: 0 < (value.dims[2] or 0) <= 16)
    if not all(array.size for array in x.arrays):
        # ONNX Runtime 1.32 aborts its process on an empty batch.
        raise Unfit
    op, gates = g.choose(("LSTM", 4), ("GRU", 3), ("RNN", 1))
    direction, hidden = g.choose("forward", "reverse", "bidirectional"), g.between(2, 4)
    ways, rows = 1 + (direction == "bidirectional"), gates * hidden
    weights = [g.normal(ways, rows, size, scale=0.3) for size in (x.dims[2], hidden)]
    weights += [g.normal(ways, 2 * rows, scale=0.3)] if g.between(0, 1) else []
    options = {"linear_before_reset": g.between(0, 1)} if op == "GRU" else {}
    outputs = g.between(1, 2 + (op == "LSTM"))
    g.add(op, x, *weights, outputs=outputs, hidden_size=hidden, direction=direction, **options)


MOVES = [*(matmul, conv) * 2, gemm, pool, softmax, layer_norm, channel_norm, recurrent]
