"""An index that the model itself computes is checked, unless it is in range for every request."""

import ml_dtypes
import numpy as np
import pytest

import trtsub
from tests.support import assert_same, cpu_reasons, model, normal, reference, runs, segments
from trtsub.passes.runtime_guards.unsafe_counter import UnsafeCounter

CONSTANTS = {"zero": 0, "one": 1, "two": 2, "eight": 8, "fifteen": 15, "three": [3], "last": [-1]}
CONSTANTS |= {"first": [0], "ends": [0, 2], "middle": [1], "real_eight": np.float32(8)}
CONSTANTS |= {f"rows{n}": normal(n, 4) for n in (5, 8, 16)} | {"half": np.float32([0.5])}
CONSTANTS |= {"nibbles": np.arange(8).astype(ml_dtypes.int4)}
ARG_MAX = "best = ArgMax<axis = 1, keepdims = 0>(x)"
RANGE = "s = Shape(x)  n = Gather(s, zero)  counted = Range(zero, n, one)"
NON_ZERO = "high = Greater(x, half)  found = NonZero(high)"
NMS = """b = Slice(x, first, four, last)  boxes = Unsqueeze(b, first)  c = ReduceMax(x, last)
    t = Transpose(c)  scores = Unsqueeze(t, first)  kept = NonMaxSuppression(boxes, scores, three)"""
BUCKETS = f"""{RANGE}  column = Unsqueeze(counted, last)  apart = Sub(counted, column)
    far = Abs(apart)  is_near = Less(far, eight)  real = Cast<to = 1>(far)
    ratio = Div(real, real_eight)  log = Log(ratio)  steps = Cast<to = 7>(log)
    beyond = Add(steps, eight)  capped = Min(beyond, fifteen)  i = Where(is_near, far, capped)"""


def request(rows=4, peak=(0, 1), others=4):
    x = np.zeros((rows, 8), np.float32)
    x[peak] = 1
    return {"x": x, "z": normal(others, 4)}


@pytest.fixture(params=["openvino", "tensorrt-rtx"])
def compiled(request, bundle, gpu):
    def compile_nodes(nodes):
        text = f"(float[N,8] x, float[M,4] z) => (y, w) {{ {nodes}  w = Neg(z) }}"
        proto = model(text, 21, four=[4], **CONSTANTS)
        proto.opset_import.add(domain="ai.onnx.ml", version=3)
        options = {"dims": {"N": (1, 4, 12), "M": (1, 5, 12)}, "offload": "all", "check": False}
        report = trtsub.compile(proto, bundle, backend=request.param, **options)
        assert cpu_reasons(report).keys() <= {"found", "kept", "wide", "mapped"}
        gpu.know(bundle)
        return proto, [each["engine"] for each in segments(report) if each["engine"]]

    return compile_nodes


@pytest.mark.parametrize(
    ("nodes", "bad"),
    [
        (f"{ARG_MAX}  y = Gather(rows5, best)", request(peak=(0, 5))),
        (f"{ARG_MAX}  i = Add(best, one)  y = Gather(rows8, i)", request(peak=(0, 7))),
        (f"{ARG_MAX}  y = ai.onnx.ml.ArrayFeatureExtractor(z, best)", request(peak=(0, 4))),
        ("v, i = TopK(x, middle)  y = Gather(rows5, i)", request(peak=(0, 6))),
        (f"{NON_ZERO}  i = Gather(found, zero)  y = Gather(rows5, i)", request(6, (5, 0))),
        (f"{NON_ZERO}  i = Transpose(found)  y = GatherND(z, i)", request(peak=(0, 4))),
        (f"{NON_ZERO}  i = ReduceMax(found)  y = Gather(rows16, i)", request(peak=slice(0))),
        (f"{NMS}  i = Gather<axis = 1>(kept, two)  y = Gather(z, i)", request(6, (5, 7))),
        (f"{RANGE}  i = Unsqueeze(counted, first)  y = Gather(z, i)", request(5, others=4)),
    ],
)
def test_one_that_is_out_of_range_raises(nodes, bad, compiled, bundle):
    proto, _ = compiled(nodes)
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        reference(proto, bad)
    with trtsub.load(bundle, fallback="silent") as session:
        with pytest.raises(trtsub.RequestError):
            session.run(None, bad)
        assert_same(session.run(None, request()), reference(proto, request()))
        assert all(runs(session)[name] == (1, 0) for name in runs(session) if "engine" in name)


@pytest.mark.parametrize(
    "nodes",
    [
        f"{ARG_MAX}  y = Gather(rows8, best)",
        f"{ARG_MAX}  y = ai.onnx.ml.ArrayFeatureExtractor(x, best)",
        "v, i = TopK(x, three)  y = GatherElements<axis = 1>(x, i)",
        "f = Reshape(x, last)  v, k = TopK(f, three)  i = Div(k, eight)  y = Gather(x, i)",
        f"{NON_ZERO}  i = Transpose(found)  y = GatherND(x, i)",
        f"{NMS}  i = Gather<axis = 1>(kept, ends)  y = GatherND(boxes, i)",
        f"{RANGE}  y = Gather(rows16, counted)",
        f"{RANGE}  i = Sub(counted, one)  y = Gather(x, i)",
        f"{BUCKETS}  y = Gather(rows16, i)",
        "y = Gather(x, last)",
        f"{ARG_MAX}  wide = Cast<to = 7>(nibbles)  mapped = Gather(wide, best)  y = Gather(rows8, mapped)",
    ],
)
def test_one_that_is_always_in_range_costs_nothing(nodes, compiled, monkeypatch):
    # The tests of real numbers share the count with those of indices.
    monkeypatch.setattr(UnsafeCounter, "check_real", lambda *_: None)
    monkeypatch.setattr(UnsafeCounter, "check_magnitude", lambda *_: None)
    _, engines = compiled(nodes)
    assert not any(each["index_ranges"] or each["unsafe_count"] for each in engines)
