"""Splits a decoder's graph into an engine that keeps the cache to itself, and a model for the host.

The host makes all that depends on the length of the past: masks, positions and rotary angles. That
is little work, and it takes the model's own nodes, so it holds for any kind of mask. The engine
then sees only the new tokens and the cache's capacity, so each step has the shapes of the last.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx

from trtsub.backend_rules import Rules
from trtsub.backends.cpu import Cpu
from trtsub.backends.protocol import Points
from trtsub.bundle.manifest import KEPT, CacheEntry, DecoderEntry, EngineEntry, ProfileEntry
from trtsub.decoder.detect import Decoder
from trtsub.decoder.kept_logits import with_kept_logits
from trtsub.decoder.kv_cache import InPlace
from trtsub.decoder.own_rows import why_apart, with_own_rows
from trtsub.decoder.step_sizes import with_direct_sizes
from trtsub.ir.cached_attention import in_standard_onnx
from trtsub.ir.index import Graph, Node, free_tensors, live_nodes
from trtsub.ir.op_facts import is_random
from trtsub.ir.patch import Patch
from trtsub.ir.tensors import Tensor
from trtsub.passes.tuning.editor import TuningError
from trtsub.precision.half.casting import cast_node
from trtsub.precision.half.rounding import with_explicit_rounding
from trtsub.shapes.ranges.dimensions import MinOptMax
from trtsub.shapes.symbolic.expressions import evaluated, unknown, variables
from trtsub.shapes.symbolic.shapes import SymbolicShape

_STEADY = "batch", "new", "source"


@dataclass(frozen=True)
class HostSplit:
    decoder: Decoder
    # The graph that the two parts were made from.
    whole: Graph
    engine: Graph
    # The sizes of each of its inputs. Only where the cache grows do they depend on the past.
    sizes: dict[str, SymbolicShape]
    host: Graph
    entry: CacheEntry
    # The definitions of the backend's own ops in the engine.
    functions: list[onnx.FunctionProto]

    def ranges(self) -> EngineEntry:
        """One profile for a single token, and one for a prompt."""
        lengths = self.decoder.lengths["new"]
        # TensorRT shares keys among heads without a copy only where there is exactly one new token.
        profiles = {"decode": ProfileEntry(shapes=self._shapes_for((1, 1, 1)))}
        if lengths[2] > 1:
            profiles["prompt"] = ProfileEntry(shapes=self._shapes_for(lengths))
        spanning = self._shapes_for((1, 1, lengths[2]))
        return EngineEntry(shapes=spanning, profiles=profiles, cache=self.entry)

    def equal_dimensions(self) -> dict[str, list[tuple[str, int]]]:
        """For each length that several dimensions of the engine's inputs have: those dimensions."""
        equal = defaultdict(list)
        for name, dims in self.sizes.items():
            for axis, size in enumerate(dims):
                for length in (each for each in variables(size) if size == unknown(each)):
                    equal[length].append((name, axis))
        return {length: each for length, each in equal.items() if each[1:]}

    def _shapes_for(self, new: MinOptMax) -> dict[str, Points]:
        last = self.decoder.entry.context - 1
        lengths = {str(name): each for name, each in self.decoder.lengths.items()}
        lengths |= {"past": (0, last, last), "new": new, KEPT: new}
        points = ({name: each[at] for name, each in lengths.items()} for at in range(3))
        low, usual, high = (
            {name: tuple(evaluated(size, at) for size in dims) for name, dims in self.sizes.items()}
            for at in points
        )
        return {name: (low[name], usual[name], high[name]) for name in low}


def split_off_the_host(
    whole: Graph, decoder: Decoder, rules: Rules, cpu: Cpu, never_negative: Collection[str]
) -> HostSplit:
    """The host checks those of the indices in `never_negative` that it makes."""
    graph, outputs = whole.overlay(), whole.outputs
    sizes = decoder.shapes_from(graph.inputs)
    sizes.follow(graph.nodes, graph)
    patch = Patch(graph, max(graph.opsets[""], 15), ("trtsub", "length"))
    lengths = {each: patch.tensor("int64", (1,)) for each in (*_STEADY, "past", KEPT)}
    direct = with_direct_sizes(graph, sizes, lengths)
    in_place = InPlace(direct, sizes, lengths, decoder, rules, cpu)
    graph, conditions = in_place.result(), in_place.conditions

    for name, dims in in_place.dims.items():
        sizes.define(name, dims)
    rows, longest = decoder.sizes()["batch"], decoder.lengths["new"][2]
    marking = Patch(graph, patch.opset, ("trtsub", "logits to keep"))
    shape = marking.op("Concat", lengths["batch"], lengths[KEPT], axis=0)
    marker = marking.op("Expand", np.int32(0), shape)
    graph.tensors[marker] = Tensor("int32", (None, None))
    sizes.define(marker, (rows, unknown(KEPT, 1, longest)))
    if longest > 1:
        graph = replace(graph, nodes=(*marking.nodes, *graph.nodes))
        graph = with_kept_logits(graph, sizes, decoder, marker)
    on_host = _made_on_the_host(graph, decoder.entry, lengths, marker)
    if has_a_batch := decoder.lengths["batch"][2] > 1:
        given_rows = lengths["batch"], rows
        graph = with_own_rows(graph, sizes, on_host, in_place.attentions, given_rows)
        on_host = _made_on_the_host(graph, decoder.entry, lengths, marker)
    if stray := on_host.intersection(outputs) or conditions.keys() - on_host:
        raise TuningError(f"'{min(stray)}' cannot be made apart from the engine's results")
    checking = Patch(graph, patch.opset, ("trtsub", "indices"))
    for name in filter(on_host.__contains__, never_negative):
        holds = checking.op("GreaterOrEqual", checking.cast(name, "int64"), [0], dtype="bool")
        conditions[holds] = f"'{name}' holds a negative index"
    engine = graph.part(live_nodes(graph.nodes, outputs, on_host), graph.inputs, outputs)
    held = [name for name in decoder.entry.held if in_place.capacity and engine.readers(name)]
    nodes = _reading_in_fp16(held, engine)
    nodes = (*_measuring(free_tensors(nodes), graph, decoder.entry, lengths, patch), *nodes)
    inputs = [name for name in free_tensors(nodes) if not graph.is_constant(name)]

    # ONNX Runtime cannot hand over bfloat16, so such a tensor crosses in float32.
    in_bf16 = [n for n in inputs if n in on_host and graph.tensor(n).dtype == "bfloat16"]
    wide = {n: graph.add_like(graph.names.derived(n, "crossing"), n, "float32") for n in in_bf16}
    widening = [cast_node(graph, name, each) for name, each in wide.items()]
    nodes = (*(cast_node(graph, each, name) for name, each in wide.items()), *nodes)
    results = [*(wide.get(name, name) for name in inputs if name in on_host), *conditions]
    host_nodes = live_nodes([*graph.nodes, *widening, *checking.nodes], results)
    made = {name for node in host_nodes for name in node.writes}
    read = dict.fromkeys((*free_tensors(host_nodes), *results))
    given = [name for name in read if name not in made and not graph.is_constant(name)]

    def steady_dims(name: str) -> SymbolicShape:
        dims = sizes.dims(name, graph)
        allowed = {*_STEADY, KEPT, *(() if in_place.capacity else ["past"])}
        if dims is None or not all(variables(size) <= allowed for size in dims):
            raise TuningError(f"the size of '{name}' changes from step to step, or is not known")
        return dims

    input_sizes = {wide.get(name, name): steady_dims(name) for name in inputs}
    host = graph.part(host_nodes, given, results)
    has_bf16 = any(graph.tensor(n).dtype == "bfloat16" for node in host_nodes for n in node.reads)
    pasts = {each.past for each in decoder.caches}
    masks = {n.inputs[3] for n in graph.nodes if n.name in {e.name for e in in_place.attentions}}
    ragged = {*pasts, *(wide.get(name, name) for name in masks)}
    full = {"batch": 1, "past": decoder.entry.context}
    entry = CacheEntry(
        inputs=list(input_sizes),
        caches={each.extended: each.past for each in decoder.caches},
        held=held,
        room=in_place.capacity,
        host_nodes=len(host_nodes),
        host_lengths={each: name for each, name in lengths.items() if name in given},
        conditions=conditions,
        why_apart=why_apart(input_sizes, rows, ragged) if has_a_batch else "",
        sequence_bytes=sum(
            evaluated(math.prod(input_sizes[name]), full) * np.dtype(dtype).itemsize
            for name in pasts
            for dtype in [graph.tensor(name).dtype]
        ),
        by_lengths=not in_place.has_masks,
    )
    return HostSplit(
        decoder,
        in_standard_onnx(whole),
        graph.part(nodes, list(input_sizes), outputs),
        input_sizes,
        # It has next to no kernels for bfloat16 either.
        with_explicit_rounding(host) if has_bf16 else host,
        entry,
        in_place.functions,
    )


def _made_on_the_host(
    graph: Graph, decoder: DecoderEntry, lengths: Mapping[str, str], marker: str
) -> set[str]:
    """The tensors that depend on the length of the past and not on the tokens, and the `marker`."""
    at_hand = {
        name
        for name in graph.inputs
        if name != decoder.tokens
        and name not in decoder.carried.values()
        and (name not in decoder.held or "float" not in graph.tensor(name).dtype)
    }
    varying = {
        lengths["past"],
        lengths[KEPT],
        *(name for name in at_hand if "total" in decoder.axes[name]),
    }
    at_hand.update(lengths.values())
    for node in graph.nodes:
        reads = [name for name in node.reads if not graph.is_constant(name)]
        if at_hand.issuperset(reads) and marker not in reads and not is_random(node):
            at_hand.update(node.writes)
            varying.update(() if varying.isdisjoint(reads) else node.writes)
    return varying


def _reading_in_fp16(held: Sequence[str], engine: Graph) -> tuple[Node, ...]:
    """An encoder's tensor that the engine would only cast to fp16 is held in that type."""
    casts: dict[str, str] = {}
    for name in held:
        readers = engine.readers(name)
        if {(e.op, engine.tensor(e.writes[0]).dtype) for e in readers} == {("Cast", "float16")}:
            engine.tensors[name] = replace(engine.tensor(name), dtype="float16")
            casts |= {each.writes[0]: name for each in readers}
    direct = [node.rewired(casts.get(name, name) for name in node.inputs) for node in engine.nodes]
    return live_nodes(direct, engine.outputs)


def _measuring(
    needed: Collection[str],
    graph: Graph,
    decoder: DecoderEntry,
    lengths: Mapping[str, str],
    patch: Patch,
) -> list[Node]:
    """The nodes with which the engine reads the lengths that it needs off its own inputs."""
    steady = [name for name in graph.inputs if not {"past", "total"} & {*decoder.axes[name]}]
    for length in (each for each in _STEADY if lengths[each] in needed):
        having = [name for name in steady if length in decoder.axes[name]]
        source = next((name for name in having if name in needed), having[0])
        axis = [str(each) for each in decoder.axes[source]].index(length)
        patch.op("Shape", source, into=lengths[length], start=axis, end=axis + 1)
    return patch.nodes
