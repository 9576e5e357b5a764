"""An engine that was built without a GPU proves itself where it first loads."""

import io
import subprocess
import sys
import warnings

import numpy as np
import pytest

import trtsub
from tests.decoders.models import decoder
from tests.support import assert_same, model, normal, random_feed, reference, runs, segments

TWO_ENGINES = model(
    "(float[N,64] x) => (float[N,64] y) { a = MatMul(x, w)  b = Tanh(a)  c = Cos(b)  y = MatMul(c, w) }",
    w=normal(64, 64) / 8,
)
OPTIONS = {"dims": {"N": (1, 8)}, "cpu_ops": "Cos", "offload": "all"}
FEED = {"x": normal(3, 64)}


def last_row_zeroed(array):
    array = array.copy()
    array[-1] = 0
    return array


FAULTS = {
    "scaled": lambda y: y * y.dtype.type(1.05),
    "shifted": lambda y: np.roll(y, 1, -1),
    "one row": last_row_zeroed,
    "one channel": lambda y: last_row_zeroed(y.T).T,
}


def plant(gpu, fault, where=lambda known, feed: "x" in feed):
    def compute(known, feed, run, kernels):
        first, *rest = run(feed)
        return [fault(first) if where(known, feed) else first, *rest]

    gpu.compute = compute


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_engine_does_not_serve_and_the_others_do(fault, precision, bundle, gpu):
    trtsub.compile(TWO_ENGINES, bundle, precision=precision, **OPTIONS)
    gpu.know(bundle)
    plant(gpu, FAULTS[fault])
    with pytest.warns(trtsub.FallbackWarning) as told, trtsub.load(bundle) as session:
        assert_same(session.run(None, FEED), reference(TWO_ENGINES, FEED), 1e-2)
    (warning,) = told
    assert "output 'b' is" in str(warning.message) and "on this card" in str(warning.message)
    assert runs(session) == {"engine_0": (0, 1), "engine_1": (1, 0)}
    assert session.stats()["engine_0"]["fallbacks"] == {"failed_check": 1}
    with pytest.raises(trtsub.EngineError, match=r"engine_0 cannot serve.*off ONNX Runtime's"):
        trtsub.load(bundle, fallback="error")


def test_the_verdict_is_cached_for_each_kind_of_card(bundle, gpu):
    trtsub.compile(TWO_ENGINES, bundle, **OPTIONS)
    gpu.know(bundle)

    def runs_in_a_load(**options):
        gpu.calls.clear()
        with trtsub.load(bundle, fallback="error", **options) as session:
            assert runs(session) == {"engine_0": (0, 0), "engine_1": (0, 0)}
        return gpu.calls["enqueue"]

    assert (first := runs_in_a_load()) >= 2
    assert (runs_in_a_load(), runs_in_a_load(cache_dir=False)) == (0, first)
    gpu.capability = 8, 6
    assert runs_in_a_load() == first


def test_a_full_card_is_no_verdict(bundle, gpu):
    trtsub.compile(TWO_ENGINES, bundle, **OPTIONS)
    gpu.know(bundle)
    gpu.failures["allocate"] = 1
    with pytest.warns(trtsub.FallbackWarning, match="Free some of the card's memory"):
        trtsub.load(bundle).close()
    trtsub.load(bundle, fallback="error").close()


def test_a_plan_that_was_checked_on_this_kind_of_card_is_not_checked_again(machine, bundle):
    gpu = machine()
    trtsub.compile(TWO_ENGINES, bundle, **OPTIONS)
    trtsub.load(bundle, fallback="error").close()
    assert gpu.calls["enqueue"] == 0
    gpu.inject(capability=[8, 6], wrong_kernels="LAZY")
    with pytest.raises(trtsub.EngineError, match="sm86"):
        trtsub.load(bundle, fallback="error")


def test_no_sample_gets_into_the_bundle(bundle):
    secret = np.full((3, 64), 1234.5678, np.float32)
    report = trtsub.compile(TWO_ENGINES, bundle, samples=[{"x": secret}], **OPTIONS)
    assert "checked when it first loads" in segments(report)[0]["checked"]["note"]
    files = list(bundle.glob("*.check.npz"))
    arrays = [each for file in files for each in np.load(io.BytesIO(file.read_bytes())).values()]
    assert len(files) == 2 and not any((each == secret[0, 0]).any() for each in arrays)
    assert sum(file.stat().st_size for file in files) < 50_000


@pytest.mark.parametrize(
    "text",
    [
        "n = RandomNormalLike(x)  y = Add(x, n)",
        "a = MatMul(x, w)  big = Mul(a, many)  y = Sin(big)",
        "a = MatMul(x, w)  b = Add(a, many)  y = Sub(b, many)",
    ],
)
def test_an_output_that_rounding_decides_is_no_fault(text, bundle, gpu):
    proto = model(
        f"(float[4,64] x) => (float[4,64] y) {{ {text} }}", w=normal(64, 64), many=np.float32(1e6)
    )
    trtsub.compile(proto, bundle, offload="all")
    gpu.know(bundle)
    gpu.compute = lambda known, feed, run, _: run(
        {n: e * np.float32(1 + 1e-6) for n, e in feed.items()}
    )
    with trtsub.load(bundle, fallback="error") as session:
        session.run(None, random_feed(proto))
    assert runs(session) == {"engine_0": (1, 0)}


@pytest.mark.parametrize(
    "where",
    [
        lambda known, feed: feed["input_ids"].shape[1] == 1,
        lambda known, feed: feed["input_ids"].shape[1] > 32,
    ],
    ids=["a token", "a long prompt"],
)
def test_a_decoder_is_checked_in_each_profile(where, bundle, gpu):
    trtsub.compile(decoder(), bundle, context=40, precision="fp16")
    gpu.know(bundle)
    plant(gpu, FAULTS["shifted"], where)
    with pytest.raises(trtsub.EngineError, match="off ONNX Runtime's"):
        trtsub.load(bundle, fallback="error")


def test_the_drop_in_counts_it_too(bundle, gpu):
    trtsub.compile(TWO_ENGINES, bundle, **OPTIONS)
    gpu.know(bundle)
    plant(gpu, FAULTS["scaled"])
    with warnings.catch_warnings(record=True) as told, trtsub.InferenceSession(bundle) as session:
        for _ in range(2):
            assert_same(session.run(None, FEED), reference(TWO_ENGINES, FEED))
        assert session.stats()["onnxruntime"]["fallbacks"] == {"failed_check": 2}
    assert ["fails its check" in str(each.message) for each in told] == [True]


def test_the_check_imports_neither_onnx_nor_the_compiler():
    program = (
        "import sys, trtsub.runtime.loading\nprint({'onnx', 'trtsub.compiler'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_an_engine_that_only_overflows_fails_and_is_tried_again_at_the_next_load(bundle, gpu):
    trtsub.compile(TWO_ENGINES, bundle, precision="fp16", **OPTIONS)
    gpu.know(bundle)
    sound = gpu.compute
    gpu.compute = lambda known, feed, run, kernels: [each * np.nan for each in run(feed)]
    with pytest.raises(trtsub.EngineError, match="NaN or infinite for each made-up request"):
        trtsub.load(bundle, fallback="error")
    gpu.compute = sound
    trtsub.load(bundle, fallback="error").close()
