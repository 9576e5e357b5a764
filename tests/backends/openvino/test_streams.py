"""Constants that OpenVINO computes at load are the same for each of several requests in flight."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import trtsub
from tests.support import assert_same, cpu_reasons, model, normal, reference
from trtsub.backends.openvino.runtime import OpenVinoRuntime
from trtsub.backends.runtime_protocol import RunSettings

pytestmark = pytest.mark.skipif(os.cpu_count() == 1, reason="One core has one stream.")

STREAMS = {"threads": 1, "concurrency": 2}
LOOKUP = "a = Gather(w, i)  b = Elu(a)  c = Mul(b, scale)"
UNFOLDED = {
    "an activation of a table": f"{LOOKUP}  y = Identity(c)",
    "a table in a branch": f"""top = ReduceMax<keepdims = 0>(x)  is_large = Greater(top, scale)
        y = If(is_large) <then_branch = t () => (float[6,4] c) {{ {LOOKUP} }},
                          else_branch = e () => (float[6,4] n) {{ n = Neg(x) }}>""",
    "a sum of constants": """d = DequantizeLinear(stored, scale, zero)  s = CumSum(d, axis)
        a = Abs(s)  e = Elu(a)  m = Mul(e, scale)  y = Add(m, x)""",
    "a dequantized constant": "y = DequantizeLinear(stored, scale, zero)",
}
FEED = {"i": np.arange(6, dtype=np.int32), "x": normal(6, 4) * 4}


def compiled(nodes, bundle):
    proto = model(
        f"(int32[6] i, float[6,4] x) => (float[6,4] y, float[6,4] z) {{ {nodes}  z = Neg(x) }}",
        w=normal(6, 4),
        stored=np.arange(24, dtype=np.uint8).reshape(6, 4) * 10,
        scale=np.float32(1.8),
        zero=np.uint8(60),
        axis=np.int64(0),
    )
    assert not cpu_reasons(trtsub.compile(proto, bundle, backend="openvino", offload="all"))
    return proto


def copies(bundle):
    engines = OpenVinoRuntime(RunSettings(**STREAMS)).load((bundle / "engine_0.plan").read_bytes())
    return len({next(engines) for _ in range(4)})


@pytest.mark.parametrize("kind", UNFOLDED)
def test_every_load_gives_the_same_answers(kind, tmp_path):
    expected = reference(compiled(UNFOLDED[kind], tmp_path / "b"), FEED)
    # The streams race, so only some loads went wrong.
    for _ in range(10):
        session = trtsub.load(tmp_path / "b", fallback="error", **STREAMS)
        with session, ThreadPoolExecutor(2) as pool:
            for outputs in pool.map(session.run, [None] * 8, [FEED] * 8):
                assert_same(outputs, expected)


@pytest.mark.parametrize(
    ("nodes", "count"),
    [
        (UNFOLDED["an activation of a table"], 2),
        (UNFOLDED["a table in a branch"], 2),
        ("a = Gather(w, i)  t = Transpose(w)  m = MatMul(a, t)  y = MatMul(m, x)", 1),
    ],
    ids=["computed", "in a body", "stored"],
)
def test_streams_share_an_engine_unless_it_may_compute_constants(nodes, count, tmp_path):
    compiled(nodes, tmp_path / "b")
    assert copies(tmp_path / "b") == count
