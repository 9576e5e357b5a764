"""Layers that compute: elementwise, reductions, products, normalization, attention and Q/DQ."""

import math

import ml_dtypes
import numpy as np

from tests.network.layers import Undefined, Untranslated, along, axes_of, type_of, weights_of

_erf = np.vectorize(math.erf, otypes=[np.float32])


def _divide(x, y):
    if x.dtype.kind == "f":
        return x / y
    # Integers round towards zero, which is what sets DIV apart from FLOOR_DIV.
    return (x - np.fmod(x, y)) // y


def _gelu_tanh(x):
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (0.044715 * x * x * x + x)))


# An op that is missing here has its name in NumPy.
_UNARY = {"RECIP": np.reciprocal, "NEG": np.negative, "NOT": np.logical_not, "ERF": _erf}
_BINARY = {
    "SUM": np.add,
    "PROD": np.multiply,
    "MAX": np.maximum,
    "MIN": np.minimum,
    "SUB": np.subtract,
    "DIV": _divide,
    "POW": np.float_power,
    "FLOOR_DIV": lambda x, y: np.floor(x / y) if x.dtype.kind == "f" else x // y,
    "AND": np.logical_and,
    "OR": np.logical_or,
    "XOR": np.logical_xor,
    "EQUAL": np.equal,
    "GREATER": np.greater,
    "LESS": np.less,
}
_ACTIVATIONS = {
    "RELU": lambda x, a, b: np.maximum(x, 0),
    "SIGMOID": lambda x, a, b: 1 / (1 + np.exp(-x)),
    "TANH": lambda x, a, b: np.tanh(x),
    "LEAKY_RELU": lambda x, a, b: np.where(x >= 0, x, a * x),
    "ELU": lambda x, a, b: np.where(x >= 0, x, a * np.expm1(x)),
    "SELU": lambda x, a, b: b * np.where(x > 0, x, a * np.expm1(x)),
    "SOFTSIGN": lambda x, a, b: x / (1 + abs(x)),
    "SOFTPLUS": lambda x, a, b: a * np.logaddexp(b * x, 0),
    "CLIP": lambda x, a, b: np.maximum(a, np.minimum(b, x)),
    "HARD_SIGMOID": lambda x, a, b: np.clip(a * x + b, 0, 1),
    "SCALED_TANH": lambda x, a, b: a * np.tanh(b * x),
    "THRESHOLDED_RELU": lambda x, a, b: np.where(x > a, x, 0),
    "GELU_ERF": lambda x, a, b: 0.5 * x * (1 + _erf(math.sqrt(0.5) * x)),
    "GELU_TANH": lambda x, a, b: _gelu_tanh(x),
}


def unary(layer, x):
    return (_UNARY.get(layer.op.name) or getattr(np, layer.op.name.lower()))(x)


def cast(layer, x):
    to_bytes = type_of(layer.get_output(0)) == np.uint8
    if to_bytes and not np.all((x > -1) & (x < np.float32(256))):
        raise Undefined("a cast to uint8 from outside [0, 256)")
    return x


def scale(layer, x):
    def coefficients(weights, default):
        values = weights_of(weights)
        if layer.mode.name == "ELEMENTWISE" and values.size:
            return values.reshape(x.shape[layer.channel_axis :])
        return along(values, layer.channel_axis, x.ndim) if values.size else default

    scaled = x * coefficients(layer.scale, 1) + coefficients(layer.shift, 0)
    return scaled ** coefficients(layer.power, 1)


def reduce(layer, x):
    op, over = layer.op.name, {"axis": axes_of(layer.axes), "keepdims": layer.keep_dims}
    if op == "AVG":
        return _divide(x.sum(**over), math.prod(x.shape[axis] for axis in over["axis"]))
    if op in ("MAX", "MIN"):
        ends = (-np.inf, np.inf)
        if x.dtype.kind != "f":
            ends = (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
        over["initial"] = ends[op == "MIN"]
    return _BINARY[op].reduce(x, **over)


def cumulative(layer, x, axis):
    step = -1 if layer.reverse else 1
    sums = np.moveaxis(x, int(axis), 0)[::step].cumsum(0)
    if layer.exclusive:
        sums = np.concatenate([np.zeros_like(sums[:1]), sums[:-1]])
    return np.moveaxis(sums[::step], 0, int(axis))


def top_k(layer, x, k=None):
    """TensorRT promises no order among equals. This takes the first."""
    (axis,) = axes_of(layer.axes)
    order = np.argsort(-x if layer.op.name == "MAX" else x, axis, kind="stable")
    indices = order.take(np.arange(layer.k if k is None else k.item()), axis)
    return np.take_along_axis(x, indices, axis), indices


def matrix_multiply(layer, x, y):
    def operand(value, op, new_axis):
        if op.name == "VECTOR":
            return np.expand_dims(value, new_axis)
        return value.swapaxes(-1, -2) if op.name == "TRANSPOSE" else value

    added = tuple(axis for op, axis in ((layer.op0, -2), (layer.op1, -1)) if op.name == "VECTOR")
    return (operand(x, layer.op0, -2) @ operand(y, layer.op1, -1)).squeeze(added)


def _softmax(x, axis):
    powers = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
    return powers / powers.sum(axis, keepdims=True)


def normalization(layer, x, gain, bias):
    axes, grouped = axes_of(layer.axes), x
    if layer.num_groups != 1:
        axes, grouped = 2, x.reshape(len(x), layer.num_groups, -1)
        if not layer.is_v2:
            gain, bias = (each.repeat(x.shape[1] // layer.num_groups, 1) for each in (gain, bias))
    centred = grouped - grouped.mean(axes, keepdims=True)
    variance = np.square(centred).mean(axes, keepdims=True)
    return (centred / np.sqrt(variance + layer.epsilon)).reshape(x.shape) * gain + bias


def attention(layer, query, key, value, mask=None, *others):
    about = layer.attention
    forms = {about.query_form.name, about.key_value_form.name}
    sources = [layer.get_input(n) for n in range(4, layer.num_inputs)]
    given = {source: each for source, each in zip(sources, others, strict=True) if each is not None}
    lengths = given.pop(about.key_value_lengths, np.array([key.shape[2]])).reshape(-1, 1, 1, 1)
    if forms != {"PADDED_BHND"} or given:
        raise Untranslated("packed or quantized attention")
    key, value = (each.repeat(query.shape[1] // each.shape[1], 1) for each in (key, value))
    scores = query @ key.swapaxes(-1, -2)
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    rows, columns = np.indices(scores.shape[-2:])
    last = {"NONE": lengths - 1, "UPPER_LEFT": rows, "LOWER_RIGHT": rows + lengths - len(rows)}
    scores = np.where(columns <= last[about.causal_kind.name], scores, -np.inf)
    return (_softmax(scores, -1) if about.norm_op.name == "SOFTMAX" else scores) @ value


def rotary_embedding(layer, x, cos, sin, positions=None):
    cos, sin = ((each if positions is None else each[positions])[:, None] for each in (cos, sin))
    width = layer.rotary_embedding_dim or x.shape[-1]
    first, second = np.s_[..., : width // 2], np.s_[..., width // 2 : width]
    if layer.interleaved:
        first, second = np.s_[..., 0:width:2], np.s_[..., 1:width:2]
    turned = x.copy()
    turned[first] = x[first] * cos - x[second] * sin
    turned[second] = x[first] * sin + x[second] * cos
    return turned


def _steps(layer, x, scales, zero):
    """A scale for each element: by tensor, by channel or by block."""
    if zero is not None and zero.any():
        raise Undefined("a zero point other than 0")
    if scales.size == 1:
        return scales.reshape(())
    if scales.ndim < x.ndim:
        return along(scales, layer.axis, x.ndim)
    for axis, size in enumerate(x.shape):
        scales = scales.repeat(size // scales.shape[axis], axis)
    return scales


def quantize(layer, x, scales, zero=None):
    scaled, to = x / _steps(layer, x, scales, zero), type_of(layer.get_output(0))
    if "int" in to.name:
        return np.clip(np.rint(scaled), ml_dtypes.iinfo(to).min, ml_dtypes.iinfo(to).max)
    largest = float(ml_dtypes.finfo(to).max)
    return np.clip(scaled, -largest, largest)


LAYERS = {
    "ACTIVATION": lambda layer, x: _ACTIVATIONS[layer.type.name](x, layer.alpha, layer.beta),
    "ATTENTION_INPUT": attention,
    "ATTENTION_OUTPUT": lambda layer, x: x,
    "CAST": cast,
    "CUMULATIVE": cumulative,
    "DEQUANTIZE": lambda layer, x, scales, zero=None: x * _steps(layer, x, scales, zero),
    "EINSUM": lambda layer, *operands: np.einsum(layer.equation, *operands, optimize=True),
    "ELEMENTWISE": lambda layer, x, y: _BINARY[layer.op.name](x, y),
    "IDENTITY": cast,
    "MATRIX_MULTIPLY": matrix_multiply,
    "NORMALIZATION": normalization,
    "PARAMETRIC_RELU": lambda layer, x, slopes: np.where(x >= 0, x, x * slopes),
    "QUANTIZE": quantize,
    "REDUCE": reduce,
    "ROTARY_EMBEDDING": rotary_embedding,
    "SCALE": scale,
    "SELECT": lambda layer, condition, x, y: np.where(condition, x, y),
    "SOFTMAX": lambda layer, x: _softmax(x, axes_of(layer.axes)),
    "TOPK": top_k,
    "UNARY": unary,
}
