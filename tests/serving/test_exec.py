"""`trtsub exec` and `trtsub.install`, on programs that know only ONNX Runtime."""

import shlex
import subprocess
import sys
import time
from pathlib import Path

import onnx
import pytest

from tests.serving.test_session import PROTO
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


def test_an_unedited_program_runs_on_engines_and_the_command_compiles(python, tmp_path):
    done = python(
        "-m", "trtsub", "exec", "--wait", "--backend", "openvino", "app.py", "--wait", "-h"
    )
    assert (done.returncode, done.stdout) == (7, "__main__ ['--wait', '-h'] (5, 4)\n")
    share, command = done.stderr.splitlines()[-2:]
    assert share == "m.onnx: engines served 2 of 2 requests (100%)."
    assert command == "  trtsub compile m.onnx -o m.trtsub --backend openvino --dim N=2:5:5"
    assert python("-m", *shlex.split(command)).returncode == 0
    again = python("-m", "trtsub", "exec", "--backend=openvino", "-m", "app")
    assert (again.returncode, again.stderr.splitlines()[-2]) == (7, share)


def test_a_programs_own_error_is_its_own(python, tmp_path):
    (tmp_path / "bad.py").write_text("open('missing')")
    done = python("-m", "trtsub", "exec", "bad.py")
    assert (done.returncode, "FileNotFoundError" in done.stderr) == (1, True)
    assert "no script 'python'" in python("-m", "trtsub", "exec", "python", "app.py").stderr


def test_install_leaves_trtsubs_own_sessions_alone(python):
    script = """
import numpy, onnxruntime, trtsub
trtsub.install(backend="openvino")
trtsub.compile("m.onnx", "b", shapes={"x": (1, 4)}, cpu_ops="MatMul", backend="openvino")
made = []
trtsub.InferenceSession.__init__ = lambda *given, **options: made.append(options)
trtsub.load("b").run(None, {"x": numpy.ones((1, 4), "f")})
onnxruntime.InferenceSession("m.onnx", threads=1)
print(made)"""
    assert python("-c", script).stdout == "[{'wait': False, 'backend': 'openvino', 'threads': 1}]\n"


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
while not (os.path.exists("started") or session._supply._done.is_set()):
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
def test_a_fork_answers_on_the_cpu_and_says_so(python):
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
    assert done.stdout == "(2, 4) True\n(2, 4) False\n"
    assert "ignores 'provider'" in done.stderr


def test_the_program_stays_the_main_module_after_its_last_line(python, tmp_path):
    (tmp_path / "late").mkdir()
    (tmp_path / "late/__main__.py").write_text(
        "import atexit, os, pickle\n"
        "class Own: pass\n"
        "atexit.register(lambda: print(os.path.isabs(__file__), bool(pickle.dumps(Own()))))\n"
    )
    for program in ["late/__main__.py"], ["late"], ["-m", "late"]:
        assert python("-m", "trtsub", "exec", *program).stdout == "True True\n"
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
    share, command = done.stderr.splitlines()[-2:]
    assert (done.returncode, share) == (0, "m.onnx: engines served 0 of 2 requests (0%).")
    assert command.endswith("--min-shapes x:1x4 --opt-shapes x:3x4 --max-shapes x:3x4")
    assert python("-m", *shlex.split(command)).returncode == 0


def test_weights_that_the_options_replace_keep_a_model_on_the_cpu(python):
    script = """
import numpy, onnxruntime as ort, trtsub
trtsub.install(backend="openvino", wait=True)
options, zeros = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(numpy.zeros((4, 4), "f"))
options.add_initializer("w", zeros)
print(ort.InferenceSession("m.onnx", options).run(None, {"x": numpy.ones((1, 4), "f")})[0].any())"""
    done = python("-c", script)
    assert (done.stdout, "options replace weights" in done.stderr) == ("False\n", True)
