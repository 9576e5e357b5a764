"""Gives each CachedAttention of a decoder a cache that the engine extends in place."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import starmap
from typing import Any

import numpy as np
import onnx
from onnx.helper import make_attribute

from trtsub.backend_rules import Rules
from trtsub.backends.cpu import Cpu
from trtsub.decoder.causal_masks import causal_unless_padded
from trtsub.decoder.detect import GROUP_QUERY, Cache, Decoder, copied_from
from trtsub.decoder.fuse_attention import ONE_MORE_KEY, without_a_sink
from trtsub.ir.cached_attention import as_onnx_attention, cached_attentions
from trtsub.ir.index import Graph, Node, live_nodes, walk
from trtsub.ir.ordering import ordered
from trtsub.ir.patch import Patch
from trtsub.ir.tensors import Tensor
from trtsub.partition.segments import Segment
from trtsub.passes.tuning.editor import TuningError
from trtsub.shapes.symbolic.shapes import SymbolicShape, SymbolicShapes

_OPSET = 24
# TensorRT's attention kernels work on whole tiles of keys.
_CAPACITY_STEP = 64


def why_not_in_place(segment: Segment, decoder: Decoder, model: Graph) -> str:
    """Empty if this segment has all the caches, and no other needs them."""
    own = {*segment.nodes}
    if not own.issuperset(each.node for each in decoder.caches):
        return "the layers that extend it are not all in one engine"
    names = {name for each in decoder.caches for name in (each.past, each.extended)}
    for node in walk(model.nodes):
        if node not in own and not node.bodies and not names.isdisjoint(node.reads):
            return f"the {node.op} '{node.name}' reads it outside the engine"
    if not names <= {*segment.inputs, *segment.outputs}:
        return "it passes through a node outside the engine"
    inner = next((name for name in segment.inputs if name not in decoder.entry.axes), None)
    return f"the engine reads '{inner}', whose sizes context does not tell" if inner else ""


def with_new_rows_for_outputs(graph: Graph, decoder: Decoder) -> Graph:
    """For the overflow watch, which would else sum a whole cache that a converter has extended."""
    joins = _joins(graph)
    new = {e.extended: joins[e.past].inputs[1] for e in decoder.caches if e.node.op != "Concat"}
    return replace(graph, outputs=tuple(new.get(name, name) for name in graph.outputs))


def _joins(graph: Graph) -> dict[str, Node]:
    """Each Concat that appends to a tensor, by the one that that is a copy of."""
    return {
        copied_from(graph, node.inputs[0]): node
        for node in graph.nodes
        if node.qualified_op == "Concat" and len(node.inputs) == 2
    }


def _has_sink(graph: Graph, attention: Node) -> bool:
    return graph.producer(copied_from(graph, attention.inputs[1]), "Pad") is not None


class InPlace:
    """`lengths` names an int64 [1] tensor for each length of a step."""

    def __init__(
        self,
        graph: Graph,
        sizes: SymbolicShapes,
        lengths: Mapping[str, str],
        decoder: Decoder,
        rules: Rules,
        cpu: Cpu,
    ) -> None:
        self._graph, self._sizes, self._lengths = graph, sizes, lengths
        self._decoder, self._own, self._cpu = decoder, rules.own_attention, cpu
        self._attributes = rules.attention_attributes
        has_sinks = any(_has_sink(graph, each) for each in cached_attentions(graph))
        whole_tiles = -(-(decoder.entry.context + has_sinks) // _CAPACITY_STEP) * _CAPACITY_STEP
        self.capacity = whole_tiles if rules.caches_need_capacity else 0
        # The sizes of the tensors that are made here, or that change their size.
        self.dims: dict[str, SymbolicShape] = {}
        # Tensors that must be all true for a request, each with what is wrong if one is not.
        self.conditions: dict[str, str] = {}
        self.functions: list[onnx.FunctionProto] = []
        self.has_masks = False
        # The nodes that take the place of each CachedAttention.
        self.attentions: list[Node] = []
        self._patch = patch = Patch(graph, _OPSET, ("trtsub", "cache"))
        self._total = patch.op("Add", lengths["past"], lengths["new"])
        self._starts = self._for_each_row(lengths["past"])
        self._ends = self._for_each_row(patch.cast(self._total, "int32"))
        self._paddings: dict[str, list[str] | None] = {}

    def result(self) -> Graph:
        graph, caches = self._graph, self._decoder.caches
        joins = _joins(graph)
        by_source = {copied_from(graph, each.extended): each for each in caches}
        self._require_equal_rows()
        for node in cached_attentions(graph):
            cached = (without_a_sink(graph, copied_from(graph, name)) for name in node.inputs[1:3])
            keys, values = (by_source[copied_from(graph, name)] for name in cached)
            for cache in keys, values:
                self._extend(cache, joins[cache.past].inputs[1], graph.tensor(node.inputs[0]).dtype)
            self._attend(node, keys, values)
            self.attentions.append(self._patch.nodes[-1])
        written = {name for node in self._patch.nodes for name in node.writes}
        rest = (node for node in graph.nodes if written.isdisjoint(node.writes))
        nodes = live_nodes(ordered([*rest, *self._patch.nodes]), (*graph.outputs, *self.conditions))
        graph = replace(graph, nodes=nodes)
        for cache in caches:
            readers = (*graph.readers(cache.past), *graph.readers(cache.extended))
            if other := next((each for each in readers if each not in self._patch.nodes), None):
                raise TuningError(f"the {other.op} '{other.name}' reads '{cache.past}' too")
        return graph

    def _for_each_row(self, length: str) -> str:
        rows = self._patch.op("Expand", length, self._lengths["batch"])
        self.dims[rows] = (self._decoder.sizes()["batch"],)
        return rows

    def _require_equal_rows(self) -> None:
        """GroupQueryAttention appends to its cache only if no row of the batch is shorter."""
        op, nodes = self._patch.op, (each.node for each in self._decoder.caches)
        for name in dict.fromkeys(n.inputs[5] for n in nodes if n.qualified_op == GROUP_QUERY):
            lasts = self._patch.cast(name, "int64")
            is_full = op("Equal", lasts, op("Sub", self._total, [1]), dtype="bool")
            is_first = op("Equal", self._lengths["past"], [0], dtype="bool")
            is_within = op("Less", lasts, self._total, dtype="bool")
            is_within = op("And", is_within, op("GreaterOrEqual", lasts, [0], dtype="bool"))
            is_usable = op("Or", is_full, op("And", is_first, is_within))
            self.conditions[is_usable] = "its rows have different lengths, or one's is out of range"

    def _extend(self, cache: Cache, new: str, dtype: str) -> None:
        """The cache takes the type of its attention, so that nothing casts it."""
        graph, patch, past = self._graph, self._patch, cache.past
        if past in self.dims:
            return
        batch, heads, length, depth = self._sizes.dims(past, graph) or [0] * 4
        self.dims[past] = batch, heads, self.capacity or length, depth
        if graph.tensor(source := copied_from(graph, new)).dtype == dtype:
            new = source
        new = new if graph.tensor(new).dtype == dtype else patch.cast(new, dtype)
        graph.tensors[past] = graph.tensors[cache.extended] = Tensor(dtype, (None,) * 4)
        if self.capacity:
            patch.op("TensorScatter", past, new, self._starts, into=cache.extended, axis=2)
        else:
            patch.op("Concat", past, new, into=cache.extended, axis=2)

    def _attend(self, node: Node, keys: Cache, values: Cache) -> None:
        queries, _, _, mask = node.inputs
        cached = keys.extended, values.extended
        own, depth = self._own, self.dims[keys.past][3]
        has_sink = _has_sink(self._graph, node)
        if has_sink and not self.capacity:
            padded = (self._patch.op("Pad", each, ONE_MORE_KEY) for each in cached)
            cached = next(padded), next(padded)
        if (
            own
            and not has_sink
            and node.attrs.get("by_lengths")
            and isinstance(depth, int)
            and not depth % own.depth_multiple
            and self._is_causal(mask)
        ):
            self._drop_guards(node)
            self._call(node, own.by_lengths, own.lengths_attributes, *cached, "", "", self._ends)
            return
        self.has_masks = True
        if own:
            self._call(
                node, own.by_mask, own.mask_attributes, *cached, self._padded(mask, has_sink)
            )
        else:
            plain = as_onnx_attention(
                node.rewired([queries, *cached, self._padded(mask, has_sink)])
            )
            self._patch.nodes.append(plain)
            plain.proto.attribute.extend(starmap(make_attribute, self._attributes.items()))

    def _is_causal(self, mask: str) -> bool:
        if mask not in self._paddings:
            given = self._graph, self._decoder, self._lengths, self._cpu
            self._paddings[mask] = found = causal_unless_padded(mask, *given)
            for name in found or ():
                is_one = self._patch.op(
                    "Equal", self._patch.cast(name, "float32"), np.float32(1), dtype="bool"
                )
                self.conditions[is_one] = f"'{name}' hides tokens, and attention takes only lengths"
        return self._paddings[mask] is not None

    def _drop_guards(self, attention: Node) -> None:
        """No row of a causal mask is empty, so the nodes that see to such rows have no work."""
        for node in self._graph.nodes:
            if node.op == "Where" and node.origins[1:] == attention.origins[1:]:
                self._patch.op("Identity", node.inputs[1], into=node.outputs[0])

    def _call(
        self, node: Node, function: onnx.FunctionProto, attributes: Mapping[str, Any], *rest: str
    ) -> None:
        """The backend's own op, in the place of the CachedAttention."""
        patch = Patch(self._graph, _OPSET, (node.name, "own"), self._patch.nodes, node.origins)
        scale = np.array(node.attrs["scale"], self._graph.tensor(node.inputs[0]).dtype)
        inputs = patch.op("Mul", node.inputs[0], scale), *rest
        named = {"domain": function.domain, "overload": function.overload, **attributes}
        replace(patch, opset=1).node(function.name, inputs, node.outputs, **named)
        self.functions += [function] * (function not in self.functions)

    def _padded(self, mask: str, has_sink: bool) -> str:
        """The mask hides the part of the capacity that is still empty.

        A sink's score goes to the last slot, whose key and value stay zero.
        """
        graph, dims = self._graph, self._sizes.dims(mask, self._graph)
        if dims is None or dims[-1] != self._decoder.sizes()["total"] + int(has_sink):
            raise TuningError(f"the sizes of the mask '{mask}' are not known")
        padded = graph.names.derived(mask, "padded")
        if self.capacity and padded not in self.dims:
            op, fill = self._patch.op, np.array(-np.inf, graph.tensor(mask).dtype)
            empty = op("Sub", [self.capacity - has_sink], self._total)
            pads = op("Concat", [0] * (2 * len(dims) - 1), empty, axis=0)
            if has_sink:
                keys = op("Pad", op("Slice", mask, [0], [-1], [-1]), pads, fill)
                op("Concat", keys, op("Slice", mask, [-1], [2**62], [-1]), into=padded, axis=-1)
            else:
                op("Pad", mask, pads, fill, into=padded)
            self.dims[padded] = (*dims[:-1], self.capacity)
        return padded if self.capacity else mask
