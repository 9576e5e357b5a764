"""Gives the scopes of a graph one namespace, and moves their constants to one table."""

import math
from collections import ChainMap, Counter
from collections.abc import Callable, Mapping

import numpy as np
import onnx
from onnx import helper, numpy_helper

from trtsub.errors import ModelError
from trtsub.ir.index import Graph, Node, describe_initializer, subgraphs
from trtsub.ir.limits import check_constant
from trtsub.ir.names import Names
from trtsub.ir.ordering import ordered
from trtsub.ir.weights import DRAFTS_FILE, Weights

_CONSTANT_DTYPES = {"value_float": "float32", "value_int": "int64", "value_string": "object"}


def adopt(
    graph: Graph,
    fragment: onnx.GraphProto,
    opsets: Mapping[str, int],
    owner: str,
    keeps_name: Callable[[str], bool],
) -> list[Node]:
    """Indexes new nodes under names that start with `owner`. Their constants join `graph`."""

    def rename(name: str, uses: int) -> str:
        return graph.names.derived(owner, name, *([str(uses)] if uses else []))

    flattener = Flattener(graph.weights, graph.names, rename, keeps_name)
    flattener.flatten(fragment, ChainMap(), is_body=False)
    for name, proto in flattener.constants.items():
        graph.add_tensor(name, describe_initializer(proto))
        graph.initializers[name] = graph.weights.store(proto, file=DRAFTS_FILE)
    return ordered([Node.of_proto(proto, opsets) for proto in fragment.node])


def domain_name(name: str) -> str:
    return "" if name == "ai.onnx" else name


class Flattener:
    """Gives all scopes one namespace, and collects their constants.

    `rename` gets a name, and how often it has been declared before.
    """

    def __init__(
        self,
        weights: Weights,
        names: Names,
        rename: Callable[[str, int], str],
        keeps_name: Callable[[str], bool] = lambda name: False,
    ) -> None:
        self.constants: dict[str, onnx.TensorProto] = {}
        self._weights, self._names = weights, names
        self._rename, self._keeps_name = rename, keeps_name
        self._uses: Counter[tuple[str, str]] = Counter()

    def flatten(self, graph: onnx.GraphProto, outer: ChainMap[str, str], is_body: bool) -> None:
        held = [*graph.initializer, *map(self._dense, graph.sparse_initializer)]
        scope = outer.new_child(self._declare(graph, held))
        nodes = []
        for index, node in enumerate(graph.node):
            node.domain = domain_name(node.domain)
            if node.op_type == "Constant" and not node.domain and node.attribute:
                held.append(self._constant(node))
                continue
            node.name = self._unique("node", node.name or f"{node.op_type}_{index}")
            node.input[:] = [scope.get(name, name) for name in node.input]
            node.output[:] = [scope.get(name, name) for name in node.output]
            for _, body in subgraphs(node):
                self.flatten(body, scope, is_body=True)
            nodes.append(node)
        for tensor in held:
            tensor.name = scope[tensor.name]
            self.constants[tensor.name] = tensor
        for info in (*graph.input, *graph.output):
            info.name = scope.get(info.name, info.name)
        if is_body:
            nodes += self._own_outputs(graph, nodes)
        del graph.node[:], graph.initializer[:], graph.sparse_initializer[:], graph.value_info[:]
        graph.node.extend(nodes)

    def _declare(self, graph: onnx.GraphProto, held: list[onnx.TensorProto]) -> dict[str, str]:
        scope = dict.fromkeys([*(i.name for i in graph.input), *(t.name for t in held)])
        for name in (name for node in graph.node for name in node.output if name):
            if name in scope:
                raise ModelError(f"Tensor '{name}' is written twice.")
            scope[name] = None
        return {
            name: name if self._keeps_name(name) else self._unique("tensor", name) for name in scope
        }

    def _unique(self, kind: str, name: str) -> str:
        self._uses[kind, name] += 1
        return self._rename(name, self._uses[kind, name] - 1)

    def _own_outputs(
        self, body: onnx.GraphProto, nodes: list[onnx.NodeProto]
    ) -> list[onnx.NodeProto]:
        """Identity nodes, so that each output of a body is written once, by a node of its own."""
        unused = {name for node in nodes for name in node.output}
        copies = []
        for info in body.output:
            if info.name in unused:
                unused.remove(info.name)
                continue
            source, info.name = info.name, self._names.fresh(f"{info.name}_copy")
            copies.append(helper.make_node("Identity", [source], [info.name], info.name))
        return copies

    def _constant(self, node: onnx.NodeProto) -> onnx.TensorProto:
        attr = node.attribute[0]
        value = helper.get_attribute_value(attr)
        if attr.name == "sparse_value":
            value = self._dense(value)
        elif attr.name != "value":
            dtype = _CONSTANT_DTYPES[attr.name.removesuffix("s")]
            value = self._weights.store(numpy_helper.from_array(np.array(value, dtype)))
        value.name = node.output[0]
        return value  # type: ignore[no-any-return]

    def _dense(self, sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
        values, indices = map(numpy_helper.to_array, (sparse.values, sparse.indices))
        check_constant(sparse.values.name, math.prod(sparse.dims) * values.itemsize)
        dense = np.zeros(sparse.dims, values.dtype)
        if indices.ndim == 2:
            indices = np.ravel_multi_index(tuple(indices.T), dense.shape)
        dense.put(indices, values)
        return self._weights.store(numpy_helper.from_array(dense, sparse.values.name))
