"""By default, a decoder in a lower precision is judged by the probabilities that it gives."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import trtsub
from tests.decoders.models import decoder, tokens
from trtsub.checks.compare.metrics import BuiltInMetric
from trtsub.compiler.observations import Observations

OPTIONS = {"context": 80, "backend": "tensorrt-rtx", "target": "8.9", "cache_dir": False}


@pytest.mark.parametrize(
    ("precision", "limit"), [("fp16", 0.001), ("int8+fp16", 0.01), ("int4+fp16", 0.15)]
)
def test_the_limit_follows_the_bits_and_verify_shares_it(precision, limit, bundle):
    report = trtsub.compile(
        decoder(), bundle, precision=precision, weight_only="+" in precision, **OPTIONS
    )
    accuracy, result = report.to_dict()["accuracy"], trtsub.verify(bundle)
    assert accuracy["by_metric"] and accuracy["error"] <= accuracy["tolerance"] == limit
    assert result.ok and result.outputs["logits"].error == pytest.approx(accuracy["error"], 0.2)
    assert "KL divergence" in str(report) and "KL divergence" in str(result)


def test_a_tolerance_that_is_given_is_still_a_relative_error(bundle):
    trtsub.compile(decoder(), bundle, precision="int4+fp16", **OPTIONS)
    assert trtsub.verify(bundle).outputs["logits"].error < 0.15
    assert not trtsub.verify(bundle, tolerance=0.15).ok
    report = trtsub.compile(decoder(), bundle, precision="fp16", tolerance=0.05, **OPTIONS)
    assert not report.to_dict()["accuracy"]["by_metric"]


def test_hidden_states_are_no_logits(bundle):
    proto = decoder()
    proto.graph.node[-1].CopyFrom(onnx.helper.make_node("Identity", ["x2"], ["hidden"]))
    proto.graph.output[0].CopyFrom(
        onnx.helper.make_tensor_value_info("hidden", 1, ["batch", "new", 32])
    )
    report = trtsub.compile(proto, bundle, precision="fp16", **OPTIONS).to_dict()
    assert not report["accuracy"]["by_metric"]


def test_one_token_is_not_held_to_the_mean_of_many():
    wanted = np.random.default_rng(0).standard_normal((1, 64, 50))
    got, metric = wanted.copy(), BuiltInMetric("kl", fewest_rows=32)
    got[0, 0] *= 2
    one, many = (metric({"y": got[:, :n]}, {"y": wanted[:, :n]}) for n in (1, 64))
    assert one == pytest.approx(2 * many)


@pytest.mark.parametrize("has_samples", [False, True])
def test_calibration_lowers_the_error_where_some_channels_dominate(
    has_samples, bundle, monkeypatch
):
    proto, loud = decoder(depth=16), np.where(np.arange(64) % 16, 0.3, 6).astype("f")
    for each in (e for e in proto.graph.initializer if e.name in ("table", "places")):
        each.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(each) * loud / 4, each.name))
    samples = [{"input_ids": tokens(1, 70, seed)} for seed in range(3)] if has_samples else None

    def error():
        trtsub.compile(
            proto, bundle, precision="int4+fp16", tolerance=np.inf, samples=samples, **OPTIONS
        )
        return trtsub.verify(bundle, [{"input_ids": tokens(1, 78, 9)}]).outputs["logits"].error

    calibrated = error()
    monkeypatch.setattr(Observations, "measure_energies", lambda *given: None)
    assert calibrated < 0.8 * error()
