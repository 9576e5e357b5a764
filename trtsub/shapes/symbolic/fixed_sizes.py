"""Makes constants of the fixed sizes that a table in float64 is computed from.

No engine has float64. A model takes such sizes from the shape of a tensor whose batch varies, and
that keeps the table from being folded.
"""

from dataclasses import replace

import numpy as np

from trtsub.ir.index import Graph, live_nodes
from trtsub.ir.tensors import Tensor
from trtsub.shapes.symbolic.shapes import SymbolicShapes


def with_fixed_sizes_of_tables(graph: Graph) -> Graph | None:
    """None if there are none. They join the graph's tables, and the caller infers what follows."""
    written = (name for node in graph.nodes for name in node.writes)
    wide = [name for name in written if graph.tensor(name).dtype == "float64"]
    feeding, sizes = live_nodes(graph.nodes, wide), SymbolicShapes({})
    fixed = set()
    sizes.follow(feeding, graph)
    for node in feeding:
        name, tensor = node.writes[0], graph.tensor(node.writes[0])
        is_open = len(node.writes) == 1 and tensor.value is None and name not in graph.outputs
        values = sizes.values(name, graph) if is_open and tensor.dtype == "int64" else None
        if values and tensor.dims is not None and all(type(each) is int for each in values):
            array = np.array(values, np.int64).reshape(tensor.dims)
            graph.tensors[name] = Tensor.of_array(array)
            graph.initializers[name] = graph.weights.draft(name, array)
            fixed.add(node)
    return replace(graph, nodes=tuple(e for e in graph.nodes if e not in fixed)) if fixed else None
