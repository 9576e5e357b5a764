"""A residual stream that comes near fp16's limit is scaled, or else all its writers stay wide."""

import numpy as np
import pytest

import trtsub
from tests.support import model, normal

NORMS = {
    "spelled out": "sq# = Mul(@, @)  ms# = ReduceMean(sq#, last)  me# = Add(ms#, eps)  rt# = Sqrt(me#)  n# = Div(@, rt#)",
    "by a reciprocal": """sq# = Pow(@, two)  ms# = ReduceMean(sq#, last)  me# = Add(ms#, eps)  rt# = Sqrt(me#)
        inv# = Reciprocal(rt#)  n# = Mul(@, inv#)""",
    "centred": """mean# = ReduceMean(@, last)  c# = Sub(@, mean#)  sq# = Pow(c#, two)  ms# = ReduceMean(sq#, last)
        me# = Add(ms#, eps)  rt# = Sqrt(me#)  n# = Div(c#, rt#)""",
    "LayerNormalization": "n# = LayerNormalization<epsilon = 0.5>(@, gain)",
    "RMSNormalization": "n# = RMSNormalization<epsilon = 0.5>(@, gain)",
}
BLOCK = "up# = MatMul(n#, wi#)  act# = Relu(up#)  down# = MatMul(act#, wo#)  biased# = Add(down#, bias)  s# = Add(@, biased#)"
RARE = {"ids": np.array([[5, 71, 900, 33, 1200, 7, 8, 1]])}


def transformer(norm, more_outputs=""):
    """The last block overflows on any request, and the first on token 71 alone."""
    weights = {
        f"w{k}{n}": normal(32, 32, seed=2 * n + (k == "o")) * 0.15 for k in "io" for n in range(3)
    }
    weights["wo2"][:, 1] = 20000
    weights["wi0"][:, 0], weights["wi0"][0, 0], weights["wo0"][0, 2] = 0, 1, 20000
    table = normal(20000, 32)
    table[:, 0] = -abs(table[:, 0]) - 1
    table[71, 0] = 12
    parts = [f"{NORMS[norm]}  {BLOCK}"] * 3 + [NORMS[norm]]
    streams = "e", "s0", "s1", "s2"
    nodes = (p.replace("#", str(n)).replace("@", streams[n]) for n, p in enumerate(parts))
    return model(
        f"(int64[1,8] ids) => (float[1,8,32] n3{more_outputs}) {{ e = Gather(table, ids)  {' '.join(nodes)} }}",
        23,
        table=table,
        last=[-1],
        # So large that the result would be wrong unless it were scaled too.
        eps=np.float32(0.5),
        two=np.float32(2),
        gain=np.ones(32, "f"),
        bias=normal(32),
        **weights,
    )


def verified(proto, bundle, **options):
    options = {"precision": "fp16", "offload": "all", "require_full": True} | options
    report = trtsub.compile(proto, bundle, **options).to_dict()
    result = trtsub.verify(bundle, [RARE])
    assert (result.ok, result.fallbacks) == (True, {}), result
    return {n["name"]: n["precision"] for n in report["segments"][0]["nodes"] if n["precision"]}


@pytest.mark.parametrize("norm", NORMS)
def test_a_stream_that_only_norms_read_stays_in_fp16(norm, bundle):
    assert set(verified(transformer(norm), bundle).values()) == {"fp16"}


def test_it_is_scaled_on_openvino_too(bundle):
    assert set(verified(transformer("spelled out"), bundle, backend="openvino").values()) == {
        "fp16"
    }


def test_quantized_writers_are_scaled_by_their_scales(bundle):
    options = {"precision": "int8+fp16", "weight_only": True, "tolerance": np.inf}
    found = verified(transformer("spelled out"), bundle, **options)
    assert set(found.values()) == {"fp16 with int8 weights"}


def test_a_stream_that_is_an_output_has_all_its_writers_wide(bundle):
    found = verified(transformer("spelled out", ", float[1,8,32] s2"), bundle)
    assert found == {f"{k}{n}": p for k, p in (("up", "fp16"), ("down", "fp32")) for n in range(3)}
