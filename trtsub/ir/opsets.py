"""Brings nodes that were written for different opsets into one."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import onnx
from onnx import defs, helper, version_converter

from trtsub.ir import cached_attention
from trtsub.ir.flattening import adopt
from trtsub.ir.index import Graph, Node, walk
from trtsub.ir.op_facts import CONTROL_FLOW
from trtsub.ir.tensors import Tensor

# From IR 4 on, an initializer need not be an input.
_OLDEST_IR = 4
# Ops whose meaning changed while their inputs and attributes did not.
_REDEFINED = frozenset({"GroupNormalization", "Scatter", "Upsample"})


class OpsetError(Exception):
    """A node has no equal in the opset that its neighbours need."""


def schema_of(node: Node) -> defs.OpSchema | None:
    return _schema(node.op, node.opset, node.domain)


def shape_schema_of(node: Node) -> defs.OpSchema | None:
    """Before opset 22, ONNX counts a last window of a pool that ONNX Runtime drops."""
    if node.qualified_op in ("Squeeze", "Unsqueeze"):
        # ONNX Runtime takes negative axes before opset 11 too, where ONNX ignores them.
        return _schema(node.op, max(node.opset, 11), "")
    if node.qualified_op == "PRelu":
        # ONNX Runtime broadcasts the input to the slope too, where ONNX keeps the input's shape.
        return _schema("Mul", node.opset, "")
    is_pool = node.qualified_op.endswith("Pool") and not node.domain and node.attrs.get("ceil_mode")
    return _schema(node.op, max(node.opset, 22), "") if is_pool else schema_of(node)


@cache
def _schema(op: str, opset: int, domain: str) -> defs.OpSchema | None:
    if (domain, op) == (cached_attention.DOMAIN, cached_attention.NAME):
        return cached_attention.SCHEMA
    return defs.get_schema(op, opset, domain) if defs.has(op, opset, domain) else None


def make_model(graph: onnx.GraphProto, opsets: Mapping[str, int]) -> onnx.ModelProto:
    imports = [helper.make_opsetid(domain, version) for domain, version in opsets.items()]
    ir_version = max(_OLDEST_IR, helper.find_min_ir_version_for(imports, ignore_unknown=True))
    return helper.make_model(
        graph, opset_imports=imports, ir_version=ir_version, producer_name="trtsub"
    )


def in_one_opset(graph: Graph, nodes: Sequence[Node]) -> tuple[list[Node], dict[str, int]]:
    """The nodes in the model's own opset, or in the oldest after it that has all of them."""
    opsets = {"": graph.opsets[""]}
    for node in walk(nodes):
        current = opsets.setdefault(node.domain, node.opset)
        if node.opset > current:
            schema = schema_of(node)
            opsets[node.domain] = max(current, schema.since_version if schema else node.opset)
    return _raised(graph, nodes, opsets[""]), opsets


def in_opset(graph: Graph, opset: int) -> Graph:
    """The graph in at least this opset, with every node stamped so."""
    graph = replace(graph.overlay(), opsets={"": max(opset, graph.opsets[""])})
    nodes, opsets = in_one_opset(graph, graph.nodes)

    def stamped(each: Iterable[Node]) -> Iterator[Node]:
        for node in each:
            inner = node.with_bodies(lambda body: stamped(body.nodes))
            yield Node(inner.proto, opsets[node.domain], inner.bodies)

    return replace(graph, nodes=tuple(stamped(nodes)), opsets=opsets)


def _raised(graph: Graph, nodes: Iterable[Node], opset: int) -> list[Node]:
    raised = []
    for node in nodes:
        newest = None if node.domain or node.opset >= opset else _schema(node.op, opset, "")
        if node.op in CONTROL_FLOW:
            raised.append(node.with_bodies(lambda body: _raised(graph, body.nodes, opset)))
        elif (
            newest is None
            or newest.since_version <= node.opset
            or _only_gained_types(node.op, node.opset, opset)
        ):
            raised.append(node)
        else:
            raised += _converted(graph, node, opset)
    return raised


@cache
def _only_gained_types(op: str, old: int, new: int) -> bool:
    """Most new versions just take more types. ONNX's converter needs 10 ms to find that out."""

    def described(schema: Any) -> Any:
        ports = [(each.name, each.option) for each in (*schema.inputs, *schema.outputs)]
        return ports, {name: each.default_value for name, each in schema.attributes.items()}

    before, after = _schema(op, old, ""), _schema(op, new, "")
    return before is not None and op not in _REDEFINED and described(before) == described(after)


def _converted(graph: Graph, node: Node, opset: int) -> list[Node]:
    def infos(names: Iterable[str]) -> list[onnx.ValueInfoProto]:
        return [helper.make_value_info(name, graph.tensor(name).to_type()) for name in names]

    alone = helper.make_graph([node.proto], "node", infos(node.reads), infos(node.writes))
    try:
        model = version_converter.convert_version(make_model(alone, {"": node.opset}), opset)
    except Exception as error:
        raise OpsetError(f"{node.op} '{node.name}' cannot be raised to opset {opset}") from error
    del model.graph.input[:], model.graph.output[:]
    for proto in model.graph.node:
        proto.name = ""
        del proto.metadata_props[:]
    owner = graph.names.derived(node.name, f"opset{opset}")
    nodes = adopt(graph, model.graph, {"": opset}, owner, node.writes.__contains__)
    # What an adapter adds around the node has the type of its data, unless it is a size.
    for name in (name for each in nodes for name in each.writes if name not in graph.tensors):
        is_size = any(each.op == "Shape" and name in each.writes for each in nodes)
        graph.add_tensor(name, Tensor("int64" if is_size else graph.tensor(node.writes[0]).dtype))
    # The backend names the nodes that it refuses, so the one that does the work keeps its name.
    for each in nodes:
        if each.op == node.op:
            each.name = each.proto.name = node.name
            break
    return [each.standing_for(node.origins) for each in nodes]
