"""What a session may ask of the GPU, given that CUDA does not survive a fork."""

import functools
import os
import sys
import traceback

from trtsub.backends.cuda import drivers
from trtsub.backends.runtime_protocol import NoDevice
from trtsub.child import Child, environment

# uvicorn spawns its workers, and imports the application only where it is served.
_UVICORNS = {"Config.load_app", "Server.run"}
# The process that has loaded engines onto a GPU, if this one or an ancestor has.
_gpu_user: int | None = None


def gpu_name(driver: str, ordinal: int) -> str:
    """Asks a child process, so that this one never starts CUDA and may still fork.
    Raises NoDevice.
    """
    name, absence = _asked_of_a_child(driver, ordinal, tuple(environment().items()))
    if absence:
        raise NoDevice(absence)
    return name


def claim_gpu() -> None:
    """Raises NoDevice in a fork of a process that has engines on a GPU."""
    global _gpu_user
    if _gpu_user not in (None, os.getpid()):
        raise NoDevice(
            "this process was forked after its parent had run engines on the GPU, and CUDA does "
            "not survive that. Send the first request after the fork, or start workers with 'spawn'"
        )
    _gpu_user = os.getpid()


def is_about_to_fork() -> bool:
    """Whether gunicorn's master is loading the application, which may send a request to warm up."""
    return "gunicorn.arbiter" in sys.modules and "Arbiter.setup" in _callers()


def is_a_servers_worker() -> bool:
    """Whether this is a process that gunicorn or uvicorn serves from, which forks no workers."""
    is_gunicorns = "gunicorn.arbiter" in sys.modules and "Arbiter.spawn_worker" in _callers()
    return is_gunicorns or (
        "uvicorn.server" in sys.modules and not _UVICORNS.isdisjoint(_callers())
    )


def is_a_new_worker() -> bool:
    """Whether gunicorn has just forked this process, and not an application that it serves."""
    return is_a_servers_worker() and not any(each.endswith(".init_process") for each in _callers())


def _callers() -> set[str]:
    return {frame.f_code.co_qualname for frame, _ in traceback.walk_stack(sys._getframe())}


@functools.cache
def _asked_of_a_child(driver: str, ordinal: int, variables: object) -> tuple[str, str]:
    with Child() as child:
        return child.call(_name_or_absence, driver, ordinal)


def _name_or_absence(driver: str, ordinal: int) -> tuple[str, str]:
    try:
        return drivers.open_device(driver, ordinal).name, ""
    except NoDevice as absent:
        return "", str(absent)
