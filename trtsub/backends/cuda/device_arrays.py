"""Tensors on the GPU that a caller hands in, and those that it is handed."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from trtsub.backends.cuda import dlpack
from trtsub.backends.cuda.device import DEFAULT_STREAM
from trtsub.errors import RequestError


@dataclass(frozen=True, eq=False)
class ForeignTensor:
    """Contiguous memory that belongs to the caller."""

    view: dlpack.View
    ordinal: int | None
    # What keeps the memory alive.
    owner: Any
    # The stream to wait for before it is used.
    producer: int | None
    # Whether engines may work in it. A copy has the same address each time, for a CUDA graph.
    is_bound: bool = False

    @staticmethod
    def bound(view: dlpack.View, ordinal: int | None, owner: Any) -> "ForeignTensor":
        return ForeignTensor(view, ordinal, owner, DEFAULT_STREAM, is_bound=True)

    @staticmethod
    def exported(value: Any, stream: int) -> "ForeignTensor":
        """DLPack is preferred: PyTorch names its stream in no other way. It orders `stream`."""
        if _has_dlpack(value):
            capsule = value.__dlpack__(stream=stream)
            tensor = ForeignTensor(dlpack.read(capsule), ordinal_of(value), capsule, stream)
        else:
            found = value.__cuda_array_interface__
            if found.get("stream") == 0:
                raise ValueError("its __cuda_array_interface__ names stream 0, which is forbidden")
            shape, dtype = tuple(found["shape"]), np.dtype(found["typestr"])
            view = dlpack.View(found["data"][0], shape, dtype, found.get("strides"))
            # pycuda's arrays name no stream, even while work on them is pending.
            tensor = ForeignTensor(view, None, value, found.get("stream") or DEFAULT_STREAM)
        view, packed = tensor.view, tensor.dtype.itemsize
        for size, stride in reversed(list(zip(view.shape, view.strides or (), strict=False))):
            if size > 1 and stride != packed and all(view.shape):
                raise ValueError("it is on the GPU, and not contiguous")
            packed *= size
        return tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return self.view.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.view.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def overlaps(self, other: "ForeignTensor") -> bool:
        return -other.nbytes < other.view.address - self.view.address < self.nbytes


def is_on_gpu(value: Any) -> bool:
    return _has_dlpack(value) or hasattr(value, "__cuda_array_interface__")


def ordinal_of(value: Any) -> int | None:
    return value.__dlpack_device__()[1] if _has_dlpack(value) else None


def check_fit(name: str, result: Any, buffer: Any) -> None:
    found = getattr(result, "wanted", result.dtype), tuple(result.shape)
    if found != (buffer.dtype, buffer.shape):
        raise RequestError(
            f"Output '{name}' is {found[0]} of shape {list(found[1])}, and its buffer is "
            f"{buffer.dtype} of shape {list(buffer.shape)}."
        )


def _has_dlpack(value: Any) -> bool:
    return hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] == dlpack.CUDA


class DeviceArray:
    """A finished result on the GPU, for torch.from_dlpack, cupy.asarray or another request."""

    def __init__(self, view: dlpack.View, ordinal: int, owner: object = None) -> None:
        self.shape, self.dtype = view.shape, view.dtype
        self._view, self._ordinal, self._owner = view, ordinal, owner

    def as_foreign(self) -> ForeignTensor:
        return ForeignTensor(self._view, self._ordinal, self, None, is_bound=True)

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
