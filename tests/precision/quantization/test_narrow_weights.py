"""Weights of 4 and 8 bits stay that narrow until they are inside their product's kernel."""

import ml_dtypes
import numpy as np
import pytest

import trtsub
from benchmarks.traffic import of_an_engine
from tests.support import model, normal, segments
from trtsub.precision.quantization.blocks import in_int4

WIDTH = 256
ONE_ROW = f"(float[1,{WIDTH}] x) => (float[1,{WIDTH}] y)"
RTX = {"backend": "tensorrt-rtx", "target": "8.9"}
GATED = model(
    f"""{ONE_ROW} {{ gate = MatMul(x, w0)  up = MatMul(x, w1)  both = Mul(gate, up)
        down = Gemm<transB = 1>(both, w2)  tied = Transpose(w3)  y = MatMul(down, tied) }}""",
    **{f"w{n}": normal(WIDTH, WIDTH, seed=n) / 16 for n in range(4)},
)


def share_of_fp16s_bytes(report, bundle, matrices):
    assert trtsub.verify(bundle).ok
    return of_an_engine(bundle, *segments(report)).moved / (matrices * 2 * WIDTH**2)


@pytest.mark.parametrize(
    ("precision", "most"), [("int4+fp16", 0.36), ("int8+fp16", 0.6), ("fp8+fp16", 0.6)]
)
def test_one_row_moves_few_bytes(bundle, precision, most):
    report = trtsub.compile(
        GATED, bundle, precision=precision, weight_only=True, tolerance=0.5, **RTX
    )
    assert list(report.to_dict()["work_by_precision"]) == [
        f"fp16 with {precision.split('+')[0]} weights"
    ]
    assert share_of_fp16s_bytes(report, bundle, 4) < most


def test_a_gated_layer_after_a_norm_does_not_expand_its_8_bit_weights(bundle):
    proto = model(
        """(float[1,1,512] x) => (float[1,1,512] y) {
            even = LayerNormalization(x, gain)  gate = MatMul(even, w0)  up = MatMul(even, w1)
            open = Sigmoid(gate)  bent = Mul(gate, open)  both = Mul(bent, up)  y = MatMul(both, w2) }""",
        **{f"w{n}": normal(512, 1536, seed=n) / 23 for n in range(2)},
        w2=normal(1536, 512) / 39,
        gain=normal(512),
    )
    report = trtsub.compile(proto, bundle, precision="int8+fp16", weight_only=True, **RTX)
    assert share_of_fp16s_bytes(report, bundle, 3 * 512 * 1536 / WIDTH**2) < 0.6


@pytest.mark.parametrize("backend", ["tensorrt-rtx", "openvino"])
def test_the_guard_raises_layers_to_8_bits_and_then_to_16(bundle, backend):
    found = []
    for tolerance in 0.15, 0.01:
        options = {"precision": "int4+fp16", "tolerance": tolerance, "backend": backend}
        report = trtsub.compile(GATED, bundle, samples=[{"x": normal(1, WIDTH)}], **options)
        assert report.to_dict()["accuracy"]["error"] <= tolerance
        found.append({label.split()[-2:][0] for label in report.to_dict()["work_by_precision"]})
    assert found[0] == {"int4", "int8"}
    assert "int4" not in found[1]
    assert found[1] - {"int8"}


@pytest.mark.parametrize("may_be_negative", [False, True])
def test_searching_for_scales_beats_scaling_by_the_largest(may_be_negative):
    matrix = normal(64, 40)
    matrix[:32, 0] = 0
    steps, scales = in_int4(matrix, 32, may_be_negative)
    plain = np.abs(matrix).reshape(2, 32, -1).max(1).clip(1e-9).repeat(32, 0) / 7
    errors = steps.astype(np.float32) * scales.repeat(32, 0), np.rint(matrix / plain) * plain
    ours, theirs = (np.linalg.norm(each - matrix) for each in errors)
    assert ours < 0.95 * theirs
    assert (scales != 0).all()
    assert (scales < 0).any() == may_be_negative


@pytest.mark.parametrize(
    ("dtype", "has_zero", "is_transposed", "most"),
    [
        (ml_dtypes.int4, False, False, 0.36),
        (ml_dtypes.int4, False, True, 0.36),
        (ml_dtypes.uint4, True, False, 0.4),
        (np.uint8, True, True, 0.7),
    ],
)
def test_weights_that_come_in_blocks(wholly, bundle, gpu, dtype, has_zero, is_transposed, most):
    random, limits = np.random.default_rng(0), ml_dtypes.iinfo(dtype)
    steps, zero = (
        random.integers(limits.min, limits.max + 1, (rows, WIDTH)).astype(dtype)
        for rows in (WIDTH, 8)
    )
    scale = normal(8, WIDTH) / (16 * limits.max)
    given = {"w": steps, "s": scale, "z": zero}
    proto = model(
        f"""{ONE_ROW} {{ d = DequantizeLinear<axis = {int(is_transposed)}, block_size = 32>(w, s{", z" * has_zero})
            {"t = Transpose(d)  y = MatMul(x, t)" if is_transposed else "y = MatMul(x, d)"} }}""",
        opset=21,
        **{name: each.T if is_transposed else each for name, each in given.items()},
    )
    report = trtsub.compile(proto, bundle, precision="fp16", **RTX)
    gpu.know(bundle)
    assert share_of_fp16s_bytes(report, bundle, 1) < most
    wholly(proto)


def test_blocks_that_a_lookup_reads(wholly):
    proto = model(
        """(int64[3] ids) => (float[3,64] y) {
            table = DequantizeLinear<axis = 1, block_size = 32>(w, s, z)  y = Gather(table, ids) }""",
        opset=21,
        w=np.abs(4 * normal(9, 64)).clip(0, 15).astype(ml_dtypes.uint4),
        s=normal(9, 2),
        z=np.full((9, 2), 5).astype(ml_dtypes.uint4),
    )
    wholly(proto, "ExpandedBlocks")


def test_a_table_that_is_tied_to_the_last_product(wholly):
    proto = model(
        """(int64[3] ids) => (float[3,32] y) {
            table = Reshape(w, rows)
            x = com.microsoft.GatherBlockQuantized<bits = 4, block_size = 32>(table, ids, s)
            y = com.microsoft.MatMulNBits<K = 64, N = 32, bits = 4, block_size = 32>(x, w, s) }""",
        w=np.random.default_rng(0).integers(0, 256, (32, 2, 16), np.uint8),
        s=normal(32, 2) / 9,
        rows=[32, 32],
    )
    wholly(proto, "GatherBlockQuantized")
