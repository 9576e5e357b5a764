"""Computes each size in a decoder's graph straight from the lengths of the step.

Exporters read sizes off any tensor at hand, such as a layer's keys. Afterwards, masks and positions
depend on no such tensor, so they can be made before the engine runs, and once for all layers.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, reduce

import numpy as np

from trtsub.ir.index import Graph, Node, live_nodes
from trtsub.ir.op_facts import is_random
from trtsub.ir.patch import Patch
from trtsub.shapes.symbolic.expressions import Polynomial, Size, has_no_formula, least, variables
from trtsub.shapes.symbolic.shapes import SymbolicShapes


def with_direct_sizes(graph: Graph, sizes: SymbolicShapes, lengths: Mapping[str, str]) -> Graph:
    """`lengths` names an int64 [1] tensor for each variable. The caller sees to their values."""
    patch = Patch(graph, max(graph.opsets[""], 13), ("trtsub", "size"))

    def are_known(values: Sequence[Size]) -> bool:
        return all(has_no_formula(each) and variables(each) <= lengths.keys() for each in values)

    def one(size: Size) -> str:
        if not isinstance(size, Polynomial):
            return patch.constant([size])
        terms = []
        for unknowns, factor in size.terms:
            factors = [lengths[each.name] for each in unknowns]
            factors += [patch.constant([factor])] if factor != 1 or not factors else []
            terms.append(reduce(lambda a, b: patch.op("Mul", a, b, shape=(1,)), factors))
        return reduce(lambda a, b: patch.op("Add", a, b, shape=(1,)), terms)

    @cache
    def several(values: tuple[Size, ...], is_scalar: bool) -> str:
        if not any(map(variables, values)):
            return patch.constant(np.array(values[0] if is_scalar else values, np.int64))
        if is_scalar:
            return patch.op("Reshape", one(values[0]), np.array([], np.int64), shape=())
        return patch.op("Concat", *map(one, values), shape=(len(values),), axis=0)

    def direct(name: str) -> str:
        values = sizes.sizes_in(name, graph)
        if values is None or not are_known(values):
            return name
        return several(tuple(values), sizes.dims(name, graph) == ())

    for node in graph.nodes:
        inputs = tuple(map(direct, node.inputs))
        dims = node.qualified_op == "Reshape" and sizes.dims(node.outputs[0], graph)
        # A -1 would hide the number of heads from the backend.
        if dims and inputs[1] != node.inputs[1] and all(least(size) > 0 for size in dims):
            inputs = inputs[0], several(dims, False) if are_known(dims) else inputs[1]
        patch.nodes.append(node if inputs == node.inputs else node.rewired(inputs))
    return replace(graph, nodes=live_nodes(_each_once(graph, patch.nodes), graph.outputs))


def _each_once(graph: Graph, nodes: Sequence[Node]) -> list[Node]:
    """Leaves out each node that repeats an earlier one, as each layer's copy of the mask does."""
    first: dict[object, Node] = {}
    same: dict[str, str] = {}

    def identity(name: str) -> object:
        if not graph.is_constant(name):
            return name
        # The store holds equal weights once, so their protos differ only in their names.
        proto = graph.initializers[name]
        where = tuple(each.value for each in proto.external_data)
        value = where or np.asarray(graph.constant(name)).tobytes()
        return proto.data_type, tuple(proto.dims), value

    kept = []
    for node in nodes:
        if not same.keys().isdisjoint(node.inputs):
            node = node.rewired(same.get(name, name) for name in node.inputs)
        earlier = first.setdefault((node.kind, *map(identity, node.inputs)), node)
        is_needed = node.bodies or is_random(node) or {*graph.outputs} & {*node.writes}
        if earlier is node or is_needed:
            kept.append(node)
        else:
            same.update(zip(node.writes, earlier.writes, strict=True))
    return kept
