"""What a parser would misread is respelled or refused. No engine check is there to step in."""

import numpy as np
import pytest

import trtsub
from tests.support import (
    IS_RECENT_ONNX_RUNTIME,
    cpu_reasons,
    layout,
    model,
    normal,
    random_feed,
    segments,
)
from trtsub.backend_rules.tensorrt.converters import StableLogSumExp
from trtsub.backend_rules.tensorrt.tellers import MisreadingTeller


def converters(report):
    """Those of a model that is one engine."""
    (engine,) = segments(report)
    assert engine["kind"] == "engine", cpu_reasons(report)
    return {name for node in engine["nodes"] for name in node["converters"]}


def test_a_loop_without_a_condition(answered):
    proto = model(
        """(float[2] x) => (float[2] y) {
            y = Loop<body = b (int64 i, bool go, float[2] v) => (bool on, float[2] w) { on = Identity(go)  w = Add(v, x) }>(turns, "", x) }""",
        turns=3,
    )
    assert converters(answered(proto)) == {"LoopCondition"}


@pytest.mark.parametrize(
    ("node", "by"),
    [
        ("Trilu(x)", {"UpperTriangle"}),
        ("Trilu(x, k)", {"UpperTriangle"}),
        ("Trilu<upper = 1>(x, k)", set()),
        ("Trilu<upper = 0>(x)", set()),
    ],
)
def test_a_triangle_is_the_upper_one_by_default(node, by, answered):
    proto = model(f"(float[2,3,4] x) => (float[2,3,4] y) {{ y = {node} }}", k=1)
    assert converters(answered(proto)) == by


@pytest.mark.parametrize("opset", [11, 13])
@pytest.mark.parametrize("axis", ["", "<axis = 0>", "<axis = -2>"])
def test_log_softmax_does_not_underflow(axis, opset, answered):
    proto = model(f"(float[2,3,4] x) => (float[2,3,4] y) {{ y = LogSoftmax{axis}(x) }}", opset)
    feeds = [{"x": normal(2, 3, 4) * scale} for scale in (1, 200)]
    assert converters(answered(proto, feeds)) == {"StableLogSoftmax"}


@pytest.mark.parametrize(
    ("node", "shape", "opset"),
    [
        ("ReduceLogSumExp(x, axes)", "[2,1,4]", 18),
        ("ReduceLogSumExp<keepdims = 0>(x, axes)", "[2,4]", 18),
        ("ReduceLogSumExp<keepdims = 0>(x)", "", 18),
        ("ReduceLogSumExp<axes = [0, -1], keepdims = 0>(x)", "[3]", 13),
    ],
)
def test_log_sum_exp_does_not_overflow(node, shape, opset, answered):
    proto = model(f"(float[2,3,4] x) => (float{shape} y) {{ y = {node} }}", opset, axes=[1])
    masked = normal(2, 3, 4)
    masked[0, :, 0] = -np.inf
    feeds = [{"x": normal(2, 3, 4)}, {"x": normal(2, 3, 4) * 200}, {"x": masked}]
    # Only standard TensorRT needs it, and that builds only on a GPU.
    report = answered(proto, feeds, converters=[StableLogSumExp()])
    assert converters(report) == {"StableLogSumExp"}


ROWS = {"x": ((2, 3), (3, 3), (5, 3))}


@pytest.mark.parametrize(
    ("node", "indices", "shape"),
    [
        ("Gather(x, i)", [-1, 0, -2], "3,3"),
        ("GatherElements(x, i)", [[-1, 0, -2]], "1,3"),
        ("GatherND(x, i)", [[-1, -3], [0, 2], [-2, 1]], "3"),
        ("ScatterElements(x, i, row)", [[-1, 0, -2]], "N,3"),
        ("ScatterND(x, i, row)", [[-1]], "N,3"),
    ],
)
@pytest.mark.parametrize("is_constant", [False, True])
def test_a_negative_index_on_a_dynamic_axis(node, indices, shape, is_constant, answered):
    given = {"i": np.array(indices)}
    declared = "" if is_constant else f", int64{list(given['i'].shape)} i"
    proto = model(
        f"(float[N,3] x{declared}) => (float[{shape}] y) {{ y = {node} }}",
        row=normal(1, 3),
        **given if is_constant else {},
    )
    feeds = [{"x": normal(rows, 3)} | ({} if is_constant else given) for rows in (2, 5)]
    assert converters(answered(proto, feeds, shapes=ROWS)) == {"WrappedIndices"}


def test_a_negative_index_of_one_hot(answered):
    proto = model(
        "(int64[4] i) => (float[4,3] y) { y = OneHot(i, depth, values) }",
        depth=3,
        values=np.float32([0, 1]),
    )
    assert converters(answered(proto, [{"i": np.array([-1, 0, -3, 2])}])) == {"WrappedIndices"}


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Gather<axis = 1>(x, last)",
        "y = Gather(x, first)",
        "i = ArgMax(x)  y = GatherElements(x, i)",
    ],
    ids=["a fixed axis", "a constant", "an ArgMax"],
)
def test_an_index_that_needs_no_wrapping_is_left_alone(nodes, answered):
    proto = model(f"(float[N,3] x) => (float[A,B] y) {{ {nodes} }}", first=[0], last=[-1])
    assert converters(answered(proto, [random_feed(proto, N=4)], shapes=ROWS)) == set()


WEIGHTS = {
    "low": np.float32(-0.5),
    "high": np.float32(0.5),
    "third": np.float32(0.3),
    "pair": np.float32([2, 3]),
    "cropping": [0, 0, 0, -1, 0, 0, 0, 2],
    "widening": [0, 0, 0, 1, 0, 0, 0, 2],
    "axes": [1],
    "kernel": normal(2, 2, 1, 1),
    "w": normal(1, 8, 3),
    "r": normal(1, 8, 2),
    "turns": 3,
    "yes": True,
    "most": [3],
}
IMAGE, SEQUENCE = "float[1,2,4,4] x", "float[2,2,3] x"
HEADS = "float[1,2,3,4] q, float[1,2,3,4] k, float[1,2,3,4] v"
BODY = (
    "body = b (int64 i, bool go, float[2,2,3] v) => (bool on, float[2,2,3] next, float[2,2,3] row)"
)
STEP = "next = Add(v, x)  row = Neg(next)"


def one_node(inputs, node, opset, output="float[]"):
    return model(f"({inputs}) => ({output} y) {{ [it] {node} }}", opset, **WEIGHTS)


@pytest.mark.parametrize(
    ("inputs", "misread", "fine", "opset", "reason"),
    [
        (
            IMAGE,
            "y = LpPool<p = 1, kernel_shape = [2, 2]>(x)",
            "y = LpPool<kernel_shape = [2, 2]>(x)",
            18,
            "odd p",
        ),
        (IMAGE, "y = GlobalLpPool<p = 3>(x)", "y = GlobalLpPool<p = 2>(x)", 18, "odd p"),
        (
            SEQUENCE,
            "y = LSTM<hidden_size = 2, clip = 0.3>(x, w, r)",
            "y = LSTM<hidden_size = 2>(x, w, r)",
            18,
            "clips its cell",
        ),
        (IMAGE, "y = Mod<fmod = 1>(x, third)", "y = Mod<fmod = 1>(x, high)", 18, "quotient"),
        (
            IMAGE,
            'y = Pad<mode = "wrap">(x, cropping)',
            'y = Pad<mode = "wrap">(x, widening)',
            19,
            "wraps before it crops",
        ),
        (
            IMAGE,
            'y = ConvTranspose<strides = [2, 2], auto_pad = "SAME_UPPER">(x, kernel)',
            "y = ConvTranspose<strides = [2, 2]>(x, kernel)",
            18,
            "places the pads",
        ),
        (
            SEQUENCE,
            f"z, y = Loop<{BODY} {{ zero = Sub(i, i)  on = Equal(i, zero)  {STEP} }}>(turns, yes, x)",
            f"z, y = Loop<{BODY} {{ on = Identity(go)  {STEP} }}>(turns, yes, x)",
            18,
            "stacks an iteration for each count",
        ),
    ],
    ids=["LpPool", "GlobalLpPool", "LSTM", "Mod", "Pad", "ConvTranspose", "Loop"],
)
def test_only_the_misread_form_of_an_op_is_refused(inputs, misread, fine, opset, reason, answered):
    assert reason in cpu_reasons(answered(one_node(inputs, misread, opset)))["it"]
    assert converters(answered(one_node(inputs, fine, opset))) == set()


@pytest.mark.parametrize(
    ("inputs", "node", "opset"),
    [
        (IMAGE, "y = Clip(x, high, low)", 18),
        (IMAGE, "y = GroupNormalization<num_groups = 1>(x, pair, pair)", 21),
        (IMAGE, "y = ReduceL1<noop_with_empty_axes = 1>(x)", 18),
        (IMAGE, "y = ReduceL2<noop_with_empty_axes = 1>(x)", 18),
        (IMAGE, "y = ReduceLogSum<noop_with_empty_axes = 1>(x)", 18),
        (IMAGE, "y = ReduceSumSquare<noop_with_empty_axes = 1>(x)", 18),
        (f"{HEADS}, int64[1] n", 'y = Attention(q, k, v, "", "", "", n)', 24),
        (HEADS, "y = Attention<left_window_size = 1>(q, k, v)", 25),
        (IMAGE, 'y = SpaceToDepth<blocksize = 2, mode = "CRD">(x)', 28),
    ],
)
def test_a_misread_op_that_has_another_spelling_stays_in_its_engine(inputs, node, opset, answered):
    if opset > 24 and not IS_RECENT_ONNX_RUNTIME:
        pytest.skip("this ONNX Runtime cannot give the reference")
    assert converters(answered(one_node(inputs, node, opset))) & {"ExpandFunction", "OnnxAttention"}


@pytest.mark.parametrize(("op", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_a_recurrent_layer_with_the_batch_first_is_not_built(op, gates):
    proto = model(
        f"({SEQUENCE}) => (float[2,2,1,2] y) {{ y = {op}<hidden_size = 2, layout = 1>(x, w, r) }}",
        w=normal(1, 2 * gates, 3),
        r=normal(1, 2 * gates, 2),
    )
    # ONNX Runtime has no such layout either, so there is nowhere to put it.
    with pytest.raises(trtsub.ModelError, match="Neither the backend nor ONNX Runtime"):
        trtsub.explain(proto, backend="tensorrt-rtx", offload="all")


@pytest.mark.parametrize(("op", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
@pytest.mark.parametrize("steps", ["4", "T"])
def test_row_lengths_need_a_fixed_shape_on_openvino(op, gates, steps):
    proto = model(
        f"(float[{steps},3,2] x, int32[3] n) => (y) {{ y = {op}<hidden_size = 2>(x, w, r, , n) }}",
        w=normal(1, 2 * gates, 2),
        r=normal(1, 2 * gates, 2),
    )
    shapes = {"x": ((1, 3, 2), (4, 3, 2), (8, 3, 2))} if steps == "T" else {}
    report = trtsub.explain(proto, backend="openvino", shapes=shapes, offload="all")
    assert ("sequence_lens" in cpu_reasons(report).get("y", "")) == (steps == "T")


def test_a_squeeze_of_whatever_is_one_is_refused_unless_the_shape_is_fixed(answered):
    text = "(float[{},1,3] x) => (float[] y) {{ a = Sin(x)  y = Squeeze(a) }}"
    feeds = [{"x": normal(rows, 1, 3)} for rows in (1, 2)]
    report = answered(
        model(text.format("N")), feeds, shapes={"x": ((1, 1, 3), (2, 1, 3), (4, 1, 3))}
    )
    assert layout(report) == ["engine: a", "cpu: y"]
    assert "1 on only some requests" in cpu_reasons(report)["y"]
    assert layout(answered(model(text.format(2)))) == ["engine: a y"]


@pytest.mark.parametrize(("classes", "boxes"), [(2, 6), (1, 5001)])
def test_suppression_of_many_scores_is_refused(classes, boxes, answered):
    inputs = f"float[1,{boxes},4] b, float[1,{classes},{boxes}] s"
    proto = one_node(inputs, "y = NonMaxSuppression(b, s, most)", 18, "int64[K,3]")
    # It is standard TensorRT's fault. RTX, which builds here, has no such op at all.
    assert (
        "sorts across classes" in cpu_reasons(answered(proto, tellers=[MisreadingTeller()]))["it"]
    )


BACKENDS = pytest.mark.parametrize("backend", ["openvino", "tensorrt-rtx"])


@BACKENDS
@pytest.mark.parametrize(
    ("node", "by"),
    [
        (
            "AveragePool<kernel_shape = [1, 3], strides = [1, 2], pads = [0, 1, 0, 1], count_include_pad = 1",
            True,
        ),
        ("AveragePool<kernel_shape = [1, 2], strides = [1, 3]", True),
        ("MaxPool<kernel_shape = [1, 2], strides = [1, 2], pads = [0, 1, 0, 1]", True),
        ("LpPool<kernel_shape = [1, 3], strides = [1, 2]", True),
        ("MaxPool<kernel_shape = [1, 3], strides = [1, 2]", False),
    ],
)
def test_a_pool_that_rounds_up(node, by, backend, answered):
    proto = model(
        f"(float[1,1,2,T] x) => (float[1,1,2,U] y) {{ y = {node}, ceil_mode = 1>(x) }}", 19
    )
    feeds = [random_feed(proto, T=length) for length in range(4, 11)]
    report = answered(proto, feeds, backend, shapes={"x": [(1, 1, 2, n) for n in (4, 7, 10)]})
    assert converters(report) == ({"CeilPool"} if by else set())


@BACKENDS
@pytest.mark.parametrize(
    "implied",
    [
        'auto_pad = "SAME_UPPER"',
        'auto_pad = "SAME_LOWER"',
        "output_shape = [6, 9]",
    ],
)
def test_a_transposed_convolution_with_implied_pads(implied, backend, answered):
    proto = model(
        f"(float[N,2,3,4] x) => (float[N,3,H,W] y) {{ y = ConvTranspose<strides = [2, 2], {implied}>(x, w) }}",
        w=normal(2, 3, 3, 4),
    )
    feeds = [random_feed(proto, N=count) for count in (1, 3)]
    shapes = {"x": [(count, 2, 3, 4) for count in (1, 2, 3)]}
    assert converters(answered(proto, feeds, backend, shapes=shapes)) == {"ExplicitPads"}


@pytest.mark.parametrize(
    ("ratio", "by"),
    [("", True), (", sampling_ratio = 0", True), (", sampling_ratio = 2", False)],
)
def test_regions_are_sampled_by_their_size(ratio, by, answered):
    proto = model(
        f"""(float[1,2,9,9] x, float[3,4] regions) => (float[3,2,2,3] y) {{
            y = RoiAlign<output_height = 2, output_width = 3{ratio}>(x, regions, pictures) }}""",
        pictures=[0, 0, 0],
    )
    whole, small, empty = [0, 0, 8, 8], [2, 1.5, 3, 6], [4, 4, 4, 4]
    feed = {"x": normal(1, 2, 9, 9), "regions": np.float32([whole, small, empty])}
    assert converters(answered(proto, [feed], "openvino")) == (
        {"AdaptiveRoiAlign", "NonFiniteTest"} if by else set()
    )


@BACKENDS
@pytest.mark.parametrize(
    ("op", "gates", "activations", "by"),
    [
        ("RNN", 1, '"Tanh", "Relu"', True),
        ("GRU", 3, '"Sigmoid", "Tanh", "Sigmoid", "Relu"', True),
        ("LSTM", 4, '"Sigmoid", "Relu", "Tanh", "Sigmoid", "Tanh", "Tanh"', True),
        ("RNN", 1, '"Relu", "Relu"', False),
    ],
)
def test_each_direction_has_its_own_activations(op, gates, activations, by, backend, answered):
    proto = model(
        f"""(float[T,3,5] x) => (float[T,2,3,2] y, float[2,3,2] last) {{
            y, last = {op}<hidden_size = 2, direction = "bidirectional", activations = [{activations}]>(x, w, r, b, "", first) }}""",
        w=normal(2, 2 * gates, 5) / 2,
        r=normal(2, 2 * gates, 2) / 2,
        b=normal(2, 4 * gates),
        first=normal(2, 3, 2),
    )
    feeds = [random_feed(proto, T=length) for length in (4, 1)]
    report = answered(proto, feeds, backend, shapes={"x": ((1, 3, 5), (2, 3, 5), (4, 3, 5))})
    assert converters(report) == ({"TwoDirections"} if by else set())


@pytest.mark.parametrize(
    ("size", "sizes", "by"), [("N", (5, 6, 8, 9), True), (7, (7,), True), (6, (6,), False)]
)
def test_a_split_whose_last_part_is_smaller(size, sizes, by, answered):
    proto = model(
        f"(float[2,{size}] x) => (float[2,A] a, float[2,B] b, float[2,C] c) {{ a, b, c = Split<axis = -1, num_outputs = 3>(x) }}"
    )
    shapes = {"x": [(2, sizes[0]), (2, sizes[0]), (2, sizes[-1])]}
    report = answered(proto, [{"x": normal(2, n)} for n in sizes], "openvino", shapes=shapes)
    assert converters(report) == ({"UnevenSplit"} if by else set())


def test_the_mean_of_no_values_is_zero(answered):
    proto = model(
        "(float[n,4] x) => (float[4] y) { y = ReduceMean<keepdims = 0>(x, axes) }", axes=[0]
    )
    feeds = [random_feed(proto, n=n) for n in (0, 3)]
    assert converters(answered(proto, feeds, dims={"n": (0, 2, 8)})) == {"EmptyMean"}
    assert not converters(answered(proto, feeds[1:], dims={"n": (1, 2, 8)}))
