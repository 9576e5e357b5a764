"""Writes the ONNX files and plans of a bundle."""

from dataclasses import replace

import onnx

from trtsub.bundle.manifest import REFERENCE_FILE
from trtsub.compiler.describing import segment_names
from trtsub.compiler.planning import Plan
from trtsub.compiler.preparing import Prepared, original_model
from trtsub.cpu import complaint
from trtsub.errors import ModelError
from trtsub.graph.cutting import cut
from trtsub.graph.index import walk
from trtsub.graph.weights import DRAFTS_FILE, is_draft


def reference_model(prepared: Prepared) -> onnx.ModelProto:
    """The user's model, unless ONNX Runtime can run it only through converters."""
    needs_converters = any(node.substitute for node in walk(prepared.graph.nodes))
    return cut(prepared.graph) if needs_converters else prepared.model


def check_original_nodes(prepared: Prepared, plan: Plan) -> list[str]:
    """Raises if a CPU segment cannot run. Returns a warning for each engine without a fallback."""
    warnings = []
    for segment, name in segment_names(plan.program).items():
        fault = _why_not_open(prepared, original_model(prepared, segment))
        if fault and segment.is_engine:
            warnings.append(f"{name} has no fallback, and verify no reference: {fault}")
        elif fault and not segment.bodies:
            raise ModelError(f"Neither the backend nor ONNX Runtime can run a node: {fault}")
    return warnings


def _why_not_open(prepared: Prepared, model: onnx.ModelProto) -> str | None:
    # Unoptimized is quick. But the optimizer removes some nodes that have no kernel.
    for optimize in False, True:
        try:
            cpu = replace(prepared.cpu, optimize=optimize, threads=1)
            cpu.open(model.SerializeToString(), prepared.graph.weights.folder)
            return None
        except Exception as error:
            fault = complaint(error)
    return fault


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
