from collections.abc import Mapping
from dataclasses import dataclass

from onnx import helper

from trtsub.graph.index import Graph, Node
from trtsub.graph.opsets import schema_of
from trtsub.tellers.base import Teller, Verdict


@dataclass(frozen=True)
class MisreadingTeller(Teller):
    """Refuses what a backend would accept, and then compute wrongly."""

    backend: str
    misread: Mapping[str, tuple[str, ...]]

    def tell(self, node: Node, graph: Graph) -> Verdict:
        features = self.misread.get(node.qualified_op)
        if features is None:
            return Verdict.accept()
        if not features:
            return Verdict.refuse(f"{self.backend} gives wrong results for {node.op}")
        used = _features_in_use(node)
        if node.op == "Loop" and _may_stack_nothing(node, graph):
            used.add("scan_outputs")
        if node.op == "QuantizeLinear" and _scales_an_inner_axis(node, graph):
            used.add("inner_axis")
        if feature := next((each for each in features if each in used), None):
            return Verdict.refuse(
                f"{self.backend} gives wrong results for {node.op} with '{feature}' set"
            )
        return Verdict.accept()


def _features_in_use(node: Node) -> set[str]:
    """The inputs that it is given, and the attributes that differ from their defaults."""
    schema = schema_of(node)
    if schema is None:
        return set()
    defaults = {
        name: helper.get_attribute_value(each.default_value)
        for name, each in schema.attributes.items()
        if each.default_value.type
    }
    given = {formal.name for formal, name in zip(schema.inputs, node.inputs, strict=False) if name}
    return given | {
        each.name
        for each in node.proto.attribute
        if helper.get_attribute_value(each) != defaults.get(each.name)
    }


def _may_stack_nothing(loop: Node, graph: Graph) -> bool:
    stacks = len(loop.outputs) > len(loop.inputs[2:])
    trips_and_condition = (graph.tensor(name).value for name in loop.inputs[:2] if name)
    return stacks and not all(each is not None and (each > 0).all() for each in trips_and_condition)


def _scales_an_inner_axis(quantizer: Node, graph: Graph) -> bool:
    """Whether its scale varies along an axis after the batch and the channels."""
    data, scale = (graph.tensor(name) for name in quantizer.inputs[:2])
    if scale.shape in ((), (1,)) or quantizer.attrs.get("block_size"):
        return False
    axis = quantizer.attrs.get("axis", 1)
    return bool((axis % data.rank if data.rank else axis) not in (0, 1))
