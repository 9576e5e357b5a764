"""A name that trtsub invents never lands on one of the model's."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import trtsub
from tests.support import assert_same, cpu_reasons, model, normal, reference
from trtsub.frontend.normalize import index_model
from trtsub.ir.weights import Weights

PROTO = model(
    """(float[N,16] x, uint8[N,16] bytes) => (float[N,16] y, int64[2] sizes) {
        f = Cast<to = 1>(bytes)  s = Mul(f, tiny)  t = Add(x, s)  g = com.microsoft.Gelu(t)
        y = MatMul(g, w)  sizes = Shape(w) }""",
    w=normal(16, 16) / 4,
    tiny=np.float32(1 / 256),
)
SAMPLES = [
    {"x": normal(4, 16, seed=n), "bytes": np.full((4, 16), 50 * n, np.uint8)} for n in range(4)
]


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16", "int8"])
def test_a_model_that_has_every_name_of_its_own_engine(precision, bundle):
    options = {"precision": precision, "samples": SAMPLES, "require_full": True}
    trtsub.compile(PROTO, bundle, **options)
    source = onnx.load(bundle / "engine_0.onnx").graph
    own = {name for node in PROTO.graph.node for name in (*node.input, *node.output)}
    invented = sorted({name for node in source.node for name in node.input} - own - {""})
    assert invented

    proto = onnx.ModelProto.FromString(PROTO.SerializeToString())
    proto.graph.initializer.extend(
        numpy_helper.from_array(np.float32([n]), name) for n, name in enumerate(invented)
    )
    names = ["x", *invented, "trtsub_3"]
    proto.graph.initializer.append(numpy_helper.from_array(np.float32([7]), "trtsub_3"))
    proto.graph.node.append(onnx.helper.make_node("Sum", names, ["z"]))
    proto.graph.output.append(onnx.helper.make_tensor_value_info("z", 1, ["N", 16]))
    assert not cpu_reasons(trtsub.compile(proto, bundle, **options))
    assert trtsub.verify(bundle, SAMPLES).ok
    outside = {"x": normal(9, 16), "bytes": np.ones((9, 16), np.uint8)}
    with trtsub.load(bundle, fallback="silent") as session:
        assert_same(session.run(None, outside), reference(proto, outside))


def test_an_overlay_leaves_its_graph_alone_and_refuses_a_taken_name(tmp_path):
    graph = index_model(PROTO, Weights(tmp_path))
    overlay = graph.overlay()
    name = overlay.add_constant(overlay.names.derived("w"), np.float32([1]))
    assert (name, overlay.is_constant(name), graph.is_constant(name)) == ("w_1", True, False)
    for taken in "w", "x", name:
        with pytest.raises(ValueError, match="is taken"):
            overlay.add_constant(taken, np.float32([2]))
