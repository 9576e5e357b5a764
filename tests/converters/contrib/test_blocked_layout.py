"""A model that ONNX Runtime saved at its default level has its channels in blocks."""

import numpy as np
import onnx
import onnxruntime
import pytest

import trtsub
from tests.support import assert_same, layout, model, normal, random_feed, reference

SAME = "pads = [1, 1, 1, 1]"
NETWORK = f"""(float[n,3,h,16] x) => (float[n,?,?,20] y, float[n,44,?,?] z) {{
    a = Conv<{SAME}>(x, stem, bias)  b = Relu(a)
    c = Conv<{SAME}, group = 32>(b, depthwise)  d = Clip(c, low, high)
    e = Conv<{SAME}, group = 2>(d, grouped)  f = Add(e, b)  g = HardSigmoid(f)
    mean = GlobalAveragePool(g)  gate = Conv(mean, square)  shifted = Add(g, gate)
    most = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(shifted)
    smooth = AveragePool<kernel_shape = [3, 3], {SAME}>(most)
    near = Resize<mode = "nearest", coordinate_transformation_mode = "asymmetric",
        nearest_mode = "floor">(smooth, , twice)
    far = Resize<mode = "linear">(most, , twice)  both = Concat<axis = 1>(near, far)
    narrow = Conv(both, head)  y = Transpose<perm = [0, 2, 3, 1]>(narrow)
    soft = Softplus(narrow)  z = Conv(soft, last) }}"""
SHAPES = {"stem": (32, 3, 3, 3), "bias": (32,), "depthwise": (32, 1, 3, 3), "last": (44, 20, 1, 1)}
SHAPES |= {"grouped": (32, 16, 3, 3), "square": (32, 32, 1, 1), "head": (20, 64, 1, 1)}


def saved(proto, folder):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(folder / "saved.onnx"), 4
    onnxruntime.InferenceSession(proto.SerializeToString(), options, ["CPUExecutionProvider"])
    found = onnx.load(options.optimized_model_filepath)
    if not any("nchwc" in node.domain for node in found.graph.node):
        pytest.skip("ONNX Runtime has no blocked layout for this processor")
    return found


def check(blocked, plain, feed, bundle, gpu=None, **options):
    backend = "tensorrt-rtx" if gpu else "openvino"
    report = trtsub.compile(blocked, bundle, backend=backend, require_full=True, **options)
    if gpu:
        gpu.know(bundle)
    with trtsub.load(bundle, fallback="error") as session:
        assert_same(session.run(None, feed), reference(plain, feed), 1e-3)
    assert len(layout(report)) == 1
    return [each for each in report.to_dict()["warnings"] if "on every CPU" not in each]


@pytest.mark.parametrize("on_the_gpu", [False, True])
def test_each_kind_of_layer(on_the_gpu, gpu, bundle, tmp_path):
    weights = {name: normal(*shape) / 4 for name, shape in SHAPES.items()}
    numbers = {"low": -1, "high": 1, "twice": [1, 1, 2, 2]}
    plain = model(NETWORK, **weights, **{n: np.float32(each) for n, each in numbers.items()})
    dims, feed = {"n": (1, 1, 2), "h": (4, 8, 16)}, random_feed(plain, n=2, h=6)
    check(saved(plain, tmp_path), plain, feed, bundle, gpu if on_the_gpu else None, dims=dims)


@pytest.mark.parametrize(("block", "padded"), [(8, 24), (16, 32)])
def test_the_padding_tells_the_block_of_another_processor(block, padded, bundle):
    channels = 20
    w, ports = normal(channels, 16, 1, 1), f"(float[1,16,2,2] x) => (float[1,{channels},2,2] y)"
    blocks = np.pad(w[..., 0, 0], [(0, padded - channels), (0, 0)]).reshape(
        -1, block, 16 // block, block
    )
    blocked = model(
        f"""{ports} {{ a = com.microsoft.nchwc.ReorderInput(x)  b = com.microsoft.nchwc.Conv(a, w)
            y = com.microsoft.nchwc.ReorderOutput<channels = {channels}>(b) }}""",
        w=blocks.transpose(0, 2, 3, 1).reshape(padded, 16, 1, 1),
    )
    blocked.opset_import.add(domain="com.microsoft.nchwc", version=1)
    plain = model(f"{ports} {{ y = Conv(x, w) }}", w=w)
    assert check(blocked, plain, random_feed(plain), bundle) == []


def test_channels_that_are_not_inferred_and_a_dilated_pool(bundle, tmp_path):
    plain = model(
        """(float[n,c,6,6] x) => (y) { a = Conv(x, w)
            y = AveragePool<kernel_shape = [2, 2], dilations = [2, 2]>(a) }""",
        19,
        w=normal(32, 20, 1, 1),
    )
    feed, dims = random_feed(plain, n=2, c=20), {"n": (1, 1, 2), "c": 20}
    check(saved(plain, tmp_path), plain, feed, bundle, dims=dims)


def test_a_block_that_is_assumed_is_reported(bundle, tmp_path):
    plain = model("(float[1,32,4,4] x) => (y) { y = Conv(x, w) }", w=normal(32, 32, 1, 1))
    (warning,) = check(saved(plain, tmp_path), plain, random_feed(plain), bundle)
    assert "this processor's is assumed" in warning
