"""Runs a converter on a node, and turns what it made into indexed, typed nodes."""

import re
from collections import ChainMap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from trtsub.converters.base import BaseConverter
from trtsub.converters.known_forms import decline_the_unknown, known_form
from trtsub.converters.surgery import Decline
from trtsub.frontend.folding import fold
from trtsub.ir.flattening import adopt
from trtsub.ir.index import Graph, Node, free_tensors, live_nodes, walk
from trtsub.ir.patch import Patch
from trtsub.shapes.inference.graphs import Inference
from trtsub.shapes.inference.operators import Operators


@dataclass(frozen=True)
class Conversion:
    """`nodes` is empty if the converter declined or failed, and `excuse` then says why."""

    nodes: tuple[Node, ...] = ()
    claimed: tuple[Node, ...] = ()
    excuse: str = ""


class _InvalidResult(Exception):
    """A converter's nodes cannot take the place of the node."""


class Conversions:
    def __init__(self, converters: Sequence[BaseConverter], operators: Operators) -> None:
        self._converters, self._operators = converters, operators
        self._by_op: dict[str, list[BaseConverter]] = {}
        self._done: dict[tuple[int, str], Conversion | None] = {}
        # A user's converter that breaks costs its node at most, but must not go unnoticed.
        self.warnings: dict[str, str] = {}

    def converters_for(self, node: Node) -> Sequence[BaseConverter]:
        if node.qualified_op not in self._by_op:
            names = {node.op, node.qualified_op, "*"}
            self._by_op[node.qualified_op] = [
                each for each in self._converters if not names.isdisjoint(_as_list(each.ops))
            ]
        return self._by_op[node.qualified_op]

    def apply(self, converter: BaseConverter, node: Node, graph: Graph) -> Conversion | None:
        """None if the converter leaves the node alone. New tensors join `graph`'s tables."""
        key, label = (id(converter), node.name), type(converter).__name__
        if key not in self._done:
            try:
                self._done[key] = self._convert(converter, node, graph)
            except Decline as reason:
                self._done[key] = Conversion(excuse=f"{label} declines it: {reason}")
            except Exception as error:
                is_ours = isinstance(error, _InvalidResult)
                what = str(error) if is_ours else f"{type(error).__name__}: {error}"
                if not converter.is_built_in:
                    warning = f"{label} failed on node '{node.name}': {what}"
                    self.warnings.setdefault(label, warning)
                self._done[key] = Conversion(excuse=f"{label} failed on it: {what}")
        return self._done[key]

    def _convert(self, converter: BaseConverter, node: Node, graph: Graph) -> Conversion | None:
        # ONNX's own definition of an op covers all of it.
        is_handwritten = converter.is_built_in and "*" not in converter.ops
        form = known_form(node) if is_handwritten else None
        if (is_handwritten and not form) or (claim := converter.claim(node, graph)) is None:
            return None
        if form:
            decline_the_unknown(node, form)
        claimed = sorted(set(claim) - {node}, key=graph.position)
        fragment, opset = converter.fragment(node, claimed, graph)

        def is_result(name: str) -> bool:
            return (graph.names.viewed(name) or name) in node.writes

        def keeps_name(name: str) -> bool:
            return name in node.writes or graph.names.viewed(name) is not None

        # The node's own outputs keep what was known of them.
        found: dict[str, Any] = {}
        scratch = replace(graph, tensors=ChainMap(found, graph.tensors))
        owner = graph.names.fresh(f"{node.name}/{type(converter).__name__}")
        opsets = {**graph.opsets, "": opset}
        nodes = adopt(scratch, fragment, opsets, owner, keeps_name)
        inference = Inference(self._operators, scratch.tensors)
        inference.run(nodes)
        _check(node, nodes, inference, graph)
        nodes = [_without_idle_cast(each, scratch) for each in nodes]
        origins = dict.fromkeys(name for each in (node, *claimed) for name in each.origins)
        nodes = [each.standing_for(origins) for each in fold(scratch, nodes, is_result)]
        graph.tensors.update({name: t for name, t in found.items() if name not in node.writes})
        results = [name for each in nodes for name in each.writes if is_result(name)]
        live = live_nodes([*claimed, *nodes], results)
        allowed = free_tensors([*claimed, node])
        for name in free_tensors(live):
            if name not in allowed and not graph.is_constant(name):
                raise _InvalidResult(f"its nodes read '{name}', which the claimed nodes do not")
        return Conversion(live, tuple(claimed))


def _without_idle_cast(node: Node, graph: Graph) -> Node:
    dtypes = {graph.tensor(name).dtype for name in (*node.reads, *node.writes)}
    if node.op != "Cast" or len(dtypes) > 1:
        return node
    patch = Patch(graph, node.opset, (node.name,))
    patch.op("Identity", node.inputs[0], into=node.outputs[0])
    return patch.nodes[0]


def _check(node: Node, nodes: Sequence[Node], inference: Inference, graph: Graph) -> None:
    for each in walk(nodes):
        if each.name in inference.failures and not each.domain:
            why = re.sub(r"^\[\w+Error\] ", "", inference.failures[each.name])
            raise _InvalidResult(f"its {each.op} is invalid: {why}")
    for name in node.writes:
        before, after = graph.tensor(name), inference.tensors[name]
        if before.dtype and after.dtype and before.dtype != after.dtype:
            raise _InvalidResult(
                f"its result for '{name}' is {after.dtype}, and must be {before.dtype}"
            )
        if before.shape is not None and after.shape is not None:
            pairs = zip(before.shape, after.shape, strict=False)
            if before.rank != after.rank or any(None not in p and p[0] != p[1] for p in pairs):
                raise _InvalidResult(
                    f"its result for '{name}' has shape {after.shape}, not {before.shape}"
                )


def _as_list(ops: Iterable[str]) -> Iterable[str]:
    return [ops] if isinstance(ops, str) else ops
