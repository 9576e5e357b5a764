"""Tensors on the GPU that a caller hands in, and those that it is handed."""

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from trtsub.backends.cuda import dlpack

_NO_ORDERING = -1


class ForeignTensor:
    """Another library's tensor. DLPack is preferred: PyTorch names its stream in no other way."""

    def __init__(self, value: Any) -> None:
        self._value = value
        self._capsule: Any = None
        self.ordinal: int | None = value.__dlpack_device__()[1] if _has_dlpack(value) else None
        view, _ = self.on_stream(_NO_ORDERING)
        self.shape, self.dtype = view.shape, view.dtype
        packed = view.dtype.itemsize
        for size, stride in reversed(list(zip(view.shape, view.strides or (), strict=False))):
            if size > 1 and stride != packed and all(view.shape):
                raise ValueError("it is on the GPU, and not contiguous")
            packed *= size

    def on_stream(self, stream: int) -> tuple[dlpack.View, int | None]:
        """Its memory for use on `stream`, and the producer's stream if that must be waited for."""
        if self.ordinal is not None:
            self._capsule = self._value.__dlpack__(stream=stream)
            return dlpack.read(self._capsule), None
        found = self._value.__cuda_array_interface__
        if found.get("stream") == 0:
            raise ValueError("its __cuda_array_interface__ names stream 0, which is forbidden")
        shape, dtype = tuple(found["shape"]), np.dtype(found["typestr"])
        return dlpack.View(found["data"][0], shape, dtype, found.get("strides")), found.get(
            "stream"
        )


def is_on_gpu(value: Any) -> bool:
    return _has_dlpack(value) or hasattr(value, "__cuda_array_interface__")


def _has_dlpack(value: Any) -> bool:
    return hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] == dlpack.CUDA


class DeviceArray:
    """A finished result on the GPU, for torch.from_dlpack, cupy.asarray or another request."""

    def __init__(self, view: dlpack.View, ordinal: int, free: Callable[[], None]) -> None:
        self.shape, self.dtype = view.shape, view.dtype
        self._view, self._ordinal = view, ordinal
        weakref.finalize(self, free).atexit = False

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        data = self._view.address if all(self.shape) else 0, False
        described = {"shape": self.shape, "typestr": self.dtype.str, "data": data}
        return described | {"strides": None, "stream": None, "version": 3}

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self._ordinal

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: Any = None,
        dl_device: Any = None,
        copy: Any = None,
    ) -> Any:
        # The request has been synchronized, so the consumer's stream has nothing to wait for.
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("A DeviceArray is shared where it is, and makes no copy.")
        return dlpack.write(self._view, self.__dlpack_device__(), self)
