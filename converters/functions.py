from collections.abc import Sequence
from typing import Any

import onnx
from onnx import defs, helper, inliner

from trtsub.converters.base import BaseConverter, Fragment
from trtsub.converters.surgery import Decline
from trtsub.ir.index import Graph, Node
from trtsub.ir.opsets import make_model, schema_of

_DOMAIN = "trtsub.function"


class ExpandFunction(BaseConverter):
    """Replaces a refused op with ONNX's own definition of it."""

    ops = ("*",)
    last_resort = True

    def claim(self, node: Node, graph: Graph) -> Sequence[Node] | None:
        schema = schema_of(node)
        return () if schema is not None and _versions(schema) and not node.bodies else None

    def fragment(self, node: Node, claimed: Sequence[Node], graph: Graph) -> Fragment:
        schema: Any = schema_of(node)
        call = node.rewired().proto
        call.attribute.extend(
            attribute.default_value
            for name, attribute in schema.attributes.items()
            if name not in node.attrs and attribute.default_value.type
        )
        versions = _versions(schema)
        version = max((each for each in versions if each <= node.opset), default=min(versions))
        if version in schema.context_dependent_function_opset_versions:
            types = [graph.tensor(name).to_type().SerializeToString() for name in node.inputs]
            definition = schema.get_context_dependent_function_with_opset_version(
                version, call.SerializeToString(), types
            )
        else:
            definition = schema.get_function_with_opset_version(version)
        function = onnx.FunctionProto.FromString(definition)
        if not function.node:
            raise Decline("ONNX defines no function for this variant")
        opsets = {each.domain: each.version for each in function.opset_import}
        call.domain = function.domain = _DOMAIN
        function.name = call.op_type
        names = [onnx.ValueInfoProto(name=name) for name in (*node.reads, *node.writes)]
        caller = helper.make_graph(
            [call], "call", names[: len(node.reads)], names[len(node.reads) :]
        )
        model = make_model(caller, opsets | {_DOMAIN: 1})
        model.functions.append(function)
        expanded = inliner.inline_local_functions(model).graph
        del expanded.input[:], expanded.output[:]
        return Fragment(expanded, opsets.get("", version))


def _versions(schema: defs.OpSchema) -> list[int]:
    known: Any = schema
    return [*known.function_opset_versions, *known.context_dependent_function_opset_versions]
