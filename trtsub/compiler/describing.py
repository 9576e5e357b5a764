"""Writes a plan down as a manifest, which is also what the report shows."""

from collections import Counter

from trtsub.backends.protocol import Identity
from trtsub.bundle import manifest as stored
from trtsub.checks.error import TOLERANCES
from trtsub.compiler.kernels import attention_nodes, in_the_models_names
from trtsub.compiler.lowering import kept_by_options
from trtsub.compiler.options import Options
from trtsub.compiler.planning import Plan
from trtsub.compiler.preparing import Prepared
from trtsub.graph.index import Node, walk
from trtsub.graph.op_facts import is_random, rounds_activations
from trtsub.graph.patterns import unmatched_globs, unmatched_ops
from trtsub.graph.tensors import Tensor
from trtsub.graph.work import MATRIX_OPS, flops
from trtsub.partition.segments import Program, Segment
from trtsub.partition.units import Mark
from trtsub.precision.shares import precisions


def segment_names(program: Program) -> dict[Segment, str]:
    counts: Counter[str] = Counter()
    names = {}
    for segment in program.walk():
        kind = "engine" if segment.is_engine else "cpu"
        names[segment] = f"{kind}_{counts[kind]}"
        counts[kind] += 1
    return names


def describe(
    prepared: Prepared, plan: Plan, options: Options, identity: Identity, with_files: bool
) -> stored.Manifest:
    model, ranges = prepared.model, prepared.ranges
    crossing = [n for each in plan.program.walk() for n in (*each.inputs, *each.outputs)]
    random = _random_tensors(prepared.graph.nodes)
    used = {c for s in plan.engines for unit in s.members for c in unit.mark.converters}
    inexact = {name: how for name, how in plan.inexact.items() if name in used}
    # A last bit that differs moves a quantized value by a whole step.
    quantized = any(rounds_activations(n) for each in plan.engines for n in walk(each.nodes))
    substituted = sorted({n.qualified_op for n in walk(prepared.graph.nodes) if n.substitute})
    unchecked = [
        f"ONNX Runtime lacks {op}, so the CPU and verify use its converter's form too."
        for op in substituted
    ]
    program = _Describer(prepared, plan, options, with_files).program(plan.program)
    found = {(node.op, node.precision) for segment in program.walk() for node in segment.nodes}
    advice = [a for a in plan.rules.advice if any((op, a.precision) in found for op in a.ops)]
    return stored.Manifest(
        trtsub_format=stored.FORMAT,
        build=stored.BuildEntry(
            backend=identity.backend,
            version=identity.version,
            target=list(identity.target),
            precision=options.precision,
            workspace=options.workspace,
            optimization_level=options.optimization_level,
        ),
        inputs=prepared.inputs,
        outputs=prepared.outputs,
        defaults=prepared.defaults,
        metadata=stored.Metadata(
            producer_name=model.producer_name,
            graph_name=model.graph.name,
            graph_description=model.graph.doc_string,
            domain=model.domain,
            description=model.doc_string,
            version=model.model_version,
            custom_metadata_map={entry.key: entry.value for entry in model.metadata_props},
        ),
        program=program,
        tensors={name: _tensor(prepared, name) for name in crossing},
        ranges=[
            stored.GivenRange(name=name, kind=kind, points=each.points, source=each.source)  # type: ignore[arg-type]
            for kind, given in (("shape", ranges.given_shapes), ("values", ranges.given_values))
            for name, each in given.items()
        ],
        random=[name for name in dict.fromkeys(crossing) if name in random],
        placement=plan.placement,  # type: ignore[arg-type]
        inexact=inexact,
        substituted=substituted,
        accuracy=plan.accuracy,
        tolerance=options.tolerance
        or max(TOLERANCES[options.precision], TOLERANCES["int8"] * quantized),
        warnings=[
            *ranges.warnings,
            *plan.warnings,
            *(each.text for each in advice if not each.is_alert),
            *unchecked,
            *_unmatched(prepared, options),
        ],
        alerts=[*plan.rules.lacking.values(), *(each.text for each in advice if each.is_alert)],
    )


class _Describer:
    def __init__(self, prepared: Prepared, plan: Plan, options: Options, with_files: bool) -> None:
        self._prepared, self._plan, self._with_files = prepared, plan, with_files
        self._names = segment_names(plan.program)
        # A node that is repeated is listed once: where it is placed, or else first repeated.
        self._home = {n: s for s in reversed(self._names) for n in s.nodes}
        self._precisions: dict[str, str] = {}
        self._kept_wide = set(plan.accuracy.raised if plan.accuracy else ())
        for segment, engine in plan.engines.items():
            self._kept_wide.update(kept_by_options(segment, options))
            self._precisions = precisions(engine.lowered) | self._precisions
        self._home |= {unit.node: s for s in self._names for unit in s.units}

    def program(self, program: Program) -> stored.ProgramEntry:
        return stored.ProgramEntry(
            inputs=list(program.inputs),
            outputs=list(program.outputs),
            segments=[self._segment(segment) for segment in program.segments],
        )

    def _segment(self, segment: Segment) -> stored.SegmentEntry:
        name, engine = self._names[segment], self._plan.engines.get(segment)
        files = {"source": f"{name}.onnx"}
        if engine:
            files |= {"plan": f"{name}.plan", "original": f"{name}.original.onnx"}
        marks = {node: unit.mark for unit in segment.members for node in unit.mark.claimed}
        marks |= {unit.node: unit.mark for unit in segment.members}
        reads = {*(n for node in segment.nodes for n in node.reads), *segment.outputs}
        splits = (self._plan.split_causes.get(unit.node.name) for unit in segment.units)
        own = dict.fromkeys(node.name for node in walk(segment.nodes))
        return stored.SegmentEntry(
            name=name,
            kind="engine" if engine else "cpu",
            inputs=list(segment.inputs),
            outputs=list(segment.outputs),
            nodes=[
                entry
                for node in segment.nodes
                if self._home[node] is segment
                for entry in self._nodes(node, marks[node], segment)
            ],
            defaults=sorted(reads & segment.graph.defaults),
            engine=stored.EngineEntry(
                shapes=engine.source.shapes,
                values={each: engine.source.values[each] for each in engine.outcome.shape_inputs},
                equal=engine.source.equal,
                split_cause=next(filter(None, splits), None),
                attention=[
                    next(name for name in node.origins if name in own)
                    for node in attention_nodes(engine.lowered)
                ],
            )
            if engine
            else None,
            kernels=in_the_models_names(engine.outcome.kernels, engine.source.model, list(own))
            if engine
            else None,
            control_flow=_control_flow(segment.units[0].node) if segment.bodies else None,
            bodies={key: self.program(body) for key, body in segment.bodies.items()},
            **(files if self._with_files else {}),
        )

    def _nodes(self, node: Node, mark: Mark, segment: Segment) -> list[stored.NodeEntry]:
        """The node, and those in its bodies unless they have segments of their own."""
        inside = mark.reason and f"it is in the body of a {node.op} that is on the CPU"
        return [
            stored.NodeEntry(
                name=each.name,
                op=each.op,
                reason=mark.reason if each is node else inside,
                flops=0 if each.bodies else flops(each, self._prepared.ranges.typical),
                converters=list(dict.fromkeys(mark.converters)) if each is node else [],
                precision=self._precision(each, mark),
                kept_wide=each.name in self._kept_wide,
            )
            for each in ([node] if segment.bodies else walk([node]))
        ]

    def _precision(self, node: Node, mark: Mark) -> str | None:
        if node.op not in MATRIX_OPS:
            return None
        return "cpu" if mark.reason else self._precisions.get(node.name)


def _control_flow(node: Node) -> stored.ControlFlow:
    attributes = dict(node.attrs)
    if node.op == "Loop":
        counters = node.bodies["body"].input_infos[:2]
        attributes["counter_ranks"] = [Tensor.of_type(info.type).rank or 0 for info in counters]
    return stored.ControlFlow(
        op=node.op,  # type: ignore[arg-type]
        inputs=list(node.inputs),
        outputs=list(node.outputs),
        attributes=attributes,
    )


def _tensor(prepared: Prepared, name: str) -> stored.TensorEntry:
    typical = prepared.ranges.typical(name)
    return stored.TensorEntry(
        dtype=prepared.graph.tensor(name).dtype,
        bytes=typical.nbytes if typical.sized else None,
        shape=prepared.ranges.shape(name),
    )


def _random_tensors(nodes: tuple[Node, ...]) -> set[str]:
    random: set[str] = set()
    for node in walk(nodes):
        if is_random(node) or not random.isdisjoint(node.reads):
            random.update(node.writes, *(body.inputs for body in node.bodies.values()))
    return random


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
