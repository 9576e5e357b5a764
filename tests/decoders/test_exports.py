"""The forms that onnxruntime-genai's builder writes keep their cache in place."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import trtsub
from tests.decoders.models import VOCABULARY, PlainLoop, group_query, tokens
from tests.support import IS_RECENT_ONNX_RUNTIME, assert_same, normal, reference, runs

pytestmark = pytest.mark.skipif(not IS_RECENT_ONNX_RUNTIME, reason="ONNX Runtime lacks these ops")


def before_attention(proto, text, **weights):
    """Puts nodes before the GroupQueryAttention, and returns that."""
    nodes = list(proto.graph.node)
    added = onnx.parser.parse_graph(f"g () => () {{ {text} }}").node
    proto.graph.ClearField("node")
    proto.graph.node.extend([*nodes[:-2], *added, *nodes[-2:]])
    proto.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(e), n) for n, e in weights.items()
    )
    return proto.graph.node[-2]


def assert_in_place(decoders, proto, original=None):
    """Two sequences step alone and together, as ONNX Runtime steps `original`."""
    original = original or proto
    with decoders.load(proto, 2, offload="all") as session:
        sequences, plains = (
            [session.sequence() for _ in range(2)],
            [PlainLoop(original) for _ in range(2)],
        )
        for counts in (3, 9), (1, 1), (1, 1), (4, 1), (1, 1):
            feeds = [{"input_ids": tokens(1, count, n)} for n, count in enumerate(counts)]
            answers = session.run_batch(sequences, ["logits"], feeds)
            for got, plain, feed in zip(answers, plains, feeds, strict=True):
                assert_same(got, [plain.run(plain.feed(feed["input_ids"]))], 1e-3)
    assert decoders.cache and runs(session) == {"engine_0": (7, 0)}
    assert trtsub.verify(decoders.bundle).ok


def test_an_if_that_chooses_the_rotary_tables_by_each_sequences_length(decoders):
    proto = group_query()
    attention = before_attention(
        proto,
        """is_long = Greater(length, limit)  cosines, sines = If(is_long) <
            then_branch = a () => (float[80,8] c1, float[80,8] s1) { c1 = Identity(sin)  s1 = Identity(cos) },
            else_branch = b () => (float[80,8] c2, float[80,8] s2) { c2 = Identity(cos)  s2 = Identity(sin) }>""",
        limit=10,
    )
    attention.input[7:9] = "cosines", "sines"
    assert_in_place(decoders, proto)


def test_a_cache_that_holds_only_a_window(decoders):
    window = ", local_window_size = 4"
    assert_in_place(
        decoders, group_query(f"{window}, sliding_window_cache = 1"), group_query(window)
    )


def test_norms_of_queries_and_keys_inside_the_attention(decoders):
    proto, original, gains = (
        group_query(),
        group_query(),
        {"gq": 1 + normal(16) / 4, "gk": normal(16)},
    )
    before_attention(proto, "", **gains).input.extend([*[""] * 5, "gq", "gk"])
    lines = (
        f"""{e}4 = Reshape({e}, by{count})  {e}_flat = Shape({e})
        {e}_normal = SimplifiedLayerNormalization<epsilon = 1e-6>({e}4, g{e})
        {e}3 = Reshape({e}_normal, {e}_flat)"""
        for e, count in (("q", 4), ("k", 2))
    )
    before_attention(original, " ".join(lines), **gains).input[:2] = "q3", "k3"
    assert_in_place(decoders, proto, original)


def test_a_mixture_of_experts(decoders):
    proto = group_query()
    attention = before_attention(
        proto,
        """routed = MatMul(q, router)  scores = Reshape(routed, by_token)
        mixed = com.microsoft.MoE<k = 2, activation_type = "swiglu", swiglu_fusion = 1>(q, scores, fc1, , fc2)""",
        router=normal(64, 8),
        by_token=[-1, 8],
        fc1=normal(8, 32, 64) / 8,
        fc2=normal(8, 64, 16) / 4,
    )
    attention.input[0] = "mixed"
    assert_in_place(decoders, proto)


def with_a_convolution():
    proto = group_query()
    attention = before_attention(
        proto,
        """along = Transpose<perm = [0, 2, 1]>(q)
        smooth, present_conv = com.microsoft.CausalConvWithState(along, kernel, , past_conv)
        back = Transpose<perm = [0, 2, 1]>(smooth)""",
        kernel=normal(64, 1, 3),
    )
    attention.input[0] = "back"
    for ports, name in (proto.graph.input, "past_conv"), (proto.graph.output, "present_conv"):
        ports.append(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", 64, 2]))
    return proto


@pytest.mark.parametrize("decoders", ["tensorrt-rtx"], indirect=True)
@pytest.mark.parametrize("has_sinks", [False, True])
def test_fp16_keeps_a_batch_in_place(decoders, has_sinks):
    """A strict tolerance raises the layers around attention."""
    proto = group_query(sinks=True) if has_sinks else with_a_convolution()
    decoders.load(proto, 2, precision="fp16", tolerance=2e-3 if has_sinks else None).close()
    assert decoders.cache


def test_a_convolution_over_a_carried_state(decoders):
    proto = with_a_convolution()
    ids, plain = tokens(1, 7), PlainLoop(proto)
    (expected, *_) = reference(
        proto, plain.feed(ids) | plain.cache | {"past_conv": np.zeros((1, 64, 2), "f")}
    )
    with decoders.load(proto) as session, session.sequence() as steps:
        got = [
            steps.run(["logits"], {"input_ids": ids[:, a:b]})[0]
            for a, b in ((0, 4), (4, 5), (5, 7))
        ]
    assert_same([np.concatenate(got, 1)], [expected], 1e-3)
    assert expected.shape == (1, 7, VOCABULARY) and decoders.cache
    assert runs(session) == {"engine_0": (3, 0)}


@pytest.mark.parametrize("has_positions", [False, True])
def test_a_mask_that_gives_a_negative_index_raises(has_positions, decoders):
    """A row of padding has no last key. Positions counted from a mask start at -1 in padding."""
    proto, mask = group_query(), [0, 0, 0]
    if has_positions:
        counting = "sums = CumSum(attention_mask, i1)  all = Sub(sums, i1)  ids = Shape(input_ids)"
        counting += "  new = Gather(ids, l1)  back = Neg(new)  at = Slice(all, back, end, l1)"
        before_attention(proto, counting, end=[2**62]).input.append("at")
        mask = [0, 1, 1]
    plain = PlainLoop(proto)
    feed = plain.cache | plain.feed(tokens(1, 3))
    with decoders.load(proto, fallback="silent", offload="all") as session:
        with pytest.raises(trtsub.RequestError):
            session.run(None, feed | {"attention_mask": np.array([mask])})
        assert_same(session.run(None, feed), reference(proto, feed), 1e-3)
    assert decoders.cache and runs(session)["engine_0"][0] == 1
