"""One list of calls, on ONNX Runtime's session and on ours, before and after the switch."""

import ctypes
import queue
import re
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest
from onnxruntime.capi import _pybind_state

import trtsub
from tests.support import model, normal
from trtsub.dropin.bundles.background_compiler import BackgroundCompiler

PROTO = model(
    "(float[N,4] x) => (float[N,4] y, bool[N,4] z) { y = Add(x, w)  z = Greater(x, w) }",
    w=np.float32([0, 1, 2, 3]),
)
X = np.arange(8, dtype=np.float32).reshape(2, 4)
ANSWERED, OTHERS = [], []


def answered(call):
    """Once there are engines, they serve such a call."""
    ANSWERED.append(call)
    return call


def value(array):
    return ort.OrtValue.ortvalue_from_numpy(array)


def bound(session, x=X):
    binding = session.io_binding()
    binding.bind_cpu_input("x", x)
    binding.bind_output("z")
    binding.bind_output("y")
    return binding


def after_other_allocations(result):
    assert [np.full_like(X, 7) for _ in range(50)]
    return result


@answered
def plain_runs(session):
    feeds = X, X.tolist(), value(X), np.asfortranarray(X), X[::-1]
    return [session.run(names, {"x": x}) for x in feeds for names in (None, [], ["z", "y"])]


@answered
def with_run_options(session):
    return session.run(["y"], {"x": X}, ort.RunOptions())


@answered
def ort_values(session):
    return after_other_allocations(session.run_with_ort_values(None, {"x": value(X)})[0].numpy())


@answered
def a_binding_that_is_dropped(session):
    session.run_with_iobinding(binding := bound(session))
    arrays = [each.numpy() for each in binding.get_outputs()]
    del binding
    return after_other_allocations(arrays)


@answered
def a_held_output_is_written_again(session):
    session.run_with_iobinding(binding := bound(session, x := X.copy()))
    held, copies = binding.get_outputs()[1], binding.copy_outputs_to_cpu()
    x += 1
    session.run_with_iobinding(binding)
    return held.numpy(), copies, binding.get_outputs_as_ortvaluevector().element_type_at(0)


@answered
def an_output_that_is_its_own_input(session):
    state, binding = X.copy(), session.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, X.shape, state.ctypes.data)
    binding.bind_output("y", "cpu", 0, np.float32, X.shape, state.ctypes.data)
    for _ in range(2):
        session.run_with_iobinding(binding)
    pointer = ctypes.c_void_p(binding.get_outputs()[0].data_ptr())
    return state, pointer.value == state.ctypes.data


@answered
def a_binding_that_is_cleared(session):
    session.run_with_iobinding(binding := bound(session))
    binding.clear_binding_inputs()
    binding.clear_binding_outputs()
    binding.bind_ortvalue_input("x", value(X[:1]))
    binding.bind_ortvalue_output("y", y := value(np.zeros((1, 4), np.float32)))
    before = len(binding.get_outputs()), isinstance(binding, ort.IOBinding)
    binding.synchronize_inputs()
    session.run_with_iobinding(binding)
    binding.synchronize_outputs()
    return before, y.numpy()


@answered
def in_the_background(session):
    answers = queue.Queue()
    session.run_async(["y"], {"x": X}, lambda *given: answers.put(given), "mine")
    return answers.get(timeout=30)


def terminated(session):
    (options := ort.RunOptions()).terminate = True
    return session.run(None, {"x": X}, options)


def another_shape_for_a_held_output(session):
    session.run_with_iobinding(binding := bound(session))
    binding.bind_cpu_input("x", X[:1])
    session.run_with_iobinding(binding)


def by_vectors(session):
    feeds, fetches = _pybind_state.OrtValueVector(), _pybind_state.OrtValueVector()
    feeds.push_back(value(X)._get_c_value())
    cpu = ort.OrtDevice.make("cpu", 0)._get_c_device()
    session.run_with_ortvaluevector(ort.RunOptions(), ["x"], feeds, ["y"], fetches, [cpu])
    return fetches[0].numpy()


class Foreign:
    shape, dtype = X.shape, X.dtype

    def __array__(self, *_, **__):
        return X

    def __repr__(self):
        return "a tensor"


OTHERS += [
    terminated,
    another_shape_for_a_held_output,
    by_vectors,
    lambda s: s.run(None, {"x": np.ones((5000, 4), np.float32)}),
    lambda s: s.run(None, {"x": X[:0]}),
    lambda s: s.run(None, {}),
    lambda s: s.run(None, {"x": X, "q": X}),
    lambda s: s.run(["q"], {"x": X}),
    lambda s: s.run("y", {"x": X}),
    lambda s: s.run(None, {"x": X.astype(float)}),
    lambda s: s.run(None, {"x": X.T}),
    lambda s: s.run(None, {"x": X[0]}),
    lambda s: s.run(None, {"x": None}),
    lambda s: s.run(None, {"x": Foreign()}),
    lambda s: s.run(None, {"x": tuple(X.tolist())}),
    lambda s: s.run(None, [X]),
    lambda s: s.run(None, None),
    lambda s: s.run(None, {"x": X}, "options"),
    lambda s: s.run_async(None, {}, print, None),
    lambda s: s.run_with_ort_values(None, {"x": X}),
    lambda s: s.io_binding().bind_cpu_input("q", X),
    lambda s: s.run_with_iobinding(s.io_binding()),
    lambda s: s.run_with_iobinding(bound(s, X.astype(float))),
    lambda s: [(e.name, e.type, e.shape) for e in (*s.get_inputs(), *s.get_outputs())],
    lambda s: (s.get_modelmeta().graph_name, s.get_session_options().intra_op_num_threads),
    lambda s: (s.get_providers()[-1], s.get_provider_options()["CPUExecutionProvider"]),
    lambda s: s.set_providers(["CPUExecutionProvider"]) or s.run(None, {"x": X}),
    lambda s: s.set_providers("CPUExecutionProvider", [1]),
]


def outcome(call, session):
    try:
        return repr(call(session))
    except Exception as error:
        return type(error), re.sub(r"0x\w+", "", str(error))


def with_threads():
    """`run_async` needs two."""
    (options := ort.SessionOptions()).intra_op_num_threads = 2
    return options


@pytest.mark.parametrize("has_engines", [False, True])
def test_each_call_gives_the_same_answer_or_error(has_engines, monkeypatch):
    data = PROTO.SerializeToString()
    theirs = ort.InferenceSession(data, with_threads())
    with trtsub.InferenceSession(
        data, with_threads(), backend="openvino", wait=has_engines
    ) as ours:
        if has_engines:
            ours.run(None, {"x": X})
        monkeypatch.setattr(BackgroundCompiler, "start", lambda self: None)
        for call in ANSWERED:
            assert outcome(call, ours) == repr(call(theirs)), call
        assert (ours.stats()["onnxruntime"]["cpu_runs"] == 0) == has_engines
        for number, call in enumerate(OTHERS):
            assert outcome(call, ours) == outcome(call, theirs), number


def test_the_outputs_of_a_loaded_bundles_binding_own_their_memory(bundle):
    trtsub.compile(PROTO, bundle, backend="openvino", shapes={"x": X.shape})
    with trtsub.load(bundle) as session:
        assert repr(a_binding_that_is_dropped(session)) == repr(session.run(["z", "y"], {"x": X}))


def test_session_options_and_adapters_hold_after_the_switch(tmp_path):
    proto = model("(float[N,4] x, float[4] w) => (float[N,4] y) { y = Add(x, w) }", w=normal(4))
    options, file, adapter = ort.SessionOptions(), ort.AdapterFormat(), ort.LoraAdapter()
    options.add_free_dimension_override_by_name("N", 2)
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    file.set_parameters({"w": value(zeros := np.zeros(4, np.float32))})
    file.export_adapter(str(tmp_path / "adapter"))
    adapter.Load(str(tmp_path / "adapter"))
    (adapted := ort.RunOptions()).add_active_adapter(adapter)
    given = {"backend": "openvino", "wait": True}
    with trtsub.InferenceSession(proto.SerializeToString(), options, **given) as session:
        session.run(None, {"x": X})
        assert Path(session.end_profiling()).read_text().count('"model_run"') == 1
        session.run(None, {"x": X})
        assert (session.run(None, {"x": X}, adapted)[0] == X + zeros).all()
        with pytest.raises(_pybind_state.InvalidArgument):
            session.run(None, {"x": X[:1]})
        assert session.stats()["engine_0"]["engine_runs"] == 1
        assert session.stats()["onnxruntime"]["fallbacks"] == {"profiling": 1, "run_options": 1}
