"""Adds to a draft's manifest what the report shows."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

from trtsub.analysis.work import Typical, flops, is_matrix_work, iterations
from trtsub.backend_rules import Rules
from trtsub.bundle import manifest as stored
from trtsub.checks.compare.metrics import BuiltInMetric
from trtsub.checks.compare.tolerances import default_tolerances
from trtsub.compiler.candidate import Candidate
from trtsub.compiler.emit.drafting import segment_names
from trtsub.compiler.emit.kernels import attention_nodes, in_the_models_names
from trtsub.compiler.judges.accuracy import tolerances_for
from trtsub.compiler.options import Options
from trtsub.compiler.prepared import Prepared
from trtsub.decoder.detect import find_caches
from trtsub.decoder.kv_cache import why_not_in_place
from trtsub.errors import listing
from trtsub.ir.index import Node, walk
from trtsub.ir.patterns import unmatched_globs, unmatched_ops
from trtsub.ir.weights import byte_count
from trtsub.partition.segments import Segment
from trtsub.partition.units import Mark
from trtsub.passes.tuning.attention import attentions
from trtsub.precision.fp32_form import kept_by_options
from trtsub.precision.shares import is_exact, precisions
from trtsub.shapes.ranges.derive import Ranges


def describe(manifest: stored.Manifest, candidate: Candidate, rules: Rules) -> stored.Manifest:
    """Adds the report's facts to a manifest that has the accuracy and the warnings already."""
    prepared, options = candidate.prepared, candidate.options
    model, raised = prepared.model, manifest.accuracy.raised if manifest.accuracy else []
    describer = _Describer(candidate, rules, [*raised, *candidate.lowering.fp32.sensitive])
    described = manifest.program.with_changes(describer.segment)
    nodes = [node for segment in described.walk() for node in segment.nodes]
    found = {(node.op, node.precision) for node in nodes}
    found |= {(name, None) for node in nodes for name in node.converters}
    advice = [
        each for each in rules.advice if any((op, each.precision) in found for op in each.ops)
    ]
    used = (each for segment in candidate.built for each in segment.converters)
    substituted = sorted(prepared.replaced)
    allowed = tolerances_for(prepared, options, manifest.tolerance)
    changes = {
        "program": described,
        "metadata": stored.Metadata(
            producer_name=model.producer_name,
            graph_name=model.graph.name,
            graph_description=model.graph.doc_string,
            domain=model.domain,
            description=model.doc_string,
            version=model.model_version,
            custom_metadata_map={entry.key: entry.value for entry in model.metadata_props},
        ),
        "inexact": {type(each).__name__: each.inexact for each in used if each.inexact},
        "substituted": substituted,
        # With the guard turned off, `verify` still holds the bundle to the usual tolerance.
        "metric_tolerance" if options.metric else "tolerance": allowed.usual
        if allowed.are_off or allowed.unjudged
        else allowed.rest,
        "is_judged_by_logits": bool(allowed.unjudged) or (allowed.are_off and not options.metric),
        "output_tolerances": allowed.named,
        "metric": options.metric.name if isinstance(options.metric, BuiltInMetric) else None,
        "mantissa_bits": (
            default_tolerances(allowed.usual) if allowed.are_off else allowed
        ).mantissa_bits,
        "warnings": [
            *prepared.warnings,
            *prepared.ranges.warnings,
            *manifest.warnings,
            *(each.text for each in advice if not each.is_alert),
            *[
                f"ONNX Runtime cannot run {listing(substituted)} on every CPU as the model has it, "
                "so the CPU and verify use its converter's form too."
            ]
            * bool(substituted),
            *_unmatched(prepared, options),
            *_about_the_cache(candidate),
        ],
        "alerts": [
            *manifest.alerts,
            *rules.lacking.values(),
            *(each.text for each in advice if each.is_alert),
        ],
    }
    return manifest.model_copy(update=changes)


class _Describer:
    def __init__(self, candidate: Candidate, rules: Rules, raised: Sequence[str]) -> None:
        self._rules = rules
        self._candidate, self._prepared, program = candidate, candidate.prepared, candidate.program
        self._segments = {name: segment for segment, name in segment_names(program).items()}
        self._split_causes = {split.node: split.cause for split in program.splits}
        # A node that is repeated is listed once: where it is placed, or else first repeated.
        self._home = {n: s for s in reversed(self._segments.values()) for n in s.nodes}
        self._home |= {unit.node: s for s in self._segments.values() for unit in s.units}
        later = list(candidate.prepared.ranges.profiles.items())[1:]
        self._later_profiles = [Ranges({name: each}).typical for name, each in later]
        self._precisions: dict[str, str] = {}
        self._kept_wide = set(raised)
        for segment in candidate.built:
            self._kept_wide.update(kept_by_options(segment, candidate.options))
            self._precisions = precisions(candidate.graph(segment)) | self._precisions

    def segment(self, entry: stored.SegmentEntry) -> dict[str, Any]:
        segment = self._segments[entry.name]
        marks = {node: unit.mark for unit in segment.members for node in unit.mark.claimed}
        marks |= {unit.node: unit.mark for unit in segment.members}
        at_home = (node for node in segment.nodes if self._home[node] is segment)
        nodes = [each for node in at_home for each in self._nodes(node, marks[node], segment)]
        if entry.engine is None:
            return {"nodes": nodes}
        built, own = (
            self._candidate.built[segment],
            dict.fromkeys(n.name for n in walk(segment.nodes)),
        )
        splits = (self._split_causes.get(unit.node.name) for unit in segment.units)
        attention = [
            next(name for name in node.origins if name in own)
            for node in attention_nodes(self._candidate.graph(segment))
        ]
        engine: dict[str, Any] = {
            "split_cause": next(filter(None, splits), None),
            "attention": attention,
            "attention_obstacles": self._obstacles(segment, attention),
            "is_exact": is_exact(segment, self._candidate.graph(segment)),
        }
        if (cache := entry.engine.cache) and built.plan:
            weights = sum(map(byte_count, built.source.model.graph.initializer))
            sizes = {"plan_bytes": built.plan.stat().st_size, "weight_bytes": weights}
            engine["cache"] = cache.model_copy(update=sizes)
        return {
            "nodes": nodes,
            "engine": entry.engine.model_copy(update=engine),
            "kernels": in_the_models_names(built.kernels, built.source.model, list(own)),
        }

    def _obstacles(self, segment: Segment, names: Collection[str]) -> dict[str, str]:
        why_unfused, graph, found = self._rules.why_unfused, segment.converted, dict[str, str]()
        for each in attentions(graph):
            why = why_unfused(each, graph, self._prepared.ranges.typical) if why_unfused else ""
            if not why and any(self._precisions.get(e.name) == "fp32" for e in each.products):
                why = "Its products stay in fp32, for accuracy or by an option."
            found |= {name: why for name in each.softmax.origins if why and name in names}
        return found

    def _nodes(self, node: Node, mark: Mark, segment: Segment) -> list[stored.NodeEntry]:
        """The node, and those in its bodies unless they have segments of their own."""
        refusal, converters = mark.refusal, (type(each).__name__ for each in mark.converters)
        inside = f"it is in the body of a {node.op} that is on the CPU"
        return [
            stored.NodeEntry(
                name=each.name,
                op=each.op,
                reason=(str(refusal) if each is node else inside) if refusal else None,
                reason_kind=(refusal.kind if each is node else "neighbour") if refusal else None,
                flops=self._flops(each, self._prepared.ranges.typical),
                later_flops=[self._flops(each, at) for at in self._later_profiles],
                converters=list(dict.fromkeys(converters)) if each is node else [],
                precision=self._precision(each, mark),
                kept_wide=each.name in self._kept_wide,
            )
            for each in ([node] if segment.bodies else walk([node]))
        ]

    def _flops(self, node: Node, typical: Typical) -> int:
        repeats = math.prod(
            iterations(each, typical) for each in self._enclosing.get(node.name, ())
        )
        return 0 if node.bodies else repeats * flops(node, typical)

    @cached_property
    def _enclosing(self) -> dict[str, list[Node]]:
        """For each node in a body, by name: the nodes that it is inside of."""
        found = defaultdict(list)
        for outer in walk(self._prepared.graph.nodes):
            for inner in walk(node for body in outer.bodies.values() for node in body.nodes):
                found[inner.name].append(outer)
        return found

    def _precision(self, node: Node, mark: Mark) -> str | None:
        if not is_matrix_work(node, self._prepared.ranges.typical):
            return None
        return "cpu" if mark.refusal else self._precisions.get(node.name)


def _about_the_cache(candidate: Candidate) -> list[str]:
    prepared, engines = candidate.prepared, candidate.program.engines
    if prepared.decoder is None:
        advice = (
            "The model is a decoder, and each step copies its whole cache. Give --context N "
            "instead of its ranges, so that an engine can extend the cache in place."
        )
        return [advice] if find_caches(prepared.graph) else []
    causes = [why_not_in_place(each, prepared.decoder, prepared.graph) for each in engines]
    own = (why for each, why in zip(engines, causes, strict=True) if not candidate.may_go(each))
    why = next(own, "the layers that extend it are on the CPU")
    return [f"Each step copies the whole cache, since {why}."] if why else []


def _unmatched(prepared: Prepared, options: Options) -> list[str]:
    nodes = list(walk(prepared.graph.nodes))
    names = [node.name for node in nodes]
    return [
        *unmatched_ops("cpu_ops", options.cpu_ops, nodes),
        *unmatched_globs("cpu_nodes", options.cpu_nodes, names),
        *unmatched_globs("fp32_nodes", options.fp32_nodes, names),
        *unmatched_globs("fp32_tensors", options.fp32_tensors, list(prepared.graph.tensors)),
        *unmatched_globs("skip_quant", options.skip_quant, names),
    ]
