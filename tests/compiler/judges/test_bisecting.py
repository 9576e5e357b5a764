"""What the real parser and builder refuse costs a node or a cut, and never the compile."""

import numpy as np
import pytest

import trtsub
from tests.support import cpu_reasons, engine_count, layout, model, normal, random_feed, segments

# The parser takes this TopK, and the builder does not.
UNBUILDABLE = model(
    """(float[1,5,4] boxes, float[1,4000] raw) => (float[1,3900] kept, float[1,5,4] grown) {
        scores = Softmax(raw)
        kept, places = TopK(scores, most)
        grown = Exp(boxes) }""",
    most=[3900],
)


def test_a_parser_refusal_is_remembered_for_like_nodes(offload):
    proto = model(
        """(int32[4,4] x) => (int32[4,4] p, int32[4,4] q) {
            a = Neg(x)  p = MatMul(a, a)  b = Abs(x)  q = MatMul(b, b) }"""
    )
    report = offload(proto)
    assert layout(report) == ["engine: a b", "cpu: p q"]
    assert (
        "parser refuses it: Found unsupported input type of INT32; a converter"
        in cpu_reasons(report)["q"]
    )


def test_a_node_that_fails_to_build_alone_is_demoted(offload):
    report = offload(UNBUILDABLE)
    assert layout(report) == ["engine: scores grown", "cpu: kept"]
    assert "builder fails on it: ITopKLayer kept: kept: K exceeds" in cpu_reasons(report)["kept"]


def test_an_engine_that_cannot_serve_the_top_of_its_range_is_a_failed_build(offload):
    proto = model("(float[N] x) => (float[N] y) { a = Exp(x)  n = Shape(a)  y, at = TopK(a, n) }")
    feeds = [random_feed(proto, N=size) for size in (8, 8400)]
    report = offload(proto, feeds, dims={"N": (8, 100, 8400)})
    assert list(cpu_reasons(report)) == ["y"]
    assert "not self-consistent" in cpu_reasons(report)["y"]


def test_explain_is_provisional_until_it_builds():
    parsed = trtsub.explain(UNBUILDABLE, offload="all")
    built = trtsub.explain(UNBUILDABLE, offload="all", build=True)
    assert (parsed.to_dict()["provisional"], cpu_reasons(parsed)) == (True, {})
    assert "Provisional" in str(parsed)
    assert (built.to_dict()["provisional"], list(cpu_reasons(built))) == (False, ["kept"])


def test_require_full_is_checked_after_recovery(bundle):
    with pytest.raises(trtsub.CompileError, match="TopK 'kept'"):
        trtsub.compile(UNBUILDABLE, bundle, require_full=True)
    assert not bundle.exists()


def test_nodes_that_fail_only_together_are_split(offload):
    # The zeros are shaped after x and not after c, which hides them from the AddZeros converter.
    proto = model(
        """(float[1,2,T] x) => (float[1,2,T] y) {
            c = Conv(x, w, b)
            size = Shape(x)
            zeros = ConstantOfShape(size)
            s = Add(c, zeros)
            y = Tanh(s) }""",
        w=normal(2, 2, 1),
        b=normal(2),
    )
    report = offload(
        proto, [random_feed(proto, T=5)], shapes={"x": ((1, 2, 4), (1, 2, 8), (1, 2, 64))}
    )
    assert (engine_count(report), cpu_reasons(report)) == (2, {})
    assert segments(report)[1]["engine"]["split_cause"]


def test_a_size_computed_from_floats_starts_a_new_engine(offload):
    proto = model(
        """(float[3] x) => (int64[N] y) {
            total = ReduceSum<keepdims = 0>(x)
            count = Cast<to = 7>(total)
            steps = Range(zero, count, one)
            y = Mul(steps, steps) }""",
        zero=0,
        one=1,
    )
    samples = [{"x": np.full(3, each, np.float32)} for each in (2, 4)]
    report = offload(proto, samples, samples=samples)
    assert layout(report) == ["engine: total count", "engine: steps y"]


def test_bad_builder_settings_blame_no_node(bundle):
    with pytest.raises(trtsub.OptionError, match=r"Unknown target 'sm42'.*sm89"):
        trtsub.compile(UNBUILDABLE, bundle, target="4.2", backend="tensorrt-rtx")


def test_the_manifest_records_the_target(bundle):
    report = trtsub.compile(
        UNBUILDABLE,
        bundle,
        offload="all",
        target="8.9, SM_86",
        backend="tensorrt-rtx",
        workspace="1 GiB",
    )
    assert (
        report.to_dict()["target"] == trtsub.explain(bundle).to_dict()["target"] == ["sm89", "sm86"]
    )
