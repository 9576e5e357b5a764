"""What is known about one tensor."""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np
import onnx
from onnx import helper

from trtsub.values import Array

Shape = tuple[int | None, ...]

# Values of up to this many elements are tracked, folded and stored inline.
SMALL = 512
HALF_TYPES = "float16", "bfloat16"


@dataclass(frozen=True, slots=True, eq=False)
class Tensor:
    """`dtype` is a NumPy name, or "" when unknown. `shape` is None when the rank is unknown."""

    dtype: str = ""
    shape: Shape | None = None
    value: Array | None = None
    # The type of a sequence, optional or map, whose dtype is then that word.
    container: onnx.TypeProto | None = None
    items: "tuple[Tensor, ...] | None" = None
    # Whether the model stores it.
    is_weight: bool = False

    @staticmethod
    def of_array(array: Array) -> "Tensor":
        return Tensor(array.dtype.name, array.shape, array if array.size <= SMALL else None)

    @staticmethod
    def of_type(proto: onnx.TypeProto) -> "Tensor":
        kind = proto.WhichOneof("value")
        if kind is None:
            return Tensor()
        if kind != "tensor_type":
            return Tensor(kind.removesuffix("_type"), container=proto)
        dtype = dtype_name(proto.tensor_type.elem_type)
        if not proto.tensor_type.HasField("shape"):
            return Tensor(dtype)
        # Paddle's exporter writes -1 for an unknown size.
        shape = tuple(
            dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else None
            for dim in proto.tensor_type.shape.dim
        )
        return Tensor(dtype, shape)

    def to_type(self) -> onnx.TypeProto:
        if self.container is not None:
            return self.container
        if not self.dtype:
            return onnx.TypeProto()
        return helper.make_tensor_type_proto(onnx_dtype(self.dtype), self.shape)

    @property
    def rank(self) -> int | None:
        return None if self.shape is None else len(self.shape)

    @property
    def dims(self) -> tuple[int, ...] | None:
        """The shape, if all of it is known."""
        if self.shape is None or None in self.shape:
            return None
        return self.shape  # type: ignore[return-value]

    @property
    def sized(self) -> bool:
        return self.dims is not None or self.items is not None

    @property
    def exotic(self) -> bool:
        """Whether NumPy lacks its type, so that ONNX Runtime cannot hand it over."""
        return self.dtype.startswith(
            ("bfloat", "float4", "float6_", "float8")
        ) or self.dtype.endswith(("int2", "int4"))

    @property
    def small(self) -> bool:
        return self.dims is not None and self.size <= SMALL

    @property
    def size(self) -> int:
        """The element count, with each unknown dimension taken as 1."""
        return math.prod(1 if dim is None else dim for dim in self.shape or ())

    @property
    def nbytes(self) -> int:
        if self.container is not None:
            return sum(item.nbytes for item in self.items or ())
        return self.size * np.dtype(self.dtype or "float32").itemsize


@cache
def dtype_name(elem_type: int) -> str:
    return helper.tensor_dtype_to_np_dtype(elem_type).name if elem_type else ""


@cache
def onnx_dtype(name: str) -> int:
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(name)))
