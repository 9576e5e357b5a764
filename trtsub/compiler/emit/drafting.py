"""Turns a program into a draft: a bundle that is not written yet, which a session can open."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx

from trtsub.backends.protocol import Identity
from trtsub.bundle import manifest as stored
from trtsub.bundle.draft import Draft
from trtsub.compiler.build.builder import Built
from trtsub.compiler.emit.exact_outputs import copy_shared_outputs
from trtsub.compiler.options import Options
from trtsub.compiler.prepared import Prepared
from trtsub.ir.cutting import cut
from trtsub.ir.index import Graph, Node, walk
from trtsub.ir.op_facts import rounds_activations
from trtsub.ir.tensors import Tensor
from trtsub.options.precision import Precision
from trtsub.partition.segments import Program, Segment
from trtsub.precision.half.widening import is_mostly
from trtsub.shapes.ranges.derive import ProfileRanges, spanning

# What runs in a segment's place: its engine, or another graph on the CPU. Otherwise, its own nodes.
Forms = Mapping[Segment, Built | Graph]

_LONGEST_SHAPE = 8
# ONNX Runtime 1.32 has no kernel for these ops, and expands each into its definition, which may
# need the ranks of its inputs. Asking it for its list of kernels crashes the GPU wheel.
_EXPANDED = frozenset(
    """CausalConvWithState CenterCropPad GeGLU GroupedMatMul GroupNormalization LinearAttention
    LogCumSumExp NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss SwiGLU""".split()  # noqa: SIM905
)


def segment_names(program: Program) -> dict[Segment, str]:
    counts: Counter[str] = Counter()
    names = {}
    for segment in program.walk():
        kind = "engine" if segment.is_engine else "cpu"
        names[segment] = f"{kind}_{counts[kind]}"
        counts[kind] += 1
    return names


class Drafter:
    def __init__(self, prepared: Prepared, options: Options, identity: Identity) -> None:
        self._prepared, self._options, self._identity = prepared, options, identity
        # The user's model, unless ONNX Runtime can run it only through converters.
        reference = cut(prepared.graph) if prepared.replaced else prepared.model
        self._reference = reference.SerializeToString()

    def draft(self, program: Program, forms: Forms) -> Draft:
        """All that it takes to run the program. What the report needs is left out."""
        prepared, options, identity = self._prepared, self._options, self._identity
        names = segment_names(program)
        files: dict[str, bytes | Path] = {stored.REFERENCE_FILE: self._reference}

        def entry_of(part: Program) -> stored.ProgramEntry:
            segments = [segment_entry(each) for each in part.segments]
            return stored.ProgramEntry(
                inputs=list(part.inputs), outputs=list(part.outputs), segments=segments
            )

        def segment_entry(segment: Segment) -> stored.SegmentEntry:
            name, form = names[segment], forms.get(segment)
            own: dict[str, Any] = {"source": f"{name}.onnx"}
            model = cut(form) if isinstance(form, Graph) else self._original(segment)
            if isinstance(form, Built):
                own |= {"plan": f"{name}.plan", "original": f"{name}.original.onnx"}
                files[own["original"]] = model.SerializeToString()
                if form.plan:
                    files[own["plan"]] = form.plan
                for role, each in ("host", form.source.host), ("whole", form.source.whole):
                    if each is not None:
                        own[role] = f"{name}.{role}.onnx"
                        files[own[role]] = each.SerializeToString()
                model, own["engine"] = form.source.model, form.entry
            files[own["source"]] = model.SerializeToString()
            reads = {*(n for node in segment.nodes for n in node.reads), *segment.outputs}
            return stored.SegmentEntry(
                name=name,
                kind="engine" if isinstance(form, Built) else "cpu",
                inputs=list(segment.inputs),
                outputs=list(form.outputs if isinstance(form, Graph) else segment.outputs),
                nodes=[],
                defaults=sorted(reads & segment.graph.defaults),
                control_flow=_control_flow(segment.units[0].node) if segment.bodies else None,
                bodies={key: entry_of(body) for key, body in segment.bodies.items()},
                **own,
            )

        crossing = dict.fromkeys(n for each in names for n in (*each.inputs, *each.outputs))
        crossing |= dict.fromkeys((*program.inputs, *program.outputs))
        given = {name: _given(each) for name, each in prepared.ranges.profiles.items()}
        tolerance = usual_tolerance(program, options)
        manifest = stored.Manifest(
            trtsub_format=stored.FORMAT,
            build=build_entry(identity, options),
            inputs=prepared.inputs,
            outputs=prepared.outputs,
            defaults=prepared.defaults,
            program=entry_of(program),
            tensors={name: self._tensor(name) for name in crossing},
            ranges=_spanned(given.values()),
            profiles={name: each for name, each in given.items() if name},
            decoder=prepared.decoder.entry if prepared.decoder else None,
            tolerance=tolerance,
            usual_tolerance=tolerance,
        )
        return Draft(manifest, prepared.graph.weights.folder, files)

    def _original(self, segment: Segment) -> onnx.ModelProto:
        prepared = self._prepared
        part = prepared.graph.part(segment.nodes, segment.inputs, segment.outputs)
        is_lenient = not prepared.lenient.isdisjoint(segment.nodes)
        needs_ranks = any(node.qualified_op in _EXPANDED for node in walk(segment.nodes))

        def declared(name: str) -> Tensor:
            """A shape at a cut is only inferred. Were it wrong, every request would be refused."""
            tensor = part.tensor(name)
            # ONNX Runtime takes a list of sizes for empty, unless it knows the length.
            is_short = tensor.rank == 1 and (tensor.shape or (0,))[0] in range(_LONGEST_SHAPE + 1)
            is_kept = (is_short and tensor.dtype == "int64") or name in prepared.graph.inputs
            if is_kept and not is_lenient:
                return tensor
            rank = prepared.ranked.tensor(name).rank if needs_ranks and not is_lenient else None
            return replace(tensor, shape=None if rank is None else (None,) * rank)

        model = cut(part, {name: declared(name) for name in part.inputs})
        copy_shared_outputs(model.graph, part.names)
        return model

    def _tensor(self, name: str) -> stored.TensorEntry:
        typical = self._prepared.ranges.typical(name)
        return stored.TensorEntry(
            dtype=self._prepared.graph.tensor(name).dtype,
            bytes=typical.nbytes if typical.sized else None,
            shape=self._prepared.ranges.shape(name),
        )


def usual_tolerance(program: Program, options: Options) -> float:
    # A last bit that differs moves a quantized value by a whole step.
    quantized = any(rounds_activations(n) for each in program.engines for n in walk(each.nodes))
    # Its inputs and outputs stay in fp16, and ONNX Runtime rounds to that, whatever was asked.
    is_half = any(is_mostly("float16", each.converted) for each in program.engines)
    return max(
        options.precision.tolerance,
        Precision.INT8.tolerance * quantized,
        Precision.FP16.tolerance * is_half,
    )


def build_entry(identity: Identity, options: Options) -> stored.BuildEntry:
    return stored.BuildEntry(
        backend=identity.backend,
        version=identity.version,
        target=list(identity.target),
        precision=options.precision,
        workspace=options.workspace,
        optimization_level=options.optimization_level,
    )


def _given(ranges: ProfileRanges) -> list[stored.GivenRange]:
    return [
        stored.GivenRange(
            name=name,
            kind=kind,  # type: ignore[arg-type]
            points=each.points,  # type: ignore[arg-type]
            source=each.source,
            formulas={axis: how.formula.text for axis, how in each.derived.items()},
        )
        for kind, given in (("shape", ranges.given_shapes), ("values", ranges.given_values))
        for name, each in given.items()
    ]


def _spanned(profiles: Iterable[list[stored.GivenRange]]) -> list[stored.GivenRange]:
    found: dict[tuple[str, str], stored.GivenRange] = {}
    for each in (each for ranges in profiles for each in ranges):
        first = found.setdefault((each.name, each.kind), each)
        if first != each and (points := spanning([first.points, each.points])):
            changes = {"points": list(map(list, points)), "source": "profiles", "formulas": {}}
            found[each.name, each.kind] = first.model_copy(update=changes)
    return list(found.values())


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
