"""Makes each engine's graph from its segment: quantizes it, tunes it, and casts it to 16 bits."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from trtsub.backend_rules import Rules
from trtsub.backends.failures import FailureKind
from trtsub.backends.protocol import Limits
from trtsub.compiler.builder import Failure
from trtsub.compiler.engine_source import EngineSource, engine_source, source_with_cache
from trtsub.compiler.in_place import why_not_in_place
from trtsub.compiler.observing import Observations
from trtsub.compiler.options import Options
from trtsub.compiler.overflow_watch import overflow_watch
from trtsub.compiler.parting import parted
from trtsub.compiler.value_checks import ValueChecks
from trtsub.errors import OptionError
from trtsub.graph.index import NO_TF32, WIDE, WIDTH, Graph, Node, walk
from trtsub.graph.op_facts import QUANTIZERS, rounds_activations
from trtsub.graph.opsets import OpsetError
from trtsub.graph.work import MATRIX_OPS
from trtsub.options.precision import NumberFormat, Precision
from trtsub.partition.segments import Program, Segment
from trtsub.precision.casting_pass import CastingPass
from trtsub.precision.fp32_form import Fp32Form, kept_by_options
from trtsub.precision.lists import MixedPrecisionLists
from trtsub.precision.overrides import Overrides
from trtsub.precision.quantizing import FP8, Scheme
from trtsub.precision.quantizing_pass import QuantizingPass
from trtsub.precision.streams import safe_residual_streams
from trtsub.shapes.prepared import Prepared
from trtsub.shapes.profiles import NoRange, input_sizes
from trtsub.shapes.symbolic import SymbolicShapes
from trtsub.tuning.cached_attention import (
    attention_by_lengths,
    cached_attention,
    is_cached_attention,
)
from trtsub.tuning.editor import Tuning, TuningContext, TuningError, tuned


class Passes:
    def __init__(
        self,
        prepared: Prepared,
        options: Options,
        limits: Limits,
        rules: Rules,
        observed: Observations,
    ) -> None:
        self._prepared, self._options, self._rules = prepared, options, rules
        asked = options.precision
        quantized = None if asked.quantized in rules.lacking else asked.quantized
        floats = NumberFormat.FP32 if asked.floats in rules.lacking else asked.floats
        scheme = _scheme(quantized, prepared.graph, options, limits, rules)
        self.observed = observed
        self.fp32 = Fp32Form(prepared, options, scheme is not None, floats)
        self.quantizing = QuantizingPass(
            quantized, scheme, self.fp32, prepared.ranked, self.observed.thresholds
        )
        self.casting = CastingPass(
            floats,
            MixedPrecisionLists(options.white_ops, options.black_ops, options.rules),
            limits.fp32_only.get(floats.dtype, ()),
            self.fp32,
            prepared.graph,
            self.observed.magnitudes,
        )
        self._value_checks = ValueChecks(prepared.ranked, rules)
        self._latest: dict[Segment, tuple[Overrides, Graph]] = {}

    def apply(
        self, program: Program, overrides: Overrides
    ) -> dict[Segment, EngineSource | Failure]:
        """What the builder is to be given for each engine.

        It first runs some requests, for the tensors that no earlier round has watched. `graph`
        needs their magnitudes and thresholds, so it serves only the segments of such a program.
        """
        if self.casting.format is NumberFormat.FP16:
            self.observed.measure_magnitudes(program)
        engines = (each for each in program.segments if each.is_engine)
        activations = [name for each in engines for name in self.quantizing.activations(each)]
        self.observed.calibrate(program, self.fp32.graph, activations, self.quantizing.format)
        return {e: self.source(partial(self.graph, e, overrides)) for e in program.engines}

    def source(self, make_graph: Callable[[], Graph]) -> EngineSource | Failure:
        """A graph that cannot be made, or that has no range, fails as a refused one does."""
        try:
            graph, decoder = make_graph(), self._prepared.decoder
            watch = overflow_watch(graph)
            if decoder and any(map(is_cached_attention, graph.nodes)):
                parts = parted(graph, decoder, self._rules, self._prepared.cpu)
                checked = self._value_checks.of(parts.engine, watch, parts.host.outputs)
                return source_with_cache(checked, parts, graph, decoder)
            checked = self._value_checks.of(graph, watch)
            return engine_source(checked, self._prepared, with_types=self._options.check)
        except NoRange as error:
            return Failure(str(error), FailureKind.NO_RANGE)
        except (OpsetError, TuningError) as error:
            return Failure(str(error))

    def graph(self, segment: Segment, overrides: Overrides) -> Graph:
        if segment not in self._latest or self._latest[segment][0] != overrides:
            self._latest[segment] = overrides, self._new_graph(segment, overrides)
        return self._latest[segment][1]

    def rewrites(self, segment: Segment, overrides: Overrides) -> list[Tuning]:
        names = {unit.node.name for unit in segment.units}
        undone = {rewrite for rewrite, node in overrides.undone if node in names}
        decoder = self._prepared.decoder
        has_cache = decoder and not why_not_in_place(segment, decoder, self._prepared.graph)
        own = self._rules.own_attention
        wanted = [
            *([cached_attention] if has_cache else ()),
            *([attention_by_lengths] if has_cache and own and own.takes_lengths else ()),
            *([safe_residual_streams] if self.casting.format is NumberFormat.FP16 else ()),
            *self._rules.rewrites,
            *self._after_casting(overrides),
        ]
        return [each for each in wanted if each.__name__ not in undone]

    @property
    def can_sum_in_fp32(self) -> bool:
        return self._rules.fp32_sums is not None and self.casting.format is NumberFormat.FP16

    def _after_casting(self, overrides: Overrides) -> list[Tuning]:
        sums = filter(None, [self._rules.fp32_sums] if overrides.has_fp32_sums else ())
        return [*self._rules.rewrites_after_casting, *sums] if self.casting.dtype else []

    def lowered_nodes(
        self, segment: Segment, overrides: Overrides
    ) -> list[tuple[NumberFormat, str]]:
        """Each format below fp32 that a converted node has, with the node's name."""
        try:
            graph = self.graph(segment, overrides)
        except (OpsetError, TuningError):
            return []
        narrow = {
            name
            for node in walk(graph.nodes)
            if any(graph.tensor(each).dtype == self.casting.dtype for each in node.inputs)
            for name in node.origins
        }
        names = (node.name for node in walk(self.fp32.graph(segment).nodes))
        found = [(self.casting.format, name) for name in names if name in narrow]
        if quantized := self.quantizing.format:
            found += [(quantized, name) for name in self.quantizing.layers(segment, overrides)]
        return [each for each in found if each not in overrides.too_narrow]

    def stays_as_exported(self, segment: Segment, overrides: Overrides) -> bool:
        """A model in fp16 is widened only if something is to change: that copies its weights."""
        options = self._options
        if (
            not self.fp32.model_is_fp16
            or self.casting.format is not NumberFormat.FP16
            or self.quantizing.scheme
        ):
            return False
        asked = options.black_ops, options.white_ops, kept_by_options(segment, options)
        return not any((*asked, overrides.raised, overrides.too_narrow))

    def _new_graph(self, segment: Segment, overrides: Overrides) -> Graph:
        if any(unit.node.name in overrides.plain_engines for unit in segment.units):
            return segment.converted
        is_cast = self.stays_as_exported(segment, overrides)
        graph = segment.converted if is_cast else self.quantizing.apply(segment, overrides)
        rewrites, later = self.rewrites(segment, overrides), self._after_casting(overrides)
        context = self._context(graph, segment, overrides, cached_attention in rewrites)
        graph = tuned(graph, [each for each in rewrites if each not in later], context)
        if self._options.precision is Precision.TF32 and overrides.raised:
            nodes = (n.standing_for((), NO_TF32 * (n.op in MATRIX_OPS)) for n in graph.nodes)
            return replace(graph, nodes=tuple(nodes))
        graph = graph if is_cast else self.casting.apply(graph, segment, overrides)
        return tuned(graph, [each for each in rewrites if each in later], context)

    def _context(
        self, graph: Graph, segment: Segment, overrides: Overrides, has_cache: bool
    ) -> TuningContext:
        prepared, is_kept, caches = self._prepared, self.fp32.keeps(segment, overrides), []
        if prepared.decoder and has_cache:
            # The runtime lets a request into such an engine only if its lengths agree.
            sizes, caches = prepared.decoder.shapes_from(graph.inputs), [*prepared.decoder.caches]
        else:
            sizes = SymbolicShapes(input_sizes(graph, prepared.ranges, prepared.inputs))

        def is_pinned(node: Node) -> bool:
            is_wide_layer = node.op in MATRIX_OPS and node.annotations.get(WIDTH) == WIDE
            return is_wide_layer or self.casting.cannot_hold(node, overrides) or is_kept(node)

        return TuningContext(sizes, prepared.operators, is_pinned, caches, self.observed.magnitudes)


def _scheme(
    quantized: NumberFormat | None, model: Graph, options: Options, limits: Limits, rules: Rules
) -> Scheme | None:
    """None if no 8-bit precision is asked, or the model is quantized already."""
    nodes = walk(model.nodes)
    if not quantized or any(node.op in QUANTIZERS or rounds_activations(node) for node in nodes):
        return None
    dtype = FP8 if quantized is NumberFormat.FP8 else "int8"
    if dtype not in limits.dtypes:
        raise OptionError(f"This backend has no {quantized}.")
    weight_only = options.weight_only or quantized is NumberFormat.INT4
    return Scheme(
        dtype,
        weight_only=weight_only,
        has_unsigned=rules.has_unsigned,
        weight_bits=8 if weight_only else rules.weight_bits,
        has_negative_scales=rules.takes_negative_scales,
    )
