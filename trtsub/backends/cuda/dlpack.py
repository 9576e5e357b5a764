"""Reads and writes DLPack capsules, which NumPy does only for memory on the host."""

import ctypes
from dataclasses import dataclass
from typing import Any

import numpy as np

CUDA = 2
_NAME = b"dltensor"
_KINDS = {0: "i", 1: "u", 2: "f", 6: "b"}
_Callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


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
        ("deleter", _Callback),
    )


def _python_api(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


_new_capsule = _python_api(
    "PyCapsule_New", ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, _Callback
)
_pointer_in = _python_api("PyCapsule_GetPointer", ctypes.c_void_p, ctypes.c_void_p, ctypes.c_char_p)
_is_named = _python_api("PyCapsule_IsValid", ctypes.c_int, ctypes.c_void_p, ctypes.c_char_p)
# What each capsule that was handed out keeps alive, by the address of its structure.
_lent: dict[int, Any] = {}


@dataclass(frozen=True)
class View:
    address: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    # In bytes. None for C order.
    strides: tuple[int, ...] | None


def read(capsule: Any) -> View:
    """It leaves the capsule unconsumed, so the memory lives as long as the capsule does."""
    tensor = _Managed.from_address(_pointer_in(id(capsule), _NAME))
    if tensor.code not in _KINDS or tensor.lanes != 1:
        raise TypeError(f"its DLPack type code {tensor.code} has no NumPy type")
    dtype, axes = np.dtype(f"{_KINDS[tensor.code]}{tensor.bits // 8}"), range(tensor.ndim)
    strides = tuple(tensor.strides[n] * dtype.itemsize for n in axes) if tensor.strides else None
    address = (tensor.data or 0) + tensor.byte_offset
    return View(address, tuple(tensor.shape[n] for n in axes), dtype, strides)


def write(view: View, device: tuple[int, int], owner: object) -> Any:
    """A capsule of C-ordered memory, which keeps `owner` alive until its consumer is done."""
    shape = (ctypes.c_int64 * len(view.shape))(*view.shape)
    code = next(code for code, kind in _KINDS.items() if kind == view.dtype.kind)
    tensor = _Managed(view.address, *device, len(shape), code, view.dtype.itemsize * 8, 1, shape)
    tensor.deleter = _DELETER
    _lent[ctypes.addressof(tensor)] = tensor, shape, owner
    return _new_capsule(ctypes.addressof(tensor), _NAME, _DESTRUCTOR)


def _release(address: int, lent: dict[int, Any] = _lent) -> None:
    lent.pop(address, None)


def _release_unless_consumed(capsule: int) -> None:
    if _is_named(capsule, _NAME):
        _lent.pop(_pointer_in(capsule, _NAME), None)


_DELETER, _DESTRUCTOR = _Callback(_release), _Callback(_release_unless_consumed)
