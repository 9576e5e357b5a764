"""Measures how far a candidate's outputs are from the original model's, as `verify` would."""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import cached_property, partial

from trtsub.bundle.manifest import Accuracy, TradeOff
from trtsub.checks.compare.comparison import measured
from trtsub.checks.compare.output_errors import (
    FellBack,
    OutputError,
    answers_of,
    output_errors,
    worst_accuracy,
)
from trtsub.checks.compare.sessions import Answers
from trtsub.checks.compare.tolerances import (
    UNBOUNDED,
    Tolerances,
    default_tolerances,
    tolerances_by_logits,
)
from trtsub.checks.reference.answers import Trace
from trtsub.checks.reference.recorder import Traces
from trtsub.compiler.build.builder import Built
from trtsub.compiler.candidate import Candidate
from trtsub.compiler.emit.drafting import Forms, usual_tolerance
from trtsub.compiler.emit.kernels import in_the_models_names
from trtsub.compiler.judges.raise_costs import RaiseCosts
from trtsub.compiler.options import Options
from trtsub.compiler.prepared import Prepared
from trtsub.ir.index import Graph, walk
from trtsub.options.precision import Precision
from trtsub.partition.segments import Segment
from trtsub.passes.runtime_guards.overflow_watch import overflow_watch
from trtsub.precision.half.rounding import with_explicit_rounding
from trtsub.precision.overrides import Overrides

# Gives another graph for each engine, such as one with some layers raised.
GraphMaker = Callable[[Segment], Graph]


def tolerances_for(prepared: Prepared, options: Options, usual: float) -> Tolerances:
    by_logits = tolerances_by_logits(usual, prepared.decoder.entry if prepared.decoder else None)
    if by_logits and options.tolerance is None and options.metric is None:
        return by_logits
    defaults = default_tolerances(usual).with_metric(options.metric, prepared.outputs)
    return defaults.with_globs(options.tolerance or {}, prepared.graph.outputs)


class AccuracyEvaluator:
    """Where the engines cannot run, it simulates them. Requests go by their numbers."""

    def __init__(self, candidate: Candidate, aim: float = 1) -> None:
        """`aim` is the share of the tolerance that the caller wants the errors to stay below."""
        self._candidate, self._builder = candidate, candidate.builder
        self._program = program = candidate.program
        usual = usual_tolerance(program, candidate.options)
        self._allowed = replace(
            tolerances_for(candidate.prepared, candidate.options, usual), aim=aim
        )
        self._cuts = tuple((tuple(n.name for n in s.nodes), s.is_engine) for s in program.walk())

    @property
    def is_on(self) -> bool:
        """Whenever the numbers can change. Without samples, `explain` has no weights to run."""
        engines = self._program.engines
        is_inexact = any(each.inexact for segment in engines for each in segment.converters)
        can_change = engines and (self._allowed.usual > Precision.FP32.tolerance or is_inexact)
        options = self._candidate.options
        return bool(
            (can_change or options.tolerance is not None or options.metric)
            and (self._builder.makes_plans or self._candidate.prepared.samples)
            and not self._allowed.are_off
        )

    @property
    def is_by_logits(self) -> bool:
        """Then the model's own text stands in for samples."""
        return bool(self._allowed.unjudged)

    def errors(self) -> list[list[OutputError]]:
        """For each request: those of the model's outputs and of each segment's, as they stand."""
        candidate = self._candidate

        def measure() -> list[list[OutputError]]:
            forms = (
                candidate.built if self._builder.runs_plans else self._simulated(candidate.graph)
            )
            return self._compare(forms, range(len(self._traces.files)))

        keys = (each.key for each in candidate.built.values())
        return self._builder.once(("accuracy", self._allowed.aim, self._cuts, *keys), measure)

    def errors_with(
        self, graph_of: GraphMaker, requests: Collection[int]
    ) -> list[list[OutputError]]:
        """As `errors`, with other graphs in the engines. One that does not build is simulated."""
        engines = self._program.engines if self._builder.runs_plans else ()
        sources = {e: self._candidate.passes.source(e, partial(graph_of, e)) for e in engines}
        with self._builder.trial_plans(sources) as plans:
            forms: Forms = {
                segment: built
                if isinstance(built := plans.get(segment), Built)
                else with_explicit_rounding(graph_of(segment), self._fused)
                for segment in self._program.engines
            }
            return self._compare(forms, requests)

    def rough_errors_with(self, graph_of: GraphMaker, requests: Collection[int]) -> list[float]:
        """On a simulation, and with nothing excused. That is enough to rank layers by."""
        # With an aim of 0, a small error is held to the same limits as a large one.
        allowed, found = replace(self._allowed, aim=0), []
        for _, answers, trace in self._answers(self._simulated(graph_of), requests):
            if allowed.metric:
                found.append(allowed.by_metric(answers.whole, trace.whole.expected) / allowed.rest)
                continue
            pairs = [
                (got, case)
                for name, cases in trace.segments.items()
                for (_, got), case in zip(answers.segments[name], cases, strict=True)
            ]
            errors = (
                measured(name, value, case, allowed).multiple_of(allowed.of(name))
                for got, case in pairs or [(answers.whole, trace.whole)]
                for name, value in got.items()
            )
            found.append(math.hypot(*errors))
        return found

    def accuracy(self) -> Accuracy | None:
        """What the report shows. None if the guard is off, or nothing could be compared."""
        candidate, errors = self._candidate, self.errors() if self.is_on else []
        if not (worst := worst_accuracy(errors, self._allowed, self._program.outputs)):
            return None
        decisions, kernels = candidate.decisions, [e.kernels for e in candidate.built.values()]
        nodes = (node.name for each in self._program.engines for node in walk(each.converted.nodes))
        trade_off = self.trade_off(decisions, errors) if decisions.widened else None
        facts = {
            "made_up": not candidate.prepared.samples,
            "checked_by": "engines" if self._builder.runs_plans else "simulation",
            "raised": list(filter(decisions.widened.__contains__, nodes)),
            "has_fp32_sums": decisions.has_fp32_sums,
            "price": trade_off and candidate.search_log.price(trade_off, kernels),
        }
        return worst.model_copy(update=facts)

    def trade_off(self, overrides: Overrides, errors: list[list[OutputError]]) -> TradeOff:
        """What those overrides cost, beside the errors that were measured with them."""
        found = [error for each in errors for error in each if error.is_conclusive]
        deciding = max(found, key=lambda each: each.multiple, default=None)
        # A metric's error and a tensor's have different units.
        alike = (e.found.error for e in found if deciding and e.by_metric == deciding.by_metric)
        precision = self._candidate.options.precision
        bits, floats = precision.formats[0].bits, precision.floats.bits
        unquantized = overrides.unquantized - overrides.raised
        extra = (
            self.costs.of_raising(overrides.raised, bits, 32)
            + self.costs.of_raising(unquantized, bits, floats)
            + self.costs.of_raising(overrides.in_8_bits - unquantized - overrides.raised, bits, 8)
        )
        return TradeOff(
            raised=len(overrides.widened),
            error=min(max(alike, default=0), UNBOUNDED),
            whole_error=deciding.found.whole_error or None if deciding else None,
            output=deciding.output if deciding and not deciding.by_metric else None,
            extra_bytes=round(extra.bytes),
            extra_time=extra.seconds / (self.costs.of_all_layers(bits).seconds or 1),
        )

    @cached_property
    def costs(self) -> RaiseCosts:
        return RaiseCosts(self._program.engines, self._candidate.prepared.ranges.typical)

    def alerts(self) -> Iterator[str]:
        if self.is_on and not self.accuracy():
            why = self._traces.problem or "No output can be compared."
            yield f"The accuracy is not checked. {why}"
        errors = self.errors() if self.is_on else []
        if errors and all(any(isinstance(e.found, FellBack) for e in each) for each in errors):
            yield (
                "Each request that was tried went to the fallback, since the model makes a NaN or "
                "an infinity that cannot be told from an overflow of fp16. Use bf16, or keep the "
                "nodes up to it in fp32."
            )

    @cached_property
    def _traces(self) -> Traces:
        original = self._candidate.drafter.draft(self._program, {})
        return self._candidate.recorder.traces(self._cuts, original, self.is_by_logits)

    def _simulated(self, graph_of: GraphMaker) -> Forms:
        engines = self._program.engines
        return {each: with_explicit_rounding(graph_of(each), self._fused) for each in engines}

    @cached_property
    def _watched(self) -> set[str]:
        """The engines' outputs in which a NaN or an infinity counts as an overflow."""
        found = set[str]()
        for graph in map(self._candidate.graph, self._program.engines):
            tensors = overflow_watch(graph).tensors
            for name in graph.outputs:
                cast = graph.producer(name, "Cast")
                found.update([name] if {name, cast and cast.inputs[0]} & tensors else ())
        return found

    @cached_property
    def _fused(self) -> set[str]:
        """The model's nodes that are in fused attention, in the engines as they stand."""
        found = set[str]()
        for segment, built in self._candidate.built.items():
            names = [node.name for node in walk(segment.nodes)]
            if kernels := in_the_models_names(built.kernels, built.source.model, names):
                found |= kernels.in_fused_attention
        return found

    def _compare(self, forms: Forms, requests: Collection[int]) -> list[list[OutputError]]:
        found = {number: list[OutputError]() for number in requests}
        for number, answers, trace in self._answers(forms, requests):
            found[number] += output_errors(answers, trace, self._allowed, self._watched)
        return list(found.values())

    def _answers(
        self, forms: Forms, requests: Collection[int]
    ) -> Iterator[tuple[int, Answers, Trace]]:
        draft, cpu = (
            self._candidate.drafter.draft(self._program, forms),
            self._candidate.prepared.cpu,
        )
        return answers_of(draft, self._traces, requests, self._builder.worker, cpu)
