import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import model, normal, random_feed, source_ops


@pytest.mark.parametrize(
    ("signature", "body"),
    [
        (
            "(float[2,4] x) => (float[] y, float[] m, float[] r)",
            "y, m, r = LayerNormalization(x, gamma)",
        ),
        ("(float[3,4] x, int64[3] t) => (float y)", "y = SoftmaxCrossEntropyLoss(x, t, gamma)"),
        (
            "(float[3,4] x, int64[3] t) => (float[3] y)",
            'y = NegativeLogLikelihoodLoss<reduction = "none">(x, t)',
        ),
        ("(float[1,2,3,4] x) => (float[] y)", "y = Attention<softcap = 2.0>(x, x, x)"),
    ],
)
def test_functions_are_expanded(signature, body, wholly):
    wholly(model(f"{signature} {{ {body} }}", opset=23, gamma=np.abs(normal(4))), "ExpandFunction")


def test_a_function_that_builds_is_left_alone(wholly, bundle):
    wholly(model("(float[2,4] x) => (float[2,4] y) { y = LayerNormalization(x, g) }", g=normal(4)))
    assert source_ops(bundle) == ["LayerNormalization"]


def pair(low, high):
    return st.lists(st.integers(low, high), min_size=2, max_size=2)


@settings(max_examples=16)
@given(
    st.sampled_from(["MaxPool<", "AveragePool<", "AveragePool<count_include_pad = 1, "]),
    pair(2, 3),
    pair(2, 3),
    pair(1, 3),
    pair(0, 1),
    st.integers(0, 1),
)
def test_dilated_pools(wholly, op, kernel, dilations, strides, pads, ceil):
    attrs = f"kernel_shape = {kernel}, dilations = {dilations}, strides = {strides}, pads = {pads * 2}, ceil_mode = {ceil}"
    wholly(
        model(f"(float[1,2,9,10] x) => (float[] y) {{ y = {op}{attrs}>(x) }}", opset=19),
        "DilatedPool",
    )


def test_a_dilated_pool_of_any_length(wholly):
    proto = model(
        "(float[1,2,T] x) => (float[] y) { y = MaxPool<kernel_shape = [3], dilations = [2], strides = [2]>(x) }"
    )
    wholly(
        proto,
        "DilatedPool",
        [random_feed(proto, T=n) for n in (5, 12)],
        shapes={"x": ((1, 2, 5), (1, 2, 9), (1, 2, 20))},
    )


@pytest.mark.parametrize(
    "body",
    [
        "e = SequenceEmpty()  a = SequenceInsert(e, x)  n = Neg(x)  b = SequenceInsert(a, n, zero)  y = ConcatFromSequence<axis = 1>(b)",
        "n = Neg(x)  a = SequenceConstruct(x, n, x)  b = SequenceErase(a)  y = ConcatFromSequence<axis = -1, new_axis = 1>(b)",
        "a = SplitToSequence<axis = 1, keepdims = 0>(x)  y = SequenceAt(a, last)",
        "a = SplitToSequence<axis = 1>(x, two)  y = SequenceAt(a, last)",
        "a = SplitToSequence<axis = 1>(x, sizes)  p = SequenceAt(a, zero)  n = SequenceLength(a)  f = Cast<to = 1>(n)  y = Mul(p, f)",
    ],
)
def test_sequences_of_fixed_length(body, wholly):
    wholly(
        model(f"(float[2,5] x) => (float[] y) {{ {body} }}", zero=0, last=-1, two=2, sizes=[1, 4]),
        "FixedSequence",
    )


@pytest.mark.parametrize(
    "body",
    [
        "a = Transpose(x)  b = Unsqueeze(a, first)  c = Concat<axis = 0>(b, b)  y = Cast<to = 1>(c)",
        "a = Pad(x, pads)  b, c = Split<num_outputs = 2>(a)  n = Cast<to = 7>(c)  y = Cast<to = 1>(n)",
        "n = Cast<to = 6>(x)  m = Mul(n, minus_three)  wrapped = Cast<to = 2>(m)  y = Cast<to = 1>(wrapped)",
        "f = Cast<to = 1>(x)  h = Sqrt(f)  whole = Cast<to = 2>(h)  t = Transpose(whole)  y = Cast<to = 1>(t)",
    ],
)
def test_uint8_inside_an_engine(body, wholly):
    proto = model(
        f"(uint8[2,3] x) => (float[] y) {{ {body} }}",
        first=[0],
        pads=[1, 0, 1, 2],
        minus_three=np.int32(-3),
    )
    wholly(proto, "Uint8Cast")


def test_uint8_in_and_out(wholly):
    wholly(
        model(
            "(uint8[2,3] x) => (uint8[3,2] t, uint8[1,6] y) { t = Transpose(x)  y = Flatten<axis = 0>(t) }"
        ),
        "ByteMovement",
    )


def test_a_cast_to_uint8_truncates(wholly):
    proto = model(
        "(float[3] x) => (uint8[3] u, float[3] y) { u = Cast<to = 2>(x)  y = Cast<to = 1>(u) }"
    )
    wholly(proto, "Uint8Cast", [{"x": np.float32([-0.5, 0.9, 254.7])}])
