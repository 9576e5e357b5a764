"""Each test holds the numbers, the real build, and that nothing stays on the CPU."""

import itertools

import numpy as np
import pytest

import trtsub
from tests.support import cpu_reasons, model, normal, random_feed

WEIGHTS = {
    "gamma": normal(8),
    "beta": normal(8, seed=1),
    "bias": normal(8, seed=2),
    "qkv": normal(8, 24) / 3,
    "qkv_bias": normal(24),
    "words": normal(9, 8),
    "places": normal(16, 8),
    "kinds": normal(4, 8),
    "kernel": normal(2, 2, 3, 3),
    "two": normal(2),
    "square": normal(8, 8),
    "cos": np.cos(normal(16, 2)),
    "sin": np.sin(normal(16, 2)),
}
RANGES = {"B": (1, 2, 3), "S": (1, 4, 8), "P": (1, 3, 6), "T": (2, 7, 14)}
SIZES = {"B": 2, "S": 5, "P": 3, "T": 8}


def fused(inputs, outputs, body):
    return model(
        f"({inputs}) => ({', '.join(f'{kind}[] {name}' for kind, name in outputs)}) {{ {body} }}",
        **WEIGHTS,
    )


def floats(*names):
    return [("float", name) for name in names]


def ranges_of(proto):
    return {
        info.name: [
            [
                RANGES[d.dim_param][p] if d.dim_param else d.dim_value
                for d in info.type.tensor_type.shape.dim
            ]
            for p in range(3)
        ]
        for info in proto.graph.input
    }


@pytest.fixture
def check(wholly):
    def run(proto, converter, **given):
        feeds = [random_feed(proto, seed, **SIZES) | given for seed in range(2)]
        wholly(proto, converter, feeds, shapes=ranges_of(proto))

    return run


@pytest.mark.parametrize(
    "call",
    [
        "Gelu(x)",
        "BiasGelu(x, bias)",
        "FastGelu(x)",
        "FastGelu(x, bias)",
        "QuickGelu<alpha = 1.3>(x)",
    ],
)
def test_gelu(call, check):
    check(fused("float[B,S,8] x", floats("y"), f"y = com.microsoft.{call}"), "GeluFamily")


@pytest.mark.parametrize(
    "attrs",
    [
        'activation = "Relu"',
        'activation = "Clip", activation_params = [0.0, 0.7]',
        'activation = "HardSigmoid", activation_params = [0.3, 0.4]',
        'activation = "LeakyRelu", activation_params = [0.2]',
    ],
)
def test_fused_conv(attrs, check):
    body = f"y = com.microsoft.FusedConv<pads = [1,1,1,1], {attrs}>(x, kernel, two, x)"
    check(fused("float[B,2,4,4] x", floats("y"), body), "FusedLayers")


def test_fused_gemm(check):
    body = 'y = com.microsoft.FusedGemm<transB = 1, activation = "LeakyRelu", activation_alpha = 0.3>(x, square, bias)'
    check(fused("float[B,8] x", floats("y"), body), "FusedLayers")


@pytest.mark.parametrize("flags", list(itertools.product((0, 1), repeat=4))[::3])
def test_fused_matmul(flags, check):
    attrs = "transA = {}, transB = {}, transBatchA = {}, transBatchB = {}".format(*flags)
    body = f"y = com.microsoft.FusedMatMul<alpha = 0.5, {attrs}>(a, b)"
    check(fused("float[3,3,3] a, float[3,3,3] b", floats("y"), body), "FusedMatMul")


@pytest.mark.parametrize(
    ("body", "outputs", "converter"),
    [
        ("y = SimplifiedLayerNormalization<epsilon = 0.01>(x, gamma)", "y", "RmsNorm"),
        ("y = com.microsoft.SkipLayerNormalization(x, s, gamma)", "y", "SkipLayerNorm"),
        (
            'y, "", "", t = com.microsoft.SkipLayerNormalization<epsilon = 0.1>(x, s, gamma, beta, bias)',
            "yt",
            "SkipLayerNorm",
        ),
        (
            'y, "", "", t = com.microsoft.SkipSimplifiedLayerNormalization(x, s, gamma, bias)',
            "yt",
            "SkipLayerNorm",
        ),
    ],
)
def test_norms(body, outputs, converter, check):
    check(fused("float[B,S,8] x, float[B,S,8] s", floats(*outputs), body), converter)


@pytest.mark.parametrize(
    "inputs",
    [
        'ids, "", words, places, "", gamma, beta',
        "ids, other, words, places, kinds, gamma, beta, mask",
        "ids, other, words, places, kinds, gamma, beta, mask, other",
    ],
)
def test_embedding(inputs, check):
    body = f"y, count, total = com.microsoft.EmbedLayerNormalization({inputs})"
    proto = fused(
        "int32[B,S] ids, int32[B,S] other, int32[B,S] mask",
        [("float", "y"), ("int32", "count"), ("float", "total")],
        body,
    )
    check(proto, "EmbedLayerNorm", mask=np.int32([[1, 1, 1, 0, 0], [1] * 5]))


@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize("mask", ["", "int32[B]", "int32[B,S]", "int32[B,S,S]"])
def test_attention(mask, causal, check):
    body = f"y = com.microsoft.Attention<num_heads = 2, unidirectional = {causal}>(x, qkv, qkv_bias{', mask' * bool(mask)})"
    proto = fused("float[B,S,8] x" + f", {mask} mask" * bool(mask), floats("y"), body)
    shape = [2, 5, 5][: mask.count(",") + 1]
    kept = (
        np.int32([3, 5])
        if len(shape) == 1
        else np.int32((normal(*shape) > 0) | (np.arange(5) == 0))
    )
    check(proto, "Attention", **({"mask": kept} if mask else {}))


def test_attention_with_a_cache_a_bias_and_uneven_widths(check):
    body = 'y, present = com.microsoft.Attention<num_heads = 2, unidirectional = 1, scale = 0.3>(x, qkv, qkv_bias, "", past)'
    check(fused("float[B,S,8] x, float[2,B,2,P,4] past", floats("y", "present"), body), "Attention")
    body = 'y = com.microsoft.Attention<num_heads = 2, qkv_hidden_sizes = [6,6,12]>(x, qkv, qkv_bias, "", "", extra)'
    check(fused("float[B,S,8] x, float[B,2,S,S] extra", floats("y"), body), "Attention")


@pytest.mark.parametrize(
    ("inputs", "call", "outputs"),
    [
        ("float[B,P,8] k, float[B,P,8] v", "<num_heads = 2>(q, k, v, qkv_bias)", "y"),
        ("float[B,T,8] k", "<num_heads = 2, unidirectional = 1>(q, k, k)", "y"),
        ("float[B,2,P,4] k, float[B,2,P,4] v", "<num_heads = 2, scale = 0.2>(q, k, v)", "y"),
        (
            "float[B,P,8] k, int32[B,P] mask, float[1,2,S,P] e",
            '<num_heads = 2, mask_filter_value = -50.0>(q, k, k, "", mask, e)',
            "y",
        ),
        (
            "float[B,2,P,4] k, float[B,2,P,4] v",
            '<num_heads = 2, unidirectional = 1>(q, q, q, "", "", "", k, v)',
            "yab",
        ),
    ],
)
def test_multi_head_attention(inputs, call, outputs, check):
    body = f"{', '.join(outputs)} = com.microsoft.MultiHeadAttention{call}"
    check(fused(f"float[B,S,8] q, {inputs}", floats(*outputs), body), "MultiHeadAttention")


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize(
    ("inputs", "attrs"),
    [
        ("float[B,S,8] x, int64[B,S] at", ""),
        ("float[B,2,S,4] x, int64[1] at", ""),
        ("float[B,S,12] x, int64[B,S] at", ", num_heads = 2, rotary_embedding_dim = 4"),
    ],
)
def test_rotary_embedding(inputs, attrs, interleaved, check):
    body = f"y = com.microsoft.RotaryEmbedding<interleaved = {interleaved}{attrs}>(x, at, cos, sin)"
    check(fused(inputs, floats("y"), body), "RotaryEmbedding")


def test_a_variant_that_is_not_covered_is_declined_with_the_reason():
    body = "y = com.microsoft.Attention<num_heads = 2, do_rotary = 1>(x, qkv, qkv_bias)"
    report = trtsub.explain(fused("float[1,4,8] x", floats("y"), body))
    assert "Attention declines it: it does not cover do_rotary" in cpu_reasons(report)["y"]
