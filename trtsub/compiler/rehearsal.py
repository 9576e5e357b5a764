"""Runs a program on the samples at compile time, before there is a bundle."""

from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from trtsub.compiler.engine_source import plain_graph
from trtsub.compiler.preparing import Prepared
from trtsub.converters.driver import without_repeats
from trtsub.cpu import Cpu, complaint
from trtsub.errors import OptionError
from trtsub.graph.cutting import cut
from trtsub.graph.index import Graph
from trtsub.partition.segments import Program, Segment

Values = dict[str, Any]
# Computes some tensors from those that are known so far.
Stage = Callable[[Values], Mapping[str, Any]]


def on_cpu(cpu: Cpu, graph: Graph, optimize: bool = False) -> Stage:
    cpu = replace(cpu, optimize=optimize, spin=False)
    try:
        session = cpu.open(cut(graph).SerializeToString(), graph.weights.folder)
    except Exception as error:
        raise OptionError(f"The model cannot be run on the samples: {complaint(error)}") from error
    wanted = [each.name for each in session.get_inputs()]

    def run(values: Values) -> Values:
        try:
            results = session.run(list(graph.outputs), {name: values[name] for name in wanted})
        except Exception as error:
            raise OptionError(f"The model fails on the samples: {complaint(error)}") from error
        return dict(zip(graph.outputs, results, strict=True))

    return run


def as_it_runs(prepared: Prepared, segment: Segment, form: Callable[[Segment], Graph]) -> Graph:
    """The segment as plain ONNX, with each engine in it in the `form` given."""
    if segment.is_engine:
        return form(segment)
    if not segment.bodies:
        return prepared.graph.part(segment.nodes, segment.inputs, segment.outputs)
    (node,) = segment.nodes
    parts = {
        body: [as_it_runs(prepared, each, form) for each in segment.bodies[key].segments]
        for key, body in node.bodies.items()
    }
    graphs = [prepared.graph, *(each for inner in parts.values() for each in inner)]
    flat = node.with_bodies(lambda b: without_repeats(n for each in parts[b] for n in each.nodes))
    return replace(
        prepared.graph.part([flat], segment.inputs, segment.outputs),
        tensors=ChainMap(*(each.tensors for each in graphs)),
        initializers=ChainMap(*(each.initializers for each in graphs)),
    )


def through(stages: Sequence[Stage], feeds: Iterable[Values]) -> Iterator[Values]:
    for feed in feeds:
        values = dict(feed)
        for stage in stages:
            values.update(stage(values))
        yield values


def watching(prepared: Prepared, program: Program, extend: Callable[[Graph], Graph]) -> list[Stage]:
    """The stages in fp32, with each top-level engine's graph given more outputs by `extend`."""
    graphs = ((each, as_it_runs(prepared, each, plain_graph)) for each in program.segments)
    return [
        on_cpu(prepared.cpu, extend(graph) if each.is_engine else graph) for each, graph in graphs
    ]
