"""The drop-in session. Its compiles are real, and its engines are OpenVINO's."""

import logging
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest

import trtsub
from tests.decoders.models import PlainLoop, decoder, tokens
from tests.runtime.test_binding import PROTO as TWO_OUTPUTS
from tests.runtime.test_binding import X, on_gpu, on_the_host  # noqa: F401
from tests.support import assert_same, model, normal, reference
from trtsub.dropin.bundles import background_compiler
from trtsub.dropin.bundles.background_compiler import BackgroundCompiler
from trtsub.dropin.engines import background

PROTO = model("(float[N,4] x) => (float[N,4] y) { y = MatMul(x, w) }", w=normal(4, 4))
OPTIONS = {"backend": "openvino", "check": False}


@pytest.fixture
def path(tmp_path):
    onnx.save(PROTO, tmp_path / "modèle 1.onnx")
    return tmp_path / "modèle 1.onnx"


def ask(session, rows, proto=PROTO):
    feed = {"x": normal(rows, 4)}
    assert_same(session.run(None, feed), reference(proto, feed))


def served(session):
    """By the engine of any bundle, and by ONNX Runtime's own session."""
    stats = session.stats()
    return stats.get("engine_0", {}).get("engine_runs", 0), stats["onnxruntime"]["cpu_runs"]


def test_it_switches_under_threads_and_a_restart_has_its_engines(path, tmp_path, caplog):
    caplog.set_level(logging.INFO, "trtsub")
    secret, done = np.full((2, 4), 1234.5678, np.float32), threading.Event()

    def client(rows):
        count = 0
        while not done.wait(0.002):
            ask(session, rows)
            count += 1
        return count

    with trtsub.InferenceSession(path, backend="openvino") as session:
        session.run(None, {"x": secret})
        assert (served(session), session.get_providers()) == ((0, 1), ["CPUExecutionProvider"])
        with ThreadPoolExecutor(3) as pool:
            counts = pool.map(client, (1, 2, 3))
            assert session.wait_for_engines()
            ask(session, 30)
            done.set()
            assert sum(counts) + 2 == sum(served(session))
        assert served(session)[0] > 0
    assert f"Engines now serve {path}" in caplog.text
    cached = [each.read_bytes() for each in (tmp_path / "user-cache").rglob("*") if each.is_file()]
    assert cached and not any(secret[0].tobytes() in each for each in cached)
    with trtsub.InferenceSession(path.read_bytes(), backend="OpenVINO") as restarted:
        ask(restarted, 7)
        assert served(restarted) == (1, 0)
    with trtsub.InferenceSession(path, backend="openvino", precision="bf16") as other:
        assert not other.wait_for_engines()


def test_repeated_misses_widen_the_ranges_a_bounded_number_of_times(path, monkeypatch):
    monkeypatch.setattr(background_compiler, "_MOST_COMPILES", 2)
    with trtsub.InferenceSession(path, wait=True, shapes={"x": (2, 4)}, **OPTIONS) as session:
        ask(session, 2)
        assert served(session) == (1, 0)
        for rows in 100, 10_000:
            for _ in range(3):
                ask(session, rows)
            session.wait_for_engines()
            for each in 2, 300:
                ask(session, each)
        stats = session.stats()["engine_0"]
        assert (served(session), stats["cpu_runs"]) == ((1 + 4, 0), 3 + 3)
        assert stats["fallbacks"] == {"out_of_range": 3 + 3}
        assert stats["missed"] == [{"input": "x", "shape": [10_000, 4], "count": 3}]


def test_headroom_that_the_model_refuses_gives_way_to_the_requests_own_ranges():
    proto = model(
        """(float[N,4] x) => (float[N,4] y) {
            n = Shape<end = 1>(x)  row = Gather(table, n)  y = Add(x, row) }""",
        table=normal(8, 4),
    )
    with trtsub.InferenceSession(proto.SerializeToString(), wait=True, **OPTIONS) as session:
        ask(session, 3, proto)
        assert served(session) == (1, 0)


def test_workers_that_start_together_compile_once(path, tmp_path, monkeypatch):
    (tmp_path / "counting.py").write_text(
        "import trtsub\n"
        "class Counting(trtsub.Teller):\n"
        "    def tell(self, node, graph):\n"
        "        open(__file__ + '.calls', 'a').write('.')\n"
        "        return trtsub.Verdict.accept()\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    options = OPTIONS | {"tellers": [__import__("counting").Counting()]}
    workers = [trtsub.InferenceSession(path, **options) for _ in range(2)]
    for rows, each in enumerate(workers, 1):
        ask(each, rows)
    assert all(each.wait_for_engines() for each in workers)
    assert (tmp_path / "counting.py.calls").read_text() == "."


def test_other_external_weights_miss_the_cache(tmp_path):
    for seed in range(2):
        proto = model(
            "(float[N,4] x) => (float[N,4] y) { y = MatMul(x, w) }", w=normal(4, 4, seed=seed)
        )
        (folder := tmp_path / str(seed)).mkdir()
        copy = onnx.ModelProto.FromString(proto.SerializeToString())
        onnx.save(
            copy, folder / "m.onnx", save_as_external_data=True, location="w", size_threshold=0
        )
        with trtsub.InferenceSession(folder / "m.onnx", wait=True, **OPTIONS) as session:
            ask(session, 3, proto)
            assert served(session) == (1, 0)


def test_a_failed_compile_warns_once_and_the_cpu_goes_on(path):
    with pytest.warns(trtsub.FallbackWarning, match="runs on ONNX Runtime.*require_full") as seen:
        session = trtsub.InferenceSession(path, cpu_ops="MatMul", require_full=True, **OPTIONS)
        for _ in range(2):
            ask(session, 2)
            assert not session.wait_for_engines()
    assert (len(seen), served(session)) == (1, (0, 2))


def test_with_no_gpu_it_says_so_and_builds_nothing(path, no_gpu, monkeypatch):
    monkeypatch.setattr(background, "Child", None)
    with pytest.warns(trtsub.FallbackWarning, match="nothing is built.*openvino"):
        session = trtsub.InferenceSession(path, wait=True)
    ask(session, 2)
    assert not session.wait_for_engines()


def test_a_mistyped_option_is_refused_at_once(path):
    with pytest.raises(trtsub.OptionError, match="Did you mean 'precision'"):
        trtsub.InferenceSession(path, precison="fp16")


def test_it_has_onnx_runtimes_whole_interface_on_a_bundle(bundle):
    trtsub.compile(TWO_OUTPUTS, bundle, shapes={"x": (3, 4)}, backend="openvino")
    theirs, answers = onnxruntime.InferenceSession(TWO_OUTPUTS.SerializeToString()), queue.Queue()
    expected = theirs.run(None, {"x": X})
    with trtsub.InferenceSession(bundle) as ours:
        assert isinstance(ours, onnxruntime.InferenceSession)
        assert [(n.name, n.type, n.shape) for n in ours.get_inputs()] == [
            ("x", "tensor(float)", ["N", 4])
        ]
        assert_same(*(on_the_host(each, np.zeros_like(X)) for each in (ours, theirs)))
        values = ours.run_with_ort_values(None, {"x": onnxruntime.OrtValue.ortvalue_from_numpy(X)})
        assert_same([each.numpy() for each in values], expected)
        ours.run_async(None, {"x": X}, lambda *given: answers.put(given), "mine")
        outputs, *rest = answers.get()
        assert_same(outputs, expected)
        assert (rest, served(ours)) == (["mine", ""], (4, 0))
        with pytest.raises(onnxruntime.capi.onnxruntime_pybind11_state.InvalidArgument):
            ours.run(None, {"x": X.astype(float)})
    assert_same(ours.run(None, {"x": X}), expected)


def test_bound_device_memory_is_answered_before_there_are_engines(gpu, on_gpu, monkeypatch):  # noqa: F811
    monkeypatch.setattr(BackgroundCompiler, "start", lambda self: None)
    (source, _), (target, y) = on_gpu(X), on_gpu(np.zeros_like(X))
    with trtsub.InferenceSession(TWO_OUTPUTS.SerializeToString(), **OPTIONS) as session:
        bound = session.io_binding()
        bound.bind_input("x", "cuda", 0, np.float32, X.shape, source)
        bound.bind_output("y", "cuda", 0, np.float32, X.shape, target)
        bound.bind_output("z", "cuda")
        session.run_with_iobinding(bound)
        assert_same([y, bound.copy_outputs_to_cpu()[1]], [np.tanh(X), -X])
        assert served(session) == (0, 1)


def test_a_second_request_waits_for_a_compile_whose_thread_is_still_starting(path, monkeypatch):
    start = threading.Thread.start

    def slowly(thread):
        time.sleep(0.3 * (thread.name == "trtsub"))
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", slowly)
    with trtsub.InferenceSession(path, wait=True, **OPTIONS) as session:
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(ask, [session] * 2, (1, 2)))
        assert served(session) == (2, 0)


def test_misses_of_profiles_start_no_compile(path, monkeypatch):
    profiles = {"one": {"dims": {"N": 1}}}
    with trtsub.InferenceSession(path, wait=True, profiles=profiles, **OPTIONS) as session:
        monkeypatch.setattr(BackgroundCompiler, "start", None)
        for _ in range(3):
            ask(session, 2)
        assert session.stats()["engine_0"]["fallbacks"] == {"out_of_range": 3}


def test_a_callback_may_close_the_session_and_later_ones_still_come(path):
    session, answers = trtsub.InferenceSession(path, **OPTIONS), queue.Queue()

    def callback(outputs, _, failure):
        session.close()
        answers.put((outputs[0].shape, failure))

    for _ in range(2):
        session.run_async(None, {"x": normal(2, 4)}, callback, None)
        assert answers.get(timeout=20) == ((2, 4), "")


def test_a_subclass_may_redefine_the_interface(path):
    class Own(trtsub.InferenceSession):
        get_inputs = run = None

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = -1
    with Own(path, options, **OPTIONS) as session:
        feed = {"x": onnxruntime.OrtValue.ortvalue_from_numpy(X)}
        assert_same(
            [session.run_with_ort_values(None, feed)[0].numpy()], reference(PROTO, {"x": X})
        )


def test_a_request_that_numpy_cannot_hold_is_still_answered():
    proto = model("(bfloat16[4] x) => (float[4] y) { y = Cast<to = 1>(x) }")
    bits = np.zeros(4, np.uint16)
    x = onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, onnx.TensorProto.BFLOAT16)
    with trtsub.InferenceSession(proto.SerializeToString(), **OPTIONS) as session:
        assert_same(session.run(None, {"x": x}), [np.zeros(4, np.float32)])
        assert session.stats()["onnxruntime"]["fallbacks"] == {"other_interface": 1}


def test_compiles_wait_their_turn(monkeypatch):
    alive, most, child = set(), [], background.Child

    class Counted(child):
        def __enter__(self):
            alive.add(self)
            most.append(len(alive))
            return self

        def __exit__(self, *error):
            alive.remove(self)
            super().__exit__(*error)

    monkeypatch.setattr(background, "Child", Counted)
    options = OPTIONS | {"shapes": {"x": (2, 4)}}
    sessions = [trtsub.InferenceSession(PROTO.SerializeToString(), **options) for _ in range(3)]
    sessions.pop().close()
    assert all(each.wait_for_engines() for each in sessions)
    assert most == [1, 1]


def test_a_library_that_the_caller_has_registered_is_not_registered_again(path):
    class Options(onnxruntime.SessionOptions):
        def register_custom_ops_library(self, path):
            raise AssertionError(path)

    with trtsub.InferenceSession(path, Options(), op_libraries=path, **OPTIONS) as session:
        assert [each.name for each in session.get_inputs()] == ["x"]


def test_context_is_for_the_models_that_have_a_cache():
    plain = PlainLoop(proto := decoder())
    feeds = (PROTO, {"x": normal(2, 4)}), (proto, plain.feed(tokens(1, 3)) | plain.cache)
    for each, feed in feeds:
        with trtsub.InferenceSession(
            each.SerializeToString(), wait=True, context=40, **OPTIONS
        ) as session:
            assert_same(session.run(None, feed), reference(each, feed))
            assert served(session) == (1, 0)


def test_a_model_with_tensorrts_own_op_opens_and_gets_its_engine():
    proto = model(
        """(float[1,64,4] boxes, float[1,64,3] scores) => (int32[1,1] n, float[1,5,4] found, float[1,5] best, int32[1,5] classes) {
            n, found, best, classes = custom.EfficientNMS_TRT <score_threshold = 0.25, iou_threshold = 0.45, max_output_boxes = 5,
                background_class = -1, score_activation = 0, box_coding = 1> (boxes, scores) }"""
    )
    proto.graph.node[0].domain = proto.opset_import[2].domain = "trt.plugins"
    onnx.helper.set_model_props(proto, {"names": "cat"})
    feed = {"boxes": np.abs(normal(1, 64, 4)), "scores": np.abs(normal(1, 64, 3)) / 4}
    with trtsub.InferenceSession(proto.SerializeToString(), offload="all", **OPTIONS) as session:
        first = session.run(None, feed)
        session.set_providers(["CPUExecutionProvider"])
        assert session.wait_for_engines() and first[0].item() == 5
        assert_same(session.run(None, feed), first)
        assert session.get_modelmeta().custom_metadata_map == {"names": "cat"}
