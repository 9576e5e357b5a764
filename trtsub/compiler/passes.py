"""The passes that make an engine's graph of a segment, in their order."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from trtsub.analysis.work import MATRIX_OPS
from trtsub.backend_rules import Rules
from trtsub.backends.failures import FailureKind
from trtsub.compiler.build.builder import Failure
from trtsub.compiler.build.engine_source import EngineSource, decoder_source, engine_source
from trtsub.compiler.lowering import Lowering
from trtsub.compiler.options import Options
from trtsub.compiler.prepared import Prepared
from trtsub.decoder.detect import cache_inputs
from trtsub.decoder.fuse_attention import attention_by_lengths, cached_attention
from trtsub.decoder.host_split import HostSplit, split_off_the_host
from trtsub.decoder.kv_cache import why_not_in_place, with_new_rows_for_outputs
from trtsub.ir.cached_attention import cached_attentions
from trtsub.ir.index import Graph, Node, Width
from trtsub.ir.opsets import OpsetError
from trtsub.options.precision import Precision
from trtsub.partition.segments import Program, Segment
from trtsub.passes.runtime_guards.guards import Guards, RuntimeGuards
from trtsub.passes.runtime_guards.index_checks import Lookups, ModelIndices
from trtsub.passes.runtime_guards.overflow_watch import Watch, overflow_watch
from trtsub.passes.tuning.editor import Tuning, TuningContext, TuningError, tuned
from trtsub.precision.half.streams import safe_residual_streams
from trtsub.precision.overrides import Overrides
from trtsub.shapes.ranges.engine_inputs import NoRange, input_sizes
from trtsub.shapes.symbolic.shapes import SymbolicShapes


@dataclass(frozen=True)
class _Engine:
    """An engine's graph on its way through the passes, and what they have found out so far."""

    graph: Graph
    segment: Segment
    overrides: Overrides = field(default_factory=Overrides)
    watch: Watch = field(default_factory=Watch)
    doubtful: Lookups = field(default_factory=dict)
    host_split: HostSplit | None = None
    guards: Guards = field(default_factory=Guards)


_Pass = Callable[[_Engine], _Engine]


class Passes:
    def __init__(
        self, prepared: Prepared, options: Options, rules: Rules, lowering: Lowering
    ) -> None:
        self._prepared, self._options, self._rules = prepared, options, rules
        self._lowering = lowering
        self._guards = RuntimeGuards(prepared.ranked, rules, cache_inputs(prepared.ranked))
        self._indices = ModelIndices(prepared.ranked)
        self._latest: dict[Segment, tuple[Overrides, Graph]] = {}

        # These decide what the engine computes. The judges try other choices for them.
        self._rewriting: list[_Pass] = [
            self._quantize,
            self._tune_before_casting,
            self._keep_raised_layers_from_tf32,
            self._cast_to_16_bits,
            self._tune_after_casting,
        ]
        # These fit any such graph to the runtime.
        self._finishing: list[_Pass] = [
            self._choose_overflow_watch,
            self._find_doubtful_indices,
            self._keep_cache_in_place,
            self._add_runtime_guards,
        ]

    def apply(
        self, program: Program, overrides: Overrides
    ) -> dict[Segment, EngineSource | Failure]:
        """What the builder is to be given for each engine."""
        return {e: self.source(e, partial(self.graph, e, overrides)) for e in program.engines}

    def graph(self, segment: Segment, overrides: Overrides) -> Graph:
        """After the rewriting passes. The segment must be of a program that has been observed."""
        if any(unit.node.name in overrides.plain_engines for unit in segment.units):
            return segment.converted
        if segment not in self._latest or self._latest[segment][0] != overrides:
            engine = _run(self._rewriting, _Engine(segment.converted, segment, overrides))
            self._latest[segment] = overrides, engine.graph
        return self._latest[segment][1]

    def source(self, segment: Segment, make_graph: Callable[[], Graph]) -> EngineSource | Failure:
        """After the finishing passes. A graph that cannot be made fails as a refused one does."""
        try:
            engine = _run(self._finishing, _Engine(make_graph(), segment))
            if engine.host_split:
                return decoder_source(engine.graph, engine.guards, engine.host_split)
            return engine_source(engine.graph, engine.guards, self._prepared, self._options.check)
        except NoRange as error:
            return Failure(str(error), FailureKind.NO_RANGE)
        except (OpsetError, TuningError) as error:
            return Failure(str(error))

    def rewrites(self, segment: Segment, overrides: Overrides) -> list[Tuning]:
        """The tuning rewrites that the engine gets. A judge may undo each by its name."""
        return [*self._before_casting(segment, overrides), *self._after_casting(segment, overrides)]

    def _before_casting(self, segment: Segment, overrides: Overrides) -> list[Tuning]:
        decoder, own = self._prepared.decoder, self._rules.own_attention
        wanted: list[Tuning] = []
        if decoder and not why_not_in_place(segment, decoder, self._prepared.graph):
            wanted += [cached_attention]
            wanted += [attention_by_lengths] if own and own.takes_lengths else []
        wanted += [safe_residual_streams] if self._lowering.is_to_fp16 else []
        return _not_undone([*wanted, *self._rules.rewrites], segment, overrides)

    def _after_casting(self, segment: Segment, overrides: Overrides) -> list[Tuning]:
        rules = self._rules
        sums = [rules.fp32_sums] if rules.fp32_sums and overrides.has_fp32_sums else []
        wanted = [*rules.rewrites_after_casting, *sums] if self._lowering.casting.dtype else []
        return _not_undone(wanted, segment, overrides)

    def _quantize(self, engine: _Engine) -> _Engine:
        if self._lowering.stays_as_exported(engine.segment, engine.overrides):
            return engine
        graph = self._lowering.quantizing.apply(engine.segment, engine.overrides)
        return replace(engine, graph=graph)

    def _tune_before_casting(self, engine: _Engine) -> _Engine:
        return self._tuned(engine, self._before_casting(engine.segment, engine.overrides))

    def _keep_raised_layers_from_tf32(self, engine: _Engine) -> _Engine:
        if not (self._options.precision is Precision.TF32 and engine.overrides.raised):
            return engine
        nodes = (n.without_tf32() if n.op in MATRIX_OPS else n for n in engine.graph.nodes)
        return replace(engine, graph=replace(engine.graph, nodes=tuple(nodes)))

    def _cast_to_16_bits(self, engine: _Engine) -> _Engine:
        if self._lowering.stays_as_exported(engine.segment, engine.overrides):
            return engine
        graph = self._lowering.casting.apply(engine.graph, engine.segment, engine.overrides)
        return replace(engine, graph=graph)

    def _tune_after_casting(self, engine: _Engine) -> _Engine:
        return self._tuned(engine, self._after_casting(engine.segment, engine.overrides))

    def _choose_overflow_watch(self, engine: _Engine) -> _Engine:
        graph, decoder = engine.graph, self._prepared.decoder
        if decoder and cached_attentions(graph):
            graph = with_new_rows_for_outputs(graph, decoder)
        return replace(engine, watch=overflow_watch(graph))

    def _find_doubtful_indices(self, engine: _Engine) -> _Engine:
        segment, decoder = engine.segment, self._prepared.decoder
        if decoder and cached_attentions(engine.graph):
            sizes = decoder.shapes_from(engine.graph.inputs)
        else:
            sizes = self._sizes_in_range(engine.graph)
        original = segment.graph.part(segment.nodes, segment.inputs, segment.outputs)
        return replace(engine, doubtful=self._indices.doubtful(original, sizes))

    def _keep_cache_in_place(self, engine: _Engine) -> _Engine:
        decoder = self._prepared.decoder
        if not (decoder and cached_attentions(engine.graph)):
            return engine
        indices = dict.fromkeys(e.indices for e in engine.doubtful if not e.may_be_negative)
        split = split_off_the_host(engine.graph, decoder, self._rules, self._prepared.cpu, indices)
        return replace(engine, graph=split.engine, host_split=split)

    def _add_runtime_guards(self, engine: _Engine) -> _Engine:
        split = engine.host_split
        from_the_host = split.host.outputs if split else ()
        sizes = SymbolicShapes(split.sizes) if split else self._sizes_in_range(engine.graph)
        indices = self._indices.checks_for(engine.graph, engine.doubtful, sizes)
        graph, guards = self._guards.added_to(
            engine.graph, sizes, indices, engine.watch, from_the_host
        )
        return replace(engine, graph=graph, guards=guards)

    def _sizes_in_range(self, graph: Graph) -> SymbolicShapes:
        return SymbolicShapes(input_sizes(graph, self._prepared.ranges, self._prepared.inputs))

    def _tuned(self, engine: _Engine, rewrites: Sequence[Tuning]) -> _Engine:
        if not rewrites:
            return engine
        prepared, lowering, graph = self._prepared, self._lowering, engine.graph
        if prepared.decoder and cached_attention in rewrites:
            # The runtime lets a request into such an engine only if its lengths agree.
            sizes = prepared.decoder.shapes_from(graph.inputs)
            caches = {each.extended: each.past for each in prepared.decoder.caches}
        else:
            sizes, caches = self._sizes_in_range(graph), {}
        is_kept = lowering.fp32.keeps(engine.segment, engine.overrides)

        def is_pinned(node: Node) -> bool:
            is_wide_layer = node.op in MATRIX_OPS and node.width is Width.WIDE
            cannot_hold = lowering.casting.cannot_hold(node, engine.overrides)
            return is_wide_layer or cannot_hold or is_kept(node)

        magnitudes = lowering.casting.magnitudes
        context = TuningContext(sizes, prepared.operators, is_pinned, caches, magnitudes)
        return replace(engine, graph=tuned(graph, rewrites, context))


def _run(passes: Sequence[_Pass], engine: _Engine) -> _Engine:
    for each in passes:
        engine = each(engine)
    return engine


def _not_undone(rewrites: list[Tuning], segment: Segment, overrides: Overrides) -> list[Tuning]:
    names = {unit.node.name for unit in segment.units}
    undone = {rewrite for rewrite, node in overrides.undone if node in names}
    return [each for each in rewrites if each.__name__ not in undone]
