"""Finds where a model amplifies rounding, so that no two backends agree on what follows.

A vocoder does it twice. It sums a predicted pitch into an angle of thousands of turns, and it takes
the phase of a spectrum, which is noise wherever the spectrum is empty.
"""

from trtsub.analysis.work import MATRIX_OPS
from trtsub.ir.index import Graph, Node
from trtsub.ir.op_facts import READS_SHAPE_ONLY


def amplified_tensors(graph: Graph) -> set[str]:
    return _downstream(graph, _amplifiers(graph), through_layers=True)


def amplified_angles(graph: Graph) -> list[str]:
    """The angles that go into an amplifier: the last values on which backends still agree."""
    return [node.reads[0] for node in _amplifiers(graph) if node.op != "Atan"]


def layers_after_amplifiers(graph: Graph) -> list[Node]:
    """The first layers that read what the last amplifiers give."""
    amplifiers = _amplifiers(graph)

    def is_last(node: Node) -> bool:
        later = _downstream(graph, [node], through_layers=True)
        return all(later.isdisjoint(each.reads) for each in amplifiers)

    last = [node for node in amplifiers if is_last(node)]
    near = _downstream(graph, last, through_layers=False)
    return [n for n in graph.nodes if n.op in MATRIX_OPS and not near.isdisjoint(n.reads)]


def _amplifiers(graph: Graph) -> list[Node]:
    # A sum of positions or of a mask is exact, so only numbers from a layer count.
    rounded, summed, found = set[str](), set[str](), []
    for node in graph.nodes:
        floats = [name for name in node.writes if "float" in graph.tensor(name).dtype]
        if node.op in MATRIX_OPS:
            rounded.update(floats)
        elif not rounded.isdisjoint(node.reads):
            rounded.update(floats)
            writer = graph.producer(node.reads[0])
            is_phase = node.op == "Atan" and writer is not None and writer.op == "Div"
            if is_phase or (node.op in ("Cos", "Sin") and node.reads[0] in summed):
                found.append(node)
            elif node.op == "CumSum" or not summed.isdisjoint(node.reads):
                summed.update(floats)
    return found


def _downstream(graph: Graph, sources: list[Node], through_layers: bool) -> set[str]:
    found = {name for node in sources for name in node.writes}
    for node in graph.nodes if found else ():
        if not found.isdisjoint(node.reads) and (through_layers or node.op not in MATRIX_OPS):
            found.update(name for name in node.writes if node.op not in READS_SHAPE_ONLY)
    return found
