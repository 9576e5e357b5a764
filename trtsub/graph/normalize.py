"""Turns a loaded model into an indexed graph: unique names, hoisted constants, a valid order."""

import heapq
import math
from collections import ChainMap, Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import onnx
from onnx import helper, inliner, numpy_helper, version_converter

from trtsub.errors import ModelError, listing
from trtsub.graph.index import Graph, Node, describe_initializer, free_tensors, live_nodes
from trtsub.graph.limits import check_constant
from trtsub.graph.loading import subgraphs
from trtsub.graph.names import Names
from trtsub.graph.tensors import Tensor
from trtsub.graph.weights import DRAFTS_FILE, Weights

# Neither ONNX Runtime nor TensorRT reads anything older.
_OLDEST_OPSET = 7
_CONSTANT_DTYPES = {"value_float": "float32", "value_int": "int64", "value_string": "object"}


def index_model(model: onnx.ModelProto, weights: Weights) -> Graph:
    model = _expanded_copy(model)
    opsets = {_domain(each.domain): each.version for each in model.opset_import}
    opsets.setdefault("", 13)
    top = model.graph
    names = Names(_names_in(top))
    flattener = _Flattener(weights, names, lambda name, uses: names.fresh(name) if uses else name)
    flattener.flatten(top, ChainMap(), is_body=False)
    constants = flattener.constants

    tensors = {name: describe_initializer(proto) for name, proto in constants.items()}
    # Before IR 4, every initializer had to be listed as an input, and none could be overridden.
    overridable = [i for i in top.input if i.name in constants and model.ir_version >= 4]
    inputs = [info for info in top.input if info.name not in constants]
    tensors.update({info.name: Tensor.of_type(info.type) for info in (*inputs, *overridable)})
    for info in inputs:
        if not tensors[info.name].dtype:
            raise ModelError(f"Input '{info.name}' has no type.")

    outputs = tuple(info.name for info in top.output)
    nodes = ordered([Node.of_proto(proto, opsets) for proto in top.node])
    written = {name for node in nodes for name in node.writes}
    for name in (*free_tensors(nodes), *outputs):
        if name not in tensors and name not in written:
            raise ModelError(f"Tensor '{name}' is used, but no input, weight or node provides it.")
    return Graph(
        nodes=live_nodes(nodes, outputs),
        inputs=tuple(info.name for info in inputs),
        outputs=outputs,
        opsets=opsets,
        initializers=constants,
        defaults=frozenset(info.name for info in overridable),
        tensors=tensors,
        weights=weights,
        names=names,
    )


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

    flattener = _Flattener(graph.weights, graph.names, rename, keeps_name)
    flattener.flatten(fragment, ChainMap(), is_body=False)
    for name, proto in flattener.constants.items():
        graph.add_tensor(name, describe_initializer(proto))
        graph.initializers[name] = graph.weights.store(proto, file=DRAFTS_FILE)
    return ordered([Node.of_proto(proto, opsets) for proto in fragment.node])


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _expanded_copy(model: onnx.ModelProto) -> onnx.ModelProto:
    try:
        if any(not _domain(o.domain) and o.version < _OLDEST_OPSET for o in model.opset_import):
            model = version_converter.convert_version(model, _OLDEST_OPSET)
        if model.functions:
            return inliner.inline_local_functions(model, convert_version=True)
    except Exception as error:
        raise ModelError(f"The model's old opset or its functions are invalid: {error}") from error
    return onnx.ModelProto.FromString(model.SerializeToString())


def _names_in(graph: onnx.GraphProto) -> Iterator[str]:
    yield from (each.name for each in graph.input)
    yield from (each.name for each in graph.initializer)
    yield from (each.values.name for each in graph.sparse_initializer)
    for index, node in enumerate(graph.node):
        yield from (node.name or f"{node.op_type}_{index}", *node.input, *node.output)
        for _, body in subgraphs(node):
            yield from _names_in(body)


class _Flattener:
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
            node.domain = _domain(node.domain)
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


def ordered(nodes: Sequence[Node]) -> list[Node]:
    """The nodes in a topological order, as close to the file's order as possible."""
    nodes = [n.with_bodies(lambda b: live_nodes(ordered(b.nodes), b.outputs)) for n in nodes]
    writer = {name: index for index, node in enumerate(nodes) for name in node.writes}
    followers = defaultdict(list)
    waiting = [0] * len(nodes)
    for index, node in enumerate(nodes):
        for name in node.reads:
            if name in writer:
                followers[writer[name]].append(index)
                waiting[index] += 1
    ready = [index for index, count in enumerate(waiting) if not count]
    found = []
    while ready:
        index = heapq.heappop(ready)
        found.append(nodes[index])
        for follower in followers[index]:
            waiting[follower] -= 1
            if not waiting[follower]:
                heapq.heappush(ready, follower)
    if len(found) < len(nodes):
        stuck = (f"'{node.name}'" for node, count in zip(nodes, waiting, strict=True) if count)
        raise ModelError(f"The graph has a cycle. These nodes wait on it: {listing(stuck, 5)}.")
    return found
