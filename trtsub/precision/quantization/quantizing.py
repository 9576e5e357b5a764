"""Writes symmetric Q/DQ where TensorRT wants it."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import onnx

from trtsub.ir.index import Graph, Node, describe_initializer, live_nodes
from trtsub.ir.op_facts import ELEMENTWISE
from trtsub.ir.patch import Patch
from trtsub.precision.quantization.blocks import block_for, channel_factors, in_int4
from trtsub.precision.quantization.observers import scale_for
from trtsub.values import Array

FP8 = "float8_e4m3fn"
# By the name of a dequantized weight: the constants that it is made of.
_Stored = dict[str, list[onnx.TensorProto]]
_BLOCK_OPSET = 21
_FP8_LARGEST = 448
_KEEPS_THE_SIGN = "AveragePool", "Flatten", "GlobalAveragePool", "MaxPool", "ReduceMean", "Reshape"
_FOLDED_INTO_A_LAYER = "BatchNormalization", "Add"


@dataclass(frozen=True)
class Scheme:
    dtype: str = "int8"
    bits: int = 8
    weight_only: bool = False
    # Float arithmetic that rounds to the grid, in place of Q/DQ nodes.
    fake: bool = False
    # Whether an activation that is never negative is stored as uint8, which halves its step.
    has_unsigned: bool = False
    # The most that a weight may have, whatever `bits` is.
    weight_bits: int = 8
    # For weights in int4: whether a block's scale may be negative.
    has_negative_scales: bool = False

    @property
    def bins(self) -> int:
        return _FP8_LARGEST if self.dtype == FP8 else int(2 ** (self.bits - 1) - 1)

    @property
    def weight_bins(self) -> int:
        return replace(self, bits=min(self.bits, self.weight_bits)).bins

    @property
    def opset(self) -> int:
        return 19 if self.dtype == FP8 else 13


def layers(graph: Graph) -> list[Node]:
    """The nodes that can be quantized: those with a constant float32 weight."""
    return [
        node
        for node in graph.nodes
        if node.qualified_op in ("Conv", "ConvTranspose", "Gemm", "MatMul")
        and graph.is_constant(weight := _stored_weight(node.inputs[1], graph))
        and not graph.is_constant(node.inputs[0])
        and graph.tensor(weight).dtype == "float32"
        and (graph.tensor(weight).rank == 2 or node.op.startswith("Conv"))
        and graph.tensor(weight).size
    ]


def _stored_weight(name: str, graph: Graph) -> str:
    """A decoder's last product reads its table of embeddings through a Transpose."""
    swap = graph.producer(name, "Transpose")
    is_matrix = swap and swap.attrs.get("perm", [1, 0]) == [1, 0] and graph.tensor(name).rank == 2
    return swap.inputs[0] if swap and is_matrix else name


def takes_int4(node: Node, graph: Graph) -> bool:
    """Only a product does, with whole blocks. Any other layer gets 8 bits."""
    shape = graph.tensor(node.inputs[1]).dims or ()
    is_product = node.op in ("Gemm", "MatMul") and len(shape) == 2
    return is_product and bool(block_for(shape[node.attrs.get("transB", 0)]))


def activation_sites(graph: Graph, chosen: Collection[str]) -> dict[str, int]:
    """For each node that reads a quantized activation, the position of that input.

    Those are the chosen layers, and the Adds that join a shortcut to a chosen Conv. The Conv's own
    result is left alone, so that it fuses with the Add and what follows.
    """
    sites = dict.fromkeys(chosen, 0)
    for node in graph.nodes:
        if (
            node.qualified_op == "Add"
            and len(node.reads) == 2
            and not any(map(graph.is_constant, node.reads))
        ):
            convolutions = [_convolution_behind(name, graph) for name in node.inputs]
            fused = [n for n, each in enumerate(convolutions) if each and each.name in chosen]
            if fused and graph.tensor(node.inputs[0]).rank:
                sites[node.name] = 1 - fused[0]
    return sites


def watched(graph: Graph, chosen: Collection[str]) -> list[str]:
    """The tensors that need a threshold. Raising a layer may change an Add's shortcut."""
    sites = activation_sites(graph, set(chosen))
    nodes = (node for node in graph.nodes if node.name in sites)
    return [name for node in nodes for name in node.inputs[: 2 if node.op == "Add" else 1]]


def quantized(
    graph: Graph,
    chosen: Collection[str],
    thresholds: Mapping[str, float],
    scheme: Scheme,
    in_4_bits: Collection[str] = (),
    stored: _Stored | None = None,
    energies: Mapping[str, Array] = {},
) -> Graph:
    """Of the `chosen` layers, some may be `in_4_bits`. Calls that share `stored` round once.

    `energies` has the mean square of each channel, for the inputs of some of those.
    """
    sites = {} if scheme.weight_only else activation_sites(graph, chosen)
    graph = graph.overlay()
    writer = _Writer(graph, scheme, {} if stored is None else stored)
    for node in graph.nodes:
        inputs = list(node.inputs)
        if node.name in sites:
            name = inputs[sites[node.name]]
            inputs[sites[node.name]] = writer.activation(name, thresholds[name])
        if node.name in in_4_bits:
            inputs[:2] = writer.operands_in_int4(node, energies.get(node.inputs[0]))
            node = node.rewired(inputs)
            kept = [each for each in node.proto.attribute if each.name != "transB"]
            node.proto.ClearField("attribute")
            node.proto.attribute.extend(kept)
        elif node.name in chosen:
            inputs[1] = writer.weight(inputs[1], _output_axis(node))
        writer.nodes.append(node if tuple(inputs) == node.inputs else node.rewired(inputs))
    return replace(graph, nodes=live_nodes(writer.nodes, graph.outputs))


def _convolution_behind(name: str, graph: Graph) -> Node | None:
    while len(graph.readers(name)) == 1 and (node := graph.producer(name)):
        data = [each for each in node.reads if not graph.is_constant(each)]
        if node.op == "Conv":
            return node
        if node.op not in _FOLDED_INTO_A_LAYER or len(data) != 1:
            break
        name = data[0]
    return None


def _is_never_negative(name: str, graph: Graph) -> bool:
    while earlier := graph.producer(name, *_KEEPS_THE_SIGN):
        name = earlier.inputs[0]
    return graph.producer(name, "HardSigmoid", "Relu", "Sigmoid", "Softmax") is not None


def _output_axis(node: Node) -> int | None:
    """The weight's axis of output channels. A grouped ConvTranspose has no such axis."""
    if node.op == "ConvTranspose":
        return 1 if node.attrs.get("group", 1) == 1 else None
    return 0 if node.op == "Conv" or node.attrs.get("transB") else 1


class _Writer:
    """Writes the Q/DQ nodes of each tensor once, however many layers read it."""

    def __init__(self, graph: Graph, scheme: Scheme, stored: _Stored) -> None:
        self.nodes: list[Node] = []
        self._graph, self._scheme, self._stored = graph, scheme, stored

    def activation(self, name: str, threshold: float) -> str:
        graph, scheme, named = self._graph, self._scheme, partial(self._graph.names.derived, name)
        result = named("dequantized")
        if result in graph.tensors:
            return result
        patch = self._patch(name)
        op = partial(patch.op, shape=graph.tensor(name).shape)
        is_unsigned = scheme.has_unsigned and _is_never_negative(name, graph)
        dtype = "uint8" if is_unsigned else scheme.dtype
        step = scale_for(threshold, 255 if is_unsigned else scheme.bins)
        scale, value = graph.add_constant(named("scale"), np.asarray(step)), name
        if scheme.fake or scheme.bits < 8:
            most = step * np.float32(scheme.bins)
            value = op("Clip", name, -most, most)
        if scheme.fake:
            return op("Mul", op("Round", op("Div", value, scale)), scale, into=result)
        zero = graph.add_constant(named("zero_point"), np.zeros((), dtype))
        stored = op("QuantizeLinear", value, scale, zero, into=named("quantized"), dtype=dtype)
        return op("DequantizeLinear", stored, scale, zero, into=result, dtype="float32")

    def weight(self, name: str, axis: int | None) -> str:
        graph, scheme, bins = self._graph, self._scheme, self._scheme.weight_bins
        named = partial(graph.names.derived, name, f"axis{axis}")
        result = named("dequantized")
        if result in graph.tensors:
            return result

        def rounded() -> tuple[Array, Array]:
            values = self._values(name)
            others = tuple(n for n in range(values.ndim) if n != axis)
            scale = scale_for(np.abs(values).max(axis=others, keepdims=True), bins)
            steps = (values / scale).clip(-bins, bins)
            return steps if scheme.dtype == FP8 else steps.round(), scale

        def constants() -> dict[str, Array]:
            steps, scale = rounded()
            scale = scale.reshape(() if axis is None else -1)
            zeros = np.zeros(scale.shape, scheme.dtype)
            return {"stored": steps.astype(scheme.dtype), "scale": scale, "zero_point": zeros}

        if scheme.fake:
            return graph.add_constant(result, np.multiply(*rounded()))
        return self._dequantized(named, constants, scheme.opset, axis=axis or 0)

    def operands_in_int4(self, node: Node, energy: Array | None) -> tuple[str, str]:
        """The weight has a row for each input channel of the product, whatever it had."""
        graph, (x, name), is_transposed = self._graph, node.inputs[:2], node.attrs.get("transB", 0)
        label = f"int4{' transposed' * is_transposed}{f' for {x}' * (energy is not None)}"
        named = partial(graph.names.derived, name, label)
        block = block_for((graph.tensor(name).dims or ())[is_transposed]) or 0
        # Only in the kernel that makes the input does the scaling cost nothing.
        source = graph.producer(x)
        is_fused = source and (source.op in ELEMENTWISE or source.op.endswith("Normalization"))
        scaled, factors = self._scaled(x, energy) if is_fused and energy is not None else (x, None)

        def constants() -> dict[str, Array]:
            matrix, counts = self._matrix(node), energy
            if factors is not None:
                matrix, counts = matrix * factors[:, None], energy / factors**2
            steps, scale = in_int4(matrix, block, self._scheme.has_negative_scales, counts)
            return {"stored": steps, "scale": scale}

        if (result := named("dequantized")) not in graph.tensors:
            self._dequantized(named, constants, _BLOCK_OPSET, axis=0, block_size=block)
        return scaled, result

    def _scaled(self, x: str, energy: Array) -> tuple[str, Array]:
        """The input over its channels' factors, and those. All its readers share them."""
        graph = self._graph
        name, result = (graph.names.derived(x, each) for each in ("over factors", "scaled"))
        if name not in self._stored:
            readers = (e for e in layers(graph) if e.inputs[0] == x and takes_int4(e, graph))
            squares = sum(np.einsum("kn,kn->k", each, each) for each in map(self._matrix, readers))
            factors = channel_factors(energy, np.asarray(squares))
            self._stored[name] = [graph.weights.draft(name, 1 / factors)]
        (proto,) = self._stored[name]
        if result not in graph.tensors:
            graph.add_tensor(name, describe_initializer(proto))
            graph.initializers[name] = proto
            self._patch(result).op("Mul", x, name, into=result, shape=graph.tensor(x).shape)
        return result, 1 / graph.weights.array(proto)

    def _matrix(self, product: Node) -> Array:
        values = self._values(product.inputs[1])
        return values.T if product.attrs.get("transB") else values

    def _values(self, name: str) -> Array:
        stored = _stored_weight(name, self._graph)
        values = np.asarray(self._graph.constant(stored))
        return values if stored == name else values.T

    def _dequantized(
        self,
        named: Callable[[str], str],
        constants: Callable[[], dict[str, Array]],
        opset: int,
        **attrs: Any,
    ) -> str:
        graph, result = self._graph, named("dequantized")
        if result not in self._stored:
            arrays = constants().items()
            self._stored[result] = [graph.weights.draft(named(key), each) for key, each in arrays]
        for proto in (protos := self._stored[result]):
            graph.add_tensor(proto.name, describe_initializer(proto))
            graph.initializers[proto.name] = proto
        patch = replace(self._patch(result), opset=max(opset, graph.opsets[""]))
        inputs, shape = [proto.name for proto in protos], tuple(protos[0].dims)
        return patch.op(
            "DequantizeLinear", *inputs, into=result, dtype="float32", shape=shape, **attrs
        )

    def _patch(self, name: str) -> Patch:
        opset = max(self._scheme.opset, self._graph.opsets[""])
        return Patch(self._graph, opset, (name, "quantizer"), self.nodes)
