"""Engines serve only while they agree with the caller's own session."""

import time

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import trtsub
from tests.dropin.test_session import OPTIONS, PROTO, ask, served
from tests.support import assert_same, model, normal, reference
from trtsub.backends.cpu import Cpu
from trtsub.backends.openvino import runtime
from trtsub.bundle.manifest import REFERENCE_FILE
from trtsub.checks.compare.tolerances import default_tolerances
from trtsub.dropin.bundles.background_compiler import BackgroundCompiler
from trtsub.dropin.engines import replay
from trtsub.options.precision import Precision

DATA, X = PROTO.SerializeToString(), normal(2, 4)


@pytest.fixture
def spoil(monkeypatch):
    """Multiplies the engines' outputs in this process, where no compile's check sees it."""

    def by(factor):
        collect = runtime._Runner.collect
        spoilt = lambda self: [each * np.float32(factor) for each in collect(self)]  # noqa: E731
        monkeypatch.setattr(runtime._Runner, "collect", spoilt)

    return by


@pytest.fixture
def always_compared(monkeypatch):
    monkeypatch.setattr(replay, "_PAUSE_FACTOR", 0)
    monkeypatch.setattr(replay, "_LEAST_PAUSE_SECONDS", 0)


def save_with_data(weights, folder):
    proto = model("(float[N,4] x) => (float[N,4] y) { y = MatMul(x, w) }", w=weights)
    (folder / "w").unlink(missing_ok=True)
    onnx.save(proto, folder / "m.onnx", save_as_external_data=True, location="w", size_threshold=0)
    return folder / "m.onnx"


def test_replaced_weights_answer_after_a_compile_and_after_a_restart():
    options, mine = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(np.eye(4, dtype="f"))
    options.add_initializer("w", mine)
    # The warm-up gives the same answer with any weights.
    for requests in (X, X), (0 * X, X, X):
        with (
            pytest.warns(trtsub.FallbackWarning, match="options replace weights"),
            trtsub.InferenceSession(DATA, options, **OPTIONS) as session,
        ):
            for x in requests:
                assert_same(session.run(None, {"x": x}), [x])
                session.wait_for_engines()
            assert session.get_providers() == ["CPUExecutionProvider"]


def test_a_data_file_that_is_replaced_does_not_change_the_answers(tmp_path):
    with trtsub.InferenceSession(save_with_data(np.eye(4, dtype="f"), tmp_path), **OPTIONS) as ours:
        save_with_data(normal(4, 4), tmp_path)
        with pytest.warns(trtsub.FallbackWarning, match="has been replaced"):
            ours.run(None, {"x": X})
            assert not ours.wait_for_engines()
        assert_same(ours.run(None, {"x": X}), [X])


def test_engines_follow_the_options_folder_of_external_data(tmp_path):
    data, options = (
        save_with_data(np.eye(4, dtype="f"), tmp_path).read_bytes(),
        ort.SessionOptions(),
    )
    key = "session.model_external_initializers_file_folder_path"
    options.add_session_config_entry(key, str(tmp_path))
    with trtsub.InferenceSession(data, options, wait=True, **OPTIONS) as session:
        assert_same(session.run(None, {"x": X}), [X])
        assert served(session) == (1, 0)


def test_a_bundle_that_is_wrong_on_this_machine_answers_no_request(bundle, spoil):
    trtsub.compile(PROTO, bundle, shapes={"x": (2, 4)}, **OPTIONS)
    spoil(-1)
    with trtsub.InferenceSession(bundle) as session:
        with pytest.warns(trtsub.FallbackWarning, match="not used.*'y' is .* off"):
            ask(session, 2)
            assert not session.wait_for_engines()
        assert served(session) == (0, 1)


def test_a_gross_error_sends_the_traffic_back(spoil, always_compared):
    with trtsub.InferenceSession(DATA, wait=True, **OPTIONS) as session:
        ask(session, 2)
        session.wait_for_engines()
        spoil(2)
        with pytest.warns(trtsub.FallbackWarning, match="runs on ONNX Runtime"):
            session.run(None, {"x": X})
            assert not session.wait_for_engines()
        ask(session, 2)
        assert session.stats()["onnxruntime"]["beyond_tolerance"] == 1
    with trtsub.InferenceSession(DATA, **OPTIONS) as restarted:
        assert restarted.get_providers() == ["CPUExecutionProvider"]


@pytest.mark.parametrize("precision", ["int8", "int4+fp16"])
def test_zeros_are_a_gross_error_in_any_precision(precision, tmp_path):
    (tmp_path / REFERENCE_FILE).write_bytes(DATA)
    right = {"y": reference(PROTO, {"x": X})[0]}
    answers = replay.UnequalAnswers({"x": X}, {"y": 0 * right["y"]}, right)
    tolerances = default_tolerances(Precision(precision).tolerance)
    assert replay._judge(answers, tmp_path, Cpu(), tolerances).is_gross


def test_a_small_error_is_counted_and_becomes_a_sample(spoil, always_compared, monkeypatch):
    with trtsub.InferenceSession(DATA, wait=True, **OPTIONS) as session:
        ask(session, 2)
        session.wait_for_engines()
        spoil(1.005)
        orders = []
        monkeypatch.setattr(BackgroundCompiler, "start", lambda self: orders.append(self._order()))
        for size in 1, 2, 3:
            session.run(None, {"x": size * X})
            assert session.wait_for_engines()
        assert session.stats()["onnxruntime"]["beyond_tolerance"] == 3
        (order,) = orders
        assert any(np.array_equal(each["x"], 3 * X) for each in order.requests)


def test_comparing_takes_a_hundredth_of_the_time(bundle, monkeypatch):
    trtsub.compile(PROTO, bundle, shapes={"x": (2, 4)}, **OPTIONS)
    with trtsub.InferenceSession(bundle) as session:
        for _ in range(100):
            ask(session, 2)
        serving, now = session._trtsub.engines.serving, time.monotonic()
        serving.pause_replays(since=now - 10)
        compared = session.stats()["onnxruntime"]["compared"]
        ask(session, 2)
        assert serving.paused_until >= now + 990
        assert served(session) == (101, 0) and compared < 50


def test_random_outputs_do_not_keep_engines_out():
    proto = model(
        "(float[N,4] x) => (y, z) { y = MatMul(x, w)  z = RandomNormalLike(x) }", w=normal(4, 4)
    )
    options = OPTIONS | {"offload": "all", "wait": True}
    with trtsub.InferenceSession(proto.SerializeToString(), **options) as session:
        session.run(None, {"x": X})
        assert served(session) == (1, 0)


def test_an_empty_request_and_one_with_a_nan_cost_no_engine():
    proto = model("(float[N,4] x) => (y) { p = MatMul(x, w)  y = Relu(p) }", w=normal(4, 4))
    options = OPTIONS | {"check": True, "shapes": {"x": ((0, 4), (2, 4), (4, 4))}}
    for x in np.where(np.eye(2, 4), np.nan, X).astype(np.float32), X[:0]:
        with trtsub.InferenceSession(proto.SerializeToString(), wait=True, **options) as session:
            assert session.run(None, {"x": x})[0].shape == x.shape
            session.run(None, {"x": X})
            # The Relu would lose the NaN, so that one request is ONNX Runtime's.
            assert served(session) == (1 if x.size else 2, 0)


def test_a_given_bundle_that_is_often_a_little_off_is_given_up(bundle, spoil, always_compared):
    trtsub.compile(PROTO, bundle, backend="openvino", offload="all", dims={"N": 2})
    with trtsub.InferenceSession(bundle, offload="all") as session:
        session.run(None, {"x": X})
        assert session.wait_for_engines()
        spoil(1.004)
        with pytest.warns(trtsub.FallbackWarning, match="engines are not used"):
            for _ in range(12):
                session.run(None, {"x": X})
                session.wait_for_engines()
        assert session.get_providers() == ["CPUExecutionProvider"]
