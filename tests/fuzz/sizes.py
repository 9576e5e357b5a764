"""Compares each size's expression with the size that ONNX Runtime gives, on a random graph."""

import tempfile
from pathlib import Path

import numpy as np

from tests.fuzz.case import traced
from trtsub.compiler.options import Options
from trtsub.compiler.prepare import prepare
from trtsub.ir.weights import Weights
from trtsub.shapes.symbolic.expressions import Evaluation, bounds, unknown
from trtsub.shapes.symbolic.shapes import SymbolicShapes


def compared_sizes(case):
    """Gives the tensor, the expression's value and bounds, and the true size or value.

    The expression's value is NaN where no rule gives it. A tensor's range counts as its bounds too.
    """
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        prepared = prepare(case.model, Options(shapes=case.shapes), Weights(folder), folder)
    graph, requests = prepared.ranked, case.requests[:6]
    labels = {
        info.name: [dim.dim_param or dim.dim_value for dim in info.type.tensor_type.shape.dim]
        for info in case.model.graph.input
    }
    shapes = SymbolicShapes(
        {
            name: tuple(map(unknown, map(str, labels[name]), low, high))
            for name, (low, _, high) in case.shapes.items()
        }
    )
    shapes.follow(graph.nodes, graph)
    arrays = traced(case.model, requests)
    written = [name for node in graph.nodes for name in node.writes if name in arrays]
    for number, feed in enumerate(requests):
        given = {a: b for n, x in feed.items() for a, b in zip(labels[n], x.shape, strict=True)}
        value_of = Evaluation(given)
        for name in written:
            array, dims = arrays[name][number], shapes.dims(name, graph)
            pairs = [] if dims is None else [*zip(dims, array.shape, strict=True)]
            if (values := shapes.sizes_in(name, graph)) is not None:
                pairs += zip(values, array.ravel().tolist(), strict=True)
            yield from ((name, float(value_of(e)), bounds(e), size) for e, size in pairs)
            low, _, high = prepared.ranges.shape(name) or ((), (), ())
            for size, *span in zip(array.shape, low, high, strict=False):
                yield f"the range of {name}", np.nan, span, size


def wrong_sizes(compared):
    return [
        (name, value, (low, high), size)
        for name, value, (low, high), size in compared
        if not (low <= size <= high and (np.isnan(value) or value == size))
    ]
