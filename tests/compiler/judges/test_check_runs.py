"""When the engine check runs, what it reports and caches, and what it does about a crash."""

import os
import signal

import onnx
import pytest
from click.testing import CliRunner

import trtsub
from tests.compiler.judges.mistakes import (
    CHAIN,
    SHAPES,
    checked,
    compiled,
    doubled,
    doubled_at,
)
from tests.support import (
    cpu_reasons,
    layout,
    model,
    random_feed,
)
from trtsub.backend_rules.tensorrt.tellers import MisreadingTeller
from trtsub.backends import worker
from trtsub.backends.hosted_builder import attempt
from trtsub.checks.engine_check import check_engine
from trtsub.child import Child
from trtsub.cli import main
from trtsub.compiler.build import build_cache


@pytest.fixture
def checks(monkeypatch):
    """The checks that reached the worker."""
    seen, run = [], worker.Worker.run_plans

    def noting(self, function, *arguments):
        seen.extend([arguments] * (function is check_engine))
        return run(self, function, *arguments)

    monkeypatch.setattr(worker.Worker, "run_plans", noting)
    return seen


@pytest.fixture
def crash(monkeypatch):
    """Kills the worker at the first `times` doomed requests, and lists all that were doomed."""

    def on_requests(is_doomed, times):
        doomed, send = [], Child.send

        def send_after_the_signal(process, function, *arguments):
            if is_doomed(function, *arguments):
                doomed.append(arguments)
                if len(doomed) <= times:
                    os.kill(process.pid, signal.SIGKILL)
            send(process, function, *arguments)

        monkeypatch.setattr(Child, "send", send_after_the_signal)
        return doomed

    return on_requests


def test_the_report_says_what_was_checked(bundle):
    report = compiled(CHAIN, bundle, shapes=SHAPES)
    (done,) = checked(report)
    assert (done["by"], done["requests"] >= 3) == ("engine", True)
    assert f"matched ONNX Runtime on {done['requests']} requests" in " ".join(str(report).split())
    assert checked(trtsub.explain(bundle)) == [done]


def test_without_the_check_a_wrong_engine_ships(bundle, checks):
    report = compiled(CHAIN, bundle, doubled, shapes=SHAPES, check=False)
    assert (layout(report), checks) == (["engine: a b y"], [])
    assert checked(report) == [
        {"by": None, "requests": 0, "note": "The check is turned off.", "card": None}
    ]


@pytest.mark.parametrize(("flags", "by"), [([], "engine"), (["--no-check"], None)])
def test_the_commands_check_unless_told_not_to(flags, by, bundle, tmp_path):
    path = tmp_path / "m.onnx"
    onnx.save(model("(float[4] x) => (float[4] y) { y = Exp(x) }"), path)
    for line in ["compile", path, "-o", bundle, "--backend", "openvino"], ["rebuild", bundle]:
        result = CliRunner().invoke(main, [*map(str, line), *flags])
        assert result.exit_code == 0, result.output
        assert checked(trtsub.explain(bundle))[0]["by"] == by


def test_a_second_compile_takes_the_check_from_the_cache(bundle, checks):
    first = compiled(CHAIN, bundle, shapes=SHAPES)
    assert checked(compiled(CHAIN, bundle, shapes=SHAPES)) == checked(first)
    assert len(checks) == 1
    compiled(CHAIN, bundle, shapes=SHAPES, samples=[random_feed(CHAIN, N=4)])
    assert len(checks) == 2


def test_a_cached_plan_that_was_never_checked_is_not_believed(bundle):
    compiled(CHAIN, bundle, doubled, shapes=SHAPES, check=False)
    for _ in "first", "again":
        assert list(cpu_reasons(compiled(CHAIN, bundle, doubled, shapes=SHAPES))) == ["b"]


def test_another_version_of_trtsub_shares_nothing_in_the_cache(bundle, checks, monkeypatch):
    compiled(CHAIN, bundle, shapes=SHAPES)
    jobs, attempt = [], worker.Worker.attempt
    monkeypatch.setattr(
        worker.Worker, "attempt", lambda w, job: jobs.append(job) or attempt(w, job)
    )
    monkeypatch.setattr(build_cache, "own_version", lambda: "another")
    compiled(CHAIN, bundle, shapes=SHAPES)
    assert (sum(b"Sin" in job.model for job in jobs if job.plan), len(checks)) == (1, 2)


def test_rebuild_checks(bundle):
    compiled(CHAIN, bundle, shapes=SHAPES, check=False)
    (done,) = checked(trtsub.rebuild(bundle))
    assert (done["by"], done["requests"] >= 3) == ("engine", True)


def test_rebuild_refuses_a_wrong_engine_and_leaves_the_bundle(bundle):
    compiled(CHAIN, bundle, doubled_at(40), shapes=SHAPES, check=False)
    before = (bundle / "manifest.json").read_bytes()
    with pytest.raises(trtsub.CompileError, match=r"gets engine_0 wrong: 'y' is .*x\[40, 1, 1\]"):
        trtsub.rebuild(bundle)
    assert (bundle / "manifest.json").read_bytes() == before


def test_without_a_gpu_the_report_says_why_nothing_ran(bundle, no_gpu):
    proto = model("(float[4] x) => (float[4] y) { y = Exp(x) }")
    for report in trtsub.compile(proto, bundle), trtsub.rebuild(bundle):
        (done,) = checked(report)
        assert (done["by"], done["requests"]) == ("parser", 0)
        assert "cannot run its plan. It is checked when it first loads" in done["note"]
    assert checked(trtsub.explain(proto))[0]["note"] == "It is not built."


def test_without_a_gpu_the_parser_shows_a_wrong_rank(no_gpu, monkeypatch):
    monkeypatch.setattr(MisreadingTeller, "tell", lambda *_: trtsub.Verdict.accept())
    proto = model("(float[N,3] x) => (float[] y) { a = Sin(x)  y = Squeeze(a) }")
    report = trtsub.explain(proto, shapes={"x": ((1, 3), (2, 3), (4, 3))}, offload="all")
    assert layout(report) == ["engine: a", "cpu: y"]
    assert "rank 2, where ONNX has float32 of rank 1" in cpu_reasons(report)["y"]


def test_a_crashed_build_is_tried_again_before_any_search(bundle, crash):
    builds = crash(
        lambda function, job=None, *_: function is attempt and job.plan and b"Sin" in job.model, 1
    )
    assert layout(compiled(CHAIN, bundle, shapes=SHAPES)) == ["engine: a b y"]
    assert builds == [builds[0]] * 2


def test_a_node_that_crashes_its_check_goes_to_the_cpu(bundle, crash):
    proto = model("(float[4] x) => (float[4] y) { y = Sin(x) }")
    crash(lambda function, *_: function is check_engine, times=99)
    report = compiled(proto, bundle)
    assert layout(report) == ["cpu: y"]
    assert "gets it wrong: it crashed (Killed)" in cpu_reasons(report)["y"]
