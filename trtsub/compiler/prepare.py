"""Loads a model, and works out all that is known of it before any node is placed."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import onnx

from trtsub.backends.cpu import Cpu
from trtsub.compiler.options import Options
from trtsub.compiler.prepared import Prepared
from trtsub.compiler.ranges import Ranging
from trtsub.converters import Converter
from trtsub.converters.base import BaseConverter
from trtsub.converters.contrib.blocked_layout import DOMAIN as BLOCKED_DOMAIN
from trtsub.converters.contrib.blocked_layout import doubt_about_blocks
from trtsub.converters.control_flow.stacked_lists import with_stacked_lists
from trtsub.converters.conversions import Conversions
from trtsub.converters.library import standard_forms
from trtsub.decoder.row_mixing import rows_mix
from trtsub.errors import ModelError, suggestion
from trtsub.frontend.bfloat16 import needs_widening, without_bfloat16
from trtsub.frontend.folding import fold
from trtsub.frontend.joined_rotary import JOINED_TABLES, with_chosen_rotary_tables
from trtsub.frontend.loading import ModelLike, load_model
from trtsub.frontend.normalize import index_model
from trtsub.ir.index import Graph, Node, live_nodes, walk
from trtsub.ir.limits import DECODING_GROWTH, check_constant
from trtsub.ir.opsets import schema_of
from trtsub.ir.tensors import Tensor
from trtsub.ir.weights import Weights
from trtsub.options.precision import Precision
from trtsub.precision.half.widening import is_mostly
from trtsub.requests.feeds import BFLOAT16, Port
from trtsub.shapes.inference.graphs import Inference
from trtsub.shapes.inference.operators import Operators
from trtsub.shapes.symbolic.fixed_sizes import with_fixed_sizes_of_tables


def prepare(source: ModelLike, options: Options, weights: Weights, scratch: Path) -> Prepared:
    model = load_model(source, weights)
    operators = Operators(options.op_libraries)

    def typed(proto: onnx.ModelProto) -> tuple[Graph, frozenset[Node], frozenset[str]]:
        return typed_graph(proto, weights, operators, options.converters, bool(options.context))

    graph, lenient, replaced = typed(model)
    declared, is_in_bf16 = model.graph, is_mostly("bfloat16", graph)
    if needs_widening(graph):
        model = without_bfloat16(model, weights)
        graph, lenient, replaced = typed(model)

    is_blocked = any(op.startswith(BLOCKED_DOMAIN) for op in replaced)
    doubts = doubt_about_blocks(index_model(model, weights)) if is_blocked else []

    if choosing := with_chosen_rotary_tables(model, graph):
        model = choosing
        graph, lenient, replaced = typed(model)

    ranging = ranging_for(model, graph, operators, options)
    ranges, samples = ranging.ranges(options, scratch)
    ranked = replace(graph.overlay(), tensors=ranges.with_ranks(graph))
    if (decoder := ranging.decoder(options)) and not weights.hollow:
        found = {"rows_mix": rows_mix(graph, ranging.inputs, decoder, ranging.cpu)}
        decoder = replace(decoder, entry=decoder.entry.model_copy(update=found))
    unless_bf16 = Precision.FP16 if is_mostly("float16", graph) else Precision.FP32
    return Prepared(
        model=model,
        graph=graph,
        ranked=ranked,
        ranges=ranges,
        samples=samples,
        inputs=_as_declared(ranging.inputs, declared.input),
        outputs=_as_declared(
            describe_ports(model.graph.output, graph.outputs, graph), declared.output
        ),
        defaults=ranging.defaults,
        operators=operators,
        cpu=ranging.cpu,
        lenient=lenient,
        replaced=replaced,
        own_precision=Precision.BF16 if is_in_bf16 else unless_bf16,
        decoder=decoder,
        warnings=(*[JOINED_TABLES] * bool(choosing), *doubts),
    )


def _as_declared(ports: list[Port], infos: Iterable[onnx.ValueInfoProto]) -> list[Port]:
    """A port in bfloat16 keeps that type, although the program behind it has float32."""
    narrow = {info.name for info in infos if Tensor.of_type(info.type).dtype == "bfloat16"}
    return [e.model_copy(update={"type": BFLOAT16}) if e.name in narrow else e for e in ports]


def ranging_for(
    model: onnx.ModelProto, graph: Graph, operators: Operators, options: Options
) -> Ranging:
    inputs = describe_ports(model.graph.input, graph.inputs, graph)
    defaults = describe_ports(model.graph.input, sorted(graph.defaults), graph)
    return Ranging(graph, inputs, defaults, operators, Cpu(op_libraries=options.op_libraries))


def typed_graph(
    model: onnx.ModelProto,
    weights: Weights,
    operators: Operators,
    converters: Sequence[Converter],
    has_context: bool = False,
) -> tuple[Graph, frozenset[Node], frozenset[str]]:
    """The model indexed, inferred and folded, the nodes in it that break their schema, and the
    ops in it that ONNX Runtime lacks.
    """
    graph = index_model(model, weights)
    infos = (*model.graph.value_info, *model.graph.output)
    declared = {info.name: Tensor.of_type(info.type) for info in infos}
    typing = _Typing(operators, graph, converters, standard_forms(has_context), declared)
    typing.run(graph.nodes)
    lenient = frozenset(n for n in graph.nodes if n.name in typing.failures and not n.substitute)
    # A Reshape is replaced only along with the blocked ops around it.
    replaced = frozenset(e.qualified_op for e in walk(graph.nodes) if e.substitute) - {"Reshape"}
    graph = replace(graph, nodes=typing.with_standard_forms(graph.nodes))
    for change in () if lenient else (with_stacked_lists, with_fixed_sizes_of_tables):
        if changed := change(graph):
            graph = changed
            Inference(operators, graph.tensors).run(graph.nodes)
    graph = replace(graph, nodes=live_nodes(_fold_all_but(graph, lenient), graph.outputs))
    # ONNX Runtime and the builders would fold what is too large to fold here.
    constant, generated = set(graph.initializers), 0
    for node in walk(graph.nodes):
        if constant.issuperset(node.reads):
            constant.update(node.writes)
            read = sum(graph.tensor(name).nbytes for name in node.reads)
            for name in node.writes:
                size = graph.tensor(name).nbytes
                generated += size if size > DECODING_GROWTH * read else 0
                check_constant(name, max(size, generated))
    return graph, lenient, replaced


def _fold_all_but(graph: Graph, spared: frozenset[Node]) -> list[Node]:
    """Folds constants, except in these nodes and all that they depend on."""
    kept = set(live_nodes(graph.nodes, [name for node in spared for name in node.writes]))
    is_output = set(graph.outputs).__contains__
    return [
        each
        for node in graph.nodes
        for each in ([node] if node in kept else fold(graph, [node], is_output))
    ]


class _Typing(Inference):
    """Inference that also meets the ops that neither ONNX nor ONNX Runtime knows."""

    def __init__(
        self,
        operators: Operators,
        graph: Graph,
        converters: Sequence[BaseConverter],
        forms: Sequence[BaseConverter],
        declared: dict[str, Tensor],
    ) -> None:
        super().__init__(operators, graph.tensors)
        self._graph, self._forms, self._declared = graph, forms, declared
        self._conversions = Conversions([*converters, *forms], operators)
        self._standard: set[str] = set()

    def with_standard_forms(self, nodes: Iterable[Node]) -> tuple[Node, ...]:
        """A user's own op stays one node, which their plugin or converter may take."""
        return tuple(
            each.with_bodies(lambda body: self.with_standard_forms(body.nodes))
            if each.bodies and any(inner.name in self._standard for inner in walk([each]))
            else each
            for node in nodes
            for each in (node.substitute if node.name in self._standard else [node])
        )

    def outputs_of(self, node: Node) -> Sequence[Tensor]:
        outputs = super().outputs_of(node)
        is_unknown = schema_of(node) is None and "registered" in self.failures.get(node.name, "")
        forms = (each for each in self._conversions.converters_for(node) if each in self._forms)
        if is_unknown or any(each.claim(node, self._graph) is not None for each in forms):
            node.substitute = self._substitute(node, is_unknown)
            outputs = super().outputs_of(node)
        # A model's own shapes are often stale, so only its types are taken, and only at need.
        return [
            tensor if tensor.dtype else replace(self._declared.get(name, tensor), shape=None)
            for name, tensor in zip(node.writes, outputs, strict=True)
        ]

    def _substitute(self, node: Node, is_unknown: bool) -> tuple[Node, ...]:
        excuses = []
        for converter in self._conversions.converters_for(node):
            conversion = self._conversions.apply(converter, node, self._graph)
            if (
                conversion
                and conversion.nodes
                and (converter.is_built_in or not conversion.claimed)
            ):
                self._standard.update([node.name] if converter.is_built_in else ())
                return conversion.nodes
            excuses += [f" {conversion.excuse}."] if conversion and conversion.excuse else []
        if is_unknown:
            raise ModelError(_unknown_op(node, excuses))
        raise ModelError(
            f"Node '{node.name}' is a {node.qualified_op} in a form that not every CPU can run, so "
            f"it must be converted.{''.join(excuses)}"
        )


def _unknown_op(node: Node, excuses: Iterable[str]) -> str:
    standard = {schema.name for schema in onnx.defs.get_all_schemas()} - {node.op}
    return (
        f"Node '{node.name}' is a {node.qualified_op} (opset {node.opset}), which neither ONNX "
        "Runtime nor a converter implements. Give a converter for it (--plugin), or its ONNX "
        f"Runtime library (--op-library).{''.join(excuses)}"
        f"{'' if node.domain else suggestion(node.op, standard)}"
    )


def describe_ports(
    infos: Iterable[onnx.ValueInfoProto], names: Iterable[str], graph: Graph
) -> list[Port]:
    declared = {info.name: info.type for info in infos}
    return [_port(name, declared[name], graph.tensor(name)) for name in names]


def _port(name: str, declared: onnx.TypeProto, inferred: Tensor) -> Port:
    tensor = Tensor.of_type(declared)
    known = tensor if tensor.dtype else inferred
    shape: list[int | str | None] | None = None if inferred.shape is None else [*inferred.shape]
    if tensor.shape is not None and inferred.rank in (None, tensor.rank):
        dims = zip(declared.tensor_type.shape.dim, tensor.shape, shape or tensor.shape, strict=True)
        shape = [
            next((each for each in (found, size) if each is not None), dim.dim_param or None)
            for dim, size, found in dims
        ]
    if known.container is not None:
        shape = []
    return Port(name=name, type=_type_name(known.to_type()), dtype=known.dtype, shape=shape)


def _type_name(proto: onnx.TypeProto) -> str:
    match proto.WhichOneof("value"):
        case "sequence_type":
            return f"seq({_type_name(proto.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_type_name(proto.optional_type.elem_type)})"
        case "map_type":
            entry = proto.map_type
            return f"map({_element(entry.key_type)},{_type_name(entry.value_type)})"
    return f"tensor({_element(proto.tensor_type.elem_type)})"


def _element(elem_type: int) -> str:
    return str(onnx.TensorProto.DataType.Name(elem_type)).lower()
