from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import onnx
from onnx import helper

from trtsub.converters.base import Converter
from trtsub.converters.surgery import Decline, Rewrite
from trtsub.graph.index import ORIGIN, Graph, Node
from trtsub.graph.loading import subgraphs


class Respelling(Converter):
    """Changes the inputs or attributes of one node, which keeps its opset and its bodies."""

    @abstractmethod
    def respell(self, node: Node, graph: Graph, fragment: onnx.GraphProto) -> bool:
        """`fragment` holds a copy of the node to change. False leaves the node alone."""

    def claim(self, node: Node, graph: Graph) -> Sequence[Node] | None:
        return () if not node.domain and self.respell(node, graph, _alone(node)) else None

    def convert(self, node: Any, graph: Rewrite) -> Any:
        raise Decline("the node may hold bodies, so it is changed without graphsurgeon")

    def _rewrite(
        self, node: Node, claimed: Sequence[Node], graph: Graph
    ) -> tuple[onnx.GraphProto, int]:
        self.respell(node, graph, fragment := _alone(node))
        _note_origins_in_bodies(fragment.node[0])
        return fragment, node.opset


def _note_origins_in_bodies(node: onnx.NodeProto) -> None:
    """The nodes of a body get new names, and later passes must still know which they were."""
    for _, body in subgraphs(node):
        for each in body.node:
            each.metadata_props.add(key=ORIGIN, value=each.name)
            _note_origins_in_bodies(each)


def _alone(node: Node) -> onnx.GraphProto:
    return helper.make_graph([node.proto], "node", [], [])
