"""The quantized ops that ONNX Runtime's optimizer and model builder write."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import trtsub
from tests.support import (
    IS_RECENT_ONNX_RUNTIME,
    assert_same,
    layout,
    model,
    normal,
    random_feed,
    reference,
)


def random_bytes(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


def assert_right_on_openvino(proto, bundle, feed):
    assert len(layout(trtsub.compile(proto, bundle, backend="openvino", require_full=True))) == 1
    with trtsub.load(bundle, fallback="error") as session:
        assert_same(session.run(None, feed), reference(proto, feed))


def stored_types(bundle):
    source = onnx.load(bundle / "engine_0.onnx", load_external_data=False)
    return {each.data_type for each in source.graph.initializer}


@pytest.mark.parametrize(
    ("bits", "table", "zeros"),
    [
        (4, random_bytes(5, 24), random_bytes(5, 2)),
        (8, random_bytes(5, 40), None),
        (2, random_bytes(5, 12), None),
        (
            4,
            (random_bytes(5, 48) % 16).astype(ml_dtypes.uint4),
            (random_bytes(5, 3) % 16).astype(ml_dtypes.uint4),
        ),
        (4, (random_bytes(5, 48).view(np.int8) // 16).astype(ml_dtypes.int4), None),
    ],
    ids=["4 bits and zeros", "8 bits", "2 bits", "uint4 and zeros", "int4"],
)
def test_a_quantized_embedding_table(bits, table, zeros, wholly, bundle, tmp_path):
    proto = model(
        f"""(int64[2,3] ids) => (float[] y) {{
            y = com.microsoft.GatherBlockQuantized<bits = {bits}, block_size = 16>(
                table, ids, scales{"" if zeros is None else ", zeros"}) }}""",
        opset=21,
        table=table,
        scales=normal(5, 3),
        **({} if zeros is None else {"zeros": zeros}),
    )
    # ONNX Runtime 1.32 answers an index out of range with zeros, where 1.30 raises.
    feed = {"ids": np.array([[0, 4, -5], [5, -6, 2] if IS_RECENT_ONNX_RUNTIME else [1, -1, 2]])}
    wholly(proto, "GatherBlockQuantized", [feed])
    assert onnx.TensorProto.INT8 in stored_types(bundle)
    assert_right_on_openvino(proto, tmp_path / "openvino", feed)


@pytest.mark.parametrize(("bits", "zeros"), [(8, ", zeros"), (2, ", zeros")])
def test_weights_of_two_and_eight_bits(bits, zeros, wholly, bundle, tmp_path):
    proto = model(
        f"""(float[2,3,100] x) => (float[2,3,16] y) {{
            y = com.microsoft.MatMulNBits<K = 100, N = 16, bits = {bits}, block_size = 32>(x, packed, scales{zeros}) }}""",
        packed=random_bytes(16, 4, 4 * bits),
        scales=normal(16, 4) / 200,
        zeros=random_bytes(16, bits // 2),
    )
    wholly(proto, "MatMulNBits")
    # Only blocks of int4 fuse into a product, so 8 bits are stored as two halves.
    assert onnx.TensorProto.INT4 in stored_types(bundle)
    assert_right_on_openvino(proto, tmp_path / "openvino", random_feed(proto))


def test_products_that_share_a_dynamic_quantizer(wholly, bundle):
    proto = model(
        """(float[3,8] x) => (float[3,4] y, float[3,4] other) {
            q, s, z = DynamicQuantizeLinear(x)
            y = com.microsoft.MatMulIntegerToFloat(q, w, s, scales, z, zeros, bias)
            other = com.microsoft.MatMulIntegerToFloat(q, w, s, scale, z) }""",
        w=random_bytes(8, 4),
        scales=np.float32([1, 2, 3, 4]) / 2000,
        scale=np.float32(0.001),
        zeros=random_bytes(4),
        bias=normal(4),
    )
    wholly(proto, "DynamicQuantization", within=0.03)
    assert onnx.TensorProto.INT8 in stored_types(bundle)
