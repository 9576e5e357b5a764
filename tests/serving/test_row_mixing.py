"""Requests are joined only for a model whose rows keep to themselves."""

import numpy as np
import pytest

import trtsub
from tests.support import model, normal
from trtsub.bundle.reading import Bundle
from trtsub.ray import deployment
from trtsub.serving import triton_export
from trtsub.serving.row_mixing import why_not_to_join

SHAPES = {"x": ((1, 4), (2, 4), (8, 4))}


def compiled(nodes, bundle, backend="openvino"):
    weights = {"w": normal(4, 4), "rows": [0], "zero": 0, "one": np.float32(1)}
    proto = model(f"(float[N,4] x) => (float[N,4] y) {{ {nodes} }}", **weights)
    trtsub.compile(proto, bundle, backend=backend, shapes=SHAPES, check=False, tolerance=np.inf)
    return Bundle(bundle)


@pytest.mark.parametrize(
    "nodes",
    [
        "m = ReduceMean(x, rows)  y = Sub(x, m)",
        "y = Softmax<axis = 0>(x)",
        "y = CumSum(x, zero)",
        "first = Gather(x, rows)  y = Sub(x, first)",
        "s = Shape<end = 1>(x)  n = Cast<to = 1>(s)  y = Div(x, n)",
        "q, s, z = DynamicQuantizeLinear(x)  y = DequantizeLinear(q, s, z)",
        "m = ReduceMax(x)  c = Max(m, one)  y = Div(x, c)",
    ],
)
def test_a_model_whose_rows_mix_is_refused(nodes, bundle, tmp_path):
    opened = compiled(nodes, bundle)
    with pytest.raises(trtsub.OptionError, match="a row of 'y' depends on the other rows"):
        deployment(bundle, max_batch_size=8)
    with pytest.raises(trtsub.OptionError, match="cannot batch: a row of 'y'"):
        triton_export.export(opened, tmp_path / "repository", "m", True, 1, {})


@pytest.mark.parametrize(
    "nodes", ["p = MatMul(x, w)  y = Softmax(p)", "r = RandomNormalLike(x)  y = Add(x, r)"]
)
def test_a_model_whose_rows_stay_apart_is_joined(nodes, bundle):
    assert why_not_to_join(compiled(nodes, bundle), None) == ""


def test_a_tensorrt_bundle_asks_ray_for_a_gpu(bundle):
    def actor_options(**given):
        return deployment(bundle, **given)._bound_deployment.ray_actor_options

    compiled("y = MatMul(x, w)", bundle, "tensorrt-rtx")
    assert actor_options(ray_actor_options={"num_cpus": 2})["num_gpus"] == 1
    assert actor_options(ray_actor_options={"num_gpus": 0.5})["num_gpus"] == 0.5
    compiled("y = MatMul(x, w)", bundle)
    assert not actor_options().get("num_gpus")
