import numpy as np
import onnx
import pytest

import trtsub
from tests.support import cpu_reasons, layout, model, normal, source_ops
from trtsub.converters import Decline

DETERMINANT = "(float[2,2] x) => (float y) { e = Exp(x)  y = Det(e) }"


class SmallDet(trtsub.Converter):
    ops = ("Det",)

    def convert(self, node, graph):
        if tuple(node.inputs[0].shape) != (2, 2):
            raise Decline("it covers 2 by 2 only")
        flat = graph.op("Reshape", node.inputs[0], [4])
        a, b, c, d = (graph.op("Gather", flat, index) for index in range(4))
        return graph.op("Sub", graph.op("Mul", a, d), graph.op("Mul", b, c))


def test_an_engine_gets_the_converted_nodes_and_its_fallback_the_original(offload, bundle):
    report = offload(model(DETERMINANT), converters=[SmallDet()])
    assert layout(report) == ["engine: e y"]
    assert report.to_dict()["segments"][0]["nodes"][1]["converters"] == ["SmallDet"]
    assert "Det" not in source_ops(bundle)
    assert source_ops(bundle, "engine_0.original") == ["Exp", "Det"]
    onnx.checker.check_model(bundle / "engine_0.onnx", full_check=True)


def test_a_decline_is_part_of_the_reason(offload):
    report = offload(model(DETERMINANT.replace("2,2", "3,3")), converters=[SmallDet()])
    assert "SmallDet declines it: it covers 2 by 2 only" in cpu_reasons(report)["y"]


def test_exclusions_win_over_converters(offload):
    assert layout(offload(model(DETERMINANT), converters=[SmallDet()], cpu_ops="Det")) == [
        "engine: e",
        "cpu: y",
    ]


def test_exclusions_win_over_claims(offload):
    proto = model(
        "(float[N] x) => (float[N] y) { s = Shape(x)  z = ConstantOfShape(s)  y = Add(x, z) }"
    )
    report = offload(proto, [{"x": normal(2)}], shapes={"x": ((1,), (2,), (3,))}, cpu_nodes="z")
    assert "z" in cpu_reasons(report)


@pytest.mark.parametrize(
    ("result", "cause"),
    [
        (lambda node, graph: 1 / 0, "ZeroDivisionError"),
        (lambda node, graph: node.inputs[0], "has shape (2, 2), not ()"),
        (lambda node, graph: None, "returned nothing"),
        (lambda node, graph: graph.op("Size", node.inputs[0]), "is int64, and must be float32"),
        (lambda node, graph: graph.op("Mul", node.inputs[0], 0.5), "has no dtype"),
    ],
)
def test_a_broken_converter_costs_its_node_and_is_reported(result, cause, offload):
    broken = type("Broken", (trtsub.Converter,), {"ops": ["Det"], "convert": staticmethod(result)})
    report = offload(model(DETERMINANT), converters=[broken()])
    assert layout(report) == ["engine: e", "cpu: y"]
    assert cause in report.to_dict()["warnings"][0]


def test_lowering_raises_the_opset_of_the_whole_segment(offload, bundle):
    class Modern(trtsub.Converter):
        ops = ("Neg",)

        def convert(self, node, graph):
            wide = graph.op("Unsqueeze", node.inputs[0], [0])
            return graph.op("Mul", graph.op("Squeeze", wide, [0]), np.float32(-1))

    proto = model(
        """(float[2,3,4] x) => (float[2,3] y) {
            s = Softmax<axis = 1>(x)  n = Neg(s)  y = ReduceSum<axes = [2], keepdims = 0>(n) }""",
        opset=11,
    )
    assert layout(offload(proto, converters=[Modern()])) == ["engine: s n y"]
    assert onnx.load(bundle / "engine_0.onnx").opset_import[0].version == 14
    onnx.checker.check_model(bundle / "engine_0.onnx", full_check=True)
