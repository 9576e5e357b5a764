"""A valid node of each op outside ONNX's own domain that has a converter, with all its inputs."""

from dataclasses import dataclass, field

import numpy as np

from tests.support import normal


@dataclass(frozen=True)
class Example:
    # In the schema's order. The first `given` are the request's, and the rest are weights.
    inputs: list
    attributes: dict = field(default_factory=dict)
    outputs: int = 1
    given: int = 1
    # Optional inputs that the plain node leaves out, by position.
    more: dict = field(default_factory=dict)


def steps(*shape, dtype=np.uint8, most=200):
    return np.random.default_rng(shape).integers(0, most, shape).astype(dtype)


def grid(*shape):
    """A quantized tensor, its scale and its zero point."""
    return [steps(*shape), np.float32(0.02), np.uint8(100)]


X, ROW, SQUARE = normal(2, 4, 16), normal(16), normal(16, 16) / 4
OUT = [np.float32(0.05), np.uint8(110)]
MASK = np.int32([[0, 0, 1, 1], [1, 1, 1, 0]])
PAST = normal(2, 2, 3, 8)
ANGLES = np.float32(np.outer(np.arange(16), 0.3 ** np.arange(8)))
TURNS = np.cos(ANGLES), np.sin(ANGLES)
BIAS = normal(2, 2, 4, 4)
SIGNED = [steps(16, 16, dtype=np.int8, most=60), np.float32(0.01), np.int8(0)]
PICTURE = grid(1, 4, 4, 4)
TABLE = normal(4, 4)
ML = "ai.onnx.ml::"
LINEAR = {"coefficients": normal(12).tolist(), "intercepts": [0.1, 0.2, 0.3]}


def _group_query(new, past):
    cache = normal(2, 1, past, 16)
    lengths = [np.int32([past + new - 1] * 2), np.int32(past + new)]
    more = {9: np.int64([np.arange(new) + 2] * 2), 10: normal(2, 2, new, past + new)}
    more |= {11: normal(2), 12: np.float32([1]), 13: np.float32([1]), 14: ROW, 15: ROW}
    return Example(
        [
            normal(2, new, 32),
            normal(2, new, 16),
            normal(2, new, 16, seed=1),
            cache,
            -cache,
            *lengths,
            *TURNS,
        ],
        {"num_heads": 2, "kv_num_heads": 1, "do_rotary": 1},
        outputs=3,
        given=7,
        more=more | {16: np.int32([new, new])},
    )


def _linear_attention(queries, keys, values):
    """With that many heads of each."""
    inputs = [
        normal(2, 3, 4 * count, seed=n) / 2 for n, count in enumerate((queries, keys, values))
    ]
    gates = -abs(normal(2, 3, values)), abs(normal(2, 3, values, seed=1)) / 3
    heads = {"q_num_heads": queries, "kv_num_heads": values}
    return Example([*inputs, normal(2, values, 4, 4), *gates], heads, outputs=2, given=6)


def _quantized_experts(bits, block):
    def layer(rows):
        scales = (normal(4, rows, 32 // block) if block else normal(4, rows)) / 2**bits
        return steps(4, rows, 4 * bits, most=256), abs(scales), normal(4, rows)

    def zeros(rows):
        return steps(4, rows, 2 * bits // 8) if block else steps(4, rows * bits // 8)

    attributes = {"k": 2, "activation_type": "swiglu", "swiglu_fusion": 1}
    return Example(
        [normal(1, 3, 32), normal(3, 4), *layer(64), *layer(32)],
        attributes | {"expert_weight_bits": bits} | ({"block_size": block} if block else {}),
        given=2,
        more={11: zeros(64), 12: zeros(32), 14: abs(normal(3, 4, seed=1))},
    )


MICROSOFT = {
    "Attention": [
        Example(
            [X, normal(16, 48) / 4, normal(48), MASK],
            {"num_heads": 2, "unidirectional": causal},
            more={4: np.stack([PAST, -PAST]), 5: BIAS, 6: np.int32(3)},
        )
        for causal in (0, 1)
    ],
    "BiasGelu": [Example([X, ROW])],
    "DequantizeLinear": [Example(grid(4, 4))],
    "DynamicQuantizeLSTM": [
        Example(
            [X, steps(1, 16, 16, most=60), steps(1, 4, 16, most=60), normal(1, 32), *[None] * 4]
            + [np.float32([0.01]), np.uint8([30])] * 2,
            {"hidden_size": 4},
            outputs=3,
            more={
                4: np.int32([2, 1, 2, 2]),
                5: normal(1, 4, 4),
                6: normal(1, 4, 4),
                7: normal(1, 12),
            },
        )
    ],
    "DynamicQuantizeMatMul": [Example([X, *SIGNED, ROW])],
    "EmbedLayerNormalization": [
        Example(
            [MASK + 1, MASK, SQUARE, -SQUARE, SQUARE[:2], ROW, -ROW, MASK[:, ::-1].copy()],
            outputs=2,
            given=2,
            more={8: MASK * 3},
        )
    ],
    "FastGelu": [Example([X, ROW])],
    "FusedConv": [
        Example(
            [normal(1, 4, 4, 4), normal(4, 4, 1, 1), normal(4), normal(1, 4, 4, 4, seed=1)],
            {"activation": "LeakyRelu", "activation_params": [0.3]},
        )
    ],
    "FusedGemm": [
        Example(
            [-SQUARE, SQUARE, ROW],
            {"activation": "HardSigmoid", "activation_alpha": 0.3, "activation_beta": 0.4},
        )
    ],
    "FusedMatMul": [Example([normal(4, 4, 4), normal(4, 4, 4, seed=1)], given=2)],
    "GatedAdd": [Example([X, X * X, X[..., :1]], given=3, more={3: normal(1, 1)})],
    "GatedRMSNorm": [Example([X, ROW[:8], X * X], given=3)],
    "GatherBlockQuantized": [
        Example(
            [steps(8, 16), np.int64([1, 7]), normal(8, 2), steps(8, 1)], {"block_size": 16}, given=0
        )
    ],
    "Gelu": [Example([X])],
    "GroupQueryAttention": [_group_query(4, 0), _group_query(1, 3)],
    "CausalConvWithState": [
        Example([normal(2, 4, 4), normal(4, 1, 3), normal(4), normal(2, 4, 2)], outputs=2),
        Example([normal(2, 4, 4), normal(4, 1, 3)], {"activation": "silu"}, outputs=2),
        Example([normal(2, 4, 4), normal(4, 1, 5), None, normal(2, 4, 4)], outputs=2),
    ],
    "MoE": [
        Example(
            [
                X[:, :count],
                normal(2 * count, 8),
                normal(8, rows, 16),
                normal(8, rows),
                normal(8, 16, 8),
                normal(8, 16),
            ],
            {"k": 2, "activation_type": kind, "swiglu_fusion": int(kind == "swiglu")},
            given=2,
            more={6: normal(8, rows, 16, seed=1)},
        )
        for kind, rows, count in (("swiglu", 16, 1), ("silu", 8, 4), ("gelu", 8, 1))
    ],
    "QMoE": [_quantized_experts(4, 0), _quantized_experts(4, 16), _quantized_experts(8, 16)],
    "LinearAttention": [
        _linear_attention(*heads) for heads in ((2, 2, 2), (4, 2, 2), (2, 2, 4), (2, 4, 4))
    ],
    "LinearAttentionGate": [Example([X, ROW, -abs(ROW), X * X], outputs=2)],
    "MRotaryEmbedding": [
        Example([x, steps(3, 2, 4, dtype=np.int64, most=16), *TURNS], sections, given=2)
        for sections in [{"mrope_section": [3, 3, 2], "num_heads": 2}]
        for x in (normal(2, 4, 32), normal(2, 2, 4, 16))
    ],
    "MatMulBnb4": [
        Example(
            [X, steps(128, most=256), ROW], {"K": 16, "N": 16, "block_size": 16, "quant_type": 1}
        )
    ],
    "MatMulIntegerToFloat": [
        Example(
            [
                steps(4, 16),
                SIGNED[0],
                np.float32([0.1]),
                np.float32([0.2]),
                np.uint8([9]),
                np.int8([2]),
                ROW,
            ]
        )
    ],
    "MatMulNBits": [
        Example(
            [X, steps(8, 1, 8), normal(8, 1), steps(8, 1)],
            {"K": 16, "N": 8, "block_size": 16, "bits": 4},
            more={4: np.zeros(16, np.int32), 5: normal(8)},
        )
    ],
    "MultiHeadAttention": [
        Example(
            [X, -X, X * X, normal(48), MASK],
            {"num_heads": 2, "unidirectional": 1},
            given=3,
            more={5: BIAS, 8: np.int32(3), 9: np.zeros((2, 1, 4), np.int32)},
        ),
        Example([X, -X, X * X, None, None, None, PAST, -PAST], {"num_heads": 2}, 3, given=3),
        Example([X, -X, X * X, None, None, None, PAST, -PAST], {"num_heads": 2}, 1, given=3),
    ],
    "QGemm": [Example([*grid(16, 16), *SIGNED, steps(16, dtype=np.int32), *OUT])],
    "QLinearAdd": [Example([*grid(4, 4), *grid(4), *OUT])],
    "QLinearAveragePool": [
        Example([*PICTURE, *OUT], {"kernel_shape": [3, 3], "pads": [1, 1, 1, 1]})
    ],
    "QLinearConcat": [Example([*OUT, *grid(4, 4), *grid(4, 4)], {"axis": 1}, given=3)],
    "QLinearConv": [
        Example(
            [
                *PICTURE,
                steps(4, 4, 1, 1, dtype=np.int8, most=60),
                *SIGNED[1:],
                *OUT,
                np.int32([1, 900, 3, 4]),
            ]
        )
    ],
    "QLinearGlobalAveragePool": [Example([*PICTURE, *OUT])],
    "QLinearLeakyRelu": [Example([*PICTURE, *OUT])],
    "QLinearMul": [Example([*grid(4, 4), *grid(4), *OUT])],
    "QLinearSigmoid": [Example([*PICTURE, np.float32(1 / 256), np.uint8(0)])],
    "QLinearSoftmax": [Example([*PICTURE, np.float32(1 / 256), np.uint8(0)], {"opset": 13})],
    "QuantizeLinear": [Example([X, *OUT])],
    "QuickGelu": [Example([X])],
    "RotaryEmbedding": [
        Example([normal(2, 4, 32), np.int64(MASK + 2), np.cos(ANGLES), np.sin(ANGLES)], given=2)
    ],
    "SkipLayerNormalization": [Example([X, X * X, ROW, -ROW, ROW * ROW], given=2)],
    "SkipSimplifiedLayerNormalization": [Example([X, X * X, ROW, -ROW], given=2)],
    "TransposeMatMul": [Example([-SQUARE, SQUARE], given=2)],
}
EXAMPLES = {f"com.microsoft::{op}": each for op, each in MICROSOFT.items()} | {
    "SimplifiedLayerNormalization": [Example([X, ROW])],
    f"{ML}ArrayFeatureExtractor": [Example([TABLE, np.int64([3, 0])], given=2)],
    f"{ML}Binarizer": [Example([TABLE])],
    f"{ML}FeatureVectorizer": [Example([TABLE, -TABLE], {"inputdimensions": [4, 4]}, given=2)],
    f"{ML}Imputer": [Example([np.round(TABLE)], {"imputed_value_floats": [7.0]})],
    f"{ML}LabelEncoder": [
        Example([np.int64([1, 2, 5])], {"keys_int64s": [1, 2], "values_floats": [0.5, 3.0]})
    ],
    f"{ML}LinearClassifier": [Example([TABLE], LINEAR | {"classlabels_ints": [4, 5, 6]}, 2)],
    f"{ML}LinearRegressor": [Example([TABLE], LINEAR | {"targets": 3})],
    f"{ML}Normalizer": [Example([TABLE])],
    f"{ML}OneHotEncoder": [Example([np.int64([1, 2, 5])], {"cats_int64s": [1, 2, 5]})],
    f"{ML}SVMRegressor": [
        Example(
            [TABLE],
            {"coefficients": [0.5, -1.0, 2.0], "rho": [0.1], "n_supports": 3}
            | {"support_vectors": normal(12).tolist(), "kernel_params": [0.2, 0.5, 2.0]},
        )
    ],
    f"{ML}Scaler": [Example([TABLE], {"offset": [0.5], "scale": [2.0]})],
}
