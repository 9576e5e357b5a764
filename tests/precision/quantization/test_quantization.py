import json
import tracemalloc

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import trtsub
import trtsub.precision
from tests.support import (
    assert_same,
    cpu_reasons,
    model,
    normal,
    random_feed,
    reference,
    source_ops,
)
from trtsub.cli import main
from trtsub.precision import AbsMax, ChannelWiseAbsMax

KERNEL = normal(4, 4, 3, 3) / 6
KERNEL[1] = 0
RESIDUAL = model(
    """(float[1,4,8,8] x) => (float[1,5] y) {
        first = Conv<pads = [1,1,1,1]>(x, k)  on = Relu(first)
        second = Conv<pads = [1,1,1,1]>(on, k)  joined = Add(second, on)  out = Relu(joined)
        up = ConvTranspose(out, t)  pooled = GlobalAveragePool(up)  flat = Flatten(pooled)
        hidden = Gemm<transB = 1>(flat, g)  y = MatMul(hidden, m) }""",
    k=KERNEL,
    t=normal(4, 2, 2, 2),
    g=normal(3, 2),
    m=normal(3, 5),
)
SAMPLES = [random_feed(RESIDUAL, seed) for seed in range(8)]


def producers(path):
    graph = onnx.load(path).graph
    return {node.output[0]: node for node in graph.node}, {
        each.name: each for each in graph.initializer
    }


@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_quantizers_stand_where_tensorrt_wants_them(precision, bundle):
    report = trtsub.compile(
        RESIDUAL,
        bundle,
        precision=precision,
        samples=SAMPLES,
        require_full=True,
        target="8.9",
        backend="tensorrt-rtx",
    )
    assert report.to_dict()["work_by_precision"].get(precision, 0) > (
        0.99 if precision == "int8" else 0.8
    )
    onnx.checker.check_model(bundle / "engine_0.onnx", full_check=True)
    nodes, constants = producers(bundle / "engine_0.onnx")
    assert [nodes[name].op_type for name in nodes["joined"].input] == ["Conv", "DequantizeLinear"]
    assert nodes["on"].input == ["first"]
    for layer, axis, channels in [
        ("first", 0, 4),
        ("hidden", 0, 3),
        ("y", 1, 5),
        *[("up", 1, 2)] * (precision == "int8"),
    ]:
        data, weight = (nodes[name] for name in nodes[layer].input)
        scales = onnx.numpy_helper.to_array(constants[weight.input[1]])
        assert (weight.attribute[0].i, scales.shape, constants[data.input[1]].dims) == (
            axis,
            (channels,),
            [],
        )
        assert (scales > 0).all()
    assert trtsub.verify(bundle, SAMPLES[:2]).ok


def test_weight_only_needs_no_samples(bundle):
    report = trtsub.compile(RESIDUAL, bundle, precision="int8", weight_only=True, require_full=True)
    assert report.to_dict()["work_by_precision"] == {"fp32 with int8 weights": 1}
    assert "QuantizeLinear" not in source_ops(bundle)
    assert trtsub.verify(bundle, tolerance=0.02).ok


def test_skip_quant_and_fp32_nodes(bundle):
    report = trtsub.compile(
        RESIDUAL,
        bundle,
        precision="int8",
        samples=SAMPLES,
        offload="all",
        skip_quant="y",
        fp32_nodes="first",
    )
    found = {
        n["name"]: n["precision"]
        for s in report.to_dict()["segments"]
        for n in s["nodes"]
        if n["precision"]
    }
    assert found == {"first": "fp32", "second": "int8", "up": "int8", "hidden": "int8", "y": "cpu"}
    assert cpu_reasons(report).keys() == {"y"}


def test_scales_are_saved_and_used_again(bundle, tmp_path):
    file = tmp_path / "scales.json"
    trtsub.compile(
        RESIDUAL,
        bundle,
        precision="int8",
        samples=SAMPLES,
        observer="Range_Abs_Max",
        save_scales=file,
    )
    calibrated = (bundle / "engine_0.onnx").read_bytes()
    saved = json.loads(file.read_text())
    assert saved["thresholds"]["x"] == max(np.abs(each["x"]).max() for each in SAMPLES)
    file.write_text(json.dumps(saved), "utf-16")
    trtsub.compile(RESIDUAL, bundle, precision="int8", scales=file)
    assert (bundle / "engine_0.onnx").read_bytes() == calibrated
    for text, cause in [
        ('{"thresholds": {"x": 1}}', "scales lack 'on'"),
        ('{"thresholds": {"x": "1"}}', "not a number"),
        ("[]", "lack the object"),
        ("x=1", "not JSON"),
    ]:
        file.write_text(text)
        with pytest.raises(trtsub.OptionError, match=cause):
            trtsub.explain(RESIDUAL, precision="int8", scales=file)


def test_all_zero_samples_get_a_valid_scale_and_nan_is_named(bundle):
    zeros = {"x": np.zeros((1, 4, 8, 8), np.float32)}
    trtsub.compile(RESIDUAL, bundle, precision="int8", samples=[zeros], require_full=True)
    assert trtsub.verify(bundle, [zeros]).ok
    with pytest.raises(trtsub.OptionError, match="Sample 1 holds NaN in 'x'"):
        trtsub.explain(RESIDUAL, precision="int8", samples=[zeros, {"x": zeros["x"] * np.nan}])
    rooted = model(
        "(float[1,3] x) => (float[1,5] y) { r = Sqrt(x)  y = MatMul(r, m) }", m=normal(3, 5)
    )
    with pytest.raises(trtsub.OptionError, match="'r' holds NaN"):
        trtsub.explain(rooted, precision="int8", samples=[{"x": -np.ones((1, 3), np.float32)}])


def test_calibration_memory_does_not_grow_with_the_samples():
    proto = model("(float[256,256] x) => (float[256,4] y) { y = MatMul(x, m) }", m=normal(256, 4))

    def peak(count):
        tracemalloc.start()
        trtsub.explain(
            proto, precision="int8", samples=(random_feed(proto, n) for n in range(count))
        )
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert peak(100) < peak(5) + 2**20


def test_a_quantized_model_is_plain_onnx_that_needs_no_calibration(tmp_path, bundle, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(RESIDUAL, "m.onnx")
    np.savez("s.npz", **SAMPLES[0])
    assert (
        "5 layers" in CliRunner().invoke(main, "quantize m.onnx -o q.onnx --samples s.npz").stdout
    )
    onnx.checker.check_model("q.onnx", full_check=True)
    assert_same(reference(onnx.load("q.onnx"), SAMPLES[0]), reference(RESIDUAL, SAMPLES[0]), 0.2)
    assert trtsub.compile("q.onnx", bundle, precision="int8").to_dict()["work_by_precision"] == {
        "int8": 1
    }
    assert (
        "would be lost"
        in CliRunner().invoke(main, "quantize m.onnx -o m.onnx --weight-only").stderr
    )


@pytest.mark.parametrize("fake", [False, True])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_each_width_follows_the_observers(bits, fake, tmp_path):
    weight, x = normal(6, 5), normal(3, 6)
    proto = model("(float[N,6] x) => (float[N,5] y) { y = MatMul(x, m) }", opset=11, m=weight)
    trtsub.quantize(
        proto, tmp_path / "q.onnx", samples=[{"x": x}], bits=bits, fake=fake, observer="abs_max"
    )
    written = onnx.load(tmp_path / "q.onnx")
    assert written.graph.input == proto.graph.input
    assert any("Linear" in node.op_type for node in written.graph.node) != fake
    assert_same(
        reference(written, {"x": x}), [AbsMax(bits)(x) @ ChannelWiseAbsMax(bits, axis=1)(weight)]
    )


_LAYER = model("(float[4,8] x) => (float[4,8] y) { y = MatMul(x, w) }", w=normal(8, 8))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"observer": trtsub.precision.AbsMax().freeze()}, "frozen"),
        ({"observer": trtsub.precision.AbsMax(4)}, "8 bits"),
        ({}, "NaN in 'x'"),
    ],
)
def test_calibration_that_would_go_wrong_unseen(options, cause, bundle):
    samples = [{"x": np.full((4, 8), np.nan, np.float32)}]
    with pytest.raises(trtsub.OptionError, match=cause):
        trtsub.compile(_LAYER, bundle, precision="int8", samples=samples, **options)


def test_a_quantized_model_is_left_as_it_is_with_a_warning(bundle, tmp_path):
    trtsub.quantize(_LAYER, tmp_path / "weights.onnx", weight_only=True)
    report = trtsub.compile(tmp_path / "weights.onnx", bundle, precision="int8")
    assert not cpu_reasons(report)
    assert report.to_dict()["work_by_precision"] == {"fp32 with int8 weights": 1}
    assert "quantized already" in report.to_dict()["warnings"][0]


def test_the_scales_do_not_overwrite_a_model(tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(_LAYER.SerializeToString())
    with pytest.raises(trtsub.OptionError, match="would overwrite"):
        trtsub.quantize(
            path, tmp_path / "out.onnx", samples=[{"x": normal(4, 8)}], save_scales=path
        )
