"""What can be installed on this kind of host, for the advice in messages."""

import platform

_WITH_JETPACK = (
    "On Jetson, TensorRT comes with JetPack, and pip cannot install it. Use JetPack's own Python, "
    "3.11 or later, in an environment that was made with --system-site-packages."
)


def how_to_get_standard() -> str:
    if _is_jetson():
        return _WITH_JETPACK
    older = "" if _is_arm() else ", or `cuda12` if the driver is older than 580"
    return f"Install trtsub's `tensorrt` extra{older}."


def how_to_get_rtx() -> str:
    if _is_jetson():
        return "TensorRT-RTX does not run on Jetson."
    return "Install tensorrt-rtx, which needs Linux on x86-64 or aarch64, or Windows on x86-64."


def for_cuda_12() -> str:
    """For a host whose driver is too old for the packages that trtsub brings."""
    if _is_jetson():
        return "On Jetson, the driver comes with JetPack: install 'cuda-bindings<13' for CUDA 12."
    # TensorRT for CUDA 12 has no bindings for aarch64.
    other = "" if _is_arm() else ", or install trtsub's `cuda12` extra"
    return f"Update the driver to 580 or later{other}."


def _is_jetson() -> bool:
    return "tegra" in platform.release()


def _is_arm() -> bool:
    return platform.machine() == "aarch64"
