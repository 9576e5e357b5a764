"""Reads from a model's graph what it takes to make up requests for it."""

import math
from collections.abc import Callable, Mapping, Sequence

from trtsub.analysis.lookups import table_lengths
from trtsub.analysis.work import flops
from trtsub.bundle.manifest import DecoderEntry, Manifest
from trtsub.checks.inputs.budget import Cost
from trtsub.checks.inputs.varied_requests import Hints
from trtsub.compiler.prepared import Prepared
from trtsub.decoder.detect import find_decoder
from trtsub.errors import OptionError
from trtsub.ir.index import Graph, walk
from trtsub.ir.op_facts import QUANTIZERS, READS_SHAPE_ONLY, size_inputs
from trtsub.ir.tensors import Tensor
from trtsub.requests.feeds import Port

# A CPU does about this many operations in the time that it reads one byte of weights.
_FLOPS_FOR_A_BYTE = 8


def hints_for(graph: Graph, ports: Sequence[Port], cost: Cost) -> Hints:
    deciding, compared = set[str](), set[int]()
    for node in reversed(list(walk(graph.nodes))):
        deciding.update(size_inputs(node))
        if node.op == "Loop":
            deciding.update(node.reads[:2] if node.input(0) else node.reads)
        if node.op not in READS_SHAPE_ONLY and not deciding.isdisjoint(node.writes):
            deciding.update(node.reads)
        for name in node.inputs if node.op.startswith(("Equal", "Greater", "Less")) else ():
            value = graph.tensor(name).value
            if value is not None and value.size == 1 and value.dtype.kind == "i":
                compared.add(value.item())
    # A quantizer's scale must be positive, as the real numbers are that are made up for those.
    quantizers = (n for n in walk(graph.nodes) if n.op in QUANTIZERS or n.op.startswith("QLinear"))
    scales = (name for node in quantizers for name in node.inputs[1:])
    deciding.update(name for name in scales if "float" in graph.tensor(name).dtype)
    small = tuple(sorted(each for each in compared if abs(each) <= 2**20))
    inputs = frozenset(deciding).intersection(graph.inputs)
    return Hints(inputs, small, table_lengths(graph), cost, _as_a_decoder(graph, ports))


def _as_a_decoder(graph: Graph, ports: Sequence[Port]) -> DecoderEntry | None:
    try:
        # Only the meanings of its inputs are used, so any context will do.
        return find_decoder(graph, ports, context=2, dims={}).entry
    except OptionError:
        return None


def cost_by_ranges(prepared: Prepared) -> Cost:
    graph, (_, typical, largest) = prepared.graph, prepared.ranges.first.probes
    names = [*graph.inputs, *(name for node in walk(graph.nodes) for name in node.writes)]
    names = [name for name in names if not graph.is_constant(name)]

    def at(probe: Mapping[str, Tensor]) -> Callable[[str], Tensor]:
        return lambda name: probe.get(name) or Tensor()

    sizes = {name: at(typical)(name).size for name in graph.inputs}
    growth = max((at(largest)(name).size / max(1, sizes[name]) for name in sizes), default=1)
    # A tensor that does not grow, such as a dequantized weight, bounds no request.
    growing = [name for name in names if at(largest)(name).size > at(typical)(name).size]
    usual, most = (max((at(e)(n).nbytes for n in growing), default=1) for e in (typical, largest))
    power = math.log(most / max(1, usual), growth) if growth > 1 else 1
    work = sum(flops(node, at(typical)) for node in graph.nodes)
    return Cost(sizes, work, usual, _reading_weights(graph), min(max(power, 1), 2))


def cost_by_manifest(manifest: Manifest, graph: Graph) -> Cost:
    """A bundle knows only the tensors at its cuts."""
    sizes = {
        n: math.prod(shape) for (n, kind), shape in manifest.opt_points.items() if kind == "shape"
    }
    work = sum(node.flops for segment in manifest.program.walk() for node in segment.nodes)
    largest = max((each.bytes or 0 for each in manifest.tensors.values()), default=0)
    return Cost(
        {name: int(size) for name, size in sizes.items()}, work, largest, _reading_weights(graph)
    )


def _reading_weights(graph: Graph) -> float:
    read = {
        name: node.op
        for node in walk(graph.nodes)
        for name in node.inputs
        if node.op != "Gather" and graph.is_constant(name)
    }

    def moved(name: str) -> int:
        weight = graph.tensor(name)
        if weight.nbytes >= 4 * weight.size:
            return weight.nbytes
        # In the reference, each run widens it to float32, writes that and reads it again.
        return 3 * 4 * weight.size * (2 if read[name] == "MatMulNBits" else 1)

    return _FLOPS_FOR_A_BYTE * sum(map(moved, read))
