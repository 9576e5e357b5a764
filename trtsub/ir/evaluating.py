"""Runs a part of a graph on ONNX Runtime, for a look at tensors that are no outputs."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from trtsub.backends.cpu import Cpu, complaint
from trtsub.errors import OptionError
from trtsub.ir.cutting import cut
from trtsub.ir.index import Graph
from trtsub.values import Value


def evaluate(
    cpu: Cpu, graph: Graph, feeds: Iterable[Mapping[str, Value]]
) -> Iterator[dict[str, Any]]:
    """The graph's outputs for each feed."""
    session, names = None, list(graph.outputs)
    for feed in feeds:
        try:
            session = session or cpu.open(cut(graph).SerializeToString(), graph.weights.folder)
            results = session.run(names, {e.name: feed[e.name] for e in session.get_inputs()})
        except Exception as error:
            raise OptionError(f"The model fails on the samples: {complaint(error)}") from error
        yield dict(zip(names, results, strict=True))
