import numpy as np
import onnx
import pytest

import trtsub
from tests.support import cpu_reasons, engine_count, model, normal
from trtsub.backends.protocol import BuildSettings, Job
from trtsub.backends.tensorrt import RTX
from trtsub.backends.worker import Worker
from trtsub.tellers import Node, OpTypeTeller, PaddingTeller, Verdict
from trtsub.tellers.paddle_ops import PaddleOps

WEIGHTS = {
    "k2": normal(2, 2, 3, 3),
    "k3": normal(2, 2, 1, 1, 1),
    "k4": normal(2, 2, 1, 1, 1, 1),
    "w": normal(4, 4),
    "zero": np.float32(0),
    "six": np.float32(6),
    "one": np.float32(1),
    "axes": [0],
    "split": [1, 2, 1, 4, 4],
    "whole": [1, 2, 4, 4],
    "pads": [0, 0, 1, 2, 0, 0, 2, 1],
    "s": np.float32(0.1),
    "z": np.int8(0),
}


def graph(body, shape="1,2,4,4", dtype="float"):
    return model(f"({dtype}[{shape}] x) => ({dtype}[] y) {{ {body} }}", opset=19, **WEIGHTS)


def reasons(proto, **options):
    return cpu_reasons(trtsub.explain(proto, offload="all", build=True, **options))


@pytest.mark.parametrize(
    ("proto", "reason"),
    [
        (graph("y = Exp(x)"), "not on the paddle rules' list"),
        (graph("y = Clip(x, zero, one)"), "not on the paddle"),
        (graph("y = Flatten(x)"), "not on the paddle"),
        (graph("y = Transpose(x)"), "not on the paddle"),
        (graph("y = Conv<pads = [0,0,1,1]>(x, k2)"), "pads differ, [0, 0, 1, 1]"),
        (graph("y = MaxPool<kernel_shape = [2,2], pads = [0,0,1,1]>(x)"), "pads differ"),
        (graph('y = Conv<auto_pad = "SAME_UPPER">(x, k2)'), "auto_pad SAME_UPPER"),
        (graph("y = Conv(x, k3)", "1,2,3,3,3"), "3 spatial dimensions"),
        (graph("y = MatMul(x, x)", "4,4"), "rank 2"),
        (graph("y = MatMul(x, w)"), "col-dims 3"),
        (graph("y = MatMul(x, w)", "4"), "col-dims 0"),
        (graph("f = Flatten<axis = 3>(x)  y = Gemm(f, w)"), "col-dims 3"),
        (
            graph("q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)  y = Tanh(d)"),
            "int8 scales",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_paddle_refuses_what_default_builds(proto, reason):
    assert reason in reasons(proto, rules="paddle")["y"]
    assert reasons(proto) == {}


@pytest.mark.parametrize(
    "proto",
    [
        graph("y = Clip(x, zero, six)"),
        graph("y = Conv<pads = [1,1,1,1]>(x, k2)"),
        graph('y = MaxPool<kernel_shape = [2,2], auto_pad = "SAME_UPPER">(x)'),
        graph("y = MatMul(x, x)"),
        graph("y = MatMul(x, w)", "2,3,4"),
        graph("f = Flatten<axis = 2>(x)  y = MatMul(f, w)", "2,3,2,2"),
        graph("a = Unsqueeze(x, axes)  y = Concat<axis = 0>(a, a)"),
        graph("a = Reshape(x, split)  b = Transpose<perm = [0,2,1,3,4]>(a)  y = Reshape(b, whole)"),
        graph("q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)  y = Conv(d, k2)"),
        *(
            graph(f'y = Pad<mode = "{mode}">(x, pads)')
            for mode in ("constant", "edge", "reflect", "wrap")
        ),
    ],
)
def test_both_rule_sets_build(proto):
    assert reasons(proto, rules="paddle") == {}


def test_paddle_ops_are_gated_by_version():
    proto = graph("y = HardSigmoid(x)")
    assert reasons(proto, tellers=[OpTypeTeller(PaddleOps(4, False))]).keys() == {"y"}
    assert reasons(proto, tellers=[OpTypeTeller(PaddleOps(5, False))]) == {}


@pytest.mark.parametrize(
    ("proto", "reason"),
    [
        (graph("y = Conv(x, k4)", "1,2,1,1,1,1"), "4 spatial dimensions"),
        (graph("y = Relu(x)", "1,1,1,1,1,1,1,1,2"), "rank 9"),
        (graph("y = Abs(x)", dtype="int16"), "int16"),
        (graph("y = Det(x)"), "has no Det"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_default_refuses_only_what_the_real_builder_does(proto, reason, tmp_path):
    assert reason in cpu_reasons(trtsub.explain(proto, offload="all"))["y"]
    assert stock_failure(proto, tmp_path)


def test_default_refuses_an_average_of_nothing_but_pads(tmp_path):
    proto = graph("y = AveragePool<kernel_shape = [1,1], pads = [1,1,1,1]>(x)")
    assert (
        "smaller than its kernel"
        in PaddingTeller().tell(Node(proto.graph.node[0], 19), None).reason
    )
    assert stock_failure(proto, tmp_path)


def stock_failure(proto, folder):
    with Worker(RTX, BuildSettings(), 60) as worker:
        return worker.attempt(
            Job(proto.SerializeToString(), folder, {}, {}, folder / "plan")
        ).failure


def marked(name="node", **marks):
    proto = graph("a = Relu(x)  y = Tanh(a)")
    node = proto.graph.node[1]
    node.name = name
    node.attribute.extend(
        onnx.helper.make_attribute(*each) for each in marks.get("attrs", {}).items()
    )
    onnx.helper.set_metadata_props(node, marks.get("metadata", {}))
    return proto


@pytest.mark.parametrize(
    ("proto", "options", "refused"),
    [
        (marked(attrs={"skip_quant": 1}), {}, True),
        (marked(attrs={"skip_quant": 0}), {}, False),
        (marked(metadata={"skip_quant": "true"}), {}, True),
        (marked(attrs={"op_namescope": "/net/skip_quant_2/"}), {}, True),
        (marked("/head/skip_quant/Tanh"), {}, True),
        (marked("/no_skip_quantizer/Tanh"), {}, False),
        (marked("/head/Tanh"), {"skip_quant": ["/head/*"]}, True),
    ],
)
def test_skip_quant_marks(proto, options, refused):
    found = reasons(proto, **options)
    assert ["skip_quant" in reason for reason in found.values()] == [True] * refused


def test_cpu_nodes_takes_globs_and_names_with_brackets():
    assert reasons(marked("layers[0]/Tanh"), cpu_nodes="layers[0]/Tanh").keys() == {
        "layers[0]/Tanh"
    }
    assert reasons(marked("head/Tanh"), cpu_nodes=["head/*"]).keys() == {"head/Tanh"}


class NoTanh(trtsub.Teller):
    def tell(self, node, graph):
        rank = graph.tensor(node.inputs[0]).rank
        return Verdict.refuse(f"no Tanh of rank {rank}") if node.op == "Tanh" else Verdict.accept()


def test_a_users_teller_gives_its_reason():
    report = trtsub.explain(marked(), tellers=[NoTanh()], offload="all")
    assert (engine_count(report), cpu_reasons(report)) == (1, {"node": "no Tanh of rank 4"})


def test_a_broken_teller_is_named():
    class Sloppy(trtsub.Teller):
        def tell(self, node, graph):
            return True

    with pytest.raises(
        trtsub.CompileError, match=r"Sloppy failed on node 'a'.*must return a Verdict"
    ):
        trtsub.explain(marked(), tellers=[Sloppy()])
