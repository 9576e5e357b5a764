from abc import abstractmethod
from collections.abc import Sequence

import onnx
from onnx import helper

from trtsub.converters.base import BaseConverter, Fragment
from trtsub.ir.index import ORIGIN, Graph, Node, subgraphs


class Respelling(BaseConverter):
    """Changes the inputs or attributes of one node, which keeps its opset and its bodies."""

    @abstractmethod
    def respell(self, node: Node, graph: Graph, fragment: onnx.GraphProto) -> bool:
        """`fragment` holds a copy of the node, which stays last. False leaves the node alone."""

    def claim(self, node: Node, graph: Graph) -> Sequence[Node] | None:
        return () if not node.domain and self.respell(node, graph, _alone(node)) else None

    def fragment(self, node: Node, claimed: Sequence[Node], graph: Graph) -> Fragment:
        self.respell(node, graph, fragment := _alone(node))
        note_origins_in_bodies(fragment.node[-1])
        return Fragment(fragment, node.opset)


def note_origins_in_bodies(node: onnx.NodeProto) -> None:
    """The nodes of a body get new names, and later passes must still know which they were."""
    for _, body in subgraphs(node):
        for each in body.node:
            each.metadata_props.add(key=ORIGIN, value=each.name)
            note_origins_in_bodies(each)


def _alone(node: Node) -> onnx.GraphProto:
    return helper.make_graph([node.proto], "node", [], [])
