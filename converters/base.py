from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import Any

import onnx

from trtsub.converters.surgery import Rewrite
from trtsub.graph.index import Graph, Node


class Converter(ABC):
    """Rewrites one node, and the nodes before it that it claims, into ONNX that a backend takes."""

    # Op types. "com.microsoft::Gelu" names the domain too, and "Gelu" matches any domain.
    ops: Collection[str] = ()
    # The opset that the new nodes are written in.
    opset = 17
    # Whether to convert only the nodes that the backend refuses as they are.
    last_resort = False
    # If the results are not the same up to rounding: how they differ, for the report.
    inexact: str | None = None

    @property
    def is_built_in(self) -> bool:
        return type(self).__module__.startswith("trtsub.")

    def claim(self, node: Node, graph: Graph) -> Sequence[Node] | None:
        """The earlier nodes that `convert` needs to see, or None to leave this node alone."""
        return ()

    @abstractmethod
    def convert(self, node: Any, graph: Rewrite) -> Any:
        """Adds nodes to `graph`. Returns the tensor, or list, that replaces the node's outputs.

        `node` is an onnx_graphsurgeon.Node. `graph` holds just it and the nodes it claimed.
        """

    def _rewrite(
        self, node: Node, claimed: Sequence[Node], graph: Graph
    ) -> tuple[onnx.GraphProto, int]:
        """The new nodes and constants, and their opset."""
        rewrite = Rewrite([*claimed, node], graph, self.opset)
        return rewrite.export(self.convert(rewrite.nodes[-1], rewrite)), rewrite.opset
