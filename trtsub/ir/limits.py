"""Limits far above real models, so that a small file cannot ask for all of a machine."""

from collections.abc import Iterable

import onnx

from trtsub.errors import ModelError

DEEPEST_NESTING = 24
MOST_NODES = 1_000_000
LARGEST_COMPUTED_CONSTANT = 4 << 30
# What grows by more than decoding a weight could is made from nothing. Those share one limit.
DECODING_GROWTH = 64


def check_structure(model: onnx.ModelProto) -> None:
    """Counts the nodes that there will be once functions are inlined, without inlining them."""
    functions = {(each.domain, each.name, each.overload): each for each in model.functions}
    sizes: dict[tuple[tuple[str, str, str], int], int] = {}

    def count(nodes: Iterable[onnx.NodeProto], depth: int) -> int:
        if depth > DEEPEST_NESTING:
            raise ModelError(
                f"Its bodies and functions nest deeper than the limit of {DEEPEST_NESTING}."
            )
        total = 0
        for node in nodes:
            key = node.domain, node.op_type, node.overload
            if key in functions and (key, depth) not in sizes:
                sizes[key, depth] = count(functions[key].node, depth + 1)
            total += sizes.get((key, depth), 1)
            total += sum(count(a.g.node, depth + 1) for a in node.attribute if a.HasField("g"))
            if total > MOST_NODES:
                raise ModelError(f"The model has more nodes than the limit of {MOST_NODES:,}.")
        return total

    count(model.graph.node, 0)


def check_constant(name: str, size: int) -> None:
    if size > LARGEST_COMPUTED_CONSTANT:
        raise ModelError(
            f"With '{name}', the computed constants would take {size / 2**30:,.0f} GiB, "
            f"and the limit is {LARGEST_COMPUTED_CONSTANT >> 30} GiB."
        )
