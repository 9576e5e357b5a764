"""Makes each engine's graph: quantizes it, tunes it, and casts it to 16 bits."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cache, cached_property

from trtsub.backends.protocol import Limits, Rules
from trtsub.errors import OptionError
from trtsub.graph.index import NO_TF32, Graph, Node, walk
from trtsub.graph.op_facts import QUANTIZERS, rounds_activations
from trtsub.graph.opsets import OpsetError, in_opset
from trtsub.graph.patterns import matching_glob, names_op
from trtsub.graph.work import MATRIX_OPS
from trtsub.partition.segments import Program, Segment
from trtsub.precision.casting import in_low_precision
from trtsub.precision.concessions import Concessions
from trtsub.precision.lists import MixedPrecisionLists
from trtsub.precision.mixed import Choice, overflows, starts_low
from trtsub.precision.observing import Observations, Watch
from trtsub.precision.options import PrecisionOptions
from trtsub.precision.quantizing import FP8, Scheme, layers, quantized, watched
from trtsub.precision.sensitive import sensitive_nodes
from trtsub.precision.widening import is_in_fp16, widened
from trtsub.settings import precision_parts
from trtsub.shapes.prepared import Prepared
from trtsub.shapes.profiles import input_sizes
from trtsub.shapes.symbolic import Sizes
from trtsub.tuning.editor import Context, Rewrite, RewriteError, tuned

_SIXTEEN_BITS = {"fp16": "float16", "bf16": "bfloat16"}
# The first opset in which Conv and the pools take bfloat16.
_BF16_OPSET = 22


class Lowering:
    def __init__(
        self,
        prepared: Prepared,
        options: PrecisionOptions,
        limits: Limits,
        rules: Rules,
        watch: Watch,
    ) -> None:
        self._prepared, self._options, self._limits = prepared, options, limits
        self._rewrites = rules.rewrites
        self._eight_bits, self._floats = (
            "" if part in rules.lacking else part for part in precision_parts(options.precision)
        )
        self._dtype = _SIXTEEN_BITS.get(self._floats)
        self._lists = MixedPrecisionLists(options.white_ops, options.black_ops, options.rules)
        self._is_quantized = any(
            node.op in QUANTIZERS or rounds_activations(node) for node in walk(prepared.graph.nodes)
        )
        self._scheme = None
        if self._eight_bits and not self._is_quantized:
            self._scheme = Scheme(
                FP8 if self._eight_bits == "fp8" else "int8",
                weight_only=options.weight_only,
                has_unsigned=rules.has_unsigned,
                weight_bits=8 if options.weight_only else rules.weight_bits,
            )
            if self._scheme.dtype not in self._limits.dtypes:
                raise OptionError(f"This backend has no {self._eight_bits}.")
        self._is_half = is_in_fp16(prepared.graph)
        is_lowered = self._dtype or self._scheme
        self.sensitive = sensitive_nodes(prepared.ranked) if is_lowered else set()
        self.observed = Observations(prepared, options, watch)
        self._base = cache(self._in_fp32)
        self._latest: dict[Segment, tuple[Concessions, Graph]] = {}
        self._weight_magnitudes: dict[str, float] = {}

    def observe(self, program: Program) -> None:
        """Runs the samples, if the program has tensors that they have not been run for yet."""
        if self._floats == "fp16":
            self.observed.measure(program)
        if self._scheme and not self._scheme.weight_only:
            names = (
                name
                for each in program.segments
                if each.is_engine
                for name in watched(self._base(each), self.quantized_layers(each, Concessions()))
            )
            self.observed.calibrate(program, self._base, names, self._eight_bits)

    def graph(self, segment: Segment, concessions: Concessions) -> Graph:
        if segment not in self._latest or self._latest[segment][0] != concessions:
            self._latest[segment] = concessions, self._graph(segment, concessions)
        return self._latest[segment][1]

    def rewrites(self, segment: Segment, concessions: Concessions) -> list[Rewrite]:
        names = {unit.node.name for unit in segment.units}
        undone = {rewrite for rewrite, node in concessions.undone if node in names}
        return [each for each in self._rewrites if each.__name__ not in undone]

    def lowered_nodes(self, segment: Segment, concessions: Concessions) -> list[tuple[str, str]]:
        """Each precision below fp32 that a converted node has, with the node's name."""
        try:
            graph = self.graph(segment, concessions)
        except (OpsetError, RewriteError):
            return []
        narrow = {
            name
            for node in walk(graph.nodes)
            if any(graph.tensor(each).dtype == self._dtype for each in node.inputs)
            for name in node.origins
        }
        found = [
            (self._floats, n.name) for n in walk(self._base(segment).nodes) if n.name in narrow
        ]
        found += [(self._eight_bits, name) for name in self.quantized_layers(segment, concessions)]
        return [each for each in found if each not in concessions.too_narrow]

    def quantized_layers(self, segment: Segment, concessions: Concessions) -> list[str]:
        # The samples cannot be watched inside a body.
        is_in_body = segment.graph is not self._prepared.ranked
        if self._scheme is None or (is_in_body and not self._scheme.weight_only):
            return []
        is_kept = self._is_kept(segment, concessions)
        return [
            node.name
            for node in layers(self._base(segment))
            if not is_kept(node)
            and node.name not in concessions.unquantized
            and (self._eight_bits, node.name) not in concessions.too_narrow
        ]

    def narrow_layers(self, segment: Segment, concessions: Concessions) -> list[str]:
        """The nodes that are in 16 bits in their own right. The others follow these."""
        if self._dtype is None:
            return []
        return self._choose(self._base(segment), segment, concessions).roots

    def with_only_quantized(self, names: Collection[str], segment: Segment) -> Graph:
        chosen = set(names).intersection(self.quantized_layers(segment, Concessions()))
        return self._quantized(segment, chosen)

    def with_only_narrow(self, names: Collection[str], segment: Segment) -> Graph:
        graph = self._base(segment)
        others = (n.name for n in walk(graph.nodes) if starts_low(n, graph, self._lists))
        spared = {(self._floats, name): "" for name in others if name not in names}
        return self._narrowed(graph, segment, Concessions(too_narrow=spared))

    def warnings(self, program: Program, concessions: Concessions) -> list[str]:
        options, warnings = self._options, concessions.warnings(self._floats or "fp32")
        if self._dtype:
            choices = (
                self._choose(self._base(s), s, concessions)
                for s in program.engines
                if not self._stays_as_exported(s, concessions)
            )
            warnings += [
                f"{op} is on the white list, but cannot run in {self._floats} here."
                for op in sorted({op for each in choices for op in each.refused_white_ops})
            ]
        if self._eight_bits and self._is_quantized:
            warnings.append(
                f"The model is quantized already: precision={options.precision} quantizes no "
                "more of it, and the options for that do not apply."
            )
        return warnings

    def _graph(self, segment: Segment, concessions: Concessions) -> Graph:
        if any(unit.node.name in concessions.as_they_are for unit in segment.units):
            return segment.converted
        graph = segment.converted
        if not (as_exported := self._stays_as_exported(segment, concessions)):
            graph = self._quantized(segment, self.quantized_layers(segment, concessions))
        is_kept = self._is_kept(segment, concessions)

        def is_pinned(node: Node) -> bool:
            is_large = overflows(node, self.observed.magnitudes)
            return is_large or is_kept(node) or (self._floats, node.name) in concessions.too_narrow

        prepared = self._prepared
        sizes = Sizes(input_sizes(graph, prepared.ranges, prepared.inputs))
        context = Context(sizes, prepared.operators, is_pinned)
        graph = tuned(graph, self.rewrites(segment, concessions), context)
        return graph if as_exported else self._narrowed(graph, segment, concessions)

    def _stays_as_exported(self, segment: Segment, concessions: Concessions) -> bool:
        """A model in fp16 is widened only if something is to change: that copies its weights."""
        options = self._options
        if not self._is_half or self._dtype != "float16" or self._scheme:
            return False
        asked = options.black_ops, options.white_ops, kept_by_options(segment, options)
        return not any((*asked, concessions.raised, concessions.too_narrow))

    def _in_fp32(self, segment: Segment) -> Graph:
        graph = widened(segment.converted) if self._is_half else segment.converted
        return in_opset(graph, _BF16_OPSET) if self._floats == "bf16" else graph

    def _quantized(self, segment: Segment, chosen: Collection[str]) -> Graph:
        graph = self._base(segment)
        if self._scheme is None:
            return graph
        return quantized(graph, set(chosen), self.observed.thresholds, self._scheme)

    def _narrowed(self, graph: Graph, segment: Segment, concessions: Concessions) -> Graph:
        if self._options.precision == "tf32" and concessions.raised:
            nodes = (n.standing_for((), NO_TF32 * (n.op in MATRIX_OPS)) for n in graph.nodes)
            return replace(graph, nodes=tuple(nodes))
        if self._dtype is None:
            return graph
        return in_low_precision(graph, self._choose(graph, segment, concessions).low, self._dtype)

    def _choose(self, graph: Graph, segment: Segment, concessions: Concessions) -> Choice:
        choice = replace(
            self._blank_choice(),
            is_kept=self._is_kept(segment, concessions),
            is_passed_over=lambda node: any(
                (self._floats, name) in concessions.too_narrow for name in node.origins
            ),
            huge_tensors=set(self._huge_tensors),
        )
        choice.walk(graph)
        return choice

    def _blank_choice(self) -> Choice:
        assert self._dtype is not None
        return Choice(
            dtype=self._dtype,
            lists=self._lists,
            unsupported_ops=self._limits.fp32_only.get(self._dtype, ()),
            magnitudes=self.observed.magnitudes,
            weight_magnitudes=self._weight_magnitudes,
        )

    @cached_property
    def _huge_tensors(self) -> set[str]:
        """From the whole model, because a mask may be made in one segment and read in another."""
        choice = self._blank_choice()
        choice.walk(self._prepared.graph)
        return choice.huge_tensors

    def _is_kept(self, segment: Segment, concessions: Concessions) -> Callable[[Node], bool]:
        """What is made of a node that stays in fp32 does so too."""
        kept = {*self.sensitive, *concessions.raised, *kept_by_options(segment, self._options)}
        black_ops = self._options.black_ops
        return lambda node: not kept.isdisjoint(node.origins) or names_op(black_ops, node)


def kept_by_options(segment: Segment, options: PrecisionOptions) -> list[str]:
    def is_named(node: Node) -> bool:
        tensors = (matching_glob(n, options.fp32_tensors) for n in (*node.reads, *node.writes))
        return bool(matching_glob(node.name, options.fp32_nodes)) or any(tensors)

    if not (options.fp32_nodes or options.fp32_tensors):
        return []
    nodes = walk((*segment.nodes, *segment.converted.nodes))
    return [node.name for node in nodes if is_named(node)]
