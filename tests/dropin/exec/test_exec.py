"""`trtsub exec` and `trtsub.install`, on programs that know only ONNX Runtime."""

import os
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path

import onnx
import pytest

from tests.dropin.test_session import PROTO
from tests.support import model

KILL = "os.kill(os.getpid(), signal.SIGKILL)"
PROGRAM = """
import sys, numpy, onnxruntime
from onnxruntime import InferenceSession, IOBinding
session = InferenceSession("m.onnx", onnxruntime.SessionOptions(), providers=["CPUExecutionProvider"])
session.run(None, {"x": numpy.ones((2, 4), "f")})
bound = IOBinding(session)
bound.bind_cpu_input("x", numpy.ones((5, 4), "f"))
bound.bind_output("y")
session.run_with_iobinding(bound)
print(__name__, sys.argv[1:], bound.copy_outputs_to_cpu()[0].shape)
sys.exit(7)
"""


@pytest.fixture
def python(tmp_path):
    onnx.save(PROTO, tmp_path / "m.onnx")
    (tmp_path / "app.py").write_text(PROGRAM)

    def run(*words):
        return subprocess.run(
            [sys.executable, *words], cwd=tmp_path, capture_output=True, text=True
        )

    return run


def test_an_unedited_program_runs_on_engines_and_the_command_shows_its_report(python, tmp_path):
    done = python(
        "-m", "trtsub", "exec", "--wait", "--backend", "openvino", "app.py", "--wait", "-h"
    )
    assert (done.returncode, done.stdout) == (7, "__main__ ['--wait', '-h'] (5, 4)\n")
    share, times, command = done.stderr.splitlines()[-3:]
    assert re.fullmatch(
        r"  A request took [\d.]+ ms on engines, and [\d.]+ ms on ONNX Runtime\.", times
    )
    assert share == "m.onnx: engines served 2 of 2 requests (100%)."
    assert "1 engine, with 100" in python("-m", *shlex.split(command)).stdout
    again = python("-m", "trtsub", "exec", "--backend=openvino", "-m", "app")
    assert (again.returncode, again.stderr.splitlines()[-3]) == (7, share)


def test_a_programs_own_error_is_its_own(python, tmp_path):
    (tmp_path / "bad.py").write_text("open('missing')")
    done = python("-m", "trtsub", "exec", "bad.py")
    assert (done.returncode, "FileNotFoundError" in done.stderr) == (1, True)
    assert "no script or program 'absent'" in python("-m", "trtsub", "exec", "absent").stderr


def test_install_leaves_trtsubs_own_sessions_alone(python):
    script = """
import numpy, onnxruntime, trtsub
trtsub.install(backend="openvino")
trtsub.compile("m.onnx", "b", shapes={"x": (1, 4)}, cpu_ops="MatMul", backend="openvino")
made = []
trtsub.InferenceSession.__init__ = lambda *given, **options: made.append(options)
trtsub.load("b").run(None, {"x": numpy.ones((1, 4), "f")})
onnxruntime.InferenceSession("m.onnx", threads=1)
print([(each["backend"], each["threads"]) for each in made])"""
    assert python("-c", script).stdout == "[('openvino', 1)]\n"


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.parametrize(
    "end",
    [
        "session.close()",
        "pass",
        KILL,
        "signal.signal(signal.SIGALRM, signal.default_int_handler); signal.alarm(1)\n"
        "session.wait_for_engines()",
        # The fork outlives its parent, for as long as the compile does.
        "if os.fork() == 0:\n"
        "    os.closerange(1, 3)\n"
        "    for _ in range(600):\n"
        "        time.sleep(0.1 * bool(glob.glob('scratch/trtsub*')))\n"
        f"    os._exit(0)\n{KILL}",
    ],
    ids=["close", "exit", "kill", "interrupt", "fork"],
)
def test_no_process_or_file_is_left_behind(end, python, tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    (tmp_path / "stuck.py").write_text(
        "import time, trtsub\n"
        "class Stuck(trtsub.Teller):\n"
        "    def tell(self, node, graph):\n"
        "        open('started', 'w').close(); time.sleep(600)\n"
    )
    python(
        "-c",
        f"""
import glob, os, pathlib, signal, sys, time, trtsub, stuck
sys.path.append(pathlib.Path())
session = trtsub.InferenceSession("m.onnx", backend="openvino", shapes={{"x": (1, 4)}}, tellers=[stuck.Stuck()])
while not (os.path.exists("started") or not session._trtsub.engines._compiler.task.is_running):
    time.sleep(0.01)
{end}""",
    )

    def remains():
        found = []
        for each in Path("/proc").glob("[0-9]*/environ"):
            try:
                found += [each] * (str(scratch).encode() in each.read_bytes())
            except OSError:
                continue
        return [*found, *scratch.glob("trtsub*")]

    for _ in range(300):
        if not remains():
            break
        time.sleep(0.1)
    assert (tmp_path / "started").exists() and not remains()


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_fork_gets_engines_of_its_own(python):
    script = """
import numpy, onnxruntime, os, queue, time, trtsub
trtsub.install(backend="openvino", check=False, wait=True)
session, answers = onnxruntime.InferenceSession("m.onnx", provider="a slip"), queue.Queue()
def ask():
    session.run_async(None, {"x": numpy.ones((2, 4), "f")}, lambda y, *_: answers.put(y), None)
    print(answers.get(timeout=30)[0].shape, session.wait_for_engines(), flush=True)
ask()
time.sleep(0.1)
if os.fork() == 0:
    try:
        ask()
    finally:
        os._exit(0)
os.wait()"""
    done = python("-c", script)
    assert done.stdout == "(2, 4) True\n(2, 4) True\n"
    assert "ignores 'provider'" in done.stderr


def test_a_script_a_folder_and_a_module_run_as_the_main_module(python, tmp_path):
    (tmp_path / "late").mkdir()
    (tmp_path / "late/__main__.py").write_text("print(__name__)")
    for program in ["late/__main__.py"], ["late"], ["-m", "late"]:
        assert python("-m", "trtsub", "exec", *program).stdout == "__main__\n"
    assert "Traceback" not in python("-m", "trtsub", "exec", "-m", "absent").stderr


def test_the_summary_joins_a_models_sessions_and_takes_any_kind_of_input(python, tmp_path):
    proto = model(
        """(float[] x, optional(float[K]) o) => (float[] y, bool h) {
            y = Neg(x)  h = OptionalHasElement(o) }"""
    )
    (tmp_path / "inner").mkdir()
    onnx.save(proto, tmp_path / "inner/m.onnx")
    (tmp_path / "app.py").write_text(
        "import numpy, onnxruntime as ort, os\n"
        "os.chdir('inner')\n"
        "for x in [[1.0] * 4], ort.OrtValue.ortvalue_from_numpy(numpy.ones((3, 4), 'f')):\n"
        "    ort.InferenceSession('m.onnx').run(None, {'x': x})\n"
    )
    done = python("-m", "trtsub", "exec", "--backend=openvino", "app.py")
    share, advice, command = done.stderr.splitlines()[-3:]
    assert "--wait" in advice
    assert (done.returncode, share) == (0, "m.onnx: engines served 0 of 2 requests (0%).")
    assert command == "  trtsub explain inner/m.onnx --backend=openvino"


def test_a_plugin_in_a_file_reaches_the_compile(python, tmp_path):
    (tmp_path / "no products.py").write_text(
        "import trtsub\n"
        "class NoProducts(trtsub.Teller):\n"
        "    def tell(self, node, graph):\n"
        "        return trtsub.Verdict.refuse('not today')\n"
    )
    flags = "--wait", "--backend", "openvino", "--plugin", "no products.py"
    done = python("-m", "trtsub", "exec", *flags, "app.py")
    assert "none of its nodes goes into an engine" in done.stderr
    assert "not today" in python("-m", *shlex.split(done.stderr.splitlines()[-1])).stdout


def test_the_programs_own_sitecustomize_runs_and_it_may_import_trtsub_first(
    python, tmp_path, monkeypatch
):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("MINE = 1")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    code = "from trtsub import InferenceSession as S; import onnxruntime, sitecustomize; "
    code += "print(sitecustomize.MINE, issubclass(onnxruntime.InferenceSession, S))"
    assert python("-m", "trtsub", "exec", sys.executable, "-c", code).stdout == "1 True\n"


def test_a_recording_compiles_into_a_bundle_that_serves_the_first_request(python, tmp_path):
    done = python("-m", "trtsub", "exec", "--record", "enregistré", "--tolerance", "inf", "app.py")
    assert len(list((tmp_path / "enregistré/m/samples").iterdir())) == 2
    command = shlex.split(done.stderr.splitlines()[-1])
    assert "32x4" in python("-m", *command, "--backend", "openvino").stdout
    served = python("-m", "trtsub", "exec", "--bundles", "bundles", "app.py").stderr
    assert "2 of 2 requests (100%)." in served
    assert re.search(r"explain bundles/m-[0-9a-f]{8}.trtsub\n$", served)
    assert "Compiling" not in served
