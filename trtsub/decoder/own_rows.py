"""Gives each row of a batch its own masks and positions, so that their lengths may differ.

An exporter makes one mask and one set of positions, which all the rows share. The runtime runs the
host's model once for each sequence instead, and stacks the results.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace

from trtsub.ir.index import Graph, Node
from trtsub.ir.op_facts import ELEMENTWISE
from trtsub.ir.ordering import ordered
from trtsub.ir.patch import Patch
from trtsub.ir.tensors import Tensor
from trtsub.shapes.symbolic.expressions import Size, variables
from trtsub.shapes.symbolic.shapes import SymbolicShape, SymbolicShapes


def with_own_rows(
    graph: Graph,
    sizes: SymbolicShapes,
    on_host: Collection[str],
    attentions: Collection[Node],
    batch: tuple[str, Size],
) -> Graph:
    """Expands what the host makes to the batch, wherever the engine broadcasts it over that.

    `batch` is the tensor that has the number of rows, and its expression.
    """
    patch, (count, rows) = Patch(graph, max(graph.opsets[""], 13), ("trtsub", "rows")), batch
    expanded: dict[tuple[str, int], str] = {}

    def with_rows(name: str, rank: int) -> str:
        dims = sizes.dims(name, graph) if name in on_host else None
        if dims is None or (padded := (1,) * (rank - len(dims)) + dims)[0] != 1:
            return name
        if (name, rank) not in expanded:
            shape = patch.op("Concat", count, [1] * (rank - 1), axis=0) if rank > 1 else count
            expanded[name, rank] = result = patch.op("Expand", name, shape)
            fixed = (each if isinstance(each, int) else None for each in padded[1:])
            graph.tensors[result] = Tensor(graph.tensor(name).dtype, (None, *fixed))
            sizes.define(result, (rows, *padded[1:]))
        return expanded[name, rank]

    nodes = []
    for node in graph.nodes:
        inputs, result = list(node.inputs), node.writes[0]
        if node in attentions:
            queries, keys, values, mask, *rest = inputs
            inputs = [queries, keys, values, with_rows(mask, 4), *rest]
        elif node.qualified_op in ELEMENTWISE and node.op != "Clip" and result not in on_host:
            dims = sizes.dims(result, graph)
            inputs = (
                [with_rows(e, len(dims)) for e in inputs] if dims and dims[0] == rows else inputs
            )
        nodes.append(node if tuple(inputs) == node.inputs else node.rewired(inputs))
    return replace(graph, nodes=tuple(ordered([*nodes, *patch.nodes])))


def why_apart(inputs: Mapping[str, SymbolicShape], rows: Size, ragged: Collection[str]) -> str:
    """Empty if the engine's inputs can be stacked. The `ragged` ones may be as long as the past."""
    for name, dims in inputs.items():
        if dims[:1] != (rows,) or any("batch" in variables(each) for each in dims[1:]):
            return f"all the rows of a batch share '{name}'"
        if name not in ragged and any("past" in variables(each) for each in dims):
            return f"the size of '{name}' depends on a sequence's length"
    return ""
