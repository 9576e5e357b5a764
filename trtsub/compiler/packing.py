"""Writes the ONNX files and plans of a bundle."""

import onnx

from trtsub.bundle.manifest import REFERENCE_FILE
from trtsub.compiler.describing import segment_names
from trtsub.compiler.planning import Plan
from trtsub.compiler.preparing import Prepared
from trtsub.cpu import complaint
from trtsub.errors import ModelError
from trtsub.graph.cutting import cut
from trtsub.graph.index import walk
from trtsub.graph.weights import DRAFTS_FILE, is_draft
from trtsub.partition.segments import Segment


def original_model(prepared: Prepared, segment: Segment) -> onnx.ModelProto:
    return cut(prepared.graph.part(segment.nodes, segment.inputs, segment.outputs))


def reference_model(prepared: Prepared) -> onnx.ModelProto:
    """The user's model, unless ONNX Runtime can run it only through converters."""
    needs_converters = any(node.substitute for node in walk(prepared.graph.nodes))
    return cut(prepared.graph) if needs_converters else prepared.model


def check_cpu_segments(prepared: Prepared, plan: Plan) -> None:
    for segment in plan.program.walk():
        if not segment.is_engine and not segment.bodies:
            model = original_model(prepared, segment).SerializeToString()
            try:
                prepared.cpu.open(model, prepared.graph.weights.folder)
            except Exception as error:
                raise ModelError(
                    f"Neither the backend nor ONNX Runtime can run a node: {complaint(error)}"
                ) from error


def pack(prepared: Prepared, plan: Plan) -> None:
    weights = prepared.graph.weights

    def save(model: onnx.ModelProto, file: str) -> None:
        for tensor in filter(is_draft, model.graph.initializer):
            tensor.CopyFrom(weights.store(tensor))
        (weights.folder / file).write_bytes(model.SerializeToString())

    save(reference_model(prepared), REFERENCE_FILE)
    for segment, name in segment_names(plan.program).items():
        engine = plan.engines.get(segment)
        save(original_model(prepared, segment), f"{name}{'.original' * bool(engine)}.onnx")
        if engine and engine.plan:
            save(engine.source.model, f"{name}.onnx")
            engine.plan.rename(weights.folder / f"{name}.plan")
    (weights.folder / DRAFTS_FILE).unlink(missing_ok=True)
