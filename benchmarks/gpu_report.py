"""Writes what works on this GPU into one Markdown file. Each section is a process of its own."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
# Where a TensorRT is installed for the report alone.
SITE = ROOT / ".gpu/site"
SECTIONS = sys.executable, "-m", "benchmarks.gpu_sections"
SECONDS = 460


class Report:
    def __init__(self, path, command, title):
        self._path, self._command, self._deadline = path, command, time.monotonic() + SECONDS
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("")
        self.say(f"# {title}")

    def say(self, text):
        print(text, end="\n\n", flush=True)
        with self._path.open("a", encoding="utf-8") as out:
            out.write(f"{text}\n\n")

    def section(self, title, name, share):
        """Whether it passed, within its share of the time that is left."""
        seconds = share * (self._deadline - time.monotonic())
        status, output = run([*self._command, name], seconds)
        verdict = {0: "Done.", None: f"**Stopped after {seconds:.0f} s.**"}.get(status)
        verdict = verdict or f"**Failed, with status {status}.**"
        self.say(f"## {title}\n\n{verdict}\n\n````text\n{output.strip()}\n````")
        return status == 0


def run(command, seconds):
    """The status, which is None if time ran out, and all that was printed until then."""
    paths = os.pathsep.join(filter(None, (str(SITE), os.environ.get("PYTHONPATH"))))
    environment = os.environ | {"PYTHONPATH": paths, "PYTHONUNBUFFERED": "1"}
    with tempfile.TemporaryFile() as log:
        child = subprocess.Popen(
            command, stdout=log, stderr=log, cwd=ROOT, env=environment, start_new_session=True
        )
        try:
            status = child.wait(seconds)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            # Its builders go with it.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, 9) if os.name == "posix" else child.kill()
        log.seek(0)
        return status, log.read().decode(errors="replace")


def write(path, command=SECTIONS, title="trtsub on a GPU"):
    """Whether everything ran and passed."""
    report = Report(path, command, title)
    if not report.section("Card", "card", 0.1):
        report.say("**There is no GPU that CUDA can use here. Nothing was measured.**")
        return False
    accepted = report.section("Versions and backends", "backends", 0.2)
    if not accepted and report.section("Installing standard TensorRT", "install", 0.35):
        accepted = report.section("Backends, after that", "backends", 0.25)
    # It goes first, because every concurrent request depends on the answer.
    passed = [report.section("Two contexts on one profile", "sharing", 0.15)] if accepted else []
    passed.append(report.section("CUDA drivers, streams, graphs and tensor exchange", "cuda", 0.25))
    if not accepted:
        report.say("**TensorRT does not run here, as said above. No engine was tested or timed.**")
        return False
    passed.append(report.section("Latency", "latency", 0.4))
    passed.append(report.section("Sums and overflow in fp16", "sums", 0.2))
    passed.append(report.section("Generation", "generation", 0.35))
    passed.append(report.section("Tests with engines", "engines", 0.6))
    passed.append(report.section("Conformance sample, on plans", "conformance", 1))
    return all(passed)


if __name__ == "__main__":
    succeeded = write(path := ROOT / "build/gpu-report.md")
    print(f"The report is in {path}.")
    sys.exit(not succeeded)
