"""OpenVINO rewrites Q/DQ graphs, sometimes wrongly. A plan must compute the graph that it was given."""

import random

import numpy as np
import onnx
import pytest

import trtsub
from tests.support import assert_same, cpu_reasons, model, normal, reference

# Each makes `y` of `a` and `b`, all of 16 channels of 8 by 8.
BLOCKS = (
    "{y} = Conv({a}, point)",
    "{y} = Conv<pads = [1,1,1,1]>({a}, full, bias)",
    "{y} = Conv<pads = [1,1,1,1], group = 16>({a}, depthwise)",
    "{y}1 = Concat<axis = 1>({a}, {b})  {y} = Conv<pads = [1,1,1,1]>({y}1, wide)",
    "{y}1 = Concat<axis = 1>({a}, {b})  {y}2 = Relu({y}1)  {y} = Conv<pads = [1,1,1,1]>({y}2, wide)",
    "{y}1 = Concat<axis = 1>({a}, {b})  {y}2 = Mul({y}1, half)  {y} = Conv<pads = [1,1,1,1]>({y}2, wide)",
    "{y}1 = Concat<axis = 1>({a}, {b})  {y}2 = Clip({y}1, low, half)  {y} = Conv<pads = [1,1,1,1]>({y}2, wide)",
    "{y}1 = Concat<axis = 1>({a}, {b})  {y}2 = Transpose<perm = [0,1,3,2]>({y}1)  {y} = Conv<pads = [1,1,1,1]>({y}2, wide)",
    "{y}1, {y}2 = Split<axis = 1, num_outputs = 2>({a})  {y} = Concat<axis = 1>({y}2, {y}1)",
    "{y}1 = GlobalAveragePool({a})  {y}2 = Conv({y}1, point, bias)  {y}3 = HardSigmoid({y}2)  {y} = Mul({a}, {y}3)",
    "{y}1 = MaxPool<kernel_shape = [2,2], strides = [2,2]>({a})  {y} = Resize({y}1, , twice)",
    "{y}1 = AveragePool<kernel_shape = [2,2], strides = [2,2]>({a})  {y} = ConvTranspose<strides = [2,2]>({y}1, up)",
    "{y}1 = Sigmoid({a})  {y} = Mul({a}, {y}1)",
    "{y} = MatMul({a}, matrix)",
    "{y}1 = MatMul({a}, matrix)  {y} = Mul({y}1, rows)",
    "{y}1 = MatMul({a}, matrix)  {y} = BatchNormalization({y}1, bias, bias, bias, variance)",
    "{y} = Transpose<perm = [0,1,3,2]>({a})",
    "{y} = Add({a}, {b})",
    "{y} = Relu({a})",
    "{y} = BatchNormalization({a}, bias, bias, bias, variance)",
    "{y} = Clip({a}, low, half)",
)
WEIGHTS = {
    "point": normal(16, 16, 1, 1) / 4,
    "full": normal(16, 16, 3, 3) / 12,
    "depthwise": normal(16, 1, 3, 3) / 3,
    "wide": normal(16, 32, 3, 3) / 17,
    "up": normal(16, 16, 2, 2) / 4,
    "matrix": normal(8, 8) / 3,
    "bias": normal(16),
    "variance": np.abs(normal(16)) + 1,
    "rows": normal(16, 1, 1),
    "half": np.float32(0.5),
    "low": np.float32(-1),
    "twice": np.float32([1, 1, 2, 2]),
}


def assert_computes_its_graph(blocks, choose, bundle):
    names, lines = ["x", "c"], ["c = Conv(x, point)"]
    for number, block in enumerate(blocks):
        lines.append(block.format(a=names[-1], b=choose(names[:-1]), y=f"t{number}_"))
        names.append(f"t{number}_")
    text = f"(float[1,16,8,8] x) => (float[1,16,8,8] {names[-1]}) {{ {'  '.join(lines)} }}"
    feed = {"x": normal(1, 16, 8, 8) + 0.3}
    report = trtsub.compile(
        model(text, **WEIGHTS), bundle, backend="openvino", precision="int8", samples=[feed]
    )
    assert not cpu_reasons(report)
    assert "int8" in report.to_dict()["work_by_precision"]
    (wanted,) = reference(onnx.load(bundle / "engine_0.onnx"), feed)
    with trtsub.load(bundle, fallback="error") as session:
        (got,) = session.run(None, feed)
    assert np.linalg.norm(got - wanted) < 0.03 * np.linalg.norm(wanted), text


@pytest.mark.parametrize("block", BLOCKS)
def test_each_block_after_a_layer_with_no_bias(bundle, block):
    assert_computes_its_graph([block], min, bundle)


def test_an_int8_layer_with_no_bias_feeds_a_pool_and_another_node(bundle):
    proto = model(
        "(float[1,16,8,8] x) => (float[1,16,8,8] y) { c = Conv(x, w)  p = GlobalAveragePool(c)  g = Tanh(p)  y = Mul(c, g) }",
        w=normal(16, 16, 1, 1),
    )
    feed = {"x": normal(1, 16, 8, 8) + 0.3}
    report = trtsub.compile(proto, bundle, backend="openvino", precision="int8", samples=[feed])
    assert report.to_dict()["work_by_precision"] == {"int8": 1}
    result = trtsub.verify(bundle, [feed])
    assert (result.ok, result.ran) == (True, "plan")


@pytest.mark.parametrize("seed", range(30))
def test_random_networks(bundle, seed):
    generator = random.Random(seed)
    assert_computes_its_graph(generator.choices(BLOCKS, k=5), generator.choice, bundle)


@pytest.mark.parametrize(
    "body",
    [
        """q = QuantizeLinear(x, step, zero)
        r = QLinearConv(q, step, zero, square, steps, zeros, step, zero)
        y = DequantizeLinear(r, step, zero)""",
        *(
            f"""t = Abs(x)  q = QuantizeLinear<axis = {axis}>(t, steps, zeros)
            y = DequantizeLinear<axis = {axis}>(q, steps, zeros)"""
            for axis in (0, 1, 2, 3, -2)
        ),
    ],
)
def test_scales_stay_on_their_axis_when_all_axes_are_as_long(bundle, body):
    proto = model(
        f"(float[4,4,4,4] x) => (float[4,4,4,4] y) {{ {body} }}",
        square=np.int8(normal(4, 4, 1, 1) * 3),
        step=np.float32(0.125),
        zero=np.int8(-11),
        steps=np.float32([0.013, 0.029, 0.061, 0.127]),
        zeros=np.zeros(4, np.int8),
    )
    feed = {"x": normal(4, 4, 4, 4)}
    assert not cpu_reasons(trtsub.compile(proto, bundle, backend="openvino", offload="all"))
    with trtsub.load(bundle, fallback="error") as session:
        assert_same(session.run(None, feed), reference(proto, feed))


@pytest.mark.parametrize("activations", [np.uint8, np.int8])
@pytest.mark.parametrize(("op", "shape"), [("MatMul", (16, 64)), ("Conv", (1, 64, 4, 4))])
def test_the_models_own_8_bit_weights_do_not_saturate(op, shape, activations, bundle):
    weights = np.int8(np.sign(normal(64, 64)) * 127).reshape(64, 64, *[1] * (len(shape) - 2))
    proto = model(
        f"""(float{list(shape)} x) => (float{list(shape)} y) {{
            q = QuantizeLinear(x, one, zero)  d = DequantizeLinear(q, one, zero)
            e = DequantizeLinear(w, one)  y = {op}(d, e) }}""",
        one=np.float32(1),
        zero=activations(0),
        w=weights,
    )
    feed = {"x": normal(*shape) * 200}
    assert not cpu_reasons(trtsub.compile(proto, bundle, backend="openvino"))
    with trtsub.load(bundle, fallback="error") as session:
        assert_same(session.run(None, feed), reference(proto, feed))
