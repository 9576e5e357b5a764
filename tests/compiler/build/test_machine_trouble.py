"""Trouble with the card moves no node, and is not cached. The card is the stand-in."""

import time

import pytest

import trtsub
from tests.support import cpu_reasons, layout, model, random_feed, segments
from trtsub.dropin.bundles import background_compiler

CHAIN = model("(float[4,8] x) => (float[4,8] y) { a = Sin(x)  b = Sigmoid(a)  y = Tanh(b) }")
WHOLE, WITHOUT_B = ["engine: a b y"], ["engine: a", "cpu: b", "engine: y"]


def compiled(bundle, proto=CHAIN, **options):
    return trtsub.compile(proto, bundle, **{"offload": "all"} | options)


@pytest.mark.parametrize("fault", ["illegal_run", "illegal_build"])
def test_a_sticky_error_costs_only_the_node_that_causes_it(fault, machine, bundle):
    gpu = machine(**{fault: "Sigmoid"})
    report = compiled(bundle)
    assert layout(report) == WITHOUT_B
    assert "illegal memory access" in cpu_reasons(report)["b"]
    assert "restart" not in cpu_reasons(report)["b"]
    gpu.inject(**{fault: None})
    assert layout(compiled(bundle)) == WHOLE


def test_timing_and_the_guard_cannot_spoil_the_callers_cuda(machine, bundle):
    gpu = machine(illegal_run="Sigmoid")
    report = compiled(bundle, offload="profitable", cpu_ops="Tanh", check=False)
    assert "fails when it is run" in cpu_reasons(report)["b"]
    with pytest.raises(trtsub.CompileError, match=r"cannot be checked: .*illegal memory access"):
        compiled(bundle, samples=[random_feed(CHAIN)], tolerance=0.01, check=False)
    assert (gpu.sticky_error, gpu.calls["deserialize"]) == (None, 0)


def test_a_card_that_makes_no_context_fails_the_compile(machine, bundle):
    machine(no_context=["tensorrt_rtx"])
    with pytest.raises(
        trtsub.CompileError, match=r"cannot run even one Relu.*cuDNN graph"
    ) as raised:
        compiled(bundle)
    assert "has no target" not in str(raised.value)
    assert not bundle.exists()


@pytest.mark.parametrize(
    ("broken", "backend"), [("tensorrt", "tensorrt-rtx"), ("tensorrt_rtx", "tensorrt")]
)
def test_auto_takes_the_tensorrt_that_runs(broken, backend, machine, bundle):
    machine(standard=True, no_context=[broken])
    report = compiled(bundle, cache_dir=False)
    assert (report.to_dict()["backend"], layout(report)) == (backend, WHOLE)
    assert segments(report)[0]["checked"]["by"] == "engine"


def test_a_card_that_breaks_during_the_compile_fails_it(machine, bundle):
    gpu = machine()

    class Breaking(trtsub.Teller):
        def tell(self, node, graph):
            gpu.inject(no_context=["tensorrt_rtx"])
            return trtsub.Verdict.accept()

    with pytest.raises(trtsub.CompileError, match="cannot run even one Relu"):
        compiled(bundle, tellers=[Breaking()])


def test_rtx_says_itself_whether_it_runs_on_an_h100(machine, bundle):
    gpu = machine(capability=[9, 0])
    assert layout(compiled(bundle)) == WHOLE
    gpu.inject(no_context=["tensorrt_rtx"])
    with pytest.raises(trtsub.CompileError, match=r"cuDNN .* 9\.0.*`tensorrt` extra.*no GPU"):
        compiled(bundle, backend="tensorrt-rtx")


@pytest.mark.parametrize("target", ["9.0", "8.9,10.0"])
def test_a_target_that_rtx_lacks_names_the_way_to_it(target, bundle, no_gpu):
    with pytest.raises(trtsub.OptionError, match=r"`tensorrt` extra.*no GPU.*trtsub rebuild"):
        compiled(bundle, target=target)


@pytest.mark.parametrize(("stage", "op"), [("start", None), ("build", "Sin"), ("run", "Sin")])
def test_a_full_gpu_fails_the_compile_unless_it_passes(stage, op, machine, bundle):
    gpu = machine(full=stage, full_for=op)
    with pytest.raises(trtsub.CompileError, match="too little free memory, after 3 tries"):
        compiled(bundle)
    gpu.inject(full_times=1)
    assert layout(compiled(bundle)) == WHOLE
    assert gpu.faults["full_times"] == 0


def test_a_node_that_does_not_fit_on_an_idle_gpu_goes_to_the_cpu(machine, bundle):
    gpu = machine(full="build", full_for="Sigmoid", free_share=0.95)
    proto = model("(float[4] x) => (float[4] y) { y = Sigmoid(x) }")
    assert "does not fit into the GPU's memory" in cpu_reasons(compiled(bundle, proto))["y"]
    gpu.inject(full=None)
    assert layout(compiled(bundle, proto)) == ["engine: y"]


def test_the_drop_in_session_tries_again_when_the_gpu_has_room(machine, monkeypatch):
    gpu, feed = machine(full="run", full_for="Sin"), random_feed(CHAIN)
    options = {"cpu_ops": "Sigmoid", "offload": "all", "wait": True}
    monkeypatch.setattr(background_compiler, "_FIRST_PAUSE_SECONDS", 0.001)
    with trtsub.InferenceSession(CHAIN.SerializeToString(), **options) as session:
        with pytest.warns(trtsub.FallbackWarning, match="A later request tries again"):
            session.run(None, feed)
        assert session.get_providers() == ["CPUExecutionProvider"]
        # Now it compiles, but the service's own process has no room for one of the two plans.
        gpu.inject(full=None)
        gpu.failures["deserialize"] = 1
        for _ in range(2):
            time.sleep(0.01)
            session.run(None, feed)
        assert session.stats()["engine_0"]["engine_runs"] == 1


def test_a_bundle_that_a_fault_has_shaped_is_not_cached(machine):
    gpu, proto = (
        machine(illegal_run="Sigmoid"),
        model("(float[4] x) => (float[4] y) { y = Sigmoid(x) }"),
    )
    with (
        trtsub.InferenceSession(proto.SerializeToString()) as session,
        pytest.warns(trtsub.FallbackWarning, match="none of its nodes"),
    ):
        assert not session.wait_for_engines()
    gpu.inject(illegal_run=None)
    with trtsub.InferenceSession(proto.SerializeToString()) as session:
        assert session.wait_for_engines()


@pytest.mark.parametrize("kernels", ["NONE", "EAGER"])
def test_both_the_general_and_the_specialized_kernels_are_checked(kernels, machine, bundle):
    gpu = machine()
    proto = model("(float[N] x) => (float[N] y) { a = Sin(x)  y = Tanh(a) }")
    assert layout(compiled(bundle, proto, dims={"N": (1, 8)})) == ["engine: a y"]
    gpu.inject(wrong_kernels=kernels)
    assert not trtsub.verify(bundle).ok
    report = compiled(bundle, proto, dims={"N": (1, 8)}, cache_dir=False)
    assert layout(report) == ["engine: a", "cpu: y"]


def test_an_unreadable_list_of_kernels_does_not_cost_the_build(machine, bundle):
    machine(standard=True, inspector='{"Layers": [{"Name": "a "quoted" name"}]}')
    report = compiled(bundle, backend="tensorrt", cache_dir=False)
    assert (layout(report), segments(report)[0]["kernels"]) == (WHOLE, None)
