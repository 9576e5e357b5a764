import numpy as np
import onnx
import pytest
from onnx import helper

import trtsub
from tests.support import model


def calling(depth, calls):
    """Each function calls the one before it several times."""
    proto = model(f"(float[1] x) => (float[1] y) {{ y = custom.F{depth}(x) }}")
    for level in range(depth + 1):
        op = f"custom.F{level - 1}" if level else "Neg"
        body = " ".join(f"t{n + 1} = {op}(t{n})" for n in range(calls))
        header = '<domain: "custom", opset_import: ["": 18, "custom": 1]>'
        proto.functions.append(
            onnx.parser.parse_function(f"{header} F{level} (t0) => (t{calls}) {{ {body} }}")
        )
    return proto


def sparse():
    proto = model("(float[1] x) => (float[N] y) { y = Add(x, s) }")
    parts = helper.make_tensor("s", 1, [1], [1]), helper.make_tensor("i", 7, [1], [0])
    proto.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [2**40]))
    return proto


@pytest.mark.parametrize(
    ("proto", "cause"),
    [
        (calling(12, 10), "more nodes than the limit"),
        (calling(30, 1), "nest deeper"),
        (model("() => (float[N] y) { y = ConstantOfShape(size) }", size=[2**38]), "1,024 GiB"),
        (
            model(
                "() => (int64 y) { r = Range(a, b, c)  y = ReduceMax<keepdims = 0>(r) }",
                a=0,
                b=2**40,
                c=1,
            ),
            "limit is 4 GiB",
        ),
        (sparse(), "limit is 4 GiB"),
        (
            model(
                "() => (float[N] y, float[N] z) { y = ConstantOfShape(size)  z = Expand(one, size) }",
                size=[10**9],
                one=np.float32(1),
            ),
            "limit is 4 GiB",
        ),
    ],
    ids=["nodes", "nesting", "fill", "range", "sparse", "together"],
)
def test_small_files_that_ask_for_too_much(proto, cause, bundle):
    with pytest.raises(trtsub.ModelError, match=cause):
        trtsub.compile(proto, bundle)
