"""GroupQueryAttention, on TensorRT and on OpenVINO, against ONNX Runtime's kernel."""

import numpy as np
import pytest

import trtsub
from tests.support import (
    assert_same,
    cpu_reasons,
    engine_count,
    kernels,
    model,
    normal,
    random_feed,
    reference,
)

ANGLES = normal(24, 16)
WEIGHTS = {
    "cos": np.cos(ANGLES),
    "sin": np.sin(ANGLES),
    "half_cos": np.cos(ANGLES[:, :8]),
    "half_sin": np.sin(ANGLES[:, :8]),
    "sinks": normal(4),
    "one": [1],
    "axis": 1,
}
INPUTS = {
    "q": "float[B,S,128]",
    "k": "float[B,S,64]",
    "v": "float[B,S,64]",
    "none": "float[B,0,64]",
    "nothing": "float[B,0,64]",
    "qkv": "float[B,S,256]",
    "pk": "float[B,2,P,32]",
    "pv": "float[B,2,P,32]",
    "ids": "int64[B,S]",
    "bias": "float[B,1,S,T]",
}
RANGES = {"B": (1, 1, 3), "S": (1, 2, 6), "P": (0, 4, 10), "T": (1, 6, 16)}
LENGTHS = """
    counts = ReduceSum(mask, one)  less = Sub(counts, one)  last = Cast<to = 6>(less)
    size = Shape(mask)  width = Gather(size, axis)  total = Cast<to = 6>(width)
"""
# New tokens, the cache's size, and each sequence's length.
PROMPTS = [(5, 0, [5, 1, 3]), (1, 0, [1])]
LATER = [(4, 9, [4, 2]), (1, 4, [5, 2, 4]), (3, 4, [7]), (1, 9, [3, 6]), (2, 10, [5])]


def attention(inputs, attrs="", outputs="y, k2, v2", total="T"):
    declared = "".join(f"{INPUTS[n]} {n}, " for n in inputs.split(", ") if n in INPUTS)
    return model(
        f"""({declared}int64[B,{total}] mask) => (float[] {outputs.replace(", ", ", float[] ")}) {{
            {LENGTHS}
            {outputs} = com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2{attrs}>({inputs})
        }}""",
        **WEIGHTS,
    )


def ranges_of(proto):
    dims = {info.name: info.type.tensor_type.shape.dim for info in proto.graph.input}
    return {
        name: [
            [RANGES[d.dim_param][p] if d.dim_param else d.dim_value for d in each] for p in range(3)
        ]
        for name, each in dims.items()
    }


def requests(proto, steps):
    return [
        random_feed(proto, B=len(lengths), S=new, P=capacity, T=max(lengths))
        | {"mask": (np.arange(max(lengths)) < np.c_[lengths]).astype(np.int64)}
        for new, capacity, lengths in steps
    ]


@pytest.fixture(params=["tensorrt", "openvino"])
def check(request, bundle):
    def on_openvino(proto, feeds):
        options = {"backend": "openvino", "require_full": True, "shapes": ranges_of(proto)}
        assert engine_count(trtsub.compile(proto, bundle, **options)) == 1
        with trtsub.load(bundle, fallback="error") as session:
            for feed in feeds:
                assert_same(session.run(None, feed), reference(proto, feed))

    if request.param == "openvino":
        return on_openvino
    wholly = request.getfixturevalue("wholly")
    return lambda proto, feeds: wholly(proto, "GroupQueryAttention", feeds, shapes=ranges_of(proto))


@pytest.mark.parametrize(
    ("inputs", "attrs"),
    [
        ("q, k, v, pk, pv, last, total, cos, sin", ", do_rotary = 1, local_window_size = 2"),
        (
            'qkv, "", "", pk, pv, last, total, half_cos, half_sin, ids, bias',
            ", do_rotary = 1, rotary_interleaved = 1, scale = 0.3, softcap = 1.5, local_window_size = 3",
        ),
        ('q, k, v, pk, pv, last, total, "", "", "", "", sinks', ", causal = 0"),
    ],
    ids=["rotary window", "packed interleaved partial ids bias cap", "sinks both ways"],
)
def test_a_cache_that_grows_or_keeps_its_size(inputs, attrs, check):
    proto = attention(inputs, attrs)
    check(proto, requests(proto, PROMPTS + LATER))


def test_a_layer_that_reads_anothers_cache(check):
    proto = attention("q, none, nothing, pk, pv, last, total, cos, sin", ", do_rotary = 1")
    check(proto, requests(proto, [(3, 3, [3]), (1, 5, [5, 2]), (2, 6, [4])]))


def test_samples_bound_a_total_length_that_is_an_input(wholly):
    proto = model(
        """(float[1,S,256] qkv, float[1,2,P,32] pk, float[1,2,P,32] pv, int32[1] last, int32 total)
        => (float[] y, float[] k, float[] v) {
            y, k, v = com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2>(
                qkv, "", "", pk, pv, last, total) }"""
    )
    feeds = [
        random_feed(proto, S=new, P=capacity)
        | {"last": np.int32([total - 1]), "total": np.array(total, np.int32)}
        for new, capacity, total in [(3, 0, 3), (1, 3, 4), (1, 9, 6)]
    ]
    wholly(proto, "GroupQueryAttention", feeds, samples=feeds)


def test_no_cache(check):
    proto = attention('q, k, v, "", "", last, total', ", smooth_softmax = 1", total="S")
    check(proto, requests(proto, PROMPTS))


@pytest.mark.parametrize(
    ("attrs", "outputs", "reason"),
    [
        (", qk_output = 1", "y, k2, v2, qk", "the qk output"),
        (", sliding_window_cache = 1, local_window_size = 2", "y, k2, v2", "sliding_window_cache"),
    ],
)
def test_what_is_not_covered_says_so(attrs, outputs, reason):
    proto = attention("q, k, v, pk, pv, last, total", attrs, outputs)
    report = trtsub.explain(proto, offload="all", shapes=ranges_of(proto))
    assert f"it does not cover {reason}" in cpu_reasons(report)["y"]


def decoder():
    """Two layers, as ONNX Runtime GenAI's model builder writes them."""
    weights = WEIGHTS | {"words": normal(4, 128), "gamma": 1 + normal(128) / 9}
    text = "x0 = Gather(words, ids)  n0 = SimplifiedLayerNormalization(x0, gamma)"
    for n in range(2):
        packed = np.random.default_rng(n).integers(0, 256, (256, 4, 16), np.uint8)
        weights |= {f"w{n}": packed, f"s{n}": np.full(1024, 0.02, np.float32)}
        weights[f"wo{n}"] = normal(128, 128, seed=n) / 11
        text += f"""
            qkv{n} = com.microsoft.MatMulNBits<K = 128, N = 256, bits = 4, block_size = 32>(n{n}, w{n}, s{n})
            a{n}, k{n}, v{n} = com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2, do_rotary = 1, local_window_size = {(-1, 3)[n]}>(
                qkv{n}, "", "", pk{n}, pv{n}, last, total, cos, sin)
            o{n} = MatMul(a{n}, wo{n})
            n{n + 1}, "", "", x{n + 1} = com.microsoft.SkipSimplifiedLayerNormalization(x{n}, o{n}, gamma)
        """
    caches = ", ".join(f"float[B,2,P,32] {name}" for name in ("pk0", "pv0", "pk1", "pv1"))
    outputs = ", ".join(f"float[] {name}" for name in ("n2", "k0", "v0", "k1", "v1"))
    return model(
        f"(int64[B,S] ids, int64[B,T] mask, {caches}) => ({outputs}) {{ {LENGTHS} {text} }}",
        **weights,
    )


@pytest.mark.parametrize("check", ["openvino"], indirect=True)
def test_a_decoder_is_one_engine(check):
    proto = decoder()
    check(proto, requests(proto, PROMPTS + LATER))


def test_a_decoder_is_one_engine_with_fused_attention_in_fp16(wholly):
    proto = decoder()
    feeds = requests(proto, PROMPTS + LATER)
    report = wholly(proto, feeds=feeds, within=2e-2, shapes=ranges_of(proto), precision="fp16")
    assert kernels(report)["fused_attention"] == 2
