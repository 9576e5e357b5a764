import numpy as np
import onnx
import pytest

import trtsub
from tests.support import (
    WATCHES,
    assert_same,
    cpu_reasons,
    engine_count,
    model,
    normal,
    random_feed,
    reference,
    source_ops,
)
from trtsub.frontend.loading import subgraphs
from trtsub.precision import MixedPrecisionLists

W = normal(32, 32) / 6
BLOCK = model(
    """(float[4,32] x) => (float[4,32] y) {
        a = MatMul(x, w)  b = Relu(a)  c = MatMul(b, w)  d = Add(c, b)  e = Softmax(d)  f = Neg(e)  g = Sin(f)  y = MatMul(g, w) }""",
    w=W,
)


@pytest.fixture
def lowered(bundle):
    """Compiles to one engine of valid ONNX. Returns the names of the nodes that run in 16 bits."""

    def run(proto, precision="fp16", **options):
        report = trtsub.compile(proto, bundle, precision=precision, require_full=True, **options)
        assert engine_count(report) == 1
        onnx.checker.check_model(bundle / "engine_0.onnx", full_check=True)
        source = onnx.load(bundle / "engine_0.onnx").graph
        outputs = [each for each in source.output if not each.name.startswith(WATCHES)]
        assert [each.type for each in outputs] == [each.type for each in proto.graph.output]
        nodes = [
            *source.node,
            *(n for each in source.node for _, body in subgraphs(each) for n in body.node),
        ]
        return "".join(n.name for n in nodes if n.op_type != "Cast" and "float16" in n.output[0])

    return run


@pytest.mark.parametrize("precision", ["FP16", "float16", " half", "bf16"])
def test_white_gray_black_and_unlisted(precision, lowered, bundle):
    assert lowered(BLOCK, precision) == "abcdy"
    assert source_ops(bundle).count("Cast") == 4
    constants = onnx.load(bundle / "engine_0.onnx").graph.initializer
    assert sum(len(each.dims) == 2 for each in constants) == 1
    result = trtsub.verify(bundle, [random_feed(BLOCK)])
    assert result.ok
    assert result.outputs["y"].error > 1e-5


@pytest.mark.parametrize(
    ("options", "low"),
    [
        ({"white_ops": "softmax"}, "abcdey"),
        ({"black_ops": ["Relu"]}, "acy"),
        ({"fp32_nodes": ["c"]}, "aby"),
        ({"fp32_tensors": ["g"]}, "abcd"),
    ],
)
def test_the_users_lists(options, low, lowered):
    assert lowered(BLOCK, **options) == low


def test_the_lists_as_a_class():
    lists = MixedPrecisionLists(white_ops=["Exp"], black_ops=["Conv"])
    assert ("Exp" in lists.white - lists.black, "Conv" in lists.black - lists.white) == (True, True)
    assert "Gather" in lists.gray & MixedPrecisionLists(rules="paddle").black


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (
            {"precision": "fp16", "white_ops": "Exp", "black_ops": "exp"},
            "Exp cannot be in white_ops and",
        ),
        ({"precision": "fp16", "white_ops": "Sofmax"}, "Did you mean 'Softmax'"),
        ({"precision": "fp12"}, "fp32, tf32, fp16, bf16, int8, fp8"),
        ({"white_ops": "Exp"}, "needs the precision fp16 or bf16"),
        ({"precision": "int8", "observer": "kl"}, "mse, percentile, abs_max"),
        ({"precision": "int8"}, "Give samples to calibrate on"),
    ],
)
def test_bad_options(options, cause):
    with pytest.raises(trtsub.OptionError, match=cause):
        trtsub.explain(BLOCK, **options)


@pytest.mark.parametrize(
    ("call", "warning"),
    [
        ("ConvTranspose(a, k)", "is on the white list"),
        ("LpPool<kernel_shape = [1,1]>(a)", "stay in fp32, because bf16 fails"),
    ],
)
def test_a_white_op_that_the_backend_cannot_lower_stays_with_a_warning(
    call, warning, lowered, bundle
):
    proto = model(
        f"(float[1,1,4,4] x) => (float[1,1,4,4] y) {{ a = Conv(x, k)  y = {call} }}",
        k=normal(1, 1, 1, 1),
    )
    assert lowered(proto, "bf16", white_ops="LpPool") == "a"
    assert warning in trtsub.explain(bundle).to_dict()["warnings"][0]


def test_bodies_are_lowered(lowered, bundle):
    proto = model(
        """(float[4,32] x, bool p) => (float[4,32] y) { a = MatMul(x, w)  y = If(p) <
            then_branch = t () => (float[4,32] u) { [b] u = MatMul(a, w) },
            else_branch = e () => (float[4,32] v) { [c] v = MatMul(x, w) }> }""",
        w=W,
    )
    assert lowered(proto) == "abc"
    assert trtsub.verify(bundle, [{"x": normal(4, 32), "p": np.array(p)} for p in (True, False)]).ok


def test_the_simulation_overflows_and_samples_prevent_that(lowered, bundle, no_gpu):
    proto = model(
        "(float[4,32] x) => (float[4,32] y) { a = MatMul(x, big)  b = Relu(a)  y = MatMul(b, small) }",
        big=W * 3e3,
        small=W / 100,
    )
    feeds = [{"x": normal(4, 32) * 100}]
    assert lowered(proto) == "aby"
    result = trtsub.verify(bundle, feeds, tolerance=0.01)
    assert (result.ok, result.fallbacks) == (False, {"engine_0": 1})
    assert "fp16 overflowed on request 0" in str(result)
    assert "simulation of fp16" in str(result)
    assert lowered(proto, samples=feeds) == ""
    assert trtsub.verify(bundle, feeds).ok


def test_a_decomposed_layer_norm_near_300(lowered, bundle):
    proto = model(
        """(float[4,32] x) => (float[4,32] y) {
            a = MatMul(x, w)  mean = ReduceMean(a, last)  centred = Sub(a, mean)  squared = Mul(centred, centred)
            variance = ReduceMean(squared, last)  safe = Add(variance, tiny)  root = Sqrt(safe)
            normal = Div(centred, root)  y = MatMul(normal, w) }""",
        w=np.eye(32, dtype=np.float32),
        last=[-1],
        tiny=np.float32(1e-12),
    )
    assert lowered(proto) == "ay"
    assert trtsub.verify(
        bundle, [{"x": np.sign(normal(4, 32)) * 300 + normal(4, 32)}], tolerance=2e-3
    ).ok


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("fill", [-1e12, np.finfo(np.float32).min])
@pytest.mark.parametrize(
    ("masking", "low"),
    [
        ("off = Not(keep)  f = Cast<to = 1>(off)  mask = Mul(f, fill)  m = Add(a, mask)", "ay"),
        ("m = Where(keep, a, fill)", "amy"),
    ],
)
def test_a_huge_mask(masking, low, fill, precision, lowered, bundle):
    proto = model(
        f"(float[4,32] x, bool[4,32] keep) => (float[4,32] y) {{ a = MatMul(x, w)  {masking}  p = Softmax(m)  y = MatMul(p, w) }}",
        w=W,
        fill=np.float32(fill),
    )
    keep = normal(4, 32) > 0
    keep[0] = False
    fits = precision == "bf16" and fill == -1e12
    assert lowered(proto, precision) == ("amy" if fits else low)
    assert trtsub.verify(bundle, [{"x": normal(4, 32), "keep": keep}]).ok


def test_openvino_runs_bf16_and_respects_the_nodes_kept_in_fp32(bundle):
    proto = model(
        "(float[4,32] x) => (float[4,32] low, float[4,32] kept) { low = MatMul(x, w)  kept = MatMul(x, v) }",
        w=W,
        v=W.T,
    )
    report = trtsub.compile(proto, bundle, backend="openvino", precision="bf16", fp32_nodes="kept")
    assert report.to_dict()["work_by_precision"] == {"bf16": 0.5, "fp32": 0.5}
    feed = random_feed(proto)
    with trtsub.load(bundle, fallback="error") as session:
        (low, kept), expected = session.run(None, feed), reference(proto, feed)
    assert_same([kept], expected[1:], 1e-5)
    assert 1e-4 < np.abs(low - expected[0]).max() < 0.1


@pytest.mark.parametrize(
    ("making", "cpu_nodes"),
    [
        (
            "s = Shape(x)  big = ConstantOfShape<value = float[1] {-1e12}>(s)  mask = Mul(big, off)",
            [],
        ),
        ("wide = Mul(off, fill)  mask = Cast<to = 1>(wide)", []),
        ("mask = Mul(off, fill)", ["mask"]),
    ],
)
def test_a_huge_mask_is_known_however_it_is_made(making, cpu_nodes, bundle):
    proto = model(
        f"(float[N,32] x, float[N,32] off) => (float[N,32] y) {{ a = MatMul(x, w)  {making}  m = Add(a, mask)  y = Softmax(m) }}",
        w=W,
        fill=np.float32(-1e12),
    )
    feed = {"x": normal(4, 32), "off": np.float32(normal(4, 32) > 0)}
    feed["off"][0] = 1
    shapes = dict.fromkeys(feed, ((1, 32), (4, 32), (8, 32)))
    report = trtsub.compile(
        proto, bundle, precision="fp16", shapes=shapes, cpu_nodes=cpu_nodes, offload="all"
    )
    assert list(cpu_reasons(report)) == cpu_nodes
    assert report.to_dict()["work_by_precision"] == {"fp16": 1}
    assert trtsub.verify(bundle, [feed]).ok


def test_a_weight_that_would_vanish_stays_in_fp32(bundle):
    proto = model(
        "(float[4,32] x) => (float[4,32] y) { y = MatMul(x, w) }", w=W * np.float32(1e-10)
    )
    report = trtsub.compile(proto, bundle, precision="fp16")
    assert not cpu_reasons(report)
    assert report.to_dict()["work_by_precision"] == {"fp32": 1}
