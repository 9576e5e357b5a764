"""The pipes through which a child process of trtsub talks to its parent."""

import os
from pathlib import Path
from typing import BinaryIO


def take_standard_pipes() -> tuple[BinaryIO, BinaryIO]:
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
