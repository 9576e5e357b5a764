"""Writes the chosen precision into each engine's graph."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import cached_property

from trtsub.backends.protocol import Limits
from trtsub.compiler.engine_source import lowered_graph
from trtsub.compiler.options import Options
from trtsub.compiler.preparing import Prepared
from trtsub.compiler.rehearsal import Values, through, watching
from trtsub.errors import OptionError
from trtsub.graph.index import Graph, Node, walk
from trtsub.graph.op_facts import QUANTIZERS, rounds_activations
from trtsub.graph.opsets import in_opset
from trtsub.graph.patterns import matching_glob
from trtsub.partition.segments import Program, Segment
from trtsub.precision.calibration import (
    calibrate,
    read_observer,
    shown,
    unknown_tensors,
    usual_observer,
)
from trtsub.precision.casting import in_low_precision
from trtsub.precision.lists import MixedPrecisionLists
from trtsub.precision.mixed import Choice, starts_low
from trtsub.precision.quantizing import FP8, Scheme, layers, quantized, watched

_SIXTEEN_BITS = {"fp16": "float16", "bf16": "bfloat16"}
# The first opset in which Conv and the pools take bfloat16.
_BF16_OPSET = 22


class Lowering:
    """In fp32 and tf32, it changes nothing."""

    def __init__(self, prepared: Prepared, options: Options, limits: Limits) -> None:
        self.precision = options.precision
        # By the name of a lowered node: what the accuracy guard raised, and the backend refused.
        self.raised: frozenset[str] = frozenset()
        self.refused: set[str] = set()
        self.thresholds = dict(options.scales or {})
        self.warnings: dict[str, str] = {}
        self._prepared, self._options, self._limits = prepared, options, limits
        self._abandoned: set[str] = set()
        self._bases: dict[Segment, Graph] = {}
        self._magnitudes: dict[str, float] = {}
        self._weight_magnitudes: dict[str, float] = {}

    def graph(
        self, segment: Segment, raised: Collection[str] | None = None, only: str = ""
    ) -> Graph:
        """The engine's graph. With `only`, that is the one layer that is lowered."""
        if self._given_up(segment):
            return lowered_graph(segment)
        return self._lower(segment, self.raised if raised is None else raised, only)[0]

    def layers(self, segment: Segment) -> list[str]:
        """The nodes that are lowered in their own right, which are those that can be raised."""
        return [] if self._given_up(segment) else self._lower(segment, (), "")[1]

    def low_nodes(self, segment: Segment) -> list[Node]:
        """The nodes that are lowered, and that the backend has not refused yet."""
        plain = {node.name: node.inputs for node in walk(self._base(segment).nodes)}
        changed = (
            n for n in walk(self.graph(segment).nodes) if plain.get(n.name, n.inputs) != n.inputs
        )
        return [node for node in changed if node.name not in self.refused]

    def refuse(self, segment: Segment, node: Node | None, why: str) -> None:
        """Keeps the node, and those like it, in fp32. With no node, the whole engine."""
        if node is None:
            self._abandoned.update(unit.node.name for unit in segment.units)
        else:
            self.refused.update(
                each.name for each in self.low_nodes(segment) if each.kind == node.kind
            )
        what = f"{node.op} '{node.name}' and its like stay" if node else "An engine stays"
        self.warnings[what] = f"{what} in fp32, because {self.precision} fails: {why}"

    @property
    def is_active(self) -> bool:
        return type(self) is not Lowering

    def _given_up(self, segment: Segment) -> bool:
        return any(unit.node.name in self._abandoned for unit in segment.units)

    def observe(self, program: Program) -> None:
        """Runs the samples, if the program has tensors that they have not been run for yet."""

    def _base(self, segment: Segment) -> Graph:
        return lowered_graph(segment)

    def _lower(
        self, segment: Segment, raised: Collection[str], only: str
    ) -> tuple[Graph, list[str]]:
        return self._base(segment), []

    def _is_kept(self, segment: Segment, raised: Collection[str]) -> Callable[[Node], bool]:
        options = self._options

        def is_named(node: Node) -> bool:
            tensors = (
                matching_glob(name, options.fp32_tensors) for name in (*node.reads, *node.writes)
            )
            return bool(matching_glob(node.name, options.fp32_nodes)) or any(tensors)

        # What a converter made of a named node stays in fp32 too.
        named = {
            lowered.name
            for unit in segment.members
            if any(map(is_named, (*unit.mark.claimed, unit.node)))
            for lowered in walk(unit.mark.lowered)
        }
        return lambda node: node.name in raised or node.name in named or is_named(node)

    def _watch(self, program: Program, extend: Callable[[Graph], Graph]) -> Iterator[Values]:
        return through(watching(self._prepared, program, extend), shown(self._prepared.samples))


class MixedPrecision(Lowering):
    def observe(self, program: Program) -> None:
        """Only fp16 can overflow. The graph takes each maximum itself, so no tensor is kept."""
        has_bodies = any(node.bodies for node in self._prepared.graph.nodes)
        is_unguarded = self.precision == "fp16" and self._options.tolerance is None
        if has_bodies and is_unguarded and self._prepared.samples:
            self.warnings["bodies"] = (
                "The samples do not show what overflows inside If, Loop and Scan. Set a tolerance."
            )
        engines = [lowered_graph(each) for each in program.segments if each.is_engine]
        wanted = {name for graph in engines for name in _floats(graph)} - self._magnitudes.keys()
        if not (wanted and self._prepared.samples and self.precision == "fp16"):
            return

        named = self._prepared.graph.names.derived

        def extend(graph: Graph) -> Graph:
            names = [name for name in _floats(graph) if name in wanted]
            probes, opset = [], graph.opsets[""]
            for name in names:
                size = named(name, "abs")
                probes.append(graph.new_node("Abs", [name], size, opset))
                probes.append(graph.new_node("ReduceMax", [size], named(name, "largest"), opset))
            outputs = (*graph.outputs, *(named(name, "largest") for name in names))
            return graph.part([*graph.nodes, *probes], graph.inputs, outputs)

        for values in self._watch(program, extend):
            for name in wanted:
                largest = float(values[named(name, "largest")].max(initial=0))
                self._magnitudes[name] = max(largest, self._magnitudes.get(name, 0))

    def _base(self, segment: Segment) -> Graph:
        if segment not in self._bases:
            graph = lowered_graph(segment)
            self._bases[segment] = (
                in_opset(graph, _BF16_OPSET) if self.precision == "bf16" else graph
            )
        return self._bases[segment]

    def _lower(
        self, segment: Segment, raised: Collection[str], only: str
    ) -> tuple[Graph, list[str]]:
        graph = self._base(segment)
        choice = self._choose(graph, self._is_kept(segment, raised), only, set(self._huge_tensors))
        for op in choice.refused_white_ops:
            self.warnings[op] = (
                f"{op} is on the white list, but cannot run in {self.precision} here."
            )
        return in_low_precision(graph, choice.low, choice.dtype), choice.roots

    @cached_property
    def _huge_tensors(self) -> set[str]:
        """From the whole model, because a mask may be made in one segment and read in another."""
        return self._choose(self._prepared.graph, lambda node: False, "", set()).huge_tensors

    def _choose(
        self, graph: Graph, is_kept: Callable[[Node], bool], only: str, huge: set[str]
    ) -> Choice:
        options, dtype = self._options, _SIXTEEN_BITS[self.precision]
        lists = MixedPrecisionLists(options.white_ops, options.black_ops, options.rules)
        choice = Choice(
            dtype=dtype,
            lists=lists,
            is_kept=is_kept,
            is_passed_over=lambda node: (
                node.name in self.refused
                or (only not in ("", node.name) and starts_low(node, graph, lists))
            ),
            unsupported_ops=self._limits.fp32_only.get(dtype, ()),
            magnitudes=self._magnitudes,
            weight_magnitudes=self._weight_magnitudes,
            huge_tensors=huge,
        )
        choice.walk(graph)
        return choice


class Quantization(Lowering):
    def __init__(
        self, prepared: Prepared, options: Options, limits: Limits, weight_bits: int
    ) -> None:
        super().__init__(prepared, options, limits)
        self._scheme = Scheme(FP8 if self.precision == "fp8" else "int8", 8, options.weight_only)
        self._scheme = replace(
            self._scheme,
            has_unsigned=not limits.signed_only,
            weight_bits=8 if options.weight_only else weight_bits,
        )
        if self._scheme.dtype not in limits.dtypes:
            raise OptionError(f"This backend has no {self.precision}.")

    def observe(self, program: Program) -> None:
        engines = [
            each for each in program.segments if each.is_engine and not self._scheme.weight_only
        ]
        graphs = ((segment, lowered_graph(segment)) for segment in engines)
        names = (
            name for each, graph in graphs for name in watched(graph, self._chosen(each, graph, ()))
        )
        wanted = unknown_tensors(names, self.thresholds, bool(self._prepared.samples))
        if not wanted:
            return

        def extend(graph: Graph) -> Graph:
            written = (name for node in graph.nodes for name in node.writes if name in wanted)
            return replace(graph, outputs=tuple(dict.fromkeys((*graph.outputs, *written))))

        observer = self._options.observer or read_observer(
            "observer", usual_observer(self.precision)
        )
        self.thresholds |= calibrate(observer, wanted, self._watch(program, extend))

    def _lower(
        self, segment: Segment, raised: Collection[str], only: str
    ) -> tuple[Graph, list[str]]:
        graph = lowered_graph(segment)
        chosen = [name for name in self._chosen(segment, graph, raised) if only in ("", name)]
        return quantized(graph, set(chosen), self.thresholds, self._scheme), chosen

    def _chosen(self, segment: Segment, graph: Graph, raised: Collection[str]) -> list[str]:
        # The samples cannot be watched inside a body.
        is_in_body = segment.graph is not self._prepared.ranked
        if is_in_body and not self._scheme.weight_only:
            return []
        is_kept = self._is_kept(segment, raised)
        return [n.name for n in layers(graph) if not is_kept(n) and n.name not in self.refused]


def lowering_for(
    prepared: Prepared, options: Options, limits: Limits, weight_bits: int
) -> Lowering:
    if options.precision in _SIXTEEN_BITS:
        return MixedPrecision(prepared, options, limits)
    plain = Lowering(prepared, options, limits)
    if options.precision in ("int8", "fp8"):
        if not any(n.op in QUANTIZERS or rounds_activations(n) for n in walk(prepared.graph.nodes)):
            return Quantization(prepared, options, limits, weight_bits)
        plain.warnings["scales"] = (
            f"The model is quantized already, and stays as it is: precision={options.precision} "
            "quantizes no more of it, and its options do not apply."
        )
    return plain


def _floats(graph: Graph) -> list[str]:
    names = (*graph.inputs, *(name for node in graph.nodes for name in node.writes))
    return [name for name in dict.fromkeys(names) if graph.tensor(name).dtype == "float32"]
