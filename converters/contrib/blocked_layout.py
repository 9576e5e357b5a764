"""Undoes the layout in blocks of channels that ONNX Runtime saves models in, on x86.

Its ops declare each tensor as [batch, channels, height, width], with the channels padded to whole
blocks. Here each is made to lie as it is declared, so the ops between them stay as they are.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np
import onnx_graphsurgeon as gs
from onnx import parser

from trtsub.backends.cpu import Cpu
from trtsub.converters.base import Converter, Fragment
from trtsub.converters.contrib.activations import activated
from trtsub.converters.contrib.diffusion import TO_CHANNELS_FIRST, TO_CHANNELS_LAST
from trtsub.converters.surgery import Decline, Results, Rewrite, optional
from trtsub.ir.index import Graph, Node, walk
from trtsub.ir.op_facts import ELEMENTWISE
from trtsub.values import Array

DOMAIN = "com.microsoft.nchwc"
_POOLS = "AveragePool", "GlobalAveragePool", "GlobalMaxPool", "MaxPool"
# With AVX2, and with AVX-512.
_BLOCKS = 8, 16
_BY_ELEMENT = ELEMENTWISE | {"FastGelu", "QuickGelu"}
_REMEDY = "Give the original model, or save it with ORT_ENABLE_EXTENDED"


class BlockedLayout(Converter):
    """ONNX Runtime's nchwc ops, as ONNX's ops of those names, with their weights in plain order."""

    ops = (
        *(f"{DOMAIN}::{op}" for op in ("Conv", "ReorderInput", "ReorderOutput", "Upsample")),
        *(f"{DOMAIN}::{op}" for op in _POOLS),
        "Reshape",
    )

    def __init__(self) -> None:
        # One instance serves one model, whose first node finds it.
        self._block = 0

    def claim(self, node: Node, graph: Graph) -> Sequence[Node] | None:
        return () if node.domain == DOMAIN or _block_split_off_by(node, graph) else None

    def fragment(self, node: Node, claimed: Sequence[Node], graph: Graph) -> Fragment:
        self._block = self._block or _block_of(graph)
        return super().fragment(node, claimed, graph)

    def convert(self, node: gs.Node, graph: Rewrite) -> Results:
        x, attrs, op = node.inputs[0], dict(node.attrs), graph.op
        match node.op:
            case "Reshape":
                # It split off the blocks to broadcast. Plain channels broadcast as they are.
                return x
            case "ReorderInput":
                is_last = attrs.get("channels_last")
                channels = (x.shape or [None] * 4)[3 if is_last else 1]
                x = op("Transpose", x, perm=TO_CHANNELS_FIRST) if is_last else x
                if channels is None:
                    missing = op("Mod", op("Neg", op("Shape", x, start=1, end=2)), self._block)
                    return op("Pad", x, op("Concat", [0] * 5, missing, [0, 0], axis=0))
                pads = [0, 0, 0, 0, 0, -channels % self._block, 0, 0]
                return op("Pad", x, pads) if any(pads) else x
            case "ReorderOutput":
                if (x.shape or (None, None))[1] != attrs["channels"]:
                    x = op("Slice", x, [0], [attrs["channels"]], [1])
                return (
                    op("Transpose", x, perm=TO_CHANNELS_LAST) if attrs.get("channels_last") else x
                )
            case "Upsample":
                scales = np.array(attrs.pop("scales"), np.float32)
                attrs.setdefault("coordinate_transformation_mode", "asymmetric")
                return op("Resize", x, None, scales, nearest_mode="floor", **attrs)
            case "Conv":
                if not isinstance(node.inputs[1], gs.Constant):
                    raise Decline("its weights are not constants")
                weights = _in_plain_order(node.inputs[1].values, self._block)
                window = {name: each for name, each in attrs.items() if "activation" not in name}
                y = op("Conv", x, weights, optional(node.inputs, 2), **window)
                return activated(graph, y, node)
        if node.op == "AveragePool" and set(attrs.pop("dilations", [1])) != {1}:
            graph.opset, attrs = 19, node.attrs
        return op(node.op, x, **attrs)


def doubt_about_blocks(graph: Graph) -> list[str]:
    """A warning, if the model's shapes leave the size of its blocks open."""
    if not any(node.domain == DOMAIN and node.op == "Conv" for node in walk(graph.nodes)):
        return []
    warning = (
        f"ONNX Runtime saved this model in blocks of channels. It does not say their size, so "
        f"this processor's is assumed, {_block_of_this_processor()}. If a processor of another "
        f"kind saved it, the results are wrong, as they are on ONNX Runtime. {_REMEDY}."
    )
    return [warning] if len(_possible_blocks(graph)) > 1 else []


def _in_plain_order(weights: Array, block: int) -> Array:
    """A block's outputs lie innermost. Fewer input channels than a block are not blocked."""
    outputs, inputs, height, width = weights.shape
    inner = block if inputs >= block else 1
    blocks = weights.reshape(outputs // block, inputs // inner, height, width, inner, block)
    return blocks.transpose(0, 5, 1, 4, 2, 3).reshape(weights.shape)


def _keeps_batch_and_picture(node: Node, graph: Graph) -> bool:
    has_4_or_5_axes = node.qualified_op == "Reshape" and graph.tensor(node.input(1)).shape in (
        (4,),
        (5,),
    )
    target = graph.constant(node.input(1)) if has_4_or_5_axes else None
    return target is not None and not target[[0, 2, 3]].any()


def _block_split_off_by(node: Node, graph: Graph) -> int:
    """To broadcast two blocked tensors, ONNX Runtime reshapes each to five axes. Else 0."""
    if not _keeps_batch_and_picture(node, graph) or graph.tensor(node.inputs[1]).size != 5:
        return 0
    source = graph.producer(node.inputs[0])
    while source and source.domain != DOMAIN:
        source = graph.producer(source.input(0))
    is_blocked = source and source.op != "ReorderOutput"
    return int(np.asarray(graph.constant(node.inputs[1]))[4]) if is_blocked else 0


def _check_readers(graph: Graph) -> None:
    """Only an op that treats all elements alike may read a blocked tensor in another layout."""
    blocked: set[str] = set()
    for node in walk(graph.nodes):
        if node.domain != DOMAIN and blocked.isdisjoint(node.inputs):
            continue
        data = (e for e in node.inputs if e and e not in blocked)
        is_known = (
            node.domain == DOMAIN
            or (node.op in _BY_ELEMENT and all(graph.tensor(each).size == 1 for each in data))
            or (node.op == "Concat" and node.attrs["axis"] == 1)
            or _keeps_batch_and_picture(node, graph)
        )
        if not is_known:
            raise Decline(f"the {node.op} '{node.name}' reads channels in blocks. {_REMEDY}")
        blocked.update(node.writes if node.op != "ReorderOutput" else ())


def _block_of(graph: Graph) -> int:
    _check_readers(graph)
    possible = _possible_blocks(graph)
    block = possible[0] if len(possible) == 1 else _block_of_this_processor()
    if block not in possible:
        raise Decline(f"the size of its blocks cannot be told. {_REMEDY}")
    return block


def _possible_blocks(graph: Graph) -> list[int]:
    def fits(node: Node, block: int) -> bool:
        if node.qualified_op != f"{DOMAIN}::Conv":
            return _block_split_off_by(node, graph) in (0, block)
        outputs, inputs, *_ = graph.tensor(node.inputs[1]).dims or (block, block)
        read = (
            e.attrs["channels"] for e in graph.readers(node.outputs[0]) if "channels" in e.attrs
        )
        pads_less_than_a_block = all(outputs - block < channels for channels in read)
        return (
            not outputs % block
            and (inputs < block or not inputs % block)
            and pads_less_than_a_block
        )

    return [block for block in _BLOCKS if all(fits(node, block) for node in walk(graph.nodes))]


@cache
def _block_of_this_processor() -> int:
    """0 where ONNX Runtime has no such layout."""
    probe = parser.parse_model(
        f"""<ir_version: 8, opset_import: ["" : 17, "{DOMAIN}" : 1]>
        probe (float[1, 4, 1, 1] x) => (y) {{ y = {DOMAIN}.ReorderInput(x) }}"""
    )
    try:
        session = Cpu(threads=1, optimize=False).open(probe.SerializeToString())
    except Exception:
        return 0
    return int(session.run(None, {"x": np.zeros((1, 4, 1, 1), np.float32)})[0].shape[1])
