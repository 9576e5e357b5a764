"""Scatters with a reduction, which TensorRT's parser refuses."""

import numpy as np
import pytest

import trtsub
from tests.network import parsed_session
from tests.support import cpu_reasons, model, random_feed


@pytest.mark.parametrize(
    ("dtype", "how"),
    [("float", "add"), ("float", "max"), ("float", "mul"), ("int64", "min"), ("int64", "add")],
)
def test_repeated_and_negative_indices(dtype, how, wholly):
    proto = model(
        f"""({dtype}[3,4,2] x, int64[2,N,2] i, {dtype}[2,N,2] u, int64[N,2] j, {dtype}[N,2] v) => ({dtype}[] y, {dtype}[] z) {{
            y = ScatterElements<axis = -2, reduction = "{how}">(x, i, u)
            z = ScatterND<reduction = "{how}">(x, j, v) }}"""
    )
    feed = random_feed(proto, N=7)
    feed |= {"i": feed["i"] - 2, "j": feed["j"] - np.array([1, 3])}
    wholly(
        proto,
        "ReducingScatter",
        [feed],
        samples=[feed, random_feed(proto, N=2) | {"j": feed["j"][:2]}],
    )


def test_rows_that_are_empty(wholly, bundle):
    proto = model(
        """(float[4,2,N] x, float[2,2,N] u) => (float[] y) {
            y = ScatterND<reduction = "add">(x, at, u) }""",
        at=[[3], [0]],
    )
    wholly(proto, "ReducingScatter", [random_feed(proto, N=3)], dims={"N": (0, 2, 3)})
    with parsed_session(bundle) as session:
        assert session.run(None, random_feed(proto, N=0))[0].shape == (4, 2, 0)


def test_many_places_stay_on_the_cpu():
    proto = model(
        '(float[300] x, int64[5] i, float[5] u) => (float[300] y) { y = ScatterElements<reduction = "add">(x, i, u) }'
    )
    assert (
        "into 300 positions" in cpu_reasons(trtsub.explain(proto, offload="all", build=True))["y"]
    )
