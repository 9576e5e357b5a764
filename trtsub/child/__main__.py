"""The child's side: calls arrive on standard input, and results leave on standard output."""

import contextlib
import os
import pickle
import queue
import shutil
import signal
import sys
import threading
from pathlib import Path
from typing import BinaryIO

from trtsub.errors import Error


def _take_standard_pipes() -> tuple[BinaryIO, BinaryIO]:
    """Moves standard input and output to descriptors of their own, and returns those.

    Libraries print past their loggers, so standard output then goes to the log, with standard
    error. Standard input becomes empty: on Windows, loading NumPy inspects it, and that hangs
    while another thread waits on the same pipe (numpy issue 24290).
    """
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    with Path(os.devnull).open("rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
    return requests, replies


def _listen(pipe: BinaryIO, calls: queue.SimpleQueue[bytes], scratch: str | None) -> None:
    """Ends the process once the parent is gone, even in the middle of a call."""
    try:
        while True:
            calls.put(pickle.load(pipe))
    finally:
        if scratch:
            shutil.rmtree(scratch, ignore_errors=True)
            if sys.platform != "win32":
                os.killpg(os.getpid(), signal.SIGKILL)
        os._exit(0)


def main(scratch: str | None = None) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if scratch and sys.platform != "win32":
        with contextlib.suppress(OSError):
            os.nice(5)
    pipe, replies = _take_standard_pipes()
    calls: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    listener = threading.Thread(target=_listen, args=(pipe, calls, scratch), daemon=True)
    listener.start()
    while True:
        function, arguments = pickle.loads(calls.get())
        try:
            reply = function(*arguments)
        except (Error, OSError) as error:
            reply = error
        try:
            pickle.dump(reply, replies)
            replies.flush()
        except BrokenPipeError:
            listener.join()


main(*sys.argv[1:])
