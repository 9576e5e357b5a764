"""A compile proves that its bundle answers, and that its engines' ONNX is right, with no GPU."""

import numpy as np
import onnx
import pytest

import trtsub
from tests.decoders.models import PlainLoop, group_query, tokens
from tests.support import (
    IS_RECENT_ONNX_RUNTIME,
    assert_same,
    cpu_reasons,
    layout,
    model,
    normal,
    random_feed,
    reference,
    runs,
)
from trtsub.converters.contrib.activations import GeluFamily
from trtsub.ir import opsets
from trtsub.passes.tuning import movement
from trtsub.shapes.inference import operators

recent = pytest.mark.skipif(not IS_RECENT_ONNX_RUNTIME, reason="ONNX Runtime lacks this form")


@recent
@pytest.mark.parametrize("check", [True, False])
def test_a_decoder_that_would_not_answer_is_refused(check, bundle):
    proto = group_query()
    proto.graph.node[-2].input.extend([*[""] * 5, "gain"])
    proto.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(16, "f"), "gain"))
    with pytest.raises(trtsub.ModelError, match=r"would not answer.*q_norm_weight"):
        trtsub.compile(proto, bundle, context=32, check=check)
    assert not bundle.exists()


def test_a_node_that_fails_on_any_real_numbers_is_refused(bundle):
    proto = model("(float[1,4,8] x) => (y) { a = Sin(x)  y = LRN<size = 3>(a) }")
    with pytest.raises(trtsub.ModelError, match="fails on each made-up request"):
        trtsub.compile(proto, bundle, cpu_ops="LRN")


def test_a_sample_that_the_model_refuses_is_named(bundle):
    proto = model("(int64[1] i) => (y) { y = Gather(table, i) }", table=normal(4, 2))
    report = trtsub.compile(proto, bundle, samples=[{"i": np.array([9])}], require_full=True)
    assert any("A sample is left out" in each for each in report.to_dict()["warnings"])


def test_a_model_that_takes_no_made_up_request_compiles_with_a_warning(bundle):
    proto = model(
        "(float[35] x, int64[2] s) => (y) { a = Sin(x)  y = Reshape<allowzero = 1>(a, s) }"
    )
    report = trtsub.compile(proto, bundle, cpu_ops="Reshape", offload="all")
    assert layout(report) == ["engine: a", "cpu: y"]
    assert any("No request has gone through" in each for each in report.to_dict()["warnings"])


@recent
def test_an_op_that_onnx_runtime_expands_runs_in_a_cpu_segment(offload):
    proto = model(
        """(float[1,S,32] x, float[1,2,16,16] state) => (float[1,S,32] y, float[1,2,16,16] next) {
            h = Tanh(x)
            y, next = LinearAttention<q_num_heads = 2, kv_num_heads = 2, update_rule = "linear">(h, h, x, state) }""",
        27,
    )
    options = {"dims": {"S": (1, 8)}, "cpu_ops": "LinearAttention", "backend": "openvino"}
    report = offload(proto, [random_feed(proto, S=5)], **options)
    assert layout(report) == ["engine: h", "cpu: y"]


def test_a_decoder_in_bf16_loads_with_its_cache_in_place(bundle):
    proto = group_query()
    for each in proto.graph.initializer:
        if each.name in ("cos", "sin"):
            table = np.tile(onnx.numpy_helper.to_array(each), (26, 1))[::-1] + np.float32(0.01)
            each.CopyFrom(onnx.numpy_helper.from_array(table, each.name))
    report = trtsub.compile(proto, bundle, context=32, precision="bf16", tolerance=np.inf)
    assert report.to_dict()["segments"][0]["engine"]["cache"]
    assert trtsub.verify(bundle, tolerance=0.2).ok


WIDENED = model(
    "(float[4] x) => (y) { a = Sin(x)  p = PRelu(a, slope)  y = Cos(p) }", slope=normal(3, 1)
)


def test_a_prelu_that_widens_its_input_gives_the_next_engine_its_rank(bundle):
    trtsub.compile(WIDENED, bundle, backend="openvino", cpu_ops="PRelu", offload="all")
    with trtsub.load(bundle, fallback="error") as session:
        assert_same(session.run(None, {"x": normal(4)}), reference(WIDENED, {"x": normal(4)}))
    assert runs(session) == {"engine_0": (1, 0), "engine_1": (1, 0)}


def test_an_engine_that_no_request_gets_into_is_given_up(bundle, monkeypatch):
    monkeypatch.setattr(operators, "shape_schema_of", opsets.schema_of)
    report = trtsub.compile(WIDENED, bundle, cpu_ops="PRelu", offload="all")
    assert layout(report) == ["engine: a", "cpu: p y"]
    assert "no request gets into its engine" in cpu_reasons(report)["y"]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_wrong_built_in_converter_is_dropped_with_no_gpu(precision, bundle, no_gpu, monkeypatch):
    monkeypatch.setattr(GeluFamily, "convert", lambda _, node, g: g.op("Relu", node.inputs[0]))
    proto = model(
        "(float[4,8] x) => (float[4,8] y) { h = MatMul(x, w)  y = com.microsoft.QuickGelu(h) }",
        w=normal(8, 8),
    )
    report = trtsub.compile(proto, bundle, precision=precision, offload="all")
    assert layout(report) == ["engine: h", "cpu: y"]
    assert "GeluFamily gives wrong results" in report.to_dict()["alerts"][0]


def test_a_wrong_rewrite_is_undone_with_no_gpu(bundle, no_gpu, monkeypatch):
    def no_idle_nodes(editor):
        for node in editor.graph.nodes:
            editor.instead_of(node).op("Cos", node.inputs[0], into=node.outputs[0])

    monkeypatch.setattr(movement, "no_idle_nodes", no_idle_nodes)
    report = trtsub.compile(model("(float[4] x) => (float[4] y) { y = Sin(x) }"), bundle)
    assert layout(report) == ["engine: y"]
    assert any("no_idle_nodes" in each for each in report.to_dict()["warnings"])
    assert trtsub.verify(bundle).ok


@pytest.mark.parametrize("backend", ["tensorrt-rtx", "openvino"])
def test_joined_rotary_tables_are_chosen_by_the_length(backend, bundle, gpu):
    """As Phi-3's are for TensorRT-RTX. The first table is for up to 8 tokens."""

    def with_tables(angles):
        proto = group_query()
        for each in proto.graph.initializer:
            if each.name in ("cos", "sin"):
                table = np.float32(getattr(np, each.name)(angles))
                each.CopyFrom(onnx.numpy_helper.from_array(table, each.name))
        return proto

    short, long = (
        np.outer(np.arange(n), base ** np.arange(8)) for n, base in ((8, 0.3), (32, 0.6))
    )
    trtsub.compile(
        with_tables(np.concatenate([short, long])),
        bundle,
        context=16,
        backend=backend,
        require_full=True,
    )
    gpu.know(bundle)
    plain = PlainLoop(with_tables(short))
    with trtsub.load(bundle, fallback="error") as session, session.sequence() as steps:
        for count in 6, 1, 1, 1, 1:
            if plain.length + count > 8:
                plain.proto = with_tables(long)
            feed = plain.feed(tokens(1, count, plain.length))
            assert_same(steps.run(["logits"], feed), [plain.run(feed)], 1e-3)
