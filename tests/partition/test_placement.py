import numpy as np
import pytest

import trtsub
from tests.support import cpu_reasons, engine_count, layout, model, normal, random_feed, source_ops
from trtsub.runtime.program.instructions import CpuInstruction


def test_an_engine_that_does_not_pay_goes_back_to_the_cpu(offload):
    proto = model(
        "(float[256,512] x) => (float[256,512] y) { heavy = MatMul(x, w)  c = Cos(heavy)  y = Neg(c) }",
        w=normal(512, 512) / 32,
    )
    report = offload(proto, cpu_ops="Cos", offload="profitable")
    assert layout(report) == ["engine: heavy", "cpu: c y"]
    assert "estimated" in cpu_reasons(report)["y"]
    assert report.to_dict()["placement"] == "estimated"


def test_a_model_that_builds_whole_is_one_engine_however_small():
    assert layout(trtsub.explain(model("(float[1] x) => (float[1] y) { y = Neg(x) }"))) == [
        "engine: y"
    ]


def test_a_node_that_grows_its_input_goes_after_the_cut(offload):
    proto = model(
        """(float[1,8] x) => (float[64,8] y) {
            a = Exp(x)  grown = Expand(a, size)  c = Cos(a)  y = Mul(grown, c) }""",
        size=[64, 8],
    )
    assert layout(offload(proto, cpu_ops="Cos")) == ["engine: a", "cpu: c", "engine: grown y"]


def test_a_node_that_shrinks_its_input_goes_before_the_cut(offload):
    proto = model(
        """(float[64,8] x) => (float[1,1] y) {
            a = Exp(x)  high = ReduceMax(a)  low = ReduceMin(a)  c = Cos(low)  y = Add(c, high) }"""
    )
    assert layout(offload(proto, cpu_ops="Cos")) == ["engine: a high low", "cpu: c", "engine: y"]


def test_a_qdq_group_is_never_cut(offload, bundle):
    proto = model(
        """(float[4,4] x) => (float[4,4] y) {
            q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)  w = DequantizeLinear(w8, s, z)
            a = MatMul(d, w)  c = Cos(a)  b = MatMul(d, c)  y = MatMul(b, w) }""",
        s=np.float32(0.05),
        z=np.int8(0),
        w8=np.arange(16, dtype=np.int8).reshape(4, 4),
    )
    report = offload(proto, cpu_ops="Cos")
    assert [s["inputs"] for s in report.to_dict()["segments"]] == [["x"], ["a"], ["x", "c"]]
    assert source_ops(bundle, "engine_1").count("DequantizeLinear") == 2


def test_a_long_chain_needs_no_recursion():
    body = " ".join(
        f"t{n + 1} = {'Cos' if n == 1500 else 'Neg'}(t{n})" for n in reversed(range(3000))
    )
    proto = model(f"(float[2] t0) => (float[2] t3000) {{ {body} }}")
    assert engine_count(trtsub.explain(proto, cpu_ops="Cos", offload="all")) == 2


def test_size_arithmetic_that_only_the_cpu_reads_stays_there(offload):
    proto = model(
        """(float[N,512] x) => (float[M] y) {
            heavy = MatMul(x, w)  size = Shape(heavy)  count = ReduceProd(size)  y = Reshape(heavy, count) }""",
        w=normal(512, 512) / 32,
    )
    shapes = {"x": ((1, 512), (256, 512), (256, 512))}
    report = offload(
        proto, [{"x": normal(3, 512)}], shapes=shapes, cpu_nodes="y", offload="profitable"
    )
    assert layout(report) == ["engine: heavy size", "cpu: count y"]


def test_cpu_work_that_an_engine_does_not_need_runs_while_it_does(
    offload, bundle, gpu, monkeypatch
):
    proto = model(
        "(float[1024,1024] x, float[4] z) => (float[1024,1024] c, float[4] y) { c = Cos(x)  y = Exp(z) }"
    )
    assert layout(offload(proto, cpu_ops="Cos")) == ["engine: y", "cpu: c"]
    pending, compute = [], CpuInstruction.compute

    def watched(*arguments):
        pending.extend(work for stream in gpu.streams.values() for work in stream.pending)
        compute(*arguments)

    monkeypatch.setattr(CpuInstruction, "compute", watched)
    with trtsub.load(bundle) as session:
        session.run(None, random_feed(proto))
    assert len(pending) == 3  # The upload, the engine and the download.


@pytest.mark.parametrize(
    ("node", "cause"),
    [
        ("y = NonMaxSuppression(boxes, x, k)", "has no NonMaxSuppression"),
        ("y, at = TopK(x, k)", "3840"),
    ],
)
def test_cost_is_not_blamed_for_a_node_that_would_be_refused(node, cause, bundle):
    proto = model(
        f"(float[1,1,4000] given, float[1,4000,4] boxes) => (y) {{ x = Sin(given)  {node} }}",
        k=np.int64([3900]),
    )
    report = trtsub.compile(proto, bundle, cpu_ops="Sin", cache_dir=False)
    assert cause in cpu_reasons(report)["y"]
