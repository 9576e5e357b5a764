"""Reads layers, tensors and weights out of the bindings."""

import ctypes
import math

import ml_dtypes
import numpy as np
import tensorrt_rtx as trt

_TYPES = {
    "FLOAT": np.float32,
    "HALF": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "FP8": ml_dtypes.float8_e4m3fn,
    "FP4": ml_dtypes.float4_e2m1fn,
    "E8M0": ml_dtypes.float8_e8m0fnu,
    "INT4": ml_dtypes.int4,
    "INT8": np.int8,
    "INT32": np.int32,
    "INT64": np.int64,
    "UINT8": np.uint8,
    "BOOL": np.bool_,
}
_CLASSES = {name[1:-5].upper(): getattr(trt, name) for name in dir(trt) if name.endswith("Layer")}
_CLASSES |= {
    "CONDITIONALINPUT": trt.IIfConditionalInputLayer,
    "CONDITIONALOUTPUT": trt.IIfConditionalOutputLayer,
}


class Untranslated(Exception):
    """The network has a layer whose values cannot be told without a GPU."""


class Undefined(Exception):
    """TensorRT would fail on this request, or promises nothing for it."""


def specialize(layer):
    """Gives the layer its own class. Returns its kind, since some classes hide `type`."""
    kind = layer.type.name
    layer.__class__ = _CLASSES.get(kind.replace("_", ""), trt.ILayer)
    return kind


def inputs_of(layer):
    return [layer.get_input(index) for index in range(layer.num_inputs)]


def outputs_of(layer):
    return [layer.get_output(index) for index in range(layer.num_outputs)]


def type_of(tensor):
    return np.dtype(_TYPES[tensor.dtype.name])


def axes_of(mask):
    return tuple(axis for axis in range(mask.bit_length()) if mask >> axis & 1)


def along(values, axis, rank):
    return np.reshape(values, [-1 if each == axis % rank else 1 for each in range(rank)])


def widened(array):
    """Narrow floats are computed in fp32, and rounded at the end of each layer."""
    if array is None or array.dtype.kind in "biu":
        return array
    return array.astype(np.float32, copy=False)


def weights_of(weights):
    """Flat and widened."""
    if isinstance(weights, np.ndarray):
        return widened(weights.ravel())
    if not weights.size:
        return np.zeros(0, np.float32)
    # The bindings give no array for a type that NumPy lacks. Their object's first field points to
    # an nvinfer1::Weights, which is a type, an address and a count.
    struct = ctypes.c_void_p.from_address(id(weights) + object.__basicsize__).value
    _, address, count = (ctypes.c_int64 * 3).from_address(struct)
    assert count == weights.size
    size = weights.dtype.itemsize
    raw = np.frombuffer(ctypes.string_at(address, math.ceil(count * size)), np.uint8)
    if size < 1:
        raw = np.stack([raw & 15, raw >> 4], axis=1).ravel()[:count]
    return widened(raw.view(type_of(weights)))
