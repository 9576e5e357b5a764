"""Reads and writes DLPack capsules, which NumPy does only for memory on the host."""

import ctypes
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

CUDA = 2
_NAME = b"dltensor"
_KINDS = {0: "i", 1: "u", 2: "f", 6: "b"}


class _Managed(ctypes.Structure):
    """DLManagedTensor, with its nested structures laid flat."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
        ("manager_ctx", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
    )


_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@dataclass(frozen=True)
class View:
    address: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    # In bytes. None for C order.
    strides: tuple[int, ...] | None


def read(capsule: Any) -> View:
    """It leaves the capsule unconsumed, so the memory lives as long as the capsule does."""
    tensor = _Managed.from_address(_pointer_in(capsule, _NAME))
    if tensor.code not in _KINDS or tensor.lanes != 1:
        raise TypeError(f"its DLPack type code {tensor.code} has no NumPy type")
    dtype, axes = np.dtype(f"{_KINDS[tensor.code]}{tensor.bits // 8}"), range(tensor.ndim)
    strides = tuple(tensor.strides[n] * dtype.itemsize for n in axes) if tensor.strides else None
    address = (tensor.data or 0) + tensor.byte_offset
    return View(address, tuple(tensor.shape[n] for n in axes), dtype, strides)


def write(view: View, device: tuple[int, int], owner: object) -> Any:
    """A capsule of C-ordered memory, which keeps `owner` alive until its consumer is done."""
    # The deleter is NumPy's: a ctypes callback cannot run while an exception is pending.
    # Before 2.4, NumPy takes no null address, not even for an empty tensor.
    data = view.address or view.dtype.itemsize, False
    described = {"shape": view.shape, "typestr": view.dtype.str, "data": data}
    holder = SimpleNamespace(__array_interface__=described | {"version": 3}, owner=owner)
    # The array has no name, so that no debugger or traceback prints it, which would read it.
    capsule = np.asarray(holder).__dlpack__()
    tensor = _Managed.from_address(_pointer_in(capsule, _NAME))
    tensor.data, (tensor.device_type, tensor.device_id) = view.address, device
    return capsule
