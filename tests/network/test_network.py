import numpy as np
import onnx
import pytest

import trtsub
from tests.network import Network, Undefined, Untranslated, parsed_session
from tests.support import assert_same, engine_count, model, normal, random_feed, reference


@pytest.fixture
def parse(tmp_path):
    def parse(proto):
        onnx.save(proto, tmp_path / "model.onnx")
        return Network(tmp_path / "model.onnx")

    return parse


@pytest.mark.parametrize(("node", "built"), [("Trilu", np.tril), ("Trilu<upper=1>", np.triu)])
def test_it_follows_the_network_where_the_parser_misreads_the_onnx(parse, node, built):
    proto, x = model(f"(float[3,3] x) => (float[3,3] y) {{ y = {node}(x) }}"), normal(3, 3)
    assert_same(reference(proto, {"x": x}), [np.triu(x)])
    assert_same([parse(proto).run({"x": x})["y"]], [built(x)])


def test_a_negative_index_is_undefined_only_on_a_dynamic_axis(parse):
    text = "(float[{}] x, int64[2] i) => (float[2] y) {{ y = Gather(x, i) }}"
    feed = {"x": np.float32([1, 2, 3]), "i": np.array([-1, 7])}
    assert parse(model(text.format(3))).run(feed)["y"].tolist() == [3, 0]
    with pytest.raises(Undefined, match="negative Gather index"):
        parse(model(text.format("N"))).run(feed)


def test_random_values_are_untranslated(parse):
    network = parse(model("(float[2] x) => (float[2] y) { y = RandomNormalLike(x) }"))
    with pytest.raises(Untranslated):
        network.run({"x": normal(2)})


@pytest.mark.parametrize("taken", [True, False])
def test_a_conditional_inside_a_loop(parse, taken):
    proto = model(
        """(float[2] s, float[N,2] x, bool c) => (float[2] y, float[N,2] z) {
            y, z = Scan<num_scan_inputs=1, scan_input_directions=[1], body = step (float[2] a, float[2] row) => (float[2] b, float[2] out) {
                b = If<then_branch = add () => (float[2] p) { p = Add(a, row) }, else_branch = mul () => (float[2] q) { q = Mul(a, row) }>(c)
                out = Neg(b)
            }>(s, x)
        }"""
    )
    feed = random_feed(proto, N=3) | {"c": np.array(taken)}
    assert_same(parse(proto).run(feed).values(), reference(proto, feed))


def test_a_bundle_runs_on_its_parsed_networks(tmp_path):
    proto = model(
        "(float[1,4,5] x) => (float[1,6,10] y) { y = ConvTranspose<group=2, strides=[2], pads=[1,0]>(x, w) }",
        w=normal(4, 3, 3),
    )
    bundle, feed = tmp_path / "model.trtsub", random_feed(proto)
    assert engine_count(trtsub.compile(proto, bundle, offload="all", cache_dir=False)) == 1
    with parsed_session(bundle) as session:
        assert_same(session.run(None, feed), reference(proto, feed))
