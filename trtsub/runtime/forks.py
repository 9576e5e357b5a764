"""Keeps a forked child from freeing its parent's engines and threads.

The threads do not exist in the child, so the destructors of ONNX Runtime and OpenVINO crash or
hang there. tests/runtime/test_processes.py forks with a session open.
"""

import ctypes
import os
import weakref

_inherited: weakref.WeakSet[object] = weakref.WeakSet()


def never_free_in_a_child(*owners: object) -> None:
    _inherited.update(owners)


def _leak() -> None:
    # A reference from Python would be dropped when the interpreter exits.
    for owner in list(_inherited):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leak)
