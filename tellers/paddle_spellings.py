"""Recognizes the nodes that an exporter writes for one op of PaddlePaddle's."""

import math
from collections.abc import Callable

from trtsub.ir.index import Graph, Node
from trtsub.ir.op_facts import QUANTIZERS
from trtsub.tellers.matrix_products import is_fully_connected
from trtsub.tellers.neighbours import original, source, users

_LAYER_NORM = "ReduceMean", "Sub", "Pow", "ReduceMean", "Add", "Sqrt", "Div"
_ON_SIZES = (
    "Cast",
    "Concat",
    "Div",
    "Gather",
    "Identity",
    "Mul",
    "Reshape",
    "Shape",
    "Slice",
    "Split",
    "Squeeze",
    "Unsqueeze",
)


def spelled_op(node: Node, graph: Graph) -> str | None:
    """The Paddle op that an exporter wrote this node as a part of, if there is one."""
    return next((op for op, is_part in _SPELLINGS.items() if is_part(node, graph)), None)


def reshapes_sized_by(node: Node, graph: Graph) -> list[Node]:
    """The Reshapes whose target it helps to compute, if it does nothing else."""
    reshapes, pending, seen = [], [node], {node}
    while pending:
        step = pending.pop()
        if step.qualified_op not in _ON_SIZES or not _holds_integers(step.outputs[0], graph):
            return []
        for name in step.writes:
            for reader in graph.readers(name):
                if reader.qualified_op == "Reshape" and reader.inputs[0] != name:
                    reshapes.append(reader)
                elif reader not in seen:
                    seen.add(reader)
                    pending.append(reader)
    return reshapes


def _holds_integers(name: str, graph: Graph) -> bool:
    return graph.tensor(name).dtype in ("int32", "int64")


def _is_near(name: str, wanted: float, graph: Graph) -> bool:
    value = graph.tensor(name).value
    return (
        value is not None and value.size == 1 and math.isclose(value.item(), wanted, rel_tol=1e-3)
    )


def _is_relu6(node: Node, graph: Graph) -> bool:
    if node.qualified_op != "Clip" or node.opset < 11:
        return node.qualified_op == "Clip" and [node.attrs.get("min"), node.attrs.get("max")] == [
            0,
            6,
        ]
    return _is_near(node.input(1), 0, graph) and _is_near(node.input(2), 6, graph)


def _is_in_hard_swish(node: Node, graph: Graph) -> bool:
    """The Div of x * relu6(x + 3) / 6. The other nodes pass by themselves."""
    product = node.qualified_op == "Div" and source(graph, node.inputs[0], "Mul")
    if not product or not _is_near(node.inputs[1], 6, graph):
        return False
    return any((clip := source(graph, name)) and _is_relu6(clip, graph) for name in product.inputs)


def _is_in_gelu(node: Node, graph: Graph) -> bool:
    """Whether it is part of a spelled-out Gelu's Erf(x / sqrt(2))."""
    if node.qualified_op == "Div":
        return _is_near(node.inputs[1], 2**0.5, graph) and _ops_after(node, graph) == ["Erf"]
    scaled = node.qualified_op == "Erf" and source(graph, node.inputs[0], "Div")
    return bool(scaled and _is_in_gelu(scaled, graph))


def _is_in_layer_norm(node: Node, graph: Graph) -> bool:
    for position in (n for n, op in enumerate(_LAYER_NORM) if op == node.qualified_op):
        steps = [node]
        for op in _LAYER_NORM[position + 1 :]:
            steps += [each for each in users(graph, steps[-1]) if each.qualified_op == op][:1]
        for op in reversed(_LAYER_NORM[:position]):
            steps[:0] = [each for name in steps[0].inputs if (each := source(graph, name, op))][:1]
        if len(steps) == len(_LAYER_NORM):
            mean, centred, square, *_, divided = steps
            return (
                original(graph, mean.inputs[0]) == original(graph, centred.inputs[0])
                and _is_near(square.inputs[1], 2, graph)
                and source(graph, divided.inputs[0]) is centred
            )
    return False


def _is_in_fully_connected(node: Node, graph: Graph) -> bool:
    """Whether it flattens the input of a fully connected layer into rows."""
    if node.qualified_op not in ("Flatten", "Reshape", "Squeeze"):
        return False
    return graph.tensor(node.outputs[0]).rank == 2 and _only_feeds_fully_connected(node, graph)


def _only_feeds_fully_connected(node: Node, graph: Graph) -> bool:
    readers = users(graph, node)
    return bool(readers) and all(
        _only_feeds_fully_connected(reader, graph)
        if reader.op in QUANTIZERS
        else is_fully_connected(reader, graph)
        for reader in readers
    )


def _is_in_matmul(node: Node, graph: Graph) -> bool:
    """Whether it transposes an operand, which Paddle's matmul does by an attribute."""
    order = node.attrs.get("perm", []) if node.qualified_op == "Transpose" else []
    swapped = [*range(len(order) - 2), len(order) - 1, len(order) - 2]
    return order == swapped and set(_ops_after(node, graph)) == {"MatMul"}


def _is_in_softmax(node: Node, graph: Graph) -> bool:
    """Whether it moves a Softmax's axis to the end or back, as exporters do before opset 13."""
    if node.qualified_op != "Transpose":
        return False
    softmax = source(graph, node.inputs[0], "Softmax")
    if softmax is None and _ops_after(node, graph) == ["Softmax"]:
        (softmax,) = users(graph, node)
    if softmax is None or _ops_after(softmax, graph) != ["Transpose"]:
        return False
    there, (back,) = source(graph, softmax.inputs[0], "Transpose"), users(graph, softmax)
    return there is not None and there.attrs.get("perm") == back.attrs.get("perm")


def _is_in_slice(node: Node, graph: Graph) -> bool:
    """Whether it drops an axis that a Slice has cut to one entry, as Paddle's slice can."""
    return node.qualified_op == "Squeeze" and source(graph, node.inputs[0], "Slice") is not None


def _is_in_stack(node: Node, graph: Graph) -> bool:
    readers = users(graph, node) if node.qualified_op == "Unsqueeze" else ()
    return bool(readers) and all(
        reader.op == "Concat" and all(source(graph, name, "Unsqueeze") for name in reader.inputs)
        for reader in readers
    )


def _is_in_shuffle(node: Node, graph: Graph) -> bool:
    if node.qualified_op == "Reshape":
        neighbours = (source(graph, node.inputs[0]), *users(graph, node))
        return any(n and n.op == "Transpose" and _is_in_shuffle(n, graph) for n in neighbours)
    return (
        node.qualified_op == "Transpose"
        and node.attrs.get("perm") == [0, 2, 1, 3, 4]
        and source(graph, node.inputs[0], "Reshape") is not None
        and _ops_after(node, graph) == ["Reshape"]
    )


def _ops_after(node: Node, graph: Graph) -> list[str]:
    return [each.qualified_op for each in users(graph, node)]


_SPELLINGS: dict[str, Callable[[Node, Graph], bool]] = {
    "fc": _is_in_fully_connected,
    "relu6": _is_relu6,
    "shuffle_channel": _is_in_shuffle,
    "stack": _is_in_stack,
    "Gelu": _is_in_gelu,
    "HardSwish": _is_in_hard_swish,
    "LayerNormalization": _is_in_layer_norm,
    "MatMul": _is_in_matmul,
    "Slice": _is_in_slice,
    "Softmax": _is_in_softmax,
}
