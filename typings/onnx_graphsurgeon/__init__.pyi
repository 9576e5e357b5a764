# The part of graphsurgeon that trtsub uses. The package does not publish its types.

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike, NDArray

class Tensor:
    name: str
    dtype: np.dtype[Any]
    # None if the rank is unknown.
    shape: Sequence[int | None] | None
    # The node that writes it, if any.
    inputs: list[Node]
    # Only a Constant has them. A converter's `claim` makes sure of that.
    values: NDArray[Any]
    def is_empty(self) -> bool: ...

class Variable(Tensor):
    def __init__(
        self, name: str, dtype: DTypeLike | None = ..., shape: Sequence[int | None] | None = ...
    ) -> None: ...
    @staticmethod
    def empty() -> Variable: ...

class Constant(Tensor):
    def __init__(self, name: str, values: object) -> None: ...

class Node:
    op: str
    name: str
    domain: str | None
    attrs: dict[str, Any]
    inputs: list[Tensor]
    outputs: list[Tensor]
    def __init__(
        self,
        op: str,
        name: str | None,
        attrs: dict[str, Any],
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        domain: str | None,
    ) -> None: ...
    def i(self, tensor_idx: int = ...) -> Node: ...

class Graph:
    nodes: list[Node]
    opset: int
    def __init__(self, *, opset: int) -> None: ...

def export_onnx(graph: Graph) -> onnx.ModelProto: ...
