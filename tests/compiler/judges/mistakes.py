"""A model, and a converter that gets it wrong on demand, for the tests of the engine check."""

import trtsub
from tests.support import (
    assert_same,
    model,
    reference,
    segments,
)

# The determinant of one number is that number. OpenVINO has no Det, so only a converter offloads it.
CHAIN = model("(float[N,1,1] x) => (float[N] y) { a = Sin(x)  b = Det(a)  y = Exp(b) }")
SHAPES = {"x": ((1, 1, 1), (4, 1, 1), (40, 1, 1))}


class Mistaken(trtsub.Converter):
    """Gives `mistake(graph, right)` for the right result."""

    ops = "Abs", "Det"

    def __init__(self, mistake):
        self._mistake = mistake

    def convert(self, node, graph):
        x = node.inputs[0]
        right = graph.op("Abs", x) if node.op == "Abs" else graph.op("Squeeze", x, [-2, -1])
        return self._mistake(graph, right)


def no_mistake(graph, right):
    return right


def doubled(graph, right):
    return graph.op("Add", right, right)


def doubled_at(size):
    def mistake(graph, right):
        is_that_size = graph.op("Equal", graph.op("Shape", right), [size])
        return graph.op("Where", is_that_size, doubled(graph, right), right)

    return mistake


def compiled(proto, bundle, mistake=no_mistake, **options):
    usual = {"backend": "openvino", "offload": "all", "converters": [Mistaken(mistake)]}
    return trtsub.compile(proto, bundle, **usual | options)


def assert_answers(proto, bundle, *feeds):
    with trtsub.load(bundle, fallback="error") as session:
        for feed in feeds:
            assert_same(session.run(None, feed), reference(proto, feed))


def checked(report):
    return [each["checked"] for each in segments(report) if each["kind"] == "engine"]
