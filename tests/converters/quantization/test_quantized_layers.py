"""What quantize_dynamic makes of an LSTM and of attention runs in floats, near the original."""

import numpy as np

from tests.support import model, normal


def stored(*shape):
    return (40 * normal(*shape)).clip(-127, 127).astype(np.int8)


def test_an_lstm(wholly):
    proto = model(
        """(float[5,2,8] x) => (float[5,2,2,4] y, float[2,2,4] h) {
            y, h = com.microsoft.DynamicQuantizeLSTM<hidden_size = 4, direction = "bidirectional">
                (x, w, r, b, "", "", "", "", s, z, s, z) }""",
        w=stored(2, 8, 16),
        r=stored(2, 4, 16),
        b=normal(2, 32) / 3,
        s=np.float32([0.004, 0.007]),
        z=np.zeros(2, np.int8),
    )
    assert "DynamicLstm" in wholly(proto, "DynamicLstm", within=0.02).to_dict()["inexact"]


def test_attention(wholly):
    proto = model(
        """(float[2,5,8] x, int32[2] lengths) => (float[2,5,8] y) {
            q, s, z = DynamicQuantizeLinear(x)
            y = com.microsoft.QAttention<num_heads = 2>(q, w, b, s, ws, lengths, z, wz) }""",
        w=stored(8, 24),
        b=normal(24),
        ws=np.full(24, 0.005, np.float32),
        wz=np.zeros(24, np.int8),
    )
    feed = {"x": normal(2, 5, 8), "lengths": np.int32([5, 3])}
    wholly(proto, "DynamicAttention", [feed], within=0.03)
