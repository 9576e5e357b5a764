"""Runs the program of `trtsub exec`, so that its signals and its exit status stay its own."""

import contextlib
import ctypes
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

import click

# A terminal sends these to the program itself, and a second Ctrl-C makes servers quit at once.
_FROM_A_TERMINAL = "SIGINT", "SIGQUIT"
_PASSED_ON = "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", *_FROM_A_TERMINAL
# They add and remove its workers. In a terminal, they belong to the shell's control of jobs.
_OF_GUNICORN = "SIGTTIN", "SIGTTOU", "SIGWINCH"
_SET_SIGNAL_AT_PARENTS_DEATH = 1


def command_for(program: Sequence[str]) -> list[str]:
    """For a script, a folder or zip file, `-m MODULE`, or a program such as uvicorn."""
    if not program or list(program) == ["-m"]:
        raise click.UsageError("Name a script, a program, or -m and a module.")
    first = Path(program[0])
    beside_python = os.pathsep.join([*os.get_exec_path(), str(Path(sys.executable).parent)])
    found = shutil.which(program[0], path=beside_python)
    is_script = first.suffix.lower() in (".py", ".pyw", ".pyz", ".zip") or not found
    if program[0] == "-m" or (is_script and first.exists()):
        return [sys.executable, *program]
    if not found:
        raise click.UsageError(f"There is no script or program '{program[0]}'.")
    return [found, *program[1:]]


def run(command: Sequence[str], variables: Mapping[str, str]) -> int:
    """Returns its status, which is negative if a signal ended it."""
    process = subprocess.Popen(
        command,
        env={**os.environ, **variables},
        close_fds=False,
        preexec_fn=_end_with_the_parent if sys.platform == "linux" else None,
    )
    is_in_a_terminal = os.isatty(0) or os.isatty(2)

    def pass_on(number: int, _: object) -> None:
        if not (is_in_a_terminal and signal.Signals(number).name in _FROM_A_TERMINAL):
            process.send_signal(number)

    names = *_PASSED_ON, *(() if is_in_a_terminal else _OF_GUNICORN)
    numbers = [getattr(signal, name) for name in names if hasattr(signal, name)]
    earlier = {number: signal.signal(number, pass_on) for number in numbers}
    try:
        return process.wait()
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


def end_as(status: int) -> NoReturn:
    if status < 0:
        with contextlib.suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    # A container's first process outlives that signal, and a shell would report it so.
    sys.exit(128 - status if status < 0 else status)


def _end_with_the_parent() -> None:
    """SIGKILL cannot be passed on."""
    ctypes.CDLL(None).prctl(_SET_SIGNAL_AT_PARENTS_DEATH, signal.SIGKILL)
