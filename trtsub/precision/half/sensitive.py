"""Finds from the graph the nodes that need fp32, whatever the samples show.

Sixteen bits count whole numbers only up to 2,048, or 256. So an angle, a position or a size can be
right on every sample, and wrong on a longer request or a larger picture.
"""

from collections.abc import Callable, Iterable, Sequence

from trtsub.analysis.work import MATRIX_OPS
from trtsub.ir.index import Graph, Node, walk
from trtsub.ir.op_facts import DATA_SIZED, READS_SHAPE_ONLY, size_inputs
from trtsub.options.precision import FP16_MAX
from trtsub.passes.tuning.attention import attentions
from trtsub.precision.half.lists import ARITHMETIC, MOVEMENT

_ARITHMETIC = MOVEMENT | ARITHMETIC | {"Cast", "Ceil", "Clip", "CumSum", "Floor", "Mod", "Pow"}
_ARITHMETIC |= {"Range", "Reciprocal"}
# For each op, its input that is an angle or a coordinate.
_NEEDS_EVERY_BIT = dict.fromkeys(
    ("Ceil", "Cos", "Floor", "Mod", "NonMaxSuppression", "Sin", "Tan"), 0
)
_NEEDS_EVERY_BIT |= {"DeformConv": 2, "GridSample": 1, "RoiAlign": 1}
_INTEGERS = "int32", "int64"


def sensitive_nodes(graph: Graph) -> set[str]:
    nodes = list(walk(graph.nodes))
    needs = (node.input(_NEEDS_EVERY_BIT[node.op]) for node in nodes if node.op in _NEEDS_EVERY_BIT)
    indices = (
        n.inputs[0] for n in nodes if n.op == "Cast" and _holds(graph, n.outputs[0], _INTEGERS)
    )

    def decides_a_size(node: Node) -> bool:
        """A threshold or a choice changes a size only for scores that are nearly equal."""
        is_choice = node.op in (*DATA_SIZED, "ArgMax", "ArgMin", "TopK")
        return not (
            is_choice or node.op in READS_SHAPE_ONLY or _holds(graph, node.writes[0], ["bool"])
        )

    found = [
        *_leading_to([*needs, *indices], nodes, lambda node: node.op in _ARITHMETIC),
        *_leading_to((name for node in nodes for name in size_inputs(node)), nodes, decides_a_size),
        *_on_positions(graph, nodes),
        *_masking_results(graph, nodes),
    ]
    return {node.name for node in found if "float" in graph.tensor(node.writes[0]).dtype}


def _leading_to(
    names: Iterable[str], nodes: Sequence[Node], is_passed: Callable[[Node], bool]
) -> Iterable[Node]:
    needed = set(names)
    for node in reversed(nodes):
        if not needed.isdisjoint(node.writes) and is_passed(node):
            needed.update(node.reads)
            yield node


def _on_positions(graph: Graph, nodes: Sequence[Node]) -> Iterable[Node]:
    """The products of numbers that come from integers, and the sums that take one as an offset."""
    # The tuning of attention decides on the masks and biases of its scores.
    on_scores = {node for each in attentions(graph) for node, _ in each.steps}
    positions, constants = set[str](), set(graph.initializers)
    for node in nodes:
        varying = [n for n in node.reads if n not in constants and "float" in graph.tensor(n).dtype]
        from_integers = node.op == "Cast" and _holds(graph, node.inputs[0], _INTEGERS)
        if constants.issuperset(node.reads):
            constants.update(node.writes)
        elif from_integers or node.op == "Range":
            positions.update(node.writes)
        elif not varying:
            # A constant that is only given a new shape, as a table of frequencies is for a batch.
            constants.update(node.writes if node.op in ("Expand", "Reshape", "Tile") else ())
        elif positions.issuperset(varying) and node.op in _ARITHMETIC:
            positions.update(node.writes)
        elif positions.issuperset(varying) and node.op in ("Einsum", "Gemm", "MatMul"):
            positions.update(node.writes)
            yield node
        elif node.op in ("Add", "Sub") and node not in on_scores and positions & {*varying}:
            yield node


def _masking_results(graph: Graph, nodes: Sequence[Node]) -> Iterable[Node]:
    """The nodes after the last layer that combine its result with numbers from the request.

    Those may be a mask of -1e9 or of -inf, which only fp32 tells apart from an overflow. The same
    holds for a last layer whose bias is such a mask, and for arithmetic on a masked result.
    """
    given, before_a_layer = {n for n in graph.inputs if _holds(graph, n, ["float32"])}, set[str]()
    for node in reversed(nodes):
        if node.op in MATRIX_OPS or not before_a_layer.isdisjoint(node.writes):
            before_a_layer.update(node.reads, *(body.outputs for body in node.bodies.values()))
    masked = set[str]()
    for node in (each for each in nodes if before_a_layer.isdisjoint(each.writes)):
        follows_a_mask = not masked.isdisjoint(node.reads) and node.op in _ARITHMETIC
        is_a_layer = node.op in MATRIX_OPS
        masks = any(_is_a_mask(graph, name) for name in node.inputs[2 * is_a_layer :])
        if follows_a_mask or masks:
            masked.update(node.writes)
        if (masks and is_a_layer) or (follows_a_mask and node.op in ("Add", "Div", "Mul", "Sub")):
            yield node
    for node in nodes:
        varying = {
            n for n in node.reads if not graph.is_constant(n) and _holds(graph, n, ["float32"])
        }
        if given.isdisjoint(varying) or node.op not in _ARITHMETIC:
            continue
        if varying <= given:
            given.update(node.writes)
        elif node.op in ("Add", "Sub", "Where") and before_a_layer.isdisjoint(node.writes):
            yield node


def _is_a_mask(graph: Graph, name: str) -> bool:
    values = graph.constant(name) if _holds(graph, name, ["float32"]) else None
    return values is not None and values.min(initial=0) < -FP16_MAX


def _holds(graph: Graph, name: str, dtypes: Sequence[str]) -> bool:
    return graph.tensor(name).dtype in dtypes
