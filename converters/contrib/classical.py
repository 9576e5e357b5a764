"""The ops of ai.onnx.ml that are plain arithmetic, as scikit-learn's exporter writes them."""

from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from trtsub.converters.base import Converter
from trtsub.converters.surgery import Decline, Results, Rewrite
from trtsub.values import Array

_ML = "ai.onnx.ml::"
_PREPROCESSING = "ArrayFeatureExtractor Binarizer FeatureVectorizer Imputer Normalizer Scaler"
# A lookup compares each value with every key.
_MOST_KEYS = 256


def _floats(values: Any) -> Array:
    return np.array(values, np.float32)


class Preprocessing(Converter):
    """Scaler, Normalizer, Imputer, Binarizer, FeatureVectorizer and ArrayFeatureExtractor."""

    ops = tuple(_ML + op for op in _PREPROCESSING.split())

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        x, attrs, op = node.inputs[0], node.attrs, graph.op
        if node.op == "ArrayFeatureExtractor":
            picked = op("Gather", x, op("Reshape", node.inputs[1], [-1]), axis=-1)
            return op("Unsqueeze", picked, [0]) if graph.rank(x) == 1 else picked
        if node.op == "FeatureVectorizer":
            widths = [graph.fixed(each, 1) for each in node.inputs if graph.rank(each) == 2]
            if widths != attrs["inputdimensions"]:
                raise Decline("it covers matrices that have the widths it lists")
            return op("Concat", *(graph.cast(each, np.float32) for each in node.inputs), axis=1)
        if node.op == "Binarizer":
            return graph.cast(op("Greater", x, x.dtype.type(attrs.get("threshold", 0))), x.dtype)
        if node.op == "Imputer":
            kind = "float" if "imputed_value_floats" in attrs else "int64"
            old = x.dtype.type(attrs.get(f"replaced_value_{kind}", 0))
            is_missing = op("IsNaN", x) if np.isnan(old) else op("Equal", x, old)
            return op("Where", is_missing, np.array(attrs[f"imputed_value_{kind}s"], x.dtype), x)
        x = graph.cast(x, np.float32)
        if node.op == "Scaler":
            return op("Mul", op("Sub", x, _floats(attrs["offset"])), _floats(attrs["scale"]))
        reduction = {"MAX": "ReduceMax", "L1": "ReduceL1", "L2": "ReduceL2"}[
            attrs.get("norm", "MAX")
        ]
        size = op(reduction, x, axes=[-1])
        return op("Div", x, op("Where", op("Equal", size, np.float32(0)), np.float32(1), size))


class Encoders(Converter):
    """OneHotEncoder and LabelEncoder, on numbers."""

    ops = f"{_ML}LabelEncoder", f"{_ML}OneHotEncoder"

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        x, attrs, op = node.inputs[0], node.attrs, graph.op
        if node.op == "OneHotEncoder":
            if "cats_int64s" not in attrs or not attrs.get("zeros", 1):
                raise Decline("it covers integer categories, with zeros for the unknown")
            column = op("Unsqueeze", graph.cast(x, np.int64), [-1])
            return graph.cast(op("Equal", column, attrs["cats_int64s"]), np.float32)
        keys, values = (
            attrs.get(f"{each}_int64s", attrs.get(f"{each}_floats")) for each in ("keys", "values")
        )
        if (
            not (keys and values)
            or len({*keys}) < len(keys)
            or len(keys) > _MOST_KEYS
            or np.isnan(keys).any()
        ):
            raise Decline(f"it covers up to {_MOST_KEYS} different numbers for keys")
        default = (
            attrs.get("default_int64", -1)
            if "values_int64s" in attrs
            else attrs.get("default_float", -0.0)
        )
        is_key = op("Equal", op("Unsqueeze", x, [-1]), np.array(keys, x.dtype))
        numbers = op("Where", is_key, np.arange(1, len(keys) + 1), 0)
        position = op("ReduceSum", numbers, [-1], keepdims=0)
        return op("Gather", np.array([default, *values], node.outputs[0].dtype), position)


class LinearModels(Converter):
    """LinearRegressor, LinearClassifier with numbers for labels, and SVMRegressor."""

    ops = f"{_ML}LinearClassifier", f"{_ML}LinearRegressor", f"{_ML}SVMRegressor"

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        x, attrs, op = graph.cast(node.inputs[0], np.float32), node.attrs, graph.op
        x = x if graph.rank(node.inputs[0]) == 2 else op("Unsqueeze", x, [0])
        transform, labels = attrs.get("post_transform", "NONE"), attrs.get("classlabels_ints")
        if node.op != "LinearClassifier" and transform != "NONE":
            raise Decline(f"it does not cover the transform {transform} of a regression")
        if node.op == "SVMRegressor":
            return _support_vector_regression(graph, x, attrs)
        count = (
            attrs.get("targets", 1) if node.op == "LinearRegressor" else len(attrs["intercepts"])
        )
        scores = op("MatMul", x, _floats(attrs["coefficients"]).reshape(count, -1).T)
        scores = op("Add", scores, _floats(attrs.get("intercepts", 0)))
        if node.op == "LinearRegressor":
            return scores
        if not labels or count < 2 or transform not in ("LOGISTIC", "NONE", "SOFTMAX"):
            raise Decline("it covers a score for each numbered class, with Sigmoid or Softmax")
        label = op("Gather", labels, op("ArgMax", scores, axis=1, keepdims=0))
        last = {"LOGISTIC": "Sigmoid", "NONE": "Identity", "SOFTMAX": "Softmax"}[transform]
        return label, op(last, scores)


def _support_vector_regression(graph: Rewrite, x: gs.Tensor, attrs: dict[str, Any]) -> gs.Tensor:
    op, weights = graph.op, _floats(attrs["coefficients"])[:, None]
    if attrs.get("one_class"):
        raise Decline("it does not cover one_class")
    if count := attrs.get("n_supports", 0):
        vectors, kernel = (
            _floats(attrs["support_vectors"]).reshape(count, -1),
            attrs.get("kernel_type", "LINEAR"),
        )
        gamma, shift, degree = _floats(attrs.get("kernel_params", [0, 0, 0]))
        if kernel == "RBF":
            apart = op("Sub", op("Unsqueeze", x, [1]), vectors)
            x = op("Exp", op("Mul", op("ReduceSumSquare", apart, axes=[2], keepdims=0), -gamma))
        else:
            x = op("MatMul", x, vectors.T)
        if kernel in ("POLY", "SIGMOID"):
            x = op("Add", op("Mul", x, gamma), shift)
            x = op("Pow", x, degree) if kernel == "POLY" else op("Tanh", x)
    return op("Add", op("MatMul", x, weights), _floats(attrs["rho"][0]))
