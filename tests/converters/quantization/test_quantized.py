import numpy as np
import onnx
import pytest

import trtsub
from tests.support import layout, model, normal, random_feed, source_ops


def integers(dtype, *shape, seed=0):
    limits = np.iinfo(dtype)
    return np.random.default_rng(seed).integers(limits.min, limits.max + 1, shape).astype(dtype)


def grids(dtype, zero):
    """Scales that are powers of two make every rewrite exact, with no ties to break."""
    return {"s": np.float32(2**-5), "z": np.array(zero, dtype), "big": np.float32(2**-2 * 1.013)}


GRIDS = [
    (np.int8, 0),
    (np.int8, -128),
    (np.int8, 11),
    (np.uint8, 0),
    (np.uint8, 128),
    (np.uint8, 77),
]
LAYER = {
    "w8": integers(np.int8, 3, 2, 3, 3),
    "ws": np.float32([1, 2, 4]) / 256,
    "wz": np.zeros(3, np.int8),
    "b32": np.int32([300, -700, 50]),
    "bs": np.float32([1, 2, 4]) / 256 / 32,
    "m8": integers(np.int8, 4, 3),
}


def stored_bytes(bundle):
    source = onnx.load(bundle / "engine_0.onnx")
    return {each.data_type for each in source.graph.initializer if np.prod(each.dims) >= 12}


@pytest.mark.parametrize(("dtype", "zero"), GRIDS)
@pytest.mark.parametrize(
    "layer",
    [
        "w = DequantizeLinear<axis = 0>(w8, ws, wz)  c = Conv<pads = [1,0,1,2]>(d, w, b)",
        "w = DequantizeLinear(m8, ws, wz)  c = MatMul(d, w)",
        "w = DequantizeLinear(m8, ws, wz)  c = Gemm<alpha = 0.5, beta = 2.0>(d, w, b)",
    ],
    ids=["conv", "matmul", "gemm"],
)
def test_qdq_layers_run_in_int8_whatever_their_zero_point(layer, dtype, zero, wholly, bundle):
    proto = model(
        f"""(float[{"2,4" if "Gemm" in layer else "1,2,4,4"}] x) => (float[] y) {{
            q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)
            b = DequantizeLinear<axis = 0>(b32, bs)  {layer}
            r = QuantizeLinear(c, big, z)  y = DequantizeLinear(r, big, z) }}""",
        **grids(dtype, zero),
        **LAYER,
    )
    assert wholly(proto).to_dict()["work_by_precision"] == {"int8": 1.0}
    assert stored_bytes(bundle) == {onnx.TensorProto.INT8}


@pytest.mark.parametrize(("dtype", "zero"), GRIDS[1::2])
@pytest.mark.parametrize(
    "call",
    [
        "QLinearConv<pads = [1,1,1,1]>(q, s, z, w8, ws, wz, big, z, b32)",
        "QLinearMatMul(q, s, z, m8, ws, wz, big, z)",
        "com.microsoft.QLinearAdd(q, s, z, q, big, z, big, z)",
        "com.microsoft.QLinearMul(q, s, z, q, s, z, big, z)",
        "com.microsoft.QLinearSigmoid(q, s, z, big, z)",
        "com.microsoft.QLinearLeakyRelu<alpha = 0.3>(q, s, z, big, z)",
        "com.microsoft.QLinearGlobalAveragePool(q, big, z, s, z)",
        "com.microsoft.QLinearAveragePool<kernel_shape = [3,3]>(q, big, z, s, z)",
        "com.microsoft.QLinearConcat<axis = 1>(big, z, q, s, z, q, big, z)",
        "com.microsoft.QLinearSoftmax<axis = -1, opset = 13>(q, s, z, s, z)",
    ],
    ids=lambda call: call.split("(")[0],
)
def test_qlinear_ops(call, dtype, zero, wholly):
    proto = model(
        f"""(float[1,2,4,4] x) => (float[] y) {{
            q = QuantizeLinear(x, s, z)  r = {call}
            p = MaxPool<kernel_shape = [1,1]>(r)  y = DequantizeLinear(p, big, z) }}""",
        **grids(dtype, zero),
        **LAYER,
    )
    wholly(proto, "QLinearOps")


@pytest.mark.parametrize("output", [", big, z", ""])
def test_qgemm(output, wholly):
    proto = model(
        f"""(uint8[2,4] q) => ({"uint8" if output else "float"}[2,3] y) {{
            y = com.microsoft.QGemm<alpha = 0.25>(q, s, z, m8, ws, wz, b32{output}) }}""",
        **grids(np.uint8, 77),
        **LAYER,
    )
    wholly(proto, "QLinearOps")


def test_a_uint8_table_stays_8_bit(wholly, bundle):
    proto = model(
        "(int64[3] ids) => (float[3,8] y) { rows = Gather(table, ids)  y = DequantizeLinear(rows, s, z) }",
        table=integers(np.uint8, 100, 8),
        **grids(np.uint8, 91),
    )
    wholly(proto, "ByteMovement")
    assert stored_bytes(bundle) == {onnx.TensorProto.INT8}


def test_quantizers_with_computed_scales(wholly):
    proto = model(
        """(float[2,5] x) => (uint8[2,5] q, float[2,5] y) {
            q, s, z = DynamicQuantizeLinear(x)  y = DequantizeLinear(q, s, z) }"""
    )
    wholly(proto, "QuantizerArithmetic")


@pytest.mark.parametrize(
    ("shape", "layer", "weight", "zero"),
    [
        ("3,4", "MatMulInteger", integers(np.int8, 4, 3), np.int8(0)),
        ("3,4", "MatMulInteger", integers(np.uint8, 4, 3), np.uint8([100, 128, 140])),
        ("1,2,4,4", "ConvInteger<pads = [1,1,1,1]>", integers(np.uint8, 3, 2, 3, 3), np.uint8(120)),
    ],
)
def test_dynamic_quantization_keeps_its_weights_and_says_it_is_not_exact(
    shape, layer, weight, zero, wholly, bundle
):
    proto = model(
        f"""(float[{shape}] x) => (float[] y) {{
            q, s, z = DynamicQuantizeLinear(x)  both = Mul(s, ws)
            sums = {layer}(q, w, z, wz)  real = Cast<to = 1>(sums)  y = Mul(real, both) }}""",
        w=weight,
        wz=zero,
        ws=np.full(zero.shape, 0.004, np.float32),
    )
    report = wholly(proto, "DynamicQuantization", within=0.03)
    assert "Not exact: activations stay in float32" in str(report)
    assert stored_bytes(bundle) == {onnx.TensorProto.INT8}
    assert 1e-4 < trtsub.verify(bundle, [random_feed(proto)]).outputs["y"].error < 0.02


def test_dynamic_quantize_matmul(wholly):
    proto = model(
        "(float[3,4] x) => (float[3,3] y) { y = com.microsoft.DynamicQuantizeMatMul(x, m8, ws, wz, bs) }",
        **LAYER,
    )
    wholly(proto, "DynamicQuantization", within=0.05)


@pytest.mark.parametrize(
    "layer", ["MatMulInteger(q, m8, z, wz)", "ConvInteger<pads = [1,1,1,1]>(q, w8, z)"]
)
def test_integer_layers(layer, wholly):
    wholly(
        model(
            f"(uint8[1,2,4,4] q) => (int32[] y) {{ y = {layer} }}", **grids(np.uint8, 77), **LAYER
        ),
        "IntegerLayers",
    )


@pytest.mark.parametrize(("depth", "block"), [(128, 32), (100, 64), (256, 128)])
@pytest.mark.parametrize("zero_points", ["none", "packed", "float"])
def test_four_bit_weights_stay_four_bit(depth, block, zero_points, wholly, bundle):
    blocks = -(-depth // block)
    scales = normal(16, blocks) / 20
    scales[0, 0] = 0
    zero = (
        normal(16, blocks) + 8
        if zero_points == "float"
        else integers(np.uint8, 16, -(-blocks // 2))
    )
    proto = model(
        f"""(float[2,3,{depth}] x) => (float[2,3,16] y) {{
            y = com.microsoft.MatMulNBits<K = {depth}, N = 16, bits = 4, block_size = {block}>(
                x, packed, scales, {'""' if zero_points == "none" else "zero"}, "", bias) }}""",
        packed=integers(np.uint8, 16, blocks, block // 2),
        scales=scales,
        zero=zero,
        bias=normal(16),
    )
    wholly(proto, "MatMulNBits")
    assert onnx.TensorProto.INT4 in stored_bytes(bundle)


def test_a_quantized_tensor_crosses_a_cut_in_its_own_type(offload, bundle):
    proto = model(
        """(float[2,4] x) => (float[4,2] y) {
            q = QuantizeLinear(x, s, z)  a = com.microsoft.QLinearSigmoid(q, s, z, s, z)
            t = Transpose(a)  y = DequantizeLinear(t, s, z) }""",
        **grids(np.uint8, 77),
    )
    assert layout(offload(proto, cpu_ops="Transpose")) == ["engine: q a", "cpu: t", "engine: y"]
    assert source_ops(bundle, "engine_1")[0] == "Cast"


def test_ties_from_one_grid_to_another_round_as_in_the_original(wholly):
    proto = model(
        "(uint8[64] q) => (uint8[64] y) { d = DequantizeLinear(q, s, z)  y = QuantizeLinear(d, twice, z) }",
        twice=np.float32(2**-4),
        **grids(np.uint8, 77),
    )
    wholly(proto, "QuantizerArithmetic")


def test_a_float16_grid_is_not_shifted(wholly):
    proto = model(
        "(float16[64] x) => (float16[64] y) { q = QuantizeLinear(x, s, z)  y = DequantizeLinear(q, s, z) }",
        opset=19,
        s=np.float16(2**-3),
        z=np.uint8(3),
    )
    wholly(proto, "QuantizerArithmetic")
