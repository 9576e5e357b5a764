"""Runs trials in a child process, so that a native crash or a hang is an outcome like the rest."""

import logging
import multiprocessing
import signal

from tests.fuzz.graphs import generate
from tests.fuzz.trial import Result, trial

PATIENCE = 120


class Trials:
    def __init__(self, lane):
        self._lane, self._child = lane, None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stop()

    def generate(self, seed):
        """None if ONNX Runtime, which tries each node, crashes on one."""
        found = self._ask(generate, seed)
        return None if isinstance(found, Result) else found

    def run(self, case):
        return self._ask(trial, case, self._lane)

    def _ask(self, *call):
        if self._child is None:
            self._start()
        self._pipe.send(call)
        if not self._pipe.poll(PATIENCE):
            self._stop()
            return Result("crash", f"Hang: no answer in {PATIENCE} s")
        try:
            return self._pipe.recv()
        except (EOFError, ConnectionError):
            return Result("crash", f"Death: exit code {self._stop()}")

    def _start(self):
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        child = context.Process(target=_serve, args=(theirs,), daemon=True)
        child.start()
        theirs.close()
        self._child = child

    def _stop(self):
        child, self._child = self._child, None
        if child is None:
            return None
        self._pipe.close()
        child.join(1)
        child.kill()
        child.join()
        return child.exitcode


def _serve(pipe):
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    logging.getLogger("trtsub").setLevel(logging.ERROR)
    try:
        while True:
            function, *arguments = pipe.recv()
            pipe.send(function(*arguments))
    except (EOFError, ConnectionError):
        return
