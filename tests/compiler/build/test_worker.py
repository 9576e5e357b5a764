"""The real builder's process is crashed or frozen in the middle of a job."""

import os
import signal

import pytest

import trtsub
from tests.support import cpu_reasons, layout, model
from trtsub.backends.hosted_builder import attempt
from trtsub.backends.spare_child import spare
from trtsub.child import Child

PROTO = model("(float[4] x) => (float[4] y) { a = Exp(x)  b = Erf(a)  y = Neg(b) }")


@pytest.fixture
def sabotage(monkeypatch):
    def on_jobs(is_doomed, sign):
        send = Child.send

        def send_after_the_signal(process, function, *arguments):
            if function is attempt and is_doomed(arguments[0]):
                os.kill(process.pid, sign)
            send(process, function, *arguments)

        monkeypatch.setattr(Child, "send", send_after_the_signal)

    return on_jobs


@pytest.mark.parametrize(
    ("sign", "reason"),
    [(signal.SIGKILL, "it crashed (Killed)"), (signal.SIGSTOP, "took over 2 s, the build_timeout")],
)
def test_a_node_that_takes_the_builder_down_goes_to_the_cpu(sign, reason, sabotage, offload):
    sabotage(lambda job: job.plan and b"Erf" in job.model, sign)
    report = offload(PROTO, build_timeout=2)
    assert layout(report) == ["engine: a", "cpu: b", "engine: y"]
    assert reason in cpu_reasons(report)["b"]


def test_a_crash_is_not_cached(sabotage, bundle, monkeypatch):
    sabotage(lambda job: b"Erf" in job.model, signal.SIGKILL)
    assert "b" in cpu_reasons(trtsub.compile(PROTO, bundle, offload="all"))
    monkeypatch.undo()
    assert layout(
        trtsub.compile(PROTO, bundle, offload="all", cache_dir=bundle.parent / "user-cache/trtsub")
    ) == ["engine: a b y"]


def test_a_builder_that_builds_nothing_fails_the_compile(sabotage, bundle):
    sabotage(lambda job: job.plan, signal.SIGKILL)
    with pytest.raises(trtsub.CompileError, match="cannot build even one Relu"):
        trtsub.compile(PROTO, bundle)


def test_the_builders_noise_stays_out_of_the_output(bundle, capfd):
    spare.discard()
    noisy = model("(float[4] x) => (int64[1,K] y) { a = Exp(x)  y = NonZero(a) }")
    assert layout(trtsub.compile(noisy, bundle, offload="all")) == ["engine: a", "cpu: y"]
    assert capfd.readouterr() == ("", "")


WATCH_NUMPY = """import os, pathlib, stat, sys
def note(event, arguments):
    if event == "import" and arguments[0] in ("numpy", "tensorrt_rtx", "openvino"):
        with pathlib.Path(__file__).with_name("seen").open("a") as out:
            print(stat.S_ISFIFO(os.fstat(0).st_mode) and threading.active_count() > 1, file=out)
import threading
sys.addaudithook(note)
"""


def test_no_child_loads_a_library_while_it_waits_on_standard_input(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(WATCH_NUMPY)
    monkeypatch.syspath_prepend(tmp_path)
    with trtsub.InferenceSession(PROTO.SerializeToString(), backend="openvino") as session:
        assert session.wait_for_engines()
    assert set((tmp_path / "seen").read_text().split()) == {"False"}
