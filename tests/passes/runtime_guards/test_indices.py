"""Each op that takes an index or a length gives ONNX Runtime's error for one out of range."""

from typing import NamedTuple

import numpy as np
import pytest
from onnx import helper

import trtsub
from tests.support import assert_same, model, normal, reference, runs


class Case(NamedTuple):
    # The node reads the indices as `i`.
    node: str
    indices: np.ndarray
    # Other values for the first index: those that ONNX Runtime takes, and those that it refuses.
    good: tuple
    bad: tuple
    inputs: dict
    weights: dict = {}  # noqa: RUF012
    outputs: str = "y"
    opset: int = 24
    backends: tuple = ("openvino", "tensorrt-rtx")


def recurrent(op, gates):
    weights = {"w": normal(1, 2 * gates, 2), "r": normal(1, 2 * gates, 2, seed=1)}
    node = f"{op}<hidden_size = 2>(x, w, r, , i)"
    return Case(node, np.int32([1, 2, 4]), (4,), (-1, 5), {"x": normal(4, 3, 2)}, weights)


GROUP_QUERY = "com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 2, do_rotary = {}>"
STEP = {"x": normal(2, 1, 32), "past": normal(2, 2, 3, 16)}
CASES = {
    "MaxUnpool": Case(
        "MaxUnpool<kernel_shape = [2, 2], strides = [2, 2]>(x, i)",
        np.array([[[[0, 3]], [[9, 15]]]]),
        (7,),
        (-1, 16, 10**9),
        {"x": normal(1, 2, 1, 2)},
        backends=("openvino",),
    ),
    "TensorScatter": Case(
        "TensorScatter(cache, x, i)",
        np.array([1, 2]),
        (0, 4),
        (-1, 5),
        {"cache": normal(2, 2, 6, 4), "x": normal(2, 2, 2, 4)},
    ),
    "a loss": Case(
        'NegativeLogLikelihoodLoss<reduction = "none", ignore_index = -100>(x, i)',
        np.array([1, 2, 0]),
        (4, -100),
        (5, -6),
        {"x": normal(3, 5)},
    ),
    "RoiAlign": Case(
        "RoiAlign<output_height = 2, output_width = 2, sampling_ratio = 2>(x, boxes, i)",
        np.array([1, 0]),
        (0,),
        (-1, 2),
        {"x": normal(2, 2, 8, 8), "boxes": np.float32([[0, 0, 4, 4], [1, 1, 5, 6]])},
        opset=21,
    ),
    "RotaryEmbedding": Case(
        "RotaryEmbedding(x, table, table, i)",
        np.array([[1, 0]]),
        (5,),
        (-1, 6),
        {"x": normal(1, 2, 2, 8)},
        {"table": normal(6, 4)},
    ),
    "EmbedLayerNormalization": Case(
        "com.microsoft.EmbedLayerNormalization(i, , words, places, , gain, gain)",
        np.int32([[2, 3]]),
        (4,),
        (-1, 5),
        {},
        {"words": normal(5, 8), "places": normal(4, 8), "gain": normal(8)},
        outputs="y, counts",
    ),
    "ReverseSequence": Case(
        "ReverseSequence(x, i)", np.array([1, 2, 4]), (0, 4), (-1, 5), {"x": normal(4, 3)}
    ),
    "LSTM": recurrent("LSTM", 4),
    "GRU": recurrent("GRU", 3),
    "Attention": Case(
        "Attention(x, keys, keys, , , , i)",
        np.array([2, 3]),
        (4,),
        (-1, 5),
        {"x": normal(2, 2, 2, 8), "keys": normal(2, 2, 4, 8)},
    ),
    "packed Attention": Case(
        "com.microsoft.Attention<num_heads = 2>(x, w, b, i)",
        np.int32([2, 3]),
        (4,),
        (-1,),
        {"x": normal(2, 4, 8)},
        {"w": normal(8, 24), "b": normal(24)},
    ),
    "the lengths of GroupQueryAttention": Case(
        f"{GROUP_QUERY.format(0)}(x, x, x, past, past, i, total)",
        np.int32([3, 3]),
        (1,),
        (-1, 4),
        STEP,
        {"total": np.int32(4)},
        outputs="y, keys, values",
    ),
    "the positions of GroupQueryAttention": Case(
        f"{GROUP_QUERY.format(1)}(x, x, x, past, past, lasts, total, table, table, i)",
        np.array([[3], [3]]),
        (0, 5),
        (-1, 6),
        STEP,
        {"total": np.int32(4), "lasts": np.int32([3, 3]), "table": normal(6, 8)},
        outputs="y, keys, values",
    ),
}


def declared(name, array, is_fixed):
    """Unless it `is_fixed`, its sizes have names, but for its last and its count of heads."""
    named = [] if is_fixed else [a for a in range(array.ndim - 1) if (a, array.ndim) != (1, 4)]
    sizes = (f"{name}{axis}" if axis in named else str(n) for axis, n in enumerate(array.shape))
    dtype = helper.tensor_dtype_to_string(helper.np_dtype_to_tensor_dtype(array.dtype))
    return f"{dtype.split('.')[1].lower()}[{','.join(sizes)}] {name}"


@pytest.mark.parametrize("is_an_input", [True, False], ids=["an input", "computed"])
@pytest.mark.parametrize(
    ("name", "backend"), [(name, each) for name, case in CASES.items() for each in case.backends]
)
def test_an_index_out_of_range_raises(name, backend, is_an_input, bundle, gpu):
    """The runtime checks an input against fixed sizes, and the engine checks the rest."""
    case = CASES[name]
    is_fixed = is_an_input or (name, backend) in {("GRU", "openvino"), ("LSTM", "openvino")}
    ports = [declared(n, array, is_fixed) for n, array in case.inputs.items()]
    ports.append(declared("given", case.indices, is_fixed=True))
    nodes = f"i = {'Identity' if is_an_input else 'Neg'}(given)  {case.outputs} = {case.node}"
    text = f"({', '.join(ports)}) => ({case.outputs}) {{ {nodes} }}"
    proto = model(text, case.opset, **case.weights)

    def request(first):
        indices = case.indices.copy()
        indices.flat[0] = first
        return case.inputs | {"given": indices if is_an_input else -indices}

    usual = request(case.indices.flat[0])
    shapes = {n: (array.shape,) * 3 for n, array in case.inputs.items()}
    trtsub.compile(
        proto, bundle, backend=backend, require_full=True, shapes=shapes, samples=[usual]
    )
    gpu.know(bundle)
    with trtsub.load(bundle, fallback="silent") as session:
        for feed in map(request, case.bad):
            with pytest.raises(Exception, match="ONNXRuntimeError"):
                reference(proto, feed)
            with pytest.raises(trtsub.RequestError):
                session.run(None, feed)
        for feed in usual, *map(request, case.good):
            assert_same(session.run(None, feed), reference(proto, feed))
        assert runs(session)["engine_0"][0] == 1 + len(case.good)
