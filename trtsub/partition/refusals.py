"""Why nodes stay out of engines, and what the compile has learned of that."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from trtsub.analysis.amplifiers import layers_after_amplifiers
from trtsub.ir.index import Graph, Node, walk
from trtsub.ir.op_facts import size_inputs
from trtsub.shapes.ranges.data_sizes import size_sources


@dataclass(frozen=True)
class Refusal:
    kind: Literal["asked", "limit", "parser", "builder", "wrong", "cost", "neighbour"]
    text: str
    remedy: str = ""

    def __str__(self) -> str:
        return f"{self.text}; {self.remedy}" if self.remedy else self.text

    def of(self, preface: str) -> "Refusal":
        """This refusal, reworded for a node that is refused because another one is."""
        return Refusal(self.kind, f"{preface}: {self.text}", self.remedy)


@dataclass(frozen=True)
class Split:
    """A node that starts a later engine, as when it fails together with earlier ones."""

    node: str
    after: frozenset[str]
    # All that failed together. Once one of them leaves its engine, the cause may have gone.
    among: frozenset[str]
    cause: str


@dataclass(frozen=True)
class Placement:
    # By `signature`: every node with the same attributes, and the same kinds of input.
    refused_alike: Mapping[Any, Refusal] = field(default_factory=dict)
    # By `group_key`: just these nodes, together.
    refused_groups: Mapping[tuple[str, ...], Refusal] = field(default_factory=dict)
    # By name: nodes that do better on the CPU, in any form.
    demoted: Mapping[str, Refusal] = field(default_factory=dict)
    splits: frozenset[Split] = frozenset()
    # By the name of its class: why a converter is not used, for any node.
    dropped_converters: Mapping[str, str] = field(default_factory=dict)
    # By a converter's name and a node's: how a user's converter got that node wrong.
    wrong_conversions: Mapping[tuple[str, str], str] = field(default_factory=dict)


def signature(node: Node, graph: Graph) -> tuple[Any, ...]:
    # Whether TensorRT takes a computed size depends on what computes it.
    if node.bodies or not all(map(graph.is_constant, size_inputs(node))):
        return (node.name,)
    described = []
    for name in filter(None, node.inputs):
        tensor = graph.tensor(name)
        value = None if tensor.value is None else tensor.value.tobytes()
        described.append((tensor.dtype, tensor.shape, graph.is_constant(name), value))
    return node.kind, *described


def group_key(nodes: Iterable[Node]) -> tuple[str, ...]:
    return tuple(node.name for node in walk(nodes))


def size_splits(graph: Graph, cause: str) -> frozenset[Split]:
    """Starts a new engine at each node that uses a size which is computed from data."""
    sources, splits = size_sources(graph), set()
    for node in graph.nodes:
        for root in (root for name in size_inputs(node) for root in sources.get(name, ())):
            if writer := graph.producer(root):
                earlier = frozenset({writer.name})
                splits.add(Split(node.name, earlier, earlier, f"{cause}, such as '{root}'"))
    return frozenset(splits)


def amplifier_splits(graph: Graph) -> frozenset[Split]:
    """Lets the check go on from the reference's values, where its own would be noise."""
    cause = "the model amplifies rounding before this, so it is checked from here on by itself"
    splits = set()
    for node in layers_after_amplifiers(graph):
        earlier = frozenset(writer.name for name in node.reads if (writer := graph.producer(name)))
        splits.add(Split(node.name, earlier, frozenset(), cause))
    return frozenset(splits)
