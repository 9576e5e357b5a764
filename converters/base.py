from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import NamedTuple

import onnx
import onnx_graphsurgeon as gs

from trtsub.converters.surgery import Results, Rewrite
from trtsub.ir.index import Graph, Node


class Fragment(NamedTuple):
    """New nodes and constants, which write the outputs of the node that they replace."""

    graph: onnx.GraphProto
    opset: int


class BaseConverter(ABC):
    """Replaces one node, and the nodes before it that it claims, with ONNX that a backend takes.

    Most converters are a `Converter`. Those that work on protos, because graphsurgeon cannot hold
    the bodies of loops, implement `fragment` themselves.
    """

    # Op types. "com.microsoft::Gelu" names the domain too, and "Gelu" matches any domain.
    ops: Collection[str] = ()
    # Whether to convert only the nodes that the backend refuses as they are.
    last_resort = False
    # If the results are not the same up to rounding: how they differ, for the report.
    inexact: str | None = None

    @property
    def is_built_in(self) -> bool:
        return type(self).__module__.startswith("trtsub.")

    def claim(self, node: Node, graph: Graph) -> Sequence[Node] | None:
        """The earlier nodes that the conversion needs to see, or None to leave this node alone."""
        return ()

    @abstractmethod
    def fragment(self, node: Node, claimed: Sequence[Node], graph: Graph) -> Fragment: ...


class Converter(BaseConverter):
    """A converter that writes its nodes with graphsurgeon. Users subclass this one."""

    # The opset that the new nodes are written in.
    opset = 17

    @abstractmethod
    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        """Adds nodes to `graph`. Returns the tensor, or list, that replaces the node's outputs.

        `graph` holds just the node and those that it claimed.
        """

    def fragment(self, node: Node, claimed: Sequence[Node], graph: Graph) -> Fragment:
        rewrite = Rewrite([*claimed, node], graph, self.opset)
        return Fragment(rewrite.export(self.convert(rewrite.nodes[-1], rewrite)), rewrite.opset)
