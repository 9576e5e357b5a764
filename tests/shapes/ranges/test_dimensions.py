import shlex

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import trtsub
from tests.support import layout, model, normal, segments
from trtsub.cli import main


def decoder(total):
    """Its mask is as long as the cache and the new tokens, and is called `total`."""
    proto = model(
        """(float[batch,new] x, float[batch,past] k0, float[batch,past] k1, float[batch,T] mask)
        => (float[batch,U] y) {
            k = Add(k0, k1)  all = Concat<axis = 1>(k, x)  c = Cos(all)  y = Mul(c, mask) }"""
    )
    proto.graph.input[3].type.tensor_type.shape.dim[1].dim_param = total
    return proto


def request(batch, new, past):
    lengths = {"x": new, "k0": past, "k1": past, "mask": past + new}
    return {name: normal(batch, length) for name, length in lengths.items()}


def given(proto, **options):
    return {e["name"]: e["points"] for e in trtsub.explain(proto, **options).to_dict()["ranges"]}


DIMS = {"batch": (1, 2, 4), "new": (1, 8), "past": "0:4:16"}


@pytest.mark.parametrize(
    ("total", "more"),
    [
        ("past + new", {}),
        ("past + 1", {"past+1": "past + new"}),
        ("past + 1", {"past + 1": (1, 12, 24)}),
        ("total", {"total": "Max(1, 2*(past+new)//2)"}),
    ],
)
def test_ranges_by_name(total, more, offload):
    feeds = [request(1, 1, 0), request(3, 2, 9), request(4, 8, 16)]
    report = offload(decoder(total), feeds, dims=DIMS | more)
    assert layout(report) == ["engine: k all c y"]
    assert segments(report)[0]["engine"]["shapes"]["mask"] == [[1, 1], [2, 12], [4, 24]]


def test_a_name_that_appears_only_in_a_formula():
    proto = model("(float[N] x) => (float[N] y) { y = Relu(x) }")
    proto.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "2*s0"
    assert given(proto, dims={"s0": (1, 3)}) == {"x": [[2], [6], [6]]}


def test_shapes_win_over_dims_and_dims_over_samples():
    proto, samples = decoder("past + new"), [request(1, 2, 3), request(1, 5, 3)]
    found = given(proto, samples=samples, dims={"past": (0, 9)}, shapes={"k1": (1, 1)})
    assert found == {
        "x": [[1, 2], [1, 5], [1, 5]],
        "k0": [[1, 0], [1, 9], [1, 9]],
        "k1": [[1, 1]] * 3,
        "mask": [[1, 2], [1, 14], [1, 14]],
    }


def test_a_glob_gives_way_to_a_name():
    shapes = {"k1": (1, 1), "k?": (1, 3), "*": (1, 4), "x": (1, 1)}
    found = given(decoder("T"), shapes=shapes)
    assert [found[name][1][1] for name in ("x", "k0", "k1", "mask")] == [1, 3, 1, 4]


def test_the_sweep_keeps_a_derived_dimension_in_step():
    proto = model(
        """(float[N] x, float[M] z) => (float[K] y) {
            n = Shape(x)  m = Shape(z)  rest = Slice(z, n, m)  c = Cos(rest)  y = Exp(c) }"""
    )
    report = trtsub.explain(proto, dims={"N": (1, 9), "M": "N+2"}, cpu_ops="Cos", offload="all")
    assert segments(report)[-1]["engine"]["shapes"] == {"c": [[2]] * 3}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"dims": {"Batch": 1}}, "Did you mean 'batch'"),
        ({"dims": {"past": "neww+1"}}, "Did you mean 'new'"),
        ({"dims": {"batch": (4, 1)}}, "min is above max"),
        ({"dims": {"batch": 1.5}}, "whole numbers"),
        ({"dims": {"batch": -1}}, "from 0"),
        ({"dims": {"past": "new", "new": "past"}}, "from itself"),
        ({"dims": DIMS | {"past + 1": "new-past"}}, "a range of its own"),
        ({"shapes": {"v*": (1, 1)}}, "matches no input"),
        ({"dims": DIMS}, r"its opt shapes .* Mul node 'y' gets 2x12, 2x5.* computed as past \+ 1"),
    ],
)
def test_bad_ranges(options, cause):
    with pytest.raises(trtsub.OptionError, match=cause):
        trtsub.explain(decoder("past + 1"), **options)


@pytest.mark.parametrize("total", ["past + new", "past + 1", "total", "width", ""])
def test_the_offered_flags_are_few_and_valid(total, tmp_path):
    onnx.save(decoder(total), path := tmp_path / "m.onnx")
    with pytest.raises(trtsub.OptionError) as raised:
        trtsub.explain(path)
    _, flags = str(raised.value).splitlines()
    assert "k0" not in flags
    result = CliRunner().invoke(main, ["explain", str(path), *shlex.split(flags)])
    assert (result.exit_code, "Warning" in result.output) == (0, False), result.output


@pytest.mark.parametrize(
    "body", ["y = Add(x, four)", "r = Reshape(x, square)  y = Reshape(r, flat)"]
)
def test_a_point_is_refused_although_the_output_has_one_shape(body):
    weights = {"four": normal(4), "square": np.array([2, 2]), "flat": np.array([4])}
    proto = model(f"(float[N] x) => (float[4] y) {{ {body} }}", **weights)
    with pytest.raises(trtsub.OptionError, match="cannot run its max shapes"):
        trtsub.explain(proto, dims={"N": (4, 4, 6)})


def test_inputs_with_a_name_each_are_offered_a_glob():
    inputs = ", ".join(f"float[2,s{n}] past_{n}" for n in range(20))
    names = ", ".join(f"past_{n}" for n in range(20))
    proto = model(f"(float[1] x, {inputs}) => (float[2,N] y) {{ y = Sum(x, {names}) }}")
    with pytest.raises(trtsub.OptionError, match=r"\n  --min-shapes 'past_\*:2x32' --opt"):
        trtsub.explain(proto)


def test_a_max_beyond_a_table_of_positions_is_refused():
    proto = model(
        """(float[N] x) => (float[N] y) {
            n = Size(x)  at = Range(zero, n, one)  p = Gather(table, at)  y = Add(x, p) }""",
        zero=np.int64(0),
        one=np.int64(1),
        table=normal(5000),
    )
    assert layout(trtsub.explain(proto, dims={"N": (1, 5000)})) == ["engine: n at p y"]
    with pytest.raises(trtsub.OptionError, match=r"max shapes .*'p'.* index 5000 is outside"):
        trtsub.explain(proto, dims={"N": (1, 8, 5001)})


def test_a_min_that_samples_assemble_is_only_warned_of():
    samples = [request(1, 1, 5), request(1, 5, 1)]
    warnings = trtsub.explain(decoder("T"), samples=samples).to_dict()["warnings"]
    assert [each[:42] for each in warnings] == [
        "The samples pin dimension 'batch' to 1, in",
        "The samples pin dimension 'T' to 6, in 'ma",
        "At the min shapes, node 'y' is invalid, so",
        "At the max shapes, node 'y' is invalid, so",
    ]


def test_a_size_that_is_guessed_from_data_refuses_nothing():
    proto = model(
        "(float[N] x) => (int64[1,2] y) { at = NonZero(x)  y = Add(at, two) }",
        two=np.array([1, 2]),
    )
    assert trtsub.explain(proto, dims={"N": (3, 9)}).to_dict()["warnings"] == []
