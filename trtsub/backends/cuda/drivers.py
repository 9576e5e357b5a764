"""Opens a GPU through one of the two Python bindings of CUDA. Only that one is imported."""

from importlib.util import find_spec

from trtsub.backends.cuda.device import Device
from trtsub.backends.runtime_protocol import NoDevice
from trtsub.errors import EngineError

DRIVERS = ("cuda-bindings", "pycuda")


def open_device(driver: str, ordinal: int) -> Device:
    if driver == "pycuda":
        if find_spec("pycuda") is None:
            raise EngineError("pycuda is not installed. Install trtsub's `pycuda` extra.")
        from trtsub.backends.cuda.pycuda_driver import PyCudaDevice

        return PyCudaDevice(ordinal)
    if find_spec("cuda") is None:
        raise NoDevice("cuda-bindings is not available on this platform")
    from trtsub.backends.cuda.cuda_driver import CudaDevice

    return CudaDevice(ordinal)
